"""open_matrix gives what each format's own reader gives, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import os
import pickle
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

import dimfold
from dimfold._matrix.formats import numpy_files, tables


def dense(path, **options):
    return dimfold.open_matrix(path, **options).tocsr().toarray()


def test_every_sample_file_gives_its_published_figures(data):
    with open(data / "formats" / "expected.csv") as table:
        cases = list(csv.DictReader(table))
    assert len(cases) == 37
    keys = {"raw.X": "raw", "layers/sparse": "sparse", "group another_genome": "another_genome"}
    for case in cases:
        path = data / "formats" / case["file"]
        key = (keys | {"group hg19_chr21": "hg19_chr21"}).get(case["note"].partition(";")[0])
        if not case["nonzeros"]:
            with pytest.raises(ValueError, match=r"no X|not valid svmlight"):
                dimfold.open_matrix(path)
            continue
        shape = int(case["rows"]), int(case["columns"])
        if case["file"].startswith("10x"):
            path, shape = path.parent if "mtx" in path.name else path, shape[::-1]
        source = dimfold.open_matrix(path, key=key)
        A = source.tocsr()
        assert source.shape == A.shape == shape, path
        assert source.dtype == A.dtype, path
        assert A.count_nonzero() == int(case["nonzeros"]), path
        assert abs(A.data.astype(complex)).sum() == pytest.approx(float(case["abs_sum"]), rel=1e-12), path


def test_10x_folder_and_file_agree_and_name_their_genes(data):
    folder = dimfold.open_matrix(data / "formats/10x/v3_filtered_feature_bc_matrix")
    file = dimfold.open_matrix(data / "formats/10x/v3_filtered_feature_bc_matrix.h5")
    assert (folder.tocsr() != file.tocsr()).nnz == 0
    assert list(folder.columns) == list(file.columns)
    assert folder.columns[0] == "CH507-9B2.2"


def test_10x_genomes(data, tmp_path):
    with pytest.raises(ValueError, match=r"'another_genome', 'hg19_chr21'.*key="):
        dimfold.open_matrix(data / "formats/10x/v1_multiple_genomes.h5")
    path = shutil.copyfile(data / "formats/10x/v3_filtered_feature_bc_matrix.h5", tmp_path / "two.h5")
    with h5py.File(path, "r+") as root:
        root["matrix/features/genome"][100:150] = b"mm10"
    assert_array_equal(dense(path, key="mm10"), dense(path)[:, 100:150])
    with pytest.raises(ValueError, match=r"no genome 'rn6'.*'mm10'"):
        dimfold.open_matrix(path, key="rn6")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", ["0.5.0", "0.7.8"])
def test_old_h5ad_layouts_agree_with_anndata(data, version):
    path = data / f"formats/h5ad/anndata_v{version}.h5ad"
    reference = anndata.read_h5ad(path)
    for key, part in ((None, reference), ("raw", reference.raw)):
        assert_array_equal(dense(path, key=key), scipy.sparse.csr_array(part.X).toarray())
        assert list(dimfold.open_matrix(path, key=key).columns) == list(part.var_names)


@pytest.mark.parametrize("max_memory", ["100kB", "1MB", None])
def test_compressed_dense_h5ad_in_blocks_of_any_size(data, max_memory):
    path = data / "formats/h5ad/anndata_v0.5.0.h5ad"
    with h5py.File(path) as root:
        assert_array_equal(np.vstack(list(dimfold.open_matrix(path).blocks(max_memory=max_memory))), root["X"])


def test_h5ad_layers_in_each_layout(B, tmp_path):
    layers = {"by_columns": scipy.sparse.csc_matrix(2 * B), "dense": 3 * B}
    anndata.AnnData(scipy.sparse.csr_matrix(B), layers=layers).write_h5ad(
        path := tmp_path / "a.h5ad", compression="gzip"
    )
    for factor, key in enumerate([None, *layers], 1):
        assert_array_equal(dense(path, key=key), factor * B)
    with pytest.raises(ValueError, match=r"no layer 'counts'.*'by_columns', 'dense', 'X'"):
        dimfold.open_matrix(path, key="counts")


@pytest.fixture(params=["streamed", "kept"])
def keeping(request, monkeypatch):
    monkeypatch.setattr(numpy_files, "_KEPT_BYTES", 0 if request.param == "streamed" else 10**6)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_npz_in_every_layout(B, tmp_path, layout, compressed, keeping):
    scipy.sparse.save_npz(path := tmp_path / "a.npz", scipy.sparse.csr_array(B).asformat(layout), compressed)
    assert_array_equal(dense(path), B)
    assert_array_equal(pickle.loads(pickle.dumps(dimfold.open_matrix(path))).tocsr().toarray(), B)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, ">f4", ">i2", np.complex64])
def test_npy_in_every_type_and_order(B, tmp_path, dtype, order, keeping):
    X = np.array(abs(B) * 60, dtype, order=order)
    np.save(tmp_path / "a.npy", X)
    np.savez_compressed(tmp_path / "a.npz", X=X, y=np.ones(3))
    assert_array_equal(dense(tmp_path / "a.npy"), X)
    assert_array_equal(dense(tmp_path / "a.npz", key="X"), X)


@pytest.mark.parametrize("version", [(1, 0), (2, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [bool, "S3", ">i2", "<u8", "f2", "c16", np.longdouble, "i4,f4"])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (12, 0), (12, 3), (2, 3, 4)])
def test_npy_headers_are_read_as_numpy_wrote_them(shape, dtype, order, version):
    X = np.zeros(shape, dtype, order)
    np.lib.format.write_array(stream := io.BytesIO(), X, version)
    stream.seek(0)
    assert numpy_files._read_header(stream) == (shape, not X.flags.c_contiguous, X.dtype)
    assert len(stream.read()) == X.nbytes


@pytest.mark.parametrize("name", ["packed.npz", "a.npy"])
def test_a_source_gives_copies_and_notices_a_changed_file(B, tmp_path, name, keeping):
    source = dimfold.open_matrix(path := write_sample(tmp_path / name, B))
    for block in source.blocks():
        block *= 0
    assert_array_equal(source.tocsr().toarray(), B)
    write_sample(path, B[:100])
    with pytest.raises(ValueError, match="has changed since it was opened"):
        source.tocsr()


def test_stored_zeros_and_nan_stay_and_duplicates_add_up_except_as_ratings(tmp_path):
    A = scipy.sparse.csr_array(([0.0, np.nan, 2, 3], [2, 0, 1, 1], [0, 2, 2, 4]), shape=(3, 3))
    scipy.sparse.save_npz(tmp_path / "csr.npz", A)
    scipy.sparse.save_npz(tmp_path / "coo.npz", A.tocoo())
    scipy.io.mmwrite(tmp_path / "a.mtx", A)
    for source in map(dimfold.open_matrix, tmp_path.iterdir()):
        assert_array_equal(source.tocsr().data, [np.nan, 0, 5])
        assert_array_equal(source.map_blocks(lambda block: block.log1p()).tocsr().data, np.log1p([np.nan, 0, 5]))
        with pytest.raises(ValueError, match="row 2, column 1"):
            dimfold.IncompletePCA(1).fit(source)


def test_duplicates_do_not_wrap_around(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array((np.uint8([200, 100]), ([0, 0], [1, 1]))))
    assert_array_equal(dense(tmp_path / "a.npz"), [[0, 300]])


def write_sample(path, B):
    A = scipy.sparse.csr_matrix(B)
    {
        "plain.npz": lambda: scipy.sparse.save_npz(path, A, compressed=False),
        "packed.npz": lambda: scipy.sparse.save_npz(path, A),
        "a.npy": lambda: np.save(path, B),
        "a.h5ad": lambda: anndata.AnnData(A).write_h5ad(path),
        "a.mtx": lambda: scipy.io.mmwrite(path, A),
        "a.mtx.gz": lambda: scipy.io.mmwrite(gzip.open(path, "wb"), A),  # noqa: SIM115
        "a.svm.bz2": lambda: dump_svmlight_file(A, np.ones(len(B)), bz2.open(path, "wb"), zero_based=False),  # noqa: SIM115
        "a.csv": lambda: np.savetxt(path, B, delimiter=","),
    }[path.name]()
    return path


SAMPLES = ["plain.npz", "packed.npz", "a.npy", "a.h5ad", "a.mtx", "a.mtx.gz", "a.svm.bz2", "a.csv"]


@pytest.mark.parametrize("name", SAMPLES)
def test_truncated_empty_and_misnamed_files_are_refused(B, tmp_path, name, keeping):
    path = write_sample(tmp_path / name, B)
    assert_allclose(dense(path), B, rtol=1e-15)
    content = path.read_bytes()
    misnamed = tmp_path / ("b.mtx" if name == "a.h5ad" else "b.h5ad")
    misnamed.write_bytes(content)
    with pytest.raises(ValueError, match=r"b\.\w+: it is named as .* but begins like"):
        dense(misnamed)
    for length in (0, 3, len(content) // 3, len(content) - 700):
        path.write_bytes(content[:length])
        if (name, length) != ("a.csv", 3):  # "0.0" is a table
            with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
                dense(path)


@pytest.mark.parametrize("name", ["plain.npz", "packed.npz"])
def test_a_flipped_bit_in_an_archive_is_noticed(B, tmp_path, name, keeping):
    content = bytearray(write_sample(path := tmp_path / name, B).read_bytes())
    content[zipfile.ZipFile(path).getinfo("data.npy").header_offset + 1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        dimfold.column_stats(dimfold.open_matrix(path))


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(
    ("array", "position", "value", "message"),
    [
        ("indices", -1, -1, "index -1"),
        ("indices", -1, 2**32 + 1, "index 4294967297"),
        ("indptr", 20, 0, "indptr decreases"),
        ("indptr", -1, 10**6, "past the end"),
        ("indptr", 0, 1, "start at 0"),
    ],
)
def test_broken_structure_in_a_file(B, tmp_path, layout, array, position, value, message, keeping):
    A = scipy.sparse.csr_array(B).asformat(layout)
    parts = {"indices": A.indices.astype(np.int64), "indptr": A.indptr.copy(), "data": A.data}
    parts[array][position] = value
    np.savez(tmp_path / "a.npz", format=layout.encode(), shape=A.shape, **parts)
    with pytest.raises(ValueError, match=message):
        dimfold.column_stats(dimfold.open_matrix(tmp_path / "a.npz"))


def test_what_is_no_matrix_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        dimfold.open_matrix(tmp_path / "absent.npz")
    with pytest.raises(ValueError, match=r"folder with no matrix\.mtx"):
        dimfold.open_matrix(tmp_path)
    with pytest.raises(ValueError, match="is a folder, to which header= does not apply"):
        dimfold.open_matrix(tmp_path, header=True)
    for array, message in ((np.ones(3), "2-D"), (np.array([["a"]]), "not numbers"), (np.array([[{}]]), "pickled")):
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(ValueError, match=message):
            dimfold.open_matrix(tmp_path / "a.npy")
    with pytest.raises(ValueError, match="key= does not apply"):
        dimfold.open_matrix(tmp_path / "a.npy", key="raw")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(ValueError, match="is a pipe"):
            dimfold.open_matrix(tmp_path / "pipe")


@pytest.mark.parametrize("n_before", [0, 3, 60_000])
@pytest.mark.parametrize(
    ("field", "line"),
    [("real", f"2 2 {value}") for value in ("1,5", "1.5D+02", "1.234.567", "1e5e3", "1-2", "1e", ".", "1 5", "")]
    + [("integer", "2 2 1.5"), ("real", "2 1.5 1")],
)
def test_matrix_market_lines_that_scipy_would_cut_short(tmp_path, field, line, n_before):
    body = "1 1 1\n" * n_before + f"{line}\n" + "1 2 1\n" * 2
    (path := tmp_path / "a.mtx").write_text(
        f"%%MatrixMarket matrix coordinate {field} general\n2 2 {n_before + 3}\n{body}"
    )
    with pytest.raises(ValueError, match=f"line {n_before + 3},"):
        dense(path)


def test_matrix_market_numbers_in_every_form(tmp_path):
    words = ["1", "-2.", ".5", "-.25", "1e3", "1.5E-2", "2.e+1", "+1.5E+00"]
    body = "\r\n\r\n".join(f"\t{word} " for word in words)
    (path := tmp_path / "a.mtx").write_bytes(f"%%MatrixMarket matrix array real general\n8 1\n{body}".encode())
    assert_array_equal(dense(path)[:, 0], [float(word) for word in words])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("array real symmetric\n3 1\n1\n2\n3\n", "declared symmetric"),
        ("array real general\n0 2\n1\n", "empty"),
        ("array real skew-symmetric\n1 1\n1\n2\n3\n", "more entries"),
        ("array real symmetric\n2 2\n1\n2\n", "lacks 1 of the entries"),
        ("coordinate real general\n% a\n\n% b\n2 2 1\n3 1 1\n", "line 6.*out of bounds"),
        ("coordinate pattern general\n2 2 1\n1 1 5\n", "line 3"),
        ("coordinate pattern general\n2 2 1\n1 0\n", "line 3.*out of bounds"),
        ("coordinate pattern general\n2 2 1\n1 4294967297\n", "line 3.*out of bounds"),
        ("coordinate pattern general\n2 2 1\n1 18446744073709551617\n", "line 3"),
        ("coordinate pattern general\n2 2 2\n1 1\n2\n", "line 4, '2', does not hold"),
        ("coordinate pattern general\n2 2 0\n1 1\n", "line 3.*more entries"),
        ("array integer general\n1 1\n9223372036854775808\n", "line 3.*64-bit"),
        ("array unsigned-integer general\n1 1\n-1\n", "line 3.*unsigned"),
        ("array integer skew-symmetric\n2 2\n-9223372036854775808\n", "negative of"),
        ("array reel general\n1 1\n1\n", "line 1 has 'reel'"),
        ("coordinate real general\n2 2\n", "line 2.*rows, columns, entries"),
    ],
)
def test_matrix_market_bodies_that_contradict_the_header(tmp_path, text, message):
    (path := tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix {text}")
    with pytest.raises(ValueError, match=message):
        dense(path)


def test_svmlight_options(tmp_path):
    (path := tmp_path / "a.txt").write_text("1 qid:3 0:1.5 2:2\r\n-1 1:3\r\n", encoding="utf-8-sig")
    with pytest.raises(ValueError, match="zero_based=True"):
        dense(path)
    assert_array_equal(dense(path, zero_based=True, n_features=4), [[1.5, 0, 2, 0], [0, 3, 0, 0]])
    path.write_bytes(b"1 1:1.5\r-1 2:3\r")
    with pytest.raises(ValueError, match="carriage return"):
        dense(path)


@pytest.mark.parametrize("name", ["a.mtx", "a.svm.bz2", "a.csv"])
def test_a_text_file_too_large_for_max_memory_says_so_first(tmp_path, name):
    X = np.random.default_rng(0).integers(1, 9, (1200, 50)).astype(float)
    source = dimfold.open_matrix(write_sample(tmp_path / name, X))
    with pytest.raises(MemoryError, match=r"needs max_memory of at least (\S+),.*read whole") as refusal:
        dimfold.column_stats(source, max_memory="500kB")
    enough = refusal.value.args[0].split("at least ")[1].partition(",")[0]
    assert_allclose(dimfold.column_stats(source, max_memory=enough).mean, X.mean(axis=0))


@pytest.mark.parametrize("view", [lambda X: X, lambda X: X[:5, :], lambda X: X.map_blocks(np.abs)])
@pytest.mark.parametrize("estimator", [dimfold.RandomProjection, dimfold.PCA])
@pytest.mark.parametrize("method", ["fit", "transform"])
def test_no_look_at_a_table_reads_it_beyond_max_memory(tmp_path, view, estimator, method):
    frame = pd.DataFrame(np.random.default_rng(0).integers(9, size=(30_000, 3)), columns=list("abc"))
    frame.to_csv(tmp_path / "a.csv", index=False)
    model = estimator(2).fit(frame).set_params(max_memory="3MB")
    with pytest.raises(MemoryError, match=r"Reading a\.csv needs max_memory"):
        getattr(model, method)(view(dimfold.open_matrix(tmp_path / "a.csv")))


def test_real_tables(data):
    votes = dimfold.open_matrix(data / "senate109_votes.csv")
    reference = pd.read_csv(data / "senate109_votes.csv").iloc[:, 2:]
    assert_array_equal(np.vstack(list(votes.blocks())), reference)
    assert list(votes.columns) == list(reference.columns)
    assert_array_equal(dense(data / "pitprops.csv"), np.loadtxt(data / "pitprops.csv", delimiter=",", skiprows=1))


@pytest.fixture(params=["one run", "a run for each line"])
def runs(request, monkeypatch):
    if request.param != "one run":
        monkeypatch.setattr(tables, "_RUN_CHARACTERS", 1)


TABLE = [[1.5, np.nan], [-2, 4000], [0.25, 7]]


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,\n-2,4000\n0.25,7",
        "\ufeffa,b\r\n1.5,NA\r\n\r\n-2,4e3\r\n,\r\n.25,+7\r\n\r\n",
        "a,b\r1.5,n/a\r\u22122,4000\r0.25,7\r",
        "name\ta\tb\nSmith, J\t1.5\t\nJones, K\t-2\t4000\nLee, M\t0.25\t7\n",
        "sep=;\na;b\n1,5;\n-2;4000\n0,25;7\n",
        "Results 2024,,\n,,\nname,a,b\nx,1.5,\ny,-2,4000\nz,0.25,7\n",
        "Results, spring\n\nname,a,b,day\nx,1.5,,2024-01-02\ny,-2,4000,03/01/2024\nz,0.25,7,4.1.2024\n",
        ",a,b\n0,1.5,\n1,-2,4000\n2,0.25,7\n",
        '"a" "b"\n"1" 1.5 NA\n"2" -2 4000\n"3" 0.25 7\n',
        "sample_id,a,b,label\n17,1.5,,0\n18,-2,4000,1\n19,0.25,7,0\n",
        'note,a,b\n"two\nlines, ""quoted""","1.5",""\nx,-2,4000\ny,0.25,7\n',
        "a , b,,\n 1.5 , ,,\n-2 , 4000,,\n0.25 , 7,,\n",
        "# a b\n1.5   nan\n-2    4000\n0.25  7\n",
        "# made by hand\na|b\n1.5|\n-2|4000\n0.25|7\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text, runs):
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    assert_array_equal(dense(path), TABLE)
    assert list(dimfold.open_matrix(path).columns) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,#DIV/0!\n5,6\n", "line 3 has '#DIV/0!' in column 'b'"),
        ('a,b\n1,"1,234"\n3,"5,678"\n', "line 2 has '1,234'"),
        ("a,b\n1,12%\n3,15%\n", "line 2 has '12%'"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4.* 2 cells"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8,9\n1,2,3\n", "line 3.* 2 cells"),
        ("a b c\n1 2 3\n 4 5\n6 7 8\n", "line 3.* 2 cells"),
        ('n,a\n"two\nlines",1\n\nx,2\ny,1.0.5\n', "line 6 has '1.0.5'"),
        ("a;b\n1,5;2\n3;4.5\n", "line 3 has '4.5'"),
        ("n,a\nx,1\ny,2\nTotal,3\n", "line 4 is labelled 'Total'"),
        ("about 1,2.5,3\n4,5,9\n7,8,1\n", "'about 1' among numbers"),
        ("country,2019,2020\nPeru,1.5,2\nChad,3,4\n", "header=True or header=False"),
        ("a,b\n", "no rows"),
        ("a,b\nx,y\n", "no column of numbers"),
        ("n,a\nJos\udce9,1\n", "not UTF-8"),
    ],
)
def test_unclear_tables_are_refused_with_the_cause(tmp_path, text, message, runs):
    (path := tmp_path / "a.csv").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=message):
        dense(path)


