"""Checks of scalar arguments, shared by every entry point."""

import functools
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


class _FixedSeed(np.random.SeedSequence):
    """Hashing the seed anew would take as long as a step of a small solve."""

    generate_state = staticmethod(functools.cache(np.random.SeedSequence(0x5EED).generate_state))  # type: ignore[assignment]


_FIXED_SEED = _FixedSeed(0x5EED)


def check_integer(name: str, value: Any, low: int = 1, high: int | None = None, why: str = "") -> int:
    """Return ``value`` as an int in ``low..high``. ``why`` says where ``high`` comes from."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = int(value)
    if number < low or (high is not None and number > high):
        allowed = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {allowed}{f' ({why})' if why else ''}, not {number}.")
    return number


def check_real(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False) -> float:
    """Return ``value`` as a finite float from ``low`` to ``high``; ``strict`` excludes both ends."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not (math.isfinite(number) and (low < number < high if strict else low <= number <= high)):
        allowed = f"({low:g}, {high:g})" if strict else f"[{low:g}, {high:g}]"
        raise ValueError(f"{name} must be a finite number in {allowed}, not {number!r}.")
    return number


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def make_generator(seed: Any) -> np.random.Generator:
    """The generator for an ``rng`` or ``random_state`` argument. ``None`` is a fixed seed, so that reruns agree."""
    if isinstance(seed, np.random.RandomState):
        seed = seed.randint(2**32, size=4, dtype=np.uint32)
    try:
        return np.random.default_rng(_FIXED_SEED if seed is None else seed)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"The seed must be None, a non-negative integer, a Generator or a RandomState, not {seed!r}."
        ) from None
