"""Files, tables and pickles written by slrfast 0.2.0 load and match their recorded values.

A pickle refers to classes and functions by module path, and to their contents by attribute name or
by position. These tests fail if any of the following stops resolving. Paths are under `slrfast`.

Moments and Fit:

    Moments                       __setstate__(arrays of format 1 or 2)
    _fit._unpickle                (moments, intercept, min_rows, robust[, row_groups])
    _fit._unpickle_within         (moments, absorbed, n_groups, robust)
    _core.formulas.Covariance     kind, centre_stderr, slope_stderr, correlation, slope_df, rho
    _core.formulas.QuarticCovariance   those of Covariance, std_x, quartic
    _checks.serial.SerialCovariance    those of Covariance, centre_df

Named tuples, by position:

    _core.formulas.TTest          (statistic, pvalue, df)
    _core.formulas.Interval       (estimate, low, high, stderr)
    _checks.comparison.FTest      (statistic, df, pvalue)
    _checks.residuals.Influence   (leverage, standardized, studentized, cooks_distance)
    _checks.statistics.Check      (statistic, pvalue, effect, flagged)
    _linregress.LinregressResult  (slope, intercept, rvalue, pvalue, stderr); intercept_stderr

Other results, by attribute name:

    _diagnosis.Diagnosis          its public attributes
    _report.results.Comparison    _line, _by, slopes, slopes_welch, intercepts, lines
    _report.results.LackOfFit     _line, statistic, df, pvalue, ss_lack_of_fit, ss_pure_error
    _report.results.InversePrediction  _line, _crossings, _level, _is_of_mean, estimate, low, high
    _report.tables.Report         blocks
    _report.tables.Table          columns, title, notes, _figures (the bound method Line.to_dict)
    _report.tables.Column         texts, left
    _report.tables.Paragraph      lines
    sklearn.SimpleLinearRegression     _fits, _flat and its public attributes

The internal objects that those other results contain, by position:

    _core.line.Line               (state, intercept, min_rows, robust)
    _core.discounted_line.DiscountedLine   as Line
    _core.within.WithinLine       (state, absorbed, n_groups, robust)
    _core.inverse.Crossings       (fits, y, estimate, low, high)
    _core.state._received         (values, labels, keys)
    _core.state.Labels            (time_unit, x_kind, x_name, y_name, weighted, weights_name,
                                   from_table, grid, series, key_types, halflife)
    _core.state.PerhapsUnnamed    (str)
    _request.Unnamed              (str)
    _input.column.Column          (values, mask, validity, first_bit, divisor, time)
    _input.key_types.KeyType      (kind, detail, categorical, levels, arrow_backed)
    _input.series.SeriesNames     (x, y)
"""

import json
import pickle

import numpy as np
import pytest
from support.release_fixtures import FIXTURES, TABLE, Y, build_states, extract_values

from slrfast import Moments

RELEASE_DIRECTORY = FIXTURES / "release_0.2.0"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())
STATE_NAMES = [name for name in EXPECTED if name.startswith("state_")]
LOADERS = {
    "npz": Moments.load,
    "parquet": Moments.from_dict,
    "pickle": lambda path: pickle.loads(path.read_bytes()),
}


def load_fixture(name, suffix="pickle"):
    return LOADERS[suffix](RELEASE_DIRECTORY / f"{name}.{suffix}")


def assert_values_match(actual, expected, path="root"):
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_values_match(actual[name], value, f"{path}.{name}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_values_match(*pair, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-12, abs=0, nan_ok=True), path
    else:
        assert actual == expected, path


@pytest.fixture(scope="module")
def fresh_states():
    return build_states()


@pytest.mark.parametrize("name", EXPECTED)
def test_pickle_has_recorded_values(name):
    loaded_object = load_fixture(name)
    assert_values_match(extract_values(loaded_object), EXPECTED[name])
    round_tripped_object = pickle.loads(pickle.dumps(loaded_object))
    assert_values_match(extract_values(round_tripped_object), EXPECTED[name])
    assert repr(round_tripped_object) == repr(loaded_object)


@pytest.mark.parametrize("suffix", LOADERS)
@pytest.mark.parametrize("name", STATE_NAMES)
def test_state_has_recorded_values_and_fit(name, suffix):
    state = load_fixture(name, suffix)
    assert_values_match(extract_values(state), EXPECTED[name])
    if name != "state_empty":
        assert_values_match(extract_values(state.fit()), EXPECTED[name.replace("state", "fit")])


@pytest.mark.parametrize("suffix", LOADERS)
@pytest.mark.parametrize("name", [name for name in STATE_NAMES if name != "state_halflife_rows"])
def test_state_merges_with_new_state(name, suffix, fresh_states):
    new_state = fresh_states[name.removeprefix("state_")]
    merged_state = load_fixture(name, suffix) + new_state
    assert_values_match(extract_values(merged_state), extract_values(new_state + new_state))


@pytest.mark.parametrize(
    ("name", "fragments"),
    [
        ("result_comparison", ["dose", "site"]),
        ("result_inverse", ["95%", "mean of y"]),
        ("result_inverse_keyed", ["95%", "new observations", "zoned", "2024-03"]),
        ("result_summary_keyed", ["dose", "Zürich", "slope"]),
    ],
)
def test_pickled_result_prints_its_private_attributes(name, fragments):
    result = load_fixture(name)
    for text in (repr(result), result._repr_html_()):
        assert [fragment for fragment in fragments if fragment not in text] == []


def test_pickled_windows_keep_their_groups():
    assert load_fixture("fit_rolling_keyed")._line.row_groups.tolist() == [1, 0] * 4


def test_pickled_estimator_resumes_partial_fit():
    estimator = load_fixture("result_estimator").partial_fit(TABLE[["dose"]], Y)
    assert estimator.result_.n == 2 * len(Y)
    np.testing.assert_allclose(estimator.coef_, EXPECTED["result_estimator"]["coef_"], 1e-13)
