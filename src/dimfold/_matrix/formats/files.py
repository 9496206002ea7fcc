"""A file as it was when it was opened."""

import bz2
import contextlib
import csv
import errno
import gzip
import importlib
import lzma
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from dimfold._lazy import lazy_property

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
# How the readers' libraries report a damaged file.
_FAULTS = (ValueError, EOFError, KeyError, OverflowError, OSError, RuntimeError, SyntaxError, tokenize.TokenError)
_DECODER_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, csv.Error)


class UnreadableFile(ValueError):
    """An error that already names its file."""


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


class File:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        status = os.stat(self.path)
        self._stamp, self.size, self.mode = _stamp(status), status.st_size, status.st_mode

    def __fspath__(self) -> str:
        return str(self.path)

    def check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if _stamp(os.stat(self.path)) == self._stamp:
                return
        raise UnreadableFile(
            f"{self.path} has changed since it was opened. Call open_matrix again once it is complete."
        )

    def error(self, fault: object) -> UnreadableFile:
        return UnreadableFile(f"Cannot read {self.path}: {str(fault).rstrip('.')}.")

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Check that the file is unchanged before and after, and give every fault in it the same kind of error."""
        self.check()
        try:
            yield
        except UnreadableFile:
            raise
        except _FAULTS + _DECODER_FAULTS as error:
            self.check()
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # the system's own fault
                raise
            if isinstance(error, UnicodeError):
                raise self.error("it is not UTF-8 text. Save it again as UTF-8") from None
            if type(error) is ValueError:
                raise self.error(error) from None
            raise self.error(f"it is damaged or incomplete ({error}). Copy or write it again") from None
        self.check()

    @lazy_property
    def signature(self) -> bytes:
        with open(self.path, "rb", buffering=0) as raw:
            return raw.read(8)

    def open_plain(self) -> IO[bytes]:
        """The bytes, decompressed if they are gzip, bzip2 or xz."""
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if self.signature.startswith(magic)), open)
        return opener(self.path, "rb")

    def chunks(self) -> Iterator[bytes]:
        with self.open_plain() as stream:
            yield from iter(lambda: stream.read(1 << 18), b"")


def count_byte(text: bytes, byte: bytes) -> int:
    """Several times faster than ``bytes.count``."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(byte)))


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This file format needs {module.partition('.')[0]}, which the extra 'files' installs."
        ) from error
