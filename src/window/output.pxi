# A window scan outputs only slopes, selected statistics, or whole states.

cimport cython
from libc.math cimport NAN, fma, sqrt
from libc.string cimport memcpy

from core.discounts cimport (
    StandardErrors, compute_standard_errors, get_discounted_state, rescale_discounted_state,
    set_discounted_state,
)
from core.double_double cimport select
from core.memory cimport copy_lanes
from core.model cimport Model, compute_statistic, constrain_to_origin
from core.state cimport (
    FIELDS, LANES, WEIGHTED_FIELDS, Lanes, State, get_lane, read_state, rescale_state, set_lane
)
from slrfast._kernel.core cimport (
    DISCOUNTED_FIELDS, INTERCEPT, SLOPE, SLOPE_STDERR, SS_REGRESSION, SS_RESIDUAL, DiscountedLanes,
    DiscountedState, view_states,
)

cpdef enum:
    # These constants index the output arrays. The last two are for discounted windows only.
    WINDOW_SLOPE
    WINDOW_INTERCEPT
    WINDOW_SLOPE_STDERR
    WINDOW_INTERCEPT_STDERR
    WINDOW_N
    WINDOW_SS_RESIDUAL
    WINDOW_SS_REGRESSION
    WINDOW_SIGMA
    WINDOW_DF
    N_WINDOW_STATISTICS

# A lo component is negligible if it changes no estimate by 1e-13 of its standard error. This
# constant is (1e-13)².
cdef const double NEGLIGIBLE_LO_SQUARED = 1e-26


cdef struct OutputSpec:
    # Each array has one value per window, or is NULL if it is not requested.
    double* arrays[DISCOUNTED_FIELDS]
    int n_arrays
    Py_ssize_t series_stride
    Py_ssize_t row_stride
    bint holds_states
    bint is_direct  # This is true if the statistics need no change of origin or unit.
    Model model
    double numerator  # numerator / denominator converts the rows' x to the time unit.
    double denominator


@cython.final
cdef class WindowOutput:
    """Output arrays for the leading state fields or, if n_coefficients > 0, the leading statistics.

    `strides` is (series stride, row stride), in doubles. Arrays for states must be
    zero-initialized, because blocks of zeros are not written.
    """

    cdef OutputSpec output
    cdef list owners

    def __init__(self, list arrays, strides, ratio, double n_coefficients=0, double min_rows=0):
        cdef OutputSpec* output = &self.output
        cdef int max_arrays = <int>N_WINDOW_STATISTICS if n_coefficients else <int>DISCOUNTED_FIELDS
        if len(arrays) > max_arrays:
            raise ValueError(f"arrays must have at most {max_arrays} items; got {len(arrays)}")
        self.owners, output.n_arrays = arrays, len(arrays)
        output.holds_states, output.model = not n_coefficients, Model(n_coefficients, min_rows)
        output.series_stride, output.row_stride = strides
        output.numerator, output.denominator = ratio
        output.is_direct = n_coefficients == 2 and ratio[0] == ratio[1]
        for k, array in enumerate(arrays):
            output.arrays[k] = NULL if array is None else view_states(array).data


cdef inline State drop_negligible_lo(State state) noexcept nogil:
    """Zero the negligible lo components of an undiscounted state, to avoid writing them."""
    cdef double limit = NEGLIGIBLE_LO_SQUARED * state.rss.hi
    cdef double weight_times_n = state.weight.hi * state.n
    cdef double slope_x_lo = state.slope.hi * state.mean_x.lo
    cdef bint is_x_lo_negligible = (slope_x_lo * slope_x_lo * weight_times_n < limit) & (
        state.mean_x.lo * state.mean_x.lo * state.weight.hi < NEGLIGIBLE_LO_SQUARED * state.sxx.hi
    )
    # A lo component is kept if one of the squares could underflow.
    cdef bint in_range = (limit > 1e-150) & (weight_times_n < 1e50) & (state.sxx.hi > 1e-100)
    in_range &= (state.sxx.hi < 1e100) & (weight_times_n > 1e-50)
    cdef bint is_y_lo_negligible = state.mean_y.lo * state.mean_y.lo * weight_times_n < limit
    cdef bint is_slope_lo_negligible = (
        state.slope.lo * state.slope.lo * state.sxx.hi * state.n < limit
    )
    state.mean_x.lo = select(in_range & is_x_lo_negligible, 0, state.mean_x.lo)
    state.mean_y.lo = select(in_range & is_y_lo_negligible, 0, state.mean_y.lo)
    state.slope.lo = select(in_range & is_slope_lo_negligible, 0, state.slope.lo)
    return state


cdef struct LaneStatistics:
    double values[N_WINDOW_STATISTICS][LANES]


