"""`cache=` reads only new or modified files, and gives the same result as an uncached fit."""

import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date

import numpy as np
import polars as pl
import pytest
from support.oracle import assert_accurate, fit_exact

import slrfast
from slrfast._sources.files import cache as cache_module

WRITERS = {
    "parquet": lambda frame, path: frame.write_parquet(path, compression="uncompressed"),
    "csv": pl.DataFrame.write_csv,
    "arrow": pl.DataFrame.write_ipc,
    "arrows": pl.DataFrame.write_ipc_stream,
    "jsonl": pl.DataFrame.write_ndjson,
}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read_paths(monkeypatch):
    """Return a list that records each file whose rows are read."""
    paths, read_files = [], slrfast.Scan._read_files

    def record_files(source, files, state):
        paths.extend(file.path for file in files)
        return read_files(source, files, state)

    monkeypatch.setattr(slrfast.Scan, "_read_files", record_files)
    return paths


def make_frame(seed, row_count=24):
    rng = np.random.default_rng(seed)
    columns = {name: rng.integers(10, 90, row_count) + 0.5 for name in ("x", "y", "z")}
    return pl.DataFrame(
        columns
        | {
            "count": rng.integers(1, 4, row_count),
            "site": np.resize(["a", "b", "c"], row_count),
            "time": np.datetime64("2030-01-01") + rng.integers(0, 300, row_count).astype("m8[D]"),
        }
    )


def write_frame(frame, path):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    WRITERS[path.rpartition(".")[2]](frame, path)


def write_lake(file_count=4, suffix="parquet"):
    paths = [os.path.join("lake", f"{index}.{suffix}") for index in range(file_count)]
    for index, path in enumerate(paths):
        write_frame(make_frame(index), path)
    return paths


def fit_lake(cache="states.db", data="lake", x="x", y="y", **options):
    return slrfast.fit(x, y, data=data, cache=cache, **options)


def get_bits(fit):
    return repr({name: np.asarray(value).tolist() for name, value in fit.to_dict().items()})


def assert_same_fit(actual, expected):
    assert actual.shape == expected.shape
    assert repr(actual.groups) == repr(expected.groups)
    np.testing.assert_array_equal([actual.n, actual.n_missing], [expected.n, expected.n_missing])
    for name in ("slope", "intercept", "slope_stderr"):
        actual_values, expected_values = getattr(actual, name), getattr(expected, name)
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-12)
        # Accuracy is defined relative to an estimate or its standard error, whichever is larger.
        scale = np.fmax(np.abs(expected_values), getattr(expected, f"{name}_stderr", 0))
        assert not np.any(np.abs(actual_values - expected_values) > 1e-14 * scale)


def run_sql(statement, path="states.db"):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


# The subprocess commits after every file, and sends itself SIGKILL before commit number argv[1].
KILLED_FIT = """
import itertools, os, signal, sqlite3, sys, slrfast
from slrfast._sources.files import cache as cache_module

cache_module.COMMIT_INTERVAL_SECONDS = 0
connect, commit_numbers = sqlite3.connect, itertools.count(1)

def kill_before_commit(statement):
    if "COMMIT" in statement and next(commit_numbers) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

def connect_with_trace(*arguments, **options):
    database = connect(*arguments, **options)
    database.set_trace_callback(kill_before_commit)
    return database

sqlite3.connect = connect_with_trace
slrfast.fit("x", "y", data="lake", cache="states.db", by="site")
"""


