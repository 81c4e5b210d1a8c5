"""Splits raw text as a treebank does, and gives it to a parser.

One chain finds sentences and tokens. A second takes prefixes off the tokens, and a third expands their ends.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, count, groupby, islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from structeg.errors import InputError
from structeg.io.formats.records import TextFormat
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Inputs, Prediction, Purpose, Sentence, file_batches
from structeg.io.state import ModelState, require
from structeg.limits import LONGEST_PARSE
from structeg.linear.features import Features
from structeg.models.tagger.model import Tagger
from structeg.text.sentences import passages
from structeg.text.splitting import (
    WHOLE,
    Division,
    SurfaceToken,
    Written,
    divisions,
    expanded,
    paragraphs,
    pieces,
    rule_of,
    without_front,
)
from structeg.text.tokens import Cutting, is_unspaced

# The columns are a piece, whether a gap comes before it, and the run between gaps that it is in.
_BOUNDARY_TEMPLATES = """
    word@1[0] word@1[0]|word[0] word@1[0]|lower[-1] word@1[0]|lower[-1]|lower[0] word@1[0]|shape[-1]|shape[0]
    word@1[0]|lower[-1]|shape[0] word@1[0]|lower[-1]|word[0] word@1[0]|lower[-2]|lower[-1]|word@1[-1]
    word@1[0]|form[-2]|lower[-1]|shape[0] word@1[0]|lower[0]|lower[1]|word@1[1] word@1[0]|shape[0]|shape[1]|word@1[1]
    word@1[0]|shape[-1]|lower[0]|shape[1]|word@1[1] word@1[0]|shape[-1]|word[0] word@1[0]|lower[-1]|lower[0]|word@1[1]
    word@1[0]|shape@2[0]|shape[0] word@1[0]|form@2[0]|shape[-1] word@1[0]|lower@2[0]|lower[0] word@1[0]|prefix4@2[0]
    word@1[0]|suffix4@2[0] word@1[0]|shape@2[-1]|shape@2[0] word@1[0]|lower@2[-1]
    word@1[0]|shape[-2]|shape[-1]|shape[0]|shape[1] word@1[0]|word@3[0] word@1[0]|word@3[0]|shape[0]
    word@1[0]|shape[0]|lower[1]
"""
_WORD_TEMPLATES = """
    bias lower[0] suffix1[0] suffix2[0] suffix3[0] suffix4[0] shape[0]|suffix2[0] lower[0]|lower[1] lower[0]|suffix2[1]
    lower[-1]|lower[0]
"""
_FRONT_TEMPLATES = """
    bias lower[0] prefix1[0] prefix2[0] prefix3[0] prefix4[0] prefix1[0]|suffix1[0] prefix1[0]|suffix2[0]
    prefix1[0]|suffix3[0] prefix1[0]|suffix4[0] prefix2[0]|suffix2[0] prefix1[0]|word@1[0] prefix2[0]|word@1[0]
    prefix1[0]|word@1[0]|suffix1[0] prefix1[0]|word@1[0]|suffix2[0] prefix1[0]|lower[-1] prefix1[0]|prefix1[-1]
    prefix1[0]|suffix1[-1] prefix1[0]|prefix1[1] prefix1[0]|lower[1] prefix1[0]|shape[0]
