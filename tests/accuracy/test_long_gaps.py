"""Discounted fits across time gaps of thousands of half-lives, on every route."""

import pickle
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.discounted import assert_discounted_fit
from support.routes import take_rows
from support.strategies import random_generators

import slrfast
from slrfast import Moments

HALFLIFE = "1min"


def create_state(rows, **options):
    return Moments(halflife=HALFLIFE).update(**rows, **options)


def fit_by_ewm(rows, _, intercept):
    return slrfast.ewm(**rows, halflife=HALFLIFE, intercept=intercept, min_periods=1)[-1]


def fit_by_ewm_scan(rows, _, intercept):
    """Return the last row's statistics as the scan writes them, without storing the states."""
    names = "r2", "slope", "intercept", "slope_stderr", "intercept_stderr", "sigma", "df_resid", "n"
    fit = slrfast.ewm(**rows, halflife=HALFLIFE, intercept=intercept, min_periods=1)
    statistics = {name: getattr(fit, name)[-1] for name in (*names, "n_missing")}
    return SimpleNamespace(**statistics, time_unit=fit.time_unit)


def fit_by_one_update(rows, rng, intercept):
    return create_state(take_rows(rows, rng.permutation(len(rows["x"])))).fit(intercept=intercept)


def add_single_rows(rows, indices):
    state = Moments(halflife=HALFLIFE)
    for index in indices:
        state.update(**take_rows(rows, index))
    return state


def fit_by_single_rows(rows, _, intercept):
    return add_single_rows(rows, range(len(rows["x"]))).fit(intercept=intercept)


def fit_by_shuffled_single_rows(rows, rng, intercept):
    state = add_single_rows(rows, rng.permutation(len(rows["x"])))
    names = "slope", "intercept", "slope_stderr", "sigma", "r2"
    live_statistics = [state.get_statistic(name) for name in names]
    assert_array_equal(live_statistics, [getattr(state.fit(), name) for name in names])
    return state.fit(intercept=intercept)


def fit_by_single_rows_of_many_series(rows, rng, intercept):
    y = np.c_[rng.standard_normal((len(rows["x"]), 17)), rows["y"]]
    state = create_state(take_rows(rows | {"y": y}, slice(1)))
    for index in range(1, len(y)):
        state.update(rows["x"][index], y[index], times=rows["times"][index])
    return state.fit(intercept=intercept)[17]


def fit_by_merges(rows, rng, intercept):
    partition = rng.integers(0, 4, len(rows["x"]))
    states = [create_state(take_rows(rows, partition == index)) for index in np.unique(partition)]
    while len(states) > 1:
        left_state, right_state = (states.pop(rng.integers(len(states))) for _ in range(2))
        states.append(
            pickle.loads(pickle.dumps(left_state)) + Moments.from_dict(right_state.to_dict())
        )
    return states[0].fit(intercept=intercept)


def fit_by_regroup(rows, rng, intercept):
    state = create_state(rows, by=rng.integers(0, 3, len(rows["x"])))
    return state.regroup().fit(intercept=intercept)


def fit_by_merging_ewm_states(rows, _, intercept):
    even_state, odd_state = (
        fit_by_ewm(take_rows(rows, slice(start, None, 2)), None, True).moments for start in (0, 1)
    )
    return (even_state + odd_state).fit(intercept=intercept)


ROUTES = [
    fit_by_ewm,
    fit_by_ewm_scan,
    fit_by_one_update,
    fit_by_single_rows,
    fit_by_shuffled_single_rows,
    fit_by_single_rows_of_many_series,
    fit_by_merges,
    fit_by_regroup,
    fit_by_merging_ewm_states,
]


def assert_accurate_on_all_routes(x, y, minutes, rng, intercept=True):
    rows = {"x": x, "y": y, "times": minutes.astype("M8[m]")}
    for route in ROUTES:
        try:
            fit = route(rows, rng, intercept)
            assert_discounted_fit(
                fit, x, y, minutes[-1] - minutes, intercept, negligible_age=np.inf
            )
        except Exception as error:
            error.add_note(f"route: {route.__name__}")
            raise


