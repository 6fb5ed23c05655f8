# Decay, merging and fitting of discounted states over any range of weights.
#
# Rows whose discounts underflow a double can still determine a fit. After a long interval without
# rows, they give all of Sxx until x takes a second value, and all of the RSS until y does. So a
# state that fails can_merge_unscaled is converted to an ExtendedState, in which every sum has a
# separate exponent, and the usual formulas are applied to that.
#
# A *scaled* state stores an ExtendedState in the fields of a DiscountedState:
#
# - The means and the slope have their true values.
# - W, Sxx and the RSS are multiplied by 2^s, and W₂ and Sxx₂ by 4^s, for the smallest s that gives
#   W >= 2^MIN_WEIGHT_EXPONENT. If s > 0, W's lo component has the bit pattern of the integer s.
# - A sum that is still below 2^-MAX_DOUBLE_EXPONENT is multiplied by a further 2^k to reach that.
#   Its lo component, which would underflow, then has the bit pattern of k.
# - log_weight.hi is a negative tag, whose magnitude encodes `slope_error`.
# - log_weight.lo holds x̄ - x̄₂, which can be below the last bit of x̄. Its unit is the power of
#   two with the exponent of Sxx/W.
#
# The tag and the bit patterns are numerically negligible, so code that only reports or validates
# the fields needs no special case.

from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, fabs, floor, ldexp
from libc.stdint cimport int32_t, int64_t, uint64_t

from core.discounts cimport (
    add_row_unscaled, apply_discount, can_merge_unscaled, compute_standard_errors,
    compute_errors_from_shift, convert_to_nanoseconds, get_discounted_state, get_latest_time,
    is_scaled, make_discounted_state, merge_discounted_pair, read_discounted_state,
    rescale_discounted_state, set_discounted_state, set_latest_time, write_discounted_state,
)
from core.double_double cimport (
    DoubleDouble, divide_dd, from_bits, make_dd, multiply_ratio, negate_dd, subtract_dd, to_bits,
    to_flag,
)
from core.memory cimport StateArray
from core.model cimport EXACT_FIT_TOLERANCE_SQUARED, Model, apply_model, mask_undefined
from core.powers cimport compute_discount
from core.state cimport (
    FIELDS, LANES, Lanes, State, get_lane, is_empty, make_empty_state, write_state
)

include "extended.pxi"

cdef extern from *:
    # The tag is TAG_UNIT·(1 + the leading 48 bits of slope_error, as an integer).
    const double TAG_UNIT "(-0x1p-200)"
    # A fit is NaN if its Sxx is below 2^-MAX_HALFLIFE_COUNT. States keep sums down to
    # 2^MIN_SUM_EXPONENT, so a sum that was flushed to zero is negligible in any other fit. Every
    # exponent then fits in the 52 bits of a subnormal.
    const int64_t MAX_HALFLIFE_COUNT "(1LL << 50)"
    const int64_t MIN_SUM_EXPONENT "(-(1LL << 50) - 8192)"

cdef enum:
    MIN_WEIGHT_EXPONENT = -300
    # Two means are treated as equal if they agree to this many bits. This allows for 64
    # double-double rounding errors.
    EQUAL_MEAN_BITS = 100
    # The difference of x̄ and x̄₂ is more precise than log_weight.lo unless they agree to this many
    # bits, or it is below 2^MIN_NORMAL_EXPONENT.
    RESOLVED_OFFSET_BITS = 50
    # Above this exponent, the lo component of a double-double is not subnormal.
    MIN_NORMAL_EXPONENT = -960
    # An RSS is treated as rounding noise only if r² equals 1 to this many bits.
    EXACT_R2_BITS = 44
    # Each change of the slope has this many correct bits, because the offset is stored as a double.
    SLOPE_UPDATE_BITS = 50
    # A fit is NaN unless slope_error is this many bits below the slope or its standard error.
    MIN_SLOPE_BITS = 20


cdef struct ExtendedState:
    double n
    double n_missing
    Extended weight
    Extended mean_y
    Extended slope
    Extended sxx
    Extended rss
    Extended weight2
    Extended mean_x2
    Extended sxx2
    Extended offset  # x̄ - x̄₂
    # An estimate of the slope's rounding error. While x is constant, an outlier in y changes the
    # slope, and later rows cancel that change. The error of that cancellation does not decay.
    Extended slope_error


