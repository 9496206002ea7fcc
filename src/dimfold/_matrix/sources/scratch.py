"""Scratch files. They have no name in the temporary folder, so they vanish however the process ends."""

import math
import mmap
import tempfile
import threading
from typing import Any

import numpy as np

from dimfold._kernels.memory import format_size
from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.mapped import HUGE_PAGE


class Buffer:
    """Memory that is used again for each block. Fresh memory would cost more in page faults than filling it does."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if n_bytes > len(self._bytes):
            self._bytes = np.empty(n_bytes + n_bytes // 16, np.uint8)
        return self._bytes[:n_bytes].view(dtype).reshape(shape)


class Scratch:
    """Arrays appended to a file, which stays in memory while it is smaller than ``in_memory`` bytes."""

    def __init__(self, in_memory: int = 0) -> None:
        self.size = 0
        self.file: Any = (
            tempfile.SpooledTemporaryFile(in_memory, buffering=0, prefix="dimfold-")  # noqa: SIM115
            if in_memory
            else tempfile.TemporaryFile(buffering=0, prefix="dimfold-")  # noqa: SIM115
        )
        self._in_memory = in_memory

    def close(self) -> None:
        self.file.close()

    def append(self, array: np.ndarray) -> int:
        """Return the offset at which ``array`` was written."""
        offset, rest = self.size, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self.size += len(rest)
        try:
            if offset <= self._in_memory < self.size and self._in_memory:
                self.file.rollover()
            self.file.seek(offset)
            while len(rest):
                rest = rest[self.file.write(rest) :]
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write {format_size(self.size)} of scratch data to the temporary folder "
                f"{tempfile.tempdir or ''} ({error.strerror}). Free some disk space, or point TMPDIR elsewhere",
            ) from None
        return offset

    def read_into(self, array: np.ndarray, offset: int) -> np.ndarray:
        self.file.seek(offset)
        fill(self.file, array)
        return array


def fill(file: Any, array: np.ndarray, most_at_once: int | None = None) -> None:
    """Read all of a contiguous ``array``, which one call does not promise."""
    rest = array.reshape(-1).view(np.uint8).data
    while len(rest):
        if not (count := file.readinto(rest[:most_at_once])):
            raise EOFError("it ends too early")
        rest = rest[count:]


def _round_up(n_bytes: int, unit: int) -> int:
    return -(-n_bytes // unit) * unit


class Spool(Scratch):
    """Checked blocks on a scratch file. Nothing else can reach it, so they are mapped with no copy and no new check."""

    def __init__(self) -> None:
        super().__init__()
        self._image = Buffer()
        self._extents: dict[int, tuple[int, int, tuple[int, ...], list[tuple[int, np.dtype, int]]]] = {}
        self._lock = threading.Lock()

    @property
    def n_blocks(self) -> int:
        return len(self._extents)

    def add(self, block: Block, number: int | None = None) -> None:
        """As the block of that number, or as the next. Any thread may call it."""
        with self._lock:
            self._write(block, self.n_blocks if number is None else number)

    def _write(self, block: Block, number: int) -> None:
        arrays = block.trimmed()[:3] if isinstance(block, SparseBlock) else (block,)
        starts = np.cumsum([0, *(_round_up(array.nbytes, 64) for array in arrays)]).tolist()
        length = _round_up(starts[-1], HUGE_PAGE)
        if length > 1.15 * starts[-1]:
            length = _round_up(starts[-1], mmap.ALLOCATIONGRANULARITY)
        image = self._image.array((length,), np.uint8)  # one call writes it, so that the page cache uses huge pages
        image[starts[-2] + arrays[-1].nbytes :] = 0
        for array, start in zip(arrays, starts, strict=False):
            image[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        layout = [(start, array.dtype, array.size) for array, start in zip(arrays, starts, strict=False)]
        self._extents[number] = (self.append(image), length, block.shape, layout)

    def finish(self) -> "Spool":
        del self._image
        return self

    def block(self, number: int) -> Block:
        """Its pages are resident from when they are touched until the last view of them is dropped."""
        offset, length, shape, layout = self._extents[number]
        pages = mmap.mmap(self.file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        arrays = [np.frombuffer(pages, dtype, count, start) for start, dtype, count in layout]
        if len(arrays) == 1:
            return arrays[0].reshape(shape)
        return SparseBlock(arrays[0], arrays[1], arrays[2], (shape[0], shape[1]))
