"""The contract that every structure meets, and all that follows from it."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, Generic, Self, TypeVar, cast

import torch
from torch import Tensor

from structeg.devices import widest
from structeg.errors import InputError, as_whole
from structeg.semirings import Log, Max, Sampling, Semiring, TopK
from structeg.structures.backends import KernelMarginals, KernelValue, Result, check_backend, choose, needs_gradient
from structeg.structures.checks import IGNORED, differentiable, first_true, with_one_wait
from structeg.structures.objectives import objective_named

Parts = TypeVar("Parts", bound=tuple[Tensor | None, ...])
Masks = tuple[Tensor | None, ...]  # an entry for each field of the parts
# (structure, summed, wanted) gives the values, in the log semiring if `summed` and else in the max semiring, and their
# marginals if they are `wanted`, without a graph. None leaves the work to the reference recursion.
Kernel = Callable[..., Result | None]


def map_parts(function: Callable[..., Tensor | None], parts: Parts, *others: Iterable[Tensor | None]) -> Parts:
    """Apply a function field by field. Fields that are None in `parts` stay None."""
    kind: Callable[..., Parts] = type(parts)
    return kind(*[None if fields[0] is None else function(*fields) for fields in zip(parts, *others)])


def present(parts: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(part for part in parts if part is not None)


def refill(parts: Parts, tensors: Sequence[Tensor]) -> Parts:
    """The inverse of `present`."""
    rest = iter(tensors)
    return map_parts(lambda _: next(rest), parts)


def forbidden_only(scores: Tensor) -> Tensor:
    """−inf where the scores are −inf, and 0 elsewhere."""
    return torch.zeros_like(scores).masked_fill(scores == -math.inf, -math.inf)


def _row_sums(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(-1).flatten(1).sum(1)


class Structure(ABC, Generic[Parts]):
    """A batch of distributions over structures y, with p(y) ∝ exp(score(y)).

    A structure is a set of parts, and its score is the sum of their potentials. The potentials are a named tuple of
    tensors. Marginals, indicators and costs are the same kind of tuple, and each tensor in them leads with the batch.
    A potential of −inf forbids its part. A NaN makes its row's numbers NaN and its labels −100.
    Results are float64 if any potential is, and float32 otherwise.

    A subclass supplies `reduce`, `indicator`, `decode`, `cost` and `part_mask`.
    """

    _kernels: ClassVar[Mapping[str, Kernel]] = {}  # by the backend's name
    _label_dims: ClassVar[int] = 2
    _clamps_labels: ClassVar[bool] = False  # whether it indexes through `checks.as_index`, so that checks can wait

    def __init__(self, potentials: Parts, backend: str | None = None) -> None:
        check_backend(backend, self._kernels)
        self._scores = potentials  # As given: a subclass's shared scores lack the batch dimension.
        self._backend = backend

    # The contract.

    @abstractmethod
    def reduce(self, semiring: Semiring) -> Tensor:
        """The reference recursion: ⊕ over all structures of ⊗ over their parts, for each example."""

    @abstractmethod
    def indicator(self, labels: Tensor) -> Parts:
        """How often the given structures use each part."""

    @abstractmethod
    def decode(self, indicator: Parts) -> Tensor:
        """The labels of the structures that use these parts: the inverse of `indicator`."""

    @abstractmethod
    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> Parts:
        """Each part's cost ℓ_r against the gold labels. A structure y costs Σ_{r∈y} ℓ_r − Σ_{r∈gold} ℓ_r."""

    @abstractmethod
    def part_mask(self) -> Masks:
        """Bools that broadcast to the potentials: False for padding. None for a field that has no padding."""

    @property
    def potentials(self) -> Parts:
        """The potentials; shared ones are expanded, without a copy, to lead with the batch."""
        return self._scores

    def with_potentials(self, potentials: Parts) -> Self:
        """The same lengths and settings under other potentials."""
        other = copy.copy(self)
        other._scores = potentials
        return other

    # Inference.

    def log_partition(self) -> Tensor:
        """log Σ_y exp(score(y)), [B]. It is −inf where every structure is forbidden."""
        return self._value(summed=True)

    def max_score(self) -> Tensor:
        """max_y score(y), [B]."""
        return self._value(summed=False)

    def marginals(self) -> Parts:
        """The expected use of each part: the gradient of the log-partition. Gradients flow through it."""
        return self._infer(summed=True)[1]

    def argmax(self) -> Tensor:
        """The labels of a best structure; all −100 where every structure is forbidden."""
        return self.decode(self._detached()._infer(summed=False)[1])

    @differentiable()
    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """The k best scores [k,B] and their labels [k,B,...]. Missing structures have −inf and labels of −100."""
        k = as_whole("k", k)
        potentials = self.potentials
        scores, pull_back = torch.func.vjp(lambda *parts: self._total(TopK(k), parts), *present(potentials))[:2]
        ranks = torch.eye(k, dtype=scores.dtype, device=scores.device)[..., None].expand(-1, -1, scores.shape[1])
        with torch.no_grad():
            labels = [self.decode(refill(potentials, pull_back(rank))) for rank in ranks]
        return scores, _blank_rows(torch.stack(labels, 1), scores.isnan().any(0), IGNORED).transpose(0, 1).contiguous()

    def sample(self, shape: Sequence[int] = (), generator: torch.Generator | None = None) -> Tensor:
        """Exact, independent samples, as labels [*shape,B,...]."""
        if not isinstance(shape, Sequence):
            raise InputError(f"shape must be a tuple of sizes such as (10,), got {shape!r}")
        shape = [as_whole("each size in shape", size, 0) for size in shape]
        count = math.prod(shape)
        potentials = self._detached().potentials
        samples = self._draw(max(count, 1), potentials, generator)[:count]
        return samples.reshape(*shape, *samples.shape[1:])

    def count(self, log: bool = False) -> Tensor:
        """The number of structures that are not forbidden, [B] in float64; exact up to 10¹². Or its logarithm."""
        allowed = map_parts(forbidden_only, self._detached()._precise()._scores)
        logarithm = self.with_potentials(allowed).log_partition()
        return logarithm if log else logarithm.exp().round()

    # Scores, probabilities and losses.

    def score(self, labels: Tensor) -> Tensor:
        """The score of the given structures, [B]. `labels` are as `argmax` gives them, or a stack of such."""
        return self._for_each(labels, lambda one: self._expect(self.indicator(one)))

    def log_prob(self, labels: Tensor) -> Tensor:
        """log p(labels), [B]; −inf for a forbidden structure."""
        precise = self._precise()
        return self._round(_excess(precise.log_partition(), precise.score(labels)).neg())

    def entropy(self) -> Tensor:
        """−Σ_y p(y) log p(y), [B]."""
        return self.cross_entropy(self)

    def cross_entropy(self, other: Self) -> Tensor:
        """−Σ_y p(y) log q(y), [B], where q is `other`. It is +inf if q forbids what p allows."""
        return self._round(self._entropies(other)[1])

    def kl(self, other: Self) -> Tensor:
        """KL(p ‖ q), [B], where q is `other`."""
        entropy, cross_entropy = self._entropies(other)
        return self._round(cross_entropy - entropy)

    def loss(self, labels: Tensor, objective: str = "log", cost: Tensor | None = None) -> Tensor:
        """The loss of the gold labels, [B].

        `log` is −log p(gold). `hinge` is max_y (cost(y) + score(y)) − score(gold), and `softmax_margin` has logsumexp
        for max. `cost` [gold label, predicted label] replaces the cost of 1 for each wrong label.
        """
        if self._clamps_labels:
            return with_one_wait(lambda: self._loss(labels, objective, cost), self._like)
        return self._loss(labels, objective, cost)

    # What a subclass may override.

    def _preferred(self, summed: bool) -> tuple[str, ...]:
        """The kernels to try when no backend is forced."""
        return tuple(name for name in self._kernels if name != "triton")

    def _locate(self, labels: Tensor, row: int) -> str:
        """Where in this row the gold structure uses a forbidden part, as words to follow the row's number."""
        return ""

    @differentiable()
    def _draw(self, count: int, potentials: Parts, generator: torch.Generator | None) -> Tensor:
        def one(_: Tensor) -> Tensor:
            return self.decode(self.with_potentials(potentials)._derive(Sampling(generator))[1])

        # Many samples of a small structure share each step of the recursion.
        chunk = max(1, 2**16 // max(1, sum(part.numel() for part in present(potentials))))
        return torch.func.vmap(one, randomness="different", chunk_size=chunk)(torch.empty(count))

    # Shared machinery.

    @property
    def _like(self) -> Tensor:
        return cast(Tensor, self._scores[0])

    @property
    def _dtype(self) -> torch.dtype:
        for part in self._scores:
            if part is not None and part.dtype == torch.float64:
                return torch.float64
        return torch.float32

    def _round(self, result: Tensor) -> Tensor:
        return result.to(self._dtype)

    def _precise(self) -> Self:
        """In float64 if the device has it, for results that are a small difference between large sums."""
        dtype = widest(self._like.device)
        return self.with_potentials(map_parts(lambda part: part.to(dtype), self._scores))

    def _detached(self) -> Self:
        return self.with_potentials(map_parts(Tensor.detach, self._scores))

    def _unpadded(self) -> Parts:
        """The potentials in the working dtype, with 0 for padding, which may hold anything."""

        def clean(part: Tensor, mask: Tensor | None) -> Tensor:
            return self._round(part if mask is None else part.masked_fill(~mask, 0.0))

        return map_parts(clean, self.potentials, self.part_mask())

    def _expect(self, usage: Parts) -> Tensor:
        """⟨usage, potentials⟩ for each example, where 0·(−inf) is 0."""
        total = torch.zeros((), dtype=self._dtype, device=self._like.device)
        for used, part in zip(present(usage), present(self._unpadded())):
            forbidden = part == -math.inf
            total = total + _row_sums(used * part.masked_fill(forbidden, 0.0))
            total = total.masked_fill(_row_sums(forbidden & (used > 0)) > 0, -math.inf)
        return total

    def _loss(self, labels: Tensor, objective: str, cost: Tensor | None) -> Tensor:
        temperature, has_cost = objective_named(objective, cost)
        summed = temperature > 0
        dtype = widest(self._like.device)
        augmented = self.with_potentials(map_parts(lambda part: part.to(dtype, copy=True), self._scores))
        gold = augmented.indicator(labels)
        if has_cost:
            augmented = augmented.with_potentials(map_parts(torch.add, augmented.potentials, self.cost(labels, cost)))
        wanted = needs_gradient(augmented._scores)
        result = None if torch.compiler.is_compiling() else augmented._try_kernel(summed, wanted)
        # A kernel's marginals less the gold are the whole gradient, so the gold score then needs no graph.
        gold_score = augmented._expect(gold) if result is None else _score_of(gold, augmented._detached().potentials)
        self._check_gold(labels, gold_score)
        if result is None:
            return self._round(_excess(augmented._value(summed), gold_score))
        loss = _excess(result[0], gold_score)
        if wanted:
            gradients = map_parts(lambda used, marginals: marginals - used, gold, result[1])
            loss = KernelValue.apply(
                (loss, gradients), lambda: map_parts(torch.sub, augmented._infer(summed)[1], gold), *augmented._scores
            )
        return self._round(loss)

    def _for_each(self, labels: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function of one batch of labels to a stack of them."""
        if not isinstance(labels, Tensor) or labels.dim() <= self._label_dims:
            return function(labels)
        return torch.stack([self._for_each(one, function) for one in labels])

    def _entropies(self, other: Self) -> tuple[Tensor, Tensor]:
        """The entropy, and the cross-entropy with `other`, in float64."""
        if other is not self:
            self._check_comparable(other)
        precise = self._precise()
        value, marginals = precise._infer(summed=True)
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
            if (index := first_true(a != b)) is not None:
                raise InputError(f"other must have the same lengths and mask, but row {index[0]} differs")

    def _check_gold(self, labels: Tensor, gold_score: Tensor) -> None:
        if (index := first_true(gold_score == -math.inf)) is not None:
            row = index[0]
            raise InputError(f"the gold labels of row {row} are forbidden (score -inf){self._locate(labels, row)}")

    def _total(self, semiring: Semiring, parts: Sequence[Tensor]) -> Tensor:
        total = self.with_potentials(refill(self._scores, parts)).reduce(semiring)
        return total.masked_fill(total == -math.inf, -math.inf)  # No gradient where no structure exists.

    @differentiable()
    def _derive(self, semiring: Semiring) -> tuple[Tensor, Parts]:
        """The reference's value and gradient. Unlike `autograd.grad`, `torch.func` also works in inference mode."""
        potentials = map_parts(self._round, self.potentials)
        value, pull_back = torch.func.vjp(lambda *parts: self._total(semiring, parts), *present(potentials))[:2]
        marginals = refill(potentials, pull_back(torch.ones_like(value)))
        return value, map_parts(lambda part: _blank_rows(part, value.isnan(), math.nan), marginals)

    def _try_kernel(self, summed: bool, wanted: bool) -> Result | None:
        backend = choose(self._backend, self._preferred(summed), self._like)
        return None if backend == "reference" else self._kernels[backend](self, summed, wanted)

    def _with_nan_rows(self, result: Result | None, wanted: bool) -> Result | None:
        """For a kernel whose comparisons pass over NaN: a row that holds NaN or +inf gets NaN throughout."""
        if result is None:
            return None
        values, marginals = result
        spoiled = torch.zeros_like(values, dtype=torch.bool)
        for part, mask in zip(self._detached().potentials, self.part_mask()):
            if part is not None and part.numel():
                part = part[:1] if part.stride(0) == 0 else part  # Shared scores are looked at once.
                kept = part if mask is None else part.where(mask, 0.0)
                spoiled |= ~(kept.unsqueeze(-1).flatten(1).amax(1) < math.inf)
        if values.is_cpu and not spoiled.any():
            return result
        if wanted:
            marginals = [None if part is None else _blank_rows(part, spoiled, math.nan) for part in marginals]
        return values.masked_fill(spoiled, math.nan), marginals

    def _value(self, summed: bool) -> Tensor:
        wanted = needs_gradient(self._scores)
        result = self._try_kernel(summed, wanted)
        if result is None:
            return self._total(Log() if summed else Max(), present(self._scores))
        return KernelValue.apply(result, lambda: self._infer(summed)[1], *self._scores) if wanted else result[0]

    def _infer(self, summed: bool) -> tuple[Tensor, Parts]:
        """The value and the marginals, in the log semiring if `summed` and in the max semiring if not."""
        result = self._try_kernel(summed, True)
        if result is None:
            return self._derive(Log() if summed else Max())
        value = result[0]
        marginals = map_parts(lambda _, found: found, self._scores, result[1])
        if not needs_gradient(self._scores):
            return value, marginals
        value = KernelValue.apply(result, lambda: self._infer(summed)[1], *self._scores)
        if not summed:
            return value, marginals

        def reference(*parts: Tensor) -> tuple[Tensor, ...]:
            return present(self.with_potentials(refill(self._scores, parts))._derive(Log())[1])

        detached = [part.detach() for part in present(marginals)]
        return value, refill(marginals, KernelMarginals.apply(detached, reference, *present(self._scores)))


class PartlyLabelled(Structure[Parts]):
    """A structure that can be conditioned on some of its labels."""

    @abstractmethod
    def condition(self, allowed: Tensor) -> Self: ...

    def partial_log_prob(self, allowed: Tensor) -> Tensor:
        """The log-probability, [B], that a structure agrees with `allowed`, which is as for `condition`."""
        precise = self._precise()
        return self._round(_excess(precise.log_partition(), precise.condition(allowed).log_partition()).neg())


def detached_double(structure: Structure[Parts]) -> Structure[Parts]:
    return structure._detached()._precise()


def value_and_marginals(structure: Structure[Parts], summed: bool) -> tuple[Tensor, Parts]:
    """From one inference: the log-partition and marginals if `summed`, else the best score and its indicator."""
    return structure._infer(summed)


def locate_forbidden(structure: Structure, labels: Tensor, row: int) -> str:
    """Where in this row the labels use a forbidden part, as words to follow the row's number."""
    return structure._locate(labels, row)


def most_probable(structure: Structure, count: int) -> list[tuple[Tensor, float]]:
    """The first row's best labels with their probabilities, up to so many."""
    scores, labels = structure.topk(count)
    probabilities = (scores[:, 0] - structure.log_partition()[0]).exp().tolist()
    return [(one[0], p) for one, score, p in zip(labels, scores[:, 0], probabilities) if score > -math.inf]


def _blank_rows(tensor: Tensor, rows: Tensor, value: float) -> Tensor:
    return tensor.masked_fill(rows.view(-1, *[1] * (tensor.dim() - 1)), value)


def labels_of(indicator: Tensor) -> Tensor:
    """The label that is on along the last dimension, or −100."""
    on, labels = indicator.max(-1)
    return labels.masked_fill(~(on > 0.5), IGNORED)


def _score_of(indicator: Parts, potentials: Parts) -> Tensor:
    """`Structure._expect` in fewer operations, where no gradient is wanted."""
    terms = [
        _row_sums((used * part).where(used > 0, 0.0)) for used, part in zip(present(indicator), present(potentials))
    ]
    return torch.stack(terms).sum(0)


def _excess(total: Tensor, share: Tensor) -> Tensor:
    """total − share, which is +inf wherever the share is −inf."""
    return (total - share).masked_fill(share == -math.inf, math.inf)
