"""Why a model finds an entity, or does not: the best rival reading, and the features that decide between the two."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from structeg.io import pages
from structeg.io.sentences import Entity
from structeg.io.state import Json
from structeg.text.tags import Span

Asked = tuple[int, int, str | None]  # a span, whose type the model may choose
_NOISE = 1e-12


class Picture(NamedTuple):
    """A sentence with the spans of two readings."""

    words: Sequence[str]
    reading: list[Span]
    rival: list[Span]


@dataclass(frozen=True)
class Explanation:
    """An explanation compares the best reading that has the `entity` with the best that has not, its `rival`.

    `rival` lists that reading's entities. `margin` is the log of how many times likelier the first is. `features` are
    pairs of a name and a contribution, the largest first, and they sum to the margin. If one of the readings is
    impossible, the margin is infinite and there are no features. A model of nested entities predicts with a lean toward
    recall, which its margins have too and its confidences do not.
    """

    entity: Entity
    rival: list[Entity]
    margin: float
    features: list[tuple[str, float]]
    _picture: Picture = field(repr=False)
    _sentences: list[int] = field(repr=False)  # of the rival's entities, counted from the entity's own

    def as_json(self) -> Json:
        rival = [{"type": entity.label, "text": entity.text} for entity in self.rival]
        margin = self.margin if abs(self.margin) < float("inf") else None
        return {"margin": margin, "rival": rival, "features": [list(feature) for feature in self.features]}

    def _repr_html_(self) -> str:
        title = f"{self.entity.text} as {self.entity.label}: margin {self.margin:.2f}"
        return pages.explanation(title, *self._picture, self.features)


class Explanations(list[Any]):
    """A list of explanations, or of such lists, which a notebook shows one below the other."""

    def _repr_html_(self) -> str:
        return "".join(item._repr_html_() for item in self)


def summed(contributions: Iterable[tuple[str, float]]) -> list[tuple[str, float]]:
    """Add up the contributions of each name, and put the largest first."""
    totals: defaultdict[str, float] = defaultdict(float)
    for name, value in contributions:
        totals[name] += float(value)
    return sorted(
        ((name, value) for name, value in totals.items() if abs(value) > _NOISE), key=lambda pair: -abs(pair[1])
    )


def span_of(entity: Entity) -> Span:
    return entity.start, entity.end, entity.label


def spans_of(entities: Iterable[Entity]) -> list[Span]:
    return list(map(span_of, entities))


def entity_at(words: Sequence[str], span: Span, confidence: float) -> Entity:
    begin, end, kind = span
    return Entity(" ".join(words[begin:end]), kind, begin, end, confidence)
