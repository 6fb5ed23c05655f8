"""`plot.fit`: the rows, the fitted line, and its confidence and prediction bands."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.typing import ColorType

from slrfast import Fit
from slrfast._columns.names import list_candidate_names, resolve_transform
from slrfast._data.method_arguments import fill_new_row_columns
from slrfast._diagnostics.plot_data import ScatterReducer
from slrfast._engine.run import run
from slrfast._fit import get_model
from slrfast._report.summary import TIME_UNIT_NAMES
from slrfast._sources import make_request_from_roles
from slrfast._util.types import Floats
from slrfast.plot._drawing import (
    LINE_COLOR,
    MAX_COLORS,
    RGB,
    LegendEntry,
    configure_date_axis,
    create_figure,
    draw_histograms,
    draw_legend,
    format_covariance_kind,
    format_fit_labels,
    format_percent,
    format_slope_unit,
    join_labels,
    select_colors,
    set_axis_labels,
    truncate_label,
    validate_axes,
)

_CURVE_POINT_COUNT = 129


def fit(
    fit: Fit,
    x: Any = None,
    y: Any = None,
    *,
    data: Any = None,
    weights: Any = None,
    by: Any = None,
    level: float = 0.95,
    color: ColorType | Sequence[ColorType] | None = None,
    label: str | None = None,
    ax: Axes | None = None,
    nan_policy: str = "omit",
    workers: int | None = None,
    progress: bool = False,
) -> Axes:
    """Draw the rows, the fitted line with its equation, and its confidence and prediction bands.

    Up to 5,000 rows are drawn as markers, and more as a 2-D histogram in which isolated rows keep
    a marker. The rows are read once, and need not be those of the fit. Only a single line with the
    classical covariance has a prediction band. After a weighted fit, that band also needs the new
    rows' weights: either the fit's weights are a transformation of x's column, as ``"1/ppm^2"`` is
    for ``"ppm"``, or `weights` is a number.

    Parameters
    ----------
    fit : Fit
        One regression, or up to 10 groups or series, each of which gets a color.
    x, y, data, weights, by, nan_policy, workers, progress
        The rows, as for `slrfast.fit`. With `data`, the columns default to the fit's own. Rows of
        a group or series that the fit lacks are ignored. A number as `weights` is the weight of
        the new rows that the prediction band covers.
    level : float
        The confidence level of both bands, between 0 and 1.
    color : color or list of colors, optional
        The color of the markers and the line, or a list with one color per line.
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
    >>> table = {"dose": [1, 2, 3, 4], "response": [1, 3, 2, 5]}
    >>> fit = slrfast.fit("dose", "response", data=table)
    >>> slrfast.plot.fit(fit, "dose", "response", data=table, ax=Figure().subplots()).get_xlabel()
    'dose'
    """
    line = get_model(fit)
    reducer, line_count = ScatterReducer(line), math.prod(fit.shape)
    if not 0 < line_count <= MAX_COLORS:
        raise ValueError(
            f"plot.fit draws 1 to {MAX_COLORS} lines, but this fit has {line_count:,}; select some "
            "by indexing the fit, or draw them all with plot.slopes"
        )
    fit.confint(level=level)  # `confint` validates `level` before any row is read.
    validate_axes(ax)
    supports_prediction_band = line_count == 1 and fit.covariance_kind is None
    band_weight = None
    if _is_band_weight(fit, weights, data):
        band_weight, weights = float(weights), None
        if not 0 < band_weight < math.inf:
            raise ValueError(f"weights must be positive and finite, not {band_weight}")
        if not supports_prediction_band:
            raise ValueError(
                f"weights={band_weight:g} applies to the prediction band, which is not drawn for "
                "several lines or with robust errors; weights must be None for this fit"
            )
    has_legend = ax is not None and ax.get_legend() is not None
    uses_default_colors = color is None and label is None and not fit.shape and not has_legend
    colors = None if uses_default_colors else select_colors(color, line_count, ax)
    columns = fill_new_row_columns(line, data, x, y, weights, by)
    scatter = run(reducer, make_request_from_roles(columns, data, 0, nan_policy, workers, progress))
    if not any(histogram.n for histogram in scatter.histograms):
        raise ValueError(
            "plot.fit requires rows with non-missing x and y; got 0"
            + (" in the fit's groups or series" if fit.shape else "")
            + "; an iterator can be read only once"
        )

    ax = ax or create_figure().subplots()
    x_offset = configure_date_axis(ax) if fit.x_kind == "datetime" else 0
    has_binary_x, was_empty = len(scatter.x_values) == 2, not ax.has_data()
    draw_histograms(
        ax, scatter.histograms, colors, x_offset, has_binary_x=has_binary_x, show_colorbar=True
    )
    if has_binary_x and was_empty and fit.x_kind != "datetime":
        ax.set_xticks(sorted(scatter.x_values))  # Other ticks would label the jitter.
    # A numeric x allows evaluation between the integer ticks of a datetime64 or timedelta64.
    numeric_fit = Fit(line.to_numeric_x())
    slope_unit = format_slope_unit(fit) if fit.x_kind == "datetime" else ""
    line_entries: list[LegendEntry] = []
    # `band_entries` is keyed by label, because the lines share their band entries.
    band_entries: dict[str, LegendEntry] = {}
    for flat_index, (index, fit_label, histogram) in enumerate(
        zip(np.ndindex(fit.shape), format_fit_labels(fit), scatter.histograms, strict=True)
    ):
        single_fit = numeric_fit[index] if fit.shape else numeric_fit
        line_color = colors[flat_index] if colors else None
        grid = np.empty(0)
        if histogram.n:
            grid = np.linspace(histogram.bounds[0, 0], histogram.bounds[0, 1], _CURVE_POINT_COUNT)
        fit_x, axis_x = reducer.to_line_unit(grid), grid + x_offset
        handle = _draw_line(ax, axis_x, single_fit.predict(fit_x), line_color)
        prefix = join_labels(label, fit_label)
        equation = _format_equation(single_fit, fit_x, slope_unit)
        line_entries.append((handle, f"{prefix}: {equation}" if prefix else equation))
        if single_fit.df_resid and histogram.n and not math.isnan(single_fit.slope):
            entries = [_draw_confidence_band(ax, single_fit, fit_x, axis_x, level, line_color)]
            if supports_prediction_band:
                entries += _draw_prediction_band(
                    ax, single_fit, fit_x, axis_x, level, line_color, band_weight
                )
            band_entries |= {entry[1]: entry for entry in entries}
    _label_axes(ax, fit)
    draw_legend(ax, [*line_entries, *band_entries.values()], ", ".join(fit.groups or ()))
    return ax


def _is_band_weight(fit: Fit, weights: Any, data: Any) -> bool:
    """Return whether `weights` is a scalar weight, and not the fit's integer column name."""
    is_column_name = data is not None and str(weights) == get_model(fit).labels.weights_name
    return isinstance(weights, numbers.Real) and not is_column_name


