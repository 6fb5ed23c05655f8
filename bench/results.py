"""The settings and result types of benchmark cases."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    """The settings of one run of a part."""

    scale: float
    directory: Path

    def scale_size(self, full_size: int) -> int:
        """Return `full_size * scale`, but at least `min(full_size, 1000)`."""
        return max(round(full_size * self.scale), min(full_size, 1000))


class UnavailableError(Exception):
    """This machine cannot measure the case."""


def format_number(value: float) -> str:
    """Format `value` with at least three significant digits and no exponent."""
    if value == 0:
        return "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


UNIT_PREFIXES = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "B": ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")),
}


def format_quantity(
    value: float, unit: str, format_value: Callable[[float], str] = format_number
) -> str:
    """Format `value` with `unit`, adding an SI prefix to seconds ("s") and bytes ("B")."""
    if unit not in UNIT_PREFIXES:
        return format_value(value) + (unit if unit.startswith("×") else f" {unit}")
    prefixes = UNIT_PREFIXES[unit]
    multiplier, name = next((prefix for prefix in prefixes if value >= prefix[0]), prefixes[-1])
    return f"{format_value(value / multiplier)} {name}"


@dataclass(frozen=True)
class Measurement:
    """One tool's measured value."""

    name: str
    value: float
    unit: str = "s"
    note: str = ""
    is_peer: bool = False  # `is_peer` is False for a baseline, which runs a different job.

    def __str__(self) -> str:
        return format_quantity(self.value, self.unit) + (f" ({self.note})" if self.note else "")


@dataclass(frozen=True)
class Score:
    """A value with its `required` limit and its stricter `goal`."""

    value: float
    unit: str
    required: float | None = None
    goal: float | None = None
    is_upper_limit: bool = False
    description: str = ""

    def meets_limit(self, limit: float) -> bool:
        return self.value <= limit if self.is_upper_limit else self.value >= limit

    def format_limit_status(self, limit: float | None) -> str:
        if limit is None:
            return ""
        bound = format_quantity(limit, self.unit, "{:.3g}".format)
        status = "met" if self.meets_limit(limit) else "MISSED"
        return f"{'≤' if self.is_upper_limit else '≥'} {bound} {status}"

    def __str__(self) -> str:
        return f"{format_quantity(self.value, self.unit)} {self.description}".strip()


@dataclass(frozen=True)
class Result:
    """The measurements of slrfast and the other tools, and the resulting scores."""

    slrfast: Measurement
    others: Sequence[Measurement] = ()
    scores: Sequence[Score] = ()


@dataclass(frozen=True)
class Row:
    """A case's name with its `result`, or the `error` that prevented it."""

    name: str
    result: Result | None = None
    error: str = ""
    failed: bool = False


Cases = Iterator[tuple[str, Callable[[], Result]]]
SLRFAST = "slrfast"
