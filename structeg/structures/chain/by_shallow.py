"""The default on accelerators: `scan.py` or `steps.py`, whichever takes fewer launches within a bound on memory."""

import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from structeg.structures.chain import scan, steps
from structeg.structures.chain.inputs import completed
from structeg.structures.chain.links import Links
from structeg.structures.chain.structure import LinearChain
from structeg.structures.contract.checks import IGNORED
from structeg.structures.dispatch.results import Best, Marginals
from structeg.structures.dispatch.table import register

_MOST_BYTES = 2**27  # of the scan's terms for one share of the batch
_MOST_LABELS = 24  # The scan does K times the arithmetic.
_POSITIONS_A_SCAN = 32  # So many steps take the launches of one scan.


def value(chain: LinearChain) -> Tensor | None:
    if not chain._like.numel():
        return None
    method, shares = _plan(_links(chain))
    return _values([method.forward(share)[0] for share in shares])


def marginals(chain: LinearChain) -> Marginals | None:
    if not chain._like.numel():
        return None
    links = _links(chain)
    method, shares = _plan(links)

    def of_share(share: Links) -> tuple[Tensor, ...]:
        values, backward = method.forward(share)
        return values, *backward()

    values, *uses = zip(*map(of_share, shares))
    value = _values(values)
    labels, moves = map(_joined, uses)
    impossible = (value == -math.inf)[:, None, None]
    labels = labels.masked_fill_(impossible, 0.0)
    moves = moves.masked_fill_(impossible[..., None], 0.0)
    emissions = labels * links.mask[..., None]
    start = (labels * links.first[..., None]).sum(1)
    end = labels[:, -1] * links.mask.any(1, keepdim=True)
    return Marginals(
        value, [emissions, moves[:, 1:] if chain._scores.transitions.dim() == 4 else moves[:, 0], start, end]
    )


def best(chain: LinearChain) -> Best | None:
    if not chain._like.numel():
        return None
    links = _links(chain)
    method, shares = _plan(links)
    scores, paths = zip(*map(method.best, shares))
    score = _values(scores)
    return Best(score, _joined(paths).where(links.mask & (score > -math.inf)[:, None], IGNORED))


def _links(chain: LinearChain) -> Links:
    *scores, mask = completed(chain)
    emissions, transitions, start, end = map(chain._round, scores)
    return Links.of(emissions, transitions, start, end, mask)


def _plan(links: Links) -> tuple[ModuleType, list[Links]]:
    batch, width, count = links.emissions.shape
    rows = _MOST_BYTES // (math.ceil(width / 2) * count**3 * links.emissions.element_size())
    if count > _MOST_LABELS or rows * max(width // _POSITIONS_A_SCAN, 1) < batch:
        return steps, [links]
    return scan, [links.rows(slice(begin, begin + rows)) for begin in range(0, batch, rows)]


def _joined(shares: Sequence[Tensor]) -> Tensor:
    return shares[0] if len(shares) == 1 else torch.cat(tuple(shares))


def _values(shares: Sequence[Tensor]) -> Tensor:
    return _joined(shares).nan_to_num(math.nan, math.nan, -math.inf)


register(LinearChain, "shallow", value=value, marginals=marginals, best=best)
