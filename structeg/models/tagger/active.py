"""A tagger's training set in which each token has only some of the labels, and the route that measures it against all.

Duals that put no mass on the other labels are still duals of the whole problem, and the weights that they imply are 0
for every pair of attribute and label that no node has. The loss is taken over all labels. So the certificate is that of
the whole problem, and where it finds a violation, that label becomes active.
"""

import numpy as np
import torch
from torch import Tensor, nn

from structeg.arrays import Array, ranges, starts_of
from structeg.io.state import Json, require
from structeg.kernels.simd import LANES
from structeg.kernels.threads import spread
from structeg.linear import interning
from structeg.linear.matrix import FeatureMatrix, part_counts
from structeg.linear.sparse import SparseWeights
from structeg.models.tagger import active_kernels, sparse_kernels
from structeg.models.tagger.active_kernels import Ancestry
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.sparse_kernels import Nominees
from structeg.models.training_set import MatrixSet
from structeg.optim.fused.route import FusedRoute
from structeg.optim.general.route import GeneralRoute
from structeg.optim.problem.problem import Problem
from structeg.optim.route import Measurement
from structeg.structures.chain.lattices import Lattices

_FIRST_RIVALS = 2  # at random for each token, so that every label learns at once where it does not belong
_NOMINEES = 3  # for a token in one pass
_LEAST_MASS = 1e-10  # of a node that stays, times C
# A new node's mass, beside that of its token's likeliest, grows with its gain. More would upset the weights.
_MASS_A_GAIN = 0.003
_FIRST_MASSES = 1e-7, 0.05


