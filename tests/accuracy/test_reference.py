"""Agreement with R's `lm` and with NIST's certified values."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.helpers import MODEL_STATISTICS, ROOT
from support.routes import parametrize_routes

import slrfast

R_DATASETS = [
    "immunization",
    "cars",
    "airquality",
    "co2",
    "states",
    *(f"anscombe{i}" for i in "1234"),
]


def test_immunization_example_matches_reference_values():
    table = np.genfromtxt(ROOT / "examples" / "immunization.csv", delimiter=",", names=True)
    fit = slrfast.fit(table["immunized"], table["mortality"])
    assert (round(fit.intercept, 4), round(fit.slope, 4)) == (224.3163, -2.1359)
    assert (round(fit.sigma, 2), round(fit.f, 1), f"{fit.f_p:.3e}") == (40.14, 30.1, "3.281e-05")
    interval = fit.prediction_interval(10)
    assert (round(interval.low, 3), round(interval.high, 3)) == (100.459, 305.456)


def to_r_statistics(fit, x_new):
    terms = ["intercept", "slope"] if fit.has_intercept else ["slope"]
    mean_interval = fit.mean_interval(x_new)
    prediction = fit.prediction_interval(x_new, weights=1 if fit.weighted else None)
    suffixes = {"coef": "", "stderr": "_stderr", "t": "_t", "p": "_p"}
    return {
        **{name: getattr(fit, name) for name in ["n", "df_resid", *MODEL_STATISTICS]},
        **{
            name: [getattr(fit, term + suffix) for term in terms]
            for name, suffix in suffixes.items()
        },
        "confint95": [fit.confint(term) for term in terms],
        "confint99": [fit.confint(term, level=0.99) for term in terms],
        "vcov": fit.cov[-len(terms) :, -len(terms) :],
        "fit": fit.predict(x_new),
        "se_fit": mean_interval.stderr,
        "confidence95": [mean_interval.low, mean_interval.high],
        "prediction95": [prediction.low, prediction.high],
    }


@parametrize_routes
@pytest.mark.parametrize("name", R_DATASETS)
def test_fit_matches_r_lm(reference_dir, route, name):
    x, y, w = np.genfromtxt(reference_dir / "r" / f"{name}.csv", delimiter=",", skip_header=1).T
    results = json.loads((reference_dir / "r" / f"{name}.json").read_text())
    for model, options in {
        "ols": {},
        "origin": {"intercept": False},
        "wls": {"weights": w},
    }.items():
        r_results = results[model]
        for statistic, actual in to_r_statistics(
            route.fit(x, y, **options), r_results["x_new"]
        ).items():
            expected = r_results[statistic]
            if isinstance(expected, dict):
                expected = [expected["lwr"], expected["upr"]]
            assert_allclose(actual, expected, rtol=1e-9, err_msg=f"{model} {statistic}")


@parametrize_routes
@pytest.mark.parametrize("name", ["Norris", "NoInt1", "NoInt2"])
def test_fit_matches_nist_certified_values(reference_dir, route, name):
    lines = (reference_dir / "nist" / f"{name}.dat").read_text().splitlines()
    y, x = np.loadtxt(lines[60:]).T
    fit = route.fit(x, y, intercept=name == "Norris")
    actual_by_label = {
        "B1": [fit.slope, fit.slope_stderr],
        "Standard Deviation": [fit.sigma],
        "R-Squared": [fit.r2],
        "Regression": [1, fit.ss_regression, fit.ss_regression, fit.f],
        "Residual": [fit.df_resid, fit.ss_residual, fit.sigma**2],
    }
    if fit.has_intercept:
        actual_by_label["B0"] = [fit.intercept, fit.intercept_stderr]
    for label, actual in actual_by_label.items():
        certified_values = re.search(rf"(?m)^ *{label} +(-?\d.*)$", "\n".join(lines[30:60]))[
            1
        ].split()
        # NIST certifies results for the exact decimal data, but the float64 input is rounded.
        assert_allclose(
            actual, np.array(certified_values, float), rtol=10 * route.tolerance, err_msg=label
        )
