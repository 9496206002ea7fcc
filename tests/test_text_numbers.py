"""The number parser and the formats built on it, against Python's float, SciPy's reader and scikit-learn's."""

import decimal
import gzip
import itertools
import math
import random

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import dimfold
from dimfold._kernels.job import Job
from dimfold._matrix.formats import chunks, market_lines

EDGES = """0 -0 0e999 -0.0e-999 1e22 1e23 9007199254740993 9007199254740995 4503599627370496.5 4503599627370497.5
9007199254740993.00000000000000000001 18446744073709551615 18446744073709551616 9999999999999999999
1.7976931348623157e308 1.7976931348623158e308 1.7976931348623159e308 1e308 1e309 2.2250738585072011e-308
2.2250738585072014e-308 4.9e-324 2.4703282292062327e-324 2.4703282292062328e-324 1e-324 9999999999999999999e-342
9999999999999999999e-343 1e18446744073709551617 1e-18446744073709551617
1e0000000000000000000000002 +.5 5. 5.E1 inf -Infinity +INF"""


def hard_numerals(seed, count):
    rng = random.Random(seed)
    yield from (*EDGES.split(), "0." + "0" * 400 + "1e401", "1" + "0" * 400 + "e-400", "0" * 30, "0" * 30 + "7.5")
    for _ in range(count):
        x = math.ldexp(1 + rng.random(), rng.choice([rng.randint(-1074, 1022), rng.randint(-1074, -1020), 54, 51]))
        with decimal.localcontext(prec=800):
            tie = (decimal.Decimal(x) + decimal.Decimal(math.nextafter(x, math.inf))) / 2
        yield from (repr(-x), f"{tie:e}", f"{tie:.{rng.randint(16, 24)}e}")
        digits = "0" * rng.choice([0, 0, 3, 25]) + str(rng.randrange(10 ** rng.randint(1, 25)))
        cut = rng.randint(0, len(digits))
        yield f"{digits[:cut]}.{digits[cut:]}" + rng.choice(
            ["", f"e{rng.randint(-30, 30)}", f"E{rng.randint(-350, 320):+}"]
        )


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(Job, "threads_for", lambda *_: 3)


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.mtx", "%%MatrixMarket matrix array real general\n{} 1\n", "{}\n"),
        ("a.svm", "", "1 1:{}\n"),
        ("a.csv", "a,b\n", "{},1\n"),
    ],
)
def test_numbers_have_the_bits_that_python_gives(tmp_path, name, head, line):
    words = list(hard_numerals(0, 2500))
    (path := tmp_path / name).write_text(head.format(len(words)) + "".join(map(line.format, words)))
    found = np.concatenate(
        [rows.data if name == "a.svm" else rows[:, 0] for rows in dimfold.open_matrix(path).blocks()]
    )
    assert_array_equal(found.view(np.uint64), np.array([float(word) for word in words]).view(np.uint64))


