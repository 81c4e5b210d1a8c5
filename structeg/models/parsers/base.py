"""What the parsers share: their own part-of-speech tagger, a limit on length, and features of stretches of words."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.examples import words_of
from structeg.io.formats.base import Format
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Inputs, Prediction, Purpose, Sentence, words_in
from structeg.io.state import Json, ModelState, require
from structeg.limits import LONGEST_PARSE
from structeg.linear.features import Anchors, Features, Text
from structeg.models.base import Known, Model, Predicted, Prepared
from structeg.models.calibration import Calibration, LogLoss, binary_surprise, evenly_spread
from structeg.models.parsers.splitter import RawToParse, Splitter, TextToParse, raw_sentences
from structeg.models.tagger.model import Tagger
from structeg.text.metrics import Scores, score_trees
from structeg.text.tags import Span
from structeg.text.trees import Chain, Tree, escaped

if TYPE_CHECKING:
    from structeg.structures.contract.base import Structure


Tagged = list[list[str]]  # one sentence: its words and its tags
Constituents = dict[tuple[int, int, str], float]  # by first word, one past the last, and label
_LEAST_MARGINAL = 1e-6
_MOST_CALIBRATED = 3000  # words
_LANDMARKS = (("V", "MD", "AUX"), (",", ":", "PUNCT"), ("CC",), ("IN", "TO", "ADP"), ("-LRB-",), ("-RRB-",))
_BUCKETS = np.searchsorted([1, 2, 3, 4, 5, 7, 10, 15, 20], np.arange(LONGEST_PARSE + 1))
# `word@1` is the tag. A span runs from i to j; n is its length and c its landmarks.
SPAN_TEMPLATES = """
    number[n]|number[c] word@1[i]|word@1[j]|number[n] word@1[i]|word@1[j]|number[c]
    word@1[i-1]|word@1[j+1]|number[n] word@1[i-1]|word@1[i]|number[c] word@1[j]|word@1[j+1]|number[c]
    word@1[i-1]|word@1[i]|word@1[j] word@1[i]|word@1[j]|word@1[j+1] word@1[i-1]|word@1[i]|word@1[j+1]
    word@1[i-1]|word@1[i]|word@1[j]|word@1[j+1] word@1[i]|word@1[i+1]|word@1[j] word@1[i]|word@1[j-1]|word@1[j]
    lower[i]|number[n] lower[j]|number[n] lower[i]|word@1[j+1] lower[i-1]|word@1[j+1] word@1[i-1]|lower[j+1]
    word@1[i]|lower[j+1] lower[i-1]|number[c] lower[i]|number[c] lower[i]|lower[j]
