"""Writing a file so that, whatever happens, its name gives either the old contents or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from structeg.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write to a file beside `path`, which takes its place once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_orphans(path.parent)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def _remove_orphans(folder: Path) -> None:
    """Remove what killed processes left half written."""
    import psutil

    for file in folder.glob(".*.*.partial"):
        if (process := file.suffixes[-2][1:]).isdecimal() and not psutil.pid_exists(int(process)):
            file.unlink(missing_ok=True)


def write(path: Path, contents: bytes | str) -> None:
    with replacing(path) as file:
        file.write(contents.encode() if isinstance(contents, str) else contents)


def reserve(file: IO[bytes], size: int) -> None:
    """Write zeros to a file that will be mapped. A full disk is then an error here, and not a crash later."""
    for begin in range(0, size, 1 << 24):
        file.write(bytes(min(size - begin, 1 << 24)))
    file.flush()
