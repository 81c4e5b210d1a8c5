"""Cuts text into tokens: at Unicode's word boundaries, and then as a model's training data was cut."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple, Self

import regex

_RUN = regex.compile(r"[^\s\p{Cc}\u200b\ufeff]{1,10000}\p{M}{0,100}")  # between spaces
_BOUNDARY = regex.compile(r"(?V1w)\b")  # UAX #29
_KATAKANA = regex.compile(r"\p{Word_Break=Katakana}")  # The one script without spaces whose runs UAX #29 keeps whole.
_CHARACTER = regex.compile(r"\X")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]")
_SUFFIX = regex.compile(r"n't|'\p{L}{1,3}")
_PREFIX = regex.compile(r"\p{L}{1,6}'")
_PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")
_MOST_PIECES = 8  # of a token that is kept whole by name


class Token(NamedTuple):
    text: str
    start: int
    end: int  # one past its last character


@dataclass(frozen=True)
class Cutting:
    """Where a corpus departs from Unicode's word boundaries, and where its sentences may end.

    By default it only splits off a possessive, and a sentence may end wherever `text.sentences` finds an end.
    """

    joins: Sequence[str] = ()  # marks that join their neighbours, as "a-a" for letters and "9/9" for digits
    wholes: Sequence[str] = ()  # other tokens with a boundary inside, such as "U.S." or a Chinese word
    suffixes: Sequence[str] = ("'s",)
    prefixes: Sequence[str] = ()  # such as "l'"
    splits: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the places at which annotators cut a token
    plain_quotes: bool = False  # whether the model knows only straight quotation marks
    ends_at_stops: bool = True  # such as a full stop or a question mark
    ends_at_lines: bool = True
    ends_at_paragraphs: bool = True
    abbreviations: Sequence[str] = ()  # words with the stop after them, such as "Ave.", which then ends nothing
    longest: int = 500  # the tokens after which a sentence ends in any case

    @classmethod
    def learn(cls, sentences: Iterable[Sequence[str]]) -> Self:
        """Learn how to cut from someone else's tokens. Each choice goes to what these do more often."""
        words = [word for sentence in sentences for word in (*sentence, " ") if word]
        counts = Counter(words)
        compounds = {word: pieces for word in counts if len(pieces := _pieces(word)) > 1 and " " not in word}
        joins = _joins(words, counts, compounds)
        suffixes, prefixes = _clitics(counts)
        by_rules = cls(joins, (), suffixes, prefixes)
        candidates = {word: pieces for word, pieces in compounds.items() if by_rules._cut(word) != [word]}
        wholes = _mostly_whole(words, counts, candidates)
        curly = any(word != word.translate(_PLAIN_QUOTES) for word in counts if not word.isascii())
        return cls(joins, wholes, suffixes, prefixes, plain_quotes=not curly)

    def tokens(self, text: str, offset: int = 0) -> Iterator[Token]:
        """Cut a text into tokens, whose places count from `offset`. Their quotation marks may be made plain."""
        for run in _RUN.finditer(text):
            start = offset + run.start()
            for word in self._cut(run[0].translate(_PLAIN_QUOTES) if self.plain_quotes else run[0]):
                yield Token(word, start, start + len(word))
                start += len(word)

    def _cut(self, run: str) -> list[str]:
        if run.isascii() and run.isalnum() and not self.splits:
            return [run]
        return [part for word in self._joined(_pieces(run)) for part in self._split(word)]

    def _joined(self, pieces: list[str]) -> Iterator[str]:
        begin = 0
        while begin < len(pieces):
            ends = range(min(len(pieces), begin + _MOST_PIECES), begin + 1, -1)
            end = next((end for end in ends if "".join(pieces[begin:end]) in self._wholes), begin + 1)
            if end == 1 < len(pieces) and _context(" ", *pieces[:2]) in self._joins:
                end = 2
            while end + 1 < len(pieces) and _context(*pieces[end - 1 : end + 2]) in self._joins:
                end += 2
            yield "".join(pieces[begin:end])
            begin = end

    def _split(self, word: str) -> list[str]:
        cuts = set(self.splits.get(word, ()))
        if ("'" in word or "’" in word) and word not in self._wholes:
            plain = word.lower().replace("’", "'")
            cuts.update(len(word) - len(suffix) for suffix in self.suffixes if plain.endswith(suffix))
            cuts.update(len(prefix) for prefix in self.prefixes if plain.startswith(prefix))
        inner = sorted(cut for cut in cuts if 0 < cut < len(word))
        return [word[begin:end] for begin, end in pairwise([0, *inner, len(word)])]

    @cached_property
    def _wholes(self) -> frozenset[str]:
        return frozenset(self.wholes)

    @cached_property
    def _joins(self) -> frozenset[str]:
        return frozenset(self.joins)


