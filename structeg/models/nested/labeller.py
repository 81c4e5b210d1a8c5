"""`label`'s output of nested entities as JSON, with confidences and runners-up."""

from collections.abc import Iterator, Sequence

from structeg.errors import InputError
from structeg.io.formats.base import Format, Sentence
from structeg.io.formats.json_items import entity_record, json_line
from structeg.io.formats.records import JsonFormat
from structeg.io.state import Json
from structeg.models.base import span_of
from structeg.models.labelling import Details, Labeller
from structeg.models.nested.model import NestedTagger


class DetailedLabeller(Labeller):
    model: NestedTagger
    as_json = True

    def __init__(self, model: NestedTagger, reader: Format, details: Details) -> None:
        super().__init__(model, reader, details)
        if not (details.json or isinstance(reader, JsonFormat)):
            raise InputError(
                f"for nested entities, the format {reader.layout.format} has no place for that; add --json"
            )

    def predict(self, sentences: Sequence[Sentence]) -> Iterator[Json]:
        inputs, known = self.inputs(sentences)
        ranked = self.model.nbest(inputs, self.details.nbest, known) if self.details.nbest else None
        for i, entities in enumerate(self.model.entities(inputs, known)):
            spans = list(map(span_of, entities))
            record: Json = {"entities": [entity_record(span_of(one), one.text, one.confidence) for one in entities]}
            if ranked is not None:
                record["nbest"] = [
                    {"entities": list(map(entity_record, own)), "probability": p} for own, p in ranked[i]
                ]
            if isinstance(self.reader, JsonFormat) and sentences[i].source is not None:
                record = self.reader.with_spans(sentences[i], spans, self.model.scores.depth) | record
            yield record

    def write(self, sentence: Sentence, prediction: Json) -> str:
        answers_each_line = self.reader.layout.format in ("text", "jsonl")
        if not (sentence.length or answers_each_line):
            return ""
        is_whole = isinstance(self.reader, JsonFormat) and sentence.source is not None
        return json_line(prediction if is_whole else {"tokens": sentence.inputs[0]} | prediction)
