# These functions sum the rows of short cores about the provisional lines, in doubles.

from libc.math cimport NAN, fma
from libc.string cimport memset

from block.tile cimport COUNT, DX, DX_DX, DX_E, E, E_E, N_SUMS, ProvisionalLine, get_line
from core.double_double cimport select
from core.memory cimport ceil_divide
from core.state cimport LANES, is_usable
from input.layout cimport X, Y, ColumnValues, Layout
from slrfast._kernel.input cimport load_rows

cdef enum:
    CORE_SUBTOTAL_ROWS = 128


cdef inline void add_core_subtotal(
    const double* x, const double* y, Py_ssize_t n_rows, Py_ssize_t row_stride,
    const RegisterLines* lines, double* totals, bint has_shared_x, bint is_masked,
) noexcept nogil:
    """Add the sums of REGISTER_LANES lanes to totals[k * LANES + lane].

    `x` and `y` have shape (n_rows, row_stride). If `has_shared_x`, `x` instead holds dx, with shape
    (n_rows,), and the caller computes the sums that depend only on x.
    """
    cdef double counts[REGISTER_LANES]
    cdef Py_ssize_t row, lane
    cdef RegisterSums sums
    cdef bint usable
    cdef double dx, e
    clear_register_sums(&sums)
    for lane in range(REGISTER_LANES):
        counts[lane] = 0 if is_masked else n_rows
    for row in range(n_rows):
        for lane in range(REGISTER_LANES):  # vectorized
            dx = x[row] if has_shared_x else x[row * row_stride + lane] - lines.pivot[lane]
            e = fma(-lines.slope[lane], dx, y[row * row_stride + lane] - lines.fitted[lane])
            if is_masked:
                usable = is_usable(x[row * row_stride + lane], y[row * row_stride + lane], 1)
                dx, e = select(usable, dx, 0), select(usable, e, 0)
                counts[lane] += select(usable, 1, 0)
            add_deviations(&sums, lane, dx, e, has_shared_x)
    for lane in range(REGISTER_LANES):
        totals[COUNT * LANES + lane] += counts[lane]
        totals[DX * LANES + lane] += sums.dx[lane]
        totals[E * LANES + lane] += sums.e[lane]
        totals[DX_DX * LANES + lane] += sums.dx_dx[lane]
        totals[DX_E * LANES + lane] += sums.dx_e[lane]
        totals[E_E * LANES + lane] += sums.e_e[lane]


cdef void add_core_rows(
    const double* x, const double* y, Py_ssize_t n_rows, Py_ssize_t row_stride,
    const RegisterLines* lines, double* totals, bint has_shared_x, bint is_masked,
) noexcept nogil:
    """Call add_core_subtotal with constant flags."""
    cdef RegisterLines local_lines = lines[0]  # A local copy aliases no argument.
    if is_masked:
        add_core_subtotal(x, y, n_rows, row_stride, &local_lines, totals, False, True)
    elif has_shared_x:
        add_core_subtotal(x, y, n_rows, row_stride, &local_lines, totals, True, False)
    else:
        add_core_subtotal(x, y, n_rows, row_stride, &local_lines, totals, False, False)


