# These functions compute the sums, extreme rows and residuals for the diagnostics of one fit.

from libc.math cimport INFINITY, NAN, fma
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from core.double_double cimport select
from core.memory cimport ceil_divide
from core.state cimport LANES

cdef enum:
    N_INFLUENTIAL = 5


cdef struct PowerSums:
    # These are sums of products of r, z, u and q = u·z, the added quadratic term. The Python layer
    # reads them in this order.
    double r
    double rrr
    double rrrr
    double z
    double zz
    double zrr
    double qu
    double qq
    double qr
    double zzz
    double zzzz
    double zzrr
    double squared_differences  # `squared_differences` is Σ (r(t) - r(t - 1))².
    # These lagged products of the regressors give the null distribution of the Durbin-Watson
    # statistic.
    double lag1_vv
    double lag1_vu  # `lag1_vu` is Σ v(t)·u(t - 1) + u(t)·v(t - 1).
    double lag1_uu
    double lag2_products  # `lag2_products` is Σ v(t)·v(t - 2) + u(t)·u(t - 2).


cdef struct ExtremeRow:
    double score  # A more extreme row has a higher `score`. An empty entry has -1.
    double row
    double residual
    double leverage
    double standardized
    double studentized
    double cooks_distance


cdef struct Diagnostics:
    PowerSums powers
    double first_r
    double last_r
    double min_r
    double max_r
    double n_used
    double head[2][2]  # `head` holds v and u of the first two rows used, padded with zeros.
    double tail[2][2]  # `tail` holds v and u of the last two rows used.
    ExtremeRow outlier
    ExtremeRow max_leverage
    ExtremeRow influential[N_INFLUENTIAL]


cdef inline void add_power_sums(const ScaledRows* rows, PowerSums* powers) noexcept nogil:
    cdef double lanes[12][LANES]
    cdef Py_ssize_t row, lane, i
    cdef double r, z, q
    memset(lanes, 0, sizeof(lanes))
    for row in range(ceil_divide(rows.count, LANES)):
        for lane in range(LANES):  # vectorized
            i = row * LANES + lane
            r, z, q = rows.r[i], rows.z[i], rows.u[i] * rows.z[i]
            lanes[0][lane] += r
            add_product(&lanes[1][lane], r * r, r)
            add_product(&lanes[2][lane], r * r, r * r)
            lanes[3][lane] += z
            add_product(&lanes[4][lane], z, z)
            add_product(&lanes[5][lane], z, r * r)
            add_product(&lanes[6][lane], q, rows.u[i])
            add_product(&lanes[7][lane], q, q)
            add_product(&lanes[8][lane], q, r)
            add_product(&lanes[9][lane], z * z, z)
            add_product(&lanes[10][lane], z * z, z * z)
            add_product(&lanes[11][lane], z * z, r * r)
    add_lane_totals(<double*>powers, lanes[0], 12)


cdef inline void add_regressor_lags(
    const ScaledRows* rows, Diagnostics* diagnostics
) noexcept nogil:
    """Add the lagged products of v and u. `rows` must be compacted by compact_used_rows."""
    cdef double padded_regressors[2][2 + SCALED_BLOCK + LANES]
    cdef double lanes[4][LANES]
    cdef double* v = padded_regressors[0] + 2
    cdef double* u = padded_regressors[1] + 2
    cdef Py_ssize_t row, lane, i, count = rows.n_used, n_previous = <Py_ssize_t>diagnostics.n_used
    memcpy(v, rows.v, count * 8)
    memcpy(u, rows.u, count * 8)
    for i in range(LANES):
        v[count + i] = u[count + i] = 0
    for i in range(2):
        v[i - 2], u[i - 2] = diagnostics.tail[i][0], diagnostics.tail[i][1]
    for i in range(2):
        diagnostics.tail[i][0], diagnostics.tail[i][1] = v[count + i - 2], u[count + i - 2]
    for i in range(n_previous, 2):
        diagnostics.head[i][0], diagnostics.head[i][1] = v[i - n_previous], u[i - n_previous]
    diagnostics.n_used += count
    memset(lanes, 0, sizeof(lanes))
    for row in range(ceil_divide(count, LANES)):
        for lane in range(LANES):  # vectorized
            i = row * LANES + lane
            add_product(&lanes[0][lane], v[i], v[i - 1])
            lanes[1][lane] += fma(v[i], u[i - 1], u[i] * v[i - 1])
            add_product(&lanes[2][lane], u[i], u[i - 1])
            lanes[3][lane] += fma(v[i], v[i - 2], u[i] * u[i - 2])
    add_lane_totals(&diagnostics.powers.lag1_vv, lanes[0], 4)


