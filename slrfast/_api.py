"""The public functions `fit`, `rolling`, `ewm`, `ladder` and `show_config`."""

import os
import sys
from typing import Any

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.names import describe_column
from slrfast._data.request import Request, get_row_index
from slrfast._engine.states import compute_state
from slrfast._fit import Fit
from slrfast._inference.model import Line
from slrfast._sources import make_cached_source, make_request
from slrfast._util.parallel import get_default_workers
from slrfast._util.time_units import check_numeric_x_unit, resolve_time_unit
from slrfast._util.types import Array
lazy from slrfast._data.method_arguments import parse_halflife
lazy from slrfast._diagnostics.ladder import rank_power_pairs
lazy from slrfast._report.layout import Report
lazy from slrfast._report.results import build_ladder_report
lazy from slrfast._window.discounted import DiscountedScanner, DiscountedWindowLine
lazy from slrfast._window.rolling import RollingScanner, WindowLine
lazy from slrfast._window.window_rows import parse_min_periods, parse_window


def fit(
    x: Any,
    y: Any,
    *,
    data: Any = None,
    weights: Any = None,
    frequencies: Any = None,
    by: Any = None,
    axis: int = 0,
    intercept: bool = True,
    nan_policy: str = "omit",
    time_unit: str | None = None,
    workers: int | None = None,
    progress: bool = False,
    cache: str | os.PathLike[str] | None = None,
) -> Fit:
    """Fit the line y = intercept + slope * x by least squares.

    Parameters
    ----------
    x, y : array_like, table, column name or list of names
        Arrays, lists or Series of real numbers; x may be dates or durations. With `data`, names
        of its columns, where ``log(col)``, ``log2(col)``, ``log10(col)``, ``log1p(col)``,
        ``sqrt(col)`` and ``col^p`` work too. A table or a list of names gives one named series for
        each column.
    data : table, stream or path, optional
        A mapping, a pandas, Polars, Arrow, Dask or Spark table, a LazyFrame, an Arrow stream, a
        database cursor, an iterable of tables, a path or glob, or the result of `scan`.
    weights : array_like or column name, optional
        The inverse of each row's variance, as in R's ``lm``. A row of weight 0 is excluded. For
        counts of equal rows use `frequencies`: as weights, they give the wrong standard errors.
    frequencies : array_like or column name, optional
        Integer counts: the result equals that of repeating each row by its count. For rows that
        differ in precision, such as means of several measurements, use `weights` instead.
    by : array_like, mapping, column name or list of names, optional
        Fit each group of rows with the same key. Groups are sorted, with missing keys last.
    axis : int
        The axis of the rows in multidimensional input. 1-D input is aligned with it, and the
        other axes broadcast.
    intercept : bool
        If false, the line passes through the origin.
    nan_policy : {"omit", "raise"}
        Whether a row with a missing value is omitted and counted, or raises ValueError.
    time_unit : {"ns", "us", "ms", "s", "m", "h", "D", "W", "Y"}, optional
        The unit of x if it is a time; by default, days. Dates count from 1970-01-01 UTC, and a year
        has 365.25 days. With numeric x, any unit raises ValueError.
    workers : int, optional
        The maximum number of threads. By default, the number of CPUs available to the process.
    progress : bool
        Show a progress bar, which needs tqdm.
    cache : path, optional
        An SQLite file, created if absent, that holds a state for each input file, so that a later
        fit reads only new and changed files. `data` must be files.

    Returns
    -------
    Fit
        Its shape is that of the groups, if any, and then of the other axes or the series.

    Raises
    ------
    ValueError
        For an infinity, a negative weight or unequal lengths; and for a single regression with
        too few rows or constant x. In an array of fits, such a fit is NaN.

    Examples
    --------
    >>> import slrfast
    >>> slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).slope
    1.1
    >>> table = {"dose": [1, 2, 1, 2], "response": [1, 3, 2, 5], "site": list("aabb")}
    >>> slrfast.fit("dose", "response", data=table, by="site").slope
    array([2., 3.])
    """
    if cache is not None:
        data = make_cached_source(data, cache)
    request = make_request(
        x, y, data, axis, nan_policy, workers, progress, resolve_time_unit(time_unit),
        weights=weights, frequencies=frequencies, by=by,
    )  # fmt: skip
    line = Line(compute_state(request), intercept)
    line.skipped_lines = request.source.skipped_lines
    if time_unit is not None:
        _require_time_x(line, time_unit)
    line.require_line()
    return Fit(line)


