"""Partitioning of a batch into tasks.

A *span* is a range of consecutive rows that is reduced independently. Spans are merged in row
order. Their boundaries depend only on the input, so results are bit-identical for any thread count.
"""

from slrfast._util import parallel

MIN_SPAN_ENCODED_ROWS = 1 << 18  # A batch with fewer rows is factorized in one call.
_MIN_GROUPED_SPAN = 1 << 16
_DEFAULT_GROUPED_SPAN = 300_000
_MAX_GROUPED_SPAN = 1 << 23
_MIN_SPANNED_ROWS = 1 << 12  # A batch with fewer rows is sorted in one bucket.
# A span's overhead per group equals the cost of about 20 rows. To give the threads _MIN_SPANS
# spans, a span can shrink from _DEFAULT_ROWS_PER_GROUP to _SPAN_ROWS_PER_GROUP rows per group.
_MIN_SPANS = 16
_MAX_SPAN_GROUPS = 1 << 14  # A one-stage sort of more groups would exceed the cache.
_DEFAULT_ROWS_PER_GROUP = 256  # Batches with smaller groups are sorted through buckets.
_MIN_ROWS_PER_GROUP = 24
_MAX_SINGLE_BUCKET_ROWS = 1 << 18  # Up to this row count, a sort needs only one stage.
_MIN_SORTED_SPAN = 1 << 24
_BUCKET_ROWS = 1 << 14  # A bucket of this size fits in the L2 cache.
_MAX_BUCKETS = 1 << 9
_SLICE_ROWS_PER_BUCKET = 512
# With this many rows per group, merging a span's states costs less than reducing its rows.
_SPAN_ROWS_PER_GROUP = 64
_SECOND_PASS_SPAN_VALUES = 1 << 17
_MAX_SECOND_PASS_SPAN = 1 << 20  # This limit bounds the latency of Ctrl-C.


def _choose_even_span_size(n_rows: int, min_size: int) -> int:
    """Return the span size that splits `n_rows` evenly into spans of about `min_size` or more."""
    n_spans = max(1, n_rows // min_size)
    # Round `n_spans` up to a multiple of a power of two, to balance the threads.
    n_spans += -n_spans % (1 << n_spans.bit_length() // 2)
    return max(1, -(-n_rows // n_spans))


def choose_grouped_span_size(n_rows: int, n_groups: int, n_series: int = 1) -> int | None:
    """Return the rows per span with one state per group, or None to sort through buckets."""
    required_rows = max(_MIN_SPANNED_ROWS, _DEFAULT_ROWS_PER_GROUP * n_groups)
    if n_groups > _MAX_SPAN_GROUPS or n_rows < required_rows:
        return None
    min_size = max(_MIN_GROUPED_SPAN, _SPAN_ROWS_PER_GROUP * n_groups)
    default_size = max(_DEFAULT_GROUPED_SPAN, _DEFAULT_ROWS_PER_GROUP * n_groups)
    # Multiple series also run in parallel, so each needs fewer spans.
    default_size = min(default_size * n_series, _MAX_GROUPED_SPAN)
    min_spans = -(-_MIN_SPANS // n_series)
    return _choose_even_span_size(n_rows, max(min_size, min(n_rows // min_spans, default_size)))


def compute_max_span_codes(n_rows: int) -> int:
    """Return the maximum number of group codes in a span of `n_rows`.

    A batch whose spans have more codes is sorted through buckets.
    """
    return n_rows // _MIN_ROWS_PER_GROUP


def compute_max_key_range(n_rows: int, n_groups: int) -> int:
    """Return the largest range of integer keys to use directly as a span's codes.

    Every code in the range needs a state, even if no row uses it.
    """
    return max(1 << 10, 2 * n_groups, n_rows // _SPAN_ROWS_PER_GROUP)


def choose_sorted_span_size(n_rows: int, n_groups: int) -> int:
    """Return the number of rows to sort into buckets at a time."""
    return _choose_even_span_size(
        n_rows, min(max(_MIN_SORTED_SPAN, _SPAN_ROWS_PER_GROUP * n_groups), 1 << 30)
    )


def plan_buckets(n_rows: int, n_groups: int) -> tuple[int, int]:
    """Return the rows per bucket-filling task, and log₂ of the groups per bucket."""
    if n_rows <= _MAX_SINGLE_BUCKET_ROWS and n_groups <= _MAX_SPAN_GROUPS:
        return n_rows, 16
    n_buckets = min(max(1, n_rows // _BUCKET_ROWS), _MAX_BUCKETS)
    shift = min(max((n_groups // n_buckets).bit_length(), 4), 16)
    return min(n_rows, max(1 << 15, _SLICE_ROWS_PER_BUCKET * n_buckets)), shift


def choose_second_pass_span_size(n_fits: int, is_grouped: bool, has_span_sums: bool) -> int:
    """Return the rows per span in a second pass.

    `has_span_sums` is true if each span has a separate accumulator, and false if all spans add
    directly to the total.
    """
    if is_grouped:
        return max(_SECOND_PASS_SPAN_VALUES, _SPAN_ROWS_PER_GROUP * n_fits)
    return _SECOND_PASS_SPAN_VALUES // n_fits if has_span_sums else _MAX_SECOND_PASS_SPAN


def partition_fits(n_fits: int, threads: int, step: int = 1) -> list[tuple[int, int]]:
    """Return one (start, stop) range of fits per thread, each starting at a multiple of `step`.

    More ranges would be slower, because every range of groups scans all rows.
    """
    return parallel.split_range(n_fits, step * max(1, -(-n_fits // (step * threads))))
