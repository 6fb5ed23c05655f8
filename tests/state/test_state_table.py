"""`to_dict` and `from_dict` round-trip states exactly, and reject corrupted tables."""

import contextlib
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.helpers import ROOT
from support.states import FIXTURE_ARGUMENTS, ROW, X, Y, make_labelled_arguments

from slrfast import Moments
from slrfast._state.serialization import describe_state
from slrfast._state.state import expand_fields


def make_keyed_state(**keys):
    return Moments().update(X, Y, by={name: key[ROW % len(key)] for name, key in keys.items()})


def make_negative_zero_state():
    state = make_keyed_state(k=np.arange(3))._get_state()
    values = expand_fields(state.values).copy()
    values[[3, 6, 15], 1] = -0.0
    return Moments._from_state(state._replace(values=values))


STATE_FACTORIES = {
    "scalar": lambda: Moments().update(**FIXTURE_ARGUMENTS["plain"]),
    "shaped": lambda: Moments(time_unit="h").update(**FIXTURE_ARGUMENTS["shaped"]),
    "keyed": lambda: Moments().update(**FIXTURE_ARGUMENTS["keyed"]),
    "labelled": lambda: Moments().update(**make_labelled_arguments()),
    "discounted by rows": lambda: Moments(halflife=3).update(**FIXTURE_ARGUMENTS["keyed"]),
    "discounted by time": lambda: Moments(halflife="9h").update(**FIXTURE_ARGUMENTS["shaped"]),
    "discounted empty": lambda: Moments(halflife="9h"),
    "empty": lambda: Moments(time_unit="s"),
    "negative zeros": make_negative_zero_state,
    "integral floats": lambda: Moments().update([2.0**62, 2.0**62 + 4096], [1e18, 3e18]),
    "numbers": lambda: make_keyed_state(
        big=np.array([2**64 - 1, 2**64 - 2, 5], np.uint64),
        flag=np.ma.array([True, False, True, False], mask=[0, 0, 1, 0]),
        level=np.array([0.1, 2.0, np.inf, np.nan]),
        small=np.array([-1, 3], np.int8),
    ),
    "times": lambda: make_keyed_state(
        instant=np.array([1_700_000_000_123_456_789, "NaT"], "M8[ns]"),
        month=np.array(["2031-03", "1066-10", "NaT"], "M8[M]"),
        lag=np.array([-5, "NaT", 7], "m8[s]"),
    ),
    "all missing": lambda: make_keyed_state(
        number=np.ma.array([1], mask=True), day=np.array(["NaT"], "M8[D]"), k=np.arange(2)
    ),
    "integer strings": lambda: make_keyed_state(k=np.array(["10", "9", "-3"])),
    "conflicting names": lambda: make_keyed_state(
        N=np.arange(2), slope=np.arange(3), k=np.arange(2), k_missing=np.arange(2)
    ),
    "unused levels": lambda: make_keyed_state(
        k=pd.Categorical(list("zb"), list("qzmba"), ordered=True)
    ),
    "numbered series": lambda: Moments().update(pd.DataFrame({7: X, 3: -X}), Y),
    "duplicate series": lambda: Moments().update("x", ["y", "y"], data={"x": X, "y": Y}),
}


def round_trip_sqlite(table, directory, affinity=None):
    """Write `table` to SQLite, and load a state from its rows in random order.

    With NUMERIC `affinity`, SQLite converts integral floats and integer strings to integers.
    """
    connection = sqlite3.connect(":memory:")
    if affinity is None:
        pd.DataFrame(table).to_sql("states", connection, index=False)
    else:
        columns = ", ".join(f'"{name}" {affinity}' for name in table)
        connection.execute(f"create table states ({columns})")
        rows = zip(*(column.tolist() for column in table.values()), strict=True)
        connection.executemany(f"insert into states values ({','.join('?' * len(table))})", rows)
    with contextlib.closing(connection):
        return Moments.from_dict(connection.execute("select * from states order by random()"))


def round_trip_file(table, path, write_table, read_table=str):
    write_table(table, path)
    return Moments.from_dict(read_table(path))


def write_polars(table, path):
    pl.DataFrame(table).write_parquet(path)


