"""The layout of a text file: its separator, header and first row, and the kinds of its cells.

A cell is a "value" (a number or a date), "missing" (it matches MISSING_PATTERN) or else a "word".
The "head" of a table is its header with any rows of units, and the "body" is its data rows. The
"width" of a row is its field count. "Aligned" text has fields separated by runs of spaces.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from slrfast import _kernel as kernel
from slrfast._columns.names import normalize_name
from slrfast._sources.files.inputs import FIRST_BLOCK_LINES, MAX_LINE_BYTES, File
from slrfast._sources.files.options import NO_HEADER, Options, format_option
from slrfast._sources.files.scan_state import (
    UNPARSED_ROLES,
    ColumnNotFoundError,
    ColumnSpecs,
    Match,
    format_names,
    match_columns,
)

SPACES = " "
WIDE_SPACES = "  "  # Two or more spaces separate fields, which may contain single spaces.

# The next five patterns must be valid in both `re` and Polars.
MISSING_PATTERN = (
    r"(?i)^\s*(?:|na|n/a|n\.a\.|[+-]?nan|nat|null|none|#n/a|#na|<na>|\\N|[-–—]+|\*+|\.+|:)\s*$"
)
SPREADSHEET_ERROR_PATTERN = r"^(?:(?i:#(?:n/a|na\b|[a-z/0]+[!?]))|ERR(?:OR)?$|Err:\d)"
UNIT_SIGN = r"(?:[A-Z]{0,2}[$¢-¥₠-⃀]|%)"
# A number with a flag of up to three characters at either end, as in "12.5 p".
ANNOTATED_NUMBER_PATTERN = r"^\s*[^\d\s.,+-]{0,3}\s*[-+]?[.,]?\d[\d.,]*\s*[^\d\s.,+-]{0,3}\s*$"
# Several numbers in one field, as when a line uses a different separator from the table.
UNSPLIT_NUMBERS_PATTERN = (
    r'\d"?(?:.*[;|\t] *|,| +)"?[-+]?\d[\d.,eE+-]*"? *(?:[;|\t,]|$)|^ *[-+]?\d[\d.,]*[ ;|\t]+[-+]?\d'
)

# A power of ten in a unit, as in "$000", "(000s)", "[1000 t]" or "10^3 m3".
_SCALE_PATTERN = re.compile(r"\s*(?:[^\d\s.,+-]+000\D*$|000[^\d\s.,]|[(\[]10+ ?[^\W\d]|\D*10\^)")
# A number with a unit name, as in "USD 12.50" or "12 litres", but not "per 1000".
_QUANTITY_PATTERN = re.compile(
    r"\s*(?:(?:[A-Z]{3}|(?!per )[a-z]+\.?) -?\d[\d.,]*|-?\d[\d.,]* ?[^\W\d]+)\s*"
)

_NUMBER = (
    rf"[-+\u2212]?(?:{UNIT_SIGN} *-?)?[.,]?\d[\d.,' \u00a0\u202f]*(?:[eE][-+]?\d+)?{UNIT_SIGN}?"
)
MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*"
_DATE = rf"\d+[-/:.]\d.*|(?:\d\d?[- ][^\W\d]{{3,9}}|{MONTH_NAME})[-,. ]+\d[-\d, :]+"
_VALUE_PATTERN = re.compile(rf"\s*(?:{_NUMBER}|{_DATE})\s*")

_TOTALS = (
    "total|totals|totaux|totale|totaal|totalt|sum|summe|gesamt|gesamtsumme|gesamtergebnis|"
    "insgesamt|somme|suma|summa|итого|всего|合计|总计|合計|小计|小計"
)
TOTAL_WORDS = _TOTALS.split("|")
TOTAL_WORDS += [
    prefix + word for prefix in ("sub", "zwischen") for word in TOTAL_WORDS if word.isascii()
]

# Polars also runs both patterns. "North Total" matches TOTAL_WORD_PATTERN, but not
# TOTAL_LABEL_PATTERN.
TOTAL_WORD_PATTERN = re.compile(rf"(?i)\b(?:sub|zwischen)?(?:{_TOTALS})\b")
TOTAL_LABEL_PATTERN = re.compile(rf"(?i)^\W*(?:grand )?(?:{_TOTALS})(?: result)?\W*$")

# `kernel.has_word` folds only ASCII case, so non-ASCII words are listed in each case.
_TOTAL_WORD_BYTES = [
    variant.encode()
    for word in TOTAL_WORDS
    for variant in ([word] if word.isascii() else {word, word.title(), word.upper()})
]

# Earlier separators are preferred: commas also occur inside numbers, and spaces inside any text.
_SEPARATORS = ("\t", ";", "|", ",", SPACES, WIDE_SPACES)
_MAX_HEADER_INDEX = 1000
_MAX_HEAD_ROWS = 12
_SAMPLE_ROWS = 30
_SAMPLE_BYTES = 1 << 20
# A field's width and type in RDB files, such as "12N".
_FIELD_FORMAT = re.compile(r"\d+[dns]", re.I)
# A prefix before the first column name, such as "# " or "Data: ".
_HEADER_PREFIX = re.compile(r"^\s*(?:#+|%+|//|[A-Za-z]+:\s)[ \t]*")


class Dialect(NamedTuple):
    """The separator and quoting of a file."""

    sep: str
    has_quotes: bool

    @property
    def is_aligned(self) -> bool:
        return self.sep in (SPACES, WIDE_SPACES)

    @property
    def aligned_field_pattern(self) -> str:
        if self.sep == WIDE_SPACES:
            return r"[^ \t\r\n]+(?: [^ \t\r\n]+)*"
        return r'"[^"]*"|[^ \t\r\n]+' if self.has_quotes else r"[^ \t\r\n]+"

    def iter_rows(
        self, lines: Iterable[str], strict: bool = False
    ) -> Iterator[tuple[list[str], int]]:
        """Yield each row's fields, with the number of lines consumed so far."""
        quote = '"' if self.has_quotes else ""
        if self.is_aligned:
            for line_count, line in enumerate(lines, 1):
                fields = re.findall(self.aligned_field_pattern, line)
                yield [field.strip(quote) for field in fields], line_count
            return
        reader = csv.reader(
            lines, delimiter=self.sep, skipinitialspace=True, quotechar=quote or None, strict=strict
        )
        # `csv.field_size_limit` is process-wide, so a larger existing limit is kept.
        csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
        for fields in reader:
            yield fields, reader.line_num

    def split_line(self, line: str) -> list[str]:
        return next(self.iter_rows([line]))[0]

    def is_comment(self, line: str) -> bool:
        """Return whether the first field starts with "%" or "#", other than "####" or "#N/A"."""
        line = line.lstrip(" " if self.sep == "\t" else " \t")
        return bool(re.match(r"%|#(?!#+\s*[,;|\t])", line)) and not re.match(
            SPREADSHEET_ERROR_PATTERN, line
        )


