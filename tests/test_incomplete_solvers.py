"""The two solvers against the formulas, written out on dense arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dimfold._incomplete import em, fold_in, newton, packed
from dimfold._incomplete.centring import centred
from dimfold._incomplete.iteration import Columns, Progress
from dimfold._incomplete.observed import as_observed
from dimfold._incomplete.priors import PRIORS, Prior, Weights
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import SparseBlock


@pytest.fixture
def job():
    with Job() as job:
        yield job


def problem(job, name, k=3, share=0.7, shape=(37, 21)):
    """A prior, its centred data with NaN in the gaps, and a random state of the columns."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((shape[0], 3)) * [3, 2, 1.3] @ rng.standard_normal((3, shape[1]))
    X = np.where(rng.random(shape) < share, X + rng.normal(rng.standard_normal(shape[1]), 0.5, shape), np.nan)
    observations = centred(as_observed(X, job, 1), lambda _: 0)
    prior = Prior(name, observations, 0.2 * (name == "ridge"))
    noise, penalties = 0.01, np.r_[0, np.full(k, prior.penalty)]
    weights = Weights(
        noise,
        np.full(k + 1, noise) if prior.rows_vary else penalties,
        rng.uniform(0.5, 2, k + 1) if prior.columns_vary else penalties,
        rng.normal(0, 0.1, shape[1]),
    )
    means = rng.normal(0, 0.1, (shape[1], k + 1))
    columns = Columns(means, rng.uniform(1e-4, 1e-3, means.shape) * prior.columns_vary, weights)
    return prior, (X - np.nanmean(X, axis=0)) * observations.frame.unit, columns


def diagonal_cost(prior, X, z, b, columns):
    """The cost times the noise variance, without its constants, at the best variances of the scores."""
    known, b_variances, weights = ~np.isnan(X), columns.variances, columns.weights
    z_variances = weights.noise * prior.rows_vary / (known @ (b**2 + b_variances) + weights.rows)
    z_variances[:, 0] = 0
    spread = z_variances @ (b**2 + b_variances).T + z**2 @ b_variances.T
    error = ((X - z @ b.T) ** 2 + spread)[known].sum()
    offsets = np.column_stack([b[:, 0] - weights.targets, b[:, 1:]])
    twice = error + (weights.rows * (z**2 + z_variances))[:, 1:].sum() + (weights.columns * offsets**2).sum()
    return error, (twice - (weights.noise * np.log(z_variances[:, 1:]).sum() if prior.rows_vary else 0)) / 2


def finite_differences(function, point, step=1e-6):
    gradient = np.empty_like(point)
    for place in np.ndindex(point.shape):
        nudge = np.zeros_like(point)
        nudge[place] = step
        gradient[place] = (function(point + nudge) - function(point - nudge)) / (2 * step)
    return gradient


@pytest.mark.parametrize("k", [3, 9])
@pytest.mark.parametrize("name", PRIORS)
def test_gradients_match_finite_differences(job, name, k):
    prior, X, columns = problem(job, name, k)
    b, known = columns.means, ~np.isnan(X)
    z = np.column_stack([np.ones(len(X)), np.random.default_rng(1).standard_normal((len(X), k))])
    point = newton.evaluate(prior, columns, z.__getitem__, exponent=1)
    assert_allclose(point.summary.error, diagonal_cost(prior, X, z, b, columns)[0])

    by_b = finite_differences(lambda b: diagonal_cost(prior, X, z, b, columns)[1], b)
    assert_allclose(newton.column_derivatives(point, columns.weights)[0], -by_b, atol=1e-6)
    by_z = finite_differences(lambda z: diagonal_cost(prior, X, z, b, columns)[1], z)
    curvatures = known @ (b**2 + columns.variances) + columns.weights.rows
    assert_allclose(point.z_direction[:, 1:], (-by_z / curvatures)[:, 1:], atol=1e-6)
    for exponent in (0, 2 / 3):  # the direction is right up to its length, which the step absorbs
        direction = newton.evaluate(prior, columns, z.__getitem__, exponent).z_direction
        ratios = direction[:, 1:] / (-by_z / curvatures**exponent)[:, 1:]
        assert_allclose(ratios, ratios.mean(), rtol=1e-3)


def posterior(known, values, means, covariances, ridge, pull, noise):
    """For each row of ``values``, a Bayesian regression on the uncertain ``means``."""
    seconds = covariances + means[:, :, None] * means[:, None, :]
    inverses = np.linalg.inv(np.tensordot(known, seconds, 1) + np.diag(ridge))
    return np.einsum("icd,id->ic", inverses, np.where(known, values, 0) @ means + pull), noise * inverses


