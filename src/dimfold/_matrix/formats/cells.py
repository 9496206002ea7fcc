"""The cells of a table, sorted into numbers and words."""

from typing import Any

import numpy as np

from dimfold._kernels.jit import kernel
from dimfold._matrix.formats.files import count_byte
from dimfold._matrix.formats.numerals import NEWLINE, byte_at, padded, read_float, skip_blanks


@kernel
def _read_cells(text: Any, point: int, values: Any, is_word: Any, words: Any) -> int:
    """Copy each line that is neither a number nor empty to ``words``. Return how many bytes were copied."""
    at = n_copied = 0
    for line in range(len(values)):
        values[line] = np.nan
        if byte_at(text, at) == NEWLINE:
            at += 1
            continue
        bits, end = read_float(text, skip_blanks(text, at), point)
        value = np.uint64(bits).view(np.float64)
        if end >= 0 and value == value:
            end = skip_blanks(text, end)
            if byte_at(text, end) == NEWLINE:
                values[line], at = value, end + 1
                continue
        is_word[line], byte = True, 0
        while byte != NEWLINE:
            words[np.uintp(n_copied)] = byte = byte_at(text, at)
            at, n_copied = at + 1, n_copied + 1
    return n_copied


def read_numbers(text: bytes, decimal: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The number on each of some whole lines, or NaN; which lines hold words; and those words.

    ``nan`` counts as a word, and so does a number that ``read_float`` leaves to Python.
    """
    values, words = np.empty(count_byte(text, b"\n")), np.empty(len(text), np.uint8)
    is_word = np.zeros(len(values), bool)
    n_copied = _read_cells(padded(text), ord(decimal), values, is_word, words)
    return values, np.flatnonzero(is_word), str(words[:n_copied].data, "utf-8").split("\n")[:-1]
