"""Every route handles missing, degenerate and invalid input in the same way."""

import numpy as np
import pytest
from support.cases import make_fit_arguments, make_noisy_line
from support.oracle import assert_accurate, fit_exact
from support.routes import parametrize_routes

import slrfast

INFERENCE_STATISTICS = [
    "sigma",
    "slope_stderr",
    "slope_t",
    "slope_p",
    "intercept_stderr",
    "intercept_p",
    "f_p",
]


def assert_nan(fit, statistics):
    assert [name for name in statistics if not np.isnan(getattr(fit, name))] == []


def assert_degenerate_fit(route, message, row_count, *columns, **options):
    """Assert that a single fit raises `message`, and that a batched fit has NaN statistics."""
    if not route.is_batched:
        with pytest.raises(ValueError, match=message):
            route.fit(*columns, **options)
        return
    fit = route.fit(*columns, **options)
    assert fit.n == row_count
    assert_nan(fit, ["slope", "r", "r2", *INFERENCE_STATISTICS])
    assert np.isnan([fit.predict(1.0), *fit.confint()]).all()


@parametrize_routes
@pytest.mark.parametrize("argument", make_fit_arguments())
@pytest.mark.parametrize("is_masked", [False, True], ids=["nan", "masked"])
def test_missing_rows_are_omitted_and_counted(route, argument, is_masked):
    arguments = make_fit_arguments()
    arguments[argument][[0, 5, 11]] = -np.inf if is_masked else np.nan
    if is_masked:
        arguments[argument] = np.ma.masked_invalid(arguments[argument])
    fit = route.fit_and_verify(**arguments)
    assert (fit.n, fit.n_missing, fit.df_resid) == (9, 3, 7)
    with pytest.raises(ValueError, match=r"(?i)missing|nan"):
        route.fit(**arguments, nan_policy="raise")


@parametrize_routes
def test_raise_policy_accepts_complete_rows(route):
    assert_accurate(
        route.fit(**make_fit_arguments(), nan_policy="raise"),
        fit_exact(**make_fit_arguments()),
        route.tolerance,
    )


@parametrize_routes
def test_row_with_several_missing_values_counts_once(route):
    arguments = make_fit_arguments()
    arguments["x"][3] = arguments["y"][3] = arguments["weights"][3] = np.nan
    assert route.fit_and_verify(**arguments).n_missing == 1


@parametrize_routes
@pytest.mark.parametrize(("missing_argument", "infinite_argument"), ["xy", "yx", ("weights", "y")])
def test_row_with_missing_and_infinite_values_is_omitted(
    route, missing_argument, infinite_argument
):
    arguments = make_fit_arguments()
    arguments[missing_argument][3], arguments[infinite_argument][3] = np.nan, np.inf
    if route.fit_rows.__name__ == "fit_shared_x" and infinite_argument == "x":
        # The row is not missing in the other series, so its infinite x is an error.
        with pytest.raises(ValueError, match=r"\bx\b"):
            route.fit(**arguments)
    else:
        assert route.fit_and_verify(**arguments).n_missing == 1


@parametrize_routes
def test_zero_weight_row_is_ignored(route):
    x, y, weights = [1, 2, 3, 4, 5, 6], [1, 3, 2, 5, 4e90, np.nan], [1, 1, 1, 1, 0, 0]
    fit = route.fit(x, y, weights)
    assert (fit.n, fit.n_missing, fit.df_resid) == (4, 0, 2)
    assert fit.slope_p == pytest.approx(0.1684781593797001, rel=1e-11)
    assert fit.loglik == pytest.approx(slrfast.fit(x[:4], y[:4]).loglik, rel=1e-11)


@parametrize_routes
@pytest.mark.parametrize(
    ("argument", "value"), [("x", np.inf), ("y", -np.inf), ("weights", np.inf), ("weights", -1e-9)]
)
def test_infinity_or_negative_weight_is_rejected(route, argument, value):
    arguments = make_fit_arguments()
    arguments[argument][7] = value
    with pytest.raises(ValueError, match=rf"\b{argument}\b"):
        route.fit(**arguments)


