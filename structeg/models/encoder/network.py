"""Loads a transformers model and its tokenizer, and hides how the families differ. No code from the Hub runs."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from structeg.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# A config can name an attention kernel on the Hub, and transformers fetches others unasked.
NO_HUB_CODE = {"trust_remote_code": False, "use_kernels": False, "attn_implementation": None}
_LAST_LAYERS = 4  # The very last is tuned to pretraining, so several are averaged.
_LIKE_SIZE = 3.0  # the factor within which two layers are on one scale


def quiet_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise InputError("an encoder needs the transformers extra: pip install 'structeg[transformers]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def loading(name: object) -> Iterator[None]:
    """Turn the many kinds of error from the Hub's clients and the model classes into one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"cannot load the encoder {str(name)!r}; give a name on the Hugging Face Hub or a folder with a model and "
            f"its tokenizer ({cause})"
        ) from None


def check_loaded(name: object, network: nn.Module, account: Mapping[str, Iterable[str]]) -> None:
    """From transformers' account of a loading. A pooler, a decoder and a head for another task play no part here."""
    used = [key for key in network.state_dict() if {"pooler", "decoder"}.isdisjoint(key.split("."))]
    left_over = sorted(account["unexpected_keys"])
    if missing := sorted(set(used).intersection(account["missing_keys"])):
        instead = f"; it has {left_over[0]} instead" if left_over else ""
        raise InputError(
            f"the encoder {str(name)!r} lacks {len(missing):,} of its weights, such as {missing[0]}, and they would be "
            f"random{instead}"
        )
    parts = {key.partition(".")[0] for key in used}
    prefix = f"{getattr(network, 'base_model_prefix', '')}."
    own = [
        key
        for key in left_over
        if not parts.isdisjoint(name.partition(".")[0] for name in (key, key.removeprefix(prefix)))
    ]
    if dropped := [key for key in own if "pooler" not in key.split(".")]:
        message = "%s has %d weights for which its config has no place, such as %s; they are not used"
        logging.getLogger("structeg").warning(message, name, len(dropped), dropped[0])


def load_tokenizer(name: object, **options: object) -> "PreTrainedTokenizerBase | None":
    """None if the model comes without one, in which case transformers makes one that knows no words."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    if not tokenizer.is_fast:
        raise InputError(f"the encoder {str(name)!r} has no fast tokenizer, which is needed to match subwords to words")
    ordinary = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    return tokenizer if any(character.isalnum() for token in ordinary for character in token) else None


def from_config(config: "PreTrainedConfig") -> "PreTrainedModel":
    from transformers import AutoModel

    return AutoModel.from_config(config, trust_remote_code=False, attn_implementation=None)


def longest_input(network: "PreTrainedModel", most: int) -> int:
    """The subwords that it can take at once, special ones included, up to `most`."""
    positions = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if positions is None or positions <= 0:  # Its positions are relative.
        return most
    for name, module in network.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and isinstance(padding, int):  # Positions start after that index.
            return min(positions - padding - 1, most)
    return min(positions, most)


def hidden_size(config: "PreTrainedConfig") -> int:
    """Of the last hidden state."""
    config = config.get_text_config()
    if config.model_type == "reformer":  # It has two streams, side by side.
        return 2 * config.hidden_size
    return getattr(config, "word_embed_proj_dim", config.hidden_size)


def encoding_part(network: "PreTrainedModel") -> nn.Module:
    return network.get_encoder() if getattr(network.config, "is_encoder_decoder", False) else network


def hidden_states(network: "PreTrainedModel", ids: Tensor, attention_mask: Tensor) -> Sequence[Tensor]:
    """The embeddings, and then each layer's output [B,T,H]."""
    return encoding_part(network)(input_ids=ids, attention_mask=attention_mask, output_hidden_states=True).hidden_states


def mean_of_layers(states: Sequence[Tensor], layers: Sequence[int], length: int) -> Tensor:
    """[B,T,H] in float32. Some models pad their states beyond the input's `length`."""
    return torch.stack([states[layer][:, :length].float() for layer in layers]).mean(0)


def last_layers(count: int) -> list[int]:
    """Of so many hidden states."""
    return list(range(max(count - _LAST_LAYERS, 1), count))


def default_layers(states: Sequence[Tensor], middle: bool) -> list[int]:
    """From the states of one short input: the last layers, or the middle ones, which know most about syntax.

    Where a model normalises only its last layer, the layers before are on a far larger scale, and are left out.
    """
    depth = len(states) - 1
    usable = [layer for layer, state in enumerate(states) if state.shape == states[-1].shape]
    if middle and (layers := [layer for layer in usable if depth / 2 <= layer <= 2 * depth / 3]):
        return layers
    ratios = {layer: states[layer].norm() / states[-1].norm() for layer in last_layers(len(states)) if layer in usable}
    return [layer for layer, ratio in ratios.items() if layer == depth or 1 / _LIKE_SIZE < ratio < _LIKE_SIZE]
