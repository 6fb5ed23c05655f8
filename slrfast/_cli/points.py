"""The values of --predict (on the x axis) and --inverse (on the y axis)."""

import argparse
import contextlib
import copy
import datetime
import math
import re
import shlex
from collections.abc import Sequence

import numpy as np

from slrfast import Fit
from slrfast._columns.names import normalize_name, resolve_transform
from slrfast._util.time_units import NANOSECONDS

_ISO_DATE = re.compile(r"(\d{4}(?:-\d\d){0,2}|\d{4}-\d\d-\d\d[T ][\d:.]+)(Z|[+-]\d\d(?::?\d\d)?)?")


class Point:
    """A number or an ISO date, optionally prefixed with the name of its scale, as in ``dose=50``.

    ``2030`` parses as both a number and a date; the fit's `x_kind` selects one.
    """

    def __init__(self, text: str, role: str = "x") -> None:
        self._role, self._flag = role, "--predict" if role == "x" else "--inverse"
        self.text = text.strip()
        self.is_transformed = False
        self._scale, _, value_text = (part.strip() for part in self.text.rpartition("="))
        self._value_text = value_text
        self._number = _parse_number(value_text)
        self._date = _parse_date(value_text)
        if self._number is None and role == "y":
            raise argparse.ArgumentTypeError(f"must be a finite number; got {value_text!r}")
        if self._number is None and self._date is None:
            raise argparse.ArgumentTypeError(
                f"must be a finite number or a date such as 2030-01-31; got {value_text!r}"
            )

    def to_fit_scale(self, scales_by_series: Sequence[Sequence[str]]) -> Point:
        """Return this point on the scale of the fit.

        A series' scales run from its full name to its column: ``["log(a)^2", "log(a)", "a"]``.
        """
        role, flag = self._role, self._flag
        if len(scales_by_series) > 1:
            if self._scale or any(len(scales) > 1 for scales in scales_by_series):
                raise ValueError(
                    f"{flag} {self.text}: with several series of {role}, the value must have no "
                    "scale prefix and no series may be transformed; fit one series at a time"
                )
            return self
        (scales,) = scales_by_series
        fit_scale, column = scales[0], scales[-1]
        matching_scales = [
            scale
            for scale in scales
            if _normalize_scale_name(scale) == _normalize_scale_name(self._scale)
        ]
        if not matching_scales and (self._scale or len(scales) > 1):
            # A name such as m^2 may be a column and not a transformation, so the advice to use the
            # scale of `column` is conditional.
            advice = f"{flag} {quote_argument(f'{fit_scale}={self._value_text}')}"
            if column != fit_scale:
                argument = quote_argument(f"{column}={self._value_text}")
                advice += f", or {flag} {argument} if {role} was computed from {column}"
            raise ValueError(
                f"{flag} {self.text}: the value must name its scale, because {role} is "
                f"{fit_scale}; pass {advice}"
            )
        if len(scales) == 1:
            return self
        if self._number is None:
            raise ValueError(
                f"--predict {self.text}: the value must be a number, because {matching_scales[0]} "
                "holds numbers, not dates"
            )
        scaled_point = copy.copy(self)
        scaled_point.is_transformed = True
        scaled_point._number, scaled_point._date = float(self._number), None
        if transform := resolve_transform(fit_scale, matching_scales):
            with np.errstate(all="ignore"):
                scaled_point._number = float(
                    transform.function(np.array([scaled_point._number]))[0]
                )
            if not math.isfinite(scaled_point._number):
                raise ValueError(
                    f"{flag} {self.text}: the value must be in the domain of {fit_scale}, which "
                    "has no finite value at this point"
                )
        return scaled_point

    @property
    def y_value(self) -> float:
        """The value of a point of --inverse, which is always a number."""
        assert self._number is not None
        return self._number

    def get_label(self, fit: Fit) -> float | str:
        """Return the parsed value for display: a number, or an ISO date in UTC."""
        return str(self._date) if fit.x_kind == "datetime" else self._require_number(fit)

    def get_x_value(self, fit: Fit) -> float | np.datetime64 | np.timedelta64:
        """Return the value in the type of the fit's x."""
        if fit.x_kind == "number":
            return self._require_number(fit)
        if fit.x_kind == "timedelta":
            return _convert_to_timedelta(self._require_number(fit), fit.time_unit)
        if self._date is None:
            raise ValueError(
                f"--predict {self.text}: the value must be a date, because {fit.x_name} holds "
                "dates; pass a date such as 2030-01-31"
            )
        return self._date

    def _require_number(self, fit: Fit) -> float:
        if self._number is None:
            raise ValueError(
                f"--predict {self.text}: the value must be a number, because {fit.x_name} holds "
                "numbers, not dates"
            )
        return self._number


def quote_argument(text: str) -> str:
    """Shell-quote a flag's value. A leading space stops argparse from parsing "-a" as a flag."""
    return shlex.quote(f" {text}" if text.startswith("-") and text != "-" else text)


def _normalize_scale_name(name: str) -> str:
    """Case-fold `name` and remove its whitespace."""
    return normalize_name(name).replace(" ", "")


def _convert_to_timedelta(unit_count: float, unit: str) -> np.timedelta64:
    """Return `unit_count` times `unit` at the finest resolution that does not overflow int64."""
    for resolution in ("ns", "us", "ms", "s"):
        ticks = unit_count * NANOSECONDS[unit] / NANOSECONDS[resolution]
        if abs(ticks) < 2**63:
            return np.timedelta64(round(ticks), resolution)
    raise ValueError(f"--predict must be a duration below 2**63 seconds; got {unit_count} {unit}")


def _parse_number(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        if -(2**63) <= int(text) < 2**63:
            return int(text)  # A float would round a timestamp in nanoseconds.
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    return None


def _parse_date(text: str) -> np.datetime64 | None:
    match = _ISO_DATE.fullmatch(text)
    if not match:
        return None
    try:
        # NumPy parses nanoseconds but no UTC offset; `datetime` parses the offset.
        utc_offset = datetime.datetime.fromisoformat(text).utcoffset() if match[2] else None
        date = np.datetime64(match[1])
    except ValueError:
        return None
    if utc_offset:
        return date - np.timedelta64(int(utc_offset.total_seconds()), "s")
    return date if "T" in str(date) else date.astype("M8[D]")
