"""`structeg label` reads a batch of sentences, predicts and writes, in constant memory. Or it picks the least sure."""

import heapq
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from structeg.errors import InputError, option
from structeg.io import files
from structeg.io.formats.annotations import in_characters, usual_counting
from structeg.io.formats.base import Format
from structeg.io.formats.column_checks import ColumnFormat
from structeg.io.formats.json_items import json_line, with_broken
from structeg.io.formats.prose import BratFormat, ProseFormat, RawFormat, SpanFormat, raw_sentences
from structeg.io.formats.records import JsonFormat
from structeg.io.sentences import (
    EntityTable,
    Prediction,
    ProseInputs,
    Purpose,
    Sentence,
    as_they_arrive,
    file_batches,
    in_documents,
    linked,
)
from structeg.models.base import Extras, Model, per_token
from structeg.models.reading import DataReader, checked_for
from structeg.models.ruling import as_text, broken_by_text, put_under, texts_of, warn_of_broken
from structeg.text.prose import Prose, cut_prose
from structeg.text.rules import Rules


@dataclass(frozen=True)
class Details:
    """What `label` was asked for, beyond the best prediction in the input's own format."""

    confidence: bool = False
    nbest: int | None = None
    json: bool = False
    keep: bool = False
    rules: Rules = field(default_factory=Rules)

    @property
    def is_plain(self) -> bool:
        return not (self.confidence or self.nbest or self.json)


class Labeller:
    """Predicts for one file's sentences, and writes each back in the file's format or as JSON Lines."""

    def __init__(self, model: Model, reader: Format, details: Details) -> None:
        """Refuse the details for which the model has no answer, or the format no place."""
        self.model = model
        self.reader = reader
        self.details = details
        name = reader.layout.format
        is_prose = isinstance(reader, RawFormat | ProseFormat)
        has_records = isinstance(reader, JsonFormat) and not details.is_plain
        self.as_json = details.json or has_records or isinstance(reader, RawFormat)
        self.extras = Extras(self.as_json or is_prose, details.confidence and not is_prose, details.nbest)
        if any(self.extras) and not model.has_extras:
            raise InputError(f"--confidence, --nbest and --json are for taggers, and this model's task is {model.kind}")
        if is_prose and details.nbest:
            raise InputError(f"--nbest needs tokens, which the format {name} does not have")
        if self.as_json or details.is_plain:
            return
        if model.kind == "nested" and not is_prose:
            raise InputError(f"for nested entities, the format {name} has no place for that; add --json")
        if not (isinstance(reader, ColumnFormat) if details.nbest else reader.takes_notes):
            raise InputError(f"the format {name} has no place for that; add --json")

    def output(self) -> Iterator[Iterable[str]]:
        """Give the whole file's output, batch by batch."""
        model = self.model
        reader = self.reader
        mapped = map if reader.lines.is_stream else model.mapped  # A pipe must not wait for more input.
        if isinstance(reader, RawFormat) and self.details.rules:
            yield from self._ruled_prose(reader)
            return
        if isinstance(reader, RawFormat):
            for prose, entities in mapped(partial(entities_in, model), reader.read_prose(model.reads_documents)):
                yield [reader.write_prose(prose, entities)]
            return
        for sentences, predictions in mapped(self._predicted, sentence_batches(model, reader, self.details.rules)):
            yield self._written(sentences, predictions)
        yield [self.ending()]

    def labelled(self, sentences: Sequence[Sentence]) -> Iterator[str]:
        """Give each sentence's output."""
        return self._written(*self._predicted(sentences))

    def _predicted(self, sentences: Sequence[Sentence]) -> tuple[Sequence[Sentence], Iterable[Prediction]]:
        inputs = [sentence.inputs for sentence in sentences]
        if self.details.rules:
            ruled = list(self.model.annotate(inputs, sentences, self.extras))
            broken = broken_by_text(sentences, (prediction.spans for prediction in ruled))
            warn_of_broken((text.place, names) for text, names in broken.items())
            for sentence, prediction in zip(sentences, ruled):
                prediction.broken = () if sentence.ruled is None else broken[sentence.ruled]
            return sentences, ruled
        predictions = self.model.annotate(inputs, sentences if self.details.keep else None, self.extras)
        is_large = self.details.nbest or self.details.keep  # Then they are made as they are written.
        return sentences, predictions if is_large else list(predictions)

    def _written(self, sentences: Sequence[Sentence], predictions: Iterable[Prediction]) -> Iterator[str]:
        for sentence, prediction in zip(sentences, predictions):
            prediction.shows_confidence = self.details.confidence
            if not self.as_json:
                yield self.reader.write(sentence, prediction)
            elif (record := self.reader.as_json(sentence, prediction)) is not None:
                yield json_line(with_broken(record, prediction.broken))

    def _ruled_prose(self, reader: RawFormat) -> Iterator[list[str]]:
        """Give the output for a file of raw text, which the rules see whole."""
        model = self.model
        rules = self.details.rules
        text = "".join(reader.blocks())
        sentences = list(raw_sentences([text], model.layout.cutting))
        put_under(rules, sentences, reader.lines.name)
        inputs = [model.checked(sentence.words) for sentence in sentences]
        entities = model.entity_table(linked(inputs) if model.reads_documents else inputs, sentences)
        broken = rules.broken_by([], [])
        lines = []
        for prose in cut_prose([text], model.layout.cutting, False, np.array([0, len(text)])):
            quotes = prose.between(prose.starts[entities.begins], prose.ends[entities.ends - 1])
            broken = rules.broken_by(entities.labels, list(quotes))
            lines.append(reader.write_prose(prose, entities, broken))
        warn_of_broken([(reader.lines.name, broken)])
        yield lines

    def ending(self) -> str:
        return "" if self.as_json else self.reader.ending()