def _compute_band_weights(
    fit: Fit, x: Floats, band_weight: float | None
) -> tuple[Floats, str] | None:
    """Return the weights of new rows at `x` and the band label's suffix, or None if unknown."""
    if band_weight is not None:
        return np.full(len(x), band_weight), f" at weight {band_weight:g}"
    if not fit.weighted:
        return np.ones(len(x)), ""
    labels = get_model(fit).labels
    # Without data=, a name may be stale: 1 / series**2 keeps the name of `series`.
    if not labels.from_table:
        return None
    shared_names = [
        name
        for name in list_candidate_names(fit.x_name)
        if name in list_candidate_names(labels.weights_name)
    ]
    if not shared_names:
        return None
    x_transform = resolve_transform(fit.x_name, shared_names)
    weight_transform = resolve_transform(labels.weights_name, shared_names)
    with np.errstate(all="ignore"):
        column = x_transform.inverse(x) if x_transform else x
        weights = weight_transform.function(column) if weight_transform else column
    return weights, f" at weight {truncate_label(labels.weights_name)}"


def _label_axes(ax: Axes, fit: Fit) -> None:
    """Label each axis with the column names of all series, after those of earlier fits on `ax`."""
    x_names, y_names = get_model(fit).series or (None, None)
    unit_suffix = f" ({TIME_UNIT_NAMES[fit.time_unit]})" if fit.x_kind == "timedelta" else ""
    x_label = ", ".join(map(str, dict.fromkeys(x_names or [fit.x_name]))) + unit_suffix
    y_label = ", ".join(map(str, dict.fromkeys(y_names or [fit.y_name])))
    if ax.get_legend():
        x_label = _append_name(ax.get_xlabel(), x_label)
        y_label = _append_name(ax.get_ylabel(), y_label)
    set_axis_labels(ax, x_label, y_label)


