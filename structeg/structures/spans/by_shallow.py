"""The default on accelerators: inside-outside and CKY in plain PyTorch, a whole diagonal of the chart at a time.

Charts are [B, first word, last word]. A diagonal's children are strided views of them, [B, first word, split].
"""

from torch import Tensor

from structeg.semirings import LOG, Semiring
from structeg.structures.spans.labelled import SpanUses, register


def charts(as_left: Tensor, as_right: Tensor, lengths: Tensor, semiring: Semiring, wanted: bool) -> SpanUses:
    """Run the inside pass from each span's score as either child, and the outside pass if it is `wanted`."""
    width = as_left.shape[1]
    lefts = as_left.clone()
    rights = as_right.clone()
    splits = []  # for each diagonal: the scores of its splits, or the best split
    for w in range(1, width):
        terms = _left_children(lefts, w) + _right_children(rights, w)
        if semiring is LOG:
            inner = terms.logsumexp(2)
        else:
            inner, terms = terms.max(2)
        splits.append(terms if wanted else inner)
        lefts.diagonal(w, 1, 2).add_(inner)
        rights.diagonal(w, 1, 2).add_(inner)
    uses = SpanUses.at_root(rights, lengths, wanted)
    if not wanted:
        return uses
    for w in range(width - 1, 0, -1):
        used = (uses.left.diagonal(w, 1, 2) + uses.right.diagonal(w, 1, 2))[..., None]
        children = _left_children(uses.left, w), _right_children(uses.right, w)
        terms = splits.pop()
        if semiring is LOG:
            shares = terms.softmax(2).nan_to_num_(0.0)  # NaN where no split is allowed
            for child in children:
                child.addcmul_(shares, used)
        else:
            for child in children:
                child.scatter_add_(2, terms[..., None], used)
    return uses


def _left_children(chart: Tensor, w: int) -> Tensor:
    """Return chart[b, i, i + a], for the spans from i to i + w."""
    batch, width, _ = chart.shape
    return chart.as_strided((batch, width - w, w), (width * width, width + 1, 1))


def _right_children(chart: Tensor, w: int) -> Tensor:
    """Return chart[b, i + a + 1, i + w]."""
    batch, width, _ = chart.shape
    return chart.as_strided((batch, width - w, w), (width * width, width + 1, width), width + w)


register("shallow", charts)
