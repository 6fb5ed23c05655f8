"""Dask collections match in-memory input on the local schedulers."""

import threading

import numpy as np
import pytest
from support.cases import build_accuracy_cases, build_hard_cases, make_noisy_line
from support.helpers import get_bits, run_python
from support.oracle import assert_accurate, fit_exact

import slrfast

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")

X, Y, W = make_noisy_line(60)
SITES = np.array(list("abc" * 19 + "ddd"))
TABLE = pd.DataFrame({"dose": X, "response": Y, "w": W, "site": SITES, "arm": np.arange(60) % 2})
Y_3D = np.random.default_rng(1).standard_normal((60, 5, 4)) + X[:, None, None]
Y_3D[3, 1, 2] = Y_3D[:, 4, 0] = np.nan


def to_dask_array(array, chunks=7):
    return da.from_array(array, chunks=chunks)


def to_dask_frame(table=TABLE, partition_count=4):
    return dd.from_pandas(table, npartitions=partition_count)


def assert_same_fit(actual, expected):
    for attribute in ("shape", "x_name", "y_name", "weighted", "x_kind", "covariance_kind"):
        assert getattr(actual, attribute) == getattr(expected, attribute), attribute
    actual_columns, expected_columns = actual.to_dict(), expected.to_dict()
    assert list(actual_columns) == list(expected_columns)
    for name in [*(expected.groups or ()), "n", "n_missing"]:
        assert repr(actual_columns[name].tolist()) == repr(expected_columns[name].tolist())
    for name in ("slope", "sigma", "slope_stderr", "intercept_stderr"):
        np.testing.assert_allclose(
            actual_columns[name], expected_columns[name], rtol=2e-13, err_msg=name
        )


@pytest.mark.parametrize("name", build_hard_cases())
def test_ill_conditioned_input_within_tolerance(name):
    x, y, _, weights = build_hard_cases()[name]
    fit = slrfast.fit(to_dask_array(x, 3), to_dask_array(y, 2), weights=weights)
    assert_accurate(fit, fit_exact(x, y, weights))


@pytest.mark.parametrize("name", build_accuracy_cases(2))
def test_deep_merge_tree_within_tolerance(name):
    x, y = build_accuracy_cases(10_002)[name]
    assert_accurate(slrfast.fit(to_dask_array(x, 250), to_dask_array(y, 250)), fit_exact(x, y))


def test_result_is_bitwise_identical_across_schedulers():
    x, y = (
        to_dask_array(column, 3) for column in make_noisy_line(900)[:2]
    )  # The merge tree has 3 levels.
    threaded_fit = slrfast.fit(x, y, workers=3)
    with dask.config.set(scheduler="synchronous"):
        assert get_bits(slrfast.fit(x, y)) == get_bits(threaded_fit)
    assert threaded_fit.n == 900


@pytest.mark.parametrize("chunks", [(7, -1, -1), (-1, 2, 3), (25, 2, 1), -1])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_array_of_series_matches_in_memory_fit(chunks, axis):
    y = da.moveaxis(to_dask_array(Y_3D, chunks), 0, axis)
    expected = slrfast.fit(X, np.moveaxis(Y_3D, 0, axis), weights=W, axis=axis)
    assert_same_fit(slrfast.fit(X, y, weights=to_dask_array(W, 11), axis=axis), expected)


@pytest.mark.parametrize("dask_arguments", ["x", "y", "xy"])
def test_other_axes_broadcast(dask_arguments):
    x, y = Y_3D[:, :, :1] + 1, Y_3D[:, :1] ** 2
    fit = slrfast.fit(
        to_dask_array(x, (9, 2, 1)) if "x" in dask_arguments else x,
        to_dask_array(y, 3) if "y" in dask_arguments else y,
    )
    assert_same_fit(fit, slrfast.fit(x, y))


