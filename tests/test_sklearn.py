"""All five estimators inside scikit-learn."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
import sklearn.exceptions
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks, estimator_html_repr

import dimfold

ESTIMATORS = [
    dimfold.RandomProjection(2, random_state=0),
    dimfold.PCA(),
    dimfold.TruncatedSVD(),
    dimfold.IncompletePCA(),
    dimfold.SparsePCA(nonzeros=2),
]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)


@pytest.fixture
def frame(B):
    return pd.DataFrame(B[:, :6], columns=list("abcdef"), index=np.arange(200)[::-1])


@each_estimator
@pytest.mark.filterwarnings("ignore:.*does not inherit from", "ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator(estimator):
    results = estimator_checks.check_estimator(estimator, on_fail=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
    assert len(results) > 40


@each_estimator
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_global_output_transform_pandas",
        "check_global_set_output_transform_polars",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_the_checks_that_scikit_learn_keeps_for_its_own_estimators(estimator, check):
    getattr(estimator_checks, check)(type(estimator).__name__, clone(estimator))


def test_a_grid_search_in_two_processes_finds_what_one_process_finds():
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((150, 3))
    X = factors * [9, 6, 3] @ rng.standard_normal((3, 12)) + 0.1 * rng.standard_normal((150, 12))
    grid = {"pca": ESTIMATORS, "pca__n_components": [1, 3]}
    pipeline = make_pipeline(dimfold.PCA(), RidgeClassifier())
    serial, parallel = (
        GridSearchCV(pipeline, grid, cv=2, n_jobs=n_jobs, error_score="raise").fit(X, factors[:, 2] > 0)
        for n_jobs in (1, 2)
    )
    assert_array_equal(parallel.cv_results_["mean_test_score"], serial.cv_results_["mean_test_score"])
    assert parallel.best_params_["pca__n_components"] == 3
    assert parallel.best_score_ > 0.9


@each_estimator
def test_frames_pass_through_a_cloned_pipeline(estimator, frame):
    estimator = clone(estimator).set_params(n_components=2)
    name = type(estimator).__name__.lower()
    columns = make_column_transformer((estimator, list("abcde")), remainder="passthrough")
    pipeline = clone(make_pipeline(columns).set_output(transform="pandas"))
    with sklearn.config_context(enable_metadata_routing=True):
        result = pipeline.fit_transform(frame)
    assert (
        list(result)
        == list(pipeline.get_feature_names_out())
        == [f"{name}__{name}{i}" for i in (0, 1)] + ["remainder__f"]
    )
    assert result.index.equals(frame.index)
    assert_allclose(result.iloc[:, :2], clone(estimator).fit_transform(frame.to_numpy()[:, :5]), atol=1e-9)
    assert type(estimator).__name__ in estimator_html_repr(pipeline)


def test_clone_keeps_the_choice_of_output_which_outranks_the_global_one(frame):
    assert isinstance(clone(dimfold.PCA(2).set_output(transform="pandas")).fit_transform(frame), pd.DataFrame)
    with sklearn.config_context(transform_output="pandas"):
        assert isinstance(dimfold.PCA(2).set_output(transform="default").fit_transform(frame), np.ndarray)
    with pytest.raises(ValueError, match="'polars', not 'arrow'"):
        dimfold.PCA().set_output(transform="arrow")


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(dimfold.PCA()) == "PCA()"
    assert repr(dimfold.RandomProjection(8, kind="signs")) == "RandomProjection(n_components=8, kind='signs')"
    assert repr(dimfold.PCA(scale=np.ones(10_000))) == "PCA(scale=array([1., 1., ..., 1., 1.]))"


def test_set_params_changes_all_or_nothing():
    model = dimfold.PCA(2)
    with pytest.raises(ValueError, match=r"no parameter 'svd_solver'.* solver"):
        model.set_params(n_components=3, svd_solver="arpack")
    assert model.n_components == 2


@each_estimator
def test_a_failed_fit_leaves_the_old_model(estimator, frame, B):
    model = clone(estimator).fit(frame)
    expected = model.transform(frame)
    with pytest.raises(ValueError, match="out must have shape"):
        model.fit_transform(B, out=np.empty((1, 1)))
    assert_array_equal(model.transform(frame), expected)


def test_not_fitted_is_both_our_error_and_scikit_learns(B):
    with pytest.raises(sklearn.exceptions.NotFittedError) as caught:
        dimfold.PCA().transform(B)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, dimfold.NotFittedError)
    assert isinstance(copy, sklearn.exceptions.NotFittedError)
    assert "Call fit" in str(copy)


def test_scikit_learn_is_optional():
    code = """
import sys
sys.modules["sklearn"] = None
import dimfold, numpy
model = dimfold.PCA(1).set_output(transform="pandas")
try:
    model.transform(numpy.eye(3))
except dimfold.NotFittedError:
    print(model, list(model.fit_transform(numpy.eye(3))))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "PCA(n_components=1) ['pca0']\n"
