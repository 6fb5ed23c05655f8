"""The `columns` and `level` arguments of `to_dict`, `to_pandas` and `to_polars`."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from scipy import stats

import slrfast
import slrfast.xarray
from slrfast._report.frames import STATISTICS

LIMITS = ["slope_low", "slope_high", "intercept_low", "intercept_high"]
ATTRIBUTE_NAMES = [
    name
    for name, member in vars(slrfast.Fit).items()
    if isinstance(member, property) and member.fget.__annotations__["return"] is slrfast._fit.PerFit
]
ROWS = pd.DataFrame(
    np.random.default_rng(0).normal(size=(60, 3)),
    pd.date_range("2024-01-01", periods=60, name="date"),
    ["x", "a", "b"],
).assign(
    site=pd.Categorical(["west", "east"] * 30, ["west", "east"], ordered=True),
    month=lambda rows: rows.index.to_period("M"),
)
FITS = {
    "single": lambda: slrfast.fit("x", "a", data=ROWS),
    "origin": lambda: slrfast.fit("x", "a", data=ROWS, intercept=False),
    "groups": lambda: slrfast.fit("x", ["a", "b"], data=ROWS, by=["site", "month"]),
    "no groups": lambda: slrfast.fit("x", "a", data=ROWS[:0], by="site"),
    "HC1": lambda: slrfast.fit("x", ["a", "b"], data=ROWS).robust(data=ROWS, kind="HC1"),
    "HAC": lambda: slrfast.fit("x", "a", data=ROWS, by="site").robust(data=ROWS, kind="HAC"),
    "within": lambda: slrfast.fit("x", ["a", "b"], data=ROWS, by="month").within(),
    "rolling": lambda: slrfast.rolling("x", ["a", "b"], 20, data=ROWS),
    "rolling by": lambda: slrfast.rolling("x", "a", "9D", data=ROWS, times="date", by="site"),
    "weighted rolling": lambda: slrfast.rolling("x", "a", 5, data=ROWS, weights="b^2"),
    "rolling origin": lambda: slrfast.rolling("x", ["a", "b"], 20, data=ROWS, intercept=False),
    "rolling trend": lambda: slrfast.rolling("date", ["a", "b"], 20, data=ROWS, time_unit="Y"),
    "expanding": lambda: slrfast.rolling("x", "a", None, data=ROWS),
    "ewm": lambda: slrfast.ewm("x", ["a", "b"], 10, data=ROWS),
    "ewm origin": lambda: slrfast.ewm("x", "a", 10, data=ROWS, intercept=False),
}
SCAN_SCRATCH_BYTES = 2 << 20  # Each thread that scans windows has a buffer of this size.
METHODS = ["to_dict", "to_pandas", "to_polars"]


def compute_expected(fit, name, level=0.95):
    if name not in LIMITS:
        return getattr(fit, name)
    parameter, limit_name = name.split("_")
    return fit.confint(parameter, level=level)[limit_name == "high"]


def measure_peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_every_scalar_statistic_is_a_column():
    assert sorted(STATISTICS) == sorted(ATTRIBUTE_NAMES + LIMITS)
    assert sorted(STATISTICS) == sorted(slrfast.xarray._STATISTICS)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", FITS)
def test_columns_equal_the_attributes_in_the_requested_order(kind, method):
    fit, names = FITS[kind](), list(STATISTICS[::-1])
    table = getattr(FITS[kind](), method)(names, level=0.9)
    label_names = [*(fit.groups or ()), *["series"] * (fit.series is not None)]
    assert list(getattr(table, "columns", table)) == label_names + names
    for name in names:
        expected = np.ravel(compute_expected(fit, name, 0.9))
        assert_array_equal(np.asarray(table[name]), expected, name, strict=True)


@pytest.mark.parametrize("kind", FITS)
def test_one_name_gives_the_statistic_in_the_shape_of_the_fit(kind):
    for name in STATISTICS:
        fit = FITS[kind]()
        actual, expected = fit.to_pandas(name), compute_expected(fit, name)
        assert_array_equal(np.asarray(actual), expected, name, strict=True)


def test_limits_and_q_values_match_scipy():
    table = slrfast.fit("x", "a", data=ROWS, by="site").to_dict([*LIMITS, "slope_q"], level=0.99)
    results = [stats.linregress(rows.x, rows.a) for _, rows in ROWS.groupby("site")]
    highs = [result.slope + stats.t.ppf(0.995, 28) * result.stderr for result in results]
    q_values = stats.false_discovery_control([result.pvalue for result in results])
    assert table["slope_high"] == pytest.approx(highs, rel=1e-12)
    assert table["slope_q"] == pytest.approx(q_values, rel=1e-12)


def test_xarray_equals_the_table():
    y = xr.DataArray(ROWS[["a", "b"]], dims=["date", "series"])
    dataset = slrfast.xarray.fit("date", y, "date", figures=STATISTICS, level=0.9)
    table = slrfast.fit(y.date.values, y.values).to_dict(STATISTICS, level=0.9)
    for name in STATISTICS:
        assert_array_equal(dataset[name].values, table[name], name)


def test_only_named_statistics_are_computed():
    fit = FITS["groups"]()
    fit.to_polars(["n", "slope"])
    assert vars(fit._line).keys() & set(STATISTICS) == {"n", "slope"}


@pytest.mark.parametrize("kind", ["rolling", "weighted rolling", "ewm"])
def test_window_states_are_not_built_for_scanned_statistics(kind):
    for name in set(STATISTICS) - {"n_missing", "loglik", "aic", "bic"}:
        fit = FITS[kind]()
        fit.to_dict(list(dict.fromkeys(["slope", name])))
        assert "state" not in vars(fit._line), name


@pytest.mark.parametrize("columns", ["slope", ("slope",), np.array(["slope"]), pd.Index(["slope"])])
def test_columns_accepts_a_name_or_any_sequence(columns):
    fit = FITS["groups"]()
    assert list(fit.to_dict(columns)) == ["site", "month", "series", "slope"]
    assert fit.to_polars(columns).columns == ["site", "month", "series", "slope"]


def test_key_is_renamed_only_if_a_column_has_its_name():
    fit = slrfast.fit(ROWS.x, ROWS.a, by={"n": ROWS.site})
    assert list(fit.to_dict(["slope"])) == ["n", "slope"]
    assert list(fit.to_dict(["n"])) == ["key_n", "n"]
    assert list(fit.to_pandas("n").reset_index()) == ["key_n", "n"]


@pytest.mark.parametrize("by", ["site", "month", ["site", "month"]])
def test_grouped_statistic_is_labelled_as_by_pandas(by):
    expected = ROWS.groupby(by)[["a", "b"]].count()
    fit = slrfast.fit("x", ["a", "b"], data=ROWS, by=by)
    pd.testing.assert_frame_equal(fit.to_pandas("n"), expected)
    pd.testing.assert_series_equal(fit["b"].to_pandas("n"), expected.b.rename("n"))


def test_missing_key_is_in_the_index():
    fit = slrfast.fit([1, 2] * 2, [1, 3, 2, 5], by={"k": ["a", "a", None, None], "j": [1] * 4})
    pd.testing.assert_frame_equal(fit.to_pandas("slope").reset_index(), fit.to_pandas(["slope"]))


def test_rolling_statistic_is_labelled_as_by_pandas():
    y = ROWS[["a", "b"]]
    expected = y.rolling(20).cov(ROWS.x).div(ROWS.x.rolling(20).var(), axis=0)
    fit = slrfast.rolling(ROWS.x, y, 20)
    pd.testing.assert_frame_equal(fit.to_pandas("slope"), expected)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).to_pandas("slope"), expected)
    pd.testing.assert_frame_equal(fit[30:].to_pandas("slope"), expected[30:], check_freq=False)
    pd.testing.assert_series_equal(
        fit["a"].to_pandas("slope"), expected.a.rename("slope"), check_freq=False
    )
    pd.testing.assert_series_equal(fit[-1].to_pandas("slope"), expected.iloc[-1].rename("slope"))
    transposed_slopes = slrfast.rolling(ROWS.x, y.T, 20, axis=1).to_pandas("slope")
    assert transposed_slopes.columns.equals(ROWS.index)


def test_unlabelled_fits_get_default_indexes():
    y_4d = np.random.default_rng(1).normal(size=(9, 2, 3, 4))
    fit = slrfast.fit(np.arange(9), y_4d)
    pd.testing.assert_frame_equal(fit[0].to_pandas("slope"), pd.DataFrame(fit.slope[0]))
    assert fit[0, 0, 0].to_pandas("slope") == fit.slope[0, 0, 0]
    with pytest.raises(ValueError, match=r"got the shape \(2, 3, 4\).*columns=\['slope'\]"):
        fit.to_pandas("slope")
    assert len(fit.to_pandas(["slope"])) == 24


@pytest.mark.parametrize("kind", ["groups", "rolling"])
@pytest.mark.parametrize("name", ["slope", "n", "rho", "slope_low"])
def test_writing_to_a_result_does_not_change_the_fit(kind, name):
    fit, expected = FITS[kind](), FITS[kind]().to_pandas(name)
    for _ in range(2):  # The second iteration reads cached statistics.
        frame = fit.to_pandas(name)
        frame.iloc[:, :] = 7
        frame.index.names = ["renamed"] * frame.index.nlevels
        fit.to_dict([name])[name][:] = 7
        assert_array_equal(compute_expected(fit, name), expected)
    assert fit.to_pandas(name).index.names == expected.index.names != frame.index.names


@pytest.mark.parametrize(
    "fit_windows",
    [
        lambda x, y: slrfast.rolling(x, y, 250, workers=1),
        lambda x, y: slrfast.rolling(x, y, 5, workers=1),
        lambda x, y: slrfast.rolling(x, y, 250, weights=x**2, workers=1),
        lambda x, y: slrfast.rolling(y.index, y, "90D", workers=1),
        lambda x, y: slrfast.ewm(x, y, 30, workers=1),
    ],
    ids=["long", "short", "weighted", "duration", "ewm"],
)
def test_slopes_of_500_series_take_the_memory_of_one_statistic(fit_windows):
    rng, dates = np.random.default_rng(2), pd.date_range("2020-01-01", periods=2500)
    x = pd.Series(rng.normal(size=2500), dates)
    y = pd.DataFrame(rng.normal(size=(2500, 500)), dates).add_prefix("stock")
    FITS["rolling"]().to_pandas("slope")  # Trigger lazy imports before measuring.
    fit = fit_windows(x, y)
    slopes, peak_bytes = measure_peak_memory(lambda: fit.to_pandas("slope"))
    assert y.size * 8 <= peak_bytes < y.size * 8 + SCAN_SCRATCH_BYTES
    assert slopes.index.equals(dates)
    assert slopes.columns.equals(y.columns)
    assert_array_equal(slopes, fit.slope)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"columns": "slop"}, ValueError, "columns must be among n, .*slope_q.*; got 'slop'"),
        ({"columns": ["n", "cov"]}, ValueError, "got 'cov'"),
        ({"columns": ["n", "slope", "n"]}, ValueError, "once; got 'n' twice"),
        ({"columns": ["site", "n"]}, ValueError, "omit 'site', which is always included"),
        ({"columns": ["series"]}, ValueError, "omit 'series'"),
        ({"columns": []}, ValueError, "at least one statistic"),
        ({"columns": [["n"]]}, TypeError, r"names of statistics; got \['n'\]"),
        ({"columns": {"n", "r"}}, TypeError, "a list of names or None; got set"),
        ({"columns": 0.9}, TypeError, "got float"),
        ({"level": 0.9}, ValueError, "level=0.9 applies only to slope_low"),
        ({"columns": "slope", "level": 0.9}, ValueError, "level=0.9 applies only"),
        ({"columns": "slope_low", "level": 95}, ValueError, "between 0 and 1.*got 95"),
        ({"columns": "slope_low", "level": None}, ValueError, "between 0 and 1.*got None"),
    ],
)
def test_invalid_arguments_are_rejected(method, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(FITS["groups"](), method)(**arguments)
