"""From words to subwords, and from a run of subwords to the windows that an encoder can take."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

_BATCH_TOKENS = 2048
_PLACES = 2**40  # In `over_windows`, an id from here on stands for a place in the batch.


class Piece(NamedTuple):
    id: int
    start: int  # in its word's characters
    end: int


class Window(NamedTuple):
    ids: list[int]
    places: list[int]  # of the wanted subwords, in `ids`
    slots: list[int]  # where their states go


def special_tokens(tokenizer: "Tokenizer") -> tuple[list[int], list[int]]:
    """Those that it puts before a text, and those after it."""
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
        """A byte-level tokenizer knows a word by the space before it, which a word on its own lacks."""
        from tokenizers import normalizers

        tokenizer = self.tokenizer
        running = tokenizer.encode("a the", add_special_tokens=False).ids
        if tokenizer.encode(["a", "the"], is_pretokenized=True, add_special_tokens=False).ids != running:
            earlier = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([*earlier, normalizers.Prepend(" ")])

    def pieces(self, texts: Sequence[Sequence[str]]) -> Iterator[list[list[Piece]]]:
        """For each text, each word's subwords. A word that has none gets the unknown token."""
        self.tokenizer.encode_special_tokens = True  # The word "[SEP]" is text. A copy forgets this.
        encodable = [[word.encode(errors="replace").decode() for word in words] for words in texts]
        encodings = self.tokenizer.encode_batch(encodable, is_pretokenized=True, add_special_tokens=False)
        for words, encoding in zip(texts, encodings):
            found: list[list[Piece]] = [[] for _ in words]
            for piece, word, offsets in zip(encoding.ids, encoding.word_ids, encoding.offsets):
                found[word or 0].append(Piece(piece, *offsets))
            yield [own or [Piece(self.unknown, 0, len(word))] for own, word in zip(found, words)]


class Frame(NamedTuple):
    """A window's greatest size, and the special tokens around it."""

    size: int
    before: list[int]
    after: list[int]

    def windows(self, ids: list[int], places: Array, slots: Array) -> Iterator[Window]:
        """Windows overlap by half, and each of the `places` in `ids` is taken where it has most context."""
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
    """Slots and their states, from batches of windows of like length. `network` takes ids and an attention mask."""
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
    """`network(ids, attention_mask, **more)` [B,T,H], also where T is past the frame's size.

    `more` are further inputs [B,T,...]. They are 0 at the special tokens around a window.
    """
    batch, width = ids.shape
    if torch.compiler.is_exporting() or width <= frame.size:
        return network(ids, attention_mask, **more)
    windows: list[Window] = []
    for row, (own, attended) in enumerate(zip(ids.numpy(force=True), attention_mask.numpy(force=True))):
        places = np.flatnonzero(attended)
        if own[places[: len(frame.before)]].tolist() == frame.before:
            places = places[len(frame.before) :]
        if own[places[len(places) - len(frame.after) :]].tolist() == frame.after:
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
