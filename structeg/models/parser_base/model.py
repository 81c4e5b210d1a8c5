"""What the parsers share: their own part-of-speech tagger, and a limit on length."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats import EXAMPLES
from structeg.io.formats.base import Format, Inputs, Labels, Layout, Sentence
from structeg.io.formats.treebank import ArcFormat
from structeg.io.lines import Lines
from structeg.io.state import Json, ModelState, require
from structeg.limits import LONGEST_PARSE
from structeg.linear.features import Anchors, Features
from structeg.models.base import Known, Model, words_of
from structeg.models.calibration import Calibration, LogLoss, binary_surprise, evenly_spread
from structeg.models.parser_base.raw import RawSentences, raw_sentences
from structeg.models.parser_base.splitter import Splitter
from structeg.models.parser_base.stretches import Tagged
from structeg.models.tagger.model import Tagger
from structeg.text.evalb import score_trees
from structeg.text.metrics import Scores
from structeg.text.trees import Chain, Tree, escaped

if TYPE_CHECKING:
    from structeg.structures.contract.base import Structure

Prepared = TypeVar("Prepared")
Constituents = dict[tuple[int, int, str], float]  # by first word, one past the last, and label
_LEAST_MARGINAL = 1e-6
_MOST_CALIBRATED = 3000  # words


class Parser(Model[Prepared]):
    longest = LONGEST_PARSE
    anchors: ClassVar[Mapping[str, Anchors]]  # for each of its tables of templates
    tagger: Tagger
    features: Features
    splitter: Splitter | None = None  # Without one, raw text is split by the layout's rules.

    def reader(self, lines: Lines, layout: Layout) -> Format:
        return RawSentences(lines, layout, self.splitter) if layout.format == "raw" else self.open(lines, layout)

    def parse(self, texts: Sequence[str]) -> list[str]:
        named = ((str(number), text.splitlines()) for number, text in enumerate(texts, 1))
        sentences = list(raw_sentences(named, self.splitter, self.layout.cutting))
        found: list[list[str]] = [[] for _ in texts]
        for (name, sentence), prediction in zip(sentences, self.predict([own.inputs for _, own in sentences])):
            found[int(name) - 1].append(self.written(sentence, prediction))
        return list(map("".join, found))

    @abstractmethod
    def written(self, sentence: Sentence, prediction: Labels) -> str:
        """In the treebank's format."""

    def write(self, reader: Format, sentence: Sentence, prediction: Labels) -> str:
        is_own = isinstance(reader, ArcFormat) or reader.layout.format == EXAMPLES
        return reader.write(sentence, prediction) if is_own else self.written(sentence, prediction)

    def checked(self, sentence: object) -> Inputs:
        words = words_of(sentence)
        if len(words) > self.longest:
            raise InputError(f"a sentence has {len(words):,} words, and the limit for parsing is {self.longest}")
        return [words]

    def effort(self, inputs: Inputs) -> int:
        return len(inputs[0]) ** 2 // 8 + 1

    def prepare(self, inputs: Sequence[Inputs]) -> Prepared:
        words = [self.as_words(columns[0]) for columns in inputs]
        tags = self.tagger.decode(self.tagger.prepare([[sentence] for sentence in words]))
        return self.prepare_tagged([list(pair) for pair in zip(words, tags)])

    @abstractmethod
    def prepare_tagged(self, sentences: Sequence[Tagged]) -> Prepared: ...

    def as_words(self, tokens: list[str]) -> list[str]:
        return tokens

    def feature_settings(self) -> Json:
        return super().feature_settings() | {"features": self.features.settings()}

    def _state_with_helpers(self, settings: Json, kept: dict[str, Array]) -> ModelState:
        state = ModelState(settings, {})
        state.nest("tagger", self.tagger.state())
        state.nest("features", self.features.state(kept))
        if self.splitter is not None:
            state.nest("splitter", self.splitter.state())
        return state

    def _restore_helpers(self, state: ModelState) -> None:
        self.tagger = restore_helper(state.nested("tagger"), columns=1)
        self.features = Features.restore(state.nested("features"), self.anchors, columns=2)
        self.splitter = Splitter.restore(state.nested("splitter")) if "splitter" in state.settings else None


class TreeParser(Parser[Prepared]):
    """Its predictions are `Tree`s. `root` is the treebank's outer wrapper, if it has one."""

    root: str | None

    def as_words(self, tokens: list[str]) -> list[str]:
        return [word if word.isalnum() else escaped(word) for word in tokens]

    def for_python(self, prediction: Tree) -> str:
        return str(prediction)

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[Tree], strict: bool = False) -> Scores:
        return score_trees([sentence.labels for sentence in sentences], predictions)

    def written(self, sentence: Sentence, prediction: Tree) -> str:
        return f"{prediction}\n"

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[Constituents]:
        trees = self._distributions(self.prepare(inputs), self.sharpness)
        return [{} if tree is None else self._constituents(self._chart_of(tree)) for tree in trees]

    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        from structeg.structures.contract.conditioning import sharpened

        sentences = evenly_spread(sentences, _MOST_CALIBRATED)
        prepared = self.prepare([sentence.inputs for sentence in sentences])
        has_label = {label: np.array([label in chain for chain in self._chart_chains]) for label in self.labels}
        cases = []
        for sentence, predicted, tree in zip(sentences, self.decode(prepared), self._distributions(prepared, 1.0)):
            gold = sentence.labels.spans()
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


def restore_helper(state: ModelState, columns: int) -> Tagger:
    """A tagger that serves a parser, which gives it so many columns."""
    tagger = Tagger.restore(state)
    require(isinstance(tagger.features, Features) and tagger.features.columns <= columns, "its tagger does not fit")
    return tagger
