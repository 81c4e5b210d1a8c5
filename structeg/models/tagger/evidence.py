"""Turns a sentence's incomplete tags into the log-evidence [T,K] for a tagger's states.

In the kernels, `legal` is bools [K + 2, K]: the transitions, then start and end.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from structeg.arrays import Array
from structeg.io.sentences import Sentence
from structeg.kernels.jit import kernel
from structeg.kernels.vectors import aligned, combine, padded
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import count_rows, most_rows, open_table, score
from structeg.models.tagger.chain import ChainModel
from structeg.structures.chain.corpus import Chains, constrain, decode, workspace
from structeg.structures.evidence import Evidence
from structeg.text.hints import Choice, rest_of
from structeg.text.metrics import definite_tags

_FITTING_STEPS = 100
# The least factor that fits a pair of tokens. Probabilities that break the scheme would drive it to 0.
_SMALLEST = 1e-12


class EvidenceReader:
    def __init__(self, tagger: ChainModel) -> None:
        self.tagger = tagger
        self.tagging = tagger.tagging
        self.count = len(tagger.states)
        self.legal = np.ascontiguousarray(tagger.legal[1:, : self.count] == 0)
        self.kinds = [self.tagging.role(state)[1] for state in tagger.states]
        self.prices = np.where(np.array(tagger.states) == self.tagging.outside, tagger.missed_cost, 1.0)
        self._numbers = {state: k for k, state in enumerate(tagger.states)}
        self._rows: dict[object, Array] = {None: np.zeros(self.count)}

    def scores(self, sentence: Sentence, opens_outside: bool = False) -> Array:
        """Return log-evidence [T,K], which is −inf where the labels rule a state out.

        With `opens_outside`, a token outside the marked chunks may be in a further one.
        """
        hints = sentence.hints
        if self.tagging.scheme is not None and (hints.exact or None not in sentence.labels):
            scores = self._of_chunks(sentence, opens_outside)
        else:
            scores = np.array([self._row(sentence, t, opens_outside) for t in range(sentence.length)])
        for t, choice in hints.choices.items():
            scores[t] = self._of_choice(sentence, choice)
        if hints.blank:
            scores[list(hints.blank)] += self._of_label(sentence, self.tagging.outside)
        for begin, end, kind in hints.rejected:
            if sentence.labels[begin] is None:
                first = self.tagger.state_tagging.of_spans([(0, end - begin, kind)], end - begin)[0]
                scores[begin, [k for k, state in enumerate(self.tagger.states) if state == first]] = -math.inf
        if (stuck := first_impossible(scores, self.legal)) >= 0:
            scheme = self.tagging.scheme
            raise sentence.error(f"no legal {scheme} sequence of the model's tags fits these, at token {stuck + 1}")
        return scores

    def to_hold(self, sentence: Sentence) -> Array:
        """Return the evidence of tags that a prediction must keep. Illegal ones are refused, not mended."""
        tags = sentence.labels
        if sentence.untagged:
            raise sentence.error("two known spans overlap, which only a model of nested entities allows")
        if None not in tags and (legal := self.tagging.convert(sentence.whole_tags)) != tags:
            token = next(t for t, pair in enumerate(zip(tags, legal), 1) if len(set(pair)) > 1)
            raise sentence.error(f"no legal {self.tagging.scheme} sequence has these tags, at token {token}")
        return self.scores(sentence)

    def for_training(self, sentence: Sentence) -> Evidence:
        """Return the evidence with its costs. If every token has one tag or probabilities, those are the gold."""
        scores = self.scores(sentence)
        is_allowed = scores > -math.inf
        soft = [t for t, choice in sentence.hints.choices.items() if isinstance(choice, Mapping)]
        if not soft or (is_allowed.sum(1) > 1).sum() > len(soft):
            return Evidence(scores, ~is_allowed * self.prices)
        probabilities = np.exp(scores)
        fitted = fitted_potentials(probabilities, self.legal, _FITTING_STEPS)
        return Evidence(fitted, (1 - probabilities) * self.prices, is_fixed=True)

    def judged(self, sentence: Sentence, predicted: Sequence[str]) -> tuple[Array, list[float]]:
        """Return the tokens whose predicted label the annotation judges, and for each how likely that is right."""
        tags = list(definite_tags(sentence.labels, self.tagging, sentence.hints))
        explicit = self.tagging.explicit().convert([tag or self.tagging.outside for tag in tags])
        right = {}
        for t, tag in enumerate(tags):
            if isinstance(choice := sentence.hints.choices.get(t), Mapping):
                right[t] = self._shares(choice).get(predicted[t], 0.0)
            elif tag is not None and None in tags[max(t - 1, 0) : t + 2]:  # In IOB1 it may then stand for two labels.
                right[t] = float(predicted[t] in self.tagging.explicit_forms(tag))
            elif tag is not None:
                right[t] = float(predicted[t] == explicit[t])
        return np.array(list(right), np.int64), list(right.values())

    def _of_chunks(self, sentence: Sentence, opens_outside: bool) -> Array:
        """Return the evidence where the chunks' edges are known, so that no neighbour carries one on."""
        outside = self.tagging.outside
        spans = self.tagging.spans([outside if label is None else label for label in sentence.labels])
        states = self.tagger.state_tagging.convert([label or outside for label in sentence.labels])
        unmarked = self._unmarked(sentence, opens_outside)
        scores = np.array([self._rows[None] if label is None else unmarked for label in sentence.labels])
        for begin, end, kind in spans:
            if missing := [state for state in states[begin:end] if state not in self._numbers]:
                lacking = f"tag {missing[0]}" if kind in self.kinds else f"type {kind!r}"
                raise sentence.error(f"the model has no {lacking}")
            scores[begin:end] = -math.inf
            scores[range(begin, end), [self._numbers[state] for state in states[begin:end]]] = 0.0
        for begin, end, _ in spans:
            if begin:
                scores[begin - 1, ~self.tagger.separate[:, self._numbers[states[begin]]]] = -math.inf
            if end < len(scores):
                scores[end, ~self.tagger.separate[self._numbers[states[end - 1]]]] = -math.inf
        return scores

    def _row(self, sentence: Sentence, t: int, opens_outside: bool) -> Array:
        label = sentence.labels[t]
        if label == self.tagging.outside and self.tagging.scheme is not None:
            return self._unmarked(sentence, opens_outside)
        if label is None or self.tagging.scheme not in ("IOB1", "IOE1"):
            return self._of_label(sentence, label)
        beside = t - 1 if self.tagging.scheme == "IOB1" else t + 1
        neighbour = sentence.labels[beside] if 0 <= beside < sentence.length else None
        return self._of_label(sentence, label, continues=self.tagging.inside(neighbour or "") == label)

    def _unmarked(self, sentence: Sentence, opens_outside: bool) -> Array:
        key = "unmarked", () if opens_outside else sentence.hints.types
        if key not in self._rows:
            marked = self.kinds if key[1] is None else key[1]
            is_outside = np.array(self.tagger.states) == self.tagging.outside
            self._rows[key] = np.where(is_outside | ~np.isin(self.kinds, marked), 0.0, -math.inf)
        return self._rows[key]

    def _of_label(self, sentence: Sentence, label: str | None, continues: bool = False) -> Array:
        """Return one label's evidence. In IOB1 and IOE1, an I may be at an edge unless it `continues` a chunk."""
        key = (label, True) if continues else label
        if key not in self._rows:
            names = [label] if continues else self.tagging.explicit_forms(str(label))
            fits = np.isin(self.tagger.label_of, [n for n, name in enumerate(self.tagger.labels) if name in names])
            if not fits.any():
                raise sentence.error(f"the model has no tag {label!r:.40}")
            self._rows[key] = np.where(fits, 0.0, -math.inf)
        return self._rows[key]

    def _of_choice(self, sentence: Sentence, choice: Choice) -> Array:
        if not isinstance(choice, Mapping):
            return np.max([self._of_label(sentence, label) for label in choice], 0)
        if self.tagging.scheme in ("IOB1", "IOE1"):
            raise sentence.error(f"probabilities need a scheme such as IOB2, and not {self.tagging.scheme}")
        shares = self._shares(choice)
        return np.max([self._of_label(sentence, label) + math.log(share) for label, share in shares.items()], 0)

    def _shares(self, given: Mapping[str, float]) -> Mapping[str, float]:
        """Return probabilities that add up to 1. What is left of 1 belongs to O, if there is such a label."""
        rest = rest_of(given)
        outside = self.tagging.outside
        if rest and outside in self.tagger.labels:
            return {**given, outside: given.get(outside, 0.0) + rest}
        return {label: share / (1 - rest) for label, share in given.items()}


