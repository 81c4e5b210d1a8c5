"""A hybrid model from public parts: the data module, `SparseLinear`, a backbone, and their metrics."""

import copy
import functools
import json
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import structeg
from structeg import InputError
from structeg.examples.hybrid import Hybrid
from structeg.examples.own_module import LinearTagger
from structeg.io.sources import SAMPLE
from structeg.lightning import EGModule, TaggingDataModule, WordEncoder
from structeg.models.custom.batches import Labelled
from structeg.models.custom.training_set import Store, TrainingCache
from structeg.nn import CRF, SparseLinear
from tests import toys
from tests.lightning.test_module import DATA, loader
from tests.toys import trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|exists and is not|in eval mode)")
TRAIN, DEV = (str(SAMPLE / f"{split}.conll") for split in ("train", "dev"))


class Sparse(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.linear = SparseLinear(data.num_attributes, data.num_labels)
        self.crf = CRF(data.num_labels, labels=data.labels)

    def forward(self, batch):
        return self.crf(self.linear(batch["attributes"]), batch["mask"])


def test_sparse_linear_is_a_product_with_the_counts():
    layer, attributes = SparseLinear(6, 3), torch.tensor([[[0, 5, 5], [-1, -1, -1]], [[2, -100, 1], [3, 4, -1]]])
    nn.init.normal_(layer.weight)
    counts = (attributes[..., None] == torch.arange(6)).sum(2).float()
    assert_close(layer(attributes), counts @ layer.weight)
    layer(attributes).sum().backward()
    assert layer.weight.grad.is_sparse
    with pytest.raises(InputError, match="below 6, got 6"):
        layer(attributes + 1)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam", "AdamW", "RMSprop"])
def test_sparse_linear_under_torchs_optimizers(name):
    layer = copy.deepcopy(SparseLinear(4, 1))
    optimizer = getattr(torch.optim, name)(layer.parameters(), 0.02)
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.tensor([[1, 2]])).sum().backward()
        optimizer.step()
    assert (layer.weight[:, 0] < 0).tolist() == [False, True, True, False]


@pytest.mark.parametrize("route", ["auto", "general"])
def test_ones_own_sparse_tagger_is_the_built_in_one(route, train):
    rows = [{"tokens": words, "tags": tags, "weight": 1 + n % 3} for n, (words, tags) in enumerate(toys.pairs(20))]
    data = TaggingDataModule(rows, DEV, DEV, batch_size=8)
    module = EGModule(Sparse(data), 0.3, "log", 1e-4, route=route)
    fitting = trainer()
    fitting.fit(module, data)
    assert (module._run.shortcut is not None) == (route == "auto")
    built_in = train(rows, C=0.3, objective="log", tol=1e-4)
    assert module.report.primal == pytest.approx(built_in.report.primal, rel=2e-4)
    scores = module.tagger.evaluate(DEV)
    assert fitting.callback_metrics["val_f1"] == pytest.approx(scores["f1"])
    assert fitting.test(module, data, verbose=False)[0]["test_f1"] == pytest.approx(scores["f1"])
    sentences = [words for words, _ in toys.pairs(5, seed=3)]
    assert module.tagger.predict(sentences) == built_in.predict(sentences)
    assert fitting.predict(module, data)[0][0] == module.tagger.predict([data._sentences["test"][0].inputs[0]])[0]


def test_the_trainer_predicts_on_new_text_in_any_form(tmp_path):
    files = {
        "a.txt": "Ada saw the dog",
        "b.jsonl": '{"text": "Ada saw the dog"}',
        "c.jsonl": '{"tokens": ["Ada", "saw", "the", "dog"]}',
    }
    data = TaggingDataModule(str(toys.write("tagger", tmp_path)))
    module = EGModule(Sparse(data), tol=0.05)
    trainer().fit(module, data)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        new = TaggingDataModule(str(toys.write("tagger", tmp_path)), predict=str(tmp_path / name))
        assert trainer().predict(module, new) == [[["B-PER", "O", "B-THING", "I-THING"]]]


def test_attributes_with_values_and_other_schemes(train):
    tags = [["I-X", "O", "I-X"], ["O", "I-X", "I-X"]]
    rows = [([{"size": 2.5 * (tag != "O") - 1, "word": str(t)} for t, tag in enumerate(own)], own) for own in tags]
    data = TaggingDataModule(rows, scheme="IOB1")
    trainer().fit(module := EGModule(Sparse(data), 2.0, "log", 1e-5, route="general"), data)
    assert module.report.primal == pytest.approx(train(rows, C=2.0, objective="log", scheme="IOB1").report.primal, 2e-3)
    assert module.tagger.predict([tokens for tokens, _ in rows]) == tags