class TableLayout(NamedTuple):
    """The position and contents of a file's table. Line indexes are 0-based.

    `start` is the first line after the header and any units, and `sample` has the first rows from
    there. `head` has the normalized rows above `start`, which may repeat later. `skipped` has the
    kind and index of the lines above `start` that are not in `header_indexes`. If
    `has_hash_labels`, a full row that starts with "#" is data. `width_advice` is for rows with too
    many fields, if row names may be the cause.
    """

    dialect: Dialect
    names: list[str]
    start: int
    sample: list[list[str]]
    header_indexes: range = range(0)
    matches: Sequence[Match] = ()
    head: Sequence[tuple[str, ...]] = ()
    skipped: Sequence[tuple[str, int]] = ()
    has_hash_labels: bool = False
    width_advice: str = ""

    def get_indexes(self, *roles: str) -> list[int]:
        """Return the indexes of the stored columns whose role is in `roles`.

        By default, all roles other than UNPARSED_ROLES are included.
        """
        matches = (
            match
            for match in self.matches
            if (match.role in roles if roles else match.role not in UNPARSED_ROLES)
        )
        return list(
            dict.fromkeys(match.position for match in matches if match.position < len(self.names))
        )

    def get_column(self, index: int) -> list[str]:
        """Return one column of the sample."""
        return [row[index] for row in self.sample if index < len(row)]

    def has_values(self, index: int) -> bool:
        """Test if most non-missing cells in the second half of a sample column are values."""
        cells = self.get_column(index)
        cells = [cell for cell in cells[len(cells) // 2 :] if not is_missing(cell)]
        return 2 * sum(map(is_number_or_date, cells)) > len(cells)

    def is_note(self, row: Sequence[str]) -> bool:
        """Return whether `row` is free text, as opposed to data that may have failed to parse."""
        cells = [
            cell for cell in select_cells(row, self.get_indexes()) if not _SCALE_PATTERN.match(cell)
        ]
        return not (
            any(map(is_number_or_date, cells))
            or any(re.match(SPREADSHEET_ERROR_PATTERN, cell) for cell in filter(is_word, cells))
            or (len(cells) > 1 and all(map(_QUANTITY_PATTERN.fullmatch, cells)))
            or any(
                re.match(ANNOTATED_NUMBER_PATTERN, cell) and not cell.strip()[0].isalpha()
                for cell in cells
            )
            or any(map(self.has_unsplit_numbers, row if len(row) == 1 else cells))
            or (
                is_number_or_date(row[0])
                and not _SCALE_PATTERN.match(row[0])
                and self.has_values(0)
            )
        )

    def is_unsplit_row(self, text: str) -> bool:
        """Test if a separator splits `text` into a full row with a value in a requested column."""
        text = re.sub(rf'{UNIT_SIGN}|"', "", text)
        for row in map(text.split, (*"\t;|,", None)):
            cells = select_cells(row, self.get_indexes())
            is_full = count_fields(row) <= len(self.names) and len(row) >= count_fields(self.names)
            has_digits = all(re.search(r"\d", cell) for cell in filter(is_word, cells))
            if len(row) > 1 and is_full and has_digits and any(map(is_number_or_date, cells)):
                return True
        return False

    def has_unsplit_numbers(self, cell: str) -> bool:
        """Return whether a field holds several numbers, as when its line has another separator.

        Text that cannot be a row, such as "Source: Table 3 2024", does not count.
        """
        if not (re.search(UNSPLIT_NUMBERS_PATTERN, cell) or self.is_unsplit_row(cell)):
            return False
        prose = re.fullmatch(rf"(?!{MONTH_NAME})([^\W\d]+)(:? )[^;|\t]*", cell)
        starts_with_value = 0 in self.get_indexes() or self.has_values(0)
        return not (prose and is_word(prose[1]) and (":" in prose[2] or starts_with_value))


def count_fields(row: Sequence[str]) -> int:
    """Count the fields of `row`, excluding trailing empty fields."""
    count = len(row)
    while count and not row[count - 1].strip():
        count -= 1
    return count


def normalize_row(row: Sequence[str]) -> tuple[str, ...]:
    """Remove padding, BOMs, quotes and trailing empty fields."""
    return tuple(field.strip(' \t\ufeff"') for field in row[: count_fields(row)])


def select_cells(row: Sequence[str], indexes: Iterable[int]) -> list[str]:
    return [row[index] for index in indexes if index < len(row)]


def is_number_or_date(cell: str) -> bool:
    """Return whether a cell looks like a number or a date."""
    return len(cell) < 100 and _VALUE_PATTERN.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return re.match(MISSING_PATTERN, cell) is not None


def is_word(cell: str) -> bool:
    return not (is_number_or_date(cell) or is_missing(cell))


def has_total_word(text: bytes) -> bool:
    """Return whether one of TOTAL_WORDS occurs in `text` as a whole word."""
    return kernel.has_word(text, _TOTAL_WORD_BYTES)


class HeaderFinder:
    """Finds the layout of a table in the first block of a file."""

    def __init__(
        self, file: File, first_block: bytes, options: Options, partitions: Sequence[str] = ()
    ) -> None:
        if re.match(rb'\s*\[\s*\{\s*"', first_block):
            raise ValueError(
                f"{file.label} is JSON; convert it to CSV or JSON Lines or, in Python, "
                "pass polars.read_json(path) as data"
            )
        text = b"\n".join(first_block.split(b"\n", FIRST_BLOCK_LINES)[:-1])
        self._lines = file.decode_block(text, file.first_line).replace("\r", "").split("\n")
        self._file, self._options, self._partitions = file, options, partitions
        separators = {None: _SEPARATORS, SPACES: _SEPARATORS[-2:]}.get(options.sep)
        self._dialects = [
            Dialect(sep, options.quote is not None) for sep in separators or [str(options.sep)]
        ]

    def find_column_names(self) -> list[str]:
        """Return the column names when none were requested: "1", "2", ... without a header."""
        return self._infer_layout("two or more columns").names

    def find_layout(self, column_specs: ColumnSpecs) -> TableLayout:
        """Return the layout of the table that has the requested columns."""
        layout = self._match_request(column_specs)
        header_stop = layout.start
        if not self._options.as_is:
            layout = self._skip_unit_rows(layout)
        dialect, header = layout.dialect, layout.header_indexes
        rows = takewhile(lambda item: item[0] < layout.start, self._iter_rows(0, dialect))
        skipped = [
            ("preamble" if index < header_stop else "comment" if line[0] == "#" else "head", index)
            for index, line in enumerate(self._lines[: layout.start])
            if index not in header and line.strip(f'{dialect.sep} \t"')
        ]
        head = [normalize_row(row) for _, row in rows][-_MAX_HEAD_ROWS:]
        layout = self._add_row_names(layout._replace(head=head, skipped=skipped))
        return layout._replace(has_hash_labels=self._has_hash_labels(layout))

    def _has_hash_labels(self, layout: TableLayout) -> bool:
        """Return whether the first column is text, and no "#" comment precedes the header."""
        lines_above = self._lines[: next(iter(layout.header_indexes), layout.start)]
        if 0 in layout.get_indexes() or any(line.lstrip().startswith("#") for line in lines_above):
            return False
        cells = [cell for cell in layout.get_column(0) if not is_missing(cell.strip("#"))]
        lines = list(filter(None, self._lines[layout.start :][:_SAMPLE_ROWS]))
        is_mostly_hashes = 2 * sum(bool(re.match(r"#\w", line)) for line in lines) >= len(lines)
        is_numeric = cells and all(map(is_number_or_date, cells)) and not is_mostly_hashes
        return not is_numeric or 0 in layout.get_indexes("by")

    def _match_request(self, column_specs: ColumnSpecs) -> TableLayout:
        names = [candidate_names[-1] for _, candidate_names in column_specs]
        are_numbers = all(map(str.isdecimal, names))
        if not self._options.header or (are_numbers and self._is_headerless(set(names))):
            layout = self._body
        elif layout := self._find_header(column_specs):
            return layout
        columns = f"the columns {format_names([spec.spellings[0] for spec in column_specs])}"
        layout = layout or self._infer_layout(columns)
        if self._options.header and not layout.header_indexes and not are_numbers:
            raise ValueError(
                f"{self._file.label} has no header with {columns} in its first 1,000 lines; "
                "in a file with no header, the columns are numbered from 1"
            )
        matches = match_columns(column_specs, layout.names, self._file.label, self._partitions)
        return layout._replace(matches=matches)

    def _infer_layout(self, expected_columns: str) -> TableLayout:
        """Return the layout with the most likely header, or else with numbered columns."""
        if body := self._body:
            layout = (self._options.header and self._find_header(())) or body
            width = max(map(count_fields, body.sample if layout is body else [layout.names]))
            return layout._replace(names=[name.strip() for name in layout.names[:width]])
        advice = f"if its separator is unusual, give it, as in {format_option('sep', ':')}"
        if "\0" in self._lines[0]:
            advice = (
                f"it has NUL bytes: if it is text, try {format_option('encoding', 'utf-16-le')}"
            )
        raise ValueError(
            f"{self._file.label} has no table with {expected_columns} in its first 1,000 lines; "
            f"{advice}"
        )

    def _find_header(self, column_specs: ColumnSpecs) -> TableLayout | None:
        """Return the layout for the last header candidate above the first value, or None.

        A candidate has the requested names and the width of the rows below it. If no columns are
        requested, any line of the table's width that is not data is a candidate.
        """
        partition_names = set(map(normalize_name, self._partitions))
        by_position = not all(
            candidate_names[-1].isdecimal() for _, candidate_names in column_specs
        )
        keywords = [  # Lines with none of `keywords` are skipped without being split.
            normalize_name(name).replace('"', " ").strip().rpartition(" ")[2]
            for _, candidate_names in column_specs[:_SAMPLE_ROWS]
            for name in candidate_names
            if not (by_position and candidate_names[-1].isdecimal())
            and normalize_name(name) not in partition_names
        ]
        header = fallback = None
        stop = _MAX_HEADER_INDEX
        for index, line in enumerate(self._lines):
            if index >= stop:
                break
            if line.count('"') % 2:  # A quoted name may span lines.
                line = " ".join(self._lines[index : index + _SAMPLE_ROWS])
            if not line.strip() or (
                keywords and not any(map(normalize_name(line).__contains__, keywords))
            ):
                continue
            candidates = (
                self._validate_requested_header(layout, column_specs, by_position)
                if column_specs
                else self._validate_inferred_header(layout, header)
                for layout in self._iter_candidates(index, header)
            )
            best_candidate = max(filter(None, candidates), key=_rank_header, default=None)
            if best_candidate and _get_width_ratio(best_candidate) >= 0.5:
                header = best_candidate
                indexes = [match.position for match in best_candidate.matches] or range(
                    len(best_candidate.names)
                )
                rows = self._iter_rows(best_candidate.start, best_candidate.dialect)
                starts = (
                    i for i, row in rows if any(map(is_number_or_date, select_cells(row, indexes)))
                )
                stop = min(stop, next(starts, stop))
            elif best_candidate and not best_candidate.dialect.is_comment(line):
                fallback = fallback or best_candidate
        if not header and fallback and fallback.dialect.is_aligned:
            is_title = self._body and not self._body.dialect.is_aligned
            return None if is_title else fallback
        # `fallback` has the requested names but not the width of the data rows, so reading those
        # rows raises ValueError.
        return header or fallback

    def _iter_candidates(
        self, index: int, previous_header: TableLayout | None
    ) -> Iterator[TableLayout]:
        """Yield layouts with line `index` as header, per dialect, with and without its prefix."""
        line, *lines_below = self._lines[index : index + _SAMPLE_ROWS]
        is_delimited = previous_header and not (
            previous_header.dialect.is_aligned or self._is_comment(previous_header)
        )
        for dialect in self._dialects:
            if is_delimited and dialect.is_comment(line):
                continue
            for header_text in dict.fromkeys([_HEADER_PREFIX.sub("", line), line]):
                names, count = next(
                    dialect.iter_rows(text + "\n" for text in [header_text, *lines_below])
                )
                names = names if dialect.has_quotes else [name.strip('"') for name in names]
                has_word_prefix = header_text != line and line.lstrip()[0].isalpha()
                if dialect.is_aligned or not has_word_prefix:
                    yield TableLayout(
                        dialect, names, index + count, [], range(index, index + count)
                    )

    def _validate_requested_header(
        self, layout: TableLayout, column_specs: ColumnSpecs, by_position: bool
    ) -> TableLayout | None:
        """Return `layout` with `matches` and `sample`, or None if it lacks a requested name."""
        index, names = layout.header_indexes[0], layout.names
        rows_below = islice(self._iter_rows(layout.start, layout.dialect), _MAX_HEAD_ROWS)
        rows = (row for _, row in rows_below if len(row) == len(names))
        extra_names = list(takewhile(lambda row: not any(map(is_number_or_date, row)), rows))
        location = f"{self._file.label}, line {self._file.first_line + index}"
        try:
            matches = match_columns(
                column_specs, names, location, self._partitions, extra_names, by_position
            )
        except ColumnNotFoundError:
            return None
        except ValueError:  # Duplicate names are an error only in the actual header.
            if self._is_comment(layout) or _get_width_ratio(self._read_sample(layout)) < 0.5:
                return None
            raise
        layout = self._read_sample(layout._replace(matches=matches))
        if self._is_data_row_match(layout):
            return None
        return layout._replace(sample=self._skip_unit_rows(layout).sample)

    def _validate_inferred_header(
        self, layout: TableLayout, previous_header: TableLayout | None
    ) -> TableLayout | None:
        """Return `layout` with its `sample`, or None if its line is not a header for `_body`."""
        body, index, names = self._body, layout.header_indexes[0], layout.names
        if not body or layout.dialect != body.dialect or index > self._first_data_index:
            return None
        if self._is_comment(layout):
            is_header = index + 1 == body.start and len(names) == len(body.names)
            is_header &= not _HEADER_PREFIX.match(names[0])
        elif index == self._first_data_index:
            is_header = not previous_header and _has_years(names, body)
        else:
            is_header = index >= body.start and len(names) > 1 and count_fields(names) > 0
        if (
            previous_header
            and not self._is_comment(previous_header)
            and all(map(is_word, previous_header.names[1:]))
        ):
            is_wide = count_fields(names) >= count_fields(previous_header.names)
            is_header &= (
                is_wide
                and index > previous_header.start
                and any(map(is_number_or_date, body.sample[-1]))
            )
        return self._read_sample(layout) if is_header else None

    def _is_data_row_match(self, layout: TableLayout) -> bool:
        """Return whether numeric names, such as 1960 and 2014, were matched in a row of data."""
        index, names = layout.header_indexes[0], layout.names
        indexes = [match.position for match in layout.matches]
        if index == 0 or not all(map(is_number_or_date, select_cells(names, indexes))):
            return False
        may_be_positions = all(
            match.name.isdecimal() and int(match.name) <= len(names) for match in layout.matches
        )
        lines = self._lines[0 if may_be_positions else index - 1 : index]
        rows = map(layout.dialect.split_line, lines)
        rows_above = [select_cells(row, indexes) for row in rows if len(row) == len(names)]
        if any(all(map(is_number_or_date, cells)) for cells in rows_above):
            return True
        has_names_above = rows_above and all(map(is_word, rows_above[-1]))
        if may_be_positions and has_names_above and not layout.dialect.is_comment(lines[-1]):
            raise self._make_ambiguity_error(index, names)
        return False

    def _is_headerless(self, names: set[str]) -> bool:
        """Return whether the table has no header, so that numeric `names` are column positions."""
        if not (body := self._body):
            return False
        first_row = [cell.strip() for cell in body.sample[0]]
        if (
            not names <= set(body.names)
            or not _is_data_row(first_row, body)
            or _has_years(first_row, body)
        ):
            return False
        if not names <= set(first_row) or any(
            is_number_or_date(cell) and not cell.isdecimal() for cell in first_row
        ):
            return True
        # 0, 1, 2, ... are pandas' default column names.
        if [cell for cell in first_row if cell][:3] == ["0", "1", "2"]:
            return False
        raise self._make_ambiguity_error(body.start, first_row)

    def _make_ambiguity_error(self, index: int, row: list[str]) -> ValueError:
        line = self._file.first_line + index
        return ValueError(
            f"{self._file.label}, line {line}: {format_names(row)} could be column names or data; "
            f"give {NO_HEADER} and the columns' positions, "
            f"and if they are names, also {self._options.format_skip_advice(line)}"
        )

    @cached_property
    def _body(self) -> TableLayout | None:
        """The layout without a header, in the dialect whose rows best agree in field count."""
        candidates = []
        line_count = sum(size < _SAMPLE_BYTES for size in accumulate(map(len, self._lines)))
        for dialect in self._dialects:
            items = islice(self._iter_rows(0, dialect), max(line_count, _SAMPLE_ROWS))
            rows = [row for _, row in items]
            # The first half of `rows` may be a preamble.
            rows = rows[-max(len(rows) // 2, _SAMPLE_ROWS) :]
            sample = rows[-_SAMPLE_ROWS:]
            splits_numbers = (
                dialect.sep == ","
                # A cell such as "5 2" results from splitting "1,5 2,5" at its decimal commas.
                and any(re.fullmatch(r"\d+ +-?\d+", cell) for row in rows[-3:] for cell in row)
            )
            has_values = any(is_number_or_date(cell) for row in sample for cell in row)
            for width, count in Counter(len(row) for row in rows if len(row) > 1).most_common(1):
                if 2 * count >= len(rows) or not dialect.is_aligned:
                    layout = TableLayout(dialect, [str(i + 1) for i in range(width)], 0, sample)
                    candidates.append(
                        ((has_values, not splits_numbers, 2 * count > len(rows)), layout)
                    )
        if not candidates:
            return None
        _, body = max(candidates, key=lambda candidate: candidate[0])
        start = None
        for index, row in self._iter_rows(0, body.dialect):
            if (
                len(row) == len(body.names)
                or is_number_or_date(row[0])
                or sum(map(is_number_or_date, row)) > 1
            ):
                start = index if start is None else start
                if _is_data_row(row, body):
                    break
            elif body.dialect.is_aligned:
                start = None  # Earlier lines matched the width by coincidence, so reset `start`.
        return None if start is None else self._read_sample(body._replace(start=start))

    @cached_property
    def _first_data_index(self) -> int:
        body = self._body
        assert body is not None
        rows = self._iter_rows(body.start, body.dialect)
        return next((index for index, row in rows if _is_data_row(row, body)), len(self._lines))

    def _is_comment(self, layout: TableLayout) -> bool:
        return layout.dialect.is_comment(self._lines[layout.header_indexes[0]])

    def _iter_rows(self, start: int, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
        """Yield the line index and fields of each row from `start`, except blanks and comments."""
        lines = islice(self._lines, start, None)
        index = start
        for fields, count in dialect.iter_rows(
            "" if dialect.is_comment(line) else line for line in lines
        ):
            if count_fields(fields):
                yield index, fields
            index = start + count

    def _read_sample(self, layout: TableLayout) -> TableLayout:
        rows = islice(self._iter_rows(layout.start, layout.dialect), _SAMPLE_ROWS)
        return layout._replace(sample=[row for _, row in rows])

    def _skip_unit_rows(self, layout: TableLayout) -> TableLayout:
        """Advance `layout.start` past the extra header rows, if data rows follow them.

        Extra header rows hold units, field formats, horizontal rules or more column names.
        """
        result, dialect, count = layout, layout.dialect, 0
        for index, line in enumerate(self._lines[layout.start :], layout.start):
            row = dialect.split_line(line)
            if not count_fields(row) or (re.match(r" *#+(\s|$)", line) and layout.is_note(row)):
                continue
            if not layout.is_note(row) and not all(map(_FIELD_FORMAT.fullmatch, row)):
                return result
            next_layout = self._read_sample(layout._replace(start=index + 1))
            words = [column for column, cell in enumerate(row) if is_word(cell)]
            if not (
                not all(map(is_missing, select_cells(row, layout.get_indexes())))
                or any(map(next_layout.has_values, words))
                or (dialect.is_aligned and len(row) < len(layout.names))
                or not "".join(row).strip("-=+:| ")
            ):
                return result  # `row` is data with missing values, not units.
            result, count = next_layout, count + 1
            if count > _MAX_HEAD_ROWS or (dialect.has_quotes and line.count('"') % 2):
                break
        return layout

    def _add_row_names(self, layout: TableLayout) -> TableLayout:
        """Prepend an empty column name if column 0 holds unnamed row names, as written by R."""
        width, indexes, first_cells = len(layout.names), layout.get_indexes(), layout.get_column(0)
        starts_with_words = 0 in indexes and all(map(is_word, first_cells))
        # Row names add one field to every row. If the last field is empty, it may be a trailing
        # separator, so also require that column 0 is requested but holds only words without digits.
        if {len(row) for row in layout.sample} != {width + 1} or (
            _get_width_ratio(layout) >= 0.5
            and not (starts_with_words and not re.search(r"\d", "".join(first_cells)))
        ):
            return layout
        ambiguous_layout = layout._replace(
            width_advice="if the header lacks a name, as for the row names that R writes, give "
            f"{NO_HEADER} and the columns' positions in the rows"
        )
        ends_with_words = all(map(is_word, layout.get_column(width)))
        if ends_with_words and not all(layout.has_values(index + 1) for index in indexes):
            # In aligned text, words in the surplus field are notes, not a shifted column.
            return layout if layout.dialect.is_aligned else ambiguous_layout
        lines = list(filter(None, map(str.strip, self._lines[layout.start :][:_SAMPLE_ROWS])))
        is_certain = starts_with_words or all(line.startswith('"') for line in lines)
        are_row_numbers = first_cells == [str(number + 1) for number in range(len(first_cells))]
        has_other_cause = (
            (layout.dialect.sep == "," and all(re.search(r"\d,\d", line) for line in lines))
            or (ends_with_words and all(map(layout.has_values, indexes)) and not are_row_numbers)
            or any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in first_cells)
            # A time in field 1 suggests a timestamp that was split at its space.
            or re.match(r"\d+:\d\d", layout.sample[0][1])
        )
        if len(set(first_cells)) < len(first_cells) or (has_other_cause and not is_certain):
            return ambiguous_layout
        matches = [match._replace(position=match.position + 1) for match in layout.matches]
        return layout._replace(names=["", *layout.names], matches=matches)


def _get_width_ratio(layout: TableLayout) -> float:
    """Return the fraction of sample rows as wide as the header, ignoring trailing empty fields."""
    min_width, max_width = count_fields(layout.names), len(layout.names)
    has_width = [min_width <= len(row) and count_fields(row) <= max_width for row in layout.sample]
    return sum(has_width) / len(has_width) if has_width else 1.0


def _rank_header(layout: TableLayout) -> tuple[bool, bool, float, bool]:
    """Return the sort key of one line's header candidates, in which higher is better."""
    has_spaces = layout.dialect.sep == WIDE_SPACES and any(" " in name for name in layout.names)
    ratio = _get_width_ratio(layout)
    return ratio >= 0.5, not layout.dialect.is_aligned, ratio, has_spaces


def _is_data_row(row: list[str], layout: TableLayout) -> bool:
    """Return whether a row has values, and no words, in the columns where the sample has values."""
    cells = select_cells(row, filter(layout.has_values, range(len(layout.names))))
    return any(map(is_number_or_date, cells)) and not any(map(is_word, cells))


def _has_years(row: list[str], layout: TableLayout) -> bool:
    """Return whether a row is a header of consecutive years, such as `Country,1960,1961,1962`."""
    years, data_years = (
        [int(cell) for cell in cells if re.fullmatch(r"[12]\d{3}", cell)]
        for cells in (row, layout.sample[-1])
    )
    return len(years) > (2 if data_years else 1) and years == list(range(years[0], years[-1] + 1))
