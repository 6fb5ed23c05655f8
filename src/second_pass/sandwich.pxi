# These functions compute the sandwich covariance's middle matrix (the meat) from the scores a = v·r
# of the fitted value at x̄ and b = u·r of the slope.
#
# With m = lags + 1, the Newey-West sum is Σ M(t)·M(t)' / m, where M(t) is the sum of the m scores
# that end at t, and scores beyond the ends are zero. So the cost per row does not depend on lags.
# Merging two ranges of rows needs only their edges: the sums of their first and last 1 to m scores.

from libc.math cimport fma
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from core.double_double cimport select, to_flag
from core.memory cimport ceil_divide
from core.state cimport LANES

cpdef enum:
    SUM_AA = IDENTITY_SUMS  # SUM_AA is Σa². For HAC, a is replaced by its moving sum M(t).
    SUM_AB
    SUM_BB
    HC_SUMS

# These sums give the Bell-McCaffrey degrees of freedom. A quartic is five sums, of v⁴, v³u, ..., u⁴
# times a factor that depends on the leverage h. Pairs of distinct rows are summed as all pairs
# minus the diagonal. That would cancel for h near 1, so rows above HIGH_LEVERAGE are summed
# separately.
cpdef enum:
    DIAGONAL_QUARTIC = HC_SUMS  # The factor is 1 - h² / (1 - h)², or 1 above HIGH_LEVERAGE.
    LOW_QUARTIC = DIAGONAL_QUARTIC + 5  # The factor is 1 / (1 - h), up to HIGH_LEVERAGE.
    HIGH_QUARTIC = LOW_QUARTIC + 5  # The factor is 1 / (1 - h), above HIGH_LEVERAGE.
    HIGH_DIAGONAL_QUARTIC = HIGH_QUARTIC + 5  # The factor is h² / (1 - h)².
    N_HIGH = HIGH_DIAGONAL_QUARTIC + 5
    LEVERAGE_SUMS

cdef const double HIGH_LEVERAGE = 0.9  # Leverages sum to 2, so at most two rows exceed this.

cpdef enum:
    LAGGED = HC_SUMS  # The sum at LAGGED + 2·i + j is Σ Mi(t)·Mj(t - 1).
    SQUARES = LAGGED + 4  # The two SQUARES are Σ a(t)² and Σ b(t)².
    LAG1_PRODUCTS = SQUARES + 2  # These two sums are Σ a(t)·a(t - 1) and Σ b(t)·b(t - 1).
    HAC_SUMS = LAG1_PRODUCTS + 2

cdef enum:
    HAC_BLOCK = 4 * SCALED_BLOCK  # max(HAC_BLOCK, m) scores are buffered at a time.


cdef inline void add_quartic_terms(
    double* sums, Py_ssize_t stride, double v, double u, double factor
) noexcept nogil:
    cdef double vv = v * v, vu = v * u, uu = u * u
    add_product(sums, factor * vv, vv)
    add_product(sums + stride, factor * vv, vu)
    add_product(sums + 2 * stride, factor * vv, uu)
    add_product(sums + 3 * stride, factor * uu, vu)
    add_product(sums + 4 * stride, factor * uu, uu)


