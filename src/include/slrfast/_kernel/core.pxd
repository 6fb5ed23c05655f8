# The C interface of src/core/core.pyx.

from libc.stdint cimport int64_t

from core.double_double cimport DoubleDouble
from core.memory cimport StateArray
from core.state cimport LANES, Lanes, State

# The flags that collect_state_flags returns.
cpdef enum:
    HAS_MISSING = 1
    OUT_OF_RANGE = 2  # an infinity, a negative weight, or sums that a merge could overflow
    NEAR_ZERO = 4  # all zeros, or values whose squares underflow

# The statistics that compute_statistic returns.
cpdef enum:
    SLOPE
    SLOPE_LO
    INTERCEPT
    SS_RESIDUAL
    SS_REGRESSION
    SIGMA
    SLOPE_STDERR
    CENTRE_STDERR  # the standard error of the fitted value at x̄
    ROWS_USED

cpdef enum:
    DISCOUNTED_FIELDS = 22  # FIELDS, and three double-doubles under the squared discounts
    TIMED_FIELDS = 24  # DISCOUNTED_FIELDS, and the time of the latest row in nanoseconds
    MAX_UNSCALED_AGE = 128  # in half-lives; see MIN_UNSCALED_WEIGHT


cdef struct DiscountedState:
    State state  # log_weight is zero unless the state is scaled; see core/discounts.pxi
    State squared  # under the squared discounts; only weight, mean_x and sxx are stored


cdef struct DiscountedLanes:
    # The first FIELDS fields have the layout of Lanes.
    double field[DISCOUNTED_FIELDS][LANES]


cdef struct StandardErrors:
    double sigma
    double df
    double slope
    double centre  # the standard error of the fitted value at x̄
    double correlation  # the correlation of the slope and that fitted value
    double intercept


cdef struct ScaledFit:
    State line  # an unscaled state with the same n, slope and fitted values
    double ss_regression
    double ss_residual
    StandardErrors errors


cdef StateArray view_states(object array) except *
cdef allocate_scratch(Py_ssize_t n_bytes)
cdef void* get_aligned_pointer(scratch) except NULL
cdef void load_lanes(StateArray states, Py_ssize_t first, Lanes* lanes) noexcept nogil
cdef void store_lanes(StateArray states, Py_ssize_t first, const Lanes* lanes) noexcept nogil
cdef State merge_states(State a, State b) noexcept nogil
cdef void merge_lanes(const Lanes* a, const Lanes* b, Lanes* out) noexcept nogil
cdef int64_t collect_range_flags(
    StateArray states, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil
cdef DiscountedState decay_and_merge(
    DiscountedState earlier, DiscountedState later, DoubleDouble age, DoubleDouble halflife
) noexcept nogil
cdef DiscountedState add_row_scaled(
    DiscountedState discounted, DoubleDouble discount, State row
) noexcept nogil
cdef DiscountedState rescale_scaled_state(
    DiscountedState discounted, double numerator, double denominator
) noexcept nogil
cdef ScaledFit fit_scaled_state(
    DiscountedState discounted, double n_coefficients, double min_rows
) noexcept nogil
cdef void add_row_to_lanes(
    DiscountedLanes* states, const Lanes* rows, const double* discounts, double discount_lo
) noexcept nogil
