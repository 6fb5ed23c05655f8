"""Fits along a dimension of xarray objects. Needs ``pip install xarray``."""

import functools
import operator
import sys
from collections.abc import Hashable, Iterable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

try:
    import xarray as xr
    from pandas import CategoricalIndex, Index, PeriodIndex, isnull
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "slrfast.xarray needs xarray (the extra 'xarray'): pip install xarray"
    ) from error

import slrfast
from slrfast._columns.objects import get_period_start
from slrfast._covariance.sandwich import validate_kind_options
from slrfast._data.request import Request
from slrfast._engine.states import compute_state
from slrfast._fit import get_model
from slrfast._inference.formulas import SERIAL_KINDS, compute_q_values, compute_tail_area
from slrfast._inference.model import CONFIDENCE_LIMITS, DEFAULT_STATISTICS, Line
from slrfast._report.frames import has_confidence_limit, validate_statistic_names
from slrfast._sources import make_request
from slrfast._util.time_units import check_numeric_x_unit, resolve_time_unit
from slrfast._util.types import Array
lazy from slrfast._sources.dask import build_lazy_statistics

__all__ = ["fit"]

# Each statistic maps to its `long_name` and its unit category, which is a key of the result of
# `_derive_units`.
_STATISTICS = {
    "n": ("number of rows used", "1"),
    "n_missing": ("number of rows left out", "1"),
    "df_resid": ("residual degrees of freedom", "1"),
    **{
        f"{term}{suffix}": (f"{prefix}{term}", unit if has_unit else "1")
        for term, unit in (("slope", "slope"), ("intercept", "y"))
        for suffix, prefix, has_unit in (
            ("", "", True),
            ("_stderr", "standard error of the ", True),
            ("_t", "t statistic of the ", False),
            ("_p", "p-value of the ", False),
            ("_df", "degrees of freedom of the ", False),
            ("_low", "lower {level} confidence limit of the ", True),
            ("_high", "upper {level} confidence limit of the ", True),
        )
    },
    "intercept_stderr": ("standard error of the intercept", "y difference"),
    "slope_log10p": ("base-10 logarithm of the p-value of the slope", "1"),
    "slope_q": ("p-value of the slope, adjusted for the false discovery rate", "1"),
    "sigma": ("residual standard error", "sigma"),
    "rho": ("autocorrelation of the errors", "1"),
    "r": ("correlation coefficient", "1"),
    "r2": ("coefficient of determination", "1"),
    "adj_r2": ("adjusted coefficient of determination", "1"),
    "f": ("F statistic", "1"),
    "f_p": ("p-value of the F statistic", "1"),
    "ss_regression": ("regression sum of squares", "squares"),
    "ss_residual": ("residual sum of squares", "squares"),
    "ss_total": ("total sum of squares", "squares"),
    "loglik": ("log-likelihood", "1"),
    "aic": ("Akaike information criterion", "1"),
    "bic": ("Bayesian information criterion", "1"),
}
_COUNT_STATISTICS = ("n", "n_missing", "df_resid")
# `_UDUNITS` omits the time units that have the same name in UDUNITS.
_UDUNITS = {"m": "min", "D": "day", "W": "week", "Y": "year"}
_EPOCH_SEPARATOR = " since "  # This separator occurs in units such as "days since 2000-01-01".
# Each cftime calendar maps to its days per year and the UDUNITS name of that year. The UDUNITS
# "year" has 365.242 days.
_CALENDAR_YEARS = {
    "360_day": (360, "360 day"),
    "noleap": (365, "common_year"),
    "all_leap": (366, "leap_year"),
    "julian": (365.25, "Julian_year"),
}


