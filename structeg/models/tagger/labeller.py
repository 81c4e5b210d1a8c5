"""`label`'s output with confidences, entities and runners-up."""

from collections.abc import Iterator, Sequence

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats.base import Format, Sentence
from structeg.io.formats.columns import ColumnFormat
from structeg.io.formats.json_items import entity_record, json_line
from structeg.io.formats.records import JsonFormat
from structeg.io.state import Json
from structeg.models.base import span_of
from structeg.models.labelling import Details, Labeller
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.posterior import Posterior


class DetailedLabeller(Labeller):
    model: Tagger

    def __init__(self, model: Tagger, reader: Format, details: Details) -> None:
        super().__init__(model, reader, details)
        self.as_json = details.json or isinstance(reader, JsonFormat)
        has_place = isinstance(reader, ColumnFormat) if details.nbest else reader.takes_notes
        if not (self.as_json or has_place):
            raise InputError(f"the format {reader.layout.format} has no place for that; add --json")

    def predict(self, sentences: Sequence[Sentence]) -> Iterator[tuple[Array, Posterior | None]]:
        return self.model.posteriors(*self.inputs(sentences))

    def write(self, sentence: Sentence, prediction: tuple[Array, Posterior | None]) -> str:
        path, posterior = prediction
        if posterior is None:
            return self._empty(sentence)
        if self.as_json:
            return json_line(self._record(sentence, path, posterior))
        if self.details.nbest is None:
            return self._in_place(sentence, path.tolist(), posterior)
        blocks = []
        for rank, (labels, probability) in enumerate(posterior.best(self.details.nbest), 1):
            rows = self._in_place(sentence, labels, posterior).rstrip("\n")
            blocks.append(f"# rank = {rank}\n# probability = {probability:.6g}\n{rows}\n\n")
        return "".join(blocks)

    def _empty(self, sentence: Sentence) -> str:
        if not self.as_json:
            return self.reader.write(sentence, [], [])
        if self.reader.layout.format in ("text", "jsonl"):  # There, each line has an answer.
            return json_line((sentence.source or {}) | {"tokens": [], "tags": [], "entities": []})
        return ""

    def _in_place(self, sentence: Sentence, path: list[int], posterior: Posterior) -> str:
        notes = None
        if self.details.confidence:
            notes = [f"{confidence:.4f}" for confidence in self.model.confidences(path, posterior)]
        return self.reader.write(sentence, self.model.tags(path), notes)

    def _record(self, sentence: Sentence, path: Array, posterior: Posterior) -> Json:
        tags = self.model.tags(path.tolist())
        has_words = not (self.reader.has_attributes or self.reader.has_vectors)
        if isinstance(self.reader, JsonFormat):
            record = self.reader.with_tags(sentence.source, tags)
        else:
            record = {"tokens": sentence.inputs[0], "tags": tags} if has_words else {"tags": tags}
        record["entities"] = [
            entity_record(span_of(entity), entity.text if has_words else None, entity.confidence)
            for entity in self.model.entities_of(sentence.inputs, path, posterior)
        ]
        if self.details.confidence:
            record["confidences"] = self.model.confidences(path, posterior).round(6).tolist()
        if self.details.nbest is not None:
            best = posterior.best(self.details.nbest)
            record["nbest"] = [{"tags": self.model.tags(labels), "probability": p} for labels, p in best]
        return record
