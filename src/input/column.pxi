# These functions convert a column of any type and memory layout to doubles, one block at a time.
#
# A missing value becomes NaN. A value that a double cannot represent becomes a double-double.

from libc.math cimport NAN, fabs
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from core.double_double cimport DoubleDouble, from_integer, select
from core.memory cimport BLOCK
from input.layout cimport FLOAT64, INT64, Column, ColumnValues, Location

cdef enum:
    GATHERED_BYTES = 8192  # Strided items are copied into a contiguous buffer of this size.


cdef union GatherBuffer:
    char items[GATHERED_BYTES]
    long double strictest_alignment


cdef inline void gather_fixed_size_items(
    char* out, const char* source, const Location* location, Py_ssize_t item_size
) noexcept nogil:
    """Copy the items at `location` to consecutive items of `out`."""
    cdef Py_ssize_t i, count = location.count, stride = location.stride
    cdef const uint32_t* indices = location.indices
    if indices != NULL and stride == item_size:
        for i in range(count):
            memcpy(out + i * item_size, source + indices[i] * item_size, item_size)
    elif indices != NULL:
        for i in range(count):
            memcpy(out + i * item_size, source + indices[i] * stride, item_size)
    elif stride == item_size:
        memcpy(out, source, count * item_size)
    # A column of an (n, 2) array has this stride. As a constant, it lets the loop vectorize.
    elif stride == 2 * item_size:
        for i in range(count):
            memcpy(out + i * item_size, source + 2 * i * item_size, item_size)
    else:
        for i in range(count):
            memcpy(out + i * item_size, source + i * stride, item_size)


cdef void gather_items(
    char* out, const char* source, const Location* location, Py_ssize_t item_size
) noexcept nogil:
    if item_size == 8:
        gather_fixed_size_items(out, source, location, 8)
    elif item_size == 4:
        gather_fixed_size_items(out, source, location, 4)
    elif item_size == 2:
        gather_fixed_size_items(out, source, location, 2)
    elif item_size == 1:
        gather_fixed_size_items(out, source, location, 1)
    else:
        gather_fixed_size_items(out, source, location, item_size)


cdef void apply_mask(
    const Column* column, const Location* location, const double* values, double* out
) noexcept nogil:
    cdef uint8_t gathered_mask[BLOCK]
    cdef const uint8_t* mask = <const uint8_t*>column.mask.data + location.mask_start
    cdef Location mask_location = location[0]
    cdef Py_ssize_t i
    if location.indices != NULL or location.mask_stride != 1:
        mask_location.stride = location.mask_stride
        gather_items(<char*>gathered_mask, <const char*>mask, &mask_location, 1)
        mask = gathered_mask
    for i in range(mask_location.count):  # vectorized
        out[i] = select(mask[i] != 0, NAN, values[i])


cdef void apply_validity(
    const Column* column, const Location* location, const double* values, double* out
) noexcept nogil:
    cdef Py_ssize_t i, bit_index, offset = 0
    cdef uint64_t bits, lane, shift = location.bit_start & 7
    cdef const uint8_t* bitmap = column.validity + (location.bit_start >> 3)
    if location.indices == NULL and location.bit_stride == 1:
        while offset + 64 <= location.count:
            memcpy(&bits, bitmap, 8)
            if shift:
                bits = bits >> shift | <uint64_t>bitmap[8] << (64 - shift)
            for lane in range(64):  # vectorized
                out[offset + lane] = select((bits >> lane) & 1 != 0, values[offset + lane], NAN)
            offset += 64
            bitmap += 8
    for i in range(offset, location.count):
        bit_index = (
            location.bit_start
            + (i if location.indices == NULL else location.indices[i]) * location.bit_stride
        )
        out[i] = select((column.validity[bit_index >> 3] >> (bit_index & 7)) & 1, values[i], NAN)


cdef void gather_native_items(
    char* out, const Column* column, const char* items, const Location* location
) noexcept nogil:
    gather_items(out, items, location, column.item_size)
    if column.is_byteswapped:
        swap_bytes(out, location.count, column.item_size)


cdef bint convert_scattered_items(
    const Column* column, const Location* location, double* hi, double* lo
) noexcept nogil:
    """Gather and convert non-contiguous items. Return whether any value has a nonzero lo."""
    cdef GatherBuffer gather_buffer
    cdef const char* items = column.values.data + location.start
    cdef Py_ssize_t offset = 0
    cdef bint has_lo = False
    cdef Location block_location = location[0]
    while offset < location.count:
        block_location.count = min(GATHERED_BYTES // column.item_size, location.count - offset)
        gather_native_items(gather_buffer.items, column, items, &block_location)
        if convert_items(
            column.kind, gather_buffer.items, hi + offset, lo + offset, block_location.count
        ):
            if not has_lo:
                memset(lo, 0, offset * 8)
            has_lo = True
        elif has_lo:
            memset(lo + offset, 0, block_location.count * 8)
        if block_location.indices == NULL:
            items += block_location.count * block_location.stride
        else:
            block_location.indices += block_location.count
        offset += block_location.count
    return has_lo


cdef ColumnValues load_converted_values(
    const Column* column, const Location* location, double* hi, double* lo
) noexcept nogil:
    cdef const char* items = column.values.data + location.start
    cdef bint is_aligned = <size_t>items & (column.item_size - 1) == 0
    cdef ColumnValues values = ColumnValues(hi, NULL)
    if (
        location.indices != NULL
        or location.stride != column.item_size
        or column.is_byteswapped
        or not is_aligned
    ):
        if column.kind == FLOAT64:
            gather_native_items(<char*>hi, column, items, location)
        elif convert_scattered_items(column, location, hi, lo):
            values.lo = lo
    elif column.kind == FLOAT64:
        values.hi = <const double*>items
    elif convert_items(column.kind, items, hi, lo, location.count):
        values.lo = lo
    if column.divisor.hi != 1:
        if values.lo == NULL:
            memset(lo, 0, location.count * 8)
        divide_values(hi, lo, location.count, column.divisor)
        values.lo = lo
    if column.mask.data != NULL:
        apply_mask(column, location, values.hi, hi)
        values.hi = hi
    elif column.validity != NULL:
        apply_validity(column, location, values.hi, hi)
        values.hi = hi
    return values


cdef bint load_from_origin(
    const Column* column, Location location, double* hi, DoubleDouble* origin
) noexcept nogil:
    """Convert large int64 items to exact offsets from the first, which is written to `origin`.

    Return False if the items are not contiguous or their offsets do not fit a double.
    """
    cdef const uint64_t* items = <const uint64_t*>(column.values.data + location.start)
    if location.stride != 8 or location.indices != NULL or <size_t>items & 7:
        return False
    cdef double first_value = <int64_t>items[0]
    # Integers below 2^50 convert to doubles exactly, and differences of integers above 2^62 could
    # overflow.
    if not 2.0 ** 50 < fabs(first_value) < 2.0 ** 62:
        return False
    if not from_small_integers(items, hi, location.count, INT64, items[0]):
        return False
    origin[0] = from_integer(items[0], True)
    return True
