"""Parsing a column's cells as numbers, dates or keys, with errors that name the invalid cell."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import polars as pl

from slrfast._columns.names import normalize_name
from slrfast._sources.files.dates import COMPACT_DATE, DateParser
from slrfast._sources.files.header import (
    ANNOTATED_NUMBER_PATTERN,
    MISSING_PATTERN,
    UNIT_SIGN,
    TableLayout,
    is_number_or_date,
)
from slrfast._sources.files.options import Options, format_option
from slrfast._sources.files.scan_state import ScanState, format_cell
from slrfast._util.types import Array

type LookAhead = Callable[[], Iterable[pl.Series]]

_POSSIBLE_MARKER = re.compile(r"#DIV/0!|(?!-)[^\d\s:]{1,20}( [^\d\s:]{1,20})?")
_PROBE_CELLS = 5
_CONVERT_ADVICE = "convert the column with Polars and, in Python, pass the frame as data"

MAX_EXACT_INTEGER = 2.0**53

_UNFORMATTED_INTEGERS = re.compile(r"(?:-?[0-9]{1,15}\n)+")
_UNFORMATTED_DECIMALS = re.compile(
    r"(?s)(?=.*\.0*[1-9])(?:-?[0-9]{1,15}(?:\.[0-9]+)?(?:[eE]-[0-9]+)?\n)+"
)
# A number such as "1,234", whose separator may be decimal or group thousands.
_AMBIGUOUS_PATTERN = r"^\s*[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}\s*$"
# A column that matches both patterns of a pair, as with "95" and "1.200", probably uses "." to
# group thousands: with a decimal point it would have "95.000" or "1.2".
_THOUSANDS_PATTERNS = (
    (r"^\W*[1-9]\d\d?\s*$", r"\.\d\d0\s*$"),
    (r"^\W*[1-9]\d\d\s*$", r"\.\d{3}\s*$"),
)
_GROUP_SEPARATORS = " '\u2019\u00a0\u202f\u2009"
_OTHER_DECIMAL = {".": ",", ",": "."}
_DECIMAL_NAMES = {".": "point", ",": "comma"}


class ColumnParser:
    """Parses x, y, the weights or the times of one file. `row_noun` is for error messages."""

    def __init__(
        self, name: str, may_be_dates: bool, file_label: str, state: ScanState, row_noun: str
    ) -> None:
        self._name, self._file_label, self._row_noun = name, file_label, row_noun
        self._state, self._options = state, state.options
        self._may_be_dates = may_be_dates
        self._numbers = NumberParser(state.options.decimal)
        self._parser: NumberParser | DateParser | None = None if may_be_dates else self._numbers
        self._layout: TableLayout | None = None
        self._unit = ""
        self._has_unitless_numbers = self._has_values = False
        self.has_compact_dates = False  # True if the column was detected as YYYYMMDD dates.
        self.awaits_passing_row = False  # True until `detect_compact_dates` has seen a number.

    def inspect_layout(self, layout: TableLayout, index: int, default: DefaultDecimal) -> None:
        """Set the `default` decimal separator, and infer `native_dtype` from column `index`."""
        self._layout, self._numbers.default = layout, default
        sample = layout.get_column(index)
        self._has_values = any(map(is_number_or_date, sample))
        has_dates = self._may_be_dates and any(re.match(COMPACT_DATE, cell) for cell in sample)
        if not (has_dates or self._options.na_values or self._options.date_format):
            self._numbers.inspect_sample(sample)

    @property
    def native_dtype(self) -> type[pl.DataType] | None:
        """The dtype to which Polars may parse the next cells directly, with the same result."""
        is_text = self._unit or isinstance(self._parser, DateParser)
        return None if is_text else self._numbers.native_dtype

    @property
    def may_detect_compact_dates(self) -> bool:
        options = self._options
        return self._may_be_dates and not (options.as_is or options.date_format or not self._layout)

    def detect_compact_dates(self, passing_cells: Iterator[pl.Series]) -> None:
        """Select the YYYYMMDD date parser if every number in `passing_cells` is a valid date.

        `passing_cells` yields the column by block, without the rows that the predicate excludes.
        """
        blocks = (self._mask_markers(cells.cast(pl.String)) for cells in passing_cells)
        first_block = next(blocks)
        for cell in first_block.filter(first_block.str.contains(r"^\W*\d")).head(1):
            self.awaits_passing_row = False
            self._parser = (
                self._select_compact_parser(cell, chain([first_block], blocks)) or self._parser
            )

    def _select_compact_parser(self, cell: str, column: Iterable[pl.Series]) -> DateParser | None:
        if parser := DateParser.from_compact_column(cell, column):
            self._state.add_compact_dates(self._name, self._file_label)
            self.has_compact_dates = True
        return parser

    @property
    def is_resolved(self) -> bool:
        """Whether the selected number or date parser can be reused for the files of a batch."""
        may_differ = self.awaits_passing_row or (self._may_be_dates and self._options.date_format)
        return isinstance(self._parser, DateParser) or bool(self._parser and not may_differ)

    def classify_cells(self, cells: pl.Series) -> tuple[pl.Series, pl.Series] | None:
        """Return masks (ambiguous, unambiguous) of `cells`, or None if the format is fixed."""
        if isinstance(self._parser, DateParser):
            return self._parser.classify_cells(cells)
        if cells.dtype != pl.String or self._options.decimal:
            return None
        return self._numbers.classify_cells(self._normalize_cells(cells))

    def parse_cells(
        self, cells: pl.Series, lines: Array | pl.Series | range, iter_lookahead: LookAhead = tuple
    ) -> tuple[pl.Series, list[int]]:
        """Return the values, and the indexes of the cells that are neither values nor missing.

        `iter_lookahead` yields more of the column, and is used only if `cells` are ambiguous.
        """
        if cells.dtype != pl.String:
            if self._numbers.native_dtype and self._parser in (None, self._numbers):
                self._parser = self._numbers
                self._numbers.inspect_native_values(cells)
                self._has_unitless_numbers = True
            self._record_format(cells)
            return mask_na_values(cells, self._options), []
        self._state.used_options.update(("decimal", "strip"))
        parser = self._parser = self._parser or self._select_parser(cells, iter_lookahead)
        text = self._normalize_cells(cells)
        if parser is None:
            values = pl.repeat(None, len(cells), dtype=pl.Null, eager=True)
        else:
            later_blocks = (
                self._normalize_cells(later_cells)
                for later_cells in iter_lookahead()
                if later_cells.dtype == pl.String
            )
            if not any(map(parser.infer_format, chain([text], later_blocks))) and (
                ambiguity := parser.finalize_format()
            ):
                cell, reason = ambiguity
                rows = (text.str.strip_chars() == cell.strip()).arg_true()
                raise self._build_error(lines[rows[0]] if len(rows) else None, cell, reason)
            values = parser.parse_cells(text)
        # In a column of percentages, a unitless 0.5 could be 0.5% or 50%, so it is invalid.
        if self._unit == "%":
            is_unitless = ~cells.str.contains("%", literal=True) & (values != 0)
            values = values.set(is_unitless.fill_null(False), None)
        elif not self._unit and not self._has_unitless_numbers:
            self._has_unitless_numbers = values.dtype.is_numeric() and (values != 0).any()
        invalid = []
        if values.null_count() > text.null_count():
            rows = (values.is_null() & text.is_not_null()).arg_true()
            is_missing = cells.gather(rows).str.contains(MISSING_PATTERN)
            invalid = rows.filter(
                ~(is_missing | text.gather(rows).str.contains(MISSING_PATTERN))
            ).to_list()
        self._record_format(values)
        return mask_na_values(values, self._options), invalid

    def parse_valid_cells(self, cells: pl.Series, lines: pl.Series | range) -> pl.Series:
        """Return the values, or raise for the first cell that is neither a value nor missing."""
        values, invalid = self.parse_cells(cells, lines)
        if invalid:
            raise self.make_error(cells.gather(invalid), lines[invalid[0]])
        return values

    def _select_parser(
        self, cells: pl.Series, iter_lookahead: LookAhead
    ) -> NumberParser | DateParser | None:
        """Select a date or number parser from the first `cells` with a digit, else return None."""
        cells, options = self._mask_markers(cells), self._options
        for subset in (cells.head(_PROBE_CELLS), cells):
            probes = subset.filter(subset.str.contains(r"(?i)\d|^\W*inf(inity)?\s*$"))
            for cell in probes.head(_PROBE_CELLS).str.strip_chars():
                if parser := DateParser.from_cell(cell, options.date_format):
                    return parser
                if self.may_detect_compact_dates:
                    later_blocks = (
                        self._mask_markers(later_cells.cast(pl.String))
                        for later_cells in iter_lookahead()
                    )
                    if parser := self._select_compact_parser(cell, chain([cells], later_blocks)):
                        return parser
                if not cell[0].isalpha():
                    break
            if len(probes):
                return self._numbers
        return None

    def _mask_markers(self, cells: pl.Series) -> pl.Series:
        if not self._options.na_values:
            return cells
        is_marker = cells.str.strip_chars().is_in(self._options.na_values)
        return cells.set(is_marker.fill_null(False), None)

    def _normalize_cells(self, cells: pl.Series) -> pl.Series:
        """Apply `na_values` and `strip`, and remove the column's currency or percent sign."""
        cells = self._mask_markers(cells)
        if self._parser is not self._numbers:
            return cells
        if self._options.strip:
            cells = cells.str.strip_chars(self._options.strip + " \t\u00a0")
        if not self._unit and len(cells_with_unit := cells.filter(cells.str.contains(UNIT_SIGN))):
            cells_with_unit = cells_with_unit.filter(
                cells_with_unit.str.contains(rf"^[^\p{{L}}]*{UNIT_SIGN}[^\p{{L}}]*$")
            )
            units = (
                cells_with_unit.filter(cells_with_unit.str.contains(r"\d"))
                .head(1)
                .str.extract(f"({UNIT_SIGN})")
            )
            # If `is_isolated`, cells with "%" are invalid and do not set `_unit`.
            is_isolated = (
                self._has_unitless_numbers
                or 2 * len(cells_with_unit) < cells.str.contains("[1-9]").sum()
            )
            if len(units) and not (units[0] == "%" and is_isolated):
                self._unit = units[0]
        if self._unit:
            sign = pl.escape_regex(self._unit)
            parenthesized = rf"^\s*{sign}\s*\((.*)\)\s*$|^\s*\({sign}(.*)\)\s*$"
            cells = cells.str.replace(parenthesized, "-${1}${2}")
            if self._unit != "%":  # The accounting format writes zero as "$ -".
                cells = cells.str.replace(rf"^\s*(?:{sign}\s*-|-\s*{sign})\s*$", "0")
            cells = cells.str.replace(rf"^\s*([-+\u2212]?)\s*{sign}\s*|\s*{sign}\s*$", "${1}")
        return cells

    def _record_format(self, values: pl.Series) -> None:
        state, name, file = self._state, self._name, self._file_label
        has_values = values.null_count() < len(values)
        self._has_values |= has_values
        state.has_x |= self._may_be_dates and has_values
        is_zoned = isinstance(values.dtype, pl.Datetime) and bool(values.dtype.time_zone)
        if isinstance(self._parser, DateParser):
            state.used_options.add("date_format")
            is_zoned |= self._parser.is_zoned
        if values.dtype in (pl.Date, pl.Datetime) and has_values:
            state.formats.add_zone(name, file, is_zoned)
        elif decimal := self._numbers.decimal:
            state.formats.add_decimal(name, file, decimal, self._numbers.is_certain)
        if self._unit or self._has_unitless_numbers:
            state.formats.add_unit(name, file, self._unit)

    def make_error(
        self, invalid: pl.Series, line: int, skip_advice: str = "", is_title: bool = False
    ) -> ValueError:
        """Build the error for `invalid[0]`. Its `strip` advice covers all `invalid` cells."""
        invalid, options = invalid.str.strip_chars(), self._options
        cell = invalid[0]
        if self._layout and normalize_name(cell) in map(normalize_name, self._layout.names):
            advice = options.format_skip_advice(line, to_end=True)
            reason = f"is a column name; if another table starts here, give {advice}"
            return self._build_error(line, cell, reason)
        if is_title and skip_advice:
            return self._build_error(line, cell, f"is not a value; {skip_advice}")
        parts = [self._describe_invalid_cell(cell, invalid)]
        # In a column with no values, such as true/false text, `na_values` would drop all rows.
        if self._has_values and _POSSIBLE_MARKER.fullmatch(cell) and cell.isprintable():
            advice = format_option("na_values", *options.na_values, cell)
            parts.append(f"if it marks a missing value, give {advice}")
        return self._build_error(line, cell, "; ".join(filter(None, [*parts, skip_advice])))

    def _describe_invalid_cell(self, cell: str, invalid: pl.Series) -> str:
        if isinstance(self._parser, DateParser):
            return self._parser.describe_invalid_cell(cell)
        if reason := self._numbers.describe_invalid_cell(self._normalize_cells(invalid.head(1))[0]):
            return reason
        if self._unit and re.fullmatch(rf"[-+\d., ]*{UNIT_SIGN}?[-+\d., ]*", cell):
            return f"is not in the column's unit, {self._unit}"
        # Accounting formats write a negative number as "(4.5)" or "4.5-".
        if re.fullmatch(r"\([\d., ]+\)|[\d., ]+-", cell):
            return f"is not a number; if it is negative, {_CONVERT_ADVICE}"
        if _find_flags([cell]):
            advice = format_option(
                "strip", _find_flags(invalid.unique().to_list(), self._options.strip)
            )
            may_scale = re.search(r"^[<>≤≥]|\d ?(?:[kKMB]|bn|mn?)$", cell)
            warning = (
                f"if that is a multiplier or a limit, {_CONVERT_ADVICE}; " if may_scale else ""
            )
            return f"has a flag; {warning}if the number alone is the value, give {advice}"
        if self._may_be_dates and re.fullmatch(r"\d+:\d\d(\.\d+)?", cell):
            formats = ["%M:%S.%f"] if "." in cell else ["%H:%M", "%M:%S"]
            advice = " or ".join(format_option("date_format", text) for text in formats)
            return f"is not a number; give {advice}"
        if (
            self._may_be_dates
            and not self._has_unitless_numbers
            and re.search(r"^(?!#).*\w[-/:]\d", cell)
        ):
            return "is not a number; for a column of dates, give date_format (--date-format)"
        return "is not a number"

    def _build_error(self, line: int | None, cell: str, reason: str) -> ValueError:
        position = f", {self._row_noun} {line}" if line else ""
        return ValueError(
            f"{self._file_label}{position}, column {self._name!r}: {format_cell(cell)} {reason}"
        )