def test_missing_leading_axes_broadcast():
    x, y = Y_3D[:, 0].T, Y_3D.transpose(1, 2, 0) ** 2
    assert_same_fit(
        slrfast.fit(to_dask_array(x), to_dask_array(y, (2, 3, 30)), axis=2),
        slrfast.fit(x, y, axis=2),
    )


@pytest.mark.parametrize(
    "x",
    [
        [None, *(2**60 + 3 * i for i in range(59))],
        range(60),
        np.ma.masked_greater(X, 9),
        pd.Series([None, *range(59)], dtype="Int64", name="step"),
        pd.date_range("2024-01-01", periods=60, freq="h", tz="Asia/Tokyo"),
        pd.Series([None, *X[1:]], dtype="float64[pyarrow]").array.__arrow_array__(),
    ],
    ids=lambda x: type(x).__name__,
)
def test_in_memory_x_is_accepted_with_dask_y(x):
    unit = None if slrfast.fit(x, Y).x_kind == "number" else "h"
    assert_same_fit(
        slrfast.fit(x, to_dask_array(Y), time_unit=unit), slrfast.fit(x, Y, time_unit=unit)
    )


def test_key_arrays_match_in_memory_fit():
    assert_same_fit(
        slrfast.fit(to_dask_array(X), to_dask_array(Y), by=to_dask_array(SITES, 13)),
        slrfast.fit(X, Y, by=SITES),
    )
    assert_same_fit(slrfast.fit(X, Y, by=to_dask_array(SITES)), slrfast.fit(X, Y, by=SITES))
    keys = {"site": SITES.tolist(), "arm": to_dask_array(TABLE.arm.to_numpy())}
    expected = slrfast.fit(X, Y, by=TABLE[["site", "arm"]])
    assert_same_fit(slrfast.fit(X, Y, by=keys), expected)
    assert_same_fit(slrfast.fit(X, to_dask_array(Y), by=TABLE[["site", "arm"]]), expected)


def test_unknown_chunk_sizes_are_supported():
    x, y, row_mask = to_dask_array(X), to_dask_array(Y), X > 6  # Some filtered chunks are empty.
    expected = slrfast.fit(X[row_mask], Y[row_mask])
    filtered_y = y[x > 6]
    assert_same_fit(slrfast.fit(x[x > 6], filtered_y), expected)
    assert_same_fit(slrfast.fit(X[row_mask], filtered_y), expected)
    assert_same_fit(
        slrfast.fit(to_dask_array(X, 30)[to_dask_array(row_mask, 30)], filtered_y), expected
    )
    assert np.isnan(filtered_y.shape[0])  # The input array is not mutated.


def test_series_of_one_frame_match_in_memory_fit():
    dask_frame, pandas_frame = (table[table.dose > 2] for table in (to_dask_frame(), TABLE))
    for make_arguments in (
        lambda table: {"y": table.response},
        lambda table: {"y": table.response * 2, "weights": table.w, "by": table.site},
        lambda table: {"y": table.response, "by": table[["site", "arm"]]},
        lambda table: {"y": table[["response", "w"]]},
    ):
        expected = slrfast.fit(pandas_frame.dose, **make_arguments(pandas_frame))
        assert_same_fit(slrfast.fit(dask_frame.dose, **make_arguments(dask_frame)), expected)
    assert_same_fit(
        slrfast.fit(dask_frame.index, dask_frame.w), slrfast.fit(pandas_frame.index, pandas_frame.w)
    )
    assert_same_fit(slrfast.fit(X, to_dask_frame().response), slrfast.fit(X, TABLE.response))


def test_frame_partitioned_along_series_axis_matches_in_memory_fit():
    transposed_frame = pd.DataFrame(Y_3D[:, 0].T)
    assert_same_fit(
        slrfast.fit(X, to_dask_frame(transposed_frame, 2), axis=1),
        slrfast.fit(X, transposed_frame.to_numpy(), axis=1),
    )


