import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import dimfold
from dimfold import plot


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def legend(ax):
    entries = zip(ax.get_legend().get_texts(), ax.get_legend().legend_handles, strict=True)
    return {text.get_text(): marker.get_color() for text, marker in entries}


def test_each_point_has_the_colour_of_its_label_and_labels_stay_text(ax):
    names = np.array(["_hidden", r"$\bad{$", "10", "2"])
    Y = np.column_stack([np.arange(40), np.zeros(40), np.arange(40) % 4])
    assert plot.scores(Y, pd.Series(names[np.arange(40) % 4]), components=(0, 2), ax=ax) is ax
    assert list(legend(ax)) == [r"$\bad{$", "2", "10", "_hidden"]
    (points,) = ax.collections
    assert sorted(points.get_offsets()[:, 0]) == list(range(40))
    assert_allclose(points.get_facecolors()[:, :3], [legend(ax)[names[int(y)]] for _, y in points.get_offsets()])


def test_a_million_points_become_an_image_that_keeps_a_small_group_and_survives_an_outlier(ax):
    Y = np.random.default_rng(0).standard_normal((1_000_000, 2))
    labels = np.arange(len(Y)) < 300
    Y[labels] = Y[labels] / 100 + [7, -1]
    Y[-1] = 1e6
    plot.scores(Y, labels, ax=ax)
    (image,) = ax.images
    left, right, bottom, top = image.get_extent()
    assert right < 10
    assert ax.texts[0].get_text() == "1 outside the frame"
    pixels = image.get_array()
    for (x, y), label in (((7, -1), "True"), ((0, 0), "False")):
        pixel = pixels[int((y - bottom) / (top - bottom) * len(pixels)), int((x - left) / (right - left) * len(pixels))]
        assert_allclose(pixel[:3], legend(ax)[label])
        assert pixel[3] > 0.7


def test_measurements_get_a_colour_bar(ax, B):
    plot.scores(B, np.r_[np.nan, np.linspace(2, 5, 199)], ax=ax)
    assert ax.get_legend() is None
    assert ax.figure.axes[1].get_ylim() == (2, 5)


def test_rare_groups_share_one_entry(ax, B):
    plot.scores(B, pd.Categorical(np.minimum(np.arange(200), 29)), ax=ax)
    assert list(legend(ax))[-2:] == ["29", "12 more"]


def test_identical_points(ax):
    plot.scores(np.zeros((30_000, 2)), ax=ax)
    assert np.count_nonzero(ax.images[0].get_array()[..., 3]) == 1


def test_scree_shows_the_shares_of_variance(ax, B):
    variances = np.linalg.eigvalsh(np.cov(B.T))[::-1]
    assert plot.scree(dimfold.PCA(5).fit(B), ax=ax) is ax
    assert_allclose(ax.patches[0].get_data().values, variances[:5] / variances.sum())
    assert_allclose(ax.figure.axes[1].lines[0].get_ydata()[-1], variances[:5].sum() / variances.sum())


def test_distortion_counts_the_pairs_in_the_band(ax, B):
    for factor, share in ((1.05, "100.0%"), (1.1, "0.0%")):
        ax.clear()
        assert plot.distortion(dimfold.distortion(B, factor * B, n_pairs=50), eps=0.2, ax=ax) is ax
        assert ax.get_legend().get_texts()[0].get_text() == f"1 ± 0.2: {share} of pairs"


def test_loadings_name_the_heaviest_features(ax):
    X = pd.DataFrame(np.outer(np.arange(10.0), [1, -4, 8]), columns=["light", r"$\bad{$", "heavy"])
    assert plot.loadings(dimfold.PCA(1).fit(X), n=2, ax=ax) is ax
    assert [label.get_text() for label in ax.get_yticklabels()] == ["heavy", r"$\bad{$"]
    assert_allclose([bar.get_width() for bar in ax.patches], [8 / 9, -4 / 9])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda B: plot.scores(B[:, :1]), "at least 2 components"),
        (lambda B: plot.scores(B, [1, 2], ax=Figure().subplots()), "each of the 200 rows"),
        (lambda B: plot.scores(B, components=(0, 50)), "between 0 and 49"),
        (lambda B: plot.scores(B * np.nan), "NaN"),
        (lambda B: plot.scree(dimfold.PCA()), "fitted model"),
        (lambda B: plot.distortion(B), "dimfold.distortion"),
        (lambda B: plot.loadings(dimfold.PCA(2).fit(B), 2), "between 0 and 1"),
        (lambda B: plot.loadings(dimfold.PCA(2).fit(B), names=["a"]), "each of the 50 features"),
    ],
)
def test_bad_arguments(B, draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(B)
