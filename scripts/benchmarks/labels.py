"""Taggers of hundreds of labels, beside CRFsuite."""

import json
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from scripts.benchmarks.attributes import attribute_lists
from scripts.benchmarks.common import conll, data, evaluate, fit, say, tagged

Tagged = list[tuple[list[str], list[str]]]
_ITERATIONS = 20


def _write(path: Path, sentences: Tagged) -> str:
    path.write_text("\n\n".join("\n".join(map("\t".join, zip(*sentence))) for sentence in sentences), "utf-8")
    return str(path)


def _ewt(split: str, columns: Sequence[str]) -> Tagged:
    versions = [tagged(data(f"ud_en_ewt/{split}.conllu"), label_column=column) for column in columns]
    return [(own[0].inputs[0], list(map("|".join, zip(*(s.labels for s in own))))) for own in zip(*versions)]


def _crfsuite(algorithm: str, iterations: int, train: Tagged, test: Tagged, folder: str) -> tuple[float, float]:
    """Seconds without extracting the features, and the accuracy."""
    import pycrfsuite

    extract: Callable[[Sequence[str]], list[list[str]]] = attribute_lists("default")
    trainer = pycrfsuite.Trainer(algorithm, {"max_iterations": iterations}, verbose=False)
    for words, tags in train:
        trainer.append(extract(words), tags)
    began = time.perf_counter()
    trainer.train(f"{folder}/crfsuite")
    seconds = time.perf_counter() - began
    tagger = pycrfsuite.Tagger()
    tagger.open(f"{folder}/crfsuite")
    return seconds, float(np.mean([a == b for words, tags in test for a, b in zip(tagger.tag(extract(words)), tags)]))


def morphology() -> None:
    """EWT's FEATS, and its XPOS joined with FEATS, trained on its dev file. The scores are on its test file."""
    for columns in (["feats"], ["xpos", "feats"]):
        train, test = _ewt("dev", columns), _ewt("test", columns)
        with tempfile.TemporaryDirectory() as folder:
            files = [_write(Path(folder, name), own) for name, own in (("train.tsv", train), ("test.tsv", test))]
            fit(f"{folder}/run", files[0], "--data.val", files[1], "--data.scheme", "none")
            history = json.loads(Path(folder, "run/history.json").read_text())["passes"]
            process, report = fit(f"{folder}/run", files[0], "--data.scheme", "none")
            say(
                f"{' and '.join(columns)}, {len({tag for _, tags in train for tag in tags})} labels: "
                f"{report['passes']} passes, {report['seconds']:.1f} s; in all {process.seconds:.1f} s and "
                f"{process.gigabytes:.2f} GB; accuracy {100 * evaluate(f'{folder}/run', files[1])['accuracy']:.2f}"
            )
            for algorithm, iterations in [("ap", 5), ("ap", _ITERATIONS), ("pa", 5), ("pa", _ITERATIONS), ("l2sgd", 5)]:
                seconds, accuracy = _crfsuite(algorithm, iterations, train, test, folder)
                ours = next((f"{row['seconds']:.1f} s" for row in history if row["dev"] >= accuracy), "never")
                say(
                    f"  {algorithm}, {iterations} iterations: {100 * accuracy:.2f} after {seconds:.1f} s; ours {ours}; "
                    f"ratio to our whole command {seconds / process.seconds:.1f}"
                )


def thousand() -> None:
    """CoNLL-2003's 14,041 sentences with 900 invented labels, each of a token's tag and the end of its word."""
    names = [
        [f"{tag}/{zlib.crc32(word[-3:].lower().encode()) % 200}" for word, tag in zip(s.inputs[0], s.labels)]
        for s in conll("train")
    ]
    common = {name for name, _ in Counter(name for own in names for name in own).most_common(899)}
    sentences = [
        (s.inputs[0], [name if name in common else "rare" for name in own]) for s, own in zip(conll("train"), names)
    ]
    with tempfile.TemporaryDirectory() as folder:
        process, report = fit(folder, _write(Path(folder, "train.tsv"), sentences), "--data.scheme", "none")
        outcome = f"gap {report['gap']:.2g} after {report['passes']} passes"
        say(f"{outcome}; {process.seconds:.0f} s, {process.gigabytes:.2f} GB")


BENCHMARKS = [morphology, thousand]
