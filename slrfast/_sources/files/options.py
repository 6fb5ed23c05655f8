"""The reading options of a scan, and their formatting in error messages."""

import re
import shlex
import sys
from collections.abc import Iterable
from typing import NamedTuple

END_OF_FILE = sys.maxsize  # The `stop` of an open-ended line range such as "40:".

AS_IS = "as_is=True (--as-is)"
NO_HEADER = "header=False (--no-header)"
NO_QUOTES = "quote=None (--quote none)"


class Options(NamedTuple):
    """The reading options of `scan`."""

    sep: str | None
    decimal: str | None
    encoding: str
    na_values: tuple[str, ...]
    date_format: str | None
    header: bool
    skip_lines: tuple[range, ...]
    strip: str
    quote: str | None
    as_is: bool
    has_many_files: bool

    def format_skip_advice(self, *lines: int, to_end: bool = False) -> str:
        """Return the `skip_lines` option that adds `lines` to those already skipped."""
        ranges = (range(line, END_OF_FILE if to_end else line + 1) for line in lines)
        advice = format_option("skip_lines", format_ranges([*self.skip_lines, *ranges]))
        # `skip_lines` applies to every file of a scan, and other files may have data on `lines`.
        return f"{advice} in a fit of this file alone" if self.has_many_files else advice


def parse_ranges(text: str) -> tuple[range, ...]:
    """Parse inclusive line ranges such as "2,5:7,40:"."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(?=\S)([0-9]*)\s*(:?)\s*([0-9]*)\s*", part)
        first, colon, last = match.groups() if match else ("0", "", "")
        start = int(first or 1)
        stop = (int(last) + 1 if last else END_OF_FILE) if colon else start + 1
        if not 0 < start < stop or (last and not colon):
            raise ValueError(
                "skip_lines (--skip-lines) must be line numbers from 1 and ranges, "
                f"as in '2,5:7,40:'; got {text!r}"
            )
        ranges.append(range(start, stop))
    return tuple(_merge_ranges(ranges))


def format_ranges(ranges: Iterable[range]) -> str:
    """Format `ranges` as text that `parse_ranges` accepts."""

    def format_range(lines: range) -> str:
        if lines.stop == END_OF_FILE:
            return f"{lines.start}:"
        return f"{lines[0]}:{lines[-1]}" if len(lines) > 1 else f"{lines[0]}"

    return ",".join(map(format_range, _merge_ranges(ranges)))


def _merge_ranges(ranges: Iterable[range]) -> list[range]:
    merged_ranges: list[range] = []
    for lines in sorted(ranges, key=lambda lines: lines.start):
        if merged_ranges and lines.start <= merged_ranges[-1].stop:
            merged_ranges[-1] = range(
                merged_ranges[-1].start, max(merged_ranges[-1].stop, lines.stop)
            )
        else:
            merged_ranges.append(lines)
    return merged_ranges


def format_option(name: str, *values: str) -> str:
    """Format an option both as a Python argument and as a command-line flag."""
    literals = ", ".join(
        repr(value) if re.search(r'["\\]', value) else f'"{value}"' for value in values
    )
    literals = f"[{literals}]" if name == "na_values" else literals
    return f"{name}={literals} (--{name.replace('_', '-')} {shlex.join(values)})"
