# These functions merge the states that have equal group codes.
#
# A block of states is sorted by code, and each lane merges an equal segment of that order. This
# balances the lanes for any group sizes, and keeps a running total in its lane until the code
# changes.

from libc.stdint cimport int32_t, uint32_t
from libc.string cimport memset

from core.memory cimport StateArray, copy_lanes, get_state, prefetch_bytes, set_state
from core.state cimport FIELDS, LANES, UNWEIGHTED_FIELDS, Lanes, State, get_lane, is_empty, set_lane

cdef enum:
    # A block of LANES segments fits the cache. A power of two would cause cache set conflicts.
    SEGMENT_LENGTH = 600


cdef void sort_by_code(
    const int32_t* codes, Py_ssize_t count, int32_t* starts, Py_ssize_t n_codes, int32_t* order
) noexcept nogil:
    """Fill order[:count] with the stable argsort of `codes`. `starts` is scratch of n_codes + 1."""
    cdef Py_ssize_t i
    cdef bint is_unsorted = False
    for i in range(count):
        order[i] = i
    for i in range(1, count):
        is_unsorted |= codes[i] < codes[i - 1]
    if not is_unsorted:
        return
    memset(starts, 0, 4 * (n_codes + 1))
    for i in range(count):
        starts[codes[i] + 1] += 1
    for i in range(n_codes):
        starts[i + 1] += starts[i]
    for i in range(count):
        order[starts[codes[i]]] = i
        starts[codes[i]] += 1


cdef inline void gather_lane(
    Lanes* lanes, Py_ssize_t lane, const double* source, Py_ssize_t stride, int n_fields
) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(n_fields):
        lanes.field[k][lane] = source[k * stride]


cdef inline void gather_lanes(
    Lanes* lanes, StateArray states, const int32_t* indices
) noexcept nogil:
    cdef Py_ssize_t k, lane
    for k in range(states.n_fields):
        for lane in range(LANES):
            lanes.field[k][lane] = states.data[k * states.count + indices[lane]]
    if states.n_fields == UNWEIGHTED_FIELDS:
        # The weight field of an unweighted state equals n.
        copy_lanes(lanes.field[UNWEIGHTED_FIELDS], lanes.field[0], LANES)


cdef void merge_sorted_block(
    StateArray out, StateArray block, const int32_t* codes, const int32_t* order, Py_ssize_t count
) noexcept nogil:
    """Merge state i of `block` into out[codes[i]], visiting i in `order`, which sorts `codes`."""
    cdef Py_ssize_t step, lane, segment_length = count // LANES
    cdef Lanes total, addend
    cdef int32_t indices[LANES]
    # `current_codes` holds the group code of each lane of `total`.
    cdef int32_t current_codes[LANES]
    # A lane's first group can continue the previous lane's last group, so its state is kept in
    # `first_totals` and merged after all lanes have finished.
    cdef State first_totals[LANES]
    cdef int32_t first_codes[LANES]
    cdef int32_t code
    cdef uint32_t empty_lanes
    memset(&addend, 0, sizeof(Lanes))
    for step in range(segment_length):
        for lane in range(LANES):
            indices[lane] = order[lane * segment_length + step]
        gather_lanes(&addend, block, indices)
        if step == 0:
            total = addend
            for lane in range(LANES):
                current_codes[lane] = first_codes[lane] = codes[indices[lane]]
            continue
        empty_lanes = 0
        for lane in range(LANES):
            code = codes[indices[lane]]
            if code == current_codes[lane]:
                continue
            if current_codes[lane] == first_codes[lane]:
                first_totals[lane] = get_lane(&total, lane)
            else:
                set_state(out, current_codes[lane], get_lane(&total, lane))
            current_codes[lane] = code
            gather_lane(&total, lane, out.data + code, out.count, FIELDS)
            empty_lanes |= <uint32_t>is_empty(get_lane(&total, lane)) << lane
        merge_lanes(&total, &addend, &total)
        for lane in range(LANES if empty_lanes else 0):
            if empty_lanes >> lane & 1:  # Copy, because a merge could change the low bits.
                set_lane(&total, lane, get_lane(&addend, lane))
    for lane in range(LANES if segment_length else 0):
        if current_codes[lane] == first_codes[lane]:
            first_totals[lane] = get_lane(&total, lane)
        else:
            set_state(out, current_codes[lane], get_lane(&total, lane))
        code = first_codes[lane]
        set_state(out, code, merge_states(get_state(out, code), first_totals[lane]))
    for step in range(LANES * segment_length, count):
        code = codes[order[step]]
        set_state(out, code, merge_states(get_state(out, code), get_state(block, order[step])))


def merge_by_code(target, const int32_t[::1] codes, source, Py_ssize_t first, Py_ssize_t stop):
    """Merge source[:, i] into target[:, codes[i]], in order, for i from `first` to `stop`."""
    cdef StateArray out = view_states(target), states = view_states(source), block = states
    cdef Py_ssize_t k, count, block_size = max(<Py_ssize_t>(LANES * SEGMENT_LENGTH), 2 * out.count)
    cdef int32_t[::1] order = empty(block_size, "i4"), starts = empty(out.count + 1, "i4")
    with nogil:
        while first < stop:
            count, block.data = min(block_size, stop - first), states.data + first
            for k in range(states.n_fields if block_size == LANES * SEGMENT_LENGTH else 0):
                prefetch_bytes(block.data + k * states.count, 8 * count)
            sort_by_code(&codes[first], count, &starts[0], out.count, &order[0])
            merge_sorted_block(out, block, &codes[first], &order[0], count)
            first += count
