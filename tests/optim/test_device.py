"""EG on a GPU, or else in Triton's interpreter: the device route, and the general route's Triton step.

Each takes the steps that plain PyTorch takes, which the other tests hold against SciPy's optima.
"""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import structeg
from scripts import gpu_check
from structeg import InputError
from structeg.models.options import ModelOptions
from structeg.nn import CRF
from structeg.optim import EG
from structeg.training import dual
from structeg.training.options import RunOptions
from structeg.training.run import Run
from tests import toys
from tests.counting import as_accelerator, counting, slow_copies, with_triton
from tests.problems import Problem

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
interpreted = pytest.mark.skipif(DEVICE.type != "cpu", reason="it watches Triton's interpreter, or counts by it")
on_triton = with_triton if DEVICE.type == "cpu" else contextlib.nullcontext
without_triton = as_accelerator if DEVICE.type == "cpu" else lambda: mock.patch("structeg.devices.TRITON_DEVICES", ())
ROWS = [
    {"tokens": ["Ada", "saw", "Omar"], "tags": ["B-PER", "O", "B-PER"]},
    {"tokens": ["the", "dog"], "tags": ["B-THING", "I-THING"], "weight": 2.5},
    {"tokens": ["Mei"], "tags": ["B-PER"]},
    {"tokens": ["saw", "the", "cat"], "tags": ["O", "B-THING", "I-THING"], "weight": 0.0},
    {"tokens": ["Ada", "saw"], "tags": ["B-PER", "O"]},
]


@pytest.fixture
def watched():
    from tests.interpreter import watching

    with watching() if DEVICE.type == "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def trusted():
    """The self-check has a test of its own."""
    with mock.patch("structeg.optim.device.route.works", return_value=True):
        yield


def run_of(route, rows=ROWS, dense=None, **options):
    from structeg.models.reading import DataReader
    from structeg.training.build import build_training_set

    options = ModelOptions(**{"C": 0.5, "tol": 1e-9, "route": route} | options)
    training_set = build_training_set(options, RunOptions(), DataReader(), rows)
    if dense is not None:
        scorer = training_set.scorer
        scorer.matrix = scorer.matrix._replace(dense=dense, values=np.linspace(0.5, 2, len(scorer.matrix.attributes)))
        scorer.weight = torch.nn.Parameter(torch.cat([scorer.weight, scorer.weight[: dense.shape[1]]]))
    with mock.patch("structeg.training.route._suits_kernels", return_value=False):
        return dual.dual_run(training_set, options, RunOptions(batch_size=3).on(DEVICE))


def states(run, passes):
    found = []
    for _ in range(passes):
        run.train(run.epoch + 1)
        problem, report = run.solver.problem, run.solver.report
        found.append([problem.weights.point.clone(), problem.duals.step_sizes.copy(), report.primal, report.dual])
    return found


@pytest.mark.usefixtures("watched", "trusted")
@pytest.mark.parametrize(
    "options",
    [
        {"objective": "hinge", "C": 3.0},
        {"objective": "log", "edge_features": True, "rows": ROWS[:3]},
        {"objective": "softmax_margin", "dense": (np.sin(np.arange(110)) * 900).astype(np.int16).reshape(11, 10)},
    ],
    ids=["hinge", "edges", "vectors"],
)
def test_the_device_route_takes_the_general_routes_steps(options):
    with without_triton():
        general = run_of("general", **options)
        wanted = states(general, 3)
    with on_triton():
        device = run_of("auto", **options)
        found = states(device, 3)
    assert (general.route.name, device.route.name) == ("general", "device")
    assert wanted[-1][2] - wanted[-1][3] < wanted[0][2] - wanted[0][3]
    assert_close(found, wanted, rtol=1e-6, atol=1e-8)


@interpreted
@pytest.mark.usefixtures("trusted")
def test_a_pass_under_l1_has_five_launches_a_step_no_wait_and_resumes_exactly():
    with with_triton():
        run = run_of("auto", objective="log", l1=0.05)
        run.train(2)
        saved = copy.deepcopy((run.state(), run.optimizer_states()))
        (ids,) = run.plan()
        with counting() as counts:
            run.step(ids)
        run.end_pass()
        resumed = run_of("auto", objective="log", l1=0.05)
        resumed.load(*saved)
        resumed.train(3)
    assert (counts.triton, counts.waits) == (5 * 2, 0)
    assert counts.launches - counts.triton <= 16  # for the whole pass
    assert torch.equal(resumed.solver.problem.weights.point, run.solver.problem.weights.point)
    on_cpu = run_of("general", objective="log", l1=0.05, tol=1e-6)
    on_cpu.load(*saved)  # It holds the state against the data.
    on_cpu.train(200)
    assert run.history[0]["dual"] < run.solver.report.dual <= on_cpu.solver.report.primal <= run.solver.report.primal