def fit(
    x: xr.DataArray | Hashable,
    y: xr.DataArray,
    dim: Hashable,
    *,
    weights: xr.DataArray | Hashable | None = None,
    figures: str | Iterable[str] | None = None,
    robust: str | None = None,
    level: float | None = None,
    min_rows: int | None = None,
    intercept: bool = True,
    nan_policy: str = "omit",
    time_unit: str | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Fit a line along one dimension, for each entry of the others.

    If any input is backed by Dask, so is the result, and each statistic is computed only on
    demand. The input may be chunked along `dim` too.

    Parameters
    ----------
    x : DataArray or name of a coordinate of y
        Numbers, durations, or dates as datetime64 or cftime. Dates count from 1970-01-01 in their
        own calendar, and the unit "Y" is a model calendar's own year.
    y : DataArray
        It broadcasts against x and the weights by dimension name. Shared indexes must be equal.
    dim : hashable
        The dimension to fit along.
    weights : DataArray or name of a coordinate of y, optional
        The inverse of each row's variance.
    figures : str or list of str, optional
        The statistics to compute, named as the `columns` of `slrfast.Fit.to_dict`. By default, its
        default columns, and those that `robust` and `level` add.
    robust : str, optional
        A kind of `slrfast.Fit.robust`, such as "HAC" for a trend. It adds ``slope_df``,
        ``intercept_df`` and, for HAC and AR1, ``rho``. Dask then gathers each series in one chunk.
    level : float, optional
        A confidence level, for ``slope_low``, ``slope_high``, and the intercept's limits.
    min_rows : int, optional
        A series with fewer usable rows has NaN for every statistic except the counts.
    intercept, nan_policy, time_unit
        As for `slrfast.fit`.
    workers, progress
        As for `slrfast.fit`, for input in memory. A lazy result uses Dask's settings instead.

    Returns
    -------
    Dataset
        A variable per statistic, with the coordinates that do not depend on `dim`. A name that
        collides with a coordinate or dimension gets a prefix, as in ``fit_sigma``. Each variable
        has a ``long_name``, and ``units`` if they can be derived from those of x and y.

    Examples
    --------
    >>> import slrfast.xarray, xarray as xr
    >>> level = xr.DataArray(
    ...     [[1, 10], [3, 9], [5, 8]], coords={"year": [2021, 2022, 2023], "lake": ["a", "b"]}
    ... )
    >>> slrfast.xarray.fit("year", level, "year").slope.sel(lake="a").item()
    2.0
    """
    robust_kind = None if robust is None else validate_kind_options(robust)
    statistic_names = _resolve_statistic_names(figures, robust_kind, level)
    if min_rows is not None and not hasattr(min_rows, "__index__"):
        raise TypeError(f"min_rows must be an integer or None, not {type(min_rows).__name__}")
    if min_rows is not None and min_rows < 0:
        raise ValueError(f"min_rows must not be negative; got {min_rows}")
    if not isinstance(y, xr.DataArray):
        raise TypeError(f"y must be a DataArray, not {type(y).__name__}")
    inputs = {"y": y, "x": x} | ({} if weights is None else {"weights": weights})
    arrays = [_resolve_data_array(argument, source, y, dim) for argument, source in inputs.items()]
    arrays = list(xr.align(*arrays, join="exact", copy=False))
    dims = list(dict.fromkeys(name for array in arrays for name in array.dims))
    y_rows, x_rows, *weight_rows = (_to_positional_array(array, dims) for array in arrays)
    explicit_time_unit, time_unit = time_unit, resolve_time_unit(time_unit)
    days_per_year, udunits_name = None, _UDUNITS.get(time_unit, time_unit)
    if not isinstance(x_rows.dtype, np.dtype):  # x is a pandas extension array.
        x_rows = _to_typed_index(Index(x_rows)).array
    if x_rows.dtype == object:
        if time_unit == "Y":
            x_rows = np.asarray(x_rows)  # The calendar is stored only in the date objects.
            calendar = getattr(_find_first_non_null(x_rows), "calendar", "")
            days_per_year, udunits_name = _CALENDAR_YEARS.get(calendar, (None, udunits_name))
        x_rows = _from_cftime(x_rows)
    has_time_x = x_rows.dtype.kind not in "fiub"
    if isinstance(x_rows, np.ndarray) and x_rows.dtype == object:
        has_time_x = not isinstance(_find_first_non_null(x_rows), Number)
    read_options = (
        dims.index(dim),
        nan_policy,
        workers,
        progress,
        "D" if days_per_year else time_unit,
    )
    request = make_request(
        x_rows, y_rows, None, *read_options, weights=weight_rows[0] if weight_rows else None
    )
    # Validate `time_unit` here, because a lazy result would raise only when it is computed.
    if not has_time_x:
        check_numeric_x_unit(explicit_time_unit)
    apply_covariance = None
    if robust_kind is not None:
        times = (
            _infer_row_times(arrays, dim)
            if robust_kind in SERIAL_KINDS and not has_time_x
            else None
        )
        apply_covariance = functools.partial(_apply_robust_covariance, robust_kind, times)
    computed_names = ["slope_p" if name == "slope_q" else name for name in statistic_names]
    readers = [
        _StatisticReader(name, level, operator.index(min_rows or 0), days_per_year)
        for name in computed_names
    ]

    if request.source.is_distributed:
        typed_readers = [(reader.compute_values, reader.dtype) for reader in readers]
        statistic_arrays: list[Any] = build_lazy_statistics(
            request, typed_readers, intercept, apply_covariance
        )
    else:
        line = Line(compute_state(request), intercept)
        line = line if apply_covariance is None else apply_covariance(line, request)
        statistic_arrays = [reader.compute_values(line) for reader in readers]

    dims.remove(dim)
    result = _merge_coordinates(arrays, dim)
    if has_time_x:
        result.attrs["time_unit"] = time_unit
    if robust_kind is not None:
        result.attrs["robust"] = robust_kind
    x_units = udunits_name if has_time_x else arrays[1].attrs.get("units")
    units = _derive_units(x_units, y.attrs.get("units"), weights is not None)
    variables = {}
    for name, statistic in zip(statistic_names, statistic_arrays, strict=True):
        if name == "slope_q":
            statistic = _compute_global_q_values(statistic)
        long_name, unit = _STATISTICS[name]
        attrs = {"long_name": long_name.format(level=f"{100 * float(level or 0):g}%")}
        attrs |= {"units": units[unit]} if unit in units else {}
        while name in dims or name in result.coords:
            name = f"fit_{name}"
        variables[name] = xr.Variable(dims, statistic, attrs)
    return result.assign(variables)


class _StatisticReader(NamedTuple):
    """Computes one statistic for a block of series."""

    name: str
    level: Any
    min_rows: int
    # `days_per_year` is None unless x is in days and the slope must be per calendar year.
    days_per_year: float | None

    @property
    def dtype(self) -> type:
        return np.int64 if self.name in _COUNT_STATISTICS else float

    def compute_values(self, line: Line) -> Array:
        if not line.shape and line.n >= self.min_rows:
            line.require_line()
        values = line.compute_statistics([self.name], self.level)[self.name]
        values = values.astype(self.dtype, copy=False)
        if self.days_per_year and _STATISTICS[self.name][1] == "slope":
            values *= self.days_per_year
        if self.min_rows and self.name not in _COUNT_STATISTICS:
            values[line.n < self.min_rows] = np.nan
        return values


def _compute_global_q_values(pvalues: Any) -> Any:
    """Return the q-values. Each depends on all p-values, so Dask blocks are concatenated first."""
    if hasattr(pvalues, "map_blocks"):
        qvalues = pvalues.rechunk(-1).map_blocks(_compute_global_q_values, meta=pvalues._meta)
        return qvalues.rechunk(pvalues.chunks)
    return np.asarray(compute_q_values(pvalues))


def _apply_robust_covariance(kind: str, times: Any, line: Line, request: Request) -> Line:
    """Return `line` with the robust covariance `kind`, from a second pass over `request`."""
    run_options: dict[str, Any] = {"workers": request.workers, "progress": request.progress}
    fit = slrfast.Fit(line)
    try:
        robust_fit = fit.robust(
            **request.columns, axis=request.axis, kind=kind, times=times, **run_options
        )
    except ValueError as error:
        if times is not None:
            error.add_note(
                f"{times.name!r} is used as the time coordinate: use sortby, or groupby and mean. "
                "If it is x and does not represent time, pass x.rename(None)."
            )
        raise
    return get_model(robust_fit)


def _infer_row_times(arrays: Sequence[xr.DataArray], dim: Hashable) -> Any:
    """Return the row times for a numeric x, or None.

    In order of precedence, these are the index of `dim` if it is temporal, x if it is a coordinate
    or has units such as "days since ...", and the index of `dim` if it is numeric.
    """
    y, x = arrays[:2]
    indexes = (array.indexes[dim] for array in arrays if dim in array.indexes)
    index = _to_typed_index(next(indexes, Index([], str)))
    is_timelike = x.name in y.coords or _EPOCH_SEPARATOR in str(x.attrs.get("units"))
    if index.dtype.kind not in "Mm" and x.ndim == 1 and is_timelike:
        return Index(x.compute().data, name=str(x.name or "x"))
    return index.rename(str(dim)) if index.dtype.kind in "fiuMm" else None


def _to_typed_index(index: Index) -> Index:
    """Convert periods, categories and objects to an index whose `dtype.kind` shows their type."""
    if isinstance(index, CategoricalIndex):
        index = index.astype(object).infer_objects()
    if isinstance(index, PeriodIndex):
        return Index(get_period_start(index))
    if index.dtype != object:
        return index
    index = Index(_from_cftime(index.to_numpy())).infer_objects()
    return index.astype("M8[s]") if index.inferred_type == "date" else index


def _resolve_statistic_names(
    figures: str | Iterable[str] | None, kind: str | None, level: float | None
) -> list[str]:
    """Validate `figures` and `level`, and return the names of the statistics to compute."""
    if figures is None:
        statistic_names = [*DEFAULT_STATISTICS, *("slope_df", "intercept_df") * (kind is not None)]
        statistic_names += ["rho"] * (kind in SERIAL_KINDS)
    else:
        statistic_names = [figures] if isinstance(figures, str) else list(dict.fromkeys(figures))
    validate_statistic_names(statistic_names, "figures")
    if level is not None:
        compute_tail_area(level)
        statistic_names += () if has_confidence_limit(statistic_names) else CONFIDENCE_LIMITS
    elif limit_names := [name for name in statistic_names if name in CONFIDENCE_LIMITS]:
        raise ValueError(
            f"level must be a confidence level, such as 0.95, to compute {limit_names[0]}; got None"
        )
    return statistic_names


def _derive_units(x_units: object, y_units: object, is_weighted: bool) -> dict[str, str]:
    """Return the CF unit string for each unit category of `_STATISTICS` that can be derived.

    A weighted fit has no unit for sigma or the sums of squares, which depend on the units of the
    weights.
    """
    units = {"1": "1"}
    if y_units:
        units["y"], units["y difference"] = str(y_units), (difference_unit := _strip_epoch(y_units))
        if x_units:
            units["slope"] = (
                difference_unit
                if x_units == "1"
                else f"{difference_unit} {_format_unit_power(_strip_epoch(x_units), -1)}"
            )
        if not is_weighted:
            units |= {"sigma": difference_unit, "squares": _format_unit_power(difference_unit, 2)}
    return units


def _strip_epoch(units: object) -> str:
    """Return the unit of a difference: "day" for "days since 2000-01-01"."""
    unit, separator, _ = str(units).partition(_EPOCH_SEPARATOR)
    return unit.removesuffix("s") if separator and len(unit) > len("ms") else unit


def _format_unit_power(units: object, exponent: int) -> str:
    text = str(units)
    if text == "1":
        return text
    return f"{text}{exponent}" if text.replace("_", "").isalpha() else f"({text})^{exponent}"


def _resolve_data_array(argument: str, source: Any, y: xr.DataArray, dim: Hashable) -> xr.DataArray:
    """Return `source` as a DataArray with the dimension `dim`, resolving a name in `y`."""
    if not isinstance(source, xr.DataArray):
        if not isinstance(source, Hashable) or hasattr(source, "dask"):
            raise TypeError(
                f"{argument} must be a DataArray or the name of a coordinate, "
                f"not {type(source).__name__}"
            )
        if source not in y.coords and source not in y.dims:
            raise ValueError(
                f"{argument} must name a coordinate of y, one of {list(y.coords)}; got {source!r}"
            )
        source = y[source]
    array: xr.DataArray = source
    if dim not in array.dims:
        raise ValueError(
            f"{argument} must have the dimension {dim!r}; got the dimensions {list(array.dims)}"
        )
    return array


def _to_positional_array(array: xr.DataArray, dims: Sequence[Hashable]) -> Any:
    """Return the data of `array`: unchanged if 1-D, otherwise with one axis for each of `dims`."""
    if array.ndim == 1:
        return array.data
    values = array.variable.transpose(*dims, missing_dims="ignore").data
    return values[tuple(slice(None) if name in array.dims else None for name in dims)]


def _find_first_non_null(values: Array) -> Any:
    return next((item for item in values.flat if not isnull(item)), None)


def _from_cftime(values: Any) -> Any:
    """Convert cftime dates to datetime64, preserving the time elapsed since 1970-01-01."""
    if hasattr(values, "map_blocks"):
        return values.map_blocks(_from_cftime, meta=values._meta)
    cftime, first_date = sys.modules.get("cftime"), _find_first_non_null(values)
    if cftime is None or not isinstance(first_date, cftime.datetime):
        return values
    epoch = cftime.datetime(
        1970, 1, 1, calendar=first_date.calendar, has_year_zero=first_date.has_year_zero
    )
    elapsed_times = [None if isnull(date) else date - epoch for date in values.flat]
    return np.array(elapsed_times, "m8[us]").view("M8[us]").reshape(values.shape)


def _merge_coordinates(arrays: Sequence[xr.DataArray], dim: Hashable) -> xr.Dataset:
    """Return the coordinates that do not depend on `dim`. The first array takes precedence."""
    merged_coordinates, *other_coordinates = (
        array.coords.to_dataset().drop_dims([dim], errors="ignore") for array in arrays
    )
    for coordinates in other_coordinates:
        if not coordinates.coords.keys() <= merged_coordinates.coords.keys():
            merged_coordinates = merged_coordinates.merge(
                coordinates, compat="override", join="exact"
            )
    return merged_coordinates
