"""The sources that yield tables without reading files: memory, Arrow streams and cursors."""

import datetime
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, cast
lazy import json

import numpy as np
lazy import polars

from slrfast import _arrow
from slrfast._columns.column import Column
from slrfast._data.arrow import (
    BatchColumn,
    read_batch_column,
    reject_wrapped_integers,
    view_batch_columns,
)
from slrfast._data.convert import reject_remote_data
from slrfast._data.request import ColumnSpec, DenseTable, Source, SourceTable, match_names
from slrfast._util.types import has_type_attribute, is_instance

# These methods open an Arrow stream, and are in order of preference.
ARROW_READERS = "to_arrow_reader", "fetch_record_batch", "scanner", "__arrow_c_stream__"
_CURSOR_ROWS = 1 << 16


class MappingSource(Source):
    """Any table in memory for which `get_column_names` returns a list."""

    owns_buffers = True

    def read_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
        return _read_columns(self.data, specs)


class TableSource(MappingSource):
    """A dict, or a pandas, Polars or Arrow table; not an instance of a subclass."""

    has_cheap_columns = True


class ArrowSource(Source):
    """An object with one of the `ARROW_READERS`: a stream, a dataset or a query."""

    def require_order(self, call_name: str, key_names: Set[str]) -> None:
        require_defined_order(self.data, call_name, key_names)

    def read_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
        reader = next(reader for reader in ARROW_READERS if has_type_attribute(self.data, reader))
        unsigned_names = _find_unsigned_columns(self.data)
        return _read_stream(_open_stream(self.data, reader, specs), specs, unsigned_names)

    def read_dense_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable | DenseTable]:
        names = [spec.spellings[0] for spec in specs]
        for table in self.read_tables(specs):
            arrays = view_batch_columns(table.columns, names)
            yield DenseTable(arrays, table.owns_buffers) if arrays else table


class CursorSource(Source):
    """A DB-API cursor or an SQLAlchemy result."""

    def read_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
        return _read_cursor(self.data, specs)


class DistributedSource(Source):
    """A collection whose partitions are reduced on its workers, in no defined order."""

    is_distributed = True
    description: str  # `description` is the collection's name in error messages.
    collect_call: str  # `collect_call` is the code that loads the collection into memory, in order.

    def require_order(self, call_name: str, key_names: Set[str]) -> None:
        raise TypeError(
            f"{call_name} depends on row order, so it cannot run on {self.description}; if "
            f"that fits in memory, call {self.collect_call} on it first, or pass its files"
        )

    def read_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
        reject_remote_data(self.data, "data")
        return super().read_tables(specs)


def get_column_names(data: Any) -> list[Any] | None:
    """Return the column names of a known in-memory table type, else None.

    Only in-memory tables may be read one column at a time: a query would rerun for each column.
    """
    if isinstance(data, np.ndarray):
        return None if data.dtype.names is None else list(data.dtype.names)
    if isinstance(data, Mapping):  # The keys of an xarray Dataset omit its coordinates.
        return list(cast(Any, data).variables if has_type_attribute(data, "data_vars") else data)
    if is_instance(data, "pandas", "DataFrame", "Series"):
        # `tolist` is several times faster than iterating over the index.
        return list(data.keys().tolist())
    if is_instance(data, "polars", "DataFrame"):
        return list(data.columns)
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return list(data.schema.names)
    return None


