"""Files with typed columns: Parquet, Arrow IPC and JSON Lines.

Polars reads them, unless it would lose information that PyArrow keeps.
"""

import json
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from slrfast._columns.names import ROLES
from slrfast._data.request import SourceTable
from slrfast._sources.files.inputs import File, convert_partition_value, count_bytes
from slrfast._sources.files.scan_state import (
    UNPARSED_ROLES,
    WHERE,
    ColumnSpecs,
    Match,
    ScanState,
    format_cell,
    format_names,
    match_columns,
)
from slrfast._sources.files.streams import (
    BATCH_ROWS,
    SMALL_FILE_BYTES,
    batch_adjacent,
    build_table,
    collect_batches,
    get_columns,
    read_ahead,
    translate_errors,
)
from slrfast._sources.files.values import ColumnParser
lazy from slrfast._sources.files.row_filter import RowFilter, filter_query

_MAX_BATCH_BYTES = 12 << 20
_MAX_BATCH_CELLS = 4_000_000
_PATH_COLUMN = "slrfast: file path"

type _Schema = dict[str, type[pl.DataType]]

_OBJECT_LINE = re.compile(rb'\s*\{\s*(".*)?\}\s*')
_SAMPLE_LINES = 100


def _build_literal(role: str, text: str | None, dtype: pl.DataType) -> pl.Expr:
    """Return the partition value `text` as a Polars literal.

    Unless `role` is "by", a date stays a string, so that `date_format` applies to it.
    """
    if role == WHERE or (role != "by" and dtype.is_temporal()):
        dtype = pl.String()
    return pl.lit(convert_partition_value(text, dtype), dtype)


class TableBuilder:
    """Builds the tables of one file, and parses the numbers and dates that it stores as text.

    `columns` are pairs of a role and a name, and `partition_keys` maps partition column names to
    their directory keys. `row_noun` is for error messages. If `is_filtered`, the predicate was
    pushed down.
    """

    def __init__(
        self,
        columns: Sequence[tuple[str, str]],
        partition_keys: Mapping[str, str],
        file_label: str,
        state: ScanState,
        row_noun: str = "row",
        is_filtered: bool = False,
    ) -> None:
        self._columns = columns
        self._parsers = {
            name: ColumnParser(name, ROLES[role].allows_time, file_label, state, row_noun)
            for role, name in columns
            if role not in UNPARSED_ROLES
        }
        self._row_filter = None
        if state.predicate and not is_filtered:
            self._row_filter = RowFilter(
                state.predicate, file_label, state, row_noun, partition_keys
            )
        self._partition_keys = {
            name for role, name in columns if role == "by" and name in partition_keys
        }

    def build_chunk_table(self, data: Sequence[Any], row_numbers: pl.Series | range) -> SourceTable:
        """Build a table from one Series per column. Keys may be PyArrow arrays."""
        values, keys = {}, {}
        columns = list(zip(self._columns, data, strict=True))
        if self._row_filter:
            cells = {name: column for (role, name), column in columns if role == WHERE}
            mask = self._row_filter.compute_mask(cells, row_numbers)
            row_numbers = pl.Series(row_numbers).filter(mask)
            columns = [
                (spec, column.filter(mask if isinstance(column, pl.Series) else mask.to_arrow()))
                for spec, column in columns
            ]
        for (role, name), column in columns:
            if role == "by":
                keys[name] = column
            elif role != WHERE:
                values[name] = self._parsers[name].parse_valid_cells(column, row_numbers)
        untyped = (name for name in self._partition_keys if keys[name].dtype == pl.String)
        return build_table(values, keys, untyped)


class _Selection(NamedTuple):
    """The requested columns of a file, or of a batch of files."""

    file: File
    matches: list[Match]
    column_count: int  # The number of stored columns. Partition columns are indexed after them.
    chunks: Iterable[list[Any]]  # Each chunk has one column per match.
    is_filtered: bool  # True if the predicate was pushed down into the scan.


