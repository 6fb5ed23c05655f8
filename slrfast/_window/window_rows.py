"""The rows of windows: their concatenation, copies and bounds, and the last window of each fit."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import (
    ArrayChunk,
    CategoricalChunk,
    Column,
    TextChunk,
    concatenate_columns,
    reject_infinite_times,
)
from slrfast._columns.key_encoder import factorize_keys
from slrfast._columns.keys import count_groups
from slrfast._data.batches import Batch, Chunk, split_into_spans, to_dense_batch, view_arrays
from slrfast._data.convert import Duration, to_duration
from slrfast._data.request import Request
from slrfast._engine.run import Reducer, check_states, run
from slrfast._engine.states import reduce_batch
from slrfast._state import decay
from slrfast._state.accumulator import Accumulator
from slrfast._state.state import State, make_empty_state
from slrfast._state.windows import ROW_FIELDS, Window, WindowRows, make_empty_rows
from slrfast._util import parallel
from slrfast._util.time_units import get_tick_ratio
from slrfast._util.types import Array, Floats, Shape

_MAX_SERIAL_VALUES = 1 << 15
_VALUES_PER_COPY_TASK = 1 << 19
_MIN_PANEL_SERIES = 48  # With fewer series, over a quarter of the SIMD lanes could be padding.
_MAX_KEYED_ROWS = 2**31 - 1

# The tuple holds a single-chunk batch, and the array chunks of each key column.
type CollectedRows = tuple[Batch, list[tuple[ArrayChunk, ...]]]


class _BatchCollector(Reducer[list[Batch], list[Batch]]):
    needs_order = detects_missing = True

    def __init__(self, name: str) -> None:
        self.name = name

    def start(self, request: Request) -> list[Batch]:
        return []

    def add(self, total: list[Batch], batch: Batch) -> None:
        if not batch.request.source.owns_buffers:
            batch = batch._replace(chunks=list(map(_copy_chunk, batch.chunks)))
        total.append(batch)

    def finalize(self, total: list[Batch]) -> list[Batch]:
        return total


def read_all_rows(request: Request, name: str) -> CollectedRows:
    """Read `request` into one chunk. `name` is the public call, for error messages."""
    if (views := view_arrays(request)) and (batch := to_dense_batch(views, request)):
        return batch, []
    batches = run(_BatchCollector(name), request)
    if not batches:
        return read_all_rows(Request({"x": [], "y": []}, time_unit=request.time_unit), name)
    chunks = [chunk for batch in batches for chunk in batch.chunks if chunk.n_rows]
    chunks = chunks or batches[0].chunks[:1]
    keys = list(zip(*(chunk.keys for chunk in chunks), strict=True))
    return concatenate_chunks(batches[-1]._replace(chunks=chunks)), keys


def concatenate_chunks(batch: Batch) -> Batch:
    """Return `batch` with its chunks concatenated into one. Concatenation drops the key columns."""
    chunks = batch.chunks
    if len(chunks) == 1:
        return batch
    columns = tuple(map(_concatenate_rows, zip(*(chunk.columns for chunk in chunks), strict=True)))
    other_columns = {
        role: _concatenate_rows([chunk.other_columns[role] for chunk in chunks])
        for role in chunks[0].other_columns
    }
    return batch._replace(chunks=[Chunk(columns, chunks[0].first_row, (), other_columns)])


def _copy_chunk(chunk: Chunk) -> Chunk:
    other_columns = {role: _copy_column(column) for role, column in chunk.other_columns.items()}
    columns, keys = map(_copy_column, chunk.columns), map(_copy_key, chunk.keys)
    return Chunk(tuple(columns), chunk.first_row, tuple(keys), other_columns)


def _copy_column(column: Column) -> Column:
    return column.convert_to_mask().map_arrays(np.array)


def _copy_key(key: ArrayChunk) -> ArrayChunk:
    if isinstance(key, CategoricalChunk):
        return CategoricalChunk(_copy_column(key.codes), _copy_key(key.categories))
    if isinstance(key, TextChunk):
        buffers = [buffer.copy() for buffer in key.buffers]
        validity = None if key.validity is None else key.validity.copy()
        return TextChunk(key.positions.copy(), buffers, validity, key.first_bit)
    return _copy_column(key)


def _concatenate_rows(parts: Sequence[Column]) -> Column:
    """Concatenate `parts` along the row axis, for any series shape."""
    shape = parts[0].values.shape[:-1]
    if any(part.values.shape[:-1] != shape for part in parts):
        shapes = list(dict.fromkeys(part.values.shape[:-1] for part in parts))
        raise ValueError(f"all chunks must have the same series shape; got {shapes}")
    if not shape:
        return concatenate_columns(parts)
    broadcast_parts = [part.convert_to_mask().broadcast(part.values.shape) for part in parts]
    rows_first = [
        part.map_arrays(lambda array: np.moveaxis(array, -1, 0)).flatten()
        for part in broadcast_parts
    ]
    return concatenate_columns(rows_first).map_arrays(
        lambda array: np.moveaxis(array.reshape(-1, *shape), 0, -1)
    )


def allocate_aligned_array(shape: Shape, allocate: Callable[[Any], Floats] = np.empty) -> Floats:
    """Allocate a float64 array, 64-byte aligned if large, so no SIMD store spans cache lines."""
    size = math.prod(shape)
    if size < _MAX_SERIAL_VALUES:
        return allocate(shape)
    memory = allocate(size + 7)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + size].reshape(shape)


def is_interleaved(column: Column) -> bool:
    """Return whether `column` has many unmasked float64 series, with rows as the slowest axis."""
    values = column.values
    if values.dtype != np.float64 or column.mask is not None or values.ndim < 2:
        return False
    has_many_series = values[..., 0].size >= kernel.TILE_SERIES
    return has_many_series and abs(values.strides[-1]) >= max(map(abs, values.strides))


def is_panel(columns: Sequence[Column]) -> bool:
    """Return whether y has many dense float64 series, which share the other columns."""
    x, y, *weights = columns
    return (
        y.values.ndim == 2
        and len(y.values) >= _MIN_PANEL_SERIES
        and _is_dense(y)
        and y.values.itemsize in y.values.strides
        and all(len(column.collapse_broadcast_axes().values) == 1 for column in (x, *weights))
    )


def _is_dense(column: Column) -> bool:
    values = column.values
    is_unmasked = column.mask is None and column.validity is None
    return (
        values.dtype == np.float64 and values.flags.aligned and is_unmasked and column.divisor == 1
    )


def copy_panel(columns: Sequence[Column], workers: int | None) -> tuple[list[Column], int]:
    """Copy the columns of a panel as `copy_columns` does, with y in the kernel's tiles.

    The copies have shape (tiles, TILE_SERIES, rows).
    """
    y = columns[1]
    n_series, n_rows = y.values.shape
    tiles = allocate_aligned_array((-(-n_series // kernel.TILE_SERIES), n_rows, kernel.TILE_SERIES))
    tiled_y = y._replace(values=tiles.transpose(0, 2, 1))
    first_series = [column.map_arrays(operator.itemgetter(0)) for column in columns]
    copies, flags = copy_columns(first_series, None, False, workers)
    copies = [copy.broadcast(tiled_y.values.shape) for copy in copies]
    copies[1] = tiled_y
    task_flags = parallel.run_over_ranges(
        partial(kernel.copy_to_tiles, y.values, tiles),
        n_rows,
        n_series * parallel.COPIED_ROW_COST,
        workers,
    )
    return copies, reduce(operator.or_, task_flags, flags)


def copy_columns(
    columns: Sequence[Column], sorted_indices: Array | None, interleaved: bool, workers: int | None
) -> tuple[list[Column], int]:
    """Copy each row to its position in `sorted_indices`, flattening the series to at most one axis.

    A broadcast column stays broadcast. Return the copies and the kernel flags: HAS_MISSING, and
    OUT_OF_RANGE if any value may be invalid.
    """
    if (
        sorted_indices is None
        and columns[0].values.ndim == 1
        and columns[0].n_rows < _MAX_SERIAL_VALUES
    ):
        copies, flags = list(map(_copy_column, columns)), 0
        for column_index, copy in enumerate(copies):
            flags |= kernel.collect_column_flags(copy, column_index < 2)
        return copies, flags
    shape = columns[0].values[..., 0].size, columns[0].n_rows
    copies, tasks = [], []
    for column_index, source in enumerate(columns):
        column = source.convert_to_mask()
        arrays = [array for array in (column.values, column.mask) if array is not None]
        if not any(any(array.strides[:-1]) for array in arrays):
            column = column.map_arrays(lambda array: array[(slice(1),) * (array.ndim - 1)])
        if interleaved:
            column = column.map_arrays(lambda array: np.moveaxis(array, -1, 0))
        copy = column.map_arrays(lambda array: np.empty(array.shape, array.dtype))
        target_index = (
            ...
            if sorted_indices is None
            else sorted_indices
            if interleaved
            else (..., sorted_indices)
        )
        tasks += _make_copy_tasks(column, copy, target_index, allow_negative=column_index < 2)
        if interleaved:
            copy = copy.map_arrays(lambda array: array.reshape(shape[1], -1).T)
        else:
            copy = copy.map_arrays(lambda array: array.reshape(-1, shape[1]))
        copies.append(copy.broadcast(shape))
    threads = parallel.count_threads(workers, math.prod(shape) * parallel.COPIED_ROW_COST)
    return copies, reduce(operator.or_, parallel.run_tasks(lambda task: task(), tasks, threads))


def _make_copy_tasks(
    source: Column, target: Column, target_index: Any, allow_negative: bool
) -> list[Callable[[], int]]:
    """Return tasks that fill `target[target_index]` and return the kernel flags of the values."""
    values = source.values
    if _is_dense(source) and target_index is ... and values.flags.c_contiguous:
        arguments = values.reshape(-1), target.values.reshape(-1), allow_negative
        ranges = parallel.split_range(values.size, _VALUES_PER_COPY_TASK)
        return [partial(kernel.copy_and_assess, *arguments, *bounds) for bounds in ranges]

    def copy_values() -> int:
        target.values[target_index] = values
        if target.mask is not None:
            target.mask[target_index] = source.mask
        return kernel.collect_column_flags(target.flatten(), allow_negative)

    return [copy_values]


class WindowBounds(NamedTuple):
    """The row range of each window. Positions refer to the rows after sorting by group."""

    size: int  # The longest window has this many rows.
    # The window that ends at position p starts at starts[p]. If `starts` is None, the start is
    # derived from `size`.
    starts: Array | None = None
    # Row i is at position sorted_indices[i]. None means that there are no groups.
    sorted_indices: Array | None = None
    # The window of row i ends at position ends[i]. None means that it ends at position i.
    ends: Array | None = None
    row_groups: Array | None = None  # row_groups[i] is the group code of row i.


def parse_window(window: Any) -> int | Duration | None:
    """Return a row count, a duration, or None for an expanding window."""
    if window is None:
        return None
    if hasattr(window, "__index__") and not isinstance(window, bool | np.timedelta64):
        if operator.index(window) < 1:
            raise ValueError(f"window must be at least 1 row, not {window}")
        return operator.index(window)
    if (duration := to_duration(window, "window")) is None:
        raise TypeError(f"window must be an integer row count, a duration or None, not {window!r}")
    return duration


def parse_min_periods(min_periods: Any, window: int | Duration | None = None) -> int:
    """Return the minimum usable rows per fit. The default is an integer `window`, otherwise 2."""
    n_rows = window if isinstance(window, int) else None
    if min_periods is None:
        min_periods = n_rows or 2
    elif not hasattr(min_periods, "__index__"):
        raise TypeError(f"min_periods must be an integer, not {type(min_periods).__name__}")
    elif not 0 <= min_periods <= (n_rows or min_periods):
        limits = f"between 0 and the window size {n_rows}" if n_rows else "at least 0"
        raise ValueError(f"min_periods must be {limits}, not {min_periods}")
    return min(max(1, operator.index(min_periods)), sys.maxsize)


def find_bounds(
    batch: Batch, key_columns: list[Any], window: int | Duration | None
) -> WindowBounds:
    """Return the window bounds for `batch`, which must have one chunk and at least one row."""
    (chunk,) = batch.chunks
    if not key_columns and not isinstance(window, Duration):
        return WindowBounds(min(window or chunk.n_rows, chunk.n_rows))
    sorted_indices, group_offsets, codes = sort_by_group(batch, key_columns)
    if isinstance(window, Duration):
        starts, ends = _find_time_windows(
            read_times(batch, "window"), window, sorted_indices, group_offsets
        )
        positions = np.arange(len(starts))
        size = int((positions - starts).max()) + 1
        if np.array_equal(ends, positions):
            return WindowBounds(size, starts, sorted_indices, sorted_indices, codes)
        # Rows with equal times all use the window that ends at the last of them.
        return WindowBounds(
            size,
            starts,
            sorted_indices,
            ends if sorted_indices is None else ends[sorted_indices],
            codes,
        )
    size = int(np.diff(group_offsets).max())
    size = min(window or size, size)
    starts = np.repeat(group_offsets[:-1], np.diff(group_offsets))
    np.maximum(starts, np.arange(1 - size, len(starts) + 1 - size), out=starts)
    return WindowBounds(size, starts, sorted_indices, sorted_indices, codes)


def sort_by_group(batch: Batch, key_columns: list[Any]) -> tuple[Array | None, Array, Array | None]:
    """Return each row's sorted index, the group offsets and each row's group code.

    Without groups, the indices and codes are None.
    """
    if not batch.key_names:
        return None, np.array([0, batch.n_rows], np.int64), None
    if batch.n_rows > _MAX_KEYED_ROWS:
        raise ValueError(
            f"windows with by= support at most {_MAX_KEYED_ROWS:,} rows; got {batch.n_rows:,}"
        )
    codes, keys = factorize_keys(batch.key_names, key_columns, batch.request.workers)
    return *kernel.rank_rows(codes, count_groups(keys)), codes


def read_times(batch: Batch, argument: str) -> Array:
    """Return the row times of a single-chunk `batch`, shape (rows,).

    `argument` names the duration parameter, for error messages.
    """
    (chunk,) = batch.chunks
    times: Column = chunk.other_columns.get("times", batch.x)
    if times.time is None:
        raise TypeError(
            f"a duration {argument} needs times= or x to have a datetime or timedelta dtype; "
            "got numbers"
        )
    first_series = times.map_arrays(lambda array: array[(0,) * (array.ndim - 1)])
    reject_infinite_times(first_series, "times", chunk.first_row)
    timestamps = first_series.to_times()
    is_shared = times.mask is None and not any(times.values.strides[:-1])
    if not is_shared and (times.to_times().view(np.int64) != timestamps.view(np.int64)).any():
        raise ValueError(
            f"a duration {argument} requires the same times for every series; got different times"
        )
    if (null_mask := np.isnat(timestamps)).any():
        raise ValueError(
            f"times has a missing value at position {chunk.first_row + null_mask.argmax()}; "
            "every row must have a time"
        )
    return timestamps


def scatter_ticks(times: Array, sorted_indices: Array | None) -> Array:
    """Return a copy of `times` as int64 ticks, with row i at `sorted_indices[i]`."""
    ticks = np.empty(len(times), np.int64)
    ticks[slice(None) if sorted_indices is None else sorted_indices] = times.view(np.int64)
    return ticks


def find_time_decreases(ticks: Array, group_offsets: Array) -> Array:
    """Return a mask, shape (rows - 1,), of the rows whose successor in the group is earlier."""
    is_earlier: Array = ticks[1:] < ticks[:-1]
    is_earlier[group_offsets[1:-1] - 1] = False
    return is_earlier


def require_sorted_times(ticks: Array, sorted_indices: Array | None, group_offsets: Array) -> None:
    if (is_decrease := find_time_decreases(ticks, group_offsets)).any():
        position = is_decrease.argmax() + 1
        row = position if sorted_indices is None else (sorted_indices == position).argmax()
        scope = "" if sorted_indices is None else " within a group"
        raise ValueError(f"times must not decrease{scope}, but do at position {row}; sort the rows")


def _find_time_windows(
    times: Array, window: Duration, sorted_indices: Array | None, group_offsets: Array
) -> tuple[Array, Array]:
    """Return the first and last sorted position of the duration window of each sorted row."""
    ticks = scatter_ticks(times, sorted_indices)
    require_sorted_times(ticks, sorted_indices, group_offsets)
    width = min(math.ceil(window.to_ticks(times.dtype)), 2**64 - 1)
    starts, ends = np.empty((2, len(ticks)), np.int64)
    kernel.find_time_windows(ticks, group_offsets, width, starts, ends)
    return starts, ends


_MAX_SPAN_VALUES = 1 << 17  # At most this many values are converted at a time, to bound memory.
_MAX_WINDOW_ROWS = 2**62


def parse_live_window(window: Any) -> Window:
    size = parse_window(window)
    assert size is not None
    if isinstance(size, Duration):
        return {"nanoseconds": math.ceil(size.nanoseconds)}
    return {"rows": min(size, _MAX_WINDOW_ROWS)}


class WindowReducer(Reducer[Accumulator, tuple[State, WindowRows | None]]):
    name = "a state with a window"
    detects_missing = True

    def __init__(self, request: Request, window: Window) -> None:
        is_timed = decay.is_timed(window)
        if "frequencies" in request.columns:
            raise ValueError(
                "frequencies must be None, as a state with a window takes no frequencies; "
                "repeat the rows instead"
            )
        if "times" in request.columns and not is_timed:
            raise ValueError(
                f"times requires window to be a duration, such as '3h'; got window={window['rows']}"
            )
        self.window, self.needs_order = window, not is_timed or request.source.is_distributed

    def start(self, request: Request) -> Accumulator:
        return Accumulator(make_empty_state(request.time_unit), make_empty_rows(self.window))

    def add(self, total: Accumulator, batch: Batch) -> None:
        if not batch.n_rows or 0 in batch.shape:
            return
        state = reduce_batch(batch)  # This call validates the rows and computes their labels.
        chunks = batch.chunks
        if not batch.key_names and (size := self.window.get("rows", math.inf)) < chunks[-1].n_rows:
            chunks = [chunks[-1].slice_rows(chunks[-1].n_rows - size, chunks[-1].n_rows)]
        for span in split_into_spans(chunks, -(-_MAX_SPAN_VALUES // math.prod(batch.shape))):
            span_state, window_rows = _read_span(batch._replace(chunks=span), state, self.window)
            total.add(span_state, batch.request.workers, window_rows)
        # The batch can be valid although a window holds only values whose squares underflow.
        check_states(total.read().values, batch)

    def finalize(self, total: Accumulator) -> tuple[State, WindowRows | None]:
        return total.read_checkpoint()


def _convert_times(times: Array, unit: str) -> Floats:
    """Return `times` in `unit` as double-doubles, of shape (2, *times.shape), with NaN for NaT."""
    ticks = np.ascontiguousarray(times).view(np.int64).ravel()
    values = kernel.to_nanoseconds(ticks, *get_tick_ratio(times.dtype, unit))
    return np.where(np.isnat(times), np.nan, values.reshape(2, *times.shape))


def _read_values(column: Column, time_unit: str) -> Any:
    if column.time is None:
        return column.to_double_double()
    return _convert_times(column.to_times(), time_unit)


def _read_span(batch: Batch, batch_state: State, window: Window) -> tuple[State, WindowRows]:
    """Return a state with the shape, labels and keys of `batch`, and all its rows by fit."""
    concatenated = concatenate_chunks(batch)
    x, y, *weights = concatenated.chunks[0].columns
    row_count, series_count = batch.n_rows, math.prod(batch.shape)
    times: Any = 0.0, 0.0
    if decay.is_timed(window):
        timestamps = read_times(concatenated, "window")
        times = _convert_times(timestamps, "ns")
        window = decay.set_time_kind(window, timestamps.dtype)
    keys, codes = None, np.zeros(row_count, np.int32)
    if batch.key_names:
        codes, keys = batch.factorize_keys()
    ranks, offsets = kernel.rank_rows(codes, count_groups(keys) if keys else 1)
    sizes = np.diff(offsets)
    # The rows are ordered by group, then by series, then by arrival.
    indices = ranks + offsets[codes] * (series_count - 1)
    indices = indices + np.arange(series_count)[:, None] * sizes[codes]
    rows = np.empty((series_count * row_count, len(ROW_FIELDS)))
    time_unit = batch.request.time_unit
    weight = weights[0].to_doubles() if weights else 1.0
    fields = *_read_values(x, time_unit), *_read_values(y, time_unit), weight, *times
    rows[indices.reshape(*batch.shape, row_count)] = np.stack(np.broadcast_arrays(*fields), -1)
    counts = np.zeros((len(sizes) * series_count, 2), np.int64)
    counts[:, 0] = np.repeat(sizes, series_count)
    shape = (*([len(sizes)] if keys else []), *batch.shape)
    values = np.full((1, *shape), float(batch_state.has_rows()))  # Only the field n is read.
    return State(values, batch_state.labels, keys), WindowRows(window, counts, rows)
