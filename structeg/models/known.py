"""Reads the argument `known` of a model's methods into labelled sentences."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral

from structeg.errors import InputError
from structeg.io.examples import Examples, plain, read_arc
from structeg.io.formats.annotations import Mark, Text, located, sentences_of
from structeg.io.formats.base import UNKNOWN, Layout, Sentence, set_spans, tidy_label
from structeg.io.formats.records import RecordParser
from structeg.models.base import Model
from structeg.models.tagger.tokens import TokenModel
from structeg.text.tags import Span


class KnownReader:
    """One entry is read for each input, in order."""

    def __init__(self, model: Model, known: Iterable[object], count: int) -> None:
        if isinstance(known, str | Mapping) or not isinstance(known, Iterable) or len(known := list(known)) != count:
            raise InputError(f"known must be a list with an entry for each of the {count} inputs, got {known!r:.60}")
        self.model = model
        self.origin = Examples("known", known)
        self.origin.keeps = True
        self._entries = iter(self.origin)

    def of_tokens(self, inputs: object, length: int) -> Sentence | None:
        """From a tag or an arc for each token, or from spans."""
        if not (entry := self._next()):
            return None
        sentence = Sentence(inputs, None, self.origin.number, length, origin=self.origin)
        if not isinstance(self.model, TokenModel):
            self.model.check_can_keep()
            if len(entry) != length:
                raise self.origin.error(f"there are {length} words but {len(entry)} arcs")
            arcs = [arc if isinstance(arc, list) else [arc] for arc in entry]
            sentence.labels = [
                read_arc(self.origin, [*arc, None, None][:3], n, length) for n, arc in enumerate(arcs, 1)
            ]
        elif any(map(_is_span, entry)):
            self._set_spans(sentence, self._spans(entry))
        else:
            layout = Layout(unknown_label="" if UNKNOWN in self.model.labels else UNKNOWN)
            RecordParser(self.origin, layout).add_labels(sentence, {"tags": entry})
        return sentence

    def of_text(self, text: str) -> Iterator[Sentence]:
        """The text's sentences, cut so that the spans lie on whole tokens. Those count characters."""
        layout = replace(self.model.layout, offsets="characters")
        whole = Text(text, is_open=True)
        marks = located(whole, [Mark(*span) for span in self._spans(self._next())], layout, self.origin)
        for sentence in sentences_of(whole, marks, layout, self.origin):
            sentence.origin = self.origin
            sentence.labels = self.model.own_tags(sentence.labels)
            yield sentence

    def _next(self) -> list[object]:
        entry = next(self._entries)
        if isinstance(entry, Iterable) and not isinstance(entry, str | Mapping):
            entry = [(item.start, item.end, item.label) if hasattr(item, "confidence") else item for item in entry]
        return [] if entry is None else self.origin.as_list(plain(entry), "known labels")

    def _spans(self, entry: list[object]) -> list[Span]:
        if wrong := [item for item in entry if not _is_span(item)]:
            raise self.origin.error(f'a span must be (start, end, type), such as (0, 3, "PER"), got {wrong[0]!r:.60}')
        return [(start, end, tidy_label(kind)) for start, end, kind in entry]  # type: ignore[misc, has-type]

    def _set_spans(self, sentence: Sentence, spans: list[Span]) -> None:
        if wrong := [span for span in spans if not 0 <= span[0] < span[1] <= sentence.length]:
            raise self.origin.error(f"the span {wrong[0]} does not lie within the {sentence.length} tokens")
        set_spans(sentence, spans, is_open=True)
        sentence.labels = self.model.own_tags(sentence.labels)


def _is_span(item: object) -> bool:
    is_triple = isinstance(item, list) and len(item) == 3
    return is_triple and isinstance(item[0], Integral) and isinstance(item[1], Integral) and isinstance(item[2], str)  # type: ignore[index]
