"""The weights that the duals imply, kept as one vector beside the model's parameters."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softshrink

from structeg.arrays import Array
from structeg.io.state import Json, require
from structeg.kernels.jit import kernel
from structeg.kernels.simd import LANES, load, splat, total
from structeg.optim.problem.curvature import Curvature
from structeg.structures.common.parts import long_zeros

_WITHOUT_COPIES = ContextVar("without_copies", default=False)


class Weights:
    """The minimiser w of the Lagrangian with a proximal term ½(w − v)ᵀM(w − v): w = v + (R + M)⁻¹(w(α) − Rv).

    R is the diagonal `decay`, which scales the penalty ½‖w‖². R + M is the diagonal `scales` · (1 + κ · `strengths`),
    or else that of a `curvature`. With a term λ‖w‖₁ the formula gives `point`, and w is that, shrunk toward 0.
    Steps change `point`; the parameters follow only when they are set, which the fused route does once a pass.
    """

    def __init__(self, parameters: Sequence[Tensor], names: Sequence[str], l1: float) -> None:
        self.names = list(names)  # of the parameters, for messages
        self.parameters = list(parameters)
        self.l1 = l1  # λ
        self.kappa = 0.0
        size = sum(parameter.numel() for parameter in self.parameters)
        self.point = long_zeros(size, self.parameters[0].device)
        self.centre: Tensor | None = None  # v; None while it is 0
        self.decay: Tensor | None = None  # These four are None where all entries are 1.
        self.scales: Tensor | None = None  # for features of a large size
        self.strengths: Tensor | None = None  # for frequent features
        self.stiffness: Tensor | None = None  # (R + M)/(1 + κ)
        self.curvature: Curvature | None = None  # in place of κ and the stiffness
        self.parameters_are_iterate = False
        self.needs_rebuilding = False  # whether w(α) has the rounding of float32, though the vectors are wider
        self._buffers: dict[str, Tensor] = {}

    @property
    def is_uniform(self) -> bool:
        """Whether a distance between weights has the same meaning along each of them."""
        return self.decay is None and self.scales is None and self.curvature is None

    @property
    def is_float32(self) -> bool:
        """Whether the vectors are float32, which halves the memory that each step and each pass has to fetch."""
        return self.point.dtype == torch.float32

    def set_precision(self, dtype: torch.dtype) -> None:
        if dtype != self.point.dtype:
            self._buffers.clear()
            self.point = long_zeros(len(self.point), self.point.device, dtype).copy_(self.point)
            self.centre = self.copy_of(self.centre)

    def copy_of(self, vector: Tensor | None) -> Tensor | None:
        """Return a copy of a vector, in the precision and on the device of the others."""
        return None if vector is None else long_zeros(len(vector), self.point.device, self.point.dtype).copy_(vector)

    def set_scales(self, scales: Tensor | None) -> None:
        self.scales = self.stiffness = scales

    def decays(self) -> Tensor:
        return torch.ones_like(self.point) if self.decay is None else self.decay

    def set_decay(self, by_parameter: Sequence[float]) -> None:
        """Set each parameter's factor on its ½‖w‖². Below 1, the proximal term makes up the difference."""
        if set(by_parameter) != {1.0}:
            self.decay = torch.ones_like(self.point)
            for piece, decay in zip(self.split(self.decay), by_parameter):
                piece.fill_(decay)
            self.set_scales(self.decay.clamp(min=1.0) if max(by_parameter) > 1 else None)

    @property
    def threshold(self) -> float:
        return self.l1 / (1 + self.kappa)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return views of a flat vector in the parameters' shapes."""
        pieces = vector.split([parameter.numel() for parameter in self.parameters])
        return [piece.view(parameter.shape) for piece, parameter in zip(pieces, self.parameters)]

    def buffer(self, name: str) -> Tensor:
        """Return a scratch vector. Fresh memory of this size costs more than the arithmetic done in it."""
        if name not in self._buffers:
            self._buffers[name] = long_zeros(len(self.point), self.point.device, self.point.dtype)
        return self._buffers[name]

    def iterate(self) -> Tensor:
        """Return the present weights w. The result may be `point` itself."""
        if self.l1 and self.stiffness is not None:
            return shrunk(self.point, self.threshold / self.stiffness)
        return softshrink(self.point, self.threshold, out=self.buffer("iterate")) if self.l1 else self.point  # type: ignore[call-arg]

    def implied(self) -> Tensor:
        """Return w(α), which may be `point` itself. Under a curvature it is the last one that was set."""
        if self.curvature is not None:
            return self.buffer("implied")
        if not self.is_uniform or self.strengths is not None:
            centre = self._centre_or_zero()
            implied = torch.sub(self.point, centre, out=self.buffer("implied")).mul_(self._diagonal())
            return implied.add_(self._decayed(centre))
        if self.kappa == 0:
            return self.point
        if self.centre is None:
            return torch.mul(self.point, 1 + self.kappa, out=self.buffer("implied"))
        return torch.lerp(self.point, self.centre, -self.kappa, out=self.buffer("implied"))

    def set_implied(self, implied: Tensor) -> None:
        self.buffer("implied").copy_(implied)

    def reset(self, implied: Tensor, kappa: float) -> None:
        """Take a new w(α) and κ, around the present centre."""
        self._set_kappa(kappa)
        implied = implied.to(self.point.dtype)
        if not self.is_uniform or self.strengths is not None:
            centre = self._centre_or_zero()
            residual = torch.sub(implied, self._decayed(centre), out=self.buffer("residual"))
            self.set_implied(implied)
            offset = residual.div_(self._diagonal()) if self.curvature is None else self.curvature.solve(residual)
            torch.add(centre, offset, out=self.point)
        elif self.centre is None or kappa == 0:
            if kappa or implied is not self.point:
                torch.div(implied, 1 + kappa, out=self.point)
        else:
            torch.lerp(self.centre, implied, 1 / (1 + kappa), out=self.point)
        self.parameters_are_iterate = False

    def recentre(self, centre: Tensor | None, implied: Tensor, kappa: float) -> None:
        """Take a new w(α) and κ around this centre, or around the present one if it is None."""
        if centre is not None:
            self.centre = assign(self.centre, centre)
        self.reset(implied, kappa)

    def place(self, weights: Tensor, implied: Tensor) -> None:
        """Take any w and w(α), without an L1 term. The centre becomes the one under which they belong together."""
        self.strengths = self.curvature = None
        self._set_kappa(1.0)
        diagonal = self._diagonal()
        self.point.copy_(weights)
        self.centre = (self.point * diagonal).sub_(implied).div_(diagonal - (1.0 if self.decay is None else self.decay))
        self.parameters_are_iterate = False

    def penalty(self, vector: Tensor) -> float:
        """Return ½wᵀRw + λ‖w‖₁ of this vector."""
        squares = inner(vector, vector if self.decay is None else vector * self.decay)
        return squares / 2 + (self.l1 * float(vector.norm(1, dtype=torch.float64)) if self.l1 else 0.0)

    def distance(self, a: Tensor, b: Tensor) -> float:
        """Return the distance between two w(α), in the norm of `conjugate`."""
        return distance(a, b) if self.decay is None else float(((a - b) / self.decay.sqrt()).norm())

    def lag(self, implied: Tensor) -> float:
        """Return half the squared distance from w to w(α), with each direction weighed by how freely it moves."""
        residual = implied - self.decays() * self.point
        if self.curvature is not None:
            return (1 + self.curvature.strength) * float(residual @ self.curvature.solve(residual)) / 2
        return float(residual @ (residual if self.scales is None else residual / self.scales)) / 2

    def conjugate(self, implied: Tensor) -> float:
        """Return the penalty's conjugate at w(α): ½w(α)ᵀR⁻¹w(α), after shrinking by λ."""
        rest = softshrink(implied, self.l1, out=self.buffer("shrunk")) if self.l1 else implied  # type: ignore[call-arg]
        return inner(rest, rest if self.decay is None else rest / self.decay) / 2

    @torch.no_grad()
    def set_parameters(self, vector: Tensor) -> None:
        torch._foreach_copy_(self.parameters, self.split(vector))
        self.parameters_are_iterate = False

    def parameters_hold(self, vector: Tensor) -> bool:
        pairs = zip(self.parameters, self.split(vector))
        return all(torch.equal(parameter, piece.to(parameter)) for parameter, piece in pairs)

    def copy_parameters(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def put_back(self, copies: Sequence[Tensor]) -> None:
        """Give the parameters the values that `copy_parameters` took."""
        torch._foreach_copy_(self.parameters, list(copies))
        self.parameters_are_iterate = False

    @contextmanager
    def kept_on_error(self) -> Iterator[None]:
        """Put the parameters back if the work inside fails."""
        copies = self.copy_parameters()
        try:
            yield
        except Exception:
            self.put_back(copies)
            raise

    def set_parameters_to_iterate(self) -> None:
        if not self.parameters_are_iterate:
            self.set_parameters(self.iterate())
            self.parameters_are_iterate = True

    def lengthen(self) -> None:
        """Pad the vectors with zeros, after the parameters have gained entries at their end."""
        size = sum(parameter.numel() for parameter in self.parameters)
        self._buffers.clear()
        self.point = lengthened(self.point, size)
        self.centre = self.lengthened(self.centre)

    def lengthened(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else lengthened(vector, len(self.point))

    def state_dict(self) -> Json:
        vectors = {"point": self.point, "centre": self.centre, "scales": self.scales, "strengths": self.strengths}
        vectors["implied"] = None if self.curvature is None else self.implied()
        return {"kappa": self.kappa} | {name: snapshot(vector) for name, vector in vectors.items()}

    def load_state_dict(self, state: Json) -> None:
        require(0 <= state["kappa"] < math.inf, "its proximal term is no number")
        is_rounded = state["point"].dtype != torch.float64
        if not is_rounded:
            self.set_precision(torch.float64)
        self.needs_rebuilding = is_rounded and not self.is_float32
        self.point.copy_(state["point"])
        for name in ("centre", "scales", "strengths", "implied"):
            require(state[name] is None or state[name].shape == self.point.shape, f"its {name} has the wrong shape")
        self.centre = self.copy_of(state["centre"])
        self.scales = self.copy_of(state["scales"])
        self.strengths = self.copy_of(state["strengths"])
        self._set_kappa(state["kappa"])
        if state["implied"] is not None:
            self.set_implied(state["implied"])
        self.parameters_are_iterate = False

    def _centre_or_zero(self) -> Tensor:
        return torch.zeros_like(self.point) if self.centre is None else self.centre

    def _set_kappa(self, kappa: float) -> None:
        self.kappa = kappa
        self.stiffness = self.scales
        if self.strengths is not None:
            self.stiffness = torch.mul(self.strengths, kappa / (1 + kappa), out=self.buffer("stiffness"))
            self.stiffness.add_(1 / (1 + kappa)).mul_(1.0 if self.scales is None else self.scales)

    def _diagonal(self) -> Tensor | float:
        """Return the diagonal of R + M."""
        if self.stiffness is None:
            return 1 + self.kappa
        return torch.mul(self.stiffness, 1 + self.kappa, out=self.buffer("diagonal"))

    def _decayed(self, vector: Tensor) -> Tensor:
        return vector if self.decay is None else self.decay * vector


def inner(a: Tensor, b: Tensor) -> float:
    """Return ⟨a, b⟩, summed in float64."""
    return float(a @ b) if a.dtype == b.dtype == torch.float64 else _inner_in_float64(a.numpy(), b.numpy())


def distance(wide: Tensor, other: Tensor) -> float:
    """Return ‖wide − other‖, without the copy that torch would make of a narrow vector."""
    if wide.dtype == other.dtype:
        return float(torch.dist(wide, other))
    return math.sqrt(max(inner(wide, wide) - 2 * inner(other, wide) + inner(other, other), 0.0))


@kernel
def _inner_in_float64(a: Array, b: Array) -> float:
    whole = len(a) - len(a) % LANES
    sums = splat(0.0)
    for place in range(0, whole, LANES):
        sums += load(a, place) * load(b, place)
    found = total(sums)
    for place in range(whole, len(a)):
        found += np.float64(a[place]) * np.float64(b[place])
    return found


def shrunk(values: Tensor, threshold: Tensor | float) -> Tensor:
    return values - values.clamp(-threshold, threshold)  # type: ignore[arg-type]


def lengthened(vector: Tensor, size: int) -> Tensor:
    longer = long_zeros(size, vector.device, vector.dtype)
    longer[: len(vector)] = vector
    return longer


def snapshot(vector: Tensor | None, device: torch.device | str = "cpu") -> Tensor | None:
    if vector is None or _WITHOUT_COPIES.get():
        return vector
    return long_zeros(len(vector), device, vector.dtype).copy_(vector)


@contextmanager
def without_copies() -> Iterator[None]:
    """Let `snapshot` skip its copy, for a state that is written to a file at once."""
    token = _WITHOUT_COPIES.set(True)
    try:
        yield
    finally:
        _WITHOUT_COPIES.reset(token)


def assign(target: Tensor | None, vector: Tensor) -> Tensor:
    """Copy `vector` into `target`, or into a new tensor if that is None."""
    return (long_zeros(len(vector), vector.device, vector.dtype) if target is None else target).copy_(vector)
