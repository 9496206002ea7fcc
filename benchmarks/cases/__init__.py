"""One module for each family of cases. Each has a list named ``CASES``, and imports its peers only on use."""

import importlib
import pkgutil

from benchmarks.case import Case


def all_cases() -> dict[str, Case]:
    families = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {case.name: case for family in families for case in family.CASES}
