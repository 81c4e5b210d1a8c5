"""A saved state holds each rank's share of the duals. On another number of ranks, they are dealt out again."""

from collections.abc import Mapping

import numpy as np
import torch

from structeg.arrays import ranges, starts_of
from structeg.errors import InputError
from structeg.io.state import Json
from structeg.optim.distributed.ranks import Ranks
from structeg.optim.problem.duals import Duals


def own_share(shares: Mapping[int, Json], saved_by: int, ranks: Ranks, examples: int) -> Json:
    """`saved_by` is the number of ranks that there were."""
    needed = [ranks.rank] if saved_by == ranks.size else range(saved_by)
    if not needed or any(rank not in shares for rank in needed):
        raise InputError("the state lacks a rank's duals; call consolidate_state_dict on every rank to save")
    if saved_by == ranks.size:
        return shares[ranks.rank]
    dealt = Duals(examples, torch.device("cpu"), None)
    drawn = np.zeros(examples, np.int64)
    pieces = [dealt.theta]
    own = ranks.own(examples)
    for rank in needed:
        saved = Duals(examples, torch.device("cpu"), None)
        share = shares[rank]
        saved.load_state_dict(share["duals"])
        ids = own[own % saved_by == rank]
        for name in ("sizes", "visited", "step_sizes", "priorities", "sample_weights"):
            getattr(dealt, name)[ids] = getattr(saved, name)[ids]
        drawn[ids] = share["drawn"].numpy(force=True)[ids]
        sizes = saved.sizes[ids].clip(min=0)
        dealt.offsets[ids] = dealt.used + starts_of(sizes)[:-1]
        dealt.used += int(sizes.sum())
        pieces.append(saved.theta[torch.from_numpy(ranges(saved.offsets[ids], sizes))])
    dealt.theta = torch.cat(pieces)
    return {"duals": dealt.state_dict(), "drawn": torch.from_numpy(drawn)}
