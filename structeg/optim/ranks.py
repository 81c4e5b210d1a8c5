"""The processes that train together. With no process group, every method is that of a single process."""

import pickle
from collections.abc import Iterator
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from structeg.arrays import Array

Item = TypeVar("Item")
_PIECE_BYTES = 2**25
_MANY_WEIGHTS = 2**16


class Ranks:
    """Example i belongs to rank i mod R, which alone holds its duals."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)
        self.device = device

    def owns(self, ids: Array) -> Array:
        return ids % self.size == self.rank

    def share_of(self, count: int) -> Array:
        """List this rank's examples, among so many."""
        return np.arange(self.rank, count, self.size)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def totals(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return [float(number) for number in numbers]
        return self.add_up(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()

    def gather(self, item: Item) -> list[Item]:
        """Give every rank all ranks' items, in host memory. Only a piece at a time passes through the device."""
        if self.size == 1:
            return [item]
        assert self.group is not None
        pickled = torch.frombuffer(bytearray(pickle.dumps(item)), dtype=torch.uint8)
        items = []
        for rank, size in enumerate(self._each(len(pickled))):
            pieces = []
            for begin in range(0, size, _PIECE_BYTES):
                if rank == self.rank:
                    piece = pickled[begin : begin + _PIECE_BYTES].to(self.device)
                else:
                    piece = pickled.new_empty(min(size - begin, _PIECE_BYTES), device=self.device)
                dist.broadcast(piece, dist.get_global_rank(self.group, rank), self.group)
                pieces.append(piece.numpy(force=True).tobytes())
            items.append(pickle.loads(b"".join(pieces)))
        return items

    def average_gradients(self, parameters: list[Tensor]) -> None:
        """Average the gradients over the ranks in buckets, as DDP does. A missing one counts as 0."""
        if self.size == 1:
            return
        for bucket in _buckets(parameters):
            gradients = [
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in bucket
            ]
            flat = self.add_up(torch.cat([gradient.flatten() for gradient in gradients])).div_(self.size)
            for parameter, piece in zip(bucket, flat.split([parameter.numel() for parameter in bucket])):
                parameter.grad = piece.view(parameter.shape)

    def combine(self, point: Tensor, before: Tensor) -> None:
        """Average `point` over the ranks. Each has moved it by R times its own change, so that sums them (CoCoA+).

        Where few of many weights have changed, only those are sent.
        """
        if len(point) < _MANY_WEIGHTS:
            self.add_up(point).div_(self.size)
            return
        places = (point != before).nonzero()[:, 0]
        counts = self._each(len(places))
        if self.size * max(counts) > len(point) // 2:
            self.add_up(point).div_(self.size)
            return
        sent = point.new_zeros(2, max(counts))  # the places, and their changes
        sent[0, : len(places)] = places
        sent[1, : len(places)] = point[places] - before[places]
        every = [torch.empty_like(sent) for _ in counts]
        dist.all_gather(every, sent, self.group)
        point[places] = before[places]
        for (changed, changes), count in zip(every, counts):
            point[changed[:count].long()] += changes[:count] / self.size

    def _each(self, count: int) -> list[int]:
        return [int(total) for total in self.totals(*(count * (rank == self.rank) for rank in range(self.size)))]


class Subset(Ranks):
    """One process that trains on some of the examples alone."""

    def __init__(self, ids: Array) -> None:
        super().__init__(None, torch.device("cpu"))
        self.ids = ids

    def owns(self, ids: Array) -> Array:
        return np.isin(ids, self.ids)

    def share_of(self, count: int) -> Array:
        return self.ids


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    for _, alike in groupby(parameters, lambda parameter: (parameter.dtype, parameter.device)):
        bucket: list[Tensor] = []
        for parameter in alike:
            bucket.append(parameter)
            if sum(member.nbytes for member in bucket) >= _PIECE_BYTES:
                yield bucket
                bucket = []
        if bucket:
            yield bucket
