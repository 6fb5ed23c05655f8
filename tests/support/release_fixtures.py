"""Generate the fixtures of a release, and extract the public values that they record.

tests/fixtures/release_0.2.0 was written by running this file with slrfast 0.2.0 on the path:

    python -P tests/support/release_fixtures.py OUTPUT_DIRECTORY

Never regenerate an existing directory. Create a new directory for each release.
"""

import json
import pickle
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import xarray as xr

import slrfast
from slrfast import Moments
from slrfast.sklearn import SimpleLinearRegression

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROW = np.arange(24)
X = ROW * 5 % 11 + 1.0
Y = 2 * X + (ROW * 7 % 5 - 2) / 4 + ROW % 2
WEIGHTS = 1.0 + ROW % 3
TIMES = np.datetime64("2024-03-30T12", "h") + (ROW * 3 + ROW % 2).astype("m8[h]")
SITE_KEYS = np.array(["Zürich", "Oslo"], object)[ROW % 2]
TABLE = pd.DataFrame(
    {
        "dose": X,
        "a": Y,
        "b": ROW**2 / 8,
        "w": WEIGHTS,
        "site": SITE_KEYS,
        "time": TIMES.astype("M8[us]"),
    }
)
GRID = xr.DataArray(np.c_[Y, -Y][..., None], {"row": ROW, "lat": [50.0, 60.0], "lon": [8.0]})
DAYS = pd.to_datetime(["2024-03-31", "2023-01-01", None])
KEYS = {
    "numeric_keys": {
        "int8": np.ma.array([3, -1, 0], np.int8, mask=[0, 0, 1]),
        "uint64": np.array([2**64 - 1, 5, 7], np.uint64),
        "float32": np.array([0.1, np.nan, 2], np.float32),
        "flag": np.array([True, False, True]),
        "price": pl.Series([Decimal("0.10"), Decimal("2.50"), None], dtype=pl.Decimal(9, 2)),
    },
    "text_keys": {
        "Site": np.array(["Zürich", "", None], object),
        "raw": np.array([b"b", b"a", b"c"]),
        "id": np.array([uuid.UUID(int=value) for value in (7, 2**100, 1)]),
        "arrow": pd.array(["p", "q", None], "large_string[pyarrow]"),
    },
    "time_keys": {
        "zoned": DAYS.tz_localize("Europe/Paris"),
        "date": np.array([*DAYS[:2].date, None]),
        "month": DAYS.to_period("M"),
        "lag": np.array([-5, "NaT", 7], "m8[s]"),
    },
    "categorical_keys": {
        "size": pd.Categorical(["mid", "low", "high"], ["low", "mid", "unused", "high"], True),
        "color": pd.Categorical(["red", None, "blue"]),
        "enum": pl.Series(["z", "a", "z"], dtype=pl.Enum(["z", "a"])),
        "bin": pd.cut([12, 7, 1], [0, 5, 10, 15]),
    },
}
STATE_ATTRIBUTES = (
    *("shape", "groups", "series", "x_name", "y_name", "x_kind", "time_unit", "weighted"),
    *("halflife", "n", "n_missing", "sum_weights", "mean_x", "mean_y", "sxx", "sxy", "syy"),
)
FIT_ATTRIBUTES = (
    *("shape", "groups", "series", "x_name", "y_name", "x_kind", "time_unit", "weighted"),
    *("has_intercept", "covariance_kind", "n", "n_missing", "df_resid", "slope", "intercept"),
    *("slope_stderr", "intercept_stderr", "slope_df", "intercept_df", "slope_p", "sigma", "rho"),
    "cov",
)
RESULT_ATTRIBUTES = {
    "Comparison": ("slopes", "slopes_welch", "intercepts", "lines"),
    "LackOfFit": ("statistic", "df", "pvalue", "ss_lack_of_fit", "ss_pure_error"),
    "InversePrediction": ("estimate", "low", "high"),
    "Diagnosis": (
        *("fit", "residual_quantiles", "quartiles_sampled", "skewness", "excess_kurtosis"),
        *("outlier_row", "leverage_row", "influential", "curvature", "breusch_pagan", "outlier"),
        *("variance_curvature", "autocorrelation", "jarque_bera", "leverage", "cooks_distance"),
    ),
    "Report": ("tables",),
    "Table": ("title", "notes"),
}


def build_states():
    states = {
        "empty": Moments(time_unit="s"),
        "plain": Moments().update(X, np.where(ROW == 5, np.nan, Y)),
        "weighted": Moments().update("dose", "a", weights="w", data=TABLE),
        "named_series": Moments().update("dose", ["a", "b"], by="site", data=TABLE),
        "grid": Moments().update(X, GRID),
        "time_x": Moments(time_unit="h").update(TIMES, Y),
        "duration_x": Moments(time_unit="m").update(TIMES - TIMES[0], Y),
        "halflife_rows": Moments(halflife=6).update(X, Y, by=SITE_KEYS),
        "halflife_duration": Moments(halflife="9h").update(X, Y, times=TIMES, by=SITE_KEYS),
    }
    for name, keys in KEYS.items():
        by = {key: values[ROW % 3] for key, values in keys.items()}
        states[name] = Moments().update(X, Y, by=by)
    return states


