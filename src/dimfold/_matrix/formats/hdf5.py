"""AnnData's ``.h5ad`` and the HDF5 files of 10x Genomics, in their old and new layouts."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dimfold._matrix.formats.files import File, optional
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.reorder import Transposed
from dimfold._matrix.sources.stored import CsrArrays, DenseArrays, Stored, check_shape


@contextlib.contextmanager
def _open_root(file: File) -> Iterator[Any]:
    h5py = optional("h5py")
    with file.reading(), h5py.File(file.path, "r") as root:
        yield root


def _is_group(node: Any) -> bool:
    return hasattr(node, "keys")


@contextlib.contextmanager
def _open_arrays(file: File, location: str, shape: tuple[int, int] | None = None) -> Iterator[Any]:
    with _open_root(file) as root:
        node = root[location]
        yield DenseArrays(node) if shape is None else CsrArrays(node["indptr"], node["indices"], node["data"], shape)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _names(values: Any) -> np.ndarray:
    return np.array([_text(value) for value in values], dtype=object)


def _variable_names(table: Any) -> np.ndarray | None:
    if table is None:
        return None
    if not _is_group(table):  # before anndata 0.7: records, whose first field is the index
        return _names(table.fields(table.dtype.names[0])[:]) if table.dtype.names else None
    index = table[_text(table.attrs.get("_index", "_index"))]
    if not _is_group(index):
        return _names(index[:])
    return _names(index["values"][:] if "values" in index else index["categories"][:][index["codes"][:]])


def _open_anndata(file: File, root: Any, key: str | None) -> Source:
    places = {f"layers/{name}": (f"layers/{name}", "var") for name in root.get("layers", ())}
    for name, matrix, table in (("X", "X", "var"), ("raw", "raw/X", "raw/var"), ("raw", "raw.X", "raw.var")):
        if matrix in root and (_is_group(root[matrix]) or root[matrix].shape is not None):
            places[name] = matrix, table
    wanted = {None: "X", "raw.X": "raw", "raw/X": "raw"}.get(key, key)
    if (place := places.get(str(wanted)) or places.get(f"layers/{wanted}")) is None:
        others = ", ".join(repr(name.removeprefix("layers/")) for name in places)
        advice = f"Pass key= as one of {others}" if places else "Nor has it a layer or raw, so it holds no matrix"
        raise ValueError(f"it has no {'X' if key is None else f'layer {key!r}'}. {advice}")
    node, names = root[place[0]], _variable_names(root.get(place[1]))
    shape = check_shape(node.attrs.get("shape", node.attrs.get("h5sparse_shape")) if _is_group(node) else node.shape)
    if names is not None and len(names) != shape[1]:
        raise ValueError(f"it names {len(names)} variables, but its matrix has {shape[1]} columns")
    if not _is_group(node):
        return Stored(partial(_open_arrays, file, place[0]), file=file, columns=names)
    layout = _text(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format"))).removesuffix("_matrix")
    if layout == "csr":
        return Stored(partial(_open_arrays, file, place[0], shape), file=file, columns=names)
    if layout == "csc":
        return Transposed(Stored(partial(_open_arrays, file, place[0], shape[::-1]), file=file), names)
    raise ValueError(f"its {place[0]} is encoded as {layout!r}, which is neither dense, CSR nor CSC")


def _open_10x(file: File, root: Any, groups: list[str], key: str | None) -> Source:
    """The matrix is CSC, features x cells, so the same arrays are CSR, cells x features."""
    is_combined = "features" in root[groups[0]]  # since Cell Ranger 3, one matrix holds all genomes
    if not is_combined and key not in groups and (key is not None or len(groups) > 1):
        raise ValueError(f"it holds the genomes {', '.join(map(repr, groups))}. Name one with key=")
    group = root[key if key in groups else groups[0]]
    shape = check_shape(group["shape"][:])[::-1]
    stored_names = group.get("features/name" if is_combined else "gene_names")
    names = None if stored_names is None else _names(stored_names[:])
    if names is not None and len(names) != shape[1]:
        raise ValueError(f"it names {len(names)} features, but its matrix has {shape[1]}")
    source = Stored(partial(_open_arrays, file, group.name, shape), file=file, columns=names)
    if key is None or key in groups:
        return source
    genomes = _names(group["features/genome"][:])
    if key not in genomes:
        raise ValueError(f"it has no genome {key!r}. Pass key= as one of {', '.join(map(repr, sorted(set(genomes))))}")
    return source[:, genomes == key]


def open_hdf5(file: File, key: str | None) -> Source:
    with _open_root(file) as root:
        if any(name in root for name in ("X", "obs", "var")):
            return _open_anndata(file, root, key)
        parts = {"data", "indices", "indptr", "shape"}
        if groups := [name for name, node in root.items() if _is_group(node) and parts <= set(node)]:
            return _open_10x(file, root, groups, key)
        raise ValueError(f"it is HDF5, but neither AnnData nor a 10x matrix (it holds {', '.join(root) or 'nothing'})")
