import itertools
import os
import signal
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import scipy.stats
import sklearn.decomposition
import sklearn.model_selection
from numpy.testing import assert_allclose, assert_array_equal
from spectral_checks import SOLVERS, assert_orthonormal, assert_pca_matches, dense, reference_pca, with_spectrum

import dimfold

solvers = pytest.mark.parametrize("solver", SOLVERS)
csr = scipy.sparse.csr_array


def residuals(X, model):
    """The true ``||A'u - sv|| / s`` of each component, by SciPy's products."""
    V, s = dense(model.components_.T), model.singular_values_
    mean, scale = getattr(model, "mean_", np.zeros(len(V))), 1 if model.scale_ is None else model.scale_[:, None]
    T = X @ (V / scale) - mean @ (V / scale)
    return np.linalg.norm((X.T @ T - np.outer(mean, T.sum(axis=0))) / scale - V * s**2, axis=0) / s**2


@pytest.mark.parametrize("scale", [False, True])
def test_pbmc_agrees_with_lapack(pbmc, scale):
    A = pbmc.toarray()
    A -= A.mean(axis=0)
    A /= A.std(axis=0, ddof=1) if scale else 1
    squares, U = scipy.linalg.eigh(A @ A.T, subset_by_index=(2650, 2699))
    pca = dimfold.PCA(50, scale=scale)
    scores = pca.fit_transform(pbmc)
    assert_allclose(pca.singular_values_, np.sqrt(squares[::-1]), rtol=1e-9)
    assert_allclose(np.abs(U[:, ::-1].T @ scores / pca.singular_values_), np.eye(50), atol=2e-3)
    assert_allclose(scores, A @ pca.components_.T, atol=1e-10)
    assert_allclose(pca.explained_variance_ratio_, squares[::-1] / np.square(A).sum(), rtol=1e-9)
    assert residuals(pbmc, pca).max() <= 1e-6


def test_gcide_agrees_with_arpack(gcide):
    _, s, vt = scipy.sparse.linalg.svds(gcide, 12, tol=1e-10, rng=0)
    model = dimfold.TruncatedSVD(12).fit(gcide)
    assert_allclose(model.singular_values_, s[::-1], rtol=1e-9)
    assert_allclose(np.abs(vt[::-1] @ model.components_.T), np.eye(12), atol=1e-3)
    pca = dimfold.PCA(30).fit(gcide)
    assert residuals(gcide, pca).max() <= 1e-6
    assert_orthonormal(pca.components_.T)
    assert (s[::-1][1:] <= pca.singular_values_[:11]).all()  # centring has rank one, so the values interlace
    assert (pca.singular_values_[:12] <= s[::-1]).all()


def test_tall_equals_numpy_on_the_dense_matrix():
    rng = np.random.default_rng(0)
    lengths = rng.integers(25, 51, 500_000)
    indptr = np.r_[0, lengths.cumsum()]
    X = csr((rng.random(indptr[-1]), rng.integers(0, 100, indptr[-1]), indptr), shape=(500_000, 100))
    A = X.toarray()
    covariance = np.cov(A, rowvar=False)
    values, vectors = np.linalg.eigh(covariance)
    pca = dimfold.PCA(50).fit(X)
    assert_allclose(pca.mean_, A.mean(axis=0), rtol=1e-12)
    assert_allclose(dimfold.covariance(X), covariance, atol=1e-13)
    assert_allclose(pca.explained_variance_, values[:49:-1], rtol=1e-11)
    assert_allclose(np.abs(pca.components_ @ vectors[:, :49:-1]), np.eye(50), atol=1e-7)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("spike", [1, 30, 1e4])
def test_a_job_large_enough_for_threads_and_single_precision(dtype, spike):
    X = scipy.sparse.random_array((40_000, 3000), density=0.008, format="csr", rng=0)
    X = (X * np.where(np.arange(3000) < 3, spike, np.arange(3000.0, 0, -1) ** -0.1)).tocsr().astype(dtype)
    one, five = (dimfold.PCA(20, solver="lanczos", n_threads=n).fit(X) for n in (1, 5))
    assert residuals(X, five).max() <= 1e-6 + (dtype == "f4") * 2e-7 * spike**2
    assert_allclose(one.singular_values_, five.singular_values_, rtol=1e-6)
    assert_allclose(one.components_, five.components_, atol=5e-3)
    assert_array_equal(five.components_, dimfold.PCA(20, solver="lanczos", n_threads=5).fit(X).components_)


