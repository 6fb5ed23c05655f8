# This file scans LANES segments of rolling, expanding or discounted windows at a time.
#
# Consecutive windows that share rows form a segment. Each of its windows consists of a suffix of
# the rows before the shared core, the core, and a prefix of the rows after it (van Herk, 1992), so
# no row is ever subtracted. A discounted window has no suffix, and its sums decay before each row.
#
# scan_by_merges merges each row into a state, which is always accurate. scan_by_sums is faster: it
# adds each row to sums about a provisional line, and validates each window as a block is validated.

from libc.math cimport INFINITY, NAN, fma
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memset

from block.lines cimport (
    estimate_lines, find_anchor, find_anchors_in_first_row, has_excess_cancellation,
    make_horizontal_line, make_jittered_line,
)
from block.tile cimport (
    COUNT, DX, DX_DX, DX_E, E, E_E, N_SUMS, SAMPLE_ROWS, W, LaneLines, LaneSums, ProvisionalLine,
    Tile, compute_deviations, get_line, sample_tile, set_line,
)
from core.discounts cimport (
    MIN_UNSCALED_WEIGHT, get_discounted_state, is_offset_resolved, make_discounted_state,
    set_discounted_state,
)
from core.double_double cimport (
    DoubleDouble, add_dd, add_double, make_dd, multiply_dd, multiply_double, select, select_dd,
    subtract_dd, subtract_to_double, to_flag, two_sum,
)
from core.memory cimport ceil_divide, copy_lanes
from core.merge cimport MIN_SQUARES, merge_inline
from core.model cimport Model
from core.state cimport (
    FIELDS, LANES, Lanes, State, get_lane, is_usable, make_empty_state, make_row_state, set_lane
)
from input.layout cimport WEIGHT, X, Y, ColumnBuffer
from slrfast._kernel.block cimport reduce_interleaved
from slrfast._kernel.core cimport DISCOUNTED_FIELDS, DiscountedLanes, DiscountedState, merge_lanes

cdef enum:
    # These constants index the sums after a block's N_SUMS. The last three use squared discounts.
    N_MISSING = N_SUMS
    LOG_WEIGHTS = N_SUMS + 1
    N_UNDISCOUNTED = N_SUMS + 2
    W2 = N_SUMS + 2
    W2_DX = N_SUMS + 3
    W2_DX_DX = N_SUMS + 4
    N_RUNNING = N_SUMS + 5

cdef enum:
    # These flags are compile-time constants in each specialization of scan_sums_inline.
    # GENERAL handles weights, lo components and near-exact fits. Without it, e is in doubles.
    GENERAL = 1
    DISCOUNTS = 2  # The weight column holds the discount that is applied before each row.
    ALL_STATISTICS = 4  # Statistics other than the slope are requested.

cdef enum:
    # Up to this length, a segment's lines pass through its first prefix row.
    MAX_ANCHORED_ROWS = 64

# This is MAX_CANCELLATION for the windows' accuracy bound of 1e-11. A term goes through at most 400
# additions (BLOCK_WINDOWS, and those of a core), and 200 · 400 · 1.1e-16 is 9e-12.
cdef const double MAX_WINDOW_CANCELLATION = 200
# In doubles, e has a rounding error proportional to slope·dx. If Σ(slope·dx)² is below this
# multiple of the RSS, the up to 2,048 rows of a window change an estimate by at most
# √(1e5 · 2048) · 2.2e-16 = 3e-12 of its standard error.
cdef const double MAX_DOUBLE_SIGNAL_RATIO = 1e5


cdef struct RunningSums:
    # The first N_SUMS sums have the layout of LaneSums.
    double values[N_RUNNING][LANES]


cdef struct Spread:
    # These terms of a window's fit depend only on x.
    double inverse_weight
    double sum_dx_dx
    double mean_dx
    double sxx
    double inverse_sxx


cdef struct SharedXTerms:
    # All series of a panel share these terms, which are indexed by window within the block.
    double suffix_dx[2 * BLOCK_WINDOWS]
    double prefix_dx[BLOCK_WINDOWS]
    Spread spreads[BLOCK_WINDOWS]
    # The entries at a segment's first window hold the block and pivot for which its terms were
    # computed, and whether is_sxx_inaccurate is true for any of its windows.
    Py_ssize_t block_index[BLOCK_WINDOWS]
    double pivot[BLOCK_WINDOWS]
    bint has_suspect[BLOCK_WINDOWS]


