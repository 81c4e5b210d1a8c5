"""What the parsers share: their own part-of-speech tagger, a limit on length, and features of stretches of words."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from structeg.data.design import starts_of
from structeg.data.evalb import score_trees
from structeg.data.features import Features, Text
from structeg.data.formats.base import Format, Sentence
from structeg.data.trees import Tree, escaped
from structeg.errors import InputError
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.limits import LONGEST_PARSE
from structeg.models.base import Model, words_of
from structeg.models.storage import State, nest, unnest
from structeg.models.tagger import Tagger

_LANDMARKS = (("V", "MD", "AUX"), (",", ":", "PUNCT"), ("CC",), ("IN", "TO", "ADP"), ("-LRB-",), ("-RRB-",))
_BUCKETS = np.searchsorted([1, 2, 3, 4, 5, 7, 10, 15, 20], np.arange(LONGEST_PARSE + 1))

Tagged = list[list[str]]  # one sentence: its words and its tags


class Prepared(NamedTuple):
    sentences: Sequence[Tagged]
    design: Design
    corpus: Any


class Stretches:
    """Anchors for templates over stretches of words. Words are numbered through all the sentences."""

    def __init__(self, text: Text, sentences: Sequence[Tagged]) -> None:
        tags = [tag for _, sentence in sentences for tag in sentence]
        kinds = {tag: [tag.startswith(prefixes) for prefixes in _LANDMARKS] for tag in set(tags)}
        self._before = np.zeros((len(_LANDMARKS), len(tags) + 1), np.int32)
        self._before[:, 1:] = np.array([kinds[tag] for tag in tags], np.int32).reshape(-1, len(_LANDMARKS)).cumsum(0).T
        self.places, self.starts = text.places()[:, 0].astype(np.int32), starts_of(text.lengths)

    def anchors(self, first: Array, last: Array, *more: Array) -> Array:
        """Columns: the first word, the last, the length's bucket, the landmarks inside, and `more`."""
        return np.stack(
            [self.places[first], self.places[last], _BUCKETS[last - first + 1], self.landmarks(first, last + 1), *more],
            1,
            dtype=np.int32,
        )

    def landmarks(self, begin: Array, end: Array) -> Array:
        """A bit each for a verb, a comma, a conjunction, a preposition and unbalanced brackets among these words."""
        bits = np.zeros(len(begin), np.int32)
        for bit, before in enumerate([*self._before[:-2], self._before[-2] - self._before[-1]]):
            bits |= (before[end] != before[begin]) << bit
        return bits


class Parser(Model):
    longest = LONGEST_PARSE
    tagger: Tagger
    features: Features

    def checked(self, sentence: Any) -> Any:
        return [words_of(sentence)]

    def effort(self, inputs: Any) -> int:
        if (length := len(inputs[0])) > self.longest:
            raise InputError(f"a sentence has {length:,} words, and the limit for parsing is {self.longest}")
        return length * length // 8 + 1

    def prepare(self, inputs: Sequence[Any]) -> Any:
        words = [self.as_words(columns[0]) for columns in inputs]
        tags = self.tagger.decode(self.tagger.prepare([[sentence] for sentence in words]))
        return self.prepare_tagged([list(pair) for pair in zip(words, tags)])

    @abstractmethod
    def prepare_tagged(self, sentences: Sequence[Tagged]) -> Any: ...

    def as_words(self, tokens: list[str]) -> list[str]:
        return tokens

    def _with_helpers(self, settings: dict[str, Any], kept: dict[str, Array]) -> State:
        state: State = settings, {}
        nest("tagger", self.tagger.state(), state)
        nest("features", self.features.state(kept), state)
        return state

    def _restore_helpers(self, state: State) -> None:
        self.tagger, self.features = (
            Tagger.restore(unnest("tagger", state)),
            Features.restore(*unnest("features", state)),
        )


class TreeParser(Parser):
    """Its predictions are `Tree`s. `root` is the treebank's outer wrapper, if it has one."""

    formats = ("trees", "text")
    root: str | None

    def as_words(self, tokens: list[str]) -> list[str]:
        return [word if word.isalnum() else escaped(word) for word in tokens]

    def predict(self, sentences: Any) -> list[Any]:
        return list(map(str, super().predict(sentences)))

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[Any], strict: bool = False) -> dict[str, Any]:
        return score_trees([sentence.labels for sentence in sentences], predictions)

    def write(self, reader: Format, sentence: Sentence, prediction: Tree) -> str:
        return f"{prediction}\n"
