"""`structeg compile`: builds kernels ahead of time, by using them on a little data.

Code for another processor may not run here. So a second process compiles the same argument types again for that one.
"""

import logging
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np

from structeg.errors import InputError
from structeg.io import storage
from structeg.io.sentences import Sentence
from structeg.kernels import cache
from structeg.kernels.jit import KERNELS
from structeg.kernels.processors import FAMILIES
from structeg.linear.features import Features
from structeg.models.base import Model
from structeg.models.options import Task
from structeg.models.predictor import open_model
from structeg.models.ruling import put_under
from structeg.models.signal.model import SignalTagger
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.tokens import TokenModel
from structeg.text.mentions import Documents, mentions_in
from structeg.text.prose import cut_prose
from structeg.text.rules import EVERY_TYPE

WORKS = ("tagger", "nested", "signal", "parser", "wcfg", "dependency", "classifier", "layers")
_LOG = logging.getLogger("structeg")
_WORDS = ["Ada", "saw", "Mei"]


def compile_ahead(works: Sequence[str], processor: str | None, opener: Callable[[str], Model]) -> Path:
    """Compile the kernels for each of `works`, a name in `WORKS` or a model. Return the folder that holds them."""
    if processor not in (None, "generic") and platform.machine().lower() not in ("x86_64", "amd64"):
        raise InputError(f"--cpu {processor} needs an x86-64 machine to build on; here, give generic")
    if unknown := [work for work in works if work not in WORKS and not os.path.exists(work)]:
        raise InputError(f"{unknown[0]} is neither a model nor one of {', '.join(WORKS)}")
    folder = _writable_folder()
    for work in works or WORKS:
        _LOG.info("building the kernels for %s", work)
        level = _LOG.level
        _LOG.setLevel(logging.ERROR)
        try:
            if work in WORKS:
                _exercise(work)
            else:
                _serve(opener(work))
        finally:
            _LOG.setLevel(level)
    if processor is not None:
        _LOG.info("building them again for %s", processor)
        used = [
            (kernel.py_func.__module__, kernel.py_func.__name__, kernel.signatures)
            for kernel in KERNELS
            if kernel.signatures
        ]
        environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": FAMILIES[processor]}
        if subprocess.run([sys.executable, "-m", __name__], input=pickle.dumps(used), env=environment).returncode:
            raise InputError(f"the kernels could not be built for {processor}")
    return folder


def _writable_folder() -> Path:
    for folder in cache.folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    raise InputError("no folder for the kernels is writable; name one in NUMBA_CACHE_DIR")


def _exercise(work: str) -> None:
    from structeg.cli import exercises

    if work == "layers":
        exercises.use_layers()
        return
    with tempfile.TemporaryDirectory() as folder:
        for model in exercises.trained(cast(Task, work)):
            _serve(model)
            storage.write(folder, model.state())
            _serve(open_model(folder))


def _serve(model: Model) -> None:
    inputs = model.checked(_sentence_for(model))
    model.predict([inputs])
    model.predict([inputs, inputs])
    for prose in cut_prose([" ".join(_WORDS)], model.layout.cutting, in_documents=True):
        mentions_in(Documents(prose.words, prose.traits, prose.firsts, prose.documents))
    if isinstance(model, Tagger):
        model.nbest([inputs], 2)
        model.surprises([inputs])
        length = model.count_tokens(inputs)
        model.evidence.scores(Sentence(inputs, 0, length, labels=[None] * length))
        model.entities([inputs])
    elif isinstance(model, TokenModel):  # Its kernel for confidences runs here even if it finds no entity.
        model.log_loss([Sentence(inputs, 0, len(_WORDS), labels=[None] * len(_WORDS))])
        model.marginals([inputs])
    elif find_spec("torch"):
        model.marginals([inputs])
    if isinstance(model, TokenModel) and isinstance(model.features, Features):
        sentence = Sentence(inputs, 0, len(_WORDS))
        put_under(model.checked_rules({EVERY_TYPE: {"pattern": ".*"}}), [sentence], "")
        model.entities([inputs], [sentence])


def _sentence_for(model: Model) -> object:
    if model.kind == "classifier":
        return {"a": 1.0}
    if not isinstance(model, TokenModel):
        return _WORDS
    if isinstance(model.features, Features):
        return _WORDS if model.columns == 1 else [(word, *["0"] * (model.columns - 1)) for word in _WORDS]
    if isinstance(model, SignalTagger):
        return np.zeros((3, model.scaling.width))
    if isinstance(model, Tagger) and model.features is None:
        return np.zeros((3, model.scores.inputs))
    return [{"word": word} for word in _WORDS]


if __name__ == "__main__":
    for module, name, signatures in pickle.load(sys.stdin.buffer):
        for signature in signatures:
            getattr(import_module(module), name).compile(signature)
