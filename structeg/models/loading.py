"""Opening a saved model."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from structeg.data.text import Source
from structeg.errors import InputError
from structeg.models import storage
from structeg.models.base import Model

# Each kind's module and class. They load on demand, since some need torch.
KINDS = {
    "tagger": ("tagger", "Tagger"),
    "parser": ("span_parser", "SpanParser"),
    "wcfg": ("grammar_parser", "GrammarParser"),
    "dependency": ("dependency_parser", "DependencyParser"),
    "classifier": ("classifier", "Classifier"),
}


def model_class(kind: str) -> type[Model]:
    if kind not in KINDS:
        raise InputError(f"task must be one of {', '.join(KINDS)}, got {kind!r}")
    module, name = KINDS[kind]
    return getattr(import_module(f"structeg.models.{module}"), name)


def restore(state: storage.State, path: Source) -> Model:
    with storage.reading(path):
        return model_class(state[0]["kind"]).restore(state)


def open_model(folder: Source) -> Model:
    return restore(storage.read(folder), folder)


class Predictor:
    """A trained model, as `structeg.load` gives it."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @property
    def labels(self) -> list[str]:
        return list(self._model.labels)

    def predict(self, sentences: Iterable[Any]) -> list[Any]:
        """A prediction for each sentence, which is a list of tokens.

        A tagger gives a list of tags, a constituency parser a bracketed tree, and a dependency parser a list of
        (head, relation), where words count from 1 and the root is 0. A token is a string; or a tuple of strings, for a
        model with feature columns; or a dict from attribute to value, for a model trained on attribute files.
        A classifier takes one such dict for each example and gives one label.
        """
        return self._model.predict(sentences)


def load(folder: Source) -> Predictor:
    """Open a model that `structeg fit` saved. No code in it runs, and a sparse tagger does not import torch."""
    return Predictor(open_model(folder))
