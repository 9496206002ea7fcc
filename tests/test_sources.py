"""Files, streams and memory maps give the answers of the same matrix in memory, within max_memory."""

import errno
import itertools
import os
import re
import sqlite3
import tempfile
import threading
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimfold
from dimfold._matrix.sources import scratch

# So little that X, which takes 1 MB as CSR, is read in several blocks.
SMALL = {"max_memory": "2.5MB", "n_threads": 2}
linux_only = pytest.mark.skipif(not psutil.LINUX, reason="looks into /proc")


@pytest.fixture(scope="module")
def X():
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((6000, 120)) * (rng.random((6000, 120)) < 0.12) * 0.97 ** np.arange(120)
    dense[100:400] = 0
    return scipy.sparse.csr_array(dense)


def in_blocks(X, heights=(700,)):
    def make_blocks():
        bounds = itertools.takewhile(lambda row: row < X.shape[0], itertools.accumulate(itertools.cycle(heights)))
        return (X[first:end] for first, end in itertools.pairwise([0, *bounds, X.shape[0]]))

    return dimfold.from_blocks(make_blocks)


def memory_map(array, path, mode="r"):
    np.save(path, array)
    return np.load(path, mmap_mode=mode)


def stored(X, storage, folder):
    layout, _, container = storage.partition(".")
    layouts = {"dense": X.toarray, "fortran": lambda: X.toarray(order="F")}
    A = layouts.get(layout, lambda: X.asformat(layout))()
    path = folder / storage
    if container == "blocks":
        return in_blocks(A, (1, 10, 0, 3000))
    if container == "columns":
        return dimfold.from_columns(lambda j: A[:, [j]] if layout == "csc" else A[:, j], A.shape)
    if container == "map" and layout in layouts:
        return memory_map(A, folder / "a.npy")
    if container == "map":
        parts = [memory_map(getattr(A, part), folder / f"{part}.npy") for part in ("data", "indices", "indptr")]
        return type(A)(tuple(parts), shape=A.shape)
    if container == "npy":
        np.save(path, A)
    elif container == "h5ad":
        anndata.AnnData(A).write_h5ad(path)
    else:
        scipy.sparse.save_npz(path, A, compressed="deflated" in container)
    return dimfold.open_matrix(path)


SPARSE = ["csr.npz", "csr.deflated.npz", "csc.npz", "coo.deflated.npz", "csr.h5ad", "csc.h5ad"]
SPARSE += ["csr.blocks", "csc.columns", "csr.map", "csc.map"]
DENSE = ["dense.npy", "fortran.npy", "dense.h5ad", "dense.blocks", "dense.columns", "dense.map", "fortran.map"]


def assert_is_pca_of(dense, pca, scores):
    u, s, vt = np.linalg.svd(dense - dense.mean(axis=0), full_matrices=False)
    k = pca.n_components_
    signs = np.sign(vt[np.arange(k), abs(vt[:k]).argmax(axis=1)])
    assert_allclose(pca.singular_values_, s[:k], rtol=1e-8)
    assert_allclose(pca.components_, vt[:k] * signs[:, None], atol=1e-6)
    assert_allclose(scores, u[:, :k] * s[:k] * signs, atol=1e-6 * s[0])


@pytest.mark.parametrize("storage", SPARSE + DENSE)
def test_storage_does_not_change_the_answer(X, tmp_path, storage):
    source = stored(X, storage, tmp_path)
    for solver in ("lanczos", "covariance"):
        pca = dimfold.PCA(4, solver=solver, tol=1e-9, **SMALL)
        assert_is_pca_of(X.toarray(), pca, pca.fit_transform(source))
    for kind in ("sparse", "gaussian"):
        expected = dimfold.RandomProjection(16, kind=kind, random_state=0).fit_transform(X)
        projected = dimfold.RandomProjection(16, kind=kind, random_state=0, **SMALL).fit_transform(source)
        assert_allclose(projected, expected, rtol=0, atol=1e-12 if storage in DENSE else 0)


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("storage", ["csr.npz", "csr.deflated.npz"])
def test_a_wide_file_and_reruns(X, tmp_path, storage, n_threads):
    source = stored(scipy.sparse.csr_array(X.T), storage, tmp_path)
    first, second = (dimfold.svd(source, 3, max_memory="4MB", n_threads=n_threads) for _ in range(2))
    assert_allclose(first.s, np.linalg.svd(X.toarray(), compute_uv=False)[:3], rtol=1e-8)
    assert_array_equal(first.vt, second.vt)


