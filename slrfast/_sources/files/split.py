"""Splitting blocks of text into columns of cells, without blank lines and comments."""

import codecs
import csv
import io
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import polars as pl

from slrfast import _kernel as kernel
from slrfast._sources.files.header import (
    MISSING_PATTERN,
    SPREADSHEET_ERROR_PATTERN,
    Dialect,
    TableLayout,
    count_fields,
    has_total_word,
    is_number_or_date,
    is_word,
    normalize_row,
)
from slrfast._sources.files.inputs import (
    MAX_LINE_BYTES,
    ByteCounts,
    File,
    count_bytes,
    replace_lone_returns,
)
from slrfast._sources.files.options import NO_QUOTES, Options, format_option
from slrfast._sources.files.scan_state import UNPARSED_ROLES
from slrfast._sources.files.streams import get_columns, read_ahead
from slrfast._sources.files.values import ColumnParser
from slrfast._util.types import Array

type Dtypes = Mapping[int, type[pl.DataType]]

_MAX_BLOCK_CELLS = 4_000_000  # A cell takes up to 16 bytes.
_MAX_CELLS_PER_BYTE = 8
_MAX_PREFETCH_WIDTH = 1000  # Polars allocates tens of kilobytes per text column and block.
_MAX_UNCLOSED_ROW_BYTES = 64 << 10
_CONTEXT_BYTES = 4 << 10
_LEADING_LABEL_COLUMNS = 4
_MAX_ROW_LINES = 20

# Optional frame columns, in addition to the fields "0", "1", ...
_OFFSET = "offset"  # The index of a row's first line within its block.
_SURPLUS = "surplus"  # The first field beyond the header's width.
_FIELD_COUNT = "field_count"


@dataclass
class Cells:
    """The rows of one block, whose `text` starts on `first_line` and follows `context`.

    `columns` has the columns in use and those that may hold labels, by index. `ragged_lines` have
    another field count than the header. If `is_unpadded_ascii`, keys need no normalization.
    """

    columns: dict[int, pl.Series]
    line_numbers: Array | range
    text: bytes
    first_line: int
    dialect: Dialect
    may_have_labels: bool
    is_unpadded_ascii: bool = False
    ragged_lines: Sequence[int] = ()
    comment_lines: Sequence[int] = ()
    context: bytes = b""

    @cached_property
    def lines(self) -> Array:
        """`line_numbers` as an array. It is lazy, because most blocks need only the range."""
        numbers = self.line_numbers
        return np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers

    def select_rows(self, rows: Array | slice) -> Cells:
        """Return the rows of a boolean mask or a slice."""
        columns = {
            index: column[rows] if isinstance(rows, slice) else column.filter(rows)
            for index, column in self.columns.items()
        }
        lines = self.lines[rows]
        ragged_lines = self.ragged_lines and np.intersect1d(self.ragged_lines, lines).tolist()
        return replace(self, columns=columns, line_numbers=lines, ragged_lines=ragged_lines)

    def get_line(self, line: int) -> str:
        """Return the text of a line, or "" if it is outside the block and its context."""
        index = line - self.first_line + self.context.count(b"\n")
        lines = self._text_lines
        return lines[index].decode(errors="replace").rstrip("\r") if 0 <= index < len(lines) else ""

    def get_fields(self, line: int) -> tuple[str, ...]:
        """Return the normalized fields of the row that starts on `line`."""
        lines = (self.get_line(line + offset) + "\n" for offset in range(_MAX_ROW_LINES))
        return normalize_row(next(self.dialect.iter_rows(lines))[0])

    @cached_property
    def _text_lines(self) -> list[bytes]:
        return (self.context + self.text).split(b"\n")


@dataclass
class ParsedBlock:
    """A block's cells, with the `values` of the columns in use, by column index.

    A value is null if its cell is missing or invalid, and `invalid` lists the invalid rows.
    """

    cells: Cells
    values: dict[int, pl.Series]
    invalid: dict[int, list[int]]

    def __len__(self) -> int:
        return len(self.cells.line_numbers)

    def get_invalid_lines(self) -> list[int]:
        """Return the lines with an invalid cell or the wrong width, in order."""
        lines = (self.cells.lines[rows].tolist() for rows in self.invalid.values())
        return sorted(set(self.cells.ragged_lines).union(*lines))


class Block(NamedTuple):
    """Whole lines of text, before they are split."""

    text: bytes
    first_line: int
    counts: ByteCounts
    may_have_labels: bool


