# These functions choose a provisional line, correct it by the sums, and validate the result.

from libc.math cimport fabs, fma, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memset

from block.tile cimport (
    COUNT, DX, DX_DX, DX_E, E, E_E, W, LaneLines, LaneSums, ProvisionalLine, Tile, get_line,
    get_tile_value, is_unweighted_float64, set_line,
)
from core.double_double cimport (
    DoubleDouble, add_dd, add_double, from_bits, make_dd, multiply_dd, multiply_double, select,
    select_dd, subtract_dd, to_bits, to_flag, two_sum,
)
from core.merge cimport MIN_SQUARES, limit_rounding_noise
from core.state cimport LANES, State, compute_raw_yy, is_usable, make_empty_state
from input.layout cimport WEIGHT, X, Y

# These constants are C literals, because a variable in a .pxd would be read through a pointer.
cdef extern from *:
    # A pass is accepted if centring and the correction reduced its sums of squares by less than
    # this factor, which multiplies their relative error. A term goes through at most 36 additions
    # (16 in a subtotal, 16 subtotals, 4 across lanes), and 8 · 36 · 1.1e-16 is below the accuracy
    # bound of 1e-13.
    const double MAX_CANCELLATION "8.0"
    # An exact fit has an RSS of zero, so no pass could satisfy MAX_CANCELLATION. A pass is also
    # accepted if Σe² is below this fraction of Σw·y². It is the square of 1e-17, the smallest
    # relative residual that the accuracy bound covers.
    const double NEGLIGIBLE_SQUARES "1e-34"
    # The residual e cannot be resolved below the rounding error of the provisional fitted value,
    # which is 1e-32 of that value. FITTED_ROUNDING adds a margin of two digits.
    const double FITTED_ROUNDING "1e-30"
    # Rounding the provisional line perturbs each y by 1e-32·|slope·(x - pivot)|. A slope that is
    # only noise is σ/√Sxx, so the perturbation is 1e-32·|x - pivot|/spread standard errors of the
    # mean of y, where spread = √(Sxx/W). Above this relative spread that is under 1e-17. One row of
    # large weight can make the spread arbitrarily small.
    const double UNRESOLVED_SPREAD "1e-15"


cdef inline double compute_jitter(uint64_t position) noexcept nogil:
    """Return a pseudorandom number from 2⁻¹² to 2⁻¹¹ that depends only on `position`."""
    position = (position + 1) * 0x9E3779B97F4A7C15ULL
    position = (position ^ (position >> 29)) * 0xBF58476D1CE4E5B9ULL
    return from_bits(position >> 12 | to_bits(2.0 ** -12))


cdef inline ProvisionalLine make_horizontal_line(
    DoubleDouble x, DoubleDouble y, bint has_x_lo
) noexcept nogil:
    """Return the line of slope zero centred at (x, y).

    If (x, y) is a data row, this line is called an anchor.
    """
    cdef ProvisionalLine line
    line.pivot = select_dd(has_x_lo, x, make_dd(0, 0))
    line.centre = make_dd(select(has_x_lo, 0, x.hi), 0)
    line.fitted, line.slope = y, make_dd(0, 0)
    return line


cdef inline ProvisionalLine make_jittered_line(
    State state, ProvisionalLine anchor, bint has_x_lo, double jitter
) noexcept nogil:
    """Return the state's line, centred at `anchor` and perturbed by `jitter` times the spread.

    Repeated rows would otherwise round identically in every block, and their errors would
    accumulate while the standard errors decrease. Constant values have zero spread, so they stay
    exact.
    """
    cdef double inverse_weight = 1 / select(state.n > 0, state.weight.hi, 1)
    cdef double spread = sqrt(state.sxx.hi * inverse_weight)
    cdef double residual_spread = sqrt(state.rss.hi * inverse_weight)
    cdef ProvisionalLine line = anchor
    line.slope = add_double(state.slope, jitter * residual_spread / spread)
    line.slope = select_dd(spread == 0, make_dd(0, 0), line.slope)
    line.fitted = add_dd(
        state.mean_y, multiply_dd(line.slope, subtract_dd(line.pivot, state.mean_x))
    )
    line.fitted.lo += jitter * residual_spread
    # centre.hi and centre.lo are subtracted from x in that order, and the jitter must enter no
    # later than the first inexact subtraction. Far from zero, x - anchor.centre.hi is exact, so it
    # comes first.
    cdef bint is_far_from_zero = has_x_lo | (fabs(anchor.centre.hi) >= 4 * spread)
    line.centre = select_dd(
        is_far_from_zero, make_dd(anchor.centre.hi, jitter * spread),
        make_dd(jitter * spread, anchor.centre.hi),
    )
    return line


