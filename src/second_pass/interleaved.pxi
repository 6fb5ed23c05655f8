# This second pass puts each series of an array in a separate lane. It computes the sums that must
# process the rows of a series sequentially.

from libc.math cimport fabs, sqrt
from libc.string cimport memcpy, memset

from block.tile cimport TILE
from core.double_double cimport DoubleDouble, make_dd, multiply_dd, select, subtract_dd
from core.memory cimport ceil_divide
from core.state cimport LANES, Lanes, State, get_lane, is_usable, set_lane
from input.layout cimport WEIGHT, X, Y, Layout, StridedArray
from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer
from slrfast._kernel.series cimport (
    LOAD_BROADCAST, LOAD_BY_SERIES, LOAD_ZERO_COPY, PANEL, PANEL_STRIDE, PANEL_TILES, LoadStrategy,
    Panel, choose_load_strategy, load_panel_by_row, load_tile_by_series, make_plan, prefetch_panel,
)

cdef enum:
    SCALED_ROWS = SCALED_BLOCK // LANES  # One ScaledRows holds this many rows of LANES series.

# An AddByLane adds rows, indexed [row * LANES + lane], to sums, indexed [sum * LANES + lane].
ctypedef void (*AddByLane)(const ScaledRows* rows, double* sums) noexcept nogil


cdef struct LaneScales:
    Lanes lines
    double v_factor[LANES]
    double u_factor[LANES]
    double r_factor[LANES]


cdef struct PanelColumn:
    const double* hi
    const double* lo
    Py_ssize_t stride
    Py_ssize_t lo_stride


cdef inline DoubleDouble get_panel_value(
    PanelColumn column, Py_ssize_t row, Py_ssize_t lane, bint has_lo
) noexcept nogil:
    return make_dd(
        column.hi[row * column.stride + lane],
        column.lo[row * column.lo_stride + lane] if has_lo else -0.0,
    )


