"""Checkpoint files: written atomically, and opened without running any code. Each record in one has a checksum."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import torch

from structeg.errors import InputError
from structeg.io import files, migrations
from structeg.io.files import PathLike
from structeg.io.state import Json, ModelState, opening


def last_in(run: PathLike) -> Path:
    return Path(run, "checkpoints", "last.ckpt")


def write(path: PathLike, checkpoint: Json) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with files.replacing(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a failed write behind an error of its own.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def read(path: PathLike) -> Json:
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such checkpoint")
    try:
        with open(path, "rb") as file:  # Opened once, since a run may replace it at any moment.
            altered = zipfile.ZipFile(file).testzip()  # torch writes the checksums, but does not check them.
            file.seek(0)
            checkpoint = None if altered else torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # A damaged archive or pickle raises many kinds.
        raise InputError(f"{path} is truncated, damaged or not a checkpoint of structeg") from None
    if altered:
        raise InputError(f"{path} is damaged: a part of it does not match its checksum")
    if not isinstance(checkpoint, dict) or "structeg" not in checkpoint:
        raise InputError(f"{path} is not a checkpoint of structeg's built-in models")
    with opening(path):
        return migrations.current_checkpoint(checkpoint, path)


def is_foreign(path: Path) -> bool:
    """Whether a file that exists is plainly another program's. A damaged archive may be our own."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            return b"structeg" not in archive.read(index)
    except zipfile.BadZipFile:
        with path.open("rb") as file:
            return not b"PK".startswith(file.read(2))
    except (OSError, StopIteration):
        return True


def packed_model(state: ModelState) -> Json:
    """In the types that `weights_only` loading accepts."""
    arrays = {
        name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in state.arrays.items()
    }
    return {"version": migrations.MODEL_VERSION, "settings": json.dumps(state.settings), "arrays": arrays}


def model_state(checkpoint: Json, path: PathLike) -> ModelState:
    with opening(path):
        saved = checkpoint["structeg"]["model"]
        arrays = {name: tensor.numpy() for name, tensor in saved["arrays"].items()}
        return migrations.current_model(ModelState(json.loads(saved["settings"]), arrays), saved["version"], path)