def entities_in(model: Model, prose: Prose) -> tuple[Prose, EntityTable]:
    if not prose.offset:
        model.checked(prose.words.strings[:1])  # It may need more than words.
    return prose, model.entity_table(ProseInputs(prose, model.reads_documents))


def label(model: Model, data_reader: DataReader, source: str, details: Details, output: str | None = None) -> None:
    """Write the input with predictions to standard output, or to files in the folder `output`."""
    if output is not None:  # It refuses before it has written anything.
        files.check_local(output)
        for reader in data_reader.unlabelled(model, source):
            files.check_replaceable(_target(Labeller(model, reader, details), source, Path(output)), files.NEW)
    for number, reader in enumerate(data_reader.unlabelled(model, source, details.keep)):
        if not number and (not details.is_plain or isinstance(reader, RawFormat)):
            warn_if_uncalibrated(model)
        if output is not None:
            _write_file(Labeller(model, reader, details), source, Path(output))
        elif isinstance(reader, BratFormat) and os.path.isdir(source) and not details.json:
            raise InputError(f"brat has a file for each text; give --output FOLDER, or {option('data.format')} raw")
        else:
            for text in Labeller(model, reader, details).output():
                sys.stdout.writelines(text)
                sys.stdout.flush()


def _target(labeller: Labeller, source: str, folder: Path) -> Path:
    """Return the output's path in the folder, which has the input's name and place."""
    read = Path(labeller.reader.lines.name)
    if labeller.reader.lines.is_stream:
        raise InputError("--output takes its names from the input's files, so it cannot serve a pipe")
    path = folder / (read.relative_to(source) if os.path.isdir(source) else read.name)
    if labeller.as_json:
        return path if path.suffix == ".jsonl" else path.with_name(path.name + ".jsonl")
    path = path.with_name(path.name + labeller.reader.output_suffix)
    return path.with_suffix(".ann") if isinstance(labeller.reader, BratFormat) else path


def _write_file(labeller: Labeller, source: str, folder: Path) -> None:
    """Write one input's output into the folder. No file is replaced, since it might hold annotations."""
    target = _target(labeller, source, folder)
    with files.replacing(target, files.NEW) as file:
        for text in labeller.output():
            file.write("".join(text).encode())
    if isinstance(labeller.reader, BratFormat) and not labeller.as_json:
        read = Path(labeller.reader.lines.name)
        if not os.path.lexists(text_copy := target.with_name(read.name)):
            files.write(text_copy, read.read_bytes(), files.NEW)


def warn_if_uncalibrated(model: Model) -> None:
    if model.calibration_warning is not None:
        logging.getLogger("structeg").warning(model.calibration_warning)


def sentence_batches(model: Model, reader: Format, rules: Rules) -> Iterator[list[Sentence]]:
    """Give a reader's sentences in batches, checked for the model, and with their labels if it keeps those.

    Under rules, a batch holds whole texts.
    """
    keeps = reader.purpose is Purpose.KEEP
    if keeps:
        model.check_can_keep()

    def checked(sentence: Sentence) -> Sentence:
        sentence.origin = reader.lines
        if keeps and reader.makes_tags:
            sentence.labels = model.in_scheme(sentence.labels)
        return checked_for(model, reader.lines, sentence)

    sentences: Iterator[Sentence] = map(checked, reader.read())
    if model.reads_documents:
        sentences = in_documents(sentences)
    texts = texts_of(sentences, model.reads_documents) if rules else ([sentence] for sentence in sentences)
    for arrived in as_they_arrive(texts) if reader.lines.is_stream else [texts]:
        for batch in file_batches(arrived, lambda text: sum(sentence.length + 1 for sentence in text)):
            for text in batch if rules else ():
                if isinstance(reader, ProseFormat) or any(sentence.length for sentence in text):
                    put_under(rules, text, text[0].place)
            yield list(chain.from_iterable(batch))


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
    text, tokens = as_text(sentence)
    (entities,) = model.entities([sentence.inputs], item.sentences if details.keep else None)
    found = [in_characters(entity, tokens) for entity in entities]
    counting = usual_counting(item.reader.layout)
    spans = [[*counting.counted(text, [start, end]), label] for start, end, label, _ in found]
    meta = {"file": item.reader.lines.name, "line": sentence.line, "uncertainty": round(item.uncertainty, 6)}
    return json_line({"text": text, "label": spans, "meta": meta})
