import gzip
import itertools
import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import dimfold
from dimfold import SparsePCA
from dimfold._loadings.vectors import strongest, truncated

SOLVERS = ["auto", "grqi", "rsvd"]
each_solver = pytest.mark.parametrize("solver", SOLVERS)


@pytest.fixture(scope="module")
def pitprops(data):
    return pd.read_csv(data / "pitprops.csv")


def planted(n_rows=400, n_columns=1500, sizes=(12, 8, 5), strengths=(1.0, 0.9, 0.8)):
    """Sparse noise, and a factor on each of some disjoint sets of columns."""
    rng = np.random.default_rng(1)
    X = rng.standard_normal((n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.05)
    supports = np.split(rng.permutation(n_columns)[: sum(sizes)], np.cumsum(sizes)[:-1])
    for support, strength in zip(supports, strengths, strict=True):
        factor = rng.standard_normal(n_rows) * (rng.random(n_rows) < 0.3)
        X[:, support] += strength * np.outer(factor, rng.choice([-1, 1], len(support)))
    return X, [sorted(support) for support in supports]


def supports_of(model):
    return [list(np.flatnonzero(component)) for component in model.components_]


def adjusted_by_qr(X, components):
    return np.diag(np.linalg.qr((X - X.mean(axis=0)) @ components.T, mode="r")) ** 2 / (len(X) - 1)


def test_rsvd_reproduces_the_published_pitprops_table(pitprops):
    model = SparsePCA(6, nonzeros=[7, 2, 4, 7, 2, 3], solver="rsvd", precomputed=True).fit(pitprops)
    assert_allclose(100 * model.projected_variance_ratio_, [30.55, 45.03, 59.05, 70.00, 78.48, 84.50], atol=0.005)
    assert_allclose(100 * model.explained_variance_ratio_.sum(), 80.28, atol=0.005)


@pytest.mark.parametrize(("counts", "least"), [([7, 2, 4, 7, 2, 3], 0.8029), ([7, 4, 4, 1, 1, 1], 0.758)])
def test_auto_beats_the_published_pitprops_fits(pitprops, counts, least):
    V = SparsePCA(6, nonzeros=counts, precomputed=True).fit(pitprops).components_
    assert_array_equal(np.count_nonzero(V, axis=1), counts)
    assert (np.diag(np.linalg.cholesky(V @ pitprops.to_numpy() @ V.T)) ** 2).sum() / 13 > least


@pytest.mark.parametrize("solver", ["auto", "grqi"])
def test_one_component_is_the_optimum_by_enumeration(pitprops, solver):
    C = pitprops.to_numpy()
    for count in range(1, 14):
        subsets = np.array(list(itertools.combinations(range(13), count)))
        optimum = np.linalg.eigvalsh(C[subsets[:, :, None], subsets[:, None, :]]).max()
        (x,) = SparsePCA(1, nonzeros=count, solver=solver, precomputed=True).fit(C).components_
        assert np.count_nonzero(x) == count
        assert_allclose(x @ C @ x, optimum, rtol=1e-10)


def test_grqi_needs_fewer_iterations_than_truncated_power(pitprops):
    from dimfold._kernels.job import Job
    from dimfold._loadings.covariance import Explicit
    from dimfold._loadings.grqi import iterate

    C = pitprops.to_numpy()
    start = C[[np.linalg.norm(C, axis=0).argmax()]]
    fast, slow = (iterate(Explicit(C, Job()), start, 7, 100, rayleigh=flag) for flag in (True, False))
    assert_allclose([fast.value, slow.value], 3.9962, atol=5e-5)
    assert fast.n_iter <= 4 < 8 <= slow.n_iter


@each_solver
@pytest.mark.parametrize("scale", [False, True])
def test_planted_supports_are_recovered(solver, scale):
    X, supports = planted()
    assert supports_of(SparsePCA(3, nonzeros=[12, 8, 5], solver=solver, scale=scale).fit(csr_array(X))) == supports


@each_solver
@pytest.mark.parametrize("max_memory", [None, "12MB"])  # too little to hold the pool's covariance
def test_large_planted_supports_are_recovered(solver, max_memory):
    X, supports = planted(sizes=(300, 150), strengths=(0.6, 0.5))
    model = SparsePCA(2, nonzeros=[300, 150], solver=solver, max_memory=max_memory).fit(csr_array(X))
    assert supports_of(model) == supports
    assert_allclose(model.explained_variance_, adjusted_by_qr(X, model.components_), rtol=1e-9)


def correlated(n_rows=150, n_columns=2000):
    """Many weak factors, and columns whose variance says little about them, so that the first pool is not enough."""
    rng = np.random.default_rng(2)
    X = rng.standard_normal((n_rows, 40)) @ rng.standard_normal((40, n_columns))
    return (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)


def test_grqi_components_are_fixed_points_on_the_whole_deflated_matrix():
    A = correlated()
    for x in SparsePCA(4, nonzeros=15, solver="grqi").fit(A).components_:
        support = np.flatnonzero(x)
        assert set(np.argsort(-np.abs(A.T @ (A @ x)))[:15]) == set(support)
        assert_allclose(np.linalg.norm(A @ x), np.linalg.norm(A[:, support], 2), rtol=1e-9)
        A = A - np.outer(A @ x, x)


def test_rsvd_components_are_fixed_points_on_the_whole_deflated_matrix():
    A = correlated()
    for x in SparsePCA(4, nonzeros=15, solver="rsvd").fit(A).components_:
        u = A @ x / np.linalg.norm(A @ x)
        z = A.T @ u
        y = np.sign(z) * np.maximum(np.abs(z) - np.sort(np.abs(z))[-16], 0)
        assert_allclose(x, y / np.linalg.norm(y), atol=1e-5)
        A = A - np.outer(u, y)


def test_no_small_change_raises_the_adjusted_variance_of_auto():
    A = correlated()
    V = SparsePCA(3, nonzeros=6).fit(A).components_
    total = adjusted_by_qr(A, V).sum()
    rng = np.random.default_rng(0)
    for _ in range(20):
        change = 1e-4 * rng.standard_normal(V.shape) * (V != 0)
        for W in (V + change, V - change):
            assert adjusted_by_qr(A, W / np.linalg.norm(W, axis=1, keepdims=True)).sum() < total


@each_solver
@pytest.mark.parametrize("transposed", [False, True])
def test_with_every_loading_allowed_the_result_is_pca(B, solver, transposed):
    X = B.T if transposed else B
    model, pca = SparsePCA(5, nonzeros=X.shape[1], solver=solver).fit(csr_array(X)), dimfold.PCA(5).fit(csr_array(X))
    _, s, Vt = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    assert_allclose(np.abs(model.components_ @ Vt[:5].T), np.eye(5), atol=1e-5)
    assert_allclose(model.components_, pca.components_, atol=1e-5)
    assert_allclose(model.explained_variance_, s[:5] ** 2 / (len(X) - 1), rtol=1e-9)
    assert_allclose(model.projected_variance_ratio_, np.cumsum(s[:5] ** 2) / (s**2).sum(), rtol=1e-9)


@pytest.mark.parametrize("solver", ["grqi", "rsvd"])
def test_the_iteration_itself_finds_principal_components(B, solver):
    V = SparsePCA(3, nonzeros=[50, 50, 4], solver=solver).fit(csr_array(B)).components_
    assert_allclose(np.abs(V[:2] @ np.linalg.svd(B - B.mean(axis=0))[2][:2].T), np.eye(2), atol=1e-5)


@given(seed=st.integers(0, 10**6), n_rows=st.integers(12, 30), n_columns=st.integers(1, 10), scale=st.booleans())
def test_counts_lengths_and_both_measures_hold_on_any_matrix(seed, n_rows, n_columns, scale):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns)) @ rng.standard_normal((n_columns, n_columns)) + 3
    k = int(rng.integers(1, min(n_columns, 3) + 1))
    counts = rng.integers(1, n_columns + 1, k)
    A = (X - X.mean(axis=0)) / (X.std(axis=0, ddof=1) if scale else 1)
    totals = {}
    for solver in SOLVERS:
        model = SparsePCA(k, nonzeros=counts, solver=solver, scale=scale).fit(csr_array(X))
        V = model.components_
        found = np.count_nonzero(V, axis=1)
        # A component of one feature can leave nothing of that feature to the later ones.
        assert ((found <= counts) & (found >= np.minimum(counts, n_columns - (found == 1).sum()))).all()
        assert_allclose(np.linalg.norm(V, axis=1), 1)
        assert_allclose(model.transform(X), A @ V.T, atol=1e-10)
        assert_allclose(model.explained_variance_, adjusted_by_qr(A, V), atol=1e-9)
        kept = [np.square(A @ np.linalg.pinv(V[:j], 1e-7) @ V[:j]).sum() for j in range(1, k + 1)]
        assert_allclose(model.projected_variance_ratio_, np.array(kept) / np.square(A).sum(), atol=1e-8)
        totals[solver] = model.explained_variance_ratio_.sum()
    assert max(totals.values()) - 1e-9 <= totals["auto"] <= 1 + 1e-9


