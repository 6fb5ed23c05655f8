"""`ewm` matches the exact discounted fit of the preceding rows, standard errors included."""

import datetime as dt
import functools
import operator
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.cases import build_accuracy_cases, build_rolling_cases, make_noisy_line
from support.discounted import assert_discounted_fit
from support.strategies import draw_ill_conditioned_rows, random_generators

import slrfast
from slrfast._window import rolling

X, Y, _ = make_noisy_line(50)
HOUR = np.timedelta64(1, "h")
HOURS = np.arange(50).astype("M8[h]")
SCANNED_STATISTICS = (
    "slope",
    "intercept",
    "slope_stderr",
    "intercept_stderr",
    "sigma",
    "df_resid",
    "n",
)


def assert_ewm_accurate(x, y, halflife, end_indices=None, **options):
    """Compare the fits at `end_indices`, from the scan and from the states, with exact fits."""
    fit = slrfast.ewm(x, y, halflife, min_periods=1, **options)
    scanned = {name: getattr(fit, name) for name in SCANNED_STATISTICS}
    keys, times = options.get("by"), options.get("times", x)
    for end_index in range(len(x)) if end_indices is None else end_indices:
        rows = (
            np.arange(end_index + 1)
            if keys is None
            else np.flatnonzero(keys[: end_index + 1] == keys[end_index])
        )
        is_timed = isinstance(halflife, np.timedelta64)
        ages = times[end_index] - times[rows] if is_timed else np.arange(len(rows))[::-1]
        statistics = {name: values[end_index] for name, values in scanned.items()}
        statistics.update(n_missing=fit.n_missing[end_index], time_unit=fit.time_unit)
        for row_fit in (fit[end_index], SimpleNamespace(**statistics)):
            try:
                assert_discounted_fit(
                    row_fit, x[rows], y[rows], ages / halflife, options.get("intercept", True)
                )
            except AssertionError as error:
                error.add_note(f"in the fit at row {end_index}")
                raise
    return fit


@pytest.mark.parametrize("name", build_rolling_cases())
def test_hard_case_within_tolerance(name):
    x, y, _, _ = build_rolling_cases()[name]
    assert_ewm_accurate(x, y, 3, end_indices=range(0, 40, 3))


@pytest.mark.parametrize("halflife", [2, 40])
@pytest.mark.parametrize("name", build_accuracy_cases(1))
def test_benchmark_case_within_tolerance(name, halflife):
    x, y = build_accuracy_cases(6000)[name]
    assert_ewm_accurate(x, y, halflife, end_indices=[300, 5003] if halflife < 10 else [700])


@pytest.mark.parametrize("halflife", [0.05, 0.5, 1, 7.5, 1e3, 1e12])
@pytest.mark.parametrize("intercept", [True, False])
def test_error_within_tolerance_for_any_halflife_with_missing_values(halflife, intercept):
    x, y, _ = make_noisy_line(600)
    y[::7] = np.nan
    end_indices = [0, 1, 2, 3, 15, 16, 17, 255, 256, 257, 599]
    assert_ewm_accurate(1e9 + x, y, halflife, end_indices, intercept=intercept)


@settings(max_examples=40)
@given(
    draw_ill_conditioned_rows(st.integers(1, 60) | st.integers(250, 400)),
    random_generators,
    st.data(),
)
def test_ill_conditioned_rows_are_accurate(rows, rng, data):
    x, y, _ = rows
    n, halflife = len(x), data.draw(st.sampled_from([2, 5, 30, 1000]))
    options = {"intercept": data.draw(st.booleans())}
    if data.draw(st.booleans()):
        halflife *= HOUR
        options["times"] = np.cumsum(rng.choice([0, 1, 2, 9], n)).astype("M8[h]")
    if data.draw(st.booleans()):
        options["by"] = rng.integers(0, 3, n)
    assert_ewm_accurate(x, y, halflife, rng.permutation(n)[:3], **options)


def test_x_that_stays_constant_for_many_halflives():
    x, y, _ = make_noisy_line(5000)
    x[4800:] = 0.25
    assert_ewm_accurate(x, y, 4, end_indices=[4830, 4900, 4999])


@pytest.mark.parametrize("unit", ["D", "ns"])
def test_times_default_to_a_datetime_x(unit):
    days = (20_000 + np.cumsum(np.arange(50) % 3)).astype("M8[D]").astype(f"M8[{unit}]")
    assert_ewm_accurate(days, Y, 100 * HOUR, end_indices=[5, 30, 49], time_unit="W")


def test_long_halflife_is_accurate_over_many_rows():
    n, halflife = 2_000_000, 300_000
    x = np.arange(n) / n
    y = x * x  # Curvature makes the slope sensitive to the discount weights.
    w = np.exp2(-np.arange(n)[::-1] / halflife)
    expected = slrfast.fit(x, y, weights=w).slope
    assert slrfast.ewm(x, y, halflife).slope[-1] == pytest.approx(expected, rel=1e-12)


