"""CLUENER's JSON: under `label`, by type and then by text, each entity's first and last character."""

from collections.abc import Iterator, Mapping, Sequence

from structeg.io.formats.annotations import Mark
from structeg.io.formats.base import Layout, tidy_label
from structeg.io.formats.prose import SpanFormat
from structeg.io.formats.span_records import SpanRecord
from structeg.io.state import Json


class CluenerRecord(SpanRecord):
    def marks_in(self, items: object) -> Iterator[Mark]:
        try:
            found = [
                (first, last, kind, quote)
                for kind, by_text in dict(items).items()  # type: ignore[call-overload]
                for quote, places in (by_text or {}).items()
                for first, last in places
            ]
        except (AttributeError, TypeError, ValueError):
            found = [(None, None, "", "")]
        for first, last, kind, quote in found:
            if type(first) is not int or type(last) is not int:
                example = '{"name": {"Ada": [[0, 2]]}}'
                raise self.origin.error(f"CLUENER's label must be as in {example}, got {items!r:.60}")
            yield Mark(first, last + 1, tidy_label(kind), quote)

    def items_of(self, marks: Sequence[Mark]) -> Json:
        label: Json = {}
        for mark in marks:
            label.setdefault(mark.label, {}).setdefault(mark.quote, []).append([mark.start, mark.end - 1])
        return label


class CluenerFormat(SpanFormat):
    record = CluenerRecord

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        """A text without a label is in the training data's dialect."""
        if not (isinstance(item, Mapping) and isinstance(item.get("text"), str)):
            return False
        is_bare = item.keys() <= {"id", "text"} and layout.format == "cluener"
        return is_bare or isinstance(item.get(layout.label_column or "label"), Mapping)
