"""A softmax or a maximum, which is several times quicker than deriving them from the recursion."""

import math

from structeg.structures.dispatch.results import Best, Marginals
from structeg.structures.dispatch.table import register
from structeg.structures.multiclass.structure import Multiclass


def marginals(classes: Multiclass) -> Marginals:
    scores = classes._round(classes._like.detach())
    values = scores.logsumexp(1)
    return Marginals(values, [scores.softmax(1).masked_fill_((values == -math.inf)[:, None], 0.0)])


def best(classes: Multiclass) -> Best:
    return Best(classes._round(classes._like.detach().amax(1)), classes._best_by_reference())


register(Multiclass, "softmax", marginals=marginals, best=best)