cdef inline void set_statistics(
    LaneStatistics* statistics, Py_ssize_t lane, State state, State squared, Model model,
    bint is_discounted, bint is_through_origin,
) noexcept nogil:
    cdef StandardErrors errors
    if is_through_origin:
        state = constrain_to_origin(state)
    if is_discounted:
        errors = compute_standard_errors(state, squared, model, is_through_origin)
        statistics.values[WINDOW_SIGMA][lane] = errors.sigma
        statistics.values[WINDOW_DF][lane] = errors.df
    else:
        errors.slope = compute_statistic(state, SLOPE_STDERR, model)
        errors.intercept = NAN if is_through_origin else errors.slope * sqrt(
            fma(state.mean_x.hi, state.mean_x.hi, state.sxx.hi * (1 / state.weight.hi))
        )
    statistics.values[WINDOW_SLOPE][lane] = compute_statistic(state, SLOPE, model)
    statistics.values[WINDOW_INTERCEPT][lane] = compute_statistic(state, INTERCEPT, model)
    statistics.values[WINDOW_SLOPE_STDERR][lane] = errors.slope
    statistics.values[WINDOW_INTERCEPT_STDERR][lane] = errors.intercept
    statistics.values[WINDOW_N][lane] = state.n
    statistics.values[WINDOW_SS_RESIDUAL][lane] = compute_statistic(state, SS_RESIDUAL, model)
    statistics.values[WINDOW_SS_REGRESSION][lane] = compute_statistic(state, SS_REGRESSION, model)


cdef inline void store_statistics(
    const LaneStatistics* statistics, const OutputSpec* output, bint is_discounted, double* out,
    Py_ssize_t stride,
) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(<int>N_WINDOW_STATISTICS if is_discounted else <int>WINDOW_SIGMA):
        if output.arrays[k] != NULL:
            copy_lanes(out + k * stride, statistics.values[k], LANES)


cdef inline void write_statistics(
    const DiscountedLanes* lanes, const OutputSpec* output, bint is_discounted,
    bint is_through_origin, double* out, Py_ssize_t stride,
) noexcept nogil:
    cdef LaneStatistics statistics  # A local variable aliases no argument.
    cdef Model model = output.model
    cdef Py_ssize_t lane
    cdef int n_stored_fields = FIELDS if is_discounted else <int>WEIGHTED_FIELDS
    cdef State state
    for lane in range(LANES):
        state = read_state(<const double*>lanes + lane, LANES, n_stored_fields)
        set_statistics(
            &statistics, lane, state, get_discounted_state(lanes, lane).squared, model,
            is_discounted,
            is_through_origin,
        )
    store_statistics(&statistics, output, is_discounted, out, stride)


cdef void rescale_lanes(
    const OutputSpec* output, DiscountedLanes* lanes, bint is_discounted
) noexcept nogil:
    cdef double numerator = output.numerator, denominator = output.denominator
    cdef DiscountedLanes rescaled
    cdef Py_ssize_t lane
    cdef DiscountedState discounted
    for lane in range(LANES if is_discounted else 0):
        discounted = rescale_discounted_state(
            get_discounted_state(lanes, lane), numerator, denominator
        )
        set_discounted_state(&rescaled, lane, discounted)
    for lane in range(0 if is_discounted else LANES):
        set_lane(
            <Lanes*>&rescaled, lane,
            rescale_state(get_lane(<Lanes*>lanes, lane), numerator, denominator),
        )
    memcpy(lanes, &rescaled, sizeof(DiscountedLanes) if is_discounted else sizeof(Lanes))


cdef void write_outputs(
    const OutputSpec* output, DiscountedLanes* lanes, bint is_discounted, double* out,
    Py_ssize_t stride,
) noexcept nogil:
    """Write output k of LANES states to out + k * stride. `lanes` may be modified."""
    cdef bint is_through_origin = output.model.n_coefficients == 1
    cdef Lanes* state_lanes = <Lanes*>lanes
    cdef Py_ssize_t k, lane
    for lane in range(0 if is_discounted else LANES):
        set_lane(state_lanes, lane, drop_negligible_lo(get_lane(state_lanes, lane)))
    if output.numerator != output.denominator:
        rescale_lanes(output, lanes, is_discounted)
    if output.holds_states:
        for k in range(output.n_arrays):
            copy_lanes(out + k * stride, lanes.field[k], LANES)
    elif is_discounted and is_through_origin:
        write_statistics(lanes, output, True, True, out, stride)
    elif is_discounted:
        write_statistics(lanes, output, True, False, out, stride)
    elif is_through_origin:
        write_statistics(lanes, output, False, True, out, stride)
    else:
        write_statistics(lanes, output, False, False, out, stride)
