"""A model with its training data, and what a kind's `build` gets to make one."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.layout import Layout
from structeg.io.sentences import Sentence
from structeg.limits import MOST_LABELS
from structeg.linear.matrix import count_examples
from structeg.linear.scorer import Scorer
from structeg.models.base import Model
from structeg.models.options import ModelOptions
from structeg.optim.batch import Closure
from structeg.optim.fused.route import FusedRoute
from structeg.optim.general.route import GeneralRoute
from structeg.structures.contract.base import Structure
from structeg.structures.contract.conditioning import BatchEvidence, incomplete_losses
from structeg.structures.evidence import Evidence
from structeg.text.hints import NO_HINTS
from structeg.text.tags import Span, ordered

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

_BATCH_PARTS = 2**20
_LARGEST_BATCH = 512
_TRIAL_EXAMPLES = 200, 1500  # the fewest and the most that train a small model
_HELD_OUT = 400


class TrainingSet(ABC):
    """What a run trains: examples by id, and the weights that score them. It gives the general route its batches."""

    model: Model
    name = ""  # of the data
    hashes: Array  # a number for each example, which changes when it does
    summary = ""  # what the data was taken to be
    advice = ""  # on what may give a better model
    missed: float | None = None  # the share of its entities that were taken to be unmarked

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, ids: Array) -> tuple[Closure, Tensor]:
        """Return a function that scores these examples, and their gold labels."""

    @abstractmethod
    def scored_batches(self, ids: Array) -> Iterator[tuple[Structure, Tensor, Array]]:
        """Give (structure, gold labels, ids) for at least these examples, in batches of any size."""

    @abstractmethod
    def encode_again(self, ids: Array) -> None:
        """Compute at least these examples' inputs anew, after gradient steps have changed the network below."""

    def update_model(self) -> None:  # noqa: B027
        """Give the model the present weights, if it does not hold them itself."""


@dataclass
class MatrixSet(TrainingSet):
    """A training set whose scores are the product of a feature matrix with one table of weights."""

    model: Model
    scorer: Scorer  # On the CPU, its weights share their memory with the model's.
    sentences: Sequence[Sentence] = ()  # those that are trained on, by id
    evidence: dict[int, Evidence] = field(default_factory=dict)  # by id, of the examples with incomplete labels
    labels_summary: str = ""  # a part of the `summary`
    evidence_needs_general_route: bool = False  # whether the fused route has other parts than the structure
    sparse_states: int = 0  # a tagger's number of states, if it can hold its weights sparse
    costs: Tensor | None = None  # by gold and predicted label, where they differ from the structure's usual ones
    spans: Sequence[list[Span]] | None = None  # the nested entities that are trained on, in place of the tags

    def __len__(self) -> int:
        return count_examples(self.scorer.matrix)

    @property
    def parameter(self) -> Tensor:
        """The weights that a solver trains."""
        return self.scorer.weight

    @property
    def has_raw_vectors(self) -> bool:
        """Whether it has dense inputs that no encoder has scaled."""
        return self.scorer.matrix.dense.size > 0 and self.model.encoder is None

    def is_whole(self, ids: Iterable[int]) -> Array:
        """Tell for each of these examples whether its labels are complete."""
        return np.array([i not in self.evidence for i in ids])

    def allocate_weights(self) -> None:
        """Make a tagger's table of weights. It is built without one, since on the active route that may not fit."""
        if not len(self.scorer.weight):
            self.model.weights = np.zeros(self.model.shape)
            self.scorer.weight = nn.Parameter(torch.from_numpy(self.model.weights))

    def fused_route(self) -> FusedRoute:
        return FusedRoute(self.scorer.matrix, self.scorer.corpus, GeneralRoute(self))

    def encode_again(self, ids: Array) -> None:
        assert self.model.encoder is not None
        scorer = self.scorer
        self.model.encoder.fill(scorer.matrix.dense, scorer.dense_rows(ids), [self.sentences[i].words for i in ids])
        scorer.forget_resident()

    def losses(self, ids: Array, objective: str, through_encoder: bool = False) -> Tensor:
        """Return these examples' weighted losses, with a graph for gradient steps."""
        scorer = self.scorer
        dense = None
        if through_encoder and self.model.encoder is not None:
            dense = self.model.encoder.train()([self.sentences[i].words for i in ids])
        with torch.autocast(scorer.weight.device.type, enabled=False):
            losses = self._losses_of(scorer(ids, dense), ids, objective)
        return losses if self.sample_weights is None else losses * scorer.tensor(self.sample_weights[ids])

    def _losses_of(self, structure: Structure, ids: Array, objective: str) -> Tensor:
        """Return a scored batch's losses, under its evidence where an example's labels are incomplete."""
        gold = self.scorer.gold(ids)
        if not self.evidence:
            return structure.loss(gold, objective, self.costs)
        is_whole = self.is_whole(ids.tolist())
        whole, others = np.flatnonzero(is_whole).tolist(), np.flatnonzero(~is_whole).tolist()
        found = []
        if whole:
            found.append(structure[whole].loss(gold[whole], objective, self.costs))
        if others:
            evidence = BatchEvidence.of([self.evidence[i] for i in ids[others].tolist()])
            found.append(incomplete_losses(structure[others], evidence, objective))
        return torch.cat(found)[np.argsort(whole + others).tolist()]

    def batch(self, ids: Array) -> tuple[Closure, Tensor]:
        return lambda: self.scorer(ids), self.scorer.gold(ids)

    def scored_batches(self, ids: Array) -> Iterator[tuple[Structure, Tensor, Array]]:
        for batch in self.by_size(ids):
            yield self.scorer(batch), self.scorer.gold(batch), batch

    def by_size(self, ids: Array) -> Iterator[Array]:
        """Give batches of examples of like size, which bounds their padding and their memory."""
        sizes = self.scorer.dual_sizes()
        ids = ids[np.argsort(-sizes[ids], kind="stable")]
        while len(ids):
            fitting = _BATCH_PARTS // max(sizes[ids[0]], 1)
            batch, ids = np.split(ids, [max(1, min(_LARGEST_BATCH, fitting))])
            yield batch

    def trials(self, ids: Array, unseen: Array) -> Iterator["Trial"]:
        """Divide these examples, which come in random order, into those that train a small model and others."""
        if self.evidence_needs_general_route:  # A small model takes the fused route, so whole labels come first.
            ids = ids[np.argsort([i in self.evidence for i in ids.tolist()], kind="stable")]
        trained, held_out = for_trial(ids, unseen)
        yield Trial(self, np.sort(trained), [self.sentences[i] for i in np.sort(held_out)])

    def update_model(self, weights: Tensor | None = None) -> None:
        """Give the model these weights, or else the scorer's, wherever those are."""
        self.model.weights = (self.parameter if weights is None else weights).numpy(force=True)

    @cached_property
    def sample_weights(self) -> Array | None:
        """The examples' weights, or None if all are 1."""
        weights = np.array([sentence.weight for sentence in self.sentences])
        return None if (weights == 1).all() else weights

    @cached_property
    def hashes(self) -> Array:  # type: ignore[override]
        """A number for each example, which changes when it does. Checkpoints hold them, so the recipe is fixed."""
        golds = (s.tree or s.arcs or s.labels for s in self.sentences) if self.spans is None else self.spans
        texts = (repr(_content(sentence, gold)).encode() for sentence, gold in zip(self.sentences, golds))
        return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), np.int64).copy()

    @cached_property
    def matrix_checksum(self) -> int:
        """A checksum that changes when the weights' rows come to mean other features."""
        return zlib.crc32(self.scorer.matrix.attributes.data)


