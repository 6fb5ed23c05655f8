# Each short rolling window is reduced directly from its rows. LANES consecutive windows form a tile
# with a row stride of 1, so the rows need no copy into lanes.

from libc.math cimport NAN
from libc.stdint cimport int64_t

from block.tile cimport Tile
from core.double_double cimport select
from core.memory cimport copy_lanes
from core.state cimport LANES, Lanes
from input.layout cimport WEIGHT, X, ColumnBuffer, ColumnValues, Layout, locate_rows, make_values
from slrfast._kernel.block cimport reduce_interleaved
from slrfast._kernel.core cimport DISCOUNTED_FIELDS, DiscountedLanes
from slrfast._kernel.input cimport copy_values

cdef enum:
    MAX_SHORT_WINDOW = 14
    SHORT_WINDOWS_PER_BLOCK = 1024


cdef struct MaskedTile:
    double x[MAX_SHORT_WINDOW * LANES]
    double x_lo[MAX_SHORT_WINDOW * LANES]
    double weight[MAX_SHORT_WINDOW * LANES]


cdef void mask_tile(Tile* tile, const double* sizes, MaskedTile* masked) noexcept nogil:
    """Mask the rows that precede each lane's window, whose row count is sizes[lane].

    Their x becomes NaN. Their weight becomes 1, so that a zero is not counted as a row of zero
    weight.
    """
    cdef Py_ssize_t row, lane, offset
    cdef ColumnValues x = tile.columns[X]
    cdef const double* weights = tile.columns[WEIGHT].hi
    for row in range(tile.n_rows):
        offset = row * LANES
        for lane in range(LANES):
            masked.x[offset + lane] = select(
                tile.n_rows - row <= sizes[lane], x.hi[row + lane], NAN
            )
        for lane in range(LANES if weights != NULL else 0):
            masked.weight[offset + lane] = select(
                tile.n_rows - row <= sizes[lane], weights[row + lane], 1
            )
        if x.lo != NULL:
            copy_lanes(masked.x_lo + offset, x.lo + row, LANES)
    tile.columns[X], tile.strides[X] = make_values(masked.x, masked.x_lo, x.lo != NULL), LANES
    if weights != NULL:
        tile.columns[WEIGHT], tile.strides[WEIGHT] = make_values(masked.weight, NULL, False), LANES


cdef void reduce_short_windows(
    const Layout* layout, Py_ssize_t series, Py_ssize_t first, Py_ssize_t n_windows,
    Py_ssize_t size, const int64_t* starts, const OutputSpec* output, ColumnBuffer* buffers,
) noexcept nogil:
    """Write the windows that end at `n_windows` rows from `first`. Each has at most `size` rows."""
    cdef bint has_lo[3]
    cdef MaskedTile masked
    cdef double sizes[LANES]
    cdef Py_ssize_t n_preceding = min(first, size - 1), padding = size - 1 - n_preceding
    cdef Py_ssize_t n_written = 0
    cdef Py_ssize_t offset, k, lane, last_row
    cdef bint all_full
    cdef double values[DISCOUNTED_FIELDS][LANES]
    cdef DiscountedLanes states
    cdef Tile tile
    cdef int role
    for role in range(layout.n_columns):
        for offset in range(padding):
            buffers[role].hi[offset], buffers[role].lo[offset] = NAN, 0
        has_lo[role] = copy_values(
            &layout.columns[role],
            locate_rows(layout, role, series, NULL, first - n_preceding, n_preceding + n_windows),
            buffers[role].hi + padding,
            buffers[role].lo + padding,
        )
        for offset in range(size - 1 + n_windows, size - 1 + n_windows + LANES):
            buffers[role].hi[offset], buffers[role].lo[offset] = NAN, 0
    tile.n_rows, tile.columns[WEIGHT], tile.strides[WEIGHT] = size, ColumnValues(NULL, NULL), 0
    while n_written < n_windows:
        for role in range(layout.n_columns):
            tile.columns[role] = make_values(
                buffers[role].hi + n_written, buffers[role].lo + n_written, has_lo[role]
            )
            tile.strides[role] = 1
        all_full, tile.position = True, first + n_written
        for lane in range(LANES):
            sizes[lane] = size
        for lane in range(LANES if starts != NULL or first + n_written < size else 0):
            last_row = first + min(n_written + lane, n_windows - 1)
            sizes[lane] = (
                min(size, last_row + 1) if starts == NULL else last_row + 1 - starts[last_row]
            )
            all_full &= sizes[lane] == size
        if not all_full:
            mask_tile(&tile, sizes, &masked)
        reduce_interleaved(&tile, sizes, MAX_WINDOW_CANCELLATION, <Lanes*>&states)
        write_outputs(output, &states, False, values[0], LANES)
        offset = series * layout.n_rows + first + n_written
        for k in range(output.n_arrays):
            if output.arrays[k] != NULL:
                copy_lanes(output.arrays[k] + offset, values[k], n_windows - n_written)
        n_written += LANES