@solvers
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("whiten", [False, True])
def test_attributes_and_signs_are_scikit_learns(B, solver, transpose, whiten):
    A = B.T if transpose else B
    ours = dimfold.PCA(7, whiten=whiten, solver=solver, tol=1e-11).fit(csr(A))
    theirs = sklearn.decomposition.PCA(7, whiten=whiten, svd_solver="full").fit(A)
    for name in (name for name in vars(theirs) if name.endswith("_") and not name.startswith("_")):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-8, err_msg=name)
    scores = theirs.transform(A)
    assert_allclose(ours.transform(csr(A)), scores, atol=1e-8)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-8)
    assert ours.solver_ == solver


@solvers
@pytest.mark.parametrize("transpose", [False, True])
def test_truncated_svd_is_scikit_learns(B, solver, transpose):
    A = csr(np.abs(B.T if transpose else B))
    ours = dimfold.TruncatedSVD(7, solver=solver, tol=1e-11)
    theirs = sklearn.decomposition.TruncatedSVD(7, algorithm="arpack", random_state=0)
    scores = theirs.fit_transform(A)
    assert_allclose(ours.fit_transform(A), scores, atol=1e-8)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-8)
    for name in ("components_", "singular_values_", "explained_variance_", "explained_variance_ratio_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-8, err_msg=name)


@solvers
@pytest.mark.parametrize("form", [csr, np.asarray])
@pytest.mark.parametrize("transpose", [False, True])
def test_a_mean_that_dwarfs_the_spread(B, solver, form, transpose):
    A = B.T if transpose else B
    X = A + 1e8 * (np.arange(A.shape[1]) == 3)
    pca = assert_pca_matches(form(X), A, 5, solver=solver)
    lacking = X[:4] * (np.arange(4) != 2)[:, None]
    assert_allclose(pca.transform(form(lacking)), (lacking - X.mean(axis=0)) @ pca.components_.T, rtol=1e-9, atol=1e-6)
    model = dimfold.TruncatedSVD(3, solver=solver).fit(form(X))
    assert_allclose(model.explained_variance_, ((X - X.mean(axis=0)) @ model.components_.T).var(axis=0), rtol=1e-5)


@solvers
def test_centring_with_scaling(B, solver):
    for X in (B + np.arange(50), (B + np.arange(50)).T):
        pca = assert_pca_matches(csr(X), X, 5, solver=solver, scale=True)
        assert_allclose(pca.scale_, X.std(axis=0, ddof=1))
    assert_allclose(dimfold.PCA(scale=np.arange(1, 51), solver=solver).fit(B).singular_values_,
                    reference_pca(B / np.arange(1, 51), 50)[0])  # fmt: skip


@solvers
def test_scaling_evens_out_columns_of_any_size(B, solver):
    X = B * np.logspace(-200, 200, 50)
    s, _, scores, _ = reference_pca(B, 5, scale=True)
    pca = dimfold.PCA(5, scale=True, solver=solver, tol=1e-10)
    assert_allclose(pca.fit_transform(csr(X)), scores, atol=1e-6)
    assert_allclose(pca.singular_values_, s)
    assert_allclose(pca.inverse_transform(scores) / np.logspace(-200, 200, 50),
                    dimfold.PCA(5, scale=True).fit(B).inverse_transform(scores), atol=1e-6)  # fmt: skip


@solvers
@pytest.mark.parametrize(("factor", "dtype"), [(1e-150, "f8"), (1e-20, "f8"), (1e160, "f8"), (1e20, "f4")])
@pytest.mark.parametrize("transpose", [False, True])
def test_extreme_scales(B, solver, factor, dtype, transpose):
    A = B.T if transpose else B
    s, vt, scores, shares = reference_pca(A, 5)
    pca = dimfold.PCA(5, solver=solver, tol=1e-9)
    assert_allclose(pca.fit_transform(csr((A * factor).astype(dtype))) / factor, scores, atol=1e-4)
    assert_allclose(pca.singular_values_ / factor, s, rtol=1e-6)
    assert_allclose(pca.components_, vt, atol=1e-5)
    assert_allclose(pca.explained_variance_ratio_, shares, rtol=1e-5)


@solvers
@pytest.mark.parametrize("form", [csr, np.asarray])
def test_constant_data(B, solver, form):
    for X in (np.full((200, 50), 0.1), np.full((30, 90), 1e200), B[:1]):
        pca = dimfold.PCA(min(3, len(X)), scale=True, whiten=True, solver=solver)
        assert not pca.fit_transform(form(X)).any()
        assert not pca.explained_variance_.any() and not pca.explained_variance_ratio_.any()
        assert_orthonormal(pca.components_.T)
    assert not dimfold.PCA(3, solver=solver).fit_transform(form(np.full((200, 50), 0.1))).any()
    for constant in (0.1, 1e30):
        X = np.where(np.arange(50) == 7, constant, B)
        assert_pca_matches(form(X), np.where(np.arange(50) == 7, 0, B), 5, solver=solver, scale=True)


@solvers
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(300, 80), (80, 300)])
def test_whitening_past_the_rank(solver, dtype, shape):
    X = (with_spectrum(np.random.default_rng(0), shape, np.array([30.0, 20, 10])) + 1).astype(dtype)
    pca = dimfold.PCA(6, whiten=True, solver=solver)
    scores = pca.fit_transform(X)
    assert_allclose(scores[:, :3].var(axis=0, ddof=1), 1, rtol=1e-4)
    assert not scores[:, 3:].any()
    assert_allclose(pca.inverse_transform(scores), X, atol=1e-5)


