"""An invalid argument raises an error that names the parameter."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.compute as pc
import pytest

import slrfast
from slrfast import Moments

X = np.arange(12.0)
Y = np.cos(X)
TABLE = pd.DataFrame({"x": X, "y": Y, "site": list("abc") * 4})
DAYS = X.astype("M8[D]")


@pytest.mark.parametrize(
    "call",
    [
        lambda: slrfast.fit(X, Y, time_unit="h"),
        lambda: slrfast.fit("x", "y", data=TABLE, by="site", time_unit="h"),
        lambda: slrfast.fit("x", ["x", "y"], data=[TABLE, TABLE], time_unit="h"),
        lambda: slrfast.fit(X, Y, frequencies=X, time_unit="h"),
        lambda: slrfast.rolling(X, Y, 3, time_unit="h"),
        lambda: slrfast.rolling(X, Y, "3D", times=DAYS, time_unit="h"),
        lambda: slrfast.ewm(X, Y, 3, time_unit="h"),
        lambda: Moments(time_unit="h").update(X, Y),
        lambda: Moments(time_unit="h").update(1.0, 2.0),
        lambda: Moments(time_unit="h", halflife=3).update(1.0, 2.0),
        lambda: Moments(time_unit="h") + Moments().update(X, Y),
    ],
)
def test_time_unit_with_numeric_x_is_rejected(call):
    with pytest.raises(ValueError, match=r"time_unit='h' applies to dates.* holds numbers"):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: slrfast.fit(X, Y, time_unit="D"),
        lambda: slrfast.fit("x", ["x", "y"], data=[TABLE, TABLE], time_unit="D"),
        lambda: slrfast.rolling(X, Y, 3, time_unit="D"),
        lambda: slrfast.ewm(X, Y, 3, time_unit="D"),
        lambda: Moments(time_unit="D").copy().update(X, Y),
        lambda: Moments(time_unit="D") + Moments().update(X, Y),
    ],
)
def test_explicit_default_time_unit_with_numeric_x_is_rejected(call):
    with pytest.raises(ValueError, match=r"time_unit='D' applies to dates.* holds numbers"):
        call()


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize("options", [{}, {"halflife": 3}])
def test_explicit_days_reject_a_numeric_event_after_missing_x(options, key):
    moments = Moments(time_unit="D", **options)
    for _ in range(3):
        moments.update(np.nan, 1.0, by=key)
    with pytest.raises(ValueError, match="time_unit='D' applies to dates"):
        moments.update(1.0, 2.0, by=key)
    assert np.sum(moments.n) == 0


def test_time_unit_accepts_a_chunk_of_missing_x():
    moments = Moments(time_unit="h").update([None], [1]).update(np.nan, 1).update(DAYS, X)
    assert moments.fit().slope == pytest.approx(1 / 24)


def test_time_unit_of_an_empty_state_is_not_dropped_by_a_merge():
    with pytest.raises(ValueError, match="same time_unit to be merged; got 'h'"):
        Moments(time_unit="h") + Moments().update(DAYS, Y)


def test_saved_numeric_state_with_a_time_unit_loads_and_updates():
    saved_state = Moments().update(X, Y)
    state = saved_state._get_state()
    saved_state._total._state = state._replace(labels=state.labels._replace(time_unit="h"))
    assert saved_state.time_unit == "h"
    loaded_state = pickle.loads(pickle.dumps(saved_state))
    assert loaded_state.time_unit == "D"
    assert loaded_state.update(X, Y).fit().slope == pytest.approx(slrfast.fit(X, Y).slope)


@pytest.mark.parametrize(
    "labels",
    [
        [None, None, *"aabbccddee"],
        np.r_[np.nan, np.nan, X[2:] // 2],
        pd.Categorical([None, None, *"aabbccddee"]),
        pd.array([None, None, *range(10)], "Int64"),
        np.r_[np.nan, np.nan, X[2:] // 2].astype("M8[D]"),
    ],
)
@pytest.mark.parametrize("by", [None, "site"])
@pytest.mark.parametrize("y", ["y", ["x", "y"]])
def test_missing_cluster_labels_are_counted(labels, by, y):
    table = TABLE.assign(firm=labels)
    with pytest.raises(ValueError, match=r"cluster \(column 'firm'\) .* is missing in 2 of"):
        slrfast.fit("x", y, data=table, by=by).robust(data=table, cluster="firm")


def test_missing_cluster_labels_in_a_file_are_counted(tmp_path):
    TABLE.assign(firm=[None, None, *"aabbccddee"]).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match="is missing in 2 of"):
        slrfast.fit("x", "y", data=path).robust(data=path, cluster="firm")


def test_missing_cluster_label_of_an_omitted_row_is_accepted():
    y, labels = np.r_[np.nan, Y[1:]], [None, *"abbccddeeff"]
    result = slrfast.fit(X, y).robust(X, y, cluster=labels)
    expected = slrfast.fit(X[1:], Y[1:]).robust(X[1:], Y[1:], cluster=labels[1:])
    assert result.slope_stderr == pytest.approx(expected.slope_stderr)


@pytest.mark.parametrize(
    "call",
    [
        slrfast.fit,
        slrfast.linregress,
        lambda x, y: slrfast.rolling(x, y, 10),
        lambda x, y: slrfast.ewm(x, y, 10),
        lambda x, y: Moments().update(x, y),
    ],
)
def test_none_as_a_column_is_rejected(call):
    with pytest.raises(TypeError, match=r"^x must be an array.*not None.*np\.arange"):
        call(None, Y)
    with pytest.raises(TypeError, match=r"^y must be an array.*not None"):
        call(X, None)


@pytest.mark.parametrize("column", [pd.col, pl.col, pc.field])
def test_expression_as_a_column_is_rejected(column):
    expression = column("x")
    for argument, call in [
        ("x", lambda: slrfast.fit(expression, "y", data=TABLE)),
        ("x", lambda: slrfast.fit(expression, Y)),
        ("x", lambda: Moments().update(expression, Y)),
        ("x", lambda: slrfast.fit(X, Y).predict(expression)),
        ("y", lambda: slrfast.rolling("x", [expression], 3, data=TABLE)),
        ("by", lambda: slrfast.fit("x", "y", data=TABLE, by=expression)),
        ("by", lambda: slrfast.fit(X, Y, by=expression)),
    ]:
        with pytest.raises(TypeError, match=f"^{argument} must name a column.*not an expression"):
            call()
