"""Least squares in exact rational arithmetic, and assertions of the accuracy guarantee.

Each column is scaled to Python integers over one denominator, so the textbook sums are exact and
100,000 rows take a fraction of a second. This module does not import slrfast.
"""

import datetime as dt
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

SECONDS_PER_UNIT = {
    "ns": Fraction(1, 10**9),
    "us": Fraction(1, 10**6),
    "ms": Fraction(1, 10**3),
    "s": Fraction(1),
    "m": Fraction(60),
    "h": Fraction(3600),
    "D": Fraction(86400),
    "W": Fraction(7 * 86400),
    "Y": Fraction(1461 * 86400, 4),
}
RELATIVE_SIGMA_FLOOR = Fraction(1, 10**17)
ROLLING_TOLERANCE = 1e-11


def sqrt(value):
    """Return the square root of the rational `value`, to 128 bits and without overflow."""
    root = math.isqrt(value.numerator * value.denominator << 256)
    return Fraction(root, value.denominator << 128)


def to_fraction(value, time_unit="D"):
    """Convert a number, or a time in `time_unit`, to an exact Fraction; None if it is missing."""
    if isinstance(value, dt.datetime) and value.tzinfo is not None:
        value = value.astimezone(dt.UTC).replace(tzinfo=None)
    if isinstance(value, dt.date):
        value = np.datetime64(value)
    elif isinstance(value, dt.timedelta):
        value = np.timedelta64(value)
    if isinstance(value, np.generic):
        (numerator,), denominator, (missing_mask,) = _to_scaled_integers(
            np.array([value]), time_unit
        )
        return None if missing_mask else Fraction(numerator, denominator)
    return None if value is None or value != value else Fraction(value)


def _to_scaled_integers(column, time_unit):
    """Return `column` (n,) as integer numerators (n,), one denominator and a missing mask (n,)."""
    if isinstance(column, list | tuple):
        # NumPy would round a list that mixes floats with large integers.
        column = np.array(list(column), dtype=object)
    null_mask = np.ma.getmaskarray(column) if np.ma.isMaskedArray(column) else False
    values = np.asarray(column)
    kind = values.dtype.kind
    if kind in "biu":
        return values.astype(object) * 1, 1, np.zeros(len(values), bool) | null_mask
    if kind in "Mm":
        unit, unit_multiplier = np.datetime_data(values.dtype)
        if unit in ("Y", "M"):
            values, unit, unit_multiplier = values.astype("M8[D]"), "D", 1
        tick = unit_multiplier * SECONDS_PER_UNIT[unit] / SECONDS_PER_UNIT[time_unit]
        numerators = values.astype(np.int64).astype(object)
        return numerators * tick.numerator, tick.denominator, np.isnat(values) | null_mask
    if kind == "f":
        missing_mask = np.isnan(values) | null_mask
        # An infinity occurs only in a row that another column excludes, so it is replaced by 0.
        mantissa, exponent = np.frexp(np.where(np.isfinite(values), values, 0).astype(float))
        min_exponent = int(exponent.min(initial=53))
        integer_mantissa = np.ldexp(mantissa, 53).astype(np.int64).astype(object)
        return (
            integer_mantissa << (exponent - min_exponent).astype(object),
            1 << (53 - min_exponent),
            missing_mask,
        )
    fractions = [to_fraction(value, time_unit) for value in values]
    denominator = math.lcm(*(value.denominator for value in fractions if value is not None))
    numerators = np.array([int((value or 0) * denominator) for value in fractions], dtype=object)
    return (
        numerators,
        denominator,
        np.array([value is None for value in fractions], bool) | null_mask,
    )


