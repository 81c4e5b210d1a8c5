"""Builds a classifier from labelled examples."""

import numpy as np
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.linear.attributes import NamedAttributes
from structeg.linear.scorer import Scorer
from structeg.models.classifier.model import Classifier, class_matrix, classes
from structeg.models.training_set import BuildInputs, MatrixSet, label_set
from structeg.structures.multiclass.corpus import Classes
from structeg.structures.multiclass.structure import Multiclass
from structeg.text.numbering import Numbering


def build(given: BuildInputs) -> MatrixSet:
    sentences = given.sentences
    if unknown := [sentence for sentence in sentences if None in sentence.labels]:
        raise unknown[0].error("the example has no label")
    labels = label_set([sentence.labels for sentence in sentences], given.name)
    if len(labels) < 2:
        raise InputError(f"{given.name}: a classifier needs two classes or more, but all are {labels[0]!r}")
    model = Classifier(labels, NamedAttributes())
    items = model.features.learn((sentence.inputs[0] for sentence in sentences), given.options.min_count or 1)
    gold = Numbering.of(labels).numbers(sentence.labels[0] for sentence in sentences)
    model.weights = np.zeros(model.shape)
    scorer = ClassScorer(class_matrix(items, len(labels)), classes(gold, len(labels)), model.weights)
    return MatrixSet(model, scorer, sentences)


class ClassScorer(Scorer[Classes]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> Multiclass:
        return Multiclass(blocks[0].flatten(1))

    def gold(self, ids: Array) -> Tensor:
        return self.tensor(self.corpus.labels[ids])
