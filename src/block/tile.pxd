# This file defines tiles, provisional lines, and the sums about such a line. See docs/method.md.

from libc.math cimport fma
from libc.stdint cimport int64_t

from core.double_double cimport DoubleDouble, fast_two_sum, make_dd, two_sum
from core.state cimport LANES
from input.layout cimport WEIGHT, X, Y, ColumnValues

cdef enum:
    TILE = 128  # A tile has BLOCK / LANES rows per lane.
    SAMPLE_ROWS = 8  # The first provisional line is estimated from this many rows per lane.

cdef enum:
    # These constants index the row count and the weighted sums. dx is x minus the centre, and e is
    # the residual from the provisional line.
    COUNT, W, DX, E, DX_DX, DX_E, E_E, N_SUMS

# These constants are C literals, because a variable in a .pxd would be read through a pointer.
cdef extern from *:
    # Σlog w is computed as the log of a product, which is much faster. SUBTOTAL_ROWS weights of at
    # least MIN_FACTOR multiply to at least 1e-288, so they do not underflow. After a smaller
    # weight, or a product near the subnormal range (2e-308), recount_weights processes the tile
    # again.
    const double MIN_FACTOR "1e-18"
    const double MIN_PRODUCT "1e-306"


cdef struct Tile:
    # Each row has LANES values. A column's value is at hi[row * stride + lane].
    ColumnValues columns[3]  # columns[WEIGHT].hi is NULL without weights.
    Py_ssize_t strides[3]
    Py_ssize_t n_rows
    Py_ssize_t position  # `position` is a row index in the input, used only to seed the jitter.


cdef struct ProvisionalLine:
    # The line approximates the fit, and dx is measured from its centre.
    DoubleDouble pivot  # The pivot is a value of x, or 0 if x has no lo components.
    DoubleDouble fitted  # This is the line's value at the pivot.
    DoubleDouble slope
    # The centre is relative to the pivot. hi is subtracted before lo, and either may be larger.
    DoubleDouble centre


cdef struct LaneLines:
    double components[8][LANES]


cdef struct WeightProducts:
    # The product of each lane's weights has a separate exponent, so that it cannot overflow.
    double mantissa[LANES]
    int64_t exponent[LANES]


cdef struct LaneSums:
    double values[N_SUMS][LANES]
    WeightProducts weights


cdef inline ProvisionalLine get_line(const LaneLines* lines, Py_ssize_t lane) noexcept nogil:
    cdef ProvisionalLine line
    line.pivot = make_dd(lines.components[0][lane], lines.components[1][lane])
    line.fitted = make_dd(lines.components[2][lane], lines.components[3][lane])
    line.slope = make_dd(lines.components[4][lane], lines.components[5][lane])
    line.centre = make_dd(lines.components[6][lane], lines.components[7][lane])
    return line


cdef inline void set_line(LaneLines* lines, Py_ssize_t lane, ProvisionalLine line) noexcept nogil:
    lines.components[0][lane], lines.components[1][lane] = line.pivot.hi, line.pivot.lo
    lines.components[2][lane], lines.components[3][lane] = line.fitted.hi, line.fitted.lo
    lines.components[4][lane], lines.components[5][lane] = line.slope.hi, line.slope.lo
    lines.components[6][lane], lines.components[7][lane] = line.centre.hi, line.centre.lo


cdef inline DoubleDouble compute_deviations(
    ProvisionalLine line, DoubleDouble x, DoubleDouble y, bint has_x_lo, bint has_y_lo, double one
) noexcept nogil:
    """Return dx as hi and the residual e as lo.

    e can be tiny relative to y, so no rounding error of the magnitude of y enters it. `has_x_lo`
    and `has_y_lo` say which inputs have lo components.
    """
    cdef double dy = y.hi - line.fitted.hi, rounded = dy - y.hi, dx
    # `error` is the rounding error of dy, by the two-sum algorithm.
    cdef double error = (y.hi - (dy - rounded)) - fma(rounded, one, line.fitted.hi)
    if has_y_lo:
        error += y.lo
    if has_x_lo:
        rounded = x.lo - line.pivot.lo
        x = two_sum(x.hi, -line.pivot.hi)
        x = fast_two_sum(x.hi, fma(rounded, one, x.lo))
        error = fma(-line.slope.hi, x.lo, error)
        dx = x.hi + (x.lo - line.centre.lo)
    else:
        dx = (x.hi - line.centre.hi) - line.centre.lo
    error -= fma(line.slope.lo, x.hi, line.fitted.lo)
    return make_dd(dx, fma(-line.slope.hi, x.hi, dy) + error)


cdef inline DoubleDouble get_tile_value(
    const Tile* tile, int role, Py_ssize_t row, Py_ssize_t lane
) noexcept nogil:
    cdef ColumnValues values = tile.columns[role]
    cdef Py_ssize_t index = row * tile.strides[role] + lane
    return make_dd(values.hi[index], 0 if values.lo == NULL else values.lo[index])


cdef inline bint is_unweighted_float64(const Tile* tile) noexcept nogil:
    """Return whether the tile has neither lo components nor weights."""
    return tile.columns[X].lo == tile.columns[Y].lo == tile.columns[WEIGHT].hi == NULL


cdef inline Tile sample_tile(const Tile* tile, Py_ssize_t n_rows) noexcept nogil:
    """Return a view of `n_rows` evenly spaced rows of the tile."""
    cdef Tile sample = tile[0]
    cdef int role
    sample.n_rows = n_rows
    for role in range(3):
        sample.strides[role] *= (tile.n_rows - 1) // (n_rows - 1)
    return sample
