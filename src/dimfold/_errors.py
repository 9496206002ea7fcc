"""The exceptions that dimfold defines."""

from typing import Any


class NotFittedError(ValueError, AttributeError):
    """An estimator was used before ``fit``."""


class ConvergenceError(RuntimeError):
    """A solver could not reach ``tol``. ``result`` holds its best answer so far."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
