"""What a tagger believes about one sentence: probabilities and runners-up. It needs no torch."""

from typing import Any

import numpy as np

from structeg.kernels.cpu import chain_batch, predict
from structeg.kernels.cpu.chain_examples import Chains
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design

_NO_GOLD = np.empty((0, 0), np.int64)


class Posterior:
    """The distribution over the labellings of sentence i, which must have tokens. Scores are times `sharpness`."""

    def __init__(self, design: Design, chains: Chains, i: int, weights: Array, sharpness: float = 1.0) -> None:
        length, count = chains.starts[i + 1] - chains.starts[i], design.columns
        parts = predict.potentials(design, chains, i, weights)[:, :count] * sharpness
        self.emissions, self.steps = parts[:length], parts[length:-2].reshape(-1, count, count)
        self.start, self.end = parts[-2], parts[-1]
        self.log_partition, self.marginals = self._infer(self.emissions)

    def marginals_at(self, factor: float) -> Array:
        """The marginals [T,K] if all scores were multiplied by a factor."""
        return self._infer(self.emissions, factor)[1]

    def probability(self, allowed: Array) -> float:
        """That the labels agree with `allowed`, bools [T,K]."""
        return float(np.exp(self._infer(np.where(allowed, self.emissions, -np.inf))[0] - self.log_partition))

    def best(self, count: int) -> list[tuple[float, list[int]]]:
        """Up to `count` labellings with their probabilities, the best first."""
        scores = (self.start + self.emissions[0])[None]  # [rank, label]
        labels, origins = scores.shape[1], []
        for t in range(1, len(self.emissions)):
            moved = (scores[..., None] + self.steps[(t - 1) % len(self.steps)]).reshape(-1, labels)
            origins.append(np.argsort(-moved, axis=0, kind="stable")[:count])
            scores = np.take_along_axis(moved, origins[-1], 0) + self.emissions[t]
        totals, found = (scores + self.end).ravel(), []
        for last in np.argsort(-totals, kind="stable")[: min(count, np.isfinite(totals).sum())]:
            places = [last]
            for origin in reversed(origins):
                places.append(origin.flat[places[-1]])
            found.append((float(np.exp(totals[last] - self.log_partition)), [int(p % labels) for p in places[::-1]]))
        return found

    def _infer(self, emissions: Array, factor: float = 1.0) -> tuple[float, Array]:
        potentials: Any = tuple([part[None] * factor for part in (emissions, self.steps, self.start, self.end)])
        out: Any = tuple(np.zeros_like(part) for part in potentials)
        value = np.empty(1)
        chain_batch.marginals(0, 1, potentials, np.ones((1, len(emissions)), np.bool_), True, _NO_GOLD, value, out)
        return value[0], out[0][0]
