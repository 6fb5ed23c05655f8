"""Regrouping states, and fitting on Spark."""

import shutil
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import slrfast
from bench.comparison import Candidate, compare_times, target_speedup
from bench.datafiles import make_file_job
from bench.jobs import create_rng, make_line_job
from bench.results import Cases, Result, Run, Score, UnavailableError
from tests.support.cases import build_accuracy_cases
from tests.support.oracle import count_correct_digits, fit_exact
from tests.support.spark import start_local_spark

SUM_NAMES = "n", "sum_x", "sum_y", "sum_xx", "sum_xy", "sum_yy"
OUTPUT_GROUP_COUNT, ROWS_PER_GROUP = 1000, 4


def measure_regroup(n_groups: int, by: str) -> Result:
    """Time `regroup` of groups that are sorted by store, then day, and have random regions."""
    import polars as pl

    job, group = (
        make_line_job(ROWS_PER_GROUP * n_groups),
        np.arange(n_groups).repeat(ROWS_PER_GROUP),
    )
    state = slrfast.Moments().update(
        job.x, job.y, by={"store": group // OUTPUT_GROUP_COUNT, "day": group % OUTPUT_GROUP_COUNT}
    )
    regions = {"region": create_rng(3).integers(OUTPUT_GROUP_COUNT, size=n_groups)}
    frame = pl.DataFrame(
        state.groups | regions | {name: getattr(state, name) for name in SUM_NAMES}
    )

    def run_slrfast() -> list[np.ndarray]:
        return [state.regroup(regions if by == "region" else by).sum_xy]

    def run_polars() -> list[pl.Series]:
        return [frame.group_by(by).agg(pl.col(SUM_NAMES).sum())["sum_xy"]]

    return compare_times(
        run_slrfast, [Candidate("Polars group_by", run_polars)], target_speedup(1, 2)
    )


def fit_with_slrfast(frame: Any, by: str | None = None) -> tuple:
    fit = slrfast.fit("x", "y", data=frame, by=by)
    return fit.slope, fit.intercept, fit.slope_stderr


def fit_with_regr(frame: Any, by: str | None = None) -> tuple:
    from pyspark.sql.functions import expr

    names = "slope", "intercept", "count", "sxx", "sxy", "syy"
    sums = frame.groupBy([by] if by else []).agg(*(expr(f"regr_{n}(y, x)").alias(n) for n in names))
    table = sums.toArrow()
    slope, intercept, n, sxx, sxy, syy = (table[name].to_numpy() for name in names)
    with np.errstate(all="ignore"):
        statistics = slope, intercept, np.sqrt((syy - slope * sxy) / (n - 2) / sxx)
    return statistics if by else tuple(float(statistic[0]) for statistic in statistics)


def score_min_digits(spark: Any) -> list[Score]:
    import pyarrow as pa

    tools = {"for slrfast": fit_with_slrfast, "for regr_*": fit_with_regr}
    digits = dict.fromkeys(tools, np.inf)
    for x, y in build_accuracy_cases().values():
        frame, exact = spark.createDataFrame(pa.table({"x": x, "y": y})), fit_exact(x, y)
        for tool, fit_frame in tools.items():
            digits[tool] = min(digits[tool], count_correct_digits(exact, *fit_frame(frame)))
    return [
        Score(value, "digits", description=f"{tool}, on the worst of the accuracy inputs")
        for tool, value in digits.items()
    ]


def measure_spark(run: Run, by: str | None) -> Result:
    if shutil.which("java") is None:
        raise UnavailableError("Spark requires `java` on PATH")
    path = make_file_job(run, run.scale_size(50_000_000), "parquet", file_count=4).path
    with start_local_spark(run.directory) as spark:
        frame = spark.read.parquet(str(path.parent))
        candidate = Candidate("Spark's regr_*", partial(fit_with_regr, frame, by))
        result = compare_times(
            partial(fit_with_slrfast, frame, by),
            [candidate],
            target_speedup(None, 1),
            time_budget=3,
        )
        return result if by else replace(result, scores=[*result.scores, *score_min_digits(spark)])


def generate_cases(run: Run) -> Cases:
    for by, layout in {"store": "contiguous", "day": "interleaved", "region": "scattered"}.items():
        name = f"regroup, 1 million groups into 1,000, {layout}"
        yield name, partial(measure_regroup, run.scale_size(1_000_000), by)
    yield "Spark, 50 million rows of Parquet", partial(measure_spark, run, None)
    yield "Spark, 50 million rows of Parquet by 10,000 groups", partial(measure_spark, run, "key")
