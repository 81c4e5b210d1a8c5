"""A dependency parser that scores arcs one by one. A second tagger names the relations."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from structeg.arrays import Array, ranges
from structeg.io.formats.base import Format
from structeg.io.formats.conllu import FIELDS
from structeg.io.formats.treebank import ArcFormat, tag_field
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Arc, Inputs, Prediction, Purpose, Sentence
from structeg.io.state import ModelState
from structeg.linear import bilinear
from structeg.linear.features import Anchors, Features
from structeg.linear.matrix import Block, FeatureMatrix, assemble
from structeg.linear.templates import parse
from structeg.models.base import Known, Weight, in_use, largest
from structeg.models.calibration import Calibration, LogLoss, binary_surprise, evenly_spread
from structeg.models.parsers.base import Parser, Stretches, Tagged, restore_helper
from structeg.models.parsers.splitter import Surface, conllu_of
from structeg.models.tagger.model import Tagger
from structeg.structures.arcs.corpus import Arcs
from structeg.structures.spanning.corpus import CrossingArcs
from structeg.text.metrics import Scores, score_arcs

if TYPE_CHECKING:
    from structeg.structures.contract.base import Structure


Heads = Sequence[int | None]
Link = tuple[int, int]  # a word from 0, and its head from 1
Parse = list[tuple[int, str, str]]  # each word's head, relation and tag
# `word@1` is the tag. h is the head, d the dependent, and c the landmarks between them. Each template comes once with
# the arc's direction, s, and once with its length too, n.
_ARCS = """
    lower[h] word@1[h] lower[d] word@1[d] lower[h]|lower[d] word@1[h]|word@1[d] lower[h]|word@1[d] word@1[h]|lower[d]
    word@1[h]|word@1[d]|number[c] lower[h]|word@1[d]|lower[d-1] word@1[h]|lower[d]|lower[d-1]
    word@1[h]|word@1[d]|lower[d-1] word@1[h]|word@1[d]|lower[d+1] lower[h-1]|word@1[h]|word@1[d]|lower[d-1]
    word@1[h]|word@1[h+1]|word@1[d-1]|word@1[d] word@1[h-1]|word@1[h]|word@1[d-1]|word@1[d]
    word@1[h]|word@1[h+1]|word@1[d]|word@1[d+1] word@1[h-1]|word@1[h]|word@1[d]|word@1[d+1]
    word@1[h]|word@1[h+1]|word@1[d] word@1[h-1]|word@1[h]|word@1[d] word@1[h]|word@1[d-1]|word@1[d]
    word@1[h]|word@1[d]|word@1[d+1] word@1[h]|word@1[d-2]|word@1[d-1]|word@1[d]
"""
# These come with the direction alone.
_FINER_ARCS = """
    suffix3[h]|word@1[h]|word@1[d] word@1[h]|suffix3[d]|word@1[d] shape[h]|shape[d]|word@1[h]|word@1[d]
    lower[h-1]|word@1[h]|word@1[d] word@1[h]|lower[h+1]|word@1[d] word@1[h]|word@1[d]|lower[d-2]
    word@1[h-2]|word@1[h-1]|word@1[h]|word@1[d] word@1[h]|word@1[h+1]|word@1[h+2]|word@1[d]
    word@1[h]|word@1[d]|word@1[d+1]|word@1[d+2] word@1[h]|lower[d]|number[c] lower[h]|word@1[h]|lower[d]|word@1[d]
"""
# `relation_inputs` lists the columns.
RELATION_TEMPLATES = """
    bias lower[0] word@1[0] lower[-1] lower[1] lower@2[0] word@4[0] lower@5[0] lower[0]|word@3[0] word@1[0]|lower@2[0]
    word@1[0]|word@3[0]|word@4[0] word@1[0]|word@3[0]|lower@5[0] lower[0]|lower@2[0] lower@2[0]|lower@5[0]
    word@1[-1]|word@1[0]|word@1[1] lower[0]|word@4[0] suffix3[0]|word@3[0]
    lower@6[0]|word@1[0] word@1[0]|word@3[0]|word@7[0] word@1[0]|word@3[0]|word@4[0]|word@8[0]
    word@1[0]|word@3[0]|word@4[0]|word@9[0] word@1[0]|word@3[0]|word@10[0] lower@11[0]|word@1[0]|word@3[0]
    lower@11[0]|lower@2[0] suffix2@2[0]|word@1[0]|word@4[0] shape[0]|shape@2[0]|word@4[0]
    word@1[0]|word@4[0]|lower@2[0] suffix3[0]|word@1[0]|word@4[0]
