"""Counts what decides speed on an accelerator, with CPU tensors that deny being on the CPU."""

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READS = ("_local_scalar_dense", "nonzero", "equal", "masked_select")
FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "sym_", "promote_types", "profiler")


class Counts(TorchDispatchMode):
    """A launch is an operation that is no view, a wait is a read by the host, and `largest` is a result's bytes."""

    launches = triton = waits = largest = 0
    paused = False

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        name = function._schema.name.removeprefix("aten::")
        if not (self.paused or function.is_view or name.startswith(FREE)):
            self.waits += name in READS
            self.launches += name != READS[0]
            self.names.append(name)
            self.largest = max([self.largest] + [leaf.nbytes for leaf in tree_leaves(result) if torch.is_tensor(leaf)])
        return result

    def as_one(self, method, *kinds):
        def counted(*arguments, **options):
            was_paused, self.paused = self.paused, True
            try:
                return method(*arguments, **options)
            finally:
                self.paused = was_paused
                for kind in kinds:
                    setattr(self, kind, getattr(self, kind) + (not was_paused))

        return counted


@contextmanager
def as_accelerator():
    with mock.patch.object(torch.Tensor, "is_cpu", False, create=True):
        yield


@contextmanager
def with_triton():
    """As on CUDA, where Triton's kernels are the default. They run in the interpreter."""
    from structeg import devices

    with as_accelerator(), mock.patch.object(devices, "TRITON_DEVICES", ("cuda", "cpu")):
        yield


@contextmanager
def slow_copies():
    """No copy to the host arrives until something waits for it."""

    class Event:
        is_done = False

        def record(self):
            pass

        def query(self):
            return self.is_done

        def synchronize(self):
            self.is_done = True

    with mock.patch.object(torch.cpu, "Event", Event):
        yield


@contextmanager
def counting():
    counts = Counts()
    reads = {name: counts.as_one(getattr(torch.Tensor, name), "waits") for name in ("numpy", "tolist")}
    with ExitStack() as stack:
        if find_spec("triton"):
            from triton.runtime.interpreter import InterpretedFunction

            run = counts.as_one(InterpretedFunction.run, "launches", "triton")
            stack.enter_context(mock.patch.object(InterpretedFunction, "run", run))
        for context in (as_accelerator(), mock.patch.multiple(torch.Tensor, create=True, **reads), counts):
            stack.enter_context(context)
        yield counts
