"""RandomProjection's products and promises. test_generator.py vouches for ``rows``, which is the reference here."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plain_generator as plain
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import dimfold
from dimfold import RandomProjection, distortion
from dimfold._matrix.blocks import SparseBlock
from dimfold._matrix.sorting import sorted_rows

KINDS = {
    "sparse": {},
    "one-block": {"nonzeros": 1},
    "gaussian": {"kind": "gaussian"},
    "unit": {"kind": "unit"},
    "rademacher": {"kind": "signs"},
    "achlioptas": {"kind": "signs", "density": 1 / 3},
    "thin": {"kind": "signs", "density": 0.05},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def projection(kind, n_features, n_components=300, **options):
    return RandomProjection(n_components, n_features=n_features, **{"random_state": 5} | KINDS[kind] | options)


def zipf_rows(n_rows, n_features, n_tokens, dtype=np.float64):
    """Rows of uneven length, some empty, in which some features are far more common than others."""
    rng = np.random.default_rng(0)
    rows = (rng.random(n_rows * n_tokens) ** 2 * (n_rows - 1)).astype(np.int32) // 3 * 3
    columns = np.expm1(rng.random(len(rows)) * np.log(n_features)).astype(np.int32)
    return csr_array((rng.standard_normal(len(rows)).astype(dtype), (rows, columns)), shape=(n_rows, n_features))


def shuffled(X):
    """The same matrix with each row out of order."""
    order = np.lexsort((np.random.default_rng(0).random(X.nnz), X.tocoo().row))
    return csr_array((X.data[order], X.indices[order], X.indptr), shape=X.shape)


def assert_close(actual, expected, tolerance=1e-13):
    assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max(initial=0))


@each_kind
@given(
    n_components=st.integers(1, 70) | st.integers(1, 2600), n_features=st.integers(1, 400), n_rows=st.integers(0, 40)
)
def test_products_equal_numpy(kind, n_components, n_features, n_rows):
    rng = np.random.default_rng(n_features)
    X = rng.standard_normal((n_rows, n_features)) * (rng.random((n_rows, n_features)) < rng.random((n_rows, 1)))
    model = projection(kind, n_features, n_components)
    expected = X @ model.rows(np.arange(n_features))
    for stored in (csr_array(X), X):
        dirty = np.full((n_rows + 1, n_components), np.nan)
        assert_close(model.transform(stored, out=dirty[:-1]), expected)
        assert np.isnan(dirty[-1]).all()


@each_kind
def test_float32_data_meets_the_same_matrix(kind, B):
    model = projection(kind, 50)
    X = B.astype(np.float32)
    for stored in (csr_array(X), X):
        Y = model.transform(stored)
        assert Y.dtype == np.float32
        assert_close(Y, X @ model.rows(range(50)), 1e-6)


@each_kind
@pytest.mark.parametrize(("n_features", "dtype"), [(60, np.float32), (20_000, np.float32), (3000, np.float64)])
def test_a_sparse_row_has_the_same_bits_however_it_comes(kind, n_features, dtype):
    X = zipf_rows(600, n_features, 60, dtype)
    model = projection(kind, n_features, n_threads=1)
    Y = model.transform(X)
    with_zeros = csr_array(X + zipf_rows(600, n_features, 80, dtype) * 1e-30)
    with_zeros.data = X[with_zeros.tocoo().coords]
    blocks = dimfold.from_blocks(lambda: (X[a:b] for a, b in ((0, 1), (1, 1), (1, 11), (11, 600))))
    for other in (X.tocsc(), X.tocoo(), shuffled(X), with_zeros, blocks):
        assert_array_equal(model.transform(other), Y)
    for options in ({"n_threads": 3}, {"max_memory": "200kB"}):
        assert_array_equal(projection(kind, n_features, **options).transform(X), Y)
    for row in (0, 1, 3, 30, 597):
        one = X[[row]]
        assert_array_equal(model.transform(one)[0], Y[row])
        assert_array_equal(model.transform_one(one.indices, one.data), Y[row])
        assert_array_equal(model.transform_one(one.indices[::-1], one.data[::-1]), Y[row])


@pytest.mark.parametrize("n_components", range(1, 10))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_few_columns_are_the_positive_terms_less_the_negative_ones(n_components, dtype):
    X = zipf_rows(40, 3000, 100, dtype)
    model = projection("sparse", 3000, n_components)
    sums = np.zeros((2, 40, n_components))
    for row, feature, value in zip(*X.tocoo().coords, X.data, strict=True):
        for column, entry in plain.sparse_row(plain.key_of(5, int(feature)), n_components, model.nonzeros_).items():
            sums[int(entry < 0), row, column] += value
    expected = ((sums[0] - sums[1]) * (1 / np.sqrt(model.nonzeros_))).astype(dtype)
    for stored in (X, shuffled(X)):
        assert_array_equal(model.transform(stored), expected)
    for row in (0, 1, 0, 36):
        assert_array_equal(model.transform_one(X[[row]].indices[::-1], X[[row]].data[::-1]), expected[row])


def test_few_columns_refuse_bad_rows_and_overflow_only_where_the_result_does():
    model = projection("sparse", 100, 1)
    signs = model.rows(range(100))[:, 0]
    opposed = np.sort([signs.argmin(), signs.argmax()])
    assert model.transform_one(opposed, np.full(2, 1e308)) == 0
    for indices, values, message in [
        (opposed, signs[opposed] * 1e308, "overflows float64"),
        (opposed, np.float32(signs[opposed] * 3e38), "overflows float32"),
        ([1, 2], [1, np.nan], "NaN at position 1"),
        ([1, 100], [1.0, 1.0], "holds 100"),
        ([-1, 1], [1.0, 1.0], "holds -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.transform_one(indices, values)


@each_kind
def test_files_and_dask_give_the_same_bits(kind, tmp_path):
    import dask.array

    X = zipf_rows(300, 5000, 40)
    model = projection(kind, 5000)
    Y = model.transform(X)
    scipy.sparse.save_npz(tmp_path / "X.npz", X.tocsc())
    assert_array_equal(model.transform(dimfold.open_matrix(tmp_path / "X.npz")), Y)
    chunks = dask.array.from_array(scipy.sparse.csr_matrix(X), chunks=(70, -1), asarray=False)
    assert_array_equal(model.transform(chunks).compute(), Y)
    assert_close(model.transform(dask.array.from_array(X[:50].toarray(), chunks=(20, -1))).compute(), Y[:50])


def test_fit_makes_no_pass_over_a_source():
    drawn = []

    def get_column(j):
        drawn.append(j)
        return np.ones(100_000)

    def make_blocks():
        for number in range(100):
            drawn.append(number)
            yield np.ones((1000, 100))

    for source in (dimfold.from_columns(get_column, (100_000, 100)), dimfold.from_blocks(make_blocks)):
        drawn.clear()
        assert RandomProjection(8).fit(source).n_features_in_ == 100
        assert len(drawn) <= 3


@each_kind
def test_huge_outliers_change_no_other_row(kind):
    X = zipf_rows(300, 2000, 40)
    outliers = csr_array(np.full((3, 2000), 1e300))
    Y = projection(kind, 2000).fit_transform(scipy.sparse.vstack([X[:100], outliers, X[100:]], format="csr"))
    assert_array_equal(np.delete(Y, [100, 101, 102], axis=0), projection(kind, 2000).fit_transform(X))


@each_kind
def test_untidy_and_other_types_of_input(kind):
    model = projection(kind, 9)
    R = model.rows(range(9))
    data, indices, indptr = np.array([250, 0, 255, 7, 254], np.uint8), np.array([8, 3, 8, 0, 2]), np.array([0, 4, 4, 5])
    X = csr_array((data.copy(), indices.copy(), indptr.copy()), shape=(3, 9))
    for array in (X.data, X.indices, X.indptr):
        array.setflags(write=False)
    assert_close(model.transform(X), np.stack([505 * R[8] + 7 * R[0], 0 * R[0], 254 * R[2]]))
    assert_close(model.transform_one(indices[:4], data[:4]), 505 * R[8] + 7 * R[0])
    assert X.data.tolist() == data.tolist() and X.indices.tolist() == indices.tolist()
    dense = np.arange(36).reshape(4, 9) % 5
    for other in (
        dense > 0,
        dense.astype(np.float16),
        dense.astype(">f8"),
        np.asfortranarray(dense * 1.0),
        dense[::-1],
    ):
        assert_close(model.transform(other), other.astype(float) @ R)
    assert_close(model.transform(csr_array(dense > 0)), (dense > 0) @ R)


@given(st.lists(st.integers(0, 600), max_size=6), st.sampled_from([1, 2, 200, 60_000, 2**20, 2**62]), st.booleans())
def test_sorting_rows_agrees_with_scipy(lengths, n_columns, short):
    rng = np.random.default_rng(len(lengths))
    indptr = np.cumsum([0, *lengths]) // (20 if short else 1)
    indices, data = rng.integers(n_columns, size=indptr[-1]), rng.integers(1, 9, indptr[-1]).astype(float)
    result = sorted_rows(SparseBlock.of(indptr, indices, data, n_columns))
    expected = csr_array((data, indices, indptr), shape=(len(lengths), n_columns), copy=True)
    expected.sum_duplicates()
    for ours, theirs in zip(result, (expected.indptr, expected.indices, expected.data), strict=False):
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "unit"])
@pytest.mark.parametrize("width", [2**40, 2**63 - 1])
def test_any_width(kind, width):
    features = np.array([0, 2**31, 2**32, width - 1])
    X = csr_array((np.arange(1.0, 5), features, [0, 3, 4]), shape=(2, width))
    model = RandomProjection(300, random_state=0, **KINDS[kind])
    Y, R = model.fit_transform(X), model.rows(features)
    assert_close(Y, np.stack([[1, 2, 3] @ R[:3], 4 * R[3]]))
    assert len(np.unique(R, axis=0)) == 4


def test_sweeps_over_all_features_are_refused_at_once_when_too_wide():
    with pytest.raises(ValueError, match=r'kind="unit" must generate all of R.*kind="gaussian"'):
        RandomProjection(16, kind="unit").fit(csr_array((2, 2**40)))
    with pytest.raises(ValueError, match="inverse_transform must generate all of R"):
        projection("sparse", 2**40, 16).inverse_transform(np.ones((1, 16)))
    with pytest.raises(ValueError, match="multiplications"):
        projection("sparse", 2**20, 2**14).inverse_transform(np.ones((1, 2**14)))
    with pytest.raises(MemoryError, match="The result"):
        projection("sparse", 2**30, 16).inverse_transform(np.ones((10**4, 16)))


def test_no_feature_vanishes():
    Y = RandomProjection(100, random_state=0).fit_transform(scipy.sparse.eye(1000, 10**6))
    assert_allclose((Y**2).sum(axis=1), 1, rtol=1e-14)


@each_kind
@pytest.mark.parametrize("n_components", [16, 256])
def test_lengths_do_not_drift_with_the_dimension(kind, n_components):
    lengths = (projection(kind, 5000, n_components).transform(scipy.sparse.eye(5000)) ** 2).sum(axis=1)
    assert abs(lengths.mean() - 1) <= 4 * lengths.std() / np.sqrt(5000) + 1e-13


def test_unit_columns_have_equal_length_on_any_number_of_threads():
    R, again = (projection("unit", 40_000, 70, n_threads=n).rows(range(40_000)) for n in (1, 3))
    assert_array_equal(R, again)
    assert_allclose((R**2).sum(axis=0), 40_000 / 70, rtol=1e-12)


def assert_spread_as_theory_says(kind, X, n_seeds):
    """``X`` has the differences as its rows. The variance depends on their fourth powers."""
    D, squares = 256, X.power(2).sum(axis=1)
    fourth = np.mean(X.power(4).sum(axis=1) / squares**2)
    excess = {"gaussian": 0, "unit": 0, "achlioptas": 0, "thin": 17}.get(kind, -2)
    models = (projection(kind, X.shape[1], D, random_state=seed) for seed in range(n_seeds))
    errors = np.concatenate([(model.transform(X) ** 2).sum(axis=1) / squares - 1 for model in models])
    assert abs(errors.mean()) < 0.005
    assert np.mean(errors**2) == pytest.approx((2 + excess * fourth) / D, rel=0.15 if kind == "one-block" else 0.05)


@each_kind
def test_distances_of_one_hot_rows_are_spread_as_theory_says(kind):
    X = scipy.sparse.eye_array(50_000, format="csr")
    assert_spread_as_theory_says(kind, X[::2] - X[1::2], 4)


@each_kind
def test_distances_of_real_text_are_spread_as_theory_says(kind, gcide):
    first, second = np.random.default_rng(0).choice(gcide.shape[0], (2, 5000), replace=False)
    assert_spread_as_theory_says(kind, gcide[first] - gcide[second], 4)


@each_kind
def test_memory_is_bounded_and_nothing_of_r_stays(kind):
    X = shuffled(zipf_rows(2000, 2**20, 200))
    out = np.empty((2000, 256))
    for max_memory, most in ((None, 64e6), (2e6, 2e6)):
        model = projection(kind, 2**20, 256, n_threads=1, max_memory=max_memory)
        model.transform(X[:300])  # compiles
        tracemalloc.start()
        model.transform(X, out=out)
        left, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < most and left < 100_000
    assert len(pickle.dumps(model.fit(X))) < 500


def test_dense_input_within_little_memory(B):
    for kind in ("sparse", "gaussian"):
        assert_close(projection(kind, 50, max_memory="20kB").transform(B), B @ projection(kind, 50).rows(range(50)))


@each_kind
@pytest.mark.parametrize(
    ("n_features", "n_components", "n_rows"), [(900, 40, 9), (70, 20, 99), (41, 40, 9), (9, 30, 9)]
)
def test_inverse_transform_is_the_pseudo_inverse(kind, n_features, n_components, n_rows):
    model = projection(kind, n_features, n_components, max_memory="200kB")
    Y = np.random.default_rng(0).standard_normal((n_rows, n_components))
    expected = Y @ np.linalg.pinv(model.rows(range(n_features)), rtol=1e-10)
    assert_close(model.inverse_transform(Y), expected, 1e-9)
    assert_close(model.inverse_transform(csr_array(Y)), expected, 1e-9)
    single = model.inverse_transform(Y.astype(np.float32))
    assert single.dtype == np.float32
    assert_close(single, expected, 1e-5)


def test_inverse_transform_when_columns_are_empty_or_dependent():
    model = projection("thin", 400, 100, density=0.003)
    R, Y = model.rows(range(400)), np.random.default_rng(0).standard_normal((5, 100))
    assert np.linalg.matrix_rank(R) < 90
    assert_close(model.inverse_transform(Y), Y @ np.linalg.pinv(R, rtol=1e-10), 1e-9)


def test_inverse_transform_does_not_store_r():
    model = projection("gaussian", 200_000, 64, n_threads=2)
    Y = model.transform(zipf_rows(2, 200_000, 50))
    model.inverse_transform(Y)  # compiles
    tracemalloc.start()
    X = model.inverse_transform(Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # R would take 102 MB
    assert_close(model.transform(X), Y, 1e-10)


@each_kind
def test_extreme_values_scale_or_are_refused(kind, B):
    model = projection(kind, 50)
    for factor in (1e-150, 1e160):
        assert_close(model.transform(csr_array(B * factor)) / factor, model.transform(B))
    wide = projection(kind, 40_000)
    huge = np.sign(wide.rows(range(40_000))[:, :1].T).astype(np.float32) * np.float32(3e38)
    for call in (
        wide.transform,
        lambda X: wide.transform(csr_array(X)),
        lambda X: wide.transform_one(range(40_000), X[0]),
    ):
        with pytest.raises(ValueError, match=r"overflows float32.*float64"):
            call(huge)


@each_kind
def test_transform_one_checks_its_input_on_the_fast_path_too(kind):
    model = projection(kind, 100, 20)
    indices, values = np.array([3, 50, 99], np.int32), np.array([1.0, 2.0, 3.0])
    expected = values @ model.rows(indices)
    out = np.empty(20)
    for _ in range(2):
        assert model.transform_one(indices, values, out) is out
        assert_close(out, expected)
    assert_close(model.transform_one([3, 50, 99], [1, 2, 3]), expected)
    assert_close(model.transform_one(np.repeat(indices, 2)[::2], np.repeat(values, 2)[::2]), expected)
    assert_close(model.transform_one(np.repeat(indices, 2), np.repeat(values, 2)), 2 * expected)
    assert_close(model.transform_one(indices.astype(np.uint32), values.astype(np.int8)), expected)
    assert_array_equal(model.transform_one([], []), np.zeros(20))
    for bad_indices, bad_values, bad_out, message in [
        (indices + 1, values, None, "holds 100, but the features are 0 to 99"),
        (np.array([1, 2, 2**63], np.uint64), values, None, "holds 9223372036854775808"),
        (indices - 4, values, None, "holds -1"),
        (indices, values[:2], None, "one number for each of the 3"),
        (indices, np.array([1, np.nan, 1]), None, "NaN at position 1"),
        (indices, np.array([1, 1, -np.inf]), None, "infinity at position 2"),
        (values, values, None, "must hold integers"),
        ([1, 2**70], [1.0, 2.0], None, "must hold integers"),
        (indices[None], values[None], None, "1-D"),
        (indices, values * 1j, None, "real numbers"),
        (indices, values, np.empty(19), "out must have shape"),
        (indices, values, np.empty(20, np.float32), "out must have shape"),
        (indices, values, np.empty(40)[::2], "C-contiguous"),
        (indices, out[:3], out, "shares memory"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.transform_one(bad_indices, bad_values, bad_out)


def test_threads_share_one_model():
    X = zipf_rows(200, 5000, 100)
    expected, model = projection("gaussian", 5000).transform(X), projection("gaussian", 5000)

    def project(row):
        return model.transform_one(X[[row]].indices, X[[row]].data) if row % 8 else model.transform(X)[row]

    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(project, range(200))), expected)


def test_seeds(B):
    first, second = (RandomProjection(8).fit(B) for _ in range(2))
    assert first.seed_ != second.seed_
    assert_array_equal(RandomProjection(8, random_state=first.seed_).fit_transform(B), first.transform(B))
    assert RandomProjection(8, random_state=np.uint64(2**64 - 1)).fit(B).seed_ == 2**64 - 1
    for make in (np.random.RandomState, np.random.default_rng):
        assert len({RandomProjection(8, random_state=make(seed)).fit(B).seed_ for seed in (1, 1, 2)}) == 2


def test_no_fit_is_needed_with_a_width_and_a_seed(B, tmp_path):
    model = RandomProjection(30, n_features=50, random_state=1)
    before = dict(vars(model))
    Y = model.transform(B)
    assert vars(model) == before
    assert (model.n_components_, model.nonzeros_, model.density_, model.seed_) == (30, 8, 8 / 30, 1)
    model.transform_one([1], [1.0])
    model.save(tmp_path / "model")
    copies = [
        dimfold.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
        copy.copy(model),
        copy.deepcopy(model),
    ]
    for other in [*copies, RandomProjection(30, random_state=1).fit(B)]:
        assert_array_equal(other.transform(B), Y)
    assert model.set_params(n_components=5).transform_one([1], [1.0]).shape == (5,)
    with pytest.raises(ValueError, match="X has 49 features"):
        model.transform(B[:, 1:])
    for missing in ({"n_features": None}, {"random_state": None}, {"n_components": "auto"}):
        unfitted = copy.copy(model).set_params(**missing)
        assert not hasattr(unfitted, "seed_")
        with pytest.raises(dimfold.NotFittedError):
            unfitted.transform_one([1], [1.0])


def test_a_fitted_model_keeps_its_matrix_until_the_next_fit(B):
    model = RandomProjection(30, random_state=1).fit(B)
    one = model.transform_one([1], [1.0])
    assert_array_equal(model.set_params(kind="gaussian", random_state=2).transform_one([1], [1.0]), one)
    assert_array_equal(
        model.fit(B).transform_one([1], [1.0]), projection("gaussian", 50, 30, random_state=2).rows([1])[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 0}, "n_components must be between 1"),
        ({"n_components": 2.5}, "n_components must be an integer"),
        ({"n_components": "all"}, 'a number or "auto"'),
        ({"kind": "normal"}, "kind must be one of"),
        ({"nonzeros": 11}, "nonzeros must be between 1 and 10"),
        ({"kind": "gaussian", "nonzeros": 2}, 'nonzeros is for kind="sparse"'),
        ({"density": 0.5}, 'density is for kind="signs"'),
        ({"kind": "signs", "density": 0}, "density must be"),
        ({"kind": "signs", "density": 1.5}, "density must be"),
        ({"eps": 0}, "eps must be"),
        ({"n_features": 49}, "X has 50 features, but n_features is 49"),
        ({"random_state": -1}, "random_state must be between"),
        ({"random_state": 2**64}, "random_state must be between"),
        ({"random_state": "a"}, "The seed must be"),
    ],
)
def test_bad_parameters_are_refused(B, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RandomProjection(**{"n_components": 10} | options).fit(B)


def test_bad_input_is_refused(B):
    model = projection("sparse", 50)
    X = csr_array(B)
    X.data[-1] = np.nan
    for call in (model.transform, model.fit):
        with pytest.raises(ValueError, match="NaN at row 199"):
            call(X)
    X.indices[0] = 50
    with pytest.raises(ValueError, match="index 50"):
        model.transform(X)
    with pytest.raises(ValueError, match="features holds 50"):
        model.rows([50])
    with pytest.raises(ValueError, match="Y has 50 columns"):
        model.inverse_transform(B)


def test_the_default_keeps_the_distances_of_real_text(gcide):
    result = distortion(gcide, RandomProjection(256, random_state=0).fit_transform(gcide.astype(np.float32)))
    assert abs(result.ratios.mean() - 1) < 0.01 and 0.07 < result.ratios.std() < np.sqrt(2 / 256)
