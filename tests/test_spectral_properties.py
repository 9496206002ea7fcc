"""The solvers against dense LAPACK, over shape, rank, spectrum, multiplicity, scale, type and options."""

import contextlib
from unittest import mock

import numpy as np
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from spectral_checks import (
    EPS,
    ROUTES,
    assert_eigenpairs,
    assert_orthonormal,
    assert_triplets,
    dense,
    orthonormal,
    with_spectrum,
)

import dimfold

seeds = st.integers(0, 2**32 - 1)
tolerances = st.sampled_from([1e-6, 1e-6, 1e-3, 1e-10, 0])
forms = st.sampled_from([np.asarray, scipy.sparse.csr_array])


@contextlib.contextmanager
def any_precision(draw):
    """These matrices are too small for the solver to start in float32 unless it is told to."""
    with mock.patch("dimfold._spectral.solver._LEAST_COST_FOR_SINGLE", draw(st.sampled_from([0, np.inf]))):
        yield


def draw_spectrum(draw, rng, n):
    rank = n - draw(st.integers(0, n)) * draw(st.booleans())
    values = {
        "flat": 1 + 0.01 * rng.random(rank),
        "uniform": rng.random(rank),
        "graded": 10 ** (-draw(st.integers(1, 16)) * rng.random(rank)),
        "spiked": np.where(np.arange(rank) < 2, 10.0 ** draw(st.integers(1, 8)), 1) * rng.random(rank),
    }[draw(st.sampled_from(["flat", "uniform", "graded", "spiked"]))]
    values = np.repeat(values, draw(st.sampled_from([1, 1, 2, 5, 19])))[:rank]
    return values * (1 + draw(st.sampled_from([0, 1e-12, 1e-7, 1e-5])) * rng.random(rank))


def draw_type_and_scale(draw):
    dtype = np.dtype(draw(st.sampled_from(["f8", "f8", "f8", "f4", "c16"])))
    return dtype, 10.0 ** draw(st.sampled_from([0, 0, -12, 12] if dtype == "f4" else [0, 0, -150, -20, 20, 160]))


@given(st.data(), seeds, tolerances, forms, st.sampled_from(["largest", "largest", "smallest"]))
def test_svd(data, seed, tol, form, which):
    draw, rng = data.draw, np.random.default_rng(seed)
    shape = draw(st.integers(1, 130)), draw(st.integers(1, 130))
    dtype, scale = draw_type_and_scale(draw)
    A = (with_spectrum(rng, shape, draw_spectrum(draw, rng, min(shape)), dtype.kind == "c") * scale).astype(dtype)
    k = draw(st.integers(1, min(shape)) | st.integers(1, min(6, *shape)))
    with any_precision(draw):
        result = dimfold.svd(form(A), k, which=which, tol=tol, rng=seed, **draw(st.sampled_from(list(ROUTES.values()))))
    assert_triplets(dense(A), result, which=which, tol=tol)


@given(st.data(), seeds, tolerances, forms, st.sampled_from(["largest", "smallest", "magnitude"]))
def test_eigh(data, seed, tol, form, which):
    draw, rng = data.draw, np.random.default_rng(seed)
    n = draw(st.integers(1, 150))
    dtype, scale = draw_type_and_scale(draw)
    values = draw_spectrum(draw, rng, n)
    Q = orthonormal(rng, n, len(values), dtype.kind == "c")
    A = (Q * values * np.where(rng.random(len(values)) < draw(st.sampled_from([0, 0.5, 1])), -1, 1)) @ Q.conj().T
    A = ((A + A.conj().T) * scale).astype(dtype)
    k = draw(st.integers(1, n) | st.integers(1, min(6, n)))
    with any_precision(draw):
        result = dimfold.eigh(
            form(A), k, which=which, tol=tol, rng=seed, **draw(st.sampled_from(list(ROUTES.values())))
        )
    assert_eigenpairs(dense(A), result, which, tol)


@given(st.data(), seeds, tolerances, forms, st.sampled_from(["auto", "lanczos", "covariance"]), st.booleans())
def test_pca(data, seed, tol, form, solver, scale):
    draw, rng = data.draw, np.random.default_rng(seed)
    shape = draw(st.integers(2, 150)), draw(st.integers(1, 110))
    X = rng.standard_normal(shape) * (rng.random(shape) < draw(st.sampled_from([0.01, 0.1, 1])))
    X *= 10 ** (draw(st.sampled_from([0, 0, 3, 8])) * rng.random(shape[1]))
    X += draw(st.sampled_from([0, 0, 1, 1e6])) * (rng.random(shape[1]) < 0.2)
    k = draw(st.integers(1, min(shape)) | st.integers(1, min(6, *shape)))
    pca = dimfold.PCA(k, scale=scale, solver=solver, tol=tol, random_state=seed)
    with any_precision(draw):
        scores = pca.fit_transform(form(X))

    deviations = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0, ddof=1), 1) if scale else 1
    A = (X - X.mean(axis=0)) / deviations
    s, V = pca.singular_values_, pca.components_.T
    floor = 1000 * EPS * np.linalg.norm(X / deviations, 2)
    assert (np.abs(s - np.linalg.svd(A, compute_uv=False)[:k]) <= 2 * (tol * s + floor)).all()
    assert (np.linalg.norm(scores - A @ V, axis=0) <= floor).all()
    assert (np.linalg.norm(A.T @ (A @ V) - V * s**2, axis=0) <= s * tol * s + (s + s[0]) * floor).all()
    assert_orthonormal(V)


@given(st.data(), seeds, st.sampled_from([1e-6, 1e-6, 1e-2, 1e-4]), st.sampled_from(["largest", "magnitude"]))
def test_no_value_of_a_cluster_is_missed_in_a_large_space(data, seed, tol, which):
    draw, rng = data.draw, np.random.default_rng(seed)
    sizes = draw(st.lists(st.integers(1, 20), min_size=1, max_size=4))
    clusters = [(1 + rng.random()) * (1 + 10.0 ** draw(st.integers(-16, -2)) * rng.random(size)) for size in sizes]
    values = np.concatenate([*clusters, rng.random(1500)])
    values = rng.permutation(values * rng.choice([-1, 1] if which == "magnitude" else [1], len(values)))
    A = scipy.sparse.diags_array(values).tocsr()
    with any_precision(draw):
        result = dimfold.eigh(A, draw(st.integers(1, sum(sizes) + 1)), which=which, tol=tol, rng=seed)
    assert_eigenpairs(A, result, which, tol, spectrum=np.sort(values)[::-1])
