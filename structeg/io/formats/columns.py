"""Column files: a token on each line, and a blank line after a sentence. Their suffixes are conll, tsv, csv and iob2.

The separator is the header's, or a tab if the first row has one, or a comma or semicolon in a csv file; and else
spaces. With tabs, a token may hold spaces. Negative column numbers count from the end. A header such as `token label`
names the columns, and titles above it are skipped. Without blank lines, `sentence_column` must mark the sentences.

`#launch` and `# # B-NP` are tokens. `# sent_id = 3` is a comment, also with tabs in it. A row with an empty token is
left out with a warning. Several columns of entity tags that mark different spans are depths of nesting. Any other
column of tags that is not read gets a warning. A file that begins with an index column, has numbers for its tokens, or
has tags in another column than the label's, is refused with the option to use.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from operator import not_
from typing import NamedTuple

from structeg.errors import InputError, option
from structeg.io.cells import check_replaceable, confidence_title, earlier_predictions, guarded, unguarded
from structeg.io.formats.base import NEW_DOCUMENT, NOTE, Format, inner_spans
from structeg.io.layout import (
    FENCE,
    SENTENCE_HEAD,
    Layout,
    find_header,
    is_header,
    named_label,
    named_separator,
    place_among,
    usual_label,
    usual_sentence,
    usual_token,
)
from structeg.io.lines import Lines
from structeg.io.sentences import Prediction, Purpose, Sentence
from structeg.text.tags import OUTSIDE

_SPACES = re.compile("[ \t]+")
_QUOTED = re.compile(r'"((?:[^"]|"")*(?:""|[,;])(?:[^"]|"")*)"')  # A spreadsheet quotes only cells with these.
_QUOTED_ROW = re.compile(r'(?:(?:"[^\t]+"|[\d.]+)\t)+"[^\t]+"')
_EMPTY_ROW = re.compile(r'(?:""|[,;])+')
_CELL = r'(?:"(?:[^"]|"")*+"|[^",;\n]*+)'
_WHOLE_ROW = re.compile(rf"(?:{_CELL}[,;])*+{_CELL}")
_OPENS_CELL = re.compile(rf'(?:{_CELL}[,;])++"(?![,;])(?:[^"]|"")*+')  # after the first cell
_MOST_LINES = 100  # of a quoted cell
_DOCUMENT = "-DOCSTART-"
_TABBED_COMMENT = re.compile(r"# +(\S.*\t\w+=|[\w.: -]+=)")  # It has a key with its value.


class _Added(NamedTuple):
    """A column of output."""

    cells: Sequence[str]
    title: str
    at_document: str


class _Source(NamedTuple):
    lines: list[str]
    kept: Sequence[int]  # the places of the tokens' lines
    ending: str | None  # the line that ends the sentence


class ColumnFile(Format):
    """Reads and writes the rows. `column_checks.ColumnFormat` adds the checks of what the columns hold."""

    takes_notes = True
    has_depths = True

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        super().__init__(lines, layout, purpose)
        self.separator = named_separator(layout)
        self._titles: list[str] = []  # the lines above the header
        if found := find_header(lines.head(), self.separator):
            self._titles, self.separator = found
            if any(title.startswith(FENCE) for title in self._titles):
                self._titles.append(FENCE)
        self.width = 0  # of every row, once the first is read
        self.places: list[int] = []  # of the token, each feature column and the label
        self._inner_places: list[int] = []
        self._header: str | None = None
        self.names: Sequence[str] = ()  # of the columns, if the file has a header
        self._hint: str | None = None  # a first line that names the separator
        self._in_new_document = False  # whether no token has come since a document's mark
        self._all_quoted = False  # whether a spreadsheet has put quotation marks around every text
        self._indexed = False  # whether the first column seems to number the tokens
        self.sentence_place: int | None = None  # of the column that names each sentence
        self._sentence_name = ""  # its latest value
        self._latest_row = 0  # the number of the latest line that was not empty

    def read(self) -> Iterator[Sentence]:
        spreadsheet = self.separator in (",", ";") or self.lines.name.lower().endswith(".csv")
        head = [line for line in self.lines.head() if line[0] != "#" and line.rstrip(" \t") not in self._titles]
        header = "".join(head[:2]).lower()
        has_names = self.layout.sentence_column is not None or bool(SENTENCE_HEAD.search(header))
        opens = self._opens_sentence if has_names else None
        for first, block, closed in self.lines.blocks(opens, self._rows() if spreadsheet else None):
            begin = 0
            if spreadsheet:  # A row of empty cells is a blank line.
                for end in [n for n, line in enumerate(block) if _EMPTY_ROW.fullmatch(line)]:
                    yield self._sentence(first + begin, block[begin:end], block[end])
                    begin = end + 1
            yield self._sentence(first + begin, block[begin:], "" if closed else None)

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        if prediction.nbest is not None:
            return "".join(self._ranked(sentence, rank, *pair) for rank, pair in enumerate(prediction.nbest, 1))
        columns = self._tag_columns(sentence, prediction, prediction.depth)
        titles = ["predicted"] if prediction.nested is None else [f"predicted_{n + 1}" for n in range(len(columns))]
        added = [_Added(tags, title, OUTSIDE) for tags, title in zip(columns, titles)]
        added += [_Added(notes, confidence_title(self.names), "1") for notes in prediction.notes]
        return self._widened(sentence, added)

    def _ranked(self, sentence: Sentence, rank: int, prediction: Prediction, probability: float) -> str:
        rows = self.write(sentence, prediction).rstrip("\n")
        return f"# rank = {rank}\n# probability = {probability:.6g}\n{rows}\n\n"

    def _widened(self, sentence: Sentence, added: Sequence[_Added]) -> str:
        block, kept, ending = sentence.source_as(_Source)
        separator = self.separator or " "
        lines = list(block)
        if separator == " " and self.width == 1:
            separator = "\t"
        replaced = earlier_predictions(self.names)
        if self._is_csv or replaced:
            check_replaceable(self.names, self.layout.input_columns, self.lines.name)
            for n in [*kept, *(n for n, line in enumerate(block) if line is self._header)]:
                cells = [cell for place, cell in enumerate(self._split(block[n])) if place not in replaced]
                lines[n] = separator.join(map(self._cell, cells))
        for column in added:
            for n, cell in zip(kept, column.cells):
                lines[n] += separator + self._cell(cell)
            if len(kept) == len(block):
                continue
            for n in range(len(block)):
                if block[n].startswith(_DOCUMENT) and self.width:
                    lines[n] += separator + column.at_document
                elif block[n] is self._header:
                    lines[n] += separator + column.title
        return "".join(line + "\n" for line in (lines if ending is None else [*lines, ending]))

    def rows_of(self, sentence: Sentence) -> list[list[str]]:
        """Return the cells of each of the sentence's tokens."""
        block, kept, _ = sentence.source_as(_Source)
        return [row for row in (self._split(block[n]) for n in kept) if row[self.places[0]]]

    def label_again(self, sentence: Sentence, outer: int, deeper: Sequence[int]) -> None:
        """Replace a sentence's labels by those in the column `outer`, with inner spans from `deeper`."""
        block, kept, _ = sentence.source_as(_Source)
        rows = self.rows_of(sentence)
        self._add_labels(sentence, [row[outer] for row in rows], block[: kept[0]])
        self._add_inner_spans(sentence, [[row[place] for row in rows] for place in deeper])

    def _add_inner_spans(self, sentence: Sentence, deeper: list[list[str]]) -> None:
        sentence.untagged = self.lines.checking(partial(inner_spans, sentence.labels), deeper, sentence.line)

    def _opens_sentence(self, line: str) -> bool:
        """Tell whether a row names a new sentence. A name may stand in its first row alone, or in all."""
        if not self.width:
            self._begin(self.lines.number, [line])
        if self.sentence_place is None or _EMPTY_ROW.fullmatch(line):
            return False
        follows_gap = self._latest_row < self.lines.number - 1
        self._latest_row = self.lines.number
        if self._is_aside(line):
            return False
        name = "".join(self._split(line)[self.sentence_place :][:1])
        before = self._sentence_name
        self._sentence_name = name or before
        if follows_gap and before and self._sentence_name == before:
            self.lines.notice(
                "an empty row divides rows of one sentence, which count as two; remove it if they are one"
            )
        return bool(before) and self._sentence_name != before

    def _sentence(self, first: int, block: list[str], ending: str | None) -> Sentence:
        if not self.width:
            self._begin(first, block)
        kept: Sequence[int] = range(len(block))
        if first == 1 or self._titles or any(line[0] in "#-" or line is self._header for line in block):
            kept = [n for n, line in enumerate(block) if not self._is_aside(line)]
            self._in_new_document |= any(map(NEW_DOCUMENT.match, block))
        if not kept:
            return Sentence([[]] * (1 + len(self.layout.input_columns)), first, 0, _Source(block, kept, ending))
        rows = [self._split(block[n]) for n in kept]
        for n, row in zip(kept, rows):
            if len(row) != self.width:
                raise self._ragged(first + n, len(row))
        columns = [[row[place] for row in rows] for place in self.places]
        if self.labelled and "" in columns[-1]:
            raise self.lines.error(
                f"the label is empty; check {option('data.label_column')}", first + kept[columns[-1].index("")]
            )
        if self.labelled and "" in columns[0]:
            for n in compress(kept, map(not_, columns[0])):
                self.lines.notice("rows with an empty token are left out", first + n)
            columns = [list(compress(column, columns[0])) for column in columns]
        sentence = Sentence(columns, first + kept[0], len(columns[0]), _Source(block, kept, ending))
        if self.labelled:
            self._add_labels(sentence, columns.pop(), block[: kept[0]])
        if self.labelled and self._inner_places:
            deeper = [[row[place] for row in rows if row[self.places[0]]] for place in self._inner_places]
            self._add_inner_spans(sentence, deeper)
        sentence.opens_document = self._in_new_document
        self._in_new_document = False
        return sentence

    def _is_aside(self, line: str) -> bool:
        """Tell whether a line is a comment, a document's mark or the header, and so not a token."""
        if line[0] != "#":
            return line.startswith(_DOCUMENT) or line is self._header or line is self._hint or line in self._titles
        if "\t" in line and _TABBED_COMMENT.match(line):
            return True
        if not self.width:
            return "\t" not in line and not line.startswith("# #") and bool(line[1:2] in " #" or NOTE.match(line))
        fits = len(self._split(line)) == self.width
        if self._indexed and line[1:2] in ("\t", "") and (0 not in self.places or not fits):
            return True
        if not fits:
            return bool(line[1:2] in (" ", "#") or NOTE.match(line))
        return "\t" not in line and line[1:2] == " " and bool(NOTE.match(line))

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
            cells = list(map(unguarded, cells)) if "'" in line else cells
        else:
            cells = line.split("\t")
            if '"' in line:
                cells = [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(cell)) else cell for cell in cells]
        return [cell.strip(" ") or cell for cell in cells] if " " in line else cells

    @property
    def _is_csv(self) -> bool:
        return self.separator not in (None, " ", "\t")

    def _cell(self, text: str) -> str:
        if not self._is_csv:
            return text
        out = io.StringIO()
        csv.writer(out, delimiter=str(self.separator), lineterminator="\n").writerow([guarded(text), ""])
        return out.getvalue()[:-2]

    def _rows(self) -> Iterator[str]:
        """Give a CSV file's lines, with those of a quoted cell as one. A bare quotation mark opens no such cell."""
        held: list[str] = []
        for line in self.lines:
            held.append(line)
            if len(held) == 1 and not _OPENS_CELL.fullmatch(line):
                yield held.pop()
            elif _WHOLE_ROW.fullmatch(row := "\n".join(held)):
                yield row
                held = []
            elif len(held) == _MOST_LINES or (len(held) > 1 and not _OPENS_CELL.fullmatch(row)):
                yield from held
                held = []
        yield from held

    def _begin(self, first: int, block: list[str]) -> None:
        """Take the separator and the columns from the first row."""
        if first == 1 and block and (named := re.fullmatch("sep=([,;])", block[0])):  # Excel's way to name it
            self.separator = self.separator or named[1]
            self._hint = block[0]
        rows = [n for n, line in enumerate(block) if not self._is_aside(line)]
        if not rows:
            return
        n = next((n for n in rows if block[n][0] != "#"), rows[0])
        line = block[n]
        layout = self.layout
        if self.separator is None:
            table = self.lines.name.lower().endswith(".csv")
            unquoted = _QUOTED.sub("", line)
            self.separator = "\t" if "\t" in line else max(",;", key=unquoted.count) if table else " "
        self._all_quoted = bool(_QUOTED_ROW.fullmatch(line))
        cells = self._split(line)
        self.width = len(cells)
        token = 1 if self.width == 1 else layout.token_column
        sentence = None if self.width == 1 else layout.sentence_column
        label = layout.label_column
        self._indexed = self.width > 2 and cells[0] in ("0", "1")
        if n == rows[0] and is_header(cells, layout):
            self._header = line
            self.names = cells
            token = token or usual_token(cells)
            sentence = sentence or usual_sentence(cells)
            if self.labelled and layout.width not in (None, self.width) and not layout.header:
                # The training file's numbers mean nothing in a file with other columns.
                token = usual_token(cells) or token
                label = named_label(cells) or label
            elif self.labelled and label is None and (layout.header or layout.width is None):
                label = self.lines.checking(usual_label, cells)
        if self.labelled and self.width == 1:
            raise self.lines.error(
                f"the row has one column, so no label; {option('data.separator')} or {option('data.format')} "
                f"reads other files",
                first + n,
            )
        if not self.labelled and layout.width is not None and self.width > layout.width and not self.names:
            raise self.lines.error(
                f"the row has {self.width} columns and the training file had {layout.width}; give "
                f"{option('data.token_column')}, or {option('data.format')} text for a sentence on each line",
                first + n,
            )
        wanted: list[tuple[str, int | str]] = [] if sentence is None else [("sentence_column", sentence)]
        wanted += [("token_column", token if token is not None else 2 if sentence == 1 else 1)]
        wanted += [("feature_columns", column) for column in layout.input_columns]
        if self.labelled:
            wanted += [("label_column", column) for column in (label or -1, *layout.inner_columns)]
        self.places = [self._place(name, column, first + n) for name, column in wanted]
        if sentence is not None:
            self.sentence_place = self.places.pop(0)
        if self.labelled and (count := len(layout.inner_columns)):
            self.places, self._inner_places = self.places[:-count], self.places[-count:]
        if self.labelled and (twice := {self.places[-1], *self._inner_places}.intersection(self.places[:-1])):
            raise self.lines.error(
                f"column {min(twice) + 1} would be both the label and an input; check {option('data.label_column')}",
                first + n,
            )

    def _place(self, name: str, column: int | str, line: int) -> int:
        """Find a column's index. Without a header, a named column stands where it stood in the training file."""
        if isinstance(column, str):
            names = self.names or self.layout.header
            if column.lower() in map(str.lower, names):
                column = place_among(names, column) + 1
            elif name == "token_column" and column in self.layout.header and usual_token(names):
                column = usual_token(names) or 0
            else:
                problem = f"the header has only {', '.join(names)[:300]}" if names else "no header names it"
                raise self.lines.error(f"{name} needs column {column!r}, but {problem}", line)
        if not 0 < abs(column) <= self.width:
            raise self.lines.error(f"{name} needs column {column}, but the row has columns 1 to {self.width}", line)
        return column - 1 if column > 0 else self.width + column

    def _ragged(self, line: int, found: int) -> InputError:
        hint = f"if tokens hold spaces, use tabs and {option('data.separator')} tab"
        if found < self.width:
            hint = f"add what is missing, or change {option('data.separator')}"
        if not self.labelled:
            hint = f"for a sentence on each line use {option('data.format')} text; {hint}"
        return self.lines.error(f"the row has {found} column{'s' * (found != 1)}, not {self.width}; {hint}", line)
