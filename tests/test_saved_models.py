import errno
import json
import os
import pickle
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import dimfold
from dimfold._estimators.model_file import read_model, write_model

# Written by release 0.1.0. They stand for users' files, so they are never written again.
VERSION_1 = Path(__file__).parent / "models" / "version-1"
NAMES = ["RandomProjection", "PCA", "TruncatedSVD", "IncompletePCA", "SparsePCA"]
MODELS = [
    dimfold.RandomProjection(8),
    dimfold.RandomProjection(8, kind="unit", random_state=2**63 + 5),
    dimfold.PCA(3, scale=np.linspace(1, 2, 50), whiten=True),
    dimfold.PCA(0.3, solver="lanczos"),
    dimfold.TruncatedSVD(np.int64(3)),
    dimfold.IncompletePCA(3),
    dimfold.SparsePCA(2, nonzeros=[4, 2], scale=True),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.dimfold"


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loaded_mapped_or_unpickled_model_is_the_same_model(model, dtype, B, path):
    X = pd.DataFrame(B.astype(dtype), columns=[f'é "{j}"\n\0' for j in range(50)])
    model = clone(model).fit(X)
    model.save(path)
    for copy in (dimfold.load(path), dimfold.load(path, mmap=True), pickle.loads(pickle.dumps(model))):
        assert repr(copy) == repr(model)
        for name in (name for name in vars(model) if name.endswith("_")):
            assert_array_equal(getattr(copy, name), getattr(model, name), strict=True)
        for rows in (X, scipy.sparse.csr_array(X.to_numpy())):
            assert_array_equal(copy.transform(rows), model.transform(rows), strict=True)
        assert_array_equal(
            copy.inverse_transform(np.eye(2, model.n_components_)),
            model.inverse_transform(np.eye(2, model.n_components_)),
        )
        assert copy.fit_transform(B).shape == (200, model.n_components_)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mmap", [False, True])
def test_version_1_files_still_give_their_answers(name, mmap):
    known = json.loads((VERSION_1 / "answers.json").read_text())
    model, X = dimfold.load(VERSION_1 / f"{name}.dimfold", mmap=mmap), pd.DataFrame(known["X"])
    assert type(model) is getattr(dimfold, name)
    assert list(model.feature_names_in_) == list(X)
    scores = model.transform(X)
    assert_allclose(scores, known[name]["transform"], atol=1e-9)
    assert_allclose(model.inverse_transform(scores), known[name]["inverse_transform"], atol=1e-6)
    if "score" in known[name]:
        assert model.score(X) == pytest.approx(known[name]["score"])
    assert vars(model).keys() == vars(clone(model).fit(X)).keys()  # load must supply whatever a fit has gained since


@given(
    st_numpy.arrays(
        st_numpy.floating_dtypes() | st_numpy.integer_dtypes(), st_numpy.array_shapes(min_dims=0, min_side=0)
    ),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=4
    ),
)
def test_any_value_survives(tmp_path_factory, array, value):
    path = tmp_path_factory.getbasetemp() / "values"
    write_model(path, "Any", {"value": value, "pair": (value, 1)}, {"array": array, "transposed": array.T})
    name, parameters, state = read_model(path, mapped=False)
    assert (name, parameters) == ("Any", {"value": value, "pair": (value, 1)})
    assert_array_equal(state["array"], array.astype(array.dtype.newbyteorder("=")), strict=True)
    assert_array_equal(state["transposed"], array.T)


def test_a_projection_needs_no_fit_and_a_partial_fit_is_finished_first(B, path):
    projection = dimfold.RandomProjection(8, n_features=50, random_state=3)
    projection.save(path)
    assert_array_equal(dimfold.load(path).transform(B), projection.transform(B))
    dimfold.PCA(3).partial_fit(B[:90]).partial_fit(B[90:]).save(path)
    assert_allclose(dimfold.load(path, mmap=True).transform(B), dimfold.PCA(3).fit_transform(B), atol=1e-6)


