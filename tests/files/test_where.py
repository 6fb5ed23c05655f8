"""`where=` filters all formats identically, is pushed down, and rejects invalid predicates."""

import pickle
from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from support.helpers import build_column_specs

import slrfast
from slrfast._sources.files import predicate, typed

ROW_COUNT = 60
WRITERS = {
    "parquet": pl.DataFrame.write_parquet,
    "csv": pl.DataFrame.write_csv,
    "arrow": pl.DataFrame.write_ipc,
    "arrows": pl.DataFrame.write_ipc_stream,
    "jsonl": pl.DataFrame.write_ndjson,
}
col = pl.col
PREDICATES = {
    "status = 'ok' and load > 0": (col("status") == "ok") & (col("load") > 0),
    "status <> 'ok' or load <= -1.5": (col("status") != "ok") | (col("load") <= -1.5),
    "status like 'f%'": col("status") == "fault",
    "upper(status) in ('OK', 'IDLE')": col("status").is_in(["ok", "idle"]),
    "status is null": col("status").is_null(),
    "load is not null": col("load").is_not_null(),
    "x >= 9 and y < 70.5": (col("x") >= 9) & (col("y") < 70.5),
    "size in (2, 10)": col("size").is_in([2, 10]),
    "size not between 3 and 10": ~col("size").is_between(3, 10),
    "size < x": col("size") < col("x"),
    "size = level": col("size") == col("level"),
    "abs(load) * 2 + size > 9": col("load").abs() * 2 + col("size") > 9,
    "coalesce(load, 5) > 1": col("load").fill_null(5) > 1,
    "case when flag then size else x end > 8": pl.when("flag").then("size").otherwise("x") > 8,
    "(size & 1) = 1": col("size") % 2 == 1,
    "flag": col("flag"),
    "not flag and size > 2": ~col("flag") & (col("size") > 2),
    "day >= '2030-01-20'": col("day") >= date(2030, 1, 20),
    "day < date '2030-02-01' - interval '2 days'": col("day") < date(2030, 1, 30),
    "day in ('2030-01-03', '2030-02-01')": col("day").is_in([date(2030, 1, 3), date(2030, 2, 1)]),
    "day between '2030-01-10' and '2030-01-20 12:00'": col("day").is_between(
        date(2030, 1, 10), date(2030, 1, 20)
    ),
    "month(day) = 2": col("day").dt.month() == 2,
    "cast(size as text) like '1%'": col("size").cast(pl.String).str.starts_with("1"),
    "\"unit id\" = 'select (from -- it''s'": col("unit id") == "select (from -- it's",
    "part = 1": col("part") == 1,
    "part = '02' and size > 2": (col("part") == 2) & (col("size") > 2),
    "part > 1 or size > 9": (col("part") > 1) | (col("size") > 9),
    "part > 5": pl.lit(False),
    "load > 100": pl.lit(False),
    "1 = 1": pl.lit(True),
    "false": pl.lit(False),
}


@pytest.fixture(scope="module")
def table():
    rng, rows = np.random.default_rng(0), np.arange(ROW_COUNT)
    frame = pl.DataFrame(
        {
            "x": rows,
            "y": (2 * rows + rng.normal(size=ROW_COUNT)).round(2),
            "status": rng.choice(["ok", "fault", "idle"], ROW_COUNT),
            "load": rng.normal(0, 2, ROW_COUNT).round(2),
            "size": rng.integers(1, 13, ROW_COUNT),
            "level": rng.integers(1, 5, ROW_COUNT) * 1.0,
            "flag": rows % 3 == 0,
            "day": np.datetime64("2030-01-01") + rows.astype("m8[D]"),
            "unit id": np.resize(["a", "select (from -- it's"], ROW_COUNT),
            "part": rows // 20,
        }
    )
    periods = {"status": 7, "load": 11, "y": 13}
    return frame.with_columns(
        pl.when(col("x") % period != 5).then(name).alias(name) for name, period in periods.items()
    )


@pytest.fixture(scope="module", params=WRITERS)
def lake(request, table, tmp_path_factory):
    """A directory of `table` in one format, partitioned as part=00 to part=02."""
    if request.param == "arrows":
        pytest.importorskip("pyarrow")
    root = tmp_path_factory.mktemp("lake")
    for (part,), frame in table.partition_by("part", as_dict=True, include_key=False).items():
        (root / f"part={part:02}").mkdir()
        WRITERS[request.param](frame, root / f"part={part:02}" / f"rows.{request.param}")
    return root


