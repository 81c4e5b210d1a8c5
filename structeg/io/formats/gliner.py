"""GLiNER's JSON: `tokenized_text`, and under `ner` each entity's first token, its last token and its type."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from structeg.io.formats.base import Layout, Sentence, set_spans, tidy_label
from structeg.io.formats.records import JsonFormat, Record, RecordParser, row_weight
from structeg.io.lines import Origin
from structeg.io.state import Json
from structeg.text.tags import IOB2, Span

_TOKENS = "tokenized_text"
_ENTITIES = "ner"


class GlinerParser(RecordParser):
    def __init__(self, origin: Origin, layout: Layout) -> None:
        super().__init__(origin, replace(layout, token_column=_TOKENS))

    def add_labels(self, sentence: Sentence, record: Record) -> None:
        items = record.get(_ENTITIES, [] if self.origin.keeps else None)
        if not isinstance(items, list | tuple):
            raise self.origin.error(f"the object has no list named {_ENTITIES!r}")
        spans = []
        for item in items:
            is_triple = isinstance(item, list | tuple) and list(map(type, item)) == [int, int, str]
            if not (is_triple and 0 <= item[0] <= item[1] < sentence.length):
                message = f"an entity must be [first token, last token, type] within the {sentence.length} tokens"
                raise self.origin.error(f"{message}, got {item!r:.60}")
            spans.append((item[0], item[1] + 1, tidy_label(item[2])))
        set_spans(sentence, spans, is_open=self.origin.keeps)
        sentence.weight = row_weight(record, [_TOKENS, _ENTITIES], self.origin)


class GlinerFormat(JsonFormat):
    parser = GlinerParser
    has_columns = False
    has_depths = False
    makes_tags = True

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        return isinstance(item, Mapping) and _TOKENS in item and layout.label_column in (None, _ENTITIES)

    def with_tags(self, record: Json, labels: Sequence[str]) -> Json:
        return _with_entities(record, IOB2.spans(labels))

    def with_spans(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> Json:
        return _with_entities(sentence.source, spans)


def _with_entities(record: Json, spans: Sequence[Span]) -> Json:
    gold = {f"gold_{_ENTITIES}": record[_ENTITIES]} if _ENTITIES in record else {}
    return gold | record | {_ENTITIES: [[begin, end - 1, kind] for begin, end, kind in spans]}
