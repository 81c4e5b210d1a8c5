"""The one place that turns what earlier releases saved into today's forms, in which a checksum may be absent.

A change to a form raises its version and adds the step from the version before.
"""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import TypeVar

import numpy as np

from structeg.errors import InputError
from structeg.io.files import PathLike
from structeg.io.state import Json, ModelState, pack_strings, pack_weights, require
from structeg.report import Report
from structeg.text.tokens import Cutting

MODEL_VERSION = 4
CHECKPOINT_VERSION = 4
OPTIMIZER_VERSION = 4

# The `--model` options that release 0.1 lacked, at the values that give its behaviour.
_OPTIONS_IN_1: Json = {
    "encoder_layers": None, "last_subword": False, "bioes": False, "context": False, "lexicons": None,
    "word_vectors": None, "projective": True,
}  # fmt: skip

Saved = TypeVar("Saved")


def check_version(path: PathLike, found: object, newest: int) -> None:
    require(type(found) is int and found >= 1, f"{found!r:.20} is no format version")
    if isinstance(found, int) and found > newest:
        raise InputError(f"{path} has format version {found}, and this structeg reads up to {newest}; upgrade structeg")


def current_model(state: ModelState, version: int, path: PathLike) -> ModelState:
    check_version(path, version, MODEL_VERSION)
    return _upgraded(state, version, {1: _model_from_1, 2: _model_from_2, 3: _model_from_3})


def current_checkpoint(checkpoint: Json, path: PathLike) -> Json:
    """Upgrade a checkpoint to today's form. The optimizers' states inside it are upgraded as they load."""
    version = checkpoint["structeg"]["format_version"]
    check_version(path, version, CHECKPOINT_VERSION)
    return _upgraded(checkpoint, version, {1: _checkpoint_from_1, 2: _checkpoint_from_2, 3: _checkpoint_from_3})


def current_optimizer(state: Json) -> Json:
    version = state.get("version")
    if version not in range(1, OPTIMIZER_VERSION + 1):
        raise InputError(f"the state is not EG's, or is from a newer structeg (version {version})")
    return _upgraded(state, state["version"], {1: _optimizer_from_1, 2: _optimizer_from_2, 3: _optimizer_from_3})


def upgrade_eg_module(checkpoint: Json, accumulated: int) -> None:
    """Upgrade an `EGModule`'s checkpoint in place. The trainer has `accumulated` batches in a gradient step."""
    saved = checkpoint.get("eg_module", {})
    if "version" not in saved and saved.get("cursor"):  # Version 2 saved a report that its weights did not have.
        checkpoint["state_dict"]["_extra_state"] = None
    if saved.get("version", 0) >= 4:
        return
    saved["version"] = 4
    is_log = checkpoint.get("hyper_parameters", {}).get("objective") == "log"
    saved |= {"sharpness": 1.0 if is_log else None, "spares": False, "is_plain": saved.get("is_plain", False)}
    if "epoch" in saved:
        cursor = saved["cursor"] // accumulated if saved["turns"]["by_gradient"] else saved["cursor"]
        saved["progress"] = {"epoch": saved["epoch"], "turns": saved["turns"], "cursor": cursor, "planned": 0}
        saved["progress"] |= {"steps": checkpoint["global_step"], "history": [], "C": None}


def add_head(optimizer_state: Json, count: int) -> None:
    """Widen the state of `EGModule`'s optimizer to `count` parameters. Before version 4 it lacked the head's."""
    groups = optimizer_state["param_groups"]
    groups[-1]["params"] = [*groups[-1]["params"], *range(sum(len(group["params"]) for group in groups), count)]


def _upgraded(saved: Saved, version: int, steps: Mapping[int, Callable[[Saved], Saved]]) -> Saved:
    while version in steps:
        saved = steps[version](saved)
        version += 1
    return saved


def _model_from_1(state: ModelState) -> ModelState:
    arrays = dict(state.arrays)
    if "encoder.scale" in arrays:  # It was one number for all dimensions.
        arrays["encoder.scale"] = np.full_like(arrays["encoder.centre"], arrays["encoder.scale"][0])
    return ModelState(_model_settings_from_1(state.settings), arrays)


