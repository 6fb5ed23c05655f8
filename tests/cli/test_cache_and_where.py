"""The --cache and --where flags of the command."""

import json

import pytest

import slrfast

FIT_ARGUMENTS = "fit", "lake", "-x", "price", "-y", "a", "--format", "json"


@pytest.fixture
def dataset_directory(cli, sales):
    sales.write_parquet(cli.directory / "lake", partition_by="month")
    return cli.directory / "lake"


def run_cached(cli, *arguments):
    """Run the command with --cache, and return the first fit and the notice on stderr."""
    status, stdout, stderr = cli.run(*FIT_ARGUMENTS, "--cache", "states.db", *arguments)
    assert status == 0, stderr
    return json.loads(stdout)[0], stderr


def test_command_reports_the_files_read_and_reused(cli, dataset_directory):
    expected, stderr_text = run_cached(cli, "--by", "site")
    assert stderr_text == "slrfast: cache: read 12 files, reused 0\n"
    next(dataset_directory.glob("month=3/*")).touch()
    assert run_cached(cli, "--by", "site") == (expected, "slrfast: cache: read 1 file, reused 11\n")


def test_command_reuses_the_entries_of_the_library(cli, dataset_directory):
    fit = slrfast.fit("price", "a", data=dataset_directory, by="site", cache="states.db")
    actual, stderr_text = run_cached(cli, "--by", "site")
    assert stderr_text == "slrfast: cache: read 0 files, reused 12\n"
    assert actual["slope"] == fit.slope[0]


def test_second_pass_reads_the_filtered_rows(cli, dataset_directory, sales):
    where_clause = "site = 'east' and day >= '2030-02-01' and month < 11"
    rows = sales.sql(f"select * from self where {where_clause}")
    expected = slrfast.fit("price", "a", data=rows).robust("price", "a", data=rows, kind="HC1")
    arguments = "--where", where_clause, "--robust", "HC1"
    for actual in (*cli.run_json(*FIT_ARGUMENTS[:-2], *arguments), run_cached(cli, *arguments)[0]):
        assert actual["n"] == len(rows)
        assert actual["slope_stderr"] == pytest.approx(expected.slope_stderr, rel=1e-12)


def test_where_applies_to_standard_input_and_to_ladder(subprocess_cli):
    text = "x,y,k\n1,2,a\n2,9,b\n3,6,a\n4,8,a\n5,10,a\n"
    arguments = "-", "-x", "x", "-y", "y", "--where", "k = 'a' and x < 9"
    assert subprocess_cli.run_json("fit", *arguments, text=text)[0]["slope"] == 2
    assert "4 rows" in subprocess_cli.run_successfully("ladder", *arguments, text=text)


def test_processes_share_a_new_cache(subprocess_cli, dataset_directory):
    processes = [subprocess_cli.start(*FIT_ARGUMENTS, "--cache", "states.db") for _ in range(3)]
    outputs = {process.communicate(timeout=120)[0] for process in processes}
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.csv", "--cache", "data.csv"], "--cache must be a new file or a slrfast cache"),
        (["-", "--cache", "states.db"], "--cache applies only to regular files"),
        (["data.csv", "--cache", "states.db", "-o", "states.db"], "--cache names the same file"),
        (["data.csv", "--where", "a >"], "--where must be a valid SQL predicate"),
        (["sales.csv", "--where", "absent > 0"], "has no column 'absent'"),
    ],
)
def test_invalid_flags_are_rejected(cli, sales, arguments, message):
    files = cli.list_files()
    assert message in cli.run_failing("fit", "-x", "price", "-y", "a", *arguments)
    assert cli.list_files() == files
