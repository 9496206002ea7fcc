"""The thread pool, and BLAS's threads.

Kernels are serial and run on plain Python threads. Unlike Numba's ``parallel=True``, that survives fork and concurrent
callers, and Ctrl-C gets through between blocks.
"""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import threadpoolctl

T = TypeVar("T")

_QUICK_SIZE = 300_000  # entries of a dense matrix to decompose


@functools.cache
def _granted_cpus() -> int:
    import loky

    return int(loky.cpu_count())


def default_thread_count() -> int:
    """The CPUs granted to this process, capped by ``OMP_NUM_THREADS`` and ``NUMBA_NUM_THREADS``."""
    caps = (os.environ.get(name, "").partition(",")[0].strip() for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    return min([_granted_cpus(), *(int(cap) for cap in caps if cap.isdecimal() and int(cap) > 0)])


class _Task(Generic[T]):
    """A call that runs once, on the first thread to claim it."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._unclaimed = [function]
        self._running = threading.Lock()
        self._running.acquire()
        self._error: BaseException | None = None

    def _claim(self) -> Callable[[], T] | None:
        try:
            return self._unclaimed.pop()
        except IndexError:
            return None

    def run(self) -> None:
        if function := self._claim():
            try:
                self._value = function()
            except BaseException as error:
                self._error = error
            finally:
                del function  # an idle worker must not keep the caller's arrays alive
                self._running.release()

    def cancel(self) -> None:
        """Return once the call has ended, or can no longer start."""
        if self._claim():
            self._running.release()
        with self._running:
            pass

    def result(self) -> T:
        with self._running:
            if self._error is not None:
                raise self._error
            return self.__dict__.pop("_value")


class _Process:
    """What all calls in this process share. A forked child starts afresh: it inherits none of the threads."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.tasks: queue.SimpleQueue[_Task[Any]] = queue.SimpleQueue()
        self.n_workers = 0
        self.n_blas_users = 0
        self.blas_threads: list[int] = []  # the caller's settings, while they are overridden

    def submit(self, tasks: list[_Task[T]]) -> None:
        with self.lock:
            while self.n_workers < len(tasks):
                threading.Thread(target=self._work, name="dimfold", daemon=True).start()
                self.n_workers += 1
        for task in tasks:
            self.tasks.put(task)

    def _work(self) -> None:
        while True:
            self.tasks.get().run()


_process = _Process()


def _after_fork() -> None:
    global _process
    if _process.blas_threads:
        _set_blas_threads(_process.blas_threads)
    _process = _Process()
    _granted_cpus.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_parallel(function: Callable[[int], T], count: int, on_error: Callable[[], object] = lambda: None) -> list[T]:
    """Return ``[function(0), ..., function(count - 1)]``, computed at the same time.

    The caller takes any part that no worker has started, so a busy pool never blocks it. After an error or Ctrl-C,
    ``on_error`` tells the running parts to stop, and none outlives this call.
    """
    if count == 1:
        return [function(0)]
    tasks = [_Task(functools.partial(function, part)) for part in range(1, count)]
    try:
        _process.submit(tasks)
        results = [function(0)]
        for task in tasks:
            task.run()
            results.append(task.result())
        return results
    except BaseException:
        on_error()
        for task in tasks:
            task.cancel()
        raise


def run_interruptibly(function: Callable[[np.ndarray], T], matrix: np.ndarray) -> T:
    """``function(matrix)``, aside if it is large, so that Ctrl-C gets through. An abandoned call ends by itself."""
    if matrix.size <= _QUICK_SIZE:
        return function(matrix)
    task = _Task(functools.partial(function, matrix))
    threading.Thread(target=task.run, name="dimfold", daemon=True).start()
    return task.result()


@functools.cache
def _blas_libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _set_blas_threads(counts: list[int]) -> None:
    for library, count in zip(_blas_libraries(), counts, strict=True):
        # Recent threadpoolctl ignores every thread but the first that sets OpenBLAS's limit. Here any thread must.
        getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """Hold NumPy's BLAS to one thread: its own would spin against the pool. The last caller out restores it."""
    process = _process
    with process.lock:
        if process.n_blas_users == 0:
            process.blas_threads = [library.get_num_threads() for library in _blas_libraries()]
            _set_blas_threads([1] * len(process.blas_threads))
        process.n_blas_users += 1
    try:
        yield
    finally:
        with process.lock:
            process.n_blas_users -= 1
            if process.n_blas_users == 0:
                _set_blas_threads(process.blas_threads)
                process.blas_threads = []