cdef inline void add_squared_differences(
    const double* r, Py_ssize_t count, Diagnostics* diagnostics
) noexcept nogil:
    """Add the squared first differences of `count` residuals, and update min_r and max_r.

    r[-1] must be the preceding residual, and LANES copies of the last must follow it.
    """
    cdef double squared_differences[LANES]
    cdef double min_r[LANES]
    cdef double max_r[LANES]
    cdef Py_ssize_t row, lane, i
    for lane in range(LANES):
        squared_differences[lane], min_r[lane] = 0, diagnostics.min_r
        max_r[lane] = diagnostics.max_r
    for row in range(ceil_divide(count, LANES)):
        for lane in range(LANES):  # vectorized
            i = row * LANES + lane
            add_product(&squared_differences[lane], r[i] - r[i - 1], r[i] - r[i - 1])
            min_r[lane] = select(r[i] < min_r[lane], r[i], min_r[lane])
            max_r[lane] = select(r[i] > max_r[lane], r[i], max_r[lane])
    add_lane_totals(&diagnostics.powers.squared_differences, squared_differences, 1)
    for lane in range(LANES):
        diagnostics.min_r = min(diagnostics.min_r, min_r[lane])
        diagnostics.max_r = max(diagnostics.max_r, max_r[lane])


cdef void update_extreme_rows(
    ExtremeRow* top_rows, Py_ssize_t top_count, const double* scores, const ScaledRows* rows,
    const FitScale* scale, Py_ssize_t first_row,
) noexcept nogil:
    """Keep the `top_count` rows of highest score in `top_rows`, in a stable descending order."""
    cdef double lane_maxima[LANES]
    cdef double max_score = -1, min_score = INFINITY, v, u, r
    cdef Py_ssize_t row, lane, i, rank
    for lane in range(LANES):  # vectorized
        lane_maxima[lane] = -1
    for row in range(ceil_divide(rows.count, LANES)):
        for lane in range(LANES):
            i = row * LANES + lane
            lane_maxima[lane] = select(scores[i] > lane_maxima[lane], scores[i], lane_maxima[lane])
    # At least LANES rows score min_score or more, so no row with a lower score can be in top_rows.
    # Without this threshold, sorted x would cause an insertion for every row.
    for lane in range(LANES):
        max_score, min_score = max(max_score, lane_maxima[lane]), min(min_score, lane_maxima[lane])
    for i in range(rows.count if max_score > top_rows[top_count - 1].score else 0):
        if scores[i] >= min_score and scores[i] > top_rows[top_count - 1].score and rows.used[i]:
            rank = top_count - 1
            while rank and scores[i] > top_rows[rank - 1].score:
                top_rows[rank] = top_rows[rank - 1]
                rank -= 1
            v, u, r = rows.v[i], rows.u[i], rows.r[i]
            top_rows[rank] = ExtremeRow(
                scores[i],
                first_row + i,
                select(scale.is_exact, 0, r / scale.r_factor / (v / scale.v_factor)),
                compute_row_statistic(scale, v, u, r, LEVERAGE),
                compute_row_statistic(scale, v, u, r, STANDARDIZED),
                compute_row_statistic(scale, v, u, r, STUDENTIZED),
                compute_row_statistic(scale, v, u, r, COOKS_DISTANCE),
            )


cdef inline void find_extreme_rows(
    const ScaledRows* rows, const FitScale* shared_scale, Py_ssize_t first_row,
    Diagnostics* diagnostics,
) noexcept nogil:
    cdef FitScale scale = shared_scale[0]
    cdef double scores[3][SCALED_BLOCK]
    cdef double leverage, inverse_factor, nan_if_exact = select(scale.is_exact, NAN, 1)
    cdef Py_ssize_t i
    for i in range(ceil_divide(rows.count, LANES) * LANES):
        leverage = compute_row_statistic(&scale, rows.v[i], rows.u[i], 0, LEVERAGE)
        inverse_factor = 1 / compute_residual_factor(&scale, rows.v[i], rows.u[i])
        scores[0][i] = nan_if_exact * rows.r[i] * rows.r[i] * inverse_factor
        scores[1][i] = leverage
        # A row of leverage 1 has no Cook's distance, but ranks as the most influential.
        scores[2][i] = select(leverage == 1, INFINITY, scores[0][i] * leverage * inverse_factor)
    update_extreme_rows(&diagnostics.outlier, 1, scores[0], rows, &scale, first_row)
    update_extreme_rows(&diagnostics.max_leverage, 1, scores[1], rows, &scale, first_row)
    update_extreme_rows(diagnostics.influential, N_INFLUENTIAL, scores[2], rows, &scale, first_row)


