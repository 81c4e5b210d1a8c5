"""Watches Triton's interpreter for what only a GPU would show: races, and addresses outside a launch's tensors.

The interpreter runs one program after another with all lanes in step, so a kernel that lacks a barrier still gives the
right result there. Two accesses to one address conflict unless both read or both are atomic. Within a program a
barrier between them settles that, and between programs nothing does.
"""

import functools
import inspect
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

READ, WRITE, ATOMIC = KINDS = "read", "write", "atomic"
NOBODY, SEVERAL = -1, -2


class Race(AssertionError):
    pass


class Storage:
    """For each kind of access and each byte offset: which program last made one, and after how many barriers."""

    def __init__(self, storage):
        self.begin, self.size = storage.data_ptr(), storage.nbytes()
        self.programs = {kind: np.full(self.size, NOBODY, np.int32) for kind in KINDS}
        self.barriers = {kind: np.zeros(self.size, np.int32) for kind in KINDS}

    def access(self, kind, offsets, program, barriers):
        for other in KINDS:
            if other != kind or kind == WRITE:
                earlier = self.programs[other][offsets]
                if ((earlier != NOBODY) & (earlier != program)).any():
                    raise Race(f"a {kind} meets another program's {other}")
                if ((earlier == program) & (self.barriers[other][offsets] == barriers)).any():
                    raise Race(f"a {kind} follows a {other} with no barrier between")
        earlier = self.programs[kind][offsets]
        self.programs[kind][offsets] = np.where((earlier == NOBODY) | (earlier == program), program, SEVERAL)
        self.barriers[kind][offsets] = barriers


class Watch:
    launches = barriers = 0

    def launch(self, _, arguments, options):
        storages = [leaf.untyped_storage() for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
        self.storages = [Storage(storage) for storage in {storage.data_ptr(): storage for storage in storages}.values()]
        self.launches += 1

    def barrier(self, _):
        self.barriers += 1

    def access(self, kind, builder, pointers, mask, values=None):
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[live].astype(np.int64)
        if not len(addresses):
            return
        owner = next((storage for storage in self.storages if 0 <= addresses[0] - storage.begin < storage.size), None)
        if owner is None or addresses.min() < owner.begin or addresses.max() >= owner.begin + owner.size:
            raise Race(f"a {kind} is outside the launch's tensors")
        if kind == WRITE and len(np.unique(addresses)) < len(addresses):
            stored = np.broadcast_to(values.data, live.shape)[live].tolist()
            if len(set(zip(addresses.tolist(), map(repr, stored)))) > len(np.unique(addresses)):
                raise Race("one write gives an address two values")
        program = int(np.ravel_multi_index(builder.grid_idx, builder.grid_dim))
        owner.access(kind, addresses - owner.begin, program, self.barriers)


def _preceded(owner, name, record):
    original = getattr(owner, name)

    def method(*arguments, **options):
        record(*arguments)
        return original(*arguments, **options)

    return mock.patch.object(owner, name, method)


@contextmanager
def watching():
    watch, builder = Watch(), interpreter.InterpreterBuilder
    with (
        _preceded(interpreter.GridExecutor, "_init_args_hst", watch.launch),
        _preceded(builder, "create_barrier", watch.barrier),
        _preceded(builder, "create_masked_load", lambda b, at, mask, *_: watch.access(READ, b, at, mask)),
        _preceded(builder, "create_masked_store", lambda b, at, v, mask, *_: watch.access(WRITE, b, at, mask, v)),
        _preceded(builder, "create_atomic_rmw", lambda b, _, at, v, mask, *__: watch.access(ATOMIC, b, at, mask)),
    ):
        yield watch


def quicken():
    """The interpreter searches Triton's modules again at each call within a kernel, which is most of its time."""
    searched = set()
    patch_lang, run = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def once_a_launch(function):
        languages = _languages(function)
        if not languages or languages not in searched:
            searched.add(languages)
            return patch_lang(function)

    def launch(*arguments, **options):
        searched.clear()
        with np.errstate(all="ignore"):
            return run(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once_a_launch, launch


@functools.cache
def _languages(function):
    modules = filter(inspect.ismodule, function.__globals__.values())
    return frozenset(module.__name__ for module in modules if module.__name__.startswith("triton.language"))
