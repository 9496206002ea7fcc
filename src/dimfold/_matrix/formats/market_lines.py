"""The lines of a Matrix Market file after its header, read into arrays on several threads."""

import threading
from typing import IO, Any, NamedTuple

import numpy as np

from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import index_dtype
from dimfold._matrix.formats.chunks import Chunk, line_chunks
from dimfold._matrix.formats.files import File
from dimfold._matrix.formats.numerals import (
    NEWLINE,
    PADDING,
    POINT,
    SPACE,
    byte_at,
    is_space,
    read_float,
    read_integer,
    settle,
    skip_blanks,
)

_MOST_THREADS = 8  # they take turns to read the file, so more would only wait
_COUNTED_AT_ONCE = 1 << 16  # bytes
_SOUND, _MALFORMED, _OUTSIDE, _NO_ROOM = range(4)


class Lines(NamedTuple):
    """What the header declares of them."""

    n_lines: int
    shape: tuple[int, int]
    n_indices: int
    n_values: int
    dtype: np.dtype
    """Of each value: float64, int64 or uint64."""


@kernel
def _count_words(text: Any) -> Any:
    total = np.int64(text[0] > SPACE)
    for first in range(0, len(text) - 1, _COUNTED_AT_ONCE):
        count = np.uint16(0)  # narrow, so that a vector holds many
        for at in range(np.uintp(first), np.uintp(min(first + _COUNTED_AT_ONCE, len(text) - 1))):
            count = np.uint16(count + ((text[at] <= SPACE) & (text[at + np.uintp(1)] > SPACE)))
        total += count
    return total


@kernel
def _read_lines(
    text: Any, shape: Any, is_float: bool, is_signed: bool, rows: Any, columns: Any, values: Any
) -> tuple[int, int]:
    """The first fault, and where it is. ``rows`` and ``columns`` are empty if lines hold no indices."""
    at = count = 0
    while at < len(text) - PADDING:
        at = skip_blanks(text, at)
        if byte_at(text, at) != NEWLINE:
            if count == len(values):
                return _NO_ROOM, at
            line = np.uintp(count)
            for axis in range(2 if len(rows) else 0):
                index, end = read_integer(text, at, np.bool_(True))
                if end < 0 or not is_space(byte_at(text, end)):
                    return _MALFORMED, at
                if not 0 < np.int64(index) <= (shape[1] if axis else shape[0]):
                    return _OUTSIDE, at
                (columns if axis else rows)[line], at = np.int64(index) - 1, skip_blanks(text, end)
            for part in range(values.shape[1]):
                bits, end = read_float(text, at, np.int64(POINT)) if is_float else read_integer(text, at, is_signed)
                if end < 0 or not is_space(byte_at(text, end)):
                    return _MALFORMED, at
                values[line, part], at = bits, skip_blanks(text, end)
            if byte_at(text, at) != NEWLINE:
                return _MALFORMED, at
            count += 1
        at += 1
    return _SOUND, at


def _explain(fault: int, lines: Lines, is_full: bool) -> str:
    if fault == _OUTSIDE:
        return "has an index out of bounds: rows run from 1 to {}, and columns from 1 to {}".format(*lines.shape)
    if fault == _NO_ROOM and is_full:  # otherwise the line has too few words to have been counted
        return f"makes more entries than the {lines.n_lines:,} that its header declares"
    value = {"f": "a number such as 1.5", "i": "a 64-bit integer", "u": "an unsigned 64-bit integer"}[lines.dtype.kind]
    wanted = ["an integer"] * lines.n_indices + [value] * lines.n_values
    return f"does not hold just what its header declares: {', '.join(wanted)}"


def read_lines(file: File, stream: IO[bytes], lines: Lines, job: Job) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows and columns, counted from 0, and a row of values for each line."""
    rows, columns = (np.empty(lines.n_lines if lines.n_indices else 0, index_dtype(max(lines.shape))) for _ in range(2))
    bits = np.empty((lines.n_lines, lines.n_values), np.uint64)
    is_float, is_signed = lines.dtype.kind == "f", lines.dtype.kind == "i"
    chunks, turn, n_taken, is_stopped = line_chunks(stream), threading.Lock(), 0, False
    faults: list[tuple[Chunk, int, str]] = []

    def stop() -> None:
        nonlocal is_stopped
        is_stopped = True

    def read_chunks() -> None:
        nonlocal n_taken
        while not (is_stopped or faults):
            with turn:
                if (chunk := next(chunks, None)) is None:
                    return
                # Unlike its newlines, the words of a sound chunk tell its entries even if some lines are blank.
                first = n_taken
                n_taken = end = first + _count_words(chunk.text) // (lines.n_indices + lines.n_values)
            part = slice(first, end)
            fault, at = _read_lines(chunk.text, lines.shape, is_float, is_signed, rows[part], columns[part], bits[part])
            if fault:
                faults.append((chunk, at, _explain(fault, lines, end >= lines.n_lines)))
            elif is_float:
                settle(bits[part].ravel(), chunk.text)

    def work(_: int) -> None:
        try:
            read_chunks()
        finally:  # the caller learns of another thread's error only after its own part
            stop()

    run_parallel(work, min(job.threads_for(4 * lines.n_lines), _MOST_THREADS), stop)
    if faults:
        chunk, at, cause = min(faults, key=lambda fault: fault[0].offset)
        raise ValueError(f"{chunk.describe_line(file, at)} {cause}")
    if n_taken < lines.n_lines:
        raise EOFError(f"it lacks {lines.n_lines - n_taken:,} of the entries that its header declares")
    return rows, columns, bits.view(lines.dtype)
