"""A state as flat columns, for Parquet files and databases. See docs/saved-states.md.

The columns use only types that every storage format preserves: doubles, signed integers, booleans
and text, without nulls. Each row is self-contained, so tables can be filtered, shuffled and
concatenated.
"""

import functools
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from slrfast._columns.column import ArrayChunk, Column
from slrfast._columns.key_encoder import factorize_column, factorize_keys
from slrfast._columns.keys import DEFAULT_KEY_TYPE, LevelSubset, count_groups, to_strings
from slrfast._columns.names import SeriesNames
from slrfast._state import decay, serialization
from slrfast._state.accumulator import merge_all_states
from slrfast._state.state import (
    Labels,
    State,
    expand_fields,
    get_field_names,
    make_empty_state,
    merge_by_code,
    sort_groups,
)
from slrfast._util.types import Array, Floats

type Columns = Mapping[str, Sequence[ArrayChunk]]  # Each name maps to one or more chunks.

_SOURCE = "this table"
_SUPPORTED_VERSIONS = range(serialization.BASE_FORMAT, serialization.LATEST_FORMAT + 1)
FORMAT_COLUMN, _DESCRIPTION_COLUMN = "slrfast_format", "slrfast_description"
HEADER_COLUMNS = FORMAT_COLUMN, _DESCRIPTION_COLUMN
_RESERVED_COLUMNS = "series", "series_names", "position", "negative_zeros", "checksum"
_KEY_SUFFIXES = "", "_missing", "_levels"
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # This is 2**64 divided by the golden ratio.
_SIGN_BIT = np.uint64(1 << 63)


class _TableSchema(NamedTuple):
    """The table schema that one description defines."""

    labels: Labels  # `labels` omits the series names and the levels.
    shape: tuple[int, ...]  # `shape` omits the group axis.
    keys: dict[str, np.dtype[Any]]
    # `lists` maps each column that stores a list, one item per row, to the list's checksum.
    lists: dict[str, int]

    def get_key_column_names(self) -> dict[str, str]:
        """Return a column name for each key. Names are unique ignoring case, as databases need."""
        reserved_names = {
            *get_field_names(self.labels),
            *_RESERVED_COLUMNS,
            FORMAT_COLUMN,
            _DESCRIPTION_COLUMN,
        }
        columns = {}
        for key in self.keys:
            name = key
            while reserved_names & (
                required_names := {name.casefold() + suffix for suffix in _KEY_SUFFIXES}
            ):
                name = f"key_{name}"
            columns[key] = name
            reserved_names |= required_names
        return columns

    def get_column_dtypes(self) -> dict[str, np.dtype[Any]]:
        """Return the dtype of each column of the state, in checksum order."""
        dtypes: dict[str, Any] = {}
        for key, name in self.get_key_column_names().items():
            dtypes |= {name: self.keys[key], f"{name}_missing": bool}
        dtypes |= dict.fromkeys(get_field_names(self.labels), np.float64)
        dtypes |= dict.fromkeys(self.lists, object)
        dtypes |= {"position": np.int64, "negative_zeros": np.int64}
        return {name: np.dtype(dtype) for name, dtype in dtypes.items()}


def _to_json(item: object) -> str:
    return json.dumps(item, separators=(",", ":"))


def _compute_crc(text: str) -> int:
    return zlib.crc32(text.encode("utf-8", "surrogatepass"))


def _compute_checksums(
    description: str, schema: _TableSchema, columns: Mapping[str, Array]
) -> Array:
    """Return a checksum for each row. It has 31 bits, so that it fits an int32 column."""
    hashes = np.full(len(columns["position"]), _compute_crc(description), np.uint64)
    for name in schema.get_column_dtypes():
        values = columns[name]
        if values.dtype.kind == "O":
            values = np.fromiter(map(_compute_crc, values), np.int64, len(values))
        elif values.dtype.kind == "f":
            values = np.where(np.isnan(values), np.nan, values + 0.0)
        hashes ^= values if values.dtype == bool else values.view(np.uint64)
        hashes *= _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return (hashes * _HASH_MULTIPLIER >> np.uint64(33)).astype(np.int64)


# These functions encode a state as a table.


