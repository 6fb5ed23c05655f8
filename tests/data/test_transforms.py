"""Column expressions such as `log(x)` apply a transformation to the column."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import slrfast
from slrfast._columns.names import resolve_transform

X, Y = np.array([1.5, 2, 4, 9, 11, 20]), np.array([1.0, 3, 2, 5, 4, 7])
TABLE = {"x": X, "y": Y}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("log(x)", np.log(X)),
        (" log10( x ) ", np.log10(X)),
        ("log2(x)", np.log2(X)),
        ("log1p(x)", np.log1p(X)),
        ("1/log1p(x)^2", np.log1p(X) ** -2),
        ("sqrt(x)", np.sqrt(X)),
        *((f"x^{power}", X**power) for power in (-2, -1, -0.5, 0.5, 1, 2, 3, 1.25)),
        ("x ^ +.5", np.sqrt(X)),
        ("x^(-1/2)", X**-0.5),
        ("1/x", 1 / X),
        (" 1 / (x^2) ", X**-2),
        ("1/x^2", X**-2),
        ("1/sqrt(x)", X**-0.5),
        ("x^1/3", np.cbrt(X)),
    ],
)
def test_transform_applies_to_x_y_and_weights(name, values):
    for actual, expected in [
        (slrfast.fit(name, "y", data=TABLE), slrfast.fit(values, Y)),
        (slrfast.fit("y", name, data=TABLE), slrfast.fit(Y, values)),
        (slrfast.fit("x", "y", weights=name, data=TABLE), slrfast.fit(X, Y, weights=values)),
        (slrfast.rolling(name, "y", 3, data=TABLE), slrfast.rolling(values, Y, 3)),
    ]:
        assert_allclose(actual.slope, expected.slope, rtol=1e-13)
    assert slrfast.fit(name, "y", data=TABLE).x_name == name


@pytest.mark.parametrize("column", ["log(a)", "area (m^2)", "a^2", "two\nlines"])
@pytest.mark.parametrize("template", ["sqrt({})", "{}^0.5", "{}^(1/2)"])
def test_any_column_can_be_transformed(column, template):
    fit = slrfast.fit(template.format(column), "y", data={column: X, "a": Y, "y": Y})
    assert fit.slope == slrfast.fit(np.sqrt(X), Y).slope


@pytest.mark.parametrize("name", ["log(x)", "1/x"])
def test_exact_column_name_takes_precedence(name):
    assert slrfast.fit(name, "y", data={**TABLE, name: Y}).slope == 1


@pytest.mark.parametrize(
    "name", ["exp(x)", "x^y", "x^1/0", "x^(2", "log(x)+1", "log(2*x)", "log()", "2/x", "y/x", "1/"]
)
def test_unsupported_expression_is_not_evaluated(name):
    with pytest.raises(ValueError, match="there is no column"):
        slrfast.fit(name, "y", data=TABLE)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("log(x)", 0, "is not defined"),
        ("log10(x)", -2.5, "is not defined"),
        ("log2(x)", 0, "is not defined"),
        ("log1p(x)", -1, "is not defined"),
        ("log1p(x)", -2, "is not defined"),
        ("sqrt(x)", -1, "is not defined"),
        ("x^-1", 0, "is not defined"),
        ("1/x", 0, "is not defined"),
        ("x^-1", np.inf, "is not defined"),
        ("x^0.3", -8, "is not defined"),
        ("x^4", 1e99, "overflows"),
    ],
)
def test_error_reports_value_outside_domain(name, value, reason):
    message = f"{name} {reason} for the value {value} of 'x' at position 7"
    with pytest.raises(ValueError, match=re.escape(message)):
        slrfast.fit(name, "y", data=[TABLE, {"x": [1, value], "y": [1, 2]}])


@pytest.mark.parametrize("name", ["log(x)", "x^0"])
def test_missing_values_stay_missing(name):
    table = {"x": np.ma.masked_equal([1, -999, 3, np.nan, 5, 6], -999), "y": Y}
    fit = slrfast.fit("y", name, data=table)
    assert (fit.n, fit.n_missing) == (4, 2)


def test_source_column_is_not_mutated():
    table = {"x": X.copy(), "y": Y}
    slrfast.fit("log(x)", "x", data=table)
    assert (table["x"] == X).all()


def test_time_column_is_rejected():
    with pytest.raises(TypeError, match=r"requires numbers, but .* has dtype"):
        slrfast.fit("log(x)", "y", data={"x": np.arange(6).astype("M8[D]"), "y": Y})


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_transforms_apply_to_files(tmp_path, extension):
    polars = pytest.importorskip("polars")
    path = tmp_path / f"rows.{extension}"
    getattr(polars.DataFrame({**TABLE, "y^2": X}), f"write_{extension}")(path)
    fit = slrfast.fit("log(x)", "y^2", weights="1/x", data=path)
    assert fit.slope == pytest.approx(slrfast.fit(np.log(X), X, weights=1 / X).slope, rel=1e-14)


def test_nested_transforms_are_composed():
    assert slrfast.fit("sqrt(log(x))^-1", "y", data=TABLE).slope == pytest.approx(
        slrfast.fit(np.log(X) ** -0.5, Y).slope, rel=1e-13
    )
    with pytest.raises(ValueError, match="not defined for the value 0"):
        slrfast.fit("log(x)^-1", "y", data={"x": [0, 2, 3], "y": [1, 3, 2]})


@pytest.mark.parametrize("weights", ["w", "sqrt(w)"])
def test_omitted_row_may_be_outside_domain(weights):
    omitted_rows = {"x": [0, -1, 0], "y": [1, np.nan, 1], "w": [0, 1, np.nan]}
    fit = slrfast.fit(
        "log(x)", "y", weights=weights, data=[{**TABLE, "w": np.ones(6)}, omitted_rows]
    )
    assert (fit.n, fit.n_missing) == (6, 2)
    assert fit.slope == pytest.approx(slrfast.fit(np.log(X), Y).slope, rel=1e-13)


def test_shared_x_must_be_in_domain_if_any_series_uses_it():
    table = {"x": [0, 1, 2, 3], "y": np.array([[np.nan, np.nan], [1, 2], [3, 1], [2, 5]])}
    assert list(slrfast.fit("log(x)", "y", data=table).n) == [3, 3]
    table["y"][0, 1] = 4
    with pytest.raises(ValueError, match="position 0"):
        slrfast.fit("log(x)", "y", data=table)


def test_error_reports_weight_outside_domain():
    with pytest.raises(ValueError, match="value 0 of 'w' at position 1"):
        slrfast.fit("x", "y", weights="w^-1", data={**TABLE, "w": [1, 0, 1, 1, 1, 1]})


@pytest.mark.parametrize("name", ["exp(x)", "1/ln(x)^2", "np.log(x)"])
def test_unknown_function_error_lists_supported_functions(name):
    with pytest.raises(ValueError, match=r"not a supported function.*log2\(col\).*log1p\(col\)"):
        slrfast.fit(name, "y", data=TABLE)


def test_log1p_is_accurate_near_zero():
    fit = slrfast.fit("x", "log1p(tiny)", data={"x": X, "tiny": 1e-20 * X})
    assert_allclose(fit.slope, 1e-20, rtol=1e-14)


@pytest.mark.parametrize(
    "name", ["log(x)", "log2(x)", "log10(x)", "log1p(x)", "sqrt(x)", "1/x", "x^-2", "log(1/x)^3"]
)
def test_inverse_recovers_the_column(name):
    transform = resolve_transform(name, ["x"])
    assert_allclose(transform.inverse(transform.function(X)), X, rtol=1e-14)


def test_prediction_applies_the_transformation_to_new_rows():
    fit = slrfast.fit("log2(x)", "y", data={"x": [1, 2, 4], "y": [1, 4, 7]})
    assert_allclose(fit.predict(data={"x": [32]}), [16])
