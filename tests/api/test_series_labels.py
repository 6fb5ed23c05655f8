"""Series labels propagate from the input to the result, and align columns."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.routes import save_and_load

import slrfast
from slrfast import Moments

X = np.arange(6.0)
FRAME = pd.DataFrame({"a": X, "b": -X})
STATISTICS = "n", "n_missing", "slope", "intercept", "slope_stderr"
TABLE_CONSTRUCTORS = [pd.DataFrame, pl.DataFrame, pa.table]


def make_columns(row_count, seed=0, group_count=3):
    rng = np.random.default_rng(seed)
    x = 1e6 + rng.random(row_count)
    return {
        "t": x,
        "k": rng.integers(group_count, size=row_count),
        "w": 1 + rng.random(row_count),
        "a": 2 * x + rng.normal(size=row_count),
        "b": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        "c": rng.integers(1, 2**60, size=row_count),
    }


def assert_close(fit, expected):
    for name in STATISTICS:
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-11, err_msg=name)


@settings(max_examples=40)
@given(
    st.sampled_from([30, 5000]),
    st.lists(
        st.tuples(st.permutations("abc"), st.sampled_from(TABLE_CONSTRUCTORS)),
        min_size=1,
        max_size=3,
    ),
    st.booleans(),
    st.booleans(),
)
def test_grouped_series_match_single_fits_in_any_column_order(
    row_count, chunk_specs, is_grouped, is_selected_by_name
):
    chunks, moments = (
        [make_columns(row_count, seed, 2 + seed) for seed in range(len(chunk_specs))],
        Moments(),
    )
    for chunk, (names, make_table) in zip(chunks, chunk_specs, strict=True):
        if is_selected_by_name:
            moments.update(
                "t", names, data=make_table(chunk), weights="w", by="k" if is_grouped else None
            )
        else:
            y_table, by = (
                make_table({name: chunk[name] for name in names}),
                chunk["k"] if is_grouped else None,
            )
            moments.update(chunk["t"], y_table, weights=chunk["w"], by=by)
    fit = moments.fit()
    assert fit.series == chunk_specs[0][0]
    all_columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    for name in "abc":
        for key in np.unique(all_columns["k"]) if is_grouped else [None]:
            rows = all_columns["k"] == key if is_grouped else slice(None)
            expected = slrfast.fit(
                all_columns["t"][rows], all_columns[name][rows], weights=all_columns["w"][rows]
            )
            assert_close(fit[name].group(key) if is_grouped else fit[name], expected)
        assert fit[name].y_name == name


@pytest.mark.parametrize("kind", ["csv", "parquet", "lazy", "reader", "dask", "chunks"])
@pytest.mark.parametrize("by", [None, "k"])
def test_every_source_preserves_series_names(kind, by, tmp_path):
    frame = pl.DataFrame(make_columns(9000))
    frame.write_csv(tmp_path / "rows.csv")
    frame.write_parquet(tmp_path / "rows.parquet")
    make_data = {
        "lazy": frame.lazy,
        "reader": lambda: frame.to_arrow().to_reader(1000),
        "dask": lambda: pytest.importorskip("dask.dataframe").from_pandas(frame.to_pandas(), 3),
        "chunks": lambda: frame.iter_slices(4200),
    }.get(kind, lambda: tmp_path / f"rows.{kind}")
    names = ["b", "log(c)", "a"]
    fit = slrfast.fit("t", names, data=make_data(), by=by)
    robust_fit = fit.robust(data=make_data())
    assert fit.series == robust_fit.series == names
    for name in names:
        expected = slrfast.fit("t", name, data=frame, by=by)
        assert_close(fit[name], expected)
        assert_close(robust_fit[name], expected.robust(data=frame))


@pytest.mark.parametrize("shape", [(2,), (7,), (3, 4)])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("use_dask", [False, True])
def test_groups_along_an_axis_match_single_fits(shape, axis, use_dask):
    rng = np.random.default_rng(0)
    x, keys, y = rng.random(90), rng.integers(3, size=90), rng.random((90, *shape))
    y[y < 0.1] = np.nan
    moved_y = np.moveaxis(y, 0, axis)
    y_argument = (
        pytest.importorskip("dask.array").from_array(
            moved_y, 2 if axis else (40, *[2] * len(shape))
        )
        if use_dask and not axis
        else moved_y
    )
    fit = slrfast.fit(x, y_argument, by=keys, axis=axis)
    assert fit.shape == (3, *shape)
    residuals = np.moveaxis(fit.residuals(x, moved_y, by=keys, axis=axis), axis, 0)
    robust_fit = fit.robust(x, y_argument, by=keys, axis=axis)
    for key in range(3):
        group_columns = x[keys == key], y[keys == key]
        expected = slrfast.fit(*group_columns)
        assert_close(fit.group(key), expected)
        assert_close(robust_fit.group(key), expected.robust(*group_columns))
        assert_allclose(residuals[keys == key], expected.residuals(*group_columns), atol=1e-13)


def test_reordered_columns_align_by_name():
    swapped_frame = FRAME[["b", "a"]]
    assert Moments().update(X, FRAME).update(X, swapped_frame).fit().slope.tolist() == [1, -1]
    assert (
        Moments().update(X, FRAME) + Moments().update(X, swapped_frame)
    ).fit().slope.tolist() == [
        1,
        -1,
    ]
    assert slrfast.fit(FRAME, swapped_frame).slope.tolist() == [1, 1]
    assert slrfast.fit(pl.from_pandas(FRAME), pa.table(swapped_frame)).slope.tolist() == [1, 1]
    assert slrfast.fit(FRAME.T, swapped_frame.T, axis=1).slope.tolist() == [1, 1]
    assert_array_equal(
        slrfast.fit(X, FRAME).residuals(X, swapped_frame + np.array([1, 2])), [[1, 2]] * 6
    )
    noisy_frame = FRAME + np.cos(FRAME * [1, 2])
    fit = slrfast.fit(X, noisy_frame)
    assert_close(fit.robust(X, noisy_frame[["b", "a"]]), fit.robust(X, noisy_frame))
    assert_array_equal(
        fit.influence(X, noisy_frame[["b"]]).studentized,
        fit.influence(X, noisy_frame).studentized[:, 1:],
    )


def test_series_absent_from_some_chunks_are_aligned_by_name():
    fit = Moments().update(X, FRAME).update(X, pd.DataFrame({"c": 3 * X, "a": X})).fit()
    assert (fit.series, fit.n.tolist(), fit.slope.tolist()) == (
        ["a", "b", "c"],
        [12, 6, 6],
        [1, -1, 3],
    )
    assert np.isnan(fit.residuals(X, FRAME.rename(columns={"b": "z"}))).all(axis=0).tolist() == [
        False,
        True,
    ]
    with pytest.raises(ValueError, match="the series must be 'a', 'b', 'c'"):
        fit.robust(X, FRAME)


def test_tables_pair_by_name_or_position_and_reject_partial_overlap():
    assert slrfast.fit(FRAME, FRAME.rename(columns={"a": "c", "b": "d"})).series == ["c", "d"]
    assert slrfast.fit(FRAME[["a"]], FRAME).slope.tolist() == [1, -1]
    with pytest.raises(ValueError, match=r"share some names, but only one has 'b', 'c'"):
        slrfast.fit(FRAME, FRAME.rename(columns={"b": "c"}))
    assert slrfast.fit(["a", "b"], ["b", "b"], data=FRAME).series == ["a", "b"]
    with pytest.raises(ValueError, match="column counts of the tables must be equal"):
        slrfast.fit(["a", "b"], ["a", "b", "a"], data=FRAME)


def test_indexing_keeps_labels_of_remaining_axes():
    fit = slrfast.fit("t", ["a", "b", "c"], data=make_columns(60), by="k")
    assert (fit[1].series, fit[1].groups) == (["a", "b", "c"], None)
    assert (fit[:, 1].y_name, fit[:, 1].series) == ("b", None)
    assert fit[1:, ::-1].series == ["c", "b", "a"]
    assert fit[["c", "a"]].groups["k"].tolist() == [0, 1, 2]
    assert fit[fit.n > 0].series is None
    table = fit.to_dict()
    assert (table["k"][5], table["series"][5], table["slope"][5]) == (
        1,
        "c",
        fit.group(1)["c"].slope,
    )
    with pytest.raises(KeyError, match="no series 'z'"):
        fit["z"]
    with pytest.raises(TypeError, match="to_pandas"):
        pd.DataFrame(fit)


def test_summary_shows_series_names_and_small_p_values():
    x = np.arange(300.0)
    fit = slrfast.fit(x, pd.DataFrame({"BRCA1": x + 20 * np.cos(x), "TP53": np.cos(x)}))
    row = next(line for line in str(fit).splitlines() if line.startswith("BRCA1"))
    assert fit.slope_p[0] < 1e-200
    assert f"{fit.slope_p[0]:.3g}" in row.split()


@pytest.mark.parametrize("row_count", [30, 5000])
def test_error_names_the_series(row_count):
    table = make_columns(row_count)
    table["b"][7] = np.inf
    with pytest.raises(ValueError, match=r"y \(column 'b'\) is infinite at position 7"):
        slrfast.fit("t", ["a", "b"], data=table)


@pytest.mark.parametrize(
    "round_trip", [save_and_load, lambda state: pickle.loads(pickle.dumps(state))]
)
def test_names_are_saved(round_trip):
    table = make_columns(60)
    fit = round_trip(Moments().update("t", ["a", "b"], data=table, weights="w", by="k")).fit()
    assert_array_equal(fit.residuals(data=table), fit.residuals("t", ["a", "b"], data=table))
    assert fit.robust(data=table).series == ["a", "b"]


def test_data_arrays_keep_series_names_and_reject_misaligned_axes():
    xr = pytest.importorskip("xarray")
    x = xr.DataArray(X, coords={"time": X})
    square_array = xr.DataArray(np.outer(X, X), coords={"site": list("abcdef"), "time": X})
    for x_argument, y_argument in (
        (x, 2 * x[::-1]),
        (square_array.time, square_array),
        (square_array, square_array.T),
    ):
        with pytest.raises(ValueError, match=r"slrfast\.xarray\.fit"):
            slrfast.fit(x_argument, y_argument)
    assert slrfast.fit(square_array.time, square_array, axis=1)["c"].slope == 2
    assert Moments().update(x, square_array.T).update(x, square_array[::-1].T).fit()["b"].slope == 1


def test_index_levels_count_as_columns():
    frame = pd.DataFrame(make_columns(60))
    expected = slrfast.fit("t", "a", data=frame, by="k")
    assert_close(slrfast.fit("t", "a", data=frame.set_index(["k", "t"]), by="k"), expected)
    dask_frame = pytest.importorskip("dask.dataframe").from_pandas(frame.set_index("t"), 3)
    assert_close(slrfast.fit("t", "a", data=dask_frame, by="k"), expected)


def test_rolling_keeps_the_names_and_the_index():
    frame = pd.DataFrame(make_columns(20), pd.date_range("2024-01-01", periods=20))
    fit = slrfast.rolling("t", ["a", "c"], 4, data=frame, by="k")
    expected = slrfast.rolling(frame.t, frame.a, 4, by=frame.k).to_pandas()
    assert expected.index.equals(frame.index)
    assert fit.to_pandas().index.equals(frame.index.repeat(2))
    pd.testing.assert_frame_equal(fit["a"].to_pandas(), expected, rtol=1e-9, check_freq=False)


def test_list_of_chunks_aligns_by_name():
    chunks = [{"x": X, "y": FRAME}, {"x": X, "y": FRAME[["b", "a"]]}]
    fit = slrfast.fit("x", "y", data=chunks)
    assert (fit.series, fit.slope.tolist()) == (["a", "b"], [1, -1])


def test_labelled_arguments_align_by_series_name():
    fit, row = slrfast.fit(FRAME, FRAME**3), FRAME.iloc[-1]
    assert_array_equal(fit.predict(row[::-1]), fit.predict(row.to_numpy()))
    assert_array_equal(fit.test(value=row[::-1]).pvalue, fit.test(value=row.to_numpy()).pvalue)
    actual = fit.prediction_interval(3, weights=pd.Series({"b": 1, "a": 100}))
    assert_array_equal(actual, fit.prediction_interval(3, weights=[100, 1]))


def test_new_rows_without_common_names_pair_by_position():
    assert slrfast.fit(FRAME[["a"]], X).predict(pd.DataFrame({"new": [5.0]})).tolist() == [[5]]
    assert not slrfast.fit(X, FRAME).residuals(X, pd.DataFrame(FRAME.to_numpy())).any()


def test_non_string_names_select_columns_and_series():
    frame = pd.DataFrame({0: X, 1: -X, 7: [1, 2] * 3})
    assert_array_equal(slrfast.fit(0, 1, by=7, data=frame).predict(data=frame), -X)
    assert slrfast.fit(0, [1, 7], data=frame).series == [1, 7]
    multiindex_fit = slrfast.fit(X, pd.concat({"p": FRAME}, axis=1))
    assert multiindex_fit["p", "b"].slope == -1


def test_selection_by_array_index_or_tuple_of_names_keeps_series():
    fit = slrfast.fit(X, FRAME, by=[1, 2] * 3)
    assert fit[np.array(["b", "a"])].series == fit[pd.Index(["b", "a"])].series == ["b", "a"]
    assert fit[:, "b"].slope.tolist() == [fit[0, "b"].slope] * 2 == [-1, -1]


def test_pandas_index_must_match_coordinate_order():
    y = pytest.importorskip("xarray").DataArray(X, coords={"t": X})
    with pytest.raises(ValueError, match="same labels in another order"):
        slrfast.fit(pd.Series(X, X)[::-1], y)


def test_flipped_or_transposed_grid_is_rejected():
    xr = pytest.importorskip("xarray")
    grid_array = xr.DataArray(
        np.outer(X, range(4)).reshape(6, 2, 2), coords={"t": X, "lat": [0, 1], "lon": [0, 1]}
    )
    moments = Moments().update(grid_array.t, grid_array).update(grid_array.t, grid_array)
    for reordered_array in (grid_array[:, ::-1], grid_array.transpose("t", "lon", "lat")):
        with pytest.raises(ValueError, match="differ in dimensions or coordinates"):
            moments.update(grid_array.t, reordered_array)
        with pytest.raises(ValueError, match="differ in dimensions or coordinates"):
            moments.fit().residuals(grid_array.t, reordered_array)
    assert moments.fit().slope.tolist() == [[0, 1], [2, 3]]


def test_names_that_differ_in_case_are_different_series():
    upper, lower = pd.DataFrame({"BCPC": X, "a": X}), pd.DataFrame({"BCpC": -X, "a": X})
    for moments in (
        Moments().update(X, upper).update(X, lower),
        Moments().update(X, upper) + Moments().update(X, lower),
        Moments().update("x", "y", data=[{"x": X, "y": upper}, {"x": X, "y": lower}]),
    ):
        assert moments.series == ["BCPC", "a", "BCpC"]
        assert moments.fit().slope.tolist() == [1, 1, -1]
    assert np.isnan(slrfast.fit(X, upper).residuals(X, lower)[:, 0]).all()
    with pytest.raises(ValueError, match="only one has 'BCPC', 'BCpC'"):
        slrfast.fit(upper, lower)


def test_positional_pairing_rejects_reordered_similar_names():
    renamed_frame = FRAME.rename(columns=str.upper)
    fit, swapped_frame = slrfast.fit(FRAME, FRAME), renamed_frame[["B", "A"]]
    assert slrfast.fit(FRAME, renamed_frame).slope.tolist() == [1, 1]
    for call in (
        lambda: slrfast.fit(FRAME, swapped_frame),
        lambda: fit.residuals(swapped_frame, swapped_frame),
        lambda: fit.predict(swapped_frame.iloc[-1]),
    ):
        with pytest.raises(ValueError, match="do not match exactly"):
            call()


def test_selection_by_name_lists_the_series_once(monkeypatch):
    names = [f"s{index}" for index in range(200)]
    fit = slrfast.fit(X, pd.DataFrame(np.outer(X, range(200)), columns=names))
    moments, pickled_names = fit.moments, pickle.dumps(fit._line.series)
    assert fit["s3"].slope == 3
    monkeypatch.setattr("slrfast._columns.names.SeriesNames.get_display_names", None)
    assert [fit[name].slope for name in names] == pytest.approx(range(200))
    assert moments["s199"].fit().slope == pytest.approx(199)
    assert pickle.dumps(fit._line.series) == pickled_names
