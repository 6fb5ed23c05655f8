"""Second-pass methods reject mismatched rows, invalid values and invalid options."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support.strategies import draw_arbitrary_rows, draw_ill_conditioned_rows

import slrfast

X = np.arange(30.0)
Y = 2 * X + np.cos(3 * X)
FIT = slrfast.fit(X, Y)
VALIDATING_METHODS = ["influence", "diagnose", "robust"]
parametrize_validating_method = pytest.mark.parametrize("method", VALIDATING_METHODS)
parametrize_method = pytest.mark.parametrize("method", ["residuals", *VALIDATING_METHODS])


def replace_value(values, value, index=7):
    return np.where(np.arange(len(values)) == index, value, values)


@parametrize_validating_method
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"x": X[:-1], "y": Y[:-1]}, "used 30 rows, but 29"),
        ({"x": np.r_[X, X], "y": np.r_[Y, Y]}, "used 30 rows, but 60"),
        ({"x": X, "y": replace_value(Y, Y[7] + 1e-6)}, "coefficients or residual"),
        ({"x": X, "y": replace_value(Y, 1e300)}, "coefficients or residual"),
        ({"x": X, "y": 2 * FIT.predict(X) - Y + 1e-6}, "coefficients or residual"),
        ({"x": Y, "y": X}, "coefficients or residual"),
        ({"x": X, "y": Y, "weights": np.full(30, 2)}, "no weights"),
        ({"x": X, "y": Y, "by": X > 9}, "no groups"),
        ({"x": X, "y": np.c_[Y, Y]}, r"shape \(2,\)"),
    ],
)
def test_mismatched_rows_are_rejected(method, rows, message):
    with pytest.raises(ValueError, match=f"rows do not match the fit.*{message}"):
        getattr(FIT, method)(**rows)


@parametrize_validating_method
def test_rows_that_deviate_from_exact_line_are_rejected(method):
    with pytest.raises(ValueError, match="rows do not match the fit"):
        getattr(slrfast.fit(X, 2 * X), method)(X, replace_value(2 * X, 14 + 1e-12))


def test_mismatch_error_names_group_or_series():
    by = np.where(X < 15, "a", "b")
    fit = slrfast.fit(X, Y, by=by)
    with pytest.raises(ValueError, match="in the group 'b'"):
        fit.robust(X, replace_value(Y, 0, 20), by=by, kind="HAC")
    with pytest.raises(ValueError, match="no group 'c'"):
        fit.influence(X, Y, by=replace_value(by, "c"))
    with pytest.raises(ValueError, match="by is required"):
        fit.robust(X, Y)
    with pytest.raises(ValueError, match=r"in the series \[1\]"):
        slrfast.fit(X, np.c_[Y, Y]).influence(X, np.c_[Y, -Y])
    with pytest.raises(ValueError, match=r"one regression.*fit\.group"):
        fit.diagnose(X, Y, by=by)


@parametrize_method
def test_exhausted_iterator_is_rejected(method):
    tables = iter([{"x": X, "y": Y}])
    fit = slrfast.fit("x", "y", data=tables)
    with pytest.raises(ValueError, match="exhausted"):
        getattr(fit, method)("x", "y", data=tables)


@parametrize_method
def test_invalid_value_error_reports_position(method):
    bound_method = getattr(FIT, method)
    with pytest.raises(ValueError, match="y is infinite at position 7"):
        bound_method(X, replace_value(Y, np.inf))
    with pytest.raises(ValueError, match="weights is negative at position 7"):
        bound_method(X, Y, weights=replace_value(np.ones(30), -1))
    with pytest.raises(ValueError, match=r"x .*missing.*position 7"):
        bound_method(replace_value(X, np.nan), Y, nan_policy="raise")
    with pytest.raises(TypeError, match="x must be number values"):
        bound_method(X.astype("M8[D]"), Y)


@parametrize_method
@pytest.mark.parametrize("min_periods", [None, 0])
def test_rolling_fit_is_rejected(method, min_periods):
    with pytest.raises(ValueError, match="rolling fits"):
        getattr(slrfast.rolling(X, Y, 5, min_periods=min_periods), method)(X, Y)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kind": "HC4"}, ValueError, "kind must be"),
        ({"lags": 2}, ValueError, "lags applies to kind='HAC'"),
        ({"kind": "HAC", "lags": -1}, ValueError, "at least 0"),
        ({"kind": "HAC", "lags": 1.5}, TypeError, "integer"),
        ({"kind": "HAC", "lags": 30}, ValueError, "less than the row count, 30"),
        ({"kind": "AR1", "lags": 2}, ValueError, "lags applies to kind='HAC'"),
        ({"prewhiten": False}, ValueError, "prewhiten applies to kind='HAC'"),
        ({"kind": "HAC", "prewhiten": "no"}, TypeError, "True, False or None"),
        ({"times": X}, ValueError, "times applies to"),
        ({"kind": "HAC", "times": X[1:]}, ValueError, "differ in length"),
        ({"df": 3}, ValueError, "df must be None or 'residual'"),
        ({"workers": 0}, ValueError, "workers"),
        ({"nan_policy": "drop"}, ValueError, "nan_policy"),
    ],
)
def test_invalid_options_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        FIT.robust(X, Y, **options)


def test_robust_fit_rejects_methods_that_assume_equal_variance():
    robust_fit = FIT.robust(X, Y)
    for call in (robust_fit.anova, lambda: robust_fit.prediction_interval(1)):
        with pytest.raises(ValueError, match="HC3"):
            call()


def test_valid_inputs_are_accepted():
    assert FIT.residuals([100], [0]) == pytest.approx([-FIT.predict(100)])
    assert FIT.residuals([], []).shape == (0,)
    assert FIT.robust(X[::-1], Y[::-1]).slope_t == pytest.approx(FIT.robust(X, Y).slope_t)
    days = np.arange(30).astype("M8[D]")
    datetime_fit = slrfast.fit(days, Y, time_unit="Y")
    assert datetime_fit.robust(days.astype("M8[ns]"), Y).slope_t == pytest.approx(
        FIT.robust(X, Y).slope_t
    )


@given(
    draw_ill_conditioned_rows(st.integers(2, 70) | st.integers(100, 7000)) | draw_arbitrary_rows(),
    st.booleans(),
    st.integers(0, 70),
)
def test_original_rows_are_always_accepted(columns, intercept, split_index):
    rows = {k: c for k, c in zip(("x", "y", "weights"), columns, strict=True) if c is not None}
    moments = slrfast.Moments()
    for row_slice in (slice(split_index, None), slice(split_index)):
        moments.update(**{name: column[row_slice] for name, column in rows.items()})
    assume(moments.sxx > 0)
    fit = moments.fit(intercept=intercept)
    leverage = fit.influence(**rows).leverage
    assert np.nansum(leverage) == pytest.approx(1 + intercept)
    assert np.count_nonzero(leverage >= 0) == fit.n
    newey_west = fit.robust(**rows, kind="HAC", prewhiten=True)
    assert np.isfinite(newey_west.slope_stderr) == (fit.df_resid > 0)
    for kind in ("HAC", "AR1"):
        serial_fit = fit.robust(**rows, kind=kind)
        if np.nanmax(leverage) < 0.999:
            assert np.isfinite([serial_fit.slope_stderr, serial_fit.slope_df]).all() == (fit.n >= 6)
    assert "Leverage" in str(fit.diagnose(**rows))
