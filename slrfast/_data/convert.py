"""Conversion of a column's container to views for the kernel, and inference of a key's type."""

import functools
import re
import sys
from collections import UserList, deque
from collections.abc import Callable, Iterable, KeysView, Sequence, ValuesView
from typing import Any, NamedTuple
lazy import json
lazy from fractions import Fraction

import numpy as np
lazy import pandas

from slrfast import _arrow
from slrfast import _kernel as kernel
from slrfast._columns import objects
from slrfast._columns.column import (
    ArrayChunk,
    CategoricalChunk,
    Column,
    TextChunk,
    concatenate_columns,
)
from slrfast._columns.key_encoder import factorize_column
from slrfast._columns.keys import (
    DEFAULT_KEY_TYPE,
    KeyType,
    Levels,
    get_zone_name,
    merge_levels,
    to_strings,
)
from slrfast._columns.objects import is_missing
from slrfast._data import arrow
from slrfast._data.arrow import StoredChunk
from slrfast._util.time_units import NANOSECONDS, get_tick_ratio, has_calendar_unit
from slrfast._util.types import Array, get_type_name, has_type_attribute, is_instance

_NUMERIC_SCALAR_TYPES = float, int, np.floating, np.integer, np.bool_
_NANOSECONDS_BY_UNIT = NANOSECONDS | {"min": NANOSECONDS["m"], "d": NANOSECONDS["D"]}
# `_VIEW_FUNCTIONS` is keyed by (library, type name). A function returns None if the container has
# no NumPy view.
_VIEW_FUNCTIONS: dict[tuple[str, str], Callable[[Any], Array | None]] = {
    ("numpy", "ndarray"): lambda array: array,
    ("builtins", "list"): kernel.read_list,
    ("pandas", "Series"): lambda series: (
        series.to_numpy() if isinstance(series.dtype, np.dtype) else None
    ),
    ("polars", "Series"): lambda series: (
        _arrow.view_stream(series) if series.dtype.is_numeric() else None
    ),
}

_CPU_DEVICES = (1, 3)  # These are DLPack's device types for pageable and pinned CPU memory.
# These methods identify a query of Ibis, DuckDB, Polars and DataFusion respectively.
_QUERY_METHODS = "to_pyarrow_batches", "sql_query", "collect_batches", "logical_plan"
# These are the expression types of pandas, PyArrow and Ibis. Those of Polars, Spark and DuckDB are
# detected by their `alias` method.
_EXPRESSION_TYPES = "Expression", "Deferred"
_OBJECT_KINDS = frozendict(date="date", UUID="uuid", bytes="bytes", Decimal="decimal")


def _has_arrow_export(source: object) -> bool:
    return (
        has_type_attribute(source, "__arrow_c_array__")
        or has_type_attribute(source, "__arrow_c_stream__")
        or has_type_attribute(source, "iterchunks")
    )


def is_dask_collection(source: Any) -> bool:
    """Return whether `source` is a Dask collection, or an xarray object that wraps one."""
    if not has_type_attribute(source, "__dask_graph__"):
        return False
    return not has_type_attribute(source, "chunksizes") or bool(source.__dask_graph__())


def reject_remote_data(source: Any, argument: str) -> None:
    """Raise for data that is not in this process's memory."""
    if is_dask_collection(source):
        raise TypeError(
            f"{argument} must be in memory, because this call cannot run distributed; got a Dask "
            f"collection ({_format_type(source)}); if it fits in memory, call .compute() on it "
            "first"
        )
    if has_type_attribute(source, "mapInArrow"):
        raise TypeError(
            f"{argument} must be in memory; got a Spark DataFrame, which this call would collect "
            "on the driver; a fit runs on Spark with one DataFrame as data=, so combine several "
            "with unionByName; or, if it fits in memory, call .toArrow() on it first"
        )
    # Arrow's `__dlpack_device__` raises for an array with nulls, and its export rejects GPU data.
    if _has_arrow_export(source) and not has_type_attribute(source, "__cuda_array_interface__"):
        return
    if hasattr(source, "__cuda_array_interface__") or (
        has_type_attribute(source, "__dlpack_device__")
        and source.__dlpack_device__()[0] not in _CPU_DEVICES
    ):
        raise TypeError(
            f"{argument} must be in CPU memory, but is on a GPU or other device "
            f"({_format_type(source)}); copy it to the CPU first"
        )


