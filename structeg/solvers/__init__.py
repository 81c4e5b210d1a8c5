"""The fused sweep, and EG's rivals: the paper's algorithms as printed, Frank-Wolfe and SMO."""