def make_eras(rng):
    """Return (x, y, minutes) for 3 to 5 runs of rows, which often repeat an x or a y."""
    repeated_x, repeated_y = rng.choice([0.0, 5.0, -1e6 / 3]), rng.choice([0.0, 5.0, -10 / 3])
    eras, start_minute = [], 0
    for era_index in range(rng.integers(3, 6)):
        row_count = rng.integers(1, 5) if era_index else 4
        x, y = rng.standard_normal((2, row_count))
        if era_index and rng.random() < 0.8:
            x[:] = repeated_x
        if era_index and rng.random() < 0.6:
            y[:] = repeated_y if rng.random() < 0.8 else np.nan
        if x[0] != repeated_x and rng.random() < 0.4:
            y[0] = rng.choice([1e40, 1e80, 1e130])
        minutes = start_minute + np.cumsum(rng.integers(0, 3, row_count))
        start_minute = minutes[-1] + rng.choice([40, 127, 310, 420, 700, 980, 1100, 2500])
        eras.append((x, y, minutes))
    x, y, minutes = map(np.concatenate, zip(*eras, strict=True))
    return x * rng.choice([1, 1, 1e-90, 1e90]), y * rng.choice([1, 1, 1e-90]), minutes


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_fit_is_accurate_for_many_eras(seed, intercept):
    rng = np.random.default_rng(seed)
    assert_accurate_on_all_routes(*make_eras(rng), rng, intercept)


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_r2_is_accurate_for_any_merge_order_of_eras(order):
    # The rows at minutes 699 to 701 dominate Sxx and the RSS, and span two partitions.
    x, y = np.array([0.0, 1, 5, 2, 3, 5, 5]), np.array([0.0, 1, 9, 4, -2, 7, 7])
    minutes = np.array([0, 1, 700, 699, 701, 1400, 2100])
    rows = {"x": x, "y": y, "times": minutes.astype("M8[m]")}
    partitions = [0, 1], [2, 5], [3, 4], [6]
    state = Moments(halflife=HALFLIFE)
    for index in order:
        state += create_state(take_rows(rows, partitions[index]))
    assert_discounted_fit(state.fit(), x, y, minutes[-1] - minutes, negligible_age=np.inf)


@pytest.mark.parametrize("outlier", [1e80, 1e135])
@pytest.mark.parametrize("latest_x", [0.0, 5.0])
@pytest.mark.parametrize("intercept", [True, False])
def test_y_outlier_does_not_leak_into_a_run_of_constant_x(outlier, latest_x, intercept):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 9))
    x[6:], y[3] = latest_x, outlier
    assert_accurate_on_all_routes(x, y, np.r_[:6, 2000:2003], rng, intercept)


def test_slope_is_nan_if_an_outlier_at_the_constant_x_cancels_its_digits():
    x, y = np.array([0.3, 1.1, 2.7, 5, 5, 5, 6]), np.array([0.0, 1, 9, 1e80, 2, 3, 1])
    minutes = np.array([0, 1, 2, 400, 1400, 1401, 1402])
    fit = slrfast.ewm(x, y, HALFLIFE, times=minutes.astype("M8[m]"))
    assert_array_equal(np.isnan(fit.slope[1:]), [False, False, False, True, True, False])
    assert_discounted_fit(fit[-1], x, y, minutes[-1] - minutes, negligible_age=np.inf)


@pytest.mark.parametrize("outlier", 10.0 ** np.arange(3, 40, 4))
def test_slope_has_six_digits_or_is_nan_after_an_outlier_at_the_constant_x(outlier):
    rng = np.random.default_rng(0)
    x, y = np.array([0.3, 1.1, 2.7, 5, 5, 5]), np.array([0.0, 1, 9, outlier, 2, 3])
    for outlier_minute in 3, 40, 400:
        minutes = np.array([0, 1, 2, outlier_minute, 1400, 1401])
        rows = {"x": x[:, None], "y": y[:, None], "times": minutes.astype("M8[m]")}
        for route in fit_by_ewm, fit_by_one_update, fit_by_merges, fit_by_regroup:
            fit = route(rows, rng, True)
            if outlier < 1e8 or not np.isnan(fit.slope[0]):
                assert_discounted_fit(fit[0], x, y, 1401 - minutes, True, 1e-6, np.inf)