def _reject_query_object(source: object, argument: str) -> None:
    """Raise TypeError for a query, because each column would rerun it in an arbitrary row order."""
    if any(has_type_attribute(source, method) for method in _QUERY_METHODS):
        raise TypeError(
            f"{argument} must be an array, but is a query ({_format_type(source)}), whose rows "
            "have no fixed order; pass the whole table as data= and name its columns, or run the "
            "query first"
        )


def reject_expression(source: object, argument: str) -> None:
    """Raise for a column expression, such as ``pd.col("x")`` or ``pl.col("x")``."""
    is_container = has_type_attribute(source, "__len__") or has_type_attribute(source, "columns")
    has_expression_type = type(source).__name__ in _EXPRESSION_TYPES
    if has_expression_type or (has_type_attribute(source, "alias") and not is_container):
        raise TypeError(
            f"{argument} must name a column of data= or be an array, not an expression "
            f"({_format_type(source)}); add a computed column to the table first, and pass "
            "its name"
        )


def reject_unsupported_container(source: object, argument: str) -> None:
    """Raise TypeError for a sparse matrix or a pandas Grouper."""
    if has_type_attribute(source, "nnz") and has_type_attribute(source, "todense"):
        raise TypeError(
            f"{argument} must be dense, but is a sparse matrix ({_format_type(source)}); pass a "
            "dense array, as from its .todense()"
        )
    if is_instance(source, "pandas", "Grouper"):
        raise TypeError(
            f"{argument} must be a column, but is a pandas Grouper; group by a column of the keys "
            'themselves, such as frame["time"].dt.to_period("M")'
        )


def _format_type(source: object) -> str:
    return ".".join(get_type_name(type(source)))


def _from_numpy(array: Array, argument: str) -> Column:
    if array.dtype.kind in "cV":
        raise TypeError(f"{argument} must be real numbers or times, not {array.dtype}")
    mask = getattr(array, "mask", None)
    return Column.from_array(np.asarray(array), mask if isinstance(mask, np.ndarray) else None)


def stack_columns(sources: Iterable[Any], argument: str) -> Column:
    """Copy `sources` into one Column along a new first axis, without loss of precision."""
    columns = [to_numeric_column(source, argument) for source in sources]
    if len({column.values.shape for column in columns}) > 1:
        raise ValueError(
            f"the lists in {argument} must have equal lengths; got the shapes "
            f"{sorted({column.values.shape for column in columns})}"
        )
    has_same_layout = len({column.layout for column in columns}) == 1 and columns[0].divisor == 1
    if has_same_layout and all(
        column.mask is None and column.validity is None for column in columns
    ):
        return columns[0]._replace(values=np.array([column.values for column in columns]))
    flat_column = concatenate_columns([column.map_arrays(np.ravel) for column in columns], argument)
    return flat_column.map_arrays(
        lambda array: array.reshape(len(columns), *columns[0].values.shape)
    )


def _from_list(items: Any, argument: str) -> Column:
    types = set(map(type, items))
    if any(
        issubclass(item_type, list | tuple | range) or _is_array_type(item_type)
        for item_type in types
    ):
        return stack_columns(items, argument)
    if len(types) == 1 and issubclass(type(items[0]), _NUMERIC_SCALAR_TYPES):
        values = np.array(items)
        # If Python ints get a non-integer dtype, NumPy may have rounded them.
        if types != {int} or values.dtype.kind in "iu":
            return Column.from_array(values)
    return Column(np.fromiter(items, object, len(items)))


def _is_array_type(item_type: type) -> bool:
    return (
        hasattr(item_type, "__len__")
        and hasattr(item_type, "__array__")
        and "Constant" not in item_type.__name__
        and not issubclass(item_type, str | bytes)
    )


