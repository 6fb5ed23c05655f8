"""Plots of a fit and of its residuals, for any number of rows. Requires Matplotlib."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("slrfast.plot needs Matplotlib: pip install matplotlib") from error

from slrfast.plot._diagnostics import diagnostics
from slrfast.plot._line import fit
from slrfast.plot._slopes import slopes

__all__ = ["diagnostics", "fit", "slopes"]
