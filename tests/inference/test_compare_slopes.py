"""`Fit.compare_slopes`, against SciPy's Welch test and the exact oracle."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.oracle import fit_exact, sqrt

import slrfast


def make_rows(seed, row_count=30, noise=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    return x, 2 * x + noise * rng.normal(size=row_count)


def run_scipy_test(*estimates):
    """Run Welch's test on two (slope, stderr, df) tuples, as means of samples of size df + 1."""
    samples = [(slope, stderr * np.sqrt(df + 1), df + 1) for slope, stderr, df in estimates]
    return stats.ttest_ind_from_stats(*samples[0], *samples[1], equal_var=False)


def test_comparison_matches_scipy():
    samples = make_rows(0, 8, noise=3), make_rows(1, 40)
    lines = [stats.linregress(*rows) for rows in samples]
    expected = run_scipy_test(
        (lines[0].slope, lines[0].stderr, 6), (lines[1].slope, lines[1].stderr, 38)
    )
    actual = slrfast.fit(*samples[0]).compare_slopes(slrfast.fit(*samples[1]))
    assert actual[:2] == pytest.approx(tuple(expected), rel=1e-12)
    assert all(isinstance(value, float) for value in actual)


def test_comparison_matches_welch_f_test_of_two_groups():
    x, y = make_rows(2)
    fit = slrfast.fit(x, y, by=np.arange(30) < 9)
    t, pvalue, df = fit[0].compare_slopes(fit[1])
    expected = fit.compare().slopes_welch
    assert (t * t, pvalue, df) == pytest.approx(
        (expected.statistic, expected.pvalue, expected.df[1]), rel=1e-12
    )


@pytest.mark.parametrize(
    "make_fit",
    [
        lambda x, y: slrfast.fit(x, y).robust(x, y, kind="HC3"),
        lambda x, y: slrfast.fit(x, y, weights=1 + x * x),
        lambda x, y: slrfast.fit(x, y, intercept=False),
        lambda x, y: slrfast.Moments(halflife=5).update(x, y).fit(),
    ],
    ids=["robust", "weighted", "origin", "discounted"],
)
def test_uses_the_stderr_and_df_of_each_fit(make_fit):
    fits = make_fit(*make_rows(3)), slrfast.fit(*make_rows(4, 12))
    expected = run_scipy_test(*((fit.slope, fit.slope_stderr, fit.slope_df) for fit in fits))
    assert fits[0].compare_slopes(fits[1])[:2] == pytest.approx(tuple(expected), rel=1e-12)


@pytest.mark.parametrize("scale", [1e-90, 1, 1e90])
def test_difference_of_nearly_equal_slopes_is_accurate(scale):
    samples = [(x / scale, y * scale) for x, y in (make_rows(seed, noise=1e-9) for seed in (5, 6))]
    first_exact, second_exact = (fit_exact(*rows) for rows in samples)
    variances = first_exact.slope_stderr**2, second_exact.slope_stderr**2
    actual = slrfast.fit(*samples[0]).compare_slopes(slrfast.fit(*samples[1]))
    expected_t = (first_exact.slope - second_exact.slope) / sqrt(sum(variances))
    expected_df = 28 * sum(variances) ** 2 / (variances[0] ** 2 + variances[1] ** 2)
    assert actual.statistic == pytest.approx(float(expected_t), rel=1e-11)
    assert actual.df == pytest.approx(float(expected_df), rel=1e-12)


def test_degenerate_fits_give_infinite_or_nan_statistics():
    x = np.arange(5.0)
    slope_3_fit, slope_2_fit = slrfast.fit(x, 3 * x), slrfast.fit(x, 2 * x)
    assert slope_2_fit.compare_slopes(slope_3_fit)[:2] == (-np.inf, 0)
    assert np.isnan(slope_3_fit.compare_slopes(slope_3_fit)).all()
    assert np.isnan(slope_3_fit.compare_slopes(slrfast.fit([1, 2], [1, 5]))).all()


def make_table_fit(seed, keys, names):
    rng = np.random.default_rng(seed)
    table = {name: rng.normal(size=10 * len(keys)) for name in ("x", "a", "b", "c")}
    return slrfast.fit("x", names, data=pd.DataFrame(table | {"key": keys * 10}), by="key")


def test_aligns_by_key_and_series():
    fit = make_table_fit(7, ["p", "q", "r", None], ["a", "b", "c"])
    other_fit = make_table_fit(8, ["o", None, "r", "p"], ["c", "a"])[::-1]
    expected = np.full((3, 4, 3), np.nan)
    for row, key in ((0, "p"), (2, "r"), (3, None)):
        for column, name in ((0, "a"), (2, "c")):
            expected[:, row, column] = fit.group(key)[name].compare_slopes(
                other_fit.group(key)[name]
            )
    assert np.isfinite(expected).sum() == 18
    np.testing.assert_allclose(fit.compare_slopes(other_fit), expected, rtol=1e-14)
    assert np.isnan(fit.compare_slopes(other_fit[:0])).all()


def test_broadcasts_a_fit_without_groups_or_series():
    fit, other_fit = make_table_fit(9, [1, 2], ["a", "b"]), make_table_fit(10, [1, 2], ["a", "b"])
    for baseline, matching_fit in [
        (other_fit.group(2)["b"], other_fit.group(2)["b"]),
        (other_fit.group(2), other_fit.group(2)["b"]),
        (other_fit["a"], other_fit.group(1)["a"]),
    ]:
        actual = np.array(fit.compare_slopes(baseline))
        assert actual.shape == (3, 2, 2)
        np.testing.assert_allclose(
            actual[:, 0, 1], fit[0, 1].compare_slopes(matching_fit), rtol=1e-14
        )


def test_incomparable_fits_are_rejected():
    x, y = make_rows(11)
    times, keys = np.arange(30).astype("M8[D]"), np.arange(30) % 2
    fit, keyed_fit = slrfast.fit(x, y), slrfast.fit(x, y, by={"site": keys})
    with pytest.raises(TypeError, match="other must be a Fit"):
        fit.compare_slopes(fit.moments)
    with pytest.raises(TypeError, match="other must have number values as x"):
        fit.compare_slopes(slrfast.fit(times, y))
    with pytest.raises(ValueError, match="time_unit, 'D'; got 'h'"):
        slrfast.fit(times, y).compare_slopes(slrfast.fit(times, y, time_unit="h"))
    with pytest.raises(ValueError, match="swap the two fits"):
        fit.compare_slopes(keyed_fit)
    with pytest.raises(ValueError, match=r"grouped by \['site'\].*got \['day'\]"):
        keyed_fit.compare_slopes(slrfast.fit(x, y, by={"day": keys}))
    with pytest.raises(ValueError, match=r"shape of series, \(\); got \(2,\)"):
        keyed_fit.compare_slopes(slrfast.fit(x, np.c_[y, y]))
