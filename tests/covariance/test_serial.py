"""HAC and AR1 standard errors: accuracy, type I error rate, row order and single-pass sources."""

import itertools
import json
import os
import pickle
import sqlite3
import tempfile
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.signal import lfilter
from support import dense_covariance as dense
from support.second_pass import (
    HARD_CASES,
    ROW,
    get_robust_statistics,
    make_autocorrelated_rows,
    select_valid_rows,
)

import slrfast

parametrize_kind = pytest.mark.parametrize("kind", ["HAC", "AR1"])
parametrize_serial_options = pytest.mark.parametrize(
    "options", [{"kind": "HAC"}, {"kind": "AR1"}, {"kind": "HAC", "lags": 2}]
)
DAYS = np.arange(19_000, 19_040).astype("M8[D]")
Y = HARD_CASES["well-conditioned"][1]


def fit_robust(intercept=True, kind="HAC", **rows):
    return slrfast.fit(**rows, intercept=intercept).robust(**rows, kind=kind)


def assert_matches_dense_reference(fit, rtol=1e-11, **rows):
    expected = dense.compute_serial_statistics(
        fit.covariance_kind, **rows, intercept=fit.has_intercept
    )
    assert {name: getattr(fit, name) for name in expected} == pytest.approx(expected, rtol, abs=0)


@parametrize_kind
@pytest.mark.parametrize("model", ["ols", "origin", "wls"])
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_case_matches_dense_reference(case, model, kind):
    x, y = HARD_CASES[case]
    rows = {"x": x, "y": y, "weights": 1 + 7 * ROW % 5 / 2 if model == "wls" else None}
    assert_matches_dense_reference(fit_robust(model != "origin", kind, **rows), **rows)
    tiled_rows = rows | {"y": np.tile(y[:, None], 9)}
    assert_matches_dense_reference(fit_robust(model != "origin", kind, **tiled_rows)[8], **rows)


@parametrize_kind
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n", [8, 70, 700])
def test_missing_rows_and_lane_segments_match_dense_reference(n, intercept, kind):
    rows = make_autocorrelated_rows(n)
    assert_matches_dense_reference(fit_robust(intercept, kind, **rows), **select_valid_rows(rows))


@pytest.mark.parametrize("rho", [-0.95, 0, 1])
def test_long_series_matches_between_single_and_batched_fits(rho):
    x = np.arange(40_000)
    y = lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=(len(x), 8)), axis=0)
    y[5000:7000:3] = np.nan
    batched_fit, single_fit = fit_robust(x=x, y=y)[3], fit_robust(x=x, y=y[:, 3])
    assert single_fit.rho == pytest.approx(rho, abs=0.1)
    assert_allclose(
        get_robust_statistics(batched_fit), get_robust_statistics(single_fit), rtol=1e-10
    )


@pytest.mark.parametrize("name", ["huron", "new_haven"])
def test_serial_statistics_match_r(reference_dir, name):
    reference = json.loads((reference_dir / "serial" / f"{name}.json").read_text())
    rows = {"x": "x", "y": "y", "data": reference_dir / "serial" / f"{name}.csv"}
    fit = fit_robust(**rows)
    assert fit.slope == pytest.approx(reference["slope"], rel=1e-9)
    assert fit.rho == pytest.approx(reference["rho"], abs=1e-6)
    pvalue = fit.diagnose(**rows).autocorrelation.pvalue
    if name == "huron":
        assert pvalue < 1e-15  # The beta approximation is inaccurate this far into the tail.
        ar1 = fit_robust(**rows, kind="AR1")
        actual = fit.slope_stderr, fit.slope_df, ar1.slope_stderr, ar1.slope_df
        assert_allclose(actual, [0.013155795, 3.3677527, 0.013413366, 5.3801108], rtol=1e-7)
    else:
        assert pvalue == pytest.approx(reference["durbin_watson_p"], rel=0.03)


@pytest.mark.parametrize(
    ("kind", "n", "rho", "min_percent", "max_percent"),
    [
        ("HAC", 30, 0, 2.2, 5.5),
        ("HAC", 30, 0.6, 2.2, 5.5),
        ("HAC", 100, 0.9, 2.2, 8.5),
        ("AR1", 30, 0.6, 3.3, 7.0),
    ],
)
def test_type_i_error_rate_within_bounds(kind, n, rho, min_percent, max_percent):
    innovations = np.random.default_rng(0).normal(size=(n + 100, 20_000))
    fit = fit_robust(
        kind=kind, x=np.arange(n), y=lfilter([1], [1, -rho], innovations, axis=0)[100:]
    )
    assert min_percent < 100 * np.mean(fit.slope_p < 0.05) < max_percent


