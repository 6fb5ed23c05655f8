"""The second pass over a fit's rows, and validation that they match the fitted rows."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self
lazy import copy

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.key_encoder import factorize_keys
from slrfast._columns.keys import Keys, are_keys_equal, count_groups, take_keys, to_public_array
from slrfast._columns.names import format_grid_mismatch, format_names
from slrfast._data.batches import Batch, join_columns, split_into_spans
from slrfast._engine import plan
from slrfast._engine.run import INVALID_VALUE_FLAGS, Reducer, find_invalid_value
from slrfast._inference.model import Line
from slrfast._state.state import FIELDS, compute_fit_indexes, expand_fields
from slrfast._util import parallel
from slrfast._util.time_units import get_tick_ratio
from slrfast._util.types import Array, Codes, Floats
lazy from slrfast._inference.group_models import merge_groups

_MAX_PER_SPAN_SUMS = 1 << 15  # Up to this size of `Sums`, each span has a separate accumulator.
_MAX_PER_SPAN_SERIES = 64
_MAX_PENDING_SPANS = 256

# The callback adds a `SpanPass` to the sums. The range has the span's row indices in the input.
type _SpanCallback[SumsT: Sums, SpanResult] = Callable[[SpanPass, SumsT, range], SpanResult]

NO_ROWS_MESSAGE = (
    "data must have the fitted rows, but no rows were read: an iterator, stream or cursor is "
    "exhausted by the fit, so pass a new one over the same rows"
)
_MISMATCH_PREFIX = "the rows do not match the fit"
# Keys are looked up individually if the fit's group count exceeds the batch's key count by a factor
# of more than _MIN_LOOKUP_RATIO.
_MIN_LOOKUP_RATIO = 32


class Sums:
    """The accumulator of a second pass, shape (fits, sums). These sums are order-independent."""

    def __init__(self, n_fits: int, n_sums: int = kernel.IDENTITY_SUMS) -> None:
        self.values: Floats = np.zeros((n_fits, n_sums))

    @property
    def size(self) -> int:
        return self.values.size

    def create_empty(self) -> Self:
        return type(self)(*self.values.shape)

    def append(self, later_sums: Self) -> None:
        with np.errstate(all="ignore"):  # Invalid rows are reported by `process_spans`.
            self.values += later_sums.values


class SpanPass(kernel.SecondPass):
    """The rows of a span for a range of fits.

    With grouped series, it holds only the series at index `series`, which the kernel treats as a
    single series.
    """

    series = 0


def _make_series_pass(
    series: int, make_span_pass: Callable[..., SpanPass], *arguments: Any
) -> SpanPass:
    span_pass = make_span_pass(*arguments)
    span_pass.series = series
    return span_pass


def require_second_pass_support(line: Line, operation: str) -> None:
    line.reject_within_fit(operation)
    line.require_undiscounted(operation)
    if line.min_rows:
        raise ValueError(
            f"{operation} requires a fit of all its rows; got rolling fits, whose windows overlap. "
            "Pass one window's rows to slrfast.fit"
        )


def require_single_line(line: Line, operation: str) -> None:
    line.reject_within_fit(operation)
    if line.shape:
        raise ValueError(
            f"{operation} requires one regression; got a fit of shape {line.shape}. Select one "
            "with fit[index] or fit.group(key), and pass only its rows"
        )
    if math.isnan(line.slope):
        raise ValueError(
            f"{operation} requires a defined slope; got a slope of NaN, because the fit has too "
            f"few rows (n = {line.n}) or constant x"
        )


class SecondPassReducer[Total, Result](Reducer[Total, Result]):
    """A reducer that compares rows with the fitted `line`."""

    # If true, unknown keys map to one extra group with an empty state.
    allows_unknown_groups = False

    def __init__(self, line: Line, name: str) -> None:
        require_second_pass_support(line, name)
        self.line, self.name, self.shape = line, name, line.series_shape

    def select(self, index: tuple[slice, ...]) -> Self:
        block_reducer = copy.copy(self)
        block_reducer.set_line(self.line.select((..., *index)))
        return block_reducer

    def set_line(self, line: Line) -> None:
        self.line = line
        vars(self).pop("_states", None)

    @functools.cached_property
    def _states(self) -> Floats:
        states = expand_fields(self.line.state.values)
        if self.allows_unknown_groups and self.line.keys is not None:
            return np.concatenate([states, np.zeros((len(states), 1, *self.line.series_shape))], 1)
        return states

    @property
    def n_fits(self) -> int:
        return int(self._states[0].size)

    def process_spans[SumsT: Sums, SpanResult](
        self, sums: SumsT, batch: Batch, callback: _SpanCallback[SumsT, SpanResult]
    ) -> list[SpanResult]:
        """Call `callback` on every span of `batch`, and return its results in row order."""
        if not batch.n_rows:
            return []
        line = self.line
        batch = reorder_series(line, batch)
        check_layout(line, batch)
        time_ratio = get_tick_ratio(batch.x.time, line.labels.time_unit)
        make_span_pass = functools.partial(SpanPass, self._states, line.has_intercept, time_ratio)
        updated_fits: Codes | slice
        if batch.key_names:
            codes, keys = batch.factorize_keys()
            group_indices, n_series = find_group_indices(line, keys), math.prod(batch.shape)
            if not self.allows_unknown_groups:
                require_known_groups(group_indices, keys)
            group_indices[group_indices < 0] = line.shape[0]
            updated_fits = fit_indices = compute_fit_indexes(group_indices, n_series)
            results = []
            for series, series_fits in enumerate(np.ascontiguousarray(fit_indices.T)):
                series_batch = batch.select_series(series) if batch.shape else batch
                make_series_pass = functools.partial(_make_series_pass, series, make_span_pass)
                results += _process_grouped_spans(
                    sums, series_batch, make_series_pass, callback, codes, series_fits
                )
        else:
            updated_fits, results = (
                slice(None),
                _process_series_spans(sums, batch, make_span_pass, callback),
            )
        has_nonfinite_sums = not np.isfinite(sums.values[updated_fits, kernel.SUM_RR]).all()
        if has_nonfinite_sums and (error := find_invalid_value(batch, INVALID_VALUE_FLAGS)):
            raise error
        return results


def _process_series_spans[SumsT: Sums, SpanResult](
    sums: SumsT,
    batch: Batch,
    make_span_pass: Callable[..., SpanPass],
    callback: _SpanCallback[SumsT, SpanResult],
) -> list[SpanResult]:
    """Call `callback` on every span of an ungrouped batch."""
    n_series, workers = math.prod(batch.shape), batch.request.workers
    has_span_sums = 0 < n_series <= _MAX_PER_SPAN_SERIES and sums.size <= _MAX_PER_SPAN_SUMS
    span_size = plan.choose_second_pass_span_size(n_series, False, has_span_sums)
    spans = [
        (chunk, *bounds)
        for chunk in batch.chunks
        for bounds in parallel.split_range(chunk.n_rows, span_size)
    ]

    def process_span(
        span_index: int, span_sums: SumsT, first_series: int = 0, stop_series: int = n_series
    ) -> SpanResult:
        chunk, start, end = spans[span_index]
        rows = kernel.Rows(*(column.slice_rows(start, end) for column in chunk.columns))
        row_range = range(chunk.first_row + start, chunk.first_row + end)
        return callback(make_span_pass(rows, first_series, stop_series), span_sums, row_range)

    if has_span_sums:
        return _process_and_append_spans(
            sums, process_span, len(spans), batch.n_rows * n_series, workers
        )
    results = []
    for span_index, (_, start, end) in enumerate(spans):
        cost = (end - start) * parallel.SECOND_PASS_ROW_COST + parallel.SECOND_PASS_FIT_COST
        results += parallel.run_over_ranges(
            functools.partial(process_span, span_index, sums), n_series, cost, workers
        )
    return results


def _process_grouped_spans[SumsT: Sums, SpanResult](
    sums: SumsT,
    batch: Batch,
    make_span_pass: Callable[..., SpanPass],
    callback: _SpanCallback[SumsT, SpanResult],
    codes: Codes,
    fit_indices: Codes,
) -> list[SpanResult]:
    """Call `callback` on every span of one grouped series.

    `codes` has each row's group code, and `fit_indices` maps each code to a flat index into the
    line's fits.
    """
    n_groups, workers = len(fit_indices), batch.request.workers
    has_span_sums = sums.size <= _MAX_PER_SPAN_SUMS
    span_size = plan.choose_second_pass_span_size(n_groups, True, has_span_sums)
    spans = split_into_spans(batch.chunks, span_size)

    def process_span(
        span_index: int,
        span_sums: SumsT,
        first_series: int = 0,
        stop_series: int = n_groups,
        rows: kernel.Rows | None = None,
    ) -> SpanResult:
        rows = rows or kernel.Rows(*join_columns(spans[span_index]))
        span_codes, start = (
            codes[span_index * span_size : (span_index + 1) * span_size],
            spans[span_index][0].first_row,
        )
        order, bounds = kernel.partition_rows(
            span_codes, first_series, stop_series, stop_series - first_series == n_groups
        )
        row_range = range(start, start + len(span_codes))
        return callback(
            make_span_pass(rows, first_series, stop_series, order, bounds, fit_indices),
            span_sums,
            row_range,
        )

    if has_span_sums:
        return _process_and_append_spans(sums, process_span, len(spans), len(codes), workers)
    thread_count = parallel.count_threads(workers, len(codes) * parallel.SECOND_PASS_ROW_COST)
    results = []
    for span_index, chunks in enumerate(spans):
        rows = kernel.Rows(*join_columns(chunks))
        tasks = [
            (span_index, sums, *group_range, rows)
            for group_range in plan.partition_fits(n_groups, thread_count)
        ]
        results += parallel.run_tasks(lambda task: process_span(*task), tasks, thread_count)
    return results


def _process_and_append_spans[SumsT: Sums, SpanResult](
    sums: SumsT,
    process_span: Callable[[int, SumsT], SpanResult],
    n_spans: int,
    n_values: int,
    workers: int | None,
) -> list[SpanResult]:
    """Process spans in parallel with separate accumulators, and append those to `sums` in order."""
    if n_spans == 1:
        return [process_span(0, sums)]
    thread_count = parallel.count_threads(workers, n_values * parallel.SECOND_PASS_ROW_COST)
    results = []
    for start, stop in parallel.split_range(n_spans, _MAX_PENDING_SPANS):
        tasks = [(span_index, sums.create_empty()) for span_index in range(start, stop)]
        results += parallel.run_tasks(lambda task: process_span(*task), tasks, thread_count)
        for _, span_sums in tasks:
            sums.append(span_sums)
    return results


def check_keys(line: Line, batch: Batch, prefix: str = _MISMATCH_PREFIX) -> None:
    """Raise `ValueError` unless `line` and `batch` are both grouped or both ungrouped."""
    if batch.key_names and line.keys is None:
        raise ValueError(
            f"{prefix}: by must be omitted, as the fit has no groups; got {list(batch.key_names)}"
        )
    if not batch.key_names and line.keys is not None:
        raise ValueError(
            f"{prefix}: by is required, as the fit has groups by {list(line.keys)}; got by=None. "
            "Pass it as in the call to fit"
        )


def reorder_series(line: Line, batch: Batch) -> Batch:
    """Return `batch` with its named series in the order of `line.series`."""
    if line.series is None or batch.series is None or batch.series == line.series:
        return batch
    # Series with no name in common are matched by position.
    if not line.series.has_common_name(batch.series):
        return batch
    order = batch.series.match_indexes(line.series)
    if order.min() < 0 or batch.series.size != line.series.size:
        raise ValueError(
            f"{_MISMATCH_PREFIX}: the series must be "
            f"{format_names(line.series.get_display_names())}, not "
            f"{format_names(batch.series.get_display_names())}"
        )
    if (order == np.arange(len(order))).all():
        return batch
    chunks = [
        chunk._replace(
            columns=tuple(c.map_arrays(lambda a: a[..., order, :]) for c in chunk.columns)
        )
        for chunk in batch.chunks
    ]
    return batch._replace(chunks=chunks, series=line.series)


def check_layout(line: Line, batch: Batch) -> None:
    """Raise unless `batch` matches `line` in grouping, grid, series shape and type of x."""
    check_keys(line, batch)
    if line.labels.grid and batch.grid and line.labels.grid != batch.grid:
        mismatch_text = format_grid_mismatch(line.series_shape, batch.shape)
        raise ValueError(
            f"{_MISMATCH_PREFIX}: x and y must have the fit's dimensions and coordinates, but "
            f"{mismatch_text}"
        )
    if batch.shape != line.series_shape:
        raise ValueError(
            f"{_MISMATCH_PREFIX}: expected series of shape {line.series_shape}, got "
            f"shape {batch.shape}; pass the same x, y and axis as in the call to fit"
        )
    # The type of x is unreliable if all its values are missing, as in a list of None.
    kind = batch.x.kind
    if kind != line.labels.x_kind and not all(
        np.isnan(c.columns[0].to_doubles()).all() for c in batch.chunks
    ):
        raise make_x_kind_error(line, kind)


def make_x_kind_error(line: Line, kind: str) -> TypeError:
    return TypeError(f"x must be {line.labels.x_kind} values, as in the fit, not {kind} values")


def find_group_indices(line: Line, keys: Keys) -> Codes:
    """Return the index of each key among the fit's groups, or -1 for an unknown key."""
    assert line.keys is not None
    fit_keys = line.keys
    if len(fit_keys) == len(keys) == 1:
        keys = dict(zip(fit_keys, keys.values(), strict=True))
    elif set(fit_keys) != set(keys):
        raise ValueError(f"{_MISMATCH_PREFIX}: by must be {list(fit_keys)}; got {list(keys)}")
    keys = {name: keys[name] for name in fit_keys}
    n_fit_groups, n_keys = line.shape[0], count_groups(keys)
    if n_keys == n_fit_groups and are_keys_equal(fit_keys, keys):
        return np.arange(n_keys, dtype=np.int32)
    # Text and integer keys have no common dtype if any key is unknown, so they cannot be factorized
    # together.
    kinds = ({fit_keys[name].values.dtype.kind, keys[name].values.dtype.kind} for name in fit_keys)
    has_mixed_types = any("O" in pair and not pair.isdisjoint("iu") for pair in kinds)
    # A lookup avoids a cost proportional to `n_fit_groups` for a small chunk.
    if has_mixed_types or n_keys * _MIN_LOOKUP_RATIO < n_fit_groups:
        indices = line.lookup.find_group_indexes(keys)
        if has_mixed_types or indices.min(initial=0) >= 0:
            return indices
    codes, _ = factorize_keys(
        list(fit_keys), [(fit_keys[name], keys[name]) for name in fit_keys], None
    )
    index_by_code = np.full(n_fit_groups + n_keys, -1, np.int32)
    index_by_code[codes[:n_fit_groups]] = np.arange(n_fit_groups)
    return index_by_code[codes[n_fit_groups:]]


