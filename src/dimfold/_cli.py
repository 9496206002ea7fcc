"""The command line: a thin caller of the public API."""

import argparse
import contextlib
import io
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

import dimfold
from dimfold._atomic import replacing

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = {"output": (".npy", *_SEPARATORS), "plot": (".png", ".pdf", ".svg")}
_MOST_PLOTTED_ROWS = 1_000_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dimfold: {message} (see {self.prog} --help)\n")


def number(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def dimension(text: str) -> int | str:
    return text if text == "auto" else int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dimfold", description="Reduce the dimension of a large sparse matrix.")
    parser.add_argument("--version", action="version", version=f"dimfold {dimfold.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    pca, svd, project, transform, warmup = (
        commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        for name, purpose in (
            ("pca", "principal components"),
            ("svd", "truncated SVD, without centring"),
            ("project", "random projection"),
            ("transform", "apply a saved model"),
            ("warmup", "compile now, so that later runs start quickly"),
        )
    )
    transform.add_argument("model", metavar="MODEL", type=Path, help="a file written by --save")
    warmup.add_argument("model", metavar="MODEL", type=Path, nargs="?", help="compile only what its transform needs")
    for command in (pca, svd):
        command.add_argument("-k", type=number, required=True, help="components, or a share of variance such as 0.9")
        command.add_argument("--tol", type=float, default=1e-6, help="relative residual (default: 1e-6)")
    pca.add_argument("--scale", action="store_true", help="divide each column by its standard deviation")
    pca.add_argument("--whiten", action="store_true", help="give the scores unit variance")
    project.add_argument("-k", type=dimension, required=True, help="components, or auto for as many as --eps needs")
    project.add_argument("--kind", choices=("sparse", "gaussian", "unit", "signs"), default="sparse")
    project.add_argument("--eps", type=float, default=0.1, help="allowed change of squared distances (default: 0.1)")
    project.add_argument("--seed", type=int, default=0, help="identifies the projection (default: 0)")
    for command in (pca, svd, project):
        command.add_argument("--save", metavar="MODEL", type=Path, help="write the fitted model")
    for command in (pca, svd, project, transform):
        add = command.add_argument
        add("file", metavar="FILE", type=Path, help=".npz, .npy, .h5ad, 10x, Matrix Market, svmlight, CSV or TSV")
        default = " (default: CSV on standard output)" * (command is transform)
        add("-o", "--output", metavar="OUT", type=Path, help=f"write the reduced rows: .npy, .csv or .tsv{default}")
        add("--plot", metavar="PICTURE", type=Path, help="draw the result: .png, .pdf or .svg")
        add("--max-memory", metavar="SIZE", help="bound on working memory, such as 200MB")
        add("--threads", metavar="N", type=int, help="default: the CPUs granted to the process")
        add("--key", help="which matrix in FILE: raw, a layer or a genome")
        add("--n-features", metavar="N", type=int, help="the width of an svmlight file")
        add("--header", action=argparse.BooleanOptionalAction, help="whether a table begins with column names")
        add("--zero-based", action="store_true", help="an svmlight file counts its columns from 0")
    return parser


def _same_file(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else os.path.realpath(a) == os.path.realpath(b)


def _checked_outputs(arguments: argparse.Namespace) -> dict[str, Path]:
    """The files to write, by option. None of them is an input, or another of them."""
    given = vars(arguments)
    outputs = {option: given[option] for option in ("output", "save", "plot") if given.get(option)}
    inputs = [arguments.file, *(arguments.file.iterdir() if arguments.file.is_dir() else ())]
    inputs += [arguments.model] if "model" in given else []
    for position, (option, path) in enumerate(outputs.items()):
        if any(_same_file(path, other) for other in inputs):
            raise ValueError(f"--{option} {path} would overwrite the input. Choose another name.")
        if any(_same_file(path, other) for other in list(outputs.values())[:position]):
            raise ValueError(f"{path} is named for two outputs. Give each its own name.")
        if option in _SUFFIXES and path.suffix.lower() not in _SUFFIXES[option]:
            raise ValueError(f"--{option} must end in one of {', '.join(_SUFFIXES[option])}, but it is {path}.")
    return outputs


def _model(arguments: argparse.Namespace) -> Any:
    model: Any
    if arguments.command == "pca":
        model = dimfold.PCA(arguments.k, scale=arguments.scale, whiten=arguments.whiten, tol=arguments.tol)
    elif arguments.command == "svd":
        model = dimfold.TruncatedSVD(arguments.k, tol=arguments.tol)
    elif arguments.command == "project":
        model = dimfold.RandomProjection(
            arguments.k, kind=arguments.kind, eps=arguments.eps, random_state=arguments.seed
        )
    else:
        model = dimfold.load(arguments.model, mmap=True)
    return model.set_params(n_threads=arguments.threads, max_memory=arguments.max_memory, progress=sys.stderr.isatty())


def _mapped_npy(file: BinaryIO, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """An array that lives in ``file``, so that it need not fit in memory."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    offset = file.tell()
    if hasattr(os, "posix_fallocate"):  # a full disk is an error here, but would be a crash when a page is written
        os.posix_fallocate(file.fileno(), 0, offset + shape[0] * shape[1] * dtype.itemsize)
    return np.memmap(file, dtype, "r+", offset, shape)


def _write_table(destination: Any, model: Any, scores: np.ndarray, separator: str) -> None:
    digits = "%.9g" if scores.dtype == np.float32 else "%.17g"  # enough to read back the same bits
    header = separator.join(model.get_feature_names_out())
    np.savetxt(destination, np.asarray(scores), digits, separator, header=header, comments="")


def _draw(path: Path, suffix: str, model: Any, source: Any, scores: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = figure.subplots(1, 1 + (model.n_components_ > 1), squeeze=False)[0]
    if isinstance(model, dimfold.RandomProjection):
        measured = dimfold.distortion(source, scores, n_threads=model.n_threads, max_memory=model.max_memory)
        dimfold.plot.distortion(measured, model.eps, ax=panels[0])
    else:
        dimfold.plot.scree(model, ax=panels[0])
    if model.n_components_ > 1:
        dimfold.plot.scores(scores[:: -(-len(scores) // _MOST_PLOTTED_ROWS), :2], ax=panels[1])
    figure.savefig(path, format=suffix[1:], dpi=130)


def _summary(model: Any, shape: tuple[int, int], seconds: float) -> str:
    name, k = type(model).__name__, model.n_components_
    lines = [f"{name}: {shape[0]:,} x {shape[1]:,} to {shape[0]:,} x {k:,} in {seconds:.1f} s"]
    if isinstance(model, dimfold.RandomProjection):
        lines.append(f"kind {model.kind}, seed {model.seed_}")
    else:
        lines.append(f"variance explained {model.explained_variance_ratio_.sum():.2%}")
    if hasattr(model, "residuals_"):
        relative = model.residuals_ / np.where(model.singular_values_ > 0, model.singular_values_, np.inf)
        lines[-1] += f", largest relative residual {relative.max():.1e}"
    return "\n".join(lines)


def _reduce(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    outputs = _checked_outputs(arguments)
    suffixes = {option: path.suffix.lower() for option, path in outputs.items()}
    fits = arguments.command != "transform"
    prints_rows = not fits and not outputs
    if "plot" in outputs:
        dimfold.plot  # noqa: B018 (without matplotlib, fail before the work is done)
    model = _model(arguments)
    with contextlib.ExitStack() as stack:
        drafts = {option: stack.enter_context(replacing(path)) for option, path in outputs.items()}
        reading = {option: getattr(arguments, option) for option in ("key", "n_features", "zero_based", "header")}
        source = dimfold.open_matrix(arguments.file, **reading)
        # A transform begins by asking for the shape, which would parse a text file without the limit.
        if not fits and not source.is_measured:
            next(source.blocks(max_memory=arguments.max_memory), None)
        if fits:
            model.fit(source)
        if prints_rows or drafts.keys() - {"save"}:
            is_npy = suffixes.get("output") == ".npy"
            file: Any = stack.enter_context(drafts["output"].open("rb+") if is_npy else tempfile.TemporaryFile())  # noqa: SIM115
            dtype = np.dtype(np.float32 if source.dtype == np.float32 else np.float64)
            scores = model.transform(source, out=_mapped_npy(file, (source.shape[0], model.n_components_), dtype))
            if prints_rows or suffixes.get("output") in _SEPARATORS:
                _write_table(
                    drafts.get("output", sys.stdout), model, scores, _SEPARATORS[suffixes.get("output", ".csv")]
                )
            if "plot" in drafts:
                _draw(drafts["plot"], suffixes["plot"], model, source, scores)
            del scores
        if "save" in drafts:
            model.save(drafts["save"])
    report = [
        _summary(model, source.shape, time.perf_counter() - start),
        *(f"wrote {path}" for path in outputs.values()),
    ]
    print(*report, sep="\n", file=sys.stderr if prints_rows else sys.stdout)


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return " ".join(str(error).split()) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, lambda code, _: sys.exit(128 + code))  # unwind, so that drafts are removed
    try:
        if arguments.command == "warmup":
            start = time.perf_counter()
            dimfold.warmup(arguments.model and dimfold.load(arguments.model, mmap=True))
            print(f"ready after {time.perf_counter() - start:.1f} s")
        else:
            _reduce(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has seen enough
        sys.stdout = io.StringIO()
        return 141
    except KeyboardInterrupt:
        print("dimfold: interrupted", file=sys.stderr)
        return 130
    except (ImportError, MemoryError, OSError, TypeError, ValueError, dimfold.ConvergenceError) as error:
        print(f"dimfold: {_one_line(error)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