def to_table(state: State) -> dict[str, Array]:
    labels, keys = state.labels, state.keys or {}
    shape = state.shape[bool(keys) :]
    n_rows, fits_per_group = math.prod(state.shape), math.prod(shape)
    schema = _TableSchema(labels, shape, {name: key.values.dtype for name, key in keys.items()}, {})
    fit_indexes = np.arange(n_rows) % max(fits_per_group, 1)
    columns: dict[str, Array] = {}
    # `list_columns` maps a column name to the list's items by index, the item index of each row,
    # and the checksum of the complete list.
    list_columns: dict[str, tuple[dict[int, Any], Array, int]] = {}
    for key, name in schema.get_key_column_names().items():
        values, null_mask = keys[key].values.copy(), np.zeros(state.shape[0], bool)
        if (mask := keys[key].mask) is not None:
            null_mask |= mask
        values[null_mask] = "" if values.dtype.kind == "O" else np.zeros((), values.dtype)
        columns |= {
            name: values.repeat(fits_per_group),
            f"{name}_missing": null_mask.repeat(fits_per_group),
        }
        key_type = labels.key_types.get(key, DEFAULT_KEY_TYPE)
        if (levels := key_type.levels) is not None:
            checksum, indexes = key_type.level_subset or (
                _compute_crc(_to_json(levels)),
                range(len(levels)),
            )
            index_by_level = dict(zip(levels, indexes, strict=True))
            item_indexes = np.array(
                [index_by_level.get(text, -1) for text in to_strings(values)], np.int64
            )
            level_by_index = dict(zip(indexes, levels, strict=True))
            list_columns[f"{name}_levels"] = (
                level_by_index,
                item_indexes.repeat(fits_per_group),
                checksum,
            )
    if (series := labels.series) is not None:
        item_indexes = fit_indexes % series.size
        columns["series"] = np.array(list(map(str, series.get_display_names())), object)[
            item_indexes
        ]
        name_pairs = list(zip(*(names or [None] * series.size for names in series), strict=True))
        list_columns["series_names"] = (
            dict(enumerate(name_pairs)),
            item_indexes,
            _compute_crc(_to_json(name_pairs)),
        )
    fields = expand_fields(state.values).reshape(len(get_field_names(labels)), n_rows)
    columns |= zip(get_field_names(labels), fields.copy(), strict=True)
    columns["position"], columns["negative_zeros"] = fit_indexes, np.zeros(n_rows, np.int64)
    for bit, field_values in enumerate(fields):
        columns["negative_zeros"][field_values.view(np.uint64) == _SIGN_BIT] |= 1 << bit
    for name, (items, item_indexes, checksum) in list_columns.items():
        columns[name], schema.lists[name] = _encode_list(items, item_indexes), checksum
    description = _build_description(state, schema)
    columns["checksum"] = _compute_checksums(description, schema, columns)
    columns[FORMAT_COLUMN] = np.full(n_rows, serialization.choose_format(state))
    columns[_DESCRIPTION_COLUMN] = np.array([description], object).repeat(n_rows)
    return {name: _to_portable_dtype(values) for name, values in columns.items()}


def _encode_list(items: Mapping[int, object], item_indexes: Array) -> Array:
    """Return a JSON column in which row i holds `items[item_indexes[i]]`.

    Row 0 also holds the `items` that are absent from `item_indexes`.
    """
    # Index -1 selects the last entry, which has no item.
    texts = np.full(max(items, default=0) + 2, "{}", object)
    texts[list(items)] = [_to_json({index: item}) for index, item in items.items()]
    column = texts[item_indexes]
    unused_indexes = np.setdiff1d(list(items), item_indexes[item_indexes != item_indexes[:1]])
    column[:1] = _to_json({index: items[index] for index in unused_indexes.tolist()})
    return column


def _build_description(state: State, schema: _TableSchema) -> str:
    """Return the JSON description. Every row repeats it, so it omits lists and default values."""
    description, defaults = (
        serialization.describe_state(state),
        serialization.describe_state(make_empty_state("D")),
    )
    description["key_types"] = {
        key: {field: value for field, value in attributes.items() if value and field != "levels"}
        for key, attributes in description["key_types"].items()
    }
    description["keys"] = {key: dtype.name for key, dtype in schema.keys.items()} or None
    del description["planes"], description["series"], description["level_subsets"]
    non_defaults = {
        entry: value for entry, value in description.items() if value != defaults[entry]
    }
    schema_entries = {"shape": schema.shape, "lists": schema.lists}
    return _to_json(
        non_defaults | {entry: value for entry, value in schema_entries.items() if value}
    )


def _to_portable_dtype(values: Array) -> Array:
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values).astype(object)
    if values.dtype.kind == "O" and not len(values):  # An empty object array has no text type.
        return values.astype(str)
    return values.view(np.int64) if values.dtype.kind in "um" else values


