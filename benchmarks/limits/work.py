"""The work that a call does, counted as it runs, and the least time that this machine needs for it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import machine
from benchmarks.limits.generating import generating_rate
from benchmarks.split import wrapped
from dimfold._kernels.threads import default_thread_count
from dimfold._matrix.blocks import SparseBlock

GATHER, SCATTER, BOTH = (True, False), (False, True), (True, True)
# malloc may serve a smaller array from pages that it has kept.
ALWAYS_NEW_BYTES = 2**25


class Step(NamedTuple):
    """Work within which reading and arithmetic may overlap."""

    part: str
    multiply_adds: float = 0
    """In float64. One in float32 counts half."""
    n_bytes: float = 0
    footprint: int = 0
    """The size of the data that ``n_bytes`` are read from, if that is more than they."""
    count: float = 0
    rate: Callable[[int], float] | None = None
    """How many of ``count`` a bare loop does in a second, on a number of threads."""

    def seconds(self, n_threads: int) -> dict[str, float]:
        return {
            "arithmetic": self.multiply_adds / machine.multiply_add_rate(n_threads),
            "reading": self.n_bytes / machine.read_rate(max(1, self.footprint, int(self.n_bytes)), n_threads),
            "bare loop": self.count / self.rate(n_threads) if self.rate else 0,
        }


def weight(dtype: np.dtype) -> float:
    """Of one multiply-add, against one in float64."""
    return dtype.itemsize / 8 * (2 if dtype.kind == "c" else 1)


def row_bytes(vectors: np.ndarray) -> int:
    return vectors.shape[1] * vectors.itemsize


class Work:
    """The steps of a call on the CSR matrix ``X``. A method that ``HOOKS`` names gets its function's arguments."""

    def __init__(self, X: Any) -> None:
        self.X, self.n_threads = X, 1
        self.steps: list[Step] = []
        self._rates: dict[tuple[Any, ...], Callable[[int], float]] = {}

    def count(self, call: Callable[[], Any]) -> Any:
        """Make the call, and return its result."""

        def counting(hook: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
            def count_and_call(*arguments: Any, **options: Any) -> Any:
                hook(self, *arguments, **options)
                return function(*arguments, **options)

            return count_and_call

        with wrapped({name: partial(counting, hook) for name, hook in HOOKS.items()}):
            return call()

    def least(self, n_threads: int) -> dict[str, Counter[str]]:
        """For each part, the seconds of its steps, by what limits them."""
        parts: dict[str, Counter[str]] = defaultdict(Counter)
        for step in self.steps:
            limit, seconds = max(step.seconds(n_threads).items(), key=lambda item: item[1])
            parts[step.part][limit] += seconds
        return parts

    def passes(self, part: str) -> float:
        return sum(step.count for step in self.steps if step.part == part) / self.X.nnz

    def _dense(self, part: str, length: int, n_read: int, n_terms: float, dtype: np.dtype) -> None:
        """Read ``n_read`` vectors, and do ``n_terms`` multiply-adds for each of their ``length`` places."""
        self.steps.append(Step(part, length * n_terms * weight(dtype), length * n_read * dtype.itemsize))

    def _sparse(self, part: str, rows: Any, access: tuple[bool, bool], n_bytes: int, dtype: Any = None) -> None:
        """Each entry of the CSR arrays ``rows`` meets a row of ``n_bytes``."""
        indptr, indices, data = rows[:3]
        n_entries, entry_bytes = int(indptr[-1] - indptr[0]), indices.itemsize + np.dtype(dtype or data.dtype).itemsize
        whole = indices if len(indices) == self.X.nnz else self.X.indices  # a block from a file lies in a buffer
        key = (whole.ctypes.data, n_bytes, access)
        rate = self._rates.setdefault(key, cache(partial(machine.entry_rate, whole, n_bytes, *access)))
        n_terms = n_entries * sum(access) * n_bytes / 8 * (2 if data.dtype.kind == "c" else 1)
        self.steps.append(Step(part, n_terms, n_entries * entry_bytes, len(indices) * entry_bytes, n_entries, rate))

    def threads(self, _: Any, tasks: list[Any]) -> None:
        self.n_threads = min(max(self.n_threads, len(tasks) + 1), default_thread_count())

    def new_result(self, _: Any, shape: tuple[int, ...], dtype: Any) -> None:
        if (n_bytes := int(np.prod(shape)) * np.dtype(dtype).itemsize) > ALWAYS_NEW_BYTES:
            self.steps.append(Step("New pages", count=n_bytes, rate=machine.new_page_rate))

    def statistics(self, *arguments: Any) -> None:
        *_, sums, block, _ = arguments
        self._sparse("Statistics", block, SCATTER, row_bytes(sums))

    def multiply(self, V: np.ndarray, *arguments: Any) -> None:
        self._sparse("Products", arguments[-2], GATHER, row_bytes(V))

    def adjoint(self, W: np.ndarray, block: SparseBlock, _: int, U: np.ndarray) -> None:
        self._sparse("Products", block, SCATTER, row_bytes(U))

    def gram(self, _: np.ndarray, bias: np.ndarray, *arguments: Any) -> None:
        self._sparse("Products", arguments[-2], BOTH, bias.nbytes)  # the rows of V may lie further apart

    def panels(self, _: np.ndarray, __: int, V: np.ndarray, *arguments: Any) -> None:
        self._sparse("Products", arguments[-2], BOTH, row_bytes(V))

    def quartets(self, _: Any, block: np.ndarray, steps: Any) -> None:
        for _ in steps:
            self._sparse(
                "Products", (self.X.indptr, self.X.indices, self.X.data), GATHER, row_bytes(block), block.dtype
            )

    def covariance(self, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, tile: np.ndarray) -> None:
        n_rows, n = tile.shape
        n_bytes = int(indptr[n_rows] - indptr[0]) * (indices.itemsize + data.itemsize)
        self.steps.append(Step("Covariance", n_rows * n * (n + 1) / 2, n_bytes, indices.nbytes + data.nbytes))

    def append(self, basis: Any, columns: np.ndarray, coupled: int = 0) -> None:
        """Inner products and a subtraction, with the coupled vectors and then with all; then Cholesky QR."""
        width = columns.shape[1]
        for n_vectors in [basis.count - coupled] * 2 + [basis.count] * 2 + [width]:
            self._dense("Orthogonalising", basis.length, n_vectors, n_vectors * width, basis.dtype)

    def combine(self, basis: Any, mixture: np.ndarray) -> None:
        self._dense("Combining vectors", basis.length, len(mixture), mixture.size, basis.dtype)

    def recombine(self, basis: Any, first: int, mixture: np.ndarray, keep_rest: bool) -> None:
        self.combine(basis, mixture)

    def ritz(self, lanczos: Any, _: Any) -> None:
        """The reduction to tridiagonal form. The few vectors that are formed later are not counted."""
        dtype = np.promote_types(lanczos.bases[0].dtype, np.float64)
        self.steps.append(Step("Small eigenproblems", 2 / 3 * lanczos.size**3 * weight(dtype)))

    def inner_products(self, _: Any, A: np.ndarray, B: np.ndarray) -> None:
        self._dense("Rayleigh-Ritz", *A.shape, A.shape[1] * B.shape[1] / (2 if A is B else 1), A.dtype)

    def rotate(self, _: Any, A: np.ndarray, Q: np.ndarray, *more: Any) -> None:
        self._dense("Rayleigh-Ritz", *A.shape, Q.size, A.dtype)
        if more and more[1] is not None:
            self.rotate(None, *more[:2])

    def gather_moments(self, *arguments: Any) -> None:
        self._sparse("Sweeps", arguments, GATHER, row_bytes(arguments[3]))

    def scatter_moments(self, *arguments: Any) -> None:
        self._sparse("Sweeps", arguments, SCATTER, row_bytes(arguments[3]))

    def solve(self, sums: np.ndarray, ridge: np.ndarray, *_: Any) -> None:
        self.steps.append(Step("Solving", len(sums) * len(ridge) ** 3 / 6 * weight(sums.dtype)))

    def fold_in(self, indptr: np.ndarray, *arguments: Any) -> None:
        size = arguments[3]
        self.steps.append(Step("Folding in", int(indptr[-1] - indptr[0]) * size * (size + 3) / 2))

    def project(self, R: Any, block: SparseBlock, out: np.ndarray, *_: Any) -> None:
        """Signs are made for each entry. A Gaussian row is made at least once for each block that has its feature."""
        features = block.indices[block.entries]
        n_made = len(features) if R.family == "signs" else np.count_nonzero(np.bincount(features))
        rate = self._rates.setdefault((R.family,), cache(partial(generating_rate, R.family, R.n_components)))
        self.steps.append(Step("Generating R", count=n_made, rate=rate))
        self._dense("Adding rows of R", len(features), 1, R.n_components, out.dtype)


HOOKS: dict[str, Callable[..., None]] = {
    "_kernels.threads._Process.submit": Work.threads,
    "_kernels.job.Job.new_result": Work.new_result,
    "_matrix.statistics._add_block": Work.statistics,
    "_operators.products.multiply": Work.multiply,
    "_operators.products.add_adjoint": Work.adjoint,
    "_operators.products.add_gram": Work.gram,
    "_operators.panels._add_panels": Work.panels,
    "_operators.quartets.Quartets.recur": Work.quartets,
    "_spectral.covariance._spread_rows": Work.covariance,
    "_spectral.basis.Basis.append": Work.append,
    "_spectral.basis.Basis.recombine": Work.recombine,
    "_spectral.basis.Basis.combinations": Work.combine,
    "_spectral.factorisations.Lanczos.ritz": Work.ritz,
    "_spectral.tall.inner_products": Work.inner_products,
    "_spectral.tall.rotate": Work.rotate,
    "_spectral.tall.rotate_and_measure": Work.rotate,
    "_incomplete.packed.gather": Work.gather_moments,
    "_incomplete.packed.scatter": Work.scatter_moments,
    "_incomplete.packed.solve": Work.solve,
    "_incomplete.fold_in._normal_equations": Work.fold_in,
    "_projection.matrix.RandomMatrix.project_sparse": Work.project,
}
