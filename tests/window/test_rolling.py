"""Each window of `rolling` matches the exact fit of the rows in that window."""

import datetime as dt
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.cases import build_accuracy_cases, build_rolling_cases, make_noisy_line
from support.oracle import ROLLING_TOLERANCE, assert_accurate, fit_exact
from support.strategies import draw_ill_conditioned_rows, random_generators

import slrfast
from slrfast._fit import get_model

X, Y, W = make_noisy_line(50)
HOUR = np.timedelta64(1, "h")


def make_irregular_times(n, rng):
    """Return `n` sorted times with ties, and with gaps longer than most windows."""
    return np.cumsum(rng.choice([0, 1, 2, 500], n, p=[0.3, 0.5, 0.195, 0.005])).astype("M8[h]")


def assert_windows_accurate(x, y, window, end_indices=None, **options):
    """Call `rolling`, and compare the windows at `end_indices` (default: all) with exact fits."""
    fit = slrfast.rolling(x, y, window, **options)
    assert fit.shape == (len(x),)
    weights, keys, times = options.get("weights"), options.get("by"), options.get("times", x)
    is_row_window = isinstance(window, int)
    min_periods = options.get("min_periods", window if is_row_window else 2)
    for end_index in range(len(x)) if end_indices is None else end_indices:
        rows = np.arange(len(x)) if keys is None else np.flatnonzero(keys == keys[end_index])
        if is_row_window or window is None:
            rows = rows[rows <= end_index][-(window or 0) :]
        else:
            rows = rows[
                (times[end_index] - window < times[rows]) & (times[rows] <= times[end_index])
            ]
        exact = fit_exact(
            x[rows],
            y[rows],
            None if weights is None else weights[rows],
            options.get("intercept", True),
        )
        try:
            if exact.n < min_periods:
                assert np.isnan(
                    [fit.slope[end_index], fit.sigma[end_index], fit.slope_p[end_index]]
                ).all()
            else:
                assert_accurate(fit[end_index], exact, ROLLING_TOLERANCE)
            assert (fit.n[end_index], fit.n_missing[end_index]) == (exact.n, exact.n_missing)
        except AssertionError as error:
            error.add_note(f"in the window that ends at row {end_index}")
            raise
    return fit


@pytest.mark.parametrize("name", build_rolling_cases())
def test_hard_case_is_within_tolerance(name):
    x, y, expected, _ = build_rolling_cases()[name]
    assert assert_windows_accurate(x, y, 5).slope[-1] == pytest.approx(
        expected["slope"], rel=ROLLING_TOLERANCE
    )
    assert_windows_accurate(x, y, 5, weights=W[:40], min_periods=2)
    assert_windows_accurate(x, y, 5 * HOUR, times=np.arange(40).astype("M8[h]"))
    assert_windows_accurate(x, y, None)


@pytest.mark.parametrize("window", [5, 300])
@pytest.mark.parametrize("name", build_accuracy_cases(1))
def test_benchmark_case_is_within_tolerance(name, window):
    x, y = build_accuracy_cases(6000)[name]
    assert_windows_accurate(
        x, y, window, end_indices=[window - 1, window, *range(4998, 5004), *range(400, 6000, 701)]
    )


@pytest.mark.parametrize(
    "window", [1, 2, 3, 15, 16, 17, 128, 255, 256, 257, 1000, 2049, 5003, None]
)
@pytest.mark.parametrize("has_weights_and_nan", [False, True], ids=["clean", "weights and NaN"])
def test_windows_at_kernel_block_boundaries_are_accurate(window, has_weights_and_nan):
    x, y, weights = make_noisy_line(11_000)
    options = {"weights": np.floor(weights * 1.5), "min_periods": 1} if has_weights_and_nan else {}
    if has_weights_and_nan:
        y[::11] = np.nan
    boundaries = {256, 512, 4096, window or 1, 2 * (window or 1), 10_999}
    end_indices = sorted({boundary + offset for boundary in boundaries for offset in (-1, 0)})
    assert_windows_accurate(1e9 + x, y, window, end_indices, **options)


