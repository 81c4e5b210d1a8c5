"""Networks of one's own, and a token classifier from the Hub, beside what their users would run otherwise."""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import structeg
from scripts.benchmarks.common import conll, data, evaluate, python, say
from scripts.benchmarks.hybrid import quiet_fit
from structeg.examples.networks import Biaffine, BiLSTM
from structeg.lightning import EGModule, GradientModule, ParsingDataModule, TaggingDataModule
from structeg.text.metrics import score_spans
from structeg.text.tags import IOB2

ADAMW = functools.partial(torch.optim.AdamW, lr=2e-3, fused=True)


def _by_config(config: str, scorer: str, corpus: str, suffix: str) -> None:
    train, dev, test = (data(f"{corpus}/{split}.{suffix}") for split in ("train", "dev", "test"))
    with tempfile.TemporaryDirectory() as run:
        files = "--data.train", train, "--data.val", dev, "--trainer.default_root_dir", run
        process = python("-m", "structeg", "fit", "--config", config, *files)
        scores = evaluate(run, test, "--scorer", f"structeg.examples.networks.{scorer}")
        size = sum(file.stat().st_size for file in Path(run, "model").iterdir())
    shown = ", ".join(f"{name} {100 * scores[name]:.2f}" for name in ("f1", "uas", "las") if name in scores)
    say(f"test {shown}; {process.seconds:.0f} s; the model takes {size / 1e6:.0f} MB")


def tagger() -> None:
    """The config own_tagger on CoNLL-2003."""
    _by_config("own_tagger", "BiLSTM", "conll2003", "txt")


def parser() -> None:
    """The config own_parser on all of EWT, with gold tokens."""
    _by_config("own_parser", "Biaffine", "ud_en_ewt", "conllu")


def nested() -> None:
    """The config own_nested on LitBank."""
    _by_config("own_nested", "SpanScorer", "litbank", "jsonl")


def _bilstm(tagging: TaggingDataModule) -> BiLSTM:
    torch.manual_seed(0)
    return BiLSTM(tagging.labels, tagging.num_words, tagging.num_characters, tagging.num_attributes)


def epoch() -> None:
    """One epoch of the BiLSTM on CoNLL-2003, beside the same network under pytorch-crf in a plain loop."""
    from torchcrf import CRF

    tagging = TaggingDataModule(data("conll2003/train.txt"), min_count=2)
    by_length = tagging.train_dataloader()
    quiet_fit(GradientModule(_bilstm(tagging), ADAMW), by_length, max_steps=5)  # This loads the kernels.
    _, ours = quiet_fit(GradientModule(_bilstm(tagging), ADAMW), by_length, max_epochs=1)
    say(f"GradientModule: {ours:.1f} s")
    shuffled = DataLoader(by_length.dataset, 32, shuffle=True, collate_fn=by_length.collate_fn)
    for name, loader in (("shuffled batches", shuffled), ("our batches of like length", by_length)):
        network, crf = _bilstm(tagging), CRF(tagging.num_labels, batch_first=True)
        network.crf.forward = lambda emissions, _: emissions
        optimizer = ADAMW([*network.parameters(), *crf.parameters()])
        began = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            (-crf(network(batch), batch["labels"].clamp(min=0), batch["mask"], "mean")).backward()
            optimizer.step()
        seconds = time.perf_counter() - began
        say(f"pytorch-crf, {name}: {seconds:.1f} s, ratio {seconds / ours:.2f}")


def _part(path: str, count: int, folder: str) -> Path:
    """Copy a file's first sentences."""
    part = Path(folder, Path(path).name)
    part.write_text("\n\n".join(Path(path).read_text().split("\n\n")[:count]) + "\n\n")
    return part


