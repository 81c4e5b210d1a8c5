"""Starts the `structeg` command in a process of its own, forked from one that has already imported Lightning."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["structeg.cli.trainer", "pytorch_lightning.cli", "torch._dynamo"])


def start(
    arguments: Sequence[object],
    log: Path,
    environment: Mapping[str, str] | None = None,
    largest_file: int | None = None,
) -> BaseProcess:
    """`log` gets its standard error. It can write no file of over `largest_file` bytes, as on a full disk."""
    log.touch()
    process = _CONTEXT.Process(target=_main, args=(list(map(str, arguments)), log, environment or {}, largest_file))
    process.start()
    return process


def wait(process: BaseProcess, seconds: float = 120) -> int:
    """Its exit status."""
    process.join(seconds)
    if process.exitcode is None:
        process.kill()
        raise TimeoutError(f"the command has not ended after {seconds} s")
    return process.exitcode


def _main(arguments: list[str], log: Path, environment: Mapping[str, str], largest_file: int | None) -> None:
    from structeg.cli import main

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    os.environ.update(environment)
    if largest_file is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.argv[:] = "structeg", *arguments
    main()
