import itertools

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import dimfold
from dimfold import sparse_svd


def biclusters(shapes, strengths, size=(900, 700)):
    rng = np.random.default_rng(3)
    A = rng.standard_normal(size) * (rng.random(size) < 0.05)
    rows, columns = (
        [sorted(part) for part in np.split(rng.permutation(length), np.cumsum(counts))[:-1]]
        for length, counts in zip(size, np.transpose(shapes), strict=True)
    )
    for some_rows, some_columns, strength in zip(rows, columns, strengths, strict=True):
        A[np.ix_(some_rows, some_columns)] += strength
    return A, rows, columns


@pytest.mark.parametrize("shape", [(30, 12), (12, 30), (150, 100)])
def test_planted_biclusters_are_recovered(shape):
    A, rows, columns = biclusters([shape] * 2, [1.5, -1.0])
    u, s, vt = sparse_svd(csr_array(A), 2, nonzeros=shape)
    for j in range(2):
        assert (list(np.flatnonzero(u[:, j])), list(np.flatnonzero(vt[j]))) == (rows[j], columns[j])
        assert_allclose(s[j], np.linalg.norm(A[np.ix_(rows[j], columns[j])], 2), rtol=1e-9)
        assert_allclose(u[:, j] @ A @ vt[j], s[j], rtol=1e-9)


@pytest.mark.parametrize("counts", [(1, 1), (1, 7), (9, 1), (2, 3), (4, 2), (9, 3)])
def test_a_small_matrix_gives_the_optimum_by_enumeration(counts):
    A = np.random.default_rng(0).standard_normal((9, 7))
    choices = itertools.product(*map(itertools.combinations, map(range, A.shape), counts))
    optimum = max(np.linalg.norm(A[np.ix_(*choice)], 2) for choice in choices)
    assert_allclose(sparse_svd(A, 1, nonzeros=counts)[1], [optimum], rtol=1e-9)


@given(seed=st.integers(0, 10**6), shape=st.tuples(st.integers(3, 20), st.integers(2, 20)), standardise=st.booleans())
def test_a_triplet_is_a_fixed_point_with_the_counts_asked_for(seed, shape, standardise):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal(shape) + 1
    counts = rng.integers(1, np.add(shape, 1))
    A = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1) if standardise else X
    u, (s,), (v,) = sparse_svd(csr_array(X), 1, nonzeros=counts, center=standardise, scale=standardise)
    for vector, image, count in zip((u[:, 0], v), (A @ v, A.T @ u[:, 0]), counts, strict=True):
        support = vector != 0
        assert support.sum() == count
        assert_allclose(image[support], s * vector[support], atol=1e-5 * s)
        assert np.abs(image[~support]).max(initial=0) <= np.abs(image[support]).min() + 1e-5 * s


@pytest.mark.parametrize("counts", [(10, 6), (6, 10)])
def test_centring_and_scaling_hold_where_only_some_rows_are_read(counts):
    rng = np.random.default_rng(0)
    X = (rng.random((1500, 400)) < 0.3) * rng.exponential(size=(1500, 400)) * np.arange(1, 401)
    A = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)
    found = sparse_svd(csr_array(X), 2, nonzeros=counts, center=True, scale=True)
    for part, wanted in zip(found, sparse_svd(A, 2, nonzeros=counts), strict=True):
        assert_allclose(part, wanted, atol=1e-6)
    assert_allclose(found.u[:, 0] @ A @ found.vt[0], found.s[0], rtol=1e-9)


def test_later_triplets_come_from_the_deflated_matrix():
    rng = np.random.default_rng(0)
    A = rng.standard_normal((12, 3)) * [5, 2, 1] @ rng.standard_normal((3, 10))
    u, s, vt = sparse_svd(A, 4, nonzeros=(9, 7))
    assert (np.diff(s) <= 0).all()
    assert_allclose(np.square(A - u * s @ vt).sum(), np.square(A).sum() - np.square(s).sum(), rtol=1e-9)


