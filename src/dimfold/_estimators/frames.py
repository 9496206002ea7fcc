"""Feature names on the way in, and DataFrames on the way out."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

CONTAINERS = ("default", "pandas", "polars")
_NAMES_SHOWN = 5


def _listed(title: str, names: Iterable[str]) -> str:
    lines = sorted(names)
    lines[_NAMES_SHOWN:] = ["..."] * (len(lines) > _NAMES_SHOWN)
    return f"{title}:\n" + "".join(f"- {line}\n" for line in lines) if lines else ""


def check_same_names(fitted: np.ndarray, given: np.ndarray | None) -> None:
    """Refuse columns that are named differently than in ``fit``. Columns without names are taken by position."""
    if given is None or np.array_equal(fitted, given):
        return
    # scikit-learn's checks match these clauses.
    unseen = _listed("Feature names unseen at fit time", set(given) - set(fitted))
    missing = _listed("Feature names seen at fit time, yet now missing", set(fitted) - set(given))
    fault = unseen + missing or "Feature names must be in the same order as they were in fit.\n"
    raise ValueError(
        f"The feature names should match those that were passed during fit.\n{fault}"
        "Select the columns that feature_names_in_ lists, in that order, or fit again."
    )


def global_container() -> str:
    """scikit-learn's ``transform_output`` setting. Nobody can have changed it without importing scikit-learn."""
    get_config = getattr(sys.modules.get("sklearn"), "get_config", None)
    return get_config()["transform_output"] if get_config else "default"


def as_frame(container: str, scores: Any, names: np.ndarray, X: Any) -> Any:
    """``scores`` as a DataFrame. A pandas one shares their memory, and has the index of ``X``."""
    if container == "polars":
        import polars

        return polars.DataFrame(np.asarray(scores), schema=names.tolist(), orient="row")
    import pandas

    index = X.index if isinstance(X, pandas.DataFrame) else None
    return pandas.DataFrame(np.asarray(scores), index=index, columns=names, copy=False)
