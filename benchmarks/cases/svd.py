"""``svd`` against SciPy's ``svds``, and ``eigh`` against its ``eigsh``."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.case import Case, Target, speedup
from benchmarks.decompositions import TOL, eigh_error, our_eigh, our_svd, scipy_eigsh, scipy_svds, svd_error

LARGE, SMALL = speedup(2, 3), speedup(1, 3)


@cache
def known_values(workload: str, function: str) -> np.ndarray:
    """The leading or all values of a small workload, in decreasing order."""
    if workload == "wrld":  # too large for LAPACK; its top singular value is 1, and has 58 copies
        return np.ones(58)
    dense = workloads.load(workload).toarray()
    return np.linalg.svd(dense, compute_uv=False) if function == "svd" else np.linalg.eigvalsh(dense)[::-1]


def with_missed_values(error: Callable[..., float], workload: str, function: str, which: str) -> Callable[..., float]:
    """Residuals cannot show that a value was skipped, so on a small matrix the values are compared as well."""

    def larger_error(A: Any, result: Any) -> float:
        found = np.sort(tuple(result)[function == "svd"].real)[::-1]
        known = known_values(workload, function)
        expected = known[: len(found)] if which == "largest" else known[-len(found) :]
        return max(error(A, result), np.max(abs(found / expected - 1)))

    return larger_error


def case(function: str, workload: str, k: int, target: Target, which: str = "largest") -> Case:
    if function == "svd":
        ours, error = our_svd(k, which), svd_error
        peers = {solver.upper(): scipy_svds(k, solver, which) for solver in ("propack", "arpack")}
    else:
        ours, error, peers = our_eigh(k, which), eigh_error, {"ARPACK": scipy_eigsh(k, which)}
    return Case(
        f"{function}/{workload}" + "-smallest" * (which == "smallest"),
        f"`{function}` of `{workload}`, {k} {which}",
        load=partial(workloads.load, workload),
        ours=ours,
        peers=peers,
        error=error if target is LARGE else with_missed_values(error, workload, function, which),
        max_error=1.001 * TOL,
        targets=[target],
    )


CASES = [
    case("svd", "tall", 10, LARGE),
    case("svd", "flat", 10, LARGE),
    case("svd", "cells", 20, LARGE),
    case("svd", "text", 20, LARGE),
    case("svd", "gcide", 20, LARGE),
    case("eigh", "graph", 20, LARGE),
    case("svd", "illc1850", 6, SMALL),
    case("svd", "illc1850", 6, SMALL, "smallest"),
    case("svd", "wrld", 58, SMALL),
    case("svd", "mhd1280b", 10, SMALL),
    case("eigh", "mhd1280b", 10, SMALL),
    case("eigh", "cora", 6, SMALL),
    case("eigh", "cora", 6, SMALL, "smallest"),
]