def _model_settings_from_1(old: Json) -> Json:
    """Upgrade a model's settings from version 1, with those of the taggers that a parser holds."""
    new = {
        name: _model_settings_from_1(value) if isinstance(value, dict) and "kind" in value else value
        for name, value in old.items()
    }
    new["layout"] = old["layout"] | {"numeric_columns": [], "scheme": None, "sentence_column": None, "offsets": None}
    new["layout"] |= {"controls": [], "cutting": asdict(Cutting())}
    if old["kind"] == "dependency":
        new["layout"]["label_column"] = None  # It ignored this option.
        new["projective"] = True
    if "encoder" in old:
        new["encoder"] = old["encoder"] | {"layers": None, "last_subword": False}
    if old["kind"] == "tagger":
        new |= {"suffixed": False, "outside": "O"}
        new["form"] = old["form"] | {"bioes": False}
        new["resources"] = dict.fromkeys(("context", "mentions", "vectors"), False)
        new["resources"] |= {"lexicons": [], "numeric": [], "checksum": 0}
    return new


def _model_from_2(state: ModelState) -> ModelState:
    return ModelState(_model_settings_from_2(state.settings), state.arrays)


def _model_settings_from_2(old: Json) -> Json:
    new = {
        name: _model_settings_from_2(value) if isinstance(value, dict) and "kind" in value else value
        for name, value in old.items()
    }
    new |= {
        "layout": old["layout"] | {"counting": None, "inner_columns": [], "header": [], "allow_nan": False},
        "sharpness": 1.0,
    }
    if old["kind"] == "tagger":
        new |= {"form": dict(old["form"]), "lower": False}
        new["sharpness"] = new["form"].pop("sharpness")
    if (old["training"] or {}).get("objective", "log") != "log":
        new["training"] = {"calibrated": False} | old["training"]
    return new


def _model_from_3(state: ModelState) -> ModelState:
    arrays = dict(state.arrays)
    if "scaling.centre" in arrays:
        arrays["scaling.reach"] = np.full_like(arrays["scaling.centre"], 1e4)
        arrays["scaling.repeated"] = np.empty(0, np.int64)
        arrays["scaling.reaches"] = np.empty((0, 2), np.int64)
        arrays["scaling.window_centre"] = arrays["scaling.window_factor"] = np.empty(0, np.float32)
    return ModelState(_model_settings_from_3(state.settings), arrays)


def _model_settings_from_3(old: Json) -> Json:
    """Upgrade settings from version 3, also those inside a parser and its splitter.

    A cutting's new fields need no step, since their defaults cut as before.
    """
    new = {name: _model_settings_from_3(value) if isinstance(value, dict) else value for name, value in old.items()}
    if "kind" in old and "layout" in old:
        new["layout"] = old["layout"] | {"cut": "auto", "has_text_labels": False}
        new["rules"] = {}
    if "kind" in old and "resources" in old:
        numeric = [[*column, 1e300, False] for column in old["resources"]["numeric"]]
        new["resources"] = old["resources"] | {"numeric": numeric, "line_breaks": False, "patterns": []}
    return new


def _checkpoint_from_1(checkpoint: Json) -> Json:
    old = checkpoint["structeg"]
    options = dict(old["settings"])
    training = {name: options.pop(name) for name in ("route", "optimizer", "batch_size")}
    del options["a process count of"]
    training |= {"lr_scheduler": None, "accumulate_grad_batches": 1}
    course = old["course"]
    progress = {name: course[name] for name in ("history", "epoch", "C")}
    progress |= {"cursor": old["cursor"], "planned": 0, "steps": checkpoint["global_step"], "matrix_checksum": None}
    progress["turns"] = {
        "gradient_epochs": course["tuned"],
        "by_gradient": course.get("tuning", False),
        "passes_since": course.get("since", 0),
    }
    progress |= {name: course[name] for name in ("kept", "weights", "seconds") if name in course}
    new = {
        "format_version": 2,
        "settings": options | training | _OPTIONS_IN_1,
        "first_edition": True,
        "hashes": old["hashes"],
        "model": old["model"] | {"version": 1},
        "progress": progress,
    }
    return checkpoint | {"structeg": new}


def _checkpoint_from_2(checkpoint: Json) -> Json:
    """Upgrade a checkpoint of version 2. It gains a `recipe` for making the features that its run began with."""
    old = checkpoint["structeg"]
    model = json.loads(old["model"]["settings"])
    data = {"unknown_label": model["layout"]["unknown_label"]}
    recipe: Json = {"data": data, "drops_unlabelled": False}
    if model["kind"] == "tagger" and (old["first_edition"] or model["scheme"] is None):
        data["scheme"] = model["scheme"] or "none"
    if model["kind"] == "tagger" and model.get("resources", {}).get("context"):  # One mark used to make a document.
        recipe["model"] = {"context": True}
        old = old | {"settings": old["settings"] | recipe["model"]}
    if old["first_edition"]:
        data |= {"label_column": None} if model["kind"] == "dependency" else {}
        recipe |= {"model": _OPTIONS_IN_1, "blind_passes": 12}
        recipe |= {"adapts_encoder": False, "scales_dimensions": False, "vector_type": "float32"}
    return checkpoint | {"structeg": old | {"format_version": 3, "recipe": recipe, "job": None}}


