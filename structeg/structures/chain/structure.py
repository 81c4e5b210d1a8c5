"""Linear chains: one label for each position."""

import math
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.semirings import Semiring, factor_out
from structeg.structures.backends import KernelValue, Result, choose, needs_gradient, weigh
from structeg.structures.base import Masks, PartlyLabelled, forbidden_only, labels_of, map_parts, present
from structeg.structures.chain import backends, matmul, shallow
from structeg.structures.chain.backends import ChainInputs, ChainParts
from structeg.structures.chain.onnx_graph import ScannedChain
from structeg.structures.checks import (
    IGNORED,
    Lengths,
    as_index,
    as_lengths,
    as_mask,
    check_cost,
    check_labels,
    check_tensor,
    exporting_onnx,
)
from structeg.structures.objectives import objective_named

_MANY_LABELS = 128  # From here on, matrix products over the batch beat one chain at a time.


class LinearChain(PartlyLabelled[ChainParts]):
    """Label sequences with score(y) = start[y₁] + Σ emissions[t, y_t] + Σ transitions[y_{t−1}, y_t] + end[y_T].

    Args:
        emissions: [B,T,K].
        transitions: [K,K], [B,K,K] or [B,T−1,K,K], indexed [from, to].
        mask: [B,T], false where a position is skipped. The neighbours of a hole join, by the transitions that enter
            the later one.
        lengths: [B], in place of `mask`.
        start, end: [K] or [B,K].
        backend: forces "reference", "numba", "shallow", "matmul" or "triton".

    Labels are [B,T], with −100 where masked. The cost is the Hamming distance.

    >>> chain = LinearChain(torch.tensor([[[1.0, 0.0], [0.0, 2.0]]]), torch.zeros(2, 2))
    >>> chain.argmax()
    tensor([[0, 1]])
    """

    _clamps_labels = True

    def __init__(
        self,
        emissions: Tensor,
        transitions: Tensor,
        mask: Tensor | None = None,
        lengths: Lengths = None,
        start: Tensor | None = None,
        end: Tensor | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        check_tensor("emissions", emissions, "floating-point", None, ("B", "T", "K"))
        batch, width, count = emissions.shape
        if count == 0:
            raise InputError(f"emissions must have at least one label, got shape {list(emissions.shape)}")
        shapes = (count, count), (batch, count, count), (batch, width - 1 if width else 0, count, count)
        check_tensor("transitions", transitions, "floating-point", emissions, *shapes)
        for name, scores in (("start", start), ("end", end)):
            if scores is not None:
                check_tensor(name, scores, "floating-point", emissions, (count,), (batch, count))
        if mask is not None and lengths is not None:
            raise InputError("give mask or lengths, not both")
        if lengths is not None:
            mask = torch.arange(width, device=emissions.device) < as_lengths(lengths, emissions)[:, None]
        self._mask = None if mask is None else as_mask(mask, emissions)
        super().__init__(ChainParts(emissions, transitions, start, end), backend)

    @property
    def mask(self) -> Tensor:
        """[B,T], true at the positions that take a label."""
        return torch.ones_like(self._like[..., 0], dtype=torch.bool) if self._mask is None else self._mask

    @property
    def potentials(self) -> ChainParts:
        emissions, transitions, start, end = self._scores
        batch = emissions.shape[0]
        return ChainParts(
            emissions,
            transitions.expand(batch, -1, -1) if transitions.dim() == 2 else transitions,
            None if start is None else start.expand(batch, -1),
            None if end is None else end.expand(batch, -1),
        )

    def with_potentials(self, potentials: ChainParts) -> Self:
        if torch.compiler.is_compiling() and type(self) is LinearChain:  # torch 2.11 cannot trace `copy.copy`.
            emissions, transitions, start, end = potentials
            return type(self)(emissions, transitions, self._mask, None, start, end, backend=self._backend)
        return super().with_potentials(potentials)

    def reduce(self, semiring: Semiring) -> Tensor:
        """α_t(j) = emissions_t(j) ⊗ ⊕_i α_{t−1}(i) ⊗ transitions_t(i, j), from α = start; then ⊕_j α(j) ⊗ end(j)."""
        emissions, transitions, start, end = self._unpadded()
        lift = semiring.lift
        times = semiring.times
        mask = self.mask
        joined = self._joined()
        zeros = emissions.sum(1) * 0 if emissions.shape[1] == 0 else torch.zeros_like(emissions[:, 0])
        steps = transitions.unbind(1) if transitions.dim() == 4 else [transitions] * emissions.shape[1]
        scale = one = lift(zeros[:, 0])
        alpha = lift(zeros if start is None else start)
        for t, scores in enumerate(emissions.unbind(1)):
            if t:
                moved = semiring.sum(times(alpha[..., None], lift(steps[t - 1])), -2)
                alpha = torch.where(joined[:, t, None], moved, alpha)
            alpha, factor = factor_out(semiring, times(alpha, lift(scores)))
            scale = times(scale, factor)
        total = times(scale, semiring.sum(times(alpha, lift(zeros if end is None else end)), -1))
        return torch.where(mask.any(1), total, one)

    def indicator(self, labels: Tensor) -> ChainParts:
        return self._indicator(self._checked(labels), self.mask)

    def decode(self, indicator: ChainParts) -> Tensor:
        return labels_of(indicator.emissions)

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> ChainParts:
        costs = self._cost_matrix(matrix)[self._checked(labels)] * self.mask[..., None]
        return map_parts(lambda part: costs.new_zeros(()).expand(part.shape), self.potentials)._replace(emissions=costs)

    def part_mask(self) -> Masks:
        steps = self._joined()[:, 1:, None, None] if self._scores.transitions.dim() == 4 else None
        return self.mask[..., None], steps, None, None

    def argmax(self) -> Tensor:
        if exporting_onnx():
            return self._scanned().best()[1]
        if torch.compiler.is_compiling():
            return _traced_argmax(*self._detached()._complete(), self.mask, self._backend)
        backend = choose(self._backend, self._preferred(False), self._like)
        if backend == "numba":
            return backends.numba_argmax(self._inputs())
        if backend == "shallow" and self._like.numel():
            return shallow.best(backends.links_of(self._inputs()), wanted=True)[1]
        return super().argmax()

    def condition(self, allowed: Tensor) -> Self:
        """The chain of the sequences that agree with `allowed`: bools [B,T,K], or labels [B,T] with −100 for any."""
        emissions = self._like
        if isinstance(allowed, Tensor) and allowed.dtype != torch.bool and allowed.dim() == 2:
            check_tensor("allowed", allowed, "integer", emissions, emissions.shape[:2])
            allowed = allowed.long()
            check_labels(allowed, self.mask & (allowed != IGNORED), emissions.shape[2])
            pinned = allowed[..., None]
            allowed = (pinned == IGNORED) | (pinned == torch.arange(emissions.shape[2], device=emissions.device))
        check_tensor("allowed", allowed, "bool", emissions, emissions.shape)
        return self.with_potentials(self._scores._replace(emissions=emissions.masked_fill(~allowed, -math.inf)))

    def min_risk(self, cost: Tensor | None = None) -> Tensor:
        """The allowed sequence of least expected cost. `cost` is [gold label, predicted label]; Hamming by default."""
        marginals = self._detached().marginals().emissions
        risks = (marginals[..., None, :] @ check_cost(cost, marginals.shape[2], marginals)).squeeze(-2)
        allowed = map_parts(lambda part: forbidden_only(part.detach()), self._scores)
        return self.with_potentials(allowed._replace(emissions=allowed.emissions - risks)).argmax()

    def loss(self, labels: Tensor, objective: str = "log", cost: Tensor | None = None) -> Tensor:
        temperature, has_cost = objective_named(objective, cost)
        summed = temperature > 0
        if torch.compiler.is_compiling():
            return super().loss(labels, objective, cost)
        fused = backends.LOSSES.get(choose(self._backend, self._preferred(summed), self._like))
        if fused is None:
            return super().loss(labels, objective, cost)
        # One kernel call subtracts the gold path too. It marks what is wrong, and the general code then explains it.
        check_tensor("labels", labels, "integer", self._like, self._like.shape[:2])
        chain = self
        if has_cost:
            emissions = self._like + self._cost_matrix(cost)[labels.long().clamp(0, self._like.shape[2] - 1)]
            chain = self.with_potentials(self._scores._replace(emissions=emissions))
        wanted = needs_gradient(chain._scores)
        result = fused(chain._inputs(), summed, wanted, labels)
        if result is None:
            return super().loss(labels, objective, cost)
        if not wanted:
            return result[0]
        return KernelValue.apply(
            result, lambda: map_parts(torch.sub, chain._infer(summed)[1], chain.indicator(labels)), *chain._scores
        )

    def _preferred(self, summed: bool) -> tuple[str, ...]:
        batch, _, count = self._like.shape
        if not self._like.is_cpu:
            return ("shallow",)
        many = self._scores.transitions.dim() == 2 and count >= _MANY_LABELS and batch > 2
        return ("matmul",) if summed and many else ("numba",)

    def _by_numba(self, summed: bool, wanted: bool) -> Result:
        return backends.numba_marginals(self._inputs(), summed, wanted)

    def _by_matmul(self, summed: bool, wanted: bool) -> Result | None:
        result = backends.tensor_marginals(matmul.marginals, self._inputs(), summed, wanted)
        if result is None:
            return self._by_numba(summed, wanted) if self._like.is_cpu else self._by_shallow(summed, wanted)
        return result if summed else self._with_nan_rows(result, wanted)  # A sum with NaN fails the test of exactness.

    def _by_shallow(self, summed: bool, wanted: bool) -> Result | None:
        if not self._like.numel():
            return None
        links = backends.links_of(self._inputs())
        if not summed:
            values, labels = shallow.best(links, wanted)
            if not wanted:
                return values, [values] * 4
            spoiled = values.nan_to_num(math.nan, 0.0, 0.0) * 0
            indicator = self._indicator(labels.clamp(min=0), labels >= 0)
            return values, map_parts(lambda part: part + spoiled.view(-1, *[1] * (part.dim() - 1)), indicator)
        values, (emissions, moves, start, end) = shallow.marginals(links, wanted)
        if wanted:
            moves = moves[:, 1:] if self._scores.transitions.dim() == 4 else moves[:, 0]
        return values, map_parts(lambda _, found: found, self._scores, (emissions, moves, start, end))

    def _by_triton(self, summed: bool, wanted: bool) -> Result | None:
        from structeg.structures.chain import gpu

        return backends.tensor_marginals(gpu.marginals, self._inputs(), summed, wanted)

    _kernels: ClassVar = {"numba": _by_numba, "shallow": _by_shallow, "matmul": _by_matmul, "triton": _by_triton}

    def _inputs(self) -> ChainInputs:
        return ChainInputs(self._scores, self._mask, self._dtype)

    def _scanned(self) -> ScannedChain:
        return ScannedChain(self._detached()._unpadded(), self.mask, self._joined())

    def _infer(self, summed: bool) -> tuple[Tensor, ChainParts]:
        return self._scanned().marginals() if summed and exporting_onnx() else super()._infer(summed)

    def _value(self, summed: bool) -> Tensor:
        if exporting_onnx():
            return (self._scanned().marginals() if summed else self._scanned().best())[0]
        if torch.compiler.is_compiling():
            return _traced_marginals(*self._complete(), self.mask, summed, self._backend)[0]
        return super()._value(summed)

    def _locate(self, labels: Tensor, row: int) -> str:
        emissions, transitions, start, _ = self.potentials
        path = [(t, int(labels[row, t])) for t in self.mask[row].nonzero()[:, 0].tolist()]
        for number, (t, label) in enumerate(path):
            if emissions[row, t, label] == -math.inf:
                return f": position {t} cannot have label {label}"
            if number == 0 and start is not None and start[row, label] == -math.inf:
                return f": label {label} at position {t} cannot come first"
            before = path[number - 1][1]
            if (
                number
                and (transitions[row, t - 1] if transitions.dim() == 4 else transitions[row])[before, label].isinf()
            ):
                return f": label {label} at position {t} cannot follow label {before}"
        return f": label {path[-1][1]} at position {path[-1][0]} cannot come last"

    def _complete(self) -> tuple[Tensor, ...]:
        """All four scores in the working dtype, with zeros for those not given."""
        zeros = self._like.new_zeros(self._like.shape[2])
        return tuple(self._round(zeros if part is None else part) for part in self._scores)

    def _indicator(self, labels: Tensor, mask: Tensor) -> ChainParts:
        """Of labels that are all in range. `mask` is the chain's own, but may leave out whole rows."""
        _, transitions, start, end = self.potentials
        place = mask.cumsum(1)
        joined = mask & (place > 1)
        _, width, count = self._like.shape
        emissions = ((labels[..., None] == torch.arange(count, device=labels.device)) & mask[..., None]).to(self._dtype)
        pairs = self._previous(labels) * count + labels
        if transitions.dim() == 4:
            pairs = pairs[:, 1:] + torch.arange(max(width - 1, 0), device=labels.device) * count**2
            joined = joined[:, 1:]
        moves = emissions.new_zeros(transitions.shape).flatten(1).scatter_add(1, pairs, joined.to(self._dtype))
        return ChainParts(
            emissions,
            moves.view(transitions.shape),
            None if start is None else (emissions * (place == 1)[..., None]).sum(1),
            None if end is None else (emissions * (place == place[:, -1:])[..., None]).sum(1),
        )

    def _joined(self) -> Tensor:
        """[B,T], true at the positions that a transition enters."""
        return self.mask & (self.mask.cumsum(1) > 1)

    def _previous(self, labels: Tensor) -> Tensor:
        """[B,T], the label at the last unmasked position before each one."""
        positions = torch.arange(labels.shape[1], device=labels.device)
        return labels.gather(1, (positions * self.mask).cummax(1).values.roll(1, 1))

    def _checked(self, labels: Tensor) -> Tensor:
        check_tensor("labels", labels, "integer", self._like, self._like.shape[:2])
        check_labels(labels, self.mask, self._like.shape[2])
        return as_index(labels.long().masked_fill(~self.mask, 0), self._like.shape[2])

    def _cost_matrix(self, matrix: Tensor | None) -> Tensor:
        return check_cost(matrix, self._like.shape[2], self._like.new_empty(0, dtype=self._dtype))


# `torch.compile` and `torch.export` see inference as two opaque operators, so a graph does not grow with the length.


@torch.library.custom_op("structeg::chain_marginals", mutates_args=())
def _traced_marginals(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor, summed: bool, backend: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    chain = LinearChain(emissions, transitions, mask, None, start, end, backend=backend)._detached()
    value, marginals = chain._infer(summed)
    return value, *(part.clone(memory_format=torch.contiguous_format) for part in present(marginals))  # type: ignore[return-value]


@_traced_marginals.register_fake
def _(emissions: Tensor, transitions: Tensor, *_: object) -> tuple[Tensor, ...]:
    batch, _width, count = emissions.shape
    moves = transitions.shape if transitions.dim() == 4 else (batch, count, count)
    return tuple(emissions.new_empty(shape) for shape in [(batch,), emissions.shape, moves, *[(batch, count)] * 2])


def _keep_marginals(ctx: Any, inputs: object, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])


@torch.autograd.function.once_differentiable
def _traced_backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *weigh(ctx.saved_tensors, upstream, ctx.needs_input_grad), None, None, None


_traced_marginals.register_autograd(_traced_backward, setup_context=_keep_marginals)


@torch.library.custom_op("structeg::chain_argmax", mutates_args=())
def _traced_argmax(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor, backend: str | None
) -> Tensor:
    return LinearChain(emissions, transitions, mask, None, start, end, backend=backend).argmax()


@_traced_argmax.register_fake
def _(emissions: Tensor, *_: object) -> Tensor:
    return emissions.new_empty(emissions.shape[:2], dtype=torch.long)