def build_fits(states):
    single_fit, keyed_fit = slrfast.fit(X, Y), slrfast.fit("dose", "a", by="site", data=TABLE)
    short_table = TABLE[:8]
    return {
        **{name: state.fit() for name, state in states.items() if name != "empty"},
        "origin": slrfast.fit(X, Y, intercept=False),
        **{kind: single_fit.robust(X, Y, kind=kind) for kind in ("HC1", "HC3", "HAC", "AR1")},
        **{kind: single_fit.robust(X, Y, kind=kind, cluster=ROW // 4) for kind in ("CR1", "CR2")},
        "newey_west": single_fit.robust(X, Y, kind="HAC", lags=2),
        "keyed_robust": keyed_fit.robust(data=TABLE),
        "within": slrfast.fit(X, Y, by=ROW % 4).within(),
        "within_classical": keyed_fit.within(None),
        "pooled": slrfast.fit(X, Y, by=ROW % 4).pooled(),
        "rolling_rows": slrfast.rolling(X[:8], Y[:8], 5, min_periods=4, weights=WEIGHTS[:8]),
        "rolling_keyed": slrfast.rolling(
            "dose", "a", "24h", times="time", by="site", data=short_table
        ),
        "ewm_rows": slrfast.ewm("dose", ["a", "b"], 3, data=short_table[:5]),
        "ewm_keyed": slrfast.ewm("dose", "a", "9h", times="time", by="site", data=short_table),
    }


def build_results(states):
    single_fit, keyed_fit = slrfast.fit(X, Y), states["named_series"].fit()
    return {
        "t_test": single_fit.test("slope", 2),
        "interval": single_fit.mean_interval([1, 5]),
        "influence": slrfast.fit(X[:6], Y[:6]).influence(X[:6], Y[:6]),
        "linregress": slrfast.linregress(X, Y),
        "comparison": keyed_fit.compare(),
        "lack_of_fit": single_fit.lack_of_fit(X, Y),
        "lack_of_fit_keyed": slrfast.fit(X, Y, by=SITE_KEYS).lack_of_fit(X, Y, by=SITE_KEYS),
        "inverse": single_fit.robust(X, Y).inverse([8, 12], replicates=None),
        "inverse_time": slrfast.fit(TIMES, ROW + Y / 8).inverse(10),
        "inverse_keyed": states["time_keys"].fit().inverse(10),
        "inverse_halflife": states["halflife_duration"].fit().inverse(10, replicates=None),
        "inverse_rolling": slrfast.rolling(X[:6], Y[:6], 5).inverse(10),
        "inverse_format_1": Moments.load(FIXTURES / "format1_shaped.npz").fit().inverse(10),
        "diagnosis": single_fit.diagnose(X, Y),
        # Use a keyed fit: the summary of a single fit holds an unpicklable local function.
        "summary_keyed": keyed_fit.summary(),
        "summary_within": keyed_fit.within(None).summary(),
        "estimator": SimpleLinearRegression().fit(TABLE[["dose"]], Y),
    }


def read_attributes(source, names):
    return {name: extract_values(getattr(source, name)) for name in names}


def extract_values(source):
    """Return the public values of `source` as JSON types. Message wording is excluded."""
    type_name = type(source).__name__
    if isinstance(source, Moments):
        return read_attributes(source, STATE_ATTRIBUTES)
    if isinstance(source, slrfast.Fit):
        key_frame = source.to_pandas()[list(source.groups or ())]
        return read_attributes(source, FIT_ATTRIBUTES) | {
            "key_dtypes": [str(dtype) for dtype in key_frame.dtypes],
            "key_categories": [
                list(map(str, column.cat.categories))
                for _, column in key_frame.select_dtypes("category").items()
            ],
        }
    if isinstance(source, SimpleLinearRegression):
        attributes = "coef_", "intercept_", "result_", "feature_names_in_", "fit_intercept"
        prediction = source.predict(TABLE[["dose"]][:2])
        return read_attributes(source, attributes) | {"prediction": extract_values(prediction)}
    if type_name in RESULT_ATTRIBUTES:
        values = read_attributes(source, RESULT_ATTRIBUTES[type_name])
        return values | {"to_dict": extract_values(source.to_dict())}
    if hasattr(source, "_asdict"):
        return extract_values(source._asdict())
    if isinstance(source, dict):
        return {name: extract_values(value) for name, value in source.items()}
    if isinstance(source, np.ndarray | np.generic):
        return extract_values(
            (source.astype(str) if source.dtype.kind in "Mm" else source).tolist()
        )
    if isinstance(source, list | tuple):
        return list(map(extract_values, source))
    return source


def write_fixtures(output_directory):
    output_directory.mkdir()
    states = build_states()
    for name, state in states.items():
        state.save(output_directory / f"state_{name}.npz")
        table = pl.DataFrame(state.to_dict())
        table.write_parquet(output_directory / f"state_{name}.parquet", statistics=False)
    objects = {"state": states, "fit": build_fits(states), "result": build_results(states)}
    lines = []
    for prefix, objects_by_name in objects.items():
        for name, source in objects_by_name.items():
            pickle_bytes = pickle.dumps(source)
            (output_directory / f"{prefix}_{name}.pickle").write_bytes(pickle_bytes)
            lines.append(
                f'"{prefix}_{name}": {json.dumps(extract_values(pickle.loads(pickle_bytes)))}'
            )
    (output_directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
