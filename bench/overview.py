"""The tables of docs/performance.md, which are excerpts of the full results."""

import re
from collections.abc import Iterator
from typing import Any

MAIN_JOBS = {
    "30 million rows": "One fit, 30 million rows",
    "30 million rows, 1% missing": "One fit, 30 million rows, 1% missing",
    "1 million rows": "One fit, 1 million rows",
    "10,000 rows": "One fit, 10,000 rows",
    "(100000, 200) along axis 0": "200 series of 100,000 rows",
    "(100, 200000) along axis 0": "200,000 series of 100 rows",
    "10 million rows in 100 shuffled groups": "10 million rows in 100 groups",
    "10 million rows in 10,000 shuffled groups": "10 million rows in 10,000 groups",
    "10 million rows in 1,000,000 shuffled groups": "10 million rows in a million groups",
    "10 million rows, 10,000 string keys in Polars": "10 million rows by 10,000 string keys",
    "The slope, 2 million rows, windows of 60": "Rolling slopes, 2 million rows",
    "The slope, an array of (5000, 500), windows of 60": "Rolling slopes, 500 series of 5,000 rows",
    "`ewm`, 2 million rows, the slope": "Discounted slopes, 2 million rows",
    "CSV, 10 million rows": "A CSV file of 10 million rows",
    "Parquet, 10 million rows": "A Parquet file of 10 million rows",
    "Parquet, 10 million rows by 10,000 groups": "The same in 10,000 groups",
    "HC3 errors, 10 million rows": "HC3 errors, 10 million rows",
    "Newey-West errors, 10 lags, 10 million rows": "Newey–West errors, 10 million rows",
    "Clustered errors: 10 million rows, 10,000 clusters": "Clustered errors, 10 million rows",
    "Dask DataFrame, 30 million rows": "A Dask DataFrame of 30 million rows",
}
HEADING = "Job", "Instruction set", "slrfast", "The fastest other tool", "Its time / slrfast's"
_ROW_PATTERN = re.compile(r"(?m)^\| (\S.*?) \| (.*?) \| (.*?) \|")
_SECTION_PATTERN = re.compile(r"(?s)<!-- begin .*?<!-- end ")
_INSTRUCTION_SET_PATTERN = re.compile(r"with the instruction set (\w+)")
_TIME_PATTERN = re.compile(r"(?:(.+) )?([\d,.]+) (s|ms|µs|ns)\b")
_SECONDS_PER_UNIT = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def parse_rows(results: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield (name, instruction set, slrfast's cell, the others' cell) for each measured row."""
    for section in _SECTION_PATTERN.findall(results):
        if source := _INSTRUCTION_SET_PATTERN.search(section):
            for name, *cells in _ROW_PATTERN.findall(section):
                yield name, "avx2" if "forced AVX2" in name else source[1], *cells


def parse_comparisons(results: str) -> Iterator[tuple[str, str, str, str, float]]:
    """Yield (name, instruction set, slrfast's time, fastest peer and time, ratio) for each row.

    Rows without a peer are omitted.
    """
    for name, instruction_set, slrfast_cell, others_cell in parse_rows(results):
        peers = [entry for entry in others_cell.split("<br>") if not entry.startswith("<i>")]
        slrfast_time, peer_time = (
            _TIME_PATTERN.match(text.split(" (")[0]) for text in (slrfast_cell, [*peers, ""][0])
        )
        if slrfast_time and peer_time and peer_time[1]:
            yield (
                name,
                instruction_set,
                slrfast_time[0],
                f"{peer_time[1]}, {peer_time[2]} {peer_time[3]}",
                _to_seconds(peer_time) / _to_seconds(slrfast_time),
            )


def _to_seconds(time: re.Match[str]) -> float:
    return float(time[2].replace(",", "")) * _SECONDS_PER_UNIT[time[3]]


def _format_cells(*comparison: Any) -> list[str]:
    *cells, ratio = comparison
    return [*cells, f"{ratio:.0f}" if ratio >= 10 else f"{ratio:#.2g}"]


def select_main_jobs(results: str) -> list[list[str]]:
    comparisons = {name: cells for name, *cells in parse_comparisons(results)}
    return [
        _format_cells(title, *comparisons[name])
        for name, title in MAIN_JOBS.items()
        if name in comparisons
    ]


def select_slower_cases(results: str) -> list[list[str]]:
    slower_cases = sorted(
        (comparison for comparison in parse_comparisons(results) if comparison[-1] < 0.95),
        key=lambda comparison: comparison[-1],
    )
    return [_format_cells(*comparison) for comparison in slower_cases]