cdef struct Scan:
    # The large arrays come first, so that they are aligned to cache lines.
    # `suffixes` holds RunningSums or Lanes, indexed by suffix length.
    double suffixes[(BLOCK_WINDOWS + 1) * FIELDS * LANES]
    double result_buffer[DISCOUNTED_FIELDS * RESULT_STRIDE]
    LoadedRows loaded_rows
    int32_t suffix_lengths[BLOCK_WINDOWS][LANES]  # This is unset if has_uniform_suffixes.
    # Each window with excess cancellation is recorded as step * LANES + lane.
    int32_t inaccurate_indices[BLOCK_WINDOWS * LANES]
    SharedXTerms x_terms
    ColumnBuffer core_buffers[2]  # The buffers are indexed by X and Y.
    RunningSums core_sums  # The sums are taken about `lines`.
    DiscountedLanes cores  # These states are unset if has_core_sums.
    DiscountedLanes last_states  # These are the last windows' states, if `output` is NULL.
    LaneLines lines
    WindowBlocks blocks
    const OutputSpec* output  # This is NULL while only block states are computed.
    # The results are in result_buffer or, for the slopes of adjacent series, in the output.
    double* results
    Py_ssize_t window_stride  # Consecutive windows are this far apart in `results`.
    # Loaded row r has y at suffix_y or prefix_y + r * LANES, in loaded_rows or in a panel's tiles.
    const double* suffix_y
    const double* prefix_y
    # loaded_rows holds a panel's x and weights for this block index, unless it is -1.
    Py_ssize_t loaded_index
    Py_ssize_t min_rows  # A window with fewer rows has no statistics.
    Py_ssize_t n_inaccurate
    Py_ssize_t n_exempt  # This many inaccurate windows do not count towards max_inaccurate.
    Py_ssize_t n_failures  # This counts the consecutive failures of scan_complete_rows.
    Py_ssize_t n_skips  # scan_complete_rows is skipped for this many more segments.
    bint is_weighted
    bint is_discounted
    bint is_general
    bint has_cores
    bint has_core_sums  # `lines` and `core_sums` were computed from the rows, in doubles.
    bint has_shared_x  # y is in tiles, and all series have the same x.
    # If has_uniform_suffixes, each window's suffix is one row shorter than that of the previous
    # window, in every lane.
    bint has_uniform_suffixes
    # The following fields describe the current segment.
    # In loaded_rows, its suffix rows end and its prefix rows start at this index.
    Py_ssize_t prefix_start
    Py_ssize_t first_window  # This is the index of the segment's first window within the blocks.
    Py_ssize_t length
    Py_ssize_t suffix_rows
    # This is the suffix length of the segment's first window, unless the start of the series
    # truncates it.
    Py_ssize_t first_suffix


cdef inline double* get_results(const Scan* scan, Py_ssize_t step) noexcept nogil:
    """Return the LANES results at `step`. Output k is at offset k * RESULT_STRIDE."""
    return scan.results + (scan.first_window + step) * scan.window_stride


cdef inline bint is_sum_needed(Py_ssize_t k, int flags) noexcept nogil:
    """Return whether a scan with `flags` needs running sum `k`."""
    if k == W:
        return flags & (GENERAL | DISCOUNTS)
    if k == N_MISSING:
        return flags & ALL_STATISTICS
    if k == LOG_WEIGHTS:
        return flags == GENERAL | ALL_STATISTICS
    return k < N_SUMS or flags & DISCOUNTS


cdef inline State get_row_state(
    const LoadedRows* rows, Py_ssize_t offset, bint is_weighted
) noexcept nogil:
    return make_row_state(
        make_dd(rows.hi[X][offset], rows.lo[X][offset]),
        make_dd(rows.hi[Y][offset], rows.lo[Y][offset]),
        rows.hi[WEIGHT][offset] if is_weighted else 1,
        rows.lo[WEIGHT][offset] if is_weighted else 0,
    )


cdef inline void add_row_to_sums(
    const LaneLines* lines, const LoadedRows* rows, Py_ssize_t offset, int flags, RunningSums* sums,
    Py_ssize_t lane,
) noexcept nogil:
    cdef bint is_weighted = flags & (GENERAL | DISCOUNTS) == GENERAL
    cdef State row = get_row_state(rows, offset, is_weighted)
    cdef DoubleDouble x = make_dd(rows.hi[X][offset], rows.lo[X][offset])
    cdef DoubleDouble y = make_dd(rows.hi[Y][offset], rows.lo[Y][offset])
    cdef bint usable = is_usable(x.hi, y.hi, rows.hi[WEIGHT][offset] if is_weighted else 1)
    cdef ProvisionalLine line = get_line(lines, lane)
    cdef DoubleDouble dx_e
    if flags & GENERAL:
        dx_e = compute_deviations(line, x, y, True, True, 1)
    else:
        dx_e.hi = x.hi - line.pivot.hi
        dx_e.lo = fma(-line.slope.hi, dx_e.hi, y.hi - line.fitted.hi)
    cdef double dx = select(usable, dx_e.hi, 0), e = select(usable, dx_e.lo, 0)
    cdef double w = row.weight.hi, discount = rows.hi[WEIGHT][offset] if flags & DISCOUNTS else 1
    cdef double w_dx = w * dx if is_weighted else dx, w_e = w * e if is_weighted else e
    sums.values[COUNT][lane] += row.n
    sums.values[DX][lane] = sums.values[DX][lane] * discount + w_dx
    sums.values[E][lane] = sums.values[E][lane] * discount + w_e
    sums.values[DX_DX][lane] = fma(w_dx, dx, sums.values[DX_DX][lane] * discount)
    sums.values[DX_E][lane] = fma(w_dx, e, sums.values[DX_E][lane] * discount)
    sums.values[E_E][lane] = fma(w_e, e, sums.values[E_E][lane] * discount)
    if is_sum_needed(W, flags):
        sums.values[W][lane] = sums.values[W][lane] * discount + w
    if is_sum_needed(N_MISSING, flags):
        sums.values[N_MISSING][lane] += row.n_missing
    if is_sum_needed(LOG_WEIGHTS, flags):
        sums.values[LOG_WEIGHTS][lane] += row.log_weight.hi
    if flags & DISCOUNTS:
        discount *= discount
        sums.values[W2][lane] = fma(sums.values[W2][lane], discount, w)
        sums.values[W2_DX][lane] = fma(sums.values[W2_DX][lane], discount, dx)
        sums.values[W2_DX_DX][lane] = fma(dx, dx, sums.values[W2_DX_DX][lane] * discount)


