"""Linear chains, which have one label for each position, and how their kernels read them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from structeg.semirings import Semiring
from structeg.structures.chain.base import Chain, ChainParts, check_emissions
from structeg.structures.chain.sparse.structure import SparseChain
from structeg.structures.common.checks import Lengths, check_shape, check_tensor
from structeg.structures.common.parts import Masks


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

    _operator = "LinearChain"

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
        """Return a chain with only the R transitions in `index` [R,2], by (from, to), whose scores are [R] or [B,R].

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

    def part_mask(self) -> Masks:
        steps = self._joined()[:, 1:, None, None] if self._scores.transitions.dim() == 4 else None
        return self.mask[..., None], steps, None, None

    def _settings(self) -> dict[str, object]:
        return {"mask": self._mask, "backend": self._backend}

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


def check_shapes(chain: LinearChain) -> None:
    emissions, transitions, start, end = chain._scores
    batch, width, count = emissions.shape
    steps = max(width - 1, 0)
    check_shape("transitions", transitions.shape, (count, count), (batch, count, count), (batch, steps, count, count))
    if start is not None:
        check_shape("start", start.shape, (count,), (batch, count))
    if end is not None:
        check_shape("end", end.shape, (count,), (batch, count))
    if chain._mask is not None:
        check_shape("mask", chain._mask.shape, (batch, width))


def completed(chain: LinearChain) -> list[Tensor]:
    """Return all four scores, detached, with zeros for those that are not given; and the mask."""
    check_shapes(chain)
    count = chain._like.shape[2]
    return [*(chain._like.new_zeros(count) if part is None else part.detach() for part in chain._scores), chain.mask]
