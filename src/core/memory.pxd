# This file defines views of state arrays, and helpers for blocks of memory.
#
# An array of states is C-contiguous with shape (n_fields, ...), so each field is contiguous.
# Partial results, or parts, are stacked with shape (n_parts, n_fields, ...).

from libc.string cimport memcpy

from core.state cimport LANES, State, read_state, write_state

cdef enum:
    BLOCK = 2048  # A block of this many rows fits in the L1 cache.


cdef struct StateArray:
    double* data  # `data` has the shape (n_fields, count).
    Py_ssize_t count
    int n_fields


cdef inline State get_state(StateArray states, Py_ssize_t index) noexcept nogil:
    return read_state(states.data + index, states.count, states.n_fields)


cdef inline void set_state(StateArray states, Py_ssize_t index, State state) noexcept nogil:
    write_state(states.data + index, states.count, state)


cdef inline void copy_lanes(double* target, const double* source, Py_ssize_t count) noexcept nogil:
    """Copy min(count, LANES) doubles."""
    if count >= LANES:
        memcpy(target, source, LANES * 8)  # A memcpy of constant size compiles to vector moves.
    else:
        memcpy(target, source, count * 8)


cdef inline void prefetch_bytes(const void* start, Py_ssize_t size) noexcept nogil:
    """Read one byte of each cache line in `size` bytes, so that the cache misses overlap."""
    cdef Py_ssize_t cache_line
    cdef char _byte
    for cache_line in range((size + 63) // 64):
        _byte = (<volatile char*>start)[64 * cache_line]


cdef inline StateArray get_part(
    StateArray parts, Py_ssize_t index, Py_ssize_t count
) noexcept nogil:
    """Return part `index` of an array of shape (n_parts, n_fields, count)."""
    return StateArray(parts.data + index * parts.n_fields * count, count, parts.n_fields)


cdef inline Py_ssize_t ceil_divide(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline void* align_to_cache_line(void* memory) noexcept nogil:
    return <void*>((<size_t>memory + 63) & ~<size_t>63)


cdef inline void interleave_lanes(
    const double** sources, Py_ssize_t n_rows, double* out
) noexcept nogil:
    """Set out[row * LANES + lane] to sources[lane][row]."""
    cdef const double* a
    cdef const double* b
    cdef const double* c
    cdef const double* d
    cdef double* target
    cdef Py_ssize_t lane, row
    for lane in range(0, LANES, 4):  # Four values fill one vector store.
        a, b, c, d = sources[lane], sources[lane + 1], sources[lane + 2], sources[lane + 3]
        for row in range(n_rows):
            target = out + row * LANES + lane
            target[0], target[1], target[2], target[3] = a[row], b[row], c[row], d[row]
