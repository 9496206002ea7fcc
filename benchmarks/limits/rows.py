"""For each kind of case: what dimfold takes, and the least that it could."""

import re
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numba
import scipy.sparse
from numba.core.dispatcher import Dispatcher

from benchmarks import machine
from benchmarks.case import Case, Script
from benchmarks.limits.work import Step, Work
from benchmarks.measure import enter_script, run_once, run_script
from benchmarks.split import wrapped
from dimfold._kernels.pipeline import OPTIONS

MOST_ROUNDS, ROUNDS_SECONDS = 10, 3
SMALL_ENTRIES = 200_000

COUNT_COMPILED = """
import atexit, gc, numba, pathlib

def count():
    ours = [d for d in gc.get_objects() if type(d) is numba.core.registry.CPUDispatcher and "dimfold" in d.__module__]
    pathlib.Path({path!r}).write_text(str(sum(len(d.signatures) for d in ours)))

atexit.register(count)
"""


class Row(NamedTuple):
    ours: float
    least: float
    largest_part: str
    note: str = ""
    unit: str = "s"


def best_in_turns(*runs: Callable[[], float]) -> list[float]:
    """Each returns its seconds."""
    rounds, start = [], time.perf_counter()
    while not rounds or (len(rounds) < MOST_ROUNDS and time.perf_counter() - start < ROUNDS_SECONDS):
        rounds.append([run() for run in runs])
    return [min(times) for times in zip(*rounds, strict=True)]


def best_times(*calls: Callable[[], Any]) -> list[float]:
    return best_in_turns(*(lambda call=call: run_once(call).seconds for call in calls))


def bounded(seconds: float, work: Work, n_threads: int) -> Row:
    parts = work.least(n_threads)
    least, largest = sum(limits.total() for limits in parts.values()), max(parts, key=lambda part: parts[part].total())
    return Row(
        seconds, least, f"{largest} ({parts[largest].most_common(1)[0][0]}), {parts[largest].total() / least:.0%}"
    )


def seconds_in_kernels(call: Callable[[], Any]) -> float:
    """Of the calling thread. The kernels must be compiled already."""
    caller, times = threading.get_ident(), []

    def timed(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = kernel(*arguments, **options)
            times.append((time.perf_counter() - start) * (threading.get_ident() == caller))
            return result

        return run

    def total() -> float:
        times.clear()
        call()
        return sum(times)

    modules = {name.removeprefix("dimfold."): m for name, m in sys.modules.items() if name.startswith("dimfold.")}
    names = [f"{name}.{key}" for name, m in modules.items() for key, f in vars(m).items() if isinstance(f, Dispatcher)]
    with wrapped(dict.fromkeys(names, timed)):
        return best_in_turns(total)[0]


def of_call(case: Case) -> Row:
    data = case.load()
    call, is_file = case.ours(data), isinstance(data, Path)
    work = Work(scipy.sparse.load_npz(data) if is_file else getattr(data, "known", data))
    result = work.count(call)
    if is_file:
        n_bytes = case.passes(result) * data.stat().st_size
        work.steps.append(Step("Reading the page cache", count=n_bytes, rate=cache(partial(machine.file_rate, data))))
    row = bounded(*best_times(call), work, work.n_threads)
    notes = [f"{n_products:.0f} products"] if (n_products := work.passes("Products")) > 1 else []
    if work.n_threads == 1:
        notes.append("one thread")
    if work.X.nnz < SMALL_ENTRIES:
        notes.append(f"{1 - seconds_in_kernels(call) / row.ours:.0%} of the time outside kernels")
    return row._replace(note=", ".join(notes))


def of_threads(case: Case) -> Row:
    work = Work(X := case.load())
    work.count(call := case.ours(X))
    on_two, on_one = best_times(call, case.peers["one thread"](X))
    two, one = bounded(on_two, work, 2), bounded(on_one, work, 1)
    gains = (one.ours / two.ours, one.least / two.least, machine.read_rates(2)[-1] / machine.read_rates(1)[-1])
    return two._replace(
        note="A second core gains dimfold {:.2f}x, the least time {:.2f}x, memory {:.2f}x".format(*gains)
    )


def of_import(case: Case) -> Row:
    ((title, peer),) = case.peers.items()
    ours, least = best_in_turns(*(enter_script(script, None).again for script in (case.ours, peer)))
    code = f"{peer.code}; import sys; print('then', file=sys.stderr); {case.ours.code}"
    log = subprocess.run([sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True)
    rest: Counter[str] = Counter()
    for microseconds, package in re.findall(r"time: +(\d+) \| +\d+ \| +(\w+)", log.stderr.partition("\nthen\n")[2]):
        rest[package] += int(microseconds)
    shares = ", ".join(f"{package} {part / rest.total():.0%}" for package, part in rest.most_common(3))
    return Row(ours, least, f"{title}, 100%", f"The rest is {shares}")


def of_compiling(case: Case) -> Row:
    empty = min(timeit.repeat(lambda: numba.njit(lambda: None, **OPTIONS).compile(()), number=1))
    with tempfile.NamedTemporaryFile("r") as counts:
        script = case.ours._replace(setup=case.ours.setup + COUNT_COMPILED.format(path=counts.name))
        seconds = run_script(script, case.load()).seconds
        n_kernels = int(counts.read())
    first = Script("jit.numba.njit(lambda: None, **jit.OPTIONS).compile(())", "from dimfold._kernels import jit")
    parts = {
        "Starting the compiler": min(run_script(first, None).seconds for _ in range(3)),
        "Empty kernels": (n_kernels - 1) * empty,
    }
    least, largest = sum(parts.values()), max(parts, key=parts.__getitem__)
    return Row(seconds, least, f"{largest}, {parts[largest] / least:.0%}", f"{n_kernels} kernels")


def of_serving(case: Case) -> Row:
    ours, least = run_script(case.ours, None).megabytes, machine.smallest_compilation().megabytes
    return Row(ours, least, "A process that compiles one line, 100%", unit="MB")
