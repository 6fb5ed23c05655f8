# This file defines the lock of a mutable state, and the fast paths that update and read its slot
# table. Each try_* method returns False, and changes nothing, for input that it does not support.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.dict cimport PyDict_GetItemWithError

from core.limits cimport compute_state_flags
from slrfast._kernel.core cimport HAS_MISSING, merge_states
from slrfast._kernel.series cimport reduce_range

from slrfast._kernel.series import SPAN_ROWS as _SPAN_ROWS

cpdef enum:
    # Above these row counts, reducing a batch to a state is faster than merging each row.
    MAX_KEYED_BATCH_ROWS = 8192
    MAX_SERIAL_BATCH_ROWS = 2048

cdef enum:
    MAX_SIGNATURES = 256

cdef Py_ssize_t MAX_REDUCED_ROWS = _SPAN_ROWS
cdef object ascontiguousarray = numpy.ascontiguousarray
cdef long fork_count = 0  # `fork_count` is the number of forks in this process's ancestry.


def increment_fork_count():
    global fork_count
    fork_count += 1


cdef struct Options:
    bint allow_missing
    # If `is_verified`, the caller holds the lock and has checked that the labels are unchanged.
    bint is_verified


cdef list list_key_arguments(SlotTable table, by):
    """Return the key or key column in `by` for each of table.key_names, or None."""
    if type(by) is not dict:
        return [by] if len(table.key_names) == 1 else None
    if len(<dict>by) != len(table.key_names):
        return None
    if len(<dict>by) == 1:  # An unnamed key matches any key name.
        return list((<dict>by).values())
    return [(<dict>by).get(name, UNSUPPORTED) for name in table.key_names]


cdef inline bint accept_signature(SlotTable table, signature, bint is_verified) except -1:
    """Return whether updates with `signature` leave the labels unchanged."""
    if signature is table.last_signature:
        return True
    if is_verified:
        if len(table.signatures) == MAX_SIGNATURES:
            table.signatures.clear()
        table.signatures.add(signature)
    elif signature not in table.signatures:
        return False
    table.last_signature = signature
    return True


cdef read_event_key(SlotTable table, by, names, bint is_verified):
    """Return the canonical key of one event, or UNSUPPORTED."""
    cdef Py_ssize_t i
    if by is None:
        if table.key_names:
            return UNSUPPORTED
        return None if names is None or accept_signature(table, names, is_verified) else UNSUPPORTED
    if names is None and type(by) is not dict and len(table.key_names) == 1:
        key = to_canonical_key(by, table.key_kind)
        if key is UNSUPPORTED:
            return UNSUPPORTED
        key_signature = get_key_signature(by, table.key_kind)
        return key if accept_signature(table, key_signature, is_verified) else UNSUPPORTED
    cdef list keys = list_key_arguments(table, by)
    if not keys:
        return UNSUPPORTED
    cdef list signature = [names, tuple(<dict>by) if type(by) is dict else None]
    for i in range(len(keys)):
        signature.append(get_key_signature(keys[i], table.key_kinds[i]))
        keys[i] = to_canonical_key(keys[i], table.key_kinds[i])
        if keys[i] is UNSUPPORTED:
            return UNSUPPORTED
    if not accept_signature(table, tuple(signature), is_verified):
        return UNSUPPORTED
    return keys[0] if len(keys) == 1 else tuple(keys)


cdef list read_batch_keys(SlotTable table, by, names, Py_ssize_t row_count, bint is_verified):
    """Return the canonical key of each of `row_count` rows, or None if unsupported."""
    cdef Py_ssize_t i
    cdef list columns = list_key_arguments(table, by)
    if not columns:
        return None
    cdef list signature = [names, tuple(<dict>by) if type(by) is dict else None]
    for i in range(len(columns)):
        keys = to_canonical_keys(columns[i], table.key_kinds[i])
        if keys is None or len(keys) != row_count:
            return None
        signature.append(get_column_signature(columns[i]))
        columns[i] = keys
    if not accept_signature(table, tuple(signature), is_verified):
        return None
    return columns[0] if len(columns) == 1 else list(zip(*columns))


