"""`plot.slopes`: slopes with confidence intervals, per window or per group or series."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from datetime import tzinfo
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType
lazy import pandas as pd

from slrfast import Fit
from slrfast._diagnostics.plot_data import WindowCoordinateReducer, has_ordered_key_type
from slrfast._engine.run import run
from slrfast._fit import get_model
from slrfast._report.layout import escape_controls
from slrfast._report.summary import TIME_UNIT_NAMES
from slrfast._sources import make_request_from_roles
from slrfast._util.types import Array, Floats
from slrfast.plot._drawing import (
    MAX_COLORS,
    REFERENCE_LINE_STYLE,
    RGB,
    LegendEntry,
    configure_date_axis,
    create_figure,
    draw_legend,
    format_covariance_kind,
    format_fit_labels,
    format_group_labels,
    format_percent,
    format_slope_unit,
    join_labels,
    select_colors,
    set_axis_labels,
    truncate_label,
    validate_axes,
)

_MAX_FOREST_PLOT_FITS = 50
_KEY_TICK_COUNT = 7
_YEAR_PREFIX = re.compile(r"\d{4}\D")  # Text such as 2024-01 or 2024Q1 sorts chronologically.
_DOWNSAMPLING_BIN_COUNT = 1000  # This gives about one bin per pixel of the x axis.
# Each forest plot maps (label, occurrence) to a y position, so that a later fit aligns with the
# first.
_forest_positions: WeakKeyDictionary[Axes, dict[tuple[str, int], int]] = WeakKeyDictionary()


def slopes(
    fit: Fit,
    *,
    times: Any = None,
    by: Any = None,
    axis: int | None = None,
    level: float = 0.95,
    color: ColorType | Sequence[ColorType] | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each slope with its confidence interval.

    A rolling or discounted fit is drawn as a curve with a band, one for each of up to 10 series or
    groups. For any other fit, up to 50 slopes are drawn as labeled intervals. More slopes are drawn
    as a curve: in key order if a key holds times, numbers or ordered categories, and otherwise
    sorted by slope.

    Parameters
    ----------
    fit : Fit
    times : array_like, optional
        For a rolling fit, each row's date, duration or number. By default its pandas index, if
        that holds such values and is monotonic, and otherwise the row number.
    by : array_like or mapping, optional
        For a rolling fit by groups, each row's key.
    axis : int, optional
        The row axis of a selection from a rolling fit, if it is not the first.
    level : float
        The confidence level of the intervals, between 0 and 1.
    color : color or list of colors, optional
        One color, or a list with one color per curve.
    label : str, optional
        The fit's label in the legend, which keeps the entries of earlier fits on `ax`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import slrfast
    >>> from matplotlib.figure import Figure
    >>> fit = slrfast.fit([1, 2, 3] * 2, [1, 3, 4, 2, 5, 9], by=list("aaabbb"))
    >>> ax = slrfast.plot.slopes(fit, ax=Figure().subplots())
    >>> [name.get_text() for name in ax.get_yticklabels()]
    ['a', 'b']
    """
    line = get_model(fit)
    validate_axes(ax)
    # `confint` precedes `fit.slope`, so that the windows are scanned only once.
    interval = fit.confint(level=level)
    statistics = [np.asarray(statistic) for statistic in (fit.slope, *interval)]
    if np.isnan(statistics[0]).all():
        raise ValueError(
            "plot.slopes requires a defined slope, but every fit has too few rows or constant x"
        )
    slope_label = (
        f"Slope{format_slope_unit(fit)}, with its {format_percent(level)} interval"
        f"{format_covariance_kind(fit)}"
    )
    if line.min_rows and fit.shape:
        return _draw_window_curves(ax, fit, statistics, slope_label, times, by, axis, color, label)
    if not (times is None and by is None and axis is None):
        raise ValueError(
            "times, by and axis apply only to an array of fits from rolling or ewm, and must be "
            f"None otherwise; got {'a rolling' if line.min_rows else 'an ordinary'} fit of shape "
            f"{fit.shape}"
        )
    fit_count = statistics[0].size
    if fit_count > _MAX_FOREST_PLOT_FITS and _has_ordered_key(fit):
        return _draw_key_curves(ax, fit, statistics, slope_label, color, label)
    (line_color,) = select_colors(color, 1, ax)
    slope, low, high = (statistic.ravel() for statistic in statistics)
    if fit_count <= _MAX_FOREST_PLOT_FITS:
        ax = ax or create_figure(height=max(2.4, 1.2 + 0.22 * fit_count)).subplots()
        fit_labels = format_fit_labels(fit) if fit.shape else [fit.y_name]
        handle = _draw_forest_plot(ax, fit_labels, slope, low, high, line_color)
        set_axis_labels(ax, slope_label, ", ".join(fit.groups or ()))
    else:
        ax = ax or create_figure().subplots()
        nan_count = int(np.isnan(slope).sum())
        order = np.argsort(slope)[: fit_count - nan_count]
        ranks = np.arange(1.0, len(order) + 1)
        handle = _draw_curve(ax, ranks, slope[order], low[order], high[order], line_color)
        ax.update_datalim([(1, slope[order[0]])])
        nan_note = f" ({nan_count:,} more have none)" if nan_count else ""
        x_label = f"{len(order):,} fits in the order of their slopes{nan_note}"
        set_axis_labels(ax, x_label, slope_label)
        _draw_zero_line(ax)
    if label is not None:
        draw_legend(ax, [(handle, str(label))])
    return ax


