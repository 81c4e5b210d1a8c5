"""The scorers of the built-in models, on the general route: a `Design`'s linear map in PyTorch. Internal."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from structeg.data.design import part_counts, ranges, starts_of
from structeg.kernels.cpu.chain_examples import Chains
from structeg.kernels.cpu.class_examples import Classes
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.structures.base import Structure
from structeg.structures.chain import LinearChain
from structeg.structures.checks import IGNORED
from structeg.structures.multiclass import Multiclass


class Scorer(nn.Module, ABC):
    """From example ids to a structure, linearly in `weight`. A subclass arranges the design's blocks."""

    corpus: Any

    def __init__(self, design: Design, corpus: Any, rows: int) -> None:
        super().__init__()
        self.design, self.corpus = design, corpus
        self.weight = nn.Parameter(torch.from_numpy(np.zeros((rows, 1 if design.packed else design.columns))))
        self.sparse = True  # Gradients on the CPU hold only the rows in use.

    @abstractmethod
    def structure(self, ids: Array, blocks: list[Tensor]) -> Structure[Any]:
        """The structure whose scores are these blocks, each [B, most items, height, K] and padded with 0."""

    @abstractmethod
    def gold(self, ids: Array) -> Tensor: ...

    def forward(self, ids: Array, dense: Tensor | None = None) -> Structure[Any]:
        """`dense` [items, D] replaces the design's dense inputs, for an encoder that is being trained."""
        return self.structure(ids, [self._block(block, ids, dense) for block in range(len(self.design.heights))])

    def dual_sizes(self) -> Array:
        """The number of parts that each example has on the general route."""
        return part_counts(self.design)

    def sizes(self, block: int, ids: Array) -> Array:
        return self.design.items[block, ids + 1] - self.design.items[block, ids]

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.weight.device, non_blocking=True)

    def padded(self, values: Array, starts: Array, ids: Array, padding: float = IGNORED) -> Tensor:
        """[B, longest, ...]: each example's run of `values`."""
        sizes = starts[ids + 1] - starts[ids]
        rows = np.full((len(ids), sizes.max(), *values.shape[1:]), padding, np.result_type(values, padding))
        rows[np.arange(sizes.max()) < sizes[:, None]] = values[ranges(starts[ids], sizes)]
        return self.tensor(rows)

    def _block(self, block: int, ids: Array, dense: Tensor | None) -> Tensor:
        design, sizes, height = self.design, self.sizes(block, ids), int(self.design.heights[block])
        sparse, width, most = self.sparse and self.weight.is_cpu, self.weight.shape[1], int(sizes.max())
        items = ranges(design.items[block, ids], sizes)
        counts = design.pointers[items + 1] - design.pointers[items]
        places = ranges(design.pointers[items], counts)
        rows = (design.attributes[places] + np.arange(height)[:, None]).ravel()
        values = self.tensor(np.tile(design.values[places], height)) if len(design.values) else None
        bags = self.tensor(starts_of(np.tile(counts, height))[:-1])
        scores = embedding_bag(
            self.tensor(rows), self.weight, bags, mode="sum", sparse=sparse, per_sample_weights=values
        )
        scores = scores.view(height, len(items), width).transpose(0, 1)
        if block == 0 and (inputs := design.dense.shape[1]):
            last_rows = self.tensor(np.arange(len(self.weight) - inputs * height, len(self.weight)))
            matrix = embedding(last_rows, self.weight, sparse=sparse).view(inputs, height * width)
            dense = self.tensor(design.dense[items]) if dense is None else dense
            scores = scores + (dense.to(matrix) @ matrix).view(scores.shape)
        slots = self.tensor(ranges(np.arange(len(ids)) * most, sizes))
        return (
            scores.new_zeros(len(ids) * most, height, width).index_copy(0, slots, scores).unflatten(0, (len(ids), most))
        )


class ChainScorer(Scorer):
    corpus: Chains

    def structure(self, ids: Array, blocks: list[Tensor]) -> LinearChain:
        tokens, steps, ends = blocks
        legal, lengths = self.tensor(self.corpus.legal[:, : self.design.columns]), self.sizes(0, ids)
        transitions = steps + legal[1:-2]
        if (self.sizes(1, ids) != lengths - 1).any():  # One matrix serves all steps.
            transitions = transitions[:, 0]
        start, end = (ends[:, 0] + legal[-2:]).unbind(1)
        mask = self.tensor(np.arange(lengths.max()) < lengths[:, None])
        return LinearChain(tokens[:, :, 0], transitions, mask, None, start, end)

    def gold(self, ids: Array) -> Tensor:
        return self.padded(self.corpus.labels, self.corpus.starts, ids)


class ClassScorer(Scorer):
    corpus: Classes

    def structure(self, ids: Array, blocks: list[Tensor]) -> Multiclass:
        return Multiclass(blocks[0].flatten(1))

    def gold(self, ids: Array) -> Tensor:
        return self.tensor(self.corpus.labels[ids])