def read_column_names(file: File, file_format: str) -> list[str]:
    """Return the names of the columns that `file` stores."""
    return _get_names(file, file_format, _scan_file(file, file_format))


def read_columnar(
    files: Iterable[File], file_format: str, state: ScanState
) -> Iterator[SourceTable]:
    """Yield the requested columns of each file. The schemas may differ."""

    def get_batching_cost(file: File) -> int:
        size = os.path.getsize(file.path)
        return size if size <= SMALL_FILE_BYTES else _MAX_BATCH_BYTES

    def read_batch(batch: list[File]) -> tuple[list[File], _Selection | None]:
        if len(batch) == 1:
            return batch, read_file(batch[0])
        return batch, _read_parquet_batch(batch, state)

    read_file = partial(_read_file, file_format=file_format, state=state)
    max_bytes = _MAX_BATCH_BYTES if file_format == "parquet" else 0
    batches = batch_adjacent(
        files, get_batching_cost, max_bytes, lambda file: list(file.partitions)
    )
    for batch, batch_selection in read_ahead(read_batch, batches):
        for selection in [batch_selection] if batch_selection else read_ahead(read_file, batch):
            yield from _build_tables(selection, state)


def _read_parquet_batch(files: list[File], state: ScanState) -> _Selection | None:
    """Read `files` in one query. Return None if they differ, are invalid or have too many rows."""
    paths = list(map(_get_absolute_path, files))
    partitions = [file.partitions for file in files]
    keys = list(partitions[0])
    try:
        with translate_errors(files[0].label):
            schema = _scan_parquet(paths[0]).collect_schema()
            dtypes = schema.dtypes()
            matches = match_columns(state.column_specs, schema.names(), "", keys)
            if any(_needs_parsing(match, dtypes) for match in matches):
                return None
            stored_matches = [match for match in matches if match.position < len(dtypes)]
            # A multi-file scan rejects mismatched names and primitive dtypes, but silently converts
            # time zones, so other dtypes are compared here.
            if not all(_is_primitive(dtypes[index]) for _, _, index in stored_matches) and any(
                _scan_parquet(path).collect_schema() != schema for path in paths[1:]
            ):
                return None
            if any(
                _inspect_arrow_types(file, "parquet", dtypes, stored_matches)[1] for file in files
            ):
                return None

            def select_column(index: int) -> pl.Expr:
                if index < len(dtypes):
                    return pl.nth(index)
                key = keys[index - len(dtypes)]
                dtype = state.partition_dtypes[key]
                values = [convert_partition_value(texts[key], dtype) for texts in partitions]
                mapping = dict(zip(paths, values, strict=True))
                return pl.col(_PATH_COLUMN).replace_strict(mapping, return_dtype=dtype)

            query = _scan_parquet(paths, _PATH_COLUMN if stored_matches != matches else None)
            if state.predicate:
                if (filtered_query := filter_query(query, matches, dtypes, state, "")) is None:
                    return None
                query, matches = filtered_query, _drop_predicate_columns(matches)
            max_rows = _MAX_BATCH_CELLS // len(matches)
            query = query.head(max_rows).select(
                _name_by_index(select_column(match.position) for match in matches)
            )
            frame = query.collect(engine="streaming")
    except ValueError, OSError:
        return None
    if frame.height >= max_rows or any(map(_has_saturated_timestamp, frame)):
        return None
    return _Selection(files[0], matches, len(dtypes), [_get_chunk_columns(frame, state)], True)


def _get_chunk_columns(frame: pl.DataFrame, state: ScanState) -> list[pl.Series]:
    # After a filter, chunk boundaries depend on Polars' thread count. Rechunking keeps the rounding
    # of the sums deterministic.
    return (frame.rechunk() if state.predicate else frame).get_columns()


def _drop_predicate_columns(matches: list[Match]) -> list[Match]:
    return [match for match in matches if match.role != WHERE]


