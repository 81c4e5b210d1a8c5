"""Forward-backward and Viterbi with the whole batch in each step.

The rescaled recurrence and its test for underflow are those of `cpu.py`.
"""

import math

import torch
from torch import Tensor

_MOST = 1e130
_FLOOR = 1e-150
_NOISE = 1e-100


def marginals(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    dtype: torch.dtype,
    summed: bool,
    wanted: bool,
) -> tuple[Tensor, list[Tensor]] | None:
    """Float64 values and the four marginals; None for transitions by example, or if underflow could matter."""
    if transitions.dim() != 2:
        return None
    # Unmasked positions move to the front, and time becomes the first dimension.
    order = mask.sort(dim=1, descending=True, stable=True).indices[..., None].expand(emissions.shape)
    lengths = mask.sum(1)
    steps = torch.arange(mask.shape[1], device=mask.device)[:, None, None]
    inside = steps < lengths[:, None]
    last = steps == lengths[:, None] - 1
    nodes = emissions.gather(1, order).transpose(0, 1).to(torch.float64, memory_format=torch.contiguous_format)
    nodes[0] += start
    nodes[lengths - 1, torch.arange(len(lengths), device=mask.device)] += end
    nodes.masked_fill_(~inside, 0.0)
    result = (_summed if summed else _best)(nodes, transitions.double(), inside, last, dtype, wanted)
    if result is None:
        return None
    value, nodes, moves = result
    spread = torch.zeros_like(emissions, dtype=dtype).scatter_(1, order, nodes.transpose(0, 1))
    lasts = nodes.gather(0, (lengths - 1).clamp(min=0)[None, :, None].expand(1, *nodes.shape[1:]))[0]
    return value, [spread, moves, nodes[0].clone(), lasts]


def loss(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    dtype: torch.dtype,
    summed: bool,
    wanted: bool,
    gold: Tensor,
) -> tuple[Tensor, list[Tensor]] | None:
    """`marginals` less the gold path, in place. A gold label out of range gives NaN. Only sums are done here."""
    result = marginals(emissions, transitions, start, end, mask, dtype, summed, wanted) if summed else None
    if result is None:
        return None
    value, (nodes, moves, firsts, lasts) = result
    count = emissions.shape[2]
    path = gold.clamp(0, count - 1)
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
    if wanted:
        nodes.scatter_add_(2, path[..., None], -mask[..., None].to(dtype))
        moves.flatten(1).scatter_add_(1, before * count + path, -joined.to(dtype))
        firsts.scatter_add_(1, path, -is_first.to(dtype))
        lasts.scatter_add_(1, path, -is_last.to(dtype))
    return value.masked_fill((mask & (path != gold)).any(1), math.nan).to(dtype), [nodes, moves, firsts, lasts]


def _summed(
    nodes: Tensor, transitions: Tensor, inside: Tensor, last: Tensor, dtype: torch.dtype, wanted: bool
) -> tuple[Tensor, Tensor, Tensor] | None:
    width, batch, count = nodes.shape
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
    moves = nodes.new_empty((batch if wanted else 0, count, count), dtype=dtype)
    chunk = max(1, 2**18 // count**2)  # Bounds the float64 temporaries when labels are many.
    for b in range(0, len(moves), chunk):
        pairs = forward[:-1, b : b + chunk].permute(1, 2, 0) @ factors[1:, b : b + chunk].transpose(0, 1)
        moves[b : b + chunk] = torch.threshold_(pairs.mul_(matrix), _NOISE, 0.0)
    return value, torch.threshold_(backward.mul_(forward), _NOISE, 0.0).to(dtype), moves


def _best(
    nodes: Tensor, transitions: Tensor, inside: Tensor, last: Tensor, dtype: torch.dtype, wanted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    width, batch, count = nodes.shape
    stay = torch.arange(count, device=nodes.device).expand(batch, count)
    score = nodes[0]
    pointers = []
    for t in range(1, width):
        best, origin = (score[..., None] + transitions).max(1)
        score = torch.where(inside[t], best + nodes[t], score)
        pointers.append(torch.where(inside[t], origin, stay))
    value, label = score.max(1, keepdim=True)
    reversed_path = [label]
    for origin in reversed(pointers):
        reversed_path.append(origin.gather(1, reversed_path[-1]))
    path = torch.stack(reversed_path[::-1])
    used = (inside & (value > -math.inf)).to(dtype)
    pairs = (path[:-1] * count + path[1:])[..., 0].T
    moves = used.new_zeros(batch, count * count).scatter_add_(1, pairs, used[1:, :, 0].T)
    return value[:, 0], used.new_zeros(nodes.shape).scatter_(2, path, used), moves.view(batch, count, count)