# These definitions decode a table to a state.


class TableDecoder:
    """Collects the rows of one or more tables, and merges them into a state."""

    def __init__(self) -> None:
        self._schemas: dict[str, _TableSchema] = {}
        self._parts: dict[str, list[dict[str, Array]]] = defaultdict(list)

    def list_columns(self, descriptions: Iterable[str]) -> list[str]:
        """Return the names of the columns that `add` needs for rows with these `descriptions`."""
        names = ["checksum"]
        with report_table_corruption():
            for description in descriptions:
                names += self._get_schema(description).get_column_dtypes()
        return list(dict.fromkeys(names))

    def add(self, table: Columns, rows_by_description: Mapping[str, Array]) -> None:
        # The cache converts each column only once for all descriptions.
        read_column = functools.cache(functools.partial(_read_column, table))
        with report_table_corruption():
            for description, rows in rows_by_description.items():
                schema = self._get_schema(description)
                self._parts[description].append(_read_rows(read_column, rows, description, schema))

    def finalize(self) -> State:
        if not self._parts:
            raise ValueError(f"{_SOURCE} has no rows; a state table must have at least one")
        schemas = [self._schemas[description] for description in self._parts]
        for schema in schemas[1:]:
            decay.require_mergeable(schema.labels.halflife)
        return merge_all_states(map(_to_state, schemas, self._parts.values(), strict=True))

    def _get_schema(self, description: str) -> _TableSchema:
        if description not in self._schemas:
            self._schemas[description] = _parse_schema(description)
        return self._schemas[description]


def report_table_corruption() -> AbstractContextManager[None]:
    """Return a context manager that re-raises decoding errors as table corruption."""
    return serialization.report_corruption(_SOURCE)


def group_by_description(header: Columns) -> dict[str, Array]:
    """Return the row indexes of each description, in order of first appearance.

    `header` holds the HEADER_COLUMNS of a table. Raise ValueError for an unsupported format.
    """
    if FORMAT_COLUMN not in header:
        raise ValueError(
            f"{_SOURCE} is not a slrfast state: it must have the columns that to_dict returns, but "
            f"has no column {FORMAT_COLUMN!r}"
        )
    with report_table_corruption():
        versions = np.unique(_read_column(header, FORMAT_COLUMN, np.dtype(np.int64))).tolist()
    for version in reversed(versions):
        serialization.check_version(version, _SOURCE, _SUPPORTED_VERSIONS)
    with report_table_corruption():
        codes, texts = _factorize_named_column(header, _DESCRIPTION_COLUMN)
    row_indexes = np.split(codes.argsort(kind="stable"), np.cumsum(np.bincount(codes)))[:-1]
    return dict(sorted(zip(texts.values, row_indexes, strict=True), key=lambda pair: pair[1][0]))


def _parse_schema(description: str) -> _TableSchema:
    entries = serialization.describe_state(make_empty_state("D")) | json.loads(description)
    entries["key_types"] = {
        key: attributes | {"levels": None} for key, attributes in entries["key_types"].items()
    }
    entries["planes"] = get_field_names(make_empty_state("D", entries["halflife"]).labels)
    keys = {key: np.dtype(name) for key, name in (entries["keys"] or {}).items()}
    shape = tuple(entries.get("shape", ()))
    return _TableSchema(serialization.parse_labels(entries), shape, keys, entries.get("lists", {}))


def _get_column(table: Columns, name: str) -> Sequence[ArrayChunk]:
    if name not in table:
        raise ValueError(
            f"column {name!r} is missing; a state table must have every column that to_dict returns"
        )
    return table[name]


def _factorize_named_column(table: Columns, name: str) -> tuple[Array, Column]:
    return factorize_column(_get_column(table, name), f"column {name!r}", None)


