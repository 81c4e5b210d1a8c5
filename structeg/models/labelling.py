"""`structeg label`: read a batch of sentences, predict, and write, in constant memory."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from structeg.errors import InputError
from structeg.io import files
from structeg.io.batching import file_batches, stream_batches
from structeg.io.documents import in_documents
from structeg.io.formats.annotations import Found
from structeg.io.formats.base import Format, Inputs, Labels, Sentence
from structeg.io.formats.json_items import entity_record, json_line
from structeg.io.formats.prose import BratFormat, ProseFormat, RawFormat
from structeg.models.base import Known, Model, in_characters
from structeg.models.reading import DataReader, checked_for
from structeg.models.registry import kind_named


@dataclass(frozen=True)
class Details:
    """What `label` was asked for, beyond the best prediction in the input's own format."""

    confidence: bool = False
    nbest: int | None = None
    json: bool = False
    keep: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.confidence or self.nbest or self.json)


class Labeller:
    """Predicts for one file's sentences, and writes each back in the file's format."""

    as_json = False  # whether it writes JSON Lines instead

    def __init__(self, model: Model, reader: Format, details: Details) -> None:
        self.model = model
        self.reader = reader
        self.details = details

    def inputs(self, sentences: Sequence[Sentence]) -> tuple[list[Inputs], Known]:
        return [sentence.inputs for sentence in sentences], sentences if self.details.keep else None

    def predict(self, sentences: Sequence[Sentence]) -> Iterable[Labels]:
        return self.model.predict(*self.inputs(sentences))

    def write(self, sentence: Sentence, prediction: Labels) -> str:
        return self.model.write(self.reader, sentence, prediction)

    def ending(self) -> str:
        return "" if self.as_json else self.reader.ending()


class EntityLabeller(Labeller):
    """For the formats of prose, which hold entities by character."""

    def __init__(self, model: Model, reader: Format, details: Details) -> None:
        super().__init__(model, reader, details)
        self.as_json = details.json or isinstance(reader, RawFormat)
        if details.nbest:
            raise InputError(f"--nbest needs tokens, which the format {reader.layout.format} does not have")
        if details.confidence and not (self.as_json or reader.takes_notes):
            raise InputError(f"the format {reader.layout.format} has no place for that; add --json")

    def predict(self, sentences: Sequence[Sentence]) -> Iterator[list[Found]]:
        for sentence, entities in zip(sentences, self.model.entities(*self.inputs(sentences))):
            yield [in_characters(entity, sentence.source.tokens) for entity in entities]

    def write(self, sentence: Sentence, prediction: list[Found]) -> str:
        if not self.as_json or isinstance(self.reader, RawFormat):
            return self.reader.write(sentence, prediction, [] if self.details.confidence else None)
        whole, tokens = sentence.source
        whole.found += prediction
        if tokens:
            return ""
        entities = [entity_record((start, end, kind), whole.text[start:end], p) for start, end, kind, p in whole.found]
        return json_line({"file": self.reader.lines.name, "text": whole.text, "entities": entities})


def label(model: Model, data_reader: DataReader, source: str, details: Details, output: str | None = None) -> None:
    """Write the input with predictions to standard output, or to files in the folder `output`."""
    if output is not None:  # It refuses before it has written anything.
        files.check_local(output)
        for reader in data_reader.unlabelled(model, source):
            files.check_replaceable(_target(labeller_for(model, reader, details), source, Path(output)), files.NEW)
    for number, reader in enumerate(data_reader.unlabelled(model, source, details.keep)):
        if not number and (not details.is_plain or isinstance(reader, RawFormat)):
            warn_if_uncalibrated(model)
        if output is not None:
            _write_file(labeller_for(model, reader, details), source, Path(output))
        elif isinstance(reader, BratFormat) and os.path.isdir(source) and not details.json:
            raise InputError(f"brat has a file for each text; give --output FOLDER, or {reader.lines.prefix}format raw")
        else:
            for text in _labelled(labeller_for(model, reader, details)):
                sys.stdout.writelines(text)
                sys.stdout.flush()


def _labelled(labeller: Labeller) -> Iterator[Iterable[str]]:
    """The output, batch by batch."""
    for sentences in sentence_batches(labeller.model, labeller.reader):
        yield map(labeller.write, sentences, labeller.predict(sentences))
    yield [labeller.ending()]


def _target(labeller: Labeller, source: str, folder: Path) -> Path:
    """It has the input's name and place."""
    read = Path(labeller.reader.lines.name)
    if labeller.reader.lines.is_stream:
        raise InputError("--output takes its names from the input's files, so it cannot serve a pipe")
    path = folder / (read.relative_to(source) if os.path.isdir(source) else read.name)
    if labeller.as_json:
        return path if path.suffix == ".jsonl" else path.with_name(path.name + ".jsonl")
    path = path.with_name(path.name + labeller.reader.output_suffix)
    return path.with_suffix(".ann") if isinstance(labeller.reader, BratFormat) else path


def _write_file(labeller: Labeller, source: str, folder: Path) -> None:
    """No file is replaced, since it might hold someone's annotations."""
    target = _target(labeller, source, folder)
    with files.replacing(target, files.NEW) as file:
        for text in _labelled(labeller):
            file.write("".join(text).encode())
    if isinstance(labeller.reader, BratFormat) and not labeller.as_json:
        read = Path(labeller.reader.lines.name)
        if not os.path.lexists(text_copy := target.with_name(read.name)):
            files.write(text_copy, read.read_bytes(), files.NEW)


def warn_if_uncalibrated(model: Model) -> None:
    if model.calibration_warning is not None:
        logging.getLogger("structeg").warning(model.calibration_warning)


def sentence_batches(model: Model, reader: Format) -> Iterator[list[Sentence]]:
    """With their labels, if the reader keeps those."""
    keeps = reader.lines.keeps
    if keeps:
        model.check_can_keep()

    def checked(sentence: Sentence) -> Sentence:
        sentence.origin = reader.lines
        if keeps and reader.makes_tags:
            sentence.labels = model.own_tags(sentence.labels)
        return checked_for(model, reader.lines, sentence)

    sentences: Iterator[Sentence] = map(checked, reader.read(labelled=keeps))
    if model.reads_documents:
        sentences = in_documents(sentences)
    return stream_batches(sentences) if reader.lines.is_stream else file_batches(sentences)


def labeller_for(model: Model, reader: Format, details: Details) -> Labeller:
    kind = kind_named(model.kind)
    if isinstance(reader, RawFormat | ProseFormat):
        return EntityLabeller(model, reader, details)
    if details.is_plain:
        return Labeller(model, reader, details)
    if kind.detailed_labeller is None:
        raise InputError(f"--confidence, --nbest and --json are for taggers, and this model's task is {model.kind}")
    return kind_named(kind.detailed_labeller).resolve("labeller", "DetailedLabeller")(model, reader, details)
