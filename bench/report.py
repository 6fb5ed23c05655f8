"""Format result rows as terminal text and as Markdown for the result pages."""

import datetime as dt
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import slrfast
from bench import overview
from bench.results import Result, Row
from slrfast import _kernel as kernel

RESULTS_PATH = Path(__file__).with_name("results.md")
OVERVIEW_PATH = Path(__file__).parent.parent / "docs" / "performance.md"
PACKAGES = (
    "numpy scipy polars duckdb pandas pyarrow statsmodels scikit-learn numbagg river "
    "xarray dask matplotlib chdb bottleneck pyfixest"
)


def format_other_measurements(result: Result, baseline_format: str = "{}") -> list[str]:
    return [
        ("{}" if measurement.is_peer else baseline_format).format(
            f"{measurement.name} {measurement}"
        )
        for measurement in result.others
    ]


def format_row(part: str, row: Row) -> str:
    lines = [f"[{part}] {row.name}: {row.result.slrfast if row.result else row.error}"]
    if row.result:
        lines.append(", ".join(format_other_measurements(row.result)))
        for score in row.result.scores:
            limits = {"required": score.required, "goal": score.goal}
            limit_statuses = [
                f"{label} {score.format_limit_status(limit)}"
                for label, limit in limits.items()
                if limit is not None
            ]
            lines.append("; ".join([f"=> {score}", *limit_statuses]))
    return "\n    ".join(line for line in lines if line)


def format_ranking(rows: Sequence[Row]) -> str:
    lines = [f"  {row.name}: {row.result.scores[0] if row.result else row.error}" for row in rows]
    return "\n".join(["\nWorst first:", *lines])


def format_totals(rows: Sequence[Row]) -> str:
    scores = [score for row in rows if row.result for score in row.result.scores]
    requirements_met = [
        score.meets_limit(score.required) for score in scores if score.required is not None
    ]
    goals_met = [score.meets_limit(score.goal) for score in scores if score.goal is not None]
    return (
        f"{sum(requirements_met)} of {len(requirements_met)} requirements and "
        f"{sum(goals_met)} of {len(goals_met)} goals met, "
        f"{sum(row.failed for row in rows)} cases failed"
    )


def format_markdown(heading: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in [heading, ["---"] * len(heading), *body]]
    return "\n".join(lines).replace("MISSED", "**missed**")


def format_table(rows: Sequence[Row]) -> str:
    body = []
    for row in rows:
        if row.result is None:
            body.append([row.name, f"**{row.error}**", "", "", "", ""])
            continue
        leading_cells = [
            row.name,
            str(row.result.slrfast),
            "<br>".join(format_other_measurements(row.result, "<i>{}</i>")),
        ]
        outcomes = [
            [
                str(score),
                score.format_limit_status(score.required),
                score.format_limit_status(score.goal),
            ]
            for score in row.result.scores
        ]
        for outcome in outcomes or [["", "", ""]]:
            body.append(leading_cells + outcome)
            leading_cells = ["", "", ""]
    return format_markdown(["Work", "slrfast", "Others", "Result", "Required", "Goal"], body)


def describe_processor() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    model = (
        re.search(r"model name\s*: (.+)", cpuinfo_path.read_text())
        if cpuinfo_path.exists()
        else None
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {model[1] if model else platform.machine()}"


def describe_machine() -> str:
    import psutil

    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES.split())
    body = [
        [
            "Processor",
            f"{describe_processor()}, with the kernels {', '.join(kernel.list_instruction_sets())}",
        ],
        ["Memory", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"],
        ["System", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"],
        ["Packages", f"slrfast {slrfast.__version__}, {versions}"],
    ]
    return format_markdown(["", "The latest run"], body)


def replace_section(page: str, name: str, content: str) -> str:
    begin_marker, end_marker = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    prefix, suffix = page[: page.index(begin_marker)], page[page.index(end_marker) :]
    return f"{prefix}{begin_marker}\n\n{content}\n\n{suffix}"


def rewrite_sections(path: Path, sections: dict[str, str]) -> str:
    page = path.read_text(encoding="utf-8")
    for name, content in sections.items():
        page = replace_section(page, name, content)
    path.write_text(page, encoding="utf-8")
    return page


def describe_source(command: str) -> str:
    """Return the sentence that follows each table. `overview` reads its instruction set."""
    return (
        f"Measured by `python -m {command}` on {dt.date.today()}, on {describe_processor()}, "
        f"with the instruction set {kernel.ISA}."
    )


def publish_part(part: str, content: str) -> None:
    source = describe_source(f"bench {part}")
    results = rewrite_sections(
        RESULTS_PATH, {part: f"{content}\n\n{source}", "machine": describe_machine()}
    )
    excerpts = {
        "main jobs": overview.select_main_jobs(results),
        "losses": overview.select_slower_cases(results),
    }
    rewrite_sections(
        OVERVIEW_PATH,
        {name: format_markdown(overview.HEADING, body) for name, body in excerpts.items()},
    )
