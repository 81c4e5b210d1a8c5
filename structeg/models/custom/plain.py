"""Recognises the plain scorer: a sum of `Linear` and `SparseLinear` layers under a `CRF`.

Its layers' inputs then make a feature matrix, on which EG takes the tagger's routes and never calls the scorer.
Nothing is assumed of the scorer's code. At random weights, every batch's chain must be what the matrix would give; or
a sample's, where the matrix is a data module's own. That cannot rule everything out, so `measured_primal` also holds
the certificate against the scorer itself.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from structeg.arrays import Array, ranges, starts_of
from structeg.linear.matrix import Block, Items, assemble, pad_columns
from structeg.linear.scorer import Scorer
from structeg.models.custom.batches import Labelled
from structeg.models.custom.training_set import ScorerSet, Store
from structeg.models.tagger.build import ChainScorer
from structeg.models.training_set import MatrixSet
from structeg.nn.crf import CRF
from structeg.nn.sparse import SparseLinear, unpacked
from structeg.optim.problem.problem import Problem
from structeg.structures.chain.corpus import Chains
from structeg.structures.chain.structure import LinearChain
from structeg.structures.contract.base import Structure, detached_double
from structeg.structures.evidence import Evidence

_SAMPLE = 64  # sentences, on which the scorer must take a data module's attributes as they are


class Layers(NamedTuple):
    """The matrix's weights have these rows: attributes, biases, transitions, start and end, dense inputs."""

    sparse: list[SparseLinear]
    dense: list[nn.Linear]
    crf: CRF

    @property
    def biases(self) -> list[Tensor]:
        return [layer.bias for layer in self.dense if layer.bias is not None]

    @property
    def count_attributes(self) -> int:
        return sum(layer.num_attributes for layer in self.sparse) + len(self.biases)

    def rows(self) -> list[Tensor]:
        """Return views of the parameters, each [rows, K]. Zeros stand for a start and an end that the CRF lacks."""
        crf = self.crf
        none = torch.zeros_like(crf.transitions[0])
        ends = [none if scores is None else scores for scores in (crf.start_transitions, crf.end_transitions)]
        vectors = [vector[None] for vector in self.biases], [vector[None] for vector in ends]
        sparse = [layer.weight for layer in self.sparse]
        return [*sparse, *vectors[0], crf.transitions, *vectors[1], *[layer.weight.T for layer in self.dense]]

    @torch.no_grad()
    def assign(self, weights: Tensor) -> None:
        rows = self.rows()
        for view, piece in zip(rows, weights.split(list(map(len, rows)))):
            view.copy_(piece)


class _Piece(NamedTuple):
    """One batch, without its padding."""

    ids: Array
    weights: Array
    lengths: Array
    labels: Array
    items: Items
    dense: Array


class LayerSet(MatrixSet):
    """A plain scorer's examples as a feature matrix. The scorer's `layers` stand in the place of a model."""

    def __init__(self, layers: Layers, scorer: Scorer, sample_weights: Array, evidence: dict[int, Evidence]) -> None:
        self.layers = layers
        self.scorer = scorer
        self.evidence = evidence
        self.sample_weights = None if (sample_weights == 1).all() else sample_weights.astype(np.float64)

    @property
    def has_raw_vectors(self) -> bool:
        return self.scorer.matrix.dense.size > 0

    def update_model(self, weights: Tensor | None = None) -> None:
        self.layers.assign((self.parameter if weights is None else weights).view(self.parameter.shape))


def _layers_of(scorer: nn.Module, head: Sequence[Tensor]) -> Layers | None:
    """Return the scorer's plain layers, if the head is all their parameters and no others."""
    in_head = set(map(id, head))
    modules = [module for module in scorer.modules() if in_head & set(map(id, module.parameters(recurse=False)))]
    sparse = [module for module in modules if type(module) is SparseLinear]
    dense = [module for module in modules if type(module) is nn.Linear]
    crfs = [module for module in modules if type(module) is CRF and module.backend is None]
    parameters = [parameter for module in (*sparse, *dense, *crfs) for parameter in module.parameters()]
    if len(crfs) != 1 or not (sparse or dense) or sorted(map(id, parameters)) != sorted(in_head):
        return None
    layers = Layers(sparse, dense, crfs[0])
    fits = all(rows.shape[1] == layers.crf.num_labels and rows.dtype == torch.float32 for rows in layers.rows())
    return layers if fits else None


def recognise(examples: ScorerSet) -> LayerSet | None:
    """Return all the examples as a feature matrix if the scorer is plain. Every process gets the same answer."""
    scorer = examples.network.scorer
    layers = _layers_of(scorer, [parameter for _, parameter in examples.network.head])
    if layers is None:
        return None
    with _watching(layers) as calls:
        ready = _ready_made(examples, layers, calls)
        (lacking,) = examples.ranks.totals(ready is None)
        if ready is not None and not lacking:
            return _training_set(layers, [ready], examples)
        shares = examples.ranks.gather(_pieces(scorer, layers, calls, examples.in_bulk(), examples.store))
    if any(share is None for share in shares):
        return None
    return _training_set(layers, [piece for share in shares for piece in share or ()], examples)


