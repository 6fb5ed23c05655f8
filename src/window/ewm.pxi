# Discounted windows. Each window block is one segment, whose core is all earlier rows.
#
# A first scan computes the state of each block's rows. Merging those in order gives the state at
# the end of each block. A Moments needs only the last of them, and later scans use each one as the
# next block's core.

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset

from core.discounts cimport (
    can_merge_unscaled, get_discounted_state, is_scaled, make_discounted_state,
    read_discounted_state, set_discounted_state, write_discounted_state,
)
from core.double_double cimport DoubleDouble, from_integer, make_dd
from core.memory cimport StateArray, copy_lanes
from core.model cimport compute_statistic
from core.powers cimport compute_discount
from core.state cimport LANES, Lanes, make_empty_state, set_lane
from input.layout cimport WEIGHT, Y, Layout
from slrfast._kernel.core cimport (
    DISCOUNTED_FIELDS, INTERCEPT, MAX_UNSCALED_AGE, SLOPE, DiscountedLanes, DiscountedState,
    ScaledFit, add_row_to_lanes, allocate_scratch, decay_and_merge, fit_scaled_state,
    get_aligned_pointer, rescale_scaled_state, view_states,
)
from slrfast._kernel.input cimport Rows


def fill_discounts(
    const int64_t[::1] times, double halflife, double[::1] discounts, Py_ssize_t first,
    Py_ssize_t stop,
):
    """Fill discounts[first:stop] with the decay from the previous row. `halflife` is in ticks."""
    cdef uint64_t interval, last_interval = 0
    cdef double discount = 1
    cdef Py_ssize_t row
    with nogil:
        for row in range(first, stop):
            interval = 0
            if row and times[row] > times[row - 1]:  # Times decrease only between groups.
                interval = <uint64_t>times[row] - <uint64_t>times[row - 1]
            if interval != last_interval:
                discount, last_interval = compute_discount(interval / halflife).hi, interval
            discounts[row] = discount


cdef bint scan_discounted_by_sums(Scan* scan) noexcept nogil:
    """Fill scan.results by double or double-double sums. Return False if both are inaccurate."""
    if can_use_doubles(scan):
        prepare_sums(scan, False)
        if scan_by_sums(scan, 0):
            return True
    prepare_sums(scan, True)
    return scan_by_sums(scan, 0)


cdef void scan_discounted_by_merges(Scan* scan) noexcept nogil:
    """Fill scan.results by merging one row at a time, which is accurate for any rows and cores."""
    cdef DiscountedLanes states = scan.cores, emitted
    cdef DiscountedState discounted
    cdef Lanes rows
    cdef Py_ssize_t step, lane
    for step in range(scan.length):
        for lane in range(LANES):
            set_lane(&rows, lane, get_row_state(&scan.loaded_rows, step * LANES + lane, False))
        add_row_to_lanes(&states, &rows, scan.loaded_rows.hi[WEIGHT] + step * LANES, 0)
        emitted = states
        emit_states(scan, &emitted, step)
        for lane in range(0 if scan.output == NULL else LANES):
            discounted = get_discounted_state(&states, lane)
            if is_scaled(discounted.state):
                discounted.state.n_missing = emitted.field[1][lane]
                write_scaled_outputs(scan.output, discounted, get_results(scan, step) + lane)


cdef void write_scaled_outputs(
    const OutputSpec* output, DiscountedState discounted, double* out
) noexcept nogil:
    """Overwrite each out[k * RESULT_STRIDE], since write_outputs assumes an unscaled state."""
    if output.numerator != output.denominator:
        discounted = rescale_scaled_state(discounted, output.numerator, output.denominator)
    if output.holds_states:
        write_discounted_state(out, RESULT_STRIDE, discounted)
        return
    cdef ScaledFit fit = fit_scaled_state(
        discounted, output.model.n_coefficients, output.model.min_rows
    )
    out[WINDOW_SLOPE * RESULT_STRIDE] = compute_statistic(fit.line, SLOPE, output.model)
    out[WINDOW_INTERCEPT * RESULT_STRIDE] = compute_statistic(fit.line, INTERCEPT, output.model)
    out[WINDOW_SLOPE_STDERR * RESULT_STRIDE] = fit.errors.slope
    out[WINDOW_INTERCEPT_STDERR * RESULT_STRIDE] = fit.errors.intercept
    out[WINDOW_SS_RESIDUAL * RESULT_STRIDE] = fit.ss_residual
    out[WINDOW_SS_REGRESSION * RESULT_STRIDE] = fit.ss_regression
    out[WINDOW_SIGMA * RESULT_STRIDE] = fit.errors.sigma
    out[WINDOW_DF * RESULT_STRIDE] = fit.errors.df