def run_killed_fit(commit_number):
    if not hasattr(signal, "SIGKILL"):
        pytest.skip("this platform has no SIGKILL")
    root = os.path.dirname(os.path.dirname(slrfast.__file__))
    command = [sys.executable, "-c", KILLED_FIT, str(commit_number)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": root}, check=False).returncode


FIT_OPTIONS = [
    {"by": "site"},
    {},
    {"by": ["site", "day"]},
    {"x": "log(x)", "by": "site"},
    {"y": ["y", "z"]},
    {"y": ["y"]},
    {"weights": "count"},
    {"frequencies": "count"},
    {"x": "time"},
    {"x": "time", "time_unit": "h"},
]
SCAN_OPTIONS = [
    {},
    {"na_values": [20.5, 30.5]},
    {"where": "z > 30"},
    {"where": "z > 31"},
    {"where": "site in ('a', 'b') and day < 9"},
    {"where": "site in ('a', 'c') or day = 0"},
]


@pytest.mark.parametrize(("seed", "suffix"), list(enumerate(["parquet", "csv", "arrow", "jsonl"])))
def test_cached_fit_equals_uncached_fit_after_random_changes(seed, suffix):
    rng, paths = random.Random(seed), []
    actions = ["add", "correct", "correct and keep times", "delete", "change options"] * 4
    actions = ["add", "add", *rng.sample([*actions, "kill"], len(actions) + 1)]
    fit_options, scan_options = FIT_OPTIONS[0], {}
    for step, action in enumerate(actions):
        frame, path = make_frame([seed, step]), rng.choice(paths or [None])
        if action in ("add", "kill"):
            paths.append(os.path.join("lake", f"day={rng.randrange(3)}", f"{step}.{suffix}"))
            write_frame(frame, paths[-1])
        if action == "kill":
            assert run_killed_fit(commit_number=1) == -signal.SIGKILL
        elif action == "correct":
            write_frame(make_frame(step, rng.randrange(12, 40)), path)
        elif action == "correct and keep times":
            write_frame(frame.with_columns(pl.col("x").reverse()), path)
            fit_lake(data=slrfast.scan("lake", **scan_options), **fit_options)
            status = os.stat(path)
            write_frame(frame, path)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            assert os.path.getsize(path) == status.st_size
        elif action == "delete" and len(paths) > 1:
            paths.remove(path)
            os.remove(path)
        elif action == "change options":
            fit_options, scan_options = rng.choice(FIT_OPTIONS), rng.choice(SCAN_OPTIONS)
        options = {"data": slrfast.scan("lake", **scan_options), **fit_options}
        actual = fit_lake(**options)
        assert_same_fit(actual, fit_lake(None, **options))
        assert get_bits(actual) == get_bits(fit_lake(f"empty-{step}.db", workers=1, **options))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_cached_fit_has_13_digits_of_the_exact_fit(suffix, offset):
    rng, frames = np.random.default_rng(0), []
    for index in range(8):
        x = offset + 10 * index + rng.normal(size=60)
        y = 3 * x + rng.normal(scale=1e-3, size=60)
        frames.append(pl.DataFrame({"x": x, "y": y, "site": rng.integers(0, 3, 60)}))
        write_frame(frames[-1], os.path.join("lake", f"{index}.{suffix}"))
        if index == 4:
            fit_lake(by="site")
    actual = fit_lake(by="site")
    for site in range(3):
        rows = pl.concat(frames).filter(site=site)
        assert_accurate(actual[site], fit_exact(rows["x"].to_numpy(), rows["y"].to_numpy()))


def test_cache_key_includes_every_option():
    write_lake()
    os.renames("lake", "lake2/day=1")
    for _ in range(2):
        for options in FIT_OPTIONS:
            assert_same_fit(fit_lake(data="lake2", **options), fit_lake(None, "lake2", **options))
        for options in SCAN_OPTIONS:
            source = slrfast.scan("lake2", **options)
            assert_same_fit(fit_lake(data=source), fit_lake(None, source))


@pytest.mark.parametrize("suffix", WRITERS)
def test_only_new_and_changed_files_are_read(suffix, read_paths):
    if suffix == "arrows":
        pytest.importorskip("pyarrow")
    paths = write_lake(4, suffix)
    os.rename(paths[3], "spare")
    expected = get_bits(fit_lake(by="site"))
    assert sorted(read_paths) == paths[:3]
    read_paths.clear()
    assert get_bits(fit_lake(data=os.path.abspath("lake"), by="site")) == expected
    assert read_paths == []
    os.rename("spare", paths[3])
    write_frame(make_frame(9), paths[1])
    os.remove(paths[0])
    actual = fit_lake(by="site")
    assert sorted(read_paths) == [paths[1], paths[3]]
    assert run_sql("SELECT count(*) FROM entries") == [(3,)]
    assert_same_fit(actual, fit_lake(None, by="site"))


def test_fit_of_some_files_keeps_the_entries_of_the_others(read_paths):
    paths = write_lake()
    fit_lake()
    read_paths.clear()
    assert fit_lake(data=paths[0]).n == 24
    assert fit_lake().n == 96
    assert read_paths == []


def test_predicate_on_directories_reuses_the_entries(read_paths):
    for day in range(4):
        write_frame(make_frame(day), f"lake/day={day}/a.parquet")
    fit_lake(data=slrfast.scan("lake", where="day between 0 and 2 and z > 30"))
    read_paths.clear()
    source = slrfast.scan("lake", where="day between 1 and 3 and z > 30")
    actual = fit_lake(data=source)
    assert read_paths == [os.path.join("lake", "day=3", "a.parquet")]
    assert_same_fit(actual, fit_lake(None, source))


def test_entries_per_file_are_limited(monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_ENTRIES_PER_FILE", 2)
    write_lake(3)
    for x in ("x", "z", "count"):
        fit_lake(x=x)
    assert run_sql("SELECT count(*) FROM entries") == [(6,)]


def test_new_version_reads_every_file(read_paths, monkeypatch):
    write_lake()
    fit_lake()
    monkeypatch.setattr(slrfast, "__version__", "99.0")
    fit_lake()
    assert len(read_paths) == 8


def test_nan_policy_applies_to_cached_files(write_file):
    write_file("x,y\n1,2\n2,\n3,5\n4,4\n", "lake/a.csv")
    assert fit_lake().n_missing == 1
    with pytest.raises(ValueError, match=r"a\.csv: .* is missing .* at position 1"):
        fit_lake(nan_policy="raise")


def test_file_that_changes_during_the_read_is_not_stored(monkeypatch):
    paths, read_files = write_lake(2), slrfast.Scan._read_files

    def read_then_change(source, files, state):
        yield from read_files(source, files, state)
        if files[0].path == paths[0]:
            write_frame(make_frame(7), paths[0])

    with monkeypatch.context() as patch:
        patch.setattr(slrfast.Scan, "_read_files", read_then_change)
        fit_lake()
    assert run_sql("SELECT path FROM entries") == [(os.fsencode(os.path.realpath(paths[1])),)]
    assert_same_fit(fit_lake(), fit_lake(None))


def test_killed_run_keeps_its_committed_entries(read_paths):
    paths = write_lake()
    assert run_killed_fit(commit_number=4) == -signal.SIGKILL  # The first commit creates the table.
    actual = fit_lake(by="site")
    assert sorted(read_paths) == paths[2:]
    assert_same_fit(actual, fit_lake(None, by="site"))


def test_failed_run_keeps_the_entries_before_the_invalid_file(write_file, read_paths):
    write_lake(3, "csv")
    write_file("x,y\n1,2\n2,oops\n3,4\n", "lake/3.csv")
    for _ in range(2):
        read_paths.clear()
        with pytest.raises(ValueError, match=r"3\.csv, line 3, column 'y'"):
            fit_lake()
    assert read_paths == [os.path.join("lake", "3.csv")]


@pytest.mark.parametrize(
    "assignment",
    [
        "payload = zeroblob(length(payload))",
        "payload = NULL",
        "payload = 'text'",
        "checksum = checksum + 1",
        "(payload, checksum) = (SELECT payload, checksum FROM entries WHERE rowid = 1)",
        "path = NULL",
    ],
)
def test_corrupt_entry_is_recomputed(assignment, read_paths):
    paths = write_lake()
    expected = get_bits(fit_lake())
    run_sql(f"UPDATE entries SET {assignment} WHERE rowid = 2")
    read_paths.clear()
    assert get_bits(fit_lake()) == get_bits(fit_lake()) == expected
    assert read_paths == [paths[1]]


def test_corrupt_database_is_rebuilt(tmp_path):
    write_lake(2)
    expected, rng = get_bits(fit_lake(by="site")), random.Random(0)
    original = (tmp_path / "states.db").read_bytes()
    contents = [original[:size] for size in (100, 4096, 5000, len(original) - 1)]
    for offset in [
        16,
        18,
        19,
        20,
        44,
        56,
        100,
        4000,
        4096,
        8192,
        *rng.sample(range(72, 12_000), 20),
    ]:
        contents.append(original[:offset] + rng.randbytes(2) + original[offset + 2 :])
    for content in contents:
        (tmp_path / "states.db").write_bytes(content)
        assert get_bits(fit_lake(by="site")) == expected
    run_sql("DROP TABLE entries")
    assert get_bits(fit_lake(by="site")) == expected


def test_other_files_are_never_overwritten(tmp_path, write_file):
    paths = write_lake()
    run_sql("CREATE TABLE entries (amount)", "other.db")
    for path in ["other.db", paths[0], write_file("x", "one-byte"), write_file("x,y\n" * 500)]:
        content = (tmp_path / path).read_bytes()
        with pytest.raises(ValueError, match="cache must be a new file or a slrfast cache"):
            fit_lake(path)
        assert (tmp_path / path).read_bytes() == content


def test_concurrent_runs_share_a_cache():
    write_lake(8)
    columns = ["x", "z", "x", "z"]
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda x: fit_lake(x=x), columns))
    assert list(map(get_bits, fits)) == [get_bits(fit_lake("other.db", x=x)) for x in columns]
    assert run_sql("SELECT count(*) FROM entries") == [(16,)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": {"x": [1, 2], "y": [1, 2]}}, TypeError, "applies only to files.*got dict"),
        ({"data": None, "x": [1, 2], "y": [1, 2]}, TypeError, "applies only to files"),
        ({"data": "-"}, ValueError, "applies only to regular files"),
        ({"cache": True}, TypeError, "cache must be a path or None; got bool"),
        ({"cache": ""}, ValueError, "cache must be a path or None"),
        ({"cache": "lake"}, ValueError, "cache must be a new file"),
        ({"cache": "absent/states.db"}, FileNotFoundError, "in an existing directory"),
    ],
)
def test_invalid_arguments_are_rejected(options, error, message):
    write_lake(1)
    with pytest.raises(error, match=message):
        fit_lake(**options)
    assert os.listdir() == ["lake"]


