"""Calls on Dask collections: each partition is reduced, and the results merge in a fixed tree.

The tree depends on the number of partitions alone, so the result is bitwise identical for any
scheduler, worker count or retry.
"""

import contextlib
import functools
import itertools
import math
import sys
import threading
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks, unify_chunks
from dask.base import compute_as_if_collection, get_scheduler
from dask.blockwise import BlockIndex, blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep
lazy from dask.dataframe import map_partitions
lazy from dask.diagnostics import ProgressBar

from slrfast._columns.column import Column
from slrfast._columns.names import ROLES
from slrfast._data.align import NamedColumn, align_axes, align_named_series
from slrfast._data.convert import is_dask_collection, to_array_chunks, to_numeric_column
from slrfast._data.request import (
    ARGUMENTS,
    LocalRunner,
    Request,
    build_column_specs,
    get_argument_columns,
    get_container_name,
    match_names,
)
from slrfast._engine.run import Reducer, run_locally
from slrfast._engine.states import StateReducer
from slrfast._inference.model import Line
from slrfast._sources.tables import DistributedSource, TableSource, get_column_names
from slrfast._state.state import State
from slrfast._util.types import Array, Floats, has_type_attribute

type Axes = tuple[int, ...]
type Sizes = tuple[Any, ...]  # Each size is an integer, or NaN if it is unknown.
type Chunks = tuple[Sizes, ...]
type Slices = tuple[slice, ...]

_TUNING_OPTION = "optimization.tune.active"
# These task name prefixes identify the shuffles whose output row order depends on arrival order.
_UNORDERED_SHUFFLES = "zpartd-", "shuffle-transfer-", "hash-join-transfer-"
_config_lock = threading.Lock()
_FAN_IN = 16
_TARGET_BLOCK_SIZE = 1 << 18  # An output block has about this many statistic values.
_MAX_FUSED_BLOCKS = 8  # This limits the work that computing a small selection triggers.

# A block's slices within its array, or its grid indexes if the chunk sizes are unknown.
type BlockLocation = Slices | tuple[int, ...]
# A reader is a function that computes a statistic, and the dtype of its result.
type DaskStatisticReader = tuple[Callable[[Line], Array], type]
type SecondPassFunction = Callable[[Line, Request], Line]


class DaskSource(DistributedSource):
    """A Dask DataFrame, or columns of which at least one is a Dask collection."""

    description, collect_call = "a Dask collection", ".compute()"

    def reduce_rows(self, run_locally: LocalRunner, reducer: Any, request: Request) -> Any:
        partitions = _partition_request(request)
        delayed_result = _reduce_partitions(run_locally, reducer, partitions)
        results = _compute_results(delayed_result, request.workers, request.progress)
        if len(results) == 1:
            return results[0]
        return reducer.join(results, functools.partial(_assemble_blocks, partitions.series_chunks))


def build_lazy_statistics(
    request: Request,
    readers: Sequence[DaskStatisticReader],
    intercept: bool,
    second_pass: SecondPassFunction | None = None,
) -> list[da.Array]:
    """Return one lazy array per entry of `readers`.

    If `second_pass` is given, it receives the Line and all rows of each block of series.
    """
    runner: LocalRunner = run_locally
    if second_pass is not None:
        request = _rechunk_whole_series(request)
        runner = functools.partial(_fit_with_second_pass, intercept, second_pass)
    results = _reduce_partitions(runner, StateReducer(), _partition_request(request))
    return [
        _map_results(results, request.axis, functools.partial(_read_block, read, intercept), dtype)
        for read, dtype in readers
    ]


# These definitions split a request into its options and its columns.


