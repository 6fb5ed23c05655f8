"""`cache=`: the reduction of each file to its own state, which is stored in SQLite for later fits.

Every file is reduced alone and serialized, and the deserialized states are merged in file order.
The result therefore does not depend on which entries were in the cache.
"""

import functools
import hashlib
import json
import math
import os
import sqlite3
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
lazy import polars as pl

from slrfast._data.request import (
    ColumnSpec,
    LocalRunner,
    Request,
    Source,
    SourceTable,
    build_column_specs,
)
from slrfast._engine.run import open_progress_bar
from slrfast._sources.files import FileSource
from slrfast._sources.files.inputs import File
from slrfast._sources.files.scan_state import ScanState, Summary
from slrfast._sources.files.streams import concat_small_tables
from slrfast._state.accumulator import Accumulator
from slrfast._state.serialization import Checkpoint, from_arrays, to_arrays
from slrfast._state.state import State, make_empty_state
from slrfast._util import parallel
from slrfast._util.types import Array, Shape

# Upper bounds on the resolution of `st_ctime`: a kernel tick, and two seconds on FAT.
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000

_SQLITE_MAGIC = b"SQLite format 3\0"
_APPLICATION_ID = b"slrf"
_APPLICATION_ID_OFFSET = 68  # The byte offset of application_id in SQLite's file header.
_CREATE_SCHEMA = f"""
    BEGIN IMMEDIATE;
    PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};
    CREATE TABLE IF NOT EXISTS entries (
        path BLOB, identity BLOB, settings BLOB, checksum INTEGER, payload BLOB
    );
    CREATE UNIQUE INDEX IF NOT EXISTS entries_by_key ON entries (path, identity, settings);
    COMMIT;
"""
_DELETE_OLDEST_ENTRIES = """
    DELETE FROM entries WHERE rowid IN (
        SELECT rowid FROM entries WHERE path = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?
    )
"""
# SQLITE_ERROR means that the table or one of its columns is absent.
_CORRUPTION_CODES = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR

MAX_ENTRIES_PER_FILE = 32
_MAX_PAYLOAD_BYTES = 999_000_000  # SQLite limits a row to 10**9 bytes.
_MAX_PENDING_BYTES = 32 << 20
COMMIT_INTERVAL_SECONDS = 1.0
_LOCK_TIMEOUT_SECONDS = 60

# Closing any descriptor of a file releases the process's POSIX locks on it, so no thread may read
# the header while another is in a transaction.
_transaction_lock = threading.Lock()


