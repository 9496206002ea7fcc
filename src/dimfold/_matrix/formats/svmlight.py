"""The svmlight (or libsvm) format: on each line a label, then ``index:value`` pairs. Labels are left out."""

from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import SparseBlock
from dimfold._matrix.formats.chunks import line_chunks
from dimfold._matrix.formats.files import File
from dimfold._matrix.formats.machine_words import eight_bytes
from dimfold._matrix.formats.numerals import (
    NEWLINE,
    PADDING,
    POINT,
    byte_at,
    is_space,
    read_float,
    read_integer,
    settle,
    skip_blanks,
)
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.loaded import Content, Loaded

_COLON, _COMMA, _HASH = b":,#"
_QID_WORD = np.uint64(int.from_bytes(b"qid", "little"))
_GREATEST_INDEX = 2**31 - 1
_SOUND, _BAD_LABEL, _BAD_PAIR, _TOO_LOW, _TOO_HIGH, _UNSORTED, _NO_ROOM = range(7)


@kernel(inline=True)
def _ends_word(byte: Any) -> Any:
    return is_space(byte) or byte == _HASH


@kernel(inline=True)
def _scan_word(text: Any, at: int) -> tuple[int, bool]:
    """Where it ends, and whether it has a colon."""
    has_colon = False
    while not _ends_word(byte_at(text, at)):
        has_colon, at = has_colon | (byte_at(text, at) == _COLON), at + 1
    return at, has_colon


@kernel(inline=True)
def _skip_labels(text: Any, at: int) -> int:
    """Past the labels and the query number, if there are any; or -1 if a label is not a number."""
    last, has_colon = _scan_word(text, at)
    if not has_colon:
        while True:
            _, at = read_float(text, at, np.int64(POINT))
            if at == last:
                break
            if at < 0 or byte_at(text, at) != _COMMA:
                return -1
            at += 1
        at = skip_blanks(text, at)
    if eight_bytes(text, at) & np.uint64(0xFF_FFFF) == _QID_WORD:
        last, has_colon = _scan_word(text, at)
        if has_colon:
            return skip_blanks(text, last)
    return at


@kernel
def _read_rows(
    text: Any, least: int, greatest: int, n_rows: int, indptr: Any, indices: Any, bits: Any
) -> tuple[int, int, int]:
    """Add rows after the first ``n_rows``. Return the first fault, where it is, and how many rows there are now."""
    at, count = 0, indptr[n_rows]
    while at < len(text) - PADDING:
        start = at = skip_blanks(text, at)
        if not _ends_word(byte_at(text, at)):
            at = _skip_labels(text, at)
            if at < 0:
                return _BAD_LABEL, start, n_rows
            previous = least - 1
            while not _ends_word(byte_at(text, at)):
                word, end = read_integer(text, at, np.bool_(True))
                if end < 0 or byte_at(text, end) != _COLON:
                    return _BAD_PAIR, at, n_rows
                value, end = read_float(text, end + 1, np.int64(POINT))
                if end < 0 or not _ends_word(byte_at(text, end)):
                    return _BAD_PAIR, at, n_rows
                index: Any = np.int64(word)
                if not previous < index <= greatest:
                    return _TOO_LOW if index < least else _TOO_HIGH if index > greatest else _UNSORTED, at, n_rows
                if count == len(bits):
                    return _NO_ROOM, at, n_rows
                indices[np.uintp(count)], bits[np.uintp(count)] = index - least, value
                previous, count, at = index, count + 1, skip_blanks(text, end)
            if n_rows + 1 == len(indptr):
                return _NO_ROOM, start, n_rows
            n_rows += 1
            indptr[n_rows] = count
        while byte_at(text, at) != NEWLINE:  # a comment
            at += 1
        at += 1
    return _SOUND, at, n_rows


def _explain(fault: int, word: str, least: int, greatest: int) -> str:
    advice = ". If its indices start at 0, pass zero_based=True" * word.startswith("0")
    return {
        _BAD_LABEL: f"starts with {word!r}, which is neither a numeric label nor index:value",
        _BAD_PAIR: f"has {word!r} in place of index:value, such as 3:1.5",
        _TOO_LOW: f"has {word!r}, whose index is less than {least}{advice}",
        _TOO_HIGH: f"has {word!r}, but {'n_features' if greatest < _GREATEST_INDEX else 'the format'} allows no index "
        f"above {greatest}",
        _UNSORTED: f"has {word!r} out of order. The indices of a line must be sorted and unique",
        _NO_ROOM: "was not there when the file was opened",
    }[fault]


def _load(file: File, n_lines: int, n_colons: int, n_features: int | None, zero_based: bool, _: Job) -> Content:
    indptr, indices, bits = np.zeros(n_lines + 1, np.int64), np.empty(n_colons, np.int32), np.empty(n_colons, np.uint64)
    n_rows, least = 0, int(not zero_based)
    greatest = _GREATEST_INDEX if n_features is None else min(n_features - 1 + least, _GREATEST_INDEX)
    with file.open_plain() as stream:
        for chunk in line_chunks(stream):
            first = indptr[n_rows]
            fault, at, n_rows = _read_rows(chunk.text, least, greatest, n_rows, indptr, indices, bits)
            if fault:
                word = b"".join(chunk.text[at : at + 40].tobytes().split()[:1]).decode(errors="replace")
                cause = _explain(fault, word, least, greatest)
                raise ValueError(f"it is not valid svmlight: {chunk.describe_line(file, at)} {cause}")
            settle(bits[first : indptr[n_rows]], chunk.text)
    indices, data = indices[: indptr[n_rows]], bits[: indptr[n_rows]].view(np.float64)
    return Content(SparseBlock.of(indptr[: n_rows + 1], indices, data, n_features or int(indices.max(initial=0)) + 1))


def open_svmlight(file: File, n_features: int | None, zero_based: bool) -> Source:
    n_lines = n_colons = longest = 0
    with file.reading(), file.open_plain() as stream:
        for text, _ in line_chunks(stream):
            n_lines += int(np.count_nonzero(text == NEWLINE)) - PADDING
            n_colons, longest = n_colons + int(np.count_nonzero(text == _COLON)), max(longest, len(text))
    # An entry is a value and an index, which may have to be widened. The pointers are copied, and so is each chunk.
    peak = 20 * n_colons + 32 * n_lines + 4 * longest
    return Loaded(file, partial(_load, file, n_lines, n_colons, n_features, zero_based), peak)
