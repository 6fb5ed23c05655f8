"""Benchmarks of well-conditioned data in tables, streams, files and Dask collections."""

from functools import partial

import numpy as np

import slrfast
from bench.comparison import Candidate, compare_times, make_baseline, target_time_ratio
from bench.containers import OTHER_CONTAINERS
from bench.datafiles import make_file_job
from bench.jobs import add_missing, make_line_job, make_series_job, prepare_fit
from bench.parts.dask import SLRFAST_PREPARERS
from bench.parts.sweep.quick import (
    LARGE_SIZE,
    SMALL_SIZE,
    compare_in_min_rounds,
    compare_peers_in_min_rounds,
)
from bench.peers.arrays import compute_centered_sums, split_into_chunks
from bench.peers.engines import prepare_duckdb_regr, to_lazy_frame
from bench.peers.formulas import from_centered
from bench.results import Cases, Result, Run


def measure_container(container: str, row_count: int) -> Result:
    job = add_missing(make_line_job(row_count), 0.1)
    slrfast_call = OTHER_CONTAINERS[container](job)
    if container == "a DuckDB relation":  # Any other peer would have to fetch the rows first.
        return compare_in_min_rounds(slrfast_call, [Candidate("DuckDB", prepare_duckdb_regr(job))])
    return compare_peers_in_min_rounds(job, slrfast_call)


def measure_small_table(kind: str) -> Result:
    """Time a fit of a small table. The peers' times include column access, which dominates."""
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    from scipy.stats import linregress

    def to_lists(columns: dict) -> dict:
        return {name: column.tolist() for name, column in columns.items()}

    constructors = {
        "pandas": pd.DataFrame,
        "Polars": pl.DataFrame,
        "Arrow": pa.table,
        "lists": to_lists,
    }
    table = constructors[kind](make_line_job(SMALL_SIZE).get_columns())

    def run_scipy() -> tuple:
        result = linregress(table["x"], table["y"])
        return result.slope, result.intercept, result.stderr

    def run_numpy() -> tuple:
        return from_centered(*compute_centered_sums(np.asarray(table["x"]), np.asarray(table["y"])))

    return compare_in_min_rounds(
        prepare_fit("x", "y", data=table),
        [Candidate("NumPy on its columns", run_numpy), Candidate("linregress", run_scipy)],
    )


def measure_table_stream(row_count: int) -> Result:
    import polars as pl

    job = make_line_job(row_count)
    tables = [pl.DataFrame({"x": x, "y": y}) for x, y in split_into_chunks(job)]
    return compare_peers_in_min_rounds(
        job, lambda: prepare_fit("x", "y", data=iter(tables))(), "chunks"
    )


def measure_files(run: Run, row_count: int, suffix: str, file_count: int) -> Result:
    job = make_file_job(run, row_count, suffix, file_count=file_count)
    slrfast_call = prepare_fit("x", "y", data=slrfast.scan(str(job.path)))
    baseline = make_baseline("Polars' read", to_lazy_frame(job).select("x", "y").collect)
    return compare_times(
        slrfast_call, [baseline], target_time_ratio(1.3, 1.05, baseline.name), time_budget=0
    )


def measure_dask(kind: str, row_count: int) -> Result:
    job = make_series_job(17, row_count // 17) if kind == "dask cube" else make_line_job(row_count)
    return compare_peers_in_min_rounds(job, SLRFAST_PREPARERS[kind](job), kind)


def generate_cases(run: Run) -> Cases:
    row_count = run.scale_size(LARGE_SIZE)
    for kind in ("pandas", "Polars", "Arrow", "lists"):
        yield f"Small: columns in {kind}", partial(measure_small_table, kind)
    for container in OTHER_CONTAINERS:
        yield f"Large: {container}, 10% missing", partial(measure_container, container, row_count)
    yield (
        "Large: a stream of Polars tables of 10,000 rows",
        partial(measure_table_stream, row_count),
    )
    for suffix in ("csv", "parquet"):
        yield f"Small: a .{suffix} file", partial(measure_files, run, SMALL_SIZE, suffix, 1)
        yield f"Large: 200 .{suffix} files", partial(measure_files, run, row_count, suffix, 200)
    yield "Large: an .arrow file", partial(measure_files, run, row_count, "arrow", 1)
    collections = {"dask array": "arrays", "dask frame": "DataFrame", "dask cube": "under xarray"}
    for kind, name in collections.items():
        yield f"Small: Dask {name}", partial(measure_dask, kind, SMALL_SIZE)