cdef bint sum_adjacent_cores(
    const Layout* layout, Scan* scan, Py_ssize_t start, Py_ssize_t core_rows, bint is_masked
) noexcept nogil:
    """Add `core_rows` rows from `start` of adjacent series to scan.core_sums, one series per lane.

    Return False if a value has a lo component. The function may overwrite scan.loaded_rows.
    """
    cdef bint has_shared_x = has_shared_dx(scan) and not is_masked
    cdef double shared_dx[CORE_SUBTOTAL_ROWS]
    cdef double pivot = get_line(&scan.lines, 0).pivot.hi
    cdef Py_ssize_t row, lane, lane_pass, n_rows, stop = start + core_rows
    cdef const double* x = scan.loaded_rows.hi[X]
    cdef const double* y = scan.loaded_rows.hi[Y]
    cdef RegisterLines lines[LANE_PASSES]
    cdef ColumnValues values
    cdef RowRanges ranges
    cdef RegisterSums x_sums
    clear_register_sums(&x_sums)
    for lane_pass in range(LANE_PASSES):
        load_register_lines(scan, lane_pass * REGISTER_LANES, &lines[lane_pass])
    while start < stop:
        n_rows = min(stop - start, CORE_SUBTOTAL_ROWS)
        if has_shared_x:
            values = load_rows(layout, X, 0, NULL, start, n_rows, &scan.core_buffers[X])
            if values.lo != NULL:
                return False
            for row in range(n_rows):
                shared_dx[row] = values.hi[row] - pivot
            for row in range(n_rows, CORE_SUBTOTAL_ROWS):
                shared_dx[row] = 0
            for row in range(CORE_SUBTOTAL_ROWS // REGISTER_LANES):
                for lane in range(REGISTER_LANES):
                    add_deviations(&x_sums, lane, shared_dx[row * REGISTER_LANES + lane], 0, False)
            y = view_tiled_rows(layout, &scan.blocks, start)
        else:
            ranges.step, scan.loaded_index = 1, -1
            for lane in range(LANES):
                ranges.start[lane], ranges.count[lane] = start, n_rows
            load_ranges(layout, &scan.blocks, &ranges, False, 0, &scan.loaded_rows, ALL_ROLES)
            if scan.loaded_rows.has_lo:
                return False
        for lane_pass in range(LANE_PASSES):
            lane = lane_pass * REGISTER_LANES
            add_core_rows(
                &shared_dx[0] if has_shared_x else x + lane, y + lane, n_rows, LANES,
                &lines[lane_pass], scan.core_sums.values[0] + lane, has_shared_x, is_masked,
            )
        start += n_rows
    for row in range(REGISTER_LANES if has_shared_x else 0):
        for lane in range(LANES):
            scan.core_sums.values[DX][lane] += x_sums.dx[row]
            scan.core_sums.values[DX_DX][lane] += x_sums.dx_dx[row]
    return True


cdef bint sum_lane_core(
    const Layout* layout, Scan* scan, Py_ssize_t lane, Py_ssize_t start, Py_ssize_t core_rows,
    bint is_masked,
) noexcept nogil:
    """Add `core_rows` rows from `start` to one lane of scan.core_sums, as in sum_adjacent_cores."""
    cdef Py_ssize_t series = scan.blocks.series[lane], k, sublane, subtotal, row
    cdef Py_ssize_t n_rows = core_rows // REGISTER_LANES, tail_start = n_rows * REGISTER_LANES
    cdef ColumnValues x = load_rows(
        layout, X, series, NULL, start, core_rows, &scan.core_buffers[X]
    )
    cdef ColumnValues y = load_rows(
        layout, Y, series, NULL, start, core_rows, &scan.core_buffers[Y]
    )
    cdef ProvisionalLine line = get_line(&scan.lines, lane)
    cdef double totals[N_SUMS * LANES]
    cdef double tail_x[REGISTER_LANES]
    cdef double tail_y[REGISTER_LANES]
    cdef RegisterLines lines
    if x.lo != NULL or y.lo != NULL:
        return False
    memset(totals, 0, sizeof(totals))
    for sublane in range(REGISTER_LANES):
        lines.pivot[sublane], lines.fitted[sublane] = line.pivot.hi, line.fitted.hi
        lines.slope[sublane] = line.slope.hi
        tail_x[sublane] = x.hi[tail_start + sublane] if tail_start + sublane < core_rows else NAN
        tail_y[sublane] = y.hi[tail_start + sublane] if tail_start + sublane < core_rows else NAN
    for subtotal in range(ceil_divide(n_rows, CORE_SUBTOTAL_ROWS)):
        row = subtotal * CORE_SUBTOTAL_ROWS
        add_core_rows(
            x.hi + row * REGISTER_LANES, y.hi + row * REGISTER_LANES,
            min(n_rows - row, CORE_SUBTOTAL_ROWS), REGISTER_LANES, &lines, totals, False, is_masked,
        )
    add_core_rows(tail_x, tail_y, 1, REGISTER_LANES, &lines, totals, False, True)
    for k in range(N_SUMS):
        for sublane in range(REGISTER_LANES):
            scan.core_sums.values[k][lane] += totals[k * LANES + sublane]
    return True


cdef bint sum_core_rows(
    const Layout* layout, Scan* scan, const RowRanges* cores, bint is_masked
) noexcept nogil:
    """Fill scan.core_sums. Return False if a value has a lo component, or a sum is NaN."""
    cdef bint is_adjacent = scan.output.row_stride != 1 and has_adjacent_series(&scan.blocks)
    cdef Py_ssize_t lane
    memset(&scan.core_sums, 0, sizeof(RunningSums))
    if is_adjacent and not sum_adjacent_cores(
        layout, scan, cores.start[0], cores.count[0], is_masked
    ):
        return False
    for lane in range(LANES):
        if not is_adjacent and cores.count[lane] and not sum_lane_core(
            layout, scan, lane, cores.start[lane], cores.count[lane], is_masked
        ):
            return False
        if scan.core_sums.values[E_E][lane] != scan.core_sums.values[E_E][lane]:
            return False
        scan.core_sums.values[N_MISSING][lane] = (
            cores.count[lane] - scan.core_sums.values[COUNT][lane]
        )
    return True


cdef bint load_core_sums(const Layout* layout, Scan* scan, const RowRanges* cores) noexcept nogil:
    """Set scan.lines from a sample of the cores and prefixes, and scan.core_sums about them.

    Return False if the cores need double-double arithmetic. Each has at most MAX_SHORT_CORE rows.
    """
    cdef Py_ssize_t lane, n_rows, max_rows = 0
    cdef RowRanges sample
    for lane in range(LANES):
        sample.start[lane] = cores.start[lane]
        sample.count[lane] = cores.count[lane] + scan.blocks.length[lane]
        max_rows = max(max_rows, sample.count[lane])
    sample.step = ceil_divide(max_rows, MAX_SAMPLE_ROWS)
    for lane in range(LANES):
        sample.count[lane] = ceil_divide(sample.count[lane], sample.step)
    scan.loaded_rows.has_lo = False
    n_rows = load_ranges(
        layout, &scan.blocks, &sample, False, SAMPLE_START, &scan.loaded_rows, ALL_ROLES
    )
    if scan.loaded_rows.has_lo:
        return False
    estimate_sample_lines(scan, view_tile(&scan.loaded_rows, SAMPLE_START, n_rows, False), False)
    return sum_core_rows(layout, scan, cores, False) or sum_core_rows(layout, scan, cores, True)
