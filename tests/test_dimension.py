"""Choosing the dimension, and measuring what it did."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial.distance import pdist, squareform

import dimfold
from dimfold import RandomProjection, distortion, min_dim


@pytest.mark.parametrize(
    ("n_samples", "eps", "frankl_maehara", "dasgupta_gupta", "exact"),
    [
        (100, 0.5, 250, 222, 222),
        (1000, 0.2, 1795, 1595, 1700),
        (10_000, 0.1, 8883, 7895, 8351),
        (10**6, 0.5, 748, 664, 602),
        (10**6, 0.1, 13_324, 11_842, 12_184),
    ],
)
def test_the_rules_give_the_tabulated_dimensions(n_samples, eps, frankl_maehara, dasgupta_gupta, exact):
    assert min_dim(n_samples, eps, rule="frankl-maehara") == frankl_maehara
    assert min_dim(n_samples, eps, rule="dasgupta-gupta") == dasgupta_gupta
    assert min_dim(n_samples, eps) == exact


@pytest.mark.parametrize(("eps", "expected"), [(0.5, [30, 56, 99]), (0.2, [191, 334, 555]), (0.1, [768, 1330, 2179])])
def test_a_share_needs_the_same_dimension_for_any_number_of_rows(eps, expected):
    for n_samples, confidence in ((10, 0.99), (10**9, 0.5)):
        assert [min_dim(n_samples, eps, share=q, confidence=confidence) for q in (0.05, 0.01, 0.001)] == expected


@given(st.integers(2, 10**12), st.floats(0.02, 0.9), st.floats(0.5, 0.999999))
def test_the_exact_rule_is_the_least_dimension_that_meets_the_bound(n_samples, eps, confidence):
    def failure(D):
        return n_samples * (n_samples - 1) / 2 * (stats.chi2.cdf(D * (1 - eps), D) + stats.chi2.sf(D * (1 + eps), D))

    D = min_dim(n_samples, eps, confidence=confidence)
    assert failure(D) <= 1 - confidence and (D == 1 or failure(D - 1) > 1 - confidence)


def test_one_row_has_no_distances_to_keep():
    assert min_dim(1) == min_dim(1, rule="dasgupta-gupta") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_samples": 0}, "n_samples must be between 1"),
        ({"n_samples": 1.5}, "n_samples must be an integer"),
        ({"eps": 1}, "eps must be"),
        ({"eps": float("nan")}, "eps must be"),
        ({"eps": 1e-200}, "eps must be at least"),
        ({"rule": "best"}, "rule must be one of"),
        ({"confidence": 1}, "confidence must be"),
        ({"share": 0}, "share must be"),
        ({"rule": "dasgupta-gupta", "share": 0.1}, "has no share"),
    ],
)
def test_min_dim_refuses(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        min_dim(**{"n_samples": 10} | arguments)


@pytest.mark.parametrize(("n_samples", "eps", "nonzeros"), [(1000, 0.2, 30), (10**4, 0.1, 90), (10**6, 0.1, 140)])
def test_auto_raises_nonzeros_to_what_one_hot_rows_need(n_samples, eps, nonzeros):
    X = scipy.sparse.csr_array((n_samples, 10**6))
    for given_count, expected in (("auto", nonzeros), (8, nonzeros), (2 * nonzeros, 2 * nonzeros)):
        model = RandomProjection("auto", eps=eps, nonzeros=given_count).fit(X)
        assert (model.n_components_, model.nonzeros_) == (min_dim(n_samples, eps), expected)


def worst_error_on_one_hot_rows(model):
    Y = model.fit_transform(scipy.sparse.eye_array(1000, 10**4, format="csr"))
    products = Y @ Y.T
    lengths = products.diagonal()
    return abs((lengths[:, None] + lengths - 2 * products) / 2 - 1)[np.triu_indices(1000, 1)].max()


@pytest.mark.parametrize("options", [{}, {"kind": "gaussian"}, {"kind": "signs"}, {"kind": "signs", "density": 1 / 3}])
def test_auto_keeps_every_pair_of_one_hot_rows(options):
    assert worst_error_on_one_hot_rows(RandomProjection("auto", eps=0.2, random_state=0, **options)) <= 0.2 + 1e-12


def test_eight_nonzeros_would_not():
    assert worst_error_on_one_hot_rows(RandomProjection(1700, nonzeros=8, random_state=0)) > 0.24


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1000, 1700), {"eps": 0.2}, "needs 1,700 dimensions.*Raise eps.*= 334 keeps 99%"),
        ((1, 10**6), {}, "1 sample"),
        ((10, 10**6), {"kind": "signs", "density": "auto"}, 'no rule.*kind="sparse"'),
        ((10, 10**6), {"kind": "signs", "density": 0.33}, "no rule"),
    ],
)
def test_auto_refuses_with_advice(shape, options, message):
    with pytest.raises(ValueError, match=message):
        RandomProjection("auto", **options).fit(scipy.sparse.csr_array(shape))


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, scipy.sparse.csr_array, scipy.sparse.coo_array])
def test_distortion_measures_every_pair_of_a_small_matrix(B, storage):
    X = B[:40]
    Y = X @ np.random.default_rng(0).standard_normal((50, 7))
    result = distortion(storage(X), Y)
    assert sorted(map(tuple, result.pairs)) == list(zip(*np.triu_indices(40, 1), strict=True))
    expected = squareform(pdist(Y, "sqeuclidean") / pdist(X, "sqeuclidean"))[*result.pairs.T]
    assert_allclose(result.ratios, expected, rtol=1e-12)
    assert result.share_outside(3) == np.mean(abs(expected - 1) > 3)


def test_distortion_of_unsorted_rows(B):
    order = np.random.default_rng(0).permutation(50).astype(np.int32)
    tidy = scipy.sparse.csr_array(B[:40])
    X = scipy.sparse.csr_array((tidy.data, order[tidy.indices], tidy.indptr), shape=tidy.shape)
    for stored in (X, dimfold.from_blocks(lambda: iter([X]))):
        assert_allclose(distortion(stored, 2 * B[:40]).ratios, 4, rtol=1e-12)
        assert_allclose(distortion(B[:40], stored).ratios, 1, rtol=1e-12)
    assert (X.indices == order[tidy.indices]).all()


def test_distortion_draws_distinct_pairs_and_reruns_agree(B):
    pairs = distortion(B, B, n_pairs=5000).pairs
    assert len(np.unique(pairs, axis=0)) == len(pairs) > 4990 and (pairs[:, 0] < pairs[:, 1]).all()
    assert_array_equal(distortion(B, B, n_pairs=5000).pairs, pairs)
    assert not np.array_equal(distortion(B, B, n_pairs=5000, rng=1).pairs[:10], pairs[:10])


def test_distortion_of_sources_equals_that_in_memory(B):
    X, Y = scipy.sparse.csr_array(np.tile(B, (1, 40))), B[:, :20].round().astype(np.int8)
    source = dimfold.from_blocks(lambda: (X[first : first + 30] for first in range(0, 200, 30)))
    streamed = distortion(source, Y, n_pairs=300, max_memory="1MB")
    assert_allclose(streamed.ratios, distortion(X, Y.astype(float), n_pairs=300).ratios, rtol=1e-12)


@pytest.mark.parametrize("factor", [1e-300, 1e-150, 1e160, 1e307])
def test_distortion_at_extreme_scales(B, factor):
    assert_allclose(distortion(scipy.sparse.csr_array(B * factor), B * (2 * factor)).ratios, 4, rtol=1e-12)


def test_distortion_beside_a_huge_mean_and_with_equal_rows():
    X = np.array([[1e12, 0], [1e12, 0], [1e12 + 1, 0]])
    result = distortion(X, X[:, :1] * 2)
    assert (result.ratios.tolist(), result.n_equal) == ([4, 4], 1)
    assert "1 pairs of equal rows" in str(result) and "mean 4.000" in str(result)


def test_distortion_shows_when_the_dimension_is_far_too_small(pbmc):
    small, large = (distortion(pbmc, RandomProjection(D, random_state=0).fit_transform(pbmc)) for D in (4, 1330))
    assert small.share_outside(0.1) > 0.8 and large.share_outside(0.1) < 0.03


def test_distortion_refuses(B):
    with pytest.raises(ValueError, match="X has 200 rows, but Y has 10"):
        distortion(B, B[:10])
    with pytest.raises(ValueError, match="1 sample"):
        distortion(B[:1], B[:1])
    with pytest.raises(ValueError, match="rows of X are equal"):
        distortion(np.ones((5, 3)), np.ones((5, 2)))
    with pytest.raises(ValueError, match="Y contains NaN"):
        distortion(B, B * np.nan)
