"""Bracketed trees, with the suffixes ptb, mrg, psd, tree and trees; and CoNLL-U read for its trees.

A tree may take one line or many, and its root may be unlabelled or named. Traces, function tags, indices and nodes that
are no words are removed. A bracket that is a word must be -LRB- or -RRB-.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from structeg.errors import InputError
from structeg.io.formats.base import Block, Format
from structeg.io.formats.conllu import FIELDS, ConlluFormat, Field, rewritten
from structeg.io.layout import UNKNOWN, Layout, tidy_label
from structeg.io.lines import Origin
from structeg.io.sentences import Arc, Prediction, Purpose, Sentence
from structeg.limits import DEEPEST_TREE, LONGEST_SENTENCE
from structeg.text.splitting import SurfaceToken, Written
from structeg.text.trees import Tree

_TOKEN = re.compile(r"\([ \t]*([^() \t]+)[ \t]+([^() \t]+)[ \t]*\)|([()]|[^() \t]+)")  # A whole leaf, or one piece.
_OPENING = re.compile(r"\s*\(\s*([A-Z][^\s()]*\s*)?(\(\S|$)|\s*\([A-Z]+ [^\s()]+\)\s*$")
_TEXT = re.compile(r"# *text *= *(.*)")
_OPENS_PARAGRAPH = re.compile(r"# *new(par|doc)\b")
_COMMENTS = ("#", "*x*", "%%", "<", ";")
_UPOS, _XPOS, _HEAD, _RELATION = map(FIELDS.index, ("upos", "xpos", "head", "deprel"))


def read_trees(lines: Iterable[str], origin: Origin) -> Iterator[tuple[int, Tree]]:
    """Yield each tree as it is written, with the number of the line on which it began."""
    parser = _BracketParser(origin)
    for line in lines:
        if not parser.opened and line.lstrip().startswith(_COMMENTS):
            continue
        if parser.opened and line.startswith(("( (", "((")):  # Only a new tree has a bracket without a label.
            raise parser.unclosed()
        for tag, word, piece in _TOKEN.findall(line):
            parser.take(tag, word, piece)
            if not parser.opened:
                yield parser.began, parser.finish()
    if parser.opened:
        raise parser.unclosed()


class _Open(NamedTuple):
    number: int  # among the tree's brackets
    first_word: int
    strings: list[str]  # its label; or the tag and the word of a leaf that is spread over lines


class _BracketParser:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.tree = Tree([], [], [])
        self.opened: list[_Open] = []
        self.began = 0

    def take(self, tag: str, word: str, piece: str) -> None:
        """Take in the next token: a whole leaf of `tag` and `word`, or else a bracket or a string as `piece`."""
        if not self.opened:
            self._begin(tag, piece)
        if tag:
            self._add_leaf(tag, word)
        elif piece == "(":
            self.opened.append(_Open(len(self.tree.brackets), len(self.tree.words), []))
            self.tree.brackets.append((0, 0, ""))  # It keeps the place until the bracket closes.
        elif piece == ")":
            self._close(self.opened.pop())
        elif len(self.opened[-1].strings) == 2 or self._has_children(self.opened[-1]):
            raise self._stray(piece)
        else:
            self.opened[-1].strings.append(piece)
        if len(self.opened) > DEEPEST_TREE or len(self.tree.words) > LONGEST_SENTENCE:
            limits = f"{DEEPEST_TREE:,} open brackets or {LONGEST_SENTENCE:,} words"
            raise self._error(f"the tree that begins here is past the limit of {limits}; is a ) missing?")

    def finish(self) -> Tree:
        tree = self.tree
        self.tree = Tree([], [], [])
        if empty := [label for first, last, label in tree.brackets[1:] if last < first]:
            raise self._stray(empty[0])
        return tree if tree.words else Tree([], [], [])

    def unclosed(self) -> Exception:
        return self._error(f"the tree that begins here is unbalanced: {len(self.opened)} of its brackets never close")

    def _begin(self, tag: str, piece: str) -> None:
        if piece == ")" and self.began:
            raise self._error(f"the tree that begins here has a ) too many, on line {self.origin.number}")
        if not tag and piece != "(":
            raise self.origin.error(f"expected a bracketed tree, got {piece[:20]!r}")
        self.began = self.origin.number

    def _close(self, bracket: _Open) -> None:
        if len(bracket.strings) < 2:
            self.tree.brackets[bracket.number] = bracket.first_word, len(self.tree.words) - 1, "".join(bracket.strings)
            return
        if self._has_children(bracket):
            raise self._stray(bracket.strings[1])
        self.tree.brackets.pop()
        self._add_leaf(*bracket.strings)

    def _add_leaf(self, tag: str, word: str) -> None:
        self.tree.tags.append(tag)
        self.tree.words.append(word)

    def _has_children(self, bracket: _Open) -> bool:
        return bracket.number + 1 < len(self.tree.brackets) or bracket.first_word < len(self.tree.words)

    def _stray(self, word: str) -> Exception:
        problem = f"in the tree that begins here, {word[:20]!r} is not in a (TAG word) pair"
        return self._error(f"{problem}; a bracket that is a word must be written -LRB- or -RRB-")

    def _error(self, message: str) -> Exception:
        return self.origin.error(message, self.began)


class TreeFormat(Format):
    """A sentence's `labels` are its cleaned tree, and its `source` the tree as written."""

    def read(self) -> Iterator[Sentence]:
        for line, written in read_trees(self.lines, self.lines):
            tree = written.cleaned(historical=self.lines.name.lower().endswith(".psd"))
            yield Sentence([tree.words], line, len(tree.words), written, tree=tree if self.labelled else None)

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        return f"{prediction.tree}\n"

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        lines = [line for line in head if not line.lstrip().startswith(_COMMENTS)]
        return bool(_OPENING.match(lines[0])) if lines else False


