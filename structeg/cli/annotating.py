"""Writes the sentences that a person should look at next: those that the model is least sure of, and the suspects."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from structeg.errors import InputError
from structeg.io.formats.annotations import Excerpt, usual_counting
from structeg.io.formats.base import Format
from structeg.io.formats.json_items import json_line
from structeg.io.formats.prose import SpanFormat
from structeg.io.layout import Layout
from structeg.io.sentences import (
    Purpose,
    Sentence,
)
from structeg.io.state import Json
from structeg.models.base import Model, per_token
from structeg.models.explanation import spans_of
from structeg.models.labelling import Details, Labeller, sentence_batches
from structeg.models.ruling import as_text
from structeg.models.suspects import Suspect
from structeg.text.offsets import Counting
from structeg.text.rules import Rules
from structeg.text.tags import Span
from structeg.text.tokens import Token


class _Item(NamedTuple):
    """A sentence, or all the sentences of a tool's record."""

    uncertainty: float
    reader: Format
    sentences: list[Sentence]


def least_sure(model: Model, readers: Iterable[Format], count: int, details: Details) -> Iterator[str]:
    """Give the output for the `count` least sure items, the least sure first. It holds no more at a time."""
    items = chain.from_iterable(_items(model, reader) for reader in readers)
    writer = None
    for item in heapq.nlargest(count, items, key=lambda item: item.uncertainty):
        if model.has_extras and item.reader.has_words and not isinstance(item.reader, SpanFormat):
            yield _for_doccano(model, item, details)
            continue
        if writer is None or not hasattr(item.reader, "items"):  # The items of JSON files share one array.
            writer = Labeller(model, item.reader, details)
        text = "".join(writer.labelled(item.sentences))
        yield text.rstrip("\n") + "\n\n" if item.reader.layout.format in ("conllu", "crfsuite") else text
    if writer is not None:
        yield writer.ending()


def _items(model: Model, reader: Format) -> Iterator[_Item]:
    """Give a reader's sentences, or a tool's whole records, each with its uncertainty."""
    if reader.has_vectors:
        raise InputError("--least-sure ranks sentences; for signals, use the model's uncertainty in Python")
    held: list[Sentence] = []
    surprise = 0.0
    for batch in sentence_batches(model, reader, Rules()):
        known = batch if reader.purpose is Purpose.KEEP else None
        for sentence, more in zip(batch, model.surprises([sentence.inputs for sentence in batch], known)):
            held.append(sentence)
            surprise += more
            if isinstance(reader, SpanFormat) and not sentence.closes_document:
                continue
            if length := sum(sentence.length for sentence in held):
                yield _Item(per_token(surprise, length), reader, held)
            held = []
            surprise = 0.0


def _for_doccano(model: Model, item: _Item, details: Details) -> str:
    (sentence,) = item.sentences
    (entities,) = model.entities([sentence.inputs], item.sentences if details.keep else None)
    text, spans = _in_offsets(sentence, item.reader.layout, spans_of(entities))
    meta = {"file": item.reader.lines.name, "line": sentence.line, "uncertainty": round(item.uncertainty, 6)}
    return json_line({"text": text, "label": spans, "meta": meta})


def suspect_lines(suspects: Iterable[Suspect], layout: Layout) -> Iterator[str]:
    """Write suspects for doccano, with the suggested spans as labels and the given ones in `meta`.

    The suspects in one annotated text share a line with all of that text, whose spans can replace the old ones.
    """
    by_text: dict[int, list[Suspect]] = {}
    for suspect in suspects:
        source = suspect._source.source
        by_text.setdefault(id(source.whole if isinstance(source, Excerpt) else suspect), []).append(suspect)
    for group in by_text.values():
        first = group[0]
        is_excerpt = isinstance(first._source.source, Excerpt)
        record, more = _in_whole_text(group) if is_excerpt else _in_sentence(first, layout)
        meta = {"place": first._source.place, "line": first.line, "sentence": first.sentence}
        yield json_line(record | {"meta": meta | {"doubt": round(first.doubt, 3)} | more})


def _in_sentence(suspect: Suspect, layout: Layout) -> tuple[Json, Json]:
    """Return a suspect's record, and what its `meta` says of the given spans."""
    sentence = suspect._source
    if not isinstance(sentence.inputs[0], list):  # It has attributes, and no words.
        sentence = replace(sentence, inputs=[list(suspect.words)])
    _, given, suggested = suspect._picture
    text, spans = _in_offsets(sentence, layout, suggested)
    return {"text": text, "label": spans}, {"given": _in_offsets(sentence, layout, given)[1]}


def _in_whole_text(suspects: Sequence[Suspect]) -> tuple[Json, Json]:
    """Return the same for the suspects in one text. Its other sentences keep their spans."""
    whole = suspects[0]._source.source_as(Excerpt).whole
    given = [mark[:3] for mark in whole.marks if not mark.is_rejected]
    spans = given
    doubted = []
    for suspect in suspects:
        tokens = suspect._source.source_as(Excerpt).tokens
        first, last = tokens[0].start, tokens[-1].end
        spans = [span for span in spans if span[1] <= first or span[0] >= last]
        spans += _in_characters(tokens, suspect._picture[2])
        doubted.append(whole.text[first:last])
    record = {**whole.identity, "text": whole.text, "label": _counted(whole.text, whole.counting, sorted(spans))}
    return record, {"given": _counted(whole.text, whole.counting, given), "doubted": doubted}


def _in_offsets(sentence: Sentence, layout: Layout, spans: Sequence[Span]) -> tuple[str, list[list[object]]]:
    """Return a sentence's text, and these spans of its tokens with the offsets that its tool counts."""
    text, tokens = as_text(sentence)
    return text, _counted(text, usual_counting(layout), _in_characters(tokens, spans))


def _in_characters(tokens: Sequence[Token], spans: Sequence[Span]) -> list[Span]:
    return [(tokens[begin].start, tokens[end - 1].end, kind) for begin, end, kind in spans]


def _counted(text: str, counting: Counting, spans: Sequence[Span]) -> list[list[object]]:
    places = counting.counted(text, [place for span in spans for place in span[:2]])
    return [[start, end, kind] for start, end, (_, _, kind) in zip(places[::2], places[1::2], spans)]
