"""Encoding group keys as integer codes.

1. Keys with equal bytes get equal raw codes, by integer offset or by hash table. Raw codes are
   unordered and may be unused, and two codes may denote the same key, such as 0.0 and -0.0.
2. `factorize_keys` converts the key of each used code to its standard type, sorts these keys, and
   recodes the rows.

The kernel can also run step 1 on a span of rows, which it reduces while they are in the CPU cache.
Step 2 then processes only the span's distinct keys.
"""

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slrfast import _factorize
from slrfast import _kernel as kernel
from slrfast._columns import objects
from slrfast._columns.column import ArrayChunk, CategoricalChunk, Column, TextChunk
from slrfast._columns.keys import (
    DEFAULT_KEY_TYPE,
    Keys,
    KeyTypes,
    append_null_key,
    cast_to_common_type,
    count_groups,
    find_level_indexes,
    from_decimals,
    parse_integers,
    standardize_keys,
    take_keys,
)
from slrfast._columns.names import describe_column
from slrfast._util import parallel
from slrfast._util.types import Array, Codes

# A _Slice pairs a chunk of a key column with the output array for its codes.
type _Slice = tuple[Any, Codes]

_SLICE_ROWS = 1 << 17  # A slice of this many rows fits in the CPU cache.
_INTEGER_TYPES = frozendict({size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)})


class _Codebook(NamedTuple):
    """Maps raw codes to keys. The code `null_count + i` denotes key i."""

    template: ArrayChunk  # `template` is any chunk of the column, and gives the type of the keys.
    null_count: int  # `null_count` is 1 if the code 0 denotes a missing key, else 0.
    key_count: int
    table: _factorize.HashTable | None  # `table` is None if key i is the integer `minimum + i`.
    minimum: int = 0

    @property
    def code_count(self) -> int:
        return self.null_count + self.key_count

    def decode_keys(self, codes: Array) -> Column:
        """Return the fixed-size key of each of `codes`, which exclude the null code."""
        template = _get_storage_chunk(self.template)
        indexes = codes - self.null_count if self.null_count else codes
        if self.table is None:
            values = np.add(indexes, self.minimum, dtype=np.int64)
        elif _is_integer_sized(template):
            values = self.table.get_integer_keys()[indexes]
        else:
            values = indexes
        return _restore_items(template, values, None, self.table)


def _restore_items(
    template: Column, values: Array, null_mask: Array | None, table: _factorize.HashTable | None
) -> Column:
    """Decode `values` to the dtype of `template`. They hold the keys' bits or codes in `table`."""
    dtype = template.values.dtype
    if _is_integer_sized(template):
        items = values.astype(_INTEGER_TYPES[dtype.itemsize], copy=False).view(dtype)
    else:
        assert table is not None
        items = np.zeros(len(values), dtype)
        is_valid = slice(None) if null_mask is None else ~null_mask
        items[is_valid] = table.gather_texts(values[is_valid].astype(np.int32))[1].view(dtype)
    return Column(items, null_mask, None, 0, template.divisor, template.time)


def _make_slices(array_chunks: Sequence[ArrayChunk], codes: Codes) -> list[_Slice]:
    """Pair each of the consecutive `array_chunks` with its part of `codes`."""
    slices, stop = [], 0
    for array_chunk in array_chunks:
        start, stop = stop, stop + array_chunk.n_rows
        slices.append((array_chunk, codes[start:stop]))
    return slices


def _get_storage_chunk(array_chunk: ArrayChunk) -> Any:
    """Return the Column or TextChunk whose items are encoded: for a categorical, its indexes."""
    return array_chunk.codes if isinstance(array_chunk, CategoricalChunk) else array_chunk


def _is_integer_sized(array_chunk: ArrayChunk) -> bool:
    return (
        not isinstance(array_chunk, TextChunk)
        and _get_storage_chunk(array_chunk).values.itemsize in _INTEGER_TYPES
    )


def _count_null_codes(slices: Sequence[_Slice]) -> int:
    """Return 1 if any slice has a mask or a validity bitmap, else 0."""
    for array_chunk, _ in slices:
        storage = _get_storage_chunk(array_chunk)
        if storage.validity is not None or getattr(storage, "mask", None) is not None:
            return 1
    return 0