def write_pandas(table, path):
    pd.DataFrame(table).to_parquet(path)


ROUND_TRIPS = {
    "dict": lambda table, _: Moments.from_dict(table),
    "stream": lambda table, _: Moments.from_dict(pa.table(table).to_reader(2)),
    "duckdb": lambda table, _: Moments.from_dict(duckdb.from_arrow(pa.table(table))),
    "polars": lambda table, directory: round_trip_file(
        table, directory / "s.parquet", write_polars, pl.read_parquet
    ),
    "lazy": lambda table, directory: round_trip_file(
        table, directory / "s.parquet", write_polars, pl.scan_parquet
    ),
    "pandas": lambda table, directory: round_trip_file(
        table, directory / "s.parquet", write_pandas, pd.read_parquet
    ),
    "path": lambda table, directory: round_trip_file(table, directory / "s.parquet", write_polars),
    "sqlite": round_trip_sqlite,
    "sqlite numeric": lambda table, directory: round_trip_sqlite(table, directory, "numeric"),
}


def assert_identical(actual, expected):
    actual_state, expected_state = actual._get_state(), expected._get_state()
    assert (actual_state.shape, actual_state.labels, describe_state(actual_state)) == (
        expected_state.shape,
        expected_state.labels,
        describe_state(expected_state),
    )
    assert (
        expand_fields(actual_state.values).tobytes()
        == expand_fields(expected_state.values).tobytes()
    )
    for name, key in (expected_state.keys or {}).items():
        assert actual_state.keys[name].values.dtype == key.values.dtype
        assert repr(actual.groups[name].tolist()) == repr(expected.groups[name].tolist())


@pytest.mark.parametrize("route", ROUND_TRIPS)
@pytest.mark.parametrize("name", STATE_FACTORIES)
def test_table_round_trip_is_exact(name, route, tmp_path):
    state = STATE_FACTORIES[name]()
    assert_identical(ROUND_TRIPS[route](state.to_dict(), tmp_path), state)


def test_format_2_table_loads():
    state = Moments.from_dict(ROOT / "tests/fixtures/format2_labelled.parquet")
    assert_identical(state, Moments.load(ROOT / "tests/fixtures/format2_labelled.npz"))


def test_tables_merge_by_key_and_series(tmp_path):
    table = {"x": X, "a": Y, "b": -Y, "c": ROW**2}
    daily_states = [
        Moments().update("x", names, data=table | {"k": keys}, by="k")
        for names, keys in [
            (["a", "b"], ROW % 3),
            (["a", "b"], np.ma.array(ROW % 5, mask=ROW < 9)),
            (["c", "a"], ROW % 2),
        ]
    ]
    for index, state in enumerate([*daily_states, daily_states[0][:0]]):
        write_polars(state.to_dict(), tmp_path / f"{index}.parquet")
    paths, tables = iter(sorted(tmp_path.iterdir())), [state.to_dict() for state in daily_states]
    for source in (tmp_path, pl.read_parquet(tmp_path), paths, tables):
        merged_state, expected = Moments.from_dict(source), sum(daily_states)
        assert (merged_state.series, repr(merged_state.groups)) == (
            expected.series,
            repr(expected.groups),
        )
        np.testing.assert_array_equal(merged_state.n, expected.n)
        np.testing.assert_allclose(merged_state.sxy, expected.sxy, 1e-13)


def test_filtered_table_loads_as_subset():
    state = STATE_FACTORIES["labelled"]()
    frame = pl.DataFrame(state.to_dict()).filter(series="b", size="large")
    subset = Moments.from_dict(frame)
    assert (subset.series, subset.groups["size"].tolist()) == (["b"], ["large"] * 2)
    np.testing.assert_array_equal(subset.sxy, state[2:][["b"]].sxy)


def test_description_size_is_independent_of_series_and_level_count():
    names = [f"series {index}" for index in range(300)]
    keys = pd.Categorical(names[:24], names, ordered=True)
    table = Moments().update(X, pd.DataFrame(dict.fromkeys(names, Y)), by=keys).to_dict()
    text_columns = [column[1:] for column in table.values() if column.dtype == object]
    assert sum(max(map(len, column)) for column in text_columns) < 300


