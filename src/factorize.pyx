"""Factorization, which gives each distinct key an integer code, and a missing key -1."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_Decode
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset

import numpy

cdef enum:
    MAX_INLINE_SIZE = 15  # An Entry stores text of up to this many bytes inline.
    MAX_INLINE_VIEW_SIZE = 12  # An Arrow string view stores text of up to this many bytes inline.
    # These are tags in the top byte of Entry.high, where inline text stores its length.
    LONG_TEXT = 255
    NO_KEY = 254

ctypedef fused Integer:
    int8_t
    int16_t
    int32_t
    int64_t

# TEXT_MASKS[size] has the bits of an Entry that inline text of `size` bytes occupies.
cdef Entry TEXT_MASKS[MAX_INLINE_SIZE + 1]
cdef int n_bytes
for n_bytes in range(MAX_INLINE_SIZE + 1):
    memset(&TEXT_MASKS[n_bytes], 255, n_bytes)


cdef const uint8_t* view_items(array, Py_ssize_t* stride) except? NULL:
    """Return the data pointer of `array`, which the caller keeps alive, and write its stride."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef const uint8_t* items = <const uint8_t*>view.buf
    stride[0] = view.strides[0]
    PyBuffer_Release(&view)
    return items


@cython.final
cdef class KeyChunk:
    """A view of a 1-D Column or a TextChunk, whose keys are compared by their bytes."""

    def __init__(self, chunk):
        cdef Py_ssize_t stride
        addresses = None
        if hasattr(chunk, "positions"):
            items = chunk.positions
            self.keys.kind = VIEW_KEYS if chunk.has_views else OFFSET_KEYS
            addresses = numpy.array(
                [<size_t>view_items(buffer, &stride) for buffer in chunk.buffers], numpy.uintp
            )
            self.keys.buffer_addresses = <const size_t*>view_items(addresses, &stride)
            self.keys.first_buffer_size = 0 if chunk.has_views else len(chunk.buffers[0])
        else:
            items = chunk.values
            self.keys.kind = INTEGER_KEYS if items.itemsize in (1, 2, 4, 8) else BYTES_KEYS
            if chunk.mask is not None:
                self.keys.mask = view_items(chunk.mask, &self.keys.mask_stride)
        if chunk.validity is not None:
            self.keys.validity = view_items(chunk.validity, &stride)
            self.keys.first_bit = chunk.first_bit
        self.keys.items = view_items(items, &self.keys.stride)
        self.keys.n_rows, self.keys.item_size = chunk.n_rows, items.itemsize
        self.owners = chunk, addresses


cdef inline void widen_integers(
    const Integer* items, Py_ssize_t stride, Py_ssize_t count, int64_t* out
) noexcept nogil:
    """Convert `count` items, which are `stride` bytes apart and may be unaligned."""
    cdef const uint8_t* data = <const uint8_t*>items
    cdef Integer item
    cdef Py_ssize_t i
    if stride == sizeof(Integer):  # The constant stride allows vector code.
        for i in range(count):
            memcpy(&item, data + i * sizeof(Integer), sizeof(Integer))
            out[i] = item
    else:
        for i in range(count):
            memcpy(&item, data + i * stride, sizeof(Integer))
            out[i] = item


cdef const int64_t* load_integers(
    const KeyArray* keys, Py_ssize_t first, Py_ssize_t count, int64_t* buffer
) noexcept nogil:
    """Return `count` items from `first` as signed integers, in place or converted into `buffer`."""
    cdef const uint8_t* items = keys.items + first * keys.stride
    if keys.item_size == 8 and keys.stride == 8 and <size_t>items & 7 == 0:
        return <const int64_t*>items
    if keys.item_size == 8:
        widen_integers(<const int64_t*>items, keys.stride, count, buffer)
    elif keys.item_size == 4:
        widen_integers(<const int32_t*>items, keys.stride, count, buffer)
    elif keys.item_size == 2:
        widen_integers(<const int16_t*>items, keys.stride, count, buffer)
    else:
        widen_integers(<const int8_t*>items, keys.stride, count, buffer)
    return buffer


