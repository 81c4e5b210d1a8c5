"""The k best structures of any recursion. One run records it as a hypergraph, and the rest is searched lazily."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.devices import widest
from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.derivations import Edges, best_derivations, only

_CHUNK = 2**22  # numbers, of the indicators that are made together
_LIFT, _TIMES, _SUM = range(3)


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


def k_best(
    reduce: Callable[..., Tensor], parts: Sequence[Tensor], k: int
) -> tuple[Tensor, Iterator[tuple[Tensor, ...]]]:
    """Return the scores [k,B], and each rank's indicators. `reduce(semiring, parts)` is the recursion."""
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


def _search(recording: _Recording, total: Tensor, k: int) -> np.ndarray:
    """Return the rank, the row and the place among the lifted scores of each derivation's leaves, [3, uses]."""
    starts = recording.starts
    inputs = [tensor.numpy(force=True) for tensor in recording.inputs]

    def edges_of(node: int) -> Edges:
        operation = bisect_right(starts, node) - 1
        kind = recording.kinds[operation]
        if kind == _LIFT:
            return only()
        operands: Any = inputs[operation]
        if kind == _TIMES:
            return only(operands.reshape(-1, 2)[node - starts[operation]].astype(np.int64).tolist())
        scores, children = operands[:, *map(int, np.unravel_index(node - starts[operation], operands.shape[1:-1]))]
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
