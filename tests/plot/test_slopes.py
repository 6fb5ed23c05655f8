"""`plot.slopes`, tested by inspecting the artists on the axes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slrfast

pytest.importorskip("matplotlib")
pytest.importorskip("pandas")

import pandas as pd
from matplotlib import dates
from matplotlib.figure import Figure

from slrfast import plot

ROW_COUNT = 200
X, Y, Z = np.random.default_rng(2).normal(size=(3, ROW_COUNT))
DAYS = pd.date_range("2024-01-01", periods=ROW_COUNT, name="day")


def draw_slopes(fit, ax=None, **options):
    ax = plot.slopes(fit, ax=ax or Figure().subplots(), **options)
    ax.figure.draw_without_rendering()
    return ax


def get_band_y_values(ax):
    return np.concatenate([path.vertices[:, 1] for path in ax.collections[0].get_paths()])


def get_y_tick_labels(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


@pytest.mark.parametrize("fit_windows", [slrfast.rolling, slrfast.ewm])
def test_curve_and_band_match_the_fit(fit_windows):
    fit = fit_windows(X, Y, 20)
    ax = draw_slopes(fit, level=0.9)
    assert_array_equal(ax.lines[0].get_data(), [np.arange(ROW_COUNT), fit.slope])
    bounds = np.ravel(fit.confint(level=0.9))
    assert_array_equal(np.unique(get_band_y_values(ax)), np.unique(bounds[np.isfinite(bounds)]))
    assert ax.get_ylabel() == "Slope, with its 90% interval"


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (DAYS, dates.date2num(DAYS)),
        (DAYS.tz_localize("Asia/Tokyo"), dates.date2num(DAYS) - 9 / 24),
        (DAYS.to_period("D"), dates.date2num(DAYS)),
        (pd.Index(DAYS.date), dates.date2num(DAYS)),
        (pd.MultiIndex.from_product([["a"], DAYS]), dates.date2num(DAYS)),
        (pd.to_timedelta(np.arange(ROW_COUNT), "min"), np.arange(ROW_COUNT) / 60),
        (1900 + np.arange(ROW_COUNT), 1900 + np.arange(ROW_COUNT)),
        (X.argsort(), np.arange(ROW_COUNT)),
        (X.astype(str), np.arange(ROW_COUNT)),
    ],
)
def test_monotonic_index_is_used_as_the_x_axis(index, expected):
    fit = slrfast.rolling("x", "y", 20, data=pd.DataFrame({"x": X, "y": Y}, index))
    assert_allclose(draw_slopes(fit).lines[0].get_data(), [expected, fit.slope], rtol=1e-12)


def test_explicit_times_are_sorted_and_missing_times_dropped():
    fit, times = slrfast.rolling(X, Y, 20), Z.copy()
    times[50] = np.nan
    order = times.argsort()[:-1]
    assert_array_equal(
        draw_slopes(fit, times=times).lines[0].get_data(), [Z[order], fit.slope[order]]
    )


def test_rolling_fit_has_one_curve_per_group_and_series():
    table = pd.DataFrame({"x": X, "y": Y, "z": Z, "site": ["a", "b"] * (ROW_COUNT // 2)})
    fit = slrfast.rolling("x", ["y", "z"], 20, data=table, by="site")
    with pytest.raises(ValueError, match="by is required for windows by group"):
        draw_slopes(fit)
    assert_array_equal(draw_slopes(fit[table.site == "b"]).lines[0].get_ydata(), fit.slope[1::2, 0])
    ax = draw_slopes(fit, by=table.site)
    assert [text.get_text() for text in ax.get_legend().texts] == ["a, y", "a, z", "b, y", "b, z"]
    assert_array_equal(ax.lines[2].get_data(), [np.arange(1, ROW_COUNT, 2), fit.slope[1::2, 0]])
    row_wise_fit = slrfast.rolling(X, np.stack([Y, Z]), 20, axis=1)
    assert_array_equal(draw_slopes(row_wise_fit).lines[1].get_ydata(), row_wise_fit.slope[1])
    assert_array_equal(
        draw_slopes(row_wise_fit[1:], axis=1).lines[0].get_ydata(), row_wise_fit.slope[1]
    )


def test_downsampling_preserves_extrema():
    x, y = np.random.default_rng(3).normal(size=(2, 300_000))
    x[123_456], y[123_456] = 3, 500
    fit = slrfast.rolling(x, y, 50)
    ax = draw_slopes(fit)
    slope = ax.lines[0].get_ydata()
    assert len(slope) <= 2000
    assert (np.nanmin(slope), np.nanmax(slope)) == (np.nanmin(fit.slope), np.nanmax(fit.slope))
    assert get_band_y_values(ax).max() == np.nanmax(fit.confint()[1])
    assert ax.get_ylim()[1] > np.nanmax(slope)


def test_y_limits_exclude_unstable_initial_windows():
    x = np.r_[0, 1e-6, X]
    assert np.ptp(draw_slopes(slrfast.rolling(x, np.r_[0, 1, Y], None)).get_ylim()) < 10


def test_forest_plot_aligns_a_second_fit_by_label():
    by = np.array([r"$\nosuch$", "b", "c", "d"])[np.arange(ROW_COUNT) % 4]
    fit = slrfast.fit(X, Y, by=by)
    ax = draw_slopes(fit[:3], label="first")
    assert_array_equal(ax.lines[1].get_data(), [fit.slope[:3], range(3)])
    assert_array_equal(np.array(ax.collections[0].get_segments())[..., 0].T, fit[:3].confint())
    draw_slopes(fit[2:], ax, label="second")
    assert get_y_tick_labels(ax) == [r"$\nosuch$", "b", "c", "d"]
    assert_allclose(ax.lines[2].get_ydata(), [2.2, 3.2])
    assert ax.yaxis_inverted()


def test_many_groups_with_unordered_keys_are_sorted_by_slope():
    fit = slrfast.fit(
        X, Y, by=[f"site {code}" for code in np.r_[-1, np.arange(ROW_COUNT - 1) % 60]]
    )
    ax = draw_slopes(fit)
    assert_array_equal(ax.lines[0].get_ydata(), np.sort(fit.slope)[:60])
    assert ax.get_xlabel() == "60 fits in the order of their slopes (1 more have none)"


MONTHS = pd.date_range("2020-01-01", periods=60, freq="MS")
LEVELS = [f"level {60 - index}" for index in range(60)]
FALLING_SLOPES = np.linspace(2, 1, 60)


def fit_falling_slopes(keys):
    x = np.tile([1, 2, 3], 60)
    return slrfast.fit(x, x * FALLING_SLOPES.repeat(3), by=keys)


@pytest.mark.parametrize(
    ("keys", "expected_x"),
    [
        (MONTHS, dates.date2num(MONTHS)),
        (pd.to_timedelta(np.arange(60), "D"), np.arange(60)),
        (np.arange(60) ** 2, np.arange(60) ** 2),
        ((np.arange(60) / 2).astype(str), np.arange(60) / 2),
        (MONTHS.to_period("M"), np.arange(60)),
        (MONTHS.strftime("%Y-%m"), np.arange(60)),
        (pd.Categorical(LEVELS, LEVELS, ordered=True), np.arange(60)),
    ],
)
def test_many_groups_with_ordered_keys_keep_key_order(keys, expected_x):
    ax = draw_slopes(fit_falling_slopes(keys.repeat(3)))
    assert_allclose(ax.lines[0].get_data(), [expected_x, FALLING_SLOPES])


def test_composite_keys_keep_key_order_and_label_the_ticks():
    ax = draw_slopes(fit_falling_slopes({"site": [r"$\nosuch$"] * 180, "month": MONTHS.repeat(3)}))
    assert_allclose(ax.lines[0].get_ydata(), FALLING_SLOPES)
    assert ax.get_xticklabels()[-1].get_text() == r"$\nosuch$, 2024-12-01"


def test_each_series_has_a_curve_in_key_order():
    table = {"x": X, "y": Y, "z": Z, "week": np.arange(ROW_COUNT) // 5}
    fit = slrfast.fit("x", ["y", "z"], data=table, by="week")
    ax = draw_slopes(fit)
    assert_array_equal([line.get_ydata() for line in ax.lines[:2]], fit.slope.T)
    assert [text.get_text() for text in ax.get_legend().texts] == ["y", "z"]


def test_series_named_by_year_keep_their_order():
    frame = pd.DataFrame(np.outer([1, 2, 3], FALLING_SLOPES), columns=range(1960, 2020))
    ax = draw_slopes(slrfast.fit([1, 2, 3], frame))
    assert_allclose(ax.lines[0].get_data(), [frame.columns, FALLING_SLOPES])


def test_missing_numeric_key_is_noted_in_the_axis_label():
    ax = draw_slopes(fit_falling_slopes(np.r_[:59, np.nan].repeat(3)))
    assert_allclose(ax.lines[0].get_ydata(), FALLING_SLOPES[:59])
    assert "missing" in ax.get_xlabel()


def test_invalid_arguments_are_rejected():
    fit = slrfast.rolling(X, Y, 20)
    with pytest.raises(ValueError, match="the fit's rows"):
        draw_slopes(fit, times=DAYS[1:])
    with pytest.raises(TypeError, match="not the name of a column"):
        draw_slopes(fit, times="day")
    with pytest.raises(ValueError, match="at most 10 curves"):
        draw_slopes(fit, by=np.arange(ROW_COUNT) % 11)
    with pytest.raises(ValueError, match=r"axis must be from -1 to 0 .* got 1"):
        draw_slopes(fit, axis=1)
    with pytest.raises(ValueError, match="only to an array of fits from rolling"):
        draw_slopes(slrfast.fit(X, Y), times=DAYS)
    with pytest.raises(ValueError, match="requires a defined slope"):
        draw_slopes(fit[:5])
