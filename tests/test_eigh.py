import math
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from scipy.sparse.linalg import LinearOperator
from spectral_checks import ROUTES, assert_eigenpairs, laplacian

import dimfold
from dimfold._kernels.job import Job
from dimfold._matrix.inputs import as_matrix
from dimfold._operators.matrix import MatrixOperator
from dimfold._operators.quartets import Quartets
from dimfold._spectral import solver
from dimfold._spectral.basis import Basis
from dimfold._spectral.functions import make_goal
from dimfold._spectral.problems import Hermitian
from dimfold._spectral.restarts import Outcome, iterate
from dimfold._spectral.solver import solve

routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
ends = pytest.mark.parametrize("which", ["largest", "smallest", "magnitude"])


def test_cora_at_both_ends(data):
    A = scipy.sparse.load_npz(data / "cora_graph.npz")
    spectrum = np.linalg.eigvalsh(A.toarray().astype(float))[::-1]
    for which in ("largest", "smallest", "magnitude"):
        for dtype in (np.float32, np.float64):
            result = dimfold.eigh(A.astype(dtype), 6, which=which)
            assert result[0].dtype == result[1].dtype == dtype
            assert_eigenpairs(A, result, which, spectrum=spectrum)


def test_hermitian_input_with_random_phases(data):
    phases = scipy.sparse.diags_array(np.exp(2j * np.pi * np.random.default_rng(0).random(1280)))
    A = (phases @ scipy.sparse.load_npz(data / "mhd1280b.npz") @ phases.conj()).tocsr()
    assert_eigenpairs(A, dimfold.eigh(A, 10))


def test_world_grid_has_its_copies_at_both_ends(data):
    A = scipy.sparse.load_npz(data / "wrld_1deg.npz")
    values, _ = dimfold.eigh(A, 60, which="magnitude")
    assert (np.isclose(values, 1, rtol=1e-6).sum(), np.isclose(values, -1, rtol=1e-6).sum()) == (42, 16)


@routes
@ends
def test_disconnected_rings_repeat_every_value(route, which):
    A = scipy.sparse.block_diag([laplacian(30, ring=True)] * 11, format="csr")
    assert_eigenpairs(A, dimfold.eigh(A, 14, which=which, **route), which)


def test_magnitude_waits_for_the_slower_end():
    A = scipy.sparse.diags_array(np.r_[1, np.linspace(-1.0005, 0, 3000)]).tocsr()
    assert dimfold.eigh(A, 1, which="magnitude", tol=1e-4)[0] == pytest.approx([-1.0005], abs=2e-4)


@pytest.mark.parametrize("factor", [1e-170, 1, 1e170])
def test_an_operator_of_any_size(factor):
    d = np.linspace(-1, 2, 500) * factor
    A = LinearOperator((500, 500), matvec=lambda x: d * x, dtype=float)
    assert_eigenpairs(np.diag(d), dimfold.eigh(A, 3, which="smallest"), "smallest")


@ends
@pytest.mark.parametrize("phase", [1, 1j])
def test_rounding_errors_of_single_precision_are_cured_without_a_second_run(which, phase):
    def rounded_badly(*arguments):
        (vectors,), converged, _ = iterate(*arguments)
        return Outcome((vectors + 4e-6 * phase * rng.standard_normal(vectors.shape) / 40,), converged)

    rng = np.random.default_rng(0)
    values = np.r_[np.linspace(3, 2, 20), np.linspace(0.5, -0.5, 1560), np.linspace(-2.01, -3.01, 20)]
    A = scipy.sparse.diags_array(values.astype(np.result_type(phase, float))).tocsr()
    with (
        mock.patch("dimfold._spectral.solver._LEAST_COST_FOR_SINGLE", 0),
        mock.patch("dimfold._spectral.solver.iterate", side_effect=rounded_badly) as runs,
    ):
        assert_eigenpairs(A, dimfold.eigh(A, 18, which=which, max_iter=100), which, spectrum=values)
    assert runs.call_count == 1


