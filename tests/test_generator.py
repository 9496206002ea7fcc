"""R is a stored format: its bits, and the quality of its randomness."""

import json
import math
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import plain_generator as plain
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import stats

from dimfold import RandomProjection

KNOWN = json.loads((Path(__file__).parents[1] / "docs" / "generator.json").read_text())
WIDEST = 2**63 - 1
KINDS = {
    "sparse": {"nonzeros": 16},
    "sparse-wide": {"nonzeros": 2},
    "gaussian": {"kind": "gaussian"},
    "rademacher": {"kind": "signs"},
    "achlioptas": {"kind": "signs", "density": 1 / 3},
    "thin": {"kind": "signs", "density": 0.1},
}
PATTERNS = {
    "consecutive": np.arange(4096),
    "multiples of 2^10": np.arange(4096) << 10,
    "multiples of 2^32": np.arange(4096) << 32,
    "multiples of 2^50": np.arange(4096) << 50,
    "above 2^32": np.arange(4096) + 2**32 - 100,
}


def projection(n_components, seed=0, n_features=WIDEST, **options):
    return RandomProjection(n_components, n_features=n_features, random_state=seed, **options)


def nonzeros_of(row):
    return {int(column): float(row[column]) for column in np.flatnonzero(row)}


def parameters(item):
    chosen = {name: item[name] for name in ("kind", "n_components", "nonzeros", "density") if name in item}
    return chosen | {"seed": int(item["seed"]), "n_features": int(item["n_features"])}


def assert_known_row(item, row):
    assert [[column, struct.pack(">d", row[column]).hex()] for column, _ in item["entries"]] == item["entries"]
    assert not item["complete"] or len(row) == len(item["entries"])


def test_splitmix_gives_its_published_outputs():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [plain.splitmix(1234567, i) for i in range(3)] == expected


def test_the_page_gives_the_known_answers():
    for item in KNOWN["words"]:
        key = plain.key_of(int(item["seed"]), int(item["feature"]))
        assert (str(key), [plain.word(key, i) for i in range(4)]) == (item["key"], item["words"])
    for item in KNOWN["rows"]:
        assert_known_row(item, plain.row(int(item["feature"]), **parameters(item)))


def test_the_kernels_give_the_known_answers():
    for item in KNOWN["rows"]:
        assert_known_row(item, nonzeros_of(projection(**parameters(item)).rows([int(item["feature"])])[0]))


def test_the_auto_values_are_the_known_ones():
    for item in KNOWN["nonzeros"]:
        assert projection(item["n_components"]).nonzeros_ == item["nonzeros"]
    for item in KNOWN["n_components"]:
        if item["n_samples"] <= 10**6:
            X = scipy.sparse.csr_array((item["n_samples"], 10**6))
            model = RandomProjection("auto", eps=item["eps"]).fit(X)
            assert (model.n_components_, model.nonzeros_) == (item["n_components"], item["nonzeros"])


@pytest.mark.parametrize("kind", ["sparse", "gaussian", "signs"])
@given(data=st.data(), seed=st.integers(0, 2**64 - 1), feature=st.integers(0, WIDEST - 1))
def test_the_kernels_follow_the_page(kind, data, seed, feature):
    options = {
        "kind": kind,
        "seed": seed,
        "n_components": data.draw(st.integers(1, 20_000 if kind == "sparse" else 1200)),
    }
    if kind == "sparse":
        options["nonzeros"] = data.draw(st.integers(1, min(300, options["n_components"])))
    if kind == "signs":
        options["density"] = data.draw(st.sampled_from([1.0, 1 / 8]) | st.floats(1e-4, 1 / 8) | st.floats(1 / 8, 1))
    expected = {column: value for column, value in plain.row(feature, **options).items() if value}
    assert nonzeros_of(projection(**options).rows([feature])[0]) == expected


def test_rows_that_a_low_density_leaves_empty_are_those_of_the_page():
    options = {"kind": "signs", "seed": 3, "n_components": 50, "density": 0.01}
    rows = projection(**options).rows(np.arange(20_000))
    assert [nonzeros_of(row) for row in rows] == [plain.row(feature, **options) for feature in range(20_000)]


BITS_OF_EACH_KIND = """
import hashlib, numpy as np, dimfold
digest = hashlib.sha256()
for options in ({}, {"nonzeros": 2}, {"kind": "gaussian"}, {"kind": "unit"}, {"kind": "signs"},
                {"kind": "signs", "density": 1 / 3}, {"kind": "signs", "density": 0.02}):
    digest.update(dimfold.RandomProjection(700, n_features=20_000, random_state=7, **options).rows(range(999)))
"""


def test_a_generic_cpu_gives_the_same_bits():
    """It has no fused multiply-add, and vectors of 128 bits."""
    here = {}
    exec(BITS_OF_EACH_KIND, here)
    script = BITS_OF_EACH_KIND + "import numba; print(numba.config.CPU_NAME, digest.hexdigest())"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    there = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert there.stdout.split() == ["generic", here["digest"].hexdigest()]