cdef inline Py_ssize_t sample_rows(
    const ScaledRows* rows, Py_ssize_t first_row, Py_ssize_t stride, double* sample
) noexcept nogil:
    """Write r of one row per `stride` rows to `sample`, and return their count.

    SplitMix64 selects the row from its index alone.
    """
    cdef Py_ssize_t stratum, i, count = 0
    cdef uint64_t bits
    for stratum in range(first_row // stride, ceil_divide(first_row + rows.count, stride)):
        bits = <uint64_t>(stratum + 1) * 0x9E3779B97F4A7C15ULL
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
        i = stratum * stride + <Py_ssize_t>((bits ^ (bits >> 31)) % <uint64_t>stride) - first_row
        if 0 <= i < rows.count and rows.used[i]:
            sample[count] = rows.r[i]
            count += 1
    return count


def diagnose_rows(SecondPass task, double[:, ::1] sums, Py_ssize_t first_row, Py_ssize_t stride):
    """Return the Diagnostics of one series as doubles, and r of one row per `stride` rows."""
    cdef RowCursor cursor = make_cursor(&task.by_fit, 0)
    cdef FitScale scale = compute_fit_scale(&task.fits, 0)
    record, residuals = zeros(sizeof(Diagnostics) // 8), empty(cursor.stop // stride + 2)
    cdef double[::1] record_view = record, sample = residuals
    cdef Diagnostics* diagnostics = <Diagnostics*>&record_view[0]
    cdef double padded_r[1 + SCALED_BLOCK + LANES]
    cdef double* r = padded_r + 1
    cdef Py_ssize_t i, row, n_sampled = 0
    cdef ScaledRows rows
    diagnostics.first_r, diagnostics.min_r, diagnostics.max_r = NAN, INFINITY, -INFINITY
    diagnostics.outlier.score = diagnostics.max_leverage.score = -1
    for i in range(N_INFLUENTIAL):
        diagnostics.influential[i].score = -1
    with nogil:
        while cursor.start < cursor.stop:
            row = first_row + cursor.start
            scale_rows(&task.by_fit, &cursor, &scale, WITH_Z, &rows, &sums[0, 0])
            if rows.n_used == 0:
                continue
            add_power_sums(&rows, &diagnostics.powers)
            find_extreme_rows(&rows, &scale, row, diagnostics)
            if stride > 1:
                n_sampled += sample_rows(&rows, row, stride, &sample[n_sampled])
            compact_used_rows(&rows, &scale)
            add_regressor_lags(&rows, diagnostics)
            memcpy(r, rows.r, rows.n_used * 8)
            if diagnostics.first_r != diagnostics.first_r:
                diagnostics.first_r = diagnostics.last_r = r[0]
            padded_r[0], diagnostics.last_r = diagnostics.last_r, r[rows.n_used - 1]
            for i in range(LANES):
                r[rows.n_used + i] = diagnostics.last_r
            add_squared_differences(r, rows.n_used, diagnostics)
            if stride == 1:
                memcpy(&sample[n_sampled], r, rows.n_used * 8)
                n_sampled += rows.n_used
    return record, residuals[:n_sampled]


def select_in_brackets(const double[::1] values, const double[::1] lows, const double[::1] highs):
    """Return the count of `values` below each of three `lows`, and the values in any bracket."""
    selected = empty(values.shape[0] + 1)
    cdef double[::1] selected_view = selected
    cdef double* out = &selected_view[0]
    cdef double low[3]
    cdef double high[3]
    cdef int64_t n_below[3]
    cdef int64_t is_inside[SCALED_BLOCK]
    cdef const double* block
    cdef Py_ssize_t i, k, block_index, block_size, n_selected = 0
    for k in range(3):
        low[k], high[k], n_below[k] = lows[k], highs[k], 0
    with nogil:
        for block_index in range(ceil_divide(values.shape[0], SCALED_BLOCK)):
            block = &values[block_index * SCALED_BLOCK]
            block_size = min(<Py_ssize_t>SCALED_BLOCK, values.shape[0] - block_index * SCALED_BLOCK)
            for i in range(block_size):
                is_inside[i] = 0
                for k in range(3):
                    n_below[k] += block[i] < low[k]
                    is_inside[i] |= (block[i] >= low[k]) & (block[i] <= high[k])
            for i in range(block_size):
                out[n_selected] = block[i]
                n_selected += is_inside[i]
    return (n_below[0], n_below[1], n_below[2]), selected[:n_selected].copy()
