"""Bracketed treebanks, and CoNLL-U read for its trees."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from structeg.data.formats.base import Format, Layout, Sentence
from structeg.data.formats.conllu import FIELDS, ConlluFormat, rewritten
from structeg.data.trees import Tree
from structeg.limits import DEEPEST_TREE, LONGEST_SENTENCE

_TOKEN = re.compile(r"\([ \t]*([^() \t]+)[ \t]+([^() \t]+)[ \t]*\)|([()]|[^() \t]+)")  # A whole leaf, or one piece.
_OPENING = re.compile(r"\s*\(\s*([A-Z][^\s()]*\s*)?(\(\S|$)|\s*\([A-Z]+ [^\s()]+\)\s*$")
_COMMENTS = ("#", "*x*", "%%", "<", ";")
_UPOS, _HEAD, _RELATION = map(FIELDS.index, ("upos", "head", "deprel"))


class TreeFormat(Format):
    """A sentence's `labels` are its cleaned tree, and its `source` the tree as written."""

    def read(self, labelled: bool) -> Iterator[Sentence]:
        for line, written in self._trees():
            tree = written.cleaned()
            yield Sentence([tree.words], tree if labelled else None, line, len(tree.words), written)

    def write(self, sentence: Sentence, labels: Any, notes: Sequence[str] | None = None) -> str:
        return f"{labels}\n"

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        lines = [line for line in head if not line.lstrip().startswith(_COMMENTS)]
        return bool(_OPENING.match(lines[0])) if lines else False

    def _trees(self) -> Iterator[tuple[int, Tree]]:
        tree, began = Tree([], [], []), 0
        brackets: list[Any] = []
        opened: list[tuple[int, list[str]]] = []  # For each open bracket: its number, and the strings that began it.
        for line in self.lines:
            if not opened and line.lstrip().startswith(_COMMENTS):
                continue
            if opened and line.startswith(("( (", "((")):  # Only a new tree has a bracket without a label.
                raise self._unclosed(began, len(opened))
            for tag, word, piece in _TOKEN.findall(line):
                if not opened and not tag and piece != "(":
                    if piece == ")" and began:
                        raise self.lines.error(
                            f"the tree that begins here has a ) too many, on line {self.lines.number}", began
                        )
                    raise self.lines.error(f"expected a bracketed tree, got {piece[:20]!r}")
                began = began if opened else self.lines.number
                if piece == "(":
                    opened.append((len(brackets), []))
                    brackets.append(len(tree.words))
                elif piece == ")":
                    number, strings = opened.pop()
                    if len(strings) == 2:  # A leaf that was spread over lines.
                        if number + 1 < len(brackets) or brackets[number] < len(tree.words):
                            raise self._stray(strings[1], began)
                        tag, word = strings
                        brackets.pop()
                    else:
                        brackets[number] = brackets[number], len(tree.words) - 1, "".join(strings)
                elif piece:
                    number, strings = opened[-1]
                    if len(strings) == 2 or number + 1 < len(brackets) or brackets[number] < len(tree.words):
                        raise self._stray(piece, began)
                    strings.append(piece)
                if tag:
                    tree.tags.append(tag)
                    tree.words.append(word)
                if len(opened) > DEEPEST_TREE or len(tree.words) > LONGEST_SENTENCE:
                    limits = f"{DEEPEST_TREE:,} open brackets or {LONGEST_SENTENCE:,} words"
                    raise self.lines.error(
                        f"the tree that begins here is past the limit of {limits}; is a ) missing?", began
                    )
                if not opened:
                    if empty := [label for first, last, label in brackets[1:] if last < first]:
                        raise self._stray(empty[0], began)
                    yield began, tree._replace(brackets=brackets if tree.words else [])
                    tree, brackets = Tree([], [], []), []
        if opened:
            raise self._unclosed(began, len(opened))

    def _unclosed(self, began: int, count: int) -> Exception:
        return self.lines.error(f"the tree that begins here is unbalanced: {count} of its brackets never close", began)

    def _stray(self, word: str, began: int) -> Exception:
        problem = f"in the tree that begins here, {word[:20]!r} is not in a (TAG word) pair"
        return self.lines.error(f"{problem}; a bracket that is a word must be written -LRB- or -RRB-", began)


class ArcFormat(ConlluFormat):
    """A word's label is (head, relation, part of speech)."""

    def read(self, labelled: bool) -> Iterator[Sentence]:
        for sentence in super().read(labelled=False):
            if labelled:
                words = sentence.source[1]
                base = sentence.line - next(iter(words), 0)
                sentence.labels = [self._arc(fields, len(words), base + n) for n, fields in words.items()]
            yield sentence

    def write(self, sentence: Sentence, labels: Sequence[Any], notes: Sequence[str] | None = None) -> str:
        return rewritten(sentence, dict(zip((_HEAD, _RELATION, _UPOS), zip(*labels))))

    def _arc(self, fields: list[str], length: int, line: int) -> tuple[int, str, str]:
        head = fields[_HEAD].strip()
        if not (head.isdecimal() and len(head) < 9 and int(head) <= length and int(head) != int(fields[0])):
            raise self.lines.error(f"the head must be 0 or another of the {length} words, got {head[:20]!r}", line)
        return int(head), fields[_RELATION], fields[_UPOS]
