"""Which files a path stands for, and which format each is in.

A folder is read in order of name. If only some of its files have a known suffix, it needs the option `format`.
`label` judges a file without a signature or a known suffix by its first 20 lines, and a pipe by its first. They are
columns if they have tabs, one word each, or a column of tags. Otherwise it reads plain text. A model that was trained
on spans reads prose, unless there is a column of its tags. In scripts, give --format.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from structeg.errors import InputError
from structeg.io.formats import EXAMPLES, FORMATS, format_by_name
from structeg.io.formats.base import Layout
from structeg.io.formats.column_checks import has_tag_column
from structeg.io.formats.json_items import JsonItems
from structeg.io.formats.prose import ProseFormat
from structeg.io.lines import Lines

_LOG = logging.getLogger("structeg")
_OF_JSON = ("gliner", "cluener", "spans", "jsonl")  # The more particular come first.
_SELF_EVIDENT = (*_OF_JSON, "brat", "webanno", "hipe", "pubtator", "npz")  # A file that does not show it is in another.
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_PAPERS = re.compile(
    r"(README|LICEN[SC]E|COPYING|NOTICE|CITATION|CONTRIBUTING|CHANGELOG)([._-].*)?|.*\.md", re.IGNORECASE
)


def files_of(path: str, name: str | None, prefix: str) -> tuple[list[str], str | None]:
    """The files, and their format's `name`, which is brat wherever there are .ann files and nothing says otherwise.

    A folder is read whole, but for hidden files and papers such as a README. brat and raw take its texts alone.
    """
    if not os.path.isdir(path):
        is_brat = name == "brat" or (name is None and path.endswith(".ann"))
        return (_brat_texts(path, [path]), "brat") if is_brat else ([path], name)
    if not (found := sorted(_walk(Path(path)))):
        raise InputError(f"{path}: the folder has no files")
    known = [file for file in found if format_by_name(file)]
    others = [file for file in found if not format_by_name(file) and not _PAPERS.fullmatch(os.path.basename(file))]
    data = sorted(known + others) or found
    if name is None and known and others:
        raise InputError(
            f"{path}: the suffix of {_some(known)} names a format, and that of {_some(others)} does not; move those "
            f"that are no data, or read them all with {prefix}format"
        )
    if name == "brat" or (name is None and any(file.endswith(".ann") for file in data)):
        name = "brat"
        data = _brat_texts(path, data)
    elif name == "raw":
        data = [file for file in data if file.endswith(".txt")] or data
    used = {*data, *(file for file in found if name == "brat" and file.endswith(".ann"))}
    if skipped := [file for file in found if file not in used]:
        _LOG.warning("%s: not reading %s", path, _some(skipped))
    return data, name


def _walk(folder: Path) -> Iterator[str]:
    """It follows links. One that leads nowhere counts as a file, so that reading it gives an error."""
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    for entry in entries:
        if not entry.is_dir():
            yield str(entry)
        elif entry.resolve() in (folder.resolve(), *folder.resolve().parents, *map(Path.resolve, folder.parents)):
            raise InputError(f"{entry} is a link back to a folder that holds it")
        else:
            yield from _walk(entry)


def _some(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(map(os.path.basename, paths[:3])) + more


def _brat_texts(path: str, found: list[str]) -> list[str]:
    texts = sorted({file[:-4] + ".txt" for file in found if file.endswith((".txt", ".ann"))})
    if not texts:
        raise InputError(f"{path}: brat's files end in .txt and .ann")
    if missing := [text for text in texts if not os.path.isfile(text)]:
        raise InputError(f"{missing[0]}: there is no such text for the annotations")
    return texts


def labelled_format(lines: Lines, formats: Sequence[str], layout: Layout) -> str:
    """By the file's signature, or its suffix; else that of `layout`, which is the model's with the user's options."""
    named = format_by_name(lines.name)
    if named and named in formats:
        return _by_signature(lines, formats, layout, is_json=False) or named
    usual = layout.format or formats[0]
    is_json = usual in _OF_JSON and "".join(lines.head()[:1]).lstrip().startswith(("[", "{"))
    return _by_signature(lines, formats, layout, is_json) or (formats[0] if usual in _SELF_EVIDENT else usual)


def _by_signature(lines: Lines, formats: Sequence[str], layout: Layout, is_json: bool) -> str | None:
    """JSON goes by its first item. Without a suffix that says so, that item must be an object with a key."""
    named = format_by_name(lines.name)
    if named == "npz":
        return named
    if (
        is_json
        or named == "jsonl"
        or (named is None and _OPENS_JSON.match("".join(line[:99] for line in lines.head()[:3])))
    ):
        item = JsonItems(lines).first()
        return next((name for name in _OF_JSON if name in formats and FORMATS[name].takes(item, layout)), EXAMPLES)
    if named not in (None, "columns") or (layout.format and FORMATS[layout.format].has_attributes):
        return None
    return next((name for name in formats if FORMATS[name].has_signature(lines, layout)), None)


def unlabelled_format(lines: Lines, formats: Sequence[str], layout: Layout, labels: Sequence[str]) -> str:
    """As for labelled data, unless the text to label is plainly not in the training file's format."""
    named = format_by_name(lines.name)
    usual = layout.format or formats[0]
    if named in (*formats, "jsonl") or FORMATS[usual].has_attributes or FORMATS[usual].has_vectors:
        return labelled_format(lines, formats, layout)
    if (signed := _by_signature(lines, formats, layout, is_json=False)) is not None:
        return signed
    if lines.keeps and not issubclass(FORMATS[usual], ProseFormat):
        return labelled_format(lines, formats, layout)
    head = lines.head()
    if named is not None:
        if usual != "text" and FORMATS[usual].resembles(head, layout, labels):
            return usual
        raise InputError(
            f"{lines.name}: the suffix says {named}, but this model reads {', '.join(formats)}; "
            f"name one with {lines.prefix}format"
        )
    if issubclass(FORMATS[usual], ProseFormat):
        return "columns" if "columns" in formats and has_tag_column(head, labels) else "raw"
    candidates = [usual, formats[0], "text"]
    name = next(name for name in candidates if name in formats and FORMATS[name].resembles(head, layout, labels))
    if name == "text" and "columns" in formats:  # These are easily taken for each other.
        message = "%s: reading a tokenised sentence on each line; for prose, give %sformat raw"
        _LOG.info(message, lines.name, lines.prefix)
    return name
