"""Turns a text with labelled stretches of characters into tagged sentences, whatever tool made the labels."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from structeg.errors import InputError, option
from structeg.io.formats.base import check_length
from structeg.io.layout import UNKNOWN, Layout
from structeg.io.lines import Origin
from structeg.io.sentences import Entity, Purpose, Sentence
from structeg.text.hints import Hints
from structeg.text.offsets import CHARACTERS, COUNTINGS, Counting, counting_matters, counting_named
from structeg.text.prose import Attached
from structeg.text.rules import NO_VERDICT, Verdict
from structeg.text.sentences import cutting_around, passages
from structeg.text.tags import IOB2, OUTSIDE, CutSpan, Span
from structeg.text.tokens import ADDRESS, Cutting, Token, is_address

_SPACES = "spans with white space at an edge are trimmed"
_MISQUOTED = "spans whose quote differs from the text in case or punctuation are read by their offsets"
_CUTS = "spans that cut a token split it"
_SLIPS = 0.05  # of the addresses


class Mark(NamedTuple):
    """A labelled stretch of a text."""

    start: int
    end: int
    label: str
    quote: str | None = None  # the stretch's text, if the file repeats it
    line: int | None = None  # where that is not its text's
    is_rejected: bool = False  # whether the stretch is known not to have this label


class Found(NamedTuple):
    """A predicted entity, with Python's indices."""

    start: int
    end: int
    label: str
    confidence: float


def in_characters(entity: Entity, tokens: Sequence[Token]) -> Found:
    """Return an entity whose places count these tokens, with places that count their text's characters."""
    return Found(tokens[entity.start].start, tokens[entity.end - 1].end, entity.label, entity.confidence)


@dataclass
class Text:
    """What the sentences of one text share."""

    text: str
    record: object = None  # what the format needs to write the text back
    counting: Counting = CHARACTERS
    countings: Collection[Counting] = frozenset(COUNTINGS.values())  # all that fit its spans
    weight: float = 1.0
    types: tuple[str, ...] | None = None  # as `Hints.types`
    is_open: bool = False  # whether all that its marks do not cover is unknown
    splits: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)  # the tokens that spans cut, and where
    found: list[Found] = field(default_factory=list)  # so far
    kept: Collection[tuple[int, int, str]] = ()  # its own marks, where a prediction keeps those
    marks: Sequence[Mark] = ()  # its own, with no white space at their ends
    verdict: Verdict = NO_VERDICT  # on its prediction
    identity: Mapping[str, object] = field(default_factory=dict)  # its record's `id`, if that has one
    is_crossed: bool = False  # whether an entity runs over a place where the text would be cut

    @property
    def added(self) -> list[Found]:
        return [found for found in self.found if found[:3] not in self.kept]


class Excerpt(NamedTuple):
    """A sentence's `source`. The last of a text has no tokens, and stands for its end."""

    whole: Text
    tokens: list[Token]


def sentences_of(
    whole: Text, marks: Sequence[Mark] | None, layout: Layout, origin: Origin, purpose: Purpose
) -> Iterator[Sentence]:
    """Cut a text into sentences, tagged by `marks`, which have Python's indices. With None, they get no tags.

    Tokens and sentences give way to marks that train or are kept. For scoring they do not, since new text has no marks.
    """
    cut = [passage.tokens for passage in passages([whole.text], layout.cutting)]
    line = origin.number
    trimmed = _trimmed([token for tokens in cut for token in tokens], marks or (), origin)
    whole.marks = trimmed
    whole.kept = {mark[:3] for mark in trimmed} if purpose is Purpose.KEEP else ()
    if purpose in (Purpose.TRAIN, Purpose.KEEP):
        count = len(cut)
        cut = _around(whole, cut, [mark for mark in trimmed if _is_entity(mark)], origin)
        whole.is_crossed = len(cut) < count
    for number, (tokens, inside) in enumerate(zip(cut, _by_sentence(cut, trimmed))):
        check_length(origin, len(tokens))
        words = [token.text for token in tokens]
        sentence = Sentence([words], line, len(words), Excerpt(whole, tokens), opens_document=not number)
        sentence.weight = whole.weight
        if marks is not None:
            _add_labels(sentence, whole, tokens, inside)
        yield sentence
    yield Sentence([[]], line, 0, Excerpt(whole, []), closes_document=True)


