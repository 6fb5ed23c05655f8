"""Benchmarks of fitting files, from Python and from the command line."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import slrfast
from bench.commands import prepare_fit_command, prepare_script
from bench.comparison import (
    compare_times,
    compare_with_peers,
    make_baseline,
    prepare_peers,
    target_speedup,
    target_time_ratio,
)
from bench.datafiles import make_file_job, to_table, write_table
from bench.jobs import make_grouped_job, prepare_slrfast, to_string_keys
from bench.processes import measure_peak_private_memory
from bench.results import SLRFAST, Cases, Measurement, Result, Run, Score

FORMATS = {"CSV": "csv", "Parquet": "parquet"}


def read_with_polars(path: Path) -> int:
    """Read x and y in batches, without validating other columns, and return the row count."""
    import polars as pl

    if path.suffix == ".csv":
        schema_overrides = {"x": pl.Float64, "y": pl.Float64}
        query = pl.scan_csv(
            path, infer_schema=False, schema_overrides=schema_overrides, quote_char=None
        )
    else:
        query = pl.scan_parquet(path)
    return sum(len(batch) for batch in query.select("x", "y").collect_batches())


def measure_single_fit(run: Run, row_count: int, suffix: str) -> Result:
    job = make_file_job(run, row_count, suffix)
    read_baseline = make_baseline("Polars' read", partial(read_with_polars, job.path))
    fit_baseline = make_baseline("slrfast in memory", prepare_slrfast(replace(job, path=None)))
    targets = (
        target_speedup(1, 2, "DuckDB"),
        target_time_ratio(1.3, 1.05, read_baseline.name, fit_baseline.name),
    )
    return compare_times(
        prepare_slrfast(job),
        [*prepare_peers(job), read_baseline, fit_baseline],
        *targets,
        time_budget=3,
        row_count=row_count,
    )


def measure_groups(run: Run, row_count: int, suffix: str) -> Result:
    return compare_with_peers(
        make_file_job(run, row_count, suffix, by_group=True),
        target_speedup(1.3 if suffix == "parquet" else 1, 2),
        time_budget=5,
    )


def measure_string_keys(run: Run, row_count: int) -> Result:
    job = replace(
        to_string_keys(make_grouped_job(row_count, run.scale_size(10_000))),
        path=run.directory / "names.csv",
    )
    write_table(to_table(job), job.path)
    return compare_with_peers(job, target_speedup(1, 2), time_budget=5)


def measure_unused_string_column(run: Run, row_count: int) -> Result:
    """Time a file whose unused string column is still searched for labels of total rows."""
    job = replace(
        to_string_keys(make_grouped_job(row_count, run.scale_size(10_000))),
        path=run.directory / "names.csv",
    )
    write_table(to_table(job), job.path)
    read_baseline = make_baseline("Polars' read", partial(read_with_polars, job.path))
    fit_baseline = make_baseline("slrfast in memory", partial(slrfast.fit, job.x, job.y))
    target = target_time_ratio(1.3, 1.05, read_baseline.name, fit_baseline.name)
    fit = partial(slrfast.fit, "x", "y", data=job.path)
    return compare_times(
        fit, [read_baseline, fit_baseline], target, time_budget=3, row_count=row_count
    )


def measure_total_category(run: Run, row_count: int) -> Result:
    """Time a file in which Total is an ordinary category that labels half the rows."""
    import polars as pl

    rng, calls = np.random.default_rng(0), {}
    table = pl.DataFrame(
        {"x": rng.integers(20, 90, row_count), "y": rng.integers(0, 1000, row_count) / 10}
    )
    codes = rng.integers(0, 2, row_count)
    for label in ("Total", "Whole"):
        path, kinds = run.directory / f"{label}.csv", pl.Series("kind", ["Partial", label])
        write_table(table.select(kinds.gather(codes), "x", "y"), path)
        calls[label] = partial(slrfast.fit, "x", "y", data=path)
    baseline = make_baseline("an ordinary category", calls["Whole"])
    target = target_time_ratio(2, 1.2, baseline.name)
    return compare_times(calls["Total"], [baseline], target, time_budget=3, row_count=row_count)


def measure_many_columns(run: Run, row_count: int) -> Result:
    import polars as pl

    names, path = [f"y{index}" for index in range(20)], run.directory / "wide.parquet"
    pl.DataFrame(
        np.random.default_rng(0).normal(size=(row_count, 21)), ["x", *names]
    ).write_parquet(path)
    read_baseline = make_baseline(
        "Polars' read", lambda: sum(map(len, pl.scan_parquet(path).collect_batches()))
    )
    fit = partial(slrfast.fit, "x", names, data=path)
    return compare_times(
        fit,
        [read_baseline],
        target_time_ratio(1.5, 1.1, read_baseline.name),
        time_budget=3,
        row_count=row_count,
    )


def write_repeated_rows(source: Path, target: Path, repeat_count: int) -> None:
    import polars as pl

    if source.suffix == ".parquet":
        pl.concat([pl.read_parquet(source).lazy()] * repeat_count).sink_parquet(target)
        return
    with source.open("rb") as source_file, target.open("wb") as target_file:
        header = source_file.readline()
        target_file.write(header)
        for _ in range(repeat_count):
            source_file.seek(len(header))
            shutil.copyfileobj(source_file, target_file, 2**20)


def fit_on_two_threads(path: Path | list[Path], row_count: int, by: str | None) -> None:
    actual_count = np.sum(slrfast.fit("x", "y", data=path, by=by, workers=2).n)
    if actual_count != row_count:
        raise AssertionError(f"fit.n must sum to the file's {row_count} rows; got {actual_count}")


def fit_ten_times(path: Path, row_count: int, by: str | None) -> None:
    for _ in range(10):
        fit_on_two_threads(path, row_count, by)


def measure_memory(run: Run, row_count: int, suffix: str, by: str | None = None) -> Result:
    """Compare the peak memory of 1 fit of 10 * `row_count` rows and 10 fits of `row_count` rows.

    Polars' allocator retains freed pages for about 1 s, which a single short fit would not show.
    """

    def measure_peak(fit: Callable, path: Path, count: int) -> int:
        call = partial(fit, path, count, by)
        return measure_peak_private_memory(call, POLARS_MAX_THREADS="2")

    path, long_path = make_file_job(run, row_count, suffix).path, run.directory / f"longer.{suffix}"
    write_repeated_rows(path, long_path, 10)
    if hasattr(os, "sync"):
        os.sync()  # Background writeback would occupy a core.
    short_file_bytes, long_file_bytes = (
        measure_peak(fit_on_two_threads, path, row_count),
        measure_peak(fit_on_two_threads, long_path, 10 * row_count),
    )
    long_path.unlink()
    repeated_fit_bytes = measure_peak(fit_ten_times, path, row_count)
    others = [
        Measurement("ten fits in a row", repeated_fit_bytes, "B"),
        Measurement("ten times the rows", long_file_bytes, "B"),
    ]
    scores = [
        Score(
            max(short_file_bytes, repeated_fit_bytes, long_file_bytes),
            "B",
            500e6,
            is_upper_limit=True,
            description="at most",
        ),
        Score(
            long_file_bytes / repeated_fit_bytes,
            "×",
            1.2,
            is_upper_limit=True,
            description="the memory at ten times the rows",
        ),
    ]
    return Result(Measurement(SLRFAST, short_file_bytes, "B"), others, scores)


def measure_multi_file_memory(run: Run, row_count: int) -> Result:
    # Copy the file, because slrfast deduplicates paths and links to the same file.
    source = make_file_job(run, row_count, "csv").path
    paths = [source.copy(run.directory / f"copy-{index}.csv") for index in range(10)]
    call = partial(fit_on_two_threads, paths, 10 * row_count, "key")
    used_bytes = measure_peak_private_memory(call, POLARS_MAX_THREADS="2")
    for path in paths:
        path.unlink()
    return Result(
        Measurement(SLRFAST, used_bytes, "B"),
        scores=[Score(used_bytes, "B", 500e6, is_upper_limit=True, description="at most")],
    )


def measure_command(run: Run) -> Result:
    path = make_file_job(run, 20, "csv").path
    return compare_times(
        prepare_fit_command(run, path),
        [prepare_script(run, path)],
        target_time_ratio(0.5, 0.25),
        time_budget=3,
    )


def generate_cases(run: Run) -> Cases:
    row_count = run.scale_size(10_000_000)
    for name, suffix in FORMATS.items():
        yield f"{name}, 10 million rows", partial(measure_single_fit, run, row_count, suffix)
        yield (
            f"{name}, 10 million rows by 10,000 groups",
            partial(measure_groups, run, row_count, suffix),
        )
    yield "CSV, 10 million rows by 10,000 names", partial(measure_string_keys, run, row_count)
    yield (
        "CSV, 10 million rows beside unused names",
        partial(measure_unused_string_column, run, row_count),
    )
    yield (
        "CSV, 10 million rows with a category named Total",
        partial(measure_total_category, run, row_count),
    )
    yield "Parquet, 20 columns of y", partial(measure_many_columns, run, run.scale_size(1_000_000))
    yield "The whole command on 20 rows", partial(measure_command, run)
    # These cases run last, because writeback of their large files would slow later cases.
    for name, suffix in FORMATS.items():
        yield (
            f"Peak private memory, {name}, two threads",
            partial(measure_memory, run, row_count, suffix),
        )
    yield (
        "Peak private memory, CSV by groups, two threads",
        partial(measure_memory, run, row_count, "csv", "key"),
    )
    yield (
        "Peak private memory, 10 CSV files by groups",
        partial(measure_multi_file_memory, run, row_count),
    )
