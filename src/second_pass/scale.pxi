# The second pass compares the rows with the lines that were fitted to them.
#
# Each row is scaled to three values whose squares sum to 1 over the rows of a fit, so that their
# powers cannot overflow:
#
#     v = √(w / W)      u = √(w / Sxx)·(x - x̄)      r = √(w / RSS)·residual
#
# The leverage h is v² + u² or, through the origin, u². The residual factor 1 - h is the ratio of a
# residual's variance to its error's.

from libc.math cimport NAN, fabs, fma, sqrt
from libc.stdint cimport int32_t, uint32_t
from libc.string cimport memset

from core.double_double cimport (
    DoubleDouble, add_dd, make_dd, multiply_dd, select, subtract_dd, subtract_to_double
)
from core.memory cimport StateArray, ceil_divide, get_state
from core.model cimport constrain_to_origin, is_exact
from core.state cimport (
    LANES, State, compute_raw_xx, compute_raw_yy, is_usable, rescale_state, sum_lanes
)
from input.layout cimport WEIGHT, X, Y, ColumnValues, Layout, Location, locate_rows
from slrfast._kernel.core cimport view_states
from slrfast._kernel.input cimport Rows, load_values

cdef enum:
    SCALED_BLOCK = 512  # A ScaledRows of this many rows fits in the L1 cache.

# Every second pass accumulates these identity sums, to verify that it reads the fitted rows. If it
# does, Σv² = Σu² = Σr² = 1, and the sums of cross products are 0.
cpdef enum:
    N_USED, SUM_VV, SUM_VU, SUM_UU, SUM_VR, SUM_UR, SUM_RR, IDENTITY_SUMS

# A smaller value of 1 - h has too few accurate digits, so the leverage is treated as 1.
cdef const double MIN_RESIDUAL_FACTOR = 1e-12
# The tolerance of an identity sum is 1e4 times the accuracy bound, as it is summed in doubles.
cdef const double IDENTITY_TOLERANCE = 1e-9
# DATA_ROUNDING is the smallest residual that the accuracy bound covers, as a fraction of |y| or
# |slope·x|.
cdef const double DATA_ROUNDING = 1e-17


cdef struct Fits:
    StateArray states
    bint has_intercept
    double numerator  # numerator / denominator converts the rows' x to the states' unit.
    double denominator


cdef struct RowsByFit:
    # RowsByFit selects series `first` to `stop` of `layout` or, unless `order` is NULL, those
    # groups of its one series.
    const Layout* layout
    Py_ssize_t first
    Py_ssize_t stop
    const uint32_t* order
    const uint32_t* bounds
    const int32_t* fit_indices  # fit_indices[group] is the group's index among the fits.


cdef struct RowCursor:
    # Rows `start` to `stop` of one fit have not been read yet.
    Py_ssize_t fit
    Py_ssize_t series
    Py_ssize_t start
    Py_ssize_t stop


cdef class SecondPass:
    """One task of a second pass: series or groups `first` to `stop` of `rows`.

    For groups, `order` and `bounds` come from partition_rows, and `fit_indices` has each group's
    fit index.
    """

    cdef Fits fits
    cdef RowsByFit by_fit
    cdef tuple owners

    def __init__(
        self, states, bint has_intercept, ratio, Rows rows, Py_ssize_t first, Py_ssize_t stop,
        const uint32_t[::1] order=None,
        const uint32_t[::1] bounds=None,
        const int32_t[::1] fit_indices=None,
    ):
        self.owners = states, rows, order, bounds, fit_indices
        self.fits = Fits(view_states(states), has_intercept, ratio[0], ratio[1])
        self.by_fit = RowsByFit(&rows.layout, first, stop, NULL, NULL, NULL)
        if order is not None and order.shape[0]:
            self.by_fit.order, self.by_fit.bounds = &order[0], &bounds[0]
            self.by_fit.fit_indices = &fit_indices[0]
        elif order is not None:
            self.by_fit.stop = first


