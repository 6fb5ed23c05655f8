"""The accumulator: a mutable running total of immutable states, events and small batches.

The kernel's slot table holds canonical keys. A canonical key is a str, an int, a float, a bool, the
ticks of a time, or None if it is missing. For several key columns it is a tuple of those. A state
without groups has the one key None.
"""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._columns.key_encoder import compute_group_order, factorize_keys
from slrfast._columns.keys import (
    KeyLookup,
    Keys,
    KeyTypes,
    are_keys_equal,
    cast_to_common_type,
    count_groups,
    list_comparable_keys,
    take_keys,
)
from slrfast._columns.names import Unnamed
from slrfast._state import decay, windows
from slrfast._state.state import (
    Labels,
    State,
    align_key_names,
    align_series,
    expand_fields,
    merge_by_key,
    merge_labels,
    merge_names,
)
from slrfast._state.windows import Window, WindowRows
from slrfast._util.time_units import NANOSECONDS, check_numeric_x_unit
from slrfast._util.types import Array, Codes, Floats, Shape

_KEY_KINDS = frozendict(
    O=kernel.TEXT_KEYS,
    i=kernel.INTEGER_KEYS,
    u=kernel.UNSIGNED_KEYS,
    f=kernel.FLOAT_KEYS,
    b=kernel.BOOLEAN_KEYS,
)
# Each dtype kind maps to a sample key that no narrower dtype can hold. Other kinds use the key 0.
_WIDEST_KEYS = frozendict(O="a", i=-1, u=2**63, f=0.5)


class _SlotOrder(NamedTuple):
    """The keys and slot indexes of the groups in a slot table's snapshot."""

    keys: Keys | None
    slots: Codes  # slots[i] is the slot index of group i.
    # The groups are in the display order of `key_types`. If it is None, they may be unsorted.
    key_types: KeyTypes | None = None


def _get_key_kind(column: Column) -> int:
    dtype = column.values.dtype
    if dtype.kind == "M":
        return kernel.get_tick_length(dtype)
    return int(_KEY_KINDS.get(dtype.kind, kernel.OTHER_KEYS))


def to_canonical_keys(keys: Keys | None) -> list[Any]:
    if keys is None:
        return [None]
    columns = list(map(list_comparable_keys, keys.values()))
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def _cast_keys(keys: Keys, template: Keys) -> Keys | None:
    """Cast `keys` to the dtypes of `template`, or return None if a merge would change a dtype."""
    converted_keys = {}
    for name, column in keys.items():
        dtype = template[name].values.dtype
        if column.values.dtype != dtype:
            is_valid = np.ones(column.n_rows, bool) if column.mask is None else ~column.mask
            values = np.full(column.n_rows, _WIDEST_KEYS.get(dtype.kind, 0), dtype)
            try:
                _, cast_values = cast_to_common_type([values[:1], column.values[is_valid]], name)
            except TypeError, ValueError:
                return None
            if cast_values.dtype != dtype:
                return None
            values[is_valid] = cast_values
            column = Column.from_array(values, column.mask)
        converted_keys[name] = column
    return converted_keys


def _append_keys(column: Column, new_keys: Any) -> Column:
    """Return `column` with the canonical keys `new_keys` appended."""
    dtype = column.values.dtype
    new_values = np.array(new_keys, object)
    is_null: Array = np.equal(new_values, np.array(None))
    new_values[is_null] = "" if dtype.kind == "O" else 0
    new_values = new_values.astype(dtype if column.time is None else np.int64)
    mask = None
    if column.mask is not None or is_null.any():
        old_mask = np.zeros(column.n_rows, bool) if column.mask is None else column.mask
        mask = np.concatenate([old_mask, is_null])
    return Column.from_array(np.concatenate([column.values, new_values.astype(dtype)]), mask)


