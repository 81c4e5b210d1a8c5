"""A scorer of nested entities by their first and last words, for `structeg fit --config own_nested`."""

from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from structeg import NestedSpans
from structeg.nn import SparseLinear


class SpanScorer(nn.Module):
    def __init__(self, num_labels: int, num_attributes: int, max_width: int, size: int = 64):
        super().__init__()
        self.features = nn.Sequential(SparseLinear(num_attributes, size), nn.Dropout(0.5))
        self.lstm = nn.LSTM(size, size, batch_first=True, bidirectional=True)
        self.ends = nn.Sequential(nn.Dropout(0.3), nn.Linear(2 * size, 2 * size))
        self.widths = nn.Embedding(max_width, size)
        self.out = nn.Linear(size, num_labels)

    def forward(self, batch: dict[str, Tensor]) -> NestedSpans:
        inputs = self.features(batch["attributes"])
        packed = pack_padded_sequence(inputs, batch["lengths"], batch_first=True, enforce_sorted=False)
        firsts, lasts = self.ends(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]).chunk(2, 2)
        widest = self.widths.num_embeddings
        lasts = nn.functional.pad(lasts, (0, 0, 0, widest - 1)).unfold(1, widest, 1).mT  # by first word and width
        spans = self.out((firsts[:, :, None] + lasts + self.widths.weight).relu())
        return NestedSpans(spans - 5.0, batch["lengths"])  # Few spans are entities, so all start unlikely.
