"""Opens a file, a folder or a named corpus in the format and layout that a model needs."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from structeg.data.corpora import locate
from structeg.data.formats import FORMATS, format_by_name
from structeg.data.formats.base import Format, Layout, Sentence
from structeg.data.text import Lines
from structeg.errors import InputError
from structeg.models.base import Model

_LOG = logging.getLogger("structeg")


@dataclass
class Reading:
    """`given` are the user's options for the `Layout`. A trained model's own layout supplies the rest."""

    given: dict[str, Any] = field(default_factory=dict)
    encoding: str = "utf-8"
    prefix: str = "--data."

    def readers(self, model: Model | type[Model], source: str, labelled: bool) -> Iterator[Format]:
        path, options = locate(source)
        options = options | {name: value for name, value in self.given.items() if value not in (None, (), [])}
        for file in _files(path):
            lines, layout = Lines(file, self.encoding, self.prefix), model.layout
            name = options.get("format") or _format(model, lines, labelled)
            if name != layout.format:
                layout = Layout(name, unknown_label=layout.unknown_label, label_names=layout.label_names)
            elif options.keys() & {"token_column", "feature_columns"}:
                layout = replace(layout, width=None)
            layout = replace(layout, **options)
            yield model.reader(lines, layout) if isinstance(model, Model) else model.open(lines, layout)

    def training(self, kind: type[Model], source: str) -> tuple[list[Sentence], Layout]:
        """The labelled sentences, and the layout for the model to keep."""
        sentences: list[Sentence] = []
        for reader in self.readers(kind, source, labelled=True):
            found = reader.read_all()
            layout = reader.learned_layout(found)
            sentences += found
        for sentence in sentences:
            sentence.source = None  # Nothing is written back.
        return sentences, layout

    def held_out(self, model: Model, source: str, longest: int | None = None) -> list[Sentence]:
        """Labelled sentences to score the model on. Those over `longest` are left out."""
        sentences = []
        for reader in self.readers(model, source, labelled=True):
            found = reader.read_all()
            reader.learned_layout(found)
            for sentence in found:
                if longest is None or sentence.length <= longest:
                    sentences.append(within_limit(model, reader, sentence))
        if sentences and all(isinstance(s.labels, list) and not any(s.labels) for s in sentences):
            raise InputError(f"{source}: no token has a known label")
        if unseen := model.unseen_labels(sentences):
            _LOG.warning(
                "%s has labels that training never saw, which count as misses: %s", source, ", ".join(unseen[:10])
            )
        return sentences


def within_limit(model: Model, reader: Format, sentence: Sentence) -> Sentence:
    if sentence.length > model.longest:
        raise reader.lines.error(
            f"the sentence has {sentence.length:,} words, and this model's limit is {model.longest:,}",
            sentence.line,
        )
    return sentence


def _files(path: str) -> list[str]:
    """Of a folder: the files with a known suffix, or else all that are not hidden."""
    if not os.path.isdir(path):
        return [path]
    shown = (file for file in Path(path).rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    found = sorted(str(file) for file in shown if file.is_file())
    if not found:
        raise InputError(f"{path}: the folder has no files")
    known = [file for file in found if format_by_name(file)] or found
    if skipped := sorted(set(found) - set(known)):
        _LOG.info("%s: skipping the files whose suffix is of no format, such as %s", path, skipped[0])
    return known


def _format(model: Model | type[Model], lines: Lines, labelled: bool) -> str:
    """By the file's suffix; else the training file's, unless the text to label is plainly not in that."""
    if (named := format_by_name(lines.name)) in model.formats:
        return str(named)
    usual = model.layout.format or model.formats[0]
    if labelled or FORMATS[usual].has_attributes:
        return usual
    if named is not None:
        raise InputError(
            f"{lines.name}: the suffix says {named}, but this model reads {', '.join(model.formats)}; "
            f"name one with {lines.prefix}format"
        )
    head, candidates = lines.head(), [name for name in ("jsonl", usual) if name in model.formats]
    name = next(
        name
        for name in (*candidates, model.formats[0], "text")
        if FORMATS[name].resembles(head, model.layout, model.labels)
    )
    if name == "text" and model.kind == "tagger":
        _LOG.info("%s: reading a sentence on each line; %sformat names another format", lines.name, lines.prefix)
    return name
