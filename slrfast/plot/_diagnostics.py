"""`plot.diagnostics`: the four residual plots."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox
from scipy.special import ndtr, ndtri

from slrfast import Fit
from slrfast._data.method_arguments import fill_default_columns
from slrfast._diagnostics.plot_data import Histogram2D, ResidualPlotData, ResidualPlotReducer
from slrfast._engine.run import run
from slrfast._fit import get_model
from slrfast._sources import make_request_from_roles
from slrfast._util.types import Array
from slrfast.plot._drawing import (
    LINE_COLOR,
    REFERENCE_LINE_STYLE,
    create_figure,
    draw_histograms,
    draw_markers,
    get_size_in_points,
    set_axis_labels,
)

_TREND_POINT_COUNT = 60
_TREND_MIN_ROWS = 10
_QQ_TAIL_COUNT = 200  # This many order statistics of each tail are always drawn.
_STANDARDIZED_LABEL = "Standardized residual"


def diagnostics(
    fit: Fit,
    x: Any = None,
    y: Any = None,
    *,
    data: Any = None,
    weights: Any = None,
    ax: Iterable[Axes] | Array | None = None,
    nan_policy: str = "omit",
    workers: int | None = None,
    progress: bool = False,
) -> Array:
    """Draw residuals against fitted values, a normal Q-Q plot, scale-location and leverage.

    Up to 5,000 rows are drawn as markers, and more as a 2-D histogram in which isolated rows keep
    a marker. The rows are read once. Each panel labels its three most extreme rows with their
    zero-based indices.

    Parameters
    ----------
    fit : Fit
        One regression.
    x, y, data, weights, nan_policy, workers, progress
        The rows of the fit, as for `slrfast.fit`. With `data`, the columns default to the
        fit's columns. Rows that differ from the fitted rows raise ValueError.
    ax : array_like of four matplotlib.axes.Axes, optional
        The axes to draw on, in the order above. By default, those of a new pyplot figure.

    Returns
    -------
    ndarray of matplotlib.axes.Axes
        Of shape (2, 2), or that of `ax`.

    Examples
    --------
    >>> import slrfast
    >>> from matplotlib.figure import Figure
    >>> x, y = [1, 2, 3, 4], [1, 3, 2, 5]
    >>> axes = slrfast.plot.diagnostics(slrfast.fit(x, y), x, y, ax=Figure().subplots(2, 2))
    >>> axes[0, 1].get_title()
    'Normal Q-Q'
    """
    reducer = ResidualPlotReducer(get_model(fit))
    axes = None
    if ax is not None:
        axes = np.asarray(ax if isinstance(ax, Axes | np.ndarray) else list(ax), object)
        if axes.size != 4 or not all(isinstance(item, Axes) for item in axes.flat):
            raise TypeError(
                "ax must hold four Matplotlib Axes, as from subplots(2, 2); got "
                f"{[type(item).__name__ for item in axes.flat]}"
            )
    columns = fill_default_columns(reducer.line, data, x=x, y=y, weights=weights)
    request = make_request_from_roles(columns, data, 0, nan_policy, workers, progress)
    plot_data = run(reducer, request)
    if axes is None:
        axes = create_figure(9, 7).subplots(2, 2)
    residual_ax, qq_ax, scale_ax, leverage_ax = axes.flat
    fitted_label = f"Fitted {fit.y_name}"

    draw_histograms(residual_ax, [plot_data.residuals])
    residual_ax.axhline(0, **REFERENCE_LINE_STYLE)
    _draw_trend(residual_ax, plot_data.residuals)
    _annotate_rows(residual_ax, [extreme[1:] for extreme in plot_data.largest.rows])
    residual_ax.set_title("Residuals against fitted values")
    set_axis_labels(residual_ax, fitted_label, "Weighted residual" if fit.weighted else "Residual")

    qq_ax.set_title("Normal Q-Q")
    set_axis_labels(qq_ax, "Normal quantile", _STANDARDIZED_LABEL)
    scale_ax.set_title("Scale-location")
    set_axis_labels(scale_ax, fitted_label, f"√|{_STANDARDIZED_LABEL}|")
    leverage_ax.set_title("Residuals against leverage")
    set_axis_labels(leverage_ax, "Leverage", _STANDARDIZED_LABEL)
    if not plot_data.scale.n:
        for empty_ax in (qq_ax, scale_ax, leverage_ax):
            empty_ax.text(0.5, 0.5, "The line is exact", ha="center", transform=empty_ax.transAxes)
        return axes

    _draw_qq_plot(qq_ax, plot_data)
    draw_histograms(scale_ax, [plot_data.scale])
    _draw_trend(scale_ax, plot_data.scale)
    scale_ax.set_ylim(bottom=0)
    _annotate_rows(scale_ax, [(row, x, abs(y) ** 0.5) for _, row, x, y in plot_data.outlying.rows])
    draw_histograms(leverage_ax, [plot_data.leverage])
    leverage_ax.locator_params(axis="x", nbins=5)  # Leverage tick labels have many decimals.
    _draw_cooks_contours(leverage_ax, 1 + fit.has_intercept)
    _annotate_rows(leverage_ax, [extreme[1:] for extreme in plot_data.influential.rows])
    if omitted_count := fit.n - plot_data.leverage.n:
        # A row of leverage 1 has maximal influence, but its standardized residual is 0/0.
        title = leverage_ax.get_title()
        leverage_ax.set_title(f"{title}\n({omitted_count} row of leverage 1 is not shown)")
    return axes


def _draw_trend(ax: Axes, histogram: Histogram2D) -> None:
    """Draw a local linear regression with a Gaussian kernel, with gaps where rows are sparse."""
    x, y, counts = histogram.compute_means_by_x()
    if histogram.n < _TREND_MIN_ROWS or x.min() == x.max():
        return
    grid = np.linspace(x.min(), x.max(), _TREND_POINT_COUNT)
    # `dx` has the shape (len(grid), len(x)), in units of the range of x.
    dx = (x - grid[:, None]) / np.ptp(x)
    bandwidth = max(0.4 * histogram.n**-0.25, 0.02)
    kernel_weights = counts * np.exp(-0.5 * np.square(dx / bandwidth))
    weights = kernel_weights / np.maximum(kernel_weights.sum(axis=1, keepdims=True), 1e-300)
    mean_dx = np.sum(weights * dx, axis=1)
    centered_dx = dx - mean_dx[:, None]
    ridge_variance = np.sum(weights * centered_dx**2, axis=1) + (0.1 * bandwidth) ** 2
    trend = weights @ y - mean_dx * ((weights * centered_dx) @ y) / ridge_variance
    trend[(kernel_weights.sum(axis=1) < 2) | (np.abs(mean_dx) > 2 * bandwidth)] = np.nan
    ax.plot(grid, trend, color=LINE_COLOR, linewidth=1.4, zorder=3)


def _draw_qq_plot(ax: Axes, plot_data: ResidualPlotData) -> None:
    n, points = plot_data.leverage.n, plot_data.leverage.get_points()
    if points is not None:
        ranks, sample_quantiles = np.arange(n), np.sort(points[1])
    else:  # Select all tail ranks, and interior ranks at evenly spaced normal quantiles.
        central_ranks = ndtr(np.linspace(ndtri(_QQ_TAIL_COUNT / n), 0, 300)) * n
        lower_ranks = np.union1d(np.arange(_QQ_TAIL_COUNT), central_ranks.astype(np.int64))
        ranks = np.union1d(lower_ranks, n - 1 - lower_ranks)
        sample_quantiles = plot_data.quantiles.get_order_statistics(ranks)
    rank_offset = 3 / 8 if n <= 10 else 1 / 2  # These are the plotting positions of R's `ppoints`.
    normal_quantiles = ndtri((ranks + 1 - rank_offset) / (n + 1 - 2 * rank_offset))
    draw_markers(ax, normal_quantiles, sample_quantiles)
    ax.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    # The outliers are sorted by decreasing magnitude, so each is the next quantile of its tail.
    lower_tail, upper_tail = iter(normal_quantiles), iter(normal_quantiles[::-1])
    _annotate_rows(
        ax,
        [
            (row, next(lower_tail if y < 0 else upper_tail), y)
            for _, row, _, y in plot_data.outlying.rows
        ],
    )


def _annotate_rows(ax: Axes, rows: list[tuple[int, float, float]]) -> None:
    """Circle each (row index, x, y) and label it with its index, without overlapping labels."""
    ax.autoscale_view()
    axes_size = get_size_in_points(ax)
    label_boxes: list[Bbox] = []
    for row_index, x, y in rows:
        label, axes_fraction = str(row_index), ax.transLimits.transform((x, y))
        inward_x, inward_y = np.where(axes_fraction > 0.5, -1, 1)
        # Each candidate is a side (±1) and a vertical offset in points. Candidates toward the
        # center of `ax` come first.
        candidates = [(sign * inward_x, dy * inward_y) for dy in (0, 9, 18) for sign in (1, -1)]
        for side, dy in candidates:
            corner_offsets = [(5 * side, dy - 4), ((5 + 5 * len(label)) * side, dy + 4)]
            label_box = Bbox(np.sort(axes_fraction * axes_size + corner_offsets, axis=0))
            if 0 < label_box.x0 < label_box.x1 < axes_size[0] and not label_box.count_overlaps(
                label_boxes
            ):
                break
        label_boxes.append(label_box)
        ax.scatter(x, y, 30, "none", edgecolors="0.15", linewidths=0.6, zorder=4)
        ax.annotate(
            label,
            (x, y),
            (5 * side, dy),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize="x-small",
            path_effects=[withStroke(linewidth=1.5, foreground=ax.get_facecolor())],
        ).set_in_layout(False)


def _draw_cooks_contours(ax: Axes, coefficient_count: int) -> None:
    """Draw the contours of Cook's distance 0.5 and 1 that lie within the limits of the data."""
    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    ax.set(xlim=(left, right), ylim=(bottom, top))
    leverage = np.linspace(0, min(right, 1), 201)[1:]
    sign = 1 if top > -bottom else -1
    # The labels are at different indices into `leverage`, because the contours converge at 1.
    for distance, label, min_label_index in ((0.5, "Cook's D = 0.5", 130), (1, "1", 185)):
        contour = sign * np.sqrt(distance * coefficient_count * (1 - leverage) / leverage)
        visible_indices = np.flatnonzero(np.abs(contour) < 0.9 * max(top, -bottom))
        if len(visible_indices):
            both_branches = np.r_[leverage, np.nan, leverage], np.r_[contour, np.nan, -contour]
            ax.plot(*both_branches, color=LINE_COLOR, linewidth=1, linestyle=":")
            label_index = max(min_label_index, int(visible_indices[0]))
            ax.annotate(
                label,
                (leverage[label_index], contour[label_index]),
                (-2, -2 * sign),
                textcoords="offset points",
                ha="right",
                va="top" if sign > 0 else "bottom",
                color=LINE_COLOR,
                fontsize="x-small",
            )