cdef inline bint find_anchor(
    const Tile* tile, Py_ssize_t first_lane, Py_ssize_t stop_lane, LaneLines* anchors
) noexcept nogil:
    """Set anchors[first_lane] to a horizontal line through the first usable row.

    Search lanes `first_lane` to `stop_lane`, and return whether a usable row was found. Sums about
    a data row are exactly zero if x or y is constant.
    """
    cdef Py_ssize_t row, lane
    cdef DoubleDouble x, y
    cdef bint is_weighted = tile.columns[WEIGHT].hi != NULL, has_x_lo = tile.columns[X].lo != NULL
    for row in range(tile.n_rows):
        for lane in range(first_lane, stop_lane):
            x, y = get_tile_value(tile, X, row, lane), get_tile_value(tile, Y, row, lane)
            if is_usable(
                x.hi, y.hi, get_tile_value(tile, WEIGHT, row, lane).hi if is_weighted else 1
            ):
                set_line(anchors, first_lane, make_horizontal_line(x, y, has_x_lo))
                return True
    set_line(anchors, first_lane, make_horizontal_line(make_dd(0, 0), make_dd(0, 0), False))
    return False


cdef inline bint find_anchors_in_first_row(const Tile* tile, LaneLines* anchors) noexcept nogil:
    """Apply find_anchor to all lanes at once. Return False if a first row is unusable."""
    if not is_unweighted_float64(tile):
        return False
    cdef const double* x = tile.columns[X].hi
    cdef const double* y = tile.columns[Y].hi
    cdef uint64_t any_missing = 0
    cdef Py_ssize_t lane
    for lane in range(LANES):  # vectorized
        any_missing |= to_flag(not is_usable(x[lane], y[lane], 1))
        set_line(
            anchors, lane, make_horizontal_line(make_dd(x[lane], 0), make_dd(y[lane], 0), False)
        )
    return not any_missing


cdef inline void estimate_lines(
    const Tile* tile, const LaneLines* anchors, LaneLines* lines
) noexcept nogil:
    """Estimate each lane's line in doubles, which for few rows is much faster than a full pass."""
    cdef double sums[5][LANES]
    cdef const double* xs = tile.columns[X].hi
    cdef const double* ys = tile.columns[Y].hi
    cdef Py_ssize_t _row, lane
    cdef double dx, dy, inverse_weight, sxx
    cdef bint usable
    cdef ProvisionalLine line
    cdef DoubleDouble slope_x
    memset(sums, 0, sizeof(sums))
    for _row in range(tile.n_rows):
        for lane in range(LANES):  # vectorized
            line, usable = get_line(anchors, lane), is_usable(xs[lane], ys[lane], 1)
            dx = select(usable, xs[lane] - line.centre.hi, 0)
            dy = select(usable, ys[lane] - line.fitted.hi, 0)
            sums[0][lane] += select(usable, 1, 0)
            sums[1][lane] += dx
            sums[2][lane] += dy
            sums[3][lane] = fma(dx, dx, sums[3][lane])
            sums[4][lane] = fma(dx, dy, sums[4][lane])
        xs, ys = xs + tile.strides[X], ys + tile.strides[Y]
    for lane in range(LANES):  # vectorized
        line = get_line(anchors, lane)
        inverse_weight = 1 / select(sums[0][lane] > 0, sums[0][lane], 1)
        dx, dy = sums[1][lane] * inverse_weight, sums[2][lane] * inverse_weight
        sxx = fma(-dx, sums[1][lane], sums[3][lane])
        line.slope.hi = select(sxx < MIN_SQUARES, 0, fma(-dx, sums[2][lane], sums[4][lane]) / sxx)
        line.centre.lo = dx
        slope_x = multiply_double(two_sum(line.centre.hi, dx), line.slope.hi)
        line.fitted = subtract_dd(two_sum(line.fitted.hi, dy), slope_x)
        set_line(lines, lane, line)