def _needs_parsing(match: Match, dtypes: list[pl.DataType]) -> bool:
    """Return whether a column is interpreted from text or bytes, which is done per file."""
    if match.position >= len(dtypes):
        return match.role != "by"
    return dtypes[match.position] == (pl.Binary if match.role in UNPARSED_ROLES else pl.String)


def _is_primitive(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or dtype.is_float() or dtype in (pl.Boolean, pl.String, pl.Date)


def _name_by_index(expressions: Iterable[pl.Expr]) -> list[pl.Expr]:
    return [expression.alias(str(index)) for index, expression in enumerate(expressions)]


def _read_file(file: File, file_format: str, state: ScanState) -> _Selection:
    """Select the requested columns of `file`. Only a small file is read before iteration."""
    with translate_errors(file.label):
        query = _scan_file(file, file_format)
        names = _get_names(file, file_format, query)
        dtypes = None if query is None else query.collect_schema().dtypes()
        partitions = file.partitions
        matches = match_columns(state.column_specs, names, file.label, list(partitions))
        stored_matches = [match for match in matches if match.position < len(names)]
        uuid_indexes, ordered_keys = _inspect_arrow_types(file, file_format, dtypes, stored_matches)

        def select_column(match: Match) -> pl.Expr:
            role, _, index = match
            if index >= len(names):
                key = list(partitions)[index - len(names)]
                return _build_literal(role, partitions[key], state.partition_dtypes[key])
            if match in ordered_keys:
                return pl.lit(None)  # A placeholder that `convert_arrow_table` replaces.
            column = pl.nth(index if use_polars else arrow_indexes.index(index))
            if index in uuid_indexes:
                digits = column.bin.encode("hex")
                return digits.str.replace(r"(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")
            return column

        use_polars = query is not None and not ordered_keys
        filtered_query = None
        # Push the predicate down only if no column is parsed: parse errors need unfiltered row
        # numbers.
        if state.predicate and query is not None and dtypes and use_polars and stored_matches:
            if not any(_needs_parsing(match, dtypes) for match in stored_matches):
                filtered_query = filter_query(query, matches, dtypes, state, file.label)
            if filtered_query is not None:
                query, matches = filtered_query, _drop_predicate_columns(matches)
                stored_matches = _drop_predicate_columns(stored_matches)
        arrow_indexes = list({match.position for match in stored_matches}) or [0]
        columns = _name_by_index(map(select_column, matches))
        if all(match in ordered_keys for match in stored_matches):
            columns.append(pl.first().alias("rows"))  # Literals alone would yield a single row.

        def convert_arrow_table(table: Any) -> list[Any]:
            series = pl.DataFrame(table).select(columns).get_columns()
            return [
                table[arrow_indexes.index(match.position)] if match in ordered_keys else column
                for match, column in zip(matches, series, strict=False)
            ]

        chunks: Iterable[list[Any]]
        if query is not None and use_polars:
            frames = _collect_frames(file, query.select(columns))
            chunks = (_get_chunk_columns(frame, state)[: len(matches)] for frame in frames)
        else:
            chunks = map(convert_arrow_table, _read_arrow(file, file_format, arrow_indexes))
    return _Selection(file, matches, len(names), chunks, filtered_query is not None)


def _collect_frames(file: File, query: pl.LazyFrame) -> Iterable[pl.DataFrame]:
    # For a small file, `collect` is faster than streaming. `head` bounds the decompressed size.
    if os.path.getsize(file.path) <= SMALL_FILE_BYTES:
        frame = query.head(BATCH_ROWS).collect()
        if frame.height < BATCH_ROWS:
            return [frame]
    return collect_batches(query, file.label)


def _build_tables(selection: _Selection, state: ScanState) -> Iterator[SourceTable]:
    file, matches, column_count, chunks, is_filtered = selection
    keys = dict(enumerate(file.partitions, column_count))
    partition_keys = {name: keys[index] for _, name, index in matches if index in keys}
    specs = [match[:2] for match in matches]
    builder = TableBuilder(specs, partition_keys, file.label, state, "row", is_filtered)
    row_numbers = range(1, 1)
    with translate_errors(file.label):
        for columns in chunks:
            for match, column in zip(matches, columns, strict=True):
                if isinstance(column, pl.Series) and _has_saturated_timestamp(column):
                    raise ValueError(
                        f"{file.label}, column {match.name!r}: a timestamp is infinite, or is "
                        "INT96 and outside the years 1678 to 2261; for INT96, in Python, pass as "
                        'data pyarrow.parquet.read_table(path, coerce_int96_timestamp_unit="us")'
                    )
            row_numbers = range(row_numbers.stop, row_numbers.stop + len(columns[0]))
            yield builder.build_chunk_table(columns, row_numbers)


def _has_saturated_timestamp(column: pl.Series) -> bool:
    """Test if `column` has the value that Polars gives to an INT96 timestamp out of range."""
    is_nanoseconds = isinstance(column.dtype, pl.Datetime) and column.dtype.time_unit == "ns"
    return is_nanoseconds and bool(column.to_physical().max() == 2**63 - 1)


def _get_absolute_path(file: File) -> str:
    """Return an absolute path, so that Polars does not interpret "~" or a URL scheme.

    `os.path.abspath` would resolve ".." incorrectly after a symlink.
    """
    return str(Path(file.path).absolute())


def _scan_parquet(paths: str | list[str], path_column: str | None = None) -> pl.LazyFrame:
    return pl.scan_parquet(
        paths, glob=False, hive_partitioning=False, include_file_paths=path_column
    )


def _scan_file(file: File, file_format: str) -> pl.LazyFrame | None:
    """Return Polars' scan of `file`, or None if PyArrow must read it."""
    if file_format == "ipc stream":  # Polars would load the whole stream.
        return None
    if file_format == "parquet":
        query = _scan_parquet(_get_absolute_path(file))
    else:
        query = pl.scan_ipc(_get_absolute_path(file), glob=False, hive_partitioning=False)
    try:
        dtypes = query.collect_schema().dtypes()
    except pl.exceptions.PanicException:
        # Some column has an unsupported type, such as a list view.
        return None
    # Polars casts seconds to milliseconds, and an infinite timestamp overflows to 1970.
    may_have_seconds = file_format == "ipc" and any(
        isinstance(dtype, pl.Datetime) and dtype.time_unit == "ms" for dtype in dtypes
    )
    return None if may_have_seconds and find_spec("pyarrow") else query


def _get_names(file: File, file_format: str, query: pl.LazyFrame | None) -> list[str]:
    if query is None:
        return list(next(_read_arrow(file, file_format)).names)
    return query.collect_schema().names()


def _inspect_arrow_types(
    file: File, file_format: str, dtypes: list[pl.DataType] | None, matches: list[Match]
) -> tuple[set[int], set[Match]]:
    """Return the indexes of UUID columns, and the ordered dictionary keys. Polars loses both."""

    def may_lose_type(match: Match, dtype: pl.DataType) -> bool:
        # Polars decodes non-string dictionaries to plain values. Only IPC files can store them.
        is_decoded = file_format != "parquet" and dtype not in (pl.String, pl.Enum)
        return dtype == pl.Binary or (
            match.role == "by" and (is_decoded or dtype == pl.Categorical)
        )

    matches = [
        match for match in matches if not dtypes or may_lose_type(match, dtypes[match.position])
    ]
    if not matches or not find_spec("pyarrow"):
        return set(), set()
    types = next(_read_arrow(file, file_format)).types
    return (
        {
            index
            for _, _, index in matches
            if getattr(types[index], "extension_name", "") == "arrow.uuid"
        },
        {
            match
            for match in matches
            if match.role == "by" and getattr(types[match.position], "ordered", False)
        },
    )


def _read_arrow(file: File, file_format: str, indexes: list[int] | None = None) -> Iterator[Any]:
    """Yield an empty PyArrow table, then tables of the columns at `indexes`.

    If `indexes` is None, yield only the schema.
    """
    try:
        import_module("pyarrow")
    except ImportError as error:
        raise ImportError(f"reading {file.label} requires PyArrow: pip install pyarrow") from error
    try:
        with pa.OSFile(file.path) as stream:
            if file_format == "parquet":
                reader = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
                schema = reader.schema_arrow
                names = [schema.names[index] for index in indexes or ()]
                batches = reader.iter_batches(columns=names)
            elif file_format == "ipc":
                reader = pa.ipc.open_file(stream)
                schema = reader.schema
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream)
                schema = batches.schema
            if indexes is None:
                yield schema
                return
            # Unlike Polars' cast from seconds to milliseconds, PyArrow's checks for overflow.
            output_schema = pa.schema(
                field.with_type(pa.timestamp("ms", field.type.tz))
                if pa.types.is_timestamp(field.type) and field.type.unit == "s"
                else field
                for field in map(schema.field, indexes)
            )
            yield pa.Table.from_batches([], output_schema)
            for batch in batches:
                yield pa.table(batch.select(output_schema.names)).cast(output_schema)
            if file_format == "ipc stream" and stream.read(1):
                raise OSError("more data follows the end of the Arrow stream")
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {file.label}: {error}") from error


