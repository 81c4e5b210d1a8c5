"""The one place where files become lines of text."""

import io
import os
import re
import sys
from collections.abc import Iterator
from itertools import chain

from structeg.errors import InputError
from structeg.io.files import PathLike
from structeg.limits import LONGEST_LINE, LONGEST_SENTENCE

STANDARD_INPUT = "-"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Origin:
    """Where input comes from, for messages. `number` is that of the latest line or example.

    `prefix` is how the options of the running command begin.
    """

    def __init__(self, name: str, prefix: str = "--data.") -> None:
        self.name = name
        self.prefix = prefix
        self.number = 0

    def place(self, number: int) -> str:
        return f"{self.name}:{number}"

    def error(self, message: str, number: int | None = None) -> InputError:
        return InputError(f"{self.place(self.number if number is None else number)}: {message}")


class Lines(Origin):
    """A file's lines without their endings, to be read once."""

    def __init__(self, source: PathLike, encoding: str = "utf-8", prefix: str = "--data.") -> None:
        super().__init__("standard input" if source == STANDARD_INPUT else os.fspath(source), prefix)
        self.source = source
        self.encoding = encoding
        self.is_stream = source == STANDARD_INPUT or not os.path.isfile(source)  # Reading may then have to wait.
        self._ahead: list[str] = []
        self._rest = self._read()
        try:
            "".encode(encoding)
        except LookupError:
            raise InputError(f"{prefix}encoding: {encoding!r} is not the name of a text encoding") from None

    def head(self) -> list[str]:
        """The first lines that are not blank, which are still read later. Of a stream, only one is waited for."""
        wanted = 1 if self.is_stream else 20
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
        number = 0
        piped = self.source == STANDARD_INPUT
        wrong_encoding = f"this is not {self.encoding} text; name the file's encoding with {self.prefix}encoding"
        try:
            binary = io.BufferedReader(io.FileIO(sys.stdin.fileno() if piped else self.source, closefd=not piped))
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from None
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
            except UnicodeError:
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
