"""Alignment of columns: their indexes, their axes and their array chunk boundaries."""

import itertools
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
lazy import hashlib

import numpy as np
lazy import pandas

from slrfast._columns.column import Column
from slrfast._columns.names import (
    ROLES,
    ClusterName,
    SeriesNames,
    Transform,
    check_positional_pairing,
    describe_column,
    format_names,
    to_comparable_names,
    to_names,
)
from slrfast._data.arrow import StoredChunk
from slrfast._util.types import Array, has_type_attribute, is_instance

# A column with fewer rows is copied, which is faster than a separate kernel call.
MIN_ZERO_COPY_ROWS = 1 << 12


class NamedColumn(NamedTuple):
    """An input column, with its role and name."""

    role: str
    name: str
    source: Any
    transform: Transform | None = None
    # `members` has one column per series, if the series are separate columns.
    members: tuple[NamedColumn, ...] = ()
    is_untyped: bool = False  # `is_untyped` is true if the column is in `SourceTable.untyped`.

    @property
    def label(self) -> str:
        return describe_column(self.role, self.name)


def check_indexes(columns: Sequence[NamedColumn], axis: int) -> None:
    """Raise ValueError if pandas columns differ in index, since rows are paired by position."""
    first_label, first_index = "", None
    for column in columns:
        if not has_type_attribute(column.source, "iloc"):
            continue
        axes = column.source.axes
        index = axes[axis if -len(axes) <= axis < len(axes) else 0]
        if first_index is None:
            first_label, first_index = column.label, index
        elif len(index) == len(first_index) and not index.equals(first_index):
            raise ValueError(
                f"{first_label} and {column.label} must have equal pandas indexes, but have "
                f"different indexes, {_format_index(first_index)} and {_format_index(index)}; "
                "align them first, or pass .to_numpy() to pair the rows by position"
            )


def _format_index(index: Any) -> str:
    """Return the first labels of the pandas `index` and its dtype, for an error message."""
    return f"[{', '.join(map(str, index[:5]))}{', ...' * (len(index) > 5)}] of dtype {index.dtype}"


def select_by_labels(source: Any, labels: Mapping[str, Any], argument: str) -> Any:
    """Return the entries of a pandas Series at `labels`, which maps level names to values.

    Return `source` unchanged if it is not a Series, or if it has the default RangeIndex.
    """
    if not is_instance(source, "pandas", "Series"):
        return source
    index = source.index
    if index.name is None and index.equals(pandas.RangeIndex(len(index))):
        return source
    level_names = index.names if set(index.names) <= set(labels) else list(labels)
    if len(level_names) != index.nlevels:
        mismatch_text = f"the levels {list(index.names)}"
    elif not index.is_unique:
        mismatch_text = f"the duplicate label {index[index.duplicated()].tolist()[0]!r}"
    else:
        requested_index = pandas.MultiIndex.from_arrays([labels[name] for name in level_names])
        positions = index.get_indexer(
            requested_index if len(level_names) > 1 else requested_index.get_level_values(0)
        )
        if (positions >= 0).all():
            return source.iloc[positions]
        missing_label = requested_index[positions.argmin()]
        mismatch_text = f"no label {', '.join(map(str, missing_label))}"
    raise ValueError(
        f"the index of {argument} must contain each {' and '.join(level_names)} exactly once, but "
        f"has {mismatch_text}; to select by position, pass .to_numpy()"
    )


def reject_none(source: object, role: str) -> None:
    """Raise TypeError if `source` is None: one missing value cannot replace a whole column."""
    if source is None:
        advice = "; for a trend over the rows, pass np.arange(len(y))" if role == "x" else ""
        raise TypeError(f"{role} must be an array, or a column name with data=, not None{advice}")


def get_column_shape(array_chunks: Sequence[StoredChunk]) -> tuple[int, ...]:
    if isinstance(array_chunks[0], Column) and array_chunks[0].values.ndim != 1:
        return array_chunks[0].values.shape
    return (sum(chunk.n_rows for chunk in array_chunks),)


