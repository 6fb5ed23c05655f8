"""Job specifications shared by slrfast and its peers, and generators of their input."""

import datetime as dt
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import slrfast
from bench.timing import Call

EXPANDING = "expanding"


@dataclass(frozen=True)
class Job:
    """Input as NumPy arrays, with fit options. Each peer converts the arrays to its container."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    keys: Any = None
    second_keys: np.ndarray | None = None
    axis: int = 0
    window: int | dt.timedelta | str | None = None
    times: np.ndarray | None = None
    has_missing: bool = False
    p_value: bool = False
    path: Path | None = None  # If set, this file or glob is read instead of the arrays.

    @property
    def kind(self) -> str:
        """The key of `PEERS` that lists the tools for this job."""
        if self.path is not None:
            return "file"
        if self.window is not None:
            is_simple = self.weights is None and self.keys is None and isinstance(self.window, int)
            return "rolling" if is_simple else "windows"
        if self.keys is not None:
            return "groups"
        if self.y.ndim > 1:
            return "axis with missing" if self.has_missing else "axis"
        return "line"

    @property
    def key_names(self) -> list[str]:
        return ["key"] if self.second_keys is None else ["key", "key2"]

    def get_columns(self) -> dict[str, Any]:
        columns = {"x": self.x, "y": self.y, "w": self.weights, "key": self.keys, "t": self.times}
        columns["key2"] = self.second_keys
        return {name: column for name, column in columns.items() if column is not None}

    def truncate(self, max_values: int) -> Job:
        """Return the job limited to about `max_values` values: its first rows, or first series."""
        if self.y.size <= max_values:
            return self
        if self.y.ndim > 1:
            series_indices = range(max(1, max_values // len(self.x)))
            return replace(self, y=self.y.take(series_indices, axis=1 - self.axis))
        fields = {
            name: getattr(self, name)
            for name in ("x", "y", "weights", "keys", "second_keys", "times")
        }
        return replace(
            self,
            **{name: column[:max_values] for name, column in fields.items() if column is not None},
        )


def get_statistics(fit: slrfast.Fit) -> tuple:
    """Return the statistics that every tool must compute. `Fit` evaluates them on access."""
    return fit.slope, fit.intercept, fit.slope_stderr


def prepare_fit(*arguments: Any, **options: Any) -> Call:
    """Return a call that runs `slrfast.fit` and reads the benchmarked statistics."""
    return lambda: get_statistics(slrfast.fit(*arguments, **options))


def prepare_slrfast(job: Job) -> Call:
    """Return a call that runs `job` with slrfast."""
    if job.path is not None:
        return prepare_fit("x", "y", data=str(job.path), by=None if job.keys is None else "key")
    all_options = {
        "weights": job.weights,
        "by": job.keys,
        "times": job.times,
        "axis": job.axis or None,
    }
    options = {name: value for name, value in all_options.items() if value is not None}
    if job.second_keys is not None:
        options["by"] = {"key": job.keys, "key2": job.second_keys}
    if job.window is None:
        compute_fit = partial(slrfast.fit, job.x, job.y, **options)
    else:
        window = None if job.window == EXPANDING else job.window
        compute_fit = partial(slrfast.rolling, job.x, job.y, window, **options)
    if job.p_value:
        return lambda: (*get_statistics(result := compute_fit()), result.slope_p)
    return lambda: get_statistics(compute_fit())


def create_rng(seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(seed))


def make_noise(shape: int | tuple[int, ...]) -> np.ndarray:
    return create_rng(1).standard_normal(shape)


@lru_cache(maxsize=2)
def make_line_job(row_count: int) -> Job:
    """Return x ~ U(0, 1) and y = 2x + 1 + N(0, 1). The arrays are cached: do not modify them."""
    x, y = create_rng(0).random(row_count), make_noise(row_count)
    y += x
    y += x
    y += 1
    return Job(x, y)


def make_heavy_tailed_job(row_count: int, series_count: int | None = None) -> Job:
    """Return lognormal x, and noise from Student's t with 3 degrees of freedom.

    With `series_count`, y has shape (row_count, series_count).
    """
    x = create_rng(0).lognormal(size=row_count)
    if series_count is None:
        return Job(x, 2 * x + 1 + create_rng(1).standard_t(3, row_count))
    return Job(x, 2 * x[:, None] + 1 + create_rng(1).standard_t(3, (row_count, series_count)))


def make_series_job(length: int, series_count: int, axis: int = 0) -> Job:
    """Return a job with x (length,) and a C-ordered 2-D y whose rows lie along `axis`."""
    x = np.linspace(0, 1, length)
    y = make_noise((series_count, length) if axis else (length, series_count))
    y += np.expand_dims(2 * x + 1, 1 - axis)
    return Job(x, y, axis=axis)


def make_grouped_job(row_count: int, group_count: int) -> Job:
    return replace(make_line_job(row_count), keys=create_rng(2).integers(0, group_count, row_count))


def make_window_job(row_count: int, window: int | dt.timedelta | str) -> Job:
    return replace(make_line_job(row_count), window=window)


def add_weights(job: Job) -> Job:
    return replace(job, weights=create_rng(3).uniform(0.5, 2, len(job.x)))


def add_missing(job: Job, fraction: float) -> Job:
    missing_mask = create_rng(4).random(job.y.shape, dtype=np.float32) < fraction
    return replace(job, y=np.where(missing_mask, np.nan, job.y), has_missing=True)


def to_string_keys(job: Job) -> Job:
    """Return `job` with its integer keys converted to a Polars string column."""
    import polars as pl

    return replace(job, keys="site-" + pl.Series("key", job.keys).cast(pl.String))
