"""The covariance of rows that arrive in batches."""

import math
from typing import NamedTuple

import numpy as np

from dimfold._kernels.job import Job
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.statistics import Moments, column_moments
from dimfold._operators.matrix import MatrixOperator
from dimfold._operators.standardised import LARGEST_CENTRE_IN_SQUARES, Standardisation, safe_norm, unit_for
from dimfold._spectral import covariance
from dimfold._spectral.problems import Gram
from dimfold._spectral.restarts import Goal
from dimfold._spectral.signs import fix_signs
from dimfold._spectral.singular import Triplets
from dimfold._spectral.solver import solve_formed


class RunningCovariance(NamedTuple):
    """Sums about the mean, kept as spreads and correlations so that they neither cancel nor overflow."""

    n_rows: int
    moments: Moments
    correlation: np.ndarray

    @classmethod
    def empty(cls, n: int, job: Job) -> "RunningCovariance":
        job.require(3 * 8 * n * n, f"The covariance of {n:,} columns")
        return cls(0, Moments(np.zeros(n), np.zeros(n), np.zeros(n, np.int64)), np.zeros((n, n)))

    def including(self, batch: Matrix) -> "RunningCovariance":
        """A new total, by Chan's formula: both parts about their own means, plus a term for the gap between those."""
        old, new, n_new = self.moments, column_moments(batch), batch.shape[0]
        n_rows = self.n_rows + n_new
        gap = (new.mean - old.mean) * math.sqrt(self.n_rows * n_new / n_rows)
        mean = old.mean + (new.mean - old.mean) * (n_new / n_rows)
        spread = np.hypot(np.hypot(old.spread, new.spread), gap)
        scale = np.where(spread > 0, spread, 1.0)
        with batch.job.holding(self.correlation.nbytes, "The running covariance"):
            standardisation = Standardisation.of(new, n_new, new.mean, scale, LARGEST_CENTRE_IN_SQUARES)
            correlation = covariance.gram_matrix(batch, standardisation)
        correlation /= standardisation.unit
        correlation /= standardisation.unit
        kept, gap = old.spread / scale, gap / scale
        for first in range(0, len(scale), 64):  # in strips, to need no further N x N array
            rows = slice(first, first + 64)
            correlation[rows] += self.correlation[rows] * np.outer(kept[rows], kept) + np.outer(gap[rows], gap)
        return RunningCovariance(n_rows, Moments(mean, spread, old.n_nonzero + new.n_nonzero), correlation)

    def triplets(self, scale: np.ndarray | None, goal: Goal, share: float | None) -> Triplets:
        """Of the centred rows divided by ``scale``. With the rows gone, values lost to rounding are taken for zero."""
        goal.job.use_blas()
        norms = self.moments.scaled_spread(scale)
        unit = unit_for(safe_norm(norms))
        norms = norms * unit
        goal.enough = share and share * float(norms @ norms)
        G = self.correlation * norms
        G *= norms[:, None]
        pairs = solve_formed(Gram(MatrixOperator(InMemory(G, goal.job)), goal, 0.0, wants_left=False), G)
        pairs = pairs.take(slice(self.n_rows))
        # Rounding follows the columns as they were summed: with their means, unless those were too large to leave in.
        spread, from_mean = self.moments.spread, np.abs(self.moments.mean) * math.sqrt(self.n_rows)
        summed = norms * np.minimum(np.hypot(1, from_mean / np.where(spread > 0, spread, 1)), LARGEST_CENTRE_IN_SQUARES)
        noise = covariance.likely_rounding(self.n_rows) * float(summed @ summed)
        values = np.sqrt(np.where(pairs.values > noise, pairs.values, 0))
        residuals = (pairs.residuals + noise) / np.where(values > 0, values, math.sqrt(noise) or 1)
        fix_signs(pairs.vectors[0])
        return Triplets(values / unit, residuals / unit, pairs.vectors[0], None, None, converged=True, is_dense=True)
