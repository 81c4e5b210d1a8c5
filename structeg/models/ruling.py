"""Groups sentences into the texts for which rules hold, and checks what is predicted for those."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from structeg.io.formats.annotations import Excerpt
from structeg.io.sentences import Sentence
from structeg.text.prose import spelled_out
from structeg.text.rules import RuledText, Rules, Verdict
from structeg.text.sentences import Passage
from structeg.text.tags import Span
from structeg.text.tokens import Token

_SHOWN_RULES = 5


class Ruled(list[Any]):
    """A result under rules is a list. Its `broken` names the rules that it breaks, if no prediction can obey all.

    Its `enforced` names those that it obeys, and that the model's prediction without rules would break.
    """

    def __init__(self, items: Iterable[Any], verdict: Verdict) -> None:
        super().__init__(items)
        self.broken = list(verdict.broken)
        self.enforced = list(verdict.enforced)

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.broken, self.enforced)


def texts_of(sentences: Iterable[Sentence], reads_documents: bool) -> Iterator[list[Sentence]]:
    """Group sentences into texts. A text is a record, a document, or a sentence that is in neither.

    Some tools write one document mark atop any file of tokens. The sentences of such a file stand alone, unless the
    model `reads_documents`.
    """
    held: list[Sentence] = []
    is_first = True

    def ended(is_last: bool) -> list[list[Sentence]]:
        is_prose = bool(held) and isinstance(held[0].source, Passage | Excerpt)
        is_stray_mark = is_first and is_last and not (is_prose or reads_documents)
        return [[sentence] for sentence in held] if is_stray_mark or not held else [held]

    for sentence in sentences:
        if held and (sentence.opens_document or sentence.stands_alone):
            yield from ended(is_last=False)
            held = []
            is_first = False
        if held or (sentence.opens_document and not sentence.stands_alone):
            held.append(sentence)
        else:
            yield [sentence]
        if sentence.closes_document:
            yield from ended(is_last=True)
            held = []
            is_first = True
    yield from ended(is_last=True)


def put_under(rules: Rules, sentences: Sequence[Sentence], place: str) -> None:
    """Make these sentences one text under the rules."""
    text = RuledText(rules, place)
    for sentence in sentences:
        sentence.ruled = text


def unlabelled_under(rules: Rules, sentences: Iterable[Sentence], reads_documents: bool) -> list[Sentence]:
    """Return copies of labelled sentences, without their labels and with their texts under the rules."""
    copies = [replace(sentence, labels=[]) for sentence in sentences]
    for text in texts_of(copies, reads_documents):
        put_under(rules, text, text[0].place)
    return copies


def text_of(sentence: Sentence | None) -> RuledText | None:
    return None if sentence is None else sentence.ruled


def as_text(sentence: Sentence) -> tuple[str, list[Token]]:
    """Return a sentence's text and tokens, as it was written or else with spaces between its tokens."""
    source = sentence.source
    if not (isinstance(source, Passage | Excerpt) and source.tokens):
        return spelled_out(sentence.words)
    first, last = source.tokens[0].start, source.tokens[-1].end
    text = source.text if isinstance(source, Passage) else source.whole.text[first:last]
    if not first:
        return text, source.tokens
    return text, [Token(word, start - first, end - first) for word, start, end in source.tokens]


def broken_in(rules: Rules, sentences: Sequence[Sentence], spans: Sequence[Sequence[Span]]) -> list[str]:
    """Name the rules that one text breaks with these spans of its sentences."""
    quotes = []
    for sentence, of_sentence in zip(sentences, spans):
        if of_sentence and rules.forms:
            text, tokens = as_text(sentence)
            quotes += [text[tokens[begin].start : tokens[end - 1].end] for begin, end, _ in of_sentence]
    return rules.broken_by([kind for of_sentence in spans for _, _, kind in of_sentence], quotes)


def note_unruled(text: RuledText, sentences: Sequence[Sentence], spans: Sequence[Sequence[Span]]) -> None:
    """Note which of a text's rules are broken by the spans that its model finds without them."""
    text.resisted.update(broken_in(text.rules, sentences, spans))


def verdict_on(rules: Rules, sentences: Sequence[Sentence], spans: Sequence[Sequence[Span]]) -> Verdict:
    """Judge the spans that a model has found in one text's sentences."""
    broken = broken_in(rules, sentences, spans)
    text = sentences[0].ruled if sentences else None
    return Verdict(broken, () if text is None else sorted(text.resisted.difference(broken)))


def verdicts_by_text(
    sentences: Sequence[Sentence], spans: Iterable[Sequence[Span]], warns: bool = True
) -> dict[RuledText, Verdict]:
    """Judge each of these sentences' texts, and by default warn of the broken rules."""
    found = {}
    for text, members in groupby(zip(sentences, spans), lambda pair: pair[0].ruled):
        if text is not None:
            found[text] = verdict_on(text.rules, *zip(*members))
    if warns:
        warn_of_broken((text.place, verdict.broken) for text, verdict in found.items())
    return found


def warn_of_broken(broken: Iterable[tuple[str, Sequence[str]]], what: str = "texts cannot obey every rule") -> None:
    """Count the texts that break rules, given the place of each and the rules that it breaks."""
    if faulty := [(place, names) for place, names in broken if names]:
        counts = Counter(name for _, names in faulty for name in names)
        listed = ", ".join(f"{name} in {count:,}" for name, count in counts.most_common(_SHOWN_RULES))
        if len(counts) > _SHOWN_RULES:
            listed += f", and {len(counts) - _SHOWN_RULES} more"
        logging.getLogger("structeg").warning(f"{faulty[0][0]}: some {what} ({len(faulty):,} in all): {listed}")
