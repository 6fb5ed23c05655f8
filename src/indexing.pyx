"""Row indices of groups and of time windows. This scalar module is compiled only once."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from core.memory cimport BLOCK, ceil_divide
from groups.counting_sort cimport advance_cursor, convert_sizes_to_starts

import numpy

cdef object empty = numpy.empty, zeros = numpy.zeros


cdef struct GroupRange:
    uint32_t first
    uint32_t count
    bint covers_all_codes  # `covers_all_codes` is true if no code is outside the range.


cdef inline Py_ssize_t select_rows(
    const int32_t* codes, Py_ssize_t count, GroupRange groups, uint32_t* rows
) noexcept nogil:
    """Fill `rows` with the indices whose code is in `groups`, branch-free. Return their count."""
    cdef uint8_t is_selected[BLOCK + 8]
    cdef uint64_t packed_flags
    cdef Py_ssize_t i, k, n_selected = 0
    for i in range(count):
        is_selected[i] = <uint32_t>codes[i] - groups.first < groups.count
    memset(is_selected + count, 0, 8)
    # The flags are loaded eight at a time, because each load would stall on the preceding store.
    for i in range(ceil_divide(count, 8)):
        memcpy(&packed_flags, is_selected + 8 * i, 8)
        for k in range(8):
            rows[n_selected] = 8 * i + k
            n_selected += (packed_flags >> (8 * k)) & 1
    return n_selected


cdef uint32_t find_group_starts(
    const int32_t* codes, Py_ssize_t n_rows, GroupRange groups, uint32_t* starts
) noexcept nogil:
    """Fill `starts` with each group's offset among the sorted rows. Return the row count."""
    cdef uint32_t rows[BLOCK + 1]
    cdef Py_ssize_t i, block_start = 0, block_size
    memset(starts, 0, groups.count * sizeof(uint32_t))
    if groups.covers_all_codes:
        for i in range(n_rows):
            starts[codes[i]] += 1
    while block_start < n_rows and not groups.covers_all_codes:
        block_size = min(<Py_ssize_t>BLOCK, n_rows - block_start)
        for i in range(select_rows(codes + block_start, block_size, groups, rows)):
            starts[codes[block_start + rows[i]] - groups.first] += 1
        block_start += block_size
    return convert_sizes_to_starts(starts, groups.count)


def partition_rows(const int32_t[::1] codes, uint32_t first, uint32_t stop, bint covers_all_codes):
    """Stably sort the rows whose code is in [first, stop).

    Return the row indices, and each group's bounds in them, of shape (stop - first + 1,).
    """
    cdef GroupRange groups = GroupRange(first, stop - first, covers_all_codes)
    cdef const int32_t* code_data = &codes[0] if codes.shape[0] else NULL
    bounds_array = zeros(groups.count + 2, "u4")
    cdef uint32_t[::1] bounds = bounds_array
    cdef uint32_t rows[BLOCK + 1]
    cdef Py_ssize_t i, row, selected_count, start = 0, n_rows = codes.shape[0]
    with nogil:
        selected_count = find_group_starts(code_data, n_rows, groups, &bounds[1])
    order_array = empty(selected_count, "u4")
    cdef uint32_t[::1] order = order_array
    with nogil:
        while start < n_rows:
            for i in range(
                select_rows(code_data + start, min(BLOCK, n_rows - start), groups, rows)
            ):
                row = start + rows[i]
                order[advance_cursor(&bounds[1 + code_data[row] - first])] = row
            start += BLOCK
    return order_array, bounds_array[: groups.count + 1]


def rank_rows(const int32_t[::1] codes, uint32_t n_groups):
    """Return each row's index after a stable sort by code, and the n_groups + 1 group bounds."""
    bounds_array, ranks_array = zeros(n_groups + 1, "u4"), empty(codes.shape[0], numpy.intp)
    cdef uint32_t[::1] bounds = bounds_array
    cdef Py_ssize_t[::1] ranks = ranks_array
    cdef Py_ssize_t row
    with nogil:
        find_group_starts(&codes[0], codes.shape[0], GroupRange(0, n_groups, True), &bounds[1])
        for row in range(codes.shape[0]):
            ranks[row] = advance_cursor(&bounds[1 + codes[row]])
    return ranks_array, bounds_array.astype("i8")


def find_time_windows(
    const int64_t[::1] times,
    const int64_t[::1] bounds,
    uint64_t width,
    int64_t[::1] starts,
    int64_t[::1] ends,
):
    """Fill `starts` and `ends` with the first and last row index of each row's window.

    `times` must be sorted within each group, `bounds` has the n_groups + 1 group bounds, and
    `width` is in the unit of `times`.
    """
    cdef Py_ssize_t group, start, row, stop
    with nogil:
        for group in range(bounds.shape[0] - 1):
            start, stop = bounds[group], bounds[group + 1]
            for row in range(start, stop):
                while <uint64_t>times[row] - <uint64_t>times[start] >= width:
                    start += 1
                starts[row] = start
            for row in range(stop - 1, bounds[group] - 1, -1):
                ends[row] = row
                if row + 1 < stop and times[row + 1] == times[row]:
                    ends[row] = ends[row + 1]