def require_known_groups(group_indices: Codes, keys: Keys) -> None:
    if group_indices.min(initial=0) < 0:
        raise ValueError(
            f"{_MISMATCH_PREFIX}: each key in by must be a fitted group, but the fit has no group "
            f"{_format_key(keys, group_indices.argmin())}"
        )


def _format_key(keys: Keys, index: int | np.intp) -> str:
    values = [str(to_public_array(column)[0]) for column in take_keys(keys, [index]).values()]
    return repr(values[0] if len(values) == 1 else tuple(values))


def check_identity_sums(line: Line, sums: Floats) -> None:
    """Raise `ValueError` unless the rows match the fit's count, weight, means, Sxx, slope and RSS.

    `sums` has shape (fits, sums).
    """
    sums = np.require(sums, None, ["A"])  # Arrays that Dask unpickles may be unaligned.
    index = kernel.find_mismatch(expand_fields(line.state.values), line.has_intercept, sums)
    if index is None:
        return
    if not sums[:, kernel.N_USED].any():
        raise ValueError(f"{_MISMATCH_PREFIX}: {NO_ROWS_MESSAGE}")
    fit_index = [int(axis_index) for axis_index in np.unravel_index(index, line.shape)]
    location_parts = []
    if line.keys is not None:
        location_parts.append(f"the group {_format_key(line.keys, fit_index.pop(0))}")
    if fit_index:
        is_named = line.series is not None and len(fit_index) == 1
        names = line.series.get_display_names() if line.series and is_named else None
        location_parts.append(f"the series {fit_index if names is None else names[fit_index[0]]!r}")
    location = f"in {' and '.join(location_parts)}, " if location_parts else ""
    expected_count, actual_count = np.ravel(line.n)[index], int(sums[index, kernel.N_USED])
    reason = (
        f"the fit used {expected_count:,} rows, but {actual_count:,} of the given rows are usable"
    )
    if actual_count == expected_count:
        reason = "their coefficients or residual sum of squares differ from those of the fit"
    weights_advice = "the same weights" if line.labels.weighted else "no weights"
    if actual_count < expected_count and not line.labels.weighted:
        weights_advice += "; after frequencies=, repeat each row according to its frequency"
    raise ValueError(
        f"{_MISMATCH_PREFIX}: {location}{reason}; pass the same x and y, and {weights_advice}"
    )


