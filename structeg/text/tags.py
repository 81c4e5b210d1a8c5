"""Tag schemes: which tags may follow which, and tags to spans and back."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

from structeg.errors import InputError

OUTSIDE = "O"
BARE = "bare"  # the scheme of types without prefixes, of which a run is one chunk
Span = tuple[int, int, str]  # first token, one past the last, type
PREFIXED = re.compile(r"(?P<prefix>[BIESLUM]|[bieslum](?=[-_].))(?:(?P<separator>[-_])(?P<type>.+))?", re.DOTALL)
SUFFIXED = re.compile(r"(?P<type>.+)(?P<separator>[-_])(?P<prefix>[BIESLUMbieslum])", re.DOTALL)
_OPENS = frozenset("BSU")
_CLOSES = frozenset("ESLU")
PLAIN = "none"
_OUTSIDES = (OUTSIDE, "-", "_", "o", "0")
_SPELLINGS = [(pattern, lower) for lower in (False, True) for pattern in (PREFIXED, SUFFIXED)]
_LEAST_REPEATS = 0.15  # of bare types: the share of labelled tokens that repeat the label before them


class CutSpan(tuple[int, int, str]):
    """A gold span that begins or ends inside one of its tokens, or runs past its sentence. No prediction equals it."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


class _Scheme(NamedTuple):
    """The prefixes of a span of one token, and of the first, middle and last tokens of a longer one."""

    single: str
    first: str
    middle: str
    last: str
    lazy: bool = False  # The boundary is marked only between two spans of one type.

    @property
    def prefixes(self) -> tuple[str, str, str, str]:
        return self.single, self.first, self.middle, self.last


_SCHEMES = {
    "IOB2": _Scheme("B", "B", "I", "I"),
    "IO": _Scheme("I", "I", "I", "I"),
    "IOB1": _Scheme("B", "B", "I", "I", lazy=True),
    "IOE2": _Scheme("E", "I", "I", "E"),
    "IOE1": _Scheme("E", "I", "I", "E", lazy=True),
    "BIOES": _Scheme("S", "B", "I", "E"),
    "BILOU": _Scheme("U", "B", "I", "L"),
    "BMES": _Scheme("S", "B", "M", "E"),
    BARE: _Scheme("I", "I", "I", "I"),
}
PREFIXES = {name: set(scheme.prefixes) for name, scheme in _SCHEMES.items()}