def test_to_dict_returns_copy():
    state = STATE_FACTORIES["numbers"]()
    for column in state.to_dict().values():
        column[:] = column[0]
    assert_identical(state, STATE_FACTORIES["numbers"]())


@pytest.mark.parametrize(
    ("modification", "message"),
    [
        (pl.col("sxx").cast(pl.Float32), "corrupt: the checksum fails"),
        (pl.col("batch").cast(pl.Float64), "corrupt: the checksum fails"),
        (pl.col("site").str.to_uppercase(), "corrupt: the checksum fails"),
        (pl.col("rss").shift(1), "corrupt: the checksum fails"),
        (pl.col("position") + 1, "corrupt: the checksum fails"),
        (pl.lit("many").alias("n"), "corrupt: could not convert"),
        (pl.col("slrfast_description").str.head(20), "is corrupt"),
        (pl.col("slrfast_description").str.replace("site", "SITE"), "corrupt: the checksum fails"),
        (pl.lit(None).alias("slrfast_description"), "is corrupt"),
        (
            pl.lit(0).alias("slrfast_format"),
            "corrupt: its format version must be at least 2; got 0",
        ),
        (pl.lit(4).alias("slrfast_format"), "format 4, from a newer slrfast"),
    ],
)
def test_modified_table_is_rejected(modification, message):
    with pytest.raises(ValueError, match=message):
        Moments.from_dict(
            pl.DataFrame(STATE_FACTORIES["keyed"]().to_dict()).with_columns(modification)
        )


def test_incomplete_table_is_rejected():
    state = STATE_FACTORIES["keyed"]()
    frame = pl.DataFrame(state.to_dict())
    for table, message in [
        (frame.drop("rss_low"), "corrupt: column 'rss_low' is missing"),
        (state.to_dict() | {"n": [1.0]}, "corrupt: the columns differ in length"),
        (frame.head(0), "has no rows"),
        (state.fit().to_dict(), "not a slrfast state"),
    ]:
        with pytest.raises(ValueError, match=message):
            Moments.from_dict(table)


def test_discounted_merge_requires_time_halflife():
    time_discounted_state = STATE_FACTORIES["discounted by time"]()
    merged_state = Moments.from_dict([time_discounted_state.to_dict()] * 2)
    np.testing.assert_allclose(
        merged_state.fit().sigma, (time_discounted_state + time_discounted_state).fit().sigma, 1e-13
    )
    row_discounted_state = STATE_FACTORIES["discounted by rows"]()
    for other_state in (row_discounted_state, row_discounted_state.rename(x="dose")):
        with pytest.raises(ValueError, match="halflife counts rows"):
            Moments.from_dict([row_discounted_state.to_dict(), other_state.to_dict()])


def test_states_with_different_column_names_do_not_merge():
    state = STATE_FACTORIES["scalar"]()
    with pytest.raises(ValueError, match=r": a state of 'response' on 'dose' cannot be merged"):
        Moments.from_dict([state.to_dict(), state.rename(y="other").to_dict()])


@pytest.mark.parametrize("change_case", [str.lower, str.upper])
@pytest.mark.parametrize("route", [*ROUND_TRIPS, "records", "record"])
def test_column_names_are_case_insensitive(change_case, route, tmp_path):
    size = pd.Categorical(["low", "high"], ["low", "high"], ordered=True)
    state = make_keyed_state(Size=size, N=np.arange(3), Straße=np.arange(2))
    state = state[:1] if route == "record" else state
    table = {change_case(name): column for name, column in state.to_dict().items()}
    if route in ROUND_TRIPS:
        actual = ROUND_TRIPS[route](table, tmp_path)
    else:
        records = pl.DataFrame(table).to_dicts()
        actual = Moments.from_dict(records if route == "records" else records[0])
    assert_identical(actual, state)


def test_exact_column_name_has_priority_and_ambiguous_name_is_rejected():
    state = STATE_FACTORIES["scalar"]()
    table = state.to_dict() | {"SXX": [0.0]}
    assert_identical(Moments.from_dict(table), state)
    table["Sxx"] = table.pop("sxx")
    with pytest.raises(ValueError, match=r"must match the name 'sxx'; got \['SXX', 'Sxx'"):
        Moments.from_dict(table)
