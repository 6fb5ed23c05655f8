"""Lossless conversion of lists and arrays of Python objects."""

import datetime
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
lazy import pandas

from slrfast._columns.column import Column, pack_double_double
from slrfast._util.time_units import cast_times, has_calendar_unit
from slrfast._util.types import Array

_EPOCH = datetime.datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
# Types are matched by name, because pandas is optional.
_MISSING_TYPES = frozenset({"NoneType", "NAType", "NaTType", "MaskedConstant"})
_TEXT_KEY_TYPES = frozenset({"UUID", "Period", "Interval"})

_SUBSECOND_UNITS = frozendict(Milli="ms", Micro="us", Nano="ns")


def _classify_type(item_type: type) -> str:
    if item_type.__name__ in _MISSING_TYPES:
        return "missing"
    if issubclass(item_type, datetime.date | np.datetime64) or item_type.__name__ == "Period":
        return "datetime"
    if issubclass(item_type, datetime.timedelta | np.timedelta64):
        return "timedelta"
    if issubclass(item_type, str | bytes):
        return "text"
    if issubclass(item_type, numbers.Real | np.bool_) or item_type.__name__ == "Decimal":
        return "number"
    return item_type.__name__


def is_missing(item: Any) -> bool:
    return type(item).__name__ in _MISSING_TYPES or bool(item != item)


def check_scalar_type(item: Any, argument: str) -> None:
    """Raise TypeError unless `item` is a scalar of a type that a column can hold."""
    if _classify_type(type(item)) not in (
        "missing",
        "number",
        "datetime",
        "timedelta",
        "text",
        *_TEXT_KEY_TYPES,
    ):
        raise TypeError(f"{argument} must be an array or a list, not {type(item).__name__}")


def to_key(item: Any) -> Any:
    return str(item) if type(item).__name__ in _TEXT_KEY_TYPES else item


def _infer_category(
    items: Sequence[Any], types: set[type], argument: str, allowed_categories: set[str]
) -> str:
    """Return the type category of the non-missing `items`, one of `allowed_categories`."""
    categories = set(map(_classify_type, types)) - {"missing"}
    for item_type in types:
        if _classify_type(item_type) not in {*allowed_categories, "missing"}:
            raise TypeError(
                f"{argument} must hold {' or '.join(sorted(allowed_categories))} values; got a "
                f"value of type {item_type.__name__}"
            )
    if len(categories) > 1:  # NaN denotes a missing value in any category.
        categories = {_classify_type(type(item)) for item in items if not is_missing(item)}
    if len(categories) > 1:
        raise TypeError(
            f"{argument} must hold values of one kind, but mixes "
            f"{' and '.join(sorted(categories))} values"
        )
    return categories.pop() if categories else "number"


def _to_double_double(item: Any) -> tuple[float, float]:
    if is_missing(item):
        return math.nan, 0.0
    try:
        hi = float(item)
    except OverflowError:
        hi = math.inf
    # A finite `item` that overflows becomes 1e308, so that the later error advises rescaling.
    if math.isinf(hi):
        return (hi if item == hi else 1e308), 0.0
    exact_value = int(item) if isinstance(item, np.integer | np.bool_) else item
    numerator, denominator = exact_value.as_integer_ratio()
    hi_numerator, hi_denominator = hi.as_integer_ratio()
    return hi, (numerator * hi_denominator - hi_numerator * denominator) / (
        denominator * hi_denominator
    )


def _convert_numbers(items: Sequence[Any], types: set[type]) -> Array:
    if types <= {float, np.float64, int, bool, type(None)}:
        try:
            values = np.array(items, dtype=float)
            if int not in types or not (np.abs(values) >= 2.0**53).any():
                return values
        except OverflowError:
            pass
    return pack_double_double(
        *np.array([_to_double_double(item) for item in items]).reshape(-1, 2).T
    )


def _convert_time(item: Any) -> Any:
    """Return `item` as a NumPy time or an integer of microseconds, or None if it is missing."""
    if is_missing(item):
        return None
    if isinstance(item, np.datetime64) and has_calendar_unit(item.dtype):
        return item.astype("M8[D]")
    if isinstance(item, np.generic):
        return item
    if type(item).__name__ == "Period":
        return get_period_start(item)[()]
    if hasattr(item, "asm8"):  # pandas scalars have `asm8`, which preserves nanoseconds.
        return item.asm8
    if isinstance(item, datetime.datetime):
        item = item - (_EPOCH if item.utcoffset() is None else _EPOCH_UTC)
    elif isinstance(item, datetime.date):
        item = item - _EPOCH.date()
    return item // _MICROSECOND


