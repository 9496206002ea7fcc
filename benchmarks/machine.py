"""The limits of this machine: bandwidth, random access and the multiply-add rate, on one thread and on all."""

import itertools
import math
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding

from benchmarks.case import Measurement, Script
from benchmarks.measure import run_script
from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import kernel, read_only
from dimfold._kernels.threads import default_thread_count, run_parallel

# Eight registers of independent sums hide the latency of a multiply-add on two units.
SUMS = simd.lanes(8 * (8 if binding.get_host_cpu_features().get("avx512f") else 4))
STRIDE = simd.lanes(32)
LINE = 16  # numbers of four bytes
N_STEPS = 50_000_000
N_BYTES = 2**30  # far more than any cache
N_ENTRIES = 4_000_000  # for each thread of a bare loop


@kernel
def multiply_adds(sums: np.ndarray, factor: float, n_steps: int) -> None:
    held = simd.load(sums, 0, SUMS)
    addend = simd.splat(factor, SUMS)
    for _ in range(n_steps):
        held = simd.multiply_add(factor, held, addend)
    simd.store(sums, 0, held)


@kernel
def read(values: np.ndarray, repeats: int) -> float:
    sums = simd.splat(0.0, STRIDE)
    for _ in range(repeats):
        for offset in range(0, len(values) - len(STRIDE) + 1, len(STRIDE)):
            sums += simd.load(values, offset, STRIDE)
    return simd.total(sums)


@kernel
def visit_rows(indices: np.ndarray, source: Any, target: Any, row: Any, like: Any, ahead: int, repeats: int) -> int:
    """All that an entry of a sparse pass must do: read a row of ``source``, add to one of ``target``, or both."""
    total = simd.convert(simd.lane_numbers(like), np.int32)  # integers, so that no sum waits for the last
    for _ in range(repeats):
        for entry in range(len(indices) - ahead):
            at = np.intp(indices[np.uintp(entry)]) * len(row)
            if ahead:
                coming = np.intp(indices[np.uintp(entry + ahead)]) * len(row)
                for lane in range(0, len(row), LINE):
                    if source is not None:
                        simd.prefetch(source, coming + lane)
                    if target is not None:
                        simd.prefetch(target, coming + lane)
            for lane in range(0, len(row), len(like)):
                if source is not None:
                    total += simd.load(source, at + lane, like)
                if target is not None:
                    simd.store(target, at + lane, simd.load(target, at + lane, like) + total)
    return simd.total(total)


def best_seconds(task: Callable[[int], object], n_threads: int, n_runs: int = 5) -> float:
    times = []
    for _ in range(n_runs):
        start = time.perf_counter()
        run_parallel(task, n_threads)
        times.append(time.perf_counter() - start)
    return min(times)


def ones(n_numbers: int, dtype: Any) -> np.ndarray:
    array = aligned_zeros((n_numbers,), dtype)
    array.fill(1)
    return array