class ArcFormat(ConlluFormat):
    """A word's label is (head, relation, part of speech)."""

    def read(self) -> Iterator[Sentence]:
        for sentence in self._sentences():
            if sentence.length and tuple(self.names[: len(FIELDS)]) != FIELDS:
                raise self.lines.error("a parser needs the ten fields of CoNLL-U first", sentence.line)
            if self.purpose is Purpose.TRAIN:
                sentence.written = _as_written(sentence.source_as(Block).lines)
            if self.labelled:
                words = sentence.source_as(Block).rows
                base = sentence.line - next(iter(words), 0)
                sentence.arcs = [self._arc(fields, len(words), base + n) for n, fields in words.items()]
            yield sentence

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        return rewritten(
            sentence, dict(zip(map(Field, (_HEAD, _RELATION, self._tag_place)), zip(*prediction.arcs or ())))
        )

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        return self.layout

    def _arc(self, fields: list[str], length: int, line: int) -> Arc:
        cells = [fields[_HEAD], fields[_RELATION], fields[self._tag_place]]
        return self.lines.checking(lambda cells: arc_of(cells, int(fields[0]), length), cells, line)

    @cached_property
    def _tag_place(self) -> int:
        return tag_field(self.layout)


def _as_written(block: Sequence[str]) -> Written | None:
    """Return a sentence's text and its tokens as they are written. Return None without a `# text` line."""
    text = next(filter(None, map(_TEXT.fullmatch, block)), None)
    if text is None:
        return None
    rows = [line.split("\t") for line in block if not line.startswith("#")]
    forms = {row[0]: row[1] for row in rows}
    tokens = []
    last = 0  # of the words that the tokens so far stand for
    for number, form, *_ in rows:
        first, _, end = number.partition("-")
        if first.isdecimal() and (end or first).isdecimal() and last < int(first) <= int(end or first) <= len(rows):
            last = int(end or first)
            tokens.append(SurfaceToken(form, tuple(forms.get(str(n), "") for n in range(int(first), last + 1))))
    return Written(text[1], tokens, any(map(_OPENS_PARAGRAPH.match, block)))


def arc_of(fields: Sequence[str], word: int, length: int) -> Arc:
    """Parse a word's head, relation and tag. Without its head, a relation is unknown too."""
    head, relation, tag = map(tidy_label, fields)
    tag = "_" if tag == UNKNOWN else tag
    if head in ("_", UNKNOWN):
        return None, None, tag
    if not (head.isdecimal() and len(head) < 9 and int(head) <= length and int(head) != word):
        raise InputError(f"the head of word {word} must be 0 or another of the {length} words, got {head[:20]!r}")
    return int(head), None if relation == UNKNOWN else relation, tag


def tag_field(layout: Layout) -> int:
    """Return the index of the CoNLL-U field that holds a dependency parser's parts of speech."""
    return _XPOS if str(layout.label_column).lower() in ("xpos", "5", "-6") else _UPOS
