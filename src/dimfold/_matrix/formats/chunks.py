"""A text file in chunks of whole lines, and the line at which a kernel gave up."""

import codecs
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from dimfold._matrix.formats.files import File, count_byte
from dimfold._matrix.formats.numerals import padded

_CHUNK_BYTES = 1 << 18


class Chunk(NamedTuple):
    text: np.ndarray
    offset: int
    """Where it starts in the decompressed file."""

    def describe_line(self, file: File, at: int) -> str:
        """The line that holds ``text[at]``, as the subject of a message. Lines are counted only after a fault."""
        text = self.text.tobytes()
        number, n_left = 1 + text.count(b"\n", 0, at), self.offset
        with file.open_plain() as stream:
            while before := stream.read(min(n_left, _CHUNK_BYTES)):
                number, n_left = number + count_byte(before, b"\n"), n_left - len(before)
        line = text[text.rfind(b"\n", 0, at) + 1 : text.index(b"\n", at)]
        return f"line {number}, {line.strip()[:60].decode(errors='replace')!r},"


def line_chunks(stream: IO[bytes]) -> Iterator[Chunk]:
    """The rest of ``stream``."""
    if not (offset := stream.tell()) and stream.read(3) == codecs.BOM_UTF8:
        offset = 3
    stream.seek(offset)
    while lines := stream.read(_CHUNK_BYTES):
        rest = stream.readline()
        yield Chunk(padded(lines, rest), offset)
        offset += len(lines) + len(rest)
