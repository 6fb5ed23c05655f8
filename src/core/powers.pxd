# Powers of 1/2 are computed by basic arithmetic. The last bit of the C library's exp2 and expm1
# depends on the processor, and would propagate to the estimates.

from libc.math cimport M_LN2, fma
from libc.stdint cimport int64_t, uint64_t

from core.double_double cimport DoubleDouble, fast_two_sum, from_bits, make_dd

# These are C literals, because a variable in a .pxd would be read through a pointer.
cdef extern from *:
    const double MAX_HALFLIVES "900.0"  # This limit keeps the discount's lo from underflowing.


cdef inline DoubleDouble compute_discount(double halflives) noexcept nogil:
    """Return 2^-halflives, for halflives >= 0.

    The result is a double-double, because near 1 the rounding error of a double would accumulate
    over the rows of a long half-life.
    """
    halflives = halflives if halflives < MAX_HALFLIVES else MAX_HALFLIVES
    cdef int64_t integer_part = <int64_t>(halflives + 0.5)
    cdef double t = (integer_part - halflives) * M_LN2, square = t * t
    # These are the even and odd terms of (exp(t) - 1 - t) / t². As |t| < 0.35, the truncation error
    # is below 1e-18.
    cdef double even = 1 / 87178291200.0, odd = 1 / 6227020800.0
    even, odd = fma(even, square, 1 / 479001600.0), fma(odd, square, 1 / 39916800.0)
    even, odd = fma(even, square, 1 / 3628800.0), fma(odd, square, 1 / 362880.0)
    even, odd = fma(even, square, 1 / 40320.0), fma(odd, square, 1 / 5040.0)
    even, odd = fma(even, square, 1 / 720.0), fma(odd, square, 1 / 120.0)
    even, odd = fma(even, square, 1 / 24.0), fma(odd, square, 1 / 6.0)
    cdef DoubleDouble power = fast_two_sum(1, fma(fma(odd, t, fma(even, square, 0.5)), square, t))
    cdef double scale = from_bits(<uint64_t>(1023 - integer_part) << 52)
    return make_dd(power.hi * scale, power.lo * scale)
