"""Writes docs/reference.md from the docstrings of the public names: `python -m scripts.reference`."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from structeg.models.explanation import Explanation
from structeg.models.options import ModelOptions
from structeg.models.predictor import Predictor
from structeg.models.reading import DataOptions
from structeg.models.ruling import Ruled
from structeg.models.suspects import Suspect

PAGE = Path(__file__).parents[1] / "docs/reference.md"
_MODULES = ("", ".nn", ".optim", ".lightning", ".estimators", ".hf", ".semirings", ".solvers")
_OPTIONS = {"Model options": ModelOptions, "Data options": DataOptions}
_FORMATS = """
    columns conllu conll2012 hipe webanno records span_records prose tables treebank attributes
"""
_TOPICS = {
    "File formats": ["io.sources", *(f"io.formats.{name}" for name in _FORMATS.split()), "text.sentences"],
    "Features": ["linear.templates", "models.signal.scaling"],
}
_HEAD = """# Reference

The public names, the options and the file formats, from their docstrings.
`python -m scripts.reference` writes this page. Every structure also has the
methods of `structeg.Structure`, and every solver those of `structeg.optim.EG`.
"""


def _signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    kept = [own.replace(annotation=own.empty) for own in signature.parameters.values() if own.name != "self"]
    return f"{name}{inspect.Signature(kept)}"


def _entry(name: str, value: Any, text: str | None) -> str:
    head = _signature(name, value) if callable(value) else name
    return "\n".join([head, *(f"    {line}".rstrip() for line in (text or "").splitlines())])


def _is_hook(kind: type, name: str) -> bool:
    """Tell whether a method is one that only Lightning calls."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("pytorch_lightning")]
    return name != "load_from_checkpoint" and any(name in vars(base) for base in bases)


def _members(kind: type, seen: set[object]) -> Iterator[str]:
    own = [item for base in kind.__mro__ if base.__module__.startswith("structeg") for item in vars(base).items()]
    # Once an optimizer has been built, torch has put a hooked `step` into its class.
    for name in dict.fromkeys(
        name for name, member in own if not hasattr(member, "hooked") and not _is_hook(kind, name)
    ):
        value = getattr(kind, name, None)
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        function = inspect.unwrap(function)
        if name[0] != "_" and inspect.isfunction(function) and function.__module__.startswith("structeg"):
            if function.__doc__ and function not in seen:
                yield _entry(f".{name}", value, inspect.cleandoc(function.__doc__))
            seen.add(function)


def _section(title: str, name: str, value: Any, seen: set[object]) -> str:
    is_plain = value is Predictor or (inspect.isclass(value) and issubclass(value, Exception))
    entries = [_entry(name, None if is_plain else value, inspect.cleandoc(value.__doc__ or ""))]
    entries += _members(value, seen) if inspect.isclass(value) else []
    return f"## {title}\n\n```text\n" + "\n\n".join(entries) + "\n```\n"


def _plain(title: str, docstrings: list[Any]) -> str:
    return f"## {title}\n\n" + "\n".join(f"```text\n{inspect.cleandoc(text)}\n```\n" for text in docstrings)


def text() -> str:
    seen: set[object] = set()
    sections = [_HEAD]
    for suffix in _MODULES:
        module = import_module(f"structeg{suffix}")
        for name in sorted(
            module.__all__, key=lambda name: (name not in ("fit", "load", "Structure", "EG"), name.lower())
        ):
            if not inspect.ismodule(value := getattr(module, name)):
                sections.append(_section(f"{module.__name__}.{name}", name, value, seen))
            if name == "load":
                sections.append(_section("The model that fit and load return", "model", Predictor, seen))
                sections.append(
                    _plain("What its methods return", [kind.__doc__ for kind in (Ruled, Explanation, Suspect)])
                )
    sections += [_plain(title, [kind.__doc__]) for title, kind in _OPTIONS.items()]
    sections += [
        _plain(title, [import_module(f"structeg.{name}").__doc__ for name in names]) for title, names in _TOPICS.items()
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
