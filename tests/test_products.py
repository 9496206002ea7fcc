"""The product kernels against NumPy, at the sizes where their vectors, groups of rows and short-row paths end."""

import numpy as np
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from dimfold._kernels.job import Job
from dimfold._matrix.inputs import as_matrix
from dimfold._operators.matrix import MatrixOperator


@settings(max_examples=3 * settings.default.max_examples)
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 40) | st.integers(60, 150)),
    width=st.integers(1, 17),
    density=st.sampled_from([0.05, 0.6, None]),
    dtype=st.sampled_from([np.float64, np.float32, np.complex128]),
    single=st.booleans(),
)
def test_products_equal_numpys(shape, width, density, dtype, single):
    rng = np.random.default_rng(shape)

    def random(shape, dtype):
        imaginary = 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else 0
        return (rng.standard_normal(shape) + imaginary).astype(dtype)

    A = random(shape, dtype) * (rng.random(shape) < (density or 1))
    working = np.result_type(np.complex64 if A.dtype.kind == "c" else np.float32, np.float32 if single else np.float64)
    V, U, bias = random((shape[1], width), working), random((shape[0], width), working), random(width, working)
    exact = A.astype(np.result_type(A, np.float64))
    with Job() as job:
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