@solvers
def test_a_spectrum_over_ten_decades(solver):
    values = np.logspace(0, -10, 40)
    X = with_spectrum(np.random.default_rng(0), (200, 40), values)
    X = np.vstack([X, -X]) / np.sqrt(2)
    assert_allclose(dimfold.PCA(solver=solver).fit(csr(X)).singular_values_, values, rtol=1e-6, atol=1e-12)


@solvers
@pytest.mark.parametrize("share", [0.01, 0.5, 0.97])
@pytest.mark.parametrize("estimator", [dimfold.PCA, dimfold.TruncatedSVD])
def test_a_share_of_variance_takes_the_fewest_components(solver, share, estimator):
    X = scipy.sparse.random_array((400, 150), density=0.1, format="csr", rng=0)
    A = dense(X)
    vt = np.linalg.svd(A - A.mean(axis=0) * (estimator is dimfold.PCA), full_matrices=False)[2]
    shares = (A @ vt.T).var(axis=0).cumsum() / A.var(axis=0).sum()
    model = estimator(share, solver=solver)
    assert model.fit_transform(X).shape[1] == model.n_components_ == np.searchsorted(shares, share) + 1
    assert len(model.singular_values_) == len(model.explained_variance_) == len(model.residuals_) == model.n_components_


@pytest.mark.parametrize("transpose", [False, True])
def test_fit_transform_equals_transform_at_a_loose_tolerance(transpose):
    X = scipy.sparse.random_array((2000, 600), density=0.02, format="csr", rng=0)
    X = X.T if transpose else X
    pca = dimfold.PCA(10, tol=1e-2, solver="lanczos", whiten=True)
    assert_allclose(pca.fit_transform(X), pca.transform(X), atol=1e-11)
    assert residuals(X, pca).max() > 1e-8


@pytest.mark.parametrize("factor", [1, 1e60])
@pytest.mark.parametrize(
    "model", [dimfold.PCA(10), dimfold.PCA(10, scale=True, whiten=True), dimfold.PCA(0.3), dimfold.TruncatedSVD(10)]
)
def test_scores_that_verifying_yields_are_those_of_transform(monkeypatch, model, factor):
    monkeypatch.setattr("dimfold._spectral.singular._FAR_BYTES", 0)
    A = scipy.sparse.random_array((2000, 600), density=0.05, rng=0).toarray()
    A[:, 0], A[:, 1] = 3, 0
    X, model = csr(factor * A), sklearn.clone(model).set_params(solver="lanczos")
    with mock.patch.object(model, "_transform", side_effect=AssertionError("a further pass")):
        scores = model.fit_transform(X)
    assert_allclose(scores, model.transform(X), atol=1e-12 * abs(scores).max())
    if factor == 1:
        assert residuals(X, model).max() <= 1e-6


