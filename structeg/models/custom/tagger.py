"""A tagger whose chain comes from a user's network. One that only adds linear layers is saved as a built-in tagger."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.sentences import Inputs, Sentence
from structeg.io.state import Json, ModelState
from structeg.linear.matrix import pad_columns
from structeg.models.base import Known, Model
from structeg.models.calibration import LogLoss
from structeg.models.custom.examples import Gold, TextExamples
from structeg.models.custom.model import NetworkTokenModel, Scored, best_labels
from structeg.models.custom.network import AddsVectors, evaluating, on_device, only_adds_vectors
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.posterior import Posteriors
from structeg.models.training_set import MatrixSet
from structeg.nn.crf import CRF
from structeg.nn.sparse import SparseLinear
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED
from structeg.structures.contract.base import Structure
from structeg.structures.evidence import Evidence
from structeg.text.metrics import definite_tags
from structeg.text.numbering import Numbering

_ADDITIONS = torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__
_INPUTS: dict[type, str] = {SparseLinear: "attributes", nn.Linear: "vectors"}


class NetworkTagger(NetworkTokenModel[list[str]], Tagger):  # type: ignore[misc]
    structures = LinearChain
    structure_name = "a LinearChain"
    dimensions = 3
    skips_subwords = True

    @classmethod
    def of(cls, training_set: MatrixSet) -> tuple[Self, Gold]:
        """Take the features and the labels of the built-in tagger's training set."""
        tagger = training_set.model
        assert isinstance(tagger, Tagger)
        if tagger.step_attributes > 1:
            raise InputError("the features have templates for pairs of labels, which SparseLinear cannot score")
        model = cls.like(tagger)
        sentences = training_set.sentences
        labels = training_set.scorer.corpus.labels
        is_whole = training_set.is_whole(range(len(sentences)))
        if is_whole.all():
            return model, Gold(sentences, labels, is_whole)
        known = labels.copy()
        starts = training_set.scorer.matrix.items[0]
        for i, evidence in training_set.evidence.items():
            words = slice(starts[i], starts[i + 1])
            labels[words] = model._path_under(evidence)
            known[words] = np.where(np.isfinite(evidence.scores).sum(1) == 1, labels[words], IGNORED)
        return model, Gold(sentences, known, is_whole, training_set.evidence, labels)

    def sizes(self) -> Json:
        labels = [self.state_tagging.standard(label) for label in self.states]
        return {"labels": labels, "num_attributes": max(self.token_attributes, 1)}

    def prepare(self, inputs: Sequence[Inputs]) -> TextExamples:  # type: ignore[override]
        examples = self.examples_of(inputs)
        if inputs:
            examples.add_attributes(Tagger.prepare(self, inputs))
        return examples

    def gold_of(self, sentences: Sequence[Sentence]) -> Gold:
        tagging = self.state_tagging
        given = (s.labels if None in s.labels else tagging.convert(s.whole_tags) for s in sentences)
        tags = (definite_tags(row, tagging, sentence.hints) for row, sentence in zip(given, sentences))
        numbers = Numbering.of(self.states).numbers(chain.from_iterable(tags), grow=False)
        edges = pairwise(starts_of([sentence.length for sentence in sentences]))
        is_whole = np.array([numbers[begin:end].min() >= 0 for begin, end in edges])
        return Gold(sentences, np.where(numbers < 0, IGNORED, numbers), is_whole)

    def read_off(self, structure: Structure, examples: TextExamples, rows: Array) -> list[list[str]]:
        return self.tags_of(structure)

    def tags_of(self, structure: Structure) -> list[list[str]]:
        """Return each row's best tags, in the data's own scheme."""
        return [self.tags(path) for path in _best_paths(structure)]

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[str]]:
        return Model.predict(self, inputs) if known is None else super().predict(inputs, known)

    def log_loss_on(self, batch: Scored) -> LogLoss:
        assert batch.examples.gold is not None
        groups = list(_posteriors(batch.structure))
        sentences = [batch.examples.gold.sentences[row] for row in batch.rows]
        return self.log_loss_of(sentences, np.concatenate([group.best_paths() for group in groups]), lambda: groups)

    def state(self, dtype: DTypeLike = np.float32) -> ModelState:
        """Return the saved state, which is a built-in tagger's if the network is one."""
        built_in = _as_built_in(self)
        return super().state(dtype) if built_in is None else built_in.state(dtype)

    def _free_groups(self, inputs: Sequence[Inputs]) -> Iterator[tuple[Array, Posteriors]]:
        found = self.for_each(self.prepare(inputs), lambda one, _: list(zip(_best_paths(one), _posteriors(one))))
        of_no_words = np.zeros(0, np.int64), Posteriors.of_one(self.legal[:0], 0, len(self.states))
        for pair in found:
            path, single = pair or of_no_words
            yield path, single.sharpened(self.sharpness)

    def _path_under(self, evidence: Evidence) -> Array:
        """Return a legal path that agrees with the evidence."""
        length, count = evidence.scores.shape
        parts = np.concatenate([pad_columns(evidence.scores, -np.inf), self.legal[1:]])
        return Posteriors.of_one(parts, length, count).best_paths()