@dataclass(frozen=True)
class ExactFit:
    """One regression in fractions. A statistic that is undefined for the rows is None."""

    n: int
    n_missing: int
    has_intercept: bool
    time_unit: str
    sum_weights: Fraction
    mean_x: Fraction | None = None
    mean_y: Fraction | None = None
    sxx: Fraction | None = None
    sxy: Fraction | None = None
    syy: Fraction | None = None
    slope: Fraction | None = None
    intercept: Fraction | None = None
    ss_residual: Fraction | None = None
    ss_total: Fraction | None = None
    # The accuracy guarantee requires sigma >= sigma_floor, the rounding error of the input.
    sigma_floor: Fraction | None = None

    @property
    def df_resid(self):
        return self.n - 1 - self.has_intercept

    @property
    def sigma(self):
        if self.slope is None or self.df_resid == 0:
            return None
        return sqrt(self.ss_residual / self.df_resid)

    @property
    def r2(self):
        return 1 - self.ss_residual / self.ss_total if self.ss_total else None

    @property
    def slope_stderr(self):
        return None if self.sigma is None else self.sigma * self.slope_stderr_per_sigma

    @property
    def intercept_stderr(self):
        return self.compute_mean_stderr(Fraction(0)) if self.has_intercept else None

    @property
    def slope_stderr_per_sigma(self):
        origin_correction = 0 if self.has_intercept else self.sum_weights * self.mean_x**2
        return 1 / sqrt(self.sxx + origin_correction)

    @property
    def is_above_sigma_floor(self):
        """Whether `sigma` is large enough for the accuracy guarantee to apply."""
        return bool(self.sigma) and self.sigma >= self.sigma_floor

    def predict(self, x):
        return self.intercept + self.slope * to_fraction(x, self.time_unit)

    def compute_mean_stderr(self, x):
        return None if self.sigma is None else self.sigma * self.compute_mean_stderr_per_sigma(x)

    def compute_mean_stderr_per_sigma(self, x):
        x = to_fraction(x, self.time_unit)
        if not self.has_intercept:
            return abs(x) * self.slope_stderr_per_sigma
        return sqrt(1 / self.sum_weights + (x - self.mean_x) ** 2 / self.sxx)


def fit_exact(x, y, weights=None, intercept=True, time_unit="D"):
    """Fit 1-D arrays or lists exactly, excluding missing rows and rows of weight 0."""
    xs, x_scale, x_missing = _to_scaled_integers(x, time_unit)
    ys, y_scale, y_missing = _to_scaled_integers(y, time_unit)
    ws, w_scale, w_missing = _to_scaled_integers(
        np.ones(len(xs), int) if weights is None else weights, "D"
    )
    has_zero_weight = (ws == 0) & ~w_missing
    missing_mask = (x_missing | y_missing | w_missing) & ~has_zero_weight
    is_used = ~(missing_mask | has_zero_weight)
    xs, ys, ws = xs[is_used], ys[is_used], ws[is_used]
    sum_weights = Fraction(sum(ws), w_scale)
    fields = {
        "n": len(xs),
        "n_missing": int(missing_mask.sum()),
        "has_intercept": intercept,
        "time_unit": time_unit,
        "sum_weights": sum_weights,
    }
    if not len(xs):
        return ExactFit(**fields)

    wx, wy = ws * xs, ws * ys
    wxx, wyy = wx * xs, wy * ys
    xx_scale, yy_scale = w_scale * x_scale**2, w_scale * y_scale**2
    mean_x = Fraction(sum(wx), w_scale * x_scale) / sum_weights
    mean_y = Fraction(sum(wy), w_scale * y_scale) / sum_weights
    xx, yy = Fraction(sum(wxx), xx_scale), Fraction(sum(wyy), yy_scale)
    xy = Fraction(sum(wx * ys), w_scale * x_scale * y_scale)
    centered = (
        xx - sum_weights * mean_x**2,
        xy - sum_weights * mean_x * mean_y,
        yy - sum_weights * mean_y**2,
    )
    fields.update(zip(("sxx", "sxy", "syy"), centered, strict=True), mean_x=mean_x, mean_y=mean_y)
    if intercept:
        xx, xy, yy = centered
    if xx == 0:
        return ExactFit(**fields)

    slope = xy / xx
    max_square = max(Fraction(max(wyy), yy_scale), slope**2 * Fraction(max(wxx), xx_scale))
    return ExactFit(
        **fields,
        slope=slope,
        intercept=mean_y - slope * mean_x if intercept else Fraction(0),
        ss_residual=yy - slope * xy,
        ss_total=yy,
        sigma_floor=RELATIVE_SIGMA_FLOOR * sqrt(max_square),
    )


