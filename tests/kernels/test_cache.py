"""The cache of compiled kernels, on a small package that a fresh process imports each time."""

import os
import subprocess
import sys

import pytest

SOURCES = {
    "__init__": "",
    "rule": """
from structeg.kernels.jit import inline

@inline
def scaled(x):
    return 2 * x
""",
    "first": "from typing import NamedTuple\nclass First(NamedTuple):\n    value: int\n",
    "second": "from typing import NamedTuple\nclass Second(NamedTuple):\n    value: int\n",
    "kernels": """
from structeg.kernels.jit import kernel
from toy.rule import scaled

@kernel
def apply(corpus):
    return scaled(corpus.value)
""",
}
PROGRAM = """
from toy.first import First
from toy.kernels import apply
from toy.second import Second
print(apply(First(1)), apply(Second(10)), sum(apply.stats.cache_misses.values()))
"""


@pytest.fixture
def run(tmp_path):
    """Gives the two results, and how many kernels were compiled for them."""
    (tmp_path / "toy").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / f"toy/{name}.py").write_text(source)

    def run(cache=tmp_path / "cache"):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
        output = subprocess.check_output([sys.executable, "-B", "-c", PROGRAM], cwd=tmp_path, env=environment)
        return list(map(int, output.split()))

    return run


def edit(path, old, new):
    """With the same size and time, as a packaged upgrade can leave them."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edit_recompiles_exactly_what_uses_it(run, tmp_path):
    assert run() == [2, 20, 2]
    assert run() == [2, 20, 0]
    edit(tmp_path / "toy/second.py", "value: int", "value: int  # edited")
    assert run() == [2, 20, 1]
    edit(tmp_path / "toy/rule.py", "2 * x", "3 * x")
    assert run() == [3, 30, 2]


def test_files_that_cannot_be_read_are_compiled_again(run, tmp_path):
    run()
    first, second = (tmp_path / "cache").glob("*.kernel")
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[:-50])
    assert run() == [2, 20, 2]
    assert run() == [2, 20, 0]


def test_a_folder_that_cannot_be_written(run, tmp_path):
    assert run(cache=tmp_path / "toy/rule.py/cache") == [2, 20, 2]


def test_one_structures_kernels_use_no_source_of_another():
    from structeg.kernels.cache import source_digests
    from structeg.optim.fused import step as eg_kernel
    from structeg.structures.chain import corpus as chains
    from structeg.structures.spans import corpus as trees
    from structeg.structures.spans import cpu

    of_trees = source_digests(cpu.__name__) - source_digests(eg_kernel.__name__)
    assert of_trees
    assert of_trees <= source_digests(trees.__name__)
    assert not of_trees & source_digests(chains.__name__)
