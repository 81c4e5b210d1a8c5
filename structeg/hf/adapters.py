"""Lets PEFT treat the CRF model as it treats a stock token classifier.

PEFT chooses the layers to adapt by a model's type, and opens an adapter's base by its name. Both would miss. The type
is ours, and the name opens the encoder without its CRF. PEFT has no hook for either, so two of its methods are
wrapped. They change nothing for other models.
"""

import functools
from types import SimpleNamespace
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from structeg.hf.loading import HUB_OPTIONS, OWN_OPTIONS
from structeg.hf.model import CRFForTokenClassification
from structeg.io.state import Json

_KEY = "structeg"  # in the `auto_mapping` of an adapter's config


def register_with_peft() -> None:
    inject_adapter = BaseTuner.inject_adapter
    auto = peft.AutoPeftModelForTokenClassification
    from_pretrained = auto.from_pretrained.__func__  # type: ignore[attr-defined]

    @functools.wraps(inject_adapter)
    def injecting(tuner: BaseTuner, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any) -> None:
        if isinstance(model, CRFForTokenClassification):
            _prepare(tuner, tuner.peft_config[adapter_name], model)
        inject_adapter(tuner, model, adapter_name, *arguments, **options)

    @functools.wraps(from_pretrained)
    def opening(cls: Any, pretrained_model_name_or_path: str, *arguments: object, **options: Any) -> object:
        place = {key: options[key] for key in HUB_OPTIONS if key in options}
        config = peft.PeftConfig.from_pretrained(pretrained_model_name_or_path, **place)
        if (saved := (config.auto_mapping or {}).get(_KEY)) is not None:
            base = SimpleNamespace(from_pretrained=functools.partial(_open_base, saved))
            cls = type(cls.__name__, (cls,), {"_target_class": base})
        return from_pretrained(cls, pretrained_model_name_or_path, *arguments, **options)

    BaseTuner.inject_adapter = injecting  # type: ignore[assignment, method-assign]
    auto.from_pretrained = classmethod(opening)  # type: ignore[assignment, method-assign]


def _prepare(tuner: BaseTuner, adapter: Any, model: CRFForTokenClassification) -> None:
    """Give the adapter's config the encoder's usual layers, and all that it takes to make its base again."""
    config = model.config
    tuner._prepare_adapter_config(adapter, config.encoder_config.to_dict())
    options = {name: getattr(config, name) for name in OWN_OPTIONS} | {"id2label": config.id2label}
    origin = model.origin or {"name": model.name_or_path, "revision": adapter.revision}
    if adapter.task_type is not None and origin["name"]:
        adapter.auto_mapping = {_KEY: origin | {"options": options}}


def _open_base(saved: Json, _: object, **given: object) -> CRFForTokenClassification:
    """Open the CRF model under a saved adapter, with the saved labels unless the caller names some.

    Of the options in the file, only ours are taken.
    """
    options = {name: saved["options"][name] for name in (*OWN_OPTIONS, "id2label")}
    if given.get("id2label") or given.get("label2id"):
        del options["id2label"]
    return CRFForTokenClassification.from_pretrained(saved["name"], **options | given | {"revision": saved["revision"]})
