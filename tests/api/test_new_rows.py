"""Each new row is evaluated with the fit of its group and series."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slrfast

RNG = np.random.default_rng(0)
DOSE_TABLE = pl.DataFrame(
    {
        "dose": 1 + RNG.random(60),
        "site": np.array(list("abc"))[np.arange(60) % 3],
        **{name: 1 + RNG.random(60) for name in ("response", "other", "w")},
    }
)
NEW_ROWS = pl.DataFrame({"dose": [2, 3, None, 5, 6], "site": list("cazba"), "w": [1, 2, 3, 4, 5]})
NEW_ROWS = NEW_ROWS.vstack(pl.DataFrame({"dose": [7], "site": ["new"], "w": [1]}))


@pytest.mark.parametrize("y", ["response", ["response", "other"]])
@pytest.mark.parametrize("method", ["predict", "mean_interval", "prediction_interval", "robust"])
def test_each_row_uses_the_fit_of_its_group(method, y):
    fit = slrfast.fit("log(dose)", y, data=DOSE_TABLE, by="site", weights="w")
    if method == "robust":
        fit, method = fit.robust(data=DOSE_TABLE), "mean_interval"
    is_weighted = method == "prediction_interval"
    actual = np.array(getattr(fit, method)(data=NEW_ROWS), ndmin=1 + len(fit.shape))
    for row_index, (dose, site, w) in enumerate(NEW_ROWS.rows()):
        if site in "abc":
            expected = getattr(fit.group(site), method)(
                np.log(dose), **{"weights": w} if is_weighted else {}
            )
            assert_allclose(
                actual[:, row_index], np.reshape(expected, actual[:, row_index].shape), rtol=1e-13
            )
        else:
            assert np.isnan(actual[:, row_index]).all()
    options = {"weights": NEW_ROWS["w"]} if is_weighted else {}
    array_result = getattr(fit, method)(NEW_ROWS["dose"].log(), by=NEW_ROWS["site"], **options)
    assert_allclose(np.reshape(array_result, actual.shape), actual, rtol=1e-13)
    stream_result = getattr(fit, method)(data=NEW_ROWS.iter_slices(4))
    assert_array_equal(np.reshape(stream_result, actual.shape), actual)


def test_x_series_are_selected_by_name():
    fit = slrfast.fit(["dose", "w"], "response", data=DOSE_TABLE)
    expected = np.c_[fit["dose"].predict(NEW_ROWS["dose"]), fit["w"].predict(NEW_ROWS["w"])]
    assert_array_equal(fit.predict(data=NEW_ROWS), expected)
    assert_array_equal(fit.predict(NEW_ROWS.select("w", "dose")), expected[:, ::-1])


def test_residuals_in_a_new_group_are_nan():
    fit = slrfast.fit("dose", "response", data=DOSE_TABLE, by="site")
    rows = DOSE_TABLE.with_columns(pl.col("site").replace("b", "z"))
    expected = np.where(DOSE_TABLE["site"] == "b", np.nan, fit.residuals(data=DOSE_TABLE))
    assert_array_equal(fit.residuals(data=rows), expected)


def test_diagnostics_and_plots_default_to_fitted_column_names():
    fit = slrfast.fit("log(dose)", "response", data=DOSE_TABLE, weights="1/w")
    expected = fit.diagnose("log(dose)", "response", data=DOSE_TABLE, weights="1/w")
    assert fit.diagnose(data=DOSE_TABLE).to_dict() == expected.to_dict()
    assert fit.influence(data=DOSE_TABLE).leverage.sum() == pytest.approx(2)
    assert fit.residuals("log(dose)", "response", data=DOSE_TABLE.drop("w")).shape == (60,)
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots(5)
    slrfast.plot.diagnostics(fit, data=DOSE_TABLE, ax=axes[1:])
    points = slrfast.plot.fit(fit, data=DOSE_TABLE, ax=axes[0]).collections[0].get_offsets()
    assert_allclose(points[:, 0], DOSE_TABLE["dose"].log())


def test_interval_converts_to_a_frame():
    interval = slrfast.fit("dose", "response", data=DOSE_TABLE).prediction_interval(
        data=NEW_ROWS, weights=2
    )
    assert isinstance(interval, slrfast.Interval)
    assert_array_equal(pd.DataFrame(interval.to_dict())["low"], interval.low)


def test_invalid_arguments_are_rejected():
    fit = slrfast.fit("dose", "response", data=DOSE_TABLE)
    with pytest.raises(TypeError, match="pass x, or data="):
        fit.predict()
    with pytest.raises(TypeError, match="x and y must be passed, or data="):
        fit.residuals()
    with pytest.raises(ValueError, match="no groups"):
        fit.predict(data=NEW_ROWS, by="site")
    with pytest.raises(ValueError, match=r"x \(column 'dose'\) is missing .* position 2"):
        fit.predict(data=NEW_ROWS, nan_policy="raise")
    with pytest.raises(ValueError, match=r"x \(column 'dose'\) is infinite at position 1"):
        fit.predict(data={"dose": [1, np.inf]})


def test_unknown_text_key_with_integer_groups_predicts_nan():
    fit = slrfast.fit([0, 1], [0, 2], by=[1, 1])
    assert_array_equal(fit.predict([3, 3], by=["1", "new"]), [6, np.nan])


def test_derived_series_name_is_not_used_as_column_name():
    fit = slrfast.fit(DOSE_TABLE["dose"].log(), DOSE_TABLE["response"])
    for call in (fit.predict, fit.residuals):
        with pytest.raises(ValueError, match="not made with data="):
            call(data=DOSE_TABLE)
    assert_allclose(
        fit.predict("log(dose)", data=DOSE_TABLE), fit.predict(DOSE_TABLE["dose"].log())
    )
