"""Operations on many vectors at once. Throughout this folder a vector is a row, and leading axes are batches."""

import math
from typing import Any

import numpy as np

from dimfold._kernels.jit import kernel, read_only

# An iteration has converged when a unit vector moves less than this.
TOLERANCE = 1e-6
# Values closer than this, relatively, are tied. The first one wins, so that rounding decides nothing.
TIE = 1e-9
_TINY = float(np.finfo(np.float64).tiny)


dots = np.vecdot


def reciprocals(values: np.ndarray) -> np.ndarray:
    """``1 / values``, and zero where they are not positive."""
    return (values > _TINY) / np.maximum(values, _TINY)


def normalised(X: np.ndarray) -> np.ndarray:
    """A zero vector stays zero."""
    return X * reciprocals(np.sqrt(dots(X, X)))[..., None]


def distances(X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """Between unit vectors, up to sign."""
    return np.sqrt(np.maximum(2 - 2 * np.abs(dots(X, Y)), 0))


def unit_vectors(positions: Any, length: int) -> np.ndarray:
    return (np.asarray(positions)[:, None] == np.arange(length)).astype(np.float64)


def embedded(X: np.ndarray, positions: np.ndarray, length: int) -> np.ndarray:
    """Longer vectors that hold the entries of ``X`` at ``positions``."""
    result = np.zeros((*X.shape[:-1], length))
    result[..., positions] = X
    return result


def least_used(vectors: np.ndarray) -> np.ndarray:
    """What stands in where there is nothing left to find: the coordinate vector that ``vectors`` weigh least."""
    return unit_vectors([np.abs(vectors).sum(axis=0).argmin()], vectors.shape[1])[0]


def first_best(values: np.ndarray) -> int:
    best = values[values.argmax()]
    return int((values >= best - TIE * abs(best)).argmax())


@kernel(inline=True)
def _swap(keys: np.ndarray, positions: np.ndarray, i: int, j: int) -> None:
    a, b = np.uintp(i), np.uintp(j)
    keys[a], keys[b], positions[a], positions[b] = keys[b], keys[a], positions[b], positions[a]


@kernel(inline=True)
def _partition(keys: np.ndarray, positions: np.ndarray, end: int, count: int) -> None:
    """Put the ``count`` largest of ``keys[:end]`` first, ending with their least. No branch waits for a comparison."""
    first, chance = 0, 1
    while end - first > 1:
        chance = chance * 48271 & 0x7FFFFFFF  # a fixed choice of pivot would be slow on some orderly vectors
        _swap(keys, positions, first + (chance * (end - first) >> 31), end - 1)
        pivot, middle = keys[end - 1], first
        for i in range(first, end - 1):
            is_larger = keys[np.uintp(i)] > pivot
            _swap(keys, positions, middle, i)
            middle += is_larger
        _swap(keys, positions, middle, end - 1)
        first, end = (middle + 1 if middle < count else first), (middle if middle >= count - 1 else end)


@kernel
def _select(X: np.ndarray, counts: np.ndarray, all_keys: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    """Row i keeps ``counts[i % len(counts)]`` entries. ``out`` is zeros to take them, normalised, or has no rows.

    Candidates collect in a row of keys and positions, and are cut down to the count whenever that is full. With an
    ``out``, all rows use the same one.
    """
    length = X.shape[1]
    for row in range(len(X)):
        x, count, slot = X[row], min(counts[row % len(counts)], length), row % len(all_keys)
        keys, kept = all_keys[slot], positions[slot]
        n_found, least, i = 0, -math.inf, 0
        while i < length:
            while i < length and n_found < len(keys):
                key = abs(x[np.uintp(i)]) * (1 - TIE / length * i) - _TINY * i  # not even zeros are equal
                if not key <= least:  # a NaN too, so that the count is always reached
                    keys[np.uintp(n_found)], kept[np.uintp(n_found)] = key, i
                    n_found += 1
                i += 1
            _partition(keys, kept, n_found, count)
            n_found, least = count, keys[count - 1]
        if len(out):
            squares = 0.0
            for i in range(count):
                squares += x[kept[i]] ** 2
            factor = 1 / math.sqrt(squares) if squares > _TINY else 0.0
            for i in range(count):
                out[row, kept[i]] = x[kept[i]] * factor


def _selected(X: np.ndarray, counts: np.ndarray, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    flat = np.ascontiguousarray(X, np.float64).reshape(-1, X.shape[-1])
    keys = np.empty((1 if len(out) else len(flat), min(3 * max(counts.tolist()), X.shape[-1])))
    _select(read_only(flat), counts, keys, positions := np.empty(keys.shape, np.intp), out)
    return keys, positions


def strongest(X: np.ndarray, count: int) -> np.ndarray:
    """Positions of the ``count`` entries of largest magnitude in each vector, the largest first."""
    keys, positions = _selected(X, np.array([count], np.intp), np.empty((0, 0)))
    order = (-keys[:, :count]).argsort(axis=1)
    return positions[np.arange(len(keys))[:, None], order].reshape(*X.shape[:-1], -1)


def truncated(X: np.ndarray, counts: Any) -> np.ndarray:
    """Unit vectors made of the strongest entries. ``counts`` is one number, or one for each vector of a batch."""
    result = np.zeros(X.shape)
    _selected(X, np.array(counts, np.intp, ndmin=1), result.reshape(-1, X.shape[-1]))
    return result
