"""What the priors mean: their cost, their best variances, and the basis in which they cost least.

=======  =====================  =======================================  =================
prior    on a row's scores s    on a column's mean m and loadings a      has a variance
=======  =====================  =======================================  =================
None     none                   none                                     nothing
ridge    penalty * s's          penalty * a'a                            nothing
ppca     N(0, I)                none                                     s
bayes    N(0, I)                N(centre, w[0]) and N(0, diag(w[1:]))    s, m and a
=======  =====================  =======================================  =================
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dimfold._incomplete.centring import Observations

PRIORS = (None, "ridge", "ppca", "bayes")
# Sums of squares are differences of larger numbers, so smaller shares of the data's variance are rounding error.
_RESOLUTION = 1e-14
# Under "bayes", a component is switched off once the means of its loadings hold less of their second moment than this.
_LEAST_EVIDENCE = 0.02


class Summary(NamedTuple):
    """All that the priors need to know of a fit. Expectations are over its posterior."""

    error: float
    """The expected sum of squared residuals."""
    rows: np.ndarray
    """The sum of ``E[z z']``."""
    columns: np.ndarray
    """The sum of ``E[b b']``."""
    means: np.ndarray
    """``E[b]`` of each column."""
    log_volume: float
    """The sum of ``ln det`` of every posterior covariance."""


class Weights(NamedTuple):
    """The priors as the normal equations see them: precisions times the noise variance."""

    noise: float
    rows: np.ndarray
    columns: np.ndarray
    targets: np.ndarray
    """Where each column's m is drawn to."""


class Realignment(NamedTuple):
    """A change of basis, ``z -> rows @ z`` and ``b -> columns @ b``, which leaves every ``z @ b`` as it is."""

    rows: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True)
class Prior:
    name: str | None
    observations: Observations
    penalty: float = 0.0

    @property
    def rows_vary(self) -> bool:
        return self.name in ("ppca", "bayes")

    @property
    def columns_vary(self) -> bool:
        return self.name == "bayes"

    @property
    def _least_variance(self) -> float:
        return _RESOLUTION * (self.observations.variance or 1)

    def noise(self, summary: Summary) -> float:
        return max(summary.error / self.observations.counts.sum(), self._least_variance)

    def _targets(self, means: np.ndarray) -> np.ndarray:
        levels = self.observations.levels
        return (levels + means[:, 0]).mean() - levels

    def _about_targets(self, summary: Summary) -> np.ndarray:
        """``summary.columns`` with each m measured from its target."""
        targets, moments = self._targets(summary.means), summary.columns.copy()
        moments[0] -= targets @ summary.means
        moments[:, 0] -= targets @ summary.means
        moments[0, 0] += targets @ targets
        return moments

    def _variances(self, moments: np.ndarray) -> np.ndarray:
        return np.maximum(moments.diagonal() / len(self.observations.counts), 1e-6 * self._least_variance)

    def weights(self, summary: Summary, realignment: Realignment | None = None) -> Weights:
        """The best for the fit that ``summary`` describes, after ``realignment``."""
        if realignment is not None:
            R = realignment.columns
            summary = summary._replace(columns=R @ summary.columns @ R.T, means=summary.means @ R.T)
        noise = self.noise(summary)
        penalties = np.full(len(summary.columns), self.penalty)
        penalties[0] = 0
        return Weights(
            noise,
            np.full_like(penalties, noise) if self.rows_vary else penalties,
            noise / self._variances(self._about_targets(summary)) if self.columns_vary else penalties,
            self._targets(summary.means),
        )

    def cost(self, summary: Summary) -> float:
        """For each observation, at the best weights: the penalised squared error, or minus the evidence bound."""
        n, n_rows = self.observations.counts.sum(), self.observations.n_rows
        n_columns, size = summary.means.shape
        scores = summary.rows[1:, 1:].trace()
        if not self.rows_vary:
            return float(self.noise(summary) + self.penalty * (scores + summary.columns[1:, 1:].trace()) / n)
        twice = n * (1 + math.log(2 * math.pi * self.noise(summary))) - summary.log_volume
        twice += scores - n_rows * (size - 1)
        if self.columns_vary:
            twice += n_columns * np.log(self._variances(self._about_targets(summary))).sum()
        return float(twice / (2 * n))

    def gain(self, before: float, after: float) -> float:
        """The fall from one cost to another, in the terms of ``tol``. A log-likelihood is relative already."""
        return before - after if self.rows_vary else (before - after) / after

    def noise_in_data_units(self, weights: Weights) -> float:
        """A fit without a posterior discounts the scores and means that it has fitted, as ``PCA`` does."""
        observations = self.observations
        n, n_fitted = observations.counts.sum(), len(observations.counts)
        n_fitted += (len(weights.rows) - 1) * (observations.n_rows - 1)
        noise = weights.noise * (1 if self.rows_vary else n / max(1, n - n_fitted))
        return np.float64(noise * (observations.variance > 0)) / observations.frame.unit / observations.frame.unit

    def costs_in_data_units(self, costs: list[float]) -> np.ndarray:
        unit = self.observations.frame.unit
        return np.array(costs) - math.log(unit) if self.rows_vary else np.array(costs) / unit / unit

    def realignment(self, summary: Summary, prune: bool) -> Realignment:
        """Centre the scores, and make both them and the loadings uncorrelated.

        The data cannot tell bases apart, so plain updates drift to the one that the priors favour over hundreds of
        sweeps. This goes there at once (parameter expansion). It drops the components that hold nothing.
        """
        n_rows, size = self.observations.n_rows, len(summary.rows)
        total, loadings = summary.rows[1:, 0], summary.columns[1:, 1:]
        shift = total / n_rows
        if self.columns_vary:  # a shift of the scores moves each m, which has a prior too
            moments = self._about_targets(summary)
            pull = moments[1:] / self._variances(moments)[0]
            shift = np.linalg.lstsq(n_rows * np.eye(size - 1) + pull[:, 1:], total - pull[:, 0])[0]
        drift = np.outer(shift, total / n_rows - shift / 2)
        spreads, axes = _principal_axes(summary.rows[1:, 1:] / n_rows - drift - drift.T)
        colouring, whitening = axes * np.sqrt(spreads), axes / np.sqrt(spreads)
        strengths, axes = _principal_axes(colouring.T @ loadings @ colouring)
        if prune and self.columns_vary:
            evidence = np.square(summary.means[:, 1:] @ (colouring @ axes)).sum(axis=0) / strengths
            axes = axes[:, evidence > _LEAST_EVIDENCE]
        balance = (n_rows / strengths) ** 0.25 if self.name == "ridge" else 1.0

        rows, columns = np.zeros((2, axes.shape[1] + 1, size))
        rows[0, 0] = columns[0, 0] = 1
        rows[1:, 1:], columns[1:, 1:] = (whitening @ axes / balance).T, (colouring @ axes * balance).T
        rows[1:, 0], columns[0, 1:] = -rows[1:, 1:] @ shift, shift
        return Realignment(rows, columns)


def _principal_axes(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues that stand above rounding error, greatest first, and their vectors."""
    values, vectors = np.linalg.eigh(moments)
    kept = np.flatnonzero(values > max(_RESOLUTION * values.max(initial=0), 1e-60))[::-1]
    return values[kept], vectors[:, kept]