cdef inline RowCursor make_cursor(const RowsByFit* by_fit, Py_ssize_t index) noexcept nogil:
    if by_fit.order == NULL:
        return RowCursor(index, index, 0, by_fit.layout.n_rows)
    cdef const uint32_t* bounds = by_fit.bounds + (index - by_fit.first)
    return RowCursor(by_fit.fit_indices[index], 0, bounds[0], bounds[1])


cdef struct FitScale:
    # FitScale holds a fitted line in the rows' unit of x, and the factors that give v, u and r.
    State line
    bint has_line
    bint is_exact  # If `is_exact`, the RSS is zero, and r is scaled by `rounding_norm`.
    double has_intercept  # `has_intercept` is 0 for a line through the origin, and otherwise 1.
    double df
    double rounding_norm  # `rounding_norm` is the √RSS that rounding of the data could cause.
    double v_factor
    double u_factor
    double r_factor
    # z is x in standard deviations from its mean, also for a line through the origin.
    DoubleDouble mean_x
    double z_factor


cdef FitScale compute_fit_scale(const Fits* fits, Py_ssize_t index) noexcept nogil:
    cdef State state = get_state(fits.states, index)
    cdef FitScale scale
    if fits.numerator != fits.denominator:
        state = rescale_state(state, fits.denominator, fits.numerator)
    scale.mean_x = state.mean_x
    scale.z_factor = select(state.sxx.hi > 0, sqrt(state.weight.hi) / sqrt(state.sxx.hi), 0)
    if not fits.has_intercept:
        state = constrain_to_origin(state)
    scale.line, scale.has_line, scale.has_intercept = state, state.sxx.hi > 0, fits.has_intercept
    scale.df = state.n - 1 - scale.has_intercept
    scale.is_exact = is_exact(state) | (scale.df == 0)
    # 1e-200 keeps r_factor finite where every y is zero.
    scale.rounding_norm = (
        DATA_ROUNDING * (
            sqrt(compute_raw_yy(state)) + fabs(state.slope.hi) * sqrt(compute_raw_xx(state))
        )
        + 1e-200
    )
    scale.v_factor = select(scale.has_line, 1 / sqrt(state.weight.hi), 0)
    scale.u_factor = select(scale.has_line, 1 / sqrt(state.sxx.hi), 0)
    scale.r_factor = select(
        scale.has_line, 1 / select(scale.is_exact, scale.rounding_norm, sqrt(state.rss.hi)), 0
    )
    return scale


cdef struct ScaledRows:
    # The arrays are zero for omitted rows, and from `count` up to a multiple of LANES.
    double used[SCALED_BLOCK]
    double v[SCALED_BLOCK]
    double u[SCALED_BLOCK]
    double r[SCALED_BLOCK]
    double z[SCALED_BLOCK]
    double residual[SCALED_BLOCK]
    double fitted[SCALED_BLOCK]
    Py_ssize_t count
    Py_ssize_t n_used


cdef enum ExtraOutput:
    NO_EXTRA, WITH_Z, WITH_RESIDUALS


cdef inline double compute_residual(
    State line, DoubleDouble y, DoubleDouble slope_dx
) noexcept nogil:
    return subtract_to_double(subtract_dd(y, line.mean_y), slope_dx)


