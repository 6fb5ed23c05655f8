"""States: their layout, selection, and merges with labels and keys aligned."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns import objects
from slrfast._columns.column import ArrayChunk, Column
from slrfast._columns.key_encoder import compute_group_order, factorize_keys
from slrfast._columns.keys import (
    DEFAULT_KEY_TYPE,
    NO_KEY_TYPES,
    UNKNOWN,
    Keys,
    KeyType,
    KeyTypes,
    count_groups,
    merge_types,
    take_keys,
    to_public_array,
    to_strings,
)
from slrfast._columns.names import (
    UNNAMED,
    SeriesNames,
    Unnamed,
    format_grid_mismatch,
    list_candidate_names,
    normalize_name,
)
from slrfast._state import decay
from slrfast._util import parallel
from slrfast._util.types import Array, Codes, Count, Floats, Index, Shape

# FIELDS names the fields of a state array, in the kernel's order. An array may omit trailing
# fields.
FIELDS = (
    "n",
    "n_missing",
    "mean_x",
    "mean_x_low",
    "mean_y",
    "mean_y_low",
    "slope",
    "slope_low",
    "sxx",
    "rss",
    "weight",
    "log_weight",
    "weight_low",
    "sxx_low",
    "rss_low",
    "log_weight_low",
)
_FIELD_INDEXES = frozendict({name: index for index, name in enumerate(FIELDS)})

_MIN_SPAN_LENGTH = 1 << 16
# Each span has at least this many input states per output state, so that merging the spans' totals
# is cheap.
_SPAN_STATES_PER_TOTAL = 64


def get_field(values: Floats, name: str) -> Floats:
    """Return the field `name` of `values` (fields, ...), or its default if `values` omits it."""
    if _FIELD_INDEXES[name] < len(values):
        return values[_FIELD_INDEXES[name], ...]
    return values[0, ...] if name == "weight" else np.broadcast_to(0.0, values.shape[1:])


def expand_fields(values: Floats) -> Floats:
    """Return `values` as a C-contiguous array, with defaults for any omitted fields."""
    if len(values) < len(FIELDS):
        values = np.stack([get_field(values, name) for name in FIELDS])
    return np.ascontiguousarray(values)


class AmbiguousName(Unnamed):
    """A name "x" or "y" from format 1: either a column of that name, or an unnamed column."""

    __slots__ = ()


class Labels(NamedTuple):
    time_unit: str
    x_kind: str = "number"
    x_name: str = UNNAMED["x"]
    y_name: str = UNNAMED["y"]
    weighted: bool = False
    weights_name: str = UNNAMED["weights"]
    # `from_table` is true if the names were given with data=. A Series name is unreliable, as
    # np.log keeps it.
    from_table: bool = False
    grid: str | None = None  # `grid` is a digest of the coordinates of a DataArray's series axes.
    series: SeriesNames | None = None  # `series` names the series along the last axis.
    key_types: KeyTypes = NO_KEY_TYPES  # `key_types` omits the keys of DEFAULT_KEY_TYPE.
    halflife: Any = None  # `halflife` is a decay.Halflife if the state is discounted.


def get_field_names(labels: Labels) -> tuple[str, ...]:
    """Return the names of all fields of a state with `labels`."""
    return FIELDS if labels.halflife is None else FIELDS + decay.DECAY_FIELDS


class State(NamedTuple):
    """An array of states, of shape (fields, ...). Its arrays are immutable once shared.

    Groups, if any, are on axis 1 of `values`. Named series, if any, are on the last axis.
    """

    values: Floats
    labels: Labels
    keys: Keys | None = None

    @property
    def shape(self) -> Shape:
        return self.values.shape[1:]

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle_state, tuple(self)

    def is_empty(self) -> bool:
        """Return whether no row has been added. An empty state merges with any shape."""
        if self.keys is not None:
            return self.shape[0] == 0
        return self.values.ndim == 1 and not (self.values[0] or self.values[1])

    def has_rows(self) -> bool:
        return bool(self.values[0].any())

    def get_counts(self, name: str) -> Count:
        counts = get_field(self.values, name)
        return counts.astype(np.int64) if counts.ndim else int(counts)

    def get_group_keys(self) -> dict[str, Array] | None:
        keys = self.keys
        return None if keys is None else {name: to_public_array(key) for name, key in keys.items()}

    def select(self, index: Index) -> State:
        """Apply a NumPy `index`. Keys and series names are kept if their axis is kept."""
        index = index if isinstance(index, tuple) else (index,)
        selected_values = np.moveaxis(self.values, 0, -1)[(*index, slice(None))]
        keys, labels = None, self.labels._replace(grid=None) if self.labels.grid else self.labels
        group_index, series = (resolve_axis_index(index, self.shape, axis) for axis in (0, -1))
        if self.keys is not None and np.ndim(group_index) == 1:
            keys = take_keys(self.keys, group_index)
        if labels.series is not None:
            labels = labels._replace(
                series=labels.series.take_series(series) if np.ndim(series) else None
            )
            if series is not None and not np.ndim(series):
                names_by_label = zip(("x_name", "y_name"), self.labels.series or (), strict=True)
                names: dict[str, Any] = {
                    label: str(series_names[series])
                    for label, series_names in names_by_label
                    if series_names
                }
                labels = labels._replace(**names)
        labels = labels if keys or not labels.key_types else labels._replace(key_types=NO_KEY_TYPES)
        return State(np.moveaxis(selected_values, -1, 0).copy(), labels, keys)

    def reindex_series(self, series: SeriesNames) -> State:
        """Return the state reindexed to `series`. A series that it lacks gets an empty state."""
        assert self.labels.series is not None
        indexes = self.labels.series.match_indexes(series)
        values = self.values.take(indexes, axis=-1)
        values[..., indexes < 0] = 0
        return State(values, self.labels._replace(series=series), self.keys)


def resolve_axis_index(index: Index, shape: Shape, axis: int) -> Any:
    """Return the index or indexes that `index` selects on `axis`, or None if it combines axes."""
    index_items = list(index) if isinstance(index, tuple) else [index]
    is_integer = [
        isinstance(item, int | np.integer) and type(item) is not bool for item in index_items
    ]
    is_basic = [item is ... or isinstance(item, slice) for item in index_items]
    index_arrays = [
        item
        for item, *kinds in zip(index_items, is_integer, is_basic, strict=True)
        if not any(kinds)
    ]
    is_mixed = len(index_arrays) > 1 or any(np.ndim(array) != 1 for array in index_arrays)
    if not shape or is_mixed or (index_arrays and any(is_integer) and len(shape) > 2):
        return None
    ellipsis_index = next(
        (i for i, item in enumerate(index_items) if item is ...), len(index_items)
    )
    index_items[ellipsis_index : ellipsis_index + 1] = [slice(None)] * (
        len(shape) - len(index_items) + (ellipsis_index < len(index_items))
    )
    item = index_items[axis]
    return (
        item % shape[axis] if isinstance(item, int | np.integer) else np.arange(shape[axis])[item]
    )


def _unpickle_state(values: Floats, labels: Labels, keys: Keys | None) -> State:
    """Rebuild a State, aligning `values` for the kernel: Dask unpickles at arbitrary addresses."""
    return State(np.require(values, None, "A"), labels, keys)


_EMPTY_STATE_VALUES = np.zeros(len(FIELDS))
_EMPTY_STATE_VALUES.flags.writeable = False


def make_empty_state(time_unit: str, halflife: decay.Halflife | None = None) -> State:
    labels = Labels(time_unit, halflife=halflife)
    return State(
        _EMPTY_STATE_VALUES if halflife is None else np.zeros(len(get_field_names(labels))), labels
    )


def merge_labels(earlier_state: State, later_state: State) -> Labels:
    earlier_labels, later_labels = earlier_state.labels, later_state.labels
    if earlier_labels == later_labels:
        return earlier_labels
    # A chunk with no valid rows, such as a list of None, may have the wrong x_kind.
    had_rows = earlier_state.has_rows()
    if had_rows and later_state.has_rows():
        if earlier_labels.x_kind != later_labels.x_kind:
            raise TypeError(
                f"x must have one type in all chunks and states; got {earlier_labels.x_kind} and "
                f"{later_labels.x_kind}. Convert x to the same type in all of them"
            )
        if earlier_labels.x_kind != "number" and earlier_labels.time_unit != later_labels.time_unit:
            raise ValueError(
                "states must have the same time_unit to be merged; got "
                f"{earlier_labels.time_unit!r} and {later_labels.time_unit!r}"
            )
    if earlier_labels.grid and later_labels.grid and earlier_labels.grid != later_labels.grid:
        mismatch_text = format_grid_mismatch(
            *(state.shape[state.keys is not None :] for state in (earlier_state, later_state))
        )
        raise ValueError(
            f"states must have the same coordinates of x and y to be merged, but {mismatch_text}"
        )
    x_name, y_name = merge_names(earlier_labels, later_labels)
    weights_names = {
        labels.weights_name
        for labels in (earlier_labels, later_labels)
        if type(labels.weights_name) is not Unnamed
    }
    key_type_maps = earlier_labels.key_types, later_labels.key_types
    return (earlier_labels if had_rows else later_labels)._replace(
        x_name=x_name,
        y_name=y_name,
        weighted=earlier_labels.weighted or later_labels.weighted,
        weights_name=weights_names.pop() if len(weights_names) == 1 else UNNAMED["weights"],
        from_table=earlier_labels.from_table or later_labels.from_table,
        grid=earlier_labels.grid or later_labels.grid,
        series=earlier_labels.series or later_labels.series,
        key_types={
            name: merge_types(
                *(
                    key_types_by_name.get(name, DEFAULT_KEY_TYPE)
                    for key_types_by_name in key_type_maps
                )
            )
            for name in {**key_type_maps[0], **key_type_maps[1]}
        },
    )


def merge_names(first_labels: Labels, second_labels: Labels) -> list[str]:
    """Return the merged x and y names. Raise ValueError if the two states name them differently."""
    x_names, y_names = (
        (first_labels.x_name, second_labels.x_name),
        (first_labels.y_name, second_labels.y_name),
    )
    # Treat format 1's "x" or "y" as a column name if the other state's name refers to "x" or "y".
    has_ambiguous_mismatch = any(
        isinstance(name, AmbiguousName)
        and other_name != name
        and list_candidate_names(other_name)[-1] in ("x", "y")
        for name_pair in (x_names, y_names)
        for name, other_name in (name_pair, name_pair[::-1])
    )
    explicit_names = [
        [name for name in name_pair if not isinstance(name, Unnamed)]
        for name_pair in (x_names, y_names)
    ]
    # A single named column cannot match multiple named series in the other state.
    has_series_mismatch = any(
        explicit_names[role_index]
        and labels.series
        and labels.series[role_index]
        and not (other_labels.series and other_labels.series[role_index])
        for labels, other_labels in ((first_labels, second_labels), (second_labels, first_labels))
        for role_index in (0, 1)
    )
    if has_series_mismatch:
        column_texts = [
            f"y={series.y or labels.y_name!r} on x={series.x or labels.x_name!r}"
            for labels in (first_labels, second_labels)
            for series in [labels.series or SeriesNames(None, None)]
        ]
        raise ValueError(
            "x and y must each be a single column in both states, or named series in both; a "
            "state with one named column cannot be merged with one that has multiple named "
            f"series; got {' and '.join(column_texts)}"
        )
    if has_ambiguous_mismatch or any(
        len(set(map(normalize_name, names))) > 1 for names in explicit_names
    ):
        raise ValueError(
            f"states must have the same x and y names: a state of {first_labels.y_name!r} on "
            f"{first_labels.x_name!r} cannot be merged with one of {second_labels.y_name!r} on "
            f"{second_labels.x_name!r}; if these are the same quantities, give both the same names "
            "with Moments.rename(x=..., y=...)"
        )
    return [
        (names or name_pair)[0]
        for names, name_pair in zip(explicit_names, (x_names, y_names), strict=True)
    ]


def align_series(left: State, right: State) -> tuple[State, State]:
    """Reindex both states to the union of their series, with those of `left` first."""
    left_series, right_series = left.labels.series, right.labels.series
    if left_series is None or right_series is None or left_series == right_series:
        return left, right
    new_series = right_series.take_series(left_series.match_indexes(right_series) < 0)
    if new_series.size:
        left_series = SeriesNames(
            *(x + y if x and y else None for x, y in zip(left_series, new_series, strict=True))
        )
        left = left.reindex_series(left_series)
    return left, right.reindex_series(left_series)


def align_key_names(left: State, right: State) -> tuple[State, State]:
    """Return both states with the same key names in the same order."""
    left_keys, right_keys = left.keys, right.keys
    if left_keys is None:
        raise ValueError(
            "states must all have groups (by=), or all have none: rows without groups cannot be "
            f"merged with rows grouped by {list(right_keys or ())}"
        )
    if right_keys is None:
        missing_key = f"by={dict.fromkeys(left_keys)}"
        raise ValueError(
            "states must all have groups (by=), or all have none: rows grouped by "
            f"{list(left_keys)} cannot be merged with rows without groups. In Moments.update, "
            f"by=None means no groups; for an event whose key is missing, pass {missing_key}"
        )
    if set(left_keys) == set(right_keys):
        right = right._replace(keys={name: right_keys[name] for name in left_keys})
        return _upgrade_period_keys(left, right.labels.key_types), _upgrade_period_keys(
            right, left.labels.key_types
        )
    if len(left_keys) == len(right_keys) == 1 and UNNAMED["by"] in (*left_keys, *right_keys):
        (name,) = {*left_keys, *right_keys} - {UNNAMED["by"]}
        return _rename_key(left, name), _rename_key(right, name)
    raise ValueError(
        "by must have the same key names in every update and state: rows grouped by "
        f"{list(left_keys)} and by {list(right_keys)} cannot be merged. For an event with several "
        "keys, pass by= as a dict of the keys by name"
    )


def _upgrade_period_keys(state: State, other_types: KeyTypes) -> State:
    """Convert period keys that format 1 saved as ordinals to text, to match `other_types`."""
    keys = dict(state.keys or {})
    names = [
        name
        for name, key_type in state.labels.key_types.items()
        if key_type == UNKNOWN
        and other_types.get(name, DEFAULT_KEY_TYPE).kind == "period"
        and keys[name].values.dtype == np.int64
    ]
    for name in names:
        frequency = other_types[name].detail.removeprefix("period[")[:-1]
        texts = to_strings(objects.from_ordinals(keys[name], frequency, "by"))
        keys[name] = Column(np.array(texts, object), keys[name].mask)
    return state._replace(keys=keys) if names else state


def _rename_key(state: State, name: str) -> State:
    key_types = dict(zip([name], state.labels.key_types.values(), strict=False))
    keys = dict(zip([name], (state.keys or {}).values(), strict=True))
    return State(state.values, state.labels._replace(key_types=key_types), keys)


def sort_groups(state: State) -> State:
    """Reorder the groups from sorted key order to the display order of their key types."""
    order = None if state.keys is None else compute_group_order(state.keys, state.labels.key_types)
    if order is None or state.keys is None:
        return state
    return State(state.values.take(order, axis=1), state.labels, take_keys(state.keys, order))


def merge_by_key(states: Sequence[State], workers: int | None) -> State:
    """Merge keyed states whose key columns correspond, under the labels of the first."""
    columns = zip(*(state.keys.values() for state in states if state.keys is not None), strict=True)
    indexes, keys = factorize_keys(list(states[0].keys or ()), list(columns), workers)
    labels = states[0].labels
    values = np.zeros((len(get_field_names(labels)), count_groups(keys), *states[0].shape[1:]))
    series_count, stop = math.prod(values.shape[2:]), 0
    if series_count != 1:
        indexes = compute_fit_indexes(indexes, series_count).ravel()
    for state in states:
        start, stop = stop, stop + state.shape[0] * series_count
        source = np.ascontiguousarray(state.values).reshape(len(state.values), stop - start)
        target = values.reshape(len(values), values[0].size)
        if labels.halflife is None:
            _merge_at_indexes(target, indexes[start:stop], source, start == 0, workers)
        else:
            decay.merge_at(target, indexes[start:stop], source, labels.halflife)
    return sort_groups(State(values, labels, keys))


def compute_fit_indexes(groups: Codes, series_count: int) -> Codes:
    """Return the flat index of each fit of `groups`, with shape (len(groups), series_count)."""
    return np.add(groups[:, None] * series_count, np.arange(series_count), dtype=np.int32)


def _merge_at_indexes(
    target: Floats, indexes: Codes, source: Floats, is_first: bool, workers: int | None
) -> None:
    """Merge `source` (fields, n) into `target` (fields, fits) in place, at `indexes` (n,)."""
    if (indexes[1:] > indexes[:-1]).all():
        merge_range = functools.partial(kernel.merge_at, target, indexes, source, is_first)
        parallel.run_over_ranges(merge_range, len(indexes), parallel.MERGE_COST, workers)
        return
    # After `State.select`, `indexes` may be unsorted and may have duplicates.
    order = np.argsort(indexes, kind="stable")
    occurrence_indexes = np.arange(len(order)) - np.searchsorted(indexes[order], indexes[order])
    order_by_occurrence = order[np.argsort(occurrence_indexes, kind="stable")]
    for batch in np.split(order_by_occurrence, np.cumsum(np.bincount(occurrence_indexes))[:-1]):
        _merge_at_indexes(target, indexes[batch], source.take(batch, axis=1), is_first, workers)
        is_first = False


def merge_spans(span_states: Floats, workers: int | None) -> Floats:
    """Merge an array of shape (spans, fields, fits) along its first axis."""
    if len(span_states) == 1:
        return span_states[0, ...]
    result = np.zeros(span_states.shape[1:])
    tile_count = -(-span_states.shape[2] // kernel.TILE_SERIES) if len(span_states) else 0
    merge_tiles = functools.partial(kernel.merge_parts, span_states, result)
    parallel.run_over_ranges(
        merge_tiles, tile_count, len(span_states) * parallel.LANE_MERGE_COST, workers
    )
    return result


def regroup_state(
    state: State, columns: Mapping[str, tuple[Sequence[ArrayChunk], KeyType]], workers: int | None
) -> State:
    """Merge the groups of `state` by the new keys in `columns`, which have a row for each group."""
    codes, keys = np.zeros(state.shape[0], np.int32), None
    if columns:
        codes, keys = factorize_keys(list(columns), [key for key, _ in columns.values()], workers)
    labels = state.labels._replace(
        key_types={name: type_ for name, (_, type_) in columns.items() if type_ != DEFAULT_KEY_TYPE}
    )
    shape = (*([count_groups(keys)] if keys else []), *state.shape[1:])
    if (series_count := math.prod(state.shape[1:])) != 1:
        codes = compute_fit_indexes(codes, series_count).ravel()
    values = merge_by_code(state.values, codes, math.prod(shape), labels, workers)
    return sort_groups(State(values.reshape(len(values), *shape), labels, keys))


def merge_by_code(
    values: Floats, codes: Codes, code_count: int, labels: Labels, workers: int | None
) -> Floats:
    """Merge the states in `values` that have equal `codes`, in row order.

    The result has shape (fields, code_count). A state with a unique code is copied bit for bit.
    """
    source = np.ascontiguousarray(values).reshape(len(values), len(codes))
    if labels.halflife is not None:
        values = np.zeros((len(source), code_count))
        if np.bincount(codes).max(initial=0) > 1:
            decay.require_mergeable(labels.halflife)
            decay.merge_at(values, codes, source, labels.halflife)
        else:
            values[:, codes] = source
        return values
    # The spans do not depend on the thread count, so the result is bitwise reproducible.
    spans = parallel.split_range(
        len(codes), max(_MIN_SPAN_LENGTH, _SPAN_STATES_PER_TOTAL * code_count)
    )
    span_totals = np.zeros((max(len(spans), 1), len(FIELDS), code_count))
    parallel.run_tasks(
        lambda span_index: kernel.merge_by_code(
            span_totals[span_index], codes, source, *spans[span_index]
        ),
        range(len(spans)),
        parallel.count_threads(workers, len(codes) * parallel.MERGE_COST),
    )
    return functools.reduce(kernel.merge_pair, span_totals)
