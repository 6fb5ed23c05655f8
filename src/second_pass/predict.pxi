# These functions compute fitted values at new values of x.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy, memset

from core.double_double cimport DoubleDouble, make_dd, multiply_ratio, subtract_dd, to_flag
from core.memory cimport BLOCK, StateArray, ceil_divide, get_state, interleave_lanes
from core.model cimport (
    Model, Predictor, apply_model, compute_fitted_value, has_residual_variance, mask_undefined,
    to_predictor,
)
from core.state cimport LANES, State, evaluate_line, make_empty_state
from input.layout cimport X, ColumnBuffer, ColumnValues, Location, locate_rows
from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer, view_states
from slrfast._kernel.input cimport Rows, copy_values, load_values


cdef bint fill_fitted_values(
    State state, const double* x, Py_ssize_t count, double* out
) noexcept nogil:
    """Fill out[:count] for float64 x and an inexact fit. Return False if any x is infinite."""
    cdef uint64_t any_infinite = 0
    cdef Py_ssize_t i
    for i in range(count):  # vectorized
        any_infinite |= to_flag(fabs(x[i]) == INFINITY)
        out[i] = evaluate_line(state, subtract_dd(make_dd(x[i], -0.0), state.mean_x)).hi + 0.0
    return not any_infinite


cdef inline Predictor make_predictor(State state, Model model) noexcept nogil:
    state = apply_model(state, model)
    cdef Predictor line = to_predictor(state)
    line.mean_y.hi = mask_undefined(line.mean_y.hi, state, model)
    return line


def make_predictors(state_array, double n_coefficients, double min_rows):
    """Return a scratch array with the Predictor of each state, for predict_rows."""
    cdef StateArray states = view_states(state_array)
    cdef Py_ssize_t i
    result = allocate_scratch(states.count * sizeof(Predictor))
    cdef Predictor* lines = <Predictor*>get_aligned_pointer(result)
    with nogil:
        for i in range(states.count):
            lines[i] = make_predictor(get_state(states, i), Model(n_coefficients, min_rows))
    return result


cdef inline uint64_t predict_block(
    const Predictor* lines, const int32_t* line_indices, const ColumnBuffer* x, Py_ssize_t count,
    ColumnBuffer* out,
) noexcept nogil:
    """Write fitted values to out.hi and x - x̄ to out.lo. Return nonzero if any x is infinite."""
    # `components` holds each row's Predictor, interleaved so that the loop vectorizes.
    cdef double components[8][LANES]
    cdef const double* sources[LANES]
    cdef Predictor line
    cdef uint64_t any_infinite = 0
    cdef Py_ssize_t i, tile, lane
    cdef DoubleDouble dx
    for i in range(count):  # vectorized
        any_infinite |= to_flag(fabs(x.hi[i]) == INFINITY)
    # `x` and `out` have capacity for a full last tile.
    for tile in range(ceil_divide(count, LANES)):
        for lane in range(LANES):
            i = min(tile * LANES + lane, count - 1)
            sources[lane] = <const double*>&lines[0 if line_indices == NULL else line_indices[i]]
        if line_indices != NULL or tile == 0:
            interleave_lanes(sources, 8, components[0])
        for lane in range(LANES):
            i = tile * LANES + lane
            line.mean_y = make_dd(components[2][lane], components[3][lane])
            line.slope = make_dd(components[4][lane], components[5][lane])
            line.weight, line.noise = components[6][lane], components[7][lane]
            dx = subtract_dd(
                make_dd(x.hi[i], x.lo[i]), make_dd(components[0][lane], components[1][lane])
            )
            out.hi[i], out.lo[i] = compute_fitted_value(line, dx) + 0.0, dx.hi
    return any_infinite


def predict_rows(
    state_array, double n_coefficients, double min_rows, predictors,
    const int32_t[::1] line_indices,
    column, double numerator, double denominator, double[::1] fitted, double[::1] x_deviations,
    Py_ssize_t first, Py_ssize_t stop,
):
    """Evaluate line line_indices[i] at x = column[i]·numerator / denominator.

    For i from `first` to `stop`, write the fitted value to fitted[i], and x - x̄ to x_deviations[i]
    unless that array is None. `predictors` and `line_indices` are None for a single line. Return
    whether any x is infinite.
    """
    cdef StateArray states = view_states(state_array)
    cdef Rows rows = Rows(column)
    cdef Model model = Model(n_coefficients, min_rows)
    cdef bint is_single = line_indices is None, needs_deviations = x_deviations is not None
    cdef uint64_t any_infinite = 0
    cdef Py_ssize_t i, block_size
    scratch = allocate_scratch(sizeof(ColumnBuffer))
    cdef ColumnBuffer* x = <ColumnBuffer*>get_aligned_pointer(scratch)
    cdef ColumnBuffer out  # `out` is a local, so that it aliases no argument.
    cdef DoubleDouble scaled_x
    cdef ColumnValues values
    cdef Location location
    cdef State line = apply_model(get_state(states, 0), model) if is_single else make_empty_state()
    cdef Predictor single_predictor
    cdef const Predictor* lines = (
        &single_predictor if is_single else <Predictor*>get_aligned_pointer(predictors)
    )
    if is_single:
        single_predictor = make_predictor(get_state(states, 0), model)
    cdef bint use_fast_path = has_residual_variance(line, n_coefficients) and line.n >= min_rows
    use_fast_path &= numerator == denominator and not needs_deviations
    with nogil:
        while first < stop:
            block_size = min(BLOCK, stop - first)
            location = locate_rows(&rows.layout, X, 0, NULL, first, block_size)
            if use_fast_path:
                values = load_values(&rows.layout.columns[X], location, x.hi, x.lo)
                if values.lo == NULL:
                    any_infinite |= not fill_fitted_values(
                        line, values.hi, block_size, &fitted[first]
                    )
                    first += block_size
                    continue
            if not copy_values(&rows.layout.columns[X], location, x.hi, x.lo):
                memset(x.lo, 0, block_size * 8)
            for i in range(block_size if numerator != denominator else 0):
                # This test must precede multiply_ratio, which converts an infinite x to NaN.
                any_infinite |= fabs(x.hi[i]) == INFINITY
                scaled_x = multiply_ratio(make_dd(x.hi[i], x.lo[i]), numerator, denominator)
                x.hi[i], x.lo[i] = scaled_x.hi, scaled_x.lo
            if is_single:
                any_infinite |= predict_block(lines, NULL, x, block_size, &out)
            else:
                any_infinite |= predict_block(lines, &line_indices[first], x, block_size, &out)
            memcpy(&fitted[first], out.hi, block_size * 8)
            if needs_deviations:
                memcpy(&x_deviations[first], out.lo, block_size * 8)
            first += block_size
    return any_infinite != 0
