"""The dependency parser's scores as a `DependencyTree`."""

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array, cell_numbers
from structeg.linear.scorer import Scorer
from structeg.structures.arcs.corpus import Arcs
from structeg.structures.arcs.structure import DependencyTree


class ArcScorer(Scorer[Arcs]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> DependencyTree:
        lengths = np.diff(self.corpus.starts)[ids]
        inside = np.arange(lengths.max()) < lengths[:, None]
        slots = self.tensor(cell_numbers(inside[:, None] & inside[..., None]))
        return DependencyTree(blocks[0].flatten(1).gather(1, slots.flatten(1)).view(slots.shape), self.tensor(lengths))

    def gold(self, ids: Array) -> Tensor:
        heads = self.padded(self.corpus.labels, self.corpus.starts, ids)
        return torch.where(heads < 0, heads, (heads + 1) * (heads != torch.arange(heads.shape[1], device=heads.device)))
