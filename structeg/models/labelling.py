"""Labels a stream of sentences in constant memory."""

import logging
import sys

from structeg.data.formats.base import Format, Sentence
from structeg.errors import InputError
from structeg.models.base import Model, Output
from structeg.models.reading import Reading, within_limit


def label(model: Model, reading: Reading, source: str, output: Output) -> None:
    """Write the input to standard output, with predictions."""
    if output != Output() and model.kind == "tagger" and (model.training or {}).get("calibrated") is False:
        logging.getLogger("structeg").warning("this hinge model had no dev data, so its confidences are not calibrated")
    for reader in reading.readers(model, source, labelled=False):
        _stream(model, reader, output)


def _stream(model: Model, reader: Format, output: Output) -> None:
    waiting: list[Sentence] = []

    def answer() -> None:
        if waiting:
            sentences, waiting[:] = waiting[:], []
            sys.stdout.write(model.render(reader, sentences, output))
            sys.stdout.flush()

    # Whatever has been read is answered before more is waited for, so a pipe can serve one sentence at a time.
    reader.lines.before_read = answer
    try:
        for sentence in reader.read(labelled=False):
            waiting.append(within_limit(model, reader, sentence))
    except InputError:
        answer()
        raise
    answer()
