"""Streams of tables, whose schema may change from one table to the next."""

import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.oracle import assert_accurate, fit_exact

import slrfast

ROW_COUNT = 20
TABLE_TYPES = {
    "dict": lambda columns: {name: np.asarray(values) for name, values in columns.items()},
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow table": pa.table,
    "arrow batch": pa.record_batch,
}


def fit_by_updates(x, y, tables, **options):
    state = slrfast.Moments()
    for table in tables:
        state.update(x, y, data=table, **options)
    return state.fit()


ROUTES = {
    "iterator": lambda x, y, tables, **options: slrfast.fit(x, y, data=iter(tables), **options),
    "list": lambda x, y, tables, **options: slrfast.fit(x, y, data=tables, **options),
    "updates": fit_by_updates,
}
parametrize_route = pytest.mark.parametrize("fit_tables", ROUTES.values(), ids=ROUTES)
parametrize_type = pytest.mark.parametrize("make_table", TABLE_TYPES.values(), ids=TABLE_TYPES)


def make_columns(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.integers(1, 100, ROW_COUNT).astype(float) for name in "xyw"}


def concatenate_columns(parts, name):
    return [value for part in parts for value in part[name]]


@parametrize_route
@parametrize_type
@pytest.mark.parametrize("weights", [None, "w"])
def test_changing_schema_matches_exact_fit(fit_tables, make_table, weights):
    parts = [make_columns(seed) for seed in range(10)]
    parts[2] = dict(reversed(parts[2].items()))
    parts[3] = {"extra": np.zeros(ROW_COUNT)} | parts[3]
    parts[4]["x"] = parts[4]["x"].astype(np.int16)
    parts[5]["y"] = [None, *parts[5]["y"][1:].tolist()]
    parts[6]["x"] = [decimal.Decimal(int(value)) / 4 for value in parts[6]["x"]]
    parts[7] = {name: values[:0] for name, values in parts[7].items()}
    parts[8]["y"][3] = np.nan
    fit = fit_tables("x", "y", list(map(make_table, parts)), weights=weights)
    columns = [concatenate_columns(parts, name) for name in ("xyw" if weights else "xy")]
    assert_accurate(fit, fit_exact(*columns))
    assert (fit.n_missing, fit.x_name, fit.y_name, fit.weighted) == (2, "x", "y", bool(weights))


@parametrize_route
def test_frequencies_repeat_rows_in_tables_of_any_library(fit_tables):
    parts = [make_columns(seed) for seed in range(len(TABLE_TYPES))]
    tables = [
        make_typed_table(part)
        for make_typed_table, part in zip(TABLE_TYPES.values(), parts, strict=True)
    ]
    x, y, counts = (np.array(concatenate_columns(parts, name), int) for name in "xyw")
    fit = fit_tables("x", "y", tables, frequencies="w")
    assert_accurate(fit, fit_exact(x.repeat(counts), y.repeat(counts)))


@parametrize_route
@parametrize_type
def test_stored_transform_may_become_computed(fit_tables, make_table):
    parts = [make_columns(seed) for seed in range(4)]
    roots = [np.sqrt(part["x"]) for part in parts]
    tables = [
        make_table(part if index == 2 else {"sqrt(x)": root, "y": part["y"]})
        for index, (part, root) in enumerate(zip(parts, roots, strict=True))
    ]
    exact = fit_exact(np.concatenate(roots), concatenate_columns(parts, "y"))
    assert_accurate(fit_tables("sqrt(x)", "y", tables), exact)


@parametrize_route
@parametrize_type
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda part: {"X": part["x"], "y": part["y"]}, ValueError, "no column 'x'"),
        (
            lambda part: part | {"x": part["x"].astype("M8[ms]")},
            TypeError,
            "one type .* got number and",
        ),
        (lambda part: part | {"x": part["x"].astype(str)}, TypeError, "text|str"),
        (lambda part: part | {"y": part["y"] * np.inf}, ValueError, "infinite at position"),
        (lambda part: part | {"y": part["y"] * np.nan}, ValueError, "nan_policy is 'raise'"),
    ],
    ids=["renamed", "time", "text", "infinite", "missing"],
)
def test_invalid_later_table_is_rejected(fit_tables, make_table, change, error, message):
    parts = [make_columns(0), make_columns(1), change(make_columns(2))]
    with pytest.raises(error, match=message):
        fit_tables("x", "y", list(map(make_table, parts)), nan_policy="raise")


def test_error_position_counts_the_rows_of_earlier_tables():
    parts = [make_columns(seed) for seed in range(4)]
    parts[3]["y"][5] = np.inf
    with pytest.raises(ValueError, match=f"position {3 * ROW_COUNT + 5}"):
        slrfast.fit("x", "y", data=map(pl.DataFrame, parts))


@parametrize_route
@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(np.ones((2, 3)), columns=list("xyx")),
        pa.table([np.ones(2)] * 3, names=list("xyx")),
    ],
    ids=["pandas", "arrow"],
)
def test_duplicated_name_in_later_table_is_rejected(fit_tables, table):
    with pytest.raises(ValueError, match="more than one column is named 'x'"):
        fit_tables("x", "y", [make_columns(0), table])


def test_update_with_other_column_names_is_rejected():
    table = pl.DataFrame(make_columns(0))
    state = slrfast.Moments().update("x", "y", data=table).update("x", "y", data=table)
    with pytest.raises(ValueError, match="cannot be merged"):
        state.update("y", "x", data=table)
    assert state.n == 2 * ROW_COUNT


def test_iterator_may_reuse_its_buffers():
    parts, table = [make_columns(seed) for seed in range(4)], make_columns(9)

    def generate_tables():
        for part in parts:
            table["x"][:], table["y"][:] = part["x"], part["y"]
            yield table

    exact = fit_exact(*(concatenate_columns(parts, name) for name in "xy"))
    assert_accurate(slrfast.fit("x", "y", data=generate_tables()), exact)


def test_arrow_stream_with_slices_and_nulls_is_accurate():
    parts = [make_columns(seed) for seed in range(3)]
    parts[1]["y"] = [*parts[1]["y"][:-1].tolist(), None]
    batches = [pa.record_batch(part).slice(3) for part in parts]
    reader = pa.RecordBatchReader.from_batches(batches[0].schema, batches)
    exact = fit_exact(*(pa.Table.from_batches(batches)[name].to_pylist() for name in "xy"))
    assert_accurate(slrfast.fit("x", "y", data=reader), exact)
