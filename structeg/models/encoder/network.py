"""Loads a transformers model and its tokenizer, and runs it over the subwords of any number of words.

It hides how the families differ. No code from the Hub runs.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from structeg.arrays import Array
from structeg.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


# A config can name an attention kernel on the Hub, and transformers fetches others unasked.
NO_HUB_CODE = {"trust_remote_code": False, "use_kernels": False, "attn_implementation": None}
_LAST_LAYERS = 4  # The very last is tuned to pretraining, so several are averaged.
_LIKE_SIZE = 3.0  # the factor within which two layers are on one scale
_BATCH_TOKENS = 2048
_PLACES = 2**40  # In `over_windows`, an id from here on stands for a place in the batch.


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
    """Refuse missing weights, and warn of unused ones. A pooler, a decoder and a task's head play no part."""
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
    of_encoder = [
        key
        for key in left_over
        if not parts.isdisjoint(name.partition(".")[0] for name in (key, key.removeprefix(prefix)))
    ]
    if dropped := [key for key in of_encoder if "pooler" not in key.split(".")]:
        message = "%s has %d weights for which its config has no place, such as %s; they are not used"
        logging.getLogger("structeg").warning(message, name, len(dropped), dropped[0])


def load_tokenizer(name: object, **options: object) -> "PreTrainedTokenizerBase | None":
    """Load a fast tokenizer, or return None if the model has none. transformers then makes one of no words."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    if not tokenizer.is_fast:
        raise InputError(f"the encoder {str(name)!r} has no fast tokenizer, which is needed to match subwords to words")
    ordinary = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    return tokenizer if any(character.isalnum() for token in ordinary for character in token) else None


def from_config(config: "PreTrainedConfig") -> "PreTrainedModel":
    from transformers import AutoModel, AutoModelForTokenClassification

    kind = AutoModelForTokenClassification if is_classifier(config) else AutoModel
    return kind.from_config(config, trust_remote_code=False, attn_implementation=None)


def is_classifier(config: "PreTrainedConfig") -> bool:
    """Tell whether the network is a whole token classifier, whose logits serve as its only hidden state."""
    return getattr(config, "structeg_reads_logits", False)


def longest_input(network: "PreTrainedModel", most: int) -> int:
    """Return how many subwords the network can take at once, special ones included, up to `most`."""
    positions = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if positions is None or positions <= 0:  # Its positions are relative.
        return most
    for name, module in network.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and isinstance(padding, int):  # Positions start after that index.
            return min(positions - padding - 1, most)
    return min(positions, most)


def hidden_size(config: "PreTrainedConfig") -> int:
    """Return the size of the network's last hidden state."""
    config = config.get_text_config()
    if config.model_type == "reformer":  # It has two streams, side by side.
        return 2 * config.hidden_size
    return getattr(config, "word_embed_proj_dim", config.hidden_size)


def encoding_part(network: "PreTrainedModel") -> nn.Module:
    return network.get_encoder() if getattr(network.config, "is_encoder_decoder", False) else network


def hidden_states(network: "PreTrainedModel", ids: Tensor, attention_mask: Tensor) -> Sequence[Tensor]:
    """Run the network, and return the embeddings and then each layer's output [B,T,H]."""
    if is_classifier(network.config):
        return [network(input_ids=ids, attention_mask=attention_mask).logits]
    return encoding_part(network)(input_ids=ids, attention_mask=attention_mask, output_hidden_states=True).hidden_states


def mean_of_layers(states: Sequence[Tensor], layers: Sequence[int], length: int) -> Tensor:
    """Average these layers' states [B,T,H] in float32. Some models pad theirs beyond the input's `length`."""
    return torch.stack([states[layer][:, :length].float() for layer in layers]).mean(0)


def last_layers(count: int) -> list[int]:
    """Return the numbers of the last few among so many hidden states."""
    return list(range(max(count - _LAST_LAYERS, 1), count))


def default_layers(states: Sequence[Tensor], middle: bool) -> list[int]:
    """Choose the last layers, or the middle ones, which know most about syntax, from one input's states.

    Where a model normalises only its last layer, the layers before are on a far larger scale, and are left out.
    """
    depth = len(states) - 1
    usable = [layer for layer, state in enumerate(states) if state.shape == states[-1].shape]
    if middle and (layers := [layer for layer in usable if depth / 2 <= layer <= 2 * depth / 3]):
        return layers
    ratios = {layer: states[layer].norm() / states[-1].norm() for layer in last_layers(len(states)) if layer in usable}
    return [layer for layer, ratio in ratios.items() if layer == depth or 1 / _LIKE_SIZE < ratio < _LIKE_SIZE]


class Piece(NamedTuple):
    id: int
    start: int  # in its word's characters
    end: int


class Window(NamedTuple):
    ids: list[int]
    places: list[int]  # of the wanted subwords, in `ids`
    slots: list[int]  # where their states go


