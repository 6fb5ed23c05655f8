import polars as pl
import pytest
from support.helpers import build_column_specs

from slrfast import scan
from slrfast._sources.files import inputs, split


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_frames():
    """Return a function that reads a scan's tables as Polars frames."""
    return lambda source, request: [pl.DataFrame(table.columns) for table in source.tables(request)]


@pytest.fixture
def read_columns(write_file):
    """Return a function that reads columns from text or from a path, as lists."""

    def read_columns(source, x="x", y="y", *, keys=(), **options):
        path = write_file(source) if isinstance(source, (str, bytes)) else source
        columns = {}
        for table in scan(path, **options).tables(build_column_specs(x=(x,), y=(y,), by=keys)):
            for name, column in table.columns.items():
                columns.setdefault(name, []).extend(column.to_list())
                if name in keys and name in (x, y):
                    columns.setdefault(f"{name} as a key", []).extend(table.keys[name].to_list())
        return columns

    return read_columns


@pytest.fixture(params=[None, 1, 23], ids=["one block", "a block a line", "small blocks"])
def any_block_size(request, monkeypatch):
    """Parametrize a test over several read block sizes, which must not affect the result."""
    if request.param:
        monkeypatch.setattr(inputs, "FIRST_BLOCK_BYTES", request.param)
        monkeypatch.setattr(inputs, "BLOCK_BYTES", request.param)
        # The reader extends the first block to a minimum line count, so split that block again.
        original_split = split.Splitter.split_blocks

        def split_small(splitter, texts):
            head, *rest = texts
            lines = head.splitlines(keepends=True)
            start, step = splitter._layout.start + 1, 1 + request.param // 10
            chunks = [b"".join(lines[i : i + step]) for i in range(start, len(lines), step)]
            return original_split(splitter, [b"".join(lines[:start]), *chunks, *rest])

        monkeypatch.setattr(split.Splitter, "split_blocks", split_small)
