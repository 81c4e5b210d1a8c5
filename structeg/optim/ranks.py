"""The processes that train together. With no process group, every method is that of a single process."""

from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from structeg.arrays import Array

Item = TypeVar("Item")


class Ranks:
    """Example i belongs to rank i mod R, which alone holds its duals."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)
        self.device = device

    def owns(self, ids: Array) -> Array:
        return ids % self.size == self.rank

    def own(self, count: int) -> Array:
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
        """Every rank's item, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self.group)
        return items

    def average_gradients(self, parameters: list[Tensor]) -> None:
        """A process whose batch was empty has no gradients, and counts as 0."""
        for parameter in parameters if self.size > 1 else ():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.add_up(gradient).div_(self.size)

    def combine(self, point: Tensor) -> None:
        """Each rank has moved `point` by R times its own change, so the mean holds the sum of the changes (CoCoA+)."""
        if self.size > 1:
            self.add_up(point).div_(self.size)
