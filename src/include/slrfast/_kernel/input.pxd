# The C interface of src/input/input.pyx.

from libc.stdint cimport uint32_t
from libc.string cimport memset

from core.double_double cimport DoubleDouble
from input.layout cimport (
    Column, ColumnBuffer, ColumnValues, Layout, Location, can_have_lo, is_zero_copy, locate_rows,
    make_values,
)


cdef class Rows:
    cdef Layout layout
    cdef tuple owners


cdef int collect_value_flags(
    const double* values, Py_ssize_t count, bint allow_negative
) noexcept nogil
cdef int view_array(object array, Layout* layout) except -1
cdef ColumnValues load_converted_values(
    const Column* column, const Location* location, double* hi, double* lo
) noexcept nogil
cdef bint load_from_origin(
    const Column* column, Location location, double* hi, DoubleDouble* origin
) noexcept nogil


cdef inline ColumnValues load_values(
    const Column* column, Location location, double* hi, double* lo
) noexcept nogil:
    """View the items if is_zero_copy, or else convert up to BLOCK of them into `hi` and `lo`."""
    if is_zero_copy(column, location):
        return make_values(<const double*>(column.values.data + location.start), NULL, False)
    return load_converted_values(column, &location, hi, lo)


cdef inline bint copy_values(
    const Column* column, Location location, double* hi, double* lo
) noexcept nogil:
    """Fill `hi` and, if can_have_lo(column), `lo`. Return whether `lo` can be nonzero."""
    cdef ColumnValues values = load_values(column, location, hi, lo)
    cdef Py_ssize_t i
    for i in range(location.count if values.hi != hi else 0):
        hi[i] = values.hi[i]
    if values.lo == NULL and can_have_lo(column):
        memset(lo, 0, location.count * 8)
    return values.lo != NULL


cdef inline ColumnValues load_rows(
    const Layout* layout,
    int role,
    Py_ssize_t series,
    const uint32_t* order,
    Py_ssize_t first,
    Py_ssize_t count,
    ColumnBuffer* buffer,
) noexcept nogil:
    cdef Location location = locate_rows(layout, role, series, order, first, count)
    return load_values(&layout.columns[role], location, buffer.hi, buffer.lo)
