"""Starts a CRF model from a checkpoint that has no CRF."""

import logging

import torch
from torch import nn
from transformers import AutoModel, AutoModelForTokenClassification, PreTrainedConfig, PreTrainedModel

from structeg.errors import InputError
from structeg.hf.config import CRFConfig
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.models.encoder import network as networks

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OWN_OPTIONS = ("objective", "constrained", "scheme", "window")
_LABEL_OPTIONS = ("id2label", "label2id", "num_labels")


def load_encoder(name: PathLike, source: PreTrainedConfig, options: Json) -> tuple[CRFConfig, PreTrainedModel, Json]:
    """The new model's config, its encoder, and transformers' account of the loading. `source` is the checkpoint's."""
    saved = [source.id2label[number] for number in range(source.num_labels)]
    labels = _labels(options, saved)
    is_classifier = any(kind.endswith("ForTokenClassification") for kind in source.architectures or ())
    has_classifier = is_classifier and len(labels) == len(saved)
    if is_classifier and not has_classifier:
        message = "%s has a classifier for %d labels, not %d, so a new one takes its place"
        logging.getLogger("structeg").warning(message, name, len(saved), len(labels))
    passed = {key: value for key, value in options.items() if key not in _OWN_OPTIONS + _LABEL_OPTIONS}
    auto = AutoModelForTokenClassification if has_classifier else AutoModel
    with networks.loading(name):
        encoder, info = auto.from_pretrained(name, **passed | {"trust_remote_code": False, "output_loading_info": True})
    networks.check_loaded(name, encoder, info)
    if has_classifier and labels != saved and sorted(labels) == sorted(saved):
        _reorder(encoder, [saved.index(label) for label in labels])
    names: Json = {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    if has_classifier:
        encoder.config.update(names)
    implementation = encoder.config._attn_implementation
    own: Json = {key: options[key] for key in _OWN_OPTIONS if key in options}
    config = CRFConfig(encoder.config, has_classifier, **own, **names, attn_implementation=implementation)
    return config, encoder, info


def _labels(options: Json, saved: list[str]) -> list[str]:
    """From whichever of transformers' three arguments is given."""
    given = options.get("id2label") or {number: label for label, number in (options.get("label2id") or {}).items()}
    count = options.get("num_labels")
    if not given:
        return saved if count in (None, len(saved)) else [f"LABEL_{number}" for number in range(count)]
    by_number = {str(number): str(label) for number, label in (given.items() if isinstance(given, dict) else ())}
    numbers = [str(number) for number in range(count or len(given))]
    if by_number.keys() != set(numbers) or len(set(by_number.values())) < len(numbers):
        raise InputError(f"id2label must give its own name to each number up to {len(numbers) - 1}, got {given!r:.80}")
    return [by_number[number] for number in numbers]


@torch.no_grad()
def _reorder(classifier: PreTrainedModel, order: list[int]) -> None:
    *_, last = (
        part for part in classifier.modules() if isinstance(part, nn.Linear) and part.out_features == len(order)
    )
    for parameter in last.parameters():
        parameter.copy_(parameter[order])
