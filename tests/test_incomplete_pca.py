import pickle
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV

import dimfold
from dimfold import IncompletePCA

SOLVERS = ["em", "newton"]
PRIORS = [None, "ridge", "ppca", "bayes"]
each_solver = pytest.mark.parametrize("solver", SOLVERS)
each_prior = pytest.mark.parametrize("prior", PRIORS)


def planted(n_rows, n_columns, strengths, noise, share, seed=0):
    """A noisy low-rank matrix, and a copy of it with NaN in all but ``share`` of its entries."""
    rng = np.random.default_rng(seed)
    loadings = rng.standard_normal((len(strengths), n_columns)) * np.reshape(strengths, (-1, 1))
    full = rng.standard_normal((n_rows, len(strengths))) @ loadings + rng.normal(3, 1, n_columns)
    full += noise * rng.standard_normal(full.shape)
    return full, np.where(rng.random(full.shape) < share, full, np.nan)


def stored(X):
    rows, columns = np.nonzero(~np.isnan(X))
    return scipy.sparse.csr_array((X[rows, columns], (rows.astype(np.int32), columns.astype(np.int32))), shape=X.shape)


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def gap_error(model, full, X):
    return rmse(model.impute(X)[np.isnan(X)], full[np.isnan(X)])


@pytest.fixture(scope="module")
def X():
    return planted(300, 40, [2, 1.4, 1], 0.3, 0.5)[1]


@pytest.fixture(scope="module")
def model(X):
    return IncompletePCA(3).fit(X)


# Accuracy


@each_solver
@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_least_squares_on_complete_data_is_pca(B, solver, shape):
    B = B if shape == "tall" else B.T
    ours, pca = IncompletePCA(5, prior=None, solver=solver).fit(B), dimfold.PCA(5, tol=1e-10).fit(B)
    assert_allclose(ours.singular_values_, np.linalg.svd(B - B.mean(axis=0), compute_uv=False)[:5], rtol=1e-9)
    for name in ("components_", "mean_", "explained_variance_", "explained_variance_ratio_"):
        assert_allclose(getattr(ours, name), getattr(pca, name), atol=1e-6, err_msg=name)
    assert_allclose(ours.transform(B), pca.transform(B), atol=1e-6)
    if shape == "tall":
        assert_allclose(ours.noise_variance_, pca.noise_variance_)


@each_solver
def test_ridge_on_complete_data_shrinks_each_singular_value_by_the_penalty(B, solver):
    values = np.linalg.svd(B - B.mean(axis=0), compute_uv=False)
    penalty = values[2:4].mean() if solver == "em" else 3.0
    fitted = IncompletePCA(5, prior="ridge", penalty=penalty, solver=solver, tol=1e-13, max_iter=5000).fit(B)
    assert_allclose(fitted.singular_values_, np.maximum(values[:5] - penalty, 0), atol=1e-4)


@each_solver
def test_ppca_on_complete_data_finds_the_mean_discarded_eigenvalue(B, solver):
    eigenvalues = np.linalg.svd(B - B.mean(axis=0), compute_uv=False) ** 2 / len(B)
    fitted = IncompletePCA(5, prior="ppca", solver=solver, tol=1e-13).fit(B)
    noise = eigenvalues[5:].mean()
    assert_allclose(fitted.noise_variance_, noise, rtol=1e-5)
    log_determinant = np.log(eigenvalues[:5]).sum() + 45 * np.log(noise)
    assert_allclose(fitted.costs_[-1], (np.log(2 * np.pi) + 1 + log_determinant / 50) / 2, rtol=1e-7)


@pytest.fixture(scope="module")
def five_percent():
    """Rank 10 and noise 0.5, observed in 5% of 20,000 x 2,000; and 50,000 other entries."""
    rng = np.random.default_rng(0)
    scores, loadings = rng.standard_normal((20_000, 10)), rng.standard_normal((2000, 10)) * np.linspace(1, 0.3, 10)
    rows, columns = np.array(np.divmod(rng.choice(40_000_000, 2_050_000, replace=False), 2000), np.int32)
    values = sum(scores[rows, c] * loadings[columns, c] for c in range(10)) + rng.normal(3, 0.5, len(rows))
    known = scipy.sparse.csr_array((values[50_000:], (rows[50_000:], columns[50_000:])), shape=(20_000, 2000))
    return known, rows[:50_000], columns[:50_000], values[:50_000]


