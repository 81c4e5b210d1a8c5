"""A linear-chain CRF layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from structeg.errors import InputError, as_whole
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED, check_mask, check_tensor, transforming
from structeg.structures.common.deferred import reading_once
from structeg.structures.common.objectives import reduced
from structeg.structures.dispatch.choice import run
from structeg.text.tags import tagging_of_names

WordIds = Sequence[Sequence[int | None]]


class CRF(nn.Module):
    """Learned transition, start and end scores over emissions [B,T,K].

    Args:
        num_labels: K.
        start_end: whether to learn scores for the first and the last label.
        labels: the K tag names. With them, sequences that their scheme forbids are ruled out, in loss and decoding.
        scheme: IOB2, IOB1, IOE2, IOE1, BIOES, BILOU or BMES; by default the one that the names suggest.
        backend: as for `LinearChain`.

    The parameters start at zero, have pytorch-crf's names, and stay in float32 when the model goes to half precision.

    >>> layer = CRF(3, labels=["O", "B-PER", "I-PER"])
    >>> layer(torch.tensor([[[0.0, 1.0, 5.0], [0.0, 0.0, 1.0]]])).argmax()
    tensor([[1, 2]])
    """

    labels: list[str] | None = None
    scheme: str | None = None

    def __init__(
        self,
        num_labels: int,
        *,
        start_end: bool = True,
        labels: Sequence[str] | None = None,
        scheme: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        num_labels = as_whole("num_labels", num_labels)
        self.num_labels = num_labels
        self.backend = backend
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.transitions = nn.Parameter(torch.zeros(num_labels, num_labels, dtype=dtype))
        self.start_transitions = nn.Parameter(torch.zeros(num_labels, dtype=dtype)) if start_end else None
        self.end_transitions = nn.Parameter(torch.zeros(num_labels, dtype=dtype)) if start_end else None
        # No buffer: the constraints follow from the arguments, so a checkpoint cannot lack them or disagree with them.
        self._penalties: Tensor | None = None
        self.set_labels(labels, scheme)

    def set_labels(self, labels: Sequence[str] | None, scheme: str | None = None) -> None:
        """Take the constraints of these tag names, or none."""
        names = [] if labels is None or isinstance(labels, Mapping) else list(labels)
        named = len(names) == self.num_labels and all(isinstance(name, str) for name in names)
        if not named and (labels is not None or scheme is not None):
            raise InputError(f"labels must be a list of the {self.num_labels} tag names, got {labels!r:.80}")
        moves = tagging_of_names(names, scheme).legal_moves(names) if named else []
        self.labels = names if named else None
        self.scheme = scheme
        self._penalties = None if all(map(all, moves)) else torch.tensor(moves, device="cpu").float().log()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, emissions: Tensor, mask: Tensor | None = None) -> LinearChain:
        """Return the distribution over the labels of emissions [B,T,K]. Positions false in `mask` [B,T] are skipped."""
        check_tensor("emissions", emissions, "floating-point", None, ("B", "T", self.num_labels))
        return self._chain(emissions, self.transitions, self.start_transitions, self.end_transitions, mask)

    def _chain(
        self, emissions: Tensor, transitions: Tensor, start: Tensor | None, end: Tensor | None, mask: Tensor | None
    ) -> LinearChain:
        if self._penalties is not None:
            penalties = self._penalties.to(transitions.device, non_blocking=True)
            if start is None or end is None:
                transitions, start, end = transitions + penalties[:-2], penalties[-2], penalties[-1]
            elif transitions.is_cpu or torch.compiler.is_compiling() or transforming():
                transitions, start, end = transitions + penalties[:-2], start + penalties[-2], end + penalties[-1]
            else:  # one launch
                transitions, start, end = torch._foreach_add(
                    [transitions, start, end], [penalties[:-2], *penalties[-2:]]
                )
        return LinearChain(emissions, transitions, mask, None, start, end, backend=self.backend)

    @reading_once
    def loss(
        self,
        emissions: Tensor,
        labels: Tensor,
        mask: Tensor | None = None,
        objective: str = "log",
        reduction: str = "mean",
        *,
        sample_weight: Tensor | None = None,
        cost: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of `labels` [B,T]. A position is skipped if its label is −100 or its mask is false.

        `reduction` is "mean" over sequences, "token_mean" over positions, "sum" or "none". `sample_weight` [B]
        multiplies each sequence's loss. `objective` and `cost` are as for `LinearChain.loss`.
        """
        is_plain = objective == "log" and reduction in ("mean", "sum") and sample_weight is None and cost is None
        if is_plain and (loss := run("total_loss", self, emissions, labels, mask, reduction)) is not None:
            return loss
        check_tensor("emissions", emissions, "floating-point", None, ("B", "T", self.num_labels))
        check_tensor("labels", labels, "integer", emissions, emissions.shape[:2])
        labels = labels.long()  # In uint8, −100 would be the label 156.
        kept = labels != IGNORED
        if mask is not None:
            check_mask(mask, emissions)
            kept = kept.logical_and(mask)
        losses = self.forward(emissions, kept).loss(labels, objective, cost)
        return reduced(losses, reduction, sample_weight, lambda: kept)

    @property
    def _backend(self) -> str | None:
        return self.backend

    @property
    def _like(self) -> Tensor:
        return self.transitions

    def extra_repr(self) -> str:
        return f"{self.num_labels}, constrained={self._penalties is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def at_least_single(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype in (torch.float16, torch.bfloat16) else moved

        super()._apply(at_least_single, recurse)
        if self._penalties is not None and not self.transitions.is_meta:
            self._penalties = self._penalties.to(self.transitions.device)
        return self


def word_mask(word_ids: WordIds) -> Tensor:
    """Return the mask [B,T] that keeps each word's first subword, from a tokenizer's `word_ids` for each sequence.

    >>> word_mask([[None, 0, 0, 1, None]])
    tensor([[False,  True, False,  True, False]])
    """
    rows = [[word is not None and (t == 0 or word != row[t - 1]) for t, word in enumerate(row)] for row in word_ids]
    width = max(map(len, rows), default=0)
    return torch.tensor([row + [False] * (width - len(row)) for row in rows], dtype=torch.bool).view(len(rows), width)


def align_labels(word_ids: WordIds, labels: Sequence[Sequence[int]]) -> Tensor:
    """Return labels [B,T] for the chain of `word_mask`: a word's label at its first subword, and −100 elsewhere."""
    mask = word_mask(word_ids)
    aligned = torch.full(mask.shape, IGNORED)
    if len(labels) != len(word_ids):
        raise InputError(f"labels must have a row for each of the {len(word_ids)} sequences, got {len(labels)}")
    for row, t in mask.nonzero().tolist():
        word = word_ids[row][t]
        assert word is not None
        if word >= len(labels[row]):
            raise InputError(f"row {row} has word {word}, but only {len(labels[row])} labels")
        aligned[row, t] = labels[row][word]
    return aligned
