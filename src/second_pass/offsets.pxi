# These functions compute differences between states, or between a state and a point, in
# double-double arithmetic.

from libc.math cimport sqrt

from core.double_double cimport (
    DoubleDouble, add_dd, divide_dd, make_dd, multiply_dd, multiply_ratio, negate_dd, select_dd,
    subtract_dd, subtract_to_double,
)
from core.memory cimport StateArray, get_state, set_state
from core.model cimport Model, apply_model, constrain_to_origin, mask_undefined
from core.state cimport FIELDS, State
from slrfast._kernel.core cimport view_states

cdef enum:
    GROUP_OFFSETS = 6  # compute_group_offsets returns this many values per group.


cdef struct Offset:
    # An Offset compares a subset of rows with a fitted line.
    DoubleDouble x  # `x` is the subset's x̄ minus the line's x̄.
    double residual  # `residual` is the subset's mean residual from the line.
    double slope  # `slope` is the subset's slope minus the line's slope.


cdef inline Offset compute_offset(State state, State line) noexcept nogil:
    cdef Offset offset
    offset.x = subtract_dd(state.mean_x, line.mean_x)
    offset.residual = compute_residual(line, state.mean_y, multiply_dd(line.slope, offset.x))
    offset.slope = subtract_to_double(state.slope, line.slope)
    return offset


def constrain_states_to_origin(state_array):
    """Return the states of the lines through the origin, whose means are 0 and Sxx is Σw·x²."""
    result = empty((FIELDS,) + state_array.shape[1:])
    cdef StateArray states = view_states(state_array), out = view_states(result)
    cdef Py_ssize_t i
    with nogil:
        for i in range(states.count):
            set_state(out, i, constrain_to_origin(get_state(states, i)))
    return result


def compute_group_offsets(groups, merged):
    """Compare `groups`, of shape (n_fields, n_groups, ...), with their merge along axis 1.

    Return shape (6, n_groups, ...): the three fields of Offset, then the diagonal and determinant
    of I - M. M is the group's block of the hat matrix in the basis (v, u), so I - M cancels if a
    group dominates.
    """
    result = empty((GROUP_OFFSETS,) + groups.shape[1:])
    cdef StateArray states = view_states(groups), lines = view_states(merged)
    cdef double* out = view_states(result).data
    cdef Py_ssize_t i, stride = states.count
    cdef State state, line
    cdef Offset offset
    cdef DoubleDouble weight_fraction, between_fraction, other_weight, other_sxx
    with nogil:
        for i in range(states.count):
            state, line = get_state(states, i), get_state(lines, i % lines.count)
            offset = compute_offset(state, line)
            weight_fraction = divide_dd(state.weight, line.weight)
            between_fraction = divide_dd(
                multiply_dd(multiply_dd(state.weight, offset.x), offset.x), line.sxx
            )
            other_weight = subtract_dd(make_dd(1, 0), weight_fraction)
            other_sxx = subtract_dd(
                make_dd(1, 0), add_dd(divide_dd(state.sxx, line.sxx), between_fraction)
            )
            out[i], out[stride + i] = offset.x.hi, offset.residual
            out[2 * stride + i] = offset.slope
            out[3 * stride + i], out[4 * stride + i] = other_weight.hi, other_sxx.hi
            out[5 * stride + i] = subtract_to_double(
                multiply_dd(other_weight, other_sxx), multiply_dd(weight_fraction, between_fraction)
            )
    return result


def compute_identity_sums(state_array, bint has_intercept, row_states):
    """Return the identity sums, of shape (n_fits, IDENTITY_SUMS), of the rows of `row_states`.

    They are taken about the fitted lines of `state_array`.
    """
    cdef Fits fits = Fits(view_states(state_array), has_intercept, 1, 1)
    cdef StateArray actual_states = view_states(row_states)
    result = empty((fits.states.count, IDENTITY_SUMS))
    cdef double[:, ::1] sums = result
    cdef Py_ssize_t i
    cdef State state
    cdef FitScale scale
    cdef Offset offset
    cdef double v, u, r, spread_u, spread_r
    with nogil:
        for i in range(fits.states.count):
            state, scale = get_state(actual_states, i), compute_fit_scale(&fits, i)
            offset = compute_offset(state, scale.line)
            # The sums have three parts: a single row of weight W at the means, the variation of x
            # and of the fitted values about the means, and the RSS.
            v = sqrt(state.weight.hi) * scale.v_factor
            u = sqrt(state.weight.hi) * offset.x.hi * scale.u_factor
            r = sqrt(state.weight.hi) * offset.residual * scale.r_factor
            spread_u = sqrt(state.sxx.hi) * scale.u_factor
            spread_r = sqrt(state.sxx.hi) * offset.slope * scale.r_factor
            sums[i, <int>N_USED] = state.n
            sums[i, <int>SUM_VV], sums[i, <int>SUM_VU], sums[i, <int>SUM_VR] = v * v, v * u, v * r
            sums[i, <int>SUM_UU] = u * u + spread_u * spread_u
            sums[i, <int>SUM_UR] = u * r + spread_u * spread_r
            sums[i, <int>SUM_RR] = (
                r * r + spread_r * spread_r + state.rss.hi * scale.r_factor * scale.r_factor
            )
    return result


def invert_lines(
    state_array, double n_coefficients, double min_rows, const Py_ssize_t[::1] line_indices,
    const double[::1] y_hi, const double[::1] y_lo, double numerator, double denominator,
):
    """Find the x at which line line_indices[i] has the fitted value y_hi[i] + y_lo[i].

    Return shape (3, n): hi and lo of x·numerator / denominator, and x - x̄.
    """
    result = empty((3, line_indices.shape[0]))
    cdef double[:, ::1] out = result
    cdef StateArray states = view_states(state_array)
    cdef Model model = Model(n_coefficients, min_rows)
    cdef Py_ssize_t i
    cdef State state
    cdef DoubleDouble dy, dx, x
    cdef bint is_decreasing
    with nogil:
        for i in range(line_indices.shape[0]):
            state = apply_model(get_state(states, line_indices[i]), model)
            dy = subtract_dd(make_dd(y_hi[i], y_lo[i]), state.mean_y)
            is_decreasing = state.slope.hi < 0
            dx = divide_dd(
                select_dd(is_decreasing, negate_dd(dy), dy),
                select_dd(is_decreasing, negate_dd(state.slope), state.slope),
            )
            x = multiply_ratio(add_dd(state.mean_x, dx), numerator, denominator)
            out[0, i], out[1, i] = mask_undefined(x.hi, state, model), x.lo
            out[2, i] = mask_undefined(dx.hi, state, model)
    return result