@each_solver
@pytest.mark.parametrize(("k", "excess"), [(10, 1.10), (40, 1.15)])
def test_held_out_error_nears_the_noise_level(five_percent, solver, k, excess):
    known, rows, columns, values = five_percent
    fitted = IncompletePCA(k, solver=solver).fit(known)
    assert rmse(fitted.predict_entries(known, rows, columns), values) < excess * 0.5
    assert np.count_nonzero(fitted.explained_variance_) == 10
    assert_allclose(fitted.noise_variance_, 0.25, rtol=0.01)


@pytest.mark.filterwarnings("ignore:IncompletePCA has not converged")
def test_least_squares_over_fits_where_the_default_does_not():
    full, X = planted(500, 100, [1, 1, 1], 0.5, 0.25)
    assert gap_error(IncompletePCA(12, prior=None, max_iter=30).fit(X), full, X) > 1
    assert gap_error(IncompletePCA(12).fit(X), full, X) < 0.57


@each_solver
def test_weak_components_survive_beside_far_stronger_ones(solver):
    full, X = planted(600, 120, 0.35 ** np.arange(6), 1e-3, 0.4)
    fitted = IncompletePCA(9, solver=solver).fit(X)
    assert gap_error(fitted, full, X) < 1.2e-3
    assert np.count_nonzero(fitted.explained_variance_) == 6


def test_noiseless_data_is_recovered_even_where_the_fit_starts_in_single_precision():
    full, X = planted(3000, 400, [1, 0.3, 0.1, 0.03, 0.01, 0.003], 0, 0.6)
    assert gap_error(IncompletePCA(8).fit(X), full, X) < 1e-6


def test_columns_of_very_different_scales_do_not_hide_one_another():
    from sklearn.datasets import load_wine

    full = load_wine().data
    X = np.where(np.random.default_rng(0).random(full.shape) < 0.2, np.nan, full)
    assert gap_error(IncompletePCA(8).fit(X), full, X) < 0.75 * gap_error(IncompletePCA(2).fit(X), full, X)


def test_more_components_do_no_harm_where_the_noise_differs_among_columns():
    from sklearn.datasets import load_digits

    full = load_digits().data
    X = np.where(np.random.default_rng(0).random(full.shape) < 0.4, np.nan, full)
    assert gap_error(IncompletePCA(30).fit(X), full, X) < gap_error(IncompletePCA(10).fit(X), full, X)


def test_one_enthusiastic_rating_does_not_top_everyones_list():
    _, X = planted(400, 60, [0.7, 0.5], 1.0, 0.3)
    X[:, 0], X[0, 0] = np.nan, 6.0
    assert 3 < IncompletePCA(2).fit(X).mean_[0] < 5


@each_solver
def test_senate_votes(data, solver):
    table = pd.read_csv(data / "senate109_votes.csv")
    votes, party = table.iloc[:, 2:], table["party"].str[0]
    first = IncompletePCA(2, solver=solver).fit_transform(votes)[:, 0]
    side = np.sign(first * first[party == "R"].mean())
    crossed = table["legislator"][((party == "D") & (side > 0)) | ((party == "R") & (side < 0))]
    assert sorted(name.split()[0] for name in crossed) == ["CHAFEE", "NELSON"]

    full = votes.to_numpy(float)
    hidden = (np.random.default_rng(0).random(full.shape) < 0.2) & ~np.isnan(full)
    X = np.where(hidden, np.nan, full)
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    for k in (2, 10):
        pca = dimfold.PCA(k).fit(filled)
        theirs = rmse(pca.inverse_transform(pca.transform(filled))[hidden], full[hidden])
        assert rmse(IncompletePCA(k, solver=solver).fit(X).impute(X)[hidden], full[hidden]) < 0.98 * theirs


@pytest.mark.parametrize("prior", [None, "ppca", "bayes"])
def test_grid_search_finds_a_planted_rank(prior):
    X = stored(planted(600, 60, [1, 1, 1, 1], 0.5, 0.5)[1])
    search = GridSearchCV(IncompletePCA(prior=prior, tol=1e-3), {"n_components": [2, 3, 4, 5, 8]}, cv=3).fit(X)
    assert search.best_params_ == {"n_components": 4}


# Results


