"""The dual variables θ of every example, packed without padding, and what else is kept for each example."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array, ranges, starts_of
from structeg.errors import InputError
from structeg.io import files
from structeg.io.files import PathLike
from structeg.io.state import Json, require
from structeg.optim.problem.weights import snapshot
from structeg.optim.ranks import Ranks
from structeg.structures.common.deferred import check_later, finish_checks
from structeg.structures.common.parts import long_zeros
from structeg.structures.contract.base import Structure


class PerExample(NamedTuple):
    """The arrays of `Duals` with these names."""

    step_sizes: Tensor
    visited: Tensor
    offsets: Tensor
    sizes: Tensor


class Mirror:
    """Holds what steps change about each example on an accelerator, so that they never wait for the host.

    While it is open, it is ahead of the arrays of `Duals`. Its tensors never move, so a CUDA graph may hold them.
    """

    def __init__(self, duals: "Duals", device: torch.device) -> None:
        self.duals = duals
        self.tensors = PerExample(*[torch.empty_like(array, device=device) for array in shared_arrays(duals)])
        self.is_open = False

    def open(self) -> PerExample:
        if not self.is_open:
            for tensor, array in zip(self.tensors, shared_arrays(self.duals)):
                tensor.copy_(array.clone(), non_blocking=True)
            self.is_open = True
            self.confirmed = self.duals.visited.copy()  # The device may drop any other example's step.
            self.placed = self.duals.sizes >= 0
            self.most_used = self.duals.used  # of θ, as far as the host knows
            self._used: Tensor | int = self.duals.used
        return self.tensors

    def place(self, ids: Array, sizes: Tensor, most: int) -> None:
        """Give new examples their places in θ. Each counts as `most` parts, until their true number arrives."""
        index = torch.from_numpy(ids).to(sizes.device, non_blocking=True)
        counted = sizes.cumsum(0)
        ends = counted + self._used
        self.tensors.offsets[index] = ends - sizes
        self.tensors.sizes[index] = sizes
        self._used = ends[-1]
        self.placed[ids] = True
        self.most_used += len(ids) * most

        def correct(parts: Array) -> None:
            self.most_used -= len(ids) * most - int(parts)

        check_later(correct, counted[-1])

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            rows = torch.stack([tensor.double() for tensor in self.tensors]).numpy(force=True)
            for name, row in zip(PerExample._fields, rows):
                getattr(self.duals, name)[:] = row
            self.duals.used = int(np.max(self.duals.offsets + self.duals.sizes, initial=self.duals.used))
            finish_checks()


def shared_arrays(duals: "Duals") -> PerExample:
    return PerExample(*[torch.from_numpy(getattr(duals, name)) for name in PerExample._fields])


_ARRAYS = ("offsets", "sizes", "visited", "step_sizes", "priorities", "sample_weights")


class Duals:
    """Example i's θ is `theta[offsets[i] : offsets[i] + sizes[i]]`. It is finite, with 0 for forbidden parts.

    Until its first visit an example has no θ and counts as putting all its mass on the gold structure.
    """

    holds_marginals = False  # Whether `theta` holds μ itself, of no entropy, as Frank-Wolfe and SMO need.
    refactor: Callable[[Structure], Structure] | None = None  # for duals with other parts than the scorer's potentials

    def __init__(self, count: int, device: torch.device, storage: PathLike | None) -> None:
        self.offsets = np.zeros(count, np.int64)
        self.sizes = np.full(count, -1, np.int64)
        self.visited = np.zeros(count, np.bool_)
        self.step_sizes = np.zeros(count)  # ρ
        self.priorities = np.zeros(count)  # for visits, from each example's gap at the last certificate
        self.sample_weights = np.ones(count)
        self._mirror: Mirror | None = None
        self.used = 1  # Padding reads from and writes to entry 0.
        self.edits = 0  # Lets the fused route notice that the marginals which it derived from θ are stale.
        self._folder = None if storage in (None, "cpu") else Path(os.fspath(storage))
        if self._folder is not None and not self._folder.is_dir():
            raise InputError(f"dual_storage must be None, 'cpu' or a folder that exists, got {str(storage)!r}")
        self.theta = torch.zeros(1, dtype=torch.float64, device=device if storage is None else "cpu")

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def mapped(self) -> bool:
        return self._folder is not None

    def reserve(self, ids: Array, sizes: Array) -> None:
        """Make room for the examples that have none yet, and check that the others have kept their size."""
        self.collect()
        new = self.sizes[ids] < 0
        changed = ids[~new & (self.sizes[ids] != sizes)]
        if len(changed):
            raise InputError(
                f"example {changed[0]} had {self.sizes[changed[0]]} parts and now has another number: an id must "
                "always mean the same example, and a mask or lengths must cover all padding"
            )
        ends = self.used + np.cumsum(sizes[new])
        self.offsets[ids[new]] = ends - sizes[new]
        self.sizes[ids[new]] = sizes[new]
        self.used += int(sizes[new].sum())
        self._make_room(self.used, int((self.sizes >= 0).sum()))

    def reserve_on_device(self, ids: Array, rows: Array, mask: Tensor) -> None:
        """Make room for these `rows` of a mask [B,P] without a wait. The caller must notice changed sizes."""
        self.per_example(mask)
        assert self._mirror is not None
        if len(new := np.flatnonzero(rows & ~self._mirror.placed[ids])):
            sizes = mask.sum(1)
            sizes = sizes if len(new) == len(ids) else sizes[torch.from_numpy(new).to(mask.device, non_blocking=True)]
            self._mirror.place(ids[new], sizes, mask.shape[1])
            self._make_room(self._mirror.most_used, int(self._mirror.placed.sum()))

    def replace(self, theta: Tensor, sizes: Array) -> None:
        """Take a θ in which the examples have these sizes, and lie in order after the entry for padding."""
        self.sizes = sizes.copy()
        self.offsets = 1 + np.cumsum(sizes) - sizes
        self.used = len(theta)
        self.theta = theta
        if self.mapped:
            self._move(self.used)
        self.edits += 1

    def per_example(self, like: Tensor) -> PerExample:
        """Return the arrays for steps to change without a wait. The host's own follow at `collect`."""
        if like.is_cpu:
            return shared_arrays(self)
        self._mirror = self._mirror or Mirror(self, like.device)
        return self._mirror.open()

    def note_steps(self, ids: Array) -> None:
        """Count these examples as visited until `collect`, though the device may have dropped their step."""
        if self._ahead is not None:
            self.visited[ids] = True

    def collect(self) -> None:
        """Bring the host's arrays up to date with the accelerator's."""
        if self._mirror is not None:
            self._mirror.close()

    def may_be_unvisited(self, ids: Array) -> bool:
        return not (self.visited if self._ahead is None else self._ahead.confirmed)[ids].all()

    def unvisited(self, ids: Array, device: torch.device) -> Tensor | None:
        """Mark the examples that have had no visit, or return None if the host knows that there is none."""
        if not self.may_be_unvisited(ids):
            return None
        if self._ahead is None:
            return torch.from_numpy(~self.visited[ids]).to(device, non_blocking=True)
        return ~self._ahead.tensors.visited[torch.from_numpy(ids).to(device, non_blocking=True)]

    def read(self, ids: Array, mask: Tensor) -> Tensor:
        """Return θ as float64 [B,P] on the true entries of `mask`. Others, and unvisited rows, are arbitrary."""
        index = self._index(ids, mask).clamp_(max=len(self.theta) - 1)
        return self.theta[index].to(mask.device)

    def write(self, ids: Array, mask: Tensor, theta: Tensor) -> None:
        self.theta[self._index(ids, mask)] = theta.to(self.theta)
        self.edits += 1

    @contextmanager
    def uniform(self) -> Iterator[None]:
        """Let every θ be 0 for a while."""
        theta = self.theta
        self.theta = long_zeros(len(theta), theta.device)
        self.edits += 1
        try:
            yield
        finally:
            self.theta = theta
            self.edits += 1

    def make_uniform(self, step_size: float) -> None:
        """Set every θ to 0."""
        self.theta.zero_()
        self.step_sizes[:] = step_size
        self.priorities[:] = 0.0
        self.edits += 1

    def adopt(self, state: Json, ids: Array, origins: Array) -> None:
        """Copy the duals of `origins[ids]` from a saved state, where it has them at the right size."""
        names = "offsets", "sizes", "visited", "step_sizes"
        offsets, sizes, visited, step_sizes = (state[name].numpy(force=True)[origins[ids]] for name in names)
        fit = visited & (sizes == self.sizes[ids])
        for target, origin, size in zip(self.offsets[ids[fit]].tolist(), offsets[fit].tolist(), sizes[fit].tolist()):
            self.theta[target : target + size] = state["theta"][origin : origin + size]
        self.visited[ids[fit]] = True
        self.step_sizes[ids[fit]] = step_sizes[fit]
        self.edits += 1

    def state_dict(self) -> Json:
        self.collect()
        arrays = {name: torch.from_numpy(getattr(self, name).copy()) for name in _ARRAYS}
        return arrays | {"theta": snapshot(self.theta[: self.used])}

    def load_state_dict(self, state: Json) -> None:
        self._check(state)
        self.collect()
        for name in _ARRAYS:
            setattr(self, name, state[name].numpy(force=True).copy())
        self.used = len(state["theta"])
        self.theta = self.theta[:0]
        self._move(self.used)
        self.theta.copy_(state["theta"])
        self.edits += 1

    def _check(self, state: Json) -> None:
        """Refuse a saved state whose arrays are out of range, since the fused kernels index θ by them."""
        saved = {name: state[name].numpy(force=True) for name in _ARRAYS}
        for name, array in saved.items():
            wanted = getattr(self, name)
            least = -1 if name == "sizes" else 0
            require(
                (array.shape, array.dtype) == (wanted.shape, wanted.dtype), f"the duals' {name} have the wrong shape"
            )
            require(np.isfinite(array).all() and array.min() >= least, f"the duals' {name} are invalid")
        used = len(state["theta"])
        inside = (saved["offsets"] <= used) & (saved["sizes"] <= used - saved["offsets"])
        require(inside.all() and (saved["sizes"][saved["visited"]] >= 0).all(), "the duals' offsets are invalid")

    def _index(self, ids: Array, mask: Tensor) -> Tensor:
        mask = mask.to(self.theta.device)
        if self._ahead is not None and not self.theta.is_cpu:
            offsets = self._ahead.tensors.offsets[torch.from_numpy(ids).to(mask.device, non_blocking=True)] - 1
        else:
            offsets = torch.from_numpy(self.offsets[ids] - 1).to(mask.device, non_blocking=True)
        return mask.cumsum(1).add_(offsets[:, None]).mul_(mask)

    @property
    def _ahead(self) -> Mirror | None:
        return self._mirror if self._mirror is not None and self._mirror.is_open else None

    def _make_room(self, used: int, examples: int) -> None:
        if used > len(self.theta):
            # What the examples so far suggest for all of them, so that θ is seldom copied and never twice too large.
            expected = int(1.05 * used * len(self) / examples)
            self._move(max(used, min(expected, 2 * len(self.theta))))

    def _move(self, size: int) -> None:
        if self._folder is None:
            larger = long_zeros(size, self.theta.device)
        else:
            with tempfile.TemporaryFile(dir=self._folder) as file:  # The mapping keeps the nameless file alive.
                files.reserve(file, 8 * size)
                larger = torch.from_numpy(np.memmap(file, np.float64, "r+", shape=size))
        larger[: len(self.theta)] = self.theta
        self.theta = larger