class CachedFileSource(FileSource):
    """Files whose states are kept in the SQLite file `cache`. It supports only `StateReducer`."""

    def __init__(self, data: Any, cache: Any) -> None:
        super().__init__(data)
        if not isinstance(cache, str | os.PathLike):
            raise TypeError(f"cache must be a path or None; got {type(cache).__name__}")
        if not os.fspath(cache):
            raise ValueError("cache must be a path or None; got ''")
        self._cache_path = os.path.expanduser(os.fsdecode(cache))
        self.read_count = self.reused_count = 0  # File counts of the last pass.

    def reduce_rows(self, run_locally: LocalRunner, reducer: Any, request: Request) -> State:
        if self._scan.reads_pipe:
            raise ValueError(
                "cache applies only to regular files; got standard input or a pipe, so save it to "
                "a file or omit cache"
            )
        files, scan_state = self._scan._start_pass(build_column_specs(request.columns))
        keys = _build_keys(files, scan_state, request)
        total = Accumulator(make_empty_state(request.time_unit))
        decoder, is_cancelled = _EntryDecoder(), threading.Event()
        self.read_count = self.reused_count = 0

        def compute_payload(file: File) -> bytes:
            _wait_for_next_tick(file.path)
            file_state = scan_state.fork_state()
            tables = self._scan._read_files([file], file_state)
            source = _TableStream(self.data, concat_small_tables(tables), is_cancelled)
            try:
                state = run_locally(reducer, request._replace(source=source, progress=False))
            except (ValueError, TypeError) as error:
                if file.label not in str(error):  # Row indexes in `error` are per file.
                    error.args = (f"{file.label}: {error}",)
                raise
            finally:
                # Stop the prefetch threads, which a traceback's reference to `tables` would keep
                # alive.
                tables.close()
            return _serialize_entry(state, file_state.to_summary(file.label))

        with ExitStack() as stack:
            database = stack.enter_context(closing(CacheDatabase(self._cache_path)))
            stored_keys = database.list_keys()
            self._reject_cache_among(keys)
            database.delete_entries(_find_stale_keys(stored_keys, keys))
            update_progress = request.progress and stack.enter_context(open_progress_bar())
            # `compute_payload` waits for tasks in the shared prefetch pool, so it needs a separate
            # pool to avoid deadlock.
            max_threads = min(parallel.get_default_workers() + 1, parallel.MAX_PREFETCH)
            thread_count = min(request.workers or max_threads, max_threads)
            pool = ThreadPoolExecutor(thread_count, "slrfast-cache")
            stack.callback(pool.shutdown, cancel_futures=True)
            stack.callback(is_cancelled.set)
            uncached_files = (
                file for file, key in zip(files, keys, strict=True) if key not in stored_keys
            )
            payloads = pool.map(compute_payload, uncached_files, buffersize=thread_count + 1)
            for file, key in zip(files, keys, strict=True):
                payload = database.read_entry(key) if key in stored_keys else None
                if payload is None:
                    payload = compute_payload(file) if key in stored_keys else next(payloads)
                    self.read_count += 1
                    if read_identity(key.path) == key.identity:
                        database.write_entry(key, payload)
                else:
                    self.reused_count += 1
                state, summary = decoder.decode_payload(payload)
                scan_state.add_summary(summary, file.label)
                total.add(state, request.workers)
                if update_progress:
                    update_progress(_count_rows(state))
        self._scan._finish_pass(scan_state)
        self.skipped_lines = scan_state.skipped.format_entries()
        return total.read(request.workers)

    def _reject_cache_among(self, keys: Sequence[EntryKey]) -> None:
        identity = read_identity(os.fsencode(self._cache_path))
        if any(key.identity == identity for key in keys):
            raise ValueError(
                f"cache must not be among the input files; got {self._cache_path!r}, so move it "
                "out of their directory"
            )


class _TableStream(Source):
    """The tables of one file. Reading stops once `is_cancelled` is set, as after Ctrl-C."""

    reads_on_threads = True

    def __init__(
        self, data: Any, tables: Iterator[SourceTable], is_cancelled: threading.Event
    ) -> None:
        super().__init__(data)
        self._tables, self._is_cancelled = tables, is_cancelled

    def read_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
        for table in self._tables:
            if self._is_cancelled.is_set():
                raise CancelledError
            yield table


def _build_keys(files: Sequence[File], scan_state: ScanState, request: Request) -> list[EntryKey]:
    """Return each file's EntryKey, with a digest of the settings that affect its state."""
    settings = (
        sys.modules["slrfast"].__version__,
        pl.__version__,
        np.__version__,
        sys.byteorder,
        scan_state.column_specs,
        list(request.columns),
        # A list for x or y adds a series axis to the state.
        [isinstance(request.columns[role], str) for role in "xy"],
        scan_state.predicate and scan_state.predicate.conjuncts,
        request.axis,
        request.nan_policy,
        request.time_unit,
        # `has_many_files` affects only error messages.
        scan_state.options._replace(has_many_files=True),
    )
    common_digest = hashlib.sha256(repr(settings).encode())
    dtype_names = {name: repr(dtype) for name, dtype in scan_state.partition_dtypes.items()}
    resolve_directory: Callable[[str], str] = functools.cache(os.path.realpath)
    keys = []
    for file in files:
        digest = common_digest.copy()
        partitions = [(name, text, dtype_names[name]) for name, text in file.partitions.items()]
        digest.update(repr(partitions).encode())
        directory, name = os.path.split(file.path)
        path = os.fsencode(os.path.join(resolve_directory(directory), name))
        keys.append(EntryKey(path, format_identity(os.stat(file.path)), digest.digest()))
    return keys


