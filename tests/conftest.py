import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import threadpoolctl

DATA = Path(os.environ.get("DIMFOLD_DATA", Path(__file__).parents[2] / "shared" / "data"))

# DIMFOLD_EXAMPLES=100 runs the property-based tests at 100 times their usual count.
hypothesis.settings.register_profile(
    "dimfold",
    max_examples=40 * int(os.environ.get("DIMFOLD_EXAMPLES", "1")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("dimfold")


@pytest.fixture(scope="session")
def data():
    """The folder of real data, which is read in place."""
    if not DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No data folder at {DATA}; set DIMFOLD_DATA.")
    return DATA


@pytest.fixture(scope="session")
def pbmc(data):
    return scipy.sparse.csr_array(scipy.sparse.load_npz(data / "pbmc3k.npz")).astype(np.float64).log1p()


@pytest.fixture(scope="session")
def gcide(data):
    from sklearn.feature_extraction.text import TfidfTransformer

    return scipy.sparse.csr_array(TfidfTransformer().fit_transform(scipy.sparse.load_npz(data / "gcide_counts.npz")))


@pytest.fixture
def B():
    """A small dense matrix with 10% non-zeros, the base of many hard inputs."""
    rng = np.random.default_rng(0)
    return rng.standard_normal((200, 50)) * (rng.random((200, 50)) < 0.1)


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    """The references call LAPACK, whose threads spin against those of the other test processes."""
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        yield
