"""What users call, on one thread, beside the latest release. That is taken from the repository's history."""

import functools
import json
import re
import subprocess
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np

import structeg
from scripts.benchmarks.common import ALL_CORES, ONE_CORE, RESULTS, data, python, say, tagged
from scripts.benchmarks.prose import spaced

_RELEASE = "d20ff41"
_ROOT = Path(__file__).parents[2]
_PROSE = 20_000_000  # characters
_SENTENCES_A_TEXT = 20
_COLUMN_FILES = "conll2003/dev.txt", "conll2003/test.txt", "conll2000/train.txt", "ud_en_ewt/train.conllu"


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """A folder with the release's code, and with inputs that no model here was trained or tuned on."""
    temporary = tempfile.TemporaryDirectory()
    prepare(Path(temporary.name))
    return temporary


def prepare(folder: Path) -> None:
    for name in ("now", "release"):
        (folder / name).mkdir()
    archive = subprocess.run(["git", "archive", _RELEASE], cwd=_ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder / "release"], input=archive, check=True)
    sentences = [sentence.words for name in _COLUMN_FILES for sentence in tagged(data(name))]
    (folder / "words.json").write_text(json.dumps(sentences), "utf-8")
    for line in Path(data("craft/train.ptb")).read_text("utf-8").splitlines():
        sentences.append([word for tag, word in re.findall(r"\((\S+) ([^\s()]+)\)", line) if tag != "-NONE-"])
    texts = []
    size = 0
    for begin in cycle(range(0, len(sentences), _SENTENCES_A_TEXT)):
        texts.append(" ".join(spaced(words)[0] for words in sentences[begin : begin + _SENTENCES_A_TEXT]))
        if (size := size + len(texts[-1])) > _PROSE:
            break
    (folder / "prose.txt").write_text("\n\n\n".join(texts), "utf-8")
    trees = Path(data("ud_en_ewt/dev.conllu")).read_text("utf-8").split("\n\n")
    (folder / "few.conllu").write_text("\n\n".join(trees[:100]) + "\n\n", "utf-8")
    signal = np.load(data("hapt/test.npz"))
    np.savez(folder / "few.npz", X=signal["X"][:3000], y=signal["y"][:3000], lengths=[1000] * 3)


def _compare(name: str, *command: str, threads: bool = False) -> None:
    """Run a function of `calls.py`, or else time a command's process, in both versions. The first run compiles."""
    folder = Path(_folder().name)
    found = []
    for version, code in (("now", _ROOT), ("release", folder / "release")):
        environment = (ALL_CORES if threads else ONE_CORE) | {"PYTHONPATH": str(code)}
        arguments = [part.format(folder / version) for part in command]
        process = python(
            "-P", *arguments or [_ROOT / "scripts/benchmarks/calls.py", name, folder / version], environment=environment
        )
        found.append((process.seconds if command else float(process.output), process.gigabytes))
    (ours, our_memory), (theirs, their_memory) = found
    RESULTS[name] = (ours,)
    say(
        f"{name}: {ours:.3g} s and {our_memory:.2f} GB against {theirs:.3g} s and {their_memory:.2f} GB; "
        f"ratio {theirs / ours:.1f}"
    )


def tagger() -> None:
    """The default tagger of CoNLL-2003: its fit, 20 MB of prose, lists of words, and one short sentence a call."""
    for name in ("fit", "entities", "predict", "sentence"):
        _compare(name)
    say(f"the prose has {len(Path(_folder().name, 'prose.txt').read_text('utf-8').split()):,} words")
    label = "-m", "structeg", "label", "{}/tagger", "{}/../prose.txt", "--format", "raw"
    _compare("label", *label)
    _compare("label on all cores", *label, threads=True)


def others() -> None:
    """The dependency parser on all of EWT, a real signal, and a hybrid with MiniLM."""
    for name in ("parser_fit", "parser_predict", "signal_fit", "hybrid_predict"):
        _compare(name)


def table() -> None:
    """Taggers with and without roberta-base's table of pieces, and the last one's size and time on prose."""
    folder = Path(_folder().name)
    for corpus in ("wnut17/{}.conll", "crossner_music/{}.txt", "crossner_ai/{}.txt", "conll2003/{}.txt"):
        train, dev, test = (data(corpus.format(split)) for split in ("train", "dev", "test"))
        for vectors in (None, "FacebookAI/roberta-base"):
            model = structeg.fit(train, dev, word_vectors=vectors, enable_progress_bar=False)
            say(f"{corpus.partition('/')[0]}, {vectors}: F1 {100 * model.evaluate(test)['f1']:.1f}")
            if corpus.startswith("conll"):
                model.save(saved := folder / "now/tagger")
                seconds = float(python(_ROOT / "scripts/benchmarks/calls.py", "entities", folder / "now").output)
                size = sum(file.stat().st_size for file in saved.iterdir())
                say(f"  {seconds:.2f} s on the prose; {size / 1e6:.0f} MB")


BENCHMARKS = [tagger, others, table]
