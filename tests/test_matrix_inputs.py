"""Every way of holding a matrix in memory gives one answer, and every broken one a clear error."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from spectral_checks import SOLVERS, assert_pca_matches

import dimfold
from dimfold._kernels.job import Job
from dimfold._matrix.gathering import gathered
from dimfold._matrix.inputs import as_matrix

csr = scipy.sparse.csr_array
ENTRY_POINTS = {
    "PCA": lambda X: dimfold.PCA(2).fit(X),
    "transform": lambda X: dimfold.PCA(2).fit(np.eye(60, 50)).transform(X),
    "TruncatedSVD": lambda X: dimfold.TruncatedSVD(2, solver="lanczos").fit(X),
    "svd": lambda X: dimfold.svd(X, 2),
    "covariance": dimfold.covariance,
    "column_stats": dimfold.column_stats,
}
entry_points = pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def untidy(A):
    """Each entry split in two, rows shuffled, zeros stored, int64 indices, and nothing writable."""
    rng = np.random.default_rng(1)
    rows, columns = np.nonzero((A != 0) | (rng.random(A.shape) < 0.02))
    rows, columns, values = np.tile(rows, 2), np.tile(columns, 2), np.tile(A[rows, columns] / 2, 2)
    order = np.lexsort((rng.random(len(rows)), rows))
    X = csr(A.shape)
    X.data, X.indices, X.indptr = values[order], columns[order], np.searchsorted(rows[order], np.arange(len(A) + 1))
    for array in (X.data, X.indices, X.indptr):
        array.setflags(write=False)
    return X


def shuffled(A):
    order = np.random.default_rng(0).permutation(A.shape[1])
    return csr(A[:, order])[:, np.argsort(order)]


STORAGES = {
    **{name: lambda A, name=name: csr(A).asformat(name) for name in ("csr", "csc", "coo", "bsr", "lil", "dok")},
    "matrix": scipy.sparse.csr_matrix,
    "untidy": untidy,
    "unsorted": shuffled,
    "dense": np.asarray,
    "fortran": np.asfortranarray,
    "strided": lambda A: np.repeat(A, 2, axis=1)[:, ::2],
    "big-endian": lambda A: A.astype(">f8"),
    "lists": lambda A: A.tolist(),
    "frame": pd.DataFrame,
    "nullable frame": lambda A: pd.DataFrame(A).astype("Float64"),
    "sparse frame": lambda A: pd.DataFrame(A).astype(pd.SparseDtype(float, 0)),
}


@pytest.mark.parametrize("store", STORAGES.values(), ids=STORAGES)
def test_storage_does_not_change_the_answer(B, store):
    X = store(B)
    for solver in SOLVERS:
        assert_pca_matches(X, B, 5, solver=solver)
    assert_allclose(dimfold.covariance(X), np.cov(B, rowvar=False), atol=1e-14)
    mean, variance, count = dimfold.column_stats(X)
    assert_allclose(mean, B.mean(axis=0))
    assert_allclose(variance, B.var(axis=0, ddof=1))
    assert_array_equal(count, np.count_nonzero(B, axis=0))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16])
def test_other_number_types_are_as_their_float64_copy(B, dtype):
    A = ((B != 0) * (255 - 20 * np.abs(B))).astype(dtype)
    for X in (A,) if dtype == np.float16 else (A, csr(A)):
        for solver in SOLVERS:
            assert assert_pca_matches(X, A, 5, solver=solver).components_.dtype == np.float64


def test_duplicates_do_not_wrap_around_in_a_small_type():
    X = scipy.sparse.coo_array((np.array([200, 200, 1], np.uint8), ([0, 0, 1], [0, 0, 0])))
    assert dimfold.column_stats(X).mean == [200.5]


def test_float32_gives_float32_from_sums_in_float64():
    X = np.random.default_rng(0).random((300_000, 3), np.float32) + np.float32(1000)
    for form in (np.asarray, csr):
        stats, pca = dimfold.column_stats(form(X)), dimfold.PCA(2)
        scores = pca.fit_transform(form(X))
        assert {stats.variance.dtype, scores.dtype, pca.components_.dtype, pca.mean_.dtype} == {np.dtype(np.float32)}
        assert_allclose(stats.variance, X.astype(float).var(axis=0, ddof=1), rtol=1e-6)
        assert_allclose(scores, (X - X.astype(float).mean(axis=0)) @ pca.components_.T, atol=1e-6)


@entry_points
@pytest.mark.parametrize("form", [csr, scipy.sparse.csc_array, np.asarray, np.asfortranarray])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_value_that_is_not_finite_is_located(B, call, form, value, message):
    B[199, 49] = value
    with pytest.raises(ValueError, match=f"{message} at row 199, column 49"):
        call(form(B))


@pytest.mark.parametrize("form", [csr, scipy.sparse.csc_array, scipy.sparse.coo_array, np.asarray, np.asfortranarray])
@pytest.mark.parametrize(("dtype", "k"), [(np.float32, 2), (np.float64, 2), (np.float64, 20), (np.float64, 30)])
def test_transform_finds_bad_values_in_columns_that_the_model_ignores(form, dtype, k):
    X = np.random.default_rng(0).random((3000, 100)).astype(dtype)
    X[:, 7], X[:, 8] = 0, 1e6
    for model in (dimfold.PCA(k, n_threads=2), dimfold.PCA(k, scale=True, whiten=True), dimfold.TruncatedSVD(k)):
        model.fit(X[:500])
        for column, value in ((7, np.nan), (7, np.inf), (8, -np.inf), (99, np.inf)):
            spoilt, out = X.copy(), np.zeros((3000, k), dtype)
            spoilt[2900, column] = value
            for target in (None, out):
                with pytest.raises(ValueError, match=f"at row 2900, column {column}"):
                    model.transform(form(spoilt), out=target)
            assert not out.any()


@pytest.mark.parametrize("form", [csr, np.asarray])
@pytest.mark.parametrize("value", [complex(1, np.nan), complex(np.inf, 1)])
def test_either_part_of_a_complex_value_may_be_bad(B, form, value):
    A = B + 1j * B[::-1]
    A[5, 6] = value
    with pytest.raises(ValueError, match="at row 5, column 6"):
        dimfold.svd(form(A), 2)


def test_nan_points_to_incomplete_pca(B):
    for X in (B * np.nan, np.ma.masked_equal(B, 0)):
        with pytest.raises(ValueError, match="IncompletePCA"):
            dimfold.PCA(2).fit(X)


@entry_points
@pytest.mark.parametrize("form", [csr, scipy.sparse.csc_array])
@pytest.mark.parametrize(
    ("array", "position", "value", "message"),
    [
        ("indices", -1, -1, "index -1"),
        ("indices", 0, 200, "index 200"),
        ("indptr", 5, 900, "indptr decreases"),
        ("indptr", 0, 1, "start at 0"),
        ("indptr", -1, 10**6, "past the end"),
    ],
)
def test_broken_structure_is_refused(B, call, form, array, position, value, message):
    X = form(B)
    getattr(X, array)[position] = value
    with pytest.raises(ValueError, match=message):
        call(X)


@entry_points
@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones(50), "2-D"),
        (np.ones((2, 2, 50)), "2-D"),
        (np.ones((5, 0)), "0 feature"),
        (np.full((5, 50), "a"), "numbers"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), "labels"),
        ("data.npz", "open_matrix"),
        (None, "must be a sparse matrix"),
    ],
)
def test_what_is_not_a_matrix_is_refused(call, X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(X)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float64])
def test_max_memory_counts_the_copy_of_csc_input(dtype):
    X = scipy.sparse.csc_array(np.ones((1000, 100), dtype))
    with pytest.raises(MemoryError, match="Converting X from CSC to CSR"):
        dimfold.covariance(X, max_memory=X.data.nbytes + X.indices.nbytes - 1)
    assert_array_equal(dimfold.covariance(X, max_memory="3MB"), 0)


@pytest.mark.parametrize("n_threads", [1, 2])
@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"scale": True, "whiten": True}])
def test_statistics_and_scores_of_csc_input_need_no_copy(dtype, options, n_threads):
    rng = np.random.default_rng(0)
    A = (rng.integers(1, 9, (2000, 400)) * (rng.random((2000, 400)) < 0.4)).astype(dtype)
    A[:, 0], A[:, 1] = 0, 7
    X, limits = scipy.sparse.csc_array(A), {"max_memory": "500kB", "n_threads": n_threads}
    stats = dimfold.column_stats(X, **limits)
    assert_allclose(stats.mean, A.mean(axis=0, dtype=float), rtol=1e-6)
    assert_allclose(stats.variance, A.var(axis=0, ddof=1, dtype=float), rtol=1e-6)
    assert_array_equal(stats.count, np.count_nonzero(A, axis=0))

    pca = dimfold.PCA(5, **options).fit(A[:300])
    expected = (A - pca.mean_.astype(float)) / (pca.scale_ if options else 1) @ pca.components_.T
    scores = pca.set_params(**limits).transform(X)
    assert (scores.dtype, scores.flags.c_contiguous) == (pca.components_.dtype, True)
    assert_allclose(scores, expected / (np.sqrt(pca.explained_variance_) if options else 1), atol=1e-4)


@pytest.mark.parametrize("shape", [(3000, 300), (300, 3000)])
def test_a_fit_counts_the_same_passes_by_columns_as_by_rows(shape):
    X = scipy.sparse.random_array(shape, density=0.05, format="csr", rng=0)
    by_rows, by_columns = (dimfold.PCA(5, solver="covariance").fit(A) for A in (X, X.tocsc()))
    assert by_columns.n_passes_ == by_rows.n_passes_
    assert_allclose(by_columns.components_, by_rows.components_, atol=1e-9)


def test_csc_input_with_duplicates_or_unsorted_columns():
    indptr, data = [0, 3, 5], np.array([1.0, 2, 4, 8, 16])
    for indices in ([2, 0, 1, 1, 0], [2, 0, 2, 1, 1]):
        X = scipy.sparse.csc_array((data, indices, indptr), shape=(3, 2))
        A = X.toarray()
        assert_allclose(dimfold.column_stats(X).variance, A.var(axis=0, ddof=1))
        pca = dimfold.PCA(1).fit(X)
        assert_allclose(pca.singular_values_, np.linalg.norm(A - A.mean(axis=0), 2))
        assert_allclose(pca.transform(X), (A - A.mean(axis=0)) @ pca.components_.T)


@pytest.mark.parametrize("n_threads", [1, 2])
@pytest.mark.parametrize("form", [np.asarray, csr])
def test_column_stats_overflow_without_a_warning(form, n_threads):
    X = np.ones((40_000, 20))
    X[::2] = -1
    with warnings.catch_warnings(action="error"):
        for huge in (X * 1e200, (X * 1e30).astype(np.float32)):
            assert np.isinf(dimfold.column_stats(form(huge), n_threads=n_threads).variance).all()
        with pytest.raises(ValueError, match="overflows float64"):
            dimfold.column_stats(form(abs(X) * 6e303), n_threads=n_threads)


def test_out_is_checked_and_filled(B):
    pca = dimfold.PCA(50).fit(B)
    out = np.full((200, 50), np.nan)
    assert pca.transform(B, out=out) is out
    assert_allclose(out, (B - B.mean(axis=0)) @ pca.components_.T, atol=1e-12)
    for bad in (out[:5], out.astype("f4"), np.asfortranarray(out), B):
        with pytest.raises(ValueError, match=r"^out"):
            pca.transform(B, out=bad)


@given(
    st.integers(0, 2**32 - 1),
    st.integers(2, 3000),
    st.integers(1, 60),
    st.sampled_from([0.01, 0.3, 1]),
    st.sampled_from([0, 5, 1e7]),
    st.sampled_from([1e-100, 1, 1e100]),
)
def test_covariance_and_correlation_equal_numpys(seed, n_rows, n_columns, density, offset, factor):
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < density)
    A = (A + offset * (rng.random(n_columns) < 0.3)) * factor
    centred = A - A[0]
    expected = np.atleast_2d(np.cov(centred, rowvar=False))
    deviations = np.sqrt(np.where(np.diag(expected) > 0, np.diag(expected), 1))
    units = np.outer(deviations, deviations)
    atol = 1e-10 + (1e-14 * np.abs(A[0]) / deviations)[np.diag(expected) > 0].max(initial=0)  # the mean is rounded
    for X in (A, csr(A)):
        assert_allclose(dimfold.covariance(X, n_threads=2) / units, expected / units, atol=atol)
        assert_allclose(dimfold.covariance(X, correlation=True), expected / units, atol=atol)


def test_gathering_a_few_rows_copies_no_block():
    X = scipy.sparse.random_array((3000, 1000), density=0.8, format="csr", rng=0)
    wanted = np.arange(0, 3000, 300)
    with Job(n_threads=4) as job:
        matrix = as_matrix(X, job)
        tracemalloc.start()
        rows = gathered(matrix, wanted)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    np.testing.assert_array_equal(rows.tocsr().toarray(), X[wanted].toarray())
    assert peak < X.data.nbytes / 10
