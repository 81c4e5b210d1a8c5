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
from typing import NamedTuple

from structeg.errors import InputError, option
from structeg.io.formats import FORMATS, OF_JSON, format_by_name, json_format_of
from structeg.io.formats.column_checks import tag_columns
from structeg.io.formats.json_items import JsonItems
from structeg.io.formats.prose import ProseFormat
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Purpose
from structeg.io.state import Json

_LOG = logging.getLogger("structeg")
_SELF_EVIDENT = (*OF_JSON, "brat", "webanno", "hipe", "pubtator", "npz")  # A file that does not show it is in another.
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_PAPERS = re.compile(
    r"(README|LICEN[SC]E|COPYING|NOTICE|CITATION|CONTRIBUTING|CHANGELOG)([._-].*)?|.*\.md", re.IGNORECASE
)
SAMPLE = Path(__file__).parent / "sample"
ADDRESS = "https://raw.githubusercontent.com"
_TWO_COLUMNS = {"token_column": 1, "label_column": 2}


def files_of(path: str, name: str | None) -> tuple[list[str], str | None]:
    """List a path's files, with their format's name. That is brat where there are .ann files and no other `name`.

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
            f"that are no data, or read them all with {option('data.format')}"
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
    """Yield the files under a folder, through links too. A broken link counts as a file, so that reading it fails."""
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
    """Name a labelled file's format: by its signature, else by its suffix, else as `layout` has it."""
    named = format_by_name(lines.name)
    if named and named in formats:
        return _by_signature(lines, formats, layout, is_json=False) or named
    usual = layout.format or formats[0]
    is_json = usual in OF_JSON and "".join(lines.head()[:1]).lstrip().startswith(("[", "{"))
    return _by_signature(lines, formats, layout, is_json) or (formats[0] if usual in _SELF_EVIDENT else usual)


def _by_signature(lines: Lines, formats: Sequence[str], layout: Layout, is_json: bool) -> str | None:
    """Name the format that a file's first lines show, or None. JSON goes by its first item.

    Without a suffix that says JSON, that item must be an object with a key.
    """
    named = format_by_name(lines.name)
    if named == "npz":
        return named
    if (
        is_json
        or named == "jsonl"
        or (named is None and _OPENS_JSON.match("".join(line[:99] for line in lines.head()[:3])))
    ):
        return json_format_of(JsonItems(lines).first(), layout, formats)
    if named not in (None, "columns") or (layout.format and FORMATS[layout.format].has_attributes):
        return None
    return next((name for name in formats if FORMATS[name].has_signature(lines, layout)), None)


def unlabelled_format(
    lines: Lines, formats: Sequence[str], layout: Layout, labels: Sequence[str], purpose: Purpose
) -> str:
    """Name the format of a file to label: as for labelled data, unless it is plainly not in that format."""
    named = format_by_name(lines.name)
    usual = layout.format or formats[0]
    if named in (*formats, "jsonl") or FORMATS[usual].has_attributes or FORMATS[usual].has_vectors:
        return labelled_format(lines, formats, layout)
    if (signed := _by_signature(lines, formats, layout, is_json=False)) is not None:
        return signed
    if purpose is Purpose.KEEP and not issubclass(FORMATS[usual], ProseFormat):
        return labelled_format(lines, formats, layout)
    head = lines.head()
    if named is not None:
        if usual != "text" and FORMATS[usual].resembles(head, layout, labels):
            return usual
        raise InputError(
            f"{lines.name}: the suffix says {named}, but this model reads {', '.join(formats)}; "
            f"name one with {option('data.format')}"
        )
    if issubclass(FORMATS[usual], ProseFormat):
        return "columns" if "columns" in formats and -1 in tag_columns(head, labels) else "raw"
    candidates = [usual, formats[0], "text"]
    name = next(name for name in candidates if name in formats and FORMATS[name].resembles(head, layout, labels))
    if name == "text" and "columns" in formats:  # These are easily taken for each other.
        message = "%s: reading a tokenised sentence on each line; for prose, give %s raw"
        _LOG.info(message, lines.name, option("data.format"))
    return name


