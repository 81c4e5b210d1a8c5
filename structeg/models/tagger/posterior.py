"""What a tagger believes about one sentence: probabilities and runners-up. It needs no torch."""

import math
from functools import cached_property

from structeg.arrays import Array
from structeg.kernels.semirings import LOG, MAX
from structeg.models.tagger import kernels
from structeg.structures.derivations import Edges, best_derivations, only


class Posterior:
    """The distribution over the labellings of a sentence, which must have tokens. All is linear in its length."""

    def __init__(self, parts: Array, length: int, labels: int) -> None:
        self.parts = parts
        self.length = length
        self.labels = labels

    @property
    def log_partition(self) -> float:
        return self._inferred[0]

    @property
    def marginals(self) -> Array:
        return self._inferred[1]

    def given(self, evidence: Array) -> "Posterior":
        """With this log-evidence [T,K] added to the scores."""
        parts = self.parts.copy()
        parts[: self.length, : self.labels] += evidence
        return Posterior(parts, self.length, self.labels)

    def sharpened(self, sharpness: float) -> "Posterior":
        """Return the distribution under the scores times `sharpness`."""
        return Posterior(self.parts * sharpness, self.length, self.labels)

    def best_path(self) -> Array:
        return kernels.best_path(self.parts, self.length, self.labels)

    def surprise(self, path: Array) -> float:
        """−log of the path's probability."""
        return max(self.log_partition - kernels.score_of(self.parts, self.labels, path), 0.0)

    def span_probability(self, path: Array, begin: int, end: int, before: Array, after: Array) -> float:
        """That these tokens have the path's labels, and their neighbours labels that `before` and `after` [K] allow."""
        return kernels.span_probability(self.parts, *self._forward, self.marginals, path, begin, end, before, after)

    def best(self, count: int) -> list[tuple[list[int], float]]:
        """Up to `count` labellings with their probabilities, the best first."""
        top, alphas, _ = kernels.forward(self.parts, self.length, self.labels, MAX)
        if top == -math.inf:
            return []
        labels = self.labels
        steps = self.parts[self.length : -2, :labels].reshape(-1, labels, labels)

        def edges_of(node: int) -> Edges:
            """A node is position × K + label. The root lies past the last position."""
            t, label = divmod(node, labels)
            if t == 0:
                return only()
            moves = steps[(t - 1) % len(steps), :, label] if t < self.length else 0.0
            return Edges(alphas[t - 1, :labels] + moves, lambda before: [(t - 1) * labels + before])

        return [
            ([node % labels for node in nodes[:0:-1]], math.exp(top - loss - self.log_partition))
            for loss, nodes in best_derivations(self.length * labels, edges_of, count)
        ]

    @cached_property
    def _inferred(self) -> tuple[float, Array]:
        return kernels.marginals(self.parts, self.length, self.labels)

    @cached_property
    def _forward(self) -> tuple[Array, Array]:
        _, alphas, entries = kernels.forward(self.parts, self.length, self.labels, LOG)
        return alphas, entries
