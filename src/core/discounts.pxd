# States whose older rows are discounted: their decay, merge and standard errors.
#
# Discounts are not inverse variances, so the standard errors also need W₂, x̄₂ and Sxx₂, which are
# W, x̄ and Sxx under the squared discounts. docs/method.md has the formulas.
#
# The functions here are branch-free, and require *unscaled* states, whose fields are in the range
# of doubles. discounts.pxi merges and fits all others, and stores them as *scaled* states.

from libc.math cimport NAN, fma, sqrt
from libc.stdint cimport int64_t, uint64_t

from core.double_double cimport (
    DoubleDouble, fast_two_sum, from_integer, make_dd, multiply_dd, multiply_ratio, select,
    subtract_to_double,
)
from core.merge cimport MIN_SQUARES, merge_inline
from core.model cimport Model, is_exact, mask_undefined
from core.state cimport (
    FIELDS, LANES, State, make_empty_state, read_state, rescale_state, write_state
)
from slrfast._kernel.core cimport (
    DISCOUNTED_FIELDS, DiscountedLanes, DiscountedState, StandardErrors, add_row_scaled
)

cdef extern from *:  # C literals, because a variable in a .pxd would be read through a pointer
    # An unscaled state has at least this W and, unless its RSS is zero, at least this RSS. It can
    # then decay twice by MAX_UNSCALED_AGE half-lives without underflow.
    const double MIN_UNSCALED_WEIGHT "0x1p-100"
    const double MIN_UNSCALED_RSS "0x1p-760"
    # In an unscaled state, the rows that contribute Sxx have at least this relative weight, so that
    # x̄ - x̄₂ can be computed accurately from the two means.
    const double MIN_UNSCALED_RELATIVE_WEIGHT "0x1p-24"
    # With fewer degrees of freedom, one or two rows have nearly all the weight. The divisor of the
    # RSS then cancels, and a 95% interval would span 1e128 standard errors.
    const double MIN_DF "0.01"


cdef inline DiscountedState make_discounted_state(State state, State squared) noexcept nogil:
    cdef DiscountedState discounted
    discounted.state, discounted.squared = state, squared
    return discounted


cdef inline DiscountedState read_discounted_state(
    const double* data, Py_ssize_t stride
) noexcept nogil:
    cdef DiscountedState discounted
    discounted.state, discounted.squared = read_state(data, stride, FIELDS), make_empty_state()
    data += FIELDS * stride
    discounted.squared.weight = make_dd(data[0], data[stride])
    discounted.squared.mean_x = make_dd(data[2 * stride], data[3 * stride])
    discounted.squared.sxx = make_dd(data[4 * stride], data[5 * stride])
    return discounted


cdef inline void write_discounted_state(
    double* data, Py_ssize_t stride, DiscountedState discounted
) noexcept nogil:
    write_state(data, stride, discounted.state)
    data += FIELDS * stride
    data[0], data[stride] = discounted.squared.weight.hi, discounted.squared.weight.lo
    data[2 * stride], data[3 * stride] = discounted.squared.mean_x.hi, discounted.squared.mean_x.lo
    data[4 * stride], data[5 * stride] = discounted.squared.sxx.hi, discounted.squared.sxx.lo


cdef inline DiscountedState get_discounted_state(
    const DiscountedLanes* lanes, Py_ssize_t lane
) noexcept nogil:
    return read_discounted_state(<const double*>lanes + lane, LANES)


cdef inline void set_discounted_state(
    DiscountedLanes* lanes, Py_ssize_t lane, DiscountedState discounted
) noexcept nogil:
    write_discounted_state(<double*>lanes + lane, LANES, discounted)


cdef inline DoubleDouble multiply_normalized(
    DoubleDouble value, DoubleDouble factor
) noexcept nogil:
    value = multiply_dd(value, factor)
    return fast_two_sum(value.hi, value.lo)


cdef inline DiscountedState apply_discount(
    DiscountedState discounted, DoubleDouble discount
) noexcept nogil:
    discounted.state.weight = multiply_normalized(discounted.state.weight, discount)
    discounted.state.sxx = multiply_normalized(discounted.state.sxx, discount)
    discounted.state.rss = multiply_normalized(discounted.state.rss, discount)
    discount = multiply_normalized(discount, discount)
    discounted.squared.weight = multiply_normalized(discounted.squared.weight, discount)
    discounted.squared.sxx = multiply_normalized(discounted.squared.sxx, discount)
    return discounted


cdef inline DiscountedState merge_discounted_pair(
    DiscountedState a, DiscountedState b, bint b_is_row
) noexcept nogil:
    """Return the merge of two states that are discounted to the same time."""
    a.state = merge_inline(a.state, b.state, b_is_row)
    a.squared = merge_inline(a.squared, b.squared, b_is_row)
    return a


cdef inline bint is_offset_resolved(
    double weight, double sxx, double weight2, double sxx2
) noexcept nogil:
    """Return whether Sxx₂/Sxx, the mean weight of the rows dominating Sxx, is of order W₂/W."""
    return not sxx2 * weight < MIN_UNSCALED_RELATIVE_WEIGHT * sxx * weight2


