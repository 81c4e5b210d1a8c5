"""Turns a scorer that only adds linear layers under a `CRF` into the built-in tagger with the same scores.

The scorer is run once while every call into torch is watched. It is linear if all that it does itself is to add up
its layers' outputs. It then reads no tensor's values or shape, so it does the same on every batch.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from structeg.arrays import Array
from structeg.io.state import Json
from structeg.models.custom.network import AddsVectors, Network, evaluating
from structeg.models.tagger.model import Tagger
from structeg.nn.crf import CRF
from structeg.nn.sparse import SparseLinear

_ADDITIONS = torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__
_INPUTS: dict[type, str] = {SparseLinear: "attributes", nn.Linear: "vectors"}


def as_built_in(tagger: Tagger, network: Network) -> Tagger | None:
    """Return the built-in tagger that has the network's scores, or None if there is none."""
    scorer, backbone = network.part("scorer"), network.part("backbone")
    assert scorer is not None
    if network.gathered is not None or network.obstacle or not _is_only_an_encoder(backbone):
        return None
    encoder = backbone.encoder if isinstance(backbone, AddsVectors) else None
    size = 0 if encoder is None else encoder.size
    if (found := _traced(scorer, size)) is None or (encoder is not None and tagger.reads_documents):
        return None  # A built-in tagger's encoder would see the whole document, where this one saw a sentence.
    layers, crf = found
    scores = replace(tagger.scores, transitions=True, ends=True, constrained=crf._penalties is not None, inputs=size)
    built_in = Tagger(tagger.labels, tagger.tagging, tagger.features, scores, tagger.resources)
    count = len(built_in.states)
    if crf._penalties is not None and not np.array_equal(crf._penalties.numpy(), built_in.legal[1:, :count]):
        return None
    built_in.weights = weights = np.zeros(built_in.shape)
    attributes, moves, start, end, dense = np.split(weights, tagger.token_attributes + np.cumsum([0, count, 1, 1]))
    for view, parameter in (moves, crf.transitions), (start, crf.start_transitions), (end, crf.end_transitions):
        view += _values(parameter)
    for layer in layers:
        if isinstance(layer, SparseLinear):
            attributes += _values(layer.weight[: len(attributes)])
        else:  # Every token is entered once, from the start or by a transition, so those take the bias.
            dense += _values(layer.weight.T)
            moves += _values(layer.bias)
            start += _values(layer.bias)
    built_in.encoder = encoder
    built_in.layout = tagger.layout
    built_in.rules = tagger.rules
    built_in.sharpness = tagger.sharpness
    built_in.training = tagger.training
    return built_in


def _is_only_an_encoder(backbone: nn.Module | None) -> bool:
    return backbone is None or type(backbone).forward is AddsVectors.forward


def _values(parameter: Tensor | None) -> Array | float:
    return 0.0 if parameter is None else parameter.double().numpy(force=True)


class _Sums(TorchFunctionMode):
    """This notes for each tensor the layers whose outputs it sums, and whether anything else was computed."""

    def __init__(self, batch: Json) -> None:
        super().__init__()
        self.batch = batch
        self.terms: dict[Tensor, list[SparseLinear | nn.Linear]] = {}
        self.chains: dict[int, tuple[list[SparseLinear | nn.Linear], CRF]] = {}  # by the id of a CRF's output
        self.is_linear = True
        self.is_in_layer = False

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: Sequence[Tensor] = (), kwargs: Json | None = None
    ) -> Tensor:
        result = func(*args, **(kwargs or {}))
        if self.is_in_layer or (func is nn.functional.dropout and not (kwargs or {}).get("training", True)):
            return result
        if func in _ADDITIONS and not kwargs and all(isinstance(term, Tensor) and term in self.terms for term in args):
            self.terms[result] = [layer for term in args for layer in self.terms[term]]
        else:
            self.is_linear = False
        return result

    def enter(self, *_: object) -> None:
        self.is_in_layer = True

    def leave(self, layer: SparseLinear | nn.Linear | CRF, args: Sequence[Tensor], kwargs: Json, out: Tensor) -> None:
        """Note what a layer gave, if it took what the built-in tagger would give it."""
        self.is_in_layer = False
        given = [*args, *kwargs.values()]
        first, others = given[0], given[1:]
        if not isinstance(layer, CRF):
            if first is self.batch.get(_INPUTS[type(layer)]):
                self.terms[out] = [layer]
        elif first in self.terms and len(others) == 1 and others[0] is self.batch["mask"]:
            self.chains[id(out)] = self.terms[first], layer


def _traced(scorer: nn.Module, vector_size: int) -> tuple[list[SparseLinear | nn.Linear], CRF] | None:
    """Return the layers that the scorer adds up and the CRF over them, or None if it does anything else."""
    layers = [module for module in scorer.modules() if type(module) in (*_INPUTS, CRF)]
    if not layers or any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers):
        return None
    like = next(layers[0].parameters())
    batch = {"attributes": like.new_zeros(1, 2, 1).long(), "mask": like.new_ones(1, 2).bool()}
    if vector_size:
        batch["vectors"] = like.new_zeros(1, 2, vector_size)
    sums = _Sums(batch)
    with ExitStack() as stack, evaluating(scorer), torch.no_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(sums.enter))
            stack.enter_context(layer.register_forward_hook(sums.leave, with_kwargs=True))
        try:
            with sums:
                chain = scorer(batch)
        except Exception:  # Any other scorer may fail in any way, on a batch that has only what a linear one reads.
            return None
    return sums.chains.get(id(chain)) if sums.is_linear else None
