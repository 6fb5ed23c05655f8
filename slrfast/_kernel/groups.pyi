from collections.abc import Iterable
from typing import Any, final

from numpy.typing import NDArray

from slrfast._factorize import HashTable
from slrfast._kernel.input import Rows
from slrfast._kernel.work_queue import WorkQueue

type _Array = NDArray[Any]

@final
class ChunkedRows:
    def __init__(self, chunks: list[Rows]) -> None: ...

@final
class KeyColumns:
    text_tables: tuple[HashTable, ...]
    def __init__(self, columns: Iterable[Iterable[Any]], max_range: int) -> None: ...
    def encode(self, n_rows: int) -> _Array: ...

@final
class GroupedSpans:
    n_spans: int
    is_rejected: bool
    def __init__(
        self,
        chunks: ChunkedRows,
        keys: KeyColumns,
        start: int,
        stop: int,
        span_rows: int,
        max_codes: int,
    ) -> None: ...
    def reduce_spans(self, queue: WorkQueue) -> None: ...
    def collect_keys(self, column: int) -> tuple[_Array, _Array]: ...
    def merge_spans(self, group_indices: _Array, out: _Array, first: int, stop: int) -> None: ...

@final
class Buckets:
    n_slices: int
    n_buckets: int
    def __init__(
        self,
        chunks: ChunkedRows,
        start: int,
        codes: _Array,
        sizes: _Array,
        slice_rows: int,
        shift: int,
    ) -> None: ...
    def fill_slices(self, queue: WorkQueue) -> None: ...
    def count_buckets(self, queue: WorkQueue) -> None: ...
    def count_groups(self) -> int: ...
    def reduce_buckets(self, states: _Array, queue: WorkQueue) -> None: ...

# These classes have only C methods.
@final
class Buffer: ...

@final
class KeyEncoder:
    def __init__(self, columns: KeyColumns) -> None: ...

@final
class GroupSorter:
    def __init__(self, chunks: ChunkedRows) -> None: ...

@final
class SpanReducer:
    def __init__(self, chunks: ChunkedRows) -> None: ...

def choose_key_origin(array_chunk: Any, max_range: int) -> int: ...
def offset_keys(
    array_chunk: Any, origin: int, max_range: int, out: _Array
) -> tuple[int, int] | None: ...

__test__: dict[str, str]  # added by Cython
