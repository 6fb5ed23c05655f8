"""The table of fits: its statistics and columns, and its conversion to pandas and Polars.

`Fit.to_dict`, the data frames, the command and `slrfast.xarray` all select their statistics here.
"""

import contextlib
import decimal
import functools
import importlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import starmap
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow

from slrfast._columns.column import Column
from slrfast._columns.keys import (
    DEFAULT_KEY_TYPE,
    KeyType,
    cast_to_frame_unit,
    find_level_indexes,
    parse_integers,
    to_public_array,
    to_strings,
)
from slrfast._inference.formulas import compute_tail_area
from slrfast._inference.model import CONFIDENCE_LIMITS, DEFAULT_STATISTICS, Line
from slrfast._util.types import Array

DEFAULT_LEVEL = 0.95
STATISTICS = (
    *DEFAULT_STATISTICS,
    *("slope_df", "intercept_df", "rho", "slope_log10p", "slope_q"),
    *CONFIDENCE_LIMITS,
)
_DECIMAL_PATTERN = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")
_BOOLEAN_SPELLINGS = {"True", "False"}, {"true", "false"}, {"TRUE", "FALSE"}
_CONVERTERS: frozendict[str, Callable[[Any], object]] = frozendict(
    bytes=str.encode,
    uuid=uuid.UUID,
    decimal=lambda number: decimal.Decimal(str(number)),
)
# Each key kind maps to the NumPy dtype kinds that store it. Other key kinds are stored as strings.
_DTYPE_KINDS = frozendict(number="iuf", decimal="iuf", zoned="M", date="M")


def validate_statistic_names(names: Sequence[object], parameter: str) -> None:
    """Raise unless `names` are distinct members of `STATISTICS`. Errors name `parameter`."""
    for index, name in enumerate(names):
        if not isinstance(name, str):
            raise TypeError(f"{parameter} must hold names of statistics; got {name!r}")
        if name not in STATISTICS:
            raise ValueError(f"{parameter} must be among {', '.join(STATISTICS)}; got {name!r}")
        if name in names[:index]:
            raise ValueError(f"{parameter} must name each statistic once; got {name!r} twice")


def has_confidence_limit(names: Iterable[str]) -> bool:
    return not CONFIDENCE_LIMITS.keys().isdisjoint(names)


def _resolve_statistic_names(line: Line, columns: Any, level: float) -> Sequence[str]:
    """Validate `columns` and `level` as `Fit.to_dict` takes them, and return the names."""
    names = line.list_default_statistics() if columns is None else _parse_columns(line, columns)
    compute_tail_area(level)
    if level != DEFAULT_LEVEL and not has_confidence_limit(names):
        raise ValueError(
            f"level={level!r} applies only to {', '.join(CONFIDENCE_LIMITS)}, and columns has none "
            "of them; add a confidence limit to columns, or omit level"
        )
    return names


def _parse_columns(line: Line, columns: Any) -> list[str]:
    if isinstance(columns, bytes | set | frozenset) or not isinstance(columns, Iterable):
        raise TypeError(
            f"columns must be a name, a list of names or None; got {type(columns).__name__}"
        )
    names = [columns] if isinstance(columns, str) else list(columns)
    if not names:
        raise ValueError("columns must name at least one statistic; got an empty list")
    for label_name in (*(line.keys or ()), *["series"] * (line.series is not None)):
        if label_name not in STATISTICS and label_name in names:
            raise ValueError(
                f"columns must name only statistics; omit {label_name!r}, which is always included"
            )
    validate_statistic_names(names, "columns")
    return list(map(str, names))


def build_table(
    line: Line,
    columns: Any = None,
    level: float = DEFAULT_LEVEL,
    reserved_names: Collection[str] = (),
) -> dict[str, Array]:
    """Validate `columns` and `level`, and return `line.to_dict` for those statistics."""
    return line.to_dict(_resolve_statistic_names(line, columns, level), level, reserved_names)


def require_package(name: str, feature: str) -> None:
    """Import the optional package `name`, or raise ImportError that names `feature`."""
    try:
        importlib.import_module(name)
    except ImportError:
        raise ImportError(
            f"{feature} needs {name}, which cannot be imported: pip install {name}"
        ) from None


def _iter_typed_keys(line: Line) -> Iterator[tuple[Column, KeyType]]:
    """Yield each key column and its `KeyType`, without the fields that do not match its values."""
    for name, key in (line.keys or {}).items():
        key_type = line.labels.key_types.get(name, DEFAULT_KEY_TYPE)
        if key.values.dtype.kind not in _DTYPE_KINDS.get(key_type.kind, "O"):
            key_type = key_type._replace(kind="", detail="")
        if key_type.kind == "date" and key.values.dtype != "M8[D]":
            key_type = key_type._replace(kind="")
        if find_level_indexes(key, key_type.levels) is None or not _can_represent_levels(
            key, key_type.levels or ()
        ):
            key_type = key_type._replace(levels=None)
        if key_type.kind == "untyped":
            key = _infer_key_values(key)
        elif (
            key_type.kind == "number"
            and key.values.dtype.kind in np.dtype(key_type.detail).kind + "i"
        ):
            with np.errstate(all="ignore"):
                narrowed_values = key.values.astype(key_type.detail)
            key = (
                key._replace(values=narrowed_values)
                if (narrowed_values == key.values).all()
                else key
            )
        yield key, key_type


