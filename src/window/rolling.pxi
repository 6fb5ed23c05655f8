# This file splits rolling and expanding windows into blocks, and reduces each segment's core.
#
# A long core is merged from a segment tree of states, at a cost logarithmic in its length.

cimport cython
from libc.math cimport NAN, log
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from block.lines cimport MAX_CANCELLATION
from block.tile cimport Tile
from core.memory cimport ceil_divide
from core.state cimport LANES, Lanes, State, set_lane
from input.layout cimport WEIGHT, Y, ColumnBuffer, Layout
from slrfast._kernel.block cimport reduce_interleaved
from slrfast._kernel.core cimport (
    DISCOUNTED_FIELDS, DiscountedLanes, allocate_scratch, get_aligned_pointer, merge_lanes,
    merge_states,
)
from slrfast._kernel.input cimport Rows
from slrfast._kernel.series cimport reduce_range

cdef enum:
    LEAF_ROWS = 256  # Each leaf of the tree is the state of this many rows.
    MAX_SHORT_CORE = 6 * LEAF_ROWS  # Up to this length, reducing the rows is faster than the tree.

INTERLEAVED_WINDOW_SIZES = range(MAX_SHORT_WINDOW + 1, MAX_SHORT_CORE + 1)


cdef struct BlockRanges:
    # These ranges locate the rows of LANES window blocks.
    RowRanges suffixes
    RowRanges cores
    RowRanges prefixes
    Py_ssize_t n_suffix_rows  # This is the maximum of suffixes.count.
    Py_ssize_t max_core_rows


cdef make_even_edges(Py_ssize_t n_rows, Py_ssize_t length):
    cdef int64_t[::1] edges = empty(ceil_divide(n_rows, length) + 1, "i8")
    cdef Py_ssize_t index
    for index in range(edges.shape[0]):
        edges[index] = min(index * length, n_rows)
    return edges


cdef find_segment_edges(const int64_t[::1] starts):
    """Split the windows that start at `starts` into segments, and return their row bounds.

    The windows of a segment share at least one row. Their count and their suffix lengths are at
    most BLOCK_WINDOWS.
    """
    cdef Py_ssize_t row, first = 0, edge_count = 1, n_rows = starts.shape[0]
    result = empty(n_rows + 1, "i8")
    cdef int64_t[::1] edges = result
    edges[0] = 0
    with nogil:
        for row in range(1, n_rows):
            if (
                row - first == BLOCK_WINDOWS
                or starts[row] > min(first, starts[first] + BLOCK_WINDOWS)
            ):
                edges[edge_count] = first = row
                edge_count += 1
    edges[edge_count] = n_rows
    return result[: edge_count + 1].copy()


cdef void locate_results(Scan* scan) noexcept nogil:
    """Point scan.results directly at the output array if its layout allows, avoiding a copy."""
    cdef const OutputSpec* output = scan.output
    cdef Py_ssize_t series = scan.blocks.series[0]
    scan.results, scan.window_stride = scan.result_buffer, LANES
    if (
        is_slope_only(scan)
        and has_adjacent_series(&scan.blocks)
        and series + LANES <= output.row_stride
    ):
        scan.results = output.arrays[0] + scan.blocks.first[0] * output.row_stride + series
        scan.window_stride = output.row_stride


cdef void fill_undefined_slopes(const Scan* scan) noexcept nogil:
    cdef Py_ssize_t step, lane
    cdef double* slopes
    for step in range(scan.length):
        slopes = get_results(scan, step)
        for lane in range(LANES):
            slopes[lane] = NAN


