"""The units in which a treebank's own splitting is learned: paragraphs, pieces, and rules that expand a token."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}"
_GAP = r"\s\p{Cc}\u200b\ufeff"
_LETTER = rf"[\p{{L}}--[{_UNSPACED}]]"
_PIECE = regex.compile(rf"(?V1)([{_GAP}]*+)({_LETTER}[{_LETTER}\p{{M}}]*+|\p{{Nd}}++|\X)")
_WRAPPED = range(50, 101)  # the lengths of a line that an editor has wrapped
_MOST_LINES = 200  # that are judged together
WHOLE = "whole"  # the rule for a token that is one word


class SurfaceToken(NamedTuple):
    """A token as it is written, and the words that it stands for."""

    form: str
    words: tuple[str, ...]
    has_space_after: bool = True


class Written(NamedTuple):
    """A treebank's sentence as it was written."""

    text: str
    tokens: list[SurfaceToken]
    opens_paragraph: bool


def paragraphs(lines: Iterable[str]) -> Iterator[str]:
    """Yield stretches that no sentence crosses, in Unicode's NFC. A line is one, unless it looks wrapped."""
    held: list[str] = []
    for line in lines:
        held += filter(None, [unicodedata.normalize("NFC", line).strip()])
        if not line.strip() or len(held) == _MOST_LINES or len(line) >= 2 * _WRAPPED.stop:
            yield from _unwrapped(held)
            held = []
    yield from _unwrapped(held)


def _unwrapped(lines: list[str]) -> list[str]:
    is_wrapped = sum(len(line) in _WRAPPED for line in lines[:-1]) >= 0.8 * (len(lines) - 1)
    return [" ".join(lines)] if lines and is_wrapped and max(map(len, lines)) < _WRAPPED.stop else lines


def pieces(text: str) -> list[tuple[str, str]]:
    """Cut a text into runs of letters, runs of digits and single other characters, each with the gap before it."""
    return _PIECE.findall(text)


def rule_of(form: str, words: Sequence[str], is_multiword: bool) -> str:
    """Derive the rule by which a token's end turns into its words. It keeps the rest, so it serves other tokens."""
    if len(words) == 1:
        return WHOLE
    kept = sum(takewhile(bool, map(eq, form.lower(), words[0].lower())))
    ending = [words[0][kept:].lower(), *map(str.lower, words[1:])]
    return json.dumps([is_multiword, form[kept:].lower(), *ending], ensure_ascii=False)


def expanded(form: str, rule: str, has_space_after: bool) -> list[SurfaceToken]:
    """Apply a rule to a token, which gives one token or several that adjoin. One that does not fit leaves it whole."""
    is_multiword, end, *ending = (True, None) if rule == WHOLE else json.loads(rule)
    if end is None or not form.lower().endswith(end) or len(form.lower()) != len(form):
        return [SurfaceToken(form, (form,), has_space_after)]
    place = len(form) - len(end)
    words = [form[:place] + ending[0], *ending[1:]]
    if "".join(ending) == end:  # The words are parts of the token, so they keep its case.
        characters = iter(form)
        words = ["".join(next(characters) for _ in word) for word in words]
    if not all(words):
        return [SurfaceToken(form, (form,), has_space_after)]
    if is_multiword:
        return [SurfaceToken(form, tuple(words), has_space_after)]
    return [SurfaceToken(word, (word,), has_space_after and n == len(words)) for n, word in enumerate(words, 1)]


class Division(NamedTuple):
    """A multiword token as a rule that takes words off its front, and one for the end of the `stem` that is left."""

    front: str
    stem: str
    rule: str


def divisions(form: str, words: Sequence[str]) -> Iterator[Division]:
    """Give the ways to divide a multiword token, from the one with no prefix on. A prefix's word may be unwritten."""
    yield Division(WHOLE, form, rule_of(form, words, is_multiword=True))
    place = 0
    for count, word in enumerate(words[:-1], 1):
        place += len(word) * form[place:].lower().startswith(word.lower())
        if 0 < place < len(form):
            front = json.dumps([form[:place].lower(), *map(str.lower, words[:count])], ensure_ascii=False)
            if count < len(words) - 1 or form[place:].lower() == words[-1].lower():
                yield Division(front, form[place:], rule_of(form[place:], words[count:], is_multiword=True))


def without_front(form: str, front: str) -> tuple[list[str], str]:
    """Apply a rule to a token's front, which gives its first words and its stem. One that does not fit gives none."""
    written, *words = [""] if front == WHOLE else json.loads(front)
    if not (words and form[: len(written)].lower() == written and len(form) > len(written)):
        return [], form
    if form[:1].lower() == words[0][:1]:  # The first word keeps its case.
        words[0] = form[:1] + words[0][1:]
    return words, form[len(written) :]