cdef inline State compute_lane_state(
    const LaneSums* sums, Py_ssize_t lane, ProvisionalLine line
) noexcept nogil:
    """Return the state of one lane: regress e on dx, and correct `line` by the result."""
    cdef State state = make_empty_state()
    cdef bint has_rows = sums.values[COUNT][lane] > 0
    cdef double weight = select(has_rows, sums.values[W][lane], 1)
    cdef double sum_dx = sums.values[DX][lane], sum_e = sums.values[E][lane]
    cdef double mean_dx = sum_dx / weight, mean_e = sum_e / weight
    cdef double sxx = fma(-mean_dx, sum_dx, sums.values[DX_DX][lane])
    cdef double sxe = fma(-mean_dx, sum_e, sums.values[DX_E][lane])
    cdef bint is_x_constant = sxx < MIN_SQUARES
    cdef double d_slope = select(is_x_constant, 0, sxe / sxx)
    cdef double rss = fma(-d_slope, sxe, fma(-mean_e, sum_e, sums.values[E_E][lane]))
    cdef DoubleDouble offset = add_double(two_sum(line.centre.hi, line.centre.lo), mean_dx)
    cdef DoubleDouble fitted = add_double(two_sum(line.fitted.hi, line.fitted.lo), mean_e)
    state.n = sums.values[COUNT][lane]
    state.weight.hi = sums.values[W][lane]
    state.mean_x = select_dd(has_rows, add_dd(line.pivot, offset), state.mean_x)
    state.mean_y = select_dd(
        has_rows, add_dd(fitted, multiply_dd(line.slope, offset)), state.mean_y
    )
    state.slope = select_dd(is_x_constant, state.slope, add_double(line.slope, d_slope))
    state.sxx.hi = select(is_x_constant, 0, sxx)
    state.rss.hi = select(rss < 0, 0, rss)
    return state


cdef inline double estimate_rounding_noise(State state, ProvisionalLine line) noexcept nogil:
    """Return the part of Σe² that can be rounding noise."""
    cdef double fitted_error = FITTED_ROUNDING * line.fitted.hi
    cdef double noise = (
        NEGLIGIBLE_SQUARES * compute_raw_yy(state) + state.weight.hi * fitted_error * fitted_error
    )
    # limit_rounding_noise returns zero for constant y, whose fit must be exact.
    return limit_rounding_noise(noise, state)


cdef inline bint has_excess_cancellation(
    const LaneSums* sums, Py_ssize_t lane, State state, ProvisionalLine line,
    double max_cancellation,
) noexcept nogil:
    """Return whether cancellation exceeds `max_cancellation`, so that another pass is needed.

    Return False for NaN sums, because another pass cannot correct an infinite input.
    """
    return (
        (sums.values[DX_DX][lane] > max_cancellation * (state.sxx.hi + MIN_SQUARES))
        | (
            sums.values[E_E][lane]
            > max_cancellation * (state.rss.hi + MIN_SQUARES) + estimate_rounding_noise(state, line)
        )
    )


cdef inline bint is_slope_unresolved(State state, ProvisionalLine line) noexcept nogil:
    """Return whether |slope·x| exceeds |y| and the spread of x is below UNRESOLVED_SPREAD."""
    cdef double distance = state.mean_x.hi - line.pivot.hi
    cdef double min_spread = UNRESOLVED_SPREAD * distance
    return (state.sxx.hi < state.weight.hi * min_spread * min_spread) & (
        fabs(line.slope.hi * distance) > fabs(state.mean_y.hi)
    )
