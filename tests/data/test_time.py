"""Datetime and timedelta columns are supported as x."""

import datetime as dt

import numpy as np
import pytest
from pytest import importorskip
from support.cases import make_noisy_line
from support.oracle import SECONDS_PER_UNIT, assert_accurate, assert_within_tolerance, fit_exact
from support.routes import parametrize_routes

import slrfast
from slrfast import Moments

Y = make_noisy_line(12)[1]
TIME_OFFSETS = np.arange(12) ** 2
# `TIMESTAMPS` spans a daylight saving transition and has one missing value.
TIMESTAMPS = np.datetime64("2024-03-30T20:00", "us") + TIME_OFFSETS * np.timedelta64(
    1_234_567_891, "us"
)
TIMESTAMPS[4] = "NaT"
DAYS = TIMESTAMPS.astype("M8[D]") + TIME_OFFSETS.astype("m8[D]")
DURATIONS = TIMESTAMPS - TIMESTAMPS[1]
TIME_ZONE = dt.timezone(dt.timedelta(hours=5, minutes=30))


def to_aware_datetimes(times):
    return [time and time.replace(tzinfo=dt.UTC).astimezone(TIME_ZONE) for time in times.tolist()]


def to_pandas(times):
    return importorskip("pandas").Series(times)


def to_polars(times):
    return importorskip("polars").Series(times)


def to_arrow(times, type_name=None, *type_arguments):
    pa = importorskip("pyarrow")
    return pa.array(times.tolist(), type_name and getattr(pa, type_name)(*type_arguments))


def to_pandas_arrow(times):
    return to_pandas(importorskip("pandas").arrays.ArrowExtensionArray(to_arrow(times)))


def to_pandas_aware(times):
    return to_pandas(times).dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")


TIME_CONTAINERS = {
    "datetimes": (TIMESTAMPS, np.ndarray.tolist),
    "zoned datetimes": (TIMESTAMPS, to_aware_datetimes),
    "dates": (DAYS, np.ndarray.tolist),
    "timedeltas": (DURATIONS, np.ndarray.tolist),
    "numpy scalars": (TIMESTAMPS, list),
    "swapped bytes": (TIMESTAMPS, lambda times: times.astype(times.dtype.newbyteorder())),
    "pandas": (TIMESTAMPS, to_pandas),
    "pandas zoned": (TIMESTAMPS, to_pandas_aware),
    "pandas index": (
        TIMESTAMPS,
        lambda times: importorskip("pandas").Index(to_pandas_aware(times)),
    ),
    "pandas timestamps": (
        TIMESTAMPS + np.timedelta64(1, "ns") * TIME_OFFSETS,
        lambda t: list(to_pandas(t)),
    ),
    "pandas timedeltas": (DURATIONS, to_pandas),
    "pandas arrow": (TIMESTAMPS, to_pandas_arrow),
    "pandas arrow dates": (DAYS, to_pandas_arrow),
    "polars": (TIMESTAMPS, to_polars),
    "polars zoned": (
        TIMESTAMPS,
        lambda times: to_polars(times).dt.convert_time_zone("Europe/Paris"),
    ),
    "polars dates": (DAYS, to_polars),
    "polars durations": (DURATIONS, to_polars),
    "arrow": (TIMESTAMPS, to_arrow),
    "arrow zoned": (TIMESTAMPS, lambda times: to_arrow(times, "timestamp", "ns", "Europe/Paris")),
    "arrow date32": (DAYS, to_arrow),
    "arrow date64": (DAYS, lambda times: to_arrow(times, "date64")),
    "arrow durations": (DURATIONS, to_arrow),
}


@pytest.mark.parametrize("name", TIME_CONTAINERS)
def test_every_time_container_is_accurate(name):
    times, convert_times = TIME_CONTAINERS[name]
    fit, exact = (
        slrfast.fit(convert_times(times), Y, time_unit="h"),
        fit_exact(times, Y, time_unit="h"),
    )
    assert_accurate(fit, exact, new_x=times[:2])
    kind = "datetime" if times.dtype.kind == "M" else "timedelta"
    assert (fit.n_missing, fit.x_kind, fit.time_unit) == (1, kind, "h")
    for predictions in (
        fit.predict(convert_times(times)),
        fit.prediction_interval(convert_times(times)).estimate,
    ):
        assert np.isnan(predictions[4])
        assert_within_tolerance("prediction", predictions[-1], exact.predict(times[-1]), 1e-13)


