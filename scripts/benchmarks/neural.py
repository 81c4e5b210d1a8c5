"""EG on dense features."""

import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import structeg
from scripts.benchmarks.common import conll, data, eg, evaluate, first, fit, ocr, plain_set, say
from structeg.estimators import ChainTagger

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@functools.cache
def _vectors(count: int | None) -> tuple[list[Tensor], list[Tensor]]:
    """The last layer at each word's first subword, as it comes, and the tags' numbers."""
    from transformers import AutoModel, AutoTokenizer

    network, tokenizer, sentences = (
        AutoModel.from_pretrained(MINILM),
        AutoTokenizer.from_pretrained(MINILM),
        conll("train")[:count],
    )
    vectors: list[Any] = [None] * len(sentences)
    for ids in torch.tensor([s.length for s in sentences]).argsort().split(64):
        batch = tokenizer(
            [sentences[i].inputs[0] for i in ids], is_split_into_words=True, padding=True, return_tensors="pt"
        )
        mask = structeg.nn.word_mask([batch.word_ids(row) for row in range(len(ids))])
        with torch.no_grad():
            for i, states, kept in zip(ids, network(**batch).last_hidden_state, mask):
                vectors[i] = states[kept]
    names = sorted({tag for sentence in sentences for tag in sentence.labels})
    return vectors, [torch.tensor([names.index(tag) for tag in sentence.labels]) for sentence in sentences]


class _Head(torch.nn.Module):
    """A user's module: a linear layer under a chain. Padding costs it no products."""

    def __init__(self, vectors: list[Tensor], tags: list[Tensor]) -> None:
        super().__init__()
        self.vectors, self.tags = vectors, tags
        self.weight, self.transitions = (torch.nn.Parameter(torch.zeros(rows, 9)) for rows in (384, 9))
        self.whole = [self.batch(ids) for ids in torch.tensor(list(map(len, tags))).argsort().split(512)]

    def batch(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = ids.tolist()
        return torch.cat([self.vectors[i] for i in rows]), pad_sequence([self.tags[i] for i in rows], True, -100), ids

    def forward(self, inputs: Tensor, gold: Tensor) -> Any:
        emissions = inputs.new_zeros(*gold.shape, 9).masked_scatter((gold >= 0)[..., None], inputs @ self.weight)
        return structeg.LinearChain(emissions, self.transitions, gold >= 0)

    def objective(self, C: float, batches: list[Any], share: float = 1.0) -> Tensor:
        penalty = sum(parameter.double().square().sum() for parameter in self.parameters()) / 2
        return share * penalty + C * sum(self(inputs, gold).loss(gold).double().sum() for inputs, gold, _ in batches)


def _general(head: _Head, C: float, objective: str, tol: float, size: int) -> Iterator[Any]:
    optimizer = structeg.optim.EG(head.parameters(), len(head.tags), C, objective, tol, seed=0)
    for _ in optimizer.passes(150):
        for inputs, gold, ids in map(head.batch, optimizer.batches(size)):
            optimizer.step(functools.partial(head, inputs, gold), gold=gold, ids=ids)
        yield optimizer.end_pass(lambda: ((head(inputs, gold), gold, ids) for inputs, gold, ids in head.whole))


def _lbfgs(head: _Head, C: float, goal: float, memory: int, limit: float) -> tuple[float, float]:
    """Seconds until the objective is at the goal or the limit has passed, and the objective then."""
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=10**6, history_size=memory, line_search_fn="strong_wolfe", tolerance_change=0
    )
    began, values = time.perf_counter(), [np.inf]

    def closure() -> Tensor:
        if min(values) <= goal or time.perf_counter() - began > limit:
            raise StopIteration
        optimizer.zero_grad()
        (value := head.objective(C, head.whole)).backward()
        values.append(value.item())
        return value

    with contextlib.suppress(StopIteration):
        optimizer.step(closure)
    return time.perf_counter() - began, min(values)


def _adamw(head: _Head, C: float, rate: float, epochs: int) -> tuple[float, float]:
    """Seconds for a run whose rate falls linearly to 0, and its objective."""
    optimizer, count = torch.optim.AdamW(head.parameters(), rate, weight_decay=0, fused=True), len(head.tags)
    began, plan = time.perf_counter(), [ids for _ in range(epochs) for ids in torch.randperm(count).split(64)]
    for step, ids in enumerate(plan):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / len(plan))
        optimizer.zero_grad()
        head.objective(C, [head.batch(ids)], len(ids) / count).backward()
        optimizer.step()
    return time.perf_counter() - began, head.objective(C, head.whole).item()


