"""``open_matrix``: telling what a file is."""

import codecs
import os
import re
import stat
from pathlib import Path

from dimfold._arguments import check_flag, check_integer
from dimfold._matrix.formats.files import File
from dimfold._matrix.formats.hdf5 import open_hdf5
from dimfold._matrix.formats.market import open_10x_folder, open_market
from dimfold._matrix.formats.numpy_files import open_npy, open_npz
from dimfold._matrix.formats.svmlight import open_svmlight
from dimfold._matrix.formats.tables import open_table
from dimfold._matrix.sources.base import Source

_NPZ, _NPY, _HDF5, _MARKET, _SVMLIGHT, _TABLE = (
    "a .npz archive",
    "a .npy array",
    "an HDF5 file",
    "a Matrix Market file",
    "an svmlight file",
    "a table of text",
)
_FOLDER = "a folder"
_SIGNATURES = {b"PK\3\4": _NPZ, b"\x93NUMPY": _NPY, b"\x89HDF\r\n\x1a\n": _HDF5}
_SUFFIXES = {
    ".npz": _NPZ,
    ".npy": _NPY,
    ".mtx": _MARKET,
    **dict.fromkeys((".h5ad", ".h5", ".hdf5"), _HDF5),
    **dict.fromkeys((".svm", ".svmlight", ".libsvm"), _SVMLIGHT),
    **dict.fromkeys((".csv", ".tsv"), _TABLE),
}
_SVMLIGHT_LINE = re.compile(rb"[^\s:]*([ \t]+(qid|-?\d+):[^\s:]+)+\s*")


def _kind_of_text(start: bytes) -> str:
    text = start[: 1 << 16].removeprefix(codecs.BOM_UTF8)
    if not text.strip():
        raise ValueError("it is empty")
    if text.startswith(tuple(_SIGNATURES)):
        raise ValueError("it is a compressed copy of a binary file. Decompress it first")
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it is UTF-16 text. Save it again as UTF-8")
    if b"\0" in text:
        raise ValueError("it is neither UTF-8 text nor a .npz, .npy, .h5ad or 10x file")
    if text.lstrip()[:20].lower().startswith(b"%%matrixmarket"):
        return _MARKET
    # The start of the first line that has more than one word, without a pair that has been cut in two.
    lines = (line.partition(b"#")[0] for line in text.splitlines())
    line = next((line for line in lines if len(line.split()) > 1), b"")
    return _SVMLIGHT if _SVMLIGHT_LINE.fullmatch(re.sub(rb"(?<=.{999}) .*", b"", line, count=1)) else _TABLE


def open_matrix(
    path: str | os.PathLike[str],
    *,
    key: str | None = None,
    n_features: int | None = None,
    zero_based: bool = False,
    header: bool | None = None,
) -> Source:
    """A source for the matrix in a file, with a row for each sample.

    SciPy ``.npz``, ``.npy``, ``.h5ad`` and 10x HDF5 files are streamed. Matrix Market, svmlight, CSV and TSV files
    (plain, gzip, bzip2 or xz) and 10x folders are read whole at their first use, if ``max_memory`` allows.

    ``key`` is ``"raw"`` or a layer of an ``.h5ad``, a 10x genome, or an array of a NumPy ``.npz``. ``n_features`` and
    ``zero_based`` describe an svmlight file. ``header`` says whether a table begins with names, where that is unclear.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"open_matrix takes the path of a file or folder, not a {type(path).__name__}.")
    if not (key is None or isinstance(key, str)):
        raise TypeError(f"key must be text or None, not {key!r}.")
    n_features = None if n_features is None else check_integer("n_features", n_features)
    zero_based, header = check_flag("zero_based", zero_based), None if header is None else check_flag("header", header)
    path = (path if isinstance(path, Path) else Path(path)).expanduser()
    options = (
        ("key", key is not None, (_NPZ, _HDF5, _FOLDER)),
        ("n_features", n_features is not None, (_SVMLIGHT,)),
        ("zero_based", zero_based, (_SVMLIGHT,)),
        ("header", header is not None, (_TABLE,)),
    )

    def check_options(kind: str, subject: object) -> None:
        for option, given, kinds in options:
            if given and kind not in kinds:
                raise ValueError(f"{subject} is {kind}, to which {option}= does not apply")

    file = File(path)
    if stat.S_ISDIR(file.mode):
        check_options(_FOLDER, path)
        return open_10x_folder(path, key)
    if not stat.S_ISREG(file.mode):
        raise file.error("it is a pipe or a device, which cannot be read twice. Write the data to a file first")
    with file.reading():
        binary = next((kind for signature, kind in _SIGNATURES.items() if file.signature.startswith(signature)), None)
        start = b"" if binary else next(file.chunks(), b"")
        kind = binary or _kind_of_text(start)
        named = _SUFFIXES.get(os.path.splitext(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower()))[1], kind)
        if (named, kind) == (_SVMLIGHT, _TABLE):  # its first rows may hold no entries
            kind = named
        if named != kind:
            raise ValueError(f"it is named as {named}, but begins like {kind}. Check it, and correct its extension")
        if kind in (_MARKET, _SVMLIGHT) and b"\r" in start and re.search(rb"\r[^\r\n]", start):
            raise ValueError("its lines end in a bare carriage return. Save it with Unix or Windows line endings")
        check_options(kind, "it")
    if kind == _SVMLIGHT:
        return open_svmlight(file, n_features, zero_based)
    if kind == _TABLE:
        return open_table(file, header)
    if kind == _NPZ:
        return open_npz(file, key)
    if kind == _HDF5:
        return open_hdf5(file, key)
    return open_npy(file) if kind == _NPY else open_market(file)