def _from_pandas(source: Any, argument: str, is_key: bool) -> Sequence[StoredChunk]:
    if isinstance(source.dtype, np.dtype):
        return [_from_numpy(source.to_numpy(), argument)]
    if getattr(source.dtype, "tz", None) is not None:
        # `to_numpy` returns a view of the UTC values.
        return [_from_numpy(source.to_numpy(source.dtype.base), argument)]
    array = getattr(source, "array", source)
    dtype_name = type(source.dtype).__name__
    if dtype_name in ("IntervalDtype", "PeriodDtype") and is_key:
        return [arrow.to_text_keys(array)]
    if dtype_name == "PeriodDtype":
        return [Column.from_array(objects.get_period_start(array))]
    if hasattr(array, "categories"):
        categories = array.categories
        # Arrow-backed categories may have several chunks.
        if hasattr(categories.array, "_pa_array"):
            categories = categories.array.__arrow_array__().combine_chunks()
        (category_chunk,) = to_array_chunks(categories, argument, is_key)
        return [CategoricalChunk(Column(array.codes), materialize_chunk(category_chunk))]
    if hasattr(array, "_mask"):  # The public accessors of a nullable array all copy it.
        return [Column(array._data, array._mask)]
    if hasattr(array, "_pa_array"):
        return to_array_chunks(array.__arrow_array__(), argument, is_key)
    return [_from_numpy(np.asarray(array), argument)]


def _split_mixed_table(table: Any) -> list[Any]:
    """Return the columns of `table` if NumPy's type promotion could round their values, else []."""
    if has_type_attribute(table, "get_columns"):  # `table` is a Polars DataFrame.
        return list(table.get_columns())
    if has_type_attribute(table, "column_names"):  # `table` is an Arrow table.
        return list(table.columns)
    if has_type_attribute(table, "iloc"):
        dtypes = set(table.dtypes)
        if len(dtypes) > 1 or not all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return [column for _, column in table.items()]
    return []


@functools.lru_cache(maxsize=256)
def _get_view_function(container_type: type) -> Callable[[Any], Array | None]:
    library, name = get_type_name(container_type)
    if library == "pyarrow" and name.endswith("Array"):
        if hasattr(container_type, "__arrow_c_array__"):
            return _arrow.view_array
        if hasattr(container_type, "__arrow_c_stream__"):
            return _arrow.view_stream
    return _VIEW_FUNCTIONS.get((library, name), lambda _: None)


def view_as_ndarray(source: object) -> Array | None:
    """Return `source` as one unmasked NumPy array if its type has a fast path, else None."""
    return _get_view_function(type(source))(source)  # type: ignore[arg-type]


def to_array_chunks(source: Any, argument: str, is_key: bool = False) -> Sequence[StoredChunk]:
    """Return a view of each array chunk of the column `source`; there is at least one.

    `argument` is the column's name in errors. With `is_key`, periods and intervals are converted to
    text labels.
    """
    if (array := source if isinstance(source, np.ndarray) else view_as_ndarray(source)) is not None:
        return [_from_numpy(array, argument)]
    if isinstance(source, Column | TextChunk | CategoricalChunk):
        return [source]
    if isinstance(source, arrow.BatchColumn):
        return [arrow.read_batch_column(source, argument, is_key)]
    if isinstance(source, list | tuple | range):
        return [_from_list(source, argument)]
    if isinstance(source, str | bytes):
        raise TypeError(
            f"{argument} must be an array, but is text ({type(source).__name__}); to name a "
            "column, pass data= too"
        )
    reject_expression(source, argument)
    reject_remote_data(source, argument)
    _reject_query_object(source, argument)
    if has_type_attribute(source, "columns") and (columns := _split_mixed_table(source)):
        return [stack_columns(columns, argument).map_arrays(np.transpose)]
    source = unwrap_extension_array(source)
    # DataFrames and DataArrays would export as Arrow tables, not as columns.
    is_table = has_type_attribute(source, "columns") or has_type_attribute(source, "dims")
    if not is_table and _is_from_pandas(source):
        return _from_pandas(source, argument, is_key)
    if not is_table and _has_arrow_export(source) and not _has_object_dtype(source):
        return arrow.to_array_chunks(source, argument, is_key)
    reject_unsupported_container(source, argument)
    if isinstance(source, deque | UserList | KeysView | ValuesView):
        return [_from_list(list(source), argument)]
    if hasattr(source, "__next__") or isinstance(source, set | frozenset | dict):
        raise TypeError(f"{argument} must be an array or a list, not {type(source).__name__}")
    values = np.asanyarray(source)
    if values.ndim == 0 and not isinstance(source, np.generic | float | complex):
        values = np.array(source, object)
        objects.check_scalar_type(values.item(), argument)
    return [_from_numpy(values, argument)]


