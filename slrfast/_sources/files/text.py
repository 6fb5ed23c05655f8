"""Delimited and aligned text files, read one at a time or in batches.

A file passes through `inputs` (blocks), `header` (layout), `split` (cells) and `values`. Then
repeated headers and footers are removed here, and total rows in `totals`.
"""

import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain, groupby, islice, takewhile
from typing import NamedTuple

import numpy as np
import polars as pl

from slrfast._columns.names import ROLES, normalize_name
from slrfast._data.request import SourceTable
from slrfast._sources.files import inputs
from slrfast._sources.files.header import (
    ANNOTATED_NUMBER_PATTERN,
    TOTAL_LABEL_PATTERN,
    TOTAL_WORD_PATTERN,
    UNSPLIT_NUMBERS_PATTERN,
    HeaderFinder,
    count_fields,
    has_total_word,
    is_missing,
    is_number_or_date,
    is_word,
    normalize_row,
    select_cells,
)
from slrfast._sources.files.inputs import (
    PIPE_LOOKAHEAD_BLOCKS,
    File,
    convert_partition_dates,
    count_bytes,
)
from slrfast._sources.files.scan_state import UNPARSED_ROLES, WHERE, ScanState, format_cell
from slrfast._sources.files.split import Cells, ParsedBlock, Splitter
from slrfast._sources.files.streams import (
    SMALL_FILE_BYTES,
    batch_adjacent,
    build_table,
    read_ahead,
    translate_errors,
)
from slrfast._sources.files.totals import find_suspect_tables, skip_totals, to_floats
from slrfast._sources.files.values import (
    MAX_EXACT_INTEGER,
    ColumnParser,
    infer_default_decimal,
    parse_keys,
)
from slrfast._util.types import Array
lazy from slrfast._sources.files.row_filter import RowFilter

_MAX_SUMMED_COLUMNS = 30

_MAX_FOOTER_ROWS = 200
_MAX_TITLE_LINES = 20
# Free text: a prefix as in "Source: the register", or three consecutive words.
_PROSE_PATTERN = re.compile(r"^\s*[^\W\d]+: +\w|(?:[^\W\d]+ +){3}")


def read_text(files: Iterable[File], state: ScanState) -> Iterator[SourceTable]:
    """Yield the requested columns of delimited or aligned files, each with its own layout."""

    def read_file(file: File) -> Generator[SourceTable, None, FileReader]:
        with translate_errors(file.label):
            reader = FileReader(file, state)
            yield from reader.iter_tables()
        return reader

    queue = deque(files)
    while queue:
        reader = yield from read_file(queue.popleft())
        if queue:
            for item in _BatchReader(reader, state).read_batches(queue):
                yield from read_file(item) if isinstance(item, File) else [item]


def validate_batched_files(state: ScanState) -> None:
    """Check that no batched file inherited the wrong decimal separator from another file."""
    for file in state.batched_files:
        with translate_errors(file.label):
            deque(FileReader(file, state).iter_rows(), maxlen=0)


