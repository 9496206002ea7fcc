"""Run one case against its peers, judge it, and lay the outcome out as Markdown."""

import math
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from benchmarks.case import Case, Measurement
from benchmarks.measure import Entrant, enter_ours, enter_peer
from benchmarks.workloads import Unavailable

# A peer may miss our accuracy by this factor and still count as right: tolerances mean different things to each.
PEER_LENIENCY = 1000
ONE_RUN_OVER_SECONDS = 20
# A peer that takes this many times as long as the rival will not catch up on a second try.
FAR_BEHIND = 2

HEADER = "| Case | dimfold | Peers | Result | Floor | Goal | Verdict |\n|---|---|---|---|---|---|---|"

# What JSON can hold: name, title, ours, peers, notes, and a row for each target.
Record = dict[str, Any]


class Turns(NamedTuple):
    """The rounds after the first runs: at least ``least``, and up to ``most`` if those fit in ``seconds``."""

    least: int
    most: int
    seconds: float


def select(cases: Iterable[Case], patterns: list[str]) -> list[Case]:
    """The cases whose names contain any of ``patterns``."""
    chosen = [case for case in cases if any(pattern in case.name for pattern in patterns or [""])]
    if not chosen:
        raise SystemExit(f"No case has {' or '.join(patterns)} in its name. --list prints the names.")
    return chosen


def is_right(measurement: Measurement, max_error: float) -> bool:
    return measurement.error is None or measurement.error <= max_error


def rival(case: Case, peers: dict[str, Measurement]) -> str | None:
    """The fastest peer with a right answer, or the fastest of all if none has one."""
    judged = [name for name in peers if name in case.peers]
    right = [name for name in judged if is_right(peers[name], PEER_LENIENCY * case.max_error)]
    return min(right or judged, key=lambda name: peers[name].seconds, default=None)


def best_of_turns(entrants: list[Entrant], turns: Turns) -> list[Measurement]:
    """A shared machine changes speed from one second to the next. By turns, all entrants meet the same moments."""
    times = [[entrant.first.seconds] for entrant in entrants]
    running = [
        (again, own)
        for (first, again), own in zip(entrants, times, strict=True)
        if first.seconds < ONE_RUN_OVER_SECONDS
    ]
    affordable = turns.seconds / (sum(own[0] for _, own in running) or math.inf)
    for _ in range(int(min(max(turns.least, affordable), turns.most))):
        for again, own in running:
            own.append(again())
    return [entrant.first._replace(seconds=min(own)) for entrant, own in zip(entrants, times, strict=True)]


def contest(case: Case, turns: Turns, with_r: bool = False) -> Record:
    record: Record = {"name": case.name, "title": case.title, "ours": None, "peers": {}, "notes": []}
    try:
        data = case.load()
        our_entrant = enter_ours(case, data)
    except Unavailable as reason:
        return record | {"notes": [str(reason)], "rows": [{"verdict": "skipped"}]}
    except Exception as error:
        traceback.print_exc()
        return record | {"notes": [f"dimfold: {type(error).__name__}"], "rows": [{"verdict": "failed"}]}

    entrants: dict[str, Entrant] = {}
    for name, peer in {**case.peers, **(case.r_peers if with_r else {})}.items():
        try:
            entrants[name] = enter_peer(case, peer, data)
        except Unavailable as reason:
            record["notes"] += [f"{name}: {text}" for text in reason.args]  # no reason given, no note
        except Exception as error:  # a peer that gives up is a finding, and no reason to stop
            record["notes"].append(f"{name}: raises {type(error).__name__}")

    peers = {name: entrant.first for name, entrant in entrants.items()}
    to_beat = FAR_BEHIND * peers[leader].seconds if (leader := rival(case, peers)) else math.inf
    close = [name for name in peers if name in case.r_peers or peers[name].seconds < to_beat]
    ours, *bests = best_of_turns([our_entrant, *(entrants[name] for name in close)], turns)
    peers |= zip(close, bests, strict=True)
    against = rival(case, peers)
    rows: list[dict[str, Any]] = []
    for target in case.targets:
        row = {"unit": target.unit, "floor": target.floor, "goal": target.goal, "verdict": "no peer"}
        if against or not target.needs_peer:
            figure = target.figure(ours, peers.get(against))
            row |= {"figure": figure, "verdict": target.verdict(figure)}
        rows.append(row)
    if not rows:
        rows.append(
            {"verdict": ""} | ({"figure": peers[against].seconds / ours.seconds, "unit": "x"} if against else {})
        )
    if not is_right(ours, case.max_error):
        rows = [row | {"verdict": "wrong"} for row in rows]
    measured = {"ours": ours._asdict(), "peers": {name: peer._asdict() for name, peer in peers.items()}}
    return record | measured | {"against": against, "rows": rows}


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def format_seconds(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 0.1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{format_number(seconds * factor)} {unit}"


def format_measurement(seconds: float, megabytes: float, error: float | None, passes: int | None) -> str:
    parts = [format_seconds(seconds), f"{megabytes:,.0f} MB"]
    if error is not None:
        parts.append(f"error {error:.3g}" if error >= 1e-3 else f"error {error:.0e}")
    if passes is not None:
        parts.append(f"{passes} pass{'es' * (passes != 1)}")
    return ", ".join(parts)


def table_rows(record: Record) -> Iterator[str]:
    """A line for each target. The peer that they are judged against is in bold."""
    peers = [
        f"{f'**{name}**' if name == record['against'] else name}: {format_measurement(**measurement)}"
        for name, measurement in record["peers"].items()
    ]
    ours = format_measurement(**record["ours"]) if record["ours"] else ""
    leading = [record["title"], ours, "<br>".join(peers + record["notes"])]
    for row in record["rows"]:
        figures = [
            "" if row.get(key) is None else format_number(row[key]) + row["unit"] for key in ("figure", "floor", "goal")
        ]
        yield "| " + " | ".join([*leading, *figures, row["verdict"]]) + " |"
        leading = ["The same", "", ""]
