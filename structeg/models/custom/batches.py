"""Takes a user's batches apart, and loads them in any order.

A batch is (inputs, gold), (inputs, gold, weight), or a dict with `labels` and perhaps `weight`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from structeg.arrays import Array, in_batches
from structeg.errors import InputError
from structeg.models.custom.examples import Incomplete
from structeg.structures.contract.base import Structure
from structeg.structures.contract.conditioning import BatchEvidence, incomplete_losses

_WHY = "EG keeps duals for each example, and visits the examples in its own order"
_SAMPLED = 32  # examples that are loaded twice, to see that they stay the same


class Labelled(NamedTuple):
    inputs: object
    gold: Tensor
    weight: Tensor | None


def losses_of(structure: Structure, batch: Labelled, evidence: BatchEvidence | None, objective: str) -> Tensor:
    """Return a scored batch's losses [B], under its `evidence` in the rows whose labels are incomplete."""
    losses = as_structure(structure).loss(batch.gold, objective)
    if evidence is None:
        return losses
    return incomplete_losses(structure, evidence, objective).to(losses.dtype).where(evidence.is_incomplete, losses)


def as_structure(scored: object) -> Structure:
    """Refuse what a scorer has returned, unless it is a structure."""
    if not isinstance(scored, Structure):
        raise InputError(f"the scorer must return a structure such as LinearChain, got {type(scored).__name__}")
    return scored


def evidence_in(batch: object) -> BatchEvidence | None:
    """Return the evidence of a batch of a data module's, if some of its labels are incomplete."""
    found = batch.get("evidence") if isinstance(batch, Mapping) else None
    return found.evidence if isinstance(found, Incomplete) else None


def labelled(batch: object) -> Labelled:
    """Take a batch of any of the three forms apart. Where labels are incomplete, the gold has them filled in."""
    if isinstance(batch, Mapping) and "labels" in batch:
        gold = batch["labels"] if evidence_in(batch) is None else batch["evidence"].completed
        return Labelled(inputs_of(batch), gold, batch.get("weight"))
    if isinstance(batch, tuple | list) and len(batch) in (2, 3):
        return Labelled(batch[0], batch[1], batch[2] if len(batch) == 3 else None)
    found = f"{len(batch)} items" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
    found = f"the keys {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else found
    raise InputError(f"a batch must be a pair (inputs, gold), that with a weight, or a dict with labels; got {found}")


def inputs_of(batch: object) -> object:
    """Return the inputs of a batch that need have no labels."""
    if isinstance(batch, Mapping):
        of_gold = ("labels", "weight") if evidence_in(batch) is None else ("labels", "weight", "evidence")
        inputs = {name: value for name, value in batch.items() if name not in of_gold}
        if isinstance(inputs.get("lengths"), np.ndarray):  # As an array, DDP leaves them on the CPU.
            inputs["lengths"] = torch.from_numpy(inputs["lengths"])
        return inputs
    return batch[0] if isinstance(batch, tuple | list) else batch


def without_half(outputs: object) -> object:
    """Return a backbone's outputs in float32, where autocast has made them coarser."""
    halves = torch.float16, torch.bfloat16
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in halves else tensor, outputs)


class LoaderExamples:
    """A DataLoader as numbered examples. Example i is the item `indices[i]`, whatever the loader's order."""

    def __init__(self, loader: object) -> None:
        if not isinstance(loader, DataLoader):
            raise InputError(f"EGModule trains from one DataLoader of (inputs, gold), got {type(loader).__name__}")
        if isinstance(loader.dataset, IterableDataset):
            raise InputError(f"{_WHY}, so it cannot use an iterable data set; give one with __len__ and __getitem__")
        if loader.batch_sampler is None:
            raise InputError(f"{_WHY}, so the loader must make the batches; give it a batch_size")
        self.loader = loader
        self.indices, self.batch_size = _indices(loader)
        self._loaders: dict[str, tuple[DataLoader, list[list[int]]]] = {}
        self._check_fixed()

    def __len__(self) -> int:
        return len(self.indices)

    def load(self, batches: Iterable[Array], use: str) -> Iterator[object]:
        """Load these batches of ids with the loader's own collation and workers. Each `use` keeps its workers."""
        if use not in self._loaders:
            planned: list[list[int]] = []
            self._loaders[use] = self._like_the_users(planned), planned
        loader, planned = self._loaders[use]
        planned[:] = [self.indices[ids].tolist() for ids in batches]
        return iter(loader)

    def fetch(self, batches: Iterable[Array]) -> Iterator[object]:
        """Load a few batches of ids in this process, without workers."""
        loader = self.loader
        sampler = [self.indices[ids].tolist() for ids in batches]
        return iter(
            DataLoader(loader.dataset, batch_sampler=sampler, collate_fn=loader.collate_fn, generator=torch.Generator())
        )

    def _like_the_users(self, batch_sampler: list[list[int]]) -> DataLoader:
        kept = "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"
        options = {name: getattr(self.loader, name) for name in (*kept, "prefetch_factor", "persistent_workers")}
        return DataLoader(self.loader.dataset, batch_sampler=batch_sampler, generator=torch.Generator(), **options)

    def _check_fixed(self) -> None:
        batches = in_batches(np.arange(len(self))[:: math.ceil(len(self) / _SAMPLED)], self.batch_size)
        for first, second in zip(self.fetch(batches), self.fetch(batches)):
            labelled(first)
            if not _same(first, second):
                raise InputError(
                    f"{_WHY}, so it cannot use a random data set, and the same examples loaded differently twice; "
                    "turn off augmentation, or train with a gradient optimizer"
                )


def _indices(loader: DataLoader) -> tuple[Array, int]:
    """Return the data set's items that the loader's sampler gives, and its batch size."""
    by_size = loader.batch_size is not None
    sampler = loader.sampler if by_size else getattr(loader.batch_sampler, "sampler", None)
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if not isinstance(loader.batch_sampler, BatchSampler):
        batch_size = max(map(len, loader.batch_sampler or ()), default=1)
    if isinstance(sampler, DistributedSampler):  # EG shares the examples out itself.
        first = second = list(range(len(loader.dataset)))  # type: ignore[arg-type]
    else:
        with torch.random.fork_rng([]):
            first, second = (
                sorted(map(int, chain.from_iterable(loader.batch_sampler or ()) if sampler is None else sampler))
                for _ in range(2)
            )
    if first != second or len(set(first)) < len(first):
        raise InputError(f"{_WHY}, so it cannot use a sampler that draws a random set of them; use shuffle=True")
    if not first:
        raise InputError("the loader has no examples")
    return np.array(first), batch_size or 1


def _same(a: object, b: object) -> bool:
    """Tell whether two batches are equal. Objects of a kind that cannot be compared count as equal."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        a, b = (tensor if tensor.layout == torch.strided else tensor.to_dense() for tensor in (a, b))
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    if isinstance(a, str | bytes | int | float):
        return a == b or a != a
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, Sequence) and isinstance(b, Sequence):
        return len(a) == len(b) and all(map(_same, a, b))
    return True
