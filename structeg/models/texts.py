"""Answers a call from Python on whole texts, each of which is a string or one sentence's inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice, repeat, starmap
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from structeg.io.examples import Examples
from structeg.io.formats.annotations import Excerpt, in_characters
from structeg.io.formats.prose import raw_sentences
from structeg.io.sentences import Entity, Inputs, Sentence, file_batches, in_documents
from structeg.models.base import Known, Model, RankedEntities, per_token
from structeg.models.known import KnownReader
from structeg.models.labelling import entities_in
from structeg.models.ruling import Ruled, broken_in, put_under, warn_of_broken
from structeg.structures.derivations import Edges, best_derivations, only
from structeg.text.prose import BLOCK, cut_prose, in_blocks
from structeg.text.rules import Rules
from structeg.text.sentences import Passage

Found = TypeVar("Found")
INPUT = "the input"


def place_of(number: int) -> str:
    """Name one of a call's inputs for a message. They count from 1."""
    return Examples(INPUT, ()).place(number)


class Texts(NamedTuple):
    """These are a call's texts, with what is `known` of each and the rules for all."""

    model: Model
    texts: list[str | Inputs]
    known: Iterable[object] | None
    rules: Rules

    def entities(self) -> list[list[Entity]]:
        model, texts, known, rules = self
        with model.making_objects():
            if rules or known is not None:
                found = [text.joined(own) for text, own in self._with_results(model.entities)]
                return _warning_of_broken(found) if rules else found
            if all(map(isinstance, texts, repeat(str))):
                return _entities_in_strings(model, cast(list[str], texts))
            in_strings = iter(_entities_in_strings(model, [text for text in texts if isinstance(text, str)]))
            batches = model.batches([text for text in texts if not isinstance(text, str)])
            in_tokens = chain.from_iterable(model.mapped(lambda batch: model.entities(*batch), batches))
            return [next(in_strings if isinstance(text, str) else in_tokens) for text in texts]

    def ranked(self, count: int) -> list[Any]:
        """Return the best sets of entities of each text, with their probabilities."""
        found = []
        for text, rankings in self._with_results(lambda inputs, held: self.model.ranked_entities(inputs, count, held)):
            if self.rules and self.model.kind == "tagger" and text.length:  # It has ranked the text as a whole.
                readings = [([entities for entities, _ in shares], shares[0][1]) for shares in zip(*rankings)]
            else:
                readings = _best_combinations(rankings, count)
            ranked: list[Any] = [(text.joined(entities), probability) for entities, probability in readings]
            found.append(Ruled(ranked, ranked[0][0].broken) if self.rules else ranked)
        return _warning_of_broken(found) if self.rules else found

    def uncertainty(self) -> list[float]:
        found = self._with_results(lambda inputs, _: self.model.surprises(inputs))
        return [per_token(sum(surprises), text.length) for text, surprises in found]

    def _with_results(
        self, method: Callable[[Sequence[Inputs], Known], Sequence[Found]]
    ) -> Iterator[tuple["_Text", list[Found]]]:
        """Cut the texts into sentences, and give each with what a method of the model finds for those."""
        reader = None if self.known is None else KnownReader(self.model, self.known, len(self.texts))
        cut = (self._cut(text, number, reader) for number, text in enumerate(self.texts, 1))
        for batch in file_batches(cut, lambda text: text.length + 1):
            sentences = [sentence for text in batch for sentence in text.sentences]
            held = [sentence if sentence.labels or sentence.ruled else None for sentence in sentences]
            smaller = self.model.batches([sentence.inputs for sentence in sentences], held)
            found = chain.from_iterable(starmap(method, smaller))
            yield from ((text, list(islice(found, len(text.sentences)))) for text in batch)

    def _cut(self, text: str | Inputs, number: int, reader: KnownReader | None) -> "_Text":
        model = self.model
        if isinstance(text, str):
            sentences = list(reader.of_text(text) if reader else raw_sentences([text], model.layout.cutting))
            for sentence in sentences:
                sentence.inputs = model.checked(sentence.words)
            sentences = list(in_documents(sentences)) if model.reads_documents else sentences
        else:
            length = model.count_tokens(text)
            labelled = None if reader is None else reader.of_tokens(text, length)
            sentences = [labelled or Sentence(text, 0, length)]
        if self.rules:
            put_under(self.rules, sentences, place_of(number))
        return _Text(text, sentences, self.rules)


class _Text(NamedTuple):
    """One text, cut into sentences."""

    given: str | Inputs
    sentences: list[Sentence]
    rules: Rules

    @property
    def length(self) -> int:
        return sum(sentence.length for sentence in self.sentences)

    def joined(self, found: Sequence[list[Entity]]) -> list[Entity]:
        """Join its sentences' entities. In a string their places then count characters."""
        if isinstance(self.given, str):
            entities = [one for pair in zip(found, self.sentences) for one in _in_text(*pair, self.given)]
        else:
            (entities,) = found
        if not self.rules:
            return entities
        spans = [[(entity.start, entity.end, entity.label) for entity in own] for own in found]
        return Ruled(entities, broken_in(self.rules, self.sentences, spans))


def _warning_of_broken(found: list[Any]) -> list[Any]:
    warn_of_broken((place_of(number), own.broken) for number, own in enumerate(found, 1) if own.broken)
    return found


def _best_combinations(rankings: Sequence[RankedEntities], count: int) -> list[tuple[list[list[Entity]], float]]:
    """Rank the readings of a text whose sentences are independent, from the ranking of each."""

    def edges_of(node: tuple[int, int]) -> Edges:
        """A node is a sentence and the rank of its reading, which is −1 while that is open."""
        sentence, rank = node
        if sentence < 0:
            return only([(number, -1) for number in reversed(range(len(rankings)))])
        if rank >= 0:
            return only()
        return Edges(np.log([max(p, 1e-300) for _, p in rankings[sentence]]), lambda rank: [(sentence, rank)])

    derivations = best_derivations((-1, -1), edges_of, count)
    chosen = ([rankings[sentence][rank] for sentence, rank in nodes if rank >= 0] for _, nodes in derivations)
    return [([entities for entities, _ in own], math.prod(p for _, p in own)) for own in chosen]


def _entities_in_strings(model: Model, texts: Sequence[str]) -> list[list[Entity]]:
    """Find the entities of all the texts together, with a line break after each."""
    edges = [0, *accumulate(len(text) + 1 for text in texts)]
    lines = (piece for text in texts for piece in in_blocks(text + "\n"))
    blocks = map("".join, file_batches(lines, len, BLOCK))
    found: list[list[Entity]] = [[] for _ in texts]
    cut = cut_prose(blocks, model.layout.cutting, model.reads_documents, np.array(edges))
    owner = 0
    for prose, table in model.mapped(partial(entities_in, model), cut):
        starts, ends = prose.starts[table.begins].tolist(), prose.ends[table.ends - 1].tolist()
        for start, end, label, confidence in zip(starts, ends, table.labels, table.confidences.tolist()):
            while edges[owner + 1] <= prose.offset + start:
                owner += 1
            shift = prose.offset - edges[owner]
            found[owner].append(Entity(prose.text[start:end], label, start + shift, end + shift, confidence))
    return found


def _in_text(entities: Sequence[Entity], sentence: Sentence, text: str) -> Iterator[Entity]:
    """Give a sentence's entities with their places in the characters of its text."""
    assert isinstance(sentence.source, Passage | Excerpt)
    for entity in entities:
        start, end, label, confidence = in_characters(entity, sentence.source.tokens)
        yield Entity(text[start:end], label, start, end, confidence)
