"""Labelled arguments align with the rows of `rolling` and `ewm` fits."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slrfast

DATES = pd.date_range("2024-01-01", periods=12)
RNG = np.random.default_rng(0)
X_SERIES = pd.Series(1 + RNG.random(12), DATES, name="market")
# The series count equals the row count, so a vector broadcasts along either axis.
FRAME = pd.DataFrame(RNG.normal(size=(12, 12)), DATES, list("abcdefghijkl"))
X_COLUMN = X_SERIES.to_numpy()[:, None]
FIT = slrfast.rolling(X_SERIES, FRAME, 4)
METHODS = {
    "predict": lambda fit, values: fit.predict(values),
    "mean_interval": lambda fit, values: fit.mean_interval(values).high,
    "prediction_interval": lambda fit, values: fit.prediction_interval(values, weights=values).low,
    "inverse": lambda fit, values: fit.inverse(values, weights=values).estimate,
    "test": lambda fit, values: fit.test("slope", values).statistic,
}


def test_prediction_uses_the_window_ending_at_each_row():
    expected = slrfast.fit(X_SERIES[4:8], FRAME["c"][4:8]).predict(X_SERIES.iloc[7])
    assert FIT.predict(X_SERIES)[7, 2] == pytest.approx(expected, 1e-10)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("function", [slrfast.rolling, slrfast.ewm])
@pytest.mark.parametrize("series_count", [3, 12])
def test_series_aligns_with_the_rows(method, function, series_count):
    fit = function(X_SERIES, FRAME.iloc[:, :series_count], 4)
    expected = method(fit, X_COLUMN)
    extended_series = pd.concat([pd.Series(7.0, DATES.shift(-12)), X_SERIES])
    unlabelled_series = X_SERIES.reset_index(drop=True), pl.Series(X_SERIES.to_numpy())
    for values in (X_SERIES, X_SERIES[::-1], extended_series, *unlabelled_series):
        assert_array_equal(method(fit, values), expected)


def test_row_absent_from_the_index_is_nan():
    expected = FIT.predict(X_COLUMN)
    expected[6] = np.nan
    assert_array_equal(FIT.predict(X_SERIES.drop(DATES[6])), expected)


def test_alignment_is_preserved_by_indexing_and_pickling():
    expected, values = FIT.predict(X_COLUMN), X_SERIES[::-1]
    assert_array_equal(FIT["c"].predict(values), expected[:, 2])
    assert_array_equal(FIT[5:, ["c", "a"]].predict(values), expected[5:, [2, 0]])
    assert_array_equal(pickle.loads(pickle.dumps(FIT)).predict(values), expected)


def test_rows_along_the_last_axis_align_by_index():
    fit, expected = slrfast.rolling(X_SERIES, FRAME.T, 4, axis=1), FIT.predict(X_COLUMN).T
    assert_allclose(fit.predict(X_SERIES[::-1]), expected)
    assert_allclose(fit[2].predict(X_SERIES[::-1]), expected[2])


def test_frame_aligns_along_both_axes():
    assert_array_equal(FIT.predict(FRAME.iloc[::-1, ::-1]), FIT.predict(FRAME.to_numpy()))


def test_series_indexed_by_name_has_one_value_for_each_series():
    row = FRAME.iloc[-1]
    assert_array_equal(FIT.predict(row[::-1]), FIT.predict(row.to_numpy()))


@pytest.mark.parametrize(
    ("index", "message"), [(DATES.shift(50), "none of their labels"), (DATES[:6].repeat(2), "dupl")]
)
def test_index_that_cannot_align_is_rejected(index, message):
    values = X_SERIES.set_axis(index)
    with pytest.raises(ValueError, match=message):
        FIT.predict(values)
    assert_array_equal(FIT.predict(values.reset_index(drop=True)), FIT.predict(X_COLUMN))
