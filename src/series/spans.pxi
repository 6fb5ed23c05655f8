# This file reduces one series, or an array of series, to states.
#
# The rows are split into spans by their count alone. Any thread reduces a span, one block at a
# time, and the spans' states are merged in order, so results do not depend on the thread count.

from libc.math cimport NAN
from libc.stdlib cimport llabs
from libc.string cimport memset

from block.lines cimport MAX_CANCELLATION
from block.tile cimport SAMPLE_ROWS, TILE, Tile
from core.double_double cimport DoubleDouble, add_dd, make_dd, negate_dd
from core.memory cimport (
    BLOCK, StateArray, align_to_cache_line, ceil_divide, get_part, interleave_lanes, prefetch_bytes,
    set_state,
)
from core.merge cimport merge_inline
from core.state cimport (
    FIELDS, LANES, UNWEIGHTED_FIELDS, WEIGHTED_FIELDS, Lanes, State, is_empty, make_empty_state
)
from input.layout cimport (
    WEIGHT, X, Y, Column, ColumnValues, Layout, Location, StridedArray, is_unmasked_int64,
    is_zero_copy, locate_rows, make_values,
)
from slrfast._kernel.block cimport reduce_block, reduce_interleaved
from slrfast._kernel.core cimport (
    allocate_scratch, get_aligned_pointer, merge_lanes, store_lanes, view_states,
)
from slrfast._kernel.input cimport Rows, copy_values, load_from_origin, load_values
from slrfast._kernel.work_queue cimport WorkQueue

cdef enum:
    SPAN = 1 << 16
    INTERLEAVED_SPAN = 1 << 13
    MAX_SPANS = 1 << 12  # MAX_SPANS caps the span count; larger inputs get longer spans.
    SERIES_WORK = 100  # Finalizing one series costs as much as reducing this many rows.
    MAX_SHORT_SERIES = 256  # Series of up to this many rows are interleaved in any layout.
    # Longer blocks use the memory bandwidth better, but conversion buffers must fit the L1 cache.
    ZERO_COPY_BLOCK = 2 * BLOCK
    CONVERTED_BLOCK = BLOCK // 2

TILE_SERIES, SPAN_ROWS = LANES, SPAN


cdef struct BlockBuffer:
    double hi[CONVERTED_BLOCK]
    double lo[CONVERTED_BLOCK]


cdef inline State shift_state(State state, DoubleDouble dx, DoubleDouble dy) noexcept nogil:
    """Return the state as if every row had been shifted by (dx, dy)."""
    if state.n > 0 and (dx.hi != 0 or dy.hi != 0):
        state.mean_x, state.mean_y = add_dd(state.mean_x, dx), add_dd(state.mean_y, dy)
    return state


