"""Groups a reader's sentences into batches for prediction, in constant memory."""

import queue
import threading
from collections.abc import Iterable, Iterator

from structeg.errors import InputError
from structeg.io.formats.base import Sentence

_BATCH_TOKENS = 40_000
_READ_AHEAD = 1024  # sentences of a stream


def file_batches(sentences: Iterable[Sentence]) -> Iterator[list[Sentence]]:
    """The sentences before a bad one are given before its error is raised."""
    batch: list[Sentence] = []
    tokens = 0
    try:
        for sentence in sentences:
            batch.append(sentence)
            tokens += sentence.length + 1
            if tokens >= _BATCH_TOKENS:
                yield batch
                batch = []
                tokens = 0
    except InputError:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def stream_batches(sentences: Iterable[Sentence]) -> Iterator[list[Sentence]]:
    """A batch holds only what has arrived, so a pipe can ask for one sentence at a time. A thread does the waiting."""
    arrived: queue.Queue[Sentence | Exception] = queue.Queue(_READ_AHEAD)

    def read() -> None:
        try:
            for sentence in sentences:
                arrived.put(sentence)
            arrived.put(EOFError())
        except Exception as error:
            arrived.put(error)

    def at_hand() -> Iterator[Sentence]:
        while not isinstance(item := arrived.get(), Exception):
            yield item
            if arrived.empty():
                return
        endings.append(item)

    endings: list[Exception] = []
    threading.Thread(target=read, daemon=True).start()
    while not endings:
        yield from file_batches(at_hand())
    if not isinstance(endings[0], EOFError):
        raise endings[0]
