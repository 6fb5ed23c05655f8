# These functions view NumPy arrays, and copy states between arrays and lanes.
#
# A thread can have as little as 128 KB of stack, as under musl, so no call chain in the kernel may
# use over 80 KB. Larger buffers come from allocate_scratch. GCC's -fstack-usage measures frames.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memset

from core.memory cimport StateArray, align_to_cache_line, copy_lanes, prefetch_bytes
from core.state cimport FIELDS, LANES, UNWEIGHTED_FIELDS, Lanes


cdef StateArray view_states(object array) except *:
    """View an array of shape (n_fields, ...), which the caller must keep alive.

    This is faster than a memoryview, which matters for small input.
    """
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef StateArray states = StateArray(
        <double*>view.buf, view.len // 8 // view.shape[0], view.shape[0]
    )
    PyBuffer_Release(&view)
    return states


cdef allocate_scratch(Py_ssize_t n_bytes):
    """Allocate an array with `n_bytes` usable bytes, starting at get_aligned_pointer(array)."""
    return empty(n_bytes // 8 + 9)


cdef void* get_aligned_pointer(scratch) except NULL:
    return align_to_cache_line(view_states(scratch).data)


cdef void load_lanes(StateArray states, Py_ssize_t first, Lanes* lanes) noexcept nogil:
    """Load states `first` to `first + LANES`, with defaults for absent states and fields."""
    cdef Py_ssize_t k, count = states.count - first
    # Prefetch the fields explicitly, because there are more fields than the hardware prefetcher has
    # streams.
    for k in range(states.n_fields if first % (LANES * LANES) < LANES else 0):
        prefetch_bytes(states.data + k * states.count + first, 8 * min(count, LANES * LANES))
    if count < LANES or states.n_fields < FIELDS:
        memset(lanes, 0, sizeof(Lanes))
    for k in range(states.n_fields):
        copy_lanes(lanes.field[k], states.data + k * states.count + first, count)
    if states.n_fields == UNWEIGHTED_FIELDS:
        # The weight field of an unweighted state equals n.
        copy_lanes(lanes.field[UNWEIGHTED_FIELDS], lanes.field[0], LANES)


cdef void store_lanes(StateArray states, Py_ssize_t first, const Lanes* lanes) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(states.n_fields):
        copy_lanes(states.data + k * states.count + first, lanes.field[k], states.count - first)