cdef class Accumulator:
    """A lock and an optional SlotTable, which small updates modify in place.

    Python code holds the lock, as a context manager, while it reads or replaces the state. The fast
    paths do not acquire it: they convert their arguments, check that the lock is free, and write,
    with no Python code between the last two steps.
    """

    cdef public SlotTable table
    cdef object lock
    cdef Py_ssize_t lock_depth
    cdef long fork_count

    def __cinit__(self):
        self.lock, self.fork_count = RLock(), fork_count

    def __enter__(self):
        # The thread that held `lock` does not exist after a fork.
        if self.fork_count != fork_count:
            self.lock, self.lock_depth, self.fork_count = RLock(), 0, fork_count
        self.lock.acquire()
        self.lock_depth += 1

    def __exit__(self, *error):
        self.lock_depth -= 1
        self.lock.release()

    cdef inline bint can_write(self, SlotTable table, Options options) noexcept:
        return table is self.table and (options.is_verified or self.lock_depth == 0)

    def try_add_rows(
        self, x, y, data, weights, by, times, names, bint allow_missing, bint is_verified=False
    ):
        """Add an event or a small batch, given as for Moments.update. Return True on success.

        `names` is None, or a hashable value that determines the labels of the columns.
        """
        cdef Options options = Options(allow_missing, is_verified)
        return self.try_add_input(x, y, data, weights, by, times, names, options)

    cdef inline bint try_add_input(
        self, x, y, data, weights, by, times, names, Options options
    ) except -1:
        cdef SlotTable table = self.table
        if table is None or table.x_kind == NO_KIND or not (weights is None or table.is_weighted):
            return False
        if table.time_kind == NO_KIND:
            if times is not None:
                return False
        elif times is None and table.time_kind != table.x_kind:
            return False
        if data is not None:
            if type(data) is not dict:
                return False
            return self.try_add_record(x, y, data, weights, by, times, options)
        if type(x) is ndarray or type(x) is list:
            return self.try_add_batch(table, x, y, weights, by, times, names, options)
        return self.try_add_event(table, x, y, weights, by, times, names, options)

    cdef bint try_add_record(self, x, y, dict data, weights, by, times, Options options) except -1:
        """Add the scalars or columns of `data` that the other arguments name."""
        names = x, y, weights, times
        for name in names:
            if name is not None and type(name) is not str:
                return False
        if x is None or y is None:
            return False
        if by is not None:
            key_names = by if type(by) is list or type(by) is tuple else (by,)
            by = {}
            for name in key_names:
                if type(name) is not str or name in <dict>by:
                    return False
                by[name] = data.get(name, UNSUPPORTED)
        # In a record, None is a missing value and not an omitted argument.
        if weights is not None and (weights := data.get(weights)) is None:
            return False
        if times is not None and (times := data.get(times)) is None:
            return False
        x, y = data.get(x, UNSUPPORTED), data.get(y, UNSUPPORTED)
        if self.table is None or self.table.series_ndim:
            return False
        return self.try_add_input(x, y, None, weights, by, times, names, options)

    cdef bint try_add_event(
        self, SlotTable table, x, y, weights, by, times, names, Options options
    ) except -1:
        cdef Row row
        cdef DoubleDouble weight = make_dd(1, 0)
        if read_scalar(x, &row.x) != table.x_kind:
            return False
        if weights is not None and read_scalar(weights, &weight) != NUMBER_KIND:
            return False
        if times is not None and read_scalar(times, &row.time) != table.time_kind:
            return False
        row.weight = weight.hi
        if table.series_ndim:
            row.y = make_dd(0, 0)
        elif y is None:
            row.y = make_dd(NAN, 0)
        elif read_scalar(y, &row.y) != NUMBER_KIND:
            return False
        if not is_valid_row(&row, options.allow_missing):
            return False
        if times is None:
            row.time = make_dd(0, 0) if table.time_kind == NO_KIND else row.x
        if table.x_kind != NUMBER_KIND:
            row.x = divide_dd(row.x, make_dd(table.unit_length, 0))
        if names is None and type(by) is str and table.last_signature is str:
            key = by
        elif (key := read_event_key(table, by, names, options.is_verified)) is UNSUPPORTED:
            return False
        if table.series_ndim:
            return self.try_add_series_row(table, key, row, y, options)
        if not self.can_write(table, options):
            return False
        table.add_row(table.prepare_group(key), &row)
        return True

    cdef bint try_add_series_row(
        self, SlotTable table, key, Row row, y, Options options
    ) except -1:
        cdef Py_buffer view
        y = to_vector(y)
        if y is None or y.dtype is not NATIVE_DOUBLE:
            return False
        if table.series_ndim != 1 or not 0 < len(y) == table.series_count:
            return False
        PyObject_GetBuffer(ascontiguousarray(y), &view, PyBUF_C_CONTIGUOUS)
        try:
            if <size_t>view.buf % sizeof(double) or not self.can_write(table, options):
                return False
            if not has_only_valid_values(<double*>view.buf, len(y), options.allow_missing):
                return False
            table.add_series_row(table.prepare_group(key), row, <double*>view.buf)
            return True
        finally:
            PyBuffer_Release(&view)

    cdef bint try_add_batch(
        self, SlotTable table, x, y, weights, by, times, names, Options options
    ) except -1:
        cdef list keys = None
        cdef Py_ssize_t i, row_count
        cdef int weight_kind
        cdef DoubleDouble time
        cdef bint has_times = times is not None, allow_missing = options.allow_missing
        cdef bint is_x_time = table.time_kind != NO_KIND and not has_times
        cdef bint can_reduce = by is None and table.x_kind == NUMBER_KIND and not (
            table.halflife or table.is_windowed
        )
        cdef Py_ssize_t max_count = MAX_SERIAL_BATCH_ROWS if by is None else MAX_KEYED_BATCH_ROWS
        if table.series_ndim or not (type(x) is list or x.ndim == 1):
            return False
        row_count = len(x)
        if not 0 < row_count <= (MAX_REDUCED_ROWS if can_reduce else max_count):
            return False
        if (x := to_vector(x)) is None or (y := to_vector(y)) is None:
            return False
        if weights is not None and (weights := to_vector(weights)) is None:
            return False
        if has_times and (times := to_vector(times)) is None:
            return False
        if by is None:
            if read_event_key(table, None, names, options.is_verified) is UNSUPPORTED:
                return False
        elif (keys := read_batch_keys(table, by, names, row_count, options.is_verified)) is None:
            return False
        if can_reduce:
            return self.try_reduce_batch(table, x, y, weights, options)
        cdef double* columns = <double*>allocate_zeros(8 * row_count * sizeof(double))
        cdef Batch batch = Batch(
            row_count, columns, columns + 2 * row_count, columns + 4 * row_count, NULL
        )
        try:
            if read_column(x, row_count, batch.x, allow_missing and not is_x_time) != table.x_kind:
                return False
            if read_column(y, row_count, batch.y, allow_missing) != NUMBER_KIND:
                return False
            if has_times and read_column(times, row_count, batch.times, False) != table.time_kind:
                return False
            if weights is not None:
                batch.weights = columns + 6 * row_count
                weight_kind = read_column(weights, row_count, batch.weights, allow_missing, True)
                if weight_kind != NUMBER_KIND:
                    return False
            if is_x_time:
                memcpy(batch.times, batch.x, 2 * row_count * sizeof(double))
            for i in range(0 if table.x_kind == NUMBER_KIND else row_count):
                time = divide_dd(get_batch_row(&batch, i).x, make_dd(table.unit_length, 0))
                batch.x[i], batch.x[row_count + i] = time.hi, time.lo
            # Another thread may have resized the caller's list of keys.
            if not self.can_write(table, options) or (keys is not None and len(keys) != row_count):
                return False
            table.add_batch(keys, &batch)
            return True
        finally:
            free(columns)

    cdef bint try_reduce_batch(self, SlotTable table, x, y, weights, Options options) except -1:
        """Reduce 1-D arrays of numbers to one state, and merge that into a table without keys."""
        cdef Layout layout
        cdef State state
        layout.n_columns = layout.first_row = 0
        for array in (x, y) if weights is None else (x, y, weights):
            if get_array_kind(array) != NUMBER_KIND or len(array) != len(x):
                return False
            view_array(array, &layout)
        layout.first_row = <Py_ssize_t>table.get_state(0, 0).n
        if layout.n_rows <= BLOCK:  # Releasing the GIL costs too much for one block.
            state = reduce_range(&layout, 0, 0, layout.n_rows)
        else:
            with nogil:
                state = reduce_range(&layout, 0, 0, layout.n_rows)
        if compute_state_flags(state) > (HAS_MISSING if options.allow_missing else 0):
            return False
        if not self.can_write(table, options):
            return False
        state = merge_states(table.get_state(0, 0), state)
        if compute_state_flags(state) > HAS_MISSING:
            return False
        write_state(table.get_slot(table.prepare_group(None)), 1, state)
        return True


