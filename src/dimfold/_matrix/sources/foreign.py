"""Blocks that a caller's code makes: brought to one form, copied, and compared with what it gave before."""

import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from dimfold._matrix.blocks import result_dtype
from dimfold._matrix.sources.rows import Form, Reader, Rows, as_rows, copy_as, merged, pieces


def changed(what: str) -> ValueError:
    return ValueError(
        f"The source changed between passes: {what}. It must give the same rows, in the same order, each time it is "
        "read, so return a fresh iterator and give a query an ORDER BY. For new data, make a new source."
    )


def checksums(rows: Rows, so_far: Sequence[int] = (0, 0, 0)) -> list[int]:
    """One for each array, so that they do not depend on where blocks are cut."""
    arrays = [rows] if isinstance(rows, np.ndarray) else [rows.data, rows.indices, np.diff(rows.indptr)]
    return [zlib.crc32(np.ascontiguousarray(array).data, start) for array, start in zip(arrays, so_far, strict=False)]


class ForeignBlocks:
    """Remembers the form of the first block, and a checksum of each complete read."""

    def __init__(self) -> None:
        self.form: Form | None = None
        self._checksums: dict[Hashable, list[int]] = {}

    def conform(self, block: Any, name: str, n_bytes: int) -> Reader:
        """Copies of the rows of ``block``, whose maker is free to use its arrays again."""
        rows = as_rows(block, name)
        if not rows.shape[0]:
            return
        form = self.form = self.form or Form.of(rows)._replace(dtype=result_dtype(rows.dtype))
        if rows.shape[1] != form.n_columns:
            raise ValueError(
                f"{name} has {rows.shape[1]} columns, but the first had {form.n_columns}. All must have the same width."
            )
        if not (np.can_cast(rows.dtype, form.dtype) or result_dtype(rows.dtype) == form.dtype):
            raise TypeError(f"{name} is {rows.dtype}, but the first was {form.dtype}. Give all of them the same type.")
        for piece in pieces(rows, form, n_bytes):
            yield copy_as(piece, form)

    def unchanged(self, blocks: Iterable[Rows], n_bytes: int, key: Hashable = None) -> Reader:
        """Pass ``blocks`` on, then compare them with the last read under this ``key``, wherever that was cut."""
        sums = [0, 0, 0]
        for rows in merged(blocks, n_bytes):
            sums = checksums(rows, sums)
            yield rows
        if self._checksums.setdefault(key, sums) != sums:
            raise changed("it gave other values")
