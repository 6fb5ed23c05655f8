"""Reduction of the rows of a request to a `State`."""

from collections.abc import Callable, Sequence

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column, TextChunk
from slrfast._columns.key_encoder import KeyAliases
from slrfast._columns.keys import DEFAULT_KEY_TYPE, Keys
from slrfast._columns.names import UNNAMED, describe_column
from slrfast._data.align import align_named_series, compute_grid_digest
from slrfast._data.batches import (
    TARGET_BATCH_ROWS,
    ArrayViews,
    Batch,
    Chunk,
    to_dense_batch,
    view_arrays,
)
from slrfast._data.request import Request, get_argument_columns
from slrfast._engine.reduce import reduce_groups, reduce_multiple_series, reduce_series
from slrfast._engine.run import BlockAssembler, Reducer, check_states, make_invalid_value_error, run
from slrfast._state.accumulator import Accumulator, SmallUpdate, merge_all_states
from slrfast._state.state import (
    Labels,
    State,
    expand_fields,
    get_field,
    make_empty_state,
    merge_by_key,
    sort_groups,
)
from slrfast._util import parallel
from slrfast._util.time_units import check_numeric_x_unit, get_tick_ratio
from slrfast._util.types import Array, Floats

# This equals the row count of one Polars batch. A larger buffer would only use more memory.
_TARGET_FILE_BATCH_ROWS = 500_000
# A keyed stream buffers _ROWS_PER_GROUP rows per group, within these limits. A buffer that is
# larger than necessary would be evicted from the CPU cache.
_MIN_KEYED_BATCH_ROWS = 1 << 17
_MAX_KEYED_BATCH_ROWS = 3 << 20
_ROWS_PER_GROUP = 48
_DEFAULT_TRAILING_LABELS = Labels("D")[7:]
# This many frequencies are validated at a time, to fit in the cache.
_VALIDATION_BLOCK_VALUES = 1 << 16
_MAX_EXACT_COUNT = 2**53  # A float64 represents every integer below this exactly.


def compute_state(request: Request) -> State:
    """Reduce all rows of `request` to a state."""
    if views := view_arrays(request):
        if state := reduce_small_arrays(views, request):
            return state
        if (batch := to_dense_batch(views, request)) and batch.n_rows:
            return reduce_batch(batch)
    state = run(StateReducer(), request)
    if state.values.ndim > 1 and request.data is None and request.source.is_distributed:
        # Blocks of a Dask array have no labels, so restore them from the request.
        columns, series = align_named_series(get_argument_columns(request), request.axis)
        grid = compute_grid_digest(columns, request.axis)
        state = state._replace(labels=state.labels._replace(series=series, grid=grid))
    return state


def reduce_small_arrays(views: ArrayViews, request: Request) -> State | None:
    """Return the state from one kernel call, or None for large arrays or an invalid row."""
    if request.time_unit != "D":
        return None
    x, y, weights, x_name, y_name, weights_name = views
    values = kernel.reduce_small_arrays(x, y, weights, request.axis, request.nan_policy == "omit")
    if values is None:
        return None
    # `tuple.__new__` bypasses the NamedTuple constructors, which would take 10% of the call.
    weighted, from_table = weights is not None, request.source.data is not None
    labels = request.time_unit, "number", x_name, y_name, weighted, weights_name, from_table
    return tuple.__new__(
        State, (values, tuple.__new__(Labels, labels + _DEFAULT_TRAILING_LABELS), None)
    )


def reduce_batch(batch: Batch) -> State:
    if "frequencies" in batch.names:
        return _reduce_with_frequencies(batch, _reduce_rows)
    return _reduce_rows(batch)


def _reduce_rows(batch: Batch) -> State:
    keys = None
    if batch.chunks[0].per_column or (batch.key_names and batch.shape):
        values, keys = reduce_multiple_series(batch)
    else:
        if batch.key_names:
            values, keys = reduce_groups(batch)
        else:
            values = reduce_series(batch.chunks, batch.request.workers)
        check_states(values, batch)
    return sort_groups(label_states(values, batch, keys))


