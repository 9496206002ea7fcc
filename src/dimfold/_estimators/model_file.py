"""The bytes of a saved model, as docs/deployment.md specifies them. Every later release must read version 1."""

import json
import math
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from dimfold._atomic import replacing
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.memory import available_memory, format_size

VERSION = 1
_MAGIC = b"\x89DIMFOLD"
# The magic, the version, the CRC-32 of all that follows the preamble, the length of the file, and that of the header.
_PREAMBLE = struct.Struct("<8sIIQQ")
_ALIGNMENT = 64
_NUMBER_KINDS = "biufc"


class _Arrays:
    """The part of the file after the header, as pieces that share memory with the model."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.length = 0

    def add(self, array: np.ndarray) -> dict[str, Any]:
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        dtype = array.dtype.newbyteorder("<")
        padding = bytes(-self.length % _ALIGNMENT)
        self.pieces += [padding, array.astype(dtype, copy=False).ravel(order).view(np.uint8)]  # type: ignore[arg-type]
        offset = self.length + len(padding)
        self.length = offset + array.nbytes
        return {"dtype": dtype.str, "shape": array.shape, "order": order, "offset": offset}


def _encode(value: Any, arrays: _Arrays, name: str) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, np.number | np.bool_) or (isinstance(value, float) and not math.isfinite(value)):
        return {"scalar": arrays.add(np.asarray(value))}
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Sequence):
        items = [_encode(item, arrays, name) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    array = np.asarray(value)
    if array.dtype.kind in _NUMBER_KINDS:
        return {"array": arrays.add(array)}
    if array.ndim == 1 and all(isinstance(item, str) for item in array):
        return {"strings": array.tolist()}
    raise TypeError(f"{name} is a {type(value).__name__}, and a model file holds only numbers and text. Use pickle.")


def _decode(value: Any, arrays: np.ndarray) -> Any:
    match value:
        case {"array": {"dtype": dtype, "shape": shape, "order": order, "offset": offset}}:
            if np.dtype(dtype).kind not in _NUMBER_KINDS or offset < 0 or offset % _ALIGNMENT:
                raise ValueError("an array has a wrong type or place")
            array = np.ndarray(shape, dtype, arrays, offset, order=order)  # NumPy checks that it fits the buffer
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        case {"scalar": place}:
            return _decode({"array": place}, arrays)[()]
        case {"strings": strings}:
            return np.array(strings, dtype=object)
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case list():
            return [_decode(item, arrays) for item in value]
        case dict():
            raise ValueError("a value is of an unknown kind")
    return value


def write_model(
    path: str | os.PathLike[str], estimator: str, parameters: dict[str, Any], state: dict[str, Any]
) -> None:
    arrays = _Arrays()
    parameters, state = (
        {name: _encode(value, arrays, name) for name, value in values.items()} for values in (parameters, state)
    )
    header = json.dumps({"estimator": estimator, "parameters": parameters, "state": state}).encode()
    header += b" " * (-(_PREAMBLE.size + len(header)) % _ALIGNMENT)
    checksum = zlib.crc32(header)
    for piece in arrays.pieces:
        checksum = zlib.crc32(piece, checksum)
    length = _PREAMBLE.size + len(header) + arrays.length
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines([_PREAMBLE.pack(_MAGIC, VERSION, checksum, length, len(header)), header, *arrays.pieces])


def damaged(path: str | os.PathLike[str], fault: str) -> ValueError:
    return ValueError(f"The model file {path} is damaged: {fault}. Copy it again in binary mode, or save it again.")


def read_model(path: str | os.PathLike[str], mapped: bool) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The estimator's name, its parameters and its fitted state. All arrays are views of one buffer."""
    with open(os.fspath(path), "rb") as file:
        preamble, size = file.read(_PREAMBLE.size), os.fstat(file.fileno()).st_size
        if not preamble.startswith(_MAGIC):
            raise ValueError(f"{path} is not a dimfold model. load reads the files that an estimator's save writes.")
        if len(preamble) < _PREAMBLE.size:
            raise damaged(path, f"it ends after {size} bytes")
        _, version, checksum, length, header_length = _PREAMBLE.unpack(preamble)
        if version > VERSION:
            raise ValueError(
                f"{path} was saved by a newer dimfold: it has format version {version}, and this release reads up to "
                f"{VERSION}. Upgrade dimfold."
            )
        if size != length:
            raise damaged(path, f"it has {size:,} bytes instead of {length:,}")
        if mapped:
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        else:
            if size > available_memory():
                raise MemoryError(f"{path} needs {format_size(size)}, more than is free. Load it with mmap=True.")
            content = aligned_zeros((size,), np.uint8)
            file.seek(0)
            file.readinto(content.data)
    body = content[_PREAMBLE.size :]
    if version < 1 or zlib.crc32(body.data) != checksum:
        raise damaged(path, "its checksum does not match")
    try:
        if (_PREAMBLE.size + header_length) % _ALIGNMENT:
            raise ValueError("its length is wrong")
        header, arrays = json.loads(body[:header_length].tobytes()), body[header_length:]
        parameters, state = (
            {name: _decode(value, arrays) for name, value in header[part].items()} for part in ("parameters", "state")
        )
        return str(header["estimator"]), parameters, state
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"its header cannot be read ({error})") from None
