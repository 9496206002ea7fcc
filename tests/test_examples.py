"""The scripts in examples/ run as their headers say."""

import gzip
import re
import runpy
import sys
import zlib
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimfold


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def test_main_job_on_a_file(run, B):
    scipy.sparse.save_npz("B.npz", scipy.sparse.csc_array(B))
    variances = np.linalg.eigvalsh(np.cov(B.T))
    assert f"variance explained  {variances[-5:].sum() / variances.sum():.2%}" in run("main_job.py", "B.npz", "-k", 5)


def test_main_job_on_its_own_matrix(run):
    output = run("main_job.py")
    assert output.startswith("500,000 x 100 matrix")
    assert 50 < percentages(output)[0] < 53  # half of a flat spectrum
    assert [float(residual) < 1e-6 for residual in re.findall(r"residual +(\S+)", output)] == [True, True]


def test_classify_text(run, data):
    for part in ("train", "test"):
        with gzip.open(data / f"wordnet_glosses_{part}.tsv.gz", "rb") as file:
            header, *lines = file
        Path(part).write_bytes(b"".join([header, *lines[::32]]))
    ours, theirs, projected = percentages(run("classify_text.py", "train", "test", "-k", 20))
    assert ours == pytest.approx(theirs, abs=3)
    assert ours > projected > 10


def test_single_cell(run, data):
    explained, left_over = percentages(run("single_cell.py", data / "pbmc3k.npz"))
    assert explained > 15
    assert explained + left_over == pytest.approx(100, abs=2)
    assert matplotlib.image.imread("cells.png").std() > 0.05


def test_hashed_stream(run):
    Path("text").write_text("to be or not to be\n\n" * 3000)
    assert "projected 6,000 documents" in run("hashed_stream.py", "text", "-o", "vectors")
    vectors = np.fromfile("vectors", np.float32).reshape(3000, 2, 256)
    projection = dimfold.RandomProjection(256, n_features=2**32, random_state=0)
    expected = [2, 2, 1, 1] @ projection.rows([zlib.crc32(word) for word in (b"to", b"be", b"or", b"not")])
    assert_allclose(vectors[-1], [expected, np.zeros(256)], atol=1e-6)