@pytest.mark.parametrize("window", [3, 20, 700, 70_000])
def test_every_window_of_a_long_series_is_accurate(window):
    # With small integers the running sums are exact, so they can check every window at once.
    x, y = np.random.default_rng(0).integers(0, 30, (2, 300_000))
    cumulative_sums = np.cumsum([np.ones_like(x), x, y, x * x, x * y], axis=1)
    n, sx, sy, sxx, sxy = (
        cumulative_sums - np.pad(cumulative_sums, [(0, 0), (window, 0)])[:, :-window]
    )
    with np.errstate(invalid="ignore"):
        slope = (n * sxy - sx * sy) / (n * sxx - sx * sx)
    fit = slrfast.rolling(x, y, window, min_periods=2)
    assert_array_equal(fit.n, n)
    assert_allclose(fit.slope, slope, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("outlier", [1e9, 1e90])
@pytest.mark.parametrize("column", range(3), ids=["x", "y", "weight"])
@pytest.mark.parametrize("window", [7, 300])
def test_outlier_outside_window_has_no_effect(window, column, outlier):
    rows = np.array(make_noisy_line(1500))
    clean_fit = slrfast.rolling(rows[0], rows[1], window, weights=rows[2])
    outlier_indices = [0, 511, 512]
    rows[column, outlier_indices] = outlier
    outlier_fit = slrfast.rolling(rows[0], rows[1], window, weights=rows[2])
    unaffected_indices = np.setdiff1d(
        np.arange(1500), np.add.outer(outlier_indices, np.arange(window))
    )
    for statistic in ("slope", "sigma"):
        assert_allclose(
            getattr(outlier_fit, statistic)[unaffected_indices],
            getattr(clean_fit, statistic)[unaffected_indices],
            rtol=2e-11,
        )


@given(
    draw_ill_conditioned_rows(st.integers(1, 60) | st.integers(250, 1200)),
    random_generators,
    st.data(),
)
def test_ill_conditioned_rows_are_accurate(rows, rng, data):
    x, y, weights = rows
    n = len(x)
    length = data.draw(st.integers(1, 12) | st.integers(1, n + 2))
    window = data.draw(st.sampled_from([length, length * HOUR, None]))
    options = {"weights": weights, "intercept": data.draw(st.booleans())}
    if isinstance(window, np.timedelta64):
        options["times"] = make_irregular_times(n, rng)
    if data.draw(st.booleans()):
        options["min_periods"] = data.draw(st.integers(1, min(length, 4)))
    if data.draw(st.booleans()):
        options["by"] = rng.integers(0, 3, n)
    assert_windows_accurate(x, y, window, rng.permutation(n)[:15], **options)


@pytest.mark.parametrize("hours", [1, 4, 400, 6000])
def test_time_windows_are_accurate_with_tied_and_irregular_times(hours):
    rng = np.random.default_rng(hours)
    x, y, _ = make_noisy_line(5000)
    end_indices = [0, 1, 4999, *rng.integers(0, 5000, 25)]
    assert_windows_accurate(x, y, hours * HOUR, end_indices, times=make_irregular_times(5000, rng))


def test_rows_with_equal_times_share_a_window():
    times = np.array([0, 1, 1, 1, 2, 3], "M8[h]")
    assert slrfast.rolling(X[:6], Y[:6], 2 * HOUR, times=times).n.tolist() == [1, 4, 4, 4, 4, 2]


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
@pytest.mark.parametrize(
    "window", [np.timedelta64(3, "D"), np.timedelta64(49, "h"), dt.timedelta(3)]
)
def test_times_default_to_a_datetime_x(unit, window):
    days = np.arange(20_000, 20_050).astype("M8[D]").astype(f"M8[{unit}]")
    fit = slrfast.rolling(days, Y, window, time_unit="W")
    assert fit.n.tolist() == [1, 2] + [3] * 48
    assert_accurate(fit[-1], fit_exact(days[-3:], Y[-3:], time_unit="W"), ROLLING_TOLERANCE)


def test_time_window_may_exceed_int64_nanosecond_range():
    times = np.array(["1700-01-01", "1970-01-01", "2250-01-01"], "M8[ns]")
    fit = slrfast.rolling(X[:3], Y[:3], np.timedelta64(400 * 365, "D"), times=times)
    assert fit.n.tolist() == [1, 2, 2]


def test_pandas_window_and_times_column_name_are_accepted():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {"a": X, "b": Y, "t": pd.date_range("2024-03-30", periods=50, freq="h", tz="CET")}
    )
    fit = slrfast.rolling("a", "b", pd.Timedelta(hours=6), times="t", data=frame)
    assert_allclose(fit.slope, slrfast.rolling(X, Y, 6, min_periods=2).slope, rtol=2e-11)
    assert (fit.x_name, fit.y_name) == ("a", "b")


