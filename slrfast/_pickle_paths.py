"""The module paths that stored pickles name, mapped to the current definitions."""

import functools
import sys
import types
lazy import pkgutil

# Each module of version 0.2 maps its names to their current `module:name` paths under `slrfast`.
_CURRENT_PATHS: frozendict[str, dict[str, str]] = frozendict(
    {
        "_checks": {},
        "_checks.comparison": {"FTest": "_inference.group_models:FTest"},
        "_checks.residuals": {"Influence": "_diagnostics.residuals:Influence"},
        "_checks.serial": {"SerialCovariance": "_covariance.serial:SerialCovariance"},
        "_checks.statistics": {"Check": "_diagnostics.checks:Check"},
        "_core": {},
        "_core.discounted_line": {"DiscountedLine": "_inference.model:DiscountedLine"},
        "_core.formulas": {
            "Covariance": "_inference.formulas:Covariance",
            "Interval": "_inference.formulas:Interval",
            "QuarticCovariance": "_inference.formulas:QuarticCovariance",
            "TTest": "_inference.formulas:TTest",
        },
        "_core.inverse": {"Crossings": "_inference.inverse:Crossings"},
        "_core.line": {"Line": "_inference.model:Line"},
        "_core.state": {
            "Labels": "_state.state:Labels",
            "PerhapsUnnamed": "_state.state:AmbiguousName",
            "_received": "_state.state:_unpickle_state",
        },
        "_core.within": {"WithinLine": "_inference.model:WithinLine"},
        "_input": {},
        "_input.column": {"Column": "_columns.column:Column"},
        "_input.key_types": {"KeyType": "_columns.keys:KeyType"},
        "_input.series": {"SeriesNames": "_columns.names:SeriesNames"},
        "_report.tables": {
            "Column": "_report.layout:TableColumn",
            "Paragraph": "_report.layout:Paragraph",
            "Report": "_report.layout:Report",
            "Table": "_report.layout:Table",
        },
        "_request": {"Unnamed": "_columns.names:Unnamed"},
    }
)


def _resolve_name(released_module: str, name: str) -> object:
    current_path = _CURRENT_PATHS[released_module].get(name)
    if current_path is None:
        raise AttributeError(f"module 'slrfast.{released_module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"slrfast.{current_path}")


def register_released_modules() -> None:
    """Add a stub to `sys.modules` for each 0.2 module. A stub imports each name on access."""
    for released_module in _CURRENT_PATHS:
        module = types.ModuleType(f"slrfast.{released_module}")
        vars(module)["__getattr__"] = functools.partial(_resolve_name, released_module)
        sys.modules[module.__name__] = module
