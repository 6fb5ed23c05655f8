# These functions convert the arguments of Moments.update to rows and canonical keys. For an
# unsupported value they return NO_KIND, None or UNSUPPORTED, and the general path in Python then
# converts or rejects it.

from cpython.datetime cimport (
    PyDateTime_DATE_GET_HOUR, PyDateTime_DATE_GET_MICROSECOND, PyDateTime_DATE_GET_MINUTE,
    PyDateTime_DATE_GET_SECOND, PyDateTime_GET_DAY, PyDateTime_GET_MONTH, PyDateTime_GET_YEAR,
    date, datetime, datetime_tzinfo, import_datetime, timedelta, timedelta_days,
    timedelta_microseconds, timedelta_seconds,
)
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.list cimport PyList_GET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_CheckExact
from libc.math cimport NAN, fabs, log
from libc.stdint cimport int64_t, uint64_t

from core.double_double cimport (
    DoubleDouble, divide_dd, fast_two_sum, from_integer, make_dd, multiply_double, to_flag
)
from core.limits cimport has_only_safe_values, is_safe_magnitude
from core.memory cimport BLOCK, ceil_divide
from core.state cimport State, make_row_state
from input.layout cimport Layout, Location, locate_rows
from slrfast._kernel.input cimport copy_values, view_array

from datetime import UTC as _UTC

from slrfast._kernel.input import read_list as _read_list

import_datetime()

cdef extern from *:
    const double MAX_TICKS "9.2e18"  # The extreme 64-bit integers encode NaT and infinity.

cpdef enum:
    # A value of x or of times has one of these kinds.
    NO_KIND, NUMBER_KIND, DATETIME_KIND, TIMEDELTA_KIND

cpdef enum:
    # A key column has one of these kinds. For datetime keys, the kind is the nanoseconds per tick.
    OTHER_KEYS = 0
    TEXT_KEYS = -1
    INTEGER_KEYS = -2
    UNSIGNED_KEYS = -3
    FLOAT_KEYS = -4
    BOOLEAN_KEYS = -5


cdef struct Row:
    DoubleDouble x  # If x is a time, its unit is the state's time_unit.
    DoubleDouble y
    double weight
    DoubleDouble time  # `time` is in nanoseconds, or 0 if the state has no duration.


cdef struct Batch:
    # The columns have `count` rows each, and share one zeroed allocation.
    Py_ssize_t count
    double* x  # `x`, `y` and `times` each have the shape (2, count): hi, then lo.
    double* y
    double* times
    double* weights  # `weights` is NULL if every weight is 1.


cdef struct Time:
    int64_t ticks
    int64_t tick_length  # `tick_length` is in nanoseconds.


cdef struct NumpyTime:
    # These fields follow the object header in PyDatetimeScalarObject, of NumPy's public ABI.
    int64_t ticks
    int unit  # `unit` is a member of NPY_DATETIMEUNIT.
    int multiplier


cdef object UTC = _UTC, read_list = _read_list, UNSUPPORTED = object()
cdef object datetime64 = numpy.datetime64, timedelta64 = numpy.timedelta64
cdef object float64 = numpy.float64, float32 = numpy.float32, numpy_bool = numpy.bool_
cdef object numpy_integer = numpy.integer, datetime_data = numpy.datetime_data
cdef dict PANDAS_TIME_KINDS = {"Timestamp": DATETIME_KIND, "Timedelta": TIMEDELTA_KIND}
cdef dict pandas_kind_by_type = {}

# TICK_LENGTHS has the nanoseconds per tick, in the order of NPY_DATETIMEUNIT. The entries for
# calendar units are 0.
cdef tuple UNIT_NAMES = ("Y", "M", "W", "B", "D", "h", "m", "s", "ms", "us", "ns")
cdef int64_t[11] TICK_LENGTHS = [
    0, 0, 604_800_000_000_000, 0, 86_400_000_000_000, 3_600_000_000_000, 60_000_000_000,
    1_000_000_000, 1_000_000, 1_000, 1,
]
cdef enum:
    DAY_UNIT = 4
    MICROSECOND_UNIT = 9
    NANOSECOND_UNIT = 10
    MAX_TIMEDELTA_DAYS = 100_000_000  # Below this limit, the microseconds fit in an int64.