@parametrize_kind
def test_tests_and_intervals_use_fractional_df(kind):
    fit = fit_robust(kind=kind, x=ROW, y=Y)
    for name in ("slope", "intercept"):
        estimate, stderr, df = (getattr(fit, name + suffix) for suffix in ("", "_stderr", "_df"))
        assert df % 1
        distribution = stats.t(df, estimate, stderr)
        assert_allclose(getattr(fit, f"{name}_p"), 2 * stats.t.sf(abs(estimate / stderr), df))
        assert_allclose(fit.confint(name), distribution.interval(0.95))
        assert_allclose(fit.test(name, 2, alternative="greater")[1:], [distribution.cdf(2), df])
    assert_allclose(fit.mean_interval(0)[1:3], fit.confint("intercept"))
    residual_df_fit = fit.robust(ROW, Y, kind=kind, df="residual")
    assert (residual_df_fit.slope_df, residual_df_fit.intercept_df) == (38, 38)
    assert (residual_df_fit.slope_stderr, residual_df_fit.rho) == (fit.slope_stderr, fit.rho)
    assert pickle.loads(pickle.dumps(fit)).intercept_p == fit.intercept_p


def test_summary_shows_df_and_rho():
    fit = fit_robust(x=ROW, y=Y)
    text = str(fit.summary())
    assert f"HAC, with rho = {fit.rho:.4g}." in text
    assert f" {fit.intercept_df:.2f} " in text
    assert f"on 1 and {fit.slope_df:.2f} DF" in text
    batched_fit = fit_robust(x=ROW, y=np.c_[Y, Y**2])
    assert {"slope_df", "rho"} <= set(str(batched_fit.summary()).split())
    assert not any(
        statistic.flags.writeable for statistic in (batched_fit.rho, batched_fit.slope_df)
    )
    classical_fit = slrfast.fit(ROW, np.c_[Y, Y**2])
    assert_array_equal([classical_fit.rho, classical_fit.slope_df], [[np.nan] * 2, [38] * 2])
    assert "rho" not in str(classical_fit.summary())


@parametrize_kind
@pytest.mark.parametrize("copy_count", [1, 4])
def test_stderr_is_correct_for_short_exact_and_empty_series(kind, copy_count):
    y = np.c_[Y, Y, 3 * ROW, np.full(40, np.nan)]
    y[6:, 0] = y[5:, 1] = np.nan
    fit = fit_robust(kind=kind, x=ROW, y=np.tile(y, copy_count))[:4]
    assert_matches_dense_reference(fit[0], x=ROW[:6], y=Y[:6])
    assert_array_equal(fit.slope_stderr[1:], [np.nan, 0, np.nan])
    assert_array_equal(fit.slope_p[1:], [np.nan, 0, np.nan])
    assert_array_equal(fit.intercept_df[1:], [np.nan, 38, np.nan])
    assert np.isnan(fit.rho[1:]).all()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("row", [0, 20, 39])
def test_hac_stderr_is_nan_with_unit_leverage(row, intercept):
    single_fit = fit_robust(intercept, x=row == ROW, y=Y)
    assert np.isnan(
        [single_fit.slope_stderr, single_fit.slope_df, single_fit.intercept_stderr]
    ).all()
    assert "leverage 1" in str(single_fit)
    x = np.tile(np.c_[row == ROW, ROW % 20 == 3], 5)
    batched_fit = fit_robust(intercept, x=x, y=np.tile(Y[:, None], 10))
    assert np.isnan(batched_fit.slope_stderr).tolist() == [True, False] * 5
    assert fit_robust(intercept, "AR1", x=row == ROW, y=Y).slope_stderr > 0


