"""Converting the arguments of the methods of `Fit` and `Moments` to Columns and arrays."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slrfast._columns.column import ArrayChunk, Column
from slrfast._columns.keys import (
    DEFAULT_KEY_TYPE,
    Keys,
    KeyType,
    cast_to_frame_unit,
    to_public_array,
)
from slrfast._columns.names import SeriesNames, Unnamed, describe_column
from slrfast._data.align import (
    NamedColumn,
    check_indexes,
    get_column_shape,
    reorder_by_series,
    select_by_labels,
)
from slrfast._data.convert import (
    infer_key_type,
    materialize_chunk,
    to_array_chunks,
    to_duration,
    to_numeric_column,
    unwrap_extension_array,
)
from slrfast._data.request import get_container_name, get_key_columns
from slrfast._inference.model import Line
from slrfast._state.decay import Halflife
from slrfast._state.state import AmbiguousName, State
from slrfast._util.types import Array, Floats, Index, Shape, has_type_attribute, is_instance

# A TypedKey holds the chunks of a key column and its type.
type TypedKey = tuple[Sequence[ArrayChunk], KeyType]


def convert_to_column(line: Line, values: Any, argument: str) -> Column:
    """Return `values` as one Column, aligned by label with the windows and series of `line`."""
    return to_numeric_column(_align_with_fits(line, values, argument), argument)


def convert_to_floats(line: Line, values: Any, argument: str) -> Floats:
    """Return `values` as float64, aligned as in `convert_to_column`. Times are rejected."""
    if isinstance(values, float) or (type(values) is int and abs(values) < 2**53):
        return np.array(values, float)
    column = convert_to_column(line, values, argument)
    if column.time is not None:
        raise TypeError(f"{argument} must be numbers, not {column.time}")
    return column.to_doubles()


def convert_optional_floats(line: Line, values: Any, argument: str) -> Floats | None:
    return None if values is None else convert_to_floats(line, values, argument)


def fill_default_columns(line: Line, data: Any, **columns: Any) -> dict[str, Any]:
    """Return `columns` by role. With `data`, replace each None by the fit's column name."""
    labels, series = line.labels, line.series or SeriesNames(None, None)
    missing_roles = [role for role, column in columns.items() if column is None]
    if data is None:
        if required_roles := [role for role in missing_roles if role in ("x", "y")]:
            raise TypeError(
                f"{' and '.join(required_roles)} must be passed, or data= with the fit's column "
                "names; got None"
            )
        return columns
    if "weights" in missing_roles and labels.weighted and type(labels.weights_name) is Unnamed:
        raise ValueError(
            "weights is required, because the fit's weights have no column name; got None"
        )
    default_names = {
        "x": list(series.x) if series.x else str(labels.x_name),
        "y": list(series.y) if series.y else str(labels.y_name),
        "weights": labels.weights_name if labels.weighted else None,
        "by": line.keys and list(line.keys),
    }
    return columns | {role: default_names.get(role) for role in missing_roles}


def fill_new_row_columns(
    line: Line, data: Any, x: Any, y: Any, weights: Any, by: Any
) -> dict[str, Any]:
    """Return `fill_default_columns`' result, with no default `weights` if `x` and `y` are given."""
    require_column_names(line, data, x, y)
    if x is None or y is None:
        return fill_default_columns(line, data, x=x, y=y, weights=weights, by=by)
    return fill_default_columns(line, data, x=x, y=y, by=by) | {"weights": weights}


def require_column_names(line: Line, data: Any, *columns: object) -> None:
    """Reject a default for x or y unless the fit's names came from the columns of a table.

    New rows are not validated against the fit, so a wrong default would go undetected.
    """
    labels = line.labels
    has_names = labels.from_table and not isinstance(labels.x_name, AmbiguousName)
    if data is not None and not has_names and any(column is None for column in columns):
        raise ValueError(
            f"{'x and y' if columns[1:] else 'x'} must be given, because the fit was not made with "
            "data= and has no default column names; got None; include any transformation, as in "
            "x='log(dose)'"
        )


def _align_with_fits(line: Line, values: Any, argument: str) -> Any:
    if line.has_row_axis and type(values) is not np.ndarray:
        labels = None if line.row_labels is None else line.row_labels.labels
        window_rows = _WindowRows(line.shape, line.row_axis, labels, line.series)
        if (column := window_rows.align_values(values, argument)) is not None:
            return column
    return values if line.series is None else reorder_by_series(line.series, values)


