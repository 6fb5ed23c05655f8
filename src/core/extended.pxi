# Double-doubles with a separate binary exponent, for weights and sums that would underflow.
#
# These functions branch, so they are for scalar code only.

from libc.float cimport DBL_MIN
from libc.math cimport NAN, fabs
from libc.stdint cimport int64_t, uint64_t

from core.double_double cimport (
    DoubleDouble, add_dd, divide_dd, fast_two_sum, from_bits, make_dd, multiply_dd, negate_dd,
    to_bits,
)

cdef enum:
    # Conversions from and to doubles flush values below 2^-MAX_DOUBLE_EXPONENT to zero, and give
    # NaN for values above 2^MAX_DOUBLE_EXPONENT.
    MAX_DOUBLE_EXPONENT = 1000
    # A term is omitted from a sum if its exponent is this much lower than the other term's.
    NEGLIGIBLE_BITS = 200

cdef extern from *:
    # NaN has this exponent and zero has -NAN_EXPONENT, so that addition propagates NaN and ignores
    # zero.
    const int64_t NAN_EXPONENT "(1LL << 58)"


cdef struct Extended:
    # The value is mantissa·2^exponent, with 1 <= |mantissa.hi| < 2 unless it is zero or NaN.
    DoubleDouble mantissa
    int64_t exponent


cdef inline DoubleDouble scale_dd(DoubleDouble value, int64_t exponent) noexcept nogil:
    """Return value·2^exponent, for |exponent| <= MAX_DOUBLE_EXPONENT."""
    cdef double factor = from_bits(<uint64_t>(1023 + exponent) << 52)
    return make_dd(value.hi * factor, value.lo * factor)


cdef inline Extended to_extended(DoubleDouble value, int64_t exponent) noexcept nogil:
    """Return value·2^exponent."""
    cdef int64_t value_exponent = <int64_t>(to_bits(fabs(value.hi)) >> 52) - 1023
    cdef Extended result
    if value_exponent < -MAX_DOUBLE_EXPONENT:
        result.mantissa, result.exponent = make_dd(0, 0), -NAN_EXPONENT
    elif value_exponent > MAX_DOUBLE_EXPONENT:
        result.mantissa, result.exponent = make_dd(NAN, NAN), NAN_EXPONENT
    else:
        result.mantissa = scale_dd(value, -value_exponent)
        result.exponent = exponent + value_exponent
    return result


cdef inline DoubleDouble from_extended(Extended value, int64_t exponent) noexcept nogil:
    """Return value·2^exponent. Neither component is subnormal."""
    exponent += value.exponent
    if exponent < -MAX_DOUBLE_EXPONENT or is_zero(value):
        return make_dd(0, 0)
    if exponent > MAX_DOUBLE_EXPONENT:
        return make_dd(NAN, NAN)
    cdef DoubleDouble result = scale_dd(value.mantissa, exponent)
    return make_dd(result.hi, 0 if fabs(result.lo) < DBL_MIN else result.lo)


cdef inline Extended make_zero() noexcept nogil:
    return to_extended(make_dd(0, 0), 0)


cdef inline bint is_zero(Extended value) noexcept nogil:
    return value.mantissa.hi == 0


cdef inline Extended add_extended(Extended a, Extended b) noexcept nogil:
    if a.exponent < b.exponent:
        a, b = b, a
    if a.exponent - b.exponent > NEGLIGIBLE_BITS:
        return a
    return to_extended(
        add_dd(a.mantissa, scale_dd(b.mantissa, b.exponent - a.exponent)), a.exponent
    )


cdef inline Extended subtract_extended(Extended a, Extended b) noexcept nogil:
    b.mantissa = negate_dd(b.mantissa)
    return add_extended(a, b)


cdef inline Extended multiply_extended(Extended a, Extended b) noexcept nogil:
    cdef DoubleDouble product = multiply_dd(a.mantissa, b.mantissa)
    return to_extended(fast_two_sum(product.hi, product.lo), a.exponent + b.exponent)


cdef inline Extended divide_extended(Extended a, Extended b) noexcept nogil:
    """Return a / b, for b > 0."""
    return to_extended(divide_dd(a.mantissa, b.mantissa), a.exponent - b.exponent)


cdef inline Extended add_weighted_square(
    Extended total, Extended weight, Extended value
) noexcept nogil:
    """Return total + weight·value²."""
    return add_extended(total, multiply_extended(multiply_extended(weight, value), value))
