"""The scores of nested entities as `NestedSpans`. It spreads the factors out, so its duals are the larger."""

import numpy as np
from torch import Tensor

from structeg.arrays import Array
from structeg.linear.scorer import Scorer
from structeg.structures.nested.corpus import NestedTexts
from structeg.structures.nested.structure import NestedSpans


class NestedScorer(Scorer[NestedTexts]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> NestedSpans:
        firsts, lasts, inner = blocks[0].unbind(2)
        widths = blocks[1][:, None, :, 0]
        lengths = self.sizes(0, ids)
        ends = np.minimum(np.arange(lengths.max())[:, None] + np.arange(widths.shape[2]), lengths.max() - 1)
        inner = inner * self.corpus.inside
        running = inner.cumsum(1)
        spans = (firsts + inner - running)[:, :, None] + (lasts + running)[:, self.tensor(ends)] + widths
        return NestedSpans(
            spans,
            self.tensor(lengths),
            flat=self.corpus.flat,
            missed_cost=self.corpus.missed_cost,
            backend=self.backend,
        )

    def gold(self, ids: Array) -> Tensor:
        return self.padded(self.corpus.labels, self.corpus.starts, ids)[..., : self.sizes(1, ids).max()].long()

    def dual_sizes(self) -> Array:
        return count_spans(np.diff(self.corpus.starts), self.corpus.labels.shape[1]) * self.corpus.choices


def count_spans(lengths: Array, widest: int) -> Array:
    """Count the spans of up to `widest` tokens in sentences of these lengths."""
    widths = np.minimum(lengths, widest)
    return lengths * widths - widths * (widths - 1) // 2