def test_cache_among_the_inputs_is_rejected():
    write_lake(1)
    fit_lake("lake/states.db")
    with pytest.raises(ValueError, match="must not be among the input files"):
        fit_lake("lake/states.db", "lake/*")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("x,y\n1,1.250\n2,2.500\n3,3.125\n", "x;y\n1;1,5\n2;2,5\n3;4,5\n", "thousands separator"),
        ("x,y\n1,$1\n2,$3\n3,$4\n", "x,y\n1,€2\n2,€5\n3,€5\n", "must have one unit"),
        (
            "x,y\n2030-01-01 10:00Z,1\n2030-01-02 10:00Z,3\n",
            "x,y\n2030-01-03 10:00,1\n2030-01-04 10:00,3\n",
            "offset or zone",
        ),
        ("x,y\n2030-01-01,1\n2030-01-02,3\n", "x,y\n1,1\n2,3\n", "x must have one type"),
        ("x,y\n1,2\n2,3\n3,7\n", "x,y\n4,-999\n5,-999\n", "line 2.*missing-value code"),
        ("x,y\n1,2\n2,-77\n3,7\n", "x,y\n4,5\n5,-77\n6,3\n", "line 3.*missing-value code"),
    ],
)
def test_checks_across_files_apply_to_cached_files(first, second, message, write_file, read_paths):
    for name, text in (("a", first), ("b", second)):
        assert fit_lake(data=write_file(text, f"lake/{name}.csv")).n >= 2
    with pytest.raises((ValueError, TypeError), match=message) as expected:
        fit_lake(None)
    read_paths.clear()
    with pytest.raises(expected.type) as actual:
        fit_lake()
    assert str(actual.value) == str(expected.value)
    assert read_paths == []