def test_header_settles_a_first_row_of_numbers(tmp_path):
    (path := tmp_path / "a.csv").write_text("0,1,2\n5,3,4\n")
    assert_array_equal(dense(path, header=True), [[5, 3, 4]])
    assert_array_equal(dense(path, header=False), [[0, 1, 2], [5, 3, 4]])


@given(
    arrays.arrays(float, arrays.array_shapes(min_dims=2, max_dims=2), elements=st.floats(allow_nan=False)),
    st.sampled_from([(",", "."), ("\t", "."), (";", ".")]),
    st.booleans(),
)
def test_what_pandas_writes_comes_back_exactly(tmp_path_factory, X, marks, index):
    path = tmp_path_factory.mktemp("table") / "a.csv.gz"
    pd.DataFrame(X).add_prefix("x").to_csv(path, sep=marks[0], decimal=marks[1], index=index)
    assert_array_equal(dense(path), X)


@pytest.mark.parametrize(("separator", "decimal"), [(",", "."), (";", ","), (" ", ".")])
@pytest.mark.parametrize("quote", ["", '"'])
def test_table_cells_are_rounded_as_python_rounds_them(tmp_path, separator, decimal, quote):
    words = ["9007199254740993", "9007199254740993.0000000000000000001", "2.2250738585072011e-308", "2.47e-324"]
    words += ["2.48e-324", "1.7976931348623158E+308", "1e999", "-1e-999", "+.5", "5.", "007", "1" * 400, "-Infinity"]
    lines = [f"{quote}{word.replace('.', decimal)}{quote}{separator}1\n" for word in words]
    (path := tmp_path / "a.csv").write_text(f"a{separator}b\n" + "".join(lines))
    assert_array_equal(dense(path)[:, 0], [float(word) for word in words])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
def test_a_long_table_with_labels_and_gaps(tmp_path, quoting):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((9000, 3)) < 0.2, np.nan, rng.standard_normal((9000, 3)))
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    frame.insert(1, "note", [f"n\u00e9 {row}" if row != 4000 else 'a, "b"\nc' for row in range(len(X))])
    frame.to_csv(path := tmp_path / "a.csv", quoting=quoting)
    assert_array_equal(dense(path), X)
    with open(path, "a") as file:
        file.write("9000,1,x,2%,3\n")
    with pytest.raises(ValueError, match="line 9003 has '2%' in column 'b'"):
        dense(path)


def test_concurrent_readers(tmp_path):
    X = np.random.default_rng(0).random((2000, 20))
    paths = [write_sample(tmp_path / name, X) for name in ("a.csv", "a.mtx")]
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(dense, 6 * paths):
            assert_allclose(result, X, rtol=1e-15)
