# These functions compute the covariances for autocorrelated errors. See docs/checks.md.
#
# A row is c = (v, u, r), so that S is the identity. One pass sums the products of first differences
# of c, from which rho is estimated. The next pass runs the recurrences. Each is a serial dependency
# chain, so LANES of them run at once: for LANES series, or for LANES segments of one series.
#
# A function with a `stride` works on one fit's sums, at sums[k * stride]. The stride is 1 or LANES.

from libc.math cimport M_LN2, NAN, fma, sqrt
from libc.string cimport memcpy, memset

from core.double_double cimport select
from core.powers cimport compute_discount
from core.memory cimport interleave_lanes
from core.state cimport LANES
from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer

cpdef enum:
    # These six sums, D, are the products of first differences, in the order of SUM_VV to SUM_RR.
    DIFFERENCES = IDENTITY_SUMS
    N_UNIT_LEVERAGE = DIFFERENCES + 6  # This sum counts the rows of leverage 1.
    FIRST_ROW
    LAST_ROW = FIRST_ROW + 3
    DIFFERENCE_SUMS = LAST_ROW + 3

# In each pair of sums, the first is for the mean of y, and the second for the slope.
cpdef enum:
    RHO = IDENTITY_SUMS
    DECAY  # DECAY is λ, the filters' decay per row.
    INNOVATIONS  # INNOVATIONS is the pivot p2, the RSS of the whitened rows.
    # These three values are v, u and r of the latest row, which is whitened once the next row is
    # read.
    PENDING_ROW
    GAIN = PENDING_ROW + 3  # These two values are the gains G of docs/checks.md.
    GAIN_DERIVATIVE = GAIN + 2  # These two values are the derivatives dG/dρ.
    FILTERS = GAIN_DERIVATIVE + 2  # Two sets of N_FILTERS values start here.
    GAIN_PRODUCTS = FILTERS + 12  # These three sums are Q_lk = Σ g_l·g_k.
    DERIVATIVE_PRODUCTS = GAIN_PRODUCTS + 3  # These two sums are Σ g·g′.
    # These three sums are Σ F(g·e)·F(g·e), where e is the whitened r.
    SCORE_PRODUCTS = DERIVATIVE_PRODUCTS + 2
    BIAS_SUMS = SCORE_PRODUCTS + 3  # Two sets of N_BIAS_SUMS sums start here.
    SERIAL_SUMS = BIAS_SUMS + 10

cdef enum:  # These index the filter F of g times each value. F_DIAGONAL decays by λ².
    F_Z0, F_Z1, F_E, F_G0, F_G1, F_DIAGONAL, N_FILTERS

cdef enum:  # These index the sums of products of one set of filters.
    K_ZG, K_Z0Z0, K_Z0Z1, K_Z1Z1, K_DIAGONAL, N_BIAS_SUMS

cdef enum Stage:
    GAINS_ONLY, WITH_FILTERS, WITH_SUMS

cdef enum:
    # The bisection reaches full precision, so that rounding of the sums does not change rho.
    BISECTIONS = 54
    MIN_SEGMENT_LENGTH = 3  # With shorter segments, joining them costs more than the lanes save.

cdef const double KERNEL_WIDTH = 0.8  # KERNEL_WIDTH is in units of √n rows.
cdef const double RHO_MARGIN = 0.1  # The estimate of rho satisfies 1 - |rho| >= RHO_MARGIN / n.


# The first of the two passes sums the products of first differences.

cdef inline void add_difference(
    double* fit_sums, Py_ssize_t stride, double v, double u, double r, bint is_used, bint is_first
) noexcept nogil:
    cdef double* first_row = fit_sums + <int>FIRST_ROW * stride
    cdef double* last_row = fit_sums + <int>LAST_ROW * stride
    cdef bint has_previous = is_used & (not is_first)
    add_products(
        fit_sums + <int>DIFFERENCES * stride, stride, select(has_previous, v - last_row[0], 0),
        select(has_previous, u - last_row[stride], 0),
        select(has_previous, r - last_row[2 * stride], 0),
    )
    replace_row(first_row, stride, v, u, r, is_first)
    replace_row(last_row, stride, v, u, r, is_used)