cdef inline bint has_exponent(DoubleDouble stored_sum) noexcept nogil:
    return 0 < to_bits(stored_sum.lo) < to_bits(DBL_MIN)


cdef inline Extended decode_sum(
    DoubleDouble stored_sum, int64_t shift, bint has_tag
) noexcept nogil:
    """Return the true value of a sum that encode_sum multiplied by 2^shift."""
    if has_tag and has_exponent(stored_sum):
        return to_extended(make_dd(stored_sum.hi, 0), -shift - <int64_t>to_bits(stored_sum.lo))
    return to_extended(stored_sum, -shift)


cdef inline DoubleDouble encode_sum(Extended value, int64_t shift) noexcept nogil:
    """Return value·2^shift, with a further exponent in the lo component if it would underflow."""
    cdef int64_t extra_shift = -MAX_DOUBLE_EXPONENT - value.exponent - shift
    if extra_shift <= 0 or is_zero(value):
        return from_extended(value, shift)
    return make_dd(from_extended(value, shift + extra_shift).hi, from_bits(extra_shift))


cdef inline Extended estimate_update_error(Extended value) noexcept nogil:
    return to_extended(make_dd(fabs(value.mantissa.hi), 0), value.exponent - SLOPE_UPDATE_BITS)


cdef ExtendedState decode_state(DiscountedState discounted) noexcept nogil:
    cdef State state = discounted.state
    cdef bint has_tag = state.log_weight.hi < 0
    cdef int64_t shift = to_bits(state.weight.lo) if has_tag and has_exponent(state.weight) else 0
    cdef ExtendedState result
    result.n, result.n_missing = state.n, state.n_missing
    result.weight = decode_sum(state.weight, 0, has_tag)
    result.mean_y, result.slope = to_extended(state.mean_y, 0), to_extended(state.slope, 0)
    result.sxx = decode_sum(state.sxx, shift, has_tag)
    result.rss = decode_sum(state.rss, shift, has_tag)
    result.weight2 = to_extended(discounted.squared.weight, -2 * shift)
    result.mean_x2 = to_extended(discounted.squared.mean_x, 0)
    result.sxx2 = decode_sum(discounted.squared.sxx, 2 * shift, has_tag)
    result.offset = to_extended(subtract_dd(state.mean_x, discounted.squared.mean_x), 0)
    if is_zero(result.sxx):
        result.offset = make_zero()
    elif has_tag and result.offset.exponent < max(
        result.mean_x2.exponent - RESOLVED_OFFSET_BITS, <int64_t>MIN_NORMAL_EXPONENT
    ):
        result.offset = to_extended(
            make_dd(state.log_weight.lo, 0), result.sxx.exponent - result.weight.exponent
        )
    cdef uint64_t error_bits
    if has_tag:
        error_bits = (<uint64_t>(state.log_weight.hi / TAG_UNIT) - 1) << 16
        result.slope_error = to_extended(make_dd(from_bits(error_bits), 0), 0)
    else:
        result.slope_error = estimate_update_error(result.slope)
    if state.log_weight.hi > 0:
        remove_weight_floor(&result, min(state.log_weight.hi, <double>MAX_HALFLIFE_COUNT / 2))
    return result


cdef void remove_weight_floor(ExtendedState* state, double halflives) noexcept nogil:
    """Apply the `halflives` of decay that slrfast 0.2 omitted, and saved in log_weight.

    That release clamped the weight of a state's oldest rows to a floor of about 2^-300, and did not
    reset log_weight once later rows had made the oldest rows negligible.
    """
    cdef Extended discount = compute_extended_discount(make_dd(halflives, 0))
    if state.weight.exponent < -200:  # The weights of all rows were clamped.
        decay_extended(state, discount)
        return
    cdef int64_t relative_exponent = (
        state.sxx2.exponent - state.sxx.exponent - state.weight.exponent
    )
    if is_zero(state.sxx) or is_zero(state.sxx2) or relative_exponent > -200:
        return
    # If the later rows differ in y, they give an RSS of at least 2^-106·Σw·y², which must not
    # decay. A much smaller RSS comes from the clamped rows.
    cdef int64_t yy_exponent = max(
        state.weight.exponent + 2 * state.mean_y.exponent,
        state.sxx.exponent + 2 * state.slope.exponent - relative_exponent,
    )
    if state.rss.exponent < yy_exponent - 150:
        state.rss = multiply_extended(state.rss, discount)
        if 2 * state.mean_y.exponent < yy_exponent - 300:  # The later rows have y = 0.
            state.mean_y = multiply_extended(state.mean_y, discount)
    state.sxx = multiply_extended(state.sxx, discount)
    state.sxx2 = multiply_extended(multiply_extended(state.sxx2, discount), discount)
    if state.mean_x2.exponent < state.offset.exponent:  # The later rows have x = 0.
        state.mean_x2 = make_zero()
    state.offset = multiply_extended(state.offset, discount)