def hybrid(data, encoder, **options):
    scorer = Hybrid(data.labels, data.num_attributes, data.vector_size)
    return EGModule(scorer, 0.1, "log", 1e-2, backbone=WordEncoder(encoder), **options)


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_a_hybrid_resumes_exactly_and_opens_without_its_data(package, encoder, tmp_path):
    path = toys.write("tagger", tmp_path, count=20)
    data = TaggingDataModule(path, path, batch_size=8, encoder=encoder)
    saver = import_module(package).callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fitting = trainer(package, callbacks=[saver], enable_checkpointing=True)
    fitting.fit(whole := hybrid(data, encoder), data)
    fitting.save_checkpoint(tmp_path / "done.ckpt")
    trainer(package).fit(resumed := hybrid(data, encoder), data, ckpt_path=tmp_path / "step=4.ckpt")
    assert resumed.report == whole.report
    assert all(map(torch.equal, resumed.scorer.parameters(), whole.scorer.parameters()))

    (tmp_path / path).unlink()
    data = TaggingDataModule.load_from_checkpoint(tmp_path / "done.ckpt")
    parts = hybrid(data, encoder)
    loaded = EGModule.load_from_checkpoint(tmp_path / "done.ckpt", scorer=parts.scorer, backbone=parts.backbone)
    text = "Ada saw the dog near the hill near the park near the lamp."  # It is past the encoder's window.
    (entities,) = loaded.tagger.entities([text])
    assert entities == whole.tagger.entities([text])[0]
    assert [entity[:4] for entity in entities[:2]] == [("Ada", "PER", 0, 3), ("the dog", "THING", 8, 15)]
    assert all(0.3 < entity.confidence < 1 for entity in entities)


def test_two_processes_reach_the_same_optimum_and_count_each_dev_sentence_once(encoder, tmp_path):
    data = TaggingDataModule(toys.pairs(12), DEV, batch_size=4, encoder=encoder)
    data._sentences["val"] = data._sentences_of("val")[:7]  # DDP repeats one of an odd number.
    one, two = (hybrid(data, encoder) for _ in range(2))
    trainer().fit(one, data)
    fitting = trainer(strategy="ddp_fork", devices=2, default_root_dir=tmp_path)
    fitting.fit(two, data)
    assert two.report.converged
    assert two.report.primal == pytest.approx(one.report.primal, rel=1e-2)
    (alone,) = trainer().validate(two, data, verbose=False)
    for name in ("val_f1", "val_accuracy", "val_loss"):
        assert fitting.callback_metrics[name] == pytest.approx(alone[name], rel=1e-5)


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Dropout(0.3))
        self.rows = 0

    def forward(self, inputs):
        self.rows += len(inputs["readings"])
        return {"vectors": self.body(inputs["readings"]), "mask": inputs["mask"]}


class Head(LinearTagger):
    def forward(self, outputs):
        return self.crf(self.linear(outputs["vectors"]), outputs["mask"])


def ragged(size=16, **options):
    def collate(rows):
        pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
        labels = pad([gold for _, gold, _ in rows], padding_value=-100)
        weight = torch.tensor([weight for *_, weight in rows])
        return {"readings": pad([x for x, *_ in rows]), "mask": labels >= 0, "labels": labels, "weight": weight}

    rows = [(x[: 3 + n % 9], y[: 3 + n % 9], 0.5 + n % 2) for n, (x, y) in enumerate(DATA)]
    return DataLoader(rows, size, collate_fn=collate, **options)


def primal(module):
    (batch,) = ragged(40)
    losses = module.eval()(batch).loss(batch["labels"]) @ batch["weight"]
    return (sum(parameter.square().sum() for parameter in module.scorer.parameters()) / 2 + 0.1 * losses).item()


@pytest.mark.parametrize(("route", "cache_bytes"), [("auto", 0), ("general", 0), ("general", 2**20)])
def test_a_frozen_backbone_runs_once_for_each_example(route, cache_bytes, tmp_path):
    module = EGModule(Head(3, 3), 0.1, "log", backbone=Counted(), route=route, cache_bytes=cache_bytes)
    trainer(default_root_dir=tmp_path).fit(module, ragged(shuffle=True), ragged())
    assert module.report.passes > 2
    assert module.backbone.rows == 40 + 8 + 40  # the training examples, the check, and the dev examples
    assert module.report.primal == pytest.approx(primal(module), rel=1e-5)
    assert not list(tmp_path.iterdir())


def test_a_backbone_that_reads_its_padding_is_refused():
    class Leaky(Counted):
        def forward(self, inputs):
            return super().forward(inputs | {"readings": inputs["readings"] * len(inputs["mask"]) / 8 - 1})

    with pytest.raises(InputError, match="depend on its batch"):
        trainer().fit(EGModule(Head(3, 3), backbone=Leaky()), ragged())