@pytest.mark.parametrize("storage", ["csr.npz", "csr.blocks"])
def test_the_other_methods_take_sources(X, tmp_path, storage):
    source, budget = stored(X, storage, tmp_path), {"max_memory": "3MB"}
    for result in (
        lambda A: dimfold.SparsePCA(2, nonzeros=4, **budget).fit_transform(A),
        lambda A: dimfold.TruncatedSVD(2, tol=1e-9, **budget).fit_transform(A),
        lambda A: dimfold.PCA(2, **budget).partial_fit(A).components_,
        lambda A: dimfold.distortion(A, X[:, :60], n_pairs=50, rng=0, **budget).ratios,
        lambda A: dimfold.IncompletePCA(1, solver="em", max_iter=500, max_memory="12MB").fit(X[:300]).transform(A),
    ):
        assert_allclose(result(source), result(X), atol=1e-6)


def test_untidy_rows_in_a_file_add_up_in_every_pass(X, tmp_path):
    halves = np.repeat(X.data / 2, 2), np.repeat(X.indices, 2).astype(np.int64), 2 * X.indptr
    source = stored(scipy.sparse.csr_array(halves, shape=X.shape), "csr.npz", tmp_path)
    assert_allclose(dimfold.covariance(source, **SMALL), np.cov(X.toarray().T), atol=1e-14)


def test_complex_files_are_for_svd_only(X, tmp_path):
    A = X * np.exp(1j * np.arange(120))
    source = stored(A.tocsr(), "csr.npz", tmp_path)
    assert_allclose(dimfold.svd(source, 2, max_memory="3MB").s, np.linalg.svd(X.toarray(), compute_uv=False)[:2])
    with pytest.raises(ValueError, match="Complex data not supported"):
        dimfold.RandomProjection(4, **SMALL).fit(source)


def test_a_file_wider_than_32_bits(tmp_path):
    A = scipy.sparse.csr_array((np.ones(9000), np.arange(9000) * 10**8, np.arange(9001)), shape=(9000, 2**40))
    projection = dimfold.RandomProjection(8, n_features=2**40, random_state=0, max_memory="400kB")
    assert_array_equal(projection.transform(stored(A, "csr.npz", tmp_path)), projection.transform(A))


@pytest.mark.parametrize("storage", ["csr.npz", "csc.npz", "csr.blocks", "dense.npy", "dense.columns", "csr.map"])
def test_nan_in_the_last_block_is_located(X, tmp_path, storage):
    A = X.tolil()
    A[-1, -1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 5999, column 119"):
        dimfold.column_stats(stored(A.tocsr(), storage, tmp_path), **SMALL)


@pytest.mark.parametrize("storage", ["csr.npz", "csr.deflated.npz", "csc.npz", "csr.h5ad", "fortran.npy"])
def test_a_fit_stays_within_max_memory(X, tmp_path, storage):
    source = stored(scipy.sparse.vstack([X] * (2 if "npy" in storage else 8)), storage, tmp_path)
    pca = dimfold.PCA(4, solver="lanczos", max_memory=2_000_000).fit(source)  # compiled now
    tracemalloc.start()
    try:
        pca.fit(source)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("storage", ["csr.npz", "csc.npz"])
def test_the_figure_in_a_memory_error_is_enough(X, tmp_path, storage):
    source = stored(X, storage, tmp_path)
    with pytest.raises(MemoryError, match="at least") as refusal:
        dimfold.covariance(source, max_memory="200kB")
    figure = re.search(r"at least (\S+),", str(refusal.value))[1]
    assert_allclose(dimfold.covariance(source, max_memory=figure), np.cov(X.toarray().T), atol=1e-14)


def resident_bytes(path):
    return sum(part.rss for part in psutil.Process().memory_maps() if part.path == str(path))


@linux_only
def test_mapped_input_and_output_do_not_stay_resident(tmp_path):
    dense = np.random.default_rng(0).random((40_000, 64))
    mapped = memory_map(dense, tmp_path / "in.npy")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float64, (40_000, 64))
    projection = dimfold.RandomProjection(64, random_state=0, max_memory="8MB").fit(dense)
    assert projection.transform(mapped, out=out) is out
    assert resident_bytes(tmp_path / "in.npy") + resident_bytes(tmp_path / "out.npy") < 4_000_000
    assert_allclose(np.load(tmp_path / "out.npy"), projection.transform(dense), atol=1e-12)