def _get_keys(fit: Fit) -> dict[str, Array]:
    """Return the key columns of the first axis: the groups, or else the series' names, if any."""
    if fit.groups is None and fit.series is not None and len(fit.shape) == 1:
        return {"": np.array(fit.series, object)}
    return fit.groups or {}


def _convert_to_coordinates(key: Array) -> Array | None:
    """Return `key` as times or floats, parsing numeric text, or None if it is neither."""
    if key.dtype.kind in "Mm":
        return key
    try:
        return None if key.dtype.kind == "b" else key.astype(float)
    except TypeError, ValueError:
        return None


def _has_ordered_key(fit: Fit) -> bool:
    """Return whether a key has an ordered type, or holds times, numbers or year-first text."""
    return has_ordered_key_type(get_model(fit)) or any(
        _convert_to_coordinates(key) is not None
        or all(value is None or _YEAR_PREFIX.match(str(value)) for value in key)
        for key in _get_keys(fit).values()
    )


def _draw_key_curves(
    ax: Axes | None,
    fit: Fit,
    statistics: list[Floats],
    slope_label: str,
    color: ColorType | Sequence[ColorType] | None,
    label: str | None,
) -> Axes:
    """Draw the slopes in key order: one curve per series, or one in total above `MAX_COLORS`.

    `statistics` holds the slopes and their lower and upper bounds, each of shape `fit.shape`.
    """
    keys, series_labels = _get_keys(fit), format_fit_labels(fit, excluded_axis=0)
    is_flattened = len(series_labels) > MAX_COLORS
    if is_flattened:
        series_labels = [""]
    colors = select_colors(color, len(series_labels), ax)
    ax = ax or create_figure().subplots()
    statistics = [values.reshape(-1, len(series_labels)).T for values in statistics]
    key_values, x_label = None, ", ".join(keys)
    if len(keys) == 1 and not is_flattened and not has_ordered_key_type(get_model(fit)):
        key_values = _convert_to_coordinates(*keys.values())
    x: Floats
    if key_values is None:
        x = np.arange(statistics[0].shape[1], dtype=float)
        labels = format_fit_labels(fit) if is_flattened else format_group_labels(keys)
        ticks = np.unique(np.linspace(0, len(x) - 1, _KEY_TICK_COUNT).round().astype(int))
        tick_labels = [escape_controls(truncate_label(labels[tick])) for tick in ticks]
        ax.set_xticks(ticks, tick_labels, rotation=30, ha="right", parse_math=False, usetex=False)
    else:
        x, x_label = _configure_x_axis(ax, key_values, x_label)
        if not np.isfinite(x).all():
            x_label += " (a missing or infinite key is not shown)"
    entries: list[LegendEntry] = []
    for series_label, curve_color, slope, low, high in zip(
        series_labels, colors, *statistics, strict=True
    ):
        handle = _draw_curve(ax, x, slope, low, high, curve_color)
        # Extend the limits to all slopes, which `_draw_curve` may exclude for wide intervals.
        ax.update_datalim(np.column_stack([x, slope]))
        if curve_label := join_labels(label, series_label):
            entries.append((handle, curve_label))
    set_axis_labels(ax, x_label, slope_label)
    _draw_zero_line(ax)
    if entries:
        draw_legend(ax, entries)
    return ax


