"""The asv suite: every case of ours, without the peers. A case that lacks its data is skipped."""

import contextlib
import multiprocessing
from typing import ClassVar

from benchmarks import measure
from benchmarks.case import Script
from benchmarks.cases import all_cases
from benchmarks.workloads import Unavailable

CASES = all_cases()
SCRIPTS = [name for name, case in CASES.items() if isinstance(case.ours, Script)]
CALLS = [name for name in CASES if name not in SCRIPTS]


class _Benchmark:
    param_names: ClassVar = ["case"]
    timeout = 600
    repeat = (3, 10, 3.0)  # at least 3 samples, then up to 10 within 3 seconds


class _Call(_Benchmark):
    def setup(self, name: str) -> None:
        self.case = CASES[name]
        self.data = self.case.load()
        self.call = self.case.ours(self.data)


class Speed(_Call):
    params = CALLS

    def time_call(self, _: str) -> None:
        self.call()


class Memory(_Call):
    params = CALLS

    def setup(self, name: str) -> None:
        # The peak includes set-up, so another process generates the input and fills the compile cache.
        child = multiprocessing.get_context("fork").Process(target=self._rehearse, args=[name])
        child.start()
        child.join()
        super().setup(name)

    def _rehearse(self, name: str) -> None:
        with contextlib.suppress(Unavailable):
            super().setup(name)
            self.call()

    def peakmem_process(self, _: str) -> None:
        self.call()


class Accuracy(_Call):
    params: ClassVar = [name for name in CALLS if CASES[name].error]
    unit = "error"

    def track_error(self, _: str) -> float:
        return float(self.case.error(self.data, self.call()))


class Work(_Call):
    params: ClassVar = [name for name in CALLS if CASES[name].passes]
    unit = "passes"

    def track_passes(self, _: str) -> int:
        return int(self.case.passes(self.call()))


class NewProcess(_Benchmark):
    params = SCRIPTS

    def setup(self, name: str) -> None:
        self.script, self.data = CASES[name].ours, CASES[name].load()

    def timeraw_script(self, _: str) -> tuple[str, str]:
        return measure.script_source(self.script, self.data)

    def track_peak_memory(self, _: str) -> float:
        return measure.run_script(self.script, self.data).megabytes * 1e6

    track_peak_memory.unit = "bytes"
