"""Starts a CRF model from a checkpoint that has no CRF or other labels, and saves its tokenizer."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from structeg.errors import InputError
from structeg.hf.config import CRFConfig
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.models.encoder import network as networks

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
OWN_OPTIONS = ("objective", "constrained", "scheme", "window")
HEAD_OPTIONS = ("id2label", "label2id", "num_labels", "classifier_dropout")
OLD_NAMES = {r"^crf\.": "score.crf."}  # of the weights that release 0.2 saved
_DROPOUTS = "classifier_dropout", "hidden_dropout_prob", "hidden_dropout"  # as transformers' classifiers read them
_TOKENIZER_EXTRAS = "special_tokens_map.json", "added_tokens.json"


def load_encoder(name: PathLike, source: PreTrainedConfig, options: Json) -> tuple[CRFConfig, PreTrainedModel, Json]:
    """Load the encoder whose config is `source`. Return the new config, the encoder and the loading's account."""
    saved = [source.id2label[number] for number in range(source.num_labels)]
    labels = labels_from(options, saved)
    is_classifier = any(kind.endswith("ForTokenClassification") for kind in source.architectures or ())
    has_classifier = is_classifier and (len(labels) == len(saved) or _shares_names(labels, saved))
    if is_classifier and not has_classifier:
        message = "%s has a classifier for %d labels, not %d, so a new one takes its place"
        logging.getLogger("structeg").warning(message, name, len(saved), len(labels))
    passed = {key: value for key, value in options.items() if key not in OWN_OPTIONS + HEAD_OPTIONS}
    auto = AutoModelForTokenClassification if has_classifier else AutoModel
    with networks.loading(name):
        encoder, info = auto.from_pretrained(name, **passed | {"trust_remote_code": False, "output_loading_info": True})
    networks.check_loaded(name, encoder, info)
    if has_classifier:
        _relabel_classifier(encoder, _origins(labels, saved), len(saved))
    if options.get("classifier_dropout") is not None:
        _set_dropout(encoder, encoder.config, options["classifier_dropout"], has_classifier)
    names: Json = {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    if has_classifier:
        encoder.config.update(names)
    implementation = encoder.config._attn_implementation
    of_crf: Json = {key: options[key] for key in OWN_OPTIONS if key in options}
    config = CRFConfig(encoder.config, has_classifier, **of_crf, **names, attn_implementation=implementation)
    return config, encoder, info


def labels_from(options: Json, saved: list[str]) -> list[str]:
    """Take the labels from `id2label`, `label2id` or `num_labels`, whichever is given, or keep the saved ones."""
    given = options.get("id2label") or {number: label for label, number in (options.get("label2id") or {}).items()}
    count = options.get("num_labels")
    if not given:
        return saved if count in (None, len(saved)) else [f"LABEL_{number}" for number in range(count)]
    by_number = {str(number): str(label) for number, label in (given.items() if isinstance(given, dict) else ())}
    numbers = [str(number) for number in range(count or len(given))]
    if by_number.keys() != set(numbers) or len(set(by_number.values())) < len(numbers):
        raise InputError(f"id2label must give its own name to each number up to {len(numbers) - 1}, got {given!r:.80}")
    return [by_number[number] for number in numbers]


def _shares_names(labels: list[str], saved: list[str]) -> bool:
    return not set(labels).isdisjoint(saved) and saved[0] != "LABEL_0"


def _origins(labels: list[str], saved: list[str]) -> list[int]:
    """Find for each label the saved one whose weights it keeps, or −1. If labels are only renamed, all keep theirs."""
    by_name = [saved.index(label) if label in saved else -1 for label in labels]
    is_renaming = len(labels) == len(saved) and all(origin in (-1, place) for place, origin in enumerate(by_name))
    return list(range(len(labels))) if is_renaming else by_name


def _taken(weights: Tensor, origins: list[int], *dims: int) -> nn.Parameter:
    """Reorder weights along `dims` by the labels' origins. A new label starts at zero."""
    weights = weights.detach()
    for dim in dims:
        weights = torch.cat([weights, torch.zeros_like(weights.narrow(dim, 0, 1))], dim).movedim(dim, 0)
        weights = weights[origins].movedim(0, dim)
    return nn.Parameter(weights.contiguous())


def _relabel_classifier(model: nn.Module, origins: list[int], count: int) -> None:
    *_, last = (part for part in model.modules() if isinstance(part, nn.Linear) and part.out_features == count)
    for name, parameter in list(last.named_parameters()):
        setattr(last, name, _taken(parameter, origins, 0))
    last.out_features = len(origins)


def relabel(model: Any, labels: list[str]) -> None:
    """Give a CRF model other labels. Each name that it already has keeps its weights."""
    config = model.config
    if labels == config.labels:
        return
    origins = _origins(labels, config.labels)
    crf = model.crf
    _relabel_classifier(model.encoder if config.has_classifier else model.classifier, origins, crf.num_labels)
    for name, parameter in list(crf.named_parameters()):
        setattr(crf, name, _taken(parameter, origins, *range(parameter.dim())))
    crf.num_labels = len(labels)
    for each in (config, config.encoder_config, model.encoder.config) if config.has_classifier else (config,):
        each.update({"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}})


def rename_crf(_: nn.Module, state: Json, prefix: str, *__: object) -> None:
    """Rename the CRF's keys in an earlier state for `load_state_dict`, as `OLD_NAMES` does for `from_pretrained`."""
    for key in [key for key in state if key.startswith(f"{prefix}crf.")]:
        state[f"{prefix}score.{key.removeprefix(prefix)}"] = state.pop(key)


def classifier_dropout(config: PreTrainedConfig) -> float:
    return next((rate for name in _DROPOUTS if (rate := getattr(config, name, None)) is not None), 0.1)


def set_dropout(model: Any, rate: float | None) -> None:
    if rate is not None:
        _set_dropout(model.encoder if model.config.has_classifier else model, model.config.encoder_config, rate, True)


def _set_dropout(network: nn.Module, config: PreTrainedConfig, rate: float, has_classifier: bool) -> None:
    config.classifier_dropout = rate
    if has_classifier:
        for part in network.children():
            if isinstance(part, nn.Dropout):
                part.p = rate


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, embeddings: int) -> None:
    """Save a tokenizer, unless the folder has this one with added tokens for which there are `embeddings`."""
    if (folder / "tokenizer.json").exists():
        with suppress(Exception):  # A damaged one is replaced.
            other = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
            if tokenizer.get_vocab().items() < other.items() and len(other) <= embeddings:
                return
    for name in _TOKENIZER_EXTRAS:
        (folder / name).unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
