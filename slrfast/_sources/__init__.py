"""Building a call's `Request`, and resolving its `data` to a `Source`.

`tables` reads tables in memory, Arrow streams and database cursors. `files` reads paths, scans,
LazyFrames and iterables of those. `dask` and `spark` reduce partitions on their workers.
"""

import io
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from slrfast._columns.names import ROLES, UNNAMED
from slrfast._data.arrow import get_column_viewer
from slrfast._data.convert import (
    is_dask_collection,
    reject_remote_data,
    reject_unsupported_container,
)
from slrfast._data.request import ARGUMENTS, Request, Source, build_column_specs, check_nan_policy
from slrfast._sources.tables import (
    ARROW_READERS,
    ArrowSource,
    CursorSource,
    MappingSource,
    TableSource,
    get_column_names,
)

# Importing polars_guard registers its fork hook, which must precede any fork.
from slrfast._util import polars_guard as polars_guard
from slrfast._util.parallel import check_workers
from slrfast._util.time_units import check_time_unit
from slrfast._util.types import has_type_attribute
lazy from slrfast._sources.dask import DaskSource
lazy from slrfast._sources.files import FileSource, IterableSource, LazyFrameSource, Scan
lazy from slrfast._sources.files.cache import CachedFileSource
lazy from slrfast._sources.spark import SparkSource

_LOCAL_COLUMN_TYPES = frozenset({np.ndarray, list, float, int, np.float64})
_NO_Y = sentinel("_NO_Y")


def make_request(
    x: Any,
    y: Any,
    data: Any = None,
    axis: int = 0,
    nan_policy: str = "omit",
    workers: int | None = None,
    progress: bool = False,
    time_unit: str = "D",
    **other_roles: Any,
) -> Request:
    """Validate the options and resolve the source. A role in `other_roles` may be None."""
    if nan_policy != "omit":
        check_nan_policy(nan_policy)
    if workers is not None:
        check_workers(workers)
    if time_unit != "D":
        check_time_unit(time_unit)
    columns = {"x": x} if y is _NO_Y else {"x": x, "y": y}
    for role, column in other_roles.items():
        if column is not None:
            columns[role] = column
    if len(columns) > 2 + (y is not _NO_Y):
        if "weights" in columns and "frequencies" in columns:
            raise ValueError(
                "weights and frequencies cannot be given together; got both. Omit one of them"
            )
        columns = {role: columns[role] for role in ROLES if role in columns}
    # This condition is inlined, because a function call would slow single-row updates.
    is_local = data is None and (
        "dask" not in sys.modules or (type(x) is type(y) is np.ndarray and len(columns) == 2)
    )
    source = ARGUMENTS if is_local else resolve_source(data, columns)
    fields = columns, source, axis, nan_policy, workers, progress, time_unit, UNNAMED
    return tuple.__new__(Request, fields)  # `tuple.__new__` is twice as fast as `Request()`.


def make_request_from_roles(columns: Mapping[str, Any], *options: Any) -> Request:
    """Call `make_request` with `columns`, which are keyed by role and need not include y."""
    other_roles = {role: column for role, column in columns.items() if role not in ("x", "y")}
    return make_request(columns["x"], columns.get("y", _NO_Y), *options, **other_roles)


def replace_columns(request: Request, columns: dict[str, Any]) -> Request:
    """Return `request` with new `columns`, and with its source resolved again for them."""
    return request._replace(columns=columns, source=resolve_source(request.data, columns))


def resolve_source(data: Any, columns: dict[str, Any] | None = None) -> Source:
    """Return the `Source` for `data`. `columns`, by role, may hold or name Dask collections."""
    # Only a dict is inspected: other mappings, such as an .npz file, may read on each access.
    may_use_dask = "dask" in sys.modules and (data is None or isinstance(data, dict))
    if may_use_dask and columns and _has_dask_column(data, columns):
        return DaskSource(data)
    if data is None and columns is not None:
        return ARGUMENTS
    if get_column_viewer(type(data)):  # type: ignore[arg-type]
        return TableSource(data)
    if isinstance(data, Source):
        return data
    if has_type_attribute(data, "mapInArrow"):
        return SparkSource(data)
    if is_dask_collection(data):
        return DaskSource(data)
    reject_remote_data(data, "data")
    if has_type_attribute(data, "collect_batches"):
        return LazyFrameSource(data)
    if get_column_names(data) is not None:
        return MappingSource(data)
    if any(has_type_attribute(data, reader) for reader in ARROW_READERS):
        return ArrowSource(data)
    if has_type_attribute(data, "fetchmany"):
        return CursorSource(data)
    if is_file_input(data):
        return FileSource(data)
    if isinstance(data, io.IOBase):  # Iterating over a file would treat its lines as paths.
        raise TypeError(
            f"data must be a path or a table; got an open file, {type(data).__name__}. Pass its "
            "path, or a table read from it"
        )
    reject_unsupported_container(data, "data")
    if has_type_attribute(data, "keys") and has_type_attribute(data, "__getitem__"):
        raise TypeError(
            f"data must be a stream or a table in memory, not {type(data).__name__}; "
            "if its columns have a consistent row order, pass them in a dict"
        )
    if isinstance(data, Iterable) and not isinstance(data, np.ndarray | bytes):
        return IterableSource(data, _resolve_item)
    raise TypeError(
        "data must be a table, a stream, an iterable of tables or a path, "
        f"not {type(data).__name__}"
    )


def make_cached_source(data: Any, cache: Any) -> CachedFileSource:
    """Return a source that caches the state of each file in `data`, for a single reduction."""
    if isinstance(data, list | tuple) and any(isinstance(item, Scan) for item in data):
        raise TypeError(
            "with cache, data must be one scan; got a list that contains a scan. Pass "
            "slrfast.scan(paths), or fit each scan separately and merge the results"
        )
    if not is_file_input(data):
        raise TypeError(
            "cache applies only to files: data must be a path, a list of paths or the result of "
            f"slrfast.scan(paths); got {type(data).__name__}"
        )
    return CachedFileSource(data, cache)


def _resolve_item(item: Any) -> Source:
    """Return the `Source` for an item of an iterable, which is always read in this process."""
    if isinstance(item, list | tuple) and not is_file_input(item):
        raise TypeError(f"data must yield tables with named columns, not {type(item).__name__}")
    if (source := resolve_source(item)).is_distributed:
        # This must precede `require_order`, whose advice does not apply to an item.
        reject_remote_data(item, "data")
    return source


def is_file_input(data: Any) -> bool:
    """Return whether `data` is a path, a sequence of paths or a `Scan`."""
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike | Scan)


def _has_dask_column(data: dict[Any, Any] | None, columns: dict[str, Any]) -> bool:
    # Columns of _LOCAL_COLUMN_TYPES skip the slower inspection below.
    for column in columns.values():
        if data is not None:
            column = data.get(column) if type(column) is str else None
        if type(column) not in _LOCAL_COLUMN_TYPES:
            break
    else:
        return False
    if data is not None:
        candidates = [
            data.get(name) for spec in build_column_specs(columns) for name in spec.spellings
        ]
    else:
        by = columns.get("by")
        candidates = [*columns.values(), *(by.values() if isinstance(by, Mapping) else ())]
    return any(map(is_dask_collection, candidates))
