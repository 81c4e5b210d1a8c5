"""The training examples as EG gets them: after the backbone, and on the module's device."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.lightning.batches import Labelled, labelled
from structeg.lightning.cache import Store, TrainingCache
from structeg.lightning.examples import LoaderExamples
from structeg.lightning.tagged import TaggedExamples
from structeg.optim.ranks import Ranks

_CHECKED = 8  # examples, which the backbone sees a second time in other company
_TAGGED_BATCH = 256  # sentences whose attributes are scored at once, where no backbone bounds a batch


class Source:
    def __init__(self, examples: LoaderExamples, ranks: Ranks, transfer: Callable[[Any], Any]) -> None:
        """`transfer` does to a batch what the trainer does before a step."""
        self.examples = examples
        self.ranks = ranks
        self.transfer = transfer
        self.cache: TrainingCache | None = None

    def __iter__(self) -> Iterator[tuple[Array, Labelled]]:
        """This process's examples, once each."""
        return iter(self.cache) if self.cache is not None else self._loaded(self._batches(self.examples.batch_size))

    def batches(self, plan: list[Array]) -> Iterator[tuple[Array, Labelled]]:
        """Give these batches of this process's examples."""
        cache = self.cache
        return self._loaded(plan) if cache is None else ((ids, cache.batch(ids)) for ids in plan)

    def in_bulk(self) -> Iterator[tuple[Array, Labelled]]:
        """The same in larger batches, where their size is known to be small."""
        is_tagged = self.cache is None and isinstance(self.examples.loader.dataset, TaggedExamples)
        is_small = is_tagged and self.examples.loader.dataset.ids is None  # type: ignore[attr-defined]
        return self._loaded(self._batches(_TAGGED_BATCH)) if is_small else iter(self)

    @torch.no_grad()
    def encode(self, backbone: Callable[[Any], Any], scorer: nn.Module, store: Store) -> None:
        """Run the backbone on every example, and check that its outputs can be regrouped."""
        self.cache = None
        cache = TrainingCache(store, self.ranks.device)
        for ids, batch in self:
            cache.add(ids, batch._replace(inputs=backbone(batch.inputs)))
        self.cache = cache
        own = self.ranks.own(len(self.examples))
        for ids, batch in self._loaded([own[:: -(-len(own) // _CHECKED)]] if len(own) else []):
            fresh, cached = (scorer(x).log_partition() for x in (backbone(batch.inputs), cache.batch(ids).inputs))
            if not torch.allclose(fresh, cached, rtol=2e-2, atol=2e-2 * float(fresh.abs().max()), equal_nan=True):
                raise InputError(
                    "an example's scores depend on its batch or its padding, so the backbone's outputs cannot be "
                    "cached; they must be batch first, with a mask that is 0 for padding, and the same at each call"
                )

    def _batches(self, size: int) -> list[Array]:
        """Sentences of like length go together, where their lengths are known."""
        own = self.ranks.own(len(self.examples))
        data = self.examples.loader.dataset
        if isinstance(data, TaggedExamples):
            own = own[np.argsort(-data.lengths[self.examples.indices[own]], kind="stable")]
        return [own[first : first + size] for first in range(0, len(own), size)]

    def _loaded(self, batches: list[Array]) -> Iterator[tuple[Array, Labelled]]:
        for ids, batch in zip(batches, self.examples.load(batches, "certificate")):
            yield ids, labelled(self.transfer(batch))


def transferred(module: Any, batch: object) -> object:
    """On the module's device. The data module's hook is used if it overrides one, as for Lightning's own batches."""
    data = getattr(module.trainer, "datamodule", None)

    def hook(name: str) -> Callable[..., Any]:
        overridden = data is not None and not getattr(data, name).__qualname__.startswith("DataHooks.")
        return getattr(data if overridden else module, name)

    batch = hook("on_before_batch_transfer")(module.trainer.precision_plugin.convert_input(batch), 0)
    batch = hook("transfer_batch_to_device")(batch, module.device, 0)
    return hook("on_after_batch_transfer")(batch, 0)