cdef DiscountedState encode_state(ExtendedState extended) noexcept nogil:
    """Encode `extended` as an unscaled state if can_merge_unscaled allows, else as scaled."""
    if extended.weight.exponent < MIN_SUM_EXPONENT:
        extended.weight = extended.weight2 = extended.sxx = extended.rss = make_zero()
    if extended.sxx.exponent < MIN_SUM_EXPONENT:
        extended.sxx = extended.sxx2 = extended.offset = extended.slope = make_zero()
    if extended.rss.exponent < MIN_SUM_EXPONENT:
        extended.rss = make_zero()
    cdef int64_t shift = 0
    if not is_zero(extended.weight):
        shift = max(MIN_WEIGHT_EXPONENT - extended.weight.exponent, 0)
    cdef State state = make_empty_state(), squared = make_empty_state()
    state.n, state.n_missing = extended.n, extended.n_missing
    state.weight = from_extended(extended.weight, shift)
    if shift:
        state.weight.lo = from_bits(shift)
    state.mean_x = from_extended(add_extended(extended.mean_x2, extended.offset), 0)
    state.mean_y, state.slope = from_extended(extended.mean_y, 0), from_extended(extended.slope, 0)
    state.sxx, state.rss = encode_sum(extended.sxx, shift), encode_sum(extended.rss, shift)
    squared.weight = from_extended(extended.weight2, 2 * shift)
    squared.mean_x = from_extended(extended.mean_x2, 0)
    squared.sxx = encode_sum(extended.sxx2, 2 * shift)
    cdef DiscountedState unscaled = make_discounted_state(state, squared)
    if can_merge_unscaled(unscaled) and not (has_exponent(state.sxx) or has_exponent(squared.sxx)):
        return unscaled
    state.log_weight = make_dd(
        (1 + (to_bits(fabs(from_extended(extended.slope_error, 0).hi)) >> 16)) * TAG_UNIT,
        from_extended(extended.offset, extended.weight.exponent - extended.sxx.exponent).hi,
    )
    return make_discounted_state(state, squared)


cdef inline Extended compute_extended_discount(DoubleDouble halflives) noexcept nogil:
    """Return 2^-halflives."""
    cdef double integer_part = floor(halflives.hi)
    return to_extended(
        compute_discount((halflives.hi - integer_part) + halflives.lo), -<int64_t>integer_part
    )


cdef void decay_extended(ExtendedState* state, Extended discount) noexcept nogil:
    state.weight = multiply_extended(state.weight, discount)
    state.sxx = multiply_extended(state.sxx, discount)
    state.rss = multiply_extended(state.rss, discount)
    discount = multiply_extended(discount, discount)
    state.weight2 = multiply_extended(state.weight2, discount)
    state.sxx2 = multiply_extended(state.sxx2, discount)


cdef inline Extended drop_rounding_error(Extended difference, Extended mean) noexcept nogil:
    """Return a `difference` of two means, or zero if it is within the rounding error of `mean`.

    That error would otherwise exceed the contribution of low-weight rows to Sxx or the RSS.
    """
    return make_zero() if difference.exponent < mean.exponent - EQUAL_MEAN_BITS else difference


