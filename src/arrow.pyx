"""Arrow data as raw buffers, through the PyCapsule interface, with no Arrow library.

The structs are those of Arrow's C data and C stream interfaces, which are a frozen ABI.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

import numpy

cdef object frombuffer = numpy.frombuffer

# The keys are Arrow's format strings.
NUMERIC_DTYPES = {
    code: numpy.dtype(name)
    for code, name in zip("csilCSILefg", "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())
}


cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags
    int64_t n_children
    ArrowSchema** children
    ArrowSchema* dictionary
    void (*release)(ArrowSchema*) noexcept nogil
    void* private_data


cdef struct ArrowArray:
    int64_t length
    int64_t null_count
    int64_t offset
    int64_t n_buffers
    int64_t n_children
    const void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept nogil
    void* private_data


cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream*, ArrowSchema*) noexcept nogil
    int (*get_next)(ArrowArrayStream*, ArrowArray*) noexcept nogil
    const char* (*get_last_error)(ArrowArrayStream*) noexcept nogil
    void (*release)(ArrowArrayStream*) noexcept nogil
    void* private_data


cdef inline bint has_nulls(const ArrowArray* array) noexcept nogil:
    return array.null_count != 0 and array.n_buffers > 0 and array.buffers[0] != NULL


@cython.final
cdef class Field:
    """The name and type of an array."""

    cdef readonly str format, name
    cdef readonly list children
    cdef readonly Field dictionary
    cdef readonly bint is_ordered  # `is_ordered` is true if the dictionary's order is meaningful.
    cdef readonly str extension  # `extension` names the extension type, or is None.
    cdef readonly bytes extension_metadata


cdef dict read_metadata(const char* cursor):
    """Parse Arrow's metadata: an int32 count of pairs, then length-prefixed keys and values."""
    cdef int32_t pair_count, item_size
    cdef list items = []
    memcpy(&pair_count, cursor, 4)
    cursor += 4
    for _ in range(2 * pair_count):
        memcpy(&item_size, cursor, 4)
        items.append(cursor[4:4 + item_size])
        cursor += 4 + item_size
    return dict(zip(items[::2], items[1::2]))


cdef Field copy_field(const ArrowSchema* schema):
    cdef Field field = Field.__new__(Field)
    field.format = schema.format.decode()
    field.name = schema.name.decode() if schema.name != NULL else ""
    field.children = [copy_field(schema.children[i]) for i in range(schema.n_children)]
    field.dictionary = copy_field(schema.dictionary) if schema.dictionary != NULL else None
    field.is_ordered = schema.flags & 1
    if schema.metadata != NULL:
        metadata = read_metadata(schema.metadata)
        if name := metadata.get(b"ARROW:extension:name"):
            field.extension = name.decode("utf-8", "replace")
            field.extension_metadata = metadata.get(b"ARROW:extension:metadata", b"")
    return field


cdef class BufferView:
    """A read-only buffer that keeps its Array alive."""

    cdef object owner
    cdef void* data
    cdef Py_ssize_t size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, True, flags)


@cython.final
cdef class Array:
    # A batch of a stream owns its data through `owned_batch`. Otherwise `owner` owns the data.
    cdef ArrowArray owned_batch
    cdef ArrowArray* array
    cdef object owner
    cdef readonly Field field

    def __dealloc__(self):
        if self.owned_batch.release != NULL:
            self.owned_batch.release(&self.owned_batch)

    @property
    def length(self):
        return self.array.length

    @property
    def offset(self):
        return self.array.offset

    @property
    def n_buffers(self):
        return self.array.n_buffers

    @property
    def has_nulls(self):
        return has_nulls(self.array)

    cpdef view_buffer(self, Py_ssize_t index, dtype, Py_ssize_t first, Py_ssize_t count):
        """Return a view of `count` items of buffer `index`, starting at item `first`.

        The range is not checked, because Arrow does not record buffer sizes.
        """
        cdef Py_ssize_t item_size = dtype.itemsize
        if not 0 <= index < self.array.n_buffers:
            raise IndexError(
                f"an Arrow array of format {self.field.format!r} must have at least {index + 1} "
                f"buffers; got {self.array.n_buffers}"
            )
        if count == 0 or self.array.buffers[index] == NULL:
            return numpy.zeros(count, dtype)
        cdef BufferView memory = BufferView.__new__(BufferView)
        memory.owner, memory.size = self, count * item_size
        memory.data = <char*>self.array.buffers[index] + first * item_size
        return frombuffer(memory, dtype)

    def get_child(self, Py_ssize_t index):
        field = self.field.children[index]
        return wrap_array(self.array.children[index], field, self)

    def get_dictionary(self):
        return wrap_array(self.array.dictionary, self.field.dictionary, self)


