"""Checking that each line of text holds exactly the numbers that it should, by a finite automaton."""

import functools
from typing import Any

import numpy as np

from dimfold._kernels.jit import kernel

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
def _advance(table: Any, state: Any, text: Any, at: int, end: int) -> Any:
    return table[state, text[np.uintp(min(at, end - 1))]]


@kernel
def _count_lines(text: Any, cuts: Any, longest: int, table: Any) -> int:
    """Four runs of whole lines advance together, since each byte waits for the last. One that ends repeats "\\n"."""
    a = b = c = d = np.uint8(_LINE_START)
    count = 0
    for step in range(longest):
        a, b = _advance(table, a, text, step, cuts[0]), _advance(table, b, text, cuts[0] + step, cuts[1])
        c, d = _advance(table, c, text, cuts[1] + step, cuts[2]), _advance(table, d, text, cuts[2] + step, cuts[3])
        count += (a == _LINE_DONE) + (b == _LINE_DONE) + (c == _LINE_DONE) + (d == _LINE_DONE)
    return -1 if min(a, b, c, d) == _FAULT else count


def count_lines(text: bytes, fields: tuple[type, ...]) -> int | None:
    """How many lines are not blank, or None unless each of those holds one number for each of ``fields``."""
    text += b"\n" * (not text.endswith(b"\n"))
    cuts = tuple(text.index(b"\n", (len(text) - 1) * quarter // 4) + 1 for quarter in (1, 2, 3, 4))
    longest = max(end - first for first, end in zip((0, *cuts), cuts, strict=False))
    count = _count_lines(np.frombuffer(text, np.uint8), cuts, longest, _transitions(fields))
    return None if count < 0 else count