@pytest.mark.parametrize("window", [4, 5 * HOUR, None], ids=["rows", "time", "expanding"])
def test_windows_are_per_group_and_preserve_row_order(window):
    ranks = np.random.default_rng(0).integers(0, 3, 50)
    # `times` decreases between groups, but never within a group.
    times = (np.arange(50) - 100 * ranks).astype("M8[h]")
    options = {"times": times} if isinstance(window, np.timedelta64) else {}
    assert_windows_accurate(X, Y, window, by=np.array(["c", "a", "b"])[ranks], **options)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    "options",
    [
        {"window": 6, "min_periods": 3},
        {"window": None, "weights": W},
        {"window": 9 * HOUR, "times": np.arange(50).astype("M8[h]"), "by": np.arange(50) % 2},
    ],
    ids=["rows", "expanding", "time by group"],
)
def test_windows_along_an_axis_match_single_series(axis, options):
    y_3d = np.random.default_rng(0).random((50, 2, 3))
    y_3d[y_3d < 0.1] = np.nan
    fit = slrfast.rolling(X, np.moveaxis(y_3d, 0, axis), axis=axis, **options)
    for i, j in np.ndindex(2, 3):
        single_fit = assert_windows_accurate(X, y_3d[:, i, j], end_indices=[49], **options)
        assert_allclose(np.moveaxis(fit.slope, axis, 0)[:, i, j], single_fit.slope, rtol=2e-11)


def test_window_of_one_row_through_the_origin_gives_y_over_x():
    assert_allclose(slrfast.rolling(X, Y, 1, intercept=False).slope, Y / X, rtol=1e-11)


@pytest.mark.parametrize("window", [5, 2**40])
def test_window_longer_than_the_data_respects_min_periods(window):
    assert np.isnan(slrfast.rolling(X[:3], Y[:3], window).slope).tolist() == [True] * 3
    assert_windows_accurate(X[:3], Y[:3], window, min_periods=2)


def test_empty_input_gives_no_windows():
    assert slrfast.rolling([], [], 5).slope.shape == (0,)


def test_window_below_min_periods_has_nan_statistics():
    fit = slrfast.rolling(X, Y, 10)
    for incomplete_fit in (fit[5], fit[:9]):
        statistics = [
            incomplete_fit.slope,
            incomplete_fit.intercept,
            incomplete_fit.r2,
            incomplete_fit.predict(1),
            *incomplete_fit.confint(),
        ]
        assert np.isnan(statistics).all()


