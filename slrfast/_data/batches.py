"""Chunks of aligned columns, and batches of chunks."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import ArrayChunk, Column, concatenate_columns, reject_infinite_times
from slrfast._columns.key_encoder import factorize_keys
from slrfast._columns.keys import NO_KEY_TYPES, UNTYPED, Keys, KeyTypes
from slrfast._columns.names import ROLES, SeriesNames
from slrfast._data.align import (
    MIN_ZERO_COPY_ROWS,
    NamedColumn,
    align_array_chunks,
    align_axes,
    align_named_series,
    check_indexes,
    compute_grid_digest,
    count_members,
    split_tables,
)
from slrfast._data.arrow import view_columns
from slrfast._data.convert import (
    infer_key_type,
    materialize_chunk,
    requires_copy,
    stack_columns,
    to_array_chunks,
    to_numeric_chunk,
    unwrap_extension_array,
    view_as_ndarray,
)
from slrfast._data.request import (
    DenseTable,
    Request,
    TableColumns,
    get_container_name,
    read_columns,
)
from slrfast._util.types import Array, Codes, Shape, has_type_attribute

_MAX_COPIED_VALUES = 1 << 18  # A chunk has at most this many values if its conversion copies them.
_MAX_COPIED_MEMBER_VALUES = 1 << 22
TARGET_BATCH_ROWS = 1 << 20  # A stream's small tables are batched up to this row count.
_MAX_BATCH_CHUNKS = 1 << 11  # Each chunk has a few kilobytes of overhead.
# This limit bounds the memory of the group codes and the latency of Ctrl-C.
_MAX_GROUPED_ROWS = 1 << 24

# ArrayViews holds x, y and the weights (or None), followed by their three names.
type ArrayViews = tuple[Array, Array, Array | None, str, str, str]


class Chunk(NamedTuple):
    """Consecutive rows, for which each column is a single array chunk."""

    # `columns` holds x, y and any weights, each of shape (*series, n_rows).
    columns: tuple[Column, ...]
    first_row: int = 0
    keys: tuple[ArrayChunk, ...] = ()
    # `other_columns` holds the columns that are neither summed nor keys, by role.
    other_columns: Mapping[str, Column] = frozendict()
    # `per_column` holds each series' columns if the reducer reads them separately. `columns` is
    # then `per_column[0]`.
    per_column: tuple[tuple[Column, ...], ...] = ()

    @property
    def n_rows(self) -> int:
        return self.columns[0].n_rows

    @property
    def shape(self) -> Shape:
        """The shape of the series axes."""
        return (len(self.per_column),) if self.per_column else self.columns[0].values.shape[:-1]

    @property
    def layout(self) -> object:
        array_chunks = itertools.chain(self.columns, self.keys, *self.per_column)
        return self.shape, len(self.per_column), [chunk.layout for chunk in array_chunks]

    def slice_rows(self, start: int, stop: int) -> Chunk:
        return Chunk(
            tuple(column.slice_rows(start, stop) for column in self.columns),
            self.first_row + start,
            tuple(key.slice_rows(start, stop) for key in self.keys),
            {role: column.slice_rows(start, stop) for role, column in self.other_columns.items()},
            tuple(
                tuple(column.slice_rows(start, stop) for column in series)
                for series in self.per_column
            ),
        )

    def select_series(self, index: int) -> Chunk:
        """Return the chunk of the series at flat `index`, in C order."""
        if self.per_column:
            return self._replace(columns=self.per_column[index], per_column=())
        position = np.unravel_index(index, self.shape)
        return self._replace(
            columns=tuple(
                column.map_arrays(lambda array: array[position]) for column in self.columns
            )
        )

    def to_kernel_rows(self) -> kernel.Rows:
        return kernel.Rows(*self.columns, first_row=self.first_row)


class Batch(NamedTuple):
    """Consecutive chunks of one layout. They may be overwritten once the next batch is read."""

    chunks: list[Chunk]
    request: Request
    names: Mapping[str, str]  # `names` has the column name of each role except "by".
    key_names: tuple[str, ...]
    axis: int  # `axis` is the non-negative row axis of the input.
    series: SeriesNames | None = None
    key_types: KeyTypes = NO_KEY_TYPES
    grid: str | None = None  # `grid` is the result of `compute_grid_digest`.

    @property
    def n_rows(self) -> int:
        first_chunk, last_chunk = self.chunks[0], self.chunks[-1]
        return last_chunk.first_row - first_chunk.first_row + last_chunk.n_rows

    @property
    def shape(self) -> Shape:
        return self.chunks[0].shape

    @property
    def x(self) -> Column:
        """The x column of the first chunk. All chunks have the same dtype."""
        return self.chunks[0].columns[0]

    @property
    def is_weighted(self) -> bool:
        return len(self.chunks[0].columns) == 3

    def get_series_names(self, index: int) -> dict[str, str]:
        """Return the column names by role for the series at `index`."""
        names_by_role = {} if self.series is None else self.series._asdict()
        series_names = {
            role: str(names[index % len(names)]) for role, names in names_by_role.items() if names
        }
        return {**self.names, **series_names}

    def select_series(self, index: int) -> Batch:
        chunks = [chunk.select_series(index) for chunk in self.chunks]
        return self._replace(chunks=chunks, names=self.get_series_names(index), series=None)

    def factorize_keys(self) -> tuple[Codes, Keys]:
        """Return the group code of each row, of shape (n_rows,), and the keys of the groups."""
        columns = list(zip(*(chunk.keys for chunk in self.chunks), strict=True))
        return factorize_keys(self.key_names, columns, self.request.workers)


def split_into_spans(chunks: Sequence[Chunk], span_rows: int) -> list[list[Chunk]]:
    """Regroup `chunks` into spans of `span_rows` rows. The last span may be shorter."""
    spans: list[list[Chunk]] = [[]]
    capacity = span_rows
    for chunk in chunks:
        start = 0
        while start < chunk.n_rows:
            if capacity == 0:
                spans.append([])
                capacity = span_rows
            stop = min(chunk.n_rows, start + capacity)
            spans[-1].append(chunk.slice_rows(start, stop))
            capacity -= stop - start
            start = stop
    return spans if spans[0] else []


def join_columns(chunks: Sequence[Chunk]) -> tuple[Column, ...]:
    """Concatenate the numeric columns of 1-D chunks. A single chunk is not copied."""
    if len(chunks) == 1:
        return chunks[0].columns
    return tuple(map(concatenate_columns, zip(*(chunk.columns for chunk in chunks), strict=True)))


def view_arrays(request: Request) -> ArrayViews | None:
    """Return x, y and the weights as NumPy arrays for the fast path, if no other role is used.

    Return None for any other input, bad input included: every error comes from `read_batches`.
    """
    columns, source, names = request.columns, request.source, request.names
    x, y, weights = columns["x"], columns["y"], columns.get("weights")
    if request.progress or len(columns) > 2 + (weights is not None):
        return None
    if (data := source.data) is None:
        if type(x) is type(y) is np.ndarray and (weights is None or type(weights) is np.ndarray):
            return x, y, weights, names["x"], names["y"], names["weights"]
        containers = list(columns.values())
        x_name, y_name = get_container_name(x, names["x"]), get_container_name(y, names["y"])
        weights_name = get_container_name(weights, names["weights"])
    elif source.has_cheap_columns and all(type(name) is str for name in columns.values()):
        x_name, y_name, weights_name = x, y, weights or names["weights"]
        if views := view_columns(data, columns.values()):
            weights_view = None if weights is None else views[2]
            return views[0], views[1], weights_view, x_name, y_name, weights_name
        try:
            containers = [data[name] for name in columns.values()]
        except Exception:  # Each library raises its own exception for an absent or duplicated name.
            return None
    else:
        return None
    arrays, index = [], None
    for container in containers:
        if type(container) is np.ndarray:
            arrays.append(container)
            continue
        # Skip long lists, which would be converted twice after a fallback to the general path.
        is_long_list = type(container) is list and len(container) > kernel.SPAN_ROWS
        if is_long_list or (array := view_as_ndarray(container)) is None:
            return None
        if has_type_attribute(container, "iloc"):
            if index is not None and not container.index.equals(index):
                return None
            index = container.index
        arrays.append(array)
    weights_array = None if weights is None else arrays[2]
    return arrays[0], arrays[1], weights_array, x_name, y_name, weights_name


def to_dense_batch(views: ArrayViews, request: Request) -> Batch | None:
    """Return the batch that `read_batches` would yield, if `views` are one series of numbers."""
    x, y, weights, x_name, y_name, weights_name = views
    arrays, names = [x, y], {"x": x_name, "y": y_name}
    if weights is not None:
        arrays.append(weights)
        names["weights"] = weights_name
    chunk = _to_dense_chunk(arrays, request.axis)
    return None if chunk is None else Batch([chunk], request, names, (), 0)


def _to_dense_chunk(arrays: Iterable[Array | None], axis: int, first_row: int = 0) -> Chunk | None:
    """Return a zero-copy chunk if all `arrays` are 1-D, numeric and equal in length, else None."""
    if type(axis) is not int or axis != 0:
        return None
    columns: list[Column] = []
    for array in arrays:
        if array is None or array.ndim != 1 or array.dtype.kind not in "fiub":
            return None
        if columns and len(array) != len(columns[0].values):
            return None
        columns.append(Column(array))
    return Chunk(tuple(columns), first_row)


def read_batches(
    request: Request,
    get_target_rows: Callable[[], int],
    per_column: bool,
    try_add_arrays: Callable[..., bool],
) -> Iterator[Batch]:
    """Yield the rows in order, in bounded memory.

    `get_target_rows` returns the target row count of a batch with two columns. With `per_column`,
    series that are separate columns stay separate; otherwise they are copied into one array, in
    chunks of bounded size. A `DenseTable` that cannot be batched with others is first offered to
    `try_add_arrays`, and is not yielded if that returns True.
    """
    pending_batch: Batch | None = None
    pending_layout: object = None
    pending_rows = first_row = 0
    for table in read_columns(request):
        chunks: Iterable[tuple[Chunk, int, bool]]
        if isinstance(table, DenseTable):
            if not (pending_batch or table.owns_buffers) and try_add_arrays(*table.arrays):
                first_row += len(table.arrays[0])
                continue
            batch_template = Batch([], request, request.columns, (), 0)
            chunks = [(Chunk(tuple(map(Column, table.arrays)), first_row), 0, False)]
        else:
            batch_template, numeric_columns = _describe_table(table, request)
            chunks = _split_into_chunks(
                numeric_columns, table.keys, request.axis, first_row, per_column
            )
        has_keys, series = bool(batch_template.key_names), batch_template.series
        for chunk, axis, is_copied in chunks:
            layout = chunk.layout, batch_template.key_types, series, batch_template.grid
            n_rows = chunk.n_rows
            if pending_batch and (
                layout != pending_layout or (has_keys and pending_rows + n_rows > _MAX_GROUPED_ROWS)
            ):
                yield pending_batch
                pending_batch = None
            if pending_batch is None:
                pending_batch = batch_template._replace(chunks=[], axis=axis)
                pending_layout, pending_rows = layout, 0
            pending_batch.chunks.append(chunk)
            pending_rows += n_rows
            first_row += n_rows
            if is_copied and (pending_rows >= TARGET_BATCH_ROWS or chunk.shape or not has_keys):
                yield pending_batch
                pending_batch = None
        row_cost = 1 + (series.size // 4 if series else 0)
        if pending_batch and (
            not table.owns_buffers
            or pending_rows * row_cost >= get_target_rows()
            or len(pending_batch.chunks) >= _MAX_BATCH_CHUNKS
        ):
            yield pending_batch
            pending_batch = None
    if pending_batch:
        yield pending_batch


def _describe_table(table: TableColumns, request: Request) -> tuple[Batch, list[NamedColumn]]:
    """Return a batch with the labels of `table` and no chunks, and the aligned numeric columns."""
    columns, series = align_named_series([*table.numeric, *table.keys], request.axis)
    numeric_columns, grid_digest = (
        columns[: len(table.numeric)],
        compute_grid_digest(columns, request.axis),
    )
    key_types = {
        key.name: UNTYPED if key.is_untyped else infer_key_type(unwrap_extension_array(key.source))
        for key in table.keys
    }
    names = {column.role: column.name for column in numeric_columns}
    return Batch(
        [], request, names, tuple(key_types), 0, series, key_types, grid_digest
    ), numeric_columns


def _split_into_chunks(
    numeric_columns: list[NamedColumn],
    keys: list[NamedColumn],
    axis: int,
    first_row: int,
    per_column: bool,
) -> Iterator[tuple[Chunk, int, bool]]:
    """Yield (chunk, row axis, whether conversion copied) for the chunks of one table."""
    check_indexes([*numeric_columns, *keys], axis)
    if not keys:
        arrays = (
            view_as_ndarray(column.source)
            if ROLES[column.role].is_summed and not column.transform
            else None
            for column in numeric_columns
        )
        if dense_chunk := _to_dense_chunk(arrays, axis, first_row):
            yield dense_chunk, 0, False
            return
    if axis in (0, -2) and (split_columns := split_tables(numeric_columns)):
        numeric_columns, axis = split_columns, 0
    member_count = count_members(numeric_columns)
    flat_columns = [member for column in numeric_columns for member in column.members or (column,)]
    columns = [*flat_columns, *keys]
    column_chunks = [
        to_array_chunks(column.source, column.label, ROLES[column.role].is_key)
        for column in columns
    ]
    column_chunks, axis, shape = align_axes(columns, column_chunks, axis)
    per_column = (
        per_column
        and member_count > 0
        and not shape
        and sum(array_chunk.n_rows for array_chunk in column_chunks[0]) >= MIN_ZERO_COPY_ROWS
    )
    is_copied = (
        (member_count > 0 and not per_column)
        or any(column.transform for column in flat_columns)
        or any(
            requires_copy(array_chunk)
            for chunks in column_chunks[: len(flat_columns)]
            for array_chunk in chunks
        )
    )
    max_rows = _MAX_GROUPED_ROWS if keys else None
    if is_copied and member_count:  # Longer chunks amortize the Python overhead per column.
        max_rows = min(
            _MAX_COPIED_VALUES, _MAX_COPIED_MEMBER_VALUES // (member_count * math.prod(shape) or 1)
        )
        max_rows = max(max_rows, 1024)
    elif is_copied:
        max_rows = max(_MAX_COPIED_VALUES // max(math.prod(shape), 1), 128)
    n_summed = sum(ROLES[column.role].is_summed for column in numeric_columns)
    for stored_chunks in align_array_chunks(column_chunks, max_rows):
        array_chunks = list(map(materialize_chunk, stored_chunks))
        converted_columns = _convert_columns(numeric_columns, array_chunks, n_summed, first_row)
        other_columns = {
            numeric_columns[index].role: converted_columns[index][0]
            for index in range(n_summed, len(numeric_columns))
        }
        summed_columns = converted_columns[:n_summed]
        series_columns: tuple[tuple[Column, ...], ...] = ()
        if per_column:
            series_columns = tuple(
                zip(
                    *(
                        role_columns * (member_count // len(role_columns))
                        for role_columns in summed_columns
                    ),
                    strict=True,
                )
            )
            chunk_columns = series_columns[0]
        elif member_count:
            chunk_columns = tuple(
                _stack_members(role_columns, shape, member_count) for role_columns in summed_columns
            )
        else:
            chunk_columns = tuple(
                column.broadcast((*shape, column.n_rows)) if shape else column
                for (column,) in summed_columns
            )
        chunk = Chunk(
            chunk_columns,
            first_row,
            tuple(array_chunks[len(flat_columns) :]),
            other_columns,
            series_columns,
        )
        yield chunk, axis, is_copied
        first_row += chunk.n_rows


def _stack_members(members: list[Column], shape: Shape, member_count: int) -> Column:
    """Stack `members` into one Column of shape (*shape, member_count, n_rows)."""
    n_rows = members[0].n_rows
    if shape:
        members = [member.convert_to_mask().broadcast((*shape, n_rows)) for member in members]
    if len(members) == 1:
        stacked_column = members[0].convert_to_mask().map_arrays(lambda array: array[..., None, :])
    else:
        stacked_column = stack_columns(members, "x").map_arrays(
            lambda array: np.moveaxis(array, 0, -2)
        )
    return stacked_column.broadcast((*shape, member_count, n_rows))


def _convert_columns(
    numeric_columns: list[NamedColumn],
    array_chunks: Sequence[ArrayChunk],
    n_summed: int,
    first_row: int,
) -> list[list[Column]]:
    """Convert and transform `array_chunks`. Return, per role, one Column for each member."""
    chunk_iterator = iter(array_chunks)
    members = [column.members or (column,) for column in numeric_columns]
    columns = [
        [to_numeric_chunk(next(chunk_iterator), member.label) for member in role_columns]
        for role_columns in members
    ]
    # The weights are transformed first, because a zero or missing weight excludes its row.
    for role_index in reversed(range(len(numeric_columns))):
        role_columns = columns[role_index]
        for index, member in enumerate(members[role_index]):
            if member.transform is not None:
                # The domain check skips rows that `related_columns` exclude from the fit. A role
                # whose members do not pair one-to-one with `role_columns` or broadcast is ignored.
                related_columns = [
                    other_role_columns[index % len(other_role_columns)]
                    if len(other_role_columns) in (1, len(role_columns))
                    else role_columns[index]
                    for other_role_columns in columns[: 2 if role_index >= 2 else n_summed]
                ]
                role_columns[index] = member.transform.transform_column(
                    role_columns[index],
                    first_row,
                    related_columns * (2 // len(related_columns) or 1),
                )
            if not ROLES[member.role].is_summed:  # The kernel validates the summed columns.
                reject_infinite_times(role_columns[index], member.label)
            time_dtype = role_columns[index].time
            if time_dtype is not None and not ROLES[member.role].allows_time:
                raise TypeError(
                    f"{member.label} must be numbers, not {time_dtype}; only x and times may hold "
                    "dates or durations"
                )
        if len({column.time for column in role_columns}) > 1:
            # `stack_columns` converts the members to a common time unit, or raises.
            stacked_column = stack_columns(role_columns, numeric_columns[role_index].label)
            role_columns[:] = [
                stacked_column.map_arrays(operator.itemgetter(index))
                for index in range(len(role_columns))
            ]
    return columns
