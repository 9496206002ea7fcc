"""``benchmarks.limits`` wraps internal functions, so it must keep up with them. No time is asserted."""

import importlib
import math
from pathlib import Path

import pytest
import scipy.sparse

import dimfold


@pytest.fixture
def Work(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    for name, size in {"N_STEPS": 1000, "N_BYTES": 2**20, "N_ENTRIES": 4000}.items():
        monkeypatch.setattr(f"benchmarks.machine.{name}", size)
    return importlib.import_module("benchmarks.limits.work").Work


@pytest.fixture
def X():
    return scipy.sparse.random_array((300, 100), density=0.1, format="csr", rng=0)


def test_every_pass_of_a_fit_is_counted(Work, X):
    work = Work(X)
    model = work.count(lambda: dimfold.PCA(4, solver="lanczos").fit(X))
    assert work.passes("Statistics") + work.passes("Products") == model.n_passes_
    assert all(0 < limits.total() < math.inf for limits in work.least(1).values())


def test_a_projection_counts_a_multiply_add_for_each_entry_and_component(Work, X):
    work = Work(X)
    work.count(lambda: dimfold.RandomProjection(64, kind="signs", random_state=0).fit_transform(X))
    assert sum(step.multiply_adds for step in work.steps) == 64 * X.nnz


def test_a_cold_start_counts_what_it_compiles(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks.case import Case, Script
    from benchmarks.limits.rows import of_compiling

    script = Script("all_finite(np.ones(3))", "import numpy as np; from dimfold._matrix.checks import all_finite", True)
    assert of_compiling(Case("", "", script)).note == "1 kernels"
