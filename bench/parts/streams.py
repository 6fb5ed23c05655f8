"""Live states: keyed events, sliding windows, micro-batches and streams of tables."""

import datetime as dt
import gc
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import slrfast
from bench import timing
from bench.comparison import Candidate, Target, compare_times, target_speedup, target_time_ratio
from bench.jobs import create_rng, get_statistics, make_line_job
from bench.peers import arrays
from bench.peers import events as peers
from bench.peers.events import Consumer
from bench.results import SLRFAST, Cases, Measurement, Result, Run

KEY_COUNTS = 100, 100_000
WINDOW = 200
ROUND_COUNT, ROUND_EVENTS = 7, 20_000
TABLE_ROWS = 10_000
START_TIME = dt.datetime(2027, 1, 1)
BASELINE_EVENT, EVENT_LOOP = "a plain event", "a loop over its events"


@dataclass(frozen=True)
class Events:
    """Consecutive events, as columns of Python objects. There is one event per millisecond."""

    x: list[float]
    y: list[float]
    keys: list[str]
    first_index: int

    def to_rows(self) -> list[tuple]:
        return list(zip(self.x, self.y, self.keys, strict=True))

    def to_weighted_rows(self) -> list[tuple]:
        return [(x, y, key, 1 + x * x) for x, y, key in self.to_rows()]

    def to_timed_rows(self) -> list[tuple]:
        return [
            (*row, START_TIME + dt.timedelta(milliseconds=index))
            for index, row in enumerate(self.to_rows(), self.first_index)
        ]

    def to_rows_with_time_as_x(self) -> list[tuple]:
        return [(time, y, key) for _, y, key, time in self.to_timed_rows()]

    def to_batches(self, batch_rows: int) -> list[tuple]:
        """Return micro-batches of two arrays and a list of keys."""
        columns = np.array(self.x), np.array(self.y), self.keys
        starts = range(0, len(self.keys), batch_rows)
        return [tuple(column[i : i + batch_rows] for column in columns) for i in starts]


def make_keys(key_count: int) -> list[str]:
    return [f"device-{index}" for index in range(key_count)]


