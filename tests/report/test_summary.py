"""The text and HTML output of `Fit.summary` and `Fit.anova`."""

import html
import math
from pathlib import Path

import numpy as np
import pytest

import slrfast
from slrfast._report.layout import format_numbers, format_p_values
from slrfast._report.summary import build_summary

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "immunization.csv"
X, Y = np.loadtxt(EXAMPLE_PATH, delimiter=",", skiprows=1, unpack=True)
UNSAFE_NAME = "<script>\x1b[2J\x9b\u202e\nforged"


def get_normalized_lines(report):
    return [" ".join(line.split()) for line in str(report).splitlines()]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.605], ["0.605"]),
        ([1, 0.25], ["1.00", "0.25"]),
        ([123456.7], ["123457"]),
        ([100000], ["1e+05"]),
        ([0.0001234], ["0.0001234"]),
        ([9.99999], ["10"]),
        ([1.5e-8, 1000], ["1.5e-08", "1.0e+03"]),
        ([-0.0, math.nan, math.inf, -math.inf], ["0", "NaN", "Inf", "-Inf"]),
    ],
)
def test_number_format_matches_r(values, expected):
    assert format_numbers(values) == expected


def test_small_p_values_use_scientific_notation_or_upper_bound():
    assert format_p_values([0.5, 1.2e-6, 1e-300, math.nan], 3) == [
        "0.5",
        "1.2e-06",
        "< 2e-16",
        "NaN",
    ]
    assert format_p_values([0.0]) == ["< 2.2e-16"]


def test_summary_matches_r_layout():
    fit = slrfast.fit(X, Y)
    quantiles = np.quantile(Y - fit.predict(X), [0, 0.25, 0.5, 0.75, 1])
    assert str(build_summary(fit._line, quantiles)).splitlines()[2:] == [
        "Residuals:",
        "    Min      1Q  Median      3Q     Max",
        "-99.979 -16.579   0.067  20.849  89.776",
        "",
        "Coefficients:",
        "            Estimate Std. Error t value Pr(>|t|)",
        "(Intercept) 224.3163    31.4403   7.135 1.20e-06 ***",
        "x            -2.1359     0.3893  -5.486 3.28e-05 ***",
        "---",
        "Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1",
        "",
        "Residual standard error: 40.14 on 18 degrees of freedom",
        "Multiple R-squared: 0.6258,  Adjusted R-squared: 0.605",
        "F-statistic: 30.1 on 1 and 18 DF,  p-value: 3.281e-05",
        "Rows: 20",
    ]


def test_fit_repr_equals_summary():
    fit = slrfast.fit(X, Y)
    assert repr(fit) == str(fit.summary())
    assert ">-2.1359</td>" in fit._repr_html_()
    assert fit.summary().to_dict()["estimate"] == [fit.intercept, fit.slope]


def test_anova_matches_r_layout():
    table = slrfast.fit(X, Y).anova()
    assert get_normalized_lines(table)[2:5] == [
        "Df Sum Sq Mean Sq F value Pr(>F)",
        "x 1 48497 48497.0 30.101 3.281e-05 ***",
        "Residuals 18 29001 1611.2",
    ]
    assert table.to_dict()["mean_sq"] == pytest.approx([48497.049704631834, 29000.95029536818 / 18])


def test_summary_reports_fit_options():
    days = np.datetime64("2020-01-01") + np.arange(5).astype("m8[D]")
    data = {"day": days, "sales": [1, 3, np.nan, 5, 4], "w": [1, 2, 1, 2, 1]}
    fit = slrfast.fit("day", "sales", data=data, weights="w", intercept=False, time_unit="W")
    assert get_normalized_lines(fit)[:4] == [
        "Linear regression of sales on day",
        "Weighted least squares.",
        "The line is forced through the origin.",
        "day counts in weeks since 1970-01-01 UTC.",
    ]
    assert get_normalized_lines(fit)[-1] == "Rows: 4 (1 more left out for missing values)"
    assert "(Intercept)" not in str(fit)


def test_summary_reports_covariance_kind():
    lines = get_normalized_lines(slrfast.fit(X, Y).robust(X, Y, kind="HC3"))
    assert "Robust standard errors: HC3." in lines
    assert any(line.startswith("x -2.1359 0.3498") for line in lines)


@pytest.mark.parametrize(
    ("y", "slope_row"),
    [
        ([1, 3], "x 2 NaN NaN NaN"),
        ([1, 3, 5], "x 2 0 Inf < 2e-16 ***"),
        ([4, 4, 4], "x 0 0 NaN NaN"),
    ],
)
def test_degenerate_fits_print(y, slope_row):
    fit = slrfast.fit(range(len(y)), y)
    assert slope_row in get_normalized_lines(fit)
    assert "Residuals" in str(fit.anova())


@pytest.mark.parametrize(("scale", "slope"), [(1e100, "-2.136e+100"), (1e-100, "-2.136e-100")])
def test_extreme_magnitudes_print_significant_digits(scale, slope):
    assert slope in str(slrfast.fit(X, Y * scale))


@pytest.mark.parametrize("by", [None, UNSAFE_NAME + "key"])
def test_names_and_keys_are_escaped(by):
    data = {
        UNSAFE_NAME: X,
        "y": Y,
        UNSAFE_NAME + "key": np.array([UNSAFE_NAME, "b"] * 10, dtype=object),
    }
    fit = slrfast.fit(UNSAFE_NAME, "y", data=data, by=by)
    for report in (fit.summary(), fit.anova()):
        assert all(line.isprintable() for line in str(report).split("\n"))
        assert "\nforged" not in str(report)
        assert "<script>" not in report._repr_html_()
        assert html.escape("<script>") in report._repr_html_()


def test_grouped_summary_prints_one_row_per_key():
    keys = np.array(["007"] * 10 + ["b"] + [None] * 9, dtype=object)
    fit = slrfast.fit(X, Y, by={"site": keys})
    heading, _, header, first_row, singleton_row, missing_key_row = get_normalized_lines(fit)
    assert heading == "Linear regressions of y on x, by site"
    assert header.startswith("site n n_missing slope")
    assert first_row.startswith(f"007 10 0 {slrfast.fit(X[:10], Y[:10]).slope:.5g} ")
    assert singleton_row.startswith("b 1 0 NaN")
    assert missing_key_row.startswith("<missing> 9 ")
    assert list(fit.anova().to_dict())[:2] == ["site", "df_resid"]


def test_long_summary_is_truncated_but_to_dict_is_complete():
    slopes = np.arange(2000.0).reshape(40, 50)
    fit = slrfast.fit([0, 1, 2], np.multiply.outer([0, 1, 2], slopes))
    lines = get_normalized_lines(fit)
    assert len(lines) == 15
    assert lines[3].startswith("[0, 0] 3 0 0 ")
    assert lines[-2].startswith("[39, 49] 3 0 1999 ")
    assert lines[-1] == "10 of 2,000 fits shown."
    np.testing.assert_allclose(fit.summary().to_dict()["slope"], slopes.ravel())
    np.testing.assert_allclose(fit.anova().to_dict()["ss_regression"], 2 * slopes.ravel() ** 2)


def test_rolling_and_empty_fits_print():
    assert get_normalized_lines(slrfast.rolling(X, Y, 20))[-1].startswith("[19] 20 0 -2.1359 ")
    assert len(get_normalized_lines(slrfast.fit(X, np.empty((20, 0))))) == 3


def test_reports_concatenate():
    fit = slrfast.fit(X, Y)
    assert str(fit.summary() + fit.anova()) == f"{fit.summary()}\n\n{fit.anova()}"
