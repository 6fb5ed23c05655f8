# This file defines double-double arithmetic, and branch-free helpers for loops over lanes.
#
# A DoubleDouble is the unevaluated sum hi + lo, with a relative error of about 1e-32. No function
# here branches, so loops that call them vectorize. See Joldes, Muller and Popescu (2017), "Tight
# and rigorous error bounds for basic building blocks of double-word arithmetic".

from libc.math cimport fma
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy


cdef struct DoubleDouble:
    double hi
    double lo


cdef inline DoubleDouble make_dd(double hi, double lo) noexcept nogil:
    cdef DoubleDouble value
    value.hi = hi
    value.lo = lo
    return value


cdef inline double select(bint condition, double if_true, double if_false) noexcept nogil:
    # Both arguments are evaluated before the call, so this compiles to a blend, not a branch.
    return if_true if condition else if_false


cdef inline DoubleDouble select_dd(
    bint condition, DoubleDouble if_true, DoubleDouble if_false
) noexcept nogil:
    """Apply `select` to hi and lo."""
    return make_dd(
        select(condition, if_true.hi, if_false.hi), select(condition, if_true.lo, if_false.lo)
    )


cdef inline DoubleDouble negate_dd(DoubleDouble a) noexcept nogil:
    return make_dd(-a.hi, -a.lo)


cdef inline DoubleDouble two_sum(double a, double b) noexcept nogil:
    """Return the rounded sum a + b as hi and its exact rounding error as lo (Knuth)."""
    cdef double total = a + b
    cdef double b_rounded = total - a
    return make_dd(total, (a - (total - b_rounded)) + (b - b_rounded))


cdef inline DoubleDouble fast_two_sum(double large, double small) noexcept nogil:
    """Return two_sum(large, small) in half the operations. Requires |large| >= |small| (Dekker)."""
    cdef double total = large + small
    return make_dd(total, small - (total - large))


cdef inline DoubleDouble add_dd(DoubleDouble a, DoubleDouble b) noexcept nogil:
    cdef DoubleDouble total = two_sum(a.hi, b.hi)
    return fast_two_sum(total.hi, total.lo + (a.lo + b.lo))


cdef inline DoubleDouble add_double(DoubleDouble a, double b) noexcept nogil:
    cdef DoubleDouble total = two_sum(a.hi, b)
    return fast_two_sum(total.hi, total.lo + a.lo)


cdef inline DoubleDouble subtract_dd(DoubleDouble a, DoubleDouble b) noexcept nogil:
    return add_dd(a, negate_dd(b))


cdef inline double subtract_to_double(DoubleDouble a, DoubleDouble b) noexcept nogil:
    """Return a - b as a double, which is accurate even if a.hi and b.hi cancel."""
    return (a.hi - b.hi) + (a.lo - b.lo)


cdef inline DoubleDouble multiply_double(DoubleDouble a, double b) noexcept nogil:
    """Return a·b. As in multiply_dd, the result is normalized only by the next sum or quotient."""
    cdef double product = a.hi * b
    return make_dd(product, fma(a.lo, b, fma(a.hi, b, -product)))


cdef inline DoubleDouble multiply_dd(DoubleDouble a, DoubleDouble b) noexcept nogil:
    cdef DoubleDouble product = multiply_double(a, b.hi)
    return make_dd(product.hi, fma(a.hi, b.lo, product.lo))


cdef inline DoubleDouble divide_dd(DoubleDouble a, DoubleDouble b) noexcept nogil:
    """Return a / b, for b > 0."""
    cdef double quotient = a.hi / b.hi
    cdef double remainder = fma(-quotient, b.lo, fma(-quotient, b.hi, a.hi) + a.lo)
    # Unlike a second division, the reciprocal does not depend on `quotient`. Adding 1e-305 keeps it
    # finite for a subnormal b, and rounds away for any b above 1e-288.
    return fast_two_sum(quotient, remainder * (1 / (b.hi + 1e-305)))


cdef inline DoubleDouble multiply_ratio(
    DoubleDouble a, double numerator, double denominator
) noexcept nogil:
    """Return a·numerator / denominator. Equal times in different units give identical results."""
    cdef DoubleDouble product = multiply_double(a, numerator)
    return divide_dd(fast_two_sum(product.hi, product.lo), make_dd(denominator, 0))


cdef inline uint64_t to_bits(double value) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &value, 8)
    return bits


cdef inline double from_bits(uint64_t bits) noexcept nogil:
    cdef double value
    memcpy(&value, &bits, 8)
    return value


cdef inline uint64_t to_flag(bint condition) noexcept nogil:
    """Return a nonzero value if `condition` is true, as a uint64 so that loops vectorize."""
    return to_bits(select(condition, 1, 0))


cdef inline int64_t select_flag(bint condition, int bit) noexcept nogil:
    return <int64_t>bit if condition else 0


cdef inline DoubleDouble from_integer(uint64_t bits, bint is_signed) noexcept nogil:
    """Convert a 64-bit integer exactly."""
    # Each 32-bit half is placed in the mantissa of a power of two, as AVX2 has no int64 conversion.
    cdef uint64_t upper = (bits >> 32) ^ (<uint64_t>is_signed << 31)
    cdef double bias = 2.0 ** 84 + is_signed * 2.0 ** 63
    return fast_two_sum(
        from_bits(upper | <uint64_t>0x453 << 52) - bias,
        from_bits((bits & 0xFFFFFFFFu) | <uint64_t>0x433 << 52) - 2.0 ** 52,
    )