def _convert_times(items: Iterable[Any], types: set[type], category: str, argument: str) -> Array:
    type_code = "M8" if category == "datetime" else "m8"
    times = [_convert_time(item) for item in items]
    if category == "timedelta" and any(type(time) is int and abs(time) >= 2**63 for time in times):
        raise ValueError(
            f"{argument} must have durations below 2**63 microseconds; got "
            f"{max(abs(time) for time in times if type(time) is int)} microseconds"
        )
    if not any(isinstance(time, np.generic) for time in times):
        values = np.array(times, f"{type_code}[us]")
        has_only_dates = all(
            _classify_type(item_type) != category or item_type is datetime.date
            for item_type in types
        )
        return values.astype("M8[D]") if has_only_dates and category == "datetime" else values
    scalar_type = np.dtype(type_code).type
    times = [time if isinstance(time, np.generic) else scalar_type(time, "us") for time in times]
    time_dtypes = {time.dtype for time in times}
    finest_dtype = np.result_type(*time_dtypes)
    values = np.empty(len(times), finest_dtype)
    for time_dtype in time_dtypes:
        indexes = [index for index, time in enumerate(times) if time.dtype == time_dtype]
        values[indexes] = cast_times(
            np.array([times[index] for index in indexes], time_dtype), finest_dtype, argument
        )
    return values


def to_numbers(items: Sequence[Any], argument: str) -> Array:
    """Convert numbers or times to a 1-D array for the kernel, with NaN or NaT where missing."""
    types = set(map(type, items))
    category = _infer_category(items, types, argument, {"number", "datetime", "timedelta"})
    return (
        _convert_numbers(items, types)
        if category == "number"
        else _convert_times(items, types, category, argument)
    )


def make_key_precision_error(argument: str) -> ValueError:
    return ValueError(
        f"{argument} must have keys that a 64-bit type represents exactly, but has keys with more "
        "digits; pass them as text"
    )


def _convert_number_keys(items: list[Any], argument: str) -> Array:
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        return np.array(items, bool)
    if all(isinstance(item, numbers.Integral) or hasattr(item, "as_tuple") for item in items):
        integers = [2**64 if item in (math.inf, -math.inf) else int(item) for item in items]
        for dtype in (np.int64, np.uint64):
            limits = np.iinfo(dtype)
            if integers == items and all(limits.min <= item <= limits.max for item in integers):
                return np.array(integers, dtype)
    floats = np.array(items, float)
    if len(set(floats.tolist())) < len(set(items)):
        raise make_key_precision_error(argument)
    return floats


def to_keys(items: Sequence[Any], argument: str) -> Column:
    """Convert `items` to group keys of the narrowest common type. Text has the object dtype."""
    types = set(map(type, items))
    if any(item_type.__name__ in _TEXT_KEY_TYPES for item_type in types):
        items = list(map(to_key, items))
        types = set(map(type, items))
    if types == {str}:
        return Column(np.array(items, object))
    category = _infer_category(items, types, argument, {"number", "datetime", "timedelta", "text"})
    null_mask = np.array([is_missing(item) for item in items], bool)
    valid_items = [item for item, is_null in zip(items, null_mask, strict=True) if not is_null]
    if category == "text":
        texts = [
            item.decode() if isinstance(item, bytes) else str.__str__(item) for item in valid_items
        ]
        valid_values = np.array(texts, object)
    elif category == "number":
        valid_values = _convert_number_keys(valid_items, argument)
    else:
        valid_values = _convert_times(valid_items, types, category, argument)
    values = np.zeros(len(items), valid_values.dtype)
    values[~null_mask] = valid_values
    return Column.from_array(values, null_mask)


def get_period_start(period_array: Any) -> Array:
    """Return the start of each period as datetime64, avoiding the 2262 limit of `start_time`."""
    unit = _SUBSECOND_UNITS.get(type(period_array.freq).__name__, "s")
    start_periods = period_array.asfreq(unit, how="start")
    ticks = start_periods.asi8 if hasattr(start_periods, "asi8") else start_periods.ordinal
    return np.asarray(ticks, np.int64).view(f"M8[{unit}]")


def from_ordinals(ordinals: Column, frequency: str, argument: str) -> Any:
    """Return the PeriodArray for the integer `ordinals` that Arrow stores."""
    try:
        dtype = pandas.PeriodDtype(frequency)
    except ImportError:
        raise ImportError(
            f"{argument} holds pandas periods, which require pandas, but it is not installed: pip "
            "install pandas"
        ) from None
    null_mask = ordinals.get_null_mask()
    values = (
        ordinals.values
        if null_mask is None
        else np.where(null_mask, pandas.NaT.value, ordinals.values)
    )
    return pandas.arrays.PeriodArray(values.copy(), dtype=dtype)
