"""What a new process pays: the import, the first call, and the memory of a small server."""

from functools import partial

from benchmarks import workloads
from benchmarks.case import Case, Script, megabytes, seconds, slowdown

LOAD = "import dimfold, scipy.sparse\nX = scipy.sparse.load_npz(data)"
FIRST_PCA = "dimfold.PCA(10).fit_transform(X)"

SERVE = f"""
from concurrent.futures import ThreadPoolExecutor
import dimfold, numpy as np, scipy.sparse

model = dimfold.RandomProjection(256, n_features=2**20, random_state=0)

def serve(seed):
    rng = np.random.default_rng(seed)
    for _ in range({workloads.sized(50, 2)}):
        indices, values = rng.integers(2**20, size=3200), rng.random(3200, np.float32)
        model.transform_one(indices[:200], values[:200])
        model.transform(scipy.sparse.csr_array((values, indices, np.arange(0, 3201, 200)), shape=(16, 2**20)))

with ThreadPoolExecutor(32) as pool:
    list(pool.map(serve, range(32)))
"""

CASES = [
    Case(
        "startup/import",
        "`import dimfold`",
        ours=Script("import dimfold"),
        peers={"numba and scipy.sparse": Script("import numba, scipy.sparse")},
        targets=[slowdown(1.3, 1.1)],
    ),
    Case(
        "startup/empty-cache",
        "First `PCA(10)` in a process, empty compile cache",
        load=partial(workloads.path, "sample"),
        ours=Script(FIRST_PCA, LOAD, empty_cache=True),
        targets=[seconds(15, 5)],
    ),
    Case(
        "startup/filled-cache",
        "First `PCA(10)` in a process, filled compile cache",
        load=partial(workloads.path, "sample"),
        ours=Script(FIRST_PCA, LOAD),
        targets=[seconds(1, 0.3)],
    ),
    Case(
        "startup/serving",
        "A process that serves projections to 32 threads, empty compile cache",
        ours=Script(SERVE, empty_cache=True),
        targets=[megabytes(220, 150)],
    ),
]
