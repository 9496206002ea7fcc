"""The problem of ``eigh`` on a matrix in memory, whose entries it can use directly."""

from dataclasses import replace
from functools import partial

import numpy as np

from dimfold._matrix.blocks import SparseBlock
from dimfold._operators import quartets
from dimfold._operators.base import Operator
from dimfold._operators.products import STEP_WIDTHS
from dimfold._operators.recurrence import ONE_PRODUCT, Steps, by_products
from dimfold._spectral.factorisations import Factorisation, Lanczos
from dimfold._spectral.planning import Plan
from dimfold._spectral.problems import Hermitian
from dimfold._spectral.restarts import Goal


class SparseHermitian(Hermitian):
    """If the rows are short and there is room, the steps multiply a copy in quartets. Verifying uses the original."""

    def __init__(self, operator: Operator, goal: Goal, norm: float, rows: SparseBlock) -> None:
        super().__init__(operator, goal, norm)
        self._rows = rows

    def _new_plan(self, dtype: np.dtype | None) -> Plan:
        plan = super()._new_plan(dtype)
        n_bytes = quartets.bytes_needed(self._rows, plan.dtype)
        if n_bytes is None or not self.goal.job.fits(2 * (plan.n_bytes + n_bytes)):
            return plan
        return replace(plan, n_bytes=plan.n_bytes + n_bytes, has_quartets=True)

    def factorisation(self, plan: Plan) -> Factorisation:
        if not plan.has_quartets:
            return super().factorisation(plan)
        goal, product = self.goal, self.product
        copy = quartets.Quartets(self._rows, plan.dtype, goal.job)

        def recur(block: np.ndarray, steps: Steps) -> np.ndarray:
            if block.shape[1] not in STEP_WIDTHS:
                return by_products(product, goal.job, block, steps)
            goal.n_products += len(steps) * block.shape[1]
            return copy.recur(block, steps)

        return Lanczos(self._basis(plan), partial(recur, steps=ONE_PRODUCT), recur=recur)


class DenseHermitian(Hermitian):
    is_formed = True

    def __init__(self, operator: Operator, goal: Goal, norm: float, rows: np.ndarray) -> None:
        super().__init__(operator, goal, norm)
        self._rows = rows
        # Dense products are priced against BLAS's peak. Their rival here, the eigensystem, is priced as measured.
        self.work = replace(self.work, product_cost=lambda width: 2 * operator.cost(width))

    def dense(self) -> np.ndarray:
        return np.array(self._rows, self.operator.dtype, order="C")

    def dense_cost(self) -> float:
        return self._rows.size * self.operator.dtype.itemsize / 4


def hermitian_problem(operator: Operator, goal: Goal, norm: float) -> Hermitian:
    rows = operator.rows_in_memory()
    if isinstance(rows, SparseBlock):
        return SparseHermitian(operator, goal, norm, rows)
    return Hermitian(operator, goal, norm) if rows is None else DenseHermitian(operator, goal, norm, rows)
