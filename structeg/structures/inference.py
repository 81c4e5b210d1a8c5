"""Where values and marginals come from: a kernel, the reference recursion, or a subclass's own methods."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, cast

import torch
from torch import Tensor

from structeg.devices import widest
from structeg.errors import InputError
from structeg.semirings import Log, Max, Semiring
from structeg.structures import operators
from structeg.structures.backends import (
    KernelMarginals,
    KernelValue,
    Result,
    Scores,
    check_backend,
    choose,
    needs_gradient,
)
from structeg.structures.checks import differentiable, exporting_onnx, transforming
from structeg.structures.parts import Masks, Parts, blank_rows, map_parts, present, refill, row_sums

# (structure, summed, wanted) gives the values, in the log semiring if `summed` and else in the max semiring, and their
# marginals if they are `wanted`, without a graph. None leaves the work to the reference recursion.
Kernel = Callable[..., Result | None]
_HOOKS = ("reduce", "log_partition", "max_score", "argmax")


class Inference(ABC, Generic[Parts]):
    """The half of `Structure` on which the other half builds."""

    _kernels: ClassVar[Mapping[str, Kernel]] = {}  # by the backend's name
    _hooks: ClassVar[frozenset[str]] = frozenset()  # those that a class outside the package has overridden
    _operator: ClassVar[str | None] = None  # its name in `operators`, if compilers are to see it so

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        homes = {name: getattr(getattr(cls, name), "__module__", None) or "" for name in _HOOKS}
        cls._hooks = frozenset(name for name, home in homes.items() if not home.startswith("structeg.structures."))
        if name := vars(cls).get("_operator"):
            operators.KINDS[name] = cls

    def __init__(self, potentials: Parts, backend: str | None = None) -> None:
        check_backend(backend, self._kernels)
        self._scores = potentials  # As given: a subclass's shared scores lack the batch dimension.
        self._backend = backend

    # The contract.

    def reduce(self, semiring: Semiring) -> Tensor:
        """The reference recursion: ⊕ over all structures of ⊗ over their parts, for each example."""
        raise NotImplementedError(
            f"{type(self).__name__} has no `reduce`, which topk, sample and other semirings need. For the rest, "
            "`log_partition` and either `max_score` or `argmax` can stand in for it"
        )

    @abstractmethod
    def indicator(self, labels: Tensor) -> Parts:
        """How often the given structures use each part."""

    @abstractmethod
    def decode(self, indicator: Parts) -> Tensor:
        """The labels of the structures that use these parts: the inverse of `indicator`."""

    @abstractmethod
    def part_mask(self) -> Masks:
        """Bools that broadcast to the potentials: False for padding. None for a field that has no padding."""

    @property
    def potentials(self) -> Parts:
        """The potentials; shared ones are expanded, without a copy, to lead with the batch."""
        return self._scores

    def with_potentials(self, potentials: Parts) -> Self:
        """The same lengths and settings under other potentials."""
        other = copy.copy(self)
        other._scores = potentials
        return other

    # Inference.

    def log_partition(self) -> Tensor:
        """log Σ_y exp(score(y)), [B]. It is −inf where every structure is forbidden."""
        return self._value(summed=True)

    def max_score(self) -> Tensor:
        """max_y score(y), [B]."""
        if self._has_only_argmax:
            return self._expect(self.indicator(self.argmax()))
        return self._value(summed=False)

    def marginals(self) -> Parts:
        """The expected use of each part: the gradient of the log-partition. Gradients flow through it."""
        return self._infer(summed=True)[1]

    def argmax(self) -> Tensor:
        """The labels of a best structure; all −100 where every structure is forbidden."""
        if "max_score" in self._hooks and type(self).reduce is Inference.reduce:
            return self.decode(self._detached()._infer(summed=False)[1])
        if self._is_opaque():
            return operators.argmax(self._recipe(), self._label_shape)
        return self._best()

    # What a built-in structure may override.

    def _preferred(self, summed: bool) -> tuple[str, ...]:
        """The kernels to try when no backend is forced."""
        return tuple(name for name in self._kernels if name != "triton")

    def _best(self) -> Tensor:
        return self.decode(self._detached()._built_in(summed=False)[1])

    def _covariance(self, direction: Scores) -> Scores | None:
        """The parts' covariance times the direction, for each example. None leaves it to the reference."""
        return None

    def _settings(self) -> dict[str, object]:
        """The constructor's arguments beside the potentials."""
        return {}

    def _recipe(self) -> operators.Recipe:
        assert self._operator is not None
        names = self._scores._fields  # type: ignore[attr-defined]
        return operators.recipe(self._operator, dict(zip(names, self.potentials)), self._settings(), self._dtype)

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """The inverse of `_recipe`."""
        return cls(**arguments)

    @property
    def _label_shape(self) -> tuple[int, ...]:
        nothing = map_parts(torch.zeros_like, self._detached().potentials)
        return self.decode(map_parts(self._round, nothing)).shape

    # Shared machinery.

    @property
    def _like(self) -> Tensor:
        return cast(Tensor, self._scores[0])

    @property
    def _dtype(self) -> torch.dtype:
        for part in self._scores:
            if part is not None and part.dtype == torch.float64:
                return torch.float64
        return torch.float32

    def _round(self, result: Tensor) -> Tensor:
        return result.to(self._dtype)

    def _precise(self) -> Self:
        """In float64 if the device has it, for results that are a small difference between large sums."""
        dtype = widest(self._like.device)
        return self.with_potentials(map_parts(lambda part: part.to(dtype), self._scores))

    def _detached(self) -> Self:
        return self.with_potentials(map_parts(Tensor.detach, self._scores))

    def _with_own_copies(self) -> Self:
        """Of its lengths, mask and the like, which the caller may change before a backward pass reads them."""
        other = self.with_potentials(self._scores)
        vars(other).update({name: value.clone() for name, value in vars(self).items() if isinstance(value, Tensor)})
        return other

    def _unpadded(self) -> Parts:
        """The potentials in the working dtype, with 0 for padding, which may hold anything."""

        def clean(part: Tensor, mask: Tensor | None) -> Tensor:
            return self._round(part if mask is None else part.masked_fill(~mask, 0.0))

        return map_parts(clean, self.potentials, self.part_mask())

    def _expect(self, usage: Parts) -> Tensor:
        """⟨usage, potentials⟩ for each example, where 0·(−inf) is 0."""
        total = torch.zeros((), dtype=self._dtype, device=self._like.device)
        for used, part in zip(present(usage), present(self._unpadded())):
            forbidden = part == -math.inf
            total = total + row_sums(used * part.masked_fill(forbidden, 0.0))
            total = total.masked_fill(row_sums(forbidden & (used > 0)) > 0, -math.inf)
        return total

    def _total(self, semiring: Semiring, parts: Sequence[Tensor]) -> Tensor:
        total = self.with_potentials(refill(self._scores, parts)).reduce(semiring)
        return total.masked_fill(total == -math.inf, -math.inf)  # No gradient where no structure exists.

    @differentiable()
    def _derive(self, semiring: Semiring) -> tuple[Tensor, Parts]:
        """The reference's value and gradient. Unlike `autograd.grad`, `torch.func` also works in inference mode."""
        potentials = map_parts(self._round, self.potentials)
        value, pull_back = torch.func.vjp(lambda *parts: self._total(semiring, parts), *present(potentials))[:2]
        marginals = refill(potentials, pull_back(torch.ones_like(value)))
        return value, map_parts(lambda part: blank_rows(part, value.isnan(), math.nan), marginals)

    @property
    def _has_only_argmax(self) -> bool:
        return "argmax" in self._hooks and type(self).reduce is Inference.reduce

    def _is_own(self, summed: bool) -> bool:
        """Whether a subclass computes this value in its own way."""
        if not self._hooks:
            return False
        return "log_partition" in self._hooks if summed else "max_score" in self._hooks or self._has_only_argmax

    def _is_opaque(self) -> bool:
        """Whether a compiler is tracing, and is to see one operator."""
        return (
            torch.compiler.is_compiling()
            and self._operator is not None
            and self._backend != "reference"
            and "reduce" not in self._hooks
            and not exporting_onnx()
        )

    def _chosen(self, preferred: Sequence[str]) -> str:
        return "reference" if "reduce" in self._hooks else choose(self._backend, preferred, self._like)

    def _try_kernel(self, summed: bool, wanted: bool) -> Result | None:
        backend = "reference" if torch.compiler.is_compiling() else self._chosen(self._preferred(summed))
        return None if backend == "reference" else self._kernels[backend](self, summed, wanted)

    def _with_nan_rows(self, result: Result | None, wanted: bool) -> Result | None:
        """For a kernel whose comparisons pass over NaN: a row that holds NaN or +inf gets NaN throughout."""
        if result is None:
            return None
        values, marginals = result
        spoiled = torch.zeros_like(values, dtype=torch.bool)
        for part, mask in zip(self._detached().potentials, self.part_mask()):
            if part is not None and part.numel():
                part = part[:1] if part.stride(0) == 0 else part  # Shared scores are looked at once.
                kept = part if mask is None else part.where(mask, 0.0)
                spoiled |= ~(kept.unsqueeze(-1).flatten(1).amax(1) < math.inf)
        if values.is_cpu and not spoiled.any():
            return result
        if wanted:
            marginals = [None if part is None else blank_rows(part, spoiled, math.nan) for part in marginals]
        return values.masked_fill(spoiled, math.nan), marginals

    def _value(self, summed: bool) -> Tensor:
        if self._is_opaque():
            return operators.value(self._recipe(), summed)
        wanted = needs_gradient(self._scores)
        result = self._try_kernel(summed, wanted)
        if result is None:
            return self._total(Log() if summed else Max(), present(self._scores))
        return (
            KernelValue.apply(result, lambda: self._built_in(summed)[1], True, *self._scores) if wanted else result[0]
        )

    def _infer(self, summed: bool) -> tuple[Tensor, Parts]:
        """The value and the marginals, in the log semiring if `summed` and in the max semiring if not."""
        return self._own(summed) if self._is_own(summed) else self._built_in(summed)

    def _built_in(self, summed: bool) -> tuple[Tensor, Parts]:
        result = self._try_kernel(summed, True)
        if result is None:
            return self._derive(Log() if summed else Max())
        value = result[0]
        marginals = map_parts(lambda _, found: found, self._scores, result[1])
        if not needs_gradient(self._scores):
            return value, marginals
        kept = self._with_own_copies()
        value = KernelValue.apply(result, lambda: kept._built_in(summed)[1], False, *self._scores)
        if not summed:
            return value, marginals

        def reference(*parts: Tensor) -> tuple[Tensor, ...]:
            return present(kept.with_potentials(refill(self._scores, parts))._derive(Log())[1])

        detached = [part.detach() for part in present(marginals)]
        found = KernelMarginals.apply(detached, kept._covariance, reference, *present(self._scores))
        return value, refill(marginals, found)

    @differentiable()
    def _own(self, summed: bool) -> tuple[Tensor, Parts]:
        """A subclass's own value, and its gradient."""
        name = "log_partition" if summed else "max_score"

        def own(*parts: Tensor) -> Tensor:
            return getattr(self.with_potentials(refill(self._scores, parts)), name)()

        if transforming():
            value, pull_back = torch.func.vjp(own, *present(self.potentials))[:2]
            return value, refill(self._scores, pull_back(torch.ones_like(value)))
        tracked = needs_gradient(self._scores)
        copies = [self._round(part).clone() for part in present(self.potentials)]
        with torch.enable_grad():
            value = own(*(part.requires_grad_() for part in copies))
            gradients: Scores = [None]
            if value.requires_grad:
                gradients = torch.autograd.grad(value.sum(), copies, create_graph=tracked, allow_unused=True)
        if not present(gradients):
            if type(self).reduce is not Inference.reduce:
                return self._built_in(summed)
            raise InputError(f"{type(self).__name__}.{name} must be a differentiable function of self.potentials")
        filled = [torch.zeros_like(part) if found is None else found for part, found in zip(copies, gradients)]
        marginals = [blank_rows(part, value == -math.inf, 0.0) for part in filled]
        return value if tracked else value.detach(), refill(self._scores, marginals)
