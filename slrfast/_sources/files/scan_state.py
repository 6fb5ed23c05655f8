"""The matching of column names, and the state of one pass over the files.

A pass accumulates the columns' formats, the skipped lines and possible "codes": numbers such as
-999 that stand for a missing value. A "summary" holds these results for one file, as cached JSON.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

lazy import polars as pl

from slrfast._columns.names import format_function_hint, normalize_name
from slrfast._data.request import ColumnSpec
from slrfast._sources.files.options import AS_IS, Options, format_option, format_ranges
lazy from slrfast._sources.files.inputs import File, PartitionDtypes
lazy from slrfast._sources.files.predicate import Predicate

type ColumnSpecs = Sequence[ColumnSpec]

WHERE = "where"  # The role of the columns that the predicate uses.
UNPARSED_ROLES = "by", WHERE  # Roles whose cells are ignored in deciding whether a line is data.

type Summary = dict[str, Any]

_FILL_VALUES = 1e20, 9.96921e36  # The fill values of climate models and of netCDF.

_MAX_ENTRIES = 20
_MAX_RANGES_PER_ENTRY = 50

_active_record: ContextVar[SkippedLines | None] = ContextVar("skipped_lines", default=None)


class Match(NamedTuple):
    """A requested column: its role, its name as requested, and its 0-based index in the file."""

    role: str
    name: str
    position: int


class ColumnNotFoundError(ValueError):
    """No candidate name of a requested column is among the file's names."""


def match_columns(
    column_specs: ColumnSpecs,
    names: Sequence[str],
    location: str,
    partitions: Sequence[str] = (),
    extra_names: Sequence[Sequence[str]] = (),
    by_position: bool = True,
) -> list[Match]:
    """Look up each column in `names`, `partitions`, the rows of `extra_names`, then by position.

    Partitions are indexed after `names`. An exact match wins over one that ignores outer spaces,
    which wins over one that also ignores case.
    """
    lookups = [
        (offset, normalize, row, dict[str, list[int]]())
        for offset, row in [
            (0, names),
            (len(names), partitions),
            *((0, row) for row in extra_names),
        ]
        for normalize in (str, str.strip, normalize_name)
    ]

    def find_indexes(name: str) -> list[int]:
        for offset, normalize, row, indexes_by_name in lookups:
            for index, cell in enumerate(() if indexes_by_name else row, offset):
                indexes_by_name.setdefault(normalize(cell), []).append(index)
            if indexes := indexes_by_name.get(normalize(name)):
                return indexes
        is_position = by_position and name.isdecimal() and 0 < int(name) <= len(names)
        return [int(name) - 1] if is_position else []

    matches = []
    for role, candidate_names in column_specs:
        for name in candidate_names:
            if len(indexes := find_indexes(name)) > 1:
                positions = " and ".join(str(index + 1) for index in indexes[:5])
                raise ValueError(
                    f"{location}: columns {positions} all match the name {name!r}; "
                    f"pass a column's position instead, as in '{indexes[0] + 1}'"
                )
            if indexes:
                matches.append(Match(role, name, indexes[0]))
                break
        else:
            raise ColumnNotFoundError(
                f"{location} has no column {candidate_names[0]!r}; its columns are "
                f"{format_names([*names, *partitions])}{format_function_hint(candidate_names[-1])}"
            )
    return matches


