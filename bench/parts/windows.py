"""Rolling and discounted fits, and single-row updates."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

import slrfast
from bench.comparison import (
    Candidate,
    compare_times,
    make_baseline,
    measure_scaling,
    prepare_peers,
    target_speedup,
    target_time_ratio,
)
from bench.jobs import (
    Job,
    get_statistics,
    make_heavy_tailed_job,
    make_line_job,
    make_series_job,
    make_window_job,
    prepare_slrfast,
)
from bench.peers import windows as peers
from bench.processes import benchmark_memory
from bench.results import Cases, Result, Run
from bench.timing import Call

WINDOWS = 20, 60, 1000
HALFLIFE = 30
SLOPE_PEERS = {
    "numbagg": peers.prepare_numbagg_slope,
    "bottleneck": peers.prepare_bottleneck_slope,
    "screamer": peers.prepare_screamer_slope,
    "TA-Lib": peers.prepare_talib_slope,
    "Polars": peers.prepare_polars_slope,
}


def measure_slope(build_job: Callable[[], Job], window: int, as_frame: bool = False) -> Result:
    job = replace(build_job(), window=window)
    y = job.y
    if as_frame:
        import pandas as pd

        y = pd.DataFrame(np.asfortranarray(job.y))
        job = replace(job, y=y.to_numpy())
    candidates = [Candidate(name, prepare(job)) for name, prepare in SLOPE_PEERS.items()]
    required_speedup, goal_speedup = (1.5, 2.5) if job.y.ndim == 1 else (1.2, 2)
    targets = target_speedup(required_speedup, goal_speedup, "numbagg"), target_speedup(None, 2)
    return compare_times(
        lambda: (slrfast.rolling(job.x, y, window).slope,),
        candidates,
        *targets,
        row_count=job.y.size,
    )


def measure_main_statistics(row_count: int, window: int) -> Result:
    job = make_window_job(row_count, window)
    candidates = [*prepare_peers(job), Candidate("bottleneck", peers.prepare_bottleneck_move(job))]
    return compare_times(
        prepare_slrfast(job),
        candidates,
        target_speedup(2, 3, "numbagg"),
        target_speedup(1),
        row_count=row_count,
    )


def measure_other_statistics(row_count: int, names: tuple[str, ...]) -> Result:
    job = make_window_job(row_count, 60)

    def run_slrfast() -> list:
        fit = slrfast.rolling(job.x, job.y, job.window)
        return [getattr(fit, name) for name in names]

    baseline = make_baseline("slope, intercept and stderr", prepare_slrfast(job))
    return compare_times(
        run_slrfast, [baseline], target_time_ratio(2, 1.3, baseline.name), row_count=row_count
    )


def measure_ewm_slope(row_count: int) -> Result:
    job = make_line_job(row_count)
    candidates = [
        Candidate("numbagg", peers.prepare_numbagg_ewm_slope(job, HALFLIFE)),
        Candidate("screamer", peers.prepare_screamer_ewm_slope(job, HALFLIFE)),
    ]
    targets = target_speedup(0.7, None, "numbagg"), target_speedup(None, 2)
    return compare_times(
        lambda: (slrfast.ewm(job.x, job.y, HALFLIFE).slope,),
        candidates,
        *targets,
        row_count=row_count,
    )


def measure_ewm_statistics(row_count: int) -> Result:
    job = make_line_job(row_count)
    numbagg_call = peers.prepare_numbagg_ewm(job, HALFLIFE)
    # No peer computes slrfast's standard error, so only slope and intercept are compared.
    candidate = Candidate("numbagg", lambda: numbagg_call()[:2])
    return compare_times(
        lambda: get_statistics(slrfast.ewm(job.x, job.y, HALFLIFE))[:2],
        [candidate],
        target_speedup(1, 2),
        row_count=row_count,
    )


def prepare_row_updates(job: Job, halflife: float | None) -> Call:
    xs, ys = job.x.tolist(), job.y.tolist() if job.y.ndim == 1 else list(job.y)

    def update_rows() -> None:
        state = slrfast.Moments(halflife=halflife).update(job.x[:1], job.y[:1])
        for x, y in zip(xs, ys, strict=True):
            state.update(x, y)

    return update_rows


def measure_row_updates(build_job: Callable[[], Job]) -> Result:
    job = build_job()
    baseline = make_baseline("an undiscounted state", prepare_row_updates(job, None))
    target = target_time_ratio(2, 1.3, baseline.name)
    return compare_times(
        prepare_row_updates(job, HALFLIFE), [baseline], target, row_count=len(job.x)
    )


def prepare_rolling_fit(row_count: int) -> Call:
    return prepare_slrfast(make_window_job(row_count, 20))


def generate_cases(run: Run) -> Cases:
    row_count = max(run.scale_size(2_000_000), 5 * max(WINDOWS))
    job_factories = {
        "": (make_line_job, make_series_job),
        ", heavy tails": (make_heavy_tailed_job, make_heavy_tailed_job),
    }
    for (suffix, (make_series, make_panel)), window in product(job_factories.items(), WINDOWS):
        name = f"windows of {window:,}{suffix}"
        build_panel = partial(make_panel, 5000, run.scale_size(500))
        yield (
            f"The slope, 2 million rows, {name}",
            partial(measure_slope, partial(make_series, row_count), window),
        )
        for container, as_frame in {"an array": False, "a frame": True}.items():
            yield (
                f"The slope, {container} of (5000, 500), {name}",
                partial(measure_slope, build_panel, window, as_frame),
            )
    for window in (20, 1000):
        yield (
            f"Slope, intercept and stderr, 2 million rows, windows of {window:,}",
            partial(measure_main_statistics, row_count, window),
        )
    for names in (("slope", "r2", "intercept_stderr"), ("sigma", "slope_t", "adj_r2")):
        name_list = ", ".join(f"`{name}`" for name in names)
        yield f"Other statistics: {name_list}", partial(measure_other_statistics, row_count, names)
    yield "`ewm`, 2 million rows, the slope", partial(measure_ewm_slope, row_count)
    yield (
        "`ewm`, 2 million rows, slope, intercept and stderr",
        partial(measure_ewm_statistics, row_count),
    )
    yield (
        "One row into a discounted state",
        partial(measure_row_updates, partial(make_line_job, 100_000)),
    )
    yield (
        "One row into a discounted state of 500 series",
        partial(measure_row_updates, partial(make_series_job, 5000, 500)),
    )
    yield (
        "Memory, 2 million rolling windows (150 B a row)",
        partial(benchmark_memory, prepare_rolling_fit, row_count, 150 * row_count),
    )
    small_row_count = run.scale_size(1_000_000)
    yield (
        "Ten times the rolling windows: 10 million",
        lambda: measure_scaling(
            make_window_job(small_row_count, 20), make_window_job(10 * small_row_count, 20)
        ),
    )
