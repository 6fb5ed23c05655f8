# This file reduces groups by sorting. A counting sort copies each row directly to the position from
# which block reduction reads it.
#
# LANES consecutive groups share a tile, in which each has one lane, padded with NaN. A group that
# is too large for its tile follows the tile, in consecutive elements.

cimport cython
from libc.math cimport NAN, fabs, isfinite
from libc.stdint cimport uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from block.lines cimport MAX_CANCELLATION
from block.tile cimport SAMPLE_ROWS, Tile
from core.double_double cimport DoubleDouble, add_double, select, to_flag, two_sum
from core.memory cimport BLOCK, StateArray, ceil_divide, copy_lanes
from core.state cimport LANES, Lanes, State, get_lane, make_empty_state, set_lane
from input.layout cimport WEIGHT, X, Y, ColumnBuffer, ColumnValues, make_values
from slrfast._kernel.block cimport reduce_block, reduce_interleaved
from slrfast._kernel.core cimport load_lanes, merge_lanes, merge_states

cdef enum:
    # The error bound of a block allows 16 subtotals of 16 rows in a lane.
    MAX_TILE_ROWS = 256
    # To bound the padding, a tile has at most 2 · (mean group size) + MAX_EXTRA_TILE_ROWS rows.
    MAX_EXTRA_TILE_ROWS = 32


cdef struct Cursor:
    uint32_t position  # the index of the group's next row in each component's array
    uint32_t step  # LANES for a lane of a tile, else 1


cdef inline void scatter_values(
    const double* source, Py_ssize_t stride, const uint32_t* positions, Py_ssize_t row_count,
    double* target,
) noexcept nogil:
    """Copy source[i * stride] to target[positions[i]]."""
    cdef Py_ssize_t i
    for i in range(row_count):
        target[positions[i]] = source[i * stride]


cdef bint subtract_origin(
    ColumnValues x, Py_ssize_t row_count, double origin, ColumnBuffer* out
) noexcept nogil:
    """Fill out.hi with x - origin. Return whether `origin` is finite and each result is exact.

    x.hi - origin is exact if they are within a factor of 2 (Sterbenz). A NaN stays NaN. The range
    test precedes two_sum, which would turn an infinite x into a NaN.
    """
    cdef const double* lo = x.lo if x.lo != NULL else <double*>memset(out.lo, 0, 8 * row_count)
    cdef double hi_offset, max_offset = fabs(origin) / 2
    cdef uint64_t any_inexact = 0
    cdef DoubleDouble offset
    cdef Py_ssize_t i
    for i in range(row_count):  # vectorized
        hi_offset = x.hi[i] - origin
        offset = two_sum(hi_offset, lo[i])
        any_inexact |= to_flag((fabs(hi_offset) >= max_offset) | (fabs(offset.lo) > 0))
        out.hi[i] = offset.hi
    return isfinite(origin) and not any_inexact


ctypedef fused Code:
    uint16_t
    uint32_t


cdef inline uint32_t step_cursor(Cursor* cursor) noexcept nogil:
    """Advance `cursor` by one row, and return its previous position."""
    cdef uint32_t position = cursor.position
    cursor.position = position + cursor.step
    return position


cdef inline void advance_cursors(
    Cursor* cursors, const Code* codes, Py_ssize_t row_count, uint32_t* positions
) noexcept nogil:
    """Advance cursors[codes[i]], and write its previous position to positions[i].

    This loop is separate from the copy, because a store whose address depends on a load can stall
    later loads.
    """
    cdef Py_ssize_t unrolled_index, i
    cdef size_t code0, code1, code2, code3
    for unrolled_index in range(row_count >> 2):
        i = 4 * unrolled_index
        code0, code1, code2, code3 = codes[i], codes[i + 1], codes[i + 2], codes[i + 3]
        positions[i], positions[i + 1] = step_cursor(cursors + code0), step_cursor(cursors + code1)
        positions[i + 2], positions[i + 3] = (
            step_cursor(cursors + code2), step_cursor(cursors + code3)
        )
    for i in range(row_count & ~3, row_count):
        positions[i] = step_cursor(cursors + codes[i])


cdef inline void count_codes(const Code* codes, Py_ssize_t n_rows, uint32_t* sizes) noexcept nogil:
    """Add the number of rows of each code to `sizes`."""
    cdef Py_ssize_t i
    for i in range(n_rows):
        sizes[codes[i]] += 1


