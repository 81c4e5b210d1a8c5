"""Chains in plain PyTorch, as products of matrices in a semiring. They serve accelerators where Triton does not.

There is a matrix, or *link*, for each position. Link t scores label j at position t after label i. At the first
position all its rows are alike, and at a masked one it is the identity. Everything is in log space, so it is exact at
any range of scores, and nothing asks the host. The method with fewer launches within a bound on memory runs:

    scan    for few labels: neighbouring links are multiplied in pairs, level by level, so the depth is log T
    steps   for many labels: a vector passes through the links one by one, which are built a stretch at a time
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.structures.chain.structure import LinearChain, completed
from structeg.structures.common.checks import IGNORED
from structeg.structures.dispatch.results import Best, Marginals
from structeg.structures.dispatch.table import register

_MOST_STRETCH_BYTES = 2**26  # of a stretch's links
_NORMALISE_EVERY = 8  # positions
_MOST_BYTES = 2**27  # of the scan's terms for one share of the batch
_MOST_LABELS = 24  # The scan does K times the arithmetic.
_POSITIONS_A_SCAN = 32  # So many steps take the launches of one scan.


class Links(NamedTuple):
    emissions: Tensor  # [B,T,K]
    transitions: Tensor  # [B, 1 or T, K, K], by the position that they enter
    start: Tensor  # [B,K]
    end: Tensor  # [B,K]
    mask: Tensor  # [B,T]
    first: Tensor  # [B,T], true at a row's first position

    @classmethod
    def of(cls, emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor) -> "Links":
        batch, _, count = emissions.shape
        if transitions.dim() == 4:
            transitions = torch.nn.functional.pad(transitions, (0, 0, 0, 0, 1, 0))
        else:
            transitions = transitions.expand(batch, count, count)[:, None]
        end = end.expand(batch, count).where(mask.any(1, keepdim=True), 0.0)
        return cls(emissions, transitions, start.expand(batch, count), end, mask, mask & (mask.cumsum(1) == 1))

    def rows(self, rows: slice) -> "Links":
        return Links(*(tensor[rows] for tensor in self))

    def matrices(self, positions: slice = slice(None)) -> Tensor:
        """Return the links at these positions, [B, positions, K, K]."""
        transitions = self.transitions if self.transitions.shape[1] == 1 else self.transitions[:, positions]
        entering = torch.where(self.first[:, positions, None, None], self.start[:, None, None], transitions)
        return torch.where(
            self.mask[:, positions, None, None], entering + self.emissions[:, positions, None], self.identity()
        )

    def identity(self) -> Tensor:
        count = self.emissions.shape[2]
        matrix = self.emissions.new_full((count, count), -math.inf)
        matrix.diagonal().zero_()
        return matrix


class Uses(NamedTuple):
    """These are the marginals of a run of links."""

    labels: Tensor  # [B, positions, K]; at a masked position, those of the label before
    transitions: Tensor  # [B, 1 or positions, K, K]


def _marginals_of(links: Links, positions: slice, matrices: Tensor, before: Tensor, after: Tensor) -> Uses:
    """Return the marginals, from the forward vector before each link and the backward one after, at any scale."""
    pairs = (before[..., None] + after[..., None, :]).add_(matrices).flatten(2).softmax(2).view(matrices.shape)
    labels = pairs.sum(2)
    pairs *= (links.mask[:, positions] ^ links.first[:, positions])[..., None, None]
    return Uses(labels, pairs.sum(1, keepdim=True) if links.transitions.shape[1] == 1 else pairs)


def _normalise(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Subtract the largest in place, and return it. A NaN or +inf turns all to NaN."""
    top = values.amax(dims, keepdim=True).clamp_(min=torch.finfo(values.dtype).min)
    values -= top
    return top.squeeze(dims)


def _scan_forward(links: Links) -> tuple[Tensor, Callable[[], Uses]]:
    """Return the log-partitions, and the backward pass."""
    product = matrices = links.matrices()
    shifts = [_normalise(product, (2, 3))]
    levels = []
    while product.shape[1] > 1:
        left, right = _halves(links, product)
        levels.append((left, right, product.shape[1]))
        product = (left[..., None] + right[:, :, None]).logsumexp(3)
        shifts.append(_normalise(product, (2, 3)))
    values = (product[:, 0, 0] + links.end).logsumexp(1) + torch.cat(shifts, 1).sum(1)
    return values, lambda: _scan_backward(links, matrices, levels)


def _scan_backward(links: Links, matrices: Tensor, levels: list[tuple[Tensor, Tensor, int]]) -> Uses:
    """Return the marginals. On the way down, each product gets the forward and backward vectors at its two ends."""
    before = links.identity()[0].expand(len(matrices), 1, -1)
    after = links.end[:, None]
    for left, right, count in reversed(levels):
        middle_forward = (before[..., None] + left).logsumexp(2)
        middle_backward = (right + after[:, :, None]).logsumexp(3)
        before = _interleaved(before, middle_forward)[:, :count]
        after = _interleaved(middle_backward, after)[:, :count]
    return _marginals_of(links, slice(None), matrices, before, after)


def _scan_best(links: Links) -> tuple[Tensor, Tensor]:
    """Return the best scores and paths. On the way down, the labels at a product's ends give its middle one."""
    product = links.matrices()
    shifts = [_normalise(product, (2, 3))]
    levels = []
    while product.shape[1] > 1:
        left, right = _halves(links, product)
        count = product.shape[1]
        product, middles = (left[..., None] + right[:, :, None]).max(3)
        levels.append((middles, count))
        shifts.append(_normalise(product, (2, 3)))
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


