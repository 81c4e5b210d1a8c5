"""A run's folder. No run in it is ever deleted, and other programs' files are left alone.

Before its first save, a run copies the one that it finds to `previous/`. What was there moves to `earlier/1`,
`earlier/2` and so on. A run's files are always copied before they are removed, so a kill at any point loses none.
"""

import filecmp
import itertools
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from structeg.errors import InputError
from structeg.io import files, storage
from structeg.io.files import PathLike
from structeg.io.state import Json, ModelState
from structeg.models import checkpoints
from structeg.report import Report

_LOG = logging.getLogger("structeg")
_CONFIG_HEADERS = (b"# pytorch_lightning==", b"# lightning.pytorch==", b"# structeg==")


def _is_config(path: Path) -> bool:
    contents = path.read_bytes()
    names_us = contents.startswith(b"# structeg==") or b"checkpoint_seconds:" in contents
    return contents.startswith(_CONFIG_HEADERS) and names_us


_CONFIGS = files.Kind("a run's config", _is_config)


class RunFiles:
    """The files of one run in a folder. Where another program's file has one of the names, ours gets a prefix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.model = root / "model"
        self.checkpoint = checkpoints.last_in(root)
        self.report = self._free_name("report.json", storage.REPORTS)
        self.history = self._free_name("history.json", storage.HISTORIES)
        holds_a_run = self.checkpoint.exists() or storage.model_files(self.model)
        self.config = self._free_name(
            "config.yaml", _CONFIGS if holds_a_run else files.NEW
        )  # `--print_config` looks alike.

    def check_replaceable(self) -> None:
        """Refuse files in the way that are not a run's. The model and the checkpoint cannot take a prefix."""
        for path in (self.root, self.model, self.checkpoint.parent):
            _check_folder(path)
        files.check_replaceable(self.model / storage.HEADER, storage.HEADERS)
        files.check_replaceable(self.checkpoint, checkpoints.CHECKPOINTS)
        for path, kind in ((self.config, _CONFIGS), (self.report, storage.REPORTS), (self.history, storage.HISTORIES)):
            files.check_replaceable(path, kind)

    def existing(self) -> list[Path]:
        """List the run's files. The model's header comes last, so a copy that has it is whole."""
        singles = (self.checkpoint, self.config, self.report, self.history)
        shares = checkpoints.share_files(self.checkpoint)
        return [*shares, *(path for path in singles if path.is_file()), *storage.model_files(self.model)]

    def model_header(self) -> bytes | None:
        return (self.model / storage.HEADER).read_bytes() if storage.model_files(self.model) else None

    def has_checkpoint_of(self, other: "RunFiles") -> bool:
        return self.checkpoint.is_file() and filecmp.cmp(self.checkpoint, other.checkpoint, shallow=False)

    def copy_to(self, other: "RunFiles") -> None:
        names = {self.config: other.config, self.report: other.report, self.history: other.history}
        for path in self.existing():
            target = names.get(path, other.root / path.relative_to(self.root))
            # A killed copy may have left these weights there already.
            files.copy(path, target, files.NAMED_BY_US if path.suffix == ".safetensors" else files.NEW)

    def remove(self) -> None:
        for path in reversed(self.existing()):
            path.unlink()
        checkpoints.remove(self.checkpoint)

    def _free_name(self, name: str, kind: files.Kind) -> Path:
        prefixed = self.root / (storage.BESIDE_ANOTHER + name)
        plain = self.root / name
        return plain if not prefixed.exists() and files.is_replaceable(plain, kind) else prefixed


class RunFolder:
    """Where one run saves. Until its first save, the folder stays as it was."""

    def __init__(self, root: PathLike, config: str, resumed_from: Path | None = None) -> None:
        files.check_local(root)
        self.root = Path(root)
        self.config = config
        self.resumed_from = resumed_from
        self.has_saved = False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only run in the folder. What would stop a save is found now, before the work."""
        with files.locked(self.root, 0, f"another fit is running in {self.root}; wait for it, or use another folder"):
            with files.writing(self.root):
                self.files = RunFiles(self.root)
                self.files.check_replaceable()
                if (home := self._home_for_earlier_run()) is not None:
                    home.check_replaceable()
                    _check_folder(self.root / "earlier")
                if not os.access(self.root, os.W_OK):
                    raise InputError(f"cannot write {self.root}: Permission denied")
            yield

    @contextmanager
    def saving_checkpoint(self) -> Iterator[None]:
        with self._saving(outdated=[self.files.report, self.files.history]):
            yield

    def save_model(self, state: ModelState, history: Json, report: Report | None) -> None:
        """Save the model, its history and its report. No report ever stands beside other weights."""
        with self._saving(outdated=[self.files.checkpoint]):
            storage.write(self.files.model, state)
        self.save_history(history)
        if report is not None:
            files.write(self.files.report, json.dumps(report.as_dict(), indent=2) + "\n", storage.REPORTS)

    def save_history(self, history: Json) -> None:
        files.write(self.files.history, json.dumps(history) + "\n", storage.HISTORIES)

    @contextmanager
    def _saving(self, outdated: list[Path]) -> Iterator[None]:
        """Keep the earlier run before the first save. Its model stays, and can be served, until replaced."""
        if self.has_saved:
            yield
            return
        self._keep_earlier_run()
        yield
        self.has_saved = True
        files.write(self.files.config, self.config, _CONFIGS)
        if self.files.config.name != "config.yaml":
            _LOG.info("%s is not from a run, so the options are in %s", self.root / "config.yaml", self.files.config)
        if not self.continues():
            for path in outdated:
                path.unlink(missing_ok=True)

    def continues(self) -> bool:
        """Tell whether this run goes on from the folder's checkpoint."""
        return self.resumed_from is not None and self.resumed_from.resolve() == checkpoints.last_in(self.root).resolve()

    def _home_for_earlier_run(self) -> RunFiles | None:
        """Choose where the folder's earlier run is to be kept, or return None if this run could cost nothing."""
        previous = RunFiles(self.root / "previous")
        kept_model = previous.model_header()
        if self.files.model_header() not in (None, kept_model):
            return previous
        if self.continues() or not self.files.checkpoint.is_file() or previous.has_checkpoint_of(self.files):
            return None
        is_finished = self.files.history.exists()  # A run without a model of its own must not push out one that has.
        return previous if is_finished or kept_model is None else RunFiles(previous.root / "unfinished")

    def _keep_earlier_run(self) -> None:
        with files.writing(self.root / "previous"):
            if (home := self._home_for_earlier_run()) is None:
                return
            if home.existing():
                numbered = (self.root / "earlier" / str(number) for number in itertools.count(1))
                home.copy_to(RunFiles(next(folder for folder in numbered if not os.path.lexists(folder))))
                home.remove()
            self.files.copy_to(RunFiles(home.root))
        _LOG.info("the earlier run in %s is kept in %s", self.root, home.root)


def _check_folder(path: Path) -> None:
    if os.path.lexists(path) and not path.is_dir():
        raise InputError(f"{path} is in the way of the run's files; move it, or use another folder")
