# These functions merge two states into the state of all their rows.

from core.double_double cimport (
    DoubleDouble, add_dd, add_double, divide_dd, fast_two_sum, make_dd, multiply_dd, negate_dd,
    select, select_dd, subtract_dd, subtract_to_double,
)
from core.state cimport State, compute_ss_regression

# These are C literals, because a variable in a .pxd would be read through a pointer.
cdef extern from *:
    # A sum of squares below MIN_SQUARES is treated as zero. Doubles underflow below 1e-308 and lo
    # is 1e-16 of hi, so smaller sums have lost precision.
    const double MIN_SQUARES "1e-290"
    # An RSS is treated as rounding noise only below this fraction of the regression sum of squares,
    # that is, where r² equals 1 to six digits.
    const double MAX_NOISE_FRACTION "1e-6"


cdef inline double limit_rounding_noise(double noise, State state) noexcept nogil:
    """Return `noise`, the RSS attributed to rounding, limited by MAX_NOISE_FRACTION.

    `noise` is estimated from the magnitudes of y and slope·x. That overestimates it if y is nearly
    constant, or if only rows of tiny weight vary in x, which makes the slope huge and arbitrary.
    """
    cdef double max_noise = MAX_NOISE_FRACTION * compute_ss_regression(state)
    return select(noise < max_noise, noise, max_noise)


cdef inline State merge_lines(
    State a, State b, DoubleDouble h, DoubleDouble dx, DoubleDouble dy, bint b_is_row
) noexcept nogil:
    """Return `a` with the Sxx, slope and RSS of both states, whose means differ by (dx, dy).

    With h = W_a·W_b / (W_a + W_b), there are three lines: a's, b's, and the one through the two
    means, whose Sxx is h·dx². The merged slope b is their average weighted by Sxx, and each line's
    deviation from it adds to the RSS:

        RSS = RSS_a + RSS_b + Sxx_a·(b_a - b)² + Sxx_b·(b_b - b)² + h·(dy - b·dx)²

    No term is negative, so there is no cancellation. If `b_is_row`, b's terms are zero and skipped.
    """
    cdef DoubleDouble h_dx = multiply_dd(h, dx)
    cdef DoubleDouble sxx = add_dd(a.sxx, multiply_dd(h_dx, dx))
    cdef DoubleDouble sxy = add_dd(multiply_dd(a.sxx, a.slope), multiply_dd(h_dx, dy))
    if not b_is_row:
        sxx = add_dd(sxx, b.sxx)
        sxy = add_dd(sxy, multiply_dd(b.sxx, b.slope))
    cdef bint is_x_constant = sxx.hi < MIN_SQUARES
    cdef DoubleDouble slope = select_dd(is_x_constant, make_dd(0, 0), divide_dd(sxy, sxx))
    # If one state is empty, the other's slope is copied, because the division would round it.
    slope = select_dd(h.hi == 0, select_dd(a.n > 0, a.slope, b.slope), slope)

    cdef double mean_residual = subtract_to_double(dy, multiply_dd(slope, dx))
    cdef double d_slope = subtract_to_double(a.slope, slope)
    cdef double rss_increment = h.hi * mean_residual * mean_residual + a.sxx.hi * d_slope * d_slope
    if not b_is_row:
        d_slope = subtract_to_double(b.slope, slope)
        rss_increment += b.sxx.hi * d_slope * d_slope
        a.rss = add_dd(a.rss, b.rss)
    a.rss = add_double(a.rss, rss_increment)
    a.sxx = select_dd(is_x_constant, make_dd(0, 0), sxx)
    a.slope = slope
    return a


cdef inline State merge_inline(State a, State b, bint b_is_row) noexcept nogil:
    """Return the merged state (Chan, Golub and LeVeque, 1979, extended to the RSS)."""
    # The update starts from the mean with the larger weight, so that a distant mean of low weight
    # causes no loss of precision.
    cdef bint is_a_heavier = a.weight.hi >= b.weight.hi
    cdef DoubleDouble weight = add_dd(a.weight, b.weight)
    cdef DoubleDouble min_weight = select_dd(is_a_heavier, b.weight, a.weight)
    cdef DoubleDouble fraction = divide_dd(
        min_weight, make_dd(select(weight.hi == 0, 1, weight.hi), weight.lo)
    )
    cdef DoubleDouble complement = fast_two_sum(1, -fraction.hi)
    # h is computed as min_weight·(1 - fraction), because `fraction` can underflow.
    cdef DoubleDouble h = multiply_dd(
        min_weight, make_dd(complement.hi, complement.lo - fraction.lo)
    )
    cdef DoubleDouble signed_fraction = select_dd(is_a_heavier, fraction, negate_dd(fraction))
    cdef DoubleDouble dx = subtract_dd(b.mean_x, a.mean_x)
    cdef DoubleDouble dy = subtract_dd(b.mean_y, a.mean_y)

    cdef State state = merge_lines(a, b, h, dx, dy, b_is_row)
    state.n = a.n + b.n
    state.n_missing = a.n_missing + b.n_missing
    state.weight = weight
    state.log_weight = add_dd(a.log_weight, b.log_weight)
    state.mean_x = add_dd(
        select_dd(is_a_heavier, a.mean_x, b.mean_x), multiply_dd(signed_fraction, dx)
    )
    state.mean_y = add_dd(
        select_dd(is_a_heavier, a.mean_y, b.mean_y), multiply_dd(signed_fraction, dy)
    )
    return state
