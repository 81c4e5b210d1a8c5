"""Column files: a token on each line, and a blank line after each sentence."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, groupby
from operator import not_
from typing import NamedTuple

from structeg.errors import InputError
from structeg.io.formats import headers
from structeg.io.formats.base import NEW_DOCUMENT, NOTE, UNKNOWN, Format, Layout, Sentence, inner_spans, place_among
from structeg.io.formats.headers import SENTENCE_HEAD, SEPARATORS
from structeg.io.lines import Lines
from structeg.text.tags import IOB2, OUTSIDE, Span

_SPACES = re.compile("[ \t]+")
_QUOTED = re.compile(r'"((?:[^"]|"")*(?:""|[,;])(?:[^"]|"")*)"')  # A spreadsheet quotes only cells with these.
_QUOTED_ROW = re.compile(r'(?:(?:"[^\t]+"|[\d.]+)\t)+"[^\t]+"')
_EMPTY_ROW = re.compile(r'(?:""|[,;])+')
_CHUNK_TAG = re.compile(r"O|[BIESLUM][-_].+")
_CODE = re.compile(r"[A-Z][A-Z$_|-]*|\W+")  # such as a part of speech
_DOCUMENT = "-DOCSTART-"
_TABBED_COMMENT = re.compile(r"# +[^\s]")  # No token has a space after its #.
_SAMPLE = 500  # sentences that show what the columns hold
_PHRASES = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "NC", "VC", "PC"}  # types of syntactic chunks
_MOST_REPEATED = 0.2  # of the spans in columns for depths of nesting, those that another column has too


class _Added(NamedTuple):
    """A column of output."""

    cells: Sequence[str]
    title: str
    at_document: str


class ColumnFormat(Format):
    takes_notes = True
    has_depths = True

    def __init__(self, lines: Lines, layout: Layout) -> None:
        super().__init__(lines, layout)
        self.separator = SEPARATORS.get(layout.separator or "", layout.separator)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"{lines.prefix}separator must be tab, space or one character, got {layout.separator!r}")
        self._titles: list[str] = []  # the lines above the header
        if found := headers.find_header(lines.head(), self.separator):
            self._titles, self.separator = found
            self._titles += [headers.FENCE] * any(title.startswith(headers.FENCE) for title in self._titles)
        self.width = 0  # of every row, once the first is read
        self._places: list[int] = []  # of the token, each feature column and the label
        self._inner_places: list[int] = []
        self._header: str | None = None
        self._names: Sequence[str] = ()  # of the columns, if the file has a header
        self._hint: str | None = None  # a first line that names the separator
        self._in_new_document = False  # whether no token has come since a document's mark
        self._all_quoted = False  # whether a spreadsheet has put quotation marks around every text
        self._indexed = False  # whether the first column seems to number the tokens
        self._sentence_place: int | None = None  # of the column that names each sentence
        self._sentence_name = ""  # its latest value
        self._latest_row = 0  # the number of the latest line that was not empty

    def read(self, labelled: bool) -> Iterator[Sentence]:
        spreadsheet = self.separator in (",", ";") or self.lines.name.lower().endswith(".csv")
        head = [line for line in self.lines.head() if line[0] != "#" and line.rstrip(" \t") not in self._titles]
        header = "".join(head[:2]).lower()
        has_names = self.layout.sentence_column is not None or bool(SENTENCE_HEAD.search(header))
        for first, block, closed in self.lines.blocks(partial(self._opens_sentence, labelled) if has_names else None):
            begin = 0
            if spreadsheet:  # A row of empty cells is a blank line.
                for end in [n for n, line in enumerate(block) if _EMPTY_ROW.fullmatch(line)]:
                    yield self._sentence(first + begin, block[begin:end], block[end], labelled)
                    begin = end + 1
            yield self._sentence(first + begin, block[begin:], "" if closed else None, labelled)

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        added = [_Added(labels, "predicted", OUTSIDE)]
        return self._widened(sentence, added if notes is None else [*added, _Added(notes, "confidence", "1")])

    def write_nested(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> str:
        columns = enumerate(self._columns_of(sentence, spans, depth), 1)
        return self._widened(sentence, [_Added(tags, f"predicted_{number}", OUTSIDE) for number, tags in columns])

    def _widened(self, sentence: Sentence, added: Sequence[_Added]) -> str:
        block, kept, ending = sentence.source
        separator = self.separator or " "
        lines = list(block)
        if separator == " " and self.width == 1:
            separator = "\t"
        for column in added:
            for n, cell in zip(kept, column.cells):
                lines[n] += separator + self._cell(cell, separator)
            for n in range(len(block)) if len(kept) < len(block) else ():
                if block[n].startswith(_DOCUMENT) and self.width:
                    lines[n] += separator + column.at_document
                elif block[n] is self._header:
                    lines[n] += separator + column.title
        return "".join(line + "\n" for line in (lines if ending is None else [*lines, ending]))

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        rows = [line for line in head if not (NOTE.match(line) or line.startswith(_DOCUMENT))]
        if not rows or layout.input_columns or layout.separator or any("\t" in line.strip() for line in rows):
            return True
        cells = [_SPACES.split(line.strip(" ")) for line in rows]
        width, count = Counter(map(len, cells)).most_common(1)[0]
        _, *others = zip(*(row for row in cells if len(row) == width))
        tagged = any(_mostly(column, labels.__contains__) for column in others)
        coded = (
            count >= 5 and width < (layout.width or 0) and any(_mostly(column, _CODE.fullmatch) for column in others)
        )
        return count >= 0.7 * len(rows) and (width == 1 or tagged or coded)

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        layout = self.layout
        option = self.lines.prefix
        sample = sentences[:_SAMPLE]
        rows = [self._split(s.source[0][n]) for s in sample for n in s.source[1]]
        numbered = [all(w.isdecimal() for w in s.inputs[0]) and s.inputs[0][0] in ("0", "1") for s in sample]
        counted = all(w.isdecimal() for s in sample for w in s.inputs[0]) and len({row[0] for row in rows}) == len(rows)
        chosen = layout.token_column is not None and layout.width in (None, self.width)  # for a file like this one
        if not chosen and self.width > 2 and (all(numbered) or (counted and len(rows) > 3)):
            raise self.lines.error(
                f"column 1 holds an index; name the columns with {option}token_column and {option}label_column",
                sample[0].line,
            )
        tagged = [n for n, column in enumerate(zip(*rows)) if _are_chunk_tags(column) and n not in self._places[1:-1]]
        if layout.label_column is None and tagged and self._places[-1] not in tagged:
            usual = "the last" if self._places[-1] == self.width - 1 else "the label"
            raise self.lines.error(
                f"column {tagged[-1] + 1} holds tags and {usual} does not; choose one with {option}label_column",
                sample[0].line,
            )
        if layout.label_column is None and tagged:
            self._check_asides(sentences)
            if self.lines.trains and (depths := self._depths(sentences, tagged)):
                layout = replace(layout, label_column=depths[0] + 1, inner_columns=[place + 1 for place in depths[1:]])
        if len(sentences) == 1 and self._sentence_place is None:
            self._check_undivided(rows, sample[0].line)
        header = self._names if len(set(map(str.lower, self._names))) == len(self._names) else ()
        places: list[int | str] = [header[place] if header else place + 1 for place in self._places]
        numeric = [place for column, place in zip(layout.input_columns, places[1:]) if column in layout.numeric_columns]
        if header and layout.label_column is None and self._places[-1] != self.width - 1:
            layout = replace(layout, label_column=places[-1])
        layout = replace(layout, token_column=places[0], feature_columns=places[1:-1], numeric_columns=numeric)
        return replace(layout, width=self.width, header=header)

    def _depths(self, sentences: Sequence[Sentence], tagged: Sequence[int]) -> list[int]:
        """The columns for depths of nesting, the fullest first, which then give the labels; none if there is one.

        Syntactic chunks are no such column, and nor is one that marks the same spans again.
        """

        def cells(sentence: Sentence) -> list[list[str]]:
            rows = [self._split(sentence.source[0][n]) for n in sentence.source[1]]
            return [row for row in rows if row[self._places[0]]]

        def spans(place: int) -> list[tuple[int, int, int, str]]:
            columns = ([row[place] for row in rows] for rows in sample)
            return [(n, *span) for n, tags in enumerate(columns) for span in IOB2.spans(tags) if span[2] not in "?_-"]

        sample = list(map(cells, sentences[:_SAMPLE] if len(tagged) > 1 else ()))
        found = {place: spans(place) for place in tagged}
        found = {place: own for place, own in found.items() if not _PHRASES.intersection(span[3] for span in own)}
        repeats = Counter(span[:3] for own in found.values() for span in own)
        if len(found) < 2 or self._places[-1] not in found:
            return []
        if repeats.total() - len(repeats) > _MOST_REPEATED * min(map(len, found.values())):
            return []
        outer, *deeper = sorted(found, key=lambda place: -len(found[place]))
        for sentence in sentences:
            rows = cells(sentence)
            self._add_labels(sentence, [row[outer] for row in rows], sentence.source[0][: sentence.source[1][0]])
            self._add_inner_spans(sentence, [[row[place] for row in rows] for place in deeper])
        columns = ", ".join(str(place + 1) for place in sorted(found))
        message = f"columns {columns} are read as depths of nesting; {self.lines.prefix}label_column names one alone"
        self.lines.notice(message, sentences[0].line)
        return [outer, *deeper]

    def _add_inner_spans(self, sentence: Sentence, deeper: list[list[str]]) -> None:
        try:
            sentence.untagged = inner_spans(sentence.labels, deeper)
        except InputError as error:
            raise self.lines.error(str(error), sentence.line) from None

    def _check_undivided(self, rows: Sequence[Sequence[str]], line: int) -> None:
        """Refuse a file without blank lines in which a column numbers the sentences."""
        for place in set(range(self.width)).difference(self._places):
            names = [name for name, _ in groupby(row[place] for row in rows if row[place])]
            if 1 < len(names) == len(set(names)) <= len(rows) / 2 and all(name[-1].isdecimal() for name in names):
                message = f"column {place + 1} seems to number the sentences; give {self.lines.prefix}sentence_column"
                raise self.lines.error(message, line)

    def _check_asides(self, sentences: Sequence[Sentence]) -> None:
        """Refuse a title, header or comment that has as many columns as the tokens have, but no tag like theirs."""
        usual = set()
        doubtful = []
        for number, sentence in enumerate(sentences):
            usual.update(sentence.labels[1:])
            if number == 0 or sentence.inputs[0][0] == "#":
                doubtful.append(sentence)
            else:
                usual.add(sentence.labels[0])
        for sentence in doubtful:
            if (label := sentence.labels[0]) and label not in (*usual, UNKNOWN) and not _CHUNK_TAG.fullmatch(label):
                raise self.lines.error(
                    f"{label[:40]!r} is no tag like the others, so the row seems to be a header or a comment; remove "
                    f"it, or keep it by giving {self.lines.prefix}label_column",
                    sentence.line,
                )

    def _opens_sentence(self, labelled: bool, line: str) -> bool:
        """A sentence's name may stand in its first row alone, or in all."""
        if not self.width:
            self._begin(self.lines.number, [line], labelled)
        if self._sentence_place is None or _EMPTY_ROW.fullmatch(line):
            return False
        follows_gap = self._latest_row < self.lines.number - 1
        self._latest_row = self.lines.number
        if self._is_aside(line):
            return False
        name = "".join(self._split(line)[self._sentence_place :][:1])
        before = self._sentence_name
        self._sentence_name = name or before
        if follows_gap and before and self._sentence_name == before:
            self.lines.notice(
                "an empty row divides rows of one sentence, which count as two; remove it if they are one"
            )
        return bool(before) and self._sentence_name != before

    def _sentence(self, first: int, block: list[str], ending: str | None, labelled: bool) -> Sentence:
        if not self.width:
            self._begin(first, block, labelled)
        kept: Sequence[int] = range(len(block))
        if first == 1 or self._titles or any(line[0] in "#-" or line is self._header for line in block):
            kept = [n for n, line in enumerate(block) if not self._is_aside(line)]
            self._in_new_document |= any(map(NEW_DOCUMENT.match, block))
        if not kept:
            return Sentence([[]] * (1 + len(self.layout.input_columns)), [], first, 0, (block, kept, ending))
        rows = [self._split(block[n]) for n in kept]
        for n, row in zip(kept, rows):
            if len(row) != self.width:
                raise self._ragged(first + n, len(row), labelled)
        columns = [[row[place] for row in rows] for place in self._places]
        if labelled and "" in columns[-1]:
            raise self.lines.error(
                f"the label is empty; check {self.lines.prefix}label_column", first + kept[columns[-1].index("")]
            )
        if labelled and "" in columns[0]:
            for n in compress(kept, map(not_, columns[0])):
                self.lines.notice("rows with an empty token are left out", first + n)
            columns = [list(compress(column, columns[0])) for column in columns]
        sentence = Sentence(columns, None, first + kept[0], len(columns[0]), (block, kept, ending))
        if labelled:
            self._add_labels(sentence, columns.pop(), block[: kept[0]])
        if labelled and self._inner_places:
            deeper = [[row[place] for row in rows if row[self._places[0]]] for place in self._inner_places]
            self._add_inner_spans(sentence, deeper)
        sentence.opens_document = self._in_new_document
        self._in_new_document = False
        return sentence

    def _is_aside(self, line: str) -> bool:
        """Whether a line is a comment, a document's mark or the header, and so not a token."""
        if line[0] != "#":
            return line.startswith(_DOCUMENT) or line is self._header or line is self._hint or line in self._titles
        if "\t" in line and (_TABBED_COMMENT.match(line) or NOTE.match(line)):
            return True
        if not self.width:
            return "\t" not in line and not line.startswith("# #") and bool(line[1:2] in " #" or NOTE.match(line))
        fits = len(self._split(line)) == self.width
        if self._indexed and line[1:2] in ("\t", "") and (0 not in self._places or not fits):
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
        else:
            cells = line.split("\t")
            if '"' in line:
                cells = [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(cell)) else cell for cell in cells]
        return [cell.strip(" ") or cell for cell in cells] if " " in line else cells

    def _cell(self, label: str, separator: str) -> str:
        return '"' + label.replace('"', '""') + '"' if separator not in " \t" and separator in label else label

    def _begin(self, first: int, block: list[str], labelled: bool) -> None:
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
        option = self.lines.prefix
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
        if n == rows[0] and headers.is_header(cells, layout):
            self._header = line
            self._names = cells
            token = token or headers.usual_token(cells)
            sentence = sentence or headers.usual_sentence(cells)
            if labelled and label is None:
                label = self.lines.checking(lambda cells: headers.usual_label(cells, option), cells)
        if labelled and self.width == 1:
            raise self.lines.error(
                f"the row has one column, so no label; {option}separator or {option}format reads other files", first + n
            )
        if not labelled and layout.width is not None and self.width > layout.width and not self._names:
            raise self.lines.error(
                f"the row has {self.width} columns and the training file had {layout.width}; give "
                f"{option}token_column, or {option}format text for a sentence on each line",
                first + n,
            )
        wanted: list[tuple[str, int | str]] = [] if sentence is None else [("sentence_column", sentence)]
        wanted += [("token_column", (1 + (sentence == 1)) if token is None else token)]
        wanted += [("feature_columns", column) for column in layout.input_columns]
        wanted += [("label_column", label or -1)] * labelled
        wanted += [("label_column", column) for column in layout.inner_columns] * labelled
        self._places = [self._place(name, column, first + n) for name, column in wanted]
        if sentence is not None:
            self._sentence_place = self._places.pop(0)
        if labelled and (count := len(layout.inner_columns)):
            self._places, self._inner_places = self._places[:-count], self._places[-count:]
        if labelled and (twice := {self._places[-1], *self._inner_places}.intersection(self._places[:-1])):
            raise self.lines.error(
                f"column {min(twice) + 1} would be both the label and an input; check {option}label_column",
                first + n,
            )

    def _place(self, option: str, column: int | str, line: int) -> int:
        """In a file without a header, a name stands where it stood in the training file."""
        if isinstance(column, str):
            names = self._names or self.layout.header
            if column.lower() in map(str.lower, names):
                column = place_among(names, column) + 1
            elif option == "token_column" and column in self.layout.header and headers.usual_token(names):
                column = headers.usual_token(names) or 0
            else:
                problem = f"the header has only {', '.join(names)[:300]}" if names else "no header names it"
                raise self.lines.error(f"{option} needs column {column!r}, but {problem}", line)
        if not 0 < abs(column) <= self.width:
            raise self.lines.error(f"{option} needs column {column}, but the row has columns 1 to {self.width}", line)
        return column - 1 if column > 0 else self.width + column

    def _ragged(self, line: int, found: int, labelled: bool) -> InputError:
        option = self.lines.prefix
        hint = f"if tokens hold spaces, use tabs and {option}separator tab"
        if found < self.width:
            hint = f"add what is missing, or name another {option}separator"
        if not labelled:
            hint = f"for a sentence on each line use {option}format text; {hint}"
        return self.lines.error(f"the row has {found} column{'s' * (found != 1)}, not {self.width}; {hint}", line)


def _are_chunk_tags(column: Sequence[str]) -> bool:
    column = [cell for cell in column if cell != UNKNOWN]
    tags = [cell for cell in column if _CHUNK_TAG.fullmatch(cell)]
    return len(tags) > len(column) / 2 and set(tags) != {OUTSIDE}


def _mostly(column: Sequence[str], fits: Callable[[str], object]) -> bool:
    """Punctuation alone shows nothing, since it ends a line of text too."""
    fitting = [cell for cell in column if fits(cell)]
    return len(fitting) >= len(column) / 2 and any(map(str.isalnum, "".join(fitting)))
