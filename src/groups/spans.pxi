# This file reduces spans of rows to the states of their groups, and merges the spans.
#
# A span's states are stored as an array of structs, because they are accessed in random order.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from core.double_double cimport select
from core.memory cimport BLOCK, StateArray, ceil_divide, get_state, interleave_lanes, set_state
from core.state cimport FIELDS, LANES, Lanes, State, make_empty_state, write_state
from input.layout cimport ColumnBuffer
from slrfast._kernel.core cimport (
    allocate_scratch, get_aligned_pointer, load_lanes, merge_lanes, merge_states, store_lanes,
    view_states,
)
from slrfast._kernel.work_queue cimport WorkQueue

cdef enum:
    # A span is sorted in batches of about this many rows, plus SORTED_ROWS_PER_GROUP per group.
    # Shorter batches would need more merges, and the copies of longer ones would exceed the cache.
    MIN_SORTED_ROWS = 1 << 16
    SORTED_ROWS_PER_GROUP = 12
    MIN_MEAN_RUN_LENGTH = 128  # Runs of at least this mean length are reduced without sorting.
    SPANS_PER_ALLOCATION = 8  # One large array gets huge pages, which need fewer page faults.


cdef Py_ssize_t find_run_end(const uint32_t* codes, Py_ssize_t row, Py_ssize_t stop) noexcept nogil:
    """Return the index after the run of equal codes that starts at `row`, or `stop`."""
    cdef uint32_t code = codes[row], differences
    cdef Py_ssize_t i
    while row + 4 * LANES <= stop:
        differences = 0
        for i in range(4 * LANES):
            differences |= codes[row + i] ^ code
        if differences:
            break
        row += 4 * LANES
    while row < stop and codes[row] == code:
        row += 1
    return row


cdef Py_ssize_t count_runs(
    const uint32_t* codes, Py_ssize_t n_rows, Py_ssize_t limit
) noexcept nogil:
    """Return the number of runs of equal codes, stopping early once it exceeds `limit`."""
    cdef Py_ssize_t i, first = 1
    cdef uint32_t n_runs = 1
    while first < n_rows and n_runs <= limit:
        for i in range(first, min(first + BLOCK, n_rows)):
            n_runs += codes[i] != codes[i - 1]
        first += BLOCK
    return n_runs


cdef struct PackedState:
    double field[FIELDS]  # The fields are in the order of a state array.


cdef inline PackedState pack_state(State state) noexcept nogil:
    cdef PackedState result
    write_state(result.field, 1, state)
    return result


cdef struct SpanResult:
    Py_ssize_t n_groups  # Only the groups that occur in the span are stored.
    PackedState* states
    # key_values and key_null_mask have shape (n_columns, n_groups).
    int64_t* key_values
    uint8_t* key_null_mask