cdef bint estimate_complete_lines(
    Scan* scan, const Tile* sample, bint is_anchored
) noexcept nogil:
    """Set centred lines as estimate_sample_lines does. Return False if `sample` has NaN.

    With `is_anchored`, each line passes through the first row, and otherwise through the means.
    """
    cdef double sums[4][LANES]
    cdef double anchor_x[LANES]
    cdef double anchor_y[LANES]
    cdef const double* x = sample.columns[X].hi
    cdef const double* y = sample.columns[Y].hi
    cdef double inverse_count = 1 / <double>sample.n_rows, mean_factor = not is_anchored
    cdef double dx, dy, sxx
    cdef uint64_t any_missing = 0
    cdef Py_ssize_t _row, lane
    cdef ProvisionalLine line
    cdef LaneLines lines  # A local variable aliases no argument.
    for lane in range(LANES):
        anchor_x[lane], anchor_y[lane] = x[lane], y[lane]
        sums[0][lane] = sums[1][lane] = sums[2][lane] = sums[3][lane] = 0
    for _row in range(1, sample.n_rows):
        x, y = x + sample.strides[X], y + sample.strides[Y]
        for lane in range(LANES):  # vectorized
            dx, dy = x[lane] - anchor_x[lane], y[lane] - anchor_y[lane]
            sums[0][lane] += dx
            sums[1][lane] += dy
            sums[2][lane] = fma(dx, dx, sums[2][lane])
            sums[3][lane] = fma(dx, dy, sums[3][lane])
    for lane in range(LANES):  # vectorized
        dx, dy = sums[0][lane] * inverse_count, sums[1][lane] * inverse_count
        sxx = fma(-dx, sums[0][lane], sums[2][lane])
        line.slope = make_dd(
            select(sxx < MIN_SQUARES, 0, fma(-dx, sums[1][lane], sums[3][lane]) / sxx), 0
        )
        line.pivot = make_dd(fma(mean_factor, dx, anchor_x[lane]), 0)
        line.fitted = make_dd(fma(mean_factor, dy, anchor_y[lane]), 0)
        line.centre = make_dd(0, 0)
        set_line(&lines, lane, line)
        any_missing |= to_flag(not is_usable(line.pivot.hi, line.fitted.hi, 1))
    scan.lines = lines
    return not any_missing


cdef void estimate_sample_lines(Scan* scan, Tile sample, bint is_anchored) noexcept nogil:
    """Estimate each lane's centred line in doubles, from unweighted rows without lo components."""
    cdef Py_ssize_t lane
    cdef LaneLines anchors
    if estimate_complete_lines(scan, &sample, is_anchored):
        return
    if not find_anchors_in_first_row(&sample, &anchors):
        for lane in range(LANES):
            find_anchor(&sample, lane, lane + 1, &anchors)
    estimate_lines(&sample, &anchors, &scan.lines)
    centre_lines(scan, False)


cdef void estimate_prefix_lines(Scan* scan) noexcept nogil:
    """Estimate the lines of a segment without cores.

    Every window contains the first prefix row. Centring on any of a window's n rows bounds
    Σdx² / Sxx by n + 1, whereas a sample's means can be dominated by an outlier outside the window.
    """
    cdef Tile tile = view_tile(&scan.loaded_rows, scan.prefix_start, scan.length, False)
    cdef Py_ssize_t n_rows = MAX_SAMPLE_ROWS if tile.n_rows > 128 else MAX_SAMPLE_ROWS // 2
    cdef bint is_anchored = tile.n_rows <= MAX_ANCHORED_ROWS and not scan.is_discounted
    tile.columns[Y].hi = scan.prefix_y + scan.prefix_start * LANES
    if tile.n_rows > n_rows:
        tile = sample_tile(&tile, n_rows)
    estimate_sample_lines(scan, tile, is_anchored)