@pytest.mark.parametrize("position", [0, 2048, 70_001, 599_999])
@pytest.mark.parametrize(("argument", "value"), [("x", -np.inf), ("y", np.inf), ("weights", -2)])
@pytest.mark.parametrize(
    ("function", "options"),
    [("fit", {}), ("fit", {"by": np.arange(600_000) % 7}), ("rolling", {"window": 9})],
    ids=["one", "groups", "rolling"],
)
def test_error_reports_position(function, options, argument, value, position):
    arguments = {name: np.arange(1.0, 600_001) for name in make_fit_arguments()}
    arguments[argument][position] = value
    with pytest.raises(ValueError, match=rf"\b{argument}\b") as exc_info:
        getattr(slrfast, function)(**arguments, **options, workers=2)
    exc_info.match(rf"\b({position}|{position:,})\b")


@pytest.mark.parametrize("axis", [0, 1])
def test_error_reports_position_in_2d_array(axis):
    y = np.ones((300, 300))
    y[211, 47] = np.inf
    with pytest.raises(ValueError, match=r"\by\b") as exc_info:
        slrfast.fit(np.arange(300), y, axis=axis)
    exc_info.match("211")
    exc_info.match("47")


def test_error_position_is_relative_to_stream_start():
    tables = [{"x": np.arange(100.0), "y": np.ones(100)} for _ in range(3)]
    tables[2]["y"][34] = np.inf
    with pytest.raises(ValueError, match=r"\b234\b"):
        slrfast.fit("x", "y", data=iter(tables))


@parametrize_routes
@pytest.mark.parametrize("y", [[2.0, np.nan, np.nan], [np.nan] * 3], ids=["one row", "none"])
def test_too_few_rows_give_a_degenerate_fit(route, y):
    assert_degenerate_fit(route, "rows", np.isfinite(y).sum(), [1.0, 2.0, 3.0], y)


def test_empty_input_is_rejected():
    with pytest.raises(ValueError, match="rows"):
        slrfast.fit([], [])
    with pytest.raises(ValueError, match="rows"):
        slrfast.Moments().fit()


@parametrize_routes
@pytest.mark.parametrize("n", [7, 2100])
@pytest.mark.parametrize("value", [0.1, 1.7e12 + 0.1, 2**62 + 1])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_constant_x_gives_a_degenerate_fit(route, n, value, is_weighted):
    _, y, weights = make_noisy_line(n)
    assert_degenerate_fit(
        route, "constant", n, np.full(n, value), y, weights if is_weighted else None
    )


@parametrize_routes
def test_x_that_varies_only_in_omitted_rows_is_constant(route):
    x, y, weights = [9, 0.1, 0.1, 0.1, 5], [np.nan, 1, 2, 4, 3], [1, 3, 0.7, 1, 0]
    assert_degenerate_fit(route, "constant", 3, x, y, weights)


@parametrize_routes
@pytest.mark.parametrize("pair", [(0.1, np.nextafter(0.1, 1)), (2**62, 2**62 + 1)])
def test_x_that_varies_in_its_last_bit_is_not_constant(route, pair):
    route.fit_and_verify(np.repeat(pair, [6, 1]), make_noisy_line(7)[1])


@parametrize_routes
def test_zero_residual_df_gives_coefficients_without_inference(route):
    fit = route.fit([1.0, 3.0], [2.0, 8.0])
    assert (fit.slope, fit.intercept, fit.df_resid, fit.predict(2.0)) == (3, -1, 0, 5)
    assert_nan(fit, INFERENCE_STATISTICS)
    assert np.isnan([*fit.confint(), *fit.confint("sigma"), fit.mean_interval(2.0).low]).all()
    origin = route.fit([4.0], [2.0], intercept=False)
    assert (origin.slope, origin.df_resid) == (0.5, 0)
    assert_nan(origin, INFERENCE_STATISTICS)


@parametrize_routes
@pytest.mark.parametrize("n", [7, 2100])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_constant_y_gives_zero_slope_and_nan_correlation(route, n, is_weighted):
    x, _, weights = make_noisy_line(n)
    fit = route.fit(x, np.full(n, 0.1), weights if is_weighted else None)
    assert (fit.slope, fit.intercept, fit.sigma) == (0, 0.1, 0)
    assert_nan(fit, ["r", "r2", "slope_t", "slope_p"])


