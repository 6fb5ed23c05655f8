"""Calls of `slrfast.fit` on the same rows in each supported container and dtype."""

from collections.abc import Callable

import numpy as np

from bench.jobs import Job, prepare_fit
from bench.peers.engines import create_duckdb_table, to_polars_frame
from bench.timing import Call


def to_nanoseconds(days: np.ndarray) -> np.ndarray:
    """Convert `days` to int64 timestamps above 2⁵³, which float64 cannot represent exactly."""
    return (days * 86_400e9).astype(np.int64) + 1_700_000_000 * 10**9


def prepare_pandas_fit(job: Job, dtype: str = "float64") -> Call:
    import pandas as pd

    return prepare_fit("x", "y", data=pd.DataFrame(job.get_columns(), dtype=dtype, copy=False))


def prepare_arrow_fit(job: Job, chunk_rows: int | None = None) -> Call:
    import pyarrow as pa

    batches = pa.table(job.get_columns()).to_batches(chunk_rows)
    return prepare_fit("x", "y", data=pa.Table.from_batches(batches))


def prepare_duckdb_fit(job: Job) -> Call:
    connection = create_duckdb_table(job)
    return lambda: prepare_fit("x", "y", data=connection.table("job"))()


def prepare_masked_fit(job: Job) -> Call:
    return prepare_fit(job.x, np.ma.masked_invalid(job.y))


COMMON_CONTAINERS: dict[str, Callable[[Job], Call]] = {
    "float32": lambda job: prepare_fit(job.x.astype("f4"), job.y.astype("f4")),
    "int64": lambda job: prepare_fit(to_nanoseconds(job.x), to_nanoseconds(job.y)),
    "datetime64": lambda job: prepare_fit(to_nanoseconds(job.x).view("M8[ns]"), job.y),
    "columns of an (n, 2) array": lambda job: prepare_fit(*np.column_stack([job.x, job.y]).T),
    "a pandas DataFrame": prepare_pandas_fit,
    "a Polars DataFrame": lambda job: prepare_fit("x", "y", data=to_polars_frame(job)),
    "an Arrow table": prepare_arrow_fit,
}

OTHER_CONTAINERS: dict[str, Callable[[Job], Call]] = {
    "big-endian arrays": lambda job: prepare_fit(job.x.astype(">f8"), job.y.astype(">f8")),
    "a masked array": prepare_masked_fit,
    "nullable pandas columns": lambda job: prepare_pandas_fit(job, "Float64"),
    "a Polars LazyFrame": lambda job: prepare_fit("x", "y", data=to_polars_frame(job).lazy()),
    "an Arrow table in chunks of 1,000": lambda job: prepare_arrow_fit(job, 1000),
    "a DuckDB relation": prepare_duckdb_fit,
}
