# These functions convert items of each binary type to doubles or double-doubles.

from libc.math cimport INFINITY, NAN, fabs
from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t, uint16_t, uint32_t, uint64_t

from core.double_double cimport (
    DoubleDouble, add_dd, divide_dd, from_bits, from_integer, make_dd, multiply_double, select,
    to_bits,
)
from input.layout cimport (
    BOOL, DATE32, DOUBLE_DOUBLE, FLOAT16, FLOAT32, FLOAT64, INT128, INT16, INT32, INT64, INT8,
    LONG_DOUBLE, TIME, TIMESTAMP, UINT16, UINT32, UINT64, UINT8, Kind,
)

# The keys are NumPy's dtype.kind and itemsize. The Python layer passes double-doubles as complex
# numbers, and Arrow's 128-bit decimals as raw bytes.
cdef dict KINDS = {
    ("f", sizeof(long double)): LONG_DOUBLE,
    ("f", 8): FLOAT64, ("f", 4): FLOAT32, ("f", 2): FLOAT16, ("b", 1): BOOL,
    ("i", 1): INT8, ("i", 2): INT16, ("i", 4): INT32, ("i", 8): INT64,
    ("u", 1): UINT8, ("u", 2): UINT16, ("u", 4): UINT32, ("u", 8): UINT64,
    ("M", 8): TIME, ("m", 8): TIME, ("c", 16): DOUBLE_DOUBLE, ("V", 16): INT128,
}


ctypedef fused NarrowNumber:
    float
    int8_t
    int16_t
    int32_t
    uint8_t
    uint16_t
    uint32_t


