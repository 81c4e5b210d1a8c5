"""`EG` for a scorer that `plain.py` has recognised."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from structeg.arrays import Array
from structeg.optim.eg import EG
from structeg.optim.optimizer import DualOptimizer
from structeg.training.runs.dual import DualRun


class RunEG(EG):
    """Its one parameter is the feature matrix's weights. It calls no closure, since its run has the data."""

    def __init__(self, run: DualRun) -> None:
        DualOptimizer.__init__(self, [("the weights", run.training_set.parameter)], lambda _: run.solver)  # type: ignore[arg-type, return-value]
        self.run = run
        self._solver.name = "EG"

    def replace_run(self, run: DualRun) -> None:
        """Go on from the present state, on features that may have changed."""
        state = self._solver.state_dict()
        self.run = run
        self.param_groups[0]["params"] = [run.training_set.parameter]
        self._solver = run.solver  # type: ignore[assignment]
        self._solver.name = "EG"
        self._solver.load_state_dict(state)
        self._before = None

    def confirm_sample_weights(self) -> None:
        """A loaded state has brought its own, which must be the data's."""
        weights = self.run.training_set.sample_weights
        count = len(self.run.training_set)
        self._solver.set_sample_weights(np.arange(count), np.ones(count) if weights is None else weights)

    def plan(self, batch_size: int, steps: int) -> list[Array]:
        """So many steps. The device route takes a whole pass in the first."""
        if self.run.route.name != "device":
            return self._solver.plan(batch_size)
        (whole,) = self.run.plan()
        return [whole] + [whole[:0]] * (steps - 1)

    @contextmanager
    def _route(self, examples: object) -> Iterator[Any]:
        self._shares = None
        yield self.run.route