def sort_slots(
    order: _SlotOrder, new_keys: list[Any], key_types: KeyTypes, workers: int | None
) -> _SlotOrder:
    """Append `new_keys` to `order`, in consecutive slots, and sort it into display order."""
    keys = order.keys
    if keys is None or (not new_keys and order.key_types == key_types):
        return order
    if new_keys:
        new_columns = [new_keys] if len(keys) == 1 else zip(*new_keys, strict=True)
        columns = map(_append_keys, keys.values(), new_columns, strict=True)
        keys = dict(zip(keys, columns, strict=True))
    slots = np.append(order.slots, np.arange(len(order.slots), count_groups(keys), dtype=np.int32))
    ranks, sorted_keys = factorize_keys(list(keys), [[key] for key in keys.values()], workers)
    indexes = np.empty_like(ranks)
    indexes[ranks] = np.arange(len(ranks))
    if (display_order := compute_group_order(sorted_keys, key_types)) is not None:
        indexes = indexes[display_order]
    return _SlotOrder(take_keys(keys, indexes), slots[indexes], key_types)


# A keyed state is added to the slot table if the total's group count exceeds the state's by a
# factor of more than _MIN_GROUP_RATIO. Otherwise the vectorized merge of all groups is faster.
_MIN_GROUP_RATIO = 8
_KERNEL_KINDS = frozendict(
    number=kernel.NUMBER_KIND, datetime=kernel.DATETIME_KIND, timedelta=kernel.TIMEDELTA_KIND
)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=kernel.increment_fork_count)


class SmallUpdate(NamedTuple):
    """An event or a small batch, as the arguments of `kernel.Accumulator.try_add_rows`."""

    x: Any
    y: Any
    data: Any = None
    weights: Any = None
    by: Any = None
    times: Any = None
    names: Any = None
    allow_missing: bool = True


