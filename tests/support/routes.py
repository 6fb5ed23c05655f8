"""The routes: every code path that can fit a given set of rows.

A route takes 1-D NumPy columns and returns the single regression of those rows. Batched routes add
filler series, groups or rows, which must not affect the result.
"""

import pickle
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import slrfast
from slrfast import Moments
from support.oracle import ROLLING_TOLERANCE, assert_accurate, fit_exact


def take_rows(rows, index):
    return {name: column[index] for name, column in rows.items()}


def split_rows(rows):
    """Split `rows` into 7 chunks of unequal size, at least two of them empty."""
    n = len(next(iter(rows.values())))
    edges = sorted([0, 0, min(n, 1), n // 3, n // 2, n // 2, n * 6 // 7, n])
    return [take_rows(rows, slice(*bounds)) for bounds in pairwise(edges)]


def make_filler(column, n):
    """Return `n` valid values of the dtype of `column`, independent of its values."""
    return (1 + np.arange(n) ** 2 % 97).astype(column.dtype)


def join_arrays(arrays, join_function=np.concatenate, **options):
    joined_array = join_function([np.asarray(array) for array in arrays], **options)
    if not any(map(np.ma.isMaskedArray, arrays)):
        return joined_array
    return np.ma.array(
        joined_array, mask=join_function([np.ma.getmaskarray(array) for array in arrays], **options)
    )


def accumulate_chunks(row_chunks, intercept=True, time_unit=None, **options):
    moments = Moments(time_unit=time_unit)
    for chunk in row_chunks:
        moments.update(**chunk, **options)
    return moments.fit(intercept=intercept)


def fit_single_call(rows, **options):
    return slrfast.fit(**rows, **options)


def fit_chunks(rows, **options):
    return accumulate_chunks(split_rows(rows), **options)


def fit_row_by_row(rows, **options):
    return accumulate_chunks((take_rows(rows, i) for i in range(len(rows["x"]))), **options)


def fit_merged(rows, intercept=True, time_unit=None, round_trip=lambda state: state, **options):
    rng = np.random.default_rng(len(rows["x"]))
    shuffled_rows = take_rows(rows, rng.permutation(len(rows["x"])))
    states = [
        Moments(time_unit=time_unit).update(**chunk, **options)
        for chunk in split_rows(shuffled_rows)
    ]
    while len(states) > 1:
        left_state, right_state = (states.pop(rng.integers(len(states))) for _ in range(2))
        states.append(round_trip(left_state) + right_state)
    return states[0].fit(intercept=intercept)


def fit_pickled(rows, **options):
    return fit_merged(rows, round_trip=lambda state: pickle.loads(pickle.dumps(state)), **options)


def save_and_load(state):
    with tempfile.TemporaryDirectory() as directory:
        state.save(Path(directory, "state.npz"))
        return Moments.load(Path(directory, "state.npz"))


def fit_stream(rows, **options):
    return slrfast.fit(**{name: name for name in rows}, data=iter(split_rows(rows)), **options)


def embed_in_series(rows, axis, series_count):
    """Return 2-D arrays with rows along `axis`, in which `rows` is series `series_count - 2`."""
    return {
        name: join_arrays(
            [
                *[make_filler(column, len(column))] * (series_count - 2),
                column,
                make_filler(column, len(column)),
            ],
            np.stack,
            axis=1 - axis,
        )
        for name, column in rows.items()
    }


def fit_axis_0(rows, **options):
    return slrfast.fit(**embed_in_series(rows, 0, 19), axis=0, **options)[17]


def fit_axis_1(rows, **options):
    return slrfast.fit(**embed_in_series(rows, 1, 3), axis=1, **options)[1]


def fit_shared_x(rows, **options):
    return slrfast.fit(**rows | embed_in_series({"y": rows["y"]}, 0, 19), **options)[17]


def fit_2d_chunks(rows, **options):
    return accumulate_chunks(split_rows(embed_in_series(rows, 0, 3)), **options)[1]


def prepend_filler(rows, filler_count):
    return {
        name: join_arrays([make_filler(column, filler_count), column])
        for name, column in rows.items()
    }


def embed_in_groups(rows, shuffle):
    """Return a table with `rows` as group 7, and 60 filler rows in groups 5 and 9."""
    table = prepend_filler(rows, 60) | {"by": np.repeat([5, 9, 7], [30, 30, len(rows["x"])])}
    keys = table["by"]
    if shuffle:
        return take_rows(table, np.random.default_rng(0).permutation(len(keys)))
    return take_rows(table, keys.argsort(kind="stable"))


def fit_sorted_groups(rows, **options):
    return slrfast.fit(**embed_in_groups(rows, shuffle=False), **options).group(7)


def fit_shuffled_groups(rows, **options):
    return slrfast.fit(**embed_in_groups(rows, shuffle=True), **options).group(7)


def fit_groups_in_spans(rows, **options):
    """Interleave enough filler rows that the kernel reduces the groups span by span."""
    n = len(rows["x"])
    keys = np.random.default_rng(0).permutation(np.repeat([5, 9, 7], [2100, 2100 + n // 2, n]))
    row_indices = np.r_[np.flatnonzero(keys != 7), np.flatnonzero(keys == 7)]
    table = take_rows(prepend_filler(rows, len(keys) - n), row_indices.argsort())
    return slrfast.fit(**table, by=keys, **options).group(7)


def fit_chunked_groups(rows, **options):
    return fit_chunks(embed_in_groups(rows, shuffle=True), **options).group(7)


def fit_row_window(rows, **options):
    window = len(rows["x"])
    return slrfast.rolling(**prepend_filler(rows, 37), window=window, min_periods=1, **options)[-1]


def fit_time_window(rows, **options):
    n = len(rows["x"])
    times, window = np.arange(37 + n).astype("M8[s]"), np.timedelta64(n, "s")
    table = prepend_filler(rows, 37)
    return slrfast.rolling(**table, window=window, times=times, min_periods=1, **options)[-1]


def fit_expanding_window(rows, **options):
    return slrfast.rolling(**rows, window=None, min_periods=1, **options)[-1]


class Route(NamedTuple):
    fit_rows: Callable
    is_batched: bool
    tolerance: float = 1e-13

    def fit(self, x, y, weights=None, **options):
        rows = {"x": x, "y": y} | ({} if weights is None else {"weights": weights})
        return self.fit_rows(
            {name: np.asanyarray(column) for name, column in rows.items()}, **options
        )

    def fit_and_verify(self, x, y, weights=None, new_x=(), **options):
        """Fit the rows, assert that the fit matches the exact one, and return it."""
        exact = fit_exact(x, y, weights, **options)
        fit = self.fit(x, y, weights, **options)
        assert_accurate(fit, exact, self.tolerance, new_x)
        assert fit.n_missing == exact.n_missing
        return fit


ROUTES = [
    *(
        Route(fit_rows, False)
        for fit_rows in (
            fit_single_call,
            fit_chunks,
            fit_row_by_row,
            fit_merged,
            fit_pickled,
            fit_stream,
        )
    ),
    *(Route(fit_rows, True) for fit_rows in (fit_axis_0, fit_axis_1, fit_shared_x, fit_2d_chunks)),
    *(
        Route(fit_rows, True)
        for fit_rows in (
            fit_sorted_groups,
            fit_shuffled_groups,
            fit_groups_in_spans,
            fit_chunked_groups,
        )
    ),
    *(
        Route(fit_rows, True, ROLLING_TOLERANCE)
        for fit_rows in (fit_row_window, fit_time_window, fit_expanding_window)
    ),
]
parametrize_routes = pytest.mark.parametrize(
    "route", ROUTES, ids=lambda route: route.fit_rows.__name__
)
