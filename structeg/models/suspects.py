"""Ranks labelled sentences by how likely their labels are to be wrong.

A model that trained on a wrong label has partly learned it. So the doubt also asks how the same word or name is
labelled elsewhere in the data. The constants were chosen on CoNLL-2003 with changed types, and on NoiseBench.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from structeg.errors import InputError
from structeg.io import pages
from structeg.io.sentences import Sentence
from structeg.models.base import Model
from structeg.models.explanation import Picture
from structeg.models.tagger.tokens import LabelOdds, TokenModel

_MOST_EVIDENCE = 2.0  # from the rest of the data, as log-odds
_RETYPING = 1.0  # Another type in the same place is a likelier correction than its probability says.
_TINY = 1e-9


@dataclass(frozen=True)
class Suspect:
    """A suspect is a sentence with its `given` labels and the `suggested` ones, in the form that `predict` gives.

    `sentence` counts from 0. `line` is its line in the file, or its example's number. `doubt` is higher for a label
    that is more likely wrong, and above 0 the evidence is against the label.
    """

    sentence: int
    line: int
    words: Sequence[str]
    given: list[Any]
    suggested: list[Any]
    doubt: float
    _source: Sentence = field(repr=False, compare=False)
    _picture: Picture = field(repr=False)

    def _repr_html_(self) -> str:
        return pages.suspect(self._source.place, *self._picture)


def suspects(model: Model, sentences: Sequence[Sentence], count: int | None = None) -> list[Suspect]:
    """Return so many sentences, or all, the most doubtful first."""
    if not isinstance(model, TokenModel) or model.kind == "signal":
        raise InputError(f"suspects are for taggers and nested entities, and this model's task is {model.kind}")
    batches = model.batches([sentence.inputs for sentence in sentences], sentences)
    rows = [row for _, labelled in batches for row in model.label_odds(labelled)]  # type: ignore[arg-type]
    usage = Counter((label.text, label.kind) for row in rows for label in row)
    doubts = [max((_doubt(label, usage) for label in row if label.rivals), default=math.log(_TINY)) for row in rows]
    order = sorted(range(len(sentences)), key=lambda n: -doubts[n])[:count]
    by_place = sorted(order)  # The sentences of a document then share a batch.
    batches = model.batches([sentences[n].inputs for n in by_place])
    rankings = dict(zip(by_place, (ranked for inputs, _ in batches for ranked in model.nbest(inputs, 2))))
    return [_suspect(model, n, sentences[n], [one for one, _ in rankings[n]], doubts[n]) for n in order]


def _doubt(label: LabelOdds, usage: Counter[tuple[str, str]]) -> float:
    """Return the log-odds of the strongest rival over the given label."""
    elsewhere = usage[label.text, label.kind] - 1

    def odds(kind: str, probability: float, is_retyping: bool) -> float:
        evidence = 0.0 if kind == label.kind else math.log((usage[label.text, kind] + 0.5) / (elsewhere + 0.5))
        evidence = min(max(evidence, -_MOST_EVIDENCE), _MOST_EVIDENCE)
        return math.log(probability / (label.probability + _TINY)) + evidence + _RETYPING * is_retyping

    return max(odds(*rival) for rival in label.rivals)


def _suspect(model: TokenModel, number: int, sentence: Sentence, best: list[Any], doubt: float) -> Suspect:
    """Suggest the best prediction that differs from the labels."""
    gold, _ = model.judged_parts(sentence, [])
    readings = [(one, list(model.as_prediction(one).spans)) for one in best]
    differing = (pair for pair in readings if set(model.judged_parts(sentence, pair[1])[1]) != set(gold))
    suggested, spans = next(differing, readings[0])
    words = list(model.words_for_display(sentence.inputs))
    given = gold if model.kind == "nested" else sentence.labels
    return Suspect(number, sentence.line, words, given, suggested, doubt, sentence, Picture(words, gold, spans))