def _can_represent_levels(key: Column, levels: tuple[str, ...]) -> bool:
    try:
        return to_strings(_parse_levels(levels, key.values.dtype)) == list(levels)
    except ValueError, OverflowError:
        return False


def _parse_levels(levels: Iterable[str], dtype: np.dtype[Any]) -> Array:
    texts = np.array(list(levels), object)
    return np.asarray(texts == "True") if dtype.kind == "b" else texts.astype(dtype)


def _infer_key_values(key: Column) -> Column:
    """Convert a text file's keys to numbers or booleans, unless that would merge distinct keys."""
    texts = key.values if key.mask is None else np.where(key.mask, "0", key.values)
    if (integers := parse_integers(texts)) is not None:
        return key if integers.dtype.kind == "O" else Column(integers, key.mask)
    if (distinct_texts := set(key.to_list()) - {None}) and any(
        distinct_texts <= pair for pair in _BOOLEAN_SPELLINGS
    ):
        return Column(np.array([text[0] in "Tt" for text in texts]), key.mask)
    if all(map(_DECIMAL_PATTERN.fullmatch, texts)):
        numbers = texts.astype(float)
        if len(set(map(float, distinct_texts))) == len(distinct_texts):
            return Column(numbers, key.mask)
    return key


def _convert_objects(key: Column, convert: Callable[[Any], object]) -> list[object]:
    return [None if value is None else convert(value) for value in key.to_list()]


def to_pandas(line: Line, columns: Any, level: float) -> Any:
    """Return the statistics `columns` of `line` as `Fit.to_pandas` documents them."""
    require_package("pandas", "to_pandas()")
    if isinstance(columns, str):
        (name,) = _resolve_statistic_names(line, columns, level)
        return _to_shaped_pandas(line, name, level)
    return _to_pandas_frame(line, build_table(line, columns, level))


def _to_shaped_pandas(line: Line, name: str, level: float) -> Any:
    """Return the statistic `name` as a scalar, a Series or a DataFrame of shape `line.shape`."""
    if len(line.shape) > 2:
        raise ValueError(
            f"columns={name!r} requires a fit of at most 2 dimensions; got the shape {line.shape}; "
            f"for one row per fit, pass columns=[{name!r}]"
        )
    values = line.compute_statistics([name], level)[name]
    if not line.shape:
        return values.item()
    axes: list[Any] = [None] * values.ndim
    if key_indexes := list(starmap(_to_pandas_key, _iter_typed_keys(line))):
        key_names = line.get_key_column_names([name])
        axes[0] = (
            pd.MultiIndex.from_arrays(key_indexes, names=key_names)
            if len(key_indexes) > 1
            else key_indexes[0].rename(key_names[0])
        )
    if line.series is not None:
        axes[-1] = pd.Index(line.series.get_display_names())
    if line.row_labels is not None:
        axes[line.row_labels.axis] = line.row_labels.labels.view()
    if values.ndim == 1:
        return pd.Series(values, *axes, name=name, copy=False)
    return pd.DataFrame(values, *axes, copy=False)


def _to_pandas_frame(line: Line, columns: dict[str, Any]) -> pd.DataFrame:
    """Return a DataFrame of the `columns` that `build_table` returned for `line`."""
    for name, (key, key_type) in zip(list(columns), _iter_typed_keys(line), strict=False):
        columns[name] = _to_pandas_key(key, key_type).take(line.get_axis_indices(0))
    frame = pd.DataFrame(columns, copy=False)
    if line.row_labels is not None:
        frame.index = line.row_labels.labels.take(line.get_axis_indices(line.row_labels.axis))
    return frame


def _to_pandas_key(key: Column, key_type: KeyType) -> pd.Index:
    if key_type.kind in ("period", "interval", "uuid") and not _can_round_trip(key, key_type):
        key_type = key_type._replace(kind="")  # States with different key types were merged.
    index = _to_pandas_index(key, key_type)
    # Keep unused levels, because pandas does not preserve unequal categoricals in a join.
    if key_type.levels is not None:
        levels = _parse_levels(dict.fromkeys(key_type.levels), key.values.dtype)
        categories = _to_pandas_index(Column.from_array(levels), key_type).infer_objects().unique()
        return pd.CategoricalIndex(index, categories, ordered=True)
    if key_type.categorical:
        return pd.CategoricalIndex(index, index.dropna().unique().infer_objects())
    if key_type.arrow_backed:
        values = to_public_array(key) if key.values.dtype == "M8[D]" else index
        return pd.Index(pd.arrays.ArrowExtensionArray(pyarrow.array(values, from_pandas=True)))
    return index