def align_axes(
    columns: Sequence[NamedColumn], column_chunks: list[Sequence[StoredChunk]], axis: int
) -> tuple[list[Sequence[StoredChunk]], int, tuple[int, ...]]:
    """Move the row axis of each column last.

    `column_chunks` has the array chunks of each column. Return the moved chunks, the non-negative
    row axis, and the broadcast shape of the other axes.
    """
    shapes = [get_column_shape(chunks) for chunks in column_chunks]
    n_axes = max(1, *map(len, shapes))
    if not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be an integer, not {type(axis).__name__}")
    if not -n_axes <= axis < n_axes:
        raise np.exceptions.AxisError(axis, n_axes)
    axis = operator.index(axis) % n_axes
    if n_axes == 1 and all(shape == shapes[0] for shape in shapes) and shapes[0]:
        return column_chunks, axis, ()

    def move_row_axis(array: Array) -> Array:
        if array.ndim < 2:
            return np.atleast_1d(array)
        return np.moveaxis(array.reshape((1,) * (n_axes - array.ndim) + array.shape), axis, -1)

    moved_chunks: list[Sequence[StoredChunk]] = [
        [
            chunk.map_arrays(move_row_axis) if isinstance(chunk, Column) else chunk
            for chunk in chunks
        ]
        for chunks in column_chunks
    ]
    moved_shapes = [get_column_shape(chunks) for chunks in moved_chunks]
    for column, input_shape, shape in zip(columns, shapes, moved_shapes, strict=True):
        if len(shape) > 1 and not ROLES[column.role].is_summed:
            accepts_multiple_keys = column.role == "by" and not isinstance(column.name, ClusterName)
            advice = (
                "; give several keys as a mapping of names to columns"
                if accepts_multiple_keys
                else ""
            )
            raise ValueError(
                f"{column.label} must have one axis, not the shape {input_shape}{advice}"
            )
        if shape[-1] != moved_shapes[0][-1]:
            for compared_column in (columns[0], column):
                reject_none(compared_column.source, compared_column.role)
            axis_suffix = f" along axis {axis}" if n_axes > 1 else ""
            raise ValueError(
                f"{columns[0].label} and {column.label} differ in length{axis_suffix}: "
                f"{moved_shapes[0][-1]} and {shape[-1]} rows; the lengths must be equal"
            )
    try:
        return moved_chunks, axis, np.broadcast_shapes(*(shape[:-1] for shape in moved_shapes))
    except ValueError:
        shape_list = ", ".join(
            f"{column.label} {shape}" for column, shape in zip(columns, shapes, strict=True)
        )
        raise ValueError(
            f"the shapes of the columns must broadcast along the series axes; got {shape_list}"
        ) from None


def align_array_chunks(
    columns: list[Sequence[StoredChunk]], max_rows: int | None
) -> Iterator[list[StoredChunk]]:
    """Split equal-length columns at common row boundaries, at most `max_rows` rows apart.

    Each item has one array chunk per column. At least one item is yielded.
    """
    chunk_ends = [
        list(itertools.accumulate(chunk.n_rows for chunk in chunks)) for chunks in columns
    ]
    row_count = chunk_ends[0][-1]
    boundaries = {end for chunks in chunk_ends for end in chunks if end}
    boundaries.update(range(max_rows, row_count, max_rows) if max_rows else ())
    if len(boundaries) <= 1 and all(len(chunks) == 1 for chunks in columns):
        yield [chunks[0] for chunks in columns]
        return
    chunk_indexes = [0] * len(columns)
    for start, stop in itertools.pairwise([0, *sorted(boundaries or {0})]):
        aligned_chunks = []
        for column_index, chunks in enumerate(columns):
            while chunk_ends[column_index][chunk_indexes[column_index]] < stop:
                chunk_indexes[column_index] += 1
            chunk = chunks[chunk_indexes[column_index]]
            offset = chunk_ends[column_index][chunk_indexes[column_index]] - chunk.n_rows
            is_whole_chunk = stop - start == chunk.n_rows
            aligned_chunks.append(
                chunk if is_whole_chunk else chunk.slice_rows(start - offset, stop - offset)
            )
        yield aligned_chunks


