# This file encodes the keys of a span: integers in a narrow range by offset, and others by hashing.
#
# A span's codes depend only on its rows, never on the thread or on earlier spans.

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from slrfast._factorize cimport (
    INTEGER_KEYS, KEY_BLOCK, NULL_BUFFER_SIZE, HashTable, KeyArray, KeyChunk, load_integers,
    load_null_mask,
)
from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer


cdef struct OffsetRange:
    int64_t low
    int64_t high


cdef bint write_offsets(
    const KeyArray* keys, Py_ssize_t first, Py_ssize_t row_count, int64_t origin, int64_t max_range,
    int32_t* out, OffsetRange* extremes,
) noexcept nogil:
    """Fill `out` with `row_count` keys from `first`, minus `origin`, and update `extremes`.

    Return False as soon as the offsets exceed a range of `max_range` or 32 bits.
    """
    cdef int64_t buffer[KEY_BLOCK]
    cdef const int64_t* block
    cdef uint64_t offset, biased_bits = 0
    cdef int32_t low = INT32_MAX, high = INT32_MIN
    cdef Py_ssize_t i, block_rows
    while row_count > 0:
        block_rows = min(row_count, <Py_ssize_t>KEY_BLOCK)
        block = load_integers(keys, first, block_rows, buffer)
        for i in range(block_rows):  # vectorized
            offset = <uint64_t>block[i] - <uint64_t>origin
            biased_bits |= offset + 0x80000000ULL
            out[i] = <int32_t>offset
            low, high = min(low, <int32_t>offset), max(high, <int32_t>offset)
        extremes.low, extremes.high = min(extremes.low, low), max(extremes.high, high)
        if biased_bits >> 32 or extremes.high - extremes.low >= max_range:
            return False
        first, row_count, out = first + block_rows, row_count - block_rows, out + block_rows
    return True


cdef inline int64_t choose_origin(
    const KeyArray* keys, Py_ssize_t row, int64_t max_range
) noexcept nogil:
    """Return 0 if the key of `row` is in [0, max_range), and otherwise that key."""
    cdef int64_t buffer, key = load_integers(keys, row, 1, &buffer)[0]
    return 0 if 0 <= key < max_range else key


cdef struct Codebook:
    # Code i below key_count denotes entry i of `table` if is_hashed, else the integer minimum + i.
    # The code key_count denotes a missing key.
    PyObject* table
    bint is_hashed
    int64_t minimum
    Py_ssize_t key_count
    Py_ssize_t code_count


cdef inline int64_t decode_integer(const Codebook* codebook, Py_ssize_t code) noexcept nogil:
    if codebook.is_hashed:
        return (<HashTable>codebook.table).index.entries[code + 1].low
    return <uint64_t>codebook.minimum + code


@cython.final
cdef class KeyColumns:
    """Key columns, each a sequence of array chunks. All columns have the same chunk sizes.

    Integer keys within a range of `max_range` are encoded without a hash table.
    """

    cdef list owners
    # addresses[column, chunk] is the address of that chunk's KeyArray.
    cdef const size_t[:, ::1] addresses
    cdef const int64_t[::1] ends
    cdef Py_ssize_t n_columns, max_range
    # text_tables[column] holds the text keys that any span has decoded. `lock` guards the tables.
    cdef readonly tuple text_tables
    cdef cython.pymutex lock

    def __init__(self, columns, Py_ssize_t max_range):
        cdef KeyChunk chunk
        self.owners = [list(map(KeyChunk, column)) for column in columns]
        self.addresses = numpy.array(
            [[<size_t>&chunk.keys for chunk in column] for column in self.owners], numpy.uintp
        )
        self.ends = numpy.array([chunk.keys.n_rows for chunk in self.owners[0]], "i8").cumsum()
        self.n_columns, self.max_range = len(self.owners), max_range
        self.text_tables = tuple([HashTable() for _ in self.owners])

    cdef const KeyArray* find_keys(
        self, Py_ssize_t column, Py_ssize_t row, Py_ssize_t stop, Py_ssize_t* first,
        Py_ssize_t* row_count,
    ) noexcept nogil:
        """Return the chunk that contains `row`.

        Write the row's index in the chunk to `first`, and the chunk's row count from `row` to at
        most `stop` to `row_count`.
        """
        cdef Py_ssize_t chunk = find_chunk_index(&self.ends[0], self.ends.shape[0], row, first)
        row_count[0] = min(stop, self.ends[chunk]) - row
        return <const KeyArray*>self.addresses[column, chunk]

    def encode(self, Py_ssize_t n_rows):
        """Return the codes of the first `n_rows` rows, encoded as one span."""
        result = empty(n_rows, "i4")
        cdef int32_t[::1] codes = result
        KeyEncoder(self).encode_span(0, n_rows, &codes[0])
        return result


