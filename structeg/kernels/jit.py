"""How kernels are compiled, and a clock that stands still while they compile.

Through its private parts, numba optimises each kernel only once. That saves two fifths of the time to compile.
"""

import functools
import gc
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import compiler, event
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing import templates

from structeg.kernels.cache import KernelCache, Signature

Function = TypeVar("Function", bound=Callable[..., object])

KERNELS: list[Any] = []  # numba's dispatchers, of all the modules that have been imported

# Full fastmath would assume that no value is infinite.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nsz"}, "no_cfunc_wrapper": True}


class _Unlinked(JITCodeLibrary):
    """This library keeps its code as LLVM IR until a kernel links it in.

    numba would optimise and assemble a function again at every level of the calls that lead to it, which more than
    doubles the time that the first run takes.
    """

    def _optimize_functions(self, module: object) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _OptimisedOnce(JITCodeLibrary):
    """This library optimises once. numba would thrice, to prune reference counts that helpers do not have."""

    def _optimize_functions(self, module: object) -> None:
        pass

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr and "8structeg" in function.name:
                function.linkage = "internal"  # so that a helper with one caller is not compiled twice
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _KernelCompiler(compiler.Compiler):
    def __init__(self, typing: object, target: BaseContext, library: object, *rest: object) -> None:
        once = _OptimisedOnce(target.codegen(), "kernel")
        once.enable_object_caching()
        super().__init__(typing, target, once, *rest)


def _internal(function: Function, if_none: types.Type | None = None, **options: bool) -> Function:
    """Let kernels call a function by position. It is compiled once for each tuple of argument types.

    With `if_none`, a call whose first argument is None compiles to nothing, and gives the zero of that type.
    """

    def is_absent(kinds: Signature) -> bool:
        return if_none is not None and kinds[0] == types.none

    @functools.cache
    def compiled(kinds: Signature) -> compiler.CompileResult:
        flags = cpu_target.options.parse_as_flags(compiler.Flags(), _OPTIONS | options | {"nopython": True})
        flags.no_compile = flags.no_cpython_wrapper = True
        context = cpu_target.target_context
        library = _Unlinked(context.codegen(), function.__name__)
        return compiler.compile_extra(cpu_target.typing_context, context, function, kinds, None, flags, {}, library)

    def call(
        context: BaseContext, builder: ir.IRBuilder, signature: templates.Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        if is_absent(signature.args):
            return context.get_constant_null(if_none)
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, kinds: Signature, keywords: object) -> templates.Signature:
            if is_absent(kinds):
                return templates.signature(if_none, *map(types.unliteral, kinds))
            return compiled(tuple(map(types.unliteral, kinds))).signature

    templates.infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(call)
    return function


def helper(function: Function) -> Function:
    """Let kernels call a function that counts no references. It must not allocate or return an array."""
    return _internal(function, _nrt=False)


def inline(function: Function) -> Function:
    """Make a helper that is small enough to be copied into its callers."""
    return _internal(function, _nrt=False, forceinline=True)


def allocating(function: Function) -> Function:
    """Let kernels call a function that may allocate and return arrays."""
    return _internal(function, _nrt=True)


def optional_helper(function: Function) -> Function:
    """Make a helper that gives a number, or 0 if its first argument is None. Then it costs no time to compile."""
    return _internal(function, types.float64, _nrt=False)


def optional_allocating(function: Function) -> Function:
    """Make an allocating function that gives None, and costs no time to compile, if its first argument is None."""
    return _internal(function, types.none, _nrt=True)


def kernel(function: Function, nogil: bool = True) -> Function:
    """Compile a function that Python calls, and keep the result on disk where a folder is writable."""
    compiled = numba.njit(_nrt=True, pipeline_class=_KernelCompiler, **_OPTIONS | {"nogil": nogil})(function)
    compiled._cache = KernelCache(function)
    KERNELS.append(compiled)
    return compiled


def kernel_with_gil(function: Function) -> Function:
    """Compile a kernel that reads Python's objects, and so must hold the GIL."""
    return kernel(function, nogil=False)


class _CompileWatch(event.Listener):
    """This listener adds up the time that numba spends on compiling, and says once that it has begun."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.depth = 0
        self.announced = False

    def on_start(self, happening: event.Event) -> None:
        if not self.announced and happening.data["dispatcher"].py_func.__module__.startswith("structeg."):
            self.announced = True
            logging.getLogger("structeg").info("compiling kernels for this machine; later runs reuse them")
        self.depth += 1
        if self.depth == 1:
            self.began = time.perf_counter()
            self.was_collecting = gc.isenabled()
            gc.disable()  # The compiler makes so many objects that the collector would walk all of torch's many times.

    def on_end(self, happening: event.Event) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.seconds += time.perf_counter() - self.began
            if self.was_collecting:
                gc.enable()


_WATCH = _CompileWatch()
event.register("numba:compile", _WATCH)


def clock() -> float:
    """Return seconds from an arbitrary origin, without the time spent compiling."""
    return time.perf_counter() - _WATCH.seconds
