"""Zero-copy views of Arrow arrays, and of the numeric columns of tables in memory.

Columns are looked up by name and validated in every table, which costs about as much as a schema
comparison and detects columns that change position or type.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, cast
lazy import binascii
lazy import json
lazy from decimal import Decimal

import numpy as np
lazy from numpy.typing import DTypeLike

from slrfast import _arrow
from slrfast._columns import objects
from slrfast._columns.column import (
    ArrayChunk,
    CategoricalChunk,
    Column,
    TextChunk,
    unpack_null_mask,
)
from slrfast._util.types import Array, get_type_name, has_type_attribute

_BYTE = np.dtype(np.uint8)
_TIME_UNITS = {"s": "s", "m": "ms", "u": "us", "n": "ns"}
_DATE_DTYPES = {"tdD": ("i4", "M8[D]"), "tdm": ("i8", "M8[ms]")}
_OFFSET_DTYPES = {"u": "i4", "U": "i8", "z": "i4", "Z": "i8"}
_UNSUPPORTED_FORMATS = {
    "+": "nested or run-end encoded values",
    "d": "decimals of 256 bits or a negative scale",
    "t": "times of day or intervals",
    "w": "fixed-size binary",
}
_HUGEINT_FORMATS = "d:38,0", "d:38,0,128"  # DuckDB exports HUGEINT and UHUGEINT in these formats.
_UUID_DASH_OFFSETS = [8, 12, 16, 20]
_MAX_UNFRAGMENTED_ARRAYS = 4
_MAX_FRAGMENT_ROWS = 1 << 14

type StoredChunk = ArrayChunk | FragmentedChunk
type _ColumnViewer = Callable[[Any, str], Any]


class BatchColumn(NamedTuple):
    """One column of a batch of an Arrow stream."""

    batch: _arrow.Array
    position: int


class FragmentedChunk(NamedTuple):
    """Rows `start` to `stop` of many small arrays, which are faster to copy than to view."""

    arrays: list[_arrow.Array]
    ends: Array  # `ends` has the cumulative row counts of `arrays`.
    start: int
    stop: int

    @property
    def n_rows(self) -> int:
        return self.stop - self.start

    def slice_rows(self, start: int, stop: int) -> FragmentedChunk:
        return FragmentedChunk(self.arrays, self.ends, self.start + start, self.start + stop)

    def to_column(self) -> Column:
        first_array_index, last_array_index = self.ends.searchsorted(
            [self.start, self.stop]
        ).tolist()
        skipped_rows = self.start - (
            int(self.ends[first_array_index - 1]) if first_array_index else 0
        )
        storage = _parse_format(self.arrays[0].field.format)
        assert storage is not None
        storage_dtype, time_dtype, divisor = storage
        values, mask = _arrow.gather_items(
            self.arrays[first_array_index : last_array_index + 1],
            skipped_rows,
            self.n_rows,
            np.dtype(storage_dtype),
        )
        return Column(values, mask, None, 0, divisor, np.dtype(time_dtype) if time_dtype else None)


def to_array_chunks(source: Any, argument: str, is_key: bool) -> list[StoredChunk]:
    arrays = import_arrays(source)
    if len(arrays) > _MAX_UNFRAGMENTED_ARRAYS:
        field, ends = arrays[0].field, _arrow.compute_cumulative_lengths(arrays)
        is_fixed_width = field.dictionary is None and _parse_format(field.format) is not None
        is_primitive = field.extension is None and field.format not in _HUGEINT_FORMATS
        if is_fixed_width and is_primitive and ends[-1] < _MAX_FRAGMENT_ROWS * len(arrays):
            return [FragmentedChunk(arrays, ends, 0, int(ends[-1]))]
    return [to_array_chunk(array, argument, is_key) for array in arrays] or [Column(np.empty(0))]


def import_arrays(source: Any) -> list[_arrow.Array]:
    if has_type_attribute(source, "__arrow_c_array__"):
        return [_arrow.import_array(source)]
    return list(_arrow.Stream(source))


def _view_items(array: _arrow.Array, buffer_index: int, dtype: DTypeLike, item_count: int) -> Array:
    """View `item_count` items of buffer `buffer_index`, starting at `array.offset`."""
    return array.view_buffer(buffer_index, np.dtype(dtype), array.offset, item_count)


def _view_bytes(array: _arrow.Array, buffer_index: int, byte_count: int) -> Array:
    return array.view_buffer(buffer_index, _BYTE, 0, byte_count)


def _view_bitmap(array: _arrow.Array, buffer_index: int) -> Array:
    return _view_bytes(array, buffer_index, (array.offset + array.length + 7) // 8)


def _view_text(array: _arrow.Array, validity: Array | None) -> TextChunk:
    if array.field.format in _OFFSET_DTYPES:
        positions = _view_items(array, 1, _OFFSET_DTYPES[array.field.format], array.length + 1)
        buffers = [_view_bytes(array, 2, int(positions[-1]))]
    else:
        positions = _view_items(array, 1, "V16", array.length).view("i4").reshape(-1, 4)
        sizes = _view_bytes(array, array.n_buffers - 1, 8 * (array.n_buffers - 3)).view("i8")
        buffers = [_view_bytes(array, 2 + index, size) for index, size in enumerate(sizes.tolist())]
    return TextChunk(positions, buffers, validity, array.offset)


@functools.lru_cache(maxsize=64)
def _parse_format(format_code: str) -> tuple[DTypeLike, str | None, int] | None:
    """Return a fixed-width format's storage dtype, time dtype and decimal divisor, else None."""
    if format_code in _arrow.NUMERIC_DTYPES:
        return _arrow.NUMERIC_DTYPES[format_code], None, 1
    if format_code in _DATE_DTYPES:
        return *_DATE_DTYPES[format_code], 1
    if format_code[:2] in ("ts", "tD"):  # Timestamps count from 1970-01-01 UTC in any time zone.
        return "i8", f"{'M8' if format_code[1] == 's' else 'm8'}[{_TIME_UNITS[format_code[2]]}]", 1
    if format_code == "_pli128":  # Polars exports 128-bit integers in this format.
        return "V16", None, 1
    if format_code.startswith("d:"):
        _, scale, bit_width = [*format_code[2:].split(","), "128"][:3]
        storage_dtype = {"32": "i4", "64": "i8", "128": "V16"}.get(bit_width)
        if storage_dtype and int(scale) >= 0:
            return storage_dtype, None, 10 ** int(scale)
    return None


