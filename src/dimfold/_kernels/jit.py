"""The one decorator that compiles dimfold's kernels.

A kernel is serial, releases the GIL and cannot allocate: its caller hands it every array. So all memory is accounted
for in Python, and a cached kernel loads without starting Numba's compiler or its runtime. There is no fast-math: a
kernel that wants fused or reordered arithmetic spells it out with ``simd``. A kernel is a module-level function, and
what it calls is defined in its own folder or in this one, because those are the files that the cache watches.
"""

import os
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from dimfold._kernels.cache import KernelCache
from dimfold._kernels.parts import inlined
from dimfold._kernels.pipeline import OPTIONS, KernelCompiler

# A child that was forked while another thread compiled would wait for the compiler for ever, so fork waits instead.
if hasattr(os, "register_at_fork"):
    _unlock = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_unlock, after_in_child=_unlock)


def kernel(function: Callable[..., Any] | None = None, /, *, inline: bool = False) -> Any:
    """Compile ``function`` at its first call. ``inline=True`` marks a part of other kernels, not for Python."""
    if function is None:
        return lambda function: kernel(function, inline=inline)
    if inline:
        return inlined(function)
    dispatcher = numba.njit(function, pipeline_class=KernelCompiler, **OPTIONS)
    dispatcher._cache = KernelCache(function)
    return dispatcher


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written. Numba compiles once for these and once for writable arrays, so inputs use it."""
    view = array.view(np.ndarray)
    view.setflags(False)  # type: ignore[call-arg]  # write=False would take as long as all the rest
    return view
