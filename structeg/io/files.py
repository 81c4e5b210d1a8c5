"""The one way in which structeg writes a file.

A file replaces only an earlier one of its own kind, and whatever happens, its name gives the old contents or the new.
"""

import functools
import hashlib
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, NamedTuple

from structeg.errors import InputError

PathLike = str | os.PathLike[str]
_PARTIAL = re.compile(r"\..+\.(?P<host>[0-9a-f]{12})-(?P<process>\d+)-[0-9a-f]{8}\.partial")
_ABANDONED_AFTER = 24 * 3600  # seconds without a write

_URL = re.compile(r"[A-Za-z][\w+.-]+:[/:]")  # One letter would be a drive.


class Kind(NamedTuple):
    """A kind of file that we write."""

    name: str  # completes "the file exists and is not ..."
    recognises: Callable[[Path], object]


NEW = Kind("to be replaced", lambda path: False)
NAMED_BY_US = Kind("structeg's", lambda path: True)  # for a name that holds a checksum or a random number of ours


def marked(name: str, mark: bytes, within: int = 4096) -> Kind:
    """Return a kind of file that is recognised by this mark near its beginning."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            return mark in file.read(within)

    return Kind(name, recognises)


def check_local(path: PathLike) -> None:
    if _URL.match(os.fspath(path)):
        raise InputError(f"{os.fspath(path)} is a URL, and structeg writes only to a local or mounted folder")


def is_replaceable(path: Path, kind: Kind) -> bool:
    with writing(path):
        return not os.path.lexists(path) or (path.is_file() and bool(not path.stat().st_size or kind.recognises(path)))


def check_replaceable(path: Path, kind: Kind) -> None:
    """Refuse a path that holds another kind of file. A command calls this before its work, to fail early."""
    check_local(path)
    if not is_replaceable(path, kind):
        raise InputError(f"{path} exists and is not {kind.name}; move it, or use another folder or name")


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a failure of the disk into one line."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def making_folder(folder: Path) -> Iterator[None]:
    """Make a folder and its parents for some work, and remove them again if the work fails and leaves them empty."""
    check_local(folder)
    with writing(folder):
        missing = list(takewhile(lambda path: not path.exists(), [folder, *folder.parents]))
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in missing:
                path.rmdir()
        raise


@contextmanager
def replacing(path: Path, kind: Kind) -> Iterator[IO[bytes]]:
    """Write to a file beside `path`, which takes its place once it is whole and on the disk."""
    check_replaceable(path, kind)
    partial = path.with_name(f".{path.name}.{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    with making_folder(path.parent), writing(path):
        _remove_abandoned(path.parent)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            if os.path.lexists(partial):
                partial.unlink()


def write(path: Path, contents: bytes | str, kind: Kind) -> None:
    with replacing(path, kind) as file:
        file.write(contents.encode() if isinstance(contents, str) else contents)


def copy(source: Path, target: Path, kind: Kind) -> None:
    """Copy a file, by a hard link where the disk has them. That is safe, since we change no file in place."""
    check_replaceable(target, kind)
    with making_folder(target.parent):
        try:
            os.link(source, target)
        except OSError:
            with source.open("rb") as original, replacing(target, kind) as file:
                shutil.copyfileobj(original, file)


def reserve(file: IO[bytes], size: int) -> None:
    """Write zeros to a file that will be mapped. A full disk is then an error here, and not a crash later."""
    for begin in range(0, size, 1 << 24):
        file.write(bytes(min(size - begin, 1 << 24)))
    file.flush()


@contextmanager
def locked(folder: Path, seconds: float, refusal: str) -> Iterator[None]:
    """Be a folder's only writer, or raise `refusal` after waiting so long. A process that dies lets go."""
    import filelock

    path = folder / ".structeg.lock"
    lock = filelock.FileLock(path, timeout=seconds)
    with making_folder(folder):
        with writing(folder):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(refusal) from None
        try:
            yield
        finally:
            with suppress(OSError):  # A process that waits for it then locks a new file.
                path.unlink()
            lock.release()


@functools.cache
def _host() -> str:
    """Return a name that is the same for processes that can see each other's ids: one machine, boot and container."""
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