def test_value_is_a_code_only_if_it_is_far_from_the_values_of_all_files(write_file):
    write_file("x,y\n1,2\n2,-999\n3,7\n", "lake/a.csv")
    other = write_file("x,y\n1,-2000\n2,-500\n3,700\n", "lake/b.csv")
    assert fit_lake().n == 6
    other.unlink()
    with pytest.raises(ValueError, match="missing-value code"):
        fit_lake()


def test_date_order_is_inferred_as_without_a_cache(write_file):
    write_file("x,y\n13/01/2030,1\n02/01/2030,3\n", "lake/a.csv")
    write_file("x,y\n25/02/2030,4\n03/02/2030,8\n", "lake/b.csv")
    assert_same_fit(fit_lake(), fit_lake(None))
    write_file("x,y\n03/04/2030,4\n04/03/2030,8\n", "lake/c.csv")
    for cache in (None, "states.db", "states.db"):
        with pytest.raises(ValueError, match=r"c\.csv.*more than one order"):
            fit_lake(cache)


def test_key_types_must_agree_across_cached_files():
    for name, key in (("a", date(2030, 1, 1)), ("b", "north")):
        write_frame(make_frame(0).with_columns(site=pl.lit(key)), f"lake/{name}.parquet")
        fit_lake(data=f"lake/{name}.parquet", by="site")
    for cache in (None, "states.db"):
        with pytest.raises(TypeError, match="mix dates and text"):
            fit_lake(cache, by="site")


