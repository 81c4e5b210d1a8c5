"""Our built-in features as strings, for peers."""

import functools
import re
from collections.abc import Callable, Sequence
from itertools import groupby

from structeg.linear.templates import CLASSES, built_in

VIEWS: dict[str, Callable[[str], str]] = {
    "word": str,
    "lower": str.lower,
    "shape": lambda word: "".join([kind for kind, _ in groupby(word.translate(CLASSES))]),
    "form": lambda word: re.sub(r"(.)\1{4,}", r"\1\1\1\1", word.translate(CLASSES)),
    **{f"prefix{size}": lambda word, size=size: word.lower()[:size] for size in range(1, 6)},
    **{f"suffix{size}": lambda word, size=size: word.lower()[-size:] for size in range(1, 6)},
}


def attribute_lists(features: str) -> Callable[[Sequence[str]], list[list[str]]]:
    """A feature function as a user of CRFsuite would write it, for one of the built-in sets, with each view cached."""
    templates = [(f"{t.name}=", [(atom.view, atom.offset + 2) for atom in t.atoms]) for t in built_in(features)]
    views = {view: functools.cache(VIEWS[view]) for _, atoms in templates for view, _ in atoms}

    def extract(words: Sequence[str]) -> list[list[str]]:
        seen = {name: ["<s>", "<s>", *map(view, words), "</s>", "</s>"] for name, view in views.items()}
        columns = [
            [name + "|".join(values) for values in zip(*(seen[view][at : at + len(words)] for view, at in atoms))]
            if atoms
            else [name] * len(words)
            for name, atoms in templates
        ]
        return list(map(list, zip(*columns)))

    return extract
