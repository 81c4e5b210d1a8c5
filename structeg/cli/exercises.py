"""Small uses of every kind of model and layer, for `structeg compile`."""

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
_MANY = 300  # examples with words of their own, which have enough weights to be trained in float32


def trained(task: Task) -> Iterator[Model]:
    """Yield a small model for each way in which this task is trained by default."""
    one = [_example(task, _WORDS), *([({"b": 0.5}, "B")] if task == "classifier" else [])]
    many = [_example(task, [f"{word}{number}" for word in _WORDS]) for number in range(_MANY)]
    for examples in (one, one + many):
        yield _train(ModelOptions(task, min_count=None if task == "signal" else 1), examples)
        if task == "dependency":
            yield _train(ModelOptions(task, projective=False), examples)
    if task == "tagger":
        yield _train(ModelOptions(missed=0.1), [(_WORDS, _TAGS), (_WORDS, ["?", "O", {"B-PER": 1, "O": 1}])])
        yield _train(ModelOptions(route="active"), [(_WORDS, list("ABC")), (_WORDS[::-1], list("DEF"))])
        yield _train(ModelOptions(), [([{"word": word} for word in _WORDS], _TAGS)])


def _example(task: Task, words: list[str]) -> object:
    if task in ("parser", "wcfg"):
        return "(S (NP (N {})) (VP (V {}) (NP (N {}))))".format(*words)
    if task == "dependency":
        return words, [(2, "nsubj", "N"), (0, "root", "V"), (2, "obj", "N")]
    if task == "classifier":
        return {f"{word}/{n}": 0.5 for word in words for n in range(5)}, "A"
    return [[0.0], [0.5], [2.0]] if task == "signal" else words, _TAGS


def _train(options: ModelOptions, examples: Data) -> Model:
    run = start_run(options, RunOptions(), DataReader(), examples, examples)
    run.train(12)  # By then the weights have been rebuilt from the duals.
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
