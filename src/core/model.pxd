# These functions compute the statistics that need double-double arithmetic or are read in bulk.

from libc.math cimport INFINITY, NAN, fabs, sqrt

from core.double_double cimport DoubleDouble, make_dd, negate_dd, select
from core.merge cimport limit_rounding_noise, merge_lines
from core.state cimport (
    State, compute_raw_yy, compute_ss_regression, evaluate_line, make_empty_state
)
from slrfast._kernel.core cimport (
    CENTRE_STDERR, INTERCEPT, ROWS_USED, SLOPE, SLOPE_LO, SLOPE_STDERR, SS_REGRESSION, SS_RESIDUAL
)

# These are C literals, because a variable in a .pxd would be read through a pointer.
cdef extern from *:
    # Rounding leaves a small RSS on an exact fit, which depends on the chunking and is reported as
    # zero. Residuals are treated as rounding noise below this fraction of |y| or |slope·x|. That is
    # 1e-5 of the smallest residuals that the accuracy bound covers (1e-17), and 1e10 times the
    # rounding error of one merge (1e-32).
    const double EXACT_FIT_TOLERANCE "1e-22"
    const double EXACT_FIT_TOLERANCE_SQUARED "1e-44"
    # A fitted value of an exact fit is treated as zero below this fraction of |y| or |slope·dx|,
    # the two terms that cancel in it. That allows 1e4 rounding errors of 1e-32.
    const double ZERO_FITTED_TOLERANCE "1e-28"
    const double ZERO_FITTED_TOLERANCE_SQUARED "1e-56"


cdef struct Model:
    double n_coefficients  # `n_coefficients` is 1 for a line through the origin, and otherwise 2.
    double min_rows


cdef inline State constrain_to_origin(State state) noexcept nogil:
    """Constrain the line to pass through (0, 0), by merging a point of infinite weight (h = W)."""
    state = merge_lines(state, make_empty_state(), state.weight, state.mean_x, state.mean_y, True)
    state.mean_x = state.mean_y = make_dd(0, 0)
    return state


cdef inline State apply_model(State state, Model model) noexcept nogil:
    return constrain_to_origin(state) if model.n_coefficients == 1 else state


cdef inline double mask_undefined(double value, State state, Model model) noexcept nogil:
    """Return `value`, or NaN if the state has no fitted line. The result is never -0."""
    return value + (select(state.sxx.hi > 0, 0, NAN) + select(state.n >= model.min_rows, 0, NAN))


cdef inline bint is_exact(State state) noexcept nogil:
    """Return whether the RSS is only the rounding noise of an exact fit."""
    cdef double offset = EXACT_FIT_TOLERANCE * state.slope.hi * state.mean_x.hi
    cdef double noise = (
        EXACT_FIT_TOLERANCE_SQUARED * compute_raw_yy(state) + state.weight.hi * offset * offset
    )
    return state.rss.hi <= limit_rounding_noise(noise, state)


cdef inline bint has_residual_variance(State state, double n_coefficients) noexcept nogil:
    """Return whether the state has a fitted line with nonzero residuals."""
    return (state.sxx.hi > 0) & (state.n > n_coefficients) & (not is_exact(state))


cdef struct Predictor:
    # A Predictor holds the inputs of compute_fitted_value, and fills one cache line.
    DoubleDouble mean_x
    DoubleDouble mean_y
    DoubleDouble slope
    double weight
    double noise  # A fitted value is rounding noise if weight·fitted² < `noise`.


cdef inline Predictor to_predictor(State state) noexcept nogil:
    # Where an exact fit crosses zero, a fitted value of rounding noise would have an infinite t
    # statistic. A line through the origin has no cancellation, so its `noise` threshold is zero.
    cdef double noise = select(
        is_exact(state), ZERO_FITTED_TOLERANCE_SQUARED * compute_raw_yy(state), -INFINITY
    )
    noise += select(fabs(state.mean_x.hi) + fabs(state.mean_y.hi) > 0, 0, -INFINITY)
    cdef Predictor line
    line.mean_x, line.mean_y, line.slope = state.mean_x, state.mean_y, state.slope
    line.weight, line.noise = state.weight.hi, noise
    return line


cdef inline double compute_fitted_value(Predictor line, DoubleDouble dx) noexcept nogil:
    """Return the fitted value at x = mean_x + dx, with rounding noise replaced by zero."""
    cdef State state = make_empty_state()
    state.mean_y, state.slope = line.mean_y, line.slope
    cdef double fitted = evaluate_line(state, dx).hi, slope_dx = line.slope.hi * dx.hi
    cdef double noise_limit = (
        line.noise
        + line.weight * (ZERO_FITTED_TOLERANCE * slope_dx) * (ZERO_FITTED_TOLERANCE * slope_dx)
    )
    return select(line.weight * fitted * fitted < noise_limit, 0, fitted)


cdef inline double compute_statistic(State state, int statistic, Model model) noexcept nogil:
    cdef double df = state.n - model.n_coefficients, value
    cdef double rss = select(is_exact(state) | (df == 0), 0, state.rss.hi)
    if statistic == ROWS_USED:
        return state.n
    if statistic == SLOPE:
        value = state.slope.hi
    elif statistic == SLOPE_LO:
        value = state.slope.lo
    elif statistic == INTERCEPT:
        value = compute_fitted_value(to_predictor(state), negate_dd(state.mean_x))
    elif statistic == SS_RESIDUAL:
        value = rss
    elif statistic == SS_REGRESSION:
        value = compute_ss_regression(state)
    else:
        value = sqrt(rss / df)
        if statistic == SLOPE_STDERR:
            value /= sqrt(state.sxx.hi)
        elif statistic == CENTRE_STDERR:
            value *= (model.n_coefficients - 1) / sqrt(state.weight.hi)
    return mask_undefined(value, state, model)