def _encode_offsets(
    slices: Sequence[_Slice], max_range: int, thread_count: int
) -> _Codebook | None:
    """Encode keys, read as integers, by their offset. Return None if their range is too wide."""
    template = slices[0][0]
    slices = [
        (_get_storage_chunk(array_chunk), output_codes)
        for array_chunk, output_codes in slices
        if len(output_codes)
    ]
    if not slices or not _is_integer_sized(template):
        return None
    origin = kernel.choose_key_origin(slices[0][0], max_range)
    offset_ranges = parallel.run_tasks(
        lambda key_slice: kernel.offset_keys(key_slice[0], origin, max_range, key_slice[1]),
        slices,
        thread_count,
    )
    if None in offset_ranges:
        return None
    min_offsets, max_offsets = zip(*filter(None, offset_ranges), strict=True)
    min_offset, max_offset = min(min_offsets), max(max_offsets)
    if max_offset - min_offset >= max_range:
        return None
    # A few unused codes cost less than another pass that subtracts the minimum.
    first_offset = 0 if 0 <= min_offset < max_range // 64 else min_offset
    null_count = _count_null_codes(slices)
    shift = null_count - first_offset

    def shift_codes(key_slice: _Slice) -> None:
        column, output_codes = key_slice
        if shift:
            output_codes += shift
        if (null_mask := column.get_null_mask()) is not None:
            output_codes *= ~null_mask

    if shift or null_count:
        parallel.run_tasks(shift_codes, slices, thread_count)
    min_key = (origin + first_offset + 2**63) % 2**64 - 2**63  # Offsets wrap around, as int64 does.
    return _Codebook(template, null_count, max_offset - first_offset + 1, None, min_key)


def _encode_with_hash_table(slices: Sequence[_Slice], table: _factorize.HashTable) -> _Codebook:
    """Encode keys in order of first appearance, after the keys that `table` already holds."""
    null_count = _count_null_codes(slices)
    for array_chunk, output_codes in slices:
        table.encode(_get_storage_chunk(array_chunk), output_codes)
        if null_count:
            output_codes += 1
    return _Codebook(slices[0][0], null_count, len(table), table)


def _combine_codes(
    major_codes: Codes, minor_codes: Codes, minor_count: int, fits_int32: bool
) -> Array:
    """Return `major_codes * minor_count + minor_codes`, computed in place if `fits_int32`."""
    pair_codes: Array = major_codes if fits_int32 else major_codes.astype(np.int64)
    pair_codes *= minor_count
    pair_codes += minor_codes
    return pair_codes


def _get_layout(array_chunk: ArrayChunk) -> object:
    """Return a value that is equal for chunks whose keys can be compared by their bytes."""
    return (
        (id(array_chunk.categories), array_chunk.codes.layout)
        if isinstance(array_chunk, CategoricalChunk)
        else array_chunk.layout
    )


def _has_references(array_chunk: ArrayChunk) -> bool:
    """Return whether the items are object references or zero-sized, and so hold no key bytes."""
    return isinstance(array_chunk, Column) and (
        array_chunk.values.dtype.kind in "OT" or not array_chunk.values.itemsize
    )


def can_encode_keys(array_chunks: Sequence[ArrayChunk]) -> bool:
    """Return whether `view_key_columns` accepts the key column that consists of `array_chunks`."""
    if isinstance(array_chunks[0], CategoricalChunk):
        return len(set(map(_get_layout, array_chunks))) == 1
    return not _has_references(array_chunks[0])


def view_key_columns(columns: Sequence[Sequence[ArrayChunk]], max_range: int) -> kernel.KeyColumns:
    """Return the kernel's view of `columns`, each of which is a sequence of chunks."""
    return kernel.KeyColumns([map(_get_storage_chunk, column) for column in columns], max_range)