def race() -> None:
    """Frozen MiniLM vectors of CoNLL-2003, log, C = 0.1: the time to come within 1e-3 of the optimum."""
    (vectors, tags), C = _vectors(None), 0.1
    training_set = plain_set([v.numpy() for v in vectors], [sentence.labels for sentence in conll("train")])
    optimum = eg(training_set, C, "log", 1e-6)[-1].primal
    goal = optimum * (1 + 1e-3)
    reports = eg(training_set, C, "log", 1e-4)
    fused = first(reports, lambda report: report.primal <= goal)
    say(f"EG, fused: {fused.passes} passes, {fused.seconds:.1f} s; {len(reports)} passes to a certified 1e-4")
    say(f"EG, fused, hinge: {len(eg(training_set, C, 'hinge', 1e-3))} passes to a certified 1e-3")
    general = first(_general(_Head(vectors, tags), C, "log", 1e-6, 64), lambda report: report.primal <= goal)
    say(f"EG, general route at batch size 64: {general.passes} passes, {general.seconds:.1f} s")
    runs = {f"L-BFGS, memory {m}": functools.partial(_lbfgs, goal=goal, memory=m, limit=60) for m in (10, 100)}
    runs |= {
        f"AdamW, rate {r}, {e} epochs": functools.partial(_adamw, rate=r, epochs=e)
        for r in (0.003, 0.01, 0.03)
        for e in (10, 30)
    }
    for name, run in runs.items():
        seconds, value = run(_Head(vectors, tags), C)
        say(
            f"{name}: {value / optimum - 1:.1e} from the optimum after {seconds:.1f} s; "
            f"ratio {seconds / fused.seconds:.1f}"
        )


def batches() -> None:
    """The first 4,000 sentences on the general route: passes to a certified gap."""
    head = _Head(*_vectors(4000))
    for objective, tol, values in [("log", 1e-4, (0.01, 0.1, 1)), ("hinge", 1e-2, (0.01, 0.1))]:
        for C in values:
            reports = {size: list(_general(head, C, objective, tol, size))[-1] for size in (16, 64, 256)}
            say(
                f"{objective} to {tol:g}, C = {C}: "
                + ", ".join(f"{r.passes} at batch size {size}" for size, r in reports.items())
            )


def letters() -> None:
    """OCR letters, training on one fold and testing on nine. Settings are chosen by cross-validation within the one."""
    from sklearn.model_selection import GridSearchCV, KFold

    for name, constants, ends in (("pixels alone", 0, [False]), ("pixels and a constant", 1, [False, True])):
        train, test = (
            ([np.pad(x, [(0, 0), (0, constants)], constant_values=1) for x in X], y) for X, y in map(ocr, (True, False))
        )
        grid, folds = {"C": [0.03, 0.1, 0.3, 1.0], "start_end": ends}, KFold(5, shuffle=True, random_state=0)
        search = GridSearchCV(ChainTagger(objective="hinge", tol=1e-2), grid, cv=folds).fit(*train)
        say(f"{name}: letter accuracy {100 * search.score(*test):.2f} at {search.best_params_}")


def hybrid() -> None:
    """Frozen bert-base-cased with the sparse features on CoNLL-2003."""
    with tempfile.TemporaryDirectory() as folder:
        options = "--data.val", data("conll2003/dev.txt"), "--config", "hybrid"
        process, report = fit(folder, data("conll2003/train.txt"), *options)
        dev = json.loads(Path(folder, "history.json").read_text())["passes"][-1]["dev"]
        say(
            f"{process.seconds:.0f} s, "
            f"of which {report['seconds']:.0f} s for {report['passes']} passes to a gap of {report['gap']:.2g}"
        )
        say(f"F1: dev {100 * dev:.2f}, test {100 * evaluate(folder, data('conll2003/test.txt'))['f1']:.2f}")


def finetuning() -> None:
    """MiniLM on the first 2,000 sentences of CoNLL-2003 for two epochs: an EG head beside AdamW alone."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.txt").write_text(
            "\n\n".join("\n".join(map(" ".join, zip(s.inputs[0], s.labels))) for s in conll("train")[:2000])
        )
        dev = Path(folder, "dev.txt")
        dev.write_text("\n\n".join("\n".join(map(" ".join, zip(s.inputs[0], s.labels))) for s in conll("dev")))
        common = ["--config", "finetune", "--model.encoder", MINILM]
        common += ["--model.finetune_epochs", 2, "--model.encoder_lr", 1e-4]
        runs = {"frozen, EG": ["--model.finetune_epochs", 0], "EG head": []}
        runs |= {
            f"AdamW head, rate {rate}": ["--optimizer", "AdamW", "--optimizer.lr", rate] for rate in (1e-3, 1e-2, 5e-2)
        }
        for name, options in runs.items():
            process, _ = fit(folder, f"{folder}/train.txt", *common, *options)
            say(f"{name}: dev F1 {100 * evaluate(folder, str(dev))['f1']:.2f}, {process.seconds:.0f} s")


BENCHMARKS = [race, batches, letters, hybrid, finetuning]
