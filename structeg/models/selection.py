"""`label --least-sure`: the sentences that are most worth annotating next."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from structeg.errors import InputError
from structeg.io.formats.annotations import Excerpt, usual_counting
from structeg.io.formats.base import Format, Sentence
from structeg.io.formats.json_items import json_line
from structeg.io.formats.prose import SpanFormat
from structeg.models.base import Model, in_characters, per_token
from structeg.models.labelling import Details, labeller_for, sentence_batches
from structeg.models.tagger.tokens import TokenModel
from structeg.text.sentences import Passage
from structeg.text.tokens import Token


class _Item(NamedTuple):
    """A sentence, or all the sentences of a tool's record."""

    uncertainty: float
    reader: Format
    sentences: list[Sentence]


def least_sure(model: Model, readers: Iterable[Format], count: int, details: Details) -> Iterator[str]:
    """The output, the least sure first. It holds only `count` items at a time."""
    items = chain.from_iterable(_items(model, reader) for reader in readers)
    writer = None
    for item in heapq.nlargest(count, items, key=lambda item: item.uncertainty):
        if _has_words(model, item.reader) and not isinstance(item.reader, SpanFormat):
            yield _for_doccano(model, item, details)
            continue
        if writer is None or not hasattr(item.reader, "items"):  # The items of JSON files share one array.
            writer = labeller_for(model, item.reader, details)
        text = "".join(map(writer.write, item.sentences, writer.predict(item.sentences)))
        yield text.rstrip("\n") + "\n\n" if item.reader.layout.format in ("conllu", "crfsuite") else text
    if writer is not None:
        yield writer.ending()


def _has_words(model: Model, reader: Format) -> bool:
    return isinstance(model, TokenModel) and not reader.has_attributes


def _items(model: Model, reader: Format) -> Iterator[_Item]:
    if reader.has_vectors:
        raise InputError("--least-sure ranks sentences; for signals, use the model's uncertainty in Python")
    held: list[Sentence] = []
    surprise = 0.0
    for batch in sentence_batches(model, reader):
        known = batch if reader.lines.keeps else None
        for sentence, own in zip(batch, model.surprises([sentence.inputs for sentence in batch], known)):
            held.append(sentence)
            surprise += own
            if isinstance(reader, SpanFormat) and not sentence.closes_document:
                continue
            if length := sum(sentence.length for sentence in held):
                yield _Item(per_token(surprise, length), reader, held)
            held = []
            surprise = 0.0


def _for_doccano(model: Model, item: _Item, details: Details) -> str:
    (sentence,) = item.sentences
    text, tokens = _as_text(sentence)
    (entities,) = model.entities([sentence.inputs], item.sentences if details.keep else None)
    found = [in_characters(entity, tokens) for entity in entities]
    counting = usual_counting(item.reader.layout)
    spans = [[*counting.counted(text, [start, end]), label] for start, end, label, _ in found]
    meta = {"file": item.reader.lines.name, "line": sentence.line, "uncertainty": round(item.uncertainty, 6)}
    return json_line({"text": text, "label": spans, "meta": meta})


def _as_text(sentence: Sentence) -> tuple[str, list[Token]]:
    """As it was written, or else with a space between its tokens."""
    source = sentence.source
    if isinstance(source, Passage | Excerpt):
        first, last = source.tokens[0].start, source.tokens[-1].end
        text = source.text if isinstance(source, Passage) else source.whole.text[first:last]
        return text, [Token(word, start - first, end - first) for word, start, end in source.tokens]
    tokens = []
    start = 0
    for word in sentence.inputs[0]:
        tokens.append(Token(word, start, start + len(word)))
        start += len(word) + 1
    return " ".join(sentence.inputs[0]), tokens
