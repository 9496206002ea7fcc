"""A check of the model's noise variance against entries that rows do not get to see.

The model gives every column the same noise. Where some are far quieter than others, as the border pixels of images
are, and components are plenty, the noise variance sinks to theirs. The components are still good, but a row's scores
then follow its observed entries too closely. A stronger prior on the scores mends that.
"""

import math

import numpy as np

from dimfold._incomplete import fold_in
from dimfold._incomplete.centring import Observations
from dimfold._incomplete.iteration import Columns
from dimfold._incomplete.predict import dot_pairs, split_entries
from dimfold._matrix.blocks import SparseBlock
from dimfold._matrix.gathering import gathered

_SAMPLE_ENTRIES = 25_000
_FACTOR = 3
# In standard errors, how much a stronger prior must help.
_SIGNIFICANCE = 2.5


def _sample(observations: Observations) -> SparseBlock:
    """Evenly spaced rows."""
    matrix = observations.matrix
    stride = math.ceil(matrix.n_entries / _SAMPLE_ENTRIES)
    sample = gathered(matrix, np.arange(0, matrix.shape[0], stride))
    assert isinstance(sample, SparseBlock)
    return sample


def calibrated_ridge(observations: Observations, columns: Columns) -> np.ndarray:
    """The columns were fitted to the hidden entries too, which speaks for the weaker prior. So this errs toward it."""
    shown, (rows, places, values) = split_entries(_sample(observations), 0)
    factors = fold_in.column_factors(columns.means, columns.variances)

    def squared_errors(ridge: np.ndarray) -> np.ndarray:
        return (values - dot_pairs(fold_in.fold_in(factors, ridge, shown), columns.means, rows, places)) ** 2

    ridge = columns.weights.rows
    first = best = squared_errors(ridge)
    while (errors := squared_errors(_FACTOR * ridge)).sum() < (1 - 1e-6) * best.sum():
        ridge, best = _FACTOR * ridge, errors
    gains = first - best
    return ridge if gains.sum() > _SIGNIFICANCE * math.sqrt(gains @ gains) else columns.weights.rows