def _draw_forest_plot(
    ax: Axes, labels: list[str], slope: Floats, low: Floats, high: Floats, color: RGB
) -> Line2D:
    """Draw one marker and horizontal interval per label, and return the markers' handle."""
    previous_fit_count = sum(line.get_marker() == "o" for line in ax.lines)
    if not previous_fit_count or ax not in _forest_positions:
        _forest_positions[ax] = {}
        ax.axvline(0, **REFERENCE_LINE_STYLE)
    known_positions, occurrences, positions = _forest_positions[ax], Counter[str](), []
    for label in labels:
        positions.append(
            known_positions.setdefault((label, occurrences[label]), len(known_positions))
        )
        occurrences[label] += 1
    # Successive fits on `ax` are offset by 0, 0.2, 0.4, -0.4 and -0.2, so that they do not overlap.
    y = np.add(positions, 0.2 * ((previous_fit_count + 2) % 5 - 2))
    ax.hlines(y, low, high, color=color, linewidth=1.6)
    (handle,) = ax.plot(slope, y, "o", color=color, markersize=5, zorder=4)
    tick_count = len(known_positions)
    ax.set_yticks(
        range(tick_count),
        [escape_controls(truncate_label(label)) for label, _ in known_positions],
        parse_math=False,
        usetex=False,
    )
    ax.set_ylim(tick_count - 0.4, -0.6, auto=None)
    ax.update_datalim([(0, -0.4), (0, tick_count - 0.6)], updatex=False)
    return handle


