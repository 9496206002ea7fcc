"""The step that makes GRQI fast: toward the leading eigenvector on a fixed support."""

from collections.abc import Callable

import numpy as np

from dimfold._loadings.vectors import TIE, dots, normalised, reciprocals

# On a larger support, a few products cost less than a dense solve.
LARGEST_SOLVE = 64
KRYLOV_STEPS = 6


def rayleigh_step(blocks: np.ndarray, X: np.ndarray) -> np.ndarray:
    """``(K - mu I)^-1 x`` with ``mu = x'Kx``, normalised, for each symmetric block K and its unit vector x.

    That matrix turns singular as x converges. Bordered by x it does not, and gives a step d with the same ``x + d``.
    The step heads for the eigenvector nearest mu. Where it gains nothing, the leading one takes its place, so the value
    never falls and no lower eigenvector is a fixed point.
    """
    n_vectors, size = X.shape
    products = (blocks @ X[:, :, None])[:, :, 0]
    values = dots(X, products)
    scales = reciprocals(values)[:, None]
    system = np.zeros((n_vectors, size + 1, size + 1))
    system[:, :size, :size] = blocks * scales[:, :, None] - np.eye(size)
    system[:, size, :size] = system[:, :size, size] = X
    residuals = np.zeros((n_vectors, size + 1, 1))
    residuals[:, :size, 0] = X - products * scales
    try:
        stepped = normalised(X + np.linalg.solve(system, residuals)[:, :size, 0])
    except np.linalg.LinAlgError:  # mu is a repeated eigenvalue
        return leading_eigenvectors(blocks)
    if (stalled := dots(stepped, (blocks @ stepped[:, :, None])[:, :, 0]) <= values * (1 + TIE)).any():
        stepped[stalled] = leading_eigenvectors(blocks[stalled])
    return stepped


def leading_eigenvectors(blocks: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(blocks)[1][..., -1]


def krylov_step(times: Callable[[np.ndarray], np.ndarray], X: np.ndarray, products: np.ndarray) -> np.ndarray:
    """The Rayleigh step without a solve: the best vector in a short Krylov space on the support of each x."""
    support = X != 0
    basis = np.zeros((len(X), KRYLOV_STEPS, X.shape[1]))
    projected = np.zeros((len(X), KRYLOV_STEPS, KRYLOV_STEPS))
    basis[:, 0] = X
    for step in range(KRYLOV_STEPS):
        known = basis[:, : step + 1]
        new = (times(basis[:, step]) if step else products) * support
        projected[:, step, : step + 1] = dots(known, new[:, None])  # eigh reads the lower triangle
        if step + 1 < KRYLOV_STEPS:
            noise = 1e-24 * dots(new, new)
            new -= (projected[:, step, None, : step + 1] @ known)[:, 0]
            new -= (dots(known, new[:, None])[:, None] @ known)[:, 0]
            basis[:, step + 1] = normalised(new) * (dots(new, new) > noise)[:, None]
    return normalised((leading_eigenvectors(projected)[:, None] @ basis)[:, 0])