def restore_keys(
    template: ArrayChunk, values: Array, null_mask: Array, table: _factorize.HashTable
) -> ArrayChunk:
    """Convert the result of `GroupedSpans.collect_keys` to a chunk of the type of `template`."""
    mask = null_mask if null_mask.any() else None
    if isinstance(template, CategoricalChunk):
        codes = _restore_items(template.codes, values, mask, table)
        return CategoricalChunk(codes, template.categories)
    if isinstance(template, Column):
        return _restore_items(template, values, mask, table)
    offsets, text_bytes = table.gather_texts(np.where(null_mask, -1, values).astype(np.int32))
    validity = None if mask is None else np.packbits(~mask, bitorder="little")
    return TextChunk(offsets, [text_bytes], validity, 0)


class KeyAliases:
    """Replaces the text keys of a stream by integers until the stream ends.

    Otherwise each batch would decode, sort and align the same keys again.
    """

    def __init__(self) -> None:
        self._tables: dict[str, _factorize.HashTable] = defaultdict(_factorize.HashTable)

    def replace_keys(self, name: str, array_chunk: ArrayChunk) -> ArrayChunk:
        if not isinstance(array_chunk, TextChunk):
            return array_chunk
        codes = np.empty(array_chunk.n_rows, np.int32)
        self._tables[name].encode(array_chunk, codes)
        return Column(codes, None, array_chunk.validity, array_chunk.first_bit)

    def restore_keys(self, name: str, key: Column) -> Column:
        """Return the text of each alias in `key`. The result is not sorted."""
        texts = np.append(_decode_texts(self._tables[name], describe_column("by", name)), "")
        return Column(texts[key.values], key.mask)


class _Partition(NamedTuple):
    """Slices that share raw codes below `code_count`. `used_codes[i]` denotes `keys[i]`.

    Any other code in the slices denotes a missing key.
    """

    slices: Sequence[_Slice]
    code_count: int
    used_codes: Array  # `used_codes` is sorted in ascending order.
    keys: Array  # `keys` has the standard dtype of `standardize_keys`.
    may_have_nulls: bool


def factorize_keys(
    names: Sequence[str], columns: Sequence[Sequence[ArrayChunk]], workers: int | None
) -> tuple[Codes, Keys]:
    """Return each row's group index by all key `columns`, and the keys of the groups.

    Each column is a sequence of chunks. The groups are sorted by key, with missing keys last.
    """
    codes, first_key = factorize_column(columns[0], describe_column("by", names[0]), workers)
    keys = {names[0]: first_key}
    for name, array_chunks in zip(names[1:], columns[1:], strict=True):
        minor_codes, minor_key = factorize_column(
            array_chunks, describe_column("by", name), workers
        )
        minor_count = max(minor_key.n_rows, 1)
        pair_codes = _combine_codes(
            codes, minor_codes, minor_count, count_groups(keys) * minor_count < 2**31
        )
        del minor_codes
        codes, distinct_pairs = factorize_column([Column(pair_codes)], "by", workers)
        major_indexes, minor_indexes = np.divmod(distinct_pairs.values, minor_count)
        keys = take_keys(keys, major_indexes) | take_keys({name: minor_key}, minor_indexes)
    return codes, keys


def factorize_column(
    array_chunks: Sequence[ArrayChunk], label: str, workers: int | None
) -> tuple[Codes, Column]:
    """Return each row's group index and the sorted keys of one column, named `label` in errors."""
    codes = np.empty(sum(array_chunk.n_rows for array_chunk in array_chunks), np.int32)
    thread_count = parallel.count_threads(workers, len(codes) * parallel.KEY_COST)
    slices_by_layout: dict[object, list[_Slice]] = defaultdict(list)
    for array_chunk, output_codes in _make_slices(array_chunks, codes):
        slices_by_layout[_get_layout(array_chunk)] += _split_slice(array_chunk, output_codes)
    partitions = [
        partition
        for slices in slices_by_layout.values()
        for partition in _encode_partitions(slices, label, thread_count)
    ]
    if len(partitions) == 1 and _has_rank_codes(partitions[0]):
        return codes, Column.from_array(partitions[0].keys)
    keys, ranks = _rank_distinct_keys(
        cast_to_common_type([partition.keys for partition in partitions], label)
    )
    has_nulls = [
        _recode_partition(partition, partition_ranks, len(keys), thread_count)
        for partition, partition_ranks in zip(partitions, ranks, strict=True)
    ]
    return codes, append_null_key(keys) if any(has_nulls) else Column.from_array(keys)


