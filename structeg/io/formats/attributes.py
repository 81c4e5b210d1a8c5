"""Lines that hold a label and then ready-made features.

crfsuite  label, then `name` or `name:value`, between tabs. A line `@weight:2` weights its sequence.
svmhmm    label qid:N index:value ...       The suffixes are dat and svmhmm.
libsvm    label index:value ...
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from structeg.errors import option
from structeg.io.formats.base import Block, Format, check_length
from structeg.io.sentences import Prediction, Sentence

_ATTRIBUTE = re.compile(r"((?:[^\\:]|\\.?)*)(?::(.*))?", re.DOTALL)
_ESCAPE = re.compile(r"\\([\\:])")
_WEIGHT = "@weight:"
_LABEL = re.compile(r"\s*[^\s:]+(?=\s|$)|")


class _Row(NamedTuple):
    line: int
    label: str
    query: str
    attributes: dict[str, float]


class _AttributeFormat(Format):
    has_attributes = True

    def _add(self, token: dict[str, float], name: str, text: str, line: int) -> None:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.lines.error(f"the value of attribute {name[:40]!r} must be a number, got {text[:40]!r}", line)
        token[name] = token.get(name, 0.0) + value


class CRFsuiteFormat(_AttributeFormat):
    r"""Each line holds a label and then `name` or `name:value`, between tabs. In a name, `\:` and `\\` are escapes.

    A line such as `@weight:2` gives the weight of its sequence.
    """

    def read(self) -> Iterator[Sentence]:
        for first, block, closed in self.lines.blocks():
            labels = []
            tokens = []
            weight = 1.0
            for n, line in enumerate(block):
                if line.startswith(_WEIGHT):
                    weight = self._weight(line, first + n)
                    continue
                label, *fields = line.split("\t")
                if self.labelled and (not label.strip() or (not fields and " " in label)):
                    raise self.lines.error("a line must hold a label and then attributes, between tabs", first + n)
                token: dict[str, float] = {}
                for field in filter(None, fields):
                    name = field
                    value = None
                    if ":" in field or "\\" in field:
                        name, value = _ATTRIBUTE.findall(field)[0]
                        name = _ESCAPE.sub(r"\1", name)
                    self._add(token, name, value or "1", first + n)
                labels.append(label.strip(" "))
                tokens.append(token)
            sentence = Sentence(tokens, first, len(tokens), Block(block, {}, closed), weight=weight)
            if self.labelled:
                self._add_labels(sentence, labels)
            yield sentence

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        block = sentence.source_as(Block)
        rows = {n: line for n, line in enumerate(block.lines) if not line.startswith(_WEIGHT)}
        pairs = zip(rows.items(), self._flat_tags(prediction))
        return block.with_lines({n: tag + "".join(line.partition("\t")[1:]) for (n, line), tag in pairs})

    def _weight(self, line: str, number: int) -> float:
        declared: dict[str, float] = {}
        self._add(declared, "@weight", line.removeprefix(_WEIGHT), number)
        if declared["@weight"] < 0:
            raise self.lines.error("a sequence's @weight must not be below 0", number)
        return declared["@weight"]


class LibsvmFormat(_AttributeFormat):
    """Each line is `label index:value ... # comment`, and is a sentence of one token."""

    def read(self) -> Iterator[Sentence]:
        for line in self.lines:
            yield self._sentence([line], [] if (row := self._row(line)) is None else [row])

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        block = sentence.source_as(Block)
        rows = {n: line for n, line in enumerate(block.lines) if line.partition("#")[0].strip()}
        pairs = zip(rows.items(), self._flat_tags(prediction))
        return block.with_lines({n: f"{tag} {_LABEL.sub('', line, 1).strip()}".strip() for (n, line), tag in pairs})

    def _row(self, line: str) -> _Row | None:
        """Parse one line. Return None if it holds only a comment."""
        fields = line.partition("#")[0].split()
        if not fields:
            return None
        label = "" if ":" in fields[0] else fields.pop(0)
        query = ""
        if self.labelled and not label:
            raise self.lines.error("the line must begin with its label")
        if re.fullmatch(r"[-+]?\d{1,15}(\.0*)?", label, re.ASCII):  # +1, 1 and 1.0 are one label.
            label = str(int(float(label)))
        token: dict[str, float] = {}
        for field in fields:
            index, colon, value = field.partition(":")
            if index == "qid":
                query = value
            elif colon and index.isascii() and index.isdecimal():
                self._add(token, index.lstrip("0") or "0", value, self.lines.number)
            else:
                raise self.lines.error(f"expected index:value, got {field[:40]!r}; check {option('data.format')}")
        return _Row(self.lines.number, label, query, {name: value for name, value in token.items() if value})

    def _sentence(self, block: list[str], rows: list[_Row]) -> Sentence:
        line = rows[0].line if rows else self.lines.number
        sentence = Sentence([row.attributes for row in rows], line, len(rows), Block(block, {}, False))
        if self.labelled:
            self._add_labels(sentence, [row.label for row in rows])
        return sentence


class SvmHmmFormat(LibsvmFormat):
    """The lines are as in LIBSVM, but neighbouring lines with the same `qid:` are one sentence."""

    def read(self) -> Iterator[Sentence]:
        block: list[str] = []
        rows: list[_Row] = []
        for line in self.lines:
            if (row := self._row(line)) is not None:
                if not row.query:
                    raise self.lines.error(f"SVM^hmm needs a qid: on each line; check {option('data.format')}")
                if rows and row.query != rows[-1].query:
                    yield self._sentence(block, rows)
                    block = []
                    rows = []
                rows.append(row)
                check_length(self.lines, len(rows))
            block.append(line)
        yield self._sentence(block, rows)