@torch.no_grad()
def measured_primal(examples: ScorerSet, shortcut: LayerSet, problem: Problem, reported: float) -> float:
    """Return the objective that the scorer itself has at its present weights, from this process's examples.

    With incomplete labels, it is `reported` plus the scorer's loss less the matrix's, both on the completed labels.
    """

    def total(batches: Iterable[tuple[Structure, Tensor, Tensor | Array | None]]) -> float:
        losses = 0.0
        for structure, gold, weight in batches:
            found = detached_double(structure).loss(gold, problem.objective.name)
            losses += float(found.sum() if weight is None else found @ torch.as_tensor(weight).to(found))
        return problem.C * problem.ranks.totals(losses)[0]

    of_scorer = total(
        (examples.network.scorer(inputs), gold, weight) for _, (inputs, gold, weight) in examples.in_bulk()
    )
    if shortcut.evidence:
        given = shortcut.sample_weights
        batches = shortcut.scored_batches(problem.local_ids())
        return (
            reported
            + of_scorer
            - total((one, gold, None if given is None else given[ids]) for one, gold, ids in batches)
        )
    weights = torch.cat(shortcut.layers.rows()).flatten().double()
    return float(weights @ weights / 2 + problem.weights.l1 * weights.abs().sum()) + of_scorer


Calls = dict[nn.Module, list[Tensor]]  # each layer's inputs


@contextmanager
def _watching(layers: Layers) -> Iterator[Calls]:
    """Record the layers' inputs for a while, and put their parameters back afterwards."""
    calls: Calls = {layer: [] for layer in (*layers.sparse, *layers.dense)}

    def note(layer: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
        calls[layer] += [*arguments, *options.values()]

    before = torch.cat(layers.rows()).detach()
    with ExitStack() as stack, torch.no_grad():
        stack.callback(layers.assign, before)
        for layer in calls:
            stack.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


def _ready_made(examples: ScorerSet, layers: Layers, calls: Calls) -> _Piece | None:
    """Return the data module's own attributes, if a sample shows that one `SparseLinear` gets them unchanged."""
    texts = examples.texts
    if texts is None or texts.gold is None or texts.attributes is None:
        return None
    if examples.cache is not None or layers.dense or len(layers.sparse) > 1:
        return None
    gold = texts.gold.whole_labels
    attributes = texts.attributes

    def piece_of(ids: Array) -> _Piece:
        sentences = examples.examples.indices[ids]
        lengths = np.diff(texts.starts)[sentences]
        words = ranges(texts.starts[sentences], lengths)
        counts = np.diff(texts.pointers)[words]
        numbers, values = unpacked(torch.from_numpy(attributes[ranges(texts.pointers[words], counts)]))
        items = Items(counts, numbers.int().numpy(), values.numpy())
        weights = np.ones(len(ids)) if texts.weights is None else texts.weights[sentences]
        return _Piece(ids, weights, lengths, gold[words], items, np.zeros((len(words), 0), np.float32))

    ids = np.arange(len(examples))
    sample = ids[:: math.ceil(len(ids) / _SAMPLE)]
    seen = _pieces(examples.network.scorer, layers, calls, [(sample, examples.labelled(sample))], examples.store)
    if seen is None or not all(map(np.array_equal, _arrays(seen[0]), _arrays(piece_of(sample)))):
        return None
    whole = piece_of(ids)
    fits = whole.items.attributes.max(initial=0) < layers.count_attributes
    return whole if fits and _are_legal(_legal(layers.crf), whole.lengths, whole.labels) else None


def _pieces(
    scorer: nn.Module, layers: Layers, calls: Calls, batches: Iterable[tuple[Array, Labelled]], store: Store
) -> list[_Piece] | None:
    """Capture each batch's features at random weights, or return None if any shows that the scorer is not plain."""
    generator = torch.Generator().manual_seed(0)

    def randomise() -> None:
        layers.assign(torch.randn(torch.cat(layers.rows()).shape, generator=generator, device="cpu"))

    pieces: list[_Piece] = []
    randomise()
    for ids, batch in batches:
        if (piece := _piece(scorer, layers, calls, ids, batch)) is None:
            return None
        if not pieces:  # The inputs must not depend on the weights, or on chance.
            randomise()
            again = _piece(scorer, layers, calls, ids, batch)
            if again is None or not all(map(np.array_equal, _arrays(piece), _arrays(again))):
                return None
        pieces.append(piece._replace(dense=store.copy(piece.dense)))
    return pieces


def _arrays(piece: _Piece) -> list[Array]:
    return [piece.weights, piece.lengths, piece.labels, *cast(tuple[Array, ...], piece.items), piece.dense]


def _piece(scorer: nn.Module, layers: Layers, calls: Calls, ids: Array, batch: Labelled) -> _Piece | None:
    """Run the scorer on a batch and capture its layers' inputs. Return None unless they explain its chain."""
    for inputs in calls.values():
        inputs.clear()
    chain = scorer(batch.inputs)
    if type(chain) is not LinearChain or chain._backend is not None or not _is_of(layers.crf, chain):
        return None
    mask = chain.mask
    gold = batch.gold
    if (
        not (isinstance(gold, Tensor) and gold.shape == mask.shape and len(gold) == len(ids))
        or gold.is_floating_point()
    ):
        return None
    if any(len(seen) != 1 or seen[0].shape[:-1] != mask.shape or seen[0].is_sparse for seen in calls.values()):
        return None
    tokens = {layer: inputs[mask] for layer, (inputs,) in calls.items()}
    wanted = sum(type(layer).forward(layer, rows) for layer, rows in tokens.items())
    emissions = chain._scores.emissions[mask]
    if not (mask.any(1).all() and (emissions - wanted).abs().max() <= 1e-5 * wanted.abs().max() < torch.inf):  # type: ignore[union-attr]
        return None
    vectors = torch.cat([emissions[:, :0], *[tokens[layer] for layer in layers.dense]], 1)
    given = torch.ones(len(ids)) if batch.weight is None else torch.as_tensor(batch.weight)
    lengths, labels, dense, weights = (x.numpy(force=True) for x in (mask.sum(1), gold[mask].long(), vectors, given))
    if weights.shape != ids.shape or not _are_legal(_legal(layers.crf), lengths, labels):
        return None
    return _Piece(ids, weights, lengths, labels, _items(layers, tokens, len(labels)), dense)


def _is_of(crf: CRF, chain: LinearChain) -> bool:
    wanted = crf._chain(chain._like, crf.transitions, crf.start_transitions, crf.end_transitions, None)
    pairs = zip(chain._scores[1:], wanted._scores[1:])
    return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)


