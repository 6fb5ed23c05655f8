# The C interface of src/factorize.pyx.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

cdef enum:
    KEY_BLOCK = 1024  # the number of keys that are loaded at a time
    NULL_BUFFER_SIZE = KEY_BLOCK + 8  # A block can start within a byte of a bitmap.


cdef enum KeyKind:
    INTEGER_KEYS  # any items of 1, 2, 4 or 8 bytes
    BYTES_KEYS  # items of another fixed size
    OFFSET_KEYS  # Arrow's strings: the items are offsets into one buffer
    VIEW_KEYS  # Arrow's string views: a size, then inline text or a prefix, buffer index and offset


cdef struct KeyArray:
    KeyKind kind
    Py_ssize_t n_rows
    const uint8_t* items
    Py_ssize_t item_size
    Py_ssize_t stride  # in bytes
    const size_t* buffer_addresses  # the addresses of the text buffers
    Py_ssize_t first_buffer_size
    const uint8_t* mask  # nonzero for missing keys; NULL if absent
    Py_ssize_t mask_stride
    const uint8_t* validity  # Arrow's bitmap, zero for missing keys; NULL if absent
    Py_ssize_t first_bit


cdef struct Entry:
    # An integer key and zero, or zero-padded inline text, or the hash and length of longer text.
    uint64_t low
    uint64_t high


cdef struct Index:
    int32_t* slots  # 0 for an empty slot, otherwise code + 1
    int shift  # slot = hash >> shift
    Entry* entries  # indexed by code + 1; entries[0] matches no key


@cython.final
cdef class KeyChunk:
    cdef KeyArray keys
    cdef tuple owners


@cython.final
cdef class HashTable:
    cdef Index index
    cdef uint8_t** long_texts  # copies of the text keys that are not inline, indexed by code
    cdef Py_ssize_t size
    cdef Py_ssize_t capacity

    cdef void clear(self) noexcept nogil
    cdef int grow_capacity(self) except -1 nogil
    cdef int32_t find_or_insert(self, Entry entry, const uint8_t* text) except -1 nogil
    cdef int encode_range(
        self, const KeyArray* keys, Py_ssize_t first, Py_ssize_t count, int32_t* out
    ) except -1 nogil
    cdef const uint8_t* get_text(self, Py_ssize_t code) noexcept nogil


cdef const int64_t* load_integers(
    const KeyArray* keys, Py_ssize_t first, Py_ssize_t count, int64_t* buffer
) noexcept nogil
cdef const uint8_t* load_null_mask(
    const KeyArray* keys, Py_ssize_t first, Py_ssize_t count, uint8_t* buffer
) noexcept nogil