def label_states(values: Floats, batch: Batch, keys: Keys | None = None) -> State:
    """Convert x in `values` from ticks to `time_unit` in place, and return a labelled `State`."""
    if (time := batch.x.time) is not None:
        kernel.rescale_x(values, *get_tick_ratio(time, batch.request.time_unit))
    return State(values, build_labels(batch), keys)


def build_labels(batch: Batch) -> Labels:
    # The dtype of x is unreliable if all its values are missing, as in a list of None.
    if (
        batch.request.time_unit != "D"
        and batch.x.time is None
        and not all(np.isnan(chunk.columns[0].to_doubles()).all() for chunk in batch.chunks)
    ):
        check_numeric_x_unit(batch.request.time_unit, describe_column("x", batch.names["x"]))
    names = batch.names
    return Labels(
        *(batch.request.time_unit, batch.x.kind, names["x"], names["y"], batch.is_weighted),
        weights_name=names.get("weights", UNNAMED["weights"]),
        from_table=batch.request.source.data is not None,
        grid=batch.grid,
        series=batch.series,
        key_types={
            name: key_type
            for name, key_type in batch.key_types.items()
            if key_type != DEFAULT_KEY_TYPE
        },
    )


class _StateTotal:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.is_keyed_stream = request.is_grouped and not request.source.owns_buffers
        self.states = Accumulator(make_empty_state(request.time_unit))
        # In `aliased_states`, text keys are replaced by integer aliases. Each dict key is a boolean
        # mask that is true for the text key columns.
        self.aliased_states: dict[tuple[bool, ...], Accumulator] = {}
        self.aliases = KeyAliases() if self.is_keyed_stream else None


class StateReducer(Reducer[_StateTotal, State]):
    name = "fit"
    detects_missing = accepts_per_column = True

    def start(self, request: Request) -> _StateTotal:
        return _StateTotal(request)

    def add(self, total: _StateTotal, batch: Batch) -> None:
        states, aliases = total.states, total.aliases
        if aliases and any(
            text_key_mask := tuple(type(key) is TextChunk for key in batch.chunks[0].keys)
        ):
            chunks = [
                chunk._replace(
                    keys=tuple(map(aliases.replace_keys, batch.key_names, chunk.keys, strict=True))
                )
                for chunk in batch.chunks
            ]
            batch = batch._replace(chunks=chunks)
            states = total.aliased_states.setdefault(
                text_key_mask, Accumulator(make_empty_state(states.time_unit))
            )
        states.add(reduce_batch(batch), total.request.workers)

    def try_add_arrays(
        self, total: _StateTotal, x: Array, y: Array | None = None, weights: Array | None = None
    ) -> bool:
        states, request = total.states, total.request
        allow_missing = request.nan_policy == "omit"
        # `try_add_update` opened the table, so the checks below have already passed.
        if states.table is not None:
            return states.try_add_rows(x, y, None, weights, None, None, None, allow_missing)
        # The first rows must come in a batch, which gives the state its labels.
        if states.is_empty() or request.progress or "frequencies" in request.columns:
            return False
        return states.try_add_update(SmallUpdate(x, y, None, weights, allow_missing=allow_missing))

    def finalize(self, total: _StateTotal) -> State:
        workers = total.request.workers
        for text_key_mask, states in total.aliased_states.items():
            state = states.read(workers)
            assert state.keys is not None and total.aliases is not None
            keys = {
                name: total.aliases.restore_keys(name, key) if is_text else key
                for (name, key), is_text in zip(state.keys.items(), text_key_mask, strict=True)
            }
            total.states.add(merge_by_key([state._replace(keys=keys)], workers), workers)
        return total.states.read(workers)

    @staticmethod
    def merge(results: Sequence[State]) -> State:
        return merge_all_states(results)

    def join(self, results: Sequence[State], assemble_blocks: BlockAssembler) -> State:
        return join_states(results, assemble_blocks)

    def get_target_batch_rows(self, total: _StateTotal) -> int:
        if not total.is_keyed_stream:
            return (
                _TARGET_FILE_BATCH_ROWS
                if total.request.source.reads_on_threads
                else TARGET_BATCH_ROWS
            )
        n_groups = max(states.size for states in (total.states, *total.aliased_states.values()))
        return min(max(_MIN_KEYED_BATCH_ROWS, _ROWS_PER_GROUP * n_groups), _MAX_KEYED_BATCH_ROWS)