def is_json_lines(first_block: bytes) -> bool:
    """Return whether at least half of the first non-empty lines are JSON objects.

    One line is not enough, because a CSV file may have a JSON object as its title.
    """
    lines = [line for line in first_block.split(b"\n", _SAMPLE_LINES)[:-1] if line.strip()]
    return 2 * sum(bool(_OBJECT_LINE.fullmatch(line)) for line in lines) >= max(len(lines), 1)


def read_key_names(file: File) -> list[str]:
    """Return the keys in the first block of `file`."""
    return list(_infer_schema(file.peek_first_block()))


def validate_json_keys(files: Sequence[File], column_specs: ColumnSpecs) -> None:
    """Reject a requested key that none of the JSON Lines `files` has, before any row is used."""
    absent_specs, known_keys = list(column_specs), dict[str, object]()
    for file in reversed(files):  # The last file is the most likely to have a new key.
        known_keys |= _infer_schema(file.peek_first_block()) | dict(file.partitions)
        absent_specs = [
            spec for spec in absent_specs if known_keys.keys().isdisjoint(spec.spellings)
        ]
        if not absent_specs:
            return
    absent_keys = [spec.spellings[-1] for spec in absent_specs]
    for file in reversed(files):
        for block in file.peek_blocks():
            frame = _parse_block(block, dict.fromkeys(absent_keys, pl.String))
            if frame is None:  # `read_json_lines` raises for the invalid line.
                return
            if not (absent_keys := [column.name for column in frame if not column.count()]):
                return
    source = files[0].label + (f" and {len(files) - 1} more" if files[1:] else "")
    has_pipe = any(file.is_pipe for file in files)
    raise ValueError(
        f"{source}: no line has the key {absent_keys[0]!r}; the keys include "
        f"{format_names(sorted(known_keys))}"
        + "; only the start of a pipe is searched, so save it to a file if the key occurs later"
        * has_pipe
    )


