"""The kernels of spanning trees on a padded batch of arcs."""

from structeg.structures.arcs.batches import batch_kernels
from structeg.structures.spanning import cpu

marginals, walks = batch_kernels(cpu, __name__)