def test_copy_on_write_maps_keep_their_changes(tmp_path):
    mapped = memory_map(np.zeros((40_000, 16)), tmp_path / "in.npy", "c")
    out = memory_map(np.zeros((40_000, 8)), tmp_path / "out.npy", "c")
    mapped[:] = 1
    projection = dimfold.RandomProjection(8, random_state=0, **SMALL)
    projection.fit_transform(mapped, out=out)
    assert (mapped == 1).all()
    assert_allclose(out, np.tile(projection.rows(range(16)).sum(axis=0), (40_000, 1)), atol=1e-12)


def test_out_may_not_be_the_mapped_input(tmp_path):
    mapped = memory_map(np.ones((40_000, 8)), tmp_path / "in.npy", "r+")
    with pytest.raises(ValueError, match="shares memory"):
        dimfold.RandomProjection(8, **SMALL).fit_transform(mapped, out=mapped)


def test_callbacks_are_read_once_in_a_fit_and_on_the_calling_thread(X):
    dense, calls = X.toarray(), []
    database = sqlite3.connect(":memory:")  # which refuses other threads
    database.execute("create table t (a, b, c)")
    database.executemany("insert into t values (?, ?, ?)", np.tile(dense[:, :3], (5, 1)))

    def make_blocks():
        calls.append(threading.get_ident())
        cursor = database.execute("select * from t order by rowid")
        return iter(lambda: cursor.fetchmany(500), [])

    source, pca = dimfold.from_blocks(make_blocks), dimfold.PCA(2, **SMALL)
    assert_is_pca_of(np.tile(dense[:, :3], (5, 1)), pca.fit(source), pca.transform(source))
    assert calls == [threading.get_ident()] * 2
    database.close()

    calls.clear()
    dimfold.PCA(3, solver="lanczos", **SMALL).fit_transform(
        dimfold.from_columns(lambda j: calls.append(j) or dense[:, j], dense.shape)
    )
    assert calls == [0, *range(120)]


def test_a_callback_may_reuse_its_buffer(X):
    dense, buffer = X.toarray(), np.empty((50, 120))

    def make_blocks():
        for first in range(0, 6000, 50):
            buffer[:] = dense[first : first + 50]
            yield buffer

    assert_allclose(dimfold.column_stats(dimfold.from_blocks(make_blocks), **SMALL).mean, dense.mean(axis=0))


def test_blocks_of_mixed_kinds_and_their_names():
    frame = pd.DataFrame({"a": [1, 0], "b": [0, 2]})
    source = dimfold.from_blocks(lambda: [frame, scipy.sparse.coo_matrix([[0.5, 0]]), [[3, 4]]])
    assert list(dimfold.PCA(1).fit(source).feature_names_in_) == ["a", "b"]
    assert_array_equal(source.tocsr().toarray(), [[1, 0], [0, 2], [0.5, 0], [3, 4]])
    with pytest.raises(ValueError, match="Block 1 names its columns unlike the first"):
        dimfold.from_blocks(lambda: [frame, frame[["b", "a"]]]).tocsr()


