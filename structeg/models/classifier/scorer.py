"""The classifier's scores as a `Multiclass`."""

from torch import Tensor

from structeg.arrays import Array
from structeg.linear.scorer import Scorer
from structeg.structures.multiclass.corpus import Classes
from structeg.structures.multiclass.structure import Multiclass


class ClassScorer(Scorer[Classes]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> Multiclass:
        return Multiclass(blocks[0].flatten(1))

    def gold(self, ids: Array) -> Tensor:
        return self.tensor(self.corpus.labels[ids])
