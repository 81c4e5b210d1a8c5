"""A module of one's own under Lightning, beside the built-in tagger and beside AdamW."""

import logging
import time
import warnings
from typing import Any

import pytorch_lightning as pl
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import structeg
from scripts.benchmarks.common import conll, data, eg, plain_set, say
from scripts.benchmarks.neural import MINILM, _vectors
from structeg.examples.hybrid import Hybrid
from structeg.lightning import EGModule, TaggingDataModule, WordEncoder


def quiet_fit(module: pl.LightningModule, *loaders: Any, **flags: Any) -> tuple[pl.Trainer, float]:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(**{"accelerator": "cpu", "max_epochs": 500} | quiet | flags)
    began = time.perf_counter()
    trainer.fit(module, *loaders)
    return trainer, time.perf_counter() - began


class _Sparse(torch.nn.Module):
    def __init__(self, labels: list[str], num_attributes: int) -> None:
        super().__init__()
        self.sparse = structeg.nn.SparseLinear(num_attributes, len(labels))
        self.crf = structeg.nn.CRF(len(labels), labels=labels)

    def forward(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.crf(self.sparse(batch["attributes"]), batch["mask"])


def sparse() -> None:
    """One's own SparseLinear and CRF on CoNLL-2003, from the file to the trained model."""
    train, test = data("conll2003/train.txt"), data("conll2003/test.txt")
    for _ in range(2):  # The first round loads the kernels.
        began = time.perf_counter()
        built_in = structeg.fit(train, enable_progress_bar=False)
        middle = time.perf_counter()
        tagging = TaggingDataModule(train)
        quiet_fit(module := EGModule(_Sparse(tagging.labels, tagging.num_attributes), 0.1, tol=1e-2), tagging)
        ended = time.perf_counter()
    say(f"built in: {middle - began:.1f} s, test F1 {100 * built_in.evaluate(test)['f1']:.2f}")
    say(f"own module: {ended - middle:.1f} s, test F1 {100 * module.tagger.evaluate(test)['f1']:.2f}")
    say(f"ratio {(ended - middle) / (middle - began):.1f}")


class _Dense(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.crf = torch.nn.Linear(384, 9), structeg.nn.CRF(9)

    def forward(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.crf(self.linear(batch["vectors"]), batch["mask"])


def dense() -> None:
    """A Linear head on MiniLM's vectors of CoNLL-2003, log, C = 0.1, to a certified 1e-3."""
    vectors, tags = _vectors(None)

    def collate(rows: list[Any]) -> dict[str, torch.Tensor]:
        labels = pad_sequence([own for _, own in rows], True, -100)
        return {"vectors": pad_sequence([own for own, _ in rows], True), "mask": labels >= 0, "labels": labels}

    loader = DataLoader(list(zip(vectors, tags)), 64, collate_fn=collate)
    for _ in range(2):
        began = time.perf_counter()
        reports = eg(plain_set([v.numpy() for v in vectors], [s.labels for s in conll("train")]), 0.1, "log", 1e-3)
        fused = time.perf_counter() - began
        _, seconds = quiet_fit(module := EGModule(_Dense(), 0.1, "log"), loader)
    say(f"fused route: {fused:.1f} s, {len(reports)} passes")
    say(f"EGModule: {seconds:.1f} s, {module.report.passes} passes, ratio {seconds / fused:.1f}")
    _, seconds = quiet_fit(module := EGModule(_Dense(), 0.1, "log", route="general"), loader)
    say(f"EGModule, general route: {seconds:.1f} s, {module.report.passes} passes, ratio {seconds / fused:.1f}")


def adamw() -> None:
    """The hybrid example on CoNLL-2003 with MiniLM: EG as it comes, and AdamW at five rates for five epochs each."""
    tagging = TaggingDataModule(data("conll2003/train.txt"), data("conll2003/dev.txt"), encoder=MINILM)
    sizes = tagging.labels, tagging.num_attributes, tagging.vector_size
    backbone = WordEncoder(MINILM)
    trainer, seconds = quiet_fit(
        module := EGModule(Hybrid(*sizes), objective="softmax_margin", tol=1e-2, backbone=backbone), tagging
    )
    f1 = trainer.callback_metrics["val_f1"]
    say(f"EG: dev F1 {100 * f1:.2f} after {module.report.passes} passes, {seconds:.0f} s")

    began = time.perf_counter()
    train, dev = tagging.train_dataloader().dataset, tagging.val_dataloader()
    with torch.no_grad():  # AdamW gets cached vectors too, in batches of like length.
        by_length = torch.from_numpy(train.lengths).argsort().split(32)
        batches = [backbone.eval()(train.__getitems__(ids.tolist())) for ids in by_length]
        held_out = list(map(backbone, dev))
    say(f"AdamW: the vectors take {time.perf_counter() - began:.0f} s")
    for rate in (3e-4, 1e-3, 3e-3, 1e-2, 3e-2):
        scorer, best = Hybrid(*sizes), 0.0
        optimizer = torch.optim.AdamW(scorer.parameters(), rate, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 5 * len(batches))
        for _ in range(5):
            for number in torch.randperm(len(batches)).tolist():
                optimizer.zero_grad()
                scorer(batches[number]).loss(batches[number]["labels"]).mean().backward()
                optimizer.step()
                schedule.step()
            tags = [row for batch in held_out for row in tagging.model.tags_of(scorer(batch))]
            best = max(best, tagging.model.score(dev.dataset.gold.sentences, tags)["f1"])
        say(f"  rate {rate:g}: dev F1 {100 * best:.2f}; {time.perf_counter() - began:.0f} s so far")


BENCHMARKS = [sparse, dense, adamw]