@cython.final
cdef class SpanReducer:
    """A reducer of spans for use by one thread. It reuses its buffers, as page faults are slow."""

    cdef ChunkedRows chunks
    cdef GroupSorter sorter
    cdef Buffer scratch
    # The following attributes describe the current span.
    cdef Py_ssize_t start, n_rows
    cdef const uint32_t* codes
    cdef StateArray totals  # `totals` and `is_present` are indexed by code.
    cdef uint8_t* is_present

    def __init__(self, ChunkedRows chunks):
        self.chunks, self.sorter, self.scratch = chunks, GroupSorter(chunks), Buffer()

    cdef Py_ssize_t reduce_span(
        self, Py_ssize_t start, Py_ssize_t n_rows, uint32_t* codes, Py_ssize_t n_groups,
        PackedState* states,
    ) except -1 nogil:
        """Reduce `n_rows` rows from `start` by `codes`, which are below `n_groups`.

        Write the state and the code of each group that occurs to the start of `states` and `codes`,
        and return the number of those groups.
        """
        cdef Py_ssize_t group, n_present = 0, max_runs = n_rows // MIN_MEAN_RUN_LENGTH
        cdef ColumnBuffer* buffers = <ColumnBuffer*>self.scratch.reserve(
            3 * sizeof(ColumnBuffer) + (sizeof(PackedState) + 4 + 1) * n_groups
        )
        self.start, self.n_rows, self.codes = start, n_rows, codes
        self.totals = StateArray(<double*>(buffers + 3), n_groups, FIELDS)
        cdef uint32_t* sizes = <uint32_t*>(self.totals.data + FIELDS * n_groups)
        self.is_present = <uint8_t*>memset(sizes + n_groups, False, n_groups)
        if count_runs(codes, n_rows, max_runs) <= max_runs:
            self.reduce_runs()
        else:
            self.sort_and_reduce(sizes, buffers)
        for group in range(n_groups):
            if self.is_present[group]:
                states[n_present] = pack_state(get_state(self.totals, group))
                codes[n_present] = group
                n_present += 1
        return n_present

    cdef void reduce_runs(self) noexcept nogil:
        """Fill `totals` and `is_present` by reducing each run of equal codes without a copy."""
        cdef Py_ssize_t row = 0, stop, code
        cdef State run_state
        while row < self.n_rows:
            stop, code = find_run_end(self.codes, row, self.n_rows), self.codes[row]
            run_state = self.chunks.reduce_rows(self.start + row, self.start + stop)
            if self.is_present[code]:
                run_state = merge_states(get_state(self.totals, code), run_state)
            set_state(self.totals, code, run_state)
            self.is_present[code] = True
            row = stop

    cdef int sort_and_reduce(self, uint32_t* sizes, ColumnBuffer* buffers) except -1 nogil:
        """Fill `totals` and `is_present` by sorting. `sizes` is scratch for one count per group."""
        cdef Py_ssize_t sorted_rows, group, offset = 0
        cdef Py_ssize_t n_rows = self.n_rows, n_groups = self.totals.count
        cdef Py_ssize_t batch_rows = MIN_SORTED_ROWS + SORTED_ROWS_PER_GROUP * n_groups
        batch_rows = ceil_divide(n_rows, max(1, (n_rows + batch_rows // 2) // batch_rows))
        cdef uint8_t* is_present = self.is_present
        cdef bint allow_origin = True
        while offset < n_rows:
            sorted_rows = min(batch_rows, n_rows - offset)
            memset(sizes, 0, 4 * n_groups)
            count_codes(self.codes + offset, sorted_rows, sizes)
            self.sorter.allocate_groups(sizes, n_groups, False)
            while not self.sorter.add_rows(
                self.start + offset, self.codes + offset, sorted_rows, buffers, allow_origin
            ):
                allow_origin = False
                self.sorter.allocate_groups(sizes, n_groups, False)
            self.sorter.reduce_groups(self.start + offset, self.totals, 0, offset > 0)
            for group in range(n_groups):
                is_present[group] |= sizes[group] != 0
            offset += sorted_rows
        return 0


@cython.final
cdef class GroupedSpans:
    """The reduction of rows `start` to `stop` by `keys`, in spans of `span_rows` rows.

    Run reduce_spans over all `n_spans` spans. If one has more than `max_codes` codes, it sets
    `is_rejected`, and there is no result.
    """

    cdef ChunkedRows chunks
    cdef KeyColumns keys
    cdef Py_ssize_t start, stop, span_rows, max_codes
    cdef list owners
    cdef SpanResult* results
    cdef readonly Py_ssize_t n_spans
    cdef readonly bint is_rejected

    def __init__(self, ChunkedRows chunks, KeyColumns keys, start, stop, span_rows, max_codes):
        self.chunks, self.keys, self.start, self.stop = chunks, keys, start, stop
        self.span_rows, self.max_codes = span_rows, max_codes
        self.n_spans = ceil_divide(stop - start, span_rows)
        self.owners = [allocate_scratch(self.n_spans * sizeof(SpanResult))]
        self.results = <SpanResult*>get_aligned_pointer(self.owners[0])

    cdef char* allocate_results(self, Py_ssize_t n_bytes) except NULL with gil:
        scratch = allocate_scratch(n_bytes)
        self.owners.append(scratch)
        return <char*>get_aligned_pointer(scratch)

    def reduce_spans(self, WorkQueue queue not None):
        """Encode the keys and reduce the rows of each span in `queue`."""
        cdef KeyEncoder encoder = KeyEncoder(self.keys)
        cdef SpanReducer reducer = SpanReducer(self.chunks)
        cdef Buffer codes_buffer = Buffer()
        cdef uint32_t* codes = <uint32_t*>codes_buffer.reserve(4 * self.span_rows)
        cdef Py_ssize_t first, stop, span, row, n_rows, n_codes, n_bytes, n_values, free_bytes = 0
        cdef Py_ssize_t bytes_per_group = sizeof(PackedState) + 9 * self.keys.n_columns
        cdef char* free_memory = NULL
        cdef SpanResult* result
        with nogil:
            while not self.is_rejected and queue.take_range(&first, &stop):
                for span in range(first, stop):
                    row, result = self.start + span * self.span_rows, &self.results[span]
                    n_rows = min(self.span_rows, self.stop - row)
                    n_codes = encoder.encode_span(row, row + n_rows, <int32_t*>codes)
                    if n_codes > self.max_codes:
                        self.is_rejected = True
                        break
                    n_bytes = ceil_divide(n_codes * bytes_per_group, 64) * 64
                    if free_bytes < n_bytes:
                        free_bytes = n_bytes * min(
                            ceil_divide(self.n_spans - span, queue.threads),
                            <Py_ssize_t>SPANS_PER_ALLOCATION,
                        )
                        free_memory = self.allocate_results(free_bytes)
                    result.states = <PackedState*>free_memory
                    result.n_groups = reducer.reduce_span(
                        row, n_rows, codes, n_codes, result.states
                    )
                    n_values = result.n_groups * self.keys.n_columns
                    result.key_values = <int64_t*>(result.states + result.n_groups)
                    result.key_null_mask = <uint8_t*>(result.key_values + n_values)
                    encoder.decode_keys(
                        codes, result.n_groups, result.key_values, result.key_null_mask
                    )
                    n_bytes = ceil_divide(result.n_groups * bytes_per_group, 64) * 64
                    free_memory, free_bytes = free_memory + n_bytes, free_bytes - n_bytes

    def collect_keys(self, Py_ssize_t column):
        """Return one column's key for each state of each span, and their null mask.

        A key is read as an integer, or else is a code in the column's entry of `keys.text_tables`.
        """
        cdef Py_ssize_t span, group_count, offset = 0
        cdef const SpanResult* result
        for span in range(self.n_spans):
            offset += self.results[span].n_groups
        values_array, mask_array = empty(offset, "i8"), empty(offset, "u1")
        cdef int64_t[::1] values = values_array
        cdef uint8_t[::1] null_mask = mask_array
        offset = 0
        for span in range(self.n_spans):
            result, group_count = &self.results[span], self.results[span].n_groups
            memcpy(&values[offset], result.key_values + column * group_count, 8 * group_count)
            memcpy(&null_mask[offset], result.key_null_mask + column * group_count, group_count)
            offset += group_count
        return values_array, mask_array.view(bool)

    def merge_spans(
        self, const int32_t[::1] group_indices, out, Py_ssize_t first, Py_ssize_t stop
    ):
        """Merge the spans' states, in order, into states `first` to `stop` of `out`.

        `group_indices` has the index in `out` of each state of each span, concatenated. `first`
        must be a multiple of LANES.
        """
        cdef Py_ssize_t group_count = stop - first, span, i, offset = 0, index, min_index, end_index
        cdef StateArray target = view_states(out)
        scratch = allocate_scratch(sizeof(void*) * (group_count + LANES))
        # pending[i] is the next state to merge into group first + i, or NULL.
        cdef const PackedState** pending = <const PackedState**>get_aligned_pointer(scratch)
        with nogil:
            memset(pending, 0, sizeof(void*) * (group_count + LANES))
            for span in range(self.n_spans):
                min_index, end_index = group_count, 0
                for i in range(self.results[span].n_groups):
                    index = group_indices[offset + i] - first
                    if 0 <= index < group_count:
                        # A span can have two states for one key, such as 0 and -0.
                        if pending[index] != NULL:
                            merge_pending_states(pending, target, first, index // LANES)
                        pending[index] = self.results[span].states + i
                        min_index, end_index = min(min_index, index), max(end_index, index + 1)
                for i in range(min_index // LANES, ceil_divide(end_index, LANES)):
                    merge_pending_states(pending, target, first, i)
                offset += self.results[span].n_groups


cdef void merge_pending_states(
    const PackedState** pending, StateArray target, Py_ssize_t first, Py_ssize_t tile
) noexcept nogil:
    """Merge one tile's pending states into `target`. Its other states are unchanged."""
    cdef PackedState empty_state = pack_state(make_empty_state())
    cdef const double* sources[LANES]
    cdef uint64_t is_pending[LANES]
    cdef uint64_t any_pending = 0
    cdef Lanes total, addend, merged
    cdef Py_ssize_t lane, k
    pending += tile * LANES
    for lane in range(LANES):
        is_pending[lane] = pending[lane] != NULL
        any_pending |= is_pending[lane]
        sources[lane] = <const double*>(pending[lane] if is_pending[lane] else &empty_state)
        pending[lane] = NULL
    if not any_pending:
        return
    interleave_lanes(sources, FIELDS, <double*>&addend)
    load_lanes(target, first + tile * LANES, &total)
    merge_lanes(&total, &addend, &merged)
    for k in range(FIELDS):
        for lane in range(LANES):
            total.field[k][lane] = select(
                is_pending[lane], merged.field[k][lane], total.field[k][lane]
            )
    store_lanes(target, first + tile * LANES, &total)
