"""Rolling and expanding windows: the row scanner, and the model that reads its results.

States are computed only on demand: each takes at least 80 bytes, so writing and reading them takes
longer than scanning the rows.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._data.batches import Batch
from slrfast._data.convert import Duration
from slrfast._data.request import Request
from slrfast._engine.run import INVALID_VALUE_FLAGS, check_states, find_invalid_value
from slrfast._engine.states import build_labels
from slrfast._inference import formulas
from slrfast._inference.model import Line, cached_readonly, count_coefficients
from slrfast._state.state import State
from slrfast._util import parallel
from slrfast._util.time_units import get_tick_ratio
from slrfast._util.types import Array, Count, Floats, Shape, Statistic
from slrfast._window.window_rows import (
    allocate_aligned_array,
    copy_columns,
    copy_panel,
    find_bounds,
    is_interleaved,
    is_panel,
    read_all_rows,
)

_WINDOWS_PER_TASK = 1 << 18  # A task has at most about this many windows.
# With fewer windows, a scan takes little longer than the overhead of a parallel call.
_MIN_PARALLEL_WINDOWS = 1 << 13
_EXTREME_VALUE_FLAGS = kernel.TOO_LARGE | kernel.TOO_SMALL

LINE_STATISTICS = kernel.WINDOW_SLOPE, kernel.WINDOW_INTERCEPT, kernel.WINDOW_SLOPE_STDERR
_WINDOW_STATISTICS = {
    kernel.SLOPE: kernel.WINDOW_SLOPE,
    kernel.INTERCEPT: kernel.WINDOW_INTERCEPT,
    kernel.SLOPE_STDERR: kernel.WINDOW_SLOPE_STDERR,
    kernel.ROWS_USED: kernel.WINDOW_N,
    kernel.SS_RESIDUAL: kernel.WINDOW_SS_RESIDUAL,
    kernel.SS_REGRESSION: kernel.WINDOW_SS_REGRESSION,
}
# _STATE_STATISTIC_NAMES require the full states. _LAST_STAGE_NAMES require the last stage in
# `WindowLine._stages`.
_STATE_STATISTIC_NAMES = frozenset({"n_missing", "loglik", "aic", "bic"})
_LAST_STAGE_NAMES = frozenset(
    {
        *("intercept_stderr", "intercept_t", "intercept_p", "intercept_low", "intercept_high"),
        *("sigma", "r", "r2", "adj_r2", "ss_regression", "ss_residual", "ss_total"),
    }
)


def scan_window_blocks(windows: Any, output: Any, n_windows: int, workers: int | None) -> None:
    """Scan `n_windows` windows into `output`, in parallel.

    The block count per task is a multiple of the SIMD lane count, so results are bit-identical for
    any thread count.
    """
    if n_windows < _MIN_PARALLEL_WINDOWS:
        windows.scan_blocks(output, 0, windows.n_blocks)
        return
    lanes = kernel.TILE_SERIES
    threads = parallel.count_threads(workers, n_windows * parallel.WINDOW_COST)
    blocks_per_task = min(_WINDOWS_PER_TASK, n_windows // threads) * windows.n_blocks // n_windows
    tasks = parallel.split_range(windows.n_blocks, (blocks_per_task // lanes + 1) * lanes)
    parallel.run_tasks(lambda task: windows.scan_blocks(output, *task), tasks, threads)


class Scanner:
    """A scanner of one window per row. The constructor copies and validates the rows."""

    _kernel: Any  # This attribute is unset if there are no windows.
    _n_fields: int  # Each state has this many fields.
    row_groups: Array | None = None  # This array holds each row's group code, if by= is given.

    def __init__(self, batch: Batch) -> None:
        (chunk,) = batch.chunks
        self.labels = build_labels(batch)
        # Series names apply only to the last axis, which here is the row axis.
        if batch.axis == len(chunk.shape):
            self.labels = self.labels._replace(series=None)
        self.shape = (*chunk.shape[: batch.axis], chunk.n_rows, *chunk.shape[batch.axis :])
        self._n_rows, self._axis = chunk.n_rows, batch.axis
        self._time_ratio = get_tick_ratio(batch.x.time, batch.request.time_unit)
        self._n_windows, self._workers = math.prod(self.shape), batch.request.workers
        self._interleaved = False  # If True, the series of a row are adjacent in memory.
        # _layout is the shape of one field, in memory order.
        self._layout = (*chunk.shape, chunk.n_rows)
        # _window_ends has the sorted position of each row's window, or is None if no row moves.
        self._window_ends: Array | None = None
        self._has_extreme_values = self._has_missing = False
        # _window_size is the row count of a full window, or None if that count varies.
        self._window_size: int | None = None

    def _copy_rows(
        self,
        batch: Batch,
        sorted_indices: Array | None,
        allow_interleaved: bool,
        allow_tiles: bool = False,
    ) -> list[Column]:
        """Validate the rows, and return copies of the columns ordered by `sorted_indices`."""
        columns = batch.chunks[0].columns
        is_tiled = allow_tiles and sorted_indices is None and is_panel(columns)
        if is_tiled or (allow_interleaved and is_interleaved(columns[1])):
            self._interleaved, self._layout = True, (self._n_rows, *self._layout[:-1])
        if is_tiled:
            copies, flags = copy_panel(columns, self._workers)
        else:
            copies, flags = copy_columns(columns, sorted_indices, self._interleaved, self._workers)
        self._has_missing = bool(flags & kernel.HAS_MISSING)
        is_in_range = not flags & kernel.OUT_OF_RANGE
        missing_flag = (
            kernel.MISSING if self._has_missing and batch.request.nan_policy == "raise" else 0
        )
        if (missing_flag or not is_in_range) and (
            error := find_invalid_value(batch, INVALID_VALUE_FLAGS | missing_flag)
        ):
            raise error
        self._has_extreme_values = (
            not is_in_range and find_invalid_value(batch, _EXTREME_VALUE_FLAGS) is not None
        )
        return copies

    def _check_extreme_values(self, batch: Batch) -> None:
        """Validate every window's state if any value is TOO_LARGE or TOO_SMALL."""
        if self._has_extreme_values:
            check_states(self._scan_state_values((1, 1)), batch)

    @property
    def has_fast_slope_scan(self) -> bool:
        """Whether the slope has a dedicated scan, which is faster than a full scan."""
        is_unweighted_and_unscaled = (
            not self.labels.weighted and self._time_ratio[0] == self._time_ratio[1]
        )
        has_long_windows = (self._window_size or 0) >= kernel.INTERLEAVED_WINDOW_SIZES.start
        return (
            is_unweighted_and_unscaled
            and has_long_windows
            and self._n_windows >= _MIN_PARALLEL_WINDOWS
        )

    @property
    def has_known_counts(self) -> bool:
        return self._window_size is not None and not self._has_missing and not self.labels.weighted

    def compute_row_counts(self) -> Array:
        """Return the row count of each window. `has_known_counts` must be true."""
        assert self._window_size is not None
        counts = np.full_like(
            self._to_input_axes(np.empty(self._layout)), self._window_size, np.int64
        )
        np.moveaxis(counts, self._axis, -1)[..., : self._window_size] = np.arange(
            1, self._window_size + 1
        )
        return counts

    def scan_statistics(
        self, requested: Sequence[int], n_coefficients: int, min_rows: int
    ) -> dict[int, Floats]:
        """Scan for the `requested` statistics, given as the kernel's WINDOW_ constants."""
        fields = self._allocate_fields(requested)
        self._scan_into_fields(
            fields, self._make_output(fields, self._time_ratio, n_coefficients, min_rows)
        )
        return {statistic: self._to_input_axes(fields[statistic]) for statistic in requested}

    def scan_state(self) -> State:
        values = self._scan_state_values(self._time_ratio)
        self._set_times(values)
        return State(self._to_input_axes(values), self.labels)

    def _set_times(self, values: Floats) -> None:
        """Write the time fields of `values`. Only time-discounted states have them."""

    def _allocate_fields(self, statistics: Sequence[int]) -> list[Any]:
        return [
            allocate_aligned_array(self._layout) if k in statistics else None
            for k in range(max(statistics) + 1)
        ]

    def _scan_state_values(self, time_ratio: tuple[int, int]) -> Floats:
        values = allocate_aligned_array((self._n_fields, *self._layout), np.zeros)
        fields = list(values[: kernel.DISCOUNTED_FIELDS])
        self._scan_into_fields(fields, self._make_output(fields, time_ratio))
        return values

    def _to_input_axes(self, fields: Floats) -> Floats:
        """Return a view of one or more fields with the axis order of the input."""
        n_axes = len(self.shape)
        source_axis, target_axis = -n_axes if self._interleaved else -1, self._axis - n_axes
        return (
            fields if source_axis == target_axis else np.moveaxis(fields, source_axis, target_axis)
        )

    def _make_output(
        self, fields: list[Any], time_ratio: tuple[int, int], *model_options: int
    ) -> Any:
        if not self._n_windows:
            return None
        strides = (1, self._n_windows // self._n_rows) if self._interleaved else (self._n_rows, 1)
        return kernel.WindowOutput(fields, strides, time_ratio, *model_options)

    def _scan_into_fields(self, fields: list[Any], output: Any) -> None:
        if not self._n_windows:
            return
        scan_window_blocks(self._kernel, output, self._n_windows, self._workers)
        self._restore_order([values for values in fields if values is not None])

    def _restore_order(self, fields: list[Floats]) -> None:
        """Permute `fields` in place from sorted order to input row order."""
        if (ends := self._window_ends) is None:
            return
        axis = 0 if self._interleaved else -1

        def permute_field(values: Floats) -> None:
            # mode="clip" skips the bounds check.
            values[...] = values.take(ends, axis, mode="clip")

        parallel.run_tasks(
            permute_field, fields, parallel.count_threads(self._workers, 4 * self._n_windows)
        )


class RollingScanner(Scanner):
    """The scanner for rolling and expanding windows."""

    def __init__(self, request: Request, window: int | Duration | None, min_rows: int) -> None:
        if "times" in request.columns and not isinstance(window, Duration):
            raise ValueError(f"times requires window to be a duration; got window={window!r}")
        batch, key_columns = read_all_rows(request, "rolling")
        super().__init__(batch)
        self._n_fields = kernel.SHORT_FIELDS[self.labels.weighted]
        if not self._n_windows:
            return
        size, starts, sorted_indices, self._window_ends, self.row_groups = find_bounds(
            batch, key_columns, window
        )
        self._window_size = size if starts is None else None
        # The kernel reads short windows and tree leaves one series at a time, so those are not
        # interleaved.
        can_interleave = size in kernel.INTERLEAVED_WINDOW_SIZES
        columns = self._copy_rows(batch, sorted_indices, can_interleave, can_interleave)
        self._kernel = kernel.RollingWindows(kernel.Rows(*columns), size, starts, min_rows)
        if self._kernel.n_leaves:
            parallel.run_over_ranges(
                self._kernel.fill_leaves,
                self._kernel.n_leaves,
                parallel.WINDOW_LEAF_COST,
                self._workers,
            )
            self._kernel.build_tree()
        self._check_extreme_values(batch)


class WindowLine(Line):
    """A model that scans the rows on first access to a statistic, and rescans for full states.

    The first scan writes the first stage in `_stages` that contains the statistic: the slope, the
    coefficients with the slope's standard error, or all statistics. Writing one statistic costs a
    third of a scan. If the slope has a fast scan, each later stage is another scan, which is faster
    than writing the states.
    """

    _stages = (
        (kernel.WINDOW_SLOPE,),
        (*LINE_STATISTICS, kernel.WINDOW_N),
        range(kernel.WINDOW_SIGMA),
    )

    def __init__(self, scanner: Scanner, intercept: bool, min_rows: int) -> None:
        self.coefficients, self.min_rows = count_coefficients(intercept), min_rows
        self.labels, self.robust = scanner.labels, None
        self._scanner = scanner
        self._statistics: dict[int, Floats] = {}
        self._state: State | None = None
        self._lock = threading.Lock()

    @cached_readonly
    def state(self) -> State:
        with self._lock:
            if self._state is None:
                self._state = self._scanner.scan_state()
            return self._state

    @property
    def shape(self) -> Shape:
        return self._scanner.shape

    @property
    def keys(self) -> None:
        return None  # Windows are indexed by row, not by group key.

    def _ensure_statistic(self, statistic: int) -> bool:
        """Scan for `statistic` if needed. Return False if it must be read from the full states."""
        with self._lock:
            if statistic not in self._statistics and self._state is None:
                self._statistics |= self._scan_for_statistic(statistic)
            return statistic in self._statistics

    def _scan_for_statistic(self, statistic: int) -> dict[int, Floats]:
        scanner = self._scanner
        has_fast_path = self.has_intercept and scanner.has_fast_slope_scan
        if self._statistics and not has_fast_path:
            return {}
        stages = self._stages[not has_fast_path :]
        index = next(index for index, stage in enumerate(stages) if statistic in stage)
        known_statistics = {*self._statistics, *[kernel.WINDOW_N] * scanner.has_known_counts}
        if self._statistics:  # A rescan omits the earlier stages, which have separate scans.
            known_statistics.update(*stages[:index])
        requested = [candidate for candidate in stages[index] if candidate not in known_statistics]
        return scanner.scan_statistics(requested, self.coefficients, self.min_rows)

    def read_statistic(self, statistic: int) -> Statistic:
        if statistic in _WINDOW_STATISTICS and self._ensure_statistic(
            _WINDOW_STATISTICS[statistic]
        ):
            return self._statistics[_WINDOW_STATISTICS[statistic]]
        if statistic == kernel.SIGMA:
            return formulas.compute_root_mean_square(self.ss_residual, self.df_resid)
        return super().read_statistic(statistic)

    def compute_statistics(self, names: Sequence[str], level: float) -> dict[str, Array]:
        """Return the statistics `names`, after one scan for the last stage that they require.

        If `names` is only "slope", the result is not cached.
        """
        if list(names) == ["slope"] and not self._statistics and self._state is None:
            requested = [kernel.WINDOW_SLOPE]
            scanned = self._scanner.scan_statistics(requested, self.coefficients, self.min_rows)
            return {"slope": scanned[kernel.WINDOW_SLOPE]}
        if not _STATE_STATISTIC_NAMES.isdisjoint(names):
            _ = self.state
        elif not _LAST_STAGE_NAMES.isdisjoint(names):
            self._ensure_statistic(kernel.WINDOW_SS_RESIDUAL)
        return super().compute_statistics(names, level)

    @cached_readonly
    def n(self) -> Count:
        if self._scanner.has_known_counts:
            return self._scanner.compute_row_counts()
        return cast(Floats, self.read_statistic(kernel.ROWS_USED)).astype(np.int64)

    @cached_readonly
    def intercept_stderr(self) -> Statistic:
        if self._ensure_statistic(kernel.WINDOW_INTERCEPT_STDERR):
            return self._statistics[kernel.WINDOW_INTERCEPT_STDERR]
        return super().intercept_stderr
