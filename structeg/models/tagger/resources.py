"""What a tagger knows of a token beyond its columns' strings: its document, lexicons, patterns, vectors and numbers."""

import math
import unicodedata
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, starmap
from operator import attrgetter
from pathlib import PurePath
from typing import NamedTuple, Self

import numpy as np

from structeg.arrays import Array, ranges
from structeg.errors import InputError
from structeg.io.lines import Lines
from structeg.io.sentences import Columns, Document, InDocument, Inputs, ProseInputs, words_in
from structeg.io.state import Json, ModelState, pack_strings, require
from structeg.linear import templates
from structeg.linear.features import Column, Table
from structeg.linear.matrix import Items
from structeg.linear.outliers import FEW_OUTLIERS, damped, usual_range
from structeg.linear.templates import Template
from structeg.linear.word_vectors import Vectors, restored_vectors
from structeg.text import mentions
from structeg.text.numbering import Encoded
from structeg.text.prose import LineOpener, spelled_out
from structeg.text.rules import Pattern
from structeg.text.traits import traits_of

_LEXICON = "word@N[0] word@N[-1] word@N[1] word@N[0]|shape[0]"
_LINES = "word@N[0] word@N[1] word@N[0]|shape[0] word@N[1]|shape[0] word@N[0]|lower[-1] word@N[0]|shape[-1]|shape[0]"
_MENTIONS = """
    word@case[0]|shape[0] word@place[0]|shape[0] lower@previous[0] lower@next[0] shape@previous[0]|shape@next[0]
    lower@before_run[0] lower@after_run[0] lower@first[0] lower@last[0] suffix3@last[0]
"""
UNDAMPED = 1e300  # the reach of a numeric column that had no outlier in training
_ALONE = 3  # One training sentence in so many goes without its document, so that the other features can do without.


class NumericColumn(NamedTuple):
    """A column whose attribute has the value (x − mean) / deviation, damped beyond `reach`."""

    column: int
    mean: float
    deviation: float
    reach: float
    is_repeat: bool  # of a column that has many outliers, at its whole scale

    @classmethod
    def learn(cls, column: int, numbers: Array, withstands_outliers: bool) -> list[Self]:
        """Return the one or two attributes of a column with these numbers."""
        least, most = usual_range(numbers) if withstands_outliers else (-math.inf, math.inf)
        usual = numbers[(numbers >= least) & (numbers <= most)]
        mean = float(usual.mean())
        deviation = float(usual.std()) or 1.0
        outliers = len(numbers) - len(usual)
        reach = float(np.abs(usual - mean).max()) / deviation if outliers else UNDAMPED
        found = [cls(column, mean, deviation, reach, is_repeat=False)]
        if outliers > FEW_OUTLIERS:
            found.append(cls(column, float(numbers.mean()), float(numbers.std()), UNDAMPED, is_repeat=True))
        return found

    @property
    def name(self) -> str:
        return f"{'unclipped' if self.is_repeat else 'number'}@{self.column}"


class Lexicon:
    def __init__(self, title: str, keys: Iterable[str]) -> None:
        self.title = title
        self.keys = sorted(set(keys) - {""})

    @classmethod
    def of(cls, title: str | None, names: Lines | Sequence[str]) -> Self:
        """Take a list of names, or one from each line of a file. There, what follows a tab is left out."""
        source = names.name if isinstance(names, Lines) else str(title)
        listed = (line.strip().partition("\t")[0] for line in names) if isinstance(names, Lines) else names
        lexicon = cls(PurePath(source).stem if title is None else title, map(_folded, listed))
        if not lexicon.keys:
            raise InputError(f"{source}: the lexicon has no names")
        return lexicon

    def column(self, words: Sequence[str]) -> list[str]:
        """Mark each word's place in a name as B, I, E or S, and O outside. From the left, the longest name wins."""
        folded = list(map(_folded, words))
        places: list[str] = []
        while len(places) < len(words):
            places += _places(self._longest(folded, len(places))) or "O"
        return [f"{self.title}:{place}" for place in places]

    def _longest(self, folded: list[str], begin: int) -> int:
        longest = 0
        text = ""
        for end in range(begin, len(folded)):
            text += folded[end]
            nearest = bisect_left(self.keys, text)
            if not folded[end] or nearest == len(self.keys) or not self.keys[nearest].startswith(text):
                break
            if self.keys[nearest] == text:
                longest = end + 1 - begin
        return longest


