"""The rows that a state with a sliding window keeps. See src/events/windows.pxi."""

import sys
from typing import Any, NamedTuple

import numpy as np

from slrfast._state import decay
from slrfast._state.state import FIELDS, State, get_field
from slrfast._util.types import Array, Floats

# A Window is serialized like a Halflife, with one integer entry, "rows" or "nanoseconds". An
# optional "elapsed" entry indicates that the rows' times are durations instead of dates.
type Window = dict[str, Any]

# In a window row, x is in the state's time_unit if x is a time. The field "time" is in nanoseconds,
# and is 0 if the window is a row count.
ROW_FIELDS = ("x", "x_low", "y", "y_low", "weight", "time", "time_low")


class WindowRows(NamedTuple):
    """The rows in the window of each fit of a state, with the fits in C order."""

    window: Window
    # `counts` is int64 of shape (fits, 2): each window's row count and front stack size.
    counts: Array
    # `rows` has the shape (rows, len(ROW_FIELDS)), and is ordered by window and then oldest first.
    rows: Floats


def make_empty_rows(window: Window) -> WindowRows:
    return WindowRows(window, np.zeros((1, 2), np.int64), np.empty((0, len(ROW_FIELDS))))


def to_window_argument(window: Window | None) -> int | str | None:
    """Return `window` as a value of the public argument: a row count or a duration string."""
    if window is None or not decay.is_timed(window):
        return None if window is None else int(window["rows"])
    return decay.format_duration(window["nanoseconds"])


def validate_rows(window_rows: WindowRows, state: State) -> None:
    """Raise ValueError unless the kernel can read `window_rows` as the windows of `state`."""
    window, counts, rows = window_rows
    is_valid = (
        decay.has_valid_entries(window)
        and type(size := window.get("nanoseconds", window.get("rows"))) is int
        and 0 < size <= window.get("nanoseconds", sys.maxsize) < 2**256
    )
    if not is_valid:
        raise ValueError(f"window must be a positive row count or duration; got {window!r}")
    if state.labels.halflife is not None:
        raise ValueError(
            "halflife must be None in a state with a window; got "
            f"halflife={decay.to_halflife_argument(state.labels.halflife)!r}"
        )
    fit_count = state.values[0].size
    is_valid = (
        counts.dtype == np.int64
        and counts.shape == (fit_count, 2)
        and rows.dtype == np.float64
        and rows.shape == (counts[:, 0].sum(), len(ROW_FIELDS))
        and counts.min(initial=0) >= 0
        and counts.max(initial=0) <= min(window.get("rows", len(rows)), len(rows))
        and (counts[:, 1] <= counts[:, 0]).all()
    )
    if not is_valid:
        raise ValueError(
            f"window_rows must be float64 of shape (total row count, {len(ROW_FIELDS)}), and "
            f"window_counts int64 of shape ({fit_count}, 2) with 0 <= column 1 <= column 0 <= "
            f"{window.get('rows', 'total row count')}; got {rows.dtype} of shape {rows.shape} and "
            f"{counts.dtype} of shape {counts.shape}, with the counts "
            f"{np.array2string(counts.ravel(), threshold=8, separator=', ')}"
        )


def tag_fits(state: State, has_rows: bool = True) -> State:
    """Return a non-empty state with the n, labels and keys of `state`, and a tag for each fit.

    The tag is the fit's flat index plus 1, or 0 if `has_rows` is false. It is stored in the field
    log_weight, which is additive in a merge, so that `take_fits` can find each fit's original index
    after a merge or a selection.
    """
    values = np.zeros((len(FIELDS), *state.shape))
    values[0], values[1] = state.values[0], 1
    if has_rows:
        indexes = np.arange(1, values[0].size + 1)
        get_field(values, "log_weight")[...] = indexes.reshape(state.shape)
    return state._replace(values=values)


def take_fits(window_rows: WindowRows, tagged_state: State) -> WindowRows:
    """Return the windows of the fits in `tagged_state`, which derives from a result of `tag_fits`.

    A series with no window gets a missing value for each row of another series in its group.
    """
    window, counts, rows = window_rows
    tags = get_field(tagged_state.values, "log_weight").astype(np.intp)
    is_absent = tags == 0
    if tagged_state.labels.series is not None:
        tags = np.where(is_absent, tags.max(axis=-1, keepdims=True, initial=0), tags)
    # Tag 0 denotes a fit with no rows.
    counts = np.concatenate([np.zeros((1, 2), np.int64), counts])
    starts = np.cumsum(counts[:, 0]) - counts[:, 0]
    counts, starts = counts[tags.ravel()], starts[tags.ravel()]
    row_counts = counts[:, 0]
    rows = rows[
        np.repeat(starts - (np.cumsum(row_counts) - row_counts), row_counts)
        + np.arange(row_counts.sum())
    ]
    rows[np.repeat(is_absent.ravel(), row_counts), ROW_FIELDS.index("y")] = np.nan
    return WindowRows(window, counts, rows)


def get_latest_times(window_rows: WindowRows) -> Floats:
    """Return the time of each window's last row, of shape (2, fits), or NaN if it has none."""
    row_counts = window_rows.counts[:, 0]
    times = np.full((2, len(row_counts)), np.nan)
    last_rows = window_rows.rows[np.cumsum(row_counts)[row_counts > 0] - 1]
    times[:, row_counts > 0] = last_rows[:, ROW_FIELDS.index("time") :].T
    return times