class FileReader:
    """Parses one text file, and drops its repeated headers, footer and total rows."""

    def __init__(self, file: File, state: ScanState) -> None:
        self.file, self.state = file, state
        remaining_blocks = file.iter_blocks()
        first_block = next(remaining_blocks)
        finder = HeaderFinder(file, first_block, state.options, list(file.partitions))
        self.layout = layout = finder.find_layout(state.column_specs)
        keys = dict(enumerate(file.partitions, len(layout.names)))
        self.partition_keys = {
            index: keys[index] for _, _, index in layout.matches if index in keys
        }
        values = [match for match in layout.matches if match.role not in UNPARSED_ROLES]
        numeric_indexes = {index for role, _, index in values if not ROLES[role].allows_time}
        self.parsers = {
            index: ColumnParser(name, index not in numeric_indexes, file.label, state, "line")
            for _, name, index in values
        }
        default_decimal = infer_default_decimal(layout)
        for index, parser in self.parsers.items():
            parser.inspect_layout(layout, index, default_decimal)
            parser.awaits_passing_row = bool(state.predicate) and parser.may_detect_compact_dates
        self._where_indexes = {name: index for role, name, index in layout.matches if role == WHERE}
        self._row_filter = None
        if state.predicate:
            where_keys = {
                name: keys[index] for name, index in self._where_indexes.items() if index in keys
            }
            self._row_filter = RowFilter(
                state.predicate, file.label, state, "line", where_keys, is_untyped=True
            )
            for column, parser in self._row_filter.parsers.items():
                parser.inspect_layout(layout, self._where_indexes[column.name], default_decimal)
        self.summed_indexes = layout.get_indexes("x", "y")[:_MAX_SUMMED_COLUMNS]
        self.splitter = Splitter(file, layout, self.parsers, state.options)
        self.header_footer_filter = _HeaderFooterFilter(self)
        self._cells = self.splitter.split_blocks(chain([first_block], remaining_blocks))
        # Blocks that `_iter_lookahead_blocks` has read from a pipe.
        self._buffered: deque[Cells] = deque()

    def iter_tables(self) -> Iterator[SourceTable]:
        self.record_header_lines(self.file)
        rows = self.header_footer_filter.filter_blocks(self._record_comments(self.iter_rows()))
        if self.summed_indexes and not self.state.options.as_is:
            rows = skip_totals(rows, self)
        for block in rows:
            lines = block.cells.line_numbers
            yield self.build_table(block, lambda row: f"{self.file.label}, line {lines[row]}")  # noqa: B023

    def iter_rows(self) -> Iterator[ParsedBlock]:
        while cells := self._buffered.popleft() if self._buffered else next(self._cells, None):
            self._add_partitions(cells)
            for index, parser in self.parsers.items():
                if parser.awaits_passing_row:
                    parser.detect_compact_dates(self._iter_passing_cells(cells, index))
            yield self.parse_cells(cells, self._iter_lookahead_cells)

    def _iter_passing_cells(self, first_cells: Cells, index: int) -> Iterator[pl.Series]:
        """Yield column `index`, filtered by the predicate, from `first_cells` and later blocks."""
        assert self._row_filter
        for cells in chain([first_cells], self._iter_lookahead_blocks()):
            mask = self._compute_mask(self._row_filter, cells, validate=False)
            yield cells.columns[index].filter(mask)

    def record_header_lines(self, file: File) -> None:
        for kind, index in self.layout.skipped:
            self.state.skipped.add_lines(file.label, kind, [file.first_line + index])

    def _record_comments(self, blocks: Iterable[ParsedBlock]) -> Iterator[ParsedBlock]:
        for rows in blocks:
            self.state.skipped.add_lines(self.file.label, "comment", rows.cells.comment_lines)
            yield rows

    def parse_cells(
        self, cells: Cells, iter_lookahead: Callable[[int], Iterable[pl.Series]] = lambda _: ()
    ) -> ParsedBlock:
        rows = ParsedBlock(cells, {}, {})
        for index, parser in self.parsers.items():
            if parser.has_compact_dates:  # A prefetched block may have been parsed as numbers.
                cells.columns[index] = cells.columns[index].cast(pl.String)
            later_cells = partial(iter_lookahead, index)
            rows.values[index], invalid = parser.parse_cells(
                cells.columns[index], cells.line_numbers, later_cells
            )
            if invalid:
                rows.invalid[index] = invalid
        return rows

    def skip_rows(self, rows: ParsedBlock, kind: str, lines: list[int]) -> ParsedBlock:
        """Record and drop the rows on `lines`, and reparse the rest, whose dtypes may change."""
        if not lines or not (is_skipped := np.isin(rows.cells.lines, lines)).any():
            return rows
        self.state.skipped.add_lines(self.file.label, kind, rows.cells.lines[is_skipped].tolist())
        return self.parse_cells(rows.cells.select_rows(~is_skipped))

    def build_table(self, rows: ParsedBlock, locate_row: Callable[[int], str]) -> SourceTable:
        values, keys = {}, {}
        if self._row_filter:
            rows, locate_row = self._filter_rows(self._row_filter, rows, locate_row)
        for role, name, index in self.layout.matches:
            if role == "by":
                is_unpadded = rows.cells.is_unpadded_ascii and index < len(self.layout.names)
                keys[name] = parse_keys(rows.cells.columns[index], self.state.options, is_unpadded)
                if key := self.partition_keys.get(index):
                    keys[name] = convert_partition_dates(
                        keys[name], self.state.partition_dtypes[key]
                    )
            elif role != WHERE:
                values[name] = rows.values[index]
                self.state.add_values(name, values[name], locate_row)
                is_dates = self.parsers[index].has_compact_dates
                if values[name].count() and (is_dates or values[name].dtype.is_numeric()):
                    self.state.formats.add_number_kind(name, self.file.label, is_dates)
        return build_table(values, keys, (name for name in keys if keys[name].dtype == pl.String))

    def _compute_mask(
        self, row_filter: RowFilter, cells: Cells, validate: bool = True
    ) -> pl.Series:
        indexes = self._where_indexes
        columns = {name: cells.columns[index] for name, index in indexes.items()}
        return row_filter.compute_mask(
            columns,
            cells.line_numbers,
            lambda name: self._iter_lookahead_cells(indexes[name]),
            validate,
        )

    def _filter_rows(
        self, row_filter: RowFilter, rows: ParsedBlock, locate_row: Callable[[int], str]
    ) -> tuple[ParsedBlock, Callable[[int], str]]:
        """Return the rows that pass the predicate, and the function that locates them."""
        mask = self._compute_mask(row_filter, rows.cells)

        def locate_passing_row(row: int) -> str:
            return locate_row(mask.arg_true()[row])

        # Check numeric predicate columns for missing-value codes: -999 would pass "load < 5".
        for (name, kind), column in row_filter.values.items():
            if kind == "number" and self._where_indexes[name] not in self.parsers:
                self.state.add_values(name, column.filter(mask), locate_passing_row)
        values = {index: column.filter(mask) for index, column in rows.values.items()}
        return ParsedBlock(rows.cells.select_rows(mask.to_numpy()), values, {}), locate_passing_row

    def ignore_excluded_rows(self, rows: ParsedBlock) -> ParsedBlock:
        """Remove from `rows.invalid` the rows that fail the predicate, except repeated headers."""
        if not self._row_filter:
            return rows
        try:
            mask = self._compute_mask(self._row_filter, rows.cells).to_numpy()
        # The caller raises for `rows.invalid` instead, with advice on `skip_lines`.
        except ValueError:
            return rows
        names, invalid = set(map(normalize_name, self.layout.names)), {}
        for index, invalid_rows in rows.invalid.items():
            cells = zip(invalid_rows, rows.cells.columns[index].gather(invalid_rows), strict=True)
            if passing_rows := [
                row for row, cell in cells if mask[row] or normalize_name(cell) in names
            ]:
                invalid[index] = passing_rows
        return ParsedBlock(rows.cells, rows.values, invalid)

    def _add_partitions(self, cells: Cells) -> Cells:
        for index, key in self.partition_keys.items():
            value, count = self.file.partitions[key], len(cells.line_numbers)
            cells.columns[index] = pl.repeat(value, count, dtype=pl.String, eager=True)
        return cells

    def _iter_lookahead_cells(self, index: int) -> Iterator[pl.Series]:
        yield from (cells.columns[index] for cells in self._iter_lookahead_blocks())

    def _iter_lookahead_blocks(self) -> Iterator[Cells]:
        """Yield all blocks of a file on disk, or the next blocks of a pipe."""
        if self.file.is_pipe:
            self._buffered += islice(self._cells, PIPE_LOOKAHEAD_BLOCKS - len(self._buffered))
        later_blocks = (
            self._buffered
            if self.file.is_pipe
            else self.splitter.split_blocks(self.file.iter_blocks())
        )
        yield from map(self._add_partitions, later_blocks)


