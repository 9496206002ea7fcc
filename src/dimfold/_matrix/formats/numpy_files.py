"""NumPy's ``.npy`` and SciPy's ``.npz``, which is a zip archive of them."""

import contextlib
import io
import math
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np
import scipy.sparse

from dimfold._kernels.job import Job
from dimfold._matrix.formats.files import File
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.loaded import Content, Loaded
from dimfold._matrix.sources.reorder import Entries, Transposed, rows_from_entries, run_size
from dimfold._matrix.sources.rows import Form, Reader, as_rows, check_indices, even_cuts, usable_dtype
from dimfold._matrix.sources.scratch import Buffer, fill
from dimfold._matrix.sources.stored import CsrArrays, DenseArrays, Stored, check_shape

# The lengths of the name and of the extra field, which end the 30 bytes of a zip member's local header.
_LOCAL_HEADER = struct.Struct("<26xHH")
# zipfile copies what it reads, so that should stay in the cache.
_UNZIPPED_AT_ONCE = 1 << 18
# Arrays of fewer bytes than this are read when the file is opened: opening it again would take longer than that does.
_KEPT_BYTES = 1 << 16
_CSR_MEMBERS = ["indptr", "indices", "data"]
_USUAL_HEADER = re.compile(
    rb"\{'descr': '([<>|](?:b1|[iu][1248]|f[248]|c8|c16|S3))', 'fortran_order': (True|False), "
    rb"'shape': \((?:(\d+),(?: (\d+))?)?\), \} {0,128}\n"
)


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Shape, Fortran order and type. NumPy's parser compiles the text, which takes longer than a small array does."""
    if np.lib.format.read_magic(stream) != (1, 0):
        return np.lib.format.read_array_header_2_0(stream)
    length = stream.read(2)
    text = stream.read(int.from_bytes(length, "little"))
    if not (match := _USUAL_HEADER.fullmatch(text)):
        return np.lib.format.read_array_header_1_0(io.BytesIO(length + text))
    dtype, order, *shape = match.groups()
    return tuple(int(count) for count in shape if count), order == b"True", np.dtype(dtype.decode())


class _Array:
    """The ``.npy`` array that starts where ``stream`` stands. One in Fortran order reads as its transpose."""

    def __init__(
        self, stream: IO[bytes], file: File, size: int, is_deflated: bool = False, direct: bool = False
    ) -> None:
        origin = stream.tell()
        shape, self.by_columns, self.dtype = _read_header(stream)
        if self.dtype.hasobject:
            raise ValueError("it holds pickled objects, not numbers. Save a sparse matrix with scipy.sparse.save_npz")
        self.shape = shape[::-1] if self.by_columns else shape
        self._stream, self._file, self._start, self.is_deflated = stream, file, stream.tell(), is_deflated
        self.is_unzipped = isinstance(stream, zipfile.ZipExtFile)
        self._allocate: Any = Buffer().array if direct else np.empty
        self._whole: np.ndarray | None = None
        self.n_bytes = math.prod(shape) * self.dtype.itemsize
        if self._start - origin + self.n_bytes > size:
            raise EOFError(f"it ends before its {math.prod(shape):,} values do")

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._whole is not None:
            return self._whole[rows].copy()
        shape = (rows.stop - rows.start, *self.shape[1:])
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        if self._stream.tell() != (position := self._start + rows.start * row_bytes):
            self._stream.seek(position)
        part = self._allocate(shape, self.dtype)
        fill(self._stream, part, _UNZIPPED_AT_ONCE if self.is_unzipped else None)
        self._file.check()
        return part

    def load(self) -> np.ndarray:
        """Read all of it now, so that slices no longer need the file."""
        self._whole = np.empty(self.shape, self.dtype)
        fill(self._stream, self._whole)
        del self._stream
        return self._whole


def _member(file: File, archive: zipfile.ZipFile, name: str, raw: IO[bytes] | None = None) -> _Array:
    """``zipfile`` verifies the checksum as the end is read. A stored member can bypass it, and be read from ``raw``."""
    member = archive.getinfo(f"{name}.npy")
    if raw is not None:
        raw.seek(member.header_offset)
        raw.seek(sum(_LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))), 1)
    is_deflated = member.compress_type != zipfile.ZIP_STORED
    return _Array(raw or archive.open(member), file, member.file_size, is_deflated, raw is not None)


@contextlib.contextmanager
def _open_kept(file: File, arrays: CsrArrays | DenseArrays) -> Iterator[CsrArrays | DenseArrays]:
    with file.reading():
        yield arrays


