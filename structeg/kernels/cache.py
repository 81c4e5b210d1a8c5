"""Compiled kernels on disk: a file for each kernel and tuple of argument types.

A file's name is a digest of all that went into its machine code, so a stale file is never found. That is the processor,
the compiler, the kernel's module, the modules that define its named tuples, and all that those import from the
project. A kernel that serves many structures thus has a file for each, and an edit to one leaves the others valid.

Unlike numba's own cache, this one loads a kernel without starting the compiler, which saves 0.3 s of each process.
"""

import functools
import hashlib
import os
import pickle
import re
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import llvmlite
import numba
from numba import types
from numba.core import caching, serialize
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from structeg.kernels.processors import Target, runnable_on

Signature = tuple[types.Type, ...]
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = 4


class KernelCache(caching.NullCache):
    """This cache loads a kernel without waking numba's compiler, whose imports take a third of a short `label`."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        source_digests(function.__module__)

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        """Return the saved kernel. For a file that is missing, truncated or altered, None makes numba compile."""
        rtsys.initialize(context)
        names = (self._file_name(signature, target) for target in runnable_on(context.codegen().magic_tuple()))
        for name, folder in ((name, folder) for name in names for folder in folders()):
            with suppress(OSError):
                contents = (folder / name).read_bytes()
                payload = contents[_CHECKSUM_BYTES:]
                if payload and contents[:_CHECKSUM_BYTES] == _checksum(payload):
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        """Write to the first folder that takes it."""
        name = self._file_name(signature, result.target_context.codegen().magic_tuple())
        payload = serialize.dumps(result._reduce())
        for folder in folders():
            partial = folder / f".{uuid.uuid4().hex}.partial"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(_checksum(payload) + payload)
                partial.replace(folder / name)
                return
            except OSError:
                with suppress(OSError):
                    partial.unlink()

    def _file_name(self, signature: Signature, target: Target) -> str:
        modules = {self.function.__module__, *_tuple_modules(signature)}
        sources = sorted({digest for module in modules for digest in source_digests(module)})
        compiler = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, numba.config.BOUNDSCHECK
        key = repr((sources, list(map(str, signature)), compiler, target))
        digest = hashlib.sha256(key.encode()).hexdigest()[:24]
        return f"{self.function.__module__}.{self.function.__name__}-{digest}.kernel"


@functools.cache
def source_digests(module: str) -> frozenset[str]:
    """Return the digests of a module, and of all that it imports from its own package or from structeg.

    Call it when the module is imported, since an upgrade may replace the files under a running process.
    """
    packages = {"structeg", module.partition(".")[0]}
    digests = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in digests and name in sys.modules and name.partition(".")[0] in packages:
            digests[name], imported = _read_source(name)
            waiting += imported
    return frozenset(digests.values())


@functools.cache
def _read_source(module: str) -> tuple[str, list[str]]:
    """Return the source's digest, and the names that it imports, some of which are modules."""
    if hasattr(sys.modules[module], "__path__"):  # A package only gathers names.
        return "", []
    source = Path(str(sys.modules[module].__file__)).read_text(encoding="utf-8")
    imported: list[str] = []
    for origin, listed in _IMPORT.findall(source):
        names = re.findall(r"[\w.]+", listed)
        imported += [origin, *(f"{origin}.{name}" for name in names)] if origin else names
    return hashlib.sha256(source.encode()).hexdigest(), imported


def _tuple_modules(signature: Signature) -> Iterator[str]:
    for argument in signature:
        if isinstance(argument, types.BaseNamedTuple):
            yield argument.instance_class.__module__
        if isinstance(argument, types.BaseTuple):
            yield from _tuple_modules(argument.types)


def folders() -> Iterator[Path]:
    """Yield the folders in which kernels are looked for. They are saved to the first that takes them."""
    if chosen := numba.config.CACHE_DIR:
        yield Path(chosen)
        return
    yield Path(__file__).parent / "__pycache__"
    import platformdirs

    if os.path.isabs(users_cache := platformdirs.user_cache_dir("structeg")):  # It is relative where there is no home.
        yield Path(users_cache, "kernels")


def _checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES)
