# KeyIndex is a hash table from canonical keys to consecutive indexes, with linear probing.
#
# A dict takes four dependent cache misses to find a key: the index, the entry, the stored key and
# the value. Here a short key is stored in its entry, so a lookup takes one cache miss, and
# prefetching overlaps the misses of a batch.

cimport cython
from cpython.object cimport Py_EQ, PyObject_Hash, PyObject_RichCompareBool
from libc.stdint cimport int32_t, uint8_t, uint32_t
from libc.string cimport memcmp, memcpy, memset

from core.memory cimport prefetch_bytes
from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer

cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    void* PyUnicode_DATA(object text)
    Py_hash_t PyUnstable_Unicode_GET_CACHED_HASH(object text)

cdef enum:
    MAX_INLINE_LENGTH = 23
    # A key's format is the length of its inline ASCII text, or one of these.
    INTEGER_FORMAT = 254
    OBJECT_FORMAT = 255
    MAX_KEYS = 1 << 30
    KEYS_PER_BLOCK = 32  # The pages of this many key objects stay in the TLB between passes.
    MAX_CACHED_KEYS = 2048  # Above this key count, prefetching entries and slots saves time.


cdef struct Entry:  # An Entry has 32 bytes, so it never spans two cache lines.
    uint32_t hash_value
    int32_t index_plus_one  # `index_plus_one` is 0 if the entry is empty.
    uint8_t key_format
    char inline_key[MAX_INLINE_LENGTH]


cdef inline uint32_t compute_hash(key) except? 0xFFFFFFFF:
    """Return hash(key) after Fibonacci hashing, which is needed because hash(i) == i."""
    cdef Py_hash_t python_hash = PyUnstable_Unicode_GET_CACHED_HASH(key) if type(key) is str else -1
    if python_hash == -1:
        python_hash = PyObject_Hash(key)
    return (<uint64_t>python_hash * <uint64_t>0x9E3779B97F4A7C15) >> 32


