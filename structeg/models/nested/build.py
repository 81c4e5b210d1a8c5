"""Builds a model of nested entities from labelled sentences."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.lines import Notices
from structeg.io.sentences import Sentence, in_documents
from structeg.limits import WIDEST_ENTITY
from structeg.linear.features import Features
from structeg.linear.scorer import Scorer
from structeg.models.nested.evidence import span_scores
from structeg.models.nested.model import NestedTagger, SpanScores
from structeg.models.tagger.build import dense_inputs, features_for, resources_for, shown, tagging_for
from structeg.models.tagger.evidence import check_types
from structeg.models.tagger.tokens import marked_spans
from structeg.models.training_set import BuildInputs, MatrixSet, label_set
from structeg.structures.evidence import Evidence
from structeg.structures.nested.corpus import NestedTexts
from structeg.structures.nested.structure import NestedSpans
from structeg.text import nesting
from structeg.text.tags import Span

# These were chosen on the dev data of LitBank and of CoNLL-2003.
_INSIDE = 0.6
_SPANS_AT_PAR = 20  # for each entity, at which a miss costs as much as a wrong span
_ENCODER_SPANS_AT_PAR = 75  # An encoder knows words that training never saw, so it misses fewer.
_MOST_MISSED_COST = 6.0
_COVERED = 0.995  # of the entities, by the greatest width. Wider spans cost time, and are seldom found.
_WIDTHS = 8, 32  # the least and the most that the data can choose


def build(given: BuildInputs) -> MatrixSet:
    """Choose the widths and the types from the data, learn the attributes, and make the training set."""
    sentences = given.sentences
    options = given.options
    tagging = tagging_for(given)
    if tagging.scheme is None:
        raise InputError(f"{given.name} has plain labels, and nested entities need spans or tags such as B-PER")
    resources = resources_for(given, tagging)
    if resources.context:
        sentences = list(in_documents(sentences))
    inputs = [sentence.inputs for sentence in sentences]
    features, _ = features_for(inputs[0], given, resources)
    if not isinstance(features, Features) or features.tables["steps"].templates:
        raise InputError("nested entities need words, and templates for single labels")

    marked = [marked_spans(sentence, tagging) for sentence in sentences]
    if not any(marked):
        raise InputError(f"{given.name}: no sentence has an entity")
    widest = options.max_width or _widest(marked)
    gold = _trainable(sentences, marked, widest, given.is_quiet)
    labels = label_set([[kind for _, _, kind in spans] for spans in marked], given.name)
    depth = max(1 + len(given.layout.inner_columns), *(len(nesting.layers(spans)) for spans in gold))
    model = NestedTagger(labels, tagging, features, SpanScores(widest, min(depth, WIDEST_ENTITY), _INSIDE), resources)
    model.encoder = given.encoder
    model.scores.inputs, dense = dense_inputs(given, resources, inputs)

    matrix, texts = model.prepare(inputs, gold, options.min_count or 1, dense)
    model.weights = np.zeros(model.shape)
    at_par = _SPANS_AT_PAR if given.encoder is None else _ENCODER_SPANS_AT_PAR
    texts = texts._replace(missed_cost=options.missed_cost or _missed_cost(sentences, marked, widest, at_par))
    scorer = NestedScorer(matrix, texts, model.weights)
    summary = f"nested entities of up to {widest} tokens, missed_cost {texts.missed_cost:g}; {shown(labels, 'type')}"
    check_types(sentences, labels)
    evidence = {}
    for i, sentence in enumerate(sentences):
        if sentence.is_incomplete:
            scores = span_scores(sentence, gold[i], tagging, labels, widest)
            evidence[i] = Evidence(scores, (scores < 0) - texts.missed_cost * (scores > 0))
    return MatrixSet(
        model, scorer, sentences, evidence, labels_summary=summary, evidence_needs_general_route=True, spans=gold
    )


def _widest(marked: Sequence[Sequence[Span]]) -> int:
    widths = [end - begin for spans in marked for begin, end, _ in spans]
    return int(np.clip(np.quantile(widths, _COVERED, method="higher"), *_WIDTHS))


def _missed_cost(sentences: Sequence[Sentence], marked: Sequence[Sequence[Span]], widest: int, at_par: int) -> float:
    """Choose what a miss costs. It is the dearer, the rarer entities are among all spans."""
    lengths = np.array([sentence.length for sentence in sentences])
    rarity = _count_spans(lengths, widest).sum() / sum(map(len, marked))
    return float(np.clip(np.sqrt(rarity / at_par), 1.0, _MOST_MISSED_COST).round(1))


def _trainable(
    sentences: Sequence[Sentence], marked: Sequence[Sequence[Span]], widest: int, is_quiet: bool
) -> list[list[Span]]:
    """Keep the spans that nest and are narrow enough, and say how many are left out, and why."""
    notices = Notices()
    gold = []
    for sentence, spans in zip(sentences, marked):
        narrow = [span for span in spans if span[1] - span[0] <= widest]
        kept, doubled, crossing = nesting.nested(narrow)
        left_out = {
            f"entities of over {widest} tokens, the max_width, cannot be learned or found": len(spans) - len(narrow),
            "entities that share their span with one of another type do not train the model": len(doubled),
            "entities that cross a longer or an earlier one do not train the model": len(crossing),
        }
        for message, count in left_out.items():
            for _ in range(count):
                notices.add(message, sentence.place)
        gold.append(kept)
    if not is_quiet:
        notices.log()
    return gold


class NestedScorer(Scorer[NestedTexts]):
    """Gives the scores as `NestedSpans`, with one for each span. So it has more duals than the fused route."""

    def structure(self, ids: Array, blocks: list[Tensor]) -> NestedSpans:
        firsts, lasts, inner = blocks[0].unbind(2)
        widths = blocks[1][:, None, :, 0]
        lengths = self.sizes(0, ids)
        ends = np.minimum(np.arange(lengths.max())[:, None] + np.arange(widths.shape[2]), lengths.max() - 1)
        inner = inner * self.corpus.inside
        running = inner.cumsum(1)
        spans = (firsts + inner - running)[:, :, None] + (lasts + running)[:, self.tensor(ends)] + widths
        return NestedSpans(
            spans,
            self.tensor(lengths),
            flat=self.corpus.flat,
            missed_cost=self.corpus.missed_cost,
            backend=self.backend,
        )

    def gold(self, ids: Array) -> Tensor:
        return self.padded(self.corpus.labels, self.corpus.starts, ids)[..., : self.sizes(1, ids).max()].long()

    def dual_sizes(self) -> Array:
        return _count_spans(np.diff(self.corpus.starts), self.corpus.labels.shape[1]) * self.corpus.choices


def _count_spans(lengths: Array, widest: int) -> Array:
    """Count the spans of up to `widest` tokens in sentences of these lengths."""
    widths = np.minimum(lengths, widest)
    return lengths * widths - widths * (widths - 1) // 2
