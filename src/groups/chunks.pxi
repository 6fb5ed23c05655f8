# ChunkedRows reads consecutive 1-D chunks as one sequence of rows.

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset

from core.memory cimport BLOCK
from core.state cimport State, make_empty_state
from input.layout cimport (
    WEIGHT, ColumnBuffer, ColumnValues, Layout, can_have_lo, locate_rows
)
from slrfast._kernel.core cimport merge_states
from slrfast._kernel.input cimport Rows, load_values
from slrfast._kernel.series cimport reduce_range

cdef enum:
    MAX_COMPONENTS = 5  # A row has at most hi and lo of x, hi and lo of y, and the weight.


cdef Py_ssize_t find_chunk_index(
    const int64_t* ends, Py_ssize_t n_chunks, Py_ssize_t row, Py_ssize_t* chunk_row
) noexcept nogil:
    """Return the index of the chunk that contains `row`, and write the row's index in it."""
    cdef Py_ssize_t low = 0, high = n_chunks - 1, middle
    while low < high:
        middle = (low + high) // 2
        if ends[middle] > row:
            high = middle
        else:
            low = middle + 1
    chunk_row[0] = row - (ends[low - 1] if low else 0)
    return low


@cython.final
cdef class ChunkedRows:
    """A list of Rows with the same column types, indexed from the first row of the first chunk."""

    cdef list owners
    cdef const size_t[::1] addresses  # addresses[i] is the address of chunk i's Layout.
    cdef const int64_t[::1] ends
    cdef Py_ssize_t first_row  # This is the first chunk's row offset in the whole input.
    cdef int n_columns
    cdef bint has_lo[3]  # has_lo[role] is true if that column's type can have a lo component.
    cdef Py_ssize_t n_components  # This is the number of doubles per row.

    def __init__(self, list chunks):
        cdef Rows rows
        cdef int role
        self.owners = chunks
        self.addresses = numpy.array([<size_t>&rows.layout for rows in chunks], numpy.uintp)
        self.ends = numpy.cumsum([rows.layout.n_rows for rows in chunks], dtype="i8")
        rows = chunks[0]
        self.first_row, self.n_columns = rows.layout.first_row, rows.layout.n_columns
        for role in range(self.n_columns):
            self.has_lo[role] = can_have_lo(&rows.layout.columns[role]) and role != WEIGHT
            self.n_components += 1 + self.has_lo[role]

    cdef const Layout* find_chunk(self, Py_ssize_t row, Py_ssize_t* chunk_row) noexcept nogil:
        """Return the layout of the chunk that contains `row`, and write the row's index in it."""
        cdef Py_ssize_t chunk = find_chunk_index(&self.ends[0], self.ends.shape[0], row, chunk_row)
        return <const Layout*>self.addresses[chunk]

    cdef Py_ssize_t load_block(
        self, Py_ssize_t start, Py_ssize_t max_rows, ColumnBuffer* buffers, ColumnValues* columns
    ) noexcept nogil:
        """Load up to `max_rows` rows from `start`, in one block and chunk. Return their count."""
        cdef Py_ssize_t chunk_row
        cdef const Layout* layout = self.find_chunk(start, &chunk_row)
        cdef Py_ssize_t row_count = min(max_rows, <Py_ssize_t>BLOCK, layout.n_rows - chunk_row)
        cdef int role
        for role in range(self.n_columns):
            columns[role] = load_values(
                &layout.columns[role], locate_rows(layout, role, 0, NULL, chunk_row, row_count),
                buffers[role].hi, buffers[role].lo,
            )
        return row_count

    cdef Py_ssize_t load_components(
        self, Py_ssize_t start, Py_ssize_t max_rows, ColumnBuffer* buffers,
        const double** components,
    ) noexcept nogil:
        """Call load_block, and write the n_components array pointers to `components`."""
        cdef ColumnValues columns[3]
        cdef Py_ssize_t row_count = self.load_block(start, max_rows, buffers, columns)
        cdef int role
        for role in range(self.n_columns):
            components[0] = columns[role].hi
            if self.has_lo[role]:
                if columns[role].lo == NULL:
                    memset(buffers[role].lo, 0, row_count * 8)
                components[1] = buffers[role].lo
            components += 1 + self.has_lo[role]
        return row_count

    cdef State reduce_rows(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        cdef State total = make_empty_state()
        cdef Py_ssize_t chunk_row, row_count
        cdef const Layout* layout
        while start < stop:
            layout = self.find_chunk(start, &chunk_row)
            row_count = min(stop - start, layout.n_rows - chunk_row)
            total = merge_states(total, reduce_range(layout, 0, chunk_row, chunk_row + row_count))
            start += row_count
        return total