def _find_stale_keys(stored_keys: set[EntryKey], keys: Sequence[EntryKey]) -> list[EntryKey]:
    """Return the `stored_keys`, from any fit, whose files were modified or deleted."""
    identities: dict[bytes, bytes | None] = {key.path: key.identity for key in keys}
    other_paths = {key.path for key in stored_keys} - identities.keys()
    identities |= {path: read_identity(path) for path in other_paths}
    return [key for key in stored_keys if key.identity != identities[key.path]]


def _wait_for_next_tick(path: str) -> None:
    """Wait until a write to `path` would change its `st_ctime`, which has a limited resolution."""
    change_time = os.stat(path).st_ctime_ns
    tick = _FINE_TICK_NS if change_time % 10**9 else _COARSE_TICK_NS
    if abs(age := time.time_ns() - change_time) < tick:
        time.sleep((tick - age) / 1e9)


def _count_rows(state: State) -> int:
    row_counts = np.asarray(state.get_counts("n") + state.get_counts("n_missing"))
    return int(np.max(row_counts if state.keys is None else row_counts.sum(axis=0)))


def _serialize_entry(state: State, summary: Summary) -> bytes:
    """Serialize as a JSON header line, then the raw `to_arrays` arrays, with "states" last."""
    arrays = to_arrays(Checkpoint(state, window_rows=None, metadata=None))
    arrays["states"] = arrays.pop("states")
    layout = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = json.dumps([summary, layout]).encode()
    return b"".join([header, b"\n", *(array.tobytes() for array in arrays.values())])


class _EntryDecoder:
    """Deserializes cache payloads, reusing the metadata that consecutive payloads share."""

    def __init__(self) -> None:
        self._prefix = b""  # The previous payload, up to its "states" array.
        self._entry: tuple[State, Summary] | None = None

    def decode_payload(self, payload: bytes) -> tuple[State, Summary]:
        if self._entry is not None and payload.startswith(self._prefix):
            state, summary = self._entry
            values = _read_array(payload, len(self._prefix), state.values.dtype, state.values.shape)
            return State(values, state.labels, state.keys), summary
        offset = payload.index(b"\n") + 1
        summary, layout = json.loads(payload[:offset])
        arrays = {}
        for name, dtype, shape in layout:
            arrays[name] = _read_array(payload, offset, dtype, shape)
            offset += arrays[name].nbytes
        self._prefix = payload[: offset - arrays["states"].nbytes]
        self._entry = from_arrays(arrays, "the cache").state, summary
        return self._entry


def _read_array(payload: bytes, offset: int, dtype: DTypeLike, shape: Shape) -> Array:
    """Return an aligned copy of the array at `offset`. NumPy rejects an object `dtype` here."""
    return np.frombuffer(payload, dtype, math.prod(shape), offset).reshape(shape).copy()


class EntryKey(NamedTuple):
    """An input file's absolute `path` and `identity`, and a digest of the fit's `settings`."""

    path: bytes
    identity: bytes
    settings: bytes

    def compute_checksum(self, payload: bytes) -> int:
        return zlib.crc32(payload, zlib.crc32(b"".join(self)))


def format_identity(status: os.stat_result) -> bytes:
    """Return the inode, size and times of a file. Unlike `st_mtime`, `st_ctime` cannot be reset."""
    return b"%d %d %d %d" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def read_identity(path: bytes) -> bytes | None:
    """Return the identity of the file at `path`, or None if it is inaccessible."""
    try:
        return format_identity(os.stat(path))
    except OSError, ValueError:
        return None


