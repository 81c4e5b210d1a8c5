"""What incomplete labels say about one example. It needs no torch."""

from typing import NamedTuple

from structeg.arrays import Array

REQUIRED = 1e4  # The evidence for a part that must be there, where ruling the others out would not ensure that.


class Evidence(NamedTuple):
    """Evidence has two arrays over the first of the structure's potentials, without padding."""

    scores: Array  # 0 for what is allowed, −inf for what is ruled out, a log-probability, or `REQUIRED`
    costs: Array  # for the margin. What may be right costs nothing.
    is_fixed: bool = False  # whether the gold is the marginals under these scores alone, whatever the model believes
