"""Half-lives, and merges of exponentially discounted states. See docs/method.md."""

import math
from typing import Any

import numpy as np

from slrfast import _kernel as kernel
from slrfast._util.time_units import NANOSECONDS
from slrfast._util.types import Array, Floats

# A half-life is serialized as one entry, "rows" or "nanoseconds". An optional "elapsed" entry
# indicates that the rows' times are durations instead of dates.
type Halflife = dict[str, float]

# These fields follow FIELDS: the sums under squared discounts, and the latest time in nanoseconds.
DECAY_FIELDS = tuple(
    name + suffix for name in ("weight2", "mean_x2", "sxx2", "latest") for suffix in ("", "_low")
)


def has_valid_entries(halflife: Any) -> bool:
    """Return whether the deserialized `halflife` is a dict with the keys of a Halflife."""
    valid_key_sets = {"rows"}, {"nanoseconds"}, {"nanoseconds", "elapsed"}
    return isinstance(halflife, dict) and set(halflife) in valid_key_sets


def is_valid(halflife: Any) -> bool:
    """Return whether the deserialized `halflife` is a valid Halflife."""
    return (
        has_valid_entries(halflife)
        and type(length := get_halflife_length(halflife)) is float
        and 0 < length < math.inf
    )


def is_timed(halflife: Halflife) -> bool:
    return "nanoseconds" in halflife


def get_halflife_length(halflife: Halflife) -> float:
    return halflife["nanoseconds" if is_timed(halflife) else "rows"]


def set_time_kind(halflife: Halflife, time_dtype: np.dtype[Any]) -> Halflife:
    """Return `halflife` with the "elapsed" entry set if `time_dtype` is timedelta64."""
    return {"nanoseconds": get_halflife_length(halflife)} | (
        {"elapsed": True} if time_dtype.kind == "m" else {}
    )


def has_elapsed_times(halflife: Halflife | None) -> bool:
    return halflife is not None and "elapsed" in halflife


def to_halflife_argument(halflife: Halflife | None) -> float | str | None:
    """Return `halflife` as the public argument takes it: a row count, or a duration as text."""
    if halflife is None or not is_timed(halflife):
        return halflife and get_halflife_length(halflife)  # type: ignore[return-value]
    return format_duration(get_halflife_length(halflife))


def format_duration(length: float) -> str:
    """Return `length` nanoseconds as text, in the largest unit that divides it."""
    for unit in ("D", "h", "m", "s", "ms", "us"):
        if length % NANOSECONDS[unit] == 0:
            return f"{int(length) // NANOSECONDS[unit]}{unit}"
    return f"{int(length) if length % 1 == 0 else np.format_float_positional(length)}ns"


def to_times(nanoseconds: Floats, is_elapsed: bool) -> Array:
    """Convert double-doubles, of shape (2, ...), to datetime64 or timedelta64, with NaT for NaN.

    The unit is microseconds, as in `datetime`, unless the precision or range needs another unit.
    """
    is_missing = np.isnan(nanoseconds[0])
    hi, lo = np.where(is_missing, 0.0, nanoseconds)
    max_time = np.abs(hi).max(initial=0)
    has_nanoseconds = ((np.fmod(hi, 1000) + np.fmod(lo, 1000)) % 1000).any()
    unit = next(
        (
            unit
            for unit in ("ns", "us", "ms", "s")[not has_nanoseconds :]
            if max_time < 2.0**63 * NANOSECONDS[unit]
        ),
        "D",
    )

    def to_ticks(time_hi: float, time_lo: float) -> int:
        return (round(time_hi) + round(time_lo)) // NANOSECONDS[unit]  # The int sum is exact.

    ticks = np.vectorize(to_ticks, [np.int64])(hi, lo)
    dtype = np.dtype(f"{'m' if is_elapsed else 'M'}8[{unit}]")
    return np.where(is_missing, np.array("NaT", dtype), ticks.view(dtype))


def require_same_halflife(left_halflife: Halflife | None, right_halflife: Halflife | None) -> None:
    if left_halflife != right_halflife and (
        to_halflife_argument(left_halflife) != to_halflife_argument(right_halflife)
    ):
        raise ValueError(
            "states must have the same halflife: a state with "
            f"halflife={to_halflife_argument(left_halflife)!r} cannot be merged with one with "
            f"halflife={to_halflife_argument(right_halflife)!r}"
        )


def require_same_time_kind(left_halflife: Halflife | None, right_halflife: Halflife | None) -> None:
    """Raise TypeError if one non-empty state has dates and the other has durations."""
    if has_elapsed_times(left_halflife) != has_elapsed_times(right_halflife):
        time_kinds = [
            "durations" if has_elapsed_times(halflife) else "dates"
            for halflife in (left_halflife, right_halflife)
        ]
        raise TypeError(
            "the times of a state must have one type, not both dates and durations; got "
            f"{' and then '.join(time_kinds)}; add the starting date to the durations, or subtract "
            "it from the dates"
        )


def count_absent_rows_as_missing(values: Floats) -> Floats:
    """Return a copy of `values` (fields, ..., series) with n + n_missing equal across series.

    With a half-life in rows, a series must also be discounted by the rows that it is absent from.
    """
    values = values.copy()
    values[1] = (values[0] + values[1]).max(axis=-1, keepdims=True) - values[0]
    return values


def require_mergeable(halflife: Halflife | None) -> None:
    """Raise ValueError for a half-life in rows: independent states have no defined row order."""
    if halflife is not None and not is_timed(halflife):
        raise ValueError(
            "halflife must be a duration or None to merge states; got "
            f"halflife={to_halflife_argument(halflife)!r}. States whose halflife counts rows "
            "cannot be merged, because the order of their rows is undefined; update one state "
            "with all the rows, or give the halflife as a duration"
        )


def merge_at(target: Floats, indexes: Array, source: Floats, halflife: Halflife) -> None:
    """Merge each state of `source` into `target`, in place, at its flat index in `indexes`."""
    indexes = np.ascontiguousarray(indexes, np.int32)
    source = np.ascontiguousarray(source)
    kernel.merge_discounted_at(
        target, indexes, source, get_halflife_length(halflife), is_timed(halflife)
    )


def merge_pair(earlier_values: Floats, later_values: Floats, halflife: Halflife) -> Floats:
    """Return the elementwise merge of two arrays of states, of shape (fields, ...)."""
    merged_values = earlier_values.copy()
    merge_at(merged_values, np.arange(merged_values[0].size), later_values, halflife)
    return merged_values