def test_bad_callbacks(X):
    broken = X[:10].copy()
    broken.indices[-1] = 120
    for blocks, error, message in [
        ([X, X[:, :7]], ValueError, "Block 1 has 7 columns, but the first had 120"),
        ([X, broken], ValueError, "Block 1 is not a valid sparse matrix.*120"),
        ([X.astype(np.float32), X], TypeError, "Block 1 is float64, but the first was float32"),
        ([np.ones(3)], ValueError, "Block 0 must be a 2-D matrix"),
        ([], ValueError, "gave no rows"),
        (X, TypeError, "must return an iterator"),
    ]:
        with pytest.raises(error, match=message):
            dimfold.column_stats(dimfold.from_blocks(lambda blocks=blocks: blocks), **SMALL)
    with pytest.raises(TypeError, match="takes a function"):
        dimfold.from_blocks(iter([X]))
    with pytest.raises(ValueError, match=r"Column 2 has shape \(4,\)"):
        dimfold.from_columns(lambda j: np.ones(3 + j // 2), (3, 5)).tocsr()


@pytest.mark.parametrize(
    "change", [lambda X: X[:-1], lambda X: scipy.sparse.vstack([X, X]), lambda X: X[::-1], lambda X: 2 * X]
)
def test_a_stream_that_changes_is_an_error(X, change):
    versions = iter([X, change(X)])
    source = dimfold.from_blocks(lambda: [next(versions)])
    pca = dimfold.PCA(2, **SMALL).fit(source)
    with pytest.raises(ValueError, match="changed between passes"):
        pca.transform(source)


def test_an_iterator_that_is_not_fresh_loses_no_rows_unnoticed(X):
    blocks = (X[first : first + 500] for first in range(0, 6000, 500))
    with pytest.raises(ValueError, match="fresh iterator"):
        dimfold.RandomProjection(4).fit(source := dimfold.from_blocks(lambda: blocks)).transform(source)


def test_a_stream_may_be_cut_differently_each_time(X):
    heights = iter([100, 777])
    source = dimfold.from_blocks(lambda: (X[i : i + n] for n in [next(heights)] for i in range(0, 6000, n)))
    assert source.shape == X.shape
    assert (source.tocsr() != X).nnz == 0


def truncate_after(n_passes, path, monkeypatch):
    passes = itertools.count()

    def start_pass(*_):
        if next(passes) == n_passes:
            os.truncate(path, 1000)

    monkeypatch.setattr(dimfold._kernels.job.Job, "start_pass", start_pass)


@pytest.mark.parametrize(("solver", "n_passes"), [("lanczos", 0), ("lanczos", 1), ("covariance", 2)])
def test_a_file_that_changes_during_a_fit_is_an_error(X, tmp_path, monkeypatch, solver, n_passes):
    source = stored(X, "csr.npz", tmp_path)
    truncate_after(n_passes, tmp_path / "csr.npz", monkeypatch)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        dimfold.PCA(4, solver=solver, max_memory="2MB").fit_transform(source)


@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_after_its_first_step_lanczos_reads_only_its_copy(X, tmp_path, monkeypatch, n_threads):
    source, pca = stored(X, "csr.npz", tmp_path), dimfold.PCA(4, solver="lanczos", tol=1e-9, **SMALL)
    truncate_after(2, tmp_path / "csr.npz", monkeypatch)
    assert_is_pca_of(X.toarray(), pca, pca.set_params(n_threads=n_threads).fit_transform(source))


def open_scratch_files(folder):
    links = (os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))] + os.listdir(folder)


