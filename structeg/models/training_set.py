"""A model with its training data, and what a kind's `build` gets to make one."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats.base import Layout, Sentence
from structeg.limits import MOST_LABELS
from structeg.linear.matrix import count_examples, part_counts
from structeg.linear.scorer import Scorer
from structeg.models.base import Model
from structeg.models.options import ModelOptions
from structeg.optim.batch import Closure
from structeg.optim.fused.route import FusedRoute
from structeg.optim.general.route import GeneralRoute
from structeg.optim.route import Route
from structeg.structures.contract.base import Structure
from structeg.structures.evidence import Evidence
from structeg.text.hints import NO_HINTS
from structeg.text.tags import ordered

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

_BATCH_PARTS = 2**20
_LARGEST_BATCH = 512
_TRIAL_EXAMPLES = 200, 1500  # the fewest and the most that train a small model
_HELD_OUT = 400


@dataclass
class TrainingSet:
    """It is also the general route's `ScoredExamples`."""

    model: Model
    scorer: Scorer  # On the CPU, its weights share their memory with the model's.
    sentences: Sequence[Sentence] = ()  # those that are trained on, by id
    evidence: dict[int, Evidence] = field(default_factory=dict)  # by id, of the examples with incomplete labels
    missed: float | None = None  # the share of its entities that were taken to be unmarked
    name: str = ""  # of the data
    summary: str = ""  # what the data was taken to be
    labels_summary: str = ""  # a part of that
    evidence_needs_general_route: bool = False  # whether the fused route has other parts than the structure
    annotated: Sequence[Sentence] = ()  # the sentences as held-out data would have them, where `sentences` differ

    def __len__(self) -> int:
        return count_examples(self.scorer.matrix)

    @property
    def parameter(self) -> Tensor:
        """What a solver trains."""
        return self.scorer.weight

    def route(self, fused: bool) -> Route:
        return self.fused_route() if fused else GeneralRoute(self)

    def fused_route(self) -> FusedRoute:
        return FusedRoute(self.scorer.matrix, self.scorer.corpus, GeneralRoute(self))

    def dual_sizes(self, fused: bool) -> Array:
        return part_counts(self.scorer.matrix) if fused else self.scorer.dual_sizes()

    def batch(self, ids: Array) -> tuple[Closure, Tensor]:
        return lambda: self.scorer(ids), self.scorer.gold(ids)

    def scored_batches(self, ids: Array) -> Iterator[tuple[Structure, Tensor, Array]]:
        for batch in self.by_size(ids):
            yield self.scorer(batch), self.scorer.gold(batch), batch

    def by_size(self, ids: Array) -> Iterator[Array]:
        """Batches of examples of like size, which bounds their padding and their memory."""
        sizes = self.scorer.dual_sizes()
        ids = ids[np.argsort(-sizes[ids], kind="stable")]
        while len(ids):
            fitting = _BATCH_PARTS // max(sizes[ids[0]], 1)
            batch, ids = np.split(ids, [max(1, min(_LARGEST_BATCH, fitting))])
            yield batch

    def trials(self, ids: Array, unseen: Array) -> Iterator["Trial"]:
        """Divide these examples, which come in random order, into those that train a small model and others.

        The examples that a fine-tuned encoder has left `unseen` are the others, if there are any.
        """
        ids = ids[~np.isin(ids, unseen)]
        if self.evidence_needs_general_route:  # A small model takes the fused route, so whole labels come first.
            ids = ids[np.argsort([i in self.evidence for i in ids.tolist()], kind="stable")]
        trained, held_out = for_trial(ids)
        sentences = self.annotated or self.sentences
        yield Trial(self, np.sort(trained), [sentences[i] for i in np.sort(unseen if len(unseen) else held_out)])

    def update_model(self, weights: Tensor | None = None) -> None:
        """Give the model these weights, or else the scorer's, wherever those are."""
        self.model.weights = (self.parameter if weights is None else weights).numpy(force=True)

    @cached_property
    def sample_weights(self) -> Array | None:
        """None if all are 1."""
        weights = np.array([sentence.weight for sentence in self.sentences])
        return None if (weights == 1).all() else weights

    @cached_property
    def hashes(self) -> Array:
        """A number for each example, which changes when it does. Checkpoints hold them, so the recipe is fixed."""
        texts = (repr(_content(sentence)).encode() for sentence in self.sentences)
        return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), np.int64).copy()

    @cached_property
    def matrix_checksum(self) -> int:
        """It changes when the weights' rows come to mean other features."""
        return zlib.crc32(self.scorer.matrix.attributes.data)


class Trial(NamedTuple):
    """A stand-in for dev data: some examples that train a small model, and sentences that it does not see."""

    training_set: TrainingSet
    trained: Array
    held_out: Sequence[Sentence]
    has_all_features: bool = False  # whether the small model has the whole one's features, and may so take its norm


def for_trial(ids: Array) -> tuple[Array, Array]:
    """Take a tenth of the examples for a small model, within bounds and never over half, and hold some others out."""
    count = min(int(np.clip(len(ids) // 10, *_TRIAL_EXAMPLES)), len(ids) // 2)
    return ids[:count], ids[count : count + _HELD_OUT]


def left_unseen(count: int, seed: int) -> Array:
    """Choose the examples that gradient steps on an encoder leave out, so that they can calibrate its model."""
    return np.random.default_rng(seed).permutation(count)[: min(count // 10, _HELD_OUT)]


def _content(sentence: Sentence) -> tuple[object, ...]:
    weight = () if sentence.weight == 1 else (sentence.weight,)
    hints = () if sentence.hints is NO_HINTS else astuple(sentence.hints)
    is_array = isinstance(sentence.inputs, np.ndarray)  # Its repr would leave most of it out.
    inputs = zlib.crc32(np.ascontiguousarray(sentence.inputs).data) if is_array else sentence.inputs
    return inputs, sentence.labels, *weight, *hints


@dataclass
class BuildInputs:
    sentences: Sequence[Sentence]
    name: str  # of the data, for messages
    options: ModelOptions
    train_helper: Callable[[TrainingSet, bool], None]  # for a model that serves the main one; and whether it is kept
    encoder: "Encoder | None" = None
    layout: Layout = field(default_factory=Layout)
    encoding: str = "utf-8"  # of the files that the options name
    has_spans: bool = False  # whether the labels are IOB2 that a reader made
    route_for: Callable[[int], str] | None = None  # by the number of states, if the active route may serve
    vectors: Array | None = None  # the encoder's, if they are at hand
    is_quiet: bool = False  # whether an earlier build has warned of the same data
    withstands_outliers: bool = True  # whether they have no part in a feature's scale

    @property
    def by_counts(self) -> bool:
        return self.options.solver == "counts"


def label_set(sequences: Sequence[Sequence[str | None]], source: str) -> list[str]:
    labels = ordered([[label for label in set(chain.from_iterable(sequences)) if label is not None]])
    if not labels:
        raise InputError(f"{source}: no token has a label")
    if len(labels) > MOST_LABELS:
        raise InputError(
            f"{source} has {len(labels):,} labels, and the limit is {MOST_LABELS:,}; check the label column"
        )
    return labels
