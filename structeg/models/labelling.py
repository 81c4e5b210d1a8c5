"""`structeg label` reads a batch of sentences, predicts and writes, in constant memory."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from structeg.errors import InputError, option
from structeg.io import files
from structeg.io.formats.base import Format
from structeg.io.formats.column_checks import ColumnFormat
from structeg.io.formats.json_items import json_line, with_verdict
from structeg.io.formats.prose import BratFormat, ProseFormat, RawFormat, raw_sentences
from structeg.io.formats.records import JsonFormat
from structeg.io.sentences import (
    EntityTable,
    Prediction,
    ProseInputs,
    Purpose,
    Reason,
    Sentence,
    as_they_arrive,
    file_batches,
    in_documents,
    words_in,
)
from structeg.models.base import Extras, Model
from structeg.models.explanation import spans_of
from structeg.models.reading import DataReader, checked_for
from structeg.models.ruling import put_under, texts_of, verdicts_by_text, warn_of_broken
from structeg.text.prose import Prose, cut_prose
from structeg.text.rules import NO_VERDICT, Rules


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
        self._reasons: list[Reason] = []  # of the entities that have yet to be written
        name = reader.layout.format
        is_prose = isinstance(reader, RawFormat | ProseFormat)
        has_records = isinstance(reader, JsonFormat) and not details.is_plain
        self.as_json = details.json or details.explain or has_records or isinstance(reader, RawFormat)
        wants_best_entities = (self.as_json or is_prose) and not details.min_confidence
        self.extras = Extras(wants_best_entities, details.confidence and not is_prose, details.nbest)
        if (any(self.extras) or details.min_confidence) and not model.has_extras:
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
        if not isinstance(reader, RawFormat):
            for sentences, predictions in mapped(self._predicted, sentence_batches(model, reader, self.details.rules)):
                yield self._written(sentences, predictions)
            yield [self.ending()]
        elif self.details.rules:
            yield [self._ruled_prose(reader)]
        else:
            for prose, table, reasons in mapped(self._in_prose, reader.read_prose(model.reads_documents)):
                yield [reader.write_prose(prose, table, reasons)]

    def labelled(self, sentences: Sequence[Sentence]) -> Iterator[str]:
        """Give each sentence's output."""
        return self._written(*self._predicted(sentences))

    def _predicted(self, sentences: Sequence[Sentence]) -> tuple[Sequence[Sentence], Iterable[Prediction]]:
        details = self.details
        inputs = [sentence.inputs for sentence in sentences]
        known = sentences if details.keep or details.rules else None
        least = details.min_confidence
        annotated = self.model.annotate(inputs, known, self.extras)
        if (details.nbest or details.keep) and not (details.rules or details.explain or least):
            return sentences, annotated  # These are large, so they are made as they are written.
        predictions = list(annotated)
        if details.rules:
            verdicts = verdicts_by_text(sentences, (prediction.spans for prediction in predictions))
            for sentence, prediction in zip(sentences, predictions):
                prediction.verdict = NO_VERDICT if sentence.ruled is None else verdicts[sentence.ruled]
        if least:
            for prediction, entities in zip(predictions, self.model.likely_entities(inputs, least, known)):
                prediction.entities = entities
        if details.explain:
            asked = [spans_of(prediction.entities) for prediction in predictions]
            for prediction, explanations in zip(predictions, self.model.explanations(inputs, asked, known)):
                prediction.reasons = [why.as_json() for why in explanations]
        return sentences, predictions

    def _written(self, sentences: Sequence[Sentence], predictions: Iterable[Prediction]) -> Iterator[str]:
        for sentence, prediction in zip(sentences, predictions):
            prediction.shows_confidence = self.details.confidence
            self._reasons += prediction.reasons
            if not self.as_json:
                yield self.reader.write(sentence, prediction)
            elif (record := self.reader.as_json(sentence, prediction)) is not None:
                for number, reason in enumerate(self._reasons):
                    record["entities"][number] |= reason
                self._reasons.clear()
                yield json_line(with_verdict(record, prediction.verdict))

    def _in_prose(self, prose: Prose) -> tuple[Prose, EntityTable, list[Reason]]:
        """Find the entities in a block of raw text, and their reasons if those are wanted."""
        if not (self.details.explain or self.details.min_confidence):
            return *entities_in(self.model, prose), []
        self.model.checked(prose.words.strings[:1])  # It may need more than words.
        inputs = ProseInputs(prose, self.model.reads_documents)
        sentences, predictions = self._predicted([Sentence(one, 0, len(words_in(one))) for one in inputs])
        return prose, *_as_table(sentences, list(predictions))

    def _ruled_prose(self, reader: RawFormat) -> str:
        """Return the output for a file of raw text, which the rules see whole."""
        text = "".join(reader.blocks())
        sentences = sentences_for(self.model, raw_sentences([text], reader.layout.cutting))
        if not sentences:
            warn_of_broken([(reader.lines.name, self.details.rules.broken_by([], []))])
            return ""
        put_under(self.details.rules, sentences, reader.lines.name)
        predictions = list(self._predicted(sentences)[1])
        (prose,) = cut_prose([text], reader.layout.cutting, False, np.array([0, len(text)]))
        return reader.write_prose(prose, *_as_table(sentences, predictions), predictions[0].verdict)

    def ending(self) -> str:
        return "" if self.as_json else self.reader.ending()


def _as_table(sentences: Sequence[Sentence], predictions: Sequence[Prediction]) -> tuple[EntityTable, list[Reason]]:
    table = EntityTable.of([one.entities for one in predictions], [sentence.length for sentence in sentences])
    return table, [reason for one in predictions for reason in one.reasons]


def sentences_for(model: Model, cut: Iterable[Sentence]) -> list[Sentence]:
    """Check the sentences of one raw text for the model, and give them their document if it reads that."""
    sentences = list(cut)
    for sentence in sentences:
        sentence.inputs = model.checked(sentence.words)
    return list(in_documents(sentences)) if model.reads_documents else sentences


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
            for text in batch:
                if rules and (isinstance(reader, ProseFormat) or any(sentence.length for sentence in text)):
                    put_under(rules, text, text[0].place)
            yield list(chain.from_iterable(batch))