cdef inline void scale_lanes_inline(
    const PanelColumn* columns, Py_ssize_t start, const LaneScales* shared_scales, ScaledRows* out,
    bint is_weighted, bint has_lo,
) noexcept nogil:
    cdef LaneScales scales = shared_scales[0]
    cdef PanelColumn xs = columns[X], ys = columns[Y], ws = columns[WEIGHT]
    cdef Py_ssize_t row, lane, i
    cdef double weight = 1, sqrt_weight = 1, residual
    cdef DoubleDouble x, y, dx
    cdef State line
    cdef bint is_used
    for row in range(out.count // LANES):
        for lane in range(LANES):  # vectorized
            x = get_panel_value(xs, start + row, lane, has_lo)
            y = get_panel_value(ys, start + row, lane, has_lo)
            if is_weighted:
                weight = get_panel_value(ws, start + row, lane, False).hi
                sqrt_weight = sqrt(weight)
            is_used, line = is_usable(x.hi, y.hi, fabs(weight)), get_lane(&scales.lines, lane)
            dx = subtract_dd(x, line.mean_x)
            residual, i = compute_residual(line, y, multiply_dd(line.slope, dx)), row * LANES + lane
            out.used[i] = select(is_used, 1, 0)
            out.v[i] = select(is_used, sqrt_weight * scales.v_factor[lane], 0)
            out.u[i] = select(is_used, sqrt_weight * dx.hi * scales.u_factor[lane], 0)
            out.r[i] = select(is_used, sqrt_weight * residual * scales.r_factor[lane], 0)


cdef void add_tile(
    const PanelColumn* columns, Py_ssize_t n_rows, bint is_weighted, bint has_intercept,
    const LaneScales* scales, ScaledRows* rows, AddByLane add_rows, double* sums,
) noexcept nogil:
    cdef double identity_sums[IDENTITY_SUMS * LANES]
    cdef bint has_lo = columns[X].lo_stride or columns[Y].lo_stride
    cdef Py_ssize_t start = 0
    while start < n_rows:
        rows.count = min(<Py_ssize_t>SCALED_ROWS, n_rows - start) * LANES
        if is_weighted:
            scale_lanes_inline(columns, start, scales, rows, True, True)
        elif has_lo:
            scale_lanes_inline(columns, start, scales, rows, False, True)
        else:
            scale_lanes_inline(columns, start, scales, rows, False, False)
        memcpy(identity_sums, sums, sizeof(identity_sums))
        add_lane_identity_sums(rows, identity_sums)
        if not has_intercept:
            memset(rows.v, 0, sizeof(rows.v))
        add_rows(rows, sums)
        memcpy(sums, identity_sums, sizeof(identity_sums))
        start += SCALED_ROWS


cdef void add_panel(
    const Layout* layout, Py_ssize_t first, Py_ssize_t n_series, bint has_intercept, Panel* panels,
    const LaneScales* scales, ScaledRows* rows, AddByLane add_rows, double* sums, Py_ssize_t n_sums,
) noexcept nogil:
    cdef double zero_lo[LANES]
    cdef PanelColumn columns[3]
    cdef Py_ssize_t start = 0, count, tile, offset
    cdef Panel* panel
    cdef const StridedArray* values
    cdef LoadStrategy strategy
    cdef int role
    memset(zero_lo, 0, sizeof(zero_lo))
    memset(columns, 0, sizeof(columns))
    while start < layout.n_rows:
        count = min(<Py_ssize_t>TILE, layout.n_rows - start)
        for tile in range(ceil_divide(n_series, LANES)):
            for role in range(layout.n_columns):
                strategy, panel = choose_load_strategy(layout, role), &panels[role]
                offset = tile * LANES
                if strategy == LOAD_ZERO_COPY and n_series % LANES == 0:
                    values = &layout.columns[role].values
                    columns[role] = PanelColumn(
                        <const double*>(values.data + start * values.row_stride) + first + offset,
                        &zero_lo[0], values.row_stride // 8, 0,
                    )
                    if tile == 0:
                        prefetch_panel(values, first, n_series, start, start + count)
                    continue
                if strategy == LOAD_BY_SERIES:
                    load_tile_by_series(
                        layout, role, first + offset, n_series - offset, start, count, panel
                    )
                elif tile == 0 and strategy == LOAD_BROADCAST:
                    load_tile_by_series(layout, role, first, 1, start, count, panel)
                elif tile == 0:
                    load_panel_by_row(layout, role, first, n_series, start, count, panel)
                if strategy == LOAD_BY_SERIES or strategy == LOAD_BROADCAST:
                    columns[role] = PanelColumn(&panel.hi[0], &panel.lo[0], LANES, LANES)
                else:
                    columns[role] = PanelColumn(
                        &panel.hi[offset], &panel.lo[offset], PANEL_STRIDE, PANEL_STRIDE
                    )
                if not panel.has_lo:
                    columns[role].lo, columns[role].lo_stride = zero_lo, 0
            add_tile(
                columns, count, layout.n_columns == 3, has_intercept, &scales[tile], rows, add_rows,
                sums + tile * LANES * n_sums,
            )
        start += count


cdef bint is_interleaved(const RowsByFit* by_fit) noexcept nogil:
    return by_fit.order == NULL and make_plan(by_fit.layout).is_interleaved


cdef int add_interleaved_rows(SecondPass task, double[:, ::1] sums, AddByLane add_rows) except -1:
    """Add the task's rows to the identity sums, and to the other sums by `add_rows`.

    Both ends of the task are rounded up to a whole tile, so that no two tasks share a tile.
    """
    cdef const Layout* layout = task.by_fit.layout
    cdef Py_ssize_t first = ceil_divide(task.by_fit.first, LANES) * LANES
    cdef Py_ssize_t stop = min(ceil_divide(task.by_fit.stop, LANES) * LANES, layout.n_series)
    cdef Py_ssize_t n_sums = sums.shape[1], n_series, offset, fit, lane, k
    owners = (
        allocate_scratch(layout.n_columns * sizeof(Panel)),
        allocate_scratch(PANEL_TILES * sizeof(LaneScales)),
        allocate_scratch(PANEL * n_sums * 8),
        allocate_scratch(sizeof(ScaledRows)),
    )
    cdef Panel* panels = <Panel*>get_aligned_pointer(owners[0])
    cdef LaneScales* scales = <LaneScales*>get_aligned_pointer(owners[1])
    cdef double* lane_sums = <double*>get_aligned_pointer(owners[2])
    cdef ScaledRows* rows = <ScaledRows*>get_aligned_pointer(owners[3])
    cdef LaneScales* tile_scales
    cdef FitScale scale
    with nogil:
        while first < stop:
            n_series = min(<Py_ssize_t>PANEL, stop - first)
            for offset in range(ceil_divide(n_series, LANES) * LANES):
                fit, lane = first + min(offset, n_series - 1), offset % LANES
                tile_scales = &scales[offset // LANES]
                scale = compute_fit_scale(&task.fits, fit)
                set_lane(&tile_scales.lines, lane, scale.line)
                tile_scales.v_factor[lane] = scale.v_factor
                tile_scales.u_factor[lane] = scale.u_factor
                tile_scales.r_factor[lane] = scale.r_factor
                for k in range(n_sums):
                    lane_sums[(offset - lane) * n_sums + k * LANES + lane] = sums[fit, k]
            add_panel(
                layout, first, n_series, task.fits.has_intercept, panels, scales, rows, add_rows,
                lane_sums, n_sums,
            )
            for offset in range(n_series):
                lane = offset % LANES
                for k in range(n_sums):
                    sums[first + offset, k] = lane_sums[(offset - lane) * n_sums + k * LANES + lane]
            first += n_series
    return 0
