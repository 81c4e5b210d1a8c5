"""The layers through their public interface, in float32, beside pytorch-crf and torch-struct."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

import structeg
from scripts.benchmarks.common import RESULTS, python, say, timed

Work = Callable[[], Any]
CHAINS = [(1, 15, 9), (32, 64, 9), (32, 128, 17), (32, 64, 45)]
PEERS = {"pytorch-crf": "torchcrf", "torch-struct": "torch_struct"}


def _learnable(*shape: int, device: str) -> torch.Tensor:
    return torch.randn(*shape, device=device, requires_grad=True)


def _backward(loss: Callable[[], torch.Tensor], *inputs: torch.Tensor) -> Work:
    return lambda: torch.autograd.grad(loss(), inputs)


def chain_work(library: str, sizes: tuple[int, ...], decode: bool, device: str = "cpu") -> Work:
    """`library` is a peer, "structeg", one of its backends, or "compiled". Lengths run from T/2 to T."""
    batch, width, count = sizes
    emissions, labels = _learnable(*sizes, device=device), torch.randint(count, (batch, width), device=device)
    mask = torch.arange(width, device=device) < torch.linspace(width, width // 2, batch, device=device)[:, None]
    if library == "pytorch-crf":
        from torchcrf import CRF

        layer: Any = CRF(count, batch_first=True).to(device)
        loss, best = lambda: -layer(emissions, labels, mask, "mean"), lambda: layer.decode(emissions, mask)
    else:
        layer = structeg.nn.CRF(count, backend=None if library in ("structeg", "compiled") else library).to(device)
        for parameter in layer.parameters():
            torch.nn.init.uniform_(parameter, -0.1, 0.1)
        function = torch.compile(layer.loss, fullgraph=True) if library == "compiled" else layer.loss
        loss, best = lambda: function(emissions, labels, mask), lambda: layer(emissions, mask).argmax()
    return torch.no_grad()(best) if decode else _backward(loss, emissions, *layer.parameters())


def tree_work(library: str, sizes: tuple[int, ...], decode: bool, device: str = "cpu") -> Work:
    spans = _learnable(sizes[0], sizes[1], *sizes[1:], device=device)
    if library == "torch-struct":
        from torch_struct import TreeCRF

        return (lambda: TreeCRF(spans).argmax) if decode else _backward(lambda: TreeCRF(spans).partition.sum(), spans)

    def tree() -> Any:
        return structeg.SpanTree(spans, backend=None if library == "structeg" else library)

    return (lambda: tree().argmax()) if decode else _backward(lambda: tree().log_partition().sum(), spans)


def arc_work(library: str, sizes: tuple[int, ...], decode: bool, device: str = "cpu") -> Work:
    arcs = _learnable(*sizes, sizes[1], device=device)

    def tree() -> Any:
        if library != "torch-struct":
            return structeg.DependencyTree(arcs, backend=None if library == "structeg" else library)
        from torch_struct import DependencyCRF

        return DependencyCRF(arcs, multiroot=False)

    if library == "torch-struct":
        return (lambda: tree().argmax) if decode else _backward(lambda: tree().partition.sum(), arcs)
    return (lambda: tree().argmax()) if decode else _backward(lambda: tree().log_partition().sum(), arcs)


def grammar_work(library: str, sizes: tuple[int, ...], decode: bool, device: str = "cpu") -> Work:
    batch, width, count, tags = sizes
    shapes = (batch, width, tags), (batch, count, count + tags, count + tags), (batch, count)
    parts = tuple(_learnable(*shape, device=device) for shape in shapes)
    if library == "torch-struct":
        from torch_struct import CKY

        return _backward(lambda: CKY().sum(parts).sum(), *parts)
    return _backward(
        lambda: structeg.WCFG(*parts, backend=None if library == "structeg" else library).log_partition().sum(), *parts
    )


def compare(
    make: Callable[..., Work], libraries: list[str], sizes: tuple[int, ...], decode: bool = False, device: str = "cpu"
) -> None:
    """Each library's time, and its ratio to the first one's. On the CPU, also memory and the first call."""
    wait, times = torch.cuda.synchronize if device == "cuda" else lambda: None, []
    title = f"{make.__name__.removesuffix('_work')} {sizes}, {'decoding' if decode else 'loss'}"
    say(title)
    for library in libraries:
        if library in PEERS and find_spec(PEERS[library]) is None:
            say(f"  {library:13} skipped: it is not installed")
            continue
        torch.manual_seed(0)
        times.append(timed(make(library, sizes, decode, device), 0.5, wait))
        line = f"  {library:13} {times[-1] * 1e3:9.3f} ms  ratio {times[-1] / times[0]:6.1f}"
        if device == "cpu":
            arguments = json.dumps([make.__name__, library, sizes, decode])
            line += python("-m", __spec__.name, arguments, environment=os.environ).output.rstrip()
        say(line)
    RESULTS[title] = tuple(times)


def _all_cores() -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))


def chain() -> None:
    """Chains: loss and backward, and decoding."""
    _all_cores()
    for decode in (False, True):
        for sizes in CHAINS:
            compare(chain_work, ["structeg", "pytorch-crf"], sizes, decode)


def extremes() -> None:
    """Many labels, where torch-struct's K³ memory does not fit, and long chains."""
    _all_cores()
    for sizes in [(32, 128, 500), (4, 10000, 9)]:
        compare(chain_work, ["structeg", "pytorch-crf"], sizes)
    compare(chain_work, ["structeg"], (4, 1000, 9))


