"""Explains a tagger's spans. Each reading is the best path under some mask on the tokens' states."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np

from structeg.arrays import Array
from structeg.io.sentences import Entity, Inputs
from structeg.models.base import Known
from structeg.models.explanation import Asked, Explanation, Picture, entity_at, spans_of, summed
from structeg.models.tagger.posterior import Posteriors
from structeg.models.tagger.ruled import RuledChain
from structeg.models.tagger.tokens import NamedTokens

if TYPE_CHECKING:
    from structeg.models.tagger.model import Group, Tagger

Mask = dict[int, Array]  # the states that some tokens may have


def explanations(
    tagger: "Tagger", inputs: Sequence[Inputs], asked: Sequence[Sequence[Asked]], known: Known
) -> list[list[Explanation]]:
    tokens = tagger.named_tokens(inputs)
    found: list[list[Explanation]] = []
    for best, group in tagger.groups(inputs, known or [None] * len(inputs)):
        members = slice(len(found), len(found) + len(group.starts) - 1)
        explainer = _Explainer(tagger, inputs[members], group, best, tokens, members.start)
        found += [[explainer.explain(n, span) for span in spans] for n, spans in enumerate(asked[members])]
    return found


class _Explainer:
    """This explains spans in one sentence, or in one text under rules, from the batch's sentence `first` on."""

    def __init__(
        self, tagger: "Tagger", inputs: Sequence[Inputs], group: "Group", best: Array, tokens: NamedTokens, first: int
    ) -> None:
        self.tagger = tagger
        self.inputs = inputs
        self.group = group
        self.scores = group.scores if isinstance(group, RuledChain) else group
        self.best = best
        self.tokens = tokens
        self.first = first
        self.predicted = tagger.entity_lists(iter(inputs), best, group)

    def explain(self, sentence: int, asked: Asked) -> Explanation:
        tagger = self.tagger
        shift = int(self.group.starts[sentence])
        begin, end = asked[0] + shift, asked[1] + shift
        same = [e for e in self.predicted[sentence] if (e.start, e.end) == asked[:2] and asked[2] in (None, e.label)]
        reading: Array | None
        rival: Array | None
        if same:
            reading, rival = self.best, self._best_under(self._masks_without(begin, end))
        else:
            kinds = tagger.types if asked[2] is None else [asked[2]]
            reading, rival = self._best_under(self._masks_with(begin, end, kinds)), self.best
        ours, theirs = self._entities(reading), self._entities(rival)
        words = self.tokens.words[self.first + sentence]
        impossible = entity_at(words, (asked[0], asked[1], asked[2] or ""), 0.0)
        entity = next((e for e in ours[sentence] if (e.start, e.end) == asked[:2]), impossible)
        if reading is None or rival is None:
            margin, features = math.inf if same else -math.inf, []
        else:
            margin = self.scores.score(reading) - self.scores.score(rival)
            features = summed(self._contributions(reading, rival))
        picture = Picture(words, spans_of(ours[sentence]), spans_of(theirs[sentence]))
        owners = [n - sentence for n, entities in enumerate(theirs) for _ in entities]
        return Explanation(entity, list(chain.from_iterable(theirs)), margin, features, picture, owners)

    def _entities(self, path: Array | None) -> list[list[Entity]]:
        if path is None:
            return [[] for _ in self.inputs]
        return self.tagger.entity_lists(iter(self.inputs), path, self.group)

    def _masks_with(self, begin: int, end: int, kinds: Sequence[str]) -> Iterator[Mask]:
        """Give for each type the mask under which this span is an entity of it."""
        numbers = np.arange(len(self.tagger.states))
        for kind in kinds:
            if (states := self.tagger.states_of_span(kind, end - begin)) is not None:
                mask = {t: numbers == state for t, state in enumerate(states, begin)}
                if begin not in self.group.starts:
                    mask[begin - 1] = self.tagger.separate[:, states[0]]
                if end not in self.group.starts:
                    mask[end] = self.tagger.separate[states[-1]]
                yield mask

    def _masks_without(self, begin: int, end: int) -> Iterator[Mask]:
        """Give masks that together allow every path in which this predicted span is no entity of its type."""
        separate = self.tagger.separate
        numbers = np.arange(len(separate))
        is_of_kind = self.tagger.kind_numbers == self.tagger.kind_numbers[self.best[begin]]
        for t in range(begin, end):
            yield {t: ~is_of_kind}
            for state in numbers[is_of_kind]:
                if t == begin and t not in self.group.starts:
                    yield {t: numbers == state, t - 1: ~separate[:, state]}
                if t + 1 not in self.group.starts:
                    yield {t: numbers == state, t + 1: separate[state] if t + 1 < end else ~separate[state]}

    def _best_under(self, masks: Iterator[Mask]) -> Array | None:
        """Return the best path that one of the masks allows. Under rules, it may break no more than the prediction."""
        best = None
        top = -math.inf
        for mask in masks:
            masked = self.scores.masked(mask)
            free = masked.best_paths()
            if masked.score(free) <= top:  # Rules can only lower the score, so this mask cannot win.
                continue
            path = self.group.best_among(masked) if isinstance(self.group, RuledChain) else free
            if path is not None and (score := masked.score(path)) > top:
                best = path
                top = score
        return best

    def _contributions(self, reading: Array, rival: Array) -> Iterator[tuple[str, float]]:
        """Give the named parts of the difference between two paths' scores."""
        edges = pairwise(self.group.starts.tolist())
        for n, (sentence, (begin, end)) in enumerate(zip(self.scores.each(), edges)):
            ours, theirs = reading[begin:end].tolist(), rival[begin:end].tolist()
            yield from self._of_transitions(sentence, ours, theirs)
            for t, (state, other) in enumerate(zip(ours, theirs)):
                if state == other:
                    continue
                named = []
                for name, value, row in self.tokens.attributes(self.first + n, t):
                    weights = self.tagger.weights_of(row)
                    named.append((name, self.tagger.sharpness * value * (weights[state] - weights[other])))
                yield from self.tokens.with_rest(named, sentence.parts[t, state] - sentence.parts[t, other])

    def _of_transitions(self, sentence: Posteriors, ours: list[int], theirs: list[int]) -> Iterator[tuple[str, float]]:
        """Give the scores of the transitions in which two paths through one sentence differ."""
        names = [*self.tagger.states, "start", "end"]
        steps = zip(pairwise([-2, *ours, -1]), pairwise([-2, *theirs, -1]))
        for t, (our_step, their_step) in enumerate(steps):
            if our_step != their_step:
                for sign, (before, after) in (1, our_step), (-1, their_step):
                    yield f"{names[before]} → {names[after]}", sign * sentence.transition(t, before, after)
