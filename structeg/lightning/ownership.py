"""Which parameters EG owns, and how the rest of a module is held still while it works."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from structeg.errors import InputError


def split_parameters(
    scorer: nn.Module, backbone: nn.Module | None, head: list[str] | None
) -> tuple[list[tuple[str, Tensor]], list[Tensor]]:
    """The trainable parameters that EG owns, with their names, and the others."""
    named = [(name, parameter) for name, parameter in scorer.named_parameters() if parameter.requires_grad]
    owned = set(dict(named)) if head is None else set()
    for part in head or ():
        inside = [name for name, _ in named if name == part or name.startswith(f"{part}.")]
        if not inside:
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name, _ in named))
            raise InputError(f"head names {part!r}, but the scorer's trainable parts are {known}")
        owned.update(inside)
    others: list[Tensor] = [parameter for name, parameter in named if name not in owned]
    if backbone is not None:
        others += [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    return [pair for pair in named if pair[0] in owned], others


@contextmanager
def held_fixed(module: nn.Module, others: list[Tensor]) -> Iterator[None]:
    """Without dropout, and without a graph for the parameters that EG does not own."""
    training = [part for part in module.modules() if part.training]
    module.eval()
    for parameter in others:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for part in training:
            part.training = True
        for parameter in others:
            parameter.requires_grad_(True)
