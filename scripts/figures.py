"""Draws the pictures of tagging.md and nested.md: `python -m scripts.figures`. It needs STRUCTEG_DATA."""

import json
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import structeg
from scripts.benchmarks.common import data
from structeg.text import nesting

DOCS = Path(__file__).parents[1] / "docs"
BLUE, ORANGE, GREY = "#2a6fb0", "#c8641e", "#555555"
SENTENCE = "The old man walked with his daughter to the gate of the village ."


def gap() -> Figure:
    with tempfile.TemporaryDirectory() as run:
        structeg.fit(data("conll2003/train.txt"), data("conll2003/dev.txt"), run=run)
        rows = json.loads(Path(run, "history.json").read_text())["passes"]
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    gaps, scores = figure.subplots(1, 2)
    passes = [row["passes"] for row in rows]
    gaps.semilogy(passes, [row["gap"] for row in rows], "o-", color=BLUE, markersize=3)
    gaps.axhline(0.01, color=GREY, linestyle=":")
    gaps.annotate("training stops here", (1, 0.0115), color=GREY)
    gaps.set(title="Gap on CoNLL-2003", xlabel="pass", xticks=passes[1::2])
    scores.plot(passes, [100 * row["dev"] for row in rows], "o-", color=ORANGE, markersize=3)
    scores.set(title="Dev F1", xlabel="pass", xticks=passes[1::2])
    return figure


def nested() -> Figure:
    words = SENTENCE.split()
    (entities,) = structeg.fit(data("litbank/train.jsonl"), config="nested").entities([words])
    confidences = {(entity.start, entity.end, entity.label): entity.confidence for entity in entities}
    layers = nesting.layers(confidences)
    figure = Figure(figsize=(8, 0.9 + 0.45 * len(layers)), layout="constrained")
    axes = figure.subplots()
    starts = [len(" ".join(words[:t])) + bool(t) for t in range(len(words))]
    for word, start in zip(words, starts):
        axes.text(start + len(word) / 2, 0, word, family="monospace", size=13, ha="center")
    for depth, layer in enumerate(layers):
        height = 0.9 * (len(layers) - depth)
        for begin, end, kind in layer:
            left, right = starts[begin], starts[end - 1] + len(words[end - 1])
            colour = (BLUE, ORANGE)[depth % 2]
            axes.plot([left, left, right, right], [height - 0.2, height, height, height - 0.2], color=colour)
            text = f"{kind} {confidences[begin, end, kind]:.2f}"
            axes.text((left + right) / 2, height + 0.1, text, ha="center", color=colour)
    axes.set(xlim=(-1, len(SENTENCE) + 1), ylim=(-0.3, 0.9 * len(layers) + 0.7))
    axes.set_title("A model of LitBank's novels, with its confidences", size=10, color=GREY)
    axes.axis("off")
    return figure


def save(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / f"{name}.png", dpi=100)


if __name__ == "__main__":
    for draw in (gap, nested):
        save(draw(), draw.__name__)
