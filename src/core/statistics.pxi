# These functions compute a statistic of each state in an array.

from libc.string cimport memcpy

from core.memory cimport BLOCK, StateArray, get_state
from core.model cimport Model, apply_model, compute_statistic, constrain_to_origin
from core.state cimport FIELDS, UNWEIGHTED_FIELDS, WEIGHTED_FIELDS, State, read_state


cdef inline void fill_block(
    StateArray states, int n_fields, int statistic, Model model, bint is_through_origin,
    Py_ssize_t count, double* out,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef State state
    for i in range(count):
        state = read_state(states.data + i, states.count, n_fields)
        out[i] = compute_statistic(
            constrain_to_origin(state) if is_through_origin else state, statistic, model
        )


cdef inline void dispatch_statistic(
    StateArray states, int n_fields, int statistic, Model model, bint is_through_origin,
    Py_ssize_t count, double* out,
) noexcept nogil:
    # With `statistic` constant, each loop reads only the fields that it needs.
    if statistic == SLOPE:
        fill_block(states, n_fields, SLOPE, model, is_through_origin, count, out)
    elif statistic == INTERCEPT:
        fill_block(states, n_fields, INTERCEPT, model, is_through_origin, count, out)
    elif statistic == SLOPE_STDERR:
        fill_block(states, n_fields, SLOPE_STDERR, model, is_through_origin, count, out)
    elif statistic == ROWS_USED:
        fill_block(states, n_fields, ROWS_USED, model, False, count, out)
    else:
        fill_block(states, n_fields, statistic, model, is_through_origin, count, out)


cdef inline void dispatch_field_count(
    StateArray states, int statistic, Model model, bint is_through_origin, Py_ssize_t count,
    double* out,
) noexcept nogil:
    if states.n_fields == UNWEIGHTED_FIELDS:
        dispatch_statistic(
            states, UNWEIGHTED_FIELDS, statistic, model, is_through_origin, count, out
        )
    # Only constrain_to_origin reads the fields beyond WEIGHTED_FIELDS.
    elif states.n_fields == WEIGHTED_FIELDS or not is_through_origin:
        dispatch_statistic(states, WEIGHTED_FIELDS, statistic, model, is_through_origin, count, out)
    else:
        dispatch_statistic(states, FIELDS, statistic, model, is_through_origin, count, out)


cdef void fill_statistics(
    StateArray states, int statistic, Model model, Py_ssize_t first, Py_ssize_t stop, double* out
) noexcept nogil:
    cdef double buffer[BLOCK]  # `buffer` is a local, so that it aliases no argument.
    cdef Py_ssize_t count
    cdef StateArray block
    while first < stop:
        count = min(<Py_ssize_t>BLOCK, stop - first)
        block = StateArray(states.data + first, states.count, states.n_fields)
        if model.n_coefficients == 1:
            dispatch_field_count(block, statistic, model, True, count, buffer)
        else:
            dispatch_field_count(block, statistic, model, False, count, buffer)
        memcpy(out + first, buffer, count * 8)
        first += count


def read_statistic(state_array, int statistic, double n_coefficients, double min_rows):
    """Return a statistic of each state in `state_array`, of shape (n_fields, ...), holding the GIL.

    The result is a float for a single state, and NaN for a state with no fitted line.
    """
    cdef Model model = Model(n_coefficients, min_rows)
    cdef StateArray states = view_states(state_array)
    if state_array.ndim == 1:
        return compute_statistic(apply_model(get_state(states, 0), model), statistic, model)
    result = empty(state_array.shape[1:])
    if states.count:
        fill_statistics(states, statistic, model, 0, states.count, view_states(result).data)
    return result


def read_statistics(
    state_array, int statistic, double n_coefficients, double min_rows, double[::1] out,
    Py_ssize_t first, Py_ssize_t stop,
):
    """Fill out[first:stop] with a statistic of states `first` to `stop`, releasing the GIL."""
    cdef StateArray states = view_states(state_array)
    with nogil:
        fill_statistics(states, statistic, Model(n_coefficients, min_rows), first, stop, &out[0])
