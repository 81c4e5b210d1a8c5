"""An estimate H of the smoothed losses' Hessian, for a proximal term ½(w − v)ᵀM(w − v) with M = γH.

H = Σ (C_i/τ) Φ_iᵀ Cov_i Φ_i, where Cov_i is the covariance of example i's parts under its duals. The marginals answer
a small random change z of θ with u = Cov_i z, and uuᵀ/⟨z, u⟩ is the part of Cov_i that z sees. A few such rounds, each
on what the earlier ones have left, give Cov_i (Nyström's method). A route gathers their Φ_iᵀu in a `Sketch`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.io.state import Json, require

MOST_WEIGHTS = 2**16
_MOST_FOR_MATRIX = 2048
_MOST_ROWS = 2048
_MOST_ENTRIES = 2**22  # of a sketch that is kept
# A sketch stands for H if each row mixes few directions, or if a few eigenvalues are this many times the median.
_MOST_MIXED = 4
_SPIKE = 300


class Sketch(NamedTuple):
    """An estimate H ≈ rowsᵀ rows. Where directions outnumber rows, a row sums several, with random signs."""

    rows: Tensor
    directions: int


class Curvature(ABC):
    """Holds H, averaged over passes, and solves with R + γH, where the diagonal R is the weights' decay."""

    rows_wanted: int

    def __init__(self, decay: Tensor) -> None:
        self.decay = decay
        self.strength = 0.0  # γ

    def suits(self, sketch: Sketch) -> bool:
        """Tell whether it can hold enough of this curvature to beat a uniform proximal term."""
        return True

    @abstractmethod
    def absorb(self, sketch: Sketch) -> None: ...

    @abstractmethod
    def factorise(self, strength: float) -> None: ...

    @abstractmethod
    def solve(self, vector: Tensor) -> Tensor: ...

    @abstractmethod
    def state_dict(self) -> Json: ...

    @abstractmethod
    def load_state_dict(self, state: Json) -> None: ...


def curvature_for(decay: Tensor) -> Curvature:
    return _Matrix(decay) if len(decay) <= _MOST_FOR_MATRIX else _LowRank(decay)


class _Matrix(Curvature):
    """The whole matrix H, where the weights are few."""

    def __init__(self, decay: Tensor) -> None:
        super().__init__(decay)
        self.rows_wanted = min(4 * len(decay), _MOST_ROWS)
        self.hessian: Tensor | None = None

    def absorb(self, sketch: Sketch) -> None:
        latest = sketch.rows.T @ sketch.rows
        self.hessian = latest if self.hessian is None else self.hessian.lerp_(latest, 0.5)

    def factorise(self, strength: float) -> None:
        assert self.hessian is not None
        self.strength = strength
        stiffness = self.hessian * strength
        stiffness.diagonal().mul_(1 + 1e-11).add_(self.decay)  # Rounding must not make it indefinite.
        self._factor = torch.linalg.cholesky(stiffness)

    def solve(self, vector: Tensor) -> Tensor:
        return _solved(self._factor, vector)

    def state_dict(self) -> Json:
        assert self.hessian is not None
        return {"strength": self.strength, "hessian": self.hessian.to("cpu", copy=True)}

    def load_state_dict(self, state: Json) -> None:
        require(state["hessian"].shape == (len(self.decay),) * 2, "its curvature has the wrong shape")
        self.hessian = state["hessian"].to(self.decay, copy=True)
        self.factorise(state["strength"])


class _LowRank(Curvature):
    """The last two sketches, and a multiple of the identity for what they cannot hold."""

    def __init__(self, decay: Tensor) -> None:
        super().__init__(decay)
        self.rows_wanted = min(_MOST_ENTRIES // len(decay), _MOST_ROWS // 4)
        self.sketches: list[Tensor] = []
        self.remainder = 0.0

    def suits(self, sketch: Sketch) -> bool:
        if sketch.directions <= _MOST_MIXED * len(sketch.rows):
            return True
        spectrum = _spectrum(sketch.rows)
        return bool(spectrum.max() > _SPIKE * spectrum.median())

    def absorb(self, sketch: Sketch) -> None:
        rows = sketch.rows
        self.sketches = [*self.sketches[-1:], rows]
        self.remainder = 0.0
        if sketch.directions > len(rows):
            # The sketch's small eigenvalues come from the directions that it has mixed.
            self.remainder = float(_spectrum(rows).median()) * (1 - len(rows) / sketch.directions)

    def factorise(self, strength: float) -> None:
        self.strength = strength
        rows = torch.cat(self.sketches) * (strength / len(self.sketches)) ** 0.5
        # Woodbury's formula subtracts, so the diagonal takes enough of H to bound the cancellation.
        self._root = (self.decay + strength * self.remainder + 1e-8 * rows.square().sum(0)).sqrt()
        self._rows = rows.div_(self._root)
        inner = rows @ rows.T
        inner.diagonal().add_(1.0)
        self._factor = torch.linalg.cholesky(inner)

    def solve(self, vector: Tensor) -> Tensor:
        scaled = vector / self._root
        return (scaled - self._rows.T @ _solved(self._factor, self._rows @ scaled)) / self._root

    def state_dict(self) -> Json:
        sketches = [rows.to("cpu", copy=True) for rows in self.sketches]
        return {"strength": self.strength, "sketches": sketches, "remainder": self.remainder}

    def load_state_dict(self, state: Json) -> None:
        shapes = {rows.shape[1:] for rows in state["sketches"]}
        require(shapes == {self.decay.shape}, "its curvature has the wrong shape")
        self.sketches = [rows.to(self.decay, copy=True) for rows in state["sketches"]]
        self.remainder = state["remainder"]
        self.factorise(state["strength"])


def _spectrum(rows: Tensor) -> Tensor:
    """Return the eigenvalues of rows @ rowsᵀ. Huge columns are scaled down, lest their rounding hide others."""
    norms = rows.norm(dim=0)
    tamed = rows * (1e3 * norms[norms > 0].median() / norms).nan_to_num(1.0).clamp(max=1.0)
    return torch.linalg.eigvalsh(tamed @ tamed.T).clamp(min=0.0)


def _solved(factor: Tensor, vector: Tensor) -> Tensor:
    """Solve with a Cholesky factor, which `torch.cholesky_solve` would copy."""
    half = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]
