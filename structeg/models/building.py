"""From labelled sentences to the task of each kind of model."""

from collections.abc import Callable, Sequence

from structeg.data.attributes import Named
from structeg.data.features import Numbering
from structeg.data.formats.base import Sentence
from structeg.errors import InputError
from structeg.models import parser_tasks, tagger_task
from structeg.models.classifier import Classifier, class_design, classes
from structeg.models.task import Recipe, Task
from structeg.nn.scorers import ClassScorer


def _class_task(sentences: Sequence[Sentence], recipe: Recipe) -> Task:
    if recipe.encoder is not None or recipe.edge_features or recipe.features != "default":
        raise InputError("a classifier's file brings its own features: no templates, edges or encoder apply")
    if unknown := [sentence.line for sentence in sentences if None in sentence.labels]:
        raise InputError(f"{recipe.source}:{unknown[0]}: the example has no label")
    labels = tagger_task.label_set([sentence.labels for sentence in sentences], recipe.source)
    if len(labels) < 2:
        raise InputError(f"{recipe.source}: a classifier needs two classes or more, but all are {labels[0]!r}")
    model = Classifier(labels, Named())
    items = model.features.learn((sentence.inputs[0] for sentence in sentences), recipe.min_count or 1)
    gold = classes(Numbering.of(labels).numbers(sentence.labels[0] for sentence in sentences), len(labels))
    return Task(model, ClassScorer(class_design(items, len(labels)), gold, model.shape[0]), sentences)


BUILDERS: dict[str, Callable[[Sequence[Sentence], Recipe], Task]] = {
    "tagger": tagger_task.build,
    "parser": parser_tasks.span_task,
    "wcfg": parser_tasks.grammar_task,
    "dependency": parser_tasks.dependency_task,
    "classifier": _class_task,
}
