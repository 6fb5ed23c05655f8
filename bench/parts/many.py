"""Many regressions in one call: along an axis and by group."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bench.comparison import (
    Target,
    compare_times,
    compare_with_peers,
    make_baseline,
    measure_scaling,
    target_speedup,
)
from bench.jobs import (
    Job,
    add_missing,
    create_rng,
    make_grouped_job,
    make_series_job,
    prepare_fit,
    prepare_slrfast,
    to_string_keys,
)
from bench.processes import benchmark_memory
from bench.results import Cases, Result, Run
from bench.timing import Call


def make_case(build_job: Callable[[], Job], *targets: Target) -> Callable[[], Result]:
    return lambda: compare_with_peers(build_job(), *targets)


def generate_axis_cases(run: Run) -> Cases:
    series_count, series_length, target = (
        run.scale_size(200_000),
        run.scale_size(100_000),
        target_speedup(1.3, 3),
    )
    yield (
        "(100, 200000) along axis 0",
        make_case(partial(make_series_job, 100, series_count), target),
    )
    yield (
        "(200000, 100) along axis 1",
        make_case(partial(make_series_job, 100, series_count, axis=1), target),
    )
    yield (
        "(100000, 200) along axis 0",
        make_case(partial(make_series_job, series_length, 200), target),
    )
    yield (
        "(100, 200000) along axis 0, 10% missing",
        make_case(
            lambda: add_missing(make_series_job(100, series_count), 0.1), target_speedup(3, 10)
        ),
    )


def make_job_with_mapped_keys(
    row_count: int, group_count: int, map_keys: Callable[[np.ndarray], np.ndarray]
) -> Job:
    job = make_grouped_job(row_count, group_count)
    return replace(job, keys=map_keys(job.keys))


def make_two_key_job(row_count: int, group_count: int) -> Job:
    job = make_grouped_job(row_count, group_count)
    keys, second_keys = np.divmod(job.keys, math.isqrt(group_count))
    return replace(job, keys=keys, second_keys=second_keys)


def measure_string_keys(library: str, row_count: int, group_count: int) -> Result:
    import pyarrow as pa

    job = to_string_keys(make_grouped_job(row_count, group_count))
    keys = job.keys if library == "Polars" else job.keys.to_arrow().cast(pa.string())
    if library == "pandas":
        keys = keys.to_pandas().astype("string[pyarrow]")
    return compare_with_peers(
        job, target_speedup(1.3, 2), slrfast_call=prepare_slrfast(replace(job, keys=keys))
    )


def measure_object_keys(row_count: int, group_count: int) -> Result:
    import pandas as pd

    job = make_grouped_job(row_count, group_count)
    keys = np.array([f"site-{key}" for key in range(group_count)], object)[job.keys]
    baseline = make_baseline("`pandas.factorize`", lambda: pd.factorize(keys))
    slrfast_call = prepare_slrfast(replace(job, keys=keys))
    return compare_times(
        slrfast_call, [baseline], target_speedup(1, 2, baseline.name), row_count=row_count
    )


def generate_group_cases(run: Run) -> Cases:
    row_count, group_count, target = (
        run.scale_size(10_000_000),
        run.scale_size(10_000),
        target_speedup(2, 3),
    )
    for count in (100, 10_000, 100_000, 1_000_000):
        build_job = partial(make_grouped_job, row_count, run.scale_size(count))
        yield f"10 million rows in {count:,} shuffled groups", make_case(build_job, target)
    key_mappings = {
        "sparse 64-bit keys": lambda keys: create_rng(5).integers(-(2**63), 2**63, group_count)[
            keys
        ],
        "skewed sizes": lambda keys: (group_count ** create_rng(5).random(len(keys))).astype(
            np.int64
        ),
        "sorted keys": np.sort,
    }
    job_builders = {
        name: partial(make_job_with_mapped_keys, row_count, group_count, map_keys)
        for name, map_keys in key_mappings.items()
    }
    for name, build_job in (
        job_builders | {"two keys": partial(make_two_key_job, row_count, group_count)}
    ).items():
        yield f"10 million rows in 10,000 groups, {name}", make_case(build_job, target)
    for library in ("Polars", "Arrow", "pandas"):
        name = f"10 million rows, 10,000 string keys in {library}"
        yield name, partial(measure_string_keys, library, row_count, group_count)
    yield (
        "10 million rows, 10,000 string keys as objects",
        partial(measure_object_keys, row_count, group_count),
    )


def add_heavy_tails(job: Job) -> Job:
    """Return `job` with lognormal x, and noise from Student's t with 2 degrees of freedom."""
    rng = create_rng(6)
    x = rng.lognormal(0, 1.5, len(job.x))
    return replace(job, x=x, y=2 * x + 1 + rng.standard_t(2, len(x)))