def _steps_forward(links: Links) -> tuple[Tensor, Callable[[], Uses]]:
    """Return the log-partitions, and the backward pass."""
    forward = [links.identity()[0].expand(len(links.mask), -1)]
    shifts = []
    for stretch in _stretches(links):
        for t, matrix in enumerate(links.matrices(stretch).unbind(1), stretch.start):
            forward.append((forward[-1][..., None] + matrix).logsumexp(1))
            if t % _NORMALISE_EVERY == 0:
                shifts.append(_normalise(forward[-1], (1,)))
    values = (forward[-1] + links.end).logsumexp(1) + torch.stack(shifts).sum(0)
    return values, lambda: _steps_backward(links, torch.stack(forward[:-1], 1))


def _steps_best(links: Links) -> tuple[Tensor, Tensor]:
    scores = links.identity()[0].expand(len(links.mask), -1)
    shifts = []
    pointers = []
    for stretch in _stretches(links):
        for t, matrix in enumerate(links.matrices(stretch).unbind(1), stretch.start):
            scores, origins = (scores[..., None] + matrix).max(1)
            pointers.append(origins)
            if t % _NORMALISE_EVERY == 0:
                shifts.append(_normalise(scores, (1,)))
    values, last = (scores + links.end).max(1, keepdim=True)
    values = values[:, 0] + torch.stack(shifts).sum(0)
    reversed_path = [last]
    for origins in reversed(pointers[1:]):
        reversed_path.append(origins.gather(1, reversed_path[-1]))
    return values, torch.cat(reversed_path[::-1], 1)


def _steps_backward(links: Links, forward: Tensor) -> Uses:
    labels = torch.empty_like(forward)
    transitions = links.emissions.new_zeros(links.transitions.shape)
    backward = links.end
    for stretch in reversed(_stretches(links)):
        matrices = links.matrices(stretch)
        after = []
        for t in reversed(range(matrices.shape[1])):
            after.append(backward)
            backward = (matrices[:, t] + backward[:, None]).logsumexp(2)
            if t % _NORMALISE_EVERY == 0:
                _normalise(backward, (1,))
        found = _marginals_of(links, stretch, matrices, forward[:, stretch], torch.stack(after[::-1], 1))
        labels[:, stretch] = found.labels
        (transitions if transitions.shape[1] == 1 else transitions[:, stretch]).add_(found.transitions)
    return Uses(labels, transitions)


def _stretches(links: Links) -> list[slice]:
    batch, width, count = links.emissions.shape
    size = max(_MOST_STRETCH_BYTES // (batch * count**2 * links.emissions.element_size()), 1)
    return [slice(begin, begin + size) for begin in range(0, width, size)]


class _Method(NamedTuple):
    forward: Callable[[Links], tuple[Tensor, Callable[[], Uses]]]
    best: Callable[[Links], tuple[Tensor, Tensor]]


def value(chain: LinearChain) -> Tensor | None:
    if not chain._like.numel():
        return None
    method, shares = _plan(_links(chain))
    return _values([method.forward(share)[0] for share in shares])


def marginals(chain: LinearChain) -> Marginals | None:
    if not chain._like.numel():
        return None
    links = _links(chain)
    method, shares = _plan(links)

    def of_share(share: Links) -> tuple[Tensor, ...]:
        values, backward = method.forward(share)
        return values, *backward()

    values, *uses = zip(*map(of_share, shares))
    value = _values(values)
    labels, moves = map(_joined, uses)
    impossible = (value == -math.inf)[:, None, None]
    labels = labels.masked_fill_(impossible, 0.0)
    moves = moves.masked_fill_(impossible[..., None], 0.0)
    emissions = labels * links.mask[..., None]
    start = (labels * links.first[..., None]).sum(1)
    end = labels[:, -1] * links.mask.any(1, keepdim=True)
    return Marginals(
        value, [emissions, moves[:, 1:] if chain._scores.transitions.dim() == 4 else moves[:, 0], start, end]
    )


def best(chain: LinearChain) -> Best | None:
    if not chain._like.numel():
        return None
    links = _links(chain)
    method, shares = _plan(links)
    scores, paths = zip(*map(method.best, shares))
    score = _values(scores)
    return Best(score, _joined(paths).where(links.mask & (score > -math.inf)[:, None], IGNORED))


def _links(chain: LinearChain) -> Links:
    *scores, mask = completed(chain)
    emissions, transitions, start, end = map(chain._round, scores)
    return Links.of(emissions, transitions, start, end, mask)


def _plan(links: Links) -> tuple[_Method, list[Links]]:
    batch, width, count = links.emissions.shape
    rows = _MOST_BYTES // (math.ceil(width / 2) * count**3 * links.emissions.element_size())
    if count > _MOST_LABELS or rows * max(width // _POSITIONS_A_SCAN, 1) < batch:
        return _Method(_steps_forward, _steps_best), [links]
    shares = [links.rows(slice(begin, begin + rows)) for begin in range(0, batch, rows)]
    return _Method(_scan_forward, _scan_best), shares


def _joined(shares: Sequence[Tensor]) -> Tensor:
    return shares[0] if len(shares) == 1 else torch.cat(tuple(shares))


def _values(shares: Sequence[Tensor]) -> Tensor:
    return _joined(shares).nan_to_num(math.nan, math.nan, -math.inf)


register(LinearChain, "shallow", value=value, marginals=marginals, best=best)