def _split_slice(array_chunk: ArrayChunk, output_codes: Codes) -> list[_Slice]:
    if len(output_codes) <= _SLICE_ROWS:
        return [(array_chunk, output_codes)]
    bounds = parallel.split_range(len(output_codes), _SLICE_ROWS)
    return [
        (array_chunk.slice_rows(start, stop), output_codes[start:stop]) for start, stop in bounds
    ]


def _compute_max_range(row_count: int) -> int:
    """Return the largest range of integer keys to encode by offset."""
    return min(max(1 << 12, min(2 * row_count, 1 << 20), row_count // 2), 1 << 24)


def encode_by_offset(
    array_chunks: Sequence[ArrayChunk], workers: int | None
) -> tuple[Codes, int, Callable[[Array], Column]] | None:
    """Return codes in key order, their upper bound, and a function that maps codes to keys.

    Unlike `factorize_column`, this leaves codes unused, which saves two passes over the rows.
    Return None unless the keys are signed integers in a narrow range, and none is missing.
    """
    template = array_chunks[0]
    if not isinstance(template, Column) or template.time is not None or _is_decimal(template):
        return None
    dtype = template.values.dtype
    codes = np.empty(sum(array_chunk.n_rows for array_chunk in array_chunks), np.int32)
    slices = [
        key_slice
        for chunk_slice in _make_slices(array_chunks, codes)
        for key_slice in _split_slice(*chunk_slice)
    ]
    if dtype.kind != "i" or not dtype.isnative or _count_null_codes(slices):
        return None
    thread_count = parallel.count_threads(workers, len(codes) * parallel.KEY_COST)
    codebook = _encode_offsets(slices, _compute_max_range(len(codes)), thread_count)
    if codebook is None or codebook.minimum + codebook.key_count > 2**63:
        return None
    return (
        codes,
        codebook.code_count,
        lambda used_codes: standardize_keys(codebook.decode_keys(used_codes)),
    )


def _has_rank_codes(partition: _Partition) -> bool:
    """Return whether every raw code of `partition` is used and equals the rank of its key."""
    keys = partition.keys
    return len(keys) == partition.code_count and keys.dtype.kind != "O" and _is_increasing(keys)


def _is_increasing(values: Array) -> bool:
    return not np.count_nonzero(values[1:] <= values[:-1])


def _encode_partitions(slices: list[_Slice], label: str, thread_count: int) -> list[_Partition]:
    """Write the raw codes of `slices`, which have one layout."""
    template = slices[0][0]
    is_column = isinstance(template, Column)
    # A long double has padding bytes, so equal keys may differ in their bytes.
    is_long_double = (
        is_column and template.values.dtype.kind == "f" and template.values.itemsize > 8
    )
    if _has_references(template) or is_long_double:
        return [_encode_objects(slices, label)]
    max_range = _compute_max_range(sum(len(output_codes) for _, output_codes in slices))
    if codebook := _encode_offsets(slices, max_range, thread_count):
        used_codes = _find_used_codes(slices, codebook, thread_count)
        return [_make_partition(slices, codebook, used_codes, label, thread_count)]
    if is_column and _is_decimal(template):  # A decimal's standard type depends on all keys.
        thread_count = 1
    initial_keys = None
    if len(slices) > 8 and _is_integer_sized(template):
        # Insert the sorted keys of the first slice first, so that raw codes often equal the ranks.
        codebook = _encode_with_hash_table(slices[:1], _factorize.HashTable())
        initial_keys = codebook.decode_keys(_list_key_codes(codebook))
        initial_keys = Column(np.sort(initial_keys.values))

    def encode_range(bounds: tuple[int, int]) -> _Partition:
        table, thread_slices = _factorize.HashTable(), slices[slice(*bounds)]
        if initial_keys is not None:
            table.encode(initial_keys, np.empty(initial_keys.n_rows, np.int32))
        codebook = _encode_with_hash_table(thread_slices, table)
        return _make_partition(thread_slices, codebook, _list_key_codes(codebook), label, 1)

    return parallel.run_tasks(
        encode_range,
        parallel.split_range(len(slices), -(-len(slices) // thread_count)),
        thread_count,
    )


def _list_key_codes(codebook: _Codebook) -> Codes:
    return np.arange(codebook.null_count, codebook.code_count, dtype=np.int32)


def _find_used_codes(slices: Sequence[_Slice], codebook: _Codebook, thread_count: int) -> Array:
    """Return the codes that occur in `slices`, excluding the null code."""
    is_used = np.zeros(codebook.code_count, np.uint8)
    outputs = [output_codes for _, output_codes in slices]
    parallel.run_tasks(
        lambda output_codes: _factorize.mark_used_codes(output_codes, is_used),
        outputs,
        thread_count,
    )
    if codebook.null_count:
        is_used[0] = False
    return is_used.view(bool).nonzero()[0]


def _is_decimal(column: Column) -> bool:
    return column.values.dtype.kind == "V" or column.divisor != 1


def _make_partition(
    slices: Sequence[_Slice], codebook: _Codebook, used_codes: Array, label: str, thread_count: int
) -> _Partition:
    """Decode `used_codes`, which exclude the null code, to keys of their standard type."""
    template = codebook.template
    if isinstance(template, TextChunk):
        assert codebook.table is not None
        keys = Column(_decode_texts(codebook.table, label))
    elif isinstance(template, CategoricalChunk):
        indexes = codebook.decode_keys(used_codes).values
        keys = _take_categories(template, indexes, label, thread_count)
    else:
        keys = _standardize_items(codebook.decode_keys(used_codes), label)
    return _drop_null_keys(slices, codebook.code_count, used_codes, keys, codebook.null_count > 0)


def _drop_null_keys(
    slices: Sequence[_Slice], code_count: int, codes: Array, keys: Column, has_null_code: bool
) -> _Partition:
    if keys.mask is None or not keys.mask.any():
        return _Partition(slices, code_count, codes, keys.values, has_null_code)
    return _Partition(slices, code_count, codes[~keys.mask], keys.values[~keys.mask], True)


def _standardize_items(column: Column, label: str) -> Column:
    values = column.values
    # Decimals are read as unscaled integers, so that rounding cannot merge two keys.
    if _is_decimal(column):
        items = values.view(f"V{values.itemsize}").tolist()
        unscaled_values = [int.from_bytes(item, sys.byteorder, signed=True) for item in items]
        return from_decimals(unscaled_values, column.divisor, label)
    if values.dtype.kind == "U":
        return Column(values.astype(object))
    if values.dtype.kind == "S":
        with _report_invalid_utf8(label):
            texts = [item.decode(errors="surrogatepass") for item in values.tolist()]
        return Column(np.array(texts, object))
    return standardize_keys(column)


def _take_categories(
    template: CategoricalChunk, indexes: Array, label: str, thread_count: int
) -> Column:
    """Return the category at each of `indexes`. Without a bitmap, a negative index is missing."""
    is_negative = indexes < 0
    has_invalid_index = template.codes.validity is not None and is_negative.any()
    if has_invalid_index or (indexes >= template.categories.n_rows).any():
        raise ValueError(
            f"{label} has a categorical code that is out of range: codes must be from 0 to "
            f"{template.categories.n_rows - 1}; got {indexes.min()} to {indexes.max()}"
        )
    category_codes, distinct_categories = factorize_column(
        [template.categories], label, thread_count
    )
    if not is_negative.any():
        return distinct_categories.map_arrays(lambda array: array[category_codes[indexes]])
    values = (
        distinct_categories.values
        if distinct_categories.mask is None
        else distinct_categories.values[:-1]
    )
    category_codes = np.append(category_codes, np.int32(len(values)))
    key_indexes = category_codes[np.where(is_negative, -1, indexes)]
    return append_null_key(values).map_arrays(lambda array: array[key_indexes])


@contextlib.contextmanager
def _report_invalid_utf8(label: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{label} must be valid UTF-8; got {error.object!r}") from None


def _decode_texts(table: _factorize.HashTable, label: str) -> Array:
    """Return the UTF-8 keys of `table` as str objects, in the order of their indexes."""
    with _report_invalid_utf8(label):
        return np.array(table.decode_text_keys(b"utf-8", ""), object)


def _encode_objects(slices: Sequence[_Slice], label: str) -> _Partition:
    """Encode str objects by their bytes, which is faster, and other objects by a dictionary."""
    string_table = _factorize.HashTable()
    index_by_object: dict[Any, int] = defaultdict(itertools.count().__next__)
    mixed_outputs = []
    for column, output_codes in slices:
        if non_strings := string_table.encode_strings(column.to_list(), output_codes):
            try:
                output_codes[output_codes < 0] = ~np.fromiter(
                    map(index_by_object.__getitem__, non_strings), np.int32, len(non_strings)
                )
            except TypeError as error:
                raise TypeError(
                    f"{label} must have hashable values to be used as keys: {error}"
                ) from None
            mixed_outputs.append(output_codes)
    for output_codes in mixed_outputs:
        np.subtract(len(string_table) - 1, output_codes, out=output_codes, where=output_codes < 0)
    keys = objects.to_keys([*string_table.decode_text_keys(b"utf-8", ""), *index_by_object], label)
    return _drop_null_keys(slices, keys.n_rows, np.arange(keys.n_rows), keys, False)


def _rank_distinct_keys(arrays: list[Array]) -> tuple[Array, list[Array]]:
    """Return the sorted distinct values, and for each array the rank of each of its values."""
    all_keys = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    ranks: Array
    if all_keys.dtype.kind == "O":
        texts = all_keys.tolist()
        rank_by_text = {text: rank for rank, text in enumerate(sorted(dict.fromkeys(texts)))}
        distinct_keys = np.array(list(rank_by_text), object)
        ranks = np.fromiter(map(rank_by_text.__getitem__, texts), np.int32, len(texts))
    elif _is_increasing(all_keys):
        distinct_keys, ranks = all_keys, np.arange(len(all_keys), dtype=np.int32)
    else:
        distinct_keys, ranks = np.unique(all_keys, return_inverse=True)
    bounds = itertools.pairwise(itertools.accumulate(map(len, arrays), initial=0))
    return distinct_keys, [ranks[start:stop] for start, stop in bounds]


def _recode_partition(
    partition: _Partition, ranks: Array, null_rank: int, thread_count: int
) -> bool:
    """Replace the raw codes of `partition` by `ranks`. Return whether any key is missing."""
    outputs = [output_codes for _, output_codes in partition.slices if len(output_codes)]
    if not partition.may_have_nulls and len(ranks):
        shifts = partition.used_codes - ranks
        if not np.count_nonzero(shifts != (shift := int(shifts[0]))):
            if shift:
                parallel.run_tasks(
                    lambda output_codes: np.subtract(output_codes, shift, out=output_codes),
                    outputs,
                    thread_count,
                )
            return False
    new_codes = np.full(partition.code_count, null_rank, np.int32)
    new_codes[partition.used_codes] = ranks

    def recode_slice(output_codes: Codes) -> bool:
        _factorize.remap_codes(output_codes, new_codes)
        return partition.may_have_nulls and bool(output_codes.max() == null_rank)

    return any(parallel.run_tasks(recode_slice, outputs, thread_count))


def compute_group_order(keys: Keys, types: KeyTypes) -> Array | None:
    """Return the permutation into display order, or None if the sorted keys are in that order."""
    ranks = [
        _compute_ranks(key, types.get(name, DEFAULT_KEY_TYPE).levels) for name, key in keys.items()
    ]
    if all(key_ranks is None for key_ranks in ranks):
        return None
    columns: list[Array] = []
    for key_ranks, key in zip(ranks, keys.values(), strict=True):
        columns += [np.zeros(key.n_rows, bool) if key.mask is None else key.mask]
        columns += [factorize_column([key], "by", 1)[0] if key_ranks is None else key_ranks]
    return np.lexsort(columns[::-1])


def _compute_ranks(key: Column, levels: tuple[str, ...] | None) -> Array | None:
    """Return each key's index in `levels` or its value as parsed integer text, else None."""
    if (indexes := find_level_indexes(key, levels)) is not None:
        return indexes
    if key.values.dtype.kind != "O":
        return None
    values = parse_integers(key.values if key.mask is None else np.where(key.mask, "0", key.values))
    return None if values is None else np.unique(values, return_inverse=True)[1]