def test_inverse_transform_is_the_projection_on_the_components(B):
    X = B * np.arange(1, 51) + np.arange(50)
    model = SparsePCA(6, nonzeros=30, scale=True, solver="rsvd").fit(X)
    V, mean, deviation = model.components_, X.mean(axis=0), X.std(axis=0, ddof=1)
    assert np.abs(V @ V.T - np.eye(6)).max() > 1e-3
    expected = (X - mean) / deviation @ np.linalg.pinv(V) @ V * deviation + mean
    assert_allclose(model.inverse_transform(model.transform(X)), expected, atol=1e-9)


@each_solver
@pytest.mark.parametrize("scale", [False, True])
def test_a_precomputed_covariance_gives_the_fit_of_its_data(solver, scale):
    X, _ = planted(n_columns=900)
    expected = SparsePCA(3, nonzeros=5, solver=solver, scale=scale).fit(X)
    model = SparsePCA(3, nonzeros=5, solver=solver, scale=scale, precomputed=True).fit(np.cov(X.T))
    assert_allclose(model.components_, expected.components_, atol=1e-5)
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-6)
    assert_allclose(model.transform(X - X.mean(axis=0)), expected.transform(X), atol=1e-4)


@pytest.mark.parametrize("max_memory", [None, "3MB"])
def test_a_sparse_precomputed_matrix(max_memory):
    block = np.full((200, 200), 0.1) + np.eye(200)
    C = scipy.sparse.block_diag([2 * scipy.sparse.eye_array(900), block, scipy.sparse.eye_array(100)], format="csr")
    model = SparsePCA(1, nonzeros=200, precomputed=True, max_memory=max_memory).fit(C)
    assert supports_of(model) == [list(range(900, 1100))]
    assert_allclose(model.explained_variance_, [21])


