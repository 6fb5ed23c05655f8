"""Second-pass statistics match R, statsmodels and high-precision textbook formulas."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.stats.diagnostic import het_white
from statsmodels.stats.stattools import jarque_bera
from support import dense_covariance as dense
from support.second_pass import (
    HARD_CASES,
    INFLUENCE_STATISTICS,
    LINE,
    ROW,
    TEXTBOOK_ROBUST_OPTIONS,
    compute_textbook_statistics,
    get_robust_statistics,
    make_autocorrelated_rows,
    select_valid_rows,
)

import slrfast

R_DATASETS = [
    "immunization",
    "cars",
    "airquality",
    "co2",
    "states",
    *(f"anscombe{i}" for i in "1234"),
]
R_INFLUENCE_NAMES = ["hatvalues", "rstandard", "rstudent", "cooks.distance"]
parametrize_model = pytest.mark.parametrize("model", ["ols", "origin", "wls"])


def fit_model(model, x, y, weights):
    rows = {"x": x, "y": y, "weights": weights if model == "wls" else None}
    return slrfast.fit(**rows, intercept=model != "origin"), rows


@parametrize_model
@pytest.mark.parametrize("name", R_DATASETS)
def test_second_pass_matches_r(reference_dir, name, model):
    x, y, w = np.genfromtxt(reference_dir / "r" / f"{name}.csv", delimiter=",", skip_header=1).T
    reference = json.loads((reference_dir / "r" / f"{name}.json").read_text())[model]
    fit, rows = fit_model(model, x, y, w)

    def assert_close(actual, expected):
        assert_allclose(actual, np.array(expected, float), rtol=1e-9, atol=1e-12)

    for actual, statistic_name in zip(fit.influence(**rows), R_INFLUENCE_NAMES, strict=True):
        assert_close(actual[~np.isnan(x + y)][:5], reference[statistic_name])
    diagnosis = fit.diagnose(**rows)
    assert_close(diagnosis.residual_quantiles, reference["residual_quantiles"])
    assert_close(diagnosis.durbin_watson, reference["durbin_watson"])
    assert_close(diagnosis.breusch_pagan.statistic, reference["breusch_pagan"]["statistic"])
    assert_close(diagnosis.breusch_pagan.pvalue, reference["breusch_pagan"]["p"])
    for kind in ("HC0", "HC1", "HC2", "HC3"):
        robust_fit = fit.robust(**rows, kind=kind)
        actual = [robust_fit.intercept_stderr, robust_fit.slope_stderr][model == "origin" :]
        assert_close(actual, reference[f"stderr_{kind.lower()}"])


def fit_statsmodels(model, x, y, weights, *extra_regressors):
    is_valid = ~np.isnan(y) & ((weights > 0) | (model != "wls"))
    design = np.column_stack([np.ones_like(x), x, *extra_regressors][model == "origin" :])
    return sm.WLS(y[is_valid], design[is_valid], weights[is_valid] if model == "wls" else 1.0).fit()


@parametrize_model
@pytest.mark.parametrize(("n", "lags"), [(30, 0), (30, 20), (700, 10), (6000, 7), (6000, 2500)])
def test_newey_west_matches_statsmodels(model, n, lags):
    columns = make_autocorrelated_rows(n)
    fit, rows = fit_model(model, **columns)
    expected = fit_statsmodels(model, **columns).get_robustcov_results(
        "HAC", maxlags=lags, use_correction=True, use_t=True
    )
    actual = fit.robust(**rows, kind="HAC", lags=lags, prewhiten=False)
    term_count = len(expected.params)
    assert_allclose(actual.cov[-term_count:, -term_count:], expected.cov_params(), rtol=1e-9)
    assert_allclose(actual.confint(), expected.conf_int()[-1], rtol=1e-9)
    mean_contrast = expected.t_test([1, 4.0][-term_count:])
    assert_allclose(actual.mean_interval(4.0).stderr, mean_contrast.sd.item(), rtol=1e-9)


@parametrize_model
@pytest.mark.parametrize("n", [12, 5000])
def test_jarque_bera_and_curvature_match_statsmodels(model, n):
    columns = make_autocorrelated_rows(n)
    fit, rows = fit_model(model, **columns)
    diagnosis = fit.diagnose(**rows)
    linear_fit = fit_statsmodels(model, **columns)
    statistic, pvalue, skewness, kurtosis = jarque_bera(linear_fit.wresid)
    actual = *diagnosis.jarque_bera[:2], diagnosis.skewness, diagnosis.excess_kurtosis
    assert_allclose(actual, [statistic, pvalue, skewness, kurtosis - 3], rtol=1e-9)
    quadratic_fit = fit_statsmodels(model, *columns.values(), columns["x"] ** 2)
    expected = (
        quadratic_fit.tvalues[-1],
        quadratic_fit.pvalues[-1],
        1 - quadratic_fit.ssr / linear_fit.ssr,
    )
    assert_allclose(diagnosis.curvature[:3], expected, rtol=1e-8)


@parametrize_model
@pytest.mark.parametrize("n", [7, 30, 600])
def test_durbin_watson_p_matches_dense_reference(model, n):
    columns = make_autocorrelated_rows(n)
    columns["y"] += np.random.default_rng(1).normal(0, 9, n)
    fit, rows = fit_model(model, **columns)
    expected = dense.compute_durbin_watson_p(**select_valid_rows(rows), intercept=fit.has_intercept)
    assert fit.diagnose(**rows).autocorrelation.pvalue == pytest.approx(expected, rel=1e-9)


@parametrize_model
def test_variance_statistics_sum_to_white_statistic(model):
    columns = make_autocorrelated_rows(500)
    fit, rows = fit_model(model, **columns)
    diagnosis = fit.diagnose(**rows)
    residuals = fit_statsmodels(model, **columns).wresid
    expected = het_white(residuals, sm.add_constant(select_valid_rows(rows)["x"]))[0]
    actual = diagnosis.breusch_pagan.statistic + diagnosis.variance_curvature.statistic
    assert actual == pytest.approx(expected, rel=1e-9)


def test_outlier_test_matches_statsmodels():
    x = np.arange(40.0)
    y = x + np.cos(3 * x) - 3 * (x == 17)
    diagnosis = slrfast.fit(x, y).diagnose(x, y)
    t, _, bonferroni = sm.OLS(y, sm.add_constant(x)).fit().outlier_test()[17]
    assert diagnosis.outlier_row == 17
    assert_allclose(diagnosis.outlier[:2], [t, bonferroni], rtol=1e-9)


@parametrize_model
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_case_within_tolerance(case, model):
    fit, rows = fit_model(model, *HARD_CASES[case], 1 + 7 * ROW % 5 / 2)
    exact = compute_textbook_statistics(**rows, intercept=fit.has_intercept)

    def assert_close(actual, expected):
        assert_allclose(actual, expected, rtol=0, atol=1e-13 * np.abs(expected).max())

    assert_close(fit.residuals(**rows), exact.residuals)
    for name in INFLUENCE_STATISTICS:
        assert_close(getattr(fit.influence(**rows), name), getattr(exact, name))
    assert_close(fit.diagnose(**rows).durbin_watson, exact.durbin_watson)
    for options in TEXTBOOK_ROBUST_OPTIONS:
        expected = compute_textbook_statistics(
            **rows, intercept=fit.has_intercept, **options
        ).robust
        assert_allclose(
            get_robust_statistics(fit.robust(**rows, **options))[:3], expected, rtol=1e-11
        )


@pytest.mark.parametrize(
    ("x", "scale"), [(1.7e12 + ROW, 1), (1e100 * ROW, 1e100), (1e-100 * ROW, 1e-100)]
)
def test_diagnosis_is_invariant_to_offset_and_scale(x, scale):
    baseline = slrfast.fit(ROW, LINE).diagnose(ROW, LINE).to_dict()
    transformed_statistics = slrfast.fit(x, scale * LINE).diagnose(x, scale * LINE).to_dict()
    for name, value in baseline.items():
        expected = value * scale if name.startswith("residual") else value
        assert transformed_statistics[name] == pytest.approx(expected, rel=1e-10, abs=0), name


def test_prewhitening_clips_rho():
    x = np.arange(600.0)
    y = np.sin(x / 40)
    robust_fit = slrfast.fit(x, y).robust(x, y, kind="HAC", prewhiten=True)
    assert_allclose(
        get_robust_statistics(robust_fit)[:3],
        compute_textbook_statistics(x, y, kind="HAC").robust,
        rtol=1e-11,
    )
    assert robust_fit.covariance_kind == "HAC (5 lags, prewhitened)"
