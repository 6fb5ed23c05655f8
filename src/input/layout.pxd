# This file declares the types and memory layouts of columns.
#
# A series is the rows of one regression in an array of several.

from libc.stdint cimport uint8_t, uint32_t

from core.double_double cimport DoubleDouble
from core.memory cimport BLOCK

cdef enum:
    MAX_AXES = 32

cdef enum:
    X, Y, WEIGHT


cdef enum Kind:
    FLOAT64, FLOAT32, FLOAT16, BOOL, INT8, INT16, INT32, UINT8, UINT16, UINT32, DATE32
    # The following kinds can need a double-double.
    INT64, UINT64, TIME, TIMESTAMP, LONG_DOUBLE, DOUBLE_DOUBLE, INT128


cdef struct StridedArray:
    const char* data
    Py_ssize_t row_stride  # All strides of a column are in bytes.
    Py_ssize_t series_strides[MAX_AXES]


cdef struct Column:
    StridedArray values
    # `mask` has a nonzero byte for each missing value. mask.data is NULL if there is no mask.
    StridedArray mask
    # `validity` is Arrow's bitmap, in which 0 marks a missing value, or is NULL.
    const uint8_t* validity
    Py_ssize_t first_bit
    Kind kind
    Py_ssize_t item_size
    bint is_byteswapped
    bint is_native_float64  # `is_native_float64` is true for unmasked float64 in native byte order.
    DoubleDouble divisor  # `divisor` is the scale of a decimal column, and otherwise 1.


cdef struct Location:
    # A Location has the byte offsets of `count` items of a column and of their mask, and the bit
    # offsets of their validity. Item i is at start + i * stride or, if `indices` is not NULL, at
    # start + indices[i] * stride.
    Py_ssize_t start
    Py_ssize_t stride
    Py_ssize_t mask_start
    Py_ssize_t mask_stride
    Py_ssize_t bit_start
    Py_ssize_t bit_stride
    const uint32_t* indices
    Py_ssize_t count


cdef struct ColumnValues:
    const double* hi
    const double* lo  # `lo` is NULL if every lo component is zero.


cdef inline ColumnValues make_values(
    const double* hi, const double* lo, bint has_lo
) noexcept nogil:
    cdef ColumnValues values
    values.hi, values.lo = hi, lo if has_lo else NULL
    return values


cdef struct ColumnBuffer:
    double hi[BLOCK]
    double lo[BLOCK]


cdef struct Layout:
    Column columns[3]
    int n_columns  # `n_columns` is 3 with weights, and otherwise 2.
    int n_axes  # `n_axes` counts the series axes, which exclude the row axis.
    Py_ssize_t shape[MAX_AXES]
    Py_ssize_t n_series
    Py_ssize_t n_rows
    Py_ssize_t first_row  # `first_row` is the index of row 0 among all rows of the call.


cdef inline bint can_have_lo(const Column* column) noexcept nogil:
    """Return whether the column's type has values that a double cannot represent."""
    return column.kind >= INT64 or column.divisor.hi != 1


cdef inline bint is_zero_copy(const Column* column, Location location) noexcept nogil:
    cdef bint is_aligned = <size_t>(column.values.data + location.start) & 7 == 0
    return (
        column.is_native_float64
        and location.stride == 8
        and location.indices == NULL
        and is_aligned
    )


cdef inline bint is_unmasked_int64(const Column* column) noexcept nogil:
    return (
        (column.kind == INT64 or column.kind == TIME or column.kind == TIMESTAMP)
        and not column.is_byteswapped
        and column.mask.data == NULL
        and column.validity == NULL
        and column.divisor.hi == 1
    )


cdef inline Location locate_rows(
    const Layout* layout,
    int role,
    Py_ssize_t series,
    const uint32_t* order,
    Py_ssize_t first,
    Py_ssize_t count,
) noexcept nogil:
    """Locate `count` rows of a series from index `first`, permuted by `order` unless it is NULL."""
    cdef const Column* column = &layout.columns[role]
    cdef bint has_mask = column.mask.data != NULL
    cdef Py_ssize_t row = first if order == NULL else 0, index
    cdef int axis
    cdef Location location
    location.stride, location.mask_stride, location.bit_stride = column.values.row_stride, 0, 1
    if has_mask:
        location.mask_stride = column.mask.row_stride
    location.start, location.mask_start = row * location.stride, row * location.mask_stride
    location.bit_start = column.first_bit + row
    location.indices, location.count = NULL if order == NULL else order + first, count
    for axis in range(layout.n_axes - 1, -1, -1):
        index = series
        if axis:
            index, series = series % layout.shape[axis], series // layout.shape[axis]
        location.start += index * column.values.series_strides[axis]
        if has_mask:
            location.mask_start += index * column.mask.series_strides[axis]
    return location
