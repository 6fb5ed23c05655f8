"""Query engines as peers: Polars, DuckDB and ClickHouse, on their own tables or on a file."""

import itertools
import weakref
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from bench.jobs import Job
from bench.peers.formulas import append_p_value, compute_products, from_centered, from_sums
from bench.timing import Call


def to_polars_frame(job: Job) -> Any:
    """Return the columns of `job` as a DataFrame, with nulls for missing values."""
    import polars as pl

    return pl.DataFrame(job.get_columns(), nan_to_null=job.has_missing)


def to_lazy_frame(job: Job) -> Any:
    import polars as pl

    if job.path is None:
        frame = to_polars_frame(job).lazy()
        return frame.drop_nulls() if job.has_missing else frame
    scan_unquoted_csv = partial(
        pl.scan_csv, quote_char=None
    )  # The generated files contain no quotes.
    scanners = {".csv": scan_unquoted_csv, ".parquet": pl.scan_parquet, ".arrow": pl.scan_ipc}
    return scanners[job.path.suffix](job.path)


def build_polars_terms(job: Job) -> dict[str, Any]:
    import polars as pl

    return compute_products(pl.col("x"), pl.col("y"), None if job.weights is None else pl.col("w"))


def select_statistics(query: Any, statistics: Iterable[Any]) -> Any:
    """Add the final statistics to `query`, so that Polars computes them in parallel."""
    return query.select(**dict(zip(("slope", "intercept", "stderr"), statistics, strict=True)))


def select_statistics_from_sums(query: Any, terms: Iterable[str]) -> Any:
    import polars as pl

    sums = {name: pl.col(name) for name in terms}
    return select_statistics(query, from_sums(pl.col("n").cast(pl.Float64), sums))


def prepare_polars_cov(job: Job) -> Call:
    """Return a call of eager cov, var and mean, Polars' fastest form for one in-memory fit."""
    import polars as pl

    if job.weights is not None:
        return prepare_polars_sums(job)
    frame, x, y = to_polars_frame(job), pl.col("x"), pl.col("y")
    aggregates = [pl.len(), x.mean(), y.mean(), x.var(), pl.cov(x, y), y.var()]
    aggregates = [expression.alias(str(index)) for index, expression in enumerate(aggregates)]

    def run_fit() -> tuple:
        rows = frame.drop_nulls() if job.has_missing else frame
        return append_p_value(job, from_centered(*rows.select(aggregates).row(0)))

    return run_fit


def prepare_polars_sums(job: Job) -> Call:
    """Return a streaming query of raw sums, up to twice as fast as cov for groups and files."""
    import polars as pl

    terms = build_polars_terms(job)
    sums = {"n": pl.len()} | {name: term.sum() for name, term in terms.items()}
    source = to_lazy_frame(job)
    query = (
        source.select(**sums) if job.keys is None else source.group_by(job.key_names).agg(**sums)
    )
    query = select_statistics_from_sums(query, terms)
    return lambda: query.collect(engine="streaming").get_columns()


def create_duckdb_table(job: Job) -> Any:
    """Return a connection whose table `job` holds the rows in DuckDB's own storage."""
    import duckdb

    connection = duckdb.connect()
    connection.execute("set enable_progress_bar = false")
    if job.path is None:
        connection.from_arrow(to_polars_frame(job).to_arrow()).create("job")
    return connection


def prepare_duckdb_regr(job: Job) -> Call:
    """Return a query of centred sums, which is faster than regr_slope and regr_intercept."""
    connection = create_duckdb_table(job)
    names = ("count", "avgx", "avgy", "sxx", "sxy", "syy")
    query = "select " + ", ".join(f"regr_{name}(y, x)::double" for name in names)
    if job.path is None:
        query, parameters = f"{query} from job", []
    else:
        query, parameters = f"{query} from read_{job.path.suffix[1:]}(?)", [str(job.path)]
    if job.keys is not None:
        query += " group by " + ", ".join(job.key_names)

    def run_fit() -> tuple:
        result = connection.execute(query, parameters)
        sums = result.fetchone() if job.keys is None else result.fetchnumpy().values()
        return append_p_value(job, from_centered(*sums))

    return run_fit


_table_numbers = itertools.count()


@cache
def get_clickhouse_session() -> Any:
    from chdb.session import Session

    return Session()


def create_clickhouse_table(job: Job) -> str:
    """Create a Memory table of the rows, with non-nullable columns, and return its name."""
    import polars as pl

    frame, name = to_polars_frame(job), f"job_{next(_table_numbers)}"
    types = {pl.Float64: "Float64", pl.Int64: "Int64", pl.String: "String"}
    columns = ", ".join(f"{column} {types[dtype]}" for column, dtype in frame.schema.items())
    get_clickhouse_session().query(f"create table {name} ({columns}) engine = Memory")
    job_rows = frame.to_arrow()  # noqa: F841  # The query refers to this variable by name.
    get_clickhouse_session().query(f"insert into {name} select * from Python(job_rows)")
    return name


def prepare_clickhouse_regression(job: Job) -> Call:
    """Return a simpleLinearRegression query that derives the stderr from two variances."""
    session = get_clickhouse_session()
    if job.path is None:
        source = create_clickhouse_table(job)
    else:
        source = "file('{}')".format(str(job.path).replace("\\", "\\\\").replace("'", "\\'"))
    query = (
        "with simpleLinearRegression(x, y) as line select line.1 as slope, line.2 as intercept,"
        " sqrt(abs(varSamp(y) / varSamp(x) - slope * slope) / (count() - 2)) as stderr"
        f" from {source}"
    )
    if job.keys is not None:
        query += " group by " + ", ".join(job.key_names)
    query += " settings schema_inference_make_columns_nullable = 0"

    def run_fit() -> tuple:
        columns = [column.to_numpy() for column in session.query(query, "ArrowTable").columns]
        return tuple(column[0] if job.keys is None else column for column in columns)

    if job.path is None:
        weakref.finalize(run_fit, session.query, f"drop table {source}").atexit = False
    return run_fit
