"""What a sentence's labels can say beyond one tag for each token."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from structeg.errors import InputError
from structeg.text.tags import Span

Choice = (
    tuple[str, ...] | Mapping[str, float]
)  # the tags that a token may have, or probabilities that add up to 1 or less
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Hints:
    choices: Mapping[int, Choice] = field(default_factory=dict)  # by token. Its label is None.
    types: tuple[str, ...] | None = None  # the only ones that were marked, so that an O may be of another
    rejected: tuple[Span, ...] = ()  # among the unknown tokens
    blank: tuple[int, ...] = ()  # unknown tokens that are in no entity
    exact: bool = False  # whether a chunk ends where its tags do, though the token beside it is unknown

    @property
    def names(self) -> set[str]:
        return {name for choice in self.choices.values() for name in choice}


NO_HINTS = Hints()


def split_choices(
    tags: Sequence[object], label_of: Callable[[object], str | None]
) -> tuple[list[str | None], dict[int, Choice]]:
    """Split tags into the plain ones and the choices, which are lists or dicts. `label_of` reads a single tag."""
    labels: list[str | None] = []
    choices: dict[int, Choice] = {}
    for t, tag in enumerate(tags):
        if type(tag) is str or not isinstance(tag, list | tuple | set | Mapping):
            labels.append(label_of(tag))
            continue
        choice = _probabilities(tag, label_of) if isinstance(tag, Mapping) else _names(list(tag), label_of)
        if len(choice) == 1 and not rest_of(choice):
            labels.append(next(iter(choice)))
        else:
            labels.append(None)
            choices[t] = choice
    return labels, choices


def rest_of(choice: Choice) -> float:
    """Return what a token's probabilities leave of 1."""
    rest = 1 - sum(choice.values()) if isinstance(choice, Mapping) else 0.0
    return rest if rest > _ROUNDING else 0.0


def as_types(value: object) -> tuple[str, ...] | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas has NaN for what is missing.
        return None
    if not isinstance(value, list | tuple | set) or not all(isinstance(name, str) for name in value):
        raise InputError(f'types must be a list of the types that were marked, such as ["PER"], got {value!r:.40}')
    return tuple(sorted(name.strip() for name in value))


def _names(tags: Sequence[object], label_of: Callable[[object], str | None]) -> tuple[str, ...]:
    names = [label_of(tag) for tag in tags]
    if not names or None in names or "?" in names:
        raise InputError(f"a token's list or probabilities must name tags, got {tags!r:.60}")
    return tuple(dict.fromkeys(map(str, names)))


def _probabilities(given: Mapping[object, object], label_of: Callable[[object], str | None]) -> dict[str, float]:
    """Numbers that add up to over 1 are votes, and are divided by their sum. A table has None for a missing key."""
    shares: dict[str, float] = {}
    for tag, share in given.items():
        if share is not None and not (isinstance(share, Real) and 0 <= share < math.inf):  # type: ignore[operator]
            raise InputError(f"the probability of {tag!r:.40} must be a number of at least 0, got {share!r:.40}")
        if share:
            (name,) = _names([tag], label_of)
            shares[name] = shares.get(name, 0.0) + float(share)
    if not shares:
        raise InputError(f"a token's probabilities must give some tag more than 0, got {dict(given)!r:.60}")
    return shares if rest_of(shares) else {name: share / sum(shares.values()) for name, share in shares.items()}
