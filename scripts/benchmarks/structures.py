"""Dependency trees, segments, sparse chains, samples and gradients through marginals, in float32 on all cores."""

import os
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import structeg
from scripts.benchmarks.common import RESULTS, say, timed

Work = Callable[[], object]
TREES = [(32, 40), (8, 80)]


def _start() -> None:
    warnings.filterwarnings("ignore", ".*arg_constraints")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.manual_seed(0)


def _learnable(*shape: int) -> Tensor:
    return torch.randn(*shape, requires_grad=True)


def _backward(value: Callable[[], Tensor], *inputs: Tensor) -> Work:
    return lambda: torch.autograd.grad(value().sum(), inputs)


def _compare(name: str, ours: Work, peer: str, theirs: Work) -> None:
    mine = timed(ours, 0.5)
    other = timed(theirs, 0.5)
    RESULTS[name] = mine, other
    say(f"{name}: {mine * 1e3:.2f} ms; {peer} {other * 1e3:.2f} ms; ratio {other / mine:.2f}")


def numpy_edmonds(scores: np.ndarray) -> np.ndarray:
    """Heads [1 + n] from scores [dependent, head] with the root first, by recursive contraction, as parsers do it."""
    scores = scores.copy()
    np.fill_diagonal(scores, -np.inf)
    heads = scores.argmax(1)
    heads[0] = 0
    ancestors = heads
    for _ in range(len(heads).bit_length()):
        ancestors = ancestors[ancestors]
    if not ancestors.any():
        return heads
    cycle = [ancestors.max()]
    while heads[cycle[-1]] != cycle[0]:
        cycle.append(heads[cycle[-1]])
    inside = np.array(cycle)
    outside = np.delete(np.arange(len(heads)), inside)
    leaving = scores[outside][:, inside]
    entering = scores[inside][:, outside] - scores[inside, heads[inside], None]
    smaller = np.empty((len(outside) + 1,) * 2, scores.dtype)
    smaller[:-1, :-1] = scores[outside][:, outside]
    smaller[:-1, -1] = leaving.max(1)
    smaller[-1, :-1] = entering.max(0)
    found = numpy_edmonds(smaller)
    heads[outside] = np.where(found[:-1] == len(outside), inside[leaving.argmax(1)], np.append(outside, 0)[found[:-1]])
    heads[inside[entering[:, found[-1]].argmax()]] = outside[found[-1]]
    return heads


def rooted_first(arcs: Tensor) -> np.ndarray:
    """One sentence's arcs as `numpy_edmonds` takes them."""
    return torch.nn.functional.pad(torch.cat([arcs.diagonal()[:, None], arcs.T], 1), (0, 0, 1, 0)).numpy(force=True)


def _trees(batch: int, width: int) -> None:
    from torch_struct import DependencyCRF, NonProjectiveDependencyCRF

    arcs = _learnable(batch, width, width)
    name = f"({batch}, {width})"
    ours = _backward(lambda: structeg.DependencyTree(arcs).log_partition(), arcs)
    _compare(
        f"projective {name}",
        ours,
        "torch-struct",
        _backward(lambda: DependencyCRF(arcs, multiroot=False).partition, arcs),
    )
    _compare(
        "  argmax",
        lambda: structeg.DependencyTree(arcs).argmax(),
        "torch-struct",
        lambda: DependencyCRF(arcs, multiroot=False).argmax,
    )
    ours = _backward(lambda: structeg.SpanningTree(arcs).log_partition(), arcs)
    _compare(
        f"non-projective {name}",
        ours,
        "torch-struct",
        _backward(lambda: NonProjectiveDependencyCRF(arcs).partition, arcs),
    )
    tables = list(map(rooted_first, arcs))
    _compare(
        "  argmax",
        lambda: structeg.SpanningTree(arcs, multiroot=True).argmax(),
        "NumPy",
        lambda: list(map(numpy_edmonds, tables)),
    )


def dependencies() -> None:
    """Projective and non-projective trees: value and backward, and decoding."""
    _start()
    for sizes in TREES:
        _trees(*sizes)


