"""Tag schemes: which tags may follow which, and tags to spans and back."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from structeg.errors import InputError

OUTSIDE = "O"
Span = tuple[int, int, str]  # first token, one past the last, type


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
}
_TAG = re.compile(r"([BIESLUM])(?:([-_])(.+))?", re.DOTALL)
_OPENS = frozenset("BSU")
_CLOSES = frozenset("ESLU")


class Tagging:
    """How a set of labels marks spans. With a `scheme` of None they are plain labels, such as parts of speech.

    Among chunk tags, a label without a prefix, such as `YEAR`, is a span of one token.
    """

    def __init__(self, scheme: str | None, separator: str = "-") -> None:
        if scheme is not None and scheme not in _SCHEMES:
            raise InputError(f"scheme must be one of {', '.join(_SCHEMES)}, got {scheme!r}")
        self.scheme = scheme
        self.separator = separator
        self._roles: dict[str, tuple[str, str]] = {}

    @classmethod
    def detect(cls, sequences: Sequence[Sequence[str]], by_names: bool = False) -> "Tagging":
        """The scheme in which the fewest of these sequences are illegal; `by_names`, the usual one with such tags."""
        labels = {label for sequence in sequences for label in sequence}
        matches = [match for label in sorted(labels) if (match := _TAG.fullmatch(label))]
        prefixes = {match[1] for match in matches if match[2]}
        if not prefixes and len(matches) == len(labels - {OUTSIDE}):
            prefixes = {match[1] for match in matches}
            prefixes = prefixes if any(prefixes <= set(scheme.prefixes) for scheme in _SCHEMES.values()) else set()
        if not prefixes & {"B", "I"}:
            return cls(None)
        separator = next((match[2] for match in matches if match[2]), "-")
        fitting = [name for name, scheme in _SCHEMES.items() if prefixes <= set(scheme.prefixes)] or list(_SCHEMES)
        if prefixes == {"I"} and "IO" in fitting:
            return cls("IO", separator)
        if by_names or len(fitting) == 1:
            return cls(fitting[0], separator)
        reader = cls("IOB2", separator)
        distinct = [(list(tags), reader.spans(tags)) for tags in dict.fromkeys(map(tuple, sequences))]

        def misfits(tagging: "Tagging") -> int:
            return sum(tagging.tags(spans, tags) != tags for tags, spans in distinct)

        return min((cls(name, separator) for name in fitting), key=misfits)

    @classmethod
    def of_names(cls, labels: Sequence[str], scheme: str | None = None) -> "Tagging":
        """Where there are no sequences to judge by: the given scheme, or the usual one with such labels."""
        found = cls.detect([[label] for label in labels], by_names=True)
        return found if scheme is None else cls(scheme, found.separator)

    def explicit(self) -> "Tagging":
        """The scheme to train in. IOB1 and IOE1 give a span's edge a tag that depends on its neighbour."""
        return Tagging({"IOB1": "IOB2", "IOE1": "IOE2"}.get(self.scheme or "", self.scheme), self.separator)

    @property
    def can_refine(self) -> bool:
        """Whether BIOES says more about a token than this scheme does, and the same about the spans."""
        return self.explicit().scheme in ("IOB2", "IOE2")

    def refined(self, labels: Sequence[str]) -> dict[str, str]:
        """The BIOES tags that these labels allow, each with its label."""
        assert self.scheme is not None
        found = {}
        for label in labels:
            prefix, kind = self.role(label)
            finer = [fine for fine, own in zip("SBIE", _SCHEMES[self.scheme].prefixes) if own == prefix]
            found |= {self._tag(fine, kind): label for fine in finer} or {label: label}
        return found

    def inside(self, label: str) -> str:
        """The tag that carries on a span of this label's type. A plain label is its own."""
        prefix, kind = self.role(label)
        return (
            label if self.scheme is None or prefix in ("", OUTSIDE) else self._tag(_SCHEMES[self.scheme].middle, kind)
        )

    def _tag(self, prefix: str, kind: str) -> str:
        return prefix + self.separator + kind if kind else prefix

    def role(self, label: str) -> tuple[str, str]:
        """The label's prefix and type. The prefix is "O" outside, and empty for a plain label."""
        if label not in self._roles:
            match = _TAG.fullmatch(label) if self.scheme else None
            plain = (OUTSIDE, "") if label == OUTSIDE else ("", label)
            self._roles[label] = (match[1], match[3] or "") if match else plain
        return self._roles[label]

    def spans(self, tags: Sequence[str]) -> list[Span]:
        """The spans as conlleval reads them: any sequence of tags has a reading."""
        spans: list[Span] = []
        open_type = None
        for t, tag in enumerate(tags):
            if tag == OUTSIDE:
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
        """Only the spans that are tagged as this scheme tags them."""
        spans = self.spans(tags)
        proper = self.tags(spans, tags)
        return [span for span in spans if list(tags[span[0] : span[1]]) == proper[span[0] : span[1]]]

    def tags(self, spans: Sequence[Span], source: Sequence[str]) -> list[str]:
        """The spans that were read from `source`, in this scheme."""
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

    def convert(self, tags: Sequence[str]) -> list[str]:
        """Tags of any scheme, legal or not, in this one."""
        return self.tags(self.spans(tags), tags)

    def allows(self, before: str, after: str) -> bool:
        """Whether one tag may follow another. The edges of a sentence count as "O"."""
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
        """K rows of transitions, from → to, then a row for the first label and one for the last."""
        rows = [[self.allows(before, after) for after in labels] for before in [*labels, OUTSIDE]]
        return [*rows, [self.allows(label, OUTSIDE) for label in labels]]


def ordered(sequences: Iterable[Iterable[str]]) -> list[str]:
    """The distinct labels: "O" first, so that it wins ties, and the rest sorted."""
    return sorted({label for sequence in sequences for label in sequence}, key=lambda label: (label != OUTSIDE, label))
