"""Directories, globs and lists expand to each data file of a table exactly once."""

from compression import zstd
from datetime import datetime

import polars as pl
import pytest

import slrfast

ROWS = pl.DataFrame({"x": [0.0, 1, 2], "y": [0.0, 2, 4]})


@pytest.fixture
def save_parquet(write_file):
    def save_parquet(name, frame=ROWS):
        frame.write_parquet(path := write_file(b"", name))
        return path

    return save_parquet


def compute_fit(path):
    result = slrfast.fit("x", "y", data=path)
    return result.n, result.slope


@pytest.mark.parametrize("path", ["run[1]", "run[1]/*.parquet"])
def test_brackets_in_existing_directory_are_literal(save_parquet, tmp_path, path):
    for part in "ab":
        save_parquet(f"run[1]/{part}.parquet")
        save_parquet(f"run1/{part}.parquet", ROWS.select(y="x", x="y"))
    assert compute_fit(tmp_path / path) == (6, 2)


def test_schemas_are_compared_in_directory_with_brackets(save_parquet, tmp_path):
    for directory, zone in (("run[1]", "UTC"), ("run1", None)):
        times = ROWS.with_columns(x=datetime(2024, 1, 1))
        save_parquet(f"{directory}/a.parquet", times)
        save_parquet(
            f"{directory}/b.parquet", times.with_columns(pl.col("x").dt.replace_time_zone(zone))
        )
    with pytest.raises(ValueError, match="offset or zone"):
        compute_fit(tmp_path / "run[1]")


def test_parent_of_symlink_is_resolved(save_parquet, tmp_path):
    save_parquet("deep/a.parquet")
    save_parquet("a.parquet", ROWS.select(x="y", y="x"))
    (tmp_path / "link").symlink_to(save_parquet("deep/er/b.parquet").parent)
    assert compute_fit(tmp_path / "link/../a.parquet") == (3, 2)


@pytest.mark.parametrize("path", ["t", "t/*", "t/**/*.parquet"])
def test_symlinked_files_are_deduplicated(save_parquet, tmp_path, path):
    target = save_parquet("t/year=2024/a.parquet")
    (tmp_path / "t/latest").symlink_to("year=2024")
    (tmp_path / "t/newest.parquet").symlink_to(target)
    (tmp_path / "t/z").symlink_to(save_parquet("elsewhere/b.parquet").parent)
    assert slrfast.scan(tmp_path / path).paths == [str(target), str(tmp_path / "t/z/b.parquet")]


def test_symlink_to_ancestor_is_not_followed(save_parquet, tmp_path):
    save_parquet("other.parquet")
    (save_parquet("t/a.parquet").parent / "up").symlink_to("..")
    assert compute_fit(tmp_path / "t") == (3, 2)


@pytest.mark.parametrize("path", ["", "t", "t/data", "t/data/*.parquet", "**/*.parquet"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta.*scan_delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg.*scan_iceberg"),
        ("metadata/00001-8a1c2f0e-5b7d-4c3a-9e6f-0123456789ab.metadata.json", "Iceberg"),
    ],
)
def test_versioned_table_is_rejected(save_parquet, write_file, tmp_path, path, log, kind):
    file = save_parquet("t/data/a.parquet")
    write_file("{}", f"t/{log}")
    with pytest.raises(ValueError, match=kind):
        compute_fit(tmp_path / path)
    assert compute_fit([file]) == (3, 2)


def test_unrelated_metadata_is_not_iceberg_log(save_parquet, write_file, tmp_path):
    save_parquet("a.parquet")
    write_file("{}", "metadata/survey.metadata.json")
    assert compute_fit(tmp_path) == (3, 2)


@pytest.mark.parametrize("path", ["", "*", "**/*.parquet", "_temporary/**/*.parquet"])
def test_uncommitted_files_are_read_only_by_name(save_parquet, tmp_path, path):
    save_parquet("a.parquet")
    save_parquet("_temporary/0/a.parquet", ROWS.with_columns(y=-pl.col("y")))
    assert compute_fit(tmp_path / path) == (3, -2 if path.startswith("_") else 2)


@pytest.mark.parametrize(
    ("suffix", "content"), [("csv", b"x,y\n%d,%d\n"), ("jsonl", b'{"x": %d, "y": %d}\n')]
)
def test_directory_includes_compressed_files(write_file, tmp_path, suffix, content):
    write_file(content % (0, 0), f"a.{suffix}")
    write_file(zstd.compress(content % (1, 2)), f"b.{suffix}.zst")
    write_file(zstd.compress(content % (2, 4)), f"c.{suffix}.zstd")
    write_file("notes", "README.md")
    assert compute_fit(tmp_path) == (3, 2)


def test_directory_excludes_json_lines_next_to_another_format(save_parquet, write_file, tmp_path):
    save_parquet("a.parquet")
    write_file('{"file": "a.parquet"}\n', "manifest.jsonl")
    assert compute_fit(tmp_path) == (3, 2)


def test_list_is_filtered_like_glob(save_parquet, write_file, tmp_path):
    target = save_parquet("t/2024/a.parquet")
    (tmp_path / "t/latest").symlink_to("2024")
    (tmp_path / "t/2024/b.parquet").hardlink_to(target)
    save_parquet("t/_temporary/a.parquet")
    assert slrfast.scan(sorted(tmp_path.glob("t/*/*.parquet"))).paths == [str(target)]
    write_file("{}", "t/_delta_log/0.json")
    with pytest.raises(ValueError, match=r"Delta.*scan_parquet"):
        compute_fit([target, save_parquet("t/c.parquet")])


def test_hidden_directory_is_not_partition(save_parquet, tmp_path):
    save_parquet("_day=1/a.parquet")
    save_parquet(".hive-staging_x=1/a.parquet")
    assert compute_fit(tmp_path) == (3, 2)


@pytest.mark.parametrize(("name", "magic"), [("zip", b"PK\3\4"), ("lz4", b"\4\x22\x4d\x18")])
def test_unsupported_compression_in_directory_is_rejected(write_file, tmp_path, name, magic):
    write_file("x,y\n1,2\n", "1.csv")
    write_file(magic + bytes(20), f"2.csv.{name}")
    with pytest.raises(ValueError, match=rf"(?i)2\.csv\.{name} is .*{name}"):
        compute_fit(tmp_path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("other", ["./d.{}", "*.{}", "**/*.{}", "."])
def test_overlapping_paths_count_each_file_once(tmp_path, monkeypatch, suffix, other):
    monkeypatch.chdir(tmp_path)
    getattr(ROWS, f"write_{suffix}")(f"d.{suffix}")
    assert compute_fit([f"d.{suffix}", other.format(suffix)]) == (3, 2)


def test_repeated_path_counts_each_time(save_parquet):
    path = save_parquet("d.parquet")
    assert compute_fit([path, path]) == (6, 2)


def test_repeated_standard_input_is_rejected():
    with pytest.raises(ValueError, match="only once"):
        slrfast.scan(["-", "-"])
