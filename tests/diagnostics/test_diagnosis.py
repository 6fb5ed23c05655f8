"""The flags, statistics, printed output and memory use of `Fit.diagnose`."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.helpers import ROOT
from support.second_pass import INFLUENCE_STATISTICS, make_autocorrelated_rows

import slrfast

QUANTILE_LEVELS = [0, 0.25, 0.5, 0.75, 1]


def fit_and_diagnose(x, y, **rows):
    return slrfast.fit(x, y, **rows).diagnose(x, y, **rows)


@pytest.mark.parametrize(
    ("dataset_number", "flags", "expected_text"),
    [
        (1, (), "No clear sign of curvature"),
        (2, ("curvature",), "curved"),
        (3, ("jarque_bera", "outlier", "cooks_distance"), "Row 2 makes 100%"),
        (4, ("leverage",), "Row 7 sets 100%"),
    ],
)
def test_anscombe_quartet_sets_the_expected_flags(
    reference_dir, dataset_number, flags, expected_text
):
    diagnosis = fit_and_diagnose(
        "x", "y", data=reference_dir / "r" / f"anscombe{dataset_number}.csv"
    )
    assert diagnosis.flags == flags
    assert expected_text in " ".join(str(diagnosis).split())


def test_each_violation_sets_only_its_flag():
    rng = np.random.default_rng(0)
    x, noise = rng.random(5000), rng.normal(size=5001)
    for flags, errors in {
        (): noise[1:],
        ("curvature",): noise[1:] + 3 * x**2,
        ("breusch_pagan",): noise[1:] * (1 + x),
        ("variance_curvature",): noise[1:] * (1 + 2 * (x - 0.5) ** 2),
        ("autocorrelation",): noise[1:] + 0.3 * noise[:-1],
        ("jarque_bera",): rng.gamma(8, size=5000),
    }.items():
        assert fit_and_diagnose(x, x + errors).flags == flags


def test_significant_small_effect_is_not_flagged():
    rng = np.random.default_rng(0)
    x = rng.random(1_000_000)
    diagnosis = fit_and_diagnose(x, x + rng.normal(size=len(x)) * (1 + 0.03 * x))
    assert diagnosis.breusch_pagan.pvalue < 1e-20
    assert diagnosis.breusch_pagan.effect == pytest.approx(0.03 * x.std(), rel=0.25)
    assert diagnosis.flags == ()
    assert "too small to matter" in " ".join(str(diagnosis).split())


def test_interpretation_reports_significance_and_remedy():
    x = np.arange(200)
    small_sample = fit_and_diagnose(
        "immunized", "mortality", data=ROOT / "examples" / "immunization.csv"
    )
    assert abs(small_sample.autocorrelation.effect) > 0.1
    interpretation = (
        " ".join(str(small_sample).split()).partition("Independence: ")[2].partition("Normal")[0]
    )
    assert "over the limit, but not significant" in interpretation
    text = " ".join(str(fit_and_diagnose(x, np.sin(x / 5))).split())
    assert "other checks, are unreliable" in text
    assert 'fit.robust(x, y, kind="HAC")' in text


def test_diagnosis_prints_summary_before_checks():
    diagnosis = fit_and_diagnose(
        "immunized", "mortality", data=ROOT / "examples" / "immunization.csv"
    )
    text = str(diagnosis)
    fragments = [
        "-99.979 -16.579",
        "Coefficients:",
        "F-statistic",
        "Durbin-Watson = 2.679",
        "Most inf",
    ]
    assert sorted(fragments, key=text.index) == fragments
    assert json.loads(json.dumps(diagnosis.to_dict()))["durbin_watson"] == diagnosis.durbin_watson
    assert str(pickle.loads(pickle.dumps(diagnosis))) == text


def test_column_name_is_escaped():
    rows = make_autocorrelated_rows(30)
    diagnosis = fit_and_diagnose("<b>\x1b", "y", data={"<b>\x1b": rows["x"], "y": rows["y"]})
    assert "<b>" not in diagnosis._repr_html_()
    assert "\x1b" not in str(diagnosis)


def test_influential_rows_match_influence():
    rows = make_autocorrelated_rows(300_000)
    fit = slrfast.fit(**rows)
    diagnosis, influence = fit.diagnose(**rows), fit.influence(**rows)
    top_indices = np.argsort(-influence.cooks_distance)[:5]
    assert_array_equal(diagnosis.influential["row"], top_indices)
    assert_allclose(
        diagnosis.influential["residual"], fit.residuals(**rows)[top_indices], rtol=1e-14
    )
    for name in INFLUENCE_STATISTICS:
        assert_array_equal(diagnosis.influential[name], getattr(influence, name)[top_indices])
    assert diagnosis.leverage_row == np.nanargmax(influence.leverage)
    assert diagnosis.outlier_row == np.nanargmax(abs(influence.studentized))


@pytest.mark.parametrize("kind", ["continuous", "ties", "sorted", "outside bracket"])
def test_quartiles_are_exact(kind, monkeypatch):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 400_002))
    if kind == "ties":
        x, y = x > 0, y.round()
    elif kind == "sorted":
        y.sort()
    elif kind == "outside bracket":
        monkeypatch.setattr("slrfast._diagnostics.residuals._BRACKET_STDERRS", 0)
    diagnosis = fit_and_diagnose(x, y)
    assert not diagnosis.quartiles_sampled
    expected = np.quantile(diagnosis.fit.residuals(x, y), QUANTILE_LEVELS)
    assert_allclose(diagnosis.residual_quantiles, expected, rtol=1e-13)


def test_quartiles_are_sampled_above_row_limit(monkeypatch):
    monkeypatch.setattr("slrfast._diagnostics.residuals.MAX_EXACT_ROWS", 100_000)
    monkeypatch.setattr("slrfast._diagnostics.residuals._MAX_SAMPLE_SIZE", 50_000)
    x = np.arange(400_000)
    # y has period 8, so a systematic sample with stride 8 would be biased.
    y = x % 8 + np.random.default_rng(0).random(len(x))
    diagnosis = fit_and_diagnose(x, y)
    exact = np.quantile(diagnosis.fit.residuals(x, y), QUANTILE_LEVELS)
    assert diagnosis.quartiles_sampled
    assert "seeded sample" in str(diagnosis)
    assert_allclose(diagnosis.residual_quantiles, exact, atol=0.06)
    assert_allclose(diagnosis.residual_quantiles[::4], exact[::4], rtol=1e-14)
    chunks = (
        {"x": x[start : start + 70_001], "y": y[start : start + 70_001]} for start in x[::70_001]
    )
    chunked_diagnosis = diagnosis.fit.diagnose("x", "y", data=chunks)
    assert_array_equal(chunked_diagnosis.residual_quantiles, diagnosis.residual_quantiles)


def test_memory_is_bounded():
    x, y = np.random.default_rng(0).random((2, 500_000))
    tables = [{"x": x, "y": y}] * 60
    fit = slrfast.fit("x", "y", data=tables)
    fit_and_diagnose(x, y)  # Trigger the lazy imports before tracing starts.
    tracemalloc.start()
    diagnosis = fit.diagnose("x", "y", data=tables)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert diagnosis.quartiles_sampled
    assert peak_bytes < 100e6


@pytest.mark.parametrize("y", [np.arange(9) * 3 + 1, np.full(9, 0.1), np.zeros(9)])
def test_exact_line_has_zero_residuals_and_no_flags(y):
    x = np.arange(9)
    fit = slrfast.fit(x, y)
    assert not fit.residuals(x, y).any()
    assert np.isnan(fit.influence(x, y)[1:]).all()
    assert fit.robust(x, y).slope_stderr == fit.robust(x, y, kind="HAC").intercept_stderr == 0
    diagnosis = fit.diagnose(x, y)
    assert not diagnosis.residual_quantiles.any()
    assert diagnosis.flags == ()
    assert "no scatter" in str(diagnosis)


def test_undefined_checks_are_nan():
    two_level_diagnosis = fit_and_diagnose([0, 0, 0, 1, 1, 1], [1, 2, 4, 3, 5, 9])
    assert np.isnan(two_level_diagnosis.curvature.pvalue)
    assert "Straight line: not checked" in str(two_level_diagnosis)
    three_row_diagnosis = fit_and_diagnose([1, 2, 4], [1, 3, 2])
    assert np.isnan(
        [three_row_diagnosis.curvature.pvalue, three_row_diagnosis.outlier.pvalue]
    ).all()
    assert np.isnan(fit_and_diagnose([1, 2], [1, 3]).durbin_watson)


def test_exact_parabola_has_infinite_curvature_statistic():
    x = np.arange(20)
    assert fit_and_diagnose(x, -(x**2)).curvature[:2] == (-np.inf, 0)
