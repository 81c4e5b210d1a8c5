"""The weights that the duals imply, kept as one float64 vector beside the model's parameters."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from structeg.io.state import Json, require
from structeg.structures.tensors import long_zeros

_WITHOUT_COPIES = ContextVar("without_copies", default=False)


class Weights:
    """w = S((κv + w(α)) / (1 + κ)), the minimiser of the Lagrangian with the proximal term (κ/2)‖w − v‖².

    S shrinks each entry toward 0 by λ/(1 + κ), for the term λ‖w‖₁. `point` is its argument. Steps change `point`;
    the parameters follow only when they are set, which the fused route does once a pass.
    """

    def __init__(self, parameters: Sequence[Tensor], names: Sequence[str], l1: float) -> None:
        self.names = list(names)  # of the parameters, for messages
        self.parameters = list(parameters)
        self.l1 = l1  # λ
        self.kappa = 0.0
        size = sum(parameter.numel() for parameter in self.parameters)
        self.point = long_zeros(size, self.parameters[0].device)
        self.centre: Tensor | None = None  # v; None while it is 0
        self.parameters_are_iterate = False
        self._buffers: dict[str, Tensor] = {}

    @property
    def threshold(self) -> float:
        return self.l1 / (1 + self.kappa)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector in the parameters' shapes."""
        pieces = vector.split([parameter.numel() for parameter in self.parameters])
        return [piece.view(parameter.shape) for piece, parameter in zip(pieces, self.parameters)]

    def buffer(self, name: str) -> Tensor:
        """A scratch vector. Fresh memory of this size costs more than the arithmetic done in it."""
        if name not in self._buffers:
            self._buffers[name] = long_zeros(len(self.point), self.point.device)
        return self._buffers[name]

    def shrunk(self, values: Tensor) -> Tensor:
        return softshrink(values, self.threshold) if self.l1 else values

    def iterate(self) -> Tensor:
        """w. It may be `point` itself."""
        return softshrink(self.point, self.threshold, out=self.buffer("iterate")) if self.l1 else self.point  # type: ignore[call-arg]

    def implied(self) -> Tensor:
        """w(α). It may be `point` itself."""
        if self.kappa == 0:
            return self.point
        if self.centre is None:
            return torch.mul(self.point, 1 + self.kappa, out=self.buffer("implied"))
        return torch.lerp(self.point, self.centre, -self.kappa, out=self.buffer("implied"))

    def reset(self, implied: Tensor, kappa: float) -> None:
        """Take a new w(α) and κ, around the present centre."""
        self.kappa = kappa
        if self.centre is None or kappa == 0:
            if kappa or implied is not self.point:
                torch.div(implied, 1 + kappa, out=self.point)
        else:
            torch.lerp(self.centre, implied, 1 / (1 + kappa), out=self.point)
        self.parameters_are_iterate = False

    def penalty(self, vector: Tensor) -> float:
        """½‖w‖² + λ‖w‖₁."""
        return float(vector @ vector) / 2 + (self.l1 * float(vector.norm(1)) if self.l1 else 0.0)

    def conjugate(self, implied: Tensor) -> float:
        """The penalty's conjugate at w(α): ½‖w(α)‖², after shrinking by λ."""
        shrunk = softshrink(implied, self.l1, out=self.buffer("shrunk")) if self.l1 else implied  # type: ignore[call-arg]
        return float(shrunk @ shrunk) / 2

    @torch.no_grad()
    def set_parameters(self, vector: Tensor) -> None:
        for parameter, piece in zip(self.parameters, self.split(vector)):
            parameter.copy_(piece)
        self.parameters_are_iterate = False

    def set_parameters_to_iterate(self) -> None:
        if not self.parameters_are_iterate:
            self.set_parameters(self.iterate())
            self.parameters_are_iterate = True

    def state_dict(self) -> Json:
        return {"kappa": self.kappa, "point": snapshot(self.point), "centre": snapshot(self.centre)}

    def load_state_dict(self, state: Json) -> None:
        require(0 <= state["kappa"] < math.inf, "its proximal term is no number")
        self.kappa = state["kappa"]
        self.point.copy_(state["point"])
        self.centre = snapshot(state["centre"], self.point.device)
        self.parameters_are_iterate = False


def snapshot(vector: Tensor | None, device: torch.device | str = "cpu") -> Tensor | None:
    if vector is None or _WITHOUT_COPIES.get():
        return vector
    return long_zeros(len(vector), device).copy_(vector)


@contextmanager
def without_copies() -> Iterator[None]:
    """Let `snapshot` skip its copy, for a state that is written to a file at once."""
    token = _WITHOUT_COPIES.set(True)
    try:
        yield
    finally:
        _WITHOUT_COPIES.reset(token)


def assign(target: Tensor | None, vector: Tensor) -> Tensor:
    """A copy of `vector`, in `target` if there is one."""
    return (long_zeros(len(vector), vector.device) if target is None else target).copy_(vector)
