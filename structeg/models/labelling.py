"""`structeg label`: read a batch of sentences, predict, and write, in constant memory."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from structeg.errors import InputError
from structeg.io.batching import file_batches, stream_batches
from structeg.io.documents import in_documents
from structeg.io.formats.base import Format, Labels, Sentence
from structeg.models.base import Model
from structeg.models.reading import DataReader, checked_for
from structeg.models.registry import kind_named


@dataclass(frozen=True)
class Details:
    """What `label` was asked for, beyond the best prediction in the input's own format."""

    confidence: bool = False
    nbest: int | None = None
    json: bool = False


class Labeller:
    """Predicts for one file's sentences, and writes each back in the file's format."""

    def __init__(self, model: Model, reader: Format) -> None:
        self.model = model
        self.reader = reader

    def predict(self, sentences: Sequence[Sentence]) -> Iterable[Labels]:
        return self.model.predict([sentence.inputs for sentence in sentences])

    def write(self, sentence: Sentence, prediction: Labels) -> str:
        return self.model.write(self.reader, sentence, prediction)


def label(model: Model, data_reader: DataReader, source: str, details: Details) -> None:
    """Write the input to standard output, with predictions."""
    if details != Details():
        warn_if_uncalibrated(model)
    for reader in data_reader.unlabelled(model, source):
        labeller = _labeller(model, reader, details)
        for sentences in _read(model, reader):
            predictions = labeller.predict(sentences)
            sys.stdout.writelines(map(labeller.write, sentences, predictions))
            sys.stdout.flush()


def warn_if_uncalibrated(model: Model) -> None:
    if model.is_uncalibrated:
        logging.getLogger("structeg").warning("this hinge model had no dev data, so its confidences are not calibrated")


def _read(model: Model, reader: Format) -> Iterator[list[Sentence]]:
    sentences: Iterator[Sentence] = (
        checked_for(model, reader.lines, sentence) for sentence in reader.read(labelled=False)
    )
    if model.reads_documents:
        sentences = in_documents(sentences)
    return stream_batches(sentences) if reader.lines.is_stream else file_batches(sentences)


def _labeller(model: Model, reader: Format, details: Details) -> Labeller:
    if details == Details():
        return Labeller(model, reader)
    kind = kind_named(model.kind)
    if kind.detailed_labeller is None:
        raise InputError(f"--confidence, --nbest and --json are for taggers, and this model's task is {model.kind}")
    return kind.resolve("labeller", kind.detailed_labeller)(model, reader, details)
