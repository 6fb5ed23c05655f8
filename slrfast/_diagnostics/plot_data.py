"""The reducers for the plots, which keep points or a 2-D histogram in bounded memory."""

import contextlib
import copy
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._columns.keys import find_level_indexes, to_public_array
from slrfast._data.batches import Batch, join_columns, split_into_spans
from slrfast._data.request import Request
from slrfast._engine import second_pass
from slrfast._engine.run import INVALID_VALUE_FLAGS, BlockAssembler, Reducer, find_invalid_value
from slrfast._engine.second_pass import SecondPassReducer, Sums, require_single_line
from slrfast._inference.model import Line
from slrfast._util import parallel
from slrfast._util.time_units import NANOSECONDS, get_tick_ratio
from slrfast._util.types import Array, Codes, Floats, Shape

_STATISTIC_CODES = np.array(
    [kernel.FITTED, kernel.RESIDUAL, kernel.STANDARDIZED, kernel.LEVERAGE], "i4"
)
_DROPPED_BITS = 14  # Dropping these low bits of a float32 leaves a resolution of 0.1%.
_PARTITION_SPAN_ROWS = 1 << 17  # This many rows are partitioned by group at a time.
_N_EXTREMES = 3  # R's plot.lm also labels 3 extreme rows.
_update_lock = threading.Lock()

MAX_POINTS = 5000
_MAX_CELLS = kernel.GRID_SHAPE[0]
_MIN_MAGNITUDE = 1e-280
_MIN_CELLS = 96
_COPY_SPAN_ROWS = 1 << 16


class Scatter:
    """One histogram of the usable rows per fit."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        # The fits are in C order.
        self.histograms = [Histogram2D() for _ in range(math.prod(shape))]
        # `x_values` holds all distinct x values only if there are at most 2.
        self.x_values: set[float] = set()

    def record_x_values(self, columns: Sequence[Column], x_factor: float) -> None:
        spans = _iter_usable_points(columns, x_factor)
        while len(self.x_values) <= 2 and (points := next(spans, None)) is not None:
            x = points[0]
            self.x_values.update(np.unique(x[~np.isin(x, list(self.x_values))])[:3].tolist())


class ScatterReducer(Reducer[Scatter, Scatter]):
    """Accumulate rows, which need not be the fit's, ignoring groups and series that `line` lacks.

    Dates are converted to days, and durations to the line's time unit.
    """

    name = "a plot"

    def __init__(self, line: Line) -> None:
        line.reject_within_fit(self.name)
        if not line.shape:
            require_single_line(line, self.name)
        elif line.min_rows:
            raise ValueError(
                "this plot requires a fit of all its rows; got a rolling fit, which has one line "
                "per row. Draw the slopes with plot.slopes, or one regression with fit[index] and "
                "its rows"
            )
        self._line, self.shape = line, line.series_shape
        self._unit = "D" if line.labels.x_kind == "datetime" else line.labels.time_unit

    def to_line_unit(self, x: Floats) -> Floats:
        return x * (NANOSECONDS[self._unit] / NANOSECONDS[self._line.labels.time_unit])

    def start(self, request: Request) -> Scatter:
        return Scatter(self._line.shape)

    def add(self, total: Scatter, batch: Batch) -> None:
        if not batch.n_rows:
            return
        second_pass.check_keys(self._line, batch, "the rows are incompatible with the fit")
        previous_count = sum(histogram.n for histogram in total.histograms)
        numerator, denominator = get_tick_ratio(batch.x.time, self._unit)
        x_factor, workers = numerator / denominator, batch.request.workers
        series_count = math.prod(self._line.series_shape)
        if batch.key_names:
            codes, keys = batch.factorize_keys()
            group_indexes = second_pass.find_group_indices(self._line, keys)
        try:
            for series_index, series_batch in self._iter_series(batch):
                histograms = total.histograms[series_index::series_count]
                if batch.key_names:
                    for group_index, columns in _iter_groups(series_batch, codes, group_indexes):
                        histograms[group_index].add([columns], x_factor, workers)
                        total.record_x_values(columns, x_factor)
                else:
                    histograms[0].add(
                        [chunk.columns for chunk in series_batch.chunks], x_factor, workers
                    )
                    for chunk in series_batch.chunks:
                        total.record_x_values(chunk.columns, x_factor)
        except InvalidRowError as error:
            raise find_invalid_value(batch, INVALID_VALUE_FLAGS) or error from None
        if (
            batch.x.kind != self._line.labels.x_kind
            and sum(histogram.n for histogram in total.histograms) > previous_count
        ):
            raise second_pass.make_x_kind_error(self._line, batch.x.kind)

    def _iter_series(self, batch: Batch) -> Iterator[tuple[int, Batch]]:
        """Yield each series' flat index in the line, and its rows."""
        line = self._line
        if line.series is not None and batch.series is not None and len(batch.shape) == 1:
            line_indexes = line.series.match_indexes(batch.series).tolist()
            shape: Shape = (line.series.size,)
        else:
            line_indexes, shape = list(range(math.prod(batch.shape))), batch.shape
        if shape != line.series_shape:
            raise ValueError(
                f"x and y must have the fit's series shape {line.series_shape}, "
                f"but have the series shape {batch.shape}"
            )
        for index, line_index in enumerate(line_indexes):
            if line_index >= 0:
                yield line_index, batch.select_series(index) if batch.shape else batch

    def finalize(self, total: Scatter) -> Scatter:
        return total

    @staticmethod
    def merge(results: Sequence[Scatter]) -> Scatter:
        total = Scatter(results[0].shape)
        histograms_by_fit = zip(*(part.histograms for part in results), strict=True)
        total.histograms = [Histogram2D.from_histograms(parts) for parts in histograms_by_fit]
        total.x_values.update(*(part.x_values for part in results))
        return total

    def select(self, index: tuple[slice, ...]) -> Self:
        return type(self)(self._line.select((..., *index)))

    def join(self, results: Sequence[Scatter], assemble_blocks: BlockAssembler) -> Scatter:
        total, histograms = (
            Scatter(self._line.shape),
            [histogram for part in results for histogram in part.histograms],
        )
        counter = itertools.count()
        flat_indexes = [
            np.fromiter(counter, float, len(part.histograms)).reshape(part.shape)
            for part in results
        ]
        total.histograms = [histograms[int(index)] for index in assemble_blocks(flat_indexes).flat]
        total.x_values.update(*(part.x_values for part in results))
        return total


