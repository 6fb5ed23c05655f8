"""Every function that reads rows accepts `nan_policy`, `workers` and `progress`."""

import numpy as np
import pytest

import slrfast

X = np.arange(1.0, 31)
Y = np.where(X == 8, np.nan, 2 * X + np.cos(3 * X))
FIT = slrfast.fit(X, Y)


def make_plot_call(function_name, axes_count):
    def draw_plot(x, y, **options):
        axes = pytest.importorskip("matplotlib.figure").Figure().subplots(axes_count)
        return getattr(slrfast.plot, function_name)(FIT, x, y, ax=axes, **options)

    return draw_plot


CALLS = {
    "fit": slrfast.fit,
    "update": lambda x, y, **options: slrfast.Moments().update(x, y, **options),
    "rolling": lambda x, y, **options: slrfast.rolling(x, y, 5, **options),
    "linregress": slrfast.linregress,
    "ladder": slrfast.ladder,
    **{name: getattr(FIT, name) for name in ("residuals", "influence", "diagnose", "robust")},
    "plot.fit": make_plot_call("fit", 1),
    "plot.diagnostics": make_plot_call("diagnostics", 4),
}
parametrize_calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@parametrize_calls
def test_nan_policy_raise_rejects_missing_values(call):
    with pytest.raises(ValueError, match=r"y is missing .* at position 7"):
        call(X, Y, nan_policy="raise")


@parametrize_calls
def test_workers_must_be_positive(call):
    with pytest.raises(ValueError, match="workers must be at least 1"):
        call(X, Y, workers=0)


@parametrize_calls
def test_progress_reports_the_row_count(call, capsys):
    pytest.importorskip("tqdm")
    call(X, Y, progress=True)
    assert "30.0 rows" in capsys.readouterr().err
