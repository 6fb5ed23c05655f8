"""Comparisons with the minimum number of rounds and no slow peers, for the sweep's many cases."""

from collections.abc import Sequence

from bench.comparison import Candidate, compare_times, prepare_peers, target_speedup
from bench.jobs import Job, prepare_slrfast
from bench.results import Result
from bench.timing import Call

SMALL_SIZE, LARGE_SIZE = 1003, 2_000_003


def compare_in_min_rounds(slrfast_call: Call, candidates: Sequence[Candidate]) -> Result:
    return compare_times(slrfast_call, candidates, target_speedup(1), time_budget=0)


def compare_peers_in_min_rounds(
    job: Job, slrfast_call: Call | None = None, kind: str = ""
) -> Result:
    return compare_in_min_rounds(
        slrfast_call or prepare_slrfast(job),
        prepare_peers(job, kind, skip_slow=job.y.size > SMALL_SIZE),
    )