def untidy(X):
    coo = scipy.sparse.coo_array(X)
    order = np.argsort(np.tile(coo.row, 2), kind="stable")
    indptr = 2 * csr_array(X).indptr.astype(np.int64)
    return csr_array((np.tile(coo.data / 2, 2)[order], np.tile(coo.col, 2)[order].astype(np.int64), indptr), X.shape)


def in_a_file(X, folder):
    scipy.sparse.save_npz(folder / "X.npz", csr_array(X), compressed=False)
    return dimfold.open_matrix(folder / "X.npz")


STORAGES = {
    "dense": lambda X, _: X,
    "fortran": lambda X, _: np.asfortranarray(X),
    "csc": lambda X, _: scipy.sparse.csc_matrix(X),
    "untidy": lambda X, _: untidy(X),
    "file": in_a_file,
    "blocks": lambda X, _: dimfold.from_blocks(lambda: (csr_array(part) for part in np.split(X, [1, 1, 11]))),
}


@pytest.mark.parametrize("storage", STORAGES)
def test_storage_does_not_change_the_answer(storage, tmp_path):
    X, _ = planted()
    expected = SparsePCA(3, nonzeros=6, n_threads=1).fit(csr_array(X))
    model = SparsePCA(3, nonzeros=6, n_threads=2)
    scores = model.fit_transform(STORAGES[storage](X, tmp_path))
    assert_allclose(model.components_, expected.components_, atol=1e-5)
    assert_allclose(scores, (X - X.mean(axis=0)) @ model.components_.T, atol=1e-10)


def test_dask_is_refused():
    array = pytest.importorskip("dask.array")
    with pytest.raises(TypeError, match="Dask"):
        SparsePCA(nonzeros=2).fit(array.ones((10, 4)))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.float32, ">f8"])
def test_other_number_types(dtype):
    X = np.minimum(np.abs(planted(n_columns=700)[0]) * 100, 255).astype(dtype)
    model = SparsePCA(2, nonzeros=5).fit(X if dtype in (np.float16, ">f8") else csr_array(X))
    assert model.components_.dtype == (np.float32 if dtype == np.float32 else np.float64)
    assert_allclose(model.components_, SparsePCA(2, nonzeros=5).fit(X.astype(np.float64)).components_, atol=1e-4)


@each_solver
@pytest.mark.parametrize("factor", [1e-150, 1e-20, 1e20, 1e160])
def test_the_unit_of_the_data_does_not_matter(B, solver, factor):
    expected, model = (SparsePCA(3, nonzeros=4, solver=solver).fit(csr_array(X)) for X in (B, B * factor))
    assert_allclose(model.components_, expected.components_, atol=1e-5)
    assert_allclose(model.explained_variance_ratio_, expected.explained_variance_ratio_, rtol=1e-6)


