"""Rough leading eigenvectors, which show a search where to look."""

from collections.abc import Callable

import numpy as np

from dimfold._kernels.job import Job
from dimfold._spectral.basis import Basis, basis_bytes, random_block
from dimfold._spectral.factorisations import Lanczos
from dimfold._spectral.signs import fix_signs

_SPARE = 4
_WIDTH = 4
_LARGEST_FORMED = 64


def rough_eigenpairs(
    product: Callable[[np.ndarray], np.ndarray], n: int, k: int, job: Job, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A few more than ``k`` values, and their vectors as rows. ``product`` takes and returns columns.

    Lanczos runs on a fixed schedule, not to a tolerance. So flat spectra cost no more than others, and neither the
    storage nor the thread count changes the starts, and with them the local optimum that is found.
    """
    job.use_blas()
    k = min(k + _SPARE, n)
    if n <= _LARGEST_FORMED:
        formed = np.hstack([product(part) for part in np.array_split(np.eye(n), -(-n // 16), axis=1)])
        values, vectors = np.linalg.eigh(formed)
        values, vectors = values[::-1][:k], vectors[:, ::-1][:, :k].copy()
    else:
        n_steps = k // 2 + 6
        capacity = (n_steps + 1) * _WIDTH
        with job.holding(basis_bytes(n, capacity + k, np.float64), f"Finding starts of length {n:,}"):
            lanczos = Lanczos(Basis(n, capacity, np.float64, job, rng), product)
            lanczos.begin(random_block(rng, (n, _WIDTH), np.float64))
            for _ in range(n_steps):
                if lanczos.n_pending:
                    lanczos.step()
            leading = lanczos.ritz(lambda values: np.argsort(-values)[:k])
            values, (vectors,) = leading.values, lanczos.vectors([], leading)
    fix_signs(vectors)
    return np.maximum(values, 0), vectors.T