"""
_FUNCTION_WORDS = {"ADP", "SCONJ", "PART", "CCONJ", "AUX", "IN", "TO", "CC", "MD"}
_LEFT_DEPENDENTS = 4  # whose tags are read
_MOST_CALIBRATED = 5000  # words
_DISTANCES = [1, 2, 3, 4, 5, 7, 10]


def arc_features(with_finer: bool) -> Features:
    names = [f"{name}|number[{side}]" for name in _ARCS.split() for side in "sn"]
    names += [f"{name}|number[s]" for name in _FINER_ARCS.split() if with_finer]
    return Features({"arcs": parse(" ".join(names), "hdcsn")})


def relation_inputs(words: list[str], tags: list[str], heads: Sequence[int]) -> list[list[str]]:
    """Return the columns that `RELATION_TEMPLATES` read. Heads count from 1."""
    dependents: list[list[int]] = [[] for _ in range(len(words) + 1)]
    for t, head in enumerate(heads):
        dependents[head].append(t)
    left = [[k for k in family if k < t] for t, family in enumerate(dependents[1:])]
    siblings = [pair for family in dependents for pair in pairwise(family)]
    elder = {later: tags[earlier] for earlier, later in siblings}
    younger = {earlier: tags[later] for earlier, later in siblings}
    head_tags = [tags[head - 1] if head else "" for head in heads]
    return [
        words,
        tags,
        [words[head - 1] if head else "" for head in heads],
        head_tags,
        [str(max(-2, min(head - 1 - t, 2))) if head else "root" for t, head in enumerate(heads)],  # the head's side
        [words[family[0]] if family else "" for family in dependents[1:]],
        [words[family[-1]] if family else "" for family in dependents[1:]],
        [" ".join(tags[k] for k in family[:_LEFT_DEPENDENTS]) for family in left],
        [elder.get(t, "") for t in range(len(words))],
        [younger.get(t, "") for t in range(len(words))],
        [head_tags[head - 1] if head else "" for head in heads],
        [next((words[k] for k in reversed(family) if tags[k] in _FUNCTION_WORDS), "") for family in left],
    ]


class ArcInputs(NamedTuple):
    sentences: Sequence[Tagged]
    matrix: FeatureMatrix
    corpus: Arcs | CrossingArcs


class DependencyParser(Parser[ArcInputs, Parse]):
    """The weights' rows are the arcs' attributes, and then those of `linear.bilinear` for an encoder's vectors."""

    kind = "dependency"
    anchors: ClassVar = {"arcs": Anchors(places=2, numbers=3)}
    relations: Tagger
    projective: bool

    @property
    def labels(self) -> list[str]:  # type: ignore[override]
        return self.relations.labels

    @property
    def metric(self) -> str:
        return "uas"

    @property
    def main_score(self) -> str:
        return "las"

    @property
    def shape(self) -> tuple[int, int]:
        size = 0 if self.encoder is None else self.encoder.size
        return len(self.features.tables["arcs"]) + size * (size + 2 * bilinear.OFFSETS), 1

    @classmethod
    def open(cls, lines: Lines, layout: Layout, purpose: Purpose) -> Format:
        return ArcFormat(lines, layout, purpose) if layout.format == "conllu" else super().open(lines, layout, purpose)

    def prepare_tagged(
        self,
        sentences: Sequence[Tagged],
        gold: Array | None = None,
        min_count: int = 1,
        dense: Array | None = None,
        is_known: Array | None = None,
    ) -> ArcInputs:
        """Featurise all arcs. With `gold` heads as `Arcs` holds them, the known ones' attributes are learned."""
        text = self.features.read(sentences, grow=gold is not None)
        table = self.features.tables["arcs"]
        stretches = Stretches(text, sentences)
        words = np.arange(text.lengths.sum())
        firsts = stretches.starts[:-1].repeat(text.lengths)  # for each word, its sentence's first
        lengths = text.lengths.repeat(text.lengths)
        if gold is not None:
            table.learn(text, _anchors(stretches, firsts, (gold + firsts)[is_known], words[is_known]), min_count)
        all_arcs = _anchors(stretches, firsts, words.repeat(lengths), ranges(firsts, lengths))
        if self.encoder is not None and dense is None:
            dense = self.encoder.vectors([sentence[0] for sentence in sentences])
        matrix = assemble([Block(text.lengths**2, table.look_up(text, all_arcs))], None, dense, text.lengths)
        labels = np.zeros(len(words), np.int64) if gold is None else gold
        return ArcInputs(sentences, matrix, (Arcs if self.projective else CrossingArcs)(stretches.starts, labels))

    def decode(self, prepared: ArcInputs) -> list[Parse]:
        sentences, matrix, corpus = prepared
        self._decode_into(matrix, corpus)
        found = corpus.labels.tolist()
        heads = [
            [0 if head == t else head + 1 for t, head in enumerate(found[begin:end])]
            for begin, end in pairwise(corpus.starts.tolist())
        ]
        return self._with_relations(sentences, heads)

    def for_python(self, prediction: Parse) -> list[tuple[int, str]]:
        return [(head, relation) for head, relation, _ in prediction]

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[dict[int, float]]]:
        def by_word(tree: "Structure", count: int) -> list[dict[int, float]]:
            arcs = tree.marginals().arcs[0, :count, :count].reshape(count, count, -1).sum(2)  # over any relations
            return [{0 if h == t else h + 1: p for h, p in enumerate(row)} for t, row in enumerate(arcs.T.tolist())]

        trees = self._distributions(inputs, known)
        return [[] if tree is None else by_word(tree, len(words)) for (words, _), tree in trees]

    def likely_parts(self, inputs: Sequence[Inputs], least: float, known: Known = None) -> list[dict[Link, float]]:
        return [
            {(t, head): p for t, row in enumerate(rows) for head, p in row.items() if p >= least}
            for rows in self.marginals(inputs, known)
        ]

    def judged_parts(self, sentence: Sentence, parts: list[Link]) -> tuple[list[Link], list[Link]]:
        gold = [(t, head) for t, (head, _, _) in enumerate(sentence.arcs) if head is not None]
        return gold, [part for part in parts if sentence.arcs[part[0]][0] is not None]

    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[Parse, float]]]:
        from structeg.structures.contract.base import most_probable

        found: list[list[tuple[Parse, float]]] = []
        for (tagged, tree), sentence in zip(self._distributions(inputs, known), known or repeat(None)):
            if tree is None:
                found.append([([], 1.0)])
                continue
            ranked = most_probable(tree, count)
            parses = self._parses_of(tagged, [labels.numpy() for labels, _ in ranked])
            if sentence is not None:
                parses = [list(map(_keeping, sentence.arcs, parse)) for parse in parses]
            found.append([(parse, p) for parse, (_, p) in zip(parses, ranked)])
        return found

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[Parse], strict: bool = False) -> Scores:
        gold = [[arc[:2] for arc in sentence.arcs] for sentence in sentences]
        scores = score_arcs(gold, list(map(self.for_python, predictions)))
        pairs = [(a[2], b[2]) for s, parse in zip(sentences, predictions) for a, b in zip(s.arcs, parse) if a[2] != "_"]
        return scores | ({FIELDS[tag_field(self.layout)]: sum(a == b for a, b in pairs) / len(pairs)} if pairs else {})

    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        from structeg.models.parsers.scorers import ArcScorer
        from structeg.structures.contract.conditioning import sharpened

        sentences = evenly_spread(sentences, _MOST_CALIBRATED)
        _, matrix, corpus = self.prepare([sentence.inputs for sentence in sentences])
        scorer = ArcScorer(matrix, corpus, self.weights)
        self._decode_into(matrix, corpus)
        cases = []
        right = []
        for i, sentence in enumerate(sentences):
            heads = corpus.labels[corpus.starts[i] : corpus.starts[i + 1]]  # A root is its own head, as in the arcs.
            gold = {t: head - 1 if head else t for t, (head, _, _) in enumerate(sentence.arcs) if head is not None}
            words = np.array(list(gold), np.int64)
            cases.append((scorer.example(i, 1.0), (0, heads[words], words)))
            right += [heads[t] == head for t, head in gold.items()]

        def loss(calibration: Calibration) -> float:
            chances = [sharpened(tree, calibration.sharpness).marginals().arcs.numpy()[arcs] for tree, arcs in cases]
            return binary_surprise(np.concatenate(chances), np.array(right))

        return loss

    def check_can_keep(self) -> None:
        pass

    def as_prediction(self, predicted: Parse) -> Prediction:
        return Prediction(arcs=predicted)

    def written(self, sentence: Sentence, prediction: Prediction) -> str:
        tags = "{}\t_" if FIELDS[tag_field(self.layout)] == "upos" else "_\t{}"
        rows = [f"_\t{tags.format(tag)}\t_\t{head}\t{relation}\t_" for head, relation, tag in prediction.arcs or ()]
        if isinstance(sentence.source, Surface):
            return conllu_of(sentence.source, rows)
        return "".join(f"{t}\t{word}\t{row}\t_\n" for t, (word, row) in enumerate(zip(sentence.words, rows), 1)) + "\n"

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        rows, _ = largest(self.weights[: len(self.features.tables["arcs"])], count)
        arcs = [Weight(name, "arc", self.weights[row, 0]) for name, row in zip(self.features.names("arcs", rows), rows)]
        return {"arcs": arcs, "relations": self.relations.strongest(count)["features"]}

    def _with_relations(self, sentences: Sequence[Tagged], heads: Sequence[list[int]]) -> list[Parse]:
        inputs = [relation_inputs(words, tags, row) for (words, tags), row in zip(sentences, heads)]
        relations = list(map(self._with_root, inputs, heads, self.relations.predict(inputs)))
        return [list(zip(row, names, tags)) for row, names, (_, tags) in zip(heads, relations, sentences)]

    def _with_root(self, inputs: Inputs, heads: list[int], relations: list[str]) -> list[str]:
        """Give the relation named root, if the treebank has one, to the words under the root and to no others."""
        root = next((label for label in self.labels if label.lower() == "root"), None)
        if root is None or len(self.labels) == 1:
            return relations
        if any(head and relation == root for head, relation in zip(heads, relations)):
            (marginals,) = self.relations.marginals([inputs])
            runners_up = [max(row, key=lambda label: (label != root, row[label])) for row in marginals]
            relations = [second if first == root else first for first, second in zip(relations, runners_up)]
        return [relation if head else root for head, relation in zip(heads, relations)]

    def _parses_of(self, tagged: Tagged, trees: Sequence[Array]) -> list[Parse]:
        """Turn the labels of some of a sentence's trees into parses."""
        return self._with_relations([tagged] * len(trees), [heads.tolist() for heads in trees])

    def _free_trees(self, inputs: Sequence[Inputs]) -> Iterator[tuple[Tagged, "Structure | None"]]:
        """Give each sentence with its distribution over trees, or None if it has no words. This needs torch."""
        from structeg.models.parsers.scorers import ArcScorer

        sentences, matrix, corpus = self.prepare(inputs)
        scorer = ArcScorer(matrix, corpus, self.weights)
        for i, tagged in enumerate(sentences):
            yield tagged, scorer.example(i, self.sharpness) if tagged[0] else None

    def _evidence_of(self, arcs: Sequence[Arc]) -> Array:
        return arc_scores([head for head, _, _ in arcs])

    def _distributions(self, inputs: Sequence[Inputs], known: Known) -> Iterator[tuple[Tagged, "Structure | None"]]:
        """Give what `_free_trees` does, with only the trees that agree with the known arcs."""
        from structeg.structures.contract.conditioning import shifted

        for (tagged, tree), sentence in zip(self._free_trees(inputs), known or repeat(None)):
            if tree is not None and sentence is not None:
                tree = shifted(tree, [self._evidence_of(sentence.arcs)])
                if tree.max_score()[0] == -np.inf:
                    kind = "projective tree" if self.projective else "tree"
                    raise sentence.error(f"no {kind} with one root has the known heads")
            yield tagged, tree

    def _kind_state(self) -> tuple[ModelState, Array]:
        kept = in_use(self.weights, 0, len(self.features.tables["arcs"]))
        state = self._state_with_helpers({"projective": self.projective}, {"arcs": kept})
        state.nest("relations", self.relations.state())
        return state, np.concatenate([kept, np.ones(len(self.weights) - len(kept), bool)])

    @classmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        parser = cls()
        parser.projective = state.setting("projective", bool)
        parser._restore_helpers(state)
        parser.relations = restore_helper(state.nested("relations"), columns=len(relation_inputs([], [], [])))
        return parser

    def _check_encoder(self) -> None:
        """Check nothing, since the weights' shape follows from whether it has an encoder."""


