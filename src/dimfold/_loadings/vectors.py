"""Operations on many vectors at once. Throughout this folder a vector is a row, and leading axes are batches."""

from typing import Any

import numpy as np

# An iteration has converged when a unit vector moves less than this.
TOLERANCE = 1e-6
# Values closer than this, relatively, are tied. The first one wins, so that rounding decides nothing.
TIE = 1e-9


def dots(X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    return np.vecdot(X, Y)


def reciprocals(values: np.ndarray) -> np.ndarray:
    """``1 / values``, and zero where they are not positive."""
    return np.divide(1.0, values, out=np.zeros(np.shape(values)), where=values > np.finfo(np.float64).tiny)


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
    return int(np.argmax(values >= values.max() - TIE * abs(values.max())))


def strongest(X: np.ndarray, count: int) -> np.ndarray:
    """Positions of the ``count`` entries of largest magnitude in each vector, the largest first."""
    length = X.shape[-1]
    keys = np.abs(X, order="C").reshape(-1, length)
    keys *= np.arange(length) * (TIE / length) - 1
    if length <= max(64, 2 * count):
        positions = keys.argsort()[:, :count]
    else:
        rows = np.arange(len(keys))[:, None]
        positions = keys.argpartition(count - 1)[:, :count]
        positions = positions[rows, keys[rows, positions].argsort()]
    return positions.reshape(*X.shape[:-1], -1)


def truncated(X: np.ndarray, counts: Any) -> np.ndarray:
    """Unit vectors made of the strongest entries. ``counts`` is one number, or one for each vector of a batch."""
    counts = np.asarray(counts)
    flat = X.reshape(-1, X.shape[-1])
    rows, positions = np.arange(len(flat))[:, None], strongest(flat, int(counts.max()))
    kept = flat[rows, positions].reshape(*X.shape[:-1], -1) * (np.arange(positions.shape[1]) < counts[..., None])
    result = np.zeros(flat.shape)
    result[rows, positions] = normalised(kept).reshape(positions.shape)
    return result.reshape(X.shape)