@cython.final
cdef class RollingWindows:
    """Rolling or expanding windows over the rows of each series.

    The window that ends at row p starts at starts[p] or, if `starts` is None, has `size` rows.
    """

    cdef Rows rows
    cdef const int64_t[::1] starts_owner
    cdef const int64_t* starts
    cdef const int64_t[::1] edges
    cdef Py_ssize_t size
    cdef Py_ssize_t min_rows
    cdef Py_ssize_t leaves_per_series
    cdef readonly Py_ssize_t n_leaves
    cdef readonly Py_ssize_t n_blocks
    cdef object tree_owner
    cdef State* tree

    def __init__(self, Rows rows, Py_ssize_t size, starts, Py_ssize_t min_rows):
        """`size` is the row count of the longest window. `rows` must have at least one row.

        If `rows` has two series axes, y is in the tiles of copy_to_tiles and the other columns are
        broadcast. A window with fewer than `min_rows` rows has a state but no statistics.
        """
        cdef Py_ssize_t n_rows = rows.layout.n_rows
        # A block holds whole segments. Its length is reduced if some lanes would otherwise be idle.
        cdef Py_ssize_t segments_per_lane = ceil_divide(n_rows * rows.layout.n_series, LANES * size)
        cdef Py_ssize_t length = (
            min(BLOCK_WINDOWS // size, segments_per_lane) * size or BLOCK_WINDOWS
        )
        self.rows, self.size, self.starts_owner, self.min_rows = rows, size, starts, min_rows
        self.starts = NULL if starts is None else &self.starts_owner[0]
        if size <= MAX_SHORT_WINDOW:
            length = SHORT_WINDOWS_PER_BLOCK
        if starts is None or size <= MAX_SHORT_WINDOW:
            self.edges = make_even_edges(n_rows, length)
        else:
            self.edges = find_segment_edges(starts)
        self.n_blocks = (self.edges.shape[0] - 1) * rows.layout.n_series
        self.leaves_per_series = n_rows // LEAF_ROWS if size > MAX_SHORT_CORE else 0
        self.n_leaves = self.leaves_per_series * rows.layout.n_series
        if self.n_leaves:
            self.tree_owner = allocate_scratch(2 * self.n_leaves * sizeof(State))
            self.tree = <State*>get_aligned_pointer(self.tree_owner)

    def fill_leaves(self, Py_ssize_t first, Py_ssize_t stop):
        cdef Py_ssize_t leaf, start
        with nogil:
            for leaf in range(first, stop):
                start = leaf % self.leaves_per_series * LEAF_ROWS
                self.tree[self.n_leaves + leaf] = self.reduce_rows(
                    leaf // self.leaves_per_series, start, start + LEAF_ROWS
                )

    def build_tree(self):
        cdef Py_ssize_t node
        with nogil:
            for node in range(self.n_leaves - 1, 0, -1):
                self.tree[node] = merge_states(self.tree[2 * node], self.tree[2 * node + 1])

    def scan_blocks(self, WindowOutput target, Py_ssize_t first, Py_ssize_t stop):
        """Write the windows of blocks `first` to `stop` to `target`."""
        cdef bint has_short_windows = self.size <= MAX_SHORT_WINDOW
        scratch = allocate_scratch(3 * sizeof(ColumnBuffer) if has_short_windows else sizeof(Scan))
        cdef void* workspace = get_aligned_pointer(scratch)
        with nogil:
            if has_short_windows:
                self.scan_short_windows(&target.output, first, stop, <ColumnBuffer*>workspace)
            else:
                self.scan_long_windows(&target.output, first, stop, <Scan*>workspace)

    cdef void scan_short_windows(
        self, const OutputSpec* output, Py_ssize_t first, Py_ssize_t stop, ColumnBuffer* buffers
    ) noexcept nogil:
        cdef const Layout* layout = &self.rows.layout
        cdef Py_ssize_t block, index, blocks_per_series = self.edges.shape[0] - 1
        for block in range(first, stop):
            index = block % blocks_per_series
            reduce_short_windows(
                layout, block // blocks_per_series, self.edges[index],
                self.edges[index + 1] - self.edges[index], self.size, self.starts, output, buffers,
            )

    cdef void scan_long_windows(
        self, const OutputSpec* output, Py_ssize_t first, Py_ssize_t stop, Scan* scan
    ) noexcept nogil:
        cdef const Layout* layout = &self.rows.layout
        # Only a block of fixed-size windows shorter than BLOCK_WINDOWS has more than one segment.
        cdef Py_ssize_t segment_length = (
            min(self.size, BLOCK_WINDOWS) if self.starts == NULL else BLOCK_WINDOWS
        )
        cdef Py_ssize_t window
        cdef BlockRanges ranges
        scan.output, scan.is_weighted, scan.is_discounted = output, layout.n_columns == 3, False
        scan.has_uniform_suffixes, scan.first_suffix = self.starts == NULL, segment_length - 1
        scan.has_shared_x = layout.n_axes == 2 and self.size <= MAX_SHORT_CORE
        scan.n_failures, scan.n_skips, scan.min_rows = 0, 0, self.min_rows
        scan.loaded_index = -1
        for window in range(BLOCK_WINDOWS):
            scan.x_terms.block_index[window] = -1
        initialize_loaded_rows(
            &scan.loaded_rows, min(layout.n_rows, BLOCK_WINDOWS) + min(self.size, BLOCK_WINDOWS), 1
        )
        while first < stop:
            assign_blocks(&self.edges[0], layout.n_series, first, stop, &scan.blocks)
            scan.first_window, scan.length = 0, scan.blocks.max_length
            locate_results(scan)
            if is_slope_only(scan) and not has_defined_windows(scan):
                fill_undefined_slopes(scan)
                scan.first_window = scan.length
            else:
                self.find_ranges(scan, &ranges)
                self.load_blocks(scan, &ranges, True)
            while scan.first_window < scan.blocks.max_length:
                scan.prefix_start = ranges.n_suffix_rows + scan.first_window
                scan.length = scan.blocks.max_length - scan.first_window
                scan.length = min(scan.length, segment_length)
                scan.suffix_rows = (
                    min(scan.prefix_start, segment_length - 1)
                    if scan.has_uniform_suffixes
                    else ranges.n_suffix_rows
                )
                self.scan_segment(scan, &ranges)
                self.recompute_inaccurate_windows(scan)
                scan.first_window += segment_length
            if scan.results == scan.result_buffer:
                write_results(&scan.blocks, scan.results, output)
            first += LANES

    cdef void scan_segment(self, Scan* scan, BlockRanges* ranges) noexcept nogil:
        """Fill scan.results by the fastest method for which few windows must be recomputed."""
        cdef Py_ssize_t max_inaccurate = scan.length // 2 + 4
        if can_use_doubles(scan):
            prepare_sums(scan, False)
            if is_slope_only(scan) and scan.has_uniform_suffixes and try_complete_rows(scan):
                if scan.n_inaccurate <= max_inaccurate // 2:
                    return
            else:
                self.load_y(scan, ranges)
                if scan_by_sums(scan, max_inaccurate // 2):
                    return
        if scan.has_core_sums:
            self.load_blocks(scan, ranges, False)
        self.load_y(scan, ranges)
        scan_in_double_doubles(scan, max_inaccurate)

    cdef State reduce_rows(
        self, Py_ssize_t series, Py_ssize_t start, Py_ssize_t stop
    ) noexcept nogil:
        return reduce_range(&self.rows.layout, series, start, stop)

    cdef Py_ssize_t get_window_start(self, Py_ssize_t last) noexcept nogil:
        return max(0, last + 1 - self.size) if self.starts == NULL else self.starts[last]

    cdef State compute_range_state(
        self, Py_ssize_t series, Py_ssize_t start, Py_ssize_t stop
    ) noexcept nogil:
        """Return the state of rows `start` to `stop`, with whole leaves from the tree."""
        if stop - start <= MAX_SHORT_CORE:
            return self.reduce_rows(series, start, stop)
        cdef Py_ssize_t left = ceil_divide(start, LEAF_ROWS), right = stop // LEAF_ROWS
        cdef State total = merge_states(
            self.reduce_rows(series, start, left * LEAF_ROWS),
            self.reduce_rows(series, right * LEAF_ROWS, stop),
        )
        left += self.n_leaves + series * self.leaves_per_series
        right += self.n_leaves + series * self.leaves_per_series
        while left < right:
            if left & 1:
                total = merge_states(total, self.tree[left])
            if right & 1:
                total = merge_states(total, self.tree[right - 1])
            left, right = (left + 1) >> 1, right >> 1
        return total

    cdef void find_ranges(self, Scan* scan, BlockRanges* ranges) noexcept nogil:
        """Set `ranges`, scan.has_cores and scan.suffix_lengths for scan.blocks."""
        cdef const WindowBlocks* blocks = &scan.blocks
        cdef Py_ssize_t lane, step, first, last, length, start
        cdef RowRanges* suffixes = &ranges.suffixes
        cdef RowRanges* cores = &ranges.cores
        cdef RowRanges* prefixes = &ranges.prefixes
        suffixes.step = prefixes.step = 1
        ranges.n_suffix_rows = ranges.max_core_rows = 0
        for lane in range(LANES):
            first, length = blocks.first[lane], blocks.length[lane]
            # With uniform suffixes, a truncated last segment is laid out as if it were complete.
            last = first + (scan.first_suffix if scan.has_uniform_suffixes else max(length - 1, 0))
            start = self.get_window_start(last)
            suffixes.start[lane] = self.get_window_start(first)
            suffixes.count[lane] = start - suffixes.start[lane] if length else 0
            cores.start[lane], cores.count[lane] = start, first - start if length else 0
            prefixes.start[lane], prefixes.count[lane] = first, length
            for step in range(0 if scan.has_uniform_suffixes else blocks.max_length):
                scan.suffix_lengths[step][lane] = <int32_t>(
                    start - self.starts[first + step] if step < length else 0
                )
            ranges.n_suffix_rows = max(ranges.n_suffix_rows, suffixes.count[lane])
            ranges.max_core_rows = max(ranges.max_core_rows, cores.count[lane])
        scan.has_cores = ranges.max_core_rows > 0

    cdef void load_blocks(
        self, Scan* scan, BlockRanges* ranges, bint allow_core_sums
    ) noexcept nogil:
        """Load the blocks' cores, suffix rows and prefix rows. A tiled y is only viewed."""
        cdef const Layout* layout = &self.rows.layout
        cdef Py_ssize_t index, n_rows = ranges.n_suffix_rows + scan.blocks.max_length
        cdef bint is_reusable
        scan.has_core_sums = (
            allow_core_sums
            and 0 < ranges.max_core_rows <= MAX_SHORT_CORE
            and not scan.is_weighted
            and load_core_sums(layout, scan, &ranges.cores)
        )
        if not scan.has_core_sums:
            self.load_cores(scan, &ranges.cores)
        scan.suffix_y = scan.prefix_y = scan.loaded_rows.hi[Y]
        if scan.loaded_index != scan.blocks.index[0]:  # Consecutive tiles share x and weights.
            scan.loaded_rows.has_lo = False
            self.load_columns(scan, ranges, ALL_ROLES - (scan.has_shared_x << Y))
            is_reusable = scan.has_shared_x and not scan.loaded_rows.has_lo
            scan.loaded_index = scan.blocks.index[0] if is_reusable else -1
            for index in range(n_rows * LANES * (scan.is_weighted and scan.output.holds_states)):
                scan.loaded_rows.lo[WEIGHT][index] = log(scan.loaded_rows.hi[WEIGHT][index] or 1)
        if scan.has_shared_x:
            scan.suffix_y = view_tiled_rows(layout, &scan.blocks, ranges.suffixes.start[0])
            scan.prefix_y = view_tiled_rows(
                layout, &scan.blocks, ranges.prefixes.start[0] - ranges.n_suffix_rows
            )
        if scan.has_cores and not scan.has_core_sums:
            self.load_y(scan, ranges)
        elif scan.has_core_sums and scan.loaded_rows.has_lo:
            self.load_blocks(scan, ranges, False)

    cdef void load_columns(self, Scan* scan, const BlockRanges* ranges, int roles) noexcept nogil:
        cdef const Layout* layout = &self.rows.layout
        cdef LoadedRows* loaded = &scan.loaded_rows
        load_ranges(layout, &scan.blocks, &ranges.suffixes, True, 0, loaded, roles)
        load_ranges(
            layout, &scan.blocks, &ranges.prefixes, False, ranges.n_suffix_rows, loaded, roles
        )

    cdef void load_y(self, Scan* scan, const BlockRanges* ranges) noexcept nogil:
        """Copy y to scan.loaded_rows, if load_blocks only viewed it."""
        if scan.prefix_y != scan.loaded_rows.hi[Y]:
            self.load_columns(scan, ranges, 1 << Y)
            scan.suffix_y = scan.prefix_y = scan.loaded_rows.hi[Y]

    cdef void load_cores(self, Scan* scan, const RowRanges* cores) noexcept nogil:
        cdef Py_ssize_t lane, start
        cdef State core
        memset(&scan.cores, 0, sizeof(DiscountedLanes))
        if scan.has_cores and self.reduce_interleaved_cores(scan, cores):
            return
        for lane in range(LANES):
            if cores.count[lane]:
                start = cores.start[lane]
                core = self.compute_range_state(
                    scan.blocks.series[lane], start, start + cores.count[lane]
                )
                set_lane(<Lanes*>&scan.cores, lane, core)

    cdef bint reduce_interleaved_cores(self, Scan* scan, const RowRanges* cores) noexcept nogil:
        """Reduce short cores of adjacent series, one per lane. Return False for other cores."""
        cdef const Layout* layout = &self.rows.layout
        cdef Py_ssize_t lane, n_rows, offset = 0, core_rows = cores.count[0]
        if (
            scan.output.row_stride == 1
            or core_rows > MAX_SHORT_CORE
            or not has_adjacent_series(&scan.blocks)
        ):
            return False
        cdef double row_counts[LANES]
        cdef RowRanges ranges
        cdef Lanes partial_states
        cdef Tile tile
        ranges.step, scan.loaded_index = 1, -1
        while offset < core_rows:
            n_rows, scan.loaded_rows.has_lo = min(core_rows - offset, BLOCK_WINDOWS), False
            for lane in range(LANES):
                ranges.start[lane], ranges.count[lane] = cores.start[0] + offset, n_rows
                row_counts[lane] = n_rows
            load_ranges(layout, &scan.blocks, &ranges, False, 0, &scan.loaded_rows, ALL_ROLES)
            tile = view_tile(&scan.loaded_rows, 0, n_rows, scan.is_weighted)
            reduce_interleaved(&tile, row_counts, MAX_CANCELLATION, &partial_states)
            merge_lanes(<Lanes*>&scan.cores, &partial_states, <Lanes*>&scan.cores)
            offset += n_rows
        return True

    cdef void recompute_inaccurate_windows(self, Scan* scan) noexcept nogil:
        """Recompute each window in scan.inaccurate_indices from its rows."""
        cdef double values[DISCOUNTED_FIELDS][LANES]
        cdef DiscountedLanes states
        cdef Py_ssize_t i, k, lane, step, last
        cdef State state
        for i in range(scan.n_inaccurate):
            step, lane = scan.inaccurate_indices[i] // LANES, scan.inaccurate_indices[i] % LANES
            last = scan.blocks.first[lane] + scan.first_window + step
            state = self.compute_range_state(
                scan.blocks.series[lane], self.get_window_start(last), last + 1
            )
            memset(&states, 0, sizeof(Lanes))
            set_lane(<Lanes*>&states, 0, state)
            write_outputs(scan.output, &states, False, values[0], LANES)
            for k in range(scan.output.n_arrays):
                get_results(scan, step)[k * RESULT_STRIDE + lane] = values[k][0]
