"""Checkpoints, on the Run that the command line drives too."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import structeg
from structeg import InputError
from structeg.models import checkpoints
from tests import toys

SCHEDULER = {"class_path": "ExponentialLR", "init_args": {"gamma": 0.5}}


def header(folder):
    return json.loads((folder / "model/model.json").read_text())  # It has the certificate and the weights' checksum.


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"config": kind}) for kind in toys.CORPORA),
        ("tagger", {"route": "general"}),
        ("tagger", {"solver": "frank_wolfe"}),
        ("tagger", {"C": [0.001, 0.1], "val": toys.pairs(10, seed=1)}),
        ("tagger", {"config": "adamw", "max_epochs": 4}),
        ("tagger", {"config": "adamw", "max_epochs": 4, "lr_scheduler": SCHEDULER}),
        ("tagger", {"finetune_epochs": 2, "tol": 0.3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_run_resumed_in_the_middle_of_a_pass_ends_the_same(kind, options, train, interrupt_at, encoder, tmp_path):
    data = toys.write(kind, tmp_path)
    options = options | {"batch_size": 8, "encoder": encoder if "finetune_epochs" in options else None}
    whole = train(data, run=tmp_path / "whole", **options)
    steps = torch.load(checkpoints.last_in(tmp_path / "whole"))["global_step"]
    interrupt_at(stops := {1, steps // 3 | 1, steps // 3 * 2 | 1})  # A pass has four steps.
    for _ in stops:
        train(data, run=tmp_path / "broken", ckpt_path="last", **options)
        assert not (tmp_path / "broken/model").exists()
    for _ in range(2):  # The second finds the run finished.
        assert train(data, run=tmp_path / "broken", ckpt_path="last", **options).report == whole.report
        assert header(tmp_path / "broken") == header(tmp_path / "whole")


def test_swapped_templates_are_refused(train, tmp_path):
    lines = ["U0:%x[0,0]", "U1:%x[-1,0]", "B"]
    options = {"features": tmp_path / "template", "run": tmp_path, "ckpt_path": "last"}
    (tmp_path / "template").write_text("\n".join(lines))
    train(toys.pairs(), max_epochs=2, **options)
    (tmp_path / "template").write_text("\n".join(["# a comment", *lines]))
    train(toys.pairs(), max_epochs=3, **options)
    (tmp_path / "template").write_text("\n".join(lines[::-1]))
    with pytest.raises(InputError, match="the templates have changed"):
        train(toys.pairs(), **options)


def test_other_columns_are_refused(train, tmp_path):
    (path := tmp_path / "train.txt").write_text(toys.columns().replace(" ", " x y "))
    train(path, run=tmp_path, max_epochs=2, feature_columns=[2, 3])
    with pytest.raises(InputError, match="the training data has changed"):
        train(path, run=tmp_path, ckpt_path="last", feature_columns=[3, 2])


@pytest.mark.parametrize("kind", ["tagger", pytest.param("parser", marks=pytest.mark.slow)])
def test_another_encoder_under_the_same_name_is_refused(kind, train, encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    options = {"task": kind, "encoder": folder, "run": tmp_path, "ckpt_path": "last"}
    train(toys.write(kind, tmp_path), max_epochs=1, **options)
    changed = {name: 2 * tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="the encoder has changed"):
        train(toys.write(kind, tmp_path), **options)


def test_zeros_anywhere_in_a_checkpoint_are_noticed(train, tmp_path):
    train("sample:train", run=tmp_path, max_epochs=3)
    path = checkpoints.last_in(tmp_path)
    whole = path.read_bytes()
    for place in range(0, len(whole) - 4096, len(whole) // 40):
        path.write_bytes(damaged := whole[:place] + bytes(4096) + whole[place + 4096 :])
        if damaged != whole:
            with pytest.raises(InputError, match="damaged"):
                checkpoints.read(path)


@pytest.mark.parametrize("part", ["dual", "theta"])
def test_an_edited_checkpoint_still_ends_with_a_true_certificate(part, train, tmp_path):
    optimum = train(toys.pairs(), tol=1e-4).report
    train(toys.pairs(), run=tmp_path, max_epochs=3)
    checkpoint = torch.load(checkpoints.last_in(tmp_path))
    state = checkpoint["optimizer_states"][0]
    if part == "dual":
        state["certificate"]["dual"] = state["certificate"]["primal"]
    else:
        state["ranks"][0]["duals"]["theta"][:512] = 0
    torch.save(checkpoint, checkpoints.last_in(tmp_path))
    report = train(toys.pairs(), run=tmp_path, ckpt_path="last").report
    assert report.converged
    assert max(report.dual, optimum.dual) <= min(report.primal, optimum.primal)


def test_a_run_passes_between_python_and_the_command_line(train, cli, tmp_path):
    data = toys.write("tagger", tmp_path)
    train(data, run=tmp_path / "whole")
    train(data, run=tmp_path, max_epochs=2)
    cli("fit", "--config", tmp_path / "config.yaml", "--trainer.max_epochs", 4, "--ckpt_path", "last")
    train(data, config=tmp_path / "config.yaml", run=tmp_path, max_epochs=500, ckpt_path="last")
    assert header(tmp_path) == header(tmp_path / "whole")


def test_a_checkpoint_from_the_first_pass_holds_the_model_so_far(train, interrupt_at, tmp_path):
    interrupt_at({3})
    so_far = train(toys.pairs(), run=tmp_path, batch_size=8)
    with pytest.raises(InputError, match=r"try .*last.ckpt"):
        structeg.load(tmp_path)
    saved = structeg.load(checkpoints.last_in(tmp_path))
    assert saved.evaluate(toys.pairs())["f1"] == so_far.evaluate(toys.pairs())["f1"] > 0.5


def test_a_checkpoint_between_two_values_of_c_holds_the_certified_model(train, interrupt_at, tmp_path):
    first = train(toys.pairs(), C=0.001).report
    interrupt_at({first.passes})
    train(toys.pairs(), toys.pairs(), C=[0.001, 0.1], run=tmp_path)
    assert structeg.load(checkpoints.last_in(tmp_path)).report == first
