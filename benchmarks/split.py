"""Where the time of each PCA workload goes: python -m benchmarks.split [WORKLOAD ...]"""

import contextlib
import pkgutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

import dimfold
from benchmarks import workloads
from benchmarks.cases.pca import N_COMPONENTS

# Time goes to the outermost of these that is running.
PARTS = {
    "Checks, statistics, transposing": [
        "_estimators.pca.PCA._read",
        "_estimators.pca.column_moments",
        "_spectral.subject.transposed",
    ],
    "Products": ["_operators.base.Centred.gram", "_operators.base.Adjoint.gram", "_spectral.covariance.gram_matrix"],
    "Orthogonalising": [f"_spectral.basis.Basis.{name}" for name in ("append", "recombine", "combinations")],
    "Small eigenproblems": ["_spectral.factorisations.Lanczos.ritz", "_spectral.factorisations.Ritz.mixtures"],
    "Verifying": ["_spectral.problems.Gram.verify"],
    "Output": ["_estimators.pca.PCA._transform", "_estimators.pca.PCA._set_model", "_spectral.singular.fix_signs"],
}


@contextlib.contextmanager
def wrapped(wrappers: Mapping[str, Callable[[Any], Any]]) -> Iterator[None]:
    """Replace each function, named from within dimfold, by ``wrapper(function)``."""
    with contextlib.ExitStack() as patches:
        for name, wrapper in wrappers.items():
            patches.enter_context(mock.patch(f"dimfold.{name}", wrapper(pkgutil.resolve_name(f"dimfold.{name}"))))
        yield


def split(X: Any, k: int) -> Counter[str]:
    seconds: Counter[str] = Counter()
    running: list[str] = []

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            running.append(part)
            start = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                running.pop()
                seconds[part] += 0 if running else time.perf_counter() - start

        return call

    with wrapped({name: partial(timed, part) for part, names in PARTS.items() for name in names}):
        start = time.perf_counter()
        dimfold.PCA(k).fit_transform(X)
        total = time.perf_counter() - start
    seconds.update({"Python": total - seconds.total(), "All": total})
    return seconds


if __name__ == "__main__":
    columns = [*PARTS, "Python", "All"]
    print(f"| Workload | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for workload in sys.argv[1:] or N_COMPONENTS:
        X = workloads.load(workload)
        best = min((split(X, N_COMPONENTS[workload]) for _ in range(4)), key=lambda seconds: seconds["All"])
        print(f"| `{workload}` | {' | '.join(f'{1000 * best[column]:,.0f}' for column in columns)} |", flush=True)
