"""Builds a classifier from labelled examples."""

import numpy as np

from structeg.errors import InputError
from structeg.linear.attributes import NamedAttributes
from structeg.linear.features import Numbering
from structeg.models.classifier.model import Classifier, class_matrix, classes
from structeg.models.classifier.scorer import ClassScorer
from structeg.models.training_set import BuildInputs, TrainingSet, label_set


def build(given: BuildInputs) -> TrainingSet:
    sentences = given.sentences
    if given.options.edge_features or given.options.features != "default":
        raise InputError("a classifier's file brings its own features: no templates, edges or encoder apply")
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
    return TrainingSet(model, scorer, sentences)
