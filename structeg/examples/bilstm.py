"""A BiLSTM over words and characters, with sparse features and a CRF, for `structeg fit --config own_tagger`."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from structeg import LinearChain
from structeg.nn import CRF, SparseLinear


class BiLSTM(nn.Module):
    def __init__(self, labels: list[str], num_words: int, num_characters: int, num_attributes: int, size: int = 100):
        super().__init__()
        self.words = nn.Embedding(num_words, 50, padding_idx=0)
        self.characters = nn.Embedding(num_characters, 30, padding_idx=0)
        self.spelling = nn.Conv1d(30, 100, 3, padding=1)
        self.lstm = nn.LSTM(150, size, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.5)
        self.dense = nn.Linear(2 * size, len(labels))
        self.sparse = SparseLinear(num_attributes, len(labels))
        self.crf = CRF(len(labels), labels=labels)

    def forward(self, batch: dict[str, Tensor]) -> LinearChain:
        characters = batch["characters"].flatten(0, 1)
        spelled = self.spelling(self.characters(characters).mT).relu() * (characters[:, None] > 0)
        inputs = torch.cat([self.words(batch["words"]), spelled.amax(2).unflatten(0, batch["words"].shape)], 2)
        packed = pack_padded_sequence(self.dropout(inputs), batch["lengths"], batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.crf(self.dense(self.dropout(states)) + self.sparse(batch["attributes"]), batch["mask"])
