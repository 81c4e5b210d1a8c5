"""Layers that put a structure on a network's scores."""

from structeg.nn.crf import CRF, align_labels, word_mask
from structeg.nn.tree import TreeCRF

__all__ = ["CRF", "TreeCRF", "align_labels", "word_mask"]
