"""The parts of the benchmark, each a section of bench/results.md.

A part defines `generate_cases(run)`, which yields (name, measurement function) pairs and does no
work until a function is called. It may define `sort_rows(rows)` and `format_section(rows)` to
customize its output.
"""

NAMES = (
    "single",
    "accuracy",
    "inputs",
    "many",
    "windows",
    "streams",
    "labels",
    "files",
    "growing",
    "checks",
    "clusters",
    "states",
    "dask",
    "sweep",
)