@pytest.mark.parametrize("k", [1, 3, 12])
@pytest.mark.parametrize("name", PRIORS)
def test_a_sweep_of_em_follows_the_formulas(job, name, k):
    prior, X, columns = problem(job, name, k, shape=(53, 41))
    (b, variances, weights), known = columns, ~np.isnan(X)
    H = variances[:, 1:, None] * np.eye(k)
    s, C = posterior(known, X - b[:, 0], b[:, 1:], H, weights.rows[1:], 0, weights.noise * prior.rows_vary)
    z, C = np.column_stack([np.ones(len(s)), s]), np.pad(C, ((0, 0), (1, 0), (1, 0)))
    pull = np.outer(weights.columns[0] * weights.targets, np.eye(k + 1)[0])
    b, H = posterior(known.T, X.T, z, C, weights.columns, pull, weights.noise * prior.columns_vary)
    spread = np.einsum("jc,icd,jd->ij", b, C, b) + np.einsum("ic,jcd,id->ij", z, H, z) + np.einsum("icd,jcd->ij", C, H)
    error, n = ((X - z @ b.T) ** 2 + spread)[known].sum(), known.sum()

    twice = n * (1 + np.log(2 * np.pi * error / n))
    if prior.rows_vary:
        twice += (s**2).sum() + np.einsum("icc->", C) - np.linalg.slogdet(C[:, 1:, 1:])[1].sum() - s.size
    if prior.columns_vary:
        mean = b[:, 0] + prior.observations.levels
        seconds = np.column_stack([mean - mean.mean(), b[:, 1:]]) ** 2 + np.einsum("jcc->jc", H)
        twice += len(b) * np.log(seconds.mean(axis=0)).sum() - np.linalg.slogdet(H)[1].sum()
    expected = (
        twice / (2 * n) if prior.rows_vary else (error + prior.penalty * ((s**2).sum() + (b[:, 1:] ** 2).sum())) / n
    )

    progress = Progress(prior, tol=0, max_iter=1, window=1)
    em.iterate(prior, columns, progress)
    assert_allclose(progress.costs, [expected], rtol=1e-9)


@pytest.mark.parametrize("name", PRIORS)
def test_no_sweep_of_em_raises_the_cost(job, name):
    """A rise would end the run at once, so reaching the last sweep shows that there was none."""
    prior, _, columns = problem(job, name, share=0.45)
    progress = Progress(prior, tol=0, max_iter=12, window=1)
    em.iterate(prior, columns, progress)
    assert len(progress.costs) == 12 and (np.diff(progress.costs) < 0).all()


@pytest.mark.parametrize("exponent", [None, 0, 2 / 3, 1])
def test_both_solvers_reach_pca_from_a_random_start(job, exponent):
    prior, X, columns = problem(job, None, share=1)
    progress = Progress(prior, tol=1e-13, max_iter=3000, window=10)
    fitted = (
        em.iterate(prior, columns, progress) if exponent is None else newton.iterate(prior, columns, progress, exponent)
    )
    _, values, vectors = np.linalg.svd(X, full_matrices=False)
    assert_allclose(progress.costs[-1], (values[3:] ** 2).sum() / X.size, rtol=1e-8)
    assert_allclose(fitted.means[:, 1:] @ np.linalg.pinv(fitted.means[:, 1:]), vectors[:3].T @ vectors[:3], atol=1e-4)
    assert (np.diff(progress.costs) <= 0).all()


@given(size=st.integers(1, 22), n_rows=st.integers(1, 40), seed=st.integers(0, 2**32 - 1))
def test_kernels_agree_with_numpy_at_any_size(size, n_rows, seed):
    rng = np.random.default_rng(seed)
    known, values = rng.random((n_rows, 30)) < 0.5, rng.standard_normal((n_rows, 30))
    indptr, indices = np.r_[0, known.sum(axis=1).cumsum()], np.nonzero(known)[1].astype(np.int32)
    block = SparseBlock.of(indptr, indices, values[known], 30)
    width = packed.record_width(size)
    in_vector = np.arange(width) >= packed.triangle(size)

    table, sums = rng.standard_normal((30, width)), np.full((n_rows, width), np.nan)
    packed.gather(indptr, block.indices, block.data, table, size, sums)
    assert_allclose(sums, np.where(in_vector, (known * values) @ table, known @ table), atol=1e-12)
    expected = table + np.where(in_vector, (known * values).T @ sums, known.T @ sums)
    packed.scatter(indptr, block.indices, block.data, sums, size, table)
    assert_allclose(table, expected, atol=1e-10)

    b, variances, ridge = rng.standard_normal((30, size)), rng.random((30, size)), rng.uniform(0.1, 1, size)
    s, _ = posterior(known, values - b[:, 0], b[:, 1:], variances[:, 1:, None] * np.eye(size - 1), ridge[1:], 0, 0)
    z = fold_in.fold_in(fold_in.column_factors(b, variances), ridge, block)
    assert_allclose(z, np.column_stack([known.any(axis=1), s]), atol=1e-10)
