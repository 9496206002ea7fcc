import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from spectral_checks import ROUTES, assert_triplets, dense, laplacian, with_spectrum

import dimfold
from dimfold._kernels.job import Job
from dimfold._matrix.inputs import as_matrix
from dimfold._operators.matrix import MatrixOperator
from dimfold._spectral.functions import make_goal
from dimfold._spectral.problems import Gram

routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


@pytest.fixture(scope="module")
def X():
    return scipy.sparse.random_array((900, 400), density=0.03, format="csr", rng=0)


def test_the_ring_has_its_double_values():
    A = laplacian(2000, ring=True)
    expected = np.sort(2 - 2 * np.cos(2 * np.pi * np.arange(2000) / 2000))[::-1][:5]
    assert_triplets(A, dimfold.svd(A, 5, **ROUTES["lanczos"]), expected)


def test_world_grid_has_58_copies_of_its_top_value(data):
    A = scipy.sparse.load_npz(data / "wrld_1deg.npz")
    result = dimfold.svd(A, 60)
    assert_triplets(A, result, result.s)
    assert_allclose(result.s[:58], 1, rtol=1e-6)
    assert result.s[58] < 1 - 1e-5


@routes
@pytest.mark.parametrize("copies", [3, 4, 8, 9, 40])
def test_every_copy_of_a_repeated_value_is_found(route, copies):
    A = scipy.sparse.diags_array(np.r_[[10.0] * copies, 9, 8, 7, np.linspace(5, 1, 400)]).tocsr()
    assert_triplets(A, dimfold.svd(A, copies + 1, **route))


@routes
@pytest.mark.parametrize("which", ["largest", "smallest"])
def test_illc1850_at_both_ends(data, route, which):
    A = scipy.sparse.load_npz(data / "illc1850.npz")
    assert_triplets(A, dimfold.svd(A, 6, which=which, **route), which=which)


def test_complex_input_with_random_phases(data):
    rng = np.random.default_rng(0)
    left, right = (scipy.sparse.diags_array(np.exp(2j * np.pi * rng.random(1280))) for _ in range(2))
    A = (left @ scipy.sparse.load_npz(data / "mhd1280b.npz") @ right).tocsr()
    assert_triplets(A, dimfold.svd(A, 10))
    assert_triplets(A[:200], dimfold.svd(A[:200], 10))


@routes
def test_a_krylov_space_that_ends_early(route):
    rank_ten = with_spectrum(np.random.default_rng(0), (300, 200), np.arange(10.0, 0, -1))
    for A, k in ((np.eye(100), 6), (rank_ten, 20), (rank_ten.T, 20), (np.zeros((100, 80)), 3)):
        result = dimfold.svd(scipy.sparse.csr_array(A), k, **route)
        assert_triplets(A, result)
        assert not result.s[np.linalg.matrix_rank(A) :].any()


@routes
def test_smallest_values(route, B):
    A = laplacian(100, ring=False)
    result = dimfold.svd(A, 4, which="smallest", **route)
    assert_triplets(A, result, which="smallest")
    assert_allclose(result.s, [8.876071e-3, 3.946543e-3, 9.868793e-4, 0], rtol=1e-6)
    assert_triplets(B.T, dimfold.svd(scipy.sparse.csr_array(B.T), 4, which="smallest", **route), which="smallest")


@routes
@pytest.mark.parametrize(("factor", "dtype"), [(1e-150, "f8"), (1e-20, "f8"), (1e160, "f8"), (1e20, "f4")])
def test_extreme_scales(route, B, factor, dtype):
    A = (B * factor).astype(dtype)
    plain = dimfold.svd(B, 5, tol=1e-9)
    for form in (scipy.sparse.csr_array, np.asarray, aslinearoperator):
        result = dimfold.svd(form(A), 5, tol=1e-9, **route)
        assert result.s.dtype == result.u.dtype == dtype
        assert_allclose(result.s / factor, plain.s, rtol=1e-6)
        assert_allclose(result.vt, plain.vt, atol=1e-4)