class Splitter:
    """Splits one file's blocks. Polars parses clean numeric columns in the same pass."""

    def __init__(
        self, file: File, layout: TableLayout, parsers: Mapping[int, ColumnParser], options: Options
    ) -> None:
        self._file, self._layout, self._options = file, layout, options
        self._dialect = layout.dialect
        self._width = width = len(layout.names)
        self._values, keys = layout.get_indexes(), layout.get_indexes(*UNPARSED_ROLES)
        self._parsers = {index: parsers[index] for index in self._values if index not in keys}
        self._used = {*self._values, *keys}
        first_row = next(iter(layout.sample), [])
        self._label_columns = {
            *keys,
            *range(min(width, _LEADING_LABEL_COLUMNS)),
            *(
                index
                for index in range(width)
                if not is_number_or_date("".join(first_row[index:][:1]))
            ),
        }
        # Rows may have trailing separators that the header lacks.
        self._max_width = max([width, *map(len, layout.sample)])
        # Mostly empty columns after the header's last name. A row with a number in any of these
        # columns is ragged.
        self._unnamed_columns = [
            str(index)
            for index in range(count_fields(layout.names), width)
            if 2 * sum(count_fields(row) > index for row in layout.sample) <= len(layout.sample)
        ]
        self._may_project = (
            bool(self._values) and self._max_width == width and not self._unnamed_columns
        )

    def split_blocks(self, blocks: Iterable[bytes]) -> Iterator[Cells]:
        """Yield the rows from the layout's start on."""

        def split_block(block: Block) -> tuple[Block, Cells | None]:
            return block, self.split_with_polars(block)

        prepared_blocks = self._prepare_blocks(iter(blocks))
        prefetch = map if self._max_width > _MAX_PREFETCH_WIDTH else read_ahead
        # The first block is parsed alone, because it determines the dtypes for the next ones.
        results = chain(
            map(split_block, islice(prepared_blocks, 1)), prefetch(split_block, prepared_blocks)
        )
        unclosed_row = context = b""
        line = 0
        for block, cells in results:
            if cells is None or unclosed_row:
                line = block.first_line - unclosed_row.count(b"\n")
                cells, unclosed_row = self._split_with_csv(unclosed_row + block.text, line)
                line += cells.text.count(b"\n")
            cells.context, context = context, (context + cells.text[-_CONTEXT_BYTES:])
            context = context[-_CONTEXT_BYTES:]
            yield cells
            if len(unclosed_row) > MAX_LINE_BYTES:
                break
        if unclosed_row:
            raise self._make_quote_error(line)

    def _prepare_blocks(self, blocks: Iterator[bytes]) -> Iterator[Block]:
        """Yield the blocks after the header, with line ends and boundaries that Polars accepts."""
        start, remainder = self._layout.start, b""
        line = self._file.first_line + start
        for text in chain([b"".join(next(blocks).split(b"\n", start)[start:])], blocks):
            stack, remainder = [remainder + text], b""
            while stack:
                counts = count_bytes(text := stack.pop(), self._dialect.sep)
                cell_count = min(counts.lines * self._max_width, _MAX_CELLS_PER_BYTE * len(text))
                if counts.lone_returns:
                    stack.append(replace_lone_returns(text))
                elif cell_count > _MAX_BLOCK_CELLS and counts.lines > 1:
                    # Halve the block to bound memory: Polars stores `_max_width` cells even for a
                    # blank line.
                    middle = text.rfind(b"\n", 0, len(text) // 2) + 1 or text.index(b"\n") + 1
                    stack += text[middle:], text[:middle]
                elif counts.quotes % 2 and not stack and (stop := _find_unclosed_row(text)):
                    stack, remainder = [text[:stop]], text[stop:]
                else:
                    yield self.make_block(text, line, counts)
                    line += counts.lines
        if remainder:
            yield self.make_block(remainder, line)

    def make_block(self, text: bytes, first_line: int, counts: ByteCounts | None = None) -> Block:
        counts = counts or count_bytes(text, self._dialect.sep)
        may_have_labels = counts.letter_pairs > 0 and not self._options.as_is
        return Block(text, first_line, counts, may_have_labels and has_total_word(text))

    def split_with_polars(self, block: Block, as_text: bool = False) -> Cells | None:
        """Split a block on any thread, or return None if it needs the `csv` module."""
        text, counts = block.text, block.counts
        has_quotes = self._dialect.has_quotes and counts.quotes > 0
        is_sparse = counts.lines * self._max_width > 2 * len(text)
        if not text or (is_sparse and self._max_width > _MAX_CELLS_PER_BYTE):
            return None  # Polars would allocate `_max_width` cells for each blank line.
        if counts.non_ascii and not _is_utf8(text):
            return None
        if self._dialect.is_aligned:
            return self._build_cells(self._split_aligned_text(text), block)
        if has_quotes and counts.quotes % 2:
            return None
        native_dtypes = {
            index: dtype
            for index, parser in self._parsers.items()
            if (dtype := parser.native_dtype)
        }
        for dtypes in [native_dtypes, {}] if native_dtypes and not as_text else [{}]:
            with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
                cells = None if has_quotes else self._read_projection(block, dtypes)
                if cells is None:
                    frame = read_csv(text, self._dialect.sep, self._max_width, dtypes, has_quotes)
                    validated_frame = (
                        self._validate_quoted_rows(frame, block) if has_quotes else frame
                    )
                    if validated_frame is None:
                        return None
                    cells = self._build_cells(validated_frame, block)
                cells.is_unpadded_ascii = not (counts.padding or counts.non_ascii or has_quotes)
                return cells
        return None

    def _read_projection(self, block: Block, dtypes: Dtypes) -> Cells | None:
        """Read only the required columns, if every line is a row of the header's width.

        Polars ignores surplus fields in a projection. No row has surplus fields if the block has
        `_width - 1` separators per line and no row is short, as when the last column has no nulls.
        """
        text, first_line, counts, may_have_labels = block
        sep, last_index = self._dialect.sep, self._width - 1
        if not self._may_project or counts.hashes or counts.separators != counts.lines * last_index:
            return None
        indexes = sorted(self._used | self._label_columns if may_have_labels else self._used)
        frame = read_csv(text, sep, self._width, dtypes, False, sorted({*indexes, last_index}))
        columns = dict(zip(indexes, frame.get_columns(), strict=False))
        is_full = not frame.to_series(-1).has_nulls() or kernel.has_uniform_separator_count(
            text, ord(sep), last_index
        )
        if not is_full or _may_have_blank_row([columns[index] for index in self._values]):
            # Later blocks would probably fail this check too, and be parsed twice.
            self._may_project = False
            return None
        lines = range(first_line, first_line + frame.height)
        return Cells(columns, lines, text, first_line, self._dialect, may_have_labels)

    def _validate_quoted_rows(self, frame: pl.DataFrame, block: Block) -> pl.DataFrame | None:
        """Return `frame`, or None if Polars may have misparsed the quotes in `block`.

        If a quoted cell spans lines, the result also has the _OFFSET column.
        """
        cells, has_text = pl.col(pl.String).str, pl.String in frame.dtypes
        # Polars does not recognize a quote after padding, as in `1, "a"`.
        is_padded = pl.any_horizontal(cells.contains(r'^ +"')).any()
        if has_text and b" " in block.text and frame.select(is_padded).item():
            return None
        if frame.height == block.counts.lines:
            return frame
        # Polars would treat a quote in a "#" comment as the start of a quoted cell.
        if not has_text or re.search(rb"(?m)^ *#", block.text):
            return None
        line_ends = pl.sum_horizontal(cells.count_matches("\n", literal=True))
        spans = frame.select(line_ends.cast(pl.Int64) + 1).to_series()
        # A multiline row with `_width - 1` quoted separators may be data rows after a stray quote.
        separators = pl.sum_horizontal(cells.count_matches(self._dialect.sep, literal=True))
        may_hide_row = frame.filter(spans > 1).select((separators >= self._width - 1).any()).item()
        if spans.sum() != block.counts.lines or may_hide_row:
            return None
        return frame.with_columns((spans.cum_sum() - spans).alias(_OFFSET))

    def _split_aligned_text(self, text: bytes) -> pl.DataFrame:
        fields, quote = pl.first().list, '"' if self._dialect.has_quotes else ""
        cells = [
            fields.get(index, null_on_oob=True).str.strip_chars(quote).alias(name)
            for index, name in enumerate([*map(str, range(self._width)), _SURPLUS])
        ]
        rows = _split_lines(text).to_frame().lazy()
        rows = rows.select(pl.first().str.extract_all(self._dialect.aligned_field_pattern))
        return rows.select(*cells, fields.len().alias(_FIELD_COUNT)).collect(engine="streaming")

    def _split_with_csv(self, text: bytes, first_line: int) -> tuple[Cells, bytes]:
        """Split ragged rows and stray quotes. Also return a last row whose quote is still open."""
        lines = io.StringIO(self._file.decode_block(text, first_line), newline="\n").readlines()
        rows, offset, width = [], 0, self._width

        def feed_lines() -> Iterator[str]:
            for index, line in enumerate(lines):
                is_comment = index == offset and line.startswith(("# ", "##"))
                yield line.replace('"', "") if is_comment and line.count('"') % 2 else line
            # A sentinel line: an unclosed quote consumes it, which makes `stop > len(lines)`.
            yield "\n"

        for fields, stop in self._dialect.iter_rows(feed_lines()):
            if stop > len(lines):
                break
            if stop > offset + 1:
                self._validate_multiline_row(lines[offset:stop], first_line + offset)
            if count_fields(fields):
                surplus = next((field for field in fields[width:] if field.strip()), None)
                rows.append((*(fields + [""] * width)[:width], surplus, len(fields), offset))
            offset = stop
        schema = dict.fromkeys([*map(str, range(width)), _SURPLUS], pl.String)
        frame = pl.DataFrame(
            rows, schema={**schema, _FIELD_COUNT: pl.Int64, _OFFSET: pl.Int64}, orient="row"
        )
        unclosed_row = "".join(lines[offset:]).encode()
        block = self.make_block(text.removesuffix(unclosed_row), first_line)
        return self._build_cells(frame, block), unclosed_row

    def _validate_multiline_row(self, lines: list[str], line: int) -> None:
        """Raise if a stray quote may enclose the data rows below it."""
        try:
            next(self._dialect.iter_rows(lines, strict=True))
        except csv.Error:
            raise self._make_quote_error(line) from None
        rows = (row for row, _ in self._dialect._replace(has_quotes=False).iter_rows(lines))
        rows = (row for row in rows if self._width <= len(row) <= self._max_width)
        count = sum(
            any(is_number_or_date(row[index].strip('"')) for index in self._values) for row in rows
        )
        if count > 1 and self._options.quote == "auto":
            raise ValueError(
                f"{self._file.label}, line {line}: a quoted cell spans {count} lines that are full "
                f"rows themselves; give {NO_QUOTES} if they are rows, "
                f"or {format_option('quote', '"')} if they are one cell"
            )

    def _make_quote_error(self, line: int) -> ValueError:
        return ValueError(
            f'{self._file.label}, line {line}: a quote (") is never closed; '
            f"if quotes are ordinary characters in this file, give {NO_QUOTES}"
        )

    def _build_cells(self, frame: pl.DataFrame, block: Block) -> Cells:
        """Drop the blank rows and comments of a frame with all columns, and find ragged rows."""
        text, first_line, _, may_have_labels = block
        columns = get_columns(frame)
        offsets = columns[_OFFSET].to_numpy() if _OFFSET in columns else np.arange(frame.height)
        is_ragged = self._find_ragged_rows(frame)
        is_comment = is_blank = np.zeros(frame.height, bool)
        if not self._options.as_is and columns["0"].dtype == pl.String and b"#" in text:
            is_comment = self._find_comments(frame, _split_lines(text).gather(offsets), is_ragged)
        if _may_have_blank_row([columns[str(index)] for index in self._values]):
            cells = pl.exclude(_OFFSET, _FIELD_COUNT).cast(pl.String).str.strip_chars()
            is_blank = _evaluate_predicate(frame, pl.all_horizontal(cells.fill_null("") == ""))
        is_row, lines = ~(is_comment | is_blank), offsets + first_line
        result = Cells(
            {index: columns[str(index)] for index in sorted(self._used | self._label_columns)},
            lines,
            text,
            first_line,
            self._dialect,
            may_have_labels,
            ragged_lines=lines[is_ragged].tolist(),
            comment_lines=lines[is_comment].tolist(),
        )
        return result if is_row.all() else result.select_rows(is_row)

    def _find_ragged_rows(self, frame: pl.DataFrame) -> Array:
        layout, last_index = self._layout, self._width - 1
        if self._dialect.is_aligned:
            is_valid = pl.col(_FIELD_COUNT) == self._width
            if not layout.width_advice and not any(map(is_word, layout.get_column(last_index))):
                # If the last column is numeric, words in the surplus field are a note.
                cell, surplus = pl.col(str(last_index)).str, pl.col(_SURPLUS).str
                is_note = surplus.contains(r"^[^\d]*\p{L}[^\d]*$|^#") & ~surplus.contains(
                    MISSING_PATTERN
                )
                is_valid |= is_note & (cell.contains(r"^\W*\d") | cell.contains(MISSING_PATTERN))
            return ~_evaluate_predicate(frame, is_valid)
        extra_names = [
            name for name in frame.columns[self._width :] if name not in (_OFFSET, _FIELD_COUNT)
        ]
        predicates = [pl.col(name).str.contains(r"\S") for name in extra_names]
        predicates += [
            pl.col(name).str.contains(r"^\s*[-+]?\d[\d.]*\s*$") for name in self._unnamed_columns
        ]
        return (
            _evaluate_predicate(frame, pl.any_horizontal(predicates))
            if predicates
            else np.zeros(len(frame), bool)
        )

    def _find_comments(self, frame: pl.DataFrame, lines: pl.Series, is_ragged: Array) -> Array:
        """Find the rows that start with an unquoted "#" and are not data.

        A full row with a digit or a marker in a value column is data if its first cell is "####"
        (a narrow spreadsheet cell), or if `layout.has_hash_labels`.
        """
        first = pl.col("0").str.strip_chars_start()
        is_marked = first.str.starts_with("#") & ~first.str.contains(SPREADSHEET_ERROR_PATTERN)
        is_marked &= ~pl.lit(lines).str.contains(r'^\s*"')
        is_data = first.str.contains(r"^##+\s*$") | self._layout.has_hash_labels
        cells = pl.col(list(map(str, self._values))).cast(pl.String).str
        is_marker = cells.contains(MISSING_PATTERN) & cells.contains(r"\S")
        is_data &= pl.any_horizontal(False, cells.contains(r"\d") | is_marker)
        if self._dialect.is_aligned:
            is_data &= first != "#"
        else:
            separators = pl.lit(lines).str.count_matches(self._dialect.sep, literal=True)
            is_data &= separators >= count_fields(self._layout.names) - 1
        return _evaluate_predicate(frame, is_marked) & (
            is_ragged | ~_evaluate_predicate(frame, is_data)
        )


def read_csv(
    text: bytes,
    sep: str,
    width: int,
    dtypes: Dtypes,
    has_quotes: bool,
    indexes: list[int] | None = None,
) -> pl.DataFrame:
    """Read the columns at `indexes` (default: all), as text unless they are in `dtypes`."""
    # Polars detects text that starts with "x" as zlib, drops a BOM, and needs a full first row.
    # A dummy header prevents all three.
    is_short = text.count(sep.encode(), 0, text.find(b"\n")) < width - 1
    has_header = is_short or text.startswith((b"x", codecs.BOM_UTF8))
    # Polars validates UTF-8 again if any column is text, even one that it does not read.
    schema: dict[str, type[pl.DataType]] = dict.fromkeys(map(str, range(width)), pl.Boolean)
    schema |= {str(index): dtypes.get(index, pl.String) for index in indexes or range(width)}
    return pl.read_csv(
        sep.join(schema).encode() + b"\n" + text if has_header else text,
        has_header=has_header,
        separator=sep,
        quote_char='"' if has_quotes else None,
        schema=schema,
        columns=indexes,
    )


def _find_unclosed_row(text: bytes) -> int:
    """Return the offset of the last line with an odd quote count near the end of `text`, or 0."""
    end = len(text)
    while start := text.rfind(b"\n", max(len(text) - _MAX_UNCLOSED_ROW_BYTES, 0), end - 1) + 1:
        if text.count(b'"', start, end) % 2:
            return start
        end = start
    return 0


def _evaluate_predicate(frame: pl.DataFrame, predicate: pl.Expr) -> Array:
    return frame.select(predicate.fill_null(False)).to_series().to_numpy()


def _split_lines(text: bytes) -> pl.Series:
    return pl.Series([text[:-1].decode()]).str.split("\n")[0]


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def _may_have_blank_row(columns: list[pl.Series]) -> bool:
    """Return whether some row is empty in all of `columns`."""
    masks = []
    for column in columns:
        if column.dtype == pl.String:
            masks.append(column.str.strip_chars().fill_null("") == "")
        elif column.has_nulls():
            masks.append(column.is_null())
        else:
            return False
    return not masks or reduce(operator.and_, masks).any()
