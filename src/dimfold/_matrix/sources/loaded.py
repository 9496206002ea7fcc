"""Sources that their library can only read whole."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dimfold._kernels.jit import read_only
from dimfold._kernels.job import Job
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.rows import Form, Reader, Rows, count_stored, csr_rows, pieces, size_in_bytes

# A file that needs less is read when it is opened, so that its faults are reported there.
_READ_AT_ONCE = 1_000_000


class Content(NamedTuple):
    rows: Rows
    columns: np.ndarray | None = None


class Loaded(Source):
    """``load(job)`` takes about ``peak`` bytes. It runs at the first use, when ``max_memory`` is known, and once."""

    def __init__(self, file: Any, load: Callable[[Job], Content], peak: int, shape: tuple[int, int] | None = None):
        self.file, self._load, self._peak, self._shape = file, load, peak, shape
        self._content: Content | None = None
        self.is_measured = False
        if peak < _READ_AT_ONCE:
            self._loaded()

    def content(self, job: Job) -> Content:
        if self._content is None:
            try:
                job.require(self._peak, f"Reading {self.file.path.name}")
            except MemoryError as error:
                raise MemoryError(f"{error} This format is read whole; .npz, .npy and .h5ad are streamed.") from None
            with self.file.reading():
                rows, columns = self._load(job)
            if not isinstance(rows, np.ndarray):
                rows = csr_rows(rows.indptr, read_only(rows.indices), read_only(rows.data), rows.shape[1])
            self._content = Content(read_only(rows) if isinstance(rows, np.ndarray) else rows, columns)
            self.is_measured, self.exact_bytes = True, size_in_bytes(rows) + 8 * rows.shape[0]
        return self._content

    def load(self, job: Job) -> None:
        self.content(job)

    def _loaded(self) -> Content:
        with Job() as job:
            return self.content(job)

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape or super().shape

    @property
    def n_rows(self) -> int:
        return self._loaded().rows.shape[0]

    @property
    def form(self) -> Form:
        return Form.of(self._loaded().rows)

    @property
    def n_entries(self) -> int:
        return count_stored(self._loaded().rows)

    @property
    def columns(self) -> np.ndarray | None:
        return self._loaded().columns

    def tocsr(self) -> Any:
        self._loaded()  # so that its size is known, and it is copied in one piece
        return super().tocsr()

    def stream(self, job: Job, n_bytes: int) -> Reader:
        rows = self.content(job).rows
        with job.holding(size_in_bytes(rows), f"Holding {self.file.path.name}"):
            yield from pieces(rows, self.form, n_bytes)
