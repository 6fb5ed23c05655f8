"""A queue from which threads take work inside one kernel call each, without the GIL."""

from cpython.exc cimport PyErr_CheckSignals


cdef extern from "pythread.h":
    unsigned long PyThread_get_thread_ident() nogil


cdef class WorkQueue:
    """A queue of `n_units` work units, in ranges of decreasing size for load balancing.

    A range has `min_units` to `max_units` units, except for the last. The ranges depend on
    `threads`, so a unit's result must not depend on its range.
    """

    def __init__(
        self, Py_ssize_t n_units, Py_ssize_t threads, Py_ssize_t min_units, Py_ssize_t max_units
    ):
        self.n_units, self.threads = n_units, max(threads, 1)
        self.min_units, self.max_units = max(min_units, 1), max(max_units, 1)
        self.owner_thread = PyThread_get_thread_ident()

    def cancel(self):
        """Discard the units that no thread has taken."""
        with self.lock:
            self.next_unit = self.n_units

    cdef bint take_range(self, Py_ssize_t* first, Py_ssize_t* stop) except -1 nogil:
        """Set `first` and `stop` to the next range of units. Return False if none is left.

        The thread that created the queue runs the signal handlers once it has taken `max_units`
        units, so this can raise KeyboardInterrupt.
        """
        cdef bint is_owner = PyThread_get_thread_ident() == self.owner_thread
        cdef Py_ssize_t remaining_units, unit_count
        if is_owner and self.unchecked_units >= self.max_units:
            self.unchecked_units = 0
            with gil:
                PyErr_CheckSignals()
        with self.lock:
            remaining_units = self.n_units - self.next_unit
            unit_count = remaining_units if self.threads == 1 else remaining_units // (
                4 * self.threads
            )
            unit_count = min(max(unit_count, self.min_units), self.max_units, remaining_units)
            first[0] = self.next_unit
            stop[0] = self.next_unit = first[0] + unit_count
        if is_owner:
            self.unchecked_units += unit_count
        return unit_count > 0
