"""`EGModule`, under the trainers of both packages."""

import functools
import sys
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, WeightedRandomSampler

import structeg
from structeg import InputError
from structeg.examples.own_module import LinearTagger, NoisyReadings
from structeg.lightning import EGModule
from tests.toys import trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|exists and is not empty)")
DATA = NoisyReadings(sequences=40).train_dataloader().dataset
both = pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])


def loader(data=DATA):
    return DataLoader(data, 16, shuffle=True)


def primal(scorer, C, objective, parameters=None):
    inputs, gold = DATA.tensors
    penalty = sum(parameter.square().sum() for parameter in parameters or scorer.parameters()) / 2
    return (penalty + C * scorer.eval()(inputs).loss(gold, objective).sum()).item()


@functools.cache
def by_hand(objective):
    scorer = LinearTagger(3, 3)
    inputs, gold = DATA.tensors
    optimizer = structeg.optim.EG(scorer.parameters(), len(DATA), 0.1, objective, seed=0)
    for _ in optimizer.passes():
        for ids in optimizer.batches(16):
            optimizer.step(lambda ids=ids: scorer(inputs[ids]), gold=gold[ids], ids=ids)
        optimizer.end_pass(lambda: [(scorer(inputs), gold, range(len(DATA)))])
    return optimizer.report


@both
@pytest.mark.parametrize("objective", ["hinge", "log"])
def test_it_stops_at_a_certified_optimum_and_logs(package, objective):
    module = EGModule(LinearTagger(3, 3), 0.1, objective)
    fitting = trainer(package)
    fitting.fit(module, loader(), DataLoader(DATA, 32))
    report = module.report
    assert report.converged
    assert fitting.current_epoch == report.passes
    assert report.primal == pytest.approx(primal(module.scorer, 0.1, objective), rel=1e-5)
    assert report.primal == pytest.approx(by_hand(objective).primal, rel=1e-3)
    assert fitting.callback_metrics["gap"].item() == pytest.approx(report.gap)
    accuracy = fitting.callback_metrics["val_accuracy"].item()
    right = torch.cat(fitting.predict(module, DataLoader(DATA, 32))) == DATA.tensors[1]
    assert accuracy == pytest.approx(right.float().mean().item())
    assert fitting.test(module, DataLoader(DATA, 32), verbose=False)[0]["test_accuracy"] == accuracy


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Dropout(0.1))
        self.head = LinearTagger(2, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))


def two_optimizers(epochs=4):
    adam = functools.partial(torch.optim.Adam, lr=0.1) if epochs else None
    return EGModule(Deep(), 0.1, "log", head=["head"], optimizer=adam, optimizer_epochs=epochs)


def test_a_second_optimizer_trains_the_rest():
    frozen, tuned = two_optimizers(0), two_optimizers(15)
    for module in (frozen, tuned):
        trainer().fit(module, loader())
        assert module.report.converged
        head = list(module.scorer.head.parameters())
        assert module.report.primal == pytest.approx(primal(module.scorer, 0.1, "log", head), rel=1e-5)
    assert torch.equal(frozen.scorer.body[0].weight, Deep().body[0].weight)
    assert tuned.report.primal < 0.9 * frozen.report.primal


