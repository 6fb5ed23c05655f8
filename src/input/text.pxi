# These byte counts and word searches determine how a block of delimited text is parsed.

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memchr, memcpy, memset

cdef enum:
    LINE_ENDS, SEPARATORS, QUOTES, HASHES, PADDING, NOT_ASCII, LONE_RETURNS, LETTER_PAIRS
    N_BYTE_CLASSES

cdef enum:
    BYTE_LANES = 64
    MAX_ROWS_PER_COUNT = 255  # A uint8 counter can count this many rows of BYTE_LANES bytes.


cdef inline void classify_byte(
    const uint8_t* cursor, uint8_t separator, uint8_t* counts
) noexcept nogil:
    """Increment the count of each class that cursor[0] belongs to. cursor[1] must be readable."""
    cdef uint8_t byte = cursor[0]
    # Padding is a space, tab, vertical tab or form feed. With | instead of +, the compiler emits a
    # bit test, which does not vectorize.
    cdef uint8_t is_padding = (byte == c" ") + (<uint8_t>(byte - c"\t") < 4) - (byte == c"\n")
    counts[LINE_ENDS * BYTE_LANES] += byte == c"\n"
    counts[SEPARATORS * BYTE_LANES] += byte == separator
    counts[QUOTES * BYTE_LANES] += byte == c'"'
    counts[HASHES * BYTE_LANES] += byte == c"#"
    counts[PADDING * BYTE_LANES] += is_padding & (byte != separator)
    counts[NOT_ASCII * BYTE_LANES] += byte >= 128
    counts[LONE_RETURNS * BYTE_LANES] += (byte == c"\r") & (cursor[1] != c"\n")
    counts[LETTER_PAIRS * BYTE_LANES] += (byte >= c"A") & (cursor[1] >= c"A")


cdef void count_byte_rows(
    const uint8_t* cursor, Py_ssize_t n_rows, uint8_t separator, int64_t* totals
) noexcept nogil:
    cdef uint8_t lanes[N_BYTE_CLASSES][BYTE_LANES]
    cdef Py_ssize_t row, lane, k
    memset(lanes, 0, sizeof(lanes))
    for row in range(n_rows):
        for lane in range(BYTE_LANES):
            classify_byte(cursor + row * BYTE_LANES + lane, separator, &lanes[0][lane])
    for k in range(N_BYTE_CLASSES):
        for lane in range(BYTE_LANES):  # vectorized
            totals[k] += lanes[k][lane]


def count_bytes(bytes text, uint8_t separator, Py_ssize_t n_skipped):
    """Return the counts from LINE_ENDS to LETTER_PAIRS for text[n_skipped:]."""
    cdef const uint8_t* start = <const uint8_t*>text + min(n_skipped, len(text))
    cdef uint8_t padded_row[BYTE_LANES + 1]
    cdef int64_t totals[N_BYTE_CLASSES]
    cdef Py_ssize_t size = len(text) - n_skipped, offset = 0, n_rows
    memset(totals, 0, sizeof(totals))
    with nogil:
        while offset < size:
            n_rows = min((size - offset - 1) // BYTE_LANES, MAX_ROWS_PER_COUNT)
            if n_rows:
                count_byte_rows(start + offset, n_rows, separator, totals)
            else:  # classify_byte reads one byte ahead, so the last row is copied and padded.
                memset(padded_row, c"1" if separator == c"0" else c"0", sizeof(padded_row))
                memcpy(padded_row, start + offset, size - offset)
                count_byte_rows(padded_row, 1, separator, totals)
            offset += max(n_rows, 1) * BYTE_LANES
    return totals


def has_uniform_separator_count(bytes text, uint8_t separator, Py_ssize_t expected_count):
    """Return whether every complete line of `text` has `expected_count` separators."""
    cdef const uint8_t* cursor = text
    cdef const uint8_t* stop = cursor + len(text)
    cdef const uint8_t* line_end
    cdef Py_ssize_t i, actual_count = expected_count
    with nogil:
        while actual_count == expected_count:
            line_end = <const uint8_t*>memchr(cursor, c"\n", stop - cursor)
            if line_end == NULL:
                break
            actual_count = 0
            for i in range(line_end - cursor):
                actual_count += cursor[i] == separator
            cursor = line_end + 1
    return actual_count == expected_count


cdef enum:
    N_PREFIX_HASHES = 4096  # A word's first three bytes hash to one of this many values.
    MAX_WORDS = 255
    SEARCH_BLOCK = 4096


cdef inline uint8_t is_letter(uint8_t byte) noexcept nogil:
    return <uint8_t>((byte | 32) - c"a") < 26


cdef inline int hash_prefix(const uint8_t* cursor) noexcept nogil:
    return (
        (((cursor[0] & 31) * 31 + (cursor[1] & 31)) * 31 + (cursor[2] & 31)) & (N_PREFIX_HASHES - 1)
    )


cdef inline bint starts_with_word(const uint8_t* cursor, const uint8_t* word) noexcept nogil:
    """Return whether the text at `cursor` starts with the whole `word`. Both end in a NUL."""
    cdef Py_ssize_t i = 0
    while word[i] and word[i] == cursor[i] | 32 * is_letter(cursor[i]):
        i += 1
    return not (word[i] or is_letter(cursor[i]))


def has_word(bytes text, list words):
    """Return whether one of `words` occurs in `text` with no adjacent ASCII letter.

    Each word must have at least three bytes, with ASCII letters in lower case. Matching ignores
    their case.
    """
    cdef const uint8_t* cursor = text
    cdef const uint8_t* stop = cursor + len(text) - 2
    cdef const uint8_t* pointer
    cdef const uint8_t* word_pointers[MAX_WORDS + 1]
    # Words with the same prefix hash form a linked list of word numbers, which start at 1.
    cdef uint8_t chain_heads[N_PREFIX_HASHES]
    cdef uint8_t chain_next[MAX_WORDS + 1]
    cdef uint8_t is_start[SEARCH_BLOCK]
    cdef Py_ssize_t i, block_size, word_number
    if len(words) > MAX_WORDS:
        raise ValueError(f"words must have at most {MAX_WORDS} items; got {len(words)}")
    memset(chain_heads, 0, sizeof(chain_heads))
    for word_number in range(1, len(words) + 1):
        # Cython 3.3.0 miscompiles this as a chained assignment.
        pointer = <bytes>words[word_number - 1]
        word_pointers[word_number] = pointer
        chain_next[word_number] = chain_heads[hash_prefix(pointer)]
        chain_heads[hash_prefix(pointer)] = word_number
        if starts_with_word(cursor, pointer):
            return True
    cursor += 1
    with nogil:
        while cursor < stop:
            block_size = min(stop - cursor, <Py_ssize_t>SEARCH_BLOCK)
            for i in range(block_size):
                is_start[i] = (
                    (is_letter(cursor[i - 1]) ^ 1)
                    & (is_letter(cursor[i]) | (cursor[i] >= 192))  # UTF-8 lead bytes are >= 192.
                    & (cursor[i + 1] >= c"A")
                    & (cursor[i + 2] >= c"A")
                )
            pointer = <const uint8_t*>memchr(is_start, 1, block_size)
            while pointer:
                i = pointer - is_start
                word_number = chain_heads[hash_prefix(cursor + i)]
                while word_number and not starts_with_word(cursor + i, word_pointers[word_number]):
                    word_number = chain_next[word_number]
                if word_number:
                    with gil:
                        return True
                pointer = <const uint8_t*>memchr(pointer + 1, 1, block_size - i - 1)
            cursor += block_size
    return False
