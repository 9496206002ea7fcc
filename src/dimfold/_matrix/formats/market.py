"""Matrix Market files, and the folders of them that Cell Ranger writes."""

import codecs
import io
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.sparse

from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import SparseBlock, index_dtype
from dimfold._matrix.formats.files import File
from dimfold._matrix.formats.market_lines import Lines, read_lines
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.loaded import Content, Loaded
from dimfold._matrix.sources.rows import Rows, as_rows
from dimfold._matrix.transposing import transposed_rows

# How many values a line has, and their type.
_FIELDS = {
    "real": (1, "f8"),
    "double": (1, "f8"),
    "complex": (2, "f8"),
    "pattern": (0, "f8"),
    "integer": (1, "i8"),
    "unsigned-integer": (1, "u8"),
}
_MIRRORS: dict[str, Any] = {"symmetric": np.asarray, "skew-symmetric": np.negative, "hermitian": np.conjugate}
_BANNER = (("matrix",), ("coordinate", "array"), tuple(_FIELDS), ("general", *_MIRRORS))


class _Header(NamedTuple):
    lines: Lines
    symmetry: str
    n_bytes: int


def _header_lines(stream: IO[bytes]) -> list[tuple[int, str]]:
    """The banner and the line of sizes, with their numbers."""
    lines: list[tuple[int, str]] = []
    for number, line in enumerate(stream, 1):
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if line and not (lines and line.startswith(b"%")):
            lines.append((number, line.decode("ascii", "replace")))
        if len(lines) == 2:
            return lines
    raise EOFError("it ends before the line that gives its size")


def _read_header(stream: IO[bytes]) -> _Header:
    (banner_number, banner), (number, line) = _header_lines(stream)
    name, *words = [*banner.lower().split(), "", "", "", ""][:5]
    for word, choices in zip([name, *words], [("%%matrixmarket",), *_BANNER], strict=True):
        if word not in choices:
            raise ValueError(f"line {banner_number} has {word[:60]!r} in place of {' or '.join(choices)}")
    _, layout, field, symmetry = words
    wanted = ("rows", "columns") if layout == "array" else ("rows", "columns", "entries")
    sizes = line.split()
    if len(sizes) != len(wanted) or not all(size.isdigit() and int(size) < 2**63 for size in sizes):
        raise ValueError(f"line {number}, {line[:60]!r}, does not hold just the counts of its {', '.join(wanted)}")
    n_rows, n_columns = int(sizes[0]), int(sizes[1])
    if symmetry != "general" and n_rows != n_columns:
        raise ValueError(f"it is declared {symmetry}, but is {n_rows} x {n_columns}")
    if (layout, field) == ("array", "pattern"):
        raise ValueError("it is declared both an array and a pattern, so it has no entries to read")
    if (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
        raise ValueError("it is declared both unsigned and skew-symmetric")
    if not n_rows * n_columns:
        raise ValueError(f"it is empty, with {n_rows} rows and {n_columns} columns")
    triangle = n_rows * (n_rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    n_lines = int(sizes[2]) if layout != "array" else n_rows * n_columns if symmetry == "general" else triangle
    n_values, dtype = _FIELDS[field]
    lines = Lines(n_lines, (n_rows, n_columns), 0 if layout == "array" else 2, n_values, np.dtype(dtype))
    return _Header(lines, symmetry, stream.tell())


def _dense(values: np.ndarray, shape: tuple[int, int], symmetry: str) -> np.ndarray:
    """From the values of each column in turn: all of them, or those of the lower triangle."""
    if symmetry == "general":
        return values.reshape(shape[::-1]).T
    is_skew = symmetry == "skew-symmetric"
    if is_skew and values.dtype.kind == "i" and values.min(initial=0) == -(2**63):
        raise ValueError(f"it is declared {symmetry}, but the negative of {-(2**63)} is not a 64-bit integer")
    matrix = np.zeros(shape, values.dtype)
    for column in range(len(matrix)):
        first = column + is_skew
        lower, values = values[: len(matrix) - first], values[len(matrix) - first :]
        matrix[column, first:] = _MIRRORS[symmetry](lower)
        matrix[first:, column] = lower
    return matrix


@kernel
def _point_to_rows(rows: Any, columns: Any, indptr: Any) -> bool:
    """Whether the entries are in the order of CSR, with no duplicates. Only then is ``indptr`` complete."""
    row = column = -1
    for entry in range(len(rows)):
        if rows[entry] != row:
            if rows[entry] < row:
                return False
            while row < rows[entry]:
                row += 1
                indptr[row] = entry
        elif columns[entry] <= column:
            return False
        column = columns[entry]
    for rest in range(row + 1, len(indptr)):
        indptr[rest] = len(rows)
    return True


def _in_order(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> SparseBlock | None:
    indptr = np.empty(shape[0] + 1, index_dtype(max(*shape, len(rows))))
    if not _point_to_rows(rows, columns, indptr):
        return None
    return SparseBlock.of(indptr, columns.astype(indptr.dtype, copy=False), values, shape[1])


def _sparse(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int], job: Job) -> Rows:
    if block := _in_order(rows, columns, values, shape):
        return block
    # A pointer for each column must not outweigh the entries.
    if shape[1] <= len(rows) and (block := _in_order(columns, rows, values, shape[::-1])):
        return transposed_rows(block, job)
    return as_rows(scipy.sparse.coo_array((values, (rows, columns)), shape), "it")


def _load(file: File, header: _Header, transposed: bool, names: np.ndarray | None, job: Job) -> Content:
    lines, symmetry, n_bytes = header
    with file.open_plain() as stream:
        stream.seek(n_bytes)
        rows, columns, values = read_lines(file, stream, lines, job)
    values = (values.view(np.complex128) if lines.n_values == 2 else values).ravel()
    if not lines.n_indices:
        matrix = _dense(values, lines.shape, symmetry)
        return Content(np.ascontiguousarray(matrix.T if transposed else matrix), names)
    values = values.astype(np.result_type(values, np.float64), copy=False) if lines.n_values else np.ones(len(rows))
    if symmetry != "general":
        off = rows != columns
        rows, columns = np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]])
        values = np.concatenate([values, _MIRRORS[symmetry](values[off])])
    if transposed:
        return Content(_sparse(columns, rows, values, lines.shape[::-1], job), names)
    return Content(_sparse(rows, columns, values, lines.shape, job), names)


