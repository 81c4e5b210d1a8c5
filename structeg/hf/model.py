"""An encoder under a linear-chain CRF, as a transformers model."""

import functools
import inspect
import logging
import math
import os
import sys
from collections.abc import Callable, Mapping
from enum import IntEnum
from pathlib import Path
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForTokenClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_outputs import TokenClassifierOutput

from structeg.errors import InputError
from structeg.hf import loading
from structeg.hf.config import CRFConfig
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.models.encoder import network as networks
from structeg.models.encoder.network import Frame, over_windows, special_tokens
from structeg.nn.crf import CRF
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED, as_mask, check_tensor, refuse
from structeg.structures.common.deferred import reading_once
from structeg.structures.common.objectives import objective_named
from structeg.text.tags import OUTSIDE, Tagging, tagging_of_names
from structeg.text.tokens import is_unspaced

_FRAMES = 40  # between `Trainer.compute_loss` and `forward`, at most
UNKNOWN = -1  # the label of a word that takes one which is not known
_LONGEST_WINDOW = 8192
_SHOWN = "hidden_states", "attentions"
_LEAD = 1e-3  # of the best path's label over the others, in the logits
_LEAST_PROBABILITY = 1e-30
if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class with_encoders_arguments:
    """Decorates `forward`, so that its signature also names the encoder's inputs. `Trainer` drops all other columns."""

    def __init__(self, forward: Callable[..., object]) -> None:
        self.forward = forward

    def __get__(self, model: Any, owner: type) -> Callable[..., object]:
        return self.forward if model is None else MethodType(_named(self.forward, model.encoder.__class__), model)


@functools.cache
def _named(forward: Callable[..., object], encoder: Any) -> Callable[..., object]:
    *declared, rest = inspect.signature(forward).parameters.values()
    names = {parameter.name for parameter in declared}
    more = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name, parameter in inspect.signature(encoder.forward).parameters.items()
        if name not in names and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]

    @functools.wraps(forward)
    def named(*arguments: object, **options: object) -> object:
        return forward(*arguments, **options)

    named.__signature__ = inspect.Signature([*declared, *more, rest])  # type: ignore[attr-defined]
    return named


def refuse_label_smoothing() -> None:
    """Raise if a `Trainer` with label smoothing is calling, which only the stack shows.

    Such a trainer keeps the labels back and takes a cross-entropy of the logits.
    """
    frame: FrameType | None = sys._getframe()
    for _ in range(_FRAMES):
        if (frame := frame and frame.f_back) is None:
            return
        trainer = frame.f_locals.get("self") if frame.f_code.co_name == "compute_loss" else None
        if getattr(trainer, "label_smoother", None) is not None and not getattr(trainer, "compute_loss_func", None):
            raise InputError("label_smoothing_factor would replace the CRF's loss by a cross-entropy; set it to 0")


