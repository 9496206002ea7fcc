"""Lines of numbers. SciPy's Matrix Market parser is fast and exact but lax, so a finite automaton checks them first."""

import contextlib
import functools
import io
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import threadpoolctl

from dimfold._kernels.jit import kernel
from dimfold._matrix.formats.files import count_byte

_DIGITS, _LETTERS = b"0123456789", b"nNaAiIfFtTyY"  # of nan and infinity
# From each part of a number, the bytes that may follow and the part that they begin.
_GRAMMARS: dict[type, dict[str, dict[bytes, str]]] = {
    int: {"start": {b"+-": "sign", _DIGITS: "whole"}, "sign": {_DIGITS: "whole"}, "whole": {_DIGITS: "whole"}},
    float: {
        "start": {b"+-": "sign", _DIGITS: "whole", b".": "point", _LETTERS: "word"},
        "sign": {_DIGITS: "whole", b".": "point", _LETTERS: "word"},
        "whole": {_DIGITS: "whole", b".": "fraction", b"eE": "e"},
        "point": {_DIGITS: "fraction"},
        "fraction": {_DIGITS: "fraction", b"eE": "e"},
        "e": {b"+-": "sign of e", _DIGITS: "exponent"},
        "sign of e": {_DIGITS: "exponent"},
        "exponent": {_DIGITS: "exponent"},
        "word": {_LETTERS: "word"},
    },
}
_COMPLETE_PARTS = ("whole", "fraction", "exponent", "word")
_FAULT, _LINE_DONE, _LINE_START = range(3)
_NEWLINE, _SPACE, _ZERO = b"\n 0"
_COLUMN_HEADER = b"%%%%MatrixMarket matrix array real general\n%d 1\n"
_limiting = threading.Lock()


@functools.cache
def _transitions(fields: tuple[type, ...]) -> np.ndarray:
    """The next state, by state and byte."""
    parts = [(field, part) for field, kind in enumerate(fields) for part in _GRAMMARS[kind]] + [(len(fields), "start")]
    states = {pair: number for number, pair in enumerate(parts, _LINE_START)}
    table = np.full((_LINE_START + len(states), 256), _FAULT, np.uint8)
    for (field, part), state in states.items():
        for following, next_part in _GRAMMARS[fields[field]][part].items() if field < len(fields) else ():
            table[state, list(following)] = states[field, next_part]
        if part == "start" or part in _COMPLETE_PARTS:
            n_read = field + (part != "start")
            table[state, list(b" \t\r")] = states[n_read, "start"]
            table[state, ord("\n")] = _LINE_DONE if n_read == len(fields) else _FAULT if n_read else _LINE_START
    table[_LINE_DONE] = table[_LINE_START]
    return table


@kernel(inline=True)
def _finish(table: Any, state: Any, text: Any) -> int:
    """How many lines end in ``text``, or a very negative number after a fault."""
    count = 0
    for at in range(len(text)):
        state = table[state, text[at]]
        count += state == _LINE_DONE
    return -(2**60) if state == _FAULT else count


@kernel
def _count_lines(text: Any, cuts: Any, table: Any) -> int:
    """Four runs of whole lines advance together, since each byte waits for the last. Negative after a fault."""
    p, q, r, s = text[: cuts[0]], text[cuts[0] : cuts[1]], text[cuts[1] : cuts[2]], text[cuts[2] :]
    a = b = c = d = np.uint8(_LINE_START)
    count, shortest = 0, min(len(p), len(q), len(r), len(s))
    for at in range(shortest):
        a, b, c, d = table[a, p[at]], table[b, q[at]], table[c, r[at]], table[d, s[at]]
        count += (a == _LINE_DONE) + (b == _LINE_DONE) + (c == _LINE_DONE) + (d == _LINE_DONE)
    for state, run in ((a, p), (b, q), (c, r), (d, s)):
        count += _finish(table, state, run[shortest:])
    return count


def count_lines(text: bytes, fields: tuple[type, ...]) -> int | None:
    """How many lines are not blank, or None unless each of those holds one number for each of ``fields``."""
    text += b"\n" * (not text.endswith(b"\n"))
    cuts = tuple(text.index(b"\n", (len(text) - 1) * quarter // 4) + 1 for quarter in (1, 2, 3))
    count = _count_lines(np.frombuffer(text, np.uint8), cuts, _transitions(fields))
    return None if count < 0 else count


@functools.cache
def _parser_pool() -> threadpoolctl.ThreadpoolController:
    import scipy.io

    scipy.io.mminfo(io.BytesIO(_COLUMN_HEADER % 1))  # loads the library, so that it can be found
    return threadpoolctl.ThreadpoolController().select(user_api="scipy")


@contextlib.contextmanager
def parser_threads(count: int) -> Iterator[None]:
    """SciPy has one setting for the process. A second caller leaves it alone, or would restore the first one's."""
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_parser_pool().limit(limits=count))
        yield


@functools.cache
def _finite_number(decimal: str) -> np.ndarray:
    """The transitions for one number in digits, with this decimal mark."""
    table = _transitions((float,)).copy()
    table[:, list(_LETTERS)] = _FAULT
    table[:, [ord("."), ord(decimal)]] = table[:, [ord(decimal), ord(".")]]
    return table


@kernel(inline=True)
def _is_digit(byte: Any) -> Any:
    return np.uint8(byte - _ZERO) < 10


@kernel
def _move_words(text: Any, table: Any, is_number: Any, words: Any) -> Any:
    """Move each line that is not a number to ``words``, and leave it blank. Return how many bytes were moved."""
    end = n_moved = np.uintp(0)
    for line in range(len(is_number)):
        start, state, byte = end, np.uint8(_LINE_START), np.uint8(0)
        while byte != _NEWLINE:
            byte = text[end]
            state = table[state, byte]
            end += np.uintp(1)
            while _is_digit(byte) and _is_digit(text[end]):  # a further digit leaves the state as it is
                end += np.uintp(1)
        is_number[line] = state == _LINE_DONE
        if state != _LINE_DONE:
            for at in range(start, end):
                words[n_moved], text[at] = text[at], _SPACE
                n_moved += np.uintp(1)
            text[end - np.uintp(1)] = _NEWLINE
    return n_moved


def read_numbers(text: bytes, decimal: str) -> tuple[np.ndarray, list[str]]:
    """The number on each of some whole lines, NaN where it holds anything else; and those other lines."""
    import scipy.io

    numbers, words, is_number = bytearray(text), np.empty(len(text), np.uint8), np.empty(count_byte(text, b"\n"), bool)
    n_moved = _move_words(np.frombuffer(numbers, np.uint8), _finite_number(decimal), is_number, words)
    values = np.full(len(is_number), np.nan)
    if count := np.count_nonzero(is_number):
        column = _COLUMN_HEADER % count + numbers.replace(b",", b".").replace(b"+", b"")  # SciPy refuses +1
        with parser_threads(1):
            values[is_number] = scipy.io.mmread(io.BytesIO(column), spmatrix=False)[:, 0]
    return values, str(words[:n_moved].data, "utf-8").split("\n")[:-1]
