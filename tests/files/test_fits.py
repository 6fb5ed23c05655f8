"""End-to-end fits of files."""

import json

import numpy as np
import polars as pl
import pytest

import slrfast


@pytest.mark.parametrize(
    "name", ["co2_mm_mlo.csv", "co2_annmean_mlo.txt", "gistemp.csv", "worldbank_fertility.csv"]
)
def test_reference_files_give_expected_fits(reference_dir, name):
    expected = json.loads((reference_dir / "files" / "expected.json").read_text())[name]
    fit = slrfast.fit(expected["x"], expected["y"], data=reference_dir / "files" / name)
    assert fit.n == expected["n"]
    assert fit.slope == pytest.approx(expected["slope"], rel=1e-12)
    assert fit.intercept == pytest.approx(expected["intercept"], rel=1e-12)


@pytest.mark.parametrize("writer", ["write_csv", "write_parquet", "write_ipc"])
def test_fit_equals_in_memory_fit(tmp_path, writer):
    rng = np.random.default_rng(1)
    x = 1_700_000_000 * 10**9 + rng.integers(0, 10**6, 40_000)
    y = x % 10**6 + rng.normal(size=len(x))
    frame = pl.DataFrame({"x": x, "^y$": y, "w": 1 + x % 3, "*": (x % 5).astype(str)})
    getattr(frame, writer)(tmp_path / "data")
    actual, expected = (
        slrfast.fit("x", "^y$", weights="w", by="*", data=data)
        for data in (tmp_path / "data", frame.to_dict())
    )
    assert list(actual.groups["*"]) == ["0", "1", "2", "3", "4"]
    np.testing.assert_allclose(actual.slope, expected.slope, rtol=1e-13)
    np.testing.assert_allclose(actual.slope_stderr, expected.slope_stderr, rtol=1e-13)


def test_n_missing_excludes_blank_lines(write_file):
    fit = slrfast.fit("x", "y", data=write_file("x,y\n1,2\n\n2,NA\n,\n3,6\n,1\nNA,NA\n4,8\n"))
    assert (fit.slope, fit.n, fit.n_missing) == (2, 3, 3)


def test_dates_after_files_without_values_are_read_as_dates(write_file):
    texts = ["x,y\n", "x,y\nNA,1\n", "x,y\n2024-01-01,1\n2024-01-03,2\n", "x,y\n,3\n"]
    fit = slrfast.fit("x", "y", data=[write_file(text, f"{i}.csv") for i, text in enumerate(texts)])
    assert (fit.slope, fit.n_missing, fit.x_kind) == (0.5, 2, "datetime")


def test_mixed_dates_and_numbers_raise(write_file):
    paths = [write_file("x,y\n2024-01-01,1\n", "a.csv"), write_file("x,y\n45293,2\n", "b.csv")]
    with pytest.raises((ValueError, TypeError), match="date"):
        slrfast.fit("x", "y", data=paths)


def test_transformed_column_as_key_keeps_its_text(write_file):
    fit = slrfast.fit("t", "log(y)", by="y", data=write_file("t,y\n1,01\n2,01\n1,1.0\n2,1.0\n"))
    assert list(fit.groups["y"]) == ["01", "1.0"]
    assert list(fit.intercept) == [0, 0]


def test_keys_join_to_polars_read_csv(write_file):
    path = write_file("month,x,y\n" + "".join(f"{i % 12 + 1},{i},{i * i}\n" for i in range(48)))
    fits = slrfast.fit("x", "y", by="month", data=path).to_polars()
    assert pl.read_csv(path).join(fits, on="month").height == 48


@pytest.mark.parametrize("writer", ["write_csv", "write_parquet", "write_ipc", "write_ipc_stream"])
def test_many_named_columns_give_expected_slopes(tmp_path, writer):
    names = [f"y{i}" for i in range(200)]
    frame = pl.DataFrame(np.random.default_rng(2).normal(size=(50, 201)), ["x", *names])
    getattr(frame, writer)(tmp_path / "data")
    actual, expected = (slrfast.fit("x", names, data=data) for data in (tmp_path / "data", frame))
    np.testing.assert_allclose(actual.slope, expected.slope, rtol=1e-12)


@pytest.mark.parametrize("wrap", [iter, lambda paths: [*map(slrfast.scan, paths)]])
def test_format_check_spans_scans_and_iterators(write_file, wrap):
    paths = [write_file("x\ty\n1\t1.001,0\n", "a.tsv"), write_file("x\ty\n2\t1.003\n", "b.tsv")]
    with pytest.raises(ValueError, match="could be a decimal or a thousands separator"):
        slrfast.fit("x", "y", data=wrap(paths))
