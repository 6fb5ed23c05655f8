"""Second-pass results are independent of chunking, worker count, axis and grouping."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.helpers import run_python
from support.second_pass import ALL_ROBUST_OPTIONS, get_robust_statistics, make_autocorrelated_rows

import slrfast
from slrfast import _kernel as kernel

COLUMN_NAMES = {"x": "x", "y": "y", "weights": "weights"}


def iterate_chunks(columns, split_indices):
    bounds = itertools.pairwise([0, *split_indices, None])
    return (
        {name: values[start:stop] for name, values in columns.items()} for start, stop in bounds
    )


@pytest.mark.parametrize(
    ("n", "split_indices"),
    [(60, range(60)), (60, [0, 3, 4, 4, 30, 32]), (300_000, [1, 2049, 140_000, 140_003])],
)
def test_chunked_input_matches_single_chunk(n, split_indices):
    rows = make_autocorrelated_rows(n)
    rows["y"][n // 3 : n // 2] = np.nan
    fit = slrfast.fit(**rows)
    for options in ALL_ROBUST_OPTIONS:
        chunked_fit = fit.robust(
            **COLUMN_NAMES, data=iterate_chunks(rows, split_indices), **options
        )
        unchunked_fit = fit.robust(**rows, **options)
        assert_allclose(
            get_robust_statistics(chunked_fit), get_robust_statistics(unchunked_fit), rtol=1e-12
        )
    assert_array_equal(
        fit.residuals(**COLUMN_NAMES, data=iterate_chunks(rows, split_indices)),
        fit.residuals(**rows),
    )
    assert_array_equal(
        fit.influence(**COLUMN_NAMES, data=iterate_chunks(rows, split_indices)),
        fit.influence(**rows),
    )
    chunked_fit, unchunked_fit = (
        fit.diagnose(**COLUMN_NAMES, data=iterate_chunks(rows, split_indices)),
        fit.diagnose(**rows),
    )
    assert chunked_fit.to_dict() == pytest.approx(unchunked_fit.to_dict(), rel=1e-10, nan_ok=True)
    assert_array_equal(chunked_fit.influential["row"], unchunked_fit.influential["row"])


def test_file_source_matches_arrays(tmp_path):
    rows = make_autocorrelated_rows(500)
    pd.DataFrame(rows).to_parquet(path := tmp_path / "rows.parquet")
    fit = slrfast.fit(**COLUMN_NAMES, data=path)
    assert_array_equal(fit.residuals(**COLUMN_NAMES, data=path), fit.residuals(**rows))
    assert str(fit.diagnose(**COLUMN_NAMES, data=path)) == str(fit.diagnose(**rows))


DIGEST_SCRIPT = """
import hashlib, numpy as np, slrfast
rng = np.random.default_rng(0)
x, y, w = rng.random((3, 600_000))
y[::17] = np.nan
digest = hashlib.sha256()
for rows in (
    dict(x=x, y=y), dict(x=x, y=y, weights=w), dict(x=x.reshape(-1, 200), y=y.reshape(-1, 200)),
    dict(x=x, y=y, by=(w * 9).astype(int)), dict(x=x, y=y, by=(w * 9000).astype(int)),
):
    fit = slrfast.fit(**rows)
    rows["workers"] = {workers}
    robust_options = dict(kind="HC3"), dict(kind="HAC"), dict(kind="AR1"), dict(kind="HAC", lags=9)
    robust_fits = [fit.robust(**rows, **options) for options in robust_options]
    results = [value for robust in robust_fits for value in (robust.cov, robust.intercept_df)]
    results += [fit.residuals(**rows), *fit.influence(**rows)]
    if not fit.shape:
        results.append(list(fit.diagnose(**rows).to_dict().values()))
    digest.update(np.nan_to_num(np.concatenate([np.ravel(value) for value in results])).tobytes())
