"""The product kernels against NumPy, at the sizes where their vectors, groups of rows and short-row paths end."""

import threading
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import dimfold
from dimfold._kernels.job import Job
from dimfold._matrix.checks import sparse_rows
from dimfold._matrix.inputs import as_matrix
from dimfold._matrix.prepared import transposed
from dimfold._operators import interleaved
from dimfold._operators.matrix import BothWays, MatrixOperator
from dimfold._operators.panels import PanelledColumns
from dimfold._operators.products import STEP_WIDTHS
from dimfold._operators.quartets import Quartets


@settings(max_examples=3 * settings.default.max_examples)
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 40) | st.integers(60, 150)),
    width=st.integers(1, 17) | st.integers(18, 140),
    density=st.sampled_from([0.05, 0.6, None]),
    dtype=st.sampled_from([np.float64, np.float32, np.complex128]),
    single=st.booleans(),
    cache_bytes=st.sampled_from([0, 10**9]),
)
def test_products_equal_numpys(shape, width, density, dtype, single, cache_bytes):
    rng = np.random.default_rng(shape)

    def random(shape, dtype):
        imaginary = 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else 0
        return (rng.standard_normal(shape) + imaginary).astype(dtype)

    A = random(shape, dtype) * (rng.random(shape) < (density or 1))
    working = np.result_type(np.complex64 if A.dtype.kind == "c" else np.float32, np.float32 if single else np.float64)
    V, U, bias = random((shape[1], width), working), random((shape[0], width), working), random(width, working)
    exact = A.astype(np.result_type(A, np.float64))
    with Job() as job, mock.patch("dimfold._operators.products.CACHE_BYTES", cache_bytes):
        matrix = as_matrix(scipy.sparse.csr_array(A) if density else A, job, allow_complex=True)
        operator = MatrixOperator(matrix, single=single)
        results = operator.apply(V), operator.adjoint(U), *operator.gram_with_bias(V, bias)
    scores = exact @ V + bias
    for result, expected in zip(
        results, (exact @ V, exact.conj().T @ U, exact.conj().T @ scores, scores.sum(axis=0)), strict=True
    ):
        np.testing.assert_allclose(
            result, expected, atol=50 * np.finfo(working).eps * (sum(shape) + abs(expected).max())
        )


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_matrix_kept_both_ways_multiplies_like_scipys(n_threads, dtype):
    rng = np.random.default_rng(0)
    A = scipy.sparse.random_array((500, 4000), density=0.06, dtype=dtype, format="csr", rng=rng)
    A = scipy.sparse.block_diag([scipy.sparse.csr_array((3, 2)), A], format="csr")  # empty rows and columns
    weights, V, U = rng.random(4002), rng.random((4002, 5)), rng.random((503, 5))
    expected = scipy.sparse.csr_array(A * weights)
    with Job(n_threads) as job:
        matrix = as_matrix(A, job, allow_complex=True)
        columns = transposed(matrix, weights)
        operator = BothWays(matrix, weights, MatrixOperator(columns))
        np.testing.assert_allclose(operator.apply(V), expected @ V)
        np.testing.assert_allclose(operator.adjoint(U), expected.conj().T @ U)
        np.testing.assert_allclose(operator.outer_gram(U), expected @ (expected.conj().T @ U))
    copy, by_scipy = columns.block.tocsr(), expected.conj().T.tocsr()
    np.testing.assert_array_equal(copy.indptr, by_scipy.indptr)
    np.testing.assert_array_equal(copy.indices, by_scipy.indices)


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("width", [4, 16, 40])
def test_long_rows_in_several_groups(single, width):
    rng = np.random.default_rng(0)
    A = scipy.sparse.random_array((2500, 400), density=0.25, format="csr", rng=rng)
    V, bias = (rng.standard_normal(shape, np.float32 if single else np.float64) for shape in ((400, width), width))
    with Job(1) as job:
        gram, sums = MatrixOperator(as_matrix(A, job), single=single).gram_with_bias(V, bias)
    scores = A @ V + bias
    for result, expected in ((gram, A.T @ scores), (sums, scores.sum(axis=0))):
        np.testing.assert_allclose(result, expected, atol=100 * np.finfo(V.dtype).eps * abs(expected).max())


@given(
    n=st.integers(1, 40) | st.sampled_from([300, 45_000]),
    mean_length=st.sampled_from([0.3, 3, 20]),
    width=st.sampled_from(STEP_WIDTHS),
    types=st.sampled_from([(float, np.float32), (np.int8, np.float64), (complex, np.complex64)]),
    n_steps=st.integers(1, 4),
)
def test_quartets_follow_a_recurrence_like_scipy(n, mean_length, width, types, n_steps):
    rng = np.random.default_rng([n, width])
    indptr = np.r_[0, rng.geometric(1 / (1 + mean_length), n).cumsum() - np.arange(1, n + 1)].astype(np.int32)
    phase = 0.6 + 0.8j if types[0] is complex else 1
    data = (rng.integers(-3, 4, indptr[-1]) * phase).astype(types[0])
    A = scipy.sparse.csr_array((data, rng.integers(n, size=len(data), dtype=np.int32), indptr), (n, n))
    block, steps = (rng.standard_normal((n, width)) * phase).astype(types[1]), [*map(tuple, rng.random((n_steps, 3)))]
    previous = current = block.astype(complex)
    for scale, shift, carry in steps:
        previous, current = current, scale * (A @ current) - shift * current - carry * previous
    before = block.copy()
    with Job(3) as job:
        result = Quartets(sparse_rows(A, allow_complex=True), block.dtype, job).recur(block, steps)
    np.testing.assert_allclose(result, current, atol=100 * np.finfo(block.dtype).eps * (1 + abs(current).max()))
    np.testing.assert_array_equal(block, before)


