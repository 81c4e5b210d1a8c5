"""The methods that a structure supplies, and its values and marginals: from a kernel, the reference or an override.

In the semiring `LOG` the value is the log-partition, and its gradient the marginals. In `MAX` they are the best score
and the best structure's indicator. A kernel's results are put under autograd here. `torch.compile` and `torch.export`
see inference as one opaque operator, so a graph does not grow with the length.
"""

import ast
import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, Self

import torch
from torch import Tensor

from structeg.devices import widest
from structeg.errors import InputError
from structeg.semirings import LOG, MAX, Semiring
from structeg.structures.common.checks import check_tensor, differentiable, exporting_onnx, transforming
from structeg.structures.common.objectives import Objective
from structeg.structures.common.parts import Masks, Parts, blank_rows, map_parts, present, refill, row_sums
from structeg.structures.dispatch.choice import check_backend, choose, run
from structeg.structures.dispatch.results import (
    Context,
    KernelMarginals,
    KernelValue,
    Losses,
    Marginals,
    Scores,
    needs_gradient,
    unless_changed,
    weigh,
    with_nan_rows,
)

_HOOKS = ("log_partition", "max_score", "argmax")
_KINDS: dict[str, type["Inference"]] = {}  # by `_operator`. Each class enters itself.


class Inference(ABC, Generic[Parts]):
    """This is the half of `Structure` on which the other half builds."""

    _hooks: ClassVar[frozenset[str]] = frozenset()  # those that a class outside the package has overridden
    _operator: ClassVar[str | None] = None  # its name in a recipe, if compilers are to see one operator

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        homes = {name: str(getattr(getattr(cls, name), "__module__", None)) for name in _HOOKS}
        cls._hooks = frozenset(name for name, home in homes.items() if not home.startswith("structeg.structures."))
        if name := vars(cls).get("_operator"):
            _KINDS[name] = cls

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
        return _tracked_value(self, LOG)

    def max_score(self) -> Tensor:
        """Return max_y score(y), [B]."""
        if self._has_only_argmax:
            return self._expect(self.indicator(self.argmax()))
        return _tracked_value(self, MAX)

    def marginals(self) -> Parts:
        """Return the expected use of each part: the gradient of the log-partition. Gradients flow through it."""
        return self._infer(LOG)[1]

    def argmax(self) -> Tensor:
        """Return the labels of a best structure; all −100 where every structure is forbidden."""
        if "max_score" in self._hooks and type(self).reduce is Inference.reduce:
            return self.decode(self._detached()._infer(MAX)[1])
        if _is_opaque(self):
            return _opaque_argmax(self)
        found = run("best", self)
        return self._best_by_reference() if found is None else found.labels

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
        return self._by_override(semiring) if self._is_overridden(semiring) else _tracked_marginals(self, semiring)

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
                return _tracked_marginals(self, semiring)
            raise InputError(f"{type(self).__name__}.{name} must be a differentiable function of self.potentials")
        filled = [torch.zeros_like(part) if found is None else found for part, found in zip(copies, gradients)]
        marginals = [blank_rows(part, value == -math.inf, 0.0) for part in filled]
        return value if tracked else value.detach(), refill(self._scores, marginals)


def _tracked_value(structure: Inference, semiring: Semiring) -> Tensor:
    if _is_opaque(structure):
        return _marginals(*_recipe(structure), semiring is LOG)[0]
    if _is_tracked(structure):
        if (found := by_kernel(structure, semiring)) is not None:
            again = unless_changed(vars(structure).values(), lambda: _tracked_marginals(structure, semiring)[1])
            return KernelValue.apply(found, again, True, *structure._scores)
    elif (values := _values_by_kernel(structure, semiring)) is not None:
        return values
    return structure._total(semiring)


def _tracked_marginals(structure: Inference[Parts], semiring: Semiring) -> tuple[Tensor, Parts]:
    """Return the value and its gradient. Gradients flow through both."""
    if (found := by_kernel(structure, semiring)) is None:
        return structure._derive(semiring)
    scores = structure._scores
    parts = map_parts(lambda _, part: part, scores, found.parts)
    if not _is_tracked(structure):
        return found.values, parts
    kept = structure._with_copies()
    values = KernelValue.apply(found, lambda: _tracked_marginals(kept, semiring)[1], False, *scores)
    if semiring is MAX:
        return values, parts

    def reference(*given: Tensor) -> tuple[Tensor, ...]:
        return present(kept.with_potentials(refill(scores, given))._derive(LOG)[1])

    covariance = functools.partial(run, "covariance", kept)
    detached = [part.detach() for part in present(parts)]
    return values, refill(parts, KernelMarginals.apply(detached, covariance, reference, *present(scores)))