class Accumulator(kernel.Accumulator):
    """A thread-safe running total. A failed addition leaves the total unchanged.

    The total is an immutable `State` until the first small addition or lookup by key copies it into
    `table`, where both operations take time independent of the number of groups. `_state` is then a
    snapshot. Its labels and key dtypes are always current, but its groups are current only while
    `table.is_modified` is false.
    """

    __slots__ = ("_order", "_state", "_window_rows", "window")
    _order: _SlotOrder  # If `table` exists, `_order` maps the groups of `_state` to its slots.

    def __init__(self, state: State, window_rows: WindowRows | None = None) -> None:
        labels = state.labels
        if labels.time_unit != "D" and labels.x_kind == "number" and state.has_rows():
            # Version 0.2 saved a time_unit with numeric x. It had no effect on the values.
            state = state._replace(labels=labels._replace(time_unit="D"))
        # `_open_table` moves `_window_rows` into the slot table.
        self._state, self._window_rows = state, window_rows
        self.window: Window | None = None
        if window_rows is not None:
            windows.validate_rows(window_rows, state)
            if len(set(keys := to_canonical_keys(state.keys))) < len(keys):
                raise ValueError(
                    f"the keys of a state with a window must be unique; got {len(keys)} groups "
                    f"with {len(set(keys))} distinct keys"
                )
            self.window = window_rows.window

    # These properties do not refresh the snapshot.

    @property
    def labels(self) -> Labels:
        return self._state.labels

    @property
    def time_unit(self) -> str:
        return self._state.labels.time_unit

    @property
    def halflife(self) -> decay.Halflife | None:
        halflife: decay.Halflife | None = self._state.labels.halflife
        return halflife

    @property
    def series_shape(self) -> Shape:
        """The shape of the total without the group axis."""
        state = self._state
        return state.shape[state.keys is not None :]

    @property
    def shape(self) -> Shape:
        with self:
            state, table = self._state, self.table
            if state.keys is not None and table is not None and table.is_modified:
                return len(table), *state.shape[1:]
            return state.shape

    @property
    def size(self) -> int:
        """The number of fits."""
        return math.prod(self.shape)

    def is_empty(self) -> bool:
        if not self._state.is_empty():
            return False
        state, window_rows = self.read_checkpoint()
        return state.is_empty() and (window_rows is None or not len(window_rows.rows))

    # These methods read the total.

    def read(self, workers: int | None = None) -> State:
        with self:
            table = self.table
            if table is not None and table.is_modified:
                new_keys = table.list_keys(len(self._order.slots))
                self._order = sort_slots(self._order, new_keys, self.labels.key_types, workers)
                values = table.read_states(self._order.slots)
                values = values.reshape(len(values), *self.shape)
                self._state = State(values, self.labels, self._order.keys)
                table.is_modified = False
            return self._state

    def read_checkpoint(self) -> tuple[State, WindowRows | None]:
        """Return the total and its window rows, which can construct an equal `Accumulator`."""
        with self:
            state = self.read()
            if self.window is None or self.table is None:
                return state, self._window_rows
            return state, WindowRows(self.window, *self.table.read_window_rows(self._order.slots))

    def read_group(self, key: object) -> tuple[State, WindowRows | None]:
        """Return the state and the window rows of the group `key`."""
        with self:
            table = self._open_table()
            slots = self._find_slot(table, key)
            values = table.read_states(slots)
            labels = self.labels._replace(grid=None, key_types=Labels._field_defaults["key_types"])
            state = State(values.reshape(len(values), *self.series_shape), labels)
            if self.window is None:
                return state, None
            return state, WindowRows(self.window, *table.read_window_rows(slots))

    def read_statistic(
        self, statistic: int, key: object, compute_pvalue: Callable[[float, float], float]
    ) -> float:
        """Return one of `kernel.LIVE_STATISTICS` for the group of `key`, which has one series."""
        with self:
            table = self._open_table()
            is_single = key is None and self._state.keys is None
            slot = 0 if is_single else int(self._find_slot(table, key)[0])
            return table.get_statistic(slot, statistic, compute_pvalue)

    def _find_slot(self, table: kernel.SlotTable, key: object) -> Any:
        """Return the slot of `key`, as an array of shape (1,)."""
        if (keys := self._state.keys) is None:
            raise ValueError(
                f"key must be None, because this state has no groups; got {key!r}. To create "
                "groups, pass by= to update"
            )
        key_values = KeyLookup(keys, self.labels.key_types).to_comparable_key(key)
        slots = table.find_groups([key_values if len(key_values) > 1 else key_values[0]])
        if slots[0] < 0:
            raise KeyError(
                f"key must identify a group of this state, but there is no group {key!r}"
            )
        return slots

    def copy(self) -> Accumulator:
        return Accumulator(*self.read_checkpoint())

    # These methods create and configure the slot table.

    def _open_table(self) -> kernel.SlotTable:
        """Return the slot table, creating it on first use. The caller must hold the lock."""
        if self.table is not None:
            return self.table
        state, window = self._state, self.window or {}
        keys, halflife = state.keys or {}, self.halflife
        table = kernel.SlotTable(
            *(tuple(keys), tuple(map(_get_key_kind, keys.values())), self.series_shape),
            0.0 if halflife is None else decay.get_halflife_length(halflife),
            *(window.get("rows", 0), window.get("nanoseconds", 0)),
        )
        canonical_keys = to_canonical_keys(state.keys)
        if self._window_rows is None:
            table.write_states(canonical_keys, expand_fields(state.values))
        else:
            counts, rows = map(np.ascontiguousarray, self._window_rows[1:])
            table.add_window_rows(canonical_keys, counts, rows, True)
        table.is_modified = False
        self._order = _SlotOrder(state.keys, np.arange(len(canonical_keys), dtype=np.int32))
        self._set_schema(table)
        self.table, self._window_rows = table, None
        return table

    def _has_duplicate_keys(self, table: kernel.SlotTable) -> bool:
        """Return whether `_state` has a duplicate key, in which case `table` is read-only."""
        return len(table) < len(self._order.slots)

    def _set_schema(self, table: kernel.SlotTable) -> None:
        labels, horizon = self.labels, self.halflife or self.window
        x_kind = _KERNEL_KINDS[labels.x_kind]
        # The general path rejects a time_unit with numeric x.
        has_unused_unit = labels.x_kind == "number" and labels.time_unit != "D"
        if has_unused_unit or self._has_duplicate_keys(table):
            x_kind = kernel.NO_KIND
        time_kind = kernel.NO_KIND
        if horizon and decay.is_timed(horizon):
            is_elapsed = decay.has_elapsed_times(horizon)
            time_kind = kernel.TIMEDELTA_KIND if is_elapsed else kernel.DATETIME_KIND
        table.set_schema(x_kind, NANOSECONDS[labels.time_unit], time_kind, labels.weighted)

    def _make_template(self, table: kernel.SlotTable) -> State:
        """Return a one-group placeholder for the total, to pass to `_align_states`."""
        state = self._state
        keys = None if state.keys is None else take_keys(state.keys, slice(1))
        values = np.zeros((len(state.values), *((1,) if keys else ()), *self.series_shape))
        values[0] = table.has_rows()
        return State(values, state.labels, keys)

    # These methods add rows and states to the total.

    def try_add_update(self, update: SmallUpdate) -> bool:
        """Add `update` in place and return True, or return False if it might change the labels."""
        if self.table is None:
            # An update with keys, `data` or column names must first be validated by `add`.
            if update.by is not None or update.data is not None or update.names is not None:
                return False
            with self:
                if self._state.keys is not None or self.is_empty():
                    return False
                self._open_table()
        return self.try_add_rows(*update)

    def add(
        self,
        state: State,
        workers: int | None = None,
        window_rows: WindowRows | None = None,
        update: SmallUpdate | None = None,
    ) -> None:
        """Merge `state` into the total. For a total with a window, add its `window_rows` instead.

        `update` holds the rows of a small `state`. If `state` leaves the labels unchanged,
        those rows are added instead, and the table accepts later updates of the same types.
        """
        with self:
            decay.require_same_halflife(self.halflife, state.labels.halflife)
            if window_rows is not None and len(window_rows.rows):
                state = windows.tag_fits(state)
            if not self.is_empty():
                if state.is_empty():
                    return
                if window_rows is not None:
                    decay.require_same_time_kind(self.window, window_rows.window)
                if self._try_add_to_table(state, window_rows, update):
                    return
            if window_rows is None:
                self._state, self.table = _merge_states(self.read(workers), state, workers), None
            else:
                self._rebuild_windows(state, window_rows, workers)

    def _try_add_to_table(
        self, later_state: State, window_rows: WindowRows | None, update: SmallUpdate | None
    ) -> bool:
        """Add `later_state` in place. Return False if it is large or needs a new table layout."""
        if update is None and window_rows is None:
            if later_state.keys is None or self._state.keys is None:
                return False
            if _MIN_GROUP_RATIO * later_state.shape[0] >= self.shape[0]:
                return False
        table = self._open_table()
        template = self._make_template(table)
        aligned_template, later_state, labels = _align_states(template, later_state)
        if self._has_duplicate_keys(table) or _get_layout(aligned_template) != _get_layout(
            template
        ):
            return False
        if update is not None and labels == template.labels and self.try_add_rows(*update, True):
            return True
        keys = later_state.keys
        if keys and template.keys and (keys := _cast_keys(keys, template.keys)) is None:
            return False
        canonical_keys = to_canonical_keys(keys)
        if window_rows is not None:
            if later_state.labels.series is not None:
                window_rows = windows.take_fits(window_rows, later_state)
            table.add_window_rows(canonical_keys, window_rows.counts, window_rows.rows, False)
        elif len(set(canonical_keys)) == len(canonical_keys):
            earlier_values = table.read_states(table.find_groups(canonical_keys))
            earlier_values = earlier_values.reshape(len(earlier_values), *later_state.shape)
            merged_values = _merge_pair(State(earlier_values, template.labels), later_state)
            table.write_states(canonical_keys, expand_fields(merged_values))
        else:
            return False
        if labels is not template.labels:
            self._state = self._state._replace(labels=labels)
            if labels != template.labels:
                self._set_schema(table)
        return True

    def _rebuild_windows(
        self, later_state: State, later_rows: WindowRows, workers: int | None
    ) -> None:
        """Rebuild the slot table for the merge of the total and `later_state`.

        The new table has the merged groups, series and key dtypes. `later_rows` are added to it.
        """
        total_state, rows = self.read_checkpoint()
        assert rows is not None
        if not len(later_rows.rows):
            if later_state.is_empty() and later_state.keys is None:
                return
            later_state = windows.tag_fits(later_state)
        if self.is_empty():
            rows = rows._replace(window=later_rows.window)
        else:
            total_state = windows.tag_fits(total_state)
        merged_state = _merge_states(
            total_state, windows.tag_fits(later_state, has_rows=False), workers
        )
        new_accumulator = Accumulator(merged_state, windows.take_fits(rows, merged_state))
        is_added = later_state.is_empty() or new_accumulator._try_add_to_table(
            later_state, later_rows, None
        )
        assert is_added
        new_accumulator._open_table()
        # These assignments contain no call, so KeyboardInterrupt cannot be raised between them.
        self._state, self._window_rows, self.window = (
            new_accumulator._state,
            None,
            new_accumulator.window,
        )
        self._order, self.table = new_accumulator._order, new_accumulator.table


