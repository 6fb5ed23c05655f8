"""Measurements that need a fresh process: memory, and settings that are read at import."""

import ctypes
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from bench.results import SLRFAST, Measurement, Result, Score, UnavailableError
from bench.timing import Call


@contextmanager
def spawn_process(**environment: str) -> Iterator[ProcessPoolExecutor]:
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as process:
        yield process


def _read_status_bytes(field: str, process: int | str = "self") -> int:
    """Return `field` of /proc/PID/status in bytes, or 0 if the process has exited."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _require_linux() -> None:
    if not Path("/proc/self/clear_refs").exists():
        raise UnavailableError("memory measurement requires Linux's /proc/self/clear_refs")


def _measure_rss_growth(prepare: Callable[[int], Call], row_count: int) -> int:
    prepare(1000)()  # This warm-up call excludes lazy imports from the measurement.
    call = prepare(row_count)
    # malloc_trim releases free resident pages, whose reuse would not show as RSS growth.
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This write resets the peak RSS.
    initial_rss = _read_status_bytes("VmRSS")
    call()
    return max(0, _read_status_bytes("VmHWM") - initial_rss)


def measure_extra_memory(prepare: Callable[[int], Call], row_count: int) -> int:
    """Return the bytes by which the call `prepare(row_count)` raises peak RSS above its input."""
    _require_linux()
    with spawn_process() as process:
        return process.submit(_measure_rss_growth, prepare, row_count).result()


def measure_peak_private_memory(call: Call, **environment: str) -> int:
    """Return the peak RssAnon of `call` in bytes. It is sampled, as Linux records no such peak."""
    _require_linux()
    with spawn_process(**environment) as process:
        pid = process.submit(os.getpid).result()
        future, peak_bytes = process.submit(call), 0
        while not future.done():
            peak_bytes = max(peak_bytes, _read_status_bytes("RssAnon", pid))
            time.sleep(0.001)
        future.result()
    return peak_bytes


def score_memory(used_bytes: int, limit: float) -> Score:
    return Score(
        used_bytes, "B", required=limit, is_upper_limit=True, description="of extra memory"
    )


def benchmark_memory(prepare: Callable[[int], Call], row_count: int, limit: float) -> Result:
    used_bytes = measure_extra_memory(prepare, row_count)
    return Result(Measurement(SLRFAST, used_bytes, "B"), scores=[score_memory(used_bytes, limit)])
