"""EG's rivals: the paper's algorithms as printed, Frank-Wolfe and SMO. They are used as `structeg.optim.EG` is."""

from structeg.solvers.optimizers import SMO, BatchEG, CompactEG, FrankWolfe, OnlineEG, SMOThenEG

__all__ = ["SMO", "BatchEG", "CompactEG", "FrankWolfe", "OnlineEG", "SMOThenEG"]
