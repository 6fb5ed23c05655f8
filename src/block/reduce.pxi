# This file reduces a block of rows to a state by sums about a provisional line. See docs/method.md.
#
# A block fits the cache, so a repeated pass over it causes no memory traffic. It is passed as a
# tile of LANES columns. The lanes are either interleaved, with one series in each, or pooled, with
# consecutive rows of one series.

from libc.math cimport NAN
from libc.stdint cimport uint64_t

from block.lines cimport (
    MAX_CANCELLATION, compute_jitter, estimate_lines, estimate_rounding_noise, find_anchor,
    find_anchors_in_first_row, has_excess_cancellation, is_slope_unresolved, make_horizontal_line,
    make_jittered_line, compute_lane_state,
)
from block.tile cimport (
    COUNT, DX_DX, E_E, N_SUMS, SAMPLE_ROWS, W, LaneLines, LaneSums, ProvisionalLine, Tile, get_line,
    get_tile_value, is_unweighted_float64, sample_tile, set_line,
)
from core.double_double cimport DoubleDouble, select, select_dd, to_flag
from core.merge cimport MIN_SQUARES
from core.state cimport (
    LANES, Lanes, State, compute_ss_regression, get_lane, is_usable, make_empty_state,
    make_row_state, set_lane, sum_lanes,
)
from input.layout cimport WEIGHT, X, Y, ColumnValues, make_values
from slrfast._kernel.core cimport merge_states

cdef enum:
    # Each pass gains about 16 digits, and doubles span about 600 orders of magnitude.
    MAX_PASSES = 24

# Jitter does not change the weights, so repeated small weights round identically when added to a
# large one. That error is multiplied by the correction, in standard errors, and by the cancellation
# in Σdx². Their product may be this multiple of MAX_CANCELLATION, as 3 · 8 · 36 · 1.1e-16 is still
# below 1e-13.
cdef const double WEIGHTED_ERROR_FACTOR = 3

# These limits affect only the starting line of the next pass. An estimated line is replaced by the
# anchor if Σe² exceeds this multiple of Syy, which a horizontal line would give, or Σdx² this
# multiple of Sxx. The correction would then have lost 6 or 9 of its 16 digits.
cdef const double DIVERGENCE_RATIO_Y = 1e6
cdef const double DIVERGENCE_RATIO_X = 1e9


cdef inline ProvisionalLine make_next_line(
    State state, ProvisionalLine anchor, bint restart, bint has_x_lo, double jitter
) noexcept nogil:
    """Return the state's line centred on its means, or `anchor` if `restart` is set."""
    cdef ProvisionalLine line = make_jittered_line(
        state, make_horizontal_line(state.mean_x, state.mean_y, has_x_lo), has_x_lo, jitter
    )
    line.pivot = select_dd(restart, anchor.pivot, line.pivot)
    line.fitted = select_dd(restart, anchor.fitted, line.fitted)
    line.slope = select_dd(restart, anchor.slope, line.slope)
    line.centre = select_dd(restart, anchor.centre, line.centre)
    return line


cdef inline void assign_line(
    LaneLines* lines, Py_ssize_t lane, ProvisionalLine line, bint is_pooled
) noexcept nogil:
    set_line(lines, lane, line)
    for lane in range(LANES if is_pooled else 0):
        set_line(lines, lane, line)


cdef inline void compute_sums(
    const Tile* tile, const Tile* tail, const LaneLines* lines, LaneSums* sums, bint is_pooled
) noexcept nogil:
    """Fill `sums` about `lines` from the rows of `tile`, and of `tail` unless it is NULL."""
    cdef bint is_weighted = tile.columns[WEIGHT].hi != NULL
    cdef Py_ssize_t lane, k
    clear_sums(sums)
    sum_rows(tile, lines, sums)
    if tail != NULL:
        sum_rows(tail, lines, sums)
    for k in range(N_SUMS if is_pooled else 0):
        sum_lanes(sums.values[k])
    for lane in range(0 if is_weighted else 1 if is_pooled else LANES):
        sums.values[W][lane] = sums.values[COUNT][lane]


