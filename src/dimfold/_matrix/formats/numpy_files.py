"""NumPy's ``.npy`` and SciPy's ``.npz``, which is a zip archive of them."""

import contextlib
import math
import struct
import zipfile
from collections.abc import Iterator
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


class _Array:
    """The ``.npy`` array that starts where ``stream`` stands. One in Fortran order reads as its transpose."""

    def __init__(
        self, stream: IO[bytes], file: File, size: int, is_deflated: bool = False, direct: bool = False
    ) -> None:
        origin = stream.tell()
        version = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, self.by_columns, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise ValueError("it holds pickled objects, not numbers. Save a sparse matrix with scipy.sparse.save_npz")
        self.shape = shape[::-1] if self.by_columns else shape
        self._stream, self._file, self._start, self.is_deflated = stream, file, stream.tell(), is_deflated
        self._allocate: Any = Buffer().array if direct else np.empty
        if self._start - origin + math.prod(shape) * self.dtype.itemsize > size:
            raise EOFError(f"it ends before its {math.prod(shape):,} values do")

    def __getitem__(self, rows: slice) -> np.ndarray:
        shape = (rows.stop - rows.start, *self.shape[1:])
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        if self._stream.tell() != (position := self._start + rows.start * row_bytes):
            self._stream.seek(position)
        part = self._allocate(shape, self.dtype)
        fill(self._stream, part, _UNZIPPED_AT_ONCE if isinstance(self._stream, zipfile.ZipExtFile) else None)
        self._file.check()
        return part


@contextlib.contextmanager
def _open_members(file: File, names: list[str], direct: bool = False) -> Iterator[list[_Array]]:
    """``zipfile`` verifies each member's checksum as its end is read. ``direct`` bypasses it, for stored members."""
    with file.reading(), open(file, "rb", buffering=0) as raw, zipfile.ZipFile(raw) as archive:
        arrays = []
        for name in names:
            member = archive.getinfo(f"{name}.npy")
            if direct:
                raw.seek(member.header_offset)
                raw.seek(sum(_LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))), 1)
            stream = raw if direct else archive.open(member)
            arrays.append(_Array(stream, file, member.file_size, member.compress_type != zipfile.ZIP_STORED, direct))
        yield arrays


@contextlib.contextmanager
def _open_csr(file: File, shape: tuple[int, int], direct: bool = False) -> Iterator[CsrArrays]:
    with _open_members(file, ["indptr", "indices", "data"], direct) as (indptr, indices, data):
        yield CsrArrays(indptr, indices, data, shape)


@contextlib.contextmanager
def _open_dense(file: File, member: str | None, direct: bool = False) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        if member is None:
            stack.enter_context(file.reading())
            array = _Array(stack.enter_context(open(file, "rb", buffering=0)), file, file.size, direct=direct)
        else:
            (array,) = stack.enter_context(_open_members(file, [member], direct))
        arrays: Any = DenseArrays(array)
        arrays.by_columns, arrays.is_deflated = array.by_columns, array.is_deflated
        yield arrays


def open_npy(file: File, member: str | None = None) -> Source:
    with _open_dense(file, member) as arrays:
        direct = None if arrays.is_deflated else partial(_open_dense, file, member, direct=True)
        stored = Stored(partial(_open_dense, file, member), direct, file)
        return Transposed(stored) if arrays.by_columns else stored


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
        layout = str(np.lib.format.read_array(archive.open("format.npy")).astype(str))
        shape = check_shape(np.lib.format.read_array(archive.open("shape.npy")))
    if layout == "csr":
        stored = all(member.compress_type == zipfile.ZIP_STORED for member in members.values())
        return Stored(partial(_open_csr, file, shape), partial(_open_csr, file, shape, True) if stored else None, file)
    if layout == "csc":
        return Transposed(Stored(partial(_open_csr, file, shape[::-1]), file=file))
    if layout == "coo" and "row" in members:
        return _Coordinates(file, shape)
    return Loaded(file, partial(_load_npz, file), 5 * sum(member.file_size for member in members.values()), shape)
