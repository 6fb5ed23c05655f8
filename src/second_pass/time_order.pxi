# These functions check that the times of each series or group are monotonic. Equal and missing
# times are allowed, and ties are counted.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memset

from core.double_double cimport DoubleDouble, make_dd, multiply_ratio, subtract_to_double, to_flag
from core.memory cimport BLOCK
from input.layout cimport ColumnBuffer, ColumnValues
from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer
from slrfast._kernel.input cimport Rows, load_rows


cdef struct TimeOrder:
    # `latest_time` is in a unit common to all chunks, or NaN before the first time.
    DoubleDouble latest_time
    double direction  # `direction` is positive, negative, or 0 while all times are equal.
    double n_times
    double n_ties  # `n_ties` counts the times that equal their predecessor.


cdef inline bint advance_time(TimeOrder* order, DoubleDouble time) noexcept nogil:
    """Update `order` with `time`. Return False if it reverses the direction."""
    cdef double interval = subtract_to_double(time, order.latest_time)
    if time.hi == time.hi:
        order.latest_time = time
        order.n_times += 1
        order.n_ties += interval == 0
    if interval > 0 or interval < 0:
        if order.direction == 0:
            order.direction = interval
        return (interval > 0) == (order.direction > 0)
    return True


cdef inline Py_ssize_t count_monotonic_ties(
    const double* hi, const double* lo, Py_ssize_t count
) noexcept nogil:
    """Return the number of ties, or -1 if the times are not monotonic or one is missing."""
    cdef uint64_t any_decrease = 0, any_increase = 0
    cdef Py_ssize_t n_ties = 0
    cdef Py_ssize_t i
    cdef double interval
    for i in range(1, count):
        interval = subtract_to_double(make_dd(hi[i], lo[i]), make_dd(hi[i - 1], lo[i - 1]))
        any_decrease |= to_flag(not interval >= 0)
        any_increase |= to_flag(not interval <= 0)
        n_ties += interval == 0
    return -1 if any_decrease and any_increase else n_ties


cdef inline DoubleDouble get_time(
    ColumnValues times, Py_ssize_t i, DoubleDouble ratio
) noexcept nogil:
    cdef DoubleDouble time = make_dd(times.hi[i], times.lo[i])
    if ratio.hi == ratio.lo or fabs(time.hi) == INFINITY:
        return time
    return multiply_ratio(time, ratio.hi, ratio.lo)


cdef Py_ssize_t find_reversal_in_block(
    ColumnValues times, Py_ssize_t count, DoubleDouble ratio, const int32_t* groups,
    TimeOrder* orders,
) noexcept nogil:
    cdef TimeOrder updated_order
    cdef Py_ssize_t i, n_ties = -1
    if groups == NULL and count > 1:
        n_ties = count_monotonic_ties(times.hi, times.lo, count)
    if n_ties >= 0:
        updated_order = orders[0]
        if advance_time(&updated_order, get_time(times, 0, ratio)):
            n_ties += <Py_ssize_t>updated_order.n_ties
            if advance_time(&updated_order, get_time(times, count - 1, ratio)):
                updated_order.n_times, updated_order.n_ties = orders[0].n_times + count, n_ties
                orders[0] = updated_order
                return -1
    for i in range(count):
        if not advance_time(&orders[groups[i] if groups else 0], get_time(times, i, ratio)):
            return i
    return -1


def find_time_reversal(Rows rows, ratio, const int32_t[::1] groups, double[:, :, ::1] orders):
    """Return the first row at which the first column of `rows` reverses direction, or None.

    `orders`, of shape (n_series, n_groups, 5), holds a TimeOrder for each series and group.
    `groups` has each row's group code, or is None.
    """
    scratch = allocate_scratch(2 * sizeof(ColumnBuffer))
    cdef ColumnBuffer* buffer = <ColumnBuffer*>get_aligned_pointer(scratch)
    cdef double* zero_lo = <double*>memset(buffer + 1, 0, sizeof(ColumnBuffer))
    cdef DoubleDouble tick_ratio = make_dd(ratio[0], ratio[1])
    cdef const int32_t* block_groups = NULL
    cdef bint is_grouped = groups is not None
    cdef Py_ssize_t series, start, count, reversal_index = -1
    cdef ColumnValues times
    with nogil:
        for series in range(rows.layout.n_series):
            start = 0
            while start < rows.layout.n_rows and reversal_index < 0:
                count = min(<Py_ssize_t>BLOCK, rows.layout.n_rows - start)
                times = load_rows(&rows.layout, 0, series, NULL, start, count, buffer)
                if times.lo == NULL:
                    times.lo = zero_lo
                if is_grouped:
                    block_groups = &groups[start]
                reversal_index = find_reversal_in_block(
                    times, count, tick_ratio, block_groups, <TimeOrder*>&orders[series, 0, 0]
                )
                start += count if reversal_index < 0 else reversal_index
            if reversal_index >= 0:
                break
    return None if reversal_index < 0 else start
