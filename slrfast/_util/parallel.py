"""Thread pools, and the partitioning of work into tasks."""

import contextlib
import functools
import operator
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast
lazy from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

from slrfast._kernel import WorkQueue

# One unit of work is one contiguous float64 row. A thread reduces about 3 rows per nanosecond.
WORK_PER_THREAD = 1 << 17  # minimum work that amortizes starting a thread
WORK_PER_TASK = 1 << 23  # maximum work per task, which bounds the latency of Ctrl-C
MIN_WORK_PER_RANGE = 1 << 14  # minimum work that amortizes locking a WorkQueue
MAX_PREFETCH = 4

# Costs in units of work. They determine only the thread count, and never affect a result.
SERIES_COST = 100  # finalizing one series, excluding its rows
GROUPED_ROW_COST = 6
SORTED_ROW_COST = 8  # partitioning one row into its bucket, or reducing that row
KEY_COST = 6  # factorizing one key
WINDOW_COST = 10
COPIED_ROW_COST = 3
DISCOUNT_COST = 10  # computing one row's discount from its time
WINDOW_LEAF_COST = 500
LADDER_ROW_COST = 64
PLOTTED_ROW_COST = 4
SECOND_PASS_ROW_COST = 4
SECOND_PASS_FIT_COST = 500  # setting up the second pass of one series or group
SERIAL_FIT_COST = 500  # computing one fit's rho, or its covariance from its sums
MERGE_COST = 40  # merging two states
DISCOUNTED_MERGE_COST = 200
LANE_MERGE_COST = 500
STATE_CHECK_COST = 6
STATISTIC_COST = 6
PREDICTION_COST = 4
TAIL_AREA_COST = 500  # computing one tail area or quantile


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def read_cgroup_quotas(root: str = "") -> Iterator[int]:
    """Yield the CPU quotas of this process's cgroup and its ancestors, rounded up to integers.

    A container may mount its cgroup at the root of the hierarchy, so missing directories are
    skipped.
    """
    for controllers, path in re.findall(
        r"(?m)^\d+:(.*?):(.*)", _read_text(f"{root}/proc/self/cgroup")
    ):
        if not controllers:  # cgroup v2
            mount_point, file_names = f"{root}/sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount_point, file_names = (
                f"{root}/sys/fs/cgroup/cpu",
                ["cpu.cfs_quota_us", "cpu.cfs_period_us"],
            )
        else:
            continue
        components = path.rstrip("/").split("/")
        for depth in range(len(components)):
            directory = mount_point + "/".join(components[: depth + 1])
            text = " ".join(_read_text(f"{directory}/{file_name}") for file_name in file_names)
            if match := re.match(r"([1-9]\d*)\s+([1-9]\d*)", text):  # "max" or -1 means no quota
                yield -(-int(match[1]) // int(match[2]))


@functools.cache
def _get_cgroup_cpu_limit() -> int:
    """Return the minimum CPU quota. The result is cached because computing it reads files."""
    return min(read_cgroup_quotas(), default=sys.maxsize)


def count_usable_cpus() -> int:
    return min(os.process_cpu_count() or 1, _get_cgroup_cpu_limit())


def get_default_workers() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return (
        min(count_usable_cpus(), int(limit))
        if limit.isdecimal() and int(limit)
        else count_usable_cpus()
    )


def check_workers(workers: Any) -> None:
    if workers is None:
        return
    if not hasattr(workers, "__index__"):
        raise TypeError(f"workers must be an integer or None, not {type(workers).__name__}")
    if operator.index(workers) < 1:
        raise ValueError(f"workers must be at least 1, or None for all CPUs, not {workers}")


def count_threads(workers: int | None, work: int) -> int:
    max_threads = work // WORK_PER_THREAD
    return 1 if max_threads < 2 else min(max_threads, workers or get_default_workers())


def split_range(item_count: int, size: int) -> list[tuple[int, int]]:
    """Split range(item_count) into (start, stop) pairs of length at most `size`."""
    return [(start, min(start + size, item_count)) for start in range(0, item_count, size)]


def partition_work(item_count: int, work_per_item: int, threads: int) -> list[tuple[int, int]]:
    """Split range(item_count) into (start, stop) tasks of decreasing size, to balance the load."""
    max_size = max(1, WORK_PER_TASK // max(work_per_item, 1))
    if threads == 1:
        return split_range(item_count, max_size)
    # Each task holds the GIL briefly, so `min_size` bounds the number of tasks.
    min_size = max(
        -(-WORK_PER_THREAD // 2 // max(work_per_item, 1)), item_count // max(96, 3 * threads)
    )
    tasks, start = [], 0
    while start < item_count:
        size = min(max_size, max(min_size, (item_count - start) // (2 * threads)))
        tasks.append((start, min(start + size, item_count)))
        start += size
    return tasks


@functools.cache
def _get_pools() -> tuple[Any, Any]:
    """Return the kernel pool and the prefetch pool, which are reused between calls.

    Starting a thread can take longer than reducing a million rows, and glibc retains the last
    blocks that each reader thread has freed.
    """
    cpu_count = count_usable_cpus()
    reader_pool = ThreadPoolExecutor(min(cpu_count + 1, MAX_PREFETCH), "slrfast-reader")
    # Threads start on demand, so extra threads exist only for `workers` > `cpu_count` or concurrent
    # calls.
    return ThreadPoolExecutor(max(cpu_count, 8), "slrfast"), reader_pool


def _shutdown_pools() -> None:
    if _get_pools.cache_info().currsize:
        pools = _get_pools()
        _get_pools.cache_clear()
        for pool in pools:
            pool.shutdown(cancel_futures=True)


if hasattr(os, "register_at_fork"):  # A forked child does not inherit threads.
    os.register_at_fork(before=_shutdown_pools, after_in_child=_get_pools.cache_clear)


def _run_on_threads(
    function: Callable[[], object], cancel: Callable[[], object], threads: int
) -> None:
    """Call `function`, which consumes a shared work queue, on up to `threads` threads.

    The calling thread participates, so it can handle Ctrl-C. After an exception in any thread,
    `cancel` must discard the remaining work. The first exception is raised when all have stopped.
    """
    errors: list[BaseException] = []
    callbacks = {"function": function, "cancel": cancel}

    def call_function() -> None:
        try:
            callbacks["function"]()
        except BaseException as error:
            errors.append(error)
            callbacks["cancel"]()

    futures = []
    try:
        # `submit` fails during a fork or at interpreter exit. The caller then does all the work.
        with contextlib.suppress(RuntimeError):
            for _ in range(threads - 1):
                futures.append(_get_pools()[0].submit(call_function))
        call_function()
    finally:
        cancel()
        for future in futures:
            if not future.cancel():  # Wait only for futures that have started.
                future.result()
        callbacks.clear()  # A cancelled future stays queued, so release its references to the rows.
    if errors:
        raise errors[0]


def run_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], threads: int
) -> list[Result]:
    """Map `function` over `tasks` on up to `threads` threads."""
    if threads == 1 or len(tasks) < 2:
        return [function(task) for task in tasks]
    pending = deque(enumerate(tasks))
    results: list[Any] = [None] * len(tasks)

    def run_pending_tasks() -> None:
        while True:
            try:
                index, task = pending.popleft()
            except IndexError:
                return
            results[index] = function(task)

    _run_on_threads(run_pending_tasks, pending.clear, min(threads, len(tasks)))
    return results


def run_queue(
    function: Callable[[WorkQueue], object], unit_count: int, work: int, workers: int | None
) -> None:
    """Call `function` once per thread, with a shared queue of `unit_count` units.

    `work` is the total cost of the units. `function` is a kernel call that dequeues units until the
    queue is empty, and must tolerate an initially empty queue.
    """
    threads = min(count_threads(workers, work), unit_count)
    work_per_unit = work // (unit_count or 1) or 1
    queue = WorkQueue(
        unit_count, threads, MIN_WORK_PER_RANGE // work_per_unit, WORK_PER_TASK // work_per_unit
    )
    if threads < 2:
        function(queue)
    else:
        _run_on_threads(functools.partial(function, queue), queue.cancel, threads)


def cache_per_thread[Result](factory: Callable[[], Result]) -> Callable[[], Result]:
    """Return a function that calls `factory` once per thread and caches the result."""
    results_by_thread: dict[int, Result] = {}

    def get_result() -> Result:
        if (thread_id := threading.get_ident()) not in results_by_thread:
            results_by_thread[thread_id] = factory()
        return results_by_thread[thread_id]

    return get_result


def run_over_ranges[Result](
    function: Callable[[int, int], Result], item_count: int, work_per_item: int, workers: int | None
) -> list[Result]:
    """Call function(start, stop) on ranges that cover range(item_count)."""
    if 0 < item_count * work_per_item < WORK_PER_THREAD:
        return [function(0, item_count)]
    threads = count_threads(workers, item_count * work_per_item)
    return run_tasks(
        lambda task: function(*task), partition_work(item_count, work_per_item, threads), threads
    )


def map_with_prefetch[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], depth: int
) -> Iterator[Result]:
    """Map `function` over `tasks` in order, computing up to `depth` results in the background."""
    pending: deque[tuple[Task, Any]] = deque()

    def pop_result() -> Result:
        task, future = pending.popleft()
        if future is not None:
            with contextlib.suppress(CancelledError):  # A fork cancels pending futures.
                return cast(Result, future.result())
        return function(task)

    try:
        for task in tasks:
            future = None
            with contextlib.suppress(RuntimeError):  # `submit` can fail, as in `_run_on_threads`.
                future = _get_pools()[1].submit(function, task)
            pending.append((task, future))
            if len(pending) > depth:
                yield pop_result()
        while pending:
            yield pop_result()
    finally:
        wait([future for _, future in pending if future is not None and not future.cancel()])