def join_states(blocks: Sequence[State], assemble_blocks: BlockAssembler) -> State:
    """Assemble the states of blocks of series into one state."""
    # The type of x is unreliable in a block with no usable rows.
    template = next((state for state in blocks if state.has_rows()), blocks[0])
    return template._replace(
        values=assemble_blocks([expand_fields(state.values) for state in blocks])
    )


def _reduce_with_frequencies(batch: Batch, reduce_weighted: Callable[[Batch], State]) -> State:
    """Return the state with each row repeated according to its frequency.

    `reduce_weighted` must treat the frequencies as weights.
    """
    for chunk in batch.chunks:
        for series, columns in enumerate(chunk.per_column or [chunk.columns]):
            if series == 0 or columns[2] is not chunk.columns[2]:
                _require_integer_frequencies(batch, chunk._replace(columns=columns), series)
    state = reduce_weighted(batch)
    values = expand_fields(state.values)
    n_used = np.rint(get_field(values, "weight"))
    if get_field(values, "n_missing").any():
        # Regressing the frequencies on themselves excludes only rows with a missing frequency,
        # which gives the total frequency.
        frequency_states = reduce_weighted(
            batch._replace(chunks=list(map(_select_frequencies, batch.chunks)))
        ).values
        n_excluded = (
            np.rint(get_field(frequency_states, "weight"))
            - n_used
            + get_field(frequency_states, "n_missing")
        )
        get_field(values, "n_missing")[...] = n_excluded
    total_counts = n_used + get_field(values, "n_missing")
    if total_counts.max(initial=0) >= _MAX_EXACT_COUNT:
        raise ValueError(f"frequencies must sum to less than 2**53; got {total_counts.max():g}")
    get_field(values, "n")[...] = get_field(values, "weight")[...] = n_used
    for name in ("weight_low", "log_weight", "log_weight_low"):
        get_field(values, name)[...] = 0
    state = State(values, state.labels._replace(weighted=False), state.keys)
    if state.keys is None:
        return state
    is_present = total_counts.any(axis=tuple(range(1, total_counts.ndim)))
    return state if is_present.all() else state.select(is_present)


def _select_frequencies(chunk: Chunk) -> Chunk:
    """Return `chunk` with x and y replaced by the frequencies."""
    per_column = tuple((columns[2],) * 3 for columns in chunk.per_column)
    return chunk._replace(columns=(chunk.columns[2],) * 3, per_column=per_column)


def _require_integer_frequencies(batch: Batch, chunk: Chunk, first_series: int) -> None:
    """Raise `ValueError` if a frequency in `chunk` is not an integer."""
    column = chunk.columns[2]
    if column.values.dtype.kind in "biu" and column.divisor == 1:
        return
    column = _collapse_broadcast_axes(column)
    shape = column.values.shape[:-1]
    block_rows = max(_VALIDATION_BLOCK_VALUES // max(int(np.prod(shape)), 1), 1)
    for start, stop in parallel.split_range(column.n_rows, block_rows):
        frequencies = column.slice_rows(start, stop).to_doubles()
        if (is_fractional := frequencies > np.floor(frequencies)).any():
            *series_index, row = np.argwhere(is_fractional)[0].tolist()
            series = int(np.ravel_multi_index(series_index, chunk.shape)) if shape else first_series
            template = (
                "{} is not an integer at position {}; it must be a whole number, not {!r}; "
                "for fractions, use weights="
            )
            raise make_invalid_value_error(batch, chunk, template, 2, series, start + row)


def _collapse_broadcast_axes(column: Column) -> Column:
    """Return `column` with each broadcast series axis reduced to length 1."""

    def collapse_axes(array: Array) -> Array:
        return array[tuple(slice(None if stride else 1) for stride in column.values.strides[:-1])]

    return column.convert_to_mask().map_arrays(collapse_axes) if column.values.ndim > 1 else column
