"""The Bell-McCaffrey degrees of freedom of HC2 and HC3."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import dense_covariance as dense
from support.second_pass import HARD_CASES, ROW

import slrfast

Y = HARD_CASES["well-conditioned"][1]
CASES = {name: {"x": x, "y": y} for name, (x, y) in HARD_CASES.items() if name != "nanoseconds"} | {
    "weighted": {"x": ROW, "y": Y, "weights": 1 + 7 * ROW % 5 / 2},
    "one high-leverage row": {"x": np.r_[:39, 1e4], "y": Y},
    "two large weights": {"x": ROW, "y": Y, "weights": np.where(ROW % 30 == 4, 1e3, 1)},
}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_df_matches_dense_reference(case, intercept):
    rows = CASES[case]
    fit = slrfast.fit(**rows, intercept=intercept).robust(**rows)
    rows = rows | {"intercept": intercept}
    assert fit.slope_df == pytest.approx(dense.compute_bell_mccaffrey_df(**rows), rel=1e-10)
    if intercept:
        assert fit.intercept_df == pytest.approx(
            dense.compute_bell_mccaffrey_df(0, **rows), rel=1e-10
        )


def test_mean_interval_df_depends_on_x():
    y = np.c_[Y, np.where(ROW < 9, np.nan, Y)]
    fit = slrfast.fit(ROW, y).robust(ROW, y, kind="HC2")
    df = [dense.compute_bell_mccaffrey_df(new_x, x=ROW[9:], y=Y[9:]) for new_x in (12, 24, 60)]
    estimate, _, high, stderr = fit[1].mean_interval([12, 24, 60])
    assert_allclose(high, stats.t.ppf(0.975, df, estimate, stderr), rtol=1e-12)
    assert_allclose(fit.mean_interval([[12], [24], [60]]).high[:, 1], high, rtol=1e-14)


@pytest.mark.parametrize("name", ["chicks", "iris", "orange"])
def test_hc2_matches_r(reference_dir, name):
    reference = json.loads((reference_dir / "groups" / f"{name}.json").read_text())["hc2"]
    rows = {"x": "x", "y": "y", "data": reference_dir / "groups" / f"{name}.csv"}
    fit = slrfast.fit(**rows).robust(**rows, kind="HC2")
    for statistic, expected in reference.items():
        actual = [getattr(fit, f"{term}_{statistic}") for term in ("intercept", "slope")]
        assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3"])
def test_residual_df_option_changes_only_df(kind):
    fit = slrfast.fit(ROW, Y)
    default_fit, residual_df_fit = (
        fit.robust(ROW, Y, kind=kind, df=df) for df in (None, "residual")
    )
    assert residual_df_fit.slope_df == residual_df_fit.intercept_df == 38
    assert residual_df_fit.slope_stderr == default_fit.slope_stderr
    assert (default_fit.slope_df < 38) == (kind in ("HC2", "HC3"))
