"""The unmasked inner loop, and the spans that threads take from the kernel's queue."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.cases import make_noisy_line
from support.helpers import get_bits
from support.oracle import assert_accurate, fit_exact

import slrfast
from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._util import parallel

# The kernel accumulates subtotals of consecutive rows. The indices cover row 0, the end of the
# first subtotal, the start of the second subtotal, and the last rows.
ROW_INDICES = [0, 242, 255, 256, 590, 599]


@pytest.mark.parametrize("index", ROW_INDICES)
@pytest.mark.parametrize("role", ["x", "y", "weights"])
def test_single_nan_is_omitted_at_any_row(role, index):
    x, y, weights = make_noisy_line(600)
    columns = {"x": x, "y": y} | ({"weights": weights} if role == "weights" else {})
    expected = fit_exact(*(np.delete(column, index) for column in columns.values()))
    columns[role] = np.where(np.arange(600) == index, np.nan, columns[role])
    fit = slrfast.fit(**columns)
    assert (fit.n, fit.n_missing) == (599, 1)
    assert_accurate(fit, expected)


# With scale=1e40, a SIMD lane's product of weights overflows, and inf * 0 (the zero weight) is NaN.
@pytest.mark.parametrize("scale", [1, 1e-40, 1e40])
@pytest.mark.parametrize("index", ROW_INDICES)
def test_single_zero_weight_is_excluded_at_any_row(index, scale):
    x, y, weights = make_noisy_line(600)
    weights = scale * weights
    weights[index] = 0
    fit = slrfast.fit(x, y, weights=weights)
    assert (fit.n, fit.n_missing) == (599, 0)
    assert_accurate(fit, fit_exact(*(np.delete(column, index) for column in (x, y, weights))))


def test_nan_in_one_series_changes_no_other_series():
    x, noise, _ = make_noisy_line(100)
    y = noise[:, None] * np.arange(1, 21)
    expected = slrfast.fit(x, y)
    y[20, 5] = np.nan
    fit = slrfast.fit(x, y)
    assert_array_equal(fit.n, np.where(np.arange(20) == 5, 99, 100))
    assert_array_equal(np.delete(fit.slope, 5), np.delete(expected.slope, 5))
    assert_accurate(fit[5], fit_exact(np.delete(x, 20), np.delete(y[:, 5], 20)))


@pytest.mark.parametrize("row_count", [65_536, 65_537, 200_000, 524_287, 524_288])
def test_fast_path_and_queue_give_the_same_bits(row_count):
    x, y = np.random.default_rng(0).normal(size=(2, row_count))
    expected = slrfast.fit(x, y[None, None], axis=2)[0, 0]
    assert get_bits(slrfast.fit(x, y)) == get_bits(expected)


@pytest.mark.parametrize(
    ("shape", "axis"), [((300_000,), 0), ((3, 70_000), 1), ((9000, 150), 0), ((40, 3000), 0)]
)
def test_bits_do_not_depend_on_thread_count(monkeypatch, shape, axis):
    monkeypatch.setattr(parallel, "WORK_PER_THREAD", 1000)
    x, y = np.random.default_rng(0).normal(size=(2, *shape))
    # Add two leading axes to bypass the single-threaded fast path.
    x, y = x[None, None], y[None, None]
    expected = get_bits(slrfast.fit(x, y, axis=axis + 2, workers=1))
    for workers in (2, 7):
        assert get_bits(slrfast.fit(x, y, axis=axis + 2, workers=workers)) == expected


def test_error_in_a_pool_thread_cancels_the_queue():
    reduction = kernel.SeriesReduction([kernel.Rows(*[Column(np.broadcast_to(1.5, 2**38))] * 2)])
    calling_thread = threading.current_thread()

    def reduce_units(queue):
        if threading.current_thread() is not calling_thread:
            raise ZeroDivisionError
        reduction.reduce_units(queue)  # Without cancellation, the reduction takes minutes.

    reduction.span_states[...] = -1
    with pytest.raises(ZeroDivisionError):
        parallel.run_queue(reduce_units, reduction.n_units, reduction.work, 2)
    assert reduction.span_states[-1, 0, 0] == -1