def _keeping(given: Arc, found: tuple[int, str, str]) -> tuple[int, str, str]:
    """Return the arc that was found, with the given relation and tag where those are known."""
    _, relation, tag = given
    return found[0], found[1] if relation in (None, "_") else str(relation), found[2] if tag == "_" else tag


def _anchors(stretches: Stretches, firsts: Array, heads: Array, dependents: Array) -> Array:
    """Return the templates' h, d, c, s and n for these arcs. A word that is its own head hangs from the root."""
    side = np.sign(dependents - heads)
    first = firsts[heads]
    is_root = side == 0
    head_places = np.where(is_root, stretches.places[first] - 1, stretches.places[heads])  # The root is in the margin.
    between = stretches.landmarks(
        np.where(is_root, first, np.minimum(heads, dependents) + 1), np.maximum(heads, dependents)
    )
    distance = np.searchsorted(_DISTANCES, np.where(is_root, heads - first, abs(dependents - heads)))
    return np.stack([head_places, stretches.places[dependents], between, side + 1, 3 * distance + side + 1], 1)


def arc_scores(heads: Heads) -> Array:
    """Return the evidence [head, dependent] of these heads, with roots on the diagonal. None is unknown."""
    scores = np.zeros((len(heads), len(heads)))
    for word, head in enumerate(heads):
        if head is not None:
            scores[:, word] = -math.inf
            scores[head - 1 if head else word, word] = 0.0
    return scores