def format_cell(text: str) -> str:
    """Truncate and escape text from a file for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def format_names(names: Sequence[str]) -> str:
    """List at most 30 column names for a message."""
    listed_names = ", ".join(map(format_cell, names[:30]))
    return listed_names if len(names) <= 30 else f"{listed_names} and {len(names) - 30} more"


class ColumnFormats:
    """The time zones, decimal separators and units of each column, across all files of a fit.

    Each format is stored with the label of the first file that had it, for error messages.
    """

    def __init__(self) -> None:
        self._zones: dict[tuple[str, bool], str] = {}
        self._decimals: dict[tuple[object, str, bool], tuple[str, str]] = {}
        self._units: dict[str, dict[str, str]] = defaultdict(dict)
        self._number_kinds: dict[tuple[str, bool], str] = {}
        self.has_both_decimals = False

    def to_summary(self) -> list[Any]:
        """Return the formats of a single file, in a form that JSON can hold."""
        decimals = [key for key in self._decimals if isinstance(key[0], str)]
        units = [(name, unit) for name, units in self._units.items() for unit in units]
        return [list(self._zones), decimals, units, list(self._number_kinds)]

    def add_summary(self, summary: list[Any], file_label: str) -> None:
        """Add and check the formats that `to_summary` returned for `file_label`."""
        zones, decimals, units, number_kinds = summary
        for name, is_zoned in zones:
            self.add_zone(name, file_label, is_zoned)
        for name, decimal, is_certain in decimals:
            self.add_decimal(name, file_label, decimal, is_certain)
        for name, unit in units:
            self.add_unit(name, file_label, unit)
        for name, is_dates in number_kinds:
            self.add_number_kind(name, file_label, is_dates)

    def add_number_kind(self, name: str, file_label: str, is_dates: bool) -> None:
        """Reject a column that has YYYYMMDD dates in one file and other numbers in another."""
        kinds = self._number_kinds
        kinds.setdefault((name, is_dates), file_label)
        if (name, not is_dates) in kinds:
            raise ValueError(
                f"column {name!r} must have one type in all files; got YYYYMMDD dates in "
                f"{kinds[name, True]}, and a number that is not a valid YYYYMMDD date in "
                f"{kinds[name, False]}; give {format_option('date_format', '%Y%m%d')} to report "
                f"its line number, or {AS_IS} if the column holds numbers"
            )

    def add_zone(self, name: str, file_label: str, is_zoned: bool) -> None:
        """Reject a column that has times both with and without a zone."""
        self._zones.setdefault((name, is_zoned), file_label)
        if (name, not is_zoned) in self._zones:
            raise ValueError(
                f"column {name!r} must have a time zone in all files or in none; got "
                f"times with an offset or zone in {self._zones[name, True]}, "
                f"and times without a zone in {self._zones[name, False]}; fit the files separately"
            )

    def add_decimal(self, name: str, file_label: str, decimal: str, is_certain: bool) -> None:
        """Raise if a column or file has both decimal separators, and either was guessed."""
        for scope in (name, (file_label,)):
            if (scope, decimal, is_certain) in self._decimals:
                continue
            self._decimals[scope, decimal, is_certain] = file_label, name
            for guess, other in (".,", ",."):
                guessed_source, certain_match, uncertain_match = (
                    self._decimals.get((scope, *key))
                    for key in ((guess, False), (other, True), (other, False))
                )
                conflict = certain_match or uncertain_match
                self.has_both_decimals |= bool(conflict) and guess == decimal
                if guessed_source and conflict:
                    location = conflict[0] if scope == name else f"column {conflict[1]!r}"
                    guessed_file, guessed_name = guessed_source
                    raise ValueError(
                        f"{guessed_file}, column {guessed_name!r}: {guess!r} could be a decimal "
                        f"or a thousands separator, and in {location} the decimal separator is "
                        f"{other!r}; give {format_option('decimal', other)} if both use the "
                        "same decimal separator"
                        + (", or else fit them separately and merge the results" * (scope == name))
                    )

    def add_unit(self, name: str, file_label: str, unit: str) -> None:
        """Record `unit` ("" if unitless). Raise if a column mixes two units, or "%" and no unit."""
        units = self._units[name]
        units.setdefault(unit, file_label)
        for other, other_file in units.items():
            if other != unit and ((unit and other) or "%" in (unit, other)):
                raise ValueError(
                    f"column {name!r} must have one unit in all files; got {other or 'no unit'} in "
                    f"{other_file} and {unit or 'no unit'} in {file_label}; fit them separately"
                )


class ScanState:
    """The settings and accumulated results that the files of one pass over a scan share."""

    def __init__(
        self,
        column_specs: ColumnSpecs,
        options: Options,
        formats: ColumnFormats,
        dtypes: PartitionDtypes,
    ) -> None:
        self.column_specs, self.options, self.formats = column_specs, options, formats
        self.partition_dtypes = dtypes
        # The predicate's columns come last in `column_specs`.
        self.predicate: Predicate | None = None
        self.skipped = SkippedLines()
        self.used_options: set[str] = set()  # Names of the options that applied to some column.
        self.has_x = False  # True once a column that may hold dates has a non-null value.
        self._has_compact_dates = False
        # Files that `_BatchReader` parsed with another file's FileReader.
        self.batched_files: list[File] = []
        # Files whose JSON Lines keys are not yet validated.
        self.unvalidated_files: list[File] = []
        self._code_detectors: dict[str, _CodeDetector] = defaultdict(_CodeDetector)

    def fork_state(self) -> ScanState:
        """Return an empty state with the same settings, to read one file independently."""
        state = ScanState(self.column_specs, self.options, ColumnFormats(), self.partition_dtypes)
        state.predicate, state.unvalidated_files = self.predicate, self.unvalidated_files
        return state

    def to_summary(self, file_label: str) -> Summary:
        """Return this state's results for the file `file_label`, in a form that JSON can hold."""
        return {
            "formats": self.formats.to_summary(),
            "skipped": self.skipped.to_summary(),
            "used_options": sorted(self.used_options),
            "has_x": self.has_x,
            "has_compact_dates": self._has_compact_dates,
            "extremes": {
                name: detector.to_summary(file_label)
                for name, detector in self._code_detectors.items()
            },
        }

    def add_summary(self, summary: Summary, file_label: str) -> None:
        """Update this state from the `summary` of `file_label`, with the cross-file checks."""
        self.formats.add_summary(summary["formats"], file_label)
        self.skipped.add_summary(summary["skipped"], file_label)
        self.used_options.update(summary["used_options"])
        self.has_x |= summary["has_x"]
        self._has_compact_dates |= summary["has_compact_dates"]
        for name, detector in summary["extremes"].items():
            self._code_detectors[name].add_summary(detector, file_label)

    def add_compact_dates(self, name: str, file_label: str) -> None:
        """Record a column of YYYYMMDD dates, or raise if the request applies a function to it."""
        for _, candidate_names in self.column_specs:
            if name in candidate_names[1:]:
                raise ValueError(
                    f"{file_label}, column {name!r}: {candidate_names[0]} requires numbers; got "
                    "YYYYMMDD dates; if they are numbers, give "
                    f"{self.format_as_is_advice(file_label)}"
                )
        self._has_compact_dates = True

    def format_as_is_advice(self, file_label: str | None = None, totals: Iterable[int] = ()) -> str:
        """Return advice to set `as_is`, with options that keep the parsing of `file_label`.

        `as_is` disables YYYYMMDD detection and the skipping of lines, so `date_format` and
        `skip_lines` are added as needed. `totals` are further lines to skip.
        """
        advice = AS_IS
        if self._has_compact_dates:
            advice += f" with {format_option('date_format', '%Y%m%d')}"
        lines = list(totals)
        is_complete = not self.skipped.unlisted_count
        for (label, kind), ranges in self.skipped.ranges.items():
            if kind != "preamble" and file_label in (None, label):
                lines += (line for span in ranges for line in span)
                is_complete &= bool(file_label) or not self.options.has_many_files
        if not is_complete:
            return f"{advice}, after removing the lines under the header that are not data"
        return f"{advice} with {self.options.format_skip_advice(*lines)}" if lines else advice

    def add_values(self, name: str, values: pl.Series, locate_row: Callable[[int], str]) -> None:
        """Track the extremes of a text column. `locate_row` gives a row's file and line."""
        if values.dtype.is_numeric() and not self.options.as_is:
            self._code_detectors[name].add_values(values, locate_row)

    def validate_sentinels(self) -> None:
        """After the last row, reject values that are probably missing-value codes."""
        outliers = [
            (location, name, code)
            for name, detector in self._code_detectors.items()
            for code, location in detector.iter_outlying_codes()
        ]
        if not outliers:
            return
        location, name, _ = outliers[0]
        codes = {code: repr(code).removesuffix(".0") for _, _, code in outliers}
        advice = f"give {format_option('na_values', *self.options.na_values, *codes.values())}"
        for other, detector in self._code_detectors.items():
            other_codes = codes.keys() - {code for _, column, code in outliers if column == other}
            if other_codes & detector.code_locations.keys():
                advice = f"remove it from the file, because it is data in column {other!r}"
                break
            if any(detector.low <= code <= detector.high for code in other_codes):
                advice += f", which also drops that number from column {other!r}"
        raise ValueError(
            f"{location}, column {name!r}: {next(iter(codes.values()))} is an outlier that may be "
            f"a missing-value code; if it is a code, {advice}; "
            f"if it is data, give {self.format_as_is_advice()}"
        )