cdef uint32_t lay_out_tile(
    const uint32_t* sizes, uint32_t position, Cursor* starts, uint32_t* tile_rows
) noexcept nogil:
    """Fill `starts` for LANES groups of `sizes` rows, from `position`. Return the end position."""
    cdef uint32_t small_group_rows = 0, n_rows = 0, max_rows
    cdef Py_ssize_t lane
    for lane in range(LANES):
        small_group_rows += sizes[lane] if sizes[lane] <= MAX_TILE_ROWS else 0
    max_rows = min(<uint32_t>MAX_TILE_ROWS, MAX_EXTRA_TILE_ROWS + 2 * small_group_rows // LANES)
    for lane in range(LANES):
        n_rows = max(n_rows, sizes[lane] if sizes[lane] <= max_rows else 0)
    cdef uint32_t stop = position + LANES * n_rows
    for lane in range(LANES):
        if sizes[lane] <= max_rows:
            starts[lane] = Cursor(position + lane, LANES)
        else:
            starts[lane] = Cursor(stop, 1)
            stop += (sizes[lane] + 7) // 8 * 8  # This rounds up to whole cache lines.
    tile_rows[0] = n_rows
    return stop


@cython.final
cdef class GroupSorter:
    """One thread's sorter. Call allocate_groups, add all rows, then reduce_groups."""

    cdef ChunkedRows chunks
    cdef Buffer index_buffer, values_buffer
    cdef Py_ssize_t n_groups
    cdef Cursor* cursors  # This array is indexed by code.
    # `starts` and `sizes` are indexed by group, and padded to a multiple of LANES.
    cdef Cursor* starts
    cdef uint32_t* sizes
    # `tile_starts` and `tile_rows` are indexed by tile.
    cdef uint32_t* tile_starts
    cdef uint32_t* tile_rows
    # These arrays hold the sorted components, indexed by role. Each component has `capacity`
    # elements, and lo_values[role] is NULL until a row has a lo component.
    cdef double* hi_values[3]
    cdef double* lo_values[3]
    cdef Py_ssize_t capacity
    cdef double x_origin  # add_rows has subtracted this value from each x.

    def __init__(self, ChunkedRows chunks):
        self.chunks, self.index_buffer, self.values_buffer = chunks, Buffer(), Buffer()

    cdef int allocate_groups(
        self, const uint32_t* sizes, Py_ssize_t n_codes, bint skip_unused
    ) except -1 nogil:
        """Allocate sizes[code] rows for each code. If `skip_unused`, omit codes with no rows."""
        cdef Py_ssize_t code, tile, i, group = 0, n_tiles = n_codes // LANES + 1
        cdef int role
        cdef uint32_t position = 0
        cdef double* tile_values
        self.cursors = <Cursor*>self.index_buffer.reserve(
            n_tiles * (LANES * (2 * sizeof(Cursor) + 4) + 8)
        )
        self.starts = self.cursors + n_tiles * LANES
        self.sizes = <uint32_t*>(self.starts + n_tiles * LANES)
        self.tile_starts = self.sizes + n_tiles * LANES
        self.tile_rows = self.tile_starts + n_tiles
        for code in range(n_codes):
            self.sizes[group] = sizes[code]
            group += (sizes[code] != 0) | (not skip_unused)
        self.n_groups, self.x_origin = group, 0
        memset(self.sizes + group, 0, 4 * (n_tiles * LANES - group))
        for tile in range(n_tiles):
            self.tile_starts[tile] = position
            position = lay_out_tile(
                self.sizes + tile * LANES, position, self.starts + tile * LANES,
                self.tile_rows + tile,
            )
        group = 0
        for code in range(n_codes):
            self.cursors[code] = self.starts[group]
            group += (sizes[code] != 0) | (not skip_unused)
        # A row's components are 512 bytes apart modulo 4 KB, so they use different cache sets.
        self.capacity = ceil_divide(position, 512) * 512 + 64
        cdef double* values = <double*>self.values_buffer.reserve(
            8 * self.chunks.n_components * self.capacity
        )
        for role in range(self.chunks.n_columns):
            self.hi_values[role], self.lo_values[role] = values, NULL
            for tile in range(n_tiles):
                tile_values = values + self.tile_starts[tile]
                for i in range(LANES * <Py_ssize_t>self.tile_rows[tile]):
                    tile_values[i] = NAN
            values += self.capacity * (1 + self.chunks.has_lo[role])
        return 0

    cdef double* ensure_lo(self, int role) noexcept nogil:
        """Return lo_values[role], after filling it with zeros on the first call."""
        if self.lo_values[role] == NULL:
            self.lo_values[role] = self.hi_values[role] + self.capacity
            memset(self.lo_values[role], 0, 8 * self.capacity)
        return self.lo_values[role]

    cdef bint add_rows(
        self, Py_ssize_t start, const uint32_t* codes, Py_ssize_t n_rows, ColumnBuffer* buffers,
        bint allow_origin,
    ) noexcept nogil:
        """Add `n_rows` rows of `chunks` from `start`, and return True.

        With `allow_origin`, an x that has lo components, such as nanosecond times, is stored as one
        double relative to its first value. If that is not exact for every row, return False: the
        caller must then restart from allocate_groups.
        """
        cdef uint32_t positions[BLOCK]
        cdef ColumnValues columns[3]
        cdef Py_ssize_t block_rows, offset = 0
        while offset < n_rows:
            block_rows = self.chunks.load_block(start + offset, n_rows - offset, buffers, columns)
            if allow_origin and offset == 0 and columns[X].lo != NULL:
                self.x_origin = columns[X].hi[0]
            if self.x_origin != 0:
                if not subtract_origin(columns[X], block_rows, self.x_origin, buffers + X):
                    return False
                columns[X] = make_values(buffers[X].hi, NULL, False)
            advance_cursors(self.cursors, codes + offset, block_rows, positions)
            self.scatter_columns(columns, 1, positions, block_rows)
            offset += block_rows
        return True

    cdef void add_records(
        self, const double* records, const uint16_t* codes, Py_ssize_t n_rows
    ) noexcept nogil:
        """Add `records`, of shape (n_rows, chunks.n_components)."""
        cdef uint32_t positions[BLOCK]
        cdef ColumnValues columns[3]
        cdef Py_ssize_t block_rows, width = self.chunks.n_components
        cdef const double* values
        cdef int role
        while n_rows > 0:
            block_rows, values = min(n_rows, <Py_ssize_t>BLOCK), records
            for role in range(self.chunks.n_columns):
                columns[role] = make_values(values, values + 1, self.chunks.has_lo[role])
                values += 1 + self.chunks.has_lo[role]
            advance_cursors(self.cursors, codes, block_rows, positions)
            self.scatter_columns(columns, width, positions, block_rows)
            records, codes = records + block_rows * width, codes + block_rows
            n_rows -= block_rows

    cdef inline void scatter_columns(
        self, const ColumnValues* columns, Py_ssize_t stride, const uint32_t* positions,
        Py_ssize_t row_count,
    ) noexcept nogil:
        """Copy `row_count` rows of `columns`, whose values are `stride` apart, to `positions`."""
        cdef const double* xs = columns[X].hi
        cdef const double* ys = columns[Y].hi
        cdef double* sorted_xs = self.hi_values[X]
        cdef double* sorted_ys = self.hi_values[Y]
        cdef Py_ssize_t i
        cdef size_t position
        cdef int role
        for i in range(row_count):
            position = positions[i]
            sorted_xs[position], sorted_ys[position] = xs[i * stride], ys[i * stride]
        for role in range(self.chunks.n_columns):
            if role == WEIGHT:
                scatter_values(columns[role].hi, stride, positions, row_count, self.hi_values[role])
            elif columns[role].lo != NULL:
                scatter_values(columns[role].lo, stride, positions, row_count, self.ensure_lo(role))

    cdef void view_tile(self, Py_ssize_t position, Py_ssize_t seed, Tile* tile) noexcept nogil:
        """Point `tile` at the sorted values from `position`."""
        cdef const double* values
        cdef int role
        tile.position = self.chunks.first_row + seed + position
        tile.columns[WEIGHT], tile.strides[WEIGHT] = ColumnValues(NULL, NULL), 0
        for role in range(self.chunks.n_columns):
            values = self.hi_values[role] + position
            tile.columns[role] = make_values(
                values, values + self.capacity, self.lo_values[role] != NULL
            )
            tile.strides[role] = LANES

    cdef State reduce_large_group(self, Py_ssize_t group, Py_ssize_t seed) noexcept nogil:
        cdef Py_ssize_t offset = 0, row_count, size = self.sizes[group]
        cdef State total = make_empty_state(), block = total
        cdef Tile tile
        while offset < size:
            row_count = min(size - offset, <Py_ssize_t>(2 * BLOCK))
            self.view_tile(self.starts[group].position + offset, seed, &tile)
            block = reduce_block(&tile, row_count, &block if block.n > SAMPLE_ROWS else NULL)
            total = merge_states(total, block) if offset else block
            offset += row_count
        return total

    cdef void reduce_groups(
        self, Py_ssize_t seed, StateArray out, Py_ssize_t first, bint should_merge
    ) noexcept nogil:
        """Write the groups' states to `out` from `first`, or merge them in if `should_merge`.

        `seed` is a row index, which only seeds the jitter.
        """
        cdef Py_ssize_t tile_index, group, lane, k
        cdef double lane_sizes[LANES]
        cdef Lanes states, previous_states
        cdef State state
        cdef Tile tile
        for tile_index in range(ceil_divide(self.n_groups, LANES)):
            group = tile_index * LANES
            for lane in range(LANES):
                lane_sizes[lane] = (
                    self.sizes[group + lane] * (self.starts[group + lane].step == LANES)
                )
            self.view_tile(self.tile_starts[tile_index], seed, &tile)
            tile.n_rows = self.tile_rows[tile_index]
            if tile.n_rows:
                reduce_interleaved(&tile, lane_sizes, MAX_CANCELLATION, &states)
            else:
                memset(&states, 0, sizeof(Lanes))
            for lane in range(LANES):
                if self.starts[group + lane].step == 1:
                    set_lane(&states, lane, self.reduce_large_group(group + lane, seed))
            for lane in range(LANES if self.x_origin != 0 else 0):
                state = get_lane(&states, lane)
                state.mean_x = add_double(state.mean_x, select(state.n > 0, self.x_origin, 0))
                set_lane(&states, lane, state)
            if should_merge:
                load_lanes(out, first + group, &previous_states)
                merge_lanes(&previous_states, &states, &states)
            for k in range(out.n_fields):  # Later states of `out` may belong to another thread.
                copy_lanes(
                    out.data + k * out.count + first + group, states.field[k], self.n_groups - group
                )
