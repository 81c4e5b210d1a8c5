"""Tiny uses of every kind of model and layer, for `structeg compile`."""

from collections.abc import Iterator

import torch

import structeg
from structeg.models.base import Model
from structeg.models.options import ModelOptions, Task
from structeg.models.reading import Data, DataReader
from structeg.training.calibration import calibrate
from structeg.training.options import RunOptions
from structeg.training.start import start_run

_WORDS = ["Ada", "saw", "Mei"]
_TAGS = ["B-PER", "O", "B-PER"]
_EXAMPLES: dict[str, Data] = {
    "tagger": [(_WORDS, _TAGS)],
    "nested": [(_WORDS, _TAGS)],
    "signal": [([[0.0], [0.5], [2.0]], _TAGS)],
    "parser": ["(S (NP (N Ada)) (VP (V saw) (NP (N Mei))))"],
    "wcfg": ["(S (NP (N Ada)) (VP (V saw) (NP (N Mei))))"],
    "dependency": [(_WORDS, [(2, "nsubj", "N"), (0, "root", "V"), (2, "obj", "N")])],
    "classifier": [({"a": 1.0}, "A"), ({"b": 0.5}, "B")],
}


def trained(task: Task) -> Iterator[Model]:
    """Yield a tiny model for each way in which this task is trained by default."""
    yield _train(ModelOptions(task), _EXAMPLES[task])
    if task == "dependency":
        yield _train(ModelOptions(task, projective=False), _EXAMPLES[task])
    if task == "tagger":
        yield _train(ModelOptions(missed=0.1), [(_WORDS, _TAGS), (_WORDS, ["?", "O", {"B-PER": 1, "O": 1}])])
        yield _train(ModelOptions(route="active"), [(_WORDS, list("ABC")), (_WORDS[::-1], list("DEF"))])
        yield _train(ModelOptions(), [([{"word": word} for word in _WORDS], _TAGS)])


def _train(options: ModelOptions, examples: Data) -> Model:
    run = start_run(options, RunOptions(), DataReader(), examples, examples)
    run.train(4)
    run.finish()
    calibrate(run)
    return run.model


def use_layers() -> None:
    for dtype in (torch.float32, torch.float64):  # Losses and entropies work in float64.
        for structure in _structures(dtype):
            structure.marginals()[0].square().sum().backward()
            structure.loss(structure.argmax()).sum().backward()
            structure.sample()


def _structures(dtype: torch.dtype) -> list[structeg.Structure]:
    def scores(*shape: int) -> torch.Tensor:
        return torch.zeros(2, *shape, dtype=dtype, requires_grad=True)

    return [
        structeg.LinearChain(scores(3, 2), scores(2, 2)),
        structeg.LinearChain.from_sparse(scores(3, 2), scores(2), torch.tensor([[0, 1], [1, 0]])),
        structeg.SemiMarkov(scores(2, 3, 2, 2)),
        structeg.SemiMarkov.from_spans(scores(3, 2, 2), scores(2, 2)),
        structeg.NestedSpans(scores(3, 2, 2)),
        structeg.SpanTree(scores(3, 3, 2)),
        structeg.WCFG(scores(3, 1), scores(1, 2, 2), scores(1)),
        structeg.WCFG(scores(3, 1), scores(1, 2, 2), scores(1), splits=scores(2, 1)),
        structeg.DependencyTree(scores(3, 3)),
        structeg.SpanningTree(scores(3, 3)),
        structeg.Alignment(scores(3, 3, 3)),
    ]