def test_empty_columns_cost_nothing_and_get_no_loadings():
    X = scipy.sparse.random_array((330, 2_000_000), density=1e-5, format="csr", rng=0)
    used = np.unique(X.indices)
    dimfold.PCA(2).fit(X[:, :50_000])
    tracemalloc.start()
    pca = dimfold.PCA(20).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * pca.components_.nbytes
    assert_allclose(pca.singular_values_, reference_pca(X[:, used], 20)[0], rtol=1e-6)
    assert np.count_nonzero(pca.components_) == np.count_nonzero(pca.components_[:, used])


def test_a_width_of_two_to_the_forty_is_refused():
    X = csr(([1.0, 2.0], [0, 2**40 - 1], [0, 1, 2]), shape=(2, 2**40))
    for function in (dimfold.PCA(1).fit, dimfold.column_stats, dimfold.covariance, lambda X: dimfold.svd(X, 1)):
        with pytest.raises(MemoryError, match="TB"):
            function(X)


@pytest.mark.parametrize("shape", [(30_000, 5000), (5000, 30_000)])
def test_the_memory_that_an_error_names_is_enough_and_is_kept_to(shape):
    X = scipy.sparse.random_array(shape, density=0.002, format="csr", rng=0) * np.arange(1, shape[1] + 1) ** -0.2
    X, limit = X.tocsr(), "100kB"
    for _ in range(4):
        try:
            tracemalloc.start()
            pca = dimfold.PCA(20, max_memory=limit).fit(X)
            break
        except MemoryError as error:
            limit = str(error).split("at least ")[1].split(",")[0]
        finally:
            tracemalloc.stop()
    tracemalloc.start()  # again, now that the kernels are compiled
    pca.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= float(limit.removesuffix("MB")) * 1e6 + pca.components_.nbytes
    assert residuals(X, pca).max() <= 1e-6


@pytest.mark.parametrize("form", [csr, np.asarray])
@pytest.mark.parametrize(("k", "scale"), [(5, False), (5, True), (50, False)])
def test_score_is_the_normal_log_density(B, form, k, scale):
    X = B + 1e6 * (np.arange(50) == 3)
    pca = dimfold.PCA(k, scale=scale).fit(form(X[:150]))
    V, scales = pca.components_.T, pca.scale_ if scale else np.ones(50)
    covariance = (V * (pca.explained_variance_ - pca.noise_variance_)) @ V.T + pca.noise_variance_ * np.eye(50)
    expected = scipy.stats.multivariate_normal(pca.mean_, covariance * np.outer(scales, scales)).logpdf(X[150:])
    assert_allclose(pca.score_samples(form(X[150:])), expected, rtol=1e-7)
    assert pca.score(form(X[150:])) == pytest.approx(expected.mean())


def test_cross_validation_finds_a_planted_rank():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, 7)) @ rng.standard_normal((7, 40)) + rng.standard_normal((600, 40))
    search = sklearn.model_selection.GridSearchCV(dimfold.PCA(), {"n_components": range(1, 15)}).fit(X)
    assert search.best_params_ == {"n_components": 7}


@pytest.mark.parametrize("sizes", [[200], [1, 1, 0, 98, 100], [10] * 20])
@pytest.mark.parametrize("options", [{"n_components": 5, "whiten": True}, {"n_components": 0.6, "scale": True}, {}])
@pytest.mark.parametrize("factor", [1, 1e160])
def test_partial_fit_equals_the_covariance_solver(B, sizes, options, factor):
    X = (B + 1e6 * (np.arange(50) == 3)) * factor
    whole, pca = dimfold.PCA(solver="covariance", **options).fit(X), dimfold.PCA(**options)
    for number, batch in enumerate(np.split(X, np.cumsum(sizes)[:-1])):
        pca.partial_fit(csr(batch) if number % 2 else batch)
        if pca.n_samples_seen_ == 100:
            pca.transform(batch)  # a model in use goes on learning
    assert_allclose(pca.singular_values_, whole.singular_values_, rtol=1e-8)
    assert_allclose(pca.explained_variance_ratio_, whole.explained_variance_ratio_, rtol=1e-8)
    assert_allclose(pca.transform(X), whole.transform(X), atol=1e-6 * np.abs(whole.transform(X)).max())


