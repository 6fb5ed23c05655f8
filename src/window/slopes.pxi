# This scan computes only the slopes of a segment whose rows have no NaN, weights or lo components.
#
# It has the arithmetic of scan_sums_inline, and so the same bits. Its loops visit REGISTER_LANES
# lanes at a time and contain no call, so the running sums stay in registers. If all lanes share x,
# the terms that depend only on x are computed once.

from libc.math cimport INFINITY, NAN, fabs, fma, isnan
from libc.stdint cimport uint64_t

from block.tile cimport COUNT, DX, DX_DX, DX_E, E, E_E, get_line
from core.double_double cimport select, to_flag
from core.state cimport LANES
from input.layout cimport X

cdef enum:
    # A pass over the rows covers 8 lanes, whose five sums take 10 of AVX2's 16 registers, and 20 of
    # NEON's 32. With 4 lanes, the latency of each addition would limit the throughput of AVX2.
    REGISTER_LANES = 8
    LANE_PASSES = 2  # This equals LANES / REGISTER_LANES.


cdef struct RegisterSums:
    # The sums that depend on y come first, as only they are stored if x is shared.
    double e[REGISTER_LANES]
    double dx_e[REGISTER_LANES]
    double e_e[REGISTER_LANES]
    double dx[REGISTER_LANES]
    double dx_dx[REGISTER_LANES]


cdef struct RegisterLines:
    double pivot[REGISTER_LANES]
    double fitted[REGISTER_LANES]
    double slope[REGISTER_LANES]


cdef inline void load_register_lines(
    const Scan* scan, Py_ssize_t first_lane, RegisterLines* lines
) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(REGISTER_LANES):
        lines.pivot[lane] = get_line(&scan.lines, first_lane + lane).pivot.hi
        lines.fitted[lane] = get_line(&scan.lines, first_lane + lane).fitted.hi
        lines.slope[lane] = get_line(&scan.lines, first_lane + lane).slope.hi


cdef inline void clear_register_sums(RegisterSums* sums) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(REGISTER_LANES):
        sums.e[lane] = sums.dx_e[lane] = sums.e_e[lane] = sums.dx[lane] = sums.dx_dx[lane] = 0


cdef inline void add_deviations(
    RegisterSums* sums, Py_ssize_t lane, double dx, double e, bint has_shared_x
) noexcept nogil:
    sums.e[lane] += e
    sums.dx_e[lane] = fma(dx, e, sums.dx_e[lane])
    sums.e_e[lane] = fma(e, e, sums.e_e[lane])
    if not has_shared_x:
        sums.dx[lane] += dx
        sums.dx_dx[lane] = fma(dx, dx, sums.dx_dx[lane])


cdef inline void add_complete_row(
    RegisterSums* sums, const RegisterLines* lines, Py_ssize_t lane, double x, double y,
    bint has_shared_x,
) noexcept nogil:
    """Add one row to a lane's sums. With `has_shared_x`, `x` is already relative to the pivot."""
    cdef double dx = x if has_shared_x else x - lines.pivot[lane]
    cdef double e = fma(-lines.slope[lane], dx, y - lines.fitted[lane])
    add_deviations(sums, lane, dx, e, has_shared_x)


cdef inline Py_ssize_t get_suffix_length(const Scan* scan, Py_ssize_t step) noexcept nogil:
    return min(scan.first_suffix - step, scan.suffix_rows)


cdef inline double count_window_rows(
    const Scan* scan, Py_ssize_t step, Py_ssize_t lane
) noexcept nogil:
    cdef double n_added = get_suffix_length(scan, step) + step + 1
    return scan.core_sums.values[COUNT][lane] + n_added


cdef void compute_shared_x_terms(Scan* scan) noexcept nogil:
    """Fill scan.x_terms for the current segment, unless they are cached for its block and pivot."""
    cdef SharedXTerms* terms = &scan.x_terms
    cdef const double* x = scan.loaded_rows.hi[X] + scan.prefix_start * LANES
    cdef double pivot = get_line(&scan.lines, 0).pivot.hi, sum_dx = 0, sum_dx_dx = 0, dx
    cdef double suffix_dx[BLOCK_WINDOWS]
    cdef double suffix_dx_dx[BLOCK_WINDOWS]
    cdef Py_ssize_t step, length, window = scan.first_window
    cdef Spread spread
    if terms.block_index[window] == scan.blocks.index[0] and terms.pivot[window] == pivot:
        return
    terms.block_index[window], terms.pivot[window] = scan.blocks.index[0], pivot
    terms.has_suspect[window], suffix_dx[0], suffix_dx_dx[0] = False, 0, 0
    for step in range(scan.suffix_rows):
        dx = terms.suffix_dx[window + step] = x[(-1 - step) * LANES] - pivot
        sum_dx, sum_dx_dx = sum_dx + dx, fma(dx, dx, sum_dx_dx)
        suffix_dx[step + 1], suffix_dx_dx[step + 1] = sum_dx, sum_dx_dx
    sum_dx, sum_dx_dx = scan.core_sums.values[DX][0], scan.core_sums.values[DX_DX][0]
    for step in range(scan.length):
        dx = terms.prefix_dx[window + step] = x[step * LANES] - pivot
        sum_dx, sum_dx_dx = sum_dx + dx, fma(dx, dx, sum_dx_dx)
        length = get_suffix_length(scan, step)
        spread = compute_spread(
            1 / count_window_rows(scan, step, 0), sum_dx + suffix_dx[length],
            sum_dx_dx + suffix_dx_dx[length],
        )
        terms.spreads[window + step] = spread
        terms.has_suspect[window] |= is_sxx_inaccurate(spread.sum_dx_dx, spread.sxx)