def test_with_every_entry_allowed_the_result_is_the_svd(B):
    u, s, vt = sparse_svd(csr_array(B), 4, nonzeros=B.shape)
    U, S, Vt = np.linalg.svd(B)
    assert_allclose(s, S[:4], rtol=1e-9)
    assert_allclose(u * s @ vt, U[:, :4] * S[:4] @ Vt[:4], atol=1e-5)


def test_storage_does_not_change_the_answer(tmp_path):
    A, _, _ = biclusters([(30, 12)] * 2, [1.5, -1.0])
    scipy.sparse.save_npz(tmp_path / "A.npz", csr_array(A))
    expected = sparse_svd(csr_array(A), 2, nonzeros=(20, 8), center=True, n_threads=1)
    blocks = dimfold.from_blocks(lambda: (csr_array(part) for part in np.split(A, [1, 1, 11])))
    for stored in (A, scipy.sparse.coo_array(A), dimfold.open_matrix(tmp_path / "A.npz"), blocks):
        for found, wanted in zip(sparse_svd(stored, 2, nonzeros=(20, 8), center=True), expected, strict=True):
            assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize(("dtype", "factor"), [(float, 1e-150), (float, 1e-20), (float, 1e160), (np.float32, 1e20)])
def test_the_unit_of_the_data_does_not_matter(B, dtype, factor):
    expected = sparse_svd(csr_array(B), 2, nonzeros=(8, 5))
    u, s, vt = sparse_svd(csr_array((B * factor).astype(dtype)), 2, nonzeros=(8, 5))
    assert u.dtype == s.dtype == vt.dtype == dtype
    assert_allclose(s / factor, expected[1], rtol=1e-6)
    assert_allclose(vt, expected[2], atol=1e-5)


def test_a_mean_that_dwarfs_the_spread(B):
    shifted = B + 1e8 * (np.arange(50) % 2)
    expected, found = (sparse_svd(csr_array(X), 2, nonzeros=(8, 5), center=True) for X in (B, shifted))
    assert_allclose(found[1], expected[1], rtol=1e-6)
    assert_allclose(found[2], expected[2], atol=1e-5)


@pytest.mark.parametrize(("A", "values"), [(csr_array((9, 5)), [0, 0, 0]), (np.diag([0.0, 2, 0, 0]), [2, 0, 0])])
def test_values_past_the_rank_are_zero_with_unit_vectors(A, values):
    u, s, vt = sparse_svd(A, 3, nonzeros=(2, 2))
    assert_array_equal(s, values)
    assert_allclose(u.T @ u, np.eye(3))
    assert_allclose(vt @ vt.T, np.eye(3))


def test_max_iter_warns_and_keeps_the_result(B):
    with pytest.warns(UserWarning, match="max_iter"):
        u, s, vt = sparse_svd(B, 1, nonzeros=(8, 5), max_iter=1)
    assert_allclose(u.T @ B @ vt.T, [s])


@pytest.mark.parametrize(
    ("k", "nonzeros", "error", "message"),
    [
        (1, (0, 5), ValueError, "left count.*between 1 and 200"),
        (1, (201, 5), ValueError, "left count.*between 1 and 200"),
        (1, (5, 51), ValueError, "right count.*between 1 and 50"),
        (1, 5, TypeError, "pair"),
        (1, (1, 2, 3), TypeError, "pair"),
        (1, (1.5, 2), TypeError, "integer"),
        (51, (5, 5), ValueError, "between 1 and 50"),
    ],
)
def test_bad_arguments(B, k, nonzeros, error, message):
    with pytest.raises(error, match=message):
        sparse_svd(B, k, nonzeros=nonzeros)


def test_bad_matrices(B):
    with pytest.raises(TypeError, match="Dask"):
        sparse_svd(pytest.importorskip("dask.array").ones((10, 4)), 1, nonzeros=(2, 2))
    with pytest.raises(MemoryError, match="max_memory"):
        sparse_svd(B, 1, nonzeros=(2, 2), max_memory="20kB")
    B[-1, -1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 199, column 49"):
        sparse_svd(B, 1, nonzeros=(2, 2))
