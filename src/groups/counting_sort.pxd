# These functions are shared by all counting sorts.

from libc.stdint cimport uint32_t


cdef inline uint32_t convert_sizes_to_starts(uint32_t* sizes, Py_ssize_t count) noexcept nogil:
    """Replace `sizes` by its exclusive prefix sum. Return the total."""
    cdef uint32_t total = 0
    cdef Py_ssize_t i
    for i in range(count):
        sizes[i], total = total, total + sizes[i]
    return total


cdef inline size_t advance_cursor(uint32_t* cursor) noexcept nogil:
    """Post-increment a group's cursor. After the group's last row, it is the next group's start."""
    cursor[0] += 1
    return cursor[0] - 1
