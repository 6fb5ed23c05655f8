"""`slrfast.xarray.fit` matches `slrfast.fit`, and preserves coordinates, units and laziness."""

import numpy as np
import pandas as pd
import pytest
from support.cases import build_hard_cases
from support.oracle import assert_within_tolerance, fit_exact

import slrfast

xr = pytest.importorskip("xarray")
dask = pytest.importorskip("dask")
fit = pytest.importorskip("slrfast.xarray").fit

DAYS = np.arange("2024-01-01", "2024-01-31", dtype="M8[D]").astype("M8[ns]")
Y_VALUES = np.random.default_rng(0).standard_normal((3, 30, 4)) + np.arange(30)[:, None]
Y_VALUES[0, 5, 1] = Y_VALUES[2, :, 3] = np.nan
DATA_ARRAY = xr.DataArray(
    Y_VALUES,
    dims=["lat", "time", "lon"],
    coords={
        "time": DAYS,
        "lat": ("lat", [-10, 0, 10], {"units": "degrees_north"}),
        "area": (("lat", "lon"), np.ones((3, 4))),
        "quality": ("time", np.linspace(1, 2, 30)),
        "height": 2,
    },
    attrs={"units": "K"},
)
parametrize_chunks = pytest.mark.parametrize(
    "chunks", [None, {"time": 7}, {"time": 11, "lat": 2, "lon": 3}]
)


def apply_chunks(array, chunks):
    if chunks is None:
        return array
    return array.chunk({dim: size for dim, size in chunks.items() if dim in array.dims})


def assert_statistics_close(result, expected):
    for name, values in expected.to_dict().items():
        assert result[name].dtype == values.dtype, name
        assert result[name].shape == expected.shape
        np.testing.assert_allclose(result[name].values.ravel(), values, rtol=1e-11, err_msg=name)


def fail_on_compute(*arguments, **options):
    pytest.fail("a collection was computed")


@parametrize_chunks
@pytest.mark.parametrize("intercept", [True, False])
def test_result_has_all_statistics_and_remaining_coordinates(chunks, intercept):
    options = {"intercept": intercept, "time_unit": "W"}
    result = fit("time", apply_chunks(DATA_ARRAY, chunks), "time", weights="quality", **options)
    expected = slrfast.fit(DAYS, Y_VALUES, weights=DATA_ARRAY.quality.values, axis=1, **options)
    assert list(result) == list(expected.to_dict())
    assert result.n.dtype == np.int64  # A lazy result declares its dtype before computing.
    assert_statistics_close(result.compute(), expected)
    assert result.slope.dims == ("lat", "lon")
    assert set(result.coords) == {"lat", "area", "height"}
    assert result.lat.identical(DATA_ARRAY.lat)
    assert result.attrs == {"time_unit": "W"}


@parametrize_chunks
def test_dimensions_broadcast_by_name(chunks):
    x = DATA_ARRAY.isel(lat=1, drop=True).T.rename(lon="driver").assign_coords(driver=list("abcd"))
    result = fit(
        apply_chunks(x.drop_vars("area"), chunks), apply_chunks(DATA_ARRAY**2, chunks), "time"
    )
    assert result.slope.dims == ("lat", "lon", "driver")
    assert result.driver.values.tolist() == list("abcd")
    expected = slrfast.fit(Y_VALUES[1][None, :, None], Y_VALUES[..., None] ** 2, axis=1)
    assert_statistics_close(result.compute(), expected)


@parametrize_chunks
@pytest.mark.parametrize("name", ["integers past 2**53", "nearly perfect fit", "float32"])
def test_single_series_within_tolerance(name, chunks):
    x, y, _, _ = build_hard_cases()[name]
    result = fit("time", apply_chunks(xr.DataArray(y, {"time": x}), chunks), "time").compute()
    assert result.slope.shape == ()
    for statistic in ("slope", "intercept", "slope_stderr"):
        assert_within_tolerance(
            statistic, result[statistic].item(), getattr(fit_exact(x, y), statistic), 1e-13
        )


@parametrize_chunks
@pytest.mark.parametrize(("calendar", "days_per_year"), [("360_day", 360), ("noleap", 365)])
def test_cftime_uses_its_calendar(calendar, days_per_year, chunks):
    cftime = pytest.importorskip("cftime")
    dates = np.array([cftime.datetime(1 + 100 * i, 1, 1, calendar=calendar) for i in range(30)])
    y = xr.DataArray(
        100.0 * days_per_year * (np.arange(30) - 19.69), {"time": dates}
    )  # The unit is days since 1970.
    dates_with_null = xr.DataArray(np.where(np.arange(30) == 9, None, dates), dims="time")
    for x, row_count in [("time", 30), (apply_chunks(dates_with_null, chunks), 29)]:
        result = fit(x, apply_chunks(y, chunks), "time").compute()
        assert result.n == row_count
        assert result.slope.item() == pytest.approx(1, rel=1e-13)
        assert result.intercept.item() == pytest.approx(0, abs=1e-9)


