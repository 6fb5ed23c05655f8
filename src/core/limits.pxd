# This file defines the range of values that the kernel accepts, and the checks against it.

from libc.math cimport fabs
from libc.stdint cimport int64_t, uint64_t

from core.double_double cimport select_flag, to_flag
from core.state cimport State, compute_raw_xx, compute_raw_yy
from slrfast._kernel.core cimport HAS_MISSING, NEAR_ZERO, OUT_OF_RANGE

# These are C literals, because a variable in a .pxd would be read through a pointer.
cdef extern from *:
    # The accuracy bound holds within these limits. The largest double is about 1e308.
    # The difference of two means up to MAX_MEAN can be squared, with a margin of 1e27.
    const double MAX_MEAN "1e140"
    # Sums of squares up to MAX_SUM can be merged, with a margin of 1e18.
    const double MAX_SUM "1e290"
    # The accuracy bound covers an RSS down to 1e-34·Σw·y². For Σw·y² of at least MIN_SUM, that is
    # well above MIN_SQUARES.
    const double MIN_SUM "1e-240"
    # Between these magnitudes, w·value² is within 1e±210, so it is neither TOO_SMALL nor TOO_LARGE.
    const double MIN_SAFE_MAGNITUDE "1e-70"
    const double MAX_SAFE_MAGNITUDE "1e70"


cdef inline int64_t compute_state_flags(State state) noexcept nogil:
    """Return the HAS_MISSING, OUT_OF_RANGE and NEAR_ZERO flags of a state."""
    cdef bint is_in_range = (
        (compute_raw_xx(state) + compute_raw_yy(state) + 100 * state.weight.hi < MAX_SUM)
        & (fabs(state.mean_x.hi) + fabs(state.mean_y.hi) < MAX_MEAN)
        & (state.n_missing >= 0)
    )
    # Tiny weights can underflow Sxx.
    cdef bint is_near_zero = (
        (state.n > 0)
        & (
            (compute_raw_xx(state) < MIN_SUM)
            | (compute_raw_yy(state) < MIN_SUM)
            | (state.weight.hi < MIN_SUM)
            | ((state.sxx.hi == 0) & (state.n > 1) & (state.log_weight.hi != 0))
        )
    )
    return (
        select_flag(state.n_missing > 0, HAS_MISSING)
        + select_flag(not is_in_range, OUT_OF_RANGE)
        + select_flag(is_near_zero, NEAR_ZERO)
    )


cdef inline bint is_safe_magnitude(double value) noexcept nogil:
    return (fabs(value) < MAX_SAFE_MAGNITUDE) & ((fabs(value) > MIN_SAFE_MAGNITUDE) | (value == 0))


cdef inline bint has_only_safe_values(
    const double* values, Py_ssize_t count, bint allow_negative
) noexcept nogil:
    """Return False if any value could have a flag other than MISSING. Most blocks return True."""
    cdef uint64_t any_unsafe = 0
    cdef Py_ssize_t row
    cdef bint is_safe
    for row in range(count):  # vectorized
        is_safe = is_safe_magnitude(values[row]) & (allow_negative | (values[row] >= 0))
        any_unsafe |= to_flag((not is_safe) & (values[row] == values[row]))
    return not any_unsafe
