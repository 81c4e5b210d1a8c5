"""Linear chains: one label for each position."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from structeg.semirings import Semiring
from structeg.structures.backends import KernelValue, Result, Scores, needs_gradient, weigh
from structeg.structures.chain import backends, matmul, shallow
from structeg.structures.chain.backends import ChainInputs
from structeg.structures.chain.base import Chain, ChainParts, check_emissions
from structeg.structures.chain.onnx_graph import ScannedChain
from structeg.structures.checks import (
    Lengths,
    check_tensor,
    exporting_onnx,
)
from structeg.structures.cpu_structure import CpuCall
from structeg.structures.objectives import objective_named
from structeg.structures.parts import Masks, map_parts, present
from structeg.structures.sparse_chain.structure import SparseChain

_MANY_LABELS = 128  # From here on, matrix products over the batch beat one chain at a time.


class LinearChain(Chain):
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
        check_emissions(emissions)
        batch, width, count = emissions.shape
        shapes = (count, count), (batch, count, count), (batch, width - 1 if width else 0, count, count)
        check_tensor("transitions", transitions, "floating-point", emissions, *shapes)
        super().__init__(ChainParts(emissions, transitions, start, end), mask, lengths, backend)

    @staticmethod
    def from_sparse(
        emissions: Tensor,
        transitions: Tensor,
        index: Tensor,
        mask: Tensor | None = None,
        lengths: Lengths = None,
        start: Tensor | None = None,
        end: Tensor | None = None,
        *,
        backend: str | None = None,
    ) -> SparseChain:
        """A chain with only the R transitions in `index` [R,2], by (from, to), whose scores are [R] or [B,R].

        Time and memory follow R, not K². The other arguments, and the labels, are as for a dense chain.

        >>> moves = torch.tensor([[0, 0], [0, 1], [1, 1]])
        >>> LinearChain.from_sparse(torch.zeros(1, 3, 2), torch.zeros(3), moves).count()
        tensor([4.], dtype=torch.float64)
        """
        return SparseChain(emissions, transitions, index, mask, lengths, start, end, backend=backend)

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

    def part_mask(self) -> Masks:
        steps = self._joined()[:, 1:, None, None] if self._scores.transitions.dim() == 4 else None
        return self.mask[..., None], steps, None, None

    def _best(self) -> Tensor:
        if exporting_onnx():
            return self._scanned().best()[1]
        if torch.compiler.is_compiling():
            return _traced_argmax(*self._detached()._complete(), self.mask, self._backend)
        backend = self._chosen(self._preferred(False))
        if backend == "numba":
            return backends.numba_argmax(self._inputs())
        if backend == "shallow" and self._like.numel():
            return shallow.best(backends.links_of(self._inputs()), wanted=True)[1]
        return self.decode(self._detached()._built_in(summed=False)[1])

    def loss(self, labels: Tensor, objective: str = "log", cost: Tensor | None = None) -> Tensor:
        temperature, has_cost = objective_named(objective, cost)
        summed = temperature > 0
        if torch.compiler.is_compiling() or self._is_own(summed):
            return super().loss(labels, objective, cost)
        fused = backends.LOSSES.get(self._chosen(self._preferred(summed)))
        if fused is None:
            return super().loss(labels, objective, cost)
        # One kernel call subtracts the gold path too. It marks what is wrong, and the general code then explains it.
        check_tensor("labels", labels, "integer", self._like, self._like.shape[:2])
        chain = self
        if has_cost:
            emissions = self._like + self._costs(labels.long().clamp(0, self._like.shape[2] - 1), cost)
            chain = self.with_potentials(self._scores._replace(emissions=emissions))
        wanted = needs_gradient(chain._scores)
        result = fused(chain._inputs(), summed, wanted, labels)
        if result is None:
            return super().loss(labels, objective, cost)
        if not wanted:
            return result[0]
        return KernelValue.apply(
            result, lambda: map_parts(torch.sub, chain._infer(summed)[1], chain.indicator(labels)), True, *chain._scores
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
        result = self._round(result[0]), result[1]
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
            indicator = self._indicator(labels)
            return values, map_parts(lambda part: part + spoiled.view(-1, *[1] * (part.dim() - 1)), indicator)
        values, (emissions, moves, start, end) = shallow.marginals(links, wanted)
        if wanted:
            moves = moves[:, 1:] if self._scores.transitions.dim() == 4 else moves[:, 0]
        return values, map_parts(lambda _, found: found, self._scores, (emissions, moves, start, end))

    def _by_triton(self, summed: bool, wanted: bool) -> Result | None:
        from structeg.structures.chain import gpu

        return backends.tensor_marginals(gpu.marginals, self._inputs(), summed, wanted)

    _kernels: ClassVar = {"numba": _by_numba, "shallow": _by_shallow, "matmul": _by_matmul, "triton": _by_triton}

    def _settings(self) -> dict[str, object]:
        return {"mask": self._mask, "backend": self._backend}

    def _inputs(self) -> ChainInputs:
        return ChainInputs(self._scores, self._mask, self._dtype)

    def _scanned(self) -> ScannedChain:
        return ScannedChain(self._detached()._unpadded(), self.mask, self._joined())

    def _built_in(self, summed: bool) -> tuple[Tensor, ChainParts]:
        return self._scanned().marginals() if summed and exporting_onnx() else super()._built_in(summed)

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

    def _mover(self, semiring: Semiring, transitions: Tensor) -> Callable[[Tensor, int], Tensor]:
        steps = transitions.unbind(1) if transitions.dim() == 4 else [transitions] * self._like.shape[1]
        return lambda alpha, t: semiring.sum(semiring.times(alpha[..., None], semiring.lift(steps[t - 1])), -2)

    def _moves(self, before: Tensor, after: Tensor, joined: Tensor) -> Tensor:
        shape = self.potentials.transitions.shape
        _, width, count = self._like.shape
        pairs = before * count + after
        if len(shape) == 4:
            pairs = pairs[:, 1:] + torch.arange(max(width - 1, 0), device=pairs.device) * count**2
            joined = joined[:, 1:]
        amounts = joined.to(self._dtype)
        return amounts.new_zeros(shape).flatten(1).scatter_add(1, pairs, amounts).view(shape)

    def _cpu_call(self) -> CpuCall:
        return backends.cpu_call(self._inputs())

    def _covariance(self, direction: Scores) -> Scores | None:
        return backends.numba_covariance(self._inputs(), direction) if self._uses_cpu_kernels() else None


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
