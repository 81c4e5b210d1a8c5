"""A biaffine dependency parser over words and parts of speech, for `structeg fit --config own_parser`."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from structeg import DependencyTree


class Biaffine(nn.Module):
    def __init__(self, num_labels: int, num_words: int, num_tags: int, size: int = 128):
        super().__init__()
        self.words = nn.Embedding(num_words, 64, padding_idx=0)
        self.tags = nn.Embedding(num_tags, 64, padding_idx=0)
        self.lstm = nn.LSTM(128, size, num_layers=2, batch_first=True, dropout=0.25, bidirectional=True)
        self.roles = nn.Sequential(nn.Dropout(0.25), nn.Linear(2 * size, 2 * size), nn.LeakyReLU(0.1))
        self.dropout = nn.Dropout(0.25)
        self.arc = nn.Linear(size, size)
        self.of_head = nn.Linear(size, num_labels)
        self.of_dependent = nn.Linear(size, num_labels, bias=False)

    def forward(self, batch: dict[str, Tensor]) -> DependencyTree:
        inputs = torch.cat([self.words(batch["words"]), self.tags(batch["tags"])], 2)
        packed = pack_padded_sequence(self.dropout(inputs), batch["lengths"], batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        heads, dependents = self.roles(states).chunk(2, 2)
        arcs = heads @ self.arc(dependents).mT  # by head and dependent, with roots on the diagonal
        relations = self.of_head(heads)[:, :, None] + self.of_dependent(dependents)[:, None]
        return DependencyTree(arcs[..., None] + relations, batch["lengths"])
