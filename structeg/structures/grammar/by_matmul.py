"""The inside pass for dense rules, by batched matrix products of rescaled probabilities in float64."""

import math

import torch
from torch import Tensor

from structeg.devices import widest
from structeg.errors import InputError
from structeg.structures.common.parts import present, refill
from structeg.structures.contract.inference import nan_where_unsound
from structeg.structures.dispatch.results import Marginals, with_nan_rows
from structeg.structures.dispatch.table import hand_over, register
from structeg.structures.grammar.structure import WCFG

_LEAST = 1e-50  # While no factor above 0 is below this, no product of six underflows, so the result is exact.


def _log_partition(
    terminals: Tensor, rules: Tensor, roots: Tensor, spans: Tensor, splits: Tensor | None, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the values [B], for autograd to differentiate, and whether they are exact. Padding must be 0."""
    batch, width, _ = terminals.shape
    count = rules.shape[1]
    checked: list[Tensor] = []

    def factors(scores: Tensor, *dims: int) -> tuple[Tensor, Tensor]:
        top = scores.detach().amax(dims, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
        shifted = scores - top
        checked.append(shifted.detach().nan_to_num(neginf=0.0).amin().exp())
        return shifted.exp(), top.squeeze(dims)

    words, scale = factors(terminals, 2)
    rules, rule_scale = factors(rules, 1, 2, 3)
    roots, root_scale = factors(roots, 1)
    spans, span_scales = factors(spans, 3)
    # A preterminal child is always one word, so its share of a rule is summed once for each word.
    (both, right_word), (left_word, two_words) = (
        half.split([count, words.shape[2]], 3) for half in rules.split([count, words.shape[2]], 2)
    )
    both = both.flatten(2).mT
    two_words = torch.einsum("bit,batu->biau", words[:, :-1], two_words)
    left_word = torch.einsum("bit,batc->biac", words, left_word)
    right_word = torch.einsum("bit,bact->biac", words, right_word)
    if splits is not None:
        splits, split_scales = factors(splits, 2)
    total = (words[:, 0] * roots[:, count:]).sum(1) if roots.shape[1] > count else torch.zeros_like(root_scale)
    totals = [total]
    total_scales = [scale[:, 0]]
    # Lefts are [first word, width] and rights [last word, width reversed], from width 2 on; their scales from 1 on.
    lefts = rights = words.new_zeros(batch, width - 1, 0, count)
    left_scales = right_scales = scale[..., None]
    for w in range(1, width):
        left_scales = left_scales[:, :-1]
        right_scales = right_scales[:, 1:]
        logarithms = left_scales + right_scales
        if splits is not None:
            logarithms = logarithms + split_scales[:, : width - 1].unfold(1, w, 1)
        weights, scale = factors(logarithms, 2)
        weights = (
            weights[..., None] if splits is None else weights[..., None] * splits[:, : width - 1].unfold(1, w, 1).mT
        )
        if w == 1:
            inner = (two_words @ words[:, 1:, :, None])[..., 0] * weights[:, :, 0]
        else:
            lefts = lefts[:, :-1]
            rights = rights[:, 1:]
            inner = (left_word[:, : width - w] * rights[:, :, :1]).sum(3) * weights[:, :, 0]
            inner = inner + (right_word[:, w:] * lefts[:, :, -1:]).sum(3) * weights[:, :, -1]
        if w > 2 and splits is None:
            inner = inner + ((lefts[:, :, :-1] * weights[:, :, 1:-1]).mT @ rights[:, :, 1:]).flatten(2) @ both
        elif w > 2:
            pairs = (lefts[:, :, :-1, :, None] * rights[:, :, 1:, None]).flatten(3).flatten(1, 2)
            inner = inner + ((pairs @ both).unflatten(1, (-1, w - 2)) * weights[:, :, 1:-1]).sum(2)
        inner = inner * spans.diagonal(w, 1, 2).mT
        top = inner.detach().amax(2)
        inner = inner / top.masked_fill(top == 0, 1.0)[..., None]
        checked.append((inner.detach() + (inner == 0)).amin())
        scale = scale + top.log() + span_scales.diagonal(w, 1, 2) + rule_scale[:, None]
        lefts = torch.cat([lefts, inner[:, :, None]], 2)
        rights = torch.cat([inner[:, :, None], rights], 2)
        left_scales = torch.cat([left_scales, scale[..., None]], 2)
        right_scales = torch.cat([scale[..., None], right_scales], 2)
        totals.append((inner[:, 0] * roots[:, :count]).sum(1))
        total_scales.append(scale[:, 0])
    last = (lengths - 1).clamp(0, width - 1)[:, None]
    total, scale = (torch.stack(found, 1).gather(1, last)[:, 0] for found in (totals, total_scales))
    value = (total.masked_fill(total == 0, 1.0).log() + scale + root_scale).masked_fill(total == 0, -math.inf)
    return value.masked_fill(lengths == 0, 0.0), torch.stack(checked).amin() > _LEAST


def _inside(grammar: WCFG) -> tuple[Tensor, list[Tensor]] | None:
    """Return the values in float64, and the potentials that they come from. None if underflow could matter."""
    if grammar.rule_index is not None:
        raise InputError("backend 'matmul' cannot run with a rule_index")
    batch, width, _ = grammar._like.shape
    if not batch or width < 2 or widest(grammar._like.device) != torch.float64:
        return None
    parts = grammar._detached()._unpadded()
    leaves = [part.to(torch.float64, copy=True).requires_grad_(torch.is_grad_enabled()) for part in present(parts)]
    values, exact = _log_partition(*refill(parts, leaves), grammar.lengths.clone())
    return (values, leaves) if exact.is_meta or exact else None


@torch.no_grad()
def value(grammar: WCFG) -> Tensor | None:
    found = _inside(grammar)
    return None if found is None else nan_where_unsound(grammar, grammar._round(found[0]))


def marginals(grammar: WCFG) -> Marginals | None:
    with torch.inference_mode(False), torch.enable_grad():
        if (found := _inside(grammar)) is None:
            return None
        values, leaves = found
        gradients = torch.autograd.grad(values, leaves, torch.ones_like(values), materialize_grads=True)
    values = nan_where_unsound(grammar, grammar._round(values.detach()))
    return with_nan_rows(values, refill(grammar._scores, list(map(grammar._round, gradients))))


def _suits(grammar: WCFG) -> bool:
    return grammar.rule_index is None and not grammar._like.is_cpu


register(WCFG, "matmul", _suits, value=value, marginals=marginals, best=hand_over)
