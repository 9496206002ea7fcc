"""The rule that makes singular vectors and eigenvectors unique."""

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._operators.rank_one import in_parts
from dimfold._spectral import tall

# Entries this close to the largest count as tied, so that rounding cannot move the choice from one to another.
_TIE = 1e-3
_RUN = 256


@kernel(inline=True)
def _square(number: complex) -> float:
    return number.real * number.real + number.imag * number.imag


@kernel
def _find_peaks(vectors: np.ndarray, peaks: np.ndarray) -> None:
    """``peaks[r]`` takes the largest squares in run r of the rows, so that only one run a column is read again."""
    for row in range(len(vectors)):
        entries, peak = vectors[row], peaks[row // _RUN]
        for column in range(len(peak)):
            size = _square(entries[column])
            peak[column] = size if size > peak[column] else peak[column]


@kernel
def _find_signs(vectors: np.ndarray, peaks: np.ndarray, signs: np.ndarray) -> None:
    for column in range(len(signs)):
        threshold = 0.0
        for run in range(len(peaks)):
            threshold = max(threshold, (1 - _TIE) ** 2 * peaks[run, column])
        row = 0
        while peaks[row // _RUN, column] < threshold:
            row += _RUN
        while _square(vectors[row, column]) < threshold:
            row += 1
        leader = vectors[row, column]
        signs[column] = simd.conjugate(leader) / abs(leader) if leader != 0 else 1


def fix_signs(vectors: np.ndarray, *others: np.ndarray | None, job: Job | None = None) -> None:
    """In place, make each column's first entry within a thousandth of its largest positive. ``others`` follow suit."""
    n_rows, n_columns = vectors.shape
    signs = np.empty(n_columns, vectors.dtype)
    job, rows = job or Job(n_threads=1), np.ascontiguousarray(vectors)
    peaks = np.zeros((-(-n_rows // _RUN), n_columns))
    in_parts(job, peaks, lambda runs: _find_peaks(rows[runs.start * _RUN : runs.stop * _RUN], peaks[runs]), _RUN)
    _find_signs(rows, peaks, signs)
    for array in (vectors, *others):
        if array is not None:
            tall.multiply_columns(job, array, signs)
