# A Buffer is scratch memory that a loop without the GIL can reallocate.

cimport cython

from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer


@cython.final
cdef class Buffer:
    """Reusable scratch memory for one thread, allocated by NumPy so that it uses huge pages."""

    cdef object owner
    cdef void* data
    cdef Py_ssize_t capacity  # The unit is bytes.

    cdef void* reserve(self, Py_ssize_t n_bytes) except NULL nogil:
        """Return `n_bytes` aligned bytes. The previous contents may be discarded."""
        if n_bytes >= self.capacity:
            with gil:
                self.owner, self.capacity = None, 0
                self.owner = allocate_scratch(n_bytes + n_bytes // 8 + 1)
                self.data = get_aligned_pointer(self.owner)
                self.capacity = n_bytes + n_bytes // 8 + 1
        return self.data
