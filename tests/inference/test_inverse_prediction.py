"""Estimates and confidence limits of x from `Fit.inverse`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slrfast

X = np.arange(40.0)
Y = 3 - 0.5 * X + np.random.default_rng(0).normal(size=40) * (1 + X / 20)
FIT = slrfast.fit(X, Y)
DAYS = np.datetime64("2030-01-01") + np.arange(40).astype("m8[D]")


def test_limits_are_where_interval_bands_equal_y():
    observation_result = FIT.inverse(-30, level=0.9)
    band = FIT.prediction_interval([observation_result.low, observation_result.high], level=0.9)
    assert_allclose([band.low[0], band.high[1], FIT.predict(observation_result.estimate)], -30)
    for fit in (FIT, FIT.robust(X, Y, cluster=X % 5, kind="CR1")):
        mean_result = fit.inverse(-30, replicates=None)
        band = fit.mean_interval([mean_result.low, mean_result.high])
        assert_allclose([band.low[0], band.high[1]], -30)


def test_interval_is_unbounded_unless_slope_is_significant():
    weak_slope_fit = slrfast.fit(X, Y + 0.48 * X)
    bounded_result, unbounded_result = (
        weak_slope_fit.inverse(1, level=1 - weak_slope_fit.slope_p * factor)
        for factor in (1.001, 0.999)
    )
    assert -np.inf < bounded_result.low < bounded_result.estimate < bounded_result.high < np.inf
    assert (unbounded_result.low, unbounded_result.high) == (-np.inf, np.inf)
    assert "no bounds" in str(unbounded_result)


def test_inverse_of_degenerate_fits_is_exact_or_undefined():
    def compute_inverse(x, y, target_y):
        result = slrfast.fit(x, y).inverse(target_y)
        return result.estimate, result.low, result.high

    assert compute_inverse(X, 2 * X, 7) == (3.5, 3.5, 3.5)
    assert_array_equal(compute_inverse([1, 2, 3], [1, 2, 1], 5), [np.nan, -np.inf, np.inf])
    assert_array_equal(compute_inverse([1, 2], [1, 3], 5), [3, np.nan, np.nan])
    assert np.isnan(compute_inverse(X, Y, np.nan)).all()


@pytest.mark.parametrize("unit", ["ns", "s", "D", "Y"])
@pytest.mark.parametrize("x", [DAYS, DAYS - DAYS[0]], ids=["dates", "durations"])
def test_time_x_matches_numeric_x(x, unit):
    result, numeric_result = slrfast.fit(x, Y, time_unit=unit).inverse(-30), FIT.inverse(-30)
    days = [(limit - x[0]) / np.timedelta64(1, "D") for limit in (result.low, result.high)]
    assert_allclose(days, [numeric_result.low, numeric_result.high], rtol=1e-12)
    assert result.estimate.dtype.kind == x.dtype.kind


def test_unrepresentable_dates_are_nat():
    unbounded_result = slrfast.fit(DAYS, Y + 0.48 * X).inverse(1)
    assert np.isnat(
        [unbounded_result.estimate, unbounded_result.low, unbounded_result.high]
    ).tolist() == [
        False,
        True,
        True,
    ]
    assert np.isnat(slrfast.fit(DAYS, Y).inverse([1e30, np.nan]).estimate).all()


def test_targets_broadcast_against_grouped_fits():
    fit = slrfast.fit(X, Y, by=np.where(X % 2, "odd", "even"))
    result = fit.inverse([[-1], [-5], [-9]], replicates=[1, 4])
    assert isinstance(result, slrfast.InversePrediction)
    assert result.low[2, 1] == fit.group("odd").inverse(-9, replicates=4).low
    columns = result.to_dict()
    assert columns["group"].tolist() == ["even", "odd"] * 3
    assert columns["y"].tolist() == [-1, -1, -5, -5, -9, -9]
    assert_array_equal(columns["high"], result.high.ravel())


def test_inverse_of_rolling_fits_matches_single_fit():
    result = slrfast.rolling(X, np.column_stack([Y, -Y]), 30).inverse(2)
    assert np.isnan(result.estimate[:29]).all()
    assert result.low[-1, 1] == pytest.approx(slrfast.fit(X[10:], -Y[10:]).inverse(2).low)


def test_narrow_interval_prints_distinct_limits():
    estimate, low, high = str(slrfast.fit(X + 2e9, Y).inverse(0)).splitlines()[3].split()[1:]
    assert float(low) < float(estimate) < float(high)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FIT.inverse(np.inf), "infinite"),
        (lambda: FIT.inverse(DAYS), "must be numbers"),
        (lambda: FIT.inverse(1, level=95), "level"),
        (lambda: FIT.inverse(1, replicates=0), "whole number"),
        (lambda: FIT.inverse(1, replicates=1.5), "whole number"),
        (lambda: FIT.inverse([1, 2], replicates=[1, 2, 3]), "do not broadcast"),
        (lambda: FIT.inverse(1, replicates=None, weights=2), "replicates=None"),
        (lambda: FIT.inverse(1, weights=0), "positive"),
        (lambda: slrfast.fit(X, Y, weights=X + 1).inverse(1), "Pass weights="),
        (lambda: FIT.robust(X, Y).inverse(1), "replicates=None"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("options", [{"kind": "HAC"}, {"kind": "HC3"}, {"cluster": X // 8}])
def test_each_limit_uses_df_at_its_x(options, intercept):
    y = X + np.random.default_rng(0).normal(size=40).cumsum()
    fit = slrfast.fit(X, y, intercept=intercept).robust(X, y, **options)
    targets = np.array([-50, 5, y.mean(), 90])
    level = min(0.95, 1 - 1.01 * fit.slope_p)
    result = fit.inverse(targets, replicates=None, level=level)
    for limit in (result.low, result.high):
        band = fit.mean_interval(limit, level=level)
        assert_allclose(abs(band.estimate - targets), band.high - band.estimate, rtol=1e-9)
    assert ((result.low < result.estimate) & (result.estimate < result.high)).all()
    stricter_result = fit.inverse(
        targets, replicates=None, level=1 - max(0.99 * fit.slope_p, 1e-15)
    )
    assert np.isinf(stricter_result.high).all() == (fit.slope_p > 1e-15)


def test_replicates_align_by_series_name():
    pd = pytest.importorskip("pandas")
    fit = slrfast.fit("x", ["a", "b"], data={"x": X, "a": Y, "b": 2 * Y})
    aligned_result = fit.inverse(1, replicates=pd.Series({"b": 9, "a": 1}))
    assert_array_equal(aligned_result.low, fit.inverse(1, replicates=[1, 9]).low)


def test_report_names_transformed_y():
    result = slrfast.fit("x", "log(z)", data={"x": X, "z": np.exp(Y)}).inverse(1)
    assert "log(z)  estimate" in str(result)
    assert "observations of log(z)" in str(result)