def merge_all_states(states: Iterable[State], workers: int | None = None) -> State:
    """Merge one or more `states` in order."""
    first_state, *other_states = states
    total = Accumulator(first_state)
    for state in other_states:
        total.add(state, workers)
    return total.read(workers)


def _merge_pair(earlier_state: State, later_state: State) -> Floats:
    value_arrays = (
        np.ascontiguousarray(earlier_state.values),
        np.ascontiguousarray(later_state.values),
    )
    halflife = earlier_state.labels.halflife
    return (
        kernel.merge_pair(*value_arrays)
        if halflife is None
        else decay.merge_pair(*value_arrays, halflife)
    )


def _get_layout(state: State) -> object:
    """Return a value that is equal for states whose groups fit the same slot table."""
    key_dtypes = [(name, key.values.dtype) for name, key in (state.keys or {}).items()]
    return state.shape, key_dtypes


def _align_states(total_state: State, later_state: State) -> tuple[State, State, Labels]:
    """Return two non-empty states with the same series and key names, and their merged labels."""
    if halflife := total_state.labels.halflife:
        decay.require_same_time_kind(halflife, later_state.labels.halflife)
    if total_state.labels.series != later_state.labels.series:
        total_state, later_state = align_series(total_state, later_state)
        if halflife and not decay.is_timed(halflife) and later_state.labels.series:
            later_state = later_state._replace(
                values=decay.count_absent_rows_as_missing(later_state.values)
            )
    is_keyed = total_state.keys is not None or later_state.keys is not None
    if is_keyed:
        total_state, later_state = align_key_names(total_state, later_state)
    labels = merge_labels(total_state, later_state)
    if total_state.shape[is_keyed:] != later_state.shape[is_keyed:]:
        raise ValueError(
            "states must have the same series shape to be merged; got the shapes "
            f"{total_state.shape[is_keyed:]} and {later_state.shape[is_keyed:]}"
        )
    return total_state, later_state, labels


