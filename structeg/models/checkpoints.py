"""Checkpoint files: written atomically, and opened without running any code. Each record in one has a checksum.

Of several processes, each writes its own duals to a file in a folder beside the checkpoint, which names those files.
"""

import json
import os
import secrets
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from structeg.errors import InputError
from structeg.io import files, migrations
from structeg.io.files import PathLike
from structeg.io.state import Json, ModelState, opening

if TYPE_CHECKING:
    from structeg.optim.ranks import Ranks


def last_in(run: PathLike) -> Path:
    return Path(run, "checkpoints", "last.ckpt")


def share_files(path: PathLike) -> list[Path]:
    return sorted(_shares_folder(path).glob("*-rank*.pt"))


def write(path: PathLike, checkpoint: Json, ranks: "Ranks | None" = None) -> None:
    """Write a checkpoint, on all ranks. The shares get new names, so the last one stays whole meanwhile."""
    solver, *others = checkpoint.get("optimizer_states") or [{}]
    names: dict[int, str] = {}
    if ranks is not None and ranks.size > 1 and "ranks" in solver:
        (stamp,) = ranks.totals(secrets.randbits(32))
        names = {rank: f"{int(stamp):x}-rank{rank}.pt" for rank in range(ranks.size)}
        _save(_shares_folder(path) / names[ranks.rank], solver["ranks"][ranks.rank], files.NAMED_BY_US)
        ranks.totals(0)  # Once all have come here, all shares are written.
        checkpoint = checkpoint | {"optimizer_states": [solver | {"ranks": names}, *others]}
    if ranks is None or ranks.rank == 0:
        _save(path, checkpoint, CHECKPOINTS)
        _remove_shares(path, kept=names.values())


def remove(path: PathLike) -> None:
    Path(path).unlink(missing_ok=True)
    _remove_shares(path, kept=())


def _shares_folder(path: PathLike) -> Path:
    return Path(f"{path}.duals")


def _remove_shares(path: PathLike, kept: Collection[str]) -> None:
    for file in share_files(path):
        if file.name not in kept:
            file.unlink(missing_ok=True)
    with suppress(OSError):  # It is absent, or in use.
        _shares_folder(path).rmdir()


def _save(path: PathLike, checkpoint: Json, kind: files.Kind) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with files.replacing(Path(path), kind) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a failed write behind an error of its own.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def read(path: PathLike, of_any_module: bool = False) -> Json:
    """Read a built-in model's checkpoint in today's form. Other ranks' duals stay on disk until they are needed.

    With `of_any_module`, that of a user's network is returned too, as it is.
    """
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such checkpoint")
    checkpoint = _load(path)
    if isinstance(checkpoint, dict) and "eg_module" in checkpoint:
        if of_any_module:
            return checkpoint
        raise InputError(f"{path} is a checkpoint of a module of your own; give the --config that it was trained with")
    if not isinstance(checkpoint, dict) or "structeg" not in checkpoint:
        raise InputError(f"{path} is not a checkpoint of structeg's built-in models")
    with opening(path):
        for state in checkpoint.get("optimizer_states", ()):
            if any(isinstance(share, str) for share in state.get("ranks", {}).values()):
                state["ranks"] = _SharesOnDisk(_shares_folder(os.path.realpath(path)), state["ranks"])
        return migrations.current_checkpoint(checkpoint, path)


class _SharesOnDisk(Mapping[int, Json]):
    """Each is read when it is asked for, so a rank holds only its own, and opening the model needs none."""

    def __init__(self, folder: Path, names: dict[int, str]) -> None:
        self.paths = {rank: folder / Path(name).name for rank, name in names.items()}

    def __getitem__(self, rank: int) -> Json:
        if not (path := self.paths[rank]).is_file():
            raise InputError(f"{path} is missing; a checkpoint of several processes needs that folder to resume")
        return _load(path)

    def __contains__(self, rank: object) -> bool:
        return rank in self.paths

    def __iter__(self) -> Iterator[int]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


def _load(path: PathLike) -> Any:
    try:
        with open(path, "rb") as file:  # Opened once, since a run may replace it at any moment.
            altered = zipfile.ZipFile(file).testzip()  # torch writes the checksums, but does not check them.
            file.seek(0)
            checkpoint = None if altered else torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # A damaged archive or pickle raises many kinds.
        raise InputError(f"{path} is truncated, damaged or not a checkpoint of structeg") from None
    if altered:
        raise InputError(f"{path} is damaged: a part of it does not match its checksum")
    return checkpoint


def _is_checkpoint(path: Path) -> bool:
    """Tell whether a file is one of our checkpoints. A damaged archive counts, since it may be."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            return any(mark in archive.read(index) for mark in (b"structeg", b"eg_module"))
    except zipfile.BadZipFile:
        with path.open("rb") as file:
            return b"PK".startswith(file.read(2))
    except (OSError, StopIteration):
        return False


CHECKPOINTS = files.Kind("a checkpoint of structeg's", _is_checkpoint)


def packed_model(state: ModelState) -> Json:
    """Return a model's state in the types that `weights_only` loading accepts."""
    arrays = {
        name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in state.arrays.items()
    }
    return {"version": migrations.MODEL_VERSION, "settings": json.dumps(state.settings), "arrays": arrays}


def unpacked_model(saved: Json, path: PathLike) -> ModelState:
    """Undo `packed_model`, and upgrade the state to today's form."""
    arrays = {name: tensor.numpy(force=True) for name, tensor in saved["arrays"].items()}
    return migrations.current_model(ModelState(json.loads(saved["settings"]), arrays), saved["version"], path)


def model_state(checkpoint: Json, path: PathLike) -> ModelState:
    with opening(path):
        return unpacked_model(checkpoint["structeg"]["model"], path)
