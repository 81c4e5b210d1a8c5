"""Runs every example of the README, the manual and the docstrings."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import structeg
from scripts import reference
from structeg.io.sources import SAMPLE
from structeg.models.encoder import Encoder
from structeg.structures.dispatch.table import backends
from tests import toys

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "scripts/benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch, encoder):
    """The files that the pages name. The tiny encoder stands in for any."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Encoder, "load", lambda name, *rest, load=Encoder.load: load(encoder, *rest))
    train, dev, test = ((SAMPLE / f"{split}.conll").read_text() for split in ("train", "dev", "test"))
    texts = {"train.txt": train, "dev.txt": dev, "test.txt": test, "more.txt": f"{train}\n{dev}"}
    texts |= {"new.txt": "Ada saw the dog .\n", "partial.txt": toys.columns().replace("the B-THING", "the ?", 9)}
    texts |= {"train.crfsuite": "A\tw=a\nB\tw=b\n", "chunks.txt": "the DT B-NP\ndog NN I-NP\nran VBD B-VP\n"}
    texts |= {"layers.tsv": "Bank\tB-ORG\tO\nof\tI-ORG\tO\nPeru\tI-ORG\tB-LOC\n"}
    for name, text in texts.items():
        Path(name).write_text(text)
    for kind, name in [("parser", "train"), ("parser", "dev"), ("dependency", "train"), ("classifier", "train")]:
        toys.write(kind, tmp_path, name)
    shutil.copy(ROOT / "configs/chunking.template", "my.template")


@pytest.mark.parametrize(
    "page",
    [  # Other tests start processes as gpus.md does.
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name == "gpus.md"))
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
def test_a_pages_examples_run(page, folder, cli, encoder, capsys):
    """A block of text right after a program is the end of what that prints."""
    names = {"__name__": __name__}
    text = page.read_text().replace("google-bert/bert-base-cased", encoder)
    blocks = BLOCK.findall(text)
    for (before, _), (language, code) in zip([("", ""), *blocks], blocks):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        if (before, language) == ("python", "text") and f"```\n\n```text\n{code}" in text:
            assert capsys.readouterr().out.rstrip().endswith(code.rstrip())
        if language == "yaml" or code.startswith("# mine.py"):
            Path(code.split()[1]).write_text(code)
        if language != "sh":
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            if program == "torchrun" or "ddp" in arguments:
                module = "torch.distributed.run" if program == "torchrun" else program
                subprocess.run([sys.executable, "-m", module, *arguments], check=True, timeout=200)
            elif program == "structeg":
                cli(*arguments, status=int("gpu" in arguments and not torch.cuda.is_available()))
            else:  # The scripts set up and run these very tests, or take long.
                assert (ROOT / program).stat().st_mode & 0o100


def test_the_lightning_example_under_the_other_import(folder, encoder):
    (_, code), *_ = BLOCK.findall((ROOT / "docs/hybrid.md").read_text())
    assert "import pytorch_lightning" in code
    code = code.replace("google-bert/bert-base-cased", encoder)
    exec(code.replace("import pytorch_lightning", "import lightning.pytorch"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("structeg/**/*.py")) if ">>> " in path.read_text()],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_docstrings(path):
    module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, tried = doctest.testmod(module, extraglobs={"torch": torch, "structeg": structeg})
    assert failed == 0 < tried


def test_the_reference_is_that_of_the_docstrings():
    structeg.optim.EG([torch.zeros(1, requires_grad=True)], 1)  # torch then changes the class.
    assert reference.PAGE.read_text("utf-8") == reference.text(), "run python -m scripts.reference"


@pytest.mark.parametrize("name", ["Alignment", "DependencyTree", "LinearChain", "NestedSpans", "SpanTree", "WCFG"])
def test_a_docstring_lists_every_backend(name):
    kind = getattr(structeg, name)
    (line,) = re.findall(r"backend: forces .*", kind.__doc__)
    assert set(re.findall(r'"(\w+)"', line)) == {"reference", *backends(kind)}
