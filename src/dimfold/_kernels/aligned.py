"""Arrays that start on a cache line, so that no SIMD vector straddles two."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

CACHE_LINE = 64
CACHE_BYTES = 1_000_000
"""Arrays beyond this size do not stay in a core's own cache."""


def _aligned(allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    raw = allocate(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % CACHE_LINE)


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    return _aligned(np.empty, shape, dtype)


def aligned_copy(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    copy = aligned_empty(array.shape, dtype or array.dtype)
    copy[...] = array
    return copy


def padded(block: np.ndarray, width: int) -> np.ndarray:
    """With columns of zeros up to ``width``. It is copied only if it needs any."""
    if block.shape[1] == width:
        return block
    wider = aligned_zeros((len(block), width), block.dtype)
    wider[:, : block.shape[1]] = block
    return wider
