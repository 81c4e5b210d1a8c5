"""Extraction under rules, beside the same model without them."""

import json
import logging
from pathlib import Path

import structeg
from scripts.benchmarks.common import data, say, timed
from structeg.models.predictor import Predictor
from structeg.text.rules import GivenRules

_NO_FIELD_TWICE = {"*": {"at_most": 1}}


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


def addresses() -> None:
    """US addresses of 29 types, with no type twice."""
    logging.getLogger("structeg").setLevel(logging.ERROR)
    for count in (100, 950):
        model = structeg.fit(_rows("addresses/train.jsonl")[:count], enable_progress_bar=False)
        _compare(f"trained on {count}", model, _rows("addresses/test.jsonl"), _NO_FIELD_TWICE)


BENCHMARKS = [addresses]
