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
details { margin-top: 1.5em } label { margin: 0 1em 0 .2em; white-space: nowrap }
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
THRESHOLD_HEADER = "confidence", *_MEASURES, "found", ""
_FOR, _AGAINST, _SHARED = "#9ccbf5", "#ffc48a", "#e4e8ec"
_SHOWN_FEATURES = 10
_LARGEST_MATRIX = 100  # labels
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
PAGES = files.marked("an earlier page of errors", b"section { display: none; grid-template-columns: 6em 1fr;")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    head = row(header, "th") if header else ""
    return f"<table>{head}{''.join(row(cells, 'td') for cells in rows)}</table>"


def explanation(
    title: str,
    words: Sequence[str],
    reading: Sequence[Span],
    rival: Sequence[Span],
    features: Sequence[tuple[str, float]],
) -> str:
    """Draw two readings of a sentence, and a bar for each of the features that matter most. It needs no style sheet."""
    shown = list(features[:_SHOWN_FEATURES])
    if rest := features[_SHOWN_FEATURES:]:
        shown.append((f"{len(rest)} others", sum(value for _, value in rest)))
    longest = max((abs(value) for _, value in shown), default=0) or 1
    bars = "".join(
        f'<tr><td style="text-align: left">{escape(name)}</td><td>{value:+.2f}</td><td><div style="height: .8em; '
        f'width: {10 * abs(value) / longest:.2f}em; background: {_FOR if value > 0 else _AGAINST}"></div></td></tr>'
        for name, value in shown
    )
    readings = _readings(words, ("with it", reading), ("rival", rival))
    return f'<div style="margin: 1em 0"><b>{escape(title)}</b>{readings}<table>{bars}</table></div>'


def suspect(place: str, words: Sequence[str], given: Sequence[Span], suggested: Sequence[Span]) -> str:
    readings = _readings(words, ("given", given), ("suggested", suggested))
    return f'<div style="margin: 1em 0"><i>{escape(os.path.basename(place))}</i>{readings}</div>'


def _readings(words: Sequence[str], *readings: tuple[str, Sequence[Span]]) -> str:
    """Show a sentence twice. The spans that only one reading has are in colour."""
    shared = set(readings[0][1]).intersection(readings[1][1])
    lines = []
    for (name, spans), colour in zip(readings, (_FOR, _AGAINST)):
        marks = {span: f'style="color: #1c2026; background: {_SHARED if span in shared else colour}"' for span in spans}
        lines.append(
            f'<div style="display: flex"><small style="flex: 0 0 6em">{name}</small>{_highlighted(words, marks)}</div>'
        )
    return "".join(lines)


def threshold_rows(curve: Sequence[Scores]) -> list[list[object]]:
    """Turn the rates by threshold into rows under `THRESHOLD_HEADER`."""
    return [
        [row["min_confidence"], *(f"{100 * row[name]:.2f}" for name in _MEASURES), row["found"], ""] for row in curve
    ]


def interval_lines(scores: Scores) -> list[str]:
    """Word the scores that have an interval."""
    return [
        f"{name.removesuffix('_interval')} {100 * scores[name.removesuffix('_interval')]:.2f}, "
        f"95% interval {100 * ends[0]:.2f} to {100 * ends[1]:.2f}"
        for name, ends in scores.items()
        if name.endswith("_interval")
    ]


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
    chapters: Mapping[str, str],
) -> bytes:
    """Write one self-contained page with the scores, the confusions, and each sentence that has a mistake.

    `chapters` has further HTML by its title.
    """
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
        *(f"<p>{escape(line)}</p>" for line in interval_lines(scores)),
        f'<div class="table">{table(header, rows)}</div>',
        *(f"<details><summary><b>{escape(name)}</b></summary>{html}</details>" for name, html in chapters.items()),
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
    marked = [(match, f'class="{_class(match.outcome)}" title="{match.outcome}"') for match in sentence.matches]
    gold = {match.gold: mark for match, mark in marked if match.gold is not None}
    predicted = {span: mark for match, mark in marked for span in match.predicted}
    classes = " ".join(sorted({_class(match.outcome) for match in sentence.matches}))
    return (
        f'<section class="{classes}"><i>{escape(os.path.basename(sentence.place))}</i>'
        f"<i>gold</i>{_highlighted(sentence.words, gold)}"
        f"<i>predicted</i>{_highlighted(sentence.words, predicted)}</section>"
    )


def _highlighted(words: Sequence[str], attributes: Mapping[Span, str]) -> str:
    """Put each span into a `mark` with these attributes."""
    marked = list(map(escape, words))
    inner_first = sorted(attributes, key=lambda span: span[1] - span[0])
    for span in inner_first:
        begin, end, kind = span
        marked[begin] = f"<mark {attributes[span]}>{marked[begin]}"
        marked[end - 1] += f"<small>{escape(kind)}</small></mark>"
    return f'<div dir="auto">{" ".join(marked)}</div>'