class PatternMarks:
    """Marks the words in which a regular expression matches, as a lexicon marks a name's."""

    def __init__(self, title: str, source: str) -> None:
        self.title = title
        self.pattern = Pattern(title, source)

    def column(self, words: Sequence[str]) -> list[str]:
        text, tokens = spelled_out(words)
        places = ["O"] * len(words)
        for start, end in self.pattern.places_in(text):
            first = bisect_right(tokens, start, key=attrgetter("end"))
            last = bisect_left(tokens, end, key=attrgetter("start"))
            places[first:last] = _places(last - first)
        return [f"{self.title}:{place}" for place in places]


def _places(length: int) -> str:
    return "S" * length if length < 2 else "B" + "I" * (length - 2) + "E"


@dataclass
class Resources:
    """What templates read as further columns, after the user's: lexicons, patterns, line breaks and mentions."""

    context: bool = False  # whether sentences are to come with their documents
    mentions: bool = False
    lexicons: list[Lexicon] = field(default_factory=list)
    numeric: list[NumericColumn] = field(default_factory=list)
    vectors: Vectors | None = None
    line_breaks: bool = False  # whether a column marks the words that open a line
    patterns: list[PatternMarks] = field(default_factory=list)

    @property
    def markers(self) -> list[Lexicon | PatternMarks]:
        return [*self.lexicons, *self.patterns]

    @property
    def added_columns(self) -> int:
        return len(self.markers) + self.line_breaks + (len(mentions.NAMES) if self.mentions else 0)

    def templates(self, given_columns: int) -> list[Template]:
        """Return the templates that read the numeric columns and the added ones."""
        found = [Template(numeric.name, ()) for numeric in self.numeric]
        for column in range(given_columns, given_columns + len(self.markers)):
            found += templates.parse(_LEXICON.replace("N", str(column)))
        if self.line_breaks:
            numbered_lines = templates.parse(_LINES.replace("N", str(given_columns + len(self.markers))))
            found += map(Template, _LINES.replace("N", "line").split(), (template.atoms for template in numbered_lines))
        if self.mentions:
            for name in _MENTIONS.split():
                numbered = name
                for column, source in enumerate(mentions.NAMES, given_columns + len(self.markers) + self.line_breaks):
                    numbered = numbered.replace(f"@{source}[", f"@{column}[")
                found.append(Template(name, templates.parse(numbered)[0].atoms))
        return found

    def columns(self, inputs: Sequence[Inputs], training: bool) -> list[Column]:
        """Return the columns of the lexicons, patterns, line breaks and mentions."""
        columns = [
            Column(*Encoded.of(chain.from_iterable(map(marker.column, map(words_in, inputs)))))
            for marker in self.markers
        ]
        if self.line_breaks:
            opens = (isinstance(word, LineOpener) for word in chain.from_iterable(map(words_in, inputs)))
            columns.append(Column(["continues", "opens"], np.fromiter(opens, np.int32)))
        if self.mentions:
            columns.append(_mentions(inputs, training))
        return columns

    def with_numbers(self, tokens: Items, table: Table, inputs: Sequence[Columns]) -> Items:
        """Give the tokens' attributes of the numeric columns their values."""
        if not self.numeric:
            return tokens
        values = np.ones(len(tokens.attributes))
        for numeric in self.numeric:
            numbers = as_numbers(list(chain.from_iterable(columns[numeric.column] for columns in inputs)))
            for attribute in table.attributes_of(numeric.name):
                values[tokens.attributes == attribute] = damped(
                    (numbers - numeric.mean) / numeric.deviation, numeric.reach
                )
        return tokens._replace(values=values)

    def settings(self) -> Json:
        """Return the saved settings, with a checksum of the files' contents for a resumed run to compare."""
        checksum = 0
        for array in self._arrays().values():
            checksum = zlib.crc32(array.data, checksum)
        titles = [lexicon.title for lexicon in self.lexicons]
        flags = {"context": self.context, "mentions": self.mentions, "vectors": self.vectors is not None}
        flags["line_breaks"] = self.line_breaks
        patterns = [[marks.title, marks.pattern.source] for marks in self.patterns]
        return flags | {"lexicons": titles, "patterns": patterns, "numeric": self.numeric, "checksum": checksum}

    def state(self) -> ModelState:
        return ModelState(self.settings(), self._arrays())

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        titles: list[str] = state.setting("lexicons", list[str])
        numeric: list[NumericColumn] = state.setting("numeric", list[NumericColumn])
        require(all(math.isfinite(n.mean) and 0 < n.deviation < math.inf for n in numeric), "its numbers have no scale")
        return cls(
            state.setting("context", bool),
            state.setting("mentions", bool),
            [Lexicon(title, state.strings(f"lexicon{number}")) for number, title in enumerate(titles)],
            numeric,
            restored_vectors(state) if state.setting("vectors", bool) else None,
            state.setting("line_breaks", bool),
            list(starmap(PatternMarks, state.setting("patterns", list[tuple[str, str]]))),
        )

    def _arrays(self) -> dict[str, Array]:
        arrays = {f"lexicon{number}": pack_strings(lexicon.keys) for number, lexicon in enumerate(self.lexicons)}
        return arrays | ({} if self.vectors is None else self.vectors.state().arrays)


