"""Reads the argument `known`, which holds some labels fixed while the rest is predicted."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral

from structeg.errors import InputError
from structeg.io.examples import Examples, plain, read_arc
from structeg.io.formats.annotations import Excerpt, Mark, Text, located, sentences_of
from structeg.io.formats.base import set_spans
from structeg.io.formats.records import RecordParser
from structeg.io.layout import UNKNOWN, Layout, tidy_label
from structeg.io.sentences import Inputs, Purpose, Sentence
from structeg.models.base import Model
from structeg.models.tagger.tokens import TokenModel
from structeg.text.tags import OUTSIDE, Span


class KnownReader:
    """Reads the argument `known` into labelled sentences, one entry for each input in order."""

    def __init__(self, model: Model, known: Iterable[object], count: int) -> None:
        if isinstance(known, str | Mapping) or not isinstance(known, Iterable) or len(known := list(known)) != count:
            raise InputError(f"known must be a list with an entry for each of the {count} inputs, got {known!r:.60}")
        self.model = model
        self.origin = Examples("known", known)
        self._entries = iter(self.origin)

    def of_tokens(self, inputs: Inputs, length: int) -> Sentence | None:
        """Read the next entry for a sentence of tokens: a tag or an arc for each, or spans."""
        if not (entry := self._next()):
            return None
        sentence = Sentence(inputs, self.origin.number, length, origin=self.origin)
        if not isinstance(self.model, TokenModel):
            self.model.check_can_keep()
            if len(entry) != length:
                raise self.origin.error(f"there are {length} words but {len(entry)} arcs")
            arcs = [arc if isinstance(arc, list) else [arc] for arc in entry]
            sentence.arcs = [read_arc(self.origin, [*arc, None, None][:3], n, length) for n, arc in enumerate(arcs, 1)]
        elif any(map(_is_span, entry)):
            self._set_spans(sentence, self._spans(entry))
        else:
            layout = Layout(unknown_label="" if UNKNOWN in self.model.labels else UNKNOWN)
            RecordParser(self.origin, layout, Purpose.KEEP).add_labels(sentence, {"tags": entry})
        return sentence

    def of_text(self, text: str) -> Iterator[Sentence]:
        """Read the next entry's spans of characters, and give the text's sentences, cut around those."""
        layout = replace(self.model.layout, offsets="characters")
        whole = Text(text, is_open=True)
        marks = located(whole, [Mark(*span) for span in self._spans(self._next())], layout, self.origin)
        blanks = [mark for mark in marks if mark.label == OUTSIDE]
        entities = [mark for mark in marks if mark.label != OUTSIDE]
        for sentence in sentences_of(whole, entities, layout, self.origin, Purpose.KEEP):
            sentence.origin = self.origin
            sentence.labels = self.model.in_scheme(sentence.labels)
            tokens = enumerate(sentence.source_as(Excerpt).tokens if blanks else ())
            self._set_blank(
                sentence, [t for t, (_, start, end) in tokens if any(a < end and start < b for a, b, *_ in blanks)]
            )
            yield sentence

    def _next(self) -> list[object]:
        entry = next(self._entries)
        if isinstance(entry, Iterable) and not isinstance(entry, str | Mapping):
            entry = [(item.start, item.end, item.label) if hasattr(item, "confidence") else item for item in entry]
        return [] if entry is None else self.origin.as_list(plain(entry), "known labels")

    def _spans(self, entry: list[object]) -> list[Span]:
        if wrong := [item for item in entry if not _is_span(item)]:
            raise self.origin.error(f'a span must be (start, end, type), such as (0, 3, "PER"), got {wrong[0]!r:.60}')
        return [(start, end, OUTSIDE if kind is None else tidy_label(kind)) for start, end, kind in entry]  # type: ignore[misc, has-type]

    def _set_spans(self, sentence: Sentence, spans: list[Span]) -> None:
        if wrong := [span for span in spans if not 0 <= span[0] < span[1] <= sentence.length]:
            raise self.origin.error(f"the span {wrong[0]} does not lie within the {sentence.length} tokens")
        set_spans(sentence, [span for span in spans if span[2] != OUTSIDE], is_open=True)
        sentence.labels = self.model.in_scheme(sentence.labels)
        self._set_blank(sentence, [t for begin, end, kind in spans if kind == OUTSIDE for t in range(begin, end)])

    def _set_blank(self, sentence: Sentence, tokens: list[int]) -> None:
        """Say that these tokens are in no entity."""
        if tokens:
            if any(sentence.labels[t] is not None for t in tokens):
                raise self.origin.error(f"a span of the type {OUTSIDE}, which means no entity, overlaps an entity")
            sentence.hints = replace(sentence.hints, blank=tuple(sorted(set(tokens))))


def _is_span(item: object) -> bool:
    kinds = Integral, Integral, str | None
    return isinstance(item, list) and len(item) == len(kinds) and all(map(isinstance, item, kinds))
