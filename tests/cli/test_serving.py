"""The recipe for serving without torch, and kernels that are built ahead."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import structeg
from structeg.kernels import cache
from structeg.kernels.processors import FAMILIES, runnable_on
from tests import toys

PAGE = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
LISTED = {*re.search(r"pip install (numba.*)", PAGE)[1].split(), "llvmlite", "numpy"}
# It runs the command line as if only the listed packages were installed.
ONLY_LISTED = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
from structeg.cli import main
main()
"""


def lightly(*arguments, cache, text=""):
    others = [name for name, owners in packages_distributions().items() if not LISTED & {*owners, name}]
    hidden = ",".join(name for name in others if name.isidentifier() and name != "structeg" and name[0] != "_")
    command = [sys.executable, "-c", ONLY_LISTED, hidden, *map(str, arguments)]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_model_is_served_from_kernels_that_were_built_for_a_family(tmp_path):
    structeg.fit(toys.pairs(), objective="log", enable_progress_bar=False).save(tmp_path / "model")
    lightly("compile", tmp_path / "model", cache=tmp_path / "kernels")
    own = list((tmp_path / "kernels").iterdir())
    lightly("compile", tmp_path / "model", "--cpu", "generic", cache=tmp_path / "kernels")
    for file in own:  # As on another processor than the builder's.
        file.unlink()
    done = lightly("label", tmp_path / "model", "--format", "raw", cache=tmp_path / "kernels", text="Ada saw the dog.")
    assert '"text": "Ada"' in done.stdout
    assert "compiling" not in done.stderr


def test_a_processor_runs_only_its_own_families():
    host = "x86_64-linux", "znver3", FAMILIES["x86-64-v3"] + ",-avx512f"
    assert [name for _, name, _ in runnable_on(host)] == ["znver3", "x86-64-v3", "x86-64-v2", "generic"]
    assert [name for _, name, _ in runnable_on(("aarch64-linux", "neoverse-n1", "+neon"))] == ["neoverse-n1", "generic"]


def test_compile_uses_the_taggers_kernels_and_names_a_wrong_word(cli):
    assert Path(cli("compile", "tagger").out.strip()).is_dir()
    assert "neither a model nor" in cli("compile", "tager", status=1).err


@pytest.mark.parametrize("task", ["tagger", "nested"])
def test_rules_need_no_torch(task, train, tmp_path):
    train([(["Ada", "saw", "Mei"], ["B-PER", "O", "B-PER"])], task=task).save(tmp_path / "model")
    (tmp_path / "rules.yaml").write_text("PER: {one_of: [Mei]}")
    arguments = "label", tmp_path / "model", "--format", "raw", "--rules", tmp_path / "rules.yaml"
    done = lightly(*arguments, cache=next(cache.folders()), text="Ada saw Mei")
    assert [entity["text"] for entity in json.loads(done.stdout)["entities"]] == ["Mei"]


def test_a_table_of_pieces_needs_only_its_tokenizer(train, encoder, tmp_path, monkeypatch):
    train(toys.pairs(), word_vectors=encoder).save(tmp_path / "model")
    monkeypatch.setattr(sys.modules[__name__], "LISTED", LISTED | {"tokenizers"})
    done = lightly("label", tmp_path / "model", "--format", "raw", cache=next(cache.folders()), text="Ada saw the dog.")
    assert '"text": "Ada"' in done.stdout