def _find_flags(cells: Sequence[str], strip: str = "") -> str:
    """Return the characters at the ends of flagged numbers and markers, with those in `strip`."""
    flagged_cells = (
        cell for cell in cells if re.match(rf"{ANNOTATED_NUMBER_PATTERN}|^: \w{{1,3}}$", cell)
    )
    flags = set(re.sub(r"[-+\d\s.,:]", "", "".join(flagged_cells)) + strip)
    return "".join(sorted(filter(str.isprintable, flags)))


def mask_na_values(values: pl.Series, options: Options) -> pl.Series:
    """Set numbers that equal one of `na_values` to null, so that -999 also covers -999.00."""
    if not options.na_values or not values.dtype.is_numeric():
        return values
    markers = pl.Series(options.na_values)
    if options.decimal == ",":
        markers = markers.str.replace(",", ".", literal=True)
    if values.dtype.is_integer():
        markers = markers.str.replace(r"\.0*$", "")
    codes = markers.cast(values.dtype, strict=False).drop_nulls()
    is_code = values.is_in(codes.implode()).fill_null(False)
    return values.set(is_code, None) if is_code.any() else values


def parse_keys(cells: pl.Series, options: Options, is_unpadded_ascii: bool) -> pl.Series:
    """Strip keys and normalize them to NFC. "NA" may be Namibia, so it is not missing."""
    markers = options.na_values
    if not is_unpadded_ascii:
        cells = cells.str.strip_chars()
        markers += ("",)
        if cells.str.len_bytes().sum() != cells.str.len_chars().sum():
            cells = cells.str.normalize("NFC")
    if markers and (is_marker := cells.is_in(markers)).any():
        return cells.set(is_marker.fill_null(False), None)
    return cells