def _read_columns(table: Any, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
    names, index_levels = get_column_names(table) or [], []
    if has_type_attribute(table, "iloc"):  # The named levels of a pandas index count as columns.
        index_levels = [
            name for name in table.index.names if name is not None and name not in names
        ]
    names_by_text = {}
    try:
        matched_names = match_names(specs, names + index_levels)
    except ValueError:  # A fit stores a non-string column name, such as 0, as a string.
        names_by_text = {str(name): name for name in names if type(name) is not str}
        if not any(name in names_by_text for spec in specs for name in spec.spellings):
            raise
        matched_names = match_names(specs, [*names, *index_levels, *names_by_text])
    columns = {
        name: table.index.get_level_values(name)
        if name in index_levels
        else table[names_by_text.get(name, name)]
        for name in matched_names
    }
    return iter([SourceTable(columns, columns, True)])


def _open_stream(data: Any, reader: str, specs: Sequence[ColumnSpec]) -> Any:
    """Open an Arrow stream of `data`, projected to `specs` if the producer supports that."""
    if reader == "scanner":  # `data` is an Arrow dataset.
        return data.scanner(columns=match_names(specs, data.schema.names)).to_reader()
    # These two attributes identify an Ibis table.
    if has_type_attribute(data, "to_pyarrow_batches") and has_type_attribute(data, "columns"):
        # Ibis's to_pyarrow_batches fails on DuckDB 2.
        return data.select(match_names(specs, data.columns))
    if has_type_attribute(data, "project"):  # `data` is a DuckDB relation.
        quoted_names = [
            '"' + name.replace('"', '""') + '"' for name in match_names(specs, data.columns)
        ]
        return data.project(", ".join(quoted_names))
    if has_type_attribute(data, "__arrow_c_stream__"):
        return data
    with warnings.catch_warnings():  # DuckDB warns about its own internal call.
        warnings.filterwarnings("ignore", "Arrow output on a DB-API result")
        return getattr(data, reader)()


def _import_stream(source: Any) -> tuple[list[str], Iterable[_arrow.Array]]:
    """Return the column names and the batches of an Arrow stream."""
    # Arrow's C stream interface would convert Ctrl-C to OSError.
    if has_type_attribute(source, "read_next_batch"):
        return source.schema.names, map(_arrow.import_array, source)
    stream = _arrow.Stream(source)
    if stream.field.format != "+s":
        raise TypeError(f"data must be a table, but this {type(source).__name__} is one column")
    return [field.name for field in stream.field.children], stream


def _read_stream(
    source: Any, specs: Sequence[ColumnSpec], unsigned_names: set[str]
) -> Iterator[SourceTable]:
    names, batches = _import_stream(source)
    column_indexes = {name: names.index(name) for name in match_names(specs, names)}
    # A reference to one column keeps the whole batch in memory.
    is_narrow = len(names) <= 2 * len(column_indexes)
    for batch in batches:
        columns = {name: BatchColumn(batch, index) for name, index in column_indexes.items()}
        for name in unsigned_names & columns.keys():
            label = f"column {name!r}"
            reject_wrapped_integers(
                cast(Column, read_batch_column(columns[name], label)), label, min_value=0
            )
        yield SourceTable(columns, columns, is_narrow)


def _find_unsigned_columns(data: Any) -> set[str]:
    """Return the names of DuckDB's UHUGEINT columns, which it exports as signed integers."""
    description = data.description if has_type_attribute(data, "description") else None
    return {column[0] for column in description or () if str(column[1]) == "UHUGEINT"}


def _get_cursor_names(cursor: Any) -> list[Any]:
    if getattr(cursor, "description", None) is not None:
        return [column[0] for column in cursor.description]
    if hasattr(cursor, "description"):
        raise ValueError(
            "data must be a cursor with a result set; got a cursor with no result. Execute a "
            "query on it first"
        )
    if has_type_attribute(cursor, "keys"):  # `cursor` is an SQLAlchemy result.
        return list(cursor.keys())
    raise TypeError(f"data must have named columns; this {type(cursor).__name__} has none")


def _read_cursor(cursor: Any, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
    # A named psycopg2 cursor has no `description` until its first fetch.
    rows = cursor.fetchmany(_CURSOR_ROWS) if getattr(cursor, "name", None) else []
    names = _get_cursor_names(cursor)
    matched_names = match_names(specs, names)
    while rows := rows or cursor.fetchmany(_CURSOR_ROWS):
        row_keys = (
            matched_names if isinstance(rows[0], Mapping) else map(names.index, matched_names)
        )
        values = ([row[row_key] for row in rows] for row_key in row_keys)
        columns, rows = dict(zip(matched_names, values, strict=True)), []
        for name in columns.keys() & {
            name for role, names in specs if role != "by" for name in names
        }:
            _reject_clamped_dates(columns[name], name)
        yield SourceTable(columns, columns, True)


def _reject_clamped_dates(values: list[Any], name: str) -> None:
    """Raise ValueError for the minimum or maximum date, to which psycopg2 clamps infinite times."""
    if not isinstance(next((value for value in values if value is not None), None), datetime.date):
        return
    for value in values:
        if getattr(value, "year", None) in (datetime.MINYEAR, datetime.MAXYEAR):
            naive_value = (
                value.replace(tzinfo=None) if isinstance(value, datetime.datetime) else value
            )
            if naive_value in (value.min, value.max):
                raise ValueError(
                    f"column {name!r} must hold finite times; got {value}, which is how a cursor "
                    "returns an infinite time. Exclude such rows in the query"
                )


# These functions reject a query with an undefined row order. Each `_find_unordered_*` function
# returns the operation that leaves a plan's order undefined, or None. A sort defines the order of
# everything below it, since ties cannot be seen in a plan. The exception is a sort by group keys
# (`key_names`) alone, in which all rows of a group are tied.


def require_defined_order(query: Any, call_name: str, key_names: Set[str]) -> None:
    """Raise ValueError if `query` is a Polars or DuckDB query with no defined row order."""
    if is_instance(query, "polars", "LazyFrame"):
        # No public API gives the plan's nodes, and `explain` omits a join's `maintain_order`.
        unoptimized_plan = query._ldf.with_optimizations(polars.QueryOptFlags.none()._pyoptflags)
        visitor = unoptimized_plan.visit()
        operation = _find_unordered_polars_node(visitor, visitor.get_node(), key_names)
        source, sort, materialize_hint = "LazyFrame", ".sort(...)", ".collect()"
    elif has_type_attribute(query, "sql_query"):
        operation = _find_unordered_duckdb_node(
            json.loads(query.explain(format="json"))[-1], key_names
        )
        source, sort, materialize_hint = "DuckDB relation", ".order(...)", ".df()"
    else:
        return
    if operation is not None:
        raise ValueError(
            f"{call_name} depends on row order, but the {source} in data has no defined order "
            f"after its {operation}; end the query with {sort} on columns that identify each row, "
            f"such as the time, not on the by= keys alone; or call {materialize_hint} and pass "
            "that table"
        )


def _find_unordered_polars_node(visitor: Any, node_id: int, key_names: Set[str]) -> str | None:
    visitor.set_node(node_id)
    if not (inputs := visitor.get_inputs()):
        return None
    try:
        node = visitor.view_current_node()
    # Polars cannot describe a node with a Python function, such as map_batches.
    except NotImplementedError:
        node = None
    match type(node).__name__:
        case "Sort":
            expressions = [visitor.view_expression(column.node) for column in node.by_column]
            if not all(
                type(expression).__name__ == "Column" and expression.name in key_names
                for expression in expressions
            ):
                return None
        case "GroupBy" if not node.maintain_order:
            return "group_by"
        case "Union" if not node.maintain_order:
            return "union"
        # `options` is (keep, subset, maintain_order, slice).
        case "Distinct" if not node.options[2]:
            return "unique"
        case "MapFunction" if node.function[0] == "unpivot":
            return "unpivot"
        case "Join":
            join_type, *_, maintain_order = node.options
            if join_type[0] == "AsOf":
                inputs = inputs[:1]
            elif maintain_order == "none":
                return "join"
            elif join_type != "Full":  # The unmatched rows of a full join come from both inputs.
                inputs = inputs[:1] if maintain_order.startswith("left") else inputs[1:]
    operations = (_find_unordered_polars_node(visitor, child, key_names) for child in inputs)
    return next(filter(None, operations), None)


def _find_unordered_duckdb_node(
    node: dict[str, Any], key_names: Set[str], cte_operation: str | None = None
) -> str | None:
    """Search the plan at `node`. `cte_operation` is the result for the CTEs that it may scan."""
    name, children, details = node["name"].strip(), node["children"], node["extra_info"]
    is_sort = name in ("ORDER_BY", "TOP_N")
    if name == "UNGROUPED_AGGREGATE" or (
        is_sort and not _is_sorted_by_keys_only(details, key_names)
    ):
        return None
    if name == "CTE_SCAN":
        return cte_operation
    if name == "CTE":
        cte_operation = (
            _find_unordered_duckdb_node(children[0], key_names, cte_operation) or cte_operation
        )
        children = children[1:]
    elif name.endswith("GROUP_BY"):
        return "GROUP BY or DISTINCT"
    elif name == "WINDOW" and "PARTITION BY" in str(details):
        return "PARTITION BY"
    elif name.endswith(("_JOIN", "CROSS_PRODUCT")) and name != "POSITIONAL_JOIN":
        # DuckDB plans `IN (...)` and scalar subqueries as joins that keep the left order.
        if details.get("Join Type") != "MARK" and not _is_single_row(children[-1]):
            return "join"
        children = children[:1]
    operations = (
        _find_unordered_duckdb_node(child, key_names, cte_operation) for child in children
    )
    return next(filter(None, operations), None)


def _is_sorted_by_keys_only(details: dict[str, Any], key_names: Set[str]) -> bool:
    # `sort_terms` is a string such as "g ASC", or a list of such strings.
    sort_terms = details["Order By"]
    sort_terms = [sort_terms] if isinstance(sort_terms, str) else sort_terms
    return all(term.rpartition(" ")[0] in key_names for term in sort_terms)


def _is_single_row(node: dict[str, Any]) -> bool:
    if node["name"] == "PROJECTION":
        return _is_single_row(node["children"][0])
    return bool(node["name"] == "UNGROUPED_AGGREGATE")
