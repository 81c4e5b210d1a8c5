"""Checkpoint files: written atomically, and opened without running any code."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning.plugins.io import CheckpointIO

from structeg import files
from structeg.errors import InputError
from structeg.models import storage

FORMAT_VERSION = 1


def last_in(run: str | os.PathLike[str]) -> Path:
    return Path(run, "checkpoints", "last.ckpt")


def packed(state: storage.State) -> dict[str, Any]:
    """A model's state in the types that `weights_only` loading accepts."""
    arrays = {name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in state[1].items()}
    return {"settings": json.dumps(state[0]), "arrays": arrays}


def unpacked(saved: dict[str, Any]) -> storage.State:
    return json.loads(saved["settings"]), {name: tensor.numpy() for name, tensor in saved["arrays"].items()}


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such checkpoint")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # A damaged archive or pickle raises many kinds.
        raise InputError(f"{path} is truncated, damaged or not a checkpoint of structeg") from None
    with storage.reading(path):
        if "structeg" not in checkpoint:
            raise InputError(f"{path} is not a checkpoint of structeg")
        storage.check_version(path, checkpoint["structeg"]["format_version"], FORMAT_VERSION)
    return checkpoint


class SafeIO(CheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with files.replacing(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a failed write behind an error of its own.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read(path)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