def local_share(shares: Mapping[int, Json], saved_by: int, ranks: Ranks, examples: int) -> Json:
    """Return this rank's duals from those that `saved_by` ranks have saved, dealt out again if need be."""
    needed = [ranks.rank] if saved_by == ranks.size else range(saved_by)
    if not needed or any(rank not in shares for rank in needed):
        raise InputError("the state lacks a rank's duals; call consolidate_state_dict on every rank to save")
    if saved_by == ranks.size:
        return shares[ranks.rank]
    dealt = Duals(examples, torch.device("cpu"), None)
    drawn = np.zeros(examples, np.int64)
    pieces = [dealt.theta]
    local = ranks.share_of(examples)
    for rank in needed:
        saved = Duals(examples, torch.device("cpu"), None)
        share = shares[rank]
        saved.load_state_dict(share["duals"])
        ids = local[local % saved_by == rank]
        for name in ("sizes", "visited", "step_sizes", "priorities", "sample_weights"):
            getattr(dealt, name)[ids] = getattr(saved, name)[ids]
        drawn[ids] = share["drawn"].numpy(force=True)[ids]
        sizes = saved.sizes[ids].clip(min=0)
        dealt.offsets[ids] = dealt.used + starts_of(sizes)[:-1]
        dealt.used += int(sizes.sum())
        pieces.append(saved.theta[torch.from_numpy(ranges(saved.offsets[ids], sizes))])
    dealt.theta = torch.cat(pieces)
    return {"duals": dealt.state_dict(), "drawn": torch.from_numpy(drawn)}