class _RequestTemplate(NamedTuple):
    """A request without its rows, small enough to serialize with every task."""

    request: Request
    block_labels: tuple[tuple[str, Hashable], ...]  # Each entry is a block's role and name.

    def to_request(self, blocks: Sequence[object]) -> Request:
        pairs = list(zip(self.block_labels, blocks, strict=True))
        if self.request.data is not None:
            table = {name: block for (_, name), block in pairs}
            return self.request._replace(source=TableSource(table))
        columns: dict[str, Any] = {}
        for (role, name), block in pairs:
            columns[role] = columns.get(role, {}) | {name: block} if ROLES[role].is_key else block
        return self.request._replace(columns=columns)


def _is_dask_frame(source: Any) -> bool:
    """Return whether `source` is a Dask DataFrame, Series or Index."""
    return is_dask_collection(source) and has_type_attribute(source, "map_partitions")


def _get_column_name(source: Any, default: str) -> str:
    if isinstance(source, da.Array):  # `source.name` is a task name, not a column name.
        return default
    if _is_dask_frame(source) and source.ndim == 1:
        return get_container_name(source._meta, default)
    return get_container_name(source, default)


def _split_request(request: Request) -> tuple[_RequestTemplate, list[NamedColumn]]:
    """Return the template of `request`, and its columns in the order of `block_labels`."""
    # Each task uses one thread, because Dask runs several tasks at once.
    request = request._replace(workers=1, progress=False)
    return (
        _split_argument_request(request) if request.data is None else _split_table_request(request)
    )


def _split_argument_request(request: Request) -> tuple[_RequestTemplate, list[NamedColumn]]:
    columns, _ = align_named_series(get_argument_columns(request, _get_column_name), request.axis)
    block_labels = tuple((column.role, column.name) for column in columns)
    names = {**request.names, **{column.role: column.name for column in columns}}
    return _RequestTemplate(
        request._replace(columns={}, source=ARGUMENTS, names=names), block_labels
    ), columns


def _split_table_request(request: Request) -> tuple[_RequestTemplate, list[NamedColumn]]:
    data, specs = request.data, build_column_specs(request.columns)
    if _is_dask_frame(data):
        available_names = list(data.columns) if data.ndim == 2 else None
        if available_names is not None:  # The named index levels count as columns.
            available_names += [
                name
                for name in data._meta.index.names
                if name is not None and name not in available_names
            ]
    else:
        available_names = get_column_names(data)
    if available_names is None:
        raise TypeError(
            f"data must be a table with named columns, not a Dask {type(data).__name__}"
        )
    names = match_names(specs, available_names)
    roles = {name: role for role, spellings in reversed(specs) for name in spellings}
    # A Dask DataFrame is not split, so that its columns are selected in one task.
    columns = [
        NamedColumn(roles[name], str(name), data if _is_dask_frame(data) else data[name])
        for name in names
    ]
    return _RequestTemplate(
        request._replace(source=TableSource({})), tuple((roles[name], name) for name in names)
    ), columns


# These definitions arrange the columns in one grid of blocks.


class _Partitions(NamedTuple):
    """A grid of blocks with one row axis. Any other axes are series axes."""

    template: _RequestTemplate
    inputs: list[tuple[da.Array, Axes]]  # Each entry is an array and the grid axes that it spans.
    chunks: Chunks  # An unknown chunk size is NaN.
    axis: int
    # If `is_packed`, `inputs` has one array, each of whose blocks is a list of columns.
    is_packed: bool = False

    @property
    def series_axes(self) -> Axes:
        return tuple(axis for axis in range(len(self.chunks)) if axis != self.axis)

    @property
    def series_chunks(self) -> Chunks:
        return tuple(self.chunks[axis] for axis in self.series_axes)


def _make_task_name(step: str) -> str:
    """Return a unique task name. Dask's default names would hash the in-memory rows."""
    return f"slrfast-{step}-{uuid.uuid4().hex}"


def _make_object_array(graph: Mapping[Hashable, object], name: str, chunks: Chunks) -> da.Array:
    """Return a Dask array that only provides keys and a graph. Its blocks are arbitrary objects."""
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), object))


