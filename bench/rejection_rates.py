"""Simulate type I error rates of the slope's tests and of `diagnose`, for docs/checks.md.

The exit status is 1 if a test size is outside its limits in SCENARIOS.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import lfilter
from scipy.stats import norm

import slrfast

SIMULATION_COUNT = 20_000
BATCH_SIZE = 2_000
DIAGNOSIS_SAMPLE_COUNTS = {
    10: 20_000,
    30: 20_000,
    100: 20_000,
    1000: 2_000,
    10_000: 2_000,
}  # The keys are row counts.
BURN_IN = 150  # After BURN_IN rows, an AR(1) process with rho = 0.9 is stationary.
COVARIANCE_OPTIONS: dict[str, dict[str, Any] | None] = {
    "HAC": {"kind": "HAC"},
    "AR1": {"kind": "AR1"},
    "Newey–West": {"kind": "HAC", "prewhiten": False},
    "Prewhitened": {"kind": "HAC", "prewhiten": True},
    "Classical": None,
}
LENGTHS = (20, 30, 50, 100, 300, 1000)
MODERATE_RHOS = (-0.3, 0, 0.3, 0.6)
ALL_RHOS = (*MODERATE_RHOS, 0.8, 0.9)

Rows = dict[str, np.ndarray]
Model = Callable[[np.random.Generator, int, float], Rows]
Limits = dict[str, tuple[float, float]]


def apply_arma_filter(
    innovations: np.ndarray, ar: Iterable[float], ma: Iterable[float] = ()
) -> np.ndarray:
    return lfilter([1, *ma], [1, *(-term for term in ar)], innovations)[:, BURN_IN:]


def draw_innovations(rng: np.random.Generator, n: int) -> np.ndarray:
    return rng.standard_normal((BATCH_SIZE, BURN_IN + n))


def simulate_trend(rng: np.random.Generator, n: int, rho: float) -> Rows:
    return {"x": np.arange(1.0, n + 1), "y": apply_arma_filter(draw_innovations(rng, n), [rho])}


def simulate_independent_x(rng: np.random.Generator, n: int, rho: float) -> Rows:
    return simulate_trend(rng, n, rho) | {"x": apply_arma_filter(draw_innovations(rng, n), [rho])}


def simulate_unequal_variance(rng: np.random.Generator, n: int, rho: float) -> Rows:
    rows = simulate_trend(rng, n, rho)
    return rows | {"y": rows["y"] * np.linspace(1, 3, n)}


def simulate_weighted(rng: np.random.Generator, n: int, rho: float) -> Rows:
    return simulate_unequal_variance(rng, n, rho) | {"weights": np.linspace(1, 3, n) ** -2}


def simulate_heavy_tails(rng: np.random.Generator, n: int, rho: float) -> Rows:
    return {
        "x": np.arange(n),
        "y": apply_arma_filter(rng.standard_t(3, (BATCH_SIZE, BURN_IN + n)), [rho]),
    }


def simulate_missing(rng: np.random.Generator, n: int, rho: float) -> Rows:
    rows = simulate_trend(rng, n, rho)
    rows["y"][rng.random(rows["y"].shape) < 0.2] = np.nan
    return rows


def make_tied_model(fraction: float) -> Model:
    def simulate_tied(rng: np.random.Generator, n: int, rho: float) -> Rows:
        tied_indices = rng.choice(n, round(n * fraction / (1 - fraction)), replace=False)
        x = np.r_[:n, tied_indices]
        y = np.c_[
            simulate_trend(rng, n, rho)["y"], simulate_trend(rng, n, rho)["y"][:, tied_indices]
        ]
        order = np.argsort(x, kind="stable")
        return {"x": x[order], "y": y[:, order]}

    return simulate_tied


def make_arma_model(ar: list[float], ma: list[float]) -> Model:
    return lambda rng, n, _: {
        "x": np.arange(n),
        "y": apply_arma_filter(draw_innovations(rng, n), ar, ma),
    }


class Scenario(NamedTuple):
    """A grid of `lengths` by `rhos`, with `limits` on the test sizes in percent."""

    name: str
    model: Model
    lengths: tuple[int, ...]
    rhos: tuple[float, ...]
    limits: Limits
    intercept: bool = True


def make_hac_limits(upper_limit: float) -> Limits:
    return {"HAC": (0, upper_limit)}


DEFAULT_LIMITS = {"HAC": (2.2, 5.5), "AR1": (3.3, 7.0)}
MAIN_LENGTHS = (30, 100, 300)
SCENARIOS = [
    *(
        Scenario(f"AR(1), {rho}", simulate_trend, LENGTHS, (rho,), DEFAULT_LIMITS)
        for rho in MODERATE_RHOS
    ),
    Scenario("AR(1), 0.8", simulate_trend, LENGTHS, (0.8,), make_hac_limits(6.5)),
    Scenario("AR(1), 0.9", simulate_trend, LENGTHS, (0.9,), make_hac_limits(8.5)),
    Scenario("AR(1), -0.3 to 0.9", simulate_trend, (300, 1000), ALL_RHOS, {"HAC": (3.3, 5.5)}),
    Scenario(
        "-0.3 to 0.9, x another such series",
        simulate_independent_x,
        (20, *MAIN_LENGTHS),
        ALL_RHOS,
        {"HAC": (0.7, 5.6)},
    ),
    Scenario(
        "0.6, sigma growing threefold",
        simulate_unequal_variance,
        MAIN_LENGTHS,
        (0.6,),
        make_hac_limits(6.2),
    ),
    Scenario("0.6, t(3) shocks", simulate_heavy_tails, MAIN_LENGTHS, (0.6,), make_hac_limits(6.2)),
    Scenario("0.6, 20% missing", simulate_missing, MAIN_LENGTHS, (0.6,), make_hac_limits(6.2)),
    Scenario("0 and 0.6, with weights", simulate_weighted, MAIN_LENGTHS, (0, 0.6), {}),
    Scenario(
        "0 and 0.6, through the origin", simulate_trend, MAIN_LENGTHS, (0, 0.6), {}, intercept=False
    ),
    *(
        Scenario(name, model, (n,), (0,), make_hac_limits(upper_limit))
        for name, model in (
            ("ARMA(0.8, -0.4)", make_arma_model([0.8], [-0.4])),
            ("AR(0.5, 0.3)", make_arma_model([0.5, 0.3], [])),
        )
        for n, upper_limit in zip(MAIN_LENGTHS, (13, 10.5, 9), strict=True)
    ),
    Scenario("Random walk", simulate_trend, MAIN_LENGTHS, (1,), {}),
]
MAX_WIDTH_RATIOS = {30: 1.40, 100: 1.20, 300: 1.10}


def fit_each_kind(
    rows: Rows, kinds: Iterable[Any], intercept: bool = True
) -> Iterable[slrfast.Fit]:
    classical_fit = slrfast.fit(**rows, axis=1, intercept=intercept)
    return (
        classical_fit if kind is None else classical_fit.robust(**rows, axis=1, **kind)
        for kind in kinds
    )


@functools.cache
def simulate_sizes(model: Model, n: int, rho: float, intercept: bool) -> np.ndarray:
    rng = np.random.default_rng(0)
    samples = (model(rng, n, rho) for _ in range(SIMULATION_COUNT // BATCH_SIZE))
    rates = [
        [
            np.mean(fit.slope_p < 0.05)
            for fit in fit_each_kind(rows, COVARIANCE_OPTIONS.values(), intercept)
        ]
        for rows in samples
    ]
    return 100 * np.mean(rates, axis=0)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def print_heading(*cells: object) -> None:
    print()
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def format_range(values: Any, format_spec: str = ".1f") -> str:
    return " to ".join(
        dict.fromkeys(format(bound, format_spec) for bound in (min(values), max(values)))
    )


def check_serial_sizes() -> Iterable[str]:
    """Print the table of test sizes, and yield a message for each violated limit."""
    print_heading("Errors", "Rows", *COVARIANCE_OPTIONS)
    for name, model, lengths, rhos, limits, intercept in SCENARIOS:
        grid = itertools.product(lengths, rhos)
        rates = np.array([simulate_sizes(model, n, rho, intercept) for n, rho in grid])
        rates_by_kind = dict(zip(COVARIANCE_OPTIONS, rates.T, strict=True))
        print_row(name, format_range(lengths, ","), *map(format_range, rates_by_kind.values()))
        for kind, (lower_limit, upper_limit) in limits.items():
            if (
                not lower_limit
                <= rates_by_kind[kind].min()
                <= rates_by_kind[kind].max()
                <= upper_limit
            ):
                actual = format_range(rates_by_kind[kind], ".2f")
                yield f"{kind} with {name}: {actual}, expected {lower_limit} to {upper_limit}"


def check_interval_widths() -> Iterable[str]:
    """Compare the interval width and power of HAC and AR1 with those of the known-variance z-test.

    The true slope gives the z-test a power of 80%.
    """
    print_heading("Rows", "HAC's width", "AR1's width", "HAC's power", "AR1's power")
    for n, upper_limit in MAX_WIDTH_RATIOS.items():
        x = np.arange(n)
        stderr = 1 / (x.std() * np.sqrt(n))
        y = np.random.default_rng(0).standard_normal((SIMULATION_COUNT, n))
        y += (norm.ppf(0.975) + norm.ppf(0.8)) * stderr * x
        robust_fits = list(
            fit_each_kind({"x": x, "y": y}, [COVARIANCE_OPTIONS["HAC"], COVARIANCE_OPTIONS["AR1"]])
        )
        hac, ar1 = (
            np.median(fit.confint()[1] - fit.slope) / (norm.ppf(0.975) * stderr)
            for fit in robust_fits
        )
        print_row(
            n,
            f"{hac:.2f}",
            f"{ar1:.2f}",
            *(f"{np.mean(fit.slope_p < 0.05):.0%}" for fit in robust_fits),
        )
        if hac > upper_limit:
            yield f"HAC's interval at {n} rows: {hac:.2f} times as wide, not at most {upper_limit}"


def check_high_leverage() -> Iterable[str]:
    print_heading(
        "Rows, with lognormal x", "HC2", "HC3", 'HC2, `df="residual"`', 'HC3, `df="residual"`'
    )
    kinds = [{"kind": kind, "df": df} for df in (None, "residual") for kind in ("HC2", "HC3")]
    for n in (10, 30, 100):
        noise, y = np.random.default_rng(0).standard_normal((2, SIMULATION_COUNT, n))
        rows = {"x": np.exp(1.5 * noise), "y": y}
        rates = [100 * np.mean(fit.slope_p < 0.05) for fit in fit_each_kind(rows, kinds)]
        print_row(n, *(f"{rate:.1f}" for rate in rates))
        if rates[1] > 5.5:
            yield f"HC3 at {n} rows: {rates[1]:.2f}, not at most 5.5"


def print_tied_sizes() -> None:
    """Print type I error rates when a second series shares some timestamps with the first.

    x is numeric, so the check for tied timestamps does not apply.
    """
    tie_fractions = (0, 0.02, 0.05, 0.1, 0.2, 0.5)
    print_heading("Rows that repeat a time", *(f"{fraction:.0%}" for fraction in tie_fractions))
    for n, rho in itertools.product((30, 300), (0.6, 0.9)):
        rates = (
            simulate_sizes(make_tied_model(fraction), n, rho, True) for fraction in tie_fractions
        )
        print_row(
            f"{n} times, AR(1) {rho}",
            *(f"{kind_rates[0]:.1f}, {kind_rates[1]:.1f}" for kind_rates in rates),
        )


def print_unreliable_designs() -> None:
    noise, innovations = np.random.default_rng(0).standard_normal((2, SIMULATION_COUNT, 60))
    rows = {"x": np.exp(1.5 * noise), "y": np.exp(1.5 * noise) * innovations}
    hac, hc3 = (
        np.mean(fit.slope_p < 0.05)
        for fit in fit_each_kind(rows, [COVARIANCE_OPTIONS["HAC"], {"kind": "HC3"}])
    )
    print(f"\nLognormal x, sigma proportional to it, 60 rows: HAC {hac:.1%}, HC3 {hc3:.1%}")
    for n in (30, 300):
        rows = simulate_trend(np.random.default_rng(0), n, 0.6)
        (forward_fit,) = fit_each_kind(rows, [COVARIANCE_OPTIONS["HAC"]])
        (reversed_fit,) = fit_each_kind(
            {role: column[..., ::-1] for role, column in rows.items()}, [COVARIANCE_OPTIONS["HAC"]]
        )
        relative_changes = np.quantile(
            abs(reversed_fit.slope_stderr / forward_fit.slope_stderr - 1), [0.5, 0.95, 1]
        )
        print(
            "Reversing {} rows: median {:.1%}, 95% {:.1%}, max {:.1%}".format(n, *relative_changes)
        )


def print_false_positive_rates() -> None:
    flag_rates, positive_rates = [], []
    for n, sample_count in DIAGNOSIS_SAMPLE_COUNTS.items():
        rng, x = np.random.default_rng(0), np.arange(n)
        samples = (rng.standard_normal(n) for _ in range(sample_count))
        diagnoses = [slrfast.fit(x, y).diagnose(x, y) for y in samples]
        flag_rates.append(np.mean([bool(diagnosis.flags) for diagnosis in diagnoses]))
        checks = (diagnosis.autocorrelation for diagnosis in diagnoses)
        positive_rates.append(
            np.mean([check.pvalue < 0.05 and check.effect > 0 for check in checks])
        )
    print_heading("Rows", *(f"{n:,}" for n in DIAGNOSIS_SAMPLE_COUNTS))
    print_row("Any check flagged", *(f"{rate:.1%}" for rate in flag_rates))
    print_row("Durbin–Watson's lower 2.5% tail", *(f"{rate:.1%}" for rate in positive_rates))


def main() -> None:
    violations = [*check_serial_sizes(), *check_interval_widths(), *check_high_leverage()]
    print_tied_sizes()
    print_unreliable_designs()
    print_false_positive_rates()
    sys.exit("\n".join(violations) or None)


if __name__ == "__main__":
    main()
