"""What training proves. It needs no torch, so that a saved model can give it too."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """The certificate after a pass: `dual` ≤ the optimum ≤ `primal`, and `gap` = (primal − dual) / primal.

    `seconds` covers all passes and certificates, but not reading data, indexing features or compiling. A saved model
    does not keep it, and comparisons leave it out.
    """

    primal: float
    dual: float
    gap: float
    passes: int
    converged: bool
    seconds: float = field(compare=False)
