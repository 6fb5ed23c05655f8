"""Each fast path matches the general path, and falls back to it for invalid input."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.cases import make_noisy_line
from support.helpers import assert_same_state
from support.oracle import assert_accurate, fit_exact

import slrfast

X, Y, W = make_noisy_line(600)
TABLE_CONSTRUCTORS = [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]


def compute_general_state(x, y, weights=None, axis=0):
    """Return the state from the general path, which a masked `x` forces."""
    return slrfast.Moments().update(np.ma.array(x, mask=False), y, weights=weights, axis=axis)


@pytest.mark.parametrize("make_table", TABLE_CONSTRUCTORS)
def test_small_tables_match_the_general_path(make_table):
    data = make_table({"a": X, "b": Y, "c": W})
    moments = slrfast.Moments().update("a", "b", weights="c", data=data)
    assert (moments.x_name, moments.y_name, moments.weighted) == ("a", "b", True)
    assert moments.fit().slope_stderr == compute_general_state(X, Y, W).fit().slope_stderr


@pytest.mark.parametrize("shape", [(3, 40), (5, 120), (120, 5), (200, 3), (1, 9)])
@pytest.mark.parametrize("axis", [0, 1, -1, -2])
def test_small_matrices_match_the_general_path(shape, axis):
    y = np.resize(Y, shape)
    x = X[: shape[axis]]
    assert_same_state(
        slrfast.Moments().update(x, y, axis=axis), compute_general_state(x, y, axis=axis)
    )
    assert_same_state(
        slrfast.Moments().update(y, x, axis=axis), compute_general_state(y, x, axis=axis)
    )


def test_lists_keep_full_precision():
    for x in ([2**62 + n for n in (0, 1, 3)], [2**64 + n for n in (0, 1, 3)], [0, 1.0, 3]):
        assert slrfast.fit(x, [0.0, 2.0, 6.0]).slope == 2


@pytest.mark.parametrize("intercept", [True, False])
def test_predictions_and_residuals_match_the_general_path(intercept):
    x, y = X + 1e9, np.where(W > 1.5, np.nan, Y)
    fit = slrfast.fit(x, y, intercept=intercept)
    np.testing.assert_array_equal(fit.predict(x), fit.mean_interval(x).estimate)
    np.testing.assert_array_equal(fit.residuals(x, y), fit.residuals(x, y, weights=np.ones(600)))


@pytest.mark.parametrize("row_count", [600, 70_000])
def test_error_reports_position_of_infinity_in_new_rows(row_count):
    fit, x = slrfast.fit(X, Y), np.resize(X, row_count)
    x_with_infinity = np.where(np.arange(row_count) == row_count - 9, np.inf, x)
    with pytest.raises(ValueError, match=f"x is infinite at position {row_count - 9}"):
        fit.predict(x_with_infinity)
    with pytest.raises(ValueError, match=f"y is infinite at position {row_count - 9}"):
        fit.residuals(x, x_with_infinity)


def test_error_position_counts_rows_of_fast_and_general_paths():
    masked_x = np.ma.array(X, mask=False)
    tables = [{"x": X, "y": Y}, {"x": masked_x, "y": Y}, {"x": X, "y": np.append(Y[1:], np.inf)}]
    with pytest.raises(ValueError, match="infinite at position 1799"):
        slrfast.fit("x", "y", data=iter(tables))


def make_chunked_array(values, mask, chunk_size):
    """Return a chunked array with `chunk_size` rows per chunk, plus two empty chunks."""
    array = pa.array(values, mask=mask)
    chunks = [array.slice(start, chunk_size) for start in range(0, len(values), chunk_size)]
    return pa.chunked_array([array.slice(0, 0), *chunks[:2], array.slice(0, 0), *chunks[2:]])


@pytest.mark.parametrize("copy_limit", [128, 1 << 18])
def test_many_small_arrow_arrays_are_accurate(monkeypatch, copy_limit):
    monkeypatch.setattr("slrfast._data.batches._MAX_COPIED_VALUES", copy_limit)
    x, null_mask, keys = 2**60 + np.arange(600) ** 2, W > 1.5, np.arange(600) % 2
    columns = make_chunked_array(x, None, 7), make_chunked_array(Y, null_mask, 13)
    fit = slrfast.fit(*columns)
    assert_accurate(fit, fit_exact(x[~null_mask], Y[~null_mask]))
    assert fit.n_missing == null_mask.sum()
    group_mask = ~null_mask & (keys == 1)
    assert_accurate(
        slrfast.fit(*columns, by=make_chunked_array(keys, None, 11))[1],
        fit_exact(x[group_mask], Y[group_mask]),
    )


def test_text_keys_of_a_stream_match_a_single_table():
    """Long keys stay valid after their table is freed, for every key column type."""
    names = np.array(["b", None, "a key of more than fifteen bytes", "a", "é"], object)
    keys, parities = names[np.arange(600) // 50 % 5], np.arange(600) % 2

    def generate_tables():
        for chunk_index, start in enumerate(range(0, 600, 60)):
            rows = slice(start, start + 60)
            text = pa.array(keys[rows], pa.string())
            key = [text, pl.Series(text), text.dictionary_encode(), keys[rows]][chunk_index % 4]
            yield {"x": X[rows], "y": Y[rows], "key": key, "side": parities[rows]}

    actual = slrfast.fit("x", "y", data=generate_tables(), by=["side", "key"])
    expected = slrfast.fit(X, Y, by={"side": parities, "key": keys})
    assert actual.groups["key"].tolist() == expected.groups["key"].tolist()
    np.testing.assert_allclose(actual.slope, expected.slope, rtol=1e-12)
