"""Products of one row block with a block of vectors: CSR kernels, and BLAS for dense rows.

Layout: a block of vectors is C-contiguous with one vector a column, so each stored entry meets one run of adjacent
numbers. Kernels see complex vectors as (real, imaginary) pairs, and take ``len(like)`` numbers of a run at a time.
"""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel, read_only
from dimfold._matrix.blocks import Block, SparseBlock


@kernel(inline=True)
def _gather(indices: Any, data: Any, first: Any, end: Any, weights: Any, V: Any, column: int, n: Any, total: Any) -> Any:
    """``total`` plus a row times columns of ``V``, from ``column`` on: ``n`` of them, or for None a whole vector."""
    width = V.shape[1]
    other = simd.splat(0.0, total)  # two sums, so that each addition need not wait for the last
    for entry in range(np.uintp(first), np.uintp(end)):
        index = np.uintp(indices[entry])
        at = np.intp(index) * width + column
        value = data[entry] if weights is None else data[entry] * weights[index]
        run = simd.load(V, at, total) if n is None else simd.load_first(V, at, n, total)
        total, other = other, simd.multiply_add(value, run, total)
    return total + other


@kernel(inline=True)
def _scatter(indices: Any, data: Any, first: Any, end: Any, run: Any, W: Any, column: int) -> None:
    """Add a row's conjugate transpose times ``run`` to ``W``, from ``column`` on."""
    width = W.shape[1]
    for entry in range(np.uintp(first), np.uintp(end)):
        at = np.intp(indices[entry]) * width + column
        simd.store(W, at, simd.multiply_add(simd.conjugate(data[entry]), run, simd.load(W, at, run)))


@kernel
def _csr_multiply(indptr: Any, indices: Any, data: Any, weights: Any, V: Any, bias: Any, out: Any, like: Any) -> None:
    width = V.shape[1]
    for row in range(len(indptr) - 1):
        for column in range(0, width, len(like)):
            n = min(width - column, len(like))
            start = simd.load_first(bias, column, n, like)
            run = _gather(indices, data, indptr[row], indptr[row + 1], weights, V, column, n, start)
            if n == len(like):
                simd.store(out, row * width + column, run)
            else:
                simd.store_first(out, row * width + column, n, run)


@kernel
def _csr_add_adjoint(indptr: Any, indices: Any, data: Any, U: Any, W: Any, like: Any) -> None:
    width = U.shape[1]
    for row in range(len(indptr) - 1):
        for column in range(0, width, len(like)):
            run = simd.load_first(U, row * width + column, min(width - column, len(like)), like)
            _scatter(indices, data, indptr[row], indptr[row + 1], run, W, column)


@kernel
def _csr_add_gram(indptr: Any, indices: Any, data: Any, V: Any, bias: Any, W: Any, like: Any) -> None:
    sums = V.size
    for row in range(len(indptr) - 1):
        first, end = indptr[row], indptr[row + 1]
        for column in range(0, V.shape[1], len(like)):
            run = _gather(indices, data, first, end, None, V, column, None, simd.load(bias, column, like))
            _scatter(indices, data, first, end, run, W, column)
            simd.store(W, sums + column, simd.load(W, sums + column, like) + run)


def _as_reals(array: np.ndarray) -> np.ndarray:
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


def _lanes_for(n_reals: int) -> tuple[int, ...]:
    return simd.lanes(2 if n_reals <= 2 else 4 if n_reals <= 4 else 8 if n_reals <= 8 else 16 if n_reals <= 16 else 32)


def padded_width(n_vectors: int, dtype: np.dtype) -> int:
    """The columns that a sum over sparse rows must have for ``n_vectors``: a whole number of SIMD vectors."""
    reals = 2 if dtype.kind == "c" else 1
    step = len(_lanes_for(reals * n_vectors)) // reals
    return -(-n_vectors // step) * step


def multiply(V: np.ndarray, bias: np.ndarray, weights: Any, factors: Any, out: np.ndarray, block: Block, _: int) -> None:
    """``out = (block * weights @ V + bias) * factors``, where ``weights`` and ``factors`` may be None."""
    if isinstance(block, SparseBlock):
        V = read_only(_as_reals(V))
        weights, bias = None if weights is None else read_only(weights), read_only(_as_reals(bias))
        _csr_multiply(*block[:3], weights, V, bias, _as_reals(out), _lanes_for(V.shape[1]))
    else:
        np.matmul(block if weights is None else block * weights.astype(block.dtype), V, out=out)
        if bias.any():
            out += bias.astype(out.dtype)
    if factors is not None:
        out *= factors


def add_adjoint(W: np.ndarray, block: Block, _: int, U: np.ndarray) -> None:
    """``W += block' @ U``. For sparse rows ``W`` is padded."""
    if isinstance(block, SparseBlock):
        U = read_only(_as_reals(U))
        _csr_add_adjoint(*block[:3], U, _as_reals(W), _lanes_for(U.shape[1]))
    else:
        W += (U.conj().T @ block).conj().T


def add_gram(V: np.ndarray, bias: np.ndarray, W: np.ndarray, block: Block, first_row: int) -> None:
    """With ``T = block @ V + bias``, add ``block' @ T`` to ``W[:-1]`` and the column sums of T to ``W[-1]``.

    Each sparse row is read once, and T never exists. For sparse rows ``V``, ``bias`` and ``W`` are padded.
    """
    if isinstance(block, SparseBlock):
        V = read_only(_as_reals(V))
        _csr_add_gram(*block[:3], V, _as_reals(bias), _as_reals(W), _lanes_for(V.shape[1]))
    else:
        block = block.astype(V.dtype, copy=False)
        T = block @ V
        T += bias
        add_adjoint(W[:-1], block, first_row, T)
        W[-1] += np.ones(len(T)) @ T