cdef inline void swap_fixed_size_bytes(
    char* items, Py_ssize_t count, Py_ssize_t item_size
) noexcept nogil:
    cdef Py_ssize_t i, k
    cdef char* item
    for i in range(count):
        item = items + i * item_size
        for k in range(item_size // 2):
            item[k], item[item_size - 1 - k] = item[item_size - 1 - k], item[k]


cdef void swap_bytes(char* items, Py_ssize_t count, Py_ssize_t item_size) noexcept nogil:
    if item_size == 8:
        swap_fixed_size_bytes(items, count, 8)
    elif item_size == 4:
        swap_fixed_size_bytes(items, count, 4)
    else:
        swap_fixed_size_bytes(items, count, item_size)


cdef inline void widen_to_double(
    const NarrowNumber* items, double* out, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):  # vectorized
        out[i] = items[i]


cdef inline double from_half(uint64_t half_bits) noexcept nogil:
    # Shift the bits into a double's fields and adjust the exponent bias. A subnormal is converted
    # from its integer value, because multiplying a subnormal double is slow.
    cdef uint64_t magnitude = half_bits & 0x7FFF
    cdef double value = from_bits((magnitude << 42) + (<uint64_t>1008 << 52))
    value = select(magnitude < 0x400, <int32_t>magnitude / 16777216.0, value)
    value = select(magnitude >= 0x7C00, select(magnitude == 0x7C00, INFINITY, NAN), value)
    return from_bits(to_bits(value) | ((half_bits & 0x8000) << 48))


cdef inline bint from_small_integers(
    const uint64_t* items, double* hi, Py_ssize_t count, Kind kind, uint64_t origin
) noexcept nogil:
    """Fill `hi` with items - origin. Return False if any difference needs more than 52 bits."""
    cdef uint64_t bias = 0 if kind == UINT64 else <uint64_t>1 << 51, all_bits = 0
    cdef Py_ssize_t i
    for i in range(count):  # vectorized
        all_bits |= items[i] + (bias - origin)
        hi[i] = from_bits((items[i] + (bias - origin)) | to_bits(2.0 ** 52)) - (2.0 ** 52 + bias)
    return all_bits >> 52 == 0


cdef inline double decode_infinity(double ticks, Kind kind) noexcept nogil:
    """Return `ticks`, or ±inf if it is a database's sentinel value for an infinite date.

    The sentinels are the extreme integers, which wrap around when ADBC shifts the epoch.
    """
    cdef double epoch = 10957  # `epoch` is PostgreSQL's epoch, in days since 1970.
    if kind == DATE32:
        return select(fabs(ticks) >= 2.0 ** 31 - epoch, INFINITY, ticks)
    return select(
        (fabs(ticks) == 2.0 ** 63) | (ticks == epoch * 86400e6 - 2.0 ** 63), INFINITY, ticks
    )


cdef inline bint split_integers(
    const uint64_t* items, double* hi, double* lo, Py_ssize_t count, Kind kind
) noexcept nogil:
    """Convert 64-bit integers exactly, and NaT to NaN. Return whether `lo` can be nonzero."""
    cdef Py_ssize_t i
    cdef DoubleDouble value
    cdef uint64_t lo_bits = 0
    if from_small_integers(items, hi, min(count, 1), kind, 0):
        if from_small_integers(items, hi, count, kind, 0):
            return False
    for i in range(count):  # vectorized
        value = from_integer(items[i], kind != UINT64)
        if kind == TIMESTAMP:
            value.hi = decode_infinity(value.hi, TIMESTAMP)
        hi[i] = select((kind >= TIME) & (items[i] == <uint64_t>1 << 63), NAN, value.hi)
        lo[i] = value.lo
        lo_bits |= to_bits(value.lo)
    return lo_bits != 0


cdef bint convert_items(
    Kind kind, const void* items, double* hi, double* lo, Py_ssize_t count
) noexcept nogil:
    """Convert contiguous, aligned, native-endian items. Return whether `lo` can be nonzero."""
    cdef Py_ssize_t i
    cdef DoubleDouble value
    cdef uint64_t lo_bits = 0
    cdef const uint64_t* words = <const uint64_t*>items
    if kind == INT64:
        return split_integers(words, hi, lo, count, INT64)
    elif kind == UINT64:
        return split_integers(words, hi, lo, count, UINT64)
    elif kind == TIME:
        return split_integers(words, hi, lo, count, TIME)
    elif kind == TIMESTAMP:
        return split_integers(words, hi, lo, count, TIMESTAMP)
    elif kind == DATE32:
        for i in range(count):
            hi[i] = decode_infinity((<const int32_t*>items)[i], DATE32)
    elif kind == FLOAT32:
        widen_to_double(<const float*>items, hi, count)
    elif kind == INT8:
        widen_to_double(<const int8_t*>items, hi, count)
    elif kind == INT16:
        widen_to_double(<const int16_t*>items, hi, count)
    elif kind == INT32:
        widen_to_double(<const int32_t*>items, hi, count)
    elif kind == UINT8:
        widen_to_double(<const uint8_t*>items, hi, count)
    elif kind == UINT16:
        widen_to_double(<const uint16_t*>items, hi, count)
    elif kind == UINT32:
        widen_to_double(<const uint32_t*>items, hi, count)
    elif kind == BOOL:
        for i in range(count):
            hi[i] = (<const uint8_t*>items)[i] != 0
    elif kind == FLOAT16:
        for i in range(count):
            hi[i] = from_half((<const uint16_t*>items)[i])
    elif kind == LONG_DOUBLE:
        for i in range(count):
            hi[i] = <double>(<const long double*>items)[i]
            lo[i] = <double>((<const long double*>items)[i] - hi[i])
    elif kind == DOUBLE_DOUBLE:
        for i in range(count):
            hi[i], lo[i] = (<const double*>items)[2 * i], (<const double*>items)[2 * i + 1]
            lo_bits |= words[2 * i + 1]
        return lo_bits != 0
    elif kind == INT128:
        for i in range(count):
            # The low half is treated as signed, so a small negative number has a high half of zero.
            value = from_integer(words[2 * i + 1] + (words[2 * i] >> 63), True)
            value = add_dd(multiply_double(value, 2.0 ** 64), from_integer(words[2 * i], True))
            hi[i], lo[i] = value.hi, value.lo
    return kind >= INT64


cdef void divide_values(
    double* hi, double* lo, Py_ssize_t count, DoubleDouble divisor
) noexcept nogil:
    cdef Py_ssize_t i
    cdef DoubleDouble value
    for i in range(count):  # vectorized
        value = divide_dd(make_dd(hi[i], lo[i]), divisor)
        hi[i], lo[i] = value.hi, value.lo
