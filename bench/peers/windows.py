"""Peers for rolling and discounted windows."""

from typing import Any

import numpy as np

from bench.jobs import EXPANDING, Job
from bench.peers.engines import (
    build_polars_terms,
    select_statistics,
    select_statistics_from_sums,
    to_lazy_frame,
)
from bench.peers.formulas import from_centered
from bench.timing import Call


def prepare_numbagg_move(job: Job) -> Call:
    import numbagg

    stacked_xy = np.stack([job.x, job.y])  # numbagg parallelizes over series.

    def run_fit() -> tuple:
        mean_x, mean_y = numbagg.move_mean(stacked_xy, window=job.window)
        var_x, var_y = numbagg.move_var(stacked_xy, window=job.window)
        cov = numbagg.move_cov(job.x, job.y, window=job.window)
        return from_centered(job.window, mean_x, mean_y, var_x, cov, var_y)

    return run_fit


def prepare_polars_rolling(job: Job) -> Call:
    import polars as pl

    x, y, window = pl.col("x"), pl.col("y"), job.window
    moments = {
        "mean_x": x.rolling_mean(window),
        "mean_y": y.rolling_mean(window),
        "var_x": x.rolling_var(window),
        "cov": pl.rolling_cov(x, y, window_size=window),
        "var_y": y.rolling_var(window),
    }
    query = to_lazy_frame(job).select(**moments)
    query = select_statistics(query, from_centered(window, *map(pl.col, moments)))
    return lambda: query.collect().get_columns()


def prepare_pandas_rolling(job: Job) -> Call:
    import pandas as pd

    x, y = pd.Series(job.x), pd.Series(job.y)

    def run_fit() -> tuple:
        xs, ys = x.rolling(job.window), y.rolling(job.window)
        return from_centered(job.window, xs.mean(), ys.mean(), xs.var(), xs.cov(y), ys.var())

    return run_fit


def prepare_polars_running_sums(job: Job) -> Call:
    """Return a call for expanding, time-based, weighted or grouped windows."""
    import polars as pl

    def build_window_sum(term: Any) -> Any:
        if job.window == EXPANDING:
            window_sum = term.cum_sum()
        elif isinstance(job.window, int):
            window_sum = term.rolling_sum(job.window)
        else:
            window_sum = term.rolling_sum_by("t", job.window)
        return window_sum if job.keys is None else window_sum.over("key")

    terms = build_polars_terms(job)
    sums = {name: build_window_sum(term) for name, term in terms.items()}
    is_row_window = isinstance(job.window, int)
    n = (
        pl.lit(job.window)
        if is_row_window
        else build_window_sum(pl.col("x").is_not_null().cast(pl.Int32))
    )
    query = select_statistics_from_sums(to_lazy_frame(job).select(n=n, **sums), terms)
    return lambda: query.collect().get_columns()


def prepare_numbagg_slope(job: Job) -> Call:
    import numbagg

    def run_fit() -> tuple:
        cov = numbagg.move_cov(job.x, job.y.T, window=job.window)
        cov /= numbagg.move_var(job.x, window=job.window)
        return (cov.T,)

    return run_fit


def prepare_bottleneck_slope(job: Job) -> Call:
    import bottleneck

    x = job.x if job.y.ndim == 1 else job.x[:, None]

    def run_fit() -> tuple:
        mean_x, mean_y, cov = (
            bottleneck.move_mean(values, job.window, axis=0) for values in (x, job.y, x * job.y)
        )
        mean_y *= mean_x
        cov -= mean_y
        cov /= bottleneck.move_var(x, job.window, axis=0)
        return (cov,)

    return run_fit


def prepare_bottleneck_move(job: Job) -> Call:
    from bottleneck import move_mean, move_var

    def run_fit() -> tuple:
        x, y, window = job.x, job.y, job.window
        mean_x, mean_y = move_mean(x, window), move_mean(y, window)
        cov = move_mean(x * y, window) - mean_x * mean_y
        return from_centered(window, mean_x, mean_y, move_var(x, window), cov, move_var(y, window))

    return run_fit


def _get_y_and_broadcast_x(job: Job) -> tuple:
    """Return y, and x broadcast to the shape of y, as screamer requires."""
    return job.y, job.x if job.y.ndim == 1 else np.broadcast_to(job.x[:, None], job.y.shape)


def prepare_screamer_slope(job: Job) -> Call:
    import screamer

    return lambda: (screamer.RollingBeta(job.window)(*_get_y_and_broadcast_x(job)),)


def prepare_talib_slope(job: Job) -> Call:
    """Use SMA and VAR, since TA-Lib's BETA converts to returns and LINEARREG regresses on time."""
    import talib

    series = [job.y] if job.y.ndim == 1 else list(np.ascontiguousarray(job.y.T))

    def run_fit() -> tuple:
        mean_x, var_x = talib.SMA(job.x, job.window), talib.VAR(job.x, job.window)
        slopes = []
        for y in series:
            cov = talib.SMA(job.x * y, job.window)
            cov -= mean_x * talib.SMA(y, job.window)
            cov /= var_x
            slopes.append(cov)
        return (slopes,)

    return run_fit


def prepare_polars_slope(job: Job) -> Call:
    import polars as pl

    frame = pl.DataFrame(job.y.reshape(len(job.x), -1), orient="row")
    x, window = pl.col("x"), job.window
    slopes = [
        (pl.rolling_cov(x, name, window_size=window) / x.rolling_var(window)).alias(name)
        for name in frame.columns
    ]
    query = frame.with_columns(x=pl.Series(job.x)).lazy().select(slopes)
    return lambda: (query.collect(),)


def _to_alpha(halflife: float) -> float:
    return 1 - 2 ** (-1 / halflife)


def prepare_numbagg_ewm_slope(job: Job, halflife: float) -> Call:
    import numbagg

    def run_fit() -> tuple:
        cov = numbagg.move_exp_nancov(job.x, job.y, alpha=_to_alpha(halflife))
        cov /= numbagg.move_exp_nanvar(job.x, alpha=_to_alpha(halflife))
        return (cov,)

    return run_fit


def prepare_screamer_ewm_slope(job: Job, halflife: float) -> Call:
    import screamer

    return lambda: (screamer.EwBeta(halflife=halflife)(job.y, job.x),)


def prepare_numbagg_ewm(job: Job, halflife: float) -> Call:
    """Return a call that approximates the standard error with Kish's effective sample size."""
    import numbagg

    stacked_xy, alpha = np.stack([job.x, job.y]), _to_alpha(halflife)

    def run_fit() -> tuple:
        mean_x, mean_y = numbagg.move_exp_nanmean(stacked_xy, alpha=alpha)
        var_x, var_y = numbagg.move_exp_nanvar(stacked_xy, alpha=alpha)
        cov = numbagg.move_exp_nancov(job.x, job.y, alpha=alpha)
        return from_centered((2 - alpha) / alpha, mean_x, mean_y, var_x, cov, var_y)

    return run_fit