"""  # The second column is the token's length.
_SENTENCE, _TOKEN, _INSIDE = "sentence", "token", "inside"  # what a piece begins
_MOST_RULES = 50
_LEAST_PREFIXED = 0.02  # of the tokens. Fewer are slips or contractions, which rules for the end serve better.
_RAREST = 2e-5  # of the tokens, that a rule must serve
_LONG_FORM = 8  # characters
_MOST_JOINED = 20  # sentences of a paragraph in training

Train = Callable[[str, Sequence[Inputs], list[list[str]]], Tagger]  # from templates, inputs and tags
_BATCH_CHARACTERS = 100_000


class _Example(NamedTuple):
    pieces: list[tuple[str, str]]
    boundaries: list[str]
    forms: list[str]
    ways: list[list[Division]]  # to turn each form into its words


class Splitter(NamedTuple):
    boundaries: Tagger
    words: Tagger
    fronts: Tagger | None = None  # for a language with prefixes

    @classmethod
    def learn(cls, sentences: Sequence[Written], train: Train) -> Self | None:
        """Train the chains, or return None if no sentence's tokens fit its text."""
        groups: list[list[_Example]] = []
        for sentence in sentences:
            if (example := _example(sentence)) is not None:
                if sentence.opens_paragraph or not groups or len(groups[-1]) == _MOST_JOINED:
                    groups.append([])
                groups[-1].append(example)
        if not groups:
            return None
        inputs = [_columns(_paragraph(group)) for group in groups]
        tags = [[tag for example in group for tag in example.boundaries] for group in groups]
        examples = [example for group in groups for example in group]
        chosen = _most_general([example.ways for example in examples])
        has_prefixes = fmean(way.front != WHOLE for ways in chosen for way in ways) >= _LEAST_PREFIXED
        if not has_prefixes:
            chosen = [[ways[0] for ways in example.ways] for example in examples]
        fronts = _commonest([[way.front for way in ways] for ways in chosen])
        rules = _commonest([[way.rule for way in ways] for ways in chosen])
        return cls(
            train(_BOUNDARY_TEMPLATES, inputs, tags),
            train(_WORD_TEMPLATES, [[[way.stem for way in ways]] for ways in chosen], rules),
            train(_FRONT_TEMPLATES, [_with_lengths(example.forms) for example in examples], fronts)
            if has_prefixes
            else None,
        )

    def split(self, texts: Sequence[str]) -> Iterator[list[list[SurfaceToken]]]:
        """Give each paragraph's sentences."""
        cut = list(map(pieces, texts))
        found = [list(_sentences(*pair)) for pair in zip(cut, self.boundaries.predict(list(map(_columns, cut))))]
        sentences = self._expanded([tokens for paragraph in found for tokens in paragraph])
        return (list(islice(sentences, len(paragraph))) for paragraph in found)

    def state(self) -> ModelState:
        state = ModelState({}, {})
        for name, tagger in self._asdict().items():
            if tagger is not None:
                state.nest(name, tagger.state())
        return state

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        names = cls._fields if "fronts" in state.settings else cls._fields[:-1]
        taggers = [Tagger.restore(state.nested(name)) for name in names]
        for tagger, columns in zip(taggers, (len(_columns([])), 1, len(_with_lengths([])))):
            require(
                isinstance(tagger.features, Features) and tagger.features.columns <= columns,
                "its splitter does not fit",
            )
        splitter = cls(*taggers)
        try:
            for rule in splitter.words.labels:
                expanded("", rule, True)
            if splitter.fronts is not None:
                for front in splitter.fronts.labels:
                    without_front("", front)
        except (ValueError, TypeError, IndexError):
            require(False, "its splitter has a rule that is none")
        return splitter

    def _expanded(self, sentences: list[list[tuple[str, bool]]]) -> Iterator[list[SurfaceToken]]:
        """Turn the sentences' forms, each with whether a gap follows it, into tokens with their words."""
        forms = [[form for form, _ in tokens] for tokens in sentences]
        fronts = (
            [[WHOLE] * len(tokens) for tokens in sentences]
            if self.fronts is None
            else self.fronts.predict(list(map(_with_lengths, forms)))
        )
        divided = [list(map(without_front, *pair)) for pair in zip(forms, fronts)]
        rules = self.words.predict([[[stem for _, stem in pairs]] for pairs in divided])
        for sentence in zip(sentences, divided, rules):
            found = []
            for (form, has_space), (prefixes, stem), rule in zip(*sentence):
                tokens = expanded(stem, rule, has_space)
                words = *prefixes, *(word for token in tokens for word in token.words)
                found += [SurfaceToken(form, words, has_space)] if prefixes else tokens
            yield found


def _most_general(sentences: list[list[list[Division]]]) -> list[list[Division]]:
    """Choose each token's division into prefix and stem: that whose rarer rule is in most distinct divisions."""
    distinct = {way for tokens in sentences for ways in tokens if len(ways) > 1 for way in ways}
    fronts = Counter(way.front for way in distinct)
    rules = Counter(way.rule for way in distinct)

    def support(way: Division) -> float:
        return min(math.inf if rule == WHOLE else uses[rule] for rule, uses in ((way.front, fronts), (way.rule, rules)))

    return [[max(ways, key=support) for ways in tokens] for tokens in sentences]


