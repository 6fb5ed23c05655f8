"""Updates are atomic on errors and interrupts, and safe with threads, forks and small stacks."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cases import make_noisy_line
from support.helpers import assert_same_state, run_python
from support.kernel_routes import hash_kernel_routes
from support.oracle import assert_accurate, fit_exact

from slrfast import Moments
from slrfast._state import accumulator

X, Y, W = make_noisy_line(300_000)
ARGUMENT_BUILDERS = {
    "single": lambda y: {"x": X[: len(y)], "y": y},
    "shaped": lambda y: {"x": X[: len(y)], "y": np.column_stack([Y[: len(y)], y])},
    "keyed": lambda y: {"x": X[: len(y)], "y": y, "by": np.arange(len(y)) // 25},
}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and fork")


@pytest.mark.parametrize("kind", ARGUMENT_BUILDERS)
@pytest.mark.parametrize(("last_value", "nan_policy"), [(np.inf, "omit"), (np.nan, "raise")])
def test_invalid_last_row_leaves_state_unchanged(kind, last_value, nan_policy):
    moments = Moments().update(**ARGUMENT_BUILDERS[kind](Y[:50]))
    initial_state = moments.copy()
    with pytest.raises(ValueError, match=r"\by\b"):
        moments.update(
            **ARGUMENT_BUILDERS[kind](np.r_[Y[:-1], last_value]), weights=W, nan_policy=nan_policy
        )
    assert_same_state(moments, initial_state)


@pytest.mark.parametrize("row", [(1.0, np.inf, 2.0), (1.0, 2.0, -1.0), (1.0, "2", 1.0)])
def test_invalid_scalar_row_leaves_state_unchanged(row):
    moments = Moments().update(X[:50], Y[:50])
    with pytest.raises((ValueError, TypeError), match=r"\b(y|weights)\b"):
        moments.update(row[0], row[1], weights=row[2])
    assert_same_state(moments, Moments().update(X[:50], Y[:50]))


@pytest.mark.parametrize("kind", ["single", "keyed"])
@pytest.mark.parametrize("exception_type", [OSError, KeyboardInterrupt])
def test_stream_error_leaves_state_unchanged(kind, exception_type):
    def generate_tables():
        yield ARGUMENT_BUILDERS[kind](Y[:500])
        raise exception_type

    columns = ARGUMENT_BUILDERS[kind](Y[:50])
    moments = Moments().update(**columns)
    with pytest.raises(exception_type):
        moments.update(**{name: name for name in columns}, data=generate_tables())
    assert_same_state(moments, Moments().update(**columns))


def test_failed_first_update_leaves_state_empty():
    moments = Moments()
    with pytest.raises(ValueError, match=r"\by\b"):
        moments.update(np.arange(2).astype("M8[D]"), [1, np.inf], weights=[1, 2], by=[0, 1])
    assert_same_state(moments.update(X[:50], Y[:50]), Moments().update(X[:50], Y[:50]))


# The broadcast arrays use no memory, and are too long to be read before the test times out.
INTERRUPT_SCRIPT = """
import signal
import numpy as np, slrfast

signal.signal(signal.SIGALRM, signal.default_int_handler)
for shape, axis in [((2**38,), 0), ((2**34, 20), 0), ((3, 2**36), 1)]:
    for workers in (1, 2):
        large_array = np.broadcast_to(1.5, shape)
        first_rows = large_array.swapaxes(0, axis)[:3].swapaxes(0, axis)
        moments = slrfast.Moments().update(first_rows, first_rows, axis=axis)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            moments.update(large_array, large_array, axis=axis, workers=workers)
        except KeyboardInterrupt:
            print(np.max(moments.n))
"""


@posix_only
def test_keyboard_interrupt_stops_kernel_and_leaves_state_unchanged():
    assert run_python(INTERRUPT_SCRIPT).split() == ["3"] * 6


@pytest.fixture
def _short_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("_short_switch_interval")
@pytest.mark.parametrize("is_keyed", [False, True])
def test_concurrent_updates_lose_no_rows(is_keyed):
    moments, row_count = Moments(), 24_000

    def add_rows(start):
        shared_state, rows = moments, slice(start, start + 100)
        options = {"by": np.full(100, start % 7)} if is_keyed else {}
        if start % 300 == 0:
            shared_state += Moments().update(X[rows], Y[rows], **options)
        elif start % 300 == 100 or is_keyed:
            shared_state.update(X[rows], Y[rows], **options)
        else:
            for x, y in zip(X[rows].tolist(), Y[rows].tolist(), strict=True):
                shared_state.update(x, y)
        return np.sum(shared_state.copy().n)

    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(add_rows, range(0, row_count, 100))) == row_count
    rows = np.flatnonzero(np.arange(row_count) // 100 % 7 == 0) if is_keyed else slice(row_count)
    assert_accurate(moments.fit()[0] if is_keyed else moments.fit(), fit_exact(X[rows], Y[rows]))


OPPOSITE_MERGES_SCRIPT = """
import sys, threading, slrfast

