"""Inputs for each kind of state, independent of any random generator or maths library.

tests/fixtures stores the resulting states in each saved format. Never regenerate those files.
"""

import numpy as np

ROW = np.arange(24)
X = 1.7e12 + 1.1 * ROW
Y = np.where(ROW == 5, np.nan, 2 * ROW + (ROW * 7 % 5 - 2) / 4)
FIXTURE_ARGUMENTS = {
    "plain": {
        "x": "dose",
        "y": "response",
        "weights": "w",
        "data": {"dose": X, "response": Y, "w": 1 + ROW % 3},
    },
    "shaped": {
        "x": (ROW**2).astype("M8[h]"),
        "y": Y[:, None, None] * np.arange(1, 7).reshape(2, 3),
    },
    "keyed": {
        "x": X,
        "y": Y,
        "by": {
            "site": np.array(["Zürich", "", None], object)[ROW % 3],
            "batch": np.ma.array(2**62 + 1 + ROW // 12, mask=ROW % 3 == 1),
            "day": np.array(["2024-02-29", "NaT"], "M8[D]")[ROW // 12],
        },
    },
}
MONTHS_CSV = "t,kwh,month\n0,0,10\n1,1,10\n0,0,2\n1,2,2\n"


def make_labelled_arguments():
    """Return `update` arguments that use every kind of label added in format 2."""
    import pandas as pd

    size = pd.Categorical.from_codes(ROW % 2, ["small", "large"], ordered=True)
    day = pd.DatetimeIndex((ROW // 12).astype("M8[D]").astype("M8[us]"), tz="Europe/Oslo")
    table = {"x": X, "a": Y, "b": -ROW, "w": 1 + ROW % 3, "size": size, "day": day}
    return {"x": "x", "y": ["a", "b"], "weights": "w", "by": ["size", "day"], "data": table}


# WINDOW_KINDS maps a format 3 fixture's name to (window, column roles of its updates).
WINDOW_KINDS = {
    "rows": (5, ("weights",)),
    "duration": ("6s", ("times", "by")),
    "elapsed": ("6s", ("times",)),
    "series": (4, ("by",)),
}


def update_window(state, kind, start, stop):
    """Add the rows `start` to `stop` of a fixed sequence to a state of WINDOW_KINDS[`kind`]."""
    index = np.arange(start, stop)
    x, y = 2**60 + index * index % 17, np.where(index == 19, np.nan, index * 7 % 11 / 3)
    columns = {
        "weights": 1 + index % 3,
        "times": (index - 2 * (index % 5 == 0)).astype("m8[s]" if kind == "elapsed" else "M8[s]"),
        "by": np.where(index % 2, "a", "Zürich"),
    }
    if kind == "series":
        y = np.column_stack([y, -y, index])
    return state.update(x, y, **{role: columns[role] for role in WINDOW_KINDS[kind][1]})
