"""A user's network and DataLoader as a training set. A backbone's outputs are cached, so it runs once an example."""

import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import MappingKey, PyTree, tree_flatten_with_path, tree_leaves, tree_unflatten

from structeg.arrays import Array, in_batches
from structeg.errors import InputError
from structeg.io import files
from structeg.models.custom.batches import Labelled, LoaderExamples, labelled
from structeg.models.custom.examples import TextExamples
from structeg.models.custom.network import evaluating
from structeg.models.training_set import TrainingSet
from structeg.optim.batch import Closure, flat_mask
from structeg.optim.ranks import Ranks
from structeg.structures.common.checks import IGNORED
from structeg.structures.contract.base import Structure
from structeg.structures.contract.conditioning import BatchEvidence

_FILE_BYTES = 2**28
_CHECKED = 8  # examples, which the backbone sees a second time in other company
_TEXT_BATCH = 256  # sentences whose attributes are scored at once, where no backbone bounds a batch


@dataclass
class SplitNetwork:
    """A user's modules. EG trains the `head` among the scorer's parameters, after an optimizer may have trained all."""

    scorer: nn.Module
    backbone: nn.Module | None
    head_names: list[str] | None  # of the scorer's submodules or parameters; None for all
    forward: Callable[[object], Structure]  # through both
    encode: Callable[[object], object]  # through the backbone alone

    def __post_init__(self) -> None:
        named = [(name, parameter) for name, parameter in self.scorer.named_parameters() if parameter.requires_grad]
        in_head = set(dict(named)) if self.head_names is None else set()
        for part in self.head_names or ():
            inside = [name for name, _ in named if name == part or name.startswith(f"{part}.")]
            if not inside:
                known = ", ".join(dict.fromkeys(name.partition(".")[0] for name, _ in named))
                raise InputError(f"head names {part!r}, but the scorer's trainable parts are {known}")
            in_head.update(inside)
        self.head: list[tuple[str, Tensor]] = [pair for pair in named if pair[0] in in_head]
        self.others: list[Tensor] = [parameter for name, parameter in named if name not in in_head]
        if self.backbone is not None:
            self.others += [parameter for parameter in self.backbone.parameters() if parameter.requires_grad]

    @property
    def parameters(self) -> list[Tensor]:
        """All that gradient steps train. The head comes last."""
        return [*self.others, *(parameter for _, parameter in self.head)]

    @contextmanager
    def held_fixed(self) -> Iterator[None]:
        """Switch dropout off for a while, and keep no graph for the parameters outside the head."""
        for parameter in self.others:
            parameter.requires_grad_(False)
        try:
            with evaluating(self.scorer), evaluating(self.backbone or self.scorer):
                yield
        finally:
            for parameter in self.others:
                parameter.requires_grad_(True)

    @contextmanager
    def restoring_head(self) -> Iterator[None]:
        """Put the head's values back afterwards."""
        values = [parameter.detach().clone() for _, parameter in self.head]
        try:
            yield
        finally:
            with torch.no_grad():
                for (_, parameter), value in zip(self.head, values):
                    parameter.copy_(value)