class CRFForTokenClassification(PreTrainedModel):
    """Labels each word, at its first subword, by a CRF over any encoder that `AutoModel` loads.

    `from_pretrained` takes an encoder, a token classifier whose classifier it keeps, or a saved model of this class.
    Beside transformers' own arguments it takes `objective`, `constrained`, `scheme` and `window`; see `CRFConfig`.
    An input past the encoder's window is encoded in windows that overlap by half, under one chain.
    """

    config_class = CRFConfig
    base_model_prefix = "encoder"
    supports_gradient_checkpointing = True
    _keep_in_fp32_modules_strict: ClassVar = ["score.crf"]
    accepts_loss_kwargs = False  # So `Trainer` divides the loss where it accumulates gradients.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True  # The encoder has the last word.
    origin: Json | None = None  # the checkpoint without a CRF that it was made from, for an adapter to name

    def __init__(self, config: CRFConfig, encoder: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        objective_named(config.objective)
        if config.encoder_config is None:
            raise InputError("the config has no encoder_config; make the model with from_pretrained")
        auto = AutoModelForTokenClassification if config.has_classifier else AutoModel
        self.encoder = encoder or auto.from_config(config.encoder_config, trust_remote_code=False)
        if not config.has_classifier:
            self.dropout = nn.Dropout(loading.classifier_dropout(config.encoder_config))
            self.classifier = nn.Linear(
                networks.hidden_size(self.encoder.config), config.num_labels, dtype=self.encoder.dtype
            )
        self.score = _Holder(CRF(config.num_labels))
        self.set_tokenizer(None)
        self.register_load_state_dict_pre_hook(loading.rename_crf)
        self.post_init()
        self._freeze_unused()
        self.crf  # noqa: B018 (it checks the labels and the scheme)

    @property
    def crf(self) -> CRF:
        """This is the CRF layer, with constraints that follow the config's present labels."""
        crf = self.score.crf
        labels = self.config.labels
        if len(labels) != crf.num_labels:
            raise InputError(f"id2label must have {crf.num_labels} labels; to add some, give it to from_pretrained")
        wanted = (labels, self.config.scheme) if self.config.constrained else (None, None)
        if (crf.labels, crf.scheme) != wanted:
            crf.set_labels(*wanted)
        return crf

    @property
    def tagging(self) -> Tagging:
        return tagging_of_names(self.config.labels, self.config.scheme)

    @classmethod
    def from_pretrained(cls, name: PathLike, *arguments: object, **options: Any) -> Any:
        options = {"use_kernels": False, "attn_implementation": None} | options
        place = {key: options[key] for key in loading.HUB_OPTIONS if key in options}
        with networks.loading(name):
            config = options.get("config") or AutoConfig.from_pretrained(name, trust_remote_code=False, **place)
            tokenizer = networks.load_tokenizer(name, **place)
        if isinstance(config, CRFConfig):
            labels = loading.labels_from(options, config.labels)
            dropout = options.get("classifier_dropout")
            passed = {key: value for key, value in options.items() if key not in loading.HEAD_OPTIONS}
            passed |= {"output_loading_info": True, "key_mapping": loading.OLD_NAMES}
            model, info = super().from_pretrained(name, *arguments, **passed)
            networks.check_loaded(name, model, info)
            loading.relabel(model, labels)
            loading.set_dropout(model, dropout)
        else:
            config, encoder, info = loading.load_encoder(name, config, options)
            model = cls(config, encoder).eval()
            model.origin = {"name": os.fspath(name), "revision": options.get("revision")}
            for head in model.children():
                if head is not encoder:
                    head.to(encoder.device)
        if tokenizer is None:
            message = "%s has no tokenizer, so without labels or a word_mask every subword counts as a word"
            logging.getLogger("structeg").warning(message, name)
        model.set_tokenizer(tokenizer)
        model._freeze_unused()
        return (model, info) if options.get("output_loading_info") else model

    def save_pretrained(self, save_directory: PathLike, *arguments: object, **options: object) -> None:
        """Save the model and its tokenizer, by which it finds its words."""
        super().save_pretrained(save_directory, *arguments, **options | {"save_original_format": False})
        if self.tokenizer is not None and options.get("is_main_process", True):
            loading.save_tokenizer(self.tokenizer, Path(save_directory), len(self.get_input_embeddings().weight))

    def add_adapter(self, adapter_config: Any, adapter_name: str | None = None) -> None:
        """Add an adapter. The classifier and the CRF train with it, and are saved with it."""
        if hasattr(adapter_config, "modules_to_save"):
            adapter_config.modules_to_save = sorted({*(adapter_config.modules_to_save or ()), "classifier", "score"})
        super().add_adapter(adapter_config, adapter_name)

    def set_tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Set the tokenizer, which tells where words begin and what goes around a window."""
        self.tokenizer = tokenizer
        self.word_starts = WordStarts(tokenizer)
        most = _LONGEST_WINDOW if tokenizer is None else min(tokenizer.model_max_length, _LONGEST_WINDOW)
        before, after = ([], []) if tokenizer is None else special_tokens(tokenizer.backend_tokenizer)
        self._frame = Frame(networks.longest_input(self.encoder, self.config.window or most), before, after)
        if self._frame.size <= len(before + after):
            raise InputError(f"window must leave room beside the {len(before + after)} special tokens")

    def get_input_embeddings(self) -> nn.Embedding:
        return self.encoder.get_input_embeddings()

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        self.encoder.set_input_embeddings(embeddings)

    def resize_token_embeddings(self, *arguments: object, **options: object) -> nn.Embedding:
        return self.encoder.resize_token_embeddings(*arguments, **options)

    @with_encoders_arguments
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        word_mask: Tensor | None = None,
        **more: object,
    ) -> Any:
        """Label a batch [B,T]. `labels` has −100 off the words' first subwords, and −1 for an unknown label.

        The chain runs over `word_mask`, else over the places that `labels` has, else over the words that the
        vocabulary shows. The loss is the mean over those. The argmax of the logits is the best path, which a word's
        later subwords carry on. Their softmax is the marginals, but for capping any label that beats the path's.
        While training with labels, the logits are just the emissions. Further arguments go to the encoder.
        """
        return_dict = more.pop("return_dict", None)
        if labels is None and not torch.compiler.is_compiling():
            refuse_label_smoothing()
        emissions, attention_mask, shown = self._emissions(input_ids, attention_mask, token_type_ids, more)
        if labels is not None:
            check_tensor("labels", labels, "integer", emissions, emissions.shape[:2])
        words = self._words(input_ids, attention_mask, labels, word_mask)
        loss = None if labels is None else self._loss(emissions, labels.long(), words)
        logits = emissions
        if loss is None or not self.training:
            ordinary = words if input_ids is None else self.word_starts.ordinary(input_ids, attention_mask)
            logits = self._logits(self.crf(emissions, words), ordinary)
        output = TokenClassifierOutput(loss=loss, logits=logits, **shown)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def chain(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        word_mask: Tensor | None = None,
        **more: object,
    ) -> LinearChain:
        """Return the distribution over the words' labels, for marginals, the k best and samples."""
        more.pop("labels", None)
        emissions, attention_mask, _ = self._emissions(input_ids, attention_mask, token_type_ids, more)
        return self.crf(emissions, self._words(input_ids, attention_mask, None, word_mask))

    def _freeze_unused(self) -> None:
        """Freeze the encoder's unused parameters, since DDP fails on one with no gradient."""
        used = set(networks.encoding_part(self.encoder).parameters()) if not self.config.has_classifier else None
        for name, parameter in self.encoder.named_parameters():
            if "pooler" in name.split(".") or (used is not None and parameter not in used):
                parameter.requires_grad_(False)

    def _inside_labels(self) -> list[int]:
        """Give, for each label, that of a word's later subwords: I-PER for B-PER."""
        numbers: Mapping[str, int] = {label: number for number, label in enumerate(self.config.labels)}
        return [numbers.get(self.tagging.inside(label), number) for number, label in enumerate(self.config.labels)]

    def _init_weights(self, module: nn.Module) -> None:
        """Initialise what the checkpoint lacks. The encoder is left to its own class."""
        if isinstance(module, CRF):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def _words(
        self, input_ids: Tensor | None, attention_mask: Tensor, labels: Tensor | None, word_mask: Tensor | None
    ) -> Tensor:
        if word_mask is not None:
            return as_mask(word_mask, attention_mask) & (attention_mask != 0)
        if labels is not None:
            return (labels != IGNORED) & (attention_mask != 0)
        return attention_mask != 0 if input_ids is None else self.word_starts(input_ids, attention_mask)

    def _emissions(
        self, ids: Tensor | None, attention_mask: Tensor | None, token_type_ids: Tensor | None, more: Json
    ) -> tuple[Tensor, Tensor, Json]:
        """Return the emissions, the attention mask, and any hidden states and attentions asked for."""
        more = {name: value for name, value in (more | {"token_type_ids": token_type_ids}).items() if value is not None}
        tokens = more.get("inputs_embeds") if ids is None else ids
        if tokens is None:
            raise InputError("the model needs input_ids or inputs_embeds")
        if attention_mask is None:
            attention_mask = torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)
        for name in _SHOWN:
            if more.pop(f"output_{name}", getattr(self.config, f"output_{name}")):
                more[f"output_{name}"] = True
        if ids is None or torch.compiler.is_exporting() or ids.shape[1] <= self._frame.size:
            emissions, output = self._window_emissions(ids, attention_mask, **more)
            return emissions, attention_mask, {name: output[name] for name in _SHOWN if f"output_{name}" in more}
        for name, value in more.items():
            if name == "position_ids" or getattr(value, "shape", ())[:2] != ids.shape:
                raise InputError(f"{name} cannot serve an input past the encoder's window of {self._frame.size}")
        emissions = over_windows(
            lambda *a, **k: self._window_emissions(*a, **k)[0], self._frame, ids, attention_mask, **more
        )
        return emissions, attention_mask, {}

    def _window_emissions(self, ids: Tensor | None, attention_mask: Tensor, **more: object) -> tuple[Tensor, Any]:
        layers = self.config.layers
        width = attention_mask.shape[1]
        more |= {"input_ids": ids, "attention_mask": attention_mask, "return_dict": True}
        if self.config.has_classifier:
            output = self.encoder(**more)
            return output.logits, output
        output = networks.encoding_part(self.encoder)(
            **more | ({} if layers is None else {"output_hidden_states": True})
        )
        vectors = (
            output[0][:, :width] if layers is None else networks.mean_of_layers(output.hidden_states, layers, width)
        )
        return self.classifier(self.dropout(vectors.to(self.classifier.weight.dtype))), output

    @reading_once
    def _loss(self, emissions: Tensor, labels: Tensor, words: Tensor) -> Tensor:
        objective = self.config.objective
        unknown = words & ((labels == UNKNOWN) | (labels == IGNORED))
        labels = labels.masked_fill(unknown | ~words, IGNORED)
        chain = _with_cut_edges(self.crf(emissions, words), labels)
        if objective != "log":
            refuse(unknown, lambda _: f"unknown labels need the objective log, not {objective}")
            losses = chain.loss(labels, objective)
        elif labels.is_cpu and not unknown.any():
            losses = chain.loss(labels)
        else:  # This serves whole labels too, so a GPU need not wait to find out which they are.
            losses = -chain.partial_log_prob(labels)
            refuse(losses.isinf(), lambda index: f"no legal sequence agrees with the known labels of row {index[0]}")
        return losses.sum() / words.sum().clamp(min=1)

    def _logits(self, chain: LinearChain, ordinary: Tensor) -> Tensor:
        words = chain.mask
        best = chain.argmax().clamp(min=0)[..., None]
        logits = chain.marginals().emissions.clamp(min=_LEAST_PROBABILITY).log()
        on_path = logits.gather(2, best)
        logits = logits.minimum(on_path - _LEAD).scatter(2, best, on_path)
        # A later subword takes its word's logits, with the word's label and its inside label swapped.
        starts = (torch.arange(words.shape[1], device=words.device) * words).cummax(1).values[..., None]
        logits = logits.gather(1, starts.expand_as(logits))
        best = best.gather(1, starts)
        inside = torch.where(words[..., None], best, best.new_tensor(self._inside_labels())[best])
        logits = logits.scatter(2, best, logits.gather(2, inside)).scatter(2, inside, logits.gather(2, best))
        outside = logits.new_tensor([math.log(_LEAST_PROBABILITY) * (name != OUTSIDE) for name in self.config.labels])
        return torch.where((words | (ordinary & (words.cumsum(1) > 0)))[..., None], logits, outside)


