"""Time dimfold beside its peers and print a Markdown table. Exits with 1 after a missed floor or a wrong answer."""

import argparse
import json
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

# The other benchmark modules are imported in the functions, because --small must be in the environment first.


def run_case(name: str, with_r: bool) -> dict[str, Any]:
    from benchmarks.cases import all_cases
    from benchmarks.contest import Turns, contest
    from benchmarks.workloads import SMALL

    return contest(all_cases()[name], Turns(1, 1, 0) if SMALL else Turns(2, 100, 30), with_r)


def run_cases(names: list[str], with_r: bool) -> Iterator[dict[str, Any]]:
    """Each in a new process, so that no case meets the threads or the heap of another."""
    for name in names:
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            record = pool.submit(run_case, name, with_r).result()
        yield record


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--small", action="store_true", help="shrink the workloads; only wrong answers then fail")
    parser.add_argument("--r", action="store_true", help="also run R's irlba and RSpectra")
    parser.add_argument("--json", type=Path, help="keep the results in this file, replacing those of the same cases")
    parser.add_argument("--no-run", action="store_true", help="show what the --json file holds")
    parser.add_argument("--chart", type=Path, help="draw the PCA results to this .svg or .png file")
    arguments = parser.parse_args()
    if arguments.no_run and not (arguments.json and arguments.json.exists()):
        parser.error("--no-run needs --json with a file of earlier results")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if arguments.small:
        os.environ["DIMFOLD_BENCH_SMALL"] = "1"
    from benchmarks import chart, contest, workloads
    from benchmarks.cases import all_cases

    names = [case.name for case in contest.select(all_cases().values(), arguments.names)]
    if arguments.list:
        print(*names, sep="\n")
        return 0

    kept = json.loads(arguments.json.read_text()) if arguments.json and arguments.json.exists() else {}
    records = [kept[name] for name in names if name in kept] if arguments.no_run else run_cases(names, arguments.r)
    verdicts = set()
    print(contest.HEADER, flush=True)
    for record in records:
        print(*contest.table_rows(record), sep="\n", flush=True)
        verdicts |= {row["verdict"] for row in record["rows"]}
        kept[record["name"]] = record
        if arguments.json and not arguments.no_run:
            arguments.json.write_text(json.dumps(kept, indent=1) + "\n")
    if arguments.chart:
        chart.draw(kept, arguments.chart)
    return int(bool(verdicts & {"wrong", "failed"}) or ("missed" in verdicts and not workloads.SMALL))


if __name__ == "__main__":
    raise SystemExit(main())
