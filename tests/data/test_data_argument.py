"""The `data=` argument: column selection, errors, and reading only the required columns."""

import datetime
import io
import warnings
import weakref

import numpy as np
import pytest
from support.cases import make_noisy_line
from support.containers import STREAM_CONTAINERS, TABLE_CONTAINERS
from support.oracle import assert_accurate, fit_exact
from support.routes import split_rows

import slrfast

X, Y, W = make_noisy_line(40)
DOSE_TABLE = {"dose": X, "response": Y, "precision": W, "remark": np.array(["fine"] * 40)}


@pytest.fixture(params=TABLE_CONTAINERS | STREAM_CONTAINERS)
def data(request):
    columns = {name: np.ma.array(column, mask=False) for name, column in DOSE_TABLE.items()}
    with (TABLE_CONTAINERS | STREAM_CONTAINERS)[request.param](columns) as container:
        yield container


def test_columns_are_selected_by_name_and_named_in_the_summary(data):
    fit = slrfast.fit("dose", "response", weights="precision", data=data)
    assert_accurate(fit, fit_exact(X, Y, W))
    assert (fit.x_name, fit.y_name) == ("dose", "response")
    assert "dose" in str(fit)
    assert "response" in str(fit)


def test_one_column_can_be_both_x_and_weights(data):
    assert_accurate(slrfast.fit("dose", "response", weights="dose", data=data), fit_exact(X, Y, X))


@pytest.mark.parametrize("argument", ["y", "by"])
def test_unknown_column_lists_the_columns(data, argument):
    with pytest.raises((KeyError, ValueError), match="responce") as exc_info:
        slrfast.fit(**{"x": "dose", "y": "response", argument: "responce"}, data=data)
    assert all(name in str(exc_info.value) for name in DOSE_TABLE)


def test_text_column_in_data_is_rejected(data):
    with pytest.raises(TypeError, match=r"remark|\by\b"):
        slrfast.fit("dose", "remark", data=data)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_series_names_become_variable_names(library):
    frame = pytest.importorskip(library).DataFrame(DOSE_TABLE)
    fit = slrfast.fit(frame["dose"], frame["response"])
    assert (fit.x_name, fit.y_name) == ("dose", "response")
    assert (slrfast.fit(X, Y).x_name, slrfast.fit(X, Y).y_name) == ("x", "y")


def test_pandas_columns_are_selected_by_integer_name():
    frame = pytest.importorskip("pandas").DataFrame(np.column_stack([Y, X]))
    assert_accurate(slrfast.fit(1, 0, data=frame), fit_exact(X, Y))


def test_csv_chunks_may_have_different_dtypes():
    pd = pytest.importorskip("pandas")
    text = io.StringIO("x,y\n1,1\n2,3\n3,\n4,\n5.5,4\n6,7.5\n")
    with pd.read_csv(text, chunksize=2) as reader:
        fit = slrfast.fit("x", "y", data=reader)
    assert_accurate(fit, fit_exact([1, 2, 5.5, 6], [1, 3, 4, 7.5]))
    assert fit.n_missing == 2


def test_chunk_with_an_all_null_column_is_accepted():
    pa = pytest.importorskip("pyarrow")
    tables = [pa.table({"x": [1, 2], "y": [None, None]}), pa.table({"x": X, "y": Y})]
    assert_accurate(slrfast.fit("x", "y", data=tables), fit_exact(X, Y))


def test_lazy_frame_computes_only_required_columns():
    pl = pytest.importorskip("polars")
    query = pl.LazyFrame(DOSE_TABLE).with_columns(pl.col("remark").cast(pl.Int64))
    assert_accurate(slrfast.fit("dose", "response", data=query), fit_exact(X, Y))


def test_only_required_columns_of_a_mapping_are_accessed():
    accessed_names = set()

    class RecordingDict(dict):
        def __getitem__(self, name):
            accessed_names.add(name)
            return super().__getitem__(name)

    slrfast.fit("dose", "response", data=RecordingDict(DOSE_TABLE))
    assert accessed_names == {"dose", "response"}


def test_empty_stream_adds_nothing():
    assert slrfast.Moments().update(X, Y).update("x", "y", data=iter([])).n == 40
    with pytest.raises(ValueError, match="rows"):
        slrfast.fit("x", "y", data=iter([]))


@pytest.mark.parametrize("data", [3, [1, 2, 3], object()], ids=["number", "numbers", "object"])
def test_non_table_data_is_rejected(data):
    with pytest.raises(TypeError, match="data"):
        slrfast.fit("x", "y", data=data)


def test_column_names_without_data_are_rejected():
    with pytest.raises(TypeError, match=r"\bx\b"):
        slrfast.fit("dose", "response")


@pytest.mark.parametrize("progress", [False, True])
def test_progress_bar_shows_only_on_request(progress, capsys):
    pytest.importorskip("tqdm")
    fit = slrfast.fit("dose", "response", data=iter(split_rows(DOSE_TABLE)), progress=progress)
    assert_accurate(fit, fit_exact(X, Y))
    captured = capsys.readouterr()
    assert (captured.out, bool(captured.err)) == ("", progress)