@pytest.mark.parametrize(
    "name", ["datetimes", "zoned datetimes", "dates", "timedeltas", "pandas timestamps"]
)
def test_time_scalars_are_accurate(name):
    times, convert_times = TIME_CONTAINERS[name]
    moments = Moments()
    for row in zip(convert_times(times), Y, strict=True):
        moments.update(*row)
    fit, exact = moments.fit(), fit_exact(times, Y)
    assert_accurate(fit, exact)
    assert_within_tolerance(
        "prediction", fit.predict(convert_times(times)[-1]), exact.predict(times[-1]), 1e-13
    )


@pytest.mark.parametrize("time_unit", SECONDS_PER_UNIT)
@pytest.mark.parametrize(
    "dtype", ["M8[Y]", "M8[M]", "M8[W]", "M8[15m]", "M8[ms]", "m8[h]", "m8[ns]"]
)
def test_time_unit_is_independent_of_dtype(dtype, time_unit):
    x = (TIME_OFFSETS - 20).astype(dtype)
    fit = slrfast.fit(x, Y, time_unit=time_unit)
    assert_accurate(fit, fit_exact(x, Y, time_unit=time_unit), new_x=x[-1:])


@parametrize_routes
@pytest.mark.parametrize("step", [1, 10**16 + 1], ids=["nanosecond steps", "decade steps"])
@pytest.mark.parametrize("time_unit", ["ns", "Y"])
def test_nanosecond_timestamps_stay_exact(route, step, time_unit):
    x = (1_700_000_000 * 10**9 + step * TIME_OFFSETS + TIME_OFFSETS % 7).astype("M8[ns]")
    x[3] = "NaT"
    route.fit_and_verify(x, TIME_OFFSETS + 1e-12 * Y, new_x=x[-1:], time_unit=time_unit)


@pytest.mark.parametrize("time_unit", ["D", "Y"])
def test_chunks_stored_in_different_resolutions_are_accurate(time_unit):
    moments = Moments(time_unit=time_unit)
    for start, unit in enumerate(["D", "s", "ns"]):
        moments.update(DAYS[start::3].astype(f"M8[{unit}]"), Y[start::3])
    assert_accurate(moments.fit(), fit_exact(DAYS, Y, time_unit=time_unit), new_x=TIMESTAMPS[:1])


def test_one_instant_stored_in_different_resolutions_is_constant():
    moments = Moments(time_unit="Y")
    for unit in ("s", "ms", "us", "ns"):
        moments.update(np.full(3, np.datetime64("2024-03-30T20:17:11", unit)), Y[:3])
    with pytest.raises(ValueError, match="constant"):
        moments.fit()


def test_dates_beyond_the_range_of_nanoseconds_are_accurate():
    x = np.array(["0001-01-01", "1066-10-14", "2500-01-01", "9999-12-31"], "M8[D]")
    for column in (x, x.tolist()):
        assert_accurate(slrfast.fit(column, Y[:4]), fit_exact(x, Y[:4]), new_x=x)


def test_stream_may_start_with_missing_times():
    tables = [{"x": [None, None], "y": [1, 2]}, {"x": DAYS.tolist(), "y": Y}]
    assert_accurate(slrfast.fit("x", "y", data=tables), fit_exact(DAYS, Y))


@pytest.mark.parametrize(
    ("first_x", "second_x"),
    [(DAYS, TIME_OFFSETS), (TIME_OFFSETS, DAYS), (DAYS, DURATIONS), (DURATIONS, TIME_OFFSETS)],
)
def test_different_x_kinds_are_incompatible(first_x, second_x):
    moments = Moments().update(first_x, Y)
    for call in (
        lambda: moments.update(second_x, Y),
        lambda: moments.update(second_x[0], 1.0),
        lambda: moments + Moments().update(second_x, Y),
        lambda: moments.fit().predict(second_x),
    ):
        with pytest.raises((TypeError, ValueError), match="time"):
            call()


def test_different_time_units_do_not_merge():
    with pytest.raises(ValueError, match="time_unit"):
        Moments(time_unit="D").update(DAYS, Y) + Moments(time_unit="h").update(DAYS, Y)


def test_sum_keeps_the_time_unit():
    merged_state = sum(Moments(time_unit="h").update(DAYS[i::2], Y[i::2]) for i in range(2))
    assert_accurate(merged_state.fit(), fit_exact(DAYS, Y, time_unit="h"))


def test_unknown_time_unit_is_rejected():
    with pytest.raises(ValueError, match="time_unit"):
        slrfast.fit(DAYS, Y, time_unit="M")


