"""Reading the columns of a state table from a frame, records, a cursor or files."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slrfast._data.convert import materialize_chunk, to_array_chunks
from slrfast._data.request import EVERY_COLUMN, ColumnSpec
from slrfast._sources import is_file_input, resolve_source
from slrfast._state.state import State
from slrfast._state.table import (
    FORMAT_COLUMN,
    HEADER_COLUMNS,
    Columns,
    TableDecoder,
    group_by_description,
    report_table_corruption,
)
from slrfast._util.types import Array, has_type_attribute


def read_state_table(data: Any) -> State:
    """Return the merged state of all rows of `data`, the argument of `Moments.from_dict`."""
    decoder = TableDecoder()
    for table in _iterate_tables(data, decoder):
        rows_by_description = _read_header(table)
        columns = _convert_columns(table, decoder.list_columns(rows_by_description))
        decoder.add(columns, rows_by_description)
    return decoder.finalize()


def _iterate_tables(data: Any, decoder: TableDecoder) -> Iterator[Mapping[Any, Any]]:
    def read_key_columns(names: Sequence[str]) -> Iterator[Mapping[Any, Any]]:
        specs = [ColumnSpec("by", (name,)) for name in names]
        return (table.keys for table in resolve_source(data).read_tables(specs or EVERY_COLUMN))

    if not is_file_input(data):
        is_cursor_or_file = has_type_attribute(data, "fetchmany") or has_type_attribute(
            data, "readline"
        )
        if isinstance(data, list | tuple) and data and all(map(_is_record, data)):
            return iter([{name: [_get_column(row, name) for row in data] for name in data[0]}])
        if _is_record(data):
            return _iterate_tables([data], decoder)
        if isinstance(data, list | tuple | set | Iterator) and not is_cursor_or_file:
            # Each item is resolved separately, because it may be a path.
            return (table for item in data for table in _iterate_tables(item, decoder))
        return read_key_columns([])
    # Reading a file requires column names, so derive them from the state descriptions in its header
    # columns.
    descriptions = {
        text for table in read_key_columns(HEADER_COLUMNS) for text in _read_header(table)
    }
    return read_key_columns([*HEADER_COLUMNS, *decoder.list_columns(descriptions)])


def _read_header(table: Mapping[Any, Any]) -> dict[str, Array]:
    """Return the row indexes of `table`, grouped by their state description."""
    return group_by_description(_convert_columns(table, HEADER_COLUMNS))


def _convert_columns(table: Mapping[Any, Any], names: Sequence[str]) -> Columns:
    """Convert the columns of `table` that are in `names`, and ignore its other columns."""
    columns = {}
    with report_table_corruption():
        for name in names:
            if (values := _get_column(table, name)) is not None:
                columns[name] = list(
                    map(materialize_chunk, to_array_chunks(values, f"column {name!r}"))
                )
    return columns


def _is_record(item: object) -> bool:
    return isinstance(item, Mapping) and np.isscalar(_get_column(item, FORMAT_COLUMN))


def _get_column(table: Mapping[Any, Any], name: Any) -> Any:
    """Return the column `name` of `table`, else its case-insensitive match, else None."""
    if name in table:
        return table[name]
    # casefold() alone distinguishes the dotless i from its upper case.
    folded_name = str(name).upper().casefold()
    matches = [candidate for candidate in table if str(candidate).upper().casefold() == folded_name]
    if len(matches) > 1:
        raise ValueError(f"exactly one column must match the name {name!r}; got {matches}")
    return table[matches[0]] if matches else None