def _check_second_pass_states(line: Line, actual_states: Floats) -> None:
    """Raise `ValueError` unless `actual_states`, from the second pass, match those of `line`."""
    expected_states = expand_fields(line.state.values)
    check_identity_sums(
        line,
        kernel.compute_identity_sums(
            expected_states, line.has_intercept, expand_fields(actual_states)
        ),
    )


def compute_statistics_per_fit(
    line: Line,
    values: Floats,
    fit_indices: Array | None,
    compute_statistics: Callable[[Floats], Floats],
) -> Floats:
    """Compute statistics from each fit's subgroups, and validate that these merge to its state.

    If `fit_indices` is None, `values` has shape (fields, subgroups, *line.shape). Otherwise
    `fit_indices` maps each subgroup to an index along the first axis of the fits, or to a flat
    index if `values` is 2-D.

    `compute_statistics` maps shape (fields, subgroups, ...) to (statistics, ...). The result has
    shape (statistics, *line.shape).
    """

    def merge_and_compute(groups: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.concatenate([merge_groups(groups), compute_statistics(groups)])

    values = expand_fields(values)
    if fit_indices is None:
        fields = merge_and_compute(values)
    else:
        n_fits = line.shape[0] if values.ndim > 2 else math.prod(line.shape)
        fields = _compute_by_size_class(values, fit_indices, n_fits, merge_and_compute)
    fields = fields.reshape(len(fields), *line.shape)
    _check_second_pass_states(line, fields[: len(FIELDS)])
    return fields[len(FIELDS) :]


def _compute_by_size_class(
    values: Floats, fit_indices: Array, n_fits: int, compute_statistics: Callable[[Floats], Floats]
) -> Floats:
    """Apply `compute_statistics` to the subgroups of each fit, vectorized by size class.

    Fits with similar subgroup counts share a call, so padding less than doubles their size.
    """
    counts = np.bincount(fit_indices, minlength=n_fits)
    order = np.concatenate([np.argsort(fit_indices, kind="stable"), [len(fit_indices)]])
    starts, size_classes = np.cumsum(counts) - counts, np.frexp(counts)[1]
    padded_values = np.concatenate([values, np.zeros((len(values), 1, *values.shape[2:]))], axis=1)
    class_indices, class_results = [], []
    # Size class 0 ensures one result array even if `n_fits` is 0.
    for size_class in np.union1d(size_classes, [0]):
        class_indices.append(selected_fits := np.flatnonzero(size_classes == size_class))
        offsets = np.arange(counts[selected_fits].max(initial=1))[:, None]
        subgroup_indices = order[
            np.where(offsets < counts[selected_fits], starts[selected_fits] + offsets, -1)
        ]
        class_results.append(compute_statistics(padded_values.take(subgroup_indices, axis=1)))
    return np.concatenate(class_results, axis=1)[:, np.argsort(np.concatenate(class_indices))]
