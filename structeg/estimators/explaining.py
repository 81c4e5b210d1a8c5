"""Lets eli5 explain a `ChainTagger` as it does sklearn-crfsuite's `CRF`.

eli5 goes by an estimator's class, and takes seconds to import. So the class is entered only once someone imports it.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _explain(tagger: Any, *arguments: Any, **options: Any) -> Any:
    from eli5.sklearn_crfsuite.explain_weights import explain_weights_sklearn_crfsuite

    return explain_weights_sklearn_crfsuite(tagger, *arguments, **options)


class _AfterEli5(MetaPathFinder):
    def __init__(self, kind: type) -> None:
        self.kind = kind

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "eli5.explain" or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            module.explain_weights.register(self.kind, _explain)

        loader.exec_module = execute_and_register
        return spec


def register_with_eli5(kind: type) -> None:
    if "eli5.explain" in sys.modules:
        sys.modules["eli5.explain"].explain_weights.register(kind, _explain)
    else:
        sys.meta_path.insert(0, _AfterEli5(kind))
