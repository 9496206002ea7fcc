"""Amounts of memory: what the caller names, and what the process may still use."""

import contextlib
import functools
import re
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# Mount point, then the names of the limit, of the use, and of the part of it that the kernel can reclaim.
_CGROUP_V2 = ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def parse_size(size: Any) -> int:
    """Bytes from a number or from text such as ``"200MB"`` (powers of 1,000) or ``"1.5 GiB"`` (of 1,024)."""
    n_bytes = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        n_bytes = float(number) * (1024 if binary else 1000) ** (" kmgt".index((prefix or " ").lower()))
    elif isinstance(size, Real) and not isinstance(size, bool):
        n_bytes = float(size)
    if not 1 <= n_bytes < float("inf"):
        raise ValueError(f'max_memory must be a positive number of bytes or text such as "200MB", not {size!r}.')
    return int(n_bytes)


def format_size(n_bytes: float) -> str:
    """Text that ``parse_size`` reads as at least ``n_bytes``."""
    power = min(4, (len(str(int(n_bytes))) - 1) // 3)
    return f"{-(-n_bytes * 10 // 1000**power) / 10:g}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"


@functools.cache
def _control_groups(membership: str) -> list[tuple[Path, Path, Path, str]]:
    """For each group that may limit the process: the files of its limit, use and counters, and the counter to add."""
    groups = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            mount, limit, used, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
            folders = (Path(f"{mount}{level}") for level in (Path(group), *Path(group).parents))
            groups += [(folder / limit, folder / used, folder / "memory.stat", reclaimable) for folder in folders]
    return groups


def _read(path: Path | str) -> str:
    with open(path, "rb", buffering=0) as file:  # a text stream takes longer to set up than the file to read
        return file.read().decode()


def _room_in_control_groups() -> Iterator[int]:
    with contextlib.suppress(OSError):
        for limit, used, statistics, reclaimable in _control_groups(_read("/proc/self/cgroup")):
            with contextlib.suppress(OSError, ValueError):  # not mounted at this level, or "max"
                if (most := int(_read(limit))) > 2**60:  # version 1's way to say "max"
                    continue
                counters = dict(row.split() for row in _read(statistics).splitlines())
                yield most - int(_read(used)) + int(counters.get(reclaimable, 0))


def available_memory() -> int:
    """Bytes that this process may still use, its container's limit counted."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_room_in_control_groups()]))
