"""Counts what decides speed on an accelerator, with CPU tensors that deny being on the CPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READS = ("_local_scalar_dense", "nonzero", "equal", "masked_select")
FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "sym_")


class Counts(TorchDispatchMode):
    """A launch is an operation that is no view, a wait is a read by the host, and `largest` is a result's bytes."""

    launches = waits = largest = 0
    paused = False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        name = function._schema.name.removeprefix("aten::")
        if not (self.paused or function.is_view or name.startswith(FREE)):
            self.waits += name in READS
            self.launches += name != READS[0]
            self.largest = max([self.largest] + [leaf.nbytes for leaf in tree_leaves(result) if torch.is_tensor(leaf)])
        return result

    def as_one(self, method, kind):
        def counted(*arguments, **options):
            was_paused, self.paused = self.paused, True
            try:
                return method(*arguments, **options)
            finally:
                self.paused = was_paused
                setattr(self, kind, getattr(self, kind) + (not was_paused))

        return counted


@contextmanager
def as_accelerator():
    with mock.patch.object(torch.Tensor, "is_cpu", False, create=True):
        yield


@contextmanager
def counting():
    counts = Counts()
    reads = {name: counts.as_one(getattr(torch.Tensor, name), "waits") for name in ("numpy", "tolist")}
    with as_accelerator(), mock.patch.multiple(torch.Tensor, create=True, **reads), counts:
        yield counts