print(digest.hexdigest())
"""


def test_results_are_bitwise_equal_across_workers_and_instruction_sets():
    configurations = [(1, kernel.ISA), *((3, isa) for isa in kernel.list_instruction_sets())]
    digests = {
        run_python(DIGEST_SCRIPT.format(workers=worker_count), SLRFAST_ISA=isa)
        for worker_count, isa in configurations
    }
    assert len(digests) == 1
    assert len(digests.pop().strip()) == 64


def assert_matches_individual_fits(fit, get_arguments, rows_by_fit_index):
    """Assert that the second pass of each `fit[index]` matches a separate fit of its rows.

    `rows_by_fit_index[index]` is (row_index, rows): the rows' index in the input, and a dict of
    their columns.
    """
    residuals, influence = (
        fit.residuals(**get_arguments()),
        np.array(fit.influence(**get_arguments())),
    )
    robust_fits = [fit.robust(**get_arguments(), **options) for options in ALL_ROBUST_OPTIONS]
    for index, (row_index, rows) in rows_by_fit_index.items():
        individual_fit = slrfast.fit(**rows, intercept=fit.has_intercept)
        assert_allclose(residuals[row_index], individual_fit.residuals(**rows), atol=1e-12)
        assert_allclose(influence[:, *row_index], individual_fit.influence(**rows), atol=1e-12)
        for batched_fit, options in zip(robust_fits, ALL_ROBUST_OPTIONS, strict=True):
            expected = get_robust_statistics(individual_fit.robust(**rows, **options))
            assert_allclose(get_robust_statistics(batched_fit[index]), expected, rtol=1e-10)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("width", [2, 50])
def test_fits_along_axis_match_individual_fits(width, axis, intercept):
    rows = make_autocorrelated_rows(40)
    y_3d = rows["y"] + np.random.default_rng(1).normal(size=(3, width, 40))
    y_3d[1, 1, 10:20] = y_3d[2, 0] = np.nan
    arguments = rows | {"y": np.moveaxis(y_3d, -1, axis).copy(), "axis": axis}
    fit = slrfast.fit(**arguments, intercept=intercept)
    rows_by_fit_index = {}
    for index in [(0, 0), (1, 1), (2, width - 1)]:
        row_index = list(index)
        row_index.insert(axis % 3, slice(None))
        rows_by_fit_index[index] = tuple(row_index), rows | {"y": y_3d[index]}
    assert_matches_individual_fits(fit, lambda: arguments, rows_by_fit_index)
    assert np.isnan(fit.robust(**arguments, kind="HAC").slope_stderr[2, 0])


def test_lags_of_many_series_carry_across_chunks():
    rows = make_autocorrelated_rows(50)
    rows["y"] = rows["y"][:, None] + np.random.default_rng(1).normal(size=(50, 70))
    rows_by_fit_index = {k: ((slice(None), k), rows | {"y": rows["y"][:, k]}) for k in (0, 69)}
    assert_matches_individual_fits(
        slrfast.fit(**rows),
        lambda: COLUMN_NAMES | {"data": iterate_chunks(rows, [2, 3, 20])},
        rows_by_fit_index,
    )


@pytest.mark.parametrize("key_type", [int, str, np.datetime64])
@pytest.mark.parametrize(("n", "group_count"), [(200, 3), (280_000, 4), (120_000, 4000)])
def test_grouped_fits_match_individual_fits(n, group_count, key_type):
    rows = make_autocorrelated_rows(n)
    codes = np.random.default_rng(2).integers(group_count, size=n) + 1000
    columns = rows | {"key": codes.astype("M8[D]" if key_type is np.datetime64 else key_type)}
    fit = slrfast.fit(**COLUMN_NAMES, data=columns, by="key")
    rows_by_fit_index = {}
    for index in {0, codes[1] - 1000, group_count - 1}:
        group_mask = codes == index + 1000
        rows_by_fit_index[index] = (
            (group_mask,),
            {name: values[group_mask] for name, values in rows.items()},
        )
    split_indices = [0, 2, 7] if n > 200 else range(0, n, 7)
    assert_matches_individual_fits(
        fit,
        lambda: COLUMN_NAMES | {"data": iterate_chunks(columns, split_indices), "by": "key"},
        rows_by_fit_index,
    )


def test_reordered_fits_are_matched_by_composite_key_with_missing_values():
    rows = make_autocorrelated_rows(120)
    keys = {"a": np.array(["p", None, "q"] * 40, object), "b": np.arange(120) % 2}
    fit = slrfast.fit(**rows, by=keys)
    expected = fit.robust(**rows, by=keys).slope_stderr
    reversed_fit = fit[::-1].robust(**rows, by=dict(reversed(keys.items())))
    assert_array_equal(reversed_fit.slope_stderr, expected[::-1])
    last_group_rows = {name: values[1::6] for name, values in rows.items()}
    assert fit.group((None, 1)).robust(**last_group_rows).slope_stderr == pytest.approx(
        expected[-1]
    )


def test_degenerate_groups_are_nan():
    x, y = [1, 1, 1, 2, 3, 1, 2, 4, 1, 2, 3, 4, 5], [1, 2, 3, 1, 2, 1, 3, 2, 1, 3, 2, 5, 4]
    by = list("aaabbcccddddd")
    fit = slrfast.fit(x, y, by=by)
    assert np.isnan(fit.residuals(x, y, by=by)).tolist() == [True] * 3 + [False] * 10
    assert np.isnan(fit.robust(x, y, by=by).slope_stderr).tolist() == [True, True, False, False]
    hac_fit = fit.robust(x, y, by=by, kind="HAC", lags=3)
    assert np.isnan(hac_fit.slope_stderr).tolist() == [True, True, True, False]
