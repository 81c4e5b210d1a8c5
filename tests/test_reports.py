"""A report describes the weights and the data beside it. After each action, P is computed again by enumeration."""

import itertools
import json
import random
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import structeg
from structeg import InputError
from structeg.lightning import EGModule
from structeg.optim import EG
from structeg.solvers import SMO, FrankWolfe
from tests import toys

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore")]
PATHS = torch.cartesian_prod(*[torch.arange(2)] * 3)


class Task:
    """Eight chains of three positions and two labels."""

    def __init__(self, objective="log"):
        self.objective, self.C = objective, 1.0
        self.change_labels()
        self.change_inputs()
        self.scorer = self.new_scorer()

    def new_scorer(self):
        return nn.Sequential(nn.Linear(2, 2), structeg.nn.CRF(2, start_end=False)).double()

    def change_labels(self):
        self.y = torch.randint(2, (8, 3))

    def change_inputs(self):
        self.x = torch.randn(8, 3, 2).double() + nn.functional.one_hot(self.y, 2)

    def loader(self):
        return DataLoader(TensorDataset(self.x, self.y), 4)

    def step(self, optimizer, ids):
        optimizer.step(lambda: self.scorer(self.x[ids]), gold=self.y[ids], ids=ids)

    def everything(self):
        return [(self.scorer(self.x), self.y, range(8))]

    def loop(self, optimizer, limit=100):
        for _ in optimizer.passes(limit):
            for ids in optimizer.batches(4):
                self.step(optimizer, ids)
            optimizer.end_pass(self.everything)

    @torch.no_grad()
    def primal(self, scorer=None):
        linear, crf = scorer or self.scorer
        total = sum(parameter.square().sum() for parameter in (*linear.parameters(), crf.transitions)) / 2
        for emissions, gold in zip(linear(self.x), self.y):
            scores = emissions[range(3), PATHS].sum(1) + crf.transitions[PATHS[:, :-1], PATHS[:, 1:]].sum(1)
            costs = (gold != PATHS).sum(1)
            top = scores.logsumexp(0) if self.objective == "log" else (scores + costs).max()
            total += self.C * (top - scores[costs == 0][0])
        return float(total)

    def check(self, report, scorer=None):
        if report is not None:
            assert report.primal == pytest.approx(self.primal(scorer), rel=1e-9)
            assert report.dual <= report.primal


def values(module):
    return [parameter.tolist() for parameter in module.parameters()]


@pytest.mark.parametrize("objective", ["log", "hinge"])
@pytest.mark.parametrize("seed", range(4))
def test_eg_under_any_order_of_actions(seed, objective):
    chance, task = random.Random(seed), Task(objective)
    optimizer = EG(task.scorer.parameters(), 8, task.C, objective, 0.05, seed=seed)
    saved, reports = optimizer.state_dict(), 0
    for action in chance.choices(["step", "pass", "loop", "loop", "save", "load", "labels", "inputs", "C"], k=30):
        if action in ("labels", "inputs"):  # Only a call can show it the new data.
            task.change_labels() if action == "labels" else task.change_inputs()
            action = chance.choice(["step", "pass", "loop", "load"])
        try:
            if action == "step":
                task.step(optimizer, chance.sample(range(8), 3))
            elif action == "pass":
                task.check(optimizer.end_pass(task.everything))
            elif action == "loop":
                task.loop(optimizer, 12)
            elif action == "save":
                saved = optimizer.state_dict()
            elif action == "load":
                optimizer.load_state_dict(saved)
                task.C = saved["progress"]["C"]
            else:
                task.C = chance.choice([0.3, 1.0, 3.0])
                optimizer.warm_start(task.C)
        except InputError:
            assert optimizer.report is None
            optimizer.refresh(task.everything)
        task.check(optimizer.report)
        assert not optimizer.converged or optimizer.report.gap <= 0.05
        reports += optimizer.report is not None
    assert reports > 3


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_converged_optimizer_is_measured_again_and_stays_as_it_is(is_loaded):
    task = Task()
    task.loop(optimizer := EG(task.scorer.parameters(), 8, objective="log"))
    report, weights = optimizer.report, values(task.scorer)
    if is_loaded:
        optimizer.load_state_dict(optimizer.state_dict())
        assert not optimizer.converged
    task.loop(optimizer)
    assert (optimizer.report, values(task.scorer)) == (report, weights)
    task.y = 1 - task.y
    with pytest.raises(InputError, match="inputs changed"):
        task.loop(optimizer)
    assert (optimizer.converged, values(task.scorer)) == (False, weights)


def test_parameters_that_the_user_changes_have_no_report():
    task = Task()
    task.loop(optimizer := EG(task.scorer.parameters(), 8, objective="log"))
    nn.init.zeros_(task.scorer[0].weight)
    assert (optimizer.report, optimizer.converged) == (None, False)