class Store:
    """Allocates arrays in memory up to so many bytes, and after that in mapped files that have no name."""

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
        taken, self._mapped = self._mapped[:size], self._mapped[-(-size // 64) * 64 :]
        return taken.view(dtype).reshape(shape)

    def copy(self, array: Array) -> Array:
        kept = self.empty(array.shape, array.dtype)
        kept[...] = array
        return kept


class _Kept:
    """One batch of tensors, in any nest of tuples and dicts."""

    def __init__(self, outputs: object, count: int, store: Store) -> None:
        with_paths, self.nest = tree_flatten_with_path(outputs)
        leaves = [leaf for _, leaf in with_paths]
        self.paddings = [-1 if path[-1:] == (MappingKey("attributes"),) else 0 for path, _ in with_paths]
        self.stays_on_cpu = [isinstance(leaf, Tensor) and leaf.device.type == "cpu" for leaf in leaves]
        for leaf in leaves:
            if leaf is not None and not (isinstance(leaf, Tensor) and leaf.shape[:1] == (count,)):
                found = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
                raise InputError(f"a backbone must return tensors with a row for each of {count} examples, got {found}")
        self.arrays = [None if leaf is None else store.copy(leaf.to_dense().numpy(force=True)) for leaf in leaves]

    def rebuilt(self, arrays: Sequence[Array | None], device: torch.device) -> PyTree:
        """Put copies of these arrays into the batch's nest, since a scorer may change its inputs in place."""
        tensors = [
            None if array is None else torch.from_numpy(array).to("cpu" if stays else device, copy=True)
            for array, stays in zip(arrays, self.stays_on_cpu)
        ]
        return tree_unflatten(tensors, self.nest)


class TrainingCache:
    """Gives any examples as a batch. Zeros pad the outputs, −1 any `attributes`, and −100 the gold labels."""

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
        """Give the batches as they came."""
        for ids, kept in self._batches:
            gold, weight, inputs = kept.rebuilt(kept.arrays, self.device)
            yield ids, Labelled(inputs, gold, weight)

    def batch(self, ids: Array) -> Labelled:
        places = [self._places[i] for i in ids.tolist()]
        first = places[0][0]
        arrays: list[Array | None] = [None] * len(first.arrays)
        for leaf, padding in enumerate([IGNORED, *first.paddings[1:]]):
            if first.arrays[leaf] is not None:
                arrays[leaf] = _stacked([cast(Array, kept.arrays[leaf])[row] for kept, row in places], padding)
        gold, weight, inputs = first.rebuilt(arrays, self.device)
        return Labelled(inputs, gold, weight)


def _stacked(rows: list[Array], padding: int) -> Array:
    shape = np.max([row.shape for row in rows], 0).astype(int)
    dtype = np.int64 if padding == IGNORED else rows[0].dtype
    batch = np.full((len(rows), *shape), padding, dtype)
    for number, row in enumerate(rows):
        batch[number : number + 1][(slice(None), *[slice(size) for size in row.shape])] = row
    return batch


class ValidationCache:
    """Keeps a backbone's outputs by a batch's place in its loader, for as long as the same inputs come there."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._batches: dict[tuple[int, int], tuple[bytes, _Kept]] = {}

    def outputs(self, place: tuple[int, int], batch: Labelled, encode: Callable[[object], object]) -> object:
        digest = _digest(batch.inputs)
        if place in self._batches:
            known, kept = self._batches[place]
            return kept.rebuilt(kept.arrays, batch.gold.device) if known == digest else encode(batch.inputs)
        outputs = encode(batch.inputs)
        if digest is not None:
            self._batches[place] = digest, _Kept(outputs, len(batch.gold), self.store)
        return outputs


def _digest(inputs: object) -> bytes | None:
    """Return a digest of a batch's inputs, or None if they are of a kind that cannot be compared."""
    digest = hashlib.blake2b()
    for leaf in tree_leaves(dict(inputs) if isinstance(inputs, Mapping) else inputs):
        if isinstance(leaf, Tensor):
            digest.update(str(leaf.shape).encode())
            digest.update(leaf.to_dense().flatten().contiguous().view(torch.uint8).numpy(force=True).data)
        elif isinstance(leaf, str | int | float | None):
            digest.update(repr(leaf).encode())
        else:
            return None
    return digest.digest()


class ScorerSet(TrainingSet):
    """The examples as the scorer takes them: on its device, and through the backbone, whose outputs are cached."""

    def __init__(
        self,
        network: SplitNetwork,
        examples: LoaderExamples,
        ranks: Ranks,
        transfer: Callable[[object], object],
        new_store: Callable[[], Store],
    ) -> None:
        """Take the examples. `transfer` does to a batch what the trainer does before a step."""
        self.network = network
        self.examples = examples
        self.ranks = ranks
        self.transfer = transfer
        self.new_store = new_store
        dataset = examples.loader.dataset
        self.texts = dataset if isinstance(dataset, TextExamples) else None
        evidence = {} if self.texts is None or self.texts.gold is None else self.texts.gold.evidence
        self.evidence = {i: evidence[index] for i, index in enumerate(examples.indices.tolist()) if index in evidence}
        self.cache: TrainingCache | None = None
        self.dev_cache: ValidationCache | None = None
        self.offered: list[tuple[Labelled, BatchEvidence | None]] = []  # the trainer's batches for the next step
        self.take_weights: Callable[[Array, Tensor | Array], None] | None = None  # It is told the sample weights.

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, ids: Array) -> tuple[Closure, Tensor]:
        inputs, gold, weight = self.offered.pop()[0] if self.offered else self.labelled(ids)
        if self.texts is not None and self.texts.weights is not None:  # These are on the host, so a GPU need not wait.
            self._note_weights(ids, self.texts.weights[self.examples.indices[ids]])
        else:
            self._note_weights(ids, weight)
        return partial(self.network.scorer, inputs), gold

    def scored_batches(self, ids: Array) -> Iterator[tuple[Structure, Tensor, Array]]:
        for batch_ids, (inputs, gold, weight) in self.all_batches():
            self._note_weights(batch_ids, weight)
            yield self.network.scorer(inputs), gold, batch_ids

    def labelled(self, ids: Array) -> Labelled:
        """Return some of this process's examples as one batch."""
        return self._fetched(ids) if self.cache is None else self.cache.batch(ids)

    def scored(self, ids: Array) -> Structure:
        """Return the structure of some of this process's examples."""
        inputs = self.labelled(ids).inputs
        return self.network.forward(inputs) if self.cache is None else self.network.scorer(inputs)

    def all_batches(self) -> Iterator[tuple[Array, Labelled]]:
        """Give each of this process's examples once. Sentences of like length go together, where that is known."""
        return self._loaded(self.examples.batch_size) if self.cache is None else iter(self.cache)

    def in_bulk(self) -> Iterator[tuple[Array, Labelled]]:
        """Give each of this process's examples once, in larger batches where those are known to be small."""
        is_small = self.cache is None and self.texts is not None and self.texts.ids is None and not self.network.others
        return self._loaded(_TEXT_BATCH) if is_small else self.all_batches()

    @torch.no_grad()
    def encode_again(self, ids: Array) -> None:
        """Run the backbone on this process's examples, and check that its outputs can be regrouped."""
        self.store = self.new_store()
        if self.network.backbone is None:
            return
        encode = self.network.encode
        self.cache = None
        cache = TrainingCache(self.store, self.ranks.device)
        for batch_ids, batch in self.all_batches():
            cache.add(batch_ids, batch._replace(inputs=encode(batch.inputs)))
        self.cache = cache
        self.dev_cache = ValidationCache(self.store)
        if not len(ids):
            return
        sample = ids[:: math.ceil(len(ids) / _CHECKED)]
        both = encode(self._fetched(sample).inputs), cache.batch(sample).inputs
        fresh, cached = (self.network.scorer(inputs).log_partition() for inputs in both)
        if not torch.allclose(fresh, cached, rtol=2e-2, atol=2e-2 * float(fresh.abs().max()), equal_nan=True):
            raise InputError(
                "an example's scores depend on its batch or its padding, so the backbone's outputs cannot be "
                "cached; they must be batch first, with a mask that is 0 for padding, and the same at each call"
            )

    @torch.no_grad()
    def count_parts(self, ids: Array) -> Array:
        """Count the parts of these examples' structures, by scoring them."""
        counts = [np.zeros(0, np.int64)]
        for batch in in_batches(ids, self.examples.batch_size):
            counts.append(flat_mask(self.network.forward(self._fetched(batch).inputs)).sum(1).numpy(force=True))
        return np.concatenate(counts)

    def _fetched(self, ids: Array) -> Labelled:
        return labelled(self.transfer(next(self.examples.fetch([ids]))))

    def _loaded(self, size: int) -> Iterator[tuple[Array, Labelled]]:
        ids = self.ranks.share_of(len(self))
        if self.texts is not None:
            ids = ids[np.argsort(-self.texts.lengths[self.examples.indices[ids]], kind="stable")]
        batches = in_batches(ids, size)
        for batch_ids, batch in zip(batches, self.examples.load(batches, "certificate")):
            yield batch_ids, labelled(self.transfer(batch))

    def _note_weights(self, ids: Array, weight: Tensor | Array | None) -> None:
        if weight is not None and self.take_weights is not None:
            self.take_weights(ids, weight)
