"""A call's `Request`, and the resolution of its arguments to `NamedColumn`s."""

import datetime
import enum
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from slrfast._columns.names import (
    ROLES,
    UNNAMED,
    Transform,
    format_function_hint,
    list_candidate_names,
    resolve_transform,
    to_names,
)
from slrfast._data.align import NamedColumn
from slrfast._data.convert import reject_expression, reject_unsupported_container
from slrfast._util.types import Array, has_type_attribute, is_instance

# A LocalRunner reduces a request's rows in the current process. Its first argument is a `Reducer`.
type LocalRunner = Callable[[Any, Request], Any]


class ColumnSpec(NamedTuple):
    """A required column of a table: its role and its candidate names."""

    role: str
    # `spellings` lists the names in order of precedence, such as "log(dose)" and then "dose".
    spellings: tuple[Any, ...]


# `EVERY_COLUMN` selects all columns of a table or a stream. File sources do not support it.
EVERY_COLUMN: Sequence[ColumnSpec] = (ColumnSpec("by", ()),)


class SourceTable(NamedTuple):
    """Consecutive rows of the required columns, keyed by the name that matched."""

    columns: Mapping[Hashable, Any]
    # `keys` equals `columns`, unless a file reader parses key columns differently.
    keys: Mapping[Hashable, Any]
    owns_buffers: bool  # If true, the columns stay valid after the next table is read.
    # `untyped` names the keys that were read as text from a file with no schema.
    untyped: frozenset[Hashable] = frozenset()


class DenseTable(NamedTuple):
    """Consecutive rows of x, y and any weights, as the arrays that `view_columns` returns."""

    arrays: list[Array]  # `arrays` is in the order of `ROLES`, and each has the shape (n_rows,).
    owns_buffers: bool  # If true, the arrays stay valid after the next table is read.


class TableColumns(NamedTuple):
    """The requested columns of one table."""

    numeric: list[NamedColumn]  # `numeric` is in the order of `ROLES`.
    keys: list[NamedColumn]
    owns_buffers: bool  # If true, the columns stay valid after the next table is read.


class Source:
    """The location of a request's rows. `_sources.resolve_source` selects the subclass."""

    data: Any = None  # `data` is the argument of that name in the public call.
    owns_buffers = False  # If true, every row stays valid in memory until the call returns.
    reads_on_threads = False  # If true, the reader's threads compete with the kernel's for CPUs.
    is_distributed = False  # If true, an external scheduler reduces the partitions.
    has_cheap_columns = False  # If true, `data[name]` returns a column without reading or copying.
    # `skipped_lines` describes the lines of text files that the last pass skipped.
    skipped_lines: tuple[str, ...] = ()

    def __init__(self, data: Any) -> None:
        self.data = data

    @property
    def can_be_read_twice(self) -> bool:
        """Whether a second pass yields the same rows in the same order."""
        return self.owns_buffers

    def require_order(self, call_name: str, key_names: Set[str]) -> None:
        """Raise if the rows have no defined order within the groups of `key_names`."""

    def read_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
        """Return the columns in `specs`, as consecutive tables of bounded size."""
        raise NotImplementedError

    def read_dense_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable | DenseTable]:
        """As `read_tables`, but a table that needs no conversion may be a `DenseTable`.

        Each of `specs` must name one summed column, by a `str`.
        """
        return self.read_tables(specs)

    def reduce_rows(self, run_locally: LocalRunner, reducer: Any, request: Request) -> Any:
        """Return the reducer's result for all rows, calling `run_locally` on each partition."""
        return run_locally(reducer, request)


class _ArgumentSource(Source):
    """The source of a call without `data`, whose arguments are columns in memory."""

    owns_buffers = True


ARGUMENTS = _ArgumentSource(None)


