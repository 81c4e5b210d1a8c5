"""A feature matrix's linear map in PyTorch, for the general route and for gradient optimizers."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from structeg.arrays import Array, ranges, starts_of
from structeg.devices import free_bytes
from structeg.linear.matrix import FIXED_POINT_STEP, FeatureMatrix, part_counts
from structeg.structures.common.checks import IGNORED
from structeg.structures.contract.base import Structure
from structeg.structures.corpus import Corpus, DeviceInference

CorpusType = TypeVar("CorpusType", bound=Corpus)


class Scorer(nn.Module, ABC, Generic[CorpusType]):
    """A scorer maps example ids to a structure, linearly in `weight`. A subclass arranges the matrix's blocks."""

    def __init__(self, matrix: FeatureMatrix, corpus: CorpusType, weights: Array) -> None:
        super().__init__()
        self.matrix = matrix
        self.corpus = corpus
        self.weight = nn.Parameter(torch.from_numpy(weights))
        self.sparse = True  # Gradients on the CPU hold only the rows in use.
        self.backend: str | None = None  # for a structure that has a choice of them
        self._resident: dict[str, Tensor | None] = {}

    @abstractmethod
    def structure(self, ids: Array, blocks: list[Tensor]) -> Structure:
        """Return the structure whose scores are these blocks, each [B, most items, height, K] and padded with 0."""

    @abstractmethod
    def gold(self, ids: Array) -> Tensor: ...

    def forward(self, ids: Array, dense: Tensor | None = None) -> Structure:
        """Score these examples. `dense` [items, D] replaces the matrix's inputs, for an encoder in training."""
        return self.structure(ids, [self._block(block, ids, dense) for block in range(len(self.matrix.heights))])

    @torch.no_grad()
    def example(self, i: int, sharpness: float) -> Structure:
        """Return one example's distribution under its scores times `sharpness`, without a graph."""
        ids = np.array([i])
        return self.structure(
            ids, [self._block(block, ids, None) * sharpness for block in range(len(self.matrix.heights))]
        )

    def device_inference(self) -> DeviceInference | None:
        """Return what the device route needs, or None for a structure that has no such route."""
        return None

    def resident(self, field: str) -> Tensor:
        """Return one of the matrix's arrays, on the weights' device."""
        if (whole := self._resident.get(field)) is None:
            whole = self._resident[field] = self.tensor(getattr(self.matrix, field))
        return whole

    def forget_resident(self) -> None:
        """Drop the arrays' copies on the device, after the matrix has changed in place."""
        self._resident.clear()

    def dual_sizes(self) -> Array:
        """Return the number of parts that each example has on the general route."""
        return part_counts(self.matrix)

    def dense_rows(self, ids: Array) -> Array:
        starts = self.matrix.dense_starts
        return ranges(starts[ids], starts[ids + 1] - starts[ids])

    def dense_scores(self, ids: Array, inputs: Tensor) -> Tensor:
        """Return what these examples' dense inputs add to the first block's items."""
        return inputs @ self.dense_weights(int(self.matrix.heights[0]))

    def dense_weights(self, height: int) -> Tensor:
        """Return the dense inputs' weights, [D, height × K]."""
        size = self.matrix.dense.shape[1]
        last_rows = self.tensor(np.arange(len(self.weight) - size * height, len(self.weight)))
        return embedding(last_rows, self.weight, sparse=self.sparse and self.weight.is_cpu).view(size, -1)

    def sizes(self, block: int, ids: Array) -> Array:
        return self.matrix.items[block, ids + 1] - self.matrix.items[block, ids]

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.weight.device, non_blocking=True)

    def padded(self, values: Array, starts: Array, ids: Array, padding: float = IGNORED) -> Tensor:
        """Return each example's run of `values`, padded to [B, longest, ...]."""
        sizes = starts[ids + 1] - starts[ids]
        rows = np.full((len(ids), sizes.max(), *values.shape[1:]), padding, np.result_type(values, padding))
        rows[np.arange(sizes.max()) < sizes[:, None]] = values[ranges(starts[ids], sizes)]
        return self.tensor(rows)

    def _rows_of(self, field: str, index: Array) -> Tensor:
        """Index one of the matrix's arrays. It stays on an accelerator if it takes at most half the free memory."""
        array = getattr(self.matrix, field)
        device = self.weight.device
        if device.type == "cpu":
            return self.tensor(array[index])
        if field not in self._resident:
            fits = array.nbytes <= free_bytes(device) / 2
            self._resident[field] = self.tensor(array) if fits else None
        whole = self._resident[field]
        return self.tensor(array[index]) if whole is None else whole[self.tensor(index)]

    def _block(self, block: int, ids: Array, dense: Tensor | None) -> Tensor:
        sizes = self.sizes(block, ids)
        items = ranges(self.matrix.items[block, ids], sizes)
        height = int(self.matrix.heights[block])
        scores = self._sparse_scores(items, height)  # [items, height, K]
        if block == 0 and self.matrix.dense.shape[1]:
            inputs = self._dense_inputs(ids) if dense is None else dense
            inputs = inputs.to(self.weight.device).to(self.weight.dtype)
            scores = scores + self.dense_scores(ids, inputs).view(scores.shape)
        most = int(sizes.max())
        slots = self.tensor(ranges(np.arange(len(ids)) * most, sizes))
        padded = scores.new_zeros(len(ids) * most, *scores.shape[1:]).index_copy(0, slots, scores)
        return padded.unflatten(0, (len(ids), most))

    def _sparse_scores(self, items: Array, height: int) -> Tensor:
        matrix = self.matrix
        counts = matrix.pointers[items + 1] - matrix.pointers[items]
        places = ranges(matrix.pointers[items], counts)
        rows = (self._rows_of("attributes", places) + self.tensor(np.arange(height)[:, None])).flatten()
        values = self._rows_of("values", places).repeat(height) if len(matrix.values) else None
        bags = self.tensor(starts_of(np.tile(counts, height))[:-1])
        sparse = self.sparse and self.weight.is_cpu
        scores = embedding_bag(rows, self.weight, bags, mode="sum", sparse=sparse, per_sample_weights=values)
        return scores.view(height, len(items), self.weight.shape[1]).transpose(0, 1)

    def _dense_inputs(self, ids: Array) -> Tensor:
        stored = self._rows_of("dense", self.dense_rows(ids))
        return stored if stored.is_floating_point() else stored.float() * FIXED_POINT_STEP
