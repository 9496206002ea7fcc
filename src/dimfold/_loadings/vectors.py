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
def _sift_down(keys: np.ndarray, positions: np.ndarray, size: int, key: float, position: int) -> None:
    """Replace the root of a heap that has its least key on top."""
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += keys[min(child + 1, size - 1)] < keys[child]
        if keys[child] >= key:
            break
        keys[at], positions[at] = keys[child], positions[child]
        at = child
    keys[at], positions[at] = key, position


@kernel
def _select(X: np.ndarray, counts: np.ndarray, keys: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    """Row i keeps ``counts[i % len(counts)]`` entries. ``out`` is zeros to take them, normalised, or has no rows."""
    slope = TIE / X.shape[1]
    for row in range(len(X)):
        x, kept, count = X[row], positions[row], min(counts[row % len(counts)], X.shape[1])
        for i in range(count):
            keys[i], kept[i] = -1, i
        for i in range(len(x)):
            key = abs(x[i]) * (1 - slope * i)
            if key > keys[0]:
                _sift_down(keys, kept, count, key, i)
        if len(out):
            squares = 0.0
            for i in range(count):
                squares += x[kept[i]] ** 2
            factor = 1 / math.sqrt(squares) if squares > _TINY else 0.0
            for i in range(count):
                out[row, kept[i]] = x[kept[i]] * factor
        else:
            for size in range(count - 1, 0, -1):
                weakest = kept[0]
                _sift_down(keys, kept, size, keys[size], kept[size])
                kept[size] = weakest


def _selected(X: np.ndarray, counts: np.ndarray, out: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(X, np.float64).reshape(-1, X.shape[-1])
    positions = np.empty((len(flat), min(max(counts.tolist()), X.shape[-1])), np.intp)
    _select(read_only(flat), counts, np.empty(positions.shape[1]), positions, out)
    return positions


def strongest(X: np.ndarray, count: int) -> np.ndarray:
    """Positions of the ``count`` entries of largest magnitude in each vector, the largest first."""
    return _selected(X, np.array([count], np.intp), np.empty((0, 0))).reshape(*X.shape[:-1], -1)


def truncated(X: np.ndarray, counts: Any) -> np.ndarray:
    """Unit vectors made of the strongest entries. ``counts`` is one number, or one for each vector of a batch."""
    result = np.zeros(X.shape)
    _selected(X, np.array(counts, np.intp, ndmin=1), result.reshape(-1, X.shape[-1]))
    return result
