"""Writing a file so that, whatever happens, its name gives either the old contents or the new."""

import functools
import hashlib
import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from structeg.errors import InputError

PathLike = str | os.PathLike[str]
_PARTIAL = re.compile(r"\..+\.(?P<host>[0-9a-f]{12})-(?P<process>\d+)-[0-9a-f]{8}\.partial")
_ABANDONED_AFTER = 24 * 3600  # seconds without a write


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a failure of the disk into one line."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write to a file beside `path`, which takes its place once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(path.parent)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def write(path: Path, contents: bytes | str) -> None:
    with replacing(path) as file:
        file.write(contents.encode() if isinstance(contents, str) else contents)


def reserve(file: IO[bytes], size: int) -> None:
    """Write zeros to a file that will be mapped. A full disk is then an error here, and not a crash later."""
    for begin in range(0, size, 1 << 24):
        file.write(bytes(min(size - begin, 1 << 24)))
    file.flush()


@contextmanager
def locked(folder: Path, seconds: float, refusal: str) -> Iterator[None]:
    """Be a folder's only writer, or raise `refusal` after waiting so long. A process that dies lets go."""
    import filelock

    lock = filelock.FileLock(folder / ".structeg.lock", timeout=seconds)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(refusal) from None
    try:
        yield
    finally:
        lock.release()


@functools.cache
def _host() -> str:
    """The same for processes that can see each other's ids: one machine, one boot and one container."""
    identity = [socket.gethostname()]
    with suppress(OSError):
        identity += [os.readlink("/proc/self/ns/pid"), Path("/proc/sys/kernel/random/boot_id").read_text()]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed processes left half written. Of another host's process, only the file's age can tell."""
    import psutil

    for file in folder.glob(".*.partial"):
        if writer := _PARTIAL.fullmatch(file.name):
            with suppress(OSError):  # Its writer may finish at any moment.
                dead = writer["host"] == _host() and not psutil.pid_exists(int(writer["process"]))
                if dead or time.time() - file.stat().st_mtime > _ABANDONED_AFTER:
                    file.unlink()