def usual_counting(layout: Layout) -> Counting:
    """Return the way to count offsets in a text whose own spans do not show it."""
    return counting_named(layout.offsets or layout.counting or "characters")


def learned_counting(sentences: Sequence[Sentence]) -> str | None:
    return shared_counting(sentence.source_as(Excerpt).whole.countings for sentence in sentences)


def shared_counting(fitting: Iterable[Collection[Counting]]) -> str | None:
    """Name the first way of counting offsets that fits all these texts. Return None if none fits, or all do."""
    shared = set(COUNTINGS.values()).intersection(*fitting)
    names = [name for name, counting in COUNTINGS.items() if counting in shared]
    return names[0] if 0 < len(names) < len(COUNTINGS) else None


def learned_cutting(layout: Layout, sentences: list[Sentence]) -> tuple[Layout, list[Sentence]]:
    """Learn where the training spans cut tokens and run over sentence ends, and cut the texts again to match."""
    firsts = [sentence for sentence in sentences if sentence.opens_document]
    texts: list[Text] = [sentence.source_as(Excerpt).whole for sentence in firsts]
    cutting = layout.cutting
    if cutting.keeps_addresses and _cut_addresses(texts):
        cutting = replace(cutting, keeps_addresses=False)
    if layout.cut == "auto":
        crossed = [(whole.text, _entity_places(whole)) for whole in texts if whole.is_crossed]
        cutting = cutting_around(cutting, crossed, sum(len(whole.marks) for whole in texts))
    if cutting != layout.cutting:
        layout = replace(layout, cutting=cutting)
        sentences = _cut_again(sentences, layout)
    splits = Counter(split for whole in texts for split in whole.splits)
    uncut = Counter(word for sentence in sentences for word in sentence.words) if splits else Counter()
    usual = {word: cuts for (word, cuts), count in splits.most_common()[::-1] if count > uncut[word]}
    return replace(layout, cutting=replace(cutting, splits=usual)), sentences


def _cut_addresses(texts: Sequence[Text]) -> bool:
    """Tell whether spans cut the URLs and e-mail addresses of these texts more often than a slip would."""
    cut = sum(is_address(word) for whole in texts for word, _ in whole.splits)
    return cut > 0 and cut > _SLIPS * sum(len(ADDRESS.findall(whole.text)) for whole in texts)


def _entity_places(whole: Text) -> list[tuple[int, int]]:
    return [(mark.start, mark.end) for mark in whole.marks if _is_entity(mark)]


def _cut_again(sentences: list[Sentence], layout: Layout) -> list[Sentence]:
    """Cut the texts of these training sentences by the layout. A new sentence keeps the place of its first word."""
    found = []
    for _, group in groupby(sentences, lambda sentence: id(sentence.source_as(Excerpt).whole)):
        earlier = list(group)
        whole: Text = earlier[0].source_as(Excerpt).whole
        starts = [sentence.source_as(Excerpt).tokens[0].start for sentence in earlier]
        silent = Origin(earlier[0].place)  # The first cutting has given the notices.
        whole.splits.clear()
        *cut, _ = sentences_of(whole, whole.marks, layout, silent, Purpose.TRAIN)
        for sentence in cut:
            same_place = earlier[bisect_right(starts, sentence.source_as(Excerpt).tokens[0].start) - 1]
            sentence.origin = same_place.origin
            sentence.line = same_place.line
        cut[-1].closes_document = earlier[-1].closes_document
        found += cut
    return found