def test_series_are_never_paired_across_different_indexes():
    shifted_table = TABLE.set_axis(TABLE.index + 1)
    with pytest.raises(ValueError, match="different indexes"):
        slrfast.fit(to_dask_frame().dose, to_dask_frame(shifted_table).response)
    with pytest.raises(ValueError, match="4 and 1 partitions"):
        slrfast.fit(to_dask_frame().dose, to_dask_frame(partition_count=1).response)
    with pytest.raises(TypeError, match="cannot be compared"):
        slrfast.fit(shifted_table.dose, to_dask_frame().response)


@pytest.mark.parametrize("by", [None, "site", ["site", "arm"], "kind", "nullable"])
@pytest.mark.parametrize("x", ["dose", "log(dose)", "response^2", "day"])
def test_frame_as_data_matches_in_memory_fit(x, by):
    table = TABLE.assign(
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(X, "D"),
        kind=pd.Categorical(SITES, list("zdcba")),
        nullable=pd.array([1] * 30 + [None, 2] * 15, "Int64"),
    )
    expected = slrfast.fit(x, "response", data=table, weights="w", by=by)
    assert_same_fit(
        slrfast.fit(x, "response", data=to_dask_frame(table), weights="w", by=by), expected
    )


def test_mapping_of_arrays_as_data_matches_in_memory_fit():
    data = {"dose": X, "response": to_dask_array(Y), "site": to_dask_array(SITES, 9)}
    expected = slrfast.fit("sqrt(dose)", "response", data=TABLE, by="site")
    assert_same_fit(slrfast.fit("sqrt(dose)", "response", data=data, by="site"), expected)


def test_only_required_columns_are_read():
    requested_columns = []

    def read_partition(start, columns=None):
        requested_columns.append(columns)
        return TABLE.iloc[start : start + 20][columns or TABLE.columns]

    table = dd.from_map(read_partition, [0, 20, 40], meta=TABLE.iloc[:0])
    assert slrfast.fit("log(dose)", "response", data=table, by="arm").n.sum() == 60
    assert [sorted(columns) for columns in requested_columns] == [["arm", "dose", "response"]] * 3


def test_empty_partitions_are_skipped_and_empty_frame_raises():
    table = to_dask_frame()
    actual = slrfast.fit("dose", "w", data=table[table.site == "d"], by="site")
    assert_same_fit(actual, slrfast.fit("dose", "w", data=TABLE[TABLE.site == "d"], by="site"))
    with pytest.raises(ValueError, match="too few rows"):
        slrfast.fit("dose", "w", data=table[table.dose < 0])
    assert slrfast.fit([], to_dask_array(Y_3D)[:0]).n.tolist() == np.zeros((5, 4)).tolist()


def test_update_accumulates_and_is_atomic_on_error():
    moments = (
        slrfast.Moments()
        .update(X[:20], Y[:20])
        .update(to_dask_array(X[20:]), to_dask_array(Y[20:]))
    )
    with pytest.raises(ValueError, match="negative"):
        moments.update(to_dask_array(X), to_dask_array(Y), weights=1 - W)
    assert_accurate(moments.fit(), fit_exact(X, Y))


def test_each_chunk_is_computed_once_and_not_copied(monkeypatch):
    computed_blocks, read_columns = [], []

    def compute_block(block):
        computed_blocks.append(block + 1)
        return computed_blocks[-1]

    def reduce_batch(batch, original_reduce_batch=slrfast._engine.states.reduce_batch):
        # Dask threads may still be processing chunks from an earlier call that raised.
        if threading.current_thread() is threading.main_thread():
            read_columns.append([column.values for column in batch.chunks[0].columns])
        assert batch.request.workers == 1
        return original_reduce_batch(batch)

    monkeypatch.setattr(slrfast._engine.states, "reduce_batch", reduce_batch)
    with dask.config.set(scheduler="synchronous"):
        slrfast.fit(X, to_dask_array(Y, 20).map_blocks(compute_block, meta=Y[:0]))
    assert len(computed_blocks) == len(read_columns) == 3
    for x, y in read_columns:
        assert np.shares_memory(x, X)
        assert any(np.shares_memory(y, block) for block in computed_blocks)


