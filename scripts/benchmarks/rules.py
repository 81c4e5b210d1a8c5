"""Extraction under rules, beside the same model without them."""

import json
import logging
from pathlib import Path
from unittest import mock

import numpy as np

import structeg
from scripts.benchmarks.common import data, say, timed
from structeg.models.predictor import Predictor
from structeg.models.tagger import ruled as ruled_chain
from structeg.text.rules import GivenRules

_NO_FIELD_TWICE = {"*": {"at_most": 1}}
_SHORT = 10  # words. Longer addresses would need too many states for so many samples.


def _rows(name: str) -> list[dict]:
    return [json.loads(line) for line in Path(data(name)).read_text("utf-8").splitlines()]


def _compare(title: str, model: Predictor, rows: list[dict], rules: GivenRules) -> None:
    texts = [row["text"] for row in rows]
    free, ruled = model.entities(texts), model.entities(texts, rules=rules)
    right = [
        sum({(e.start, e.end, e.label) for e in own} == set(map(tuple, row["label"])) for own, row in zip(found, rows))
        for found in (free, ruled)
    ]
    without, under = timed(lambda: model.entities(texts)), timed(lambda: model.entities(texts, rules=rules))
    say(
        f"{title}: {right[1]} of {len(rows)} wholly right, and {right[0]} without rules; "
        f"{sum(bool(own.broken) for own in ruled)} break one; "
        f"{under / len(rows) * 1e6:.0f} µs a text against {without / len(rows) * 1e6:.0f}, {under / without:.1f} times"
    )
    short = [text for text in texts if len(text.split()) <= _SHORT][:300]
    usual = _confidences(model, short, rules)
    with mock.patch.multiple(ruled_chain, SAMPLES=16 * ruled_chain.SAMPLES, MOST_RULE_STATES=2**24):
        errors = np.abs(usual - _confidences(model, short, rules))
    say(f"  error of the confidences: root mean square {np.sqrt(np.mean(errors**2)):.4f}, largest {errors.max():.4f}")


def _confidences(model: Predictor, texts: list[str], rules: GivenRules) -> np.ndarray:
    return np.array([entity.confidence for own in model.entities(texts, rules=rules) for entity in own])


def addresses() -> None:
    """US addresses of 29 types, with no type twice."""
    logging.getLogger("structeg").setLevel(logging.ERROR)
    for count in (100, 950):
        model = structeg.fit(_rows("addresses/train.jsonl")[:count], enable_progress_bar=False)
        _compare(f"trained on {count}", model, _rows("addresses/test.jsonl"), _NO_FIELD_TWICE)


BENCHMARKS = [addresses]