cdef inline bint is_scaled(State state) noexcept nogil:
    """Return whether `state` is scaled (see discounts.pxi), and so requires fit_scaled_state."""
    return state.log_weight.hi != 0


cdef inline bint can_merge_unscaled(DiscountedState discounted) noexcept nogil:
    """Return whether the state is unscaled, with a margin for MAX_UNSCALED_AGE half-lives."""
    return (
        (not is_scaled(discounted.state))
        & is_offset_resolved(
            discounted.state.weight.hi, discounted.state.sxx.hi, discounted.squared.weight.hi,
            discounted.squared.sxx.hi,
        )
        & ((discounted.state.weight.hi >= MIN_UNSCALED_WEIGHT) | (discounted.state.n == 0))
        & ((not discounted.state.rss.hi < MIN_UNSCALED_RSS) | (discounted.state.rss.hi == 0))
    )


cdef inline DiscountedState add_row_unscaled(
    DiscountedState discounted, DoubleDouble discount, State row
) noexcept nogil:
    return merge_discounted_pair(
        apply_discount(discounted, discount), make_discounted_state(row, row), True
    )


cdef inline DiscountedState add_discounted_row(
    DiscountedState discounted, DoubleDouble discount, State row
) noexcept nogil:
    """Decay the state by `discount`, of at most MAX_UNSCALED_AGE half-lives, and add the row."""
    cdef DiscountedState merged = add_row_unscaled(discounted, discount, row)
    return (
        merged
        if can_merge_unscaled(discounted) and can_merge_unscaled(merged)
        else add_row_scaled(discounted, discount, row)
    )


cdef inline DiscountedState rescale_discounted_state(
    DiscountedState discounted, double numerator, double denominator
) noexcept nogil:
    discounted.state = rescale_state(discounted.state, numerator, denominator)
    discounted.squared = rescale_state(discounted.squared, numerator, denominator)
    return discounted


cdef inline StandardErrors compute_standard_errors(
    State state, State squared, Model model, bint is_through_origin
) noexcept nogil:
    """Return the standard errors for independent errors of equal variance.

    If `is_through_origin`, `state` must already be constrained to the origin.
    """
    cdef double shift = (
        squared.mean_x.hi if is_through_origin
        else -subtract_to_double(state.mean_x, squared.mean_x)
    )
    return compute_errors_from_shift(state, squared, shift, model, is_through_origin)


cdef inline StandardErrors compute_errors_from_shift(
    State state, State squared, double shift, Model model, bint is_through_origin
) noexcept nogil:
    """Return the result of compute_standard_errors, given shift = x̄₂ - x̄."""
    cdef StandardErrors errors
    cdef double inverse_sxx = 1 / state.sxx.hi
    cdef double squares = fma(squared.weight.hi * shift, shift, squared.sxx.hi)  # Σw²·(x - x̄)²
    cdef double inverse_weight = 1 / state.weight.hi
    cdef double mean_weight = squared.weight.hi * inverse_weight
    cdef double residual_weight = (
        state.weight.hi - (0 if is_through_origin else mean_weight) - squares * inverse_sxx
    )
    cdef double df = residual_weight / mean_weight
    cdef bint has_df = (df >= MIN_DF) & (state.n > model.n_coefficients) & (squares > MIN_SQUARES)
    cdef double variance = select(is_exact(state), 0, state.rss.hi) / residual_weight
    errors.df = mask_undefined(select(has_df, df, 0), state, model)
    errors.sigma = mask_undefined(select(has_df, sqrt(variance), NAN), state, model)
    errors.slope = errors.sigma * (sqrt(squares) * inverse_sxx)
    if is_through_origin:
        errors.centre = errors.correlation = 0 * errors.sigma
        errors.intercept = NAN
        return errors
    errors.centre = errors.sigma * sqrt(mean_weight * inverse_weight)
    errors.correlation = max(-1.0, min(1.0, shift * sqrt(squared.weight.hi / squares)))
    # A row's y has the coefficient w·(1/W - mean_per_sxx·(x - x̄)) in the intercept. The squares of
    # the coefficients are summed about x̄₂.
    cdef double mean_per_sxx = state.mean_x.hi * inverse_sxx
    cdef double effect_at_mean = fma(-mean_per_sxx, shift, inverse_weight)
    errors.intercept = (
        errors.sigma
        * sqrt(
            fma(
                squared.weight.hi * effect_at_mean, effect_at_mean,
                squared.sxx.hi * mean_per_sxx * mean_per_sxx,
            )
        )
    )
    return errors


cdef inline DoubleDouble get_latest_time(const double* data, Py_ssize_t stride) noexcept nogil:
    return make_dd(data[DISCOUNTED_FIELDS * stride], data[(DISCOUNTED_FIELDS + 1) * stride])


cdef inline void set_latest_time(double* data, Py_ssize_t stride, DoubleDouble time) noexcept nogil:
    data[DISCOUNTED_FIELDS * stride], data[(DISCOUNTED_FIELDS + 1) * stride] = time.hi, time.lo


cdef inline DoubleDouble convert_to_nanoseconds(
    int64_t ticks, double numerator, double denominator
) noexcept nogil:
    return multiply_ratio(from_integer(<uint64_t>ticks, True), numerator, denominator)