def test_error_reports_chunk_and_relative_position(tmp_path):
    y = np.where(np.arange(60) == 47, np.inf, Y)
    with pytest.raises(ValueError, match=r"chunk \[42:49\], .* y is infinite at position 5"):
        slrfast.fit(X, to_dask_array(y))
    with pytest.raises(ValueError, match=r"chunk \[0:7, 0:2, 2:4\], .* position \(3, 1, 0\)"):
        slrfast.fit(X, to_dask_array(Y_3D[:, :4], (7, 2, 2)), nan_policy="raise")
    to_dask_frame(TABLE.assign(response=y)).to_parquet(tmp_path)
    with pytest.raises(ValueError, match=r"partition 3, .*'response'\) is infinite at position 2"):
        slrfast.fit("dose", "response", data=dd.read_parquet(tmp_path))
    assert dask.config.get("optimization.tune.active", True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: slrfast.fit(X[:59], to_dask_array(Y)), ValueError, "59 and 60 rows"),
        (lambda: slrfast.fit(1.0, to_dask_array(Y)), ValueError, "1 and 60 rows"),
        (lambda: slrfast.fit(to_dask_array(X).sum(), Y), ValueError, "1 and 60 rows"),
        (
            lambda: slrfast.fit(
                to_dask_array(X)[to_dask_array(X) > 2], to_dask_array(Y)[to_dask_array(X) > 5]
            ),
            ValueError,
            "length",
        ),
        (lambda: slrfast.fit(to_dask_array(Y_3D[:, :2]), Y_3D), ValueError, "must broadcast"),
        (lambda: slrfast.fit(X, to_dask_array(Y), axis=1), np.exceptions.AxisError, "axis 1"),
        (
            lambda: slrfast.fit("w", "w", data=to_dask_frame(), axis=1),
            np.exceptions.AxisError,
            "axis 1",
        ),
        (lambda: slrfast.fit(X, to_dask_array(SITES)), TypeError, "y must be numbers"),
        (lambda: slrfast.fit("dose", to_dask_array(Y)), TypeError, "pass data="),
        (lambda: slrfast.fit("age", "w", data=to_dask_frame()), ValueError, "no column 'age'"),
        (lambda: slrfast.fit(X, "w", data=to_dask_frame()), TypeError, "must name a column"),
        (lambda: slrfast.fit("w", "w", data=to_dask_frame().w), TypeError, "named columns"),
        (lambda: slrfast.fit("w", "w", data=to_dask_array(X)), TypeError, "named columns"),
        (lambda: slrfast.fit(dask.delayed(X), Y), TypeError, "x must be a Dask array or Series"),
    ],
)
def test_invalid_input_is_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: slrfast.rolling(X, to_dask_array(Y), 5),
        lambda fit: slrfast.rolling(X, Y, 5, by=to_dask_array(SITES)),
        lambda fit: slrfast.rolling("dose", "w", 5, data=to_dask_frame()),
        lambda fit: slrfast.rolling(to_dask_frame().dose, to_dask_frame().w, 5),
        lambda fit: slrfast.rolling(X, Y, 5, by=to_dask_frame().site),
        lambda fit: slrfast.fit("dose", "w", data=[to_dask_frame(), to_dask_frame()]),
        lambda fit: slrfast.fit(X, [to_dask_array(Y), to_dask_array(Y)], axis=1),
        lambda fit: slrfast.fit([to_dask_array(X)[0], to_dask_array(X)[1]], [1, 2]),
        lambda fit: slrfast.Moments.from_centered(
            n=to_dask_array(np.full(60, 9)), mean_x=0, mean_y=0, sxx=1, sxy=0, syy=1
        ),
        lambda fit: fit.predict(to_dask_array(X)),
        lambda fit: fit.prediction_interval(X, weights=to_dask_array(W)),
        lambda fit: fit.residuals(to_dask_array(X), Y),
        lambda fit: fit.influence(X, to_dask_array(Y)),
        lambda fit: fit.diagnose("dose", "response", data=to_dask_frame()),
        lambda fit: fit.robust(X, to_dask_array(Y), kind="HAC"),
    ],
)
def test_unsupported_call_raises_before_computing(call):
    def fail_on_compute(*arguments, **options):
        pytest.fail("a collection was computed")

    with dask.config.set(scheduler=fail_on_compute), pytest.raises(TypeError, match="Dask"):
        call(slrfast.fit(X, Y))


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3"])
def test_robust_errors_match_in_memory_fit(kind):
    fit = slrfast.fit(X, Y, weights=W)
    expected = fit.robust(X, Y, weights=W, kind=kind)
    assert_same_fit(
        fit.robust(to_dask_array(X, 2), to_dask_array(Y), weights=W, kind=kind), expected
    )

    fit = slrfast.fit(X, Y_3D, intercept=False)
    assert_same_fit(
        fit.robust(X, to_dask_array(Y_3D, (25, 2, 3)), kind=kind), fit.robust(X, Y_3D, kind=kind)
    )

    fit = slrfast.fit("log(dose)", "w", data=TABLE, by="site")
    actual, expected = (
        fit.robust("log(dose)", "w", data=data, by="site", kind=kind)
        for data in (to_dask_frame(), TABLE)
    )
    assert_same_fit(actual, expected)


