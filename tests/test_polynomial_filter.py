"""Spectra so crowded that the solver turns to a polynomial of the matrix, against eigenvalues known in closed form."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from spectral_checks import assert_eigenpairs, assert_triplets, laplacian, with_spectrum

import dimfold
from dimfold._spectral.factorisations import Factorisation


@contextlib.contextmanager
def filtering():
    """Fails unless a polynomial was used, so that a change to the cost model cannot empty these tests."""
    with mock.patch.object(Factorisation, "start_again", autospec=True, side_effect=Factorisation.start_again) as spy:
        yield
    assert spy.called


def mesh(side, n_axes):
    """The Laplacian of a square or a cube, whose symmetry repeats values, and its spectrum from the top."""
    path, values = laplacian(side, ring=False), 2 - 2 * np.cos(np.pi * np.arange(side) / side)
    A, spectrum = path, values
    for _ in range(n_axes - 1):
        A, spectrum = scipy.sparse.kronsum(A, path, format="csr"), np.add.outer(spectrum, values).ravel()
    return A, np.sort(spectrum)[::-1]


@pytest.mark.parametrize("which", ["largest", "smallest", "magnitude"])
@pytest.mark.parametrize(("side", "n_axes", "k"), [(70, 2, 1), (70, 2, 9), (20, 3, 20)])
def test_the_ends_of_a_mesh(which, side, n_axes, k):
    A, spectrum = mesh(side, n_axes)
    shift = 2 * n_axes + 0.01  # both ends then compete for the largest magnitude
    A = A - shift * scipy.sparse.eye_array(A.shape[0])
    with filtering():
        result = dimfold.eigh(A, k, which=which)
    assert_eigenpairs(A, result, which, spectrum=spectrum - shift)


@pytest.mark.parametrize("is_complex", [False, True])
def test_singular_values_of_a_mesh(is_complex):
    A, spectrum = mesh(70, 2)
    if is_complex:
        A = A @ scipy.sparse.diags_array(np.exp(2j * np.pi * np.random.default_rng(0).random(70**2)))
    with filtering():
        result = dimfold.svd(A, 8)
    assert_triplets(A, result, spectrum[:8])


def test_more_copies_than_any_block_holds_and_no_dense_copy_for_a_slow_run():
    A, spectrum = mesh(400, 1)
    A = scipy.sparse.block_diag([A] * 19, format="csr")
    with filtering(), mock.patch("dimfold._spectral.solver._solve_densely", side_effect=AssertionError):
        result = dimfold.eigh(A, 21)
    assert_eigenpairs(A, result, spectrum=np.repeat(spectrum, 19))


@given(st.data(), st.integers(0, 2**32 - 1), st.sampled_from(["largest", "smallest", "magnitude"]))
def test_any_crowded_spectrum(data, seed, which):
    draw, rng = data.draw, np.random.default_rng(seed)
    bulk = rng.random(2000) ** draw(st.sampled_from([0.7, 1, 1.3]))
    cluster = bulk.max() + draw(st.sampled_from([0, 1e-4, 1e-2])) + 10.0 ** draw(st.integers(-16, -3)) * bulk[:12]
    outliers = draw(st.sampled_from([[], [1.3], [-0.3], [-5, 5], [-300]]))
    values = np.r_[bulk, cluster[: draw(st.integers(0, 12))], outliers] + draw(st.sampled_from([0, -0.5, -2, 30]))
    values = rng.permutation(values) * draw(st.sampled_from([1, -1, 1e-30]))
    A, tol = scipy.sparse.diags_array(values).tocsr(), draw(st.sampled_from([1e-6, 1e-6, 1e-4, 1e-10]))
    result = dimfold.eigh(A, draw(st.integers(1, 16)), which=which, tol=tol, rng=seed)
    assert_eigenpairs(A, result, which, tol, spectrum=np.sort(values)[::-1])


@pytest.mark.parametrize("seed", range(6))
def test_a_value_far_below_a_narrow_spectrum_is_remembered_across_restarts(seed):
    rng = np.random.default_rng(seed)
    A = with_spectrum(rng, (96, 48), 1 + 0.01 * rng.random(47))
    with mock.patch("dimfold._spectral.solver._LEAST_COST_FOR_SINGLE", 0):
        assert_triplets(A, dimfold.svd(A, 1, max_iter=5000, rng=seed))