def read_x(path, where, **options):
    tables = slrfast.scan(path, where=where, **options).tables(
        build_column_specs(x=("x",), y=("y",))
    )
    return [value for each in tables for value in each.columns["x"]]


@pytest.mark.parametrize("where", PREDICATES)
def test_predicate_selects_the_same_rows_in_every_format(where, lake, table):
    assert read_x(lake, where) == table.filter(PREDICATES[where])["x"].to_list()


def test_every_pass_sees_only_the_passing_rows(lake, table):
    where = "load > -1 and part < 2"
    source, rows = slrfast.scan(lake, where=where), table.filter(pl.sql_expr(where))
    actual, expected = (slrfast.fit("x", "y", data=data) for data in (source, rows))
    assert (actual.n, actual.n_missing) == (expected.n, rows["y"].null_count())
    assert actual.robust("x", "y", data=source).slope_stderr == pytest.approx(
        expected.robust("x", "y", data=rows).slope_stderr, rel=1e-12
    )
    np.testing.assert_allclose(
        slrfast.rolling("x", "y", 5, data=source).slope,
        slrfast.rolling("x", "y", 5, data=rows).slope,
    )
    groups = slrfast.fit("x", "y", data=slrfast.scan(lake, where="status <> 'idle'"), by="status")
    assert groups.groups["status"].tolist() == ["fault", "ok"]


def test_filtered_tables_have_one_chunk_for_any_thread_count(table, tmp_path):
    for index in range(2):
        pl.concat([table] * 2000).write_parquet(
            tmp_path / f"{index}.parquet", row_group_size=50_000
        )
    for path in (tmp_path, tmp_path / "0.parquet"):
        tables = slrfast.scan(path, where="size > 2").tables(build_column_specs(x=("x",), y=("y",)))
        assert {each.columns["x"].n_chunks() for each in tables} == {1}


def test_ordered_keys_are_filtered(tmp_path):
    pa = pytest.importorskip("pyarrow")
    keys = pa.DictionaryArray.from_arrays([0, 0, 0, 1, 1], ["low", "high"], ordered=True)
    columns = {"x": [1, 2, 3, 2, 3], "y": [9, 2, 3, 2, 4], "level": keys}
    pytest.importorskip("pyarrow.parquet").write_table(pa.table(columns), tmp_path / "a.parquet")
    source = slrfast.scan(tmp_path, where="x > 1 or level = 'high'")
    fit = slrfast.fit("x", "y", data=source, by="level")
    assert (fit.groups["level"].tolist(), fit.slope.tolist()) == (["low", "high"], [1, 2])


def test_current_time_is_fixed_by_scan(tmp_path):
    path = tmp_path / "a.parquet"
    pl.DataFrame({"x": [1]}).write_parquet(path)
    source = slrfast.scan(path, where="time < now()")
    later = datetime.now()
    times = [datetime(2000, 1, 1)] * 2 + [later]
    pl.DataFrame({"x": [1, 2, 3], "y": [1, 3, 2], "time": times}).write_parquet(path)
    assert slrfast.fit("x", "y", data=source).n == 2
    assert slrfast.fit("x", "y", data=pickle.loads(pickle.dumps(source))).n == 2


def test_predicate_is_pushed_down_into_the_parquet_scan(table, tmp_path, monkeypatch):
    table.write_parquet(path := tmp_path / "a.parquet")
    plans, collect_frames = [], typed._collect_frames

    def record_plan(file, query):
        plans.append(query.explain())
        return collect_frames(file, query)

    monkeypatch.setattr(typed, "_collect_frames", record_plan)
    read_x(path, "status = 'ok' and day > '2030-01-05' and load > 0.5")
    selection = plans[0].partition("SELECTION")[2]
    assert all(f'col("{name}")' in selection for name in ("status", "day", "load"))
    assert "FILTER" not in plans[0]


@pytest.mark.parametrize("where", ["day > '2030-01-01'", "DAY = date '2030-01-02' and y > 0"])
def test_excluded_directories_are_not_read(where, write_file):
    write_file(b"PAR1 truncated", "lake/day=2030-01-01/a.csv")
    path = write_file("x,y\n1,2\n2,5\n", "lake/day=2030-01-02/a.csv")
    assert read_x(path.parents[1], where) == [1, 2]