def _checkpoint_from_3(checkpoint: Json) -> Json:
    """Upgrade a checkpoint of version 3, which cut texts at every sentence and keeps its table's features."""
    old = checkpoint["structeg"]
    layout = json.loads(old["model"]["settings"])["layout"]
    data = {"cut": "sentences", "keeps_addresses": False}
    if layout["format"] in ("table", "npz"):
        data |= {name: layout[name] for name in ("feature_columns", "sentence_column")}
    recipe = old["recipe"] | {"withstands_outliers": False, "spares_held_out": False, "has_finer_templates": False}
    recipe["data"] = data | recipe["data"]
    if old["settings"]["task"] == "dependency":
        recipe["model"] = recipe.get("model", {}) | {"max_length": old["settings"]["max_length"]}
    if old["settings"]["task"] == "signal":
        recipe["model"] = recipe.get("model", {}) | {"windows": "none"}
        old = old | {"settings": old["settings"] | {"windows": "none"}}
    return checkpoint | {"structeg": old | {"format_version": 4, "recipe": recipe}}


def _optimizer_from_1(state: Json) -> Json:
    """Upgrade an optimizer's state from version 1. Its bounds have no checksum, so they are derived again."""
    added = {
        "settings": {"weight_decay": None},
        "weights": {"stiffness": None, "implied": None},
        "method": {"gaps": [], "may_turn": True, "curvature": None},
    }
    widened = {name: state[name] | fields for name, fields in added.items()}
    widened["bundle"] = {"implied": [], "rest": []}
    return state | widened | {"version": 2, "noise": 0.0, "inputs": None, "checksum": None}


def _optimizer_from_2(state: Json) -> Json:
    weights = state["weights"] | {"scales": state["weights"]["stiffness"], "strengths": None}
    method = state["method"] | {"joint": {"bonus": 0.0, "largest": 1}, "whole_batch": None}
    averages = state["averages"]
    has_duals = averages["implied"] is not None
    averages = averages | {name: [averages[name]] if has_duals else [] for name in ("implied", "linear")}
    return state | {"version": 3, "weights": weights, "method": method, "averages": averages}


def _optimizer_from_3(state: Json) -> Json:
    """Upgrade an optimizer's state from version 3, whose whole-batch steps had no boldness."""
    method = state["method"]
    if search := method.get("whole_batch"):
        method = method | {"whole_batch": search | {"inverse": search["inverse"] | {"boldness": 1.0}}}
    return state | {"version": 4, "method": method}


# The first release pickled `ChainTagger` with its inner objects, under these names.


class _Attributes(SimpleNamespace):
    pass


class _Numbering(dict[str, int]):
    pass


_PICKLED_IN_1: dict[str, dict[str, type]] = {
    "structeg.tags": {"Tagging": _Attributes},
    "structeg.data.attributes": {"Named": _Attributes},
    "structeg.data.features": {"Numbering": _Numbering},
    "structeg.data.formats.base": {"Layout": _Attributes},
}


def admit_pickles_from_1() -> None:
    """Let `pickle` find those names. It imports the estimator's module first, which calls this."""
    for name, classes in _PICKLED_IN_1.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(classes)
    vars(import_module("structeg.models.tagger")).update(Tagger=_Attributes, Form=_Attributes)
    vars(import_module("structeg.optim.certificate")).update(Report=Report)


def pickled_tagger_from_1(tagger: object) -> ModelState | None:
    """Return the state of a tagger that version 1 pickled, and None for any other tagger."""
    if not isinstance(tagger, _Attributes):
        return None
    settings = {"kind": "tagger", "labels": tagger.labels, "layout": vars(tagger.layout), "training": tagger.training}
    settings |= {"scheme": tagger.tagging.scheme, "separator": tagger.tagging.separator, "form": vars(tagger.form)}
    arrays = pack_weights(tagger.weights, np.float64)
    if tagger.features is not None:
        arrays["attributes"] = pack_strings(tagger.features.numbering)
    return current_model(ModelState(settings, arrays), 1, "the pickle")
