"""Streams of Polars frames: streaming queries, prefetching, batching and concatenating."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, groupby, islice

lazy import polars as pl

from slrfast._data.request import SourceTable
from slrfast._util import parallel
from slrfast._util.polars_guard import require_polars

BATCH_ROWS = 500_000
_SMALL_TABLE_CELLS = 100_000

SMALL_FILE_BYTES = 4 << 20
MAX_BATCH_LENGTH = 256


@contextmanager
def translate_errors(source_label: str) -> Iterator[None]:
    """Re-raise Polars' exceptions as a one-line ValueError that names the source."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        reason = reason if reason.isprintable() else repr(reason)
        raise ValueError(f"cannot read {source_label}: {reason}") from error


def collect_batches(
    query: pl.LazyFrame, source_label: str = "the LazyFrame"
) -> Iterator[pl.DataFrame]:
    """Run `query`, and yield its rows in order and in bounded memory."""
    require_polars()
    with translate_errors(source_label):
        yield from query.collect_batches(chunk_size=BATCH_ROWS, engine="streaming")


def read_ahead[Item, Result](
    read: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Like `map`, but prefetch the next few results on other threads."""
    items = iter(items)
    first_items = list(islice(items, 2))
    if len(first_items) < 2:
        yield from map(read, first_items)
    else:
        depth = min(pl.thread_pool_size(), parallel.MAX_PREFETCH)
        yield from parallel.map_with_prefetch(read, chain(first_items, items), depth)


def get_columns(frame: pl.DataFrame) -> dict[str, pl.Series]:
    """Return the columns by name. `frame[name]` takes time linear in the frame's width."""
    return dict(zip(frame.columns, frame.get_columns(), strict=True))


def build_table(
    values: Mapping[str, pl.Series], keys: Mapping[str, pl.Series], untyped: Iterable[str]
) -> SourceTable:
    """Build a SourceTable. A column may be in both `values` (parsed: 1) and `keys` (text: "01")."""
    return SourceTable({**keys, **values}, {**values, **keys}, True, frozenset(untyped))  # type: ignore[dict-item]


def concat_small_tables(tables: Iterable[SourceTable]) -> Iterator[SourceTable]:
    """Concatenate adjacent small tables that have the same schema."""
    batches = batch_adjacent(
        _drop_empty_tables(tables), _count_cells, _SMALL_TABLE_CELLS, _get_schema
    )
    return map(_concat_tables, batches)


def _drop_empty_tables(tables: Iterable[SourceTable]) -> Iterator[SourceTable]:
    """Yield the non-empty `tables`. If all are empty, yield the last table to keep its schema."""
    table, has_rows = None, False
    for table in tables:
        if _count_cells(table):
            has_rows = True
            yield table
    if table is not None and not has_rows:
        yield table


def _count_cells(table: SourceTable) -> int:
    return len(next(iter(table.columns.values()))) * max(len(table.columns), 2)


def _get_schema(table: SourceTable) -> object:
    if not all(isinstance(key, pl.Series) for key in table.keys.values()):
        # PyArrow dictionary keys have per-table levels, so a unique object prevents concatenation.
        return object()
    dtypes = ((name, table.columns[name].dtype, table.keys[name].dtype) for name in table.columns)
    return [table.untyped, *dtypes]


def _concat_tables(tables: list[SourceTable]) -> SourceTable:
    first = tables[0]
    if len(tables) == 1:
        return first
    columns = {
        name: pl.concat([table.columns[name] for table in tables], rechunk=True)
        for name in first.columns
    }
    keys = {
        name: pl.concat([table.keys[name] for table in tables], rechunk=True)
        for name in first.keys
        if any(table.keys[name] is not table.columns[name] for table in tables)
    }
    return SourceTable(columns, columns | keys, True, first.untyped)


def batch_adjacent[Item](
    items: Iterable[Item],
    get_size: Callable[[Item], int],
    max_size: int,
    get_key: Callable[[Item], object] = lambda _: None,
) -> Iterator[list[Item]]:
    """Split `items`, in order, into batches with equal keys and a total size of at most `max_size`.

    An item of `max_size` or more is a batch of its own, yielded before the next item is read.
    """
    for _, group in groupby(items, get_key):
        batch: list[Item] = []
        batch_size = 0
        for item in group:
            size = get_size(item)
            if batch and (size >= max_size or batch_size + size > max_size):
                yield batch
                batch, batch_size = [], 0
            batch.append(item)
            batch_size += size
            if batch_size >= max_size or len(batch) == MAX_BATCH_LENGTH:
                yield batch
                batch, batch_size = [], 0
        if batch:
            yield batch