def _scatter_blocks(select: Callable[[Slices], object], chunks: Chunks) -> da.Array:
    """Return a Dask array whose blocks are `select(slices)`, for each block's slices.

    Unlike `da.from_array`, this accepts any object and does not copy it.
    """
    name = _make_task_name("local")
    keys = itertools.product([name], *(range(len(sizes)) for sizes in chunks))
    # `functools.partial` stops Dask from interpreting a tuple or list block as a task.
    tasks = (
        (functools.partial(_return_block, select(slices)),) for slices in slices_from_chunks(chunks)
    )
    return _make_object_array(dict(zip(keys, tasks, strict=True)), name, chunks)


def _return_block(block: object) -> object:
    return block


def _partition_request(request: Request) -> _Partitions:
    template, columns = _split_request(request)
    sources = [column.source for column in columns]
    if _is_dask_frame(request.data):
        _validate_shapes(columns[:1], [(0,)], request.axis)
        names = [name for _, name in template.block_labels]
        # Select in the frame's column order; otherwise Dask's optimizer fails after categorize().
        frame = request.data[[name for name in request.data.columns if name in names]]
        return _pair_frames(template, functools.partial(_select_columns, names), [frame])
    if all(map(_is_dask_frame, sources)) and request.axis in (
        0,
        -max(source.ndim for source in sources),
    ):
        _check_partition_counts(columns)
        return _pair_series(template, columns)
    return _Partitions(template, *_partition_arrays(columns, request.axis))


def _select_columns(names: Sequence[Hashable], frame: Any) -> list[object]:
    return [
        frame[name] if name in frame.columns else frame.index.get_level_values(name)
        for name in names
    ]


def _pack_columns(*columns: object) -> list[object]:
    return list(columns)


def _check_partition_counts(columns: Sequence[NamedColumn]) -> None:
    first_column = columns[0]
    for column in columns:
        if column.source.npartitions != first_column.source.npartitions:
            raise ValueError(
                f"{first_column.label} and {column.label} must have the same number of partitions; "
                f"got {first_column.source.npartitions} and {column.source.npartitions} "
                "partitions. Put them in one Dask DataFrame first"
            )


def _find_unordered_shuffles(collection: Any) -> frozenset[str]:
    """Return the task names of the shuffles in `collection` with nondeterministic row order."""
    if not is_dask_collection(collection) or "dask.dataframe" not in sys.modules:
        return frozenset()
    graph = collection.__dask_graph__()
    layers = [graph]
    # A DataFrame's tasks are always in a materialized layer of a HighLevelGraph.
    if has_type_attribute(graph, "get_all_dependencies"):
        layers = [layer for layer in graph.layers.values() if layer.is_materialized()]
    names = {key[0] if isinstance(key, tuple) else key for layer in layers for key in layer}
    return frozenset(name for name in map(str, names) if name.startswith(_UNORDERED_SHUFFLES))


def _make_shuffle_error(labels: Sequence[str]) -> ValueError:
    return ValueError(
        f"the rows of {' and '.join(dict.fromkeys(labels))} cannot be paired: after a shuffle, as "
        "in merge, set_index or sort_values, each column's row order varies; pass their DataFrame "
        "as data= and name the columns, or call .persist() on the DataFrame before selecting them"
    )


def _pack_if_index_unique(labels: Sequence[str], *columns: Any) -> list[object]:
    if not getattr(columns[0], "index", columns[0]).is_unique:
        raise _make_shuffle_error(labels)
    return list(columns)


def _pair_series(template: _RequestTemplate, columns: Sequence[NamedColumn]) -> _Partitions:
    """Pair the partitions of Dask Series.

    Separately shuffled Series can be paired only if their indexes are sorted and unique.
    """
    sources, labels = [column.source for column in columns], [column.label for column in columns]
    partitions = _pair_frames(template, _pack_columns, sources)
    shuffle_count = len(_find_unordered_shuffles(partitions.inputs[0][0]))
    if not shuffle_count or all(
        len(_find_unordered_shuffles(source.optimize())) >= shuffle_count for source in sources
    ):
        return partitions
    if not all(source.known_divisions for source in sources):
        raise _make_shuffle_error(labels)
    return _pair_frames(template, functools.partial(_pack_if_index_unique, labels), sources)