def test_stored_column_takes_precedence_over_a_directory_key(write_file):
    write_file("x,y,hour\n1,2,3\n2,5,14\n", "lake/hour=0/a.csv")
    path = write_file("x,y,hour\n3,2,5\n4,5,15\n", "lake/hour=12/a.csv")
    assert read_x(path.parents[1], "hour > 10") == [2, 4]


def test_small_text_files_are_filtered_in_batches(write_file):
    for index in range(5):
        rows = "".join(f"{10 * index + row},{row * row % 7},{'ab'[row % 2]}\n" for row in range(4))
        path = write_file(f"x,y,k\n{rows}", f"lake/{index}.csv")
    assert read_x(path.parent, "k = 'b'") == [10 * i + row for i in range(5) for row in (1, 3)]


@pytest.mark.parametrize(
    ("text", "where", "options", "expected"),
    [
        ("x;y;v\n1;2;1,5\n2;3;10,25\n3;1;9,5\n", "v > 9.75", {}, [2]),
        ('x,y,v\n1,2,"$1,200.50"\n2,3,$900\n3,1,NA\n', "v > 1000", {}, [1]),
        ("x,y,v\n1,2,02/01/2030\n2,3,01/03/2030\n3,1,13/01/2030\n", "v > '2030-01-10'", {}, [2, 3]),
        ("x,y,v\n1,2,02/01/2030\n2,3,01/03/2030\n", "day(v) = 1", {"date_format": "%m/%d/%Y"}, [1]),
        ("x,y,v\n1,2,20300102\n2,3,20300301\n", "v > '2030-01-10'", {}, [2]),
        ("x,y,v\n1,2,20300102\n2,3,20300301\n", "v > 20300110", {}, [2]),
        ("x,y,v\n1,2,2030-01-01T23:00-05:00\n2,3,2030-01-01T23:00Z\n", "v > '2030-01-02'", {}, [1]),
        ("x,y,v\n1,2,007\n2,3,7\n", "v = '007'", {}, [1]),
        ("x,y,v\n1,2,007\n2,3,7\n", "v = 7", {}, [1, 2]),
        ("x,y,v\n1,2, NA \n2,3,DE\n", "v = 'NA'", {}, [1]),
        ("x,y,v\n1,2,NA\n2,3,4\n", "v is null", {}, [1]),
        ("x,y,v\n1,2,-999\n2,3,4\n", "v < 5", {"na_values": [-999]}, [2]),
        ("x,y,v\n1,2,1\n2,3,2\n3,3,999\n4,1,3\n", "v <> 3", {}, [1, 2, 3]),
        ("x,y,v\n1,2,TRUE\n2,3,0\n3,3,\n", "v", {}, [1]),
        ("x,y,v\n1,2,\n2,3,\n", "year(v) = 2030 or v like 'a%' or v > '2030-01-01'", {}, []),
        ("x y v\n1 2 5\n2 3 16\n", "v > 5", {}, [2]),
        ("x,y,s\n1,2,ok\n2,ERR,bad\n3,-999,bad\n4,3,ok\n5,4,ok\n", "s = 'ok'", {}, [1, 4, 5]),
        ("x,y,s,v\n1,2,ok,3\n2,4,bad,ERR\n4,3,ok,-1\n", "s = 'ok' and v > 0", {}, [1]),
        ("x,y\n1,2\n2,-999\n3,-999\n4,3\n", "y <> -999", {}, [1, 4]),
    ],
)  # fmt: skip
def test_text_is_parsed_by_the_reader(text, where, options, expected, write_file, any_block_size):
    assert read_x(write_file(text), where, **options) == expected


def test_numbered_columns_can_be_filtered(write_file):
    source = slrfast.scan(write_file("1,2,5\n2,3,6\n4,9,7\n"), where='"3" > 5')
    assert slrfast.fit("1", "2", data=source).slope == 3


def test_totals_are_proven_on_all_rows(write_file):
    text = "k,x,y\nmg,ml,s\na,120,310\nb,250,470\nc,330,720\nTotal,700,1500\nSource: the register\n"
    source = slrfast.scan(write_file(text), where="k <> 'a' and x > 0")
    assert slrfast.fit("x", "y", data=source).n == 2
    assert [entry.rpartition(" ")[2] for entry in source.left_out] == ["head", "summary", "footer"]