@pytest.mark.parametrize("is_broken", [False, pytest.param(True, marks=interpreted)])
def test_fit_checks_the_route_and_saves_a_model_like_any_other(is_broken, train, tmp_path, monkeypatch):
    from structeg.linear import triton_product
    from structeg.optim.device.route import DeviceSteps
    from structeg.structures.backends import self_check

    monkeypatch.setattr("structeg.optim.device.route.PASSED", set())
    monkeypatch.setattr(self_check, "PASSED", mock.MagicMock(__contains__=lambda *_: True))
    monkeypatch.setattr("structeg.training.route._suits_kernels", lambda *_: False)
    passes, update = [], DeviceSteps.update
    monkeypatch.setattr(DeviceSteps, "update", lambda *given: (passes.append(1), update(*given)))
    if is_broken:
        monkeypatch.setattr(triton_product, "_add", lambda *_: None)
    warning = pytest.warns(RuntimeWarning, match="device route failed") if is_broken else contextlib.nullcontext()
    with on_triton(), warning:
        model = train(ROWS[:3], run=tmp_path, accelerator=DEVICE.type, objective="log", C=1.0, tol=0.05)
    assert model.report.converged
    assert structeg.load(tmp_path / "model").predict([["the", "dog"]]) == [["B-THING", "I-THING"]]
    assert len(passes) == 2 + model.report.passes * (not is_broken)  # The check takes two.


@interpreted
@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize(
    ("name", "objective", "C"), [("chain", "hinge", 30.0), ("tree with empty", "log", 0.7), ("classes", "log", 300.0)]
)
def test_the_general_routes_triton_step_is_the_plain_one(name, objective, C):
    def trace(context):
        problem = Problem(name)
        problem.offsets[0][0].view(-1)[1 if name == "tree with empty" else -1] = -torch.inf
        problem.gold = problem.model().argmax()
        optimizer = EG([problem.weight], 3, C, objective, 1e-12, seed=0)
        found = []
        with context(), mock.patch("structeg.structures.dispatch.choice.has_triton", return_value=False):
            for _ in range(4):
                for ids in ([0, 2], [1, 2, 1]):
                    optimizer.step(
                        lambda ids=ids: problem.model()[ids],
                        gold=problem.gold[ids],
                        ids=ids,
                        sample_weight=np.array([1.0, 0.5, 2.0])[ids],
                    )
                found.append([optimizer.end_pass(problem.everything).dual, optimizer.state_dict()["ranks"][0]["duals"]])
        for _, duals in found:
            del duals["priorities"]
        return found

    assert_close(trace(with_triton), trace(as_accelerator), rtol=1e-6, atol=1e-8)


@interpreted
@pytest.mark.parametrize("objective", ["log", "hinge"])
def test_launches_and_waits_of_a_step_with_a_users_module(objective):
    head, layer, inputs, labels = torch.nn.Linear(16, 3), CRF(3), torch.randn(4, 3, 16) / 10, torch.randint(3, (4, 3))
    optimizer = EG([*head.parameters(), *layer.parameters()], 4, 0.01, objective, 1e-12, seed=0)

    def step(ids):
        with counting() as counts:
            optimizer.step(lambda: layer(head(inputs[ids]), labels[ids] >= 0), gold=labels[ids], ids=np.arange(4)[ids])
        return counts

    with with_triton(), slow_copies():
        step(slice(2))
        assert step(slice(2, 4)).waits == 0  # These are first visits.
        optimizer.end_pass(lambda: [(layer(head(inputs)), labels, range(4))])
        counts = step(slice(2))
    assert (counts.launches <= 60, counts.waits) == (True, 0), counts.names


def test_duals_that_the_device_has_placed_survive_a_save_within_the_first_pass():
    problem = Problem()
    first, second = (EG([problem.weight], 3, 0.7, "log", 1e-8, seed=0) for _ in range(2))
    with as_accelerator(), slow_copies():
        for ids in ([2], [0, 2], [1]):
            first.step(lambda ids=ids: problem.model()[ids], gold=problem.gold[ids], ids=ids)
        state = first.state_dict()
    duals = state["ranks"][0]["duals"]
    assert duals["sizes"].tolist() == [27, 21, 18]
    assert len(duals["theta"]) == 67
    second.load_state_dict(state)
    assert problem.solve(second).primal == pytest.approx(problem.optimum(0.7, "log"))


def test_the_gpu_check_fails_where_the_device_route_declines(train, monkeypatch):
    monkeypatch.setattr("structeg.optim.device.route.works", lambda *_: False)
    failure = pytest.raises(AssertionError, match="took the general route, and not the device route")
    with failure, gpu_check.taking("device", DEVICE.type):
        train(ROWS[:1], accelerator=DEVICE.type, objective="log", max_epochs=1)


@pytest.mark.parametrize("by_command", [False, True])
def test_running_out_of_memory_names_the_option_and_keeps_the_checkpoint(by_command, train, fit, tmp_path, monkeypatch):
    data = toys.write("tagger", tmp_path)

    def step(run, ids, step=Run.step):
        if run.epoch == 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        step(run, ids)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "step", step)
        if by_command:
            message = fit(tmp_path / "run", data, "--model.checkpoint_seconds", "1e-9", status=1).err
        else:
            with pytest.raises(InputError) as raised:
                train(data, run=tmp_path / "run", checkpoint_seconds=1e-9)
            message = str(raised.value)
    assert "the GPU is out of memory" in message
    assert "batch_size" in message
    assert torch.load(next((tmp_path / "run").rglob("last.ckpt")))["structeg"]["progress"]["epoch"] == 2
    assert train(data, run=tmp_path / "run", ckpt_path="last", batch_size=8).report.converged
