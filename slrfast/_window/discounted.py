"""Exponentially discounted fits: the state and model at every row, or the final state."""

import math
from collections.abc import Sequence
from functools import partial
lazy from fractions import Fraction

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._columns.keys import count_groups
from slrfast._data.batches import Batch
from slrfast._data.request import Request
from slrfast._engine.run import BlockAssembler, Reducer, check_states
from slrfast._engine.states import build_labels, join_states
from slrfast._inference.model import DiscountedLine
from slrfast._state.accumulator import Accumulator, merge_all_states
from slrfast._state.decay import (
    Halflife,
    get_halflife_length,
    is_timed,
    set_time_kind,
    to_halflife_argument,
)
from slrfast._state.state import State, make_empty_state, sort_groups
from slrfast._util import parallel
from slrfast._util.time_units import get_tick_ratio
from slrfast._util.types import Array, Floats, Statistic
from slrfast._window.rolling import LINE_STATISTICS, Scanner, WindowLine, scan_window_blocks
from slrfast._window.window_rows import (
    concatenate_chunks,
    copy_columns,
    find_time_decreases,
    read_all_rows,
    read_times,
    require_sorted_times,
    scatter_ticks,
    sort_by_group,
)

# All windows of a block share one provisional line, so a block spans only a few half-lives.
_HALFLIVES_PER_BLOCK = 8
_MIN_BLOCK_ROWS = 16


def check_halflife_arguments(request: Request, halflife: Halflife | None) -> None:
    if halflife and (unsupported_roles := request.columns.keys() - {"x", "y", "times", "by"}):
        parameter = unsupported_roles.pop()
        raise ValueError(
            f"{parameter} must be None, because rows are weighted by age: a state with a halflife "
            f"takes no {parameter}; got halflife={to_halflife_argument(halflife)!r}"
        )
    if "times" in request.columns and not (halflife and is_timed(halflife)):
        raise ValueError(
            "times requires halflife to be a duration, such as '3h'; got "
            f"halflife={to_halflife_argument(halflife)!r}"
        )


