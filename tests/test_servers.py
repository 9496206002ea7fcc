"""Caches, fork, threads, signals and memory, each in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import dimfold

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, CPU affinity and capabilities")

PRELUDE = """
import json, os, sys, threading
import numpy as np, scipy.sparse
from numba.core import event
from numba.extending import is_jitted

compiled = event.RecordingListener()
event.register("numba:compile", compiled)
import dimfold

def matrix(n_rows, n_columns, per_row=30):
    rng = np.random.default_rng(0)
    indptr = np.arange(0, n_rows * per_row + 1, per_row, dtype=np.int32)
    indices = (n_columns * rng.random(indptr[-1]) ** 3).astype(np.int32)
    X = scipy.sparse.csr_array((rng.random(indptr[-1]), indices, indptr), (n_rows, n_columns))
    X.sum_duplicates()
    return X

def loaded_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("dimfold.")]
    kernels = [value for module in modules for value in vars(module).values() if is_jitted(value)]
    return {f"{kernel.__name__}{signature}" for kernel in kernels for signature in kernel.signatures}

def report(**values):
    print(json.dumps({"compiled": sorted({str(e.data["dispatcher"]) for _, e in compiled.buffer}), **values}))
"""
# The cheapest job that compiles something.
SMALL_JOB = "report(variance=dimfold.column_stats(np.array([[1.0, 2], [3, 6]])).variance.tolist(), at=dimfold.__file__)"
# Without its capabilities, root too has to respect a folder's mode.
GIVE_UP_PRIVILEGES = """
import ctypes
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""


def start(code, before="", **environment):
    """``before`` runs ahead of all imports. An environment value of None removes the variable."""
    merged = {**os.environ, "OMP_NUM_THREADS": None, "NUMBA_NUM_THREADS": None, **environment}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(before) + PRELUDE + textwrap.dedent(code)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(output)


def run(code, before="", **environment):
    return finish(start(code, before, **environment))


def set_writable(folder, writable):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755 if writable else 0o555)


def test_import_compiles_nothing_starts_no_thread_and_loads_no_extra():
    result = run("report(threads=threading.active_count(), modules=list(sys.modules))")
    assert result["compiled"] == []
    assert result["threads"] == 1
    assert not {"anndata", "dask", "h5py", "matplotlib", "pandas", "sklearn", "tqdm"} & set(result["modules"])