cdef inline void replace_row(
    double* row, Py_ssize_t stride, double v, double u, double r, bint condition
) noexcept nogil:
    row[0], row[stride] = select(condition, v, row[0]), select(condition, u, row[stride])
    row[2 * stride] = select(condition, r, row[2 * stride])


cdef inline bint has_unit_leverage(const ScaledRows* rows, Py_ssize_t i) noexcept nogil:
    return fma(rows.v[i], rows.v[i], rows.u[i] * rows.u[i]) > 1 - MIN_RESIDUAL_FACTOR


cdef inline void add_lane_difference(
    double* fit_sums, const ScaledRows* rows, Py_ssize_t i
) noexcept nogil:
    add_difference(
        fit_sums, LANES, rows.v[i], rows.u[i], rows.r[i], rows.used[i] != 0, fit_sums[0] == 0
    )
    fit_sums[0] += rows.used[i]
    fit_sums[<int>N_UNIT_LEVERAGE * LANES] += select(has_unit_leverage(rows, i), rows.used[i], 0)


cdef void add_differences_by_lane(const ScaledRows* rows, double* sums) noexcept nogil:
    cdef double local_sums[DIFFERENCE_SUMS * LANES]
    cdef Py_ssize_t row, lane
    memcpy(local_sums, sums, sizeof(local_sums))
    for row in range(rows.count // LANES):
        for lane in range(LANES):  # vectorized
            add_lane_difference(local_sums + lane, rows, row * LANES + lane)
    memcpy(sums, local_sums, sizeof(local_sums))


cdef inline void add_series_differences(ScaledRows* rows, double* sums) noexcept nogil:
    """Add first differences. `rows` must be compacted, and already counted in sums[N_USED]."""
    cdef double lanes[6][LANES]
    cdef Py_ssize_t row, lane, i, last_index = rows.n_used - 1, n_unit_leverage = 0
    for i in range(rows.n_used):
        n_unit_leverage += has_unit_leverage(rows, i)
    sums[<int>N_UNIT_LEVERAGE] += n_unit_leverage
    add_difference(sums, 1, rows.v[0], rows.u[0], rows.r[0], True, sums[<int>N_USED] == rows.n_used)
    memset(lanes, 0, sizeof(lanes))
    for row in range(last_index // LANES):
        for lane in range(LANES):  # vectorized
            add_next_difference(rows, row * LANES + lane, &lanes[0][lane])
    for i in range(last_index - last_index % LANES, last_index):
        add_next_difference(rows, i, &lanes[0][i % LANES])
    add_lane_totals(sums + <int>DIFFERENCES, lanes[0], 6)
    replace_row(
        sums + <int>LAST_ROW, 1, rows.v[last_index], rows.u[last_index], rows.r[last_index], True
    )


cdef inline void add_next_difference(
    const ScaledRows* rows, Py_ssize_t i, double* lane
) noexcept nogil:
    add_products(
        lane, LANES, rows.v[i + 1] - rows.v[i], rows.u[i + 1] - rows.u[i], rows.r[i + 1] - rows.r[i]
    )


def merge_difference_sums(double[:, ::1] sums, const double[:, ::1] later_sums):
    """Merge `later_sums` into `sums`, both of shape (n_fits, DIFFERENCE_SUMS)."""
    cdef const double* first_row
    cdef Py_ssize_t fit, k
    for fit in range(sums.shape[0]):
        if later_sums[fit, <int>N_USED]:
            first_row = &later_sums[fit, <int>FIRST_ROW]
            add_difference(
                &sums[fit, 0], 1, first_row[0], first_row[1], first_row[2], True, sums[fit, 0] == 0
            )
            for k in range(FIRST_ROW):
                sums[fit, k] += later_sums[fit, k]
            memcpy(&sums[fit, <int>LAST_ROW], &later_sums[fit, <int>LAST_ROW], 3 * 8)


# rho is estimated by bisection on the derivative of the restricted log-likelihood.

cdef struct Dual:
    # A dual number holds the value and the derivative of a function of rho.
    double value
    double derivative


cdef inline Dual compute_whitened_product(
    const double* fit_sums, int entry, int i, int j, double rho
) noexcept nogil:
    """Return entry (i, j) of M, the cross-product matrix of the rows whitened by `rho`.

    `entry` is the offset of (i, j) from SUM_VV in `fit_sums`, whose stride is LANES.
    """
    cdef double identity_sum = fit_sums[(<int>SUM_VV + entry) * LANES] if i == j else 0
    cdef double difference_sums = fit_sums[(<int>DIFFERENCES + entry) * LANES]
    cdef double end_products = (
        fit_sums[(<int>FIRST_ROW + i) * LANES] * fit_sums[(<int>FIRST_ROW + j) * LANES]
        + fit_sums[(<int>LAST_ROW + i) * LANES] * fit_sums[(<int>LAST_ROW + j) * LANES]
    )
    cdef Dual product
    product.value = fma(
        1 - rho, fma(1 - rho, identity_sum, rho * end_products), rho * difference_sums
    )
    product.derivative = fma(
        2 * rho - 2, identity_sum, fma(1 - 2 * rho, end_products, difference_sums)
    )
    return product


cdef inline Dual eliminate_pivot(Dual entry, Dual a, Dual b, Dual pivot) noexcept nogil:
    """Return entry - a·b / pivot."""
    cdef double inverse = 1 / pivot.value
    cdef double ka = a.value * inverse, kb = b.value * inverse
    entry.value = fma(-ka, b.value, entry.value)
    entry.derivative = fma(
        ka, fma(kb, pivot.derivative, -b.derivative), fma(-kb, a.derivative, entry.derivative)
    )
    return entry


cdef inline double compute_likelihood_derivative(
    const double* fit_sums, double rho, double intercept, double* innovations
) noexcept nogil:
    cdef Dual p0 = compute_whitened_product(fit_sums, 0, 0, 0, rho)
    cdef Dual vu = compute_whitened_product(fit_sums, 1, 0, 1, rho)
    cdef Dual vr = compute_whitened_product(fit_sums, 3, 0, 2, rho)
    cdef Dual p1 = eliminate_pivot(compute_whitened_product(fit_sums, 2, 1, 1, rho), vu, vu, p0)
    cdef Dual ur = eliminate_pivot(compute_whitened_product(fit_sums, 4, 1, 2, rho), vu, vr, p0)
    cdef Dual p2 = eliminate_pivot(
        eliminate_pivot(compute_whitened_product(fit_sums, 5, 2, 2, rho), vr, vr, p0), ur, ur, p1
    )
    innovations[0] = p2.value
    return (
        -2 * rho / ((1 - rho) * (1 + rho))
        - intercept * p0.derivative * (1 / p0.value)
        - p1.derivative * (1 / p1.value)
        - (fit_sums[0] - 1 - intercept) * p2.derivative / p2.value
    )


def estimate_rho(
    const double[:, ::1] difference_sums, bint has_intercept, double[:, ::1] sums, Py_ssize_t first,
    Py_ssize_t stop,
):
    """Set RHO, DECAY and INNOVATIONS in sums[first:stop], of shape (n_fits, SERIAL_SUMS)."""
    cdef double lane_sums[DIFFERENCE_SUMS * LANES]
    cdef double rho[LANES]
    cdef double step_size[LANES]
    cdef double innovations[LANES]
    cdef double intercept = has_intercept, derivative
    cdef Py_ssize_t lane, k, _
    with nogil:
        while first < stop:
            for lane in range(LANES):
                for k in range(DIFFERENCE_SUMS):
                    lane_sums[k * LANES + lane] = difference_sums[min(first + lane, stop - 1), k]
                rho[lane], step_size[lane] = 0, 1 - RHO_MARGIN / max(lane_sums[lane], 1.0)
            for _ in range(BISECTIONS):
                for lane in range(LANES):
                    derivative = compute_likelihood_derivative(
                        lane_sums + lane, rho[lane], intercept, &innovations[lane]
                    )
                    step_size[lane] *= 0.5
                    rho[lane] += select(derivative > 0, step_size[lane], -step_size[lane])
            for lane in range(min(<Py_ssize_t>LANES, stop - first)):
                sums[first + lane, <int>RHO] = rho[lane]
                sums[first + lane, <int>DECAY] = compute_discount(
                    1 / (M_LN2 * KERNEL_WIDTH * sqrt(lane_sums[lane]))
                ).hi
                sums[first + lane, <int>INNOVATIONS] = innovations[lane]
            first += LANES


# The second of the two passes runs the recurrences.

cdef struct WhitenedRow:
    double z0
    double z1
    double e
    double g0
    double g1
    double derivative0
    double derivative1
    double decay  # `decay` is 1 for an omitted row, whose g is 0.
    double weight  # `weight` multiplies the filters' products. It is 0 for an omitted row.
    double diagonal_weight  # `diagonal_weight` replaces `weight` for F_DIAGONAL.


cdef inline double update_filter(double* value, double decay, double term) noexcept nogil:
    value[0] = fma(decay, value[0], term)
    return value[0]


cdef inline double filter_row(
    double* fit_sums, Py_ssize_t stride, int filter_set, WhitenedRow row, Stage stage
) noexcept nogil:
    """Advance one set of filters by `row`, and return the filtered score."""
    cdef double* filters = fit_sums + (<int>FILTERS + filter_set * <int>N_FILTERS) * stride
    cdef double* bias_sums = fit_sums + (<int>BIAS_SUMS + filter_set * <int>N_BIAS_SUMS) * stride
    cdef double g = row.g1 if filter_set else row.g0
    cdef double z0 = update_filter(filters + <int>F_Z0 * stride, row.decay, g * row.z0)
    cdef double z1 = update_filter(filters + <int>F_Z1 * stride, row.decay, g * row.z1)
    cdef double g0 = update_filter(filters + <int>F_G0 * stride, row.decay, g * row.g0)
    cdef double g1 = update_filter(filters + <int>F_G1 * stride, row.decay, g * row.g1)
    cdef double diagonal = update_filter(
        filters + <int>F_DIAGONAL * stride, row.decay * row.decay, g * g
    )
    if stage == WITH_SUMS:
        add_product(bias_sums + <int>K_ZG * stride, row.weight * z0, g0)
        add_product(bias_sums + <int>K_ZG * stride, row.weight * z1, g1)
        add_product(bias_sums + <int>K_Z0Z0 * stride, row.weight * z0, z0)
        add_product(bias_sums + <int>K_Z0Z1 * stride, row.weight * z0, z1)
        add_product(bias_sums + <int>K_Z1Z1 * stride, row.weight * z1, z1)
        add_product(bias_sums + <int>K_DIAGONAL * stride, row.diagonal_weight * diagonal, diagonal)
    return update_filter(filters + <int>F_E * stride, row.decay, g * row.e)


cdef inline void add_whitened_row(
    double* fit_sums, Py_ssize_t stride, WhitenedRow row, Stage stage
) noexcept nogil:
    cdef double a = filter_row(fit_sums, stride, 0, row, stage)
    cdef double b = filter_row(fit_sums, stride, 1, row, stage)
    if stage == WITH_SUMS:
        add_product(fit_sums + <int>GAIN_PRODUCTS * stride, row.g0, row.g0)
        add_product(fit_sums + (<int>GAIN_PRODUCTS + 1) * stride, row.g0, row.g1)
        add_product(fit_sums + (<int>GAIN_PRODUCTS + 2) * stride, row.g1, row.g1)
        add_product(fit_sums + <int>DERIVATIVE_PRODUCTS * stride, row.g0, row.derivative0)
        add_product(fit_sums + (<int>DERIVATIVE_PRODUCTS + 1) * stride, row.g1, row.derivative1)
        add_product(fit_sums + <int>SCORE_PRODUCTS * stride, row.weight * a, a)
        add_product(fit_sums + (<int>SCORE_PRODUCTS + 1) * stride, row.weight * a, b)
        add_product(fit_sums + (<int>SCORE_PRODUCTS + 2) * stride, row.weight * b, b)


cdef inline void advance_recurrences(
    double* fit_sums, Py_ssize_t stride, double v, double u, double r, bint is_used, Stage stage
) noexcept nogil:
    """Whiten the pending row with (v, u, r), which then becomes pending. G starts at 0."""
    cdef double* pending_row = fit_sums + <int>PENDING_ROW * stride
    cdef double* gain = fit_sums + <int>GAIN * stride
    cdef double* derivative = fit_sums + <int>GAIN_DERIVATIVE * stride
    cdef double rho = select(is_used, fit_sums[<int>RHO * stride], 1)
    cdef WhitenedRow row
    row.g0, row.g1 = select(is_used, gain[0], 0), select(is_used, gain[stride], 0)
    if stage != GAINS_ONLY:
        row.z0, row.z1 = fma(-rho, v, pending_row[0]), fma(-rho, u, pending_row[stride])
        row.e, row.derivative0 = fma(-rho, r, pending_row[2 * stride]), derivative[0]
        row.derivative1 = derivative[stride]
        row.decay = select(is_used, fit_sums[<int>DECAY * stride], 1)
        row.weight = row.diagonal_weight = select(is_used, 1, 0)
        add_whitened_row(fit_sums, stride, row, stage)
        replace_row(pending_row, stride, v, u, r, is_used)
    if stage != WITH_FILTERS:
        update_filter(derivative, rho, row.g0)
        update_filter(derivative + stride, rho, row.g1)
    update_filter(gain, rho, v)
    update_filter(gain + stride, rho, u)


cdef inline void advance_lane(
    double* fit_sums, const ScaledRows* rows, Py_ssize_t i, bint has_missing, Stage stage
) noexcept nogil:
    cdef bint is_used = rows.used[i] != 0 if has_missing else True
    advance_recurrences(fit_sums, LANES, rows.v[i], rows.u[i], rows.r[i], is_used, stage)


cdef inline void advance_lanes(
    const ScaledRows* rows, const double* initial_sums, double* final_sums, bint has_missing,
    Stage stage
) noexcept nogil:
    cdef double local_sums[SERIAL_SUMS * LANES]
    cdef Py_ssize_t row, lane, i, n_rows = rows.count // LANES
    memcpy(local_sums, initial_sums, sizeof(local_sums))
    # Storing the sums costs more than updating them, so they stay in registers for four rows.
    for row in range(n_rows // 4):
        for lane in range(LANES):  # vectorized
            i = 4 * row * LANES + lane
            advance_lane(local_sums + lane, rows, i, has_missing, stage)
            advance_lane(local_sums + lane, rows, i + LANES, has_missing, stage)
            advance_lane(local_sums + lane, rows, i + 2 * LANES, has_missing, stage)
            advance_lane(local_sums + lane, rows, i + 3 * LANES, has_missing, stage)
    for row in range(n_rows - n_rows % 4, n_rows):
        for lane in range(LANES):  # vectorized
            advance_lane(local_sums + lane, rows, row * LANES + lane, has_missing, stage)
    memcpy(final_sums, local_sums, sizeof(local_sums))


cdef void advance_interleaved_series(const ScaledRows* rows, double* sums) noexcept nogil:
    advance_lanes(rows, sums, sums, True, WITH_SUMS)


cdef inline double raise_to_integer(double base, Py_ssize_t exponent) noexcept nogil:
    cdef double power = 1
    while exponent:
        power, base, exponent = power * select(exponent & 1, base, 1), base * base, exponent >> 1
    return power


cdef inline void propagate_starts(
    double* starts, const double* ends, double value, double decay
) noexcept nogil:
    """Fill starts[:LANES] with each segment's initial value, beginning with `value`.

    ends[lane] is the segment's final value if it starts at zero, and `decay` is the decay factor
    over one segment.
    """
    cdef Py_ssize_t lane
    for lane in range(LANES):
        starts[lane] = value
        value = fma(decay, value, ends[lane])


cdef struct LaneSegments:
    double starts[SERIAL_SUMS * LANES]
    double ends[SERIAL_SUMS * LANES]
    ScaledRows rows  # Each lane of `rows` holds one segment.


cdef void advance_segments(
    const ScaledRows* rows, Py_ssize_t length, double* sums, LaneSegments* segments
) noexcept nogil:
    """Process LANES · length compacted rows as LANES segments.

    The recurrences are linear. A run from zero gives each segment's initial gains, and a run with
    those gains gives its initial filters. The third run then computes the sums.
    """
    cdef double* starts = segments.starts
    cdef double* ends = segments.ends
    cdef const double* sources[LANES]
    cdef const double* column
    cdef double rho = sums[<int>RHO], rho_power = raise_to_integer(rho, length - 1)
    cdef double decay = raise_to_integer(sums[<int>DECAY], length)
    cdef Py_ssize_t lane, k, offset
    memset(starts, 0, <int>SERIAL_SUMS * LANES * 8)
    segments.rows.count = length * LANES
    for k in range(3):  # The arrays v, u and r are adjacent in ScaledRows.
        column, offset = <const double*>&rows.v + k * SCALED_BLOCK, (<int>PENDING_ROW + k) * LANES
        for lane in range(LANES):
            sources[lane] = column + lane * length
            starts[offset + lane] = (
                column[lane * length - 1] if lane else sums[<int>PENDING_ROW + k]
            )
        interleave_lanes(sources, length, <double*>&segments.rows.v + k * SCALED_BLOCK)
    for lane in range(LANES):
        starts[<int>RHO * LANES + lane], starts[<int>DECAY * LANES + lane] = rho, sums[<int>DECAY]

    advance_lanes(&segments.rows, starts, ends, False, GAINS_ONLY)
    for k in range(<int>GAIN, <int>GAIN_DERIVATIVE):
        propagate_starts(starts + k * LANES, ends + k * LANES, sums[k], rho_power * rho)
        offset = (k + 2) * LANES
        for lane in range(LANES):
            add_product(&ends[offset + lane], length * rho_power, starts[k * LANES + lane])
        propagate_starts(starts + offset, ends + offset, sums[k + 2], rho_power * rho)

    advance_lanes(&segments.rows, starts, ends, False, WITH_FILTERS)
    for k in range(<int>FILTERS, <int>GAIN_PRODUCTS):
        propagate_starts(starts + k * LANES, ends + k * LANES, sums[k], select(
            (k - <int>FILTERS) % <int>N_FILTERS == F_DIAGONAL, decay * decay, decay
        ))

    advance_lanes(&segments.rows, starts, ends, False, WITH_SUMS)
    for k in range(<int>PENDING_ROW, <int>GAIN_PRODUCTS):
        sums[k] = ends[k * LANES + LANES - 1]
    k = GAIN_PRODUCTS
    add_lane_totals(sums + k, ends + k * LANES, <int>SERIAL_SUMS - k)


cdef inline void advance_series(
    const ScaledRows* rows, double* sums, LaneSegments* segments
) noexcept nogil:
    cdef Py_ssize_t i, length = rows.n_used // LANES
    if length < MIN_SEGMENT_LENGTH:
        length = 0
    else:
        advance_segments(rows, length, sums, segments)
    for i in range(length * LANES, rows.n_used):
        advance_recurrences(sums, 1, rows.v[i], rows.u[i], rows.r[i], True, WITH_SUMS)


def add_serial_rows(SecondPass task, double[:, ::1] sums):
    """Append rows to `sums`, of shape (n_fits, DIFFERENCE_SUMS) or (n_fits, SERIAL_SUMS)."""
    cdef bint is_difference_pass = sums.shape[1] == DIFFERENCE_SUMS
    if is_interleaved(&task.by_fit):
        add_interleaved_rows(
            task, sums,
            add_differences_by_lane if is_difference_pass else advance_interleaved_series
        )
        return
    owners = allocate_scratch(sizeof(ScaledRows)), allocate_scratch(sizeof(LaneSegments))
    cdef ScaledRows* rows = <ScaledRows*>get_aligned_pointer(owners[0])
    cdef LaneSegments* segments = <LaneSegments*>get_aligned_pointer(owners[1])
    cdef Py_ssize_t index
    cdef RowCursor cursor
    cdef FitScale scale
    cdef double* fit_sums
    with nogil:
        for index in range(task.by_fit.first, task.by_fit.stop):
            cursor = make_cursor(&task.by_fit, index)
            scale, fit_sums = compute_fit_scale(&task.fits, cursor.fit), &sums[cursor.fit, 0]
            while cursor.start < cursor.stop:
                scale_rows(&task.by_fit, &cursor, &scale, NO_EXTRA, rows, fit_sums)
                compact_used_rows(rows, &scale)
                if not is_difference_pass:
                    advance_series(rows, fit_sums, segments)
                elif rows.n_used:
                    add_series_differences(rows, fit_sums)


cdef inline void add_last_row(double* fit_sums) noexcept nogil:
    cdef double rho = fit_sums[<int>RHO]
    cdef double decay_squared = fit_sums[<int>DECAY] * fit_sums[<int>DECAY]
    cdef double whitening_factor = sqrt((1 - rho) * (1 + rho))
    cdef double log_root_derivative = rho / (whitening_factor * whitening_factor)
    cdef const double* pending = fit_sums + <int>PENDING_ROW
    cdef WhitenedRow row
    row.z0, row.z1, row.e = (
        whitening_factor * pending[0], whitening_factor * pending[1], whitening_factor * pending[2]
    )
    row.g0, row.g1 = (
        fit_sums[<int>GAIN] / whitening_factor, fit_sums[<int>GAIN + 1] / whitening_factor
    )
    row.derivative0 = (
        fit_sums[<int>GAIN_DERIVATIVE] / whitening_factor + row.g0 * log_root_derivative
    )
    row.derivative1 = (
        fit_sums[<int>GAIN_DERIVATIVE + 1] / whitening_factor + row.g1 * log_root_derivative
    )
    # The last filter values are weighted by the geometric series of their decay beyond the last
    # row.
    row.weight, row.diagonal_weight = (
        1 / (1 - decay_squared), 1 / (1 - decay_squared * decay_squared)
    )
    row.decay = fit_sums[<int>DECAY]
    add_whitened_row(fit_sums, 1, row, WITH_SUMS)


def finalize_serial_sums(
    const double[:, ::1] sums, bint has_intercept, bint is_ar1, double[:, ::1] out,
    Py_ssize_t first, Py_ssize_t stop,
):
    """Fill out[fit] with V₀₀, V₀₁ and V₁₁, as multiples of RSS / S, and then df₀ and df₁."""
    cdef double fit_sums[SERIAL_SUMS]
    cdef const double* q = fit_sums + <int>GAIN_PRODUCTS
    cdef const double* bias_sums
    cdef double correction[2]
    cdef double df, decay_squared, gain_squares, derivative, rho_variance_term
    cdef double expected_sum, diagonal
    cdef Py_ssize_t fit, m
    with nogil:
        for fit in range(first, stop):
            memcpy(fit_sums, &sums[fit, 0], sizeof(fit_sums))
            add_last_row(fit_sums)
            df = fit_sums[<int>N_USED] - 1 - has_intercept
            decay_squared = fit_sums[<int>DECAY] * fit_sums[<int>DECAY]
            for m in range(2):
                gain_squares, bias_sums = q[2 * m], fit_sums + <int>BIAS_SUMS + m * <int>N_BIAS_SUMS
                derivative = fit_sums[<int>DERIVATIVE_PRODUCTS + m] / gain_squares
                rho_variance_term = (
                    2
                    * derivative
                    * derivative
                    * (1 - fit_sums[<int>RHO])
                    * (1 + fit_sums[<int>RHO])
                    / df
                )
                if is_ar1:
                    out[fit, 3 + m] = max(1 / (1 / (df - 1) + rho_variance_term), 1.0)
                    continue
                expected_sum = (
                    gain_squares
                    + (1 - decay_squared) * (
                        q[0] * bias_sums[<int>K_Z0Z0]
                        + 2 * q[1] * bias_sums[<int>K_Z0Z1]
                        + q[2] * bias_sums[<int>K_Z1Z1]
                        - 2 * bias_sums[<int>K_ZG]
                    )
                )
                # The expectation is zero if the estimate depends only on a row of leverage 1.
                expected_sum = select(
                    expected_sum > MIN_RESIDUAL_FACTOR * gain_squares, expected_sum, NAN
                )
                correction[m] = select(
                    gain_squares > 0, sqrt((1 - decay_squared) * gain_squares / expected_sum), 0
                )
                diagonal = (1 - decay_squared * decay_squared) * bias_sums[<int>K_DIAGONAL]
                out[fit, 3 + m] = min(
                    df, max(1 / (diagonal / (gain_squares * gain_squares) + rho_variance_term), 1.0)
                )
            for m in range(3):
                if is_ar1:
                    out[fit, m] = q[m] * fit_sums[<int>INNOVATIONS] / (df - 1)
                else:
                    out[fit, m] = (
                        fit_sums[<int>SCORE_PRODUCTS + m]
                        * correction[m // 2]
                        * correction[(m + 1) // 2]
                    )
