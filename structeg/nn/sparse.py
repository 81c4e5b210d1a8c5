"""A linear layer over attributes."""

import functools
import weakref

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from torch.optim.optimizer import register_optimizer_step_pre_hook

from structeg.arrays import Array
from structeg.errors import as_whole
from structeg.structures.common.checks import as_index, check_tensor, refuse

_ONE = 0x3F800000  # the bits of 1.0 in float32
_LAYERS: "weakref.WeakSet[SparseLinear]" = weakref.WeakSet()


class SparseLinear(nn.Module):
    """Scores [..., K] from attributes [..., F]: the sum of their rows of `weight`, which starts at zero.

    An attribute is its number, and a negative one is padding. Where attributes have values other than 1,
    `TaggingDataModule` packs each value into the upper half of its int64, and this layer multiplies by it.

    Args:
        num_attributes: the rows of `weight`.
        num_labels: K.
        sparse: whether gradients hold only the rows in use. From its first step, an optimizer that cannot take such
            gradients, as AdamW cannot, gets dense ones. Give False if you clip gradients or use DDP yourself.

    >>> layer = SparseLinear(3, 1)
    >>> _ = torch.nn.init.ones_(layer.weight)
    >>> layer(torch.tensor([[0, 2], [1, -1]])).detach()
    tensor([[2.],
            [1.]])
    """

    def __init__(self, num_attributes: int, num_labels: int, sparse: bool = True) -> None:
        super().__init__()
        self.num_attributes = as_whole("num_attributes", num_attributes)
        self.num_labels = as_whole("num_labels", num_labels)
        self.sparse = sparse
        self.weight = nn.Parameter(torch.zeros(self.num_attributes, self.num_labels))
        _watch(self)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, attributes: Tensor) -> Tensor:
        given = getattr(attributes, "shape", ())
        check_tensor("attributes", attributes, "integer", self.weight, given if len(given) else ("F",))
        *shape, width = attributes.shape
        numbers, values = unpacked(attributes.flatten(0, -2) if shape else attributes[None])
        count = self.num_attributes
        refuse(numbers >= count, lambda at: f"attributes must be below {count}, got {int(numbers[tuple(at)])}")
        is_given = numbers >= 0
        if attributes.is_cpu and not torch.compiler.is_compiling():  # Elsewhere, leaving the padding out would wait.
            counts = is_given.sum(1)
            rows, values, starts = numbers[is_given], values[is_given], counts.cumsum(0) - counts
        else:
            rows = as_index(numbers.clamp(min=0), count).flatten()
            values = values.where(is_given, 0.0).flatten()
            starts = torch.arange(len(numbers), device=numbers.device) * width
        values = values.to(self.weight.dtype)
        scores = embedding_bag(rows, self.weight, starts, mode="sum", sparse=self.sparse, per_sample_weights=values)
        return scores.view(*shape, self.num_labels)

    def extra_repr(self) -> str:
        return f"{self.num_attributes}, {self.num_labels}"

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        _watch(self)


def packed(numbers: Array, values: Array | None) -> Array:
    """Pack each attribute's number and value into one int64. An attribute of the value 1 is just its number."""
    if values is None:
        return numbers.astype(np.int64)
    return (values.astype(np.float32).view(np.int32) ^ _ONE).astype(np.int64) << 32 | numbers


def unpacked(attributes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the numbers of packed attributes, and their values in float32."""
    attributes = attributes.long()
    return attributes.int().long(), ((attributes >> 32).int() ^ _ONE).view(torch.float32)


def _watch(layer: SparseLinear) -> None:
    _LAYERS.add(layer)
    _hook_optimizers()


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_suit_gradients)


def _suit_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Make gradients dense before a step that needs them so. Only an optimizer with a learning rate reads `grad`."""
    layers = {id(layer.weight): layer for layer in _LAYERS if layer.sparse}
    if not layers or "lr" not in optimizer.defaults:
        return
    for group in optimizer.param_groups:
        is_plain = not (group.get("weight_decay") or group.get("fused"))
        if is_plain and isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad | torch.optim.SparseAdam):
            continue
        for layer in filter(None, map(layers.get, map(id, group["params"]))):
            layer.sparse = False
            if layer.weight.grad is not None:
                layer.weight.grad = layer.weight.grad.to_dense()


def use_sparse_gradients(module: nn.Module, enabled: bool) -> None:
    """Switch the sparse gradients of a module's `SparseLinear` layers on or off."""
    for layer in module.modules():
        if isinstance(layer, SparseLinear):
            layer.sparse = enabled
