"""What a batch may be: (inputs, gold), (inputs, gold, weight), or a dict with `labels` and perhaps `weight`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from structeg.errors import InputError


class Labelled(NamedTuple):
    inputs: Any
    gold: Tensor
    weight: Tensor | None


def labelled(batch: object) -> Labelled:
    if isinstance(batch, Mapping) and "labels" in batch:
        return Labelled(inputs_of(batch), batch["labels"], batch.get("weight"))
    if isinstance(batch, tuple | list) and len(batch) in (2, 3):
        return Labelled(batch[0], batch[1], batch[2] if len(batch) == 3 else None)
    found = f"{len(batch)} items" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
    found = f"the keys {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else found
    raise InputError(f"a batch must be a pair (inputs, gold), that with a weight, or a dict with labels; got {found}")


def inputs_of(batch: object) -> Any:
    """Of a batch that need have no labels."""
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name not in ("labels", "weight")}
    return batch[0] if isinstance(batch, tuple | list) else batch


def without_half(outputs: object) -> Any:
    """A backbone's outputs, in float32 where autocast has made them coarser."""
    halves = torch.float16, torch.bfloat16
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in halves else tensor, outputs)