cdef inline bint has_excess_correction(
    const LaneSums* sums, Py_ssize_t lane, State state, ProvisionalLine line,
    double max_cancellation,
) noexcept nogil:
    """Return whether a weighted pass must be repeated because its correction is too large."""
    cdef double rss = state.rss.hi + MIN_SQUARES
    cdef double squared_errors = (
        (sums.values[E_E][lane] - rss - estimate_rounding_noise(state, line)) / rss * state.n
    )
    cdef double factor = sums.values[DX_DX][lane] / (state.sxx.hi + MIN_SQUARES)
    factor = select(factor > 1, factor, 1) / (WEIGHTED_ERROR_FACTOR * max_cancellation)
    return squared_errors * factor * factor > 1


cdef inline bint has_diverged(const LaneSums* sums, Py_ssize_t lane, State state) noexcept nogil:
    """Return whether the estimated line is so inaccurate that the next pass needs the anchor."""
    cdef double syy = state.rss.hi + compute_ss_regression(state)
    cdef double scale = select(syy < 1e300, syy, 0)  # The estimate of syy may have overflowed.
    return (not sums.values[E_E][lane] <= DIVERGENCE_RATIO_Y * scale) | (
        sums.values[DX_DX][lane] > DIVERGENCE_RATIO_X * state.sxx.hi
    )


cdef State merge_tile_rows(
    State state, const Tile* tile, Py_ssize_t first_lane, Py_ssize_t stop_lane
) noexcept nogil:
    """Merge the usable rows of these lanes into `state` one at a time, with no provisional line."""
    cdef Py_ssize_t row, lane
    cdef DoubleDouble x, y
    cdef double weight = 1
    for row in range(tile.n_rows):
        for lane in range(first_lane, stop_lane):
            x, y = get_tile_value(tile, X, row, lane), get_tile_value(tile, Y, row, lane)
            if tile.columns[WEIGHT].hi != NULL:
                weight = get_tile_value(tile, WEIGHT, row, lane).hi
            if is_usable(x.hi, y.hi, weight):
                state = merge_states(state, make_row_state(x, y, weight, 0))
    return state


cdef void merge_unresolved_lanes(
    const Tile* tile, const Tile* tail, const LaneLines* lines, bint is_pooled, Lanes* out
) noexcept nogil:
    """Recompute a state in `out` by merging rows if is_slope_unresolved is true for it."""
    cdef Py_ssize_t lane, stop_lane
    cdef State summed, merged
    for lane in range(1 if is_pooled else LANES):
        summed, stop_lane = get_lane(out, lane), LANES if is_pooled else lane + 1
        if is_slope_unresolved(summed, get_line(lines, lane)):
            merged = merge_tile_rows(make_empty_state(), tile, lane, stop_lane)
            if tail != NULL:
                merged = merge_tile_rows(merged, tail, lane, stop_lane)
            merged.n_missing = summed.n_missing
            set_lane(out, lane, merged)