@pytest.mark.parametrize("factor", [1e-300, 1e300])
def test_the_unit_of_a_covariance_does_not_matter(pitprops, factor):
    expected, model = (SparsePCA(3, nonzeros=4, precomputed=True).fit(C) for C in (pitprops, pitprops * factor))
    assert_allclose(model.components_, expected.components_, atol=1e-5)
    assert_allclose(model.explained_variance_, expected.explained_variance_ * factor, rtol=1e-6)


def test_a_mean_that_dwarfs_the_spread():
    X, supports = planted()
    shifted = X.copy()
    shifted[:, supports[0][0]] += 1e8
    expected, model = SparsePCA(2, nonzeros=12), SparsePCA(2, nonzeros=12)
    assert_allclose(model.fit_transform(csr_array(shifted)), expected.fit_transform(csr_array(X)), atol=1e-5)
    assert_allclose(model.explained_variance_ratio_, expected.explained_variance_ratio_, rtol=1e-6)


@each_solver
@pytest.mark.parametrize("X", [np.full((20, 8), 0.1), csr_array((20, 2000)), np.arange(8.0)[None]])
def test_constant_data_has_no_variance_and_no_nan(X, solver):
    model = SparsePCA(min(3, X.shape[0]), nonzeros=2, solver=solver, scale=True)
    assert_allclose(model.fit_transform(X), 0, atol=1e-15)
    assert not model.explained_variance_ratio_.any() and not model.projected_variance_ratio_.any()
    assert_allclose(model.components_ @ model.components_.T, np.eye(model.n_components_))


@each_solver
def test_constant_features_get_no_weight(B, solver):
    X = np.hstack([np.full((200, 5), 0.1), B[:, :4], np.zeros((200, 5))])
    assert supports_of(SparsePCA(2, nonzeros=[6, 3], solver=solver, scale=True).fit(X))[0] == [5, 6, 7, 8]


@each_solver
def test_components_past_the_rank_explain_nothing(solver):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 3)) @ rng.standard_normal((3, 20))
    model = SparsePCA(6, nonzeros=5, solver=solver).fit(X)
    assert np.count_nonzero(model.explained_variance_ratio_ > 1e-9) == 3
    assert_allclose(np.linalg.norm(model.components_, axis=1), 1)
    assert_array_equal(np.count_nonzero(model.components_, axis=1), 5)
    assert np.isfinite(model.inverse_transform(model.transform(X))).all()


@each_solver
@pytest.mark.parametrize("count", [1, 2, 3])
def test_tied_features_keep_the_count_and_the_first_wins(B, solver, count):
    X = np.hstack([B[:, :10], np.tile(5 * B[:, [10]], 4)])
    assert supports_of(SparsePCA(1, nonzeros=count, solver=solver).fit(X)) == [list(range(10, 10 + count))]


@given(
    seed=st.integers(0, 2**32 - 1),
    length=st.integers(1, 300),
    count=st.integers(1, 80),
    arrange=st.sampled_from([np.asarray, np.sort, np.round, np.zeros_like, lambda X: np.sort(abs(X))]),
)
def test_the_strongest_entries_are_those_of_a_stable_sort(seed, length, count, arrange):
    X = arrange(np.random.default_rng(seed).standard_normal((3, length)))
    order = np.argsort(-abs(X), kind="stable")
    assert_array_equal(strongest(X, count), order[:, :count])

    counts = np.array([count, 1, 1 + count // 2])
    kept = X * (order.argsort() < counts[:, None])
    assert_allclose(truncated(X, counts) * np.linalg.norm(kept, axis=1, keepdims=True), kept, atol=1e-14)


def test_a_component_past_the_rank_keeps_unit_length_beside_constant_features():
    X = np.array([[0.0, 1, 1, 0, 1, 1], [0, 0, 0, 0, 0, 1]])
    model = SparsePCA(2, nonzeros=5).fit(X)
    assert_allclose(np.linalg.norm(model.components_, axis=1), 1)
    assert_allclose(model.explained_variance_ratio_, [1, 0], atol=1e-12)


def test_as_many_components_as_features(B):
    model = SparsePCA(12, nonzeros=3).fit(B[:, :12])
    assert_allclose(model.explained_variance_, adjusted_by_qr(B[:, :12], model.components_), atol=1e-10)
    assert_allclose(model.projected_variance_ratio_[-1], 1)


def test_wide_data_takes_memory_near_the_size_of_the_result():
    X = scipy.sparse.random_array((330, 500_000), density=4e-5, format="csr", rng=0)
    SparsePCA(2, nonzeros=5).fit(X)
    tracemalloc.start()
    model = SparsePCA(20, nonzeros=5).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.7 * model.components_.nbytes


def test_too_little_memory_is_refused():
    with pytest.raises(MemoryError, match="max_memory"):
        SparsePCA(3, max_memory="200kB").fit(csr_array(planted()[0]))


@each_solver
def test_max_iter_warns_and_keeps_the_fit(pitprops, solver):
    with pytest.warns(UserWarning, match="max_iter"):
        model = SparsePCA(3, nonzeros=6, solver=solver, precomputed=True, max_iter=1).fit(pitprops)
    assert_array_equal(np.count_nonzero(model.components_, axis=1), 6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nonzeros": 0}, ValueError, "nonzeros must be between 1 and 50"),
        ({"nonzeros": [3, 51]}, ValueError, "nonzeros must be between 1 and 50"),
        ({"nonzeros": [1, 2, 3]}, ValueError, "3 counts.*2 components"),
        ({"nonzeros": 0.5}, TypeError, "nonzeros must be an integer"),
        ({"nonzeros": "auto"}, TypeError, "nonzeros must be an integer"),
        ({"n_components": 51}, ValueError, "between 1 and 50"),
        ({"solver": "lars"}, ValueError, "solver must be one of"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"scale": np.ones(3)}, ValueError, "scale"),
        ({"precomputed": True}, ValueError, "square"),
    ],
)
def test_bad_arguments(B, options, error, message):
    with pytest.raises(error, match=message):
        SparsePCA(**options).fit(B)


