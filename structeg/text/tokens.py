"""Cuts text into tokens: at Unicode's word boundaries, and then as a model's training data was cut."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Self

import numpy as np
import regex

from structeg.arrays import ranges, starts_of
from structeg.limits import LONGEST_SENTENCE
from structeg.text.numbering import MOST_REMEMBERED, Encoded

SPACES = "".join(regex.findall(r"[\s\p{Cc}]", "".join(map(chr, range(0x3001))))) + "\u200b\ufeff"
_RUN = regex.compile(f"[^{regex.escape(SPACES)}]" + r"{1,10000}\p{M}{0,100}")
_LONG_TEXT = 2000  # characters, from which runs repeat enough to be numbered first
_LONGEST_REMEMBERED = 24  # characters of a run
_BOUNDARY = regex.compile(r"(?V1w)\b")  # UAX #29
_KATAKANA = regex.compile(r"\p{Word_Break=Katakana}")  # The one script without spaces whose runs UAX #29 keeps whole.
_CHARACTER = regex.compile(r"\X")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]")
_SUFFIX = regex.compile(r"n't|'\p{L}{1,3}")
_PREFIX = regex.compile(r"\p{L}{1,6}'")
_PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")
_LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]]"
_IN_URL = rf"[{_LETTER}\-.~:/?#@!$&'*+,;=%]"
_URL = rf"(?:(?:https?|ftp)://|www\.)(?:{_IN_URL}|\({_IN_URL}*+\))+(?<![.:?!',;*])"
_EMAIL = rf"{_LETTER}[{_LETTER}.+%'\-]{{0,63}}+@[{_LETTER}\-]++(?:\.[{_LETTER}\-]++)+"
ADDRESS = regex.compile(rf"(?V1i)(?<!{_LETTER})({_URL}|{_EMAIL})")
_CUT_ADDRESS = regex.compile(
    r"(?i)\b(?:https?|ftp)(?: :|: /|:// )|\w (?:@ \w[\w-]* ?\. ?(?:com|org|net|edu|gov)|@ \w[\w-]*\.\w\w)"
)
_MOST_PIECES = 8  # of a token that is kept whole by name


class Token(NamedTuple):
    text: str
    start: int
    end: int  # one past its last character


@dataclass(frozen=True)
class Cutting:
    """Where a corpus departs from Unicode's word boundaries, and where its sentences may end.

    By default it only splits off a possessive, and a sentence may end wherever `text.prose` finds an end.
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
    joins_wrapped: bool = True  # whether a line that looks wrapped goes on in the next
    abbreviations: Sequence[str] = ()  # words with the stop after them, such as "Ave.", which then ends nothing
    longest: int = 500  # the tokens after which a sentence ends in any case
    keeps_addresses: bool = False  # whether a URL or an e-mail address is one token

    @classmethod
    def learn(cls, sentences: Iterable[Sequence[str]]) -> Self:
        """Learn how to cut from someone else's tokens. Each choice goes to what these do more often."""
        words = [word for sentence in sentences for word in (*sentence, " ") if word]
        counts = Counter(words)
        compounds = {word: pieces for word in counts if len(pieces := _pieces(word)) > 1 and " " not in word}
        joins = _joins(words, counts, compounds)
        suffixes, prefixes = _clitics(counts)
        whole_addresses = sum(counts[word] for word in compounds if is_address(word))
        may_be_cut = any(word in counts for word in ("@", "http", "https", "http:", "https:", "http://", "https://"))
        keeps_addresses = not may_be_cut or whole_addresses >= len(_CUT_ADDRESS.findall(" ".join(words)))
        by_rules = cls(joins, (), suffixes, prefixes, keeps_addresses=keeps_addresses)
        candidates = {word: pieces for word, pieces in compounds.items() if by_rules._cut(word) != [word]}
        wholes = _mostly_whole(words, counts, candidates)
        curly = any(word != with_plain_quotes(word) for word in counts)
        return replace(by_rules, wholes=wholes, plain_quotes=not curly)

    def written(self, text: str) -> Encoded:
        """Cut a text into tokens, as they are written there. Together they are all of it but its `SPACES`."""
        if len(text) < _LONG_TEXT:
            words = list(chain.from_iterable(map(self._runs.__getitem__, text.split())))
            return Encoded(words, np.arange(len(words), dtype=np.int32))
        runs = Encoded.of(text.split())
        pieces = list(map(self._runs.__getitem__, runs.strings))
        counts = np.fromiter(map(len, pieces), np.int64)
        numbers = ranges(starts_of(counts)[runs.numbers], counts[runs.numbers])
        return Encoded(list(chain.from_iterable(pieces)), numbers.astype(np.int32))

    def tokens(self, text: str) -> Iterator[Token]:
        """Cut a text into tokens with their places. Their quotation marks may be made plain."""
        end = 0
        for word in self.written(text).decoded():
            start = text.index(word, end)
            end = start + len(word)
            yield Token(with_plain_quotes(word) if self.plain_quotes else word, start, end)

    @cached_property
    def known_abbreviations(self) -> frozenset[str]:
        return frozenset(self.abbreviations)

    @cached_property
    def _runs(self) -> "_Runs":
        return _Runs(replace(self))  # A copy, so that no circle of references keeps the runs.

    def _as_written(self, run: str) -> list[str]:
        if run.isascii() and run.isprintable() and len(run) <= _LONGEST_REMEMBERED:
            return self._cut(run)
        words = []
        for part in _RUN.findall(run):
            lengths = map(len, self._cut(with_plain_quotes(part) if self.plain_quotes else part))
            words += [part[begin:end] for begin, end in pairwise([0, *accumulate(lengths)])]
        return words

    def _cut(self, run: str) -> list[str]:
        if not (self.keeps_addresses and _may_hold_address(run)):
            return self._cut_at_boundaries(run)
        parts = ADDRESS.split(run)  # Every second one is an address.
        cut = ([part] if number % 2 else self._cut_at_boundaries(part) for number, part in enumerate(parts))
        return list(chain.from_iterable(cut))

    def _cut_at_boundaries(self, run: str) -> list[str]:
        words = self._joined(_pieces(run))
        if self.splits or "'" in run or "’" in run:
            return [part for word in words for part in self._split(word)]
        return list(words)

    def _joined(self, pieces: list[str]) -> Iterator[str]:
        begin = 0
        while begin < len(pieces):
            end = min(len(pieces), begin + _MOST_PIECES)
            while end > begin + 1 and "".join(pieces[begin:end]) not in self._wholes:
                end -= 1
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