def unwrap_extension_array(source: Any) -> Any:
    """Return the pandas extension array that a DataArray wraps, or else `source` unchanged."""
    if (
        has_type_attribute(source, "dims")
        and has_type_attribute(source, "dtype")
        and not isinstance(source.dtype, np.dtype)
    ):
        return source.data
    return source


def _is_from_pandas(source: object) -> bool:
    return sys.modules.get("pandas") is not None and isinstance(
        source, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    )


def _has_object_dtype(source: object) -> bool:
    """Return whether `source` has Polars' Object dtype, whose Arrow export holds pointers."""
    return type(getattr(source, "dtype", None)).__name__ == "Object"


def materialize_chunk(chunk: StoredChunk) -> ArrayChunk:
    return chunk.to_column() if isinstance(chunk, arrow.FragmentedChunk) else chunk


def requires_copy(chunk: StoredChunk) -> bool:
    """Return whether converting `chunk` for the kernel copies it, so its size must be bounded."""
    if not isinstance(chunk, Column):
        return True
    return chunk.values.dtype.kind == "O" or (
        chunk.time is not None and has_calendar_unit(chunk.time)
    )


def to_numeric_chunk(chunk: ArrayChunk, argument: str) -> Column:
    """Return `chunk` as a Column of numbers or times that the kernel can read."""
    if isinstance(chunk, CategoricalChunk):
        categories = concatenate_columns([to_numeric_chunk(chunk.categories, argument)], argument)
        codes = chunk.codes.to_doubles()
        is_valid = codes >= 0
        values = np.zeros(len(codes), categories.values.dtype)
        values[is_valid] = categories.values[codes[is_valid].astype(np.intp)]
        return Column.from_array(values, ~is_valid)
    if not isinstance(chunk, Column) or chunk.values.dtype.kind in "UST":
        dtype_name = chunk.values.dtype if isinstance(chunk, Column) else "string"
        raise TypeError(f"{argument} must be numbers or times, not text (str, {dtype_name})")
    if chunk.values.dtype.kind == "O":
        chunk = Column.from_array(
            objects.to_numbers(chunk.to_list(), argument).reshape(chunk.values.shape)
        )
    if chunk.time is not None and has_calendar_unit(chunk.time):
        if chunk.kind == "timedelta":
            raise TypeError(f"{argument} must have a fixed-length unit, not {chunk.time}")
        return Column.from_array(chunk.values.astype("M8[D]"), chunk.mask)
    if chunk.time is not None and np.datetime_data(chunk.time)[0] == "generic":
        if not np.isnat(chunk.values).all():
            raise TypeError(f"{argument} must have a time unit; got {chunk.time}")
        return Column(np.full(chunk.values.shape, np.nan))
    return chunk


def to_numeric_column(source: Any, argument: str) -> Column:
    """Return `source` as a single Column of numbers or times, with its shape preserved."""
    if isinstance(source, str | bytes):
        raise TypeError(f"{argument} must be numbers or times, not text ({type(source).__name__})")
    array_chunks = [
        to_numeric_chunk(materialize_chunk(chunk), argument)
        for chunk in to_array_chunks(source, argument)
    ]
    return (
        array_chunks[0] if len(array_chunks) == 1 else concatenate_columns(array_chunks, argument)
    )


class Duration(NamedTuple):
    # The annotation is quoted, because NamedTuple would otherwise resolve the lazy import.
    nanoseconds: "Fraction"  # noqa: UP037

    def to_ticks(self, dtype: np.dtype[Any]) -> Fraction:
        return self.nanoseconds / Fraction(*get_tick_ratio(dtype, "ns"))