def _can_round_trip(key: Column, key_type: KeyType) -> bool:
    texts = [text for text in (*key.to_list(), *(key_type.levels or ())) if text is not None]
    try:
        return list(map(str, _to_pandas_index(Column(np.array(texts, object)), key_type))) == texts
    except ValueError:
        return False


def _to_pandas_index(key: Column, key_type: KeyType) -> pd.Index:
    values: Any = cast_to_frame_unit(to_public_array(key), "s")
    if key_type.kind in _CONVERTERS:
        values = np.array(_convert_objects(key, _CONVERTERS[key_type.kind]), object)
    elif key_type.kind == "date":
        values = values.astype("M8[D]").astype(object)
    elif key_type.kind == "zoned":
        values = pd.DatetimeIndex(values, tz="UTC").tz_convert(key_type.detail)
    elif key_type.kind == "period":
        values = pd.PeriodIndex(values, dtype=key_type.detail)
    elif key_type.kind == "interval":
        interval_dtype = pd.api.types.pandas_dtype(key_type.detail)
        intervals = _convert_objects(key, functools.partial(_parse_interval, interval_dtype))
        return pd.Index(intervals, interval_dtype if key.mask is None else object)
    elif key.mask is not None and key.values.dtype.kind in "biu":
        values = pd.array(key.values)
        values[key.mask] = None
    return pd.Index(values)


def _parse_interval(dtype: Any, text: str) -> object:
    """Parse the string form of a pandas interval, such as "(0, 5]"."""
    parsers = {"M": pd.Timestamp, "m": pd.Timedelta, "f": float}
    bounds = list(map(parsers.get(dtype.subtype.kind, int), text[1:-1].split(", ")))
    if zone := getattr(dtype.subtype, "tz", None):
        bounds = [bound.tz_convert(zone) for bound in bounds]
    return pd.Interval(*bounds, dtype.closed)


def to_polars(line: Line, columns: dict[str, Any]) -> pl.DataFrame:
    """Return a DataFrame of the `columns` that `build_table` returned for `line`."""
    require_package("polars", "to_polars()")
    for name, (key, key_type) in zip(list(columns), _iter_typed_keys(line), strict=False):
        columns[name] = _to_polars_key(key, key_type).gather(line.get_axis_indices(0))
    for name, values in columns.items():
        # The only remaining object array is the column of series names.
        if isinstance(values, np.ndarray) and values.dtype.kind == "O":
            columns[name] = pl.Series(values.tolist(), strict=False)
    return pl.DataFrame(columns, nan_to_null=True)


def _to_polars_key(key: Column, key_type: KeyType) -> pl.Series:
    if key_type.kind == "bytes":
        series = pl.Series(_convert_objects(key, str.encode), dtype=pl.Binary)
    elif key_type.kind == "decimal":
        series = pl.Series(
            _convert_objects(key, _CONVERTERS["decimal"]),
            dtype=pl.Decimal(*map(int, key_type.detail.split(","))) if key_type.detail else None,
        )
    elif key.values.dtype.kind == "O":
        series = pl.Series(key.to_list(), dtype=pl.String)
    else:
        series = pl.Series(_cast_to_polars_unit(key))
        if key.mask is not None:
            series = pl.select(pl.when(pl.Series(~key.mask)).then(series)).to_series()
    if key_type.kind == "zoned":
        series = series.dt.replace_time_zone("UTC")
        with contextlib.suppress(pl.exceptions.ComputeError):  # Polars rejects fixed UTC offsets.
            series = series.dt.convert_time_zone(key_type.detail)
    if not key_type.categorical or series.dtype != pl.String:
        return series
    if key_type.levels is not None:
        return series.cast(pl.Enum(list(dict.fromkeys(key_type.levels))))
    if not key_type.kind and key_type.detail:
        name, namespace, physical_dtype = json.loads(key_type.detail)
        # Merged keys may overflow `physical_dtype`, whose maximum value Polars reserves.
        if series.drop_nulls().n_unique() <= np.iinfo(physical_dtype.lower()).max:
            categories = pl.Categories(name, namespace, getattr(pl, physical_dtype))
            return series.cast(pl.Categorical(categories))
    return series.cast(pl.Categorical)


def _cast_to_polars_unit(key: Column) -> Array:
    """Return the values of `key`, with times cast to dates or to milliseconds or a finer unit."""
    if key.time is None:
        return key.values
    is_date = key.time.kind == "M" and np.datetime_data(key.time)[0] in ("Y", "M", "W", "D")
    return cast_to_frame_unit(to_public_array(key), "D" if is_date else "ms")
