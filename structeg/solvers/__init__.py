"""EG's rivals: the paper's algorithms as printed, Frank-Wolfe and SMO. They are used as `structeg.optim.EG` is."""

from structeg.solvers.frank_wolfe import FrankWolfe
from structeg.solvers.printed import BatchEG, CompactEG, OnlineEG
from structeg.solvers.smo import SMO, SMOThenEG

__all__ = ["SMO", "BatchEG", "CompactEG", "FrankWolfe", "OnlineEG", "SMOThenEG"]