def add_update_fast_path(view_table):
    """Return a decorator for Moments.update, which adds events and small batches in C.

    `view_table(data, x, y, weights)` returns the arrays of a table and their `names`, or None.
    """
    return lambda general_update: wrap_update(general_update, view_table)


cdef wrap_update(general_update, view_table):
    @cython.binding(True)
    def update(
        self, x, y, *, data=None, weights=None, frequencies=None, by=None, times=None, axis=0,
        nan_policy="omit", workers=None, progress=False,
    ):
        cdef Accumulator accumulator = self._total
        cdef Options options
        if (
            frequencies is None and workers is None and progress is False
            and type(axis) is int and not axis
            and type(nan_policy) is str and (nan_policy == "omit" or nan_policy == "raise")
        ):
            options = Options(nan_policy == "omit", False)
            if data is None or type(data) is dict:
                if accumulator.try_add_input(x, y, data, weights, by, times, None, options):
                    return self
            elif by is None and times is None and accumulator.table is not None:
                table_view = view_table(data, x, y, weights)
                if table_view and accumulator.try_add_input(
                    table_view[0], table_view[1], None, table_view[2], None, None, table_view[3],
                    options
                ):
                    return self
        return general_update(
            self, x, y, data=data, weights=weights, frequencies=frequencies, by=by, times=times,
            axis=axis, nan_policy=nan_policy, workers=workers, progress=progress,
        )

    return wraps(general_update)(update)


def add_statistic_fast_path(compute_pvalue):
    """Return a decorator for Moments.get_statistic, which looks up built-in keys directly."""
    return lambda general_get_statistic: wrap_get_statistic(general_get_statistic, compute_pvalue)


cdef wrap_get_statistic(general_get_statistic, compute_pvalue):
    @cython.binding(True)
    def get_statistic(self, name, key=None):
        cdef SlotTable table = (<Accumulator?>self._total).table
        cdef Py_ssize_t group = -1
        cdef PyObject* statistic_code = NULL
        if table is not None and not table.series_ndim and type(name) is str:
            statistic_code = PyDict_GetItemWithError(STATISTIC_BY_NAME, name)
        if statistic_code != NULL:
            if not table.key_names:
                group = 0 if key is None else -1
            elif not table.has_time_keys and (
                type(key) is str or type(key) is int or type(key) is tuple
            ):
                group = table.index.find_key(key)
        if group < 0:
            return general_get_statistic(self, name, key)
        return table.get_statistic(group, <int><object>statistic_code, compute_pvalue)

    return wraps(general_get_statistic)(get_statistic)