class _WindowRows(NamedTuple):
    """The rows of a `rolling` or `ewm` fit, with which a Series or DataFrame is aligned."""

    shape: Shape  # `shape` is the shape of the fit's statistics.
    axis: int  # `axis` is the row axis in `shape`.
    labels: Any  # `labels` is the pandas index of the rows, or None.
    series: SeriesNames | None

    def align_values(self, values: Any, argument: str) -> Column | None:
        """Return `values` with its rows along `axis`, masked where its index lacks a row's label.

        Return None if `values` has no axis of rows, and so broadcasts as an array does.
        """
        index = None
        if is_instance(values, "pandas", "DataFrame") and len(self.shape) == 2:
            index = values.axes[self.axis]
        elif is_instance(values, "pandas", "Series"):
            index = values.index
        elif has_type_attribute(values, "dims") and values.ndim == 1:
            index = getattr(values, "indexes", {}).get(values.dims[0])
        elif not is_instance(values, "polars", "Series"):
            return None
        is_vector = len(values.shape) == 1
        is_same_index = index is not None and self.labels is not None and index.equals(self.labels)
        if is_vector and not is_same_index and self._is_series_index(index):
            return None
        positions = None if is_same_index else self._find_positions(index, argument)
        if positions is None and (len(values) if index is None else len(index)) != self._row_count:
            return None

        if not is_vector and self.series is not None:
            values = reorder_by_series(self.series, values)
        column = to_numeric_column(values, argument).convert_to_mask()
        # `vector_shape` broadcasts a 1-D array along the row axis.
        vector_shape = (-1, *(1,) * (len(self.shape) - 1 - self.axis))
        if is_vector:
            column = column.map_arrays(lambda array: array.reshape(vector_shape))
        if positions is None:
            return column
        column = column.map_arrays(lambda array: array.take(positions, axis=-len(vector_shape)))
        return column.add_nulls((positions < 0).reshape(vector_shape))

    @property
    def _row_count(self) -> int:
        return self.shape[self.axis]

    def _is_series_index(self, index: Any) -> bool:
        if index is None or self.series is None or len(index) != self.series.size:
            return False
        names = set(map(str, index))
        return any(role_names and names == set(map(str, role_names)) for role_names in self.series)

    def _find_positions(self, index: Any, argument: str) -> Any:
        """Return each row label's position in `index` (-1 if absent), or None to skip alignment."""
        if index is None or self.labels is None:
            return None
        positions = np.full(self._row_count, -1)
        if index.is_unique and index.nlevels == self.labels.nlevels:
            positions = index.get_indexer(self.labels)
        if (positions >= 0).any():
            return positions
        is_default_index = index.name is None and np.array_equal(index, np.arange(len(index)))
        if len(index) == self._row_count and not is_default_index:
            mismatch_text = "none of their labels" if index.is_unique else "duplicate labels"
            raise ValueError(
                f"the index of {argument} must align with the fit's rows, but has {mismatch_text}; "
                "reindex it, or call .reset_index(drop=True) to pair the rows by position"
            )
        return None


def normalize_index(
    index: Index, shape: Shape, keys: Keys | None, series: SeriesNames | None
) -> Index:
    """Return `index` with series names as positions, and boolean Series aligned by label."""
    components = list(index) if isinstance(index, tuple) else [index]
    for axis, component in enumerate(components):
        if not has_type_attribute(component, "iloc") or np.asarray(component).dtype != bool:
            continue
        if keys is not None and axis == 0:
            components[axis] = select_by_labels(component, _to_pandas_labels(keys), "the mask")
        elif series is not None and axis == len(components) - 1 and (axis or len(shape) == 1):
            components[axis] = select_by_labels(
                component, {"series": series.get_display_names()}, "the mask"
            )
    index = tuple(components) if isinstance(index, tuple) else components[0]
    *leading_components, last_component = index if isinstance(index, tuple) and index else (index,)
    if series is not None and leading_components and str(index) in series.indexes_by_name:
        leading_components, last_component = (
            [],
            str(index),
        )  # The whole tuple is one label of a pandas MultiIndex.
    names = (
        [last_component]
        if isinstance(last_component, str)
        else last_component
        if has_type_attribute(last_component, "__len__") and np.ndim(last_component)
        else ()
    )
    if len(names) and all(isinstance(name, str) for name in names):
        if series is None:
            raise TypeError(
                "index must be a position, because the series have no names; got "
                f"{last_component!r}; for a key, use .group({last_component!r})"
            )
        positions = series.find_indexes(list(names))
        ellipsis = () if any(component is ... for component in leading_components) else (...,)
        index = (
            *leading_components,
            *ellipsis,
            positions[0] if isinstance(last_component, str) else positions,
        )
    # Index a dummy array, so that an IndexError refers only to the axes of `shape`.
    np.broadcast_to(False, shape)[index]
    return index


