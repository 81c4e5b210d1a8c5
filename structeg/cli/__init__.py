"""The `structeg` command. Each subcommand imports only what it needs."""

import atexit
import gc
import logging
import os
import sys

from structeg.cli.arguments import LIGHTNING_COMMANDS, parser
from structeg.errors import InputError, Stopped, spelling_options, without_controls
from structeg.limits import collector_paused


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        kind = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"structeg: {kind}{without_controls(' '.join(record.getMessage().splitlines()))}"


def main() -> None:
    log = logging.getLogger("structeg")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0" else logging.ERROR)
    atexit.register(gc.freeze)  # Python would search all of torch's objects for cycles as it ends, for about a second.
    try:
        _run()
    except Stopped as stop:
        log.warning(stop.message)
        raise
    except KeyboardInterrupt:
        log.error("interrupted")
        sys.exit(130)
    except BrokenPipeError:  # The reader has gone, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        log.error(error)
        sys.exit(1)
    except MemoryError:
        log.error("out of memory; use less data, a higher --model.min_count or --model.dual_storage FOLDER")
        sys.exit(1)


def _run() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    if sys.argv[1:2] and sys.argv[1] in LIGHTNING_COMMANDS:
        with collector_paused():
            from structeg.cli.trainer import run

        with spelling_options("--{path}"):
            run()
        return
    arguments = parser().parse_args()
    from structeg.cli import commands

    with spelling_options("--{name}"):
        getattr(commands, arguments.command)(arguments)
