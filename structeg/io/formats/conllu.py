"""CoNLL-U. Comments, multiword tokens and empty nodes are written back unchanged."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from structeg.errors import InputError
from structeg.io.formats.base import NEW_DOCUMENT, NOTE, Format, Labels, Layout, Sentence

FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_MAY_BE_EMPTY = ("feats", "misc")  # There, "_" is a value, and elsewhere it is unknown.
_WORD = re.compile(r"\d+(\t[^\t]*){9}")
_NO_WORD = re.compile(r"#|\d+[-.]\d+\t")


class ConlluFormat(Format):
    """A sentence's `source` is its lines, its words' fields by line, and whether a blank line follows."""

    def read(self, labelled: bool) -> Iterator[Sentence]:
        missing = ("",) if FIELDS[self._places[-1]] in _MAY_BE_EMPTY else ("_", "")
        for first, block, closed in self.lines.blocks():
            words: dict[int, list[str]] = {}
            for n, line in enumerate(block):
                if _NO_WORD.match(line):
                    continue
                words[n] = fields = line.split("\t")
                if len(fields) != len(FIELDS):
                    raise self.lines.error(f"CoNLL-U has 10 fields between tabs, but here are {len(fields)}", first + n)
                if fields[0].strip() != str(len(words)):
                    raise self.lines.error(
                        f"expected word {len(words)}, got {fields[0][:20]!r}; a blank line must end each sentence",
                        first + n,
                    )
                if fields[1] == '""""':  # A spreadsheet's way to save a quotation mark.
                    fields[1] = '"'
            *columns, tags = ([fields[place] for fields in words.values()] for place in self._places)
            line_number = first + next(iter(words), 0)
            opens = any(map(NEW_DOCUMENT.match, block[: line_number - first]))
            sentence = Sentence(columns, None, line_number, len(words), (block, words, closed), opens_document=opens)
            if labelled:
                self._add_labels(sentence, tags, block[: line_number - first])
                sentence.labels = [None if tag in missing else tag for tag in sentence.labels]
            yield sentence

    def write(self, sentence: Sentence, labels: Labels, notes: Sequence[str] | None = None) -> str:
        return rewritten(sentence, {self._places[-1]: labels})

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        return not head or bool(NOTE.match(head[0])) or any(line.count("\t") > 5 for line in head)

    @classmethod
    def has_word_lines(cls, head: Sequence[str]) -> bool:
        return any(_WORD.fullmatch(line.rstrip()) for line in head)

    @cached_property
    def _places(self) -> list[int]:
        layout = self.layout
        places = []
        for column in (layout.token_column or "form", *layout.input_columns, layout.label_column or "upos"):
            if isinstance(column, str) and column.lower() in FIELDS:
                places.append(FIELDS.index(column.lower()))
            elif isinstance(column, int) and 0 < abs(column) <= len(FIELDS):
                places.append(column - 1 if column > 0 else len(FIELDS) + column)
            else:
                raise InputError(f"a CoNLL-U column is a number up to 10 or one of {', '.join(FIELDS)}, got {column!r}")
        if places[-1] in places[:-1]:
            raise InputError(f"the column {FIELDS[places[-1]]} would be both the label and an input")
        return places


def rewritten(sentence: Sentence, changes: Mapping[int, Sequence[object]]) -> str:
    """The sentence's lines, with new values in some fields of its words."""
    block, words, closed = sentence.source
    lines = list(block)
    for t, n in enumerate(words):
        lines[n] = "\t".join(str(changes[f][t]) if f in changes else old for f, old in enumerate(block[n].split("\t")))
    return "".join(line + "\n" for line in lines) + "\n" * closed