@parametrize_chunks
@pytest.mark.parametrize(
    ("calendar", "days_per_year", "units"),
    [
        ("360_day", 360, "K (360 day)^-1"),
        ("365_day", 365, "K common_year-1"),
        ("366_day", 366, "K leap_year-1"),
        ("julian", 365.25, "K Julian_year-1"),
        ("standard", 365.25, "K year-1"),
    ],
)
def test_year_length_follows_the_calendar(calendar, days_per_year, units, chunks):
    cftime = pytest.importorskip("cftime")
    dates = np.array([cftime.datetime(2000 + i, 1, 1, calendar=calendar) for i in range(30)])
    y = apply_chunks(xr.DataArray(Y_VALUES[1, :, 0], {"time": dates}, attrs={"units": "K"}), chunks)
    x = apply_chunks(xr.DataArray(dates, dims="time"), chunks)
    daily_result, yearly_result = (
        fit(x, y, "time", time_unit=unit, robust="HAC", level=0.9) for unit in "DY"
    )
    assert yearly_result.slope.units == yearly_result.slope_low.units == units
    for name in daily_result:
        factor = (
            days_per_year if name in ("slope", "slope_stderr", "slope_low", "slope_high") else 1
        )
        np.testing.assert_allclose(
            yearly_result[name], factor * daily_result[name], rtol=1e-11, err_msg=name
        )


@parametrize_chunks
@pytest.mark.parametrize("kind", ["HC3", "hac", "AR1"])
def test_robust_errors_and_limits_match_array_fit(kind, chunks):
    with dask.config.set(scheduler=fail_on_compute):
        result = fit(
            "time",
            apply_chunks(DATA_ARRAY, chunks),
            "time",
            weights="quality",
            robust=kind,
            level=0.9,
        )
    assert (result.slope_low.chunks is None) == (chunks is None)
    arguments = {"x": DAYS, "y": Y_VALUES, "weights": DATA_ARRAY.quality.values, "axis": 1}
    expected, result = slrfast.fit(**arguments).robust(**arguments, kind=kind), result.compute()
    assert_statistics_close(result, expected)
    assert ("rho" in result) == (kind != "HC3")
    for term in ("slope", "intercept"):
        actual_limits = [result[f"{term}_{name}"] for name in ("low", "high", "df")]
        expected_limits = [*expected.confint(term, level=0.9), getattr(expected, f"{term}_df")]
        np.testing.assert_allclose(actual_limits, expected_limits, rtol=1e-11)


@parametrize_chunks
@pytest.mark.parametrize("x", ["time", "quality"])
def test_shuffled_times_are_rejected(x, chunks):
    shuffled_array = apply_chunks(DATA_ARRAY.isel(time=np.r_[10:30, :10]), chunks)
    with pytest.raises(ValueError, match=r"time order.*position 20"):
        fit(x, shuffled_array, "time", robust="HAC").compute()


@parametrize_chunks
@pytest.mark.parametrize("robust", [None, "HAC"])
def test_series_with_too_few_rows_are_nan(robust, chunks):
    options = {"robust": robust, "level": 0.95}
    unfiltered_result = fit("time", DATA_ARRAY, "time", **options)
    result = fit("time", apply_chunks(DATA_ARRAY, chunks), "time", min_rows=30, **options).compute()
    counts = ["n", "n_missing", "df_resid"]
    xr.testing.assert_equal(result[counts], unfiltered_result[counts])
    xr.testing.assert_allclose(
        result.drop_vars(counts),
        unfiltered_result.drop_vars(counts).where(unfiltered_result.n > 29),
    )
    assert np.isnan(result.slope[0, 1])
    empty_series = apply_chunks(DATA_ARRAY[2, :, 3], chunks)
    assert np.isnan(fit("time", empty_series, "time", min_rows=5, **options).slope_stderr)


@parametrize_chunks
def test_q_values_use_all_series_with_min_rows(chunks):
    noise, options = DATA_ARRAY % 1, {"figures": ["slope_q", "slope_log10p"], "min_rows": 30}
    with dask.config.set(scheduler=fail_on_compute):
        result = fit("time", apply_chunks(noise, chunks), "time", **options)
    expected = slrfast.fit(DAYS, noise.where(noise.count("time") == 30).values, axis=1)
    np.testing.assert_allclose(result.slope_q, expected.slope_q, rtol=1e-11)
    np.testing.assert_allclose(result.slope_log10p, expected.slope_log10p, rtol=1e-11)
    single_series = fit("time", apply_chunks(noise[0, :, 0], chunks), "time", **options)
    assert float(single_series.slope_q) == pytest.approx(expected.slope_p[0, 0])