@routes
@pytest.mark.parametrize("k", [30, 40])
@pytest.mark.parametrize("vectors", ["both", "right"])
def test_a_spectrum_over_ten_decades(route, k, vectors):
    values = np.logspace(0, -10, 40)
    A = with_spectrum(np.random.default_rng(0), (200, 40), values)
    result = dimfold.svd(A, k, vectors=vectors, **route)
    assert_allclose(result.s, values[:k], rtol=1e-6, atol=1e-12)
    if vectors == "both":
        assert_triplets(A, result)


@routes
def test_a_tiny_value_beside_empty_columns_is_not_missed(route):
    A = np.zeros((300, 120))
    A[:, :80] = with_spectrum(np.random.default_rng(0), (300, 80), np.array([1, 1e-9, 1e-10]))
    assert_allclose(dimfold.svd(A, 3, vectors=None, **route).s, [1, 1e-9, 1e-10], rtol=1e-4)


@routes
def test_k_at_the_limit(route, B):
    for A in (B, B.T, B[:, :1], B[:1]):
        assert_triplets(A, dimfold.svd(scipy.sparse.csr_array(A), min(A.shape), **route))
    with pytest.raises(ValueError, match="between 1 and 50"):
        dimfold.svd(B, 51, **route)


@routes
@pytest.mark.parametrize("form", [scipy.sparse.csr_array, aslinearoperator])
def test_center_scale_and_shift(route, form):
    rng = np.random.default_rng(0)
    A, center, scale = rng.standard_normal((120, 120)), rng.standard_normal(120), rng.random(120) + 0.5
    for shift in (0, 2.5, 1j):
        result = dimfold.svd(form(A), 4, center=center, scale=scale, shift=shift, **route)
        assert_triplets((A + shift * np.eye(120) - center) / scale, result)
    assert_triplets(A[:50] - A[:50].mean(axis=0), dimfold.svd(form(A[:50]), 4, center=True, **route))


def test_true_means_the_statistics_of_the_matrix(X):
    A = dense(X)
    assert_triplets((A - A.mean(axis=0)) / A.std(axis=0, ddof=1), dimfold.svd(X, 5, center=True, scale=True))


@pytest.mark.parametrize("transpose", [False, True])
def test_only_the_vectors_asked_for(X, transpose):
    A = X.T if transpose else X
    u, s, vt = dimfold.svd(A, 3, tol=1e-10)
    for vectors in ("left", "right", None):
        result = dimfold.svd(A, 3, tol=1e-10, vectors=vectors)
        assert_allclose(result.s, s)
        assert result.u is None if vectors != "left" else np.allclose(result.u, u)
        assert result.vt is None if vectors != "right" else np.allclose(result.vt, vt)


def test_an_operator_that_takes_only_plain_vectors():
    d = np.arange(1.0, 301)
    A = LinearOperator((300, 300), matvec=lambda x: d * x, rmatvec=lambda x: d * x, dtype=float)
    assert_triplets(np.diag(d), dimfold.svd(A, 3))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("vectors", ["both", "left", "right"])
def test_an_earlier_result_is_extended_and_refined(X, transpose, vectors):
    A = X.T.tocsr() if transpose else X
    earlier = dimfold.svd(A, 6, vectors=vectors)
    assert_triplets(A, dimfold.svd(A, 12, start=earlier))
    changed = A + 1e-4 * scipy.sparse.random_array(A.shape, density=0.01, rng=1)
    assert_triplets(changed, dimfold.svd(changed, 6, start=earlier))


def test_a_start_saves_products():
    A = with_spectrum(np.random.default_rng(0), (900, 600), np.r_[np.linspace(1.2, 1, 4), np.linspace(0.99, 0, 596)])
    cold = dimfold.svd(A, 4, tol=1e-10, **ROUTES["lanczos"])
    assert dimfold.svd(A, 4, tol=1e-10, start=cold).n_products < cold.n_products


