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

HEADER = "model.json"
_ARRAYS = "weights-" + "[0-9a-f]" * 8 + ".safetensors"
_OPENING = b'{"format": "structeg"'
_WAIT_SECONDS = 600  # for another process that saves to the same folder


def write(folder: PathLike, state: ModelState) -> None:
    folder = Path(folder)
    check_replaceable(folder)
    contents = save({name: np.ascontiguousarray(array) for name, array in state.arrays.items()})
    name = _arrays_name(contents)
    header = {"format": "structeg", "format_version": migrations.MODEL_VERSION, "arrays": name} | state.settings
    header["checksum"] = _checksum(header)
    with files.locked(folder, _WAIT_SECONDS, f"another process is still saving a model to {folder}"):
        files.write(folder / name, contents)
        files.write(folder / HEADER, json.dumps(header) + "\n")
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


def own_files(folder: Path) -> list[Path]:
    """The files of the model in this folder, the header last."""
    return [*folder.glob(_ARRAYS), folder / HEADER] if (folder / HEADER).is_file() else []


def check_replaceable(folder: Path) -> None:
    """Refuse a folder whose `model.json` is another program's."""
    header = folder / HEADER
    with files.writing(header):
        if not header.exists() or _OPENING.startswith(header.read_bytes()[: len(_OPENING)]):
            return
        with suppress(ValueError, LookupError, TypeError):
            if json.loads(header.read_bytes())["format"] == "structeg":
                return
    raise InputError(f"{header} is not from structeg, and would be overwritten; move it, or use another folder")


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
    """Of the values in their order, so that spacing and line endings do not matter."""
    return f"{zlib.crc32(json.dumps(header).encode()):08x}"
