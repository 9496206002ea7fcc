"""Time and peak memory of one contender. Memory is read from Linux's ``/proc``."""

import ctypes
import math
import os
import re
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from benchmarks.case import Case, Contender, Measurement, Script

# One run of a quicker call would be mostly noise, so a run repeats it for about this long.
QUICK_SECONDS = 0.015


class SelfTimed(NamedTuple):
    """What a call returns if it starts another program, so that the start and the transfer of data do not count."""

    result: Any
    seconds: float
    megabytes: float


class Entrant(NamedTuple):
    """A contender after its first run."""

    first: Measurement
    again: Callable[[], float]
    """The seconds of another run."""


def status_megabytes(status: str, field: str) -> float:
    """A size in the text of ``/proc/<pid>/status``."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def wait_for_idle_threads() -> None:
    """BLAS's threads spin for a while after their last product, and would take cores from the next contender."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return


def run_once(call: Callable[[], Any]) -> SelfTimed:
    wait_for_idle_threads()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_megabytes(Path("/proc/self/status").read_text(), "VmRSS")
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    if isinstance(result, SelfTimed):
        return result
    added = status_megabytes(Path("/proc/self/status").read_text(), "VmHWM") - before
    return SelfTimed(result, seconds_per_call(call) if seconds < QUICK_SECONDS else seconds, added)


def first_run(call: Callable[[], Any]) -> SelfTimed:
    """The run whose memory counts: the heap holds nothing freed, which the call could reuse unseen."""
    ctypes.CDLL(None).malloc_trim(0)
    return run_once(call)


def seconds_per_call(call: Callable[[], Any]) -> float:
    once = timeit.timeit(call, number=1)
    number = math.ceil(1e-4 / once)  # batches long enough for the clock not to matter
    return min(timeit.repeat(call, number=number, repeat=math.ceil(QUICK_SECONDS / (once * number)))) / number


def judged(case: Case, data: Any, run: SelfTimed) -> Measurement:
    error = float(case.error(data, run.result)) if case.error else None
    return Measurement(run.seconds, max(run.megabytes, 0), error, case.passes(run.result) if case.passes else None)


def enter_ours(case: Case, data: Any) -> Entrant:
    if isinstance(case.ours, Script):
        return enter_script(case.ours, data)
    call = case.ours(data)
    call()  # compiles
    return Entrant(judged(case, data, first_run(call)), lambda: run_once(call).seconds)


def enter_peer(case: Case, peer: Contender, data: Any) -> Entrant:
    """Try one BLAS thread and all of them, and keep to the better."""
    if isinstance(peer, Script):
        return enter_script(peer, data)
    call = peer(data)

    def run(how: Callable[[Any], SelfTimed], blas_threads: int | None) -> SelfTimed:
        with threadpool_limits(blas_threads, "blas"):
            return how(call)

    tries = {blas_threads: run(first_run, blas_threads) for blas_threads in (None, 1)}
    better = min(tries, key=lambda blas_threads: tries[blas_threads].seconds)
    return Entrant(judged(case, data, tries[better]), lambda: run(run_once, better).seconds)


def script_source(script: Script, data: Any) -> tuple[str, str]:
    """The statement and the set-up, as ``timeit`` and asv take them."""
    # timeit turns the collector off, and the compiler's garbage would then pile up as in no real process.
    setup = f"import gc; gc.enable()\ndata = {str(data)!r}\n"
    if script.empty_cache:
        setup += (
            "import atexit, os, shutil, tempfile\n"
            "os.environ['NUMBA_CACHE_DIR'] = tempfile.mkdtemp()\n"
            "atexit.register(shutil.rmtree, os.environ['NUMBA_CACHE_DIR'])\n"
        )
    return script.code, setup + script.setup


def run_script(script: Script, data: Any) -> Measurement:
    code, setup = script_source(script, data)
    program = (
        f"import timeit; seconds = timeit.timeit({code!r}, {setup!r}, number=1); "
        "print(open('/proc/self/status').read(), seconds)"
    )
    # An installed package has its bytecode, so a checkout may write its own.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    return Measurement(float(output.split()[-1]), status_megabytes(output, "VmHWM"))


def enter_script(script: Script, data: Any) -> Entrant:
    if not script.empty_cache:
        run_script(script, data)  # fills the cache
    return Entrant(run_script(script, data), lambda: run_script(script, data).seconds)
