"""A tagger's linear chain: its states, its feature matrix, and its weights, which are dense or sparse."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from structeg.arrays import Array, ranges, unmasked
from structeg.errors import InputError
from structeg.io.sentences import Inputs, steps_in
from structeg.io.state import ModelState, require
from structeg.linear import predict
from structeg.linear.attributes import NamedAttributes
from structeg.linear.features import Features
from structeg.linear.matrix import Block, FeatureMatrix, Items, assemble, pad_columns, without_dense
from structeg.linear.sparse import SparseWeights
from structeg.linear.word_vectors import Folded
from structeg.models.base import Weight, in_use, largest, saved_labels
from structeg.models.tagger import sparse_kernels
from structeg.models.tagger.posterior import Posteriors
from structeg.models.tagger.resources import Resources
from structeg.models.tagger.tokens import TokenModel, encoded_words
from structeg.structures.chain.corpus import Chains
from structeg.text.numbering import Numbering
from structeg.text.tags import Span, Tagging

MANY_STATES = 64  # from which most pairs of attribute and state are worth leaving out
_GROUP_PARTS = 1 << 16
_SPARSE_SHARE = 0.2  # of the weights. Where fewer are not 0, only those are held.


@dataclass
class ChainScores:
    """Which scores a tagger has."""

    transitions: bool = True
    ends: bool = True  # scores for the first and the last label
    constrained: bool = True  # to the sequences that the scheme allows
    stepwise: bool = False  # Each step has its own transition scores, as edge features and SMO need.
    inputs: int = 0  # the size of the dense vectors
    bioes: bool = False  # whether the chain's states say where a chunk begins and ends, though the labels do not


class ChainModel(TokenModel[FeatureMatrix, list[str]]):
    """The weights' rows are: token attributes, K for each step attribute, start and end, dense inputs.

    Step attribute 0 is the transitions. `tagging` is the user's scheme, and `labels` are in its explicit form.
    The chain runs over K `states`, which are the labels or their refinement into BIOES.
    """

    sparse: SparseWeights | None = None  # in place of `weights`
    _folded: Folded | None = None  # With it, a feature matrix has its word vectors' scores in place of dense inputs.
    missed_cost = 1.0  # in training, of a chunk's token that is tagged as outside

    def __init__(
        self,
        labels: list[str],
        tagging: Tagging,
        features: Features | NamedAttributes | None,
        scores: ChainScores,
        resources: Resources | None = None,
    ) -> None:
        self.labels = labels
        self.tagging = tagging
        self.features = features
        self.scores = scores
        self.resources = resources or Resources()
        self.state_tagging = tagging.in_scheme("BIOES") if scores.bioes else tagging.explicit()
        by_state = tagging.explicit().refined(labels) if scores.bioes else dict(zip(labels, labels))
        self.states = list(by_state)
        self._for_kernels: tuple[SparseWeights, sparse_kernels.SparseChains] | None = None
        self.label_of = Numbering.of(labels).numbers(by_state.values())

    @property
    def step_attributes(self) -> int:
        return max(len(self.features.tables["steps"]), 1) if isinstance(self.features, Features) else 1

    @property
    def shape(self) -> tuple[int, int]:
        count = len(self.states)
        return self.token_attributes + self.step_attributes * count + 2 + self.scores.inputs, count

    @property
    def transitions(self) -> Array:
        return self._moves()[: len(self.states)]

    @property
    def can_be_sparse(self) -> bool:
        return not (self.scores.inputs or self.scores.stepwise or self.step_attributes > 1)

    @property
    def has_chunks(self) -> bool:
        """Whether an entity can have several tokens."""
        return self.tagging.scheme is not None

    def nonzero(self, rows: slice) -> tuple[Array, Array, Array]:
        """Return the rows, columns and values of the weights in these rows that are not 0."""
        weights = SparseWeights.of(self.weights) if self.sparse is None else self.sparse
        begin, end, _ = rows.indices(weights.shape[0])
        inside = slice(*np.searchsorted(weights.places, [begin * weights.shape[1], end * weights.shape[1]]))
        numbers, columns = np.divmod(weights.places[inside], weights.shape[1])
        return numbers - begin, columns, weights.values[inside]

    def legal_moves(self) -> Array:
        """Return the transitions, start and end [K + 2, K], with −inf if illegal. It needs shared transitions."""
        return self._moves() + self.legal[1:, : len(self.states)]

    def sparse_chains(self, weights: SparseWeights) -> sparse_kernels.SparseChains:
        moves = pad_columns(weights.dense(self.token_attributes, weights.shape[0]), 0.0) + self.legal[1:]
        return sparse_kernels.SparseChains.of(weights, moves)

    @cached_property
    def legal(self) -> Array:
        """The constraints, as 0 or −inf, laid out as `Chains.legal`."""
        count = len(self.states)
        legal = np.zeros((count + 3, count))
        if self.scores.constrained:
            legal[1:][~np.array(self.state_tagging.legal_moves(self.states))] = -math.inf
        return pad_columns(legal, -math.inf)

    def spans(self, tags: Sequence[str]) -> list[Span]:
        return self.tagging.spans(tags)

    @cached_property
    def separate(self) -> Array:
        """Whether no span covers both of two neighbouring states, as [K,K]."""
        if not self.has_chunks:
            return np.ones((len(self.states),) * 2, np.bool_)
        return np.array(
            [[all(end - begin == 1 for begin, end, _ in self.spans([a, b])) for b in self.states] for a in self.states]
        )

    @cached_property
    def costs(self) -> Array:
        outside = np.array([state == self.tagging.outside for state in self.states])
        return pad_columns((1 - np.eye(len(outside))) * np.where(outside, self.missed_cost, 1.0), 0.0)

    # From inputs to the feature matrix.

    def checked(self, sentence: object) -> Inputs:
        return self._checked_vectors(sentence) if self.features is None else super().checked(sentence)

    def prepare(
        self, inputs: Sequence[Inputs], min_count: int | None = None, dense: Array | None = None
    ) -> FeatureMatrix:
        """Return the feature matrix. With a `min_count`, the attributes that come so often are learned first."""
        steps = None
        if isinstance(self.features, Features):
            lengths, tokens, steps = self._templated(self.features, inputs, min_count)
            dense = (
                self._folded.scores(*encoded_words(inputs))
                if self._folded and dense is None
                else self._vectors(inputs, dense)
            )
        else:
            lengths = np.array([len(sentence) for sentence in inputs])
            if self.features is None:
                tokens = Items.none(lengths.sum())
                dense = np.concatenate(list(map(steps_in, inputs))) if dense is None else dense
            elif min_count is None:
                tokens = self.features.look_up(chain.from_iterable(inputs))
            else:
                tokens = self.features.learn(chain.from_iterable(inputs), min_count)
        count = len(self.states)
        ones = np.ones(len(lengths), np.int64)
        step_counts = np.maximum(lengths - 1, 0) if self.scores.stepwise else ones
        if steps is None:
            steps = Items.constant(step_counts.sum(), self.scores.transitions)
        ends = Items.constant(len(lengths), self.scores.ends)
        blocks = [
            Block(lengths, tokens),
            Block(step_counts, steps, base=self.token_attributes, height=count),
            Block(ones, ends, base=self.token_attributes + self.step_attributes * count, height=2),
        ]
        return assemble(blocks, count, dense)

    def chains(self, matrix: FeatureMatrix, gold: Array | None = None) -> Chains:
        starts = matrix.items[0]
        labels = np.zeros(starts[-1], np.int64) if gold is None else gold
        return Chains(starts, labels, self.legal, self.costs)

    def best_paths(self, matrix: FeatureMatrix) -> Array:
        """Return the best state of every token."""
        if self.sparse is None:
            return np.concatenate([group.best_paths() for group in self.scored(matrix)] or [np.zeros(0, np.int64)])
        paths = np.zeros(matrix.items[0, -1], np.int64)
        sparse_kernels.best(matrix, self._sparse_chains(self.sparse), paths)
        return paths

    def scored(self, matrix: FeatureMatrix) -> Iterator[Posteriors]:
        """Give the sentences' distributions at a sharpness of 1, in groups that stay in the cache."""
        starts = matrix.items[0]
        rows = matrix.heights @ (matrix.items - matrix.items[:, :1])
        chains = Chains(starts, starts[:0], self.legal, self.costs)
        most_rows = 0 if self.sparse is not None else _GROUP_PARTS // self.legal.shape[1]
        folded = None if self._folded is None else matrix.dense
        matrix = matrix if folded is None else without_dense(matrix)
        begin = 0
        while begin < len(starts) - 1:
            end = max(int(rows.searchsorted(rows[begin] + most_rows, "right")) - 1, begin + 1)
            if self.sparse is None:
                parts = predict.potentials(matrix, chains, begin, end, self.weights)
            else:
                parts = sparse_kernels.potentials(matrix, self._sparse_chains(self.sparse), begin)
            edges = slice(begin, end + 1)
            if folded is not None:
                tokens = ranges(rows[begin:end] - rows[begin], np.diff(starts[edges]))
                parts[tokens, : len(self.states)] += folded[starts[begin] : starts[end]]
            yield Posteriors(parts, rows[edges] - rows[begin], starts[edges] - starts[begin], len(self.states))
            begin = end

    # Weights, saving and loading.

    def drop_unused(self) -> None:
        """Forget the named attributes whose weights are all 0. A smaller table is quicker to search."""
        if isinstance(self.features, NamedAttributes):
            kept = self._used_attributes()
            rows = np.concatenate([kept, np.ones(self.shape[0] - len(kept), bool)])
            if self.sparse is None:
                self.weights = self.weights[rows]
            else:
                self.sparse = self.sparse[rows]
            self.features.keep(kept)

    def weights_of(self, row: int) -> Array:
        return self.weights[row] if self.sparse is None else self.sparse.dense(row, row + 1)[0]

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        rows, columns, values = self.nonzero(slice(self.token_attributes))
        top, _ = largest(values[:, None], count)
        features = zip(self.attribute_names(rows[top]), columns[top], values[top])
        moves = zip(*largest(self.transitions, count))
        return {
            "features": [Weight(name, self.states[k], value) for name, k, value in features],
            "transitions": [Weight(self.states[i], self.states[j], self.transitions[i, j]) for i, j in moves],
        }

    def _kind_state(self) -> tuple[ModelState, Array]:
        count = len(self.states)
        tokens = self._used_attributes()
        steps = in_use(self._moves(), 0, self.step_attributes, count)
        steps[0] = True
        state = self._token_state(tokens, steps)
        state.settings["form"] = asdict(self.scores)
        return state, np.concatenate([tokens, steps.repeat(count), np.ones(2 + self.scores.inputs, bool)])

    @classmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        scores: ChainScores = state.setting("form", ChainScores)
        require(scores.inputs >= 0, "its form is out of range")
        tagging, features, resources = cls._from_token_state(state)
        has_edges = isinstance(features, Features) and features.tables["steps"].templates
        require(scores.stepwise or not has_edges, "its form does not fit its templates")
        require(not scores.bioes or tagging.can_refine, "its form does not fit its scheme")
        return cls(saved_labels(state, least=1), tagging, features, scores, resources)

    def _check_encoder(self) -> None:
        self._check_inputs(self.scores.inputs)

    def count_weights(self) -> int:
        return super().count_weights() if self.sparse is None else len(self.sparse.values)

    def _packed_weights(self, rows: Array, dtype: DTypeLike) -> dict[str, Array]:
        return super()._packed_weights(rows, dtype) if self.sparse is None else self.sparse[rows].packed(dtype)

    def _restore_weights(self, state: ModelState) -> None:
        rows, count = self.shape
        if self.can_be_sparse and count >= MANY_STATES and state.arrays["weights"].size < _SPARSE_SHARE * rows * count:
            self.sparse = SparseWeights.restore(state, rows, count)
        else:
            super()._restore_weights(state)
        if self.resources.vectors is not None and self.encoder is None and count < MANY_STATES:
            self._folded = Folded(self.resources.vectors, self.weights[-self.scores.inputs :])

    # Internals.

    def _attributes_of(self, inputs: Sequence[Inputs]) -> FeatureMatrix:
        return self.prepare(inputs, dense=np.zeros((0, 0), np.float32))

    def _moves(self) -> Array:
        """Return the weights' rows after the token attributes."""
        if self.sparse is None:
            return self.weights[self.token_attributes :]
        return self.sparse.dense(self.token_attributes, self.shape[0])

    def _used_attributes(self) -> Array:
        if self.sparse is None:
            return in_use(self.weights, 0, self.token_attributes)
        return np.diff(self.sparse.rows.starts[: self.token_attributes + 1]) > 0

    def _sparse_chains(self, weights: SparseWeights) -> sparse_kernels.SparseChains:
        if self._for_kernels is None or self._for_kernels[0] is not weights:
            self._for_kernels = weights, self.sparse_chains(weights)
        return self._for_kernels[1]

    def _checked_vectors(self, sentence: object) -> Array:
        try:
            vectors = np.asarray(unmasked(sentence), np.float32)
        except (TypeError, ValueError):
            raise InputError("this model takes each sequence as an array [T, D] of numbers") from None
        vectors = vectors.reshape(0, self.scores.inputs) if vectors.shape == (0,) else vectors
        if vectors.ndim != 2 or vectors.shape[1] != self.scores.inputs:
            raise InputError(f"a sequence must have shape [T, {self.scores.inputs}], got {list(vectors.shape)}")
        if not np.isfinite(vectors).all():
            raise InputError("a sequence holds NaN, inf or a masked value")
        return vectors