cdef State reduce_range(
    const Layout* layout, Py_ssize_t series, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Return the state of rows `start` to `stop` of one series."""
    cdef double memory[3 * 2 * CONVERTED_BLOCK + 8]
    cdef BlockBuffer* buffers = <BlockBuffer*>align_to_cache_line(memory)
    cdef State total = make_empty_state(), block = total, previous
    cdef bint all_zero_copy = True
    cdef bint use_origin[3]
    cdef DoubleDouble origins[3]
    cdef const Column* column
    cdef Py_ssize_t row_count
    cdef Tile tile
    cdef Location location
    cdef int role
    for role in range(layout.n_columns):
        column = &layout.columns[role]
        all_zero_copy &= is_zero_copy(column, locate_rows(layout, role, series, NULL, 0, 0))
        use_origin[role] = role != WEIGHT and is_unmasked_int64(column)
    tile.columns[WEIGHT] = ColumnValues(NULL, NULL)
    while start < stop:
        row_count = min(
            <Py_ssize_t>(ZERO_COPY_BLOCK if all_zero_copy else CONVERTED_BLOCK), stop - start
        )
        for role in range(layout.n_columns):
            column = &layout.columns[role]
            location = locate_rows(layout, role, series, NULL, start, row_count)
            origins[role] = make_dd(0, 0)
            if use_origin[role]:
                use_origin[role] = load_from_origin(
                    column, location, buffers[role].hi, &origins[role]
                )
            if use_origin[role]:
                tile.columns[role] = make_values(buffers[role].hi, NULL, False)
            else:
                tile.columns[role] = load_values(
                    column, location, buffers[role].hi, buffers[role].lo
                )
        tile.position = layout.first_row + start
        previous = shift_state(block, negate_dd(origins[X]), negate_dd(origins[Y]))
        block = reduce_block(&tile, row_count, &previous if previous.n > SAMPLE_ROWS else NULL)
        block = shift_state(block, origins[X], origins[Y])
        total = block if is_empty(total) else merge_inline(total, block, False)
        start += row_count
    return total


cdef void load_panel_by_row(
    const Layout* layout,
    int role,
    Py_ssize_t first,
    Py_ssize_t n_series,
    Py_ssize_t start,
    Py_ssize_t n_rows,
    Panel* panel,
) noexcept nogil:
    """Fill `panel` with `n_series` series from `first`, for series that are adjacent in memory."""
    cdef const Column* column = &layout.columns[role]
    cdef int last_axis = layout.n_axes - 1
    cdef Py_ssize_t row, offset, series_count, n_loaded = 0
    cdef Location location
    panel.has_lo = False
    while n_loaded < n_series:
        series_count = min(
            n_series - n_loaded,
            layout.shape[last_axis] - (first + n_loaded) % layout.shape[last_axis],
        )
        for row in range(n_rows):
            location = locate_rows(layout, role, first + n_loaded, NULL, start + row, series_count)
            location.stride, location.bit_stride = column.values.series_strides[last_axis], 0
            if column.mask.data != NULL:
                location.mask_stride = column.mask.series_strides[last_axis]
            offset = row * PANEL_STRIDE + n_loaded
            panel.has_lo |= copy_values(column, location, panel.hi + offset, panel.lo + offset)
        n_loaded += series_count
    for row in range(n_rows):
        for offset in range(n_series, ceil_divide(n_series, LANES) * LANES):
            panel.hi[row * PANEL_STRIDE + offset], panel.lo[row * PANEL_STRIDE + offset] = NAN, 0


cdef void load_tile_by_series(
    const Layout* layout,
    int role,
    Py_ssize_t first,
    Py_ssize_t n_series,
    Py_ssize_t start,
    Py_ssize_t n_rows,
    Panel* panel,
) noexcept nogil:
    """Fill one tile of `panel`, one series at a time. Unused lanes repeat the last series."""
    cdef double converted[2][LANES][TILE]
    cdef const double* sources[2][LANES]
    cdef ColumnValues values = ColumnValues(NULL, NULL)
    cdef Py_ssize_t lane
    cdef Location location
    panel.has_lo = False
    for lane in range(LANES):
        if lane < n_series:
            location = locate_rows(layout, role, first + lane, NULL, start, n_rows)
            values = load_values(
                &layout.columns[role], location, converted[0][lane], converted[1][lane]
            )
            panel.has_lo |= values.lo != NULL
        sources[0][lane], sources[1][lane] = values.hi, values.lo
    interleave_lanes(sources[0], n_rows, panel.hi)
    if panel.has_lo:
        for lane in range(LANES):
            if sources[1][lane] == NULL:
                sources[1][lane] = <double*>memset(converted[1][lane], 0, n_rows * 8)
        interleave_lanes(sources[1], n_rows, panel.lo)


cdef void prefetch_panel(
    const StridedArray* values, Py_ssize_t first, Py_ssize_t n_series, Py_ssize_t start,
    Py_ssize_t stop,
) noexcept nogil:
    """Prefetch rows `start` to `stop` of a panel in memory order, which differs from tile order."""
    cdef Py_ssize_t row
    cdef const char* row_start
    for row in range(start, stop):
        row_start = values.data + row * values.row_stride + 8 * first
        prefetch_bytes(row_start, 8 * n_series)
        prefetch_bytes(row_start + 8 * n_series - 1, 1)


cdef LoadStrategy choose_load_strategy(const Layout* layout, int role) noexcept nogil:
    cdef const Column* column = &layout.columns[role]
    cdef int axis, last_axis = layout.n_axes - 1
    cdef bint is_broadcast = True
    for axis in range(layout.n_axes):
        is_broadcast &= layout.shape[axis] == 1 or (
            column.values.series_strides[axis] == 0
            and (column.mask.data == NULL or column.mask.series_strides[axis] == 0)
        )
    if is_broadcast:
        return LOAD_BROADCAST
    if last_axis == 0 and column.is_native_float64 and column.values.series_strides[0] == 8:
        if (<size_t>column.values.data | column.values.row_stride) & 7 == 0:
            return LOAD_ZERO_COPY
    if layout.shape[last_axis] >= 8 and (
        llabs(column.values.series_strides[last_axis]) < llabs(column.values.row_stride)
    ):
        return LOAD_BY_ROW
    return LOAD_BY_SERIES


cdef void reduce_panel(
    const Layout* layout,
    Py_ssize_t first,
    Py_ssize_t start,
    Py_ssize_t stop,
    Panel* panels,
    StateArray out,
) noexcept nogil:
    """Reduce rows `start` to `stop` of up to PANEL series from `first`, LANES series at a time."""
    cdef Py_ssize_t n_series = min(<Py_ssize_t>PANEL, layout.n_series - first), row = start
    cdef Py_ssize_t lane, offset
    cdef Py_ssize_t n_tiles = ceil_divide(n_series, LANES), tile_index
    cdef Lanes totals[PANEL_TILES]
    cdef Lanes states
    cdef double row_counts[LANES]
    cdef LoadStrategy strategies[3]
    cdef Tile tile
    cdef Panel* panel
    cdef const StridedArray* values
    cdef int role
    tile.columns[WEIGHT], tile.strides[WEIGHT] = ColumnValues(NULL, NULL), 0
    while row < stop:
        tile.n_rows, tile.position = min(<Py_ssize_t>TILE, stop - row), layout.first_row + row
        for lane in range(LANES):
            row_counts[lane] = tile.n_rows
        for role in range(layout.n_columns):
            strategies[role] = choose_load_strategy(layout, role)
            if strategies[role] == LOAD_BY_ROW:
                load_panel_by_row(layout, role, first, n_series, row, tile.n_rows, &panels[role])
            elif strategies[role] == LOAD_ZERO_COPY:
                prefetch_panel(
                    &layout.columns[role].values, first, n_series, row, row + tile.n_rows
                )
            elif strategies[role] == LOAD_BROADCAST:
                load_tile_by_series(layout, role, first, 1, row, tile.n_rows, &panels[role])
        for tile_index in range(n_tiles):
            lane = tile_index * LANES
            for role in range(layout.n_columns):
                panel = &panels[role]
                if strategies[role] == LOAD_ZERO_COPY and n_series - lane >= LANES:
                    values = &layout.columns[role].values
                    offset = row * values.row_stride + 8 * (first + lane)
                    tile.columns[role] = ColumnValues(<const double*>(values.data + offset), NULL)
                    tile.strides[role] = values.row_stride // 8
                    continue
                if strategies[role] == LOAD_BY_SERIES or strategies[role] == LOAD_ZERO_COPY:
                    load_tile_by_series(
                        layout, role, first + lane, n_series - lane, row, tile.n_rows, panel
                    )
                offset = lane if strategies[role] == LOAD_BY_ROW else 0
                tile.columns[role] = make_values(panel.hi + offset, panel.lo + offset, panel.has_lo)
                tile.strides[role] = PANEL_STRIDE if strategies[role] == LOAD_BY_ROW else <int>LANES
            reduce_interleaved(
                &tile, row_counts, MAX_CANCELLATION,
                &totals[tile_index] if row == start else &states,
            )
            if row != start:
                merge_lanes(&totals[tile_index], &states, &totals[tile_index])
        row += tile.n_rows
    for tile_index in range(n_tiles):
        store_lanes(out, first + tile_index * LANES, &totals[tile_index])


cdef Plan make_plan(const Layout* layout) noexcept nogil:
    cdef const StridedArray* dominant = NULL  # This column has the fewest broadcast axes.
    cdef const StridedArray* values
    cdef int role, axis, n_varying_axes, max_varying_axes = 0
    cdef Plan plan = Plan(False, SPAN, FIELDS)
    if layout.n_series < 8:
        return plan
    for role in range(layout.n_columns):
        values = &layout.columns[role].values
        n_varying_axes = values.row_stride != 0
        for axis in range(layout.n_axes):
            n_varying_axes += values.series_strides[axis] != 0
        if n_varying_axes >= max_varying_axes:
            dominant, max_varying_axes = values, n_varying_axes
    if layout.n_rows <= MAX_SHORT_SERIES or (
        llabs(dominant.series_strides[layout.n_axes - 1]) < llabs(dominant.row_stride)
    ):
        plan.is_interleaved, plan.span = True, INTERLEAVED_SPAN
        # A single tile needs no merge, so the trailing state fields are zero and are not stored.
        if layout.n_rows <= TILE:
            plan.n_fields = WEIGHTED_FIELDS if layout.n_columns == 3 else UNWEIGHTED_FIELDS
    return plan


cdef struct Span:
    const Layout* layout
    Py_ssize_t start
    Py_ssize_t stop


cdef inline Py_ssize_t count_span_units(const Layout* layout, Plan plan) noexcept nogil:
    """Return the work units in one span: its panels if interleaved, and otherwise its series."""
    return ceil_divide(layout.n_series, PANEL if plan.is_interleaved else 1)


cdef allocate_panels(const Layout* layout, Plan plan):
    """Return the scratch array that one thread needs for reduce_unit."""
    return allocate_scratch(layout.n_columns * sizeof(Panel) if plan.is_interleaved else 0)


cdef void reduce_unit(
    Span span, Plan plan, Py_ssize_t unit, Panel* panels, StateArray out
) noexcept nogil:
    """Write the states of one work unit of `span` to `out`, of shape (n_fields, n_series)."""
    if plan.is_interleaved:
        reduce_panel(span.layout, unit * PANEL, span.start, span.stop, panels, out)
    else:
        set_state(out, unit, reduce_range(span.layout, unit, span.start, span.stop))


cdef class SeriesReduction:
    """The spans of `chunks`, a list of Rows with the same series, and their states."""

    cdef readonly object span_states  # The shape is (n_spans, n_fields, n_series).
    cdef readonly Py_ssize_t n_units
    cdef readonly Py_ssize_t work  # This is the total cost of the units, in rows.
    cdef Plan plan
    cdef const Layout* first_layout
    cdef Span* spans
    cdef tuple owners  # These objects own the memory that `spans` points to.

    def __init__(self, list chunks):
        cdef Rows rows = chunks[0]
        cdef Py_ssize_t index, n_rows = 0, n_spans = 0, n_series = rows.layout.n_series
        cdef Plan plan = make_plan(&rows.layout)
        self.first_layout = &rows.layout
        for rows in chunks:
            n_rows += rows.layout.n_rows
        plan.span *= 1 + n_rows // (plan.span * MAX_SPANS)
        scratch = allocate_scratch((n_rows // plan.span + len(chunks)) * sizeof(Span))
        self.spans, self.owners = <Span*>get_aligned_pointer(scratch), (scratch, *chunks)
        for rows in chunks:
            for index in range(ceil_divide(rows.layout.n_rows, plan.span)):
                self.spans[n_spans] = Span(
                    &rows.layout, index * plan.span,
                    min((index + 1) * plan.span, rows.layout.n_rows),
                )
                n_spans += 1
        if n_spans != 1 or len(chunks) != 1:
            plan.n_fields = FIELDS
        self.plan, self.span_states = plan, empty((n_spans, plan.n_fields, n_series))
        self.n_units = n_spans * count_span_units(self.first_layout, plan)
        self.work = (n_rows + n_spans * SERIES_WORK) * n_series

    def reduce_units(self, WorkQueue queue not None):
        """Fill `span_states` for the units that this thread takes from `queue`."""
        if not self.n_units:
            return
        scratch = allocate_panels(self.first_layout, self.plan)
        cdef Panel* panels = <Panel*>get_aligned_pointer(scratch)
        cdef StateArray all_states = view_states(self.span_states)
        cdef Py_ssize_t first = 0, stop = 0, unit, span
        cdef Py_ssize_t units_per_span = count_span_units(self.first_layout, self.plan)
        all_states.n_fields = self.plan.n_fields
        with nogil:
            while queue.take_range(&first, &stop):
                for unit in range(first, stop):
                    span = unit // units_per_span
                    reduce_unit(
                        self.spans[span], self.plan, unit % units_per_span, panels,
                        get_part(all_states, span, self.first_layout.n_series),
                    )
