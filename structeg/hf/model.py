"""An encoder under a linear-chain CRF, as a transformers model."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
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
from structeg.hf.words import WordStarts
from structeg.io.files import PathLike
from structeg.models.encoder import network as networks
from structeg.models.encoder.subwords import Frame, Window, encode_windows, special_tokens
from structeg.nn.crf import CRF
from structeg.structures.chain.structure import LinearChain
from structeg.structures.contract.checks import IGNORED, as_mask, check_tensor
from structeg.structures.contract.objectives import objective_named
from structeg.text.schemes import tagging_of_names
from structeg.text.tags import OUTSIDE

UNKNOWN = -1  # the label of a word that takes one which is not known
_DROPOUT = 0.1
_LONGEST_WINDOW = 8192
_LEAD = 1e-3  # of the best path's label over the others, in the logits
_LEAST_PROBABILITY = 1e-30


class CRFForTokenClassification(PreTrainedModel):
    """Labels each word, at its first subword, by a CRF over any encoder that `AutoModel` loads.

    `from_pretrained` takes an encoder, a token classifier whose classifier it keeps, or a saved model of this class.
    Beside transformers' own arguments it takes `objective`, `constrained`, `scheme` and `window`; see `CRFConfig`.
    An input past the encoder's window is encoded in windows that overlap by half, under one chain.
    """

    config_class = CRFConfig
    base_model_prefix = "encoder"
    supports_gradient_checkpointing = True
    _keep_in_fp32_modules_strict: ClassVar = ["crf"]
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True  # The encoder has the last word.

    def __init__(self, config: CRFConfig, encoder: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        objective_named(config.objective)
        if config.encoder_config is None:
            raise InputError("the config has no encoder_config; make the model with from_pretrained")
        auto = AutoModelForTokenClassification if config.has_classifier else AutoModel
        self.encoder = encoder or auto.from_config(config.encoder_config, trust_remote_code=False)
        if not config.has_classifier:
            self.dropout = nn.Dropout(_DROPOUT)
            self.classifier = nn.Linear(networks.hidden_size(self.encoder), config.num_labels, dtype=self.encoder.dtype)
        labels = config.labels
        self.tagging = tagging_of_names(labels, config.scheme)
        self.crf = CRF(len(labels), labels=labels, scheme=config.scheme) if config.constrained else CRF(len(labels))
        self.set_tokenizer(None)
        self.post_init()

    @classmethod
    def from_pretrained(cls, name: PathLike, *arguments: Any, **options: Any) -> Any:
        options = {"use_kernels": False, "attn_implementation": None} | options
        place = {key: options[key] for key in loading.HUB_OPTIONS if key in options}
        with networks.loading(name):
            config = options.get("config") or AutoConfig.from_pretrained(name, trust_remote_code=False, **place)
            tokenizer = networks.load_tokenizer(name, **place)
        if isinstance(config, CRFConfig):
            if "id2label" in options:
                options.setdefault("label2id", {label: int(number) for number, label in options["id2label"].items()})
            model, info = super().from_pretrained(name, *arguments, **options | {"output_loading_info": True})
            networks.check_loaded(name, model, info)
        else:
            config, encoder, info = loading.load_encoder(name, config, options)
            model = cls(config, encoder).eval()
            for head in model.children():
                if head is not encoder:
                    head.to(encoder.device)
        if tokenizer is None:
            message = "%s has no tokenizer, so without labels or a word_mask every subword counts as a word"
            logging.getLogger("structeg").warning(message, name)
        model.set_tokenizer(tokenizer)
        return (model, info) if options.get("output_loading_info") else model

    def save_pretrained(self, save_directory: PathLike, *arguments: Any, **options: Any) -> None:
        """The tokenizer is saved too, unless the folder has one, since the model finds its words by it."""
        super().save_pretrained(save_directory, *arguments, **options)
        if self.tokenizer is not None and not Path(save_directory, "tokenizer_config.json").exists():
            self.tokenizer.save_pretrained(save_directory)

    def set_tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """It tells where words begin, and which special tokens go around a window."""
        self.tokenizer = tokenizer
        self.word_starts = WordStarts(tokenizer)
        most = _LONGEST_WINDOW if tokenizer is None else min(tokenizer.model_max_length, _LONGEST_WINDOW)
        before, after = ([], []) if tokenizer is None else special_tokens(tokenizer.backend_tokenizer)
        self._frame = Frame(networks.longest_input(self.encoder, self.config.window or most), before, after)
        if self._frame.size <= len(before + after):
            raise InputError(f"window must leave room beside the {len(before + after)} special tokens")

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.get_input_embeddings()

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        self.encoder.set_input_embeddings(embeddings)

    def resize_token_embeddings(self, *arguments: Any, **options: Any) -> nn.Embedding:
        return self.encoder.resize_token_embeddings(*arguments, **options)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        word_mask: Tensor | None = None,
    ) -> TokenClassifierOutput:
        """All are [B,T]. `labels` has −100 off the words' first subwords, and −1 where a word's label is not known.

        The chain runs over `word_mask`, else over the places that `labels` has, else over the words that the
        vocabulary shows. The loss is the mean over those. The argmax of the logits is the best path, which a word's
        later subwords carry on. Their softmax is the marginals, but for capping any label that beats the path's.
        While training with labels, the logits are just the emissions.
        """
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        emissions = self._emissions(input_ids, attention_mask, token_type_ids)
        if labels is not None:
            check_tensor("labels", labels, "integer", input_ids, input_ids.shape)
        words = self._words(input_ids, attention_mask, labels, word_mask)
        loss = None if labels is None else self._loss(emissions, labels.long(), words)
        if loss is not None and self.training:
            return TokenClassifierOutput(loss=loss, logits=emissions)
        logits = self._logits(self.crf(emissions, words), self.word_starts.ordinary(input_ids, attention_mask))
        return TokenClassifierOutput(loss=loss, logits=logits)

    def chain(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        word_mask: Tensor | None = None,
    ) -> LinearChain:
        """The distribution over the words' labels, for exact marginals, the k best, samples and the rest."""
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        words = self._words(input_ids, attention_mask, None, word_mask)
        return self.crf(self._emissions(input_ids, attention_mask, token_type_ids), words)

    def _inside_labels(self) -> list[int]:
        """For each label, that of a word's later subwords: I-PER for B-PER."""
        numbers: Mapping[str, int] = {label: number for number, label in enumerate(self.config.labels)}
        return [numbers.get(self.tagging.inside(label), number) for number, label in enumerate(self.config.labels)]

    def _init_weights(self, module: nn.Module) -> None:
        """Transformers calls it for what the checkpoint lacks, and leaves the encoder to its own class."""
        if isinstance(module, CRF):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def _words(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None, word_mask: Tensor | None
    ) -> Tensor:
        if word_mask is not None:
            return as_mask(word_mask, input_ids) & (attention_mask != 0)
        if labels is not None:
            return (labels != IGNORED) & (attention_mask != 0)
        return self.word_starts(input_ids, attention_mask)

    def _emissions(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None) -> Tensor:
        if torch.compiler.is_exporting() or input_ids.shape[1] <= self._frame.size:
            return self._window_emissions(input_ids, attention_mask, token_type_ids)
        batch, width = input_ids.shape
        frame = self._frame
        windows: list[Window] = []
        for row, (ids, attended) in enumerate(zip(input_ids.numpy(force=True), attention_mask.numpy(force=True))):
            places = np.flatnonzero(attended)
            if ids[places[: len(frame.before)]].tolist() == frame.before:
                places = places[len(frame.before) :]
            if ids[places[len(places) - len(frame.after) :]].tolist() == frame.after:
                places = places[: len(places) - len(frame.after)]
            windows += frame.windows(ids[places].tolist(), np.arange(len(places)), row * width + places)
        emissions = self.crf.transitions.new_zeros(batch * width, self.config.num_labels)
        for slots, found in encode_windows(self._window_emissions, windows, input_ids.device):
            emissions = emissions.index_copy(0, torch.tensor(slots, device=emissions.device), found.to(emissions.dtype))
        return emissions.view(batch, width, -1)

    def _window_emissions(self, ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        if self.config.layers is not None:
            states = networks.hidden_states(self.encoder, ids, attention_mask)
            vectors = networks.mean_of_layers(states, self.config.layers, ids.shape[1])
            return self.classifier(self.dropout(vectors.to(self.classifier.weight.dtype)))
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if self.config.has_classifier:
            return self.encoder(input_ids=ids, attention_mask=attention_mask, **types).logits
        vectors = networks.encoding_part(self.encoder)(input_ids=ids, attention_mask=attention_mask, **types)[0]
        return self.classifier(self.dropout(vectors[:, : ids.shape[1]]))

    def _loss(self, emissions: Tensor, labels: Tensor, words: Tensor) -> Tensor:
        unknown = words & ((labels == UNKNOWN) | (labels == IGNORED))
        if not unknown.any():
            return self.crf.loss(emissions, labels, words, self.config.objective, "token_mean")
        if self.config.objective != "log":
            raise InputError(f"unknown labels need the objective log, not {self.config.objective}")
        losses = -self.crf(emissions, words).partial_log_prob(labels.masked_fill(unknown | ~words, IGNORED))
        if losses.isinf().any():
            raise InputError(
                f"no legal sequence agrees with the known labels of row {int(losses.isinf().nonzero()[0])}"
            )
        return losses.sum() / words.sum()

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
