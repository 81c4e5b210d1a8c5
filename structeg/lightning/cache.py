"""A backbone's outputs, kept so that it runs once for each example."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io import files
from structeg.lightning.batches import Labelled
from structeg.structures.contract.checks import IGNORED

_FILE_BYTES = 2**28


class Store:
    """Arrays in memory up to so many bytes, and after that in mapped files that have no name."""

    def __init__(self, most_bytes: int, folder: str) -> None:
        self.room = most_bytes
        self.folder = folder
        self._mapped: Array = np.empty(0, np.uint8)

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        size = int(np.prod(shape)) * dtype.itemsize
        if size <= self.room:
            self.room -= size
            return np.empty(shape, dtype)
        if size > len(self._mapped):
            with files.writing(self.folder):
                os.makedirs(self.folder, exist_ok=True)
                with tempfile.TemporaryFile(dir=self.folder) as file:
                    files.reserve(file, max(size, _FILE_BYTES))
                    self._mapped = np.asarray(np.memmap(file, np.uint8, "r+"))
        own, self._mapped = self._mapped[:size], self._mapped[-(-size // 64) * 64 :]
        return own.view(dtype).reshape(shape)

    def copy(self, array: Array) -> Array:
        kept = self.empty(array.shape, array.dtype)
        kept[...] = array
        return kept


class _Kept:
    """One batch of tensors, in any nest of tuples and dicts."""

    def __init__(self, outputs: object, count: int, store: Store) -> None:
        leaves, self.nest = tree_flatten(outputs)
        for leaf in leaves:
            if leaf is not None and not (isinstance(leaf, Tensor) and leaf.shape[:1] == (count,)):
                found = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
                raise InputError(f"a backbone must return tensors with a row for each of {count} examples, got {found}")
        self.arrays = [None if leaf is None else store.copy(leaf.to_dense().numpy(force=True)) for leaf in leaves]

    def rebuilt(self, arrays: Sequence[Array | None], device: torch.device) -> Any:
        """They are copied, since a scorer may change its inputs in place."""
        tensors = [None if array is None else torch.from_numpy(array).to(device, copy=True) for array in arrays]
        return tree_unflatten(tensors, self.nest)


class TrainingCache:
    """Gives any examples as a batch. Zeros pad the outputs, and −100 the gold labels."""

    def __init__(self, store: Store, device: torch.device) -> None:
        self.store = store
        self.device = device
        self._batches: list[tuple[Array, _Kept]] = []
        self._places: dict[int, tuple[_Kept, int]] = {}

    def add(self, ids: Array, batch: Labelled) -> None:
        kept = _Kept((batch.gold, batch.weight, batch.inputs), len(ids), self.store)
        self._batches.append((ids, kept))
        self._places |= {i: (kept, row) for row, i in enumerate(ids.tolist())}

    def __iter__(self) -> Iterator[tuple[Array, Labelled]]:
        """The batches as they came."""
        for ids, kept in self._batches:
            gold, weight, inputs = kept.rebuilt(kept.arrays, self.device)
            yield ids, Labelled(inputs, gold, weight)

    def batch(self, ids: Array) -> Labelled:
        places = [self._places[i] for i in ids.tolist()]
        first = places[0][0]
        arrays = [
            None if array is None else _stacked([kept.arrays[leaf][row] for kept, row in places], leaf == 0)  # type: ignore[index]
            for leaf, array in enumerate(first.arrays)
        ]
        gold, weight, inputs = first.rebuilt(arrays, self.device)
        return Labelled(inputs, gold, weight)


def _stacked(rows: list[Array], is_gold: bool) -> Array:
    shape = np.max([row.shape for row in rows], 0).astype(int)
    dtype = np.int64 if is_gold else rows[0].dtype
    batch = np.full((len(rows), *shape), IGNORED if is_gold else 0, dtype)
    for number, row in enumerate(rows):
        batch[number : number + 1][(slice(None), *[slice(size) for size in row.shape])] = row
    return batch


class ValidationCache:
    """By a batch's place in its loader. It serves only while the same inputs come there."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._batches: dict[tuple[int, int], tuple[bytes, _Kept]] = {}

    def outputs(self, place: tuple[int, int], batch: Labelled, encode: Callable[[Any], Any]) -> Any:
        digest = _digest(batch.inputs)
        if place in self._batches:
            known, kept = self._batches[place]
            return kept.rebuilt(kept.arrays, batch.gold.device) if known == digest else encode(batch.inputs)
        outputs = encode(batch.inputs)
        if digest is not None:
            self._batches[place] = digest, _Kept(outputs, len(batch.gold), self.store)
        return outputs


def _digest(inputs: object) -> bytes | None:
    """None for inputs of a kind that cannot be compared."""
    digest = hashlib.blake2b()
    for leaf in tree_leaves(dict(inputs) if hasattr(inputs, "keys") else inputs):  # type: ignore[call-overload]
        if isinstance(leaf, Tensor):
            digest.update(str(leaf.shape).encode())
            digest.update(leaf.to_dense().flatten().contiguous().view(torch.uint8).numpy(force=True).data)
        elif isinstance(leaf, str | int | float | None):
            digest.update(repr(leaf).encode())
        else:
            return None
    return digest.digest()