def _read_column(table: Columns, name: str, dtype: np.dtype[Any]) -> Array:
    """Return a copy of column `name` cast to `dtype`, undoing any type change made in storage."""
    array_chunks = _get_column(table, name)
    numeric_chunks = [
        chunk
        for chunk in array_chunks
        if isinstance(chunk, Column) and chunk.values.dtype.kind in "fi"
    ]
    if len(numeric_chunks) == len(array_chunks):
        if dtype.kind == "f":
            return np.concatenate([chunk.to_doubles() for chunk in numeric_chunks])
        if all(
            chunk.layout == (dtype, None, 1) and chunk.get_null_mask() is None
            for chunk in numeric_chunks
        ):
            return np.concatenate([chunk.values for chunk in numeric_chunks])
    codes, distinct_keys = _factorize_named_column(table, name)
    is_valid = slice(None) if distinct_keys.mask is None else ~distinct_keys.mask
    valid_values = distinct_keys.values[is_valid]
    # A storage format may replace NaN or empty text with null.
    values = np.full(distinct_keys.n_rows, {"f": np.nan, "O": ""}.get(dtype.kind, 0), dtype)
    if dtype.kind == "O":
        values[is_valid] = to_strings(valid_values)
    elif dtype.kind == "b" and valid_values.dtype.kind == "O":
        values[is_valid] = [text.lower() in ("true", "t", "1") for text in valid_values]
    else:
        with np.errstate(invalid="ignore"):  # The checksum detects an invalid cast.
            values[is_valid] = valid_values.astype(np.int64 if dtype.kind in "um" else dtype)
    return values[codes]


def _read_rows(
    read_column: Callable[[str, np.dtype[Any]], Array],
    row_indexes: Array,
    description: str,
    schema: _TableSchema,
) -> dict[str, Array]:
    dtypes = schema.get_column_dtypes() | {"checksum": np.dtype(np.int64)}
    columns = {name: read_column(name, dtype) for name, dtype in dtypes.items()}
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1 or row_indexes[-1] >= len(columns["checksum"]):
        raise ValueError(
            "the columns differ in length: all must have the same row count, at least "
            f"{row_indexes[-1] + 1}; got {sorted(lengths)}"
        )
    if len(row_indexes) < len(columns["checksum"]):
        columns = {name: values[row_indexes] for name, values in columns.items()}
    if mismatch_count := np.count_nonzero(
        _compute_checksums(description, schema, columns) != columns["checksum"]
    ):
        raise ValueError(
            f"the checksum fails in {mismatch_count:,} rows, whose keys or values were changed or "
            "rounded; keep the column dtypes that to_dict returns, with 64-bit floats"
        )
    return columns


def _decode_list(column: Array) -> dict[int, Any]:
    """Return the items that `_encode_list` distributed over `column`, sorted by index."""
    items = {int(index): item for text in set(column) for index, item in json.loads(text).items()}
    return dict(sorted(items.items()))


def _read_fields(schema: _TableSchema, columns: Mapping[str, Array]) -> Floats:
    fields = np.array([columns[name] + 0.0 for name in get_field_names(schema.labels)])
    for bit, field_values in enumerate(fields):
        field_values[columns["negative_zeros"] >> bit & 1 == 1] = -0.0
    return fields


def _to_state(schema: _TableSchema, column_chunks: list[dict[str, Array]]) -> State:
    columns = {
        name: np.concatenate([chunk.pop(name) for chunk in column_chunks])
        for name in list(column_chunks[0])
    }
    labels, shape, codes, keys = schema.labels, schema.shape, columns["position"], None
    if names := schema.get_key_column_names():
        key_columns = [
            [Column.from_array(columns[name], columns[f"{name}_missing"])]
            for name in names.values()
        ]
        group_codes, keys = factorize_keys(list(names), key_columns, None)
        # Restore each key's dtype, which `factorize_keys` cannot infer if all its values are
        # missing.
        for key, column in keys.items():
            keys[key] = Column.from_array(column.values.astype(schema.keys[key]), column.mask)
        codes, shape = codes + group_codes * math.prod(shape), (count_groups(keys), *shape)
    key_types = dict(labels.key_types)
    for key, name in names.items():
        if f"{name}_levels" in schema.lists:
            level_by_index = _decode_list(columns[f"{name}_levels"])
            levels, checksum = tuple(level_by_index.values()), schema.lists[f"{name}_levels"]
            is_complete = _compute_crc(_to_json(levels)) == checksum
            subset = None if is_complete else LevelSubset(checksum, tuple(level_by_index))
            key_types[key] = key_types[key]._replace(levels=levels, level_subset=subset)
    labels = labels._replace(key_types=key_types)
    fields = _read_fields(schema, columns)
    values = merge_by_code(fields, codes.astype(np.int32), math.prod(shape), labels, None)
    values = values.reshape(len(values), *shape)
    if "series_names" in schema.lists:
        name_pairs = _decode_list(columns["series_names"])
        names_by_role = (
            None if None in series_names else series_names
            for series_names in zip(*name_pairs.values(), strict=True)
        )
        labels = labels._replace(series=SeriesNames(*names_by_role))
        values = values.take(list(name_pairs), axis=-1)
    return sort_groups(State(values, labels, keys))
