"""What every model offers to training, to Python and to the command line."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, NotRequired, Self, TypedDict, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats import open_format
from structeg.io.formats.base import Format
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Entity, EntityTable, Inputs, Prediction, Purpose, Sentence, Tags, words_in
from structeg.io.state import Json, ModelState, pack_weights, require
from structeg.kernels.threads import Item, Result, in_order
from structeg.limits import LONGEST_SENTENCE, MOST_LABELS, collector_paused
from structeg.linear import predict
from structeg.linear.matrix import FeatureMatrix, count_examples
from structeg.models.calibration import LogLoss, best_calibration
from structeg.models.explanation import Asked, Explanation
from structeg.models.ruling import text_of
from structeg.report import Report, saved_report
from structeg.structures.corpus import Corpus
from structeg.text.metrics import Confusion, Scores, definite_tags
from structeg.text.mistakes import ComparedSentence
from structeg.text.rules import GivenRules, Rules, read_rules
from structeg.text.tags import Tagging

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

Prepared = TypeVar("Prepared")
Predicted = TypeVar("Predicted")
Known = Sequence[Sentence | None] | None  # for each input, a sentence with the labels to hold fixed and the rules
PRECISIONS = "auto", "32-true", "bf16-mixed"
RankedEntities = list[tuple[list[Entity], float]]
_BATCH_EFFORT = 20_000


class Extras(NamedTuple):
    """What `label` wants of a model beyond the best prediction."""

    entities: bool = False  # with their confidences
    confidences: bool = False  # of the tags
    nbest: int | None = None


class Weight(NamedTuple):
    feature: str
    label: str
    value: float


def per_token(surprise: float, tokens: float) -> float:
    """Return a text's uncertainty, which is its surprise divided by its number of tokens."""
    return surprise / max(tokens, 1)


