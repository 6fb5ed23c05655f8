"""Integration tests on a local Spark session, run by `make test-spark` and not by `make test`."""

import re

import numpy as np
import pandas as pd
import pytest
from support.helpers import ROOT, assert_same_state
from support.oracle import assert_accurate, fit_exact
from support.spark import start_local_spark

import slrfast

pytestmark = pytest.mark.filterwarnings("ignore:::pyspark", "ignore::ResourceWarning")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    spark_config = {"spark.sql.execution.arrow.maxRecordsPerBatch": "500"}
    with start_local_spark(tmp_path_factory.mktemp("spark"), spark_config) as session:
        yield session


@pytest.fixture(scope="module")
def frame(spark):
    columns = [
        "1.7e9 + id / 7e0 as x",
        "3 * id + sin(id) as y",
        "if(id % 9 = 0, null, cos(id) + id / 999e0) as `a.b`",
        "1 + id % 3 as w",
        "if(id % 11 = 0, null, concat('site ', id % 5)) as site",
        "date_add(date'2031-03-14', int(id % 700)) as day",
        "raise_error('this column is not needed') as unread",
    ]
    return spark.range(0, 4000, 1, 3).selectExpr(*columns)


@pytest.fixture(scope="module")
def table(frame):
    return frame.drop("unread").toArrow()


def test_error_within_tolerance(frame, table):
    exact = fit_exact(*(table[name].to_numpy() for name in ("x", "y", "w")))
    assert_accurate(slrfast.fit("x", "y", data=frame, weights="w"), exact)


def test_groups_series_and_frequencies_match_in_memory_fit(frame, table):
    options = {"x": "x", "y": ["y", "a.b"], "by": ["site", "day"], "frequencies": "w"}
    actual, expected = (slrfast.fit(**options, data=data).to_pandas() for data in (frame, table))
    columns = ["site", "day", "series", "n", "n_missing", "slope"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=1e-11)


def test_partitions_are_merged_in_order_on_the_executors(spark, monkeypatch):
    rows = spark.range(0, 3400, 1, 34).selectExpr("sin(id) as x", "cos(id) as y", "id % 7 as k")
    table = rows.toArrow()
    states = [
        slrfast.Moments().update("x", "y", data=table.slice(start, 100), by="k")
        for start in range(0, 3400, 100)
    ]
    collected_results, original_collect = [], type(rows).collect
    monkeypatch.setattr(
        type(rows),
        "collect",
        lambda f: collected_results.extend(original_collect(f)) or collected_results,
    )
    state = slrfast.Moments().update("x", "y", data=rows, by="k")
    assert_same_state(state, sum(states[:32]) + sum(states[32:]))
    assert len(collected_results) == 1


def test_robust_and_ladder_match_in_memory_results(frame, table):
    fit = slrfast.fit("x", "a.b", data=table)
    actual, expected = (fit.robust(data=data, kind="HC1").slope_stderr for data in (frame, table))
    assert actual == pytest.approx(expected, 1e-12)
    actual, expected = (slrfast.ladder("w", "x", data=data) for data in (frame, table))
    assert str(actual) == str(expected)


def test_unsupported_calls_are_rejected(frame, table):
    fit = slrfast.fit("x", "y", data=table)
    for call in (fit.diagnose, fit.residuals, lambda data: slrfast.rolling("x", "y", 5, data=data)):
        with pytest.raises(TypeError, match="cannot run on a Spark DataFrame"):
            call(data=frame)
    with pytest.raises(ValueError, match="progress=True"):
        slrfast.fit("x", "y", data=frame, progress=True)
    with pytest.raises(ValueError, match="no column 'z'"):
        slrfast.fit("x", "z", data=frame)


def test_several_frames_are_rejected_and_their_union_is_fitted(frame):
    for data in ([frame, frame], iter([frame])):
        with pytest.raises(TypeError, match="unionByName"):
            slrfast.fit("x", "y", data=data)
    with pytest.raises(TypeError, match="Spark DataFrame"):
        slrfast.rolling("x", "y", 5, data=[frame, frame])
    with pytest.raises(TypeError, match="Spark DataFrame"):
        slrfast.fit(frame.select("x"), frame.select("y"))
    with pytest.raises(TypeError, match="not an expression"):
        slrfast.fit(frame["x"], "y", data=frame)
    assert slrfast.fit("x", "y", data=frame.unionByName(frame)).n == 8000


def test_keys_must_have_the_binary_collation(spark):
    key = "collate(if(id % 2 = 0, 'a', 'A'), 'UTF8_LCASE') as site"
    rows = spark.range(0, 8, 1, 1).selectExpr("id as x", "id * id as y", key)
    with pytest.raises(TypeError, match=r"by \(column 'site'\).*not UTF8_LCASE"):
        slrfast.fit("x", "y", data=rows, by="site")
    with pytest.raises(TypeError, match=r"cluster \(column 'site'\).*not UTF8_LCASE"):
        slrfast.fit("x", "y", data=rows).robust(data=rows, cluster="site")
    binary_collated_frame = rows.selectExpr("x", "y", "collate(lower(site), 'UTF8_BINARY') as site")
    assert slrfast.fit("x", "y", data=binary_collated_frame, by="site").n.tolist() == [8]


def test_error_reports_partition_and_position(frame):
    with pytest.raises(ValueError, match=r"^in Spark partition 1, .* is missing .* position 8,"):
        slrfast.fit("x", "a.b", data=frame.where("y > 3998"), nan_policy="raise")


def test_empty_frame_gives_empty_state(frame):
    state = slrfast.Moments().update("x", "y", data=frame.where("x < 0"))
    np.testing.assert_array_equal(state.n, 0)


def test_spark_documentation_example_runs(spark):
    page = (ROOT / "docs/spark.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    exec(code, {"spark": spark})


def test_daily_states_guide_examples_run(spark, tmp_path, monkeypatch):
    page = (ROOT / "docs/guides/daily-states.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    namespace = {"spark": spark}
    for code in re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        # Spark resolves relative paths against its initial working directory.
        exec(code.replace('spark.read.parquet("', f'spark.read.parquet("{tmp_path}/'), namespace)
