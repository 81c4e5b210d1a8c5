"""A span-tree CRF layer."""

import torch
from torch import Tensor, nn

from structeg.errors import as_whole
from structeg.structures.common.checks import check_tensor
from structeg.structures.common.deferred import reading_once
from structeg.structures.common.objectives import reduced
from structeg.structures.spans.structure import SpanTree


class TreeCRF(nn.Module):
    """A learned score for each label over span scores [B,N,N,L].

    `empty_label` and `backend` are as for `SpanTree`.

    >>> TreeCRF(1)(torch.zeros(1, 4, 4, 1)).count()
    tensor([5.], dtype=torch.float64)
    """

    def __init__(self, num_labels: int, *, empty_label: int | None = None, backend: str | None = None) -> None:
        super().__init__()
        num_labels = as_whole("num_labels", num_labels)
        self.num_labels = num_labels
        self.empty_label = empty_label
        self.backend = backend
        self.bias = nn.Parameter(torch.zeros(num_labels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, spans: Tensor, lengths: Tensor | None = None) -> SpanTree:
        """Return the distribution over the trees of span scores [B,N,N,L]."""
        check_tensor("spans", spans, "floating-point", self.bias, ("B", "N", "N", self.num_labels))
        return SpanTree(spans + self.bias, lengths, self.empty_label, backend=self.backend)

    @reading_once
    def loss(
        self,
        spans: Tensor,
        labels: Tensor,
        lengths: Tensor | None = None,
        objective: str = "log",
        reduction: str = "mean",
        *,
        sample_weight: Tensor | None = None,
        cost: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of the trees `labels` [B,N,N], which are −100 where there is no span. See `CRF.loss`."""
        tree = self.forward(spans, lengths)
        return reduced(tree.loss(labels, objective, cost), reduction, sample_weight, lambda: tree.lengths)

    def extra_repr(self) -> str:
        return f"{self.num_labels}, empty_label={self.empty_label}"
