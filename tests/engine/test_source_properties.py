"""The properties of the `Source` that a call resolves, and the source files that it executes."""

import sys
from pathlib import Path

import dask.array as da
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from support.cases import make_noisy_line

import slrfast
from slrfast._sources import make_request

X, Y, W = make_noisy_line(600)
TABLE = {"x": X, "y": Y}
PROPERTIES = "owns_buffers", "can_be_read_twice", "reads_on_threads", "is_distributed"


def get_true_properties(*arguments):
    source = make_request(*arguments).source
    return {name for name in PROPERTIES if getattr(source, name)}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (TABLE, {"owns_buffers", "can_be_read_twice"}),
        (TABLE | {"unused": da.from_array(W)}, {"owns_buffers", "can_be_read_twice"}),
        (TABLE | {"y": da.from_array(Y)}, {"is_distributed"}),
        ([TABLE, TABLE], {"can_be_read_twice"}),
        ([TABLE, iter([TABLE])], set()),
        (pa.table(TABLE).to_reader(), set()),
        (pl.LazyFrame(TABLE), {"reads_on_threads"}),
    ],
)
def test_source_properties_depend_on_the_type_of_data(data, expected):
    assert get_true_properties("x", "y", data) == expected


def test_source_properties_are_set_for_arrays_and_files(tmp_path):
    assert get_true_properties(X, Y) == {"owns_buffers", "can_be_read_twice"}
    assert get_true_properties(X, da.from_array(Y)) == {"is_distributed"}
    pl.DataFrame(TABLE).write_csv(path := tmp_path / "rows.csv")
    assert get_true_properties("x", "y", path) == {"can_be_read_twice", "reads_on_threads"}


def test_dask_cluster_column_is_accepted_with_numpy_rows():
    fit, clusters = slrfast.fit(X, Y), np.arange(600) % 20
    actual = fit.robust(X, Y, cluster=da.from_array(clusters, 200)).slope_stderr
    assert actual == pytest.approx(fit.robust(X, Y, cluster=clusters).slope_stderr, rel=1e-12)


@pytest.mark.parametrize("cluster", [[1, "a"] * 300, np.ones((600, 2)), [1, 2]])
def test_errors_name_the_cluster_column(cluster):
    with pytest.raises((TypeError, ValueError), match=r"cluster \(column 'site'\)") as exc_info:
        slrfast.fit(X, Y).robust("x", "y", data=TABLE | {"site": cluster}, cluster="site")
    assert "several keys" not in str(exc_info.value)


def test_large_fit_executes_at_most_15_source_files():
    x, y = np.resize(X, 1_000_000), np.resize(Y, 1_000_000)
    expected = slrfast.fit(x, y).slope_p  # This call also triggers the lazy imports.
    paths, previous_profiler = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: paths.add(frame.f_code.co_filename))
    try:
        actual = slrfast.fit(x, y).slope_p
    finally:
        sys.setprofile(previous_profiler)
    package = Path(slrfast.__file__).parent
    package_paths = [path for path in paths if Path(path).is_relative_to(package)]
    assert actual == expected
    assert 0 < len(package_paths) <= 15, sorted(package_paths)
