# The slot table holds the mutable states of a Moments, and an index from each key to its slot.
#
# The GIL makes each method atomic: none runs Python code between its first write and its last.
# Each one allocates before it writes, so that a MemoryError changes nothing.

from libc.stdlib cimport calloc

from core.discounts cimport (
    add_discounted_row, compute_standard_errors, get_latest_time, is_scaled, make_discounted_state,
    read_discounted_state, set_latest_time, write_discounted_state,
)
from core.memory cimport copy_lanes
from core.model cimport Model, compute_statistic
from core.powers cimport compute_discount
from core.state cimport (
    FIELDS, LANES, Lanes, get_lane, read_state, set_lane, write_state
)
from slrfast._kernel.core cimport (
    DISCOUNTED_FIELDS, INTERCEPT, MAX_UNSCALED_AGE, ROWS_USED, SIGMA, SLOPE, SLOPE_STDERR,
    SS_REGRESSION, SS_RESIDUAL, TIMED_FIELDS, DiscountedLanes, DiscountedState, ScaledFit,
    StandardErrors, add_row_to_lanes, decay_and_merge, fit_scaled_state, view_states,
)

cdef enum:
    MIN_VECTOR_ROWS = 4  # Below this many independent rows, scalar merges are faster.
    # These statistics are derived from those that compute_statistic returns.
    SLOPE_T = -1
    SLOPE_P = -2
    R2 = -3

cdef dict STATISTIC_BY_NAME = {
    "n": ROWS_USED, "slope": SLOPE, "intercept": INTERCEPT, "slope_stderr": SLOPE_STDERR,
    "slope_t": SLOPE_T, "slope_p": SLOPE_P, "sigma": SIGMA, "r2": R2,
}
LIVE_STATISTICS = STATISTIC_BY_NAME


cdef struct RowLanes:
    # RowLanes holds the arguments of make_row_state for LANES rows.
    double x_hi[LANES]
    double x_lo[LANES]
    double y_hi[LANES]
    double y_lo[LANES]
    double weight[LANES]
    double log_weight[LANES]


cdef inline void set_row_lane(RowLanes* rows, Py_ssize_t lane, const Row* row) noexcept nogil:
    rows.x_hi[lane], rows.x_lo[lane] = row.x.hi, row.x.lo
    rows.y_hi[lane], rows.y_lo[lane] = row.y.hi, row.y.lo
    rows.weight[lane] = row.weight
    rows.log_weight[lane] = 0 if row.weight == 1 else log(row.weight)


cdef inline State get_row_lane(const RowLanes* rows, Py_ssize_t lane) noexcept nogil:
    return make_row_state(
        make_dd(rows.x_hi[lane], rows.x_lo[lane]), make_dd(rows.y_hi[lane], rows.y_lo[lane]),
        rows.weight[lane], rows.log_weight[lane],
    )


cdef inline void merge_row_lanes(Lanes* states, const RowLanes* rows) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(LANES):
        set_lane(states, lane, merge_inline(get_lane(states, lane), get_row_lane(rows, lane), True))


cdef void merge_row(double* slot, const Row* row) noexcept nogil:
    write_state(slot, 1, merge_inline(read_state(slot, 1, FIELDS), to_row_state(row), True))


cdef struct Chain:
    # A Chain is the rows of one group in a batch, linked in order by an array of each row's
    # successor.
    int32_t group
    int32_t first_row
    int32_t length


cdef Py_ssize_t link_rows(
    const int32_t* groups, Py_ssize_t count, int32_t* heads, int32_t* successors, Chain* chains
) noexcept nogil:
    """Fill `successors` and `chains` from the group of each row, and return the number of chains.

    heads[group] must be 0 on entry and is 0 on return. It temporarily holds the chain index plus 1.
    """
    cdef Py_ssize_t row, chain_count = 0
    cdef Chain* chain
    for row in range(count - 1, -1, -1):
        if heads[groups[row]] == 0:
            chains[chain_count] = Chain(groups[row], row, 0)
            chain_count += 1
            heads[groups[row]] = chain_count
        chain = chains + heads[groups[row]] - 1
        # The last row of a chain is its own successor.
        successors[row], chain.first_row = chain.first_row, row
        chain.length += 1
    for row in range(chain_count):
        heads[chains[row].group] = 0
    return chain_count