def located(whole: Text, marks: Sequence[Mark], layout: Layout, origin: Origin) -> list[Mark]:
    """Find out how the text's offsets count, note that in the text, and return its marks with Python's indices.

    Where tools would count differently, the marks' quotes decide; then the option `offsets`; and then the one way
    to count that puts every mark on whole tokens.
    """
    text = whole.text
    whole.counting = usual_counting(layout)
    if not marks:
        return []
    has_quotes = all(mark.quote is not None for mark in marks)
    is_open = counting_matters(text) and (has_quotes or layout.offsets is None)
    countings = [whole.counting, *COUNTINGS.values()] if is_open else [whole.counting]
    readings = {_read(text, marks, counting): counting for counting in reversed(countings)}
    nearly = [reading for reading in readings if all(_fits(text, mark) for mark in reading)]
    if not nearly:
        raise _misfit(text, marks, whole.counting, origin)
    possible = [reading for reading in nearly if not any(_is_misquoted(text, mark) for mark in reading)] or nearly
    if has_quotes:
        possible = [min(possible, key=lambda reading: countings.index(readings[reading]))]
    if len(possible) > 1:
        possible = list(filter(_on_whole_tokens(text, layout.cutting), possible))
    if len(possible) != 1:
        raise origin.error(
            "the text has an emoji or a CRLF, which tools count differently, and its spans do not show how; give "
            f"{option('data.offsets')} as one of {', '.join(COUNTINGS)} (doccano counts utf16)"
        )
    whole.counting = readings[possible[0]]
    for mark in possible[0]:
        if _is_misquoted(text, mark):
            origin.notice(_MISQUOTED, mark.line)
    if counting_matters(text):
        whole.countings = {counting for counting in COUNTINGS.values() if _read(text, marks, counting) == possible[0]}
    return list(possible[0])


def _read(text: str, marks: Sequence[Mark], counting: Counting) -> tuple[Mark, ...]:
    places = counting.indices(text, [place for mark in marks for place in (mark.start, mark.end)])
    return tuple(mark._replace(start=start, end=end) for mark, start, end in zip(marks, places[::2], places[1::2]))


def _fits(text: str, mark: Mark) -> bool:
    """Tell whether the mark lies in the text, with the letters and digits that it quotes."""
    if not 0 <= mark.start < mark.end <= len(text):
        return False
    if mark.quote is None or not _is_misquoted(text, mark):
        return True
    return _letters(mark.quote) == _letters(text[mark.start : mark.end]) != ""


def _is_misquoted(text: str, mark: Mark) -> bool:
    return mark.quote is not None and _bare(mark.quote) != _bare(text[mark.start : mark.end])


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, _bare(text).casefold()))


def _bare(text: str) -> str:
    """Remove all white space from a quotation, because tools differ in how they quote it."""
    return "".join(text.replace("\\n", "").replace("\\r", "").split())


def _misfit(text: str, marks: Sequence[Mark], counting: Counting, origin: Origin) -> InputError:
    mark, read = next(pair for pair in zip(marks, _read(text, marks, counting)) if not _fits(text, pair[1]))
    size = counting.size(text)
    if mark.start < 0 or max(mark.start, mark.end) > size:
        problem = f"lies outside the text, which has {size:,} characters"
    elif mark.start >= mark.end:
        problem = "does not end after its start"
    elif min(read.start, read.end) < 0:
        problem = f"cuts a character in two; check {option('data.offsets')}"
    else:
        problem = f"is quoted as {mark.quote!r:.40}, but the text there is {text[read.start : read.end]!r:.40}"
    return origin.error(f"the span from {mark.start} to {mark.end} {problem}", mark.line)


def _on_whole_tokens(text: str, cutting: Cutting) -> Callable[[Sequence[Mark]], bool]:
    tokens = list(cutting.tokens(text))
    starts = {token.start for token in tokens}
    ends = {token.end for token in tokens}

    def is_whole(mark: Mark) -> bool:
        """White space at its edges does not count."""
        quote = text[mark.start : mark.end]
        return mark.end - len(quote.lstrip()) in starts and mark.start + len(quote.rstrip()) in ends

    return lambda marks: all(map(is_whole, marks))


def _around(whole: Text, cut: list[list[Token]], marks: Sequence[Mark], origin: Origin) -> list[list[Token]]:
    """Cut again around the marks: split a token that a mark cuts, and join the sentences that a mark runs over."""
    tokens = list(_split(whole, [token for tokens in cut for token in tokens], marks, origin))
    starts = [token.start for token in tokens]
    inside = {t for mark in marks for t in range(bisect_left(starts, mark.start) + 1, bisect_left(starts, mark.end))}
    firsts = [bisect_left(starts, sentence[0].start) for sentence in cut]
    return [tokens[begin:end] for begin, end in pairwise([*(t for t in firsts if t not in inside), len(tokens)])]


