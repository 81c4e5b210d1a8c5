"""From options and data to a run that is ready for its first step."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from structeg.limits import check_memory
from structeg.models.options import ModelOptions
from structeg.models.reading import Data, DataReader
from structeg.models.registry import Ability
from structeg.models.training_set import BuildInputs, TrainingSet
from structeg.training.dual import DualRun, takes_fused_route
from structeg.training.gradient import GradientRun
from structeg.training.options import RunOptions
from structeg.training.run import CountsRun, Run

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

_HELPER = ModelOptions(C=0.1, tol=0.1)  # A loose gap is enough for a model that serves another.
_HELPER_PASSES = 12
_WEIGHT_VECTORS = 8  # w, its averages, the best so far and the like


def start_run(options: ModelOptions, run_options: RunOptions, reader: DataReader, train: Data, val: Data | None) -> Run:
    training_set = build_training_set(options, run_options, reader, train)
    longest = options.max_length if Ability.MAX_LENGTH in options.kind.abilities else None
    dev = [] if val is None else reader.held_out(training_set.model, val, longest)
    if options.solver == "counts":
        return CountsRun(training_set, options, run_options, dev)
    fused = takes_fused_route(options, run_options)
    if not fused:
        training_set.scorer.to(run_options.ranks.device)
    if run_options.optimizer is not None:
        return GradientRun(training_set, options, run_options, dev)
    if not training_set.partial:
        _check_size(training_set, options, run_options, fused)
    return DualRun(training_set, options, run_options, dev)


def build_training_set(options: ModelOptions, run_options: RunOptions, reader: DataReader, train: Data) -> TrainingSet:
    sentences, layout, origin = reader.training(options.kind, train)
    build: Callable[[BuildInputs], TrainingSet] = options.kind.resolve("build", "build")
    training_set = build(BuildInputs(sentences, origin, options, _train_helper, _encoder(options, run_options)))
    training_set.model.layout = layout
    return training_set


def _train_helper(training_set: TrainingSet) -> None:
    DualRun(training_set, _HELPER, RunOptions()).train(_HELPER_PASSES)


def _encoder(options: ModelOptions, run_options: RunOptions) -> "Encoder | None":
    if options.encoder is None:
        return None
    from structeg.models.encoder import Encoder

    encoder = Encoder.load(options.encoder).to(run_options.ranks.device)
    encoder.half_precision = run_options.bfloat16
    encoder.cache = Path(options.vector_cache) if options.vector_cache else run_options.vector_cache
    return encoder


def _check_size(training_set: TrainingSet, options: ModelOptions, run_options: RunOptions, fused: bool) -> None:
    """Say what the solver will hold, and refuse it if it is past the limit."""
    own_sizes = training_set.dual_sizes(fused)[run_options.ranks.own(len(training_set))]
    dual_bytes = 0 if options.solver == "compact_eg" else 8 * int(own_sizes.sum())
    weights = training_set.scorer.weight
    if weights.is_cpu:
        in_memory = options.dual_storage in (None, "cpu")
        check_memory(dual_bytes if in_memory else 0, 8 * _WEIGHT_VECTORS * weights.numel())
    sizes = f"{len(training_set):,} examples and {weights.numel():,} weights; the duals take {dual_bytes / 1e6:,.1f} MB"
    logging.getLogger("structeg").info(sizes)
