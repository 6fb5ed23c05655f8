"""Any interleaving of events, batches, reads, saves and loads equals the exact fit of the rows."""

import datetime as dt
import io
import pickle
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.discounted import assert_discounted_fit
from support.oracle import ROLLING_TOLERANCE, assert_accurate, fit_exact

import slrfast
from slrfast import Moments

START_TIME = dt.datetime(2027, 1, 1)
WINDOW_ROWS, HALFLIFE_ROWS, DURATION = 7, 5, dt.timedelta(seconds=10)
OPTIONS_BY_KIND = {
    "cumulative": {},
    "halflife of rows": {"halflife": HALFLIFE_ROWS},
    "halflife of time": {"halflife": DURATION},
    "window of rows": {"window": WINDOW_ROWS},
    "window of time": {"window": DURATION},
}
KEY_SETS = {"no keys": [None], "text": ["b", "a", "Zürich"], "integers": [7, -1, 2**40]}
STATISTICS = "n", "slope", "intercept", "slope_stderr", "slope_t", "slope_p", "sigma", "r2"
SEEDS = st.integers(0, 2**32 - 1)


class Row(NamedTuple):
    """One event. The fields are named as the parameters of `update`."""

    x: float | dt.datetime
    y: float
    weights: float
    times: dt.datetime
    by: object


def save_and_load(state):
    state.save(file := io.BytesIO(), metadata={"offset": 1})
    return Moments.load(io.BytesIO(file.getvalue()))


def to_array(values):
    return np.array(values, "M8[us]" if isinstance(values[0], dt.datetime) else None)