@pytest.mark.parametrize("start", [0, 11])
@pytest.mark.parametrize("is_dictionary_encoded", [False, True])
def test_struct_stream_respects_offset_and_nulls(start, is_dictionary_encoded):
    pa = pytest.importorskip("pyarrow")
    row_index = np.arange(40)
    keys = pa.array(["a"] * 40)
    columns = [
        pa.array(X),
        pa.array(Y, mask=row_index == 13),
        keys.dictionary_encode() if is_dictionary_encoded else keys,
    ]
    structs = pa.StructArray.from_arrays(columns, ["x", "y", "key"], mask=pa.array(row_index == 17))
    fits = slrfast.fit("x", "y", by="key", data=pa.chunked_array([structs[start:30]]))
    valid_rows = np.setdiff1d(row_index[start:30], [13, 17])
    assert_accurate(fits.group("a"), fit_exact(X[valid_rows], Y[valid_rows]))
    assert (fits.groups["key"].tolist(), fits.n_missing.tolist()) == (["a", None], [1, 1])


@pytest.mark.parametrize(
    ("unused_column_count", "batch_count", "max_live_count"), [(10, 50, 3), (0, 6000, 4200)]
)
def test_wide_or_small_stream_batches_are_released(
    unused_column_count, batch_count, max_live_count
):
    pa = pytest.importorskip("pyarrow")
    names = ["x", "y", *map(str, range(unused_column_count))]
    live_arrays = weakref.WeakValueDictionary()

    def generate_batches():
        for batch_index in range(batch_count):
            assert len(live_arrays) <= max_live_count
            live_arrays[batch_index] = values = np.arange(3.0)
            yield pa.record_batch([pa.array(values)] * len(names), names=names)

    schema = pa.schema([(name, pa.float64()) for name in names])
    stream = pa.RecordBatchReader.from_batches(schema, generate_batches())
    assert slrfast.fit("x", "y", data=stream).n == 3 * batch_count


def test_open_file_is_not_treated_as_iterable_of_paths():
    with pytest.raises(TypeError, match="open file"):
        slrfast.fit("x", "y", data=io.StringIO("x,y\n1,2\n"))


def test_grouped_frame_is_rejected():
    grouped_frame = pytest.importorskip("pandas").DataFrame(DOSE_TABLE).groupby("remark")
    with pytest.raises(TypeError, match="data must"):
        slrfast.fit("dose", "response", data=grouped_frame)


def test_expression_is_rejected_as_column_name():
    pl = pytest.importorskip("polars")
    with pytest.raises(TypeError, match="x must name a column"):
        slrfast.fit(pl.col("dose"), "response", data=pl.DataFrame(DOSE_TABLE))


@pytest.mark.parametrize("sql_type", ["date", "timestamp", "timestamptz"])
@pytest.mark.parametrize("value", ["infinity", "-infinity"])
@pytest.mark.parametrize("method", ["sql", "execute"])
def test_infinite_sql_time_is_rejected(sql_type, value, method):
    rows = f"('2024-01-01', 1), (null, 2), ('2024-01-03', 3), ('{value}', 4)"
    query = f"select t::{sql_type} as t, y from (values {rows}) as given(t, y)"
    with pytest.importorskip("duckdb").connect() as connection:
        run_query = getattr(connection, method)
        with pytest.raises(ValueError, match=r"'t'\) is infinite at position 3"):
            slrfast.fit("t", "y", data=run_query(query))
        assert slrfast.fit("t", "y", data=run_query(f"{query} where y < 4")).slope == 1


@pytest.mark.parametrize("sql_type", ["date", "timestamp", "timestamp_ns"])
@pytest.mark.parametrize("value", ["infinity", "-infinity"])
def test_infinite_time_is_rejected_in_every_arrow_source(sql_type, value, tmp_path):
    duckdb, pa, pl = map(pytest.importorskip, ["duckdb", "pyarrow", "polars"])
    time_expression = (
        f"if(i = 5000, '{value}'::{sql_type}, (date '2024-01-01' + i::int)::{sql_type})"
    )
    relation = duckdb.sql(
        f"select {time_expression} as t, 2 * i as y, i % 2 as k from range(6000) as r(i)"
    )
    relation.write_parquet(path := str(tmp_path / "times.parquet"))
    table = pa.table(relation)
    for data in (path, table, pl.read_parquet(path), table.to_reader(100)):
        with pytest.raises(
            ValueError, match=r"'t'(\) is infinite at position 5000|: a time(stamp)? is inf)"
        ):
            slrfast.fit("t", "y", data=data)
    fit = slrfast.fit("t", "y", data=table[:5000])
    assert fit.slope == pytest.approx(2, rel=1e-14)
    week = datetime.timedelta(7)
    for call in (
        lambda: slrfast.fit("t", "y", by="k", data=table),
        lambda: slrfast.fit(table["t"].dictionary_encode(), table["y"]),
        lambda: slrfast.rolling("t", "y", 5, data=table),
        lambda: slrfast.rolling("y", "y", week, times="t", data=table[:5001]),
        lambda: fit.predict(table["t"]),
        lambda: fit.predict(pa.chunked_array(table["t"].chunks * 2)),
        lambda: fit.prediction_interval(table["t"]),
        lambda: fit.residuals(table["t"], table["y"]),
    ):
        with pytest.raises(ValueError, match="infinite"):
            call()
    with pytest.raises(ValueError, match=r"(infinite|but do) at position 5000"):
        slrfast.rolling("t", "y", week, data=table[:5001])