def to_array_chunk(
    array: _arrow.Array, argument: str, is_key: bool
) -> Column | TextChunk | CategoricalChunk:
    field = array.field
    if field.extension is None:
        return _view_storage(array, field.format, argument, is_key)

    storage_chunk = None
    with contextlib.suppress(TypeError):  # `_decode_extension` raises a more specific error.
        # The only supported fixed-size binary format is a 16-byte UUID.
        storage_chunk = _view_storage(
            array, "_pli128" if field.format == "w:16" else field.format, argument, is_key
        )
    return _decode_extension(field, storage_chunk, argument, is_key)


def _view_storage(
    array: _arrow.Array, format_code: str, argument: str, is_key: bool
) -> Column | TextChunk | CategoricalChunk:
    length = array.length
    if format_code == "n":
        return Column(np.broadcast_to(np.nan, length))
    validity = _view_bitmap(array, 0) if array.has_nulls else None
    if format_code in _OFFSET_DTYPES or format_code in ("vu", "vz"):
        return _view_text(array, validity)
    if format_code == "b":
        bits = np.unpackbits(_view_bitmap(array, 1)[array.offset // 8 :], bitorder="little")
        return Column(bits[array.offset % 8 :][:length].view(bool), None, validity, array.offset)
    storage = _parse_format(format_code)
    if storage is None:
        type_description = _UNSUPPORTED_FORMATS.get(format_code[0], "values")
        raise TypeError(
            f"{argument} must have a numeric, temporal or string Arrow type; got "
            f"{type_description} (format {format_code!r})"
        )
    storage_dtype, time_dtype, divisor = storage
    values = _view_items(array, 1, storage_dtype, length)
    column = Column(
        values, None, validity, array.offset, divisor, np.dtype(time_dtype) if time_dtype else None
    )
    if format_code in _HUGEINT_FORMATS:
        reject_wrapped_integers(column, argument, min_value=-(10**38))
    if array.field.dictionary is None:
        return column
    return CategoricalChunk(column, to_array_chunk(array.get_dictionary(), argument, is_key))


def reject_wrapped_integers(column: Column, argument: str, min_value: int) -> None:
    """Raise ValueError if a 128-bit integer is below `min_value`, comparing the high 64 bits."""
    is_wrapped = column.values.view(np.int64)[1::2] < min_value >> 64
    if is_wrapped.any() and (
        (null_mask := column.get_null_mask()) is None or (is_wrapped & ~null_mask).any()
    ):
        raise ValueError(
            f"{argument} must fit in Arrow's 38 decimal digits, but holds an integer too large for "
            "them, as DuckDB's UHUGEINT can; cast it to DOUBLE in the query, or to VARCHAR if it "
            "is a key"
        )


def read_batch_column(batch_column: BatchColumn, argument: str, is_key: bool = False) -> ArrayChunk:
    """View one column of a batch, applying the offset and nulls of the batch's struct array."""
    batch = batch_column.batch
    chunk = to_array_chunk(batch.get_child(batch_column.position), argument, is_key)
    if chunk.n_rows != batch.length:
        chunk = chunk.slice_rows(batch.offset, batch.offset + batch.length)
    if not batch.has_nulls:
        return chunk
    null_mask = unpack_null_mask(_view_bitmap(batch, 0), batch.offset, batch.length)
    if isinstance(chunk, CategoricalChunk):
        return chunk._replace(codes=_add_nulls(chunk.codes, null_mask))
    return _add_nulls(chunk, null_mask)


def _add_nulls[Nullable: Column | TextChunk](chunk: Nullable, null_mask: Array) -> Nullable:
    if (existing_mask := chunk.get_null_mask()) is not None:
        null_mask = null_mask | existing_mask
    # Object columns have no validity bitmap.
    if isinstance(chunk, Column) and chunk.values.dtype.kind == "O":
        return cast(Nullable, Column(chunk.values, null_mask))
    validity = np.packbits(~null_mask, bitorder="little")
    return cast(Nullable, chunk._replace(validity=validity, first_bit=0))


def _decode_extension(
    field: _arrow.Field, storage_chunk: object, argument: str, is_key: bool
) -> Column | TextChunk | CategoricalChunk:
    """Convert an extension array's `storage_chunk`, which is None if its format is unsupported."""
    extension_name = field.extension
    if extension_name == "arrow.opaque":
        opaque_metadata = json.loads(field.extension_metadata)
        extension_name = f"{opaque_metadata['vendor_name']} {opaque_metadata['type_name']}"
    match extension_name, storage_chunk:
        case "arrow.bool8", Column() as column:
            return column._replace(values=column.values != 0)
        case "pandas.period", Column() as column:
            frequency = json.loads(field.extension_metadata)["freq"]
            array = objects.from_ordinals(column, frequency, argument)
            if is_key:
                return to_text_keys(array)
            return Column.from_array(objects.get_period_start(array))
        case "arrow.uuid", Column() as column:
            return _format_uuids(column)
        case "arrow.json", TextChunk() as text:
            return text
        case "PostgreSQL numeric", TextChunk() as text if not text.has_views:
            return _parse_decimals(text)
    raise TypeError(
        f"{argument} must have a numeric, temporal or string type, but has the unsupported Arrow "
        f"extension type {extension_name!r}; cast it to one of those types"
    )


def _format_uuids(column: Column) -> TextChunk:
    hex_digits = np.frombuffer(binascii.hexlify(column.values.view(np.uint8).data), np.uint8)
    texts = np.insert(hex_digits.reshape(-1, 32), _UUID_DASH_OFFSETS, ord("-"), axis=1)
    offsets = np.arange(column.n_rows + 1) * texts.shape[1]
    return TextChunk(offsets, [texts.ravel()], column.validity, column.first_bit)


def _parse_decimals(text: TextChunk) -> Column:
    characters = text.buffers[0].tobytes().decode("latin-1")
    spans = itertools.pairwise(text.positions.tolist())
    null_mask = np.zeros(text.n_rows, bool) if text.validity is None else text.get_null_mask()
    assert null_mask is not None
    numbers = (
        None if is_null else Decimal(characters[start:stop])
        for (start, stop), is_null in zip(spans, null_mask.tolist(), strict=True)
    )
    return Column(np.fromiter(numbers, object, text.n_rows))


def to_text_keys(array: Any) -> CategoricalChunk:
    """Return a pandas array of periods or intervals as dictionary-encoded text keys."""
    codes, unique_values = array.factorize()
    return CategoricalChunk(
        Column(codes, codes < 0), Column(np.array(list(map(str, unique_values)), object))
    )


def _view_polars_column(table: Any, name: str) -> Any:
    return table.get_column(name).to_numpy(allow_copy=False)


def _view_pandas_column(table: Any, name: str) -> Any:
    # `table[name]` builds a Series, which takes as long as the kernel does for 10,000 rows.
    position = table.columns.get_loc(name)
    return table._get_column_array(position) if type(position) is int else None


# `_COLUMN_VIEWERS` is keyed by (library, type name). A viewer returns an ndarray, or another object
# if the column has no zero-copy view.
_COLUMN_VIEWERS: frozendict[tuple[str, str], _ColumnViewer] = frozendict(
    {
        ("builtins", "dict"): dict.get,
        ("pandas", "DataFrame"): _view_pandas_column,
        ("polars", "DataFrame"): _view_polars_column,
        ("pyarrow", "RecordBatch"): lambda table, name: _arrow.view_array(table[name]),
        ("pyarrow", "Table"): lambda table, name: _arrow.view_stream(table[name]),
    }
)


@functools.lru_cache(maxsize=256)
def get_column_viewer(table_type: type) -> _ColumnViewer | None:
    """Return the column viewer for exactly `table_type`, or None. Subclasses do not match."""
    return _COLUMN_VIEWERS.get(get_type_name(table_type))


def view_columns(table: Any, names: Iterable[str]) -> list[Array] | None:
    """Return zero-copy views of the columns `names`, each of shape (n_rows,).

    Return None unless all are numeric and have no null mask. Invalid input returns None too, so
    that every error comes from the general path.
    """
    if (view_column := get_column_viewer(type(table))) is None:  # type: ignore[arg-type]
        return None
    arrays: list[Array] = []
    for name in names:
        try:
            array = view_column(table, name)
        # Each library has its own exceptions for an absent name or a required copy.
        except Exception:
            return None
        if type(array) is not np.ndarray or array.ndim != 1 or array.dtype.kind not in "fiub":
            return None
        if arrays and len(array) != len(arrays[0]):
            return None
        arrays.append(array)
    return arrays


def view_batch_columns(
    columns: Mapping[Hashable, BatchColumn], names: Iterable[str]
) -> list[Array] | None:
    """Return views of the columns `names` of one Arrow batch, as `view_columns` does."""
    arrays = []
    for name in names:
        if name not in columns or (array := _arrow.view_child(*columns[name])) is None:
            return None
        arrays.append(array)
    return arrays
