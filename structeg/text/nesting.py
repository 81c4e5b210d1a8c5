"""How spans lie in one another."""

from collections import Counter
from collections.abc import Iterable, Sequence

from structeg.text.tags import Span


def outer_first(spans: Iterable[Span]) -> list[Span]:
    """Sort spans in the order of the words, each before those that lie in it."""
    return sorted(spans, key=lambda span: (span[0], -span[1]))


def inner(spans: Iterable[Span]) -> list[Span]:
    """Return the spans that lie in a longer one."""
    found = []
    farthest = 0, 0
    for span in outer_first(spans):
        if span[1] > farthest[1]:
            farthest = span[:2]
        elif span[:2] != farthest:
            found.append(span)
    return found


def count_overlapping(spans: Sequence[Span]) -> int:
    """Count the spans that share a token with another."""
    cover = Counter(token for begin, end, _ in spans for token in range(begin, end))
    return sum(any(cover[token] > 1 for token in range(begin, end)) for begin, end, _ in spans)


def clash(a: Span, b: Span, flat: bool) -> bool:
    """Tell whether one set cannot hold both."""
    is_apart = a[1] <= b[0] or b[1] <= a[0]
    nests = a[:2] != b[:2] and (a[0] - b[0]) * (a[1] - b[1]) <= 0
    return not (is_apart or (nests and not flat))


def nested(spans: Iterable[Span]) -> tuple[list[Span], list[Span], list[Span]]:
    """Sort spans into those that nest, those on the same tokens as another, and those that cross another.

    The longer span is kept, and of two equally long ones, the earlier.
    """
    kept: dict[tuple[int, int], Span] = {}
    doubled = []
    crossing = []
    cuts: dict[int, tuple[int, int]] = {}  # by the gap before a token: the narrowest span that goes over it
    for span in sorted(spans, key=lambda span: (span[0] - span[1], span[0])):
        begin, end, _ = span
        if (begin, end) in kept:
            doubled.append(span)
        elif any(gap in cuts and (cuts[gap][0] > begin or cuts[gap][1] < end) for gap in (begin, end)):
            crossing.append(span)
        else:
            kept[begin, end] = span
            cuts |= dict.fromkeys(range(begin + 1, end), (begin, end))
    return outer_first(kept.values()), doubled, crossing


def layers(spans: Iterable[Span]) -> list[list[Span]]:
    """Group spans that nest by their depth, with the outermost first."""
    found: list[list[Span]] = []
    for span in outer_first(spans):
        layer = next((layer for layer in found if layer[-1][1] <= span[0]), None)
        if layer is None:
            found.append([span])
        else:
            layer.append(span)
    return found