class Model(ABC, Generic[Prepared, Predicted]):
    """A linear model. `prepare` turns inputs into what `decode` needs, and does not depend on the weights.

    `decode` gives tags, spans, a tree or arcs. `for_python` turns those into what users get, and `as_prediction` into
    what a format writes.
    """

    kind: ClassVar[str]  # its name in the registry
    longest: ClassVar[int] = LONGEST_SENTENCE
    units: ClassVar[tuple[str, str]] = "sentence", "token"  # what messages call an input and a position
    has_extras: ClassVar[bool] = False  # whether `annotate` gives any
    ranks_whole_texts: ClassVar[bool] = False  # whether under rules `nbest` ranks all a text's sentences together

    labels: list[str]
    tagging = Tagging(None)  # the user's scheme
    layout = Layout()
    weights: Array
    encoder: "Encoder | None" = None
    sharpness = 1.0  # Scores are multiplied by this to give probabilities.
    rules = Rules()  # which predictions obey unless a call gives others
    training: Json | None = None  # the problem's settings and its certificate
    checksums: Sequence[int] = ()  # of a few training sentences, by which that data is known again

    # What a kind supplies.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The shape of the table of weights."""

    @abstractmethod
    def checked(self, sentence: object) -> Inputs:
        """Check one input from Python, and return it in the form that readers give."""

    @abstractmethod
    def prepare(self, inputs: Sequence[Inputs]) -> Prepared:
        """Turn inputs into their features."""

    @abstractmethod
    def decode(self, prepared: Prepared) -> list[Predicted]:
        """Return the best prediction for each prepared input."""

    @abstractmethod
    def as_prediction(self, predicted: Predicted) -> Prediction: ...

    @abstractmethod
    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> Sequence[object]:
        """Return the probabilities of each input's parts, as `Predictor.marginals` describes them."""

    @abstractmethod
    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[Predicted, float]]]:
        """Return up to `count` predictions for each input with their probabilities, the best first."""

    @abstractmethod
    def score(
        self, sentences: Sequence[Sentence], predictions: Sequence[Predicted], strict: bool = False
    ) -> Scores: ...

    @abstractmethod
    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        """Return the log loss of its confidences on the known labels of these sentences, under any calibration."""

    @abstractmethod
    def strongest(self, count: int) -> dict[str, list[Weight]]:
        """Return titled lists of the largest weights."""

    @abstractmethod
    def _kind_state(self) -> tuple[ModelState, Array]:
        """Return the saved state that is particular to this kind, and which rows of the weights it keeps."""

    @classmethod
    @abstractmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        """Make a model without weights from a saved state, checking every setting and array that it takes."""

    # What a kind may change.

    @classmethod
    def open(cls, lines: Lines, layout: Layout, purpose: Purpose) -> Format:
        return open_format(lines, layout, purpose)

    def reader(self, lines: Lines, layout: Layout, purpose: Purpose) -> Format:
        """Open a file to label."""
        return self.open(lines, layout, purpose)

    def sentences_in(self, given: Iterable[object]) -> Iterable[object]:
        """Return the sentences in what Python gave, which may be a DataFrame in place of a list."""
        if hasattr(given, "iterrows"):
            raise InputError("a DataFrame's rows can be read in two ways; give df.to_numpy() or df.to_dict('records')")
        return given

    def parse(self, texts: Sequence[str]) -> list[str]:
        raise InputError(f"only a parser parses raw text, and this model's task is {self.kind}")

    def confusion_matrix(self, sentences: Sequence[Sentence], predictions: Sequence[Predicted]) -> Confusion | None:
        """Count the pairs of gold and predicted labels, if those are plain ones."""
        return None

    def check_layout(self, layout: Layout) -> None:
        """Raise unless this trained model can take inputs in this layout."""

    def check_values(self, inputs: Inputs) -> None:
        """Raise unless the model can take one sentence's inputs, as a reader gave them."""

    @property
    def metric(self) -> str:
        """The name of the score by which dev data is judged."""
        return "f1"

    @property
    def main_score(self) -> str:
        """The name of the score that gets an interval."""
        return self.metric

    @property
    def reads_documents(self) -> bool:
        """Whether its features need a sentence's whole document, which `in_documents` attaches."""
        return False

    @property
    def needs_torch(self) -> bool:
        """Whether a network computes its scores. That has torch's threads to itself."""
        return self.encoder is not None

    def judge(self, sentences: Sequence[Sentence]) -> Callable[[], float]:
        """Return a function that gives the present weights' `metric` on these sentences."""
        prepared = self.prepare([sentence.inputs for sentence in sentences])
        return lambda: self.score(sentences, self.decode(prepared))[self.metric]

    def effort(self, inputs: Inputs) -> int:
        """Estimate the memory that one sentence takes, in units of about a tagger's token."""
        return self.count_tokens(inputs) + 1

    def for_python(self, prediction: Predicted) -> object:
        return prediction

    def annotate(self, inputs: Sequence[Inputs], known: Known, extras: Extras) -> Iterable[Prediction]:
        """Predict for `label`."""
        return map(self.as_prediction, self.predict(inputs, known))

    def in_scheme(self, iob2: Tags) -> Tags:
        """Turn gold spans, which a reader gave as IOB2, into the tags that the model predicts."""
        return iob2

    def unseen_labels(self, sentences: Sequence[Sentence]) -> list[str]:
        """List the gold labels that the model cannot predict."""
        return []

    def entities(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[Entity]]:
        """Return each input's entities, with places that count tokens."""
        raise self._has_no_entities()

    def likely_entities(self, inputs: Sequence[Inputs], least: float, known: Known = None) -> list[list[Entity]]:
        """Return every span whose probability is at least `least`. They may overlap."""
        raise self._has_no_entities()

    def explanations(
        self, inputs: Sequence[Inputs], asked: Sequence[Sequence[Asked]], known: Known = None
    ) -> list[list[Explanation]]:
        """Explain each of the spans that are asked about in each input."""
        raise self._has_no_entities()

    def explained_in_batches(
        self, inputs: Sequence[Inputs], asked: Sequence[Sequence[Asked]], known: Known
    ) -> list[list[Explanation]]:
        """Return `explanations` for any number of inputs. A batch of which nothing is asked is not scored."""
        found: list[list[Explanation]] = []
        for batch, held in self.batches(inputs, known):
            of_batch = asked[len(found) : len(found) + len(batch)]
            found += self.explanations(batch, of_batch, held) if any(of_batch) else [[] for _ in of_batch]
        return found

    def likely_parts(self, inputs: Sequence[Inputs], least: float, known: Known = None) -> list[dict[Any, float]]:
        """Return the probabilities from `least` up of what precision and recall count, such as entities or arcs."""
        raise InputError(f"thresholds are for taggers, signals and parsers, and this model's task is {self.kind}")

    def judged_parts(self, sentence: Sentence, parts: list[Any]) -> tuple[list[Any], list[Any]]:
        """Return a sentence's gold parts, and those of `parts` that its labels can judge."""
        raise NotImplementedError

    def ranked_entities(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[RankedEntities]:
        """Return `nbest` with each prediction as its entities."""
        raise self._has_no_entities()

    def checked_rules(self, given: GivenRules) -> Rules:
        """Return the rules, unless they do not suit this model."""
        if read_rules(given):
            raise InputError(f"rules are for taggers and nested entities, and this model's task is {self.kind}")
        return Rules()

    def entity_table(self, inputs: Sequence[Inputs]) -> EntityTable:
        """Return all the inputs' entities, with no object for each."""
        return EntityTable.of(self.entities(inputs), list(map(self.count_tokens, inputs)))

    def check_can_keep(self) -> None:
        """Raise unless its methods take `known`."""
        raise InputError(
            f"only a tagger or a dependency parser keeps known labels, and this model's task is {self.kind}"
        )

    def count_unknown(self, sentence: Sentence) -> int:
        """Count the sentence's tokens whose gold tag or head is not known."""
        unknown_tags = definite_tags(sentence.labels, self.tagging, sentence.hints).count(None)
        return unknown_tags + sum(head is None for head, _, _ in sentence.arcs)

    def count_tokens(self, inputs: Inputs) -> int:
        return len(words_in(inputs) if len(inputs) and isinstance(inputs[0], list) else inputs)

    def surprises(self, inputs: Sequence[Inputs], known: Known = None) -> list[float]:
        """Return −log of the probability of each input's best prediction."""
        return [abs(math.log(max(ranked[0][1], 1e-300))) if ranked else 0.0 for ranked in self.nbest(inputs, 1, known)]

    def compare(self, sentence: Sentence, prediction: Predicted, strict: bool) -> ComparedSentence:
        raise InputError(f"errors, confusion and html are for taggers, and this model's task is {self.kind}")

    @property
    def calibration_warning(self) -> str | None:
        """Why its confidences are not to be trusted."""
        message = (
            "this model was saved before calibration, so its confidences may be off; train it again, or to the end"
        )
        return message if self.is_uncalibrated else None

    def calibrate(self, losses: Sequence[LogLoss], objective: str) -> None:
        """Take the calibration at which these losses are least."""
        self.sharpness, _ = best_calibration(losses, objective, with_offset=False)

    def calibration_settings(self) -> Json:
        """Return the settings of the saved state that calibration changes."""
        return {"training": self.training, "sharpness": self.sharpness}

    def feature_settings(self) -> Json:
        """Return the saved settings that decide the features, beside the data, the options and the encoder."""
        return {"labels": self.labels}

    # The same for all kinds.

    @property
    def report(self) -> Report | None:
        training = self.training or {}
        if "gap" not in training:
            return None
        return saved_report(training)

    @property
    def is_uncalibrated(self) -> bool:
        return (self.training or {}).get("calibrated") is False

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[Predicted]:
        if known is not None:
            return [
                ranked[0][0] for batch, held in self.batches(inputs, known) for ranked in self.nbest(batch, 1, held)
            ]
        found = self.mapped(lambda batch: self.decode(self.prepare(batch[0])), self.batches(inputs))
        return list(chain.from_iterable(found))

    def mapped(self, function: Callable[[Item], Result], batches: Iterable[Item]) -> Iterator[Result]:
        """Apply a function of the model to each batch. A model that needs no torch takes several at a time."""
        return map(function, batches) if self.needs_torch else in_order(function, batches)

    def making_objects(self) -> AbstractContextManager[None]:
        """Pause the collector while predictions pile up, unless a network runs, which may leave cycles behind."""
        return nullcontext() if self.needs_torch else collector_paused()

    def batches(self, inputs: Sequence[Inputs], known: Known = None) -> Iterator[tuple[Sequence[Inputs], Known]]:
        """Give batches of inputs with their share of `known`. A batch never splits a text that is under rules."""
        begin = effort = 0
        for end, one in enumerate(inputs, 1):
            effort += self.effort(one)
            if end == len(inputs) or (effort > _BATCH_EFFORT and not _is_within_text(known, end)):
                yield inputs[begin:end], None if known is None else known[begin:end]
                begin = end
                effort = 0

    def state(self, dtype: DTypeLike = np.float32) -> ModelState:
        particular, rows = self._kind_state()
        common = {"kind": self.kind, "labels": self.labels, "layout": asdict(self.layout)} | self.calibration_settings()
        common |= {"rules": self.rules.settings(), "checksums": list(self.checksums)}
        state = ModelState(common | particular.settings, particular.arrays | self._packed_weights(rows, dtype))
        if self.encoder is not None:
            state.nest("encoder", self.encoder.state())
        return state

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        """Make the model from a saved state, and check all of that."""
        require(state.setting("kind", str) == cls.kind, f"a part of it is no {cls.kind}")
        model = cls._from_kind_state(state)
        require(state.setting("labels", list[str]) == model.labels, "its labels do not fit its other settings")
        model.layout = state.setting("layout", Layout)
        model.checksums = state.setting("checksums", list[int]) if "checksums" in state.settings else ()
        model.sharpness = state.setting("sharpness", float)
        require(0 < model.sharpness < 1e6, "its sharpness is out of range")
        model.training = state.setting("training", dict[str, str | bool | int | float] | None)
        if model.training and "gap" in model.training:
            state.setting("training", _SavedReport)
        if "encoder" in state.settings:
            from structeg.models.encoder import Encoder

            model.encoder = Encoder.restore(state.nested("encoder"))
            model.encoder.auto_bfloat16 = True
        model._check_encoder()
        model._restore_weights(state)
        if rules := state.setting("rules", dict[str, dict[str, object]]):
            model.rules = model.checked_rules(rules)
        return model

    def set_precision(self, precision: str) -> None:
        """Say whether its encoder may compute in bfloat16."""
        if precision not in PRECISIONS:
            raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
        if self.encoder is not None:
            self.encoder.auto_bfloat16 = precision == "auto"
            self.encoder.half_precision = precision == "bf16-mixed"

    def count_weights(self) -> int:
        """Count the weights that are not 0."""
        return int(np.count_nonzero(self.weights))

    def _has_no_entities(self) -> InputError:
        return InputError(f"only a tagger has entities, and this model's task is {self.kind}")

    def _packed_weights(self, rows: Array, dtype: DTypeLike) -> dict[str, Array]:
        return pack_weights(self.weights[rows], dtype)

    def _restore_weights(self, state: ModelState) -> None:
        self.weights = state.weights(*self.shape)

    def _check_encoder(self) -> None:
        require(self.encoder is None, f"a {self.kind} has no encoder")

    def _decode_into(self, matrix: FeatureMatrix, corpus: Corpus) -> None:
        """Write the best structures to `corpus.labels`."""
        predict.best(matrix, corpus, self.weights, np.arange(count_examples(matrix)))


class _SavedReport(TypedDict):
    primal: float
    dual: float
    gap: float
    passes: int
    converged: bool
    method: NotRequired[str]


def _is_within_text(known: Known, place: int) -> bool:
    return (
        known is not None and text_of(known[place]) is not None and text_of(known[place]) is text_of(known[place - 1])
    )


def saved_labels(state: ModelState, least: int) -> list[str]:
    labels: list[str] = state.setting("labels", list[str])
    require(
        least <= len(set(labels)) == len(labels) <= MOST_LABELS, f"it needs {least} to {MOST_LABELS} distinct labels"
    )
    return labels


def in_use(weights: Array, begin: int, count: int, height: int = 1) -> Array:
    """Tell which of `count` attributes, of `height` rows each from row `begin` on, have a weight that is not 0."""
    return np.asarray(weights[begin : begin + count * height].reshape(count, height * weights.shape[1]).any(1))


def largest(weights: Array, count: int) -> tuple[Array, Array]:
    """Return the rows and columns of the largest positive entries, in order."""
    flat = weights.ravel()
    top = np.argpartition(-flat, count)[:count] if count < len(flat) else np.arange(len(flat))
    top = top[np.argsort(-flat[top], kind="stable")]
    return np.divmod(top[flat[top] > 0], weights.shape[1])
