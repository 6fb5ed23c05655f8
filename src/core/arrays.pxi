# These functions merge, rescale and range-check arrays of states.

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from core.limits cimport compute_state_flags
from core.memory cimport StateArray, ceil_divide, get_part, get_state, set_state
from core.merge cimport merge_inline
from core.state cimport (
    FIELDS, LANES, UNWEIGHTED_FIELDS, WEIGHTED_FIELDS, Lanes, State, get_lane, is_empty,
    make_empty_state, read_state, rescale_state, set_lane,
)

SHORT_FIELDS = {False: UNWEIGHTED_FIELDS, True: WEIGHTED_FIELDS}


cdef State merge_states(State a, State b) noexcept nogil:
    return b if is_empty(a) else merge_inline(a, b, False)


cdef void merge_lanes(const Lanes* a, const Lanes* b, Lanes* out) noexcept nogil:
    """Merge `a` and `b` lane by lane into `out`, which may alias either."""
    cdef Lanes merged  # `merged` is a local, so that it aliases no argument.
    cdef Py_ssize_t lane
    for lane in range(LANES):  # vectorized
        set_lane(&merged, lane, merge_inline(get_lane(a, lane), get_lane(b, lane), False))
    out[0] = merged


def merge_pair(first, second):
    """Return the elementwise merge of two state arrays of shape (n_fields, ...)."""
    result = empty(first.shape if len(first) == FIELDS else (FIELDS,) + first.shape[1:])
    cdef StateArray a = view_states(first), b = view_states(second), out = view_states(result)
    cdef Lanes left, right
    cdef Py_ssize_t tile
    if out.count == 1:
        set_state(out, 0, merge_states(get_state(a, 0), get_state(b, 0)))
        return result
    with nogil:
        for tile in range(ceil_divide(out.count, LANES)):
            load_lanes(a, tile * LANES, &left)
            load_lanes(b, tile * LANES, &right)
            merge_lanes(&left, &right, &left)
            store_lanes(out, tile * LANES, &left)
    return result


def merge_parts(parts, result, Py_ssize_t first, Py_ssize_t stop):
    """Merge `parts`, of shape (n_parts, n_fields, count), in order along axis 0 into `result`.

    `first` and `stop` are indices of tiles of LANES states.
    """
    cdef StateArray source = view_states(parts), out = view_states(result)
    cdef Py_ssize_t part, tile, n_parts = len(parts)
    cdef State scalar_total = make_empty_state()
    cdef Lanes total, addend
    source.n_fields = parts.shape[1]
    with nogil:
        if out.count == 1:
            for part in range(n_parts):
                scalar_total = merge_states(scalar_total, get_state(get_part(source, part, 1), 0))
            set_state(out, 0, scalar_total)
        else:
            for part in range(n_parts):
                for tile in range(first, stop):
                    load_lanes(get_part(source, part, out.count), tile * LANES, &addend)
                    if part:
                        load_lanes(out, tile * LANES, &total)
                        merge_lanes(&total, &addend, &addend)
                    store_lanes(out, tile * LANES, &addend)


def merge_at(
    target, const int32_t[::1] target_indices, source, bint is_target_empty, Py_ssize_t first,
    Py_ssize_t stop,
):
    """Merge source[:, i] into target[:, target_indices[i]] for i from `first` to `stop`.

    `target_indices` must be increasing. `is_target_empty` means that `target` is all zeros.
    """
    cdef StateArray out = view_states(target), states = view_states(source)
    cdef Lanes total, addend
    cdef Py_ssize_t k, lane, lane_count
    cdef const int32_t* indices
    cdef bint is_contiguous
    memset(&total, 0, sizeof(Lanes))
    with nogil:
        while first < stop:
            lane_count, indices = min(<Py_ssize_t>LANES, stop - first), &target_indices[first]
            is_contiguous = lane_count == LANES and indices[LANES - 1] - indices[0] == LANES - 1
            load_lanes(states, first, &addend)
            if is_contiguous and not is_target_empty:
                load_lanes(out, indices[0], &total)
            for k in range(0 if is_contiguous or is_target_empty else <int>FIELDS):
                for lane in range(lane_count):
                    total.field[k][lane] = out.data[k * out.count + indices[lane]]
            if not is_target_empty:
                merge_lanes(&total, &addend, &addend)
            if is_contiguous:
                store_lanes(out, indices[0], &addend)
            for k in range(0 if is_contiguous else <int>FIELDS):
                for lane in range(lane_count):
                    out.data[k * out.count + indices[lane]] = addend.field[k][lane]
            first += lane_count


def rescale_x(state_array, double numerator, double denominator):
    """Rescale states in place, as if each x had been multiplied by numerator / denominator."""
    cdef StateArray states = view_states(state_array)
    cdef Lanes lanes
    cdef Py_ssize_t tile, lane
    with nogil:
        for tile in range(ceil_divide(states.count, LANES)):
            load_lanes(states, tile * LANES, &lanes)
            for lane in range(LANES):  # vectorized
                set_lane(
                    &lanes, lane, rescale_state(get_lane(&lanes, lane), numerator, denominator)
                )
            store_lanes(states, tile * LANES, &lanes)


cdef inline int64_t assess_range_inline(
    StateArray states, int n_fields, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    cdef int64_t flags = 0
    cdef Py_ssize_t i
    for i in range(first, stop):  # vectorized
        flags |= compute_state_flags(read_state(states.data + i, states.count, n_fields))
    return flags


cdef int64_t collect_range_flags(
    StateArray states, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    if states.n_fields == UNWEIGHTED_FIELDS:
        return assess_range_inline(states, UNWEIGHTED_FIELDS, first, stop)
    return assess_range_inline(states, WEIGHTED_FIELDS, first, stop)


def collect_state_flags(state_array, Py_ssize_t first=0, Py_ssize_t stop=-1):
    """Return the union of the flags of states `first` to `stop`, or of all states by default."""
    cdef StateArray states = view_states(state_array)
    cdef int64_t flags
    if stop < 0:
        return collect_range_flags(states, 0, states.count)
    with nogil:
        flags = collect_range_flags(states, first, stop)
    return flags
