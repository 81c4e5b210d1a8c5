"""The features' second moments ΦᵀΦ, which give the proximal term its strengths and whole-batch steps their scaling.

The weights mostly form a table, with a row for each input and a column for each label. All labels see the same inputs,
so one Gram matrix of the inputs describes the table.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from structeg.linear.matrix import FeatureMatrix, as_floats
from structeg.optim.batch import Batch, add_gradients
from structeg.optim.problem.problem import Problem

# A shared transition serves every position of a chain, and neighbours err together. So it counts more than its uses.
_REUSE = 6.0  # on the mean uses of a row of them
_GOLD_REUSE = 30.0  # on each further use by the gold structure
_MOST_INPUTS = 1024  # of a whole Gram matrix
_MOST_LABELS = 64  # A vector of up to so many weights is taken for a bias.
_MOST_PROBES = 512  # backward passes in all, for Gram matrices
_MOST_SAMPLED = 2**23  # entries of their results
_CHUNK = 2**15  # dense inputs that are held in float64 at a time
_FEWEST_PROBES = 4
_SAMPLES_AN_INPUT = 3  # the fewest for a Gram matrix
_JOINT = 16  # examples of a step
_LONG = 1000  # gold parts of a step; a chain has two for each position
_FEW_WEIGHTS = 1024  # So few can follow the whole curvature, which beats any strengths.
_UNEQUAL = 3.0  # Strengths pay if a typical occurrence's is this many times the median weight's.
_UNIT_STEP = 4000  # gold parts of a step for which κ starts at C times the root of a typical count


class Table(NamedTuple):
    places: Tensor  # [inputs, labels], among all weights
    gram: Tensor  # [inputs, inputs]


class Moments(NamedTuple):
    counts: Tensor  # the diagonal: for an indicator, how often it occurs
    tables: list[Table]  # where the inputs are few enough


def of_matrix(matrix: FeatureMatrix, rows: int, columns: int, with_tables: bool) -> Moments:
    """Compute a feature matrix's moments exactly, for weights of this shape."""
    values = matrix.values if len(matrix.values) else np.ones(len(matrix.attributes))
    items = sparse.csr_array((values, matrix.attributes, matrix.pointers), (len(matrix.pointers) - 1, rows))
    first = items[: matrix.items[0, -1]]
    counts = np.zeros(rows)
    for (begin, end), height in zip(matrix.items[:, [0, -1]], matrix.heights):
        of_block = items[begin:end].power(2).sum(0)
        # An item of a later block may stand for many of the first, as a chain's transitions do.
        uses = 1.0 if matrix.packed or not begin else max(first.shape[0] / max(end - begin, 1) / height * _REUSE, 1.0)
        counts += np.convolve(of_block, np.ones(height))[:rows] * uses
    dense = as_floats(matrix.dense)
    inputs = dense.shape[1]
    if inputs:
        outputs = (rows - len(np.trim_zeros(counts, "b"))) // inputs if matrix.packed else matrix.heights[0]
        counts[rows - inputs * outputs :] = np.einsum("nd,nd->d", dense, dense, dtype=np.float64).repeat(outputs)
    is_plain = matrix.heights[0] == 1 and not len(matrix.support) and not (matrix.packed and inputs)
    diagonal = torch.from_numpy(counts.repeat(columns))
    if not (with_tables and is_plain and rows <= _MOST_INPUTS):
        return Moments(diagonal, [])
    gram = (first.T @ first).toarray()
    if inputs:
        for begin in range(0, len(dense), _CHUNK):
            chunk = dense[begin : begin + _CHUNK].astype(np.float64)
            gram[:-inputs, -inputs:] += (first[begin : begin + _CHUNK].T @ chunk)[:-inputs]
            gram[-inputs:, -inputs:] += chunk.T @ chunk
        gram[-inputs:, :-inputs] = gram[:-inputs, -inputs:].T
    np.fill_diagonal(gram, counts)
    return Moments(
        diagonal, [Table(torch.arange(rows * columns, device="cpu").view(rows, columns), torch.from_numpy(gram))]
    )


