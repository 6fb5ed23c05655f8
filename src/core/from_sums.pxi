# These functions build states from precomputed sums: raw sums, or means and centred sums.

from libc.math cimport fabs, floor, sqrt
from libc.stdint cimport int64_t

from core.double_double cimport (
    DoubleDouble, divide_dd, make_dd, multiply_dd, select, select_dd, select_flag, subtract_dd
)
from core.memory cimport StateArray, ceil_divide
from core.state cimport LANES, Lanes, State, make_empty_state, set_lane

cpdef enum:
    # from_sums returns these error flags, which are in order of precedence.
    INVALID_COUNT = 1
    SUMS_WITHOUT_ROWS = 2
    NEGATIVE_SQUARES = 4
    SINGLE_ROW_VARIANCE = 8  # A single row has a nonzero centred sum of squares.
    CORRELATION_OUT_OF_RANGE = 16  # |Sxy| exceeds √(Sxx·Syy).

cdef enum:
    N_INPUTS = 6  # The inputs are n, two means or sums, and three sums of squares and products.

# These tolerances are relative to the magnitude of a sum.
cdef const double INPUT_TOLERANCE = 1e-12  # This bounds the rounding error of a long sum.
cdef const double DOUBLE_NOISE = 2.0 ** -50  # This covers the last two bits of a double.
cdef const double DOUBLE_DOUBLE_NOISE = 1e-30  # This covers a double-double's last two digits.


cdef inline DoubleDouble centre_products(
    DoubleDouble products, DoubleDouble a, DoubleDouble b, DoubleDouble n
) noexcept nogil:
    """Return Σab - Σa·Σb / n. Dividing last keeps most sums of integers exact."""
    return divide_dd(subtract_dd(multiply_dd(products, n), multiply_dd(a, b)), n)


cdef inline bint is_integer(DoubleDouble value) noexcept nogil:
    return (value.hi == floor(value.hi)) & (value.lo == floor(value.lo))


cdef inline State convert_to_state(
    const DoubleDouble* inputs, bint are_raw, double exact_limit, int64_t* error_flags
) noexcept nogil:
    """Return the state for N_INPUTS values, and add its error flags to error_flags[0]."""
    cdef DoubleDouble n = inputs[0], x = inputs[1], y = inputs[2]
    cdef DoubleDouble sxx = inputs[3], sxy = inputs[4], syy = inputs[5]
    cdef DoubleDouble zero = make_dd(0, 0), divisor = select_dd(n.hi > 0, n, make_dd(1, 0))
    cdef double abs_xx = fabs(sxx.hi), abs_yy = fabs(syy.hi), rounding_noise
    cdef double tolerance_xx = INPUT_TOLERANCE * abs_xx, tolerance_yy = INPUT_TOLERANCE * abs_yy
    cdef double total_magnitude = fabs(x.hi) + fabs(y.hi) + abs_xx + fabs(sxy.hi) + abs_yy
    # Centred sums are computed from deviations about a rounded running mean, whose error grows as
    # √n ulps. deviation_error_x and deviation_error_y are the resulting error norms of the n
    # deviations, however small the deviations are.
    cdef double deviation_error_x = select(are_raw, 0, DOUBLE_NOISE * n.hi * fabs(x.hi))
    cdef double deviation_error_y = select(are_raw, 0, DOUBLE_NOISE * n.hi * fabs(y.hi))
    if are_raw:
        rounding_noise = (
            select(is_integer(sxx) & (abs_xx < exact_limit), DOUBLE_DOUBLE_NOISE, DOUBLE_NOISE)
            * abs_xx
        )
        sxx, syy = centre_products(sxx, x, x, divisor), centre_products(syy, y, y, divisor)
        sxx, sxy = (
            select_dd(fabs(sxx.hi) <= rounding_noise, zero, sxx),
            centre_products(sxy, x, y, divisor)
        )
        x, y = divide_dd(x, divisor), divide_dd(y, divisor)
    error_flags[0] |= (
        select_flag((n.hi < 0) | (not is_integer(n)), INVALID_COUNT)
        | select_flag(are_raw & (n.hi == 0) & (total_magnitude > 0), SUMS_WITHOUT_ROWS)
        | select_flag((sxx.hi < -tolerance_xx) | (syy.hi < -tolerance_yy), NEGATIVE_SQUARES)
        | select_flag(
            (n.hi < 2) & ((sxx.hi > tolerance_xx) | (syy.hi > tolerance_yy)), SINGLE_ROW_VARIANCE
        )
        | select_flag(
            fabs(sxy.hi)
            > (sqrt(sxx.hi + tolerance_xx) + deviation_error_x)
            * (sqrt(syy.hi + tolerance_yy) + deviation_error_y),
            CORRELATION_OUT_OF_RANGE,
        )
    )

    cdef State state = make_empty_state()
    # `has_line` is true if Sxx is NaN, so that an overflow propagates.
    cdef bint has_line = (n.hi > 1) & (not sxx.hi <= 0)
    state.n, state.weight = n.hi, n
    state.mean_x, state.mean_y = select_dd(n.hi > 0, x, zero), select_dd(n.hi > 0, y, zero)
    state.sxx = select_dd(has_line, sxx, zero)
    state.slope = select_dd(has_line, divide_dd(sxy, sxx), zero)
    state.rss = subtract_dd(syy, multiply_dd(state.slope, sxy))
    rounding_noise = (
        DOUBLE_DOUBLE_NOISE * abs_yy
        + DOUBLE_DOUBLE_NOISE * abs_xx * state.slope.hi * state.slope.hi
    )
    state.rss = select_dd((n.hi < 2) | (state.rss.hi <= rounding_noise), zero, state.rss)
    return state


cdef inline int64_t convert_to_lanes(
    const double* components, bint are_raw, double exact_limit, Lanes* out
) noexcept nogil:
    cdef DoubleDouble inputs[N_INPUTS]
    cdef int64_t error_flags = 0
    cdef Py_ssize_t lane, k
    for lane in range(LANES):  # vectorized
        for k in range(N_INPUTS):
            inputs[k] = make_dd(
                components[2 * k * LANES + lane], components[(2 * k + 1) * LANES + lane]
            )
        set_lane(out, lane, convert_to_state(inputs, are_raw, exact_limit, &error_flags))
    return error_flags


def from_sums(sums, bint are_raw, double exact_limit, result):
    """Fill the state array `result` from `sums`, of shape (12, ...): hi and lo of each input.

    A raw Σx² is treated as exact if it is an integer below `exact_limit`. Return the union of the
    error flags.
    """
    cdef StateArray inputs = view_states(sums), out = view_states(result)
    cdef Lanes components, states
    cdef int64_t error_flags = 0
    cdef Py_ssize_t tile
    with nogil:
        for tile in range(ceil_divide(out.count, LANES)):
            load_lanes(inputs, tile * LANES, &components)
            if are_raw:
                error_flags |= convert_to_lanes(components.field[0], True, exact_limit, &states)
            else:
                error_flags |= convert_to_lanes(components.field[0], False, exact_limit, &states)
            store_lanes(out, tile * LANES, &states)
    return error_flags