def to_duration(value: Any, argument: str) -> Duration | None:
    """Convert a timedelta, text such as "90D" or a fixed pandas offset. Otherwise return None."""
    if isinstance(value, str):
        nanoseconds = _parse_duration(value, argument)
    elif hasattr(type(value), "nanos"):
        try:
            nanoseconds = Fraction(value.nanos)
        except ValueError:
            raise ValueError(
                f"{argument} must have a fixed length, such as '30D'; got {value!r}"
            ) from None
    else:
        column = to_numeric_column(value, argument)
        if column.kind != "timedelta" or column.values.ndim:
            return None
        nanoseconds = int(column.values.astype(np.int64)) * Fraction(
            *get_tick_ratio(column.time, "ns")
        )
    if nanoseconds <= 0:
        raise ValueError(f"{argument} must be a positive duration, not {value!r}")
    return Duration(nanoseconds)


def _parse_duration(text: str, argument: str) -> Fraction:
    match = re.fullmatch(r"\s*(-?\d*\.?\d+)\s*([a-zA-Z]+)\s*", text)
    if not match or match[2] not in _NANOSECONDS_BY_UNIT:
        raise ValueError(
            f"{argument} as text must be a number and a unit, such as '90D' or '36h', not "
            f"{text!r}; the units are {', '.join(NANOSECONDS)}, and m is minutes"
        )
    return Fraction(match[1]) * _NANOSECONDS_BY_UNIT[match[2]]