def test_a_misleading_start_hides_nothing():
    values = np.r_[np.linspace(10, 9, 3), np.linspace(8, 1, 397)]
    A = scipy.sparse.diags_array(values).tocsr()
    without_the_top = dimfold.svd(scipy.sparse.diags_array(np.r_[0, values[1:]]), 3, tol=1e-12)
    assert_triplets(A, dimfold.svd(A, 3, start=without_the_top))
    assert_triplets(A, dimfold.svd(A, 1, start=np.eye(400)[1]))


@pytest.mark.parametrize("work", [1, 14, 40, 10_000])
def test_any_basis_size_gives_the_answer(X, work):
    assert_triplets(X, dimfold.svd(X, 5, work=work))


def test_running_out_of_restarts_is_an_error_with_the_best_answer(X):
    with pytest.raises(dimfold.ConvergenceError, match="max_iter=1 ") as caught:
        dimfold.svd(X, 5, work=20, max_iter=1)
    u, s, vt = best = caught.value.result
    assert_allclose(best.residuals, np.linalg.norm(X.T @ u - vt.T * s, axis=0), rtol=1e-6, atol=1e-12)
    assert best.residuals.max() > 1e-5


def test_reruns_give_the_same_bits_and_seeds_the_same_values(X):
    first, again, other = (dimfold.svd(X, 5, rng=seed, **ROUTES["lanczos"]) for seed in (None, None, 1))
    assert_array_equal(first.u, again.u)
    assert not np.array_equal(first.u, other.u)
    assert_allclose(first.s, other.s, rtol=1e-6)