def _commonest(sentences: list[list[str]]) -> list[list[str]]:
    """Leave the tokens whole whose rules are rare."""
    counts = Counter(rule for rules in sentences for rule in rules)
    common = {rule for rule, count in counts.most_common(_MOST_RULES) if count >= _RAREST * counts.total()}
    return [[rule if rule in common else WHOLE for rule in rules] for rules in sentences]


def _with_lengths(forms: list[str]) -> list[list[str]]:
    return [forms, [str(min(len(form), _LONG_FORM)) for form in forms]]


def _paragraph(examples: Sequence[_Example]) -> list[tuple[str, str]]:
    """Join the sentences' pieces. In a script without spaces, text comes with and without one after a full stop.

    Treebanks do not mark that reliably, so training sees the two in turn.
    """
    joined: list[tuple[str, str]] = []
    may_adjoin = False
    for number, example in enumerate(examples):
        (gap, first), *rest = example.pieces
        joined += [("" if may_adjoin and number % 2 else gap, first), *rest]
        may_adjoin = is_unspaced("".join(example.forms)) and not example.forms[-1][-1].isalnum()
    return joined


def _columns(cut: list[tuple[str, str]]) -> list[list[str]]:
    """Return the columns that the boundary templates read. The last says if the run so far is an address."""
    gaps = ["gap" if gap or not n else "" for n, (gap, _) in enumerate(cut)]
    runs: list[str] = []
    kinds: list[str] = []
    starts = [n for n, gap in enumerate(gaps) if gap]
    for begin, end in zip(starts, [*starts[1:], len(cut)]):
        if end - begin == 1:
            runs.append(cut[begin][1])
            kinds.append("")
            continue
        run = "".join(piece for _, piece in cut[begin:end])[:200]
        kind = "url" if "://" in run or "www." in run else "mail" if "@" in run else ""
        runs += [run] * (end - begin)
        kinds += [f"{kind}{min(n - begin, 2)}{min(end - 1 - n, 2)}" for n in range(begin, end)]
    return [[piece for _, piece in cut], gaps, runs, kinds]


def _sentences(cut: list[tuple[str, str]], boundaries: list[str]) -> Iterator[list[tuple[str, bool]]]:
    """Give the sentences that the boundaries mark, as each token's form and whether a gap follows it."""
    tokens: list[tuple[str, bool]] = []
    form = ""
    for (gap, piece), boundary in zip(cut, boundaries):
        if form and (gap or boundary != _INSIDE):
            tokens.append((form, bool(gap)))
            form = ""
            if boundary == _SENTENCE:
                yield tokens
                tokens = []
        form += piece
    if form:
        yield [*tokens, (form, True)]


def _example(sentence: Written) -> _Example | None:
    """Turn a sentence into training tags. Tokens that divide a piece count as one, with a rule to divide it."""
    cut = pieces(" " + sentence.text.strip())
    forms = ["".join(token.form.split()) for token in sentence.tokens]
    if not cut or "".join(forms) != "".join(piece for _, piece in cut):
        return None
    piece_starts = _starts([piece for _, piece in cut])
    token_starts = _starts(forms)
    edges = set(piece_starts).intersection(token_starts)
    boundaries = [_TOKEN if start in edges or gap else _INSIDE for start, (gap, _) in zip(piece_starts, cut)]
    example = _Example(cut, [_SENTENCE, *boundaries[1:]], [], [])
    group = 0
    numbered = [(group := group + (start in edges), token) for start, token in zip(token_starts, sentence.tokens)]
    for _, members in groupby(numbered, key=lambda pair: pair[0]):
        tokens = [token for _, token in members]
        form = "".join(token.form for token in tokens)
        words = tokens[0].words if len(tokens) == 1 else [token.form for token in tokens]
        example.forms.append(form)
        is_multiword = len(tokens) == 1
        example.ways.append(
            list(divisions(form, words)) if is_multiword else [Division(WHOLE, form, rule_of(form, words, False))]
        )
    return example


