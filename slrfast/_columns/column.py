"""Typed views of the array chunks of a column. Slicing them does not copy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from numpy.typing import NDArray

from slrfast import _kernel as kernel
from slrfast._util.time_units import cast_times
from slrfast._util.types import Array, Floats

type NullMask = NDArray[np.bool_] | None

_KINDS_OF_TIME = frozendict(M="datetime", m="timedelta")

type ArrayChunk = Column | TextChunk | CategoricalChunk


def unpack_null_mask(validity: Array, first_bit: int, row_count: int) -> NDArray[np.bool_]:
    """Return a mask, true where null, from `row_count` bits of `validity` at offset `first_bit`."""
    byte_offset, bit_offset = divmod(first_bit, 8)
    bits = np.unpackbits(
        ~validity[byte_offset : byte_offset + (bit_offset + row_count + 7) // 8], bitorder="little"
    )
    return bits[bit_offset : bit_offset + row_count].view(bool)


class Column(NamedTuple):
    """An array with the rows along the last axis. The kernel reads these fields by name.

    A complex value is a double-double (real = hi, imag = lo). A void value is a 128-bit integer.
    """

    values: Array
    mask: NullMask = None  # `mask` is true where a value is missing.
    # `validity` is Arrow's bitmap, in which a set bit marks a non-null value.
    validity: Array | None = None
    first_bit: int = 0
    divisor: int = 1  # `divisor` is 10**scale for decimals.
    # `time` is the datetime64 or timedelta64 dtype of the values, or None for numbers.
    time: np.dtype[Any] | None = None

    @classmethod
    def from_array(cls, values: Array, mask: NullMask = None) -> Column:
        is_time = values.dtype.kind in _KINDS_OF_TIME
        return cls(values, mask, None, 0, 1, values.dtype.newbyteorder("=") if is_time else None)

    @property
    def n_rows(self) -> int:
        return int(self.values.shape[-1])

    @property
    def kind(self) -> str:
        return "number" if self.time is None else _KINDS_OF_TIME[self.time.kind]

    @property
    def layout(self) -> object:
        """A value that is equal for chunks with the same storage type."""
        return self.values.dtype, self.time, self.divisor

    def slice_rows(self, start: int, stop: int) -> Column:
        values, mask, validity, first_bit, divisor, time = self
        mask = None if mask is None else mask[..., start:stop]
        return Column(values[..., start:stop], mask, validity, first_bit + start, divisor, time)

    def map_arrays(self, operation: Callable[[Array], Array]) -> Column:
        """Apply `operation` (an index, broadcast or transpose) to both `values` and `mask`."""
        mask = None if self.mask is None else operation(self.mask)
        return Column(operation(self.values), mask, *self[2:])

    def broadcast(self, shape: tuple[int, ...]) -> Column:
        if shape == self.values.shape and self.mask is None:
            return self
        return self.map_arrays(lambda array: np.broadcast_to(array, shape))

    def collapse_broadcast_axes(self) -> Column:
        """Return a view in which each series axis with a stride of 0 has length 1."""
        arrays = [self.values] if self.mask is None else [self.values, self.mask]
        strides_by_axis = zip(*(array.strides[:-1] for array in arrays), strict=True)
        index = tuple(slice(None if any(strides) else 1) for strides in strides_by_axis)
        return self.map_arrays(lambda array: array[index])

    def get_null_mask(self) -> NullMask:
        """Return the null mask from `mask` or `validity`, or None. NaN and NaT are not included."""
        if self.validity is not None:
            return unpack_null_mask(self.validity, self.first_bit, self.n_rows)
        return None if self.mask is None else np.ascontiguousarray(self.mask)

    def to_doubles(self) -> Floats:
        """Return a new float64 array with the shape of `values`, and NaN where missing."""
        result = np.empty(self.values.shape)
        kernel.read_doubles(self.flatten(), result.reshape(-1))
        return result

    def to_double_double(self) -> tuple[Floats, Floats]:
        """Return (hi, lo), where hi is `to_doubles()` and lo is its rounding error."""
        hi, lo = np.empty(self.values.shape), np.zeros(self.values.shape)
        kernel.read_doubles(self.flatten(), hi.reshape(-1), lo.reshape(-1))
        return hi, lo

    def flatten(self) -> Column:
        return self if self.values.ndim == 1 else self.map_arrays(lambda array: array.reshape(-1))

    def convert_to_mask(self) -> Column:
        """Return the column with `validity` converted to `mask`, which supports indexing."""
        if self.validity is None:
            return self
        null_mask = unpack_null_mask(self.validity, self.first_bit, self.n_rows)
        return self._replace(mask=np.broadcast_to(null_mask, self.values.shape), validity=None)

    def add_nulls(self, null_mask: NDArray[np.bool_]) -> Column:
        """Return the column with the values where `null_mask` is true also marked missing."""
        masked_column = self.convert_to_mask()
        mask = null_mask if masked_column.mask is None else null_mask | masked_column.mask
        return masked_column._replace(mask=np.broadcast_to(mask, self.values.shape))

    def to_list(self) -> list[Any]:
        """Return the values as a flat list, with None where masked."""
        values = (
            self.values if self.mask is None else np.where(self.mask, np.array(None), self.values)
        )
        return values.ravel().tolist()

    def to_times(self) -> Array:
        """Return the values as datetime64 or timedelta64, with NaT where missing."""
        assert self.time is not None
        values, null_mask = self.values.astype(self.time, copy=False), self.get_null_mask()
        return (
            values if null_mask is None else np.where(null_mask, np.array("NaT", self.time), values)
        )


class TextChunk(NamedTuple):
    """Arrow's UTF-8 strings: offsets into one buffer, or 16-byte views into several."""

    positions: Array
    buffers: list[Array]
    validity: Array | None
    first_bit: int

    @property
    def has_views(self) -> bool:
        return self.positions.ndim == 2

    @property
    def n_rows(self) -> int:
        return len(self.positions) - (not self.has_views)

    @property
    def layout(self) -> object:
        return "text"

    def slice_rows(self, start: int, stop: int) -> TextChunk:
        positions = self.positions[start : stop + (not self.has_views)]
        return TextChunk(positions, self.buffers, self.validity, self.first_bit + start)

    def get_null_mask(self) -> NullMask:
        if self.validity is None:
            return None
        return unpack_null_mask(self.validity, self.first_bit, self.n_rows)


