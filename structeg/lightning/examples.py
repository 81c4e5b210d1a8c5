"""A user's DataLoader as numbered examples, which can be loaded in any order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.lightning.batches import labelled

_WHY = "EG keeps duals for each example, and visits the examples in its own order"
_SAMPLED = 32  # examples that are loaded twice, to see that they stay the same


class LoaderExamples:
    """Example i is the data set's item `indices[i]`. The loader's order and `drop_last` play no part."""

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
        """These batches of ids, with the loader's own collation and workers. Each `use` keeps its workers."""
        if use not in self._loaders:
            planned: list[list[int]] = []
            self._loaders[use] = self._like_the_users(planned), planned
        loader, planned = self._loaders[use]
        planned[:] = [self.indices[ids].tolist() for ids in batches]
        return iter(loader)

    def _like_the_users(self, batch_sampler: list[list[int]]) -> DataLoader:
        kept = "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"
        options = {name: getattr(self.loader, name) for name in (*kept, "prefetch_factor", "persistent_workers")}
        return DataLoader(self.loader.dataset, batch_sampler=batch_sampler, generator=torch.Generator(), **options)

    def _check_fixed(self) -> None:
        sample = self.indices[:: -(-len(self) // _SAMPLED)].tolist()
        size = self.batch_size
        batches = [sample[begin : begin + size] for begin in range(0, len(sample), size)]
        loader = DataLoader(
            self.loader.dataset, batch_sampler=batches, collate_fn=self.loader.collate_fn, generator=torch.Generator()
        )
        for first, second in zip(loader, loader):
            labelled(first)
            if not _same(first, second):
                raise InputError(
                    f"{_WHY}, so it cannot use a random data set, and the same examples loaded differently twice; "
                    "turn off augmentation, or train with a gradient optimizer"
                )


class Visits:
    """What the trainer iterates in place of the user's loader: the same kind of batches, in the module's order."""

    def __init__(self, examples: LoaderExamples, plan_epoch: Callable[[], list[Array]], steps: int) -> None:
        self.examples = examples
        self._plan_epoch = plan_epoch
        self._length = steps

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[object]:
        yield from self.examples.load(self._plan_epoch(), "training")


def _indices(loader: DataLoader) -> tuple[Array, int]:
    """The data set's items that the loader's sampler gives, and its batch size."""
    by_size = loader.batch_size is not None
    sampler = loader.sampler if by_size else getattr(loader.batch_sampler, "sampler", None)
    batch_size = loader.batch_size or max(map(len, loader.batch_sampler or ()), default=1)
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
    return np.array(first), batch_size


def _same(a: object, b: object) -> bool:
    """Objects of a kind that cannot be compared count as the same."""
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
