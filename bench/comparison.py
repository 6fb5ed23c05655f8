"""Time slrfast against other tools, verify that their results agree, and score the ratios."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench import timing
from bench.jobs import Job, prepare_slrfast
from bench.peers import PEERS, Peer
from bench.results import SLRFAST, Measurement, Result, Score
from bench.timing import Call


@dataclass(frozen=True)
class Candidate:
    """A call that is timed against slrfast's, and returns the same statistics in the same order."""

    name: str
    call: Call
    row_fraction: float = 1  # `row_fraction` is below 1 if the peer runs on truncated input.
    # If the candidate's job differs, `expected` returns slrfast's result for that job.
    expected: Call | None = None
    is_checked: bool = True
    is_peer: bool = True
    is_warm: bool = False  # If True, the first call needs no import or compilation.


def make_baseline(name: str, call: Call) -> Candidate:
    """Return an unverified candidate that does a different job, such as only reading the data."""
    return Candidate(name, call, is_checked=False, is_peer=False)


@dataclass(frozen=True)
class Target:
    """Limits on the ratio to the total time of `reference_names` (default: the fastest peer)."""

    required: float | None = None
    goal: float | None = None
    reference_names: Sequence[str] = ()
    is_upper_limit: bool = False

    def compute_score(self, seconds: dict[str, float], fastest_peer: str) -> Score:
        names = self.reference_names or [fastest_peer]
        reference_seconds, label = sum(seconds[name] for name in names), " + ".join(names)
        if self.is_upper_limit:
            ratio, description = seconds[SLRFAST] / reference_seconds, f"the time of {label}"
        else:
            ratio, description = reference_seconds / seconds[SLRFAST], f"the speed of {label}"
        return Score(ratio, "×", self.required, self.goal, self.is_upper_limit, description)


def target_speedup(
    required: float | None, goal: float | None = None, *reference_names: str
) -> Target:
    return Target(required, goal, reference_names)


def target_time_ratio(required: float | None, goal: float | None, *reference_names: str) -> Target:
    return Target(required, goal, reference_names, is_upper_limit=True)


def compute_quartiles(statistics: Sequence[Any]) -> np.ndarray:
    """Return quartiles of shape (len(statistics), 3), which do not depend on the group order."""
    quartiles_by_statistic = []
    for values in statistics:
        floats = np.ma.filled(np.asanyarray(values, dtype=float), np.nan)
        quartiles_by_statistic.append(np.quantile(floats[np.isfinite(floats)], [0.25, 0.5, 0.75]))
    return np.array(quartiles_by_statistic)


