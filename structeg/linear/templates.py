"""Feature templates: the built-in sets for tagging, and CRF++'s template files.

`basic` has 21 attributes: a bias, the word, the lower-cased words at −2 to 2, the shapes at −1 to 1, prefixes of 2 to 4
and suffixes of 1 to 4 letters, and the word and shape bigrams that touch the word. `default` adds a finer shape, shape
trigrams, the shape with each neighbouring word, and the neighbours' suffixes. A feature column adds its values at −2 to
2, their bigrams and trigrams, and its value with the word.

A template file has U and B lines with %x[row,column]. Column 0 is the token, and the others are the feature columns in
order. As in CRF++, such a model has no start or end scores.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from structeg.errors import InputError
from structeg.io.lines import Lines

FARTHEST = 100  # A template cannot look further than this from its token.


class Atom(NamedTuple):
    view: str  # one of VIEWS, or "number" for the anchor's own value
    offset: int = 0
    column: int = 0  # 0 is the token, and the rest are the feature columns
    anchor: int = 0


class Template(NamedTuple):
    name: str  # Templates of one name share their attributes.
    atoms: tuple[Atom, ...]


class _Classes(dict[int, str]):
    """This dict maps a character to its class, for `str.translate`: X, x, d, c for a letter without case, or itself."""

    def __missing__(self, code: int) -> str:
        classes = {"Lu": "X", "Lt": "X", "Ll": "x", "Nd": "d", "Lo": "c", "Lm": "c", "Mn": "", "Mc": ""}
        self[code] = classes.get(unicodedata.category(chr(code)), chr(code))
        return self[code]


CLASSES = _Classes()
_REPEATED = re.compile(r"(.)(?=\1)", re.DOTALL)
_LONG_RUNS = re.compile(r"(.)(?=\1{4})", re.DOTALL)
_AFFIXES = {f"prefix{size}": itemgetter(slice(size)) for size in range(1, 6)}
_AFFIXES |= {f"suffix{size}": itemgetter(slice(-size, None)) for size in range(1, 6)}
VIEWS = "word", "lower", "shape", "form", *_AFFIXES  # A shape has one letter of each run, and a form up to four.
_ATOM = re.compile(r"([a-z]+\d?)(?:@(\d+))?\[([a-z]?)([-+]?\d*)\]")


def views_of(words: list[str], views: Sequence[str]) -> Iterator[Iterable[str]]:
    """Give each of these views of the words. Affixes are in lower case."""
    lower = list(map(str.lower, words))
    classes = [word.translate(CLASSES) for word in words]
    for view in views:
        if view in _AFFIXES:
            yield map(_AFFIXES[view], lower)
        elif view in ("shape", "form"):
            surplus = _REPEATED if view == "shape" else _LONG_RUNS
            yield map({kinds: surplus.sub("", kinds) for kinds in set(classes)}.__getitem__, classes)
        else:
            yield words if view == "word" else lower


def parse(text: str, anchors: str = "") -> list[Template]:
    """Read templates from text such as `bias lower[-1]|lower[0] word@1[j+1]`.

    `@1` is a feature column, and a letter is one of `anchors`.
    """
    return [
        Template(
            name,
            tuple(
                Atom(view, int(offset) if offset else 0, int(column) if column else 0, anchors.index(anchor))
                for view, column, anchor, offset in _ATOM.findall(name)
            ),
        )
        for name in text.split()
    ]


_BASIC = """
    bias word[0] lower[-2] lower[-1] lower[0] lower[1] lower[2] shape[-1] shape[0] shape[1]
    prefix2[0] prefix3[0] prefix4[0] suffix1[0] suffix2[0] suffix3[0] suffix4[0]
    lower[-1]|lower[0] lower[0]|lower[1] shape[-1]|shape[0] shape[0]|shape[1]
"""
_MORE = """
    form[0] shape[-1]|shape[0]|shape[1] lower[-1]|shape[0] shape[0]|lower[1]
    shape[-2]|shape[-1]|shape[0] shape[0]|shape[1]|shape[2] suffix3[-1] suffix3[1]
"""
_COLUMN = """
    word@N[-2] word@N[-1] word@N[0] word@N[1] word@N[2] word@N[-1]|word@N[0] word@N[0]|word@N[1]
    word@N[-2]|word@N[-1]|word@N[0] word@N[-1]|word@N[0]|word@N[1] word@N[0]|word@N[1]|word@N[2] lower[0]|word@N[0]
"""
BUILT_IN = {"default": _BASIC + _MORE, "basic": _BASIC, "none": "bias"}
EDGES = "lower[-2] lower[-1] lower[0] lower[1] shape[-1]|shape[0]"  # Position 0 is the token that the edge enters.


def built_in(name: str, feature_columns: Sequence[int] = ()) -> list[Template]:
    columns = feature_columns if name != "none" else ()
    return parse(BUILT_IN[name] + "".join(_COLUMN.replace("N", str(column)) for column in columns))


class TemplateFile(NamedTuple):
    tokens: list[Template]
    edges: list[Template]  # `B` lines with macros
    transitions: bool  # whether there is any `B` line

    @property
    def columns(self) -> int:
        """Count the columns that the templates read."""
        return 1 + max((atom.column for t in self.tokens + self.edges for atom in t.atoms), default=0)


_MACRO = re.compile(r"%x\[\s*([-+]?\d{1,9})\s*,\s*(\d{1,3})\s*\]")


def read_crfpp(lines: Lines) -> TemplateFile:
    found: dict[str, list[Template]] = {"U": [], "B": []}
    for line in filter(None, map(str.strip, lines)):
        if line.startswith("#"):
            continue
        atoms = tuple(Atom("word", int(offset), int(column)) for offset, column in _MACRO.findall(line))
        name = _MACRO.sub("{}", line)
        if line[0] not in found or "%x" in name or name.count("{}") != len(atoms):
            raise lines.error(f"expected a CRF++ template such as U01:%x[-1,0], got {line[:40]!r}")
        if any(abs(atom.offset) > FARTHEST for atom in atoms):
            raise lines.error(f"a template can look at most {FARTHEST} tokens away")
        found[line[0]].append(Template(name, atoms))
    if not found["U"] + found["B"]:
        raise InputError(f"{lines.name}: the file has no templates")
    return TemplateFile(found["U"], [t for t in found["B"] if t.atoms], bool(found["B"]))
