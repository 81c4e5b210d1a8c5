"""The one place where files become lines of text."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from structeg.errors import InputError
from structeg.limits import LONGEST_LINE, LONGEST_SENTENCE

Source = str | os.PathLike[str]
STANDARD_INPUT = "-"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class _Input(io.BufferedReader):
    before_read: Callable[[], None]

    def read1(self, size: Any = -1) -> bytes:
        self.before_read()
        return super().read1(1 << 18)


class Lines:
    """A file's lines without their endings, to be read once. `number` is that of the latest.

    `prefix` is how the options of the running command begin, for messages. `before_read` is called whenever the lines
    at hand are used up, so that a caller can answer them before it waits for more.
    """

    def __init__(self, source: Source, encoding: str = "utf-8", prefix: str = "--data.") -> None:
        self.source, self.encoding, self.prefix = source, encoding, prefix
        self.name = "standard input" if source == STANDARD_INPUT else os.fspath(source)
        self.number = 0
        self.before_read: Callable[[], None] = lambda: None
        self._ahead: list[str] = []
        self._rest = self._read()
        try:
            "".encode(encoding)
        except LookupError:
            raise InputError(f"{prefix}encoding: {encoding!r} is not the name of a text encoding") from None

    def error(self, message: str, line: int | None = None) -> InputError:
        return InputError(f"{self.name}:{self.number if line is None else line}: {message}")

    def head(self) -> list[str]:
        """The first lines that are not blank, which are still read later. Of a stream, only one is waited for."""
        wanted = 20 if os.path.isfile(self.source) else 1
        found: list[str] = []
        for line in self._rest:
            self._ahead.append(line)
            if line.strip():
                found.append(line)
            if len(found) == wanted:
                break
        return found

    def __iter__(self) -> Iterator[str]:
        for self.number, line in enumerate(chain(self._ahead, self._rest), 1):  # noqa: B020
            yield line

    def _read(self) -> Iterator[str]:
        number, piped = 0, self.source == STANDARD_INPUT
        wrong_encoding = f"this is not {self.encoding} text; name the file's encoding with {self.prefix}encoding"
        try:
            binary = _Input(io.FileIO(sys.stdin.fileno() if piped else self.source, closefd=not piped))
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from None
        binary.before_read = lambda: self.before_read()
        with io.TextIOWrapper(binary, self.encoding, "surrogateescape") as file:
            try:
                while line := file.readline(LONGEST_LINE + 2):
                    number += 1
                    if "\0" in line or not line.isascii():
                        if _NOT_TEXT.search(line):
                            raise self.error(wrong_encoding, number)
                        line = line.removeprefix("\ufeff")  # Joined files have byte-order marks on later lines too.
                    if len(line) > LONGEST_LINE:
                        raise self.error(f"the line has over {LONGEST_LINE:,} characters, which is the limit", number)
                    yield line.removesuffix("\n")
            except UnicodeError as error:
                if isinstance(error, UnicodeEncodeError):  # It comes from `before_read`.
                    raise
                raise self.error(wrong_encoding, number + 1) from None

    def blocks(self, blank: str = " \t") -> Iterator[tuple[int, list[str], bool]]:
        """Runs of lines that are not blank: the first one's number, the lines, and whether a blank line follows.

        Trailing `blank` characters are cut. Each further blank line gives an empty run.
        """
        block: list[str] = []
        for line in self:
            if line := line.rstrip(blank):
                block.append(line)
                if len(block) > LONGEST_SENTENCE:
                    raise self.error(
                        f"the sentence has over {LONGEST_SENTENCE:,} lines, which is the limit; blank lines must "
                        "separate the sentences",
                        self.number - LONGEST_SENTENCE,
                    )
            else:
                yield self.number - len(block), block, True
                block = []
        if block:
            yield self.number - len(block) + 1, block, False
