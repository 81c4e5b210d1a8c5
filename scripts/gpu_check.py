"""The steps of `scripts/gpu-check`. Each runs in a process of its own, within its share of eight minutes."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

PYTEST = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
TRAINING = ["filelock", "msgspec", "platformdirs", "psutil", "regex", "safetensors", "scipy", "yaml"]
LIGHTNING = [*TRAINING, "pytorch_lightning", "jsonargparse"]


def train(device: str) -> None:
    """On the general route, and checked against the fused route on the CPU."""
    import structeg
    from tests import toys

    for kind in ("tagger", "parser"):
        with tempfile.TemporaryDirectory() as folder:
            data = toys.write(kind, Path(folder), count=100)
            options = {"task": kind, "C": 0.02, "batch_size": 32, "max_epochs": 200, "enable_progress_bar": False}
            fused = structeg.fit(data, route="fused", accelerator="cpu", **options).report
            general = structeg.fit(data, route="general", accelerator=device, **options).report
        print(kind, general)
        assert general.converged
        assert abs(general.primal / fused.primal - 1) < 2e-2, (fused, general)


def benchmark(device: str) -> None:
    from scripts.benchmarks.layers import chain_work, compare, grammar_work, tree_work

    real = device == "cuda"
    for sizes in [(32, 128, 17), (64, 512, 45)] if real else [(2, 4, 3)]:
        compare(chain_work, ["triton", "structeg", "pytorch-crf", "reference", "compiled"], sizes, False, device)
    compare(
        tree_work,
        ["triton", "structeg", "torch-struct", "reference"],
        (32, 60, 100) if real else (2, 4, 3),
        False,
        device,
    )
    compare(grammar_work, ["structeg", "torch-struct"], (4, 30, 30, 60) if real else (2, 4, 3, 3), False, device)


def overhead(device: str) -> None:
    """What a CRF adds to a training step of a bert-base with random weights."""
    import torch
    from transformers import BertConfig, BertForTokenClassification

    from scripts.benchmarks.common import timed
    from structeg.nn import CRF

    shape, layers = ((32, 128), 12) if device == "cuda" else ((2, 4), 1)
    network = BertForTokenClassification(BertConfig(num_labels=17, num_hidden_layers=layers)).to(device)
    layer, ids = CRF(17, backend="triton").to(device), torch.randint(17, shape, device=device)
    optimizer = torch.optim.AdamW([*network.parameters(), *layer.parameters()], 1e-5)

    def step(structured: bool) -> None:
        with torch.autocast(device, torch.bfloat16):
            scores = network(ids).logits
            loss = layer.loss(scores, ids) if structured else torch.nn.functional.cross_entropy(scores.mT, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    plain, with_crf = timed(lambda: step(False), wait=wait), timed(lambda: step(True), wait=wait)
    print(f"{plain * 1e3:.1f} ms a step, and {with_crf / plain - 1:+.1%} with a CRF")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--step", choices=["train", "benchmark", "overhead"], help="run only this step")
    given = parser.parse_args()
    if missing := [name for name in ("torch", "triton", "numba") if find_spec(name) is None]:
        sys.exit(f"the check needs {', '.join(missing)}")
    os.environ["TRITON_INTERPRET"] = str(int(given.device == "cpu"))
    import torch

    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU; --device cpu rehearses the check")
    if given.step:
        globals()[given.step](given.device)
        return
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if given.device == 'cuda' else 'the CPU'}")
    own, failed = ["-m", "scripts.gpu_check", "--device", given.device, "--step"], []
    with tempfile.TemporaryDirectory() as folder:
        fit = ["-m", "structeg", "fit", "--data.train=sample:train", f"--trainer.default_root_dir={folder}"]
        fit += [f"--trainer.accelerator={given.device}", "--trainer.enable_progress_bar=false"]
        steps = {
            "contract suite": (
                200,
                ["pytest"],
                [*PYTEST, "tests/structures/test_contract.py", "tests/kernels/test_triton.py", "-k", "not spills"],
            ),
            "training": (90, TRAINING, [*own, "train"]),
            "structeg fit": (40, LIGHTNING, fit),
            "benchmarks": (110, TRAINING, [*own, "benchmark"]),
            "a CRF on bert-base": (35, ["transformers"], [*own, "overhead"]),
        }
        for name, (seconds, packages, arguments) in steps.items():
            missing = [package for package in packages if find_spec(package) is None]
            print(
                f"\n== {name}" + f": skipped, since {', '.join(missing)} is not installed" * bool(missing), flush=True
            )
            try:
                if not missing and subprocess.run([sys.executable, *arguments], timeout=seconds).returncode:
                    failed.append(name)
            except subprocess.TimeoutExpired:
                failed.append(f"{name} (over {seconds} s)")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