@each_solver
@each_prior
def test_results_are_in_the_pca_basis(X, solver, prior):
    fitted = IncompletePCA(3, solver=solver, prior=prior)
    scores = fitted.fit_transform(X)
    assert_allclose(fitted.components_ @ fitted.components_.T, np.eye(3), atol=1e-12)
    assert_allclose(np.cov(scores.T), np.diag(fitted.explained_variance_), atol=1e-9)
    assert_allclose(scores.mean(axis=0), 0, atol=1e-10)
    assert (np.diff(fitted.explained_variance_) < 0).all()
    assert (fitted.components_[range(3), np.abs(fitted.components_).argmax(axis=1)] > 0).all()
    assert (0.85 if prior == "ridge" else 0.95) < fitted.explained_variance_ratio_.sum() <= 1 + 1e-12
    assert_allclose(fitted.noise_variance_, 0.3**2, rtol=0.25 if prior == "ridge" else 0.05)
    assert (np.diff(fitted.costs_) <= 0).all() and fitted.n_iter_ == len(fitted.costs_) > 2
    assert fitted.solver_ == solver


@each_solver
def test_least_squares_reports_its_true_cost_and_folds_in_by_regression(X, solver):
    fitted = IncompletePCA(3, solver=solver, prior=None, tol=1e-10).fit(X)
    scores = fitted.transform(X)
    assert_allclose(fitted.costs_[-1], np.nanmean((fitted.inverse_transform(scores) - X) ** 2), rtol=1e-7)
    known = ~np.isnan(X[7])
    assert_allclose(scores[7], np.linalg.lstsq(fitted.components_.T[known], (X[7] - fitted.mean_)[known])[0])


def test_new_rows_are_folded_in_with_their_own_gaps():
    full, X = planted(600, 60, [2, 1], 0.1, 0.4)
    assert gap_error(IncompletePCA(2).fit(X[:400]), full[400:], X[400:]) < 0.115


@pytest.mark.parametrize("as_input", [np.asarray, stored])
def test_every_kind_of_prediction_agrees(X, model, as_input, tmp_path):
    given_rows = as_input(X)
    expected = model.transform(given_rows) @ model.components_ + model.mean_
    assert_allclose(model.inverse_transform(model.transform(given_rows)), expected)
    out = np.lib.format.open_memmap(tmp_path / "filled.npy", "w+", np.float64, X.shape)
    assert model.impute(given_rows, out=out) is out
    assert_allclose(out[np.isnan(X)], expected[np.isnan(X)])
    assert_array_equal(out[~np.isnan(X)], X[~np.isnan(X)])
    rows, columns = np.array([299, 0, 17, 0]), np.array([3, 39, 3, 0], np.uint8)
    assert_allclose(model.predict_entries(given_rows, rows, columns), expected[rows, columns])
    assert_allclose(model.predict_entries(given_rows, np.arange(300)[:, None], range(40)), expected)
    assert_allclose(model.predict_entries(given_rows, 5, 6), expected[5, 6])
    assert model.predict_entries(given_rows, [], []).shape == (0,)


def test_score_predicts_entries_that_the_rows_do_not_see(X):
    fitted = IncompletePCA(12, prior=None, tol=1e-2).fit(X[:200])
    seen_error = np.sqrt(np.nanmean((fitted.inverse_transform(fitted.transform(X[200:])) - X[200:]) ** 2))
    assert -fitted.score(X[200:]) > 0.4 > 0.3 > seen_error
    assert 0.3 < -IncompletePCA(3).fit(X[:200]).score(X[200:]) < 0.37


@each_solver
def test_max_iter_warns_and_keeps_the_fit(X, solver):
    with pytest.warns(UserWarning, match="not converged after 2 iterations") as caught:
        fitted = IncompletePCA(3, solver=solver, max_iter=2).fit(X)
    assert caught[0].filename == __file__
    assert fitted.score(X) > -0.6


def test_auto_takes_em_unless_it_is_slower_or_does_not_fit():
    X = planted(400, 1500, [1, 1], 0.3, 0.3)[1]
    assert IncompletePCA(24, tol=1e-2).fit(X).solver_ == "em"
    assert IncompletePCA(24, tol=1e-2, max_memory="16MB").fit(X).solver_ == "newton"
    assert IncompletePCA(150, tol=1e-2).fit(X).solver_ == "newton"


def test_saved_and_pickled_models_predict_alike_and_hold_no_rows(X, model, tmp_path):
    model.save(tmp_path / "model")
    for copy in (dimfold.load(tmp_path / "model", mmap=True), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.impute(X), model.impute(X))
    assert len(pickle.dumps(IncompletePCA(3).fit(np.tile(X, (20, 1))))) < 1.1 * len(pickle.dumps(model))


