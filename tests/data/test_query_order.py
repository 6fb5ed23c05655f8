"""Calls that depend on row order reject queries whose order is undefined."""

import duckdb
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import slrfast

ROWS = pl.DataFrame({"k": range(40), "x": np.sin(np.arange(40)), "y": np.cos(np.arange(40) / 3)})
LAZY_FRAME, KEYS = ROWS.lazy(), ROWS.lazy().select("k")
JOINED_QUERY = LAZY_FRAME.join(KEYS, on="k")
FIT = slrfast.fit("x", "y", data=ROWS)
ORDER_DEPENDENT_CALLS = {
    "rolling": lambda data: slrfast.rolling("x", "y", 5, data=data).slope,
    "ewm": lambda data: slrfast.ewm("x", "y", 5, data=data).slope,
    "halflife": lambda data: slrfast.Moments(halflife=5).update("x", "y", data=data).mean_x,
    "HAC": lambda data: FIT.robust(data=data, kind="HAC").slope_stderr,
    "Newey-West": lambda data: FIT.robust(data=data, kind="HAC", lags=2).slope_stderr,
    "residuals": lambda data: FIT.residuals(data=data),
    "influence": lambda data: FIT.influence(data=data).leverage,
    "diagnose": lambda data: FIT.diagnose(data=data).durbin_watson,
    "predict": lambda data: FIT.predict(data=data),
}


@pytest.mark.parametrize("call", ORDER_DEPENDENT_CALLS.values(), ids=ORDER_DEPENDENT_CALLS)
def test_unordered_plan_is_rejected_until_sorted(call):
    for data in (JOINED_QUERY, [JOINED_QUERY], iter([JOINED_QUERY])):
        with pytest.raises(ValueError, match=r"after its join.*\.sort\(.*\.collect\(\)"):
            call(data)
    assert_allclose(call(JOINED_QUERY.sort("k")), call(ROWS), rtol=1e-10)


def test_order_independent_calls_accept_an_unordered_plan():
    assert slrfast.fit("x", "y", data=JOINED_QUERY).slope == pytest.approx(FIT.slope)
    assert FIT.robust(data=JOINED_QUERY).slope_stderr == pytest.approx(
        FIT.robust(data=ROWS).slope_stderr
    )


@pytest.mark.parametrize(
    ("query", "operation"),
    [
        (LAZY_FRAME.unique().filter(pl.col("k") >= 0).with_row_index(), "unique"),
        (LAZY_FRAME.sort("k").join(KEYS, on="k", how="left"), "join"),
        (LAZY_FRAME.unique().join(KEYS, on="k", maintain_order="left"), "unique"),
        (LAZY_FRAME.group_by("k").mean(), "group_by"),
        (pl.concat([LAZY_FRAME, JOINED_QUERY]), "join"),
        (pl.union([LAZY_FRAME, LAZY_FRAME]), "union"),
        (LAZY_FRAME.unpivot("y", index="x").rename({"value": "y"}), "unpivot"),
        (JOINED_QUERY.map_batches(lambda frame: frame), "join"),
    ],
)
def test_error_names_the_polars_operation(query, operation):
    with pytest.raises(ValueError, match=f"after its {operation};"):
        FIT.residuals(data=query)


@pytest.mark.parametrize(
    "query",
    [
        LAZY_FRAME.filter(pl.col("k") >= 0).with_columns(z=pl.col("x").mean().over("k")),
        LAZY_FRAME.unique(maintain_order=True),
        LAZY_FRAME.group_by("k", maintain_order=True).mean(),
        LAZY_FRAME.group_by_dynamic("k", every="1i").agg(pl.col("x", "y").mean()),
        LAZY_FRAME.join(KEYS.unique(), on="k", how="left", maintain_order="left"),
        KEYS.unique().join(LAZY_FRAME, on="k", maintain_order="right"),
        LAZY_FRAME.join_asof(KEYS, on="k"),
        LAZY_FRAME.map_batches(lambda frame: frame),
        pl.concat([LAZY_FRAME.head(9), JOINED_QUERY.sort("k").slice(9)]),
        JOINED_QUERY.sort("k").with_row_index().head(99),
    ],
)
def test_ordered_polars_plans_are_accepted(query):
    assert_allclose(FIT.residuals(data=query), FIT.residuals(data=ROWS))


def test_polars_file_scans_are_accepted(tmp_path):
    ROWS.write_csv(tmp_path / "rows.csv")
    ROWS.write_parquet(tmp_path / "rows.parquet")
    for query in (pl.scan_csv(tmp_path / "rows.csv"), pl.scan_parquet(tmp_path / "rows.parquet")):
        assert_allclose(FIT.residuals(data=query.head(99)), FIT.residuals(data=ROWS))


@pytest.fixture
def connection():
    with duckdb.connect() as connection:
        connection.from_arrow(ROWS.to_arrow()).create("t")
        yield connection


@pytest.mark.parametrize(
    "sql",
    [
        "select a.* from t a join t b using (k)",
        "select distinct * from t",
        "select k, avg(x) x, avg(y) y from t group by k",
        "select k, x, avg(y) over (partition by k) y from t",
        "with c as materialized (select distinct * from t) select * from c",
    ],
)
def test_unordered_duckdb_relation_is_rejected_until_sorted(connection, sql):
    with pytest.raises(ValueError, match=r"DuckDB relation.*\.order\("):
        FIT.residuals(data=connection.sql(sql))
    assert_allclose(FIT.residuals(data=connection.sql(sql).order("k")), FIT.residuals(data=ROWS))


@pytest.mark.parametrize(
    "sql",
    [
        "select * from t where x > -2 limit 99",
        "select * from t where k < 9 union all select * from t where k >= 9",
        "select * from t where x > (select min(x) - 1 from t)",
        f"select * from t where k in {tuple(range(-80, 80, 2)) + tuple(range(1, 40, 2))}",
    ],
)
def test_ordered_duckdb_relations_are_accepted(connection, sql):
    assert_allclose(FIT.residuals(data=connection.sql(sql)), FIT.residuals(data=ROWS))


def test_order_check_does_not_consume_a_stream(connection):
    relation = connection.from_arrow(ROWS.to_arrow().to_reader(7))
    assert_allclose(FIT.residuals(data=relation), FIT.residuals(data=ROWS))


@pytest.mark.parametrize("library", ["polars", "duckdb"])
@pytest.mark.parametrize("by", ["g", ["h", "g"]])
def test_sort_by_group_keys_alone_is_rejected(library, by):
    row_index = np.arange(40)
    rows = pl.DataFrame(
        {"g": row_index % 2, "h": row_index // 20, "x": row_index, "y": row_index**2}
    )
    if library == "polars":
        sort_query = rows.lazy().unique().sort
    else:
        sort_query = duckdb.from_arrow(rows.to_arrow()).distinct().sort
    with pytest.raises(ValueError, match="not on the by= keys alone"):
        slrfast.rolling("x", "y", 3, data=sort_query("g"), by=by)
    actual = slrfast.rolling("x", "y", 3, data=sort_query("g", "x"), by=by)
    expected = slrfast.rolling("x", "y", 3, data=rows.sort("g", "x"), by=by)
    np.testing.assert_array_equal(actual.slope, expected.slope)
