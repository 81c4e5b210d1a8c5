"""Times one call as a user makes it, and prints the seconds. Any release can run it. The clock leaves out compiling.

calls.py NAME FOLDER       The folder has the files that `clock.py` prepares, and takes the models.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import structeg
from structeg.kernels.jit import clock

DATA = Path(os.environ["STRUCTEG_DATA"])
QUIET = {"enable_progress_bar": False}


def seconds(function: Callable[[], object]) -> float:
    began = clock()
    function()
    return clock() - began


def _fit(warm_up: object, train: object, dev: object, saved: Path, **options: object) -> float:
    structeg.fit(warm_up, **QUIET, **options)  # This imports, and loads the kernels.
    began = clock()
    model = structeg.fit(train, dev, **QUIET, **options)
    took = clock() - began
    model.save(saved)
    return took


def _texts(folder: Path) -> list[str]:
    return (folder.parent / "prose.txt").read_text("utf-8").split("\n\n\n")


def _sentences(folder: Path) -> list[list[str]]:
    return json.loads((folder.parent / "words.json").read_text("utf-8"))


def _predict(saved: Path, sentences: list[list[str]]) -> float:
    model = structeg.load(saved)
    model.predict([["Ada", "sings"]] * 2)
    return seconds(lambda: model.predict(sentences))


def fit(folder: Path) -> float:
    return _fit("sample:train", DATA / "conll2003/train.txt", DATA / "conll2003/dev.txt", folder / "tagger")


def entities(folder: Path) -> float:
    model, texts = structeg.load(folder / "tagger"), _texts(folder)
    model.entities(["Ada Lovelace sings. Ada is in Leeds."])
    return seconds(lambda: model.entities(texts))


def predict(folder: Path) -> float:
    return _predict(folder / "tagger", _sentences(folder))


def sentence(folder: Path) -> float:
    model = structeg.load(folder / "tagger")
    texts = [" ".join(words) for words in _sentences(folder) if 8 <= len(words) <= 12][:3000]
    return float(np.median([seconds(lambda: model.entities([text])) for text in texts]))  # noqa: B023


def parser_fit(folder: Path) -> float:
    ewt = DATA / "ud_en_ewt"
    return _fit(folder.parent / "few.conllu", ewt / "train.conllu", None, folder / "parser", task="dependency")


def parser_predict(folder: Path) -> float:
    return _predict(folder / "parser", [words for words in _sentences(folder) if len(words) <= 100][:3000])


def signal_fit(folder: Path) -> float:
    return _fit(folder.parent / "few.npz", DATA / "hapt/train.npz", None, folder / "signal")


def hybrid_predict(folder: Path) -> float:
    structeg.fit("sample:train", encoder="sentence-transformers/all-MiniLM-L6-v2", **QUIET).save(folder / "hybrid")
    return _predict(folder / "hybrid", _sentences(folder)[:2000])


if __name__ == "__main__":
    print(globals()[sys.argv[1]](Path(sys.argv[2])))