def _legal(crf: CRF) -> Array:
    """Return the CRF's constraints [K + 2, K] as 0 or −inf: the transitions, start and end."""
    return (
        np.zeros((crf.num_labels + 2, crf.num_labels)) if crf._penalties is None else crf._penalties.numpy(force=True)
    )


def _are_legal(legal: Array, lengths: Array, labels: Array) -> bool:
    """Tell whether the gold labels exist and obey the constraints. If not, the general route says why."""
    if labels.min() < 0 or labels.max() >= legal.shape[1]:
        return False
    starts = starts_of(lengths)
    before = np.roll(labels, 1)
    before[starts[:-1]] = -2
    return not (legal[before, labels].any() or legal[-1, labels[starts[1:] - 1]].any())


def _items(layers: Layers, tokens: dict[nn.Module, Tensor], count: int) -> Items:
    """Number the tokens' attributes through all the sparse layers, with one more for each bias."""
    numbers = []
    values = []
    base = 0
    for layer in layers.sparse:
        attributes, amounts = (part.numpy(force=True) for part in unpacked(tokens[layer]))
        numbers.append(np.where(attributes < 0, -1, attributes + base))
        values.append(amounts)
        base += layer.num_attributes
    biases = np.broadcast_to(base + np.arange(len(layers.biases)), (count, len(layers.biases)))
    table = np.hstack([*numbers, biases])
    is_given = table >= 0
    given = np.hstack([*values, np.ones(biases.shape, np.float32)])[is_given]
    return Items(is_given.sum(1), table[is_given].astype(np.int32), given)


def _training_set(layers: Layers, pieces: list[_Piece], examples: ScorerSet) -> LayerSet:
    """Join the captured pieces into one feature matrix, with the examples in the order of their ids."""
    ids, weights, lengths, labels = (np.concatenate(column) for column in list(zip(*pieces))[:4])
    counts, numbers, values = map(np.concatenate, zip(*[piece.items for piece in pieces]))
    order = np.argsort(ids)
    tokens = ranges(starts_of(lengths)[order], lengths[order])
    places = ranges(starts_of(counts)[tokens], counts[tokens])
    items = Items(counts[tokens], numbers[places], None if (values == 1).all() else values[places].astype(np.float64))
    starts = starts_of(lengths[order])
    dense = examples.store.empty((len(labels), pieces[0].dense.shape[1]), np.dtype(np.float32))
    for piece in pieces:
        dense[ranges(starts[piece.ids], piece.lengths)] = piece.dense

    crf = layers.crf
    count = crf.num_labels
    ones = np.ones(len(ids), np.int64)
    blocks = [
        Block(lengths[order], items),
        Block(ones, Items.constant(len(ids), True), layers.count_attributes, count),
        Block(ones, Items.constant(len(ids), crf.start_transitions is not None), layers.count_attributes + count, 2),
    ]
    matrix = assemble(blocks, count, dense if dense.size else None)
    legal = pad_columns(np.vstack([np.zeros(count), _legal(crf)]), -np.inf)
    chains = Chains(matrix.items[0], labels[tokens], legal, pad_columns(1 - np.eye(count), 0.0))
    table = np.zeros((sum(map(len, layers.rows())), count))
    return LayerSet(layers, ChainScorer(matrix, chains, table), weights[order], examples.evidence)
