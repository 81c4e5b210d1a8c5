"""The tagger's scores as a `LinearChain`."""

from typing import Any

import numpy as np
from torch import Tensor

from structeg.arrays import Array
from structeg.linear.scorer import Scorer
from structeg.structures.chain.corpus import Chains
from structeg.structures.chain.structure import LinearChain
from structeg.structures.corpus import DeviceInference


class _PricedChain(LinearChain):
    """Its usual cost is `prices` [gold label, predicted label]."""

    _shared = (*LinearChain._shared, "prices")
    prices: Tensor

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> Any:
        return super().cost(labels, self.prices if matrix is None else matrix)

    def loss(self, labels: Tensor, objective: str = "log", cost: Tensor | None = None) -> Tensor:
        return super().loss(labels, objective, self.prices if cost is None and objective != "log" else cost)


class ChainScorer(Scorer[Chains]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> LinearChain:
        tokens, steps, ends = blocks
        legal = self.tensor(self.corpus.legal[:, : self.matrix.columns])
        lengths = self.sizes(0, ids)
        transitions = steps + legal[1:-2]
        if (self.sizes(1, ids) != lengths - 1).any():  # One matrix serves all steps.
            transitions = transitions[:, 0]
        start, end = (ends[:, 0] + legal[-2:]).unbind(1)
        mask = self.tensor(np.arange(lengths.max()) < lengths[:, None])
        arguments = tokens[:, :, 0], transitions, mask, None, start, end
        prices = self.corpus.costs[:, : self.matrix.columns]
        if (prices == 1 - np.eye(len(prices))).all():
            return LinearChain(*arguments, backend=self.backend)
        chain = _PricedChain(*arguments, backend=self.backend)
        chain.prices = self.tensor(prices)
        return chain

    def device_inference(self) -> DeviceInference | None:
        from structeg.structures.chain.by_triton.corpus import inference

        tokens, steps, _ = np.diff(self.matrix.items)
        return inference(self.matrix.columns, is_stepwise=bool((steps == tokens - 1).all()))

    def gold(self, ids: Array) -> Tensor:
        return self.padded(self.corpus.labels, self.corpus.starts, ids)