def test_predict_uses_the_window_of_each_row():
    fit = slrfast.rolling(X, Y, 10)
    assert fit.predict(X)[-1] == pytest.approx(
        float(fit_exact(X[-10:], Y[-10:]).predict(X[-1])), 1e-11
    )
    assert len(fit.to_dict()["slope"]) == 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window"),
        ({"window": -3}, "window"),
        ({"window": 2.5}, "window"),
        ({"window": 0 * HOUR, "times": np.arange(50).astype("M8[h]")}, "window"),
        ({"window": 5, "min_periods": 6}, "min_periods"),
        ({"window": 5, "min_periods": -1}, "min_periods"),
        ({"window": HOUR}, "times"),
        ({"window": HOUR, "times": np.arange(50.0)}, "times"),
        ({"window": HOUR, "times": np.arange(49).astype("M8[h]")}, "times"),
        ({"window": HOUR, "times": np.arange(50)[::-1].astype("M8[h]")}, "times"),
        ({"window": HOUR, "times": np.array(["NaT"] + ["2024"] * 49, "M8[h]")}, "times"),
    ],
)
def test_invalid_window_raises(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        slrfast.rolling(X, Y, **options)


def test_times_may_be_repeated_for_each_series_but_not_differ():
    times, series = np.arange(50).astype("M8[h]"), np.c_[X, Y]
    expected = slrfast.rolling(times, series, 5 * HOUR).slope
    assert_array_equal(slrfast.rolling(np.c_[times, times], series, 5 * HOUR).slope, expected)
    column = slrfast.rolling(times.reshape(-1, 1), series[:, :1], 5 * HOUR)
    assert_array_equal(column.slope, expected[:, :1])
    chunks = (
        {"t": times[start : start + 10], "y": series[start : start + 10]}
        for start in range(0, 50, 10)
    )
    assert_array_equal(slrfast.rolling("t", "y", 5 * HOUR, data=chunks).slope, expected)
    with pytest.raises(ValueError, match="same times for every series"):
        slrfast.rolling(np.c_[times, times + HOUR], series, 5 * HOUR)


def test_stream_may_reuse_its_category_codes():
    pd = pytest.importorskip("pandas")

    def generate_tables():
        codes = np.zeros(3, "i1")
        for code in (0, 1):
            codes[:] = code
            yield {"x": X[:3], "y": Y[:3], "key": pd.Categorical.from_codes(codes, ["a", "b"])}

    assert_array_equal(
        slrfast.rolling("x", "y", None, data=generate_tables(), by="key").n, [1, 2, 3] * 2
    )


@pytest.mark.parametrize(
    ("window", "common_y", "rare_y"), [(300, 0.3, 0.1 + 0.2), (20, 2**60, 2**60 + 1)]
)
def test_constant_y_is_exact_next_to_rows_that_differ_by_one_ulp(window, common_y, rare_y):
    rng = np.random.default_rng(1)
    x, y = rng.random(2000), np.where(rng.random(2000) < 0.5 / window, rare_y, common_y)
    y_ranges = np.ptp(np.lib.stride_tricks.sliding_window_view(y, window), axis=1)
    constant_fits = slrfast.rolling(x, y, window)[window - 1 :][y_ranges == 0]
    assert len(constant_fits) > 100
    assert_array_equal(constant_fits.slope, 0)
    assert np.isnan([constant_fits.slope_p, constant_fits.r2]).all()


@pytest.mark.parametrize("window", [3, 14, 15, 40, None, 9 * HOUR])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("variant", ["weights", "by", "axis"])
def test_scanned_statistics_match_stored_states(window, intercept, variant):
    rng = np.random.default_rng(5)
    x = np.cumsum(rng.integers(0, 3, 700)).astype("M8[h]")
    y = rng.normal(size=(700, 3) if variant == "axis" else 700)
    y[rng.random(y.shape) < 0.1] = np.nan
    options = {"weights": rng.integers(0, 4, 700), "by": rng.integers(0, 5, 700), "axis": 0}
    scanned_statistics, stored_statistics = (
        slrfast.rolling(
            x, y, window, intercept=intercept, min_periods=2, **{variant: options[variant]}
        )
        for _ in range(2)
    )
    for name in ("n", "slope", "intercept", "slope_p", "sigma", "r2"):
        np.testing.assert_array_equal(
            getattr(scanned_statistics, name), getattr(stored_statistics[...], name)
        )


def test_mutating_inputs_does_not_change_the_fit():
    x, y, weights = np.arange(50.0), np.arange(50.0) ** 2, np.ones(50)
    expected = slrfast.rolling(x, y, 20, weights=weights).to_dict()
    fit = slrfast.rolling(x, y, 20, weights=weights)
    x[:], y[:], weights[:] = 0, 0, 0
    np.testing.assert_equal(fit.to_dict(), expected)


def test_a_stream_with_a_length_may_reuse_its_buffers():
    class SizedStream:
        def __len__(self):
            return 2

        def __iter__(self):
            x, y = np.empty((2, 3))
            for slope in (1, 5):
                x[:] = 0, 1, 2
                y[:] = slope * x
                yield {"x": x, "y": y}

    assert slrfast.rolling("x", "y", 3, data=SizedStream()).slope[[2, 5]].tolist() == [1, 5]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("window", [15, 60, 300, 1000, 40 * HOUR, None])
@pytest.mark.parametrize("variant", ["default", "missing", "weights", "by"])
@pytest.mark.parametrize("n_series", [37, 50])
def test_multiple_series_match_single_series_fits(order, window, variant, n_series):
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.integers(0, 3, 1400)).astype("M8[h]")
    y = np.asarray(rng.normal(size=(1400, n_series)), order=order)
    if variant == "missing":
        y[rng.random(y.shape) < 0.1] = np.nan
    columns = {"weights": rng.integers(0, 4, 1400), "by": rng.integers(0, 2, 1400)}
    options = {"min_periods": 2} | {name: columns[name] for name in {variant} & columns.keys()}
    fit = slrfast.rolling(x, y, window, **options)
    scanned_statistics = {
        name: getattr(fit, name) for name in ("n", "slope", "sigma", "intercept_stderr")
    }
    for series in (0, 20, n_series - 1):
        single_fit = assert_windows_accurate(x, y[:, series], window, [300, 1399], **options)[...]
        for name, values in scanned_statistics.items():
            assert_allclose(values[:, series], getattr(single_fit, name), rtol=1e-10, atol=1e-13)
        assert_array_equal(fit.n_missing[:, series], single_fit.n_missing)