def read_json_lines(file: File, state: ScanState) -> Iterator[SourceTable]:
    """Yield a table of the requested columns per block. An absent key is a null.

    Polars parses each block with an explicit schema, and rejects values of another type. The schema
    is then inferred again from that block. Polars' own inference is not used, because it fails on
    mixed types even under keys that were not requested.
    """
    blocks = file.iter_blocks()
    first_block = next(blocks)
    first_schema = _infer_schema(first_block)
    partitions = {key: text for key, text in file.partitions.items() if key not in first_schema}
    known_keys = {*first_schema, *partitions}
    requested_columns = [
        (role, next((name for name in candidate_names if name in known_keys), candidate_names[-1]))
        for role, candidate_names in state.column_specs
    ]
    schema = {
        name: first_schema.get(name, pl.Int64)
        for _, name in requested_columns
        if name not in partitions
    }
    builder = TableBuilder(
        requested_columns, {key: key for key in partitions}, file.label, state, "line"
    )
    line_numbers = range(1, 1)
    for block in chain([first_block], blocks):
        line_numbers = range(line_numbers.stop, line_numbers.stop + count_bytes(block).lines)
        if (frame := _parse_block(block, schema)) is None:
            inferred_schema = _infer_schema(block)
            schema = {name: inferred_schema.get(name, dtype) for name, dtype in schema.items()}
            if (frame := _parse_block(block, schema)) is None:
                raise _build_syntax_error(file.label, block, line_numbers.start)
        stored_columns = get_columns(frame)
        columns = []
        for role, name in requested_columns:
            if name in partitions:
                literal = _build_literal(role, partitions[name], state.partition_dtypes[name])
                columns.append(frame.with_columns(literal.alias(name))[name])
            elif stored_columns[name].null_count() < frame.height:
                columns.append(stored_columns[name])
            # An all-null column gets pl.Null, because its dtype in `schema` may be the Int64
            # default.
            else:
                columns.append(pl.repeat(None, frame.height, dtype=pl.Null, eager=True))
        if frame.height == len(line_numbers):
            yield builder.build_chunk_table(columns, line_numbers)
        else:
            lines = zip(line_numbers, block.split(b"\n"), strict=False)
            non_empty = pl.Series([number for number, line in lines if line.strip()])
            yield builder.build_chunk_table(columns, non_empty)