cdef Array wrap_array(ArrowArray* array, Field field, owner):
    cdef Array result = Array()
    result.array, result.field, result.owner = array, field, owner
    return result


def import_array(source):
    """Return the Array of an object that has __arrow_c_array__."""
    schema, array = source.__arrow_c_array__()
    field = copy_field(<ArrowSchema*>PyCapsule_GetPointer(schema, "arrow_schema"))
    return wrap_array(<ArrowArray*>PyCapsule_GetPointer(array, "arrow_array"), field, array)


@cython.final
cdef class Stream:
    """An iterator over the arrays of an object that has __arrow_c_stream__."""

    cdef object capsule
    cdef ArrowArrayStream* stream
    cdef readonly Field field

    def __init__(self, source):
        cdef ArrowSchema schema
        self.capsule = source.__arrow_c_stream__()
        self.stream = <ArrowArrayStream*>PyCapsule_GetPointer(self.capsule, "arrow_array_stream")
        if self.stream.release == NULL:
            raise ValueError(
                "the Arrow stream has already been consumed; pass a new stream over the same rows"
            )
        self.check_status(self.stream.get_schema(self.stream, &schema))
        try:
            self.field = copy_field(&schema)
        finally:
            schema.release(&schema)

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := self.read_next_array()) is None:
            raise StopIteration
        return batch

    cdef Array read_next_array(self):
        cdef Array batch = Array.__new__(Array)
        cdef int status
        with nogil:
            status = self.stream.get_next(self.stream, &batch.owned_batch)
        self.check_status(status)
        if batch.owned_batch.release == NULL:
            return None
        batch.array, batch.field = &batch.owned_batch, self.field
        return batch

    cdef check_status(self, int status):
        cdef const char* message
        if status:
            message = self.stream.get_last_error(self.stream)
            reason = message.decode("utf-8", "replace") if message != NULL else "no message"
            raise OSError(
                f"the Arrow stream failed in its producer, with error code {status}: {reason}"
            )


def view_array(source):
    """Return a zero-copy NumPy view of a numeric Arrow array without nulls, or else None."""
    return view_numbers(import_array(source))


def view_stream(source):
    """Apply view_array to a re-readable stream. Return None unless it has exactly one array."""
    cdef Stream stream = Stream(source)
    cdef Array array = stream.read_next_array()
    return None if array is None or stream.read_next_array() is not None else view_numbers(array)


def view_child(Array batch, Py_ssize_t index):
    """Apply view_array to a column of `batch`. Return None if the batch is sliced or has nulls."""
    cdef Array child = batch.get_child(index)
    if has_nulls(batch.array) or child.array.length != batch.array.length:
        return None
    return view_numbers(child)


cdef view_numbers(Array array):
    dtype = NUMERIC_DTYPES.get(array.field.format)
    if dtype is None or has_nulls(array.array):
        return None
    if array.field.dictionary is not None or array.field.extension is not None:
        return None
    return array.view_buffer(1, dtype, array.array.offset, array.array.length)


def compute_cumulative_lengths(list arrays):
    """Return the cumulative row counts of `arrays`."""
    return numpy.cumsum([(<Array?>array).array.length for array in arrays], dtype="i8")


def gather_items(list arrays, Py_ssize_t n_skipped, Py_ssize_t count, dtype):
    """Copy `count` fixed-size items from `arrays`, skipping the first `n_skipped` of arrays[0].

    Return the values and their null mask, which is None if no array has nulls.
    """
    cdef Py_ssize_t item_size = dtype.itemsize, n_copied = 0, first_item, n_items, i
    values, mask = numpy.empty(count * item_size, "u1"), None
    cdef uint8_t[::1] target = values, null_mask
    cdef const uint8_t* validity
    cdef uint8_t* chunk_null_mask
    cdef ArrowArray* array
    for chunk in arrays:
        array = (<Array?>chunk).array
        first_item, n_items = array.offset + n_skipped, min(
            array.length - n_skipped, count - n_copied
        )
        n_skipped = 0
        if n_items <= 0:
            continue
        if array.buffers[1] == NULL:
            memset(&target[n_copied * item_size], 0, n_items * item_size)
        else:
            memcpy(
                &target[n_copied * item_size], <char*>array.buffers[1] + first_item * item_size,
                n_items * item_size,
            )
        if has_nulls(array):
            if mask is None:
                null_mask = mask = numpy.zeros(count, "u1")
            validity, chunk_null_mask = <const uint8_t*>array.buffers[0], &null_mask[n_copied]
            for i in range(first_item, first_item + n_items):
                chunk_null_mask[i - first_item] = ~validity[i >> 3] >> (i & 7) & 1
        n_copied += n_items
    return values.view(dtype), None if mask is None else mask.view(bool)