@given(
    shape=st.sampled_from([(1, 1), (30, 70), (700, 64), (3000, 9000)]),
    width=st.sampled_from([3, 4, 8, 16]),
    dtype=st.sampled_from([np.float64, np.int8]),
    is_weighted=st.booleans(),
    n_threads=st.integers(1, 3),
)
def test_panels_multiply_like_scipy(shape, width, dtype, is_weighted, n_threads):
    rng = np.random.default_rng([*shape, width])
    rows = np.arange(shape[0]).repeat(20)
    columns = (shape[1] * rng.random(len(rows)) ** 6).astype(int)  # some are full, and many empty
    A = scipy.sparse.csr_array((rng.integers(1, 4, len(rows)).astype(dtype), (rows, columns)), shape)
    weights, V = rng.random(shape[1]) if is_weighted else None, rng.standard_normal((shape[0], width), np.float32)
    weighted = scipy.sparse.csr_array(A * (1.0 if weights is None else weights))
    with Job(n_threads) as job:
        matrix = as_matrix(A, job)
        result = PanelledColumns(transposed(matrix, weights), matrix.block, weights).gram(V)
    expected = weighted @ (weighted.T @ V)
    np.testing.assert_allclose(result, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("width", [1, 4, 7, 16])
@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[3:-5, 2:], np.s_[:, ::2], np.s_[::2], np.s_[:, ::-1]], ids=str)
def test_parts_of_a_fortran_array_multiply_like_numpy(part, width, dtype):
    rng = np.random.default_rng(0)
    whole = np.full((2011, 301), np.nan, dtype, order="F")  # nothing between the columns may be read
    A = whole[part]
    A[:] = rng.standard_normal(A.shape)
    V, U, bias = (rng.standard_normal((*shape, width), dtype) for shape in ([A.shape[1]], [len(A)], []))
    with Job(3) as job:
        operator = MatrixOperator(as_matrix(A, job), single=True)
        results = operator.apply(V), operator.adjoint(U), *operator.gram_with_bias(V, bias)
    exact = A.astype(np.float64)
    scores = exact @ V + bias
    for result, expected in zip(results, (exact @ V, exact.T @ U, exact.T @ scores, scores.sum(axis=0)), strict=True):
        np.testing.assert_allclose(result, expected, atol=30 * np.finfo(dtype).eps * (len(A) + abs(expected).max()))


def test_single_precision_sums_over_many_dense_rows_keep_their_digits():
    A, V = np.random.default_rng(0).random((400_000, 6), np.float32), np.ones((6, 4), np.float32)
    with Job(1) as job:
        result = MatrixOperator(as_matrix(A, job), single=True).gram(V)
    np.testing.assert_allclose(result, A.T.astype(float) @ (A.astype(float) @ V), rtol=3e-7)


@pytest.mark.parametrize("n_threads", [1, 2])
def test_single_precision_sums_over_many_fortran_columns_keep_their_digits(n_threads):
    rng = np.random.default_rng(0)
    A, V = np.asfortranarray(rng.random((200, 10_000), np.float32)), rng.random((10_000, 4), np.float32)
    with Job(n_threads) as job:
        result = MatrixOperator(as_matrix(A, job), single=True).apply(V)
    exact = A.astype(float) @ V
    assert abs(result - exact).max() <= 2 * max(abs(A @ V - exact).max(), 3e-7 * exact.max())


@pytest.mark.parametrize(
    ("per_row", "n_columns", "width", "dtype", "n_threads"),
    [
        (30, 2000, 16, np.float32, 2),  # summed in several blocks
        (100, 8000, 7, np.float32, 3),
        (8, 500, 3, np.float64, 1),
        (30, 2000, 2, np.complex128, 2),
    ],
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_vectors_beside_their_sums_multiply_like_scipys(per_row, n_columns, width, dtype, n_threads, is_streamed):
    rng, n_entries = np.random.default_rng(0), 1_200_000
    phase = 0.6 + 0.8j if dtype == np.complex128 else 1
    entries = (phase * rng.standard_normal(n_entries), rng.integers(n_columns, size=n_entries, dtype=np.int32))
    A = scipy.sparse.csr_array((*entries, np.arange(0, n_entries + 1, per_row, dtype=np.int32)))
    V, bias = (phase * rng.standard_normal(shape).astype(dtype) for shape in ((n_columns, width), width))
    rows = dimfold.from_blocks(lambda: [A]) if is_streamed else A
    with (
        Job(n_threads, "12MB" if is_streamed else None) as job,
        mock.patch.object(interleaved, "gram", wraps=interleaved.gram) as route,
    ):
        operator = MatrixOperator(as_matrix(rows, job, allow_complex=True), single=True)
        gram, sums = operator.gram_with_bias(V, bias)
    assert route.called
    scores = A @ V + bias
    for result, expected in ((gram, A.conj().T @ scores), (sums, scores.sum(axis=0))):
        np.testing.assert_allclose(result, expected, atol=300 * np.finfo(dtype).eps * abs(expected).max())


def test_a_stalled_thread_leaves_its_shares_to_the_others_and_changes_no_sum():
    A, caller = scipy.sparse.eye_array(4000, format="csr"), threading.get_ident()

    def first_rows(stalls):
        others_are_done, taken = threading.Event(), []

        def note(total, block, first_row):
            if stalls and threading.get_ident() == caller:
                assert others_are_done.wait(60)
            total.append(first_row)
            taken.append(block.shape[0])
            if sum(taken) > 3600:
                others_are_done.set()

        with Job(2) as job:
            return as_matrix(A, job).reduce(note, list, lambda a, b: [*a, b], cost=1e4, memory=1000)

    assert first_rows(stalls=True) == first_rows(stalls=False)