def test_robust_accepts_dask_array_for_each_argument():
    arrays = {"x": X, "y": Y, "weights": W, "by": SITES}
    fit = slrfast.fit(**arrays)
    expected = fit.robust(**arrays)
    for name, array in arrays.items():
        arguments = arrays | {name: to_dask_array(array)}
        assert_same_fit(fit.robust(**arguments), expected)
        assert_same_fit(fit.robust(**{name: name for name in arguments}, data=arguments), expected)


@pytest.mark.parametrize("widths", [(17, 3), (3, 17)])
@pytest.mark.parametrize("weights", [None, W])
def test_wide_and_narrow_blocks_of_whole_series_match_in_memory_fit(widths, weights):
    y = Y_3D.reshape(60, 20)
    fit = slrfast.fit(X, to_dask_array(y, (60, widths)), weights=weights)
    expected = slrfast.fit(X, y, weights=weights)
    assert_same_fit(fit, expected)
    np.testing.assert_allclose(fit.loglik, expected.loglik, rtol=2e-13)


def test_robust_requires_the_fitted_rows():
    with pytest.raises(ValueError, match="rows"):
        slrfast.fit(X, Y).robust(to_dask_array(X[1:]), to_dask_array(Y[1:]))
    with pytest.raises(ValueError, match="shape"):
        slrfast.fit(X, Y_3D).robust(X, to_dask_array(Y_3D[:, :2]))


def test_progress_bar_reaches_100_percent(capsys):
    assert slrfast.fit(X, to_dask_array(Y), progress=True).n == 60
    assert "100%" in capsys.readouterr().err
    slrfast.fit(X, Y).robust(X, to_dask_array(Y), progress=True)
    assert "100%" in capsys.readouterr().err


def test_arrays_do_not_load_dask_dataframe():
    code = """
import sys, dask.array as da, slrfast
x = da.arange(9, chunks=2)
print(slrfast.fit(x, 2 * x).slope, "dask.dataframe" in sys.modules)
"""
    assert run_python(code) == "2.0 False"


def test_categorized_keys_match_in_memory_fit():
    table = to_dask_frame().categorize(["site"])
    expected = slrfast.fit("dose", "response", data=TABLE, by="site")
    assert_same_fit(slrfast.fit("dose", "response", data=table, by="site"), expected)


SHUFFLES = {
    "shuffle": lambda table: table.shuffle("k"),
    "set_index": lambda table: table.set_index("k"),
    "sort_values": lambda table: table.sort_values("k"),
    "merge": lambda table: table.merge(
        to_dask_frame(pd.DataFrame({"k": range(7)}), 3), broadcast=False
    ),
}