class Trial(NamedTuple):
    """A stand-in for dev data: some examples that train a small model, and sentences that it does not see."""

    training_set: MatrixSet
    trained: Array
    held_out: Sequence[Sentence]
    has_all_features: bool = False  # whether the small model has the whole one's features, and may so take its norm


def for_trial(ids: Array, unseen: Array) -> tuple[Array, Array]:
    """Take a tenth of the examples for a small model, within bounds and never over half, and hold some others out.

    The examples that gradient steps on an encoder have left `unseen` are the others, if there are any.
    """
    ids = ids[~np.isin(ids, unseen)]
    count = min(int(np.clip(len(ids) // 10, *_TRIAL_EXAMPLES)), len(ids) // 2)
    return ids[:count], unseen if len(unseen) else ids[count : count + _HELD_OUT]


def left_unseen(count: int, seed: int) -> Array:
    """Choose the examples that gradient steps on an encoder leave out, so that they can calibrate its model."""
    return np.random.default_rng(seed).permutation(count)[: min(count // 10, _HELD_OUT)]


def _content(sentence: Sentence, gold: object) -> tuple[object, ...]:
    weight = () if sentence.weight == 1 else (sentence.weight,)
    hints = () if sentence.hints is NO_HINTS else astuple(sentence.hints)
    if isinstance(sentence.inputs, np.ndarray):  # Its repr would leave most of it out.
        return zlib.crc32(np.ascontiguousarray(sentence.inputs).data), gold, *weight, *hints
    return sentence.inputs, gold, *weight, *hints


@dataclass
class BuildInputs:
    """What a kind's `build` gets to make its training set."""

    sentences: Sequence[Sentence]
    name: str  # of the data, for messages
    options: ModelOptions
    train_helper: Callable[[MatrixSet, bool], None]  # for a model that serves the main one; and whether it is kept
    encoder: "Encoder | None" = None
    layout: Layout = field(default_factory=Layout)
    encoding: str = "utf-8"  # of the files that the options name
    has_spans: bool = False  # whether the labels are IOB2 that a reader made
    vectors: Array | None = None  # the encoder's, if they are at hand
    is_quiet: bool = False  # whether an earlier build has warned of the same data
    withstands_outliers: bool = True  # whether they have no part in a feature's scale
    has_finer_templates: bool = True  # False for a dependency parser's run that began before 0.4, with fewer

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