EXTENSION_INDEXES = {
    "zoned": pd.DatetimeIndex(DAYS).tz_localize("Europe/Paris"),
    "period": pd.DatetimeIndex(DAYS).to_period("D"),
    "date objects": pd.Index(pd.DatetimeIndex(DAYS).date),
    "categorical dates": pd.CategoricalIndex(DAYS),
    "nullable": pd.Index(range(30), dtype="Int64"),
    "arrow": pd.Index(range(30), dtype="int64[pyarrow]"),
    "integer objects": pd.Index(range(30), dtype=object),
}


@pytest.mark.parametrize("chunks", [None, {"time": 7}])
@pytest.mark.parametrize("index", EXTENSION_INDEXES.values(), ids=EXTENSION_INDEXES)
@pytest.mark.parametrize("is_x_the_index", [False, True])
def test_hac_checks_the_order_of_every_index_type(index, is_x_the_index, chunks):
    y = apply_chunks(xr.DataArray(Y_VALUES[1, :, 0], {"time": index}), chunks)
    x = "time" if is_x_the_index else xr.DataArray(np.arange(30), dims="time")
    rows = np.arange(30), Y_VALUES[1, :, 0]
    expected = slrfast.fit(*rows).robust(*rows, kind="HAC").slope_stderr
    assert float(fit(x, y, "time", robust="HAC").slope_stderr) == pytest.approx(expected, 1e-10)
    order = np.r_[10:30, :10]
    with pytest.raises(ValueError, match=r"time order.*position 20"):
        fit(x if is_x_the_index else x[order], y[order], "time", robust="HAC").compute()


@pytest.mark.parametrize("index", EXTENSION_INDEXES.values(), ids=EXTENSION_INDEXES)
def test_top_level_fit_accepts_extension_coordinate_as_x_or_key(index):
    y = xr.DataArray(2.0 * np.arange(30), {"time": index})
    assert slrfast.fit(y.time, y).slope == pytest.approx(2)
    assert slrfast.fit(y, y, by=y.time).n.tolist() == [1] * 30


@parametrize_chunks
@pytest.mark.parametrize("unit", ["D", "Y"])
def test_time_unit_with_numeric_x_raises_before_computing(chunks, unit):
    with pytest.raises(ValueError, match=f"time_unit={unit!r} applies to dates and durations"):
        fit("quality", apply_chunks(DATA_ARRAY, chunks), "time", time_unit=unit)


def test_units_and_long_names_are_derived_from_the_inputs():
    result = fit("time", DATA_ARRAY, "time", time_unit="Y", level=0.9)
    units = {name: result[name].units for name in ("slope", "intercept", "ss_total", "slope_p")}
    assert units == {"slope": "K year-1", "intercept": "K", "ss_total": "K2", "slope_p": "1"}
    assert result.slope_low.long_name == "lower 90% confidence limit of the slope"
    wind_speed = DATA_ARRAY.quality.assign_attrs(units="m s-1")
    weighted_result = fit(wind_speed, DATA_ARRAY, "time", weights="quality")
    assert weighted_result.slope_stderr.units == "K (m s-1)^-1"
    assert "units" not in weighted_result.sigma.attrs
    assert fit("quality", DATA_ARRAY, "time").slope.attrs == {"long_name": "slope"}


def test_lazy_result_reads_each_chunk_once_and_computes_only_requested_statistics(monkeypatch):
    read_log = []

    def record_read(block):
        read_log.append(block.shape)
        return block

    chunked_array = DATA_ARRAY.chunk(time=10, lat=2)
    chunked_array = chunked_array.copy(
        data=chunked_array.data.map_blocks(record_read, meta=chunked_array.data._meta)
    )
    with dask.config.set(scheduler=fail_on_compute):
        result = fit("time", chunked_array, "time")
    assert result.slope.chunks == ((2, 1), (4,))
    monkeypatch.setattr("slrfast._inference.model.compute_t_pvalue", fail_on_compute)
    result[["slope", "intercept", "slope_stderr"]].compute()
    assert len(read_log) == 6
    read_log.clear()
    result.slope[2].compute()
    assert len(read_log) == 3


@parametrize_chunks
def test_selected_statistics_are_writable_and_independent(chunks):
    assert list(fit("time", DATA_ARRAY, "time", figures="r2")) == ["r2"]
    result = fit(
        "time", apply_chunks(DATA_ARRAY, chunks), "time", figures=["slope_p", "f_p"]
    ).compute()
    assert list(result) == ["slope_p", "f_p"]
    result.f_p[0, 0] = 7
    assert result.slope_p[0, 0] < 1