cdef void merge_extended_lines(
    ExtendedState* a, const ExtendedState* b, Extended h, Extended dx, Extended dy
) noexcept nogil:
    """Set the Sxx, slope and RSS of `a` by the formulas of merge_lines, and its slope_error."""
    cdef Extended h_dx = multiply_extended(h, dx)
    cdef Extended sxx = add_extended(add_extended(a.sxx, b.sxx), multiply_extended(h_dx, dx))
    cdef Extended between_sxy = multiply_extended(h_dx, dy)
    cdef Extended sxy = add_extended(
        add_extended(multiply_extended(a.sxx, a.slope), multiply_extended(b.sxx, b.slope)),
        between_sxy,
    )
    cdef Extended slope = sxx if is_zero(sxx) else divide_extended(sxy, sxx)
    cdef Extended rss = add_weighted_square(
        add_extended(a.rss, b.rss), h, subtract_extended(dy, multiply_extended(slope, dx))
    )
    cdef Extended sxy_error = estimate_update_error(between_sxy)
    if not is_zero(a.sxx):
        rss = add_weighted_square(rss, a.sxx, subtract_extended(a.slope, slope))
        sxy_error = add_extended(sxy_error, multiply_extended(a.sxx, a.slope_error))
    if not is_zero(b.sxx):
        rss = add_weighted_square(rss, b.sxx, subtract_extended(b.slope, slope))
        sxy_error = add_extended(sxy_error, multiply_extended(b.sxx, b.slope_error))
    a.slope_error = sxx if is_zero(sxx) else divide_extended(sxy_error, sxx)
    a.sxx, a.slope, a.rss = sxx, slope, rss


cdef DiscountedState merge_scaled_pair(
    DiscountedState earlier, Extended discount, DiscountedState later
) noexcept nogil:
    """Decay `earlier` by `discount` and merge `later` into it, by the formulas of merge_inline."""
    cdef ExtendedState a = decode_state(earlier), b = decode_state(later)
    decay_extended(&a, discount)
    # The update starts from the mean with the larger weight.
    if a.weight.exponent < b.weight.exponent:
        a, b = b, a
    a.n, a.n_missing = a.n + b.n, a.n_missing + b.n_missing
    if is_zero(b.weight):
        return encode_state(a)

    cdef Extended weight = add_extended(a.weight, b.weight)
    cdef Extended weight2 = add_extended(a.weight2, b.weight2)
    cdef Extended fraction = divide_extended(b.weight, weight)
    cdef Extended fraction2 = divide_extended(b.weight2, weight2)
    cdef Extended raw_dy = subtract_extended(b.mean_y, a.mean_y)
    cdef Extended raw_dx2 = subtract_extended(b.mean_x2, a.mean_x2)
    cdef Extended dx2 = drop_rounding_error(raw_dx2, a.mean_x2)
    cdef Extended dx = add_extended(dx2, subtract_extended(b.offset, a.offset))
    cdef Extended dy = drop_rounding_error(raw_dy, a.mean_y)
    # If the means of y agree to within rounding, keep the mean of the state with the smaller RSS/W,
    # which is closer to the repeated value of y.
    if is_zero(dy) and b.rss.exponent - b.weight.exponent < a.rss.exponent - a.weight.exponent:
        a.mean_y = b.mean_y
    a.mean_y = add_extended(a.mean_y, multiply_extended(fraction, dy))
    merge_extended_lines(&a, &b, multiply_extended(a.weight, fraction), dx, dy)
    a.sxx2 = add_weighted_square(
        add_extended(a.sxx2, b.sxx2), multiply_extended(a.weight2, fraction2), dx2
    )
    a.offset = add_extended(
        a.offset,
        subtract_extended(multiply_extended(fraction, dx), multiply_extended(fraction2, dx2)),
    )
    # Unlike dx2, raw_dx2 is never flushed to zero, so x̄₂ converges to the x of the later rows.
    a.mean_x2 = add_extended(a.mean_x2, multiply_extended(fraction2, raw_dx2))
    a.weight, a.weight2 = weight, weight2
    return encode_state(a)


cdef DiscountedState decay_and_merge(
    DiscountedState earlier, DiscountedState later, DoubleDouble age, DoubleDouble halflife
) noexcept nogil:
    """Decay `earlier` by `age`, which has the unit of `halflife`, and merge `later` into it."""
    cdef double halflives = age.hi / halflife.hi
    cdef DiscountedState merged
    if halflives <= MAX_UNSCALED_AGE and can_merge_unscaled(earlier) and can_merge_unscaled(later):
        merged = merge_discounted_pair(
            apply_discount(earlier, compute_discount(halflives)), later, False
        )
        if can_merge_unscaled(merged):
            return merged
    # The discount depends on the fractional part of the quotient, which a double would round.
    cdef Extended discount = compute_extended_discount(
        divide_dd(age, halflife) if halflives < 2 * MAX_HALFLIFE_COUNT
        else make_dd(2 * MAX_HALFLIFE_COUNT, 0)
    )
    return merge_scaled_pair(earlier, discount, later)