def trees() -> None:
    """Span trees and grammars."""
    _all_cores()
    for decode in (False, True):
        for sizes in [(1, 20, 30), (16, 40, 30), (12, 45, 40), (4, 120, 30)]:
            compare(tree_work, ["structeg", "torch-struct"], sizes, decode)
    for sizes in [(4, 20, 16, 16), (4, 30, 30, 60)]:
        compare(grammar_work, ["structeg", "torch-struct"], sizes)


def _listed_grammar_work(sizes: tuple[int, ...]) -> Work:
    """The grammar of `grammar_work`, as a list of all its rules."""
    batch, width, count, tags = sizes
    index = torch.cartesian_prod(torch.arange(count), *[torch.arange(count + tags)] * 2)
    parts = [_learnable(*shape, device="cpu") for shape in [(batch, width, tags), (batch, len(index)), (batch, count)]]
    return _backward(lambda: structeg.WCFG(*parts, rule_index=index).log_partition().sum(), *parts)


def _multiclass_work(backend: str) -> Work:
    scores = torch.randn(256, 20)

    def marginals() -> object:
        classes = structeg.Multiclass(scores)
        classes._backend = backend  # Users have no such choice.
        return classes.marginals()

    return marginals


def special_cases() -> None:
    """Each CPU kernel for a special case, beside the more general one that would otherwise run."""
    _all_cores()
    pairs = {
        f"matmul on chains of {sizes}": [chain_work(backend, sizes, False) for backend in ("matmul", "numba")]
        for sizes in [(32, 50, 448), (32, 128, 500)]
    }
    sizes = 4, 20, 16, 16
    pairs[f"a dense grammar of {sizes}"] = [grammar_work("structeg", sizes, False), _listed_grammar_work(sizes)]
    pairs["marginals of (256, 20) by softmax"] = [_multiclass_work(backend) for backend in ("softmax", "reference")]
    for name, works in pairs.items():
        special, general = map(timed, works)
        say(f"{name}: {special * 1e3:.3f} ms against {general * 1e3:.3f} ms; ratio {general / special:.1f}")


BENCHMARKS = [chain, extremes, trees, special_cases]

if __name__ == "__main__":  # In a fresh process: the first call on tiny input, then the memory of one at full size.
    name, library, sizes, decode = json.loads(sys.argv[1])
    small = globals()[name](library, tuple(min(size, 3) for size in sizes), decode)
    began = time.perf_counter()
    small()
    seconds, work = time.perf_counter() - began, globals()[name](library, tuple(sizes), decode)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    work()
    print(
        f"  peak +{(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024:.0f} MB  first call "
        f"{seconds:.2f} s"
    )