cpdef int64_t get_tick_length(dtype) except -1:
    """Return the nanoseconds per tick of a time `dtype`, or 0 if its unit is unsupported."""
    unit, multiplier = datetime_data(dtype)
    if multiplier != 1 or unit not in UNIT_NAMES:
        return 0
    return TICK_LENGTHS[<Py_ssize_t>UNIT_NAMES.index(unit)]


cdef inline Row get_batch_row(const Batch* batch, Py_ssize_t index) noexcept nogil:
    cdef Row row
    row.x = make_dd(batch.x[index], batch.x[batch.count + index])
    row.y = make_dd(batch.y[index], batch.y[batch.count + index])
    row.time = make_dd(batch.times[index], batch.times[batch.count + index])
    row.weight = 1 if batch.weights == NULL else batch.weights[index]
    return row


cdef inline State to_row_state(const Row* row) noexcept nogil:
    return make_row_state(row.x, row.y, row.weight, 0 if row.weight == 1 else log(row.weight))


cdef inline int64_t count_epoch_days(value) noexcept:
    """Return the days from 1970-01-01 to a date. Years start in March, so leap days come last."""
    cdef unsigned int month = PyDateTime_GET_MONTH(value)
    cdef unsigned int year = PyDateTime_GET_YEAR(value) - (month < 3)
    cdef unsigned int days_before_month = (153 * (month + 9 if month < 3 else month - 3) + 2) // 5
    cdef int64_t days = 365 * year + year // 4 - year // 100 + year // 400 + days_before_month
    return days + PyDateTime_GET_DAY(value) - 719_469


cdef inline int64_t count_microseconds(duration) noexcept:
    cdef int64_t seconds = <int64_t>timedelta_days(duration) * 86_400 + timedelta_seconds(duration)
    return seconds * 1_000_000 + timedelta_microseconds(duration)


cdef int get_pandas_kind(value_type) except -1:
    """Return the kind of pandas' Timestamp or Timedelta type, and NO_KIND for any other type."""
    kind = pandas_kind_by_type.get(value_type)
    if kind is None:
        if not hasattr(value_type, "asm8"):
            return NO_KIND
        kind = pandas_kind_by_type[value_type] = PANDAS_TIME_KINDS.get(value_type.__name__, NO_KIND)
    return kind


cdef int read_time(value, Time* time) except -1:
    """Read a date or duration into `time`, and return its kind. Time zones are converted to UTC."""
    cdef const NumpyTime* numpy_time
    cdef int64_t seconds
    cdef int kind
    time.tick_length = TICK_LENGTHS[<int>MICROSECOND_UNIT]
    if type(value) is datetime:
        seconds = (
            count_epoch_days(value) * 86_400 + PyDateTime_DATE_GET_HOUR(value) * 3_600
            + PyDateTime_DATE_GET_MINUTE(value) * 60 + PyDateTime_DATE_GET_SECOND(value)
        )
        time.ticks = seconds * 1_000_000 + PyDateTime_DATE_GET_MICROSECOND(value)
        zone = datetime_tzinfo(value)
        if zone is not None and zone is not UTC:
            utc_offset = zone.utcoffset(value)
            if type(utc_offset) is not timedelta or not -1 <= timedelta_days(utc_offset) <= 0:
                return NO_KIND
            time.ticks -= count_microseconds(utc_offset)
        return DATETIME_KIND
    if type(value) is datetime64 or type(value) is timedelta64:
        numpy_time = <const NumpyTime*>(<char*><PyObject*>value + sizeof(PyObject))
        if not 0 <= numpy_time.unit <= NANOSECOND_UNIT or numpy_time.multiplier != 1:
            return NO_KIND
        time.ticks, time.tick_length = numpy_time.ticks, TICK_LENGTHS[numpy_time.unit]
        kind = DATETIME_KIND if type(value) is datetime64 else TIMEDELTA_KIND
        return kind if time.tick_length and fabs(<double>time.ticks) < MAX_TICKS else NO_KIND
    if type(value) is date:
        time.ticks, time.tick_length = count_epoch_days(value), TICK_LENGTHS[<int>DAY_UNIT]
        return DATETIME_KIND
    if type(value) is timedelta:
        if not -MAX_TIMEDELTA_DAYS < timedelta_days(value) < MAX_TIMEDELTA_DAYS:
            return NO_KIND
        time.ticks = count_microseconds(value)
        return TIMEDELTA_KIND
    kind = get_pandas_kind(type(value))
    if kind != NO_KIND:
        try:
            time.ticks, time.tick_length = value.value, 1
        except OverflowError:  # `value` is outside the range of int64 nanoseconds.
            return read_time(value.asm8, time)
    return kind


