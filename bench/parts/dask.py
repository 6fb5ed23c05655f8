"""Dask collections, and an extrapolation of the run time on a large cluster."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import slrfast
from bench.comparison import compare_times, compare_with_peers, make_baseline, target_speedup
from bench.jobs import (
    Job,
    get_statistics,
    make_grouped_job,
    make_line_job,
    make_series_job,
    prepare_fit,
)
from bench.peers.chunked import to_chunked_data_array, to_dask_arrays, to_dask_frame
from bench.results import SLRFAST, Cases, Measurement, Result, Run, Score
from bench.timing import Call

SPEEDUP_TARGET = target_speedup(2, 4)
CLUSTER_ROWS, CLUSTER_WORKERS, PARTITION_ROWS = 10**12, 100, 10_000_000


def prepare_array_fit(job: Job) -> Call:
    return prepare_fit(*to_dask_arrays(job))


def prepare_frame_fit(job: Job) -> Call:
    return prepare_fit("x", "y", data=to_dask_frame(job), by=None if job.keys is None else "key")


def prepare_xarray_fit(job: Job) -> Call:
    import slrfast.xarray

    data_array, statistic_names = to_chunked_data_array(job), ["slope", "intercept", "slope_stderr"]
    return lambda: get_statistics(
        slrfast.xarray.fit("time", data_array, "time", figures=statistic_names).compute()
    )


SLRFAST_PREPARERS = {
    "dask array": prepare_array_fit,
    "dask frame": prepare_frame_fit,
    "dask groups": prepare_frame_fit,
    "dask cube": prepare_xarray_fit,
}


def compare_with_dask(kind: str, job: Job) -> Result:
    return compare_with_peers(
        job, SPEEDUP_TARGET, slrfast_call=SLRFAST_PREPARERS[kind](job), kind=kind, time_budget=2
    )


@contextmanager
def start_local_cluster(run: Run) -> Iterator[None]:
    import dask
    from distributed import Client, LocalCluster

    settings = {"temporary-directory": str(run.directory)}
    # The task graph transfers the rows to the workers once, before timing starts.
    settings["distributed.admin.large-graph-warning-threshold"] = "100GB"
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        mock.patch.dict(os.environ),  # LocalCluster sets OMP_NUM_THREADS=1 in this process too.
        dask.config.set(settings),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster),
    ):
        yield


def measure_on_cluster(run: Run, row_count: int) -> Result:
    with start_local_cluster(run):
        return compare_with_dask("dask array", make_line_job(row_count))


def extrapolate_to_cluster(run: Run) -> Result:
    """Extrapolate from parallel fits and merges, plus serial scheduler overhead per partition."""
    job, tiny_partitions = make_line_job(run.scale_size(PARTITION_ROWS)), 200
    even_state, odd_state = (
        slrfast.Moments().update(job.x[start::2], job.y[start::2]) for start in (0, 1)
    )
    merge_baseline = make_baseline("one merge", lambda: even_state + odd_state)
    local_result = compare_times(
        lambda: slrfast.Moments().update(job.x, job.y, workers=1), [merge_baseline]
    )
    with start_local_cluster(run):
        scheduled_result = compare_times(
            prepare_fit(*to_dask_arrays(make_line_job(2000), tiny_partitions)), []
        )

    fit_seconds = local_result.slrfast.value * PARTITION_ROWS / len(job.x)
    merge_seconds = local_result.others[0].value
    overhead, state_bytes = (
        scheduled_result.slrfast.value / tiny_partitions,
        len(pickle.dumps(even_state)),
    )
    partitions = CLUSTER_ROWS // PARTITION_ROWS
    worker_seconds = partitions * (fit_seconds + merge_seconds) / CLUSTER_WORKERS
    measured_times = [
        Measurement("one partition on one thread", fit_seconds),
        *local_result.others,
        Measurement("Dask's overhead for a partition", overhead),
        Measurement("a pickled state", state_bytes, "B"),
    ]
    calculated_times = [
        Score(worker_seconds, "s", description="of fitting and merging on each worker"),
        Score(partitions * overhead, "s", description="of Dask's overhead, if none of it overlaps"),
        Score(partitions * state_bytes, "B", description="of states moved"),
        Score(16 * CLUSTER_ROWS, "B", description="of rows, which stay where they are"),
    ]
    total_time = Measurement(SLRFAST, worker_seconds + partitions * overhead, note="calculated")
    return Result(total_time, measured_times, calculated_times)


def generate_cases(run: Run) -> Cases:
    row_count = run.scale_size(30_000_000)
    yield (
        "Dask arrays, 30 million rows",
        lambda: compare_with_dask("dask array", make_line_job(row_count)),
    )
    yield (
        "Dask DataFrame, 30 million rows",
        lambda: compare_with_dask("dask frame", make_line_job(row_count)),
    )
    yield (
        "Dask DataFrame, 10 million rows by 10,000 groups",
        lambda: compare_with_dask(
            "dask groups", make_grouped_job(run.scale_size(10_000_000), run.scale_size(10_000))
        ),
    )
    yield (
        "xarray on Dask, (100, 300000)",
        lambda: compare_with_dask("dask cube", make_series_job(100, run.scale_size(300_000))),
    )
    yield (
        "Dask arrays on two worker processes, 30 million rows",
        partial(measure_on_cluster, run, row_count),
    )
    yield "A calculation: 10¹² rows on 100 workers", partial(extrapolate_to_cluster, run)
