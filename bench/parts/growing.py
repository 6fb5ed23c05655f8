"""Refitting a directory of daily Parquet files, with `cache=` and with `where=`."""

import itertools
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import slrfast
from bench.comparison import (
    Candidate,
    compare_times,
    make_baseline,
    target_speedup,
    target_time_ratio,
)
from bench.jobs import create_rng
from bench.results import Cases, Result, Run

FILE_COUNT, ROWS_PER_FILE, GROUP_COUNT = 365, 250_000, 100
PREDICATE = "status = 'ok' and load > 0"
TIME_BUDGET = 5


def write_partitions(run: Run) -> Path:
    """Return the directory of the files, which are written on first use."""
    import polars as pl

    directory, row_count = run.directory / "lake", run.scale_size(ROWS_PER_FILE)
    if not directory.exists():
        directory.mkdir()
        rng = create_rng(0)
        for day in range(FILE_COUNT):
            device, load = rng.integers(GROUP_COUNT, size=row_count), rng.normal(1, 1, row_count)
            columns = {
                "device": device,
                "status": pl.Series(["ok", "fault"]).gather((rng.random(row_count) < 0.1) * 1),
                "load": load,
                "temperature": 20 + (2 + device / 50) * load + rng.normal(size=row_count),
            }
            pl.DataFrame(columns).write_parquet(directory / f"{day:03}.parquet")
    return directory


def fit_with_slrfast(directory: Path, where: str | None = None, cache: Path | None = None) -> tuple:
    source = slrfast.scan(directory, where=where)
    fit = slrfast.fit("load", "temperature", data=source, by="device", cache=cache)
    return fit.slope, fit.intercept, fit.slope_stderr


def fit_with_polars(directory: Path, where: str | None = None) -> tuple:
    import polars as pl

    rows: Any = pl.scan_parquet(directory)
    x, y = pl.col("load"), pl.col("temperature")
    moments = (
        (rows.filter(pl.sql_expr(where)) if where else rows)
        .group_by("device")
        .agg(pl.len(), x.mean(), y.mean(), var_x=x.var(), var_y=y.var(), cov=pl.cov(x, y))
        .collect(engine="streaming")
    )
    n, mean_x, mean_y, var_x, var_y, cov = moments.drop("device").to_numpy().T
    slope = cov / var_x
    return slope, mean_y - slope * mean_x, np.sqrt((var_y - slope * cov) / (n - 2) / var_x)


def measure_refit(run: Run) -> Result:
    directory, cache = write_partitions(run), run.directory / "refit.db"
    fit_with_slrfast(directory, cache=cache)

    def change_and_refit() -> tuple:
        os.utime(directory / "000.parquet", ns=(time.time_ns(),) * 2)
        return fit_with_slrfast(directory, cache=cache)

    candidate = Candidate("Polars' query", partial(fit_with_polars, directory))
    return compare_times(
        change_and_refit, [candidate], target_speedup(8, 30), time_budget=TIME_BUDGET
    )


def measure_first_run(run: Run) -> Result:
    directory = write_partitions(run)
    caches = (run.directory / f"first-{index}.db" for index in itertools.count())
    baseline = make_baseline("no cache", partial(fit_with_slrfast, directory))
    return compare_times(
        lambda: fit_with_slrfast(directory, cache=next(caches)),
        [baseline],
        target_time_ratio(1.3, 1.1, baseline.name),
        time_budget=TIME_BUDGET,
    )


def measure_predicate(run: Run) -> Result:
    directory = write_partitions(run)
    return compare_times(
        partial(fit_with_slrfast, directory, PREDICATE),
        [Candidate("Polars' filtered query", partial(fit_with_polars, directory, PREDICATE))],
        target_speedup(1, 1.3),
        time_budget=TIME_BUDGET,
    )


def generate_cases(run: Run) -> Cases:
    prefix = "365 Parquet files of 250,000 rows by 100 groups"
    yield f"{prefix}, cache=, one file changed", partial(measure_refit, run)
    yield f"{prefix}, cache=, first run", partial(measure_first_run, run)
    yield f"{prefix}, where=, no cache", partial(measure_predicate, run)
