"""Benchmarks of merging and saving keyed states, against a Polars table of sums by key."""

from functools import partial
from pathlib import Path
from typing import Any

import slrfast
from bench.comparison import Candidate
from bench.jobs import Job, get_statistics, make_grouped_job
from bench.parts.sweep.quick import LARGE_SIZE, SMALL_SIZE, compare_in_min_rounds
from bench.peers.engines import build_polars_terms, select_statistics_from_sums, to_polars_frame
from bench.results import Cases, Result, Run


def build_state_and_table(job: Job) -> tuple[slrfast.Moments, Any]:
    import polars as pl

    sums = {name: term.sum() for name, term in build_polars_terms(job).items()}
    table = to_polars_frame(job).group_by("key").agg(n=pl.len(), **sums)
    return slrfast.Moments().update(job.x, job.y, by=job.keys), table


def compute_table_statistics(table: Any) -> list:
    return (
        select_statistics_from_sums(table.lazy(), ("x", "y", "xx", "xy", "yy"))
        .collect()
        .get_columns()
    )


def measure_merge(row_count: int) -> Result:
    import polars as pl

    (state_a, table_a), (state_b, table_b) = (
        build_state_and_table(make_grouped_job(row_count, row_count // size)) for size in (10, 7)
    )
    query = pl.concat([table_a.lazy(), table_b.lazy()]).group_by("key").sum()
    return compare_in_min_rounds(
        lambda: get_statistics((state_a + state_b).fit()),
        [Candidate("Polars", partial(compute_table_statistics, query))],
    )


def measure_save_and_load(directory: Path, row_count: int) -> Result:
    import polars as pl

    state, table = build_state_and_table(make_grouped_job(row_count, row_count // 10))

    def run_slrfast() -> tuple:
        state.save(directory / "state.npz")
        return get_statistics(slrfast.Moments.load(directory / "state.npz").fit())

    def run_peer() -> list:
        table.lazy().sink_parquet(
            directory / "sums.parquet", compression="lz4", sync_on_close="all"
        )
        return compute_table_statistics(pl.scan_parquet(directory / "sums.parquet"))

    return compare_in_min_rounds(run_slrfast, [Candidate("Polars", run_peer)])


def generate_cases(run: Run) -> Cases:
    for size, row_count in {"Small": SMALL_SIZE, "Large": run.scale_size(LARGE_SIZE)}.items():
        yield f"{size}: merging keyed states", partial(measure_merge, row_count)
        yield (
            f"{size}: `save` and `load` of a keyed state",
            partial(measure_save_and_load, run.directory, row_count),
        )
