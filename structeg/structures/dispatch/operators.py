"""`torch.compile` and `torch.export` see inference as one opaque operator, so a graph does not grow with the length.

An operator takes tensors and strings. So a structure travels as a recipe, from which the operator builds it again.
That is a Python literal of the class, the tensors' names, the other arguments and the places of the potentials that the
batch shares. Exported programs hold the operators' names and their recipes, so both must stay readable.
"""

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from structeg.semirings import LOG, MAX, Semiring
from structeg.structures.contract.checks import exporting_onnx
from structeg.structures.contract.parts import present
from structeg.structures.dispatch.autograd import weigh

KINDS: dict[str, Any] = {}  # Each class enters itself.


def is_opaque(structure: Any) -> bool:
    """Return whether a compiler is tracing, and is to see one operator."""
    return (
        torch.compiler.is_compiling()
        and structure._operator is not None
        and structure._backend != "reference"
        and type(structure).reduce is KINDS[structure._operator].reduce
        and not exporting_onnx()
    )


def value(structure: Any, semiring: Semiring) -> Tensor:
    return _marginals(*_recipe(structure), semiring is LOG)[0]


def argmax(structure: Any) -> Tensor:
    text, potentials, others = _recipe(structure)
    return _argmax(text, [part.detach() for part in potentials], others, list(structure._label_shape))


def _recipe(structure: Any) -> tuple[str, list[Tensor], list[Tensor]]:
    scores = {name: structure._round(part) for name, part in structure._named_scores().items() if part is not None}
    pairs = zip(scores.values(), present(structure.potentials))
    shared = tuple([place for place, (given, expanded) in enumerate(pairs) if given.dim() < expanded.dim()])
    settings = structure._settings().items()
    tensors = {name: setting for name, setting in settings if isinstance(setting, Tensor)}
    constants = tuple([(name, setting) for name, setting in settings if not isinstance(setting, Tensor)])
    text = f"{(structure._operator, (*scores, *tensors), constants, *shared)}"
    return text, list(scores.values()), list(tensors.values())


@contextmanager
def _as_if_eager() -> Iterator[None]:
    """Turn autograd and `torch.func` back on within an operator, since a reference recursion needs both."""
    keys = torch._C.DispatchKey
    autocast = torch._C.DispatchKeySet(keys.AutocastCPU).add(keys.AutocastCUDA)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), autocast):
        yield


def _built(text: str, potentials: list[Tensor], others: list[Tensor]) -> Any:
    kind, names, constants, *_ = ast.literal_eval(text)
    tensors = [tensor.detach() for tensor in potentials + others]
    return KINDS[kind]._from_arguments(dict(zip(names, tensors)) | dict(constants))


@torch.library.custom_op("structeg::marginals", mutates_args=())
def _marginals(text: str, potentials: list[Tensor], others: list[Tensor], summed: bool) -> list[Tensor]:
    """Return the values, and then their gradient for each of the potentials."""
    with _as_if_eager():
        values, marginals = _built(text, potentials, others)._infer(LOG if summed else MAX)
    return [part.clone(memory_format=torch.contiguous_format) for part in (values, *present(marginals))]


@_marginals.register_fake
def _(text: str, potentials: list[Tensor], others: list[Tensor], summed: bool) -> list[Tensor]:
    shared = ast.literal_eval(text)[3:]
    batch = potentials[0].shape[:1]
    shapes = [batch + part.shape if place in shared else part.shape for place, part in enumerate(potentials)]
    return [potentials[0].new_empty(shape) for shape in (batch, *shapes)]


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


# Programs that release 0.2 exported call a chain's operators by these names.
_CHAIN = "Tensor emissions, Tensor transitions, Tensor start, Tensor end, Tensor mask"
torch.library.define("structeg::chain_marginals", f"({_CHAIN}, bool summed, str? backend) -> (Tensor{', Tensor' * 4})")
torch.library.define("structeg::chain_argmax", f"({_CHAIN}, str? backend) -> Tensor")


def _chain(arguments: Sequence[Any]) -> Any:
    return KINDS["LinearChain"](*arguments[:2], arguments[4], None, *arguments[2:4], backend=arguments[-1])


@torch.library.impl("structeg::chain_marginals", "CompositeImplicitAutograd")
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_marginals(*_recipe(_chain(arguments)), arguments[5]))


@torch.library.impl("structeg::chain_argmax", "CompositeImplicitAutograd")
def _(*arguments: Any) -> Tensor:
    return argmax(_chain(arguments))
