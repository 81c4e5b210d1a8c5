"""Which of the labels in some data stand for a tag that is not known."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain

from structeg.errors import option
from structeg.io.layout import UNKNOWN, Layout
from structeg.io.sentences import Sentence
from structeg.text.tags import OUTSIDE, tagging_of_names

_SPACYS = "-"
_NEGATED = re.compile(r"![BILUES]-.+|[BILUES]-!\w.*")  # spaCy's way to say what a token is not


def with_unknown_label(layout: Layout, sentences: Sequence[Sentence]) -> Layout:
    """Hide the training labels that mean unknown, and return the layout that knows them. Ask where that is not clear.

    A ? is unknown among chunk tags, and a label among punctuation marks. spaCy's - is unknown beside O and chunks.
    """
    labels = _labels_in(sentences)
    tags = labels - {UNKNOWN, _SPACYS}
    prefixes = {tag[:2] for tag in tags}
    if _SPACYS in labels and prefixes <= {"B-", "I-", "L-", "U-"} and prefixes & {"L-", "U-"}:
        _ask(sentences, _SPACYS, "the tag outside of entities")
    if tagging_of_names(tags).scheme is None:
        others = labels - {UNKNOWN, OUTSIDE, "0"}
        if UNKNOWN in labels and (not others or any(map(str.isalnum, "".join(others)))):
            _ask(sentences, UNKNOWN, "a label like the others")
        return layout
    _hide(sentences, UNKNOWN)
    if OUTSIDE in labels:
        _hide(sentences, _SPACYS)
    is_spacys = {_SPACYS, OUTSIDE} <= labels and UNKNOWN not in labels
    return replace(layout, unknown_label=_SPACYS if is_spacys else UNKNOWN)


def hide_spacys_unknown(sentences: Sequence[Sentence], model_labels: Collection[str]) -> None:
    """Take - for unknown in the held-out data of a model that has chunk tags and no such label."""
    if _SPACYS not in model_labels and tagging_of_names(model_labels).scheme is not None:
        _hide(sentences, _SPACYS)


def refuse_negated_tags(sentences: Sequence[Sentence]) -> None:
    """Refuse a tag such as !U-PER, which would otherwise become a type of its own."""
    for tag in filter(_NEGATED.fullmatch, sorted(_labels_in(sentences))):
        first = next((sentence for sentence in sentences if tag in sentence.labels), sentences[0])
        raise first.error(
            f"the tag {tag!r:.40} says only what a token is not; write ? for it, or list the tags that it may have"
        )


def _labels_in(sentences: Sequence[Sentence]) -> set[str]:
    given = set(chain.from_iterable(sentence.labels for sentence in sentences))
    labels = {label for label in given if isinstance(label, str)}
    return labels.union(*(sentence.hints.names for sentence in sentences if sentence.hints.choices))


def _hide(sentences: Sequence[Sentence], mark: str) -> None:
    for sentence in sentences:
        if mark in sentence.labels:
            sentence.labels = [None if label == mark else label for label in sentence.labels]


def _ask(sentences: Sequence[Sentence], mark: str, meaning: str) -> None:
    raise next(sentence for sentence in sentences if mark in sentence.labels).error(
        f"the label {mark} could be {meaning}, or mark one that is unknown; give {option('data.unknown_label')} '' "
        f"for the first, or {mark!r} for the second"
    )