class Tagging:
    """How a set of labels marks spans. With a `scheme` of None they are plain labels, such as parts of speech.

    Among chunk tags, a label without a prefix, such as `YEAR`, is a span of one token. `suffixed` tags have their
    prefix at the end, as in `PER_B`, and `lower` tags have it in lower case.
    """

    def __init__(
        self,
        scheme: str | None,
        separator: str = "-",
        suffixed: bool = False,
        outside: str = OUTSIDE,
        lower: bool = False,
    ) -> None:
        if scheme is not None and scheme not in _SCHEMES:
            raise InputError(f"scheme must be one of {', '.join(_SCHEMES)}, got {scheme!r}")
        self.scheme = scheme
        self.separator = separator
        self.suffixed = suffixed
        self.outside = outside
        self.lower = lower
        self._roles = {OUTSIDE: (OUTSIDE, ""), outside: (OUTSIDE, "")}

    def in_scheme(self, scheme: str | None) -> "Tagging":
        """Return the tagging of another scheme, with its tags spelled as these are."""
        return Tagging(scheme, self.separator, self.suffixed, self.outside, self.lower)

    def explicit(self) -> "Tagging":
        """This is the scheme to train in. IOB1 and IOE1 are not, as a span's tags depend on its neighbour there."""
        return self.in_scheme({"IOB1": "IOB2", "IOE1": "IOE2"}.get(self.scheme or "", self.scheme))

    @property
    def can_refine(self) -> bool:
        """Whether BIOES says more about a token than this scheme does, and the same about the spans."""
        return self.explicit().scheme in ("IOB2", "IOE2")

    def refined(self, labels: Sequence[str]) -> dict[str, str]:
        """Map each BIOES tag that these labels allow to the label that it refines."""
        assert self.scheme is not None
        found: dict[str, str] = {}
        for label in labels:
            prefix, kind = self.role(label)
            finer = [fine for fine, coarse in zip("SBIE", _SCHEMES[self.scheme].prefixes) if coarse == prefix]
            found |= {self._tag(fine, kind): label for fine in finer} or {label: label}
        return found

    def inside(self, label: str) -> str:
        """Return the tag that carries on a span of this label's type. A plain label carries on itself."""
        prefix, kind = self.role(label)
        return (
            label if self.scheme is None or prefix in ("", OUTSIDE) else self._tag(_SCHEMES[self.scheme].middle, kind)
        )

    def explicit_forms(self, label: str) -> list[str]:
        """List the tags of the explicit scheme that this label may stand for."""
        prefix, kind = self.role(label)
        if prefix != "I" or self.scheme not in ("IOB1", "IOE1"):
            return [label]
        return [label, self._tag(_SCHEMES[self.scheme].single, kind)]

    def _tag(self, prefix: str, kind: str) -> str:
        prefix = prefix.lower() if self.lower else prefix
        if self.scheme == BARE or not kind:
            return kind or prefix
        return kind + self.separator + prefix if self.suffixed else prefix + self.separator + kind

    def standard(self, label: str) -> str:
        """Spell a label as most libraries do: as O, or with the prefix first."""
        prefix, kind = self.role(label)
        return prefix + self.separator + kind if prefix and kind else prefix or kind

    def role(self, label: str) -> tuple[str, str]:
        """Split a label into its prefix and its type. The prefix is "O" outside, and empty for a plain label."""
        if label not in self._roles:
            match = (SUFFIXED if self.suffixed else PREFIXED).fullmatch(label) if self.scheme else None
            plain = ("I" if self.scheme == BARE else "", label)
            is_tag = match and match["prefix"].islower() == self.lower
            self._roles[label] = (match["prefix"].upper(), match["type"] or "") if match and is_tag else plain
        return self._roles[label]

    def opens(self, label: str) -> bool:
        """Tell whether a chunk begins at this tag, whatever stands before it."""
        return self.role(label)[0] in _OPENS

    def closes(self, label: str) -> bool:
        """Tell whether a chunk ends at this tag, whatever follows it."""
        return self.role(label)[0] in _CLOSES

    def joins(self, before: str, after: str) -> bool:
        """Tell whether one chunk covers two neighbours with these tags."""
        return any(end - begin == 2 for begin, end, _ in self.spans([before, after]))

    def spans(self, tags: Sequence[str]) -> list[Span]:
        """Read the spans from tags as conlleval does, so that any sequence of tags has a reading."""
        spans: list[Span] = []
        open_type = None
        for t, tag in enumerate(tags):
            if tag in (OUTSIDE, self.outside):
                open_type = None
                continue
            prefix, kind = self.role(tag)
            if kind == open_type and prefix and prefix not in _OPENS:
                spans[-1] = spans[-1][0], t + 1, kind
            else:
                spans.append((t, t + 1, kind))
            open_type = kind if prefix and prefix not in _CLOSES else None
        return spans

    def strict_spans(self, tags: Sequence[str]) -> list[Span]:
        """Read only those spans that are tagged as this scheme tags them."""
        spans = self.spans(tags)
        proper = self.tags(spans, tags)
        return [span for span in spans if list(tags[span[0] : span[1]]) == proper[span[0] : span[1]]]

    def tags(self, spans: Sequence[Span], source: Sequence[str]) -> list[str]:
        """Tag the spans that were read from the tags in `source` again, in this scheme."""
        tags = list(source)
        if self.scheme is None:
            return tags
        scheme = _SCHEMES[self.scheme]
        for number, (begin, end, kind) in enumerate(spans):
            if not self.role(source[begin])[0]:
                continue
            single, first, middle, last = scheme.prefixes
            if scheme.lazy:
                before = number > 0 and spans[number - 1][1:] == (begin, kind)
                after = number + 1 < len(spans) and spans[number + 1][::2] == (end, kind)
                if not (before if first == "B" else after):
                    single = first = last = "I"
            prefixes = [single] if end - begin == 1 else [first, *middle * (end - begin - 2), last]
            tags[begin:end] = [self._tag(prefix, kind) for prefix in prefixes]
        return tags

    def of_spans(self, spans: Sequence[Span], length: int) -> list[str]:
        """Tag a sentence with these spans, which are in order and do not overlap."""
        tags = [self.outside] * length
        for begin, end, kind in spans:
            tags[begin:end] = [self._tag("I", kind) if self.scheme else kind] * (end - begin)
        return self.tags(spans, tags)

    def convert(self, tags: Sequence[str]) -> list[str]:
        """Rewrite tags of any scheme, legal or not, in this one."""
        return self.tags(self.spans(tags), tags)

    def allows(self, before: str, after: str) -> bool:
        """Tell whether one tag may follow another. The edges of a sentence count as "O"."""
        if self.scheme is None:
            return True
        left, left_type = self.role(before)
        right, right_type = self.role(after)
        scheme = _SCHEMES[self.scheme]
        same = left_type == right_type
        if scheme.lazy:
            marked, other = (right, left) if scheme.first == "B" else (left, right)
            return marked != scheme.single or (same and other in (scheme.single, "I"))
        if same and left in (scheme.first, scheme.middle) and right in (scheme.middle, scheme.last):
            return True
        return left in (OUTSIDE, "", scheme.single, scheme.last) and right in (OUTSIDE, "", scheme.single, scheme.first)

    def legal_moves(self, labels: Sequence[str]) -> list[list[bool]]:
        """Tell which label may follow which, in K rows. Two more rows say which may be first and last."""
        rows = [[self.allows(before, after) for after in labels] for before in [*labels, OUTSIDE]]
        return [*rows, [self.allows(label, OUTSIDE) for label in labels]]