cdef inline void store_suffix_sums(
    Scan* scan, Py_ssize_t first_lane, const RegisterLines* lines, bint has_shared_x
) noexcept nogil:
    """Fill scan.suffixes with the leading arrays of a RegisterSums for each suffix length."""
    cdef Py_ssize_t step, lane, offset = (scan.prefix_start - 1) * LANES + first_lane
    cdef const double* x = scan.loaded_rows.hi[X] + offset
    cdef const double* y = scan.suffix_y + offset
    cdef const double* shared_dx = scan.x_terms.suffix_dx + scan.first_window
    cdef double* out = scan.suffixes
    cdef RegisterSums sums
    clear_register_sums(&sums)
    clear_register_sums(<RegisterSums*>out)
    for step in range(scan.suffix_rows):
        for lane in range(REGISTER_LANES):  # vectorized
            add_complete_row(
                &sums, lines, lane, shared_dx[step] if has_shared_x else x[lane], y[lane],
                has_shared_x,
            )
        x, y, out = x - LANES, y - LANES, out + (3 if has_shared_x else 5) * REGISTER_LANES
        for lane in range(REGISTER_LANES):
            (<RegisterSums*>out).e[lane] = sums.e[lane]
            (<RegisterSums*>out).dx_e[lane] = sums.dx_e[lane]
            (<RegisterSums*>out).e_e[lane] = sums.e_e[lane]
            if not has_shared_x:
                (<RegisterSums*>out).dx[lane] = sums.dx[lane]
                (<RegisterSums*>out).dx_dx[lane] = sums.dx_dx[lane]


cdef inline bint scan_register_lanes(
    Scan* scan, Py_ssize_t first_lane, bint has_shared_x, bint marks_suspects
) noexcept nogil:
    """Write the slopes of REGISTER_LANES lanes. Return whether a window may be inaccurate.

    If `marks_suspects`, replace each possibly inaccurate slope by infinity, unless it is NaN. A
    call with marks_suspects=True must follow a call with marks_suspects=False.
    """
    cdef Py_ssize_t step, lane, offset = scan.prefix_start * LANES + first_lane
    cdef Py_ssize_t first_window = scan.first_window, length = scan.length
    cdef Py_ssize_t first_suffix = scan.first_suffix, suffix_rows = scan.suffix_rows
    cdef const double* x = scan.loaded_rows.hi[X] + offset
    cdef const double* y = scan.prefix_y + offset
    cdef const SharedXTerms* terms = &scan.x_terms
    cdef double* out = get_results(scan, 0) + first_lane
    cdef Py_ssize_t window_stride = scan.window_stride
    cdef const RegisterSums* suffix
    # The arrays are local, so that they alias no argument.
    cdef double slopes[REGISTER_LANES]
    cdef double inverse_counts[REGISTER_LANES]
    cdef uint64_t lane_flags[REGISTER_LANES]
    cdef uint64_t any_suspect = 0
    cdef double shared_dx = 0
    cdef bint is_suspect
    cdef RegisterLines lines
    cdef RegisterSums sums
    cdef ResidualFit fit
    cdef Spread spread
    load_register_lines(scan, first_lane, &lines)
    if not marks_suspects:
        store_suffix_sums(scan, first_lane, &lines, has_shared_x)
    for lane in range(REGISTER_LANES):
        sums.e[lane] = scan.core_sums.values[E][first_lane + lane]
        sums.dx_e[lane] = scan.core_sums.values[DX_E][first_lane + lane]
        sums.e_e[lane] = scan.core_sums.values[E_E][first_lane + lane]
        sums.dx[lane] = scan.core_sums.values[DX][first_lane + lane]
        sums.dx_dx[lane] = scan.core_sums.values[DX_DX][first_lane + lane]
        lane_flags[lane] = 0
    for step in range(length):
        offset = min(first_suffix - step, suffix_rows) * (3 if has_shared_x else 5)
        suffix = <const RegisterSums*>(scan.suffixes + offset * REGISTER_LANES)
        if has_shared_x:
            shared_dx = terms.prefix_dx[first_window + step]
            spread = terms.spreads[first_window + step]
        # The row count changes only while the suffix length is clamped to suffix_rows.
        elif step <= first_suffix - suffix_rows:
            for lane in range(REGISTER_LANES):
                inverse_counts[lane] = 1 / count_window_rows(scan, step, first_lane + lane)
        for lane in range(REGISTER_LANES):  # vectorized
            add_complete_row(
                &sums, &lines, lane, shared_dx if has_shared_x else x[lane], y[lane], has_shared_x
            )
            if not has_shared_x:
                spread = compute_spread(
                    inverse_counts[lane], sums.dx[lane] + suffix.dx[lane],
                    sums.dx_dx[lane] + suffix.dx_dx[lane],
                )
            fit = regress_residuals(
                spread, sums.e[lane] + suffix.e[lane], sums.dx_e[lane] + suffix.dx_e[lane],
                sums.e_e[lane] + suffix.e_e[lane],
            )
            is_suspect = is_rss_inaccurate(fit, lines.slope[lane])
            if marks_suspects or not has_shared_x:
                is_suspect |= is_sxx_inaccurate(spread.sum_dx_dx, spread.sxx)
            lane_flags[lane] |= to_flag(is_suspect)
            slopes[lane] = lines.slope[lane] + fit.d_slope
            if marks_suspects:
                slopes[lane] = select(is_suspect, fabs(slopes[lane]) + INFINITY, slopes[lane])
        for lane in range(REGISTER_LANES):
            out[lane] = slopes[lane]
        x, y, out = x + LANES, y + LANES, out + window_stride
    for lane in range(REGISTER_LANES):
        any_suspect |= lane_flags[lane]
    return any_suspect != 0