def tuned(**options):
    sgd = functools.partial(torch.optim.SGD, lr=0.1)
    return EGModule(Head(3, 3), 0.1, "log", backbone=Counted(), optimizer=sgd, **{"optimizer_epochs": 2} | options)


@pytest.mark.parametrize("route", ["auto", "general"])
def test_a_backbone_trains_with_a_scheduler_accumulation_and_mixed_precision(route, tmp_path):
    from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint

    def make():
        halving = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
        return tuned(route=route, lr_scheduler=lambda optimizer: {"scheduler": halving(optimizer), "interval": "step"})

    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 5.0, "precision": "bf16-mixed"}
    callbacks = [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)]
    callbacks += [LearningRateMonitor(log_weight_decay=True)]
    fitting = trainer(callbacks=callbacks, enable_checkpointing=True, logger=True, default_root_dir=tmp_path, **flags)
    fitting.fit(whole := make(), ragged())
    assert whole.report.converged
    assert whole.report.primal == pytest.approx(primal(whole), rel=1e-2)
    assert fitting.optimizers[1].param_groups[0]["lr"] == pytest.approx(0.1 / 2**4)  # Three batches are two steps.
    steps = sorted(int(path.stem[5:]) for path in tmp_path.glob("*.ckpt"))
    saved = {step: torch.load(tmp_path / f"step={step}.ckpt")["eg_module"]["progress"] for step in steps}
    within = next(step for step in steps if saved[step]["turns"]["by_gradient"] and saved[step]["cursor"])
    for step in (within, within + 2):
        trainer(**flags).fit(resumed := make(), ragged(), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert all(map(torch.equal, resumed.parameters(), whole.parameters()))


@pytest.mark.parametrize("has_scaler", [False, True])
def test_accumulation_and_clipping_are_lightnings(has_scaler):
    from pytorch_lightning.plugins import MixedPrecision

    def moved(size, **flags):
        torch.manual_seed(1)
        module = tuned(optimizer_epochs=1)
        before = torch.nn.utils.parameters_to_vector(module.parameters())
        module.backbone.body[2].p = 0.0
        if has_scaler:
            flags["plugins"] = [plugin := MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 128.0))]
            plugin.forward_context = lambda: torch.autocast("cpu", enabled=False)
        with pytest.warns(RuntimeWarning, match="max_epochs stopped training"):
            trainer(max_epochs=1, **flags).fit(module, ragged(size))
        return (torch.nn.utils.parameters_to_vector(module.parameters()) - before).detach()

    assert_close(moved(20, accumulate_grad_batches=2), moved(40), atol=2e-3, rtol=0.02)
    assert moved(40, gradient_clip_val=0.01).norm() == pytest.approx(0.1 * 0.01, rel=1e-3)


def test_two_processes_tune_a_backbone_and_agree_on_it(tmp_path):
    module = tuned()
    trainer(strategy="ddp_fork", devices=2, default_root_dir=tmp_path).fit(module, ragged(8))
    assert module.report.converged
    assert not torch.equal(module.backbone.body[0].weight, Counted().body[0].weight)
    assert module.report.primal == pytest.approx(primal(module), rel=1e-4)  # Each process measured half of it.


def test_cached_attributes_are_padded_with_no_attribute():
    cache = TrainingCache(Store(2**20, "."), torch.device("cpu"))
    for number, attributes in enumerate([[[3], [4]], [[5, 6], [7, 8]]]):
        batch = Labelled({"attributes": torch.tensor([attributes])}, torch.zeros(1, 2, dtype=torch.long), None)
        cache.add(np.array([number]), batch)
    assert cache.batch(np.arange(2)).inputs["attributes"].tolist() == [[[3, -1], [4, -1]], [[5, 6], [7, 8]]]


@pytest.mark.parametrize(
    "flag",
    [
        {"gradient_clip_val": 1.0},
        {"accumulate_grad_batches": 2},
        {"reload_dataloaders_every_n_epochs": 1},
        {"overfit_batches": 1},
        {"precision": "bf16-true"},
    ],
    ids=str,
)
def test_a_flag_that_cannot_work_is_named(flag):
    with pytest.raises(InputError, match=next(iter(flag))):
        trainer(**flag).fit(EGModule(LinearTagger(3, 3)), loader())