IOB2 = Tagging("IOB2")  # in which readers give spans


def ordered(sequences: Iterable[Iterable[str]]) -> list[str]:
    """List the distinct labels: "O" first, so that it wins ties, and the rest sorted."""
    return sorted({label for sequence in sequences for label in sequence}, key=lambda label: (label != OUTSIDE, label))


def guess_tagging(sequences: Sequence[Sequence[str | None]], scheme: str | None = None) -> Tagging:
    """Return the tagging of the named `scheme`, or else the one in which the fewest sequences are illegal.

    A tag of None is unknown.
    """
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
    """Guess a tagging from the labels alone: the given scheme, or the usual one with such prefixes."""
    reader, fitting = _by_affixes(Counter(labels))
    return reader.in_scheme(scheme or next(iter(fitting), None))


def scheme_named(name: str) -> str | None:
    """Turn a scheme's name as users spell it into the value of `Tagging.scheme`."""
    names = {scheme.lower(): scheme for scheme in PREFIXES} | {"bio": "IOB2", "iobes": "BIOES", PLAIN: None}
    if name.lower() not in names:
        raise InputError(f"scheme must be one of {', '.join(PREFIXES)} or {PLAIN}, got {name!r}")
    return names[name.lower()]


def _whole_runs(tags: Sequence[str | None], outside: str) -> Iterator[Sequence[str | None]]:
    """Yield the stretches between outside tags in which every tag is known."""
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
    """Return a tagging that reads these labels, and the schemes that have their prefixes, the usual first."""
    outside = next(filter(counts.__contains__, _OUTSIDES), OUTSIDE)
    others = counts.keys() - {outside}
    for pattern, lower in _SPELLINGS:
        matches = _matches(others, pattern, lower)
        typed = [match for match in matches if match["type"] and match["type"][0] != match["separator"]]
        prefixes = {match["prefix"].upper() for match in typed}
        if not typed and len(matches) == len(others) and not any(match["type"] for match in matches):
            prefixes = {match["prefix"] for match in matches}  # B, I and O alone
            prefixes = prefixes if any(prefixes <= allowed for allowed in PREFIXES.values()) else set()
        elif pattern is SUFFIXED or lower:
            is_sure = len(typed) == len(others) and (len(prefixes) > 1 or outside in counts)
            is_likely = outside in counts and 2 * len(typed) > len(others) and prefixes >= {"B", "I"}
            prefixes = prefixes if is_sure or is_likely else set()
        elif outside != OUTSIDE or OUTSIDE not in counts:  # Among plain labels, a few may look like tags.
            prefixes = prefixes if 2 * len(typed) > len(others) else set()
        if prefixes & {"B", "I"}:
            fitting = [name for name, allowed in PREFIXES.items() if prefixes <= allowed and name != BARE]
            separator = typed[0]["separator"] if typed else "-"
            reader = Tagging("IOB2", separator, pattern is SUFFIXED, outside, lower)
            return reader, ["IO"] if prefixes == {"I"} else fitting or [name for name in PREFIXES if name != BARE]
    return Tagging(None), []


def _are_bare_types(sequences: Sequence[Sequence[str | None]], counts: Counter[str], outside: str) -> bool:
    """Tell whether `outside` is the commonest label, and the others come in runs as the words of names do."""
    if counts[outside] < max(counts.values(), default=1):
        return False
    repeats = sum(
        before == after and before not in (outside, None) for tags in sequences for before, after in pairwise(tags)
    )
    return repeats >= max(_LEAST_REPEATS * (counts.total() - counts[outside]), 1)
