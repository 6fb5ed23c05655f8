"""Converters from NumPy data to each supported column, table and stream container.

Each converter takes masked arrays, whose mask marks the missing values, and skips the test if its
library is not installed.
"""

import sqlite3
from contextlib import closing, contextmanager, nullcontext
from decimal import Decimal

import numpy as np
from pytest import importorskip

from support.routes import split_rows


def to_unaligned(column):
    values = np.ndarray(column.shape, column.dtype, np.zeros(column.nbytes + 1, np.uint8), offset=1)
    values[:] = column.data
    return np.ma.array(values, mask=column.mask)


def to_record_field(column):
    records = np.zeros(len(column), [("flag", "u1"), ("value", column.dtype)])
    records["value"] = column.data
    return np.ma.array(records["value"], mask=column.mask)


def to_arrow(column):
    return importorskip("pyarrow").array(column.data, mask=np.ma.getmaskarray(column))


def to_arrow_chunks(column):
    array, n = to_arrow(column), len(column)
    return importorskip("pyarrow").chunked_array(
        [array[:3], array[:0], array[3 : n // 2], array[n // 2 :]]
    )


def to_pandas_nullable(column):
    pd = importorskip("pandas")
    return pd.Series(pd.array(column.data)).mask(np.ma.getmaskarray(column))


def to_pandas_arrow(column):
    pd = importorskip("pandas")
    return pd.Series(pd.arrays.ArrowExtensionArray(to_arrow_chunks(column)))


def to_polars(column):
    series = importorskip("polars").Series(column.data)
    return series.scatter(np.flatnonzero(column.mask), None) if column.mask.any() else series


def to_polars_chunks(column):
    array = to_polars(column)
    return importorskip("polars").concat([array[:5], array[5:]], rechunk=False)


def to_decimals(column):
    return [None if value is None else Decimal(value) for value in column.tolist()]


COLUMN_CONTAINERS = {
    "masked": lambda column: column,
    "list": lambda column: column.tolist(),
    "tuple": lambda column: tuple(column.tolist()),
    "objects": lambda column: np.array(column.tolist(), object),
    "decimals": to_decimals,
    "swapped bytes": lambda column: column.astype(column.dtype.newbyteorder()),
    "strided": lambda column: column.repeat(3)[::3],
    "reversed": lambda column: column[::-1].copy()[::-1],
    "unaligned": to_unaligned,
    "record field": to_record_field,
    "pandas nullable": to_pandas_nullable,
    "pandas array": lambda column: to_pandas_nullable(column).array,
    "pandas index": lambda column: importorskip("pandas").Index(to_pandas_nullable(column)),
    "pandas objects": lambda column: to_pandas_nullable(column).astype(object),
    "pandas arrow": to_pandas_arrow,
    "polars": to_polars,
    "polars chunks": to_polars_chunks,
    "arrow": to_arrow,
    "arrow slice": lambda column: to_arrow(np.ma.concatenate([column[:3], column]))[3:],
    "arrow chunks": to_arrow_chunks,
}


def make_table_converter(library, constructor, convert_column):
    def build_table(columns):
        converted_columns = {name: convert_column(column) for name, column in columns.items()}
        return getattr(importorskip(library), constructor)(converted_columns)

    return build_table


to_pandas_frame = make_table_converter("pandas", "DataFrame", to_pandas_nullable)
to_polars_frame = make_table_converter("polars", "DataFrame", to_polars)
to_arrow_table = make_table_converter("pyarrow", "table", to_arrow)


class ArrowStream:
    """An object that implements only the Arrow PyCapsule interface."""

    def __init__(self, reader):
        self.reader = reader

    def __arrow_c_stream__(self, requested_schema=None):
        return self.reader.__arrow_c_stream__(requested_schema)


def to_arrow_reader(columns):
    return to_arrow_table(columns).to_reader(max_chunksize=700)


@contextmanager
def open_duckdb_relation(columns):
    with importorskip("duckdb").connect() as connection:
        yield connection.from_arrow(to_arrow_table(columns))


@contextmanager
def open_duckdb_cursor(columns):
    with importorskip("duckdb").connect() as connection:
        connection.register("trial", to_arrow_table(columns))
        yield connection.execute("select * from trial")


@contextmanager
def open_sqlite_cursor(columns):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"create table trial ({', '.join(columns)})")
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        connection.executemany(f"insert into trial values ({', '.join('?' * len(columns))})", rows)
        yield connection.execute("select * from trial")


def to_context_manager(convert_table):
    return lambda columns: nullcontext(convert_table(columns))


# Each converter below returns a context manager that yields a value for `data=`.
TABLE_CONTAINERS = {
    "mapping": to_context_manager(dict),
    "pandas": to_context_manager(to_pandas_frame),
    "pandas arrow": to_context_manager(
        make_table_converter("pandas", "DataFrame", to_pandas_arrow)
    ),
    "polars": to_context_manager(to_polars_frame),
    "arrow table": to_context_manager(make_table_converter("pyarrow", "table", to_arrow_chunks)),
    "arrow batch": to_context_manager(lambda columns: to_arrow_table(columns).to_batches()[0]),
}
STREAM_CONTAINERS = {
    "list of mappings": to_context_manager(split_rows),
    "pandas frames": to_context_manager(lambda columns: map(to_pandas_frame, split_rows(columns))),
    "polars frames": to_context_manager(lambda columns: map(to_polars_frame, split_rows(columns))),
    "arrow tables": to_context_manager(lambda columns: map(to_arrow_table, split_rows(columns))),
    "lazy frame": to_context_manager(lambda columns: to_polars_frame(columns).lazy()),
    "arrow reader": to_context_manager(to_arrow_reader),
    "arrow capsule": to_context_manager(lambda columns: ArrowStream(to_arrow_reader(columns))),
    "duckdb relation": open_duckdb_relation,
    "duckdb cursor": open_duckdb_cursor,
    "sqlite cursor": open_sqlite_cursor,
}
