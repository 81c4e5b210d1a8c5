"""Layers that put a structure on a network's scores."""

from structeg.nn.crf import CRF, align_labels, word_mask
from structeg.nn.sparse import SparseLinear
from structeg.nn.tree import TreeCRF

__all__ = ["CRF", "SparseLinear", "TreeCRF", "align_labels", "word_mask"]