cdef void add_high_leverage_rows(
    const ScaledRows* rows, const FitScale* scale, double* sums
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double v, u, residual_factor
    for i in range(rows.count):
        v, u = rows.v[i] * scale.has_intercept, rows.u[i]
        residual_factor = compute_residual_factor(scale, v, u)
        if residual_factor < 1 - HIGH_LEVERAGE:
            add_quartic_terms(sums + <int>HIGH_QUARTIC, 1, v, u, 1 / residual_factor)
            add_quartic_terms(
                sums + <int>HIGH_DIAGONAL_QUARTIC, 1, v, u,
                (1 / residual_factor - 1) * (1 / residual_factor - 1)
            )
            sums[<int>N_HIGH] += 1


cdef inline void add_scores_inline(
    const ScaledRows* rows, const FitScale* shared_scale, int power, double* sums
) noexcept nogil:
    cdef FitScale scale = shared_scale[0]
    cdef double lanes[13][LANES]
    cdef Py_ssize_t row, lane, i
    cdef double v, u, squared_residual, residual_factor, inverse_factor
    cdef uint64_t any_high_leverage = 0
    cdef uint64_t high_leverage_flags[LANES]
    memset(lanes, 0, sizeof(lanes))
    memset(high_leverage_flags, 0, sizeof(high_leverage_flags))
    for row in range(ceil_divide(rows.count, LANES)):
        for lane in range(LANES):  # vectorized
            i = row * LANES + lane
            v, u, squared_residual = (
                rows.v[i] * scale.has_intercept, rows.u[i], rows.r[i] * rows.r[i]
            )
            if power:
                residual_factor = compute_residual_factor(&scale, v, u)
                inverse_factor = 1 / residual_factor
                squared_residual *= (
                    inverse_factor if power == 1 else inverse_factor * inverse_factor
                )
                high_leverage_flags[lane] |= to_flag(residual_factor < 1 - HIGH_LEVERAGE)
                add_quartic_terms(&lanes[3][lane], LANES, v, u, select(
                    residual_factor < 1 - HIGH_LEVERAGE, 1, inverse_factor * (2 - inverse_factor)
                ))
                add_quartic_terms(&lanes[8][lane], LANES, v, u, select(
                    residual_factor < 1 - HIGH_LEVERAGE, 0, inverse_factor
                ))
            add_product(&lanes[0][lane], squared_residual * v, v)
            add_product(&lanes[1][lane], squared_residual * v, u)
            add_product(&lanes[2][lane], squared_residual * u, u)
    add_lane_totals(sums + <int>SUM_AA, lanes[0], 13 if power else 3)
    for lane in range(LANES):
        any_high_leverage |= high_leverage_flags[lane]
    if any_high_leverage:
        add_high_leverage_rows(rows, shared_scale, sums)


def add_scores(SecondPass task, double[:, ::1] sums, int power):
    """Add the scores to `sums`, dividing each squared residual by (1 - leverage) ** power.

    `sums` has shape (n_fits, HC_SUMS) if `power` is 0, and otherwise (n_fits, LEVERAGE_SUMS).
    """
    cdef Py_ssize_t index
    cdef RowCursor cursor
    cdef ScaledRows rows
    cdef double* fit_sums
    cdef FitScale scale
    with nogil:
        for index in range(task.by_fit.first, task.by_fit.stop):
            cursor = make_cursor(&task.by_fit, index)
            scale, fit_sums = compute_fit_scale(&task.fits, cursor.fit), &sums[cursor.fit, 0]
            while cursor.start < cursor.stop:
                scale_rows(&task.by_fit, &cursor, &scale, NO_EXTRA, &rows, fit_sums)
                if power == 0:
                    add_scores_inline(&rows, &scale, 0, fit_sums)
                elif power == 1:
                    add_scores_inline(&rows, &scale, 1, fit_sums)
                else:
                    add_scores_inline(&rows, &scale, 2, fit_sums)


cdef inline void add_pair_terms(
    double* terms, const double* a, const double* b, double factor
) noexcept nogil:
    """Add `factor` times the quartic Σ k·k'·(z·z')², over pairs of rows from `a` and `b`."""
    cdef Py_ssize_t i, j
    for i in range(3):  # The loops expand k = (v²·c₀² + 2·vu·c₀·c₁ + u²·c₁²) / (1 - h).
        for j in range(3):
            terms[i + j] += factor * (1 + i % 2) * (1 + j % 2) * fma(
                a[i], b[j], fma(2 * a[i + 1], b[j + 1], a[i + 2] * b[j + 2])
            )


def compute_leverage_quartic(const double[:, ::1] sums, double[:, ::1] out):
    """Fill out[:, fit] with the five coefficients of 1 / df, from each fit's LEVERAGE_SUMS."""
    cdef double[5] binomials = [1, 4, 6, 4, 1]
    cdef double terms[5]
    cdef const double* fit_sums
    cdef Py_ssize_t fit, k
    for fit in range(sums.shape[0]):
        fit_sums = &sums[fit, 0]
        memset(terms, 0, sizeof(terms))
        if fit_sums[<int>N_HIGH] > 1:
            add_pair_terms(terms, fit_sums + <int>HIGH_QUARTIC, fit_sums + <int>HIGH_QUARTIC, 1)
            for k in range(5):
                terms[k] -= binomials[k] * fit_sums[<int>HIGH_DIAGONAL_QUARTIC + k]
        add_pair_terms(terms, fit_sums + <int>LOW_QUARTIC, fit_sums + <int>LOW_QUARTIC, 1)
        add_pair_terms(terms, fit_sums + <int>LOW_QUARTIC, fit_sums + <int>HIGH_QUARTIC, 2)
        for k in range(5):
            out[k, fit] = fma(binomials[k], fit_sums[<int>DIAGONAL_QUARTIC + k], terms[k])


cdef struct HacSums:
    # HacSums points to the HAC_SUMS sums and the edges of consecutive rows of one fit. `window` is
    # m.
    double* sums
    # `edges` has the shape (4, window): the head sums of a and b, then their tail sums.
    double* edges
    Py_ssize_t window


cdef inline double get_head_sum(HacSums hac, int score, Py_ssize_t count) noexcept nogil:
    """Return the sum of the first `count` values of score a (0) or b (1)."""
    return hac.edges[score * hac.window + count - 1] if count else 0


cdef inline double get_tail_sum(HacSums hac, int score, Py_ssize_t count) noexcept nogil:
    """Return the sum of the last `count` values of score a (0) or b (1)."""
    return get_head_sum(hac, 2 + score, count)


cdef inline HacSums view_hac_sums(
    double* sums, double* edges, const int64_t* starts, Py_ssize_t fit
) noexcept nogil:
    cdef Py_ssize_t window = starts[fit + 1] - starts[fit]
    return HacSums(sums + fit * <int>HAC_SUMS, edges + 4 * starts[fit], window)


cdef void append_hac_sums(HacSums total, HacSums later) noexcept nogil:
    """Merge `later`, the sums and edges of the rows that follow, into `total`."""
    cdef Py_ssize_t t, m = total.window
    cdef Py_ssize_t n_total = <Py_ssize_t>total.sums[0], n_later = <Py_ssize_t>later.sums[0]
    cdef double unlagged_sum, lagged_sum
    cdef int i, j
    for i in range(2 if n_total else 0):
        total.sums[<int>LAG1_PRODUCTS + i] += get_tail_sum(total, i, 1) * get_head_sum(later, i, 1)
        for j in range(2):
            unlagged_sum = lagged_sum = 0
            for t in range(1, m + 1):  # Window t includes the first t rows of `later`.
                unlagged_sum += get_tail_sum(total, i, m - t) * get_head_sum(later, j, t)
                unlagged_sum += get_head_sum(later, i, t) * get_tail_sum(total, j, m - t)
                lagged_sum += get_tail_sum(total, i, m - t) * get_head_sum(later, j, t - 1)
                lagged_sum += get_head_sum(later, i, t) * get_tail_sum(total, j, m - t + 1)
            total.sums[<int>LAGGED + 2 * i + j] += lagged_sum
            if i <= j:
                total.sums[<int>SUM_AA + i + j] += unlagged_sum
    for i in range(2):
        for t in range(n_total + 1, m + 1):
            total.edges[i * m + t - 1] += get_head_sum(later, i, t - n_total)
        for t in range(m, 0, -1):
            total.edges[(2 + i) * m + t - 1] = (
                get_tail_sum(later, i, t) + get_tail_sum(total, i, max(t - n_later, 0))
            )
    for i in range(HAC_SUMS):
        total.sums[i] += later.sums[i]


cdef inline void add_window_products(
    const double* a, const double* b, Py_ssize_t count, Py_ssize_t m, double* sums
) noexcept nogil:
    """Add the products of M(t). `a` and `b` are prefix sums of `count` scores, with padding."""
    cdef double lanes[7][LANES]
    cdef Py_ssize_t row, lane, t
    cdef double a_current, b_current, a_previous, b_previous
    memset(lanes, 0, sizeof(lanes))
    for row in range(ceil_divide(count + m, LANES)):
        for lane in range(LANES):  # vectorized
            t = row * LANES + lane
            a_current, b_current = a[t] - a[t - m], b[t] - b[t - m]
            a_previous, b_previous = a[t - 1] - a[t - 1 - m], b[t - 1] - b[t - 1 - m]
            add_product(&lanes[0][lane], a_current, a_current)
            add_product(&lanes[1][lane], a_current, b_current)
            add_product(&lanes[2][lane], b_current, b_current)
            add_product(&lanes[3][lane], a_current, a_previous)
            add_product(&lanes[4][lane], a_current, b_previous)
            add_product(&lanes[5][lane], b_current, a_previous)
            add_product(&lanes[6][lane], b_current, b_previous)
    add_lane_totals(sums + <int>SUM_AA, lanes[0], 7)


cdef inline void add_lag1_products(
    const double* a, const double* b, Py_ssize_t count, double* sums
) noexcept nogil:
    """Add SQUARES and LAG1_PRODUCTS of `count` scores `a` and `b`, zero-padded at both ends."""
    cdef double lanes[4][LANES]
    cdef Py_ssize_t row, lane, t
    memset(lanes, 0, sizeof(lanes))
    for row in range(ceil_divide(count, LANES)):
        for lane in range(LANES):  # vectorized
            t = row * LANES + lane
            add_product(&lanes[0][lane], a[t], a[t])
            add_product(&lanes[1][lane], b[t], b[t])
            add_product(&lanes[2][lane], a[t], a[t - 1])
            add_product(&lanes[3][lane], b[t], b[t - 1])
    add_lane_totals(sums + <int>SQUARES, lanes[0], 4)


cdef void sum_hac_block(double* a, double* b, Py_ssize_t count, HacSums block) noexcept nogil:
    """Fill `block` from `count` scores `a` and `b`, which are overwritten by their prefix sums.

    Each needs m + 1 zeros before it, and capacity for m + LANES more values after it.
    """
    cdef Py_ssize_t t, m = block.window
    cdef double a_total = 0, b_total = 0
    memset(a + count, 0, LANES * 8)
    memset(b + count, 0, LANES * 8)
    add_lag1_products(a, b, count, block.sums)
    for t in range(m):
        a_total, b_total = a_total + a[count - 1 - t], b_total + b[count - 1 - t]
        block.edges[2 * m + t], block.edges[3 * m + t] = a_total, b_total
    a_total = b_total = 0
    for t in range(count):
        a_total, b_total = a_total + a[t], b_total + b[t]
        a[t], b[t] = a_total, b_total
    for t in range(count, count + m + LANES):
        a[t], b[t] = a_total, b_total
    memcpy(block.edges, a, m * 8)
    memcpy(block.edges + m, b, m * 8)
    add_window_products(a, b, count, m, block.sums)


def add_hac_scores(
    SecondPass task, double[:, ::1] sums, double[::1] edges, const int64_t[::1] starts,
    Py_ssize_t max_window,
):
    """Append rows to `sums`, of shape (n_fits, HAC_SUMS), and to `edges`.

    `starts` has the n_fits + 1 prefix sums of the fits' windows m, and `edges` has 4·starts[-1]
    values.
    """
    cdef Py_ssize_t capacity = <int>HAC_BLOCK + 2 * SCALED_BLOCK + 3 * max_window
    cdef Py_ssize_t index, score_count, i
    cdef double[:, ::1] scores = zeros((2, capacity))
    cdef double[::1] block_edges = empty(4 * max_window)
    cdef double* a = &scores[0, max_window + 1]
    cdef double* b = &scores[1, max_window + 1]
    cdef double block_sums[HAC_SUMS]
    cdef HacSums total, block
    cdef RowCursor cursor
    cdef ScaledRows rows
    cdef FitScale scale
    with nogil:
        for index in range(task.by_fit.first, task.by_fit.stop):
            cursor = make_cursor(&task.by_fit, index)
            scale = compute_fit_scale(&task.fits, cursor.fit)
            total = view_hac_sums(&sums[0, 0], &edges[0], &starts[0], cursor.fit)
            block = HacSums(&block_sums[0], &block_edges[0], total.window)
            while cursor.start < cursor.stop:
                memset(block_sums, 0, sizeof(block_sums))
                score_count = 0
                while cursor.start < cursor.stop and score_count < max(
                    <int>HAC_BLOCK, block.window
                ):
                    scale_rows(&task.by_fit, &cursor, &scale, NO_EXTRA, &rows, block_sums)
                    for i in range(rows.count):
                        a[score_count + i], b[score_count + i] = (
                            rows.v[i] * rows.r[i], rows.u[i] * rows.r[i]
                        )
                    compact_values(&rows, a + score_count)
                    compact_values(&rows, b + score_count)
                    score_count += rows.n_used
                sum_hac_block(a, b, score_count, block)
                append_hac_sums(total, block)


def merge_hac_sums(
    double[:, ::1] sums, double[::1] edges, double[:, ::1] later_sums, double[::1] later_edges,
    const int64_t[::1] starts,
):
    """Merge the sums and edges of later rows into `sums` and `edges`, for each fit."""
    cdef Py_ssize_t fit
    for fit in range(sums.shape[0]):
        append_hac_sums(
            view_hac_sums(&sums[0, 0], &edges[0], &starts[0], fit),
            view_hac_sums(&later_sums[0, 0], &later_edges[0], &starts[0], fit),
        )


cdef inline double compute_whitened_sum(
    HacSums hac, const double* rho, int i, int j
) noexcept nogil:
    """Return Σ Mi(t)·Mj(t) for the scores f(t) = s(t) - rho·s(t - 1), for t from 2 to n.

    Filtering M itself also includes f(1) = s(1) and f(n + 1) = -rho·s(n), so those are subtracted.
    """
    cdef double total = (
        hac.sums[<int>SUM_AA + i + j] * (1 + rho[i] * rho[j])
        - rho[j] * hac.sums[<int>LAGGED + 2 * i + j]
        - rho[i] * hac.sums[<int>LAGGED + 2 * j + i]
    )
    cdef double first_i = get_head_sum(hac, i, 1), last_i = -rho[i] * get_tail_sum(hac, i, 1)
    cdef double first_j = get_head_sum(hac, j, 1), last_j = -rho[j] * get_tail_sum(hac, j, 1)
    cdef Py_ssize_t t
    for t in range(1, hac.window + 1):
        total -= (
            first_i * (get_head_sum(hac, j, t) - rho[j] * get_head_sum(hac, j, t - 1) - first_j)
        )
        total -= first_j * (get_head_sum(hac, i, t) - rho[i] * get_head_sum(hac, i, t - 1))
        total -= last_i * (get_tail_sum(hac, j, t - 1) - rho[j] * get_tail_sum(hac, j, t) - last_j)
        total -= last_j * (get_tail_sum(hac, i, t - 1) - rho[i] * get_tail_sum(hac, i, t))
    return total


def compute_prewhitened_sums(
    double[:, ::1] sums, double[::1] edges, const int64_t[::1] starts, double max_rho
):
    """Return SUM_AA to SUM_BB, of shape (n_fits, 3), after AR(1) prewhitening and recolouring."""
    result = empty((sums.shape[0], 3))
    cdef double[:, ::1] out = result
    cdef double rho[2]
    cdef double lagged_squares
    cdef Py_ssize_t fit
    cdef HacSums hac
    cdef int i, j
    with nogil:
        for fit in range(sums.shape[0]):
            hac = view_hac_sums(&sums[0, 0], &edges[0], &starts[0], fit)
            for i in range(2):
                lagged_squares = (
                    hac.sums[<int>SQUARES + i] - get_tail_sum(hac, i, 1) * get_tail_sum(hac, i, 1)
                )
                rho[i] = select(
                    lagged_squares > 0, hac.sums[<int>LAG1_PRODUCTS + i] / lagged_squares, 0
                )
                rho[i] = min(max(rho[i], -max_rho), max_rho)
                for j in range(i + 1):
                    out[fit, i + j] = (
                        compute_whitened_sum(hac, rho, i, j) / ((1 - rho[i]) * (1 - rho[j]))
                    )
    return result