@both
@pytest.mark.parametrize(
    "make", [lambda: EGModule(LinearTagger(3, 3), 0.1, tol=1e-2), two_optimizers], ids=["eg", "two"]
)
def test_it_resumes_exactly_from_any_step(package, make, tmp_path):
    saver = import_module(package).callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = make()
    fitting = trainer(package, callbacks=[saver], enable_checkpointing=True)
    fitting.fit(whole, loader())
    steps = fitting.global_step
    for step in (1, 3, steps // 3, steps // 3 + 1, steps // 2, steps - 1, steps):  # A pass has three steps.
        resumed = make()
        trainer(package).fit(resumed, loader(), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert resumed.report == whole.report, step
        assert all(map(torch.equal, resumed.parameters(), whole.parameters()))
    scorer = make().scorer
    assert EGModule.load_from_checkpoint(tmp_path / f"step={steps}.ckpt", scorer=scorer).report == whole.report
    assert all(map(torch.equal, scorer.parameters(), whole.parameters()))


class Sharded(EGModule):
    def on_train_end(self):
        super().on_train_end()
        share = self._run.solver.state_dict()["ranks"][self.global_rank]
        assert share["duals"]["visited"].sum() == len(DATA) // 2


@both
def test_two_processes_share_the_duals_and_resume(package, tmp_path):
    options = {"strategy": "ddp_fork", "devices": 2, "default_root_dir": tmp_path, "enable_checkpointing": True}
    modules = [Sharded(LinearTagger(3, 3), 0.1, "log") for _ in range(3)]
    trainer(package, max_epochs=2, **options).fit(modules[0], loader())
    trainer(package, **options).fit(modules[1], loader(), ckpt_path=next(tmp_path.glob("**/*.ckpt")))
    trainer(package, **options).fit(modules[2], loader())
    assert modules[1].report == modules[2].report
    assert modules[2].report.converged
    assert primal(modules[2].scorer, 0.1, "log") == pytest.approx(by_hand("log").primal, rel=1e-3)


@both
def test_under_a_stock_cli(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scorer = "--model.scorer", "structeg.examples.own_module.LinearTagger", "--model.scorer.inputs=3"
    options = "--model.scorer.labels=3", "--model.C=0.1", "--model.objective=log", "--trainer.max_epochs=99"
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", *scorer, *options, "--trainer.accelerator=cpu"])

    class Data(import_module(package).LightningDataModule):
        def train_dataloader(self):
            return loader()

    cli = import_module(f"{package}.cli").LightningCLI(EGModule, Data, seed_everything_default=0)
    assert cli.model.report.primal == pytest.approx(by_hand("log").primal, rel=1e-3)
    assert cli.model.hparams["_instantiator"].startswith(package)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Augmented(Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, i):
        return DATA[i][0] + torch.randn(12, 3), DATA[i][1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(Stream(), 8), "keeps duals for each example.*iterable"),
        (DataLoader(Augmented(), 8), "keeps duals for each example.*random data set"),
        (DataLoader(DATA, 8, sampler=WeightedRandomSampler([1] * 40, 40)), "draws a random set"),
        (DataLoader(TensorDataset(DATA.tensors[0]), 8), r"a pair \(inputs, gold\)"),
    ],
    ids=["iterable", "random", "sampled", "unlabelled"],
)
def test_data_that_eg_cannot_use(data, message):
    with pytest.raises(InputError, match=message):
        trainer().fit(EGModule(LinearTagger(3, 3)), data)


def test_a_scorer_that_is_not_linear_is_named():
    with pytest.raises(InputError, match="linear"):
        trainer().fit(EGModule(Deep()), loader())


def test_a_second_fit_with_the_same_trainer_goes_on():
    whole, broken = (EGModule(LinearTagger(3, 3), 0.1, "log") for _ in range(2))
    trainer().fit(whole, loader())
    fitting = trainer(max_epochs=2)
    for limit in (2, 2, 300, 300):
        fitting.fit_loop.max_epochs = limit
        fitting.fit(broken, loader())
        assert broken.report.primal == pytest.approx(primal(broken.scorer, 0.1, "log"), rel=1e-5)
    assert broken.report == whole.report


def test_a_resume_with_another_c_is_refused(tmp_path):
    fitting = trainer(max_epochs=2)
    fitting.fit(EGModule(LinearTagger(3, 3), 0.1), loader())
    fitting.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(InputError, match=r"saved with C 0\.1"):
        trainer().fit(EGModule(LinearTagger(3, 3), 1.0), loader(), ckpt_path=tmp_path / "a.ckpt")


def test_stock_callbacks_beside_a_second_optimizer(tmp_path):
    from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor

    callbacks = [EarlyStopping("primal", patience=50), LearningRateMonitor()]
    trainer(callbacks=callbacks, logger=True, default_root_dir=tmp_path).fit(module := two_optimizers(), loader())
    assert module.report.converged