def _mentions(inputs: Sequence[Inputs], training: bool) -> Column:
    """Return what their documents say of the tokens."""
    if isinstance(inputs, ProseInputs):
        prose = inputs.prose
        found = mentions.mentions_in(mentions.Documents(prose.words, prose.traits, prose.firsts, prose.documents))
        return Column(mentions.CODES, found, shares_words=True)
    words: list[str] = []
    starts = [0]
    firsts = [0]
    begins: dict[Document, int] = {}
    places = []  # each sentence's first token among the inputs' and among the documents', and its length
    done = 0
    for sentence in map(words_in, inputs):
        if isinstance(sentence, InDocument) and not (training and zlib.crc32(ascii(sentence).encode()) % _ALONE == 0):
            if sentence.document not in begins:
                begins[sentence.document] = len(words)
                starts += [len(words) + start for start in sentence.document.starts[1:]]
                firsts.append(len(starts) - 1)
                words += sentence.document.words
            places.append((done, begins[sentence.document] + sentence.begin, len(sentence)))
        done += len(sentence)
    numbers = np.zeros((done, len(mentions.NAMES)), np.int32)
    encoded = Encoded.of(words)
    if places:
        targets, sources, lengths = np.array(places).T
        found = mentions.mentions_in(
            mentions.Documents(encoded, traits_of(encoded), np.array(starts), np.array(firsts))
        )
        numbers[ranges(targets, lengths)] = found[ranges(sources, lengths)]
    return Column([*mentions.CODES, *encoded.strings], numbers)


def as_numbers(cells: Sequence[str]) -> Array:
    numbers = np.array([_number(cell) for cell in cells])
    if not (finite := np.abs(numbers) < 1e100).all():
        raise InputError(f"a numeric column must hold finite numbers such as 0.5, got {cells[finite.argmin()]!r:.40}")
    return numbers


def _number(cell: str) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return math.nan


def _folded(text: str) -> str:
    """Remove case and spaces, so that it does not matter how a name was cut into tokens."""
    return "".join(unicodedata.normalize("NFC", text).casefold().split())
