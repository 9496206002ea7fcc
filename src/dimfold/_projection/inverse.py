"""``Y @ pinv(R)``, the least-norm preimage, from two sweeps over R."""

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
_TILE_BYTES = 1 << 22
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


def _inverse_of_gram(R: RandomMatrix, job: Job) -> np.ndarray:
    gram = _gram(R, job)
    values, vectors = run_interruptibly(lambda: np.linalg.eigh(gram))
    is_kept = values > 10 * R.n_components * _EPS * values[-1]  # a sparse R can have dependent columns
    vectors = vectors[:, is_kept] / np.sqrt(values[is_kept])
    return run_interruptibly(lambda: vectors @ vectors.T)


def _expand_block(R: RandomMatrix, factor: np.ndarray, height: int, out: np.ndarray, block: Block, _: int) -> None:
    """``block @ factor``, times R' unless ``height`` is 0."""
    with np.errstate(all="ignore"):
        product = ((block.tocsr() if isinstance(block, SparseBlock) else block) @ factor).astype(out.dtype, copy=False)
        if not height:
            out[...] = product
        for features, tile in tiles(R, out.dtype, height) if height else ():
            np.matmul(product, tile.T, out=out[:, features])
    check_finite(out)


def least_norm_preimage(R: RandomMatrix, scores: Matrix) -> Any:
    job, n_features, n_components = scores.job, R.n_features, R.n_components
    out = job.new_result((scores.shape[0], n_features), scores.dtype) if isinstance(scores, LocalMatrix) else None
    job.use_blas()
    if n_features < 2 * n_components:
        # A nearly square R is too ill-conditioned for R'R, and is hardly larger.
        job.require(48 * n_features * n_components, "inverse_transform")
        whole = R.rows(np.arange(n_features), np.empty((n_features, n_components)))
        factor = run_interruptibly(lambda: np.linalg.pinv(whole, rtol=2 * n_components * _EPS))
        height = 0
    else:
        job.require(48 * n_components**2, "inverse_transform")
        factor = _inverse_of_gram(R, job)
        height = tile_height(R, scores.dtype, job.room(4 * _TILE_BYTES) // 4)
    job.hold(factor.nbytes, "inverse_transform")
    row_bytes = 12 * factor.shape[1]
    block_rows = max(1, min(scores.shape[0], job.room(4 * _TILE_BYTES) // 4 // row_bytes))
    return scores.map(
        partial(_expand_block, R, factor, height),
        n_features,
        scores.dtype,
        out=out,
        cost=n_features / 50,
        memory=height * (8 * n_components + 32) + block_rows * row_bytes,
        max_entries=block_rows * (n_components + 1),
    )
