"""Answers a call from Python on whole texts, each of which is a string or one sentence's inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice, pairwise, repeat, starmap
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from structeg.errors import InputError
from structeg.io.examples import Examples
from structeg.io.formats.annotations import Excerpt, in_characters
from structeg.io.formats.prose import raw_sentences
from structeg.io.sentences import Entity, Inputs, Sentence, file_batches
from structeg.models.base import Known, Model, RankedEntities, per_token
from structeg.models.explanation import Asked, Explanation, Explanations, span_of, spans_of
from structeg.models.known import KnownReader
from structeg.models.labelling import entities_in, sentences_for
from structeg.models.ruling import Ruled, put_under, verdict_on, warn_of_broken
from structeg.models.tagger.tokens import TokenModel
from structeg.structures.derivations import Edges, best_derivations, only
from structeg.text.prose import BLOCK, cut_prose, in_blocks
from structeg.text.rules import Rules
from structeg.text.sentences import Passage
from structeg.text.tags import Span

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
                found = [text.joined(entities) for text, entities in self._with_results(model.entities)]
                return _warning_of_broken(found) if rules else found
            if all(map(isinstance, texts, repeat(str))):
                return _entities_in_strings(model, cast(list[str], texts))
            in_strings = iter(_entities_in_strings(model, [text for text in texts if isinstance(text, str)]))
            batches = model.batches([text for text in texts if not isinstance(text, str)])
            in_tokens = chain.from_iterable(model.mapped(lambda batch: model.entities(*batch), batches))
            return [next(in_strings if isinstance(text, str) else in_tokens) for text in texts]

    def likely(self, least: float) -> list[list[Entity]]:
        """Return the spans that are likely enough. Under rules, the verdict is that on the best prediction."""
        model = self.model

        def with_best(inputs: Sequence[Inputs], known: Known) -> list[tuple[list[Entity], Sequence[Span]]]:
            best = (model.as_prediction(one).spans for one in model.predict(inputs, known))
            return list(zip(model.likely_entities(inputs, least, known), best))

        if not self.rules:
            results = self._with_results(lambda inputs, known: model.likely_entities(inputs, least, known))
            return [text.placed(entities) for text, entities in results]
        found = []
        for text, pairs in self._with_results(with_best):
            verdict = verdict_on(self.rules, text.sentences, [best for _, best in pairs])
            found.append(Ruled(text.placed([entities for entities, _ in pairs]), verdict))
        return _warning_of_broken(found)

    def explained(self, spans: Iterable[object] | None) -> list[list[Explanation]]:
        """Explain the spans that are asked about in each text, or else its entities."""
        model = self.model
        if spans is not None and (not isinstance(spans, Sequence) or len(spans) != len(self.texts)):
            raise InputError(f"spans must be a list with an entry for each of the {len(self.texts)} texts")
        found = Explanations()
        for number, (text, entities) in enumerate(self._with_results(model.entities)):
            wanted: list[tuple[int, Asked]]
            if spans is None:
                wanted = [(n, span_of(entity)) for n, row in enumerate(entities) for entity in row]
            else:
                wanted = Examples("spans", ()).checking(partial(text.asked, model), spans[number], number + 1)
            asked: list[list[Asked]] = [[] for _ in text.sentences]
            for n, span in wanted:
                asked[n].append(span)
            inputs = [sentence.inputs for sentence in text.sentences]
            held = [sentence if sentence.ruled else None for sentence in text.sentences]
            results = list(map(iter, model.explained_in_batches(inputs, asked, held)))
            found.append(Explanations(text.placed_explanation(n, next(results[n])) for n, _ in wanted))
        return found

    def ranked(self, count: int) -> list[Any]:
        """Return the best sets of entities of each text, with their probabilities."""
        found = []
        for text, rankings in self._with_results(lambda inputs, held: self.model.ranked_entities(inputs, count, held)):
            if self.rules and self.model.ranks_whole_texts and text.length:
                readings = [([entities for entities, _ in shares], shares[0][1]) for shares in zip(*rankings)]
            else:
                readings = _best_combinations(rankings, count)
            ranked: list[Any] = [(text.joined(entities), probability) for entities, probability in readings]
            found.append(Ruled(ranked, ranked[0][0].verdict) if self.rules else ranked)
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
            cut = reader.of_text(text) if reader else raw_sentences([text], model.layout.cutting)
            sentences = sentences_for(model, cut)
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

    def placed(self, found: Sequence[list[Entity]]) -> list[Entity]:
        """Join its sentences' entities. In a string their places then count characters."""
        return [self._placed(n, entity) for n, entities in enumerate(found) for entity in entities]

    def joined(self, found: Sequence[list[Entity]]) -> list[Entity]:
        """Return a prediction's entities in their places, with the verdict of any rules."""
        if not self.rules:
            return self.placed(found)
        return Ruled(self.placed(found), verdict_on(self.rules, self.sentences, list(map(spans_of, found))))

    def placed_explanation(self, sentence: int, why: Explanation) -> Explanation:
        rival = [self._placed(sentence + shift, entity) for shift, entity in zip(why._sentences, why.rival)]
        return replace(why, entity=self._placed(sentence, why.entity), rival=rival)

    def asked(self, model: Model, spans: object) -> list[tuple[int, Asked]]:
        """Return each of a user's spans as its sentence's number and the tokens that it touches there."""
        if not isinstance(spans, list | tuple):
            raise InputError(f"each text needs a list of (start, end) or (start, end, type), got {spans!r:.60}")
        assert isinstance(model, TokenModel)
        found = []
        for span in spans:
            span = span_of(span) if isinstance(span, Entity) else span
            if not (
                isinstance(span, list | tuple)
                and len(span) in (2, 3)
                and all(isinstance(x, Integral) for x in span[:2])
            ):
                raise InputError(f"a span must be (start, end) or (start, end, type), got {span!r:.60}")
            start, end = span[:2]
            kind = span[2] if len(span) == 3 else None
            if kind is not None and kind not in model.types:
                raise InputError(f"the model has no type {kind!r:.40}")
            touched = [
                (n, t)
                for n, sentence in enumerate(self.sentences)
                for t, (first, last) in enumerate(self._places(sentence))
                if max(first, start) < min(last, end)
            ]
            size = len(self.given) if isinstance(self.given, str) else self.length
            if not touched or touched[0][0] != touched[-1][0] or start < 0 or end > size:
                raise InputError(f"the span from {start} to {end} must have tokens, and lie within one sentence")
            found.append((touched[0][0], (touched[0][1], touched[-1][1] + 1, kind)))
        return found

    def _places(self, sentence: Sentence) -> Iterable[tuple[int, int]]:
        if isinstance(sentence.source, Passage | Excerpt):
            return [token[1:] for token in sentence.source.tokens]
        return pairwise(range(sentence.length + 1))

    def _placed(self, sentence: int, entity: Entity) -> Entity:
        source = self.sentences[sentence].source
        if not (isinstance(self.given, str) and isinstance(source, Passage | Excerpt)):
            return entity
        start, end, label, confidence = in_characters(entity, source.tokens)
        return Entity(self.given[start:end], label, start, end, confidence)


def _warning_of_broken(found: list[Any]) -> list[Any]:
    warn_of_broken((place_of(number), result.broken) for number, result in enumerate(found, 1) if result.broken)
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
    return [([entities for entities, _ in readings], math.prod(p for _, p in readings)) for readings in chosen]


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