def _iter_groups(
    batch: Batch, codes: Codes, group_indexes: Codes
) -> Iterator[tuple[int, list[Column]]]:
    """Yield a group index and its columns, for each group in each span of `batch`.

    `group_indexes` maps each of `codes` to a group of the line, or to -1.
    """
    for span_index, chunks in enumerate(split_into_spans(batch.chunks, _PARTITION_SPAN_ROWS)):
        values = [column.to_doubles() for column in join_columns(chunks)]
        row_groups = group_indexes[
            codes[span_index * _PARTITION_SPAN_ROWS : (span_index + 1) * _PARTITION_SPAN_ROWS]
        ]
        order, bounds = kernel.partition_rows(
            row_groups + 1, 1, max(int(row_groups.max()), 0) + 2, False
        )
        for group_index, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if start < stop:
                yield group_index, [Column(column.take(order[start:stop])) for column in values]


class Extreme(NamedTuple):
    score: float
    row: int
    x: float
    y: float


class Extremes:
    """The thread-safe top `_N_EXTREMES` rows by positive score. Ties go to the earliest row."""

    def __init__(self) -> None:
        self.rows: list[Extreme] = []

    @property
    def score_threshold(self) -> float:
        rows = self.rows
        return rows[-1].score if len(rows) == _N_EXTREMES else 0

    def add(self, first_row: int, scores: Floats, x: Floats, y: Floats) -> None:
        scores = np.fmax(scores, 0)
        candidates: list[Extreme] = []
        while len(candidates) < _N_EXTREMES and scores[index := int(scores.argmax())] > 0:
            candidates.append(
                Extreme(float(scores[index]), first_row + index, float(x[index]), float(y[index]))
            )
            scores[index] = 0
        self.merge_rows(candidates)

    def merge_rows(self, rows: Sequence[Extreme], first_row: int = 0) -> None:
        shifted_rows = [extreme._replace(row=extreme.row + first_row) for extreme in rows]
        with _update_lock:
            self.rows = sorted(
                self.rows + shifted_rows, key=lambda extreme: (-extreme.score, extreme.row)
            )[:_N_EXTREMES]


