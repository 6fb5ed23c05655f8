# The sliding window of one fit is a ring buffer of rows, aggregated by two stacks (Tangwongsan,
# Hirzel and Schneider, 2017). No row is ever subtracted.
#
# The oldest rows form the front stack, in which state i covers rows i to front_count - 1. The rest
# form the back stack, in which state i covers rows front_count to i. The window's state is the
# merge of the first and the last. If the front stack is empty at an eviction, all rows move to it.
#
# Adding a row only invalidates stack states, and a read recomputes them. So the result
# depends on the rows and front_count alone, not on when the window was read.

from libc.stdlib cimport free, malloc

from core.double_double cimport subtract_dd, subtract_to_double
from core.merge cimport merge_inline
from core.state cimport make_empty_state

cdef enum:
    MIN_WINDOW_CAPACITY = 4


cdef struct WindowSize:
    Py_ssize_t row_count  # `row_count` is 0 if the size is a duration.
    DoubleDouble duration  # `duration` is in nanoseconds.


cdef struct Window:
    # `rows` is in time order, or else in arrival order. The stack states follow it in the same
    # allocation.
    Row* rows
    Py_ssize_t capacity
    Py_ssize_t head  # `head` is the offset of row 0 in `rows`.
    Py_ssize_t count
    Py_ssize_t front_count
    Py_ssize_t valid_start  # The stack states valid_start to valid_stop - 1 are up to date.
    Py_ssize_t valid_stop  # The invariant is valid_start <= front_count <= valid_stop.


cdef inline Py_ssize_t get_ring_offset(const Window* window, Py_ssize_t index) noexcept nogil:
    index += window.head
    return index - window.capacity if index >= window.capacity else index


cdef inline Row* get_row(const Window* window, Py_ssize_t index) noexcept nogil:
    return window.rows + get_ring_offset(window, index)


cdef inline State* get_stack_state(const Window* window, Py_ssize_t index) noexcept nogil:
    return <State*>(window.rows + window.capacity) + get_ring_offset(window, index)


cdef int reserve_rows(Window* window, WindowSize size, Py_ssize_t added_count) except -1:
    """Resize the buffer if it cannot take `added_count` more rows, or is four times too large."""
    cdef Py_ssize_t i, required_capacity = max(
        window.count + added_count, <Py_ssize_t>MIN_WINDOW_CAPACITY
    )
    cdef Py_ssize_t capacity = max(required_capacity, 2 * window.count)
    if size.row_count:
        required_capacity, capacity = (
            min(required_capacity, size.row_count), min(capacity, size.row_count)
        )
    if required_capacity <= window.capacity <= 4 * required_capacity:
        return 0
    cdef Window resized_window = window[0]
    resized_window.rows = <Row*>malloc(capacity * (sizeof(Row) + sizeof(State)))
    if resized_window.rows == NULL:
        raise MemoryError
    resized_window.capacity, resized_window.head = capacity, 0
    for i in range(window.count):
        resized_window.rows[i] = get_row(window, i)[0]
    for i in range(window.valid_start, window.valid_stop):
        get_stack_state(&resized_window, i)[0] = get_stack_state(window, i)[0]
    free(window.rows)
    window[0] = resized_window
    return 0


cdef inline void split_stacks(Window* window, Py_ssize_t front_count) noexcept nogil:
    window.front_count = window.valid_start = window.valid_stop = front_count


cdef inline void evict_row(Window* window) noexcept nogil:
    if window.front_count == 0:
        split_stacks(window, window.count)
    window.head = get_ring_offset(window, 1)
    window.count -= 1
    window.front_count -= 1
    window.valid_start -= window.valid_start > 0
    window.valid_stop -= 1


cdef inline bint is_expired(DoubleDouble time, DoubleDouble now, WindowSize size) noexcept nogil:
    return subtract_to_double(subtract_dd(now, time), size.duration) >= 0


cdef void insert_late_row(Window* window, const Row* row) noexcept nogil:
    """Insert `row` in order of time, at a cost proportional to the number of later rows."""
    cdef Py_ssize_t i, index = window.count
    while index and subtract_to_double(row.time, get_row(window, index - 1).time) < 0:
        get_row(window, index)[0] = get_row(window, index - 1)[0]
        index -= 1
    get_row(window, index)[0] = row[0]
    window.count += 1
    if index >= window.front_count:
        window.valid_stop = min(window.valid_stop, index)
        return
    window.valid_start = max(window.valid_start, index) + 1
    for i in range(window.front_count, window.valid_start - 1, -1):
        get_stack_state(window, i)[0] = get_stack_state(window, i - 1)[0]
    window.front_count += 1
    window.valid_stop = window.front_count


cdef inline void push_row(Window* window, WindowSize size, const Row* row) noexcept nogil:
    """Add `row`, for which reserve_rows has reserved capacity, and evict the expired rows."""
    cdef DoubleDouble latest_time
    if size.row_count:
        if window.count == size.row_count:
            evict_row(window)
    elif window.count:
        latest_time = get_row(window, window.count - 1).time
        if subtract_to_double(row.time, latest_time) < 0:
            if not is_expired(row.time, latest_time, size):
                insert_late_row(window, row)
            return
        while window.count and is_expired(get_row(window, 0).time, row.time, size):
            evict_row(window)
    get_row(window, window.count)[0] = row[0]
    window.count += 1


cdef void accumulate_stack(
    Window* window, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t step, bint is_new_stack
) noexcept nogil:
    """Compute the cumulative stack states at the indices in range(start, stop, step)."""
    cdef State state = make_empty_state()
    if not is_new_stack:
        state = get_stack_state(window, start - step)[0]
    while start != stop:
        state = merge_inline(state, to_row_state(get_row(window, start)), True)
        get_stack_state(window, start)[0] = state
        start += step


cdef inline State compute_window_state(Window* window) noexcept nogil:
    cdef Py_ssize_t front_count = window.front_count, count = window.count
    if window.valid_start:
        accumulate_stack(window, window.valid_start - 1, -1, -1, window.valid_start == front_count)
    if window.valid_stop < count:
        accumulate_stack(window, window.valid_stop, count, 1, window.valid_stop == front_count)
    window.valid_start, window.valid_stop = 0, count
    if count == 0:
        return make_empty_state()
    if front_count == 0 or front_count == count:
        return get_stack_state(window, 0 if front_count else count - 1)[0]
    return merge_inline(get_stack_state(window, 0)[0], get_stack_state(window, count - 1)[0], False)
