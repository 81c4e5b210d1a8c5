"""Chains of few labels: neighbouring links are multiplied in pairs, level by level, so the depth is log T."""

from collections.abc import Callable

import torch
from torch import Tensor

from structeg.structures.chain.links import Links, Uses, marginals_of, normalise


def forward(links: Links) -> tuple[Tensor, Callable[[], Uses]]:
    """Return the log-partitions, and the backward pass."""
    product = matrices = links.matrices()
    shifts = [normalise(product, (2, 3))]
    levels = []
    while product.shape[1] > 1:
        left, right = _halves(links, product)
        levels.append((left, right, product.shape[1]))
        product = (left[..., None] + right[:, :, None]).logsumexp(3)
        shifts.append(normalise(product, (2, 3)))
    values = (product[:, 0, 0] + links.end).logsumexp(1) + torch.cat(shifts, 1).sum(1)
    return values, lambda: _backward(links, matrices, levels)


def _backward(links: Links, matrices: Tensor, levels: list[tuple[Tensor, Tensor, int]]) -> Uses:
    """Return the marginals. On the way down, each product gets the forward and backward vectors at its two ends."""
    before = links.identity()[0].expand(len(matrices), 1, -1)
    after = links.end[:, None]
    for left, right, count in reversed(levels):
        middle_forward = (before[..., None] + left).logsumexp(2)
        middle_backward = (right + after[:, :, None]).logsumexp(3)
        before = _interleaved(before, middle_forward)[:, :count]
        after = _interleaved(middle_backward, after)[:, :count]
    return marginals_of(links, slice(None), matrices, before, after)


def best(links: Links) -> tuple[Tensor, Tensor]:
    """Return the best scores and paths. On the way down, the labels at a product's ends give its middle one."""
    product = links.matrices()
    shifts = [normalise(product, (2, 3))]
    levels = []
    while product.shape[1] > 1:
        left, right = _halves(links, product)
        count = product.shape[1]
        product, middles = (left[..., None] + right[:, :, None]).max(3)
        levels.append((middles, count))
        shifts.append(normalise(product, (2, 3)))
    values, after = (product[:, 0, 0] + links.end).max(1, keepdim=True)
    values = values[:, 0] + torch.cat(shifts, 1).sum(1)
    before = torch.zeros_like(after)
    for middles, count in reversed(levels):
        ends = torch.add(after, before, alpha=middles.shape[3])
        middle = middles.flatten(2).gather(2, ends[..., None])[..., 0]
        before = _interleaved(before, middle)[:, :count]
        after = _interleaved(middle, after)[:, :count]
    return values, after


def _halves(links: Links, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left and the right one of each pair. An odd one out is paired with the identity."""
    if matrices.shape[1] % 2:
        matrices = torch.cat([matrices, links.identity().expand(len(matrices), 1, -1, -1)], 1)
    return matrices[:, 0::2], matrices[:, 1::2]


def _interleaved(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], 2).flatten(1, 2)