@pytest.mark.parametrize("seed", range(2))
def test_the_module_under_any_order_of_actions(seed, tmp_path):
    chance, task, path = random.Random(seed), Task(), tmp_path / "a.ckpt"
    reports = 0
    for action in chance.choices(["none", "none", "labels", "inputs", "C"], k=8):
        if action == "C":
            task.C *= 2
        elif action != "none":
            task.change_labels() if action == "labels" else task.change_inputs()
        steps = torch.load(path)["global_step"] if path.exists() else 0  # A pass has two.
        more_epochs = chance.choice([0, 2, 30]) if steps else 2
        limits = chance.choice([{"max_epochs": steps // 2 + more_epochs}, {"max_steps": steps + 3}])
        module = EGModule(task.new_scorer(), task.C, "log", 0.01)
        fitting = toys.trainer(precision="64-true", **limits)
        try:
            fitting.fit(module, task.loader(), ckpt_path=path if path.exists() else None)
        except InputError:
            assert (action, module.report) == ("C", None)
            path.unlink()
            continue
        task.check(module.report, module.scorer)
        fitting.save_checkpoint(path)
        loaded = EGModule.load_from_checkpoint(path, scorer=task.new_scorer())
        task.check(loaded.report, loaded.scorer)
        reports += module.report is not None
    assert reports > 1


def test_a_module_resumed_at_max_epochs_measures_the_data_that_it_is_given(tmp_path):
    task, path = Task(), tmp_path / "a.ckpt"
    fitting = toys.trainer(precision="64-true")
    fitting.fit(first := EGModule(task.scorer, objective="log"), task.loader())
    fitting.save_checkpoint(path)
    for wanted in (first.report, None):
        module = EGModule(task.new_scorer(), objective="log")
        toys.trainer(precision="64-true", max_epochs=first.report.passes).fit(module, task.loader(), ckpt_path=path)
        assert module.report == wanted
        task.y = 1 - task.y


def test_a_modules_checkpoints_have_only_reports_that_their_weights_have(tmp_path):
    from pytorch_lightning.callbacks import ModelCheckpoint

    task = Task()
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    fitting = toys.trainer(precision="64-true", callbacks=[saver], enable_checkpointing=True, max_epochs=3)
    with pytest.warns(RuntimeWarning, match=r"after 3 passes, not converged to tol 1e-09, at a gap of 0\.\d"):
        fitting.fit(EGModule(task.scorer, objective="log", tol=1e-9), task.loader())
    for step in range(1, 7):
        loaded = EGModule.load_from_checkpoint(tmp_path / f"step={step}.ckpt", scorer=task.new_scorer())
        assert (loaded.report is None) == (step % 2 == 1)
        task.check(loaded.report, loaded.scorer)


def test_a_module_that_converges_does_not_warn():
    task = Task()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        toys.trainer(precision="64-true").fit(module := EGModule(task.scorer, objective="log"), task.loader())
    assert module.report.converged


@pytest.mark.parametrize("solver", [EG, FrankWolfe, SMO, EGModule])
def test_a_refused_scorer_keeps_its_parameters(solver):
    task = Task()
    task.scorer = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), *task.scorer).double()
    before = values(task.scorer)

    def train():
        if solver is not EGModule:
            task.loop(solver(task.scorer.parameters(), 8))
        toys.trainer(precision="64-true").fit(EGModule(task.scorer), task.loader())

    with pytest.raises(InputError, match="not linear"):
        train()
    assert values(task.scorer) == before


def logistic_primal(model, examples, C):
    weights = model._model.weights
    names = model._model.features.names(np.arange(len(weights)))
    total = (weights**2).sum() / 2
    for attributes, label in examples:
        scores = np.array([attributes.get(name, 0.0) for name in names]) @ weights
        total += C * (np.logaddexp.reduce(scores) - scores[model.labels.index(label)])
    return total


@pytest.mark.parametrize("optimizer", [None, "AdamW"])
@pytest.mark.parametrize("seed", range(2))
def test_fit_under_any_order_of_actions(seed, optimizer, train, interrupt_at, tmp_path):
    chance, C, reports = random.Random(seed), 1.0, 0
    labels = list("ABC" * 4)
    inputs = [{"a": chance.random(), "b": chance.random(), label: 0.5} for label in labels]
    interrupt_at({5, 7, 11})  # A pass has three steps.
    for action, passes in zip(chance.choices(["none", "none", "labels", "inputs", "C"], k=10), itertools.count(2)):
        if action == "labels":
            labels = labels[1:] + labels[:1]
        inputs[0]["a"] += action == "inputs"
        C *= 1 + (action == "C")
        examples = list(zip(inputs, labels))
        options = {"task": "classifier", "objective": "log", "C": C, "tol": 1e-6, "optimizer": optimizer}
        options |= {"run": tmp_path, "max_epochs": passes, "batch_size": 4}
        try:
            model = train(examples, ckpt_path="last", **options)
        except InputError:
            assert action != "none"
            model = train(examples, **options)
        for own in (model, structeg.load(tmp_path / "checkpoints/last.ckpt")):
            if own.report is not None:
                assert own.report.primal == pytest.approx(logistic_primal(own, examples, C), rel=1e-5)
                reports += 1
        with suppress(FileNotFoundError):
            beside = json.loads((tmp_path / "report.json").read_text())
            assert beside["primal"] == structeg.load(tmp_path / "model").report.primal
    assert reports > 5