@pytest.mark.parametrize(
    ("text", "where", "message"),
    [
        ("x,y,v\n1,2,3\n2,3,oops\n3,1,4\n", "v > 0", "line 3, column 'v': 'oops' is not a number"),
        ("x,y,v,w\n1,2,3,3\n2,3,a,b\n3,1,4,4\n", "v > 0 and w > 0", "line 3, column 'v'"),
        ("x,y,v\n1,2,true\n2,3,maybe\n", "v", "line 3, column 'v': 'maybe' must be one of true"),
        ("x,y,s\n1,2,no\n2,ERR,ok\n4,3,ok\n", "s = 'ok'", "line 3, column 'y': 'ERR'"),
        ("x,y,s\n1,2,ok\ny,x,s\n4,3,ok\n", "s = 'ok'", "another table starts here"),
        ("x,y,v\n1,2,02/01/2030\n2,3,01/03/2030\n", "v > '2030-01-10'", "more than one order"),
        ("x,y,v\n1,2,9\n2,3,3\n3,4,-999\n4,1,4\n", "v < 5", "line 4, column 'v'.*missing-value"),
        ("x,y,v\n1,2,5\n2,3,6\n", "v > '2030-01-10'", "must compare values of one type"),
    ],
)
def test_invalid_cells_are_reported(text, where, message, write_file):
    with pytest.raises(ValueError, match=message):
        read_x(write_file(text), where)


def test_stored_types_are_compared_by_value(tmp_path):
    frame = pl.DataFrame({"x": [1, 2, 3], "y": [2, 3, 5], "text": ["9", "10", "-999"]})
    frame.with_columns(
        zoned=pl.datetime(2030, 1, "x", 0, 30, time_zone="Europe/Oslo"),
        nanoseconds=pl.datetime(2030, 1, "x", time_unit="ns"),
        level=pl.Series(["low", "high", "low"], dtype=pl.Enum(["low", "high"])),
        category=col("text").cast(pl.Categorical),
        number=col("text").cast(pl.Int16),
    ).write_parquet(path := tmp_path / "a.parquet")
    expected = {
        "text > 9": [2],
        "category > 9": [2],
        "level like 'h%'": [2],
        "level = 'absent'": [],
        "zoned >= '2030-01-02'": [2, 3],
        "zoned >= date '2030-01-02'": [2, 3],
        "zoned >= '2030-01-02T00:00Z'": [3],
        "zoned in ('2030-01-01 00:30', '2030-01-02T23:30Z')": [1, 3],
        "nanoseconds > '2030-01-02' and nanoseconds < '9999-12-31'": [3],
    }
    assert {where: read_x(path, where) for where in expected} == expected
    assert read_x(path, "number < 10", na_values=[-999]) == [1]
    with pytest.raises(ValueError, match="or with a quoted time"):
        read_x(path, "zoned < now()")
    for where in ("zoned > 5", "number > '2030-01-01'", "number = '9'"):
        with pytest.raises(ValueError, match=r"a\.parquet: where must compare values of one type"):
            read_x(path, where)


def test_error_in_a_typed_file_has_its_original_row_number(tmp_path):
    frame = pl.DataFrame({"x": [1, 2, 3], "y": ["bad", "1", "oops"]})
    frame.write_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="row 3, column 'y': 'oops'"):
        read_x(path, "x > 1")


@pytest.mark.parametrize("where", ["absent > 0", "absent > 0 and part > 5"])
def test_unknown_column_is_rejected(where, lake):
    with pytest.raises(ValueError, match=r"has (no column|the key) 'absent'"):
        read_x(lake, where)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("", "valid SQL predicate"),
        ("x >", "valid SQL predicate"),
        ("x > 1; drop table t", "valid SQL predicate"),
        ("no_such_function(x)", "valid SQL predicate"),
        ("x > 1 garbage", "one predicate"),
        ("x > avg(x)", "each row's own values"),
        ("random() < 0.5", "each row's own values"),
        ("row_number() over (order by x) < 3", "each row's own values"),
        ("day > '31/01/2030'", "year first"),
    ],
)
def test_scan_rejects_an_invalid_predicate(where, message, write_file):
    with pytest.raises(ValueError, match=f"where must .*{message}"):
        slrfast.scan(write_file("x,y\n1,2\n"), where=where)


def test_predicate_must_be_boolean_text(write_file):
    path = write_file("x,y\n1,2\n")
    with pytest.raises(ValueError, match="must be true or false for each row"):
        read_x(path, "x + 1")
    with pytest.raises(TypeError, match="where must be SQL text"):
        slrfast.scan(path, where=col("x") > 0)


