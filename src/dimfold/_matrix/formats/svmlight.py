"""The svmlight (or libsvm) format: on each line a label, then ``index:value`` pairs. Labels are left out."""

import codecs
from functools import partial

from dimfold._kernels.job import Job
from dimfold._matrix.formats.files import File, count_byte, optional
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.loaded import Content, Loaded


def _load(file: File, n_features: int | None, zero_based: bool, _: Job) -> Content:
    load_svmlight_file = optional("sklearn.datasets").load_svmlight_file
    with file.open_plain() as stream:
        if stream.read(3) != codecs.BOM_UTF8:
            stream.seek(0)
        try:
            rows, _ = load_svmlight_file(stream, n_features=n_features, zero_based=zero_based, multilabel=True)
        except (ValueError, OverflowError) as error:
            advice = ". If its indices start at 0, pass zero_based=True" * ("index 0" in str(error))
            raise ValueError(f"it is not valid svmlight ({str(error).rstrip('.')}){advice}") from None
    return Content(rows)


def open_svmlight(file: File, n_features: int | None, zero_based: bool) -> Source:
    with file.reading():
        # An entry is a value and a 64-bit index, in arrays that grow; a line has a tuple of labels.
        peak = sum(28 * count_byte(chunk, b":") + 100 * count_byte(chunk, b"\n") for chunk in file.chunks())
    return Loaded(file, partial(_load, file, n_features, zero_based), peak)