class _WindowBlocks:
    """The discounted state at the end of each window block, for rows sorted by group and time."""

    def __init__(
        self,
        columns: Sequence[Column],
        group_offsets: Array,
        times: Array | None,
        halflife: Halflife,
        workers: int | None,
    ) -> None:
        n_rows, n_series = int(group_offsets[-1]), math.prod(columns[0].values.shape[:-1])
        halflife_length = halflife_rows = get_halflife_length(halflife)
        ticks, halflife_lo = None, 0.0
        if times is not None:
            ticks = times.view(np.int64)
            numerator, denominator = get_tick_ratio(times.dtype, "ns")
            exact_ticks = Fraction(halflife_length) * denominator / numerator
            halflife_length *= denominator / numerator
            halflife_lo = float(exact_ticks - Fraction(halflife_length))
            group_durations = ticks[group_offsets[1:] - 1].astype(float) - ticks[group_offsets[:-1]]
            halflife_rows = halflife_length * n_rows / max(float(group_durations.sum()), 1)
            discounts = np.empty(n_rows)
            fill_discounts = partial(kernel.fill_discounts, ticks, halflife_length, discounts)
            parallel.run_over_ranges(fill_discounts, n_rows, parallel.DISCOUNT_COST, workers)
            columns = [*columns, Column(discounts).broadcast(columns[0].values.shape)]
        block_size = int(
            np.clip(_HALFLIVES_PER_BLOCK * halflife_rows, _MIN_BLOCK_ROWS, kernel.WINDOWS_PER_BLOCK)
        )
        max_age = kernel.MAX_UNSCALED_AGE * halflife_length
        if ticks is None:
            block_size = int(min(block_size, max_age + 1))
        block_counts = -(-np.diff(group_offsets) // block_size)
        index_in_group = np.arange(block_counts.sum()) - np.repeat(
            np.cumsum(block_counts) - block_counts, block_counts
        )
        block_offsets = np.append(
            np.repeat(group_offsets[:-1], block_counts) + block_size * index_in_group, n_rows
        )
        if ticks is not None:
            block_offsets = _split_long_blocks(block_offsets, ticks.view(np.uint64), max_age)
        first_blocks = np.searchsorted(block_offsets, group_offsets)
        self._group_stop_blocks = first_blocks[1:]
        is_group_start = np.zeros(len(block_offsets) - 1, np.uint8)
        is_group_start[first_blocks[:-1]] = 1
        self.kernel = kernel.DiscountedWindows(
            kernel.Rows(*columns),
            (halflife_length, halflife_lo),
            ticks,
            block_offsets,
            is_group_start,
        )
        scan_window_blocks(self.kernel, None, n_rows * n_series, workers)
        parallel.run_over_ranges(
            self.kernel.accumulate_blocks,
            n_series,
            len(is_group_start) * parallel.DISCOUNTED_MERGE_COST,
            workers,
        )

    def get_final_states(self) -> Floats:
        """Return each group's final state, shape (fields, groups, series)."""
        block_states = self.kernel.block_states
        return block_states.reshape(len(block_states), self._group_stop_blocks[-1], -1)[
            :, self._group_stop_blocks - 1
        ]


def _split_long_blocks(block_offsets: Array, ticks: Array, max_age: float) -> Array:
    """Return `block_offsets` with extra boundaries in blocks that span over `max_age` ticks."""
    is_long = ticks[block_offsets[1:] - 1] - ticks[block_offsets[:-1]] > max_age
    if not is_long.any():
        return block_offsets
    rows = np.flatnonzero(np.repeat(is_long, np.diff(block_offsets)))
    segment_indices = np.floor(np.cumsum(np.minimum(np.diff(ticks[rows]) / max_age, 2)))
    is_boundary = np.zeros(block_offsets[-1] + 1, bool)
    is_boundary[block_offsets] = True
    is_boundary[rows[1:][np.diff(segment_indices, prepend=0) > 0]] = True
    return np.flatnonzero(is_boundary)


def _to_nanoseconds(times: Array) -> Floats:
    """Return `times` (n,) in nanoseconds, as double-doubles of shape (2, n)."""
    return kernel.to_nanoseconds(times.view(np.int64), *get_tick_ratio(times.dtype, "ns"))


class DiscountedScanner(Scanner):
    """The scanner for expanding windows with exponentially discounted rows."""

    _n_fields = kernel.TIMED_FIELDS

    def __init__(self, request: Request, halflife: Halflife) -> None:
        check_halflife_arguments(request, halflife)
        batch, key_columns = read_all_rows(request, "ewm")
        super().__init__(batch)
        self.labels = self.labels._replace(halflife=halflife)
        self._times = None
        if not self._n_windows:
            return
        sorted_indices, group_offsets, self.row_groups = sort_by_group(batch, key_columns)
        if is_timed(halflife):
            times = read_times(batch, "halflife")
            ticks = scatter_ticks(times, sorted_indices)
            require_sorted_times(ticks, sorted_indices, group_offsets)
            self._times = ticks.view(times.dtype)
            self.labels = self.labels._replace(halflife=set_time_kind(halflife, times.dtype))
        self._window_ends = sorted_indices
        self._window_size = self._n_rows if sorted_indices is None else None
        columns = self._copy_rows(batch, sorted_indices, True)
        self._kernel = _WindowBlocks(
            columns, group_offsets, self._times, halflife, self._workers
        ).kernel
        self._check_extreme_values(batch)

    def _set_times(self, values: Floats) -> None:
        if self._times is not None:
            time_fields = values[kernel.DISCOUNTED_FIELDS :]
            time_components = _to_nanoseconds(
                self._times if self._window_ends is None else self._times[self._window_ends]
            )
            row_axis = 1 if self._interleaved else -1
            np.moveaxis(time_fields, (0, row_axis), (-2, -1))[...] = time_components


def reduce_discounted_rows(batch: Batch, halflife: Halflife) -> State:
    """Return the discounted state of a non-empty `batch`, whose times may be unsorted."""
    concatenated_batch = concatenate_chunks(batch)
    (chunk,) = concatenated_batch.chunks
    request, columns = batch.request, chunk.columns
    sorted_indices, group_offsets, keys = None, np.array([0, chunk.n_rows], np.int64), None
    times = read_times(concatenated_batch, "halflife") if is_timed(halflife) else None
    if batch.key_names:
        codes, keys = batch.factorize_keys()
        sorted_indices, group_offsets = kernel.rank_rows(codes, count_groups(keys))
    if times is not None:
        halflife = set_time_kind(halflife, times.dtype)
        sorted_indices = _sort_by_time(
            scatter_ticks(times, sorted_indices), sorted_indices, group_offsets
        )
        times = scatter_ticks(times, sorted_indices).view(times.dtype)
    if sorted_indices is not None:
        columns = tuple(copy_columns(columns, sorted_indices, False, request.workers)[0])
    blocks = _WindowBlocks(columns, group_offsets, times, halflife, request.workers)
    values = np.zeros((kernel.TIMED_FIELDS, len(group_offsets) - 1, columns[0].values[..., 0].size))
    values[: kernel.DISCOUNTED_FIELDS] = blocks.get_final_states()
    check_states(values, batch)
    if times is not None:
        values[kernel.DISCOUNTED_FIELDS :] = _to_nanoseconds(times[group_offsets[1:] - 1])[
            ..., None
        ]
    if batch.x.time is not None:
        kernel.rescale_discounted(values, *get_tick_ratio(batch.x.time, request.time_unit))
    values = values.reshape(len(values), *([-1] if keys else []), *chunk.shape)
    return sort_groups(State(values, build_labels(batch)._replace(halflife=halflife), keys))


def _sort_by_time(ticks: Array, sorted_indices: Array | None, group_offsets: Array) -> Array | None:
    """Return each row's index after sorting by group and time, or None if no row moves."""
    if not find_time_decreases(ticks, group_offsets).any():
        return sorted_indices
    order = np.lexsort(
        (ticks, np.repeat(np.arange(len(group_offsets) - 1), np.diff(group_offsets)))
    )
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks if sorted_indices is None else ranks[sorted_indices]


class DiscountedReducer(Reducer[Accumulator, State]):
    name = "a halflife in rows"
    detects_missing = True

    def __init__(self, halflife: Halflife) -> None:
        self.halflife, self.needs_order = halflife, not is_timed(halflife)

    def start(self, request: Request) -> Accumulator:
        return Accumulator(make_empty_state(request.time_unit, self.halflife))

    def add(self, total: Accumulator, batch: Batch) -> None:
        if batch.n_rows and 0 not in batch.shape:
            total.add(reduce_discounted_rows(batch, self.halflife), batch.request.workers)

    def finalize(self, total: Accumulator) -> State:
        return total.read()

    @staticmethod
    def merge(results: Sequence[State]) -> State:
        return merge_all_states(results)

    def join(self, results: Sequence[State], assemble_blocks: BlockAssembler) -> State:
        return join_states(results, assemble_blocks)


class DiscountedWindowLine(WindowLine, DiscountedLine):
    _stages = (
        (kernel.WINDOW_SLOPE,),
        (*LINE_STATISTICS, kernel.WINDOW_DF),
        range(kernel.N_WINDOW_STATISTICS),
    )

    def get_error_statistic(self, name: str) -> Statistic:
        statistic = {
            "sigma": kernel.WINDOW_SIGMA,
            "df": kernel.WINDOW_DF,
            "slope": kernel.WINDOW_SLOPE_STDERR,
        }.get(name)
        if statistic is not None and self._ensure_statistic(statistic):
            return self._statistics[statistic]
        return super().get_error_statistic(name)