class _FileBatch(NamedTuple):
    files: list[File]
    row_counts: list[int]  # 0 for a file that needs its own FileReader.
    cells: Cells | None


class _BatchReader:
    """Parses many small files in one Polars call, if their header lines equal those of `reader`.

    A file that may have non-data rows is yielded as a File, to be read by its own FileReader.
    """

    def __init__(self, reader: FileReader, state: ScanState) -> None:
        self._reader, self._state = reader, state
        layout, options = reader.layout, state.options
        # With a separator other than ",", files may have decimal commas, so cells are read as text.
        self._as_text = layout.dialect.sep != "," and not options.decimal
        self._head = b""
        if (
            normalize_row(layout.names) in layout.head
            and not (layout.dialect.is_aligned or options.skip_lines)
            and not (
                state.predicate and any(column.is_parsed for column in state.predicate.columns)
            )
            and all(parser.is_resolved for parser in reader.parsers.values())
        ):
            text = reader.file.read_small_file(SMALL_FILE_BYTES)
            self._head = b"".join(text.splitlines(keepends=True)[: layout.start])

    def read_batches(self, queue: deque[File]) -> Iterator[SourceTable | File]:
        """Pop the leading files that start with `_head`. Yield tables, or Files to read alone."""
        items = self._pop_matching_files(queue)
        batches = batch_adjacent(items, lambda item: len(item[1]), inputs.BLOCK_BYTES)
        for batch in read_ahead(self._split_batch, batches):
            yield from self._parse_batch(batch, batch.cells) if batch.cells else batch.files
            self._state.batched_files += batch.files

    def _pop_matching_files(self, queue: deque[File]) -> Iterator[tuple[File, bytes]]:
        while self._head and queue:
            text = queue[0].read_small_file(SMALL_FILE_BYTES)
            has_same_keys = list(queue[0].partitions) == list(self._reader.file.partitions)
            if not (text.startswith(self._head) and has_same_keys):
                return
            text = text[len(self._head) :]
            has_trailing_blank_line = text.endswith((b"\n\n", b"\n\r\n"))
            yield queue.popleft(), text.rstrip(b"\r\n") + b"\n" if has_trailing_blank_line else text

    def _split_batch(self, items: list[tuple[File, bytes]]) -> _FileBatch:
        """Split the files with no sign of non-data rows into cells. It is thread-safe."""
        files, texts, row_counts = [file for file, _ in items], [], []
        for _, text in items:
            counts = count_bytes(text)
            is_clean = not (counts.hashes or counts.quotes % 2 or has_total_word(text))
            is_clean = is_clean and not self._reader.header_footer_filter.may_have_header_or_footer(
                text
            )
            row_counts.append(counts.lines if is_clean else 0)
            texts.append(text if is_clean else b"")
        items.clear()
        block = self._reader.splitter.make_block(b"".join(texts), 1)
        cells = self._reader.splitter.split_with_polars(block, self._as_text)
        is_regular = cells and len(cells.line_numbers) == sum(row_counts) and not cells.ragged_lines
        return _FileBatch(files, row_counts, cells if is_regular else None)

    def _parse_batch(self, batch: _FileBatch, cells: Cells) -> Iterator[SourceTable | File]:
        reader, (files, row_counts, _) = self._reader, batch
        bounds = np.cumsum([0, *row_counts])
        for index, key in reader.partition_keys.items():
            column = pl.Series([file.partitions[key] for file in files], dtype=pl.String)
            cells.columns[index] = column.gather(np.repeat(np.arange(len(files)), row_counts))
        try:
            with translate_errors(reader.file.label):
                rows = reader.parse_cells(cells)
                is_clean = self._find_batchable_files(rows, bounds)
        except ValueError:  # Reading each file alone raises the error with its file and line.
            yield from files
            return
        for is_batched, group in groupby(range(len(files)), is_clean.__getitem__):
            file_indexes = list(group)
            if not is_batched:
                yield from (files[file_index] for file_index in file_indexes)
                continue
            for file_index in file_indexes:
                reader.record_header_lines(files[file_index])
            row_slice = slice(bounds[file_indexes[0]], bounds[file_indexes[-1] + 1])

            def locate_row(row: int, start: int = row_slice.start) -> str:
                file_index = np.searchsorted(bounds, start + row, side="right") - 1
                line = reader.layout.start + 1 + start + row - bounds[file_index]
                return f"{files[file_index].label}, line {line}"

            values = {index: column[row_slice] for index, column in rows.values.items()}
            yield reader.build_table(
                ParsedBlock(cells.select_rows(row_slice), values, {}), locate_row
            )

    def _find_batchable_files(self, rows: ParsedBlock, bounds: Array) -> Array:
        """Return a mask of the files whose rows are all data, and parse as they would alone."""
        reader, has_rows = self._reader, np.diff(bounds) > 0
        starts, stops = bounds[:-1][has_rows], bounds[1:][has_rows]
        floats = {index: to_floats(column) for index, column in rows.values.items()}
        # A float in one file makes the batched column float64, which can round other files'
        # integers above MAX_EXACT_INTEGER.
        is_inexact = (
            rows.values[index].dtype.is_float() and (np.abs(column) >= MAX_EXACT_INTEGER).any()
            for index, column in floats.items()
        )
        indexes = reader.summed_indexes
        if (
            rows.invalid
            or any(is_inexact)
            or not indexes
            or reader.header_footer_filter.find_unsplit_lines(rows)
        ):
            return np.zeros_like(has_rows)
        is_suspect = np.zeros(len(starts), bool)
        for index, parser in reader.parsers.items():
            if masks := parser.classify_cells(rows.cells.columns[index]):
                is_ambiguous, is_unambiguous = (
                    np.logical_or.reduceat(mask.fill_null(False).to_numpy(), starts)
                    for mask in masks
                )
                is_suspect |= is_ambiguous & ~is_unambiguous
        values = np.column_stack([floats[index] for index in indexes])
        is_suspect |= find_suspect_tables(values, starts, stops)
        has_rows[has_rows] = ~is_suspect
        return has_rows


