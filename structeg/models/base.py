"""What every model offers to training and to the command line."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from structeg.data.formats import open_format
from structeg.data.formats.base import Format, Layout, Sentence
from structeg.data.text import Lines
from structeg.errors import InputError
from structeg.kernels.cpu import predict
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.limits import LONGEST_SENTENCE
from structeg.models.storage import State, nest, pack_weights, unnest, unpack_weights

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

_PIECE = 20_000


@dataclass(frozen=True)
class Output:
    """What `label` was asked for, beyond the best prediction in the input's own format."""

    confidence: bool = False
    nbest: int | None = None
    json: bool = False


class Model(ABC):
    """A linear model. `prepare` turns inputs into what `decode` needs, and does not depend on the weights."""

    kind: ClassVar[str]
    formats: ClassVar[tuple[str, ...]]  # The first is the default.
    metric: ClassVar[str] = "f1"  # What dev data is judged by.
    longest: ClassVar[int] = LONGEST_SENTENCE

    labels: list[str]
    layout = Layout()
    weights: Array
    encoder: "Encoder | None" = None
    training: dict[str, Any] | None = None  # the problem's settings and its certificate

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """Of the weights."""

    @abstractmethod
    def checked(self, sentence: Any) -> Any:
        """One input to `predict` in the form that readers give."""

    @abstractmethod
    def prepare(self, inputs: Sequence[Any]) -> Any: ...

    @abstractmethod
    def decode(self, prepared: Any) -> list[Any]: ...

    @abstractmethod
    def score(
        self, sentences: Sequence[Sentence], predictions: Sequence[Any], strict: bool = False
    ) -> dict[str, Any]: ...

    @abstractmethod
    def strongest(self, count: int) -> dict[str, list[tuple[str, str, float]]]:
        """Titled lists of the largest weights, each with its feature and its label."""

    @abstractmethod
    def _state(self) -> tuple[State, Array]:
        """What is particular to this kind, and which rows of the weights it keeps."""

    @classmethod
    @abstractmethod
    def _restore(cls, state: State) -> Self: ...

    @classmethod
    def open(cls, lines: Lines, layout: Layout) -> Format:
        if layout.format not in cls.formats:
            raise InputError(f"the task {cls.kind} reads the formats {', '.join(cls.formats)}, not {layout.format!r}")
        return open_format(lines, layout)

    def reader(self, lines: Lines, layout: Layout) -> Format:
        """A reader of inputs that this trained model can take."""
        return self.open(lines, layout)

    def predict(self, sentences: Iterable[Any]) -> list[Any]:
        if isinstance(sentences, str) or not isinstance(sentences, Iterable):
            raise InputError(f"predict takes a list of sentences, got {sentences!r:.60}")
        return self.predict_checked([self.checked(sentence) for sentence in sentences])

    def predict_checked(self, inputs: Sequence[Any]) -> list[Any]:
        """Predictions for inputs in the form that readers give, made in pieces of bounded size."""
        found: list[Any] = []
        effort = 0
        for end, one in enumerate(inputs, 1):
            effort += self.effort(one)
            if effort > _PIECE or end == len(inputs):
                found += self.decode(self.prepare(inputs[len(found) : end]))
                effort = 0
        return found

    def effort(self, inputs: Any) -> int:
        """The memory that one sentence takes, in units of about a tagger's token."""
        return len(inputs[0] if len(inputs) and isinstance(inputs[0], list) else inputs) + 1

    def write(self, reader: Format, sentence: Sentence, prediction: Any) -> str:
        return reader.write(sentence, prediction)

    def render(self, reader: Format, sentences: Sequence[Sentence], output: Output) -> str:
        """The sentences with their predictions."""
        if output != Output():
            raise InputError(f"--confidence, --nbest and --json are for taggers, and this model's task is {self.kind}")
        predictions = self.predict_checked([sentence.inputs for sentence in sentences])
        return "".join([self.write(reader, *pair) for pair in zip(sentences, predictions)])

    def unseen_labels(self, sentences: Sequence[Sentence]) -> list[str]:
        """The gold labels that the model cannot predict."""
        return []

    def state(self) -> State:
        (settings, arrays), rows = self._state()
        common = {"kind": self.kind, "labels": self.labels, "layout": asdict(self.layout), "training": self.training}
        state = common | settings, arrays | pack_weights(self.weights[rows])
        if self.encoder is not None:
            nest("encoder", self.encoder.state(), state)
        return state

    @classmethod
    def restore(cls, state: State) -> Self:
        model = cls._restore(state)
        model.layout, model.training = Layout(**state[0]["layout"]), state[0]["training"]
        if "encoder" in state[0]:
            from structeg.models.encoder import Encoder

            model.encoder = Encoder.restore(unnest("encoder", state))
        model.weights = unpack_weights(state[1], *model.shape)
        return model

    def _best(self, design: Design, corpus: Any) -> Array:
        """Decode into `corpus.labels`. Returns the scores."""
        values = np.empty(design.items.shape[1] - 1)
        predict.best(0, len(values), design, corpus, self.weights, values)
        return values


def in_use(weights: Array, begin: int, count: int, height: int = 1) -> Array:
    """Which of `count` attributes, with `height` rows each from row `begin` on, have a weight that is not 0."""
    return np.asarray(weights[begin : begin + count * height].reshape(count, height * weights.shape[1]).any(1))


def largest(weights: Array, count: int) -> tuple[Array, Array]:
    """The rows and columns of the largest positive entries, in order."""
    flat = weights.ravel()
    top = np.argpartition(-flat, count)[:count] if count < len(flat) else np.arange(len(flat))
    top = top[np.argsort(-flat[top], kind="stable")]
    return np.divmod(top[flat[top] > 0], weights.shape[1])


def tokens_of(sentence: Any) -> list[Any]:
    if isinstance(sentence, str | dict) or not isinstance(sentence, Iterable):
        raise InputError(f"a sentence must be a list of tokens, got {sentence!r:.60}")
    return list(sentence)


def words_of(sentence: Any) -> list[str]:
    words = tokens_of(sentence)
    if wrong := [word for word in words if not isinstance(word, str)]:
        raise InputError(f"this model takes each token as a string, got {wrong[0]!r:.60}")
    return words