@pytest.mark.parametrize("store", [np.array, csr_array])
@pytest.mark.parametrize(("at", "value", "message"), [((3, 7), 0.01, "not symmetric"), ((2, 2), -1, "negative")])
def test_a_precomputed_matrix_must_be_a_covariance(B, store, at, value, message):
    C = np.corrcoef(B.T)
    C[at] += 2 * value
    with pytest.raises(ValueError, match=message):
        SparsePCA(precomputed=True).fit(store(C))


def test_top_features_lists_names_and_weights_by_size(pitprops):
    model = SparsePCA(2, nonzeros=[3, 2], precomputed=True, solver="grqi").fit(pitprops)
    first, second = model.top_features()
    assert [name for name, _ in first] == ["length", "topdiam", "bowdist"]
    assert {name for name, _ in second} == {"moist", "testsg"}
    assert [weight for _, weight in first] == list(model.components_[0, [1, 0, 8]])
    assert model.top_features(list("abcdefghijklm"))[0][0][0] == "b"
    assert model.fit(pitprops.to_numpy()).top_features()[0][0][0] == "x1"
    with pytest.raises(ValueError, match="13"):
        model.top_features(["a"])
    with pytest.raises(dimfold.NotFittedError):
        SparsePCA().top_features()


def test_reruns_and_saved_models_give_the_same_bits(B, tmp_path):
    model = SparsePCA(3, nonzeros=[5, 4, 3], scale=True).fit(B)
    model.save(tmp_path / "model")
    rerun = SparsePCA(**model.get_params()).fit(B)
    for other in (rerun, dimfold.load(tmp_path / "model", mmap=True), pickle.loads(pickle.dumps(model))):
        assert_array_equal(other.transform(B), model.transform(B))
        assert other.top_features() == model.top_features()


def test_scikit_learn_accepts_the_estimator():
    from sklearn.utils.estimator_checks import check_estimator

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not inherit")
        check_estimator(SparsePCA(nonzeros=2), on_skip=None)


def test_words_of_a_dictionary(gcide, data):
    with gzip.open(data / "gcide_terms.txt.gz", "rt") as lines:
        words = lines.read().splitlines()
    model = SparsePCA(10, nonzeros=20).fit(gcide)
    assert [len(component) for component in model.top_features(words)] == [20] * 10
    scores = gcide @ model.components_.T
    assert_allclose(model.explained_variance_, adjusted_by_qr(scores, np.eye(10)), rtol=1e-8)
    assert any(
        {"quality", "state", "being", "ness"} <= dict(component).keys() for component in model.top_features(words)
    )


def test_more_variance_than_scikit_learn_on_blood_cells(pbmc):
    """The counts and both shares are those of its ``SparsePCA(10, alpha=5, method="cd", random_state=0)``."""
    model = SparsePCA(10, nonzeros=[225, 171, 52, 70, 127, 172, 18, 32, 137, 395]).fit(pbmc)
    assert model.explained_variance_ratio_.sum() > 0.1076
    assert model.projected_variance_ratio_[-1] > 0.1738
