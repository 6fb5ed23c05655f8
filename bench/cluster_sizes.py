"""Simulate type I error rates of clustered tests, and the coverage of Fieller's interval."""

import itertools
import sys

import numpy as np

import slrfast
from bench.rejection_rates import print_row

SIMULATION_COUNT = 20_000
MAX_CR2_SIZE = 0.065
COVERAGE_LIMITS = (0.945, 0.955)  # The limits are 95% ± 3 Monte Carlo standard errors.
COVARIANCE_KINDS = (None, "CR1", "CR2", "CR3")


def simulate_sizes(cluster_count: int, is_balanced: bool, x_between_fraction: float) -> list[float]:
    """Return the type I error rate of the slope's 5% test for each of COVARIANCE_KINDS.

    The between-cluster variance fraction is 0.5 for the errors and `x_between_fraction` for x.
    """
    rng = np.random.default_rng(cluster_count)
    cluster_sizes = (
        np.full(cluster_count, 10)
        if is_balanced
        else np.geomspace(2, 50, cluster_count).round().astype(int)
    )
    cluster = np.repeat(np.arange(cluster_count), cluster_sizes)

    def draw_column(between_fraction: float) -> np.ndarray:
        cluster_effects, row_effects = (
            rng.standard_normal((size, SIMULATION_COUNT)) for size in (cluster_count, len(cluster))
        )
        return (
            np.sqrt(between_fraction) * cluster_effects[cluster]
            + np.sqrt(1 - between_fraction) * row_effects
        )

    group_fits = slrfast.fit(draw_column(x_between_fraction), draw_column(0.5), by=cluster)
    fits = [group_fits.pooled(kind) for kind in COVARIANCE_KINDS]
    return [np.mean(fit.slope_p < 0.05) for fit in fits]


def simulate_coverage(row_count: int, true_t: float, replicates: int | None) -> tuple[float, float]:
    """Return the fractions of intervals that contain the true x, and that are bounded."""
    rng, x, true_x = np.random.default_rng(row_count), np.linspace(0, 1, row_count), 0.9
    slope = true_t / np.sqrt(row_count * x.var())
    fit = slrfast.fit(x, slope * x[:, None] + rng.standard_normal((row_count, SIMULATION_COUNT)))
    noise = rng.standard_normal(SIMULATION_COUNT) / np.sqrt(replicates or np.inf)
    interval = fit.inverse(slope * true_x + noise, replicates=replicates)
    return np.mean((interval.low <= true_x) & (true_x <= interval.high)), np.isfinite(
        interval.low
    ).mean()


def main() -> None:
    failure_count = 0
    print_row("Clusters", "Rows in each", "x varies", "Classical", *COVARIANCE_KINDS[1:])
    print_row("---:", "---", "---", *["---:"] * len(COVARIANCE_KINDS))
    for cluster_count, is_balanced, between_fraction in itertools.product(
        (5, 10, 30), (True, False), (0.5, 1)
    ):
        rejection_rates = simulate_sizes(cluster_count, is_balanced, between_fraction)
        failure_count += rejection_rates[COVARIANCE_KINDS.index("CR2")] > MAX_CR2_SIZE
        design = (
            "10" if is_balanced else "2 to 50",
            "between" if between_fraction == 1 else "within and between",
        )
        print_row(cluster_count, *design, *(f"{size:.1%}" for size in rejection_rates))
    print()
    print_row("Rows", "The slope's true t", "Bounded", "One observation", "Mean of 4", "True mean")
    print_row(*["---:"] * 6)
    for row_count, true_t in itertools.product((6, 30), (1, 3, 10, 1000)):
        is_covered, is_bounded = zip(
            *(simulate_coverage(row_count, true_t, replicates) for replicates in (1, 4, None)),
            strict=True,
        )
        # A confidence set of two rays is reported as (-inf, inf), which raises the coverage.
        max_coverage = COVERAGE_LIMITS[1] if is_bounded[0] > 0.999 else 1
        failure_count += sum(
            not COVERAGE_LIMITS[0] <= fraction <= max_coverage for fraction in is_covered
        )
        print_row(
            row_count,
            f"{true_t:,}",
            *(f"{fraction:.1%}" for fraction in (is_bounded[0], *is_covered)),
        )
    if failure_count:
        sys.exit(f"{failure_count} sizes or coverages are outside their limits")


if __name__ == "__main__":
    main()