def rolling(
    x: Any,
    y: Any,
    window: Any,
    *,
    data: Any = None,
    weights: Any = None,
    by: Any = None,
    times: Any = None,
    min_periods: int | None = None,
    axis: int = 0,
    intercept: bool = True,
    nan_policy: str = "omit",
    time_unit: str | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Fit:
    """Fit a line to the window that ends at each row.

    A row that has left a window has no effect on it, and the cost of a row does not grow with the
    window. Each fit is accurate to 11 digits.

    Parameters
    ----------
    x, y, data, weights, axis, intercept, nan_policy, time_unit, workers, progress
        As for `fit`.
    window : int, duration or None
        A number of rows; a duration, for the rows with ``t - window < times <= t``; or None, for
        all rows so far. A duration is a timedelta, a fixed pandas offset, or text such as "90D".
    by : array_like, mapping, column name or list of names, optional
        A window holds only rows with the same key as its last row.
    times : array_like or column name, optional
        For a duration: each row's time, which must not decrease within a group. By default, x.
    min_periods : int, optional
        A window with fewer usable rows is NaN. By default `window` if it counts rows, else 2.

    Returns
    -------
    Fit
        One fit per row, in the rows' order and the shape of the input.

    Examples
    --------
    >>> import slrfast
    >>> slrfast.rolling([1, 2, 3, 4], [1, 3, 2, 5], 3).slope
    array([nan, nan, 0.5, 1. ])
    """
    read_options = axis, nan_policy, workers, progress, resolve_time_unit(time_unit)
    request = make_request(x, y, data, *read_options, weights=weights, times=times, by=by)
    window_size = parse_window(window)
    min_rows = parse_min_periods(min_periods, window_size)
    scanner = RollingScanner(request, window_size, min_rows)
    line = WindowLine(scanner, intercept, min_rows)
    return _build_window_fit(line, request, scanner.row_groups, time_unit)


def ewm(
    x: Any,
    y: Any,
    halflife: Any,
    *,
    data: Any = None,
    by: Any = None,
    times: Any = None,
    min_periods: int = 2,
    axis: int = 0,
    intercept: bool = True,
    nan_policy: str = "omit",
    time_unit: str | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Fit:
    """Fit a line at each row to the rows so far, each weighted by ``2 ** (-age / halflife)``.

    The standard errors and their fractional degrees of freedom allow for these discounts, which
    are not inverse variances. Each fit is accurate to 11 digits.

    Parameters
    ----------
    x, y, data, axis, intercept, nan_policy, time_unit, workers, progress
        As for `fit`.
    halflife : float or duration
        A number of rows, including rows with missing values; or a duration, as for `rolling`.
    by : array_like, mapping, column name or list of names, optional
        Each fit uses only the rows with the same key as its last row. Ages count within a group.
    times : array_like or column name, optional
        For a duration: each row's time, which must not decrease within a group. By default, x.
    min_periods : int
        A fit with fewer usable rows is NaN.

    Returns
    -------
    Fit
        One fit per row, in the rows' order and the shape of the input.

    Examples
    --------
    >>> import slrfast
    >>> slrfast.ewm([1, 2, 3, 4], [1, 3, 2, 5], halflife=1).slope.round(3)
    array([  nan, 2.   , 0.154, 1.34 ])
    """
    read_options = axis, nan_policy, workers, progress, resolve_time_unit(time_unit)
    request = make_request(x, y, data, *read_options, times=times, by=by)
    parsed_halflife, min_rows = parse_halflife(halflife), parse_min_periods(min_periods)
    scanner = DiscountedScanner(request, parsed_halflife)
    line = DiscountedWindowLine(scanner, intercept, min_rows)
    return _build_window_fit(line, request, scanner.row_groups, time_unit)


def _require_time_x(line: Line, time_unit: str) -> None:
    """Reject an explicit `time_unit` if x holds numbers.

    The engine rejects the other units at the first batch, but cannot distinguish "D" from the
    default.
    """
    if line.labels.x_kind == "number" and np.any(line.n):
        check_numeric_x_unit(time_unit, describe_column("x", line.labels.x_name))


def _build_window_fit(
    line: Line, request: Request, row_groups: Array | None, time_unit: str | None
) -> Fit:
    """Wrap `line` in a `Fit`, with the row labels of `request` and the codes in `row_groups`."""
    if time_unit is not None:
        _require_time_x(line, time_unit)
    line.skipped_lines = request.source.skipped_lines
    has_only_ndarrays = set(map(type, request.columns.values())) == {np.ndarray}
    line.set_row_axis(
        request.axis % len(line.shape), None if has_only_ndarrays else get_row_index(request)
    )
    if row_groups is not None:
        trailing_axes = tuple(range(1, len(line.shape) - line.row_axis))
        line.row_groups = np.broadcast_to(np.expand_dims(row_groups, trailing_axes), line.shape)
    return Fit(line)


def ladder(
    x: Any,
    y: Any,
    *,
    data: Any = None,
    weights: Any = None,
    nan_policy: str = "omit",
    workers: int | None = None,
    progress: bool = False,
) -> Report:
    """Rank the powers -2, -1, -1/2, log, 1/2, 1 and 2 of x and y by how well a line fits.

    The ranking uses the log-likelihood of the untransformed y, which includes the Jacobian of the
    transformation; r² cannot compare different scales of y. Every pair is fitted to the same rows,
    in one pass. A power that is undefined or out of range for the data is omitted, with a note.

    Parameters
    ----------
    x, y, data, weights, nan_policy, workers, progress
        As for `fit`, for one regression.

    Returns
    -------
    Report
        Prints the best pairs. Its ``to_dict()`` has all of them, best first, in the columns ``x``
        and ``y`` (names that `fit` takes), ``x_power`` and ``y_power`` (0 for the logarithm),
        ``loglik``, ``behind`` (the best log-likelihood minus the pair's), ``intercept``, ``slope``
        and ``r2``.

    Examples
    --------
    >>> import slrfast
    >>> table = {"hour": [1, 2, 3, 4, 5, 6], "cells": [20, 41, 79, 162, 318, 645]}
    >>> pairs = slrfast.ladder("hour", "cells", data=table).to_dict()
    >>> pairs["x"][0], pairs["y"][0]
    ('hour', 'log(cells)')
    """
    request = make_request(x, y, data, 0, nan_policy, workers, progress, weights=weights)
    return build_ladder_report(*rank_power_pairs(request))


def show_config() -> None:
    """Print the versions, the instruction set in use and the default number of threads.

    Set ``SLRFAST_ISA`` to ``baseline``, ``avx2`` or ``avx512`` before the import to choose another
    instruction set. Results are bit-identical on every instruction set.

    Examples
    --------
    >>> import slrfast
    >>> slrfast.show_config()
    slrfast ...
    instruction set: ...
    """
    version = sys.modules["slrfast"].__version__
    print(f"slrfast {version}, NumPy {np.__version__}, Python {sys.version.split()[0]}")
    print(f"instruction set: {kernel.ISA}")
    print(f"available: {', '.join(kernel.list_instruction_sets())}")
    print(f"workers: {get_default_workers()}")
