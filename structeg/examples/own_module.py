"""A scorer and a data module of one's own, for `structeg fit --config own_module`.

The task is to recover a sequence of labels, which seldom change, from noisy readings of them.
"""

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from structeg.nn import CRF
from structeg.structures.contract.base import Structure


class LinearTagger(nn.Module):
    def __init__(self, inputs: int, labels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, labels)
        self.crf = CRF(labels)

    def forward(self, readings: Tensor) -> Structure:
        return self.crf(self.linear(readings))


class NoisyReadings(LightningDataModule):
    def __init__(self, labels: int = 3, sequences: int = 200, batch_size: int = 32) -> None:
        super().__init__()
        self.labels = labels
        self.sequences = sequences
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self._examples(seed=0), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self._examples(seed=1), self.batch_size)

    def _examples(self, seed: int) -> TensorDataset:
        generator = torch.Generator().manual_seed(seed)
        changes = torch.rand(self.sequences, 12, generator=generator) < 0.15
        gold = changes.cumsum(1) % self.labels
        clean = nn.functional.one_hot(gold, self.labels)
        return TensorDataset(clean + 0.7 * torch.randn(clean.shape, generator=generator), gold)
