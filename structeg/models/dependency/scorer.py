"""The dependency parser's scores as a `DependencyTree` or a `SpanningTree`."""

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array, cell_numbers
from structeg.linear import bilinear
from structeg.linear.scorer import Scorer
from structeg.structures.arcs.corpus import Arcs
from structeg.structures.arcs.structure import DependencyTree
from structeg.structures.spanning.corpus import CrossingArcs
from structeg.structures.spanning.structure import SpanningTree


class ArcScorer(Scorer[Arcs | CrossingArcs]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> DependencyTree | SpanningTree:
        lengths = np.diff(self.corpus.starts)[ids]
        inside = np.arange(lengths.max()) < lengths[:, None]
        slots = self.tensor(cell_numbers(inside[:, None] & inside[..., None]))
        kind = DependencyTree if isinstance(self.corpus, Arcs) else SpanningTree
        return kind(blocks[0].flatten(1).gather(1, slots.flatten(1)).view(slots.shape), self.tensor(lengths))

    def dense_scores(self, ids: Array, inputs: Tensor) -> Tensor:
        """As `linear.bilinear` has them."""
        size = inputs.shape[1]
        lengths = np.diff(self.corpus.starts)[ids]
        places = np.arange(lengths.max())
        inside = places < lengths[:, None]
        outputs = inputs @ self.dense_weights(size + 2 * bilinear.OFFSETS)
        by_sentence = self.tensor((inside.cumsum() - 1).reshape(inside.shape))
        products, as_head, as_dependent = outputs[by_sentence].split([size, bilinear.OFFSETS, bilinear.OFFSETS], 2)
        offsets = (places - places[:, None]).clip(-bilinear.FARTHEST, bilinear.FARTHEST)
        buckets = self.tensor(bilinear.BUCKETS[bilinear.FARTHEST + offsets]).expand(len(ids), -1, -1)
        scores = bilinear.PRODUCT_SCALE * (products @ inputs[by_sentence].mT) * self.tensor(offsets != 0)
        scores = scores + bilinear.OFFSET_SCALE * (as_head.gather(2, buckets) + as_dependent.gather(2, buckets.mT).mT)
        return scores.flatten()[self.tensor(np.flatnonzero(inside[:, None] & inside[..., None]))]

    def gold(self, ids: Array) -> Tensor:
        heads = self.padded(self.corpus.labels, self.corpus.starts, ids)
        return torch.where(heads < 0, heads, (heads + 1) * (heads != torch.arange(heads.shape[1], device=heads.device)))
