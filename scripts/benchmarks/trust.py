"""Wrong labels, thresholds and intervals."""

import logging
import random
from importlib.util import find_spec
from itertools import chain
from unittest import mock

import numpy as np

import structeg
from scripts.benchmarks.common import conll, data, say, tagged, timed
from structeg.models import evaluation
from structeg.models.evaluation import Evaluation
from structeg.models.predictor import Predictor
from structeg.models.reading import DataReader
from structeg.models.ruling import texts_of
from structeg.text.rules import Rules
from structeg.text.tags import IOB2

_TYPES = "PER", "LOC", "ORG", "MISC"
Rows = list[tuple[list[str], list[str]]]


def _fit(train: object) -> Predictor:
    logging.getLogger("structeg").setLevel(logging.ERROR)
    return structeg.fit(train, enable_progress_bar=False)


def changed_types() -> None:
    """CoNLL-2003's first 2,000 sentences, in 100 of which a type is changed, five times over."""
    clean = [(sentence.words, sentence.labels) for sentence in conll("train")[:2000]]
    for seed in range(5):
        r = random.Random(seed)
        rows = list(clean)
        for n in (changed := r.sample([n for n, (_, tags) in enumerate(clean) if IOB2.spans(tags)], 100)):
            spans = IOB2.spans(rows[n][1])
            begin, end, kind = spans.pop(r.randrange(len(spans)))
            spans.append((begin, end, r.choice([other for other in _TYPES if other != kind])))
            rows[n] = rows[n][0], IOB2.of_spans(sorted(spans), len(rows[n][0]))
        model = _fit(rows)
        found = [one for one in model.suspects(rows)[:100] if one.sentence in changed]
        marginals = model.marginals([words for words, _ in rows])
        lowest = np.argsort([min(row[tag] for row, tag in zip(own, tags)) for own, (_, tags) in zip(marginals, rows)])
        say(
            f"{len(found)} in the top 100, with {sum(one.suggested == clean[one.sentence][1] for one in found)} right "
            f"corrections; by the lowest marginal {len(set(lowest[:100]) & set(changed))}"
        )


def _noisebench(name: str) -> Rows:
    return [(sentence.words, IOB2.convert(sentence.labels)) for sentence in tagged(data(f"noisebench/{name}.txt"))]


def _cleanlab_doubts(model: Predictor, rows: Rows) -> np.ndarray:
    from cleanlab.token_classification.rank import get_label_quality_scores

    labels = [[model.labels.index(tag) for tag in tags] for _, tags in rows]
    marginals = [np.array([list(row.values()) for row in own]) for own in model.marginals([words for words, _ in rows])]
    return -get_label_quality_scores(labels, marginals)[0]


def noisebench() -> None:
    """Real wrong labels, beside cleanlab if that is installed. The top tenth then gets its clean labels."""
    from sklearn.metrics import average_precision_score

    clean, test = _noisebench("clean"), _noisebench("test")
    for name in ("expert", "crowd"):
        rows = _noisebench(name)
        model = _fit(rows)
        say(f"{name}: test F1 {100 * model.evaluate(test)['f1']:.2f}")
        doubts = {"ours": np.array([one.doubt for one in sorted(model.suspects(rows), key=lambda one: one.sentence)])}
        doubts |= {"cleanlab": _cleanlab_doubts(model, rows)} if find_spec("cleanlab") else {}
        for method, own in doubts.items():
            top = set(np.argsort(-own)[: len(rows) // 10].tolist())
            corrected = _fit([(clean if n in top else rows)[n] for n in range(len(rows))])
            precision = average_precision_score([a != b for a, b in zip(rows, clean)], own)
            say(f"  {method}: average precision {precision:.3f}, then F1 {100 * corrected.evaluate(test)['f1']:.2f}")


def thresholds() -> None:
    """CoNLL-2003's dev and test documents, pooled and split in halves 100 times. Then intervals on samples of them."""
    predictor = _fit(data("conll2003/train.txt"))
    model = predictor._model
    splits = (DataReader().held_out(model, data(f"conll2003/{split}.txt")) for split in ("dev", "test"))
    documents = [text for sentences in splits for text in texts_of(sentences, reads_documents=True)]
    r = random.Random(0)

    def evaluated(chosen: list) -> Evaluation:
        return Evaluation(model, list(chain.from_iterable(chosen)), False, Rules())

    outcomes: dict[str, list[tuple[float, float]]] = {"precision": [], "recall": []}
    for _ in range(100):
        r.shuffle(documents)
        dev, new = evaluated(documents[::2]).curve, evaluated(documents[1::2]).curve
        for measure, found in outcomes.items():
            right = new.are_right[new.confidences >= dev.threshold(measure, 0.95)]
            found.append((right.mean(), right.sum() / new.gold.sum()))
    for column, (measure, found) in enumerate(outcomes.items()):
        precision, recall = 100 * np.mean(found, 0)
        held = sum(rates[column] >= 0.95 for rates in found)
        say(f"a {measure} of 95% holds in {held} splits; the mean precision is {precision:.1f} and recall {recall:.1f}")
    truth = evaluated(documents).scores["f1"]
    for count in (10, 30, 200):
        intervals = [evaluated(r.choices(documents, k=count)).scores["f1_interval"] for _ in range(400)]
        say(f"{count} documents: the interval covers {np.mean([low <= truth <= high for low, high in intervals]):.1%}")
    for name in ("conll2003/test.txt", "noisebench/test.txt"):
        with_interval = timed(lambda name=name: predictor.evaluate(data(name)), 3)
        with mock.patch.object(evaluation, "find_spec", return_value=None):
            without = timed(lambda name=name: predictor.evaluate(data(name)), 3)
        say(f"{name}: the interval adds {with_interval / without - 1:.0%} to {without:.2f} s")


BENCHMARKS = [changed_types, noisebench, thresholds]
