"""`plot.fit` and `plot.diagnostics`, tested by inspecting the artists on the axes."""

import io
import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.helpers import run_python

import slrfast

pytest.importorskip("matplotlib")

from matplotlib import dates
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from slrfast import plot
from slrfast._columns.column import Column
from slrfast._diagnostics.plot_data import Histogram2D

SMALL_ROW_COUNT, LARGE_ROW_COUNT = 40, 200_000


def generate_rows(n):
    rng = np.random.default_rng(5)
    x = rng.uniform(1, 9, n)
    return x, 2 * x + rng.normal(size=n), rng.uniform(0.5, 2, n)


def render_pixels(ax):
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


def draw_fit(fit, *columns, **options):
    ax = Figure().subplots()
    assert plot.fit(fit, *columns, ax=ax, **options) is ax
    render_pixels(ax)
    return ax


def draw_diagnostics(fit, *columns, **options):
    axes = plot.diagnostics(fit, *columns, ax=Figure().subplots(2, 2), **options)
    render_pixels(axes[0, 0])
    return axes.ravel()


def get_marker_coordinates(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


def get_density_counts(ax):
    return ax.images[0].get_array().filled(0)


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_markers_line_and_bands_match_the_fit(intercept, is_weighted):
    x, y, w = generate_rows(SMALL_ROW_COUNT)
    weights = w if is_weighted else None
    fit = slrfast.fit(x, y, weights=weights, intercept=intercept)
    ax = draw_fit(fit, x, y, weights=2.5 if is_weighted else None, level=0.9)
    assert_array_equal(get_marker_coordinates(ax), [x, y])
    axis_x = ax.lines[0].get_xdata()
    assert (axis_x[0], axis_x[-1]) == (x.min(), x.max())
    prediction = fit.prediction_interval(axis_x, level=0.9, weights=2.5 if is_weighted else 1)
    assert_allclose([line.get_ydata() for line in ax.lines], prediction[:3])
    band = ax.collections[1].get_paths()[0].vertices[:, 1]
    mean = fit.mean_interval(axis_x, level=0.9)
    assert_allclose(np.unique(band), np.unique([mean.low, mean.high]))
    assert get_legend_labels(ax)[1] == "90% confidence band"


CALIBRATION_TABLE = {"ppm": [1, 1, 2, 5, 10, 20, 20], "signal": [2.0, 2.1, 3.9, 10.6, 19, 42, 37.5]}


@pytest.mark.parametrize(
    ("x_name", "weights_name", "compute_weights"),
    [
        ("ppm", "1/ppm^2", lambda x: x**-2.0),
        ("ppm", "ppm", lambda x: x),
        ("log2(ppm)", "1/ppm", lambda x: 2.0**-x),
        ("log1p(ppm)", "ppm^-2", lambda x: np.expm1(x) ** -2),
        ("sqrt(ppm)", "1/sqrt(ppm)", lambda x: 1 / x),
    ],
)
def test_prediction_band_follows_weights_that_are_a_function_of_x(
    x_name, weights_name, compute_weights
):
    fit = slrfast.fit(x_name, "signal", weights=weights_name, data=CALIBRATION_TABLE)
    ax = draw_fit(fit, data=CALIBRATION_TABLE)
    x = ax.lines[0].get_xdata()
    expected = fit.prediction_interval(x, weights=compute_weights(x))
    assert_allclose([line.get_ydata() for line in ax.lines[1:]], [expected.low, expected.high])
    assert get_legend_labels(ax)[2] == f"95% prediction band at weight {weights_name}"


def test_prediction_band_has_a_gap_where_the_weight_is_undefined():
    table = {"x": [-2, -1, 1, 2], "y": [1, 3, 2, 5]}
    ax = draw_fit(slrfast.fit("x", "y", weights="1/x^2", data=table), data=table)
    x, low = ax.lines[1].get_data()
    assert x[np.isnan(low)].tolist() == [0]


def test_other_weights_give_no_prediction_band_by_default():
    table = pytest.importorskip("pandas").DataFrame(CALIBRATION_TABLE).assign(w=range(1, 8))
    for arguments in (
        {"x": "ppm", "y": "signal", "weights": "w", "data": table},
        {"x": "ppm", "y": "signal", "weights": "1/signal", "data": table},
        # The weights Series inherits the name "ppm" from the x column.
        {"x": table.ppm, "y": table.signal, "weights": 1 / table.ppm**2},
    ):
        ax = draw_fit(slrfast.fit(**arguments), **arguments)
        assert (len(ax.lines), get_legend_labels(ax)[1:]) == (1, ["95% confidence band"])


def test_scalar_weight_is_validated():
    x, y, _ = generate_rows(SMALL_ROW_COUNT)
    with pytest.raises(ValueError, match="weights must be positive and finite, not 0"):
        draw_fit(slrfast.fit(x, y), x, y, weights=0)
    with pytest.raises(ValueError, match="weights=2 applies to the prediction band"):
        draw_fit(slrfast.fit(x, y).robust(x, y), x, y, weights=2)


def test_robust_fit_has_only_a_confidence_band():
    x, y, _ = generate_rows(SMALL_ROW_COUNT)
    fit = slrfast.fit(x, y).robust(x, y)
    ax = draw_fit(fit, x, y)
    assert get_legend_labels(ax)[1:] == ["95% confidence band (HC3)"]
    band = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(fit.mean_interval(x.max()).high)


def test_discounted_fit_has_an_unweighted_prediction_band():
    x, y, _ = generate_rows(SMALL_ROW_COUNT)
    fit = slrfast.ewm(x, y, 5)[-1]
    axis_x, low = draw_fit(fit, x, y).lines[1].get_data()
    assert_allclose(low, fit.prediction_interval(axis_x).low)


def test_two_rows_have_no_band():
    assert get_legend_labels(draw_fit(slrfast.fit([1, 2], [1, 3]), [1, 2], [1, 3])) == [
        "y = \N{MINUS SIGN}1 + 2 x, r² = 1.000"
    ]


@pytest.mark.parametrize("n", [SMALL_ROW_COUNT, LARGE_ROW_COUNT])
def test_missing_and_zero_weight_rows_are_not_drawn(n):
    x, y, w = generate_rows(n)
    x[:3], y[:3], w[:3] = [np.nan, 500, np.inf], [500, np.nan, 500], [1, 1, 0]
    ax = draw_fit(slrfast.fit(x, y, weights=w), x, y, weights=w)
    assert (
        len(get_marker_coordinates(ax)[0]) if n == SMALL_ROW_COUNT else get_density_counts(ax).sum()
    ) == n - 3
    assert max(*ax.get_xlim(), *ax.get_ylim()) < 30


@pytest.mark.parametrize("n", [SMALL_ROW_COUNT, LARGE_ROW_COUNT])
def test_generator_that_reuses_buffers_renders_identically(n):
    x, y, _ = generate_rows(n)
    fit = slrfast.fit(x, y)

    def iter_chunks():
        table = {"x": np.empty(n // 8), "y": np.empty(n // 8)}
        for table["x"][:], table["y"][:] in zip(np.split(x, 8), np.split(y, 8), strict=True):
            yield table

    assert_array_equal(
        render_pixels(draw_fit(fit, "x", "y", data=iter_chunks())),
        render_pixels(draw_fit(fit, x, y)),
    )


COLUMN_GENERATORS = {
    "normal": lambda z: z,
    "sorted": np.sort,
    "growing": lambda z: z * np.geomspace(1e-90, 1e90, len(z)),
    "zero at first": lambda z: np.where(np.arange(len(z)) < 9000, 0, 1e-60 * z),
    "offset": lambda z: z - 1.7e12,
    "constant": lambda z: np.full(len(z), 0.1),
    "integers": lambda z: (z * 1000).astype(">i4"),
}


@pytest.mark.parametrize(
    ("x_kind", "y_kind"), list(itertools.pairwise([*COLUMN_GENERATORS, "normal"]))
)
@pytest.mark.parametrize("workers", [1, 3])
def test_density_counts_match_histogram2d(x_kind, y_kind, workers):
    z = np.random.default_rng(1).normal(size=(2, 300_001))
    x, y = COLUMN_GENERATORS[x_kind](z[0]), COLUMN_GENERATORS[y_kind](z[1])
    histogram = Histogram2D()
    histogram.add([(Column(x), Column(y))], workers=workers)
    actual, x_edges, y_edges = histogram.compute_density()
    assert_array_equal(actual, np.histogram2d(y, x, [y_edges, x_edges])[0])
    for kind, cell_count in zip((y_kind, x_kind), actual.shape, strict=True):
        assert cell_count == 1 if kind == "constant" else 256 <= cell_count <= 512


def test_isolated_outlier_is_visible_at_low_resolution():
    x, y, _ = generate_rows(LARGE_ROW_COUNT)
    x[-1], y[-1] = 5, -40
    ax = plot.fit(slrfast.fit(x, y), x, y, ax=Figure(figsize=(3, 2), dpi=60).subplots())
    pixels = render_pixels(ax)
    column, row = ax.transData.transform((5, -40)).astype(int)
    red, _, blue, _ = pixels[len(pixels) - 1 - row, column].astype(int)
    assert blue - red > 50


def test_peak_memory_is_independent_of_row_count():
    x, y, _ = generate_rows(100_000)

    def measure_peak_memory(plot_function, chunk_count):
        data = [{"x": x, "y": y}] * chunk_count
        fit, ax = slrfast.fit("x", "y", data=data), Figure().subplots(2, 2)
        tracemalloc.start()
        plot_function(
            fit, "x", "y", data=iter(data), ax=ax[0, 0] if plot_function is plot.fit else ax
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    for plot_function in (plot.fit, plot.diagnostics):
        assert measure_peak_memory(plot_function, 4) + 4e6 > measure_peak_memory(
            plot_function, 40
        )  # The 36 extra chunks total 58 MB.


@pytest.mark.parametrize("n", [SMALL_ROW_COUNT, LARGE_ROW_COUNT])
@pytest.mark.parametrize(("resolution", "unit"), [("D", "Y"), ("ns", "D"), ("s", "h")])
def test_datetime_x_uses_a_date_axis(n, resolution, unit):
    days = np.datetime64("2020-01-01") + (np.arange(n) % 1500).astype("m8[D]")
    x, y = days.astype(f"M8[{resolution}]"), generate_rows(n)[1]
    fit = slrfast.fit(x, y, time_unit=unit)
    ax = draw_fit(fit, x, y)
    x_limits = np.array([x.min(), x.max()])
    assert_allclose(
        ax.lines[0].get_xydata()[[0, -1]].T, [dates.date2num(x_limits), fit.predict(x_limits)]
    )
    assert isinstance(ax.xaxis.get_major_locator(), dates.DateLocator)
    assert_allclose(ax.dataLim.intervalx, dates.date2num(x_limits), atol=4)


def test_durations_are_drawn_in_the_time_unit():
    x, y = np.array([30, 60, 120], "m8[m]"), [1, 3, 2]
    ax = draw_fit(slrfast.fit(x, y, time_unit="h"), x, y)
    assert ax.get_xlabel() == "x (hours)"
    assert_allclose(get_marker_coordinates(ax)[0], [0.5, 1, 2])


def test_column_names_are_not_parsed_as_mathtext():
    x, y = "cost $ in US$", r"$\nosuch$"
    table = dict(zip((x, y), generate_rows(SMALL_ROW_COUNT), strict=False))
    fit = slrfast.fit(x, y, data=table)
    ax = draw_fit(fit, x, y, data=table)
    assert (ax.get_xlabel(), ax.get_ylabel()) == (x, y)
    assert not ax.xaxis.label.get_parse_math()
    assert draw_diagnostics(fit, x, y, data=table)[0].get_xlabel() == f"Fitted {y}"


@pytest.mark.parametrize("intercept", [True, False])
def test_diagnostics_agree_with_statsmodels(intercept):
    sm = pytest.importorskip("statsmodels.api")
    x, y, w = generate_rows(SMALL_ROW_COUNT)
    design = sm.add_constant(x) if intercept else x[:, None]
    model = sm.OLS(y * np.sqrt(w), design * np.sqrt(w)[:, None]).fit()
    influence, fitted_values = model.get_influence(), design @ model.params
    z = influence.resid_studentized_internal
    axes = draw_diagnostics(slrfast.fit(x, y, weights=w, intercept=intercept), x, y, weights=w)
    assert_allclose(get_marker_coordinates(axes[0]), [fitted_values, model.resid])
    assert_allclose(
        get_marker_coordinates(axes[1]),
        [stats.norm.ppf((np.arange(SMALL_ROW_COUNT) + 0.5) / SMALL_ROW_COUNT), np.sort(z)],
    )
    assert_allclose(get_marker_coordinates(axes[2]), [fitted_values, np.sqrt(np.abs(z))])
    assert_allclose(get_marker_coordinates(axes[3]), [influence.hat_matrix_diag, z])


def test_cooks_contours_match_the_formula():
    x, y = [1, 2, 3, 4, 5, 12], [1, 3, 2, 5, 4, 0]
    ax = draw_diagnostics(slrfast.fit(x, y), x, y)[3]
    assert [text.get_text() for text in ax.texts[:2]] == ["Cook's D = 0.5", "1"]
    leverage, z = ax.lines[-1].get_xydata()[:100].T
    assert_allclose(z**2 * leverage / (1 - leverage) / 2, 1)


def test_large_diagnostics_keep_every_row_and_both_tails():
    x, y, _ = generate_rows(LARGE_ROW_COUNT)
    y[7], y[8] = 90, np.nan
    fit = slrfast.fit(x, y)
    residual_ax, qq_ax, scale_ax, leverage_ax = draw_diagnostics(fit, x, y)
    assert [get_density_counts(ax).sum() for ax in (residual_ax, scale_ax, leverage_ax)] == [
        fit.n
    ] * 3
    expected, actual = get_marker_coordinates(qq_ax)
    ranks = np.rint(stats.norm.cdf(expected) * fit.n - 0.5).astype(int)
    assert {*range(200), *range(fit.n - 200, fit.n)} < set(ranks)
    assert_allclose(actual, np.sort(fit.influence(x, y).standardized)[ranks], rtol=1e-3)


@pytest.mark.parametrize("usable_count", [SMALL_ROW_COUNT, 3 * LARGE_ROW_COUNT])
def test_threads_do_not_change_the_diagnostics(monkeypatch, usable_count):
    x, y, _ = generate_rows(3 * LARGE_ROW_COUNT)
    y[np.arange(len(y)) % (len(y) // usable_count) > 0] = np.nan
    fit, images = slrfast.fit(x, y), []
    for threads in (1, 4):
        monkeypatch.setattr(
            "slrfast._util.parallel.get_default_workers", lambda count=threads: count
        )
        axes = draw_diagnostics(fit, x, y)
        assert (
            len(get_marker_coordinates(axes[0])[0])
            if usable_count == SMALL_ROW_COUNT
            else get_density_counts(axes[0]).sum()
        ) == usable_count
        images.append(render_pixels(axes[0]))
    assert_array_equal(*images)


@pytest.mark.parametrize("n", [2000, LARGE_ROW_COUNT])
def test_trend_recovers_a_quadratic(n):
    x, y, _ = generate_rows(n)
    y += 0.5 * (x - 5) ** 2
    fit = slrfast.fit(x, y)
    fitted_values, trend = draw_diagnostics(fit, x, y)[0].lines[-1].get_xydata().T
    grid_x = (fitted_values - fit.intercept) / fit.slope
    assert_allclose(trend, 2 * grid_x + 0.5 * (grid_x - 5) ** 2 - fitted_values, atol=0.5)


@pytest.mark.parametrize("n", [SMALL_ROW_COUNT, LARGE_ROW_COUNT])
@pytest.mark.parametrize("slope", [0, 2])
def test_fit_with_zero_residuals_is_drawn(n, slope):
    x = np.arange(n)
    fit = slrfast.fit(x, slope * x)
    low, high = draw_fit(fit, x, slope * x).get_ylim()
    assert low < 0 <= slope * (n - 1) < high
    assert draw_diagnostics(fit, x, slope * x)[1].texts[0].get_text() == "The line is exact"


def test_row_of_leverage_one_is_noted_in_the_title():
    x, y = [8, 8, 8, 8, 19], [6, 5, 7, 8, 12]
    assert "1 row of leverage 1" in draw_diagnostics(slrfast.fit(x, y), x, y)[3].get_title()


@pytest.mark.parametrize("n", [SMALL_ROW_COUNT, LARGE_ROW_COUNT])
def test_invalid_value_error_gives_its_position(n):
    fit = slrfast.fit(*generate_rows(n)[:2])
    for column_index, value, expected_message in [
        (0, -np.inf, "x is infinite"),
        (2, -1, "weights is negative"),
    ]:
        x, y, w = columns = generate_rows(n)
        columns[column_index][n - 2] = value
        for draw_plot in (draw_fit, draw_diagnostics):
            with pytest.raises(ValueError, match=f"{expected_message} at position {n - 2}"):
                draw_plot(fit, x, y, weights=w)


def test_invalid_arguments_are_rejected():
    x, y, _ = generate_rows(SMALL_ROW_COUNT)
    fit = slrfast.fit(x, y)
    for draw_plot in (draw_fit, draw_diagnostics):
        with pytest.raises(ValueError, match=r"one regression|plot\.slopes"):
            draw_plot(slrfast.rolling(x, y, 5), x, y)
        with pytest.raises(TypeError, match="must be a Fit"):
            draw_plot(x, x, y)
        with pytest.raises(ValueError, match="iterator"):
            draw_plot(fit, "x", "y", data=iter([]))
    with pytest.raises(ValueError, match="level"):
        draw_fit(fit, x, y, level=95)
    with pytest.raises(TypeError, match="as in the fit"):
        draw_fit(fit, np.arange(SMALL_ROW_COUNT).astype("M8[D]"), y)
    with pytest.raises(TypeError, match="four"):
        plot.diagnostics(fit, x, y, ax=Figure().subplots())
    with pytest.raises(ValueError, match="rows"):
        draw_diagnostics(fit, x, y + 1)


def get_row_annotations(ax):
    return {int(text.get_text()): text.xy for text in ax.texts if text.get_color() == "black"}


@pytest.mark.parametrize("n", [SMALL_ROW_COUNT, 3 * LARGE_ROW_COUNT])
@pytest.mark.parametrize("source", ["arrays", "chunks", "dask"])
def test_panels_annotate_extreme_rows_with_their_indices(n, source):
    x, y, w = generate_rows(n)
    y[1], w[2], x[n // 2] = np.nan, 0, 11
    fit = slrfast.fit(x, y, weights=w)
    table = {"x": x, "y": y, "w": w}
    if source == "chunks":
        table = [{k: v[part] for k, v in table.items()} for part in np.split(np.arange(n), 8)]
    elif source == "dask":
        da = pytest.importorskip("dask.array")
        table = {k: da.from_array(v, n // 20) for k, v in table.items()}
    axes = draw_diagnostics(fit, "x", "y", weights="w", data=table)
    leverage, z, _, cooks_distance = fit.influence(x, y, weights=w)
    residual, fitted_values = fit.residuals(x, y) * np.sqrt(w), fit.predict(x)
    ranks = z.argsort().argsort()
    normal_quantiles = stats.norm.ppf((np.minimum(ranks, fit.n - 1) + 0.5) / fit.n)
    panels = [
        (residual, fitted_values, residual),
        (z, normal_quantiles, z),
        (z, fitted_values, np.sqrt(np.abs(z))),
        (cooks_distance, leverage, z),
    ]
    for ax, (score, axis_x, axis_y) in zip(axes, panels, strict=True):
        extreme_indices = np.argsort(-np.abs(score))[:3]
        assert list(get_row_annotations(ax)) == extreme_indices.tolist()
        assert_allclose(
            list(get_row_annotations(ax).values()), np.c_[axis_x, axis_y][extreme_indices]
        )


def test_legend_equation_is_accurate_for_a_large_x_offset():
    x, y, _ = generate_rows(SMALL_ROW_COUNT)
    x += 1e6
    fit = slrfast.fit(x, y)
    tokens = get_legend_labels(draw_fit(fit, x, y))[0].replace("\N{MINUS SIGN}", "-").split()
    assert_allclose(float(tokens[2]) + float(tokens[4]) * x, fit.predict(x), atol=0.02)
    assert float(tokens[-1]) == pytest.approx(fit.r2, abs=5e-4)


def test_legend_gives_the_slope_per_time_unit_for_dates():
    x, y = np.arange(0, 21, 7).astype("M8[D]"), [1, 3, 5]
    assert get_legend_labels(draw_fit(slrfast.fit(x, y, time_unit="W"), x, y))[0].startswith(
        "slope 2 per week"
    )


def generate_grouped_table(n):
    x, y, w = generate_rows(n)
    site = np.array(["$a$", "_b", "c"])[np.arange(n) % 3]
    return {"x": x, "y": y + 30 * (np.arange(n) % 3), "z": -y, "w": w, "site": site}


def test_each_group_has_markers_line_color_and_legend_entry():
    table = generate_grouped_table(SMALL_ROW_COUNT)
    fit = slrfast.fit("x", "y", data=table, by="site", weights="w")
    ax = draw_fit(fit, data=table)
    assert [label.split(":")[0] for label in get_legend_labels(ax)[:3]] == ["$a$", "_b", "c"]
    assert not any(text.get_parse_math() for text in ax.get_legend().texts)
    assert len({line.get_color() for line in ax.lines}) == 3
    for group, (markers, line) in enumerate(zip(ax.collections, ax.lines, strict=False)):
        assert_array_equal(markers.get_offsets().T, [table["x"][group::3], table["y"][group::3]])
        assert_allclose(line.get_ydata(), fit[group].predict(line.get_xdata()))
        assert_array_equal(markers.get_facecolor()[0, :3], line.get_color())


def test_selected_groups_and_series_are_matched_to_their_rows():
    table = generate_grouped_table(SMALL_ROW_COUNT)
    fit = slrfast.fit("x", ["y", "z"], data=table, by="site")[1:]
    ax = draw_fit(fit, "x", ["z", "w", "y"], data=table)
    assert [label.split(":")[0] for label in get_legend_labels(ax)[:4]] == [
        "_b, y",
        "_b, z",
        "c, y",
        "c, z",
    ]
    for markers, (group, name) in zip(
        ax.collections, itertools.product((1, 2), "yz"), strict=False
    ):
        assert_array_equal(markers.get_offsets()[:, 1], table[name][group::3])


def test_density_uses_the_group_colors():
    table = generate_grouped_table(LARGE_ROW_COUNT)
    ax = draw_fit(
        slrfast.fit("x", "y", data=table, by="site"), data=table, color=["r", "lime", "b"]
    )
    pixels = render_pixels(ax)
    for group in range(3):
        column, row = ax.transData.transform((5, 11.5 + 30 * group)).astype(int)
        assert pixels[len(pixels) - 4 - row, column, :3].argmax() == group


@pytest.mark.parametrize("n", [SMALL_ROW_COUNT, LARGE_ROW_COUNT // 10])
def test_dask_and_numpy_render_groups_and_series_identically(n):
    da = pytest.importorskip("dask.array")
    table = generate_grouped_table(n)
    x, y, by = table["x"], np.c_[table["y"], table["z"]], np.arange(n) * 3 // n
    fit = slrfast.fit(x, y, by=by)
    dask_ax = draw_fit(fit, x, da.from_array(y, (n // 4, 1)), by=by)
    assert_array_equal(render_pixels(dask_ax), render_pixels(draw_fit(fit, x, y, by=by)))


def test_group_with_undefined_slope_still_has_markers():
    x, y, by = [1, 2, 3, 4], [1, 3, 2, 5], list("aaab")
    ax = draw_fit(slrfast.fit(x, y, by=by), x, y, by=by)
    assert get_legend_labels(ax)[1] == "b: no line"
    assert ax.collections[1].get_offsets().tolist() == [[4, 5]]


def test_invalid_grouped_arguments_are_rejected():
    x, y, _ = generate_rows(SMALL_ROW_COUNT)
    by = np.arange(SMALL_ROW_COUNT) % 11
    fit = slrfast.fit(x, y, by=by)
    with pytest.raises(ValueError, match="1 to 10 lines, but this fit has 11"):
        draw_fit(fit, x, y, by=by)
    assert len(draw_fit(fit[:10], x, y, by=by).lines) == 10
    with pytest.raises(ValueError, match="by is required"):
        draw_fit(fit[:2], x, y)
    with pytest.raises(ValueError, match="got 0 in the fit's groups"):
        draw_fit(fit[:2], x, y, by=by + 2)
    with pytest.raises(ValueError, match=r"one for each line \(2\); got 3"):
        draw_fit(fit[:2], x, y, by=by, color=["r", "g", "b"])
    y[22] = np.inf
    with pytest.raises(ValueError, match="y is infinite at position 22"):
        draw_fit(fit[:2], x, y, by=by)


def test_two_fits_share_a_legend_that_covers_no_marker():
    table, ax = generate_grouped_table(300), Figure().subplots()
    plot.fit(slrfast.fit("x", "y", data=table), data=table, ax=ax, label="_first", color="C0")
    plot.fit(slrfast.fit("x", "z", data=table), data=table, ax=ax, label=r"$\nosuch$")
    render_pixels(ax)
    assert [label.split(":")[0] for label in get_legend_labels(ax)] == [
        *("_first", r"$\nosuch$", "95% confidence band", "95% prediction band")
    ]
    assert ax.lines[0].get_color() != ax.lines[3].get_color()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "y, z")
    pixel_coordinates = ax.transData.transform(
        np.c_[np.tile(table["x"], 2), np.r_[table["y"], table["z"]]]
    )
    assert not ax.get_legend().get_window_extent().count_contains(pixel_coordinates)


def test_binary_x_is_jittered():
    x, y = np.arange(SMALL_ROW_COUNT) % 2 * 10.0, generate_rows(SMALL_ROW_COUNT)[1]
    x[0], y[0] = 5, np.nan
    axis_x, axis_y = get_marker_coordinates(draw_fit(slrfast.fit(x, y), x, y))
    assert_array_equal(axis_y, y[1:])
    assert np.abs(axis_x - x[1:]).max() <= 1.2
    assert len(set(axis_x)) == SMALL_ROW_COUNT - 1
    y[0] = 1
    assert_array_equal(get_marker_coordinates(draw_fit(slrfast.fit(x, y), x, y))[0], x)


def test_binary_x_with_many_rows_is_drawn_as_strips():
    x, y = np.arange(LARGE_ROW_COUNT) % 2, generate_rows(LARGE_ROW_COUNT)[1]
    ax = draw_fit(slrfast.fit(x, y), x, y)
    assert_allclose([image.get_extent()[:2] for image in ax.images], [[-0.12, 0.12], [0.88, 1.12]])
    for image, markers in zip(ax.images, ax.collections, strict=False):
        assert image.get_array().sum() + len(markers.get_offsets()) == LARGE_ROW_COUNT // 2


def test_svg_of_many_rows_is_under_one_megabyte():
    x, y, _ = generate_rows(LARGE_ROW_COUNT)
    svg = io.BytesIO()
    draw_fit(slrfast.fit(x, y), x, y).figure.savefig(svg, format="svg")
    assert svg.tell() < 1e6


def test_default_ax_creates_a_figure_without_calling_show():
    code = """
import matplotlib, slrfast
matplotlib.use("agg")
from matplotlib import pyplot
pyplot.show = lambda: print('shown')
x, y = [1, 2, 3, 4], [1, 3, 2, 5]
fit = slrfast.fit(x, y)
slrfast.plot.fit(fit, x, y)
print(slrfast.plot.diagnostics(fit, x, y).shape, pyplot.get_fignums())
"""
    assert run_python(code) == "(2, 2) [1, 2]"
