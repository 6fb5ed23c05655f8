"""Time calls in interleaved rounds, waiting for threads to be idle and batching short calls."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Call = Callable[[], Any]

BATCH_SECONDS = 0.01
MIN_ROUNDS, MAX_ROUNDS = 3, 21


def wait_until_idle() -> None:
    """Wait until this process's threads are idle.

    Thread pools spin after a call (OpenBLAS for about 100 ms), and would take the cores from
    the next timed call. `poll_interval` exceeds the scheduler's accounting tick.
    """
    poll_interval, deadline = 0.005, time.perf_counter() + 1
    while time.perf_counter() < deadline:
        cpu_start = time.process_time()
        time.sleep(poll_interval)
        if time.process_time() - cpu_start < poll_interval / 10:
            return


def time_call(call: Call) -> tuple[float, Any]:
    """Return the duration of one `call` in seconds, and its result."""
    wait_until_idle()
    start_time = time.perf_counter()
    result = call()
    return time.perf_counter() - start_time, result


def time_batch(call: Call) -> float:
    """Return the mean seconds per call over at least BATCH_SECONDS, to amortize timer overhead."""
    wait_until_idle()
    call_count, elapsed = 0, 0.0
    start_time = time.perf_counter()
    while elapsed < BATCH_SECONDS:
        batch_size = call_count or 1
        for _ in range(batch_size):
            call()
        call_count += batch_size
        elapsed = time.perf_counter() - start_time
    return elapsed / call_count


def measure_medians[Name](
    calls: Mapping[Name, Call], warmup_seconds: Mapping[Name, float], time_budget: float
) -> dict[Name, float]:
    """Return each call's median seconds over interleaved rounds, for about `time_budget` seconds.

    `warmup_seconds` maps each name to its warm-up time. A warm-up time above 0.25 s is reused as
    the first sample; the median is robust to any one-time cost in that sample.
    """
    samples = {
        name: [warmup_seconds[name]] if warmup_seconds[name] > 0.25 else [] for name in calls
    }
    names, deadline = list(calls), time.perf_counter() + time_budget
    for round_number in range(1, MAX_ROUNDS + 1):
        if round_number > MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name in names:
            if len(samples[name]) < round_number:
                samples[name].append(time_batch(calls[name]))
        names.append(names.pop(0))  # Rotate the order of the calls between rounds.
    return {name: statistics.median(times) for name, times in samples.items()}
