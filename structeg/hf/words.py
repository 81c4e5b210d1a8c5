"""Finds where words begin from subword ids alone, since a tokenizer's `word_ids` never reach a model."""

from enum import IntEnum
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from structeg.text.tokens import is_unspaced

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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