def test_slope_is_pandas_covariance_over_variance():
    pd = pytest.importorskip("pandas")
    x, y, _ = map(pd.Series, make_noisy_line(3000))
    x[5::13] = y[5::13] = np.nan
    weighted = x.ewm(halflife=12.5)
    expected = weighted.cov(y) / weighted.var()
    assert_allclose(slrfast.ewm(x, y, 12.5).slope, expected, rtol=1e-9, atol=1e-12)


def test_fit_is_unchanged_by_any_number_of_missing_rows():
    x, y, _ = make_noisy_line(30_000)
    y[100:-100] = np.nan
    fit = slrfast.ewm(x, y, 2)
    for statistic in (fit.slope, fit.slope_stderr, fit.df_resid):
        assert_allclose(statistic[100:-100], statistic[99], rtol=1e-11)
    assert_allclose(fit.slope[-97:], slrfast.ewm(x[-100:], y[-100:], 2).slope[3:], rtol=1e-11)


def test_time_gap_of_centuries_discards_earlier_rows():
    times = np.r_[np.arange(25) - 9 * 10**9, np.arange(25) + 9 * 10**9].astype("M8[s]")
    fit = slrfast.ewm(X, Y, "5s", times=times.astype("M8[ns]"))
    expected = slrfast.ewm(X[25:], Y[25:], 5)
    assert np.isfinite(fit.slope[1:]).all()
    for name in ("slope", "slope_stderr"):
        assert_allclose(getattr(fit, name)[27:], getattr(expected, name)[2:], rtol=1e-11)


@pytest.mark.parametrize("x_is_time", [True, False])
@pytest.mark.parametrize(("halflife", "max_coverage"), [(3, 98), (10, 96.2), (50, 96.2)])
def test_slope_interval_coverage_within_bounds(halflife, max_coverage, x_is_time):
    rng, n, covered = np.random.default_rng(1), 8 * halflife, []
    for _ in range(4):
        x = np.arange(n, dtype=float) if x_is_time else rng.normal(size=(n, 10_000))
        y = rng.normal(size=(n, 10_000))
        low, high = slrfast.Moments(halflife=halflife).update(x, y).fit().confint()
        covered.append((low < 0) & (high > 0))
    assert 94.5 <= 100 * np.mean(covered) <= max_coverage


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("is_timed", [False, True])
def test_grouped_multiple_series_match_single_series_fits(order, is_timed):
    rng = np.random.default_rng(0)
    x, y = rng.random(400), np.asarray(rng.random((400, 37)), order=order)
    y[y < 0.05] = np.nan
    options = {"by": rng.integers(0, 2, 400), "halflife": "9h" if is_timed else 9}
    if is_timed:
        options["times"] = np.cumsum(rng.integers(0, 3, 400)).astype("M8[h]")
    fit = slrfast.ewm(x, y, **options)
    for series in (0, 17, 36):
        single_fit = slrfast.ewm(x, y[:, series], **options)
        for name in ("slope", "slope_stderr", "n_missing"):
            assert_allclose(getattr(fit, name)[:, series], getattr(single_fit, name), 1e-10, 1e-12)
        assert_allclose(fit[:, series].sigma, single_fit.sigma, 1e-10)


@pytest.mark.parametrize("fit_windows", [slrfast.rolling, slrfast.ewm])
def test_named_series_keep_their_names_and_index(fit_windows):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"m": X, "a": Y, "b": -Y, "g": np.arange(50) % 2}, index=HOURS)
    fit = fit_windows("m", ["a", "b"], 6, data=frame, by="g")
    assert list(fit.series) == ["a", "b"]
    assert_allclose(fit["b"].slope, fit_windows(X, -Y, 6, by=frame["g"].to_numpy()).slope, 1e-10)
    assert fit["b"].to_pandas().index.equals(frame.index)
    assert fit_windows(X, frame[["a", "b"]].T, 6, axis=1).series is None


@pytest.mark.parametrize("fit_windows", [slrfast.rolling, slrfast.ewm])
@pytest.mark.parametrize("shape", [(150_000,), (3000, 50)])
def test_results_are_independent_of_workers_and_access_order(fit_windows, shape):
    x, y = np.random.default_rng(0).normal(size=(2, *shape))
    y[1000:1100] = x[1000:1100]  # Windows with zero residuals must be recomputed.
    first, second = fit_windows(x, y, 30, workers=1), fit_windows(x, y, 30, workers=3)
    assert_array_equal(first.slope, second[...].slope)
    assert_array_equal(first.slope_stderr, second.slope_stderr)
    third = fit_windows(x, y, 30, workers=2)
    assert_array_equal([third.r2, third.slope], [first.r2, first.slope])


STATISTICS = "slope", "intercept", "slope_p", "intercept_stderr", "r2", "sigma"
ACCESSORS = {
    **{name: operator.attrgetter(name) for name in (*STATISTICS, "n", "n_missing", "df_resid")},
    "predict": lambda fit: fit.predict(0.5),
    "selection": lambda fit: fit[...].slope_stderr,
    # `moments` includes windows with fewer than min_periods rows.
    "state": lambda fit: fit.moments.fit().slope,
}


