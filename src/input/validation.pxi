# These functions locate an invalid value. The reductions only detect that one exists, which adds no
# work per row.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from core.double_double cimport select_flag, to_flag
from core.limits cimport MAX_MEAN, MAX_SUM, MIN_SUM, has_only_safe_values, is_safe_magnitude
from core.memory cimport BLOCK
from core.state cimport is_usable
from input.layout cimport WEIGHT, X, Y, ColumnBuffer, Layout
from slrfast._kernel.core cimport HAS_MISSING, OUT_OF_RANGE, allocate_scratch, get_aligned_pointer

cpdef enum:
    MISSING = 1
    INFINITE = 2
    NEGATIVE = 4
    TOO_LARGE = 8
    TOO_SMALL = 16

# A row is reported as TOO_LARGE if its term exceeds this fraction of MAX_SUM. There are fewer than
# 1e20 rows, so any sum above MAX_SUM has at least one term that large.
cdef const double MAX_ROW_FRACTION = 1e-20


cdef inline int64_t classify_value(double value, double weight, bint is_row_usable) noexcept nogil:
    cdef double square = weight * value * value
    cdef bint is_too_large = (square > MAX_ROW_FRACTION * MAX_SUM) | (fabs(value) > 0.1 * MAX_MEAN)
    return (
        select_flag((value != value) & (weight != 0), MISSING)
        | select_flag(is_row_usable & (fabs(value) == INFINITY), INFINITE)
        | select_flag(is_row_usable & is_too_large, TOO_LARGE)
        | select_flag(is_row_usable & (value != 0) & (square < MIN_SUM), TOO_SMALL)
    )


cdef inline int64_t classify_row_value(double x, double y, double weight, int role) noexcept nogil:
    cdef bint is_row_usable = is_usable(x, y, weight)
    if role != WEIGHT:
        return classify_value(x if role == X else y, weight, is_row_usable)
    return (
        select_flag(weight != weight, MISSING)
        | select_flag(is_row_usable & (weight == INFINITY), INFINITE)
        | select_flag(weight < 0, NEGATIVE)
        | select_flag(is_row_usable & (weight > MAX_ROW_FRACTION * MAX_SUM), TOO_LARGE)
        | select_flag(is_row_usable & (weight < MIN_SUM), TOO_SMALL)
    )


def find_invalid_value(Rows rows, int64_t requested_flags):
    """Return (flag, role, series, row) of the first value with `requested_flags`, or None."""
    cdef const Layout* layout = &rows.layout
    scratch = allocate_scratch(3 * sizeof(ColumnBuffer))
    cdef ColumnBuffer* buffers = <ColumnBuffer*>get_aligned_pointer(scratch)
    cdef const double* values[3]
    cdef Py_ssize_t series = 0, block_start = 0, block_size = 0, row
    cdef int64_t flags = 0
    cdef bint needs_row_scan
    cdef int role
    for row in range(min(<Py_ssize_t>BLOCK, layout.n_rows)):
        buffers[WEIGHT].hi[row] = 1
    values[WEIGHT] = buffers[WEIGHT].hi
    with nogil:
        while series < layout.n_series and layout.n_rows:
            block_size = min(<Py_ssize_t>BLOCK, layout.n_rows - block_start)
            needs_row_scan = requested_flags & MISSING
            for role in range(layout.n_columns):
                values[role] = load_rows(
                    layout, role, series, NULL, block_start, block_size, &buffers[role]
                ).hi
                needs_row_scan |= not has_only_safe_values(values[role], block_size, role != WEIGHT)
            for row in range(block_size if needs_row_scan else 0):
                for role in range(3):
                    flags |= classify_row_value(
                        values[X][row], values[Y][row], values[2][row], role
                    )
            if flags & requested_flags:
                break
            block_start += block_size
            if block_start == layout.n_rows:
                series, block_start = series + 1, 0
    for row in range(block_size if flags & requested_flags else 0):
        for role in (WEIGHT, X, Y):
            flags = (
                requested_flags
                & classify_row_value(values[X][row], values[Y][row], values[2][row], role)
            )
            if flags:
                return flags & -flags, role, series, block_start + row
    return None


cdef int collect_value_flags(
    const double* values, Py_ssize_t count, bint allow_negative
) noexcept nogil:
    """Return HAS_MISSING if a value is NaN, plus OUT_OF_RANGE if one has an unsafe magnitude."""
    cdef uint64_t any_missing = 0, any_unsafe = 0
    cdef Py_ssize_t i
    if allow_negative:  # Most blocks have only safe magnitudes, and need only this loop.
        for i in range(count):
            any_unsafe |= to_flag(not is_safe_magnitude(values[i]))
        if not any_unsafe:
            return 0
    for i in range(count):
        any_missing |= to_flag(values[i] != values[i])
    # The loop vectorizes only with a constant flag.
    cdef bint is_safe = (
        has_only_safe_values(values, count, True)
        if allow_negative
        else has_only_safe_values(values, count, False)
    )
    return HAS_MISSING * (any_missing != 0) + OUT_OF_RANGE * (not is_safe)


def copy_and_assess(
    const double[::1] source, double[::1] target, bint allow_negative, Py_ssize_t first,
    Py_ssize_t stop,
):
    """Copy source[first:stop] to `target`, and return the flags of collect_value_flags.

    Windows are scanned lazily, so their rows are validated here, while an error can still be
    raised.
    """
    cdef Py_ssize_t count
    cdef int flags = 0
    with nogil:
        while first < stop:
            count = min(<Py_ssize_t>BLOCK, stop - first)
            memcpy(&target[first], &source[first], count * 8)
            flags |= collect_value_flags(&target[first], count, allow_negative)
            first += count
    return flags


def collect_column_flags(column, bint allow_negative):
    """Return the flags of collect_value_flags for a 1-D column."""
    cdef Rows rows = Rows(column)
    cdef Py_ssize_t block_size, block_start = 0
    cdef int flags = 0
    cdef ColumnBuffer buffer
    with nogil:
        while block_start < rows.layout.n_rows:
            block_size = min(<Py_ssize_t>BLOCK, rows.layout.n_rows - block_start)
            flags |= collect_value_flags(
                load_rows(&rows.layout, X, 0, NULL, block_start, block_size, &buffer).hi,
                block_size, allow_negative
            )
            block_start += block_size
    return flags