def test_unsigned_128_bit_integer_is_never_read_as_negative():
    duckdb, pa = map(pytest.importorskip, ["duckdb", "pyarrow"])

    def build_query(last_value):
        return (
            f"select x::uhugeint as x, y from (values ('0', 0), ('{last_value}', 1)) as given(x, y)"
        )

    assert slrfast.fit("x", "y", data=duckdb.sql(build_query(2**126))).slope == 2.0**-126
    with duckdb.connect() as connection:
        for data in (
            pa.table(duckdb.sql(build_query(2**127))),
            duckdb.sql(build_query(2**128 - 1)),
            connection.execute(build_query(2**128 - 1)),
        ):
            with pytest.raises(ValueError, match=r"UHUGEINT.*DOUBLE"):
                slrfast.fit("x", "y", data=data)


def test_ibis_table_is_read_as_one_query():
    ibis = pytest.importorskip("ibis")
    x = np.random.default_rng(0).random(200_000)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Ibis calls deprecated DuckDB APIs.
        table = ibis.memtable({"x": x, "y": 2 * x, "z": -x}).distinct()
        fit = slrfast.fit("x", "y", data=table)
    assert (fit.slope, fit.n) == (2, len(x))
    with pytest.raises(TypeError, match=r"x .* is a query .* data="):
        slrfast.fit(table.x, table.y)


def test_separate_relation_columns_are_rejected():
    relation = pytest.importorskip("duckdb").sql("select i as x, 2 * i as y from range(9) as r(i)")
    with pytest.raises(TypeError, match=r"x .* is a query .* data="):
        slrfast.fit(relation["x"], relation["y"])


def test_unknown_table_type_is_not_read_by_column():
    pa = pytest.importorskip("pyarrow")

    class UnorderedTable:
        schema = columns = ("x", "y")

        def keys(self):
            return self.columns

        def __getitem__(self, name):
            return {"x": X, "y": Y[::-1]}[name]

    class StreamingTable(UnorderedTable):
        def __arrow_c_stream__(self, requested_schema=None):
            return pa.table({"x": X, "y": Y}).__arrow_c_stream__()

    assert_accurate(slrfast.fit("x", "y", data=StreamingTable()), fit_exact(X, Y))
    with pytest.raises(TypeError, match=r"Unordered.*in a dict"):
        slrfast.fit("x", "y", data=UnorderedTable())


def test_datafusion_frame_is_accepted():
    frame = pytest.importorskip("datafusion").SessionContext().from_pydict({"x": X, "y": Y})
    assert_accurate(slrfast.fit("x", "y", data=frame), fit_exact(X, Y))


def test_sqlalchemy_result_is_accepted():
    sql = pytest.importorskip("sqlalchemy")
    query = sql.text("select 1 as x, 3 as y union all select 2, 5 union all select 4, 9")
    engine = sql.create_engine("sqlite://")
    with engine.connect() as connection:
        for result in (connection.execute(query), connection.execute(query).mappings()):
            fit = slrfast.fit("x", "y", data=result)
            assert (fit.slope, fit.n) == (2, 3)
        with pytest.raises(TypeError, match="named columns"):
            slrfast.fit("x", "y", data=connection.execute(query).scalars())
    engine.dispose()


def test_sparse_matrix_and_grouper_errors_name_the_type():
    pd, sparse = map(pytest.importorskip, ["pandas", "scipy.sparse"])
    matrix, grouper = sparse.csr_matrix(Y[:, None]), pd.Grouper(key="remark")
    with pytest.raises(TypeError, match=r"y .* is a sparse matrix.*todense"):
        slrfast.fit(X, matrix)
    assert_accurate(slrfast.fit(X, matrix.todense())[0], fit_exact(X, Y))
    with pytest.raises(TypeError, match=r"data .* is a sparse matrix"):
        slrfast.fit(0, 0, data=matrix)
    with pytest.raises(TypeError, match=r"by .* is a pandas Grouper"):
        slrfast.fit(X, Y, by=grouper)
    with pytest.raises(TypeError, match=r"by .* is a pandas Grouper"):
        slrfast.fit("dose", "response", by=grouper, data=pd.DataFrame(DOSE_TABLE))
    with pytest.raises(TypeError, match="by must be an array or a list, not function"):
        slrfast.fit(X, Y, by=lambda row: row % 2)
