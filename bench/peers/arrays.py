"""Peers that work on arrays in memory: NumPy formulas, SciPy and xarray."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from bench.jobs import Job, prepare_slrfast
from bench.peers.formulas import append_p_value, from_centered
from bench.timing import Call

CHUNK_ROWS = 10_000


def drop_missing_rows(job: Job) -> tuple:
    """Return x, y and weights without the missing rows. The timed call includes this step."""
    if not job.has_missing:
        return job.x, job.y, job.weights
    valid_indices = np.flatnonzero(
        ~np.isnan(job.x + job.y)
    )  # Integer indexing is faster than boolean indexing here.
    return (
        job.x[valid_indices],
        job.y[valid_indices],
        None if job.weights is None else job.weights[valid_indices],
    )


def compute_centered_sums(x: np.ndarray, y: np.ndarray, w: np.ndarray | None = None) -> tuple:
    n = len(x)
    if w is None:
        mean_x, mean_y = x.sum() / n, y.sum() / n
    else:
        sum_weights = w.sum()
        mean_x, mean_y = w @ x / sum_weights, w @ y / sum_weights
    dx, dy = x - mean_x, y - mean_y
    wx, wy = (dx, dy) if w is None else (w * dx, w * dy)
    return n, mean_x, mean_y, wx @ dx, wx @ dy, wy @ dy


def prepare_two_pass(job: Job) -> Call:
    return lambda: append_p_value(
        job, from_centered(*compute_centered_sums(*drop_missing_rows(job)))
    )


def split_into_chunks(job: Job) -> list[tuple[np.ndarray, np.ndarray]]:
    starts = range(0, len(job.x), CHUNK_ROWS)
    return [(job.x[i : i + CHUNK_ROWS], job.y[i : i + CHUNK_ROWS]) for i in starts]


def fit_two_pass_in_chunks(chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple:
    n, means_x, means_y, *within_sums = np.array([compute_centered_sums(x, y) for x, y in chunks]).T
    _, mean_x, mean_y, *between_sums = compute_centered_sums(means_x, means_y, n)
    return from_centered(n.sum(), mean_x, mean_y, *(np.sum(within_sums, axis=1) + between_sums))


def prepare_two_pass_in_chunks(job: Job) -> Call:
    return partial(fit_two_pass_in_chunks, split_into_chunks(job))


def prepare_linregress(job: Job) -> Call:
    from scipy import stats

    def run_fit() -> tuple:
        result = stats.linregress(*drop_missing_rows(job)[:2])
        statistics = result.slope, result.intercept, result.stderr
        return (*statistics, result.pvalue) if job.p_value else statistics

    return run_fit


def prepare_polyfit(job: Job) -> Call:
    def run_fit() -> tuple:
        x, y, w = drop_missing_rows(job)
        (slope, intercept), cov = np.polyfit(x, y, 1, w=None if w is None else w**0.5, cov=True)
        return append_p_value(job, (slope, intercept, cov[0, 0] ** 0.5))

    return run_fit


def get_y_rows_first(job: Job) -> np.ndarray:
    return job.y.T if job.axis else job.y


def compute_column_dot_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


def prepare_two_pass_along_axis(job: Job) -> Call:
    x, y = job.x, get_y_rows_first(job)

    def run_fit() -> tuple:
        mean_x, mean_y = (
            x.mean(),
            np.ones(len(x)) @ y / len(x),
        )  # The BLAS product is multithreaded.
        dx, dy = x - mean_x, y - mean_y
        return from_centered(
            len(x), mean_x, mean_y, dx @ dx, dx @ dy, compute_column_dot_products(dy, dy)
        )

    return run_fit


def prepare_nan_functions(job: Job) -> Call:
    x, y = job.x, get_y_rows_first(job)

    def run_fit() -> tuple:
        is_valid = ~np.isnan(y)
        dx = x - x.mean()
        n, sum_dx, sum_dx2 = np.vander(dx, 3, increasing=True).T @ is_valid.astype(float)
        mean_y = np.nansum(y, axis=0) / n
        dy = np.where(is_valid, y - mean_y, 0)
        sxx = sum_dx2 - sum_dx**2 / n
        return from_centered(
            n, x.mean() + sum_dx / n, mean_y, sxx, dx @ dy, compute_column_dot_products(dy, dy)
        )

    return run_fit


def prepare_linregress_along_axis(job: Job) -> Call:
    from scipy import stats

    x = np.expand_dims(job.x, 1 - job.axis)

    def run_fit() -> tuple:
        result = stats.linregress(x, job.y, axis=job.axis)
        return result.slope, result.intercept, result.stderr

    return run_fit


def to_data_array(job: Job) -> Any:
    """Return `job.y` as a DataArray, with x as the coordinate "time"."""
    import xarray as xr

    dims = ("cell", "time") if job.axis else ("time", "cell")
    return xr.DataArray(job.y, dims=dims, coords={"time": job.x})


def compute_polyfit_statistics(data_array: Any, *, skipna: bool) -> tuple:
    result = data_array.polyfit("time", 1, skipna=skipna, cov=True).compute()
    slope, intercept = result.polyfit_coefficients.values
    return slope, intercept, result.polyfit_covariance.values[0, 0] ** 0.5


def prepare_xarray_polyfit(job: Job) -> Call:
    data_array = to_data_array(job)
    return lambda: compute_polyfit_statistics(data_array, skipna=False)


def prepare_xarray_polyfit_skipna(job: Job) -> Call:
    """Return a call for slope and intercept only, as xarray's covariance counts missing rows."""
    data_array = to_data_array(job)
    return lambda: compute_polyfit_statistics(data_array, skipna=True)[:2]


def prepare_slrfast_coefficients(job: Job) -> Call:
    return lambda: prepare_slrfast(job)()[:2]