class _CodeDetector:
    """A column's possible codes, its negative minimum, and the range of its other values."""

    def __init__(self) -> None:
        self.code_locations: dict[float, str] = {}  # The first "file, line" of each code.
        self.low, self.high = math.inf, -math.inf
        self._minimum, self._minimum_count, self._minimum_location = 0.0, 0, ""

    def add_values(self, values: pl.Series, locate_row: Callable[[int], str]) -> None:
        remaining_values = values
        while (low := cast("float | None", remaining_values.min())) is not None:
            high = cast(float, remaining_values.max())
            code = next(filter(_is_sentinel, (low, high)), None)
            if code is None and not (low < 0 and low <= self._minimum):
                self._extend_range(low, high)
                return
            value = low if code is None else code
            rows = (values == value).arg_true()
            if code is not None:
                self.code_locations.setdefault(code, locate_row(rows[0]))
            else:
                self._add_minimum(low, len(rows), locate_row(rows[0]))
            remaining_values = remaining_values.filter(remaining_values != value)

    def to_summary(self, file_label: str) -> list[Any]:
        """Return the extremes of a single file, with `file_label` removed from locations."""
        codes = [
            (code, text.removeprefix(file_label)) for code, text in self.code_locations.items()
        ]
        minimum = (
            self._minimum,
            self._minimum_count,
            self._minimum_location.removeprefix(file_label),
        )
        return [codes, minimum, self.low, self.high]

    def add_summary(self, summary: list[Any], file_label: str) -> None:
        codes, (minimum, minimum_count, minimum_location), low, high = summary
        for code, location in codes:
            self.code_locations.setdefault(code, file_label + location)
        if minimum_count:
            self._add_minimum(minimum, minimum_count, file_label + minimum_location)
        self._extend_range(low, high)

    def _add_minimum(self, value: float, count: int, location: str) -> None:
        """Add `count` occurrences of a negative `value`, the first of which is at `location`."""
        if value > self._minimum:
            self._extend_range(value, value)
        elif value == self._minimum:
            self._minimum_count += count
        else:
            if self._minimum_count:
                self._extend_range(self._minimum, self._minimum)
            self._minimum, self._minimum_count, self._minimum_location = value, count, location

    def _extend_range(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)

    def iter_outlying_codes(self) -> Iterator[tuple[float, str]]:
        """Yield (code, location) for codes further than `high - low` from the other values."""
        low, high = self.low, self.high
        if self._minimum_count > 1 and 0 < high - low < low - self._minimum:
            yield self._minimum, self._minimum_location
        elif self._minimum_count:
            low, high = min(low, self._minimum), max(high, self._minimum)
        codes = self.code_locations if low <= high else {}
        for code in sorted(codes, key=lambda code: abs(code - low)):
            # `margin` is 10 times larger for a positive code such as 999, which may be valid data.
            margin = (high - low or max(abs(low), 1)) * (10 if 0 < code < _FILL_VALUES[0] else 1)
            if low - margin <= code <= high + margin:
                low, high = min(low, code), max(high, code)
            else:
                yield code, codes[code]