def check_types(sentences: Sequence[Sentence], kinds: Sequence[str]) -> None:
    for sentence in sentences:
        if unseen := set(sentence.hints.types or ()).difference(kinds):
            raise sentence.error(f"types names {min(unseen)!r:.40}, which is not the type of any chunk in the data")


@kernel
def first_impossible(evidence: Array, legal: Array) -> int:
    """Return the first token that no legal sequence gets past, or −1."""
    length, count = evidence.shape
    reached = np.zeros((length, count), np.bool_)
    for t in range(length):
        is_possible = False
        for k in range(count):
            if evidence[t, k] > -np.inf and (t < length - 1 or legal[count + 1, k]):
                reached[t, k] = t == 0 and legal[count, k]
                if t > 0:
                    for j in range(count):
                        reached[t, k] |= reached[t - 1, j] and legal[j, k]
                is_possible |= reached[t, k]
        if not is_possible:
            return t
    return -1


@kernel
def fitted_potentials(probabilities: Array, legal: Array, steps: int) -> Array:
    """Find potentials under which the legal sequences give each token these probabilities, or nearly.

    Sinkhorn's iteration finds each pair's joint distribution as a(j) · legal(j, k) · b(k), and the chain is their
    product over the probabilities of its inner tokens.
    """
    length, count = probabilities.shape
    potentials = np.log(probabilities)
    factors = np.empty((2, count))
    for t in range(length - 1):
        factors[1] = probabilities[t + 1]
        for step in range(2 * steps):
            side = step % 2
            for j in range(count):
                mass = 0.0
                if probabilities[t + side, j]:
                    for k in range(count):
                        mass += factors[1 - side, k] * (legal[k, j] if side else legal[j, k])
                factors[side, j] = probabilities[t + side, j] / min(max(mass, _SMALLEST), 1 / _SMALLEST)
        for side in range(2):
            for j in range(count):
                if probabilities[t + side, j]:
                    potentials[t + side, j] += np.log(factors[side, j] / probabilities[t + side, j])
    return potentials


@kernel
def best_given(matrix: FeatureMatrix, chains: Chains, weights: Array, evidence: Array) -> None:
    """Decode all chains into their `labels`, with the evidence of all their tokens added."""
    examples = len(chains.starts) - 1
    most = most_rows(matrix, np.arange(examples))
    table = open_table(matrix, weights)
    work = workspace(chains, most)
    parts = aligned(most, padded(matrix.columns))
    constraints = aligned(most, padded(matrix.columns))
    for i in range(examples):
        rows = count_rows(matrix, i)
        score(matrix, i, min(i + 1, examples - 1), table, 0.0, parts[:rows])
        constrain(chains, i, constraints[:rows])
        combine(parts, 1.0, constraints, 1.0, parts[:rows])
        for token in range(chains.starts[i], chains.starts[i + 1]):
            for k in range(matrix.columns):
                parts[token - chains.starts[i], k] += evidence[token, k]
        decode(chains, i, parts[:rows], work)
