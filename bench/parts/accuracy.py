"""Each tool's correct digits relative to exact arithmetic, and a chart of speed and accuracy."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench import report
from bench.comparison import compare_with_peers, target_speedup
from bench.jobs import Job, make_line_job, prepare_slrfast
from bench.peers import PEERS, Peer
from bench.results import SLRFAST, Cases, Measurement, Result, Row, Run, Score
from tests.support.cases import build_accuracy_cases
from tests.support.oracle import ExactFit, count_correct_digits, fit_exact

CHART_PATH = report.OVERVIEW_PATH.with_name("speed-and-digits.png")
SPEED_ROWS = 10_000_000
SPEED_CASE = f"Time for {SPEED_ROWS:,} rows"
REQUIRED_DIGITS = 14


def measure_peer_digits(peer: Peer, job: Job, exact: ExactFit) -> Measurement:
    try:
        with warnings.catch_warnings(action="ignore"):  # Some peers warn of ill-conditioning.
            statistics = peer.prepare(job)()
    except ValueError:  # polyfit raises if x has a large offset.
        return Measurement(peer.name, 0, "digits", note="raises")
    return Measurement(peer.name, count_correct_digits(exact, *statistics), "digits")


def measure_digits(job: Job) -> Result:
    exact = fit_exact(job.x, job.y)
    slrfast_digits = Measurement(
        SLRFAST, count_correct_digits(exact, *prepare_slrfast(job)()), "digits"
    )
    peer_measurements = [measure_peer_digits(peer, job, exact) for peer in PEERS["line"]]
    return Result(
        slrfast_digits, peer_measurements, [Score(slrfast_digits.value, "digits", REQUIRED_DIGITS)]
    )


def generate_cases(run: Run) -> Cases:
    for name, (x, y) in build_accuracy_cases().items():
        yield name, partial(measure_digits, Job(x, y))
    yield (
        SPEED_CASE,
        lambda: compare_with_peers(
            make_line_job(run.scale_size(SPEED_ROWS)), target_speedup(None), time_budget=3
        ),
    )


def index_by_tool(result: Result) -> dict[str, Measurement]:
    return {measurement.name: measurement for measurement in [result.slrfast, *result.others]}


def draw_chart(digit_rows: Sequence[Row], timing_result: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    label_height = 0.0
    for name, seconds in sorted(
        index_by_tool(timing_result).items(), key=lambda item: -item[1].value
    ):
        scores = [index_by_tool(row.result)[name].value for row in digit_rows]
        rate = SPEED_ROWS / seconds.value / 1e6
        color = "#c2410c" if name == SLRFAST else "#475569"
        axes.plot(scores, [rate] * len(scores), "|-", color=color, alpha=0.35, linewidth=1)
        axes.plot(min(scores), rate, "o", color=color, markersize=8)
        label_height = max(rate, 1.3 * label_height)  # Avoid overlapping the previous label.
        axes.text(min(scores) - 0.3, label_height, name, color=color, ha="right", va="center")
    axes.set(
        title="Speed and accuracy of one regression",
        xlabel=f"Correct digits: the dot is the worst of {len(digit_rows)} inputs, a tick is each",
        ylabel="Million rows a second",
        yscale="log",
        xlim=(-4.2, 16.5),
        xticks=range(0, 17, 2),
    )
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def format_cell(measurement: Measurement) -> str:
    return measurement.note or f"{measurement.value:.1f}"


def format_section(rows: Sequence[Row]) -> str:
    """Return the Markdown table of inputs by tools, and redraw the chart at CHART_PATH."""
    if any(row.result is None for row in rows):
        return report.format_table(rows)
    *digit_rows, timing_row = rows
    draw_chart(digit_rows, timing_row.result, CHART_PATH)
    tools = list(index_by_tool(digit_rows[0].result))
    table_rows = [
        [
            row.name,
            *(format_cell(index_by_tool(row.result)[tool]) for tool in tools),
            row.result.scores[0].format_limit_status(REQUIRED_DIGITS),
        ]
        for row in digit_rows
    ]
    table_rows.append(
        [timing_row.name, *(str(index_by_tool(timing_row.result)[tool]) for tool in tools), ""]
    )
    return report.format_markdown(["Input", *tools, "Required"], table_rows)
