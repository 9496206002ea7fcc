"""Time every interface against its counterpart on a grid of untuned inputs, and print the worst ratios first."""

import argparse
import math
import warnings

from tqdm import tqdm

from benchmarks import contest
from benchmarks.case import Case
from benchmarks.sweep import inputs, interfaces, methods


def margin(case: Case, record: contest.Record) -> float:
    """By what factor the case clears its floor."""
    row, target = record["rows"][0], case.targets[0]
    if row["verdict"] in ("wrong", "failed"):
        return 0
    if "figure" not in row:
        return math.inf
    return target.floor / row["figure"] if target.at_most else row["figure"] / target.floor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--large", action="store_true", help="run the inputs of up to 100M entries instead")
    arguments = parser.parse_args()
    matrices = inputs.LARGE if arguments.large else inputs.USUAL
    grid = [case for name in matrices for case in methods.cases_of(name)]
    cases = contest.select(grid if arguments.large else [*grid, *interfaces.cases()], arguments.names)
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    warnings.simplefilter("ignore")  # the peers' advice on these inputs
    outcomes = []
    try:
        for case in tqdm(cases, unit=" cases", disable=None):
            record = contest.contest(case, contest.Turns(0 if arguments.large else 1, 5, 0.5))
            outcomes.append((margin(case, record), record))
    finally:  # Ctrl-C still prints what is done
        print(contest.HEADER)
        for _, record in sorted(outcomes, key=lambda outcome: outcome[0]):
            print(*contest.table_rows(record), sep="\n")
    return int(min(margin for margin, _ in outcomes) < 1)


if __name__ == "__main__":
    raise SystemExit(main())
