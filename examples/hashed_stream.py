"""Project a stream of text in constant memory: python examples/hashed_stream.py [TEXT] [-o vectors.f32]

Each line of TEXT is a document. Without TEXT, documents are generated. Words are hashed to 2^32 features, and R is
computed from the seed as it is needed, so there is no vocabulary, no fit and no stored matrix. Read the output with
np.fromfile(path, np.float32).reshape(-1, 256).
"""

import argparse
import contextlib
import itertools
import time
import zlib

import numpy as np
import psutil
import scipy.sparse

import dimfold

N_FEATURES = 2**32
BATCH_ROWS = 5_000


def generate(n_documents):
    rng = np.random.default_rng(0)
    for _ in range(n_documents):
        yield " ".join(f"w{number}" for number in rng.zipf(1.2, 30).tolist())


def hashed(documents):
    """Word counts as a sparse matrix. Repeated words are duplicate entries, which add up."""
    rows = [[zlib.crc32(word.encode()) for word in document.lower().split()] for document in documents]
    indptr = np.cumsum([0, *map(len, rows)])
    indices = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    return scipy.sparse.csr_array((np.ones(len(indices), np.float32), indices, indptr), shape=(len(rows), N_FEATURES))


def main(documents, output):
    projection = dimfold.RandomProjection(256, n_features=N_FEATURES, random_state=0)
    n_done, seconds, next_report = 0, 0.0, BATCH_ROWS
    while batch := list(itertools.islice(documents, BATCH_ROWS)):
        X = hashed(batch)
        start = time.perf_counter()
        vectors = projection.transform(X)
        seconds += time.perf_counter() - start
        if output:
            vectors.tofile(output)
        n_done += len(batch)
        if n_done >= next_report:
            print(f"{n_done:>11,} documents: {psutil.Process().memory_info().rss / 1e6:.0f} MB resident")
            next_report *= 2
    print(f"projected {n_done:,} documents in {seconds:.2f} s, start-up included and hashing not")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", metavar="TEXT")
    parser.add_argument("-n", type=int, default=160_000, help="documents to generate (default: 160,000)")
    parser.add_argument("-o", help="a new file for the vectors, as raw float32")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as files:
        lines = files.enter_context(open(arguments.text, encoding="utf-8")) if arguments.text else generate(arguments.n)
        main(lines, arguments.o and files.enter_context(open(arguments.o, "xb")))