def _append_name(axis_label: str, name: str) -> str:
    """Append `name` to a comma-separated axis label, unless the label already lists it."""
    axis_label = axis_label.replace("\n", " ")
    if not axis_label:
        return name
    return axis_label if f", {name}," in f", {axis_label}," else f"{axis_label}, {name}"


def _format_equation(fit: Fit, x: Floats, slope_unit: str) -> str:
    """Format the equation and r². If `slope_unit` is set, x holds dates: omit the intercept."""
    if math.isnan(fit.slope):
        return "no line"
    # Far from x = 0, intercept and slope * x cancel, so both need more significant digits.
    offset_ratio = np.abs(x).max() / np.ptp(x) if len(x) and np.ptp(x) else 1
    digits = 4 + max(int(math.log10(offset_ratio)), 0)
    if slope_unit:
        text = f"slope {fit.slope:.4g}{slope_unit}"
    elif fit.has_intercept:
        sign = "-" if fit.slope < 0 else "+"
        text = f"y = {fit.intercept:.{digits}g} {sign} {abs(fit.slope):.{digits}g} x"
    else:
        text = f"y = {fit.slope:.4g} x"
    if not math.isnan(fit.r2):
        # Use up to 8 decimals, so that an r² just below 1 does not round to 1.
        decimals = min(int(2 - math.log10(1 - fit.r2)), 8) if 0.99 < fit.r2 < 1 else 3
        text += f", r² = {fit.r2:.{decimals}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def _draw_line(ax: Axes, axis_x: Floats, fitted_y: Floats, color: RGB | None) -> Line2D:
    (handle,) = ax.plot(axis_x, fitted_y, color=color or LINE_COLOR, linewidth=1.6, zorder=4)
    if color and ax.images:  # An outline separates the line from a density of the same color.
        handle.set_path_effects([withStroke(linewidth=3.2, foreground=ax.get_facecolor())])
    return handle


def _get_band_colors(color: RGB | None) -> tuple[RGB, str]:
    """Return the colors of a band and of its legend handle, which is gray if lines may share it."""
    return (color, "0.3") if color else (to_rgb(LINE_COLOR), LINE_COLOR)


def _draw_confidence_band(
    ax: Axes, fit: Fit, fit_x: Floats, axis_x: Floats, level: float, color: RGB | None
) -> LegendEntry:
    """Draw the interval of the mean at `fit_x`, whose axis coordinates are `axis_x`."""
    band_color, legend_color = _get_band_colors(color)
    _, low, high, _ = fit.mean_interval(fit_x, level=level)
    ax.fill_between(axis_x, low, high, color=band_color, alpha=0.2, linewidth=0, zorder=3)
    label = f"{format_percent(level)} confidence band{format_covariance_kind(fit)}"
    return Patch(color=legend_color, alpha=0.2, linewidth=0), label


def _draw_prediction_band(
    ax: Axes,
    fit: Fit,
    fit_x: Floats,
    axis_x: Floats,
    level: float,
    color: RGB | None,
    band_weight: float | None,
) -> list[LegendEntry]:
    """Draw the interval of a new row if its weight is known, and return 0 or 1 legend entries."""
    if (weights_and_suffix := _compute_band_weights(fit, fit_x, band_weight)) is None:
        return []
    weights, label_suffix = weights_and_suffix
    # The weight 1/x^2, for example, is infinite at x = 0.
    is_valid = np.isfinite(weights) & (weights > 0)
    interval = fit.prediction_interval(fit_x, level=level, weights=np.where(is_valid, weights, 1))
    band_color, legend_color = _get_band_colors(color)
    for bound in np.where(is_valid, [interval.low, interval.high], np.nan):
        ax.plot(axis_x, bound, color=band_color, linewidth=1, linestyle="--", zorder=3)
    label = f"{format_percent(level)} prediction band{label_suffix}"
    return [(Line2D([], [], color=legend_color, linewidth=1, linestyle="--"), label)]
