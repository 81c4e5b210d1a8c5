"""What the contents of a column file show about its columns, so that a misread one is refused."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import mode

from structeg.errors import option
from structeg.io.cells import are_mostly_numbers
from structeg.io.formats.base import NEW_DOCUMENT, NOTE, NUMERIC_SHARE, unread_tags
from structeg.io.formats.columns import ColumnFile
from structeg.io.layout import UNKNOWN, Layout
from structeg.io.sentences import Purpose, Sentence
from structeg.text.tags import IOB2, OUTSIDE

_CHUNK_TAG = re.compile(r"O|[BIESLUM][-_].+")
_CODE = re.compile(r"[A-Z][A-Z$_|-]*|\W+")  # such as a part of speech
_SAMPLE = 500  # sentences that show what the columns hold
_PHRASES = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "NC", "VC", "PC"}  # types of syntactic chunks
_MOST_REPEATED = 0.5  # of the spans in columns for depths of nesting, those that another column has too


class ColumnFormat(ColumnFile):
    """This reads column files, and checks that the tokens and the labels come from the right columns."""

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        rows = _token_rows(head)
        if not rows or layout.input_columns or layout.separator or any("\t" in line.strip() for line in rows):
            return True
        columns = _even_columns(rows)
        is_narrower = 0 < len(columns) < (layout.width or 0) and len(columns[0]) >= 5
        has_codes = is_narrower and any(_mostly(column, _CODE.fullmatch) for column in columns[1:])
        return len(columns) == 1 or has_codes or bool(tag_columns(head, labels))

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        layout = self.layout
        sample = sentences[:_SAMPLE]
        rows = [row for sentence in sample for row in self.rows_of(sentence)]
        numbered = [all(w.isdecimal() for w in s.words) and s.words[0] in ("0", "1") for s in sample]
        counted = all(w.isdecimal() for s in sample for w in s.words) and len({row[0] for row in rows}) == len(rows)
        chosen = layout.token_column is not None and layout.width in (None, self.width)  # for a file like this one
        if not chosen and self.width > 2 and (all(numbered) or (counted and len(rows) > 3)):
            raise self.lines.error(
                f"column 1 holds an index; name the columns with {option('data.token_column')} and "
                f"{option('data.label_column')}",
                sample[0].line,
            )
        if (
            self.purpose is Purpose.TRAIN
            and layout.token_column is None
            and are_mostly_numbers([row[self.places[0]] for row in rows], NUMERIC_SHARE)
        ):
            raise self.lines.error(
                f"the tokens are numbers; a signal needs a header that names its columns, and with spaces between them "
                f"{option('data.format')} table and {option('data.separator')} space; to train on the numbers as "
                f"words, give {option('data.token_column')}",
                sample[0].line,
            )
        tagged = [n for n, column in enumerate(zip(*rows)) if _are_chunk_tags(column) and n not in self.places[1:-1]]
        if layout.label_column is None and tagged:
            layout = self._with_tag_columns(sentences, rows, tagged)
        if len(sentences) == 1 and self.sentence_place is None:
            self._check_undivided(rows, sample[0].line)
        header = self.names if len(set(map(str.lower, self.names))) == len(self.names) else ()
        places: list[int | str] = [header[place] if header else place + 1 for place in self.places]
        numeric = [place for column, place in zip(layout.input_columns, places[1:]) if column in layout.numeric_columns]
        if header and layout.label_column is None and self.places[-1] != self.width - 1:
            layout = replace(layout, label_column=places[-1])
        layout = replace(layout, token_column=places[0], feature_columns=places[1:-1], numeric_columns=numeric)
        return replace(layout, width=self.width, header=header)

    def _with_tag_columns(
        self, sentences: Sequence[Sentence], rows: Sequence[Sequence[str]], tagged: list[int]
    ) -> Layout:
        """Return the layout for a file with tags in these columns. Each of them is read, or else named in a notice."""
        label = self.places[-1]
        line = sentences[0].line
        spare = [n for n, column in enumerate(zip(*rows)) if set(column) == {OUTSIDE} and n not in self.places[:-1]]
        depths = self._depths(sentences, tagged, spare) if self.purpose is Purpose.TRAIN else []
        if label not in tagged and not depths:
            usual = "the last" if label == self.width - 1 else "the label"
            message = (
                f"column {tagged[-1] + 1} holds tags and {usual} does not; "
                f"choose one with {option('data.label_column')}"
            )
            raise self.lines.error(message, line)
        if depths:
            for sentence in sentences:
                self.label_again(sentence, depths[0], depths[1:])
            columns = ", ".join(str(place + 1) for place in sorted(depths))
            self.lines.notice(
                f"columns {columns} are read as depths of nesting; {option('data.label_column')} names one alone", line
            )
        self._check_asides(sentences)
        for place in tagged:
            if self.purpose is Purpose.TRAIN and place not in (label, *self.places, *depths):
                self.lines.notice(unread_tags(f"column {place + 1}"), line)
        if not depths:
            return self.layout
        return replace(self.layout, label_column=depths[0] + 1, inner_columns=[place + 1 for place in depths[1:]])

    def _depths(self, sentences: Sequence[Sentence], tagged: list[int], spare: list[int]) -> list[int]:
        """List the columns for depths of nesting, the fullest first; none if the label's column is the only one.

        Syntactic chunks are no such column, and nor is one that marks the same spans again. A `spare` one has only O in
        the first sentences.
        """

        def spans(place: int) -> list[tuple[int, int, int, str]]:
            columns = ([row[place] for row in rows] for rows in sample)
            return [(n, *span) for n, tags in enumerate(columns) for span in IOB2.spans(tags) if span[2] not in "?_-"]

        if len(tagged) + len(spare) < 2:
            return []
        sample = list(map(self.rows_of, sentences if spare else sentences[:_SAMPLE]))
        found = {place: spans(place) for place in (*tagged, *spare)}
        found = {place: marks for place, marks in found.items() if _PHRASES.isdisjoint(span[3] for span in marks)}
        used = [marks for marks in found.values() if marks]
        if self.places[-1] not in found or not used or (len(used) == 1 and found[self.places[-1]]):
            return []
        repeats = Counter(span[:3] for marks in used for span in marks)
        beside_fullest = repeats.total() - max(map(len, used))
        if repeats.total() - len(repeats) > _MOST_REPEATED * beside_fullest:
            return []
        return sorted(found, key=lambda place: -len(found[place]))

    def _check_undivided(self, rows: Sequence[Sequence[str]], line: int) -> None:
        """Refuse a file without blank lines in which a column numbers the sentences."""
        for place in set(range(self.width)).difference(self.places):
            names = [name for name, _ in groupby(row[place] for row in rows if row[place])]
            if 1 < len(names) == len(set(names)) <= len(rows) / 2 and all(name[-1].isdecimal() for name in names):
                message = f"column {place + 1} seems to number the sentences; give {option('data.sentence_column')}"
                raise self.lines.error(message, line)

    def _check_asides(self, sentences: Sequence[Sentence]) -> None:
        """Refuse a title, header or comment that has as many columns as the tokens have, but no tag like theirs."""
        usual = set()
        doubtful = []
        for number, sentence in enumerate(sentences):
            usual.update(sentence.labels[1:])
            if number == 0 or sentence.words[0] == "#":
                doubtful.append(sentence)
            else:
                usual.add(sentence.labels[0])
        for sentence in doubtful:
            if (label := sentence.labels[0]) and label not in (*usual, UNKNOWN) and not _CHUNK_TAG.fullmatch(label):
                raise self.lines.error(
                    f"{label[:40]!r} is no tag like the others, so the row seems to be a header or a comment; remove "
                    f"it, or keep it by giving {option('data.label_column')}",
                    sentence.line,
                )


def tag_columns(head: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Find the columns of these lines that mostly hold a model's labels or ?. They count back from −1, the last."""
    columns = _even_columns(_token_rows(head))
    tags = {*labels, UNKNOWN}
    return [place for place in range(1 - len(columns), 0) if _mostly(columns[place], tags.__contains__)]


def _token_rows(head: Sequence[str]) -> list[str]:
    return [line for line in head if not (NOTE.match(line) or NEW_DOCUMENT.match(line))]


def _even_columns(rows: Sequence[str]) -> list[tuple[str, ...]]:
    """Split the rows of the usual width into columns. There are none if too few rows have that width."""
    cells = [line.split() for line in rows]
    width = mode(map(len, cells or [[]]))
    even = [row for row in cells if len(row) == width]
    return list(zip(*even)) if len(even) >= 0.7 * len(rows) else []


def _are_chunk_tags(column: Sequence[str]) -> bool:
    column = [cell for cell in column if cell != UNKNOWN]
    tags = [cell for cell in column if _CHUNK_TAG.fullmatch(cell)]
    return len(tags) > len(column) / 2 and set(tags) != {OUTSIDE}


def _mostly(column: Sequence[str], fits: Callable[[str], object]) -> bool:
    """Tell whether at least half of the cells fit. Punctuation alone does not count, since it ends text too."""
    fitting = [cell for cell in column if fits(cell)]
    return len(fitting) >= len(column) / 2 and any(map(str.isalnum, "".join(fitting)))