def _parse_block(block: bytes, schema: Mapping[str, type[pl.DataType]]) -> pl.DataFrame | None:
    """Parse `block` as JSON Lines. Return None if a line is invalid or does not match `schema`."""
    try:
        # `read_ndjson` returns no rows for an empty schema, so a dummy column is used.
        return pl.read_ndjson(block, schema=schema or {"": pl.String})
    except pl.exceptions.ComputeError:
        return None


def _infer_schema(block: bytes) -> _Schema:
    """Return the type of each key in the valid lines of `block`."""
    values_by_key = defaultdict(list)
    for line in block.decode(errors="replace").split("\n"):
        # `read_json_lines` raises for invalid lines.
        with suppress(ValueError, AttributeError, RecursionError):
            for key, value in json.loads(line).items():
                values_by_key[key].append(value)
    return {key: _infer_dtype(values) for key, values in values_by_key.items()}


def _infer_dtype(values: list[Any]) -> type[pl.DataType]:
    values = [value for value in values if value is not None]
    types = set(map(type, values))
    if types <= {int}:
        low, high = min(values, default=0), max(values, default=0)
        if low >= -(2**63) and high < 2**63:
            return pl.Int64
        return pl.UInt64 if low >= 0 and high < 2**64 else pl.String
    if types <= {int, float}:
        return pl.Float64
    return pl.Boolean if types == {bool} else pl.String


def _build_syntax_error(file_label: str, block: bytes, first_line: int) -> ValueError:
    """Find the first line of `block` that Polars rejects, by bisection."""
    lines = block.split(b"\n")
    index = bisect_left(
        range(len(lines) - 1),
        True,
        key=lambda last: _parse_block(b"\n".join([*lines[: last + 1], b""]), {}) is None,
    )
    text = lines[index].decode(errors="replace").strip()
    advice = "; JSON has no NaN or Infinity, so write null" * bool(re.search("NaN|Infinity", text))
    return ValueError(
        f"{file_label}, line {first_line + index}: expected one JSON object in UTF-8; "
        f"got {format_cell(text)}{advice}"
    )