def _by_sentence(cut: list[list[Token]], marks: Sequence[Mark]) -> list[list[Mark]]:
    """Group the marks by the sentence in which they begin."""
    starts = [tokens[0].start for tokens in cut]
    found: list[list[Mark]] = [[] for _ in cut]
    for mark in marks:
        found[bisect_right(starts, mark.start) - 1].append(mark)
    return found


def _is_entity(mark: Mark) -> bool:
    return not mark.is_rejected and mark.label != UNKNOWN


def _add_labels(sentence: Sentence, whole: Text, tokens: list[Token], marks: Sequence[Mark]) -> None:
    """Give the sentence tags for the marks that tags can hold, and spans for the others. A label ? is unknown."""
    starts = [token.start for token in tokens]

    def span(mark: Mark) -> Span:
        begin = bisect_right(starts, mark.start) - 1
        end = bisect_left(starts, mark.end)
        is_whole = (starts[begin], tokens[end - 1].end) == (mark.start, mark.end)
        return (begin, end, mark.label) if is_whole else CutSpan((begin, end, mark.label))

    spans = {mark: span(mark) for mark in marks if _is_entity(mark)}
    kept = _disjoint([mark for mark, found in spans.items() if not isinstance(found, CutSpan)])
    tags = IOB2.of_spans([spans.pop(mark) for mark in kept], len(tokens))
    unknown = {t for mark in marks if mark.label == UNKNOWN for t in range(*span(mark)[:2])}
    sentence.labels = [
        None if tag == OUTSIDE and (whole.is_open or t in unknown) else tag for t, tag in enumerate(tags)
    ]
    sentence.untagged = list(spans.values())
    if whole.is_open or unknown or whole.types is not None:
        rejected = [found for mark in marks if mark.is_rejected and not isinstance(found := span(mark), CutSpan)]
        sentence.hints = Hints({}, whole.types, tuple(rejected), exact=True)


def _trimmed(tokens: list[Token], marks: Sequence[Mark], origin: Origin) -> list[Mark]:
    """Shrink each mark to begin and end in a token. Drop repeated marks, and those of white space alone."""
    starts = [token.start for token in tokens]
    ends = [token.end for token in tokens]
    found = []
    for mark in marks:
        first = bisect_right(ends, mark.start)
        last = bisect_left(starts, mark.end) - 1
        if first <= last:
            found.append(mark._replace(start=max(mark.start, starts[first]), end=min(mark.end, ends[last])))
        if first > last or found[-1] != mark:
            origin.notice(_SPACES, mark.line)
    return list({(*mark[:3], mark.is_rejected): mark for mark in found}.values())


def _disjoint(marks: Sequence[Mark]) -> list[Mark]:
    """Keep marks that do not overlap, in order. The longer mark wins, and of two equally long ones, the earlier."""
    kept: list[Mark] = []
    for mark in sorted(marks, key=lambda mark: (mark.start - mark.end, mark.start)):
        after = bisect_left(kept, mark.end, key=lambda other: other.start)
        if not after or kept[after - 1].end <= mark.start:
            insort(kept, mark, key=lambda other: other.start)
    return kept


def _split(whole: Text, tokens: list[Token], marks: Sequence[Mark], origin: Origin) -> Iterator[Token]:
    boundaries = {place for token in tokens for place in (token.start, token.end)}
    for mark in marks:
        if not boundaries.issuperset((mark.start, mark.end)):
            origin.notice(_CUTS, mark.line)
    cuts = sorted({place for mark in marks for place in (mark.start, mark.end)} - boundaries)
    for token in tokens:
        inside = [cut - token.start for cut in cuts[bisect_left(cuts, token.start) : bisect_left(cuts, token.end)]]
        if not inside:
            yield token
            continue
        whole.splits.append((str(token.text), tuple(inside)))
        for begin, end in pairwise([0, *inside, len(token.text)]):
            spacing = Attached if begin else type(token.text)
            yield Token(spacing(token.text[begin:end]), token.start + begin, token.start + end)
