"""Kernels for a chain's evidence [T,K]. `legal` is bools [K + 2, K]: the transitions, then start and end."""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.vectors import aligned, combine, padded
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import count_rows, most_rows, open_table, score
from structeg.structures.chain.corpus import Chains, constrain, decode, workspace

# The least factor that fits a pair of tokens. Probabilities that break the scheme would drive it to 0.
_SMALLEST = 1e-12


@kernel
def first_impossible(evidence: Array, legal: Array) -> int:
    """The first token that no legal sequence gets past, or −1."""
    length, count = evidence.shape
    reached = np.zeros((length, count), np.bool_)
    for t in range(length):
        is_possible = False
        for k in range(count):
            if evidence[t, k] > -np.inf and (t < length - 1 or legal[count + 1, k]):
                reached[t, k] = t == 0 and legal[count, k]
                for j in range(count if t else 0):
                    reached[t, k] |= reached[t - 1, j] and legal[j, k]
                is_possible |= reached[t, k]
        if not is_possible:
            return t
    return -1


@kernel
def fitted_potentials(probabilities: Array, legal: Array, steps: int) -> Array:
    """Those under which the legal sequences give each token these probabilities, or come near to it.

    Sinkhorn's iteration finds each pair's joint distribution as a(j) · legal(j, k) · b(k), and the chain is their
    product over the probabilities of its inner tokens.
    """
    length, count = probabilities.shape
    potentials = np.log(probabilities)
    factors = np.empty((2, count))
    for t in range(length - 1):
        factors[1] = probabilities[t + 1]
        for step in range(2 * steps):
            side = step % 2
            for j in range(count):
                mass = 0.0
                for k in range(count if probabilities[t + side, j] else 0):
                    mass += factors[1 - side, k] * (legal[k, j] if side else legal[j, k])
                factors[side, j] = probabilities[t + side, j] / min(max(mass, _SMALLEST), 1 / _SMALLEST)
        for side in range(2):
            for j in range(count):
                if probabilities[t + side, j]:
                    potentials[t + side, j] += np.log(factors[side, j] / probabilities[t + side, j])
    return potentials


@kernel
def best_given(matrix: FeatureMatrix, chains: Chains, weights: Array, evidence: Array) -> None:
    """`linear.predict.best` for all chains, with the evidence of all their tokens."""
    examples = len(chains.starts) - 1
    most = most_rows(matrix, np.arange(examples))
    table = open_table(matrix, weights)
    work = workspace(chains, most)
    parts = aligned(most, padded(matrix.columns))
    constraints = aligned(most, padded(matrix.columns))
    for i in range(examples):
        rows = count_rows(matrix, i)
        score(matrix, i, min(i + 1, examples - 1), table, 0.0, parts[:rows])
        constrain(chains, i, constraints[:rows])
        combine(parts, 1.0, constraints, 1.0, parts[:rows])
        for token in range(chains.starts[i], chains.starts[i + 1]):
            for k in range(matrix.columns):
                parts[token - chains.starts[i], k] += evidence[token, k]
        decode(chains, i, parts[:rows], work)