def test_timedelta_in_months_is_rejected():
    with pytest.raises((TypeError, ValueError), match=r"\bx\b"):
        slrfast.fit(TIME_OFFSETS.astype("m8[M]"), Y)


@pytest.mark.parametrize("argument", ["y", "weights"])
def test_only_x_can_be_a_datetime(argument):
    with pytest.raises(TypeError, match=rf"\b{argument}\b"):
        slrfast.fit(**{"x": TIME_OFFSETS, "y": Y, argument: DAYS})


EARLY_DATE, NANOSECOND_TIMESTAMP = np.datetime64("1500-01-01"), np.datetime64(1, "ns")


@pytest.mark.parametrize(
    "x",
    [
        [EARLY_DATE, NANOSECOND_TIMESTAMP],
        [dt.datetime(9999, 12, 31), NANOSECOND_TIMESTAMP],
        [np.array([EARLY_DATE]), np.array([NANOSECOND_TIMESTAMP])],
    ],
    ids=["scalars", "datetime", "arrays"],
)
def test_times_without_a_common_unit_are_rejected_without_overflow(x):
    with pytest.raises(ValueError, match=r"x must be representable .* mixes .* one unit"):
        slrfast.fit(x, [1, 2])


def test_list_may_mix_resolutions():
    x = [np.datetime64("1970-01-03"), None, np.datetime64(0, "ns"), dt.datetime(1970, 1, 2)]
    assert_accurate(slrfast.fit(x, [5, 9, 1, 2]), fit_exact([2, 0, 1], [5, 1, 2]))


def test_nested_list_with_all_missing_series_is_accepted():
    days = [dt.date(2024, 1, day) for day in (1, 2, 3)]
    fits = slrfast.fit([days, [None] * 3], [2, 4, 6], axis=1)
    assert (fits.slope[0], fits.n.tolist()) == (2, [3, 0])


def test_table_of_series_cannot_mix_times_with_numbers():
    table = importorskip("polars").DataFrame({"when": TIMESTAMPS, "step": TIME_OFFSETS})
    with pytest.raises(TypeError, match=r"x .* mixes datetime and number"):
        slrfast.fit(table, Y)


def test_duration_exceeding_64_bits_is_rejected():
    with pytest.raises(ValueError, match="x must have durations below"):
        slrfast.fit([dt.timedelta(0), dt.timedelta.max], [1, 2])


def test_predict_rejects_date_string():
    with pytest.raises(TypeError, match="x must be numbers or times, not text"):
        slrfast.fit(DAYS, Y).predict("2024-01-01")


@pytest.mark.parametrize(
    ("frequency", "first_period"),
    [("M", "2024-01"), ("Q-MAR", "2024-01"), ("W", "2024-01-03"), ("Y", "1500"), ("ms", "2024")],
)
def test_periods_convert_to_their_start_time(frequency, first_period, tmp_path):
    pd, pa = importorskip("pandas"), importorskip("pyarrow")
    importorskip("polars")
    periods = pd.Series(pd.period_range(first_period, periods=12, freq=frequency)).where(
        TIME_OFFSETS != 4
    )
    if frequency == "Y":
        starts = np.arange("1500", "1512", dtype="M8[Y]").astype("M8[D]")
        starts[2] = "NaT"
    else:
        starts = periods.dt.start_time.to_numpy()
    expected = slrfast.fit(starts, Y, time_unit="h")
    frame = pd.DataFrame({"x": periods, "y": Y})
    frame.to_parquet(path := tmp_path / "periods.parquet")
    table = pa.table(frame)
    chunked_table = pa.Table.from_batches(table.to_batches(2))
    list_columns = {"x": periods.tolist(), "y": Y}
    sources = [
        frame,
        frame.astype({"x": "category"}),
        list_columns,
        table,
        chunked_table,
        table.to_reader(),
    ]
    for data in [*sources, path]:
        fit = slrfast.fit("x", "y", data=data, time_unit="h")
        assert (fit.n, fit.x_kind) == (11, "datetime")
        assert fit.slope == pytest.approx(expected.slope, rel=1e-14)
        assert fit.predict(periods[1]) == pytest.approx(expected.predict(starts[1]), rel=1e-14)
    sliced_fit = slrfast.fit(table["x"].chunk(0)[3:], Y[3:], time_unit="h")
    assert sliced_fit.slope == pytest.approx(slrfast.fit(starts[3:], Y[3:], time_unit="h").slope)