cdef inline DoubleDouble to_nanoseconds(DoubleDouble ticks, double tick_length) noexcept nogil:
    cdef DoubleDouble product = multiply_double(ticks, tick_length)
    return fast_two_sum(product.hi, product.lo)


cdef int read_non_float_scalar(value, DoubleDouble* out) except -1:
    cdef Time time
    cdef int is_overflow = 0, kind
    cdef int64_t integer
    if type(value) is float64 or type(value) is float32 or type(value) is numpy_bool:
        out[0] = make_dd(value, 0)
        return NUMBER_KIND
    if not isinstance(value, int):
        kind = read_time(value, &time)
        if kind != NO_KIND:
            out[0] = to_nanoseconds(from_integer(<uint64_t>time.ticks, True), time.tick_length)
            return kind
        if type(value) is timedelta64 or not isinstance(value, numpy_integer):
            return NO_KIND
    integer = PyLong_AsLongLongAndOverflow(value, &is_overflow)
    out[0] = from_integer(<uint64_t>integer, True)
    return NO_KIND if is_overflow else NUMBER_KIND


cdef inline int read_scalar(value, DoubleDouble* out) except -1:
    """Read a number, or a time in nanoseconds, into `out`. Return its kind, or NO_KIND."""
    if type(value) is not float:
        return read_non_float_scalar(value, out)
    out[0] = make_dd(PyFloat_AS_DOUBLE(value), 0)
    return NUMBER_KIND


cdef inline bint is_valid_value(double value, bint allow_missing) noexcept nogil:
    return is_safe_magnitude(value) | (allow_missing & (value != value))


cdef inline bint is_valid_row(const Row* row, bint allow_missing) noexcept nogil:
    return (
        is_valid_value(row.x.hi, allow_missing) & is_valid_value(row.y.hi, allow_missing)
        & is_valid_value(row.weight, allow_missing) & (not row.weight < 0)
    )


cdef bint has_only_valid_values(
    const double* values, Py_ssize_t count, bint allow_missing, bint is_weight=False
) noexcept nogil:
    cdef uint64_t any_missing = 0
    cdef Py_ssize_t i
    for i in range(0 if allow_missing else count):
        any_missing |= to_flag(values[i] != values[i])
    if is_weight:  # The loop vectorizes only if `allow_negative` is a constant.
        return not any_missing and has_only_safe_values(values, count, False)
    return not any_missing and has_only_safe_values(values, count, True)


cdef to_vector(column):
    """Return a 1-D array or a list of numbers as an array, and None for any other `column`."""
    if type(column) is list:
        return read_list(column)
    return column if type(column) is ndarray and column.ndim == 1 else None


cdef int get_array_kind(array) except -1:
    dtype = array.dtype
    if dtype is NATIVE_DOUBLE:
        return NUMBER_KIND
    kind = dtype.kind
    if kind in "fiub":
        return NUMBER_KIND
    if kind in "Mm" and get_tick_length(dtype):
        return DATETIME_KIND if kind == "M" else TIMEDELTA_KIND
    return NO_KIND


