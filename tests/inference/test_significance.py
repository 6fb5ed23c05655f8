"""Log p-values (`slope_log10p`) and false discovery rates (`slope_q`)."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import slrfast


def compute_log10_p_by_quadrature(t, df):
    """Return log10 of the two-sided p-value, 2·f(t)·∫ f(u)/f(t) du over u > t, for t density f."""
    tail_scale = (df + t * t) / (t * (df + 1))

    def compute_density_ratio(step):
        offset = step * tail_scale
        return math.exp(-(df + 1) / 2 * math.log1p(offset * (2 * t + offset) / (df + t * t)))

    tail_integral = (
        tail_scale * integrate.quad(compute_density_ratio, 0, np.inf, epsabs=0, epsrel=1e-12)[0]
    )
    # log_beta is log B(df / 2, 1/2), by recurrence from B(1/2, 1/2) = π or B(1, 1/2) = 2.
    log_beta = math.log(math.pi if df % 2 else 2) - np.log1p(1 / np.arange(df - 2, 0, -2)).sum()
    log_density = -(df + 1) / 2 * math.log1p(t * t / df) - log_beta
    return (log_density + math.log(2 * tail_integral / math.sqrt(df))) / math.log(10)


@pytest.mark.parametrize("n", [25, 300, 100_000])
def test_log10p_matches_quadrature_across_underflow(n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    slopes = np.r_[np.geomspace(1, 1e16, 12), 33:41] / np.sqrt(n)
    fit = slrfast.fit(x, x[:, None] * slopes + rng.normal(size=(n, 1)))
    assert fit.slope_p.min() == 0
    expected = [compute_log10_p_by_quadrature(abs(t), n - 2) for t in fit.slope_t]
    assert_allclose(fit.slope_log10p, expected, rtol=1e-11)
    assert fit[11].slope_log10p == fit.slope_log10p[11]


def test_log10p_is_minus_infinity_for_exact_fit_and_nan_for_undefined_fit():
    fit = slrfast.fit([1, 2, 3], [[1, np.nan], [2, np.nan], [3, 1]])
    assert_allclose(fit.slope_log10p, [-np.inf, np.nan])


def test_q_values_exclude_nan_p_values():
    rng, x = np.random.default_rng(0), np.arange(12)
    y = rng.normal(size=(12, 5, 8)) + x[:, None, None] * np.linspace(0, 0.4, 8)
    y[:, 0], y[:, 1] = np.nan, y[:, 2]
    fit = slrfast.fit(x, y)
    assert np.isnan(fit.slope_q[0]).all()
    assert_allclose(fit.slope_q[1:].ravel(), stats.false_discovery_control(fit.slope_p[1:].ravel()))
    assert fit[3, 3].slope_q == fit[3, 3].slope_p
    assert fit[:0].slope_q.shape == (0, 8)