def test_coordinate_named_like_a_statistic_is_kept():
    result = fit("time", DATA_ARRAY.rename(lat="sigma", lon="r"), "time")
    assert result.sigma.values.tolist() == [-10, 0, 10]
    expected = fit("time", DATA_ARRAY, "time")
    np.testing.assert_array_equal(result.fit_sigma, expected.sigma)
    np.testing.assert_array_equal(result.fit_r, expected.r)


def test_dimension_without_a_coordinate_counts_from_zero():
    assert fit("step", xr.DataArray([1, 3, 5], dims="step"), "step").intercept == 1


def test_top_level_fit_accepts_dask_backed_objects():
    chunked_array = DATA_ARRAY.transpose("time", ...).rename("warmth")
    expected = slrfast.fit(chunked_array.time, chunked_array)
    for result in (
        slrfast.fit(chunked_array.time, chunked_array.chunk(time=7)),
        slrfast.fit("time", "warmth", data=chunked_array.to_dataset().chunk(time=7)),
    ):
        assert (result.x_name, result.y_name) == ("time", "warmth")
        np.testing.assert_allclose(result.slope, expected.slope, rtol=1e-13)
    # The Dataset has a lazy variable, but the required columns are in memory.
    mixed_chunks_dataset = chunked_array.to_dataset().assign(
        other=chunked_array.variable.chunk(time=7)
    )
    np.testing.assert_array_equal(
        slrfast.fit("time", "warmth", data=mixed_chunks_dataset).slope, expected.slope
    )
    with dask.config.set(scheduler=fail_on_compute), pytest.raises(TypeError, match="Dask"):
        slrfast.rolling(chunked_array.time, chunked_array.chunk(time=7), 5)


@parametrize_chunks
@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"x": "depth"}, ValueError, "x must name a coordinate"),
        ({"x": "lat"}, ValueError, "x must have the dimension 'time'"),
        ({"x": DAYS}, TypeError, "x must be a DataArray or the name"),
        ({"x": DATA_ARRAY.time[::-1]}, ValueError, "align"),
        ({"y": DATA_ARRAY.to_dataset(name="a")}, TypeError, "y must be a DataArray"),
        ({"dim": "depth"}, ValueError, "y must have the dimension 'depth'"),
        ({"figures": ["slop"]}, ValueError, "figures must be .*got 'slop'"),
        ({"figures": "slope_low"}, ValueError, "level must be a confidence level"),
        ({"level": 95}, ValueError, "level must be"),
        ({"robust": "HC4"}, ValueError, "kind must be"),
        ({"min_rows": 0.5}, TypeError, "min_rows must be an integer"),
        ({"min_rows": -1}, ValueError, "min_rows must not be negative"),
        ({"time_unit": "M"}, ValueError, "time_unit"),
        ({"workers": 0}, ValueError, "workers"),
        ({"nan_policy": "raise"}, ValueError, "y is missing"),
        ({"weights": -DATA_ARRAY.quality}, ValueError, "weights is negative"),
    ],
)
def test_invalid_input_is_rejected(overrides, error, message, chunks):
    with pytest.raises(error, match=message):
        fit(
            **{"x": "time", "y": apply_chunks(DATA_ARRAY, chunks), "dim": "time"} | overrides
        ).compute()


def test_hac_checks_order_of_numeric_coordinate():
    order = np.random.default_rng(0).permutation(30)
    coords = {"obs": np.arange(30), "year": ("obs", 1990 + order)}
    shuffled_array = xr.DataArray(Y_VALUES[1, order, 0], dims="obs", coords=coords)
    with pytest.raises(ValueError, match="'year' reverses direction"):
        fit("year", shuffled_array, "obs", robust="HAC")
    x, y = np.arange(30), Y_VALUES[1, :, 0]
    actual = fit("year", shuffled_array.sortby("year"), "obs", robust="HAC").slope_stderr.item()
    assert actual == pytest.approx(slrfast.fit(x, y).robust(x, y, kind="HAC").slope_stderr)
    unnamed_x_result = fit(shuffled_array["year"].rename(None), shuffled_array, "obs", robust="HAC")
    datetime_index_result = fit("year", shuffled_array.assign_coords(obs=DAYS), "obs", robust="HAC")
    assert unnamed_x_result.slope_stderr.item() == datetime_index_result.slope_stderr.item()


def test_slope_units_omit_time_origin():
    time = ("time", np.arange(30), {"units": "days since 2000-01-01"})
    y = xr.DataArray(Y_VALUES[1, :, 0], dims="time", coords={"time": time}, attrs={"units": "K"})
    assert fit("time", y, "time").slope.units == "K day-1"
    swapped_result = fit(y, y["time"], "time")
    assert (swapped_result.slope.units, swapped_result.intercept_stderr.units) == ("day K-1", "day")
    assert swapped_result.intercept.units == "days since 2000-01-01"