cdef int read_column(
    array, Py_ssize_t row_count, double* out, bint allow_missing, bint is_weight=False
) except -1:
    """Copy the 1-D `array` into `out`, zeroed and of shape (2, count), with times in nanoseconds.

    Return the kind of the values, or NO_KIND if any is invalid.
    """
    cdef Layout layout
    cdef Location location
    cdef DoubleDouble time
    cdef Py_ssize_t i, first_row = 0
    cdef int kind = get_array_kind(array)
    if kind == NO_KIND or len(array) != row_count:
        return NO_KIND
    layout.n_columns = layout.first_row = 0
    view_array(array, &layout)
    while first_row < row_count:
        location = locate_rows(
            &layout, 0, 0, NULL, first_row, min(<Py_ssize_t>BLOCK, row_count - first_row)
        )
        copy_values(&layout.columns[0], location, out + first_row, out + row_count + first_row)
        first_row += location.count
    if not has_only_valid_values(out, row_count, allow_missing, is_weight):
        return NO_KIND
    if kind == NUMBER_KIND:
        return kind
    cdef double tick_length = get_tick_length(array.dtype)
    for i in range(row_count):
        if fabs(out[i]) >= MAX_TICKS:
            return NO_KIND
        time = to_nanoseconds(make_dd(out[i], out[row_count + i]), tick_length)
        out[i], out[row_count + i] = time.hi, time.lo
    return kind


cdef inline bint is_in_key_range(integer, int64_t key_kind) except -1:
    cdef int is_overflow = 0
    if key_kind == UNSIGNED_KEYS:
        return integer >= 0 and integer.bit_length() <= 64
    PyLong_AsLongLongAndOverflow(integer, &is_overflow)
    return key_kind == INTEGER_KEYS and not is_overflow


cdef inline to_builtin_key(key, int64_t key_kind):
    """Return the canonical form of None or of an exact str, int, float or bool, or UNSUPPORTED."""
    cdef double number
    if type(key) is str:
        return key if key_kind == TEXT_KEYS else UNSUPPORTED
    if type(key) is int:
        return key if is_in_key_range(key, key_kind) else UNSUPPORTED
    if type(key) is float:
        number = PyFloat_AS_DOUBLE(key)
        if number != number:
            return None
        # Adding 0.0 converts -0 to 0, which is the same key.
        return number + 0.0 if key_kind == FLOAT_KEYS else UNSUPPORTED
    return key if key is None or (type(key) is bool and key_kind == BOOLEAN_KEYS) else UNSUPPORTED


cdef to_canonical_key(key, int64_t key_kind):
    """Return `key` as the table stores it in a column of `key_kind`, or UNSUPPORTED.

    A canonical key is a str, an int, a float or a bool; ticks for a time; or None if missing.
    """
    cdef Time time
    canonical_key = to_builtin_key(key, key_kind)
    if canonical_key is not UNSUPPORTED:
        return canonical_key
    if key_kind > 0:
        key = key.asm8 if get_pandas_kind(type(key)) else key
        if read_time(key, &time) == DATETIME_KIND and time.tick_length == key_kind:
            return time.ticks
    elif key_kind == TEXT_KEYS:
        if isinstance(key, str):
            return str.__str__(key)
        if type(key).__name__ == "UUID":
            return str(key)
    elif type(key) is float64 or type(key) is float32:
        return to_builtin_key(float(key), key_kind)
    elif type(key) is numpy_bool:
        return to_builtin_key(bool(key), key_kind)
    elif isinstance(key, numpy_integer) and type(key) is not timedelta64:
        return to_builtin_key(int(key), key_kind)
    return UNSUPPORTED


cdef inline get_key_signature(key, int64_t key_kind):
    """Return a hashable value that determines the KeyType of one `key`."""
    return (type(key), repr(getattr(key, "tzinfo", None))) if key_kind > 0 else type(key)


cdef list to_canonical_keys(column, int64_t key_kind):
    """Return the canonical keys of a list or a 1-D array, or None. The result may be `column`."""
    cdef list keys
    cdef Py_ssize_t i
    if type(column) is list:
        keys = column
    elif type(column) is ndarray and column.ndim == 1 and column.dtype.kind in "OUTfiub":
        keys = column.tolist()
    else:
        return None
    for i in range(len(keys)):
        if key_kind != TEXT_KEYS or not PyUnicode_CheckExact(<object>PyList_GET_ITEM(keys, i)):
            key = to_builtin_key(keys[i], key_kind)
            if key is UNSUPPORTED:
                return None
            if key is not keys[i]:
                keys = keys.copy() if keys is column else keys
                keys[i] = key
    return keys


cdef get_column_signature(column):
    """Return a hashable value that determines the KeyType of a `column` of built-in keys."""
    return list if type(column) is list or column.dtype.kind in "OUT" else column.dtype.str