cdef void fit_lines(Scan* scan) noexcept nogil:
    """Fit each lane's line to its core and a sample of its prefix."""
    cdef Tile tile = view_tile(&scan.loaded_rows, scan.prefix_start, scan.length, scan.is_weighted)
    cdef double row_counts[LANES]
    cdef Lanes estimates
    cdef ProvisionalLine anchor
    cdef Py_ssize_t lane
    cdef State state
    if tile.n_rows > 2 * SAMPLE_ROWS:
        tile = sample_tile(&tile, tile.n_rows // ceil_divide(tile.n_rows, 2 * SAMPLE_ROWS))
    memset(row_counts, 0, sizeof(row_counts))
    reduce_interleaved(&tile, row_counts, MAX_WINDOW_CANCELLATION, &estimates)
    if scan.has_cores:
        merge_lanes(<Lanes*>&scan.cores, &estimates, &estimates)
    for lane in range(LANES):
        state = get_lane(&estimates, lane)
        anchor = make_horizontal_line(state.mean_x, state.mean_y, True)
        set_line(&scan.lines, lane, make_jittered_line(state, anchor, True, 0))


cdef void sum_cores(const Scan* scan, RunningSums* out) noexcept nogil:
    """Fill `out` with the sums of the cores' rows about scan.lines, computed from their states."""
    cdef RunningSums sums  # A local variable aliases no argument.
    cdef double dx, e, w_dx, w_e, d_slope, sxe
    cdef Py_ssize_t lane
    cdef DiscountedState core
    cdef ProvisionalLine line
    cdef State state
    for lane in range(LANES):
        core, line = get_discounted_state(&scan.cores, lane), get_line(&scan.lines, lane)
        state = core.state
        dx = subtract_to_double(state.mean_x, line.pivot)
        e = compute_deviations(line, state.mean_x, state.mean_y, True, True, 1).lo
        d_slope = subtract_to_double(state.slope, line.slope)
        w_dx, w_e, sxe = state.weight.hi * dx, state.weight.hi * e, state.sxx.hi * d_slope
        sums.values[COUNT][lane], sums.values[N_MISSING][lane] = state.n, state.n_missing
        sums.values[W][lane], sums.values[LOG_WEIGHTS][lane] = state.weight.hi, state.log_weight.hi
        sums.values[DX][lane], sums.values[E][lane] = w_dx, w_e
        sums.values[DX_DX][lane] = fma(w_dx, dx, state.sxx.hi)
        sums.values[DX_E][lane] = fma(w_dx, e, sxe)
        sums.values[E_E][lane] = fma(w_e, e, fma(sxe, d_slope, state.rss.hi))
        dx = subtract_to_double(core.squared.mean_x, line.pivot)
        w_dx = core.squared.weight.hi * dx
        sums.values[W2][lane], sums.values[W2_DX][lane] = core.squared.weight.hi, w_dx
        sums.values[W2_DX_DX][lane] = fma(w_dx, dx, core.squared.sxx.hi)
    out[0] = sums


cdef const double* gather_suffixes(
    const Scan* scan, Py_ssize_t step, Py_ssize_t n_fields, double* gathered
) noexcept nogil:
    cdef const int32_t* lengths = scan.suffix_lengths[step]
    cdef Py_ssize_t lane, k
    cdef int32_t length_differences = 0
    for lane in range(LANES):
        length_differences |= lengths[lane] ^ lengths[0]
    if not length_differences:
        return scan.suffixes + lengths[0] * n_fields * LANES
    for k in range(n_fields):
        for lane in range(LANES):
            gathered[k * LANES + lane] = scan.suffixes[
                (lengths[lane] * n_fields + k) * LANES + lane
            ]
    return gathered


cdef inline const double* get_suffixes(
    const Scan* scan, Py_ssize_t step, Py_ssize_t n_fields, double* gathered
) noexcept nogil:
    """Return the suffixes of the windows at `step`, with shape (n_fields, LANES)."""
    if not scan.has_uniform_suffixes:
        return gather_suffixes(scan, step, n_fields, gathered)
    return scan.suffixes + min(scan.first_suffix - step, scan.suffix_rows) * n_fields * LANES


cdef struct ResidualFit:
    # These fields hold the regression of e on dx.
    double sum_dx_dx
    double sum_e_e
    double mean_dx
    double mean_e
    double sxx
    double see
    double rss
    double d_slope
    # fit_residuals sets the provisional slope and the window's corrected slope.
    double line_slope
    DoubleDouble slope


cdef inline Spread compute_spread(
    double inverse_weight, double sum_dx, double sum_dx_dx
) noexcept nogil:
    cdef Spread spread
    spread.inverse_weight, spread.sum_dx_dx = inverse_weight, sum_dx_dx
    spread.mean_dx = sum_dx * inverse_weight
    spread.sxx = fma(-spread.mean_dx, sum_dx, sum_dx_dx)
    spread.inverse_sxx = 1 / spread.sxx
    return spread


cdef inline ResidualFit regress_residuals(
    Spread spread, double sum_e, double sum_dx_e, double sum_e_e
) noexcept nogil:
    """Regress e on dx. A window with no rows or constant x gives NaN."""
    cdef double sxe = fma(-spread.mean_dx, sum_e, sum_dx_e)
    cdef ResidualFit fit
    fit.sum_dx_dx, fit.mean_dx, fit.sxx = spread.sum_dx_dx, spread.mean_dx, spread.sxx
    fit.sum_e_e, fit.mean_e = sum_e_e, sum_e * spread.inverse_weight
    fit.see = fma(-fit.mean_e, sum_e, sum_e_e)
    fit.d_slope = sxe * spread.inverse_sxx
    fit.rss = fma(-fit.d_slope, sxe, fit.see)
    return fit


cdef inline ResidualFit fit_residuals(
    const RunningSums* sums, Py_ssize_t lane, ProvisionalLine line
) noexcept nogil:
    """Regress e on dx in one lane, and correct the slope of `line`."""
    cdef ResidualFit fit = regress_residuals(
        compute_spread(1 / sums.values[W][lane], sums.values[DX][lane], sums.values[DX_DX][lane]),
        sums.values[E][lane], sums.values[DX_E][lane], sums.values[E_E][lane],
    )
    fit.line_slope = line.slope.hi
    fit.slope = two_sum(line.slope.hi, fit.d_slope + line.slope.lo)
    return fit


cdef inline bint is_sxx_inaccurate(double sum_dx_dx, double sxx) noexcept nogil:
    """Return whether Sxx is NaN or nearly zero, or has excess cancellation."""
    return not sum_dx_dx < MAX_WINDOW_CANCELLATION * (sxx - 2 * MIN_SQUARES)


cdef inline bint is_rss_inaccurate(ResidualFit fit, double line_slope) noexcept nogil:
    """Return whether the RSS is NaN, or too small for residuals that are computed in doubles."""
    cdef double factor = (
        line_slope * line_slope * (MAX_WINDOW_CANCELLATION / MAX_DOUBLE_SIGNAL_RATIO)
    )
    return not (
        fma(fit.sum_dx_dx, factor, fit.sum_e_e) < fma(MAX_WINDOW_CANCELLATION, fit.rss, MIN_SQUARES)
    )


cdef inline bint has_invalid_sums(
    const RunningSums* sums, Py_ssize_t lane, ResidualFit fit, int flags
) noexcept nogil:
    """Return whether the sums overflowed, or lost precision in a way specific to windows."""
    cdef bint is_invalid = not sums.values[E_E][lane] + sums.values[DX_DX][lane] < INFINITY
    if not flags & GENERAL:
        is_invalid |= (
            fit.sum_dx_dx * fit.line_slope * fit.line_slope > MAX_DOUBLE_SIGNAL_RATIO * fit.rss
        )
    if not flags & DISCOUNTS:
        return is_invalid
    cdef double squares_about_pivot = sums.values[W2_DX_DX][lane]
    cdef double squares_about_mean = fma(
        fit.mean_dx, fma(fit.mean_dx, sums.values[W2][lane], -2 * sums.values[W2_DX][lane]),
        squares_about_pivot,
    )
    is_invalid |= not is_offset_resolved(
        sums.values[W][lane], fit.sxx, sums.values[W2][lane], squares_about_mean
    )
    is_invalid |= (sums.values[COUNT][lane] > 0) & (sums.values[W][lane] < MIN_UNSCALED_WEIGHT)
    return is_invalid | (squares_about_pivot > MAX_WINDOW_CANCELLATION * squares_about_mean)


cdef inline bint may_be_inaccurate(
    const RunningSums* sums, Py_ssize_t lane, ResidualFit fit, int flags
) noexcept nogil:
    """Return whether a window may be inaccurate, by a fast test with no false negatives."""
    if not flags & (GENERAL | DISCOUNTS):
        return (sums.values[COUNT][lane] > 0) & (
            is_sxx_inaccurate(fit.sum_dx_dx, fit.sxx) | is_rss_inaccurate(fit, fit.line_slope)
        )
    return (
        has_invalid_sums(sums, lane, fit, flags)
        | (sums.values[DX_DX][lane] > MAX_WINDOW_CANCELLATION * (fit.sxx - 2 * MIN_SQUARES))
        | (sums.values[E_E][lane] > MAX_WINDOW_CANCELLATION * fit.rss)
    )


cdef void centre_lines(Scan* scan, bint is_general) noexcept nogil:
    """Move each line's pivot to its centre, and zero the lo components unless `is_general`."""
    cdef LaneLines centred  # A local variable aliases no argument.
    cdef double lo_factor = is_general
    cdef Py_ssize_t lane
    cdef DoubleDouble pivot
    cdef ProvisionalLine line
    for lane in range(LANES):
        line = get_line(&scan.lines, lane)
        pivot = add_dd(line.pivot, two_sum(line.centre.hi, line.centre.lo))
        pivot.lo *= lo_factor
        line.fitted = two_sum(line.fitted.hi, line.fitted.lo)
        line.fitted = add_dd(line.fitted, multiply_dd(line.slope, subtract_dd(pivot, line.pivot)))
        line.pivot, line.centre = pivot, make_dd(0, 0)
        line.fitted.lo, line.slope.lo = line.fitted.lo * lo_factor, line.slope.lo * lo_factor
        set_line(&centred, lane, line)
    scan.lines = centred


cdef inline State make_window_state(
    const RunningSums* sums, Py_ssize_t lane, ProvisionalLine centred, ResidualFit fit
) noexcept nogil:
    cdef State state = make_empty_state()
    cdef bint has_rows = sums.values[COUNT][lane] > 0, has_slope = fit.sxx >= MIN_SQUARES
    cdef DoubleDouble slope_dx = multiply_double(centred.slope, fit.mean_dx)
    cdef double rss = select(has_slope, fit.rss, fit.see)
    state.n, state.n_missing = sums.values[COUNT][lane], sums.values[N_MISSING][lane]
    state.weight.hi, state.log_weight.hi = sums.values[W][lane], sums.values[LOG_WEIGHTS][lane]
    state.mean_x = select_dd(has_rows, add_double(centred.pivot, fit.mean_dx), state.mean_x)
    state.mean_y = select_dd(
        has_rows, add_dd(add_double(centred.fitted, fit.mean_e), slope_dx), state.mean_y
    )
    state.slope = select_dd(has_slope, fit.slope, state.slope)
    state.sxx.hi = select(has_slope, fit.sxx, 0)
    state.rss.hi = select(rss > 0, rss, 0)
    return state


cdef inline State make_squared_state(
    const RunningSums* sums, Py_ssize_t lane, DoubleDouble centre
) noexcept nogil:
    cdef State state = make_empty_state()
    cdef double weight = sums.values[W2][lane], sum_dx = sums.values[W2_DX][lane]
    cdef double mean = sum_dx / weight, sxx = fma(-mean, sum_dx, sums.values[W2_DX_DX][lane])
    state.weight.hi, state.sxx.hi = weight, select(sxx >= MIN_SQUARES, sxx, 0)
    state.mean_x = select_dd(weight > 0, add_double(centre, mean), state.mean_x)
    return state


cdef inline void record_window(Scan* scan, Py_ssize_t step, Py_ssize_t lane) noexcept nogil:
    """Add a window to scan.inaccurate_indices, unless no output depends on its accuracy.

    A window with fewer than scan.min_rows rows has no statistics, so it is recorded only if the
    output holds states. If the segment also has longer windows, the short windows do not count
    towards max_inaccurate. The scan method, and hence the rounding of the longer windows, then does
    not depend on which outputs are requested.
    """
    cdef Py_ssize_t window = scan.first_window + step
    if scan.output != NULL and window >= scan.blocks.length[lane]:
        return
    if not is_defined(scan, step, lane):
        if not scan.output.holds_states:
            return
        scan.n_exempt += has_defined_windows(scan)
    scan.inaccurate_indices[scan.n_inaccurate] = <int32_t>(step * LANES + lane)
    scan.n_inaccurate += 1


cdef inline bint is_defined(const Scan* scan, Py_ssize_t step, Py_ssize_t lane) noexcept nogil:
    """Return whether a window is far enough from its series' start to have scan.min_rows rows."""
    return scan.blocks.first[lane] + scan.first_window + step + 1 >= scan.min_rows


cdef inline bint has_defined_windows(const Scan* scan) noexcept nogil:
    return is_defined(scan, scan.length - 1, LANES - 1)  # The last lane has the latest windows.


cdef inline void record_inaccurate_windows(
    Scan* scan, const RunningSums* sums, const Lanes* states, Py_ssize_t step, int flags
) noexcept nogil:
    cdef Py_ssize_t lane
    cdef uint64_t inaccurate_flags[LANES]
    cdef bint is_inaccurate
    cdef ProvisionalLine line
    cdef ResidualFit fit
    cdef State state
    for lane in range(LANES):
        state, line = get_lane(states, lane), get_line(&scan.lines, lane)
        fit = fit_residuals(sums, lane, line)
        is_inaccurate = has_invalid_sums(sums, lane, fit, flags) | has_excess_cancellation(
            <const LaneSums*>sums, lane, state, line, MAX_WINDOW_CANCELLATION
        )
        # As in scan_complete_rows, a window whose slope is not NaN is recorded exactly when
        # may_be_inaccurate is true.
        if not flags:
            is_inaccurate |= fit.slope.hi == fit.slope.hi
            is_inaccurate &= may_be_inaccurate(sums, lane, fit, flags)
        inaccurate_flags[lane] = to_flag(is_inaccurate)
    for lane in range(LANES):
        if inaccurate_flags[lane]:
            record_window(scan, step, lane)


cdef inline void finalize_step_inline(
    Scan* scan, const RunningSums* sums, Py_ssize_t step, int flags
) noexcept nogil:
    cdef DiscountedLanes states  # A local variable aliases no argument.
    cdef uint64_t any_suspect = 0
    cdef Py_ssize_t lane
    cdef ResidualFit fit
    cdef ProvisionalLine line
    cdef State state
    for lane in range(LANES):
        line = get_line(&scan.lines, lane)
        fit = fit_residuals(sums, lane, line)
        state = make_window_state(sums, lane, line, fit)
        if flags & DISCOUNTS:
            set_discounted_state(
                &states, lane,
                make_discounted_state(state, make_squared_state(sums, lane, line.pivot)),
            )
        else:
            set_lane(<Lanes*>&states, lane, state)
        any_suspect |= to_flag(may_be_inaccurate(sums, lane, fit, flags))
    if any_suspect:
        record_inaccurate_windows(scan, sums, <Lanes*>&states, step, flags)
    emit_states(scan, &states, step)


cdef void finalize_step(Scan* scan, const RunningSums* sums, Py_ssize_t step) noexcept nogil:
    """Emit the states of the windows at `step`, and record the inaccurate ones."""
    if scan.is_discounted and scan.is_general:
        finalize_step_inline(scan, sums, step, DISCOUNTS | GENERAL)
    elif scan.is_discounted:
        finalize_step_inline(scan, sums, step, DISCOUNTS)
    elif scan.is_general:
        finalize_step_inline(scan, sums, step, GENERAL)
    else:
        finalize_step_inline(scan, sums, step, 0)


cdef inline bint try_write_statistics(
    Scan* scan, const LaneLines* lines, const RunningSums* sums, Py_ssize_t step, int flags
) noexcept nogil:
    """Write the same statistics as finalize_step. Return False if they need its full validation."""
    cdef double* out = get_results(scan, step)
    cdef Model model = Model(2, scan.output.model.min_rows)
    cdef bint is_discounted = flags & DISCOUNTS
    cdef uint64_t any_suspect = 0
    cdef Py_ssize_t lane
    cdef LaneStatistics statistics
    cdef ResidualFit fit
    cdef ProvisionalLine line
    cdef State state
    for lane in range(LANES):
        line = get_line(lines, lane)
        fit = fit_residuals(sums, lane, line)
        state = make_window_state(sums, lane, line, fit)
        set_statistics(
            &statistics, lane, state if is_discounted else drop_negligible_lo(state),
            make_squared_state(sums, lane, line.pivot), model, is_discounted, False,
        )
        any_suspect |= to_flag(may_be_inaccurate(sums, lane, fit, flags))
    store_statistics(&statistics, scan.output, is_discounted, out, RESULT_STRIDE)
    return not any_suspect


cdef inline bint try_write_slopes(
    Scan* scan, const LaneLines* lines, const RunningSums* sums, Py_ssize_t step, int flags
) noexcept nogil:
    """Write only the slopes, as in try_write_statistics."""
    cdef double slopes[LANES]
    cdef double min_rows = scan.output.model.min_rows
    cdef uint64_t any_suspect = 0
    cdef Py_ssize_t lane
    cdef ResidualFit fit
    for lane in range(LANES):
        fit = fit_residuals(sums, lane, get_line(lines, lane))
        slopes[lane] = fit.slope.hi + select(sums.values[COUNT][lane] >= min_rows, 0, NAN)
        any_suspect |= to_flag(may_be_inaccurate(sums, lane, fit, flags))
    copy_lanes(get_results(scan, step), slopes, LANES)
    return not any_suspect


cdef void emit_states(Scan* scan, DiscountedLanes* states, Py_ssize_t step) noexcept nogil:
    """Write the outputs of `states`, which may be modified, to scan.results at `step`."""
    cdef Py_ssize_t lane, window = scan.first_window + step
    if scan.output == NULL:
        scan.last_states = states[0]
        return
    # Padding before a series' first row does not count as missing.
    for lane in range(LANES if scan.output.holds_states else 0):
        states.field[1][lane] = min(
            states.field[1][lane], scan.blocks.first[lane] + window + 1 - states.field[0][lane]
        )
    write_outputs(
        scan.output, states, scan.is_discounted, get_results(scan, step), RESULT_STRIDE
    )


cdef inline void copy_sums(
    const RunningSums* sums, const double* suffix, double* out, Py_ssize_t first, Py_ssize_t stop,
    int flags, bint adds_suffix,
) noexcept nogil:
    """Copy the needed sums from index `first` to `stop`, plus those of `suffix` if `adds_suffix`.

    The compiler unrolls the loop only for up to 7 sums (see meson.build).
    """
    cdef Py_ssize_t k, lane
    for k in range(first, stop):
        for lane in range(LANES if is_sum_needed(k, flags) else 0):
            out[k * LANES + lane] = sums.values[k][lane]
            if adds_suffix:
                out[k * LANES + lane] += suffix[k * LANES + lane]


cdef inline bint scan_sums_inline(Scan* scan, Py_ssize_t max_inaccurate, int flags) noexcept nogil:
    # The lines and sums are locals, so that they alias no argument.
    cdef double gathered[N_UNDISCOUNTED * LANES]
    cdef RunningSums running, window, sums_copy
    cdef LaneLines lines = scan.lines
    cdef Py_ssize_t step, lane, offset
    cdef const double* suffix = NULL
    cdef bint is_done, is_direct = scan.output != NULL and scan.output.is_direct
    cdef double* suffix_out
    memset(&running, 0, sizeof(RunningSums))
    memset(&window, 0, sizeof(RunningSums))
    memset(scan.suffixes, 0, N_UNDISCOUNTED * LANES * 8)
    for step in range(0 if flags & DISCOUNTS else scan.suffix_rows):
        offset = (scan.prefix_start - 1 - step) * LANES
        suffix_out = scan.suffixes + (step + 1) * N_UNDISCOUNTED * LANES
        for lane in range(LANES):
            add_row_to_sums(&lines, &scan.loaded_rows, offset + lane, flags, &running, lane)
        copy_sums(&running, NULL, suffix_out, 0, N_SUMS, flags, False)
        copy_sums(&running, NULL, suffix_out, N_SUMS, N_UNDISCOUNTED, flags, False)
    running = scan.core_sums
    for step in range(scan.length):
        offset = (scan.prefix_start + step) * LANES
        for lane in range(LANES):
            add_row_to_sums(&lines, &scan.loaded_rows, offset + lane, flags, &running, lane)
        if flags & DISCOUNTS:
            if scan.output == NULL and step < scan.length - 1:
                continue
        else:
            suffix = get_suffixes(scan, step, N_UNDISCOUNTED, gathered)
        copy_sums(&running, suffix, window.values[0], 0, N_SUMS, flags, not flags & DISCOUNTS)
        copy_sums(
            &running, suffix, window.values[0], N_SUMS, N_RUNNING, flags, not flags & DISCOUNTS
        )
        if not is_sum_needed(W, flags):
            copy_lanes(window.values[W], window.values[COUNT], LANES)
        if flags & ALL_STATISTICS:
            is_done = is_direct and try_write_statistics(scan, &lines, &window, step, flags)
        else:
            is_done = try_write_slopes(scan, &lines, &window, step, flags)
        if not is_done:
            sums_copy = window
            finalize_step(scan, &sums_copy, step)
        if scan.n_inaccurate - scan.n_exempt > max_inaccurate:
            return False
    return True


cdef inline bint is_slope_only(const Scan* scan) noexcept nogil:
    return scan.output != NULL and scan.output.is_direct and scan.output.n_arrays == 1


cdef void prepare_sums(Scan* scan, bint is_general) noexcept nogil:
    """Set the provisional lines of a segment, and the sums of its cores about them."""
    scan.n_inaccurate, scan.n_exempt, scan.is_general = 0, 0, is_general
    if scan.has_core_sums:
        return
    if is_general or scan.has_cores:
        fit_lines(scan)
        centre_lines(scan, is_general)
    else:
        estimate_prefix_lines(scan)
    if scan.has_cores:
        sum_cores(scan, &scan.core_sums)
    else:
        memset(&scan.core_sums, 0, sizeof(RunningSums))


cdef bint scan_by_sums(Scan* scan, Py_ssize_t max_inaccurate) noexcept nogil:
    """Fill scan.results from running sums. Requires a preceding call to prepare_sums.

    Return False if more than `max_inaccurate` windows are inaccurate.
    """
    if scan.is_discounted:
        if scan.is_general:
            return scan_sums_inline(scan, max_inaccurate, DISCOUNTS | GENERAL | ALL_STATISTICS)
        if is_slope_only(scan):
            return scan_sums_inline(scan, max_inaccurate, DISCOUNTS)
        return scan_sums_inline(scan, max_inaccurate, DISCOUNTS | ALL_STATISTICS)
    if scan.is_general:
        if is_slope_only(scan):
            return scan_sums_inline(scan, max_inaccurate, GENERAL)
        return scan_sums_inline(scan, max_inaccurate, GENERAL | ALL_STATISTICS)
    if is_slope_only(scan):
        return scan_sums_inline(scan, max_inaccurate, 0)
    return scan_sums_inline(scan, max_inaccurate, ALL_STATISTICS)


cdef void merge_row_into_lanes(
    const Scan* scan, Py_ssize_t row, const Lanes* before, Lanes* after
) noexcept nogil:
    """Set `after` to `before` with loaded row `row` merged into each lane."""
    cdef Lanes merged  # A local variable aliases no argument.
    cdef Py_ssize_t lane
    cdef State state
    for lane in range(LANES):
        state = get_row_state(&scan.loaded_rows, row * LANES + lane, True)
        set_lane(&merged, lane, merge_inline(get_lane(before, lane), state, True))
    after[0] = merged


cdef void scan_by_merges(Scan* scan) noexcept nogil:
    """Fill scan.results for undiscounted windows by merging one row at a time."""
    cdef Lanes* suffixes = <Lanes*>scan.suffixes
    cdef Lanes prefix = (<Lanes*>&scan.cores)[0]
    cdef DiscountedLanes window
    cdef const double* suffix
    cdef Py_ssize_t step
    cdef Lanes gathered
    memset(suffixes, 0, sizeof(Lanes))
    for step in range(scan.suffix_rows):
        merge_row_into_lanes(
            scan, scan.prefix_start - 1 - step, &suffixes[step], &suffixes[step + 1]
        )
    for step in range(scan.length):
        merge_row_into_lanes(scan, scan.prefix_start + step, &prefix, &prefix)
        suffix = get_suffixes(scan, step, FIELDS, <double*>&gathered)
        merge_lanes(<const Lanes*>suffix, &prefix, <Lanes*>&window)
        emit_states(scan, &window, step)
    scan.n_inaccurate = 0


cdef inline bint can_use_doubles(const Scan* scan) noexcept nogil:
    return not (scan.is_weighted or scan.loaded_rows.has_lo)


cdef void scan_in_double_doubles(Scan* scan, Py_ssize_t max_inaccurate) noexcept nogil:
    """Fill scan.results by sums or, if more than `max_inaccurate` windows fail, by merges."""
    prepare_sums(scan, True)
    if not scan_by_sums(scan, max_inaccurate):
        scan_by_merges(scan)