@pytest.mark.parametrize(
    "where",
    [
        "x in (select x from read_csv('other.csv'))",
        "x IN (SELECT x FROM 'other.csv')",
        "exists (from read_csv('other.csv'))",
        "x = (with t as (from read_csv('other.csv')) from t)",
        "x > 0 /* ' */ and x in (select x from read_csv('other.csv')) /* ' */",
        "s = E'\\'' or x in (select x from read_csv('other.csv')) or s = E'\\''",
        "s = $$'$$ or x in (select x from read_csv('other.csv')) or s = $$'$$",
    ],
)
def test_subquery_is_rejected_before_polars_parses_it(where, write_file, monkeypatch):
    monkeypatch.setattr(predicate.pl, "sql_expr", pytest.fail)
    with pytest.raises(ValueError, match="where must not have"):
        slrfast.scan(write_file("x,y\n1,2\n"), where=where)


@pytest.mark.parametrize("where", ["x < '10'", "day <= '2026-02-29'", "x between '2' and '10'"])
def test_order_comparison_with_numeric_text_is_rejected(tmp_path, where):
    path = tmp_path / "days.csv"
    path.write_text("day,x\n2026-01-15,1\n2026-03-13,2\n2026-03-14,10\n")
    with pytest.raises(ValueError, match="unquoted number or a valid date"):
        slrfast.scan(path, where=where)
    source = slrfast.scan(path, where="cast(x as text) < '2'")
    assert slrfast.fit("x", "x", data=source).n == 2


# Some examples are Polars expressions, because the SQL parser may rewrite their operators.
OPERATOR_EXAMPLES = {
    "Eq": "a = 1",
    "NotEq": col("a") != 1,
    "EqValidity": "a is not distinct from 1",
    "NotEqValidity": col("a").ne_missing(1),
    "IsIn": "a in (1, 2)",
    "Lt": "a < 1",
    "LtEq": "a <= 1",
    "Gt": "a > 1",
    "GtEq": "a >= 1",
    "IsBetween": col("a").is_between(1, 2),
    "And": "a and b",
    "Or": "a or b",
    "Xor": "a xor b",
    "Not": "not a",
    "Ternary": "case when a then b else c end",
    "Coalesce": "coalesce(a, b)",
    "MinHorizontal": "least(a, b)",
    "MaxHorizontal": "greatest(a, b)",
    "IsNull": "a is null",
    "IsNotNull": "a is not null",
    "Cast": "cast(a as integer)",
    "StringExpr": "upper(a)",
    "TemporalExpr": col("a").dt.year(),
}


def test_polars_serializes_operators_under_the_expected_names():
    """Polars' JSON expression format is unstable, and parsing depends on its operator names."""
    for expected, example in OPERATOR_EXAMPLES.items():
        expression = pl.sql_expr(example) if isinstance(example, str) else example
        tree = predicate._to_tree(expression)
        assert predicate._decompose_node(tree)[0] == expected
        assert predicate._to_expression(tree).meta.eq(expression)
    operators = predicate._COMPARISON_OPERATORS | predicate._TYPE_PRESERVING_OPERATORS
    assert operators <= OPERATOR_EXAMPLES.keys()


@pytest.mark.parametrize("where", ["status = 'ok'", "x > 0 and x < 30000000"])
@pytest.mark.parametrize("excluded", ["0", "99991231"])
@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0), (40, 40)])
def test_excluded_rows_do_not_turn_compact_dates_into_numbers(
    write_file, any_block_size, where, excluded, before, after
):
    row, dates = f"{excluded},9,bad\n", "20240130,1,ok\n20240131,2,ok\n20240201,3,ok\n"
    path = write_file(f"x,y,status\n{row * before}{dates}{row * after}Source: the register\n")
    fit = slrfast.fit("x", "y", data=slrfast.scan(path, where=where))
    assert (fit.n, fit.slope) == (3, pytest.approx(1))


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_csv])
def test_column_stored_in_an_excluded_directory_takes_precedence(write_file, tmp_path, write):
    frame = pl.DataFrame({"x": [1, 2, 3], "y": [2, 3, 5]})
    write(frame, write_file("", "p=1/a"))
    write(frame.with_columns(p=1), write_file("", "p=2/a"))
    assert slrfast.fit("x", "y", data=slrfast.scan(tmp_path, where="p = 1")).n == 6
