# These functions load window blocks into lanes, and copy their results to the output.
#
# A window block is up to BLOCK_WINDOWS consecutive windows of one series. All series are split at
# the same edges, and block i of series j has the index i * n_series + j. LANES blocks are scanned
# at once: those of adjacent series if there are many, or else consecutive blocks of one series.

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from block.tile cimport Tile
from core.double_double cimport to_bits
from core.memory cimport copy_lanes, interleave_lanes
from core.state cimport LANES
from input.layout cimport (
    WEIGHT, Y, Column, ColumnValues, Layout, Location, can_have_lo, locate_rows, make_values
)
from slrfast._kernel.input cimport load_values

cdef enum:
    BLOCK_WINDOWS = 256
    # Output arrays in Scan.results are this far apart. A power of two would cause cache conflicts.
    RESULT_STRIDE = (BLOCK_WINDOWS + 1) * LANES
    ALL_ROLES = 7  # This mask has the bits 1 << X, 1 << Y and 1 << WEIGHT.
    MAX_SAMPLE_ROWS = 32  # A long window's line is estimated from this many rows per lane.
    SAMPLE_START = 2 * BLOCK_WINDOWS + 1  # A core's sample starts at this row of LoadedRows.

WINDOWS_PER_BLOCK = BLOCK_WINDOWS


cdef struct WindowBlocks:
    Py_ssize_t series[LANES]
    Py_ssize_t index[LANES]  # This is the block's index within its series.
    Py_ssize_t first[LANES]  # The block's first window ends at this row.
    Py_ssize_t length[LANES]  # This is the window count, which is 0 in an unused lane.
    Py_ssize_t max_length


cdef struct RowRanges:
    # Each lane loads count[lane] rows from start[lane].
    Py_ssize_t start[LANES]
    Py_ssize_t count[LANES]
    Py_ssize_t step  # Consecutive loaded rows are this far apart in the input.


cdef struct LoadedRows:
    # The rows are interleaved, and padded with NaN of weight 0. lo[WEIGHT] holds log(weight).
    double hi[3][(SAMPLE_START + MAX_SAMPLE_ROWS) * LANES]
    double lo[3][(SAMPLE_START + MAX_SAMPLE_ROWS) * LANES]
    double converted[2][LANES][BLOCK_WINDOWS + 8]
    bint has_lo  # This is true if any x or y has a nonzero lo component.


cdef void assign_blocks(
    const int64_t* edges, Py_ssize_t n_series, Py_ssize_t first, Py_ssize_t stop,
    WindowBlocks* blocks,
) noexcept nogil:
    cdef Py_ssize_t lane, index = first // n_series, series = first % n_series
    blocks.max_length = 0
    for lane in range(LANES):
        blocks.series[lane], blocks.index[lane], blocks.first[lane] = series, index, edges[index]
        blocks.length[lane] = edges[index + 1] - edges[index] if first + lane < stop else 0
        blocks.max_length = max(blocks.max_length, blocks.length[lane])
        if first + lane + 1 < stop:
            series += 1
            if series == n_series:
                series, index = 0, index + 1


cdef bint has_adjacent_series(const WindowBlocks* blocks) noexcept nogil:
    """Return whether the lanes hold the same windows of consecutive series."""
    return blocks.index[0] == blocks.index[LANES - 1] and blocks.length[LANES - 1] > 0


cdef void initialize_loaded_rows(
    LoadedRows* loaded, Py_ssize_t n_rows, double weight
) noexcept nogil:
    """Set the defaults for values that no column fills: lo to zero, and the weights to `weight`."""
    cdef Py_ssize_t offset
    cdef int role
    for role in range(3):
        memset(loaded.lo[role], 0, n_rows * LANES * 8)
    for offset in range(n_rows * LANES):
        loaded.hi[WEIGHT][offset] = weight


cdef inline const double* view_tiled_rows(
    const Layout* layout, const WindowBlocks* blocks, Py_ssize_t row
) noexcept nogil:
    """Return y of the blocks' series from `row` on, with shape (rows, LANES). See copy_to_tiles."""
    return <const double*>(
        layout.columns[Y].values.data + locate_rows(layout, Y, blocks.series[0], NULL, row, 0).start
    )


cdef inline Location locate_range(
    const Layout* layout, int role, const WindowBlocks* blocks, const RowRanges* ranges,
    Py_ssize_t lane,
) noexcept nogil:
    cdef Location location = locate_rows(
        layout, role, blocks.series[lane], NULL, ranges.start[lane], ranges.count[lane]
    )
    location.stride *= ranges.step
    location.mask_stride *= ranges.step
    location.bit_stride *= ranges.step
    return location


cdef bint load_adjacent_series(
    const Layout* layout, int role, const WindowBlocks* blocks, const RowRanges* ranges, double* out
) noexcept nogil:
    """Copy LANES values per row, for adjacent or broadcast series. Otherwise return False."""
    cdef const Column* column = &layout.columns[role]
    if not (column.is_native_float64 and layout.n_axes and has_adjacent_series(blocks)):
        return False
    cdef Py_ssize_t row, lane, series_stride = column.values.series_strides[layout.n_axes - 1]
    cdef Location location = locate_range(layout, role, blocks, ranges, 0)
    cdef const char* source = column.values.data + location.start
    cdef double value
    for row in range(ranges.count[0] if series_stride == 8 else 0):
        memcpy(out + row * LANES, source + row * location.stride, LANES * 8)
    for row in range(ranges.count[0] if series_stride == 0 else 0):
        memcpy(&value, source + row * location.stride, 8)
        for lane in range(LANES):
            out[row * LANES + lane] = value
    return series_stride == 8 or series_stride == 0


