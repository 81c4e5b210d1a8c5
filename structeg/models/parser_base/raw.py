"""Running text as a parser reads it, and its sentences as CoNLL-U."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from structeg.errors import InputError
from structeg.io.formats.base import Format, Labels, Layout, Sentence
from structeg.io.lines import Lines
from structeg.limits import LONGEST_PARSE
from structeg.models.parser_base.splitter import Splitter
from structeg.text.sentences import passages
from structeg.text.splitting import SurfaceToken, paragraphs
from structeg.text.tokens import Cutting

_BATCH_CHARACTERS = 100_000


class Surface(NamedTuple):
    """A raw sentence's `source`."""

    name: str
    tokens: list[SurfaceToken]
    opens_paragraph: bool


class RawSentences(Format):
    """The parser writes them itself."""

    has_columns = False

    def __init__(self, lines: Lines, layout: Layout, splitter: Splitter | None) -> None:
        super().__init__(lines, layout)
        self.splitter = splitter
        self.output_suffix = ".parsed"

    def read(self, labelled: bool) -> Iterator[Sentence]:
        if labelled:
            raise InputError(f"{self.lines.name}: raw text has no labels, so it serves only for labelling")
        name = "stdin" if self.lines.is_stream else re.sub(r"[\s/]", "_", Path(self.lines.name).stem)
        size = 1 if self.lines.is_stream else _BATCH_CHARACTERS
        for _, sentence in raw_sentences([(name, self.lines)], self.splitter, self.layout.cutting, size):
            sentence.line = self.lines.number
            yield sentence

    def write(self, sentence: Sentence, labels: Labels, notes: Sequence[str] | None = None) -> str:
        return f"{labels}\n"


def raw_sentences(
    texts: Iterable[tuple[str, Iterable[str]]],
    splitter: Splitter | None,
    cutting: Cutting,
    size: int = _BATCH_CHARACTERS,
) -> Iterator[tuple[str, Sentence]]:
    """From each text's name and lines. It splits about `size` characters at a time."""
    numbers: dict[str, Iterator[int]] = {}
    for batch in _batches(((name, text) for name, lines in texts for text in paragraphs(lines)), size):
        found = (
            [_by_rules(text, cutting) for _, text in batch]
            if splitter is None
            else splitter.split([text for _, text in batch])
        )
        for (name, _), sentences in zip(batch, found):
            for n, tokens in enumerate(part for whole in sentences for part in _parsable(whole)):
                words = [word for token in tokens for word in token.words]
                surface = Surface(f"{name}-{next(numbers.setdefault(name, count(1)))}", tokens, not n)
                yield name, Sentence([words], None, 0, len(words), surface)


def conllu_of(surface: Surface, rows: Sequence[str]) -> str:
    """`rows` are the words' fields from LEMMA to DEPS."""
    text = "".join(token.form + " " * token.has_space_after for token in surface.tokens).rstrip()
    lines = ["# newpar"] * surface.opens_paragraph + [f"# sent_id = {surface.name}", f"# text = {text}"]
    done = 0
    for token in surface.tokens:
        misc = "_" if token.has_space_after else "SpaceAfter=No"
        if len(token.words) > 1:
            lines.append("\t".join([f"{done + 1}-{done + len(token.words)}", token.form, *"_" * 7, misc]))
        for word in token.words if len(token.words) > 1 else [token.form]:
            lines.append(f"{done + 1}\t{word}\t{rows[done]}\t{'_' if len(token.words) > 1 else misc}")
            done += 1
    return "\n".join(lines) + "\n\n"


def _batches(texts: Iterable[tuple[str, str]], size: int) -> Iterator[list[tuple[str, str]]]:
    batch = []
    held = 0
    for text in texts:
        batch.append(text)
        if (held := held + len(text[1])) >= size:
            yield batch
            batch = []
            held = 0
    if batch:
        yield batch


def _by_rules(text: str, cutting: Cutting) -> list[list[SurfaceToken]]:
    found = [passage.tokens for passage in passages([text], cutting)]
    starts = {token.start for tokens in found for token in tokens}
    return [[SurfaceToken(text[a:b], (word,), b not in starts) for word, a, b in tokens] for tokens in found]


def _parsable(tokens: list[SurfaceToken]) -> Iterator[list[SurfaceToken]]:
    """A sentence past the limit is cut."""
    most = LONGEST_PARSE // max(len(token.words) for token in tokens)
    return (tokens[begin : begin + most] for begin in range(0, len(tokens), most))