def of_batches(problem: Problem, batches: Iterable[Batch], with_tables: bool, seed: int) -> Moments:
    """Estimate the moments through the scorer. With random signs u, the mean of (Φᵀu)(Φᵀu)ᵀ is ΦᵀΦ."""
    weights = problem.weights
    size = len(weights.point)
    probes = max(min(_MOST_SAMPLED // size, _MOST_PROBES) * with_tables, _FEWEST_PROBES)
    samples = weights.point.new_zeros(probes, size)
    random = np.random.default_rng([seed, problem.ranks.rank])
    taken = 0
    for batch in batches:
        count = math.ceil(probes * batch.rows.sum() / len(problem.duals))
        uses = (1 + (batch.gold - 1).clamp(min=0.0) * _GOLD_REUSE) * ~batch.unused
        sizes = (uses * batch.column(batch.sample_weights / max(count, 1))).sqrt()
        for _ in range(count):
            signs = batch.column(random.integers(2, size=sizes.shape, dtype=np.int8) * 2 - 1)[:, 0]
            add_gradients(weights, batch.transposed(sizes * signs), 1.0, samples[taken % probes])
            taken += 1
    samples = problem.ranks.add_up(samples)
    squares = samples.square().sum(0)
    tables = [_as_table(places, squares) for places in weights.split(torch.arange(size, device=samples.device))]
    for places in tables:
        squares[places] = squares[places].mean(1, keepdim=True)
    by_labels: dict[int, Tensor] = {}  # A bias joins its layer's table.
    if with_tables:
        for places in tables:
            labels = places.shape[1]
            joined = torch.cat([by_labels.get(labels, places[:0]), places])
            if len(joined) <= min(_MOST_INPUTS, probes * labels // _SAMPLES_AN_INPUT):
                by_labels[labels] = joined
    return Moments(squares, [Table(places, _gram(samples, places)) for places in by_labels.values()])


def _as_table(places: Tensor, squares: Tensor) -> Tensor:
    """Arrange a parameter's places as [inputs, labels]. Along the labels, the squares hardly differ."""
    if places.dim() < 2:
        return places.view(1, -1) if places.numel() <= _MOST_LABELS else places[:, None]
    matrix = places.flatten(1)
    logarithms = squares[matrix].log1p()
    by_row = logarithms.var(0, correction=0).mean() - logarithms.var(1, correction=0).mean()
    is_clear = abs(by_row) > 0.1
    return matrix if (by_row > 0 if is_clear else len(matrix) >= matrix.shape[1]) else matrix.T


def _gram(samples: Tensor, places: Tensor) -> Tensor:
    by_input = samples[:, places].transpose(0, 1).flatten(1)
    return by_input @ by_input.T / places.shape[1]


class Strengths(NamedTuple):
    """A strength of the proximal term for each weight, where steps are large and some features far commoner.

    Positions that share a feature push its weight together. So what a step loses grows with the square of its size, and
    what it gains only with its size.
    """

    by_weight: Tensor  # 1 from a typical occurrence's count on; more would hold the commonest weights back
    kappa: float  # to start from. Too stiff a term costs a pass, and too weak a one several.


def may_need_strengths(problem: Problem, step_examples: float, step_parts: float) -> bool:
    """Tell whether steps are large enough to need strengths.

    Within one example rare features come in bursts, which counts do not show. Only the hinge gains even so.
    """
    is_long_hinge = step_parts >= _LONG and not problem.objective.temperature
    return (step_examples >= _JOINT or is_long_hinge) and len(problem.weights.point) > _FEW_WEIGHTS


def strengths_for(problem: Problem, counts: Tensor, step_parts: float) -> Strengths | None:
    """Return strengths that grow with the root of each feature's count, or None if the counts are alike."""
    if problem.weights.scales is not None:
        counts = counts / problem.weights.scales
    roots = counts.sqrt()
    typical = float(counts @ roots / counts.sum())
    if not typical > _UNEQUAL * float(roots.median()):
        return None
    return Strengths((roots / typical).clamp(max=1.0), problem.C * typical * math.sqrt(step_parts / _UNIT_STEP))
