import inspect
import sys
from importlib import import_module

import torch

from scripts.benchmarks import headline

GROUPS = (
    "values",
    "tagger",
    "clock",
    "confidence",
    "labels",
    "serving",
    "prose",
    "rules",
    "trust",
    "layers",
    "structures",
    "launches",
    "convergence",
    "steps",
    "neural",
    "hybrid",
    "own",
    "nested",
    "incomplete",
    "signals",
    "parsers",
    "rivals",
    "processes",
)


def main() -> None:
    found = {}
    for group in GROUPS:
        module = import_module(f"scripts.benchmarks.{group}")
        found |= {f"{group}.{function.__name__}": function for function in module.BENCHMARKS}
    asked = [name for given in sys.argv[1:] for name in (headline.NAMES if given == "headline" else [given])]
    chosen = [name for wanted in asked for name in found if wanted in (name, name.partition(".")[0], "all")]
    if not chosen:
        sys.exit("\n".join(f"{name:24}{inspect.getdoc(function)}" for name, function in found.items()))
    for name in chosen:
        print(f"\n== {name}: {inspect.getdoc(found[name])}", flush=True)
        torch.set_num_threads(1)
        found[name]()
    if "headline" in sys.argv[1:]:
        headline.write()


if __name__ == "__main__":
    main()
