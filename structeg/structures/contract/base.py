"""The contract that every structure meets, and all that follows from it."""

import math
import warnings
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.devices import widest
from structeg.errors import InputError, as_whole
from structeg.semirings import LOG, MAX, Sampling, Semiring, gumbel_like
from structeg.structures.common.checks import IGNORED, check_tensor, differentiable, refuse
from structeg.structures.common.deferred import reading_once
from structeg.structures.common.objectives import Objective, objective_named
from structeg.structures.common.parts import Parts, blank_rows, forbidden_only, map_parts, present, refill, row_sums
from structeg.structures.contract.inference import Inference, by_kernel, losses_by_kernel, samples_by_kernel
from structeg.structures.derivations import Edges, best_derivations, only
from structeg.structures.dispatch.results import KernelValue, Marginals, Scores, needs_gradient, unless_changed

_CHUNK = 2**22  # numbers, of the indicators that are made together
_LIFT, _TIMES, _SUM = range(3)


class Structure(Inference[Parts]):
    """A batch of distributions over structures y, with p(y) ∝ exp(score(y)).

    A structure is a set of parts, and its score is the sum of their potentials. The potentials are a named tuple of
    tensors. Marginals, indicators and costs are the same kind of tuple, and each tensor in them leads with the batch.
    A potential of −inf forbids its part. A NaN makes its row's numbers NaN and its labels −100.
    Results are float64 if any potential is, and float32 otherwise.

    A subclass supplies `indicator`, `decode`, `cost`, `part_mask` and `reduce`. In place of `reduce` it may supply
    `log_partition`, and `max_score` or `argmax`. Autograd then derives the marginals, and the losses, the entropy and
    EG use them.
    """

    _shared: ClassVar[tuple[str, ...]] = ()  # the attributes that are tensors, but have no row for each example

    @abstractmethod
    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> Parts:
        """Return each part's cost ℓ_r against the gold labels. A structure y costs Σ_{r∈y} ℓ_r − Σ_{r∈gold} ℓ_r."""

    def __len__(self) -> int:
        return self.potentials[0].size(0)  # type: ignore[union-attr]

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        """Return these rows, as a batch. A subclass's own tensors are indexed too, if they lead with the batch."""
        if isinstance(index, tuple):
            raise IndexError("a structure is indexed by its batch alone; for several rows, give a list")
        rows = torch.arange(len(self), device=self._like.device)[index].reshape(-1)

        def indexed(given: Tensor, expanded: Tensor) -> Tensor:
            return given if given.dim() < expanded.dim() else expanded[rows]

        other = self.with_potentials(map_parts(indexed, self._scores, self.potentials))
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and value.shape[:1] == (len(self),) and name not in self._shared:
                setattr(other, name, value[rows.to(value.device)])
        return other

    def __repr__(self) -> str:
        if not hasattr(self, "_scores"):  # A debugger may ask before the constructor has finished.
            return super().__repr__()
        names = getattr(self._scores, "_fields", None)
        if names is None:
            shown = [f"batch={len(self)}", f"{len(self._scores)} tables"]
        else:
            shown = [f"{name}={list(part.shape)}" for name, part in zip(names, self._scores) if part is not None]
        settings = self._settings().items()
        shown += [f"{name}={value!r}" for name, value in settings if isinstance(value, int | str)]
        return f"{type(self).__name__}({', '.join(shown)}, dtype={self._dtype}, device='{self._like.device}')"

    # Decoding and sampling.

    def min_risk(self) -> Tensor:
        """Return the allowed structure of least expected cost. For a subclass, that is 1 for each part that differs."""
        return self._least(self._risks(self._detached().marginals()))

    @differentiable()
    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Return the k best scores [k,B] and their labels [k,B,...]. Missing structures have −inf and labels −100."""
        k = as_whole("k", k)
        potentials = self.potentials
        scores, indicators = _k_best(self._total_under, present(potentials), k)
        with torch.no_grad():
            labels = [self.decode(refill(potentials, indicator)) for indicator in indicators]
        by_row = blank_rows(torch.stack(labels, 1), scores.isnan().any(0), IGNORED)
        return self._round(scores), by_row.transpose(0, 1).contiguous()

    def sample(self, shape: Sequence[int] = (), generator: torch.Generator | None = None) -> Tensor:
        """Draw exact, independent samples, as labels [*shape,B,...]."""
        if not isinstance(shape, Sequence):
            raise InputError(f"shape must be a tuple of sizes such as (10,), got {shape!r}")
        shape = [as_whole("each size in shape", size, 0) for size in shape]
        count = math.prod(shape)
        if (samples := samples_by_kernel(self, max(count, 1), generator)) is None:
            samples = self._sample_by_reference(max(count, 1), generator)
        return samples[:count].reshape(*shape, *samples.shape[1:])

    def relaxed_sample(self, temperature: float = 1.0, generator: torch.Generator | None = None) -> Parts:
        """Return the marginals under (potentials + Gumbel noise) / temperature, which are differentiable.

        As the temperature falls they approach one structure's indicator. Except for `Multiclass`, that structure's
        distribution is close to p and not equal to it. Scores that all positions share get no noise.
        """
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature must be above 0 and finite, got {temperature!r}")
        masks = self.part_mask()

        def perturbed(given: Tensor, expanded: Tensor, mask: Tensor | None) -> Tensor:
            is_shared = mask is None and bool(present(masks))
            scores = self._round(given if is_shared else expanded + gumbel_like(expanded, generator))
            forbidden = scores == -math.inf  # Kept apart for the sake of a temperature that is learned.
            return (scores.masked_fill(forbidden, 0.0) / temperature).masked_fill(forbidden, -math.inf)

        return self.with_potentials(map_parts(perturbed, self._scores, self.potentials, masks)).marginals()

    def straight_through_sample(self, generator: torch.Generator | None = None) -> Parts:
        """Return the indicator of an exact sample, with the gradient of the marginals."""
        drawn = self._indicator(self.sample((), generator))
        return map_parts(lambda hard, soft: hard + (soft - soft.detach()), drawn, self.marginals())

    def count(self, log: bool = False) -> Tensor:
        """Count the structures that are not forbidden, [B] in float64, exact up to 10¹². `log` gives the logarithm."""
        allowed = map_parts(forbidden_only, self._detached()._precise()._scores)
        logarithm = self.with_potentials(allowed).log_partition()
        return logarithm if log else logarithm.exp().round()

    # Partial labels.

    def condition(self, allowed: Tensor) -> Self:
        """Keep the structures that use only the `allowed` parts: bools shaped like the first of the potentials."""
        first = present(self.potentials)[0]
        check_tensor("allowed", allowed, "bool", first, first.shape)
        kept = [first.masked_fill(~allowed, -math.inf), *present(self._scores)[1:]]
        return self.with_potentials(refill(self._scores, kept))

    def partial_log_prob(self, allowed: Tensor) -> Tensor:
        """Return the log-probability, [B], that a structure agrees with `allowed`, which is as for `condition`."""
        precise = self._precise()
        return self._round(_excess(precise.log_partition(), precise.condition(allowed).log_partition()).neg())

    # Scores, probabilities and losses.

    def score(self, labels: Tensor) -> Tensor:
        """Return the score of the given structures, [B]. `labels` are as `argmax` gives them, or a stack of such."""
        return self._for_each(labels, lambda one: self._expect(self.indicator(one)))

    def log_prob(self, labels: Tensor) -> Tensor:
        """Return log p(labels), [B]; −inf for a forbidden structure."""
        precise = self._precise()
        return self._round(_excess(precise.log_partition(), precise.score(labels)).neg())

    def entropy(self) -> Tensor:
        """Return −Σ_y p(y) log p(y), [B]."""
        return self.cross_entropy(self)

    def cross_entropy(self, other: Self) -> Tensor:
        """Return −Σ_y p(y) log q(y), [B], where q is `other`. It is +inf if q forbids what p allows."""
        return self._round(self._entropies(other)[1])

    def kl(self, other: Self) -> Tensor:
        """Return KL(p ‖ q), [B], where q is `other`."""
        entropy, cross_entropy = self._entropies(other)
        return self._round(cross_entropy - entropy)

    @reading_once
    def loss(self, labels: Tensor, objective: str = "log", cost: Tensor | None = None) -> Tensor:
        """Return the loss of the gold labels, [B].

        `log` is −log p(gold). `hinge` is max_y (cost(y) + score(y)) − score(gold), and `softmax_margin` has logsumexp
        for max. `cost` [gold label, predicted label] replaces the cost of 1 for each wrong label.
        """
        named = objective_named(objective, cost)
        is_overridden = self._is_overridden(LOG if named.temperature else MAX)
        losses = None if is_overridden else _fused_loss(self, labels, named, cost)
        return self._loss(labels, objective, cost) if losses is None else losses

    # What a built-in structure may override.

    def _with_costs(self, labels: Tensor, matrix: Tensor | None) -> Self:
        return self.with_potentials(map_parts(torch.add, self.potentials, self.cost(labels, matrix)))

    def _risks(self, marginals: Parts) -> Parts:
        """Return what each part adds to the expected cost."""
        return map_parts(lambda used: 1 - 2 * used, marginals)

    def _locate(self, labels: Tensor, row: int) -> str:
        """Say where in this row the gold structure uses a forbidden part, as words to follow the row's number."""
        return ""

    @differentiable()
    def _sample_by_reference(self, count: int, generator: torch.Generator | None) -> Tensor:
        potentials = self._detached().potentials

        def one(_: Tensor) -> Tensor:
            return self.decode(self.with_potentials(potentials)._derive(Sampling(generator))[1])

        # Many samples of a small structure share each step of the recursion.
        chunk = max(1, 2**16 // max(1, sum(part.numel() for part in present(potentials))))
        return torch.func.vmap(one, randomness="different", chunk_size=chunk)(torch.empty(count))

    # Shared machinery.

    def _least(self, risks: Parts) -> Tensor:
        allowed = map_parts(forbidden_only, self._detached().potentials)
        return self.with_potentials(map_parts(torch.sub, allowed, risks)).argmax()

    def _loss(self, labels: Tensor, objective: str, cost: Tensor | None) -> Tensor:
        temperature, has_cost = objective_named(objective, cost)
        semiring = LOG if temperature else MAX
        dtype = widest(self._like.device)
        augmented = self.with_potentials(map_parts(lambda part: part.to(dtype, copy=True), self._scores))
        gold = augmented.indicator(labels)
        if has_cost:
            augmented = augmented._with_costs(labels, cost)
        is_plain = needs_gradient(augmented._scores) and not self._is_overridden(semiring)
        found = by_kernel(augmented, semiring) if is_plain and not torch.compiler.is_compiling() else None
        if found is None:
            gold_score = augmented._expect(gold)
            self._check_gold(labels, gold_score)
            return self._round(_excess(augmented.log_partition() if temperature else augmented.max_score(), gold_score))
        # A kernel's marginals less the gold are the whole gradient, so the gold score needs no graph.
        gold_score = _score_of(gold, augmented._detached().potentials)
        self._check_gold(labels, gold_score)
        gradients = map_parts(lambda used, marginals: marginals - used, gold, found.parts)
        losses = Marginals(_excess(found.values, gold_score), gradients)

        def again() -> Scores:
            return map_parts(torch.sub, augmented._infer(semiring)[1], augmented.indicator(labels))

        checked = unless_changed([labels, *vars(augmented).values()], again)
        return self._round(KernelValue.apply(losses, checked, True, *augmented._scores))

    def _for_each(self, labels: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function of one batch of labels to a stack of them."""
        if not isinstance(labels, Tensor) or labels.dim() <= len(self._label_shape):
            return function(labels)
        if not len(labels):
            return self._like.new_empty((*labels.shape[: -len(self._label_shape)], len(self)), dtype=self._dtype)
        return torch.stack([self._for_each(one, function) for one in labels])

    def _entropies(self, other: Self) -> tuple[Tensor, Tensor]:
        """Return the entropy, and the cross-entropy with `other`, in float64."""
        if other is not self:
            self._check_comparable(other)
        precise = self._precise()
        value, marginals = precise._infer(LOG)
        impossible = value == -math.inf
        entropy = (value - precise._expect(marginals)).masked_fill(impossible, 0.0)
        if other is self:
            return entropy, entropy
        rival = other._precise()
        return entropy, _excess(rival.log_partition(), rival._expect(marginals)).masked_fill(impossible, 0.0)

    def _check_comparable(self, other: Self) -> None:
        if type(other) is not type(self):
            raise InputError(f"other must be a {type(self).__name__}, got {type(other).__name__}")
        mine, theirs = ([None if part is None else list(part.shape) for part in s.potentials] for s in (self, other))
        if mine != theirs:
            raise InputError(f"other must have potentials of shapes {mine}, got {theirs}")
        for a, b in zip(present(self.part_mask()), present(other.part_mask())):
            refuse(a != b, lambda index: f"other must have the same lengths and mask, but row {index[0]} differs")

    def _check_gold(self, labels: Tensor, gold_score: Tensor) -> None:
        def message(index: list[int]) -> str:
            return f"the gold labels of row {index[0]} are forbidden (score -inf){self._locate(labels, index[0])}"

        refuse(gold_score == -math.inf, message)


Kind = TypeVar("Kind", bound=Structure)  # one particular structure, which its kernels take


def detached_double(structure: Structure[Parts]) -> Structure[Parts]:
    return structure._detached()._precise()


def value_and_marginals(structure: Structure[Parts]) -> tuple[Tensor, Parts]:
    """Return the log-partition and the marginals from one inference."""
    return structure._infer(LOG)


def best_indicator(structure: Structure[Parts]) -> Parts:
    return structure._infer(MAX)[1]


def locate_forbidden(structure: Structure, labels: Tensor, row: int) -> str:
    """Say where in this row the labels use a forbidden part, as words to follow the row's number."""
    return structure._locate(labels, row)


def most_probable(structure: Structure, count: int) -> list[tuple[Tensor, float]]:
    """Return the first row's best labels with their probabilities, up to so many."""
    scores, labels = structure.topk(count)
    probabilities = (scores[:, 0] - structure.log_partition()[0]).exp().tolist()
    return [(one[0], p) for one, score, p in zip(labels, scores[:, 0], probabilities) if score > -math.inf]


def _fused_loss(structure: Structure, labels: Tensor, objective: Objective, cost: Tensor | None) -> Tensor | None:
    """Return the loss from a kernel that subtracts the gold too, or None. `_loss` explains wrong labels."""
    if (found := losses_by_kernel(structure, labels, objective, cost)) is None:
        return None
    if not needs_gradient(structure._scores):
        return found.values

    @torch.enable_grad()
    def again() -> Scores:
        """Derive the gradients in the general way, which has a graph."""
        copy = structure.with_potentials(map_parts(Tensor.clone, structure.potentials))
        losses = copy._loss(labels, objective.name, cost)
        tracked = [part for part in present(copy._scores) if part.requires_grad]
        gradients = iter(torch.autograd.grad(losses, tracked, torch.ones_like(losses), create_graph=True))
        return [next(gradients) if part is not None and part.requires_grad else None for part in copy._scores]

    checked = unless_changed([labels, cost, *vars(structure).values()], again)
    return KernelValue.apply(found, checked, True, *structure._scores)


def _score_of(indicator: Parts, potentials: Parts) -> Tensor:
    """Return the indicator's score in fewer operations than `Structure._expect`, where no gradient is wanted."""
    terms = [
        row_sums((used * part).where(used > 0, 0.0)) for used, part in zip(present(indicator), present(potentials))
    ]
    return torch.stack(terms).sum(0)


def _excess(total: Tensor, share: Tensor) -> Tensor:
    """Return total − share, which is +inf wherever the share is −inf."""
    return (total - share).masked_fill(share == -math.inf, math.inf)


class _Recording(Semiring):
    """This max semiring records itself. A value is its score and its node's number, along a new first dimension."""

    def __init__(self) -> None:
        self.starts = [0]  # of each operation's nodes
        self.kinds: list[int] = []
        self.inputs: list[Tensor] = []  # for each operation, with the alternatives or the two factors last
        self.lifted: list[Tensor] = []

    def lift(self, scores: Tensor) -> Tensor:
        self.lifted.append(scores.flatten())
        return self._nodes(_LIFT, scores.detach().to(widest(scores.device)), scores.new_empty(0))

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        return self._nodes(_TIMES, a[0] + b[0], torch.stack(torch.broadcast_tensors(a[1], b[1]), -1))

    def sum(self, values: Tensor, dim: int) -> Tensor:
        return self._nodes(_SUM, values[0].amax(dim), values.movedim(dim, -1))

    def _nodes(self, kind: int, scores: Tensor, inputs: Tensor) -> Tensor:
        first = self.starts[-1]
        self.starts.append(first + scores.numel())
        if self.starts[-1] > 2 / torch.finfo(scores.dtype).eps:
            raise InputError(f"topk of so large a batch needs float64, which {scores.device.type} lacks")
        self.kinds.append(kind)
        self.inputs.append(inputs)
        numbers = torch.arange(first, self.starts[-1], dtype=scores.dtype, device=scores.device)
        return torch.stack([scores, numbers.view(scores.shape)])


def _k_best(
    reduce: Callable[..., Tensor], parts: Sequence[Tensor], k: int
) -> tuple[Tensor, Iterator[tuple[Tensor, ...]]]:
    """Return the scores [k,B], and each rank's indicators. `reduce(semiring, parts)` is the recursion.

    One run records the recursion as a hypergraph, and the rest is searched lazily.
    """
    recording = _Recording()

    def record(*parts: Tensor) -> tuple[Tensor, tuple[Tensor, list[Tensor]]]:
        total = reduce(recording, parts)
        return torch.cat(recording.lifted), (total, recording.inputs)

    lifted, pull_back, (total, recording.inputs) = torch.func.vjp(record, *parts, has_aux=True)  # type: ignore[misc]
    ranks, rows, leaves = (torch.from_numpy(column).to(lifted.device) for column in _search(recording, total, k))
    found = torch.zeros(k, len(total[0]), dtype=torch.bool, device=lifted.device).index_put((ranks, rows), ranks >= 0)
    scores = total.new_zeros(found.shape).index_put((ranks, rows), lifted[leaves].to(total), accumulate=True)
    scores = scores.masked_fill(~found, -math.inf).masked_fill(~(total[0] < math.inf), math.nan)

    def indicators() -> Iterator[tuple[Tensor, ...]]:
        size = max(_CHUNK // max(len(lifted), sum(part.numel() for part in parts), 1), 1)
        for first in range(0, k, size):
            in_chunk = (ranks >= first) & (ranks < first + size)
            uses = lifted.new_zeros(min(size, k - first), len(lifted))
            uses.index_put_((ranks[in_chunk] - first, leaves[in_chunk]), uses.new_ones(()), accumulate=True)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # torch then loops, as we would.
                stacked = torch.func.vmap(pull_back)(uses)
            yield from zip(*stacked)

    return scores, indicators()


def _search(recording: _Recording, total: Tensor, k: int) -> Array:
    """Return the rank, the row and the place among the lifted scores of each derivation's leaves, [3, uses]."""
    starts = recording.starts
    inputs: list[Array] = [tensor.numpy(force=True) for tensor in recording.inputs]

    def edges_of(node: int) -> Edges:
        operation = bisect_right(starts, node) - 1
        kind = recording.kinds[operation]
        if kind == _LIFT:
            return only()
        operands = inputs[operation]
        if kind == _TIMES:
            return only(operands.reshape(-1, 2)[node - starts[operation]].astype(np.int64).tolist())
        place = np.unravel_index(node - starts[operation], operands.shape[1:-1])
        scores, children = operands[0][place], operands[1][place]
        return Edges(scores, lambda edge: [int(children[edge])])

    is_lift = np.array(recording.kinds) == _LIFT
    begins = np.array(starts[:-1])
    shifts = np.cumsum(np.diff(starts) * ~is_lift)
    uses = [np.empty((3, 0), np.int64)]
    for row, (score, root) in enumerate(total.T.tolist()):
        if not math.isfinite(score):
            continue
        for rank, (_, nodes) in enumerate(best_derivations(int(root), edges_of, k)):
            operations = np.searchsorted(begins, numbers := np.array(nodes), "right") - 1
            leaves = (numbers - shifts[operations])[is_lift[operations]]
            uses.append(np.stack(np.broadcast_arrays(rank, row, leaves)))
    return np.concatenate(uses, 1)
