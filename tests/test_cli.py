import errno
import os
import signal
import subprocess
import sys

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dimfold
from dimfold._cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, B):
    monkeypatch.chdir(tmp_path)
    scipy.sparse.save_npz("B.npz", scipy.sparse.csr_array(B))
    return tmp_path


def run(command):
    return main(command.split())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def exact_scores(A, k):
    u, s, vt = np.linalg.svd(A, full_matrices=False)
    return (u * s * np.sign(vt[np.arange(len(vt)), abs(vt).argmax(axis=1)]))[:, :k]


def test_pca_writes_scores_a_model_a_picture_and_a_summary(B, capsys, folder):
    assert run("pca B.npz -k 3 -o Y.npy --save model --plot p.png --max-memory 50MB") == 0
    expected = exact_scores(B - B.mean(axis=0), 3)
    assert_allclose(np.load("Y.npy"), expected, atol=1e-5)
    assert_allclose(dimfold.load("model").transform(B), expected, atol=1e-5)
    assert matplotlib.image.imread("p.png").std() > 0.05
    assert sorted(path.name for path in folder.iterdir()) == ["B.npz", "Y.npy", "model", "p.png"]
    output, errors = capsys.readouterr()
    assert "200 x 50 to 200 x 3" in output
    assert f"variance explained {expected.var(axis=0).sum() / B.var(axis=0).sum():.2%}" in output
    assert errors == ""


def test_svd_to_a_share_of_variance_and_a_table(B):
    assert run("svd B.npz -k 0.2 -o Y.TSV") == 0
    table = pd.read_csv("Y.TSV", sep="\t")
    shares = exact_scores(B, 50).var(axis=0).cumsum() / B.var(axis=0).sum()
    assert list(table) == [f"truncatedsvd{i}" for i in range(np.searchsorted(shares, 0.2) + 1)]
    assert_allclose(table, exact_scores(B, table.shape[1]), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_a_projection_prints_the_bits_that_it_stores(B, capsys, dtype):
    X = scipy.sparse.csr_array((10 * B).astype(dtype))
    scipy.sparse.save_npz("X.npz", X)
    assert run("project X.npz -k 16 --seed 7 -o Y.npy --save model --plot p.svg") == 0
    stored = np.load("Y.npy")
    assert_array_equal(stored, dimfold.RandomProjection(16, random_state=7).fit_transform(X), strict=True)
    capsys.readouterr()
    assert run("transform model X.npz") == 0
    output, errors = capsys.readouterr()
    assert_array_equal(np.loadtxt(output.splitlines(), stored.dtype, delimiter=",", skiprows=1), stored)
    assert "seed 7" in errors


@pytest.mark.parametrize("name", ["IncompletePCA", "SparsePCA"])
def test_transform_applies_any_model_to_a_table(B, name):
    table = pd.DataFrame(B[:, :12]).add_prefix("q")
    table.iloc[::7, 3] = np.nan if name == "IncompletePCA" else 1
    table.to_csv("table.csv", index=False)
    model = getattr(dimfold, name)(2).fit(table)
    model.save("model")
    assert run("transform model table.csv -o Y.csv --plot p.pdf") == 0
    assert_allclose(pd.read_csv("Y.csv"), model.transform(table), atol=1e-10)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pca absent.npz -k 2 -o Y.npy", "absent.npz"),
        ("pca B.npz -k 51 -o Y.npy --save model", "50"),
        ("pca B.npz -k 2 -o Y.npy --max-memory 1kB", "max_memory"),
        ("pca B.npz -k 2 -o Y.npy --max-memory lots", "200MB"),
        ("pca B.npz -k 2 -o Y.xlsx", ".npy, .csv, .tsv"),
        ("pca B.npz -k 2 -o Y.npy --plot p.doc", ".png"),
        ("pca B.npz -k 2 -o Y.npy --save absent/model", "absent/model: No such file"),
        ("pca B.npz -k 2 -o Y.npy --save .", "Not a regular file"),
        ("pca B.npz -k 2 -o new.npy --save ./new.npy", "two outputs"),
        ("pca B.npz -k 2 --save B.npz", "overwrite the input"),
        ("pca B.npz -k 2 -o symbolic.npy", "overwrite the input"),
        ("pca B.npz -k 2 -o hard.npy", "overwrite the input"),
        ("pca tenx -k 2 -o tenx/genes.tsv", "overwrite the input"),
        ("transform Y.npy B.npz -o Y.npy", "overwrite the input"),
        ("transform B.npz B.npz -o Y.npy", "not a dimfold model"),
        ("project nan.npy -k 2 -o Y.npy", "NaN at row 199, column 49"),
        ("warmup B.npz", "not a dimfold model"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(B, folder, capsys, command, message):
    B[-1, -1] = np.nan
    np.save("nan.npy", B)
    (folder / "tenx").mkdir()
    for name in ("Y.npy", "tenx/genes.tsv"):
        (folder / name).write_text("earlier work")
    os.symlink("B.npz", "symbolic.npy")
    os.link("B.npz", "hard.npy")
    before = contents(folder)
    assert run(command) == 1
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert message in errors
    assert contents(folder) == before


@pytest.mark.parametrize("command", ["", "pca B.npz", "pca B.npz -k many"])
def test_wrong_usage_is_one_line(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(("event", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), ("full disk", 1)])
def test_being_stopped_at_the_last_step_leaves_nothing(folder, monkeypatch, event, status):
    def stop(*_):
        if event == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        if event == signal.SIGINT:
            raise KeyboardInterrupt
        signal.raise_signal(event)

    monkeypatch.setattr(dimfold.PCA, "save", stop)
    with pytest.raises(SystemExit, match=f"^{status}$"):
        sys.exit(run("pca B.npz -k 2 -o Y.npy --save model"))
    assert list(folder.iterdir()) == [folder / "B.npz"]


def test_progress_shows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert run("pca B.npz -k 2") == 0
    assert "rows/s" in capsys.readouterr().err


def test_a_reader_may_close_the_pipe():
    dimfold.RandomProjection(1000, n_features=50, random_state=0).save("model")
    command = [sys.executable, "-m", "dimfold", "transform", "model", "B.npz"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"randomprojection0,")
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


@pytest.mark.parametrize("command", ["pca -k 2", "project -k 2", "transform model"])
def test_a_table_is_not_read_beyond_max_memory(command, capsys):
    X = np.random.default_rng(0).integers(9, size=(30_000, 3))
    np.savetxt("X.csv", X, "%d", ",", header="a,b,c", comments="")
    dimfold.PCA(2).fit(X).save("model")
    assert run(f"{command} X.csv -o Y.npy --max-memory 3MB") == 1
    assert "Reading X.csv needs max_memory" in capsys.readouterr().err
