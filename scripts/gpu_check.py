"""The steps of `scripts/gpu-check`. Each runs in a process of its own, for under three minutes."""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO
from unittest import mock

SECONDS = 170
FALLBACK = ".* so a slower way serves there"  # the warning of a kernel that has failed
TRAINING = ["filelock", "msgspec", "platformdirs", "psutil", "regex", "safetensors", "scipy", "yaml"]
LIGHTNING = [*TRAINING, "pytorch_lightning", "jsonargparse"]


def chains(device: str) -> None:
    """Target: 100 times pytorch-crf's speed."""
    from scripts.benchmarks.layers import chain_work, compare

    for decode in (False, True):
        for sizes in [(32, 128, 9), (32, 512, 37), (4, 10000, 9)] if device == "cuda" else [(2, 4, 3)]:
            compare(chain_work, ["triton", "pytorch-crf", "shallow"], sizes, decode, device)


def trees(device: str) -> None:
    """Target: 20 times torch-struct's speed for span trees and projective trees."""
    from scripts.benchmarks.layers import arc_work, compare, grammar_work, tree_work

    batch, width, labels = (32, 40, 30) if device == "cuda" else (2, 4, 3)
    for decode in (False, True):
        compare(tree_work, ["triton", "torch-struct", "shallow"], (batch, width, labels), decode, device)
        compare(arc_work, ["triton", "torch-struct", "host"], (batch, width), decode, device)
    for sizes in [(32, 20, 8, 8), (4, 30, 30, 60)] if device == "cuda" else [(2, 3, 2, 2)]:
        compare(grammar_work, ["triton", "torch-struct", "matmul"], sizes, False, device)


