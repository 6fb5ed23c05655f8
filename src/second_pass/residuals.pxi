# These functions compute each row's fitted value, residual and influence statistics.

from libc.math cimport INFINITY, NAN, fabs, fma, sqrt
from libc.stdint cimport int32_t

from core.double_double cimport DoubleDouble, make_dd, multiply_dd, select, subtract_dd
from core.memory cimport BLOCK
from core.state cimport State, is_usable
from input.layout cimport X, Y, ColumnBuffer, ColumnValues, Layout
from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer
from slrfast._kernel.input cimport load_rows

# write_row_statistics computes these statistics.
cpdef enum:
    FITTED, RESIDUAL, LEVERAGE, STANDARDIZED, STUDENTIZED, COOKS_DISTANCE

# For an exact fit, r is in units of DATA_ROUNDING (1e-17), and a residual below this is zero. That
# is 1e-21 of y, or ten times EXACT_FIT_TOLERANCE, which bounds the residuals of the fitted rows.
cdef const double ZERO_RESIDUAL = 1e-4


cdef Py_ssize_t fill_residuals(
    State line, const double* x, const double* y, Py_ssize_t count, double* out
) noexcept nogil:
    """Fill out[:count] with residuals, for unweighted float64 rows and an inexact fit.

    Return the number of rows used, or -1 if a usable row has a non-finite residual.
    """
    cdef Py_ssize_t i, n_used = 0, n_finite = 0
    cdef DoubleDouble slope_dx
    cdef double residual
    for i in range(count):  # vectorized
        slope_dx = multiply_dd(line.slope, subtract_dd(make_dd(x[i], -0.0), line.mean_x))
        out[i] = residual = compute_residual(line, make_dd(y[i], -0.0), slope_dx)
        n_used += is_usable(x[i], y[i], 1)
        n_finite += fabs(residual) < INFINITY
    return n_used if n_finite == n_used else -1


cdef inline double compute_row_statistic(
    const FitScale* scale, double v, double u, double r, int statistic
) noexcept nogil:
    cdef double residual_factor = compute_residual_factor(scale, v, u)
    cdef double leverage = select(
        residual_factor == residual_factor, fma(u, u, scale.has_intercept * v * v), 1
    )
    # This fraction of the RSS is removed by deleting the row.
    cdef double rss_fraction = select(scale.is_exact, NAN, r * r / residual_factor)
    if statistic == LEVERAGE:
        return leverage
    if statistic == COOKS_DISTANCE:
        return rss_fraction * scale.df * leverage / (residual_factor * (1 + scale.has_intercept))
    if statistic == STANDARDIZED:
        return r * sqrt(select(scale.is_exact, NAN, scale.df) / residual_factor)
    # This must stay one expression: with its last factor in a variable, GCC 12 vectorizes it only
    # partly.
    return r * sqrt(
        select(scale.df > 1, scale.df - 1, NAN)
        / (residual_factor * select(rss_fraction > 1 - MIN_RESIDUAL_FACTOR, 0, 1 - rss_fraction))
    )


cdef inline void fill_row_statistic_inline(
    const ScaledRows* rows, const FitScale* shared_scale, int statistic, double* out
) noexcept nogil:
    cdef FitScale scale = shared_scale[0]
    cdef Py_ssize_t i
    cdef double value, noise_limit = select(scale.is_exact, ZERO_RESIDUAL, 0)
    # Without a fitted line, `used_marker` is NaN, so that no row compares as used.
    cdef double used_marker = select(scale.has_line, 1, NAN)
    for i in range(rows.count):  # vectorized
        if statistic == FITTED:
            value = rows.fitted[i]
        elif statistic == RESIDUAL:
            value = select(fabs(rows.r[i]) < noise_limit, 0, rows.residual[i])
        else:
            value = compute_row_statistic(&scale, rows.v[i], rows.u[i], rows.r[i], statistic)
        out[i] = select(rows.used[i] == used_marker, value, NAN)


