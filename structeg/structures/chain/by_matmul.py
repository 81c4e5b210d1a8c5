"""Forward-backward with the whole batch in each step.

The rescaled recurrence and its test for underflow are those of `cpu.py`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from structeg.structures.chain.structure import LinearChain, completed
from structeg.structures.common.checks import readable
from structeg.structures.common.objectives import Objective
from structeg.structures.dispatch.results import Marginals, needs_gradient
from structeg.structures.dispatch.table import hand_over, register

_MOST = 1e130
_FLOOR = 1e-150
_NOISE = 1e-100
_MANY_LABELS = 448  # From here on, matrix products over the batch mostly beat the CPU's kernel for one chain at a time.


def _sweep(chain: LinearChain) -> tuple[Tensor, Callable[[], list[Tensor]]] | None:
    """Return the values in float64, and a function that gives the marginals. None if underflow could matter."""
    emissions, transitions, start, end, mask = completed(chain)
    if transitions.dim() != 2 or not emissions.numel():
        return None
    batch, width, count = emissions.shape
    transitions = transitions.double()
    # Unmasked positions move to the front, and time becomes the first dimension.
    order = mask.sort(dim=1, descending=True, stable=True).indices[..., None].expand(emissions.shape)
    lengths = mask.sum(1)
    steps = torch.arange(width, device=mask.device)[:, None, None]
    inside = steps < lengths[:, None]
    last = steps == lengths[:, None] - 1
    nodes = emissions.gather(1, order).transpose(0, 1).to(torch.float64, memory_format=torch.contiguous_format)
    nodes[0] += start
    nodes[lengths - 1, torch.arange(batch, device=mask.device)] += end
    nodes.masked_fill_(~inside, 0.0)

    tops = nodes.amax(2, keepdim=True)
    top = transitions.max()
    factors = nodes.sub_(tops).exp_()
    matrix = (transitions - top).exp()
    forward = torch.empty_like(factors)
    scales = torch.empty_like(tops)
    for t in range(width):
        value = (forward[t - 1] @ matrix).mul_(factors[t]) if t else factors[0]
        torch.div(value, torch.sum(value, 1, keepdim=True, out=scales[t]), out=forward[t])
    forward.masked_fill_(~inside, 0.0)
    scales.masked_fill_(~inside, 1.0)
    factors.div_(scales).masked_fill_(~inside, 0.0)
    # β_t = (factors_{t+1} ∘ β_{t+1}) @ matrixᵀ, and 1 at the last position.
    backward = (last.double() + _FLOOR).expand_as(factors).contiguous()
    for t in range(width - 1, 0, -1):
        backward[t - 1].addmm_(factors[t].mul_(backward[t]), matrix.T)
    exact = (scales > 1 / _MOST) & (backward.amax(2, keepdim=True) < _MOST * scales)
    if not (exact.is_meta or exact.all()):
        return None
    value = (scales.log() + tops).sum((0, 2)) + top * inside[1:].sum((0, 2))

    def find_marginals() -> list[Tensor]:
        moves = emissions.new_empty((batch, count, count), dtype=chain._dtype)
        chunk = max(1, 2**18 // count**2)  # Bounds the float64 temporaries when labels are many.
        for b in range(0, batch, chunk):
            pairs = forward[:-1, b : b + chunk].permute(1, 2, 0) @ factors[1:, b : b + chunk].transpose(0, 1)
            moves[b : b + chunk] = torch.threshold_(pairs.mul_(matrix), _NOISE, 0.0)
        uses = chain._round(torch.threshold_(backward.mul_(forward), _NOISE, 0.0))
        spread = torch.zeros_like(emissions, dtype=chain._dtype).scatter_(1, order, uses.transpose(0, 1))
        lasts = uses.gather(0, (lengths - 1).clamp(min=0)[None, :, None].expand(1, batch, count))[0]
        return [spread, moves, uses[0].clone(), lasts]

    return value, find_marginals


def value(chain: LinearChain) -> Tensor | None:
    found = _sweep(chain)
    return None if found is None else chain._round(found[0])


def marginals(chain: LinearChain) -> Marginals | None:
    found = _sweep(chain)
    return None if found is None else Marginals(chain._round(found[0]), found[1]())


def loss(chain: LinearChain, labels: Tensor, objective: Objective, cost: Tensor | None) -> Marginals | None:
    if not objective.temperature:
        return None
    if objective.has_cost:
        chain = chain._with_costs(labels, cost)
    if (found := _sweep(chain)) is None:
        return None
    emissions, transitions, start, end, mask = completed(chain)
    value, find_marginals = found
    dtype = chain._dtype
    count = emissions.shape[2]
    path = labels.long().clamp(0, count - 1)
    place = mask.cumsum(1)
    joined = mask & (place > 1)
    is_first = mask & (place == 1)
    is_last = mask & (place == place[:, -1:])
    before = path.gather(1, (torch.arange(mask.shape[1], device=mask.device) * mask).cummax(1).values.roll(1, 1))
    terms = [
        emissions.gather(2, path[..., None])[..., 0].where(mask, 0.0),
        transitions[before, path].where(joined, 0.0),
        start.expand(len(path), count).gather(1, path).where(is_first, 0.0),
        end.expand(len(path), count).gather(1, path).where(is_last, 0.0),
    ]
    value = value - torch.stack([term.double() for term in terms]).sum((0, 2))
    gradients = []
    if needs_gradient(chain._scores):
        nodes, moves, firsts, lasts = gradients = find_marginals()
        nodes.scatter_add_(2, path[..., None], -mask[..., None].to(dtype))
        moves.flatten(1).scatter_add_(1, before * count + path, -joined.to(dtype))
        firsts.scatter_add_(1, path, -is_first.to(dtype))
        lasts.scatter_add_(1, path, -is_last.to(dtype))
    value = value.masked_fill((mask & (path != labels)).any(1), math.nan)
    losses = value.to(dtype)
    is_wrong = readable(labels) and not math.isfinite(losses.sum())  # Unless the checks are off, this waits.
    return None if is_wrong else Marginals(losses, gradients)


def _suits(chain: LinearChain) -> bool:
    batch, _, count = chain._like.shape
    return count >= _MANY_LABELS and batch > 2 and chain._like.is_cpu


register(LinearChain, "matmul", _suits, value=value, marginals=marginals, loss=loss, best=hand_over)
