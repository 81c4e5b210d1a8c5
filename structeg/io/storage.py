"""A saved model is a folder: `model.json`, and the safetensors file that it names.

The arrays are written first, under a name made of their checksum, and `model.json` is then replaced in one step. So
the folder always holds one whole model.
"""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from structeg.errors import InputError
from structeg.io import files, migrations
from structeg.io.files import PathLike
from structeg.io.state import Json, ModelState, opening, require
from structeg.report import FIGURES, OF_ROUNDS

HEADER = "model.json"
_ARRAYS = "weights-" + "[0-9a-f]" * 8 + ".safetensors"
_OPENING = b'{"format": "structeg"'
_WAIT_SECONDS = 600  # for another process that saves to the same folder
BESIDE_ANOTHER = "structeg-"  # begins the name of a run's file where another program's file has the plain one


def _is_header(path: Path) -> bool:
    """Tell whether a file is a saved model's header, even a truncated or reformatted one."""
    contents = path.read_bytes()
    with suppress(ValueError, LookupError, TypeError):
        return _OPENING.startswith(contents[: len(_OPENING)]) or json.loads(contents)["format"] == "structeg"
    return False


HEADERS = files.Kind("a model of structeg's", _is_header)


def _json_with(name: str, keys: set[str], optional: set[str]) -> files.Kind:
    def recognises(path: Path) -> bool:
        with suppress(ValueError, TypeError):
            return set(json.loads(path.read_bytes())) - optional == keys
        return False

    return files.Kind(name, recognises)


REPORTS = _json_with("a run's report", {*FIGURES, "seconds"}, optional={"method", *OF_ROUNDS})
HISTORIES = _json_with("a run's history", {"metric", "passes"}, optional=set())


def write(folder: PathLike, state: ModelState) -> None:
    """Save a model. If it takes the place of other weights in a run's folder, their report goes just before them."""
    folder = Path(folder)
    files.check_replaceable(folder / HEADER, HEADERS)
    contents = save({name: np.ascontiguousarray(array) for name, array in state.arrays.items()})
    name = _arrays_name(contents)
    header = {"format": "structeg", "format_version": migrations.MODEL_VERSION, "arrays": name} | state.settings
    header["checksum"] = _checksum(header)
    with files.locked(folder, _WAIT_SECONDS, f"another process is still saving a model to {folder}"):
        files.write(folder / name, contents, files.NAMED_BY_US)
        if not (folder / HEADER).is_file() or name.encode() not in (folder / HEADER).read_bytes():
            _remove_report(folder)
        files.write(folder / HEADER, json.dumps(header) + "\n", HEADERS)
        for old in folder.glob(_ARRAYS):
            if old.name != name:
                with suppress(OSError):  # Windows keeps a file that is being read. The next save removes it.
                    old.unlink()


def read(folder: PathLike) -> ModelState:
    folder = Path(folder)
    if not (folder / HEADER).is_file():
        inside = [folder / "model"] if (folder / "model" / HEADER).is_file() else folder.glob("checkpoints/last.ckpt")
        hint = "".join(f"; try {path}" for path in inside)
        cause = "it has no model.json" if folder.is_dir() else "no such folder"
        raise InputError(f"{folder} is not a model: {cause}{hint}")
    with opening(folder):
        while True:
            with (folder / HEADER).open("rb") as file:
                header = _checked_header(folder, json.load(file))
                try:
                    contents = (folder / Path(header["arrays"]).name).read_bytes()
                    break
                except FileNotFoundError:  # A save may have replaced both files since the header was opened.
                    if os.path.samestat(os.fstat(file.fileno()), (folder / HEADER).stat()):
                        raise
        require(_arrays_name(contents) == header["arrays"], f"{header['arrays']} is truncated or altered")
        return migrations.current_model(ModelState(header, load(contents)), header["format_version"], folder)


def model_files(folder: Path) -> list[Path]:
    """List the files of the model in this folder, with the header last."""
    return [*folder.glob(_ARRAYS), folder / HEADER] if (folder / HEADER).is_file() else []


def _remove_report(folder: Path) -> None:
    """Remove the report and the history of the run whose model this folder is."""
    folder = Path(os.path.abspath(folder))
    if folder.name != "model":
        return
    for name, kind in (("report.json", REPORTS), ("history.json", HISTORIES)):
        for path in (folder.with_name(name), folder.with_name(BESIDE_ANOTHER + name)):
            with files.writing(path):
                if path.is_file() and kind.recognises(path):
                    path.unlink()


def _checked_header(folder: Path, header: object) -> Json:
    if not isinstance(header, dict) or header.get("format") != "structeg":
        raise InputError(f"{folder} is not a model: its model.json is not from structeg")
    migrations.check_version(folder, header["format_version"], migrations.MODEL_VERSION)
    if "checksum" in header:  # The first release wrote none.
        require(header.pop("checksum") == _checksum(header), "model.json does not match its checksum")
    return header


def _arrays_name(contents: bytes) -> str:
    return f"weights-{zlib.crc32(contents):08x}.safetensors"


def _checksum(header: Json) -> str:
    """Hash a header's values in their order, so that spacing and line endings do not matter."""
    return f"{zlib.crc32(json.dumps(header).encode()):08x}"