def test_a_hundred_copies_of_the_wanted_value_do_not_stall_it():
    block = scipy.sparse.random_array((50, 50), density=0.06, rng=0).sign()
    A = scipy.sparse.block_diag([block + block.T] * 100, format="csr")
    spectrum = np.repeat(np.linalg.eigvalsh((block + block.T).toarray())[::-1], 100)
    assert_eigenpairs(A, dimfold.eigh(A, 2, which="smallest", max_iter=30), "smallest", spectrum=spectrum)


def test_starts():
    A = scipy.sparse.random_array((500, 500), density=0.02, rng=0)
    A = (A + A.T).tocsr()
    assert_eigenpairs(A, dimfold.eigh(A, 8, start=dimfold.eigh(A, 3)))
    assert_eigenpairs(A, dimfold.eigh(A, 2, start=dimfold.eigh(A, 2, which="smallest")))
    assert_eigenpairs(A, dimfold.eigh(A, 2, start=np.ones(500)))


def test_a_matrix_that_is_not_symmetric_is_refused():
    nearly = laplacian(5000, ring=False).tolil()
    nearly[17, 4000] = 1e-6
    for A in (nearly, np.triu(np.ones((4, 4))), np.array([[1, 1j], [1j, 1]])):
        with pytest.raises(ValueError, match="not symmetric"):
            dimfold.eigh(A, 1)
    with pytest.raises(ValueError, match="square"):
        dimfold.eigh(np.ones((4, 3)), 1)


def test_running_out_of_restarts_is_an_error():
    with pytest.raises(dimfold.ConvergenceError) as caught:
        dimfold.eigh(laplacian(3000, ring=False), 3, max_iter=1)
    assert caught.value.result[0] == pytest.approx([4] * 3, abs=0.1)


def test_short_rows_are_copied_only_if_there_is_room():
    A = scipy.sparse.diags_array([1.0] * 25, offsets=range(-12, 13), shape=(20_000, 20_000), format="lil")
    A.setdiag(1 + 1000 * 0.5 ** np.arange(20_000.0))
    A = A.tocsr()
    with mock.patch("dimfold._operators.quartets.Quartets", side_effect=Quartets) as copy:
        tight = dimfold.eigh(A, 3, max_memory="12MB")
        assert not copy.called
        roomy = dimfold.eigh(A, 3)
        assert copy.called
    expected = np.linalg.eigvalsh(A[:400, :400].toarray())[::-1]  # the leading vectors have died out by then
    for result in (tight, roomy):
        assert_eigenpairs(A, result, spectrum=expected)


def test_a_basis_that_grew_no_longer_counts_once_the_run_is_over():
    with Job(max_memory="100MB") as job, mock.patch("dimfold._spectral.restarts._RESTARTS_PER_GROWTH", 1):
        goal = make_goal(job, 3, "largest", 1e-8, 3, 0, 3000)
        problem = Hermitian(MatrixOperator(as_matrix(laplacian(3000, ring=False).tocsr(), job)), goal)
        room = job.room(math.inf)
        with mock.patch.object(Basis, "grow", autospec=True, side_effect=Basis.grow) as grow:
            solve(problem, "lanczos")
        assert grow.called
        assert job.room(math.inf) == room


def test_lanczos_is_not_tried_again_on_the_dense_matrix_after_it_gave_up():
    B = np.random.default_rng(0).standard_normal((1000, 500)) / np.sqrt(np.arange(1, 501))
    A = B.T @ B
    with mock.patch.object(solver, "solve_iteratively", wraps=solver.solve_iteratively) as attempts:
        result = dimfold.eigh(A, 5, which="smallest", n_threads=1)
    assert attempts.call_count == 1
    assert_eigenpairs(B.T @ B, result, "smallest")
    assert_array_equal(A, B.T @ B)