def special_tokens(tokenizer: "Tokenizer") -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before a text, and those after it."""
    probe = tokenizer.encode("a")
    kept = [pair for pair, attended in zip(zip(probe.ids, probe.sequence_ids), probe.attention_mask) if attended]
    inner = [n for n, (_, sequence) in enumerate(kept) if sequence is not None]
    return [piece for piece, _ in kept[: inner[0]]], [piece for piece, _ in kept[inner[-1] + 1 :]]


class Subwords:
    """A tokenizer for text that is already cut into words. `before` and `after` are its special tokens."""

    def __init__(self, tokenizer: "Tokenizer", unknown: int) -> None:
        self.tokenizer = tokenizer
        self.unknown = unknown
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.before, self.after = special_tokens(tokenizer)

    @classmethod
    def of(cls, name: str, tokenizer: "PreTrainedTokenizerBase | None") -> "Subwords":
        if tokenizer is None:
            raise InputError(f"the encoder {name!r} comes without a tokenizer; save one to its folder")
        return cls(tokenizer.backend_tokenizer, tokenizer.unk_token_id or 0)

    def restore_spaces(self) -> None:
        """Put a space before each word, if the tokenizer knows a word by that, as byte-level ones do."""
        from tokenizers import normalizers

        tokenizer = self.tokenizer
        running = tokenizer.encode("a the", add_special_tokens=False).ids
        if tokenizer.encode(["a", "the"], is_pretokenized=True, add_special_tokens=False).ids != running:
            earlier = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([*earlier, normalizers.Prepend(" ")])

    def pieces(self, texts: Sequence[Sequence[str]]) -> Iterator[list[list[Piece]]]:
        """Give each text's subwords, word by word. A word that has none gets the unknown token."""
        self.tokenizer.encode_special_tokens = True  # The word "[SEP]" is text. A copy forgets this.
        encodable = [[word.encode(errors="replace").decode() for word in words] for words in texts]
        encodings = self.tokenizer.encode_batch(encodable, is_pretokenized=True, add_special_tokens=False)
        for words, encoding in zip(texts, encodings):
            found: list[list[Piece]] = [[] for _ in words]
            for piece, word, offsets in zip(encoding.ids, encoding.word_ids, encoding.offsets):
                found[word or 0].append(Piece(piece, *offsets))
            yield [pieces or [Piece(self.unknown, 0, len(word))] for pieces, word in zip(found, words)]


class Frame(NamedTuple):
    """A window's greatest size, and the special tokens around it."""

    size: int
    before: list[int]
    after: list[int]

    def windows(self, ids: list[int], places: Array, slots: Array) -> Iterator[Window]:
        """Cut ids into windows that overlap by half. Each of the `places` is taken where it has most context."""
        capacity = self.size - len(self.before) - len(self.after)
        stride = max(capacity // 2, 1)
        begins = np.clip((places - capacity // 4) // stride * stride, 0, max(len(ids) - capacity, 0))
        for begin in dict.fromkeys(begins.tolist()):
            chosen = begins == begin
            framed = self.before + ids[begin : begin + capacity] + self.after
            yield Window(framed, (places[chosen] - begin + len(self.before)).tolist(), slots[chosen].tolist())


def encode_windows(
    network: Callable[[Tensor, Tensor], Tensor], windows: Iterable[Window], device: torch.device
) -> Iterator[tuple[list[int], Tensor]]:
    """Give slots and their states, from batches of like windows. `network` takes ids and an attention mask."""
    waiting = sorted(windows, key=lambda window: len(window.ids))
    while waiting:
        width = len(waiting[-1].ids)
        batch = [waiting.pop() for _ in range(min(len(waiting), max(1, _BATCH_TOKENS // width)))]
        ids = torch.tensor([window.ids + [-1] * (width - len(window.ids)) for window in batch], device=device)
        states = network(ids.clamp(min=0), (ids >= 0).long())
        places = [row * width + place for row, window in enumerate(batch) for place in window.places]
        yield [slot for window in batch for slot in window.slots], states.flatten(0, 1)[places]


def over_windows(
    network: Callable[..., Tensor], frame: Frame, ids: Tensor, attention_mask: Tensor, **more: Tensor
) -> Tensor:
    """Return `network(ids, attention_mask, **more)` [B,T,H], also where T is past the frame's size.

    `more` are further inputs [B,T,...]. They are 0 at the special tokens around a window.
    """
    batch, width = ids.shape
    if torch.compiler.is_exporting() or width <= frame.size:
        return network(ids, attention_mask, **more)
    windows: list[Window] = []
    for row, (row_ids, attended) in enumerate(zip(ids.numpy(force=True), attention_mask.numpy(force=True))):
        places = np.flatnonzero(attended)
        if row_ids[places[: len(frame.before)]].tolist() == frame.before:
            places = places[len(frame.before) :]
        if row_ids[places[len(places) - len(frame.after) :]].tolist() == frame.after:
            places = places[: len(places) - len(frame.after)]
        slots = row * width + places
        windows += frame.windows((_PLACES + slots).tolist(), np.arange(len(places)), slots)

    def of_window(places: Tensor, attended: Tensor) -> Tensor:
        is_place = places >= _PLACES

        def taken(tensor: Tensor) -> Tensor:
            found = tensor.flatten(0, 1)[(places - _PLACES).clamp(min=0)]
            return found * is_place.view(*places.shape, *[1] * (found.dim() - 2))

        return network(taken(ids).where(is_place, places), attended, **{name: taken(x) for name, x in more.items()})

    found = list(encode_windows(of_window, windows, ids.device))
    if not found:  # The rows hold only special tokens.
        found = [([], of_window(ids[:, :1], attention_mask[:, :1]).flatten(0, 1)[:0])]
    index = torch.tensor([slot for slots, _ in found for slot in slots], dtype=torch.long, device=ids.device)
    states = torch.cat([states for _, states in found])
    return states.new_zeros(batch * width, states.shape[1]).index_copy(0, index, states).view(batch, width, -1)