# Storage and hard inputs


def shuffled_rows(X):
    csr = stored(X)
    order = np.lexsort((np.random.default_rng(0).random(csr.nnz), csr.tocoo().row))
    untidy = scipy.sparse.csr_matrix((csr.data[order], csr.indices[order], csr.indptr), shape=X.shape)
    untidy.indices, untidy.indptr = untidy.indices.astype(np.int64), untidy.indptr.astype(np.int64)
    for array in (untidy.data, untidy.indices, untidy.indptr):
        array.setflags(write=False)
    return untidy


def with_stored_nan(X):
    rows, columns = np.indices(X.shape).reshape(2, -1)
    return scipy.sparse.coo_array((X.ravel(), (rows, columns)))


STORAGES = {
    "fortran": np.asfortranarray,
    "big-endian": lambda X: X.astype(">f8"),
    "masked": lambda X: np.ma.masked_array(np.nan_to_num(X), np.isnan(X)),
    "frame": pd.DataFrame,
    "nullable frame": lambda X: pd.DataFrame(X).astype("Float64"),
    "sparse frame": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float)),
    "csr": stored,
    "csc": lambda X: stored(X).tocsc(),
    "coo": lambda X: stored(X).tocoo(),
    "untidy csr": shuffled_rows,
    "stored nan": with_stored_nan,
    "dense blocks": lambda X: dimfold.from_blocks(lambda: iter([X[:1], X[1:11], X[11:11], X[11:]])),
    "sparse blocks": lambda X: dimfold.from_blocks(lambda: map(stored, np.array_split(X, 7))),
}


@pytest.mark.parametrize("storage", STORAGES)
def test_storage_does_not_change_the_answer(X, storage):
    X = X.round()  # many of the observations are now zeros
    expected, given_rows = IncompletePCA(3).fit(X), STORAGES[storage](X)
    fitted = IncompletePCA(3).fit(given_rows)
    assert_allclose(fitted.components_, expected.components_, atol=1e-9)
    assert_allclose(fitted.impute(given_rows), expected.impute(X), atol=1e-8)
    assert_allclose(fitted.score(given_rows), expected.score(X))


