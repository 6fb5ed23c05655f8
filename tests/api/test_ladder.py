"""`ladder` ranks pairs of power transformations by Box-Cox likelihood."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import slrfast

POWERS = (-2, -1, -0.5, 0, 0.5, 1, 2)


def make_growth_table(row_count=200):
    rng = np.random.default_rng(3)
    x = rng.uniform(1, 30, row_count)
    y = np.exp(0.5 + np.sqrt(x) + rng.normal(0, 0.1, row_count))
    return {"x": x, "y": y, "w": rng.uniform(0.5, 2, row_count)}


def index_by_powers(report, statistic="loglik"):
    """Return a mapping from (x_power, y_power) to the value of `statistic`."""
    pairs = report.to_dict()
    return dict(
        zip(zip(pairs["x_power"], pairs["y_power"], strict=True), pairs[statistic], strict=True)
    )


def assert_same_likelihoods(report, expected):
    assert index_by_powers(report) == pytest.approx(index_by_powers(expected), rel=1e-12)


def compute_box_cox_loglik(x, y, w, x_power, y_power):
    """Return the log density of `y` under the transformed model, summed over the rows."""
    u, v = stats.boxcox(x, x_power), stats.boxcox(y, y_power)
    residuals = v - np.polyval(np.polyfit(u, v, 1, w=np.sqrt(w)), u)
    sigma = np.sqrt(np.mean(w * residuals**2))
    return np.sum(stats.norm.logpdf(residuals, 0, sigma / np.sqrt(w)) + (y_power - 1) * np.log(y))


@pytest.mark.parametrize("weights", [None, "w"])
def test_likelihoods_match_box_cox(weights):
    table = make_growth_table()
    w = table["w"] if weights else np.ones(200)
    expected = {
        powers: compute_box_cox_loglik(table["x"], table["y"], w, *powers)
        for powers in itertools.product(POWERS, POWERS)
    }
    report = slrfast.ladder("x", "y", data=table, weights=weights)
    assert index_by_powers(report) == pytest.approx(expected, rel=1e-10)


def test_true_pair_ranks_first():
    pairs = slrfast.ladder("x", "y", data=make_growth_table()).to_dict()
    assert (pairs["x"][0], pairs["y"][0]) == ("sqrt(x)", "log(y)")
    assert (np.diff(pairs["loglik"]) <= 0).all()
    assert_allclose(pairs["behind"], pairs["loglik"][0] - pairs["loglik"])


def test_every_reported_name_is_accepted_by_fit():
    table = make_growth_table()
    options = {"data": {"area (m^2)": table["x"], "cost^2": table["y"], "w": table["w"]}}
    pairs = slrfast.ladder("area (m^2)", "cost^2", weights="w", **options).to_dict()
    fits = [
        slrfast.fit(x, y, weights="w", **options)
        for x, y in zip(pairs["x"], pairs["y"], strict=True)
    ]
    for statistic in ("intercept", "slope", "r2"):
        assert_allclose(pairs[statistic], [getattr(fit, statistic) for fit in fits], rtol=1e-12)


def test_generator_of_chunks_matches_table():
    table = make_growth_table(70_000)
    bounds = itertools.pairwise([0, 0, 1, 7, 40_000, 70_000])
    chunks = (
        {name: values[start:stop] for name, values in table.items()} for start, stop in bounds
    )
    expected = slrfast.ladder("x", "y", data=table, weights="w")
    assert_same_likelihoods(slrfast.ladder("x", "y", data=chunks, weights="w"), expected)


def test_omitted_rows_affect_no_pair():
    x, y, w = make_growth_table().values()
    omitted_rows = [-1, np.nan, 0, -4, 1e200], [np.nan, -2, 0, -4, 1], [1, 1, 0, np.nan, 0]
    extended_columns = [np.append(*pair) for pair in zip(omitted_rows, (x, y, w), strict=True)]
    report = slrfast.ladder(extended_columns[0], extended_columns[1], weights=extended_columns[2])
    assert_same_likelihoods(report, slrfast.ladder(x, y, weights=w))
    assert "200 rows (3 left out as missing)" in str(report)


@pytest.mark.parametrize(
    ("column", "value", "expected_powers", "expected_note"),
    [
        ("x", 0, {0.5, 1, 2}, "x has zeros: x^-2, x^-1, x^-0.5, log(x)"),
        ("x", -1, {1, 2}, "x has negative values: x^-2, x^-1, x^-0.5, log(x), sqrt(x)"),
        ("y", 0, {1}, "y has zeros: y^-2, y^-1, y^-0.5, log(y), sqrt(y), y^2"),
        ("y", -1, {1}, "y has negative values: y^-2, y^-1, y^-0.5, log(y), sqrt(y), y^2"),
    ],
)
def test_value_outside_domain_in_last_chunk_excludes_powers(
    column, value, expected_powers, expected_note
):
    report = slrfast.ladder(
        "x", "y", data=iter([make_growth_table(), {"x": [2], "y": [9], column: [value]}])
    )
    pairs = report.to_dict()
    assert set(pairs[f"{column}_power"]) == expected_powers
    assert len(pairs["loglik"]) == 7 * len(expected_powers)
    assert np.isfinite(pairs["loglik"]).all()
    assert expected_note in str(report)


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_powers_out_of_range_are_excluded(scale):
    x, y, _ = make_growth_table().values()
    report = slrfast.ladder(x * scale, y * scale)
    expected = {
        powers: loglik - 200 * np.log(scale)
        for powers, loglik in index_by_powers(slrfast.ladder(x, y)).items()
        if not {-2, 2} & set(powers)
    }
    assert index_by_powers(report) == pytest.approx(expected, rel=1e-12)
    assert "1e100: y^-2, y^2" in str(report)


@pytest.mark.parametrize("dtype", ["i8", "M8[ns]", "m8[ns]"])
def test_identity_pair_matches_untransformed_fit(dtype):
    x, y = (1_700_000_000 * 10**9 + 1001 * np.arange(200)).astype(dtype), make_growth_table()["y"]
    report, fit = slrfast.ladder(x, y), slrfast.fit(x, y)
    assert index_by_powers(report, "slope")[1, 1] == pytest.approx(fit.slope, rel=1e-13)
    assert index_by_powers(report)[1, 1] == pytest.approx(fit.loglik, rel=1e-13)
    assert (set(report.to_dict()["x"]) == {"x"}) == (dtype != "i8")


def test_simplest_exact_fit_ranks_first():
    pairs = slrfast.ladder([1, 2, 3, 5], [1, 2, 3, 5]).to_dict()
    assert (pairs["x"][0], pairs["y"][0], pairs["behind"][0]) == ("x", "y", 0)


def test_report_shows_identity_pair_and_escapes_names():
    table = make_growth_table()
    report = slrfast.ladder("<b>", "y", data={"<b>": table["x"], "y": table["y"]})
    rank = list(index_by_powers(report)).index((1, 1)) + 1
    (line,) = (line for line in str(report).splitlines() if line.endswith("untransformed"))
    assert rank > 10
    assert line.split()[:3] == [str(rank), "<b>", "y"]
    assert "<b>" not in report._repr_html_()


@pytest.mark.parametrize(
    ("x", "y", "weights", "message"),
    [
        ([], [], None, "rows"),
        ([1, 2], [1, 3], None, "at least 3"),
        ([2, 2, 2], [1, 3, 2], None, "constant"),
        ([1, 2, 3], [4, 4, 4], None, "y is constant"),
        ([1, 2, 3], [1, np.inf, 2], None, "y is infinite at position 1"),
        ([1, 2, 3], [1, 3, 2], [1, 1, -1], "weights is negative at position 2"),
        ([1, 2, 3], [[1, 2], [3, 4], [2, 7]], None, "one axis"),
    ],
)
def test_invalid_input_is_rejected(x, y, weights, message):
    with pytest.raises(ValueError, match=message):
        slrfast.ladder(x, y, weights=weights)