@pytest.mark.parametrize(
    "key",
    [
        pl.col("site").cast(pl.Enum(["c", "a", "b"])),
        pl.col("site").cast(pl.Categorical),
        pl.col("site").cast(pl.Binary),
        pl.col("site").replace("a", None),
        pl.col("count").cast(pl.UInt8),
        pl.col("count").cast(pl.Decimal(5, 2)),
        pl.col("count") > 1,
        pl.col("count").cast(pl.Datetime("us", "Europe/Oslo")),
    ],
    ids=str,
)
def test_cached_keys_keep_their_type(key):
    for index, row_count in enumerate([0, 24, 0, 12]):
        frame = make_frame(index).head(row_count).with_columns(site=key)
        write_frame(frame, f"lake/{index}.parquet")
    expected = fit_lake(None, by="site").to_polars()["site"]
    for _ in range(2):
        assert fit_lake(by="site").to_polars()["site"].equals(expected, check_dtypes=True)


def test_new_directory_can_change_the_type_of_cached_partition_keys():
    write_frame(make_frame(0), "lake/day=1/a.parquet")
    assert fit_lake(by="day").groups["day"].tolist() == [1]
    write_frame(make_frame(1), "lake/day=late/a.parquet")
    assert fit_lake(by="day").groups["day"].tolist() == ["1", "late"]


def test_json_key_must_occur_in_some_file(write_file):
    write_file('{"x": 1}\n{"x": 2}\n', "lake/a.jsonl")
    other = write_file('{"x": 1, "y": 2}\n{"x": 2, "y": 5}\n', "lake/b.jsonl")
    assert_same_fit(fit_lake(), fit_lake(None))
    other.unlink()
    with pytest.raises(ValueError, match="no line has the key 'y'"):
        fit_lake()


def test_unused_option_is_rejected_for_cached_files():
    write_lake()
    for _ in range(2):
        with pytest.raises(ValueError, match="no column in use is text"):
            fit_lake(data=slrfast.scan("lake", decimal=","))


def test_skipped_lines_are_reported_from_the_cache(write_file):
    comments = "".join(f"{row},{row % 7}\n# comment\n" for row in range(60))
    path = write_file(f"A title\nx,y\nmg,ml\n{comments}Source: the register\n", "lake/0.csv")
    for index in range(1, 7):
        shutil.copy(path, f"lake/{index}.csv")
    fit_lake(data=os.path.abspath("lake"))
    cached, uncached = slrfast.scan("lake"), slrfast.scan("lake")
    assert str(fit_lake(data=cached)) == str(fit_lake(None, uncached))
    assert cached.left_out == uncached.left_out
    assert cached.left_out[-1].endswith("more lines")


def test_progress_counts_cached_rows(capsys):
    pytest.importorskip("tqdm")
    write_lake()
    fit_lake(by="site")
    fit_lake(by="site", progress=True)
    assert "96" in capsys.readouterr().err


def test_list_of_scans_is_rejected(write_file, tmp_path):
    source = slrfast.scan(write_file("x,y\n1,2\n2,3\n3,5\n"))
    with pytest.raises(TypeError, match="data must be one scan"):
        slrfast.fit("x", "y", data=[source, source], cache=tmp_path / "cache")


@pytest.mark.parametrize("use_cache", [False, True])
def test_invalid_compact_date_names_its_file(write_file, tmp_path, use_cache):
    paths = [
        write_file("x,y\n20240130,1\n20240131,2\n", "a.csv"),
        write_file("x,y\n20240201,3\n20240231,4\n", "b.csv"),
    ]
    cache = tmp_path / "cache" if use_cache else None
    with pytest.raises(ValueError, match=r"not a valid YYYYMMDD date in .*b\.csv"):
        slrfast.fit("x", "y", data=paths, cache=cache)
    with pytest.raises(ValueError, match=r"b\.csv, line 3"):
        slrfast.fit("x", "y", data=slrfast.scan(paths, date_format="%Y%m%d"), cache=cache)
    assert slrfast.fit("x", "y", data=slrfast.scan(paths, as_is=True), cache=cache).n == 4
