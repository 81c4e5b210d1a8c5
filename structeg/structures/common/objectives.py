"""The three training objectives."""

from typing import NamedTuple

from structeg.errors import InputError


class Objective(NamedTuple):
    """An objective is smax_τ(cost + score) − gold score, where smax_0 is max and smax_1 is logsumexp."""

    temperature: float
    has_cost: bool

    @property
    def name(self) -> str:
        return next(name for name, objective in _OBJECTIVES.items() if objective == self)


_OBJECTIVES = {"hinge": Objective(0.0, True), "log": Objective(1.0, False), "softmax_margin": Objective(1.0, True)}


def objective_named(name: str, cost: object = None) -> Objective:
    if not isinstance(name, str) or name not in _OBJECTIVES:
        raise InputError(f"objective must be hinge, log or softmax_margin, got {name!r}")
    if cost is not None and not _OBJECTIVES[name].has_cost:
        raise InputError("cost has no part in the log objective; use softmax_margin or hinge")
    return _OBJECTIVES[name]
