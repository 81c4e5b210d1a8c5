"""`structeg label` reads a batch of sentences, predicts and writes, in constant memory."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from structeg.errors import InputError, option
from structeg.io import files
from structeg.io.formats.base import Format
from structeg.io.formats.column_checks import ColumnFormat
from structeg.io.formats.json_items import json_line, with_broken
from structeg.io.formats.prose import BratFormat, ProseFormat, RawFormat, raw_sentences
from structeg.io.formats.records import JsonFormat
from structeg.io.sentences import (
    Entity,
    EntityTable,
    Inputs,
    Prediction,
    ProseInputs,
    Purpose,
    Sentence,
    as_they_arrive,
    file_batches,
    in_documents,
    linked,
)
from structeg.io.state import Json
from structeg.models.base import Extras, Known, Model
from structeg.models.explanation import spans_of
from structeg.models.reading import DataReader, checked_for
from structeg.models.ruling import broken_by_text, broken_in, put_under, texts_of, warn_of_broken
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
    explain: bool = False
    min_confidence: float | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.confidence or self.nbest or self.json or self.explain or self.min_confidence)


class Labeller:
    """Predicts for one file's sentences, and writes each back in the file's format or as JSON Lines."""

    def __init__(self, model: Model, reader: Format, details: Details) -> None:
        """Refuse the details for which the model has no answer, or the format no place."""
        self.model = model
        self.reader = reader
        self.details = details
        self._reasons: list[Mapping[str, object]] = []  # of the entities that have yet to be written
        name = reader.layout.format
        is_prose = isinstance(reader, RawFormat | ProseFormat)
        has_records = isinstance(reader, JsonFormat) and not details.is_plain
        self.as_json = details.json or details.explain or has_records or isinstance(reader, RawFormat)
        self.extras = Extras(self.as_json or is_prose, details.confidence and not is_prose, details.nbest)
        if any(self.extras) and not model.has_extras:
            raise InputError(
                f"--confidence, --nbest, --json and the like are for taggers, and this model's task is {model.kind}"
            )
        if is_prose and details.nbest:
            raise InputError(f"--nbest needs tokens, which the format {name} does not have")
        if self.as_json or details.is_plain:
            return
        if details.min_confidence and not is_prose:
            raise InputError(f"the format {name} has no place for the spans of --min-confidence; add --json")
        if details.min_confidence:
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
            yield [self._ruled_prose(reader)]
            return
        if isinstance(reader, RawFormat):
            for prose, found in mapped(self._in_prose, reader.read_prose(model.reads_documents)):
                yield [reader.write_prose(prose, *found)]
            return
        for sentences, predictions in mapped(self._predicted, sentence_batches(model, reader, self.details.rules)):
            yield self._written(sentences, predictions)
        yield [self.ending()]

    def labelled(self, sentences: Sequence[Sentence]) -> Iterator[str]:
        """Give each sentence's output."""
        return self._written(*self._predicted(sentences))

    def _predicted(self, sentences: Sequence[Sentence]) -> tuple[Sequence[Sentence], Iterable[Prediction]]:
        details = self.details
        inputs = [sentence.inputs for sentence in sentences]
        known = sentences if details.keep or details.rules else None
        annotated = self.model.annotate(inputs, known, self.extras)
        if (details.nbest or details.keep) and not (details.rules or self._revises):
            return sentences, annotated  # These are large, so they are made as they are written.
        predictions = list(annotated)
        if details.rules:
            broken = broken_by_text(sentences, (prediction.spans for prediction in predictions))
            for sentence, prediction in zip(sentences, predictions):
                prediction.broken = () if sentence.ruled is None else broken[sentence.ruled]
        if self._revises:
            for prediction, entities, reasons in zip(predictions, *self._revised(inputs, known)):
                prediction.entities = entities
                prediction.reasons = reasons
        return sentences, predictions

    @property
    def _revises(self) -> bool:
        return self.details.explain or self.details.min_confidence is not None

    def _revised(self, inputs: Sequence[Inputs], known: Known) -> tuple[list[list[Entity]], list[list[Json]]]:
        """Return each sentence's entities under `min_confidence`, and their explanations if those are wanted."""
        model, least = self.model, self.details.min_confidence
        found = model.entities(inputs, known) if least is None else model.likely_entities(inputs, least, known)
        if not self.details.explain:
            return found, [[] for _ in found]
        return found, [
            [why.as_json() for why in own] for own in model.explanations(inputs, list(map(spans_of, found)), known)
        ]

    def _written(self, sentences: Sequence[Sentence], predictions: Iterable[Prediction]) -> Iterator[str]:
        for sentence, prediction in zip(sentences, predictions):
            prediction.shows_confidence = self.details.confidence
            self._reasons += prediction.reasons
            if not self.as_json:
                yield self.reader.write(sentence, prediction)
            elif (record := self.reader.as_json(sentence, prediction)) is not None:
                for entity, reason in zip(record["entities"] if self._reasons else (), self._reasons):
                    entity |= reason
                self._reasons.clear()
                yield json_line(with_broken(record, prediction.broken))

    def _in_prose(self, prose: Prose) -> tuple[Prose, tuple[EntityTable, list[Json]]]:
        if not self._revises:
            return prose, (entities_in(self.model, prose)[1], [])
        self.model.checked(prose.words.strings[:1])  # It may need more than words.
        return prose, self._table(list(ProseInputs(prose, self.model.reads_documents)), None)

    def _table(self, inputs: Sequence[Inputs], known: Known) -> tuple[EntityTable, list[Json]]:
        found, reasons = self._revised(inputs, known)
        return EntityTable.of(found, list(map(self.model.count_tokens, inputs))), list(chain.from_iterable(reasons))

    def _ruled_prose(self, reader: RawFormat) -> str:
        """Return the output for a file of raw text, which the rules see whole."""
        model = self.model
        rules = self.details.rules
        text = "".join(reader.blocks())
        sentences = list(raw_sentences([text], model.layout.cutting))
        put_under(rules, sentences, reader.lines.name)
        inputs = [model.checked(sentence.words) for sentence in sentences]
        inputs = linked(inputs) if model.reads_documents else inputs
        best = [model.as_prediction(one).spans for one in model.predict(inputs, sentences)]
        broken = broken_in(rules, sentences, best)
        warn_of_broken([(reader.lines.name, broken)])
        whole = cut_prose([text], model.layout.cutting, False, np.array([0, len(text)]))  # one block, or none
        return "".join(reader.write_prose(prose, *self._table(inputs, sentences), broken) for prose in whole)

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