def generate_events(keys: list[str], round_events: int) -> Iterator[Events]:
    """Yield the warm-up events, and then rounds of `round_events` with uniformly random keys.

    The warm-up gives every key at least 3 rows, and fills the windows of 100 keys.
    """
    rng, first_index = create_rng(4), 0
    codes = np.tile(rng.permutation(len(keys)), max(3, 100 * WINDOW // len(keys)))
    while True:
        x, noise = rng.normal(size=(2, len(codes)))
        event_keys = [keys[code] for code in codes.tolist()]
        yield Events(x.tolist(), (2 * x + noise).tolist(), event_keys, first_index)
        first_index += len(codes)
        codes = rng.integers(len(keys), size=round_events)


@dataclass(frozen=True)
class StreamCandidate:
    """A stateful consumer, and the untimed function that converts events to its input."""

    name: str
    consume: Consumer
    convert: Callable[[Events], Sequence[tuple]] = Events.to_rows
    is_peer: bool = False
    is_checked: bool = True  # If True, the slope after the last event must match slrfast's.
    keys: list[str] | None = None  # If set, these keys replace the case's keys.


def compare_consumers(
    keys: list[str],
    candidates: list[StreamCandidate],
    *targets: Target,
    round_events: int = ROUND_EVENTS,
) -> Result:
    """Return each candidate's median time per event. `candidates[0]` must be slrfast.

    Each round has new events, because replayed times would make every row a late row.
    """
    streams = {
        candidate.name: generate_events(candidate.keys or keys, round_events)
        for candidate in candidates
    }
    samples: dict[str, list[float]] = {name: [] for name in streams}
    for round_index in range(1 + ROUND_COUNT):
        slopes = {}
        shift = round_index % len(candidates)
        for candidate in candidates[shift:] + candidates[:shift]:
            name = candidate.name
            call = partial(candidate.consume, candidate.convert(next(streams[name])))
            gc.freeze()  # Exclude the input and the existing states from garbage collection.
            seconds, slopes[name] = timing.time_call(call)
            samples[name].append(seconds / round_events)
        for name in (candidate.name for candidate in candidates if candidate.is_checked):
            if not math.isclose(slopes[name], slopes[SLRFAST], rel_tol=1e-6):
                raise AssertionError(
                    f"{name} must match slrfast's slope, {slopes[SLRFAST]}; got {slopes[name]}"
                )
    gc.unfreeze()
    medians = {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}
    other_measurements = [
        Measurement(candidate.name, medians[candidate.name], is_peer=candidate.is_peer)
        for candidate in sorted(candidates[1:], key=lambda candidate: medians[candidate.name])
    ]
    scores = [target.compute_score(medians, other_measurements[0].name) for target in targets]
    return Result(
        Measurement(SLRFAST, medians[SLRFAST], note="an event"), other_measurements, scores
    )


# Each slrfast consumer repeats the event loop, so that no extra function call is timed.


def prepare_updates(**options: Any) -> Consumer:
    """Return a consumer that calls `update` once per event or micro-batch."""
    state = slrfast.Moments(**options)

    def consume_events(events: Sequence[tuple]) -> float:
        for x, y, key in events:
            state.update(x, y, by=key)
        return state.get_statistic("slope", key if isinstance(key, str) else key[-1])

    return consume_events


def prepare_weighted_updates() -> Consumer:
    state = slrfast.Moments()

    def consume_events(events: Sequence[tuple]) -> float:
        for x, y, key, weight in events:
            state.update(x, y, by=key, weights=weight)
        return state.get_statistic("slope", key)

    return consume_events


def prepare_timed_updates(**options: Any) -> Consumer:
    state = slrfast.Moments(**options)

    def consume_events(events: Sequence[tuple]) -> float:
        for x, y, key, time in events:
            state.update(x, y, by=key, times=time)
        return state.get_statistic("slope", key)

    return consume_events


def prepare_slopes(**options: Any) -> Consumer:
    state = slrfast.Moments(**options)

    def consume_events(events: Sequence[tuple]) -> float:
        for x, y, key in events:
            state.update(x, y, by=key)
            slope = state.get_statistic("slope", key)
        return slope

    return consume_events


def prepare_group_fits(keys: list[str]) -> Consumer:
    """Return a consumer that fits a group per event. It adds the warm-up events as one batch."""
    state = slrfast.Moments()

    def consume_events(events: Sequence[tuple]) -> float:
        if not state.shape:
            x, y, event_keys = map(list, zip(*events, strict=True))
            return state.update(x, y, by=event_keys).group(keys[0]).fit().slope_p
        for x, y, key in events:
            state.update(x, y, by=key)
            pvalue = state.group(key).fit().slope_p
        return pvalue

    return consume_events


# EVENT_VARIANTS maps a variant's name to (consumer factory, event converter).
EVENT_VARIANTS = {
    "a weight": (prepare_weighted_updates, Events.to_weighted_rows),
    "a datetime as x": (prepare_updates, Events.to_rows_with_time_as_x),
    "a half-life in rows": (partial(prepare_updates, halflife=WINDOW), Events.to_rows),
    "a half-life in time": (partial(prepare_timed_updates, halflife="30min"), Events.to_timed_rows),
}


def measure_updates(key_count: int) -> Result:
    keys = make_keys(key_count)
    river_candidate = StreamCandidate("river", peers.prepare_river_updates(keys), is_peer=True)
    candidates = [StreamCandidate(SLRFAST, prepare_updates()), river_candidate]
    return compare_consumers(keys, candidates, target_speedup(1.3, 2.5))


def measure_slopes(key_count: int) -> Result:
    keys = make_keys(key_count)
    river_candidate = StreamCandidate("river", peers.prepare_river_slopes(keys), is_peer=True)
    candidates = [StreamCandidate(SLRFAST, prepare_slopes()), river_candidate]
    return compare_consumers(keys, candidates, target_speedup(2, 3.5))


def measure_variant(key_count: int, variant: str) -> Result:
    prepare_consumer, convert_events = EVENT_VARIANTS[variant]
    candidates = [
        StreamCandidate(SLRFAST, prepare_consumer(), convert_events),
        StreamCandidate(BASELINE_EVENT, prepare_updates(), is_checked=False),
    ]
    return compare_consumers(make_keys(key_count), candidates, target_time_ratio(2, 1.3))


def measure_window(key_count: int) -> Result:
    keys = make_keys(key_count)
    candidates = [
        StreamCandidate(SLRFAST, prepare_slopes(window=WINDOW)),
        StreamCandidate("river", peers.prepare_river_window(keys, WINDOW), is_peer=True),
        StreamCandidate("screamer", peers.prepare_screamer_window(keys, WINDOW), is_peer=True),
    ]
    targets = target_speedup(4, None, "river"), target_speedup(None, 1, "screamer")
    return compare_consumers(keys, candidates, *targets)


def measure_micro_batches(key_count: int, batch_rows: int, target: Target) -> Result:
    candidates = [
        StreamCandidate(
            SLRFAST, prepare_updates(), partial(Events.to_batches, batch_rows=batch_rows)
        ),
        StreamCandidate(EVENT_LOOP, prepare_updates()),
    ]
    return compare_consumers(make_keys(key_count), candidates, target)


def measure_group_fits(key_count: int) -> Result:
    keys, baseline_keys = make_keys(key_count), make_keys(KEY_COUNTS[0])
    baseline = StreamCandidate(
        "the same at 100 keys",
        prepare_group_fits(baseline_keys),
        is_checked=False,
        keys=baseline_keys,
    )
    candidates = [StreamCandidate(SLRFAST, prepare_group_fits(keys)), baseline]
    return compare_consumers(keys, candidates, target_time_ratio(1.5, None), round_events=1000)


# The following functions benchmark streams of tables.


def make_tables(library: str, row_count: int) -> list[Any]:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    make_table = {"Polars": pl.DataFrame, "Arrow": pa.table, "pandas": pd.DataFrame}[library]
    job = make_line_job(row_count)
    return [
        make_table({"x": job.x[i : i + TABLE_ROWS], "y": job.y[i : i + TABLE_ROWS]})
        for i in range(0, row_count, TABLE_ROWS)
    ]


def fit_stream(tables: list[Any]) -> tuple:
    return get_statistics(slrfast.fit("x", "y", data=iter(tables)))


def fit_by_updates(tables: list[Any]) -> tuple:
    state = slrfast.Moments()
    for table in tables:
        state.update("x", "y", data=table)
    return get_statistics(state.fit())


def measure_tables(library: str, fit_tables: Callable[[list], tuple], row_count: int) -> Result:
    tables = make_tables(library, row_count)

    def run_numpy() -> tuple:
        columns = ((table["x"].to_numpy(), table["y"].to_numpy()) for table in tables)
        return arrays.fit_two_pass_in_chunks(columns)

    return compare_times(
        partial(fit_tables, tables),
        [Candidate("NumPy two-pass", run_numpy)],
        target_speedup(1, 2),
        time_budget=0.5,
        row_count=row_count,
    )


def generate_cases(run: Run) -> Cases:
    for nominal_count in KEY_COUNTS:
        key_count, suffix = run.scale_size(nominal_count), f"{nominal_count:,} keys"
        yield f"One event, {suffix}", partial(measure_updates, key_count)
        yield f"One event and its key's slope, {suffix}", partial(measure_slopes, key_count)
        for variant in EVENT_VARIANTS:
            yield (
                f"One event with {variant}, {suffix}",
                partial(measure_variant, key_count, variant),
            )
        yield (
            f"One event and the slope of its window of {WINDOW} rows, {suffix}",
            partial(measure_window, key_count),
        )
        for batch_rows, target in {100: target_speedup(2, 5), 1000: target_speedup(5, 15)}.items():
            yield (
                f"Micro-batches of {batch_rows:,} rows, {suffix}",
                partial(measure_micro_batches, key_count, batch_rows, target),
            )
    yield (
        f"One event and `group(key).fit().slope_p`, {suffix}",
        partial(measure_group_fits, key_count),
    )
    routes = {"`fit(data=stream)`": fit_stream, "`update(data=table)`": fit_by_updates}
    for library, route in itertools.product(("Polars", "Arrow", "pandas"), routes):
        yield (
            f"200 {library} tables of {TABLE_ROWS:,} rows, {route}",
            partial(measure_tables, library, routes[route], run.scale_size(200 * TABLE_ROWS)),
        )