class NamedCorpus(NamedTuple):
    credit: str
    licence: str
    revision: str  # repository/commit
    suffix: str
    files: dict[str, tuple[str, str]]  # for each split, the name in the repository and the SHA-256
    layout: Json


CORPORA = {
    "wnut17": NamedCorpus(
        "WNUT 2017 emerging entities, by Derczynski et al. (2017)",
        "CC BY 4.0",
        "leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603",
        "conll",
        {
            "train": ("wnut17train.conll", "731820e13f71af324c6b55a1575ec2ce59fbaa2a0806f8f0400b98d56cd6a7a5"),
            "dev": ("emerging.dev.conll", "e053b752b8155113ca66e7db08af5f2f5f43ab993694e4774f1ec5bad42312d8"),
            "test": ("emerging.test.annotated", "2aa79b764e56ec9264a1b30fdd9b70195bd00ff400b62edd8f399d5f13c178f0"),
        },
        _TWO_COLUMNS,
    ),
    "uner_da_ddt": NamedCorpus(
        "Universal NER Danish-DDT, by Plank et al. (2020) and Mayhew et al. (2024)",
        "CC BY-SA 4.0",
        "UniversalNER/UNER_Danish-DDT/983c4cdc09f8ece6069d2b692b60dc4b3649ec6e",
        "iob2",
        {
            "train": ("da_ddt-ud-train.iob2", "a24064c7d27d22b0a7d7baf9035918aac6f120774ef0cd7ef5b00e77e7f8c330"),
            "dev": ("da_ddt-ud-dev.iob2", "3049c10b8523323de5eea5552213f09ef906656775dd8ecaafd95debc5697a0a"),
            "test": ("da_ddt-ud-test.iob2", "de86e081dccbc58dbab96c22e53b0d42bdfdd074031bf0d5e7569754efd53269"),
        },
        {"token_column": 2, "label_column": 3},
    ),
    "ud_en_atis": NamedCorpus(
        "Universal Dependencies English-Atis, by Kuzgun, Cesur and Yıldız",
        "CC BY-SA 4.0",
        "UniversalDependencies/UD_English-Atis/d1b43fe134cae17f65147e69accdf57c521d8af8",
        "conllu",
        {
            "train": ("en_atis-ud-train.conllu", "bf34cac75bf90593720fb7e06fcecb4f3fbaf325e7a2ceefbcca10771f56ac72"),
            "dev": ("en_atis-ud-dev.conllu", "ba9ed59a6cf862c695043b64053194277023270ac46ad7b5182b90baee7cfee0"),
            "test": ("en_atis-ud-test.conllu", "5d076b73ee57d30170f8e43434e14012f472d3af323b4f04d49a57d44c38b59a"),
        },
        {},
    ),
}


def locate(source: str) -> tuple[str, Json]:
    """Return the path that `source` means, and the layout it needs. NAME:SPLIT is a corpus, unless it is a file."""
    name, colon, split = source.partition(":")
    if not colon or name not in (*CORPORA, "sample") or os.path.exists(source):
        return source, {}
    if split not in ("train", "dev", "test"):
        raise InputError(f"{source}: the splits of {name} are train, dev and test")
    if name == "sample":
        return str(SAMPLE / f"{split}.conll"), _TWO_COLUMNS
    corpus = CORPORA[name]
    logging.getLogger("structeg").info("%s: %s; licence %s", source, corpus.credit, corpus.licence)
    if folder := os.environ.get("STRUCTEG_DATA"):
        return str(Path(folder, name, f"{split}.{corpus.suffix}")), corpus.layout
    return _download(name, split), corpus.layout


def _download(name: str, split: str) -> str:
    import pooch

    corpus = CORPORA[name]
    remote, digest = corpus.files[split]
    address = f"{ADDRESS}/{corpus.revision}/{remote}"
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        return pooch.retrieve(
            address, f"sha256:{digest}", f"{split}.{corpus.suffix}", pooch.os_cache("structeg") / name
        )
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if "SHA256" in str(error) else type(error).__name__
        raise InputError(
            f"cannot download {address} ({cause}); or put it at {name}/{split}.{corpus.suffix} in a folder, and "
            "name that in STRUCTEG_DATA"
        ) from None
