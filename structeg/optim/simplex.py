"""EG-QP: a convex quadratic over a product of simplices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from structeg.errors import InputError, check_positive
from structeg.optim import rules

_LOWEST = -40.0  # With an automatic step, log α stays above this, so that an entry can always come back.
_KRYLOV = 40
_EXACT_SPECTRUM = 1500
Values = ArrayLike | Tensor
Matrix = Values | Callable[..., Values]


class Solution(NamedTuple):
    """The minimum lies between `value` − `gap` and `value`."""

    solution: Any
    value: float
    gap: float
    iterations: int
    converged: bool


@torch.no_grad()
def solve_simplex_qp(
    A: Matrix,
    b: Values,
    sizes: Sequence[int],
    tol: float = 1e-6,
    *,
    step_size: float | None = None,
    start: Values | None = None,
    max_iterations: int = 100_000,
) -> Solution:
    """Minimise b·α + ½αᵀAα, where each block of α is a probability distribution.

    Args:
        A: symmetric and positive semi-definite: a matrix, or a function that multiplies a vector by it.
        b: a vector. The solution and the function's argument are float64 tensors if it is a tensor, else arrays.
        sizes: of the blocks, in order.
        tol: the absolute gap at which to stop.
        step_size: a fixed η for α ∝ α·exp(−η∇); by default it adapts. With n blocks, 1/(n·max|A|) is safe.
        start: a first α with no zeros; uniform by default.

    >>> solve_simplex_qp(np.eye(2), [0.0, 0.5], [2]).solution.round(3)
    array([0.75, 0.25])
    """
    linear = _as_double("b", b, None)
    counts = np.asarray(sizes)
    if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts < 1).any() or [counts.sum()] != list(linear.shape):
        raise InputError(
            "sizes must be whole numbers above 0 that add up to the length of the vector b, "
            f"got {sizes!r:.60} and b of shape {list(linear.shape)}"
        )
    check_positive("tol", tol)
    if step_size is not None:
        check_positive("step_size", step_size)
    as_given = (lambda vector: vector) if isinstance(b, Tensor) else Tensor.numpy
    rounding = 1e-11 if str(getattr(A, "dtype", "")).endswith("float64") else 1e-6  # A function may work in float32.
    multiply, norm = _checked_product(A, linear, as_given, rounding)
    lengths = torch.as_tensor(counts, device=linear.device).long()

    def by_block(values: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(values, reduction, lengths=lengths).repeat_interleave(
            lengths, output_size=len(values)
        )

    def normalised(theta: Tensor) -> Tensor:
        theta = theta - by_block(theta, "max")
        theta = theta.clamp(min=_LOWEST) if step_size is None else theta
        return theta - by_block(theta.exp(), "sum").log()

    theta = normalised(
        torch.zeros_like(linear)
        if start is None
        else _as_double("log(start)", _as_double("start", start, linear).log(), linear)
    )
    alpha = theta.exp()
    iterations = 0
    gradient = linear + multiply(alpha)
    size = step_size or 1 / max(norm, float(gradient.abs().max()), 1e-300)
    while True:
        excess = gradient - by_block(gradient, "min")
        gap = float(alpha @ excess)
        if gap <= tol or iterations >= max_iterations:
            return Solution(as_given(alpha), float(alpha @ (linear + gradient)) / 2, gap, iterations, gap <= tol)
        iterations += 1
        for _ in range(rules.MOST_TRIALS):
            trial = normalised(theta - size * excess)
            change = trial.exp() - alpha
            lin = -float(change @ excess)
            moved = multiply(change)
            q = float(change @ moved)
            if q < -rounding * norm * float(change @ change):
                raise InputError("A must be positive semi-definite, but it shows negative curvature")
            if step_size or lin >= q / 2:
                break
            size *= rules.RETREAT
        theta = trial
        alpha = trial.exp()
        gradient = gradient + moved if iterations % 50 else linear + multiply(alpha)
        if step_size is None:
            size = min(size * (min(max(lin / q, 0.5), 2.0) if q > 0 else 2.0), 1e300)


def _as_double(name: str, values: Values | Matrix, like: Tensor | None, dims: int = 1) -> Tensor:
    try:
        tensor = torch.as_tensor(values, dtype=torch.float64, device=None if like is None else like.device).detach()
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a dense array of numbers, got {type(values).__name__}") from None
    if like is not None and tensor.shape != tuple(like.shape) * dims:
        raise InputError(f"{name} must have shape {list(like.shape) * dims}, got {list(tensor.shape)}")
    if not tensor.isfinite().all():
        raise InputError(f"{name} must be finite")
    return tensor


def _checked_product(
    A: Matrix, like: Tensor, as_given: Callable[[Tensor], Values], rounding: float
) -> tuple[Callable[[Tensor], Tensor], float]:
    """Check A, and return v → Av and its norm. A function or a large matrix is examined on a Krylov subspace."""
    matrix = None if callable(A) else _as_double("A", A, like, 2)

    def multiply(vector: Tensor) -> Tensor:
        if callable(A):
            return _as_double("A(vector)", A(as_given(vector.clone())), like)
        return cast(Tensor, matrix) @ vector

    seen = matrix
    if seen is None or len(like) > _EXACT_SPECTRUM:
        random = torch.randn(min(_KRYLOV, len(like)), len(like), generator=torch.Generator().manual_seed(0)).to(like)
        basis = torch.zeros_like(random)
        images = torch.zeros_like(random)
        for k, noise in enumerate(random):
            vector = torch.nn.functional.normalize(images[k - 1], dim=0) + noise * 1e-6 / math.sqrt(len(like))
            for _ in range(2):
                vector = torch.nn.functional.normalize(vector - basis @ vector @ basis, dim=0, eps=1e-300)
            basis[k] = vector
            images[k] = multiply(vector)
        seen = basis @ images.T
    whole = seen if matrix is None else matrix
    if (whole - whole.T).abs().max() > rounding * whole.abs().max():
        raise InputError("A must be symmetric")
    spectrum = torch.linalg.eigvalsh(seen)
    if spectrum[0] < -rounding * (norm := float(spectrum.abs().max())):
        raise InputError(
            f"A must be positive semi-definite, but it shows negative curvature ({float(spectrum[0]):.3g})"
        )
    return multiply, norm
