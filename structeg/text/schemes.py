"""Decides how a corpus's labels mark chunks. All guessing about tags is here."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, pairwise
from typing import Any

from structeg.errors import InputError
from structeg.text.tags import BARE, OUTSIDE, PREFIXED, PREFIXES, SUFFIXED, Tagging

PLAIN = "none"
_OUTSIDES = (OUTSIDE, "-", "_", "o", "0")
_SPELLINGS = [(pattern, lower) for lower in (False, True) for pattern in (PREFIXED, SUFFIXED)]
_LEAST_REPEATS = 0.15  # of bare types: the share of labelled tokens that repeat the label before them


def guess_tagging(sequences: Sequence[Sequence[str | None]], scheme: str | None = None) -> Tagging:
    """That of the named `scheme`; or else the one in which the fewest sequences are illegal. None is unknown."""
    counts: Counter[Any] = Counter(chain.from_iterable(sequences))
    has_gaps = bool(counts.pop(None, 0))
    if scheme is not None:
        return _named(scheme, counts)
    reader, fitting = _by_affixes(counts)
    if not fitting:
        outside = OUTSIDE if OUTSIDE in counts else "-"
        return Tagging(BARE, outside=outside) if _are_bare_types(sequences, counts, outside) else Tagging(None)
    if len(fitting) == 1:
        return reader.in_scheme(fitting[0])
    whole: Any = (run for tags in sequences for run in _whole_runs(tags, reader.outside)) if has_gaps else sequences
    distinct = [(list(tags), reader.spans(tags)) for tags in dict.fromkeys(map(tuple, whole))]

    def misfits(tagging: Tagging) -> int:
        return sum(tagging.tags(spans, tags) != tags for tags, spans in distinct)

    return min(map(reader.in_scheme, fitting), key=misfits)


def tagging_of_names(labels: Iterable[str], scheme: str | None = None) -> Tagging:
    """Where there are no sequences to judge by: the given scheme, or the usual one with such prefixes."""
    reader, fitting = _by_affixes(Counter(labels))
    return reader.in_scheme(scheme or next(iter(fitting), None))


def scheme_named(name: str) -> str | None:
    """As `Tagging.scheme` has it."""
    names = {scheme.lower(): scheme for scheme in PREFIXES} | {"bio": "IOB2", "iobes": "BIOES", PLAIN: None}
    if name.lower() not in names:
        raise InputError(f"scheme must be one of {', '.join(PREFIXES)} or {PLAIN}, got {name!r}")
    return names[name.lower()]


def _whole_runs(tags: Sequence[str | None], outside: str) -> Iterator[Sequence[str | None]]:
    """The stretches between outside tags in which every tag is known."""
    runs = (list(run) for is_outside, run in groupby(tags, lambda tag: tag == outside) if not is_outside)
    return (run for run in runs if None not in run)


def _named(name: str, counts: Counter[str]) -> Tagging:
    scheme = scheme_named(name)
    outside = next(filter(counts.__contains__, _OUTSIDES), OUTSIDE)
    if scheme in (None, BARE):
        return Tagging(scheme, outside=outside if scheme else OUTSIDE)
    pattern, lower = max(_SPELLINGS, key=lambda spelling: len(_matches(counts, *spelling)))
    if not (matches := _matches(counts, pattern, lower)):
        raise InputError(f"no label is a tag of {scheme}, such as B-PER; for types alone, the scheme is {BARE}")
    separator = next((match["separator"] for match in matches if match["separator"]), "-")
    return Tagging(scheme, separator, pattern is SUFFIXED, outside, lower)


def _matches(labels: Iterable[str], pattern: re.Pattern[str], lower: bool) -> list[re.Match[str]]:
    matches = filter(None, map(pattern.fullmatch, sorted(labels)))
    return [match for match in matches if match["prefix"].islower() == lower]


def _by_affixes(counts: Mapping[str, int]) -> tuple[Tagging, list[str]]:
    """A tagging that reads these labels, and the schemes that have their prefixes, the most usual first."""
    outside = next(filter(counts.__contains__, _OUTSIDES), OUTSIDE)
    others = counts.keys() - {outside}
    for pattern, lower in _SPELLINGS:
        matches = _matches(others, pattern, lower)
        typed = [match for match in matches if match["type"] and match["type"][0] != match["separator"]]
        prefixes = {match["prefix"].upper() for match in typed}
        if not typed and len(matches) == len(others) and not any(match["type"] for match in matches):
            prefixes = {match["prefix"] for match in matches}  # B, I and O alone
            prefixes = prefixes if any(prefixes <= own for own in PREFIXES.values()) else set()
        elif pattern is SUFFIXED or lower:
            is_sure = len(typed) == len(others) and (len(prefixes) > 1 or outside in counts)
            is_likely = outside in counts and 2 * len(typed) > len(others) and prefixes >= {"B", "I"}
            prefixes = prefixes if is_sure or is_likely else set()
        elif outside != OUTSIDE or OUTSIDE not in counts:  # Among plain labels, a few may look like tags.
            prefixes = prefixes if 2 * len(typed) > len(others) else set()
        if prefixes & {"B", "I"}:
            fitting = [name for name, own in PREFIXES.items() if prefixes <= own and name != BARE]
            separator = typed[0]["separator"] if typed else "-"
            reader = Tagging("IOB2", separator, pattern is SUFFIXED, outside, lower)
            return reader, ["IO"] if prefixes == {"I"} else fitting or [name for name in PREFIXES if name != BARE]
    return Tagging(None), []


def _are_bare_types(sequences: Sequence[Sequence[str | None]], counts: Counter[str], outside: str) -> bool:
    """Whether `outside` is the commonest label, and the others come in runs as the words of names do."""
    if counts[outside] < max(counts.values(), default=1):
        return False
    repeats = sum(
        before == after and before not in (outside, None) for tags in sequences for before, after in pairwise(tags)
    )
    return repeats >= max(_LEAST_REPEATS * (counts.total() - counts[outside]), 1)