def _to_pandas_labels(keys: Keys) -> dict[str, Array]:
    """Return each key column as `to_public_array` does, with times in a pandas unit."""
    return {name: cast_to_frame_unit(to_public_array(key), "s") for name, key in keys.items()}


def parse_halflife(halflife: Any) -> Halflife:
    if isinstance(halflife, numbers.Real) and not isinstance(halflife, bool | np.timedelta64):
        if not 0 < float(halflife) < math.inf:
            raise ValueError(f"halflife must be positive and finite, not {halflife!r}")
        return {"rows": float(halflife)}
    if halflife is None or (duration := to_duration(halflife, "halflife")) is None:
        raise TypeError(f"halflife must be a number of rows or a duration, not {halflife!r}")
    return {"nanoseconds": float(duration.nanoseconds)}


def convert_statistic_keys(
    by: Any, statistics: Mapping[str, Any], shape: Shape
) -> dict[str, TypedKey]:
    """Return the key columns of `by`. `statistics` broadcast to `shape`, with groups on axis 0.

    If `shape` is (), the statistics are those of one group, and a key may be a scalar.
    """
    key_columns = [
        NamedColumn("by", str(name), key)
        for name, key in get_key_columns(by, get_container_name).items()
    ]
    if not key_columns:
        raise ValueError(f"by must have at least one key column; got an empty {type(by).__name__}")
    check_indexes(
        [*(NamedColumn(name, name, values) for name, values in statistics.items()), *key_columns], 0
    )
    keys = {}
    for column in key_columns:
        source = column.source
        if isinstance(source, str | bytes) or not has_type_attribute(source, "__len__"):
            if shape:
                raise TypeError(
                    f"{column.label} must be a column of {shape[0]:,} keys, one per row of the "
                    f"statistics; got {source!r}"
                )
            source = [source]
        keys[column.name] = _convert_key_values(source, column.label, shape[0] if shape else 1)
    return keys


def convert_regroup_keys(state: State, by: Any) -> dict[str, TypedKey]:
    """Return the values and the type of each new key in `by`, with one value for each group."""
    if state.keys is None:
        raise ValueError("regroup requires a state made with by=; this state has no groups")
    return {
        name: _convert_key(state, name, source) for name, source in _parse_regroup_keys(by).items()
    }


def _parse_regroup_keys(by: Any) -> dict[str, Any]:
    if isinstance(by, Mapping):
        return {str(name): source for name, source in by.items()}
    names = [] if by is None else [by] if isinstance(by, str) else by
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "by must be names of the state's keys, or a mapping of new names to columns, such as "
            f'{{"region": regions}}; got {type(by).__name__}'
        )
    if len(set(names)) < len(names):
        raise ValueError(f"by must name each key once; got {list(names)}")
    return {name: name for name in names}


def _convert_key(state: State, name: str, source: Any) -> TypedKey:
    assert state.keys is not None
    if isinstance(source, str):
        if source not in state.keys:
            raise ValueError(
                f"by must name keys of the state, which are {list(state.keys)}; got {source!r}"
            )
        return [state.keys[source]], state.labels.key_types.get(source, DEFAULT_KEY_TYPE)
    label = describe_column("by", name)
    if has_type_attribute(source, "iloc"):
        source = select_by_labels(source, _to_pandas_labels(state.keys), label)
    return _convert_key_values(source, label, state.shape[0])


def _convert_key_values(source: Any, label: str, group_count: int) -> TypedKey:
    array_chunks = list(map(materialize_chunk, to_array_chunks(source, label, is_key=True)))
    shape = get_column_shape(array_chunks)
    if shape != (group_count,):
        raise ValueError(
            f"{label} must have one entry for each of the {group_count:,} groups; "
            f"got the shape {shape}"
        )
    return array_chunks, infer_key_type(unwrap_extension_array(source))