def _starts(strings: list[str]) -> list[int]:
    return [0, *accumulate(map(len, strings))][:-1]


Writer = Callable[[Sentence, Prediction], str]


class Surface(NamedTuple):
    """A raw sentence's `source`."""

    name: str
    tokens: list[SurfaceToken]
    opens_paragraph: bool


class TextToParse(TextFormat):
    """A sentence on each line. Its parse is `written` in the treebank's format."""

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose, written: Writer) -> None:
        super().__init__(lines, layout, purpose)
        self.written = written

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        return self.written(sentence, prediction)


class RawToParse(TextToParse):
    """Running text, which is split as the treebank would split it."""

    output_suffix = ".parsed"

    def __init__(
        self, lines: Lines, layout: Layout, purpose: Purpose, written: Writer, splitter: Splitter | None
    ) -> None:
        super().__init__(lines, layout, purpose, written)
        self.splitter = splitter

    def read(self) -> Iterator[Sentence]:
        if self.labelled:
            raise InputError(f"{self.lines.name}: raw text has no labels, so it serves only for labelling")
        name = "stdin" if self.lines.is_stream else re.sub(r"[\s/]", "_", Path(self.lines.name).stem)
        size = 1 if self.lines.is_stream else _BATCH_CHARACTERS
        for _, sentence in raw_sentences([(name, self.lines)], self.splitter, self.layout.cutting, size):
            sentence.line = self.lines.number
            yield sentence


def raw_sentences(
    texts: Iterable[tuple[str, Iterable[str]]],
    splitter: Splitter | None,
    cutting: Cutting,
    size: int = _BATCH_CHARACTERS,
) -> Iterator[tuple[str, Sentence]]:
    """Give each sentence with its text's name. About `size` characters are split at a time."""
    numbers: dict[str, Iterator[int]] = {}
    named = ((name, text) for name, lines in texts for text in paragraphs(lines))
    for batch in file_batches(named, lambda pair: len(pair[1]), size):
        found = (
            [_by_rules(text, cutting) for _, text in batch]
            if splitter is None
            else splitter.split([text for _, text in batch])
        )
        for (name, _), sentences in zip(batch, found):
            for n, tokens in enumerate(part for whole in sentences for part in _parsable(whole)):
                words = [word for token in tokens for word in token.words]
                surface = Surface(f"{name}-{next(numbers.setdefault(name, count(1)))}", tokens, not n)
                yield name, Sentence([words], 0, len(words), surface)


def conllu_of(surface: Surface, rows: Sequence[str]) -> str:
    """Write a raw sentence as CoNLL-U. `rows` are the words' fields from LEMMA to DEPS."""
    text = "".join(f"{token.form} " if token.has_space_after else token.form for token in surface.tokens).rstrip()
    lines = ["# newpar"] if surface.opens_paragraph else []
    lines += [f"# sent_id = {surface.name}", f"# text = {text}"]
    done = 0
    for token in surface.tokens:
        misc = "_" if token.has_space_after else "SpaceAfter=No"
        if len(token.words) > 1:
            lines.append("\t".join([f"{done + 1}-{done + len(token.words)}", token.form, *"_" * 7, misc]))
        for word in token.words if len(token.words) > 1 else [token.form]:
            lines.append(f"{done + 1}\t{word}\t{rows[done]}\t{'_' if len(token.words) > 1 else misc}")
            done += 1
    return "\n".join(lines) + "\n\n"


def _by_rules(text: str, cutting: Cutting) -> list[list[SurfaceToken]]:
    found = [passage.tokens for passage in passages([text], cutting)]
    starts = {token.start for tokens in found for token in tokens}
    return [[SurfaceToken(text[a:b], (word,), b not in starts) for word, a, b in tokens] for tokens in found]


def _parsable(tokens: list[SurfaceToken]) -> Iterator[list[SurfaceToken]]:
    """Cut a sentence that is past the parser's limit into parts that are within it."""
    most = LONGEST_PARSE // max(len(token.words) for token in tokens)
    return (tokens[begin : begin + most] for begin in range(0, len(tokens), most))
