# A sort by many groups first partitions the rows into buckets of consecutive codes, so that each of
# its two stages writes to few memory locations at a time.

cimport cython
from libc.stdint cimport int32_t, uint16_t, uint32_t
from libc.string cimport memset

from core.memory cimport BLOCK, StateArray, ceil_divide
from groups.counting_sort cimport advance_cursor, convert_sizes_to_starts
from input.layout cimport ColumnBuffer
from slrfast._kernel.core cimport view_states
from slrfast._kernel.work_queue cimport WorkQueue


cdef inline void scatter_rows(
    const double** components, Py_ssize_t width, const uint32_t* positions, Py_ssize_t row_count,
    double* records,
) noexcept nogil:
    """Copy components[k][i] to records[positions[i] * width + k], for each k below `width`."""
    cdef const double* first_component = components[0]
    cdef const double* second_component = components[1]
    cdef double* record
    cdef Py_ssize_t i, k
    for i in range(row_count):
        record = records + positions[i] * width
        record[0], record[1] = first_component[i], second_component[i]
        for k in range(2, width):
            record[k] = components[k][i]


@cython.final
cdef class Buckets:
    """A sort by `codes` of the rows from `start`, with 2**shift <= 2**16 codes per bucket.

    Run fill_slices over all slices of `slice_rows` rows, then count_buckets and reduce_buckets over
    all buckets. A single bucket needs no first stage, so it has no slices. Codes may be unused.
    """

    cdef ChunkedRows chunks
    cdef const int32_t[::1] codes
    cdef Py_ssize_t start, slice_rows, n_codes
    cdef int shift
    # A record holds the components of one row. Each slice's records are sorted by bucket.
    cdef double[::1] records
    cdef uint16_t[::1] low_bits  # low_bits[i] is the low `shift` bits of record i's code.
    # bounds[i], of length n_buckets + 1, holds the offsets of the buckets within slice i.
    cdef uint32_t[:, ::1] bounds
    cdef uint32_t[::1] sizes  # sizes[code] is the row count of that code.
    cdef uint32_t[::1] group_counts  # group_counts[i] is the number of used codes in bucket i.
    cdef readonly Py_ssize_t n_slices, n_buckets

    def __init__(self, ChunkedRows chunks, start, codes, sizes, slice_rows, shift):
        """count_buckets fills `sizes`, a uint32 array, with the row count of each code."""
        self.chunks, self.start, self.codes, self.sizes = chunks, start, codes, sizes
        self.n_codes, self.slice_rows, self.shift = len(sizes), slice_rows, shift
        self.n_buckets = ceil_divide(self.n_codes, 1 << shift)
        self.group_counts = empty(self.n_buckets, "u4")
        if self.n_buckets == 1:
            return
        self.n_slices = ceil_divide(len(codes), slice_rows)
        self.records = empty(len(codes) * chunks.n_components)
        self.low_bits = empty(len(codes), "u2")
        self.bounds = empty((self.n_slices, self.n_buckets + 1), "u4")

    def fill_slices(self, WorkQueue queue not None):
        """Sort the rows of each slice in `queue` by bucket."""
        cdef Buffer scratch = Buffer()
        cdef ColumnBuffer* buffers = <ColumnBuffer*>scratch.reserve(3 * sizeof(ColumnBuffer))
        cdef Py_ssize_t first, stop, slice_index
        with nogil:
            while queue.take_range(&first, &stop):
                for slice_index in range(first, stop):
                    self.fill_slice(slice_index, buffers)

    cdef void fill_slice(self, Py_ssize_t slice_index, ColumnBuffer* buffers) noexcept nogil:
        cdef uint32_t positions[BLOCK]
        cdef const double* components[MAX_COMPONENTS]
        cdef Py_ssize_t i, row_count, row = slice_index * self.slice_rows
        cdef Py_ssize_t stop = min(row + self.slice_rows, self.codes.shape[0])
        cdef Py_ssize_t width = self.chunks.n_components
        cdef const uint32_t* codes = <const uint32_t*>&self.codes[0]
        cdef uint32_t* cursors = &self.bounds[slice_index, 1]
        cdef double* records = &self.records[row * width]
        cdef uint16_t* low_bits = &self.low_bits[row]
        cdef int shift = self.shift
        memset(cursors - 1, 0, 4 * (self.n_buckets + 1))
        for i in range(row, stop):
            cursors[codes[i] >> shift] += 1
        convert_sizes_to_starts(cursors, self.n_buckets)
        while row < stop:
            row_count = self.chunks.load_components(
                self.start + row, stop - row, buffers, components
            )
            for i in range(row_count):
                positions[i] = advance_cursor(cursors + (codes[row + i] >> shift))
            if width == 2:
                scatter_rows(components, 2, positions, row_count, records)
            else:
                scatter_rows(components, width, positions, row_count, records)
            for i in range(row_count):
                low_bits[positions[i]] = codes[row + i] & ((1 << shift) - 1)
            row += row_count

    cdef Py_ssize_t count_bucket_codes(self, Py_ssize_t bucket) noexcept nogil:
        return min(<Py_ssize_t>1 << self.shift, self.n_codes - (bucket << self.shift))

    cdef Py_ssize_t find_records(
        self, Py_ssize_t slice_index, Py_ssize_t bucket, Py_ssize_t* row_count
    ) noexcept nogil:
        """Return the index of a bucket's first record in a slice, and write the record count."""
        row_count[0] = self.bounds[slice_index, bucket + 1] - self.bounds[slice_index, bucket]
        return slice_index * self.slice_rows + self.bounds[slice_index, bucket]

    def count_buckets(self, WorkQueue queue not None):
        """Count the rows of each code of the buckets in `queue`."""
        cdef Py_ssize_t first, stop, bucket
        with nogil:
            while queue.take_range(&first, &stop):
                for bucket in range(first, stop):
                    self.count_bucket(bucket)

    cdef void count_bucket(self, Py_ssize_t bucket) noexcept nogil:
        cdef Py_ssize_t slice_index, row, row_count, code, n_codes = self.count_bucket_codes(bucket)
        cdef uint32_t* sizes = &self.sizes[bucket << self.shift]
        cdef uint32_t n_used = 0
        memset(sizes, 0, 4 * n_codes)
        if self.n_slices == 0:
            count_codes(<const uint32_t*>&self.codes[0], self.codes.shape[0], sizes)
        for slice_index in range(self.n_slices):
            row = self.find_records(slice_index, bucket, &row_count)
            count_codes(<const uint16_t*>&self.low_bits[0] + row, row_count, sizes)
        for code in range(n_codes):
            n_used += sizes[code] != 0
        self.group_counts[bucket] = n_used

    def count_groups(self):
        """Return the number of used codes."""
        cdef Py_ssize_t bucket, total = 0
        for bucket in range(self.n_buckets):
            total += self.group_counts[bucket]
        return total

    def reduce_buckets(self, states, WorkQueue queue not None):
        """Reduce the buckets in `queue` into `states`, of shape (n_fields, count_groups())."""
        cdef StateArray out = view_states(states)
        cdef GroupSorter sorter = GroupSorter(self.chunks)
        cdef Buffer scratch = Buffer()
        cdef ColumnBuffer* buffers = <ColumnBuffer*>scratch.reserve(3 * sizeof(ColumnBuffer))
        cdef Py_ssize_t first, stop, bucket, slice_index, row, row_count
        cdef Py_ssize_t counted_buckets = 0, first_group = 0
        with nogil:
            while queue.take_range(&first, &stop):
                for bucket in range(first, stop):
                    while counted_buckets < bucket:
                        first_group += self.group_counts[counted_buckets]
                        counted_buckets += 1
                    sorter.allocate_groups(
                        &self.sizes[bucket << self.shift], self.count_bucket_codes(bucket), True
                    )
                    if self.n_slices == 0:
                        sorter.add_rows(
                            self.start, <const uint32_t*>&self.codes[0], self.codes.shape[0],
                            buffers, False,
                        )
                    for slice_index in range(self.n_slices):
                        row = self.find_records(slice_index, bucket, &row_count)
                        sorter.add_records(
                            &self.records[0] + row * self.chunks.n_components,
                            &self.low_bits[0] + row, row_count,
                        )
                    sorter.reduce_groups(
                        self.start + bucket * self.slice_rows, out, first_group, False
                    )
