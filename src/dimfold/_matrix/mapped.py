"""The caller's memory maps. Pages that have been touched count as memory until they are handed back."""

import contextlib
import mmap
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels.job import Job
from dimfold._matrix.blocks import Block, slice_rows

# Touching a page can map its neighbours, up to a huge page's worth.
HUGE_PAGE = 1 << 21
_MOST_OUTPUT_AT_ONCE = 4 * HUGE_PAGE


def shared_map(array: Any) -> mmap.mmap | None:
    """The file mapping behind ``array``, if its pages can be dropped: those of a copy-on-write map cannot."""
    while isinstance(array, np.ndarray) and (base := array.base) is not None:
        if isinstance(base, mmap.mmap) and isinstance(array, np.memmap):
            return base if array.mode != "c" and hasattr(mmap, "MADV_DONTNEED") else None
        array = base
    return None


def drop_pages(mapping: mmap.mmap, part: np.ndarray) -> None:
    """Hand back the pages under ``part``. What was written to them stays in the file."""
    if part.size:
        origin = np.frombuffer(mapping, np.uint8, 1).ctypes.data
        low, high = np.lib.array_utils.byte_bounds(part)
        start = max(0, low - origin - HUGE_PAGE) // mmap.PAGESIZE * mmap.PAGESIZE
        with contextlib.suppress(OSError):  # the caller has locked them
            mapping.madvise(mmap.MADV_DONTNEED, start, high + HUGE_PAGE - origin - start)


def _fill_and_drop(
    function: Callable[..., object], mapping: mmap.mmap, step: int, out: np.ndarray, block: Block, row: int, *sides: Any
) -> None:
    for first in range(0, len(out), step):
        end = min(first + step, len(out))
        function(out[first:end], slice_rows(block, first, end), row + first, *[side[first:end] for side in sides])
        drop_pages(mapping, out[first:end])


def dropping_pages(function: Callable[..., object], out: Any, job: Job) -> Callable[..., object]:
    """A block function for ``map`` that leaves none of a large memory-mapped ``out`` resident."""
    mapping = shared_map(out)
    if mapping is None:
        return function
    n_shares = 4 * job.n_threads
    at_once = job.room(n_shares * _MOST_OUTPUT_AT_ONCE) // n_shares
    if out.nbytes <= at_once:
        return function
    return partial(_fill_and_drop, function, mapping, max(1, at_once * len(out) // out.nbytes))