def test_a_read_only_package_and_home(tmp_path):
    package, home = tmp_path / "dimfold", tmp_path / "home"
    shutil.copytree(Path(dimfold.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    home.mkdir()
    environment = {"PYTHONPATH": tmp_path, "HOME": home, "XDG_CACHE_HOME": None, "NUMBA_CACHE_DIR": None}

    def compiles():
        result = run(SMALL_JOB, GIVE_UP_PRIVILEGES, **environment)
        assert Path(result["at"]).parent == package
        assert result["variance"] == pytest.approx([2, 8])
        return bool(result["compiled"])

    try:
        set_writable(tmp_path, False)
        assert compiles()
        assert not list(tmp_path.rglob("*.kernel"))
        set_writable(home, True)
        assert compiles()
        assert list(home.rglob("*.kernel"))
        set_writable(home, False)
        assert not compiles()
    finally:
        set_writable(tmp_path, True)


def test_six_processes_fill_one_cache_and_damage_to_it_is_repaired(tmp_path):
    def compiles(process):
        result = finish(process)
        assert result["variance"] == pytest.approx([2, 8])
        return bool(result["compiled"])

    assert any([compiles(process) for process in [start(SMALL_JOB, NUMBA_CACHE_DIR=tmp_path) for _ in range(6)]])  # noqa: C419
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".kernel"}
    assert not compiles(start(SMALL_JOB, NUMBA_CACHE_DIR=tmp_path))
    for damage in (lambda content: content[:10], lambda content: content[:-500] + bytes(100) + content[-400:]):
        for path in tmp_path.glob("*/*"):
            path.write_bytes(damage(path.read_bytes()))
        assert compiles(start(SMALL_JOB, NUMBA_CACHE_DIR=tmp_path))
    assert not compiles(start(SMALL_JOB, NUMBA_CACHE_DIR=tmp_path))


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
def test_a_named_cpu_carries_the_cache_to_another_machine(tmp_path):
    another_cpu = """
    import llvmlite.binding
    llvmlite.binding.get_host_cpu_name = lambda: "nehalem"
    llvmlite.binding.get_host_cpu_features = llvmlite.binding.targets.FeatureMap
    """
    portable = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": ""}
    native = dict.fromkeys(portable)
    for setting in (portable, native):
        assert run(SMALL_JOB, NUMBA_CACHE_DIR=tmp_path / "built", **setting)["compiled"]
    (tmp_path / "built").rename(tmp_path / "moved")
    result = run(SMALL_JOB, another_cpu, NUMBA_CACHE_DIR=tmp_path / "moved", **portable)
    assert result["compiled"] == []
    assert result["variance"] == pytest.approx([2, 8])
    assert run(SMALL_JOB, another_cpu, NUMBA_CACHE_DIR=tmp_path / "moved", **native)["compiled"]


@pytest.mark.parametrize(
    "model",
    [
        dimfold.RandomProjection(64, random_state=0),
        dimfold.RandomProjection(4, random_state=0),
        dimfold.RandomProjection(64, kind="gaussian", random_state=0),
        dimfold.RandomProjection(64, kind="signs", random_state=0),
        dimfold.PCA(4),
        dimfold.PCA(5, scale=True, whiten=True),
        dimfold.IncompletePCA(2, tol=0.1),
    ],
    ids=repr,
)
def test_after_warmup_a_model_needs_no_other_kernel(model, B, tmp_path):
    model.fit(B).save(tmp_path / "model")
    code = """
    model = dimfold.load(os.environ["MODEL"], mmap=True)
    dimfold.warmup(model)
    ready = loaded_kernels()
    for dtype in (np.float32, np.float64):
        X = matrix(10_000, 50).astype(dtype)
        long_indices = scipy.sparse.csr_array((X.data, X.indices.astype(np.int64), X.indptr.astype(np.int64)), X.shape)
        model.transform(scipy.sparse.eye_array(50, dtype=dtype, format="csr"))
        for rows in (X, X[:1], X[:, ::-1], X.tocsc(), long_indices, X.toarray(), X.toarray("F"), X[:1].toarray()):
            model.transform(rows)
    if hasattr(model, "transform_one"):
        model.transform_one([7, 3], [1.0, 2.0])
    report(ready=len(ready), late=sorted(loaded_kernels() - ready))
    """
    result = run(code, MODEL=tmp_path / "model")
    assert result["ready"] > 0
    assert result["late"] == []


def test_after_warmup_the_usual_fits_need_no_other_kernel():
    result = run("""
    from dimfold._warmup import _INPUT_TYPES
    del _INPUT_TYPES[1:]  # float64 with 32-bit indices; each other pair would take as long again
    dimfold.warmup()
    ready = loaded_kernels()
    others = matrix(900, 700).toarray(), matrix(3_000, 1_000, per_row=5), matrix(50_000, 3_000)
    for X in (matrix(5_000, 100), matrix(3_000, 1_000), matrix(800, 20_000), *others):
        for k in (3, 8, 20):
            for model in (dimfold.PCA(k), dimfold.TruncatedSVD(k), dimfold.RandomProjection(10 * k)):
                model.fit(X).transform(X)
    report(late=sorted(loaded_kernels() - ready))
    """)
    assert result["late"] == []


def test_warmup_takes_any_width_and_names_what_it_cannot_take():
    dimfold.warmup(dimfold.RandomProjection(64, n_features=2**62, random_state=0))
    dimfold.warmup(dimfold.IncompletePCA(1).fit(np.random.default_rng(0).random((50, 3))))
    with pytest.raises(dimfold.NotFittedError):
        dimfold.warmup(dimfold.PCA())
    with pytest.raises(TypeError, match="not a str"):
        dimfold.warmup("model.dimfold")


def test_forked_children_fit_even_while_the_parent_is_busy():
    result = run("""
    import multiprocessing
    X = matrix(20_000, 300)

    def work(_=None):
        models = [dimfold.PCA(5, solver=solver, n_threads=2) for solver in ("lanczos", "covariance")]
        return np.hstack([model.fit_transform(X) for model in [*models, dimfold.RandomProjection(16, random_state=0)]])

    def keep_busy():
        while not done.is_set():
            work()

    expected, done = work(), threading.Event()
    busy = threading.Thread(target=keep_busy, daemon=True)
    busy.start()
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        results = pool.map_async(work, range(30), chunksize=1).get(timeout=100)
    done.set()
    busy.join(100)
    assert not busy.is_alive()
    report(same=[np.array_equal(result, expected) for result in results])
    """)
    assert result["same"] == [True] * 30


def test_eight_threads_share_one_model_and_leave_the_settings_alone():
    result = run("""
    import concurrent.futures, numba, scipy.linalg, threadpoolctl
    X = matrix(20_000, 300)
    threadpoolctl.threadpool_limits(3, "blas")

    def settings():
        return [numba.config.NUMBA_NUM_THREADS, *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())]

    before = settings()
    pca = dimfold.PCA(5, n_threads=2).fit(X)
    projection = dimfold.RandomProjection(16, n_features=300, random_state=0, n_threads=2)

    def work(i):
        rows = X[i * 100 :]
        own = dimfold.TruncatedSVD(3, solver="lanczos", n_threads=2).fit_transform(rows)
        return np.hstack([pca.transform(rows), projection.transform(rows), own])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(16)))
    report(same=[np.array_equal(result, work(i)) for i, result in enumerate(results)], before=before, after=settings())
    """)
    assert result["same"] == [True] * 16
    assert result["after"] == result["before"]
    assert 3 in result["after"]


def test_blas_is_held_and_restored_whichever_threads_come_first_and_last():
    result = run("""
    import threadpoolctl
    from scipy.sparse.linalg import LinearOperator
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    blas.limit(limits=3)
    X, seen = matrix(200, 100), set()
    inside, may_leave = threading.Event(), threading.Event()

    def watched(v):
        seen.add(min(pool["num_threads"] for pool in blas.info()))
        return X @ v

    def waiting(v):
        inside.set()
        may_leave.wait()
        return watched(v)

    def decompose(product):
        dimfold.svd(LinearOperator(X.shape, product, lambda u: X.T @ u, dtype=float), 2)

    def starting_another(v):
        if not inside.is_set():
            other.start()
            inside.wait()
        return watched(v)

    other = threading.Thread(target=decompose, args=[waiting])
    decompose(starting_another)
    may_leave.set()
    other.join()
    report(during=sorted(seen), after=sorted({pool["num_threads"] for pool in blas.info()}))
    """)
    assert (result["during"], result["after"]) == ([1], [3])


@pytest.mark.parametrize(
    ("before", "environment", "limited"),
    [
        ("import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}, True),
        ("", {"OMP_NUM_THREADS": 1}, True),
        ("", {"NUMBA_NUM_THREADS": 1}, True),
        ("", {}, False),
    ],
    ids=["one CPU", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "no limit"],
)
def test_a_thread_limit_leaves_one_thread_busy(before, environment, limited):
    code = """
    import loky
    X = matrix(20_000, 300)
    dimfold.PCA(5, solver="lanczos").fit_transform(X)
    dimfold.RandomProjection(16).fit_transform(X)
    report(threads=threading.active_count(), cpus=loky.cpu_count())
    """
    result = run(code, before, **environment)
    assert (result["threads"] == 1) == (limited or result["cpus"] == 1)


def test_memory_is_flat_over_100_fits_without_the_garbage_collector():
    result = run("""
    import gc, psutil
    X = matrix(8_000, 300)
    sizes = []
    for i in range(100):
        model = dimfold.PCA(5, solver=("lanczos", "covariance")[i % 2], n_threads=2)
        dimfold.RandomProjection(16, n_threads=2).fit_transform(X.copy())
        model.fit_transform(X.copy())
        sizes.append(psutil.Process().memory_info().rss)
        gc.disable()  # a reference cycle would now keep each copy of X
    report(growth=sizes[-1] - sizes[9], one_copy=X.data.nbytes, threads=threading.active_count())
    """)
    assert result["growth"] < 4 * result["one_copy"]
    assert result["threads"] == 2


def test_ctrl_c_stops_a_fit_and_leaves_the_old_model_and_the_process_usable():
    process = start("""
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    X = matrix(20_000, 300)
    model = dimfold.PCA(5, solver="lanczos", n_threads=2).fit(X)
    expected = model.transform(X)
    try:
        print("fitting", file=sys.stderr, flush=True)
        while True:
            model.fit(X)
    except KeyboardInterrupt:
        report(same=[np.array_equal(model.transform(X), expected), np.array_equal(model.fit(X).transform(X), expected)])
    """)
    assert any(line == "fitting\n" for line in process.stderr)
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert finish(process)["same"] == [True, True]