cdef bint scan_lanes_with_shared_x(Scan* scan, Py_ssize_t first_lane) noexcept nogil:
    """Write the slopes. Return True if a second pass was needed, to mark suspect windows."""
    return (
        scan_register_lanes(scan, first_lane, True, False)
        or scan.x_terms.has_suspect[scan.first_window]
    ) and scan_register_lanes(scan, first_lane, True, True)


cdef bint scan_lanes_with_separate_x(Scan* scan, Py_ssize_t first_lane) noexcept nogil:
    return (
        scan_register_lanes(scan, first_lane, False, False)
        and scan_register_lanes(scan, first_lane, False, True)
    )


cdef bint has_shared_dx(const Scan* scan) noexcept nogil:
    """Return whether all lanes have the same x and pivot. A NaN in y can move a lane's pivot."""
    cdef uint64_t any_different = not scan.has_shared_x
    cdef Py_ssize_t lane
    for lane in range(LANES):
        any_different |= to_flag(
            get_line(&scan.lines, lane).pivot.hi != get_line(&scan.lines, 0).pivot.hi
        )
    return not any_different


cdef bint can_share_x_terms(const Scan* scan) noexcept nogil:
    cdef bint is_shared = has_shared_dx(scan) and scan.has_cores == scan.has_core_sums
    cdef Py_ssize_t lane
    for lane in range(LANES if scan.has_cores else 0):
        is_shared &= scan.core_sums.values[N_MISSING][lane] == 0
    return is_shared


cdef bint record_suspect_windows(Scan* scan, Py_ssize_t first_lane) noexcept nogil:
    """Record the windows whose slope is infinite as inaccurate. Return False if a slope is NaN."""
    cdef const double* slopes
    cdef uint64_t any_suspect
    cdef Py_ssize_t step, lane
    for step in range(scan.length):
        slopes, any_suspect = get_results(scan, step) + first_lane, 0
        for lane in range(REGISTER_LANES):
            any_suspect |= to_flag(not fabs(slopes[lane]) < INFINITY)
        for lane in range(REGISTER_LANES if any_suspect else 0):
            if not fabs(slopes[lane]) < INFINITY and is_defined(scan, step, first_lane + lane):
                if isnan(slopes[lane]):
                    return False
                record_window(scan, step, first_lane + lane)
    return True


cdef bint scan_complete_rows(Scan* scan) noexcept nogil:
    """Write the slopes, and record the same inaccurate windows as scan_sums_inline.

    Return False if the segment needs scan_sums_inline, as a window has NaN or constant x. The
    caller must ensure scan.has_uniform_suffixes and not scan.is_general.
    """
    cdef bint has_shared_x = can_share_x_terms(scan), any_suspect, any_undefined
    cdef Py_ssize_t step, lane, lane_pass
    if has_shared_x:
        compute_shared_x_terms(scan)
    for lane_pass in range(LANE_PASSES):
        lane = lane_pass * REGISTER_LANES
        if has_shared_x:
            any_suspect = scan_lanes_with_shared_x(scan, lane)
        else:
            any_suspect = scan_lanes_with_separate_x(scan, lane)
        if any_suspect and not record_suspect_windows(scan, lane):
            return False
    for step in range(scan.length):
        any_undefined = False
        for lane in range(LANES):
            if count_window_rows(scan, step, lane) < scan.min_rows:
                get_results(scan, step)[lane], any_undefined = NAN, True
        if not any_undefined:  # Later windows have at least as many rows.
            break
    return True


cdef bint try_complete_rows(Scan* scan) noexcept nogil:
    """Call scan_complete_rows with linear backoff, as it always fails on rows with many NaNs."""
    if scan.n_skips:
        scan.n_skips -= 1
    elif scan_complete_rows(scan):
        scan.n_failures = 0
        return True
    else:
        scan.n_skips, scan.n_failures = scan.n_failures, scan.n_failures + 1
        scan.n_inaccurate = 0
    return False