def make_slope_two_frame():
    x = np.random.default_rng(0).random(400)
    return to_dask_frame(pd.DataFrame({"x": x, "y": 2 * x, "k": np.arange(400) % 7}))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_shuffled_columns_are_never_paired_by_position(shuffle):
    table = SHUFFLES[shuffle](make_slope_two_frame())
    y = table.y.to_dask_array()
    for x in (table.x, table.x.to_dask_array(), table.x.compute().to_numpy()):
        with pytest.raises(ValueError, match=r"shuffle.* data="):
            slrfast.fit(x, y)
    xy_array, persisted_table = table[["x", "y"]].to_dask_array(), table.persist()
    assert slrfast.fit("x", "y", data=table).slope == 2
    assert slrfast.fit(table.x, table.y).slope == 2
    assert slrfast.fit(xy_array[:, 0], xy_array[:, 1]).slope == 2
    assert slrfast.fit(persisted_table.x, persisted_table.y.to_dask_array()).slope == 2


def test_separately_shuffled_series_require_a_unique_index():
    table = make_slope_two_frame()
    for shuffle in (SHUFFLES["set_index"], SHUFFLES["merge"]):
        with pytest.raises(ValueError, match=r"shuffle.* data="):
            slrfast.fit(shuffle(table[["x", "k"]]).x, shuffle(table[["y", "k"]]).y)
    table["t"] = table.x
    index_options = {"divisions": [0, 0.5, 1]}
    x, y = (table[["t", name]].set_index("t", **index_options)[name] for name in "xy")
    assert slrfast.fit(x, y).slope == 2


def test_ladder_matches_in_memory_result():
    table = TABLE.assign(dose=np.exp(X))
    actual, expected = (
        slrfast.ladder("dose", "w", data=d).to_dict() for d in (to_dask_frame(table), table)
    )
    assert actual["x"].tolist() == expected["x"].tolist()
    np.testing.assert_allclose(actual["loglik"], expected["loglik"], rtol=1e-12)


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_linregress_matches_in_memory_result(nan_policy):
    actual = slrfast.linregress(X, to_dask_array(Y_3D, (25, 2, 3)), nan_policy=nan_policy)
    expected = slrfast.linregress(X, Y_3D, nan_policy=nan_policy)
    assert np.isnan(actual.slope[1, 2]) == (nan_policy == "propagate")
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


@pytest.mark.parametrize("row_count", [60, 6000])
def test_plots_match_in_memory_plots(row_count):
    figure_type = pytest.importorskip("matplotlib.figure").Figure
    x, y, _ = make_noisy_line(row_count)
    fit = slrfast.fit(x, y)

    def get_plotted_arrays(y):
        axes = figure_type().subplots(5)
        slrfast.plot.fit(fit, x, y, ax=axes[0])
        slrfast.plot.diagnostics(fit, x, y, ax=axes[1:])
        points = [ax.collections[0].get_offsets() for ax in axes]
        return points + [image.get_array().filled(0) for ax in axes for image in ax.images]

    for actual, expected in zip(
        get_plotted_arrays(to_dask_array(y, row_count // 20)), get_plotted_arrays(y), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    with pytest.raises(ValueError, match="rows do not match the fit"):
        get_plotted_arrays(to_dask_array(y + 1, row_count // 20))


def test_linregress_omits_masked_values():
    masked_y = np.ma.array(Y, mask=W > 1.5)
    assert slrfast.linregress(X, to_dask_array(masked_y)).slope == pytest.approx(
        slrfast.fit(X, masked_y).slope
    )


def test_categorized_frame_may_have_reordered_and_unused_columns():
    table = TABLE[["site", "dose", "w", "response"]]
    fit = slrfast.fit("dose", "response", by="site", data=to_dask_frame(table).categorize(["site"]))
    assert_same_fit(fit, slrfast.fit("dose", "response", by="site", data=table))
