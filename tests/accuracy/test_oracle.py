"""The oracle matches known results, and `assert_accurate` fails on inaccurate ones."""

import datetime as dt
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from support.cases import build_hard_cases, make_noisy_line
from support.oracle import assert_accurate, count_correct_digits, fit_exact, to_fraction

STATISTICS = ["slope", "intercept", "sigma", "slope_stderr", "intercept_stderr"]


@pytest.mark.parametrize("name", build_hard_cases())
def test_oracle_matches_known_statistics(name):
    case = build_hard_cases()[name]
    exact = fit_exact(case.x, case.y, case.weights)
    for statistic, expected in case.expected.items():
        assert float(getattr(exact, statistic)) == pytest.approx(expected, rel=1e-15, abs=0)


@pytest.mark.parametrize("intercept", [True, False])
def test_oracle_matches_numpy_lstsq(intercept):
    x, y, w = make_noisy_line(30)
    design = np.sqrt(w)[:, None] * np.column_stack([x, np.ones(30)][: 1 + intercept])
    coefficients, (rss,), *_ = np.linalg.lstsq(design, np.sqrt(w) * y, rcond=None)
    stderr = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * rss / (29 - intercept))
    exact = fit_exact(x, y, w, intercept)
    actual = [exact.slope, exact.slope_stderr, exact.intercept, exact.intercept_stderr]
    expected = np.column_stack([coefficients, stderr]).ravel()
    np.testing.assert_allclose(np.array(actual[: len(expected)], float), expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.uint64(2**64 - 1), 2**64 - 1),
        (Decimal("0.1"), Fraction(1, 10)),
        (np.float32(0.1), Fraction(13421773, 2**27)),
        (np.datetime64(1, "ns"), Fraction(1, 86400 * 10**9)),
        (np.datetime64("1970-02"), 31),
        (dt.datetime(1970, 1, 2, 1, tzinfo=dt.timezone(dt.timedelta(hours=1))), 1),
        (dt.timedelta(hours=8), Fraction(1, 3)),
        (np.datetime64("NaT", "s"), None),
    ],
)
def test_to_fraction_is_exact(value, expected):
    assert to_fraction(value) == expected


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize(("factor", "digits"), [(1 + 1e-12, 12), (np.nan, 0)])
def test_assert_accurate_detects_wrong_statistic(statistic, factor, digits):
    exact = fit_exact(*make_noisy_line(30))
    correct_values = {name: float(getattr(exact, name)) for name in STATISTICS}
    assert_accurate(SimpleNamespace(n=30, **correct_values), exact)
    with pytest.raises(AssertionError, match=statistic):
        assert_accurate(
            SimpleNamespace(
                n=30, **correct_values | {statistic: correct_values[statistic] * factor}
            ),
            exact,
        )
    actual_digits = count_correct_digits(
        exact,
        correct_values["slope"] * factor,
        correct_values["intercept"],
        correct_values["slope_stderr"],
    )
    assert actual_digits == pytest.approx(digits, abs=0.01)