cdef inline void scale_rows_inline(
    const ColumnValues* columns, const FitScale* shared_scale, ScaledRows* out, ExtraOutput extra,
    bint is_weighted, bint has_lo,
) noexcept nogil:
    cdef FitScale scale = shared_scale[0]
    cdef ColumnValues xs = columns[X], ys = columns[Y]
    cdef const double* ws = columns[WEIGHT].hi
    cdef Py_ssize_t i
    cdef double residual, sqrt_weight = 1
    cdef DoubleDouble x, y, dx, slope_dx
    cdef bint is_used
    for i in range(out.count):  # vectorized
        # An absent lo is -0, because the compiler can eliminate an addition of -0, but not of 0.
        x = make_dd(xs.hi[i], xs.lo[i] if has_lo else -0.0)
        y = make_dd(ys.hi[i], ys.lo[i] if has_lo else -0.0)
        # A row of negative weight counts as used, so that its square root makes the sums NaN.
        is_used = is_usable(x.hi, y.hi, fabs(ws[i]) if is_weighted else 1)
        if is_weighted:
            sqrt_weight = sqrt(ws[i])
        dx = subtract_dd(x, scale.line.mean_x)
        slope_dx = multiply_dd(scale.line.slope, dx)
        residual = compute_residual(scale.line, y, slope_dx)
        out.used[i] = select(is_used, 1, 0)
        out.v[i] = select(is_used, sqrt_weight * scale.v_factor, 0)
        out.u[i] = select(is_used, sqrt_weight * dx.hi * scale.u_factor, 0)
        out.r[i] = select(is_used, sqrt_weight * residual * scale.r_factor, 0)
        if extra == WITH_Z:
            out.z[i] = select(is_used, subtract_to_double(x, scale.mean_x) * scale.z_factor, 0)
        elif extra == WITH_RESIDUALS:
            out.residual[i], out.fitted[i] = residual, add_dd(scale.line.mean_y, slope_dx).hi


cdef inline void add_lane_totals(double* sums, double* lanes, Py_ssize_t count) noexcept nogil:
    """Add the row totals of `lanes`, of shape (count, LANES), to `sums`. Overwrites `lanes`."""
    cdef Py_ssize_t k
    for k in range(count):
        sum_lanes(lanes + k * LANES)
        sums[k] += lanes[k * LANES]


cdef inline void add_product(double* total, double a, double b) noexcept nogil:
    total[0] = fma(a, b, total[0])


cdef inline void add_products(
    double* sums, Py_ssize_t stride, double v, double u, double r
) noexcept nogil:
    """Add to the six sums at sums[k * stride], in the order of SUM_VV to SUM_RR."""
    add_product(sums, v, v)
    add_product(sums + stride, v, u)
    add_product(sums + 2 * stride, u, u)
    add_product(sums + 3 * stride, v, r)
    add_product(sums + 4 * stride, u, r)
    add_product(sums + 5 * stride, r, r)


cdef inline void add_lane_identity_sums(const ScaledRows* rows, double* lanes) noexcept nogil:
    cdef Py_ssize_t row, lane, i
    for row in range(ceil_divide(rows.count, LANES)):
        for lane in range(LANES):  # vectorized
            i = row * LANES + lane
            lanes[lane] += rows.used[i]
            add_products(lanes + LANES + lane, LANES, rows.v[i], rows.u[i], rows.r[i])


cdef inline void add_identity_sums(ScaledRows* rows, double* sums) noexcept nogil:
    cdef double lanes[IDENTITY_SUMS][LANES]
    memset(lanes, 0, sizeof(lanes))
    add_lane_identity_sums(rows, lanes[0])
    add_lane_totals(sums, lanes[0], IDENTITY_SUMS)
    rows.n_used = <Py_ssize_t>lanes[<int>N_USED][0]


cdef inline void scale_rows(
    const RowsByFit* by_fit, RowCursor* cursor, const FitScale* scale, ExtraOutput extra,
    ScaledRows* out, double* sums,
) noexcept nogil:
    """Scale the next block of rows at `cursor` into `out`, and add them to the identity sums."""
    cdef double hi[3][SCALED_BLOCK]
    cdef double lo[3][SCALED_BLOCK]
    cdef ColumnValues columns[3]
    cdef Py_ssize_t i, count = min(<Py_ssize_t>SCALED_BLOCK, cursor.stop - cursor.start)
    cdef const Layout* layout = by_fit.layout
    cdef Location location
    cdef int role
    columns[WEIGHT] = ColumnValues(NULL, NULL)
    for role in range(layout.n_columns):
        location = locate_rows(layout, role, cursor.series, by_fit.order, cursor.start, count)
        columns[role] = load_values(&layout.columns[role], location, hi[role], lo[role])
    cursor.start += count
    out.count = count
    cdef bint has_lo = columns[X].lo != NULL or columns[Y].lo != NULL
    for role in range(2 if has_lo else 0):
        if columns[role].lo == NULL:
            columns[role].lo = <double*>memset(lo[role], 0, count * 8)
    if layout.n_columns == 3 and has_lo:
        scale_rows_inline(columns, scale, out, extra, True, True)
    elif layout.n_columns == 3:
        scale_rows_inline(columns, scale, out, extra, True, False)
    elif has_lo:
        scale_rows_inline(columns, scale, out, extra, False, True)
    else:
        scale_rows_inline(columns, scale, out, extra, False, False)
    for i in range(count, ceil_divide(count, LANES) * LANES):
        out.used[i] = out.v[i] = out.u[i] = out.r[i] = out.z[i] = 0
    add_identity_sums(out, sums)


