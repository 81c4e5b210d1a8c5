"""Constituency trees as flat lists, so that nothing recurses on their depth."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

Bracket = tuple[int, int, str]  # first word, last word, label
Chain = tuple[str, ...]  # the labels of the constituents over one span, outermost first
Spans = dict[tuple[int, int], Chain]

TRACE = "-NONE-"
ROOTS = ("", "TOP", "ROOT", "S1", "VROOT")
_CATEGORY = re.compile(r"-[^-]+-(?![^-=])|.?[^-=]*", re.DOTALL)  # -LRB- stays whole, and NP-SBJ=2 is NP.
_NO_WORDS = ("ID", "CODE")
_EMPTY = re.compile(r"\*(\w+\*)?(-\d+)?")  # such as *pro* and *T*-1
_BLANK = re.compile(r"[ \t\r\n\f\v]")


class Tree(NamedTuple):
    """A tree's `brackets` are in the order in which they open, and do not include the tags."""

    words: list[str]
    tags: list[str]
    brackets: list[Bracket]

    def __str__(self) -> str:
        before = [""] * len(self.words)
        after = [0] * len(self.words)
        for first, last, label in self.brackets:
            before[first] += f"({label} "
            after[last] += 1
        leaves = zip(before, self.tags, self.words, after)
        return " ".join(f"{opened}({tag} {word}){')' * closed}" for opened, tag, word, closed in leaves)

    @property
    def root(self) -> str | None:
        """The label of the outer bracket, if that only wraps the tree."""
        return self.brackets[0][2] if self.brackets and self.brackets[0][2] in ROOTS else None

    def without(self, dropped: Iterable[bool]) -> "Tree":
        """Return the tree without these words, and without the brackets that then cover nothing."""
        words = []
        tags = []
        places = [0]
        for word, tag, drop in zip(self.words, self.tags, dropped, strict=True):
            if not drop:
                words.append(word)
                tags.append(tag)
            places.append(len(words))
        brackets = [(places[i], places[j + 1] - 1, label) for i, j, label in self.brackets if places[i] < places[j + 1]]
        return Tree(words, tags, brackets)

    def cleaned(self, historical: bool = False) -> "Tree":
        """Return the tree without its traces, function tags and indices.

        A tree of the Penn historical corpora, which ends in its ID, also loses the other leaves that are no words.
        """
        dropped = [tag == TRACE for tag in self.tags]
        if historical or self._ends_in_id():
            dropped = [drop or _is_no_word(word, tag) for drop, word, tag in zip(dropped, self.words, self.tags)]
            for first, last, label in self.brackets:
                if label == "METADATA":
                    dropped[first : last + 1] = [True] * (last + 1 - first)
        words, tags, brackets = self.without(dropped)
        return Tree(words, tags, [(i, j, label if label.isalpha() else category(label)) for i, j, label in brackets])

    def spans(self) -> Spans:
        """Return the constituents under the wrapper, with each unary chain as one label."""
        spans: Spans = {}
        for first, last, label in self.brackets[self.root is not None :]:
            spans[first, last] = (*spans.get((first, last), ()), label)
        return spans

    def _ends_in_id(self) -> bool:
        last = len(self.tags) - 1
        return self.root == "" and self.tags[-1] in _NO_WORDS and all(end < last for _, end, _ in self.brackets[1:])


def _is_no_word(word: str, tag: str) -> bool:
    return tag in _NO_WORDS or bool(_EMPTY.fullmatch(word)) or (word == "0" and not tag.startswith("NUM"))


def category(label: str) -> str:
    return _CATEGORY.findall(label)[0]


def escaped(word: str) -> str:
    """Spell a word so that a bracketed tree can hold it."""
    return _BLANK.sub("_", word.replace("(", "-LRB-").replace(")", "-RRB-")) or "_"


def binarised(spans: Spans, length: int) -> Spans:
    """Complete the spans to a binary tree that branches to the right. The added spans have the empty chain."""
    whole: Spans = {(0, length - 1): ()} | {(i, i): () for i in range(length)} | spans
    parents: list[tuple[int, int]] = []
    for first, last in sorted(whole, key=lambda span: (span[0], -span[1])):
        while parents and parents[-1][1] < first:
            parents.pop()
        if parents and first > parents[-1][0]:  # A child that is not the first begins the rest of its parent.
            whole.setdefault((first, parents[-1][1]), ())
        parents.append((first, last))
    return whole


def restored(words: list[str], tags: list[str], spans: Mapping[tuple[int, int], Chain], root: str | None) -> Tree:
    """Build a tree from spans, undoing `Tree.spans` and `binarised`. A forest always gets a wrapper."""
    if not words:
        return Tree([], [], [])
    last = len(words) - 1
    if root is None and last and not spans.get((0, last)):
        root = ""
    brackets = [(*span, label) for span in sorted(spans, key=lambda span: (span[0], -span[1])) for label in spans[span]]
    return Tree(words, tags, brackets if root is None else [(0, last, root), *brackets])