cdef void fill_row_statistic(
    const ScaledRows* rows, const FitScale* scale, int statistic, double* out
) noexcept nogil:
    if statistic == FITTED:
        fill_row_statistic_inline(rows, scale, FITTED, out)
    elif statistic == RESIDUAL:
        fill_row_statistic_inline(rows, scale, RESIDUAL, out)
    elif statistic == LEVERAGE:
        fill_row_statistic_inline(rows, scale, LEVERAGE, out)
    elif statistic == STANDARDIZED:
        fill_row_statistic_inline(rows, scale, STANDARDIZED, out)
    elif statistic == STUDENTIZED:
        fill_row_statistic_inline(rows, scale, STUDENTIZED, out)
    else:
        fill_row_statistic_inline(rows, scale, COOKS_DISTANCE, out)


cdef bint write_residuals(
    const Layout* layout, RowCursor* cursor, const FitScale* scale, double* out, double* sums,
    ColumnBuffer* buffers,
) noexcept nogil:
    """Write the next block's residuals by fill_residuals, and add to sums[N_USED] only.

    Return False, without advancing `cursor`, if the block needs the general path.
    """
    cdef Py_ssize_t count = min(<Py_ssize_t>BLOCK, cursor.stop - cursor.start), n_used
    cdef ColumnValues x = load_rows(
        layout, X, cursor.series, NULL, cursor.start, count, &buffers[X]
    )
    cdef ColumnValues y = load_rows(
        layout, Y, cursor.series, NULL, cursor.start, count, &buffers[Y]
    )
    if x.lo != NULL or y.lo != NULL:
        return False
    n_used = fill_residuals(scale.line, x.hi, y.hi, count, out + cursor.start)
    if n_used >= 0:
        sums[<int>N_USED] += n_used
        cursor.start += count
    return n_used >= 0


def write_row_statistics(
    SecondPass task, double[:, ::1] sums, const int32_t[::1] statistics, double[:, :, ::1] out,
    Py_ssize_t offset,
):
    """Fill out[statistic, series, offset + row], and add the rows to each fit's identity sums.

    If only RESIDUAL is requested, the rows may be new ones, and only sums[:, N_USED] is valid.
    """
    cdef const RowsByFit* by_fit = &task.by_fit
    cdef bint only_residuals = statistics.shape[0] == 1 and statistics[0] == RESIDUAL
    cdef bint allows_fast_path = by_fit.order == NULL and by_fit.layout.n_columns == 2
    scratch = allocate_scratch(2 * sizeof(ColumnBuffer))
    cdef ColumnBuffer* buffers = <ColumnBuffer*>get_aligned_pointer(scratch)
    cdef double values[SCALED_BLOCK]
    cdef double* target
    cdef Py_ssize_t index, k, i, start
    cdef RowCursor cursor
    cdef ScaledRows rows
    cdef FitScale scale
    with nogil:
        for index in range(by_fit.first, by_fit.stop):
            cursor = make_cursor(by_fit, index)
            scale = compute_fit_scale(&task.fits, cursor.fit)
            if only_residuals and allows_fast_path and scale.has_line and not scale.is_exact:
                target = &out[0, cursor.series, offset]
                while cursor.start < cursor.stop and write_residuals(
                    by_fit.layout, &cursor, &scale, target, &sums[cursor.fit, 0], buffers
                ):
                    pass
            while cursor.start < cursor.stop:
                start = cursor.start
                scale_rows(by_fit, &cursor, &scale, WITH_RESIDUALS, &rows, &sums[cursor.fit, 0])
                for k in range(statistics.shape[0]):
                    target = &out[k, cursor.series, offset]
                    if by_fit.order == NULL:
                        fill_row_statistic(&rows, &scale, statistics[k], target + start)
                    else:
                        fill_row_statistic(&rows, &scale, statistics[k], values)
                        for i in range(rows.count):
                            target[by_fit.order[start + i]] = values[i]