class ActiveSet(MatrixSet):
    """A tagger's training set with a few labels for each token. Its scorer has the whole matrix, but no weights."""

    model: Tagger
    lattices: Lattices
    matrix: FeatureMatrix  # of the lattices' nodes and edges
    pairs: Array  # [weights, 2]: each one's row and column in the tagger's table

    def __init__(self, whole: MatrixSet) -> None:
        vars(self).update(vars(whole))
        self._tokens = self._with_start_and_end()
        self._weights = nn.Parameter(torch.zeros(0, 1, dtype=torch.float64))
        gold = self.scorer.corpus.labels
        count = len(self.model.states)
        others = min(_FIRST_RIVALS, count - 1)
        offsets = np.random.default_rng(0).integers(count - 1, size=(len(gold), 1))
        steps = 1 + (offsets + np.arange(others) * ((count - 1) // others)) % (count - 1)
        labels = np.concatenate([gold[:, None], (gold[:, None] + steps) % count], 1)
        self.start_from(np.full(len(gold), 1 + others), labels.ravel(), np.empty((0, 2), np.int32))

    @property
    def parameter(self) -> nn.Parameter:
        return self._weights

    def fused_route(self) -> FusedRoute:
        """Return a route that measures within the lattices alone."""
        return FusedRoute(self.matrix, self.lattices, GeneralRoute(self))

    def update_model(self, weights: Tensor | None = None) -> None:
        self.model.sparse = self.as_sparse(self._weights if weights is None else weights)

    def as_sparse(self, weights: Tensor) -> SparseWeights:
        values = weights.numpy(force=True).ravel()[self._order]
        used = values != 0
        return SparseWeights(self.model.shape, self._places[used], values[used])

    def revise(self, nominees: Nominees, marginals: Array, theta: Array, offsets: Array, C: float) -> Array:
        """Add the nominees, and drop the nodes of hardly any mass. Returns the new θ, after an entry for padding."""
        old = self.lattices
        firsts = old.nodes[:-1]
        tokens = np.arange(len(firsts)).repeat(np.diff(old.nodes))
        # The best path may need a node that has no mass until its neighbour is there.
        is_kept = (C * marginals > _LEAST_MASS) | (old.labels == nominees.path[tokens])
        is_kept[firsts] = True
        likeliest = np.empty_like(firsts)
        tops = np.flatnonzero(marginals == np.maximum.reduceat(marginals, firsts)[tokens])
        likeliest[tokens[tops]] = tops
        is_new = nominees.labels >= 0
        new_tokens = is_new.nonzero()[0]
        owners = np.concatenate([tokens[is_kept], new_tokens])
        order = np.argsort(owners, kind="stable")
        labels = np.concatenate([old.labels[is_kept], nominees.labels[is_new]])
        origins = np.concatenate([np.flatnonzero(is_kept), likeliest[new_tokens]])
        first_masses = (_MASS_A_GAIN / C * nominees.gains[is_new]).clip(*_FIRST_MASSES)
        drops = np.concatenate([np.zeros(is_kept.sum()), -np.log(first_masses)])
        ancestry = Ancestry(origins[order], drops[order])
        self._set_lattices(old._replace(nodes=starts_of(np.bincount(owners)), labels=labels[order]), ancestry)
        carried = np.zeros(1 + part_counts(self.matrix).sum())
        active_kernels.carry_theta(old, theta, offsets, self.lattices, ancestry, carried[1:])
        return carried

    def start_from(self, counts: Array, labels: Array, pairs: Array) -> None:
        """Give each token so many of the `labels`. The weights begin with the given pairs, and are all 0."""
        chains = self.scorer.corpus
        is_constrained = np.isinf(chains.legal[:, : len(self.model.states)]).any()
        lattices = Lattices(
            chains.starts,
            starts_of(counts),
            labels.astype(np.int16),
            chains.legal if is_constrained else chains.legal[:0],
        )
        self.pairs = pairs
        self.matrix = self._tokens
        self._places = self._order = np.empty(0, np.int64)
        self._set_lattices(lattices, Ancestry(np.zeros(len(labels), np.int64), np.ones(len(labels))))

    def state(self) -> Json:
        arrays = {"counts": np.diff(self.lattices.nodes), "labels": self.lattices.labels, "pairs": self.pairs}
        starts = {"starts": self.lattices.starts}
        return {name: torch.tensor(array) for name, array in (arrays | starts).items()}

    def load(self, state: Json) -> None:
        counts, labels, pairs = self._checked(state)
        gold = self.scorer.corpus.labels
        require(np.array_equal(labels[starts_of(counts)[:-1]], gold), "its active labels are not the data's")
        require(pairs.dtype == np.int32 and pairs.shape[1:] == (2,), "its pairs have the wrong shape")
        require(((pairs >= 0) & (pairs < self.model.shape)).all(), "its pairs do not exist")
        self.start_from(counts, labels, pairs)
        require((np.diff(self._places) > 0).all(), "it has a pair twice")

    def adopt(self, state: Json, origins: Array) -> None:
        """Give sentence i the active labels that sentence `origins[i]` had in an earlier run, unless that is −1."""
        counts, labels, _ = self._checked(state)
        starts = self.lattices.starts
        lengths = np.diff(starts)[origins >= 0]
        tokens = ranges(starts[:-1][origins >= 0], lengths)
        earlier = ranges(state["starts"].numpy()[origins[origins >= 0]], lengths)
        firsts = starts_of(counts)[earlier]
        fits = labels[firsts] == self.scorer.corpus.labels[tokens]
        new_counts = np.diff(self.lattices.nodes)
        new_counts[tokens[fits]] = counts[earlier[fits]]
        sources = self.lattices.nodes[:-1] + len(labels)
        sources[tokens[fits]] = firsts[fits]
        new_labels = np.concatenate([labels, self.lattices.labels])[ranges(sources, new_counts)]
        self.start_from(new_counts, new_labels, self.pairs[:0])

    def _checked(self, state: Json) -> tuple[Array, Array, Array]:
        counts, labels, pairs = (state[name].numpy() for name in ("counts", "labels", "pairs"))
        fits = counts.dtype == np.int64 and counts.ndim == 1 and labels.dtype == np.int16
        fits = fits and ((counts > 0) & (counts <= len(self.model.states))).all() and labels.shape == (counts.sum(),)
        require(fits and ((labels >= 0) & (labels < len(self.model.states))).all(), "its active labels are invalid")
        return counts, labels, pairs

    def _with_start_and_end(self) -> FeatureMatrix:
        """Return the tokens' attributes, with the start's row for each first token and the end's for each last."""
        matrix = self.scorer.matrix
        starts = matrix.items[0]
        pointers = matrix.pointers[: starts[-1] + 1]
        attributes = matrix.attributes[: pointers[-1]]
        values = matrix.values[: pointers[-1]]
        if self.model.scores.ends:
            tokens = np.concatenate([starts[:-1], starts[1:] - 1])
            order = np.argsort(tokens, kind="stable")
            rows = np.repeat([self.model.shape[0] - 2, self.model.shape[0] - 1], len(starts) - 1)
            attributes = np.insert(attributes, pointers[tokens[order]], rows[order])
            values = np.insert(values, pointers[tokens[order]], 1.0) if len(values) else values
            pointers = pointers + starts_of(np.bincount(tokens, minlength=starts[-1]))
        return matrix._replace(pointers=pointers, attributes=attributes, values=values, columns=LANES, packed=True)

    def _set_lattices(self, lattices: Lattices, ancestry: Ancestry) -> None:
        """Take new lattices, and make their feature matrix, with a weight for each new pair."""
        counts = np.diff(lattices.nodes)
        attributes = np.diff(self._tokens.pointers)
        edges = counts * np.roll(counts, 1)
        edges[lattices.starts[:-1]] = 0
        node_pointers = starts_of(attributes.repeat(counts))
        attributes_an_edge = 1 if self.model.scores.transitions else 0
        edge_pointers = node_pointers[-1] + np.arange(1, edges.sum() + 1) * attributes_an_edge
        pointers = np.concatenate([node_pointers, edge_pointers])
        matrix = self._tokens._replace(
            heights=np.ones(2, np.int64),
            items=np.stack([lattices.nodes[lattices.starts], lattices.nodes[-1] + starts_of(edges)[lattices.starts]]),
            pointers=pointers,
            attributes=np.empty(pointers[-1], np.int32),
            values=np.ones(pointers[-1] if len(self._tokens.values) else 0),
        )
        states = len(self.model.states)
        table = self._pair_table(
            int(np.diff(node_pointers)[ancestry.drops > 0].sum()) + min(states**2, int(edges.sum()))
        )
        active_kernels.number_nodes(self._tokens, self.matrix, ancestry, lattices, table, matrix)
        if self.model.scores.transitions:
            first_row = self.model.token_attributes
            active_kernels.number_edges(lattices, first_row, states, table, matrix.attributes[node_pointers[-1] :])
        self.lattices = lattices
        self.matrix = matrix
        self.pairs = table.keys[: table.used[0]].copy()
        self._sort_new_pairs()
        self._weights.data = torch.zeros(len(self.pairs), 1, dtype=torch.float64, device="cpu")

    def _pair_table(self, most_new: int) -> active_kernels.PairTable:
        room = len(self.pairs) + most_new
        keys = np.empty((room, 2), np.int32)
        keys[: len(self.pairs)] = self.pairs
        slots = np.full(1 << int(1.3 * room + 1).bit_length(), interning.EMPTY, np.int32)
        interning.index(keys[: len(self.pairs)], slots)
        return active_kernels.PairTable(keys, slots, np.array([len(self.pairs)]), np.zeros(2, np.int32))

    def _sort_new_pairs(self) -> None:
        """Bring `_order` up to date, which lists the weights by their `_places` in the tagger's table."""
        known = len(self._order)
        places = self.pairs[known:] @ np.array([len(self.model.states), 1])
        order = np.argsort(places)
        positions = np.searchsorted(self._places, places[order])
        self._places = np.insert(self._places, positions, places[order])
        self._order = np.insert(self._order, positions, known + order)


class ActiveRoute(FusedRoute):
    """Steps within the lattices, and measures against all labels.

    `measure` leaves the `nominees`, the sentences' `gaps` within their lattices, and the `violations` beyond.
    """

    name = "active"

    def __init__(self, training_set: ActiveSet) -> None:
        super().__init__(training_set.matrix, training_set.lattices, GeneralRoute(training_set))
        self.training_set = training_set

    def measure(self, problem: Problem, weights: Tensor) -> Measurement:
        within = super().measure(problem, weights)
        losses, self.nominees = self._over_all_labels(problem, weights, nominates=True)
        self.violations = np.maximum(losses - within.loss, 0.0)
        self.gaps = within.smooth_loss - within.linear - problem.temperature * within.entropy
        return within._replace(loss=losses, smooth_loss=within.smooth_loss + self.violations)

    def losses(self, problem: Problem, weights: Tensor) -> Array:
        return self._over_all_labels(problem, weights, nominates=False)[0]

    def node_marginals(self, problem: Problem) -> Array:
        lattices = self.training_set.lattices
        marginals = np.empty(len(lattices.labels))
        ids = np.arange(len(self.sizes))
        active_kernels.node_marginals(self.matrix, lattices, self._dual_arrays(problem), ids, marginals)
        return marginals

    def _over_all_labels(self, problem: Problem, weights: Tensor, nominates: bool) -> tuple[Array, Nominees]:
        """Return the losses, and each token's nominees if it `nominates`."""
        active = self.training_set
        chains = active.model.sparse_chains(active.as_sparse(weights))
        losses = np.zeros(len(active))
        shape = len(active.lattices.nodes) - 1 if nominates else 0, _NOMINEES
        nominees = Nominees(np.empty(shape, np.int16), np.empty(shape), np.empty(shape[0], np.int16))
        noise = np.random.default_rng(len(active.pairs)).gumbel(0.0, problem.temperature, 2**14)
        seconds = len(active.lattices.nodes) * chains.moves.size * 1e-10
        arguments = active.scorer.matrix, chains, active.lattices, noise, losses, nominees
        spread(sparse_kernels.hinge_losses, len(losses), seconds, torch.get_num_threads(), *arguments)
        return losses, nominees