@pytest.mark.parametrize(
    "word", ["+", "-.", ".e1", "e1", "1e+", "--1", "1.5.", "0x10", "in", "infinit", "nano", "1\u00e9"]
)
def test_what_python_refuses_is_refused(tmp_path, word):
    (path := tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix array real general\n1 1\n{word}", "utf-8")
    with pytest.raises(ValueError, match="line 3,"):
        dimfold.open_matrix(path)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("field", ["real", "integer", "complex", "pattern"])
def test_matrix_market_agrees_with_scipy(tmp_path, small_chunks, field, symmetry):
    rng = np.random.default_rng(0)
    shape = (9, 14) if symmetry == "general" else (12, 12)
    real, imaginary = rng.standard_normal((2, *shape)) * (rng.random(shape) < 0.4)
    X = {"integer": (real * 2**60).astype(np.int64), "complex": real + 1j * imaginary}.get(field, real)
    X[[0, 4, -1]] = 0
    layouts = [scipy.sparse.csr_array(X), scipy.sparse.csc_array(X), *[X] * (field != "pattern")]
    for A, newline in itertools.product(layouts, [b"\n", b" \r\n\r\n\t"]):
        scipy.io.mmwrite(plain := tmp_path / "a.mtx", A, field=field, symmetry=symmetry)
        (path := tmp_path / "b.mtx.gz").write_bytes(gzip.compress(plain.read_bytes().replace(b"\n", newline)))
        expected = scipy.io.mmread(plain, spmatrix=False)
        expected = expected if A is X else (1.0 * expected).toarray()
        assert_array_equal(dimfold.open_matrix(path).tocsr().toarray(), expected, strict=True)


def test_the_first_fault_is_named_whichever_thread_finds_one(tmp_path, small_chunks):
    body = "1 1 1\n\n" * 500 + "1 1 1 1 1 1\n" + "1 1 x\n" * 500
    (path := tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate real general\n1 1 1001\n{body}")
    with pytest.raises(ValueError, match="line 1003, '1 1 1 1 1 1'"):
        dimfold.open_matrix(path)


def test_an_interrupt_stops_every_thread(tmp_path, small_chunks, monkeypatch):
    calls = itertools.count()

    def interrupt(*_):
        if next(calls) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(market_lines, "settle", interrupt)
    (path := tmp_path / "a.mtx").write_text("%%MatrixMarket matrix array real general\n1000000 1\n" + "1\n" * 10**6)
    with pytest.raises(KeyboardInterrupt):
        dimfold.open_matrix(path).tocsr()
    assert next(calls) < 5000


def assert_as_scikit_learn(path, **options):
    found = dimfold.open_matrix(path, **options).tocsr()
    expected = load_svmlight_file(path, multilabel=True, **{"zero_based": False} | options)[0]
    assert found.shape == expected.shape
    for part in ("indptr", "indices", "data"):
        assert_array_equal(getattr(found, part), getattr(expected, part))


@pytest.mark.parametrize("zero_based", [False, True])
def test_svmlight_agrees_with_scikit_learn(tmp_path, small_chunks, zero_based):
    rng = np.random.default_rng(0)
    X, labels = rng.standard_normal((60, 30)) * (rng.random((60, 30)) < 0.1), rng.random((60, 3)) < 0.4
    path = tmp_path / "a.svm"
    for options in ({"y": X[:, 0], "query_id": np.arange(60), "comment": "a: b"}, {"y": labels, "multilabel": True}):
        dump_svmlight_file(X, f=str(path), zero_based=zero_based, **options)
        assert_as_scikit_learn(path, zero_based=zero_based)
        assert_as_scikit_learn(path, zero_based=zero_based, n_features=40)


@pytest.mark.parametrize(
    "text",
    [
        "+1 1:0 02:nan\t+3:-inf#4:1\r\n\r\n  # 1:1\n-1\n1.5,2e1 qid:a 7:1 \nqid:1 2:2\n3:3\nqid:2\n0#\n1 2147483647:1",
        "1\n-1\n",
    ],
)
def test_svmlight_lines_of_every_kind(tmp_path, text):
    (path := tmp_path / "a.svm").write_bytes(text.encode())
    assert_as_scikit_learn(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (f"1 {pair}", "in place of index:value")
            for pair in ("2", "2:", ":1", "2:1,5", "2:1:3", "2.0:1", "1:1 qid:1")
        ),
        *((f"{label} 1:1", "neither a numeric label") for label in ("cat", "1,", "1;2")),
        ("1 2:1 2:1", "sorted and unique"),
        ("1 3:1 2:1", "sorted and unique"),
        ("1 -1:1", "less than 1"),
        ("1 6:1", "n_features allows no index above 5"),
        ("1 4294967297:1", "no index above"),
        ("1 18446744073709551617:1", "in place of index:value"),
    ],
)
def test_svmlight_faults_name_their_line(tmp_path, small_chunks, line, message):
    (path := tmp_path / "a.svm").write_text("1 1:1\n\n" * 50 + line, "utf-8-sig")
    with pytest.raises(ValueError, match=f"line 101, .*{message}"):
        dimfold.open_matrix(path, n_features=5)