cdef DiscountedState add_row_scaled(
    DiscountedState discounted, DoubleDouble discount, State row
) noexcept nogil:
    return merge_scaled_pair(discounted, to_extended(discount, 0), make_discounted_state(row, row))


cdef inline Extended rescale_extended(
    Extended value, double numerator, double denominator
) noexcept nogil:
    return to_extended(multiply_ratio(value.mantissa, numerator, denominator), value.exponent)


cdef DiscountedState rescale_scaled_state(
    DiscountedState discounted, double numerator, double denominator
) noexcept nogil:
    """Return the scaled state as if each x had been multiplied by numerator / denominator."""
    cdef ExtendedState state = decode_state(discounted)
    cdef Extended ratio = rescale_extended(to_extended(make_dd(1, 0), 0), numerator, denominator)
    state.mean_x2 = rescale_extended(state.mean_x2, numerator, denominator)
    state.offset = multiply_extended(state.offset, ratio)
    state.slope = divide_extended(state.slope, ratio)
    state.slope_error = divide_extended(state.slope_error, ratio)
    state.sxx = add_weighted_square(make_zero(), state.sxx, ratio)
    state.sxx2 = add_weighted_square(make_zero(), state.sxx2, ratio)
    return encode_state(state)


cdef void constrain_extended_to_origin(ExtendedState* state) noexcept nogil:
    """Constrain the line to pass through (0, 0), as constrain_to_origin does."""
    cdef ExtendedState origin = state[0]
    origin.sxx = origin.rss = make_zero()
    merge_extended_lines(
        state, &origin, state.weight, add_extended(state.mean_x2, state.offset), state.mean_y
    )
    state.mean_y, state.offset = make_zero(), subtract_extended(make_zero(), state.mean_x2)


cdef bint is_slope_noise(const ExtendedState* state) noexcept nogil:
    """Return whether slope_error is too large for the slope to be reported."""
    # The slope's standard error is sigma·2^gain_exponent, to within a small factor.
    cdef int64_t gain_exponent = (
        (add_weighted_square(state.sxx2, state.weight2, state.offset).exponent >> 1)
        - state.sxx.exponent
    )
    # Sigma is given a floor, so that a constant y has a slope of about 0 instead of NaN.
    cdef int64_t sigma_exponent = max(
        (state.rss.exponent - state.weight.exponent) >> 1, state.mean_y.exponent - MIN_SLOPE_BITS
    )
    return state.slope_error.exponent + MIN_SLOPE_BITS > max(
        state.slope.exponent, sigma_exponent + gain_exponent
    )


cdef bint is_rss_noise(const ExtendedState* state, Extended ss_regression) noexcept nogil:
    """Return whether the RSS is rounding noise, as in is_exact, and too small to affect r²."""
    cdef Extended slope_x = multiply_extended(
        state.slope, add_extended(state.mean_x2, state.offset)
    )
    cdef Extended noise = multiply_extended(
        add_weighted_square(
            add_weighted_square(ss_regression, state.weight, state.mean_y), state.weight, slope_x
        ),
        to_extended(make_dd(EXACT_FIT_TOLERANCE_SQUARED, 0), 0),
    )
    return state.rss.exponent <= min(noise.exponent, ss_regression.exponent - EXACT_R2_BITS)


cdef inline double shift_double(double value, int64_t exponent) noexcept nogil:
    """Return value·2^exponent, for any `exponent`."""
    return ldexp(value, <int>max(min(exponent, 4096), -4096))


