"""The one place where files become lines of text."""

import io
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from structeg.arrays import Frame
from structeg.errors import InputError, option
from structeg.io.files import PathLike
from structeg.limits import LONGEST_LINE, LONGEST_SENTENCE

STANDARD_INPUT = "-"
Checked = TypeVar("Checked")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Notices:
    """What was mended in some input. Each kind gets one warning, with a count."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def add(self, message: str, place: str) -> None:
        self._counts[message] += 1
        self._first_places.setdefault(message, place)

    def log(self) -> None:
        for message, count in self._counts.items():
            logging.getLogger("structeg").warning(f"{self._first_places[message]}: {message} ({count:,} in all)")
        self._counts.clear()


class Origin:
    """Where input comes from, for messages. `number` is that of the latest line or example."""

    def __init__(self, name: str, notices: Notices | None = None) -> None:
        self.name = name
        self.notices = notices or Notices()
        self.number = 0
        self.item = 0  # of a JSON array, whose items may share a line

    def place(self, number: int) -> str:
        return f"{self.name}:{number}"

    def error(self, message: str, number: int | None = None) -> InputError:
        return InputError(f"{self._here(number)}: {message}")

    def checking(self, check: Callable[[Any], Checked], value: object, number: int | None = None) -> Checked:
        """Run a check on a value, and make its error name the line or example, by default the latest."""
        try:
            return check(value)
        except InputError as error:
            raise self.error(str(error), number) from None

    def __getstate__(self) -> dict[str, object]:
        """Leave out what it reads from, so that sentences can go to another process and still name their place."""
        return {
            name: value for name, value in vars(self).items() if name != "given" and not isinstance(value, Iterator)
        }

    def notice(self, message: str, number: int | None = None) -> None:
        self.notices.add(message, self._here(number))

    def _here(self, number: int | None) -> str:
        return self.place(self.number if number is None else number) + (f", item {self.item}" if self.item else "")


class Lines(Origin):
    """A file's lines without their endings, to be read once."""

    def __init__(self, source: PathLike, encoding: str = "utf-8", notices: Notices | None = None) -> None:
        super().__init__("standard input" if source == STANDARD_INPUT else os.fspath(source), notices)
        self.has_bom = False
        self.source = source
        self.encoding = encoding
        self.is_stream = source == STANDARD_INPUT or not os.path.isfile(source)  # Reading may then have to wait.
        self._ahead: list[str] = []
        self._rest = self._read()
        try:
            "".encode(encoding)
        except LookupError:
            raise InputError(f"{option('data.encoding')}: {encoding!r} is not the name of a text encoding") from None

    def head(self) -> list[str]:
        """Peek at the first lines that are not blank, without using them up. Of a stream, wait for only one."""
        wanted = 1 if self.is_stream else 20
        found = [_bare(line) for line in self._ahead if _bare(line).strip()]
        while len(found) < wanted and (line := next(self._rest, None)) is not None:
            self._ahead.append(line)
            if _bare(line).strip():
                found.append(_bare(line))
        return found

    def peek_all(self) -> str:
        """Peek at the whole text, without using it up."""
        self._ahead += self._rest
        return "\n".join(map(_bare, self._ahead))

    def __iter__(self) -> Iterator[str]:
        return map(_bare, self.with_endings())

    def with_endings(self) -> Iterator[str]:
        """Yield the lines as they are stored, less a byte-order mark at the file's beginning."""
        for self.number, line in enumerate(chain(self._ahead, self._rest), 1):  # noqa: B020
            yield line

    def _read(self) -> Iterator[str]:
        number = 0
        piped = self.source == STANDARD_INPUT
        wrong_encoding = f"this is not {self.encoding} text; name the file's encoding with {option('data.encoding')}"
        try:
            binary = io.BufferedReader(io.FileIO(sys.stdin.fileno() if piped else self.source, closefd=not piped))
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from None
        with io.TextIOWrapper(binary, self.encoding, "surrogateescape", newline="") as file:
            try:
                while line := file.readline(LONGEST_LINE + 3):
                    number += 1
                    if "\0" in line or not line.isascii():
                        if _NOT_TEXT.search(line):
                            raise self.error(wrong_encoding, number)
                        if number == 1 and line[0] == "\ufeff":
                            self.has_bom = True
                            line = line[1:]
                    if len(line) > LONGEST_LINE and len(_bare(line)) > LONGEST_LINE:
                        raise self.error(f"the line has over {LONGEST_LINE:,} characters, which is the limit", number)
                    yield line
            except UnicodeError:
                raise self.error(wrong_encoding, number + 1) from None

    def blocks(
        self, opens: Callable[[str], bool] | None = None, rows: Iterable[str] | None = None
    ) -> Iterator[tuple[int, list[str], bool]]:
        """Yield each run of lines that are not blank: its first line's number, its lines, and if a blank follows.

        Trailing spaces and tabs are cut. Each further blank line gives an empty run. A line that `opens` begins a run.
        `rows` are the file's lines, if some must be joined first.
        """
        block: list[str] = []
        first = number = 1
        for line in self if rows is None else rows:
            if not (row := line.rstrip(" \t")):
                yield first, block, True
                block = []
            elif opens is not None and opens(row) and block:
                yield first, block, False
                block = [row]
            else:
                block.append(row)
            if len(block) > LONGEST_SENTENCE:
                raise self.error(
                    f"the sentence has over {LONGEST_SENTENCE:,} lines, which is the limit; blank lines must "
                    f"separate the sentences, or a column that {option('data.sentence_column')} names",
                    first,
                )
            if len(block) <= 1:
                first = number if block else number + 1
            number += 1 + line.count("\n")
        if block:
            yield first, block, False


class FrameLines(Lines):
    """A DataFrame as the lines of its CSV file."""

    def __init__(self, frame: Frame, origin: Origin) -> None:
        self._text = frame.to_csv(index=False)
        super().__init__(origin.name, notices=origin.notices)
        self.is_stream = False

    def place(self, number: int) -> str:
        return f"{self.name}, row {max(number - 2, 0)}"

    def _read(self) -> Iterator[str]:
        return iter(io.StringIO(self._text, newline=""))


def _bare(line: str) -> str:
    """Strip a line's ending and its byte-order mark, which joined files have on later lines too."""
    return line.rstrip("\r\n").removeprefix("\ufeff")
