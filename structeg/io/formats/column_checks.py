"""What the contents of a column file show about its columns, so that a misread one is refused."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from structeg.io.cells import are_mostly_numbers
from structeg.io.formats.base import NEW_DOCUMENT, NOTE, NUMERIC_SHARE, UNKNOWN, Layout, Sentence, unread_tags
from structeg.text.tags import IOB2, OUTSIDE

if TYPE_CHECKING:
    from structeg.io.formats.columns import ColumnFormat

_CHUNK_TAG = re.compile(r"O|[BIESLUM][-_].+")
_CODE = re.compile(r"[A-Z][A-Z$_|-]*|\W+")  # such as a part of speech
_SAMPLE = 500  # sentences that show what the columns hold
_PHRASES = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "NC", "VC", "PC"}  # types of syntactic chunks
_MOST_REPEATED = 0.5  # of the spans in columns for depths of nesting, those that another column has too


def looks_like_columns(head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
    rows = [line for line in head if not (NOTE.match(line) or NEW_DOCUMENT.match(line))]
    if not rows or layout.input_columns or layout.separator or any("\t" in line.strip() for line in rows):
        return True
    cells = [line.split() for line in rows]
    width, count = Counter(map(len, cells)).most_common(1)[0]
    _, *others = zip(*(row for row in cells if len(row) == width))
    tagged = any(_mostly(column, labels.__contains__) for column in others)
    coded = count >= 5 and width < (layout.width or 0) and any(_mostly(column, _CODE.fullmatch) for column in others)
    return count >= 0.7 * len(rows) and (width == 1 or tagged or coded)


def has_tag_column(head: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether the lines are words with tags such as these. No prose looks so."""
    rows = [line.split() for line in head if line.strip() and not (line.startswith("# ") or NEW_DOCUMENT.match(line))]
    tags = {*labels, UNKNOWN}
    is_tagged = [len(row) > 1 and (row[-1] in tags or row[1] in tags) for row in rows]
    return sum(is_tagged) >= 0.7 * len(rows) > 0 and any(row[-1] in labels for row in rows)


def learned_layout(reader: "ColumnFormat", sentences: Sequence[Sentence]) -> Layout:
    layout = reader.layout
    option = reader.lines.prefix
    sample = sentences[:_SAMPLE]
    rows = [row for sentence in sample for row in reader.rows_of(sentence)]
    numbered = [all(w.isdecimal() for w in s.inputs[0]) and s.inputs[0][0] in ("0", "1") for s in sample]
    counted = all(w.isdecimal() for s in sample for w in s.inputs[0]) and len({row[0] for row in rows}) == len(rows)
    chosen = layout.token_column is not None and layout.width in (None, reader.width)  # for a file like this one
    if not chosen and reader.width > 2 and (all(numbered) or (counted and len(rows) > 3)):
        raise reader.lines.error(
            f"column 1 holds an index; name the columns with {option}token_column and {option}label_column",
            sample[0].line,
        )
    if (
        reader.lines.trains
        and layout.token_column is None
        and are_mostly_numbers([row[reader.places[0]] for row in rows], NUMERIC_SHARE)
    ):
        raise reader.lines.error(
            f"the tokens are numbers; a signal needs a header that names its columns, and with spaces between them "
            f"{option}format table and {option}separator space; to train on the numbers as words, give "
            f"{option}token_column",
            sample[0].line,
        )
    tagged = [n for n, column in enumerate(zip(*rows)) if _are_chunk_tags(column) and n not in reader.places[1:-1]]
    if layout.label_column is None and tagged:
        layout = _with_tag_columns(reader, sentences, rows, tagged)
    if len(sentences) == 1 and reader.sentence_place is None:
        _check_undivided(reader, rows, sample[0].line)
    header = reader.names if len(set(map(str.lower, reader.names))) == len(reader.names) else ()
    places: list[int | str] = [header[place] if header else place + 1 for place in reader.places]
    numeric = [place for column, place in zip(layout.input_columns, places[1:]) if column in layout.numeric_columns]
    if header and layout.label_column is None and reader.places[-1] != reader.width - 1:
        layout = replace(layout, label_column=places[-1])
    layout = replace(layout, token_column=places[0], feature_columns=places[1:-1], numeric_columns=numeric)
    return replace(layout, width=reader.width, header=header)