@pytest.mark.parametrize("gap_length", [10**6 + 1, 10**9 + 1, 10**15 + 1])
def test_relative_weights_are_independent_of_the_gap_length(gap_length):
    x, y = np.array([0.0, 1, 2, 3, 5, 5]), np.array([0.0, 1, 9, 4, 7, 7])
    ticks = np.array([0, 1, 2, 4, gap_length, gap_length + 1])
    rows = {"x": x, "y": y, "times": ticks.astype("m8[3us]")}
    even_state, odd_state = (
        Moments(halflife="7us").update(**take_rows(rows, slice(start, None, 2))) for start in (0, 1)
    )
    event_state = Moments(halflife="7us")
    for index in 5, 0, 3, 4, 1, 2:
        event_state.update(**take_rows(rows, index))
    # The slope is that of the first four rows, constrained to pass through the point (5, 7).
    weights = np.exp2(ticks[:4] * 3 / 7)
    expected = slrfast.fit(x[:4] - 5, y[:4] - 7, weights=weights, intercept=False)
    for fit in (even_state + odd_state).fit(), event_state.fit():
        assert (fit.slope, fit.r2) == pytest.approx((expected.slope, expected.r2), rel=1e-13)


def test_r2_is_zero_if_y_stays_constant_after_a_run_of_constant_x():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 110))
    x[5:105], y[5:] = 0.7, 0.3
    rows = {"x": x, "y": y, "times": (5 * np.arange(110)).astype("M8[m]")}
    for route in fit_by_ewm, fit_by_single_rows:
        assert route(rows, rng, True).r2 == pytest.approx(0, abs=1e-11)


def test_rows_expire_after_2_to_the_50_halflives():
    x, y = np.array([0.0, 1, 5, 6]), np.array([0.0, 1, 9, 7])
    for gap_length, is_defined in (2**50 - 2000, True), (2**50 + 2000, False), (2**62, False):
        times = np.array([0, 1, gap_length, gap_length + 1], "m8[ns]")
        slopes = slrfast.ewm(x, y, "1ns", times=times).slope
        assert np.isfinite(slopes[2]) == is_defined
        assert slopes[3] == pytest.approx(-2, rel=1e-13)


@pytest.mark.parametrize("series", range(4))
def test_released_state_at_the_weight_floor_accepts_late_rows(series):
    """The fixture is a slrfast 0.2 state of `x[:5]` and `y[:5]`."""
    latest_x, latest_y = [(5, [7, 7]), (0, [0, 0]), (5, [7, 4]), (5, [np.nan, np.nan])][series]
    x, y = np.r_[0.0, 1, 3, latest_x, latest_x, 2, 4], np.r_[0.0, 2, 1, latest_y, 6, -1]
    minutes = np.array([0, 1, 2, 1000, 1001, 1, 3])
    state = Moments.load(Path(__file__).parents[1] / "fixtures/format2_weight_floor.npz")[series]
    assert_discounted_fit(state.fit(), x[:5], y[:5], 1001 - minutes[:5], negligible_age=np.inf)
    state.update(x[5:], y[5:], times=minutes[5:].astype("M8[m]"))
    assert_discounted_fit(state.fit(), x, y, 1001 - minutes, negligible_age=np.inf)


@st.composite
def draw_rows_with_time_gaps(draw):
    """Draw (x, y, minutes): varying x, then runs of constant x or missing y, with time gaps."""
    rng = draw(random_generators)
    x, y = rng.standard_normal((2, draw(st.integers(4, 12))))
    steps = rng.integers(0, 3, len(x))
    repeated_x = draw(st.sampled_from([0.0, 5.0, -1e6 / 3]))
    time_steps = st.sampled_from([0, 1, 70, 127, 129, 310, 980]) | st.integers(0, 5000)
    for _ in range(draw(st.integers(1, 4))):
        run_length = draw(st.integers(1, 6))
        kind = draw(st.sampled_from(["repeated x", "repeated x", "missing y", "new x"]))
        x = np.r_[x, np.full(run_length, rng.standard_normal() if kind == "new x" else repeated_x)]
        y = np.r_[y, rng.standard_normal(run_length) + (np.nan if kind == "missing y" else 0)]
        steps = np.r_[
            steps, draw(time_steps), np.full(run_length - 1, draw(st.just(1) | time_steps))
        ]
    if draw(st.booleans()):  # Timestamps need both components of a double-double.
        x = np.datetime64("2031-01-01T00:00:00.123456789") + (x * 1e11).astype("m8[ns]")
    else:
        x *= draw(st.sampled_from([1, 1e-25, 1e-60, 1e-90, 1e90]))
    return x, y, np.cumsum(steps)


