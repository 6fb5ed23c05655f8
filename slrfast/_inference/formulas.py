"""Statistics and their distributions, for scalars and arrays. See docs/method.md."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
lazy from scipy import special

from slrfast._util import parallel
from slrfast._util.types import Count, Floats, Index, Integers, PerFit, Statistic, unwrap_scalar

type Bounds = tuple[Statistic, Statistic]  # Bounds are an interval's lower and upper limits.

# These covariance kinds estimate rho. A Newey-West kind, such as "HAC (4 lags)", is not in
# SERIAL_KINDS.
SERIAL_KINDS = ("HAC", "AR1")
MIN_SERIAL_ROWS = 6

ALTERNATIVES = ("two-sided", "less", "greater")
# Above this df, SciPy's series for the far lower tail of chi-square stops before it converges.
_LARGE_DF = 200_000
# Each term of the Cornish-Fisher expansion of a gamma quantile is a polynomial in the normal
# quantile, highest power first, and its divisor. Term k is multiplied by the gamma shape to the
# power 1 - k/2.
_CORNISH_FISHER = (
    ((1,), 1),
    ((1, 0), 1),
    ((1, 0, -1), 3),
    ((1, 0, -7, 0), 36),
    ((-3, 0, -7, 0, 16), 810),
    ((9, 0, 256, 0, -433, 0), 38880),
    ((12, 0, -243, 0, -923, 0, 1472), 204120),
)
_MIN_DIRECT_PVALUE = 1e-280  # A float64 has full precision only down to 1e-308.
# Below `_MIN_DIRECT_PVALUE`, |t| > 35, so term k of the tail series is at most (2k - 1) / 35² times
# term k - 1. The ninth term is then 1e-20.
_TAIL_TERM_COUNT = 8


def ignore_float_errors[**Arguments, Value](
    formula: Callable[Arguments, Value],
) -> Callable[Arguments, Value]:
    """Decorate `formula` to suppress floating-point warnings and convert 0-D results to scalars."""

    @functools.wraps(formula)
    def call_formula(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        with np.errstate(all="ignore"):
            return unwrap_scalar(formula(*args, **kwargs))

    return call_formula


class TTest(NamedTuple):
    """The result of a t test.

    Examples
    --------
    >>> import slrfast
    >>> slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).test("slope", 1).df
    2
    """

    statistic: PerFit
    pvalue: PerFit
    df: PerFit


class Interval(NamedTuple):
    """An estimate with its interval and standard error.

    Examples
    --------
    >>> import slrfast
    >>> slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).mean_interval(2.5).estimate
    2.75
    """

    estimate: PerFit
    low: PerFit
    high: PerFit
    stderr: PerFit

    def to_dict(self) -> dict[str, Floats]:
        """Return the four fields as 1-D columns in C order, for a data frame."""
        columns = np.broadcast_arrays(*self)
        return {name: column.flatten() for name, column in zip(self._fields, columns, strict=True)}


@dataclasses.dataclass(frozen=True)
class Covariance:
    """The covariance of the fitted value at the mean of x and the slope, with degrees of freedom.

    Each field is a scalar or has the shape of the fits. The covariance is centred at the mean of x
    to avoid cancellation, and is stored as standard errors because variances could overflow.
    """

    kind: str | None  # `kind` is None for the classical covariance.
    centre_stderr: Statistic
    slope_stderr: Statistic
    correlation: Statistic
    slope_df: Count | Statistic
    # `rho` is the lag-1 autocorrelation of the errors.
    rho: Statistic = dataclasses.field(default=math.nan, kw_only=True)
    df_varies: ClassVar[bool] = False  # If true, the degrees of freedom depend on x.

    def __post_init__(self) -> None:
        # `Fit` exposes these arrays to the user.
        for value in (self.slope_stderr, self.slope_df, self.rho):
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def compute_df(self, centred_x: Statistic) -> Count | Statistic:
        """Return the degrees of freedom of the fitted value at `centred_x` = x - mean_x."""
        return self.slope_df

    def get_extra_statistic_names(self, df_resid: Count | Statistic) -> tuple[str, ...]:
        """Return the names of the columns that this covariance adds to a table of fits."""
        has_adjusted_df = self.df_varies or not np.array_equal(self.slope_df, df_resid)
        return ("slope_df", "intercept_df") * has_adjusted_df + ("rho",) * (
            self.kind in SERIAL_KINDS
        )

    def select(self, index: Index) -> Self:
        arrays = {name: value for name, value in vars(self).items() if type(value) is np.ndarray}
        selected_statistics: dict[str, PerFit] = {
            name: unwrap_scalar(value[index]) for name, value in arrays.items()
        }
        return dataclasses.replace(self, **selected_statistics)


@dataclasses.dataclass(frozen=True)
class QuarticCovariance(Covariance):
    """A covariance with Bell-McCaffrey degrees of freedom, which depend on x."""

    std_x: Statistic  # `std_x` is √(Sxx / W), or 0 for a line through the origin.
    # For the unit contrast c, 1 / df = Σ quartic[k]·c₀^(4 - k)·c₁^k.
    quartic: tuple[Statistic, ...]
    df_varies = True

    @ignore_float_errors
    def compute_df(self, centred_x: Statistic) -> Statistic:
        length = np.hypot(self.std_x, centred_x)
        c0 = np.where(length == 0, 0, self.std_x / length)
        c1 = np.where(length == 0, 1, centred_x / length)
        return 1 / sum(term * c0 ** (4 - k) * c1**k for k, term in enumerate(self.quartic))

    def select(self, index: Index) -> Self:
        quartic = tuple(unwrap_scalar(np.asarray(term)[index]) for term in self.quartic)
        return dataclasses.replace(super().select(index), quartic=quartic)


@ignore_float_errors
def _divide_arrays(numerator: Statistic, denominator: Statistic) -> Statistic:
    return numerator / np.asarray(denominator)


def compute_ratio(numerator: Statistic, denominator: Statistic) -> Statistic:
    """Return the quotient, which is infinite or NaN where `denominator` is 0."""
    if type(denominator) is float and type(numerator) is float and denominator:
        return numerator / denominator
    return _divide_arrays(numerator, denominator)


@ignore_float_errors
def compute_product(*factors: Statistic) -> Statistic:
    return functools.reduce(np.multiply, factors)


@ignore_float_errors
def compute_root_mean_square(sum_of_squares: Statistic, df: Count | Statistic) -> Statistic:
    mean_square = np.asarray(np.divide(sum_of_squares, df))
    return np.sqrt(mean_square, out=mean_square)[()]


def _compute_hypot(a: Statistic, b: Statistic) -> Statistic:
    """Return √(a² + b²). `np.hypot` is slow on long arrays, and its last bit varies by CPU."""
    sum_of_squares = a * a + b * b
    if isinstance(sum_of_squares, float):
        if 1e-290 < sum_of_squares < math.inf:
            return math.sqrt(sum_of_squares)
    elif (
        np.fmin.reduce(sum_of_squares, None, initial=1) > 1e-290
        and not np.isinf(sum_of_squares).any()
    ):
        return np.sqrt(sum_of_squares, out=sum_of_squares)
    # Scaling by a power of two prevents overflow and underflow, and leaves other results unchanged.
    _, exponent = np.frexp(np.maximum(np.abs(a), np.abs(b)))
    a, b = np.ldexp(a, -exponent), np.ldexp(b, -exponent)
    return np.ldexp(np.sqrt(a * a + b * b), exponent)


@ignore_float_errors
def compute_mean_stderr(covariance: Covariance, centred_x: Statistic) -> Statistic:
    """Return the standard error of the fitted value at `centred_x` = x - mean_x."""
    slope_term = np.multiply(centred_x, covariance.slope_stderr)
    if type(covariance.correlation) is float and covariance.correlation == 0:
        return _compute_hypot(covariance.centre_stderr, slope_term)
    correlated_term = covariance.centre_stderr + covariance.correlation * slope_term
    return _compute_hypot(
        correlated_term, np.sqrt(1 - np.square(covariance.correlation)) * slope_term
    )


@ignore_float_errors
def compute_prediction_stderr(
    mean_stderr: Statistic, sigma: Statistic, weights: Statistic
) -> Statistic:
    return _compute_hypot(mean_stderr, sigma / np.sqrt(weights))


@ignore_float_errors
def build_covariance_matrix(
    covariance: Covariance, mean_x: Statistic, intercept_stderr: Statistic
) -> Floats:
    """Return the covariance of the intercept and the slope, of shape (*fits, 2, 2)."""
    off_diagonal = (
        covariance.correlation * covariance.centre_stderr
        - np.multiply(mean_x, covariance.slope_stderr)
    ) * covariance.slope_stderr
    off_diagonal = np.where(np.isnan(intercept_stderr), np.nan, off_diagonal)
    entries = [
        np.square(intercept_stderr),
        off_diagonal,
        off_diagonal,
        np.square(covariance.slope_stderr),
    ]
    return np.stack(entries, axis=-1).reshape(*off_diagonal.shape, 2, 2)


@ignore_float_errors
def compute_t_statistic(
    estimate: Statistic, estimate_lo: Statistic, value: Statistic, stderr: Statistic
) -> Statistic:
    # `estimate_lo` is added because, in a near-exact fit, `stderr` can be one ulp of `estimate`.
    return (np.subtract(estimate, value) + np.where(stderr > 0, estimate_lo, 0)) / stderr


@ignore_float_errors
def compute_correlation(slope: Statistic, r2: Statistic) -> Statistic:
    return np.copysign(np.sqrt(r2), slope)


@ignore_float_errors
def compute_adjusted_r2(
    ss_residual: Statistic, ss_total: Statistic, df: Count | Statistic
) -> Statistic:
    # Operators, unlike ufunc calls, let NumPy reuse temporary arrays. The page faults of a new
    # array cost more than the arithmetic.
    return -(np.divide(ss_residual, ss_total) * (np.add(df, 1.0) / df)) + 1


@ignore_float_errors
def compute_log_likelihood(
    n: Count | Statistic, ss_residual: Statistic, sum_log_weights: Statistic
) -> Statistic:
    log_variance = np.log(ss_residual) - np.log(np.asarray(n, float))
    return (sum_log_weights - n * (math.log(2 * math.pi) + 1 + log_variance)) / 2


@ignore_float_errors
def compute_information_criterion(
    loglik: Statistic, coefficient_count: Count, n: Count | None = None
) -> Statistic:
    """Return the AIC, or the BIC if `n` is given. Sigma counts as a parameter."""
    return (coefficient_count + 1) * (2 if n is None else np.log(np.asarray(n, float))) - 2 * loglik


def _apply_alternative(
    low: Statistic, high: Statistic, min_value: float, alternative: str
) -> Bounds:
    """Replace the open bound of a one-sided interval with `min_value` or infinity."""
    if alternative == "less":
        low = np.where(np.isnan(high), np.nan, min_value)
    elif alternative == "greater":
        high = np.where(np.isnan(low), np.nan, np.inf)
    return unwrap_scalar(low), unwrap_scalar(high)


@ignore_float_errors
def compute_t_interval(
    estimate: Statistic, stderr: Statistic, df: Count | Statistic, level: float, alternative: str
) -> Bounds:
    margin = compute_upper_t_quantile(compute_tail_area(level, alternative), df) * stderr
    return _apply_alternative(estimate - margin, estimate + margin, -np.inf, alternative)


@ignore_float_errors
def compute_sigma_interval(
    sigma: Statistic, df: Count | Statistic, level: float, alternative: str
) -> Bounds:
    tail_area = compute_tail_area(level, alternative)
    low = sigma * np.sqrt(df / compute_upper_chi2_quantile(tail_area, df))
    high = sigma * np.sqrt(df / compute_lower_chi2_quantile(tail_area, df))
    return _apply_alternative(low, high, 0.0, alternative)


@ignore_float_errors
def compute_working_hotelling_band(
    estimate: Statistic, stderr: Statistic, df: Count | Statistic, level: float
) -> Bounds:
    margin = np.sqrt(2 * compute_upper_f2_quantile(2 * compute_tail_area(level), df)) * stderr
    return unwrap_scalar(estimate - margin), unwrap_scalar(estimate + margin)


def format_count_range(counts: Integers, noun: str) -> str:
    """Return text such as "1 lag", or "3 to 5 lags" if `counts` differ."""
    min_count, max_count = (counts.min(), counts.max()) if counts.size else (0, 0)
    count_text = f"{max_count:,}" if min_count == max_count else f"{min_count:,} to {max_count:,}"
    return f"{count_text} {noun}{'s' * (count_text != '1')}"


# These functions compute tail probabilities and quantiles.


def check_alternative(alternative: Any) -> None:
    if alternative not in ALTERNATIVES:
        raise ValueError(
            f"alternative must be 'two-sided', 'less' or 'greater'; got {alternative!r}"
        )


def compute_tail_area(level: Any, alternative: str = "two-sided") -> float:
    """Validate the arguments and return the tail probability beyond each finite bound."""
    check_alternative(alternative)
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95; got {level!r}")
    return (1 - float(level)) / (2 if alternative == "two-sided" else 1)


def _apply_in_parallel(ufunc: Any, left: Any, right: Any) -> Any:
    """Return `ufunc(left, right)`, computed on several threads if the operands are large."""
    if getattr(left, "size", 1) + getattr(right, "size", 1) < 2000:
        return ufunc(left, right)
    left, right = np.broadcast_arrays(left, right)
    result = np.empty(left.shape)
    flat_arrays = [array.reshape(-1) for array in (left, right, result)]
    parallel.run_over_ranges(
        lambda start, stop: ufunc(*(array[start:stop] for array in flat_arrays)),
        result.size,
        parallel.TAIL_AREA_COST,
        None,
    )
    return result


def compute_t_pvalue(t: Any, df: Any, alternative: str = "two-sided") -> Any:
    tail_count, lower_tail_t = (2, -abs(t)) if alternative == "two-sided" else (1, t)
    if alternative == "greater":
        lower_tail_t = -t
    if isinstance(lower_tail_t, float):
        return tail_count * float(special.stdtr(float(df), lower_tail_t))
    return tail_count * _apply_in_parallel(special.stdtr, df, lower_tail_t)


def _map_over_df(quantile: Callable[[Any], Any], df: Any) -> Any:
    """Return `quantile(df)`, or NaN where `df` <= 0.

    Quantiles are slow to compute, so each distinct integer `df` is evaluated only once.
    """
    if not np.ndim(df):
        return quantile(np.float64(df if df > 0 else np.nan))
    if df.dtype.kind == "f":
        return quantile(np.where(df > 0, df, np.nan))
    min_df, max_df = (df.min(), df.max()) if df.size else (0, 0)
    if min_df == max_df:
        return _map_over_df(quantile, int(min_df))
    if max_df - min_df > df.size:
        distinct_df, inverse = np.unique(df, return_inverse=True)
        return quantile(np.where(distinct_df > 0, distinct_df, np.nan))[inverse].reshape(df.shape)
    lookup_table = np.zeros(max_df - min_df + 1)
    lookup_table[df - min_df] = 1
    distinct_df = np.flatnonzero(lookup_table) + min_df
    lookup_table[distinct_df - min_df] = quantile(np.where(distinct_df > 0, distinct_df, np.nan))
    return lookup_table[df - min_df]


def compute_upper_t_quantile(tail_area: float, df: Any) -> Any:
    """Return the t quantile whose upper-tail probability is `tail_area`."""
    return _map_over_df(
        lambda df_values: -_apply_in_parallel(special.stdtrit, df_values, tail_area), df
    )


def compute_upper_chi2_quantile(tail_area: float, df: Any) -> Any:
    return _compute_chi2_quantile(special.gammainccinv, tail_area, -special.ndtri(tail_area), df)


def compute_lower_chi2_quantile(tail_area: float, df: Any) -> Any:
    return _compute_chi2_quantile(special.gammaincinv, tail_area, special.ndtri(tail_area), df)


def _compute_chi2_quantile(
    gamma_quantile: Any, tail_area: float, normal_quantile: float, df: Any
) -> Any:
    def compute_quantile(df_values: Any) -> Any:
        is_large = (df_values > _LARGE_DF) & (tail_area < 1)
        scipy_quantile = _apply_in_parallel(
            gamma_quantile, np.where(is_large, np.nan, df_values / 2), tail_area
        )
        if not is_large.any():
            return 2 * scipy_quantile
        terms = [np.polyval(term, normal_quantile) / divisor for term, divisor in _CORNISH_FISHER]
        series_quantile = df_values / 2 * np.polyval(terms[::-1], np.sqrt(2 / df_values))
        return 2 * np.where(is_large, series_quantile, scipy_quantile)

    return _map_over_df(compute_quantile, df)


def compute_upper_f2_quantile(tail_area: float, df: Any) -> Any:
    """Return the F(2, df) quantile whose upper-tail probability is `tail_area`, in closed form."""
    return _map_over_df(
        lambda df_values: df_values / 2 * np.expm1(-2 / df_values * np.log(tail_area)), df
    )


@ignore_float_errors
def compute_log10_pvalue(pvalue: Statistic, t: Statistic, df: Count | Statistic) -> Statistic:
    """Return log10 of the two-sided `pvalue`, recomputed from `t` and `df` near underflow."""
    result = np.asarray(np.log10(pvalue))
    if (is_extreme := np.less(pvalue, _MIN_DIRECT_PVALUE)).any():
        extreme_t, extreme_df = (
            np.broadcast_to(array, result.shape)[is_extreme] for array in (t, df)
        )
        result[is_extreme] = _compute_log_tail_area(extreme_t, extreme_df) / math.log(10)
    return result


def _compute_log_tail_area(t: Floats, df: Floats) -> Floats:
    """Return the natural logarithm of the two-sided p-value for a large |t|.

    With a = df / 2 and z = df / t², the p-value is the incomplete beta function

    (1 + 1/z)^-a · √(1 + z) · ₂F₁(½, 1; a + 1; -z) / (a · B(a, ½)).
    """
    a, log_z = df / 2, np.log(df) - 2 * np.log(np.abs(t))
    series = np.ones_like(a)
    for k in reversed(range(_TAIL_TERM_COUNT)):
        series = 1 - series * (k + 0.5) / (a + 1 + k) * np.exp(log_z)
    inverse_beta: Floats = special.poch(a, 0.5) / math.sqrt(math.pi)
    log_powers: Floats = np.logaddexp(0, log_z) / 2 - a * np.logaddexp(0, -log_z)
    return log_powers + np.log(series * inverse_beta / a)


@ignore_float_errors
def compute_q_values(pvalues: Statistic) -> Statistic:
    """Return the Benjamini-Hochberg adjusted `pvalues`. NaN entries are excluded and stay NaN."""
    flat_pvalues = np.ravel(pvalues)
    valid_count = np.count_nonzero(flat_pvalues == flat_pvalues)
    descending_order = np.argsort(flat_pvalues)[:valid_count][::-1]  # argsort puts NaN last.
    result = np.full(flat_pvalues.shape, np.nan)
    result[descending_order] = np.minimum.accumulate(
        flat_pvalues[descending_order] * (valid_count / np.arange(valid_count, 0, -1))
    )
    return result.reshape(np.shape(pvalues))
