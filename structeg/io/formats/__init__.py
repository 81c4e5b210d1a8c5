"""The formats of labelled sequences and trees."""

from collections.abc import Collection

from structeg.errors import InputError, option
from structeg.io.formats.attributes import CRFsuiteFormat, LibsvmFormat, SvmHmmFormat
from structeg.io.formats.base import Format
from structeg.io.formats.column_checks import ColumnFormat
from structeg.io.formats.conll2012 import Conll2012Format
from structeg.io.formats.conllu import ConlluFormat
from structeg.io.formats.hipe import HipeFormat
from structeg.io.formats.prose import BratFormat, CluenerFormat, PubTatorFormat, RawFormat, SpanFormat
from structeg.io.formats.records import GlinerFormat, JsonFormat, TextFormat
from structeg.io.formats.tables import NpzFormat, TableFormat
from structeg.io.formats.treebank import TreeFormat
from structeg.io.formats.webanno import WebAnnoFormat
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Purpose

FORMATS: dict[str, type[Format]] = {
    "columns": ColumnFormat,
    "conllu": ConlluFormat,
    "jsonl": JsonFormat,
    "text": TextFormat,
    "crfsuite": CRFsuiteFormat,
    "svmhmm": SvmHmmFormat,
    "libsvm": LibsvmFormat,
    "trees": TreeFormat,
    "conll2012": Conll2012Format,
    "raw": RawFormat,
    "spans": SpanFormat,
    "brat": BratFormat,
    "webanno": WebAnnoFormat,
    "hipe": HipeFormat,
    "pubtator": PubTatorFormat,
    "gliner": GlinerFormat,
    "cluener": CluenerFormat,
    "table": TableFormat,
    "npz": NpzFormat,
}
EXAMPLES = "examples"  # JSON items as `fit` takes them in memory. Every kind of model reads those its own way.
OF_JSON = ("gliner", "cluener", "spans", "jsonl")  # The more particular come first.
_SUFFIXES = {
    "conllu": "conllu", "jsonl": "jsonl", "json": "jsonl", "ndjson": "jsonl", "crfsuite": "crfsuite", "dat": "svmhmm",
    "svmhmm": "svmhmm", "conll": "columns", "tsv": "columns", "csv": "columns", "iob2": "columns",
    "ptb": "trees", "mrg": "trees", "tree": "trees", "trees": "trees", "psd": "trees",
    "conllup": "conllu", "pubtator": "pubtator", "npz": "npz",
}  # fmt: skip


def format_by_name(name: str) -> str | None:
    """Return the format that a file's suffix implies, or None."""
    suffix = name.rpartition(".")[2].lower() if "." in name else ""
    return "conll2012" if suffix.endswith(("gold_conll", "auto_conll")) else _SUFFIXES.get(suffix)


def open_format(lines: Lines, layout: Layout, purpose: Purpose) -> Format:
    if layout.format not in FORMATS:
        raise InputError(f"{option('data.format')} must be one of {', '.join(FORMATS)}, got {layout.format!r}")
    return FORMATS[layout.format](lines, layout, purpose)


def json_format_of(item: object, layout: Layout, formats: Collection[str] = FORMATS) -> str:
    """Name the format of a JSON item, or of an example in memory. It is `EXAMPLES` if none of these takes it."""
    return next((name for name in OF_JSON if name in formats and FORMATS[name].takes(item, layout)), EXAMPLES)
