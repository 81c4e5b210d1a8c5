"""An encoder's vectors and hand-made features under one CRF, for `structeg fit --config own_hybrid`."""

from torch import Tensor, nn

from structeg import LinearChain
from structeg.nn import CRF, SparseLinear


class Hybrid(nn.Module):
    def __init__(self, labels: list[str], num_attributes: int, vector_size: int) -> None:
        super().__init__()
        self.dense = nn.Linear(vector_size, len(labels))
        self.sparse = SparseLinear(num_attributes, len(labels))
        self.crf = CRF(len(labels), labels=labels)

    def forward(self, batch: dict[str, Tensor]) -> LinearChain:
        return self.crf(self.dense(batch["vectors"]) + self.sparse(batch["attributes"]), batch["mask"])
