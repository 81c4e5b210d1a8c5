"""Chains of many labels: a vector passes through the links one by one, which are built a stretch at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from structeg.structures.chain.links import Links, Uses, marginals_of, normalise

_MOST_BYTES = 2**26  # of a stretch's links
_NORMALISE_EVERY = 8  # positions


def forward(links: Links) -> tuple[Tensor, Callable[[], Uses]]:
    """Return the log-partitions, and the backward pass."""
    forward = [links.identity()[0].expand(len(links.mask), -1)]
    shifts = []
    for stretch in _stretches(links):
        for t, matrix in enumerate(links.matrices(stretch).unbind(1), stretch.start):
            forward.append((forward[-1][..., None] + matrix).logsumexp(1))
            if t % _NORMALISE_EVERY == 0:
                shifts.append(normalise(forward[-1], (1,)))
    values = (forward[-1] + links.end).logsumexp(1) + torch.stack(shifts).sum(0)
    return values, lambda: _backward(links, torch.stack(forward[:-1], 1))


def best(links: Links) -> tuple[Tensor, Tensor]:
    scores = links.identity()[0].expand(len(links.mask), -1)
    shifts = []
    pointers = []
    for stretch in _stretches(links):
        for t, matrix in enumerate(links.matrices(stretch).unbind(1), stretch.start):
            scores, origins = (scores[..., None] + matrix).max(1)
            pointers.append(origins)
            if t % _NORMALISE_EVERY == 0:
                shifts.append(normalise(scores, (1,)))
    values, last = (scores + links.end).max(1, keepdim=True)
    values = values[:, 0] + torch.stack(shifts).sum(0)
    reversed_path = [last]
    for origins in reversed(pointers[1:]):
        reversed_path.append(origins.gather(1, reversed_path[-1]))
    return values, torch.cat(reversed_path[::-1], 1)


def _backward(links: Links, forward: Tensor) -> Uses:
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
                normalise(backward, (1,))
        found = marginals_of(links, stretch, matrices, forward[:, stretch], torch.stack(after[::-1], 1))
        labels[:, stretch] = found.labels
        (transitions if transitions.shape[1] == 1 else transitions[:, stretch]).add_(found.transitions)
    return Uses(labels, transitions)


def _stretches(links: Links) -> list[slice]:
    batch, width, count = links.emissions.shape
    size = max(_MOST_BYTES // (batch * count**2 * links.emissions.element_size()), 1)
    return [slice(begin, begin + size) for begin in range(0, width, size)]