cdef StandardErrors compute_extended_errors(const ExtendedState* state, Model model) noexcept nogil:
    """Return the standard errors, computed in units in which nothing underflows."""
    cdef Extended squares = add_weighted_square(state.sxx2, state.weight2, state.offset)
    # The units of weight, x and y are the powers of two near W, Sxx/√squares and √(RSS/W).
    cdef int64_t w_exponent = state.weight.exponent
    cdef int64_t x_exponent = state.sxx.exponent - (squares.exponent >> 1)
    cdef int64_t y_exponent = (state.rss.exponent - w_exponent) >> 1
    # In these units, Sxx is about the relative weight of the rows that contribute to it. The
    # standard errors do not depend on that weight once it is negligible, so Sxx is clamped to at
    # least 2^-NEGLIGIBLE_BITS.
    cdef int64_t sxx_shift = max(
        -w_exponent - 2 * x_exponent, -NEGLIGIBLE_BITS - state.sxx.exponent
    )
    cdef State normalized = make_empty_state(), squared = make_empty_state()
    normalized.n, normalized.weight = state.n, state.weight.mantissa
    normalized.mean_x = from_extended(add_extended(state.mean_x2, state.offset), -x_exponent)
    normalized.sxx = from_extended(state.sxx, sxx_shift)
    normalized.rss = from_extended(state.rss, -w_exponent - 2 * y_exponent)
    squared.weight = from_extended(state.weight2, -2 * w_exponent)
    squared.sxx = from_extended(state.sxx2, 2 * (sxx_shift + x_exponent))
    cdef StandardErrors errors = compute_errors_from_shift(
        normalized, squared, -from_extended(state.offset, sxx_shift + x_exponent + w_exponent).hi,
        model, model.n_coefficients == 1,
    )
    errors.sigma = shift_double(errors.sigma, y_exponent)
    errors.slope = shift_double(errors.slope, y_exponent - x_exponent)
    errors.centre = shift_double(errors.centre, y_exponent)
    errors.intercept = shift_double(errors.intercept, y_exponent)
    return errors


cdef ScaledFit fit_scaled_state(
    DiscountedState discounted, double n_coefficients, double min_rows
) noexcept nogil:
    """Return the statistics of a scaled state, for Model(n_coefficients, min_rows)."""
    cdef Model model = Model(n_coefficients, min_rows)
    cdef ExtendedState state = decode_state(discounted)
    if n_coefficients == 1:
        constrain_extended_to_origin(&state)
    if state.sxx.exponent < -MAX_HALFLIFE_COUNT or is_slope_noise(&state):
        state.sxx = make_zero()
    cdef Extended ss_regression = add_weighted_square(make_zero(), state.sxx, state.slope)
    if state.n == n_coefficients or is_rss_noise(&state, ss_regression):
        state.rss = make_zero()

    cdef ScaledFit fit
    fit.errors = compute_extended_errors(&state, model)
    # The fitted values depend on Sxx only through its sign, and on the RSS through is_exact.
    fit.line = make_empty_state()
    fit.line.n, fit.line.weight.hi = state.n, 1
    fit.line.mean_x = from_extended(add_extended(state.mean_x2, state.offset), 0)
    fit.line.mean_y, fit.line.slope = from_extended(state.mean_y, 0), from_extended(state.slope, 0)
    fit.line.rss.hi = 0 if is_zero(state.rss) else INFINITY
    if not is_zero(state.sxx):
        fit.line.sxx.hi = (
            1 if n_coefficients == 1
            else encode_sum(divide_extended(state.sxx, state.weight), 0).hi
        )
    # If both sums of squares would underflow, scale them by a common factor to preserve r².
    cdef int64_t shift = max(
        MIN_NORMAL_EXPONENT - max(ss_regression.exponent, state.rss.exponent), 0
    )
    fit.ss_regression = mask_undefined(from_extended(ss_regression, shift).hi, fit.line, model)
    fit.ss_residual = mask_undefined(from_extended(state.rss, shift).hi, fit.line, model)
    return fit


cdef void add_row_to_lanes(
    DiscountedLanes* states, const Lanes* rows, const double* discounts, double discount_lo
) noexcept nogil:
    """Apply add_discounted_row to each lane in place. A discount of zero marks a padding lane."""
    cdef DiscountedLanes merged  # local, so that it aliases no argument
    cdef uint64_t needs_scaling[LANES]
    cdef Py_ssize_t lane
    cdef DiscountedState before, after
    for lane in range(LANES):  # vectorized
        before = get_discounted_state(states, lane)
        after = add_row_unscaled(
            before, make_dd(discounts[lane], discount_lo), get_lane(rows, lane)
        )
        set_discounted_state(&merged, lane, after)
        needs_scaling[lane] = to_flag(not (can_merge_unscaled(before) & can_merge_unscaled(after)))
    for lane in range(LANES):
        if needs_scaling[lane] and discounts[lane] > 0:
            before = get_discounted_state(states, lane)
            after = add_row_scaled(
                before, make_dd(discounts[lane], discount_lo), get_lane(rows, lane)
            )
            set_discounted_state(&merged, lane, after)
    states[0] = merged