def _with_tag_columns(
    reader: "ColumnFormat", sentences: Sequence[Sentence], rows: Sequence[Sequence[str]], tagged: list[int]
) -> Layout:
    """Return the layout for a file with tags in these columns. Each of them is read, or else named in a notice."""
    option = reader.lines.prefix
    label = reader.places[-1]
    line = sentences[0].line
    spare = [n for n, column in enumerate(zip(*rows)) if set(column) == {OUTSIDE} and n not in reader.places[:-1]]
    depths = _depths(reader, sentences, tagged, spare) if reader.lines.trains else []
    if label not in tagged and not depths:
        usual = "the last" if label == reader.width - 1 else "the label"
        message = f"column {tagged[-1] + 1} holds tags and {usual} does not; choose one with {option}label_column"
        raise reader.lines.error(message, line)
    if depths:
        for sentence in sentences:
            reader.label_again(sentence, depths[0], depths[1:])
        columns = ", ".join(str(place + 1) for place in sorted(depths))
        reader.lines.notice(
            f"columns {columns} are read as depths of nesting; {option}label_column names one alone", line
        )
    _check_asides(reader, sentences)
    for place in tagged:
        if reader.lines.trains and place not in (label, *reader.places, *depths):
            reader.lines.notice(unread_tags(f"column {place + 1}", option), line)
    if not depths:
        return reader.layout
    return replace(reader.layout, label_column=depths[0] + 1, inner_columns=[place + 1 for place in depths[1:]])


def _depths(reader: "ColumnFormat", sentences: Sequence[Sentence], tagged: list[int], spare: list[int]) -> list[int]:
    """List the columns for depths of nesting, the fullest first; none if the label's column is the only one.

    Syntactic chunks are no such column, and nor is one that marks the same spans again. A `spare` one has only O in the
    first sentences.
    """

    def spans(place: int) -> list[tuple[int, int, int, str]]:
        columns = ([row[place] for row in rows] for rows in sample)
        return [(n, *span) for n, tags in enumerate(columns) for span in IOB2.spans(tags) if span[2] not in "?_-"]

    if len(tagged) + len(spare) < 2:
        return []
    sample = list(map(reader.rows_of, sentences if spare else sentences[:_SAMPLE]))
    found = {place: spans(place) for place in (*tagged, *spare)}
    found = {place: own for place, own in found.items() if not _PHRASES.intersection(span[3] for span in own)}
    used = [own for own in found.values() if own]
    if reader.places[-1] not in found or not used or (len(used) == 1 and found[reader.places[-1]]):
        return []
    repeats = Counter(span[:3] for own in used for span in own)
    beside_fullest = repeats.total() - max(map(len, used))
    if repeats.total() - len(repeats) > _MOST_REPEATED * beside_fullest:
        return []
    return sorted(found, key=lambda place: -len(found[place]))


def _check_undivided(reader: "ColumnFormat", rows: Sequence[Sequence[str]], line: int) -> None:
    """Refuse a file without blank lines in which a column numbers the sentences."""
    for place in set(range(reader.width)).difference(reader.places):
        names = [name for name, _ in groupby(row[place] for row in rows if row[place])]
        if 1 < len(names) == len(set(names)) <= len(rows) / 2 and all(name[-1].isdecimal() for name in names):
            message = f"column {place + 1} seems to number the sentences; give {reader.lines.prefix}sentence_column"
            raise reader.lines.error(message, line)


def _check_asides(reader: "ColumnFormat", sentences: Sequence[Sentence]) -> None:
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
            raise reader.lines.error(
                f"{label[:40]!r} is no tag like the others, so the row seems to be a header or a comment; remove "
                f"it, or keep it by giving {reader.lines.prefix}label_column",
                sentence.line,
            )


def _are_chunk_tags(column: Sequence[str]) -> bool:
    column = [cell for cell in column if cell != UNKNOWN]
    tags = [cell for cell in column if _CHUNK_TAG.fullmatch(cell)]
    return len(tags) > len(column) / 2 and set(tags) != {OUTSIDE}


def _mostly(column: Sequence[str], fits: Callable[[str], object]) -> bool:
    """Punctuation alone shows nothing, since it ends a line of text too."""
    fitting = [cell for cell in column if fits(cell)]
    return len(fitting) >= len(column) / 2 and any(map(str.isalnum, "".join(fitting)))
