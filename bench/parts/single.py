"""One regression on float64 arrays."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import slrfast
from bench.commands import run_python
from bench.comparison import (
    Candidate,
    Comparison,
    compare_times,
    compare_with_peers,
    make_baseline,
    measure_comparisons,
    prepare_peers,
    target_speedup,
    target_time_ratio,
)
from bench.jobs import (
    Job,
    add_missing,
    add_weights,
    get_statistics,
    make_heavy_tailed_job,
    make_line_job,
    prepare_slrfast,
)
from bench.peers.engines import prepare_polars_cov, to_polars_frame
from bench.processes import benchmark_memory
from bench.results import SLRFAST, Cases, Measurement, Result, Run, Score
from bench.timing import Call, time_call

DOT_PRODUCT = "`x @ y`"
IMPORT_TIMER = """
import time, numpy
time.sleep(0.15)  # Until OpenBLAS's new threads have stopped spinning.
started = time.perf_counter()
import slrfast
print(time.perf_counter() - started)
"""


def make_dot_product(job: Job) -> Candidate:
    return make_baseline(DOT_PRODUCT, lambda: job.x @ job.y)


@cache
def measure_complete_and_missing(row_count: int) -> list[Result]:
    """Return the results without and with missing values, which the overview lists together."""
    job = make_line_job(row_count)
    missing_job = add_missing(job, 0.01)
    complete_comparison = Comparison(
        prepare_slrfast(job),
        [*prepare_peers(job), make_dot_product(job)],
        target_speedup(2.5, 4),
        target_time_ratio(1.3, 1.05, DOT_PRODUCT),
        row_count=row_count,
    )
    missing_comparison = Comparison(
        prepare_slrfast(missing_job),
        prepare_peers(missing_job),
        target_speedup(2, 5),
        row_count=row_count,
    )
    return measure_comparisons([complete_comparison, missing_comparison], time_budget=6)


def compare_with_dot_product(make_job: Callable[[int], Job], row_count: int) -> Result:
    job = make_job(row_count)
    return compare_times(
        prepare_slrfast(job),
        [make_dot_product(job)],
        target_time_ratio(1.5, 1.1, DOT_PRODUCT),
        time_budget=3,
        row_count=row_count,
    )


def measure_table_update(make_job: Callable[[int], Job], row_count: int) -> Result:
    job = make_job(row_count)
    table = to_polars_frame(job)
    return compare_times(
        lambda: get_statistics(slrfast.Moments().update("x", "y", data=table).fit()),
        [Candidate("Polars", prepare_polars_cov(job))],
        target_speedup(2.5, 4),
        row_count=row_count,
    )


def measure_weighted(row_count: int) -> Result:
    job = add_weights(make_line_job(row_count))
    baseline = make_baseline("slrfast unweighted", prepare_slrfast(make_line_job(row_count)))
    targets = target_time_ratio(1.8, 1.5, baseline.name), target_speedup(None)
    return compare_times(
        prepare_slrfast(job),
        [*prepare_peers(job), baseline],
        *targets,
        time_budget=3,
        row_count=row_count,
    )


def measure_after_idle(row_count: int) -> Result:
    """Time calls after a pause, with sleeping threads and cold caches, as in a notebook."""
    job = make_line_job(row_count)
    calls = {SLRFAST: prepare_slrfast(job), "Polars": prepare_polars_cov(job)}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(21):
        for name, call in calls.items():
            time.sleep(0.15)
            samples[name].append(time_call(call)[0])
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    slrfast_time, polars_time = (Measurement(name, seconds[name]) for name in calls)
    return Result(
        slrfast_time, [polars_time], [target_speedup(2.5, 4).compute_score(seconds, "Polars")]
    )


def prepare_single_fit(row_count: int) -> Call:
    return prepare_slrfast(make_line_job(row_count))


def measure_import_time(run: Run) -> Result:
    times = [float(run_python(run, "-c", IMPORT_TIMER)) for _ in range(7)]
    seconds = statistics.median(times)
    return Result(
        Measurement(SLRFAST, seconds), scores=[Score(seconds, "s", 0.05, is_upper_limit=True)]
    )


def generate_cases(run: Run) -> Cases:
    row_count = run.scale_size(30_000_000)
    yield "30 million rows", lambda: measure_complete_and_missing(row_count)[0]
    yield "30 million rows, 1% missing", lambda: measure_complete_and_missing(row_count)[1]
    yield "30 million weighted rows", partial(measure_weighted, row_count)
    for suffix, make_job in {"": make_line_job, ", heavy tails": make_heavy_tailed_job}.items():
        yield (
            f"37 million rows{suffix}",
            partial(compare_with_dot_product, make_job, run.scale_size(37_000_000)),
        )
        for table_rows in (70_000, 150_000, 400_000):
            yield (
                f"`update` with a Polars table of {table_rows:,} rows{suffix}",
                partial(measure_table_update, make_job, table_rows),
            )
    yield (
        "1 million rows",
        lambda: compare_with_peers(
            make_line_job(run.scale_size(1_000_000)), target_speedup(2.5, 5), time_budget=4
        ),
    )
    yield (
        "1.2 million rows, after 0.15 s of idleness",
        partial(measure_after_idle, run.scale_size(1_200_000)),
    )
    yield (
        "10,000 rows",
        lambda: compare_with_peers(make_line_job(10_000), target_speedup(1.3, 2.5), time_budget=2),
    )
    yield (
        "100 rows, with the p-value",
        lambda: compare_with_peers(
            replace(make_line_job(100), p_value=True),
            target_speedup(8, 20, "linregress"),
            target_speedup(None),
            time_budget=2,
        ),
    )
    yield (
        "Memory, 1 million rows",
        partial(benchmark_memory, prepare_single_fit, run.scale_size(1_000_000), 16e6),
    )
    yield "Memory, 30 million rows", partial(benchmark_memory, prepare_single_fit, row_count, 16e6)
    yield "`import slrfast`, after NumPy", partial(measure_import_time, run)
