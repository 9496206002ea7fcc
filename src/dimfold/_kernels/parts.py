"""Functions that only kernels call.

``numba.njit`` would optimise each one and make machine code for it, which nothing runs: the caller inlines the function
and does both again.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from dimfold._kernels.pipeline import OPTIONS, KernelCompiler


class _OnlyLinked(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def as_intrinsic(define: Callable[..., Any], like: Callable[..., Any]) -> Any:
    """From ``define(*argument_types) -> (result_type, emit(context, builder, *values))``, with the name of ``like``."""

    def typer(_: Any, *arguments: Any) -> Any:
        result, emit = define(*arguments)
        return result(*arguments), lambda context, builder, _, values: emit(context, builder, *values)

    parameter = inspect.Parameter
    names = ("typing_context", *like.__code__.co_varnames[: like.__code__.co_argcount])
    typer.__signature__ = inspect.Signature([parameter(name, parameter.POSITIONAL_OR_KEYWORD) for name in names])  # type: ignore[attr-defined]
    typer.__name__, typer.__doc__ = like.__name__, like.__doc__
    return intrinsic(typer)


def inlined(function: Callable[..., Any]) -> Any:
    @functools.cache
    def define(*kinds: Any) -> Any:
        flags, target = compiler.Flags(), cpu_target.target_context
        cpu_target.options.parse_as_flags(flags, {**OPTIONS, "nopython": True, "forceinline": True})
        flags.no_compile = flags.no_cpython_wrapper = True
        library = _OnlyLinked(target.codegen(), function.__qualname__)
        part = compiler.compile_extra(
            cpu_target.typing_context, target, function, kinds, None, flags, {}, library, KernelCompiler
        )

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            context.add_linking_libs([library])
            return context.call_internal(builder, part.fndesc, part.signature, values)

        return part.signature.return_type, emit

    return as_intrinsic(define, function)
