"""Drawing primitives that the plots share: axes, colors, labels, legends, scatters and densities.

User-supplied text is never parsed as mathtext or TeX.
"""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import TypedDict

import numpy as np
from matplotlib import dates
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import (
    TABLEAU_COLORS,
    LinearSegmentedColormap,
    LogNorm,
    to_rgb,
    to_rgba_array,
)
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, NullLocator
from matplotlib.typing import ColorType
lazy from matplotlib import pyplot

from slrfast import Fit
from slrfast._diagnostics.plot_data import Density, Histogram2D
from slrfast._report.layout import escape_controls
from slrfast._report.summary import TIME_UNIT_NAMES, format_keys
from slrfast._util.types import Array, Floats

type RGB = tuple[float, float, float]
type LegendEntry = tuple[Artist, str]


class _LineStyle(TypedDict):
    color: str
    linewidth: float
    linestyle: str
    zorder: float


LINE_COLOR = "#d9480f"
REFERENCE_LINE_STYLE = _LineStyle(color="0.45", linewidth=0.9, linestyle="--", zorder=3)
_MARKER_COLOR = "#2a6aa8"
_PALETTE = [to_rgb(color) for color in TABLEAU_COLORS.values()]
MAX_COLORS = len(_PALETTE)
_MAX_LABEL_LENGTH = 36

# The colormap starts at a light blue, so that a cell with a count of 1 is visible on white.
_DENSITY_COLORMAP = LinearSegmentedColormap.from_list(
    "rows", ["#8fbce2", "#4a90c9", "#1c4e8a", "#0a1f44"]
)
# A cell is isolated if at most this many cells of its 5×5 neighborhood are occupied. The limit of 5
# also marks the cells of a line that is one cell thick as isolated.
_MAX_OCCUPIED_NEIGHBORS = 5
_MAX_ISOLATED_CELLS = 5000
_STRIP_WIDTH = 0.24  # The width is a fraction of the distance between the two values of a binary x.
_MAX_MARKERS_PER_STRIP_CELL = 8  # Cells with higher counts are shaded instead.
# The multiples of the golden ratio modulo 1 are a low-discrepancy sequence.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def validate_axes(ax: object) -> None:
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}")


def create_figure(width: float = 7.5, height: float = 4.8) -> Figure:
    """Create a pyplot figure of `width` by `height` inches."""
    return pyplot.figure(figsize=(width, height), layout="constrained")


def configure_date_axis(ax: Axes, timezone: tzinfo | None = None) -> float:
    """Format the x axis as dates, and return the coordinate of 1970-01-01.

    That coordinate is nonzero if Matplotlib's epoch has been changed.
    """
    ax.xaxis_date(timezone)
    locator = dates.AutoDateLocator(timezone, minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, timezone))  # type: ignore[no-untyped-call]
    return float(dates.date2num(np.datetime64(0, "D")))  # type: ignore[no-untyped-call]


def get_size_in_points(ax: Axes) -> Floats:
    """Return the width and height of `ax` in typographic points."""
    return np.array(ax.bbox.size) * 72 / ax.figure.dpi


