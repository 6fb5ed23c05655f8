"""A search for slow cases: untuned inputs through every interface, ranked worst first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from bench.comparison import target_speedup
from bench.parts.sweep import commands, functions, interfaces, shapes, states
from bench.results import SLRFAST, Cases, Result, Row, Run


def generate_cases(run: Run) -> Cases:
    for module in (shapes, interfaces, functions, states, commands):
        for name, measure in module.generate_cases(run):
            is_small = name.startswith("Small")
            yield name, partial(score_against_libraries, measure) if is_small else measure


def score_against_libraries(measure: Callable[[], Result]) -> Result:
    """Score a small call against equivalent libraries. NumPy formulas are listed but unscored."""
    result = measure()
    if result.scores[0].is_upper_limit:
        return result
    library_measurements = [
        measurement for measurement in result.others if not measurement.name.startswith("NumPy")
    ]
    if not library_measurements:
        return replace(result, scores=[replace(result.scores[0], required=None)])
    seconds = {measurement.name: measurement.value for measurement in library_measurements} | {
        SLRFAST: result.slrfast.value
    }
    return replace(
        result, scores=[target_speedup(1).compute_score(seconds, library_measurements[0].name)]
    )


def compute_margin(row: Row) -> float:
    """Return the speed-up over the fastest peer, or limit / value for an upper limit on time."""
    if row.result is None:
        return -math.inf
    score = row.result.scores[0]
    return score.required / score.value if score.is_upper_limit else score.value


def sort_rows(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=compute_margin)