def _reorder_axis(source: Any, order: list[int], is_last_axis: bool) -> Any:
    """Reorder the labelled `source` by `order`, along axis -1 if `is_last_axis`, else axis 0."""
    if has_type_attribute(source, "dims"):
        return source[..., order] if is_last_axis else source[order]
    if has_type_attribute(source, "iloc"):
        return source.iloc[:, order] if is_last_axis and source.ndim == 2 else source.iloc[order]
    return source.select(order) if has_type_attribute(source, "column_names") else source[:, order]


def get_table_column_names(source: Any) -> list[Hashable] | None:
    """Return the column names of `source`, or None if it is not a table."""
    if not has_type_attribute(source, "columns") or getattr(source, "ndim", 2) != 2:
        return None
    if has_type_attribute(source, "map_partitions") or is_instance(source, "pandas", "DataFrame"):
        return list(source.columns.tolist())
    if is_instance(source, "polars", "DataFrame"):
        return list(source.columns)
    if is_instance(source, "pyarrow", "Table", "RecordBatch"):
        return list(source.schema.names)
    return None


def align_named_series(
    columns: list[NamedColumn], axis: int
) -> tuple[list[NamedColumn], SeriesNames | None]:
    """Pair the tables in `columns` by label. Return the reordered columns and the series names."""
    if not any(
        column.members
        or has_type_attribute(column.source, "columns")
        or has_type_attribute(column.source, "dims")
        for column in columns
    ):
        return columns, None
    _check_dimensions(
        [member for column in columns for member in column.members or (column,)], axis
    )
    has_rows_first = axis in (0, -2)
    columns = _pair_tables_by_label(columns, axis=1)
    columns = columns if has_rows_first else _pair_tables_by_label(columns, axis=0)
    summed_columns = [column for column in columns if ROLES[column.role].is_summed]
    shapes = [getattr(column.source, "shape", ()) for column in summed_columns]
    labels = [_get_axis_labels(column, int(has_rows_first)) for column in summed_columns]
    if any(
        column.members for column in summed_columns
    ):  # The members are stacked along a new axis.
        shapes = []
        labels = [[member.name for member in column.members] or None for column in summed_columns]
    if any(len(shape) > 2 for shape in shapes):
        return columns, None
    series_counts = [shape[has_rows_first] for shape in shapes if len(shape) == 2]
    series_count = max(
        [*series_counts, *(len(column_labels) for column_labels in labels if column_labels)],
        default=0,
    )
    columns, names = list(columns), {}
    for index, (column, column_labels) in enumerate(zip(summed_columns, labels, strict=True)):
        if column_labels and len(column_labels) == series_count:
            names[column.role] = to_names(column_labels)
        elif column_labels and len(column_labels) == 1:  # A single column broadcasts to all series.
            columns[index] = column._replace(name=str(column_labels[0]))
    series = SeriesNames(names.get("x"), names.get("y"))
    return columns, series if any(series) else None


def _get_axis_labels(column: NamedColumn, axis: int) -> list[Hashable] | None:
    source = column.source
    if has_type_attribute(source, "dims"):
        index = getattr(source, "indexes", {}).get(source.dims[axis]) if source.ndim == 2 else None
        return None if index is None else list(index.tolist())
    if axis:
        return get_table_column_names(source)
    return list(source.index.tolist()) if is_instance(source, "pandas", "DataFrame") else None


def _pair_tables_by_label(columns: list[NamedColumn], axis: int) -> list[NamedColumn]:
    """Reorder each table along `axis` to match an earlier table that shares its labels."""
    paired_columns: list[NamedColumn] = []
    labelled_columns: list[tuple[NamedColumn, list[Hashable]]] = []
    for column in columns:
        labels = _get_axis_labels(column, axis) if ROLES[column.role].is_summed else None
        if labels is not None and len(labels) > 1:
            for reference, reference_labels in reversed(labelled_columns):
                reference_names, column_names = to_comparable_names(reference_labels, labels)
                if not set(reference_names).isdisjoint(column_names):
                    if reference_names != column_names:
                        column, labels = (
                            _reorder_to_reference(
                                column, column_names, reference, reference_names, axis
                            ),
                            reference_labels,
                        )
                    break
                check_positional_pairing(reference_names, column_names)
            labelled_columns.append((column, labels))
        paired_columns.append(column)
    return paired_columns