@linux_only
@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("by_columns", [False, True])
def test_scratch_files_are_removed(X, tmp_path, monkeypatch, ending, by_columns):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dense, seen = X.toarray(), []

    def fetch(j):
        if j == 119:
            seen.extend(open_scratch_files(tmp_path))
            if ending:
                raise ending
        return dense[:, j] if by_columns else dense[50 * j : 50 * j + 50]

    source = dimfold.from_columns(fetch, X.shape) if by_columns else dimfold.from_blocks(lambda: map(fetch, range(120)))
    if ending:
        with pytest.raises(ending) as traceback_kept:  # noqa: F841
            dimfold.PCA(2, **SMALL).fit(source)
    else:
        dimfold.PCA(2, **SMALL).fit(source)
    assert seen
    assert not open_scratch_files(tmp_path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named_unless_scratch_only_saves_time(X, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch.tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b", buffering=0))  # noqa: SIM115
    pca = dimfold.PCA(4, solver="lanczos", tol=1e-9, **SMALL)
    for storage in ("csr.blocks", "csr.deflated.npz", "csc.npz"):
        with pytest.raises(OSError, match=r"scratch data.*TMPDIR") as refusal:
            pca.fit(stored(X, storage, tmp_path))
        assert refusal.value.errno == errno.ENOSPC
    assert_is_pca_of(X.toarray(), pca, pca.fit_transform(stored(X, "csr.npz", tmp_path)))


@pytest.mark.parametrize("storage", ["csr.npz", "csr.deflated.npz", "csr.blocks"])
def test_with_no_temporary_folder_the_source_is_read_again(X, tmp_path, monkeypatch, storage):
    source, pca = stored(X, storage, tmp_path), dimfold.PCA(4, solver="lanczos", tol=1e-9, **SMALL)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert_is_pca_of(X.toarray(), pca, pca.fit_transform(source))


def indices(length, steps):
    ends = st.none() | st.integers(-length - 2, length + 2)
    masks = st.integers(0, 99).map(lambda seed: np.random.default_rng(seed).random(length) < seed / 90)
    return st.builds(slice, ends, ends, steps) | masks | masks.map(np.flatnonzero)


@given(indices(600, st.integers(1, 300)), indices(40, st.sampled_from([1, 2, -1, -7])), st.booleans())
def test_selection_is_numpys(rows, columns, sparse):
    dense = np.arange(24_000.0).reshape(600, 40) % 7
    selected = in_blocks(scipy.sparse.csr_array(dense) if sparse else dense, (37,))[rows, columns]
    expected = dense[rows][:, columns]
    blocks = [scipy.sparse.csr_array(block).toarray() for block in selected.blocks(max_memory="64kB")]
    assert selected.shape == expected.shape
    assert_array_equal(np.vstack([expected[:0], *blocks]), expected)


def test_bad_selections_and_block_functions(X, tmp_path):
    source = stored(X, "csr.npz", tmp_path)
    for key in (3, np.ones(5, bool), slice(None, None, -1), [5, 2], (slice(None), [120]), (0, 0, 0)):
        with pytest.raises(IndexError):
            source[key]
    with pytest.raises(ValueError, match=r"has 15 rows, not 16.*source\[mask\]"):
        source.map_blocks(lambda block: block[1:]).tocsr()
    with pytest.raises(TypeError, match="tocsr"):
        np.asarray(source)


def test_views_are_lazy_and_blocks_are_the_callers_own(tmp_path):
    calls = []
    view = dimfold.from_blocks(lambda: calls.append(1) or [np.ones((4, 2))]).map_blocks(np.log1p)[1:, :1]
    assert not calls
    assert view.shape == (3, 1)

    (path := tmp_path / "a.csv").write_text("a,b\n1,2\n3,5\n")
    table = dimfold.open_matrix(path)
    doubled = table.map_blocks(lambda block: np.multiply(block, 2, out=block))
    next(table.blocks())[:] = 0
    for _ in range(2):
        assert_array_equal(doubled.tocsr().toarray(), [[2, 4], [6, 10]])
    assert list(doubled[:, 1:].columns) == ["b"]


def test_single_cell_recipe_equals_the_dense_computation(data, tmp_path):
    counts = scipy.sparse.load_npz(data / "pbmc3k.npz")[:1000]
    anndata.AnnData(counts).write_h5ad(tmp_path / "counts.h5ad")

    def most_variable(mean, variance):
        return np.sort(np.argsort(-variance / np.maximum(mean, 1e-12), kind="stable")[:500])

    logs = np.log1p(counts.toarray() / counts.toarray().sum(axis=1, keepdims=True) * 1e4)
    logs = logs[:, most_variable(logs.mean(axis=0), logs.var(axis=0, ddof=1))]
    standardised = (logs - logs.mean(axis=0)) / logs.std(axis=0, ddof=1)
    assert standardised.max() > 10

    budget = {"max_memory": "12MB"}
    source = dimfold.open_matrix(tmp_path / "counts.h5ad")
    source = source.map_blocks(lambda block: (block * (1e4 / block.sum(axis=1))[:, None]).log1p())
    mean, variance, _ = dimfold.column_stats(source, **budget)
    genes = most_variable(mean, variance)
    scaled = source[:, genes].map_blocks(
        lambda block: ((block.toarray() - mean[genes]) / np.sqrt(variance[genes])).clip(-10, 10)
    )
    pca = dimfold.PCA(50, tol=1e-10, **budget)
    assert_is_pca_of(standardised.clip(-10, 10), pca, pca.fit_transform(scaled))


def test_progress_counts_the_rows_of_a_file(X, tmp_path, capsys):
    dimfold.column_stats(stored(X, "csr.npz", tmp_path), progress=True, **SMALL)
    assert "6.00k/6.00k" in capsys.readouterr().err