@parametrize_kind
def test_interleaved_series_are_rejected_and_remedies_succeed(kind):
    days, site = np.repeat(DAYS[:20], 2), np.tile([0, 1], 20)
    fit = slrfast.fit(days, Y)
    with pytest.raises(ValueError, match=r"x repeats in 20 of 40 rows.*by=.*average.*cluster="):
        fit.robust(days, Y, kind=kind)
    with pytest.raises(ValueError, match="repeats in 10 of 20 rows of one group"):
        fit_robust(kind=kind, x=days, y=Y, by=ROW // 20)
    single_row_chunks = [{"x": days[[row]], "y": Y[[row]]} for row in ROW]
    with pytest.raises(ValueError, match="repeats in 20 of 40 rows"):
        fit.robust("x", "y", data=iter(single_row_chunks), kind=kind)
    assert (fit_robust(kind=kind, x=days, y=Y, by=site).slope_stderr > 0).all()
    assert fit.robust(days, Y, kind=kind, times=ROW).slope_stderr > 0
    assert fit.robust(days, Y, kind="HAC", lags=2).slope_stderr > 0


@pytest.mark.parametrize(("n", "max_ties"), [(40, 3), (5000, 100)])
def test_tied_times_are_accepted_up_to_limit(n, max_ties):
    x, y = np.arange(n), np.resize(Y, n)
    fit = slrfast.fit(x, y)

    def fit_with_ties(tie_count):
        is_tie = np.isin(x, np.linspace(1, n - 1, tie_count).astype(int))
        return fit.robust(x, y, kind="HAC", times=np.cumsum(~is_tie))

    assert fit_with_ties(max_ties).slope_stderr == fit.robust(x, y, kind="HAC").slope_stderr
    with pytest.raises(ValueError, match=f"times repeats in {max_ties + 1} of {n:,} rows"):
        fit_with_ties(max_ties + 1)


def test_summary_explains_nan_stderr():
    assert "HAC needs at least 6 rows" in str(fit_robust(x=ROW[:5], y=Y[:5]))
    assert "NaN" not in str(fit_robust(x=ROW[:6], y=Y[:6]))
    single_cluster_fit = slrfast.fit(ROW, Y).robust(ROW, Y, cluster=ROW * 0)
    assert "at least 2 clusters" in str(single_cluster_fit)
    assert np.isnan(single_cluster_fit.intercept_df)
    one_treated_cluster = slrfast.fit(ROW < 9, Y).robust(ROW < 9, Y, cluster=ROW // 9)
    assert "undefined without one of the clusters" in str(one_treated_cluster)


def test_diagnosis_of_hac_fit_does_not_recommend_hac():
    y = np.cumsum(np.random.default_rng(0).normal(size=40))
    assert 'kind="HAC"' in str(slrfast.fit(ROW, y).diagnose(ROW, y))
    diagnosis = fit_robust(x=ROW, y=y).diagnose(ROW, y)
    assert "autocorrelation" in diagnosis.flags
    assert "fit.robust" not in str(diagnosis)


@parametrize_serial_options
def test_unsorted_times_are_rejected(options):
    order = np.r_[:20, 21, 20, 22:40]
    fit = slrfast.fit(DAYS, Y)
    with pytest.raises(ValueError, match=r"time order.*x reverses direction at position 21; sort"):
        fit.robust(DAYS[order], Y[order], **options)
    with pytest.raises(ValueError, match="'t' reverses direction at position 21"):
        fit.robust("x", "y", times="t", data={"x": DAYS, "y": Y, "t": order}, **options)
    descending_fit = fit.robust(DAYS[::-1], Y[::-1], **options)
    assert descending_fit.slope_stderr > 0
    explicit_times_fit = fit.robust(DAYS[order], Y[order], times=np.maximum(ROW, 3), **options)
    assert explicit_times_fit.slope_t == pytest.approx(
        slrfast.fit(order, Y[order]).robust(order, Y[order], **options).slope_t
    )


@parametrize_serial_options
def test_time_order_is_validated_across_chunks_units_and_missing_times(options):
    def make_chunks(*slices_and_units):
        return [
            {"x": DAYS[row_slice].astype(unit), "y": Y[row_slice]}
            for row_slice, unit in slices_and_units
        ]

    fit = slrfast.fit(DAYS, Y)
    first_chunk_spec, second_chunk_spec = (slice(25), "M8[ns]"), (slice(25, None), "M8[s]")
    chunked_fit = fit.robust(
        "x", "y", data=make_chunks(first_chunk_spec, second_chunk_spec), **options
    )
    assert chunked_fit.slope_t == pytest.approx(fit.robust(DAYS, Y, **options).slope_t)
    with pytest.raises(ValueError, match="reverses direction at position 15"):
        fit.robust("x", "y", data=make_chunks(second_chunk_spec, first_chunk_spec), **options)
    with pytest.raises(ValueError, match="reverses direction at position 39"):
        fit.robust(DAYS, Y, times=np.r_[:38, np.nan, 3], **options)
    unsorted_nanoseconds = 1_700_000_000 * 10**9 + np.r_[:39, 37]
    with pytest.raises(ValueError, match="reverses direction at position 39"):
        fit.robust(DAYS, Y, times=unsorted_nanoseconds.astype("M8[ns]"), **options)


@parametrize_serial_options
def test_time_order_is_validated_per_group_and_series(options):
    x, y = np.c_[DAYS, DAYS[::-1]], np.c_[Y, Y[::-1]]
    by = np.tile(["a", "b"], 40)
    batched_fit = slrfast.fit(x, y).robust(x, y, **options)
    fit = slrfast.fit(x.ravel(), y.ravel(), by=by)
    assert_allclose(fit.robust(x.ravel(), y.ravel(), by=by, **options).slope_t, batched_fit.slope_t)
    x[[7, 8], 1], y[[7, 8], 1] = x[[8, 7], 1], y[[8, 7], 1]
    with pytest.raises(ValueError, match="reverses direction at position 8"):
        batched_fit.robust(x, y, **options)
    with pytest.raises(ValueError, match=r"of each group.*position 17"):
        fit.robust(x.ravel(), y.ravel(), by=by, **options)


def make_frame():
    keys = {"a": np.array(["p", None, "q"] * 100, object), "b": ["u", "v"] * 150}
    return pd.DataFrame(make_autocorrelated_rows(300) | keys)


def iterate_with_reused_buffer(frame, _):
    buffer = {name: frame[name].to_numpy()[:50].copy() for name in frame}
    for start in range(0, len(frame), 50):
        for name, values in buffer.items():
            values[:] = frame[name][start : start + 50]
        yield buffer


class ClosingConnection(sqlite3.Connection):
    def __del__(self):
        self.close()


def open_cursor(frame, _):
    frame.to_sql("t", connection := sqlite3.connect(":memory:", factory=ClosingConnection))
    return connection.execute("select * from t order by rowid")


def open_arrow_stream(frame, _):
    return pa.Table.from_pandas(frame).to_reader(max_chunksize=70)


def create_named_pipe(frame, directory):
    if not hasattr(os, "mkfifo"):
        pytest.skip("os.mkfifo is unavailable")
    os.mkfifo(path := directory / "pipe")
    threading.Thread(target=path.write_text, args=[frame.to_csv(index=False)], daemon=True).start()
    return path


@pytest.mark.parametrize("by", [None, "a", ["a", "b"]])
@pytest.mark.parametrize(
    "open_source", [iterate_with_reused_buffer, open_cursor, open_arrow_stream, create_named_pipe]
)
def test_single_pass_source_matches_frame(open_source, by, tmp_path):
    rows = {"x": "x", "y": "y", "weights": "weights", "by": by}
    expected = fit_robust(**rows, data=make_frame())
    actual = expected.robust(**rows, data=open_source(make_frame(), tmp_path), kind="HAC")
    assert_allclose(get_robust_statistics(actual), get_robust_statistics(expected), rtol=1e-11)


@pytest.mark.parametrize("by", [None, "b"])
def test_named_series_from_stream_match_single_fit(by):
    frame = make_frame().assign(x=np.arange(300).astype("M8[s]"), z=lambda frame: frame.y**2)
    fit = slrfast.fit("x", ["y", "z"], data=frame, by=by)
    actual = fit.robust(y=["z", "y"], data=open_arrow_stream(frame, None), kind="HAC")
    single_fit = fit_robust(x="x", y="z", data=frame, by=by)
    assert_allclose(
        get_robust_statistics(actual["z"]), get_robust_statistics(single_fit), rtol=1e-11
    )


def test_files_and_tables_need_no_temporary_file(tmp_path, monkeypatch):
    make_frame().to_parquet(path := tmp_path / "rows.parquet")
    monkeypatch.delattr(tempfile, "TemporaryFile")
    stderrs = {
        fit_robust(x="x", y="y", data=data).slope_stderr
        for data in (path, make_frame(), [make_frame()])
    }
    assert len(stderrs) == 1


def test_stream_memory_is_independent_of_row_count():
    x, y = np.random.default_rng(0).random((2, 100_000))

    def measure_peak_memory(table_count):
        fit = slrfast.fit("x", "y", data=[{"x": x, "y": y}] * table_count)
        tracemalloc.start()
        fit.robust("x", "y", data=itertools.repeat({"x": x, "y": y}, table_count), kind="HAC")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(30) < 1.2 * measure_peak_memory(3)
