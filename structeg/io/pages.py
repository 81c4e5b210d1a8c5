"""HTML for people to look at. Every string from a user passes through `escape`, and a page runs no script."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from structeg.io import files
from structeg.text.metrics import Confusion, Scores
from structeg.text.mistakes import CORRECT, OUTCOMES, ComparedSentence, confusion
from structeg.text.tags import Span

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2026; background: #fff; max-width: 68em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.4em } h2 { font-size: 1.15em; margin-top: 1.8em }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #dde1e6; overflow-wrap: normal }
td { white-space: nowrap } th:first-child, td:first-child, th:last-child, td:last-child { text-align: left }
label { margin: 0 1em 0 .2em; white-space: nowrap }
section { display: none; grid-template-columns: 6em 1fr; gap: .1em .5em; padding: .6em 0; line-height: 1.9;
          border-top: 1px solid #dde1e6 }
section:first-of-type { margin-top: 1em }
section > i { color: #5b6470; font-style: normal; font-size: .85em } section > i:first-child { grid-column: 1 / 3 }
mark { color: inherit; padding: .1em .3em; border-radius: .25em; box-decoration-break: clone; unicode-bidi: isolate }
mark small { font-weight: 600; margin-left: .4em; font-size: .72em }
mark.correct { background: #e4e8ec } mark.wrong-type { background: #ffd9a0 } mark.wrong-boundary { background: #bfe0ff }
mark.missed { background: #ffc4c4 } mark.spurious { background: #e3ccff }
"""
_MEASURES = ("precision", "recall", "f1")
_LARGEST_MATRIX = 100  # labels
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
PAGES = files.marked("an earlier page of errors", b"section { display: none; grid-template-columns: 6em 1fr;")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    head = row(header, "th") if header else ""
    return f"<table>{head}{''.join(row(cells, 'td') for cells in rows)}</table>"


def confusion_rows(counts: Mapping[str, Mapping[str, object]]) -> list[list[object]]:
    """Turn `mistakes.confusion` into rows: a type, its count of each outcome, and what it was taken for most."""
    rows: list[list[object]] = []
    for kind, row in counts.items():
        others = row["taken for"]
        assert isinstance(others, dict)
        commonest = ", ".join(f"{other} {count}" for other, count in list(others.items())[:3])
        rows.append([kind, *(row[outcome] for outcome in OUTCOMES), commonest])
    return rows


def counts(scores: Scores, units: tuple[str, str]) -> str:
    numbers = scores["sentences"], scores["tokens"]
    return ", ".join(f"{number:,} {unit}{'s' * (number != 1)}" for number, unit in zip(numbers, units))


def mistakes_page(
    title: str,
    scores: Scores,
    sentences: Sequence[ComparedSentence] | None,
    matrix: Confusion | None,
    units: tuple[str, str],
) -> bytes:
    """Write one self-contained page with the scores, the confusions, and each sentence that has a mistake."""
    outcomes = {kind: rest for kind, *rest in confusion_rows(confusion(sentences or ()))}
    rows = [
        [
            kind,
            *(f"{100 * scores['types'][kind][name]:.2f}" if kind in scores["types"] else "" for name in _MEASURES),
            *outcomes.get(kind, ()),
        ]
        for kind in outcomes or scores["types"]
    ]
    header = ["type", *_MEASURES, *([*OUTCOMES, "taken for"] if outcomes else ())]
    shown = ", ".join(f"#{name}:checked ~ section.{name}" for name in map(_class, OUTCOMES[1:]))
    overall = ", ".join(
        f"{name} {100 * scores[name]:.2f}"
        for name in (*_MEASURES, "inner_recall", "macro_f1", "accuracy")
        if name in scores
    )
    page = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}{shown} {{ display: grid }}</style></head><body>",
        f"<h1>{escape(title)}</h1><p>{counts(scores, units)}: {overall}</p>",
        f'<div class="table">{table(header, rows)}</div>',
        *([_matrix(matrix)] if matrix and len(matrix) <= _LARGEST_MATRIX else ()),
        *(() if sentences is None else _mistakes(sentences)),
        "</body></html>\n",
    ]
    return "\n".join(page).encode(errors="backslashreplace")


def _matrix(matrix: Confusion) -> str:
    rows = [[label, *(f"{count:,}" for count in row.values()), ""] for label, row in matrix.items()]
    cells = table(["gold ↓ predicted →", *matrix, ""], rows)
    return f'<h2>Confusion matrix</h2><div class="table">{cells}</div>'


def _mistakes(sentences: Sequence[ComparedSentence]) -> list[str]:
    wrong = [sentence for sentence in sentences if any(match.outcome != CORRECT for match in sentence.matches)]
    counts = Counter(match.outcome for sentence in sentences for match in sentence.matches)
    switches = "".join(
        f'<input type="checkbox" id="{_class(outcome)}" checked>'
        f'<label for="{_class(outcome)}"><mark class="{_class(outcome)}">{outcome} {counts[outcome]:,}</mark></label>'
        for outcome in OUTCOMES[1:]
    )
    return [f"<h2>Sentences with mistakes: {len(wrong):,}</h2>{switches}", *map(_section, wrong)]


def _class(outcome: str) -> str:
    return outcome.replace(" ", "-")


def _section(sentence: ComparedSentence) -> str:
    gold = {match.gold: match.outcome for match in sentence.matches if match.gold is not None}
    predicted = {span: match.outcome for match in sentence.matches for span in match.predicted}
    classes = " ".join(sorted({_class(match.outcome) for match in sentence.matches}))
    return (
        f'<section class="{classes}"><i>{escape(os.path.basename(sentence.place))}</i>'
        f"<i>gold</i>{_highlighted(sentence.words, gold)}"
        f"<i>predicted</i>{_highlighted(sentence.words, predicted)}</section>"
    )


def _highlighted(words: Sequence[str], outcomes: Mapping[Span, str]) -> str:
    marked = list(map(escape, words))
    for (begin, end, kind), outcome in sorted(
        outcomes.items(), key=lambda item: item[0][1] - item[0][0]
    ):  # inner first
        marked[begin] = f'<mark class="{_class(outcome)}" title="{outcome}">{marked[begin]}'
        marked[end - 1] += f"<small>{escape(kind)}</small></mark>"
    return f'<div dir="auto">{" ".join(marked)}</div>'
