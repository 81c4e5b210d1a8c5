"""A run's folder. A new run keeps the one before it under `previous/`, and leaves other programs' files alone."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path

from structeg.errors import InputError
from structeg.io import files, storage
from structeg.io.files import PathLike
from structeg.io.state import Json, ModelState
from structeg.models import checkpoints
from structeg.report import Report

_LOG = logging.getLogger("structeg")
_CONFIG_HEADERS = (b"# pytorch_lightning==", b"# lightning.pytorch==", b"# structeg==")
_JSON_KEYS = {"report.json": {field.name for field in fields(Report)}, "history.json": {"metric", "passes"}}


class RunFiles:
    """The files of one run in a folder. Where another program's file has one of the names, ours gets a prefix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.model = root / "model"
        self.checkpoint = checkpoints.last_in(root)
        self.config = self._free_name("config.yaml")
        self.report = self._free_name("report.json")
        self.history = self._free_name("history.json")

    def check_replaceable(self) -> None:
        """The model and the checkpoint are found by their names, so for them there is no prefix."""
        storage.check_replaceable(self.model)
        for path in (self.root, self.model, self.checkpoint.parent):
            if path.exists() and not path.is_dir():
                raise InputError(f"{path} is in the way of the run's files; move it, or use another folder")
        if self.checkpoint.exists() and checkpoints.is_foreign(self.checkpoint):
            raise InputError(
                f"{self.checkpoint} is not from structeg, and would be overwritten; move it, or use another folder"
            )

    def existing(self) -> list[Path]:
        singles = (self.checkpoint, self.config, self.report, self.history)
        shares = checkpoints.share_files(self.checkpoint)
        return [*storage.own_files(self.model), *shares, *(path for path in singles if path.is_file())]

    def model_header(self) -> bytes | None:
        return (self.model / storage.HEADER).read_bytes() if storage.own_files(self.model) else None

    def remove(self) -> None:
        for path in reversed(self.existing()):
            path.unlink()
        checkpoints.remove(self.checkpoint)
        for folder in (self.model, self.checkpoint.parent, self.root):
            with suppress(OSError):  # It holds something else too.
                folder.rmdir()

    def copy_to(self, other: "RunFiles") -> None:
        """By hard links where the disk has them. Those are safe, since no file of a run is changed in place."""
        names = {self.config: other.config, self.report: other.report, self.history: other.history}
        for path in self.existing():
            target = names.get(path, other.root / path.relative_to(self.root))
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, target)
            except OSError:
                with path.open("rb") as source, files.replacing(target) as copy:
                    shutil.copyfileobj(source, copy)

    def _free_name(self, name: str) -> Path:
        prefixed = self.root / f"structeg-{name}"
        plain = self.root / name
        return prefixed if prefixed.exists() or (plain.exists() and not self._is_ours(plain)) else plain

    def _is_ours(self, path: Path) -> bool:
        with suppress(OSError, ValueError, TypeError):
            contents = path.read_bytes()
            if path.name in _JSON_KEYS:
                return set(json.loads(contents)) == _JSON_KEYS[path.name]
            beside_a_run = self.checkpoint.exists() or storage.own_files(self.model)  # `--print_config` looks the same.
            names_us = contents.startswith(b"# structeg==") or b"checkpoint_seconds:" in contents
            return bool(beside_a_run) and contents.startswith(_CONFIG_HEADERS) and names_us
        return False


class RunFolder:
    """Where one run saves. Until its first save, the folder stays as it was."""

    def __init__(self, root: PathLike, config: str, resumed_from: Path | None = None) -> None:
        self.root = Path(root)
        self.config = config
        self.resumed_from = resumed_from
        self._has_saved = False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only run in the folder. What would stop a save is found now, before the work."""
        with files.locked(self.root, 0, f"another fit is running in {self.root}; wait for it, or use another folder"):
            with files.writing(self.root):
                self.files = RunFiles(self.root)
                self.files.check_replaceable()
                if self._replaces_a_run():
                    self._home_for_earlier_run().check_replaceable()
                elif not os.access(self.root, os.W_OK):
                    raise InputError(f"cannot write {self.root}: Permission denied")
            yield

    @contextmanager
    def saving_checkpoint(self) -> Iterator[None]:
        with self._saving(outdated=[self.files.report, self.files.history]):
            yield

    def save_model(self, state: ModelState) -> None:
        with self._saving(outdated=[self.files.report, self.files.history, self.files.checkpoint]):
            storage.write(self.files.model, state)

    def save_results(self, history: Json, report: Report | None) -> None:
        files.write(self.files.history, json.dumps(history) + "\n")
        if report is None:
            self.files.report.unlink(missing_ok=True)
        else:
            files.write(self.files.report, json.dumps(asdict(report), indent=2) + "\n")

    @contextmanager
    def _saving(self, outdated: list[Path]) -> Iterator[None]:
        """The earlier run's model stays in place until this one has its own, so that it can be served meanwhile."""
        if self._has_saved:
            yield
            return
        replacing = self._replaces_a_run()
        if replacing:
            self._keep_earlier_run()
        yield
        self._has_saved = True
        files.write(self.files.config, self.config)
        if self.files.config.name != "config.yaml":
            _LOG.info("%s is not from a run, so the options are in %s", self.root / "config.yaml", self.files.config)
        for path in outdated if replacing else ():
            path.unlink(missing_ok=True)

    def _replaces_a_run(self) -> bool:
        checkpoint = self.files.checkpoint
        resumed = self.resumed_from
        continues = resumed is not None and resumed.resolve() == checkpoint.resolve()
        shares = checkpoints.share_files(checkpoint)  # Alone, they are what a failed save has left.
        return not continues and any(path not in shares for path in self.files.existing())

    def _home_for_earlier_run(self) -> RunFiles:
        """A run that made no model of its own must not push out one that did."""
        previous = RunFiles(self.root / "previous")
        kept_model = previous.model_header()
        has_own_model = self.files.history.exists() or self.files.model_header() not in (None, kept_model)
        return previous if has_own_model or kept_model is None else RunFiles(previous.root / "unfinished")

    def _keep_earlier_run(self) -> None:
        with files.writing(self.root / "previous"):
            home = self._home_for_earlier_run()
            replaced = ", in place of the one that was there" if home.existing() else ""
            RunFiles(home.root / "unfinished").remove()
            home.remove()
            self.files.copy_to(RunFiles(home.root))
        _LOG.info("the earlier run in %s is kept in %s%s", self.root, home.root, replaced)