cdef inline void reduce_tile(
    const Tile* tile, const Tile* tail, const State* previous, bint is_pooled,
    const double* row_counts, double max_cancellation, Lanes* out,
) noexcept nogil:
    """Reduce each lane to a state in `out` or, if `is_pooled`, all lanes and `tail` to lane 0.

    `row_counts` has the number of rows of each state, and NaN pads the lanes beyond them.
    `previous`, unless NULL, is the state that gives the first provisional line.
    """
    cdef Py_ssize_t lane, pass_index, n_states = 1 if is_pooled else LANES
    cdef bint has_x_lo = tile.columns[X].lo != NULL, diverged, is_estimated = True
    # Tiles of up to 4 rows get no jitter, so that small examples with round results are exact.
    cdef double jitter = compute_jitter(tile.position) if tile.n_rows > 4 else 0
    # With the larger max_cancellation of windows, a pass about the anchors is usually accepted.
    cdef bint is_strict = max_cancellation <= MAX_CANCELLATION
    cdef uint64_t needs_another_pass, any_unresolved
    cdef LaneLines anchors, lines
    cdef LaneSums sums
    cdef Tile sample
    cdef ProvisionalLine line
    cdef State state

    if is_pooled or not find_anchors_in_first_row(tile, &anchors):
        for lane in range(n_states):
            if not find_anchor(tile, lane, LANES if is_pooled else lane + 1, &anchors) and tail:
                find_anchor(tail, 0, LANES, &anchors)
    if previous != NULL:
        assign_line(
            &lines, 0, make_jittered_line(previous[0], get_line(&anchors, 0), has_x_lo, jitter),
            is_pooled,
        )
    elif (
        not is_pooled
        and tile.n_rows <= 2 * SAMPLE_ROWS
        and is_strict
        and is_unweighted_float64(tile)
    ):
        estimate_lines(tile, &anchors, &lines)
    else:
        for lane in range(n_states):
            assign_line(&lines, lane, get_line(&anchors, lane), is_pooled)
        is_estimated = tile.n_rows > 2 * SAMPLE_ROWS
        if is_estimated:
            sample = sample_tile(tile, 2 if is_pooled else SAMPLE_ROWS)
            compute_sums(&sample, NULL, &lines, &sums, is_pooled)
            for lane in range(n_states):  # vectorized
                state = compute_lane_state(&sums, lane, get_line(&lines, lane))
                line = make_next_line(
                    state, get_line(&anchors, lane), state.n == 0, has_x_lo, jitter
                )
                assign_line(&lines, lane, line, is_pooled)

    for pass_index in range(MAX_PASSES):
        compute_sums(tile, tail, &lines, &sums, is_pooled)
        needs_another_pass = any_unresolved = 0
        for lane in range(n_states):  # vectorized
            line = get_line(&lines, lane)
            state = compute_lane_state(&sums, lane, line)
            state.n_missing = row_counts[lane] - state.n
            set_lane(out, lane, state)
            diverged = is_estimated & has_diverged(&sums, lane, state)
            needs_another_pass |= to_flag(
                diverged | has_excess_cancellation(&sums, lane, state, line, max_cancellation)
            )
            any_unresolved |= to_flag(is_slope_unresolved(state, line))
        for lane in range(n_states if tile.columns[WEIGHT].hi != NULL else 0):
            state, line = get_lane(out, lane), get_line(&lines, lane)
            needs_another_pass |= to_flag(
                has_excess_correction(&sums, lane, state, line, max_cancellation)
            )
        if not needs_another_pass or pass_index == MAX_PASSES - 1:
            break
        for lane in range(n_states):  # vectorized
            state = get_lane(out, lane)
            diverged = is_estimated & has_diverged(&sums, lane, state)
            line = make_next_line(state, get_line(&anchors, lane), diverged, has_x_lo, jitter)
            assign_line(&lines, lane, line, is_pooled)
        is_estimated = False

    if any_unresolved:
        merge_unresolved_lanes(tile, tail, &lines, is_pooled, out)
    if tile.columns[WEIGHT].hi != NULL:
        finalize_weights(tile, tail, is_pooled, &sums.weights, out)


cdef void reduce_interleaved(
    const Tile* tile, const double* row_counts, double max_cancellation, Lanes* out
) noexcept nogil:
    reduce_tile(tile, NULL, NULL, False, row_counts, max_cancellation, out)


cdef State reduce_block(Tile* tile, Py_ssize_t count, const State* previous) noexcept nogil:
    """Return the state of the `count` consecutive rows that tile.columns point to."""
    cdef double padded[3][2][LANES]
    cdef double row_counts = count
    cdef Py_ssize_t lane, n_tail_rows = count % LANES, tail_start = count - n_tail_rows
    cdef Tile tail
    cdef Lanes out
    cdef ColumnValues values
    cdef int role
    tile.n_rows, tail.n_rows = count // LANES, 1
    for role in range(3):
        tile.strides[role] = tail.strides[role] = LANES
    for role in range(3 if n_tail_rows else 0):
        values = tail.columns[role] = tile.columns[role]
        if values.hi != NULL:
            tail.columns[role] = make_values(padded[role][0], padded[role][1], values.lo != NULL)
            for lane in range(LANES):
                padded[role][0][lane] = values.hi[tail_start + lane] if lane < n_tail_rows else NAN
            for lane in range(LANES if values.lo != NULL else 0):
                padded[role][1][lane] = values.lo[tail_start + lane] if lane < n_tail_rows else 0
    reduce_tile(
        tile, &tail if n_tail_rows else NULL, previous, True, &row_counts, MAX_CANCELLATION, &out
    )
    return get_lane(&out, 0)