def _pair_frames(
    template: _RequestTemplate, pack_columns: Callable[..., list[object]], frames: list[Any]
) -> _Partitions:
    packed_frame = map_partitions(
        pack_columns,
        *frames,
        meta=(None, object),
        enforce_metadata=False,
        transform_divisions=False,
    )
    # Dask's tuning would concatenate Parquet partitions. That copies the rows, can misalign the
    # partitions of `frames`, and changes the partition indexes in error messages.
    with _config_lock, dask.config.set({_TUNING_OPTION: False}):
        packed_frame = packed_frame.optimize()
    keys = packed_frame.__dask_keys__()
    chunks = ((math.nan,) * len(keys),)
    blocks = _make_object_array(packed_frame.__dask_graph__(), keys[0][0], chunks)
    return _Partitions(template, [(blocks, (0,))], chunks, 0, is_packed=True)


def _to_sliceable(column: NamedColumn) -> Any:
    """Return `column` as a Dask array or a sliceable in-memory container."""
    source = column.source
    if _is_dask_frame(source):
        return source.to_dask_array()
    # A DataArray is a Dask collection if any coordinate is one, so use its data.
    if has_type_attribute(source, "dims"):
        source = getattr(source, "data", source)
    if isinstance(source, da.Array):
        return source
    if is_dask_collection(source):
        raise TypeError(
            f"{column.label} must be a Dask array or Series, not a Dask {type(source).__name__}"
        )
    if hasattr(source, "shape") and source.shape:
        return source
    if ROLES[column.role].is_key and isinstance(source, list | tuple | range):
        return source
    # This call raises if `source` is not a valid column.
    to_array_chunks(source, column.label, ROLES[column.role].is_key)
    if ROLES[column.role].is_key:
        return source if hasattr(source, "__len__") else [source]
    return to_numeric_column(source, column.label).convert_to_mask().map_arrays(np.atleast_1d)


def _get_shape(array: Any) -> Sizes:
    if isinstance(array, Column):
        return array.values.shape
    return tuple(array.shape) if hasattr(array, "shape") else (len(array),)


def _slice_array(array: Any, slices: Slices) -> Any:
    if isinstance(array, Column):
        return array.map_arrays(lambda values: values[slices])
    return getattr(array, "iloc", array)[slices if len(slices) > 1 else slices[0]]


def _validate_shapes(columns: Sequence[NamedColumn], shapes: Sequence[Sizes], axis: int) -> int:
    """Validate `shapes` as for in-memory arrays. Return the non-negative row axis."""
    known_shapes = [[0 if math.isnan(size) else size for size in shape] for shape in shapes]
    return align_axes(
        columns, [[Column(np.broadcast_to(0.0, shape))] for shape in known_shapes], axis
    )[1]


def _can_pair_by_block(arrays: Sequence[Any], axis: int, axes_by_array: Sequence[Axes]) -> bool:
    """Return whether only the row axis has unknown size, with equal block counts in all arrays."""
    block_counts = set()
    for array, array_axes in zip(arrays, axes_by_array, strict=True):
        unknown_axes = [
            grid_axis
            for grid_axis, size in zip(array_axes, _get_shape(array), strict=True)
            if math.isnan(size)
        ]
        if unknown_axes != [axis]:
            return False
        block_counts.add(array.numblocks[array_axes.index(axis)])
    return len(block_counts) == 1


