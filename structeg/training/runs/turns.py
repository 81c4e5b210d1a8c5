"""Training in turns: EG for a head, and a gradient optimizer for the network under it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from structeg.arrays import Array
from structeg.optim.ranks import Ranks

_PASSES_A_TURN = 10  # The most passes of EG before an epoch by gradient.


@dataclass
class Turns:
    gradient_epochs: int = 0  # that are done
    by_gradient: bool = False  # whether the present epoch is one
    passes_since: int = 0  # of EG, since the last

    def after_pass(self, converged: bool, wanted_epochs: int) -> None:
        self.passes_since += 1
        self.by_gradient = self.gradient_epochs < wanted_epochs and (converged or self.passes_since >= _PASSES_A_TURN)

    def after_gradient_epoch(self) -> None:
        self.gradient_epochs += 1
        self.by_gradient = False
        self.passes_since = 0


def shuffled_batches(count: int, batch_size: int, ranks: Ranks, seed: int, epoch: int, unseen: Array) -> list[Array]:
    """Return this process's share of each batch of an epoch by gradient, less the `unseen`. A share may be empty."""
    order = np.random.default_rng([seed, epoch]).permutation(count)
    together = batch_size * ranks.size
    shares = (order[begin : begin + together][ranks.rank :: ranks.size] for begin in range(0, count, together))
    return [ids[~np.isin(ids, unseen)] for ids in shares]


@contextmanager
def seeded(device: torch.device, *key: float) -> Iterator[None]:
    """Random numbers, such as a step's dropout, that a resumed run repeats. The caller's own generator is untouched."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = hash(key) % 2**63
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        yield
