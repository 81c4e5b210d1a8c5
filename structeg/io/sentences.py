"""Every reader gives a `Sentence`, and every writer takes a `Prediction`.

A stream of sentences is grouped into documents for the models that read those, and into batches in constant memory.
"""

import contextvars
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar, cast

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.lines import Origin
from structeg.limits import LONGEST_CONTEXT
from structeg.text.hints import NO_HINTS, Hints
from structeg.text.prose import Prose
from structeg.text.rules import NO_VERDICT, RuledText, Verdict
from structeg.text.splitting import Written
from structeg.text.tags import IOB2, OUTSIDE, Span, Tagging
from structeg.text.trees import Tree

Columns = list[list[str]]  # the tokens, and then each feature column
Inputs = Sequence[list[str]] | Sequence[Mapping] | Array  # `Columns`, each token's attributes, or a signal [T,D]
Tags = list[str | None]  # None is unknown.
Arc = tuple[int | None, str | None, str]  # a word's head, relation and part of speech. None is unknown.
Reason = Mapping[str, object]  # what `label --explain` adds to an entity's record
Source = TypeVar("Source")
Item = TypeVar("Item")
_BATCH_TOKENS = 40_000
_READ_AHEAD = 1024  # sentences or lines of a stream


class Purpose(Enum):
    """Why some input is read."""

    TRAIN = auto()
    SCORE = auto()
    KEEP = auto()  # Its labels are held fixed, and the rest is predicted.
    LABEL = auto()  # Any labels that it has are ignored.


@dataclass(slots=True)
class Sentence:
    """One example of any kind. Its gold is in `labels`, `tree` or `arcs`, and is empty if it was not read."""

    inputs: Inputs
    line: int  # or the example's number
    length: int
    source: object = None  # what its format needs to write it back
    labels: Tags = field(default_factory=list)
    tree: Tree | None = None
    arcs: Sequence[Arc] = ()
    origin: Origin | None = None  # of a labelled sentence, for messages
    opens_document: bool = False
    closes_document: bool = False  # where that is known before the next one opens
    stands_alone: bool = False  # whether it is in no document, whatever came before it
    weight: float = 1.0  # of its loss
    untagged: Sequence[Span] = ()  # gold spans that tags cannot hold, as they overlap another or cut a token
    hints: Hints = NO_HINTS
    written: Written | None = None  # for a parser to learn how text is split
    ruled: RuledText | None = None  # the text that it is in, if its prediction is to obey rules

    @property
    def words(self) -> list[str]:
        return words_in(self.inputs)

    @property
    def whole_tags(self) -> list[str]:
        """These are its tags, for a caller that has seen that none is unknown."""
        return cast("list[str]", self.labels)

    @property
    def is_incomplete(self) -> bool:
        """Whether some of its tags are unknown, or some types were not marked in it."""
        return None in self.labels or self.hints.types is not None

    @property
    def is_unlabelled(self) -> bool:
        """Whether its gold says nothing."""
        if self.tree is not None or self.hints.choices or self.hints.rejected or self.untagged:
            return False
        nothing = (None, OUTSIDE) if self.hints.types == () else (None,)
        return all(label in nothing for label in self.labels) and all(arc == (None, None, "_") for arc in self.arcs)

    @property
    def place(self) -> str:
        assert self.origin is not None
        return self.origin.place(self.line)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def source_as(self, kind: type[Source]) -> Source:
        """Return its `source`, which its format knows to be of this type."""
        assert isinstance(self.source, kind)
        return self.source


def columns_in(inputs: Inputs) -> Columns:
    """Return the inputs of a model that is known to read words."""
    return cast("Columns", inputs)


def words_in(inputs: Inputs) -> list[str]:
    return cast("Columns", inputs)[0]


def steps_in(inputs: Inputs) -> Array:
    """Return the inputs of a model that is known to read vectors."""
    return cast("Array", inputs)


class Entity(NamedTuple):
    """An entity's `end` is one past its last character or token. `confidence` is the probability of exactly it."""

    text: str
    label: str
    start: int
    end: int
    confidence: float


class EntityTable(NamedTuple):
    """The entities of several sentences, in order. Their places count the tokens of all."""

    begins: Array
    ends: Array
    labels: list[str]
    confidences: Array

    @classmethod
    def of(cls, found: Sequence[Sequence[Entity]], lengths: Sequence[int]) -> "EntityTable":
        """Make the table from the entities of sentences of these lengths."""
        offsets = starts_of(lengths)[:-1].repeat(list(map(len, found)))
        _, labels, begins, ends, confidences = list(zip(*chain.from_iterable(found))) or [()] * 5
        return cls(offsets + np.array(begins, int), offsets + np.array(ends, int), list(labels), np.array(confidences))

    @classmethod
    def joined(cls, tables: Sequence["EntityTable"], starts: Iterable[int]) -> "EntityTable":
        """Join tables whose tokens begin at these places."""
        if len(tables) == 1:
            return tables[0]
        places = [(table.begins + start, table.ends + start) for table, start in zip(tables, starts)]
        labels = [label for table in tables for label in table.labels]
        begins, ends = np.concatenate(places, 1)
        return cls(begins, ends, labels, np.concatenate([table.confidences for table in tables]))


