"""PostgreSQL cursors are read from a temporary server that listens on a Unix socket."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import slrfast

psycopg2 = pytest.importorskip("psycopg2")
adbc = pytest.importorskip("adbc_driver_postgresql.dbapi")


@pytest.fixture(scope="module")
def connection_uri():
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # The server cannot run as root.
    with tempfile.TemporaryDirectory() as data_directory:

        def run_program(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", data_directory, *arguments]
            subprocess.run(
                command, user=user, cwd=data_directory, check=True, stdout=subprocess.DEVNULL
            )

        if user:
            shutil.chown(data_directory, user)
        run_program("initdb", "--no-sync", "--auth=trust", "--username=postgres")
        run_program(
            "pg_ctl", "-l", "log", "-o", f"-k {data_directory} -c listen_addresses=''", "start"
        )
        yield f"postgresql:///postgres?host={data_directory}&user=postgres"
        run_program("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture(params=["adbc", "psycopg2", "psycopg2 named"])
def execute_query(request, connection_uri):
    driver = adbc if request.param == "adbc" else psycopg2
    with contextlib.closing(driver.connect(connection_uri)) as connection:
        is_named_cursor = request.param.endswith("named")
        with connection.cursor("rows") if is_named_cursor else connection.cursor() as cursor:

            def run_query(query):
                cursor.execute(query)
                return cursor

            yield run_query


def test_numeric_keeps_full_precision_and_uuid_is_a_key(execute_query):
    cursor = execute_query(
        "select 1e20 + i / 10.0 as x, nullif(i, 7)::numeric as y, md5('a')::uuid as id, "
        "1.5 as dose from generate_series(1, 70000) as i"
    )
    fits = slrfast.fit("x", "y", by=["id", "dose"], data=cursor)
    fit = fits.group(("0cc175b9-c0f1-b6a8-31c3-99e269772661", 1.5))
    assert (fit.n, fit.n_missing) == (69_999, 1)
    assert fit.slope == pytest.approx(10, rel=1e-14)


@pytest.mark.parametrize("sql_type", ["date", "timestamp", "timestamptz"])
@pytest.mark.parametrize("value", ["infinity", "-infinity"])
def test_infinite_time_is_rejected(execute_query, sql_type, value):
    rows = f"('2024-01-01', 1), (null, 2), ('2024-01-03', 3), ('{value}', 4)"
    cursor = execute_query(f"select t::{sql_type} as t, y from (values {rows}) as given(t, y)")
    with pytest.raises(ValueError, match=r"'t'.* infinite"):
        slrfast.fit("t", "y", data=cursor)