cdef inline void compact_values(const ScaledRows* rows, double* values) noexcept nogil:
    """Move the entries of `values` that belong to used rows to the front."""
    cdef Py_ssize_t i, n_kept = 0
    for i in range(rows.count if rows.n_used < rows.count else 0):
        values[n_kept] = values[i]
        n_kept += rows.used[i] != 0


cdef inline void compact_used_rows(ScaledRows* rows, const FitScale* scale) noexcept nogil:
    """Move v, u and r of the used rows to the front. Without an intercept, set v to zero."""
    cdef Py_ssize_t i, n_kept = 0
    for i in range(rows.count if rows.n_used < rows.count else 0):
        rows.v[n_kept], rows.u[n_kept], rows.r[n_kept] = rows.v[i], rows.u[i], rows.r[i]
        n_kept += rows.used[i] != 0
    if not scale.has_intercept:
        memset(rows.v, 0, sizeof(rows.v))


cdef inline double compute_residual_factor(
    const FitScale* scale, double v, double u
) noexcept nogil:
    """Return 1 - leverage, or NaN for a row of leverage 1."""
    cdef double residual_factor = fma(-u, u, fma(-scale.has_intercept * v, v, 1))
    return select(residual_factor < MIN_RESIDUAL_FACTOR, NAN, residual_factor)


cdef inline bint is_within_tolerance(double value, double expected, double scale) noexcept nogil:
    return fabs(value - expected) <= IDENTITY_TOLERANCE * scale


def find_mismatch(states, bint has_intercept, const double[:, ::1] sums):
    """Return the index of the first fit whose identity sums are outside the tolerance, or None."""
    cdef Fits fits = Fits(view_states(states), has_intercept, 1, 1)
    cdef const double* fit_sums
    cdef Py_ssize_t index
    cdef double x_tolerance_factor, r_tolerance_factor
    cdef FitScale scale
    for index in range(fits.states.count):
        scale, fit_sums = compute_fit_scale(&fits, index), &sums[index, 0]
        # If the spread of x or the residuals is below the data's rounding error, u or r has fewer
        # accurate digits, so the tolerance is increased.
        x_tolerance_factor = 1 + DATA_ROUNDING * sqrt(compute_raw_xx(scale.line)) * scale.u_factor
        r_tolerance_factor = 1 + scale.rounding_norm * scale.r_factor
        if fit_sums[<int>N_USED] != scale.line.n or scale.has_line and not (
            is_within_tolerance(fit_sums[<int>SUM_VV], 1, 1)
            & is_within_tolerance(fit_sums[<int>SUM_UU], 1, x_tolerance_factor)
            & is_within_tolerance(fit_sums[<int>SUM_UR], 0, x_tolerance_factor * r_tolerance_factor)
            & is_within_tolerance(fit_sums[<int>SUM_RR], not scale.is_exact, r_tolerance_factor)
            & is_within_tolerance(
                scale.has_intercept * fit_sums[<int>SUM_VU], 0, x_tolerance_factor
            )
            & is_within_tolerance(
                scale.has_intercept * fit_sums[<int>SUM_VR], 0, r_tolerance_factor
            )
        ):
            return index
    return None
