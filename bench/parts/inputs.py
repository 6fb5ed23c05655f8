"""Benchmarks of dtypes other than float64, tables, missing values and streams."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import slrfast
from bench.comparison import (
    compare_times,
    compare_with_peers,
    make_baseline,
    target_speedup,
    target_time_ratio,
)
from bench.containers import COMMON_CONTAINERS
from bench.jobs import add_missing, get_statistics, make_line_job, prepare_slrfast
from bench.peers.arrays import split_into_chunks
from bench.peers.models import to_row_pairs
from bench.processes import measure_extra_memory, score_memory
from bench.results import SLRFAST, Cases, Measurement, Result, Run
from bench.timing import Call

MEMORY_LIMIT = 64e6


def prepare_container_fit(container: str, row_count: int) -> Call:
    return COMMON_CONTAINERS[container](make_line_job(row_count))


def compare_with_float64(container: str, row_count: int) -> Result:
    baseline = make_baseline("slrfast on float64", prepare_slrfast(make_line_job(row_count)))
    result = compare_times(
        prepare_container_fit(container, row_count),
        [baseline],
        target_time_ratio(2.5, 1.3, baseline.name),
        row_count=row_count,
    )
    used_bytes = measure_extra_memory(partial(prepare_container_fit, container), row_count)
    return replace(result, scores=[*result.scores, score_memory(used_bytes, MEMORY_LIMIT)])


def measure_missing(row_count: int, fraction: float) -> Result:
    return compare_with_peers(add_missing(make_line_job(row_count), fraction), target_speedup(2, 5))


def fit_by_updates(chunks: Iterable[tuple]) -> tuple:
    moments = slrfast.Moments()
    for x, y in chunks:
        moments.update(x, y)
    return get_statistics(moments.fit())


def measure_chunks(row_count: int) -> Result:
    job = make_line_job(row_count)
    slrfast_call = partial(fit_by_updates, split_into_chunks(job))
    return compare_with_peers(job, target_speedup(1.5, 3), slrfast_call=slrfast_call, kind="chunks")


def measure_row_by_row(row_count: int) -> Result:
    job = make_line_job(row_count)
    slrfast_call = partial(fit_by_updates, to_row_pairs(job))
    return compare_with_peers(
        job, target_time_ratio(1.5, 0.5), slrfast_call=slrfast_call, kind="row by row"
    )


def generate_chunks(row_count: int) -> Iterator[dict]:
    """Yield newly allocated chunks, so that any chunk retained by slrfast increases the RSS."""
    chunk = make_line_job(250_000)
    for chunk_index, start in enumerate(range(0, row_count, len(chunk.x))):
        remaining_rows = row_count - start
        yield {
            "x": chunk.x[:remaining_rows] + chunk_index,
            "y": chunk.y[:remaining_rows] + 2 * chunk_index,
        }


def prepare_stream_fit(row_count: int) -> Call:
    def run_fit() -> None:
        actual_count = slrfast.fit("x", "y", data=generate_chunks(row_count)).n
        if actual_count != row_count:
            raise AssertionError(
                f"fit.n must equal the stream's {row_count} rows; got {actual_count}"
            )

    return run_fit


def measure_stream_memory(row_count: int) -> Result:
    used_bytes, small_bytes = (
        measure_extra_memory(prepare_stream_fit, row_count),
        measure_extra_memory(prepare_stream_fit, row_count // 100),
    )
    baselines = [Measurement("a hundredth of it", small_bytes, "B")]
    return Result(
        Measurement(SLRFAST, used_bytes, "B"), baselines, [score_memory(used_bytes, MEMORY_LIMIT)]
    )


def generate_cases(run: Run) -> Cases:
    row_count = run.scale_size(30_000_000)
    for container in COMMON_CONTAINERS:
        yield f"30 million rows as {container}", partial(compare_with_float64, container, row_count)
    yield "30 million rows, 50% missing", partial(measure_missing, row_count, 0.5)
    yield "30 million rows in chunks of 10,000", partial(measure_chunks, row_count)
    yield "100,000 rows, one at a time", partial(measure_row_by_row, run.scale_size(100_000))
    yield (
        "Memory, a stream of 1 billion rows",
        partial(measure_stream_memory, run.scale_size(10**9)),
    )