@dataclass(slots=True)
class Prediction:
    """What a model says of one sentence. It has one of `tags`, `nested`, `tree` and `arcs`, and the rest on request."""

    tags: Sequence[str] | None = None
    tagging: Tagging = IOB2  # how the tags mark spans
    nested: Sequence[Span] | None = None
    depth: int = 1  # the columns that nested spans take, in a format that needs the same in every sentence
    tree: Tree | None = None
    arcs: Sequence[tuple[int, str, str]] | None = None
    entities: Sequence[Entity] = ()  # Their places count tokens.
    shows_confidence: bool = False  # whether a format of spans is to write the entities' confidences
    confidences: Array | None = None  # of the tags
    nbest: Sequence[tuple["Prediction", float]] | None = None
    reasons: Sequence[Reason] = ()  # for each entity
    verdict: Verdict = NO_VERDICT  # on its text's prediction

    @property
    def labels(self) -> object:
        """This is whichever it has of tags, nested spans, a tree and arcs."""
        return next(form for form in (self.tags, self.nested, self.tree, self.arcs) if form is not None)

    @property
    def spans(self) -> Sequence[Span]:
        return self.tagging.spans(self.tags or ()) if self.nested is None else self.nested

    @property
    def notes(self) -> list[list[str]]:
        """The confidences as a column of text, in a list that is empty without them."""
        return [] if self.confidences is None else [[f"{confidence:.4f}" for confidence in self.confidences]]


@dataclass(eq=False)
class Document:
    words: list[str]
    starts: list[int]  # of its sentences, and then its length


class InDocument(list[str]):
    """A sentence's words, which are those of its `document` from `begin` on."""

    document: Document
    begin: int


class ProseInputs(Sequence[Inputs]):
    """The inputs of some prose's sentences. A model that can read the `prose` whole spares making each one's list."""

    def __init__(self, prose: Prose, in_documents: bool) -> None:
        self.prose = prose
        self.in_documents = in_documents

    def __len__(self) -> int:
        return len(self.prose.firsts) - 1

    def __getitem__(self, index: int) -> Inputs:  # type: ignore[override]
        return self._inputs[index]

    @cached_property
    def _inputs(self) -> list[Inputs]:
        words = self.prose.listed()
        sentences = [Sentence([words[a:b]], 0, b - a) for a, b in pairwise(self.prose.firsts.tolist())]
        if self.in_documents:
            for begin, end in pairwise(self.prose.documents.tolist()):
                _link(sentences[begin:end])
        return [sentence.inputs for sentence in sentences]


def linked(inputs: Sequence[Inputs]) -> list[Inputs]:
    """Make these sentences one document, so that each sees the others' words. A long one is cut into several."""
    sentences = [Sentence(one, 0, len(words_in(one)), opens_document=n == 0) for n, one in enumerate(inputs)]
    return [sentence.inputs for sentence in in_documents(sentences)]


def in_documents(sentences: Iterable[Sentence]) -> Iterator[Sentence]:
    """Give each sentence its document's words, as `InDocument`. Those before the first document stand alone."""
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
            words += max(sentence.length, 1) if len(held) > LONGEST_CONTEXT else sentence.length  # Empty ones end too.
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
        words = InDocument(sentence.words)
        words.document = document
        words.begin = len(document.words)
        document.words += words
        document.starts.append(len(document.words))
        sentence.inputs = [words, *columns_in(sentence.inputs)[1:]]
    return sentences


def file_batches(items: Iterable[Item], size: Callable[[Item], int], most: int = _BATCH_TOKENS) -> Iterator[list[Item]]:
    """Group sentences or lines into batches by their size. Those before a bad one come before its error is raised."""
    batch: list[Item] = []
    held = 0
    try:
        for item in items:
            batch.append(item)
            held += size(item)
            if held >= most:
                yield batch
                batch = []
                held = 0
    except InputError:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def as_they_arrive(items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """Group the items that have arrived, so that a pipe gets each answer at once. A thread does the waiting."""
    arrived: queue.Queue[Item | Exception] = queue.Queue(_READ_AHEAD)

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
            arrived.put(EOFError())
        except Exception as error:
            arrived.put(error)

    def at_hand() -> Iterator[Item]:
        while not isinstance(item := arrived.get(), Exception):
            yield item
            if arrived.empty():
                return
        endings.append(item)

    endings: list[Exception] = []
    threading.Thread(target=contextvars.copy_context().run, args=[read], daemon=True).start()
    while not endings:
        yield at_hand()
    if not isinstance(endings[0], EOFError):
        raise endings[0]