def _partition_arrays(
    columns: Sequence[NamedColumn], axis: int
) -> tuple[list[tuple[da.Array, Axes]], Chunks, int]:
    indexed_columns = [column for column in columns if has_type_attribute(column.source, "iloc")]
    indexed_columns += [column for column in columns if _is_dask_frame(column.source)]
    if len({id(column.source) for column in indexed_columns}) > 1 and any(
        _is_dask_frame(column.source) for column in indexed_columns
    ):
        _reject_unchecked_indexes(indexed_columns, columns)
    arrays = [_to_sliceable(column) for column in columns]
    if len(set(map(_find_unordered_shuffles, arrays))) > 1:
        raise _make_shuffle_error([column.label for column in columns])
    n_axes = max(1, *(len(_get_shape(array)) for array in arrays))
    axis = _validate_shapes(columns[:1], [(0,) * n_axes], axis)
    arrays = [
        array.reshape(1) if isinstance(array, da.Array) and not array.ndim else array
        for array in arrays
    ]
    axes_by_array = [
        (axis,) if len(shape) == 1 else tuple(range(n_axes - len(shape), n_axes))
        for shape in map(_get_shape, arrays)
    ]
    if not _can_pair_by_block(arrays, axis, axes_by_array):
        arrays = [
            array.copy().compute_chunk_sizes() if np.isnan(_get_shape(array)).any() else array
            for array in arrays
        ]
    _validate_shapes(columns, [_get_shape(array) for array in arrays], axis)

    dask_arrays = [
        pair for pair in zip(arrays, axes_by_array, strict=True) if isinstance(pair[0], da.Array)
    ]
    sizes, unified_arrays = unify_chunks(*itertools.chain(*dask_arrays), warn=False)
    for array, array_axes in zip(arrays, axes_by_array, strict=True):
        for grid_axis, size in zip(array_axes, _get_shape(array), strict=True):
            # If no Dask array is longer than 1 along `grid_axis`, use this array's `size`.
            if sizes.get(grid_axis, (1,)) == (1,):
                sizes[grid_axis] = (size,)
    inputs, rechunked_arrays = [], iter(unified_arrays)
    for array, array_axes in zip(arrays, axes_by_array, strict=True):
        if isinstance(array, da.Array):
            inputs.append((next(rechunked_arrays), array_axes))
        else:
            axis_sizes = zip(array_axes, _get_shape(array), strict=True)
            chunks = tuple(
                (1,) if size == 1 and grid_axis != axis else sizes[grid_axis]
                for grid_axis, size in axis_sizes
            )
            inputs.append(
                (_scatter_blocks(functools.partial(_slice_array, array), chunks), array_axes)
            )
    return inputs, tuple(sizes[grid_axis] for grid_axis in range(n_axes)), axis


def _reject_unchecked_indexes(
    indexed_columns: Sequence[NamedColumn], columns: Sequence[NamedColumn]
) -> None:
    label_list = " and ".join(dict.fromkeys(column.label for column in indexed_columns))
    type_list = " and ".join(
        dict.fromkeys(
            f"{'Dask ' * is_dask_collection(column.source)}{type(column.source).__name__} "
            f"for {column.label}"
            for column in columns
        )
    )
    raise TypeError(
        f"the indexes of {label_list} cannot be compared unless every column is a Dask Series; got "
        f"{type_list}; put the columns in one Dask DataFrame, pass it as data= and name them"
    )


# These definitions build and compute the task graph of a reduction.


class _LeafTask(NamedTuple):
    """The task that reduces the blocks of one partition on a worker."""

    runner: LocalRunner
    # If `reducer` is None, each task receives its reducer as an input.
    reducer: Reducer[Any, Any] | None
    template: _RequestTemplate
    is_packed: bool

    def reduce_blocks(self, location: BlockLocation, *blocks: Any) -> object:
        reducer, columns = (self.reducer, blocks) if self.reducer else (blocks[0], blocks[1:])
        try:
            return self.runner(
                reducer, self.template.to_request(columns[0] if self.is_packed else columns)
            )
        except ValueError as error:
            raise ValueError(
                f"in {_describe_location(location)}, counting from its start: {error}"
            ) from None


