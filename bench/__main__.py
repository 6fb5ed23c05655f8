"""The command line: run the selected parts, print each result, and update the result pages."""

import argparse
import gc
import importlib
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from bench import report
from bench.parts import NAMES
from bench.results import Result, Row, Run, UnavailableError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Benchmark slrfast against other tools. Without --only, --scale or --no-write, "
        "each part rewrites its section of bench/results.md and the tables of docs/performance.md.",
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(NAMES)}")
    parser.add_argument(
        "--only",
        default="",
        metavar="SUBSTRING",
        help="run only the cases whose name contains SUBSTRING",
    )
    parser.add_argument(
        "--scale", type=float, default=1, metavar="F", help="multiply the size of large inputs by F"
    )
    parser.add_argument("--no-write", action="store_true", help="do not update the result pages")
    arguments = parser.parse_args()
    if unknown_parts := [name for name in arguments.parts if name not in NAMES]:
        parser.error(f"PART must be one of {', '.join(NAMES)}; got {unknown_parts[0]!r}")
    if not 0 < arguments.scale < float("inf"):
        parser.error(f"--scale must be a positive finite number; got {arguments.scale}")
    return arguments


def run_case(name: str, measure: Callable[[], Result]) -> Row:
    try:
        return Row(name, measure())
    except UnavailableError as reason:
        return Row(name, error=f"not measured: {reason}")
    except Exception as error:  # A failing case must not prevent the other measurements.
        traceback.print_exc()
        return Row(name, error=f"failed: {type(error).__name__}", failed=True)
    finally:
        gc.collect()


def run_part(name: str, arguments: argparse.Namespace) -> list[Row]:
    part = importlib.import_module(f"bench.parts.{name}")
    start_time, rows = time.perf_counter(), []
    with tempfile.TemporaryDirectory(prefix="slrfast-bench-") as directory:
        for case, measure in part.generate_cases(Run(arguments.scale, Path(directory))):
            if arguments.only.lower() in case.lower():
                rows.append(run_case(case, measure))
                print(report.format_row(name, rows[-1]), flush=True)
    if not rows:
        return rows
    if hasattr(part, "sort_rows"):
        rows = part.sort_rows(rows)
        print(report.format_ranking(rows))
    print(
        f"{name}: {report.format_totals(rows)}; {time.perf_counter() - start_time:.0f} s\n",
        flush=True,
    )
    if arguments.scale == 1 and not arguments.only and not arguments.no_write:
        report.publish_part(name, getattr(part, "format_section", report.format_table)(rows))
    return rows


def main() -> int:
    arguments = parse_arguments()
    if arguments.scale != 1:
        print(f"Large inputs are {arguments.scale:g} times the size in their names.\n")
    rows = [row for name in arguments.parts or NAMES for row in run_part(name, arguments)]
    if not rows:
        print(f"No case has {arguments.only!r} in its name.", file=sys.stderr)
        return 2
    failures = [row for row in rows if row.failed]
    for row in failures:
        print(f"{row.name}: {row.error}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