def measure_against_clickhouse(
    row_count: int, group_count: int, required: float, has_text_keys: bool, has_heavy_tails: bool
) -> Result:
    job = make_grouped_job(row_count, group_count)
    job = to_string_keys(job) if has_text_keys else job
    job = add_heavy_tails(job) if has_heavy_tails else job
    return compare_with_peers(job, target_speedup(required, 2.5, "ClickHouse"))


def generate_clickhouse_cases(run: Run) -> Cases:
    for count, required, has_text_keys in (
        (37, 1.5, False),
        (6000, 1.5, False),
        (900_000, 1.7, False),
        (6000, 1.5, True),
    ):
        group_description = f"by {count:,} text keys" if has_text_keys else f"in {count:,} groups"
        sizes = run.scale_size(12_000_000), run.scale_size(count)
        for suffix in ("", ", skewed x and heavy-tailed noise"):
            yield (
                f"12 million rows {group_description}{suffix}",
                partial(measure_against_clickhouse, *sizes, required, has_text_keys, bool(suffix)),
            )


def measure_two_threads(row_count: int, group_count: int) -> Result:
    job = make_grouped_job(row_count, group_count)
    baseline = make_baseline("one thread", prepare_fit(job.x, job.y, by=job.keys, workers=1))
    two_thread_call = prepare_fit(job.x, job.y, by=job.keys, workers=2)
    return compare_times(
        two_thread_call, [baseline], target_speedup(1.7, 1.9, baseline.name), row_count=row_count
    )


def generate_thread_cases(run: Run) -> Cases:
    for count in (100, 10_000, 1_000_000):
        case = partial(measure_two_threads, run.scale_size(10_000_000), run.scale_size(count))
        yield f"Two threads over one, 10 million rows in {count:,} groups", case


def prepare_grouped_fit(group_count: int, row_count: int) -> Call:
    return prepare_slrfast(make_grouped_job(row_count, group_count))


def generate_memory_cases(run: Run) -> Cases:
    for million_rows in (10, 40):
        case = partial(
            benchmark_memory,
            partial(prepare_grouped_fit, 100),
            run.scale_size(million_rows * 10**6),
            16e6,
        )
        yield f"Memory, {million_rows} million rows in 100 groups", case
    row_count, group_count = run.scale_size(10_000_000), run.scale_size(1_000_000)
    yield (
        "Memory, 10 million rows in 1,000,000 groups (300 B a group + 24 B a row)",
        partial(
            benchmark_memory,
            partial(prepare_grouped_fit, group_count),
            row_count,
            300 * group_count + 24 * row_count,
        ),
    )


def generate_scaling_cases(run: Run) -> Cases:
    job_builders = {
        "series: (100, 400000)": lambda factor: make_series_job(
            100, factor * run.scale_size(40_000)
        ),
        "rows: 30 million in 1,000 groups": lambda factor: make_grouped_job(
            factor * run.scale_size(3_000_000), 1000
        ),
        "rows and groups: 15 million in 3 million": lambda factor: make_grouped_job(
            factor * run.scale_size(1_500_000), factor * run.scale_size(300_000)
        ),
    }
    for name, build_job in job_builders.items():
        yield (
            f"Ten times the {name}",
            lambda build_job=build_job: measure_scaling(build_job(1), build_job(10)),
        )


def generate_cases(run: Run) -> Cases:
    for generate_section in (
        generate_axis_cases,
        generate_group_cases,
        generate_clickhouse_cases,
        generate_thread_cases,
        generate_memory_cases,
        generate_scaling_cases,
    ):
        yield from generate_section(run)
