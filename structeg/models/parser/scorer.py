"""The span parser's scores as a `SpanTree`.

It spreads the factors out, so its duals are larger than the fused route's.
"""

import numpy as np
from torch import Tensor

from structeg.arrays import Array, cell_numbers, ranges
from structeg.linear.scorer import Scorer
from structeg.structures.contract.checks import IGNORED
from structeg.structures.spans.corpus import SpanTrees
from structeg.structures.spans.structure import SpanTree


class SpanScorer(Scorer[SpanTrees]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> SpanTree:
        starts, ends = blocks[0].unflatten(2, (2, -1)).unbind(2)
        own = blocks[1][self.tensor(np.arange(len(ids)))[:, None, None], self.tensor(cell_numbers(self._cells(ids)))]
        spans = (starts[:, :, None] + ends[:, None] + own).flatten(3)[..., : self.corpus.choices]
        return SpanTree(spans, self.tensor(self.sizes(0, ids)), empty_label=0, backend=self.backend)

    def gold(self, ids: Array) -> Tensor:
        cells = self._cells(ids)
        found = self.corpus.labels[ranges(self.corpus.starts[ids], self.sizes(1, ids))]
        labels = np.full(cells.shape, IGNORED)
        labels[cells] = np.where(found > 0, found, IGNORED)
        return self.tensor(labels)

    def dual_sizes(self) -> Array:
        return np.diff(self.corpus.starts) * self.corpus.choices

    def _cells(self, ids: Array) -> Array:
        words = np.arange(self.sizes(0, ids).max())
        return (words[:, None] <= words) & (words < self.sizes(0, ids)[:, None, None])