def _draw_window_curves(
    ax: Axes | None,
    fit: Fit,
    statistics: list[Floats],
    slope_label: str,
    times: Any,
    by: Any,
    axis: int | None,
    color: ColorType | Sequence[ColorType] | None,
    label: str | None,
) -> Axes:
    """Draw one curve per group and series of a rolling or discounted fit.

    `statistics` holds the slopes and their lower and upper bounds, each of shape `fit.shape`.
    """
    line = get_model(fit)
    if line.interleaves_groups and by is None:
        raise ValueError(
            "by is required for windows by group; got by=None; pass each row's key, or select the "
            "rows of one group, as in fit[keys == key]"
        )
    if axis is None:
        axis = line.row_axis
    if not -len(fit.shape) <= axis < len(fit.shape):
        raise ValueError(
            f"axis must be from {-len(fit.shape)} to {len(fit.shape) - 1} for a fit of shape "
            f"{fit.shape}; got {axis}"
        )
    axis %= len(fit.shape)
    row_count, has_explicit_times = fit.shape[axis], times is not None
    if not has_explicit_times and line.row_labels is not None and line.row_labels.axis == axis:
        times = _find_time_level(line.row_labels.labels)
    if getattr(times, "inferred_type", None) == "period":
        times = times.to_timestamp()
    if isinstance(times, str) or isinstance(by, str):
        raise TypeError(
            "times and by must hold a value for each row, not the name of a column; got "
            f"{times if isinstance(times, str) else by!r}"
        )
    request = make_request_from_roles({"x": np.arange(row_count), "times": times, "by": by})
    request = request._replace(names={**request.names, "x": "the fit's rows"})
    row_times, group_codes, keys = run(WindowCoordinateReducer(), request)
    group_labels = format_group_labels(keys) or [""]
    curve_count = len(group_labels) * (math.prod(fit.shape) // row_count)
    if curve_count > MAX_COLORS:
        raise ValueError(
            f"plot.slopes draws at most {MAX_COLORS} curves, but this fit has {curve_count:,}; "
            "select some by indexing the fit, or give axis= if the rows lie along another axis"
        )
    colors = iter(select_colors(color, curve_count, ax))
    rows_by_group: list[Array | slice] = [slice(None)]
    if group_codes is not None:
        rows_by_group = [np.flatnonzero(group_codes == code) for code in range(len(group_labels))]

    ax = ax or create_figure().subplots()
    if row_times is not None and (
        has_explicit_times or all(_is_monotonic(row_times[rows]) for rows in rows_by_group)
    ):
        name = str(getattr(times, "name", None) or "")
        if (
            not name
            and row_times.dtype.kind not in "Mm"
            and np.array_equal(row_times, np.arange(row_count))
        ):
            name = "Row"
        timezone = getattr(getattr(times, "dtype", None), "tz", None)
        x, x_label = _configure_x_axis(ax, row_times, name, timezone)
    else:
        x, x_label = np.arange(row_count, dtype=float), "Row"
    statistics = [np.moveaxis(values, axis, -1).reshape(-1, row_count) for values in statistics]
    entries: list[LegendEntry] = []
    for group_label, rows in zip(group_labels, rows_by_group, strict=True):
        for series_label, slope, low, high in zip(
            format_fit_labels(fit, axis), *statistics, strict=True
        ):
            handle = _draw_curve(ax, x[rows], slope[rows], low[rows], high[rows], next(colors))
            if curve_label := join_labels(label, group_label, series_label):
                entries.append((handle, curve_label))
    set_axis_labels(ax, x_label, slope_label)
    _draw_zero_line(ax)
    if entries:
        draw_legend(ax, entries, ", ".join(keys))
    return ax


def _find_time_level(index: pd.Index) -> pd.Index | None:
    """Return `index` if it holds times or numbers, or the first time level of a MultiIndex."""
    dtype_kinds = "Mmiuf" if index.nlevels == 1 else "Mm"
    for level in map(index.get_level_values, range(index.nlevels)):
        if level.dtype.kind in dtype_kinds or level.inferred_type in ("period", "date"):
            return level
    return None


def _configure_x_axis(
    ax: Axes, values: Array, name: str, timezone: tzinfo | None = None
) -> tuple[Floats, str]:
    """Configure the x axis for dates, durations or numbers. Return the coordinates and label."""
    if values.dtype.kind == "M":
        epoch = configure_date_axis(ax, timezone)
        return np.divide(values - np.datetime64(0, "D"), np.timedelta64(1, "D")) + epoch, name
    if values.dtype.kind != "m":
        return values, name
    span = np.fmax.reduce(values) - np.fmin.reduce(values)
    units = (
        unit for unit in ("D", "h", "m", "s", "ms", "us") if span >= np.array(3, f"m8[{unit}]")
    )
    unit = next(units, "ns")
    return values / np.array(1, f"m8[{unit}]"), f"{name or 'Time'} ({TIME_UNIT_NAMES[unit]})"


def _is_monotonic(values: Array) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _draw_curve(
    ax: Axes, x: Floats, slope: Floats, low: Floats, high: Floats, color: RGB
) -> Line2D:
    """Draw `slope` and its band in order of `x`, downsampling long curves to each bin's extrema."""
    if not (np.isfinite(x).all() and (x[1:] >= x[:-1]).all()):
        finite_indices = np.flatnonzero(np.isfinite(x))
        order = finite_indices[np.argsort(x[finite_indices], kind="stable")]
        x, slope, low, high = x[order], slope[order], low[order], high[order]
    is_downsampled = len(x) > 2 * _DOWNSAMPLING_BIN_COUNT
    if is_downsampled:
        bin_edges = np.linspace(x[0], x[-1], _DOWNSAMPLING_BIN_COUNT + 1)
        starts = np.unique(np.searchsorted(x, bin_edges[:-1]))
        ends = np.append(starts[1:], len(x)) - 1
        minima, maxima = np.fmin.reduceat(slope, starts), np.fmax.reduceat(slope, starts)
        is_decreasing = slope[starts] > slope[ends]
        x = np.column_stack([x[starts], x[ends]]).ravel()
        slope = np.where(is_decreasing, [maxima, minima], [minima, maxima]).T.ravel()
        low = np.fmin.reduceat(low, starts).repeat(2)
        high = np.fmax.reduceat(high, starts).repeat(2)
    previous_limits = ax.dataLim.frozen()
    (handle,) = ax.plot(x, slope, color=color, linewidth=0.8 if is_downsampled else 1.4, zorder=4)
    # A slope between two NaNs is part of no line segment, so it needs a marker.
    is_valid = np.pad(~np.isnan(slope), 1)
    if (is_isolated := is_valid[1:-1] & ~is_valid[:-2] & ~is_valid[2:]).any():
        ax.plot(x[is_isolated], slope[is_isolated], ".", color=color, zorder=4)
    ax.fill_between(x, low, high, color=color, alpha=0.22, linewidth=0, zorder=2)
    ax.dataLim.set(previous_limits)
    ax.update_datalim(_compute_data_limits(x, slope, low, high))
    return handle


def _compute_data_limits(x: Floats, slope: Floats, low: Floats, high: Floats) -> Floats:
    """Return the corners of the region to show, of shape (2, 2), or (0, 2) if all values are NaN.

    It excludes intervals wider than 4 times the median, and the slopes of such intervals at the
    start of the curve (at most 5% of it), where windows have few rows.
    """
    widths, start = high - low, 0
    is_typical = np.isfinite(widths)
    if is_typical.any():
        is_typical &= widths <= 4 * np.median(widths[is_typical])
        start = min(int(is_typical.argmax()), len(x) // 20)
    y = np.concatenate([slope[start:], low[is_typical], high[is_typical]])
    if np.isnan(y).all():
        return np.empty((0, 2))
    return np.array([(x[0], np.nanmin(y)), (x[-1], np.nanmax(y))])


def _draw_zero_line(ax: Axes) -> None:
    """Draw a reference line at y = 0 if that is within the y limits."""
    ax.autoscale_view()
    if min(ax.get_ylim()) < 0 < max(ax.get_ylim()):
        ax.axhline(0, **REFERENCE_LINE_STYLE)
