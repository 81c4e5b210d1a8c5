"""A projective dependency parser that scores arcs one by one. A second tagger names the relations."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from structeg.data.design import Block, assemble, ranges
from structeg.data.evalb import score_arcs
from structeg.data.features import Features
from structeg.data.formats.base import Format, Layout, Sentence
from structeg.data.formats.treebank import ArcFormat
from structeg.data.templates import parse
from structeg.data.text import Lines
from structeg.kernels.cpu.arc_examples import Arcs
from structeg.kernels.cpu.jit import Array
from structeg.models.base import in_use, largest
from structeg.models.parser import Parser, Prepared, Stretches, Tagged
from structeg.models.storage import State, nest, unnest
from structeg.models.tagger import Tagger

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
# The columns are the word, its tag, its head, the head's tag, the head's side, and its own first dependent.
RELATION_TEMPLATES = """
    bias lower[0] word@1[0] lower[-1] lower[1] lower@2[0] word@4[0] lower@5[0] lower[0]|word@3[0] word@1[0]|lower@2[0]
    word@1[0]|word@3[0]|word@4[0] word@1[0]|word@3[0]|lower@5[0] lower[0]|lower@2[0] lower@2[0]|lower@5[0]
    word@1[-1]|word@1[0]|word@1[1] lower[0]|word@4[0] suffix3[0]|word@3[0]
"""
_DISTANCES = [1, 2, 3, 4, 5, 7, 10]


def arc_features() -> Features:
    return Features(
        {"arcs": parse(" ".join(f"{name}|number[{side}]" for name in _ARCS.split() for side in "sn"), "hdcsn")}
    )


def relation_inputs(words: list[str], tags: list[str], heads: Sequence[int]) -> list[list[str]]:
    """The columns that `RELATION_TEMPLATES` read. Heads count from 1."""
    first = {head - 1: words[t] for t, head in reversed(list(enumerate(heads)))}
    sides = [str(max(-2, min(head - 1 - t, 2))) if head else "root" for t, head in enumerate(heads)]
    above = [[column[head - 1] if head else "" for head in heads] for column in (words, tags)]
    return [words, tags, *above, sides, [first.get(t, "") for t in range(len(words))]]


class DependencyParser(Parser):
    kind = "dependency"
    formats = ("conllu", "text")
    metric = "uas"
    relations: Tagger

    @property
    def labels(self) -> list[str]:  # type: ignore[override]
        return self.relations.labels

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.features.tables["arcs"]), 1

    @classmethod
    def open(cls, lines: Lines, layout: Layout) -> Format:
        return ArcFormat(lines, layout) if layout.format == "conllu" else super().open(lines, layout)

    def prepare_tagged(self, sentences: Sequence[Tagged], gold: Array | None = None, min_count: int = 1) -> Prepared:
        """With `gold` heads as `Arcs` holds them, the attributes of those arcs are learned first."""
        text, table = self.features.read(sentences, grow=gold is not None), self.features.tables["arcs"]
        stretches, lengths = Stretches(text, sentences), text.lengths
        words, firsts, sizes = np.arange(lengths.sum()), stretches.starts[:-1].repeat(lengths), lengths.repeat(lengths)

        def anchors(heads: Array, dependents: Array) -> Array:
            side = np.sign(dependents - heads)
            between = stretches.landmarks(
                np.where(side, np.minimum(heads, dependents) + 1, firsts[heads]), np.maximum(heads, dependents)
            )
            places = np.where(
                side, stretches.places[heads], stretches.places[firsts[heads]] - 1
            )  # The root is in the margin.
            distance = np.searchsorted(_DISTANCES, np.where(side, abs(dependents - heads), heads - firsts[heads]))
            return np.stack([places, stretches.places[dependents], between, side + 1, 3 * distance + side + 1], 1)

        if gold is not None:
            table.learn(text, anchors(gold + firsts, words), min_count)
        design = assemble(
            [Block(lengths**2, table.look_up(text, anchors(words.repeat(sizes), ranges(firsts, sizes))))], None
        )
        return Prepared(
            sentences, design, Arcs(stretches.starts, np.zeros(len(words), np.int64) if gold is None else gold)
        )

    def decode(self, prepared: Prepared) -> list[list[tuple[int, str, str]]]:
        sentences, design, arcs = prepared
        self._best(design, arcs)
        found = arcs.labels.tolist()
        heads = [
            [0 if head == t else head + 1 for t, head in enumerate(found[a:b])]
            for a, b in pairwise(arcs.starts.tolist())
        ]
        relations = self.relations.predict_checked([relation_inputs(*pair, own) for pair, own in zip(sentences, heads)])  # type: ignore[call-arg,arg-type]
        return [list(zip(own, names, tags)) for own, names, (_, tags) in zip(heads, relations, sentences)]

    def predict(self, sentences: Any) -> list[Any]:
        return [[arc[:2] for arc in arcs] for arcs in super().predict(sentences)]

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[Any], strict: bool = False) -> dict[str, Any]:
        return score_arcs(
            *([[arc[:2] for arc in arcs] for arcs in side] for side in ([s.labels for s in sentences], predictions))
        )

    def write(self, reader: Format, sentence: Sentence, prediction: Any) -> str:
        if isinstance(reader, ArcFormat):
            return reader.write(sentence, prediction)
        words = enumerate(zip(sentence.inputs[0], prediction), 1)
        return (
            "".join(f"{t}\t{word}\t_\t{tag}\t_\t_\t{head}\t{name}\t_\t_\n" for t, (word, (head, name, tag)) in words)
            + "\n"
        )

    def strongest(self, count: int) -> dict[str, list[tuple[str, str, float]]]:
        rows = largest(self.weights, count)[0]
        arcs = [(name, "arc", self.weights[row, 0]) for name, row in zip(self.features.names("arcs", rows), rows)]
        return {"arcs": arcs, "relations": self.relations.strongest(count)["features"]}

    def _state(self) -> tuple[State, Array]:
        kept = in_use(self.weights, 0, len(self.weights))
        state = self._with_helpers({}, {"arcs": kept})
        nest("relations", self.relations.state(), state)
        return state, kept

    @classmethod
    def _restore(cls, state: State) -> Self:
        parser = cls()
        parser._restore_helpers(state)
        parser.relations = Tagger.restore(unnest("relations", state))
        return parser
