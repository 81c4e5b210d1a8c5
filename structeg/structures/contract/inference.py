"""The methods that a structure supplies, and its values and marginals: from `dispatch`, or from a subclass's own."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self

import torch
from torch import Tensor

from structeg.devices import widest
from structeg.errors import InputError
from structeg.semirings import LOG, MAX, Semiring
from structeg.structures.contract.checks import differentiable, transforming
from structeg.structures.contract.parts import Masks, Parts, blank_rows, map_parts, present, refill, row_sums
from structeg.structures.dispatch import calls, operators
from structeg.structures.dispatch.autograd import needs_gradient
from structeg.structures.dispatch.choice import check_backend
from structeg.structures.dispatch.results import Scores

_HOOKS = ("log_partition", "max_score", "argmax")


class Inference(ABC, Generic[Parts]):
    """This is the half of `Structure` on which the other half builds."""

    _hooks: ClassVar[frozenset[str]] = frozenset()  # those that a class outside the package has overridden
    _operator: ClassVar[str | None] = None  # its name in `operators`, if compilers are to see it so

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        homes = {name: str(getattr(getattr(cls, name), "__module__", None)) for name in _HOOKS}
        cls._hooks = frozenset(name for name, home in homes.items() if not home.startswith("structeg.structures."))
        if name := vars(cls).get("_operator"):
            operators.KINDS[name] = cls

    def __init__(self, potentials: Parts, backend: str | None = None) -> None:
        check_backend(backend, type(self))
        self._scores = potentials  # As given: a subclass's shared scores lack the batch dimension.
        self._backend = backend

    # The contract.

    def reduce(self, semiring: Semiring) -> Tensor:
        """Run the reference recursion: ⊕ over all structures of ⊗ over their parts, for each example."""
        raise NotImplementedError(
            f"{type(self).__name__} has no `reduce`, which topk, sample and other semirings need. For the rest, "
            "`log_partition` and either `max_score` or `argmax` can stand in for it"
        )

    @abstractmethod
    def indicator(self, labels: Tensor) -> Parts:
        """Return how often the given structures use each part."""

    @abstractmethod
    def decode(self, indicator: Parts) -> Tensor:
        """Return the labels of the structures that use these parts: the inverse of `indicator`."""

    @abstractmethod
    def part_mask(self) -> Masks:
        """Return bools that broadcast to the potentials, False for padding. A field without padding may have None."""

    @property
    def potentials(self) -> Parts:
        """These are the potentials. Shared ones are expanded, without a copy, to lead with the batch."""
        return self._scores

    def with_potentials(self, potentials: Parts) -> Self:
        """Return the same lengths and settings under other potentials."""
        if torch.compiler.is_compiling():  # torch 2.11 cannot trace `copy.copy`.
            other = object.__new__(type(self))
            for name, value in self.__dict__.items():
                setattr(other, name, value)
        else:
            other = copy.copy(self)
        other._scores = potentials
        return other

    # Inference.

    def log_partition(self) -> Tensor:
        """Return log Σ_y exp(score(y)), [B]. It is −inf where every structure is forbidden."""
        return calls.value(self, LOG)

    def max_score(self) -> Tensor:
        """Return max_y score(y), [B]."""
        if self._has_only_argmax:
            return self._expect(self.indicator(self.argmax()))
        return calls.value(self, MAX)

    def marginals(self) -> Parts:
        """Return the expected use of each part: the gradient of the log-partition. Gradients flow through it."""
        return self._infer(LOG)[1]

    def argmax(self) -> Tensor:
        """Return the labels of a best structure; all −100 where every structure is forbidden."""
        if "max_score" in self._hooks and type(self).reduce is Inference.reduce:
            return self.decode(self._detached()._infer(MAX)[1])
        return calls.best(self)

    # What a built-in structure may override.

    def _best_by_reference(self) -> Tensor:
        return self.decode(self._detached()._derive(MAX)[1])

    def _indicator(self, labels: Tensor) -> Parts:
        """Return the indicator of labels that inference gave. They need no checks, but a row may be all −100."""
        return self.indicator(labels)

    def _settings(self) -> dict[str, object]:
        """Return the constructor's arguments beside the potentials."""
        return {} if self._backend is None else {"backend": self._backend}

    def _named_scores(self) -> dict[str, Tensor | None]:
        """Return the constructor's arguments that are potentials."""
        return dict(zip(self._scores._fields, self._scores))  # type: ignore[attr-defined]

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Build a structure from what `_settings` and `_named_scores` gave."""
        return cls(**arguments)

    @property
    def _label_shape(self) -> tuple[int, ...]:
        nothing = map_parts(torch.zeros_like, self._detached().potentials)
        return self.decode(map_parts(self._round, nothing)).shape

    # Shared machinery.

    @property
    def _like(self) -> Tensor:
        return self._scores[0]  # type: ignore[return-value]

    @property
    def _dtype(self) -> torch.dtype:
        for part in self._scores:
            if part is not None and part.dtype == torch.float64:
                return torch.float64
        return torch.float32

    def _round(self, result: Tensor) -> Tensor:
        return result.to(self._dtype)

    def _precise(self) -> Self:
        """Convert to float64 if the device has it, for results that are a small difference between large sums."""
        dtype = widest(self._like.device)
        return self.with_potentials(map_parts(lambda part: part.to(dtype), self._scores))

    def _detached(self) -> Self:
        return self.with_potentials(map_parts(Tensor.detach, self._scores))

    def _with_copies(self) -> Self:
        """Copy the lengths, mask and the like, which the caller may change before a backward pass reads them."""
        other = self.with_potentials(self._scores)
        vars(other).update({name: value.clone() for name, value in vars(self).items() if isinstance(value, Tensor)})
        return other

    def _unpadded(self) -> Parts:
        """Return the potentials in the working dtype, with 0 for padding, which may hold anything."""

        def clean(part: Tensor, mask: Tensor | None) -> Tensor:
            return self._round(part if mask is None else part.masked_fill(~mask, 0.0))

        return map_parts(clean, self.potentials, self.part_mask())

    def _expect(self, usage: Parts) -> Tensor:
        """Return ⟨usage, potentials⟩ for each example, where 0·(−inf) is 0."""
        total = torch.zeros((), dtype=self._dtype, device=self._like.device)
        for used, part in zip(present(usage), present(self._unpadded())):
            forbidden = part == -math.inf
            total = total + row_sums(used * part.masked_fill(forbidden, 0.0))
            total = total.masked_fill(row_sums(forbidden & (used > 0)) > 0, -math.inf)
        return total

    def _total(self, semiring: Semiring) -> Tensor:
        total = self.reduce(semiring)
        return total.masked_fill(total == -math.inf, -math.inf)  # No gradient where no structure exists.

    def _total_under(self, semiring: Semiring, parts: Sequence[Tensor]) -> Tensor:
        return self.with_potentials(refill(self._scores, parts))._total(semiring)

    @differentiable()
    def _derive(self, semiring: Semiring) -> tuple[Tensor, Parts]:
        """Return the reference's value and gradient. Unlike `autograd.grad`, `torch.func` works in inference mode."""
        potentials = map_parts(self._round, self.potentials)
        value, pull_back = torch.func.vjp(lambda *parts: self._total_under(semiring, parts), *present(potentials))[:2]
        marginals = refill(potentials, pull_back(torch.ones_like(value)))
        return value, map_parts(lambda part: blank_rows(part, value.isnan(), math.nan), marginals)

    @property
    def _has_only_argmax(self) -> bool:
        return "argmax" in self._hooks and type(self).reduce is Inference.reduce

    def _is_overridden(self, semiring: Semiring) -> bool:
        """Return whether a subclass has overridden the method that computes this value."""
        if not self._hooks:
            return False
        if semiring is LOG:
            return "log_partition" in self._hooks
        return "max_score" in self._hooks or self._has_only_argmax

    def _infer(self, semiring: Semiring) -> tuple[Tensor, Parts]:
        """Return the value and its gradient, in `LOG` or in `MAX`."""
        return self._by_override(semiring) if self._is_overridden(semiring) else calls.marginals(self, semiring)

    @differentiable()
    def _by_override(self, semiring: Semiring) -> tuple[Tensor, Parts]:
        """Return the value from a subclass's override, and its gradient."""
        name = "log_partition" if semiring is LOG else "max_score"

        def value_of(*parts: Tensor) -> Tensor:
            return getattr(self.with_potentials(refill(self._scores, parts)), name)()

        if transforming():
            value, pull_back = torch.func.vjp(value_of, *present(self.potentials))[:2]
            return value, refill(self._scores, pull_back(torch.ones_like(value)))
        tracked = needs_gradient(self._scores)
        copies = [self._round(part).clone() for part in present(self.potentials)]
        with torch.enable_grad():
            value = value_of(*(part.requires_grad_() for part in copies))
            gradients: Scores = [None]
            if value.requires_grad:
                gradients = torch.autograd.grad(value.sum(), copies, create_graph=tracked, allow_unused=True)
        if not present(gradients):
            if type(self).reduce is not Inference.reduce:
                return calls.marginals(self, semiring)
            raise InputError(f"{type(self).__name__}.{name} must be a differentiable function of self.potentials")
        filled = [torch.zeros_like(part) if found is None else found for part, found in zip(copies, gradients)]
        marginals = [blank_rows(part, value == -math.inf, 0.0) for part in filled]
        return value if tracked else value.detach(), refill(self._scores, marginals)