def test_partial_fit_keeps_its_rows_after_a_bad_batch_and_does_not_continue_a_fit(B):
    pca = dimfold.PCA(3).partial_fit(B)
    for bad, message in ((B[:, :9], "9 features"), (B * np.nan, "NaN")):
        with pytest.raises(ValueError, match=message):
            pca.partial_fit(bad)
    assert_allclose(pca.singular_values_, reference_pca(B, 3)[0])
    with pytest.raises(ValueError, match="does not continue a fit"):
        pca.fit(B).partial_fit(B)


def test_a_fit_that_does_not_converge_raises_and_leaves_the_old_model():
    X = scipy.sparse.diags_array(np.linspace(1, 0.99, 20_000)).tocsr()
    model = dimfold.TruncatedSVD(3, max_iter=0, tol=1e-10).fit(np.eye(4))
    with pytest.raises(dimfold.ConvergenceError, match="max_iter=0") as caught:
        model.fit(X)
    assert model.components_.shape == (3, 4)
    assert caught.value.result.transform(X).shape == (20_000, 3)


def test_lanczos_that_gives_up_for_its_cost_goes_dense_even_with_no_restart_left(monkeypatch):
    X = scipy.sparse.random_array((2000, 300), density=0.05, format="csr", rng=0)
    fits = itertools.chain([False], itertools.repeat(True))  # so that Lanczos starts, though it costs more
    monkeypatch.setattr("dimfold._spectral.solver._dense_fits", lambda problem: next(fits))
    monkeypatch.setattr("dimfold._spectral.solver._dense_route_cost", lambda *arguments: 0)
    model = dimfold.PCA(5, max_iter=0).fit(X)
    assert model.solver_ == "covariance"
    assert residuals(X, model).max() < 1e-6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("decay", "solver", "most_passes"), [(1, "lanczos", 12), (0, "covariance", 3)])
def test_auto_foresees_the_spectrum_of_a_large_dense_matrix(dtype, decay, solver, most_passes):
    X = (np.random.default_rng(0).standard_normal((16_000, 400)) * np.arange(1.0, 401) ** -decay).astype(dtype)
    model = dimfold.PCA(3, n_threads=1).fit(X)
    assert (model.solver_, model.n_passes_ <= most_passes) == (solver, True)
    variances = np.linalg.eigvalsh(np.cov(X, rowvar=False))[:-4:-1]
    assert_allclose(model.explained_variance_, variances, rtol=1e-6)


def test_auto_keeps_to_the_covariance_where_lanczos_would_need_long_vectors():
    rng = np.random.default_rng(0)
    model = dimfold.PCA(3, n_threads=1).fit(rng.standard_normal((16_000, 2)) @ rng.standard_normal((2, 400)))
    assert model.solver_ == "covariance"
    assert model.singular_values_[2] == 0


def test_a_sample_of_rows_that_misses_all_the_variance_spoils_nothing():
    X = np.zeros((16_000, 400))
    X[:5] = np.random.default_rng(0).standard_normal((5, 400))
    values = np.linalg.svd(X[:5], compute_uv=False)[:3]
    assert_allclose(dimfold.TruncatedSVD(3, n_threads=1).fit(X).singular_values_, values)