sys.setswitchinterval(1e-6)
a, b = slrfast.Moments(), slrfast.Moments()

def merge_states(left, right):
    for _ in range(3000):
        left += right

threads = [threading.Thread(target=merge_states, args=pair) for pair in [(a, b), (b, a)]]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print(a.n)
"""


def test_merges_in_opposite_directions_do_not_deadlock():
    assert run_python(OPPOSITE_MERGES_SCRIPT) == "0"


# A second thread updates continuously, so some forks occur during an update.
FORK_SCRIPT = """
import os, signal, threading
import numpy as np, slrfast

x = np.arange(2_000_000.0)
slope = slrfast.fit(x, x * x, workers=2).slope
moments, done = slrfast.Moments(), threading.Event()

def update_until_stopped():
    while not done.is_set():
        moments.update(x[:5000], x[:5000], by=x[:5000])

thread = threading.Thread(target=update_until_stopped)
thread.start()
for _ in range(8):
    if (child := os.fork()) == 0:
        signal.alarm(10)
        before = np.sum(moments.n)
        added = np.sum(moments.update(x[:9], x[:9], by=x[:9]).n) - before
        os._exit(0 if added == 9 and slrfast.fit(x, x * x, workers=2).slope == slope else 1)
    print(os.waitpid(child, 0)[1], flush=True)
done.set()
thread.join()
"""


@posix_only
def test_update_and_fit_work_after_fork():
    assert run_python(FORK_SCRIPT).split() == ["0"] * 8


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, ZeroDivisionError])
def test_error_inside_an_arrow_reader_keeps_its_type(exception_type):
    pa = pytest.importorskip("pyarrow")
    batch = pa.record_batch({"x": [1, 2], "y": [1, 3]})

    def generate_batches():
        yield batch
        raise exception_type

    moments = Moments()
    with pytest.raises(exception_type):
        moments.update(
            "x", "y", data=pa.RecordBatchReader.from_batches(batch.schema, generate_batches())
        )
    assert moments.n == 0


# `n` is large enough to use the thread pool. A stack overflow terminates the subprocess.
SMALL_STACK_SCRIPT = """
import threading
import scipy.special
from support.kernel_routes import hash_kernel_routes
from support.small_stacks import run_on_small_stack

print(run_on_small_stack(hash_kernel_routes, n=540_000, workers=2))
print(any(thread.name.startswith("slrfast") for thread in threading.enumerate()))
"""


def test_every_route_runs_on_a_small_stack():
    assert run_python(SMALL_STACK_SCRIPT).split() == [
        hash_kernel_routes(540_000, workers=1),
        "True",
    ]


SMALL_STACK_PLOT_SCRIPT = """
import numpy as np, slrfast.plot
from matplotlib.figure import Figure
from support.small_stacks import run_on_small_stack

x = np.arange(600_000, dtype="f4")
ax = Figure().subplots()
run_on_small_stack(lambda: slrfast.plot.fit(slrfast.fit(x, x % 7), x, x % 7, ax=ax))
print(ax.has_data())
"""


def test_plot_bins_rows_on_a_small_stack():
    pytest.importorskip("matplotlib")
    assert run_python(SMALL_STACK_PLOT_SCRIPT) == "True"


@pytest.mark.parametrize("large_index", [0, 1023, 1024, 2047, 2048])
def test_strided_column_keeps_low_bits_of_one_large_integer(large_index):
    x = np.arange(3000)
    x[large_index] = 2**60 + 1
    strided_x = np.repeat(x, 3)[::3]
    y = x + (np.arange(3000) % 5)
    fit = Moments().update(x, y).fit()
    np.testing.assert_array_equal(fit.residuals(strided_x, y), fit.residuals(x, y))
    np.testing.assert_array_equal(fit.predict(strided_x), fit.predict(x))
    keyed_states = [
        Moments().update(column, y, by=np.arange(3000) % 2) for column in (x, strided_x)
    ]
    assert_same_state(*keyed_states)


def test_large_update_is_not_starved_by_small_updates(monkeypatch):
    """A large update merges once, regardless of how many small updates finish concurrently."""
    keys, main_thread_flags = np.arange(200_000), []
    moments = Moments().update(keys, keys, by=keys)
    stop_event, merge_pair = threading.Event(), accumulator.kernel.merge_pair
    merge_by_key = accumulator.merge_by_key

    def wrap_with_recorder(merge):
        def record_merge(*arguments):
            main_thread_flags.append(threading.current_thread() is threading.main_thread())
            return merge(*arguments)

        return record_merge

    def update_until_stopped():
        while not stop_event.is_set():
            moments.update([1.0], [1.0], by=[0])

    monkeypatch.setattr(accumulator.kernel, "merge_pair", wrap_with_recorder(merge_pair))
    monkeypatch.setattr(accumulator, "merge_by_key", wrap_with_recorder(merge_by_key))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(update_until_stopped)
        try:
            moments.update(keys, keys, by=keys)
        finally:
            stop_event.set()
    assert sum(main_thread_flags) == 1
    assert moments.n[-1] == 2
