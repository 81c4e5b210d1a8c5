"""Column files: a token on each line, and a blank line after each sentence."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from structeg.data.formats.base import Format, Layout, Sentence
from structeg.data.text import Lines
from structeg.errors import InputError
from structeg.tags import OUTSIDE

_SPACES = re.compile("[ \t]+")
_NOTE = re.compile(r"# *[\w.: -]+=|# +(sent_id|newdoc|newpar)\b")  # as in "# sent_id = 3"
_QUOTED = re.compile(r'"((?:[^"]|"")*(?:""|[,;])(?:[^"]|"")*)"')  # A spreadsheet quotes only cells with these.
_QUOTED_ROW = re.compile(r'(?:(?:"[^\t]+"|[\d.]+)\t)+"[^\t]+"')
_CHUNK_TAG = re.compile(r"O|[BIESLUM][-_].+")
_TOKEN_HEADS = {"token", "tokens", "word", "words", "form", "text"}
_LABEL_HEADS = {"label", "labels", "tag", "tags", "ner", "ner_tag", "ner_tags", "chunk", "pos", "upos"}
_DOCUMENT = "-DOCSTART-"
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}


class ColumnFormat(Format):
    takes_notes = True

    def __init__(self, lines: Lines, layout: Layout) -> None:
        super().__init__(lines, layout)
        self.separator = _SEPARATORS.get(layout.separator or "", layout.separator)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"{lines.prefix}separator must be tab, space or one character, got {layout.separator!r}")
        self.width = 0  # of every row, once the first is read
        self._places: list[int] = []  # of the token, each feature column and the label
        self._header: str | None = None
        self._all_quoted = False  # whether a spreadsheet has put quotation marks around every text

    def read(self, labelled: bool) -> Iterator[Sentence]:
        spreadsheet = self.separator in (",", ";") or self.lines.name.lower().endswith(".csv")
        for first, block, closed in self.lines.blocks():
            begin = 0
            if spreadsheet:  # A row of empty cells is a blank line.
                for end in [n for n, line in enumerate(block) if not line.strip(",;")]:
                    yield self._sentence(first + begin, block[begin:end], block[end], labelled)
                    begin = end + 1
            yield self._sentence(first + begin, block[begin:], "" if closed else None, labelled)

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        block, kept, ending = sentence.source
        separator, lines = self.separator or " ", list(block)
        if separator == " " and self.width == 1:
            separator = "\t"
        for t, n in enumerate(kept):
            lines[n] += separator + self._cell(labels[t], separator) + (separator + notes[t] if notes else "")
        for n in range(len(block)) if len(kept) < len(block) else ():
            if block[n].startswith(_DOCUMENT) and self.width:
                lines[n] += separator + OUTSIDE + (separator + "1" if notes is not None else "")
            elif block[n] is self._header:
                lines[n] += separator + "predicted" + (separator + "confidence" if notes is not None else "")
        return "".join(line + "\n" for line in (lines if ending is None else [*lines, ending]))

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout) -> bool:
        rows = [line for line in head if not line.startswith(("#", _DOCUMENT))]
        counts = [len(_SPACES.split(line.strip(" "))) for line in rows]
        wide = sum(count > (layout.width or 2) for count in counts)
        even = len(counts) > 1 and len(set(counts)) == 1
        return (
            even
            or 2 * wide <= len(counts) - (len(counts) == 2)
            or any("\t" in line.strip() for line in rows)
            or not rows
        )

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        layout, option = self.layout, self.lines.prefix
        sample = sentences[:500]
        rows = [self._split(s.source[0][n]) for s in sample for n in s.source[1]]
        numbered = [all(w.isdecimal() for w in s.inputs[0]) and s.inputs[0][0] in ("0", "1") for s in sample]
        counted = all(w.isdecimal() for s in sample for w in s.inputs[0]) and len({row[0] for row in rows}) == len(rows)
        if layout.token_column is None and self.width > 2 and (all(numbered) or (counted and len(rows) > 3)):
            raise self.lines.error(
                f"column 1 holds an index; name the columns with {option}token_column and {option}label_column",
                sample[0].line,
            )
        tagged = [n for n, column in enumerate(zip(*rows)) if _are_chunk_tags(column) and n not in self._places[1:-1]]
        if layout.label_column is None and tagged and self.width - 1 not in tagged:
            raise self.lines.error(
                f"column {tagged[-1] + 1} holds tags and the last does not; choose one with {option}label_column",
                sample[0].line,
            )
        places = [place + 1 for place in self._places]
        return replace(layout, token_column=places[0], feature_columns=places[1:-1], width=self.width)

    def _sentence(self, first: int, block: list[str], ending: str | None, labelled: bool) -> Sentence:
        if not self.width:
            self._begin(first, block, labelled)
        kept: Sequence[int] = range(len(block))
        if any(line[0] in "#-" or line is self._header for line in block):
            kept = [n for n, line in enumerate(block) if not self._is_aside(line)]
        if not kept:
            return Sentence([[]] * (1 + len(self.layout.feature_columns)), [], first, 0, (block, kept, ending))
        rows = [self._split(block[n]) for n in kept]
        for n, row in zip(kept, rows):
            if len(row) != self.width:
                raise self._ragged(first + n, len(row), labelled)
        columns = [[row[place] for row in rows] for place in self._places]
        labels = self._known(columns.pop()) if labelled else None
        if labels is not None and "" in labels:
            raise self.lines.error("the label is empty", first + kept[labels.index("")])
        return Sentence(columns, labels, first + kept[0], len(rows), (block, kept, ending))

    def _is_aside(self, line: str) -> bool:
        """Whether a line is a comment, a document's mark or the header, and so not a token."""
        if line[0] != "#":
            return line.startswith(_DOCUMENT) or line is self._header
        if not self.width:
            return "\t" not in line and not line.startswith("# #") and bool(line[1:2] in " #" or _NOTE.match(line))
        if len(self._split(line)) != self.width:
            return bool(line[1:2] in (" ", "#") or _NOTE.match(line))
        return "\t" not in line and line[1:2] == " " and bool(_NOTE.match(line))

    def _split(self, line: str) -> list[str]:
        if self.separator == " ":
            return line.split() if line.isascii() and line.isprintable() else _SPACES.split(line.lstrip(" \t"))
        if self.separator != "\t" or self._all_quoted:
            assert self.separator is not None
            try:
                cells = next(csv.reader([line], delimiter=self.separator, strict=True))
            except csv.Error:
                cells = line.split(self.separator)
            while len(cells) > max(self.width, 1) and not cells[-1]:
                cells.pop()
        else:
            cells = line.split("\t")
            if '"' in line:
                cells = [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(cell)) else cell for cell in cells]
        return [cell.strip(" ") or cell for cell in cells] if " " in line else cells

    def _cell(self, label: str, separator: str) -> str:
        return '"' + label.replace('"', '""') + '"' if separator not in " \t" and separator in label else label

    def _begin(self, first: int, block: list[str], labelled: bool) -> None:
        """Take the separator and the columns from the first row."""
        rows = [n for n, line in enumerate(block) if not self._is_aside(line)]
        if not rows:
            return
        n = next((n for n in rows if block[n][0] != "#"), rows[0])
        line, layout, option = block[n], self.layout, self.lines.prefix
        if self.separator is None:
            table = self.lines.name.lower().endswith(".csv")
            self.separator = "\t" if "\t" in line else max(",;", key=line.count) if table else " "
        self._all_quoted = bool(_QUOTED_ROW.fullmatch(line))
        cells = self._split(line)
        self.width = len(cells)
        names = {cell.lower() for cell in cells}
        if n == rows[0] and names & _TOKEN_HEADS and names & _LABEL_HEADS:
            self._header = line
        if labelled and self.width == 1:
            raise self.lines.error(
                f"the row has one column, so no label; {option}separator or {option}format reads other files", first + n
            )
        if not labelled and layout.width is not None and self.width > layout.width:
            raise self.lines.error(
                f"the row has {self.width} columns and the training file had {layout.width}; for a sentence on each "
                f"line use {option}format text",
                first + n,
            )
        token = 1 if self.width == 1 or layout.token_column is None else layout.token_column
        wanted = [("token_column", token), *(("feature_columns", column) for column in layout.feature_columns)]
        wanted += [("label_column", -1 if layout.label_column is None else layout.label_column)] * labelled
        for name, column in wanted:
            if not isinstance(column, int) or not 0 < abs(column) <= self.width:
                raise self.lines.error(
                    f"{name} needs column {column!r}, but the row has columns 1 to {self.width}", first + n
                )
            self._places.append(column - 1 if column > 0 else self.width + column)
        if labelled and self._places[-1] in self._places[:-1]:
            raise self.lines.error(
                f"column {self._places[-1] + 1} would be both the label and an input; check {option}label_column",
                first + n,
            )

    def _ragged(self, line: int, found: int, labelled: bool) -> InputError:
        option = self.lines.prefix
        hint = f"if tokens hold spaces, use tabs and {option}separator tab"
        if found < self.width:
            hint = f"add what is missing, or name another {option}separator"
        if not labelled:
            hint = f"for a sentence on each line use {option}format text; {hint}"
        return self.lines.error(f"the row has {found} column{'s' * (found != 1)}, not {self.width}; {hint}", line)


def _are_chunk_tags(column: Sequence[str]) -> bool:
    tags = [cell for cell in column if _CHUNK_TAG.fullmatch(cell)]
    return len(tags) > len(column) / 2 and set(tags) != {OUTSIDE}