def check_agreement(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    """Require that the quartiles of `actual` and `expected` agree to a relative tolerance of 1e-3.

    The tolerance allows a peer's rounding errors, but detects wrong rows or weights.
    """
    tolerance = 1e-3 * np.abs(expected).max(axis=1, keepdims=True) + 1e-300
    if actual.shape != expected.shape or not (np.abs(actual - expected) <= tolerance).all():
        raise AssertionError(f"{name} must match slrfast's quartiles\n{expected}; got\n{actual}")


def run_warmup(slrfast_call: Call, candidates: Sequence[Candidate]) -> dict[str, float]:
    """Run every call once, verify the results, and return the seconds by name."""
    warmup_seconds = {}
    warmup_seconds[SLRFAST], statistics = timing.time_call(slrfast_call)
    slrfast_quartiles = (
        compute_quartiles(statistics)
        if any(candidate.is_checked for candidate in candidates)
        else None
    )
    for candidate in candidates:
        warmup_seconds[candidate.name], statistics = timing.time_call(candidate.call)
        if candidate.is_checked:
            expected = (
                compute_quartiles(candidate.expected()) if candidate.expected else slrfast_quartiles
            )
            check_agreement(candidate.name, compute_quartiles(statistics), expected)
    return warmup_seconds


def is_too_slow_to_repeat(candidate: Candidate, seconds: float, best_seconds: float) -> bool:
    """Return whether an `is_warm` candidate is timed only once, given its warm-up `seconds`.

    The limit is 1.5 s. If the time for all rows exceeds 3 * `best_seconds`, the limit is 0.25 s,
    or 0 s for truncated input.
    """
    if not candidate.is_warm:
        return False
    is_much_slower = seconds / candidate.row_fraction > 3 * best_seconds
    return seconds > 1.5 or (is_much_slower and (seconds > 0.25 or candidate.row_fraction < 1))


class Comparison:
    """A slrfast call and its candidates. The constructor runs and verifies each call once."""

    def __init__(
        self,
        slrfast_call: Call,
        candidates: Sequence[Candidate],
        *targets: Target,
        row_count: int = 0,
    ) -> None:
        self.candidates, self.targets, self.row_count = candidates, targets, row_count
        with warnings.catch_warnings(action="ignore"):  # Peers divide by zero in tiny groups.
            self.warmup_seconds = seconds = run_warmup(slrfast_call, candidates)
        best_seconds = min(
            (seconds[peer.name] / peer.row_fraction for peer in candidates if peer.is_peer),
            default=0,
        )
        self.repeated_calls = {SLRFAST: slrfast_call} | {
            candidate.name: candidate.call
            for candidate in candidates
            if not is_too_slow_to_repeat(candidate, seconds[candidate.name], best_seconds)
        }

    def build_result(self, median_seconds: dict[str, float]) -> Result:
        """Return the result, given the median time of each of `repeated_calls`."""
        seconds_by_name = self.warmup_seconds | median_seconds
        times = {SLRFAST: seconds_by_name[SLRFAST]} | {
            candidate.name: seconds_by_name[candidate.name] / candidate.row_fraction
            for candidate in self.candidates
        }
        other_measurements = [
            Measurement(
                candidate.name,
                times[candidate.name],
                note=format_timing_note(
                    candidate.name not in median_seconds, candidate.row_fraction
                ),
                is_peer=candidate.is_peer,
            )
            for candidate in sorted(self.candidates, key=lambda candidate: times[candidate.name])
        ]
        row_count = self.row_count
        per_row_note = (
            f"{Measurement(SLRFAST, times[SLRFAST] / row_count)} a row" if row_count else ""
        )
        fastest_peer_name = next(
            (measurement.name for measurement in other_measurements if measurement.is_peer), ""
        )
        scores = [target.compute_score(times, fastest_peer_name) for target in self.targets]
        return Result(
            Measurement(SLRFAST, times[SLRFAST], note=per_row_note), other_measurements, scores
        )


def measure_comparisons(comparisons: Sequence[Comparison], time_budget: float) -> list[Result]:
    """Time the calls of all `comparisons` in the same rounds, for about `time_budget` seconds.

    The speed of a shared machine drifts, so only times from the same rounds are comparable.
    """
    calls = {
        (comparison, name): call
        for comparison in comparisons
        for name, call in comparison.repeated_calls.items()
    }
    warmup_seconds = {
        (comparison, name): comparison.warmup_seconds[name] for comparison, name in calls
    }
    with warnings.catch_warnings(action="ignore"):
        medians = timing.measure_medians(calls, warmup_seconds, time_budget)
    return [
        comparison.build_result(
            {name: medians[comparison, name] for name in comparison.repeated_calls}
        )
        for comparison in comparisons
    ]


def compare_times(
    slrfast_call: Call,
    candidates: Sequence[Candidate],
    *targets: Target,
    time_budget: float = 1,
    row_count: int = 0,
) -> Result:
    """Time all calls for about `time_budget` seconds. `row_count` adds slrfast's time per row."""
    comparison = Comparison(slrfast_call, candidates, *targets, row_count=row_count)
    return measure_comparisons([comparison], time_budget)[0]


def format_timing_note(is_timed_once: bool, row_fraction: float) -> str:
    if row_fraction < 1:
        return f"from {100 * row_fraction:.2g}% of the rows"
    return "once" if is_timed_once else ""


_warmed_peers: set[Peer] = set()


def prepare_peer(peer: Peer, job: Job) -> Candidate:
    if peer not in _warmed_peers:
        with warnings.catch_warnings(action="ignore"):
            peer.prepare(job.truncate(5000 + (job.window if job.kind == "rolling" else 0)))()
        _warmed_peers.add(peer)
    truncated_job = job.truncate(peer.max_values or job.y.size)
    row_fraction = truncated_job.y.size / job.y.size
    prepare_expected = peer.prepare_equivalent or (prepare_slrfast if row_fraction < 1 else None)
    return Candidate(
        peer.name,
        peer.prepare(truncated_job),
        row_fraction,
        prepare_expected and prepare_expected(truncated_job),
        is_warm=True,
    )


def prepare_peers(job: Job, kind: str = "", *, skip_slow: bool = False) -> list[Candidate]:
    """Return a candidate for each peer that supports `job`. `skip_slow` omits size-capped peers."""
    return [
        prepare_peer(peer, job)
        for peer in PEERS[kind or job.kind]
        if peer.supports_job(job) and not (skip_slow and peer.max_values)
    ]


def compare_with_peers(
    job: Job,
    *targets: Target,
    slrfast_call: Call | None = None,
    kind: str = "",
    time_budget: float = 1,
) -> Result:
    """Time slrfast and every applicable peer on `job`."""
    candidates = prepare_peers(job, kind)
    return compare_times(
        slrfast_call or prepare_slrfast(job),
        candidates,
        *targets,
        time_budget=time_budget,
        row_count=job.y.size,
    )


def measure_scaling(small_job: Job, large_job: Job) -> Result:
    """Time `large_job`, 10 times the size of `small_job`, against a time ratio limit of 12."""
    baseline = make_baseline("a tenth of it", prepare_slrfast(small_job))
    target = target_time_ratio(12, None, baseline.name)
    return compare_times(
        prepare_slrfast(large_job), [baseline], target, time_budget=0.3, row_count=large_job.y.size
    )