@cython.final
cdef class KeyEncoder:
    """An encoder of spans for use by one thread. Each span replaces the previous codebooks."""

    cdef KeyColumns columns
    cdef list owners
    cdef Codebook* codebooks  # This array has one entry per column.
    # pair_codebooks[j], for j > 0, encodes pairs (combined code of columns 0 to j - 1, code of
    # column j).
    cdef Codebook* pair_codebooks
    cdef PyObject** text_tables
    cdef Buffer minor_codes

    def __init__(self, KeyColumns columns):
        cdef Py_ssize_t i, n_columns = columns.n_columns
        self.columns, self.minor_codes = columns, Buffer()
        self.owners = [allocate_scratch((2 * sizeof(Codebook) + sizeof(PyObject*)) * n_columns)]
        self.codebooks = <Codebook*>get_aligned_pointer(self.owners[0])
        self.pair_codebooks = self.codebooks + n_columns
        self.text_tables = <PyObject**>(self.pair_codebooks + n_columns)
        for i in range(2 * n_columns):
            self.owners.append(HashTable())
            self.codebooks[i].table = <PyObject*>self.owners[i + 1]
        for i in range(n_columns):
            self.text_tables[i] = <PyObject*>columns.text_tables[i]

    cdef Py_ssize_t encode_span(
        self, Py_ssize_t start, Py_ssize_t stop, int32_t* codes
    ) except -1 nogil:
        """Fill `codes` for rows `start` to `stop`, and return an exclusive upper bound on them.

        Some codes below the bound may be unused.
        """
        cdef Py_ssize_t column, code_count = self.encode_column(0, start, stop, codes)
        cdef int32_t* minor_codes
        for column in range(1, self.columns.n_columns):
            minor_codes = <int32_t*>self.minor_codes.reserve(4 * (stop - start))
            self.encode_column(column, start, stop, minor_codes)
            code_count = self.encode_pairs(column, codes, code_count, minor_codes, stop - start)
        return code_count

    cdef Py_ssize_t encode_column(
        self, Py_ssize_t column, Py_ssize_t start, Py_ssize_t stop, int32_t* codes
    ) except -1 nogil:
        cdef Codebook* codebook = &self.codebooks[column]
        cdef const KeyArray* keys
        cdef Py_ssize_t first, row_count, row = start
        codebook.is_hashed = not self.encode_offsets(column, start, stop, codes)
        if codebook.is_hashed:
            (<HashTable>codebook.table).clear()
            while row < stop:
                keys = self.columns.find_keys(column, row, stop, &first, &row_count)
                (<HashTable>codebook.table).encode_range(
                    keys, first, row_count, codes + (row - start)
                )
                row += row_count
            codebook.key_count = (<HashTable>codebook.table).size
        codebook.code_count = codebook.key_count + self.encode_nulls(column, start, stop, codes)
        return codebook.code_count

    cdef bint encode_offsets(
        self, Py_ssize_t column, Py_ssize_t start, Py_ssize_t stop, int32_t* codes
    ) noexcept nogil:
        """Encode the keys by offset, and return True, if they are integers in a narrow range."""
        cdef Py_ssize_t i, first, row_count, row = start, max_range = self.columns.max_range
        cdef const KeyArray* keys = self.columns.find_keys(column, row, stop, &first, &row_count)
        if keys.kind != INTEGER_KEYS:
            return False
        cdef int64_t origin = choose_origin(keys, first, max_range)
        cdef OffsetRange extremes = OffsetRange(INT32_MAX, INT32_MIN)
        while row < stop:
            keys = self.columns.find_keys(column, row, stop, &first, &row_count)
            if not write_offsets(
                keys, first, row_count, origin, max_range, codes + (row - start), &extremes
            ):
                return False
            row += row_count
        # A few unused codes cost less than another pass that subtracts the minimum.
        cdef int32_t shift = 0 if 0 <= extremes.low < max_range // 64 else extremes.low
        for i in range(stop - start if shift else 0):
            codes[i] -= shift
        self.codebooks[column].minimum = <uint64_t>origin + shift
        self.codebooks[column].key_count = extremes.high - shift + 1
        return True

    cdef bint encode_nulls(
        self, Py_ssize_t column, Py_ssize_t start, Py_ssize_t stop, int32_t* codes
    ) noexcept nogil:
        """Set `codes` to null_code for missing keys. Return whether any key is missing."""
        cdef uint8_t buffer[NULL_BUFFER_SIZE]
        cdef const uint8_t* null_mask
        cdef const KeyArray* keys
        cdef int32_t code, null_code = self.codebooks[column].key_count
        cdef uint8_t any_null = 0
        cdef Py_ssize_t i, first, row_count
        while start < stop:
            keys = self.columns.find_keys(
                column, start, min(stop, start + KEY_BLOCK), &first, &row_count
            )
            null_mask = load_null_mask(keys, first, row_count, buffer)
            for i in range(row_count if null_mask != NULL else 0):
                code = codes[i]
                codes[i] = null_code if null_mask[i] else code
                any_null |= null_mask[i]
            start, codes = start + row_count, codes + row_count
        return any_null != 0

    cdef Py_ssize_t encode_pairs(
        self, Py_ssize_t column, int32_t* codes, int64_t major_count, const int32_t* minor_codes,
        Py_ssize_t n_rows,
    ) except -1 nogil:
        """Replace codes[i] by the code of the pair (codes[i], minor_codes[i]).

        Return an exclusive upper bound on the new codes.
        """
        cdef Codebook* codebook = &self.pair_codebooks[column]
        cdef int32_t minor_count = self.codebooks[column].code_count
        cdef int64_t pairs[KEY_BLOCK]
        cdef Py_ssize_t i, block_rows
        cdef KeyArray keys
        codebook.minimum = 0
        codebook.is_hashed = major_count * minor_count > self.columns.max_range
        if not codebook.is_hashed:
            for i in range(n_rows):
                codes[i] = codes[i] * minor_count + minor_codes[i]
            return major_count * minor_count
        memset(&keys, 0, sizeof(keys))
        keys.kind, keys.items, keys.item_size, keys.stride = INTEGER_KEYS, <uint8_t*>pairs, 8, 8
        (<HashTable>codebook.table).clear()
        while n_rows > 0:
            block_rows = min(n_rows, <Py_ssize_t>KEY_BLOCK)
            for i in range(block_rows):
                pairs[i] = <int64_t>codes[i] * minor_count + minor_codes[i]
            (<HashTable>codebook.table).encode_range(&keys, 0, block_rows, codes)
            codes, minor_codes = codes + block_rows, minor_codes + block_rows
            n_rows -= block_rows
        return (<HashTable>codebook.table).size

    cdef int decode_keys(
        self, uint32_t* codes, Py_ssize_t key_count, int64_t* values, uint8_t* null_mask
    ) except -1 nogil:
        """Fill `values` and `null_mask`, of shape (n_columns, key_count), and overwrite `codes`.

        A value is the key, read as an integer, or else its code in the column's shared text table.
        """
        cdef Py_ssize_t i, column, minor_count
        cdef int64_t pair
        for column in range(self.columns.n_columns - 1, 0, -1):
            minor_count = self.codebooks[column].code_count
            for i in range(key_count):
                pair = decode_integer(&self.pair_codebooks[column], codes[i])
                codes[i], values[column * key_count + i] = pair // minor_count, pair % minor_count
        for i in range(key_count):
            values[i] = codes[i]
        for column in range(self.columns.n_columns):
            self.decode_column(
                column, key_count, values + column * key_count, null_mask + column * key_count
            )
        return 0

    cdef int decode_column(
        self, Py_ssize_t column, Py_ssize_t key_count, int64_t* values, uint8_t* null_mask
    ) except -1 nogil:
        """Replace one column's codes in `values` by their keys, or by 0 for a missing key."""
        cdef const Codebook* codebook = &self.codebooks[column]
        cdef Py_ssize_t i
        for i in range(key_count):
            null_mask[i] = values[i] == codebook.key_count
        if (<const KeyArray*>self.columns.addresses[column, 0]).kind == INTEGER_KEYS:
            for i in range(key_count):
                values[i] = 0 if null_mask[i] else decode_integer(codebook, values[i])
            return 0
        with self.columns.lock:
            for i in range(key_count):
                values[i] = 0 if null_mask[i] else (
                    <HashTable>self.text_tables[column]
                ).find_or_insert(
                    (<HashTable>codebook.table).index.entries[values[i] + 1],
                    (<HashTable>codebook.table).get_text(values[i]),
                )
        return 0


def choose_key_origin(array_chunk, int64_t max_range):
    """Return the origin for `offset_keys`, from the first key of a nonempty Column."""
    cdef KeyChunk chunk = KeyChunk(array_chunk)
    return choose_origin(&chunk.keys, 0, max_range)


def offset_keys(array_chunk, int64_t origin, int64_t max_range, int32_t[::1] out):
    """Fill `out` with a Column's keys, read as integers, minus `origin`.

    Return the minimum and maximum offset, or None if they exceed a range of `max_range`.
    """
    cdef KeyChunk chunk = KeyChunk(array_chunk)
    cdef OffsetRange extremes = OffsetRange(INT32_MAX, INT32_MIN)
    cdef bint is_narrow
    with nogil:
        is_narrow = write_offsets(
            &chunk.keys, 0, out.shape[0], origin, max_range, &out[0], &extremes
        )
    return (extremes.low, extremes.high) if is_narrow else None
