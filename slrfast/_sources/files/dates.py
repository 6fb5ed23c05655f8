"""Parsing text as dates and times, and inferring the order of day and month."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Literal

lazy import polars as pl

from slrfast._sources.files.header import MONTH_NAME
from slrfast._sources.files.options import AS_IS, format_option

type _TimeUnit = Literal["us", "ns"]

COMPACT_DATE = r"^\s*(?:1[6-9]|2[0-2])\d{6}\s*$"  # YYYYMMDD in the years 1600 to 2299.

_COMPACT_FORMAT = "%Y%m%d"
_TIME_OF_DAY = "%H:%M:%S%.f"
_DURATION = r"^(?P<minus>-)?(?P<H>\d{1,6}):(?P<M>[0-5]?\d):(?P<S>[0-5]?\d)(?:[.,](?P<f>\d{1,9}))?$"
_NANOSECONDS = {"H": 3600 * 10**9, "M": 60 * 10**9, "S": 10**9, "f": 1}
_NUMERIC_DATES = [
    separator.join(order)
    for separator in "-/."
    for order in (
        ("%Y", "%m", "%d"),
        ("%d", "%m", "%Y"),
        ("%m", "%d", "%Y"),
        ("%d", "%m", "%y"),
        ("%m", "%d", "%y"),
        ("%y", "%m", "%d"),
    )
]
_NAMED_DATES = ["%d %B %Y", "%d-%B-%Y", "%d/%B/%Y", "%d%B%Y", "%d. %B %Y", "%B %d, %Y", "%B %d %Y"]
_NAMED_DATES += ["%Y-%B-%d", "%d-%B-%y", "%d %B %y"]
_MONTHS = ["%Y-%m", "%Y/%m", "%m/%Y", "%B %Y", "%B-%Y"]
_TIMES = [" %H:%M:%S%.f", "T%H:%M:%S%.f", " %H:%M", "T%H:%M"]
_LOCAL_TIMES = ["", *_TIMES, " %I:%M:%S%.f %p", " %I:%M %p", ", %H:%M:%S", ", %I:%M:%S %p"]
_ZONED_TIMES = [time + zone for zone in ("%#z", " %#z", " UTC") for time in _TIMES]

_DIRECTIVE = re.compile(r"(%[-_0#.:369]*.)")
_TRANSLATIONS = frozendict(
    {
        "%c": "%a %b %e %H:%M:%S %Y",
        "%x": "%m/%d/%y",
        "%D": "%m/%d/%y",
        "%F": "%Y-%m-%d",
        "%X": "%H:%M:%S",
        "%T": "%H:%M:%S",
        "%R": "%H:%M",
        "%r": "%I:%M:%S %p",
        "%z": "%#z",  # Unlike chrono's %z and %:z, %#z accepts "Z".
        "%:z": "%#z",
        "%t": "%n",  # In chrono, %n matches any amount of whitespace.
    }
)
_DIRECTIVE_PATTERNS = frozendict(
    {"%Y": r"\d{4}", "%y": r"\d\d", "%j": r"\d{1,3}", "%B": MONTH_NAME, "%p": "[AaPp][Mm]"}
    | {"%.f": r"(?:\.\d+)?", "%#z": r"(?:[Zz]|[-+]\d\d(?::?\d\d)?)", "%n": r"\s*"}
    | {f"%{letter}": r"\d\d?" for letter in "mdHIMS"}
)


class DateParser:
    """Parses one column of dates. `infer_format` narrows the candidate `date_formats`."""

    def __init__(
        self,
        date_formats: list[str],
        time_formats: list[str],
        explicit_format: DateFormat | None = None,
    ) -> None:
        self._initial_formats = self._date_formats = date_formats
        # Each cell may use any of `time_formats`, because writers often omit a time of 00:00.
        self._time_formats = time_formats
        self._explicit_format = explicit_format
        self._ambiguous_cell = ""
        text = explicit_format.text if explicit_format else time_formats[0]
        self.is_zoned = re.search(r"%[#:]*z|%[s+]|(Z|UTC|GMT)$", text) is not None

    @classmethod
    def from_cell(cls, cell: str, date_format: str | None) -> DateParser | None:
        """Return a parser for a column whose first value is `cell`, or None if it is not a date."""
        if date_format is not None:
            explicit_format = DateFormat(date_format).resolve_offset(cell)
            parser = cls([explicit_format.layout], [""], explicit_format)
            # A numeric `cell` that does not parse is a number, as `date_format` may be for another
            # column. If `is_compact` (20240131 with %d%m%Y), it is an invalid date instead.
            is_compact = re.fullmatch(r"\d{6,}", cell) and re.fullmatch(
                r"(%[a-zA-Z]){2,}", explicit_format.text
            )
            is_number = not is_compact and re.fullmatch(r"[-+]?\d*[.,]?\d*([eE][-+]?\d+)?", cell)
            return (
                None if is_number and parser.parse_cells(pl.Series([cell]))[0] is None else parser
            )
        if re.fullmatch(r"[-+]?\d*[.,]?\d*", cell):
            return None
        if re.match(_DURATION, cell):
            return cls([_TIME_OF_DAY], [""])
        dates = _NUMERIC_DATES + _NAMED_DATES + _MONTHS
        dates = [date for date in dates if re.match(_to_pattern(date), cell)]
        for times in (_LOCAL_TIMES, _ZONED_TIMES):
            for time in times:
                if matching_formats := [
                    date for date in dates if re.fullmatch(_to_pattern(date + time), cell)
                ]:
                    return cls(matching_formats, list(dict.fromkeys([time, *times])))
        return None

    @classmethod
    def from_compact_column(cls, cell: str, column: Iterable[pl.Series]) -> DateParser | None:
        """Return a parser if `cell` and every other number of `column` is a YYYYMMDD date."""
        if not re.match(COMPACT_DATE, cell):
            return None
        parser = cls([_COMPACT_FORMAT], [""])
        for cells in column:
            numbers = cells.unique()
            numbers = numbers.filter(numbers.str.contains(r"^[-+\s.,]*\d[^\p{L}]*$"))
            if (
                not numbers.str.contains(COMPACT_DATE).all()
                or parser.parse_cells(numbers).has_nulls()
            ):
                return None
        return parser

    def infer_format(self, cells: pl.Series) -> bool:
        """Keep the formats that parse the most `cells`. Return False if their dates differ."""
        if len(self._date_formats) == 1:
            return True
        cells = cells.str.strip_chars()
        results = {date: self._parse_any_time(cells, date) for date in self._date_formats}
        min_nulls = min(result.null_count() for result in results.values())
        self._date_formats = [date for date in results if results[date].null_count() == min_nulls]
        first, *others = (results[date] for date in self._date_formats)
        for other in others:
            if not self._ambiguous_cell and (is_different := first.ne_missing(other)).any():
                self._ambiguous_cell = cells.filter(is_different)[0]
        return not others or not self._ambiguous_cell

    def classify_cells(self, cells: pl.Series) -> tuple[pl.Series, pl.Series] | None:
        """Return masks (ambiguous, unambiguous) of `cells`, or None if only one format remains."""
        if len(self._initial_formats) == 1:
            return None
        cells = cells.str.strip_chars()
        masks = [self._parse_any_time(cells, date).is_not_null() for date in self._initial_formats]
        counts = sum(masks[1:], masks[0].cast(pl.Int8))
        return counts > 1, counts == 1

    def finalize_format(self) -> tuple[str, str]:
        """Return (cell, error message) for a date whose day/month order is ambiguous.

        Call after the last cell.
        """
        formats = (date + self._time_formats[0] for date in self._date_formats)
        advice = " or ".join(format_option("date_format", text) for text in formats)
        return self._ambiguous_cell, (
            "could have its day and month in more than one order, and no other date "
            f"determines the order; give {advice}"
        )

    def parse_cells(self, cells: pl.Series) -> pl.Series:
        """Return datetimes in UTC, or durations for times of day; null for invalid cells."""
        explicit_format, date = self._explicit_format, self._date_formats[0]
        stripped_cells = cells.str.strip_chars()
        cells = explicit_format.prepare_cells(stripped_cells) if explicit_format else stripped_cells
        if not (explicit_format.has_year if explicit_format else date != _TIME_OF_DAY):
            if explicit_format and re.search(r"%-?[dembBj]", date):
                raise ValueError(
                    f"date_format must have a year for dates; got {explicit_format.text!r}"
                )
            values = cells.str.to_time(date, strict=False).cast(pl.Duration("ns"))
            pattern = explicit_format.duration if explicit_format else _DURATION
            if pattern and values.null_count() > cells.null_count():
                return values.fill_null(_parse_durations(stripped_cells, pattern))
            return values
        values = self._parse_any_time(cells, date)
        if "%y" in date and not explicit_format:
            is_ambiguous = (values.dt.year() % 100).is_between(40, 69)
            values = values.set(is_ambiguous.fill_null(False), None)
        has_nanoseconds = cells.str.contains(r"\.\d{7}").any()
        # Datetime("ns") overflows silently outside the years 1678 to 2261.
        if has_nanoseconds and values.dt.year().is_between(1678, 2261).all():
            return self._parse_any_time(cells, date, "ns").set(values.is_null(), None)
        return values

    def describe_invalid_cell(self, cell: str) -> str:
        """Return the error message for the invalid `cell`."""
        date_format = self._date_formats[0]
        text = (
            self._explicit_format.text
            if self._explicit_format
            else date_format + self._time_formats[0]
        )
        if (
            "%y" in text
            and not self._explicit_format
            and self._parse_any_time(pl.Series([cell]), date_format)[0]
        ):
            return (
                f"could be in either century; give {format_option('date_format', text)} "
                "to read 00 to 68 as 2000 to 2068, and 69 as 1969"
            )
        reason = f"is not a date in this column's format, {text!r}"
        if text == _COMPACT_FORMAT and not self._explicit_format and cell.isdecimal():
            return f"{reason}; if the column holds numbers, give {AS_IS}"
        return reason

    def _parse_any_time(
        self, cells: pl.Series, date_format: str, unit: _TimeUnit = "us"
    ) -> pl.Series:
        """Parse each cell as `date_format` plus the first of `_time_formats` that matches it."""
        values = self._parse_format(cells, date_format + self._time_formats[0], unit)
        for time in self._time_formats[1:]:
            if values.null_count() == cells.null_count() or date_format in _MONTHS:
                break
            if (
                cells.filter(values.is_null())
                .str.contains(f"^{_to_pattern(date_format + time)}$")
                .any()
            ):
                values = values.fill_null(self._parse_format(cells, date_format + time, unit))
        return values

    def _parse_format(self, cells: pl.Series, text: str, unit: _TimeUnit) -> pl.Series:
        # Timestamps with %S rarely repeat, so Polars' cache of parsed strings is off for them.
        values = cells.str.to_datetime(text, time_unit=unit, strict=False, cache="%S" not in text)
        values = values.dt.replace_time_zone(None)
        if (
            self._explicit_format
            and self._explicit_format.has_short_year
            and (is_69 := values.dt.year() == 2069).any()
        ):
            # For %y, `strptime` parses 69 as 1969, but Polars parses it as 2069.
            values = values.dt.offset_by("-100y").zip_with(is_69, values)
        if not self._explicit_format:
            is_valid = cells.str.contains(f"^{_to_pattern(text)}$")
        elif "%Y" in text:
            is_valid = (values.dt.year() >= 100) | cells.str.contains(r"\b00\d\d\b")
        else:
            return values
        return values if is_valid.all() else values.set(~is_valid.fill_null(False), None)


@cache
def _to_pattern(date_format: str) -> str:
    """Convert a format to a regular expression. Polars alone would accept "24" for %Y."""
    if date_format == _COMPACT_FORMAT:
        return r"\d{8}"
    return "".join(
        _DIRECTIVE_PATTERNS.get(part, ".+?")
        if index % 2
        else r"\s+".join(map(re.escape, re.split(r"\s+", part)))
        for index, part in enumerate(_DIRECTIVE.split(date_format))
    )


def _parse_durations(cells: pl.Series, pattern: str) -> pl.Series:
    """Parse durations that are not times of day, such as 36:00:00."""
    fields = cells.str.extract_groups(pattern).struct.unnest()
    if "f" in fields:
        fields = fields.with_columns(pl.col("f").str.pad_end(9, "0"))
    units = {name: unit for name, unit in _NANOSECONDS.items() if name in fields}
    terms = (pl.col(name).cast(pl.Int64, strict=False) * unit for name, unit in units.items())
    total = pl.sum_horizontal(terms) * pl.when(pl.col("minus").is_null()).then(1).otherwise(-1)
    durations = pl.when(pl.nth(1).is_not_null()).then(total).cast(pl.Duration("ns"))
    return fields.select(durations).to_series()


class DateFormat:
    """A `strptime` format, `text`, translated to `layout` for chrono, Polars' date parser.

    Cells must pass through `prepare_cells` first. `duration` is a regular expression for elapsed
    times, or None if the format has a date field.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        translated = _DIRECTIVE.sub(lambda match: _TRANSLATIONS.get(match[0], match[0]), text)
        # Literal text is at even indexes, and directives are at odd indexes.
        parts = _DIRECTIVE.split(translated)
        letters = {directive[-1] for directive in parts[1::2]} - {"n"}
        self.has_year = not letters.isdisjoint("YyGgCsv+")
        self.has_short_year = "y" in letters and "C" not in letters
        if not letters:
            raise ValueError(f"date_format must have directives such as %d/%m/%Y; got {text!r}")
        if "Z" in letters:
            raise ValueError(
                f"date_format must not have %Z, as a zone name has no unique offset; got {text!r}; "
                "use %z for offsets such as +01:00, or the literal name if every date has it"
            )
        if "z" in letters and not self.has_year:
            raise ValueError(f"date_format must have a year if it has an offset (%z); got {text!r}")

        self.duration = None if self.has_year else _build_duration_pattern(parts)

        # In Python, %f is a fraction of a second. In chrono, that is %.f, which includes the point.
        self._fraction_prefix = None
        if "%f" in parts:
            index = parts.index("%f")
            parts[index] = "%.f"
            if parts[index - 1].endswith("."):
                parts[index - 1] = parts[index - 1][:-1]
            else:
                self._fraction_prefix = _to_pattern("".join(parts[:index]))

        # Chrono has no defaults for omitted fields, so they are appended to `layout` and each cell.
        # `required_directives` maps a directive to the directive letters that set the same field.
        required_directives: dict[str, str] = {}
        if self.has_year and letters.isdisjoint("jUWVsv+"):
            required_directives |= {"%m": "mbBh", "%d": "de"}
        if not letters.isdisjoint("HIklMSfz"):
            required_directives |= {"%H": "HIkls", "%M": "Ms"}
        omitted_directives = [
            name
            for name, source_letters in required_directives.items()
            if letters.isdisjoint(source_letters)
        ]
        self._defaults = "".join(
            "|01" if name in ("%m", "%d") else "|00" for name in omitted_directives
        )
        self.layout = "|".join(["".join(parts), *omitted_directives])

    def prepare_cells(self, cells: pl.Series) -> pl.Series:
        """Insert "." before the fractional seconds, and append defaults for the omitted fields."""
        if self._fraction_prefix is not None:
            cells = cells.str.replace(rf"^({self._fraction_prefix})(\d)", "${1}.${2}")
        return cells + self._defaults if self._defaults else cells

    def resolve_offset(self, cell: str) -> DateFormat:
        """Return this format without %z if `cell` has no UTC offset, and otherwise `self`."""
        text = _DIRECTIVE.sub(lambda match: "" if match[0][-1] == "z" else match[0], self.text)
        if text == self.text:
            return self
        naive_format = DateFormat(text.strip())
        timestamps = naive_format.prepare_cells(pl.Series([cell])).str.to_datetime(
            naive_format.layout, strict=False
        )
        return self if timestamps.has_nulls() else naive_format


def _build_duration_pattern(parts: list[str]) -> str | None:
    """Build a duration regex with groups H, M, S and f, whose first field has no upper bound."""
    fields = [directive for directive in parts[1::2] if directive != "%n"]
    if not set(fields) <= {"%H", "%M", "%S", "%f"} or len(set(fields)) < len(fields):
        return None
    digits = dict.fromkeys(fields, r"[0-5]?\d") | {fields[0]: r"\d{1,6}", "%f": r"\d{1,9}"}
    patterns = (
        f"(?P<{part[1]}>{digits[part]})" if part in fields else _to_pattern(part) for part in parts
    )
    return f"^(?P<minus>-)?{''.join(patterns)}$"
