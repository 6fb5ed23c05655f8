"""Reduction of a batch to states: one per series, or one per group.

For large groups, each span of rows is reduced independently and the spans are merged by key. For
small groups, the rows are sorted into buckets of groups, and then by group.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import ArrayChunk, Column
from slrfast._columns.key_encoder import (
    can_encode_keys,
    encode_by_offset,
    factorize_keys,
    restore_keys,
    view_key_columns,
)
from slrfast._columns.keys import Keys, count_groups
from slrfast._data.batches import Batch, Chunk
from slrfast._engine import plan
from slrfast._engine.run import check_states
from slrfast._state.state import FIELDS, expand_fields, merge_spans
from slrfast._util import parallel
from slrfast._util.types import Array, Codes, Floats


def reduce_series(chunks: list[Chunk], workers: int | None) -> Floats:
    """Return the unvalidated states, shape (fields, *series), with x in ticks."""
    shape = chunks[0].shape
    if len(shape) < 2:
        return _reduce_spans(chunks, workers)
    # Transpose the series axes so that the kernel traverses them in memory order.
    strides = _select_dominant_column(chunks[0].columns).values.strides
    axis_order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis])))
    transposed = [
        chunk._replace(
            columns=tuple(
                column.map_arrays(lambda array: array.transpose(*axis_order, -1))
                for column in chunk.columns
            )
        )
        for chunk in chunks
    ]
    values = _reduce_spans(transposed, workers)
    return np.ascontiguousarray(values.transpose(0, *(np.argsort(axis_order) + 1)))


def _select_dominant_column(columns: tuple[Column, ...]) -> Column:
    """Return the column with the most non-broadcast axes, whose layout sets the traversal order."""
    return max(columns[::-1], key=lambda column: sum(map(bool, column.values.strides)))


def _reduce_spans(chunks: list[Chunk], workers: int | None) -> Floats:
    """Reduce spans of rows in parallel, and merge them into shape (fields, *series)."""
    reduction = kernel.SeriesReduction([chunk.to_kernel_rows() for chunk in chunks])
    parallel.run_queue(reduction.reduce_units, reduction.n_units, reduction.work, workers)
    values = merge_spans(reduction.span_states, workers)
    return values.reshape(len(values), *chunks[0].shape)


# These are the sample sizes for estimating the group count.
_SAMPLE_SIZES = 1 << 12, 1 << 15
# Spans are merged after this many, which bounds memory and does not affect the result.
_MAX_PENDING_SPANS = 128
_MAX_COPIED_VALUES = 1 << 22  # At most this many values of a group are copied at a time.


def reduce_groups(batch: Batch) -> tuple[Floats, Keys]:
    """Return the unvalidated states, shape (fields, groups), with x in ticks, and their keys."""
    columns = list(zip(*(chunk.keys for chunk in batch.chunks), strict=True))
    if (result := _reduce_keyed_spans(batch, columns)) is not None:
        return result
    workers = batch.request.workers
    if len(columns) == 1 and (encoded := encode_by_offset(columns[0], workers)):
        codes, n_codes, decode = encoded
        states, used_codes = _reduce_used_codes(batch.chunks, codes, n_codes, workers, 1)
        return states, {batch.key_names[0]: decode(used_codes)}
    codes, keys = batch.factorize_keys()
    return reduce_by_codes(batch.chunks, codes, count_groups(keys), workers), keys


def reduce_by_codes(
    chunks: list[Chunk], codes: Codes, n_groups: int, workers: int | None, n_series: int = 1
) -> Floats:
    """Return the states, shape (fields, groups), of 1-D `chunks`.

    `codes` has each row's group index, below `n_groups`. `n_series` is the number of series that
    the caller reduces concurrently, including this one.
    """
    if not len(codes):
        return np.zeros((len(FIELDS), n_groups))
    return _expand_groups(*_reduce_used_codes(chunks, codes, n_groups, workers, n_series), n_groups)


def _expand_groups(states: Floats, indices: Array, n_groups: int) -> Floats:
    """Return `n_groups` states, which are empty except for `states` at the increasing `indices`."""
    if len(indices) == n_groups:
        return states
    expanded = np.zeros((len(states), n_groups))
    expanded[:, indices] = states
    return expanded


def _reduce_used_codes(
    chunks: list[Chunk], codes: Codes, n_codes: int, workers: int | None, n_series: int
) -> tuple[Floats, Array]:
    """Return the states, shape (fields, groups), of the codes that occur, and those codes."""
    rows = kernel.ChunkedRows([chunk.to_kernel_rows() for chunk in chunks])
    span_size = plan.choose_grouped_span_size(len(codes), n_codes, n_series)
    if span_size is None:
        n_fields = kernel.SHORT_FIELDS[len(chunks[0].columns) == 3]
        return _reduce_buckets(rows, codes, n_codes, n_fields, workers)
    keys = view_key_columns([[Column(codes)]], n_codes)
    spans = kernel.GroupedSpans(rows, keys, 0, len(codes), span_size, n_codes)
    work = len(codes) * parallel.GROUPED_ROW_COST
    parallel.run_queue(spans.reduce_spans, spans.n_spans, work, workers)
    span_codes = spans.collect_keys(0)[0]
    is_used = np.zeros(n_codes, bool)
    is_used[span_codes] = True
    used_codes, ranks = np.flatnonzero(is_used), is_used.cumsum(dtype=np.int32) - 1
    states = np.zeros((len(FIELDS), len(used_codes)))
    _merge_spans(spans, ranks[span_codes], states, workers)
    return states, used_codes


def _estimate_group_count(columns: Sequence[Sequence[ArrayChunk]], batch_rows: int) -> int:
    """Estimate the group count from the first rows, including unseen groups (Chao, 1984)."""
    keys = view_key_columns(columns, _SAMPLE_SIZES[-1])
    for n_rows in _SAMPLE_SIZES:
        group_sizes = np.bincount(keys.encode(n_rows))
        n_observed, n_singletons, n_doubletons = (
            int(np.count_nonzero(array))
            for array in (group_sizes, group_sizes == 1, group_sizes == 2)
        )
        # If rows with equal keys are adjacent, the sample has few distinct keys, but those usually
        # cover most of the key range.
        key_range = len(group_sizes) if len(group_sizes) <= 16 * n_observed else 0
        estimate = max(
            key_range, n_observed + n_singletons * (n_singletons - 1) // (2 * n_doubletons + 2)
        )
        if (key_range and 4 * n_observed <= n_rows) or not plan.choose_grouped_span_size(
            batch_rows, estimate
        ):
            break
    return estimate


def _reduce_keyed_spans(
    batch: Batch, columns: Sequence[Sequence[ArrayChunk]]
) -> tuple[Floats, Keys] | None:
    """Encode the key `columns` and reduce the rows, span by span.

    Return None if the batch is small, a key type is unsupported, or a span has too many groups.
    """
    n_rows, workers = batch.n_rows, batch.request.workers
    if n_rows < plan.MIN_SPAN_ENCODED_ROWS or not all(map(can_encode_keys, columns)):
        return None
    estimated_groups = _estimate_group_count(columns, n_rows)
    if (span_size := plan.choose_grouped_span_size(n_rows, estimated_groups)) is None:
        return None
    rows = kernel.ChunkedRows([chunk.to_kernel_rows() for chunk in batch.chunks])
    key_columns = view_key_columns(columns, plan.compute_max_key_range(span_size, estimated_groups))
    max_codes = plan.compute_max_span_codes(span_size)
    threads = parallel.count_threads(workers, n_rows * parallel.GROUPED_ROW_COST)
    states: Floats = np.zeros((len(FIELDS), 0))
    keys: Keys = {}
    for start, stop in parallel.split_range(
        n_rows, span_size * max(_MAX_PENDING_SPANS, 4 * threads)
    ):
        spans = kernel.GroupedSpans(rows, key_columns, start, stop, span_size, max_codes)
        work = (stop - start) * parallel.GROUPED_ROW_COST
        parallel.run_queue(spans.reduce_spans, spans.n_spans, work, workers)
        if spans.is_rejected:
            return None
        span_keys = [
            [restore_keys(column[0], *spans.collect_keys(index), key_columns.text_tables[index])]
            for index, column in enumerate(columns)
        ]
        for array_chunks, previous_key in zip(span_keys, keys.values(), strict=False):
            array_chunks.insert(0, previous_key)
        group_indices, keys = factorize_keys(batch.key_names, span_keys, workers)
        previous_states, previous_group_count = states, states.shape[1]
        states = np.zeros((len(FIELDS), count_groups(keys)))
        states[:, group_indices[:previous_group_count]] = previous_states
        _merge_spans(spans, group_indices[previous_group_count:], states, workers)
    return states, keys


def _merge_spans(
    spans: kernel.GroupedSpans, group_indices: Codes, states: Floats, workers: int | None
) -> None:
    """Merge the states of `spans` in order into `states`, of shape (fields, groups).

    `group_indices` has the target group of each state in the concatenation of `spans`.
    """
    threads = parallel.count_threads(workers, len(group_indices) * parallel.MERGE_COST)
    ranges = plan.partition_fits(states.shape[1], threads, kernel.TILE_SERIES)
    parallel.run_tasks(
        lambda bounds: spans.merge_spans(group_indices, states, *bounds), ranges, threads
    )


def _reduce_buckets(
    rows: kernel.ChunkedRows, codes: Codes, n_codes: int, n_fields: int, workers: int | None
) -> tuple[Floats, Array]:
    """Sort the rows by bucket and code. Return the states of the used codes, and those codes."""
    total = None
    sizes = np.empty(n_codes, np.uint32)
    span_size = plan.choose_sorted_span_size(len(codes), n_codes)
    for start, stop in parallel.split_range(len(codes), span_size):
        slice_rows, shift = plan.plan_buckets(stop - start, n_codes)
        buckets = kernel.Buckets(rows, start, codes[start:stop], sizes, slice_rows, shift)
        work = (stop - start) * parallel.SORTED_ROW_COST
        if buckets.n_slices:
            parallel.run_queue(buckets.fill_slices, buckets.n_slices, work, workers)
        parallel.run_queue(buckets.count_buckets, buckets.n_buckets, stop - start, workers)
        states = np.empty((n_fields, buckets.count_groups()))
        work += states.shape[1] * parallel.SERIES_COST
        reduce_buckets = functools.partial(buckets.reduce_buckets, states)
        parallel.run_queue(reduce_buckets, buckets.n_buckets, work, workers)
        used_codes = np.flatnonzero(sizes > 0)
        if total is not None:
            states = kernel.merge_pair(
                _expand_groups(*total, n_codes), _expand_groups(states, used_codes, n_codes)
            )
            used_codes = np.union1d(total[1], used_codes)
            states = states.take(used_codes, axis=1)
        total = states, used_codes
    assert total is not None
    return total


def reduce_multiple_series(batch: Batch) -> tuple[Floats, Keys | None]:
    """Return the validated states, with x in ticks, and any keys, which are factorized once."""
    workers, n_series = batch.request.workers, math.prod(batch.shape)
    if not batch.key_names:
        threads = parallel.count_threads(workers, batch.n_rows * n_series)
        # With at least 4 series per thread, parallelize over series instead of rows.
        threads, inner_workers = (threads, 1) if n_series >= 4 * threads else (1, workers)
        return _reduce_each_series(
            batch, lambda series: reduce_series(series.chunks, inner_workers), threads
        ), None
    # A series may have only one span, so parallelize over series first. Any remaining threads are
    # divided among the series.
    threads = parallel.count_threads(workers, batch.n_rows * n_series * parallel.GROUPED_ROW_COST)
    inner_workers = max(1, threads // max(n_series, 1))
    codes, keys = batch.factorize_keys()
    n_groups = count_groups(keys)
    # The Python loop runs over the groups if there are fewer groups than series.
    if n_series > n_groups and not batch.chunks[0].per_column:
        values = _reduce_each_group(batch, codes, n_groups)
        check_states(values, batch)
        return values, keys

    def reduce_grouped_series(series: Batch) -> Floats:
        return reduce_by_codes(series.chunks, codes, n_groups, inner_workers, n_series)

    return _reduce_each_series(batch, reduce_grouped_series, threads), keys


def _reduce_each_series(batch: Batch, reduce: Callable[[Batch], Floats], threads: int) -> Floats:
    """Apply `reduce` to each series, then validate and stack the states."""
    series_batches = [batch.select_series(index) for index in range(math.prod(batch.shape))]
    states = parallel.run_tasks(reduce, series_batches, threads)
    for values, series in zip(states, series_batches, strict=True):
        check_states(values, series)
    if not states:
        return np.zeros((len(FIELDS), 0, *batch.shape))
    if len(set(map(len, states))) > 1:
        states = list(map(expand_fields, states))
    return np.stack(states, axis=-1).reshape(*states[0].shape, *batch.shape)


def _reduce_each_group(batch: Batch, codes: Codes, n_groups: int) -> Floats:
    """Reduce all series one group at a time, into shape (fields, groups, *series)."""
    values = np.zeros((len(FIELDS), n_groups, *batch.shape))
    max_rows = max(_MAX_COPIED_VALUES // math.prod(batch.shape), 128)
    for chunk in batch.chunks:
        start = chunk.first_row - batch.chunks[0].first_row
        chunk_codes = codes[start : start + chunk.n_rows]
        order, group_ends = chunk_codes.argsort(kind="stable"), np.cumsum(np.bincount(chunk_codes))
        columns = [column.convert_to_mask() for column in chunk.columns]
        for group, rows in enumerate(np.split(order, group_ends[:-1])):
            for first, stop in parallel.split_range(len(rows), max_rows):
                group_columns = tuple(_take_rows(column, rows[first:stop]) for column in columns)
                states = reduce_series([Chunk(group_columns)], batch.request.workers)
                if values[:2, group].any():
                    states = kernel.merge_pair(np.ascontiguousarray(values[:, group]), states)
                values[:, group] = expand_fields(states)
    return values


def _take_rows(column: Column, rows: Array) -> Column:
    """Copy the rows at the indices `rows`, without expanding broadcast axes."""

    def take_array_rows(array: Array) -> Array:
        unbroadcast = array[tuple(slice(None if stride else 1) for stride in array.strides[:-1])]
        return np.broadcast_to(unbroadcast[..., rows], (*array.shape[:-1], len(rows)))

    return column.map_arrays(take_array_rows)
