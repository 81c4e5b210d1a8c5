"""A tagger whose tokens are vectors of numbers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, Self

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.examples import read_frame
from structeg.io.formats import FORMATS
from structeg.io.layout import Layout, are_numbered
from structeg.io.lines import Origin
from structeg.io.sentences import Inputs, Purpose, Sentence, steps_in
from structeg.io.state import Json, ModelState, require
from structeg.io.table import as_vectors
from structeg.kernels.jit import kernel
from structeg.limits import LONGEST_SIGNAL
from structeg.linear.matrix import FeatureMatrix
from structeg.models.base import Known, Model, Weight, largest
from structeg.models.calibration import LogLoss, evenly_spread
from structeg.models.signal.scaling import Scaling
from structeg.models.tagger.model import Tagger
from structeg.text.rules import GivenRules, Rules
from structeg.text.tags import Span, Tagging

_STRETCH = 2000  # steps of a piece that calibrates. Evidence piles up along a sequence, so it must not be short.
_WINDOWS_A_STRETCH = 4


class SignalTagger(Tagger):
    kind = "signal"
    longest = LONGEST_SIGNAL
    units = "sequence", "step"
    most_calibrated = 60_000
    scaling: Scaling

    @property
    def has_chunks(self) -> bool:
        return True

    def spans(self, tags: Sequence[str]) -> list[Span]:
        """Return the chunks of the tags, or without a scheme the runs of one label."""
        if self.tagging.scheme is not None:
            return super().spans(tags)
        runs = [(tag, len(list(steps))) for tag, steps in groupby(tags)]
        ends = accumulate(length for _, length in runs)
        return [(end - length, end, tag) for (tag, length), end in zip(runs, ends)]

    def checked(self, sentence: object) -> Inputs:
        return as_vectors(sentence, replace(self.layout, width=self.scaling.width))

    def checked_rules(self, given: GivenRules) -> Rules:
        return Model.checked_rules(self, given)

    def check_layout(self, layout: Layout) -> None:
        if not FORMATS[str(layout.format)].has_vectors:
            raise InputError(f"this model was trained on numeric signals, not on {layout.format}")

    def check_values(self, inputs: Inputs) -> None:
        if (width := steps_in(inputs).shape[1]) != self.scaling.width:
            raise InputError(f"there are {width} features, and the model has {self.scaling.width}")

    def sentences_in(self, given: Any) -> Iterable[object]:
        """Return the sequences in what Python gave. A DataFrame holds them as in training."""
        if getattr(given, "ndim", 0) == 2 and not hasattr(given, "iterrows"):
            raise InputError("the model takes a list of sequences, got one matrix; for one sequence give [X]")
        if not hasattr(given, "iterrows"):
            return given
        layout = replace(self.layout, format="table")
        sentences, _ = read_frame(given, Origin("the DataFrame"), layout, Purpose.LABEL)
        return [sentence.inputs for sentence in sentences]

    def prepare(
        self, inputs: Sequence[Inputs], min_count: int | None = None, dense: Array | None = None
    ) -> FeatureMatrix:
        return super().prepare(inputs, dense=self.dense_inputs(inputs) if dense is None else dense)

    def dense_inputs(self, inputs: Sequence[Inputs]) -> Array:
        dense = np.empty((sum(map(len, inputs)), self.scaling.size), np.float32)
        done = 0
        for chunk in chain.from_iterable(self.scaling.inputs(steps_in(steps)) for steps in inputs):
            dense[done : done + len(chunk)] = chunk
            done += len(chunk)
        return dense

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[str]]:
        if known is not None:
            return super().predict(inputs, known)
        count = len(self.states)
        moves = self.weights[: count + 2] + self.legal[1:, :count]
        weights = self.weights[count + 2 :].astype(np.float32)
        return [self.tags(self._best_path(steps_in(steps), moves, weights)) for steps in inputs]

    def for_python(self, prediction: list[str]) -> list[str] | list[int]:
        if not are_numbered(self.labels, self.layout):
            return prediction
        return list(map({label: int(label) for label in self.labels}.__getitem__, prediction))

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[dict[str | int, float]]]:  # type: ignore[override]
        keys: Sequence[str | int] = self.for_python(self.labels)
        return [[dict(zip(keys, step.values())) for step in steps] for steps in super().marginals(inputs, known)]

    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        return super().log_loss(self.stretches(sentences, _STRETCH, math.inf))

    def stretches(self, sentences: Sequence[Sentence], length: int, most_steps: float) -> Sequence[Sentence]:
        """Cut labelled sequences into stretches of this length, and take about so many steps of them from all over.

        They are longer where a window would else run over their ends too often.
        """
        length = max(length, _WINDOWS_A_STRETCH * max(self.scaling.widths, default=0))
        return evenly_spread(
            [piece for sentence in sentences for piece in pieces(sentence, length, self.tagging)], most_steps
        )

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        size = self.scaling.width
        columns = self.layout.feature_columns
        names = self.scaling.names(list(map(str, columns if len(columns) == size else range(size))))
        weights = self.weights[-len(names) :]
        features = [Weight(names[row], self.states[k], weights[row, k]) for row, k in zip(*largest(weights, count))]
        return super().strongest(count) | {"features": features}

    def _best_path(self, steps: Array, moves: Array, weights: Array) -> Array:
        """Decode one sequence, holding the scores of only a few steps at a time."""
        best = np.zeros(len(self.states))
        origins = np.empty((len(steps), len(best)), np.uint16)
        begin = 0
        for chunk in self.scaling.inputs(steps):
            _advance(chunk @ weights, moves, not begin, best, origins[begin:])
            begin += len(chunk)
        return _trace(origins, int((best + moves[-1]).argmax()))

    def feature_settings(self) -> Json:
        return super().feature_settings() | {"form": asdict(self.scores)}

    def _kind_state(self) -> tuple[ModelState, Array]:
        state, rows = super()._kind_state()
        state.nest("scaling", self.scaling.state())
        return state, rows

    @classmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        model = super()._from_kind_state(state)
        model.scaling = Scaling.restore(state.nested("scaling"))
        require(model.features is None and model.scaling.size == model.scores.inputs, "its scaling does not fit")
        return model


def pieces(sentence: Sentence, length: int, tagging: Tagging) -> Iterator[Sentence]:
    """Cut a labelled sequence into equal pieces of up to about this length. No piece begins inside a chunk."""
    count = math.ceil(sentence.length / length)
    cuts = [sentence.length * n // count for n in range(1, count)]
    if tagging.scheme is not None:
        cuts = [
            next((t for t in range(cut, sentence.length) if sentence.labels[t] == tagging.outside), 0) for cut in cuts
        ]
    for begin, end in pairwise(sorted({0, *cuts, sentence.length})):
        hints = sentence.hints
        if hints.choices:
            hints = replace(
                hints, choices={t - begin: hints.choices[t] for t in range(begin, end) if t in hints.choices}
            )
        steps = slice(begin, end)
        yield replace(
            sentence, inputs=sentence.inputs[steps], labels=sentence.labels[steps], length=end - begin, hints=hints
        )


@kernel
def _advance(emissions: Array, moves: Array, is_first: bool, best: Array, origins: Array) -> None:
    """Run Viterbi over these steps. `best` [K] is carried on, and `origins` gets the best predecessors.

    `moves` is [K + 2, K]: the transitions, start and end.
    """
    count = len(best)
    following = np.empty(count)
    for t in range(len(emissions)):
        for k in range(count):
            top = best[0] + moves[0, k]
            origin = 0
            for j in range(1, count):
                value = best[j] + moves[j, k]
                origin = j if value > top else origin
                top = max(top, value)
            following[k] = (moves[count, k] if is_first and not t else top) + emissions[t, k]
            origins[t, k] = origin
        for k in range(count):
            best[k] = following[k]


@kernel
def _trace(origins: Array, last: int) -> Array:
    path = np.empty(len(origins), np.int64)
    for t in range(len(origins) - 1, -1, -1):
        path[t] = last
        last = origins[t, last]
    return path
