"""The threads, memory and progress bar of one public call."""

import contextlib
import math
from typing import Any, Self, TypeVar

import numpy as np

from dimfold._arguments import check_flag, check_integer
from dimfold._kernels.memory import available_memory, format_size, parse_size
from dimfold._kernels.threads import default_thread_count, serial_blas
from dimfold._lazy import lazy_property

T = TypeVar("T")

# Asking the system how much is free takes longer than a small job does, so this much is taken for granted.
ALWAYS_AVAILABLE = 16_000_000
# Waking a thread costs about as much as this many entries of a sparse product.
_WORK_PER_THREAD = 60_000
# Each thread also holds the GIL for this long, one after another, so the best count grows as the root of the work.
_PYTHON_PER_THREAD = 15_000


class _Holding:
    """A class, because a generator would take three times as long to enter and leave."""

    def __init__(self, job: "Job", n_bytes: float, purpose: str) -> None:
        self._job, self._n_bytes, self._purpose = job, n_bytes, purpose

    def __enter__(self) -> None:
        self._job.hold(self._n_bytes, self._purpose)

    def __exit__(self, *_: object) -> None:
        self._job._held -= int(self._n_bytes)


class Job:
    """Use as ``with Job(...) as job``. Whatever is entered on it, such as a scratch file, closes with it."""

    def __init__(self, n_threads: Any = None, max_memory: Any = None, progress: Any = False) -> None:
        self._n_threads = None if n_threads is None else check_integer("n_threads", n_threads)
        self.given_memory = None if max_memory is None else parse_size(max_memory)
        self.shows_progress = check_flag("progress", progress)
        self._bar: Any = None
        self._held = 0
        # Of what is held, buffers that would grow with max_memory: their bytes, and their share of it.
        self.reserved, self.reserved_share = 0, 0.0
        self.is_iterating = False
        """Many more passes over the matrix are likely."""
        self._holds_blas = False
        self._entered: contextlib.ExitStack | None = None  # most small jobs enter nothing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._entered is not None:
            self._entered.__exit__(*error)

    def enter_context(self, context: contextlib.AbstractContextManager[T]) -> T:
        self._entered = self._entered or contextlib.ExitStack()
        return self._entered.enter_context(context)

    @lazy_property
    def n_threads(self) -> int:
        return self._n_threads or default_thread_count()

    def threads_for(self, work: float) -> int:
        """How many threads ``work`` deserves, in units of about a nanosecond."""
        if work < 2 * _WORK_PER_THREAD:
            return 1
        return int(min(work / _WORK_PER_THREAD, math.sqrt(work / _PYTHON_PER_THREAD), self.n_threads))

    def use_blas(self) -> None:
        """Call before any dense product: it keeps BLAS to one thread until the job ends."""
        if not self._holds_blas:
            self._holds_blas = True
            self.enter_context(serial_blas())

    @lazy_property
    def max_memory(self) -> int:
        return self.given_memory or max(available_memory() // 2, ALWAYS_AVAILABLE)

    def room(self, wanted: float) -> int:
        """The bytes of ``max_memory`` that nothing holds, but at most ``wanted``."""
        return int(wanted if self.fits(wanted) else self.max_memory - self._held)

    def fits(self, n_bytes: float) -> bool:
        if self.given_memory is None and self._held + n_bytes <= ALWAYS_AVAILABLE:
            return True
        return n_bytes < self.max_memory - self._held + 1  # a fraction of a byte does not count

    def require(self, n_bytes: float, purpose: str) -> None:
        """Raise ``MemoryError`` unless ``n_bytes`` more fit. ``purpose`` is the subject of the message."""
        if not self.fits(n_bytes):
            origin = "" if self.given_memory else ", half of the memory that is free"
            needed = self._held + n_bytes
            needed = max(needed, (needed - self.reserved) / (1 - self.reserved_share))
            raise MemoryError(
                f"{purpose} needs max_memory of at least {format_size(needed)}, "
                f"but it is {format_size(self.max_memory)}{origin}."
            )

    def holding(self, n_bytes: float, purpose: str) -> contextlib.AbstractContextManager[None]:
        """Count ``n_bytes`` of working arrays against ``max_memory`` for a while."""
        return _Holding(self, n_bytes, purpose)

    def hold(self, n_bytes: float, purpose: str) -> None:
        """Count ``n_bytes`` of working arrays against ``max_memory`` until the job ends."""
        self.require(n_bytes, purpose)
        self._held += int(n_bytes)

    def check_result(self, shape: tuple[int, ...], dtype: Any) -> None:
        """Refuse a result that cannot fit. ``max_memory`` does not bound it, but the machine does."""
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if n_bytes > ALWAYS_AVAILABLE and n_bytes > (available := available_memory()):
            raise MemoryError(
                f"The result, of shape {shape}, needs {format_size(n_bytes)}, but only {format_size(available)} is "
                "free. Ask for less at a time, or pass a memory map where the method takes out=."
            )

    def new_result(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        self.check_result(shape, dtype)
        return np.empty(shape, dtype)

    def _progress_bar(self) -> Any:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = self.enter_context(tqdm(desc="dimfold", unit=" rows", unit_scale=True, miniters=1))
        return self._bar

    def start_pass(self, n_rows: int) -> None:
        if self.shows_progress:
            bar = self._progress_bar()
            bar.total = bar.n + n_rows

    def advance(self, n_rows: int) -> None:
        """Count rows of the current pass as done. Any thread may call it."""
        if self._bar is not None:
            with self._bar.get_lock():
                self._bar.update(n_rows)

    def report(self, status: str) -> None:
        """Show a solver's state beside the bar."""
        if self.shows_progress:
            bar = self._progress_bar()
            bar.set_postfix_str(status, refresh=False)
            bar.update(0) if bar.total else bar.refresh()