def test_ctrl_c_stops_a_fit_that_would_not_end(request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    X = scipy.sparse.diags_array(np.linspace(1, 0.999, 1_000_000)).tocsr()
    threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        dimfold.TruncatedSVD(5, tol=1e-14).fit(X)
    assert dimfold.TruncatedSVD(1).fit(np.eye(3) * 2).singular_values_ == pytest.approx([2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 51}, "between 1 and 50"),
        ({"n_components": 1.0}, "share of variance"),
        ({"n_components": "mle"}, "must be an integer"),
        ({"solver": "arpack"}, "solver must be one of"),
        ({"scale": "yes"}, "scale must be a vector"),
        ({"whiten": 1}, "whiten must be True or False"),
        ({"n_threads": 0}, "n_threads must be at least 1"),
    ],
)
def test_bad_parameters_are_named(B, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dimfold.PCA(**options).fit(B)


@solvers
def test_a_share_of_variance_beside_a_huge_mean(B, solver):
    X = B + 1.7e9 * (np.arange(50) == 0)
    shares = dimfold.TruncatedSVD(0.9, solver=solver).fit(X).explained_variance_ratio_
    assert shares[:-1].sum() <= 0.9 < shares.sum()
    assert dimfold.PCA(0.9, solver=solver).fit(np.ones((100, 40))).n_components_ == 1


def test_a_column_of_subnormal_numbers_is_named(B):
    B[:, 7] *= 1e-310
    for call in (dimfold.covariance, dimfold.PCA(2, scale=True).fit):
        with pytest.raises(ValueError, match="Column 7 has a standard deviation"):
            call(B)


def test_a_huge_mean_beside_a_moderate_one():
    X = np.random.default_rng(0).standard_normal((1000, 3)) + np.array([1.7e12, 25, 0])
    assert_allclose(dimfold.PCA().fit(X).singular_values_, reference_pca(X - X[0], 3)[0], rtol=1e-7)


def test_a_spread_of_a_few_units_in_the_last_place():
    small = np.random.default_rng(0).integers(0, 3, (10**6, 1))
    assert_allclose(dimfold.column_stats(csr(1e15 + small)).variance, small.var(ddof=1))


def test_partial_fit_invents_no_values_past_the_rank():
    X = with_spectrum(np.random.default_rng(0), (2000, 10), np.array([90.0, 80, 70])) + 25
    pca = dimfold.PCA(6).partial_fit(X[:2])
    assert not hasattr(pca, "components_")
    assert_allclose(pca.partial_fit(X[2:]).singular_values_, np.r_[reference_pca(X, 3)[0], 0, 0, 0])


def test_score_beside_a_large_constant_column_and_noise_beside_a_huge_one(B):
    X, plain = np.where(np.arange(50) == 3, 1.7e9, B), np.where(np.arange(50) == 3, 0, B)
    assert dimfold.PCA(5).fit(X).score(csr(X)) == pytest.approx(sklearn.decomposition.PCA(5).fit(plain).score(plain))
    X = B * np.where(np.arange(50) == 3, 1e8, 1)
    assert dimfold.PCA(5).fit(X).noise_variance_ == pytest.approx((reference_pca(X, 50)[0][5:] ** 2).mean() / 199)


@solvers
def test_unscaled_columns_of_a_narrow_matrix_need_no_long_vectors(solver):
    X = np.random.default_rng(0).standard_normal((200_000, 15)) * np.r_[1e9, np.linspace(2, 1, 14)]
    pca = dimfold.PCA(5, solver=solver, max_memory="10MB").fit(X)
    assert_allclose(pca.singular_values_, reference_pca(X, 5)[0], rtol=1e-6)


def test_all_components_of_very_different_sizes_form_the_covariance_once():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 20)) @ with_spectrum(rng, (20, 20), np.geomspace(1, 1e-9, 20))
    model = dimfold.PCA().fit(X)
    assert_allclose(model.singular_values_, np.linalg.svd(X - X.mean(axis=0), compute_uv=False), rtol=1e-6)
    assert_orthonormal(model.components_.T)
    assert model.n_passes_ == 4  # statistics, covariance, residuals, rotated covariance


def test_a_share_that_needs_many_components_soon_leaves_lanczos():
    X = np.random.default_rng(0).standard_normal((600, 600)) / np.sqrt(np.arange(1, 601))
    model = dimfold.PCA(0.9, n_threads=2).fit(X)
    squares = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2
    assert model.n_components_ == np.searchsorted(np.cumsum(squares), 0.9 * squares.sum()) + 1
    assert model.solver_ == "covariance"
    assert model.n_passes_ < 45  # one run of Lanczos takes about 25, and a second 60 more
