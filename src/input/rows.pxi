# These functions view the x, y and weight columns of one regression, or of an array of series.
# A series is the rows of one regression in such an array.

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from core.double_double cimport make_dd
from core.memory cimport BLOCK, ceil_divide
from input.layout cimport (
    DATE32, FLOAT64, INT32, INT64, MAX_AXES, TIME, TIMESTAMP, Column, ColumnBuffer, Layout,
    Location, StridedArray, locate_rows,
)


cdef int view_strided_array(
    object array, StridedArray* strided, Layout* layout, bint sets_shape
) except -1:
    cdef Py_buffer view
    cdef int axis
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    try:
        if not 1 <= view.ndim <= MAX_AXES:
            raise ValueError(f"a column must have 1 to {MAX_AXES} dimensions; got {view.ndim}")
        if sets_shape:
            layout.n_axes, layout.n_series = view.ndim - 1, 1
            layout.n_rows = view.shape[layout.n_axes]
            for axis in range(layout.n_axes):
                layout.shape[axis] = 1
        if view.ndim != layout.n_axes + 1 or view.shape[layout.n_axes] != layout.n_rows:
            raise ValueError(
                f"each column must have {layout.n_axes + 1} dimensions and {layout.n_rows} rows; "
                f"got shape {array.shape}"
            )
        strided.data = <const char*>view.buf
        strided.row_stride = view.strides[layout.n_axes]
        for axis in range(layout.n_axes):  # An axis of length 1 broadcasts.
            if layout.shape[axis] == 1:
                layout.shape[axis] = view.shape[axis]
                layout.n_series *= view.shape[axis]
            elif view.shape[axis] != layout.shape[axis] and view.shape[axis] != 1:
                raise ValueError(
                    f"axis {axis} of each column must have length 1 or {layout.shape[axis]}; "
                    f"got shape {array.shape}"
                )
            strided.series_strides[axis] = 0 if view.shape[axis] == 1 else view.strides[axis]
    finally:
        PyBuffer_Release(&view)
    return 0


cdef int view_array(object array, Layout* layout) except -1:
    """Append an unmasked NumPy array to layout.columns."""
    cdef Column* column = &layout.columns[layout.n_columns]
    view_strided_array(array, &column.values, layout, layout.n_columns == 0)
    dtype = array.dtype
    if dtype is NATIVE_DOUBLE:
        column.kind, column.item_size, column.is_byteswapped = FLOAT64, 8, False
    else:
        column.item_size = dtype.itemsize
        column.kind, column.is_byteswapped = KINDS[dtype.kind, column.item_size], not dtype.isnative
    column.mask.data, column.validity, column.first_bit = NULL, NULL, 0
    column.divisor = make_dd(1, 0)
    column.is_native_float64 = column.kind == FLOAT64 and not column.is_byteswapped
    layout.n_columns += 1
    return 0


cdef int view_column(object source, Layout* layout) except -1:
    """Append `source`, a Column of the Python layer, to layout.columns."""
    cdef Column* column = &layout.columns[layout.n_columns]
    cdef const uint8_t[::1] validity
    view_array(source.values, layout)
    if source.mask is not None:
        view_strided_array(source.mask, &column.mask, layout, False)
    elif source.validity is not None and layout.n_rows:
        validity = source.validity
        column.validity, column.first_bit = &validity[0], source.first_bit
    column.is_native_float64 &= column.mask.data == NULL and column.validity == NULL
    # Databases encode infinite dates in the kinds DATE32 and TIMESTAMP.
    if source.time is not None and source.time.kind == "M":
        if column.kind == INT32:
            column.kind = DATE32
        elif column.kind == INT64 or (column.kind == TIME and source.time != "M8[ns]"):
            # M8[ns] is excluded, because its maximum integer is a valid date in 2262.
            column.kind = TIMESTAMP
    if source.divisor != 1:
        column.divisor.hi = source.divisor
        column.divisor.lo = source.divisor - int(column.divisor.hi)
    return 0


cdef class Rows:
    """The x, y and optional weight columns, of one shape, with rows along the last axis."""

    def __init__(self, *columns, Py_ssize_t first_row=0):
        self.owners, self.layout.first_row = columns, first_row
        for column in columns[:3]:
            view_column(column, &self.layout)


def read_doubles(column, double[::1] hi, double[::1] lo=None):
    """Convert a 1-D column into `hi` and zero-initialized `lo`. Return whether `lo` is needed."""
    cdef Rows rows = Rows(column)
    cdef ColumnBuffer buffer
    cdef Py_ssize_t block, block_start, block_size
    cdef bint has_lo = False, needs_lo = lo is not None
    cdef Location location
    with nogil:
        for block in range(ceil_divide(rows.layout.n_rows, BLOCK)):
            block_start = block * BLOCK
            block_size = min(<Py_ssize_t>BLOCK, rows.layout.n_rows - block_start)
            location = locate_rows(&rows.layout, 0, 0, NULL, block_start, block_size)
            if copy_values(&rows.layout.columns[0], location, &hi[block_start], buffer.lo):
                has_lo = True
                if needs_lo:
                    memcpy(&lo[block_start], buffer.lo, block_size * 8)
    return has_lo


def read_list(list items):
    """Return an array for a list of only floats or only 64-bit ints, and otherwise None."""
    cdef Py_ssize_t i, count = len(items)
    cdef Py_buffer view
    item_type = type(items[0]) if count else None
    if item_type is not float and item_type is not int:
        return None
    result = empty(count, NATIVE_DOUBLE if item_type is float else "i8")
    PyObject_GetBuffer(result, &view, PyBUF_C_CONTIGUOUS)
    try:
        with cython.boundscheck(True):  # Another thread may shorten `items`.
            for i in range(count):
                item = items[i]
                if type(item) is not item_type:
                    return None
                if item_type is float:
                    (<double*>view.buf)[i] = item
                else:
                    (<int64_t*>view.buf)[i] = item
    except OverflowError:
        return None
    finally:
        PyBuffer_Release(&view)
    return result