cdef void sort_chains(
    const Chain* chains, Py_ssize_t chain_count, int32_t* offsets, Chain* out
) noexcept nogil:
    """Sort `chains` into `out` by decreasing length. `offsets` is zeroed, and indexed by length."""
    cdef Py_ssize_t i, max_length = 0, start = 0
    for i in range(chain_count):
        offsets[chains[i].length] += 1
        max_length = max(max_length, chains[i].length)
    for i in range(max_length, 0, -1):
        offsets[i], start = start, start + offsets[i]
    for i in range(chain_count):
        out[offsets[chains[i].length]] = chains[i]
        offsets[chains[i].length] += 1


cdef void merge_chains(
    double* slots, const Batch* batch, const int32_t* successors, const Chain* chains,
    Py_ssize_t lane_count,
) noexcept nogil:
    """Merge up to LANES chains, of decreasing length, into their slots: each in its own lane."""
    cdef Lanes states
    cdef RowLanes rows
    cdef Row row
    cdef double* lane_slots[LANES]
    cdef int32_t cursors[LANES]
    cdef Py_ssize_t lane, k, step = 0
    for lane in range(LANES):  # Padding lanes repeat the last chain.
        k = min(lane, lane_count - 1)
        lane_slots[lane] = slots + <Py_ssize_t>chains[k].group * FIELDS
        cursors[lane] = chains[k].first_row
    for lane in range(LANES):
        for k in range(FIELDS):
            states.field[k][lane] = lane_slots[lane][k]
    while lane_count:
        if lane_count >= MIN_VECTOR_ROWS:
            for lane in range(lane_count if step else LANES):
                row = get_batch_row(batch, cursors[lane])
                set_row_lane(&rows, lane, &row)
                cursors[lane] = successors[cursors[lane]]
            merge_row_lanes(&states, &rows)
        else:
            for lane in range(lane_count):
                row = get_batch_row(batch, cursors[lane])
                set_lane(
                    &states, lane, merge_inline(get_lane(&states, lane), to_row_state(&row), True)
                )
                cursors[lane] = successors[cursors[lane]]
        step += 1
        while lane_count and chains[lane_count - 1].length == step:
            lane_count -= 1
            for k in range(FIELDS):
                lane_slots[lane_count][k] = states.field[k][lane_count]


cdef void add_row_to_series(
    double* slot, Py_ssize_t series_count, const Row* row, const double* ys, bint is_discounted,
    DoubleDouble discount,
) noexcept nogil:
    """Merge `row`, with ys[i] as its y, into series i of a slot of shape (fields, series_count)."""
    cdef Py_ssize_t tile, first_series, lane_count, lane, k
    cdef int field_count = DISCOUNTED_FIELDS if is_discounted else <int>FIELDS
    cdef DiscountedLanes lanes
    cdef Lanes row_states
    cdef RowLanes rows
    cdef double discounts[LANES]
    memset(&lanes, 0, sizeof(lanes))
    for lane in range(LANES):
        set_row_lane(&rows, lane, row)
        discounts[lane] = discount.hi
    for tile in range(ceil_divide(series_count, LANES)):
        first_series = tile * LANES
        lane_count = min(<Py_ssize_t>LANES, series_count - first_series)
        for k in range(field_count):
            copy_lanes(lanes.field[k], slot + k * series_count + first_series, lane_count)
        copy_lanes(rows.y_hi, ys + first_series, lane_count)
        if is_discounted:
            for lane in range(LANES):
                set_lane(&row_states, lane, get_row_lane(&rows, lane))
            add_row_to_lanes(&lanes, &row_states, discounts, discount.lo)
        else:
            merge_row_lanes(<Lanes*>&lanes, &rows)
        for k in range(field_count):
            copy_lanes(slot + k * series_count + first_series, lanes.field[k], lane_count)


cdef void* allocate_zeros(Py_ssize_t byte_count) except NULL:
    cdef void* memory = calloc(byte_count + 1, 1)
    if memory == NULL:
        raise MemoryError
    return memory


