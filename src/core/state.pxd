# A State holds the sufficient statistics of one regression. See docs/method.md.
#
# Vectorized loops process LANES states or columns of rows at once, one in each lane.

from core.double_double cimport (
    DoubleDouble, add_dd, make_dd, multiply_dd, multiply_ratio, select, select_dd
)

cdef enum:
    LANES = 16  # LANES is fixed, so that results do not depend on the vector width.
    # A stored state may be truncated to one of these field counts; read_state fills in defaults for
    # the omitted fields.
    UNWEIGHTED_FIELDS = 10
    WEIGHTED_FIELDS = 12
    FIELDS = 16


cdef struct State:
    double n  # `n` counts the rows used.
    double n_missing  # `n_missing` counts the rows omitted because of a NaN.
    DoubleDouble weight  # `weight` is Σw.
    DoubleDouble mean_x
    DoubleDouble mean_y
    DoubleDouble sxx  # `sxx` is Σw·(x - x̄)².
    DoubleDouble slope
    DoubleDouble rss  # `rss` is Σw·residual².
    DoubleDouble log_weight  # `log_weight` is Σlog w, which the likelihood needs.


cdef struct Lanes:
    # Lanes stores LANES states as a structure of arrays.
    double field[FIELDS][LANES]


cdef inline State read_state(const double* data, Py_ssize_t stride, int n_fields) noexcept nogil:
    """Read the state whose field k is at data[k * stride]."""
    cdef State state
    cdef bint is_weighted = n_fields >= WEIGHTED_FIELDS, has_all_fields = n_fields == FIELDS
    state.n = data[0]
    state.n_missing = data[stride]
    state.mean_x = make_dd(data[2 * stride], data[3 * stride])
    state.mean_y = make_dd(data[4 * stride], data[5 * stride])
    state.slope = make_dd(data[6 * stride], data[7 * stride])
    state.sxx = make_dd(data[8 * stride], data[13 * stride] if has_all_fields else 0)
    state.rss = make_dd(data[9 * stride], data[14 * stride] if has_all_fields else 0)
    state.weight = make_dd(
        data[10 * stride] if is_weighted else state.n, data[12 * stride] if has_all_fields else 0
    )
    state.log_weight = make_dd(
        data[11 * stride] if is_weighted else 0, data[15 * stride] if has_all_fields else 0
    )
    return state


cdef inline void write_state(double* data, Py_ssize_t stride, State state) noexcept nogil:
    data[0], data[stride] = state.n, state.n_missing
    data[2 * stride], data[3 * stride] = state.mean_x.hi, state.mean_x.lo
    data[4 * stride], data[5 * stride] = state.mean_y.hi, state.mean_y.lo
    data[6 * stride], data[7 * stride] = state.slope.hi, state.slope.lo
    data[8 * stride], data[13 * stride] = state.sxx.hi, state.sxx.lo
    data[9 * stride], data[14 * stride] = state.rss.hi, state.rss.lo
    data[10 * stride], data[12 * stride] = state.weight.hi, state.weight.lo
    data[11 * stride], data[15 * stride] = state.log_weight.hi, state.log_weight.lo


cdef inline State get_lane(const Lanes* lanes, Py_ssize_t lane) noexcept nogil:
    return read_state(<const double*>lanes + lane, LANES, FIELDS)


cdef inline void set_lane(Lanes* lanes, Py_ssize_t lane, State state) noexcept nogil:
    write_state(<double*>lanes + lane, LANES, state)


cdef inline State make_empty_state() noexcept nogil:
    cdef State state
    state.n = state.n_missing = 0
    state.weight = state.mean_x = state.mean_y = make_dd(0, 0)
    state.sxx = state.slope = state.rss = state.log_weight = make_dd(0, 0)
    return state


cdef inline bint is_usable(double x, double y, double weight) noexcept nogil:
    return (x == x) & (y == y) & (weight > 0)


cdef inline State make_row_state(
    DoubleDouble x, DoubleDouble y, double weight, double log_weight
) noexcept nogil:
    cdef State state = make_empty_state()
    cdef bint is_used = is_usable(x.hi, y.hi, weight)
    state.n = select(is_used, 1, 0)
    state.n_missing = select(is_used | (weight == 0), 0, 1)
    state.weight.hi = select(is_used, weight, 0)
    state.log_weight.hi = select(is_used, log_weight, 0)
    state.mean_x = select_dd(is_used, x, make_dd(0, 0))
    state.mean_y = select_dd(is_used, y, make_dd(0, 0))
    return state


cdef inline double compute_ss_regression(State state) noexcept nogil:
    """Return Sxx·slope². Sxx is the first factor, because slope² alone can overflow."""
    return state.sxx.hi * state.slope.hi * state.slope.hi


cdef inline double compute_raw_xx(State state) noexcept nogil:
    """Return the uncentred sum Σw·x²."""
    return state.sxx.hi + state.weight.hi * state.mean_x.hi * state.mean_x.hi


cdef inline double compute_raw_yy(State state) noexcept nogil:
    """Return the uncentred sum Σw·y²."""
    return (
        state.rss.hi
        + compute_ss_regression(state)
        + state.weight.hi * state.mean_y.hi * state.mean_y.hi
    )


cdef inline DoubleDouble evaluate_line(State state, DoubleDouble dx) noexcept nogil:
    """Return the fitted value at x = mean_x + dx."""
    return add_dd(state.mean_y, multiply_dd(state.slope, dx))


cdef inline State rescale_state(State state, double numerator, double denominator) noexcept nogil:
    """Return the state as if each x had been multiplied by numerator / denominator."""
    state.mean_x = multiply_ratio(state.mean_x, numerator, denominator)
    state.sxx = multiply_ratio(
        multiply_ratio(state.sxx, numerator, denominator), numerator, denominator
    )
    state.slope = multiply_ratio(state.slope, denominator, numerator)
    return state


cdef inline bint is_empty(State state) noexcept nogil:
    return (state.n == 0) & (state.n_missing == 0)


cdef inline void sum_lanes(double* lanes) noexcept nogil:
    """Sum LANES values pairwise into lanes[0]."""
    cdef Py_ssize_t lane
    for lane in range(8):
        lanes[lane] += lanes[lane + 8]
    for lane in range(4):
        lanes[lane] += lanes[lane + 4]
    lanes[0] = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3])