def test_settings_of_the_machine_and_generators_are_left_out(B, path):
    model = dimfold.RandomProjection(8, random_state=np.random.RandomState(0), n_threads=3, max_memory="1GB").fit(B)
    model.save(path)
    assert repr(dimfold.load(path)) == "RandomProjection(n_components=8)"
    assert_array_equal(dimfold.load(path).transform(B), model.transform(B))


def test_models_hold_neither_the_random_matrix_nor_the_training_data(path):
    wide = scipy.sparse.eye_array(10, 2**24, format="csr")
    tall = scipy.sparse.random_array((20_000, 100), density=0.1, format="csr", rng=0)
    for model, X, limit in ((dimfold.RandomProjection(256), wide, 700), (dimfold.PCA(5), tall, 8_000)):
        model.fit_transform(X)
        model.save(path)
        assert path.stat().st_size < limit
        assert len(pickle.dumps(model)) < limit


@pytest.mark.parametrize("name", ["PCA", "TruncatedSVD"])
def test_a_mapped_model_is_not_copied_and_outlives_its_replacement(name, path, B):
    X = scipy.sparse.random_array((30, 100_000), density=0.001, format="csr", rng=0)
    model = getattr(dimfold, name)(20).fit(X)
    model.save(path)
    expected = model.transform(X)
    tracemalloc.start()
    mapped = dimfold.load(path, mmap=True)
    mapped.transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.components_.nbytes / 5
    for loaded in (mapped, dimfold.load(path)):
        assert loaded.components_.flags.f_contiguous
        assert loaded.components_.ctypes.data % 64 == 0
    dimfold.PCA(1).fit(B).save(path)
    assert_array_equal(mapped.transform(X), expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_truncation_and_every_changed_byte_is_noticed(B, path, mmap):
    dimfold.PCA(1).fit(B[:, :3]).save(path)
    good = path.read_bytes()
    cut = [good[:length] for length in (*range(40), *range(40, len(good), 17), -1)]
    changed = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for content in (*cut, *changed, good + b"\n"):
        path.unlink()  # some file systems flush a file that is overwritten
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"is damaged|is not a dimfold model|newer dimfold"):
            dimfold.load(path, mmap=mmap)


def test_a_newer_version_and_a_pickle_are_named(B, path):
    model = dimfold.PCA(1).fit(B)
    model.save(path)
    path.write_bytes(path.read_bytes().replace(b"DIMFOLD\x01", b"DIMFOLD\x02"))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        dimfold.load(path)
    path.write_bytes(pickle.dumps(model))
    with pytest.raises(ValueError, match="not a dimfold model"):
        dimfold.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"<f8"', b'"|O8"', "damaged"),
        (b"[2, 50]", b"[2,999]", "damaged"),
        (b"[2, 50]", b"[2, 49]", "components_ has shape"),
        (b'"PCA"', b'"ICA"', "ICA.*Upgrade"),
        (b'"whiten"', b'"darken"', "darken.*Upgrade"),
    ],
)
def test_a_header_that_another_program_wrote_wrongly(B, path, old, new, message):
    dimfold.PCA(2).fit(B).save(path)
    content = bytearray(path.read_bytes().replace(old, new))
    struct.pack_into("<I", content, 12, zlib.crc32(content[32:]))
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        dimfold.load(path)


def test_a_failed_save_leaves_the_old_file(B, path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Mine(dimfold.PCA):
        pass

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    failures = {OSError: dimfold.PCA(1).fit(B), dimfold.NotFittedError: dimfold.PCA(1), TypeError: Mine(1).fit(B)}
    for error, model in failures.items():
        with pytest.raises(error):
            model.save(path)
        assert list(path.parent.iterdir()) == [path]
        assert path.read_text() == "old"


def test_saving_again_keeps_a_link_and_a_private_mode(B, path):
    path.touch(0o600)
    link = path.with_name("current")
    link.symlink_to(path)
    dimfold.PCA(2).fit(B).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert dimfold.load(path).n_components_ == 2