class Request(NamedTuple):
    """The arguments of a call that reads rows, as validated by `_sources.make_request`."""

    # `columns` maps each role to its values or, with `data`, to its column names.
    columns: dict[str, Any]
    source: Source = ARGUMENTS
    axis: int = 0
    nan_policy: str = "omit"
    workers: int | None = None
    progress: bool = False
    time_unit: str = "D"
    # `names` maps each role to the default name of an unnamed column.
    names: Mapping[str, str] = UNNAMED

    @property
    def data(self) -> Any:
        return self.source.data

    @property
    def is_grouped(self) -> bool:
        return "by" in self.columns


def check_nan_policy(
    nan_policy: object, allowed_policies: Sequence[str] = ("omit", "raise")
) -> None:
    if nan_policy not in allowed_policies:
        choices = " or ".join(map(repr, allowed_policies))
        raise ValueError(f"nan_policy must be {choices}, not {nan_policy!r}")


def match_names(specs: Sequence[ColumnSpec], names: Sequence[Any]) -> list[Any]:
    """Return the distinct column names in `names` that satisfy `specs`."""
    if specs is EVERY_COLUMN:
        specs = [ColumnSpec("by", (name,)) for name in names]
    matched_names, name_counts = [], Counter(names) if len(specs) > 8 else None
    for _, spellings in specs:
        matches = [name for name in spellings if name in (name_counts or names)]
        if not matches:
            name_list = ", ".join(map(repr, names[:50])) + (", ..." if len(names) > 50 else "")
            raise ValueError(
                f"there is no column {spellings[-1]!r}; the columns are "
                f"{name_list}{format_function_hint(spellings[-1])}"
            )
        if (name_counts[matches[0]] if name_counts else names.count(matches[0])) > 1:
            raise ValueError(
                f"column names must be unique, but more than one column is named {matches[0]!r}"
            )
        matched_names.append(matches[0])
    return list(dict.fromkeys(matched_names))


def read_columns(request: Request) -> Iterator[TableColumns | DenseTable]:
    if request.data is None:
        yield _partition_columns(get_argument_columns(request), owns_buffers=True)
        return
    specs = build_column_specs(request.columns)
    schema, bindings = None, []
    series_names: dict[str, Any] = {
        role: to_names(argument)
        for role, argument in request.columns.items()
        if ROLES[role].is_summed and _is_name_list(role, argument)
    }
    source = request.source
    read_tables = (
        source.read_dense_tables if _can_read_dense_tables(request) else source.read_tables
    )
    for table in read_tables(specs):
        if isinstance(table, DenseTable):
            yield table
            continue
        if table.columns.keys() != schema:
            schema, bindings = set(table.columns), [_bind_spec(spec, table) for spec in specs]
        x = table.columns.get(bindings[0][3], ())
        columns = [
            NamedColumn(
                role,
                name,
                _wrap_event_key(table.keys[stored_name], x),
                None,
                (),
                stored_name in table.untyped,
            )
            if is_key
            else NamedColumn(role, name, table.columns[stored_name], transform)
            for role, name, is_key, stored_name, transform in bindings
        ]
        for role in series_names:
            role_columns = (column for column in columns if column.role == role)
            # An integer series name is not converted to text.
            members = tuple(
                column._replace(name=name)
                for column, name in zip(role_columns, series_names[role], strict=True)
            )
            index = next(index for index, column in enumerate(columns) if column.role == role)
            columns[index : index + len(members)] = [
                NamedColumn(role, UNNAMED[role], None, None, members)
            ]
        yield _partition_columns(columns, table.owns_buffers)


def _can_read_dense_tables(request: Request) -> bool:
    """Return whether `request` names one series of summed columns, and no other column."""
    is_first_axis = type(request.axis) is int and request.axis == 0
    return is_first_axis and all(
        ROLES[role].is_summed and type(name) is str for role, name in request.columns.items()
    )


def _partition_columns(columns: list[NamedColumn], owns_buffers: bool) -> TableColumns:
    numeric_count = len(columns)
    while ROLES[columns[numeric_count - 1].role].is_key:  # The key columns come last.
        numeric_count -= 1
    return TableColumns(columns[:numeric_count], columns[numeric_count:], owns_buffers)


