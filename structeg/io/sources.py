"""Which files a path stands for, and which format each is in."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from structeg.errors import InputError
from structeg.io.formats import FORMATS, format_by_name
from structeg.io.formats.base import Layout
from structeg.io.formats.conllu import ConlluFormat
from structeg.io.lines import Lines

_LOG = logging.getLogger("structeg")


def files_of(path: str, name: str | None) -> tuple[list[str], str | None]:
    """The files, and their format's `name`, which is brat wherever there are .ann files and nothing says otherwise.

    Of a folder: the files with a known suffix, or else all that are not hidden.
    """
    found = [path]
    if os.path.isdir(path):
        shown = (file for file in Path(path).rglob("*") if all(part[0] != "." for part in file.relative_to(path).parts))
        found = sorted(str(file) for file in shown if file.is_file())
    if not found:
        raise InputError(f"{path}: the folder has no files")
    known = [file for file in found if format_by_name(file)]
    if name == "brat" or (name is None and not known and any(file.endswith(".ann") for file in found)):
        return _brat_texts(path, found), "brat"
    if name == "raw":
        known = [file for file in found if file.endswith(".txt")]
    if skipped := sorted(set(found) - set(known or found)):
        _LOG.info("%s: skipping the files whose suffix is of no format, such as %s", path, skipped[0])
    return known or found, name


def _brat_texts(path: str, found: list[str]) -> list[str]:
    texts = sorted({file[:-4] + ".txt" for file in found if file.endswith((".txt", ".ann"))})
    if not texts:
        raise InputError(f"{path}: brat's files end in .txt and .ann")
    if missing := [text for text in texts if not os.path.isfile(text)]:
        raise InputError(f"{missing[0]}: there is no such text for the annotations")
    return texts


def labelled_format(lines: Lines, formats: Sequence[str], layout: Layout) -> str:
    """By the file's suffix; else that of `layout`, which is the model's with the user's options."""
    named = format_by_name(lines.name)
    if named not in formats:
        named = None
    name = named or layout.format or formats[0]
    if name in ("jsonl", "spans"):
        return "spans" if FORMATS["spans"].resembles(lines.head(), layout, ()) else "jsonl"
    if name == "columns" and FORMATS["conll2012"].resembles(lines.head(), layout, ()):
        return "conll2012"
    if name == "columns" and layout.format == "conllu" and ConlluFormat.has_word_lines(lines.head()):
        return "conllu"
    return formats[0] if name == "brat" else name


def unlabelled_format(lines: Lines, formats: Sequence[str], layout: Layout, labels: Sequence[str]) -> str:
    """As for labelled data, unless the text to label is plainly not in the training file's format."""
    named = format_by_name(lines.name)
    usual = layout.format or formats[0]
    if named in formats or FORMATS[usual].has_attributes:
        return labelled_format(lines, formats, layout)
    head = lines.head()
    if named is not None:
        if usual != "text" and FORMATS[usual].resembles(head, layout, labels):
            return usual
        raise InputError(
            f"{lines.name}: the suffix says {named}, but this model reads {', '.join(formats)}; "
            f"name one with {lines.prefix}format"
        )
    from_prose = usual in ("spans", "brat")
    candidates = ("spans", "jsonl", "conll2012", *(["raw"] if from_prose else [usual, formats[0], "text"]))
    name = next(name for name in candidates if name in formats and FORMATS[name].resembles(head, layout, labels))
    if name == "text" and "columns" in formats:  # These are easily taken for each other.
        message = "%s: reading a tokenised sentence on each line; for prose, give %sformat raw"
        _LOG.info(message, lines.name, lines.prefix)
    return name
