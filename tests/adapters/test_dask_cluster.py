"""Dask collections run on a cluster of worker processes bound to the loopback interface."""

import logging
import os

import numpy as np
import pytest
from support.cases import build_accuracy_cases, make_noisy_line
from support.helpers import get_bits
from support.oracle import assert_accurate, fit_exact

import slrfast

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        dask.config.set({"temporary-directory": str(tmp_path_factory.mktemp("dask"))}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            # The scheduler always opens an HTTP port: bind it to an ephemeral loopback port.
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


pytestmark = pytest.mark.usefixtures("client")


def test_arrays_are_accurate_and_bitwise_equal_to_local_scheduler():
    x, y = build_accuracy_cases(4000)["clock drift"]
    dask_arrays = da.from_array(x, 200), da.from_array(y, 200)
    fit = slrfast.fit(*dask.persist(*dask_arrays))
    assert_accurate(fit, fit_exact(x, y))
    with dask.config.set(scheduler=dask.get):
        assert get_bits(slrfast.fit(*dask_arrays)) == get_bits(fit)


def test_only_states_are_transferred(client):
    def count_transferred_bytes():
        logs = client.run(lambda dask_worker: list(dask_worker.transfer_outgoing_log))
        return sum(transfer["total"] for log in logs.values() for transfer in log)

    x, y = (da.full(2_000_000, value, chunks=100_000).map_blocks(np.cumsum) for value in (1, 2.5))
    initial_bytes = count_transferred_bytes()
    fit = slrfast.fit(x, y)
    assert fit.n == 2_000_000
    assert 0 < count_transferred_bytes() - initial_bytes < 50_000  # One chunk is 800,000 bytes.


def test_grouped_frame_fit_is_accurate():
    x, y, w = make_noisy_line(600)
    table = pd.DataFrame({"x": x, "y": y, "w": w, "site": np.repeat(list("cab"), 200)})
    options = {"weights": "w", "by": "site"}
    frame = dd.from_pandas(table, npartitions=7).persist()
    fit = slrfast.fit("x", "y", data=frame, **options)
    for site, rows in table.groupby("site"):
        assert_accurate(fit.group(site), fit_exact(*(rows[name].to_numpy() for name in "xyw")))
    actual, expected = (fit.robust("x", "y", data=data, **options) for data in (frame, table))
    np.testing.assert_allclose(actual.slope_stderr, expected.slope_stderr, rtol=1e-13)


def test_xarray_chunked_along_the_dimension_matches_in_memory_fit():
    xr = pytest.importorskip("xarray")
    import slrfast.xarray

    x, y, w = make_noisy_line(60)
    data_array = xr.DataArray([y, w, x * w], {"cell": list("abc"), "time": x})
    result = slrfast.xarray.fit("time", data_array.chunk(cell=2, time=25), "time")
    expected = slrfast.fit(x, data_array.values, axis=1)
    np.testing.assert_allclose(result.slope_t, expected.slope_t, rtol=1e-13)


def test_worker_error_propagates_to_caller():
    y = da.from_array(np.array([1, 2, 3, np.inf]), 2)
    with pytest.raises(ValueError, match=r"chunk \[2:4\], .* y is infinite at position 1"):
        slrfast.fit([1, 2, 3, 4], y)


def test_progress_bar_reports_completion(capsys):
    x = da.arange(40, chunks=10)
    assert slrfast.fit(x, 2 * x, progress=True).slope == 2
    assert "Completed" in capsys.readouterr().out


def test_result_is_bitwise_identical_after_worker_failure(client, tmp_path):
    x, y = build_accuracy_cases(8000)["large offset"]
    dask_arrays = da.from_array(x, 200), da.from_array(y, 200)

    def exit_worker_once(block):
        """Exit the first worker process that holds at least 4 states, without cleanup."""
        worker = distributed.get_worker()
        if sum("slrfast" in str(key) for key in worker.data) >= 4:
            try:
                with open(tmp_path / "killed", "x") as file:
                    file.write(worker.address)
            except FileExistsError:
                return block
            os._exit(1)
        return block

    fit = slrfast.fit(dask_arrays[0], dask_arrays[1].map_blocks(exit_worker_once, meta=y[:0]))
    assert (tmp_path / "killed").read_text() not in client.nthreads()
    assert_accurate(fit, fit_exact(x, y))
    assert get_bits(fit) == get_bits(slrfast.fit(*dask_arrays))
    client.wait_for_workers(2, timeout=60)  # Do not close the cluster during a restart.
