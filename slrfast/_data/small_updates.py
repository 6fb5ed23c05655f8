"""The fast path that passes a single row, short columns or a small table to the accumulator.

These functions return None for invalid input, so that the general path raises every error.
"""

from typing import Any

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._data.arrow import get_column_viewer, view_columns
from slrfast._data.convert import to_array_chunks, view_as_ndarray
from slrfast._data.request import Request, get_container_name
from slrfast._state.accumulator import SmallUpdate
from slrfast._util.types import Array, get_type_name, has_type_attribute

_NUMERIC_ROLES = "x", "y", "weights", "times"
_SERIES_LIBRARIES = frozenset({"pandas", "polars", "pyarrow"})


def view_small_update(request: Request, has_many_series: bool) -> SmallUpdate | None:
    """Return the rows of `request` in a form that the kernel may accept, or None."""
    columns, data = request.columns, request.data
    if has_many_series and has_type_attribute(columns["x"], "__len__"):
        return None
    if request.progress or "frequencies" in columns or request.source.is_distributed:
        return None
    if type(request.axis) is not int or request.axis != 0:
        return None
    x, y, weights, times = names = tuple(map(columns.get, _NUMERIC_ROLES))
    by, allow_missing = columns.get("by"), request.nan_policy == "omit"
    max_rows = kernel.SPAN_ROWS if by is None else kernel.MAX_KEYED_BATCH_ROWS
    if data is None or type(data) is dict:
        x_values = x if data is None else data.get(x) if type(x) is str else ()
        if type(x_values) is np.ndarray and x_values.ndim != 1:
            return None
        if has_type_attribute(x_values, "__len__") and not 0 < _count_rows(x_values) <= max_rows:
            return None
        if not _is_series(x_values):
            return SmallUpdate(x, y, data, weights, by, times, None, allow_missing)
        if data is not None:
            return None
    elif get_column_viewer(type(data)) is None or not 0 < len(data) <= max_rows:  # type: ignore[arg-type]
        return None
    try:
        viewed_columns = _view_series(names, by) if data is None else _view_table(data, names, by)
    except Exception:  # Each library has its own errors for an absent name or an unsupported type.
        return None
    if viewed_columns is None:
        return None
    (x, y, weights, times), keys, signature = viewed_columns
    return SmallUpdate(x, y, None, weights, keys, times, signature, allow_missing)


def view_dense_table(table: Any, x: Any, y: Any, weights: Any) -> tuple[Any, ...] | None:
    """Return the arrays and the `names` of `view_small_update`, without building a request.

    Return None unless `view_columns` accepts the named columns of a small `table`.
    """
    if not (type(x) is type(y) is str and (weights is None or type(weights) is str)):
        return None
    if get_column_viewer(type(table)) is None or len(table) > kernel.SPAN_ROWS:  # type: ignore[arg-type]
        return None
    arrays = view_columns(table, (x, y) if weights is None else (x, y, weights))
    if arrays is None:
        return None
    return arrays[0], arrays[1], None if weights is None else arrays[2], ((x, y, weights, None),)


# _ViewedColumns holds the arrays of `_NUMERIC_ROLES`, the key columns by name, and a signature that
# determines the state's labels.
type _ViewedColumns = tuple[list[Any], dict[Any, Any] | None, object]


def _count_rows(column: Any) -> int:
    return len(column) if type(column) in (np.ndarray, list) or _is_series(column) else 0


def _is_series(column: Any) -> bool:
    library, name = get_type_name(type(column))
    return library in _SERIES_LIBRARIES and name.endswith(("Series", "Array"))


def _view_table(table: Any, names: tuple[Any, ...], by: Any) -> _ViewedColumns | None:
    key_names = () if by is None else by if type(by) in (list, tuple) else (by,)
    used_names = [name for name in names if name is not None]
    if any(type(name) is not str for name in (*used_names, *key_names)):
        return None
    arrays: list[Any] | None = view_columns(table, used_names)
    arrays = arrays or [_view_values(table[name]) for name in used_names]
    array_by_name = dict(zip(used_names, arrays, strict=True))
    keys = {name: table[name] for name in key_names}
    if len(keys) < len(key_names) or (by is not None and not keys):
        return None
    return _add_keys(list(map(array_by_name.get, names)), keys, names)


def _view_series(columns: tuple[Any, ...], by: Any) -> _ViewedColumns | None:
    keys = {} if by is None else by if type(by) is dict else {get_container_name(by, ""): by}
    indexes = [
        column.index for column in (*columns, *keys.values()) if has_type_attribute(column, "iloc")
    ]
    if not all(index.equals(indexes[0]) for index in indexes[1:]) or (by is not None and not keys):
        return None
    arrays = [None if column is None else _view_values(column) for column in columns]
    names = [get_container_name(column, "") for column in columns]
    return _add_keys(arrays, keys, ("arguments", type(by), *names))


def _view_values(column: Any) -> Array | list[Any]:
    """Return numbers or times as an array or a list. Raise TypeError for any other `column`."""
    if type(column) is list:
        return column
    if (array := view_as_ndarray(column)) is not None:
        return array
    if _is_series(column):
        chunk, *other_chunks = to_array_chunks(column, "x")
        if not other_chunks and isinstance(chunk, Column) and chunk.divisor == 1:
            if chunk.time is not None and chunk.values.itemsize == 8:
                return chunk.to_times()
            if chunk.values.dtype in (np.float64, np.float32):
                return chunk.to_doubles()
    raise TypeError(
        f"column must be a list or one chunk of numbers or times; got {type(column).__name__}"
    )


def _add_keys(arrays: list[Any], keys: dict[Any, Any], names: object) -> _ViewedColumns | None:
    key_lists, dtypes = {}, []
    for name, column in keys.items():
        if type(column) in (np.ndarray, list):
            key_lists[name] = column
            continue
        if not _is_series(column):
            return None
        is_arrow = not has_type_attribute(column, "dtype")
        dtype = column.type if is_arrow else column.dtype
        # Use the general path for an Arrow dictionary, whose dtype omits its levels, and for Arrow
        # nulls, which NumPy converts to floats.
        if hasattr(getattr(dtype, "pyarrow_dtype", dtype), "index_type"):
            return None
        if is_arrow and column.null_count:
            return None
        key_lists[name] = column.to_numpy(zero_copy_only=False) if is_arrow else column.to_list()
        dtypes.append((type(column), dtype))
    return arrays, key_lists or None, (names, *dtypes)