def read_standard_errors(array, double n_coefficients, double min_rows):
    """Return the fields of StandardErrors, with shape (6, ...), for discounted states."""
    cdef StateArray states = view_states(array)
    result = empty((6,) + array.shape[1:])
    cdef double* out = view_states(result).data
    cdef Model model = Model(n_coefficients, min_rows)
    cdef Py_ssize_t i, k
    cdef DiscountedState discounted
    cdef StandardErrors errors
    with nogil:
        for i in range(states.count):
            discounted = read_discounted_state(states.data + i, states.count)
            if is_scaled(discounted.state):
                errors = fit_scaled_state(discounted, n_coefficients, min_rows).errors
            else:
                errors = compute_standard_errors(
                    apply_model(discounted.state, model), discounted.squared, model,
                    n_coefficients == 1,
                )
            for k in range(6):
                out[k * states.count + i] = (<double*>&errors)[k]
    return result


def fit_scaled_states(array, double n_coefficients, double min_rows):
    """Fit scaled states of shape (fields, count).

    Return their ScaledFit.line, with shape (FIELDS, count), and their regression and residual sums
    of squares, with shape (2, count).
    """
    cdef StateArray states = view_states(array)
    lines, sums = empty((FIELDS, states.count)), empty((2, states.count))
    cdef double* line_data = view_states(lines).data
    cdef double* sum_data = view_states(sums).data
    cdef Py_ssize_t i
    cdef ScaledFit fit
    with nogil:
        for i in range(states.count):
            fit = fit_scaled_state(
                read_discounted_state(states.data + i, states.count), n_coefficients, min_rows
            )
            write_state(line_data + i, states.count, fit.line)
            sum_data[i], sum_data[states.count + i] = fit.ss_regression, fit.ss_residual
    return lines, sums


def merge_discounted_at(
    target, const int32_t[::1] target_indices, source, double halflife, bint is_timed
):
    """Merge discounted source[:, i] into target[:, target_indices[i]], in order of i.

    `halflife` is in nanoseconds if `is_timed`. Otherwise it is in rows, and the source's rows are
    the later ones.
    """
    cdef StateArray out = view_states(target), states = view_states(source)
    cdef DiscountedState a, b
    cdef Py_ssize_t i
    cdef double* data
    cdef DoubleDouble age, time, halflife_dd = make_dd(halflife, 0)
    with nogil:
        for i in range(states.count):
            data = out.data + target_indices[i]
            a = read_discounted_state(data, out.count)
            b = read_discounted_state(states.data + i, states.count)
            if is_empty(b.state):
                continue
            time = get_latest_time(states.data + i, states.count)
            age = subtract_dd(time, get_latest_time(data, out.count))
            if not is_timed:
                age = make_dd(b.state.n + b.state.n_missing, 0)
            if age.hi < 0 and not is_empty(a.state):
                a = decay_and_merge(b, a, negate_dd(age), halflife_dd)
                write_discounted_state(data, out.count, a)
                continue
            if not is_empty(a.state):
                b = decay_and_merge(a, b, age, halflife_dd)
            write_discounted_state(data, out.count, b)
            set_latest_time(data, out.count, time)


def rescale_discounted(array, double numerator, double denominator):
    """Apply rescale_x to an array of discounted states."""
    cdef StateArray states = view_states(array)
    cdef Py_ssize_t i
    cdef DiscountedState discounted
    with nogil:
        for i in range(states.count):
            discounted = read_discounted_state(states.data + i, states.count)
            if is_scaled(discounted.state):
                discounted = rescale_scaled_state(discounted, numerator, denominator)
            else:
                discounted = rescale_discounted_state(discounted, numerator, denominator)
            write_discounted_state(states.data + i, states.count, discounted)


def to_nanoseconds(const int64_t[::1] ticks, double numerator, double denominator):
    """Return ticks·numerator / denominator as double-doubles, with shape (2, len(ticks))."""
    result = empty((2, ticks.shape[0]))
    cdef double[:, ::1] components = result
    cdef Py_ssize_t i
    cdef DoubleDouble time
    for i in range(ticks.shape[0]):
        time = convert_to_nanoseconds(ticks[i], numerator, denominator)
        components[0, i], components[1, i] = time.hi, time.lo
    return result