@pytest.mark.parametrize("noise_scale", [1e-1, 3e-3, 1e-3, 1e-5, 1e-9, 1e-14])
@pytest.mark.parametrize("window", [20, 250, 700])
def test_noise_levels_around_the_float64_fast_path_threshold_are_accurate(window, noise_scale):
    rng = np.random.default_rng(0)
    x = rng.random(6000)
    y = np.pi * x + noise_scale * rng.normal(size=6000)
    assert_windows_accurate(x, y, window, end_indices=range(4000, 6000, 167))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_row_counts_are_correct_without_missing_values(axis):
    y_3d = np.moveaxis(np.random.default_rng(0).random((50, 4, 5)), 0, axis).copy()
    fit = slrfast.rolling(X, y_3d, 20, axis=axis)
    assert_array_equal(fit.n, fit[...].n)


@pytest.mark.parametrize("fit_windows", [slrfast.rolling, slrfast.ewm])
def test_selection_updates_the_interleaves_groups_flag(fit_windows):
    keys = np.arange(50) % 2
    fit = fit_windows(X, np.c_[Y, W].T, 5, by=keys, axis=1)
    interleaved_fits, single_group_fits = (
        (fit, fit[0], fit[:, 10:], fit[1][5:]),
        (fit[:, keys == 1], fit[0][::2], fit[:, 3]),
    )
    copy = pickle.loads(pickle.dumps(fit))
    interleaved_fits, single_group_fits = (
        (*interleaved_fits, copy),
        (*single_group_fits, copy[:, keys == 0]),
    )
    assert all(get_model(selection).interleaves_groups for selection in interleaved_fits)
    assert not any(get_model(selection).interleaves_groups for selection in single_group_fits)


def make_panel(variant, shape):
    """Return x and y for `shape` (rows, series), with the feature that `variant` names."""
    rng = np.random.default_rng(7)
    x = rng.lognormal(0, 2, shape[0]) if variant == "heavy tails" else rng.random(shape[0])
    noise = rng.standard_t(1.5, shape) if variant == "heavy tails" else rng.normal(size=shape)
    if variant == "constant x":
        x[500:900] = 0.25
    y = 2 * x[:, None] + noise * (1e-9 if variant == "nearly exact" else 1)
    if variant == "constant y":
        y[300:1100, ::3] = 0.1
    if variant == "missing":
        y[rng.random(shape) < 1e-3], y[:700, 1], x[1000] = np.nan, np.nan, np.nan
    if variant == "large integers":
        x = np.arange(shape[0]) + np.where(np.arange(shape[0]) < 600, 0, 2**60)
    return x, y


PANEL_VARIANTS = [
    "normal",
    "heavy tails",
    "nearly exact",
    "constant x",
    "constant y",
    "missing",
    "large integers",
]


@pytest.mark.parametrize("variant", PANEL_VARIANTS)
@pytest.mark.parametrize("window", [20, 100, 256, 300, 1000])
@pytest.mark.parametrize("n_series", [1, 20, 50])
def test_slope_scan_is_accurate_and_bitwise_equal_to_other_scans(n_series, window, variant):
    x, y = make_panel(variant, (9000 if n_series == 1 else 1500, max(n_series, 2)))
    y = y[:, :n_series].copy()
    for min_periods in (None, 2):
        fits = [slrfast.rolling(x, y, window, min_periods=min_periods) for _ in range(3)]
        intercepts, stored_statistics = fits[1].intercept, fits[2][...]
        assert_array_equal(fits[0].slope, stored_statistics.slope)
        assert_array_equal(fits[1].slope, stored_statistics.slope)
        assert_array_equal(intercepts, stored_statistics.intercept)
    for end_index in (30, window, 1030, 1499):
        rows = slice(max(0, end_index + 1 - window), end_index + 1)
        exact = fit_exact(x[rows], y[rows, -1])
        assert_accurate(stored_statistics[end_index, -1], exact, ROLLING_TOLERANCE)


@pytest.mark.parametrize("window", [20, 700])
def test_panel_bits_do_not_depend_on_memory_order_threads_or_later_changes(window):
    x, y = make_panel("heavy tails", (3000, 100))
    expected = slrfast.rolling(x, y, window, workers=1).slope
    inputs = [y, np.asfortranarray(y), y[::-1].copy()[::-1], y[:, ::-1].copy("F")[:, ::-1]]
    fits = [slrfast.rolling(x, values, window, workers=3) for values in inputs]
    for values in (x, *inputs):
        values[:] = 0
    for fit in fits:
        assert_array_equal(fit.slope, expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("series", [0, 17, 49])
def test_panel_with_an_infinity_raises(order, series):
    x, y = make_panel("normal", (300, 50))
    y[299, series] = np.inf
    with pytest.raises(ValueError, match="infinit"):
        slrfast.rolling(x, np.asarray(y, order=order), 20)
