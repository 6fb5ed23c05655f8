"""Time units and conversions between them."""

import contextlib
from typing import Any

import numpy as np

from slrfast._util.types import Array

_NANOSECONDS_PER_DAY = 86_400 * 10**9
NANOSECONDS = frozendict(
    ns=1,
    us=10**3,
    ms=10**6,
    s=10**9,
    m=60 * 10**9,
    h=3_600 * 10**9,
    D=_NANOSECONDS_PER_DAY,
    W=7 * _NANOSECONDS_PER_DAY,
    Y=1461 * _NANOSECONDS_PER_DAY // 4,
)
_TICKS_PER_NANOSECOND = frozendict({"ps": 10**3, "fs": 10**6, "as": 10**9})


def check_time_unit(unit: object) -> None:
    if not isinstance(unit, str) or unit not in NANOSECONDS:
        raise ValueError(f"time_unit must be one of {', '.join(NANOSECONDS)}, not {unit!r}")


def resolve_time_unit(time_unit: str | None) -> str:
    """Return the unit that the argument `time_unit` selects, which is days for None."""
    return "D" if time_unit is None else time_unit


def has_calendar_unit(dtype: np.dtype[Any]) -> bool:
    """Return whether the unit of `dtype` is months or years, whose length varies."""
    return np.datetime_data(dtype)[0] in ("M", "Y")


def cast_times(times: Array, finer_dtype: np.dtype[Any], argument: str) -> Array:
    """Cast `times` to `finer_dtype`. Raise ValueError on overflow, where NumPy would wrap."""
    if times.dtype == finer_dtype:
        return times
    with contextlib.suppress(OverflowError):
        converted_times = times.astype(finer_dtype)
        if np.array_equal(converted_times.astype(times.dtype), times, equal_nan=True):
            return converted_times
    raise ValueError(
        f"{argument} must be representable in its finest unit, but mixes {times.dtype} and "
        f"{finer_dtype} values, and some are outside the range of {finer_dtype}; convert them all "
        "to one unit"
    )


def get_tick_ratio(dtype: np.dtype[Any] | None, unit: str) -> tuple[int, int]:
    """Return the (numerator, denominator) that convert ticks of `dtype` to `unit`.

    Both are representable as float64.
    """
    if dtype is None:
        return 1, 1
    tick_unit, multiplier = np.datetime_data(dtype)
    numerator = multiplier * NANOSECONDS.get(tick_unit, 1)
    return numerator, NANOSECONDS[unit] * _TICKS_PER_NANOSECOND.get(tick_unit, 1)


def check_numeric_x_unit(time_unit: str | None, label: str = "x") -> None:
    """Raise ValueError unless `time_unit` is None. `label` names an x that holds numbers."""
    if time_unit is not None:
        raise ValueError(
            f"time_unit={time_unit!r} applies to dates and durations, but {label} holds numbers; "
            "omit time_unit, or convert x to datetime64 or timedelta64"
        )
