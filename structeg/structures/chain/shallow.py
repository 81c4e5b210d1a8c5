"""The default on accelerators: `scan.py` or `steps.py`, whichever takes fewer launches within a bound on memory."""

import math
from types import ModuleType

import torch
from torch import Tensor

from structeg.structures.chain import scan, steps
from structeg.structures.chain.links import Links
from structeg.structures.checks import IGNORED

_MOST_BYTES = 2**27  # of the scan's terms for one share of the batch
_MOST_LABELS = 24  # The scan does K times the arithmetic.
_POSITIONS_A_SCAN = 32  # So many steps take the launches of one scan.


def marginals(links: Links, wanted: bool) -> tuple[Tensor, list[Tensor]]:
    """The log-partitions, and the marginals of the emissions, transitions, start and end."""
    method, shares = _plan(links)
    values, found = zip(*(method.summed(share, wanted) for share in shares))
    value = _joined(values).nan_to_num(math.nan, math.nan, -math.inf)
    if not wanted:
        return value, [value] * 4
    labels, transitions = map(_joined, zip(*found))
    impossible = (value == -math.inf)[:, None, None]
    labels = labels.masked_fill_(impossible, 0.0)
    emissions = labels * links.mask[..., None]
    start = (labels * links.first[..., None]).sum(1)
    end = labels[:, -1] * links.mask.any(1, keepdim=True)
    return value, [emissions, transitions.masked_fill_(impossible[..., None], 0.0), start, end]


def best(links: Links, wanted: bool) -> tuple[Tensor, Tensor]:
    """The best scores, and their labels with −100 where there is none."""
    method, shares = _plan(links)
    values, paths = zip(*(method.best(share, wanted) for share in shares))
    value = _joined(values).nan_to_num(math.nan, math.nan, -math.inf)
    return value, _joined(paths).where(links.mask & (value > -math.inf)[:, None], IGNORED) if wanted else value


def _plan(links: Links) -> tuple[ModuleType, list[Links]]:
    batch, width, count = links.emissions.shape
    rows = _MOST_BYTES // (math.ceil(width / 2) * count**3 * links.emissions.element_size())
    if count > _MOST_LABELS or rows * max(width // _POSITIONS_A_SCAN, 1) < batch:
        return steps, [links]
    return scan, [links.rows(slice(begin, begin + rows)) for begin in range(0, batch, rows)]


def _joined(shares: tuple[Tensor, ...]) -> Tensor:
    return shares[0] if len(shares) == 1 else torch.cat(shares)
