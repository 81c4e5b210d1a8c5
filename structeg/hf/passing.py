"""Lets transformers' `Trainer` and the encoder understand each other through our `forward`."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

from structeg.errors import InputError

_FRAMES = 40  # between `Trainer.compute_loss` and `forward`, at most


class with_encoders_arguments:
    """Decorates `forward`, so that its signature also names the encoder's inputs. `Trainer` drops all other columns."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def __get__(self, model: Any, owner: type) -> Callable[..., Any]:
        return self.forward if model is None else MethodType(_named(self.forward, model.encoder.__class__), model)


@functools.cache
def _named(forward: Callable[..., Any], encoder: Any) -> Callable[..., Any]:
    *own, rest = inspect.signature(forward).parameters.values()
    names = {parameter.name for parameter in own}
    more = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name, parameter in inspect.signature(encoder.forward).parameters.items()
        if name not in names and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]

    @functools.wraps(forward)
    def named(*arguments: Any, **options: Any) -> Any:
        return forward(*arguments, **options)

    named.__signature__ = inspect.Signature([*own, *more, rest])  # type: ignore[attr-defined]
    return named


def refuse_label_smoothing() -> None:
    """With it, `Trainer` keeps the labels back and takes a cross-entropy of the logits. Only the stack shows that."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_FRAMES):
        if (frame := frame and frame.f_back) is None:
            return
        trainer = frame.f_locals.get("self") if frame.f_code.co_name == "compute_loss" else None
        if getattr(trainer, "label_smoother", None) is not None and not getattr(trainer, "compute_loss_func", None):
            raise InputError("label_smoothing_factor would replace the CRF's loss by a cross-entropy; set it to 0")
