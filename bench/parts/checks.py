"""Robust standard errors, diagnostics and plots. The times of second passes include the fit."""

from collections.abc import Callable
from functools import partial

import slrfast
from bench.comparison import (
    compare_times,
    compare_with_peers,
    make_baseline,
    target_speedup,
    target_time_ratio,
)
from bench.jobs import (
    Job,
    add_missing,
    get_statistics,
    make_line_job,
    make_series_job,
    prepare_slrfast,
)
from bench.peers.models import HAC_LAGS
from bench.peers.models import prepare_hac as prepare_statsmodels_hac
from bench.processes import measure_extra_memory
from bench.results import SLRFAST, Cases, Measurement, Result, Run, Score
from bench.timing import Call


def fit_hc3(job: Job) -> tuple:
    return get_statistics(slrfast.fit(job.x, job.y).robust(job.x, job.y, kind="HC3"))


def fit_newey_west(job: Job) -> tuple:
    fit = slrfast.fit(job.x, job.y)
    return get_statistics(fit.robust(job.x, job.y, kind="HAC", lags=HAC_LAGS, prewhiten=False))


def run_diagnosis(job: Job) -> tuple:
    fit = slrfast.fit(job.x, job.y)
    diagnosis = fit.diagnose(job.x, job.y)
    p_values = (
        test.pvalue
        for test in (diagnosis.breusch_pagan, diagnosis.jarque_bera, diagnosis.curvature)
    )
    return fit.slope, diagnosis.residual_quantiles, diagnosis.durbin_watson, *p_values


SECOND_PASS_CALLS: dict[str, Callable[[Job], tuple]] = {
    "HC3": fit_hc3,
    "HAC": fit_newey_west,
    "diagnose": run_diagnosis,
}
STREAMED_ROWS = 100_000
SUBPLOT_SHAPES = {"fit": (1, 1), "diagnostics": (2, 2)}


def compare_with_statsmodels(kind: str, row_count: int) -> Result:
    job = make_line_job(row_count)
    return compare_with_peers(
        job,
        target_speedup(10, 50),
        slrfast_call=partial(SECOND_PASS_CALLS[kind], job),
        kind=kind,
        time_budget=2,
    )


def prepare_hac(job: Job) -> Call:
    return lambda: get_statistics(slrfast.fit(job.x, job.y).robust(job.x, job.y, kind="HAC"))


def measure_hac(row_count: int) -> Result:
    job = make_line_job(row_count)
    baseline = make_baseline("statsmodels' Newey-West", prepare_statsmodels_hac(job))
    return compare_times(
        prepare_hac(job),
        [baseline],
        target_speedup(15, 50, baseline.name),
        time_budget=2,
        row_count=row_count,
    )


def measure_hac_along_axis(series_count: int, missing_fraction: float) -> Result:
    job = (
        add_missing(make_series_job(480, series_count), missing_fraction)
        if missing_fraction
        else make_series_job(480, series_count)
    )
    baseline = make_baseline("slrfast's classical fit", prepare_slrfast(job))
    return compare_times(
        prepare_hac(job), [baseline], target_time_ratio(15, 6, baseline.name), row_count=job.y.size
    )


def prepare_hac_stream(row_count: int) -> Call:
    """Return a HAC call on a single-use iterator, which slrfast spills to a temporary file."""
    table = make_line_job(STREAMED_ROWS).get_columns()
    tables = [table] * max(1, row_count // STREAMED_ROWS)
    fit = slrfast.fit("x", "y", data=tables)
    return lambda: get_statistics(fit.robust(data=iter(tables), kind="HAC"))


def measure_stream_memory(row_count: int) -> Result:
    small_bytes, full_bytes = (
        measure_extra_memory(prepare_hac_stream, count) for count in (row_count // 10, row_count)
    )
    growth_score = Score(
        max(full_bytes - small_bytes, 0),
        "B",
        2**20,
        is_upper_limit=True,
        description="more than for a tenth",
    )
    return Result(Measurement(SLRFAST, full_bytes, "B"), scores=[growth_score])


def prepare_plot(name: str, job: Job) -> Call:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    from slrfast import plot

    fit = slrfast.fit(job.x, job.y)

    def render_plot() -> None:
        figure = Figure()
        getattr(plot, name)(fit, job.x, job.y, ax=figure.subplots(*SUBPLOT_SHAPES[name]))
        FigureCanvasAgg(figure).draw()

    return render_plot


def measure_large_plot(name: str, row_count: int) -> Result:
    baseline = make_baseline("a plot of 1,000 rows", prepare_plot(name, make_line_job(1000)))
    try:
        large_call = prepare_plot(name, make_line_job(row_count))
        return compare_times(
            large_call, [baseline], target_time_ratio(10, None, baseline.name), time_budget=2
        )
    finally:
        make_line_job.cache_clear()  # Free the large cached arrays.


def generate_cases(run: Run) -> Cases:
    row_count = run.scale_size(10_000_000)
    names = {
        "HC3": "HC3 errors",
        "HAC": f"Newey-West errors, {HAC_LAGS} lags",
        "diagnose": "`diagnose`",
    }
    for kind, name in names.items():
        yield f"{name}, 10 million rows", partial(compare_with_statsmodels, kind, row_count)
    yield "HAC errors, 10 million rows", partial(measure_hac, row_count)
    for missing_fraction, suffix in ((0, ""), (0.1, ", 10% missing")):
        measure_axis = partial(measure_hac_along_axis, run.scale_size(50_000), missing_fraction)
        yield f"HAC errors along axis 0 of (480, 50000){suffix}", measure_axis
    yield (
        "HAC errors, memory for a stream of 10 million rows",
        partial(measure_stream_memory, row_count),
    )
    for name in SUBPLOT_SHAPES:
        measure_plot = partial(measure_large_plot, name, run.scale_size(100_000_000))
        yield f"`plot.{name}` of 100 million rows, rendered", measure_plot