def _reorder_to_reference(
    column: NamedColumn,
    column_names: list[str],
    reference: NamedColumn,
    reference_names: list[str],
    axis: int,
) -> NamedColumn:
    positions = {name: position for position, name in enumerate(column_names)}
    has_unique_names = len(column_names) == len(reference_names) == len(positions)
    if positions.keys() != set(reference_names) or not has_unique_names:
        shared_names = positions.keys() & reference_names
        unmatched_names = [
            name for name in (*reference_names, *column_names) if name not in shared_names
        ]
        mismatch_text = (
            f"only one has {format_names(unmatched_names)}"
            if unmatched_names
            else "a name is duplicated"
        )
        raise ValueError(
            f"{reference.label} and {column.label} are tables that share some names, but "
            f"{mismatch_text}; give both the same columns, or pass .to_numpy() to pair them by "
            "position"
        )
    order = [positions[name] for name in reference_names]
    return column._replace(source=_reorder_axis(column.source, order, is_last_axis=axis == 1))


def _check_dimensions(columns: Sequence[NamedColumn], axis: int) -> None:
    """Raise ValueError if pairing axes by position conflicts with the labels of a DataArray."""
    data_array_columns = [
        column
        for column in columns
        if has_type_attribute(column.source, "dims") and column.source.ndim
    ]
    n_axes = max(1, *(len(getattr(column.source, "shape", ())) for column in columns))
    if (
        not data_array_columns
        or not isinstance(axis, int | np.integer)
        or not -n_axes <= axis < n_axes
    ):
        return
    reference_by_axis: dict[int, tuple[NamedColumn, Hashable, Any]] = {}
    for column in data_array_columns:
        dims, indexes = column.source.dims, getattr(column.source, "indexes", {})
        positions = [axis % n_axes] if len(dims) == 1 else range(n_axes - len(dims), n_axes)
        for position, dim in zip(positions, dims, strict=True):
            index = indexes.get(dim)
            reference_column, reference_dim, reference_index = reference_by_axis.setdefault(
                position, (column, dim, index)
            )
            if dim != reference_dim:
                mismatch_text = (
                    f"have the dimensions {reference_dim!r} and {dim!r} along axis {position}"
                )
            elif (
                index is not None
                and reference_index is not None
                and not index.equals(reference_index)
            ):
                mismatch_text = f"have different coordinates along {dim!r}"
            else:
                reference_by_axis[position] = (
                    reference_by_axis[position] if index is None else (column, dim, index)
                )
                continue
            raise ValueError(
                f"{reference_column.label} and {column.label} must have equal dimensions and "
                f"coordinates, but {mismatch_text}; use slrfast.xarray.fit, which pairs by name, "
                "on aligned arrays, or pass .to_numpy() to pair the values by position"
            )
    # A pandas index is compared with a coordinate only if both have the same set of labels.
    reference_column, _, coordinate = reference_by_axis.get(
        axis % n_axes, (data_array_columns[0], None, None)
    )
    for column in columns if coordinate is not None else ():
        if is_instance(column.source, "pandas", "Series", "DataFrame"):
            index = column.source.axes[axis if column.source.ndim == 2 else 0]
            is_shuffled = len(index) == len(coordinate) and not index.equals(coordinate)
            if is_shuffled and index.isin(coordinate).all() and coordinate.isin(index).all():
                raise ValueError(
                    f"{column.label} and {reference_column.label} must have their row labels in "
                    "the same order, but have the same labels in another order, "
                    f"{_format_index(index)} and {_format_index(coordinate)}; align them first, or "
                    "pass .to_numpy() to pair the rows by position"
                )