# NULL_BYTES[bits] is the null mask of the eight keys that have the validity byte `bits`.
cdef uint8_t NULL_BYTES[256][8]
cdef int bit_index
for bit_index in range(256 * 8):
    NULL_BYTES[bit_index // 8][bit_index % 8] = not (bit_index // 8) >> (bit_index % 8) & 1


cdef const uint8_t* load_null_mask(
    const KeyArray* keys, Py_ssize_t first, Py_ssize_t count, uint8_t* buffer
) noexcept nogil:
    """Return the null mask of `count` keys from `first`, or NULL if the chunk has none.

    `buffer` must have a capacity of NULL_BUFFER_SIZE.
    """
    cdef Py_ssize_t i, bit = keys.first_bit + first
    if keys.validity != NULL:
        for i in range((bit % 8 + count + 7) // 8):
            memcpy(buffer + 8 * i, NULL_BYTES[keys.validity[bit // 8 + i]], 8)
        return buffer + bit % 8
    if keys.mask == NULL:
        return NULL
    if keys.mask_stride == 1:
        return keys.mask + first
    for i in range(count):
        buffer[i] = keys.mask[(first + i) * keys.mask_stride]
    return buffer


cdef inline Py_ssize_t get_text_size(Entry entry) noexcept nogil:
    return entry.high << 8 >> 8 if entry.high >> 56 == LONG_TEXT else entry.high >> 56


cdef inline bint is_same_entry(Entry a, Entry b) noexcept nogil:
    return a.low == b.low and a.high == b.high


cdef inline uint64_t mix_hash(uint64_t hash, uint64_t word) noexcept nogil:
    hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL
    return hash ^ (hash >> 32)


cdef inline uint64_t hash_entry(Entry entry) noexcept nogil:
    """Return a hash whose top bits are well mixed. The slot is taken from those bits."""
    cdef uint64_t combined_words = entry.low + entry.high * 0xBF58476D1CE4E5B9ULL
    return (combined_words ^ (combined_words >> 29)) * 0x9E3779B97F4A7C15ULL


cdef inline uint64_t load_uint64(const uint8_t* text) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, text, 8)
    return word


cdef inline Entry make_entry(
    const uint8_t* text, Py_ssize_t size, bint can_read_16_bytes
) noexcept nogil:
    """Return the Entry for `size` bytes of text. `can_read_16_bytes` allows reading beyond them."""
    cdef uint64_t hash = 0, low = 0, high = 0
    cdef Py_ssize_t i
    if size > MAX_INLINE_SIZE:
        for i in range((size - 1) // 8):
            hash = mix_hash(hash, load_uint64(text + 8 * i))
        return Entry(mix_hash(hash, load_uint64(text + size - 8)), size | <uint64_t>LONG_TEXT << 56)
    if can_read_16_bytes:
        low = load_uint64(text) & TEXT_MASKS[size].low
        high = load_uint64(text + 8) & TEXT_MASKS[size].high
    elif size >= 8:
        low = load_uint64(text)
        high = load_uint64(text + size - 8) >> 8 >> (8 * (MAX_INLINE_SIZE - size))
    else:
        for i in range(size):
            low |= <uint64_t>text[i] << (8 * i)
    return Entry(low, high | <uint64_t>size << 56)


cdef inline int32_t encode_entry(
    HashTable table, Index* index, Entry entry, const uint8_t* text
) except -1 nogil:
    """Return the code of a key. `index` is a copy of table.index, which can stay in registers."""
    cdef uint32_t slot_value = index.slots[hash_entry(entry) >> index.shift]
    if (text == NULL or entry.high >> 56 != LONG_TEXT) and is_same_entry(
        index.entries[slot_value], entry
    ):
        return slot_value - 1
    cdef int32_t code = table.find_or_insert(entry, text)
    index[0] = table.index
    return code


cdef inline int encode_block(
    HashTable table, const KeyArray* shared_keys, Py_ssize_t first, Py_ssize_t count,
    const uint8_t* null_mask, int32_t* out,
) except -1 nogil:
    """Fill `out` with the codes of up to KEY_BLOCK keys from `first`."""
    cdef int64_t buffer[KEY_BLOCK + 1]
    cdef KeyArray keys = shared_keys[0]
    cdef Index index = table.index
    cdef const uint8_t* item = keys.items + first * keys.stride
    cdef const uint8_t* text
    cdef const int64_t* integers
    cdef const uint32_t* view
    cdef Py_ssize_t i
    cdef Entry entry
    if keys.kind == INTEGER_KEYS:
        integers = load_integers(shared_keys, first, count, buffer)
        for i in range(count):
            if null_mask == NULL or not null_mask[i]:
                out[i] = encode_entry(table, &index, Entry(integers[i], 0), NULL)
    elif keys.kind == VIEW_KEYS:
        for i in range(count):
            view = <const uint32_t*>item + 4 * i
            if null_mask != NULL and null_mask[i]:
                continue
            if view[0] <= MAX_INLINE_VIEW_SIZE:  # Arrow zero-pads inline text, as an Entry does.
                entry.low = load_uint64(<const uint8_t*>(view + 1))
                entry.high = view[3] | <uint64_t>view[0] << 56
                out[i] = encode_entry(table, &index, entry, NULL)
            else:
                text = <const uint8_t*>keys.buffer_addresses[view[2]] + view[3]
                out[i] = encode_entry(table, &index, make_entry(text, view[0], False), text)
    elif keys.kind == OFFSET_KEYS:
        integers = load_integers(shared_keys, first, count + 1, buffer)
        item = <const uint8_t*>keys.buffer_addresses[0]
        for i in range(count):
            if null_mask == NULL or not null_mask[i]:
                text = item + integers[i]
                entry = make_entry(
                    text, integers[i + 1] - integers[i], integers[i] + 16 <= keys.first_buffer_size
                )
                out[i] = encode_entry(table, &index, entry, text)
    else:
        for i in range(count):
            if null_mask == NULL or not null_mask[i]:
                text = item + i * keys.stride
                out[i] = encode_entry(table, &index, make_entry(text, keys.item_size, False), text)
    return 0


@cython.final
cdef class HashTable:
    """A hash table that assigns codes to keys in order of first appearance."""

    def __cinit__(self):
        self.grow_capacity()

    def __dealloc__(self):
        self.clear()
        free(self.index.slots)
        free(self.index.entries)
        free(self.long_texts)

    cdef void clear(self) noexcept nogil:
        """Remove all keys, and keep the capacity."""
        cdef Py_ssize_t code
        for code in range(self.size):
            if get_text_size(self.index.entries[code + 1]) > MAX_INLINE_SIZE:
                free(self.long_texts[code])
        if self.size and self.index.slots != NULL:
            memset(self.index.slots, 0, sizeof(int32_t) << (64 - self.index.shift))
        self.size = 0

    cdef int grow_capacity(self) except -1 nogil:
        cdef Py_ssize_t code, capacity = max(512, 2 * self.capacity)
        # The load factor is lower while the index fits the cache, so nearly every key is in its
        # first slot.
        cdef Py_ssize_t n_slots = capacity * (8 if capacity <= 1 << 15 else 4)
        cdef uint64_t slot
        cdef void* entries = realloc(self.index.entries, (capacity + 1) * sizeof(Entry))
        if entries != NULL:
            self.index.entries = <Entry*>entries
        cdef void* long_texts = realloc(self.long_texts, capacity * sizeof(void*))
        if long_texts != NULL:
            self.long_texts = <uint8_t**>long_texts
        free(self.index.slots)
        self.index.slots = <int32_t*>calloc(n_slots, sizeof(int32_t))
        if entries == NULL or long_texts == NULL or self.index.slots == NULL:
            with gil:
                raise MemoryError(f"cannot allocate a hash table for {capacity} distinct keys")
        self.capacity, self.index.shift = capacity, 64
        while n_slots >> (64 - self.index.shift) > 1:
            self.index.shift -= 1
        self.index.entries[0] = Entry(0, <uint64_t>NO_KEY << 56)
        for code in range(self.size):
            slot = hash_entry(self.index.entries[code + 1]) >> self.index.shift
            while self.index.slots[slot]:
                slot = (slot + 1) & (n_slots - 1)
            self.index.slots[slot] = code + 1
        return 0

    cdef int32_t find_or_insert(self, Entry entry, const uint8_t* text) except -1 nogil:
        cdef Py_ssize_t size = get_text_size(entry)
        cdef uint64_t slot = hash_entry(entry) >> self.index.shift
        cdef int32_t code = self.index.slots[slot] - 1
        while code >= 0:
            if is_same_entry(self.index.entries[code + 1], entry):
                if size <= MAX_INLINE_SIZE or memcmp(self.long_texts[code], text, size) == 0:
                    return code
            slot = (slot + 1) & (<uint64_t>-1 >> self.index.shift)
            code = self.index.slots[slot] - 1
        code = self.size
        if size > MAX_INLINE_SIZE:
            self.long_texts[code] = <uint8_t*>malloc(size)
            if self.long_texts[code] == NULL:
                with gil:
                    raise MemoryError(f"cannot allocate {size} bytes for a group key")
            memcpy(self.long_texts[code], text, size)
        self.size += 1
        self.index.slots[slot], self.index.entries[self.size] = self.size, entry
        if self.size == self.capacity:
            self.grow_capacity()
        return code

    cdef int encode_range(
        self, const KeyArray* keys, Py_ssize_t first, Py_ssize_t count, int32_t* out
    ) except -1 nogil:
        """Fill `out` with the codes of `count` keys from `first`."""
        cdef uint8_t buffer[NULL_BUFFER_SIZE]
        cdef const uint8_t* null_mask
        cdef Py_ssize_t block_size
        while count > 0:
            block_size = min(count, <Py_ssize_t>KEY_BLOCK)
            null_mask = load_null_mask(keys, first, block_size, buffer)
            if null_mask == NULL:
                encode_block(self, keys, first, block_size, NULL, out)
            else:
                memset(out, 255, block_size * sizeof(int32_t))  # The code of a missing key is -1.
                encode_block(self, keys, first, block_size, null_mask, out)
            first, count, out = first + block_size, count - block_size, out + block_size
        return 0

    def encode(self, array_chunk, int32_t[::1] out):
        """Fill `out` with the codes of the keys of a Column or a TextChunk."""
        cdef KeyChunk chunk = KeyChunk(array_chunk)
        if out.shape[0]:
            with nogil:
                self.encode_range(&chunk.keys, 0, out.shape[0], &out[0])

    def encode_strings(self, list items, int32_t[::1] out):
        """Fill `out` with the codes of the str items. Return the other items, whose code is -1."""
        cdef const uint8_t* text
        cdef Index index = self.index
        cdef Py_ssize_t i, size
        cdef list non_strings = []
        for i in range(out.shape[0]):
            item = items[i]
            if type(item) is str:
                try:
                    text = <const uint8_t*>PyUnicode_AsUTF8AndSize(item, &size)
                except UnicodeEncodeError:  # `item` contains a lone surrogate.
                    pass
                else:
                    out[i] = encode_entry(self, &index, make_entry(text, size, False), text)
                    continue
            out[i] = -1
            non_strings.append(item)
        return non_strings

    def __len__(self):
        return self.size

    cdef const uint8_t* get_text(self, Py_ssize_t code) noexcept nogil:
        if get_text_size(self.index.entries[code + 1]) > MAX_INLINE_SIZE:
            return self.long_texts[code]
        return <const uint8_t*>&self.index.entries[code + 1]

    def gather_texts(self, const int32_t[::1] codes):
        """Return the Arrow offsets and bytes of the keys of `codes`. Code -1 gives empty text."""
        offsets_array = numpy.empty(codes.shape[0] + 1, "i8")
        cdef int64_t[::1] offsets = offsets_array
        cdef Py_ssize_t i, text_size
        offsets[0] = 0
        with nogil:
            for i in range(codes.shape[0]):
                text_size = get_text_size(self.index.entries[codes[i] + 1]) if codes[i] >= 0 else 0
                offsets[i + 1] = offsets[i] + text_size
        data_array = numpy.empty(offsets[codes.shape[0]], "u1")
        cdef uint8_t[::1] data = data_array
        with nogil:
            for i in range(codes.shape[0]):
                if offsets[i + 1] > offsets[i]:
                    memcpy(&data[offsets[i]], self.get_text(codes[i]), offsets[i + 1] - offsets[i])
        return offsets_array, data_array

    def get_integer_keys(self):
        """Return the integer keys in order of code."""
        result = numpy.empty(self.size, "i8")
        cdef int64_t[::1] out = result
        cdef Py_ssize_t code
        for code in range(self.size):
            out[code] = self.index.entries[code + 1].low
        return result

    def decode_text_keys(self, bytes encoding, str padding):
        """Return the decoded text keys in order of code, with trailing `padding` removed."""
        cdef Py_ssize_t code, text_size
        cdef list keys = []
        for code in range(self.size):
            text_size = get_text_size(self.index.entries[code + 1])
            key = PyUnicode_Decode(<char*>self.get_text(code), text_size, encoding, "surrogatepass")
            keys.append(key.rstrip(padding) if padding else key)
        return keys


def mark_used_codes(const int32_t[::1] codes, uint8_t[::1] is_used):
    """Set is_used[code] for each of `codes`. Several threads may share `is_used`."""
    cdef Py_ssize_t i, first = 0, n_leading_used = 0, n_codes = is_used.shape[0]
    with nogil:
        while first < codes.shape[0] and n_leading_used < n_codes:
            for i in range(first, min(first + KEY_BLOCK, codes.shape[0])):
                if not is_used[codes[i]]:  # Writes to shared cache lines are slow.
                    is_used[codes[i]] = True
            while n_leading_used < n_codes and is_used[n_leading_used]:
                n_leading_used += 1
            first += KEY_BLOCK


def remap_codes(int32_t[::1] codes, const int32_t[::1] new_codes):
    """Replace each code by new_codes[code] in place. Code -1 takes the last of `new_codes`."""
    cdef Py_ssize_t i, code_count = new_codes.shape[0]
    with nogil:
        for i in range(codes.shape[0]):
            codes[i] = new_codes[codes[i] + (code_count if codes[i] < 0 else 0)]
