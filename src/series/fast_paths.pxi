# These fast paths reduce small input, for which interpreter overhead would dominate. Each returns
# None for input that is unsupported or may be invalid, and the caller then takes the general path.

from libc.stdint cimport int64_t

from core.memory cimport BLOCK, ceil_divide, set_state
from core.state cimport FIELDS, State, make_empty_state
from input.layout cimport Layout
from slrfast._kernel.core cimport HAS_MISSING, collect_range_flags, merge_states, view_states
from slrfast._kernel.input cimport view_array

cdef enum:
    # Above this row count, the general path uses at least two threads.
    MAX_SINGLE_THREAD_WORK = (1 << 18) - 1


cdef inline bint is_numeric_array(array) except -1:
    if type(array) is not ndarray:
        return False
    return array.dtype is NATIVE_DOUBLE or array.dtype.kind in "fiub"


cdef inline bint is_short_array(array) except -1:
    return is_numeric_array(array) and array.ndim == 1 and 0 < len(array) <= MAX_SINGLE_THREAD_WORK


cdef bint view_short_arrays(x, y, weights, Layout* layout) except -1:
    if not (is_short_array(x) and is_short_array(y) and len(x) == len(y)):
        return False
    if weights is not None and not (is_short_array(weights) and len(weights) == len(x)):
        return False
    layout.n_columns = layout.first_row = 0
    view_array(x, layout)
    view_array(y, layout)
    if weights is not None:
        view_array(weights, layout)
    return True


cdef bint view_matrices(x, y, weights, int axis, Layout* layout) except -1:
    """View 2-D arrays, or 1-D arrays along `axis`, in `layout`. Return False if unsupported."""
    layout.n_columns = layout.first_row = 0
    for array in (x, y) if weights is None else (x, y, weights):
        if not is_numeric_array(array) or not 1 <= array.ndim <= 2 or not array.size:
            return False
        try:
            view_array(
                array.reshape(1, -1) if array.ndim == 1 else array if axis else array.T, layout
            )
        except ValueError:
            return False
    return x.ndim == 2 or y.ndim == 2


cdef State reduce_short_series(const Layout* layout) noexcept:
    """Return the state of one series, from the same spans as in SeriesReduction."""
    if layout.n_rows <= BLOCK:  # Releasing the GIL would cost too much for so few rows.
        return reduce_range(layout, 0, 0, layout.n_rows)
    cdef State total = make_empty_state()
    cdef Py_ssize_t span, stop
    with nogil:
        for span in range(ceil_divide(layout.n_rows, SPAN)):
            stop = min((span + 1) * SPAN, layout.n_rows)
            total = merge_states(total, reduce_range(layout, 0, span * SPAN, stop))
    return total


cdef reduce_small_matrix(const Layout* layout):
    """Return the states if the general path would use one span and one thread, or else None."""
    cdef Plan plan = make_plan(layout)
    cdef Py_ssize_t unit, work = (layout.n_rows + SERIES_WORK) * layout.n_series
    if layout.n_rows > plan.span or work > MAX_SINGLE_THREAD_WORK:
        return None
    result, scratch = empty((plan.n_fields, layout.n_series)), allocate_panels(layout, plan)
    cdef StateArray out = view_states(result)
    cdef Panel* panels = <Panel*>get_aligned_pointer(scratch)
    with nogil:
        for unit in range(count_span_units(layout, plan)):
            reduce_unit(Span(layout, 0, layout.n_rows), plan, unit, panels, out)
    return result


def reduce_small_arrays(x, y, weights, axis, bint allow_missing):
    """Return the states of small, valid numeric arrays, or None for any other input."""
    cdef Layout layout
    if type(axis) is not int or not -2 <= axis < 2:
        return None
    if view_short_arrays(x, y, weights, &layout):
        if axis == 1 or axis == -2:
            return None
        result = empty(FIELDS)
        set_state(view_states(result), 0, reduce_short_series(&layout))
    elif view_matrices(x, y, weights, axis % 2, &layout):
        result = reduce_small_matrix(&layout)
        if result is None:
            return None
    else:
        return None
    cdef int64_t flags = collect_range_flags(view_states(result), 0, layout.n_series)
    return result if flags <= (HAS_MISSING if allow_missing else 0) else None