def _best_paths(structure: Structure) -> list[Array]:
    """Return each row's best states, at the positions that the chain's mask keeps."""
    assert isinstance(structure, LinearChain)
    return [row[kept] for row, kept in zip(best_labels(structure), structure.mask.numpy(force=True))]


def _posteriors(structure: Structure) -> Iterator[Posteriors]:
    """Give each row's distribution over the positions that the chain's mask keeps."""
    assert isinstance(structure, LinearChain)
    emissions, moves, start, end = (
        None if part is None else part.double().numpy(force=True) for part in structure.potentials
    )
    assert emissions is not None and moves is not None  # noqa: PT018
    nothing = np.zeros((len(emissions), emissions.shape[2]))
    ends = np.stack([nothing if part is None else part for part in (start, end)], 1)
    for row, mask in enumerate(structure.mask.numpy(force=True)):
        steps = moves[row] if moves.ndim == 3 else moves[row, np.flatnonzero(mask)[1:] - 1].reshape(-1, moves.shape[3])
        parts = np.concatenate([emissions[row, mask], steps, ends[row]])
        yield Posteriors.of_one(pad_columns(parts, -np.inf), int(mask.sum()), parts.shape[1])


def _as_built_in(tagger: NetworkTagger) -> Tagger | None:
    """Return the built-in tagger that has the network's scores, or None if there is none.

    The scorer is run once while every call into torch is watched. It is linear if all that it does itself is to add up
    its layers' outputs. It then reads no tensor's values or shape, so it does the same on every batch with these keys.
    """
    network = tagger.network
    scorer, backbone = network.part("scorer"), network.part("backbone")
    assert scorer is not None
    if (
        network.gathered is not None
        or network.has_custom_forward
        or not (backbone is None or only_adds_vectors(backbone))
    ):
        return None
    encoder = backbone.encoder if isinstance(backbone, AddsVectors) else None
    size = 0 if encoder is None else encoder.size
    if encoder is not None and tagger.reads_documents:
        return None  # A built-in tagger's encoder would see the whole document, where this one saw a sentence.
    if (found := _traced(scorer, tagger.examples_of([[["a", "b"]]]).__getitems__([0]), size)) is None:
        return None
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
    built_in.checksums = tagger.checksums
    built_in.sharpness = tagger.sharpness
    built_in.training = tagger.training
    return built_in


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


def _traced(scorer: nn.Module, batch: Json, vector_size: int) -> tuple[list[SparseLinear | nn.Linear], CRF] | None:
    """Return the layers that the scorer adds up and the CRF over them, or None if it does anything else."""
    layers = [module for module in scorer.modules() if type(module) in (*_INPUTS, CRF)]
    if not layers or any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers):
        return None
    like = next(layers[0].parameters())
    batch = on_device(batch, like.device)
    batch["attributes"] = like.new_zeros(*batch["mask"].shape, 1).long()
    if vector_size:
        batch["vectors"] = like.new_zeros(*batch["mask"].shape, vector_size)
    sums = _Sums(batch)
    with ExitStack() as stack, evaluating(scorer), torch.no_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(sums.enter))
            stack.enter_context(layer.register_forward_hook(sums.leave, with_kwargs=True))
        try:
            with sums:
                chain = scorer(batch)
        except Exception:  # Any other scorer may fail in any way on these made-up inputs.
            return None
    return sums.chains.get(id(chain)) if sums.is_linear else None
