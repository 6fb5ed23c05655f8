"""Peak memory, excluding the input, is bounded for large row counts."""

import tracemalloc
import weakref

import numpy as np
import pytest
from support.cases import make_noisy_line
from support.containers import COLUMN_CONTAINERS, to_arrow_table, to_polars_frame
from support.oracle import fit_exact

import slrfast

MB = 2**20
# A float64 copy of one column would take 76 MB.
ROW_COUNT = 10_000_000


def measure_peak_bytes(function, *arguments, **options):
    """Return the peak traced bytes while fitting and then reading the coefficients."""
    tracemalloc.start()
    try:
        fit = function(*arguments, **options)
        assert all(np.isfinite(f).any() for f in (fit.slope, fit.intercept, fit.slope_stderr))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def column():
    return np.random.default_rng(0).random(ROW_COUNT)


def to_masked_integers(column):
    return np.ma.array((column * 1e18).astype(np.int64), mask=column < 0.01)


def test_float64_columns_are_not_copied(column):
    assert measure_peak_bytes(slrfast.fit, column, column[::-1], weights=column) < 16 * MB


CONVERTERS = {
    "float32": lambda column: column.astype("f4"),
    "swapped bytes": lambda column: column.astype(">f8"),
    "datetime64": lambda column: np.arange(ROW_COUNT).view("M8[s]"),
    "strided": lambda column: column.repeat(2)[::2],
    "half missing": lambda column: np.where(column < 0.5, np.nan, column),
    **{
        name: lambda column, name=name: COLUMN_CONTAINERS[name](to_masked_integers(column))
        for name in ("masked", "pandas nullable", "polars chunks", "arrow chunks")
    },
}


@pytest.mark.parametrize("converter_name", CONVERTERS)
def test_column_is_not_copied_in_full(column, converter_name):
    assert measure_peak_bytes(slrfast.fit, CONVERTERS[converter_name](column), column) < 64 * MB


@pytest.mark.parametrize("to_table", [to_arrow_table, to_polars_frame], ids=["arrow", "polars"])
def test_table_is_not_copied_in_full(column, to_table):
    table = to_table({"x": to_masked_integers(column), "y": np.ma.array(column)})
    assert measure_peak_bytes(slrfast.fit, "x", "y", data=table) < 64 * MB


@pytest.mark.parametrize("order", "CF")
def test_3d_array_is_not_copied_in_full(column, order):
    y_3d = column.astype("f4").reshape((100, 1000, 100), order=order)[:, :, :99]
    assert measure_peak_bytes(slrfast.fit, column[:1000], y_3d, axis=1) < 16 * MB


@pytest.mark.parametrize("group_count", [100, 200_000])
@pytest.mark.parametrize("stride", [1, 2**40], ids=["dense", "sparse"])
def test_grouped_fit_has_bounded_memory(column, group_count, stride):
    row_count = 2_000_000
    keys = np.random.default_rng(1).integers(0, group_count, row_count) * stride
    assert (
        measure_peak_bytes(slrfast.fit, column[:row_count], column[-row_count:], by=keys)
        < 300 * group_count + 24 * row_count
    )


@pytest.mark.parametrize("window", [20, 100_000, None])
def test_rolling_fit_has_bounded_memory(column, window):
    row_count = 1_000_000
    assert (
        measure_peak_bytes(slrfast.rolling, column[:row_count], column[-row_count:], window)
        < 150 * row_count
    )


def test_rolling_through_the_origin_has_bounded_memory(column):
    row_count = 1_000_000
    assert (
        measure_peak_bytes(
            slrfast.rolling, column[:row_count], column[-row_count:], 20, intercept=False
        )
        < 150 * row_count
    )


def test_stream_of_a_billion_rows_has_bounded_memory():
    x, y, _ = make_noisy_line(10_000)
    exact, tiled_columns, chunk_references = fit_exact(x, y), np.tile([x, y], 100), []

    def generate_tables():
        for _ in range(1000):
            # Each chunk is a new array on the same buffer; its weak reference detects retention.
            chunk = np.frombuffer(memoryview(tiled_columns[0]))
            chunk_references.append(weakref.ref(chunk))
            assert sum(reference() is not None for reference in chunk_references) <= 4
            yield {"x": chunk, "y": tiled_columns[1]}

    moments = slrfast.Moments()
    assert (
        measure_peak_bytes(lambda: moments.update("x", "y", data=generate_tables()).fit()) < 16 * MB
    )
    fit = moments.fit()
    assert fit.n == 10**9
    expected = [exact.slope, exact.intercept, exact.ss_residual * 10**5]
    assert [fit.slope, fit.intercept, fit.ss_residual] == pytest.approx(expected, rel=1e-13)


def test_arrow_stream_is_read_a_batch_at_a_time(column):
    pa = pytest.importorskip("pyarrow")
    schema, allocated_bytes = pa.schema({"x": pa.float32(), "y": pa.float32()}), []

    def generate_batches():
        for chunk in np.split(column, 100) * 3:
            allocated_bytes.append(pa.total_allocated_bytes())
            yield pa.record_batch([pa.array(chunk).cast("f4", safe=False)] * 2, schema=schema)

    fit = slrfast.fit("x", "y", data=pa.RecordBatchReader.from_batches(schema, generate_batches()))
    assert fit.n == 3 * ROW_COUNT
    assert max(allocated_bytes) - allocated_bytes[0] < 64 * MB


def test_row_count_of_one_update_exceeds_32_bits():
    constant_column = np.broadcast_to(0.1, 2**32 + 5)
    moments = slrfast.Moments().update(constant_column, constant_column)
    assert (moments.n, moments.mean_x, moments.sxx) == (2**32 + 5, 0.1, 0)