def select_colors(
    color: ColorType | Sequence[ColorType] | None, line_count: int, ax: Axes | None
) -> list[RGB]:
    """Return one color per line: from `color`, or else from the palette, unused colors first."""
    if color is None:
        used_colors = {to_rgb(line.get_color()) for line in ax.lines} if ax else set()
        return sorted(_PALETTE, key=used_colors.__contains__)[:line_count]
    colors = [(red, green, blue) for red, green, blue, _ in to_rgba_array(color).tolist()]
    if len(colors) not in (1, line_count):
        raise ValueError(
            f"color must be one color or one for each line ({line_count}); got {len(colors)} colors"
        )
    return colors * (line_count // len(colors))


def format_group_labels(keys: Mapping[str, Array]) -> list[str]:
    """Return one label per group: its values in all key columns, joined by commas."""
    return [", ".join(key) for key in zip(*map(format_keys, keys.values()), strict=True)]


def format_fit_labels(fit: Fit, excluded_axis: int | None = None) -> list[str]:
    """Return one label per fit in C order: its key, its indices on unnamed axes and its series."""
    names_by_axis: list[list[str] | None] = [None] * len(fit.shape)
    if fit.series is not None:
        names_by_axis[-1] = list(map(str, fit.series))
    if (groups := fit.groups) is not None:
        names_by_axis[0] = format_group_labels(groups)
    labels_by_axis = [
        names or [f"[{index}]" for index in range(length)]
        for axis, (names, length) in enumerate(zip(names_by_axis, fit.shape, strict=True))
        if axis != excluded_axis
    ]
    return [", ".join(parts) for parts in itertools.product(*labels_by_axis)]


def truncate_label(label: str) -> str:
    """Elide the middle of a long label, because similar labels usually differ at either end."""
    half_length = _MAX_LABEL_LENGTH // 2
    return (
        label
        if len(label) <= _MAX_LABEL_LENGTH
        else f"{label[:half_length]}…{label[1 - half_length :]}"
    )


def join_labels(*labels: object) -> str:
    """Truncate and join the labels that are neither None nor empty."""
    return ", ".join(truncate_label(str(label)) for label in labels if label not in (None, ""))


def format_slope_unit(fit: Fit) -> str:
    """Return a suffix such as " per day" if x is a date or duration, else ""."""
    return f" per {TIME_UNIT_NAMES[fit.time_unit].split()[0][:-1]}" * (fit.x_kind != "number")


def format_percent(level: float) -> str:
    return f"{100 * level:.10g}%"


def format_covariance_kind(fit: Fit) -> str:
    """Return a suffix such as " (HC3)" for a robust fit, else ""."""
    return f" ({fit.covariance_kind.split()[0]})" if fit.covariance_kind else ""


def _set_literal_text(artist: Text, text: str, wrap_width: int | None = None) -> None:
    """Set `text` with mathtext and TeX disabled, wrapped to `wrap_width` characters if given."""
    text = escape_controls(text)
    if wrap_width:
        text = textwrap.fill(text, wrap_width, max_lines=3, placeholder="…")
    artist.set_text(text)
    artist.set_parse_math(False)
    artist.set_usetex(False)


def set_axis_labels(ax: Axes, x_label: str, y_label: str) -> None:
    # `width` and `height` count characters, of about 5 points each.
    width, height = get_size_in_points(ax) / 5
    _set_literal_text(ax.xaxis.label, x_label, max(int(width), 30))
    _set_literal_text(ax.yaxis.label, y_label, max(int(height), 30))


def draw_legend(ax: Axes, entries: Sequence[LegendEntry], title: str = "") -> None:
    """Append `entries` to the legend of `ax`, and move it to a corner where it covers no data."""
    entries = [(handle, escape_controls(label)) for handle, label in entries]
    # A later `ax.legend()` call reads the handles' labels, and parses them as mathtext.
    for handle, label in entries:
        handle.set_label(label.replace("$", r"\$"))
    if (previous_legend := ax.get_legend()) is not None:
        title = title or previous_legend.get_title().get_text()
        previous_entries = [
            (handle, text.get_text())
            for handle, text in zip(
                previous_legend.legend_handles, previous_legend.texts, strict=True
            )
            if handle is not None
        ]
        band_labels = {label for handle, label in previous_entries if _is_band(handle)}
        entries = previous_entries + [entry for entry in entries if entry[1] not in band_labels]
    entries.sort(key=lambda entry: _is_band(entry[0]))  # Lines precede bands in the legend.
    handles, labels = zip(*entries, strict=True)
    has_width_for_two_columns = 2 * (max(map(len, labels)) + 8) < get_size_in_points(ax)[0] / 4
    legend = ax.legend(
        handles,
        ["-"] * len(handles),  # These placeholders are replaced below by literal text.
        loc="upper left",
        ncols=2 if len(handles) > 5 and has_width_for_two_columns else 1,
        fontsize="small" if len(handles) <= 5 else "x-small",
        title_fontsize="small",
        alignment="left",
        frameon=False,
    )
    if title:
        legend.set_title("-")
        _set_literal_text(legend.get_title(), truncate_label(title))
    for text, label in zip(legend.texts, labels, strict=True):
        _set_literal_text(text, label)
    legend.set_in_layout(False)
    width, height = np.divide(legend.get_window_extent().size, ax.bbox.size) + 0.02
    legend.set_loc(_reserve_corner(ax, width, min(height, 0.5)))


def _is_band(handle: Artist) -> bool:
    """Return whether a legend handle is a confidence band (patch) or prediction band (dashed)."""
    return not isinstance(handle, Line2D) or handle.get_linestyle() == "--"


def _reserve_corner(ax: Axes, width: float, height: float) -> int:
    """Extend the y limits by the minimum that leaves one corner empty, and return its `loc` code.

    `width` and `height` are fractions of the axes. Codes 1 and 2 are the upper right and upper
    left, and 3 and 4 the lower left and lower right.
    """
    ax.autoscale_view()
    x, y = ax.transLimits.transform(_collect_data_points(ax)).T
    is_visible = (y >= 0) & (y <= 1)
    is_left, is_right = is_visible & (x < width), is_visible & (x > 1 - width)
    # Each extent is a fraction of the height, measured from the edge opposite the corner.
    data_extents = {
        2: y[is_left].max(initial=0),
        1: y[is_right].max(initial=0),
        3: 1 - y[is_left].min(initial=1),
        4: 1 - y[is_right].min(initial=1),
    }
    corner = min(data_extents, key=lambda code: max(data_extents[code], 1 - height))
    scale = data_extents[corner] / (1 - height)
    if scale > 1 and ax.get_autoscaley_on() and ax.get_yscale() == "linear":
        direction = 1 if corner <= 2 else -1
        fixed_limit, moving_limit = ax.get_ylim()[::direction]
        moving_limit = fixed_limit + scale * (moving_limit - fixed_limit)
        ax.set_ylim(*(fixed_limit, moving_limit)[::direction], auto=None)
    return corner


def _collect_data_points(ax: Axes) -> Floats:
    """Return the data coordinates of all vertices, markers and image cells, of shape (n, 2)."""
    lines = [line for line in ax.lines if line.get_transform() == ax.transData]
    points = [np.asarray(line.get_xydata()) for line in lines]
    for collection in ax.collections:
        if collection.get_offset_transform() == ax.transData:
            points.append(np.asarray(collection.get_offsets()))
        else:
            points += [np.asarray(path.vertices) for path in collection.get_paths()]
    for image in ax.images:
        is_empty = np.atleast_3d(np.ma.getmaskarray(np.ma.asarray(image.get_array())))[..., 0]
        rows, columns = np.nonzero(~is_empty)
        left, right, bottom, top = image.get_extent()
        x = np.linspace(left, right, is_empty.shape[1])[columns]
        points.append(np.column_stack([x, np.linspace(bottom, top, len(is_empty))[rows]]))
    return np.concatenate([np.empty((0, 2)), *points])


def draw_markers(
    ax: Axes,
    x: Array,
    y: Array,
    relative_areas: Array | float = 1,
    color: RGB | None = None,
    total_rows: int = 0,
) -> None:
    """Draw a scatter whose marker area and opacity decrease with max(len(x), `total_rows`)."""
    sqrt_count = np.sqrt(max(len(x), total_rows))
    areas = np.clip(400 / sqrt_count, 7, 28) * relative_areas
    alpha = float(np.clip(20 / sqrt_count, 0.5, 0.85))
    ax.scatter(x, y, areas, color=color or _MARKER_COLOR, alpha=alpha, linewidths=0, zorder=2)


def draw_histograms(
    ax: Axes,
    histograms: Sequence[Histogram2D],
    colors: Sequence[RGB] | None = None,
    x_offset: float = 0,
    *,
    has_binary_x: bool = False,
    show_colorbar: bool = False,
) -> None:
    """Draw each histogram as markers if it has kept its points, and otherwise as a density.

    With `colors` None there is one histogram, drawn with the density colormap. With `has_binary_x`,
    the rows are jittered into a strip around each of the two x values, one lane per histogram.
    """
    combined_histogram = (
        histograms[0] if len(histograms) == 1 else Histogram2D.from_histograms(histograms)
    )
    bounds = combined_histogram.bounds + np.array([[x_offset], [0]])
    points_by_histogram = [
        histogram.get_points() if histogram.n else np.empty((3, 0)) for histogram in histograms
    ]
    densities = {
        index: _shift_density(histogram.compute_density(combined_histogram), x_offset)
        for index, histogram in enumerate(histograms)
        if points_by_histogram[index] is None
    }
    lane_spacing = _STRIP_WIDTH * np.ptp(bounds[0]) / len(histograms)
    lane_offsets = lane_spacing * (np.arange(len(histograms)) - (len(histograms) - 1) / 2)
    lane_width = lane_spacing * (1 if len(histograms) == 1 else 0.8)
    if densities:
        norm = LogNorm(1, max(np.max(sum(density.counts for density in densities.values())), 10))
        if has_binary_x:
            for index, density in densities.items():
                color = colors[index] if colors else None
                _draw_strips(ax, density, bounds[0] + lane_offsets[index], lane_width, norm, color)
        else:
            density_colors = [colors[index] for index in densities] if colors else None
            _draw_densities(ax, list(densities.values()), bounds, norm, density_colors)
        if show_colorbar and colors is None:
            _draw_colorbar(ax, norm)
    scatter_points = {
        index: points
        for index, points in enumerate(points_by_histogram)
        if points is not None and points.size
    }
    all_weights = np.concatenate([[], *(points[2] for points in scatter_points.values())])
    for index, (x, y, weights) in scatter_points.items():
        x = x + x_offset
        if has_binary_x:
            x = x + lane_offsets[index] + lane_width * _compute_jitter(x, y)
        relative_areas = np.clip(weights / all_weights.mean(), 0.25, 6)
        draw_markers(ax, x, y, relative_areas, colors[index] if colors else None, len(all_weights))


def _shift_density(density: Density, x_offset: float) -> Density:
    return density._replace(x_edges=density.x_edges + x_offset)


def _compute_jitter(x: Array, y: Array) -> Floats:
    """Return a deterministic offset in [-1/2, 1/2) per row that separates rows adjacent in y."""
    ranks = np.empty(len(x))
    for value in np.unique(x):
        ranks[x == value] = y[x == value].argsort(kind="stable").argsort()
    return (ranks * _GOLDEN_RATIO + 0.5) % 1 - 0.5


def _draw_densities(
    ax: Axes,
    densities: Sequence[Density],
    bounds: Floats,
    norm: LogNorm,
    colors: Sequence[RGB] | None,
) -> None:
    """Draw histograms that share one grid. `bounds` is [[x_min, x_max], [y_min, y_max]]."""
    # A cell can be as small as one pixel, so isolated cells also get a marker.
    counts = np.sum([density.counts for density in densities], axis=0)
    rows, columns = _find_isolated_cells(counts)
    x, y = densities[0].x[columns].clip(*bounds[0]), densities[0].y[rows].clip(*bounds[1])
    if colors:
        for density, color in zip(densities, colors, strict=True):
            is_occupied = density.counts[rows, columns] > 0
            ax.scatter(
                x[is_occupied], y[is_occupied], 10, color=color, alpha=0.4, linewidths=0, zorder=2
            )
    else:
        cell_counts = counts[rows, columns]
        ax.scatter(x, y, 14, cell_counts, cmap=_DENSITY_COLORMAP, norm=norm, linewidths=0, zorder=2)
    if len(x) < np.count_nonzero(counts):
        _draw_density_image(ax, densities, norm, colors)


def _draw_strips(
    ax: Axes, density: Density, centers: Floats, width: float, norm: LogNorm, color: RGB | None
) -> None:
    """Draw the first and last histogram columns, which hold all rows of a binary x, as strips."""
    total_rows = int(density.counts.sum())
    for center, counts in zip(centers, density.counts.T[[0, -1]], strict=True):
        marker_counts = np.where(counts <= _MAX_MARKERS_PER_STRIP_CELL, counts, 0)
        y = np.repeat(density.y, marker_counts)
        draw_markers(ax, center + width * _compute_jitter(y * 0, y), y, 1, color, total_rows)
        x_edges = center + width * np.array([-0.5, 0.5])
        strip = Density((counts - marker_counts)[:, None], x_edges, density.y_edges)
        _draw_density_image(ax, [strip], norm, [color] if color else None)


def _draw_density_image(
    ax: Axes, densities: Sequence[Density], norm: LogNorm, colors: Sequence[RGB] | None
) -> None:
    """Draw histograms that share one grid as one image, in which empty cells are transparent."""
    counts = np.stack([density.counts for density in densities], axis=-1)
    pixels = totals = np.ma.masked_equal(counts.sum(axis=-1), 0)
    if colors:  # Average the colors weighted by count, so that no histogram occludes another.
        rgb = counts @ np.array(colors) / totals.filled(1)[..., None]
        opacity = (0.25 + 0.6 * norm(totals)).filled(0)
        is_empty = np.repeat(np.ma.getmaskarray(totals)[..., None], 4, axis=-1)
        pixels = np.ma.array(np.dstack([rgb, opacity]).clip(0, 1), mask=is_empty)
    _, x_edges, y_edges = densities[0]
    extent = x_edges[0], x_edges[-1], y_edges[0], y_edges[-1]
    # Unlike imshow, AxesImage does not change the aspect ratio or the limits of `ax`.
    image = AxesImage(
        ax,
        cmap=_DENSITY_COLORMAP,
        norm=norm,
        origin="lower",
        extent=extent,
        interpolation_stage="rgba",
    )
    image.set_data(pixels)
    image.set_clip_path(ax.patch)
    image.set_zorder(1.5)
    ax.add_image(image)
    ax.update_datalim([extent[::2], extent[1::2]])
    ax.autoscale_view()


def _draw_colorbar(ax: Axes, norm: LogNorm) -> None:
    colorbar = ax.figure.colorbar(
        ScalarMappable(norm, _DENSITY_COLORMAP), cax=ax.inset_axes((1.015, 0, 0.02, 1))
    )
    colorbar.ax.yaxis.set_major_formatter(EngFormatter(sep=""))
    colorbar.ax.yaxis.set_minor_locator(NullLocator())
    colorbar.set_label("Rows in a cell")


def _find_isolated_cells(counts: Array) -> tuple[Array, Array]:
    """Return the row and column indices of isolated occupied cells, fewest neighbors first."""
    neighbor_counts: Array = np.pad(counts > 0, 2).astype(np.uint8)
    for length in counts.shape:  # This loop applies a separable 5×5 box filter.
        shifted_counts = [neighbor_counts[offset : offset + length] for offset in range(5)]
        neighbor_counts = np.add.reduce(shifted_counts, 0, np.uint8).T
    rows, columns = np.nonzero((counts > 0) & (neighbor_counts <= _MAX_OCCUPIED_NEIGHBORS))
    selected_indices = np.argsort(neighbor_counts[rows, columns], kind="stable")[
        :_MAX_ISOLATED_CELLS
    ]
    return rows[selected_indices], columns[selected_indices]