def never_cutting(cutting: Cutting) -> Cutting:
    """Return the cutting under which a text is one sentence, up to the limit on its length."""
    return replace(
        cutting, ends_at_stops=False, ends_at_lines=False, ends_at_paragraphs=False, longest=LONGEST_SENTENCE
    )


def always_cutting(cutting: Cutting) -> Cutting:
    """Return the cutting under which every kind of boundary ends a sentence."""
    ending = replace(cutting, ends_at_stops=True, ends_at_lines=True, ends_at_paragraphs=True, joins_wrapped=True)
    return replace(ending, abbreviations=(), longest=Cutting.longest)


class _Runs(dict[str, tuple[str, ...]]):
    """This dict has the tokens of each run between spaces. It keeps those of short runs, until it is full."""

    def __init__(self, cutting: Cutting) -> None:
        self.cutting = cutting

    def __missing__(self, run: str) -> tuple[str, ...]:
        if len(run) > _LONGEST_REMEMBERED:
            return tuple(self.cutting._as_written(run))
        if len(self) >= MOST_REMEMBERED:
            self.clear()
        is_word = run.isascii() and run.isalnum() and run not in self.cutting.splits
        self[run] = words = (run,) if is_word else tuple(self.cutting._as_written(run))
        return words


def with_plain_quotes(text: str) -> str:
    return text if text.isascii() else text.translate(_PLAIN_QUOTES)


def is_address(word: str) -> bool:
    """Tell whether it is a URL or an e-mail address."""
    return _may_hold_address(word) and bool(ADDRESS.fullmatch(word))


def _may_hold_address(run: str) -> bool:
    return "@" in run or "://" in run or "www." in run.lower()


def is_unspaced(text: str) -> bool:
    """Tell whether it has a letter of a script that is written without spaces."""
    return bool(_UNSPACED.search(text))


def _pieces(run: str) -> list[str]:
    if run.isascii() and run.isalnum():
        return [run]
    if run.isascii() and run[:-1].isalnum() and run[-1] in ",.;:)!?":  # the commonest case by far
        return [run[:-1], run[-1]]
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