cdef inline bint are_texts_equal(const char* a, const char* b, Py_ssize_t length) noexcept:
    """Compare up to 24 bytes by overlapping word loads, which avoids a call to memcmp."""
    cdef Py_ssize_t middle_offset = (length - 8) // 2, last_offset = length - 8
    if length >= 8:
        return not (
            memcmp(a, b, 8)
            or memcmp(a + middle_offset, b + middle_offset, 8)
            or memcmp(a + last_offset, b + last_offset, 8)
        )
    if length >= 4:
        return not (memcmp(a, b, 4) or memcmp(a + length - 4, b + length - 4, 4))
    return not length or (
        a[0] == b[0] and a[length // 2] == b[length // 2] and a[length - 1] == b[length - 1]
    )


cdef inline int get_key_format(key, int64_t* integer) except -1:
    cdef int is_overflow = 0
    if type(key) is str:
        if PyUnicode_IS_COMPACT_ASCII(key) and PyUnicode_GET_LENGTH(key) <= MAX_INLINE_LENGTH:
            return PyUnicode_GET_LENGTH(key)
    elif type(key) is int:
        integer[0] = PyLong_AsLongLongAndOverflow(key, &is_overflow)
        if not is_overflow:
            return INTEGER_FORMAT
    return OBJECT_FORMAT


@cython.final
cdef class KeyIndex:
    cdef list keys  # keys[i] is the key whose index is i.
    cdef object memory
    cdef Entry* entries
    cdef int shift  # The first entry to probe is hash_value >> shift.
    cdef uint32_t mask  # `mask` is the number of entries minus 1.

    def __cinit__(self):
        self.keys = []
        self.resize_entries(3, 0)

    cdef int resize_entries(self, int bit_count, Py_ssize_t old_count) except -1:
        """Rehash the `old_count` entries into a new table of 2^bit_count entries."""
        cdef Py_ssize_t i, entry_count = <Py_ssize_t>1 << bit_count
        memory = allocate_scratch(entry_count * sizeof(Entry))
        cdef Entry* old_entries = self.entries
        self.entries, self.shift = <Entry*>get_aligned_pointer(memory), 32 - bit_count
        self.mask = entry_count - 1
        memset(self.entries, 0, entry_count * sizeof(Entry))
        for i in range(old_count):
            if old_entries[i].index_plus_one:
                self.find_empty_entry(old_entries[i].hash_value)[0] = old_entries[i]
        self.memory = memory
        return 0

    cdef inline Entry* find_empty_entry(self, uint32_t hash_value) noexcept:
        cdef uint32_t offset = hash_value >> self.shift
        while self.entries[offset].index_plus_one:
            offset = (offset + 1) & self.mask
        return self.entries + offset

    cdef inline Py_ssize_t find_key_by_hash(self, key, uint32_t hash_value) except -2:
        """Return the index of `key`, or -1. Keys of different types match if they are equal."""
        cdef int64_t integer = 0
        cdef int key_format = get_key_format(key, &integer)
        cdef uint32_t offset = hash_value >> self.shift
        cdef Py_ssize_t index
        cdef const Entry* entry
        while True:
            entry = self.entries + offset
            index = entry.index_plus_one - 1
            if index < 0:
                return -1
            if entry.hash_value == hash_value:
                if entry.key_format != key_format or key_format == OBJECT_FORMAT:
                    if PyObject_RichCompareBool(self.keys[index], key, Py_EQ):
                        return index
                elif key_format == INTEGER_FORMAT:
                    if memcmp(entry.inline_key, &integer, sizeof(integer)) == 0:
                        return index
                elif are_texts_equal(entry.inline_key, <char*>PyUnicode_DATA(key), key_format):
                    return index
            offset = (offset + 1) & self.mask

    cdef inline Py_ssize_t find_key(self, key) except -2:
        return self.find_key_by_hash(key, compute_hash(key))

    cdef Py_ssize_t append_key(self, key) except -1:
        """Add `key`, which must be absent, and return its index."""
        cdef Py_ssize_t index = len(self.keys)
        cdef uint32_t hash_value = compute_hash(key)
        cdef int64_t integer = 0
        if index == MAX_KEYS:
            raise MemoryError
        # A small table has a lower load factor, as collisions cause branch mispredictions.
        if (8 if self.mask < MAX_CACHED_KEYS else 2) * index > self.mask:
            self.resize_entries(33 - self.shift, <Py_ssize_t>self.mask + 1)
        cdef int key_format = get_key_format(key, &integer)
        self.keys.append(key)
        cdef Entry* entry = self.find_empty_entry(hash_value)
        entry.hash_value, entry.index_plus_one, entry.key_format = hash_value, index + 1, key_format
        if key_format == INTEGER_FORMAT:
            memcpy(entry.inline_key, &integer, sizeof(integer))
        elif key_format != OBJECT_FORMAT:
            memcpy(entry.inline_key, PyUnicode_DATA(key), key_format)
        return index

    cdef int find_keys(self, list keys, int32_t* indexes) except -1:
        """Write the index of each of `keys`, or -1, to `indexes`."""
        cdef Py_ssize_t i, stop, start = 0
        cdef uint32_t* hashes = <uint32_t*>indexes
        while start < len(keys):
            stop = min(start + KEYS_PER_BLOCK, len(keys))
            for i in range(start, stop):
                hashes[i] = compute_hash(<object>PyList_GET_ITEM(keys, i))
            for i in range(start, stop if self.mask > MAX_CACHED_KEYS else start):
                prefetch_bytes(self.entries + (hashes[i] >> self.shift), sizeof(Entry))
            for i in range(start, stop):
                indexes[i] = self.find_key_by_hash(<object>PyList_GET_ITEM(keys, i), hashes[i])
            start = stop
        return 0

    cdef int truncate_keys(self, Py_ssize_t count) except -1:
        """Remove all but the first `count` keys. This allocates nothing."""
        cdef Py_ssize_t i, start = self.find_empty_entry(0) - self.entries
        cdef Entry entry
        # Each entry is reinserted in probe order, so that no probe sequence has an empty entry.
        for i in range(start, start + self.mask + 1):
            entry = self.entries[i & self.mask]
            self.entries[i & self.mask].index_plus_one = 0
            if 0 < entry.index_plus_one <= count:
                self.find_empty_entry(entry.hash_value)[0] = entry
        del self.keys[count:]
        return 0