@pytest.mark.parametrize("twist", ["scaled", "twice", "offset", "transposed"])
def test_a_scorer_that_only_looks_plain_takes_the_general_route(twist):
    class Twisted(LinearTagger):
        def forward(self, x):
            if twist == "transposed":
                return structeg.LinearChain(
                    self.linear(x), self.crf.transitions.T, None, None, *self.crf(x)._scores[2:]
                )
            scores = self.linear(x)
            if twist == "offset":  # Only a late batch shows it.
                scores += (x == DATA[39][0]).all(2, keepdim=True) * torch.arange(3)
            return self.crf(
                scores * 2 if twist == "scaled" else scores + self.linear(x.flip(1)) if twist == "twice" else scores
            )

    fitting = trainer()
    fitting.fit(module := EGModule(Twisted(3, 3), 0.1, "log"), loader())
    assert module._run.shortcut is None
    losses = module(DATA.tensors[0]).loss(DATA.tensors[1]).sum()
    assert module.report.primal == pytest.approx(
        (sum(p.square().sum() for p in module.parameters()) / 2 + 0.1 * losses).item()
    )


@pytest.mark.parametrize(
    ("make", "gold", "wanted"),
    [
        (lambda x: CRF(3, labels=["O", "B-X", "I-X"])(x), [[1, 0, 1, 2]], {"f1": 0.5, "accuracy": 0.75}),
        (
            lambda x: structeg.DependencyTree(torch.eye(4).roll(1, 1)[None] + torch.eye(4)[:, :1] * 9),
            [[0, 1, 1, 3]],
            {"uas": 0.75},
        ),
        (
            lambda x: structeg.SemiMarkov.from_spans(torch.stack([x, x - 9], 2), torch.zeros(3, 3)),
            [[1, 0, 1, -100]],
            {"f1": 4 / 7},
        ),
    ],
    ids=["tags", "heads", "segments"],
)
def test_the_structures_usual_metric(make, gold, wanted):
    scorer = CRF(3, labels=["O", "B-X", "I-X"])
    scorer.forward = make
    batches = DataLoader([(nn.functional.one_hot(torch.tensor([1, 0, 1, 0]), 3) * 3.0, torch.tensor(gold[0]))])
    (found,) = trainer().test(EGModule(scorer), batches, verbose=False)
    assert {name: found[f"test_{name}"] for name in wanted} == pytest.approx(wanted)


def test_the_config_links_the_sizes_and_its_checkpoint_opens_alone(cli, encoder, tmp_path):
    given = "--config", "own_hybrid", "--trainer.default_root_dir", tmp_path, "--data.encoder", encoder
    given += "--data.train", toys.write("tagger", tmp_path), "--data.test", toys.write("tagger", tmp_path, "test", 9, 1)
    cli("fit", *given, "--model.objective", "log", "--model.tol", 0.2)
    assert (
        "converged after"
        in cli("fit", *given, "--model.objective", "log", "--model.tol", 1e-3, "--ckpt_path", "last").err
    )
    assert "test_f1" in cli("test", *given).out
    module = EGModule.load_from_checkpoint(max(tmp_path.rglob("*.ckpt"), key=lambda path: path.stat().st_mtime))
    assert module.report.gap <= 1e-3
    assert module.tagger.predict([["Ada", "saw", "the", "dog"]]) == [["B-PER", "O", "B-THING", "I-THING"]]
    (tmp_path / "new.txt").write_text("Ada saw the dog")
    printed = cli("predict", *given, "--data.predict", tmp_path / "new.txt", "--data.format", "raw").out
    assert [entity["text"] for entity in json.loads(printed)["entities"]] == ["Ada", "the dog"]
    assert structeg.load(tmp_path / "model").report.gap == module.report.gap
    opened = structeg.load(tmp_path / "checkpoints/last.ckpt", scorer=Hybrid, backbone=WordEncoder)
    assert opened.marginals([["Ada", "saw"]]) == module.tagger.marginals([["Ada", "saw"]])


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_a_stock_cli_with_links(package, tmp_path, monkeypatch):
    class CLI(import_module(f"{package}.cli").LightningCLI):
        def add_arguments_to_parser(self, parser):
            for name in ("labels", "num_attributes"):
                parser.link_arguments(f"data.{name}", f"model.scorer.init_args.{name}", apply_on="instantiate")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "own_scorers", sys.modules[__name__])
    options = [
        "--model.scorer=own_scorers.Linked",
        "--model.objective=log",
        "--data.train",
        TRAIN,
        "--data.features=basic",
    ]
    monkeypatch.setattr(
        sys, "argv", ["main.py", "fit", *options, "--trainer.max_epochs=99", "--trainer.accelerator=cpu"]
    )
    cli = CLI(EGModule, TaggingDataModule, seed_everything_default=0)
    assert EGModule.load_from_checkpoint(next(tmp_path.rglob("*.ckpt"))).report == cli.model.report


class Linked(Sparse):
    def __init__(self, labels: list[str], num_attributes: int):
        nn.Module.__init__(self)
        self.linear = SparseLinear(num_attributes, len(labels))
        self.crf = CRF(len(labels), labels=labels)


Linked.__module__ = "own_scorers"
