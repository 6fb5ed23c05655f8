"""Benchmarks of worst-case NumPy inputs, scaling with the row count, and the AVX2 kernel."""

import datetime as dt
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bench import jobs
from bench.comparison import measure_scaling
from bench.jobs import (
    Job,
    add_missing,
    add_weights,
    make_grouped_job,
    make_line_job,
    make_series_job,
    make_window_job,
)
from bench.parts.sweep.quick import LARGE_SIZE, SMALL_SIZE, compare_peers_in_min_rounds
from bench.processes import spawn_process
from bench.results import Cases, Result, Run, UnavailableError


def make_noisy_job(x: np.ndarray, trend: np.ndarray) -> Job:
    return Job(x, trend + jobs.make_noise(len(x)))


def make_ramp(row_count: int) -> np.ndarray:
    return np.arange(row_count, dtype=float)


def make_outlier_job(row_count: int) -> Job:
    y = make_line_job(row_count).y.copy()
    y[::997] *= 1e6
    return replace(make_line_job(row_count), y=y)


def make_dominant_group_job(row_count: int) -> Job:
    job = make_grouped_job(row_count, row_count // 6)
    return replace(job, keys=np.where(job.x < 0.5, 0, job.keys))


def make_time_window_job(row_count: int) -> Job:
    times = jobs.create_rng(6).integers(1, 2000, row_count).cumsum().view("M8[ms]")
    return replace(make_window_job(row_count, dt.timedelta(minutes=5)), times=times)


def make_random_walk_job(row_count: int) -> Job:
    x = jobs.create_rng(6).standard_normal(row_count).cumsum()
    return replace(make_noisy_job(x, 2 * x), window=61)


JOB_BUILDERS: dict[str, Callable[[int], Job]] = {
    "odd length": make_line_job,
    "sorted x": lambda row_count: make_noisy_job(
        make_ramp(row_count), make_ramp(row_count) / row_count
    ),
    "curved": lambda row_count: make_noisy_job(make_ramp(row_count), make_ramp(row_count) ** 2),
    "long constant runs": lambda row_count: make_noisy_job(
        make_ramp(row_count) // 500, make_ramp(row_count) // 50_000
    ),
    "outliers in every block": make_outlier_job,
    "90% missing": lambda row_count: add_missing(make_line_job(row_count), 0.9),
    "weights and 30% missing": lambda row_count: add_weights(
        add_missing(make_line_job(row_count), 0.3)
    ),
    "series of 5": lambda row_count: make_series_job(5, row_count // 5),
    "series of 5 along axis 1": lambda row_count: make_series_job(5, row_count // 5, axis=1),
    "3 long series": lambda row_count: make_series_job(row_count // 3, 3),
    "series of 37, 50% missing": lambda row_count: add_missing(
        make_series_job(37, row_count // 37), 0.5
    ),
    "7 groups": lambda row_count: make_grouped_job(row_count, 7),
    "groups of about 2": lambda row_count: make_grouped_job(row_count, row_count // 2),
    "one huge group among tiny ones": make_dominant_group_job,
    "groups, weights and missing values": lambda row_count: add_weights(
        add_missing(make_grouped_job(row_count, 997), 0.3)
    ),
    "windows of 5": lambda row_count: make_window_job(row_count, 5),
    "windows of a third of the rows": lambda row_count: make_window_job(row_count, row_count // 3),
    "windows on a random walk": make_random_walk_job,
    "weighted windows": lambda row_count: add_weights(make_window_job(row_count, 61)),
    "windows by group": lambda row_count: replace(make_grouped_job(row_count, 101), window=20),
    "windows of time": make_time_window_job,
    "expanding windows": lambda row_count: make_window_job(row_count, jobs.EXPANDING),
}
SMALL_SHAPES = ("odd length", "weights and 30% missing", "series of 5", "7 groups", "windows of 5")
SCALING_SHAPES = ("curved", "outliers in every block", "90% missing", "3 long series", "7 groups")
AVX2_SHAPES = ("odd length", "series of 5", "7 groups", "weighted windows")


def measure_shape(shape: str, row_count: int) -> Result:
    return compare_peers_in_min_rounds(JOB_BUILDERS[shape](row_count))


def measure_shape_scaling(shape: str, row_count: int) -> Result:
    return measure_scaling(JOB_BUILDERS[shape](row_count), JOB_BUILDERS[shape](10 * row_count))


def measure_with_avx2(shape: str, row_count: int) -> Result:
    from slrfast import _kernel as kernel

    if "avx2" not in kernel.list_instruction_sets():
        raise UnavailableError("this processor has no AVX2")
    with spawn_process(SLRFAST_ISA="avx2") as process:
        return process.submit(measure_shape, shape, row_count).result()


def generate_cases(run: Run) -> Cases:
    row_count = max(run.scale_size(LARGE_SIZE), 5 * SMALL_SIZE) | 1
    for shape in JOB_BUILDERS:
        yield f"Large: {shape}", partial(measure_shape, shape, row_count)
    for shape in SMALL_SHAPES:
        yield f"Small: {shape}", partial(measure_shape, shape, SMALL_SIZE)
    for shape in AVX2_SHAPES:
        yield f"Large, forced AVX2: {shape}", partial(measure_with_avx2, shape, row_count)
    for shape in SCALING_SHAPES:  # Even the smaller input must exceed the CPU cache size.
        yield f"40 million rows: {shape}", partial(measure_shape_scaling, shape, 2 * row_count)