def _both_ways(source: Any, make: Any, head: list[str], metric: str, epochs: int) -> None:
    by_gradient = GradientModule(make(source), ADAMW)
    by_eg = EGModule(make(source), objective="log", tol=0.05, head=head, optimizer=ADAMW, optimizer_epochs=epochs)
    for module, most in ((by_gradient, epochs), (by_eg, epochs + 12)):
        trainer, seconds = quiet_fit(module, source, max_epochs=most)
        score = 100 * trainer.callback_metrics[f"val_{metric}"]
        say(f"  {type(module).__name__}: dev {metric} {score:.2f}, {trainer.current_epoch} epochs, {seconds:.0f} s")
    say(f"  EG's head was {'dropped' if by_eg.report is None else f'kept, at a gap of {by_eg.report.gap:.2g}'}")


def eg_last() -> None:
    """Ten epochs of AdamW, alone and before up to 12 passes of EG: 3,000 sentences to tag, and 700 to parse."""

    def biaffine(parsing: ParsingDataModule) -> Biaffine:
        torch.manual_seed(0)
        return Biaffine(parsing.num_labels, parsing.num_words, parsing.num_tags)

    with tempfile.TemporaryDirectory() as folder:
        say("tagger")
        tagging = TaggingDataModule(_part(data("conll2003/train.txt"), 3000, folder), data("conll2003/dev.txt"))
        _both_ways(tagging, _bilstm, ["dense", "sparse", "crf"], "f1", 10)
        say("parser")
        parts = (
            _part(data(f"ud_en_ewt/{split}.conllu"), count, folder) for split, count in (("train", 700), ("dev", 500))
        )
        _both_ways(ParsingDataModule(*parts, max_length=40), biaffine, ["arc", "of_head", "of_dependent"], "las", 10)


def _documents() -> tuple[list[str], list[list[tuple[int, int, str]]]]:
    """Return CoNLL-2003's test documents, with a sentence on each line, and their entities by characters."""
    texts: list[str] = []
    gold: list[list[tuple[int, int, str]]] = []
    for sentence in conll("test"):
        if sentence.opens_document or not texts:
            texts.append("")
            gold.append([])
        starts = [len(texts[-1])]
        for word in sentence.words:
            starts.append(starts[-1] + len(word) + 1)
        gold[-1] += [(starts[begin], starts[end] - 1, kind) for begin, end, kind in IOB2.spans(sentence.labels)]
        texts[-1] += " ".join(sentence.words) + "\n"
    return texts, gold


def classifier() -> None:
    """dslim/bert-base-NER on CoNLL-2003's whole test documents, beside transformers' pipeline, on both cores."""
    from transformers import pipeline

    torch.set_num_threads(2)
    name = "dslim/bert-base-NER"
    texts, gold = _documents()

    def f1(found: list[list[tuple[int, int, str]]]) -> float:
        return 100 * score_spans(list(zip(gold, found)))["f1"]

    model = structeg.from_transformers(name)
    model.entities(texts[:1])
    began = time.perf_counter()
    entities = model.entities(texts)
    ours = time.perf_counter() - began
    say(f"from_transformers: F1 {f1([[(e.start, e.end, e.label) for e in row] for row in entities]):.2f}, {ours:.0f} s")
    peer = pipeline("token-classification", name, device="cpu", aggregation_strategy="simple", stride=128)
    forward, outputs = peer.model.forward, {}

    @functools.wraps(forward)
    def once(**inputs: torch.Tensor) -> object:  # The later strategies reuse the first one's logits.
        key = tuple(inputs["input_ids"][0].tolist())
        return outputs[key] if key in outputs else outputs.setdefault(key, forward(**inputs))

    peer.model.forward = once
    for strategy in ("simple", "first", "average", "max"):
        began = time.perf_counter()
        rows = [peer(text, aggregation_strategy=strategy, stride=128) for text in texts]
        seconds = time.perf_counter() - began
        score = f1([[(e["start"], e["end"], e["entity_group"]) for e in row] for row in rows])
        say(f"pipeline, {strategy}: F1 {score:.2f}" + (f", {seconds:.0f} s" if strategy == "simple" else ""))


BENCHMARKS = [tagger, parser, nested, epoch, eg_last, classifier]
