"""``sparse_svd``."""

from typing import Any, NamedTuple

import numpy as np

from dimfold._arguments import check_integer, make_generator
from dimfold._kernels.job import Job
from dimfold._loadings.rectangular import Remainder, sparse_triplets
from dimfold._loadings.search import DEFAULT_MAX_ITER, warn_if_stopped
from dimfold._loadings.selection import Standardised
from dimfold._loadings.vectors import TOLERANCE
from dimfold._matrix.inputs import as_matrix
from dimfold._matrix.statistics import column_moments
from dimfold._operators.base import Adjoint
from dimfold._operators.standardised import Standardisation, resolve_center_and_scale
from dimfold._spectral.functions import convergence_error, make_goal
from dimfold._spectral.signs import fix_signs
from dimfold._spectral.singular import find_triplets
from dimfold._spectral.subject import Subject


class SparseSVD(NamedTuple):
    """What ``sparse_svd`` returns."""

    u: np.ndarray
    s: np.ndarray
    vt: np.ndarray


def _remainder(A: Standardised, transposed: bool) -> Remainder:
    if transposed:
        return Remainder(Adjoint(A), lambda rows, columns: A.entries(columns, rows).T, A.squared_norms()[::-1])
    return Remainder(A, A.entries, A.squared_norms())


def _check_counts(nonzeros: Any, shape: tuple[int, int]) -> tuple[int, int]:
    if np.ndim(nonzeros) != 1 or len(nonzeros) != 2:
        raise TypeError(f"nonzeros must be a pair of counts, (left, right), not {nonzeros!r}.")
    return (
        check_integer("The left count of nonzeros", nonzeros[0], 1, shape[0], "the rows of A"),
        check_integer("The right count of nonzeros", nonzeros[1], 1, shape[1], "the columns of A"),
    )


def sparse_svd(
    A: Any,
    k: int,
    *,
    nonzeros: tuple[int, int],
    center: Any = None,
    scale: Any = None,
    max_iter: int | None = None,
    rng: Any = None,
    n_threads: int | None = None,
    max_memory: int | str | None = None,
    progress: bool = False,
) -> SparseSVD:
    """``k`` triplets ``u, s, vt`` of ``(A - center) / scale``, with ``nonzeros=(left, right)`` in each unit vector.

    Each triplet is a local maximum of ``s = u' R v``, where R is the matrix less ``s u v'`` for those found before it.
    They are returned in decreasing order of s, and the vectors are not orthogonal. ``center`` and ``scale`` are as for
    ``svd``. A search that reaches ``max_iter`` warns and keeps its result.
    """
    max_iter = DEFAULT_MAX_ITER if max_iter is None else check_integer("max_iter", max_iter)
    with Job(n_threads, max_memory, progress) as job:
        matrix = as_matrix(A, job, name="A", allow_dask=False)
        shape, short_side = matrix.shape, min(matrix.shape)
        k = check_integer("k", k, 1, short_side, "the smaller side of A")
        counts = _check_counts(nonzeros, shape)
        moments = column_moments(matrix)
        center, scale = resolve_center_and_scale(moments, shape, center, scale)
        if np.iscomplexobj(center):
            raise TypeError("center must be real: sparse_svd takes no complex numbers.")

        if counts == shape:
            goal = make_goal(job, k, "largest", TOLERANCE, None, rng, short_side)
            found: Any = find_triplets(Subject.of_matrix(matrix, moments, center, scale, k), goal, wants_left=True)
            u, s, v = found.left, found.values, found.right
            if not found.converged:
                raise convergence_error(goal, SparseSVD(u, s, v.T))
        else:
            job.hold(40 * sum(shape), f"A search in a matrix of shape {shape}")
            standardisation, transposed = Standardisation.of(moments, shape[0], center, scale), counts[0] < counts[1]
            remainder = _remainder(Standardised(matrix, standardisation), transposed)
            triplets = sparse_triplets(remainder, k, (max(counts), min(counts)), max_iter, make_generator(rng))
            longer, values, shorter, n_iters = zip(*sorted(triplets, key=lambda triplet: -triplet.value), strict=True)
            u, v = map(np.column_stack, (shorter, longer) if transposed else (longer, shorter))
            s = np.array(values) / standardisation.unit
            warn_if_stopped(max(n_iters), max_iter, stacklevel=2)
    fix_signs(v, u)
    u, s, v = (np.add(part, 0.0, out=part).astype(matrix.dtype, copy=False) for part in (u, s, v))  # no negative zeros
    return SparseSVD(u, s, v.T)
