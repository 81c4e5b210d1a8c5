"""Nested entities, scored by the tagger's features at a span's first word, at its last, and at each of its words."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise, repeat
from typing import NamedTuple, Self

import numpy as np

from structeg.arrays import Array, ranges, starts_of
from structeg.errors import InputError
from structeg.io.sentences import Entity, Inputs, Prediction, Sentence, words_in
from structeg.io.state import Json, ModelState, require
from structeg.kernels.jit import kernel
from structeg.kernels.semirings import MAX
from structeg.limits import WIDEST_ENTITY
from structeg.linear import predict
from structeg.linear.features import Features
from structeg.linear.matrix import Block, FeatureMatrix, Items, assemble
from structeg.models.base import Extras, Known, RankedEntities, Weight, in_use, largest, saved_labels
from structeg.models.calibration import Calibration, LogLoss, best_calibration, binary_surprise, evenly_spread
from structeg.models.explanation import Asked, Explanation, entity_at, spans_of
from structeg.models.nested import explain
from structeg.models.nested.evidence import evidence_of, ruled_out
from structeg.models.ruling import note_unruled
from structeg.models.tagger.resources import Resources
from structeg.models.tagger.tokens import LEAST_RIVAL, ROUNDING, LabelOdds, TokenModel
from structeg.structures.nested import corpus, cpu
from structeg.structures.nested.corpus import FACTORS, NestedTexts
from structeg.text import mistakes, nesting
from structeg.text.metrics import Scores, score_spans
from structeg.text.rules import GivenRules, Rules
from structeg.text.tags import Span, Tagging

NO_SPAN = -100
LEAST_MARGINAL = 1e-6
_MOST_CALIBRATED = 12_000  # tokens
_RANKING = Calibration(4.0)  # by which calibration finds a sentence's likeliest spans
_RIVALS = 50  # of those that count. With fewer, the unlikely spans get too much probability.


@dataclass
class SpanScores:
    widest: int
    depth: int  # of the training data's nesting, and so the columns that `label` writes. With 1, sets are flat
    inside: float  # the factor on the scores of a span's words
    inputs: int = 0  # the size of the dense vectors


class SpanInputs(NamedTuple):
    matrix: FeatureMatrix
    texts: NestedTexts


class SpanTable(NamedTuple):
    """The scores [1,T,W,K] of one sentence's spans."""

    scores: Array
    is_flat: bool

    @property
    def layout(self) -> cpu.Layout:
        return np.array([self.scores.shape[1]]), self.is_flat