def infer_key_type(source: Any) -> KeyType:
    if isinstance(source, arrow.BatchColumn):
        return _infer_type_from_arrow(source.batch.get_child(source.position))
    if is_instance(source, "polars", "Series"):
        if type(source.dtype).__name__ == "Enum":
            return KeyType(categorical=True, levels=tuple(source.dtype.categories) or None)
        if type(source.dtype).__name__ == "Categorical":
            return KeyType("", _serialize_categories(source.dtype.categories), categorical=True)
        if type(source.dtype).__name__ != "Object":
            return _infer_type_from_arrow(next(iter(arrow.import_arrays(source.head(1))), None))
    if is_instance(source, "pyarrow", "Array", "ChunkedArray"):
        if has_type_attribute(source, "chunks") and getattr(source.type, "ordered", False):
            return _infer_ordered_chunks_type(source.chunks)
        return _infer_type_from_arrow(next(iter(arrow.import_arrays(source.slice(0, 1))), None))
    dtype = getattr(source, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return KeyType("bytes") if dtype.kind == "S" else _infer_type_from_dtype(dtype)
    if dtype is None or isinstance(dtype, np.dtype) or not has_type_attribute(dtype, "na_value"):
        return _infer_type_from_objects(source)
    return _infer_type_from_pandas(getattr(source, "array", source))


def _serialize_categories(categories: Any) -> str:
    """Return the arguments of a named `polars.Categories` as JSON, or "" for the global one."""
    if categories.is_global():
        return ""
    return json.dumps([categories.name(), categories.namespace(), str(categories.physical())])


def _infer_ordered_chunks_type(chunks: Sequence[Any]) -> KeyType:
    """Return the type of PyArrow's ordered dictionary arrays, whose dictionaries may differ."""
    chunk_types = [
        infer_key_type(chunk)
        for index, chunk in enumerate(chunks)
        if index == 0 or not chunk.dictionary.equals(chunks[index - 1].dictionary)
    ]
    level_lists = [chunk_type.levels for chunk_type in chunk_types if chunk_type.levels]
    first_type = next(iter(chunk_types), DEFAULT_KEY_TYPE)
    return first_type._replace(levels=merge_levels(level_lists)) if level_lists else first_type


def _infer_type_from_dtype(dtype: np.dtype[Any]) -> KeyType:
    is_narrowed = dtype.kind in "iuf" and dtype.name not in ("int64", "float64", "float16")
    return (
        KeyType("number", dtype.name) if is_narrowed and dtype.itemsize <= 8 else DEFAULT_KEY_TYPE
    )


def _infer_type_from_objects(source: Any) -> KeyType:
    items = np.asarray(source).flat if has_type_attribute(source, "dtype") else source
    if not isinstance(items, list | tuple | np.flatiter):
        return DEFAULT_KEY_TYPE
    non_null_items = (item for item in items if item is not None and type(item) is not float)
    first_item = next(
        (
            item
            for item in non_null_items
            if has_type_attribute(item, "__len__") or not is_missing(item)
        ),
        None,
    )
    class_name = type(first_item).__name__
    if class_name in ("Period", "Interval"):
        return _infer_type_from_pandas(pandas.array([first_item]))
    if getattr(first_item, "tzinfo", None) is not None:
        if (zoned_type := _make_zoned_type(first_item.tzinfo)).detail[0] not in "+-":  # type: ignore[union-attr]
            return zoned_type
        # Parsed timestamps have a fixed offset each, which may differ from row to row.
        has_one_offset = all(_has_same_offset(item, first_item) for item in non_null_items)
        return zoned_type if has_one_offset else KeyType("zoned", "UTC")
    return KeyType(_OBJECT_KINDS.get(class_name, ""))


def _make_zoned_type(zone: object) -> KeyType:
    return KeyType("zoned", get_zone_name(zone))


def _has_same_offset(item: Any, reference: Any) -> bool:
    return getattr(item, "tzinfo", None) is None or item.utcoffset() == reference.utcoffset()


def _infer_type_from_pandas(array: Any) -> KeyType:
    dtype = array.dtype
    if has_type_attribute(array, "categories"):
        return (
            _infer_type_from_ordered_dtype(dtype)
            if dtype.ordered
            else _infer_type_from_categories(dtype.categories, None)
        )
    if hasattr(dtype, "pyarrow_dtype"):
        return infer_key_type(array.__arrow_array__())._replace(arrow_backed=True)
    if getattr(dtype, "tz", None) is not None:
        return _make_zoned_type(dtype.tz)
    if kind_match := re.match("period|interval", str(dtype)):
        return KeyType(kind_match[0], str(dtype))
    return (
        _infer_type_from_dtype(dtype.numpy_dtype)
        if hasattr(dtype, "numpy_dtype")
        else DEFAULT_KEY_TYPE
    )


def _infer_type_from_categories(categories: Any, levels: tuple[str, ...] | None) -> KeyType:
    return infer_key_type(categories)._replace(categorical=True, levels=levels)


@functools.lru_cache(maxsize=4)  # The chunks of a stream share their dtype.
def _infer_type_from_ordered_dtype(dtype: Any) -> KeyType:
    array_chunks = [
        materialize_chunk(chunk) for chunk in to_array_chunks(dtype.categories, "by", is_key=True)
    ]
    return _infer_type_from_categories(dtype.categories, _list_levels(*array_chunks))


def _infer_type_from_arrow(array: _arrow.Array | None) -> KeyType:
    if array is None:
        return DEFAULT_KEY_TYPE
    field, format_code = array.field, array.field.format
    if field.dictionary is not None:
        levels = (
            _list_levels(arrow.to_array_chunk(array.get_dictionary(), "by", is_key=True))
            if field.is_ordered
            else None
        )
        return _infer_type_from_arrow(array.get_dictionary())._replace(
            categorical=True, levels=levels
        )
    if field.extension == "pandas.period":
        return KeyType("period", f"period[{json.loads(field.extension_metadata)['freq']}]")
    if field.extension is not None:
        return KeyType("uuid") if field.extension == "arrow.uuid" else DEFAULT_KEY_TYPE
    if format_code.startswith("ts") and format_code[4:]:
        return KeyType("zoned", format_code[4:])
    if format_code.startswith("d:"):
        return KeyType("decimal", ",".join(format_code[2:].split(",")[:2]))
    if format_code in ("z", "Z", "vz"):
        return KeyType("bytes")
    return (
        _infer_type_from_dtype(_arrow.NUMERIC_DTYPES[format_code])
        if format_code in _arrow.NUMERIC_DTYPES
        else DEFAULT_KEY_TYPE
    )


def _list_levels(*categories: ArrayChunk) -> Levels | None:
    """Return the distinct non-null categories in order, or None if there are none."""
    codes, unique_values = factorize_column(categories, "by", 1)
    codes = codes if unique_values.mask is None else codes[~unique_values.mask[codes]]
    return tuple(dict.fromkeys(to_strings(unique_values.values[codes]))) or None