def test_verbose_and_progress_show_the_count_and_residual(X, capsys):
    for option in ("verbose", "progress"):
        dimfold.svd(X, 5, work=30, **{option: True})
        assert "5/5 converged, residual" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be between"),
        ({"k": 2.0}, "k must be an integer"),
        ({"which": "LM"}, "which must be one of"),
        ({"vectors": True}, "vectors must be one of"),
        ({"tol": -1}, "tol must be"),
        ({"tol": 1}, "below 1"),
        ({"shift": 1}, "square"),
        ({"shift": np.nan}, "finite"),
        ({"center": np.ones(3)}, "one entry for each of the 400"),
        ({"scale": np.zeros(400)}, "scale must be positive"),
        ({"start": np.zeros(400)}, "all zeros"),
        ({"start": np.full(400, np.nan)}, "NaN"),
        ({"rng": "x"}, "seed"),
        ({"max_memory": "lots"}, "max_memory"),
    ],
)
def test_bad_arguments_are_named(X, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dimfold.svd(X, **{"k": 2, **options})


def test_bad_operators_are_named(B):
    def operator(matvec=B.__matmul__, **more):
        return LinearOperator(B.shape, matvec=matvec, dtype=float, **more)

    with pytest.raises(TypeError, match="rmatvec"):
        dimfold.svd(operator(), 2)
    with pytest.raises(ValueError, match="not the adjoint"):
        dimfold.svd(operator(rmatvec=lambda u: 2 * B.T @ u), 2)
    with pytest.raises(ValueError, match="NaN"):
        dimfold.svd(operator(lambda v: B @ v * np.nan, rmatvec=B.T.__matmul__), 2)
    with pytest.raises(ValueError, match="scale=True needs the entries"):
        dimfold.svd(aslinearoperator(B), 2, scale=True)


def test_the_smallest_value_of_an_ill_conditioned_matrix_takes_few_products():
    A = np.random.default_rng(0).standard_normal((600, 300)) * np.logspace(0, -4, 300)
    result = dimfold.svd(A, 1, which="smallest")
    assert_triplets(A, result, which="smallest")
    assert result.n_products < 5 * 300


@pytest.mark.parametrize("seed", range(8))
def test_a_null_vector_beside_nearly_equal_values(seed):
    """Blocks are then almost dependent, and their triangular factors ill-conditioned."""
    rng = np.random.default_rng(seed)
    A = with_spectrum(rng, (9, 9), 1 + 1e-12 * rng.random(7))
    assert_triplets(A, dimfold.svd(A, 1, which="smallest", max_iter=5000, rng=seed), which="smallest")


def test_many_null_vectors_to_rounding_error_alone():
    """With tol=0, the left vectors must stay orthogonal to a few hundred eps. Few matrices come near that."""
    for seed in (223, 292):
        rng = np.random.default_rng(seed)
        values = 10 ** (-4 * rng.random((5, 23))[2])
        A = with_spectrum(rng, (67, 128), np.repeat(values, 19)[:23]) * 1e-150
        assert_triplets(A, dimfold.svd(A, 45, which="smallest", tol=0, rng=seed), which="smallest", tol=0)


@pytest.mark.parametrize("wants_left", [False, True])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_polishing_cures_residuals_and_reports_true_ones(dtype, wants_left):
    A = scipy.sparse.random_array((900, 300), density=0.05, dtype=dtype, format="csr", rng=0).toarray()
    A[:, :7] *= np.arange(20, 6, -2)
    V = np.linalg.svd(A)[2][:7].conj().T + 2e-7 * np.random.default_rng(0).standard_normal((300, 7))
    with Job() as job:
        operator = MatrixOperator(as_matrix(A, job, allow_complex=True))
        gram = Gram(operator, make_goal(job, 7, "largest", 1e-6, None, 0, 300), 0.0, wants_left)
        assert not gram.accepts(gram.verify((V.copy(),)))
        pairs = gram.verify((V.copy(),), polishing_width=4)
    (V,), squares = pairs.vectors, pairs.values
    residuals = np.linalg.norm(A.conj().T @ (A @ V) - V * squares, axis=0)
    assert (residuals < 1e-6 * squares).all()
    assert_allclose(pairs.residuals, residuals, rtol=1e-5)
    assert_allclose(V.conj().T @ V, np.eye(7), atol=1e-14)
    if wants_left:
        assert_allclose(pairs.left * np.sqrt(squares), A @ V, atol=1e-12)


@pytest.mark.parametrize(("least", "n_products"), [(0.1, 12), (2e-3, 24)])
def test_left_vectors_from_the_covariance_take_one_product_unless_they_would_overlap(least, n_products):
    A = with_spectrum(np.random.default_rng(0), (3000, 12), np.geomspace(1, least, 12))
    u, s, vt = result = dimfold.svd(A, 12)
    assert_triplets(A, result)
    assert result.n_products == n_products
    assert_allclose(u.T @ u, np.eye(12), atol=1e-10)
    assert (np.linalg.norm(A.T @ u - vt.T * s, axis=0) <= result.residuals + 1e-12).all()


def test_only_the_values_that_the_covariance_cannot_vouch_for_are_multiplied_again():
    A = np.random.default_rng(0).standard_normal((2000, 30))
    A[:, :3] = A[:, 3:6] + A[:, 6:9]
    result = dimfold.svd(A, 30, vectors="right")
    assert result.n_products == 2 * 3
    assert_allclose(result.s[:27], np.linalg.svd(A, compute_uv=False)[:27], rtol=1e-12)
    assert_array_equal(result.s[27:], 0)
    assert_allclose(result.vt @ result.vt.T, np.eye(30), atol=1e-13)
    assert_allclose(np.linalg.norm(A @ result.vt.T, axis=0), result.s, atol=1e-11)


def test_a_wide_matrix_with_a_zero_value_is_verified_only_once():
    A = np.random.default_rng(0).standard_normal((20, 3000))
    result = dimfold.svd(A, 20, center=True)
    assert_triplets(A - A.mean(axis=0), result)
    assert result.n_products == 2 * 20