def overhead(device: str) -> None:
    """Target: a CRF is at most 2% of a training step of a bert-base, here with random weights."""
    import torch
    from transformers import BertConfig, BertForTokenClassification

    from scripts.benchmarks.common import timed
    from structeg.nn import CRF

    shape, layers = ((32, 128), 12) if device == "cuda" else ((2, 4), 1)
    network = BertForTokenClassification(BertConfig(num_labels=9, num_hidden_layers=layers)).to(device)
    layer, ids = CRF(9, backend="triton").to(device), torch.randint(9, shape, device=device)
    optimizer = torch.optim.AdamW([*network.parameters(), *layer.parameters()], 1e-5)

    def step(structured: bool) -> None:
        with torch.autocast(device, torch.bfloat16):
            scores = network(ids).logits
            loss = layer.loss(scores, ids) if structured else torch.nn.functional.cross_entropy(scores.mT, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    plain, with_crf = timed(lambda: step(False), 3, wait), timed(lambda: step(True), 3, wait)
    print(f"{plain * 1e3:.1f} ms a step without a CRF, whose share is {1 - plain / with_crf:+.1%}")


def train(device: str) -> None:
    """Train on the device route and the general one, and check both against the fused route on the CPU."""
    import structeg
    from tests import toys

    for kind, route, expected in [
        ("tagger", "auto", "device"),
        ("tagger", "general", "general"),
        ("parser", "general", "general"),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            data = toys.write(kind, Path(folder), count=100 if device == "cuda" else 4)
            options = {"task": kind, "C": 0.02, "batch_size": 32, "max_epochs": 200, "enable_progress_bar": False}
            fused = structeg.fit(data, route="fused", accelerator="cpu", **options).report
            with taking(expected, device):
                found = structeg.fit(data, route=route, accelerator=device, **options).report
        print(kind, expected, found)
        assert found.converged
        assert abs(found.primal / fused.primal - 1) < 2e-2, (fused, found)


@contextmanager
def taking(route: str, device: str) -> Iterator[None]:
    """Fail unless the last run that trains within this takes the route. The CPU rehearses the device route too."""
    from structeg.training import dual
    from tests.counting import with_triton

    taken = []

    def train(run: dual.DualRun, *arguments: object, train=dual.DualRun.train) -> None:
        taken.append(run.route.name)
        train(run, *arguments)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(dual.DualRun, "train", train))
        if route == "device" and device == "cpu":
            stack.enter_context(with_triton())
            stack.enter_context(mock.patch("structeg.training.route._suits_kernels", return_value=False))
        yield
    assert taken[-1] == route, f"the run took the {taken[-1]} route, and not the {route} route"


def conll(device: str) -> None:
    """Target: the default CoNLL-2003 tagger reaches its certificate in under a second, after indexing and compiling."""
    import torch

    from scripts.benchmarks.common import data
    from structeg.models.options import ModelOptions
    from structeg.models.reading import DataReader
    from structeg.training.build import build_training_set
    from structeg.training.dual import dual_run
    from structeg.training.options import RunOptions

    options = ModelOptions()
    training_set = build_training_set(options, RunOptions(), DataReader(), data("conll2003/train.txt"))
    for place in ("cpu", device):
        for _ in range(2):  # The first run compiles.
            run = dual_run(training_set, options, RunOptions().on(torch.device(place)))
            began = time.perf_counter()
            run.train(200)
        assert run.done
        assert run.route.name == ("fused" if place == "cpu" else "device"), run.route.name
        print(f"{run.route.name} route: {run.epoch} passes, {time.perf_counter() - began:.2f} s")


def _steps(device: str, folder: str) -> dict[str, tuple[list[str], list[str]]]:
    """By name: the packages that it needs, and Python's arguments. The timings come before the long tests."""
    own = ["-m", "scripts.gpu_check", "--device", device, "--inside"]
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", f"filterwarnings=error:{FALLBACK}"]
    pytest += ["-n", "auto", "--maxprocesses", "8"] if find_spec("xdist") else []
    contract = [*pytest, "tests/structures/test_contract.py", "-k"]
    fit = ["-m", "structeg", "fit", "--data.train=sample:train", f"--trainer.default_root_dir={folder}"]
    return {
        "chains": (TRAINING, [*own, "chains"]),
        "trees": (TRAINING, [*own, "trees"]),
        "overhead": (["transformers"], [*own, "overhead"]),
        "train": (TRAINING, [*own, "train"]),
        "conll": (TRAINING, [*own, "conll"]),
        "fit": (LIGHTNING, [*fit, f"--trainer.accelerator={device}", "--trainer.enable_progress_bar=false"]),
        "kernels": (["pytest"], [*pytest, "tests/kernels/test_triton.py", "tests/kernels/test_wrapped.py"]),
        "device": (["pytest"], [*pytest, "tests/optim/test_device.py"]),
        "contract-triton": (["pytest"], [*contract, "triton"]),
        "contract-rest": (["pytest"], [*contract, "not triton"]),
    }


def _run(arguments: list[str], log: TextIO) -> bool:
    """Each line is shown and saved as it comes."""
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        limit = threading.Timer(SECONDS, process.kill)
        limit.start()
        for line in process.stdout:
            _say(line.rstrip(), log)
        limit.cancel()
    return process.returncode == 0


def _say(line: str, log: TextIO) -> None:
    print(line, flush=True)
    print(line, file=log, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(_steps('', ''))}; by default all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--log", default=os.devnull, help="a file to add the results to")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.steps) - set(_steps("", "")):
        parser.error(f"there is no step {unknown.pop()}")
    if missing := [name for name in ("torch", "triton", "numba") if find_spec(name) is None]:
        sys.exit(f"the check needs {', '.join(missing)}")
    os.environ["TRITON_INTERPRET"] = str(int(given.device == "cpu"))
    import torch

    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU; --device cpu rehearses the check")
    if given.inside:
        warnings.filterwarnings("error", FALLBACK)
        globals()[given.inside](given.device)
        return
    failed = []
    with tempfile.TemporaryDirectory() as folder, open(given.log, "a") as log:
        _say(f"torch {torch.__version__} on {torch.cuda.get_device_name() if given.device == 'cuda' else 'CPU'}", log)
        steps = _steps(given.device, folder)
        for name in given.steps or steps:
            packages, arguments = steps[name]
            missing = [package for package in packages if find_spec(package) is None]
            missing += ["STRUCTEG_DATA"] * (name == "conll" and "STRUCTEG_DATA" not in os.environ)
            _say(f"\n== {name}" + f": skipped for want of {', '.join(missing)}" * bool(missing), log)
            if not missing and not _run(arguments, log):
                _say(f"{name} failed, or took over {SECONDS} s", log)
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