def _merge_states(total_state: State, later_state: State, workers: int | None) -> State:
    """Return the merge of two states, in time proportional to their total number of fits."""
    if later_state.is_empty() and later_state.keys is None:
        return total_state
    if total_state.is_empty():
        if (unit := total_state.labels.time_unit) not in ("D", later_state.labels.time_unit):
            if not later_state.has_rows():
                later_state = later_state._replace(
                    labels=later_state.labels._replace(time_unit=unit)
                )
            elif later_state.labels.x_kind == "number":
                check_numeric_x_unit(unit)
            else:
                raise ValueError(
                    f"states must have the same time_unit to be merged; got {unit!r} and "
                    f"{later_state.labels.time_unit!r}"
                )
        if isinstance(total_state.labels.x_name, Unnamed) and isinstance(
            total_state.labels.y_name, Unnamed
        ):
            return later_state
        x_name, y_name = merge_names(total_state.labels, later_state.labels)
        return later_state._replace(
            labels=later_state.labels._replace(x_name=x_name, y_name=y_name)
        )
    total_state, later_state, labels = _align_states(total_state, later_state)
    if total_state.keys is None or later_state.keys is None:
        return State(_merge_pair(total_state, later_state), labels)
    is_in_order = (
        labels.key_types == total_state.labels.key_types and total_state.shape == later_state.shape
    )
    if is_in_order and are_keys_equal(total_state.keys, later_state.keys):
        return State(_merge_pair(total_state, later_state), labels, total_state.keys)
    return merge_by_key([total_state._replace(labels=labels), later_state], workers)
