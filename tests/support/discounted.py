"""Reference discounted fits in exact arithmetic. This module does not import slrfast."""

from fractions import Fraction

import numpy as np

from support.oracle import ROLLING_TOLERANCE, assert_within_tolerance, fit_exact, sqrt, to_fraction

# Below this magnitude, a statistic's error is bounded in absolute terms, because doubles underflow.
UNDERFLOW_SCALE = Fraction(1e-280)


def assert_close(name, value, expected, tolerance, stderr=0):
    assert_within_tolerance(name, value, expected, tolerance, max(stderr, UNDERFLOW_SCALE))


def assert_discounted_fit(
    fit, x, y, ages, intercept=True, tolerance=ROLLING_TOLERANCE, negligible_age=250
):
    """Assert that `fit` matches the exact fit of `x` and `y` with `ages` (n,) in half-lives.

    Each estimate is a sum of c·y, so its variance is σ²·Σc², and the RSS has the mean σ²·Σw(1 - h).
    For speed, the exact fit omits rows that are at least `negligible_age` half-lives older than
    the newest row whose x differs from the latest x.
    """
    ages = np.asarray(ages, float)
    is_used = np.array(
        [None not in (to_fraction(a), to_fraction(b)) for a, b in zip(x, y, strict=True)]
    )
    assert (fit.n, fit.n_missing) == (is_used.sum(), (~is_used).sum())
    if is_used.any():
        ages = ages - ages[is_used].min()
        has_other_x = is_used & (x != x[is_used][ages[is_used].argmin()])
        is_used &= ages < negligible_age + (ages[has_other_x].min() if has_other_x.any() else 0)
    weights = [Fraction(2 ** -(age % 1)) / 2 ** int(age) for age in ages[is_used].tolist()]
    exact = fit_exact(x[is_used], y[is_used], weights, intercept, fit.time_unit)
    if exact.slope is None:
        assert np.isnan(fit.slope)
        return
    sum_weights, centre = exact.sum_weights, exact.mean_x if intercept else 0
    dxs = [to_fraction(value, fit.time_unit) - centre for value in x[is_used]]
    sxx = sum(w * dx * dx for w, dx in zip(weights, dxs, strict=True))
    w2, w2_dx, w2_dx2 = (
        sum(w * w * dx**power for w, dx in zip(weights, dxs, strict=True)) for power in range(3)
    )
    residual_weight = sum_weights - intercept * w2 / sum_weights - w2_dx2 / sxx
    df = residual_weight * sum_weights / w2

    def compute_mean_stderr(new_x):
        mean_coefficient, slope_coefficient = intercept / sum_weights, (new_x - centre) / sxx
        sum_squares = (
            mean_coefficient**2 * w2
            + 2 * mean_coefficient * slope_coefficient * w2_dx
            + slope_coefficient**2 * w2_dx2
        )
        return sqrt(variance * sum_squares)

    variance = exact.ss_residual / residual_weight if residual_weight else Fraction(0)
    slope_stderr = sqrt(variance * w2_dx2) / sxx
    assert_close("slope", fit.slope, exact.slope, tolerance, slope_stderr)
    assert_close("intercept", fit.intercept, exact.intercept, tolerance, compute_mean_stderr(0))
    if exact.r2 is not None and hasattr(fit, "r2"):
        assert_close("r2", fit.r2, exact.r2, tolerance, 1)
    if df < 0.01:
        assert np.isnan([fit.sigma, fit.slope_stderr]).all()
    elif exact.is_above_sigma_floor:
        assert_close("df", fit.df_resid, df, tolerance)
        assert_close("sigma", fit.sigma, sqrt(variance), tolerance)
        assert_close("slope_stderr", fit.slope_stderr, slope_stderr, tolerance)
        if intercept:
            assert_close(
                "intercept_stderr", fit.intercept_stderr, compute_mean_stderr(0), tolerance
            )
        if hasattr(fit, "mean_interval"):
            last_x = x[is_used][-1]
            expected = compute_mean_stderr(to_fraction(last_x, fit.time_unit))
            assert_close(
                "stderr of the mean", fit.mean_interval(last_x).stderr, expected, tolerance
            )
