"""Dask and xarray as peers, and the chunked collections that they share with slrfast."""

from typing import Any

from bench.jobs import Job
from bench.peers.arrays import compute_polyfit_statistics, to_data_array
from bench.peers.formulas import compute_products, from_centered, from_sums
from bench.timing import Call

PARTITIONS = 16


def to_dask_arrays(job: Job, partitions: int = PARTITIONS) -> tuple:
    import dask
    import dask.array as da

    chunk_rows = -(-len(job.x) // partitions)
    return dask.persist(
        *(da.from_array(column, chunks=chunk_rows, name=False) for column in (job.x, job.y))
    )


def to_dask_frame(job: Job) -> Any:
    import dask.dataframe as dd
    import pandas as pd

    return dd.from_pandas(pd.DataFrame(job.get_columns(), copy=False), PARTITIONS).persist()


def to_chunked_data_array(job: Job) -> Any:
    """Return a DataArray chunked by whole series, so that xarray's polyfit need not rechunk."""
    data_array = to_data_array(job)
    return data_array.chunk(cell=-(-data_array.sizes["cell"] // PARTITIONS)).persist()


def prepare_array_sums(job: Job) -> Call:
    import dask

    x, y = to_dask_arrays(job)

    def run_fit() -> tuple:
        (sums,) = dask.compute({name: term.sum() for name, term in compute_products(x, y).items()})
        return from_sums(len(x), sums)

    return run_fit


def prepare_array_two_pass(job: Job) -> Call:
    import dask

    x, y = to_dask_arrays(job)

    def run_fit() -> tuple:
        mean_x, mean_y = x.mean(), y.mean()
        dx, dy = x - mean_x, y - mean_y
        sums = (dx * dx).sum(), (dx * dy).sum(), (dy * dy).sum()
        return from_centered(len(x), *dask.compute(mean_x, mean_y, *sums))

    return run_fit


def prepare_frame_sums(job: Job) -> Call:
    frame = to_dask_frame(job)

    def run_fit() -> tuple:
        terms = frame.assign(**compute_products(frame.x, frame.y))
        if job.keys is None:
            return from_sums(len(job.x), terms.sum(skipna=False).compute())
        sums = terms.assign(n=1.0).groupby("key").sum().compute()
        return from_sums(sums["n"], sums)

    return run_fit


def prepare_frame_cov(job: Job) -> Call:
    import dask

    frame = to_dask_frame(job)

    def run_fit() -> tuple:
        means, cov = dask.compute(frame.mean(skipna=False), frame.cov())
        return from_centered(len(job.x), means.x, means.y, cov.x.x, cov.x.y, cov.y.y)

    return run_fit


def prepare_xarray_sums(job: Job) -> Call:
    import xarray as xr

    y = to_chunked_data_array(job)
    x = y.time

    def run_fit() -> tuple:
        pairs = {"xx": (x, x), "xy": (x, y), "yy": (y, y)}
        sums = {name: xr.dot(*pair, dim="time") for name, pair in pairs.items()}
        sums |= {"x": x.sum(), "y": y.sum("time", skipna=False)}
        return from_sums(len(x), xr.Dataset(sums).compute())

    return run_fit


def prepare_chunked_polyfit(job: Job) -> Call:
    data_array = to_chunked_data_array(job)
    return lambda: compute_polyfit_statistics(data_array, skipna=False)
