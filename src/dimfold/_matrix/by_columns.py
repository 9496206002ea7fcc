"""A CSC matrix in memory. What can work on its columns spares the copy by rows."""

import numpy as np

from dimfold._kernels.job import Job
from dimfold._lazy import lazy_property
from dimfold._matrix.blocks import SparseBlock, index_dtype, result_dtype
from dimfold._matrix.seam import InMemory
from dimfold._matrix.transposing import transposed_rows


def converted_bytes(n_entries: int, shape: tuple[int, int], dtype: np.dtype) -> int:
    return n_entries * (result_dtype(dtype).itemsize + index_dtype(max(n_entries, *shape)).itemsize)


class ByColumns(InMemory):
    """``columns`` is its transpose, in the caller's arrays. The rows are copied at their first use."""

    def __init__(self, columns: SparseBlock, job: Job, name: str) -> None:
        self.columns, self._name = InMemory(columns, job), name
        self.job, self.shape, self.is_sparse = job, (columns.shape[1], columns.shape[0]), True
        self.dtype, self.n_entries = self.columns.dtype, self.columns.n_entries
        self.copy_bytes = converted_bytes(self.n_entries, self.shape, self.dtype)

    @lazy_property
    def block(self) -> SparseBlock:
        assert isinstance(self.columns.block, SparseBlock)
        self.job.hold(self.copy_bytes, f"Converting {self._name} from CSC to CSR")
        return transposed_rows(self.columns.block, self.job)
