"""Group keys: their types, their order, and lookup by value.

Keys are stored as bool, int64, uint64, float64, times or str objects. A `KeyType` records what the
source's type adds to those values.
"""

import contextlib
import datetime
import functools
import itertools
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
lazy import graphlib
lazy import zoneinfo
lazy from fractions import Fraction

import numpy as np
lazy from numpy.typing import DTypeLike

from slrfast._columns import objects
from slrfast._columns.column import Column
from slrfast._util.time_units import cast_times
from slrfast._util.types import Array, Codes, Index

# Keys has one Column per key name, with one entry per group, masked where the key is missing.
type Keys = dict[str, Column]

_CATEGORY_BY_KIND = frozendict(O="text", M="dates", m="durations")
_KEY_DTYPE_BY_KIND = frozendict(b=np.bool_, i=np.int64, u=np.int64, f=np.float64)
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_NO_MATCH = sentinel("_NO_MATCH")  # This lookup value equals no key.
_EXACT_DECIMAL_LIMIT = 10**15  # A float64 round-trips any 15 decimal digits.

_TEXT_WITH_OFFSET = r"(.*\d[T ][\d:.]+) ?(Z|[+-]\d\d(?::?\d\d)?)"
type KeyTypes = Mapping[str, KeyType]
NO_KEY_TYPES: KeyTypes = frozendict()
type Levels = tuple[str, ...]
# A key has these levels if its sources order them inconsistently. It stays unordered in later
# merges.
_CONFLICTING_LEVELS: Levels = ()


class LevelSubset(NamedTuple):
    """Locates a subset of levels, read from part of a state table, in the complete list."""

    checksum: int  # `checksum` is computed from the complete list of levels.
    indexes: tuple[int, ...]  # `indexes` has the position of each level in the complete list.


class KeyType(NamedTuple):
    """The source's type of a key column, as defined in "Key types" of docs/saved-states.md."""

    kind: str = ""
    detail: str = ""
    categorical: bool = False
    # `levels` are the categories of an ordered categorical, formatted by `to_strings`.
    levels: tuple[str, ...] | None = None
    arrow_backed: bool = False  # `arrow_backed` is true if the pandas dtype is an ArrowDtype.
    # `level_subset` is set if `levels` were read from only some rows of a state table.
    level_subset: LevelSubset | None = None


DEFAULT_KEY_TYPE = KeyType()
UNTYPED = KeyType("untyped")
UNKNOWN = KeyType("unknown")  # Format 1 does not record key types.


def standardize_keys(column: Column) -> Column:
    """Convert numbers or times to their standard key dtype, masked where missing."""
    kind, null_mask = column.values.dtype.kind, column.get_null_mask()
    if column.time is not None:
        values = column.to_times()
        null_mask = np.isnat(values)
    elif kind == "f":
        # Adding 0.0 converts -0.0 to 0.0, which is the same key.
        values = column.to_doubles() + 0.0
        null_mask = np.isnan(values)
    else:
        is_uint64 = kind == "u" and column.values.itemsize == 8
        values = column.values.astype(
            np.uint64 if is_uint64 else _KEY_DTYPE_BY_KIND[kind], copy=False
        )
    return Column.from_array(
        values, null_mask if null_mask is not None and null_mask.any() else None
    )


