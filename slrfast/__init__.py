"""Simple linear regression on very large or chunked data."""

# `_kernel` is imported first, because it raises a descriptive ImportError if it is not compiled.
from slrfast import _kernel as _kernel

# isort: split
from slrfast import _pickle_paths
from slrfast._api import ewm, fit, ladder, rolling, show_config
from slrfast._fit import Fit
from slrfast._inference.formulas import Interval, TTest

# `fit` needs none of these modules, and some of them need optional libraries.
lazy from slrfast import plot as plot
lazy from slrfast import sklearn as sklearn
lazy from slrfast import xarray as xarray
lazy from slrfast._diagnosis import Diagnosis
lazy from slrfast._diagnostics.checks import Check
lazy from slrfast._diagnostics.residuals import Influence
lazy from slrfast._inference.group_models import FTest
lazy from slrfast._linregress import LinregressResult, linregress
lazy from slrfast._moments import Moments
lazy from slrfast._report.layout import Report, Table
lazy from slrfast._report.results import Comparison, InversePrediction, LackOfFit
lazy from slrfast._sources.files import Scan, scan

__version__ = "0.3.0"
__all__ = [
    "Check",
    "Comparison",
    "Diagnosis",
    "FTest",
    "Fit",
    "Influence",
    "Interval",
    "InversePrediction",
    "LackOfFit",
    "LinregressResult",
    "Moments",
    "Report",
    "Scan",
    "TTest",
    "Table",
    "ewm",
    "fit",
    "ladder",
    "linregress",
    "rolling",
    "scan",
    "show_config",
]

_pickle_paths.register_released_modules()
