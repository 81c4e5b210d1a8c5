"""What a tagger believes about one sentence: probabilities and runners-up. It needs no torch."""

import heapq
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.models.tagger import kernels


class _Ranked(NamedTuple):
    """A labelling among the best, and the ways to depart from it, the cheapest first."""

    score: float
    path: list[int]
    departures: Array  # position × K + label
    losses: Array


class Posterior:
    """The distribution over the labellings of a sentence, which must have tokens. All is linear in its length."""

    def __init__(self, parts: Array, length: int, labels: int) -> None:
        self.parts = parts
        self.length = length
        self.labels = labels
        self.log_partition, self.marginals = kernels.marginals(parts, length, labels)

    def span_probability(self, path: Array, begin: int, end: int, before: Array, after: Array) -> float:
        """That these tokens have the path's labels, and their neighbours labels that `before` and `after` [K] allow."""
        return kernels.span_probability(self.parts, *self._forward, self.marginals, path, begin, end, before, after)

    def best(self, count: int) -> list[tuple[list[int], float]]:
        """Up to `count` labellings with their probabilities, the best first.

        Each but the first follows a better one from the end back, departs from it at one position, and goes on by the
        best prefix. A heap holds the cheapest untried departure from each labelling that has been found.
        """
        top, alphas, _ = kernels.forward(self.parts, self.length, self.labels, False)
        if top == -math.inf:
            return []
        alphas = alphas[:, : self.labels]
        steps = self.parts[self.length : -2, : self.labels].reshape(-1, self.labels, self.labels)
        positions = np.arange(self.length - 1)
        pointers = [(alphas[t, :, None] + steps[t % len(steps)]).argmax(0).tolist() for t in positions]

        def ranked(score: float, path: list[int], position: int, free: int) -> _Ranked:
            """Complete the path before `position`. Its first `free` labels are the best, given those after them."""
            for t in range(position - 1, -1, -1):
                path[t] = pointers[t][path[t + 1]]
            choices = alphas.copy()
            choices[:-1] += steps[positions % max(len(steps), 1), :, path[1:]]
            own = np.arange(free), path[:free]
            losses = choices[own][:, None] - choices[:free]
            losses[own] = math.inf
            cheapest = np.argsort(losses, axis=None, kind="stable")[: min(count, np.isfinite(losses).sum())].copy()
            return _Ranked(score, path, cheapest, losses.ravel()[cheapest])

        def offer(number: int, departure: int) -> None:
            if departure < len(found[number].losses):
                heapq.heappush(waiting, (found[number].losses[departure] - found[number].score, number, departure))

        found = [ranked(top, [int(alphas[-1].argmax())] * self.length, self.length - 1, self.length)]
        waiting: list[tuple[float, int, int]] = []
        offer(0, 0)
        while waiting and len(found) < count:
            negated_score, number, departure = heapq.heappop(waiting)
            position, label = divmod(int(found[number].departures[departure]), self.labels)
            path = list(found[number].path)
            path[position] = label
            found.append(ranked(-negated_score, path, position, position))
            offer(number, departure + 1)
            offer(len(found) - 1, 0)
        return [(one.path, math.exp(one.score - self.log_partition)) for one in found]

    @cached_property
    def _forward(self) -> tuple[Array, Array]:
        _, alphas, entries = kernels.forward(self.parts, self.length, self.labels, True)
        return alphas, entries