@pytest.mark.parametrize("fit_windows", [slrfast.rolling, slrfast.ewm])
@pytest.mark.parametrize("case", ["long", "missing", "offset", "short", "panel", "by", "origin"])
def test_any_access_order_gives_same_statistics_in_at_most_four_scans(
    fit_windows, case, monkeypatch
):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, *{"short": [300], "panel": (501, 3, 7)}.get(case, [9001])))
    x[100:200], y[230:290] = 1, 3 * x[230:290]
    if case == "missing":
        y[rng.random(y.shape) < 0.1] = np.nan
    if case == "offset":
        x, y = 1e9 + x, 1e9 + x + 1e-5 * y
    options = {"by": {"by": np.arange(len(x)) % 3}, "origin": {"intercept": False}}.get(case, {})
    create_fit = functools.partial(fit_windows, x, y, 30, min_periods=27, **options)
    stored = create_fit()[...]
    expected = {name: accessor(stored) for name, accessor in ACCESSORS.items()}
    scans, scan_window_blocks = [], rolling.scan_window_blocks
    monkeypatch.setattr(
        rolling, "scan_window_blocks", lambda *args: scans.append(scan_window_blocks(*args))
    )
    for order in [ACCESSORS, *([first, *rng.permutation([*ACCESSORS])] for first in ACCESSORS)]:
        fit = create_fit()
        scans.clear()
        for name in order:
            # The scan computes intercept_stderr by a different formula than the state.
            tolerance = 1e-14 if name == "intercept_stderr" else 0
            assert_allclose(ACCESSORS[name](fit), expected[name], tolerance, err_msg=name)
        assert 1 <= len(scans) <= 4
    fit = create_fit()
    scans.clear()
    # A fourth scan occurs only if the first access is to `slope`.
    for name in ("intercept", *ACCESSORS):
        ACCESSORS[name](fit)
    assert len(scans) <= 3


def test_undefined_statistics_are_nan_or_raise():
    fit = slrfast.ewm(X, Y, 5)
    for variant in (fit, fit[-1], pickle.loads(pickle.dumps(fit))):
        assert np.isnan([variant.loglik, variant.aic, variant.bic, variant.adj_r2]).all()
        assert np.ravel(variant.slope_stderr)[-1] == fit.slope_stderr[-1]
        with pytest.raises(ValueError, match="halflife"):
            variant.anova()
    with pytest.raises(ValueError, match="halflife"):
        fit[-1].robust(X, Y)
    text = str(fit[-1].summary())
    assert "half-life of 5 rows" in text
    assert f"on {fit.df_resid[-1]:.4g} degrees" in text


def test_min_periods_gives_nan_and_no_rows_give_empty_arrays():
    assert np.isnan(slrfast.ewm(X, Y, 5, min_periods=10).sigma).sum() == 9
    assert slrfast.ewm([], [], 5).slope_p.shape == (0,)
    assert slrfast.ewm([], [], 5).n_missing.shape == (0,)


@pytest.mark.parametrize("fit_windows", [slrfast.rolling, slrfast.ewm])
def test_all_duration_formats_give_the_same_slopes(fit_windows):
    pd = pytest.importorskip("pandas")
    times = HOURS + np.arange(50) * 5 * HOUR
    expected = fit_windows(X, Y, 36 * HOUR, times=times).slope
    durations = (
        "36h",
        "1.5D",
        " 2160 m",
        dt.timedelta(1.5),
        pd.offsets.Hour(36),
        pd.Timedelta("36h"),
    )
    for duration in durations:
        assert_array_equal(fit_windows(X, Y, duration, times=times).slope, expected)
    assert_array_equal(
        fit_windows(X, Y, pd.offsets.Day(2), times=times).slope,
        fit_windows(X, Y, "2D", times=times).slope,
    )
    for invalid_value, message in [
        (pd.offsets.MonthEnd(), "fixed"),
        ("3M", "unit"),
        ("90", "unit"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_windows(X, Y, invalid_value, times=times)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"halflife": invalid_value}, "halflife")
            for invalid_value in (0, -1, np.nan, np.inf, None, True, [3])
        ),
        ({"halflife": "-3h", "times": HOURS}, "positive"),
        ({"halflife": "3h"}, "times"),
        ({"halflife": 3, "times": HOURS}, "times requires halflife"),
        ({"halflife": "3h", "times": HOURS[::-1]}, "must not decrease"),
        ({"halflife": 3, "min_periods": -1}, "min_periods"),
        ({"halflife": 3, "y": np.r_[Y[:49], np.inf]}, "y is infinite at position 49"),
        ({"halflife": 3, "y": Y * 1e200}, "y is too large"),
        ({"halflife": 3, "y": np.r_[np.nan, Y[1:]], "nan_policy": "raise"}, "missing"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        slrfast.ewm(**{"x": X, "y": Y} | options)