class CategoricalChunk(NamedTuple):
    """Categorical data: `codes` are indexes into `categories`. A negative code is missing."""

    codes: Column
    categories: ArrayChunk

    @property
    def n_rows(self) -> int:
        return self.codes.n_rows

    @property
    def layout(self) -> object:
        return "coded"

    def slice_rows(self, start: int, stop: int) -> CategoricalChunk:
        return CategoricalChunk(self.codes.slice_rows(start, stop), self.categories)


def pack_double_double(hi: Floats, lo: Floats) -> Array:
    pairs = np.empty(hi.shape, complex)
    pairs.real, pairs.imag = hi, lo
    return pairs


def reject_infinite_times(column: Column, argument: str, first_row: int | None = None) -> None:
    """Raise ValueError for a database's infinite timestamp, which NumPy would read as a date."""
    if column.kind == "datetime" and (is_infinite := np.isinf(column.to_doubles())).any():
        if first_row is None:
            raise ValueError(f"{argument} must be finite; got an infinite time")
        raise ValueError(
            f"{argument} is infinite at position {first_row + is_infinite.argmax()}; times must be "
            "finite"
        )


def _concatenate_times(columns: Sequence[Column], argument: str) -> Array:
    for column in columns:
        reject_infinite_times(column, argument)
    # An all-missing chunk may have no time dtype, so it is excluded from `kinds`.
    kinds = {
        column.kind
        for column in columns
        if column.time is not None or not np.isnan(column.to_doubles()).all()
    }
    if len(kinds) > 1:
        raise TypeError(
            f"{argument} must hold values of one kind, but mixes {' and '.join(sorted(kinds))} "
            "values"
        )
    finest_dtype = np.result_type(*{column.time for column in columns if column.time is not None})
    arrays = [
        np.full(column.n_rows, "NaT", finest_dtype) if column.time is None else column.to_times()
        for column in columns
    ]
    return np.concatenate([cast_times(array, finest_dtype, argument) for array in arrays])


def concatenate_columns(columns: Sequence[Column], argument: str = "x") -> Column:
    """Concatenate 1-D `columns` into a new column without loss of precision."""
    if any(column.time is not None for column in columns):
        return Column.from_array(_concatenate_times(columns, argument))
    hi = np.empty(sum(column.n_rows for column in columns))
    lo = None
    stop = 0
    for column in columns:
        start, stop = stop, stop + column.n_rows
        if kernel.read_doubles(column, hi[start:stop]):
            lo = np.zeros_like(hi) if lo is None else lo
            kernel.read_doubles(column, hi[start:stop], lo[start:stop])
    return Column(hi if lo is None else pack_double_double(hi, lo))
