"""Generated files of four columns, written on first use."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.jobs import Job, make_grouped_job
from bench.results import Run


def to_table(job: Job) -> Any:
    import polars as pl

    return pl.DataFrame({"id": range(len(job.x)), "key": job.keys, "x": job.x, "y": job.y})


def write_table(table: Any, path: Path) -> None:
    if path.suffix == ".csv":
        table.lazy().sink_csv(path, float_precision=6)
    elif path.suffix == ".parquet":
        table.lazy().sink_parquet(path)
    else:
        table.lazy().sink_ipc(path)


def make_file_job(
    run: Run, row_count: int, suffix: str, *, by_group: bool = False, file_count: int = 1
) -> Job:
    """Return a job on one file or a glob, whose `key` column has up to 10,000 values."""
    job = make_grouped_job(row_count, run.scale_size(10_000))
    directory = run.directory / f"{row_count}-rows-in-{file_count}-{suffix}"
    if not directory.exists():
        directory.mkdir()
        for file_index, table_slice in enumerate(
            to_table(job).iter_slices(-(-row_count // file_count))
        ):
            write_table(table_slice, directory / f"{file_index}.{suffix}")
    path = directory / f"{0 if file_count == 1 else '*'}.{suffix}"
    return replace(job, path=path, keys=job.keys if by_group else None)