@each_solver
def test_a_file_is_streamed_within_max_memory(solver, tmp_path):
    X = stored(planted(12_000, 200, [2, 1], 0.3, 0.6)[1])
    scipy.sparse.save_npz(tmp_path / "ratings.npz", X, compressed=False)
    source, expected = dimfold.open_matrix(tmp_path / "ratings.npz"), IncompletePCA(3, solver=solver).fit(X)
    IncompletePCA(3, solver=solver, max_memory="14MB").fit(source[:6000, :])  # compiles
    tracemalloc.start()
    fitted = IncompletePCA(3, solver=solver, max_memory="14MB").fit(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 14e6 < X.data.nbytes + X.indices.nbytes
    assert_allclose(fitted.components_[:2], expected.components_[:2], atol=1e-4)
    assert_allclose(fitted.predict_entries(source, [11_999, 3], 5), expected.predict_entries(X, [11_999, 3], 5), 1e-4)


@pytest.mark.parametrize("solver", [*SOLVERS, "auto"])
@pytest.mark.parametrize("shape", [(3000, 100), (60, 5000)])
def test_the_memory_that_a_refusal_names_is_enough(solver, shape):
    X = planted(*shape, [2, 1], 0.3, 0.6)[1]
    model = IncompletePCA(4, solver=solver, tol=1e-7)  # memory changes the start, so both must run to the end
    expected = model.fit(X).score(X)
    with pytest.raises(MemoryError, match="max_memory of at least") as refusal:
        IncompletePCA(4, solver=solver, max_memory="20kB").fit(X)
    enough = re.search(r"at least (\S+B)", str(refusal.value))[1]
    assert_allclose(model.set_params(max_memory=enough).fit(X).score(X), expected, rtol=1e-3)


@each_solver
def test_threads_agree_and_reruns_give_the_same_bits(solver):
    X = stored(planted(3000, 300, [2, 1.4, 1], 0.3, 0.3)[1])
    one, three, again = (IncompletePCA(3, solver=solver, n_threads=n).fit(X) for n in (1, 3, 3))
    assert_allclose(three.components_, one.components_, atol=1e-5)
    assert_array_equal(three.components_, again.components_)
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(three.transform, [X] * 4):
            assert_array_equal(scores, three.transform(X))


def test_number_types(X):
    ratings = stored(np.clip(X.round() + 245, 0, 255))
    expected = IncompletePCA(3).fit_transform(ratings)
    assert_allclose(IncompletePCA(3).fit_transform(ratings.astype(np.uint8)), expected)
    single = IncompletePCA(3).fit(ratings.astype(np.float32))
    scores = single.transform(ratings.astype(np.float32))
    assert scores.dtype == single.components_.dtype == single.impute(X.astype(np.float32)).dtype == np.float32
    assert_allclose(scores, expected, atol=1e-3)


@each_solver
@each_prior
@pytest.mark.parametrize("factor", [1e-150, 1e160])
def test_units_do_not_matter(X, solver, prior, factor):
    plain, scaled = (IncompletePCA(3, solver=solver, prior=prior).fit(rows) for rows in (X, (X - 100) * factor))
    assert_allclose(scaled.components_, plain.components_, atol=1e-8)
    assert_allclose(scaled.singular_values_ / factor, plain.singular_values_, rtol=1e-8)
    assert_allclose(scaled.explained_variance_ratio_, plain.explained_variance_ratio_, rtol=1e-8)
    assert_allclose(scaled.score((X - 100) * factor) / factor, plain.score(X), rtol=1e-8)


@pytest.mark.parametrize(("prior", "tolerance"), [(None, 1e-6), ("ppca", 1e-6), ("bayes", 1e-3)])
def test_a_mean_that_dwarfs_the_spread(X, prior, tolerance):
    """Under "bayes" the other means lose their prior, which moves the fit a little."""
    plain, shifted = (IncompletePCA(3, prior=prior, tol=1e-7).fit(rows) for rows in (X, X + 1e8 * (np.arange(40) == 4)))
    assert_allclose(shifted.components_, plain.components_, atol=tolerance)
    assert_allclose(shifted.singular_values_, plain.singular_values_, rtol=tolerance)


@each_solver
@each_prior
def test_empty_rows_and_columns_change_nothing(X, solver, prior):
    padded = np.insert(np.insert(X, [0, 100, 100, 300], np.nan, axis=0), [0, 20], np.nan, axis=1)
    plain, fitted = (IncompletePCA(3, solver=solver, prior=prior).fit(rows) for rows in (X, padded))
    assert_allclose(fitted.components_, np.insert(plain.components_, [0, 20], 0, axis=1), atol=1e-9)
    assert_allclose(fitted.explained_variance_, plain.explained_variance_)
    assert_allclose(fitted.mean_[[0, 21]], plain.mean_.mean())
    padded[0, 0] = 7  # a column that the fit never saw tells nothing
    assert_array_equal(fitted.transform(padded)[[0, 101, -1]], 0)


@each_solver
@each_prior
def test_constant_data(X, solver, prior):
    constant = np.where(np.isnan(X), np.nan, 0.1)
    fitted = IncompletePCA(3, solver=solver, prior=prior).fit(constant)
    assert not (fitted.explained_variance_ratio_.any() or fitted.transform(constant).any() or fitted.noise_variance_)
    assert_allclose(fitted.impute(constant), 0.1, rtol=1e-15)
    assert_allclose(fitted.components_ @ fitted.components_.T, np.eye(3))
    mixed = np.column_stack([constant[:, 0], X])
    assert_allclose(IncompletePCA(3, solver=solver, prior=prior).fit(mixed).impute(mixed)[:, 0], 0.1, atol=0.01)


@pytest.mark.filterwarnings("ignore:IncompletePCA has not converged")
@each_solver
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    k=st.integers(1, 20),
    share=st.floats(0.05, 1),
    prior=st.sampled_from(PRIORS),
    coarse=st.booleans(),
    seed=st.integers(0, 2**32 - 1),
)
def test_any_small_matrix_gives_a_sound_model(solver, shape, k, share, prior, coarse, seed):
    full, X = planted(*shape, [1, 0.5], 0.2 * (seed % 2), share, seed)
    X[0, 0] = full[0, 0]
    X, k = X.round() if coarse else X, min(k, *shape)
    fitted = IncompletePCA(k, solver=solver, prior=prior, max_iter=30).fit(X)
    assert_allclose(fitted.components_ @ fitted.components_.T, np.eye(k), atol=1e-10)
    assert np.isfinite(fitted.impute(X)).all() and np.isfinite(fitted.costs_).all() and fitted.noise_variance_ >= 0
    assert (np.diff(fitted.costs_) <= 0).all() and (np.diff(fitted.explained_variance_) <= 0).all()
    assert 0 <= fitted.explained_variance_ratio_.sum() <= 1 + 1e-12