@cython.final
cdef class DiscountedWindows:
    """Discounted windows over all preceding rows of each series, or of each group in it.

    `halflife` is a pair (hi, lo). With `times`, it is in ticks, and the third column of `rows`
    holds the discounts; otherwise it is in rows. `block_offsets` has the row bounds of a series'
    window blocks, and `starts_group` is nonzero for the first block of each group.
    """

    cdef Rows rows
    cdef DoubleDouble halflife
    cdef const int64_t[::1] times
    cdef const int64_t[::1] block_offsets
    cdef const uint8_t[::1] starts_group
    cdef StateArray states
    cdef readonly object block_states  # shape (DISCOUNTED_FIELDS, n_blocks)
    cdef readonly Py_ssize_t n_blocks

    def __init__(self, Rows rows, halflife, times, block_offsets, starts_group):
        self.rows, self.halflife, self.times = rows, make_dd(halflife[0], halflife[1]), times
        self.block_offsets, self.starts_group = block_offsets, starts_group
        self.n_blocks = len(starts_group) * rows.layout.n_series
        self.block_states = empty((DISCOUNTED_FIELDS, self.n_blocks))
        self.states = view_states(self.block_states)

    def accumulate_blocks(self, Py_ssize_t first, Py_ssize_t stop):
        """Merge `block_states` cumulatively in each group, for series `first` to `stop`."""
        cdef Py_ssize_t index, series, n_series = self.rows.layout.n_series
        cdef Py_ssize_t count = self.states.count
        cdef DoubleDouble age
        cdef DiscountedState discounted
        cdef double* data
        with nogil:
            for index in range(self.starts_group.shape[0]):
                if self.starts_group[index]:
                    continue
                age = self.compute_age(
                    self.block_offsets[index] - 1, self.block_offsets[index + 1] - 1
                )
                for series in range(first, stop):
                    data = self.states.data + index * n_series + series
                    discounted = decay_and_merge(
                        read_discounted_state(data - n_series, count),
                        read_discounted_state(data, count), age,
                        self.halflife,
                    )
                    write_discounted_state(data, count, discounted)

    cdef DoubleDouble compute_age(self, Py_ssize_t earlier_row, Py_ssize_t row) noexcept nogil:
        """Return the rows or ticks from `earlier_row` to `row`."""
        if self.rows.layout.n_columns == 2:
            return make_dd(row - earlier_row, 0)
        return from_integer(<uint64_t>self.times[row] - <uint64_t>self.times[earlier_row], False)

    def scan_blocks(self, WindowOutput target, Py_ssize_t first, Py_ssize_t stop):
        """Write blocks `first` to `stop` to `target`, or fill `block_states` if it is None."""
        cdef const Layout* layout = &self.rows.layout
        scratch = allocate_scratch(sizeof(Scan))
        cdef Scan* scan = <Scan*>get_aligned_pointer(scratch)
        cdef Py_ssize_t lane
        cdef RowRanges ranges
        scan.output = NULL if target is None else &target.output
        scan.is_weighted, scan.is_discounted, scan.has_uniform_suffixes = False, True, True
        scan.prefix_start = scan.first_window = scan.suffix_rows = scan.min_rows = 0
        scan.results, scan.window_stride = scan.result_buffer, LANES
        scan.has_core_sums, scan.prefix_y, ranges.step = False, scan.loaded_rows.hi[Y], 1
        with nogil:
            initialize_loaded_rows(
                &scan.loaded_rows, min(layout.n_rows, BLOCK_WINDOWS),
                compute_discount(1 / self.halflife.hi).hi,
            )
            while first < stop:
                assign_blocks(&self.block_offsets[0], layout.n_series, first, stop, &scan.blocks)
                for lane in range(LANES):
                    ranges.start[lane] = scan.blocks.first[lane]
                    ranges.count[lane] = scan.blocks.length[lane]
                scan.loaded_rows.has_lo = False
                scan.length = load_ranges(
                    layout, &scan.blocks, &ranges, scan.output == NULL, 0, &scan.loaded_rows,
                    ALL_ROLES,
                )
                if not (self.load_cores(scan, first) and scan_discounted_by_sums(scan)):
                    scan_discounted_by_merges(scan)
                if scan.output == NULL:
                    self.store_block_states(scan, first, stop - first)
                else:
                    write_results(&scan.blocks, scan.results, scan.output)
                first += LANES

    cdef bint load_cores(self, Scan* scan, Py_ssize_t first) noexcept nogil:
        """Load the state that precedes each block into scan.cores.

        Return whether all of those states pass can_merge_unscaled.
        """
        cdef const double* earlier = self.states.data + first - self.rows.layout.n_series
        cdef DiscountedState core, no_rows = make_discounted_state(
            make_empty_state(), make_empty_state()
        )
        cdef Py_ssize_t lane, row
        cdef bint all_unscaled = True
        cdef DoubleDouble age
        memset(&scan.cores, 0, sizeof(DiscountedLanes))
        scan.has_cores = scan.output != NULL
        for lane in range(LANES if scan.has_cores else 0):
            if scan.blocks.length[lane] and not self.starts_group[scan.blocks.index[lane]]:
                core = read_discounted_state(earlier + lane, self.states.count)
                row = scan.blocks.first[lane]
                age = self.compute_age(row - 1, row)
                # The decay is applied here if the first row's discount could underflow.
                if age.hi / self.halflife.hi > MAX_UNSCALED_AGE:
                    core = decay_and_merge(core, no_rows, age, self.halflife)
                    scan.loaded_rows.hi[WEIGHT][lane] = 1
                set_discounted_state(&scan.cores, lane, core)
                all_unscaled &= can_merge_unscaled(core)
        return all_unscaled

    cdef void store_block_states(
        self, Scan* scan, Py_ssize_t first, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t lane, k
        for lane in range(LANES):  # Padding rows do not count as missing.
            scan.last_states.field[1][lane] = (
                scan.blocks.length[lane] - scan.last_states.field[0][lane]
            )
        for k in range(DISCOUNTED_FIELDS):
            copy_lanes(
                self.states.data + k * self.states.count + first, scan.last_states.field[k], count
            )