class _HeaderFooterFilter:
    """Drops repeated headers, totals labelled in a value column, and footers.

    Any other row that fails to parse raises ValueError.
    """

    def __init__(self, reader: FileReader) -> None:
        self._reader, self._layout = reader, reader.layout
        self._options = reader.state.options
        self._indexes = reader.layout.get_indexes()
        self._head = {row for row in reader.layout.head if not all(map(is_number_or_date, row))}
        self._has_data = False
        # A repeated header with numeric names parses as data, so `_header_pattern` searches the raw
        # text for it.
        self._header_pattern = None
        names = normalize_row(self._layout.names)
        if names in self._head and not any(map(is_word, select_cells(names, self._indexes))):
            prefix = names[:1] if not is_number_or_date(names[0]) else names
            sep = rf'["\t ]*{re.escape(self._layout.dialect.sep[0])}["\t ]*'
            pattern = rf'\n(?:\ufeff)?[" ]*{"".join(re.escape(name) + sep for name in prefix)}'
            pattern = pattern.removesuffix(sep) if len(prefix) == len(names) else pattern
            self._header_pattern = re.compile(pattern.replace(r"\ufeff", "\ufeff").encode())

    def may_have_header_or_footer(self, text: bytes) -> bool:
        """Return whether `text` may have a repeated header or a footer that parses as data."""
        last_line = text[text.rfind(b"\n", 0, -1) + 1 :].decode(errors="replace")
        has_header = self._header_pattern and self._header_pattern.search(b"\n" + text)
        return bool(
            has_header or _PROSE_PATTERN.search(last_line.partition(self._layout.dialect.sep)[0])
        )

    def filter_blocks(self, blocks: Iterable[ParsedBlock]) -> Iterator[ParsedBlock]:
        """Yield valid rows. Trailing incomplete rows are buffered, as they may be a footer."""
        if self._options.as_is:
            yield from map(self._validate_rows, blocks)
            return
        pending_blocks: list[ParsedBlock] = []
        for rows in blocks:
            head_lines, total_lines = self._classify_lines(rows)
            *pending_blocks, rows = (
                self._reader.skip_rows(block, "head", head_lines)
                for block in (*pending_blocks, rows)
            )
            rows = self._reader.skip_rows(rows, "summary", total_lines)
            tail_length = self._count_incomplete_tail(rows)
            if tail_length < len(rows):
                yield from map(self._validate_rows, pending_blocks)
                pending_blocks = []
                if tail_length:
                    pending_blocks = [
                        self._reader.parse_cells(rows.cells.select_rows(slice(-tail_length, None)))
                    ]
                    rows = self._reader.parse_cells(rows.cells.select_rows(slice(-tail_length)))
                yield self._validate_rows(rows)
            elif tail_length or not pending_blocks:
                pending_blocks.append(rows)
                while sum(map(len, pending_blocks[1:])) >= _MAX_FOOTER_ROWS:
                    yield self._validate_rows(pending_blocks.pop(0))
        footer_lines = self._find_footer(pending_blocks)
        for rows in pending_blocks:
            yield self._validate_rows(self._reader.skip_rows(rows, "footer", footer_lines))

    def _count_incomplete_tail(self, rows: ParsedBlock) -> int:
        """Count the trailing rows that are ragged or have a null value, up to _MAX_FOOTER_ROWS."""
        lines = rows.cells.line_numbers[-_MAX_FOOTER_ROWS:]
        columns = (rows.values[index] for index in self._indexes)
        masks = [
            column[-len(lines) :].is_null().to_numpy() for column in columns if column.has_nulls()
        ]
        if rows.cells.ragged_lines:
            masks.append(np.isin(lines, rows.cells.ragged_lines))
        if not masks:
            return 0
        return int(np.logical_and.accumulate(np.any(masks, axis=0)[::-1]).sum())

    def _classify_lines(self, rows: ParsedBlock) -> tuple[list[int], list[int]]:
        """Return (lines that repeat the header or units, lines with a total word in x or y)."""
        cells, head_lines, total_lines = rows.cells, list[int](), list[int]()
        invalid_lines, header_lines = rows.get_invalid_lines(), []
        if self._header_pattern:
            text, offset, line = b"\n" + cells.text, 0, cells.first_line
            for match in self._header_pattern.finditer(text):
                line += text.count(b"\n", offset, offset := match.start())
                header_lines.append(line)
        for line in header_lines:
            fields = cells.get_fields(line)
            if fields in self._head:
                head_lines += self._find_repeated_head(cells, line)
            elif fields and line > cells.first_line and self._is_other_header(cells, line, fields):
                raise self._make_second_table_error([line])
        for count, line in enumerate(invalid_lines):
            if count > len(head_lines) + len(total_lines) + 2 * _MAX_FOOTER_ROWS:
                break  # A footer cannot have this many lines, so `_validate_rows` will raise.
            fields = cells.get_fields(line)
            words = list(filter(is_word, select_cells(fields, self._indexes)))
            if fields in self._head:
                head_lines += self._find_repeated_head(cells, line)
            # In aligned text, "Grand Total" is two fields, so the row is too wide.
            elif len(fields) > len(self._layout.names):
                total_lines += (
                    [line] if TOTAL_LABEL_PATTERN.match(" ".join(filter(is_word, fields))) else []
                )
            elif len(words) == 1 and TOTAL_WORD_PATTERN.search(words[0]):
                total_lines += [] if re.search(UNSPLIT_NUMBERS_PATTERN, words[0]) else [line]
        return head_lines, total_lines

    def _is_other_header(self, cells: Cells, line: int, fields: tuple[str, ...]) -> bool:
        """Return whether `line` follows a blank line and starts with the header's first name."""
        name = self._layout.names[0].strip()
        return is_word(name) and fields[0] == name and not cells.get_fields(line - 1)

    def _find_repeated_head(self, cells: Cells, line: int) -> list[int]:
        """Return `line` and the repeated header lines above it. Raise if a title precedes them."""
        head_lines, title_lines, comment_lines = [line], list[int](), list[int]()
        for line_above in range(line - 1, max(line - _MAX_TITLE_LINES, self._layout.start), -1):
            text = cells.get_line(line_above)
            fields = normalize_row(self._layout.dialect.split_line(text))
            non_empty = list(filter(None, fields))
            if not non_empty:
                if title_lines or comment_lines:
                    title_lines = title_lines or comment_lines
                    break
            elif fields in self._head:
                head_lines.append(line_above)
            elif text.lstrip().startswith("#"):
                comment_lines.append(line_above)
            elif len(non_empty) == 1 and self._layout.is_note(fields):
                title_lines.append(line_above)
            else:
                break
        if title_lines:
            raise self._make_second_table_error(sorted(title_lines))
        return head_lines

    def _make_second_table_error(self, lines: list[int]) -> ValueError:
        return ValueError(
            f"{self._reader.file.label}, line {lines[0]}: another table starts here; give "
            f"{self._options.format_skip_advice(lines[0], to_end=True)} to fit the first, "
            f"or {self._options.format_skip_advice(*lines)} to fit both as one"
        )

    def _find_footer(self, tail_blocks: list[ParsedBlock]) -> list[int]:
        """Return the line numbers of the free text after the last row that has a value."""
        footer_lines: list[int] = []
        for rows in reversed(tail_blocks):
            invalid_lines = rows.get_invalid_lines()
            for line in reversed(rows.cells.lines.tolist()):
                fields = self._layout.dialect.split_line(rows.cells.get_line(line)) or [""]
                is_short = len(fields) < count_fields(self._layout.names)
                is_empty = all(map(is_missing, select_cells(fields, self._indexes)))
                is_prose = _PROSE_PATTERN.search(fields[0]) and (
                    is_short or is_empty or 0 in self._indexes
                )
                if is_prose and not any(map(self._layout.has_unsplit_numbers, fields)):
                    footer_lines.append(line)
                elif not self._layout.is_note(fields):
                    if is_short or not is_empty or line in invalid_lines:
                        return footer_lines
                elif line in invalid_lines or (len(fields) == 1 and is_word(fields[0])):
                    footer_lines.append(line)
        return footer_lines if self._has_data else []

    def _validate_rows(self, rows: ParsedBlock) -> ParsedBlock:
        """Return `rows`, or raise for the first that has an invalid cell or the wrong width."""
        rows = self._reader.ignore_excluded_rows(rows) if rows.invalid else rows
        cells = rows.cells
        is_empty = (len(column) == column.null_count() for column in rows.values.values())
        had_data, self._has_data = self._has_data, self._has_data or not all(is_empty)
        invalid_lines = rows.get_invalid_lines()
        for line in self.find_unsplit_lines(rows)[:1]:
            if not invalid_lines or line <= invalid_lines[0]:
                text = format_cell(cells.get_line(line))
                raise ValueError(
                    f"{self._reader.file.label}, line {line}: {text} "
                    f"does not have the table's separator, {self._layout.dialect.sep[0]!r}; "
                    "all rows of a file must have the same separator"
                )
        if not invalid_lines:
            return rows
        line = invalid_lines[0]
        advice = self._format_skip_advice(cells, invalid_lines)
        if line in cells.ragged_lines:
            raise self._make_width_error(cells, line, self._layout.width_advice or advice)
        index = min(rows.invalid, key=lambda index: rows.invalid[index][0])
        invalid_cells = cells.columns[index].gather(rows.invalid[index])
        # A single word after a blank line, or a first row without values, is probably not data.
        is_title = (invalid_cells == invalid_cells[0]).sum() == 1 and line > cells.lines[0]
        is_title = is_title and not cells.get_line(line - 1).strip()
        is_title |= (
            bool(advice)
            and not had_data
            and invalid_lines == [cells.lines[0]]
            and not any(map(is_number_or_date, cells.get_fields(line)))
        )
        other_cells = [
            cells.columns[other].gather(indexes) for other, indexes in rows.invalid.items()
        ]
        raise self._reader.parsers[index].make_error(
            pl.concat([invalid_cells, *other_cells]), line, advice, is_title
        )

    def find_unsplit_lines(self, rows: ParsedBlock) -> list[int]:
        """Return the lines with several numbers but no separator, which may parse as missing."""
        first_column = rows.cells.columns.get(0)
        if first_column is None or first_column.dtype != pl.String:
            return []
        # In a ";" file, the unsplit line "4,2" parses as 4.2, so column 0 need not be null unless
        # the sample has decimal commas.
        has_comma = any("," in row[0] for row in self._layout.sample if len(row) > 1)
        may_parse = len(self._indexes) > 1 and not has_comma
        columns = [rows.values[index] for index in self._indexes if index or not may_parse]
        if not all(column.has_nulls() for column in columns):
            return []
        is_suspect: Array = (
            first_column.str.contains(r"\d.*[;|\t, ]|[;|\t, ].*\d").fill_null(False).to_numpy()
        )
        for column in columns:
            is_suspect &= column.is_null().to_numpy()
        lines = rows.cells.lines[is_suspect].tolist()
        return [
            line
            for line in lines
            if self._layout.dialect.sep[0] not in (text := rows.cells.get_line(line))
            and (re.search(UNSPLIT_NUMBERS_PATTERN, text) or self._layout.is_unsplit_row(text))
        ]

    def _format_skip_advice(self, cells: Cells, invalid_lines: list[int]) -> str:
        """Advise `skip_lines` for the first invalid lines, unless they may hold values."""

        def has_only_words(line: int) -> bool:
            fields = cells.get_fields(line) or ("",)
            used_cells = select_cells(fields, self._indexes)
            # `is_flagged` is true for data such as "12E", and false for a unit such as "1000 t".
            is_flagged = all(
                re.match(ANNOTATED_NUMBER_PATTERN, column) and not re.match(r"10{2,}\b", column)
                for column in used_cells
            )
            is_format = line == cells.lines[0] and not (
                is_flagged or any(map(is_number_or_date, fields))
            )
            has_word = any(is_word(cell) and not re.search(r"\d", cell) for cell in used_cells)
            is_ragged = line in cells.ragged_lines
            return self._layout.is_note(fields) or (not is_ragged and (has_word or is_format))

        line = invalid_lines[0]
        adjacent_lines = [
            other for index, other in enumerate(invalid_lines[:50]) if other == line + index
        ]
        lines = list(takewhile(has_only_words, adjacent_lines))
        if not lines or len(lines) == 50 or (len(lines) > 1 and not self._has_data):
            return ""
        subject = "these lines are" if lines[1:] else "the line is"
        return f"if {subject} not data, give {self._options.format_skip_advice(*lines)}"

    def _make_width_error(self, cells: Cells, line: int, advice: str) -> ValueError:
        dialect, width = self._layout.dialect, count_fields(self._layout.names)
        fields = cells.get_fields(line)
        if dialect.is_aligned:
            reason = (
                f"has {len(fields)} fields, but every row of this aligned table must have {width}"
            )
        else:
            surplus = format_cell(next(filter(None, fields[width:]), ""))
            reason = (
                f"has more fields than the table's {width} (one is {surplus}), as when a cell "
                f"contains {dialect.sep!r} without quotes"
            )
        message = f"{self._reader.file.label}, line {line}: the row {reason}"
        return ValueError(f"{message}; {advice}" if advice else message)