def segments_by_loop(spans: Tensor, transitions: Tensor) -> Tensor:
    batch, width, widest, count = spans.shape
    positions = torch.arange(width)[:, None] - torch.arange(widest)
    entries = [spans.new_zeros(batch, count)]
    for ending in spans[:, positions.clamp(min=0), torch.arange(widest)].unbind(1):
        latest = torch.stack(entries[: -widest - 1 : -1], 1)
        alpha = (latest + ending[:, : latest.shape[1]]).logsumexp(1)
        entries.append((alpha[..., None] + transitions).logsumexp(1))
    return alpha.logsumexp(1)


def segments() -> None:
    """A semi-Markov chain from spans of (32, 60, 8, 19), beside a plain PyTorch loop."""
    _start()
    inputs = _learnable(32, 60, 8, 19), _learnable(19, 19)
    ours = _backward(lambda: structeg.SemiMarkov.from_spans(*inputs).log_partition(), *inputs)
    _compare("from spans", ours, "the loop", _backward(lambda: segments_by_loop(*inputs), *inputs))


def sparse_by_loop(emissions: Tensor, transitions: Tensor, sources: Tensor) -> Tensor:
    """`transitions` and `sources` are [K, predecessors]."""
    alpha, *others = emissions.unbind(1)
    for scores in others:
        alpha = scores + (alpha.index_select(1, sources.flatten()).view(-1, *sources.shape) + transitions).logsumexp(2)
    return alpha.logsumexp(1)


def sparse() -> None:
    """8 chains of 64 positions over 2,000 states with 10 predecessors each, beside a plain PyTorch loop."""
    _start()
    emissions, transitions = _learnable(8, 64, 2000), _learnable(2000, 10)
    sources = torch.rand(2000, 2000).topk(10).indices
    index = torch.stack([sources.flatten(), torch.arange(2000).repeat_interleave(10)], 1)
    inputs = emissions, transitions
    ours = _backward(
        lambda: structeg.LinearChain.from_sparse(emissions, transitions.flatten(), index).log_partition(), *inputs
    )
    _compare("sparse", ours, "the loop", _backward(lambda: sparse_by_loop(*inputs, sources), *inputs))


def _through_marginals(
    name: str, scores: Tensor, build: Callable[[], structeg.Structure], field: int, theirs: Callable[[], Tensor]
) -> None:
    direction = torch.randn_like(scores)
    ours = _backward(lambda: build().marginals()[field].view_as(scores) * direction, scores)
    _compare(name, ours, "torch-struct", _backward(lambda: theirs() * direction, scores))
    _compare("  the same", ours, "our value and backward", _backward(lambda: build().log_partition(), scores))


def covariances() -> None:
    """A gradient through the marginals."""
    from torch_struct import DependencyCRF, LinearChainCRF, TreeCRF

    _start()
    edges = _learnable(32, 63, 2, 2)
    emissions = torch.zeros(32, 64, 2)
    _through_marginals(
        "chains (32, 64, 2)",
        edges,
        lambda: structeg.LinearChain(emissions, edges),
        1,
        lambda: LinearChainCRF(edges).marginals,
    )
    spans = _learnable(16, 40, 40, 30)
    _through_marginals(
        "span trees (16, 40, 30)", spans, lambda: structeg.SpanTree(spans), 0, lambda: TreeCRF(spans).marginals
    )
    arcs = _learnable(32, 40, 40)
    _through_marginals(
        "projective (32, 40)",
        arcs,
        lambda: structeg.DependencyTree(arcs),
        0,
        lambda: DependencyCRF(arcs, multiroot=False).marginals,
    )


def grammars() -> None:
    """Decoding and one sample of a dense grammar of (4, 30, 30, 60)."""
    from torch_struct import SentCFG

    _start()
    parts = _learnable(4, 30, 60), _learnable(4, 30, 90, 90), _learnable(4, 30)
    _compare("argmax", lambda: structeg.WCFG(*parts).argmax(), "torch-struct", lambda: SentCFG(parts).argmax)
    loss = _backward(lambda: structeg.WCFG(*parts).log_partition(), *parts)
    _compare("one sample", lambda: structeg.WCFG(*parts).sample(), "our value and backward", loss)


BENCHMARKS = [dependencies, segments, sparse, covariances, grammars]