class CacheDatabase:
    """A connection to a cache file. Transactions are short, so concurrent runs can share it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._pending: list[tuple[EntryKey, bytes]] = []
        self._pending_bytes = 0
        self._commit_time = time.monotonic()

    def list_keys(self) -> set[EntryKey]:
        query = "SELECT CAST(path AS BLOB), CAST(identity AS BLOB), CAST(settings AS BLOB)"
        rows = self._run_transaction(
            lambda database: database.execute(f"{query} FROM entries").fetchall()
        )
        return {EntryKey(*row) for row in rows if None not in row}

    def read_entry(self, key: EntryKey) -> bytes | None:
        """Return the payload of `key`, or None if it is absent or fails its checksum."""
        query = (
            "SELECT CAST(checksum AS INTEGER), CAST(payload AS BLOB) FROM entries "
            "WHERE path = ? AND identity = ? AND settings = ?"
        )
        for checksum, payload in self._run_transaction(
            lambda database: [*database.execute(query, key)]
        ):
            if payload and checksum == key.compute_checksum(payload):
                return bytes(payload)
        return None

    def write_entry(self, key: EntryKey, payload: bytes) -> None:
        """Buffer an entry, and commit periodically, so that a killed run keeps its progress."""
        if len(payload) <= _MAX_PAYLOAD_BYTES:
            self._pending.append((key, payload))
            self._pending_bytes += len(payload)
        is_due = time.monotonic() - self._commit_time >= COMMIT_INTERVAL_SECONDS
        if is_due or self._pending_bytes >= _MAX_PENDING_BYTES:
            self._commit_pending_entries()

    def delete_entries(self, keys: Sequence[EntryKey]) -> None:
        statement = "DELETE FROM entries WHERE path = ? AND identity = ? AND settings = ?"
        if keys:
            self._run_transaction(lambda database: database.executemany(statement, keys))

    def close(self) -> None:
        """Commit the buffered entries, and disconnect."""
        try:
            self._commit_pending_entries()
        finally:
            with _transaction_lock:
                self._close_connection()

    def _commit_pending_entries(self) -> None:
        rows = [(*key, key.compute_checksum(payload), payload) for key, payload in self._pending]
        self._pending, self._pending_bytes = [], 0

        def insert_rows(database: sqlite3.Connection) -> None:
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", rows)
            limits = ((row[0], MAX_ENTRIES_PER_FILE) for row in rows)
            database.executemany(_DELETE_OLDEST_ENTRIES, limits)

        if rows:
            self._run_transaction(insert_rows)
        self._commit_time = time.monotonic()

    def _run_transaction[Result](
        self, operation: Callable[[sqlite3.Connection], Result], may_reset: bool = True
    ) -> Result:
        """Run `operation` in a transaction. If the database is corrupt, empty it and retry."""
        with _transaction_lock:
            try:
                with self._open_connection() as database:
                    return operation(database)
            except (sqlite3.Error, UnicodeDecodeError) as error:
                self._close_connection()
                # sqlite3 raises UnicodeDecodeError if its message quotes a corrupt schema.
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
                if not (may_reset and code in _CORRUPTION_CODES):
                    raise OSError(f"cannot use the cache {self._path!r}: {error}") from error
                self._validate_header()
                os.truncate(self._path, 0)
        return self._run_transaction(operation, may_reset=False)

    def _open_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self._validate_header()
            # In an absolute path, SQLite interprets neither ":memory:" nor "file:".
            self._connection = sqlite3.connect(
                os.path.join(os.getcwd(), self._path),
                timeout=_LOCK_TIMEOUT_SECONDS,
                isolation_level="IMMEDIATE",
            )
            if self._connection.execute("PRAGMA page_count").fetchone() == (0,):
                self._connection.executescript(_CREATE_SCHEMA)
        return self._connection

    def _close_connection(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _validate_header(self) -> None:
        """Raise unless `_path` is absent, empty, or an SQLite file with _APPLICATION_ID."""
        try:
            mode = os.stat(self._path).st_mode
        except FileNotFoundError:
            if os.path.isdir(os.path.dirname(self._path) or "."):
                return
            raise FileNotFoundError(
                f"cache must be in an existing directory; got {self._path!r}"
            ) from None
        if stat.S_ISREG(mode):
            with open(self._path, "rb") as file:
                header = file.read(_APPLICATION_ID_OFFSET + len(_APPLICATION_ID))
            has_id = header[_APPLICATION_ID_OFFSET:] == _APPLICATION_ID
            if not header or (header.startswith(_SQLITE_MAGIC) and has_id):
                return
        raise ValueError(
            f"cache must be a new file or a slrfast cache; got {self._path!r}, which is neither "
            "and was left unchanged"
        )