def _describe_location(location: BlockLocation) -> str:
    if ranges := [f"{part.start}:{part.stop}" for part in location if isinstance(part, slice)]:
        return f"the Dask chunk [{', '.join(ranges)}]"
    return f"Dask partition {location[0] if len(location) == 1 else tuple(location)}"


def _reduce_partitions[Total, Result](
    runner: LocalRunner, reducer: Reducer[Total, Result], partitions: _Partitions
) -> da.Array:
    """Return one lazy result per block of series, in a grid with one block along the row axis."""
    inputs, chunks = partitions.inputs, partitions.chunks
    shared_reducer: Reducer[Total, Result] | None = reducer
    if reducer.shape is not None:  # Serialize each block's states once, not with every task.
        shape = tuple(map(sum, partitions.series_chunks))
        if shape and shape != reducer.shape:
            raise ValueError(
                f"the rows do not match the fit: the series shape must be {reducer.shape}; got "
                f"{shape}"
            )
        block_reducers = _scatter_blocks(
            reducer.select if shape else lambda _: reducer, partitions.series_chunks
        )
        inputs, shared_reducer = [(block_reducers, partitions.series_axes), *inputs], None
    block_counts = tuple(map(len, chunks))
    axes = tuple(range(len(chunks)))
    has_unknown_sizes = any(math.isnan(sizes[0]) for sizes in chunks)
    name = _make_task_name("reduce")
    # A blockwise layer fuses with the tasks that produce the blocks, so no block is transferred.
    layer = blockwise(
        _LeafTask(runner, shared_reducer, partitions.template, partitions.is_packed).reduce_blocks,
        name,
        axes,
        *(BlockIndex(block_counts) if has_unknown_sizes else ArraySliceDep(chunks), axes),
        *itertools.chain(*((array.name, span) for array, span in inputs)),
        numblocks={array.name: array.numblocks for array, _ in inputs},
    )
    graph = HighLevelGraph.from_collections(name, layer, [array for array, _ in inputs])
    leaves = _make_object_array(graph, name, chunks)
    if block_counts[partitions.axis] == 1:
        return leaves
    return _build_merge_tree(leaves, partitions, functools.partial(_merge_in_order, reducer.merge))


def _merge_in_order[Result](merge: Callable[[Sequence[Result]], Result], *parts: Result) -> Result:
    return merge(parts)


def _build_merge_tree(
    leaves: da.Array, partitions: _Partitions, merge: Callable[..., object]
) -> da.Array:
    axis, chunks = partitions.axis, partitions.series_chunks
    inner_name, root_name = _make_task_name("merge"), _make_task_name("total")
    tasks: dict[Hashable, object] = {}
    for block in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        row_blocks = range(leaves.numblocks[axis])
        level_keys: Sequence[Hashable] = [
            (leaves.name, *block[:axis], row_block, *block[axis:]) for row_block in row_blocks
        ]
        while len(level_keys) > _FAN_IN:
            groups = [
                level_keys[start : start + _FAN_IN] for start in range(0, len(level_keys), _FAN_IN)
            ]
            level_keys = [(inner_name, len(tasks) + offset) for offset in range(len(groups))]
            tasks.update(
                {key: (merge, *group) for key, group in zip(level_keys, groups, strict=True)}
            )
        tasks[(root_name, *block[:axis], 0, *block[axis:])] = (merge, *level_keys)
    chunks = (*chunks[:axis], (1,), *chunks[axis:])
    return _make_object_array(
        HighLevelGraph.from_collections(root_name, tasks, [leaves]), root_name, chunks
    )