class DefaultDecimal(NamedTuple):
    """The decimal separator to assume in a cell such as "1,234", inferred from the whole table."""

    separator: str | None = "."
    is_weak: bool = False  # True if `separator` is assumed, with no evidence in the sample.


class NumberParser:
    """Parses one column of numbers. Its decimal separator never changes once it has been used."""

    def __init__(self, decimal: str | None) -> None:
        self.decimal = decimal
        # True if `decimal` was given, or an unambiguous cell confirms it.
        self.is_certain = bool(decimal)
        self.default = DefaultDecimal()
        self._ambiguous_cell = ""
        # The members of _THOUSANDS_PATTERNS that some cell has matched.
        self._seen_patterns: set[str] = set()
        # The dtype to which Polars can parse the next block, inferred from the previous block.
        self.native_dtype: type[pl.DataType] | None = None

    @property
    def _is_provisional(self) -> bool:
        """Whether later cells may contradict `default`, and so must be read as strings."""
        return self.default.is_weak and not self.is_certain

    def inspect_sample(self, sample: list[str]) -> None:
        """Set `native_dtype` for the first block if the sample has only unformatted numbers."""
        text = "\n".join(filter(None, sample)) + "\n"
        if _UNFORMATTED_INTEGERS.fullmatch(text):
            self.native_dtype = pl.Int64
        elif (self.decimal or self.default.separator) == "." and _UNFORMATTED_DECIMALS.fullmatch(
            text
        ):
            self.is_certain |= _has_decimal(text, ".")
            self.native_dtype = None if self._is_provisional else pl.Float64

    def inspect_native_values(self, values: pl.Series) -> None:
        """Update `decimal` and `_seen_patterns` from values that Polars' CSV reader parsed."""
        if values.dtype == self.native_dtype == pl.Float64:
            self.decimal = "."
        elif self._is_provisional and len(self._seen_patterns) < len(_THOUSANDS_PATTERNS):
            small_values = values.filter(values.is_between(-999, 999))
            self._record_patterns(small_values.unique().cast(pl.String))

    def _record_patterns(self, cells: pl.Series) -> None:
        unseen_patterns = {
            pattern for pair in _THOUSANDS_PATTERNS for pattern in pair
        } - self._seen_patterns
        self._seen_patterns.update(
            regex for regex in unseen_patterns if cells.str.contains(regex).any()
        )

    def classify_cells(self, cells: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Return masks (ambiguous, unambiguous) of the cells that have a "." or ","."""
        is_ambiguous = cells.str.contains(_AMBIGUOUS_PATTERN)
        return is_ambiguous, cells.str.contains(r"\d[.,]|[.,]\d") & ~is_ambiguous

    def infer_format(self, cells: pl.Series) -> bool:
        """Infer `decimal` from `cells`. Return False if it is still ambiguous."""
        if self.decimal and self.is_certain:
            return True
        ambiguous, unambiguous = map(cells.filter, self.classify_cells(cells))
        for subset in (unambiguous.head(1), unambiguous):
            parses_with_point, parses_with_comma = (_can_parse(subset, decimal) for decimal in ".,")
            if len(is_point := parses_with_point.filter(parses_with_point != parses_with_comma)):
                decimal = "." if is_point[0] else ","
                # An earlier `decimal` is kept, and `parse_cells` rejects cells that conflict.
                self.decimal = self.decimal or decimal
                self.is_certain = self.decimal == decimal
                return True
        self._ambiguous_cell = self._ambiguous_cell or (ambiguous[0] if len(ambiguous) else "")
        if self._is_provisional:
            self._record_patterns(cells)
        if self._ambiguous_cell and self._get_default_separator() == ".":
            self.decimal = "."
            return True
        return not self._ambiguous_cell or self.decimal == ","

    def _get_default_separator(self) -> str | None:
        default = self.default.separator
        is_contradicted = any(map(self._seen_patterns.issuperset, _THOUSANDS_PATTERNS))
        return (
            default if default and default in self._ambiguous_cell and not is_contradicted else None
        )

    def finalize_format(self) -> tuple[str, str] | None:
        """Set `decimal` to the default separator, or else return (ambiguous cell, error message).

        Call after the last cell.
        """
        if default_separator := self._get_default_separator():
            self.decimal = default_separator
            return None
        separator = "," if "," in self._ambiguous_cell else "."
        name = _DECIMAL_NAMES[separator]
        return self._ambiguous_cell, (
            f"could have a decimal {name} or a thousands {name}, and no other value determines "
            f"which; give {format_option('decimal', separator)} for the first, "
            f"or {format_option('decimal', _OTHER_DECIMAL[separator])} for the second"
        )

    def parse_cells(self, cells: pl.Series) -> pl.Series:
        """Return integers if possible, else floats, with null for each non-numeric cell."""
        decimal = self.decimal or "."
        text = cells if decimal == "." else cells.str.replace_many([",", "."], [".", ","])
        values = text.cast(pl.Float64, strict=False)
        is_native = values.null_count() == cells.null_count()
        if not is_native and not cells.filter(values.is_null()).str.contains(MISSING_PATTERN).all():
            text = _normalize_numbers(cells, decimal)
            values = text.cast(pl.Float64, strict=False)
        values = values.fill_nan(None)
        is_large = (values.abs() >= MAX_EXACT_INTEGER).any()
        if is_large:
            text = text.str.replace(r"\.0*$", "")
        for dtype in (pl.Int64, pl.UInt64) if is_large else (pl.Int64,):
            integers = text.cast(dtype, strict=False)
            if integers.null_count() == values.null_count():
                self.native_dtype = dtype if is_native else None
                return integers
        is_native = is_native and self.decimal == "." and not (self._is_provisional or is_large)
        self.native_dtype = pl.Float64 if is_native else None
        return values

    def describe_invalid_cell(self, cell: str) -> str | None:
        """Return the error message for `cell` if it has the other decimal separator, else None."""
        if not self.decimal or not _can_parse(pl.Series([cell]), _OTHER_DECIMAL[self.decimal])[0]:
            return None
        reason = f"does not match this column's decimal {_DECIMAL_NAMES[self.decimal]}"
        if self.is_certain:
            return f"{reason}, and a column must have one decimal separator"
        return f"{reason}; give {format_option('decimal', _OTHER_DECIMAL[self.decimal])}"


def infer_default_decimal(layout: TableLayout) -> DefaultDecimal:
    text = "\n".join(cell.strip() for row in layout.sample for cell in row)
    is_weak = layout.dialect.sep != "," or "€" in text
    text = re.sub(rf" ?{UNIT_SIGN} ?", "", text)
    if separators := [decimal for decimal in ".," if _has_decimal(text, decimal)]:
        return DefaultDecimal(separators[0] if len(separators) == 1 else None)
    return DefaultDecimal(None if layout.dialect.sep == ";" else ".", is_weak)


def _has_decimal(lines: str, decimal: str) -> bool:
    """Return whether some line is a number in which `decimal` cannot group thousands."""
    other_separator = _OTHER_DECIMAL[decimal]
    integer_part_pattern = (
        rf"(?:0?|\d{{4,}}|[\d{other_separator}]+[{other_separator}]\d{{3}})[{decimal}]\d+"
    )
    fraction_pattern = rf"\d+[{decimal}](?:\d\d?|\d{{4,}}|\d*[eE][-+]?\d+)"
    return decimal in lines and bool(
        re.search(rf"(?m)^[-+]?(?:{integer_part_pattern}|{fraction_pattern})$", lines)
    )


def _can_parse(cells: pl.Series, decimal: str) -> pl.Series:
    return _normalize_numbers(cells, decimal).cast(pl.Float64, strict=False).is_not_null()


def _normalize_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """Remove padding and correctly placed group separators, and convert to a decimal point."""
    separator = f"[{_OTHER_DECIMAL[decimal]}{_GROUP_SEPARATORS}]"
    # The second alternative is the Indian grouping, as in 1,23,456.
    groups = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"
    text = pl.first().str.strip_chars().str.replace("\u2212", "-", literal=True)
    is_grouped = text.str.contains(rf"^[-+]?(?:{groups})(?:[{decimal}]\d*)?$")
    text = pl.when(is_grouped).then(text.str.replace_all(separator, "")).otherwise(text)
    if decimal == ",":
        text = text.str.replace_many([",", "."], [".", ","])
    return cells.to_frame().select(text).to_series()