def entry_rate(indices: np.ndarray, row_bytes: int, gathers: bool, scatters: bool, n_threads: int) -> float:
    """Entries a second of ``visit_rows`` at its best. Each thread adds to a table of its own."""
    like = simd.lanes(min(LINE, 1 << (row_bytes // 4).bit_length() - 1))
    row = simd.lanes(row_bytes // 4 // len(like) * len(like))
    n_entries = N_ENTRIES // min(4, math.ceil(len(row) / LINE))
    shares = [read_only(share[:n_entries]) for share in np.array_split(indices, n_threads)]
    repeats, size = n_entries // len(shares[0]), (int(indices.max()) + 1) * len(row)
    source, targets = ones(size, np.int32), [ones(2 * size, np.int32) for _ in shares if scatters]

    def least(arguments: Callable[[int], tuple[Any, Any, Any]]) -> float:
        """Of a thread, they are its indices, the table to read and the one to add to."""
        of_threads = [arguments(thread) for thread in range(n_threads)]

        def seconds(ahead: int) -> float:
            taken = best_seconds(lambda i: visit_rows(*of_threads[i], row, like, ahead, repeats), n_threads, 3)
            return taken / (repeats * sum(len(share) - ahead for share in shares))

        return min(seconds(ahead) for ahead in (0, 16, 64) if ahead < len(shares[-1]) / 10)

    # Apart, each of the two tables has the cache to itself.
    gathering = least(lambda i: (shares[i], source, None)) if gathers else 0
    apart = gathering + (least(lambda i: (shares[i], None, targets[i])) if scatters else 0)
    if not (gathers and scatters):
        return 1 / apart
    together = least(lambda i: (shares[i], source, targets[i]))
    interleaved = least(lambda i: (read_only(2 * shares[i]), targets[i][len(row) :], targets[i]))
    return 1 / min(apart, together, interleaved)


def cache_bytes(n_threads: int) -> list[int]:
    """What each level of data cache holds for that many cores. Only the last is taken to be shared."""
    levels = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
    sizes = [(level / "size").read_text() for level in levels if "Instruction" not in (level / "type").read_text()]
    *own, shared = [1024 * int(size.strip("K\n")) for size in sizes] or [2**15, 2**20, 2**25]
    return [*(n_threads * size for size in own), shared]


@cache
def read_rates(n_threads: int) -> list[float]:
    """Bytes a second from each level of cache, and last from memory."""

    def rate(n_bytes: int) -> float:
        parts = [ones(n_bytes // 8 // n_threads, np.float64) for _ in range(n_threads)]
        repeats = math.ceil(N_BYTES / n_bytes)
        return repeats * n_bytes / best_seconds(lambda i: read(parts[i], repeats), n_threads)

    sizes = cache_bytes(n_threads)
    inside = [min(size // 2, 4 * nearer) for nearer, size in itertools.pairwise(sizes[:1] + sizes)]
    return [rate(n_bytes) for n_bytes in (*inside, N_BYTES)]


@cache
def read_rate(footprint: int, n_threads: int) -> float:
    """The most bytes a second from data of that size: every cache is taken to be full of it."""
    held = itertools.accumulate(cache_bytes(n_threads), initial=0)
    return 1 / max((1 - nearer / footprint) / rate for nearer, rate in zip(held, read_rates(n_threads), strict=True))


def write_rate(n_threads: int) -> float:
    parts = np.array_split(np.ones(N_BYTES // 8), n_threads)
    return N_BYTES / best_seconds(lambda i: parts[i].fill(2), n_threads)


@cache
def new_page_rate(n_threads: int) -> float:
    """Bytes a second that the system clears, as their pages are first touched."""
    return N_BYTES / best_seconds(lambda _: np.empty(N_BYTES // n_threads, np.uint8)[::4096].fill(1), n_threads)


def file_rate(path: Path, n_threads: int) -> float:
    """Bytes a second from the page cache, into a buffer that stays in a core's cache."""
    step = 2**18
    shares = np.array_split(np.arange(0, path.stat().st_size, step), n_threads)

    def task(i: int) -> None:
        buffer = bytearray(step)
        with open(path, "rb", buffering=0) as file:
            for offset in shares[i].tolist():
                os.preadv(file.fileno(), [buffer], offset)

    return path.stat().st_size / best_seconds(task, n_threads)


@cache
def multiply_add_rate(n_threads: int) -> float:
    """In float64."""
    seconds = best_seconds(lambda _: multiply_adds(np.ones(len(SUMS)), 0.5, N_STEPS), n_threads)
    return n_threads * N_STEPS * len(SUMS) / seconds


def rates(n_threads: int) -> dict[str, float]:
    def random_lines(kilobytes: int) -> float:
        indices = np.random.default_rng(0).integers(1000 * kilobytes // 64, size=n_threads * N_ENTRIES, dtype=np.int32)
        return entry_rate(indices, 64, True, True, n_threads)

    *from_caches, from_memory = read_rates(n_threads)
    return {
        **{f"Read from the level {level} cache, GB/s": rate for level, rate in enumerate(from_caches, 1)},
        "Read from memory, GB/s": from_memory,
        "Write to memory, GB/s": write_rate(n_threads),
        "Touch newly allocated memory, GB/s": new_page_rate(n_threads),
        **{
            f"Gather and scatter a line at random in {size} kB, billions a second": random_lines(size)
            for size in (128, 512, 6400)
        },
        "float64 multiply-adds, billions a second": multiply_add_rate(n_threads),
    }


def smallest_compilation() -> Measurement:
    """Of a new process that compiles one line."""
    return run_script(Script("numba.njit(lambda x: x + 1)(1)", "import numba, scipy.sparse"), None)


def main() -> None:
    n_threads = default_thread_count()
    alone, together = rates(1), rates(n_threads)
    print(f"| Limit ({binding.get_host_cpu_name()}) | 1 thread | {n_threads} threads |\n|---|---|---|")
    for name in alone:
        print(f"| {name} | {alone[name] / 1e9:.3g} | {together[name] / 1e9:.3g} |")
    seconds, megabytes, *_ = smallest_compilation()
    print(f"| Compile one line in a new process | {seconds:.2f} s, {megabytes:.0f} MB | |")


if __name__ == "__main__":
    main()