cdef const double* pad_values(
    const double* values, Py_ssize_t value_count, Py_ssize_t n_before, Py_ssize_t n_rows,
    double padding, double* out,
) noexcept nogil:
    """Return `n_rows` values: `n_before` of padding, `value_count` of `values`, and padding.

    `values` may already point to out + n_before.
    """
    cdef Py_ssize_t row
    if value_count == n_rows:
        return values
    if value_count and values != out + n_before:
        memcpy(out + n_before, values, value_count * 8)
    for row in range(n_before):
        out[row] = padding
    for row in range(n_before + value_count, n_rows):
        out[row] = padding
    return out


cdef Py_ssize_t load_ranges(
    const Layout* layout, const WindowBlocks* blocks, const RowRanges* ranges, bint align_ends,
    Py_ssize_t first_row, LoadedRows* loaded, int roles,
) noexcept nogil:
    """Load `ranges` into `loaded` from `first_row` on. Return the largest row count of any lane.

    Shorter lanes are padded at the start if `align_ends`, and otherwise at the end. `roles` has the
    bit 1 << role of each column to load.
    """
    cdef const double* sources[2][LANES]
    cdef Py_ssize_t lane, lane_rows, n_before, n_rows = 0
    cdef const Column* column
    cdef double* hi
    cdef double* lo
    cdef ColumnValues values
    cdef Location location
    cdef bint has_lo
    cdef int role
    for lane in range(LANES):
        n_rows = max(n_rows, ranges.count[lane])
    for role in range(layout.n_columns if n_rows else 0):
        column, has_lo = &layout.columns[role], False
        if not roles & (1 << role) or load_adjacent_series(
            layout, role, blocks, ranges, loaded.hi[role] + first_row * LANES
        ):
            continue
        for lane in range(LANES):
            lane_rows, values = ranges.count[lane], ColumnValues(NULL, NULL)
            n_before = n_rows - lane_rows if align_ends else 0
            hi, lo = loaded.converted[0][lane], loaded.converted[1][lane]
            if lane_rows:
                location = locate_range(layout, role, blocks, ranges, lane)
                values = load_values(column, location, hi + n_before, lo + n_before)
            sources[0][lane] = pad_values(
                values.hi, lane_rows, n_before, n_rows, 0 if role == WEIGHT else NAN, hi
            )
            if can_have_lo(column):
                has_lo |= values.lo != NULL
                lane_rows = 0 if values.lo == NULL else lane_rows
                sources[1][lane] = pad_values(values.lo, lane_rows, n_before, n_rows, 0, lo)
        interleave_lanes(sources[0], n_rows, loaded.hi[role] + first_row * LANES)
        if has_lo and role != WEIGHT:
            interleave_lanes(sources[1], n_rows, loaded.lo[role] + first_row * LANES)
            loaded.has_lo = True
        elif can_have_lo(column):
            memset(loaded.lo[role] + first_row * LANES, 0, n_rows * LANES * 8)
    return n_rows


cdef Tile view_tile(
    const LoadedRows* loaded, Py_ssize_t first_row, Py_ssize_t n_rows, bint is_weighted
) noexcept nogil:
    cdef Tile tile
    cdef int role
    for role in range(3):
        tile.columns[role] = make_values(
            loaded.hi[role] + first_row * LANES, loaded.lo[role] + first_row * LANES, loaded.has_lo
        )
        tile.strides[role] = LANES
    tile.columns[WEIGHT] = make_values(
        tile.columns[WEIGHT].hi if is_weighted else NULL, NULL, False
    )
    tile.n_rows, tile.position = n_rows, 0
    return tile


cdef bint is_all_zero(const double* results, Py_ssize_t n_windows) noexcept nogil:
    cdef Py_ssize_t window, lane
    cdef uint64_t bits = 0
    for window in range(n_windows):
        for lane in range(LANES):
            bits |= to_bits(results[window * LANES + lane])
        if bits:
            return False
    return True


cdef inline void copy_from_lane(
    const double* source, Py_ssize_t row_count, double* target, Py_ssize_t stride
) noexcept nogil:
    """Set target[row * stride] to source[row * LANES] for `row_count` rows."""
    cdef double a, b, c, d
    cdef Py_ssize_t row, _quad
    for _quad in range(row_count // 4):  # Four values fill one vector store.
        a, b, c, d = source[0], source[LANES], source[2 * LANES], source[3 * LANES]
        target[0], target[stride], target[2 * stride], target[3 * stride] = a, b, c, d
        source, target = source + 4 * LANES, target + 4 * stride
    for row in range(row_count % 4):
        target[row * stride] = source[row * LANES]


cdef void write_results(
    const WindowBlocks* blocks, const double* results, const OutputSpec* output
) noexcept nogil:
    """Copy the blocks' results, with shape (windows, LANES) for each array, to output.arrays."""
    cdef Py_ssize_t lane, k, step, series_count, row_stride = output.row_stride
    cdef const double* source
    cdef double* target
    for k in range(output.n_arrays):
        source = results + k * RESULT_STRIDE
        if (
            output.arrays[k] == NULL
            or (output.holds_states and is_all_zero(source, blocks.max_length))
        ):
            continue
        for lane in range(LANES):
            target = output.arrays[k] + (
                blocks.series[lane] * output.series_stride + blocks.first[lane] * row_stride
            )
            if output.series_stride == 1 and row_stride > 1 and has_adjacent_series(blocks):
                # A tile's padding lanes have no output.
                series_count = row_stride - blocks.series[0]
                for step in range(blocks.max_length):
                    copy_lanes(target + step * row_stride, source + step * LANES, series_count)
                break
            if row_stride == 1:
                copy_from_lane(source + lane, blocks.length[lane], target, 1)
            else:
                copy_from_lane(source + lane, blocks.length[lane], target, row_stride)