def open_market(file: File, transposed: bool = False, columns: np.ndarray | None = None) -> Source:
    with file.reading(), file.open_plain() as stream:
        header = _read_header(stream)
    lines = header.lines
    shape = lines.shape[::-1] if transposed else lines.shape
    if columns is not None and len(columns) != shape[1]:
        raise file.error(f"it has {shape[1]} features, but the list beside it names {len(columns)}")
    value_bytes = 8 * max(1, lines.n_values)
    if lines.n_indices:  # as coordinates and as rows, and for a symmetric file with its mirror image
        entry_bytes = 3 * (index_dtype(max(*shape, 2 * lines.n_lines)).itemsize + value_bytes)
        peak = lines.n_lines * entry_bytes * (1 if header.symmetry == "general" else 3) + 16 * shape[0]
    else:
        peak = 2 * shape[0] * shape[1] * value_bytes
    return Loaded(file, partial(_load, file, header, transposed, columns), peak + min(file.size, 8_000_000), shape)


def _member(folder: Path, *endings: str) -> File | None:
    """Downloads often put a sample's name before the usual one."""
    found = [path for path in sorted(folder.iterdir()) if path.name.lower().removesuffix(".gz").endswith(endings)]
    found = [path for path in found if not path.name.startswith(".")]
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        raise ValueError(f"{folder} holds {found[0].name} and {found[1].name}. Give each sample a folder of its own.")
    return File(found[0]) if found else None


def open_10x_folder(folder: Path, key: str | None) -> Source:
    genomes = [path.name for path in sorted(folder.iterdir()) if any(path.glob("matrix.mtx*"))]
    if key is not None or (len(genomes) == 1 and not _member(folder, "matrix.mtx")):
        if key not in (None, *genomes):
            raise ValueError(f"{folder} has no folder for the genome {key!r}. It has {', '.join(genomes) or 'none'}.")
        return open_10x_folder(folder / (key or genomes[0]), None)
    matrix, features = _member(folder, "matrix.mtx"), _member(folder, "features.tsv", "genes.tsv")
    if matrix is None:
        advice = f"Name one of {', '.join(genomes)} with key=" if genomes else "Pass the path of a file"
        raise ValueError(f"{folder} is a folder with no matrix.mtx or matrix.mtx.gz in it. {advice}.")
    names = None
    if features is not None:
        with features.reading(), io.TextIOWrapper(features.open_plain(), "utf-8-sig") as lines:
            # An identifier and then, in all but the barest files, the symbol.
            names = np.array([line.strip().split("\t")[:2][-1] for line in lines if line.strip()], dtype=object)
    return open_market(matrix, transposed=True, columns=names)
