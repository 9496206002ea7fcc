"""What the two solvers share: their state, and the rule that stops them."""

from typing import NamedTuple

import numpy as np

from dimfold._incomplete.priors import Prior, Summary, Weights


class Columns(NamedTuple):
    """Where a solver starts and ends: the mean and variance of each coordinate of each b."""

    means: np.ndarray
    variances: np.ndarray
    weights: Weights


class Progress:
    """The costs of the accepted steps. A fit has converged when its last ``window`` gained less than ``tol``."""

    def __init__(self, prior: Prior, tol: float, max_iter: int, window: int) -> None:
        self._prior, self.tol, self._max_iter, self._window = prior, tol, max_iter, window
        self.costs: list[float] = []
        self._noises: list[float] = []
        self.converged = False

    def accepts(self, summary: Summary) -> bool:
        cost = self._prior.cost(summary)
        if self.costs and not cost <= self.costs[-1]:
            return False
        self.costs.append(cost)
        self._noises.append(self._prior.noise(summary))
        if len(self.costs) > self._window:
            gain = self._prior.gain(self.costs[-1 - self._window], cost)
            self.converged = gain <= self.tol
            self._prior.observations.matrix.job.report(f"iteration {len(self.costs)}, gain {gain:.1e}")
        return True

    def stop(self) -> None:
        """No step lowers the cost any more."""
        self.converged = True

    def goes_on(self) -> bool:
        return not self.converged and len(self.costs) < self._max_iter

    def trial(self) -> "Progress | None":
        """For a run from another start, if iterations remain."""
        remaining = self._max_iter - len(self.costs)
        return Progress(self._prior, self.tol, remaining, self._window) if remaining else None

    def adopts(self, trial: "Progress") -> bool:
        """If ``trial`` ended really lower, go on with its steps from where it passed this run."""
        if self._prior.gain(self.costs[-1], trial.costs[-1]) <= self.tol:
            return False
        self.costs += [cost for cost in trial.costs if cost < self.costs[-1]]
        self.converged = trial.converged
        return True

    @property
    def noise_has_settled(self) -> bool:
        """Until then a weak component may be hidden under the misfit of the strong ones, and must not be dropped."""
        return len(self._noises) > self._window and self._noises[-1] > 0.97 * self._noises[-1 - self._window]
