"""Clustered errors, within fits and F tests match R's lm, anova, sandwich and clubSandwich."""

import json

import pytest

import slrfast


@pytest.fixture(params=["chicks", "iris", "orange"])
def reference_case(request, reference_dir):
    path = reference_dir / "groups" / f"{request.param}.csv"
    return {"x": "x", "y": "y", "data": path}, json.loads(path.with_suffix(".json").read_text())


def make_approx(value):
    return pytest.approx(value, rel=1e-9, abs=0)


def test_clustered_stderr_matches_r(reference_case):
    rows, reference = reference_case
    grouped_fit, ungrouped_fit = slrfast.fit(**rows, by="g"), slrfast.fit(**rows)
    for fit_clustered in (
        grouped_fit.pooled,
        lambda kind: ungrouped_fit.robust(**rows, cluster="g", kind=kind),
    ):
        stderrs = {
            "CR1": reference["cr1_stderr"],
            "CR3": reference["cr3_stderr"],
            "CR2": reference["cr2"]["stderr"],
        }
        for kind, expected in stderrs.items():
            fit = fit_clustered(kind)
            assert [fit.intercept, fit.slope] == make_approx(reference["coef"])
            assert [fit.intercept_stderr, fit.slope_stderr] == make_approx(expected)
        assert [fit.test("intercept").df, fit.test().df] == make_approx(reference["cr2"]["df"])
        assert [fit.intercept_p, fit.slope_p] == make_approx(reference["cr2"]["p"])


def test_within_fit_matches_r(reference_case):
    rows, reference = reference_case
    grouped_fit, reference = slrfast.fit(**rows, by="g"), reference["within"]
    classical_fit, fit = grouped_fit.within(None), grouped_fit.within()
    assert [classical_fit.slope, classical_fit.slope_stderr] == make_approx(
        [reference["slope"], reference["stderr"]]
    )
    assert {"stderr": fit.slope_stderr, "df": fit.test().df, "p": fit.slope_p} == make_approx(
        reference["cr2"]
    )


def test_f_tests_match_r(reference_case):
    rows, reference = reference_case
    comparison = slrfast.fit(**rows, by="g").compare()
    tests = {name: getattr(comparison, name) for name in ("slopes", "intercepts", "lines")}
    tests["lack_of_fit"] = slrfast.fit(**rows).lack_of_fit(**rows)
    for name, test in tests.items():
        assert [test.statistic, test.pvalue] == make_approx(
            [reference[name]["f"], reference[name]["p"]]
        )
        assert list(test.df) == reference[name]["df"]