def _source(file: File, arrays: CsrArrays | DenseArrays, parts: list[_Array], reopen: Callable[..., Any]) -> Stored:
    """``arrays`` are open and made of ``parts``. ``reopen(direct=...)`` opens them again."""
    if sum(part.n_bytes for part in parts) < _KEPT_BYTES:
        for part in parts:
            part.load()
        reopen = partial(_open_kept, file, arrays)
        return Stored(reopen, reopen, file, opened=arrays)
    is_deflated = any(part.is_deflated for part in parts)
    return Stored(reopen, None if is_deflated else partial(reopen, direct=True), file, opened=arrays)


@contextlib.contextmanager
def _open_members(file: File, names: list[str], direct: bool = False) -> Iterator[list[_Array]]:
    with file.reading(), open(file, "rb", buffering=0) as raw, zipfile.ZipFile(raw) as archive:
        yield [_member(file, archive, name, raw if direct else None) for name in names]


@contextlib.contextmanager
def _open_csr(file: File, shape: tuple[int, int], direct: bool = False) -> Iterator[CsrArrays]:
    with _open_members(file, _CSR_MEMBERS, direct) as (indptr, indices, data):
        yield CsrArrays(indptr, indices, data, shape)


@contextlib.contextmanager
def _open_array(file: File, member: str | None, direct: bool = False) -> Iterator[_Array]:
    if member is None:
        with file.reading(), open(file, "rb", buffering=0) as raw:
            yield _Array(raw, file, file.size, direct=direct)
    else:
        with _open_members(file, [member], direct) as (array,):
            yield array


@contextlib.contextmanager
def _open_dense(file: File, member: str | None, direct: bool = False) -> Iterator[DenseArrays]:
    with _open_array(file, member, direct) as array:
        yield DenseArrays(array)


def open_npy(file: File, member: str | None = None) -> Source:
    with _open_array(file, member) as array:
        stored = _source(file, DenseArrays(array), [array], partial(_open_dense, file, member))
        return Transposed(stored) if array.by_columns else stored


class _Coordinates(Source):
    def __init__(self, file: File, shape: tuple[int, int]) -> None:
        self.file, self._shape = file, shape
        with _open_members(file, ["row", "col", "data"]) as (row, column, data):
            if not row.shape == column.shape == data.shape == data.shape[:1]:
                raise ValueError("its row, col and data differ in length")
            if row.dtype.kind not in "iu" or column.dtype.kind not in "iu":
                raise ValueError("its row and col are not integers")
            self._form, self._n_entries = Form(shape[1], usable_dtype(data.dtype), True), data.shape[0]

    @property
    def n_rows(self) -> int:
        return self._shape[0]

    @property
    def form(self) -> Form:
        return self._form

    @property
    def n_entries(self) -> int:
        return self._n_entries

    def _entries(self, n_bytes: int) -> Iterator[Entries]:
        with _open_members(self.file, ["row", "col", "data"]) as arrays:
            for first, end in even_cuts(self.n_entries, n_bytes // self.form.entry_bytes):
                rows, columns, values = (array[first:end] for array in arrays)
                check_indices(rows, self.shape[0])
                check_indices(columns, self.shape[1])
                yield rows, columns, values

    def stream(self, job: Job, n_bytes: int) -> Reader:
        with run_size(self, job, n_bytes) as size:
            yield from rows_from_entries(self._entries(size), self.n_rows, self.form, job, size)


def _load_npz(file: File, _: Job) -> Content:
    return Content(as_rows(scipy.sparse.load_npz(file.path), "it"))


def _csr_source(file: File, archive: zipfile.ZipFile, shape: tuple[int, int]) -> Stored:
    indptr, indices, data = parts = [_member(file, archive, name) for name in _CSR_MEMBERS]
    return _source(file, CsrArrays(indptr, indices, data, shape), parts, partial(_open_csr, file, shape))


def open_npz(file: File, key: str | None) -> Source:
    with file.reading(), zipfile.ZipFile(file.path) as archive:
        members = {member.filename[:-4]: member for member in archive.infolist() if member.filename.endswith(".npy")}
        if not members:
            raise ValueError("it is a zip archive with no NumPy array in it. Unpack it, or save a spreadsheet as CSV")
        if "format" not in members or "data" not in members:
            if key not in members and (key is not None or len(members) > 1):
                raise ValueError(f"it holds the arrays {', '.join(members)}. Name one with key=")
            return open_npy(file, key or next(iter(members)))
        if key is not None:
            raise ValueError("it holds one sparse matrix, so key= does not apply")
        layout = str(_member(file, archive, "format").load().astype(str))
        shape = check_shape(_member(file, archive, "shape").load())
        if layout in ("csr", "csc"):
            by_rows = _csr_source(file, archive, shape if layout == "csr" else shape[::-1])
            return by_rows if layout == "csr" else Transposed(by_rows)
    if layout == "coo" and "row" in members:
        return _Coordinates(file, shape)
    return Loaded(file, partial(_load_npz, file), 5 * sum(member.file_size for member in members.values()), shape)