@parametrize_routes
@pytest.mark.parametrize("n", [7, 2100])
@pytest.mark.parametrize(("x_step", "y_step", "offset"), [(1, 2, 0), (3, -1, 0), (7, 3, 1.7e12)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_collinear_rows_give_zero_sigma(route, n, x_step, y_step, offset, is_weighted):
    steps = np.arange(n) ** 2 % 1009
    fit = route.fit_and_verify(
        offset + x_step * steps,
        5.0 + y_step * steps,
        make_noisy_line(n)[2] if is_weighted else None,
    )
    assert (fit.sigma, fit.slope_t, fit.slope_p) == (0, np.sign(y_step) * np.inf, 0)
    assert (fit.r, fit.r2) == (np.sign(y_step), 1)


@parametrize_routes
def test_through_the_origin_only_zero_x_is_degenerate(route):
    x, y, _ = make_noisy_line(9)
    route.fit_and_verify(np.full(9, 0.1), y, intercept=False)
    assert route.fit_and_verify(x, np.full(9, 0.1), intercept=False).slope_p < 1
    assert_degenerate_fit(route, r"zero|\b0\b", 9, np.zeros(9), y, intercept=False)


@parametrize_routes
@pytest.mark.parametrize("x_scale", [1e-100, 1, 1e99])
@pytest.mark.parametrize("y_scale", [1e-100, 1e98])
def test_supported_magnitudes_are_accurate(route, x_scale, y_scale):
    x, y, weights = make_noisy_line(40)
    for row_weights in (None, weights):
        scaled_columns = (1 + 0.9 * x) * x_scale, (4 + y) * y_scale, row_weights
        fit, unscaled_fit = (
            route.fit_and_verify(*scaled_columns),
            slrfast.fit(x, y, weights=row_weights),
        )
        for statistic in ("r", "r2", "adj_r2", "slope_t", "f", "slope_p"):
            assert getattr(fit, statistic) == pytest.approx(
                getattr(unscaled_fit, statistic), rel=1e-9, abs=0
            )
        route.fit_and_verify(*scaled_columns, intercept=False)


@parametrize_routes
@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_supported_magnitudes_of_weights_are_accurate(route, scale):
    x, y, weights = make_noisy_line(40)
    route.fit_and_verify(x, y, weights * scale)


@parametrize_routes
@pytest.mark.parametrize("scaled_arguments", ["x", "y", "x y", "weights", "x y weights"])
def test_unsupported_magnitudes_are_accurate_or_rejected(route, scaled_arguments):
    for exponent in (-320, -300, -200, -160, -150, -120, 120, 150, 160, 200, 300):
        arguments = make_fit_arguments()
        for argument in scaled_arguments.split():
            arguments[argument] *= 10.0**exponent
        try:
            route.fit_and_verify(**arguments)
        except ValueError as error:
            assert "rescale" in str(error).lower(), exponent


@parametrize_routes
@pytest.mark.parametrize(("scale", "weight"), [(1e-99, 1e-60), (1e98, 1e99)])
def test_extreme_weights_on_extreme_rows_are_accurate_or_rejected(route, scale, weight):
    # `scale` and `weight` are each within the supported range, but the weighted sums may overflow
    # or underflow. The error message must then mention the weights.
    x, y, weights = make_noisy_line(40)
    try:
        route.fit_and_verify((1 + x) * scale, (4 + y) * scale, weights * weight)
    except ValueError as error:
        assert "rescale" in str(error).lower()
        assert "weight" in str(error)


@parametrize_routes
@pytest.mark.parametrize("weight", [1e100, 1e160, 1e200])
def test_wide_weight_range_is_accurate_or_rejected(route, weight):
    try:
        fit = route.fit_and_verify([0, 1, 2, 3], [0, 1, 3, 2], [weight] + [1 / weight] * 3)
    except ValueError as error:
        assert weight > 1e100
        assert "rescale" in str(error).lower()
    else:
        assert fit.slope == pytest.approx(13 / 14, rel=route.tolerance)


@parametrize_routes
@pytest.mark.parametrize("dominant_index", range(3))
def test_x_that_varies_only_in_rows_of_tiny_weight_is_not_constant(route, dominant_index):
    try:
        route.fit_and_verify(
            [0, 1, 2], [0, 1, 3], np.where(np.arange(3) == dominant_index, 1, 1e-300)
        )
    except ValueError as error:
        assert "rescale" in str(error).lower()
