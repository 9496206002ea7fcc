"""The kernels for dense Hermitian eigenproblems, against LAPACK."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dimfold._kernels.job import Job
from dimfold._spectral import tridiagonal
from dimfold._spectral.eigensystem import eigensystem

SPECTRA = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "graded": lambda rng, n: 10 ** (-30 * rng.random(n)),
    "repeated": lambda rng, n: rng.integers(-1, 2, n) + 0.0,
    "crowded": lambda rng, n: 1 + 1e-13 * rng.random(n),
}


@settings(max_examples=3 * settings.default.max_examples)
@given(
    n=st.integers(1, 20) | st.integers(60, 150),
    spectrum=st.sampled_from(list(SPECTRA)),
    form=st.sampled_from(["full", "banded", "diagonal", "graded"]),
    scale=st.sampled_from([1, 1e-250, 1e250]),
    is_complex=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_the_pairs_are_lapacks(n, spectrum, form, scale, is_complex, seed):
    rng = np.random.default_rng(seed)
    Q = np.linalg.qr(rng.standard_normal((n, n)) + (1j * rng.standard_normal((n, n)) if is_complex else 0))[0]
    A = (Q * SPECTRA[spectrum](rng, n)) @ Q.conj().T
    distance, sizes = abs(np.subtract.outer(np.arange(n), np.arange(n))), 10 ** (-60 * rng.random(n))
    A *= {"full": 1, "banded": distance <= 4, "diagonal": distance == 0, "graded": np.outer(sizes, sizes)}[form]
    A = (A + A.conj().T) / 2
    A[0, 0] += not A.any()
    A /= abs(A).max()
    stored = np.full((n + 3, n + 3), np.nan, A.dtype)  # only the lower triangle of the corner may be read
    stored[np.tril_indices(n)] = scale * A[np.tril_indices(n)]
    stored[n:, :n] = below = Q[:1] * [[1], [0], [-2]]

    chosen = rng.permutation(n)[: n if seed % 2 else rng.integers(1, n + 1)]

    with mock.patch("numpy.linalg.eigh", side_effect=AssertionError("the kernels gave up")):
        system = eigensystem(stored, n, 0, Job(), n_below=3)
    numbers = np.argsort(system.values)[chosen]
    values, vectors = system.values[numbers], system.vectors(numbers)

    expected = np.linalg.eigvalsh(A)
    rounding = 20 * n * np.finfo(float).eps
    np.testing.assert_allclose(values / scale, expected[chosen], rtol=0, atol=rounding * abs(expected).max())
    np.testing.assert_allclose(A @ vectors, vectors * (values / scale), rtol=0, atol=rounding * abs(expected).max())
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(len(chosen)), rtol=0, atol=rounding)
    np.testing.assert_allclose(system.images[:, numbers], below @ vectors, rtol=0, atol=rounding)


def all_pairs(A, n, n_threads=1):
    system = eigensystem(A, n, 0, Job(n_threads))
    return system.values, system.vectors(np.arange(n))


def test_the_imaginary_part_of_the_diagonal_is_ignored():
    rng = np.random.default_rng(0)
    A = rng.standard_normal((12, 12)) + 1j * rng.standard_normal((12, 12))
    A += A.conj().T
    values, vectors = all_pairs(A + 1e-3j * np.diag(rng.standard_normal(12)), 12)
    np.testing.assert_allclose(A @ vectors, vectors * values, rtol=0, atol=1e-12)


def test_a_zero_matrix_has_orthonormal_vectors():
    values, vectors = all_pairs(np.zeros((5, 5)), 4)
    np.testing.assert_array_equal(values, 0)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(4))


@pytest.mark.parametrize("n", [301, 720])
def test_threads_form_the_same_vectors(n):
    A = np.cov(np.random.default_rng(0).standard_normal((n, 2 * n)))
    values, vectors = all_pairs(A, n)
    np.testing.assert_allclose(A @ vectors, vectors * values, rtol=0, atol=1e-13)
    assert abs(np.mean(np.linalg.norm(vectors, axis=0) - 1)) < np.finfo(float).eps
    np.testing.assert_array_equal(all_pairs(A, n, n_threads=3)[1], vectors)


def test_zeros_of_the_vectors_stay_exact():
    values, vectors = all_pairs(np.diag(np.arange(1.0, 101)), 100)
    np.testing.assert_array_equal(abs(vectors[:, np.argsort(values)]), np.eye(100))


def test_lapack_takes_over_if_the_rotations_are_too_many_to_record():
    A, diagonalise = np.cov(np.random.default_rng(0).standard_normal((90, 200))), tridiagonal.diagonalise

    def with_short_record(*arguments):
        return diagonalise(*arguments[:-2], *(record[:1000] for record in arguments[-2:]))

    with mock.patch.object(tridiagonal, "diagonalise", with_short_record):
        values, vectors = all_pairs(A, 90)
    np.testing.assert_allclose(np.sort(values), np.linalg.eigvalsh(A), rtol=0, atol=1e-13)
    np.testing.assert_allclose(A @ vectors, vectors * values, rtol=0, atol=1e-13)
