"""`Moments.from_sums` and `from_centered` with `by`, on the results of DuckDB's GROUP BY."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal
from support.routes import save_and_load

from slrfast import Moments

duckdb = pytest.importorskip("duckdb")

KEYS = ["site", "day"]
CENTERED_AGGREGATES = {
    name: f"regr_{function}(y, x)"
    for name, function in zip(
        ("n", "mean_x", "mean_y", "sxx", "sxy", "syy"),
        ("count", "avgx", "avgy", "sxx", "sxy", "syy"),
        strict=True,
    )
}
SUMS = {"n": "regr_count(y, x)"} | {
    f"sum_{term}": f"sum({'*'.join(term)}) filter (x is not null and y is not null)"
    for term in ("x", "y", "xx", "xy", "yy")
}
CONSTRUCTORS = pytest.mark.parametrize(
    ("constructor", "aggregates"),
    [(Moments.from_centered, CENTERED_AGGREGATES), (Moments.from_sums, SUMS)],
    ids=["centered", "sums"],
)
FETCHERS = {
    "polars": lambda result: result.pl(),
    "pandas": lambda result: result.df(),
    "arrow": lambda result: result.to_arrow_table(),
    "numpy": lambda result: result.fetchnumpy(),
    "lists": lambda result: result.pl().to_dict(as_series=False),
}
TWO_GROUPS = {"n": 2, "mean_x": [1.5, 3.5], "mean_y": [2, 3.5], "sxx": 0.5, "sxy": 1, "syy": 2}
ONE_GROUP = TWO_GROUPS | {"mean_x": 1.5, "mean_y": 2}


def make_rows(seed):
    """Return rows with null keys and values, and groups of 0 and 1 usable rows or constant x."""
    rng = np.random.default_rng(seed)
    x, start = rng.normal(5, 2, 400), datetime.date(2030, 1, 1)
    y = 3 - 2 * x + rng.normal(size=400)
    x[::17] = y[::13] = np.nan
    columns = {
        "site": [["north", "south", None][code] for code in rng.integers(0, 3, 400)],
        "day": [start + datetime.timedelta(int(days)) for days in rng.integers(0, 4, 400)],
    }
    degenerate_groups = pl.DataFrame(
        {
            "site": ["empty", "single", "constant", "constant", "constant"],
            "day": [start, None, start, start, start],
            "x": [1.0, 2.0, 0.5, 0.5, 0.5],
            "y": [None, 1.0, 1.0, 2.0, 4.0],
        }
    )
    return pl.concat([pl.DataFrame(columns | {"x": x, "y": y}).fill_nan(None), degenerate_groups])


def query_statistics(rows, aggregates, keys=KEYS, fetch_table=FETCHERS["polars"]):
    columns = [*keys, *(f"{expression} as {name}" for name, expression in aggregates.items())]
    with duckdb.connect() as connection:
        connection.register("rows", rows)
        return fetch_table(connection.sql(f"select {', '.join(columns)} from rows group by all"))


def build_state(constructor, aggregates, table, keys=KEYS):
    statistics = {name: table[name] for name in aggregates}
    return constructor(**statistics, by={name: table[name] for name in keys})


def assert_same_fits(actual, expected):
    names = ["n", "slope", "intercept", "slope_stderr", "r2"]
    tables = (state.fit().to_polars(names) for state in (actual, expected))
    assert_frame_equal(*tables, rel_tol=1e-11, abs_tol=0)


@CONSTRUCTORS
@pytest.mark.parametrize("container", FETCHERS)
def test_state_from_grouped_query_matches_fit_of_the_rows(constructor, aggregates, container):
    rows = make_rows(0)
    table = query_statistics(rows, aggregates, ["site"], FETCHERS[container])
    state = build_state(constructor, aggregates, table, ["site"])
    assert_same_fits(state, Moments().update("x", "y", data=rows, by="site"))
    assert (state.group("empty").n, state.group("single").n) == (0, 1)


@CONSTRUCTORS
def test_state_merges_with_rows_and_regroups(constructor, aggregates):
    old_rows, new_rows = make_rows(0), make_rows(1)
    old_state = build_state(constructor, aggregates, query_statistics(old_rows, aggregates))
    new_state = Moments().update("x", "y", data=new_rows, by=KEYS[::-1])
    updated_state = old_state.copy().update("x", "y", data=new_rows, by=KEYS)
    for total_state in (old_state + new_state, save_and_load(old_state) + new_state, updated_state):
        for by in (KEYS, "site", "day", None):
            expected = Moments().update("x", "y", data=pl.concat([old_rows, new_rows]), by=by)
            assert_same_fits(total_state.regroup(by), expected)


@CONSTRUCTORS
def test_repeated_keys_merge(constructor, aggregates):
    parts = [make_rows(seed) for seed in range(3)]
    table = pl.concat([query_statistics(rows, aggregates) for rows in parts])
    expected = Moments().update("x", "y", data=pl.concat(parts), by=KEYS)
    assert_same_fits(build_state(constructor, aggregates, table), expected)


@CONSTRUCTORS
def test_empty_result_merges_as_no_rows(constructor, aggregates):
    rows = make_rows(0)
    empty_state = build_state(constructor, aggregates, query_statistics(rows[:0], aggregates))
    state = Moments().update("x", "y", data=rows, by=KEYS)
    assert empty_state.shape == (0,)
    assert_same_fits(empty_state + state, state)


@CONSTRUCTORS
def test_rounded_statistics_of_exact_lines_are_accepted(constructor, aggregates):
    rng = np.random.default_rng(0)
    key = rng.integers(0, 3000, 12_000)
    x = rng.normal(10.0 ** (key % 4), 1) * (key % 5 > 0) + 0.1
    rows = pl.DataFrame({"key": key, "x": x, "y": 0.3 * x * (key % 7) + 0.7})
    table = query_statistics(rows, aggregates, ["key"])
    state = build_state(constructor, aggregates, table, ["key"])
    assert_same_fits(state.regroup(), Moments().update("x", "y", data=rows))


@pytest.mark.parametrize("mean_x", [1e3, 1e6, 1.7e9, 1.7e12])
@pytest.mark.parametrize("group_size", [2, 3, 5000])
def test_correlation_above_1_by_rounding_of_large_means_is_accepted(mean_x, group_size):
    x = np.random.default_rng(0).normal(mean_x, 1, 30_000)
    rows = pl.DataFrame({"key": np.arange(len(x)) // group_size, "x": x, "y": 0.3 * x + 0.7})
    table = query_statistics(rows, CENTERED_AGGREGATES, ["key"]).sort("key")
    fit = build_state(Moments.from_centered, CENTERED_AGGREGATES, table, ["key"]).fit()
    assert_allclose(fit.slope, table["sxy"] / table["sxx"].replace(0, None), rtol=1e-15)
    assert np.nanmax(fit.r2) <= 1


def test_correlation_above_1_beyond_rounding_is_rejected():
    with pytest.raises(ValueError, match="correlation must be in"):
        Moments.from_centered(n=10, mean_x=1.7e9, mean_y=1e6, sxx=1, sxy=1.001, syy=1, by="a")


def test_integer_sums_stay_exact():
    x = 10**9 + np.arange(100)
    rows = pl.DataFrame({"key": x % 2, "x": x, "y": 3 * x + x % 5})
    state = build_state(Moments.from_sums, SUMS, query_statistics(rows, SUMS, ["key"]), ["key"])
    assert_same_fits(state, Moments().update("x", "y", data=rows, by="key"))


def test_unique_keys_keep_the_bits_of_unkeyed_states():
    keyed_columns = Moments.from_centered(**TWO_GROUPS, by=["b", "a"]).to_dict()
    unkeyed_columns = Moments.from_centered(**TWO_GROUPS).to_dict()
    for field in ("n", "mean_x", "mean_y", "slope", "slope_low", "sxx", "rss"):
        assert_array_equal(keyed_columns[field], unkeyed_columns[field][::-1])


def test_key_names_and_types_are_kept():
    keys = pd.DataFrame(
        {
            "size": pd.Categorical(["small", "large"], ["small", "large"], ordered=True),
            "time": pd.date_range("2030-01-01", periods=2, tz="Europe/Oslo"),
        }
    )
    table = Moments.from_centered(**TWO_GROUPS, by=keys).fit().to_pandas(["n"])
    pd.testing.assert_frame_equal(table[list(keys)], keys)
    assert list(Moments.from_centered(**TWO_GROUPS, by=keys["size"]).groups) == ["size"]
    assert list(Moments.from_centered(**TWO_GROUPS, by=[1, 2]).groups) == ["group"]


@pytest.mark.parametrize("key", ["north", 7, None, datetime.date(2030, 1, 1)])
def test_scalar_statistics_accept_scalar_keys(key):
    state = Moments.from_centered(**ONE_GROUP, by={"key": key})
    assert state.shape == (1,)
    assert state.group(key).fit().slope == 2


def test_keys_label_the_first_of_several_axes():
    statistics = TWO_GROUPS | {"sxy": [[1, 0.5], [-1, 0], [0.25, 1]]}
    state = Moments.from_centered(**statistics, by=["b", "a", "b"])
    assert state.n.tolist() == [[2, 2], [4, 4]]
    assert_allclose(state.fit().slope, [[-2, 0], [1.25, 1.5]], rtol=1e-15)


@pytest.mark.parametrize(
    ("statistics", "by", "error", "message"),
    [
        (TWO_GROUPS, [1, 2, 3], ValueError, r"each of the 2 groups; got the shape \(3,\)"),
        (TWO_GROUPS, {"a": [1, 2], "b": [1]}, ValueError, r"'b'.*got the shape \(1,\)"),
        (TWO_GROUPS, np.ones((2, 2)), ValueError, r"got the shape \(2, 2\)"),
        (ONE_GROUP, [1, 2], ValueError, r"got the shape \(2,\)"),
        (TWO_GROUPS, "site", TypeError, "by must be a column of 2 keys.*got 'site'"),
        (TWO_GROUPS, {}, ValueError, "at least one key column"),
        (
            TWO_GROUPS | {"sxx": [1, None]},
            [1, 2],
            ValueError,
            "sxx must be finite where n > 0; got a missing",
        ),
        (
            TWO_GROUPS | {"n": pd.Series([2, 3])},
            pd.Series(["a", "b"], [1, 0]),
            ValueError,
            "^n and by must have equal pandas indexes",
        ),
    ],
)
def test_invalid_keys_are_rejected(statistics, by, error, message):
    with pytest.raises(error, match=message):
        Moments.from_centered(**statistics, by=by)
