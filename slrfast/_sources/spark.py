"""Calls on Spark DataFrames, each of whose partitions is reduced on its executor.

The results are merged on the executors, in the partitions' order, in a tree of fixed shape. So the
result is bitwise identical for any executors or retry.
"""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

lazy import pyarrow
lazy from pyspark import TaskContext

from slrfast._columns.names import describe_column
from slrfast._data.request import ARGUMENTS, LocalRunner, Request, build_column_specs, match_names
from slrfast._engine.run import Reducer
from slrfast._sources.tables import ArrowSource, DistributedSource, TableSource

# Counting the partitions could run the query's shuffles twice, so the tree has a fixed height. The
# driver gets one result for every 1,024 partitions.
_FAN_IN, _TREE_HEIGHT = 32, 2
# A result is pickled and split into fragments, so that Spark's row batches stay under 2 GB.
_SCHEMA = "position long, byte_offset long, pickled binary"
_FRAGMENT_BYTES = 1 << 16


class SparkSource(DistributedSource):
    """A Spark DataFrame."""

    description, collect_call = "a Spark DataFrame", ".orderBy(...).toArrow()"

    def reduce_rows(self, run_locally: LocalRunner, reducer: Any, request: Request) -> Any:
        return _reduce_frame(run_locally, reducer, request)


def _reduce_frame[Total, Result](
    run_locally: LocalRunner, reducer: Reducer[Total, Result], request: Request
) -> Result:
    if request.progress:
        raise ValueError(
            "progress must be False for a Spark DataFrame, because Spark shows its own progress; "
            "got progress=True"
        )
    frame = request.data
    names = match_names(build_column_specs(request.columns), frame.columns)
    frame = frame.select(*("`" + name.replace("`", "``") + "`" for name in names))
    _reject_collated_keys(frame, names, request)
    # `template` is pickled, so it omits `frame`. `workers` defaults to 1, as a task has one core.
    template = request._replace(source=ARGUMENTS, workers=request.workers or 1)
    reduce_partition = functools.partial(_reduce_partition, run_locally, reducer, template, names)
    # mapInArrow would parse a dot in a column name as access to a struct field.
    results = frame.toDF(*(f"c{index}" for index in range(len(names)))).mapInArrow(
        reduce_partition, _SCHEMA
    )
    for _ in range(_TREE_HEIGHT):
        results = results.repartition((results["position"] / _FAN_IN).cast("long"))
        results = results.sortWithinPartitions("position", "byte_offset")
        results = results.mapInArrow(
            functools.partial(_merge_adjacent_results, reducer.merge), _SCHEMA
        )
    if not (fragments := sorted(results.collect())):
        empty_source = TableSource(frame.limit(0).toArrow())
        return cast(Result, run_locally(reducer, template._replace(source=empty_source)))
    result = _merge_results(reducer.merge, _deserialize_results(fragments))
    if isinstance(result, Exception):
        raise result
    return cast(Result, result)


def _reject_collated_keys(frame: Any, names: list[str], request: Request) -> None:
    """Raise TypeError for a key with a non-binary collation: slrfast compares keys as bytes."""
    key_names = {
        spec.spellings[0] for spec in build_column_specs(request.columns) if spec.role == "by"
    }
    for name, field in zip(names, frame.schema.fields, strict=True):
        collation = getattr(field.dataType, "collation", None)
        if name in key_names and collation not in (None, "UTF8_BINARY"):
            raise TypeError(
                f"{describe_column('by', name)} must have the collation UTF8_BINARY, not "
                f"{collation}; normalize the keys, as with lower() or rtrim(), and then apply "
                "collate(column, 'UTF8_BINARY')"
            )


def _reduce_partition(
    run_locally: LocalRunner,
    reducer: Reducer[Any, Any],
    template: Request,
    names: list[str],
    batches: Iterator[Any],
) -> Iterator[Any]:
    """Reduce the Arrow batches of one partition, on an executor."""
    batches = (batch.rename_columns(names) for batch in batches)
    if (first_batch := next(batches, None)) is None:
        return
    partition_index = TaskContext.get().partitionId()
    rows = pyarrow.RecordBatchReader.from_batches(
        first_batch.schema, itertools.chain([first_batch], batches)
    )
    # Input errors are returned as results: Spark would retry the task, then wrap the error.
    try:
        result = run_locally(reducer, template._replace(source=ArrowSource(rows)))
    except ValueError as error:
        result = ValueError(
            f"in Spark partition {partition_index}, counting from its start: {error}"
        )
    except TypeError as error:
        result = error
    for _ in batches:  # Spark reuses a worker only after it has read all of its input.
        pass
    yield from _serialize_result(partition_index, result)


def _merge_adjacent_results(
    merge: Callable[[list[Any]], Any], batches: Iterator[Any]
) -> Iterator[Any]:
    fragments = (tuple(row.values()) for batch in batches for row in batch.to_pylist())
    for partition_index, group in itertools.groupby(
        fragments, lambda fragment: fragment[0] // _FAN_IN
    ):
        yield from _serialize_result(
            partition_index, _merge_results(merge, _deserialize_results(group))
        )


def _merge_results(merge: Callable[[list[Any]], Any], results: Iterator[Any]) -> Any:
    """Merge `results` one at a time to bound memory, or return the first that is an exception."""
    total = next(results)
    for result in results:
        if isinstance(total, Exception) or isinstance(result, Exception):
            return total if isinstance(total, Exception) else result
        try:
            total = merge([total, result])
        except (TypeError, ValueError) as error:
            return error
    return total


def _serialize_result(partition_index: int, result: object) -> Iterator[Any]:
    pickled_result = pickle.dumps(result)
    for start in range(0, len(pickled_result), _FRAGMENT_BYTES):
        fragment = pickled_result[start : start + _FRAGMENT_BYTES]
        yield pyarrow.RecordBatch.from_pylist(
            [{"position": partition_index, "byte_offset": start, "pickled": fragment}]
        )


def _deserialize_results(fragments: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
    for _, group in itertools.groupby(fragments, lambda fragment: fragment[0]):
        yield pickle.loads(b"".join(fragment[2] for fragment in group))
