"""Measure the serial and GIL-holding fractions of a call, and estimate its parallel speed-up.

    python -m bench.serial_share

Each call is split into tasks as for CORES threads, but the tasks run sequentially and are timed by
the thread's CPU clock. Within a task, time outside the compiled modules counts as holding the GIL.
The speed-up is calculated, and ignores memory bandwidth and thread wake-up latency.
"""

import argparse
import heapq
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from time import thread_time
from typing import Any
from unittest import mock

from bench import report
from bench.jobs import (
    Job,
    make_grouped_job,
    make_line_job,
    make_series_job,
    make_window_job,
    prepare_slrfast,
    to_string_keys,
)
from slrfast import _factorize
from slrfast import _kernel as kernel
from slrfast._util import parallel

CORES = 32
ROUNDS = 3
JOBS: dict[str, Callable[[], Job]] = {
    "One fit, 30 million rows": lambda: make_line_job(30_000_000),
    "(100, 200000) along axis 0": lambda: make_series_job(100, 200_000),
    "10 million rows in 100 groups": lambda: make_grouped_job(10_000_000, 100),
    "10 million rows in 10,000 groups": lambda: make_grouped_job(10_000_000, 10_000),
    "10 million rows in 1,000,000 groups": lambda: make_grouped_job(10_000_000, 1_000_000),
    "10 million rows, 10,000 string keys": lambda: to_string_keys(
        make_grouped_job(10_000_000, 10_000)
    ),
    "10 million windows of 20": lambda: make_window_job(10_000_000, 20),
}


@dataclass
class Profile:
    """The CPU time of one call by category, in seconds."""

    total: float = 0
    in_tasks: float = 0
    nogil: float = 0  # `nogil` is the part of `in_tasks` spent in compiled code.
    parallel_time: float = 0  # `parallel_time` is the tasks' estimated multithreaded wall time.
    is_in_task: bool = False

    def run_tasks(
        self, function: Callable[[Any], Any], tasks: Sequence[Any], threads: int
    ) -> list[Any]:
        """Run `tasks` sequentially and simulate their scheduling on `threads` threads."""
        if threads == 1 or len(tasks) < 2 or self.is_in_task:
            return [function(task) for task in tasks]
        results, finish_times, initial_nogil = [], [0.0] * threads, self.nogil
        self.is_in_task = True
        for task in tasks:
            start_time = thread_time()
            results.append(function(task))
            heapq.heapreplace(finish_times, finish_times[0] + thread_time() - start_time)
        self.is_in_task = False
        self.in_tasks += sum(finish_times)
        self.parallel_time += max(*finish_times, sum(finish_times) - (self.nogil - initial_nogil))
        return results

    def run_queue(
        self, function: Callable[[Any], Any], unit_count: int, work_size: int, workers: int | None
    ) -> None:
        """Call `function` once per thread, sequentially, assuming work units of equal duration.

        The first call drains the queue, so later calls measure the per-thread overhead, which is
        counted as holding the GIL.
        """
        threads = min(parallel.count_threads(workers, work_size), unit_count)
        queue = parallel.WorkQueue(unit_count, threads, 1, unit_count)
        if threads < 2 or self.is_in_task:
            function(queue)
            return
        start_time = thread_time()
        function(queue)
        unit_seconds = thread_time() - start_time
        for _ in range(threads):
            function(queue)
        overhead_seconds = thread_time() - start_time - unit_seconds
        self.in_tasks += unit_seconds + overhead_seconds
        self.nogil += unit_seconds
        units_per_thread = -(-unit_count // threads)
        self.parallel_time += unit_seconds * units_per_thread / unit_count + overhead_seconds

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **options: Any) -> Any:
            start_time = thread_time()
            result = function(*map(unwrap_proxy, arguments), **options)
            if self.is_in_task:
                self.nogil += thread_time() - start_time
            return result

        return call_timed

    def wrap_compiled(self, compiled_callable: Any) -> Any:
        """Return a proxy of a compiled function or class that times its calls or methods."""
        if not isinstance(compiled_callable, type):
            return self.wrap_function(compiled_callable)
        if all(name.startswith("_") for name in vars(compiled_callable)):
            return compiled_callable
        return lambda *arguments, **options: TimedProxy(
            compiled_callable(*map(unwrap_proxy, arguments), **options), self
        )


def unwrap_proxy(argument: Any) -> Any:
    return argument.wrapped if isinstance(argument, TimedProxy) else argument


@dataclass
class TimedProxy:
    wrapped: Any
    profile: Profile

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.wrapped, name)
        return self.profile.wrap_function(value) if callable(value) else value

    def __len__(self) -> int:
        return len(self.wrapped)


def profile_call(call: Callable[[], Any]) -> Profile:
    profile = Profile()
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(parallel, "run_tasks", profile.run_tasks))
        patches.enter_context(mock.patch.object(parallel, "run_queue", profile.run_queue))
        patches.enter_context(mock.patch.object(parallel, "get_default_workers", lambda: CORES))
        for module in (kernel, _factorize):
            for name, value in list(vars(module).items()):
                if callable(value) and getattr(value, "__module__", "").startswith(module.__name__):
                    patches.enter_context(
                        mock.patch.object(module, name, profile.wrap_compiled(value))
                    )
        start_time = thread_time()
        call()
        profile.total = thread_time() - start_time
    return profile


def measure_serial_fraction(name: str) -> list[str]:
    call = prepare_slrfast(JOBS[name]())
    fastest_profile = min(
        (profile_call(call) for _ in range(ROUNDS)), key=lambda profile: profile.total
    )
    serial_seconds, gil_seconds = (
        fastest_profile.total - fastest_profile.in_tasks,
        fastest_profile.in_tasks - fastest_profile.nogil,
    )
    percentages = (
        f"{seconds / fastest_profile.total:.1%}" for seconds in (serial_seconds, gil_seconds)
    )
    speed_up = fastest_profile.total / (serial_seconds + fastest_profile.parallel_time)
    return [name, f"{1e3 * fastest_profile.total:.1f} ms", *percentages, f"{speed_up:.1f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.serial_share")
    parser.add_argument("--no-write", action="store_true", help="do not update bench/results.md")
    arguments = parser.parse_args()
    heading = "Work", "CPU time", "Serial", "Holds the GIL in tasks", f"Speed-up on {CORES} cores"
    table = report.format_markdown(heading, map(measure_serial_fraction, JOBS))
    print(table)
    if not arguments.no_write:
        source = report.describe_source("bench.serial_share")
        report.rewrite_sections(report.RESULTS_PATH, {"serial share": f"{table}\n\n{source}"})


if __name__ == "__main__":
    main()