def _is_sentinel(value: float) -> bool:
    """Return whether all digits of `value` are 9, as in -999, or it is one of _FILL_VALUES."""
    magnitude = abs(value)
    # Format to 7 significant digits as well, to recognize a code that was rounded to float32.
    texts = str(magnitude), f"{magnitude:.7g}"
    return any(re.fullmatch(r"99+(\.0|\.9+)?|9\.9+", text) for text in texts) or any(
        math.isclose(magnitude, fill, rel_tol=1e-3 if fill > 1e20 else 1e-6)
        for fill in _FILL_VALUES
    )


class SkippedLines:
    """Line ranges by file and kind. Lines beyond the size limits are only counted."""

    def __init__(self) -> None:
        self.ranges: dict[tuple[str, str], list[range]] = {}
        self.unlisted_count = 0

    def add_lines(self, file_label: str, kind: str, lines: Iterable[int]) -> None:
        """Add the ascending `lines` to `self` and to any active `record_skipped_lines` record."""
        records = {self, _active_record.get() or self}
        for line in lines:
            for record in records:
                record._add_line((file_label, kind), line)

    def to_summary(self) -> list[Any]:
        """Return the lines of a single file, in a form that JSON can hold."""
        bounds_by_kind = {
            kind: [(lines.start, lines.stop) for lines in ranges]
            for (_, kind), ranges in self.ranges.items()
        }
        return [bounds_by_kind, self.unlisted_count]

    def add_summary(self, summary: list[Any], file_label: str) -> None:
        bounds_by_kind, unlisted_count = summary
        for kind, bounds in bounds_by_kind.items():
            self.add_lines(
                file_label, kind, (line for start, stop in bounds for line in range(start, stop))
            )
        self.unlisted_count += unlisted_count

    def _add_line(self, key: tuple[str, str], line: int) -> None:
        is_listed = key in self.ranges or len(self.ranges) < _MAX_ENTRIES
        ranges = self.ranges.setdefault(key, []) if is_listed else None
        if ranges and ranges[-1].stop == line:
            ranges[-1] = range(ranges[-1].start, line + 1)
        elif ranges is not None and len(ranges) < _MAX_RANGES_PER_ENTRY:
            ranges.append(range(line, line + 1))
        else:
            self.unlisted_count += 1

    def format_entries(self) -> tuple[str, ...]:
        """Return one entry per file and kind, such as "a.csv, lines 7:8: footer"."""
        entries, files = [], [file_label for file_label, _ in self.ranges]
        for (file_label, kind), ranges in sorted(
            self.ranges.items(), key=lambda item: (files.index(item[0][0]), item[1][0].start)
        ):
            noun = "lines" if ranges[1:] or ranges[0][1:] else "line"
            entries.append(f"{file_label}, {noun} {format_ranges(ranges)}: {kind}")
        if self.unlisted_count:
            entries.append(f"and {self.unlisted_count:,} more lines")
        return tuple(entries)


@contextmanager
def record_skipped_lines() -> Iterator[SkippedLines]:
    """Collect the lines skipped in all text files that are read inside the `with` block."""
    record = SkippedLines()
    with _active_record.set(record):
        yield record
