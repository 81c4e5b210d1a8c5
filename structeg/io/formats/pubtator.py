"""PubTator: an article's title and abstract, and then a line for each mention. Offsets run through both."""

import re
from collections.abc import Iterator

from structeg.io.formats.annotations import Mark, Text, located, sentences_of, usual_counting
from structeg.io.formats.base import Layout, Sentence, tidy_label
from structeg.io.formats.prose import ProseFormat
from structeg.io.lines import Lines

_PASSAGE = re.compile(r"(?P<article>[^|\s]+)\|[ta]\|(?P<text>.*)", re.DOTALL)
_MENTION = re.compile(r"[^|\s]+\t(?P<start>\d{1,12})\t(?P<end>\d{1,12})\t(?P<quote>[^\t]*)\t(?P<type>[^\t]+)(\t.*)?")
_RELATION = re.compile(r"[^|\s]+\t\D[^\t]*\t.+")


class PubTatorFormat(ProseFormat):
    """`label` writes its own mentions in place of the file's mentions and relations, unless it keeps those."""

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        return bool(re.match(r"[^|\s]+\|t\|", "".join(lines.head()[:1])))

    def read(self, labelled: bool) -> Iterator[Sentence]:
        article: list[tuple[int, str]] = []
        for line in self.lines:
            if article and re.match(r"[^|\s]+\|t\|", line):
                yield from self._sentences(article, labelled)
                article = []
            if line.strip():
                article.append((self.lines.number, line))
        if article:
            yield from self._sentences(article, labelled)

    def _sentences(self, article: list[tuple[int, str]], labelled: bool) -> Iterator[Sentence]:
        passages = []
        marks = []
        for number, line in article:
            if passage := _PASSAGE.fullmatch(line):
                passages.append(passage)
            elif passages and (mention := _MENTION.fullmatch(line.rstrip())):
                start, end = int(mention["start"]), int(mention["end"])
                marks.append(Mark(start, end, tidy_label(mention["type"]), mention["quote"], number))
            elif not (passages and _RELATION.fullmatch(line)):
                raise self.lines.error(
                    f"expected PubTator's title, abstract, mention or relation, got {line!r:.60}", number
                )
        kept = [line for _, line in article] if self.lines.keeps else [passage[0] for passage in passages]
        whole = Text(_joined([passage["text"] for passage in passages], marks), kept, is_open=self.lines.keeps)
        whole.counting = usual_counting(self.layout)
        found = located(whole, marks, self.layout, self.lines) if labelled else None
        for sentence in sentences_of(whole, found, self.layout, self.lines):
            sentence.line = article[0][0]
            yield sentence

    def _written(self, whole: Text, confidence: bool) -> str:
        rows: list[str] = list(whole.record)  # type: ignore[call-overload]
        for start, end, label, _ in whole.added:
            cells = *whole.counting.counted(whole.text, [start, end]), " ".join(whole.text[start:end].split()), label
            rows.append("\t".join(map(str, [rows[0].partition("|")[0], *cells, "-"])))
        return "\n".join(rows) + "\n\n"


def _joined(texts: list[str], marks: list[Mark]) -> str:
    """One character divides them. Spaces at a title's end count, unless the mentions show that an editor added them."""
    readings = ["\n".join(texts), "\n".join(text.rstrip() for text in texts)]
    return max(readings, key=lambda text: sum(text[mark.start : mark.end] == mark.quote for mark in marks))
