"""A local Spark session that listens only on the loopback address, for tests and the benchmark."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def start_local_spark(scratch_directory, settings=None):
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.local.dir": str(scratch_directory),
        "spark.sql.warehouse.dir": str(scratch_directory),
        "spark.sql.shuffle.partitions": "2",
    } | (settings or {})
    environment = {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    with (
        mock.patch.dict(os.environ, environment),
        SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session,
    ):
        yield session
