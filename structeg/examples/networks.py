"""Three example networks, for the configs own_tagger, own_parser and own_nested."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from structeg import DependencyTree, LinearChain, NestedSpans
from structeg.nn import CRF, SparseLinear


class BiLSTM(nn.Module):
    """A tagger: a BiLSTM over words and characters, with sparse features and a CRF."""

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


class Biaffine(nn.Module):
    """A biaffine dependency parser over words and parts of speech."""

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


class SpanScorer(nn.Module):
    """A scorer of nested entities by their first and last words."""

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
