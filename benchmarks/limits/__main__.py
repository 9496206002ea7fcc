"""Set dimfold's time beside the least that this machine needs for the same work, as a Markdown table."""

import argparse

from benchmarks.cases import all_cases
from benchmarks.limits import rows
from benchmarks.workloads import Unavailable

# The cases that fall short of their goals in some runs, each with the function that makes its row.
ROWS = {
    **{f"pca/{name}": rows.of_call for name in ("tall", "flat", "cells", "text", "gcide", "pbmc")},
    "truncated-svd/gcide": rows.of_call,
    **{f"svd/{name}": rows.of_call for name in ("gcide", "illc1850", "wrld", "mhd1280b")},
    **{f"eigh/{name}": rows.of_call for name in ("graph", "mhd1280b", "cora", "cora-smallest")},
    **dict.fromkeys(("projection/signs", "projection/gaussian", "incomplete/rank-10", "files/flat"), rows.of_call),
    **{f"threads/{name}": rows.of_threads for name in ("tall", "flat", "cells", "text", "gcide")},
    "startup/import": rows.of_import,
    "startup/empty-cache": rows.of_compiling,
    "startup/serving": rows.of_serving,
}


def cells(row: rows.Row) -> list[str]:
    factor, unit = (1000, "ms") if row.unit == "s" and row.ours < 0.1 else (1, row.unit)
    amounts = [f"{factor * amount:.3g} {unit}" for amount in (row.ours, row.least)]
    return [*amounts, f"{row.ours / row.least:.3g}x", row.largest_part, row.note]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    patterns, cases = parser.parse_args().names or [""], all_cases()
    if not (names := [name for name in ROWS if any(pattern in name for pattern in patterns)]):
        parser.error(f"the cases are {', '.join(ROWS)}")
    print("| Case | dimfold | Least | Ratio | Largest part of the least | Notes |\n|---|---|---|---|---|---|")
    for name in names:
        try:
            row = cells(ROWS[name](cases[name]))
        except Unavailable as reason:
            row = ["", "", "", "", f"Skipped: {reason}"]
        print(f"| {cases[name].title} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