class NestedTagger(TokenModel[SpanInputs, list[Span]]):
    """The weights' rows are: three for each token attribute, one for each width, three for each dense input.

    Its labels are the entities' types, and a prediction is a list of spans, each before those that lie in it.
    """

    kind = "nested"
    features: Features
    offset = 0.0  # on every span's score, for its probability. It undoes the lean toward recall of a dear miss.

    def __init__(
        self, labels: list[str], tagging: Tagging, features: Features, scores: SpanScores, resources: Resources
    ) -> None:
        self.labels = labels
        self.tagging = tagging
        self.features = features
        self.scores = scores
        self.resources = resources

    @property
    def shape(self) -> tuple[int, int]:
        return FACTORS * (self.token_attributes + self.scores.inputs) + self.scores.widest, len(self.labels)

    @property
    def types(self) -> list[str]:
        return self.labels

    @property
    def width_rows(self) -> slice:
        """The rows of the weights of which every span has exactly one."""
        first = FACTORS * self.token_attributes
        return slice(first, first + self.scores.widest)

    def prepare(
        self,
        inputs: Sequence[Inputs],
        gold: Sequence[Sequence[Span]] | None = None,
        min_count: int | None = None,
        dense: Array | None = None,
    ) -> SpanInputs:
        """Featurise the inputs. With a `min_count`, attributes are learned first. `gold` must nest, and fit."""
        lengths, tokens, _ = self._templated(self.features, inputs, min_count)
        starts = starts_of(lengths)
        labels = self.span_labels(starts, gold or ())
        widths = np.minimum(lengths, self.scores.widest)
        extents = ranges(np.zeros_like(widths), widths).astype(np.int32)
        marks = np.ones_like(lengths) + (0 if gold is None else list(map(len, gold)))
        blocks = [
            Block(lengths, tokens, height=FACTORS),
            Block(widths, Items(np.ones_like(extents), extents), base=FACTORS * self.token_attributes),
            Block(marks, Items.none(marks.sum())),
        ]
        matrix = assemble(blocks, len(self.labels), self._vectors(inputs, dense))
        is_flat = self.scores.depth == 1
        texts = NestedTexts(starts, labels, len(self.labels), gold is not None, is_flat, self.scores.inside, 1.0)
        return SpanInputs(matrix, texts)

    def span_labels(self, starts: Array, gold: Iterable[Sequence[Span]]) -> Array:
        """Lay the sentences' spans out as labels [words, widest], by first word and width less one."""
        labels = np.full((starts[-1], self.scores.widest), NO_SPAN, np.int16)
        numbers = {label: number for number, label in enumerate(self.labels)}
        for start, spans in zip(starts, gold):
            for begin, end, kind in spans:
                labels[start + begin, end - begin - 1] = numbers[kind]
        return labels

    # Prediction.

    def decode(self, prepared: SpanInputs) -> list[list[Span]]:
        matrix, texts = prepared
        texts.labels.fill(NO_SPAN)
        self._decode_into(matrix, texts)
        return [self._spans(texts.labels[begin:end]) for begin, end in pairwise(texts.starts.tolist())]

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[Span]]:
        if known is None:
            return super().predict(inputs)
        tables = (table for batch in self.batches(inputs, known) for table in self.span_tables(*batch))
        return [[] if table is None else self.best_spans(table) for table in tables]

    def entities(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[Entity]]:
        if known is not None:
            return self._entities_by_tables(inputs, known)
        prepared = self.prepare(inputs)  # The corpus's kernels need no table of all spans, and are faster.
        calibration = Calibration(self.sharpness, self.offset)
        found: list[list[Entity]] = [[] for _ in inputs]
        for i, spans in enumerate(self.decode(prepared)):
            if spans:
                parts = predict.potentials(*prepared, i, i + 1, self.weights)
                chances = self._chances(prepared, i, parts, self._places_of(spans), calibration)
                found[i] = list(map(partial(entity_at, words_in(inputs[i])), spans, chances.tolist()))
        return found

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[dict[Span, float]]:
        return [{} if table is None else self._likely_in(table) for table in self.span_tables(inputs, known)]

    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[list[Span], float]]]:
        import torch

        from structeg.structures.contract.base import most_probable
        from structeg.structures.nested.structure import NestedSpans

        def ranked(table: SpanTable) -> list[tuple[list[Span], float]]:
            spans = NestedSpans(torch.from_numpy(table.scores + self.offset), flat=table.is_flat)
            return [(self._spans(labels.numpy()), p) for labels, p in most_probable(spans, count) if p]

        return [[([], 1.0)] if table is None else ranked(table) for table in self.span_tables(inputs, known)]

    def ranked_entities(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[RankedEntities]:
        return [
            [([entity_at(words_in(one), span, chances.get(span, 0.0)) for span in spans], p) for spans, p in ranked]
            for one, ranked, chances in zip(inputs, self.nbest(inputs, count, known), self.marginals(inputs, known))
        ]

    def likely_parts(self, inputs: Sequence[Inputs], least: float, known: Known = None) -> list[dict[Span, float]]:
        marginals = self.marginals(inputs, known)
        return [{span: p for span, p in chances.items() if p >= least * ROUNDING} for chances in marginals]

    def likely_entities(self, inputs: Sequence[Inputs], least: float, known: Known = None) -> list[list[Entity]]:
        return [
            [entity_at(words_in(one), span, chances[span]) for span in nesting.outer_first(chances)]
            for one, chances in zip(inputs, self.likely_parts(inputs, least, known))
        ]

    def label_odds(self, sentences: Sequence[Sentence]) -> list[list[LabelOdds]]:
        found = []
        for sentence, chances in zip(sentences, self.likely_parts([s.inputs for s in sentences], LEAST_RIVAL)):
            gold, judged = self.judged_parts(sentence, list(chances))
            given = {(begin, end): "" for begin, end, _ in judged} | {(begin, end): kind for begin, end, kind in gold}
            choices = []
            for (begin, end), kind in given.items():
                shares = {label: chances.get((begin, end, label), 0.0) for label in self.labels}
                shares[""] = max(1 - sum(shares.values()), 0.0)
                rivals = [(other, p, bool(kind and other)) for other, p in shares.items() if other != kind and p]
                choices.append(LabelOdds(" ".join(sentence.words[begin:end]), kind, shares.get(kind, 0.0), rivals))
            found.append(choices)
        return found

    def explanations(
        self, inputs: Sequence[Inputs], asked: Sequence[Sequence[Asked]], known: Known = None
    ) -> list[list[Explanation]]:
        return explain.explanations(self, inputs, asked, known)

    def span_tables(self, inputs: Sequence[Inputs], known: Known) -> Iterator[SpanTable | None]:
        """Give the scores of each input's spans given what is known of it, or None if it has no words."""
        for table, sentence in zip(self._free_tables(inputs), known or repeat(None)):
            if table is not None and sentence is not None:
                widest, fitting = self.scores.widest, self._fitting(sentence.length)
                evidence = evidence_of(sentence, self.tagging, self.labels, widest, table.is_flat)
                table.scores[0][fitting] += evidence
                if (text := sentence.ruled) is not None:
                    note_unruled(text, [sentence], [self.best_spans(table)])
                    table.scores[0][fitting] += ruled_out(text.rules, sentence, evidence, self.labels, widest)
            yield table

    def best_spans(self, table: SpanTable) -> list[Span]:
        labels = np.full((1, *table.scores.shape[:3]), NO_SPAN)
        uniforms = np.zeros((1, 1, cpu.DRAWS * table.scores.shape[1]))
        cpu.walks(0, 1, table.layout, (table.scores,), MAX, uniforms, np.empty(1), labels)
        return self._spans(labels[0, 0])

    def checked_rules(self, given: GivenRules) -> Rules:
        rules = Rules.of(given, self.labels)
        if others := [rule for rule in rules if rule.form is None]:
            raise InputError(f"nested entities take the rules pattern and one_of, and not {others[0].name}")
        return rules

    def as_prediction(self, predicted: list[Span]) -> Prediction:
        return Prediction(nested=predicted, depth=self.scores.depth)

    def annotate(self, inputs: Sequence[Inputs], known: Known, extras: Extras) -> Iterable[Prediction]:
        if not any(extras):
            return super().annotate(inputs, known, extras)
        predictions = [
            replace(self.as_prediction(spans_of(entities)), entities=entities)
            for entities in self.entities(inputs, known)
        ]
        if extras.nbest:
            for prediction, ranked in zip(predictions, self.nbest(inputs, extras.nbest, known)):
                prediction.nbest = [(self.as_prediction(spans), probability) for spans, probability in ranked]
        return predictions

    # Scores.

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[list[Span]], strict: bool = False) -> Scores:
        pairs = [self._counted(*pair, strict) for pair in zip(sentences, predictions, strict=True)]
        tokens = sum(sentence.length - self.count_unknown(sentence) for sentence in sentences)
        return {"tokens": tokens} | score_spans(pairs)

    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        """Return the log loss of the predicted entities and their likeliest rivals, as far as labels judge them."""
        sentences = evenly_spread(sentences, _MOST_CALIBRATED)
        prepared = self.prepare([sentence.inputs for sentence in sentences])
        cases = []
        for i, (sentence, predicted) in enumerate(zip(sentences, self.decode(prepared))):
            parts = predict.potentials(*prepared, i, i + 1, self.weights)
            places = self._all_places(sentence.length)
            likeliest = np.argsort(-self._chances(prepared, i, parts, places, _RANKING))[:_RIVALS]
            rivals = [(begin, begin + extent + 1, self.labels[k]) for begin, extent, k in places[likeliest].tolist()]
            gold, judged = self._counted(sentence, list(dict.fromkeys([*predicted, *rivals])), strict=False)
            if judged:
                cases.append((i, parts, self._places_of(judged), np.array([span in gold for span in judged])))
        return lambda calibration: sum(
            binary_surprise(self._chances(prepared, i, parts, places, calibration), are_right)
            for i, parts, places, are_right in cases
        )

    def calibrate(self, losses: Sequence[LogLoss], objective: str) -> None:
        self.sharpness, self.offset = best_calibration(losses, objective, with_offset=True)

    def compare(self, sentence: Sentence, prediction: list[Span], strict: bool) -> mistakes.ComparedSentence:
        matches = mistakes.compare(*self._counted(sentence, prediction, strict))
        return mistakes.ComparedSentence(sentence.line, sentence.place, sentence.words, matches)

    def unseen_labels(self, sentences: Sequence[Sentence]) -> list[str]:
        kinds = {kind for sentence in sentences for _, _, kind in self._counted(sentence, [], False)[0]}
        return sorted(kinds - set(self.labels))

    # Weights, saving and loading.

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        found = {}
        for factor, title in enumerate(["first words", "last words", "inner words"]):
            weights = self.weights[factor : FACTORS * self.token_attributes : FACTORS]
            rows, columns = largest(weights, count)
            named = zip(self.features.names("tokens", rows), rows, columns)
            found[title] = [Weight(name, self.labels[k], weights[row, k]) for name, row, k in named]
        return found

    def calibration_settings(self) -> Json:
        return super().calibration_settings() | {"offset": self.offset}

    def feature_settings(self) -> Json:
        return super().feature_settings() | {"form": asdict(self.scores)}

    def _kind_state(self) -> tuple[ModelState, Array]:
        tokens = in_use(self.weights, 0, self.token_attributes, FACTORS)
        state = self._token_state(tokens, np.zeros(0, bool))
        state.settings["form"] = asdict(self.scores)
        rest = np.ones(self.shape[0] - FACTORS * len(tokens), bool)
        return state, np.concatenate([tokens.repeat(FACTORS), rest])

    @classmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        scores: SpanScores = state.setting("form", SpanScores)
        is_sound = 0 < scores.widest <= WIDEST_ENTITY and 0 < scores.depth <= WIDEST_ENTITY and 0 <= scores.inside <= 1
        require(is_sound and scores.inputs >= 0, "its form is out of range")
        tagging, features, resources = cls._from_token_state(state)
        require(isinstance(features, Features) and not features.tables["steps"].templates, "it has other features")
        assert isinstance(features, Features)
        model = cls(saved_labels(state, least=1), tagging, features, scores, resources)
        model.offset = state.setting("offset", float)
        require(abs(model.offset) < 1e3, "its offset is out of range")
        return model

    def _check_encoder(self) -> None:
        self._check_inputs(self.scores.inputs)

    # Internals.

    def _spans(self, labels: Array) -> list[Span]:
        places = np.argwhere(labels >= 0).tolist()
        return nesting.outer_first((i, i + extent + 1, self.labels[labels[i, extent]]) for i, extent in places)

    def _attributes_of(self, inputs: Sequence[Inputs]) -> FeatureMatrix:
        return self.prepare(inputs, dense=np.zeros((0, 0), np.float32)).matrix

    def _free_tables(self, inputs: Sequence[Inputs]) -> Iterator[SpanTable | None]:
        """Give each input's table of scores, with nothing known. It sums as `NestedScorer` does, but without torch."""
        prepared = self.prepare(inputs)
        for i, length in enumerate(np.diff(prepared.texts.starts).tolist()):
            if not length:
                yield None
                continue
            parts = predict.potentials(*prepared, i, i + 1, self.weights)[:, : len(self.labels)] * self.sharpness
            firsts, lasts, inner = (parts[factor : FACTORS * length : FACTORS] for factor in range(FACTORS))
            running = self.scores.inside * np.pad(inner.cumsum(0), [(1, 0), (0, 0)])
            begins, extents = self._fitting(length)
            ends = begins + extents + 1
            of_words = firsts[begins] + lasts[ends - 1] + running[ends] - running[begins]
            scores = np.full((1, length, self.scores.widest, len(self.labels)), -math.inf)
            scores[0, begins, extents] = of_words + parts[FACTORS * length + extents]
            yield SpanTable(scores, self.scores.depth == 1)

    def _fitting(self, length: int) -> tuple[Array, ...]:
        """Return the first word and the width less one of every span in a sentence of this length."""
        return (np.add.outer(range(length), range(self.scores.widest)) < length).nonzero()

    def _likely_in(self, table: SpanTable) -> dict[Span, float]:
        """Return the probabilities of a table's spans, but for the tiny ones."""
        chances = self._chances_in(table)
        is_likely = chances > LEAST_MARGINAL
        pairs = zip(np.argwhere(is_likely).tolist(), chances[is_likely].tolist())
        return {(begin, begin + extent + 1, self.labels[k]): p for (begin, extent, k), p in pairs}

    def _chances_in(self, table: SpanTable) -> Array:
        """Return the probabilities [T,W,K] of all a table's spans."""
        marginals = np.zeros_like(table.scores)
        cpu.marginals(0, 1, table.layout, (table.scores + self.offset,), np.empty(1), (marginals,))
        return marginals[0].clip(max=1.0)

    def _entities_by_tables(self, inputs: Sequence[Inputs], known: Known) -> list[list[Entity]]:
        found: list[list[Entity]] = [[] for _ in inputs]
        for i, table in enumerate(self.span_tables(inputs, known)):
            if table is not None and (spans := self.best_spans(table)):
                chances = self._chances_in(table)[tuple(self._places_of(spans).T)]
                found[i] = list(map(partial(entity_at, words_in(inputs[i])), spans, chances.tolist()))
        return found

    def _chances(self, prepared: SpanInputs, i: int, parts: Array, places: Array, calibration: Calibration) -> Array:
        """Return the probabilities of the spans at these places, from sentence i's uncalibrated scores."""
        parts = parts * calibration.sharpness
        length = prepared.texts.starts[i + 1] - prepared.texts.starts[i]
        parts[FACTORS * length :][: min(length, self.scores.widest)] += calibration.offset
        return _probabilities(prepared.texts, i, parts, np.ascontiguousarray(places))

    def _places_of(self, spans: Sequence[Span]) -> Array:
        """Return each span as its first word, its width less one, and its label's number."""
        return np.array([(begin, end - begin - 1, self.labels.index(kind)) for begin, end, kind in spans])

    def _all_places(self, length: int) -> Array:
        places = np.argwhere(np.ones((length, self.scores.widest, len(self.labels)), bool))
        return places[places[:, 0] + places[:, 1] < length]


@kernel
def _probabilities(texts: NestedTexts, i: int, parts: Array, places: Array) -> Array:
    out = np.empty(len(places))
    corpus.probabilities(texts, i, parts, corpus.workspace(texts, len(parts)), places, out)
    return out