class LiveStateMachine(RuleBasedStateMachine):
    """Updates `state`, and records each key's rows in `rows_by_key` for the oracle."""

    def __init__(self, options, keys):
        super().__init__()
        self.options, self.keys, self.is_keyed = options, keys, keys != [None]
        self.is_timed = DURATION in options.values()
        self.state, self.rows_by_key, self.clock = Moments(**options), {}, START_TIME

    @initialize(x_offset=st.sampled_from([0.0, 1e9, START_TIME]), is_weighted=st.booleans())
    def select_columns(self, x_offset, is_weighted):
        self.x_offset = x_offset
        self.is_weighted = is_weighted and "halflife" not in self.options
        is_used = True, True, self.is_weighted, self.is_timed, self.is_keyed
        self.roles = [
            role for role, is_role_used in zip(Row._fields, is_used, strict=True) if is_role_used
        ]

    def generate_row(self, rng):
        """Return a row that may be late, missing, an outlier or of weight 0."""
        self.clock += dt.timedelta(seconds=int(rng.choice([0, 1, 2, 12], p=[0.3, 0.4, 0.28, 0.02])))
        delay = dt.timedelta(seconds=int(rng.integers(15) * (rng.random() < 0.2)))
        position = rng.normal()
        x_step = dt.timedelta(hours=position) if self.x_offset is START_TIME else position
        y = 3 * position + rng.normal() + rng.choice([0, 1e12, np.nan], p=[0.9, 0.04, 0.06])
        weight = rng.choice([0, 0.3, 1, 40], p=[0.1, 0.3, 0.3, 0.3]) if self.is_weighted else 1
        key = self.keys[rng.integers(len(self.keys))]
        return Row(self.x_offset + x_step, float(y), float(weight), self.clock - delay, key)

    def record_rows(self, seed, row_count):
        """Generate and record rows, and return their columns by role, as lists."""
        rng = np.random.default_rng(seed)
        rows = [self.generate_row(rng) for _ in range(row_count)]
        for row in rows:
            self.rows_by_key.setdefault(row.by, []).append(row)
        return {role: [getattr(row, role) for row in rows] for role in self.roles}

    def add_table(self, data):
        self.state.update(**{role: role for role in self.roles}, data=data)

    @rule(
        seed=SEEDS,
        row_count=st.integers(1, 6),
        event_format=st.sampled_from(["python", "numpy", "record"]),
    )
    def add_events(self, seed, row_count, event_format):
        columns = self.record_rows(seed, row_count)
        if event_format == "numpy":
            columns = {role: to_array(values) for role, values in columns.items()}
        for index in range(row_count):
            event = {role: values[index] for role, values in columns.items()}
            if event_format == "record":
                self.add_table(event)
            else:
                self.state.update(**event)

    @rule(
        seed=SEEDS,
        row_count=st.integers(2, 25),
        event_format=st.sampled_from(["lists", "arrays", "table", "stream"]),
    )
    def add_batch(self, seed, row_count, event_format):
        columns = self.record_rows(seed, row_count)
        if event_format == "lists":
            self.state.update(**columns)
        elif event_format == "arrays":
            self.state.update(**{role: to_array(values) for role, values in columns.items()})
        else:
            table = pl.DataFrame(columns)
            self.add_table(table if event_format == "table" else table.iter_slices(4))

    @precondition(lambda self: self.options in ({}, {"halflife": DURATION}))
    @rule(seed=SEEDS)
    def merge_state(self, seed):
        self.state += Moments(**self.options).update(**self.record_rows(seed, 5))

    @rule(seed=SEEDS, row_count=st.integers(1, 5))
    def reject_infinite_row(self, seed, row_count):
        rng = np.random.default_rng(seed)
        rows = [self.generate_row(rng) for _ in range(row_count)]
        rows[-1] = rows[-1]._replace(y=np.inf, weights=1.0)
        columns = {role: to_array([getattr(row, role) for row in rows]) for role in self.roles}
        with pytest.raises(ValueError, match="infinite"):
            self.state.update(
                **{role: array if row_count > 1 else array[0] for role, array in columns.items()}
            )

    @rule(
        round_trip=st.sampled_from(
            [save_and_load, Moments.copy, lambda state: pickle.loads(pickle.dumps(state))]
        )
    )
    def restore_state(self, round_trip):
        self.state = round_trip(self.state)

    @precondition(lambda self: len(self.rows_by_key) > 1)
    @rule(index=st.integers(0, 1))
    def drop_key(self, index):
        key = list(self.rows_by_key)[index]
        (keys,) = self.state.groups.values()
        self.state = self.state[keys != key]
        del self.rows_by_key[key]

    @precondition(lambda self: self.rows_by_key)
    @rule(index=st.integers(0, 2))
    def read_one_key(self, index):
        key = list(self.rows_by_key)[index % len(self.rows_by_key)]
        actual = [self.state.get_statistic(name, key) for name in STATISTICS]
        group = self.state.group(key) if self.is_keyed else self.state
        rows = self.select_retained_rows(key)
        used_rows = [row for row in rows if row.weights and not np.isnan(row.y)]
        assert actual[0] == group.n == len(used_rows)
        if len({row.x for row in used_rows}) < 2:
            assert np.isnan(actual[1:]).all()
            return
        fit = group.fit()
        np.testing.assert_array_equal(actual, [getattr(fit, name) for name in STATISTICS])
        self.assert_exact_fit(fit, rows)

    @precondition(lambda self: self.rows_by_key)
    @rule()
    def read_all_keys(self):
        if not self.is_keyed:
            self.read_one_key(index=0)
            return
        (keys,) = self.state.groups.values()
        assert keys.tolist() == sorted(self.rows_by_key)
        for key, fit in zip(keys.tolist(), self.state.fit(), strict=True):
            self.assert_exact_fit(fit, self.select_retained_rows(key))
        if self.is_timed:
            expected = [max(row.times for row in self.rows_by_key[key]) for key in keys.tolist()]
            np.testing.assert_array_equal(self.state.last_time, to_array(expected))

    def teardown(self):
        if self.rows_by_key:
            self.read_all_keys()

    def select_retained_rows(self, key):
        rows = self.rows_by_key[key]
        if "window" not in self.options:
            return rows
        if not self.is_timed:
            return rows[-WINDOW_ROWS:]
        cutoff = max(row.times for row in rows) - DURATION
        return [row for row in rows if row.times > cutoff]

    def assert_exact_fit(self, fit, rows):
        x, y, weights, times, _ = map(to_array, zip(*rows, strict=True))
        if "halflife" in self.options:
            row_ages = np.arange(len(rows))[::-1] / HALFLIFE_ROWS
            time_ages = (times.max() - times) / np.timedelta64(DURATION)
            assert_discounted_fit(fit, x, y, time_ages if self.is_timed else row_ages)
            return
        exact = fit_exact(x, y, weights)
        assert_accurate(fit, exact, ROLLING_TOLERANCE if self.options else 1e-13)
        assert fit.n_missing == exact.n_missing


@pytest.mark.parametrize("keys", KEY_SETS.values(), ids=KEY_SETS)
@pytest.mark.parametrize("options", OPTIONS_BY_KIND.values(), ids=OPTIONS_BY_KIND)
def test_any_interleaving_matches_exact_fit(options, keys):
    example_count = settings().max_examples // 10
    run_state_machine_as_test(
        lambda: LiveStateMachine(options, keys),
        settings=settings(max_examples=example_count, stateful_step_count=20),
    )


@pytest.mark.parametrize("window", [WINDOW_ROWS, DURATION], ids=["rows", "time"])
@pytest.mark.parametrize("outlier", [1e15, 1e90, np.nan])
def test_window_equals_rolling_before_and_after_an_outlier(window, outlier):
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=60), rng.normal(size=60), rng.uniform(1, 2, 60)
    x[20], y[25] = outlier, outlier
    columns = {"x": x, "y": y, "weights": weights, "by": np.arange(60) % 2}
    if window is DURATION:
        columns["times"] = np.arange(60).astype("M8[s]")
    expected = slrfast.rolling(**columns, window=window, min_periods=2)
    state, actual = Moments(window=window), []
    for index, key in enumerate(columns["by"]):
        state.update(**{role: values[index] for role, values in columns.items()})
        actual.append([state.get_statistic(name, key) for name in STATISTICS[:4]])
    for name, values in zip(STATISTICS, np.transpose(actual), strict=False):
        np.testing.assert_allclose(values, getattr(expected, name), ROLLING_TOLERANCE, err_msg=name)
