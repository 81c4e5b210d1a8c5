"""The families of processors that kernels can be built for ahead of time."""

import functools
from collections.abc import Iterator

_V2 = "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"
# LLVM's name and features for each, the fastest first.
FAMILIES = {
    name: ",".join(f"+{feature}" for feature in features.split())
    for name, features in {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "generic": ""}.items()
}
Target = tuple[str, str, str]  # numba's triple, processor and features


def runnable_on(host: Target) -> Iterator[Target]:
    """Yield the host itself, and then the families that it belongs to."""
    yield host
    triple, _, features = host
    for name, needed in FAMILIES.items():
        if set(filter(None, needed.split(","))) <= set(features.split(",")):
            yield triple, name, needed


@functools.cache
def has_bfloat16() -> bool:
    """Tell whether this processor multiplies matrices of bfloat16 by itself."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return bool(features.get("avx512bf16") or features.get("amx-bf16"))
