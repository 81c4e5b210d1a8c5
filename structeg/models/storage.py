"""A saved model is a folder: `model.json`, and the safetensors file that it names.

The arrays are written first, under a name made of their checksum, and `model.json` is then replaced in one step. So
the folder always holds one whole model.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from structeg import files
from structeg.data.text import Source
from structeg.errors import InputError
from structeg.kernels.cpu.jit import Array

FORMAT_VERSION = 1
State = tuple[dict[str, Any], dict[str, Array]]  # settings for JSON, and arrays


def _name(contents: bytes) -> str:
    return f"weights-{zlib.crc32(contents):08x}.safetensors"


def write(folder: Source, state: State) -> None:
    folder, contents = Path(folder), save({name: np.ascontiguousarray(array) for name, array in state[1].items()})
    name = _name(contents)
    files.write(folder / name, contents)
    header = {"format": "structeg", "format_version": FORMAT_VERSION, "arrays": name}
    files.write(folder / "model.json", json.dumps(header | state[0]) + "\n")
    for old in folder.glob("weights-????????.safetensors"):
        if old.name != name:
            old.unlink()


def read(folder: Source) -> State:
    folder = Path(folder)
    if not (folder / "model.json").is_file():
        hint = f"; try {folder / 'model'}" if (folder / "model" / "model.json").is_file() else ""
        raise InputError(
            f"{folder} is not a model: {'it has no model.json' if folder.is_dir() else 'no such folder'}{hint}"
        )
    with reading(folder):
        settings = json.loads((folder / "model.json").read_bytes())
        if not isinstance(settings, dict) or settings.get("format") != "structeg":
            raise InputError(f"{folder} is not a model: its model.json is not from structeg")
        check_version(folder, settings["format_version"], FORMAT_VERSION)
        contents = (folder / Path(settings["arrays"]).name).read_bytes()
        if _name(contents) != settings["arrays"]:
            raise ValueError(f"{settings['arrays']} is truncated or altered")
        return settings, load(contents)


def check_version(path: Source, found: int, known: int) -> None:
    if found > known:
        raise InputError(f"{path} has format version {found}, and this structeg reads up to {known}; upgrade structeg")


@contextmanager
def reading(path: Source) -> Iterator[None]:
    """Turn whatever a damaged file causes into one line."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged: {cause}") from None


def pack_weights(weights: Array) -> dict[str, Array]:
    """The entries that are not 0 in float32, and a bit for each entry."""
    single = weights.astype(np.float32)
    present = single != 0
    return {"weights": single[present], "present": np.packbits(present)}


def unpack_weights(arrays: dict[str, Array], rows: int, columns: int) -> Array:
    if len(arrays["present"]) != (rows * columns + 7) // 8:
        raise ValueError("its weights do not fit its features and labels")
    weights = np.zeros(rows * columns)
    weights[np.unpackbits(arrays["present"], count=len(weights)).view(np.bool_)] = arrays["weights"]
    return weights.reshape(rows, columns)


def nest(name: str, inner: State, outer: State) -> None:
    """Put one state inside another."""
    outer[0][name] = inner[0]
    outer[1].update({f"{name}.{key}": array for key, array in inner[1].items()})


def unnest(name: str, outer: State) -> State:
    prefix = f"{name}."
    return outer[0][name], {key.removeprefix(prefix): a for key, a in outer[1].items() if key.startswith(prefix)}
