"""`batch_adjacent` keeps the order of items and bounds each batch."""

from slrfast._sources.files.streams import MAX_BATCH_LENGTH, batch_adjacent


def test_batches_respect_max_size_and_keys():
    items = ["a", "aa", "aa", "aaaaaa", "a", "b", "bbb", "b"]
    batches = batch_adjacent(items, len, 4, lambda item: item[0])
    assert list(batches) == [["a", "aa"], ["aa"], ["aaaaaa"], ["a"], ["b", "bbb"], ["b"]]


def test_batch_length_is_bounded():
    batches = batch_adjacent([""] * (MAX_BATCH_LENGTH + 1), len, 4)
    assert list(map(len, batches)) == [MAX_BATCH_LENGTH, 1]


def test_large_item_is_yielded_before_the_next_is_read():
    items = iter(["large", "a"])
    assert next(batch_adjacent(items, len, 4)) == ["large"]
    assert list(items) == ["a"]
