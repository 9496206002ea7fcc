"""What a benchmark case is. The asv suite, the comparison and the sweep all read these."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.workloads import Unavailable


class Script(NamedTuple):
    """Source for a new interpreter, in which ``data`` is the case's input as text. ``setup`` is not timed."""

    code: str
    setup: str = ""
    empty_cache: bool = False


# A function takes the case's input, does what should not be timed, and returns the call to time.
Contender = Callable[[Any], Callable[[], Any]] | Script


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    """Peak resident memory: what a call adds, its result included, or all of a script's process."""
    error: float | None = None
    passes: int | None = None


class Target(NamedTuple):
    """``figure(ours, fastest_peer)`` must reach ``floor``, and should reach ``goal``."""

    figure: Callable[[Measurement, Any], float]
    unit: str
    floor: float
    goal: float | None = None
    at_most: bool = True
    needs_peer: bool = True

    def verdict(self, figure: float) -> str:
        for name, bound in (("goal", self.goal), ("floor", self.floor)):
            if bound is not None and (figure <= bound if self.at_most else figure >= bound):
                return name
        return "missed"


def speedup(floor: float, goal: float | None = None) -> Target:
    return Target(lambda ours, peer: peer.seconds / ours.seconds, "x", floor, goal, at_most=False)


def slowdown(floor: float, goal: float | None = None) -> Target:
    return Target(lambda ours, peer: ours.seconds / peer.seconds, "x the time", floor, goal)


def seconds(floor: float, goal: float | None = None) -> Target:
    return Target(lambda ours, _: ours.seconds, " s", floor, goal, needs_peer=False)


def megabytes(floor: float, goal: float | None = None) -> Target:
    return Target(lambda ours, _: ours.megabytes, " MB", floor, goal, needs_peer=False)


@dataclass(frozen=True)
class Case:
    name: str
    """Such as ``pca/tall``."""
    title: str
    ours: Contender
    load: Callable[[], Any] = lambda: None
    peers: Mapping[str, Contender] = field(default_factory=dict)
    """Targets are judged against the fastest. List it first: a peer far behind an earlier one is not repeated."""
    r_peers: Mapping[str, Contender] = field(default_factory=dict)
    """Shown on request, and not judged against."""
    targets: Sequence[Target] = ()
    error: Callable[[Any, Any], float] | None = None
    """Of ``(input, result)``, for us and for the peers alike."""
    max_error: float = math.inf
    """Above this our answer is wrong, whatever its speed."""
    passes: Callable[[Any], int | None] | None = None
    """How often the matrix was read to get a result, where the result says."""


def require(module: str) -> ModuleType:
    """Import a peer, or skip whatever needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"{module} is not installed") from error
