"""The registry of peers: for each kind of job, the applicable tools in their fastest form.

`prepare(job)` imports the tool and converts the rows to its container, untimed, and returns
the call to time. That call returns the slope, the intercept and the slope's standard error.
"""

from collections.abc import Callable
from dataclasses import dataclass

from bench.jobs import Job
from bench.peers import arrays, chunked, engines, models, windows
from bench.timing import Call


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[Job], Call]
    max_values: int = 0  # If nonzero, the input of this slow tool is truncated to this size.
    supports_weights: bool = True
    # If the peer's statistics differ, `prepare_equivalent` builds the matching slrfast call.
    prepare_equivalent: Callable[[Job], Call] | None = None
    float64_only: bool = False  # If True, jobs with NaN, p-values or other dtypes are skipped.

    def supports_job(self, job: Job) -> bool:
        is_complete_float64 = (
            not (job.has_missing or job.p_value) and job.x.dtype == job.y.dtype == float
        )
        if self.float64_only and not is_complete_float64:
            return False
        return self.supports_weights or job.weights is None


POLARS = Peer("Polars", engines.prepare_polars_sums)
DUCKDB = Peer("DuckDB", engines.prepare_duckdb_regr, supports_weights=False)
CLICKHOUSE = Peer(
    "ClickHouse", engines.prepare_clickhouse_regression, supports_weights=False, float64_only=True
)

PEERS: dict[str, list[Peer]] = {
    "line": [
        Peer("NumPy two-pass", arrays.prepare_two_pass),
        Peer("Polars", engines.prepare_polars_cov),
        Peer("linregress", arrays.prepare_linregress, 30_000_000, supports_weights=False),
        Peer("polyfit", arrays.prepare_polyfit, 3_000_000),
        Peer("DuckDB", engines.prepare_duckdb_regr, 10_000_000, supports_weights=False),
        CLICKHOUSE,
        Peer("statsmodels", models.prepare_least_squares, 3_000_000),
    ],
    "chunks": [Peer("NumPy two-pass", arrays.prepare_two_pass_in_chunks)],
    "row by row": [Peer("river", models.prepare_river_pearson)],
    "axis": [
        Peer("NumPy two-pass", arrays.prepare_two_pass_along_axis),
        Peer(
            "f_regression", models.prepare_f_regression, prepare_equivalent=models.prepare_slrfast_f
        ),
        Peer("xarray polyfit", arrays.prepare_xarray_polyfit, 20_000_000),
        Peer("linregress", arrays.prepare_linregress_along_axis, 20_000_000),
    ],
    "axis with missing": [
        Peer("NumPy nan-functions", arrays.prepare_nan_functions),
        Peer(
            "xarray polyfit",
            arrays.prepare_xarray_polyfit_skipna,
            500_000,
            prepare_equivalent=arrays.prepare_slrfast_coefficients,
        ),
    ],
    "groups": [POLARS, DUCKDB, CLICKHOUSE],
    "rolling": [
        Peer("numbagg", windows.prepare_numbagg_move),
        Peer("Polars", windows.prepare_polars_rolling),
        Peer("pandas", windows.prepare_pandas_rolling, 2_000_000),
        Peer("RollingOLS", models.prepare_rolling_ols, 10_000),
    ],
    "windows": [Peer("Polars", windows.prepare_polars_running_sums)],
    "file": [POLARS, DUCKDB, CLICKHOUSE],
    "HC3": [Peer("statsmodels", models.prepare_hc3)],
    "HAC": [Peer("statsmodels", models.prepare_hac)],
    "diagnose": [Peer("statsmodels", models.prepare_diagnose)],
    "dask array": [
        Peer("Dask sums", chunked.prepare_array_sums),
        Peer("Dask two-pass", chunked.prepare_array_two_pass),
    ],
    "dask frame": [
        Peer("Dask sums", chunked.prepare_frame_sums),
        Peer("Dask cov", chunked.prepare_frame_cov),
    ],
    "dask groups": [Peer("Dask sums", chunked.prepare_frame_sums)],
    "dask cube": [
        Peer("xarray sums", chunked.prepare_xarray_sums),
        Peer("xarray polyfit", chunked.prepare_chunked_polyfit),
    ],
}
