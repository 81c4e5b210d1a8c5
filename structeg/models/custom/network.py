"""A user's modules as a model holds them: how they run on a batch, and how their weights are saved and loaded.

A saved model names the modules' classes only for messages. The user gives them, so no file makes any code run.
"""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from typing import TypeGuard, cast

import numpy as np
import torch
from torch import Tensor, nn

from structeg.arrays import Array
from structeg.errors import InputError, option, printable
from structeg.io.files import PathLike
from structeg.io.state import Json, ModelState, opening, require
from structeg.models.encoder import Encoder
from structeg.models.encoder import network as networks
from structeg.structures.common.parts import present
from structeg.structures.contract.base import Structure

Maker = nn.Module | Callable[..., nn.Module] | str  # a module, or a class or a function that makes one, or its name
PARTS = "scorer", "backbone"
_NEEDS = "it needs the code and the arguments that it was trained with, which functools.partial can give"
_PROBED_SCORES = 256
_FORBIDDING = 1e3  # A score of this size stands for minus infinity.
_FINE_DRIFT = 0.001
_COARSE_DRIFT = 0.05
_COMPILED = "_orig_mod."  # what `torch.compile` puts into the names of weights


class AddsVectors(nn.Module):
    """This adds an encoder's `vectors` [B,T,size] to a batch. A row past the encoder's window is encoded in several."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.size = encoder.size

    def freeze(self, wholly: bool) -> None:
        """Freeze all the encoder's parameters, or only the unused ones, on which DDP would fail."""
        encoder = self.encoder
        used: set[Tensor] = set()
        if not wholly:
            trained = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
            with torch.enable_grad(), evaluating(encoder):
                gradients = torch.autograd.grad(encoder([["a"]]).sum(), trained, allow_unused=True) if trained else ()
            used = {parameter for parameter, gradient in zip(trained, gradients) if gradient is not None}
        for parameter in encoder.parameters():
            parameter.requires_grad_(parameter in used)
        encoder.train(bool(used))

    def forward(self, batch: Json) -> Json:
        if "input_ids" not in batch:
            raise InputError("the batch has no input_ids; give the data module this encoder's name as its encoder")
        encoder = self.encoder

        def averaged(ids: Tensor, attention_mask: Tensor) -> Tensor:
            states = networks.hidden_states(encoder.network, ids, attention_mask)
            return networks.mean_of_layers(states, encoder.layers, ids.shape[1])

        states = networks.over_windows(averaged, encoder.frame, batch["input_ids"], batch["attention_mask"])
        if "firsts" in batch:
            states = states.take_along_dim(batch["firsts"][..., None], 1)
        return {**batch, "vectors": ((states - encoder.centre) * encoder.scale).to(encoder.scale.dtype)}


def only_adds_vectors(module: nn.Module) -> TypeGuard[AddsVectors]:
    """Tell whether a backbone is an encoder and no more, so that it can be saved without its class."""
    return type(module).forward is AddsVectors.forward


class Stack(nn.Module):
    """This runs a scorer on what a backbone gives, if there is one."""

    def __init__(self, scorer: nn.Module, backbone: nn.Module | None) -> None:
        super().__init__()
        self.scorer = scorer
        self.backbone = backbone

    def forward(self, batch: Json) -> object:
        return self.scorer(batch if self.backbone is None else self.backbone(batch))