class _Holder(nn.Module):
    """PEFT trains and saves the modules that are named `classifier` or `score`, so the CRF stands in one."""

    def __init__(self, crf: CRF) -> None:
        super().__init__()
        self.crf = crf


def _with_cut_edges(chain: LinearChain, labels: Tensor) -> LinearChain:
    """Drop a row's start or end scores if its gold label cannot stand there, as in a row cut inside an entity."""
    scores = chain._scores
    place = chain.mask.cumsum(1)
    edges = {}
    for name, is_edge in (("start", place == 1), ("end", place == place[:, -1:])):
        of_edge = getattr(scores, name)
        label = (labels * (is_edge & chain.mask)).sum(1)
        is_cut = (label >= 0) & (of_edge[label.clamp(0, len(of_edge) - 1)] == -math.inf)
        edges[name] = of_edge.masked_fill(is_cut[:, None], 0.0)
    return chain.with_potentials(scores._replace(**edges))


class _Role(IntEnum):
    BEGINS = 0
    CONTINUES = 1
    ALONE = 2  # punctuation, or a piece of a script without spaces
    SPACE = 3  # It begins a word, and the next piece continues that whatever it is.
    SPECIAL = 4


class WordStarts:
    """This finds the first subword of each word. Without a tokenizer, every subword is a word."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase | None") -> None:
        roles = [] if tokenizer is None else _roles(tokenizer)
        self._roles = torch.tensor([*roles, _Role.BEGINS], dtype=torch.uint8, device="cpu")  # The last is for new ids.

    def __call__(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return a mask [B,T] that is true at each word's first subword."""
        role = self._role(input_ids, attention_mask)
        before = torch.nn.functional.pad(role, (1, 0), value=_Role.SPECIAL)[:, :-1]
        begins = (role != _Role.CONTINUES) | (before == _Role.ALONE) | (before == _Role.SPECIAL)
        return begins & (role != _Role.SPECIAL) & (before != _Role.SPACE)

    def ordinary(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return a mask [B,T] that is false for padding and special tokens."""
        return self._role(input_ids, attention_mask) != _Role.SPECIAL

    def _role(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        self._roles = self._roles.to(input_ids.device)
        roles = self._roles[input_ids.clamp(max=len(self._roles) - 1)]
        return roles.masked_fill(attention_mask == 0, _Role.SPECIAL)


def _roles(tokenizer: "PreTrainedTokenizerBase") -> list[_Role]:
    backend = tokenizer.backend_tokenizer
    ids = range(max(tokenizer.get_vocab().values()) + 1)
    if prefix := getattr(backend.model, "continuing_subword_prefix", None):
        tokens = (backend.id_to_token(number) or "" for number in ids)
        texts = [token.removeprefix(prefix) if token.startswith(prefix) else " " + token for token in tokens]
    else:  # What a piece adds to a text shows whether it brings a space.
        word = backend.encode("a", add_special_tokens=False).ids
        skipped = len(backend.decode(word, skip_special_tokens=False))
        pairs = [[*word, number] for number in ids]
        texts = [text[skipped:] for text in backend.decode_batch(pairs, skip_special_tokens=False)]
    roles = list(map(_role_of, texts))
    for number in tokenizer.all_special_ids:
        roles[number] = _Role.SPECIAL
    if tokenizer.unk_token_id not in (None, tokenizer.eos_token_id, tokenizer.pad_token_id):
        roles[tokenizer.unk_token_id] = _Role.ALONE
    return roles


def _role_of(text: str) -> _Role:
    import regex

    if not (bare := text.strip()):
        return _Role.SPACE
    if is_unspaced(bare) or not regex.search(r"[\w\ufffd]", bare):  # U+FFFD stands for a part of a character.
        return _Role.ALONE
    return _Role.BEGINS if text[0].isspace() else _Role.CONTINUES