@settings(max_examples=settings.default.max_examples // 2)
@given(draw_rows_with_time_gaps(), random_generators)
def test_fit_is_accurate_across_time_gaps_of_any_length(rows, rng):
    x, y, minutes = rows
    assert_accurate_on_all_routes(x, y, minutes, rng)


@pytest.mark.parametrize("last_minute", [310, 5000])
def test_merge_of_states_that_span_the_same_time_gap_is_accurate(last_minute):
    x = np.array([0.0, 1, 5])
    first_rows = {"x": x, "y": x, "times": np.array([0, 1, last_minute], "M8[m]")}
    second_rows = {
        "x": x,
        "y": np.array([10.0, 3, 5]),
        "times": np.array([10, 11, last_minute], "M8[m]"),
    }
    all_rows = {name: np.r_[first_rows[name], second_rows[name]] for name in first_rows}
    for state in (
        create_state(first_rows) + create_state(second_rows),
        create_state(first_rows).update(**second_rows),
        create_state(all_rows, by=np.repeat([0, 1], 3)).regroup(),
        create_state(all_rows),
    ):
        assert state.fit().slope == pytest.approx(-0.15676508344030810, rel=1e-13)


@pytest.mark.parametrize("scale", [1, 1e-25, 1e-60, 1e-90])
def test_fit_is_accurate_if_an_old_row_has_the_latest_x(scale):
    x, y = np.array([0, 1, 5, 3, 5, 5]) * scale, np.array([0.0, 1, 9, 0, 5, 7])
    for row_count in 5, 6:
        minutes = np.array([0, 1, 3, 4, 1000, 1001])[:row_count]
        for seed in range(3):
            rng = np.random.default_rng(seed)
            assert_accurate_on_all_routes(x[:row_count], y[:row_count], minutes, rng)


@pytest.mark.parametrize("gap_length", [400, 900, 3000])
def test_r2_is_accurate_after_two_time_gaps_at_constant_x(gap_length):
    x, y = np.array([0.0, 1, 2, 5, 5]), np.array([0.0, 1, 9, 5, 7])
    times = np.array([0, 1, 2, 70, 70 + gap_length], "M8[m]")
    state = create_state({"x": x, "y": y, "times": times}, by=[0, 0, 0, 1, 1])
    assert state.regroup().fit().r2 == pytest.approx(0, abs=1e-11)


@pytest.mark.parametrize("gap_length", [30, 50, 70, 100, 400])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_repeated_timestamp_after_a_time_gap_is_accurate(gap_length, unit):
    rng, minutes = np.random.default_rng(0), np.r_[:6, gap_length, gap_length, gap_length]
    x = np.datetime64("2031-01-01T00:00:07.123456789").astype(f"M8[{unit}]")
    assert_accurate_on_all_routes(x + minutes.astype("m8[m]"), rng.standard_normal(9), minutes, rng)


def test_constant_x_for_thousands_of_halflives_is_accurate():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 300))
    x[20:] = 0.7
    assert_accurate_on_all_routes(x, y, 7 * np.arange(300), rng)


@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("outlier", [3.4e38, 1e60, 1e80, 1e135])
def test_outlier_before_a_time_gap_has_no_effect(column, outlier):
    rng = np.random.default_rng(0)
    columns = dict(zip("xy", rng.standard_normal((2, 12)), strict=True))
    columns[column][3] = outlier
    assert_accurate_on_all_routes(*columns.values(), np.r_[:6, 2000:2006], rng)


@pytest.mark.parametrize(("gap_length", "expected_format"), [(3, 2), (5000, 3)])
def test_only_scaled_states_are_saved_in_format_3(gap_length, expected_format, tmp_path):
    times = np.array([0, 1, 2, gap_length], "m8[m]")
    state = create_state({"x": [0, 1, 2, 5], "y": [1, 3, 2, 7], "times": times})
    state.save(path := tmp_path / "state.npz")
    with np.load(path) as arrays:
        assert arrays["slrfast_format"] == expected_format
    assert_array_equal(state.to_dict()["slrfast_format"], [expected_format])
    for restored in (Moments.load(path), Moments.from_dict(state.to_dict())):
        assert restored.fit().slope == state.fit().slope