def by_kernel(structure: Inference, semiring: Semiring) -> Marginals | None:
    """Return the value and its gradient without a graph; None if no kernel gives them."""
    if semiring is LOG:
        return run("marginals", structure)
    found = run("best", structure)
    return None if found is None else with_nan_rows(found.scores, structure._indicator(found.labels))


def losses_by_kernel(
    structure: Inference, labels: Tensor, objective: Objective, cost: Tensor | None
) -> Marginals | Losses | None:
    if not list(choose("loss", structure)):
        return None
    check_tensor("labels", labels, "integer", structure._like, structure._label_shape)
    return run("loss", structure, labels, objective, cost)


def samples_by_kernel(structure: Inference, count: int, generator: torch.Generator | None) -> Tensor | None:
    return run("sample", structure, count, generator)


def _values_by_kernel(structure: Inference, semiring: Semiring) -> Tensor | None:
    if semiring is LOG and (values := run("value", structure)) is not None:
        return values
    found = run("marginals" if semiring is LOG else "best", structure)
    return None if found is None else found[0]


def _is_tracked(structure: Inference) -> bool:
    """Return whether a result needs its gradient. An export to ONNX keeps none."""
    return needs_gradient(structure._scores) and not torch.compiler.is_compiling()


def nan_where_unsound(structure: Inference, values: Tensor) -> Tensor:
    """Make the value NaN for rows with a score of NaN or +inf, which a kernel's comparisons may pass over."""
    unsound = torch.zeros_like(values, dtype=torch.bool)
    for part, mask in zip(structure._detached().potentials, structure.part_mask()):
        if part is not None and part.numel():
            part = part[:1] if part.stride(0) == 0 else part  # Shared scores are looked at once.
            kept = part if mask is None else part.where(mask, 0.0)
            unsound |= ~(kept.unsqueeze(-1).flatten(1).amax(1) < math.inf)
    return values.masked_fill(unsound, math.nan)


# An operator takes tensors and strings. So a structure travels as a recipe, from which the operator builds it again.
# That is a Python literal of the class, the tensors' names, the other arguments and the places of the potentials that
# the batch shares. Exported programs hold the operators' names and their recipes, so both must stay readable.


def _is_opaque(structure: Inference) -> bool:
    """Return whether a compiler is tracing, and is to see one operator."""
    return (
        torch.compiler.is_compiling()
        and structure._operator is not None
        and structure._backend != "reference"
        and type(structure).reduce is _KINDS[structure._operator].reduce
        and not exporting_onnx()
    )


def _opaque_argmax(structure: Inference) -> Tensor:
    text, potentials, others = _recipe(structure)
    return _argmax(text, [part.detach() for part in potentials], others, list(structure._label_shape))


def _recipe(structure: Inference) -> tuple[str, list[Tensor], list[Tensor]]:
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


def _built(text: str, potentials: list[Tensor], others: list[Tensor]) -> Inference:
    kind, names, constants, *_ = ast.literal_eval(text)
    tensors = [tensor.detach() for tensor in potentials + others]
    return _KINDS[kind]._from_arguments(dict(zip(names, tensors)) | dict(constants))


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


def _keep_marginals(ctx: Context, inputs: tuple[str, list[Tensor], list[Tensor], bool], output: list[Tensor]) -> None:
    ctx.others = len(inputs[2])
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Context, upstream: list[Tensor]) -> tuple[object, ...]:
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


def _chain(tensors: Sequence[Tensor], backend: str | None) -> Inference:
    names = "emissions", "transitions", "start", "end", "mask"
    return _KINDS["LinearChain"]._from_arguments({**dict(zip(names, tensors)), "backend": backend})


@torch.library.impl("structeg::chain_marginals", "CompositeImplicitAutograd")
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_marginals(*_recipe(_chain(arguments[:5], arguments[-1])), arguments[5]))


@torch.library.impl("structeg::chain_argmax", "CompositeImplicitAutograd")
def _(*arguments: Any) -> Tensor:
    return _opaque_argmax(_chain(arguments[:5], arguments[-1]))
