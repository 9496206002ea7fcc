"""Matrix Market files, and the folders of them that Cell Ranger writes."""

import codecs
import io
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np

from dimfold._kernels.job import Job
from dimfold._matrix.formats.files import File
from dimfold._matrix.formats.number_lines import count_lines, parser_threads
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.loaded import Content, Loaded
from dimfold._matrix.sources.rows import as_rows

_CHUNK_BYTES = 1 << 18


def _read_header(stream: IO[bytes]) -> bytes:
    """The banner and the line of sizes, with empty comments between them so that SciPy numbers the lines rightly."""
    lines: list[bytes] = []
    for number, line in enumerate(stream):
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if line and not (lines and line.startswith(b"%")):
            lines.append(line)
        if len(lines) == 2:
            return b"%%MatrixMarket" + lines[0][len(b"%%MatrixMarket") :] + b"\n%" * (number - 1) + b"\n" + line + b"\n"
    raise EOFError("it ends before the line that gives its size")


class _Screened(io.RawIOBase):
    """The file on its way to SciPy's parser, cut off at the first fault.

    That parser reads ``1,5`` and ``1.0.5`` as 1, ignores extra numbers on a line, and does not count those of a
    symmetric array.
    """

    def __init__(self, stream: IO[bytes], fields: tuple[type, ...], n_lines: int) -> None:
        self._stream, self._fields, self._n_left = stream, fields, n_lines
        self._pending = io.BytesIO(_read_header(stream))
        self.fault: BaseException | None = None

    def readable(self) -> bool:
        return True

    def _refuse(self, lines: bytes) -> NoReturn:
        """``lines`` were read last, and one of them is malformed."""
        start = self._stream.tell() - len(lines)
        self._stream.seek(0)
        numbered = (pair for pair in enumerate(self._stream, 1) if self._stream.tell() > start)
        number, line = next(pair for pair in numbered if count_lines(pair[1], self._fields) is None)
        wanted = ", ".join("an integer" if field is int else "a number such as 1.5" for field in self._fields)
        text = line.strip()[:60].decode(errors="replace")
        raise ValueError(f"line {number}, {text!r}, does not hold just what its header declares: {wanted}")

    def _next_lines(self) -> bytes:
        lines = self._stream.read(_CHUNK_BYTES) + self._stream.readline()
        if (count := count_lines(lines, self._fields)) is None:
            self._refuse(lines)
        self._n_left -= count
        if self._n_left < 0:
            raise ValueError("it holds more entries than its header declares")
        if self._n_left and not lines:
            raise EOFError(f"it lacks {self._n_left:,} of the entries that its header declares")
        lines = lines.replace(b"+", b"")  # SciPy refuses +1
        return lines + b"\n" * (not lines.endswith(b"\n") and bool(lines))

    def readinto(self, buffer: Any) -> int:
        if not (count := self._pending.readinto(buffer)) and self.fault is None:
            try:
                self._pending = io.BytesIO(self._next_lines())
            except BaseException as error:  # raised again once the parser's threads have ended
                self.fault = error
            count = self._pending.readinto(buffer)
        return count


def _load(
    file: File, fields: tuple[type, ...], n_lines: int, transposed: bool, columns: np.ndarray | None, job: Job
) -> Content:
    import scipy.io

    with file.open_plain() as stream, parser_threads(job.threads_for(file.size / 20)):
        screened = _Screened(stream, fields, n_lines)
        try:
            matrix: Any = scipy.io.mmread(io.BufferedReader(screened, _CHUNK_BYTES), spmatrix=False)
        finally:
            if screened.fault is not None:
                raise screened.fault
    matrix = matrix.T if transposed else matrix
    return Content(np.ascontiguousarray(matrix) if isinstance(matrix, np.ndarray) else as_rows(matrix, "it"), columns)


def open_market(file: File, transposed: bool = False, columns: np.ndarray | None = None) -> Source:
    import scipy.io

    with file.reading(), file.open_plain() as stream:
        n_rows, n_columns, n_entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(_read_header(stream)))
    shape = (n_columns, n_rows) if transposed else (n_rows, n_columns)
    if columns is not None and len(columns) != shape[1]:
        raise file.error(f"it has {shape[1]} features, but the list beside it names {len(columns)}")
    if symmetry != "general" and n_rows != n_columns:
        raise file.error(f"it is declared {symmetry}, but is {n_rows} x {n_columns}")
    if (layout, field) == ("array", "pattern"):
        raise file.error("it is declared both an array and a pattern, so it has no entries to read")
    if not n_rows * n_columns:
        raise file.error(f"it is empty, with {n_rows} rows and {n_columns} columns")
    fields: tuple[type, ...] = (int if field.endswith("integer") else float,) * {"pattern": 0, "complex": 2}.get(
        field, 1
    )
    value_bytes = 8 * max(1, len(fields))
    if layout == "array":
        peak = 2 * n_rows * n_columns * value_bytes
        triangle = n_rows * (n_rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
        n_lines = n_rows * n_columns if symmetry == "general" else triangle
    else:  # as coordinates and as rows, and for a symmetric file with its mirror image
        index_bytes = 4 if max(*shape, 2 * n_entries) < 2**31 else 8
        peak = n_entries * (3 * index_bytes + 3 * value_bytes) * (1 if symmetry == "general" else 3) + 16 * shape[0]
        fields, n_lines = (int, int, *fields), n_entries
    return Loaded(
        file, partial(_load, file, fields, n_lines, transposed, columns), peak + min(file.size, 8_000_000), shape
    )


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