def _bind_spec(
    spec: ColumnSpec, table: SourceTable
) -> tuple[str, str, bool, Hashable, Transform | None]:
    """Return (role, name, is_key, stored column name, transform) for `spec` in `table`."""
    name, role_spec = spec.spellings[0], ROLES[spec.role]
    transform = resolve_transform(name, table.columns) if role_spec.is_summed else None
    stored_name = name if transform is None else transform.column
    return spec.role, str(name), role_spec.is_key, stored_name, transform


def _is_name_list(role: str, argument: Any) -> bool:
    """Return whether `argument` lists column names. For x and y, a tuple is one name."""
    if not ROLES[role].allows_multiple:
        return False
    if ROLES[role].is_key:
        return isinstance(argument, list | tuple)
    if isinstance(argument, list):
        # A list with a float holds values, not column names.
        return not any(isinstance(name, float) for name in argument)
    is_array = isinstance(argument, np.ndarray) or is_instance(argument, "pandas", "Index")
    return is_array and argument.ndim == 1 and all(isinstance(name, str) for name in argument)


def build_column_specs(columns: Mapping[str, Any]) -> list[ColumnSpec]:
    """Return a `ColumnSpec` for each column name in `columns`, which is keyed by role."""
    specs = []
    for role, argument in columns.items():
        role_spec = ROLES[role]
        names = list(argument) if _is_name_list(role, argument) else [argument]
        if not names and not role_spec.is_key:
            raise ValueError(f"{role} must name at least one column; got an empty list")
        for name in names:
            if has_type_attribute(name, "__len__") and not isinstance(name, str | tuple):
                raise TypeError(
                    f"with data=, {role} must name a column, not be a {type(name).__name__}"
                )
            if not isinstance(name, str):
                reject_expression(name, role)
                reject_unsupported_container(name, role)
            specs.append(
                ColumnSpec(role, list_candidate_names(name) if role_spec.is_summed else (name,))
            )
        if role_spec.is_key and len(set(names)) < len(names):
            raise ValueError(f"{role} must name each column once; got {list(names)}")
    return specs


def get_container_name(source: Any, default: str) -> str:
    name = getattr(source, "name", None) if not has_type_attribute(source, "columns") else None
    # An enum member passed as a scalar key has a `name`, but that is not a column name.
    is_named = isinstance(name, str | int) and name != "" and not isinstance(source, enum.Enum)
    return str(name) if is_named else default


def get_argument_columns(
    request: Request, get_name: Callable[[Any, str], str] = get_container_name
) -> list[NamedColumn]:
    """Return the columns of a request without `data`."""
    columns = []
    for role, source in request.columns.items():
        if not ROLES[role].is_key:
            columns.append(NamedColumn(role, get_name(source, request.names[role]), source))
            continue
        for name, key in get_key_columns(source, get_name).items():
            columns.append(NamedColumn(role, str(name), _wrap_event_key(key, request.columns["x"])))
    return columns


def _wrap_event_key(key: Any, x: Any) -> Any:
    """If `x` is a scalar, return a text or date `key` as a column of one row."""
    is_event = isinstance(key, str | bytes | datetime.date) and not hasattr(x, "__len__")
    return [key] if is_event else key


def get_key_columns(by: Any, get_name: Callable[[Any, str], str]) -> Mapping[Hashable, Any]:
    if has_type_attribute(by, "columns") and getattr(by, "ndim", 2) == 2:
        return {name: by[name] for name in getattr(by, "column_names", by.columns)}
    return by if isinstance(by, Mapping) else {get_name(by, UNNAMED["by"]): by}


def get_row_index(request: Request) -> Any:
    """Return the pandas index of the rows, or None if no input has one."""
    for source in (request.data, *request.columns.values()):
        if is_instance(source, "pandas", "Series", "DataFrame"):
            return source.axes[
                request.axis if source.ndim == 2 and source is not request.data else 0
            ]
    return None