def compute_grid_digest(columns: Sequence[NamedColumn], axis: int) -> str | None:
    """Return a hash of the series' dimensions and coordinates in the first N-D DataArray.

    Return None if the series have at most one dimension, which `SeriesNames` describes.
    """
    for column in columns:
        array = (column.members or (column,))[0].source
        if (
            has_type_attribute(array, "dims")
            and array.ndim > (1 if column.members else 2)
            and -array.ndim <= axis < array.ndim
        ):
            indexes = getattr(array, "indexes", {})
            dims = [dim for position, dim in enumerate(array.dims) if position != axis % array.ndim]
            labels = [(str(dim), list(map(str, indexes.get(dim, ())))) for dim in dims]
            return hashlib.sha256(repr(labels).encode()).hexdigest()[:16]
    return None


def split_tables(columns: list[NamedColumn]) -> list[NamedColumn] | None:
    """Return `columns` with each table split into `members`, or None to read tables as arrays."""
    name_lists = [
        get_table_column_names(column.source) if ROLES[column.role].is_summed else None
        for column in columns
    ]
    tables = [
        column.source
        for column, column_names in zip(columns, name_lists, strict=True)
        if column_names
    ]
    if all(map(_is_single_block, tables)) or any(
        has_type_attribute(table, "map_partitions") for table in tables
    ):
        return None
    split_columns = []
    for column, column_names in zip(columns, name_lists, strict=True):
        source = column.source
        if not column_names:
            if len(getattr(source, "shape", ())) > 1 or _is_nested(source):
                return None
            split_columns.append(column)
            continue
        if has_type_attribute(source, "iloc"):
            sources = [series for _, series in source.items()]
        else:
            sources = (
                source.get_columns()
                if has_type_attribute(source, "get_columns")
                else source.columns
            )
        members = (
            NamedColumn(column.role, str(name), series)
            for name, series in zip(column_names, sources, strict=True)
        )
        split_columns.append(column._replace(members=tuple(members)))
    return split_columns


def _is_nested(source: object) -> bool:
    return isinstance(source, list | tuple) and bool(source) and np.ndim(source[0]) > 0


def _is_single_block(table: Any) -> bool:
    if not has_type_attribute(table, "iloc"):
        return False
    dtypes = set(table.dtypes)
    is_uniform = len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype)
    # pandas has no public API that reports whether `to_numpy` would copy.
    return is_uniform and (len(table) < MIN_ZERO_COPY_ROWS or table._mgr.nblocks == 1)


def count_members(columns: Sequence[NamedColumn]) -> int:
    """Return the number of series in `members`, or 0. A single member broadcasts."""
    counts = {column.label: len(column.members) for column in columns if column.members}
    if len(set(counts.values()) - {1}) > 1:
        count_text = " and ".join(
            f"{label} has {column_count}" for label, column_count in counts.items()
        )
        raise ValueError(f"the column counts of the tables must be equal, or 1: {count_text}")
    return max(counts.values(), default=0)


def reorder_by_series(series: SeriesNames, values: Any) -> Any:
    """Reorder the last axis of `values` to match `series`, if both have the same set of labels."""
    if has_type_attribute(values, "dims") and values.ndim:
        index = getattr(values, "indexes", {}).get(values.dims[-1])
        labels = None if index is None else list(index)
    else:
        is_series = is_instance(values, "pandas", "Series")
        labels = list(values.index) if is_series else get_table_column_names(values)
    if not labels or len(labels) != series.size:
        return values
    name_pairs = [to_comparable_names(names, labels) for names in series if names]
    for series_names, value_names in name_pairs:
        if series_names == value_names:
            return values
        if len(set(series_names)) == len(series_names) and set(series_names) == set(value_names):
            positions = {name: position for position, name in enumerate(value_names)}
            return _reorder_axis(
                values, [positions[name] for name in series_names], is_last_axis=True
            )
    for series_names, value_names in name_pairs:
        check_positional_pairing(series_names, value_names)
    return values
