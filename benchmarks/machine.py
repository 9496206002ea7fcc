"""The limits of this machine: memory bandwidth, random access and the multiply-add rate, on one thread and on all."""

import time
from collections.abc import Callable

import numpy as np
from llvmlite import binding

from benchmarks.case import Measurement, Script
from benchmarks.measure import run_script
from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import kernel
from dimfold._kernels.threads import default_thread_count, run_parallel

# Eight registers of independent sums hide the latency of a multiply-add on two units.
SUMS = simd.lanes(8 * (8 if binding.get_host_cpu_features().get("avx512f") else 4))
STRIDE = simd.lanes(32)
LINE = simd.lanes(16)  # of float32
N_STEPS = 50_000_000
N_BYTES = 2**30  # far more than any cache


@kernel
def multiply_adds(sums: np.ndarray, factor: float) -> None:
    held = simd.load(sums, 0, SUMS)
    addend = simd.splat(factor, SUMS)
    for _ in range(N_STEPS):
        held = simd.multiply_add(factor, held, addend)
    simd.store(sums, 0, held)


@kernel
def read(values: np.ndarray) -> float:
    sums = simd.splat(0.0, STRIDE)
    for offset in range(0, len(values) - len(STRIDE) + 1, len(STRIDE)):
        sums += simd.load(values, offset, STRIDE)
    return simd.total(sums)


@kernel
def gather_and_scatter(places: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    """All that an entry of a sparse pass must do, with no rows and no values."""
    for place in places:
        simd.store(target, place, simd.load(target, place, LINE) + simd.load(source, place, LINE))


def random_lines(n_bytes: int, n_threads: int) -> tuple[int, Callable[[int], object]]:
    """Each thread reads a table of ``n_bytes`` that all share, and adds to one of its own."""
    source, *targets = (aligned_zeros((n_bytes // 4,), np.float32) for _ in range(n_threads + 1))
    source.fill(1)
    places = len(LINE) * np.random.default_rng(0).integers(len(source) // len(LINE), size=10_000_000, dtype=np.int32)
    return n_threads * len(places), lambda i: gather_and_scatter(places, source, targets[i])


def best_seconds(task: Callable[[int], object], n_threads: int) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        run_parallel(task, n_threads)
        times.append(time.perf_counter() - start)
    return min(times)


def giga_rates(n_threads: int) -> dict[str, float]:
    parts = np.array_split(np.ones(N_BYTES // 8), n_threads)
    amounts_and_tasks = {
        "Read from memory, GB/s": (N_BYTES, lambda i: read(parts[i])),
        "Write to memory, GB/s": (N_BYTES, lambda i: parts[i].fill(2)),
        "Write to newly allocated memory, GB/s": (N_BYTES, lambda i: np.empty_like(parts[i]).fill(2)),
        **{
            f"Gather and scatter a line at random in {size} kB, billions a second": random_lines(1000 * size, n_threads)
            for size in (128, 512, 6400)
        },
        "float64 multiply-adds, billions a second": (
            n_threads * N_STEPS * len(SUMS),
            lambda _: multiply_adds(np.ones(len(SUMS)), 0.5),
        ),
    }
    return {name: amount / best_seconds(task, n_threads) / 1e9 for name, (amount, task) in amounts_and_tasks.items()}


def smallest_compilation() -> Measurement:
    """Of a new process that compiles one line."""
    return run_script(Script("numba.njit(lambda x: x + 1)(1)", "import numba, scipy.sparse"), None)


def main() -> None:
    n_threads = default_thread_count()
    alone, together = giga_rates(1), giga_rates(n_threads)
    print(f"| Limit ({binding.get_host_cpu_name()}) | 1 thread | {n_threads} threads |\n|---|---|---|")
    for name in alone:
        print(f"| {name} | {alone[name]:.3g} | {together[name]:.3g} |")
    seconds, megabytes, *_ = smallest_compilation()
    print(f"| Compile one line in a new process | {seconds:.2f} s, {megabytes:.0f} MB | |")


if __name__ == "__main__":
    main()