def test_the_polynomials_are_as_accurate_as_the_page_says():
    for x in np.concatenate([np.linspace(0.01, 1, 3000)[:-1], 2.0 ** -np.linspace(1, 53, 500)]):
        assert plain.G(x) == pytest.approx(-2 * math.log(x), rel=1e-5)
    key, n = plain.key_of(0, 0), 20_000
    t, a = (np.array([plain.signed(plain.word(key, 2 * j + i) | (1 - i)) / 2**31 for j in range(n)]) for i in (0, 1))
    r = np.sign(t) * np.sqrt(-2 * np.log(abs(t)))
    g = projection(2 * n, kind="gaussian").rows([0])[0] * np.sqrt(2 * n)
    assert (abs(g[::2] + 1j * g[1::2] - r * np.exp(0.5j * np.pi * a)) <= 2e-5 * abs(r)).all()


def test_gaussian_moments_and_tails():
    g = projection(1024, kind="gaussian").rows(np.arange(8192)).ravel() * 32
    power = np.ones_like(g)
    for order in range(1, 7):
        power *= g
        mean, variance = stats.norm.moment(order), stats.norm.moment(2 * order) - stats.norm.moment(order) ** 2
        assert abs(power.mean() - mean) < 4 * np.sqrt(variance / g.size)
    for limit in (2, 3, 4, 4.5, 5):
        for tail in (g > limit, g < -limit):
            assert stats.binomtest(int(tail.sum()), g.size, stats.norm.sf(limit)).pvalue > 1e-4
    counts, edges = np.histogram(g, 400, (-4, 4))
    shares = np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(counts, shares / shares.sum() * counts.sum()).pvalue > 1e-4


@pytest.mark.parametrize(("n_components", "density"), [(100, 0.9), (100, 1 / 3), (100, 0.124), (1000, 0.001)])
def test_signs_have_their_density_in_every_column_and_binomial_rows(n_components, density):
    n = 2_000_000 // n_components * 5
    R = projection(n_components, kind="signs", density=density).rows(np.arange(n))
    for sign in (R > 0, R < 0):
        z = (sign.sum(axis=0) - n * density / 2) / np.sqrt(n * density / 2 * (1 - density / 2))
        assert abs(z.mean()) < 4 / np.sqrt(n_components) and abs(z.std() - 1) < 3 / np.sqrt(n_components)
    assert np.count_nonzero(R, axis=1).var() == pytest.approx(n_components * density * (1 - density), rel=0.07)


@pytest.mark.parametrize(("n_components", "nonzeros"), [(100, 8), (509, 2), (600, 2), (257, 1)])
def test_sparse_rows_have_one_uniform_sign_in_each_block(n_components, nonzeros):
    n = 20_000
    R = projection(n_components, nonzeros=nonzeros).rows(np.arange(n))
    for block in np.array_split(R, nonzeros, axis=1):
        assert_array_equal(np.count_nonzero(block, axis=1), 1)
        assert stats.chisquare(np.concatenate([(block > 0).sum(axis=0), (block < 0).sum(axis=0)])).pvalue > 1e-4


def assert_uncorrelated(a, b):
    """The products of matching entries, and of their centred squares, average to zero."""
    for x, y in ((a, b), (a**2 - np.mean(a**2), b**2 - np.mean(b**2))):
        if x.any():
            assert abs(np.mean(x * y)) < 5 * x.std() * y.std() / np.sqrt(x.size)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("kind", KINDS)
def test_features_columns_and_neighbouring_seeds_are_independent(kind, pattern):
    n_components = 1024 if kind == "sparse-wide" else 256
    features = PATTERNS[pattern][: 2**19 // n_components]
    R, next_seed = (projection(n_components, seed, **KINDS[kind]).rows(features) for seed in (0, 1))
    for lag in (1, 2, 64):
        assert_uncorrelated(R[lag:], R[:-lag])
    assert_uncorrelated(R, next_seed)
    assert_uncorrelated(R[1:], next_seed[:-1])
    assert_uncorrelated(R[:-1], next_seed[1:])
    # Over all pairs of columns, and then of features, the inner products have the spread of independent entries.
    for M in (R, R[:256].T):
        if kind != "sparse-wide":
            products, expected = M.T @ M, (M**2).T @ M**2
            pairs = np.triu_indices(len(products), 1)
            assert (products[pairs] ** 2).sum() / expected[pairs].sum() == pytest.approx(1, abs=0.05)


def test_the_blocks_of_one_feature_are_independent():
    """Two blocks share each word."""
    R = projection(64, nonzeros=8).rows(np.arange(100_000)).reshape(-1, 8, 8)
    outcomes = abs(R).argmax(axis=2) + 8 * (R.sum(axis=2) < 0)
    for a in range(8):
        for b in range(a):
            assert stats.chisquare(np.bincount(16 * outcomes[:, a] + outcomes[:, b], minlength=256)).pvalue > 1e-5


def test_the_two_entries_of_a_gaussian_pair_are_independent():
    cells = np.searchsorted(
        stats.norm.ppf(np.arange(1, 32) / 32), projection(256, kind="gaussian").rows(range(4000)) * 16
    )
    for lag in (1, 2):
        assert stats.chisquare(np.bincount((32 * cells[:, :-lag] + cells[:, lag:]).ravel())).pvalue > 1e-4
