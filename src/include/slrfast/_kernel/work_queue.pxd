# The C interface of src/work_queue.pyx.

cimport cython


cdef class WorkQueue:
    cdef cython.pymutex lock  # guards next_unit
    cdef Py_ssize_t next_unit
    cdef Py_ssize_t n_units
    cdef Py_ssize_t threads
    cdef Py_ssize_t min_units  # the minimum number of units in a range
    cdef Py_ssize_t max_units
    cdef unsigned long owner_thread
    # The number of units that the creating thread has taken since it last checked for signals.
    cdef Py_ssize_t unchecked_units

    cdef bint take_range(self, Py_ssize_t* first, Py_ssize_t* stop) except -1 nogil
