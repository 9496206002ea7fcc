"""``Y @ pinv(R)``, the least-norm preimage, from two sweeps over R."""

import contextlib
from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_interruptibly, run_parallel
from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.seam import LocalMatrix, Matrix
from dimfold._projection.matrix import Identity, RandomMatrix, check_sweep
from dimfold._projection.products import check_finite, tile_height, tiles

_MOST_MULTIPLICATIONS = 2**45
_TILE_BYTES = 3_000_000
_WORK_PER_BLOCK = 100_000_000
_WELL_CONDITIONED = 1e8
_EPS = np.finfo(np.float64).eps


def check_invertible(identity: Identity) -> None:
    n_features, n_components = identity.n_features, identity.n_components
    remedy = "For some features only, Y @ rows(features).T is an unbiased estimate of their values."
    check_sweep(n_features, n_components, "inverse_transform", remedy)
    if n_features * n_components * min(n_features, n_components) > _MOST_MULTIPLICATIONS:
        raise ValueError(
            f"inverse_transform takes N x D x min(N, D) multiplications, which may be at most 2**45, "
            f"but N is {n_features:,} and D is {n_components:,}. {remedy}"
        )


def _gram(R: RandomMatrix, job: Job) -> np.ndarray:
    gram_bytes = 16 * R.n_components**2
    height = tile_height(R, np.float64, job.room(gram_bytes + max(_TILE_BYTES, gram_bytes // 4)) - gram_bytes)
    each = gram_bytes + height * (8 * R.n_components + 32)
    n_threads = min(job.threads_for(R.n_features * R.n_components**2 / 50), -(-R.n_features // height))
    n_threads = max(1, job.room(n_threads * each) // each)
    stopped: list[bool] = []

    def sweep(part: int) -> np.ndarray:
        gram = np.zeros((R.n_components, R.n_components))
        for _, tile in tiles(R, np.float64, height, part, n_threads):
            if stopped:
                break
            gram += tile.T @ tile
        return gram

    gram, *others = run_parallel(sweep, n_threads, on_error=lambda: stopped.append(True))
    for other in others:
        gram += other
    return gram


def _pseudo_inverse(gram: np.ndarray) -> np.ndarray:
    with contextlib.suppress(np.linalg.LinAlgError):
        inverse = np.linalg.inv(gram)
        if np.linalg.norm(gram, 1) < _WELL_CONDITIONED / np.linalg.norm(inverse, 1):
            return inverse
    values, vectors = np.linalg.eigh(gram)
    is_kept = values > 10 * len(gram) * _EPS * values[-1]  # a sparse R can have dependent columns
    vectors = vectors[:, is_kept] / np.sqrt(values[is_kept])
    return vectors @ vectors.T


def _expand_block(R: RandomMatrix, factor: np.ndarray, height: int, out: np.ndarray, block: Block, _: int) -> None:
    """``block @ factor``, times R' in tiles of ``height`` unless that is 0."""
    scores = block.tocsr().toarray() if isinstance(block, SparseBlock) else block
    with np.errstate(all="ignore"):
        if height:
            weights = (scores @ factor).astype(out.dtype, copy=False)
            for features, tile in tiles(R, out.dtype, height):
                np.matmul(weights, tile.T, out=out[:, features])
        else:
            np.matmul(scores, factor, out=out)
    check_finite(out)


def _factor(R: RandomMatrix, n_rows: int, job: Job) -> tuple[np.ndarray, bool]:
    """The pseudo-inverse of R and True, where R is nearly square or small; else that of R'R and False."""
    n_features, n_components = R.n_features, R.n_components
    n_bytes = 8 * n_features * n_components
    if n_features < 2 * n_components:  # too ill-conditioned for R'R, and hardly larger
        job.require(6 * n_bytes, "inverse_transform")
        whole = R.rows(np.arange(n_features), np.empty((n_features, n_components)))
        return run_interruptibly(partial(np.linalg.pinv, rtol=2 * n_components * _EPS), whole), True
    job.require(48 * n_components**2, "inverse_transform")
    if n_bytes <= _TILE_BYTES and n_rows > n_features and job.fits(6 * n_bytes):
        whole = R.rows(np.arange(n_features), np.empty((n_features, n_components)))
        return _pseudo_inverse(whole.T @ whole) @ whole.T, True
    return run_interruptibly(_pseudo_inverse, _gram(R, job)), False


def least_norm_preimage(R: RandomMatrix, scores: Matrix) -> Any:
    job, n_rows, n_features, n_components = scores.job, scores.shape[0], R.n_features, R.n_components
    if isinstance(scores, LocalMatrix):
        job.check_result((n_rows, n_features), scores.dtype)
    job.use_blas()
    factor, is_whole = _factor(R, n_rows, job)
    job.hold(factor.nbytes, "inverse_transform")
    if is_whole:
        factor = factor.astype(scores.dtype, copy=False)
    spare_bytes = job.room(4 * _TILE_BYTES) // 4
    height = 0 if is_whole else tile_height(R, scores.dtype, spare_bytes)
    cost, row_bytes = n_features * (1 / 50 + 0.5 / n_components), 28 * n_components
    block_rows = max(1, min(spare_bytes // row_bytes, max(64, int(_WORK_PER_BLOCK / (cost * n_components)))))
    return scores.map(
        partial(_expand_block, R, factor, height),
        n_features,
        scores.dtype,
        cost=cost,
        memory=height * (scores.dtype.itemsize * n_components + 32) + min(n_rows, block_rows) * row_bytes,
        max_entries=block_rows if isinstance(scores, LocalMatrix) and scores.is_sparse else block_rows * n_components,
    )
