"""A chain's inference in the operators that ONNX has. Each loop is a `Scan`, so one graph serves every length."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from structeg.structures.chain.base import ChainParts
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED
from structeg.structures.dispatch.results import Best, Marginals
from structeg.structures.dispatch.table import register

# From a state, a position's inputs and its transitions [B,K,K], to the next state and the position's outputs.
Step = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, tuple[Tensor, ...]]]


class ScannedChain:
    def __init__(self, chain: LinearChain) -> None:
        self.given = scores = chain._detached()._unpadded()
        self.emissions = scores.emissions
        self.mask = chain.mask
        self.joined = chain._joined()
        self.transitions = scores.transitions
        if self.transitions.dim() == 4:  # The first position gets transitions too, which it never uses.
            self.transitions = torch.nn.functional.pad(self.transitions, (0, 0, 0, 0, 1, 0))
        zeros = torch.zeros_like(self.emissions[:, 0])
        self.start = zeros if scores.start is None else zeros + scores.start
        self.end = zeros if scores.end is None else zeros + scores.end

    def best(self) -> Best:
        staying = torch.arange(self.emissions.shape[2], device=self.emissions.device)

        def forward(alpha: Tensor, scores: Tensor, joined: Tensor, moves: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            entering, pointers = (alpha[:, :, None] + moves).max(1)
            alpha, shift = _normalised(torch.where(joined, entering, alpha) + scores)
            return alpha, (shift, torch.where(joined, pointers, staying))

        def back(label: Tensor, pointers: Tensor, *_: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            return pointers.gather(1, label), (label.clone(),)

        alpha, (shifts, pointers) = self._scan(forward, self.start, self.emissions)
        top, last = (alpha + self.end).max(1, keepdim=True)
        _, (labels,) = self._scan(back, last, pointers, reverse=True)
        labelled = self.mask & (top > -math.inf)
        return Best(self._value(top[:, 0], shifts), labels[..., 0].masked_fill(~labelled, IGNORED))

    def marginals(self) -> Marginals:

        def forward(alpha: Tensor, scores: Tensor, joined: Tensor, moves: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            entering = _log_sum(alpha[:, :, None] + moves, 1)
            after, shift = _normalised(torch.where(joined, entering, alpha) + scores)
            return after, (shift, alpha.clone(), after.clone())

        def backward(beta: Tensor, scores: Tensor, joined: Tensor, moves: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            ahead = beta + scores
            return _normalised(torch.where(joined, _log_sum(moves + ahead[:, None], 2), ahead))[0], (beta.clone(),)

        alpha, (shifts, befores, alphas) = self._scan(forward, self.start, self.emissions)
        _, (betas,) = self._scan(backward, self.end, self.emissions, reverse=True)
        labels = _softmax(alphas + betas) * self.mask[..., None]
        stepwise = self.transitions.dim() == 4
        moves = self.transitions if stepwise else self.transitions[:, None]
        pairs = befores[..., None] + moves + (self.emissions + betas)[:, :, None]
        pairs = _softmax(pairs.flatten(2)).view_as(pairs) * self.joined[..., None, None]
        place = self.mask.long().cumsum(1)
        parts = ChainParts(
            labels,
            pairs[:, 1:] if stepwise else pairs.sum(1),
            None if self.given.start is None else (labels * (place == 1)[..., None]).sum(1),
            None if self.given.end is None else (labels * (place == place[:, -1:])[..., None]).sum(1),
        )
        return Marginals(self._value(_log_sum(alpha + self.end, 1), shifts), parts)

    def _value(self, last: Tensor, shifts: Tensor) -> Tensor:
        return torch.where(self.mask.any(1), last + shifts.sum((1, 2)), 0.0)

    def _scan(self, step: Step, state: Tensor, inputs: Tensor, reverse: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Return the last state, and the outputs [B,T,...]."""
        from torch._higher_order_ops.scan import scan

        stepwise = self.transitions.dim() == 4
        sequences = [inputs, self.joined[..., None], *([self.transitions] if stepwise else [])]
        shared = [] if stepwise else [self.transitions.clone()]
        by_position = [(part.flip(1) if reverse else part).transpose(0, 1).contiguous() for part in sequences]
        state, outputs = scan(lambda state, at: step(state, *at, *shared), state.clone(), by_position)
        return state, [(part.flip(0) if reverse else part).transpose(0, 1) for part in outputs]


def _normalised(scores: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Return the scores less their largest, and that; 0 where all are −inf."""
    top = scores.amax(dim, keepdim=True)
    top = torch.where(top > -math.inf, top, 0.0)
    return scores - top, top


def _log_sum(scores: Tensor, dim: int) -> Tensor:
    scores, top = _normalised(scores, dim)
    return scores.exp().sum(dim).log() + top.squeeze(dim)


def _softmax(scores: Tensor) -> Tensor:
    """Return the softmax, or zeros where all the scores are −inf."""
    weights = _normalised(scores)[0].exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=1.0)


register(LinearChain, "onnx", marginals=lambda chain: ScannedChain(chain).marginals())
register(LinearChain, "onnx", best=lambda chain: ScannedChain(chain).best())