def _compute_results(results: da.Array, workers: int | None, progress: bool) -> list[object]:
    """Compute the result of each block of series, in C order."""
    distributed = sys.modules.get("distributed")
    client = getattr(get_scheduler(collections=[results]), "__self__", None)
    options = {}
    with contextlib.ExitStack() as stack:
        if distributed is not None and isinstance(client, distributed.Client):
            if progress:
                results = results.persist()
                distributed.progress(results)
        else:
            options = {"num_workers": workers} if workers else {}
            if progress:
                stack.enter_context(ProgressBar(out=sys.stderr))
        keys = list(flatten(results.__dask_keys__()))
        return list(compute_as_if_collection(da.Array, results.dask, keys, **options))


def _assemble_blocks(chunks: Chunks, blocks: Sequence[Floats]) -> Floats:
    """Assemble `blocks`, each of shape (..., *block_series), into shape (..., *series)."""
    assembled_array = np.empty((*blocks[0].shape[: -len(chunks)], *map(sum, chunks)))
    for slices, block in zip(slices_from_chunks(chunks), blocks, strict=True):
        assembled_array[..., *slices] = block
    return assembled_array


# These functions compute lazy statistics from the reduced blocks.


def _fit_with_second_pass(
    intercept: bool, second_pass: SecondPassFunction, reducer: Reducer[Any, State], request: Request
) -> Line:
    return second_pass(Line(run_locally(reducer, request), intercept), request)


def _read_block(
    read_statistic: Callable[[Line], Array], intercept: bool, result: State | Line
) -> Array:
    return read_statistic(result if isinstance(result, Line) else Line(result, intercept))


def _rechunk_whole_series(request: Request) -> Request:
    """Rechunk the 1-D and full-rank Dask arrays to one block along the row axis."""
    columns = dict(request.columns)
    for role, array in columns.items():
        if isinstance(array, da.Array):
            row_axis = request.axis if array.ndim > 1 else 0
            if array.numblocks[row_axis] > 1:
                sizes = {axis: -1 if axis == row_axis else "auto" for axis in range(array.ndim)}
                columns[role] = array.rechunk(sizes)
    return request._replace(columns=columns)


def _map_results(
    results: da.Array, axis: int, function: Callable[[Any], Array], dtype: type
) -> da.Array:
    """Return a Dask array without the row axis, by applying `function` to each result.

    Small adjacent blocks along the last axis share a task, because the overhead of a task equals
    the cost of computing about 10,000 values.
    """
    name = _make_task_name("read")
    chunks = [sizes for index, sizes in enumerate(results.chunks) if index != axis]
    last_axis_sizes = chunks[-1] if chunks else (1,)
    max_block_size = math.prod(max(sizes, default=1) for sizes in chunks)
    blocks_per_task = min(_MAX_FUSED_BLOCKS, max(1, _TARGET_BLOCK_SIZE // max(max_block_size, 1)))
    block_ranges = [
        range(len(last_axis_sizes))[index : index + blocks_per_task]
        for index in range(0, len(last_axis_sizes), blocks_per_task)
    ]
    read_blocks = functools.partial(_read_blocks, function)
    tasks = {}
    for *leading_indexes, range_index in itertools.product(
        *(range(len(sizes)) for sizes in [*chunks[:-1], block_ranges])
    ):
        blocks = [(*leading_indexes, index)[: len(chunks)] for index in block_ranges[range_index]]
        keys = [(results.name, *block[:axis], 0, *block[axis:]) for block in blocks]
        tasks[(name, *leading_indexes, range_index)[: len(chunks) + 1]] = (read_blocks, *keys)
    if chunks:
        chunks[-1] = tuple(
            sum(last_axis_sizes[index] for index in block_range) for block_range in block_ranges
        )
    graph = HighLevelGraph.from_collections(name, tasks, [results])
    return da.Array(graph, name, tuple(chunks), meta=np.empty((0,) * len(chunks), dtype))


def _read_blocks(function: Callable[[Any], Array], *results: object) -> Array:
    blocks = [function(result) for result in results]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=-1)