def test_a_wide_matrix_needs_little_beyond_its_result():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((330, 500_000), density=4e-5, format="csr", rng=rng)
    IncompletePCA(20, tol=1e-2).fit(X[:, :50_000])  # compiles
    tracemalloc.start()
    fitted = IncompletePCA(20, tol=1e-2).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * fitted.components_.nbytes


# Errors


@pytest.mark.parametrize("as_input", [np.asarray, stored, STORAGES["sparse blocks"]])
def test_infinity_is_located(X, model, as_input):
    X = X.copy()
    X[-1, -1] = -np.inf
    for method in (IncompletePCA().fit, model.transform, model.impute, model.score):
        with pytest.raises(ValueError, match="infinity at row 299, column 39"):
            method(as_input(X))


def test_duplicates_are_located(tmp_path):
    values, rows, columns = np.array([1.0, 4, 2, 5]), np.array([0, 2, 2, 2]), np.array([0, 1, 0, 1])
    coo = scipy.sparse.coo_array((values, (rows, columns)))
    csr = scipy.sparse.csr_array((values, columns, [0, 1, 1, 4]))
    scipy.io.mmwrite(tmp_path / "twice.mtx", coo)
    sources = [dimfold.open_matrix(tmp_path / "twice.mtx"), dimfold.from_blocks(lambda: iter([coo]))]
    for X in (coo, csr, csr.tocsc(), *sources):
        with pytest.raises(ValueError, match="duplicate entries at row 2, column 1"):
            IncompletePCA(1).fit(X)
    assert_array_equal(csr.indices, columns)


@pytest.mark.parametrize("index", [-1, 40])
def test_a_bad_index_is_refused(X, index):
    broken = stored(X)
    broken.indices[-1] = index
    with pytest.raises(ValueError, match=f"column index {index}"):
        IncompletePCA().fit(broken)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_components": 41}, "between 1 and 40"),
        ({"n_components": 0.9}, "n_components must be an integer"),
        ({"solver": "als"}, "solver must be one of"),
        ({"prior": "map"}, "prior must be one of"),
        ({"penalty": 1}, 'penalty applies to prior="ridge"'),
        ({"prior": "ridge", "penalty": -1}, "penalty must be"),
        ({"newton_exponent": 1.5}, "newton_exponent must be"),
        ({"tol": np.nan}, "tol must be"),
        ({"max_iter": 0}, "max_iter must be"),
    ],
)
def test_bad_parameters(X, parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        IncompletePCA(**parameters).fit(X)


def test_other_refusals(X, model):
    import dask.array

    with pytest.raises(ValueError, match="no observed entries"):
        IncompletePCA().fit(scipy.sparse.csr_array((5, 5)))
    with pytest.raises(TypeError, match="Dask"):
        IncompletePCA().fit(dask.array.from_array(X))
    with pytest.raises(MemoryError, match="max_memory of at least"):
        IncompletePCA(1).fit(scipy.sparse.csr_array(([1.0], [5], [0, 1, 1]), shape=(2, 2**40)))
    with pytest.raises(ValueError, match="columns must lie between 0 and 39, but it holds 40"):
        model.predict_entries(X, [0], [40])
    with pytest.raises(TypeError, match="rows must hold integer positions"):
        model.predict_entries(X, [0.5], [0])
    with pytest.raises(ValueError, match="in pairs"):
        model.predict_entries(X, [0, 1], [0, 1, 2])
    with pytest.raises(ValueError, match="too few observed entries"):
        model.score(np.full((2, 40), np.nan))
    with pytest.raises(ValueError, match="shares memory"):
        model.impute(copy := X.copy(), out=copy)
    with pytest.raises(ValueError, match="far beyond those seen in fit"):
        IncompletePCA(3).fit(X * 1e-200).transform(X * 1e200)


def test_pca_points_here_when_it_meets_nan(X):
    with pytest.raises(ValueError, match=r"dimfold\.IncompletePCA"):
        dimfold.PCA(2).fit(X)