def is_unspaced(text: str) -> bool:
    """Tell whether it has a letter of a script that is written without spaces."""
    return bool(_UNSPACED.search(text))


def _pieces(run: str) -> list[str]:
    if run.isascii() and run.isalnum():
        return [run]
    pieces = filter(None, _BOUNDARY.split(run))
    if run.isascii():
        return list(pieces)
    return list(chain.from_iterable(_CHARACTER.findall(p) if _KATAKANA.search(p) else [p] for p in pieces))


def _context(left: str, mark: str, right: str) -> str:
    """Describe a mark and its neighbours as `Cutting.joins` does. A left side of " " is a token's beginning."""
    if len(mark) > 1 or mark.isalnum() or (left == " " and mark in "'’‘\"“("):
        return ""
    return _kind(left[-1]) + mark + _kind(right[0])


def _kind(character: str) -> str:
    return "9" if character.isdecimal() else "a" if character.isalpha() else character


def _joins(words: list[str], counts: Counter[str], compounds: Mapping[str, list[str]]) -> list[str]:
    """Find the contexts in which a mark more often lies inside a token than alone.

    A mark that stands alone often had spaces around it, where joining does no harm. So those count half.
    """
    inside: Counter[str] = Counter()
    for word, pieces in compounds.items():
        for triple in zip([" ", *pieces], pieces, pieces[1:]):
            inside[_context(*triple)] += counts[word]
    marks = {word for word in counts if len(word) == 1 and not word.isalnum()} - {" "}
    apart: Counter[str] = Counter()
    for left, mark, right in zip([" ", *words], words, words[1:]):
        if mark in marks:
            apart.update({_context(left, mark, right), _context(" ", mark, right)})
    return sorted(context for context, count in inside.items() if context and 2 * count > apart[context])


def _clitics(counts: Counter[str]) -> tuple[list[str], list[str]]:
    """Find the suffixes and the prefixes with an apostrophe that are more often tokens than parts of one."""
    plain: Counter[str] = Counter({"'s": 0})
    for word, count in counts.items():
        if "'" in word or "’" in word:
            plain[word.lower().replace("’", "'")] += count
    suffixes = [
        clitic
        for clitic in filter(_SUFFIX.fullmatch, plain)
        if 2 * plain[clitic] >= sum(count for word, count in plain.items() if word.endswith(clitic))
    ]
    prefixes = [
        clitic
        for clitic in filter(_PREFIX.fullmatch, plain)
        if 2 * plain[clitic] > sum(count for word, count in plain.items() if word.startswith(clitic))
    ]
    return sorted(suffixes), sorted(prefixes)


def _mostly_whole(words: list[str], counts: Counter[str], candidates: Mapping[str, list[str]]) -> list[str]:
    """Keep the candidates that are one token at least as often as they are two."""
    apart = Counter(filter(candidates.__contains__, map(str.__add__, words, words[1:])))
    return sorted(w for w, pieces in candidates.items() if len(pieces) <= _MOST_PIECES and counts[w] >= apart[w])