def compute_scaled_error(value, expected, stderr=None):
    """Return |value - expected| / max(|expected|, stderr)."""
    if not math.isfinite(value):
        return math.inf
    error, scale = abs(Fraction(float(value)) - expected), max(abs(expected), stderr or 0)
    if scale == 0:
        return math.inf if error else 0.0
    return float(min(error / scale, 10**300))


def count_correct_digits(exact, slope, intercept, slope_stderr):
    """Return the correct digits, from 0 to 16, of the least accurate of the three statistics."""
    max_error = max(
        compute_scaled_error(slope, exact.slope, exact.slope_stderr),
        compute_scaled_error(intercept, exact.intercept, exact.intercept_stderr),
        compute_scaled_error(slope_stderr, exact.slope_stderr),
    )
    return max(0.0, -math.log10(max(max_error, 1e-16)))


def assert_within_tolerance(name, value, expected, tolerance, stderr=None):
    error = compute_scaled_error(value, expected, stderr)
    assert error <= tolerance, (
        f"{name} is {value!r}, expected {float(expected)!r}; scaled error {error:.2g}"
    )


def assert_accurate(fit, exact, tolerance=1e-13, new_x=()):
    """Assert that `fit`, and its predictions at `new_x`, match `exact` within `tolerance`.

    If `exact.sigma` is below `exact.sigma_floor`, `fit.sigma` must not exceed that floor, and an
    estimate's error may be as large as the standard error that sigma = sigma_floor implies.
    """
    assert fit.n == exact.n, f"n is {fit.n}, expected {exact.n}"
    if exact.slope is None:
        assert math.isnan(fit.slope), f"slope must be NaN for a degenerate fit; got {fit.slope!r}"
        assert math.isnan(fit.sigma), f"sigma must be NaN for a degenerate fit; got {fit.sigma!r}"
        return

    sigma_scale = (
        exact.sigma if exact.is_above_sigma_floor else exact.sigma_floor / Fraction(tolerance)
    )
    estimates = [
        ("slope", fit.slope, exact.slope, exact.slope_stderr_per_sigma),
        ("intercept", fit.intercept, exact.intercept, exact.compute_mean_stderr_per_sigma(0)),
    ]
    estimates += [
        (
            f"predict({x!r})",
            fit.predict(x),
            exact.predict(x),
            exact.compute_mean_stderr_per_sigma(x),
        )
        for x in new_x
    ]
    for name, value, expected, stderr_per_sigma in estimates:
        assert_within_tolerance(name, value, expected, tolerance, sigma_scale * stderr_per_sigma)

    if exact.sigma is None:
        assert math.isnan(fit.sigma), f"sigma must be NaN for df_resid = 0; got {fit.sigma!r}"
        assert math.isnan(fit.slope_stderr)
    elif not exact.is_above_sigma_floor:
        bound = float(exact.sigma_floor) * (1 + tolerance)
        assert 0 <= fit.sigma <= bound, f"sigma must be in [0, {bound!r}]; got {fit.sigma!r}"
    else:
        assert_within_tolerance("sigma", fit.sigma, exact.sigma, tolerance)
        assert_within_tolerance("slope_stderr", fit.slope_stderr, exact.slope_stderr, tolerance)
        if exact.has_intercept:
            expected = exact.intercept_stderr
            assert_within_tolerance("intercept_stderr", fit.intercept_stderr, expected, tolerance)
        for x in new_x:
            stderr = fit.mean_interval(x).stderr
            assert_within_tolerance(
                f"stderr at {x!r}", stderr, exact.compute_mean_stderr(x), tolerance
            )