def _compute_max_abs(values: Floats) -> float:
    return float(max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0)))


def _compute_influence_score(
    standardized_residuals: float | Floats, leverage: float | Floats
) -> Floats:
    """Return Cook's distance up to a constant factor.

    It increases with `leverage` and with the magnitude of `standardized_residuals`.
    """
    return np.asarray(np.square(standardized_residuals) * leverage / (1 - leverage))


class Quantiles:
    """Thread-safe approximate order statistics, from a histogram of leading float32 bits."""

    def __init__(self) -> None:
        self.counts = np.zeros(1 << (32 - _DROPPED_BITS), np.int64)

    def add(self, values: Array) -> None:
        codes = values.view(np.uint32) >> _DROPPED_BITS
        with _update_lock:
            np.add.at(self.counts, codes, 1)

    def get_order_statistics(self, ranks: Array) -> Array:
        """Return the values at the zero-based `ranks`. NaN sorts last."""
        codes = np.flatnonzero(self.counts).astype(np.uint32)
        bin_centres = (codes << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view(np.float32)
        order = np.argsort(bin_centres)
        cumulative_counts = np.cumsum(self.counts[codes[order]])
        return bin_centres[order][np.searchsorted(cumulative_counts, ranks, "right")]


class ResidualPlotData:
    """The histograms, quantiles and extreme rows of the four diagnostic plots."""

    def __init__(self) -> None:
        self.sums = Sums(1)
        self.residuals, self.scale, self.leverage = Histogram2D(), Histogram2D(), Histogram2D()
        self.quantiles = Quantiles()
        self.n_rows = 0  # `n_rows` includes unusable rows.
        # `largest` ranks rows by residual, `outlying` by standardized residual, and `influential`
        # by Cook's distance.
        self.largest, self.outlying, self.influential = Extremes(), Extremes(), Extremes()


class ResidualPlotReducer(SecondPassReducer[ResidualPlotData, ResidualPlotData]):
    def __init__(self, line: Line) -> None:
        require_single_line(line, "a plot")
        super().__init__(line, "a plot")

    def start(self, request: Request) -> ResidualPlotData:
        return ResidualPlotData()

    def add(self, total: ResidualPlotData, batch: Batch) -> None:
        def process_span(span_pass: kernel.SecondPass, sums: Sums, rows: range) -> None:
            out = np.empty((len(_STATISTIC_CODES), 1, len(rows)))
            kernel.write_row_statistics(span_pass, sums.values, _STATISTIC_CODES, out, 0)
            # Overflow implies that the rows differ from the fit's, which the pass reports later.
            with np.errstate(all="ignore"), contextlib.suppress(InvalidRowError):
                self._add_span(total, rows.start, *out[:, 0])

        self.process_spans(total.sums, batch, process_span)
        total.n_rows += batch.n_rows

    def _add_span(
        self,
        total: ResidualPlotData,
        first_row: int,
        fitted_values: Array,
        residual: Array,
        standardized_residuals: Array,
        leverage: Array,
    ) -> None:
        # Multiply each residual by √weight, so that all have the same variance.
        if self.line.labels.weighted:
            weighted_residual = (
                standardized_residuals * self.line.sigma * np.sqrt(np.abs(1 - leverage))
            )
            # `weighted_residual` is NaN for an exact fit.
            residual = np.where(np.isnan(weighted_residual), residual * 0, weighted_residual)
        # float32 is precise enough for plotting, and faster.
        standardized_float32 = standardized_residuals.astype(np.float32)
        total.quantiles.add(standardized_float32)
        for histogram, x, y in (
            (total.scale, fitted_values, np.sqrt(np.abs(standardized_float32))),
            (total.residuals, fitted_values, residual),
            (total.leverage, leverage, standardized_residuals),
        ):
            histogram.add([(Column(x), Column(y))], workers=1, sort_key=first_row)
        # Search a span only if its maximum score reaches the current threshold.
        if _compute_max_abs(residual) >= total.largest.score_threshold:
            total.largest.add(first_row, np.abs(residual), fitted_values, residual)
        max_standardized = _compute_max_abs(standardized_residuals)
        if max_standardized >= total.outlying.score_threshold:
            total.outlying.add(
                first_row, np.abs(standardized_residuals), fitted_values, standardized_residuals
            )
        max_influence = _compute_influence_score(
            max_standardized, np.minimum(_compute_max_abs(leverage), 1)
        )
        if max_influence >= total.influential.score_threshold:
            scores = _compute_influence_score(standardized_residuals, leverage)
            total.influential.add(first_row, scores, leverage, standardized_residuals)

    def finalize(self, total: ResidualPlotData) -> ResidualPlotData:
        return total

    @staticmethod
    def merge(results: Sequence[ResidualPlotData]) -> ResidualPlotData:
        total = ResidualPlotData()
        for part in results:
            total.sums.append(part.sums)
            total.quantiles.counts += part.quantiles.counts
            for name in ("largest", "outlying", "influential"):
                getattr(total, name).merge_rows(getattr(part, name).rows, total.n_rows)
            total.n_rows += part.n_rows
        for name in ("residuals", "scale", "leverage"):
            setattr(
                total, name, Histogram2D.from_histograms([getattr(part, name) for part in results])
            )
        return total

    def validate_result(self, result: ResidualPlotData) -> None:
        second_pass.check_identity_sums(self.line, result.sums.values)


def has_ordered_key_type(line: Line) -> bool:
    """Return whether any key of `line` is an ordered categorical."""
    key_types = line.labels.key_types
    return any(
        name in key_types and find_level_indexes(key, key_types[name].levels) is not None
        for name, key in (line.keys or {}).items()
    )


class WindowCoordinates(NamedTuple):
    """The time and the group of each window of a rolling fit."""

    times: Array | None  # The values are numbers, dates or durations.
    groups: Codes | None
    keys: dict[str, Array]


class WindowCoordinateReducer(Reducer[list[Batch], WindowCoordinates]):
    """Collect the `times` and `by` columns of in-memory arrays."""

    name = "a plot of slopes"
    needs_order = True

    def start(self, request: Request) -> list[Batch]:
        return []

    def add(self, total: list[Batch], batch: Batch) -> None:
        total.append(batch)

    def finalize(self, total: list[Batch]) -> WindowCoordinates:
        combined_batch = total[0]._replace(
            chunks=[chunk for batch in total for chunk in batch.chunks]
        )
        columns = [
            chunk.other_columns["times"] for chunk in combined_batch.chunks if chunk.other_columns
        ]
        parts = [
            column.to_doubles() if column.time is None else column.to_times() for column in columns
        ]
        times = np.concatenate(parts) if parts else None
        if not combined_batch.key_names:
            return WindowCoordinates(times, None, {})
        codes, keys = combined_batch.factorize_keys()
        return WindowCoordinates(
            times, codes, {name: to_public_array(key) for name, key in keys.items()}
        )


class InvalidRowError(ValueError):
    """A row has an infinite value or a negative weight. The caller identifies the column."""


class Density(NamedTuple):
    counts: Array  # The shape is (y cells, x cells).
    x_edges: Floats
    y_edges: Floats

    @property
    def x(self) -> Floats:
        """The x coordinate of each cell's centre."""
        return (self.x_edges[:-1] + self.x_edges[1:]) / 2

    @property
    def y(self) -> Floats:
        return (self.y_edges[:-1] + self.y_edges[1:]) / 2


def _compute_cell_index(value: float, level: int) -> int:
    return math.floor(value * 2.0**level)


def _find_finest_level(low: float, high: float, max_cells: int) -> int:
    """Return the maximum level at which [low, high] spans at most `max_cells` cells.

    The level is also capped so that cell indexes stay within the kernel's integer range.
    """
    level = 49 - math.frexp(max(-low, high, _MIN_MAGNITUDE))[1]
    while _compute_cell_index(high, level) - _compute_cell_index(low, level) >= max_cells:
        level -= 1
    return level


class _Grid:
    """One thread's counts. Cells are 2**-level wide, and are merged as the data's range grows."""

    def __init__(self) -> None:
        self.n = 0
        # The rows are the (min, max) of x and of y.
        self.bounds = np.array([[np.inf, -np.inf]] * 2)
        self._levels = [_find_finest_level(0, 0, _MAX_CELLS)] * 2
        self._flat_counts = np.zeros(math.prod(kernel.GRID_SHAPE), np.int64)

    @property
    def counts(self) -> Array:
        return self._flat_counts.reshape(kernel.GRID_SHAPE)[:, :_MAX_CELLS]

    def add(self, rows: kernel.Rows, start: int, stop: int, x_factor: float) -> None:
        while start < stop:
            x_scale, y_scale = (2.0**level for level in self._levels)
            required_bounds = self.bounds.flatten()
            start, added_count = kernel.count_cells(
                rows,
                start,
                stop,
                x_factor,
                x_scale,
                y_scale,
                self.bounds.ravel(),
                required_bounds,
                self._flat_counts,
            )
            self.n += added_count
            if start < stop:
                self.expand_bounds(required_bounds.reshape(2, 2))

    def _get_cell_indexes(self, axis: int) -> Array:
        low, high = (
            _compute_cell_index(end, self._levels[axis]) for end in self.bounds[axis].tolist()
        )
        return np.arange(low, high + 1)

    def expand_bounds(self, bounds: Floats, max_cells: int = _MAX_CELLS) -> None:
        """Merge cells to cover `bounds`, of shape (2, 2), which include `self.bounds`."""
        if not np.isfinite(bounds).all():
            raise InvalidRowError("x and y must be finite to be plotted; got an infinite value")
        for axis, (low, high) in enumerate(bounds.tolist()):
            level = _find_finest_level(low, high, max_cells)
            if self.n and level < self._levels[axis]:
                counts = self.counts if axis else self.counts.T
                cells = self._get_cell_indexes(axis)
                merged_cells = cells >> min(self._levels[axis] - level, 63)
                merged_cells, starts = np.unique(merged_cells, return_index=True)
                sums = np.add.reduceat(counts[cells % _MAX_CELLS], starts)
                counts[:] = 0
                counts[merged_cells % _MAX_CELLS] = sums
            self._levels[axis] = level
        self.bounds = bounds.copy()

    def to_density(self) -> Density:
        x_cells, y_cells = self._get_cell_indexes(0), self._get_cell_indexes(1)
        x_edges, y_edges = (
            np.append(cells, cells[-1] + 1) / 2.0**level
            for cells, level in zip((x_cells, y_cells), self._levels, strict=True)
        )
        return Density(self.counts[y_cells % _MAX_CELLS][:, x_cells % _MAX_CELLS], x_edges, y_edges)


class Histogram2D:
    """A 2-D histogram of the usable rows, which also stores them if there are at most MAX_POINTS.

    `add` is thread-safe. The counts do not depend on the thread count or the row order.
    """

    def __init__(self) -> None:
        self._grids: list[_Grid] = []
        self._idle_grids: list[_Grid] = []
        self._points: list[tuple[int, Floats]] = []  # Each entry is (sort key, points).

    @classmethod
    def from_histograms(cls, histograms: Sequence[Histogram2D]) -> Histogram2D:
        """Merge `histograms` in order, without modifying them."""
        total = cls()
        total._grids = [
            copy.deepcopy(grid) for histogram in histograms for grid in histogram._grids if grid.n
        ]
        if total._grids:
            total._grids = [total._merge_grids()]
        if total.n <= MAX_POINTS:
            point_arrays = (histogram.get_points() for histogram in histograms if histogram.n)
            total._points = [(0, points) for points in point_arrays if points is not None]
        return total

    @property
    def n(self) -> int:
        return sum(grid.n for grid in self._grids)

    @property
    def bounds(self) -> Floats:
        """The (min, max) of x and of y, of shape (2, 2)."""
        grid_bounds = np.array([grid.bounds for grid in self._grids])
        return np.stack([grid_bounds[..., 0].min(axis=0), grid_bounds[..., 1].max(axis=0)], axis=1)

    def add(
        self,
        chunks: Sequence[Sequence[Column]],
        x_factor: float = 1,
        workers: int | None = None,
        sort_key: int = 0,
    ) -> None:
        """Add (x, y[, weights]) chunks, scaling x by `x_factor`. `sort_key` orders the points."""
        cost = sum(columns[0].n_rows for columns in chunks) * parallel.PLOTTED_ROW_COST
        thread_count = parallel.count_threads(workers, cost)
        tasks = [
            (kernel.Rows(*columns), *span)
            for columns in chunks
            for span in parallel.partition_work(
                columns[0].n_rows, parallel.PLOTTED_ROW_COST, thread_count
            )
        ]
        added_counts = parallel.run_tasks(
            lambda task: self._count_rows(*task, x_factor), tasks, thread_count
        )
        if any(added_counts) and self.n <= MAX_POINTS:
            for columns in chunks:
                self._store_points(columns, x_factor, sort_key)

    def _count_rows(self, rows: kernel.Rows, start: int, stop: int, x_factor: float) -> int:
        """Add rows to a grid that no other thread is using. Return the number of usable rows."""
        try:
            grid = self._idle_grids.pop()
        except IndexError:
            self._grids.append(grid := _Grid())
        previous_count = grid.n
        try:
            grid.add(rows, start, stop, x_factor)
            return grid.n - previous_count
        finally:
            self._idle_grids.append(grid)

    def _store_points(self, columns: Sequence[Column], x_factor: float, sort_key: int) -> None:
        self._points += [(sort_key, points) for points in _iter_usable_points(columns, x_factor)]

    def get_points(self) -> Floats | None:
        """Return x, y and the weights, of shape (3, n), or None if n exceeds MAX_POINTS."""
        if self.n > MAX_POINTS:
            return None
        parts = sorted(self._points, key=lambda part: part[0])
        return np.concatenate([points for _, points in parts], axis=1)

    def _merge_grids(self) -> _Grid:
        bounds, total = self.bounds, _Grid()
        for grid in (total, *self._grids):
            grid.expand_bounds(bounds)
        total.counts[:] = sum(grid.counts for grid in self._grids)
        total.n = self.n
        return total

    def compute_density(self, superset: Histogram2D | None = None) -> Density:
        """Return the counts, on the grid of `superset` if that histogram includes these rows."""
        total, reference = self._merge_grids(), superset or self
        # With fewer rows, use larger cells, so that the counts are not nearly all 0 or 1.
        total.expand_bounds(
            reference.bounds, min(max(math.isqrt(reference.n), _MIN_CELLS), _MAX_CELLS)
        )
        return total.to_density()

    def compute_means_by_x(self) -> tuple[Floats, Floats, Array]:
        """Return x values, the mean of y at each, and the row count of each mean."""
        if (points := self.get_points()) is not None:
            return points[0], points[1], np.ones(self.n)
        density = self.compute_density()
        row_counts = density.counts.sum(axis=0)
        y_sums = np.sum(density.y[:, None] * density.counts, axis=0)
        return (
            density.x[row_counts > 0],
            y_sums[row_counts > 0] / row_counts[row_counts > 0],
            row_counts[row_counts > 0],
        )


def _iter_usable_points(columns: Sequence[Column], x_factor: float) -> Iterator[Floats]:
    """Yield the x, y and weights of each span's usable rows, of shape (3, rows)."""
    for span in parallel.split_range(columns[0].n_rows, _COPY_SPAN_ROWS):
        points = np.ones((3, span[1] - span[0]))
        for values, column in zip(points, columns, strict=False):
            kernel.read_doubles(column.slice_rows(*span), values)
        is_usable = ~np.isnan(points).any(axis=0) & (points[2] > 0)
        points = points if is_usable.all() else points[:, is_usable]
        points[0] *= x_factor
        yield points