@cython.final
@cython.no_gc_clear  # The garbage collector must not clear `memory`, which __dealloc__ reads.
cdef class SlotTable:
    """The states of each group, in order of arrival. A state without keys has the one key None.

    A slot has the shape (fields, series), or is one Window for each series.
    """

    cdef KeyIndex index  # `index` holds canonical keys, which are tuples for several key columns.
    cdef object memory
    cdef char* slots  # `slots` points into `memory`, and is aligned to a cache line.
    cdef int32_t* chain_heads  # `chain_heads` is the `heads` argument of link_rows.
    cdef Py_ssize_t capacity, slot_size, series_count
    cdef int field_count, series_ndim
    cdef tuple key_names, key_kinds
    cdef int64_t key_kind  # `key_kind` is the kind of the first key column.
    cdef bint has_time_keys, is_windowed
    cdef WindowSize window_size
    cdef double halflife  # `halflife` is in rows or nanoseconds, or 0 without discounting.
    cdef double age  # `age` is the latest interval between rows, in the unit of `halflife`.
    cdef DoubleDouble discount  # `discount` caches the discount factor for `age`.
    # The following fields determine which updates the fast path accepts.
    cdef int x_kind, time_kind
    cdef double unit_length  # `unit_length` is the length of time_unit in nanoseconds.
    cdef bint is_weighted
    cdef set signatures  # An update with one of these signatures leaves the labels unchanged.
    cdef object last_signature
    cdef public bint is_modified

    def __cinit__(
        self, tuple key_names, tuple key_kinds, tuple series_shape, double halflife,
        Py_ssize_t window_rows, window_nanoseconds,
    ):
        self.index, self.signatures = KeyIndex(), set()
        self.key_names, self.key_kinds = key_names, key_kinds
        self.key_kind = key_kinds[0] if key_kinds else OTHER_KEYS
        self.has_time_keys = bool(key_kinds) and max(key_kinds) >= OTHER_KEYS
        self.series_ndim, self.series_count = len(series_shape), 1
        for length in series_shape:
            self.series_count *= length
        self.halflife, self.age = halflife, NAN
        self.field_count = <int>TIMED_FIELDS if halflife else <int>FIELDS
        self.is_windowed = window_rows or window_nanoseconds
        self.window_size.row_count = window_rows
        self.window_size.duration.hi = window_nanoseconds
        self.window_size.duration.lo = window_nanoseconds - int(self.window_size.duration.hi)
        self.slot_size = self.series_count * (
            sizeof(Window) if self.is_windowed else self.field_count * sizeof(double)
        )

    def __dealloc__(self):
        cdef Py_ssize_t fit
        for fit in range(self.capacity * self.series_count if self.is_windowed else 0):
            free((<Window*>self.slots)[fit].rows)
        free(self.chain_heads)

    def __len__(self):
        return len(self.index.keys)

    def set_schema(self, int x_kind, double unit_length, int time_kind, bint is_weighted):
        """Set the accepted update types (none if x_kind=NO_KIND), and clear `signatures`."""
        self.x_kind, self.unit_length = x_kind, unit_length
        self.time_kind, self.is_weighted = time_kind, is_weighted
        self.signatures, self.last_signature = set(), None

    # These methods map keys to slots.

    cdef inline double* get_slot(self, Py_ssize_t group) noexcept:
        return <double*>(self.slots + group * self.slot_size)

    cdef inline Window* get_windows(self, Py_ssize_t group) noexcept:
        return <Window*>(self.slots + group * self.slot_size)

    cdef int reserve_groups(self, Py_ssize_t capacity) except -1:
        if capacity <= self.capacity:
            return 0
        capacity = max(capacity, 2 * self.capacity)
        cdef int32_t* chain_heads = <int32_t*>allocate_zeros(capacity * sizeof(int32_t))
        free(self.chain_heads)
        self.chain_heads = chain_heads
        memory = allocate_scratch(capacity * self.slot_size)
        cdef char* slots = <char*>get_aligned_pointer(memory)
        cdef Py_ssize_t used_size = self.capacity * self.slot_size
        if used_size:
            memcpy(slots, self.slots, used_size)
        memset(slots + used_size, 0, capacity * self.slot_size - used_size)
        self.memory, self.slots, self.capacity = memory, slots, capacity
        return 0

    cdef Py_ssize_t append_key(self, key) except -1:
        self.reserve_groups(len(self.index.keys) + 1)
        return self.index.append_key(key)

    cdef int find_or_append_keys(self, list keys, int32_t* groups) except -1:
        cdef Py_ssize_t i, group
        self.index.find_keys(keys, groups)
        for i in range(len(keys)):
            # An earlier row of `keys` may have appended this key since the lookup.
            if groups[i] < 0:
                group = self.index.find_key(keys[i])
                groups[i] = group if group >= 0 else self.append_key(keys[i])
        return 0

    def find_groups(self, list keys):
        """Return the index of each of the canonical `keys`, or -1 if it is absent."""
        result = empty(len(keys), "i4")
        cdef int32_t[::1] groups = result
        if keys:
            self.index.find_keys(keys, &groups[0])
        return result

    def list_keys(self, Py_ssize_t start):
        """Return the canonical keys of the groups from index `start`."""
        return self.index.keys[start:]

    # These methods add rows to the slots.

    cdef inline DoubleDouble get_discount(self, double age) noexcept:
        if age != self.age:
            self.age, self.discount = age, compute_discount(age / self.halflife)
        return self.discount

    cdef inline double compute_age(self, const double* fit, const Row* row) noexcept:
        """Return the age of the latest row of `fit` when `row` arrives, in rows or nanoseconds."""
        if self.time_kind == NO_KIND:
            return 1
        # An empty fit, whose n and n_missing are 0, has no latest row.
        if fit[0] == 0 and fit[self.series_count] == 0:
            return 0
        return subtract_to_double(row.time, get_latest_time(fit, self.series_count))

    cdef void update_discounted_fit(self, double* fit, const Row* row) noexcept:
        cdef Py_ssize_t stride = self.series_count
        cdef double age = self.compute_age(fit, row)
        cdef State row_state = make_row_state(row.x, row.y, 1, 0)
        cdef DiscountedState discounted = read_discounted_state(fit, stride)
        cdef DoubleDouble exact_age, halflife = make_dd(self.halflife, 0)
        if age < 0:
            exact_age = subtract_dd(get_latest_time(fit, stride), row.time)
            discounted = decay_and_merge(
                make_discounted_state(row_state, row_state), discounted, exact_age, halflife
            )
        elif age > MAX_UNSCALED_AGE * self.halflife:
            exact_age = make_dd(age, 0)
            if self.time_kind != NO_KIND:
                exact_age = subtract_dd(row.time, get_latest_time(fit, stride))
            discounted = decay_and_merge(
                discounted, make_discounted_state(row_state, row_state), exact_age, halflife
            )
        else:
            discounted = add_discounted_row(discounted, self.get_discount(age), row_state)
        write_discounted_state(fit, stride, discounted)
        if age >= 0:
            set_latest_time(fit, stride, row.time)

    cdef inline Py_ssize_t prepare_group(self, key) except -1:
        """Return the index of `key`, which is appended if new, with capacity for one more row."""
        cdef Py_ssize_t series, group = self.index.find_key(key) if self.key_names else 0
        cdef Py_ssize_t group_count = len(self.index.keys)
        if group < 0 or self.is_windowed:
            try:
                if group < 0:
                    group = self.append_key(key)
                for series in range(self.series_count if self.is_windowed else 0):
                    reserve_rows(self.get_windows(group) + series, self.window_size, 1)
            except MemoryError:
                self.index.truncate_keys(group_count)
                raise
        self.is_modified = True
        return group

    cdef inline void add_row(self, Py_ssize_t group, const Row* row) noexcept:
        """Add `row` to a group of one series."""
        if self.is_windowed:
            push_row(self.get_windows(group), self.window_size, row)
        elif self.halflife:
            self.update_discounted_fit(self.get_slot(group), row)
        else:
            merge_row(self.get_slot(group), row)

    cdef void add_series_row(self, Py_ssize_t group, Row row, const double* ys) noexcept:
        """Add `row` to each series of a group, with ys[i] as the y of series i."""
        cdef Py_ssize_t series, series_count = self.series_count
        cdef double* slot = self.get_slot(group)
        cdef double age = self.compute_age(slot, &row) if self.halflife else 0
        cdef bint can_use_lanes = (
            not self.is_windowed and 0 <= age <= MAX_UNSCALED_AGE * self.halflife
        )
        if can_use_lanes and self.time_kind != NO_KIND:
            for series in range(series_count):
                can_use_lanes &= self.compute_age(slot + series, &row) == age
            for series in range(series_count if can_use_lanes else 0):
                set_latest_time(slot + series, series_count, row.time)
        if can_use_lanes:
            add_row_to_series(
                slot, series_count, &row, ys, self.halflife > 0,
                self.get_discount(age) if self.halflife else make_dd(1, 0),
            )
            return
        for series in range(series_count):
            row.y.hi = ys[series]
            if self.is_windowed:
                push_row(self.get_windows(group) + series, self.window_size, &row)
            else:
                self.update_discounted_fit(slot + series, &row)

    cdef int add_batch(self, list keys, const Batch* batch) except -1:
        """Add the rows of one series, in order. `keys` is None for a state without keys."""
        cdef Py_ssize_t i, chain_count, row_count = batch.count, group_count = len(self.index.keys)
        cdef int32_t* groups = <int32_t*>allocate_zeros(
            (3 * row_count + 1) * sizeof(int32_t) + 2 * row_count * sizeof(Chain)
        )
        cdef int32_t* successors = groups + row_count
        cdef int32_t* offsets = successors + row_count
        cdef Chain* chains = <Chain*>(offsets + row_count + 1)
        cdef Row row
        try:
            if keys is not None:
                self.find_or_append_keys(keys, groups)
            for i in range(row_count if self.capacity > MAX_CACHED_KEYS else 0):
                prefetch_bytes(self.chain_heads + groups[i], sizeof(int32_t))
                prefetch_bytes(self.get_slot(groups[i]), 1)
                prefetch_bytes(<char*>self.get_slot(groups[i] + 1) - 1, 1)
            chain_count = link_rows(groups, row_count, self.chain_heads, successors, chains)
            for i in range(chain_count if self.is_windowed else 0):
                reserve_rows(self.get_windows(chains[i].group), self.window_size, chains[i].length)
            self.is_modified = True
            if self.is_windowed or self.halflife:
                for i in range(row_count):
                    row = get_batch_row(batch, i)
                    self.add_row(groups[i], &row)
                return 0
            sort_chains(chains, chain_count, offsets, chains + row_count)
            for i in range(ceil_divide(chain_count, LANES)):
                merge_chains(
                    <double*>self.slots, batch, successors, chains + row_count + i * LANES,
                    min(chain_count - i * LANES, <Py_ssize_t>LANES),
                )
            return 0
        except MemoryError:
            self.index.truncate_keys(group_count)
            raise
        finally:
            free(groups)

    # These methods read and write complete states and windows.

    def has_rows(self):
        """Return whether any fit has a usable row."""
        cdef Py_ssize_t group, series
        for group in range(len(self.index.keys)):
            for series in range(self.series_count):
                if self.get_state(group, series).n > 0:
                    return True
        return False

    cdef inline State get_state(self, Py_ssize_t group, Py_ssize_t series) noexcept:
        if self.is_windowed:
            return compute_window_state(self.get_windows(group) + series)
        return read_state(self.get_slot(group) + series, self.series_count, FIELDS)

    def read_states(self, const int32_t[::1] groups):
        """Return the states of `groups`, of shape (fields, groups, series).

        A group index of -1 gives an empty state.
        """
        cdef Py_ssize_t i, k, series, series_count = self.series_count
        cdef Py_ssize_t stride = groups.shape[0] * series_count
        result = empty((self.field_count, groups.shape[0], series_count))
        cdef double* out = view_states(result).data
        cdef const double* slot
        for i in range(groups.shape[0]):
            slot = self.get_slot(groups[i]) if groups[i] >= 0 else NULL
            if self.is_windowed and slot != NULL:
                for series in range(series_count):
                    write_state(out + series, stride, self.get_state(groups[i], series))
            else:
                for k in range(self.field_count):
                    for series in range(series_count):
                        out[k * stride + series] = slot[k * series_count + series] if slot else 0
            out += series_count
        return result

    def write_states(self, list keys, values):
        """Set the states of `keys` from `values`, C-contiguous (fields, len(keys), *series)."""
        cdef Py_ssize_t i, k, series, series_count = self.series_count
        cdef Py_ssize_t stride = len(keys) * series_count, group_count = len(self.index.keys)
        cdef const double* source = view_states(values).data
        cdef double* slot
        cdef int32_t* groups = <int32_t*>allocate_zeros(len(keys) * sizeof(int32_t))
        try:
            self.reserve_groups(len(keys))
            self.find_or_append_keys(keys, groups)
            self.is_modified = True
            for i in range(len(keys)):
                slot = self.get_slot(groups[i])
                for k in range(self.field_count):
                    for series in range(series_count):
                        slot[k * series_count + series] = source[k * stride + series]
                source += series_count
        except MemoryError:
            self.index.truncate_keys(group_count)
            raise
        finally:
            free(groups)

    def read_window_rows(self, const int32_t[::1] groups):
        """Return the `counts` and `rows` of WindowRows for `groups`."""
        cdef Py_ssize_t fit, i, row_count = 0, series_count = self.series_count
        cdef const Window* window
        counts_array = empty((groups.shape[0] * series_count, 2), "i8")
        cdef int64_t[:, ::1] counts = counts_array
        for fit in range(counts.shape[0]):
            window = self.get_windows(groups[fit // series_count]) + fit % series_count
            counts[fit, 0], counts[fit, 1] = window.count, window.front_count
            row_count += window.count
        rows_array = empty((row_count, sizeof(Row) // sizeof(double)))
        cdef Row* rows = <Row*>view_states(rows_array).data if row_count else NULL
        for fit in range(counts.shape[0]):
            window = self.get_windows(groups[fit // series_count]) + fit % series_count
            for i in range(window.count):
                rows[i] = get_row(window, i)[0]
            rows += window.count
        return counts_array, rows_array

    def add_window_rows(
        self, list keys, const int64_t[:, ::1] counts, const double[:, ::1] rows, bint is_restore
    ):
        """Add the `counts` and `rows` of WindowRows to the windows of the distinct `keys`.

        If `is_restore`, the windows must be empty, and also take the sizes of their front stacks.
        """
        cdef Py_ssize_t fit, i, stop = 0, series_count = self.series_count
        cdef Py_ssize_t group_count = len(self.index.keys)
        cdef Window* window
        cdef int32_t* groups = <int32_t*>allocate_zeros(len(keys) * sizeof(int32_t))
        try:
            self.find_or_append_keys(keys, groups)
            for fit in range(counts.shape[0]):
                window = self.get_windows(groups[fit // series_count]) + fit % series_count
                reserve_rows(window, self.window_size, counts[fit, 0])
            self.is_modified = True
            for fit in range(counts.shape[0]):
                window = self.get_windows(groups[fit // series_count]) + fit % series_count
                for i in range(stop, stop + counts[fit, 0]):
                    push_row(window, self.window_size, <const Row*>&rows[i, 0])
                stop += counts[fit, 0]
                if is_restore:
                    split_stacks(window, min(counts[fit, 1], window.count))
        except MemoryError:
            self.index.truncate_keys(group_count)
            raise
        finally:
            free(groups)

    # These methods compute statistics from the slots.

    cdef double compute_group_statistic(self, Py_ssize_t group, int statistic, double* df) noexcept:
        """Return `statistic` for a `group` with one series, as Line computes it.

        For SLOPE_P, return the t statistic and write its degrees of freedom to `df`.
        """
        cdef Model model = Model(2, 0)
        cdef StandardErrors errors
        cdef double ss_regression
        # SLOPE has a separate get_state call, so that the compiler omits the unused fields from a
        # window's last merge.
        if statistic == SLOPE and not self.halflife:
            return compute_statistic(self.get_state(group, 0), SLOPE, model)
        cdef State state = self.get_state(group, 0)
        cdef bint has_scaled_fit = self.halflife != 0 and is_scaled(state)
        cdef ScaledFit fit
        if has_scaled_fit:
            fit = fit_scaled_state(read_discounted_state(self.get_slot(group), 1), 2, 0)
            if statistic == R2:
                return fit.ss_regression / (fit.ss_regression + fit.ss_residual)
            state = fit.line
        if statistic == SLOPE or statistic == ROWS_USED or statistic == INTERCEPT:
            return compute_statistic(state, statistic, model)
        if statistic == R2:
            ss_regression = compute_statistic(state, SS_REGRESSION, model)
            return ss_regression / (ss_regression + compute_statistic(state, SS_RESIDUAL, model))
        if has_scaled_fit:
            errors = fit.errors
        elif self.halflife:
            errors = compute_standard_errors(
                state, read_discounted_state(self.get_slot(group), 1).squared, model, False
            )
        else:
            errors.df = max(state.n - 2, 0.0)
            errors.sigma = compute_statistic(state, SIGMA, model)
            errors.slope = compute_statistic(state, SLOPE_STDERR, model)
        df[0] = errors.df
        if statistic == SIGMA:
            return errors.sigma
        if statistic == SLOPE_STDERR:
            return errors.slope
        return compute_statistic(state, SLOPE, model) / errors.slope

    cpdef get_statistic(self, Py_ssize_t group, int statistic, compute_pvalue):
        """Return one of LIVE_STATISTICS for one fit. compute_pvalue(t, df) gives SLOPE_P."""
        cdef double df = 0
        cdef double value = self.compute_group_statistic(group, statistic, &df)
        return compute_pvalue(value, df) if statistic == SLOPE_P else value