def from_decimals(unscaled_values: Sequence[int], divisor: int, label: str) -> Column:
    """Convert decimals to integer keys if all are integral, else to floats that round-trip."""
    if not any(unscaled_value % divisor for unscaled_value in unscaled_values):
        keys = objects.to_keys(
            [unscaled_value // divisor for unscaled_value in unscaled_values], label
        )
    else:
        keys = Column(np.array([unscaled_value / divisor for unscaled_value in unscaled_values]))
    if keys.values.dtype.kind == "f":
        for unscaled_value, key in zip(unscaled_values, keys.values.tolist(), strict=True):
            if (
                abs(unscaled_value) >= _EXACT_DECIMAL_LIMIT
                and Fraction(repr(key)) * divisor != unscaled_value
            ):
                raise objects.make_key_precision_error(label)
    return keys


def parse_integers(texts: Array) -> Array | None:
    """Parse `texts` as integers, or return None if any is non-canonical, such as "007" or "+7"."""
    if not all(map(_CANONICAL_INTEGER.fullmatch, texts)):
        return None
    integers = list(map(int, texts))
    for dtype in (np.int64, np.uint64):
        with contextlib.suppress(OverflowError):
            if dtype is np.int64 or min(integers) >= 0:
                return np.array(integers, dtype)
    return np.array(integers, object)


def _try_parse_integers(array: Array) -> Array:
    integers = parse_integers(array) if array.dtype.kind == "O" else None
    return array if integers is None or integers.dtype.kind == "O" else integers


def cast_to_common_type(arrays: Sequence[Array], label: str) -> list[Array]:
    """Cast the key `arrays` to a common dtype in which distinct keys remain distinct."""
    kinds = {array.dtype.kind for array in arrays if len(array)}
    if "O" in kinds and kinds & set("iuf"):  # Text files give integer keys as text.
        arrays = list(map(_try_parse_integers, arrays))
    dtypes = {array.dtype for array in arrays if len(array)} or {arrays[0].dtype}
    categories = {_CATEGORY_BY_KIND.get(dtype.kind, "numbers") for dtype in dtypes}
    if len(categories) > 1:
        raise TypeError(
            f"the keys of {label} must have one type, but mix {' and '.join(sorted(categories))}"
        )
    if len(dtypes) == 1:
        (dtype,) = dtypes
        return [array if len(array) else np.empty(0, dtype) for array in arrays]
    candidate_dtypes = [np.dtype(np.int64), np.dtype(np.uint64), np.dtype(np.float64)]
    if categories != {"numbers"}:
        candidate_dtypes = [np.result_type(*dtypes)]
    for dtype in candidate_dtypes:
        if all(_can_cast_exactly(array, dtype) for array in arrays if len(array)):
            return [array.astype(dtype) if len(array) else np.empty(0, dtype) for array in arrays]
    raise ValueError(f"the keys of {label} must have a lossless common dtype; got {dtypes}")


def _can_cast_exactly(array: Array, dtype: DTypeLike) -> bool:
    with np.errstate(all="ignore"), contextlib.suppress(OverflowError):
        cast_array = array.astype(dtype)
        has_same_sign = array.dtype.kind in "Mm" or ((cast_array < 0) == (array < 0)).all()
        return bool(has_same_sign and (cast_array.astype(array.dtype) == array).all())
    return False


def append_null_key(values: Array) -> Column:
    """Return a column of `values` followed by one missing key."""
    fill_value = np.full(1, "", object) if values.dtype.kind == "O" else np.zeros(1, values.dtype)
    return Column.from_array(
        np.concatenate([values, fill_value]), np.arange(len(values) + 1) == len(values)
    )


def count_groups(keys: Keys) -> int:
    return next(iter(keys.values())).n_rows


def make_unique_name(name: str, reserved_names: Container[str]) -> str:
    """Prefix the key column `name` with "key_" until it is not in `reserved_names`."""
    while name in reserved_names:
        name = f"key_{name}"
    return name


def take_keys(keys: Keys, index: Index) -> Keys:
    return {name: column.map_arrays(lambda array: array[index]) for name, column in keys.items()}


def are_keys_equal(left_keys: Keys, right_keys: Keys) -> bool:
    return all(
        left.values.dtype == right.values.dtype
        and np.array_equal(left.values, right.values)
        and np.array_equal(left.mask, right.mask)  # type: ignore[arg-type]
        for left, right in zip(left_keys.values(), right_keys.values(), strict=True)
    )


def to_public_array(column: Column) -> Array:
    """Return a copy of the keys, with NaN, NaT or None for a missing key."""
    if column.mask is None or not column.mask.any():
        return column.values.copy()
    kind = column.values.dtype.kind
    values = column.values.astype(column.values.dtype if kind in "fMm" else object)
    values[column.mask] = None
    return values


class KeyLookup:
    """Maps a group's key to its index."""

    def __init__(self, keys: Keys, key_types: KeyTypes) -> None:
        self._keys = keys
        zones = {
            name: key_type.detail
            for name, key_type in key_types.items()
            if key_type.kind == "zoned"
        }
        self._zone_names = [zones.get(name) for name in keys]

    @functools.cached_property
    def _index_by_key(self) -> dict[tuple[object, ...], int]:
        columns = map(list_comparable_keys, self._keys.values())
        return {key: index for index, key in enumerate(zip(*columns, strict=True))}

    def to_comparable_key(self, key: object) -> tuple[object, ...]:
        """Return a user's `key` as one value for each column, as in `list_comparable_keys`."""
        key_values = key if isinstance(key, tuple) else (key,)
        if len(key_values) != len(self._keys):
            raise KeyError(f"key must have one value for each of {list(self._keys)}; got {key!r}")
        return tuple(
            map(
                _to_comparable_value, key_values, self._keys.values(), self._zone_names, strict=True
            )
        )

    def find_group_index(self, key: object) -> int:
        comparable_key = self.to_comparable_key(key)
        if comparable_key not in self._index_by_key:
            raise KeyError(f"no group {key!r} exists; key must match a group of {list(self._keys)}")
        return self._index_by_key[comparable_key]

    def find_group_indexes(self, keys: Keys) -> Codes:
        """Return the group index of each of `keys`, or -1 if it is absent."""
        columns = zip(
            map(to_public_array, keys.values()), self._keys.values(), self._zone_names, strict=True
        )
        comparable_columns = [
            [_to_comparable_value(value, column, zone_name) for value in values]
            for values, column, zone_name in columns
        ]
        return np.array(
            [self._index_by_key.get(key, -1) for key in zip(*comparable_columns, strict=True)],
            np.int32,
        )


def list_comparable_keys(column: Column) -> list[Any]:
    """Return the keys as built-in values, with ticks for a time and None for a missing key."""
    values = column.values if column.time is None else column.values.view(np.int64)
    return Column(values, column.mask).to_list()


def _to_comparable_value(value: Any, column: Column, zone_name: str | None) -> object:
    if objects.is_missing(value):
        return None
    if column.time is None:
        is_text = column.values.dtype.kind == "O"
        if is_text and isinstance(value, int | np.integer) and not isinstance(value, bool):
            return str(value)
        if not is_text and isinstance(value, str) and _CANONICAL_INTEGER.fullmatch(value):
            return int(value)
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        # A Decimal, detected by `as_tuple`, is rounded to match float keys.
        is_rounded = hasattr(value, "as_tuple") and column.values.dtype.kind == "f"
        return float(value) if is_rounded else objects.to_key(value)
    try:
        times = _parse_time_key(value, zone_name)
    except ValueError:
        return _NO_MATCH
    if times.dtype.kind != column.time.kind or not _can_cast_exactly(times, column.time):
        return _NO_MATCH
    return times.astype(column.time).view(np.int64).item()


def get_zone_name(zone: Any) -> str:
    """Return the IANA name of a tzinfo, else its fixed offset such as "+05:30", else "UTC"."""
    # A zoneinfo zone has `key`, and a pytz zone has `zone`.
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    # A dateutil zone has only the path of its file.
    if name := getattr(zone, "_filename", "").partition("zoneinfo/")[2]:
        return str(name)
    offset = zone.utcoffset(None)
    if not offset or offset % datetime.timedelta(minutes=1):
        return "UTC"
    return datetime.time(tzinfo=datetime.timezone(offset)).strftime("%:z")


def _parse_zone(name: str) -> datetime.tzinfo | None:
    if name == "UTC":
        return datetime.UTC
    if name == "Z" or name.startswith(("+", "-")):
        return datetime.time.fromisoformat(f"00:00{name}").tzinfo
    return zoneinfo.ZoneInfo(name)


def _parse_time_key(value: Any, zone_name: str | None) -> Array:
    """Return `value` as an array of shape (1,), in UTC if the key column has a time zone.

    Text with no UTC offset and `datetime.date` values are local times in `zone_name`. A datetime64
    is in UTC, as in `groups`. Raise ValueError if `value` cannot be parsed as a timestamp, and
    KeyError if it is a naive datetime or an ambiguous or nonexistent local time.
    """
    if isinstance(value, str):
        text = value
        if match := re.fullmatch(_TEXT_WITH_OFFSET, value):
            text, zone_name = match.groups()
        times = np.array([np.datetime64(text)])
    else:
        times = objects.to_numbers([value], "key")
        if not isinstance(value, datetime.date) or getattr(value, "tzinfo", None) is not None:
            return times
    if zone_name is None or zone_name == "UTC":
        return times
    if isinstance(value, datetime.datetime):
        # A naive datetime is ambiguous: it may be local, or UTC from `groups[name].tolist()`.
        raise KeyError(
            f"key must be time zone aware or text, because the keys are in {zone_name}; got the "
            f"naive {value!r}. For that local time, pass {value.isoformat()!r}; for UTC, pass "
            f"{value.isoformat() + 'Z'!r}"
        )
    return _convert_to_utc(times, zone_name)


def _convert_to_utc(local_times: Array, zone_name: str) -> Array:
    local_time = local_times.astype("M8[s]").item()
    if not isinstance(local_time, datetime.datetime):
        raise ValueError(f"key must be in the years 1 to 9999; got {local_times[0]}")
    zone = _parse_zone(zone_name)
    first_fold, second_fold = (local_time.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    first_offset, second_offset = first_fold.utcoffset(), second_fold.utcoffset()
    assert first_offset is not None and second_offset is not None
    text = str(local_times[0])
    if first_offset < second_offset:
        raise KeyError(
            f"key {text!r} does not exist in {zone_name}: a change of the UTC offset skips that "
            "local time"
        )
    if first_offset > second_offset:
        raise KeyError(
            f"key {text!r} is ambiguous in {zone_name}; pass "
            f"{text + first_fold.strftime('%:z')!r} or {text + second_fold.strftime('%:z')!r}"
        )
    return local_times - np.timedelta64(int(first_offset.total_seconds()), "s")


def cast_to_frame_unit(values: Array, coarsest_unit: str) -> Array:
    """Cast time keys exactly to "ns", "us", "ms" or `coarsest_unit`. Return other keys as is."""
    if values.dtype.kind not in "Mm":
        return values
    unit = np.datetime_data(values.dtype)[0]
    if unit in ("ps", "fs", "as"):
        unit = "ns"
    elif unit not in ("ms", "us", "ns"):
        unit = coarsest_unit
    dtype = np.dtype(f"{values.dtype.kind}8[{unit}]")
    with contextlib.suppress(ValueError):
        return cast_times(values, dtype, "key")
    raise ValueError(
        f"keys of dtype {values.dtype} must be exactly representable as {dtype} in a data frame; "
        "got keys that overflow it or lose precision; use to_dict(), which keeps the dtype"
    )


def to_strings(values: Array) -> list[str]:
    return list(map(str, values))


def merge_types(earlier_type: KeyType, later_type: KeyType) -> KeyType:
    """Return the key type of the concatenation of two key columns."""
    if UNKNOWN in (earlier_type, later_type):
        return later_type if earlier_type == UNKNOWN else earlier_type
    if "decimal" in (earlier_type.kind, later_type.kind) and earlier_type.kind != later_type.kind:
        return DEFAULT_KEY_TYPE  # The non-decimal keys may have more digits.
    if earlier_type == later_type or later_type in (DEFAULT_KEY_TYPE, UNTYPED):
        return later_type if earlier_type == UNTYPED else earlier_type
    if earlier_type in (DEFAULT_KEY_TYPE, UNTYPED):
        return later_type
    levels, level_subset = _merge_level_orders(earlier_type, later_type)
    kind, detail = earlier_type[:2] if earlier_type.kind == later_type.kind else ("", "")
    detail = "" if kind == "decimal" and detail != later_type.detail else detail
    if (
        earlier_type.kind == later_type.kind == ""
    ):  # Named Polars categories override the global ones.
        detail = detail or later_type.detail
    return KeyType(
        kind,
        detail,
        earlier_type.categorical and later_type.categorical,
        levels,
        earlier_type.arrow_backed and later_type.arrow_backed,
        level_subset,
    )


def _merge_level_orders(
    earlier_type: KeyType, later_type: KeyType
) -> tuple[Levels | None, LevelSubset | None]:
    """Return the `levels` and `level_subset` of the merged type."""
    level_orders = [
        (key_type.levels, key_type.level_subset) for key_type in (earlier_type, later_type)
    ]
    if (_CONFLICTING_LEVELS, None) in level_orders:
        return _CONFLICTING_LEVELS, None
    if not earlier_type.levels or not later_type.levels:
        return (
            level_orders[0] if earlier_type.levels or later_type.levels is None else level_orders[1]
        )
    earlier_subset, later_subset = earlier_type.level_subset, later_type.level_subset
    if earlier_subset and later_subset and earlier_subset.checksum == later_subset.checksum:
        pairs = zip(
            earlier_subset.indexes + later_subset.indexes,
            earlier_type.levels + later_type.levels,
            strict=True,
        )
        indexes, levels = zip(*sorted(set(pairs)), strict=True)
        return levels, LevelSubset(earlier_subset.checksum, indexes)
    levels = merge_levels([earlier_type.levels, later_type.levels])
    return (
        (levels, None)
        if (levels, None) in level_orders
        else (levels, dict(level_orders).get(levels))
    )


def find_level_indexes(key: Column, levels: Levels | None) -> Array | None:
    """Return each key's index in `levels` (-1 if missing), or None if the keys are unordered.

    A key that is absent from `levels` has no known rank, which makes the whole column unordered.
    """
    if not levels:
        return None
    index_by_level = {level: index for index, level in enumerate(levels)}
    indexes = np.array([index_by_level.get(text, -1) for text in to_strings(key.values)], np.int64)
    is_missing_key = np.zeros(key.n_rows, bool) if key.mask is None else key.mask
    return (
        np.where(is_missing_key, -1, indexes) if (is_missing_key | (indexes >= 0)).all() else None
    )


def merge_levels(level_lists: Iterable[Levels]) -> Levels:
    """Return the total order that the non-empty `level_lists` imply.

    If several total orders are consistent with them, return the longest list, which then lacks
    some levels. If none is, return _CONFLICTING_LEVELS.
    """
    distinct_lists = set(level_lists)
    longest_levels = max(distinct_lists, key=lambda levels: (len(levels), levels))
    if all(levels == longest_levels[: len(levels)] for levels in distinct_lists):
        return longest_levels
    edges = {edge for levels in distinct_lists for edge in itertools.pairwise(levels)}
    sorter = graphlib.TopologicalSorter[str]()
    for level in itertools.chain.from_iterable(distinct_lists):
        sorter.add(level)
    for lower_level, higher_level in edges:
        sorter.add(higher_level, lower_level)
    try:
        merged_levels = tuple(sorter.static_order())
    except graphlib.CycleError:
        return _CONFLICTING_LEVELS
    # A topological order is unique if and only if an edge joins each consecutive pair.
    return merged_levels if edges.issuperset(itertools.pairwise(merged_levels)) else longest_levels
