"""`torch.compile` and `torch.export` see inference as one opaque operator, so a graph does not grow with the length.

An operator takes tensors and strings. So a structure travels as a recipe, from which the operator builds it again.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from structeg.structures.backends import weigh
from structeg.structures.parts import present

KINDS: dict[str, Any] = {}  # Each class enters itself.


class Recipe(NamedTuple):
    text: str  # a Python literal: the class, the tensors' names, and the other arguments
    potentials: list[Tensor]
    others: list[Tensor]


def recipe(
    kind: str, potentials: Mapping[str, Tensor | None], settings: Mapping[str, object], dtype: torch.dtype
) -> Recipe:
    """The keys are the names of the constructor's arguments."""
    scores = {name: part.to(dtype) for name, part in potentials.items() if part is not None}
    tensors = {name: value for name, value in settings.items() if isinstance(value, Tensor)}
    constants = tuple([(name, value) for name, value in settings.items() if not isinstance(value, Tensor)])
    return Recipe(f"{(kind, (*scores, *tensors), constants)}", list(scores.values()), list(tensors.values()))


def value(structure: Recipe, summed: bool) -> Tensor:
    return _marginals(*structure, summed)[0]


def argmax(structure: Recipe, shape: Sequence[int]) -> Tensor:
    return _argmax(structure.text, [part.detach() for part in structure.potentials], structure.others, list(shape))


@contextmanager
def _as_if_eager() -> Iterator[None]:
    """Within an operator torch turns autograd and `torch.func` off, and a reference recursion needs both."""
    keys = torch._C.DispatchKey
    autocast = torch._C.DispatchKeySet(keys.AutocastCPU).add(keys.AutocastCUDA)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), autocast):
        yield


def _built(text: str, potentials: list[Tensor], others: list[Tensor]) -> Any:
    kind, names, constants = ast.literal_eval(text)
    tensors = [tensor.detach() for tensor in potentials + others]
    return KINDS[kind]._from_arguments(dict(zip(names, tensors)) | dict(constants))


@torch.library.custom_op("structeg::marginals", mutates_args=())
def _marginals(text: str, potentials: list[Tensor], others: list[Tensor], summed: bool) -> list[Tensor]:
    """The values, and then their gradient for each of the potentials."""
    with _as_if_eager():
        values, marginals = _built(text, potentials, others)._built_in(summed)
    return [part.clone(memory_format=torch.contiguous_format) for part in (values, *present(marginals))]


@_marginals.register_fake
def _(text: str, potentials: list[Tensor], others: list[Tensor], summed: bool) -> list[Tensor]:
    return [potentials[0].new_empty(potentials[0].shape[:1]), *(part.new_empty(part.shape) for part in potentials)]


def _keep_marginals(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.others = len(inputs[2])
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[object, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("a compiled or exported structure has no second derivative; call it eagerly for that")
    marginals = ctx.saved_tensors
    return None, weigh(marginals, upstream[0], [True] * len(marginals)), [None] * ctx.others, None


_marginals.register_autograd(_backward, setup_context=_keep_marginals)


@torch.library.custom_op("structeg::argmax", mutates_args=())
def _argmax(text: str, potentials: list[Tensor], others: list[Tensor], shape: list[int]) -> Tensor:
    with _as_if_eager():
        return _built(text, potentials, others).argmax().contiguous()


@_argmax.register_fake
def _(text: str, potentials: list[Tensor], others: list[Tensor], shape: list[int]) -> Tensor:
    return potentials[0].new_empty(shape, dtype=torch.long)