@dataclass
class Network:
    """It runs a `module` that has a `scorer` and a `backbone`, which may be None."""

    module: nn.Module
    arguments: dict[str, Json] = field(default_factory=dict)  # by part: those that a config gave to its class
    gathered: Mapping[str, Tensor] | None = None  # the module's weights, where it holds only a shard of them
    has_custom_forward: bool = False  # whether the two parts alone would not give the module's scores

    @torch.no_grad()
    def __call__(self, batch: Json) -> object:
        """Return the scorer's structure for a batch, without dropout."""
        with evaluating(self.module):
            return self.module(on_device(batch, self._device))

    @property
    def _device(self) -> torch.device:
        tensors = chain(self.module.parameters(), self.module.buffers(), [torch.empty(0, device="cpu")])
        return next(tensors).device

    def part(self, name: str) -> nn.Module | None:
        """Return the scorer or the backbone, without any wrapper of `torch.compile`."""
        found = getattr(self.module, name)
        return getattr(found, "_orig_mod", found)

    def state(self, vectors: Array | None, probe: Json | None) -> ModelState:
        """Return the parts' weights, and their scores for the batch `probe`.

        Pretrained `vectors` are saved too, unless a weight equals them.
        """
        if self.has_custom_forward:
            raise InputError("this model cannot be saved, since its module has a forward of its own; save a checkpoint")
        weights = self.module.state_dict() if self.gathered is None else self.gathered
        state = ModelState({}, {})
        for name in PARTS:
            if (part := self.part(name)) is None:
                continue
            arrays = {key: as_array(key, value) for key, value in weights_of(name, weights).items()}
            if name == "backbone" and only_adds_vectors(part):
                inner = {key.removeprefix("encoder."): array for key, array in arrays.items() if "." in key}
                state.nest("encoder", part.encoder.state(inner))
            else:
                settings = {"class": _class_path(part), "arguments": self.arguments.get(name, {})}
                state.nest(name, ModelState(settings, arrays))
        if vectors is not None:
            equal = (key for key, array in state.arrays.items() if np.array_equal(array, vectors))
            state.settings["vectors"] = key = next(equal, "vectors")
            state.arrays[key] = vectors
        if probe is not None and self.gathered is None:
            with suppress(Exception):  # A network may need more than a made-up sentence has. It then goes unchecked.
                scores, again = self._scores_of(probe, seed=0), self._scores_of(probe, seed=1)
                if np.allclose(scores, again):
                    state.arrays["probed"] = scores
                    state.settings["drift"] = self._drift
        return state

    def check_same(self, saved: ModelState, probe: Json | None, path: PathLike) -> None:
        """Refuse other code or arguments than those of the saved network, even if its weights fit them."""
        if probe is None or (wanted := saved.arrays.get("probed")) is None:
            return
        with opening(path):
            drift = max(saved.setting("drift", float), self._drift)
        found = self._scores_of(probe, seed=0)
        if found.shape != wanted.shape or not np.linalg.norm(found - wanted) <= drift * np.linalg.norm(wanted):
            raise InputError(f"this network gives other scores than the one that was saved as {path}; {_NEEDS}")

    @property
    def _drift(self) -> float:
        """The share by which rounding may change its scores. A GPU may round coarsely whatever the weights' type."""
        has_exact_weights = all(weight.is_cpu and weight.element_size() >= 4 for weight in self.module.parameters())
        has_exact_products = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        return _FINE_DRIFT if has_exact_weights and has_exact_products else _COARSE_DRIFT

    def _scores_of(self, batch: Json, seed: int) -> Array:
        """Return some of the parts' scores for a batch, with 0 for what is forbidden."""
        parts = Network(Stack(cast(nn.Module, self.part("scorer")), self.part("backbone")))
        with torch.random.fork_rng([]), torch.autocast(parts._device.type, enabled=False):
            torch.default_generator.manual_seed(seed)
            scores = present(cast(Structure, parts(batch))._scores)[0].flatten().float()
        sample = scores[:: len(scores) // _PROBED_SCORES + 1]
        return sample.where(sample.abs() < _FORBIDDING, 0.0).numpy(force=True)

    @classmethod
    def restore(cls, state: ModelState, makers: Mapping[str, Maker | None], sizes: Json, path: PathLike) -> "Network":
        """Make the parts by the user's `makers`, which take the data's `sizes` by name, and load their weights."""
        with opening(path):
            if "vectors" in state.settings:
                sizes = sizes | {"vectors": torch.tensor(state.arrays[state.setting("vectors", str)])}
            saved = {name: state.nested(name) for name in PARTS if name in state.settings}
            require("scorer" in saved, "it has no scorer")
            arguments: dict[str, Json] = {name: part.setting("arguments", dict) for name, part in saved.items()}
            classes = {name: printable(part.setting("class", str)) for name, part in saved.items()}
            encoder = Encoder.restore(state.nested("encoder")) if "encoder" in state.settings else None
        parts: dict[str, nn.Module] = {} if encoder is None else {"backbone": AddsVectors(encoder)}
        for name, maker in makers.items():
            if name in saved and maker is None:
                raise InputError(f"{path} needs your own code; give the class {classes[name]} as {option(name)}")
            if name in saved and maker is not None:
                failure = f"this {name} does not fit {path}, which was trained as {classes[name]}"
                found = _imported(maker, name) if isinstance(maker, str) else maker
                parts[name] = found if isinstance(found, nn.Module) else _made(found, sizes | arguments[name], failure)
                _load(parts[name], saved[name].arrays, failure)
            elif maker is not None and name not in parts:
                raise InputError(f"{path} has no {name}; leave out {option(name)}")
        return cls(Stack(parts["scorer"], parts.get("backbone")).eval(), arguments)


def weights_of(part: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Take a part's weights from those of the whole module."""
    prefix = f"{part}."
    plain = {key.replace(_COMPILED, ""): value for key, value in weights.items()}
    return {key.removeprefix(prefix): value for key, value in plain.items() if key.startswith(prefix)}


def plain_arguments(hyperparameters: Mapping[str, object]) -> dict[str, Json]:
    """Return the arguments that a config gave to each part's class, as far as those are plain data."""
    found: dict[str, Json] = {}
    for name in PARTS:
        saved = hyperparameters.get(name)
        given = saved.get("init_args", {}) if isinstance(saved, dict) else {}
        found[name] = {key: value for key, value in given.items() if _is_plain(value)}
    return found


def on_device(batch: Json, device: torch.device) -> Json:
    """Move a batch's tensors. Its `lengths` stay on the CPU, where packing a sequence needs them."""
    return {name: value if name == "lengths" else value.to(device, non_blocking=True) for name, value in batch.items()}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module into eval mode for a while. Its parts that were in that mode stay so."""
    training = [part for part in module.modules() if part.training]
    module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True


def check_needs_no_vectors(maker: Callable[..., nn.Module]) -> None:
    """Refuse a class that requires pretrained word vectors, where the data has none."""
    parameter = inspect.signature(maker).parameters.get("vectors")
    if parameter is not None and parameter.default is parameter.empty:
        raise InputError("the scorer requires vectors, and the data has none without its option word_vectors")


def _class_path(module: nn.Module) -> str:
    kind = type(module)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("__main__.")


def _is_plain(value: object) -> bool:
    """Tell whether a value is JSON that names no class."""
    try:
        return '"class_path"' not in json.dumps(value)
    except (TypeError, ValueError):
        return False


def as_array(name: str, value: object) -> Array:
    """Copy a weight into an array of a type and a shape that safetensors can hold."""
    if not isinstance(value, Tensor):
        raise InputError(f"this model cannot be saved, since its state {name} is no tensor; save a checkpoint")
    return np.atleast_1d((value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)).copy()


def _load(part: nn.Module, arrays: Mapping[str, Array], failure: str) -> None:
    """Give a module its saved weights, and name the first that does not fit."""
    present = part.state_dict()
    weights = {key: torch.tensor(array) for key, array in arrays.items()}
    for key in sorted(present.keys() | weights.keys()):
        if key not in present:
            problem = f"it has no place for {printable(key)}"
        elif key not in weights:
            problem = f"its {key} was not saved"
        elif weights[key].shape != (present[key].shape or (1,)):
            problem = f"{key} has shape {list(present[key].shape)}, and was saved as {list(weights[key].shape)}"
        else:
            continue
        raise InputError(f"{failure}: {problem}; {_NEEDS}")
    part.load_state_dict({key: weights[key].view(tensor.shape) for key, tensor in present.items()})


def _imported(path: str, part: str) -> Callable[..., nn.Module]:
    try:
        return resolve_name(path)
    except ModuleNotFoundError as error:
        problem = f"{error}; put the folder of its file in PYTHONPATH"
    except (ImportError, AttributeError, ValueError) as error:
        problem = f"{error}; name the module and the class, as in mine.Net"
    raise InputError(f"the {part} {path} cannot be imported: {problem}")


def _made(maker: Callable[..., nn.Module], arguments: Json, failure: str) -> nn.Module:
    """Call a class or a function with those of the arguments that it names."""
    if not callable(maker):
        raise InputError(f"give a torch.nn.Module or its class, not {maker!r:.60}")
    signature = inspect.signature(maker)
    bound = maker.keywords if isinstance(maker, partial) else {}
    taken = {key: value for key, value in arguments.items() if key in signature.parameters and key not in bound}
    if arguments["vectors"] is None:
        check_needs_no_vectors(maker)
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise InputError(f"{failure}: it is {error}") from None
    with torch.random.fork_rng([]):
        made = maker(**taken)
    if not isinstance(made, nn.Module):
        raise InputError(f"{failure}: it makes a {type(made).__name__}, and no torch.nn.Module")
    return made