"""


class Parser(Model[Prepared, Predicted]):
    longest = LONGEST_PARSE
    anchors: ClassVar[Mapping[str, Anchors]]  # for each of its tables of templates
    tagger: Tagger
    features: Features
    splitter: Splitter | None = None  # Without one, raw text is split by the layout's rules.

    def reader(self, lines: Lines, layout: Layout, purpose: Purpose) -> Format:
        if layout.format == "raw":
            return RawToParse(lines, layout, purpose, self.written, self.splitter)
        if layout.format == "text":
            return TextToParse(lines, layout, purpose, self.written)
        return self.open(lines, layout, purpose)

    def parse(self, texts: Sequence[str]) -> list[str]:
        named = ((str(number), text.splitlines()) for number, text in enumerate(texts, 1))
        sentences = list(raw_sentences(named, self.splitter, self.layout.cutting))
        found: list[list[str]] = [[] for _ in texts]
        for (name, sentence), prediction in zip(sentences, self.predict([s.inputs for _, s in sentences])):
            found[int(name) - 1].append(self.written(sentence, self.as_prediction(prediction)))
        return list(map("".join, found))

    @abstractmethod
    def written(self, sentence: Sentence, prediction: Prediction) -> str:
        """Return a sentence's parse in the treebank's format."""

    def checked(self, sentence: object) -> Inputs:
        words = words_of(sentence)
        if len(words) > self.longest:
            raise InputError(f"a sentence has {len(words):,} words, and the limit for parsing is {self.longest}")
        return [words]

    def effort(self, inputs: Inputs) -> int:
        return len(words_in(inputs)) ** 2 // 8 + 1

    def prepare(self, inputs: Sequence[Inputs]) -> Prepared:
        words = [self.as_words(words_in(columns)) for columns in inputs]
        tags = self.tagger.decode(self.tagger.prepare([[sentence] for sentence in words]))
        return self.prepare_tagged([list(pair) for pair in zip(words, tags)])

    @abstractmethod
    def prepare_tagged(self, sentences: Sequence[Tagged]) -> Prepared: ...

    def as_words(self, tokens: list[str]) -> list[str]:
        return tokens

    def feature_settings(self) -> Json:
        return super().feature_settings() | {"features": self.features.settings()}

    def _helpers_state(self, settings: Json) -> ModelState:
        """Return a saved state with these settings, the tagger and the splitter."""
        state = ModelState(settings, {})
        state.nest("tagger", self.tagger.state())
        if self.splitter is not None:
            state.nest("splitter", self.splitter.state())
        return state

    def _state_with_helpers(self, settings: Json, kept: dict[str, Array]) -> ModelState:
        state = self._helpers_state(settings)
        state.nest("features", self.features.state(kept))
        return state

    def _restore_helpers(self, state: ModelState) -> None:
        self.tagger = restore_helper(state.nested("tagger"), columns=1)
        self.splitter = Splitter.restore(state.nested("splitter")) if "splitter" in state.settings else None
        if self.anchors:
            self.features = Features.restore(state.nested("features"), self.anchors, columns=2)


class TreeParser(Parser[Prepared, Tree]):
    """A parser whose predictions are `Tree`s. `root` is the treebank's outer wrapper, if it has one."""

    root: str | None

    def as_words(self, tokens: list[str]) -> list[str]:
        return [word if word.isalnum() else escaped(word) for word in tokens]

    def for_python(self, prediction: Tree) -> str:
        return str(prediction)

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[Tree], strict: bool = False) -> Scores:
        return score_trees(trees_of(sentences), predictions)

    def as_prediction(self, predicted: Tree) -> Prediction:
        return Prediction(tree=predicted)

    def written(self, sentence: Sentence, prediction: Prediction) -> str:
        return f"{prediction.tree}\n"

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[Constituents]:
        trees = self._distributions(self.prepare(inputs), self.sharpness)
        return [{} if tree is None else self._constituents(self._chart_of(tree)) for tree in trees]

    def likely_parts(self, inputs: Sequence[Inputs], least: float, known: Known = None) -> list[Constituents]:
        return [{span: p for span, p in chances.items() if p >= least} for chances in self.marginals(inputs)]

    def judged_parts(self, sentence: Sentence, parts: list[Span]) -> tuple[list[Span], list[Span]]:
        (tree,) = trees_of([sentence])
        return [(i, j + 1, label) for (i, j), chain in tree.spans().items() for label in dict.fromkeys(chain)], parts

    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        from structeg.structures.contract.conditioning import sharpened

        sentences = evenly_spread(sentences, _MOST_CALIBRATED)
        prepared = self.prepare([sentence.inputs for sentence in sentences])
        has_label = {label: np.array([label in chain for chain in self._chart_chains]) for label in self.labels}
        cases = []
        distributions = self._distributions(prepared, 1.0)
        for gold_tree, predicted, tree in zip(trees_of(sentences), self.decode(prepared), distributions):
            gold = gold_tree.spans()
            found = [
                (span, label) for span, chain in predicted.spans().items() for label in chain if label in has_label
            ]
            if tree is not None and found:
                places = tuple(np.transpose([span for span, _ in found]))
                chains = np.array([has_label[label] for _, label in found])
                cases.append((tree, places, chains, np.array([label in gold.get(span, ()) for span, label in found])))

        def loss(calibration: Calibration) -> float:
            total = 0.0
            for tree, places, chains, are_right in cases:
                chart = self._chart_of(sharpened(tree, calibration.sharpness))
                total += binary_surprise((chart[places] * chains).sum(1), are_right)
            return total

        return loss

    @property
    @abstractmethod
    def _chart_chains(self) -> Sequence[Chain]:
        """The unary chain that each entry of a chart's last dimension stands for."""

    @abstractmethod
    def _distributions(self, prepared: Prepared, sharpness: float) -> Iterator["Structure | None"]:
        """Give each sentence's distribution over trees, or None if it has no tree. This needs torch."""

    @abstractmethod
    def _chart_of(self, tree: "Structure") -> Array:
        """Return a distribution's marginals as [first word, last word, chain]."""

    def _constituents(self, chart: Array) -> Constituents:
        """Add the probabilities of unary chains up to those of single labels."""
        chains = self._chart_chains
        found: Constituents = {}
        for first, last, number in np.argwhere(chart > _LEAST_MARGINAL / len(chains)).tolist():
            for label in dict.fromkeys(chains[number]):
                key = first, last + 1, label
                found[key] = found.get(key, 0.0) + float(chart[first, last, number])
        return {key: probability for key, probability in found.items() if probability >= _LEAST_MARGINAL}


def trees_of(sentences: Sequence[Sentence]) -> list[Tree]:
    """Return the gold trees of a treebank's sentences."""
    return [cast(Tree, sentence.tree) for sentence in sentences]


def restore_helper(state: ModelState, columns: int) -> Tagger:
    """Restore a tagger that serves a parser, and check that it reads no more than so many columns."""
    tagger = Tagger.restore(state)
    require(isinstance(tagger.features, Features) and tagger.features.columns <= columns, "its tagger does not fit")
    return tagger


class Stretches:
    """Gives anchors for templates over stretches of words. Words are numbered through all the sentences."""

    def __init__(self, text: Text, sentences: Sequence[Tagged]) -> None:
        tags = [tag for _, sentence in sentences for tag in sentence]
        kinds = {tag: [tag.startswith(prefixes) for prefixes in _LANDMARKS] for tag in set(tags)}
        self._before = np.zeros((len(_LANDMARKS), len(tags) + 1), np.int32)
        self._before[:, 1:] = np.array([kinds[tag] for tag in tags], np.int32).reshape(-1, len(_LANDMARKS)).cumsum(0).T
        self.places = text.places()[:, 0].astype(np.int32)
        self.starts = starts_of(text.lengths)

    def anchors(self, first: Array, last: Array, *more: Array) -> Array:
        """Return the columns: the first word, the last, the length's bucket, the landmarks inside, and `more`."""
        return np.stack(
            [self.places[first], self.places[last], _BUCKETS[last - first + 1], self.landmarks(first, last + 1), *more],
            1,
            dtype=np.int32,
        )

    def landmarks(self, begin: Array, end: Array) -> Array:
        """Return a bit each for a verb, a comma, a conjunction, a preposition and an open bracket in a stretch."""
        bits = np.zeros(len(begin), np.int32)
        for bit, before in enumerate([*self._before[:-2], self._before[-2] - self._before[-1]]):
            bits |= (before[end] != before[begin]) << bit
        return bits
