"""Named series, and predictions for new rows by group."""

from functools import partial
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
from bench.jobs import create_rng, make_grouped_job, prepare_fit
from bench.peers.formulas import from_centered, from_sums
from bench.results import Cases, Result, Run

Y_NAMES = [f"y{index}" for index in range(20)]


def make_wide_columns(row_count: int, group_count: int = 1) -> dict[str, np.ndarray]:
    job = make_grouped_job(row_count, group_count)
    noise = create_rng(7).standard_normal((len(Y_NAMES), row_count))
    return {"x": job.x, "key": job.keys} | dict(zip(Y_NAMES, noise + job.y, strict=True))


def to_table(library: str, columns: dict[str, np.ndarray]) -> Any:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    builders = {"Polars": pl.DataFrame, "pandas": partial(pd.DataFrame, copy=False)}
    return builders.get(library, pa.table)(
        {name: column.copy() for name, column in columns.items()}
    )


def measure_table(library: str, row_count: int) -> Result:
    """Compare a table of `library` with one 2-D array in each of the two memory layouts."""
    columns = make_wide_columns(row_count)
    series_major_y = np.array([columns[name] for name in Y_NAMES])
    baselines = [
        make_baseline(
            "one array, series by series", prepare_fit(columns["x"], series_major_y, axis=1)
        ),
        make_baseline("one array, row by row", prepare_fit(columns["x"], series_major_y.T.copy())),
    ]
    slrfast_call = prepare_fit("x", Y_NAMES, data=to_table(library, columns))
    targets = [target_time_ratio(1.3, 1.05, baseline.name) for baseline in baselines]
    return compare_times(
        slrfast_call, baselines, *targets, time_budget=2, row_count=row_count * len(Y_NAMES)
    )


def fit_groups_with_polars(frame: Any) -> list[np.ndarray]:
    import polars as pl

    x, y = pl.col("x"), pl.col(Y_NAMES)
    terms = {"y": y, "xy": y * x, "yy": y * y}
    sums = [term.sum().name.suffix(f" {name}") for name, term in terms.items()]
    query = frame.lazy().group_by("key").agg(*sums, n=pl.len(), x=x.sum(), xx=(x * x).sum())
    table = query.collect(engine="streaming")
    x_sums = {name: table[name].to_numpy()[:, None] for name in ("n", "x", "xx")}
    y_sums = {
        name: table.select(f"{y_name} {name}" for y_name in Y_NAMES).to_numpy() for name in terms
    }
    return list(from_sums(x_sums["n"].astype(float), x_sums | y_sums))


def fit_groups_with_duckdb(connection: Any) -> list[np.ndarray]:
    y_aggregates = ", ".join(f"avg({y}), covar_pop(x, {y}), var_pop({y})" for y in Y_NAMES)
    query = f"SELECT count(*), avg(x), var_pop(x), {y_aggregates} FROM rows GROUP BY key"
    table = np.column_stack(list(connection.sql(query).fetchnumpy().values()))
    n, mean_x, sxx = (table[:, [index]] for index in range(3))
    return list(from_centered(n, mean_x, table[:, 3::3], sxx, table[:, 4::3], table[:, 5::3]))


def measure_groups(row_count: int, group_count: int) -> Result:
    import duckdb

    frame, connection = (
        to_table("Polars", make_wide_columns(row_count, group_count)),
        duckdb.connect(),
    )
    connection.from_arrow(frame.to_arrow()).create("rows")
    peers = [
        Candidate("Polars", partial(fit_groups_with_polars, frame)),
        Candidate("DuckDB", partial(fit_groups_with_duckdb, connection)),
    ]
    slrfast_call = prepare_fit("x", Y_NAMES, data=frame, by="key")
    return compare_times(
        slrfast_call, peers, target_speedup(2, 4), time_budget=3, row_count=row_count * len(Y_NAMES)
    )


def measure_parquet(run: Run, row_count: int) -> Result:
    import polars as pl

    path = run.directory / "wide.parquet"
    to_table("Polars", make_wide_columns(row_count)).write_parquet(path)
    baseline = make_baseline("Polars' read", lambda: pl.read_parquet(path, columns=["x", *Y_NAMES]))
    target = target_time_ratio(1.3, 1.1, baseline.name)
    return compare_times(
        prepare_fit("x", Y_NAMES, data=path),
        [baseline],
        target,
        time_budget=3,
        row_count=row_count * len(Y_NAMES),
    )


def measure_predictions(row_count: int, group_count: int) -> Result:
    import polars as pl

    frame = pl.DataFrame(make_grouped_job(row_count, group_count).get_columns())
    fit = slrfast.fit("x", "y", data=frame, by="key")
    coefficients = fit.to_polars().lazy().select("key", "intercept", "slope")
    joined_frame = frame.lazy().join(coefficients, on="key", how="left", maintain_order="left")
    query = joined_frame.select(pl.col("intercept") + pl.col("slope") * pl.col("x"))
    peers = [
        Candidate(
            f"Polars, {engine}", lambda engine=engine: [query.collect(engine=engine).to_series()]
        )
        for engine in ("in-memory", "streaming")
    ]
    return compare_times(
        lambda: [fit.predict(data=frame)],
        peers,
        target_speedup(1.5, 3),
        time_budget=2,
        row_count=row_count,
    )


def generate_cases(run: Run) -> Cases:
    row_count = run.scale_size(2_000_000)
    for library in ("Polars", "pandas", "Arrow"):
        yield (
            f"20 y columns of 2 million rows, in {library}",
            partial(measure_table, library, row_count),
        )
    yield "20 y columns by 1,000 groups", partial(measure_groups, row_count, run.scale_size(1000))
    yield "20 y columns from Parquet", partial(measure_parquet, run, row_count)
    yield (
        "`predict(data=)` for 10 million rows in 10,000 groups",
        partial(measure_predictions, run.scale_size(10_000_000), run.scale_size(10_000)),
    )
