"""Lets a sentence's words carry the document around them, for models that read it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from structeg.io.formats.base import Inputs, Sentence
from structeg.limits import LONGEST_CONTEXT


@dataclass(eq=False)
class Document:
    words: list[str]
    starts: list[int]  # of its sentences, and then its length


class InDocument(list[str]):
    """A sentence's words, which are those of its `document` from `begin` on."""

    document: Document
    begin: int


def linked(inputs: Sequence[Inputs]) -> list[Inputs]:
    """These sentences as one document. A long one is cut into several."""
    sentences = [Sentence(one, None, 0, len(one[0]), opens_document=not n) for n, one in enumerate(inputs)]
    return [sentence.inputs for sentence in in_documents(sentences)]


def in_documents(sentences: Iterable[Sentence]) -> Iterator[Sentence]:
    """The sentences with their words as `InDocument`. Those before the first mark of a document stand alone."""
    held: list[Sentence] | None = None
    words = 0
    try:
        for sentence in sentences:
            if sentence.stands_alone:
                yield from _link(held or [])
                held = None
            elif sentence.opens_document or (held and words + sentence.length > LONGEST_CONTEXT):
                yield from _link(held or [])
                held = []
                words = 0
            if held is None:
                yield sentence
                continue
            held.append(sentence)
            words += max(sentence.length, len(held) > LONGEST_CONTEXT)
            if sentence.closes_document:
                yield from _link(held)
                held = None
    except ValueError:  # The sentences before a bad one are given first.
        yield from _link(held or [])
        raise
    yield from _link(held or [])


def _link(sentences: list[Sentence]) -> list[Sentence]:
    document = Document([], [0])
    for sentence in sentences:
        words = InDocument(sentence.inputs[0])
        words.document = document
        words.begin = len(document.words)
        document.words += words
        document.starts.append(len(document.words))
        sentence.inputs = [words, *sentence.inputs[1:]]
    return sentences
