"""A pytest plugin that runs each test on a thread with a small stack: `make test-small-stacks`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

STACK_SIZE = 128 << 10  # 128 KiB is musl's default thread stack size.


def run_on_small_stack(function, **arguments):
    """Call `function` on a new thread. STACK_SIZE also applies to every thread started later."""
    threading.stack_size(STACK_SIZE)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, **arguments).result()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test_function = pyfuncitem.obj
    pyfuncitem.obj = lambda **arguments: run_on_small_stack(test_function, **arguments)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test_function
